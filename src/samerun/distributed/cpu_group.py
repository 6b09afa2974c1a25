"""Collectives on the CPU, which never wait for a device."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from samerun.errors import SamerunError

T = TypeVar("T")


@dataclass(frozen=True)
class CpuGroup:
    """Over gloo, or without a group for one process. One thread may use it."""

    group: dist.ProcessGroup | None = None

    @property
    def rank(self) -> int:
        return self.group.rank() if self.group else 0

    @property
    def size(self) -> int:
        return self.group.size() if self.group else 1

    def gather(self, value: T) -> list[T]:
        if self.group is None:
            return [value]
        values: list[Any] = [None] * self.group.size()
        dist.all_gather_object(values, value, self.group)
        return values

    def gather_to_first(self, value: T) -> list[T]:
        return self.gather_to(0, value)

    def gather_to(self, rank: int, value: T) -> list[T]:
        """Every rank's value on that rank, and nothing on the others."""
        if self.group is None:
            return [value]
        values: list[Any] | None = [None] * self.group.size() if self.group.rank() == rank else None
        dist.gather_object(value, values, group=self.group, group_dst=rank)
        return values or []

    def largest(self, values: Sequence[int]) -> list[int]:
        if self.group is None:
            return list(values)
        tensor = torch.tensor(values, dtype=torch.int64)
        dist.all_reduce(tensor, dist.ReduceOp.MAX, self.group)
        return tensor.numpy().tolist()

    def on_each(self, work: Callable[[], T]) -> list[T]:
        """Every rank's result of `work`. If one raises an error of ours, all raise it."""
        outcome: T | SamerunError
        try:
            outcome = work()
        except SamerunError as error:
            outcome = error
        results = []
        for result in self.gather(outcome):
            if isinstance(result, SamerunError):
                raise result
            results.append(result)
        return results

    def on_first(self, work: Callable[[], T]) -> T:
        """Do `work` on rank 0, and give all ranks its result or its error."""
        if self.group is None:
            return work()
        outcome: list[Any] = [None]
        try:
            outcome = [work()] if self.rank == 0 else outcome
        except SamerunError as error:
            outcome = [error]
        dist.broadcast_object_list(outcome, src=0, group=self.group)
        if isinstance(outcome[0], SamerunError):
            raise outcome[0]
        return outcome[0]
