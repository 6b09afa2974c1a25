"""The one way to build a run. The trainer, `eval`, `verify` and `plan` all come here, and the config ends here."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import nn
from torch.utils.data import DataLoader

from samerun.checkpoint.checkpointer import Checkpointer, Origin
from samerun.checkpoint.optimizer_state import OptimizerState
from samerun.checkpoint.record import Record
from samerun.checkpoint.resume import BatchChanges, Numerics, batch_changes_after, coming_header
from samerun.checkpoint.state import Counters, Registry, Small, TrainingPoint
from samerun.config import Config
from samerun.config.batch import Batch
from samerun.config.defaults import settled
from samerun.config.duration import Clock
from samerun.config.layout import ParallelDims
from samerun.data.batches import Position
from samerun.data.loading import Loader
from samerun.data.mixture import Source, is_same_stream, start_after_change
from samerun.data.samplers import BatchClock
from samerun.data.sources import DataSource, named_sets
from samerun.device.caveats import Caveat, CaveatKind
from samerun.distributed.background import BackgroundCall
from samerun.distributed.connections import connections
from samerun.distributed.mesh import twins_of
from samerun.engine.cadences import Cadences
from samerun.engine.evaluation import require_named_metrics
from samerun.engine.inspecting import Inspector
from samerun.engine.phases import StepPhase, make_phases
from samerun.engine.placing import Choose, PlacedModel, source_of
from samerun.engine.recording import files_of, files_of_task, require_same_on_all, run_record
from samerun.engine.runtime import Runtime
from samerun.engine.step.runner import Instrument
from samerun.errors import InputError
from samerun.hf.building import BuiltModel
from samerun.hf.describing import has_router_loss
from samerun.log.blow_up import BlowUp
from samerun.log.lines import Log
from samerun.log.speed import Speed
from samerun.model import batchnorm
from samerun.model.teachers import Teacher
from samerun.optim.groups import MAIN
from samerun.parallel.layout import choose_strategy
from samerun.task import Task

C = TypeVar("C", bound=Config)

_SECONDS_BETWEEN_HEARTBEATS = 0.25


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
    numerics: Numerics
    checkpointer: Checkpointer
    branch_point: Path | None
    instruments: list[Instrument] = field(default_factory=list)
    """For a tool to add to."""
    inspectors: dict[int, Inspector] = field(default_factory=dict)
    """Likewise, by step."""

    def restore(self) -> Origin:
        """Fill the state from the run's folder, `resume.path` or `init.path`. Call it once all parts are registered."""
        is_compared = bool(self.config.run_dir or self.config.resume.path or self.runtime.world.size > 1)
        record, ema = self.record(reads_samples=is_compared), self.placed.ema
        require_same_on_all(record, self.runtime.world.cpu_group)
        files = files_of(self.placed.model)
        if self.config.run_dir and not files:
            files = self.runtime.world.cpu_group.on_first(lambda: files_of_task(self.task, record))
            record = replace(record, model_files=files.checksums() if files else None)
        origin = self.checkpointer.restore(record, files, self.branch_point)
        if origin.manifest:
            self.counters.step = origin.manifest["step"]
            if "train_data" in origin.other_data:
                old, new = (sources_of(one) for one in (Record.of(origin.manifest), record))
                position = self.counters.position
                anew = Position(position.samples, more_samples=position.more_samples)
                if not self.loader.source.is_stream:
                    start = start_after_change(position.start, position.samples, old, new)
                    self.counters.position = replace(anew, start=start)
                elif not is_same_stream(old[0], new[0]):
                    self.counters.position = anew
        elif self.config.init.path or self.placed.model.meta_parameters.names:
            for teacher in self.teachers:
                teacher.copy_student(origin.loaded)
            if ema:
                ema.restart()
        if origin.has_changes:
            self.speed.flops_per_sample.clear()
        for phase in self.phases if "val_data" in origin.other_data else ():
            if phase.updater.schedule.plateau:
                phase.updater.schedule.plateau.forget_scores()
        return origin

    def record(self, reads_samples: bool) -> Record:
        task, config, evaluator = self.task, self.config, self.placed.evaluator
        of_task: dict[str, Any] = {
            "Task.optimizer": "; ".join(filter(None, (phase.updater.own_optimizer for phase in self.phases))) or None,
            "Task.phases": task.phases and [[name, *phase.trains] for name, phase in task.phases.items()],
        }
        if not isinstance(task.tokens_per_sample, float):  # a mean over the data changes with the data
            of_task["Task.tokens_per_sample"] = task.tokens_per_sample
        if config.randomness == "sample" and batchnorm.in_training(self.placed.model.module):
            of_task["BatchNorm's batch.micro"] = config.batch.micro or config.batch.size
        val = {name: loader.source for name, loader in evaluator.loaders.items()} if evaluator else {}
        record = run_record(self.placed.model, self.loader.source, val, of_task, reads_samples)
        return replace(record, builder=task.model.builder.saved()) if isinstance(task.model, BuiltModel) else record

    @contextmanager
    def scored_weights(self) -> Iterator[None]:
        """While the weights are read, and not trained. They differ only under a schedule-free optimizer."""
        with ExitStack() as stack:
            for phase in self.phases:
                if phase.updater.eval_point:
                    stack.enter_context(phase.updater.eval_point.entered())
            yield

    def wait_for_save(self) -> None:
        """A save may take far longer than parallel.timeout. So that a rank which hangs meanwhile is still
        noticed, the ranks exchange heartbeats."""
        if (world := self.runtime.world).size == 1 or connections.is_cut:
            self.checkpointer.wait()
            return
        waiting = BackgroundCall(self.checkpointer.wait)
        while world.cpu_group.largest([not waiting.is_done_within(_SECONDS_BETWEEN_HEARTBEATS)])[0]:
            pass
        if waiting.error:
            raise waiting.error

    def caveats(self, origin: Origin) -> list[Caveat]:
        config, is_gpu = self.config, self.runtime.world.device.type == "cuda"
        caveats = []
        if config.parallel.sync_batchnorm and batchnorm.in_training(self.placed.model.module):
            text = "parallel.sync_batchnorm makes the result depend on the number of data ranks."
            caveats.append(Caveat(CaveatKind.SYNC_BATCHNORM, text))
        if is_gpu and not (config.deterministic or config.exact):
            text = "Some GPU kernels give other bits each time. Set deterministic: true to avoid them."
            caveats.append(Caveat(CaveatKind.ROUNDING, text))
        if config.tf32 and not is_gpu:
            caveats.append(Caveat(CaveatKind.ROUNDING, "tf32 acts only on GPUs, so it changes nothing in this run."))
        caveats += [caveat for phase in self.phases for caveat in phase.updater.caveats]
        return caveats + self.placed.layout.caveats + self.numerics.caveats(origin.manifest)

    @property
    def has_twins(self) -> bool:
        """Whether the run could be saved after the loss of a rank."""
        return bool(self.config.run_dir) and len(twins_of(0, self.runtime.dims)) > 1

    @property
    def model_bytes(self) -> int:
        return sum(math.prod(e.shape) * e.dtype.itemsize for e in self.placed.model.catalog.entries.values())


