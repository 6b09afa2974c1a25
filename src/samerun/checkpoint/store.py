"""The checkpoints of a run folder: finding a sound one, and adding and removing them atomically."""

import itertools
import logging
import re
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from samerun.checkpoint import disk
from samerun.checkpoint.format import MANIFEST, Checkpoint, Damaged
from samerun.checkpoint.retention import Scores
from samerun.errors import CheckpointError, InputError
from samerun.layouts.world import Channel

logger = logging.getLogger("samerun")


class Store:
    def __init__(self, run_dir: Path) -> None:
        self.run_dir, self.folder = run_dir, run_dir / "checkpoints"

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step:08}"

    def partial_path(self, step: int) -> Path:
        return self.folder / f".partial-{step:08}"

    def steps(self) -> list[int]:
        try:  # a glob would hide errors, and a folder that cannot be read would pass for a new run's
            names = [re.fullmatch(r"step-(\d{8}|[1-9]\d{8,})", path.name) for path in self.folder.iterdir()]
        except (FileNotFoundError, NotADirectoryError):
            return []
        except OSError as error:
            raise CheckpointError(f"Could not read {self.folder}: {error.strerror}.") from error
        return sorted(int(name[1]) for name in names if name)

    def scores(self) -> dict[int, Scores]:
        """By step. A checkpoint whose manifest is damaged is left out, so retention never deletes it."""
        scores = {}
        for step in self.steps():
            try:
                scores[step] = Checkpoint.open(self.path(step)).manifest["scores"]
            except Damaged as damage:
                logger.warning("%s It is not counted among the newest or the best.", damage)
        return scores

    def newest_sound(self, ranks: Channel, set_aside: bool = False) -> Checkpoint | None:
        """The newest checkpoint that is whole, or None if there is none at all."""
        damaged: dict[Path, Damaged] = {}
        for step in reversed(ranks.on_first(self.steps)):
            try:
                checkpoint = verified(self.path(step), ranks)
                break
            except Damaged as damage:
                damaged[self.path(step)] = damage
        else:
            if not damaged:
                return None
            # Nothing is set aside here, or the next start would take the folder for a new run's.
            raise CheckpointError(
                "\n".join([f"No checkpoint in {self.folder} is sound.", *map(str, damaged.values())])
                + "\nRestore one from a backup, or move them away to start anew."
            )

        def report() -> None:
            for path, damage in damaged.items():
                moved = f" It is set aside as {_set_aside(path).name}." if set_aside else ""
                logger.warning("%s%s Using step %d.", damage, moved, checkpoint.step)

        if damaged:
            ranks.on_first(report)
        return checkpoint

    def commit(self, step: int) -> None:
        disk.flush(self.partial_path(step))
        self.partial_path(step).rename(self.path(step))
        disk.flush(self.folder)
        disk.flush(self.run_dir)

    def delete(self, steps: Iterable[int]) -> None:
        for step in steps:
            with suppress(FileNotFoundError):
                # Renamed first, so that a kill never leaves half a checkpoint under its name.
                self.path(step).rename(self.partial_path(step))
        self.sweep()

    def sweep(self) -> None:
        """Remove what is left of saves and deletions that did not finish."""
        for path in self.folder.glob(".partial-*"):
            shutil.rmtree(path, ignore_errors=True)


def verified(path: Path, ranks: Channel) -> Checkpoint:
    """Open a checkpoint and check all its files, each rank taking a share of them."""
    checkpoint = ranks.on_first(lambda: Checkpoint.open(path))
    rank, size = (ranks.group.rank(), ranks.group.size()) if ranks.group else (0, 1)
    ranks.on_each(lambda: checkpoint.verify(checkpoint.files[rank::size]))
    return checkpoint


def find_checkpoint(path: Path, setting: str, ranks: Channel) -> Checkpoint:
    """The checkpoint at `path`, or the newest sound one of the run folder there."""
    if not path.exists():
        raise InputError(f"{setting} is {path}, which does not exist.", setting)
    if (path / MANIFEST).exists() or re.fullmatch(r"step-\d+", path.name):
        return verified(path, ranks)
    if checkpoint := Store(path).newest_sound(ranks):
        return checkpoint
    raise InputError(f"{setting} is {path}, which is no checkpoint and no run folder that has one.", setting)


def _set_aside(path: Path) -> Path:
    names = (f"damaged-{path.name}" + (f".{number}" if number else "") for number in itertools.count())
    with disk.writing(path.parent):
        return path.rename(next(path.with_name(name) for name in names if not path.with_name(name).exists()))
