"""A job is one micro-batch to load or to collate. It may be sent to a worker, or from a stream's reader."""

import io
import pickle
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch

from samerun.data.batches import Position, StepBatch
from samerun.data.sources import DataSource


@dataclass(frozen=True)
class Job:
    step: int | None
    index: int
    samples: list[Any]
    """A stream's samples, of which there are none if an evaluation's round leaves this rank idle. For a map-style
    dataset, each sample's (epoch, place in the epoch, index into the dataset)."""
    position: Position
    """After the step. Only that of a step's last job counts."""
    is_padding: bool = False
    replacements: Sequence[Any] = ()
    """Indices to try, the same on every rank, in place of a sample that fails to load."""
    bounds: tuple[int, ...] = ()
    """Only under a batch sampler: those of the step's micro-batches, or in an evaluation those of this one."""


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


def collate(source: DataSource, job: Job | StepBatch) -> StepBatch:
    if isinstance(job, StepBatch):  # its samples could not be pickled, so the reader has collated them
        return job
    samples: list[Any] = []
    for item in job.samples:
        samples += pickle.loads(item.content) if isinstance(item, Pickled) else [item]
    micro = [source.micro_batch(job.step, job.index, samples, job.is_padding)] if samples else []
    return StepBatch(micro, job.position)


def for_sending(source: DataSource, job: Job) -> Job | StepBatch:
    try:
        return replace(job, samples=[Pickled.of(job.samples)])
    except (pickle.PicklingError, TypeError, AttributeError):
        return collate(source, job)
