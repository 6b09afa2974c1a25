"""Makes sure that all ranks start from the same model."""

from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from samerun.distributed.cpu_group import CpuGroup
from samerun.errors import InputError, listing
from samerun.model.catalog import place_of

Fingerprint = dict[str, list[Any]]


def broadcast_from_rank_0(model: nn.Module, names: Iterable[str], ranks: CpuGroup) -> None:
    """For tensors that each rank has made for itself, perhaps unseeded, and still holds whole."""
    for tensor in (getattr(*place_of(model, name)).detach() for name in names):
        first = tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
        dist.broadcast(first.view(-1).view(torch.uint8), 0, ranks.group)
        if not torch.equal(tensor.cpu(), first):  # an expanded buffer cannot be written to
            tensor.copy_(first)


def fingerprint(model: nn.Module, names: Iterable[str]) -> Fingerprint:
    return {name: getattr(*place_of(model, name)).flatten()[-8:].tolist() for name in names}


def require_same(mine: Fingerprint, ranks: CpuGroup) -> None:
    first = ranks.on_first(lambda: mine)
    differing = [name for name, values in mine.items() if repr(values) != repr(first.get(name))]
    if names := next(filter(None, ranks.gather(differing)), None):
        raise InputError(
            f"Task.model built other values of {listing(names, 3)} on different ranks. It must build a new "
            "model each time, and draw only from the global generators, which samerun has seeded."
        )
