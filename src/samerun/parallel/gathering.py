"""When the sharded weights of a block are whole, under fsdp and DeepSpeed's stage 3.

The library that shards never sees the user's modules. It is given a `Unit` for each block, with the same parameters,
and gathers and frees that in its hooks on what enters and leaves the unit. What does is only a *token*: a zero that is
passed from each call to the next, and from which the backward pass also starts. Of the nodes that are ready, autograd
runs the newest first, so a call's own nodes lie between the token's two. Every rank's backward pass therefore gathers
the same blocks in the same order, whatever its loss depends on.

A block whose weights are needed outside its calls is *held*: it stays whole for each whole micro-batch, as do the
parameters that are in no block.
"""

import math
import weakref
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field, is_dataclass
from enum import IntEnum
from functools import partial
from typing import Any

import torch
from torch import Tensor

from samerun.data.batches import MicroBatch, map_tensors
from samerun.device.caveats import warn
from samerun.distributed.cpu_group import CpuGroup
from samerun.errors import listing
from samerun.internals.core import (
    graph_nodes_so_far,
    is_backward,
    is_inside_function,
    is_transformed,
    outside_transforms,
    saved_tensor_hook,
    tree_leaves,
)
from samerun.model.build import Model
from samerun.model.casts import without_cached_casts
from samerun.model.catalog import modules_with_extra_state
from samerun.model.forwards import Forward
from samerun.parallel.call_order import CallOrder, OffSchedule
from samerun.parallel.protocol import Context, Pass, Passes, PassesCutShort, Roots, Work
from samerun.parallel.reducer import Backend
from samerun.parallel.unit import Unit
from samerun.tensors.proxies import Proxy


class Use(IntEnum):
    """What a forward needs a unit for. Those from `READ` on have it held."""

    CALL_WITHOUT_GRAD = 0
    CALL = 1
    REENTRANT_CALL = 2
    """In a reentrant checkpoint, which makes the call again in the backward pass."""
    CALL_IN_LONG_CHECKPOINT = 3
    """In a checkpoint that has an earlier call too, so that the backward pass needs their units at once."""
    READ = 4
    INNER_BACKWARD = 5
    UNEVEN_RECOMPUTATION = 6


_CAUSES = {
    Use.READ: "A block's weights are used outside its calls",
    Use.INNER_BACKWARD: "The loss differentiates the model itself",
    Use.UNEVEN_RECOMPUTATION: "A checkpoint of the model's own calls blocks again in the backward pass",
}


@dataclass
class _CallPattern:
    """What has been learned of one kind of forward on one stage."""

    held: dict[Unit, None]
    schedule: list[int] = field(default_factory=list)
    needs_checks: bool = False


@dataclass
class _Graph(Pass):
    """One micro-batch on one stage. A pipeline has several under way."""

    gathering: "Gathering"
    pattern: _CallPattern
    is_last: bool
    token: Tensor
    order: CallOrder | None = None
    """While the forward runs."""
    opened: tuple[Unit, bool] | None = None
    """The unit whose call is running, and whether the backward pass will come to it."""
    latest: Unit | None = None
    """The last one so far that the backward pass will come to."""
    pending: Counter[Unit] = field(default_factory=Counter)
    """How many calls of each unit the backward pass has yet to go through."""
    reentrant: dict[Unit, None] = field(default_factory=dict)
    checkpoint: object = None
    """Stands for the checkpoint that the latest call was in, if any."""
    has_long_checkpoint: bool = False
    entered: dict[Unit, bool] = field(default_factory=dict)
    """The units that the backward pass has come to, and whether it is still in them."""

    def forward(self, work: Work) -> Tensor:
        return self.gathering.forward(self, work)

    def backward(self, total: Tensor | None, roots: Roots = ()) -> None:
        self.gathering.backward(self, total, roots)


