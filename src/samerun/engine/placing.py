"""A task's model, built and placed on its layout, with all that it takes to evaluate and to sample."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from samerun.checkpoint.state import AttributesState, Registry, model_state
from samerun.config import Config
from samerun.data.batches import BatchSizes
from samerun.data.loading import Loader
from samerun.data.sources import DataSource, describe, named_sets
from samerun.engine.evaluation import Evaluator, naming_given_data
from samerun.engine.phases import groupings_of
from samerun.engine.runtime import Runtime
from samerun.engine.skips import Skips
from samerun.engine.step.buffers import BufferRules, BufferUpdates
from samerun.engine.step.guards import Guards
from samerun.engine.step.objective import Objective, Setting
from samerun.engine.step.reducer import LossReducer
from samerun.engine.step.runner import StepRunner
from samerun.engine.step.whole_batch import Exchange, WholeBatch
from samerun.model.build import Model, ModelSettings, build_model
from samerun.model.weights import Weights
from samerun.optim.ema import Ema
from samerun.parallel.choice import choose_strategy
from samerun.parallel.protocol import Context, Layout, Strategy
from samerun.task import Task, check_named_sets

Choose = Callable[[Task, Context], Strategy]


@dataclass(frozen=True)
class PlacedModel:
    model: Model
    layout: Layout
    weights: Weights
    ema: Ema | None
    objectives: list[Objective]
    """One for each phase."""
    runner: StepRunner
    buffers: BufferUpdates
    state: Registry
    load: Callable[[DataSource], Loader]
    """Gives this rank's loader for some data."""
    evaluator: Evaluator | None
    evaluator_of: Callable[[Any], Evaluator]
    """For other data than the task's."""
    skips: Skips | None
    batch_sizes: BatchSizes


def place_model(task: Task, config: Config, runtime: Runtime, choose: Choose = choose_strategy) -> PlacedModel:
    """Call it while the runtime is in control."""
    world, precision, batch, parallel = runtime.world, runtime.precision, config.batch, config.parallel

    def sources_of(sets: Any) -> dict[str, DataSource]:
        return {name: describe("val_data", data, task.collate, config) for name, data in named_sets(sets).items()}

    eval_micro = config.eval.micro or (batch.size if batch.follows_layout else None)
    val, batch_sizes = sources_of(task.val_data), BatchSizes(batch.size, batch.micro_size, eval_micro)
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
        checkpointed_fraction=float(parallel.activation_checkpointing),
        compile=config.compile,
        has_per_sample_rng=config.randomness == "sample",
        is_exact=config.exact,
        has_old_defaults=config.has_old_defaults,
    )
    model = build_model(task, settings, strategy, world)
    layout = strategy.start(model)
    weights = Weights(model.module, model.catalog, model.attributes, layout.ownership, world)
    ema = Ema(config.ema, weights, model.catalog.frozen) if config.ema else None
    data_rank, data_group = strategy.data_rank, strategy.data_group
    rules = BufferRules(
        mode=config.buffers,
        has_old_defaults=config.has_old_defaults,
        is_exact=config.exact,
        has_sync_batchnorm=parallel.sync_batchnorm,
        is_pipeline=bool(runtime.dims.pp),
        batch_sizes=batch_sizes,
        data_rank=data_rank,
        data_group=data_group,
    )
    buffers = BufferUpdates(weights, rules, world)
    # If the layout now splits a stored run's whole batch, that must still give the loss of the whole.
    has_old_training = config.has_old_defaults and not batch.follows_layout
    setting = Setting(
        model.seeder, precision, world.device, model.compiler, batch_sizes, config.has_old_defaults, has_old_training
    )
    objectives = [Objective(setting, phase.loss, phase=name) for name, phase in (task.phases or {}).items()]
    if task.embed and task.batch_loss:
        exchange = Exchange(batch_sizes, data_rank, data_group, world)
        objectives = [
            WholeBatch(setting, task.embed, task.batch_loss, exchange, (weights.buffers, buffers), config.exact)
        ]
    objectives = objectives or [Objective(setting, task.loss, task.criterion)]

    losses = _loss_modules(task, objectives[0].criterion)
    model.attributes.start(losses)
    buffers.include_unsaved()
    guards = Guards(model, runtime.dims, layout.ownership.copied, world, has_old_training)
    runner = StepRunner(model, weights, layout, LossReducer(world, batch_sizes), buffers, guards, losses.values())

    def load(source: DataSource, in_lockstep: bool = False) -> Loader:
        rank = replace(data_rank, lockstep=True) if in_lockstep else data_rank
        return Loader(source, batch_sizes, rank, pin_memory=world.device.type == "cuda")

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
    state.add("attributes", AttributesState(model.attributes, world, str(runtime.dims)))
    state.views.append(buffers.checked)
    own = evaluator(val) if val else None
    return PlacedModel(
        model, layout, weights, ema, objectives, runner, buffers, state, load, own, evaluator_of, skips, batch_sizes
    )


def _loss_modules(task: Task, criterion: object) -> dict[str, nn.Module]:
    """The task's losses that are modules, or methods of one, and so may have state of their own."""
    losses = {"criterion": criterion, "loss": task.loss, "embed": task.embed, "batch_loss": task.batch_loss}
    losses |= {f"phases.{name}": phase.loss for name, phase in (task.phases or {}).items()}
    owners = {name: getattr(loss, "__self__", loss) for name, loss in losses.items()}
    return {name: owner for name, owner in owners.items() if isinstance(owner, nn.Module)}