def build_run(
    task: Task,
    config: Config,
    runtime: Runtime,
    choose: Choose = choose_strategy,
    hooks_may_log: bool = True,
    branch_point: Path | None = None,
) -> Run:
    """At step 0. All ranks call it. `branch_point` is the checkpoint of `resume.step`."""
    config, world = config.on_layout(runtime.dims), runtime.world
    with runtime.in_control():
        runtime.generators.seed("set-up")
        coming, is_branch = world.cpu_group.on_first(lambda: coming_header(config, branch_point))
        config = settled(config, coming and coming["settings"], is_branch)
        _require_same_defaults(task, config)
        changes = batch_changes_after(coming, config.batch.size) if coming else ()
        train, clock = time_run(task, config, changes)
        config = for_batch_sampler(config, train, task.val_data)
        cadences = Cadences(config, clock, task.val_data is not None, list(task.phases or [None]))
        require_named_metrics(config, task.val_data, hooks_may_log)
        reads_marks = Record.of(coming).has_marked_blocks if coming else not config.has_old_defaults
        placed = PlacedModel(task, config, runtime, choose, reads_marks)
        _require_same_micro_batches(placed.model.module, config, runtime.dims)

        runtime.generators.seed("optimizer")
        teachers = [Teacher(entry, placed.weights, str(runtime.dims), world.cpu_group) for entry in config.teachers]
        parts = placed.model.catalog, placed.layout.trainable, teachers
        samples = config.batch.size * (train.batches.usual_size if train.batches else 1)
        phases = make_phases(task, config, clock, placed.objectives, parts, runtime.precision.scales_loss, samples)

    speed = Speed(world, runtime.dims.tp or 1, placed.batch_sizes, task.tokens_per_sample, placed.layout.measure_load)
    counters = Counters()
    log, state = Log(speed, BlowUp(warns=world.rank == 0)), placed.state
    for phase in phases:
        _register(phase, state, world.rank)
    state.add("position", Small(counters))
    state.add("log", Small(log))
    state.add("blow_up", Small(log.blow_up))
    if placed.skips:
        state.add("skipped_samples", Small(placed.skips))

    device = torch.cuda.get_device_name(world.device) if world.device.type == "cuda" else "cpu"
    numerics = Numerics(runtime.dims, config.parallel, device, placed.model.has_onednn_linear)
    checkpointer = Checkpointer(
        config,
        world,
        state,
        counters,
        placed.weights,
        placed.model.meta_parameters,
        numerics,
        clock,
        cadences.keeps_at,
    )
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
        numerics,
        checkpointer,
        branch_point,
    )


