"""Feeds one rank its hands, from worker processes if there are any."""

from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader

from samerun.config.schema import Batch
from samerun.data import indexed, streams
from samerun.data.batches import Hand, Position
from samerun.data.order import Seat
from samerun.data.sources import Source
from samerun.errors import InputError
from samerun.processes import leave_stopping_to_parent


@dataclass(frozen=True)
class Feed:
    source: Source
    batch: Batch
    seat: Seat
    pin_memory: bool

    def after(self, step: int, position: Position) -> Generator[Hand]:
        """A hand for each step after `step`, without end."""
        arguments = self.source, self.batch, self.seat, step, position
        if self.source.is_stream:
            return self._read(streams.StreamLoader(partial(streams.training_hands, *arguments)))
        return self._read(indexed.PlanLoader(self.source), indexed.training_plans(*arguments))

    def once(self) -> Generator[Hand]:
        """Hands that, with those of the other data ranks, hold each sample once."""
        arguments = self.source, self.batch, self.seat
        if self.source.is_stream:
            return self._read(streams.StreamLoader(partial(streams.evaluation_hands, *arguments)))
        return self._read(indexed.PlanLoader(self.source), indexed.evaluation_plans(*arguments))

    def _read(self, loader: Any, plans: Iterable[indexed.Plan] | None = None) -> Generator[Hand]:
        hands: Iterable[Hand | InputError]
        if self.source.workers:
            hands = DataLoader(
                loader,
                batch_size=None,
                sampler=plans,
                # Several workers would each read a part of a stream, in an order set by their number.
                num_workers=1 if plans is None else self.source.workers,
                collate_fn=_unchanged,
                pin_memory=self.pin_memory,
                worker_init_fn=partial(_start_worker, self.source.worker_init),
                generator=torch.Generator(),
            )
        else:
            hands = loader if plans is None else map(loader.__getitem__, plans)
        for hand in hands:
            if isinstance(hand, InputError):
                raise hand
            yield hand.pin_memory() if self.pin_memory and not self.source.workers else hand


def _unchanged(hand: Any) -> Any:
    return hand


def _start_worker(user_init: Callable[[int], None] | None, worker: int) -> None:
    leave_stopping_to_parent()
    if user_init:
        user_init(worker)
