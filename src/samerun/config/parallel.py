"""The `parallel` section, and what a pipeline needs of the batch."""

from typing import Literal

from pydantic import StrictFloat, StrictInt, field_validator

from samerun.config.batch import Batch
from samerun.config.layout import ParallelDims
from samerun.config.section import Count, Flag, Section, Time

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


def passes_for(schedule: str, pp: int, micro_batches: int) -> int:
    """The fewest passes in which a data rank can run its micro-batches. Padding makes up the difference."""
    passes = max(1, micro_batches, pp if schedule == "1f1b" else 1)
    # PyTorch's looping schedules run n micro-batches in n // pp equal rounds.
    while pp and schedule in _LOOPING and passes % max(1, passes // pp):
        passes += 1
    return passes


def most_passes(micro_batches: int, schedule: str, dims: ParallelDims) -> int:
    """Those of the data rank that runs the most."""
    return passes_for(schedule, dims.pp, -(-micro_batches // dims.data_ranks))


def fills(micro_batches: int, schedule: str, dims: ParallelDims) -> bool:
    """Whether no data rank is idle, and the pipeline's schedule needs no padding."""
    fewest, most = micro_batches // dims.data_ranks, -(-micro_batches // dims.data_ranks)
    counts = [most] if dims.in_lockstep else [fewest, most]
    return fewest >= passes_for(schedule, dims.pp, 0) and all(passes_for(schedule, dims.pp, n) == n for n in counts)


def micro_sizes(batch: Batch, schedule: str, dims: ParallelDims) -> list[int]:
    """Those that fill the layout, from the smallest. If none does, the smallest of all."""
    sizes = batch.micro_sizes()
    return [size for size in sizes if fills(batch.size // size, schedule, dims)] or sizes[:1]
