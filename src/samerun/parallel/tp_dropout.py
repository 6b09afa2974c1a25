"""Dropout and noise on activations that `tp` splits, such as attention weights.

Between a column-wise and a row-wise layer, each rank has its shard as a plain tensor, and all ranks have the same
generator. So each would get the same mask. Instead it generates the whole mask, as one process does, and keeps its
shard. Shards are recognised by an attribute that the compiler cannot trace, so such a module is not compiled.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, ParallelStyle, RowwiseParallel, SequenceParallel
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from samerun.model.forwards import Forward, Forwards

_MARK = "_samerun_split"
"""An attribute of a rank's part: the number of dimensions that it had as it was split, and the one that was."""
_DROPOUTS = {
    *(getattr(functional, f"dropout{kind}") for kind in ("", "1d", "2d", "3d")),
    functional.alpha_dropout,
    functional.feature_alpha_dropout,
    torch.dropout,
}
_NOISES = {torch.rand_like, torch.randn_like, torch.randint_like, torch.bernoulli, Tensor.bernoulli}
_CASTS = {Tensor.to, Tensor.type_as}
_ATTENTION = "query", "key", "value", "attn_mask", "dropout_p", "is_causal"
_HEADS = -3


class SplitDropout:
    def __init__(self, model: nn.Module, styles: Mapping[str, ParallelStyle], is_compiled: bool) -> None:
        self._model, self._styles = model, dict(styles)
        joining = [name for name, style in styles.items() if isinstance(style, RowwiseParallel)]
        self._regions: set[str] = set()
        """For each layer that splits its output, the innermost module that also holds one which joins the parts."""
        for name in (name for name, style in styles.items() if _local_split(style) is not None):
            region = name.rpartition(".")[0]
            while region and not (_is_callable(model, region) and any(n.startswith(f"{region}.") for n in joining)):
                region = region.rpartition(".")[0]
            if not is_compiled or _has_dropout(model.get_submodule(region)):
                self._regions.add(region)

    def wrap(self, mesh: DeviceMesh, forwards: Forwards) -> None:
        for region in self._regions:
            forwards.wrap(
                self._model.get_submodule(region), partial(_tracking_shards, mesh.get_local_rank(), mesh.size())
            )

    def mark_output(self, name: str) -> None:
        """Call it once the layer's style is applied."""
        has_layout = isinstance(self._styles.get(name), ColwiseParallel | RowwiseParallel | SequenceParallel)
        if has_layout and any(map(name.startswith, self._regions)):
            self._model.get_submodule(name).register_forward_hook(partial(_mark, _local_split(self._styles[name])))


class _TrackingShards(TorchFunctionMode):
    """Whatever is computed from a shard is marked as one too."""

    def __init__(self, rank: int, ranks: int) -> None:
        super().__init__()
        self._rank, self._ranks = rank, ranks

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():  # a function that the module compiles itself
            return func(*args, **kwargs)
        given = _tensors_in([*args[:1]] if func in _CASTS else [*args, *kwargs.values()])
        marks = [getattr(tensor, _MARK) for tensor in given if getattr(tensor, _MARK, None) is not None]
        if not marks or any(isinstance(tensor, DTensor) for tensor in given):  # model/random/dtensors.py handles those
            return func(*args, **kwargs)
        if func is functional.scaled_dot_product_attention:
            result = self._attend(dict(zip(_ATTENTION, args, strict=False)) | kwargs)
        elif args and (func in _NOISES or (func in _DROPOUTS and kwargs.get("training", True) and kwargs.get("p", 1))):
            ndim, dim = marks[0]  # with a dimension more, the features have been cut into heads
            result = self._draw(func, _HEADS if args[0].ndim > ndim else dim, args, kwargs)
        else:
            result = func(*args, **kwargs)
        for tensor in _tensors_in([result]):
            setattr(tensor, _MARK, marks[0])
        return result

    def _draw(self, func: Callable[..., Tensor], dim: int, args: Any, kwargs: dict[str, Any]) -> Tensor:
        part, *others = args
        if not part.ndim:
            return func(*args, **kwargs)
        dim = dim if -part.ndim <= dim < part.ndim else -1
        result = self._own(func(self._whole(part, dim), *others, **kwargs), dim)
        return part.copy_(result) if kwargs.get("inplace") else result

    def _attend(self, arguments: dict[str, Any]) -> Tensor:
        """Fused kernels draw their masks themselves, so with dropout each rank computes as many heads as all do."""
        if not arguments.get("dropout_p"):
            return functional.scaled_dot_product_attention(**arguments)
        dim = max(_HEADS, -arguments["query"].ndim)
        for key in _ATTENTION[:4]:
            tensor = arguments.get(key)
            if tensor is not None and (key != "attn_mask" or (tensor.ndim >= -dim and tensor.shape[dim] > 1)):
                arguments[key] = self._whole(tensor, dim)
        return self._own(functional.scaled_dot_product_attention(**arguments), dim)

    def _whole(self, part: Tensor, dim: int) -> Tensor:
        """Only its shape matters outside this rank's place."""
        whole = torch.cat([part] * self._ranks, dim)
        setattr(whole, _MARK, None)  # which the mode of a module around this one has set
        return whole

    def _own(self, whole: Tensor, dim: int) -> Tensor:
        return whole.chunk(self._ranks, dim)[self._rank].clone(memory_format=torch.contiguous_format)


def _tracking_shards(rank: int, ranks: int, forward: Forward) -> Forward:
    def tracked_forward(*args: Any, **kwargs: Any) -> Any:
        with _TrackingShards(rank, ranks):
            return forward(*args, **kwargs)

    return cast(Forward, torch.compiler.disable(tracked_forward))


def _mark(dim: int | None, _module: nn.Module, _inputs: object, output: object) -> None:
    if isinstance(output, Tensor):
        mark = None if dim is None else (output.ndim, dim)
        setattr(output, _MARK, (3, -1) if mark == (4, 2) else mark)  # a norm of each head leaves the features split


def _tensors_in(values: list[Any]) -> list[Tensor]:
    flat = [item for value in values for item in (value if isinstance(value, list | tuple) else [value])]
    return [item for item in flat if isinstance(item, Tensor)]


def _local_split(style: ParallelStyle) -> int | None:
    """The dimension along which its output is a plain tensor with this rank's part."""
    if isinstance(style, ColwiseParallel | RowwiseParallel) and style.use_local_output:
        return getattr(style.output_layouts[0], "dim", None)
    if isinstance(style, SequenceParallel) and style.use_local_output:
        return getattr(style.sequence_sharding[0], "dim", None)
    return None


def _is_callable(model: nn.Module, name: str) -> bool:
    return not isinstance(model.get_submodule(name), nn.ModuleList | nn.ModuleDict)


def _has_dropout(region: nn.Module) -> bool:
    """By its settings. Compiled code without any is left as it is."""
    return any(
        isinstance(value, float) and value > 0 and "drop" in f"{type(module).__name__}.{key}".lower()
        for module in region.modules()
        for key, value in vars(module).items()
    )
