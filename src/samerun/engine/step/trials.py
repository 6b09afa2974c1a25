"""For forwards that are no part of the run: they leave no trace, and can be made to treat each sample by itself."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from samerun.engine.step.counting import CountWatcher
from samerun.internals.core import (
    TorchDispatchMode,
    arguments_of,
    buffer_slots,
    forward_hook_slots,
    storage_id,
    tree_leaves,
)
from samerun.model.attributes import Attributes
from samerun.model.batchnorm import batchnorms
from samerun.model.catalog import modules_with_extra_state

_MODULES_OWN = frozenset(vars(nn.Module()))
_MOST_CONSTANTS = 10_000
"""After so many, random numbers are real again, so that rejection sampling ends."""


def mark_state(roots: Sequence[nn.Module], known: Attributes) -> Callable[[], None]:
    """Returns a function that undoes what forwards do to the modules' buffers, attributes and extra state.

    `known.mark` is cheap enough for every step, as it covers only data that has been seen to change. This adds the
    rest: saved buffers, forward hooks, objects that are no data, and attributes that have not changed so far.
    """
    undo_known = known.mark()
    modules = [module for root in roots for module in root.modules()]
    attributes = [value for module in modules for key, value in vars(module).items() if key not in _MODULES_OWN]
    containers: list[Any] = [*map(vars, modules), *map(buffer_slots, modules)]
    containers += [value for value in attributes if type(value) in (list, dict, set)]
    # Transformers hooks its layers in a forward, and notes that in a flag. Without the flag it would hook them twice.
    containers += map(forward_hook_slots, modules)
    contents = [container.copy() for container in containers]
    buffers = [value for module in modules for value in buffer_slots(module).values()]
    tensors = {value: value.detach().clone() for value in (*attributes, *buffers) if _is_ordinary(value)}
    extra = [(m, copy.deepcopy(m.get_extra_state())) for root in roots for _, m in modules_with_extra_state(root)]

    def undo() -> None:
        undo_known()
        for container, content in zip(containers, contents, strict=True):
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(content)
        for tensor, values in tensors.items():
            if (tensor.shape, tensor.dtype) != (values.shape, values.dtype):
                tensor.data = values
            elif not torch.equal(tensor, values):
                tensor.data.copy_(values)
        for module, state in extra:
            module.set_extra_state(state)

    return undo


def _is_ordinary(value: object) -> TypeGuard[Tensor]:
    if not (isinstance(value, Tensor) and type(value) in (Tensor, nn.Parameter)):
        return False
    return value.layout == torch.strided and not (value.is_meta or value.is_quantized)


@contextmanager
def samples_apart(model: nn.Module, watcher: CountWatcher | None = None) -> Iterator[set[torch.dtype]]:
    """No sample's result then depends on its place in the batch or, through BatchNorm, on the others.

    Random numbers are constants, and parameters that are changed are put back at the end. `watcher` follows every
    scalar. It yields the dtypes that were computed in.
    """
    norms = [norm for norm in batchnorms(model) if norm.training]
    parameters = {tensor: tensor.data for tensor in model.parameters() if _is_ordinary(tensor)}
    operators = _Operators({storage_id(tensor) for tensor in parameters})
    for norm in norms:
        norm.training = False
    try:
        with torch.compiler.set_stance("force_eager"), _Functions(watcher), operators:
            yield operators.dtypes
    finally:
        for norm in norms:
            norm.training = True
        for tensor, values in reversed(operators.overwritten):
            tensor.data.copy_(values)
        for tensor, data in parameters.items():
            if storage_id(tensor) != storage_id(data):
                tensor.data = data


class _Functions(TorchFunctionMode):
    def __init__(self, watcher: CountWatcher | None) -> None:
        super().__init__()
        self._watcher = watcher

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is functional.batch_norm and kwargs.get("training"):  # it has no running statistics to use
            ones = args[0].new_ones(args[0].shape[1], dtype=torch.promote_types(args[0].dtype, torch.float32))
            args, kwargs = (args[0], 0 * ones, ones), kwargs | {"training": False}
        result = func(*args, **kwargs)
        is_scalar = type(result) is Tensor and not result.ndim and result.is_floating_point()
        if self._watcher and is_scalar and getattr(func, "__name__", "") in ("mean", "sum", *_LOSSES):
            self._watcher.follow(result)
        return result


_LOSSES = [name for name in vars(functional) if name.endswith(("_loss", "_div")) or name.startswith("binary_cross")]


class _Operators(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, storages: set[int]) -> None:
        super().__init__()
        self.dtypes: set[torch.dtype] = set()
        self.overwritten: list[tuple[Tensor, Tensor]] = []
        self._storages, self._constants = storages, 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not hasattr(func, "tags"):
            return func(*args, **kwargs)
        formals = arguments_of(func)
        named = dict(zip((formal.name for formal in formals), args, strict=False)) | kwargs
        for formal in formals:
            for tensor in tree_leaves(named.get(formal.name)) if formal.is_write else ():
                if _is_ordinary(tensor) and storage_id(tensor) in self._storages:
                    self.overwritten.append((tensor, tensor.clone()))
        if torch.Tag.nondeterministic_seeded in func.tags and self._constants < _MOST_CONSTANTS:
            self._constants += 1
            return _constant_for(func, named, len(args))
        if isinstance(result := func(*args, **kwargs), Tensor):
            self.dtypes.add(result.dtype)
        return result


def _constant_for(func: Any, named: dict[str, Any], positional: int) -> Any:
    """A typical value everywhere, and no dropout."""
    name = func.overloadpacket.__name__.strip("_").removesuffix("_like")
    off = {"generator": None, "dropout_p": 0.0, "dropout": 0.0} | ({"p": 0.0} if name == "native_dropout" else {})
    named = {key: off.get(key, value) for key, value in named.items()}
    result = func(*[*named.values()][:positional], **dict([*named.items()][positional:]))
    if name == "randperm":
        return result.copy_(result.sort().values)
    if name == "multinomial":
        return result.copy_(named["self"].argmax(-1, keepdim=True))
    if name in ("randn", "normal"):
        value = named.get("mean", 0.0) + 0.5 * named.get("std", 1.0)
    elif name in ("rand", "uniform"):
        value = 0.4 * named.get("from", 0.0) + 0.6 * named.get("to", 1.0)
    elif name in ("randint", "random"):
        value = (named.get("low", named.get("from", 0)) + (named.get("high", named.get("to")) or 1)) // 2
    elif name in ("bernoulli", "exponential", "poisson", "standard_gamma"):
        value = 1
    else:
        return result
    return result.copy_(value) if isinstance(value, Tensor) else result.fill_(value)
