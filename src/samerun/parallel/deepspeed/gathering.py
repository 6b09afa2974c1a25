"""Stage 3, in which the engine gathers a block's weights for its calls."""

import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial, reduce
from operator import add
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from samerun.internals.core import base_of, may_hook_saved_tensors
from samerun.model.build import Model
from samerun.model.forwards import Forward
from samerun.model.writes import Place, places_of
from samerun.parallel.deepspeed.engine import Engine, Holder, whole_shape
from samerun.parallel.gathering import Gathering, Use
from samerun.parallel.protocol import Context, Roots
from samerun.parallel.unit import Hook, Unit


def split_by_block(
    parameters: list[nn.Parameter], blocks: Sequence[nn.Module]
) -> tuple[Holder, dict[nn.Module, Holder]]:
    """The holder of all that is in no block or in several, and one for each block."""
    owners = Counter(parameter for block in blocks for parameter in block.parameters() if parameter.numel())
    own = {block: [parameter for parameter in block.parameters() if owners[parameter] == 1] for block in blocks}
    rest = Holder(parameter for parameter in parameters if owners[parameter] != 1)
    return rest, {block: Holder(members) for block, members in own.items() if members}


class _Unit(Unit):
    """The engine keeps the parameter objects, and fills and empties them."""

    def __init__(self, name: str, module: nn.Module, places: list[Place], holder: Holder, engine: Engine) -> None:
        super().__init__(name, module, places)
        self._holder, self._engine = holder, engine

    def gather(self) -> None:
        with torch.no_grad():
            self.open(torch.zeros((), device=self._engine.device))

    hold = gather

    def free(self) -> None:
        with torch.no_grad():
            self.close(torch.zeros((), device=self._engine.device), None)

    def open(self, token: Tensor) -> Tensor:
        self._holder.pin(True)
        return self._holder(token, torch.clone).clone()

    def close(self, token: Tensor, on_backward: Hook | None) -> Tensor:
        self._holder.pin(False)
        output = self._holder(token, torch.clone).clone()
        if on_backward:
            output.register_hook(on_backward)
        return output

    def enter_backward(self, following: Unit | None) -> None:
        self._holder.pin(True)

    def leave_backward(self, reduces: bool, is_last: bool) -> None:
        if reduces:
            self._engine.send(self._holder.parameters())
        self._holder.pin(False)


class Stage3(Gathering):
    name = "DeepSpeed"
    follows_reentrance = False

    def __init__(
        self, engine: Engine, rest: Holder, blocks: dict[nn.Module, Holder], model: Model, context: Context
    ) -> None:
        self._engine, module, world = engine, model.module, context.world
        holders = {parameter: holder for holder in blocks.values() for parameter in holder.parameters()}
        places: dict[Holder, list[Place]] = defaultdict(list)
        for name, slots, key in (place for own in places_of(module).values() for place in own):
            if whole_shape(slots[key]).numel():
                places[holders.get(slots[key], rest)].append((name, slots, key))
        names = {block: name for name, block in module.named_modules()}
        units: list[Unit] = [_Unit(names[block], block, places[own], own, engine) for block, own in blocks.items()]
        self._unit_of = {parameter: unit for unit in units for parameter in unit.sharded}
        for unit in units:
            model.forwards.wrap(unit.module, partial(Stage3._saving_no_weights, weakref.proxy(self)))
        rests: dict[int, Unit] = {0: _Unit("", module, places[rest], rest, engine)}
        super().__init__(rests, units, model, context, world.cpu_group, warns=world.rank == 0)

    def _run_forward(self, work: Callable[[], Tensor]) -> Tensor:
        return self._engine.forward(work)

    def _run_backward(self, roots: Roots, unreduced: Callable[[], list[Unit]], is_last: bool) -> None:
        self._engine.backward(reduce(add, (tensor for tensor, _ in roots)))

    def _saving_no_weights(self, forward: Forward) -> Forward:
        """A view of a weight that is saved for backward, as by every linear layer, would keep all of it alive."""

        def pack(tensor: Tensor) -> Callable[[], Tensor]:
            base = base_of(tensor)
            if base not in self._unit_of or base.dtype != tensor.dtype:
                return tensor.detach().detach
            shape, strides, offset = tensor.shape, tensor.stride(), tensor.storage_offset() - base.storage_offset()

            def unpack() -> Tensor:
                self.hold(self._unit_of[base], Use.INNER_BACKWARD)
                return base.detach().as_strided(shape, strides, base.storage_offset() + offset)

            return unpack

        def saving_forward(*args: Any, **kwargs: Any) -> Any:
            # These hooks would displace those of the model's own activation checkpointing.
            with saved_tensors_hooks(pack, lambda unpack: unpack()) if may_hook_saved_tensors() else nullcontext():
                return forward(*args, **kwargs)

        return saving_forward
