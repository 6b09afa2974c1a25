"""Feeds one rank its hands, from worker processes if there are any."""

import sys
from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader, get_worker_info

from samerun.config.schema import Batch
from samerun.data import indexed, streams
from samerun.data.batches import Hand, Position
from samerun.data.order import Seat
from samerun.data.sources import Source
from samerun.errors import InputError
from samerun.internals import stop_workers
from samerun.processes import holding_stop_signals, leave_stopping_to_parent

_START_METHOD = "fork" if sys.platform == "linux" else None
"""Python's default depends on its version and on how the rank was started, and only forking pickles no dataset."""


@dataclass(frozen=True)
class Feed:
    source: Source
    batch: Batch
    seat: Seat
    pin_memory: bool

    def after(self, step: int, position: Position) -> Generator[Hand]:
        """A hand for each step after `step`, without end."""
        source, batch, seat = self.source, self.batch, self.seat
        if source.is_stream:
            hands = partial(streams.training_hands, batch=batch, seat=seat, step=step, position=position)
            return self._read(streams.StreamLoader(source, hands))
        return self._read(indexed.PlanLoader(source), indexed.training_plans(source, batch, seat, step, position))

    def once(self) -> Generator[Hand]:
        """Hands that, with those of the other data ranks, hold each sample once."""
        source, batch, seat = self.source, self.batch, self.seat
        if source.is_stream:
            return self._read(streams.StreamLoader(source, partial(streams.evaluation_hands, batch=batch, seat=seat)))
        return self._read(indexed.PlanLoader(source), indexed.evaluation_plans(source, batch, seat))

    def _read(self, loader: Any, plans: Iterable[indexed.Plan] | None = None) -> Generator[Hand]:
        with ExitStack() as stack:
            if self.source.workers:
                hands = stack.enter_context(self._workers(loader, plans))
            else:
                hands = loader if plans is None else map(loader.__getitem__, plans)
            for hand in hands:
                if isinstance(hand, InputError):
                    raise hand
                yield hand.pin_memory() if self.pin_memory and not self.source.workers else hand

    @contextmanager
    def _workers(self, loader: Any, plans: Iterable[indexed.Plan] | None) -> Iterator[Iterable[Hand | InputError]]:
        workers = DataLoader(
            loader,
            batch_size=None,
            sampler=plans,
            # Several workers would each read a part of a stream, in an order set by their number.
            num_workers=1 if plans is None else self.source.workers,
            collate_fn=_unchanged,
            pin_memory=self.pin_memory,
            worker_init_fn=_start_worker,
            multiprocessing_context=self.source.worker_context or _START_METHOD,
            generator=torch.Generator(),
        )
        with holding_stop_signals():  # until a worker ignores them, one would kill it and with it the unsaved run
            hands: Any = iter(workers)
        try:
            yield hands
        finally:
            stop_workers(hands)


def _unchanged(hand: Any) -> Any:
    return hand


def _start_worker(worker: int) -> None:
    leave_stopping_to_parent()
    info: Any = get_worker_info()
    source = info.dataset.source
    object.__setattr__(info, "dataset", source.dataset)  # the user's code looks there for its own dataset
    if source.worker_init:
        source.worker_init(worker)
