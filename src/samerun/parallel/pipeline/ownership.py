"""Which of a pipeline's ranks hold which tensors of the model."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from samerun.data.batches import map_tensors
from samerun.errors import InputError
from samerun.model.catalog import place_of
from samerun.parallel.pipeline.cuts import Stage

Place = tuple[nn.Module, str]
"""A module, and the attribute under which it has a tensor."""


class StageOwnership:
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
        self._empty_foreign(Tensor)
        for places in self._unused:
            tensor = getattr(*places[0])
            tensor.data = tensor.data.to(device)

    def guard_foreign(self) -> None:
        """Call once tp, which needs plain tensors, has gone over the model."""
        self._empty_foreign(_Absent)

    def follow_model(self) -> None:
        """After tensors were replaced in the model's modules: a layer may have one as its own attribute."""
        for in_model, in_layers in self._used:
            _assign(in_layers, getattr(*in_model[0]))

    def follow_layers(self) -> None:
        """After tensors were replaced in the layers: the model may have one under a name outside them."""
        for in_model, in_layers in self._used:
            _assign([*in_model, *in_layers], getattr(*in_layers[0]))

    def _empty_foreign(self, kind: type[Tensor]) -> None:
        for places in self._foreign:
            tensor = getattr(*places[0])
            empty = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta").as_subclass(kind)
            _assign(places, nn.Parameter(empty, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else empty)


class _Absent(Tensor):
    """Another rank's tensor. A plain meta tensor would not do: a product with one silently gives garbage."""

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        map_tensors(_require_meta, (args, kwargs))
        return super().__torch_function__(function, types, args, kwargs)


def _require_meta(tensor: Tensor) -> Tensor:
    if not (isinstance(tensor, _Absent) or tensor.is_meta):
        raise InputError(
            "A weight or buffer was used that, under pp, only another stage's rank holds.\n"
            "Give each of Task.layers all the modules and parameters that it uses as its attributes.",
            "layout",
        )
    return tensor


def _tensors(root: nn.Module) -> Iterator[tuple[str, Tensor, Place]]:
    for name, tensor in (*root.named_parameters(remove_duplicate=False), *root.named_buffers(remove_duplicate=False)):
        yield name, tensor, place_of(root, name)


def _assign(places: list[Place], tensor: Tensor) -> None:
    for module, attribute in places:
        setattr(module, attribute, tensor)
