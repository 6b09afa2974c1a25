"""One description for whatever the user gives as data: a dataset, a stream or a DataLoader."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass, field, replace
from typing import Any, cast

import torch
from torch.utils import data as torch_data

from samerun.config import Config
from samerun.config.changes import is_accepted
from samerun.data.batches import MicroBatch
from samerun.data.lanes import Shards, cursors_of
from samerun.data.mixture import MixedEpoch, Mixture, Start, shuffled
from samerun.data.samplers import Batches, drawing, refuse_split_by_rank
from samerun.data.stream_start import StreamStart, is_stream
from samerun.device.randomness import Generators, host_rng_state
from samerun.errors import InputError


@dataclass(frozen=True)
class DataSource:
    name: str
    """train_data or val_data."""
    dataset: Any
    seed: int
    collate: Callable[[list[Any]], Any]
    shuffle: bool
    workers: int
    sampler: Any = None
    worker_init: Callable[[int], None] | None = None
    worker_context: Any = None
    """The way to start workers that the user's DataLoader names."""
    skips_errors: bool = False
    leaves_out_errors: bool = False
    """Whether a skipped sample gets no replacement, which an evaluation would score twice."""
    may_have_changed: bool = False
    """Whether a resume accepts other samples than its checkpoint had."""
    gives_places: bool = False
    """Whether a stream's samples come as `Placed`, for a lookup."""
    start: StreamStart = field(default_factory=StreamStart, compare=False)
    """Shared by the copies of this source that have the same dataset."""

    @property
    def has_lanes(self) -> bool:
        """Evaluation reads `Shards` as any stream, since lanes would end unevenly."""
        return isinstance(self.dataset, Shards) and self.name == "train_data"

    @property
    def batches(self) -> Batches | None:
        """Those of the DataLoader's `batch_sampler`."""
        return self.sampler if isinstance(self.sampler, Batches) else None

    @property
    def is_stream(self) -> bool:
        return is_stream(self.dataset)

    @property
    def length(self) -> int | None:
        """Samples an epoch, if that is known."""
        try:
            return len(self.dataset if self.sampler is None else self.sampler)
        except (TypeError, NotImplementedError):
            return None

    @property
    def fingerprint(self) -> str | None:
        """The dataset's own `samerun_fingerprint`, for a resume to compare."""
        fingerprint = getattr(self.dataset, "samerun_fingerprint", None)
        return fingerprint if isinstance(fingerprint, str) else None

    def order(self, epoch: int, start: Start | None = None) -> Sequence[Any]:
        """The indices of one epoch of a map-style dataset."""
        length = self.length or 0
        if self.sampler is None and isinstance(self.dataset, Mixture):
            return cast(Sequence[Any], MixedEpoch(self.dataset, self.seed if self.shuffle else None, epoch, start))
        if self.sampler is None:
            key = start["sources"][0][0] if start else None
            return cast(Sequence[int], shuffled(length, self.seed, key, epoch)) if self.shuffle else range(length)
        if self.batches:
            return self.batches.epoch(epoch).indices
        with drawing([self.sampler], self.seed, self.name, epoch):
            indices = list(self.sampler)
        if len(indices) != length:
            raise InputError(
                f"The sampler of {self.name} has length {length}, but gave {len(indices)} indices in epoch {epoch}."
            )
        return indices

    def micro_batch(self, step: int | None, index: int, samples: list[Any], is_padding: bool) -> MicroBatch:
        if self.collate is torch_data.default_collate:  # it uses no random numbers
            return MicroBatch(step, index, len(samples), self.collate(samples), is_padding)
        Generators(self.seed).seed(self.name, "collate", step or 0, index)
        is_checked = step and step.bit_count() <= 2  # ever more rarely, as it takes time
        before = host_rng_state() if is_checked else None
        data = self.collate(samples)
        has_used_rng = before is not None and before != host_rng_state()
        return MicroBatch(step, index, len(samples), data, is_padding, has_used_rng)


def describe(name: str, data: Any, collate: Callable[[list[Any]], Any] | None, config: Config) -> DataSource:
    settings, is_training = config.data, name == "train_data"
    source = DataSource(
        name,
        data,
        config.seed,
        collate or torch_data.default_collate,
        shuffle=settings.shuffle and is_training,
        workers=settings.workers,
        skips_errors=settings.on_error == "skip",
        leaves_out_errors=not (is_training or config.has_old_defaults),
        may_have_changed=is_training and is_accepted(name, config.resume.accept_changes),
    )
    if isinstance(data, torch_data.DataLoader):
        source = _from_loader(source, data, config)
    _check(source)
    if source.has_lanes:
        cursors_of(source.dataset, config.batch.size, None)
        if source.dataset.buffer > 1 and not settings.shuffle:
            raise InputError("data.shuffle is false, but the Shards of train_data have a buffer.", "data.shuffle")
    if source.skips_errors and source.is_stream:
        raise InputError(
            f"data.on_error is skip, but Task.{name} is a stream, which cannot go on after it has raised.\n"
            "Set it to stop. In a stream of your own, catch the error where it reads.",
            "data.on_error",
        )
    return source


def has_batch_sampler(data: Any) -> bool:
    return isinstance(data, torch_data.DataLoader) and data.batch_size is None and data.batch_sampler is not None


def named_sets(val_data: Any) -> dict[str, Any]:
    """The validation sets, by the prefix that their metrics get after `val/`."""
    if not isinstance(val_data, Mapping):
        return {} if val_data is None else {"": val_data}
    return {f"{name}/": data for name, data in val_data.items()}


