"""The processes of a run: their ranks, devices and process groups."""

import atexit
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from samerun.distributed import rendezvous
from samerun.distributed.connections import connections
from samerun.distributed.cpu_group import CpuGroup
from samerun.distributed.devices import choose_device
from samerun.distributed.error_sync import ErrorSync
from samerun.distributed.gpu_watch import NCCL_VARIABLES, GpuWatch, Queue
from samerun.distributed.launch import Launch
from samerun.errors import SamerunError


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
    gpu_watch: GpuWatch | None = None
    is_replica: bool = False
    """Whether this stands for one of several `ddp` replicas, and not for all ranks."""

    @classmethod
    def join(cls, timeout_seconds: float, needs_group: bool = False) -> "World":
        """Join the processes that a launcher started, if any. `needs_group` makes one even for a lone process."""
        timeout, launch = timedelta(seconds=timeout_seconds), Launch.find()
        device_type = "cuda" if torch.cuda.is_available() else "cpu"
        rendezvous.exit_with_torchrun()
        connections.require_open()
        os.environ.update(NCCL_VARIABLES if device_type == "cuda" else {})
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
        connections.note_group(cpu_group.group, timeout)
        watch = _gpu_watch(device, timeout) if device.type == "cuda" and size > 1 else None
        return cls(device, timeout, rank, size, local_rank, group, cpu_group, background, error_sync, watch)

    @property
    def group_timeout(self) -> timedelta:
        """For a new group of devices."""
        return group_timeout(self.timeout, self.device.type)

    def sum(self, tensor: Tensor) -> Tensor:
        """Sum over all ranks, in place."""
        if self.size == 1:
            return tensor
        group = self.cpu_group.group if tensor.is_cpu else self.group
        if self.is_replica and self.size > 2 and tensor.is_floating_point():
            # All replicas must get the same bits, but NCCL may add in another order in each.
            terms = tensor.new_empty(self.size, *tensor.shape)
            dist.all_gather(list(terms), tensor, group)
            return tensor.copy_(terms.sum(0))
        dist.all_reduce(tensor, group=group)
        return tensor

    @contextmanager
    def naming_lost_ranks(self) -> Iterator[None]:
        """Turn a collective's failure, which names no rank, into an error that does."""
        try:
            yield
        except Exception as error:
            if self.device.type == "cuda":
                atexit.unregister(_leave)  # which could wait for the other ranks
            if self.size == 1 or not (connections.is_cut or connections.explain(error)):
                raise
            cause = connections.cause(error)
            if cause is error or isinstance(error, SamerunError):
                raise
            raise cause from cause.__cause__ if cause is connections.own_error else error


def group_timeout(timeout: timedelta, device_type: str) -> timedelta:
    """The hosts must give up before NCCL does, as they can name the lost rank and save."""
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
def _gpu_watch(device: torch.device, timeout: timedelta) -> GpuWatch:
    # Silence alone means nothing, as a long call that holds Python's lock stops the heartbeats.
    heartbeats: Any = dist.new_group(backend="gloo", timeout=timedelta(days=20))
    return GpuWatch(CpuGroup(heartbeats), Queue.of(device), timeout.total_seconds())


def _leave() -> None:
    _groups.cache_clear()
    if dist.is_initialized():
        dist.destroy_process_group()
