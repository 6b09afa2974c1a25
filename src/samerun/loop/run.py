"""The one way to build a run. The trainer, `eval`, `verify` and `plan` all come here, and the config ends here."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch

from samerun.caveats import Caveat, CaveatKind
from samerun.checkpoint.arithmetic import Arithmetic
from samerun.checkpoint.changes import BatchChanges, coming_batch_changes
from samerun.checkpoint.checkpointer import Checkpointer, Origin
from samerun.checkpoint.optimizer_state import OptimizerState
from samerun.checkpoint.state import Counters, Registry, Small, TrainingPoint, model_state
from samerun.config import Config
from samerun.config.changes import is_accepted
from samerun.config.duration import Clock
from samerun.data.cutting import Cutting
from samerun.data.loading import Loader
from samerun.data.sources import DataSource, describe, named_sets
from samerun.errors import InputError
from samerun.layouts.choice import choose_strategy
from samerun.layouts.protocol import Context, Layout, Strategy
from samerun.log.blow_up import BlowUp
from samerun.log.lines import Log
from samerun.log.speed import Speed
from samerun.loop.cadences import Cadences
from samerun.loop.evaluation import Evaluator, naming_given_data, require_named_metrics
from samerun.loop.phases import groupings_of, make_phases
from samerun.loop.runtime import Runtime
from samerun.loop.skips import Skips
from samerun.model import batchnorm
from samerun.model.build import Model, ModelSettings, build_model
from samerun.model.teachers import Teacher
from samerun.model.weights import Weights
from samerun.step.buffers import BufferRules, BufferUpdates
from samerun.step.guards import Guards
from samerun.step.objective import Objective, Setting
from samerun.step.phases import MAIN, StepPhase
from samerun.step.reducer import LossReducer
from samerun.step.runner import StepRunner
from samerun.step.whole_batch import Exchange, WholeBatch
from samerun.task import Task, check_named_sets
from samerun.update.ema import Ema

Choose = Callable[[Task, Context], Strategy]


@dataclass(frozen=True)
class PlacedModel:
    """A task's model on its layout: all that it takes to evaluate and to sample."""

    model: Model
    layout: Layout
    weights: Weights
    ema: Ema | None
    objectives: list[Objective]
    """One for each phase."""
    runner: StepRunner
    state: Registry
    load: Callable[[DataSource], Loader]
    """Gives this rank's loader for some data."""
    evaluator: Evaluator | None
    evaluator_of: Callable[[Any], Evaluator]
    """For other data than the task's."""
    skips: Skips | None
    cutting: Cutting


@dataclass(frozen=True)
class Run:
    task: Task
    config: Config
    runtime: Runtime
    placed: PlacedModel
    phases: list[StepPhase]
    teachers: list[Teacher]
    loader: Loader
    cadences: Cadences
    counters: Counters
    speed: Speed
    log: Log
    arithmetic: Arithmetic
    checkpointer: Checkpointer

    def restore(self) -> Origin:
        """Fill the state from the run's folder, `resume.path` or `init.path`. Call it once all parts are registered."""
        origin, ema = self.checkpointer.restore(), self.placed.ema
        if origin.manifest:
            self.counters.step = origin.manifest["step"]
        elif self.config.init.path or self.placed.model.blanks.names:
            for teacher in self.teachers:
                teacher.copy_student(origin.loaded)
            if ema:
                ema.restart()
        if origin.has_changes:
            self.speed.flops_per_sample.clear()
        return origin

    @contextmanager
    def scored_weights(self) -> Iterator[None]:
        """While the weights are read, and not trained. They differ only under a schedule-free optimizer."""
        with ExitStack() as stack:
            for phase in self.phases:
                if phase.updater.eval_point:
                    stack.enter_context(phase.updater.eval_point.entered())
            yield

    def caveats(self, origin: Origin) -> list[Caveat]:
        config, is_gpu = self.config, self.runtime.world.device.type == "cuda"
        caveats = batchnorm.caveats(self.placed.model.module, config.parallel.sync_batchnorm)
        if is_gpu and not (config.deterministic or config.exact):
            text = "Some GPU kernels give other bits each time. Set deterministic: true to avoid them."
            caveats.append(Caveat(CaveatKind.ROUNDING, text))
        if config.tf32 and not is_gpu:
            caveats.append(Caveat(CaveatKind.ROUNDING, "tf32 acts only on GPUs, so it changes nothing in this run."))
        return caveats + self.placed.layout.caveats + self.arithmetic.caveats(origin.manifest)

    @property
    def model_bytes(self) -> int:
        return sum(math.prod(e.shape) * e.dtype.itemsize for e in self.placed.model.catalog.entries.values())


