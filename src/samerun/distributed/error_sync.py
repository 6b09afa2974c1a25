"""How a rank that has failed tells the others, so that they can save together.

All ranks vote at the same points of a run, and every vote has the same shape. So a rank that fails votes at once, and
its vote meets whichever one the others come to next.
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
"""How long a rank waits where the others can come to vote only by failing too."""
_WIDTH = 8
_SECONDS_BEFORE_NOTICE = 15.0


class ErrorSync:
    def __init__(self, ranks: CpuGroup | None = None) -> None:
        self._ranks = ranks or CpuGroup()
        self._told: tuple[BaseException, bool] | None = None
        """The error that this rank last told or heard, and whether all ranks know of it."""

    def check(self, *values: int) -> list[int]:
        """The largest of each value over the ranks. Only the hosts take part, so no device waits."""
        if self._ranks.size == 1:
            return list(values)
        self._told = None
        has_failed, *largest = self._ranks.largest([0, *values, *[0] * (_WIDTH - 1 - len(values))])
        if has_failed:
            error = AnotherRankFailed(next(filter(None, self._ranks.gather(""))))
            self._told = error, True
            raise error
        return largest[: len(values)]

    def is_told(self, error: BaseException | None) -> bool:
        while self._told and error and error is not self._told[0]:
            error = error.__cause__ or error.__context__
        return bool(self._told and error)

    def tell(self, error: BaseException, seconds: float) -> bool:
        """Whether all ranks now know. They never will if they wait for this one in some other collective."""
        if self._ranks.group is None or self._ranks.size == 1:
            return True
        if self._told and self.is_told(error):
            return self._told[1]
        text = f"Rank {self._ranks.rank} failed with {traceback.format_exception_only(error)[0].strip()}"
        waiting = f"{text}\nIt waits up to {seconds:.0f} seconds for the other ranks, to save with them."
        notice = threading.Timer(_SECONDS_BEFORE_NOTICE, logger.warning, ["%s", waiting])
        options = dist.AllreduceOptions()
        options.reduceOp, options.timeout = dist.ReduceOp(dist.ReduceOp.MAX), timedelta(seconds=seconds)
        self._told = error, False
        notice.start()
        try:
            self._ranks.group.allreduce([torch.ones(_WIDTH, dtype=torch.int64, device="cpu")], options).wait()
            self._ranks.gather(text)
        except RuntimeError:
            return False
        finally:
            notice.cancel()
        self._told = error, True
        return True

    @contextmanager
    def telling(self, seconds: float) -> Iterator[None]:
        """Tell of an error here, before the clean-up around this needs the other ranks."""
        try:
            yield
        except Exception as error:
            if not is_lost_connection(error):
                self.tell(error, seconds)
            raise
