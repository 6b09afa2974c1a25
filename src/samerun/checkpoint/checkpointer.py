"""Looks after a run's folder: where the run starts from, and what is saved and kept."""

import copy
import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from samerun import disk
from samerun.checkpoint import frozen
from samerun.checkpoint.arithmetic import Arithmetic
from samerun.checkpoint.changes import BatchChanges, accepted_changes, batch_changes_after
from samerun.checkpoint.folder import CONFIG, Claim
from samerun.checkpoint.format import Checkpoint
from samerun.checkpoint.init import start_weights
from samerun.checkpoint.log_file import METRICS, LogFile
from samerun.checkpoint.retention import Retention, Scores
from samerun.checkpoint.saver import Saver
from samerun.checkpoint.state import Registry, require_same_model
from samerun.checkpoint.store import Store, find_checkpoint
from samerun.config import Config
from samerun.config.files import as_data, as_yaml
from samerun.distributed.world import World
from samerun.errors import CheckpointError, InputError
from samerun.model.filling import Blanks
from samerun.model.weights import Weights
from samerun.paths import is_url
from samerun.pretrained import describe, warn_of_other_config

logger = logging.getLogger("samerun")


@dataclass(frozen=True)
class Origin:
    """Where a launch has its state from."""

    text: str = "new"
    manifest: dict[str, Any] | None = None
    """Of the checkpoint that it resumes, without the tensors and the state."""
    has_changes: bool = False
    """Whether a resume has accepted other settings."""
    loaded: frozenset[str] = frozenset()
    """The tensors that `init` has filled."""


