"""Stage 3: when weights are whole. A block's are during its calls, and all others for the whole micro-batch.

The engine gathers and releases in hooks on what enters and leaves a module. Here that is only a token: a zero
that is passed from each call of a block to the next, and then added to the total. So every rank's backward
pass gathers the same blocks in the same order, whatever its loss depends on. Of the nodes that are ready,
autograd runs the newest first, which puts a block's own nodes between the token's two.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from samerun.device.caveats import warn
from samerun.internals.core import base_of, has_saved_tensor_hooks, is_backward, is_transformed, outside_transforms
from samerun.model.forwards import Forward
from samerun.model.writes import Place, Writes, places_of
from samerun.parallel.call_order import CallOrder
from samerun.parallel.deepspeed.engine import Engine, Unit, hold, whole_shape
from samerun.tensors.proxies import Proxy


def split_by_block(parameters: list[nn.Parameter], blocks: Sequence[nn.Module]) -> tuple[Unit, dict[nn.Module, Unit]]:
    """The unit of all that is in no block or in several, and a unit for each block."""
    owners = Counter(parameter for block in blocks for parameter in block.parameters() if parameter.numel())
    own = {block: [parameter for parameter in block.parameters() if owners[parameter] == 1] for block in blocks}
    rest = Unit(parameter for parameter in parameters if owners[parameter] != 1)
    return rest, {block: Unit(members) for block, members in own.items() if members}


class Gathering:
    def __init__(self, engine: Engine, model: nn.Module, writes: Writes, order: CallOrder, rank: int) -> None:
        self._rank = rank
        self._order, self._numbers = order, {unit: number for number, unit in enumerate(engine.blocks)}
        self._engine, self._writes, self._is_in_forward = engine, writes, False
        self._token = torch.zeros((), device=engine.device)
        self._called: set[Unit] = set()
        self._held: set[Unit] = set()
        self._units: dict[Tensor, Unit] = {p: unit for unit in engine.blocks for p in unit.parameters()}
        self._proxies = {p: Proxy.of(p, whole_shape(p), engine.device, partial(self._fetch, p)) for p in self._units}
        self._places: dict[Unit, list[tuple[Place, Tensor]]] = defaultdict(list)
        for place in (place for own in places_of(model).values() for place in own):
            if whole_shape(parameter := place[1][place[2]]).numel():
                self._places[self._units.get(parameter, engine.rest)].append((place, parameter))

    def run(self, forward: Callable[[], Tensor]) -> Tensor:
        """The forward of one micro-batch."""
        self._token = torch.zeros((), device=self._engine.device, requires_grad=True)
        self._called, self._held, self._is_in_forward = set(), set(), True
        try:
            with self._writes.watching((), takes_more=True):
                self._hold(self._engine.rest)
                for unit in self._engine.blocks:
                    self._show(unit, proxies=True)
                if self._order.has_parted:
                    self._hold_all()
                total = forward()
                self._note("end")
                return total + self._token
        finally:
            self._is_in_forward = False
            for unit in self._engine.blocks:
                self._show(unit, proxies=False)

    def around(self, unit: Unit, forward: Forward) -> Forward:
        watched = self._writes.around([place for place, _ in self._places[unit]], forward)

        def gathered_forward(*args: Any, **kwargs: Any) -> Any:
            is_recomputing = is_backward()
            if is_transformed() or (is_recomputing and not next(unit.parameters()).numel()):
                with outside_transforms():
                    self._hold(unit)
            if not is_recomputing and unit not in self._held:
                self._note(f"call {self._numbers[unit]}")
            if is_recomputing or unit in self._held:
                return forward(*args, **kwargs)
            outputs = []
            self._show(unit, proxies=False)
            with self._saving_no_weights():
                token = unit(self._token_for(unit), lambda: outputs.append(watched(*args, **kwargs)))
            self._show(unit, proxies=unit not in self._held)
            if token.requires_grad:
                self._token = token
            return outputs[0]

        return gathered_forward

    def _token_for(self, unit: Unit) -> Tensor:
        token = self._token.clone()
        if token.requires_grad and unit not in self._called:
            # The backward pass comes to a block's first call last, and its gradients are then complete.
            token.register_hook(lambda _: None if unit in self._held else self._engine.send(unit.parameters()))
            self._called.add(unit)
        return token

    def _hold(self, unit: Unit) -> None:
        if unit not in self._held and self._is_in_forward:
            self._note(f"hold {self._numbers.get(unit)}")
        if unit not in self._held:
            self._held.add(unit)
            with torch.no_grad():
                unit(self._token.detach(), partial(hold, unit))
            self._show(unit, proxies=False)
            self._writes.include(place for place, _ in self._places[unit])

    def _note(self, event: str) -> None:
        if self._order.note(event):
            self._hold_all()
            warn(
                self._rank,
                "The ranks call different blocks, so DeepSpeed keeps all whole for all of each micro-batch. It is the "
                "same run, in about the memory of stage 2. Let Task.blocks give only those that every forward calls.",
            )

    def _hold_all(self) -> None:
        for unit in self._engine.blocks:
            self._hold(unit)

    def _fetch(self, parameter: Tensor) -> Tensor:
        if self._is_in_forward:
            self._hold(self._units[parameter])
        return parameter

    def _show(self, unit: Unit, proxies: bool) -> None:
        for (_, slots, key), parameter in self._places[unit]:
            slots[key] = self._proxies[parameter] if proxies else parameter

    def _saving_no_weights(self) -> AbstractContextManager[Any]:
        """A view of a weight that is saved for backward, as by every linear layer, would keep all of it alive."""
        if has_saved_tensor_hooks():
            return nullcontext()  # ours would displace those of the model's own recomputation

        def pack(tensor: Tensor) -> Callable[[], Tensor]:
            base = base_of(tensor)
            if base not in self._units or base.dtype != tensor.dtype:
                return tensor.detach().detach
            shape, strides, offset = tensor.shape, tensor.stride(), tensor.storage_offset() - base.storage_offset()

            def unpack() -> Tensor:
                whole = self._fetch(base)  # the loss may run a backward pass of its own, as for a gradient penalty
                return whole.detach().as_strided(shape, strides, whole.storage_offset() + offset)

            return unpack

        return saved_tensors_hooks(pack, lambda unpack: unpack())
