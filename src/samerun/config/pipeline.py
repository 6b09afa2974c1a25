"""What a pipeline needs of the settings alone."""

from typing import TYPE_CHECKING

from samerun.config.layout import Factors
from samerun.errors import InputError

if TYPE_CHECKING:
    from samerun.config.schema import Config

_LOOPING = "interleaved", "zero-bubble"


def stages_per_rank(config: "Config") -> int:
    return config.parallel.pipeline_chunks if config.parallel.pipeline_schedule in _LOOPING else 1


def obstacle_to_splitting(config: "Config", factors: Factors) -> str | None:
    """What keeps zero-bubble from running a backward pass in two halves.

    Each of these acts once on a block's whole backward pass, and would fail or repeat its work on halves.
    """
    obstacles = {
        "fsdp": factors.fsdp,
        "compile": config.compile,
        "parallel.activation_checkpointing": config.parallel.activation_checkpointing,
    }
    return next((name for name, is_on in obstacles.items() if is_on), None)


def require_micro_batches(config: "Config", factors: Factors) -> None:
    """Refuse a batch whose micro-batches the schedule cannot run."""
    batch, schedule = config.batch, config.parallel.pipeline_schedule
    needed_by = f"{factors} with the {schedule} schedule"
    batch.require(factors.data_ranks * (factors.pp if schedule == "1f1b" else 1), needed_by)
    if schedule not in _LOOPING or _makes_equal_rounds(batch.micro_batches, factors):
        return
    sizes = [micro for micro in range(1, batch.size // factors.data_ranks + 1) if batch.size % micro == 0]
    fitting = [str(micro) for micro in sizes if _makes_equal_rounds(batch.size // micro, factors)]
    remedies = [f"batch.micro to {' or '.join(fitting)}"] if fitting else []
    remedies += [f"batch.size to a multiple of {batch.micro_size * factors.data_ranks * factors.pp}"]
    raise InputError(
        f"batch.micro is {batch.micro}, so a batch of {batch.size} has {batch.micro_batches} micro-batches, "
        f"which {needed_by} cannot run in equal rounds.\n"
        f"Set {', '.join(remedies)}, or parallel.pipeline_schedule to 1f1b.",
        "batch.micro",
    )


def _makes_equal_rounds(micro_batches: int, factors: Factors) -> bool:
    """PyTorch's looping schedules run a data rank's n micro-batches in n // pp rounds."""
    fewest, most = micro_batches // factors.data_ranks, -(-micro_batches // factors.data_ranks)
    counts = [most] if factors.fsdp else [fewest, most]  # under fsdp, fillers make up the difference
    return all(count % max(1, count // factors.pp) == 0 for count in counts)
