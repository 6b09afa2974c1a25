"""One rank's run, built as it would be, but on fake tensors and a fake process group."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.modules.module import register_module_parameter_registration_hook

from samerun.config import Config
from samerun.config.layout import ParallelDims
from samerun.data.batches import MicroBatch, Position
from samerun.data.order import DataRank
from samerun.device.caveats import Caveat
from samerun.distributed.world import World
from samerun.engine.phases import StepPhase
from samerun.engine.run import Run, build_run
from samerun.engine.runtime import Runtime
from samerun.internals.fake_tensors import FakeStore, FakeTensorMode, building_on_fakes
from samerun.model import step_context
from samerun.model.batchnorm import batchnorms
from samerun.model.build import Model, ModelOrBuilder
from samerun.model.casts import cast_again_in_backward, cast_around, casting
from samerun.optim.trainable import Trainable
from samerun.parallel import tp
from samerun.parallel.cp import RowCutting
from samerun.parallel.ep import Experts
from samerun.parallel.layout import MeshLayout
from samerun.parallel.pipeline.cuts import Stage, choose_stages
from samerun.parallel.pipeline.stages import layers_of
from samerun.parallel.placement import MeshPlacement
from samerun.parallel.protocol import Context, Layout
from samerun.task import Task
from samerun.tensors.meta import LazyModel, is_planning, planning


class DryStrategy:
    """Holds all layers of the model, split only by tp, cp and ep. Sharding and stages are arithmetic on that."""

    data_group = None

    def __init__(self, task: Task, context: Context, fakes: Any, devices: Any) -> None:
        self._task, self._context, self._fakes, self._devices = task, context, fakes, devices
        self.data_rank = DataRank(0, context.micro_batches)
        self.starts_on_meta = isinstance(task.model, LazyModel) and task.model.is_all_meta
        self.layers: list[nn.Module] = []
        self.expert_names: set[str] = set()
        self._caveats: list[Caveat] = []
        self.stages: list[Stage] = []
        self.names_in_layers: list[set[str]] = []
        self.names_in_blocks: list[set[str]] = []

    @contextmanager
    def building(self, given: ModelOrBuilder) -> Iterator[ModelOrBuilder]:
        """Only parameters are made fake. A constructor may well compute with its other tensors."""

        def fake(_module: nn.Module, _name: str, parameter: nn.Parameter | None) -> nn.Parameter | None:
            if parameter is None or type(parameter) is not nn.Parameter:
                return parameter  # it is fake already, so this is a tie
            if not is_planning.get():
                return parameter  # of a miniature that is being probed
            self.starts_on_meta |= parameter.is_meta
            widened = self._context.precision.input_dtype if parameter.is_floating_point() else None
            with self._fakes:
                return nn.Parameter(
                    torch.empty(parameter.shape, dtype=widened or parameter.dtype, device="cpu"),
                    parameter.requires_grad,
                )

        with register_module_parameter_registration_hook(fake), building_on_fakes(), planning():  # type: ignore[arg-type]
            yield given

    def cut(self, model: Model) -> Sequence[nn.Module]:
        if ranks := self._context.dims.pp:
            self.layers = layers_of(self._task, model.module, model.blocks)
            self.stages = choose_stages(self.layers, model.blocks, ranks, self._context.parallel.stages_per_rank)
        names = {tensor: name for name, tensor in model.module.named_parameters()}
        self.names_in_layers = [{names[tensor] for tensor in layer.parameters()} for layer in self.layers]
        self.names_in_blocks = [{names[tensor] for tensor in block.parameters()} for block in model.blocks]
        return [model.module]

    def split(self, model: Model) -> None:
        if dtype := self._context.precision.param_dtype:  # before tp, as a DTensor cannot be cast in place
            _compute_in(dtype, model)
        dims = self._context.dims
        if dims.cp:
            self._caveats = RowCutting(model, 0, dims.cp, None).caveats
        if dims.ep:
            self.expert_names = (experts := Experts(model, self._devices)).names
            with self._fakes:
                experts.keep_own(model.module)
        if dims.tp:
            with self._fakes:
                tp.Plan(self._task.tensor_plan, model, self._devices["tp"], is_compiled=False).apply(model.module)

    def shard(self, model: Model) -> None:
        if self._context.dims.fsdp and self._context.precision.autocasts:
            cast_again_in_backward(model.module, model.blocks, model.forwards)

    def start(self, model: Model) -> Layout:
        """The update then needs what it would need on the real layout."""
        alone, dims = replace(self._context, dims=ParallelDims(), exact=False), self._context.dims
        layout = MeshLayout(model, MeshPlacement(self._task, alone))
        layout.caveats += self._caveats
        if dims != ParallelDims(ddp=dims.ddp, cp=dims.cp):
            splits_tensors = dims.has_dtensors or dims.deepspeed
            split: Any = "elements" if splits_tensors else "tensors"
            can_clip = not (dims.tp or dims.ep or dims.pp or dims.deepspeed or (dims.fsdp and self._context.exact))
            parameters, owners = layout.trainable.parameters if can_clip else None, Trainable.owners
            layout.trainable = replace(layout.trainable, split=split, parameters=parameters, owners=owners)
        return layout


@dataclass(frozen=True)
class DryRun:
    run: Run
    """With the config as it was given, though it was built to neither compile nor keep an EMA."""
    strategy: DryStrategy
    fakes: Any

    def first_micro_batch(self) -> MicroBatch:
        loader = self.run.placed.load(replace(self.run.loader.source, workers=0))
        with closing(loader.after(0, Position())) as batches:
            return next(batches).micro_batches[0]

    def forward(self, micro: MicroBatch, phase: StepPhase) -> Tensor:
        """Call it, and the backward pass, with the model's forwards installed."""
        self.run.placed.model.seeder.forget()
        with step_context.at(phase.first_step, phase.total_steps):
            return phase.objective.stand_alone(self.run.placed.model.module, micro)

    def local_tensors(self) -> dict[str, Tensor]:
        """In the type that they are computed in. The catalog has the one that they are stored in."""
        tensors: dict[str, Tensor] = {name: shard.local for name, shard in self.run.placed.weights.shards().items()}
        return {name: t.to_local() if hasattr(t, "to_local") else t for name, t in tensors.items()}


