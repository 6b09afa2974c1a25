"""A task's model, built and placed on its layout, with all that it takes to evaluate and to sample."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import nn
from torch.utils.data import DataLoader

from samerun.checkpoint.state import ATTRIBUTES, AttributesState, model_state
from samerun.config import Config
from samerun.data.batches import BatchSizes
from samerun.data.loading import Loader
from samerun.data.sources import DataSource, describe, has_batch_sampler, named_sets
from samerun.engine.evaluation import Evaluator
from samerun.engine.runtime import Runtime
from samerun.engine.skips import Skips
from samerun.engine.step.buffers import BufferUpdates
from samerun.engine.step.guards import Guards
from samerun.engine.step.model_loss import ModelLoss
from samerun.engine.step.objective import Objective, Setting
from samerun.engine.step.reducer import LossReducer
from samerun.engine.step.runner import StepRunner
from samerun.engine.step.whole_batch import Exchange, WholeBatch
from samerun.errors import InputError
from samerun.hf.processors import padding_collator
from samerun.model.build import build_model
from samerun.model.ema import Ema
from samerun.model.weights import Weights
from samerun.parallel.layout import choose_strategy
from samerun.parallel.protocol import Context, Strategy
from samerun.task import Task, check_named_sets

Choose = Callable[[Task, Context], Strategy]


class PlacedModel:
    def __init__(
        self, task: Task, config: Config, runtime: Runtime, choose: Choose = choose_strategy, reads_marks: bool = True
    ) -> None:
        """Make it while the runtime is in control. `reads_marks` is `Record.has_marked_blocks`."""
        self._task, self._config, self._world = task, config, runtime.world
        world, dims, precision, batch = runtime.world, runtime.dims, runtime.precision, config.batch
        if dims.pp and task.uses_model_loss and not task.layers:
            raise InputError(
                "layout has pp, which needs Task.layers to say where the model can be cut, since the loss comes from "
                "the model's own forward.\nGive a list of modules that are called as layer(hidden, batch), or use "
                "fsdp.",
                "layout",
            )
        val = self._sources_of(task.val_data)
        eval_micro = config.eval.micro or (batch.size if batch.follows_layout else None)
        batch_sizes = BatchSizes(batch.size, batch.micro_size, eval_micro, has_batch_sampler(task.train_data))
        self.batch_sizes = batch_sizes

        context = Context(
            world, dims, config.parallel, precision, batch.micro_batches, config.compile, config.exact, batch.is_auto
        )
        strategy = choose(task, context)
        model = self.model = build_model(task, config, precision, strategy, world, reads_marks)
        layout = self.layout = strategy.start(model)
        weights = self.weights = Weights(model.module, model.catalog, model.attributes, layout.ownership, world)
        self.ema = Ema(config.ema, weights) if config.ema else None
        self._data_rank = strategy.data_rank
        buffers = self.buffers = BufferUpdates(weights, config, batch_sizes, strategy, runtime)

        # If the layout now splits a stored run's whole batch, that must still give the loss of the whole.
        has_old_training = config.has_old_defaults and not batch.follows_layout
        setting = Setting(model, precision, world.device, batch_sizes, has_old_training)
        objectives = [Objective(setting, phase.loss, phase=name) for name, phase in (task.phases or {}).items()]
        if task.embed and task.batch_loss:
            exchange = Exchange(batch_sizes, strategy.data_rank, strategy.data_group, world, layout.catch_up)
            objectives = [
                WholeBatch(setting, task.embed, task.batch_loss, exchange, (weights.buffers, buffers), config.exact)
            ]
        if task.uses_model_loss:
            objectives = [ModelLoss(setting)]
        self.objectives = objectives or [Objective(setting, task.loss, task.criterion)]
        """One for each phase."""

        losses = loss_modules(task, self.objectives[0].criterion)
        model.attributes.start(losses)
        buffers.include_unsaved()
        guards = Guards(model, dims, layout.ownership.copied, world, has_old_training)
        reducer = LossReducer(world, batch_sizes)
        self.runner = StepRunner(model, weights, layout, reducer, buffers, guards, losses.values())

        self.state = model_state(weights, self.ema, [entry.teacher for entry in config.teachers])
        self.attributes = AttributesState(model.attributes, world, str(dims))
        self.state.add(ATTRIBUTES, self.attributes)
        self.state.views.append(buffers.checked)
        self.skips = Skips(world.cpu_group, self._data_rank.rank) if config.data.on_error == "skip" else None
        self.evaluator = self._evaluator(val) if val else None

    def load(self, source: DataSource, in_lockstep: bool = False) -> Loader:
        """This rank's loader for some data."""
        rank = replace(self._data_rank, lockstep=True) if in_lockstep else self._data_rank
        return Loader(source, self.batch_sizes, rank, pin_memory=self._world.device.type == "cuda")

    def evaluator_of(self, data: Any, collate: Callable[[list[Any]], Any] | None = None) -> Evaluator:
        """None stands for `Task.val_data`. Other data is checked, and seeded, as that is.

        `collate` takes the place of the task's, and of a DataLoader's own.
        """
        if data is None:
            if self.evaluator is None:
                raise InputError("There is nothing to evaluate on, as the task has no val_data.")
            return self.evaluator
        try:
            check_named_sets(data)
            sources = self._sources_of(data).items()
            return self._evaluator({name: replace(one, collate=collate or one.collate) for name, one in sources})
        except InputError as error:
            text = str(error).replace("Task.val_data", "data").replace("val_data", "data")
            raise InputError(text.replace(", or leave it out", ""), error.setting) from None

    def _sources_of(self, sets: Any) -> dict[str, DataSource]:
        task, config = self._task, self._config
        return {name: source_of("val_data", data, task, config) for name, data in named_sets(sets).items()}

    def _evaluator(self, sources: dict[str, DataSource]) -> Evaluator:
        # A loss may call a collective, and a rank that repeats a micro-batch would only have been idle.
        loaders = {name: self.load(source, in_lockstep=True) for name, source in sources.items()}
        return Evaluator(self.runner, self.objectives, self.ema, loaders, self._world, self.skips)


def source_of(name: str, data: Any, task: Task, config: Config) -> DataSource:
    collate = task.collate
    if task.uses_model_loss and collate is None and not isinstance(data, DataLoader):
        collate = padding_collator(task.processor)
    return describe(name, data, collate, config)


def loss_modules(task: Task, criterion: object) -> dict[str, nn.Module]:
    """The task's losses that are modules, or methods of one, and so may have state of their own."""
    losses = {"criterion": criterion, "loss": task.loss, "embed": task.embed, "batch_loss": task.batch_loss}
    losses |= {f"phases.{name}": phase.loss for name, phase in (task.phases or {}).items()}
    owners = {name: getattr(loss, "__self__", loss) for name, loss in losses.items()}
    return {name: owner for name, owner in owners.items() if isinstance(owner, nn.Module)}
