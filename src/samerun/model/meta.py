"""Meta parameters: a model that is built without weights, and how it gets their values once it is sharded."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from samerun.device.memory import release_freed_memory
from samerun.device.randomness import Generators
from samerun.distributed.cpu_group import CpuGroup
from samerun.errors import InputError, listing
from samerun.internals.core import buffer_slots, child_slots, makes_tensors, parameter_slots, shallow_copy, version_of
from samerun.model.initializers import (
    Call,
    Initialize,
    WriteLog,
    default_calls,
    init_weights_calls,
    initializers,
    reset_calls,
)
from samerun.model.weights import Weights
from samerun.tensors.lazy import LazyTensor
from samerun.tensors.meta import MetaModel, parameters_on_meta, placeholder, replace_meta_parameters
from samerun.tensors.proxies import ParameterExtras
from samerun.tensors.shards import Shard


@dataclass(frozen=True)
class MetaParameters:
    names: frozenset[str] = frozenset()
    lazy_tensors: Callable[[], Mapping[str, LazyTensor]] | None = None
    copies: Mapping[str, str] = field(default_factory=dict)
    not_from_init: Sequence[str] = ()

    @torch.no_grad()
    def fill(self, weights: Weights, loaded: Collection[str], ranks: CpuGroup) -> None:
        """Fill those that `init.path` has not `loaded`. All ranks call it, and each reads only its own shards."""
        if not self.names:
            return
        shards = weights.shards()

        def read() -> None:
            for name, tensor in self.lazy_tensors().items() if self.lazy_tensors else ():
                if name in shards and name in self.names and name not in loaded:
                    tensor.read_into(shards[name])

        if self.names.difference(loaded, self.copies):
            ranks.on_each(read)
        for name, original in self.copies.items():
            if name in self.names and name not in loaded:
                ours, theirs = shards.get(name), shards.get(original)
                is_alike = ours and theirs and (ours.offset, ours.local.shape) == (theirs.offset, theirs.local.shape)
                if ranks.largest([not is_alike])[0]:
                    whole = weights.gather(original, theirs)
                    if ours:
                        ours.fill_from(whole)
                elif ours and theirs:
                    ours.local.copy_(theirs.local)
        weights.changed()
        release_freed_memory()


def from_meta(model: nn.Module, build: Callable[[], Any] | None, initialize: Initialize | None, seed: int) -> MetaModel:
    """Give the meta parameters placeholders, and the meta buffers their real values.

    `build` builds the model again, if it came from a function.
    """
    lacking = {prefix: module for prefix, module, slots, _ in _meta_state(model) if slots is buffer_slots(module)}
    if build and any(_meta_state(model)):
        Generators(seed).seed_plainly()
        with _OnCpu(), parameters_on_meta():
            twin = dict(build().named_modules())
        for prefix, _, slots, key in list(_meta_state(model)):
            slots[key] = getattr(twin[prefix], key)
    for prefix, module in lacking.items():
        if initialize or any(tensor.is_meta for tensor in module.buffers(recurse=False)):
            _initialize_buffers(prefix, module, initialize, seed)
    skeletons: dict[nn.Module, nn.Module] = {}
    _skeleton(model, skeletons)
    owners = {name: skeletons[module] for name, module in model.named_modules(remove_duplicate=False)}
    writes = {name: version_of(tensor) for name, tensor in model.named_parameters() if tensor.is_meta}
    names: dict[Tensor, list[str]] = {}
    for name, tensor in model.named_parameters(remove_duplicate=False):
        names.setdefault(tensor, []).append(name)
    ties = {first: others for first, *others in names.values()}
    extras, placeholders = ParameterExtras(model), replace_meta_parameters(model)
    extras.transfer(model)
    return MetaModel(model, placeholders, lambda: _initialized(owners, writes, ties, build, initialize, seed))


class _OnCpu(TorchFunctionMode):
    """Redirects the meta device to the CPU, to learn the values that the constructor gives to buffers."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if makes_tensors(func) and str(kwargs.get("device") or "meta") == "meta":
            kwargs = kwargs | {"device": "cpu"}
        elif func is Tensor.to and "meta" in map(
            str, [a for a in (*args[1:], kwargs.get("device")) if not torch.is_tensor(a)]
        ):
            dtypes = [value for value in (*args[1:], kwargs.get("dtype")) if isinstance(value, torch.dtype)]
            return args[0].to(dtypes[0]) if dtypes else args[0]
        return func(*args, **kwargs)


