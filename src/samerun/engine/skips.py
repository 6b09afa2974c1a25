"""`data.on_error: skip`: names and counts the samples that were skipped, and stops a run that has too many."""

import logging
from collections.abc import Sequence
from typing import Any

from samerun.data.batches import LoadFailure
from samerun.distributed.cpu_group import CpuGroup
from samerun.errors import InputError

logger = logging.getLogger("samerun")

_ALWAYS_ALLOWED = 100
_ALLOWED_FRACTION = 0.05
_MOST_NAMED = 1000


class Skips:
    def __init__(self, ranks: CpuGroup, data_rank: int) -> None:
        self.total = 0
        """In training, over the whole run."""
        self._ranks, self._data_rank = ranks, data_rank
        self._named: set[tuple[str, str]] = set()

    def count(self, name: str, mine: Sequence[LoadFailure], samples: int, earlier: int = 0) -> int:
        """The failures of all ranks, which all call it. Of the `samples` read so far, `earlier` had already failed."""
        failures = self._gathered(name, mine)
        if failures and (failed := earlier + len(failures)) > max(_ALWAYS_ALLOWED, _ALLOWED_FRACTION * samples):
            raise InputError(
                f"{failed:,} of {samples:,} samples of {name} failed to load. data.on_error skips up to "
                f"{_ALWAYS_ALLOWED}, or {_ALLOWED_FRACTION:.0%} if that is more. The last was sample "
                f"{failures[-1].index}.\n{failures[-1].cause}"
            )
        return len(failures)

    def state_dict(self) -> dict[str, Any]:
        return {"total": self.total}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.total = state["total"]

    def _gathered(self, name: str, mine: Sequence[LoadFailure]) -> list[LoadFailure]:
        by_data_rank: dict[int, set[LoadFailure]] = {}
        for data_rank, theirs in self._ranks.gather((self._data_rank, set(mine))):
            if uneven := by_data_rank.setdefault(data_rank, theirs) ^ theirs:
                raise InputError(
                    f"Sample {min(uneven).index} of {name} failed to load on only some of the ranks that share it, so "
                    f"it cannot be skipped.\n{min(uneven).cause}"
                )
        failures = sorted(set().union(*by_data_rank.values()))
        for failure in failures if self._ranks.rank == 0 else ():
            if (name, failure.index) not in self._named and len(self._named) < _MOST_NAMED:
                self._named.add((name, failure.index))
                logger.warning("Sample %s of %s is skipped. %s", failure.index, name, failure.cause)
        return failures
