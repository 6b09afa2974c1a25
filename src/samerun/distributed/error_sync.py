"""How a rank that has failed tells the others.

An error sync is an all-reduce of a failure flag and a few integers. All ranks call it at the same points of a run, and
always with the same shape. So a rank that fails calls it at once, and matches whichever one the others reach next. If
they do not come, they wait for it in another collective, and it cuts its connections to free them.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist

from samerun.distributed.connections import connections
from samerun.distributed.cpu_group import CpuGroup
from samerun.errors import AnotherRankFailed

_SECONDS_OF_PATIENCE = 3.0
_WIDTH = 8


class ErrorSync:
    def __init__(self, ranks: CpuGroup | None = None) -> None:
        self.step_seconds = 0.0
        """Of the last step. Ranks that are not blocked reach an error sync within about that time."""
        self._ranks = ranks or CpuGroup()
        self._shared: BaseException | None = None
        """The last error that all ranks have learned of."""

    def check(self, *values: int) -> list[int]:
        """The largest of each value over the ranks. Only the hosts take part, so no device waits."""
        if self._ranks.size == 1:
            return list(values)
        self._shared = None
        has_failed, *largest = self._ranks.largest([0, *values, *[0] * (_WIDTH - 1 - len(values))])
        if has_failed:
            self._shared = AnotherRankFailed(next(filter(None, self._ranks.gather(""))))
            raise self._shared
        return largest[: len(values)]

    def is_shared(self, error: BaseException | None) -> bool:
        while error and error is not self._shared:
            error = error.__cause__ or error.__context__
        return bool(error)

    def report(self, error: BaseException, more_seconds: float = 0.0) -> bool:
        """Whether the ranks have met, and so can go on together. If not, the connections are now cut."""
        if self._ranks.group is None or self._ranks.size == 1 or (self.is_shared(error) and not connections.is_cut):
            return True
        if connections.is_cut or connections.explain(error):
            connections.give_up(error)
            return False
        options = dist.AllreduceOptions()
        options.reduceOp = dist.ReduceOp(dist.ReduceOp.MAX)
        options.timeout = timedelta(seconds=_SECONDS_OF_PATIENCE + 2 * self.step_seconds + more_seconds)
        try:
            self._ranks.group.allreduce([torch.ones(_WIDTH, dtype=torch.int64, device="cpu")], options).wait()
            self._ranks.gather(connections.quote(error))
        except RuntimeError:
            connections.give_up(error, is_own=True)
            return False
        self._shared = error
        return True

    @contextmanager
    def reporting_errors(self, more_seconds: float = 0.0) -> Iterator[None]:
        """Report an error here, before the clean-up around this needs the other ranks."""
        try:
            yield
        except Exception as error:
            self.report(error, more_seconds)
            raise
