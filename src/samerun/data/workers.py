"""DataLoader workers of two kinds: those that run the jobs that they are sent, and those that read a stream."""

import itertools
import multiprocessing
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from multiprocessing.process import BaseProcess
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

from samerun.data.sources import DataSource
from samerun.data.watchdog import Interrupt
from samerun.distributed.processes import holding_stop_signals, leave_stopping_to_parent
from samerun.errors import InputError
from samerun.internals.core import pass_for_the_main_process, stages_of_datasets, stop_workers

T = TypeVar("T")

_SECONDS_FOR_WORKERS_TO_END = 4.0
_START_METHOD = "fork" if sys.platform == "linux" else None
"""Python's default depends on its version and on how the rank was started, and only forking pickles no dataset."""


@contextmanager
def mapping(
    source: DataSource, function: Callable[[Any], T], jobs: Iterator[Any], ahead: int, pin_memory: bool
) -> Iterator[Iterator[T]]:
    """`map(function, jobs)` in the source's workers. It prefetches `ahead` results, and at least two a worker."""
    failures = []

    def until_failure() -> Iterator[Any]:
        """Jobs are prefetched, so an error must wait until the results before it have been taken."""
        try:
            yield from jobs
        except Exception as error:
            failures.append(error)

    def then_failure(results: Iterator[Any]) -> Iterator[Any]:
        yield from results
        for error in failures:
            raise error

    workers, good_jobs = source.workers, until_failure()
    each = max(2, -(-ahead // workers))
    first = list(itertools.islice(good_jobs, workers * each))  # which may take long, so before any signal is held
    with started(_Mapper(source, function), workers, each, pin_memory, itertools.chain(first, good_jobs)) as results:
        yield then_failure(results)


class _Mapper(Dataset[Any]):
    def __init__(self, source: DataSource, function: Callable[[Any], Any]) -> None:
        self.source, self._function = source, function

    def __getitem__(self, job: Any) -> Any:
        try:
            return self._function(job)
        except InputError as error:
            return error


class Reader(IterableDataset[Any]):
    """Each worker gives what `read(its number)` gives, and the workers take turns."""

    def __init__(self, source: DataSource, read: Callable[[int], Iterator[Any]]) -> None:
        self.source, self._read, self.number = source, read, 0

    def __iter__(self) -> Iterator[Any]:
        if self.source.has_lanes or stages_of_datasets(self.source.dataset):
            pass_for_the_main_process()  # `datasets` shuffles otherwise in a worker, even in the only one
        try:
            yield from self._read(self.number)
        except InputError as error:
            yield error


@contextmanager
def started(
    dataset: _Mapper | Reader, workers: int, ahead: int, pin_memory: bool = False, jobs: Iterable[Any] | None = None
) -> Iterator[Iterator[Any]]:
    pool = DataLoader(
        dataset,
        batch_size=None,
        sampler=jobs,
        num_workers=workers,
        prefetch_factor=ahead,
        collate_fn=_unchanged,
        pin_memory=pin_memory,
        worker_init_fn=_start_worker,
        multiprocessing_context=dataset.source.worker_context or _START_METHOD,
        generator=torch.Generator(),
    )
    earlier, seconds = set(multiprocessing.active_children()), _SECONDS_FOR_WORKERS_TO_END
    with holding_stop_signals():  # until a worker ignores them, one would kill it and with it the unsaved run
        results: Any = iter(pool)
    processes = set(multiprocessing.active_children()) - earlier
    try:
        yield map(_raise_if_error, results)
    except Interrupt:
        seconds = 0
        raise
    finally:
        _stop_within(seconds, results, processes)


def _raise_if_error(result: Any) -> Any:
    """Workers return an `InputError`. If they raised it, it would arrive with a traceback inside its message."""
    if isinstance(result, InputError):
        raise result
    return result


def _stop_within(seconds: float, results: Any, processes: Iterable[BaseProcess]) -> None:
    """PyTorch waits 5 seconds for each worker that hangs, and Python's exit waits for ever for one that is frozen."""
    is_late = threading.Event()

    def kill() -> None:
        is_late.set()
        for process in processes:
            process.kill()

    (timer := threading.Timer(seconds, kill)).start()
    try:
        stop_workers(results)
    except RuntimeError:  # PyTorch's report that a worker was killed
        if not is_late.is_set():
            raise
    finally:
        timer.cancel()
        timer.join()
        for process in processes if is_late.is_set() else ():  # that report may have cut PyTorch's own wait short
            process.join(_SECONDS_FOR_WORKERS_TO_END)


def _unchanged(result: Any) -> Any:
    return result


def _start_worker(worker: int) -> None:
    leave_stopping_to_parent()
    info: Any = get_worker_info()
    source = info.dataset.source
    if isinstance(info.dataset, Reader):
        info.dataset.number = worker
        for name, alone in ("id", 0), ("num_workers", 1):  # or code that splits by worker would leave samples out
            object.__setattr__(info, name, alone)
    object.__setattr__(info, "dataset", source.dataset)  # the user's code looks there for its own dataset
    if source.worker_init:
        source.worker_init(info.id)
