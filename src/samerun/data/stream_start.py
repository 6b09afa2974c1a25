"""Takes a stream that has a state back to its start, when a run needs its first samples again.

Some such streams go on from where they were last read, and need their first state loaded. Others start anew by
themselves, and must not get it: theirs tells only where the last reader stopped, who may have been the user.
"""

import copy
import pickle
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from samerun.device.randomness import Generators
from samerun.internals.core import stages_of_datasets


@dataclass
class StreamStart:
    is_partway: bool = False
    """Whether a pass has begun and not ended."""
    is_moved: bool = False
    """Whether a later state has been loaded, from which a stream may start ever after, as those of `datasets` do."""
    _is_noted: bool = False
    _states: list[Any] = field(default_factory=list)
    """The first one, if the stream has any."""

    def note(self, data: Any) -> None:
        """Call it before a pass begins."""
        stream = _dataset_of(data)
        if not self._is_noted and is_stream(stream) and has_state(stream) and not forgets_its_buffer(stream):
            with suppress(Exception):  # it may have no state before its __iter__, which then sets it
                self._states = [copy.deepcopy(stream.state_dict())]
        self._is_noted = self.is_partway = True

    def rewind(self, data: Any) -> None:
        stream = _dataset_of(data)
        if self._states and (self.is_moved or (self.is_partway and _goes_on(stream))):
            stream.load_state_dict(copy.deepcopy(self._states[0]))


def _goes_on(stream: Any) -> bool:
    def state_after_a_sample() -> bytes:
        generators.seed("probe")
        next(iter(stream), None)
        return pickle.dumps(stream.state_dict())

    with (generators := Generators(0)).forked():
        return state_after_a_sample() != state_after_a_sample()


def is_stream(dataset: Any) -> bool:
    return isinstance(dataset, IterableDataset) or not (hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__"))


def has_state(holder: Any) -> bool:
    return hasattr(holder, "state_dict") and hasattr(holder, "load_state_dict")


def forgets_its_buffer(stream: Any) -> bool:
    """The state of a shuffled stream of the `datasets` library lacks the samples in its buffer."""
    return "BufferShuffledExamplesIterable" in stages_of_datasets(stream)


def _dataset_of(data: Any) -> Any:
    return data.dataset if isinstance(data, DataLoader) else data
