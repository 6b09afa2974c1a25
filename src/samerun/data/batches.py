"""Micro-batches, their sizes, and the position in the data that comes with them."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from samerun.data.mixture import Start
from samerun.device.memory import pinned
from samerun.errors import InputError

IGNORED_LABEL = -100
_CPU = torch.device("cpu")


@dataclass(frozen=True)
class Position:
    """How far the training stream has been consumed."""

    samples: int = 0
    """A batch of a batch sampler counts as one."""
    # The rest is for iterable datasets, whose epochs cannot be worked out from `samples`.
    epoch: int = 0
    place: int = 0
    stream_state: Any = None
    checksum: int | None = None
    """Of the first samples that were read in this epoch, for ranks and a resume to compare."""
    start: Start | None = None
    """Only for a map-style dataset that a resume has changed."""
    more_samples: int = 0
    """Those that the batches of a batch sampler have had beyond one each."""

    @property
    def real_samples(self) -> int:
        return self.samples + self.more_samples

    def saved(self) -> dict[str, Any]:
        saved = {"samples": self.samples, "epoch": self.epoch, "place": self.place, "stream_state": self.stream_state}
        saved |= {"start": self.start} if self.start else {}
        saved |= {"more_samples": self.more_samples} if self.more_samples else {}
        return saved if self.checksum is None or self.stream_state else saved | {"checksum": self.checksum}


@dataclass(frozen=True)
class MicroBatch:
    step: int | None
    """None in evaluation."""
    index: int
    """Its number within the step or the evaluation, whichever rank runs it."""
    size: int
    data: Any
    is_padding: bool = False
    """A repeat that is run only for its collectives: it adds no gradient and reaches no buffer, hook or metric."""
    has_used_rng: bool = False
    """Whether `collate` was seen to use random numbers."""
    first: int | None = None
    """In an evaluation on a batch sampler's batches, how many samples come before it."""

    def copy(self) -> "MicroBatch":
        """A forward may change its input, so all but the last forward on these samples get a copy."""
        return dataclasses.replace(self, data=_cloned(self.data))

    def as_padding(self) -> "MicroBatch":
        return dataclasses.replace(self.copy(), is_padding=True)

    def shapes(self) -> list[tuple[int, ...]]:
        found: list[tuple[int, ...]] = []

        def note(tensor: Tensor) -> Tensor:
            found.append(() if tensor.is_nested else tuple(tensor.shape))
            return tensor

        map_tensors(note, self.data)
        return found

    def to(self, device: torch.device, float_dtype: torch.dtype | None) -> Any:
        if device == _CPU and not float_dtype:
            return self.data

        def move(tensor: Tensor) -> Tensor:
            tensor = tensor.to(device, non_blocking=True)
            if float_dtype and (tensor.is_floating_point() or tensor.is_complex()):
                return tensor.to(torch.promote_types(tensor.dtype, float_dtype))
            return tensor

        def move_itself(value: Any) -> Any:
            if not callable(getattr(value, "to", None)):
                return value
            moved = value.to(device)
            # Its `to` may take no type, or cast its indices too.
            return _with_attributes(moved, move, move_itself) if float_dtype else moved

        return map_tensors(move, self.data, move_itself)


@dataclass(frozen=True, order=True)
class LoadFailure:
    """A sample that was replaced, under `data.on_error: skip`."""

    epoch: int
    place: int
    index: str
    cause: str = dataclasses.field(compare=False)


@dataclass(frozen=True)
class StepBatch:
    """The micro-batches that one rank runs in a step or in one round of an evaluation, or a worker's part of them."""

    micro_batches: list[MicroBatch]
    position: Position
    """After this step."""
    failures: tuple[LoadFailure, ...] = ()
    bounds: tuple[int, ...] = ()
    """As in `BatchSizes`."""

    def pin_memory(self) -> "StepBatch":
        copies = [dataclasses.replace(micro, data=map_tensors(pinned, micro.data)) for micro in self.micro_batches]
        return dataclasses.replace(self, micro_batches=copies)


