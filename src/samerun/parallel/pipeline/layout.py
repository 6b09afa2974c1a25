"""The layout: it gives each rank its stages, and runs them in the schedule's order."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass

import torch.distributed as dist
from torch import nn

from samerun.config.parallel import obstacle_to_splitting
from samerun.data.batches import MicroBatch
from samerun.device.caveats import Caveat, CaveatKind
from samerun.distributed.mesh import Mesh
from samerun.engine.step.passes import Passes, backward
from samerun.errors import InputError
from samerun.model.build import Model
from samerun.model.root import Root
from samerun.parallel.pipeline import sharing
from samerun.parallel.pipeline.chain import layers_of
from samerun.parallel.pipeline.cuts import Stage, choose_stages
from samerun.parallel.pipeline.exact import ExactStages, stages_with
from samerun.parallel.pipeline.ownership import StageOwnership
from samerun.parallel.pipeline.p2p import Message, P2PChannel
from samerun.parallel.pipeline.passes import RankStages, StagePasses
from samerun.parallel.pipeline.program import Action, program, timeline
from samerun.parallel.protocol import Context, Layout
from samerun.parallel.split import Split, SplitStrategy


@dataclass(frozen=True)
class _Cut:
    stages: list[Stage]
    """Of all ranks, in the order of the chain."""
    mine: RankStages
    ownership: StageOwnership
    extra_states: sharing.ExtraStates
    stages_with: dict[str, list[int]]
    """By a parameter's name."""


class PipelineStrategy(SplitStrategy):
    _cut: _Cut

    def cut(self, model: Model) -> Sequence[nn.Module]:
        super().cut(model)
        context, module, rank = self._context, model.module, self._mesh.place["pp"]
        layers = layers_of(self._task, module, model.blocks)
        stages = choose_stages(layers, model.blocks, context.dims.pp, context.parallel.stages_per_rank)
        own = {number: layers[s.first : s.end] for number, s in enumerate(stages) if s.rank == rank}
        mine = RankStages(
            layers=own,
            roots=_roots(own),
            last_stage=len(stages) - 1,
            device=context.world.device,
            calls_criterion=self._task.layers is None,
            widens_output=context.precision.param_dtype is not None,
        )
        ownership = StageOwnership(module, layers, stages, rank)
        extra_states = sharing.ExtraStates(module, layers, stages, rank)
        self._cut = _Cut(stages, mine, ownership, extra_states, stages_with(module, layers, stages))
        self._roots = list(dict.fromkeys(mine.roots.values()))
        ownership.keep_own(context.world.device)
        return [layer for stage in own.values() for layer in stage]

    def shard(self, model: Model) -> None:
        self._cut.ownership.guard_foreign()
        self._cut.ownership.follow_model()
        super().shard(model)
        self._cut.ownership.follow_layers()

    def start(self, model: Model) -> Layout:
        within = Split(model, self._context, self._placed(self._cut.ownership.ranks.__getitem__))
        return Pipeline(model, self._context, self._mesh, self._cut, within)


