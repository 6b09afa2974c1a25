"""Decides what a run starts from, and what it saves and keeps."""

import copy
import difflib
import logging
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from samerun.checkpoint import frozen, model_copy, saver
from samerun.checkpoint.folder import RunFolder
from samerun.checkpoint.format import Checkpoint
from samerun.checkpoint.history import before_resume
from samerun.checkpoint.init import require_same_meaning, start_weights
from samerun.checkpoint.log_file import METRICS, LogCopy
from samerun.checkpoint.meeting import Meeting
from samerun.checkpoint.record import Record
from samerun.checkpoint.resume import Numerics, accepted_changes, batch_changes_after
from samerun.checkpoint.retention import Retention, Scores
from samerun.checkpoint.state import Counters, Registry, require_same_model
from samerun.checkpoint.store import checkpoint_at, find_checkpoint
from samerun.checkpoint.team import Team
from samerun.config import Config
from samerun.config.duration import Clock
from samerun.config.files import as_data, as_yaml
from samerun.config.schema import Resume
from samerun.data.batches import Position
from samerun.distributed.background import BackgroundCall
from samerun.distributed.connections import connections
from samerun.distributed.mesh import twins_of
from samerun.distributed.world import World
from samerun.errors import CheckpointError, InputError
from samerun.hf.describing import describe
from samerun.hf.model_files import ModelFiles
from samerun.model.meta import MetaParameters
from samerun.model.weights import Weights
from samerun.paths import is_url
from samerun.storage import disk
from samerun.storage.run_folder import BRANCH_POINT, CONFIG

logger = logging.getLogger("samerun")

_SECONDS_BEFORE_NOTICE = 15.0
_SHORTEST_MEETING_TIMEOUT = 60.0


@dataclass(frozen=True)
class Origin:
    """Where a launch has its state from."""

    text: str = "new"
    manifest: dict[str, Any] | None = None
    """The `header` of the checkpoint that it resumes."""
    has_changes: bool = False
    """Whether a resume has accepted other settings."""
    other_data: frozenset[str] = frozenset()
    """Which of train_data and val_data are not the checkpoint's."""
    is_branch: bool = False
    loaded: frozenset[str] = frozenset()
    """The tensors that `init` has filled."""

    @property
    def is_own(self) -> bool:
        """Whether it is a checkpoint in the run's own folder."""
        return self.manifest is not None and not self.is_branch


