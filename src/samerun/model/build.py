"""Builds the model for a layout. Every layout goes through the same stages, in the order of `build_model`."""

from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from samerun.config import Config
from samerun.data.order import DataRank
from samerun.device.compiling import Compiler, require_toolchain
from samerun.device.precision import Precision
from samerun.device.randomness import Generators
from samerun.distributed.world import World
from samerun.errors import InputError
from samerun.internals.core import is_compile_wrapper
from samerun.model import batchnorm, layers
from samerun.model.attributes import Attributes
from samerun.model.blocks import find_blocks, wrap_blocks
from samerun.model.catalog import Catalog, structure_of
from samerun.model.forwards import Forwards
from samerun.model.initializers import Initialize
from samerun.model.inputs import view_inputs
from samerun.model.meta import MetaParameters, from_meta
from samerun.model.random.operators import PerSampleRng, unfuse_recurrent_dropout
from samerun.model.random.seeder import BlockSeeder
from samerun.model.step_context import set_training_mode
from samerun.model.teachers import start_teachers
from samerun.model.writes import Writes
from samerun.optim.groups import freeze, groupings_of, make_groups
from samerun.task import Task
from samerun.tensors.meta import LazyModel, MetaModel, is_planning, leaving_in_files, placeholder
from samerun.tensors.proxies import ParameterExtras

ModelOrBuilder = nn.Module | Callable[[], nn.Module]


@dataclass
class Model:
    module: nn.Module
    """The user's module itself, never wrapped, so that all names stay the user's."""
    blocks: list[nn.Module]
    catalog: Catalog
    meta_parameters: MetaParameters
    seeder: BlockSeeder
    compiler: Compiler
    attributes: Attributes
    has_old_defaults: bool
    has_marked_blocks: bool
    forwards: Forwards = field(default_factory=Forwards)
    writes: Writes = field(default_factory=Writes)
    has_onednn_linear: bool = False
    structure: dict[str, Any] = field(default_factory=dict)


class Placement(Protocol):
    """A layout's part in building a model. Each method is called once, in this order."""

    @property
    def data_rank(self) -> DataRank:
        """Which part of the data this rank reads."""

    @property
    def data_group(self) -> dist.ProcessGroup | None:
        """The ranks that hold the same part of the model as this one, but read other samples."""

    def building(self, given: ModelOrBuilder) -> AbstractContextManager[ModelOrBuilder]:
        """Is entered while this rank may hold the whole model on its host. It gives what to build from."""

    def cut(self, model: Model) -> Sequence[nn.Module]:
        """Drop the layers that other ranks run, and give the modules through which this one runs the rest."""

    def split(self, model: Model) -> None:
        """Split single layers between ranks."""

    def shard(self, model: Model) -> None:
        """Leave this rank's shards of the weights on its device."""


def build_model(
    task: Task, config: Config, precision: Precision, placement: Placement, world: World, reads_marks: bool
) -> Model:
    """Meta parameters are still without values afterwards: `MetaParameters.fill` or a checkpoint gives them."""
    if config.compile:
        require_toolchain(world.device.type)
    with placement.building(task.model) as source:
        model = _construct(source, task, config, precision, world, reads_marks)
        _transform(model, config, placement, world)
        extras = ParameterExtras(model.module)
        called = placement.cut(model)
        placement.split(model)
        for module in (model.blocks or called) if config.compile else ():
            model.forwards.wrap(module, model.compiler.wrapper_for(module))
        fraction = float(config.parallel.activation_checkpointing)
        wrap_blocks(model.blocks, fraction, model.seeder, model.attributes, model.forwards)
        view_inputs(model.blocks if config.exact else (), model.forwards)
        placement.shard(model)
        extras.transfer(model.module)
    return model


def _transform(model: Model, config: Config, placement: Placement, world: World) -> None:
    """Changes to single layers."""
    module, forwards = model.module, model.forwards
    if world.size > 1 and any(isinstance(layer, nn.SyncBatchNorm) for layer in module.modules()):
        raise InputError("The model has nn.SyncBatchNorm. Use plain BatchNorm, and set parallel.sync_batchnorm.")
    if config.parallel.sync_batchnorm and placement.data_group:
        batchnorm.synchronise(module, placement.data_group, config.batch.micro_batches, forwards)
    model.has_onednn_linear = layers.prefers_onednn(world.device) and layers.use_onednn_linear(module, forwards)
    if config.channels_last:
        layers.use_channels_last(module, forwards)
    layers.autocast_experts(module, forwards)
    if config.randomness == "sample":
        unfuse_recurrent_dropout(module, forwards)