def _check(source: DataSource) -> None:
    name, dataset = source.name, source.dataset
    if isinstance(dataset, str | bytes | Mapping) or (source.is_stream and not isinstance(dataset, Iterable)):
        raise InputError(
            f"Task.{name} is a {type(dataset).__name__}. Give a map-style dataset, an iterable one or a DataLoader."
        )
    if isinstance(dataset, Mixture) and name == "val_data":
        raise InputError("Task.val_data is a Mixture, which repeats some samples. Give a dict of named sets.")
    if (pandas := sys.modules.get("pandas")) and type(dataset) is pandas.DataFrame:  # whose [0] is a column
        raise InputError(f'Task.{name} is a DataFrame. Give its rows, as in frame.to_dict("records").')
    if isinstance(dataset, tuple) and dataset and all(isinstance(part, torch.Tensor) for part in dataset):
        raise InputError(f"Task.{name} is a tuple of tensors. Wrap them in torch.utils.data.TensorDataset.")
    if isinstance(dataset, list | tuple) and dataset and isinstance(dataset[0], torch_data.DataLoader):
        remedy = "a dict of named sets" if name == "val_data" else "one dataset, such as a samerun.Mixture"
        raise InputError(f"Task.{name} is a list of DataLoaders, not of samples. Give {remedy}.")
    if isinstance(dataset, Iterator) and not isinstance(dataset, torch_data.IterableDataset):
        raise InputError(
            f"Task.{name} is an iterator, which can be read only once. Give an object whose __iter__ starts anew."
        )
    if source.length == 0:
        remedy = "Give it at least one sample" + (", or leave it out" if name == "val_data" else "")
        raise InputError(f"Task.{name} is empty. {remedy}.")
    if source.sampler is not None and source.length is None:
        raise InputError(f"The sampler of {name} has no length. Give it a __len__.")


def _check_batch_size(name: str, loader: torch_data.DataLoader[Any], config: Config) -> None:
    batch = config.batch
    if has_batch_sampler(loader):
        if name == "train_data" and batch.micro not in (None, 1):
            raise InputError(
                f"batch.micro is {batch.micro}, but the DataLoader of train_data has a batch_sampler. Each of its "
                "batches is one micro-batch, and batch.size is how many make a step.\nSet batch.micro to 1, which "
                "is the default here.",
                "batch.micro",
            )
        return
    eval_micro = config.eval.micro if name == "val_data" else None
    key = "eval.micro" if eval_micro else "batch.micro"
    micro = eval_micro or (batch.size if batch.is_whole else batch.micro_size)
    if loader.batch_size is None:
        raise InputError(
            f"The DataLoader of {name} has batch_size=None, but samerun must know the samples of each batch.\n"
            f"Give it batch_size={micro}, or a batch_sampler."
        )
    if loader.batch_size != micro and (eval_micro or not batch.is_auto):
        other_way = f", or set eval.micro to {loader.batch_size}" * (name == "val_data" and not eval_micro)
        raise InputError(
            f"{key} is {micro}, but the DataLoader of {name} has batch_size={loader.batch_size}.\n"
            f"Make them equal{other_way}.",
            key,
        )


def _from_loader(source: DataSource, loader: torch_data.DataLoader[Any], config: Config) -> DataSource:
    name, collate = source.name, source.collate
    _check_batch_size(name, loader, config)
    if loader.collate_fn is not torch_data.default_collate:
        if collate not in (torch_data.default_collate, loader.collate_fn):
            raise InputError(f"Both Task.collate and the DataLoader of {name} give a collate function. Keep one.")
        collate = loader.collate_fn
    if source.workers and loader.num_workers not in (0, source.workers):
        raise InputError(
            f"data.workers is {source.workers}, but the DataLoader of {name} has num_workers={loader.num_workers}."
            "\nSet only one of them.",
            "data.workers",
        )
    source = replace(
        source,
        dataset=loader.dataset,
        collate=collate,
        workers=source.workers or loader.num_workers,
        worker_init=loader.worker_init_fn,
        worker_context=loader.multiprocessing_context,
    )
    if has_batch_sampler(loader):
        if source.is_stream:
            raise InputError(f"The DataLoader of {name} has a batch_sampler, so its dataset needs a __len__.")
        return replace(source, shuffle=False, sampler=Batches(loader.batch_sampler, loader.dataset, source.seed, name))
    if source.is_stream:
        return source
    source = _with_sampler(source, loader.sampler)
    if source.shuffle and name == "train_data" and not config.data.shuffle:
        raise InputError("data.shuffle is false, but the DataLoader of train_data shuffles.", "data.shuffle")
    return source


def _with_sampler(source: DataSource, sampler: Any) -> DataSource:
    may_shuffle = source.name == "train_data"
    if type(sampler) is torch_data.SequentialSampler and len(sampler) == source.length:
        return replace(source, shuffle=False)
    if type(sampler) is torch_data.DistributedSampler and len(cast(Sized, sampler.dataset)) == source.length:
        return replace(source, shuffle=sampler.shuffle and may_shuffle)  # samerun splits among ranks itself
    is_permutation = type(sampler) is torch_data.RandomSampler and not sampler.replacement
    if is_permutation and len(sampler) == len(sampler.data_source) == source.length:
        return replace(source, shuffle=may_shuffle)
    refuse_split_by_rank(sampler, source.name)
    return replace(source, shuffle=False, sampler=sampler)
