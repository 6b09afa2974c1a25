"""Runs a rank's stages in the schedule's order. What a stage computes is the engine's business."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Protocol

from torch import Tensor

from samerun.config.parallel import obstacle_to_splitting
from samerun.data.batches import MicroBatch
from samerun.device.caveats import Caveat, CaveatKind
from samerun.distributed.cpu_group import CpuGroup
from samerun.distributed.mesh import Mesh
from samerun.parallel.exact import ExactReducer
from samerun.parallel.pipeline.p2p import Message, P2PChannel
from samerun.parallel.pipeline.program import Action, program, timeline
from samerun.parallel.pipeline.stages import Stages
from samerun.parallel.protocol import Context, Pass, Passes
from samerun.parallel.reducer import Backend, Gradients, Reducer


class StagePasses(Protocol):
    """One micro-batch's. Each takes the message from the stage before it, if any, and gives the one for the next."""

    def forward(self, stage: int, arrived: Message | None, through: Pass) -> Message | None: ...

    def backward(self, stage: int, arrived: Message | None, whole: Callable[[Tensor | None], None] | None) -> Message:
        """`whole` runs a backward pass. Without it, the weights' gradients are left to `backward_to_weights`."""

    def backward_to_weights(self, stage: int) -> None: ...


class Pipeline:
    def __init__(self, stages: Stages, context: Context, mesh: Mesh, backend: Backend, reducer: Reducer) -> None:
        self._stages, self._world, self._backend, self._reducer = stages, context.world, backend, reducer
        self._rank, self._channel = mesh.place["pp"], P2PChannel(context.world, mesh.group(["pp"]))
        settings = context.parallel
        obstacle = obstacle_to_splitting(settings, context.dims, context.compile, context.exact)
        self._plan = settings.pipeline_schedule, context.dims.pp, settings.stages_per_rank
        self._splits_backward = not obstacle
        self._programs: dict[int, list[Action]] = {}
        self.caveats = []
        if settings.pipeline_schedule == "zero-bubble" and obstacle:
            text = f"With {obstacle}, zero-bubble runs each backward pass whole, so it idles like interleaved."
            self.caveats.append(Caveat(CaveatKind.COST, text))

    def train(self, passes: Passes, micro_batches: Sequence[MicroBatch]) -> None:
        stages, count = self._stages.all, len(micro_batches)
        slots: list[StagePasses] = [passes.by_stage(self._stages, micro) for micro in micro_batches]
        messages: dict[tuple[int, int, int], Message] = {}  # by the stages that each is from and for, and its slot
        under_way: dict[tuple[int, int], Pass] = {}
        for kind, stage, slot, peer in self._in_turns(count) if passes.is_dry_run else self._program(count):
            if kind == "send":
                self._channel.send(messages.pop((stage, peer, slot)), stages[peer].rank)
            elif kind == "receive":
                messages[peer, stage, slot] = self._channel.receive(stages[peer].rank)
            elif kind == "F":
                through = under_way[stage, slot] = self._backend.new_pass(slot == count - 1, stage)
                if message := slots[slot].forward(stage, messages.pop((stage - 1, stage, slot), None), through):
                    messages[stage, stage + 1, slot] = message
            elif kind == "W":
                slots[slot].backward_to_weights(stage)
            else:
                arrived, through = messages.pop((stage + 1, stage, slot), None), under_way.pop((stage, slot))
                if isinstance(self._reducer, ExactReducer):
                    message = self._exact_backward(self._reducer, slots[slot], stage, slot, arrived, through)
                else:
                    message = slots[slot].backward(stage, arrived, through.backward if kind == "B" else None)
                if stage:
                    messages[stage, stage - 1, slot] = message
        self._channel.flush()

    def evaluate(self, passes: Passes, micro_batches: Iterable[MicroBatch]) -> None:
        stages = self._stages.all
        with self._layers_in_eval_mode():
            for micro in micro_batches:
                stage_passes: StagePasses = passes.by_stage(self._stages, micro)
                for stage in self._stages.mine:
                    arrived = self._channel.receive(stages[stage - 1].rank) if stage else None
                    if message := stage_passes.forward(stage, arrived, self._backend.new_pass(stage=stage)):
                        self._channel.send(message, stages[stage + 1].rank)
        self._channel.flush()

    def recover(self) -> None:
        self._channel.flush()

    def end_step(self, replica: CpuGroup) -> None:
        self._stages.tensors.end_step(replica)

    def _exact_backward(
        self, reducer: ExactReducer, passes: StagePasses, stage: int, slot: int, arrived: Message | None, through: Pass
    ) -> Message:
        """One process adds up a shared weight's gradient from its last use to its first. So that gradient travels back
        with the activations', and enters the tree of sums on the first stage that has the weight."""
        so_far: Gradients = {}
        if arrived:
            arrived, so_far = arrived.open()
        users = self._stages.tensors.stages
        # As roots of the backward pass, they are the first terms of their sums.
        roots = [(self._target_of(name), so_far.pop(name)) for name in [*so_far] if stage in users[name]]
        reducer.begin_pass(slot, complete={name for name, numbers in users.items() if numbers[0] == stage})
        leaving = passes.backward(stage, arrived, partial(through.backward, roots=roots))
        reducer.end_pass()
        return Message.of((leaving, so_far | reducer.incomplete))

    def _target_of(self, name: str) -> Tensor:
        whole = self._backend.whole_parameter(name)
        return self._reducer.parameters[name] if whole is None else whole

    @contextmanager
    def _layers_in_eval_mode(self) -> Iterator[None]:
        """The layers are mostly no modules of the model, so its eval mode does not reach them."""
        modes = {module: module.training for root in self._stages.roots.values() for module in root.modules()}
        for module in modes:
            module.training = False
        try:
            yield
        finally:
            for module, is_training in modes.items():
                module.training = is_training

    def _program(self, micro_batches: int) -> list[Action]:
        if micro_batches not in self._programs:
            self._programs[micro_batches] = program(*self._plan, micro_batches, self._splits_backward)[self._rank]
        return self._programs[micro_batches]

    def _in_turns(self, micro_batches: int) -> Iterator[Action]:
        """This rank's actions, with an error sync after any rank's pass, so that none waits for one that has failed."""
        for action in timeline(*self._plan, micro_batches, self._splits_backward):
            if self._stages.all[action.stage].rank == self._rank:
                yield action
            if action.kind not in ("send", "receive"):
                self._world.error_sync.check()