def _construct(
    source: ModelOrBuilder, task: Task, config: Config, precision: Precision, world: World, reads_marks: bool
) -> Model:
    """The whole model, still on the device where the user's code built it."""
    groupings = groupings_of(task, config)
    built = _instantiate(source, task.initialize, config)
    freeze(module := built.module, config.optimizer, config.has_old_defaults)
    widened = _to_widen(module, precision)
    # An instance is trained in place, and an optimizer of the user's may copy the weights as it is made.
    if world.size > 1 and not (built.placeholders or isinstance(source, nn.Module) or task.optimizer):
        built = leaving_in_files(built, widened)
    placeholders = built.placeholders
    for tensor, dtype in widened.items():
        _widen(tensor, dtype, placeholders)
    tensors = dict([*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)])
    for name, original in built.copies.items():  # a copy must round as its original does
        _widen(tensors[name], tensors[original].dtype, placeholders)
    of_teachers = start_teachers(module, config.teachers, placeholders)
    set_training_mode(module, config.has_old_defaults)
    blocks = find_blocks(module, task.blocks, reads_marks)
    untied = [*module.named_parameters(), *module.named_buffers()]
    unfilled = frozenset(name for name, tensor in untied if tensor in placeholders and tensor not in of_teachers)
    rng = PerSampleRng(module) if config.randomness == "sample" else None
    return Model(
        module=module,
        blocks=blocks,
        catalog=Catalog.of(module, make_groups(module, blocks, groupings)),
        meta_parameters=MetaParameters(unfilled, built.lazy_tensors, built.copies, built.not_from_init),
        seeder=BlockSeeder(Generators(config.seed, world.device), rng),
        # Per-sample dropout makes attention trace to another kernel, which the compile cache cannot see.
        compiler=Compiler(config.compile, cache_tag="-by-sample" if rng else ""),
        attributes=Attributes(module, config.compile, may_undo=not config.has_old_defaults),
        has_old_defaults=config.has_old_defaults,
        has_marked_blocks=reads_marks,
        structure=structure_of(module),
    )


def _instantiate(source: ModelOrBuilder, initialize: Initialize | None, config: Config) -> MetaModel:
    if isinstance(source, nn.Module):
        build, built = None, MetaModel(source)
    else:
        Generators(config.seed).seed_plainly()
        build, built = source, source.without_weights() if isinstance(source, LazyModel) else MetaModel(source())
    _check(model := built.module)
    if any(tensor.is_meta for tensor in (*model.parameters(), *model.buffers())):
        return from_meta(model, build, initialize, config.seed)
    if initialize and not (is_planning.get() or config.has_old_defaults):
        raise InputError(
            "Task.initialize would never be called, as Task.model builds nothing on the meta device.\n"
            "Call it yourself as you build the model, with model.apply, or build under torch.device('meta')."
        )
    return built


def _check(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise InputError(f"Task.model must build an nn.Module, but gave a {type(model).__name__}.")
    if isinstance(model, DistributedDataParallel | nn.DataParallel) or is_compile_wrapper(model):
        raise InputError(
            f"Task.model is wrapped in {type(model).__name__}. Give the plain model, and set layout or compile."
        )
    for name, tensor in model.named_parameters():
        if nn.parameter.is_lazy(tensor):
            raise InputError(f"The parameter {name} is lazy. Call the model once in the function that builds it.")
        if hasattr(tensor, "device_mesh"):
            raise InputError(
                f"The parameter {name} is already sharded, perhaps by an earlier Trainer. "
                "Give Task.model as a function that builds the model."
            )
    for name, module in model.named_modules():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse:
            raise InputError(f"{name or 'The model'} has sparse gradients, which are not supported. Set sparse=False.")


def _to_widen(model: nn.Module, precision: Precision) -> dict[Tensor, torch.dtype]:
    """Tensors, each with the narrowest type that the run lets it have."""
    if not precision.is_mixed:
        return dict.fromkeys((*model.parameters(), *model.buffers()), precision.dtype)
    # An update of 1e-6 is lost on a 16-bit weight near 1. Frozen weights get none, so they may stay small.
    widened: dict[Tensor, torch.dtype] = {}
    for module in model.modules():
        if trainable := [tensor for tensor in module.parameters(recurse=False) if tensor.requires_grad]:
            widened |= dict.fromkeys((*trainable, *module.buffers(recurse=False)), torch.float32)
    return widened


def _widen(tensor: Tensor, dtype: torch.dtype, placeholders: Collection[Tensor]) -> None:
    if tensor.is_complex():
        dtype = torch.promote_types(tensor.dtype, dtype)
    elif not (tensor.is_floating_point() and 2 <= tensor.element_size() < dtype.itemsize):
        return
    tensor.data = placeholder(tensor.shape, dtype) if tensor in placeholders else tensor.data.to(dtype)
