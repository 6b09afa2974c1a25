"""Which of a pipeline's ranks hold which tensors of the model."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from samerun.layouts.pp.cuts import Stage

Place = tuple[nn.Module, str]
"""A module, and the attribute under which it has a tensor."""


class Holdings:
    """A rank holds what its layers have. What no layer has is held by all, as any might use it unseen."""

    def __init__(self, model: nn.Module, layers: Sequence[nn.Module], stages: Sequence[Stage], rank: int) -> None:
        users: dict[Tensor, set[int]] = defaultdict(set)
        in_my_layers: dict[Tensor, list[Place]] = defaultdict(list)
        for stage in stages:
            for layer in layers[stage.first : stage.end]:
                for _, tensor, place in _tensors(layer):
                    users[tensor].add(stage.rank)
                    if stage.rank == rank:
                        in_my_layers[tensor].append(place)
        everyone = {stage.rank for stage in stages}
        self.ranks: dict[str, tuple[int, ...]] = {}
        """For each name of a parameter or buffer, the ranks that hold it."""
        in_model: dict[Tensor, list[Place]] = defaultdict(list)
        for name, tensor, place in _tensors(model):
            self.ranks[name] = tuple(sorted(users.get(tensor, everyone)))
            in_model[tensor].append(place)
        self._used = [(places, in_my_layers[t]) for t, places in in_model.items() if t in in_my_layers]
        self._unused = [places for t, places in in_model.items() if t not in users]
        self._foreign = [places for t, places in in_model.items() if t in users and t not in in_my_layers]

    def keep_own(self, device: torch.device) -> None:
        """Leave only the names and shapes of the other ranks' tensors. No stage moves the unused, so this does."""
        for target, group in (torch.device("meta"), self._foreign), (device, self._unused):
            for places in group:
                tensor = getattr(*places[0])
                moved = tensor.detach().to(target)
                if not isinstance(tensor, nn.Parameter):
                    _assign(places, moved)
                elif moved.is_meta:
                    _assign(places, nn.Parameter(moved, tensor.requires_grad))
                else:
                    tensor.data = moved

    def follow_model(self) -> None:
        """After tensors were replaced in the model's modules: a layer may have one as its own attribute."""
        for in_model, in_layers in self._used:
            _assign(in_layers, getattr(*in_model[0]))

    def follow_layers(self) -> None:
        """After tensors were replaced in the layers: the model may have one under a name outside them."""
        for in_model, in_layers in self._used:
            _assign([*in_model, *in_layers], getattr(*in_layers[0]))


def _tensors(root: nn.Module) -> Iterator[tuple[str, Tensor, Place]]:
    for name, tensor in (*root.named_parameters(remove_duplicate=False), *root.named_buffers(remove_duplicate=False)):
        module, _, attribute = name.rpartition(".")
        yield name, tensor, (root.get_submodule(module), attribute)


def _assign(places: list[Place], tensor: Tensor) -> None:
    for module, attribute in places:
        setattr(module, attribute, tensor)
