"""Carries a stream's samples from the process that reads them to the one that collates them."""

import io
import pickle
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch

from samerun.data.batches import Position, StepBatch
from samerun.data.sources import DataSource


@dataclass(frozen=True)
class Message:
    """The samples of one micro-batch, or none in an evaluation's round that leaves this rank idle."""

    step: int | None
    index: int
    samples: list[Any]
    position: Position
    """After the step, in its last message."""
    is_padding: bool = False


@dataclass(frozen=True)
class Pickled:
    """Samples as one byte string. A queue would create a shared-memory file for each of their tensors."""

    content: bytes

    @classmethod
    def of(cls, samples: list[Any]) -> "Pickled":
        _Pickler(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(samples)
        return cls(file.getvalue())


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """PyTorch's own pickling is many times slower, and sends a view's whole storage."""
        if type(value) is torch.Tensor:
            with suppress(TypeError, RuntimeError):  # NumPy lacks its type, its layout or its gradient
                return torch.from_numpy, (value.numpy(),)
        return NotImplemented


def collate(source: DataSource, message: Message | StepBatch) -> StepBatch:
    if isinstance(message, StepBatch):  # its samples could not be pickled, so the reader has collated them
        return message
    samples: list[Any] = []
    for item in message.samples:
        samples += pickle.loads(item.content) if isinstance(item, Pickled) else [item]
    micro = [source.micro_batch(message.step, message.index, samples, message.is_padding)] if samples else []
    return StepBatch(micro, message.position)


def for_sending(source: DataSource, message: Message) -> Message | StepBatch:
    try:
        return replace(message, samples=[Pickled.of(message.samples)])
    except (pickle.PicklingError, TypeError, AttributeError):
        return collate(source, message)
