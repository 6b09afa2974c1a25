"""Folders of Transformers models. The names and fused weights in their files differ from the model's own.

Transformers' own rules convert them, here one group of tensors at a time, so that no whole model is held. Where a rule
only moves values, as in stacking a layer's experts, a shard reads just its own.
"""

import copy
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from samerun.errors import InputError, listing
from samerun.internals.core import tree_leaves
from samerun.tensors.lazy import LazyTensor, as_dtype, concatenated, write_shards

_SHARD_BYTES = 5 * 10**9
# What a conversion may ask of a tensor: a meta tensor gives the real one's answer.
_QUERIES = (
    Tensor.size,
    Tensor.dim,
    Tensor.numel,
    Tensor.__len__,
    *(getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype")),
)

Conversion = Callable[[Mapping[str, Tensor]], Mapping[str, Tensor]]


def to_model_format(stored: Mapping[str, LazyTensor], model: Any, names: Mapping[str, Any]) -> dict[str, LazyTensor]:
    """A file's tensors under the model's `names`. One that has no place there keeps its own."""
    renamed, fused, converter_of = {}, dict[str, dict[str, str]](), dict[str, Any]()
    for key, name, pattern, converter in _places(stored, model, names):
        if name and pattern:
            fused.setdefault(name, {})[key] = pattern
            converter_of.setdefault(name, converter)
        else:
            renamed[name or key] = stored[key]

    def convert(name: str, tensors: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        converter: Any = copy.deepcopy(converter_of[name])
        for key, pattern in fused[name].items():
            converter.add_tensor(name, key, pattern, tensors[key])
        try:
            results = converter.convert(name, model=model, config=model.config)
        except (RuntimeError, ValueError) as error:
            raise InputError(f"{name} cannot be put together from {listing(fused[name], 3)}: {error}") from None
        return {key: value[0] if isinstance(value, list) else value for key, value in results.items()}

    untraced = []
    for name, keys in fused.items():
        group = {key: stored[key] for key in keys}, partial(convert, name)
        if results := _traced(*group):
            renamed |= results
        else:
            untraced.append(group)
    return renamed | _converted(untraced)


def without_place(keys: Iterable[str], model: Any) -> set[str]:
    """Those names in a file that go into no tensor of the model."""
    return {key for key, name, *_ in _places(keys, model, model.state_dict()) if name is None}


def _places(
    keys: Iterable[str], model: Any, names: Mapping[str, Any]
) -> Iterator[tuple[str, str | None, str | None, Any]]:
    """Each name in a file, with the model's name for it, if any, and the pattern and converter that it goes through."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

    rules, names = get_model_conversion_mapping(model), dict(names)
    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}
    for key in sorted(keys, key=dot_natural_key):
        name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, names)
        if name in names:
            yield key, name, pattern, pattern and by_pattern[pattern]
        else:
            yield key, key if key in names else None, None, None


def _to_file_format(tensors: Mapping[str, LazyTensor], model: Any) -> dict[str, LazyTensor]:
    from transformers.core_model_loading import revert_weight_conversion

    modules: dict[str, dict[str, LazyTensor]] = {}
    for name, tensor in tensors.items():  # what is fused or split lies in one module, or in its children
        modules.setdefault(name.rsplit(".", 2)[0], {})[name] = tensor
    return _converted(
        [(group, lambda whole: revert_weight_conversion(model, dict(whole))) for group in modules.values()]
    )


def _converted(groups: Sequence[tuple[Mapping[str, LazyTensor], Conversion]]) -> dict[str, LazyTensor]:
    """A dry run on meta tensors tells the results' names and shapes. Only the latest group is kept in memory."""
    results = {}
    latest: dict[int, Mapping[str, Tensor]] = {}

    def read(number: int, name: str) -> Tensor:
        if number not in latest:
            latest.clear()
            group, convert = groups[number]
            latest[number] = convert({key: tensor.read() for key, tensor in group.items()})
        return latest[number][name]

    for number, (group, convert) in enumerate(groups):
        metas = _on_meta(group)
        untouched = {id(meta): group[key] for key, meta in metas.items()}
        for name, meta in convert(metas).items():
            results[name] = untouched.get(id(meta)) or LazyTensor.made_by(
                partial(read, number, name), meta.shape, meta.dtype
            )
    return results


def _on_meta(tensors: Mapping[str, LazyTensor]) -> dict[str, Tensor]:
    return {key: torch.empty(tensor.shape, dtype=tensor.dtype, device="meta") for key, tensor in tensors.items()}


def _traced(group: Mapping[str, LazyTensor], convert: Conversion) -> dict[str, LazyTensor] | None:
    """The results as views of the group's tensors, or None if the conversion does anything that has no such view."""
    metas = _on_meta(group)
    with _Tracer({meta: group[key] for key, meta in metas.items()}) as tracer:
        results = convert(metas)
    if not all(meta in tracer.lazy for meta in results.values()):
        return None
    return {name: tracer.lazy[meta] for name, meta in results.items()}


class _Tracer(TorchFunctionMode):
    """Repeats on lazy tensors what a dry run does to the meta tensors that stand for them."""

    def __init__(self, lazy: dict[Tensor, LazyTensor]) -> None:
        super().__init__()
        self.lazy = lazy

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if func not in _QUERIES and any(meta in self.lazy for meta in _tensors_in((args, kwargs))):
            results = _tensors_in(result)
            if views := self._views(func, results, args, kwargs):
                self.lazy |= zip(results, views, strict=True)
            else:
                self.lazy.clear()  # It may have written to its argument, and so to any view of that.
        return result

    def _views(
        self, func: Any, results: Sequence[Tensor], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> list[LazyTensor]:
        """One for each result, or none."""
        inputs = _tensors_in(args[:1])
        if not (inputs and results) or "out" in kwargs or "axis" in kwargs:
            return []
        first = results[0]
        if not all(meta in self.lazy and meta.numel() and meta.dtype == first.dtype for meta in inputs):
            return []
        sources = [self.lazy[meta] for meta in inputs]

        def dim(position: int, name: str = "dim") -> int:
            return args[position] if position < len(args) else kwargs.get(name, 0)

        if func in (Tensor.contiguous, Tensor.clone, torch.clone):
            return sources
        if func is torch.cat:
            return [concatenated(sources, dim(1))]
        if func is torch.stack:
            return [concatenated([source.unsqueeze(dim(1)) for source in sources], dim(1))]
        if not first.ndim:
            return []
        source = sources[0]
        if func in (Tensor.transpose, torch.transpose):
            return [source.transpose(dim(1, "dim0"), dim(2, "dim1"))]
        if func in (Tensor.chunk, torch.chunk, Tensor.split, torch.split):
            sizes = [result.shape[dim(2)] for result in results]
            return [source.narrow(dim(2), end - size, size) for end, size in zip(accumulate(sizes), sizes, strict=True)]
        if func in (Tensor.reshape, torch.reshape, Tensor.view) and first.shape[:1] == source.shape[:1]:
            return [
                LazyTensor.by_rows(
                    lambda *rows: source.read_rows(*rows).view(-1, *first.shape[1:]), first.shape, first.dtype
                )
            ]
        return []


def _tensors_in(values: Any) -> list[Tensor]:
    return [value for value in tree_leaves(values) if isinstance(value, Tensor)]


def write_model(
    model: Any,
    tensors: Mapping[str, LazyTensor],
    dtype: torch.dtype,
    folder: Path,
    origin: str,
    unused: Mapping[str, LazyTensor] | None = None,
) -> None:
    """The config and the weights. `model` is on the meta device, and `tensors` has its names, tied ones included.

    The `unused` tensors are written as they are.
    """
    state = model.state_dict(keep_vars=True)
    expected = {(name, tuple(tensor.shape)) for name, tensor in state.items()}
    if differing := expected ^ {(name, tensor.shape) for name, tensor in tensors.items()}:
        raise InputError(
            f"The run's weights do not fit {origin}, which may have changed since: they differ in "
            f"{listing(sorted({name for name, _ in differing}), 3)}. Use trainer.export, or a .safetensors file."
        )
    targets = getattr(model, "all_tied_weights_keys", None) or {}
    ignored = model._keys_to_ignore_on_save or ()
    firsts: dict[Tensor, str] = {}
    for name in sorted(state, key=lambda name: name in targets):
        firsts.setdefault(state[name], name)
    wider = _kept_wider(model, dtype)
    kept = {
        name: as_dtype(tensors[name], wider.get(name, dtype))
        for name in state
        if firsts[state[name]] == name and name not in ignored
    }
    _set_dtype(model.config, dtype)
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(folder)
    stored = _to_file_format(kept, model)
    # Some of Transformers' rules do not undo themselves, and give names that it cannot load. The model's own always do.
    write_shards(folder, {**(unused or {}), **(kept if without_place(stored, model) else stored)}, _SHARD_BYTES)


def apply_dtype_plan(model: Any, dtype: torch.dtype) -> None:
    """Widens the tensors that `from_pretrained` keeps in fp32, in a model that was built in `dtype`."""
    state = model.state_dict(keep_vars=True)
    for pattern, kept in model._get_dtype_plan(dtype).items():
        for name, tensor in state.items():
            if re.search(pattern.replace("*", ".*"), name) and tensor.is_floating_point():
                tensor.data = tensor.data.to(kept)


def _kept_wider(model: Any, dtype: torch.dtype) -> dict[str, torch.dtype]:
    """The tensors that are fp32 when the model is loaded in `dtype`: by its dtype plan, or as it builds them so."""
    if dtype.itemsize >= torch.float32.itemsize:
        return {}
    with torch.device("meta"):
        narrow = type(model)._from_config(copy.deepcopy(model.config), dtype=dtype)
    apply_dtype_plan(narrow, dtype)
    return {name: tensor.dtype for name, tensor in narrow.state_dict().items() if tensor.dtype == torch.float32}


def _set_dtype(config: Any, dtype: torch.dtype) -> None:
    config.dtype = dtype
    for key in config.sub_configs:
        if (section := getattr(config, key, None)) is not None:
            _set_dtype(section, dtype)


def widest(tensors: Mapping[str, LazyTensor]) -> torch.dtype:
    return max((t.dtype for t in tensors.values() if t.dtype.is_floating_point), key=lambda dtype: dtype.itemsize)
