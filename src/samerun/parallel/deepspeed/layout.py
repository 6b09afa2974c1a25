"""The layout: it hands the model to the engine, and the engine's partitions to the update."""

import copy
import weakref
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from samerun.data.batches import MicroBatch
from samerun.device.caveats import Caveat
from samerun.distributed.world import World
from samerun.errors import InputError, TrainingError, listing
from samerun.model.build import Model, ModelOrBuilder
from samerun.model.weights import Ownership
from samerun.model.writes import places_of
from samerun.optim.trainable import Trainable
from samerun.parallel import agreement
from samerun.parallel.deepspeed.engine import Engine, require_deepspeed
from samerun.parallel.deepspeed.gathering import Stage3, split_by_block
from samerun.parallel.editing import RefusingEmpty
from samerun.parallel.owners import choose_owners
from samerun.parallel.placement import MeshPlacement
from samerun.parallel.protocol import Context, Layout, Pass, Passes, Roots, Work
from samerun.parallel.reducer import Backend, Gradients, Reducer
from samerun.task import Task
from samerun.tensors.proxies import ParameterExtras
from samerun.tensors.shards import Shard


class DeepSpeedStrategy(MeshPlacement):
    def __init__(self, task: Task, context: Context) -> None:
        require_deepspeed(context.world.device)
        super().__init__(task, context)
        self.data_rank = replace(self.data_rank, lockstep=context.parallel.deepspeed_stage > 1)

    def start(self, model: Model) -> Layout:
        return DeepSpeed(model, self)

    def building(self, given: ModelOrBuilder) -> AbstractContextManager[ModelOrBuilder]:  # type: ignore[override]
        # The engine leaves hooks on the parameters that it is given, and stage 3 empties them.
        if not isinstance(given, nn.Module):
            return nullcontext(given)
        ParameterExtras(given).transfer(copied := copy.deepcopy(given), redirects=False)
        return nullcontext(copied)

    def shard(self, model: Model) -> None:
        """Stage 3 shards as its engine starts, so that no device ever holds the whole model."""
        entries = model.catalog.entries
        if others := [name for name in model.catalog.trainable if entries[name].dtype != torch.float32]:
            is_asked = self.context.precision.dtype == torch.float64
            cause = "precision is fp64" if is_asked else f"Some trainable weights are not float32 ({listing(others)})"
            raise InputError(
                f"{cause}, but DeepSpeed keeps weights and sums gradients in float32.\n"
                "Use fp32, bf16 or fp16 with float32 weights, or the layout zero or fsdp.",
                "precision" if is_asked else "layout",
            )
        if self.context.parallel.deepspeed_stage < 3:
            super().shard(model)


