"""When a block's weights are whole, for code that FSDP alone cannot follow.

FSDP gathers a block as it is called, and again when a backward pass reaches its outputs. Two things are added:

- A token, a zero that is passed from each call to the next and added to the total. Of the nodes that are ready,
  autograd runs the newest first, so a call's own nodes lie between the token's two. The block is thus whole for a
  side loss too, and all ranks gather the same blocks whatever their losses depend on.
- Holding. A block whose weights are needed outside its calls stays whole from then on for each whole micro-batch,
  as the root is. That is so if the loss reads one, or runs a backward pass of its own, as a gradient penalty does.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from samerun.device.caveats import warn
from samerun.device.environment import ignoring
from samerun.device.precision import is_cast_only
from samerun.errors import listing
from samerun.internals.core import (
    after_backward,
    gradient_hooks,
    graph_nodes_so_far,
    is_backward,
    is_transformed,
    outside_transforms,
    parameter_slots,
)
from samerun.model.build import Model
from samerun.model.casts import without_cached_casts
from samerun.model.writes import Place
from samerun.parallel.call_order import CallOrder
from samerun.parallel.fsdp.half_gather import HalfGather
from samerun.parallel.fsdp.internals import Controls, shards_to_gather
from samerun.tensors.proxies import Proxy

_VIEW_WARNING = re.compile(r"FSDP2-wrapped module .* returned a view tensor")
"""It does not hold here: the token's hook is not lost with an output that is changed in place, as FSDP's own is."""


class _Group:
    """The parameters that are gathered together: a block's, or the rest of a root's."""

    def __init__(self, module: Any, name: str, places: list[Place], used: set[Tensor]) -> None:
        self.module, self.name, self.places, self._used = module, name, places, used
        self.sharded: list[nn.Parameter] = [slots[key] for _, slots, key in places]
        self.proxies: list[Proxy] = []
        self._trainable = {tensor for tensor in self.sharded if tensor.requires_grad}
        self._is_watched = False

    def show(self, shown: Sequence[Tensor], in_place_of: Sequence[Tensor]) -> None:
        for (_, slots, key), tensor, old in zip(self.places, shown, in_place_of, strict=True):
            if slots[key] is old:
                slots[key] = tensor

    def watch_gradients(self) -> None:
        """They arrive at the gathered copies, which exist from the first gather on."""
        if self._is_watched:
            return
        self._is_watched = True
        copies = {sharded: slots[key] for sharded, (_, slots, key) in zip(self.sharded, self.places, strict=True)}
        for sharded, gathered in copies.items():  # a tied one once
            for name in vars(sharded).keys() - vars(gathered).keys() - {"_local_tensor", "_spec"}:
                setattr(gathered, name, getattr(sharded, name))
            if sharded in self._trainable:
                gathered.requires_grad = True  # inside torch.func, the method is refused
                gathered.register_post_accumulate_grad_hook(partial(self._on_gradient, sharded))
                gathered.requires_grad = sharded.requires_grad

    def keep_flags(self) -> None:
        """The loss may have frozen or thawed the gathered copies, which FSDP would forget."""
        for (_, slots, key), sharded in zip(self.places, self.sharded, strict=True):
            if slots[key].requires_grad != sharded.requires_grad:
                sharded.requires_grad_(slots[key].requires_grad)

    def _on_gradient(self, sharded: Tensor, gathered: Tensor) -> None:
        if gathered.grad is not None:
            self._used.add(sharded)
            for hook in gradient_hooks(sharded)[0]:
                gathered.grad = gathered.grad if (changed := hook(gathered.grad)) is None else changed


class Gathering:
    def __init__(
        self,
        model: Model,
        roots: Sequence[nn.Module],
        units: Sequence[nn.Module],
        sharded: set[Tensor],
        order: CallOrder,
        place: tuple[torch.device, bool],
        half_dtype: torch.dtype | None,
    ) -> None:
        """`place` is this rank's device, and whether it speaks for those that hold the same blocks. `half_dtype` is
        autocast's, if weights may be gathered in it."""
        self.used: set[Tensor] = set()
        """The sharded parameters that have had a gradient on this rank."""
        self._order, self._writes, (self._device, self._speaks) = order, model.writes, place
        self._holds: dict[str, dict[_Group, None]] = defaultdict(dict)
        """By the kind of pass, in the order in which they came to be held."""
        self._held: dict[_Group, None] = {}
        self._is_running = self._is_holding = self._is_in_forward = False
        self._token = torch.zeros(())
        self._causes: dict[str, list[_Group]] = defaultdict(list)
        self._named: set[_Group] = set()
        self._controls: list[Controls] = []

        names: dict[object, str] = {
            part: name for name, part in (*model.module.named_modules(), *model.module.named_parameters())
        }

        def group(module: nn.Module, members: list[nn.Module]) -> _Group:
            # A pipeline's layer is no module of the model, but may have one of its parameters as an attribute.
            slots = [(own, key) for own in map(parameter_slots, members) for key in own if own[key] in sharded]
            return _Group(module, names.get(module, ""), [(names[s[key]], s, key) for s, key in slots], self.used)

        self._units = [group(unit, list(unit.modules())) for unit in units if Controls.has_parameters(unit)]
        in_units = {module for unit in units for module in unit.modules()}
        for unit in self._units:
            self._follow_unit(unit)
            if half_dtype:
                self._gather_in_half(unit, half_dtype)
            model.forwards.wrap(unit.module, without_cached_casts)
            model.forwards.wrap(unit.module, partial(model.writes.around, unit.places))
        for root in roots:
            self._follow_root(group(root, [module for module in root.modules() if module not in in_units]))

    @contextmanager
    def running(self, kind: str) -> Iterator[None]:
        self._held, self._is_running = self._holds[kind], True
        try:
            with self._order.checked(kind), ignoring(_VIEW_WARNING, UserWarning):
                yield
        finally:
            self._held, self._is_holding, self._is_running = {}, False, False
        for cause, units in self._causes.items():
            size = sum(math.prod(tensor.shape) for unit in units for tensor in unit.sharded)
            warn(
                int(not self._speaks),
                f"{cause}, so fsdp keeps {listing((unit.name for unit in units), 3)} whole for all of each "
                f"micro-batch. It is the same run, but each rank then holds up to {size:,} more weights, and their "
                "gradients.",
            )
        self._causes.clear()

    def _follow_root(self, root: _Group) -> None:
        module, inside = root.module, set(root.module.modules())
        units = [unit for unit in self._units if unit.module in inside]

        def gather_held() -> None:
            self._is_holding = True
            for unit in self._held:
                if unit.module in inside:
                    self._gather(unit)

        def enter_backward(_gradient: Tensor) -> None:
            gather_held()  # in a pipeline, another micro-batch's backward pass may have freed them
            after_backward(self._release)

        def forward(work: Any) -> Any:
            root.watch_gradients()
            if work is None:
                return None
            self._token, self._is_in_forward = torch.zeros((), device=self._device, requires_grad=True), True
            for unit in units:
                unit.show(unit.proxies, in_place_of=unit.sharded)
            try:
                with self._writes.watching(root.places, takes_more=True):
                    gather_held()
                    total = work()
                self._note("end")
                self._order.end_forward()
            finally:
                self._is_in_forward = False
                for unit in units:
                    unit.show(unit.sharded, in_place_of=unit.proxies)
            for group in (root, *self._held):
                group.keep_flags()
            if (total := total + self._token).requires_grad:
                total.register_hook(enter_backward)
            return total

        module.forward = forward

    def _follow_unit(self, unit: _Group) -> None:
        def is_held() -> bool:
            return (self._is_holding and unit in self._held) or (self._is_in_forward and is_backward())

        def on_backward() -> bool:
            if self._is_in_forward:
                self._hold(unit, "The loss differentiates the model itself")
            return not self._is_in_forward

        def fetch(slots: dict[str, Any], key: str) -> Tensor:
            if self._is_in_forward:
                self._hold(unit, "A block's weights are used outside its calls")
            return slots[key]

        controls, calls = Controls(unit.module, is_held, on_backward), list[tuple[Tensor, int]]()
        self._controls.append(controls)
        unit.proxies = [
            Proxy.of(tensor, tensor.shape, self._device, partial(fetch, slots, key))
            for tensor, (_, slots, key) in zip(unit.sharded, unit.places, strict=True)
        ]

        def is_followed() -> bool:
            return self._is_in_forward and not is_backward() and unit not in self._held

        def before(*_: object) -> None:
            calls.clear()
            if is_backward() and not self._is_in_forward:
                controls.note_recomputation()
            if is_followed() and is_transformed():
                with outside_transforms():
                    self._hold(unit, "The loss differentiates the model itself")
            if is_followed():
                self._note(unit.name)
            if is_followed():
                if (entering := self._token.clone()).requires_grad:
                    entering.register_hook(controls.leave_backward)
                calls.append((entering, graph_nodes_so_far()))

        def after(*_: object) -> None:
            if calls and calls[0][0].requires_grad and graph_nodes_so_far() > calls[0][1]:
                self._token = calls[0][0].clone()
                self._token.register_hook(controls.enter_backward)
            calls.clear()
            if self._is_in_forward:
                unit.show(unit.proxies, in_place_of=unit.sharded)

        disable = torch.compiler.disable
        unit.module.register_forward_pre_hook(disable(before), prepend=True)
        unit.module.register_forward_pre_hook(disable(lambda *_: unit.watch_gradients()))
        unit.module.register_forward_hook(disable(after))

    def _gather_in_half(self, unit: _Group, dtype: torch.dtype) -> None:
        """Only for the block's own calls, and until one of them runs without autocast."""
        shards = [(size, is_cast_only(module, name)) for module, name, size in shards_to_gather(unit.module)]
        device, is_autocast = self._device.type, True

        def look(*_: object) -> None:
            nonlocal is_autocast
            if self._is_running:
                is_autocast &= torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) == dtype

        def applies() -> bool:
            return is_autocast and self._is_running and unit not in self._held

        if any(is_cast for _, is_cast in shards):
            unit.module.register_forward_pre_hook(torch.compiler.disable(look), prepend=True)
            unit.module.set_custom_all_gather(HalfGather(shards, dtype, applies))

    def _note(self, event: str) -> None:
        if self._order.note(event):
            for unit in self._units:
                self._hold(unit, "The ranks call different blocks")

    def _hold(self, unit: _Group, cause: str) -> None:
        if unit not in self._held:
            self._note(f"hold {unit.name}")
        if unit not in self._held:
            self._held[unit] = None
            self._gather(unit)
            if unit not in self._named:
                self._named.add(unit)
                self._causes[cause].append(unit)

    def _gather(self, unit: _Group) -> None:
        with torch.no_grad():
            unit.module.unshard()
        unit.watch_gradients()
        if self._is_in_forward:
            self._writes.include(unit.places)

    def _release(self) -> None:
        """FSDP's own callback follows, which reduces and frees all that is left, in one order on all ranks."""
        self._is_holding = False
        for controls in self._controls:
            controls.end_backward()
