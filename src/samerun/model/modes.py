"""Training mode and eval mode."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn


def set_training_mode(model: nn.Module, has_old_defaults: bool = False) -> None:
    """But for frozen parts that the user has put in eval mode. A root in eval mode is only how loaders leave it."""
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