class Pipeline:
    """`within` is how the ranks of one stage share it."""

    def __init__(self, model: Model, context: Context, mesh: Mesh, cut: _Cut, within: Split) -> None:
        self.ownership, self.trainable, self.counts_losses = within.ownership, within.trainable, within.counts_losses
        self._module, self._context, self._cut, self._within = model.module, context, cut, within
        self._rank, self._channel = mesh.place["pp"], P2PChannel(context.world, mesh.devices.get_group("pp"))
        self._plan = context.parallel.pipeline_schedule, context.dims.pp, context.parallel.stages_per_rank
        self._programs: dict[int, list[Action]] = {}
        holders, catalog = cut.ownership.ranks, model.catalog
        shared = [name for name in catalog.trainable if len(holders[name]) > 1]
        groups = {name: sharing.group_among(holders[name], mesh, context.world) for name in shared}
        self._ties = {name: group for name, group in groups.items() if self._rank in holders[name]}
        self._unchecked_buffers = [name for name in catalog.buffers if len(holders[name]) > 1]
        self._obstacle = obstacle_to_splitting(context.parallel, context.dims, context.compile, context.exact)
        stages = {name: cut.stages_with[name] for name in catalog.trainable}
        self._exact = ExactStages(within.exact_sums, stages) if within.exact_sums else None
        self.caveats = list(within.caveats)
        if context.parallel.pipeline_schedule == "zero-bubble" and self._obstacle:
            text = f"With {self._obstacle}, zero-bubble runs each backward pass whole, so it idles like interleaved."
            self.caveats.append(Caveat(CaveatKind.COST, text))

    def train(self, passes: Passes, micro_batches: Sequence[MicroBatch]) -> None:
        with self._within.training(passes):
            slots = [StagePasses(self._cut.mine, passes, micro) for micro in micro_batches]
            self._run(self._in_turns(len(slots)) if passes.is_dry_run else self._program(len(slots)), slots)
        for name, group in self._ties.items():
            if (gradient := self.ownership.parameters[name].local.grad) is not None:
                dist.all_reduce(gradient, group=group)

    def recover(self) -> bool:
        self._channel.flush()
        return self._within.recover()

    def end_step(self) -> None:
        ranks = self._context.world.cpu_group
        self._cut.extra_states.spread(ranks)
        if names := self._unchecked_buffers:
            held = {name: self._module.get_buffer(name) for name in names if name in self.ownership.buffers}
            sharing.require_equal_buffers(held, ranks)
            self._unchecked_buffers = []

    def evaluate(self, passes: Passes, micro_batches: Iterable[MicroBatch]) -> None:
        stages = self._cut.stages
        with self._within.running(passes.kind), self._layers_in_eval_mode():
            for micro in micro_batches:
                stage_passes = StagePasses(self._cut.mine, passes, micro)
                for stage in self._cut.mine.layers:
                    arrived = self._channel.receive(stages[stage - 1].rank) if stage else None
                    if message := stage_passes.forward(stage, arrived):
                        self._channel.send(message, stages[stage + 1].rank)
        self._channel.flush()

    def gathered(self) -> AbstractContextManager[object]:
        raise InputError(
            f"inference() and predict() need the whole model, but under {self._context.dims} a rank has only its own "
            "stages.\n"
            "Load trainer.weights() into a plain model, or resume the run on a layout without pp.",
            "layout",
        )

    def editing(self) -> AbstractContextManager[object]:
        return self._within.editing()

    def _run(self, actions: Iterable[Action], slots: list[StagePasses]) -> None:
        stages = self._cut.stages
        messages: dict[tuple[int, int, int], Message] = {}  # by the stages that each is from and for, and its slot
        for kind, stage, slot, peer in actions:
            passes = slots[slot]
            if kind == "send":
                self._channel.send(messages.pop((stage, peer, slot)), stages[peer].rank)
            elif kind == "receive":
                messages[peer, stage, slot] = self._channel.receive(stages[peer].rank)
            elif kind == "F":
                if message := passes.forward(stage, messages.pop((stage - 1, stage, slot), None)):
                    messages[stage, stage + 1, slot] = message
            elif kind == "W":
                passes.backward_to_weights(stage)
            else:
                self._within.expect_backward(is_last=passes is slots[-1])
                arrived = messages.pop((stage + 1, stage, slot), None)
                if self._exact:
                    message = self._exact.backward(passes, stage, slot, arrived)
                else:
                    message = passes.backward(stage, arrived, backward if kind == "B" else None)
                if stage:
                    messages[stage, stage - 1, slot] = message
        self._channel.flush()

    @contextmanager
    def _layers_in_eval_mode(self) -> Iterator[None]:
        """The layers are mostly no modules of the model, so its eval mode does not reach them."""
        modes = {module: module.training for root in self._cut.mine.roots.values() for module in root.modules()}
        for module in modes:
            module.training = False
        try:
            yield
        finally:
            for module, is_training in modes.items():
                module.training = is_training

    def _program(self, micro_batches: int) -> list[Action]:
        if micro_batches not in self._programs:
            self._programs[micro_batches] = program(*self._plan, micro_batches, not self._obstacle)[self._rank]
        return self._programs[micro_batches]

    def _in_turns(self, micro_batches: int) -> Iterator[Action]:
        """This rank's actions, with a vote after any rank's pass. So none waits for a message from one that fails."""
        for action in timeline(*self._plan, micro_batches, not self._obstacle):
            if self._cut.stages[action.stage].rank == self._rank:
                yield action
            if action.kind not in ("send", "receive"):
                self._context.world.error_sync.check()


def _roots(stages: dict[int, list[nn.Module]]) -> dict[int, Root]:
    """One for each stage, or one for all if they share a weight, which fsdp can give to only one root."""
    roots = {number: Root(nn.ModuleList(layers)) for number, layers in stages.items()}
    weights = [tensor for root in roots.values() for tensor in root.parameters()]
    if len(set(weights)) == len(weights):
        return roots
    return dict.fromkeys(stages, Root(nn.ModuleList(layer for layers in stages.values() for layer in layers)))
