"""`resume.step`: finds or makes the checkpoint that a branch starts from."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

from samerun.checkpoint.folder import RunFolder
from samerun.checkpoint.history import History
from samerun.checkpoint.record import Record
from samerun.checkpoint.resume import accepted_changes
from samerun.checkpoint.store import Store, checkpoint_at
from samerun.config import Config
from samerun.config.defaults import settled
from samerun.distributed.world import World
from samerun.engine.replay.rerun import Rerun, scratch_folder
from samerun.errors import InputError
from samerun.storage import storage_of
from samerun.storage.run_folder import BRANCH_POINT, MANIFEST

logger = logging.getLogger("samerun")


@contextmanager
def branch_point(config: Config, world: World, rerun_of: Callable[[History], Rerun]) -> Iterator[Path | None]:
    """Yields the checkpoint to resume in place of `resume.path`, if any. All ranks enter it.

    One that is made stays in the branch's folder until the branch has saved its own.
    """
    path, step, run_dir, ranks = config.resume.path, config.resume.step, config.run_dir, world.cpu_group
    if path is None or step is None or not (history := ranks.on_first(lambda: _parent_of(config, path, step))):
        yield None
        return
    if step in history.checkpoints:
        yield Store(history.run_dir).path(step)
        return
    stretch = history.at(step)
    branch = settled(config, stretch.settings, is_branch=True)  # refused now, and not after all those steps
    # The task and its arguments are left for the resume to compare, as the paths among them are not resolved yet.
    settings = {key: value for key, value in stretch.header["settings"].items() if key != "task"}
    saved = {**stretch.header, "step": step, "settings": settings}
    accepted_changes(saved, history.run_dir.resolve(), history.run_dir, branch, Record(), clock=None)
    own = run_dir and run_dir.absolute() / BRANCH_POINT / stretch.record.run_id
    with scratch_folder(world, own) as folder:
        with RunFolder(run_dir.absolute(), world).locked() if run_dir else nullcontext():
            if step not in ranks.on_first(Store(folder).steps):
                _catch_up(rerun_of(history), step, folder)
        yield Store(folder).path(step)


def _parent_of(config: Config, path: Path, step: int) -> History | None:
    """None if `resume.path` is not read, or is that step's checkpoint."""
    if config.run_dir and Store(config.run_dir).steps():
        return None
    if not storage_of(path).exists(path):
        raise InputError(f"resume.path is {path}, which does not exist.", "resume.path")
    if storage_of(path).exists(path / MANIFEST):
        if (checkpoint := checkpoint_at(path)) and checkpoint.step != step:
            raise InputError(
                f"resume.step is {step}, but resume.path is the checkpoint of step {checkpoint.step}. Name the run's "
                "folder there.",
                "resume.step",
            )
        return None
    if config.run_dir and config.run_dir.resolve() == path.resolve():
        raise InputError("resume.path is the run's own folder. To branch off, choose a new run_dir.", "resume.path")
    history = History.of(path)
    if step not in history.checkpoints and step > (last := history.last_step()):
        raise InputError(f"resume.step is {step}, but {path} has come only as far as step {last}.", "resume.step")
    return history


def _catch_up(rerun: Rerun, step: int, folder: Path) -> None:
    parent, world, start = rerun.history.run_dir, rerun.world, rerun.start_for(step)
    if world.rank == 0 and not rerun.is_quiet and start < step:
        print(f"{parent} has no checkpoint of step {step}, so steps {start + 1} to {step} are computed again.")
    verdict = rerun.train(start, step, saves_to=folder)
    if verdict.gap and not verdict.is_rounding:
        world.cpu_group.on_first(lambda: storage_of(folder).remove(folder))
        causes = verdict.exceptions or ["the code or the initial weights have changed", "the hardware has failed"]
        raise InputError(
            f"The steps up to resume.step do not come out as {parent} has logged them: {verdict.gap}. "
            f"Perhaps {', or '.join(causes)}.\nTo branch before that, set resume.step={verdict.gap.step - 1}."
        )
    if verdict.gap and world.rank == 0:
        logger.warning("The branch starts from weights that differ from its parent's by rounding: %s.", verdict.gap)
