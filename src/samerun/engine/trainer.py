"""The public API. engine/run.py builds a run, and engine/loop.py trains it."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from samerun.checkpoint.export import DTYPES, Export
from samerun.checkpoint.history import History
from samerun.config import Config
from samerun.device.threads import sharing_cores
from samerun.distributed.world import World
from samerun.engine.loop import Loop
from samerun.engine.replay import account
from samerun.engine.replay.branching import branch_point
from samerun.engine.replay.rerun import Rerun
from samerun.engine.replay.spare import Spare
from samerun.engine.replay.text import text_of
from samerun.engine.results import Results, flags_as_arguments
from samerun.engine.run import Run, build_run
from samerun.engine.runtime import Runtime
from samerun.errors import InputError
from samerun.hooks import Hook, Step
from samerun.hooks.dispatch import Hooks
from samerun.internals.releases import naming_missing_names
from samerun.model import step_context
from samerun.model.ema import Ema
from samerun.parallel.editing import unguarded
from samerun.paths import is_url
from samerun.task import Task
from samerun.tensors.shards import Shard

_LIKE_VAL_DATA = "The samples of `data` must be like those of Task.val_data. Raw text or records are not tokenised."
_OR_COLLATE = f"{_LIKE_VAL_DATA} To batch them in another way, give collate=function."


class Trainer:
    """Trains a task under a config. If the run folder has a checkpoint, the trainer starts out from it.

    With several processes, every rank makes one and calls the same methods in the same order.
    """

    @naming_missing_names()
    def __init__(self, task: Task, config: Config, hooks: Iterable[Hook] = ()) -> None:
        if not (isinstance(task, Task) and isinstance(config, Config)):
            raise InputError(
                f"Trainer takes a samerun.Task and a samerun.Config, but got a {type(task).__name__} "
                f"and a {type(config).__name__}."
            )
        checked, runtime = Hooks(given := list(hooks), config.log, config.run_dir), Runtime.join(config)
        self._spare, self._is_quiet = Spare(task, config, given), checked.is_quiet
        with branch_point(config, runtime.world, partial(self._rerun_of, runtime.world)) as path:
            if config.run_dir:
                self._spare.keep()
            run = build_run(task, config, runtime, hooks_may_log=checked.has_user_hook("after_eval"), branch_point=path)
            self._attach(run, checked)
            self._results.keep_log_without_folder()

    @property
    def config(self) -> Config:
        return self._run.config

    @property
    def step(self) -> int:
        """How many steps are done."""
        return self._run.counters.step

    @property
    def total_steps(self) -> int:
        return self._run.cadences.total_steps

    @property
    def rank(self) -> int:
        """This process's number among all that were launched."""
        return self._runtime.world.rank

    def fit(self) -> None:
        """Train to the end of the duration, or until something stops the run."""
        for _ in self.steps():
            pass

    def steps(self) -> Iterator[Step]:
        """Train, and yield after each step. A `break` saves nothing: call `stop` in its place for that."""
        return self._loop.open(self)

    def stop(self) -> None:
        """Save and end the loop once this step is done. Calling it on one rank stops them all."""
        self._loop.stop.is_asked = True

    def history(self) -> list[dict[str, Any]]:
        """The lines of the log up to this step, those from before a resume too. Every rank gets rank 0's."""
        self._require_no_passes("history()", unless=self._runtime.world.size == 1)
        with self._runtime.explaining_errors():
            return self._results.lines()

    def evaluate(self, data: Any = None, best: bool = False) -> dict[str, float]:
        """`val/<name>` for the loss and each metric, and `val_ema/<name>` with EMA. It logs nothing.

        `data` is anything that `Task.val_data` may be, which is its default. `best` scores the best checkpoint, and
        holds a copy of this rank's weights on the host meanwhile.
        """
        self._require_no_passes("evaluate()")
        evaluator = self._placed.evaluator_of(data)
        with self._evaluating(best), nullcontext() if data is None else _noting_samples(_LIKE_VAL_DATA):
            return evaluator.evaluate()

    def predict(
        self,
        data: Any,
        function: Callable[[Any, Any], Any],
        ema: bool = False,
        *,
        collate: Callable[[list[Any]], Any] | None = None,
        best: bool = False,
    ) -> list[Any]:
        """`function(model, batch)` of each micro-batch of `data`, on the CPU and in order. Only rank 0 gets any.

        `collate` makes those micro-batches in place of the task's collator. `best` is as in `evaluate`.
        """
        self._require_no_passes("predict()")
        if data is None or isinstance(data, Mapping) or not callable(function):
            raise InputError(
                f"predict takes a dataset and a function(model, batch), but got a {type(data).__name__} "
                f"and a {type(function).__name__}."
            )
        if callable(ema) or not (collate is None or callable(collate)):
            raise InputError("Give predict a collator by keyword, as collate=function, which gets a list of samples.")
        evaluator = self._placed.evaluator_of(data, collate)
        with self._evaluating(best), self._averaged(ema), nullcontext() if collate else _noting_samples(_OR_COLLATE):
            return evaluator.predict(function)

    def export(
        self,
        path: str | os.PathLike[str],
        best: bool = False,
        step: int | None = None,
        ema: bool = False,
        dtype: str | torch.dtype | None = None,
        adapter: bool = False,
        *,
        overwrite: bool = False,
    ) -> None:
        """As `samerun export`: write a .safetensors file or, for a Hugging Face model, a folder.

        Without `best` or `step` it takes the weights as they are now. It returns once the files are there.
        """
        self._require_no_passes("export()")
        kind: Any = DTYPES.get(dtype, dtype) if isinstance(dtype, str) else dtype
        if kind not in (None, *DTYPES.values(), torch.float64):
            raise InputError(f"dtype is {dtype!r}. Give {', '.join(map(repr, DTYPES))}, or such a torch.dtype.")
        if step is not None and (best or type(step) is not int):
            raise InputError(f"step is {step!r}. Give either a checkpoint's step or best=True.")
        if not isinstance(path, str | os.PathLike) or is_url(path):
            raise InputError("trainer.export takes a local path. To put the result at a URL, copy it afterwards.")
        with flags_as_arguments(), self._runtime.in_control(), self._reading():
            export = Export(out=Path(path).expanduser(), ema=ema, dtype=kind, adapter=adapter, overwrite=overwrite)
            if best or step is not None:
                self._results.export_saved(export, best, step)
            else:
                self._results.export_live(export, self._averages(ema))

    def weights(self, ema: bool = False) -> dict[str, Tensor]:
        """Whole CPU copies under the model's own names, ready for its `load_state_dict`."""
        self._require_no_passes("weights()", unless=self._placed.layout.ownership.is_whole)
        with self._runtime.world.naming_lost_ranks(), self._runtime.kernels.applied(), self._reading():
            return self._placed.weights.state_dict(self._averages(ema))

    @contextmanager
    def inference(self, ema: bool = False) -> Iterator[nn.Module]:
        """The model in eval mode, without gradients and in the run's precision, to sample or generate from."""
        placed = self._placed
        self._require_no_passes("inference()", unless=placed.layout.ownership.is_whole)
        inferring = placed.runner.inference(placed.objectives[0])
        with self._runtime.kernels.applied(), self._reading(), self._averaged(ema), inferring as model:
            yield model

    def replay(self, step: int) -> dict[str, Any]:
        """Compute a step of this run again, print what happened in it, and return that as `samerun replay --json` does.

        It builds a second model, holds a copy of this rank's weights on the host, and changes nothing.
        """
        run_dir, world = self.config.run_dir, self._runtime.world
        if run_dir is None or type(step) is not int:
            problem = (
                "needs the run's log and checkpoints. Set run_dir" if not run_dir else f"takes a step, not {step!r}"
            )
            raise InputError(f"trainer.replay {problem}.")
        self._loop.pause()
        self._spare.stream_start.is_moved |= self._run.loader.source.start.is_moved
        with self._spare.beside(self._placed, world.cpu_group):
            found = account.replay(self._rerun_of(world, world.cpu_group.on_first(lambda: History.of(run_dir))), step)
        if world.rank == 0 and not self._is_quiet:
            print(text_of(found))
        return found.as_json()

    def _rerun_of(self, world: World, history: History) -> Rerun:
        return Rerun(history, self._spare.load, trainer_for, world, self._is_quiet, lambda: self._spare.is_trained)

    def _averages(self, ema: bool) -> dict[str, Shard]:
        if not ema:
            return {}
        self._require_ema().settle()
        return self._require_ema().shards

    def _averaged(self, ema: bool) -> AbstractContextManager[None]:
        return self._require_ema().swapped_in() if ema else nullcontext()

    @contextmanager
    def _evaluating(self, best: bool) -> Iterator[None]:
        with self._runtime.in_control(), sharing_cores(self._runtime.world.device):
            if self._loop.sizer and not self.config.eval.micro:
                self._loop.sizer.find()
            with self._reading(), self._results.best_weights() if best else nullcontext():
                yield

    @contextmanager
    def _reading(self) -> Iterator[None]:
        if self._placed.runner.is_in_passes:
            yield
            return
        with unguarded(), step_context.at(self.step, self.total_steps):
            if not self._placed.layout.ownership.is_whole:
                self._runtime.world.error_sync.check()  # a failed rank would not join the collectives below
            with self._run.scored_weights():
                yield

    def _require_no_passes(self, method: str, unless: bool = False) -> None:
        if self._placed.runner.is_in_passes and not unless:
            raise InputError(
                f"trainer.{method} was called inside a loss or a micro-batch's hook, where under {self._runtime.dims} "
                "the model is in use.\nCall it from after_step. For an average that the loss needs, set teachers."
            )

    def _attach(self, run: Run, hooks: Hooks) -> None:
        self._run, self._runtime, self._placed, self._loop = run, run.runtime, run.placed, Loop(run, hooks)
        self._results = Results(run)

    def _require_ema(self) -> Ema:
        if self._placed.ema is None:
            raise InputError("ema=True asks for the EMA, but the run keeps none. Set ema: {decay: ...}.")
        return self._placed.ema


def trainer_for(run: Run, hooks: Hooks) -> Trainer:
    """For a tool that has built the run itself, to look into it."""
    trainer = Trainer.__new__(Trainer)
    trainer._attach(run, hooks)
    return trainer


@contextmanager
def _noting_samples(note: str) -> Iterator[None]:
    """These errors are what a collator or a loss raises for samples of another kind."""
    try:
        yield
    except (AttributeError, LookupError, TypeError) as error:
        error.add_note(note)
        raise