class Checkpointer:
    """It takes the whole config, which each checkpoint records. Without a `run_dir`, it saves nothing."""

    def __init__(
        self,
        config: Config,
        world: World,
        state: Registry,
        counters: Counters,
        weights: Weights,
        meta_parameters: MetaParameters,
        numerics: Numerics,
        clock: Clock,
        is_milestone: Callable[[int], bool],
    ) -> None:
        self._config, self._world, self._state, self._weights = config, world, state, weights
        self._record, self._numerics, self._counters = Record(), numerics, counters
        self._model_files: ModelFiles | None = None
        self._folder = RunFolder(config.run_dir.absolute(), world) if config.run_dir else None
        self.log_file = self._folder.log if self._folder else None
        twins = twins_of(world.rank, numerics.dims)
        self.team = Team(world.rank, twins, range(world.size), world.cpu_group, world.background)
        self._saving: BackgroundCall | None = None
        self._frozen_files: frozen.Files = {}
        self._retention = Retention(config.checkpoint)
        self._newest_step: int | None = None
        self._first_step = self._saved_step = 0
        self._before_save: tuple[int | None, int, Retention] = None, 0, self._retention
        self._history: list[dict[str, Any]] = []
        self._clock, self._batch_changes, self._last_step = clock, clock.changes, clock.total_steps
        self._meta_parameters, self._is_milestone, self._has_launched = meta_parameters, is_milestone, False
        self._working_dir = str(Path.cwd()) if is_url(config.run_dir) else None

    @property
    def has_failed(self) -> bool:
        """Whether the save in the background has failed, in which case `wait` raises its error."""
        return bool(self._saving and self._saving.error)

    @property
    def newest_step(self) -> int:
        return self._newest_step or self._first_step

    @property
    def newest_path(self) -> Path | None:
        """What the next launch will start from."""
        has_own = self._folder and self._newest_step is not None
        return self._folder.store.path(self.newest_step) if self._folder and has_own else self._config.resume.path

    def wait(self) -> None:
        """Wait for the save in progress, and raise its error."""
        if not (saving := self._saving):
            return
        if not saving.is_done_within(_SECONDS_BEFORE_NOTICE) and self._world.rank == 0:
            logger.warning("Waiting for a save to %s.", self._config.run_dir)
        saving.is_done_within(None)
        error, saving.error = saving.error, None
        if error:
            # The step is not on disk after all, so another `fit` saves it once there is room.
            self._newest_step, self._saved_step, self._retention = self._before_save
            raise error

    def restore(self, record: Record, model_files: ModelFiles | None, branch_point: Path | None) -> Origin:
        """Load the first that exists: the newest intact checkpoint, `branch_point`, `resume.path`, `init.path`."""
        config, ranks, folder = self._config, self._world.cpu_group, self._folder
        self._record, self._model_files = record, model_files
        with folder.locked() if folder else nullcontext():
            if folder and (checkpoint := folder.store.newest_intact(ranks, self._repair)):
                _require_no_going_back(config.resume, checkpoint)
                origin = self._resume(checkpoint, checkpoint.run_dir, with_optimizer=True)
                self._newest_step, self._frozen_files = checkpoint.step, frozen.files_of(checkpoint)
                self._record = replace(record, run_id=Record.of(checkpoint.manifest).run_id)
                before = Retention.of(checkpoint.manifest, ranks.on_first(folder.store.scores))
                self._retention = before.resumed(config.checkpoint, checkpoint.step, origin.other_data)
                return origin
            if config.resume.path:
                checkpoint = find_checkpoint(branch_point or config.resume.path, "resume.path", ranks)
                parent = config.resume.path.resolve() if branch_point else checkpoint.run_dir
                if folder and parent and checkpoint.step:
                    folder.log.inherited = parent / METRICS
                origin = self._resume(checkpoint, parent, config.resume.optimizer)
                text = f"branched from {parent} after step {checkpoint.step}" if branch_point else origin.text
                return replace(origin, text=text, is_branch=True)
            loaded = self._load_initial_weights()
            if config.init.path and (source := ranks.on_first(partial(checkpoint_at, config.init.path))):
                catalog = self._weights.catalog
                require_same_meaning(source, record, loaded, catalog.final_layer(list(catalog.groups)[-1]))
            return Origin("new" + f", with weights from {config.init.path}" * bool(config.init.path), loaded=loaded)

    @contextmanager
    def training(self, step: int, has_work: bool, has_pending_evaluation: bool = False) -> Iterator[None]:
        """Lock the folder, and rewind its log to `step`. Without work to do, nothing in it changes."""
        folder = self._folder
        with folder.locked() if folder else nullcontext():
            if folder and has_work:
                folder.start_launch(lambda: self._prepare(folder, step, has_pending_evaluation))
            yield

    def check_savable(self, step: int) -> None:
        """After a launch's first step, refuse state that cannot be saved, rather than at the first save."""
        if self._folder and step == self._first_step + 1:
            self._world.error_sync.check()
            self._world.cpu_group.on_first(self._state.require_savable)

    def allow_resave(self) -> None:
        """Allow this step to be saved again, as the state is about to change without a new step."""
        self._saved_step = -1

    def enters_best(self, step: int, scores: Scores, may_come_later: Callable[[str], bool]) -> bool:
        """Whether this step is among the best. `may_come_later(metric)` tells whether a hook could log that."""
        best = self._config.checkpoint.best
        if best is None:
            return False
        is_evaluation = any(name.startswith("val/") for name in scores)
        phase = best.metric.partition("/")[0]
        if phase in self._config.phases and f"{phase}/loss" not in scores:
            return False  # it has not run in this step
        is_due = is_evaluation or not best.metric.startswith(("val/", "val_ema/"))
        if is_due and not any(best.metric in one for one in (scores, *self._retention.scores.values())):
            is_loggable = may_come_later(best.metric) and not re.fullmatch("samples|speed/.*", best.metric)
            if not is_loggable or _is_misspelt(best.metric, scores) or step == self._last_step:
                own_name = re.sub("^(eval|val)_", "", best.metric)  # as Transformers and Lightning name them
                text = f"checkpoint.best.metric is {best.metric}, but the run logs {', '.join(scores)}."
                text += f" An evaluation's names start with val/, as in val/{own_name}." * (not is_evaluation)
                raise InputError(text, "checkpoint.best.metric")
        return self._retention.enters_best(step, scores)

    def save(
        self, step: int, scores: Scores, calm_steps: Collection[int], keeps_all: bool = False, team: Team | None = None
    ) -> Path | None:
        """Start saving the current state. Returns the checkpoint's folder, or None if there is nothing new to save.

        With `keeps_all`, no older checkpoint is deleted.
        """
        folder = self._folder
        if not folder or step == self._saved_step or (keeps_all and step <= (self._newest_step or 0)):
            return None
        self.wait()
        snapshot = self._state.snapshot(team or self.team)
        if not connections.is_cut:
            self._world.error_sync.check()
        self._before_save = self._newest_step, self._saved_step, copy.deepcopy(self._retention)
        self._retention.pin(filter(self._is_milestone, [*self._retention.scores, step]))
        header = self._header(step, scores)
        obsolete = self._retention.add(step, dict(scores), calm_steps, keeps_all)
        # The last step is saved before its evaluation, and again after it. The second save gets the plain file names.
        # And after a cut, an abandoned save of the same step may still be writing.
        tagged = (keeps_all and step == self._last_step) or connections.is_cut

        def write() -> None:
            self._frozen_files = saver.save(folder, snapshot, header, obsolete, tagged, self._frozen_files)
            if self._config.resume.step is not None and snapshot.team.is_first:
                with suppress(OSError):
                    folder.storage.remove(folder.path / BRANCH_POINT)

        self._saving = BackgroundCall(write)
        self._newest_step = self._saved_step = step
        return folder.store.path(step)

    def meetings(self, most: int) -> Iterator[Meeting]:
        """After the connections are cut. A save in progress is given up, unless it is being committed."""
        folder, world = self._folder, self._world
        if not folder:
            return
        with folder.committing:
            saving, self._saving = self._saving, None
        if saving:
            saving.is_done_within(0.5)  # it ends at its next collective, but a large file must not hold the ranks up
        seconds = max(world.timeout.total_seconds(), _SHORTEST_MEETING_TIMEOUT)
        for number in range(most):
            if folder.is_of_this_launch():
                yield Meeting(folder.meeting_place(number), world.rank, world.size, seconds)

    @contextmanager
    def handed_over(self, meeting: Meeting, has_rank_0: bool) -> Iterator[None]:
        """While the first rank of a meeting is in charge of the folder."""
        folder = self._folder
        assert folder is not None
        with folder.handed_over(releases_lock=meeting.rank == 0 and not has_rank_0):
            self._newest_step = meeting.on_first(lambda: max(folder.store.steps(), default=None))
            self._saved_step = self.newest_step
            yield

    def complete_log(self, copy: LogCopy | None, step: int, has_pending_evaluation: bool) -> None:
        if self.log_file and copy and step > self.newest_step:
            self.log_file.complete(copy, step, has_pending_evaluation)

    def save_as(self, run_dir: Path, launch: Mapping[str, Any], scores: Scores) -> None:
        """Write the checkpoint that another launch would have written at this step, whose steps this one has redone."""
        header = self._header(self._counters.step, scores)
        header |= {key: launch[key] for key in ("settings", "machine", "history", "working_dir") if key in launch}
        with (folder := RunFolder(run_dir, self._world)).locked():
            saver.save(folder, self._state.snapshot(self.team), header, [], False, {})

    def _header(self, step: int, scores: Scores) -> dict[str, Any]:
        header = self._description(step) | {"retention": self._retention.saved(), "scores": dict(scores)}
        header |= {"aliases": self._weights.catalog.aliases}
        return header | ({"transformers": described} if (described := describe(self._weights.module)) else {})

    def launch(self) -> dict[str, Any]:
        """As launch.json has it."""
        now = self._counters.position
        return self._description(self._counters.step) | {
            "state": {"position": Position(now.samples, start=now.start).saved()}
        }

    @property
    def _has_own_optimizer(self) -> bool:
        return bool(self._record.task.get("Task.optimizer"))

    def _description(self, step: int) -> dict[str, Any]:
        header = {
            "step": step,
            "settings": as_data(self._config, self._has_own_optimizer),
            "record": self._record.saved(),
            "machine": self._numerics.saved(),
            "history": self._history,
        }
        header |= {"working_dir": self._working_dir} if self._working_dir else {}
        return header | ({"batch_changes": self._batch_changes} if self._batch_changes else {})

    def _load_initial_weights(self) -> frozenset[str]:
        # The background group's timeout allows for slow reads.
        return start_weights(self._config, self._weights, self._meta_parameters, self._world.background)

    def _repair(self, path: Path, file: str) -> bool:
        if not file.startswith(frozen.KIND):
            return False
        with suppress(InputError, CheckpointError):  # init.path may be long gone
            self._load_initial_weights()
        return frozen.repair(Checkpoint.open(path), file, self._weights, self._world.cpu_group)

    def _resume(self, checkpoint: Checkpoint, run_dir: Path | None, with_optimizer: bool) -> Origin:
        saved = checkpoint.manifest
        require_same_model(self._weights, checkpoint)
        differing = accepted_changes(saved, run_dir, checkpoint.path, self._config, self._record, self._clock)
        changes = [*differing.values()]
        if batch_changes_after(saved, self._config.batch.size) != self._batch_changes:
            raise CheckpointError(
                f"This launch was timed by a newer checkpoint than {checkpoint.path}, with another batch.size.\n"
                "Run the same command again. If that one is not in run_dir, name this one in resume.path."
            )
        if changes and self._world.rank == 0:
            logger.warning("Going on from step %d with these changes:\n  %s", checkpoint.step, "\n  ".join(changes))
        self._state.load(checkpoint, with_optimizer)
        checkpoint.release()
        self._first_step = self._saved_step = checkpoint.step
        entry = {"step": checkpoint.step, "layout": str(self._numerics.dims), "changes": changes}
        entry |= {"before": before_resume(saved, self._description(checkpoint.step), bool(changes))}
        if not (self._folder and checkpoint.run_dir == self._folder.path.resolve()):
            entry["branch"] = {"optimizer": with_optimizer}
        self._history = [*saved["history"], entry]
        other_data = frozenset(differing.keys() & {"train_data", "val_data"})
        return Origin(f"resumed from {checkpoint.path}", checkpoint.header, bool(changes), other_data)

    def _prepare(self, folder: RunFolder, step: int, has_pending_evaluation: bool) -> dict[str, Any]:
        if max(folder.store.steps(), default=None) != self._newest_step:
            raise InputError(
                f"The checkpoints in {folder.path} are not those that this Trainer started from or wrote. "
                "Make a new Trainer."
            )
        folder.store.sweep()
        notes = [f"# Changed after step {e['step']}: {change}\n" for e in self._history for change in e["changes"]]
        text = "".join(notes) + as_yaml(self._config, self._has_own_optimizer)
        with disk.writing(path := folder.path / CONFIG):
            folder.storage.replace(path, text.encode())
        if self._model_files:
            model_copy.write(self._model_files, folder.path)
        # Without a checkpoint, an evaluation of step 0 in the log is that of a launch which has left nothing else.
        starts_anew = step == 0 and self._newest_step is None and not self._has_launched
        folder.log.rewind(step, has_pending_evaluation or starts_anew)
        self._has_launched = True
        return self.launch()


