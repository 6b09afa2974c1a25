"""Pickles a function for another process, with what a notebook or a script has defined, and then its result.

cloudpickle sends such classes and functions by value. `torch.save` drives it, so that views of one tensor, such as a
list of its rows, do not each take a copy of the whole.
"""

import inspect
import io
import marshal
import pickle
import sys
from collections.abc import Callable, Hashable, Mapping
from types import CodeType, FunctionType, SimpleNamespace
from typing import IO, Any

import cloudpickle
import torch

Definitions = Mapping[Hashable, Any]
"""Classes and functions that two processes both have, under the same keys.

A result refers to them by key. Had a class come back by value, cloudpickle would replace the methods of the original
with copies that no longer see the notebook's variables.
"""


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):  # cloudpickle would drop the name of its file, which a traceback needs
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


def dump_function(function: Callable[..., Any], file: IO[bytes]) -> Definitions:
    met: list[Any] = []

    class Pickler(_Pickler):
        def reducer_override(self, value: Any) -> Any:
            if isinstance(value, type | FunctionType):
                met.append(value)
            return super().reducer_override(value)

    _dump((function, met), file, Pickler)  # `met` is complete by the time that its turn comes
    return dict(enumerate(met))


def load_function(data: bytes) -> tuple[Callable[..., Any], Definitions]:
    function, met = loads(data, {})
    for value in met:  # where plain pickle looks for them, as when a loader's worker sends a sample
        if value.__module__ == "__main__" and value.__qualname__.isidentifier():
            setattr(sys.modules["__main__"], value.__qualname__, value)
    return function, dict(enumerate(met))


def definitions_of_main() -> Definitions:
    """For processes that all run the same script."""
    return {
        name: value
        for name, value in vars(sys.modules["__main__"]).items()
        if isinstance(value, type | FunctionType) and (value.__module__, value.__qualname__) == ("__main__", name)
    }


def dumps(value: Any, definitions: Definitions) -> bytes:
    keys = {id(definition): key for key, definition in definitions.items() if definition is not _definition}

    class Pickler(_Pickler):
        def reducer_override(self, value: Any) -> Any:
            return (_definition, (keys[id(value)],)) if id(value) in keys else super().reducer_override(value)

    _dump(value, file := io.BytesIO(), Pickler)
    return file.getvalue()


def loads(data: bytes, definitions: Definitions) -> Any:
    """Tensors that were on a GPU come to this process's own."""

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            found = super().find_class(module, name)
            return definitions.__getitem__ if found is _definition else found

    def place(storage: Any, location: str) -> Any:
        return storage.cuda() if location.startswith("cuda") else None

    module = SimpleNamespace(__name__=__name__, Unpickler=Unpickler)
    return torch.load(io.BytesIO(data), place, module, weights_only=False)


def unpicklable_variable(function: object, depth: int = 4) -> str | None:
    """The name of one that the function uses, or that the functions which it calls do."""
    if not (isinstance(function, FunctionType) and depth):
        return None
    used = inspect.getclosurevars(function)
    for name, value in {**used.globals, **used.nonlocals}.items():
        try:
            dumps(value, {0: function})
        except Exception:
            return unpicklable_variable(value, depth - 1) or name
    return None


def _dump(value: Any, file: IO[bytes], pickler: type) -> None:
    torch.save(value, file, SimpleNamespace(__name__=__name__, Pickler=pickler), pickle.HIGHEST_PROTOCOL)


def _definition(key: Hashable) -> Any:
    """Only its name is used: `loads` looks the key up in its place."""