class DeepSpeed:
    counts_losses, loss_share = True, 1.0

    def __init__(self, model: Model, placement: MeshPlacement) -> None:
        module, catalog, context, world = model.module, model.catalog, placement.context, placement.context.world
        is_stage_3 = context.parallel.deepspeed_stage == 3
        self._is_midway = False
        self._named = {name: parameter for name, parameter in module.named_parameters() if parameter.numel()}
        parameters = list(self._named.values())
        rest, units = split_by_block(parameters, model.blocks if is_stage_3 else [])
        engine = self._engine = Engine(parameters, rest, list(units.values()), context.parallel, world)
        weakref.finalize(self, engine.close).atexit = False
        module.to(world.device)
        agreement.broadcast_from_rank_0(module, dict(module.named_buffers()), world.cpu_group)

        replica, shards = (world.rank, world.size), {}
        for name in catalog.parameters:
            parameter = module.get_parameter(name)
            if name not in self._named or not engine.splits(parameter):
                shards[name] = Shard.whole(parameter, *replica)
            elif engine.holds(parameter):
                shards[name] = _partition(engine, parameter, catalog.entries[name].shape)
        copied = {name for name, parameter in self._named.items() if engine.splits(parameter)}
        buffers = dict.fromkeys(catalog.buffers, replica)
        self.ownership = Ownership(shards, buffers, False, engine.spread_weights, copied)
        held = {name: shard for name, shard in shards.items() if catalog.entries[name].is_trainable}
        device = torch.device("cpu") if context.parallel.cpu_offload else world.device
        owners = partial(choose_owners, world, placement.mesh, None, engine.spread_weights)
        self.trainable = Trainable(
            catalog.trainable, held, "elements", world.sum, None, device, str(context.dims), owners
        )
        self.caveats: list[Caveat] = []

        trained = {name: parameter for name, parameter in self._named.items() if name in catalog.trainable}
        self._reducer = _Reducer(engine, trained, held, world)
        self._backend = Stage3(engine, rest, units, model, context) if is_stage_3 else _WholeWeights(engine)
        self._writes, self._is_stage_3 = model.writes, is_stage_3
        self._copies = [place for own in places_of(module).values() for place in own if place[0] in copied]

    def train(self, passes: Passes, micro_batches: Sequence[MicroBatch]) -> None:
        if self._is_midway:
            raise TrainingError("DeepSpeed was interrupted in the middle of a step. Make a new Trainer.")
        self._is_midway = True
        with (
            self._backend.training(passes, micro_batches),
            self._writes.watching(() if self._is_stage_3 else self._copies),
        ):
            for micro in micro_batches:
                with self._engine.micro_batch(is_last := micro is micro_batches[-1]):
                    self._backend.run(passes, micro, is_last)
        self._reducer.end_step(self._backend)

    def catch_up(self) -> None:
        self._backend.catch_up()

    def recover(self) -> bool:
        return False

    def end_step(self) -> None:
        self.ownership.clear_gradients()
        self._engine.step()
        self._is_midway = False

    def evaluate(self, passes: Passes, micro_batches: Iterable[MicroBatch]) -> None:
        with self._backend.evaluating(passes):
            for micro in micro_batches:
                with self._engine.micro_batch():
                    self._backend.run_forward(passes, micro)

    def measure_load(self) -> dict[str, float]:
        return {}

    def gathered(self) -> AbstractContextManager[object]:
        return self._engine.all_weights()

    @contextmanager
    def editing(self) -> Iterator[None]:
        if self._is_stage_3:
            with RefusingEmpty({tensor: name for name, tensor in self._named.items()}, "DeepSpeed's stage 3"):
                yield
            return
        # Hooks see the whole working copies, but the update goes on from the partitions.
        views = {name: self._named[name].data for name in self.ownership.copied}
        yield
        with torch.no_grad():
            for name, view in views.items():
                if (parameter := self._named[name]).data_ptr() != view.data_ptr():
                    parameter.data = view.copy_(parameter)
                if shard := self.ownership.parameters.get(name):
                    shard.fill_from(view)


class _WholeWeights(Backend, Pass):
    """Stages 1 and 2."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def new_pass(self, is_last: bool = False, stage: int = 0) -> Pass:
        return self

    def forward(self, work: Work) -> Tensor:
        return self._engine.forward(work)

    def backward(self, total: Tensor | None, roots: Roots = ()) -> None:
        self._engine.backward(total)


class _Reducer(Reducer):
    """The engine has summed all gradients, with zeros for those that a rank lacks."""

    def __init__(
        self, engine: Engine, parameters: dict[str, nn.Parameter], shards: dict[str, Shard], world: World
    ) -> None:
        super().__init__(list(parameters), parameters, shards, [], world)
        self._engine, self._is_alone = engine, False

    def _used_here(self, backend: Backend) -> set[str]:
        return {name for name, parameter in self.parameters.items() if parameter in self._engine.used}

    def _local_sums(self, names: Collection[str]) -> Gradients:
        padded = self._engine.summed_gradients([self.parameters[name] for name in names])
        shards = [self._shards[name].local for name in names]
        return {n: own[: local.numel()].view_as(local) for n, own, local in zip(names, padded, shards, strict=True)}


def _partition(engine: Engine, parameter: nn.Parameter, shape: tuple[int, ...]) -> Shard:
    values, start = engine.weights_of(parameter)
    return Shard(
        nn.Parameter(values if shape else values.view(()), parameter.requires_grad), shape, start if shape else ()
    )