def _require_no_going_back(resume: Resume, newest: Checkpoint) -> None:
    """`resume` must not name an earlier step of the run itself, or another branch point, as it would be ignored."""
    path, history = resume.path, newest.manifest["history"]
    branched_at = next((entry["step"] for entry in reversed(history) if entry.get("branch")), None)
    if resume.step not in (None, branched_at):
        raise InputError(
            f"resume.step is {resume.step}, but run_dir has a run already, which is at step {newest.step}.\n"
            "To branch off or go back, choose a new run_dir. To go on with this run, remove resume.step.",
            "resume.step",
        )
    if not path or path.resolve().parent != newest.path.parent.resolve():
        return
    # A command that has once resumed from there must keep working.
    if path.name not in (newest.path.name, str(newest.manifest["settings"]["resume"]["path"]).rpartition("/")[2]):
        raise InputError(
            f"resume.path is {path}, but run_dir is the same run, which is at step {newest.step}.\n"
            "To branch off or go back, choose a new run_dir. To go on with this run, remove resume.path.",
            "resume.path",
        )


def _is_misspelt(metric: str, logged: Iterable[str]) -> bool:
    """Whether it is close to a logged name. Other digits do not count: a hook may log val/top5 beside val/top1."""
    name = metric.rpartition("/")[2].lower()
    others = [other.rpartition("/")[2].lower() for other in logged]
    alike = [other for other in others if re.findall(r"\d+", other) == re.findall(r"\d+", name)]
    return bool(difflib.get_close_matches(name, alike, cutoff=0.75))
