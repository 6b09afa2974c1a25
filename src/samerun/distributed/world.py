"""The processes of a run: their ranks, devices and process groups."""

import atexit
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from samerun.distributed import rendezvous
from samerun.distributed.background import BackgroundCall, watch_device
from samerun.distributed.cpu_group import CpuGroup, is_lost_connection
from samerun.distributed.devices import choose_device
from samerun.distributed.error_sync import ErrorSync
from samerun.distributed.launch import Launch
from samerun.distributed.processes import exit_with
from samerun.errors import TrainingError, listing

_SECONDS_TO_FIND_LOST_RANKS = {"cpu": 3.0, "cuda": 20.0}
"""Ranks that wait on their GPUs each notice by themselves, some seconds apart."""
_POLL_SECONDS = 0.05


@dataclass(frozen=True)
class World:
    device: torch.device
    timeout: timedelta
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    group: dist.ProcessGroup | None = None
    """All ranks, for tensors on `device`."""
    cpu_group: CpuGroup = field(default_factory=CpuGroup)
    background: CpuGroup = field(default_factory=CpuGroup)
    """For the thread that saves."""
    error_sync: ErrorSync = field(default_factory=ErrorSync)

    @classmethod
    def join(cls, timeout_seconds: float, needs_group: bool = False) -> "World":
        """Join the processes that a launcher started, if any. `needs_group` makes one even for a lone process."""
        timeout, launch = timedelta(seconds=timeout_seconds), Launch.find()
        device_type = "cuda" if torch.cuda.is_available() else "cpu"
        rendezvous.exit_with_torchrun()
        if not dist.is_initialized():
            if launch.size == 1 and not needs_group:
                return cls(choose_device(CpuGroup(), launch.local_rank, not launch.is_external)[0], timeout)
            store = rendezvous.connect(launch, timeout)
            dist.init_process_group(
                "cpu:gloo,cuda:nccl" if device_type == "cuda" else "gloo",
                store=store,
                rank=launch.rank,
                world_size=launch.size,
                timeout=timeout,
            )
            atexit.register(_leave)
        group, cpu_group, background, error_sync = _groups(dist.group.WORLD, device_type, timeout)
        # NCCL takes up a GPU only at its first collective.
        device, local_rank = choose_device(cpu_group, launch.local_rank, keeps_current=not launch.is_external)
        rank, size = dist.get_rank(), dist.get_world_size()
        world = cls(device, timeout, rank, size, local_rank, group, cpu_group, background, error_sync)
        if device.type == "cuda" and size > 1:
            _watch_gpu(world)
        return world

    @property
    def group_timeout(self) -> timedelta:
        """For a new group of devices."""
        return group_timeout(self.timeout, self.device.type)

    @property
    def grace_seconds(self) -> float:
        """How long a rank that has failed waits for the others to reach an error sync."""
        return self.timeout.total_seconds() / 2

    def sum(self, tensor: Tensor) -> Tensor:
        """Sum over all ranks, in place."""
        if self.size > 1:
            dist.all_reduce(tensor, group=self.cpu_group.group if tensor.is_cpu else self.group)
        return tensor

    @contextmanager
    def naming_lost_ranks(self) -> Iterator[None]:
        """Turn a collective's failure, which names no rank, into an error that does."""
        try:
            yield
        except Exception as error:
            if self.device.type == "cuda" or is_lost_connection(error):
                atexit.unregister(_leave)  # which could wait for the other ranks
            if self.size == 1 or not is_lost_connection(error):
                raise
            lost, timed_out = self._find_lost_ranks(bool(re.search("timed out|timeout", str(error), re.IGNORECASE)))
            if not lost:
                raise
            # NCCL fails in the same way for causes on this rank.
            seen = f"\nRank {self.rank} saw: {error}" if isinstance(error, dist.DistError) else ""
            raise TrainingError(self._describe_lost(lost, timed_out) + seen) from error

    def end_if_waiting_for_lost_ranks(self, drain: Callable[[], object]) -> None:
        """From now on, also name a hung rank when it is the device that waits for it, as `drain` then does."""

        def on_stall() -> None:
            if lost := self._find_lost_ranks(timed_out=True)[0]:
                exit_with(TrainingError(self._describe_lost(lost, timed_out=True)))

        watch_device(drain, self.timeout.total_seconds(), on_stall)

    def _describe_lost(self, lost: list[int], timed_out: bool) -> str:
        cause = f"did not answer within parallel.timeout ({self.timeout.total_seconds():g} seconds)."
        return f"Rank {listing(map(str, lost))} {cause if timed_out else 'failed, died or stopped answering.'}"

    def _find_lost_ranks(self, timed_out: bool) -> tuple[list[int], bool]:
        """Ranks that wait for a lost one all fail at about this time. Gives those that do not, which are the
        cause, and whether any ran out of time: the first to do so closes its connections."""
        assert self.group is not None
        seconds = _SECONDS_TO_FIND_LOST_RANKS[self.device.type]
        store, deadline = self.group.get_group_store(), time.monotonic() + seconds
        lost = [0] if self.rank else []  # if the store does not answer, as it is on that rank's host

        def poll() -> None:
            nonlocal lost, timed_out
            if timed_out:
                store.set("samerun/timed-out", "")
            store.set(f"samerun/waiting/{self.rank}", "")
            absent = list(range(self.size))
            while len(absent) > 1 and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS)
                lost = absent = [rank for rank in absent if not store.check([f"samerun/waiting/{rank}"])]
                timed_out = store.check(["samerun/timed-out"])
            if self.rank == 0:
                time.sleep(10 * _POLL_SECONDS)  # the store may end with this process, and the others still read it

        BackgroundCall(poll).is_done_within(seconds + 1)
        return lost, timed_out


def group_timeout(timeout: timedelta, device_type: str) -> timedelta:
    """NCCL aborts a process that waits too long. The hosts must give up first, as they can name the lost rank."""
    return timeout + timedelta(seconds=30 if device_type == "cuda" else 0)


@cache
def _groups(default: object, device_type: str, timeout: timedelta) -> tuple[Any, CpuGroup, CpuGroup, ErrorSync]:
    """Groups with our timeout, made once for each default group."""
    cpu_group: Any = dist.new_group(backend="gloo", timeout=timeout)
    # One rank may have much more to write than another, and a slow disk is no hang.
    background: Any = dist.new_group(backend="gloo", timeout=max(timeout, timedelta(hours=1)))
    devices = (
        dist.new_group(backend="nccl", timeout=group_timeout(timeout, device_type))
        if device_type == "cuda"
        else cpu_group
    )
    error_sync: Any = dist.new_group(backend="gloo", timeout=timeout)  # so that it never matches another collective
    return devices, CpuGroup(cpu_group), CpuGroup(background), ErrorSync(CpuGroup(error_sync))


@cache
def _watch_gpu(world: World) -> None:
    world.end_if_waiting_for_lost_ranks(torch.cuda.default_stream(world.device).synchronize)


def _leave() -> None:
    _groups.cache_clear()
    if dist.is_initialized():
        dist.destroy_process_group()
