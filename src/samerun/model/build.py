"""Builds the model for a layout, in one order."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch.distributed as dist
from torch import nn

from samerun.config import recipe
from samerun.data.order import DataRank
from samerun.device.compiling import Compiler, require_toolchain
from samerun.device.precision import Precision
from samerun.device.randomness import Generators
from samerun.distributed.world import World
from samerun.model import batchnorm, formats, linear
from samerun.model.attributes import Attributes
from samerun.model.blocks import wrap_blocks
from samerun.model.catalog import Catalog, structure_of
from samerun.model.construct import construct
from samerun.model.forwards import Forwards
from samerun.model.inputs import part_inputs
from samerun.model.meta import MetaParameters
from samerun.model.random.operators import PerSampleRng, unfuse_recurrent_dropout
from samerun.model.random.seeder import BlockSeeder
from samerun.model.writes import Writes
from samerun.optim.groups import Grouping
from samerun.task import Task
from samerun.tensors.proxies import ParameterExtras

ModelOrBuilder = nn.Module | Callable[[], nn.Module]


@dataclass(frozen=True)
class ModelSettings:
    seed: int
    precision: Precision
    optimizer: recipe.Optimizer
    """For what it freezes."""
    groupings: Mapping[str, Grouping]
    """By phase."""
    teachers: Sequence[recipe.Teacher]
    micro_batches: int
    channels_last: bool
    sync_batchnorm: bool
    checkpointed_fraction: float
    compile: bool
    has_per_sample_rng: bool
    is_exact: bool
    has_old_defaults: bool


@dataclass
class Model:
    module: nn.Module
    """The user's own, under its own names."""
    blocks: list[nn.Module]
    catalog: Catalog
    meta_parameters: MetaParameters
    seeder: BlockSeeder
    compiler: Compiler
    attributes: Attributes
    has_old_defaults: bool
    forwards: Forwards = field(default_factory=Forwards)
    writes: Writes = field(default_factory=Writes)
    has_onednn_linear: bool = False
    structure: dict[str, Any] = field(default_factory=dict)


class Placement(Protocol):
    """A layout's part in building a model. Each method is called once, in this order."""

    @property
    def data_rank(self) -> DataRank:
        """This rank's share of the data."""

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
        """Leave this rank's share of the weights on its device."""


def build_model(task: Task, settings: ModelSettings, placement: Placement, world: World) -> Model:
    """Construct, transform, cut, split, recompute and compile, shard. It is filled afterwards."""
    if settings.compile:
        require_toolchain(world.device.type)
    with placement.building(task.model) as source:
        parts = construct(
            source,
            task.blocks,
            task.initialize,
            settings.seed,
            settings.precision,
            settings.optimizer,
            settings.groupings,
            settings.teachers,
            settings.has_old_defaults,
        )
        draws = PerSampleRng(parts[0]) if settings.has_per_sample_rng else None
        # Draws by sample make attention with dropout trace to another kernel, which the compiler's cache cannot see.
        compiler = Compiler(settings.compile, cache_tag="-by-sample" if draws else "")
        seeder = BlockSeeder(Generators(settings.seed, world.device), draws)
        attributes = Attributes(parts[0], settings.compile, may_undo=not settings.has_old_defaults)
        model = Model(*parts, seeder, compiler, attributes, settings.has_old_defaults)
        model.structure = structure_of(model.module)
        _transform(model, settings, placement, world)
        extras = ParameterExtras(model.module)
        called = placement.cut(model)
        placement.split(model)
        for module in (model.blocks or called) if settings.compile else ():
            model.forwards.wrap(module, model.compiler.wrapper_for(module))
        wrap_blocks(model.blocks, settings.checkpointed_fraction, model.seeder, attributes, model.forwards)
        part_inputs(model.blocks if settings.is_exact else (), model.forwards)
        placement.shard(model)
        extras.transfer(model.module)
    return model


def _transform(model: Model, settings: ModelSettings, placement: Placement, world: World) -> None:
    """Changes to single layers."""
    module, forwards = model.module, model.forwards
    if world.size > 1:
        batchnorm.refuse_own_sync(module)
    if settings.sync_batchnorm and placement.data_group:
        batchnorm.synchronise(module, placement.data_group, settings.micro_batches, forwards)
    model.has_onednn_linear = linear.is_worthwhile(world.device) and linear.speed_up(module, forwards)
    if settings.channels_last:
        formats.use_channels_last(module, forwards)
    formats.autocast_experts(module, forwards)
    if settings.has_per_sample_rng:
        unfuse_recurrent_dropout(module, forwards)
