"""Finds out whether an optimizer gives the same result when ranks each update a part of the model.

LAMB, Muon and Adafactor look at whole tensors, and some optimizers at all tensors at once. No list of
names can cover a user's own, so the optimizer is tried on toy weights, whole and split.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from samerun.optim.optimizers import Builder
from samerun.optim.trainable import Needs, Trainable

_ELEMENTWISE = "adamw", "adam"
_GRADIENT_SIZES = 1.0, 1e-3, 1e-3, 30.0, 1.0, 0.1, 1.0
"""One for each step. Lookahead first acts on its sixth, and some optimizers only on a spike or a lull."""
_SIDES = 32, 160
"""Adafactor factors only dimensions of 128 or more. Kron takes gigabytes at that size, so it must fail before."""


def needs_of(builder: Builder, trainable: Trainable) -> Needs:
    """It is "shards" if the optimizer can do with what the layout gives each rank."""
    if trainable.split == "nothing" or builder.name in _ELEMENTWISE:
        return "shards"
    if not all(_can_split("tensors", side, builder, trainable) for side in _SIDES):
        return "model"
    is_enough = trainable.split == "tensors" or all(_can_split("elements", s, builder, trainable) for s in _SIDES)
    return "shards" if is_enough else "tensors"


def _can_split(split: str, side: int, builder: Builder, trainable: Trainable) -> bool:
    generator = torch.Generator().manual_seed(0)
    shapes = {}
    for group in builder.groups:
        # Two parameters of each rank of tensor, as an optimizer may treat matrices unlike vectors.
        for ndim in {len(trainable.shapes[name]) for name in group.names} - {0}:
            for name in [name for name in group.names if len(trainable.shapes[name]) == ndim][:2]:
                shapes[name] = (side, side, *[1] * ndim)[:ndim]
    toys = {name: _toy(shape, generator) for name, shape in shapes.items()}
    whole = _train(builder, toys, trainable.device)
    for part in _parts(toys, side, split):
        for name, weights in _train(builder, part, trainable.device).items():
            expected = whole[name][tuple(slice(size) for size in weights.shape)]
            if not torch.allclose(weights, expected, rtol=0, atol=1e-13):
                return False
    return True


def _toy(shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
    """Row 0 holds the weights, and each later row one step's gradients."""
    toy = torch.randn(1 + len(_GRADIENT_SIZES), *shape, generator=generator, dtype=torch.float64)
    for gradient, size in zip(toy[1:], _GRADIENT_SIZES, strict=True):
        gradient *= size
    if len(shape) > 1:
        # AdamP and SGDP act only on a gradient at right angles to the weights, as it is before a normalisation.
        weights, first = toy[0], toy[1]
        first -= weights * (first * weights).sum(1, keepdim=True) / weights.square().sum(1, keepdim=True)
    return toy


def _parts(toys: dict[str, Tensor], side: int, split: str) -> Iterable[dict[str, Tensor]]:
    if split == "tensors":
        yield from (dict(list(toys.items())[first::2]) for first in range(min(2, len(toys))))
    else:
        yield {name: toy[:, : side // 2] for name, toy in toys.items()}
        yield {name: toy[:, :, : side // 2] if toy.ndim > 2 else toy for name, toy in toys.items()}


def _train(builder: Builder, toys: dict[str, Tensor], device: torch.device) -> dict[str, Tensor]:
    weights = {name: toy[0].to(device, copy=True).contiguous().requires_grad_() for name, toy in toys.items()}
    optimizer = builder.build(weights)
    for group in optimizer.param_groups:
        group["lr"] = 0.01  # large enough to show a difference, whatever the run's is
        if builder.weight_decay_end:  # LARS treats each value by itself until there is a weight decay
            group["weight_decay"] = builder.weight_decay_end * group.get("weight_decay_scale", 1.0)
    for step in range(1, 1 + len(_GRADIENT_SIZES)):
        for name, tensor in weights.items():
            tensor.grad = toys[name][step].to(device, copy=True).contiguous()
        optimizer.step()
    return {name: tensor.detach() for name, tensor in weights.items()}
