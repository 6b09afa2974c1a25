"""The checkpoints of a run folder: finding an intact one, and adding and removing them atomically.

A checkpoint is committed by renaming its folder. Where that cannot be, on an object store or for a step that is saved
again, its files go straight to their folder under new names, and the manifest commits them.
"""

import itertools
import logging
import re
import secrets
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from samerun.checkpoint.format import Checkpoint, Damaged, Vanished, write_manifest
from samerun.checkpoint.retention import Retention, Scores
from samerun.config import schema
from samerun.distributed.cpu_group import CpuGroup
from samerun.errors import CheckpointError, InputError
from samerun.storage import disk, storage_of
from samerun.storage.run_folder import CHECKPOINTS, MANIFEST, SHARED, folder_of, marker_of, step_of

logger = logging.getLogger("samerun")

T = TypeVar("T")
Repair = Callable[[Path, str], bool]
"""Tries to write a checkpoint's file again, and says whether it has."""

_MOST_TRIES = 50


class Store:
    def __init__(self, run_dir: Path) -> None:
        self.run_dir, self.folder = run_dir, run_dir / CHECKPOINTS
        self.storage = storage_of(run_dir)

    def path(self, step: int) -> Path:
        return folder_of(self.run_dir, step)

    def steps(self) -> list[int]:
        """The steps of the committed checkpoints, damaged ones included."""
        with disk.reading(self.folder):
            names = set(self.storage.existing(self.folder))
        steps = [step for step in map(step_of, names) if step is not None]
        return sorted(s for s in steps if not (marker_of(self.path(s)).name in names and self._is_unfinished(s)))

    def _is_unfinished(self, step: int) -> bool:
        """For a step that has a marker: whether its folder is the remains of an interrupted save or deletion."""
        if self.storage.is_file_system and marker_of(self.path(step)).is_dir():
            return False  # there the marker itself holds those files
        try:
            Checkpoint.open(self.path(step))
        except (Damaged, Vanished):  # on a remote file system a kill can leave half a manifest
            return True
        return False

    def scores(self) -> dict[int, Scores]:
        """By step. A checkpoint whose manifest is damaged is left out, so retention never deletes it."""
        scores = {}
        for step in self.steps():
            try:
                scores[step] = Checkpoint.open(self.path(step)).manifest["scores"]
            except Damaged as damage:
                logger.warning("%s It is not counted among the newest or the best.", damage)
        return scores

    def newest_readable(self) -> Checkpoint | None:
        """The newest checkpoint whose manifest is intact. Its other files are not checked."""
        for step in reversed(self.steps()):
            with suppress(Damaged, Vanished):
                return Checkpoint.open(self.path(step))
        return None

    def retention(self) -> Retention:
        """As of the newest checkpoint."""
        newest = self.newest_readable()
        return Retention.of(newest.manifest, self.scores()) if newest else Retention(schema.Checkpoint())

    def newest_intact(self, ranks: CpuGroup, repair: Repair | None = None) -> Checkpoint | None:
        """The newest intact checkpoint, or None if there is none at all.

        Only the launch that has locked the folder gives `repair`. Damaged checkpoints are then renamed out of the way.
        """
        damaged: dict[Path, Damaged] = {}
        for step in reversed(ranks.on_first(self.steps)):
            try:
                checkpoint = _repaired(self.path(step), ranks, repair) if repair else verified(self.path(step), ranks)
                break
            except Damaged as damage:
                damaged[self.path(step)] = damage
        else:
            if not damaged:
                return None
            # Nothing is set aside here, or the next start would take the folder for a new run's.
            advice = "Restore one from a backup, or move them away to start anew."
            if not repair and any(damage.file.startswith(SHARED) for damage in damaged.values()):
                advice = "Run the training command again: it writes frozen weights anew if it still has them."
            raise CheckpointError(
                "\n".join([f"No checkpoint in {self.folder} is intact.", *map(str, damaged.values()), advice])
            )

        def report() -> None:
            for path, damage in damaged.items():
                moved = f" It is set aside as {self._set_aside(path).name}." if repair else ""
                logger.warning("%s%s Using step %d.", damage, moved, checkpoint.step)

        if damaged:
            ranks.on_first(report)
        return checkpoint

    def begin(self, step: int, tagged: bool = False) -> tuple[Path, str]:
        """The folder for a save's files, and a tag for their names. A `tagged` save leaves the plain names free."""
        path, tag = self.path(step), f".{secrets.token_hex(4)}"
        if not self.storage.is_file_system:
            self.storage.write(marker_of(path), b"")
            return path, tag
        folder = path if path.exists() else marker_of(path)
        return folder, tag if tagged or any(path.glob("*-?????.safetensors")) else ""

    def commit(self, folder: Path, manifest: Mapping[str, Any]) -> None:
        storage, path = self.storage, self.path(manifest["step"])
        own = {name for name, entry in manifest["files"].items() if not entry.get("shared")}
        names = set(storage.names(folder))
        if missing := own - names:
            raise CheckpointError(f"Could not write {path}: something has deleted {min(missing)} meanwhile.")
        write_manifest(folder, manifest)
        storage.flush(folder)
        for name in names - own:  # of an earlier save of this step
            if name.endswith(".safetensors"):
                storage.remove(folder / name)
        if folder != path:
            storage.rename(folder, path)
            storage.flush(self.folder)
            storage.flush(self.run_dir)

    def delete(self, steps: Iterable[int]) -> None:
        # Marked first, so that a kill never leaves half a checkpoint under its name.
        for path in map(self.path, steps):
            with suppress(FileNotFoundError):
                if self.storage.is_file_system:
                    self.storage.rename(path, marker_of(path))
                else:
                    self.storage.write(marker_of(path), b"")
                    self.storage.remove(path / MANIFEST)
        self.sweep()

    def sweep(self) -> None:
        """Remove what is left of saves and deletions that did not finish."""
        with suppress(OSError, CheckpointError):
            for name in self.storage.names(self.folder):
                if not (match := re.fullmatch(r"\.partial-(\d+)", name)):
                    continue
                if self._is_unfinished(step := int(match[1])):
                    self.storage.remove(self.path(step))
                    if self.storage.exists(self.path(step)):
                        continue  # without its marker, the rest would pass for a damaged checkpoint
                self.storage.remove(self.folder / name)

    def sweep_shared(self, in_use: Iterable[str]) -> None:
        """Remove the shared files that no checkpoint names. While a manifest cannot be read, all stay."""
        with suppress(OSError, CheckpointError):
            unused = set(self.storage.names(self.folder / SHARED)).difference(in_use)
            for name in self.storage.existing(self.folder) if unused else ():
                if name != SHARED and not name.startswith("."):
                    unused.difference_update(Checkpoint.open(self.folder / name).files)
            for name in unused:
                self.storage.remove(self.folder / SHARED / name)

    def _set_aside(self, path: Path) -> Path:
        names = (f"damaged-{path.name}" + (f".{number}" if number else "") for number in itertools.count())
        with disk.writing(path.parent):
            free = next(place for place in map(path.with_name, names) if not self.storage.exists(place))
            self.storage.rename(path, free)
        return free