class Gathering(Backend, ABC):
    name: str
    follows_reentrance = True
    """Whether the library can gather a unit for a call that is made in the backward pass."""

    def __init__(
        self, rests: dict[int, Unit], blocks: list[Unit], model: Model, context: Context, ranks: CpuGroup, warns: bool
    ) -> None:
        """`rests` has, for each of this rank's stages, what is in no block. `ranks` are the data ranks."""
        self._rests, self._blocks, self._units = rests, blocks, [*dict.fromkeys(rests.values()), *blocks]
        self._writes, self._ranks, self._warns = model.writes, ranks, warns
        self._device, self._dtype = context.world.device, context.precision.dtype
        self._is_pipeline, self._error_sync = bool(context.dims.pp), context.world.error_sync
        # Extra state is not rolled back, and the other ranks would wait in BatchNorm's or the experts' collectives.
        self._can_redo = not (
            context.parallel.sync_batchnorm or context.dims.ep or any(modules_with_extra_state(model.module))
        )
        self._patterns: dict[tuple[str, int], _CallPattern] = {}
        self._settled: set[str] = set()
        """The kinds of pass whose schedule is followed without checks."""
        self._kind, self._is_checked = "", True
        self._graph: _Graph | None = None
        self._causes: dict[Unit, Use | None] = {}
        """Why units are held. None once that has been said."""
        me = weakref.proxy(self)  # without cycles, a dropped run is freed at once
        for number, unit in enumerate(blocks):
            unit.proxies = [
                Proxy.of(tensor, shape, self._device, partial(Gathering._fetch, me, number, index))
                for index, tensor in enumerate(unit.sharded)
                for shape in [getattr(tensor, "ds_shape", tensor.shape)]
            ]
            model.forwards.wrap(unit.module, without_cached_casts)
            model.forwards.wrap(unit.module, partial(model.writes.around, unit.places))
            model.forwards.wrap(unit.module, partial(_around, partial(Gathering._begin_call, me, number)))

    @abstractmethod
    def _run_forward(self, work: Callable[[], Tensor]) -> Tensor:
        """Run `work`, which gives the last token, inside the library's outermost module."""

    @abstractmethod
    def _run_backward(self, roots: Roots, unreduced: Callable[[], list[Unit]], is_last: bool) -> None:
        """`unreduced` tells afterwards which units are left to be reduced and freed."""

    def training(self, passes: Passes, micro_batches: Sequence[MicroBatch]) -> AbstractContextManager[None]:
        # With one micro-batch, a check is one collective a step. Its loss may also wait for the other ranks.
        return self._running(passes, is_checked=len(micro_batches) == 1)

    @contextmanager
    def evaluating(self, passes: Passes) -> Iterator[None]:
        with self._running(passes):
            yield
        if passes.may_be_redone and self._error_sync.check(self.was_cut_short)[0]:
            self.expect_redo()
            raise PassesCutShort

    def new_pass(self, is_last: bool = False, stage: int = 0) -> Pass:
        pattern = self._patterns.setdefault((self._kind, stage), _CallPattern({self._rests[stage]: None}))
        return _Graph(self, pattern, is_last, self._new_token())

    def run(self, passes: Passes, micro: MicroBatch, is_last: bool) -> None:
        through = self.new_pass(is_last)
        try:
            passes.forward_and_backward(micro, through)
        except OffSchedule:
            self.was_cut_short = True
            through.backward(None)  # the other ranks need this one in theirs

    def run_forward(self, passes: Passes, micro: MicroBatch) -> None:
        try:
            super().run_forward(passes, micro)
        except OffSchedule:
            self.was_cut_short = True

    def catch_up(self) -> None:
        if self._graph and self._graph.order:
            self._graph.order.catch_up()

    def expect_redo(self) -> None:
        self._settled.discard(self._kind)

    @contextmanager
    def _running(self, passes: Passes, is_checked: bool = False) -> Iterator[None]:
        kind, self.was_cut_short = passes.kind, False
        self._kind, self._is_checked = kind, is_checked or not (passes.may_be_redone and kind in self._settled)
        try:
            yield
        finally:
            self._graph = None
            for unit in self._units:
                unit.show(unit.sharded)
        if passes.may_be_redone and self._can_redo and not (self._is_pipeline and self._has_idle_blocks(kind)):
            self._settled.add(kind)
        self._report_held()

    def _report_held(self) -> None:
        for use in set(filter(None, self._causes.values())):
            units = [unit for unit, cause in self._causes.items() if cause is use]
            self._causes |= dict.fromkeys(units)
            size = sum(math.prod(proxy.shape) for unit in units for proxy in unit.proxies)
            warn(
                int(not self._warns),
                f"{_CAUSES[use]}, so {self.name} keeps {listing((unit.name for unit in units), 3)} whole for all of "
                f"each micro-batch. It is the same run, but each rank then holds up to {size:,} more weights, and "
                "their gradients.",
            )

    def _has_idle_blocks(self, kind: str) -> bool:
        own = [pattern for (other, _), pattern in self._patterns.items() if other == kind]
        return len({_unpack(call)[0] for pattern in own for call in pattern.schedule}) < len(self._blocks)

    # The forward

    def forward(self, graph: _Graph, work: Work) -> Tensor:
        pattern, totals = graph.pattern, []
        is_checked = self._is_checked or pattern.needs_checks
        # A pipeline's stage cannot be cut short, as the next one waits for its output.
        order = CallOrder(pattern.schedule, self._ranks, partial(self._serve, graph), is_checked, not self._is_pipeline)

        def run() -> Tensor:
            for unit in pattern.held:
                self._gather_held(unit)
            with suppress(OffSchedule):
                totals.append(work())
            order.end()
            # A rank cannot take part in another's recomputation, so that must need no collective.
            recomputed = graph.pending if graph.has_long_checkpoint else graph.reentrant
            for unit in recomputed if order.ranks_differ else ():
                self._make_held(graph, unit, Use.UNEVEN_RECOMPUTATION)
            pattern.needs_checks |= bool(recomputed) or (self._is_pipeline and order.ranks_differ)
            return graph.token.clone()

        self._graph, graph.order = graph, order
        for unit in self._blocks:
            unit.show(unit.proxies)
        try:
            with self._writes.watching((), takes_more=True):
                graph.token = self._run_forward(run)
        finally:
            graph.order = graph.checkpoint = None
            for unit in self._blocks:
                unit.show(unit.whole if unit in pattern.held else unit.sharded)
        for unit in pattern.held:
            unit.keep_flags()
        if not totals:
            raise OffSchedule
        return totals[0]

    def _begin_call(self, number: int, inputs: Any) -> Callable[[Any], Any]:
        """Gives what is to be called with the block's output, or with None after an error."""
        graph, unit = self._graph, self._blocks[number]
        if graph is None or graph.order is None:
            return self._begin_call_in_backward(graph, unit)
        if graph.opened and graph.opened[0] is unit:
            return _unchanged
        is_reentrant = is_inside_function() and graph.token.requires_grad
        if is_transformed() or is_backward():
            self.hold(unit, Use.INNER_BACKWARD)
        elif graph.opened:
            self.hold(unit, Use.READ)
        elif is_reentrant and not self.follows_reentrance:
            self.hold(unit, Use.UNEVEN_RECOMPUTATION)
        if unit in graph.pattern.held:
            return _unchanged
        has_graph = torch.is_grad_enabled() and any(t.requires_grad for t in (*unit.sharded, *_tensors_in(inputs)))
        use = Use.CALL if has_graph else Use.REENTRANT_CALL if is_reentrant else Use.CALL_WITHOUT_GRAD
        before, graph.checkpoint = graph.checkpoint, saved_tensor_hook()
        if has_graph and before and before is graph.checkpoint:
            use = Use.CALL_IN_LONG_CHECKPOINT
        graph.order.request(call := self._pack(unit, use))
        self._begin(graph, call)
        return torch.compiler.disable(partial(self._end_call, graph, unit, graph_nodes_so_far()))

    def _end_call(self, graph: _Graph, unit: Unit, nodes_before: int, output: Any) -> Any:
        # Its weights are frozen, and it has got a tensor that needs a gradient in some other way than as an argument.
        has_unforeseen_graph = graph.opened == (unit, False) and graph_nodes_so_far() > nodes_before
        self._close(graph)
        tensors = [tensor for tensor in _tensors_in(output) if tensor.requires_grad]
        if has_unforeseen_graph and tensors and torch.is_grad_enabled():
            self.hold(unit, Use.READ)
        on_inner_backward = partial(Gathering._on_output_gradient, weakref.proxy(self), unit)
        for tensor in tensors:
            tensor.register_hook(on_inner_backward)
        return output

    def _on_output_gradient(self, unit: Unit, _gradient: Tensor) -> None:
        self.hold(unit, Use.INNER_BACKWARD)

    def _fetch(self, number: int, index: int) -> Tensor:
        self.hold(self._blocks[number], Use.READ)
        return self._blocks[number].whole[index]

    def hold(self, unit: Unit, use: Use) -> None:
        """Does nothing outside a forward."""
        graph = self._graph
        if graph is None or graph.order is None or unit in graph.pattern.held:
            return
        with outside_transforms():
            if graph.opened:  # on the other ranks that call may be over, so it ends here too, and its unit is held
                outer = graph.opened[0]
                self._close(graph)
                self.hold(outer, use)
            graph.order.request(call := self._pack(unit, use))
            self._begin(graph, call)

    def _serve(self, graph: _Graph, call: int) -> None:
        self._begin(graph, call)
        self._blocks[_unpack(call)[0]].on_skip()
        self._close(graph)

    def _begin(self, graph: _Graph, call: int) -> None:
        """All ranks do this for the same calls, in the same order."""
        number, use, is_autocast = _unpack(call)
        if (unit := self._blocks[number]) in graph.pattern.held:
            return
        if use >= Use.READ:
            self._make_held(graph, unit, use)
            return
        unit.is_autocast &= is_autocast
        graph.pending[unit] += use != Use.CALL_WITHOUT_GRAD
        if use == Use.REENTRANT_CALL:
            graph.reentrant[unit] = None
        graph.has_long_checkpoint |= use == Use.CALL_IN_LONG_CHECKPOINT
        self._open(graph, unit, has_graph=use in (Use.CALL, Use.CALL_IN_LONG_CHECKPOINT))

    def _open(self, graph: _Graph, unit: Unit, has_graph: bool) -> None:
        with torch.set_grad_enabled(has_graph):
            token = unit.open(graph.token)
        if has_graph:
            token.register_hook(partial(_call_weakly, weakref.ref(graph), Gathering._leave_backward, unit))
            graph.token = token
        graph.opened = unit, has_graph
        unit.show(unit.whole)

    def _close(self, graph: _Graph) -> None:
        if graph.opened is None:
            return
        (unit, has_graph), graph.opened = graph.opened, None
        if has_graph:
            enter = partial(_call_weakly, weakref.ref(graph), Gathering._enter_backward, unit, graph.latest)
            with torch.enable_grad():
                graph.token, graph.latest = unit.close(graph.token, enter), unit
        else:
            unit.free()
        unit.show(unit.proxies if graph.order else unit.sharded)

    def _make_held(self, graph: _Graph, unit: Unit, use: Use) -> None:
        graph.pattern.held[unit] = None
        self._causes.setdefault(unit, use)
        self._gather_held(unit)

    def _gather_held(self, unit: Unit) -> None:
        with torch.no_grad():
            unit.hold()
        unit.show(unit.whole)
        self._writes.include(unit.places)

    def _pack(self, unit: Unit, use: Use) -> int:
        device = self._device.type
        is_autocast = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) == self._dtype
        return (self._blocks.index(unit) * len(Use) + use) * 2 + is_autocast

    def _new_token(self) -> Tensor:
        return torch.zeros((), device=self._device, requires_grad=torch.is_grad_enabled())

    # The backward pass

    def backward(self, graph: _Graph, total: Tensor | None, roots: Roots) -> None:
        self._graph, held = graph, graph.pattern.held
        for unit in held:  # in a pipeline, another micro-batch's backward pass may have freed them
            self._gather_held(unit)
        if total is not None and total.requires_grad:
            roots = [(total, None), *roots]

        def unreduced() -> list[Unit]:
            return [*held, *(unit for unit, calls in graph.pending.items() if calls and unit not in held)]

        self._run_backward([*roots, (graph.token, None)], unreduced, graph.is_last)
        for unit in unreduced():
            unit.show(unit.sharded)
        self._graph = None

    def _enter_backward(self, graph: _Graph, unit: Unit, following: Unit | None) -> None:
        graph.entered[unit] = True
        unit.enter_backward(following)
        unit.show(unit.whole)

    def _leave_backward(self, graph: _Graph, unit: Unit) -> None:
        graph.entered[unit] = False
        if unit not in graph.pattern.held:
            # Only the last reduces, so the order of sums does not depend on the calls that other ranks have made.
            graph.pending[unit] -= 1
            unit.leave_backward(not graph.pending[unit], graph.is_last)
            unit.show(unit.sharded)

    def _begin_call_in_backward(self, graph: _Graph | None, unit: Unit) -> Callable[[Any], Any]:
        """For a checkpoint of the user's. That of a single block needs nothing, unless it is reentrant."""
        if graph and (unit in graph.pattern.held or graph.entered.get(unit)):
            return _unchanged
        if not (graph and unit in graph.reentrant and unit not in graph.entered and torch.is_grad_enabled()):
            unit.gather()  # and it stays so until its own turn, or the end of the backward pass
            unit.show(unit.whole)
            return _unchanged
        # That checkpoint runs a backward pass of its own from the outputs, so a new token is added to those.
        graph.token, graph.latest = self._new_token(), None
        self._open(graph, unit, has_graph=True)

        def end_call(output: Any) -> Any:
            self._close(graph)
            return map_tensors(lambda tensor: tensor + graph.token if tensor.requires_grad else tensor, output)

        return end_call


