"""Puts the three choices together, for every layout but DeepSpeed's."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

import torch

from samerun.config.layout import ParallelDims
from samerun.data.batches import MicroBatch
from samerun.device.caveats import Caveat, CaveatKind
from samerun.distributed.mesh import TOKEN_AXES, ZERO_AXES, for_experts
from samerun.errors import InputError
from samerun.model.build import Model
from samerun.model.weights import Ownership
from samerun.optim.trainable import Trainable
from samerun.parallel import agreement
from samerun.parallel.editing import AsIfWhole
from samerun.parallel.exact import ExactReducer
from samerun.parallel.owners import choose_owners
from samerun.parallel.placement import MeshPlacement
from samerun.parallel.protocol import Context, Layout, Passes, Strategy
from samerun.parallel.reducer import Backend, Reducer
from samerun.task import Task
from samerun.tensors.shards import is_split

if TYPE_CHECKING:
    from samerun.parallel.pipeline.schedule import Pipeline


def choose_strategy(task: Task, context: Context) -> Strategy:
    if context.dims.deepspeed:
        from samerun.parallel.deepspeed.layout import DeepSpeedStrategy

        return DeepSpeedStrategy(task, context)
    return MeshStrategy(task, context)


class MeshStrategy(MeshPlacement):
    def start(self, model: Model) -> Layout:
        return MeshLayout(model, self)


class MeshLayout:
    def __init__(self, model: Model, placement: MeshPlacement) -> None:
        context, catalog, mesh = placement.context, model.catalog, placement.mesh
        self._context, self._mesh, world, dims = context, mesh, context.world, context.dims
        self.counts_losses = mesh.place["tp"] == mesh.place["cp"] == 0
        self._rows, self._experts, self.loss_share = placement.rows, placement.experts, 1 / mesh.sizes["cp"]
        self.caveats: list[Caveat] = [*self._rows.caveats] if self._rows else []
        self._backend = self._choose_backend(model, placement)

        # Where each tensor lives
        here = [name for name in catalog.entries if mesh.place["pp"] in placement.holders(name)]
        parameters = {name: model.module.get_parameter(name) for name in here if catalog.entries[name].is_parameter}
        shards = {name: placement.shard_of(name, tensor) for name, tensor in parameters.items()}
        buffers = {name: placement.copy_number(name) for name in here if name not in shards}
        replica = self._replica = mesh.replica()
        self.ownership = Ownership(shards, buffers, placement.is_whole, copied=self._backend.sharded, replica=replica)
        self._split = set(filter(is_split, parameters.values()))

        # How its gradient is summed
        shapes = catalog.trainable
        trained = {name: tensor for name, tensor in parameters.items() if name in shapes}
        self._unchecked = trained if dims.tp else {}
        """After the first step, tp's ranks compare the gradients of what they all hold."""
        self._reducer = self._choose_reducer(placement, shapes, trained)

        # Who updates it
        split: Literal["nothing", "tensors", "elements"]
        split = "elements" if dims.has_dtensors else "tensors" if dims.pp or dims.zero else "nothing"
        zero_copies = {
            name: (self._axes_for(name, ZERO_AXES), *placement.copy_number(name, tensor, ZERO_AXES))
            for name, tensor in trained.items()
        }
        # PyTorch's own clipping works on DTensors, but only if all are on one mesh.
        is_uniform = not dims.pp and len({getattr(tensor, "device_mesh", None) for tensor in trained.values()}) == 1
        self.trainable = Trainable(
            shapes=shapes,
            held={name: shards[name] for name in trained if placement.is_whole or shards[name].local.numel()},
            split=split,
            sum_over_ranks=None if placement.is_whole else replica.sum,
            parameters=trained if placement.is_whole or (is_uniform and not context.exact) else None,
            device=torch.device("cpu") if dims.fsdp and context.parallel.cpu_offload else world.device,
            layout=str(dims),
            owners=partial(choose_owners, replica, mesh, zero_copies if dims.zero else None, self.ownership.on_change),
            is_exact=context.exact,
        )

        self._pipeline: Pipeline | None = None
        if placement.stages:
            from samerun.parallel.pipeline import schedule

            self._pipeline = schedule.Pipeline(placement.stages, context, mesh, self._backend, self._reducer)
            self.caveats += self._pipeline.caveats

    def train(self, passes: Passes, micro_batches: Sequence[MicroBatch]) -> None:
        backend, reducer = self._backend, self._reducer
        reducer.begin_step()
        with backend.training(passes, micro_batches):
            if self._pipeline:
                self._pipeline.train(passes, micro_batches)
            else:
                for slot, micro in enumerate(micro_batches):
                    reducer.begin_pass(slot)
                    backend.run(passes, micro, is_last=micro is micro_batches[-1])
                    reducer.end_pass()
        if passes.is_dry_run:
            if self._experts:
                self._experts.forget_load()
            self._context.world.error_sync.check()
            return
        if self._rows and not self._pipeline:
            self._rows.require_use()
        reducer.end_step(backend)
        if self._unchecked:
            from samerun.parallel.tp import require_equal_replicas

            require_equal_replicas(self._unchecked, self.ownership.parameters, self._mesh, self._context.world)
            self._unchecked = {}

    def evaluate(self, passes: Passes, micro_batches: Iterable[MicroBatch]) -> None:
        with self._backend.evaluating(passes):
            if self._pipeline:
                self._pipeline.evaluate(passes, micro_batches)
            else:
                for micro in micro_batches:
                    self._backend.run_forward(passes, micro)

    def catch_up(self) -> None:
        self._backend.catch_up()

    def recover(self) -> bool:
        if self._pipeline:
            self._pipeline.recover()
        self._backend.recover()
        return True

    def end_step(self) -> None:
        if self._pipeline:
            self._pipeline.end_step(self._replica.cpu_group)

    def measure_load(self) -> dict[str, float]:
        return self._experts.measure_load(self._context.world.cpu_group) if self._experts else {}

    @contextmanager
    def gathered(self) -> Iterator[None]:
        if self._pipeline:
            raise InputError(
                f"inference() and predict() need the whole model, but under {self._context.dims} a rank has only its "
                "own stages.\nLoad trainer.weights() into a plain model, or resume the run on a layout without pp.",
                "layout",
            )
        with self._backend.gathered(), ExitStack() as whole:
            for factor in filter(None, [self._rows, self._experts]):
                whole.enter_context(factor.gathered())
            yield

    def editing(self) -> AbstractContextManager[object]:
        return AsIfWhole(self._split) if self._split else nullcontext()

    def _choose_backend(self, model: Model, placement: MeshPlacement) -> Backend:
        context = self._context
        if placement.units:
            from samerun.parallel.fsdp import Fsdp

            if not placement.units[1]:
                text = "The model has no blocks to shard by, so each forward gathers all of it. Give Task.blocks."
                self.caveats.append(Caveat(CaveatKind.COST, text))
            return Fsdp(*placement.units, model, context, placement.mesh)
        if placement.experts:
            return placement.experts.backend()
        if not placement.is_whole or context.dims == ParallelDims():
            return Backend()
        # Under DDP the ranks wait for each other in the last backward pass, which so could not fail and be redone.
        if context.exact or context.redoes_passes:
            agreement.broadcast_from_rank_0(model.module, model.catalog.entries, context.world.cpu_group)
            return Backend()
        from samerun.parallel.ddp import Ddp

        return Ddp(model.module, context, may_be_static=len(model.catalog.groups) == 1 and not placement.task.embed)

    def _choose_reducer(self, placement: MeshPlacement, names: Iterable[str], trained: dict[str, Any]) -> Reducer:
        context, mesh, sharded = self._context, self._mesh, self._backend.sharded
        tied: dict[tuple[int, ...], set[str]] = defaultdict(set)
        for name in names:
            if len(holders := placement.holders(name)) > 1:
                tied[holders].add(name)
        sums = [(mesh.group(["pp"], among=holders), own) for holders, own in tied.items()]
        parts = list(names), trained, self.ownership.parameters
        if context.exact:
            where = mesh, placement.data_rank, context.micro_batches
            reducer = ExactReducer(*parts, sums, context.world, *where, sharded)
            self._backend.divert_gradients(reducer.take)
            return reducer
        over_tokens = []
        for axes in dict.fromkeys(self._axes_for(name, TOKEN_AXES) for name in names):
            if mesh.size(axes) > 1:
                own = {name for name in trained.keys() - sharded if self._axes_for(name, TOKEN_AXES) == axes}
                over_tokens.append((mesh.group(axes), own))
        return Reducer(*parts, over_tokens + sums, context.world)

    def _axes_for(self, name: str, axes: tuple[str, ...]) -> tuple[str, ...]:
        """Those of `axes` along which ranks have this parameter."""
        return for_experts(axes) if self._experts and name in self._experts.names else axes
