"""Which parameters timm's Muon orthogonalises, and which it gives to AdamW. By itself it looks only at their shapes.

Muon is meant for the matrices of hidden layers (Jordan et al., 2024). An MoE has a stack of those in one tensor.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from functools import wraps
from types import MethodType
from typing import Any, Literal

from torch import Tensor, nn
from torch.optim import Optimizer

from samerun.config import recipe
from samerun.errors import InputError

Algorithm = Literal["", "AdamW", "Muon", "Muon on each matrix"]
"""Empty for any other optimizer, and for runs of release 0.1, which leave the choice to timm."""

OPTIONS: dict[Algorithm, dict[str, Any]] = {
    "": {},
    "AdamW": {"use_muon": False},
    "Muon": {"use_muon": True},
    "Muon on each matrix": {"use_muon": True, "conv_mode": "batched", "normalize_spatial": False, "is_stack": True},
}

_MOST_ADAMW_LR = 1e-3
"""timm scales Muon's update to the size of AdamW's, so a small lr suits both. Muon's customary 0.02 does not."""


def is_muon(settings: recipe.Optimizer) -> bool:
    return settings.name.lower().endswith("muon")


def adamw_lr_scale(settings: recipe.Optimizer) -> float:
    """It is 1 where the user has set that lr through timm's own argument."""
    is_given = not settings.args.keys().isdisjoint({"fallback_lr_scale", "adamw_lr"})
    return 1.0 if is_given or settings.lr <= _MOST_ADAMW_LR else _MOST_ADAMW_LR / settings.lr


def algorithms(model: nn.Module, blocks: Sequence[nn.Module], of_phase: Collection[Tensor]) -> dict[Tensor, Algorithm]:
    """For each of the phase's parameters, frozen ones included."""
    found: dict[Tensor, Algorithm] = {}
    for module in model.modules():
        for key, tensor in module.named_parameters(recurse=False):
            if tensor in of_phase and found.get(tensor) != "AdamW":  # as for an embedding that is tied to a layer
                found[tensor] = _algorithm(module, key, tensor)
    heads = [tensor for head in _heads(model) for tensor in head.parameters()]
    if not heads:
        inside = {tensor for block in blocks for tensor in block.parameters()}
        layers = [m for m in model.modules() if isinstance(m, nn.Linear) or hasattr(m, "kernel_size")]
        heads = [
            t for layer in layers for t in layer.parameters(False) if t.ndim > 1 and t in found and t not in inside
        ]
        heads = heads[-1:]
    return found | dict.fromkeys(heads, "AdamW")


def chosen(use_muon: bool, usual: Algorithm, name: str, tensor: Tensor) -> Algorithm:
    """What `use_muon` in `optimizer.groups` makes of a parameter's usual algorithm."""
    if use_muon and tensor.ndim < 2:
        raise InputError(f"optimizer.groups has use_muon for {name}, which is no matrix.", "optimizer.groups")
    return "AdamW" if not use_muon else "Muon" if usual == "AdamW" else usual


def _heads(model: nn.Module) -> Iterator[nn.Module]:
    """Those that Transformers and timm name."""
    for module in model.modules():
        for getter in "get_output_embeddings", "get_classifier":
            if hasattr(module, getter) and isinstance(head := getattr(module, getter)(), nn.Module):
                yield head


def _algorithm(module: nn.Module, key: str, tensor: Tensor) -> Algorithm:
    is_table = isinstance(module, nn.Embedding | nn.EmbeddingBag) or any(
        word in key.lower() for word in ("emb", "pos", "token", "bias", "_log")
    )
    # A depthwise convolution has a second dimension of 1.
    if is_table or "Norm" in type(module).__name__ or tensor.ndim < 2 or min(tensor.shape[:2]) == 1:
        return "AdamW"
    return "Muon on each matrix" if tensor.ndim == 3 and not hasattr(module, "kernel_size") else "Muon"


def step_stacks_by_matrix(optimizer: Optimizer) -> None:
    """timm's batched mode has a convolution's matrices along the last dimension, so a step shows it stacks that way."""
    step: Callable[..., Any] = optimizer.step

    def permute(*order: int) -> None:
        for group in optimizer.param_groups:
            for weight in group["params"] if group.get("is_stack") else ():
                for tensor in weight, weight.grad, *optimizer.state.get(weight, {}).values():
                    if isinstance(tensor, Tensor) and tensor.ndim == 3:
                        tensor.data = tensor.data.permute(order)

    @wraps(type(optimizer).step)
    def permuted_step(_optimizer: Optimizer, *args: Any) -> Any:
        permute(1, 2, 0)
        try:
            return step(*args)
        finally:
            permute(2, 0, 1)

    optimizer.step = MethodType(permuted_step, optimizer)  # type: ignore[method-assign]