def _around(begin_call: Callable[[Any], Callable[[Any], Any]], forward: Forward) -> Forward:
    begin_call = torch.compiler.disable(begin_call)

    def gathered_forward(*args: Any, **kwargs: Any) -> Any:
        end_call = begin_call((args, kwargs))
        try:
            output = forward(*args, **kwargs)
        except Exception:
            end_call(None)
            raise
        return end_call(output)

    return torch.compiler.disable(gathered_forward, recursive=False)


def _call_weakly(graph: "weakref.ref[_Graph]", method: Callable[..., None], *arguments: Any) -> None:
    """A hook on a token, whose last argument is the gradient. A strong reference would be a cycle through autograd."""
    if own := graph():
        method(own.gathering, own, *arguments[:-1])


def _unpack(call: int) -> tuple[int, Use, bool]:
    number, use = divmod(call // 2, len(Use))
    return number, Use(use), bool(call % 2)


def _tensors_in(values: Any) -> list[Tensor]:
    leaves = tree_leaves(values)
    leaves += tree_leaves([vars(leaf) for leaf in leaves if is_dataclass(leaf) and hasattr(leaf, "__dict__")])
    return [leaf for leaf in leaves if isinstance(leaf, Tensor) and not isinstance(leaf, Proxy)]


def _unchanged(output: Any) -> Any:
    return output
