"""What a run compiles, and how it keeps the choice of graph independent of what the process ran before.

Two graphs of one function may round differently, so a resumed run must pick the graphs that the unbroken one does.
Left alone, `torch.compile` goes by history: it generalises over all the shapes that it has seen of a function, prefers
its newest graph, and stops compiling after eight. Here each run and each kind of pass has its own graphs, a function's
first call is compiled for its exact shapes, and the oldest graph that fits is used.
"""

import itertools
import os
import shutil
import sys
import sysconfig
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import cache, wraps
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

import torch
from torch import nn

from samerun.errors import InputError
from samerun.internals.core import compiler_settings, has_triton

P = ParamSpec("P")
T = TypeVar("T")

_SPARE_GRAPHS = 8
_GRAPHS_A_MODULE = 2
"""A block may have a constant of its own, such as its drop-path rate, and then needs a static and a dynamic graph."""
_NUMBERS = itertools.count()


class Compiler:
    def __init__(self, is_on: bool, cache_tag: str = "") -> None:
        """`is_on` is the setting `compile`. `cache_tag` names whatever else changes what the compiler traces."""
        self.is_on = is_on
        self._cache_tag = f"samerun{cache_tag}"
        """Never empty, since the compile cache cannot see what `internals/inductor.py` changes in Inductor."""
        self._modules = 0
        self._kind: Hashable = None
        self._callers: dict[Hashable, dict[Hashable, Callable[..., Any]]] = {}
        """By kind of pass, and by family of function."""
        self._called: set[Hashable] = set()

    def wrapper_for(self, module: nn.Module) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
        """Modules of one class and size share their graphs. By class alone, a ResNet would get a slow dynamic one."""
        self._modules += 1
        family: Any = type(module), tuple(tuple(parameter.shape) for parameter in module.parameters())
        return lambda forward: lambda *args, **kwargs: self.call(family, forward, args, kwargs)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Enter it around all passes of a step or an evaluation."""
        global _active
        outer, _active = _active, self
        try:
            yield
        finally:
            _active = outer

    def begin_pass(self, kind: Hashable) -> None:
        """Passes of one kind share their graphs. Call it before a backward pass too, which may recompute a block."""
        self._kind = kind

    def call(self, family: Hashable, function: Callable[..., T], args: tuple[Any, ...], kwargs: dict[str, Any]) -> T:
        if torch.compiler.is_compiling():
            return function(*args, **kwargs)
        callers = self._callers.setdefault(self._kind, {})
        if family not in callers:
            callers[family] = _new_caller()
        # The code after a graph break is shared by all kinds of pass.
        limit = len(self._callers) * (_SPARE_GRAPHS + _GRAPHS_A_MODULE * self._modules)
        is_first = (use := (function, self._kind, torch.is_grad_enabled())) not in self._called
        self._called.add(use)
        with compiler_settings(limit, is_static=is_first, cache_tag=self._cache_tag):
            return callers[family](function, *args, **kwargs)


_OUTSIDE_RUNS = Compiler(is_on=False)
_active: Compiler | None = None
"""Not a `ContextVar`, since autograd recomputes blocks on its own threads."""


def run_compiles() -> bool:
    return torch.compiler.is_compiling() or (_active is not None and _active.is_on)


def compiled_with_run(function: Callable[P, T]) -> Callable[P, T]:
    """For a part of a loss, which lies outside the blocks: it is compiled in a run that compiles those."""
    compiled = always_compiled(function)

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        return (compiled if run_compiles() else function)(*args, **kwargs)

    return call


def always_compiled(function: Callable[P, T]) -> Callable[P, T]:
    """For code that is a fused kernel only when it is compiled, by itself or as a part of its block."""

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        if torch.compiler.is_compiling():
            return function(*args, **kwargs)
        return (_active or _OUTSIDE_RUNS).call(function, function, args, kwargs)

    return call


def _new_caller() -> Callable[..., Any]:
    from samerun.internals.inductor import inductor_options

    def call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    # The compiler keeps its graphs by code object, and the shapes that it has seen by that object's name.
    call.__code__ = call.__code__.replace(co_name=f"call_{next(_NUMBERS)}")
    return torch.compile(call, options=inductor_options())


_CPU_COMPILER = "clang++" if sys.platform == "darwin" else "g++"
"""Inductor looks for no other."""


def require_toolchain(device_type: str) -> None:
    if lack := missing_tool(device_type):
        raise InputError(f"compile needs {lack}.\nInstall that, or set compile to false.", "compile")


@cache
def missing_tool(device_type: str) -> str | None:
    """What `torch.compile` lacks here. For a CPU it builds C++. For a GPU, Triton builds its launchers from C."""
    is_gpu = device_type == "cuda"
    language, variable, usual = ("C", "CC", ("gcc", "clang")) if is_gpu else ("C++", "CXX", (_CPU_COMPILER,))
    names = [os.environ[variable]] if variable in os.environ else usual
    if not any(map(shutil.which, names)):
        return f"a {language} compiler, but {' or '.join(names)} is not found (set {variable} to use another)"
    if not (is_gpu or shutil.which("openssl")):
        return "the program openssl, with which PyTorch hashes its C++ headers"
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return "Python's header files, as in the package python3-dev"
    if is_gpu and not has_triton():
        return "the package triton, and a GPU that it supports"
    return None
