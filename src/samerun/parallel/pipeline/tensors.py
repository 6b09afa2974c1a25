"""Which of a pipeline's ranks hold which tensors of the model, and how their copies are kept equal."""

import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from samerun.data.batches import map_tensors
from samerun.distributed.cpu_group import CpuGroup
from samerun.errors import InputError, listing
from samerun.model.catalog import has_extra_state, place_of, saved_buffers
from samerun.parallel.pipeline.cuts import Stage

Place = tuple[nn.Module, str]
"""A module, and the attribute under which it has a tensor."""


class StageTensors:
    """A rank holds what its layers have. What no layer has is held by all, as any might use it unseen."""

    def __init__(self, model: nn.Module, layers: Sequence[nn.Module], stages: Sequence[Stage], rank: int) -> None:
        users: dict[Tensor, set[int]] = defaultdict(set)
        in_my_layers: dict[Tensor, list[Place]] = defaultdict(list)
        runs_on: dict[nn.Module, int] = {}
        for number, stage in enumerate(stages):
            for layer in layers[stage.first : stage.end]:
                runs_on |= dict.fromkeys(layer.modules(), stage.rank)
                for _, tensor, place in _tensors(layer):
                    users[tensor].add(number)
                    if stage.rank == rank:
                        in_my_layers[tensor].append(place)
        self.stages: dict[str, list[int]] = {}
        """For each name of a parameter or buffer, the stages that may use it."""
        self.ranks: dict[str, tuple[int, ...]] = {}
        """And the ranks that hold it."""
        in_model: dict[Tensor, list[Place]] = defaultdict(list)
        for name, tensor, place in _tensors(model):
            self.stages[name] = sorted(users.get(tensor, range(len(stages))))
            self.ranks[name] = tuple(sorted({stages[number].rank for number in self.stages[name]}))
            in_model[tensor].append(place)
        self._used = [(places, in_my_layers[t]) for t, places in in_model.items() if t in in_my_layers]
        self._unused = [places for t, places in in_model.items() if t not in users]
        self._foreign = [places for t, places in in_model.items() if t in users and t not in in_my_layers]
        self._model, self._rank = model, rank
        self._extra = {
            module: runs_on[module] for module in model.modules() if module in runs_on and has_extra_state(module)
        }
        saved = set(saved_buffers(model))
        self._unchecked_buffers = [name for name, ranks in self.ranks.items() if name in saved and len(ranks) > 1]

    def keep_own(self, device: torch.device) -> None:
        """Leave only the names and shapes of the other ranks' tensors. No stage moves the unused, so this does."""
        self._empty_foreign(Tensor)
        for places in self._unused:
            tensor = getattr(*places[0])
            tensor.data = tensor.data.to(device)

    def guard_foreign(self) -> None:
        """Call once tp, which needs plain tensors, has gone over the model."""
        self._empty_foreign(_OnOtherStage)

    def follow_model(self) -> None:
        """After tensors were replaced in the model's modules: a layer may have one as its own attribute."""
        for in_model, in_layers in self._used:
            _assign(in_layers, getattr(*in_model[0]))

    def follow_layers(self) -> None:
        """After tensors were replaced in the layers: the model may have one under a name outside them."""
        for in_model, in_layers in self._used:
            _assign([*in_model, *in_layers], getattr(*in_layers[0]))

    def end_step(self, ranks: CpuGroup) -> None:
        self._spread_extra_states(ranks)
        if names := self._unchecked_buffers:
            self._unchecked_buffers = []
            self._require_equal([name for name in names if self._rank in self.ranks[name]], ranks)

    def _spread_extra_states(self, ranks: CpuGroup) -> None:
        """A module's extra state changes on the rank that runs it, but is saved by rank 0."""
        mine = {
            n: module.get_extra_state() for n, (module, rank) in enumerate(self._extra.items()) if rank == self._rank
        }
        everyone = ranks.gather(mine) if self._extra else []
        for number, module in enumerate(self._extra):
            if number not in mine:
                module.set_extra_state(next(states[number] for states in everyone if number in states))

    def _require_equal(self, buffers: list[str], ranks: CpuGroup) -> None:
        """One process would update a shared buffer from stage after stage, which copies cannot do."""
        values = {name: self._model.get_buffer(name).detach().cpu().flatten().view(torch.uint8) for name in buffers}
        mine = {(name, zlib.crc32(own.numpy().data)) for name, own in values.items()}
        names = [name for name, _ in sorted(set().union(*ranks.gather(mine)))]
        if differing := [name for name in dict.fromkeys(names) if names.count(name) > 1]:
            raise InputError(
                f"The forward changes {listing(differing, 3)}, which under pp must then belong to one stage.\n"
                "Let exactly one of Task.layers have the module with that buffer, or use fsdp.",
                "layout",
            )

    def _empty_foreign(self, kind: type[Tensor]) -> None:
        for places in self._foreign:
            tensor = getattr(*places[0])
            empty = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta").as_subclass(kind)
            _assign(places, nn.Parameter(empty, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else empty)


class _OnOtherStage(Tensor):
    """Another rank's tensor. A plain meta tensor would not do: a product with one silently gives garbage."""

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        map_tensors(_require_meta, (args, kwargs))
        return super().__torch_function__(function, types, args, kwargs)


def _require_meta(tensor: Tensor) -> Tensor:
    if not (isinstance(tensor, _OnOtherStage) or tensor.is_meta):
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