def verified(path: Path, ranks: CpuGroup, may_vanish: bool = True) -> Checkpoint:
    """Open a checkpoint and check all its files, which the ranks divide between them."""
    opened = []

    def check() -> None:
        opened.append(checkpoint := Checkpoint.open(path))
        if may_vanish:
            checkpoint.hold()
        checkpoint.verify(checkpoint.files[ranks.rank :: ranks.size])

    ranks.on_each(check)
    return opened[0]


def _repaired(path: Path, ranks: CpuGroup, repair: Repair) -> Checkpoint:
    tried = set()
    while True:
        try:
            return verified(path, ranks, may_vanish=False)
        except Damaged as damage:
            if damage.file in tried or not repair(path, damage.file):
                raise
            tried.add(damage.file)


def retrying_if_vanished(read: Callable[[], T]) -> T:
    """Call `read`, and again if a run that is still training has deleted its checkpoint meanwhile."""
    for _ in range(_MOST_TRIES):
        with suppress(Vanished):
            return read()
    return read()


def find_checkpoint(path: Path, setting: str, ranks: CpuGroup) -> Checkpoint:
    """The checkpoint at `path`, or the newest intact one of the run folder there."""
    with disk.reading(path):
        if not (storage := storage_of(path)).exists(path):
            raise InputError(f"{setting} is {path}, which does not exist.", setting)
        if storage.exists(path / MANIFEST) or re.fullmatch(r"step-\d+", path.name):
            return verified(path, ranks)
    if checkpoint := retrying_if_vanished(lambda: Store(path).newest_intact(ranks)):
        return checkpoint
    raise InputError(f"{setting} is {path}, which is no checkpoint and no run folder that has one.", setting)


def checkpoint_at(path: Path) -> Checkpoint | None:
    """The one there, or the newest of the run there, if it can be read. Its files are not checked."""
    with suppress(CheckpointError):
        return Store(path).newest_readable() or Checkpoint.open(path)
    return None