def time_run(task: Task, config: Config, changes: BatchChanges = ()) -> tuple[DataSource, Clock]:
    train = source_of("train_data", task.train_data, task, config)
    clock = partial(BatchClock, batches=train.batches) if train.batches else Clock
    return train, clock(
        config.duration, config.interval, config.batch.size, train.length, task.tokens_per_sample, changes
    )


def for_batch_sampler(config: C, train: DataSource, val_data: Any) -> C:
    """Under one, `batch.micro` is 1 and says nothing of samples, so `eval.micro` needs another default."""
    if not (batches := train.batches):
        return config
    given = (data.batch_size for data in named_sets(val_data).values() if isinstance(data, DataLoader))
    eval_micro = config.eval.micro or next(filter(None, given), batches.usual_size)
    return config.updated(batch=Batch(size=config.batch.size, micro=1), eval={"micro": eval_micro})


def sources_of(record: Record) -> Sequence[Source]:
    data = record.train_data
    assert data is not None
    return data.sources or [["", 1, data.length, data.fingerprint or f"{data.length} samples"]]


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


def _require_same_defaults(task: Task, config: Config) -> None:
    """Under other defaults, a built-in task may make other samples of its files, or another number of steps."""
    defaults = getattr(task.train_data, "__dict__", {}).get("samerun_defaults", config.defaults)
    if defaults != config.defaults:
        raise InputError(
            f"The run has the defaults of {config.defaults}, but its task was made with those of {defaults}. "
            f'A stored run keeps its release\'s.\nGive make_task defaults="{config.defaults}".'
        )


def _require_same_micro_batches(model: nn.Module, config: Config, dims: ParallelDims) -> None:
    """Where the model couples a micro-batch's samples, their number must not follow the layout or the memory."""
    batch, norms = config.batch, batchnorm.in_training(model)
    if has_router_loss(model) and not config.has_old_defaults:
        cause, may_split = "the model's router loss is taken over a micro-batch", False
    elif norms:
        cause = f"{norms[0]} is a BatchNorm in training mode, whose statistics are those of a micro-batch"
        may_split = config.parallel.sync_batchnorm and batch.micro_batches == dims.data_ranks
    else:
        return
    if batch.is_auto:
        raise InputError(f"batch.micro is auto, but {cause}.\nGive a number.", "batch.micro")
    if batch.follows_layout and not may_split:
        raise batch.refusal_to_split(cause)
