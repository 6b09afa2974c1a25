"""The `parallel` section, and what a pipeline needs of the batch."""

from typing import Literal

from pydantic import StrictFloat, StrictInt, field_validator

from samerun.config.batch import Batch
from samerun.config.layout import ParallelDims
from samerun.config.section import Count, Flag, Section, Time
from samerun.errors import InputError

Dtype = Literal["fp32", "bf16", "fp16"]

_LOOPING = "interleaved", "zero-bubble"


class Parallel(Section):
    activation_checkpointing: Flag | StrictInt | StrictFloat = False
    """Recompute blocks in the backward pass: true, or a fraction of them."""
    sync_batchnorm: Flag = False
    """Take BatchNorm's statistics over the micro-batches that the data ranks run together."""
    static_graph: Flag = False
    """Tell DDP that every micro-batch uses the same parameters."""
    reshard_after_forward: Flag = True
    """fsdp: free each block's gathered weights between forward and backward."""
    cpu_offload: Flag = False
    """fsdp, deepspeed: keep the shards and run the update on the CPU."""
    param_dtype: Dtype | None = None
    """fsdp: gather and compute in this type, in place of autocast."""
    reduce_dtype: Dtype | None = None
    """fsdp: sum gradients between ranks in this type."""
    pipeline_schedule: Literal["1f1b", "gpipe", "interleaved", "zero-bubble"] = "1f1b"
    """pp: the order of forward and backward passes."""
    pipeline_chunks: Count = 2
    """pp: stages a rank holds under interleaved and zero-bubble."""
    deepspeed_stage: Literal[1, 2, 3] = 2
    """deepspeed: the ZeRO stage."""
    timeout: Time = "10 minutes"
    """How long a rank waits for the others before it ends the job."""

    @property
    def stages_per_rank(self) -> int:
        return self.pipeline_chunks if self.pipeline_schedule in _LOOPING else 1

    @field_validator("activation_checkpointing", mode="before")
    @classmethod
    def _check_fraction(cls, fraction: object) -> object:
        if not (isinstance(fraction, int | float) and 0 <= fraction <= 1):
            raise ValueError(f"is {fraction!r}, but must be true, false or a fraction from 0 to 1.")
        return fraction


def obstacle_to_splitting(parallel: Parallel, dims: ParallelDims, compiles: bool, is_exact: bool) -> str | None:
    """What keeps zero-bubble from running a backward pass in two halves.

    Each of these acts once on a block's whole backward pass, and would fail or repeat its work on halves.
    """
    obstacles = {
        "fsdp": dims.fsdp,
        "compile": compiles,
        "exact": is_exact,
        "parallel.activation_checkpointing": parallel.activation_checkpointing,
    }
    return next((name for name, is_on in obstacles.items() if is_on), None)


def micro_sizes(batch: Batch, schedule: str, dims: ParallelDims) -> list[int]:
    """Those that the layout can run, from the smallest."""
    fewest = dims.data_ranks * (dims.pp if dims.pp and schedule == "1f1b" else 1)
    is_looping = dims.pp and schedule in _LOOPING
    sizes = [size for size in batch.micro_sizes() if batch.size // size >= fewest]
    return [size for size in sizes if not is_looping or _makes_equal_rounds(batch.size // size, dims)]


def require_micro_batches(batch: Batch, schedule: str, dims: ParallelDims) -> None:
    """Refuse a batch whose micro-batches the schedule cannot run."""
    needed_by = f"{dims} with the {schedule} schedule"
    batch.require(dims.data_ranks * (dims.pp if schedule == "1f1b" else 1), needed_by)
    if schedule not in _LOOPING or _makes_equal_rounds(batch.micro_batches, dims):
        return
    fitting = [*map(str, micro_sizes(batch, schedule, dims))]
    if fitting and batch.is_auto:
        return
    remedies = [f"batch.micro to {' or '.join(fitting)}"] if fitting else []
    remedies += [f"batch.size to a multiple of {batch.micro_size * dims.data_ranks * dims.pp}"]
    raise InputError(
        f"batch.micro is {batch.micro}, so a batch of {batch.size} has {batch.micro_batches} micro-batches, "
        f"which {needed_by} cannot run in equal rounds.\n"
        f"Set {', '.join(remedies)}, or parallel.pipeline_schedule to 1f1b.",
        "batch.micro",
    )


def _makes_equal_rounds(micro_batches: int, dims: ParallelDims) -> bool:
    """PyTorch's looping schedules run a data rank's n micro-batches in n // pp rounds."""
    fewest, most = micro_batches // dims.data_ranks, -(-micro_batches // dims.data_ranks)
    counts = [most] if dims.fsdp else [fewest, most]  # under fsdp, padding makes up the difference
    return all(count % max(1, count // dims.pp) == 0 for count in counts)
