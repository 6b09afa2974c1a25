"""Finds the module in which a step's first NaN or infinity arises."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from samerun.data.batches import map_tensors
from samerun.distributed.cpu_group import CpuGroup
from samerun.internals.core import is_backward
from samerun.model.layers import is_experts


class Finding(NamedTuple):
    module: str
    is_gradient: bool
    was_given: bool
    """Whether what went into the module was not finite either, so that the cause lies in code outside any module."""
    time: int


class Watcher:
    """Looks at each module's output, and at what each node of the backward pass gives. That is a GPU sync for each.

    A node belongs to the innermost module in whose forward it was made. Unlike a module's backward hook, this works
    with operators that change an output in place.

    Under cp and ep such a value soon reaches other ranks, so their clocks must agree. They count the changes from one
    module to the next, as a rank's nodes depend on its padding, and the calls within a layer of experts on its tokens.
    """

    def __init__(self) -> None:
        self._findings: dict[bool, Finding] = {}
        self._time, self._place = 0, ""
        self._experts_around: dict[str, str] = {}
        """For each module within a layer of experts, the name of that layer."""
        self._open: list[tuple[str, bool]] = []
        """The modules whose forward has begun, each with whether its input was not finite."""
        self._nodes: set[Any] = set()

    @contextmanager
    def watching(self, model: nn.Module) -> Iterator[None]:
        with ExitStack() as stack:
            stack.callback(self._nodes.clear)
            for name, module in model.named_modules():
                if is_experts(module):
                    self._experts_around |= {inner: name for inner, _ in module.named_modules(prefix=name)}
                if not isinstance(module, torch.jit.ScriptModule):  # which takes no hooks
                    enter = partial(self._enter, name or type(module).__name__)
                    stack.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True))
                    stack.enter_context(module.register_forward_hook(self._leave, always_call=True))
            yield

    def first(self, ranks: CpuGroup, has_stages: bool) -> Finding | None:
        """Over all ranks. A pipeline's stages have their own clocks, but each passes what it finds on to the next."""
        found = [one for own in ranks.gather([*self._findings.values()]) for one in own]

        def order(one: Finding) -> tuple[int, ...]:
            is_within_experts = self._experts_around.get(one.module, one.module) != one.module
            return (
                (one.is_gradient, one.was_given) if has_stages else (one.is_gradient, one.time, not is_within_experts)
            )

        return min(found, key=order, default=None)

    def _enter(self, name: str, _module: nn.Module, args: Any, kwargs: Any) -> None:
        if not is_backward():  # else it is a recomputation
            inputs = _tensors_in((args, kwargs))
            self._claim(inputs)
            self._open.append((name, any(map(_is_bad, inputs))))

    def _leave(self, _module: nn.Module, _args: Any, output: Any) -> None:
        if not is_backward():
            self._claim(outputs := _tensors_in(output))
            name, was_given = self._open.pop()
            self._note(name, False, any(map(_is_bad, outputs)), was_given)

    def _claim(self, tensors: list[Tensor]) -> None:
        waiting: list[Any] = [tensor.grad_fn for tensor in tensors]
        while waiting:
            node = waiting.pop()
            if node is not None and node not in self._nodes and not hasattr(node, "variable"):
                self._nodes.add(node)
                waiting += [parent for parent, _ in node.next_functions]
                if self._open:
                    node.register_hook(partial(self._after_node, self._open[-1][0]))

    def _after_node(self, name: str, made: Any, given: Any) -> None:
        is_bad, was_given = (any(not _local(t).isfinite().all() for t in _tensors_in(some)) for some in (made, given))
        self._note(name, True, is_bad, was_given)

    def _note(self, name: str, is_gradient: bool, is_bad: bool, was_given: bool) -> None:
        if (place := self._experts_around.get(name, name)) != self._place:
            self._time, self._place = self._time + 1, place
        if is_bad:
            self._findings.setdefault(is_gradient, Finding(name, is_gradient, was_given, self._time))


def _tensors_in(nest: Any) -> list[Tensor]:
    found: list[Tensor] = []

    def take(tensor: Tensor) -> Tensor:
        if tensor.is_floating_point() and tensor.layout == torch.strided and tensor.element_size() > 1:
            found.append(tensor)
        return tensor

    map_tensors(take, nest)
    return found


def _local(tensor: Any) -> Tensor:
    return tensor.detach().to_local() if hasattr(tensor, "to_local") else tensor.detach()


def _is_bad(tensor: Tensor) -> bool:
    """An attention mask has -inf by design, and no gradient."""
    values = _local(tensor)
    return bool((~values.isfinite() if tensor.requires_grad else values.isnan() | values.isposinf()).any())
