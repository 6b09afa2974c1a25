"""PyTorch's process-wide flags that choose kernels. They are set while a run has control, and then put back."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
import torch.utils.deterministic
from torch import Tensor

from samerun.device.environment import variables
from samerun.internals.core import tree_leaves

_MOST_SHAPES = 8
"""cuDNN times all its kernels for each new shape. With more kinds of batch than this, that costs more than it saves."""


class KernelFlags:
    def __init__(self, deterministic: bool, exact: bool, tf32: bool | None, autotunes: bool) -> None:
        self._deterministic, self._exact, self._tf32 = deterministic or exact, exact, tf32
        self._autotunes = autotunes and not self._deterministic
        self._shapes: set[tuple[torch.Size, ...]] = set()

    @property
    def sets_any(self) -> bool:
        return self._deterministic or self._autotunes or self._tf32 is not None

    def note_batch(self, batch: Any) -> None:
        """Stop autotuning if the shapes keep changing. The kernels that it has chosen stay in use."""
        if self._autotunes:
            self._shapes.add(tuple(leaf.shape for leaf in tree_leaves(batch) if isinstance(leaf, Tensor)))
            self._autotunes = len(self._shapes) <= _MOST_SHAPES

    @contextmanager
    def applied(self) -> Iterator[None]:
        cudnn = torch.backends.cudnn
        with ExitStack() as restore:
            if self._deterministic:
                _use_deterministic_kernels(restore)
            elif self._autotunes and not (cudnn.deterministic or torch.are_deterministic_algorithms_enabled()):
                _set(restore, cudnn, "benchmark", True)
            if self._exact and (threads := torch.get_num_threads()) > 1:
                # CPU kernels split their sums by the thread count, and one is the only count every launch can have.
                restore.callback(torch.set_num_threads, threads)
                torch.set_num_threads(1)
            if self._tf32 is not None:
                _allow_tf32(restore, self._tf32)
            yield


def uses_tf32(convolution: bool) -> bool:
    """Whether a GPU now rounds the fp32 operands of a convolution, or else of a matrix product, to TF32."""
    backends: Any = torch.backends
    return (backends.cudnn.conv if convolution else backends.cuda.matmul).fp32_precision == "tf32"


def _use_deterministic_kernels(restore: ExitStack) -> None:
    if "CUBLAS_WORKSPACE_CONFIG" not in os.environ:
        restore.enter_context(variables({"CUBLAS_WORKSPACE_CONFIG": ":4096:8"}))
    restore.callback(
        torch.use_deterministic_algorithms,
        torch.are_deterministic_algorithms_enabled(),
        warn_only=torch.is_deterministic_algorithms_warn_only_enabled(),
    )
    torch.use_deterministic_algorithms(True)
    # A GPU's backward thread numbers the nodes that it makes, as for a gradient penalty, by a counter of its own. Their
    # order among the others, and so the order of sums, would depend on how many steps this process has run.
    restore.enter_context(torch.autograd.set_multithreading_enabled(False))
    _set(restore, torch.backends.cudnn, "benchmark", False)
    # It would cost a kernel for every `empty`, to help only code that reads what it has not written.
    _set(restore, torch.utils.deterministic, "fill_uninitialized_memory", False)


def _allow_tf32(restore: ExitStack, allowed: bool) -> None:
    """PyTorch has old and new flags for this. Setting the old sets both, but reading them fails if the two differ."""
    backends: Any = torch.backends
    matmul, cudnn = backends.cuda.matmul, backends.cudnn
    for flags in matmul, backends.mkldnn.matmul, cudnn.conv, cudnn.rnn:
        restore.callback(setattr, flags, "fp32_precision", flags.fp32_precision)
    with suppress(RuntimeError):
        restore.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
    with suppress(RuntimeError):
        restore.callback(setattr, cudnn, "allow_tf32", cudnn.allow_tf32)
    torch.set_float32_matmul_precision("highest")  # which also undoes what "medium" does to a CPU
    matmul.allow_tf32 = cudnn.allow_tf32 = allowed


def _set(restore: ExitStack, owner: object, name: str, value: bool) -> None:
    restore.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)
