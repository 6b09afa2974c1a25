"""The context in which samerun runs the user's model: the current step, and training or eval mode."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import nn

from samerun.errors import InputError


@dataclass(frozen=True)
class Current:
    step: int
    """The one being trained, from 1. In evaluation, the steps done."""
    total_steps: int


_current: Current | None = None
"""Not a `ContextVar`, since autograd recomputes blocks on its own threads."""


def current() -> Current:
    """Inside a loss, a criterion or a forward: the run's `step` and `total_steps`."""
    if _current is None:
        raise InputError(
            "samerun.current() is known only while samerun runs the model: in a loss, a criterion or a forward.\n"
            "In a hook, read event.step and event.trainer.total_steps."
        )
    return _current


@contextmanager
def at(step: int, total_steps: int) -> Iterator[None]:
    global _current
    outer, _current = _current, Current(step, total_steps)
    try:
        yield
    finally:
        _current = outer


def set_training_mode(model: nn.Module, has_old_defaults: bool) -> None:
    """Except in frozen parts that the user has put in eval mode.

    Eval mode on a whole model does not count, as `from_pretrained` leaves every model so.
    """
    kept: dict[nn.Module, bool] = {}
    pending, total = [model], len(list(model.parameters()))
    for module in pending:
        flags = [tensor.requires_grad for tensor in module.parameters()]
        if not module.training and flags and not any(flags):
            kept |= {inner: inner.training for inner in module.modules()}
        # A loaded model may also be inside a module of the user's, or inside a wrapper such as peft's.
        elif module.training or has_old_defaults or not (len(flags) == total or hasattr(module, "from_pretrained")):
            pending += module.children()
    _train_except(model, kept)


@contextmanager
def in_eval_mode(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    model.eval()
    # The fast path of nn.TransformerEncoder fails under the CPU's autocast, and only some layouts can take it.
    had_fast_path = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(had_fast_path)
        _train_except(model, modes)


def _train_except(model: nn.Module, modes: dict[nn.Module, bool]) -> None:
    model.train()
    for module, is_training in modes.items():
        module.training = is_training