def build_run(
    task: Task, config: Config, runtime: Runtime, choose: Choose = choose_strategy, hooks_may_log: bool = True
) -> Run:
    """At step 0. All ranks call it."""
    config.check_layout(runtime.dims)
    world, batch = runtime.world, config.batch
    with runtime.in_control():
        runtime.generators.seed("set-up")
        changes = world.cpu_group.on_first(lambda: coming_batch_changes(config.run_dir, config.resume.path, batch.size))
        train, clock = time_run(task, config, changes)
        cadences = Cadences(config, clock, task.val_data is not None, list(task.phases or [None]))
        require_named_metrics(config, task.val_data, hooks_may_log)
        placed = place_model(task, config, runtime, choose)
        coupling = batchnorm.in_training(placed.model.module)
        if coupling and batch.is_auto:
            raise InputError(
                f"batch.micro is auto, but {coupling[0]} is a BatchNorm in training mode, whose statistics are those "
                "of a micro-batch.\nGive a number.",
                "batch.micro",
            )

        runtime.generators.seed("optimizer")
        teachers = [Teacher(entry, placed.weights, str(runtime.dims), world.cpu_group) for entry in config.teachers]
        parts = placed.model.catalog, placed.layout.trainable, teachers
        phases = make_phases(task, config, clock, placed.objectives, parts, runtime.precision.scales_loss)

    counters, speed = Counters(), Speed(world, runtime.dims.tp or 1, batch.size, task.tokens_per_sample)
    log, state = Log(speed, BlowUp(speaks=world.rank == 0)), placed.state
    facts: dict[str, Any] = {"length of train_data": train.length, "Task.tokens_per_sample": task.tokens_per_sample}
    for phase in phases:
        _register(phase, state, world.rank)
    state.add("position", Small(counters))
    state.add("log", Small(log))
    state.add("blow_up", Small(log.blow_up))
    if placed.skips:
        state.add("skipped_samples", Small(placed.skips))
    if coupling and config.randomness == "sample":
        facts["BatchNorm's batch.micro"] = batch.micro_size
    if train.fingerprint:
        facts["content of train_data"] = train.fingerprint
    facts["Task.optimizer"] = "; ".join(filter(None, (phase.updater.own_optimizer for phase in phases))) or None
    facts["Task.phases"] = task.phases and [[name, *phase.trains] for name, phase in task.phases.items()]

    device = torch.cuda.get_device_name(world.device) if world.device.type == "cuda" else "cpu"
    arithmetic = Arithmetic(runtime.dims, config.parallel, device, placed.model.has_onednn_linear)
    checkpointer = Checkpointer(config, world, state, placed.weights, placed.model.blanks, facts, arithmetic, changes)
    loader = placed.load(train)
    return Run(
        task,
        config,
        runtime,
        placed,
        phases,
        teachers,
        loader,
        cadences,
        counters,
        speed,
        log,
        arithmetic,
        checkpointer,
    )


def time_run(task: Task, config: Config, changes: BatchChanges = ()) -> tuple[DataSource, Clock]:
    train = describe("train_data", task.train_data, task.collate, config.data, config.batch, config.seed)
    train = replace(train, may_have_changed=is_accepted("train_data", config.resume.accept_changes))
    return train, Clock(
        config.duration, config.interval, config.batch.size, train.length, task.tokens_per_sample, changes
    )


