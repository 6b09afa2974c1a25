"""The layout: it hands the model to the engine, and the engine's partitions to the update."""

import copy
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial

import torch
from torch import Tensor, nn

from samerun.data.batches import MicroBatch
from samerun.data.order import DataRank
from samerun.device.caveats import Caveat
from samerun.engine.step.passes import Passes
from samerun.errors import InputError, TrainingError, listing
from samerun.model import agreement
from samerun.model.build import Model, ModelOrBuilder
from samerun.model.casts import without_cached_casts
from samerun.model.root import Work
from samerun.model.weights import Ownership
from samerun.model.writes import places_of
from samerun.optim.trainable import Trainable
from samerun.parallel.call_order import CallOrder
from samerun.parallel.deepspeed.engine import Engine, require_deepspeed
from samerun.parallel.deepspeed.gathering import Gathering, split_by_block
from samerun.parallel.editing import RefusingEmpty
from samerun.parallel.protocol import Context
from samerun.parallel.single import Replicated
from samerun.tensors.proxies import ParameterExtras
from samerun.tensors.shards import Shard


class DeepSpeedStrategy(Replicated):
    def __init__(self, context: Context) -> None:
        super().__init__(context, DeepSpeed)
        world = context.world
        require_deepspeed(world.device)
        self.data_rank = DataRank(world.rank, world.size, lockstep=context.parallel.deepspeed_stage > 1)
        self.data_group = world.group

    def building(self, given: ModelOrBuilder) -> AbstractContextManager[ModelOrBuilder]:
        # The engine leaves hooks on the parameters that it is given, and stage 3 empties them.
        if not isinstance(given, nn.Module):
            return nullcontext(given)
        ParameterExtras(given).transfer(copied := copy.deepcopy(given), redirects=False)
        return nullcontext(copied)

    def shard(self, model: Model) -> None:
        """Stage 3 shards as its engine starts, so that no device ever holds the whole model."""
        entries = model.catalog.entries
        if others := [name for name in model.catalog.trainable if entries[name].dtype != torch.float32]:
            is_asked = self._context.precision.dtype == torch.float64
            cause = "precision is fp64" if is_asked else f"Some trainable weights are not float32 ({listing(others)})"
            raise InputError(
                f"{cause}, but DeepSpeed keeps weights and sums gradients in float32.\n"
                "Use fp32, bf16 or fp16 with float32 weights, or the layout zero or fsdp.",
                "precision" if is_asked else "layout",
            )
        if self._context.parallel.deepspeed_stage < 3:
            super().shard(model)


class DeepSpeed:
    counts_losses = True

    def __init__(self, model: Model, context: Context) -> None:
        module, catalog, world = model.module, model.catalog, context.world
        is_stage_3 = context.parallel.deepspeed_stage == 3
        self._world, self._is_midway = world, False
        self._named = {name: parameter for name, parameter in module.named_parameters() if parameter.numel()}
        parameters = list(self._named.values())
        rest, units = split_by_block(parameters, model.blocks if is_stage_3 else [])
        engine = self._engine = Engine(parameters, rest, list(units.values()), context.parallel, world)
        weakref.finalize(self, engine.close).atexit = False
        module.to(world.device)
        agreement.take_first_ranks(module, dict(module.named_buffers()), world.cpu_group)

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
        self.trainable = Trainable(
            catalog.trainable,
            held,
            held,
            "elements",
            world.sum,
            None,
            device,
            str(context.dims),
            engine.spread_weights,
            world,
        )
        self.caveats: list[Caveat] = []

        self._writes = model.writes
        self._copies = [place for own in places_of(module).values() for place in own if place[0] in copied]
        self._order = CallOrder(world.cpu_group)
        self._gathering = Gathering(engine, module, model.writes, self._order, world.rank) if is_stage_3 else None
        if self._gathering:
            for block, unit in units.items():
                model.forwards.wrap(block, without_cached_casts)
                model.forwards.wrap(block, partial(self._gathering.around, unit))

    def train(self, passes: Passes, micro_batches: Sequence[MicroBatch]) -> None:
        if self._is_midway:
            raise TrainingError("DeepSpeed was interrupted in the middle of a step. Make a new Trainer.")
        self._is_midway = True
        with self._checked(passes), self._writes.watching(() if self._gathering else self._copies):
            for micro in micro_batches:
                with self._engine.micro_batch(is_last=micro is micro_batches[-1]):
                    passes.forward_and_backward(micro, self._through_engine, self._engine.backward)
        self._take_gradients()

    def recover(self) -> bool:
        return False

    def end_step(self) -> None:
        self.ownership.clear_gradients()
        self._engine.step()
        self._is_midway = False

    def evaluate(self, passes: Passes, micro_batches: Iterable[MicroBatch]) -> None:
        with self._checked(passes):
            for micro in micro_batches:
                with self._engine.micro_batch():
                    passes.forward(micro, self._through_engine)

    def gathered(self) -> AbstractContextManager[object]:
        return self._engine.all_weights()

    @contextmanager
    def editing(self) -> Iterator[None]:
        if self._gathering:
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

    def _checked(self, passes: Passes) -> AbstractContextManager[None]:
        return self._order.checked(passes.kind) if self._gathering else nullcontext()

    def _through_engine(self, work: Work) -> Tensor:
        return self._engine.forward(partial(self._gathering.run, work) if self._gathering else work)

    def _take_gradients(self) -> None:
        # The engine has zeros for a parameter that no rank used, and weight decay would then move it.
        shards = self.ownership.parameters
        flags = self._world.cpu_group.largest([parameter in self._engine.used for parameter in self._named.values()])
        held = {n: self._named[n] for n, is_used in zip(self._named, flags, strict=True) if is_used and n in shards}
        for name, gradient in zip(held, self._engine.summed_gradients(list(held.values())), strict=True):
            local = shards[name].local
            local.grad = gradient[: local.numel()].view_as(local)


def _partition(engine: Engine, parameter: nn.Parameter, shape: tuple[int, ...]) -> Shard:
    values, start = engine.weights_of(parameter)
    return Shard(
        nn.Parameter(values if shape else values.view(()), parameter.requires_grad), shape, start if shape else ()
    )
