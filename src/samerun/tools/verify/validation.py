"""Adapts a task's data to a trial: another micro-batch size, and a short evaluation."""

import copy
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from samerun.config import Config
from samerun.engine.placing import source_of
from samerun.task import Task


def with_micro_size(task: Task, size: int) -> Task:
    """A DataLoader must have the run's micro-batch size, which a check may have changed."""

    def resized(data: Any) -> Any:
        if isinstance(data, Mapping):
            return {name: resized(own) for name, own in data.items()}
        if isinstance(data, DataLoader) and data.batch_size:
            object.__setattr__(data := copy.copy(data), "batch_size", size)  # its own `setattr` refuses
        return data

    return replace(task, train_data=resized(task.train_data), val_data=resized(task.val_data))


def with_short_validation(task: Task, config: Config) -> tuple[Task, str]:
    """The task, and in words what it now evaluates on."""
    if not isinstance(task.val_data, Mapping):
        data, words = _shortened(task.val_data, task, config)
        return replace(task, val_data=data), f"{words} of val_data"
    sets = {name: _shortened(data, task, config) for name, data in task.val_data.items()}
    words = ", ".join(f"{words} of {name}" for name, (_, words) in sets.items())
    return replace(task, val_data={name: data for name, (data, _) in sets.items()}), words


def _shortened(data: Any, task: Task, config: Config) -> tuple[Any, str]:
    # The odd sample leaves a short micro-batch and idle ranks, which is where evaluations go wrong.
    most = 2 * config.batch.size + 1
    source = source_of("val_data", data, task, config)
    options: dict[str, Any] = {
        "num_workers": source.workers,
        "collate_fn": source.collate,
        "worker_init_fn": source.worker_init,
    }
    if source.batches:
        first = source.batches.first
        batches = [first.indices[start:end] for start, end in itertools.pairwise(first.bounds[: most + 1])]
        return DataLoader(
            source.dataset, batch_sampler=batches, **options
        ), f"{len(batches):,} of {len(first):,} batches"
    if source.length is not None and source.length <= most:
        return data, f"all {source.length:,} samples"
    loader = DataLoader(
        _FirstSamples(source.dataset, most) if source.is_stream else source.dataset,
        batch_size=config.eval.micro or config.batch.micro_size,
        sampler=None if source.is_stream else list(itertools.islice(source.order(0), most)),
        **options,
    )
    amount = f"at most {most:,}" if source.length is None else f"the first {most:,} of {source.length:,}"
    return loader, f"{amount} samples"


class _FirstSamples(IterableDataset[Any]):
    def __init__(self, stream: Any, samples: int) -> None:
        self._stream, self._samples = stream, samples

    def set_epoch(self, epoch: int) -> None:
        if hasattr(self._stream, "set_epoch"):
            self._stream.set_epoch(epoch)

    def __iter__(self) -> Iterator[Any]:
        return itertools.islice(self._stream, self._samples)
