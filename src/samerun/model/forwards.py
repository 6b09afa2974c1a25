"""Wraps the `forward` of modules for a while, without replacing the modules."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import reduce
from typing import Any

from torch import nn

Forward = Callable[..., Any]


class Forwards:
    """Replacements for modules' `forward`, in place only while samerun runs the model.

    No module is wrapped, so every name stays the user's. Between steps the model is the plain one,
    which can be copied, pickled and sampled from.
    """

    def __init__(self) -> None:
        self._wrappers: dict[nn.Module, list[Callable[[Forward], Forward]]] = defaultdict(list)
        self._forwards: dict[nn.Module, Forward] = {}
        self.scope: Callable[[], AbstractContextManager[object]] = nullcontext
        """Is entered for as long as they are in place."""

    def wrap(self, module: nn.Module, wrapper: Callable[[Forward], Forward]) -> None:
        """Later wrappers go around earlier ones. All are applied at first use, and so see what a layout has done."""
        self._wrappers[module].append(wrapper)
        self._forwards = {}

    @contextmanager
    def installed(self) -> Iterator[None]:
        if not self._forwards:
            for module, wrappers in self._wrappers.items():
                self._forwards[module] = reduce(lambda forward, wrapper: wrapper(forward), wrappers, module.forward)
        own = {module: vars(module)["forward"] for module in self._forwards if "forward" in vars(module)}
        for module, forward in self._forwards.items():
            vars(module)["forward"] = forward
        try:
            with self.scope():
                yield
        finally:
            for module in self._forwards:
                del vars(module)["forward"]
            for module, forward in own.items():
                vars(module)["forward"] = forward
