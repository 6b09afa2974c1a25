"""The micro-batch sizes that a check runs."""

from collections.abc import Sequence

from samerun.config import FileConfig
from samerun.config.layout import ParallelDims
from samerun.config.parallel import micro_sizes
from samerun.errors import InputError


def to_check(config: FileConfig, layouts: Sequence[str], asked: Sequence[int]) -> tuple[int, Sequence[int]]:
    """The size for all layouts, and the others to hold to it.

    auto may take any, so two small ones stand for all. A whole batch that a layout splits is also run whole.
    """
    batch = config.batch
    if not (batch.is_auto or (batch.is_whole and not config.exact)):
        return batch.micro_size, asked
    allowed = [micro_sizes(batch, config.parallel.pipeline_schedule, ParallelDims.parse(text)) for text in layouts]
    if not (common := [size for size in batch.micro_sizes() if all(size in own for own in allowed)]):
        raise InputError("No batch.micro suits all these layouts. Check them one at a time, or raise batch.size.")
    if batch.is_whole:
        return common[-1], list(dict.fromkeys([*asked, *[batch.size] * (common[-1] != batch.size)]))
    size = common[:2][-1]
    return size, asked or [other for other in batch.micro_sizes() if other != size][:1]


def with_micro(config: FileConfig, size: int) -> FileConfig:
    return config.model_copy(update={"batch": config.batch.model_copy(update={"micro": size})})