def map_tensors(function: Callable[[Tensor], Tensor], data: Any, other: Callable[[Any], Any] | None = None) -> Any:
    """A copy of nested mappings, sequences and dataclasses, with `function` applied to each tensor, and `other`
    to any other leaf."""
    if isinstance(data, Tensor):
        return function(data)
    if isinstance(data, Mapping):
        mapped = copy.copy(data) if isinstance(data, MutableMapping) else {}
        for key, value in data.items():
            mapped[key] = map_tensors(function, value, other)
        return mapped
    if isinstance(data, torch.nn.utils.rnn.PackedSequence):  # its batch_sizes must stay on the CPU
        values, order = map_tensors(function, (data.data, data.sorted_indices))
        return type(data)(values, data.batch_sizes, order)
    if isinstance(data, list | tuple):
        items = [map_tensors(function, item, other) for item in data]
        return type(data)(*items) if hasattr(data, "_fields") else type(data)(items)
    if dataclasses.is_dataclass(data) and not isinstance(data, type):
        clone = copy.copy(data)
        for field in dataclasses.fields(data):
            object.__setattr__(clone, field.name, map_tensors(function, getattr(data, field.name), other))
        return clone
    return other(data) if other else data


def _with_attributes(value: Any, function: Callable[[Tensor], Tensor], other: Callable[[Any], Any]) -> Any:
    if isinstance(value, torch.nn.Module) or not hasattr(value, "__dict__"):
        return value
    clone = copy.copy(value)
    vars(clone).update(map_tensors(function, vars(clone), other))
    return clone


def _cloned(data: Any) -> Any:
    def clone(tensor: Tensor) -> Tensor:
        # A pinned tensor is bound for a GPU, where a forward gets a copy anyway. A clone would not be pinned.
        return tensor if tensor.layout == torch.strided and tensor.is_pinned() else tensor.clone()

    def clone_object(value: Any) -> Any:
        return _with_attributes(value, clone, clone_object) if callable(getattr(value, "to", None)) else value

    return map_tensors(clone, data, clone_object)


@dataclass
class BatchSizes:
    """One mutable object that all parts of a run share, since `batch.micro: auto` changes `micro_size`."""

    size: int
    micro_size: int
    eval_micro: int | None = None
    has_batch_sampler: bool = False
    """Whether the training data has one. `size` then counts its batches, and `micro_size` is 1."""
    bounds: tuple[int, ...] = ()
    """Under a batch sampler: where in the current step each micro-batch starts, and where the last ends."""

    @property
    def samples(self) -> int:
        """Of the current step."""
        return self.bounds[-1] if self.bounds else self.size

    def start_of(self, micro: MicroBatch) -> int:
        """The place of its first sample in the step or the evaluation."""
        if micro.step is None:
            return micro.index * self.evaluation_size if micro.first is None else micro.first
        return self.bounds[micro.index] if self.bounds else micro.index * self.micro_size

    @property
    def evaluation_size(self) -> int:
        return self.eval_micro or self.micro_size

    @property
    def micro_batches(self) -> int:
        return self.size // self.micro_size


def split_batch(batch: Any) -> tuple[tuple[Any, ...], dict[str, Any], Any]:
    """The model's positional and keyword arguments, and the target, for `Task.criterion`."""
    if isinstance(batch, Mapping) and "labels" in batch:
        return (), {key: value for key, value in batch.items() if key != "labels"}, batch["labels"]
    if isinstance(batch, list | tuple) and len(batch) > 1:
        return tuple(batch[:-1]), {}, batch[-1]
    found = f"a dict with the keys {list(batch)}" if isinstance(batch, Mapping) else f"a {type(batch).__name__}"
    raise InputError(
        f"Task.criterion needs batches of the form (*inputs, target), or dicts with `labels`, but got {found}.\n"
        "Change the samples, or give Task.loss instead."
    )
