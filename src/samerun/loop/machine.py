"""Process-wide settings that a run needs: of the allocator, and of PyTorch while the run has control."""

import math
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext

import torch

from samerun import allocator
from samerun.config import Config
from samerun.layouts import Layout

_LARGE_MODEL_BYTES = 2**27


def tune_allocator(layout: Layout) -> None:
    """On a CPU, prefer speed, unless the model is large and the layout was chosen to spread it."""
    if layout.world.device.type != "cpu":
        return
    size = sum(math.prod(entry.shape) * entry.dtype.itemsize for entry in layout.catalog.entries.values())
    if (layout.factors.fsdp or layout.factors.deepspeed) and size > _LARGE_MODEL_BYTES:
        allocator.return_large_tensors()
    else:
        allocator.keep_freed_memory()


def kernels_for(config: Config) -> AbstractContextManager[None]:
    return _repeatable_kernels(config.exact) if config.deterministic or config.exact else nullcontext()


@contextmanager
def _repeatable_kernels(is_exact: bool) -> Iterator[None]:
    with ExitStack() as restore:
        _use_deterministic_kernels(restore)
        if is_exact and (threads := torch.get_num_threads()) > 1:
            # CPU kernels split their sums by the thread count, and one is the only count every launch can have.
            restore.callback(torch.set_num_threads, threads)
            torch.set_num_threads(1)
        yield


def _use_deterministic_kernels(restore: ExitStack) -> None:
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    restore.callback(
        torch.use_deterministic_algorithms,
        torch.are_deterministic_algorithms_enabled(),
        warn_only=torch.is_deterministic_algorithms_warn_only_enabled(),
    )
    restore.callback(setattr, torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)
    torch.use_deterministic_algorithms(True)
    torch.backends.cudnn.benchmark = False
