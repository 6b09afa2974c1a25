"""A stream's samples on their way from whoever reads them to whoever collates them."""

import io
import pickle
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.utils.data import Dataset

from samerun.data.batches import Position, StepBatch
from samerun.data.sources import DataSource
from samerun.errors import InputError


@dataclass(frozen=True)
class Message:
    """The samples of one micro-batch, or none in an evaluation's round that leaves this rank idle."""

    step: int | None
    index: int
    samples: list[Any]
    position: Position
    """After the step, in its last parcel."""
    is_padding: bool = False


@dataclass(frozen=True)
class Pickled:
    """Samples in one piece. A queue would give each of their tensors a shared file of its own."""

    content: bytes

    @classmethod
    def of(cls, samples: list[Any]) -> "Pickled":
        _Pickler(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(samples)
        return cls(file.getvalue())


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """PyTorch's own way is many times slower, and sends all the storage that a slice is of."""
        if type(value) is torch.Tensor:
            with suppress(TypeError, RuntimeError):  # NumPy lacks its type, its layout or its gradient
                return torch.from_numpy, (value.numpy(),)
        return NotImplemented


class Collator(Dataset[StepBatch | InputError]):
    def __init__(self, source: DataSource) -> None:
        self.source = source

    def __getitem__(self, parcel: Message | StepBatch) -> StepBatch | InputError:
        if isinstance(parcel, StepBatch):
            return parcel
        samples: list[Any] = []
        for item in parcel.samples:
            samples += pickle.loads(item.content) if isinstance(item, Pickled) else [item]
        try:
            micro = [self.source.micro_batch(parcel.step, parcel.index, samples, parcel.is_padding)] if samples else []
        except InputError as error:
            return error  # raised in a worker, it would arrive with a traceback inside its message
        return StepBatch(micro, parcel.position)

    def for_sending(self, parcel: Message) -> Message | StepBatch | InputError:
        """Samples that cannot leave this process are collated in it."""
        try:
            return replace(parcel, samples=[Pickled.of(parcel.samples)])
        except (pickle.PicklingError, TypeError, AttributeError):
            return self[parcel]