@contextmanager
def start_dry_run(task: Task, config: Config) -> Iterator[DryRun]:
    dims, fakes, chosen = ParallelDims.parse(config.layout), FakeTensorMode(allow_non_fake_inputs=True), []
    config, devices = config.on_layout(dims), None

    def choose(task: Task, context: Context) -> DryStrategy:
        chosen.append(DryStrategy(task, context, fakes, devices))
        return chosen[0]

    with ExitStack() as stack:
        if dims.tp or dims.ep:
            shape = dims.ep or 1, dims.tp or 1
            dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=math.prod(shape))
            stack.callback(dist.destroy_process_group)
            devices = init_device_mesh("cpu", shape, mesh_dim_names=("ep", "tp"))
        runtime = Runtime.of(config, World(torch.device("cpu"), timedelta()), dims)
        plain = {"compile": False, "ema": None, "randomness": "micro-batch"}
        run = build_run(task, config.model_copy(update=plain), runtime, choose)
        yield DryRun(replace(run, config=config.updated(batch=run.config.batch)), chosen[0], fakes)


def _compute_in(dtype: torch.dtype, model: Model) -> None:
    """As fsdp does for `parallel.param_dtype`."""
    whole = {tensor for module in batchnorms(model.module) for tensor in module.parameters()}
    cast = {p for p in model.module.parameters() if p.ndim and p.is_floating_point() and p not in whole}
    for parameter in cast:
        parameter.data = parameter.data.to(dtype)
    for block in model.blocks:
        model.forwards.wrap(block, partial(casting, dtype, None))
    outside = set(model.module.modules()).difference(*(block.modules() for block in model.blocks))
    cast_around(model.module, outside, cast, dtype, model.forwards)
