"""The samples of any step of a stored run. No model is built."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

from samerun.checkpoint.format import Checkpoint, Damaged, Vanished
from samerun.checkpoint.history import History, Stretch
from samerun.checkpoint.record import Data
from samerun.checkpoint.store import Store
from samerun.config import Config
from samerun.data.batches import Position
from samerun.data.fingerprints import sums_of
from samerun.data.lookup import Sample, samples_of, stream_steps
from samerun.data.mixture import is_same_stream
from samerun.data.sources import DataSource
from samerun.data.streams import starts_as_before
from samerun.engine.run import sources_of, time_run
from samerun.errors import InputError
from samerun.task import Task

logger = logging.getLogger("samerun")

_SECONDS_BETWEEN_NOTES = 5.0
_MANY_SAMPLES = 100_000


@dataclass(frozen=True)
class StoredData:
    history: History
    load: Callable[[Stretch], tuple[Task, Config]]
    """Makes the task anew, with the settings that it had then."""

    def samples(self, step: int) -> list[Sample]:
        if step < 1:
            raise InputError(f"--step is {step}, but steps count from 1.")
        stretch, source = self.history.at(step), self._source(step)
        if source.is_stream:
            return self._read_on(source, step)[0]
        return samples_of(source, stretch.settings["batch"]["size"], step, stretch.position_before(step), loads=False)

    def _source(self, step: int) -> DataSource:
        stretch = self.history.at(step)
        source, clock = time_run(*self.load(stretch), stretch.header.get("batch_changes", ()))
        source, then = replace(source, workers=0), stretch.record.train_data
        if difference := then and then.difference(Data(source.length, source.fingerprint, sums_of(source))):
            raise self._changed(step, difference)
        if stretch.until is None and step > clock.total_steps:
            raise InputError(f"--step is {step}, but {self.history.run_dir} ends with step {clock.total_steps}.")
        return source

    def _read_on(self, source: DataSource, step: int) -> tuple[list[Sample], Position]:
        """A stream's samples of that step, and the position after it."""
        stretch = self.history.at(step)
        after, position = self._nearest_position(step)
        # Only its first samples tell a plain stream from another. They are read from a new one, as it may have state.
        later = range(max(after, stretch.after + 1), (stretch.until or max(self.history.checkpoints, default=0)) + 1)
        _, known = next(self._positions(later), (0, Position()))
        if known.checksum is not None and not starts_as_before(self._source(step), known):
            raise self._changed(step, f"epoch {known.epoch} starts with other samples")
        if position.place > _MANY_SAMPLES and not position.stream_state:
            logger.info("Reading the first %s samples of the stream's epoch again.", f"{position.place:,}")
        source = replace(source, may_have_changed=source.may_have_changed and after == stretch.after)
        steps, noted = stream_steps(source, stretch.settings["batch"]["size"], position), time.monotonic()
        for number in range(after + 1, step):
            next(steps)
            if time.monotonic() - noted > _SECONDS_BETWEEN_NOTES:
                logger.info("Reading the stream from step %d to %d: at %d.", after + 1, step, number)
                noted = time.monotonic()
        return next(steps)

    def _nearest_position(self, step: int) -> tuple[int, Position]:
        """The latest earlier step after which the stream's position is known, and since which nothing has changed."""
        first = next(one for one in self.history.stretches[::-1] if one.after < step and (one.changes or not one.after))
        if found := next(self._positions(range(step - 1, first.after, -1)), None):
            return found
        start = first.after
        if not start or _restarts(self.history.at(start), first):
            return start, Position(first.position_before(start + 1).samples)
        found = next(self._positions(range(start, start + 1)), None)
        return found or (start, self._read_on(self._source(start), start)[1])

    def _positions(self, steps: range) -> Iterator[tuple[int, Position]]:
        """Those that the checkpoints have, and those of plain streams that the history has, in the order of `steps`."""
        headers = (one.header for one in self.history.stretches if one.header["step"] == one.until)
        kept = {one["step"]: one["state"]["position"] for one in headers if "checksum" in one["state"]["position"]}
        known: Iterable[int] = (step for step in {*kept, *self.history.checkpoints} if step in steps)
        for step in sorted(known, key=steps.index):
            with suppress(Damaged, Vanished):
                path = Store(self.history.run_dir).path(step)
                yield step, Position(**kept.get(step) or Checkpoint.open(path).value("position"))

    def _changed(self, step: int, difference: str) -> InputError:
        return InputError(
            f"The training data is not what step {step} of {self.history.run_dir} had: {difference}.\n"
            "Restore it, or say where a copy is, as in task_args.data=PATH."
        )


def _restarts(before: Stretch, after: Stretch) -> bool:
    """Whether the resume between them has read another stream from its start."""
    old, new = before.record, after.record
    return "train_data" in old.differences(new) and not is_same_stream(sources_of(old)[0], sources_of(new)[0])
