"""`tp=N`: single layers are split over ranks that all run the same micro-batches."""

from collections.abc import Callable, Mapping, Sequence
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor.parallel import ColwiseParallel, ParallelStyle, RowwiseParallel, parallelize_module

from samerun.distributed.mesh import Mesh
from samerun.distributed.world import World
from samerun.errors import InputError, common_divisors, listing, suggest
from samerun.internals.core import tree_leaves
from samerun.model.build import Model
from samerun.model.catalog import place_of
from samerun.parallel.tp_dropout import SplitDropout
from samerun.tensors.shards import Shard

PlanOf = Callable[[nn.Module], Mapping[str, Any]]

_HEAD_COUNTS = "num_heads", "n_heads", "n_head", "num_attention_heads", "num_key_value_heads", "n_kv_heads"


class Plan:
    """The task's plan, checked against the whole model, to be applied part by part."""

    def __init__(self, plan_of: PlanOf | None, model: Model, mesh: DeviceMesh, is_compiled: bool) -> None:
        self._model, self._catalog, self._mesh = model.module, model.catalog, mesh
        self._styles = _styles_by_name(plan_of, model.module)
        _require_divisible(model.module, self._styles, mesh.size())
        self._dropout = SplitDropout(model.module, {} if model.has_old_defaults else self._styles, is_compiled)
        self._dropout.wrap(mesh, model.forwards)

    def apply(self, part: nn.Module, leaving: Sequence[nn.Module] = ()) -> None:
        """Split the layers in `part`, but for those in `leaving`, which must share no weight with the rest."""
        model, catalog = self._model, self._catalog
        modules = set(part.modules()).difference(*(other.modules() for other in leaving))
        for name in [name for name in self._styles if model.get_submodule(name) in modules]:
            # Every rank has built the same weights, so each just keeps its part.
            parallelize_module(model.get_submodule(name), self._mesh, self._styles.pop(name), src_data_rank=None)
            model.get_submodule(name).register_forward_hook(partial(_refuse_second_derivatives, name))
            self._dropout.mark_output(name)
        for alias, name in catalog.aliases.items():
            if catalog.entries[name].is_parameter and place_of(model, name)[0] in modules:
                _tie_again(model, name, alias)
        for name in catalog.frozen:
            if place_of(model, name)[0] in modules:
                model.get_parameter(name).requires_grad_(False)


def _refuse_second_derivatives(name: str, _module: nn.Module, _inputs: object, output: object) -> None:
    """DTensor's backward pass is not itself differentiated in full, and it does not say so. A compiled one does."""

    def check(_gradient: torch.Tensor) -> None:
        if torch.is_grad_enabled():
            raise InputError(
                f"The loss takes a gradient with create_graph=True through {name}, and under tp the derivative of "
                "that would be wrong.\nLeave that part of the model out of Task.tensor_plan, or use fsdp.",
                "layout",
            )

    if not torch.compiler.is_compiling():
        for tensor in tree_leaves(output):
            if isinstance(tensor, torch.Tensor) and tensor.requires_grad:
                tensor.register_hook(check)


def require_equal_replicas(
    parameters: Mapping[str, nn.Parameter], shards: Mapping[str, Shard], mesh: Mesh, world: World
) -> None:
    """A weight that the plan leaves alone must see whole activations, or each rank has only a part of its gradient."""
    norms = {
        name: torch.linalg.vector_norm(gradient).to(world.device, torch.float64)
        for name, shard in shards.items()
        if (gradient := shard.local.grad) is not None
        and "tp" not in getattr(getattr(parameters[name], "device_mesh", None), "mesh_dim_names", ())
    }
    differing = []
    if norms:
        bounds = torch.stack([torch.stack([norm, -norm]) for norm in norms.values()])
        dist.all_reduce(bounds, dist.ReduceOp.MAX, mesh.group(["tp"]))
        spreads, largest = bounds.sum(1).tolist(), bounds[:, 0].tolist()
        differing = [
            name
            for name, spread, norm in zip(norms, spreads, largest, strict=True)
            if spread > 1e-3 * norm + 1e-6 * max(largest)  # GPU kernels may round differently on each rank
        ]
    if names := next(filter(None, world.cpu_group.gather(differing)), None):
        raise InputError(
            f"The tp ranks got different gradients for {listing(names, 4)}, which Task.tensor_plan leaves whole, "
            "so they act on activations that it splits.\nGive them a style too, such as SequenceParallel.",
            "layout",
        )


def _styles_by_name(plan_of: PlanOf | None, model: nn.Module) -> dict[str, ParallelStyle]:
    if plan_of is None or not (plan := plan_of(model)):
        raise InputError(
            "layout has tp, which needs Task.tensor_plan to say how layers are split. Give one, or use fsdp.", "layout"
        )
    names, styles = [name for name, _ in model.named_modules()], {}
    for pattern, style in plan.items():
        if not isinstance(style, ParallelStyle):
            raise InputError(f"Task.tensor_plan gives {style!r} for {pattern}, which is no ParallelStyle instance.")
        if not (matched := [name for name in names if fnmatchcase(name, pattern)]):
            raise InputError(
                f"Task.tensor_plan has the pattern {pattern!r}, which matches no module.{suggest(pattern, names)}"
            )
        for name in matched:
            if name in styles:
                raise InputError(f"Task.tensor_plan has two patterns that match {name}. Keep one.")
            styles[name] = style
    return styles


def _require_divisible(model: nn.Module, styles: Mapping[str, ParallelStyle], ranks: int) -> None:
    sizes = {}
    for name, style in styles.items():
        module, parent = model.get_submodule(name), name.rpartition(".")[0]
        if not (isinstance(module, nn.Linear) and isinstance(style, ColwiseParallel | RowwiseParallel)):
            continue
        owner = model.get_submodule(parent)
        for attribute in _HEAD_COUNTS:
            if isinstance(heads := getattr(owner, attribute, None), int):
                sizes[f"the {heads} heads of {parent or 'the model'}"] = heads
        size = module.out_features if isinstance(style, ColwiseParallel) else module.in_features
        # DTensor can gather an uneven split again, but cannot hand it on as a plain local tensor.
        if not (isinstance(style, ColwiseParallel) and style.output_layouts[0].is_replicate()):
            sizes[f"the {size} features of {name}"] = size
    if uneven := [what for what, size in sizes.items() if size % ranks]:
        fitting = common_divisors(sizes.values())
        raise InputError(
            f"layout has tp={ranks}, which does not divide {uneven[0]}.\nSet tp to one of {fitting}.", "layout"
        )


def _tie_again(model: nn.Module, name: str, alias: str) -> None:
    """Styles make new parameters, which undoes ties."""
    first, second = model.get_parameter(name), model.get_parameter(alias)
    if getattr(first, "placements", None) != getattr(second, "placements", None):
        raise InputError(
            f"{name} and {alias} are tied, but Task.tensor_plan splits them differently. Split both along the "
            "same dimension, or neither."
        )
    setattr(*place_of(model, alias), first)
