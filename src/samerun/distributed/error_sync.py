"""How a rank that has failed reports its error to the others, so that they can save together.

An error sync is an all-reduce of a failure flag and a few integers. All ranks call it at the same points of a run, and
always with the same shape. So a rank that fails calls it at once, and matches whichever one the others reach next.
"""

import logging
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist

from samerun.distributed.cpu_group import CpuGroup, is_lost_connection
from samerun.errors import AnotherRankFailed

logger = logging.getLogger("samerun")

SECONDS_FOR_THE_SAME_ERROR = 3.0
"""How long a rank waits where the others can reach an error sync only by failing too."""
_WIDTH = 8
_SECONDS_BEFORE_NOTICE = 15.0


class ErrorSync:
    def __init__(self, ranks: CpuGroup | None = None) -> None:
        self._ranks = ranks or CpuGroup()
        self._reported: tuple[BaseException, bool] | None = None
        """The error that this rank last reported or received, and whether all ranks know of it."""

    def check(self, *values: int) -> list[int]:
        """The largest of each value over the ranks. Only the hosts take part, so no device waits."""
        if self._ranks.size == 1:
            return list(values)
        self._reported = None
        has_failed, *largest = self._ranks.largest([0, *values, *[0] * (_WIDTH - 1 - len(values))])
        if has_failed:
            error = AnotherRankFailed(next(filter(None, self._ranks.gather(""))))
            self._reported = error, True
            raise error
        return largest[: len(values)]

    def is_reported(self, error: BaseException | None) -> bool:
        while self._reported and error and error is not self._reported[0]:
            error = error.__cause__ or error.__context__
        return bool(self._reported and error)

    def report(self, error: BaseException, seconds: float) -> bool:
        """Whether all ranks now know. They never will if they wait for this one in some other collective."""
        if self._ranks.group is None or self._ranks.size == 1:
            return True
        if self._reported and self.is_reported(error):
            return self._reported[1]
        text = f"Rank {self._ranks.rank} failed with {traceback.format_exception_only(error)[0].strip()}"
        waiting = f"{text}\nIt waits up to {seconds:.0f} seconds for the other ranks, to save with them."
        notice = threading.Timer(_SECONDS_BEFORE_NOTICE, logger.warning, ["%s", waiting])
        options = dist.AllreduceOptions()
        options.reduceOp, options.timeout = dist.ReduceOp(dist.ReduceOp.MAX), timedelta(seconds=seconds)
        self._reported = error, False
        notice.start()
        try:
            self._ranks.group.allreduce([torch.ones(_WIDTH, dtype=torch.int64, device="cpu")], options).wait()
            self._ranks.gather(text)
        except RuntimeError:
            return False
        finally:
            notice.cancel()
        self._reported = error, True
        return True

    @contextmanager
    def reporting_errors(self, seconds: float) -> Iterator[None]:
        """Report an error here, before the clean-up around this needs the other ranks."""
        try:
            yield
        except Exception as error:
            if not is_lost_connection(error):
                self.report(error, seconds)
            raise