def _meta_state(model: nn.Module) -> Iterator[tuple[str, nn.Module, dict[str, Any], str]]:
    """The meta tensors among buffers and plain attributes."""
    for prefix, module in model.named_modules():
        for slots in buffer_slots(module), vars(module):
            yield from (
                (prefix, module, slots, k) for k, value in slots.items() if torch.is_tensor(value) and value.is_meta
            )


def _skeleton(module: nn.Module, made: dict[nn.Module, nn.Module]) -> nn.Module:
    """A copy with nothing but meta tensors, so that each module can be filled on its own."""
    if module not in made:
        clone = made[module] = shallow_copy(module)
        for slots in parameter_slots(clone), buffer_slots(clone):
            slots.update({key: _on_meta(tensor) for key, tensor in slots.items() if tensor is not None})
        children = child_slots(clone)
        children.update({key: _skeleton(child, made) for key, child in children.items() if child is not None})
    return made[module]


def _on_meta(tensor: Tensor) -> Any:
    meta = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
    return nn.Parameter(meta, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else meta


def _initialize_buffers(prefix: str, module: nn.Module, initialize: Initialize | None, seed: int) -> None:
    """It cannot wait until weights are loaded, since no checkpoint has the non-persistent buffers."""
    own = {key: tensor for key, tensor in buffer_slots(module).items() if tensor is not None}
    given = {key: tensor.clone() for key, tensor in own.items() if not tensor.is_meta}
    buffer_slots(module).update(_fill(prefix, [_skeleton(module, {})], own.keys() - given, given, initialize, seed))


def _initialized(
    skeletons: Mapping[str, nn.Module],
    versions: Mapping[str, int],
    ties: Mapping[str, Sequence[str]],
    build: Callable[[], Any] | None,
    initialize: Initialize | None,
    seed: int,
) -> dict[str, LazyTensor]:
    """`versions` has how often the constructor wrote to each parameter, and `ties` its other names."""
    keys: dict[str, list[str]] = {}
    for name in versions:
        prefix, _, key = name.rpartition(".")
        keys.setdefault(prefix, []).append(key)
    latest: dict[str, dict[str, Tensor]] = {}

    @cache
    def constructors_writes() -> dict[str, list[str]]:
        """Empty if they cannot be seen: the model came as an instance, or was moved to the meta device."""
        with WriteLog() as log:
            tensors = dict(build().named_parameters()) if build else {}
        writes = {name: log.of(tensor) for name, tensor in tensors.items()}
        return writes if any(writes.values()) else {}

    def lineage_of(prefix: str) -> list[nn.Module]:
        parts = prefix.split(".") if prefix else []
        return [skeletons[".".join(parts[:depth])] for depth in range(len(parts), -1, -1)]

    def dry_run(name: str, calls_for: Callable[[Sequence[nn.Module]], list[Call]]) -> tuple[list[str], int]:
        """How these calls write to a parameter, and its version after them."""
        prefix, _, key = name.rpartition(".")
        tensor = _on_meta(getattr(skeletons[prefix], key))
        with _holding(skeletons[prefix], {key: tensor}), torch.no_grad(), WriteLog() as log:
            for call in calls_for(lineage_of(prefix)):
                call()
        return log.of(tensor), version_of(tensor)

    def require_same_init(name: str, lineage: Sequence[nn.Module]) -> None:
        (ours, version), theirs = dry_run(name, default_calls), constructors_writes().get(name)
        if init_weights_calls(lineage):  # which Transformers does not call on the meta device
            if ties[name] and dry_run(name, init_weights_calls)[0]:  # it overwrites the init of the tied module
                ours = ours + [write for alias in ties[name] for write in dry_run(alias, reset_calls)[0]]
            is_same = set(theirs[-1:]) <= set(ours) if theirs else versions[name] <= version
        elif any(hasattr(module, "init_weights") for module in lineage):
            is_same = False
        else:
            is_same = versions[name] <= version if theirs is None else theirs[-1:] == ours[-1:]
        if not is_same:
            raise InputError(
                f"{type(lineage[-1]).__name__} initialises {name} in a way of its own, which is lost on the meta "
                "device.\nGive a Task.initialize(module) that fills each module's own tensors, or build the model "
                "with real weights."
            )

    def read_into(prefix: str, key: str, shard: Shard) -> None:
        lineage = lineage_of(prefix)
        if key not in latest.get(prefix, ()):
            latest.clear()
            latest[prefix] = _fill(prefix, lineage, keys[prefix], {}, initialize, seed)
        if not initialize:
            require_same_init(f"{prefix}.{key}".lstrip("."), lineage)
        shard.fill_from(latest[prefix].pop(key))

    def lazy(prefix: str, key: str) -> LazyTensor:
        tensor = getattr(skeletons[prefix], key)
        return LazyTensor(tuple(tensor.shape), tensor.dtype, lambda shard: read_into(prefix, key, shard))

    return {f"{prefix}.{key}".lstrip("."): lazy(prefix, key) for prefix in keys for key in keys[prefix]}


@contextmanager
def _holding(skeleton: nn.Module, tensors: Mapping[str, Tensor]) -> Iterator[None]:
    before = [(slots, dict(slots)) for slots in (parameter_slots(skeleton), buffer_slots(skeleton))]
    for key, tensor in tensors.items():
        setattr(skeleton, key, tensor)
    try:
        yield
    finally:
        for slots, held in before:
            slots.update(held)


@torch.no_grad()
def _fill(
    prefix: str,
    lineage: Sequence[nn.Module],
    keys: Collection[str],
    given: Mapping[str, Tensor],
    initialize: Initialize | None,
    seed: int,
) -> dict[str, Tensor]:
    """Initialise the whole tensors of `lineage[0]`, seeded by the run's seed and the module's name."""
    module, empty = lineage[0], {}
    for key in keys:
        meta = getattr(module, key)
        tensor = placeholder(meta.shape, meta.dtype)
        tensor = tensor.fill_(math.nan) if tensor.is_floating_point() else tensor
        empty[key] = nn.Parameter(tensor, meta.requires_grad) if key in parameter_slots(module) else tensor
    with _holding(module, {**given, **empty}):
        Generators(seed).seed("initialize", prefix)
        for call in initializers(lineage, initialize):
            call()
        filled = {key: getattr(module, key) for key in (*keys, *given)}

    def is_unfilled(key: str) -> bool:
        tensor, before = filled[key], empty[key]
        if tensor.is_meta or tensor.shape != before.shape:
            return True
        if tensor.is_floating_point():
            return tensor.numel() > 0 and bool(tensor.max().isnan())
        return tensor is before and not version_of(before)

    if unfilled := [f"{prefix}.{key}".lstrip(".") for key in keys if is_unfilled(key)]:
        how = "Task.initialize" if initialize else f"a reset_parameters of {type(module).__name__}"
        raise InputError(
            f"Nothing fills {listing(unfilled)}, built on the meta device: neither {how} nor init.path.\n"
            "Give a Task.initialize(module) that fills each module's own tensors."
        )
    return {key: tensor.detach() for key, tensor in filled.items()}