def _register(phase: StepPhase, state: Registry, rank: int) -> None:
    updater, suffix = phase.updater, "" if phase.name == MAIN else f"/{phase.name}"
    optimizer = OptimizerState(updater.optimizer, updater.stepped, rank)
    state.add(f"optimizer/{phase.name}", optimizer, of_optimizer=True)
    if updater.loss_scale:
        state.add(f"loss_scale{suffix}", Small(updater.loss_scale), of_optimizer=True)
    if updater.schedule.plateau:
        state.add(f"plateau{suffix}", Small(updater.schedule.plateau))
    if updater.eval_point:
        state.add(f"training_point/{phase.name}", TrainingPoint(updater.eval_point), of_optimizer=True)
        state.views.append(updater.eval_point.entered)


def place_model(task: Task, config: Config, runtime: Runtime, choose: Choose = choose_strategy) -> PlacedModel:
    """Call it while the runtime is in control."""
    world, precision, batch, parallel = runtime.world, runtime.precision, config.batch, config.parallel

    def sources_of(sets: Any) -> dict[str, DataSource]:
        return {
            name: describe("val_data", data, task.collate, config.data, batch, config.seed, config.eval.micro)
            for name, data in named_sets(sets).items()
        }

    val, cutting = sources_of(task.val_data), Cutting(batch.size, batch.micro_size, config.eval.micro)
    strategy = choose(
        task,
        Context(
            world, runtime.dims, parallel, precision, batch.micro_batches, config.compile, config.exact, batch.is_auto
        ),
    )
    settings = ModelSettings(
        seed=config.seed,
        precision=precision,
        optimizer=config.optimizer,
        groupings=groupings_of(task, config),
        teachers=config.teachers,
        micro_batches=batch.micro_batches,
        channels_last=config.channels_last,
        sync_batchnorm=parallel.sync_batchnorm,
        recomputed_share=float(parallel.activation_checkpointing),
        compile=config.compile,
        draws_by_sample=config.randomness == "sample",
        is_exact=config.exact,
    )
    model = build_model(task, settings, strategy, world)
    layout = strategy.start(model)
    weights = Weights(model.module, model.catalog, layout.ownership, world)
    ema = Ema(config.ema, weights, model.catalog.frozen) if config.ema else None
    data_rank, data_group = strategy.data_rank, strategy.data_group
    rules = BufferRules(
        is_averaged=config.buffers == "averaged",
        is_exact=config.exact,
        has_sync_batchnorm=parallel.sync_batchnorm,
        is_pipeline=bool(runtime.dims.pp),
        cutting=cutting,
        data_rank=data_rank,
        data_group=data_group,
    )
    buffers, guards = BufferUpdates(weights, rules, world), Guards(model, runtime.dims, layout.ownership.copied, world)
    runner = StepRunner(model, weights, layout, LossReducer(world, cutting), buffers, guards, world.device)

    setting = Setting(model.keys, precision, world.device, model.compiler, cutting)
    objectives = [Objective(setting, phase.loss, phase=name) for name, phase in (task.phases or {}).items()]
    if task.embed and task.batch_loss:
        exchange = Exchange(cutting, data_rank, data_group, world)
        objectives = [
            WholeBatch(setting, task.embed, task.batch_loss, exchange, (weights.buffers, buffers), config.exact)
        ]
    objectives = objectives or [Objective(setting, task.loss, task.criterion)]

    def load(source: DataSource, in_lockstep: bool = False) -> Loader:
        rank = replace(data_rank, lockstep=True) if in_lockstep else data_rank
        return Loader(source, cutting, rank, pin_memory=world.device.type == "cuda")

    skips = Skips(world.cpu_group, data_rank.rank) if config.data.on_error == "skip" else None

    def evaluator(sources: dict[str, DataSource]) -> Evaluator:
        # A loss may call a collective, and a rank that repeats a micro-batch would only have been idle.
        loaders = {name: load(source, in_lockstep=True) for name, source in sources.items()}
        return Evaluator(runner, objectives, weights, ema, loaders, world, layout.ownership.is_whole, skips)

    def evaluator_of(data: Any) -> Evaluator:
        with naming_given_data():
            check_named_sets(data)
            return evaluator(sources_of(data))

    state = model_state(weights, ema, [entry.teacher for entry in config.teachers], world.rank)
    own = evaluator(val) if val else None
    return PlacedModel(model, layout, weights, ema, objectives, runner, state, load, own, evaluator_of, skips, cutting)