class Checkpointer:
    """It has the whole config, as a checkpoint records that.

    `facts` are what settings do not tell but a resume must not change, such as the dataset's length.
    """

    def __init__(
        self,
        config: Config,
        world: World,
        state: Registry,
        weights: Weights,
        blanks: Blanks,
        facts: Mapping[str, Any],
        arithmetic: Arithmetic,
        batch_changes: BatchChanges,
    ) -> None:
        self._config, self._world, self._state, self._weights = config, world, state, weights
        self._facts, self._arithmetic = dict(facts), arithmetic
        self._store: Store | None = None
        self._claim: Claim | None = None
        self._saver: Saver | None = None
        self.log_file: LogFile | None = None
        if config.run_dir:
            self._store, self._claim = Store(run_dir := config.run_dir.absolute()), Claim(run_dir, world)
            self.log_file = LogFile(run_dir, self._claim.require_held)
            self._saver = Saver(self._store, world, self.log_file, self._claim.require_held)
        self._retention = Retention(config.checkpoint, {})
        self._newest_step: int | None = None
        self._first_step = self._saved_step = 0
        self._has_seen_best = False
        self._before_save: tuple[int | None, int, Retention] = None, 0, self._retention
        self._history: list[dict[str, Any]] = []
        self._batch_changes, self._blanks = batch_changes, blanks
        self._working_dir = str(Path.cwd()) if is_url(config.run_dir) else None

    @property
    def has_failed(self) -> bool:
        """Whether the save in the background has failed, in which case `wait` raises its error."""
        return self._saver is not None and self._saver.has_failed

    def wait(self) -> None:
        try:
            if self._saver:
                self._saver.wait()
        except Exception:
            # The step is not on disk after all, so another `fit` saves it once there is room.
            self._newest_step, self._saved_step, self._retention = self._before_save
            raise

    def restore(self) -> Origin:
        """Take the first that exists: the newest sound checkpoint, `resume.path`, `init.path`."""
        config, ranks = self._config, self._world.cpu_group
        with self._claim.held() if self._claim else nullcontext():
            if self._store and self._saver and (checkpoint := self._store.newest_sound(ranks, self._mend)):
                self._require_no_going_back(checkpoint)
                origin = self._resume(checkpoint, with_optimizer=True)
                self._newest_step, self._saver.known = checkpoint.step, frozen.known_from(checkpoint)
                self._retention = Retention(config.checkpoint, ranks.on_first(self._store.scores))
                return origin
            if config.resume.path:
                checkpoint = find_checkpoint(config.resume.path, "resume.path", ranks)
                if self.log_file and checkpoint.run_dir:
                    self.log_file.inherited = checkpoint.run_dir / METRICS
                return self._resume(checkpoint, config.resume.optimizer)
            source = f", with weights from {config.init.path}" * bool(config.init.path)
            return Origin(f"new{source}", loaded=self._load_initial_weights())

    @contextmanager
    def training(self, step: int, has_work: bool, owes_evaluation: bool = False) -> Iterator[None]:
        """Hold the folder, to go on from `step`. Without work to do, nothing in it changes."""
        with self._claim.held() if self._claim else nullcontext():
            if has_work:
                self._world.cpu_group.on_first(lambda: self._prepare_folder(step, owes_evaluation))
            yield

    def try_out(self, step: int) -> None:
        """After a launch's first step, refuse state that no save could hold, before many more are spent."""
        if self._store and step == self._first_step + 1:
            self._world.votes.cast()
            self._world.cpu_group.on_first(self._state.require_savable)

    def outdate(self) -> None:
        """The state is about to change though no step is made, so this step may be saved again."""
        self._saved_step = -1

    def enters_best(self, step: int, scores: Scores, may_come_later: Callable[[str], bool]) -> bool:
        """A metric `may_come_later` if there is a hook that could log it."""
        best = self._config.checkpoint.best
        if best is None:
            return False
        is_evaluation = any(name.startswith("val/") for name in scores)
        phase = best.metric.partition("/")[0]
        if phase in self._config.phases and f"{phase}/loss" not in scores:
            return False  # it has not run in this step
        self._has_seen_best |= best.metric in scores
        if best.metric not in scores and (is_evaluation or not best.metric.startswith(("val/", "val_ema/"))):
            text = f"checkpoint.best.metric is {best.metric}, but the run logs {', '.join(scores)}."
            text += " An evaluation's names start with val/, as in val/loss." * (not is_evaluation)
            if not may_come_later(best.metric) or best.metric == "samples" or best.metric.startswith("speed/"):
                raise InputError(text, "checkpoint.best.metric")
            if not self._has_seen_best and (is_evaluation or not self._config.eval.every):
                self._has_seen_best = True
                if self._world.rank == 0:
                    logger.warning("%s No checkpoint is the best until a hook logs it.", text)
        return self._retention.enters_best(step, scores)

    def save(self, step: int, scores: Scores, calm_step: int | None, keeps_all: bool = False) -> Path | None:
        """Start saving the current state, and give its folder. None if there is nothing new to save."""
        if not (self._saver and self._store) or step == self._saved_step or (keeps_all and step == self._newest_step):
            return None
        self.wait()
        snapshot = self._state.snapshot()
        self._world.votes.cast()
        self._before_save = self._newest_step, self._saved_step, copy.deepcopy(self._retention)
        header = {
            "step": step,
            "settings": as_data(self._config),
            "facts": self._facts,
            "machine": self._arithmetic.saved(),
            "scores": dict(scores),
            "history": self._history,
            "aliases": self._weights.catalog.aliases,
        }
        header |= {"transformers": described} if (described := describe(self._weights.module)) else {}
        header |= {"working_dir": self._working_dir} if self._working_dir else {}
        header |= {"batch_changes": self._batch_changes} if self._batch_changes else {}
        self._saver.start(snapshot, header, self._retention.add(step, dict(scores), calm_step, keeps_all))
        self._newest_step = self._saved_step = step
        return self._store.path(step)

    def _require_no_going_back(self, newest: Checkpoint) -> None:
        """Changes that were meant for a branch must not be made to the run itself."""
        path = self._config.resume.path
        if (
            not (path and self._store)
            or path.resolve().parent != self._store.folder.resolve()
            or path.name == newest.path.name
        ):
            return
        text = (
            f"resume.path is {path}, but run_dir is the same run, which goes on from its newest checkpoint, at step "
            f"{newest.step}. To branch off or go back, choose a new run_dir."
        )
        if accepted_changes(newest, self._config, self._facts):
            raise InputError(f"{text}\nTo change this run itself, remove resume.path.", "resume.path")
        if self._world.rank == 0:
            logger.warning("%s", text)

    def _load_initial_weights(self) -> frozenset[str]:
        # The background group's timeout allows for slow reads.
        return start_weights(self._config, self._weights, self._blanks, self._world.background)

    def _mend(self, path: Path, file: str) -> bool:
        if not file.startswith(frozen.KIND):
            return False
        with suppress(InputError, CheckpointError):  # it may be long gone
            self._load_initial_weights()
        return frozen.mend(Checkpoint.open(path), file, self._weights, self._world.cpu_group)

    def _resume(self, checkpoint: Checkpoint, with_optimizer: bool) -> Origin:
        saved = checkpoint.manifest
        require_same_model(self._weights, checkpoint)
        changes = accepted_changes(checkpoint, self._config, self._facts)
        if batch_changes_after(saved, self._config.batch.size) != self._batch_changes:
            raise CheckpointError(
                f"This launch was timed by a newer checkpoint than {checkpoint.path}, with another batch.size.\n"
                "Run the same command again. If that one is not in run_dir, name this one in resume.path."
            )
        if changes and self._world.rank == 0:
            logger.warning("Going on from step %d with these changes:\n  %s", checkpoint.step, "\n  ".join(changes))
        if self._world.rank == 0:
            warn_of_other_config(saved.get("transformers"), (describe(self._weights.module) or {}).get("config"))
        self._state.load(checkpoint, with_optimizer)
        checkpoint.release()
        self._first_step = self._saved_step = checkpoint.step
        entry = {"step": checkpoint.step, "layout": str(self._arithmetic.dims), "changes": changes}
        self._history = [*saved["history"], entry]
        header = {key: value for key, value in saved.items() if key not in ("tensors", "files", "state")}
        return Origin(f"resumed from {checkpoint.path}", header, bool(changes))

    def _prepare_folder(self, step: int, owes_evaluation: bool) -> None:
        if not (self._store and self.log_file):
            return
        if max(self._store.steps(), default=None) != self._newest_step:
            raise InputError(
                f"The checkpoints in {self._store.run_dir} are not those that this Trainer started from or wrote. "
                "Make a new Trainer."
            )
        self._store.sweep()
        notes = [f"# Changed after step {e['step']}: {change}\n" for e in self._history for change in e["changes"]]
        text = "".join(notes) + as_yaml(self._config, has_own_optimizer=bool(self._facts.get("Task.optimizer")))
        with disk.writing(path := self._store.run_dir / CONFIG):
            self._store.storage.replace(path, text.encode())
        self.log_file.rewind(step, owes_evaluation)
