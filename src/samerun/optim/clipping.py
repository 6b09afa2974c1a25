"""The global gradient norm, and the clip modes that need a pass of their own."""

import itertools
from array import array
from collections.abc import Callable, Collection

import torch
from torch import Tensor, nn

from samerun.config import recipe
from samerun.device import scalars
from samerun.errors import InputError
from samerun.optim.trainable import Trainable
from samerun.tensors.shards import Shard


def global_norm(trainable: Trainable, gradients: dict[str, Tensor]) -> Tensor:
    """One float64 norm over the whole model, each value counted once."""
    counted = {n: g for n, g in gradients.items() if trainable.counts(n)} if trainable.sum_over_ranks else gradients
    norms = torch._foreach_norm([*counted.values()]) if counted else [torch.zeros((), device=trainable.device)]
    if trainable.is_exact:  # each tensor has its own place, in which all ranks but one have a zero
        by_name, zero = dict(zip(counted, norms, strict=False)), torch.zeros_like(norms[0])
        places = torch.stack([by_name.get(name, zero) for name in trainable.shapes])
        return trainable.total(places.double()).square().sum().sqrt()
    if type(norms[0]) is Tensor and scalars.are_plain(trainable.device):  # far quicker there than `stack`
        row = torch.frombuffer(array("d", map(Tensor.item, norms)), dtype=torch.float64)
    else:
        row = torch.stack(norms)
    norm: Tensor = torch.linalg.vector_norm(row, dtype=torch.float64)
    return trainable.sum_over_ranks(norm.square()).sqrt() if trainable.sum_over_ranks else norm


def make_clip(
    settings: recipe.Clip,
    own: Callable[[list[nn.Parameter]], object] | None,
    trainable: Trainable,
    final_layer: Collection[str],
) -> Callable[[], object] | None:
    """What clips the normalised gradients in place. None for `norm`, which only rescales them."""
    limit, parameters = settings.value, trainable.parameters
    if own:
        if limit is not None:
            raise InputError("clip.value has no effect, as Task.clip does the clipping. Remove one.", "clip.value")
        return lambda: own(list(parameters.values())) if parameters else None
    if limit is None or settings.mode == "norm":
        return None
    if settings.mode == "value":
        return lambda: _clip_values(trainable, limit)
    names = [name for name in trainable.shapes if name not in final_layer]
    if not names:
        raise InputError(
            "clip.mode is agc, which leaves out the final layer, and no other trains. Use norm.", "clip.mode"
        )
    return lambda: _clip_units(trainable, names, limit)


def _clip_values(trainable: Trainable, limit: float) -> None:
    if gradients := list(trainable.gradients().values()):
        torch._foreach_clamp_min_(gradients, -limit)
        torch._foreach_clamp_max_(gradients, limit)


def _clip_units(trainable: Trainable, names: list[str], limit: float) -> None:
    """Adaptive gradient clipping (Brock et al., 2021), as timm does it.

    Each output unit's gradient is scaled down to a norm of limit * max(norm of its weights, 1e-3).
    A unit is a row of a tensor, or all of a vector. Its values may lie on several ranks.
    """
    units = [shape[0] if len(shape := trainable.shapes[name]) > 1 else 1 for name in names]
    starts = dict(zip(names, itertools.accumulate(units, initial=0), strict=False))
    gradients = {name: gradient for name, gradient in trainable.gradients().items() if name in starts}

    def rows(name: str, shard: Shard) -> list[tuple[slice, Tensor]]:
        start = starts[name]
        if len(shard.shape) <= 1:
            return [(slice(start, start + 1), box.view(1, -1)) for _, box in shard.boxes()]
        return [(slice(start + row, start + row + len(box)), box) for (row, *_), box in shard.boxes()]

    squares = torch.zeros(2, sum(units), dtype=torch.float64, device=trainable.device)
    for name in filter(trainable.counts, gradients):
        weights = trainable.held[name]
        for sums, shard in zip(squares, (weights, weights.like(gradients[name])), strict=True):
            for span, box in rows(name, shard):
                sums[span] += torch.linalg.vector_norm(box, dim=tuple(range(1, box.ndim))).double().square()
    weight_norms, gradient_norms = trainable.total(squares).sqrt()
    allowed = weight_norms.clamp(min=1e-3) * limit
    factors = torch.where(gradient_norms < allowed, 1.0, allowed / gradient_norms.clamp(min=1e-6))
    for name, gradient in gradients.items():
        for span, box in rows(name, trainable.held[name].like(gradient)):
            box.mul_(factors[span].view(-1, *[1] * (box.ndim - 1)))
