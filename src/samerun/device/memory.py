"""Memory: peak use and limits, pinned copies from a GPU, and the settings of glibc's allocator."""

import ctypes
import gc
import os
import platform
import re
import resource
import sys
from collections import deque
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

_SLOT_BYTES = 2**26
_STATUS = Path("/proc/self/status")
_CONTAINER_LIMITS = Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes")
_GPU_FRACTION, _HOST_FRACTION = 0.9, 0.6


def peak_bytes(device: torch.device) -> int:
    """The most that this process has had in tensors on a GPU, or else resident."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    # Linux lets ru_maxrss start from the peak of the process that launched this one.
    if _STATUS.exists() and (peak := re.search(rb"VmHWM:\s*(\d+) kB", _STATUS.read_bytes())):
        return int(peak[1]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def reset_peak(device: torch.device) -> None:
    """Only a GPU's peak can be reset."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)


def usable_bytes(device: torch.device, ranks_on_host: int) -> float:
    """How high `peak_bytes` may go, leaving room for fragmentation, and on a host for loaders and saves."""
    if device.type == "cuda":
        return _GPU_FRACTION * (torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device))
    limits = [path.read_text().strip() for path in _CONTAINER_LIMITS if path.exists()]
    return _HOST_FRACTION * min([host_bytes(), *map(int, filter(str.isdigit, limits))]) / ranks_on_host


def host_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def pinned(tensor: Tensor) -> Tensor:
    if not (tensor.is_cpu and tensor.layout == torch.strided):
        return tensor
    # Pinning keeps the strides, and nothing can be copied into an expanded tensor.
    return (tensor.clone() if not tensor.is_nested and 0 in tensor.stride() else tensor).pin_memory()


class Staging:
    """Copies to the host through two pinned buffers: the device fills one while the host empties the other.

    Pinning each copy would work too, but PyTorch rounds that memory up to powers of two and keeps it for good.
    """

    def __init__(self, slot_bytes: int = _SLOT_BYTES) -> None:
        self._slot_bytes = slot_bytes
        self._pending: deque[tuple[Tensor, Tensor, torch.cuda.Event | None]] = deque()

    def copy(self, values: Tensor) -> Tensor:
        """A contiguous copy, which is complete after `finish`."""
        copy = torch.empty(values.shape, dtype=values.dtype, device="cpu")
        flat = (tensor.contiguous().view(-1).view(torch.uint8) for tensor in (values, copy))
        sources, targets = (tensor.split(self._slot_bytes) for tensor in flat)
        for source, target in zip(sources, targets, strict=True):
            if len(self._pending) == 2:
                slot = self._finish_oldest()
            else:
                slot = torch.empty(self._slot_bytes, dtype=torch.uint8, device="cpu", pin_memory=values.is_cuda)
            slot[: len(source)].copy_(source, non_blocking=True)
            arrived = torch.cuda.current_stream(values.device).record_event() if values.is_cuda else None
            self._pending.append((slot, target, arrived))
        return copy

    def finish(self) -> None:
        while self._pending:
            self._finish_oldest()

    def _finish_oldest(self) -> Tensor:
        slot, target, arrived = self._pending.popleft()
        if arrived:
            arrived.synchronize()
        target.copy_(slot[: len(target)])
        return slot


_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4
_LARGE_MODEL_BYTES = 2**27


def tune(model_bytes: int, is_sharded: bool) -> None:
    """For a run on the CPU: prefer speed, unless the model is large and the layout was chosen to spread it."""
    if is_sharded and model_bytes > _LARGE_MODEL_BYTES:
        # Gathering and freeing block after block fragments the heap, until a rank uses more than if it held them all.
        # So each tensor of 1 MiB or more gets pages of its own, which go back to the system when it is freed.
        _configure({_M_MMAP_MAX: 2**16, _M_MMAP_THRESHOLD: 2**20})
    else:
        keep_freed_memory()


def keep_freed_memory() -> None:
    """Keep glibc from handing freed tensors back to the system, only to fault their pages in again next step."""
    _configure({_M_MMAP_MAX: 0, _M_TRIM_THRESHOLD: -1})


def _configure(options: dict[int, int]) -> None:
    """It lasts for the process. SAMERUN_KEEP_MEMORY=0 leaves the allocator alone."""
    if os.environ.get("SAMERUN_KEEP_MEMORY") != "0" and (libc := _glibc()):
        for option, value in options.items():
            libc.mallopt(option, value)


def release_freed_memory() -> None:
    gc.collect()
    if libc := _glibc():
        libc.malloc_trim(0)


@cache
def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
