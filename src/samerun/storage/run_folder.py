"""The names in a run folder, and what they tell without opening a checkpoint. See docs/checkpoint-format.md."""

import re
from pathlib import Path

from samerun.storage import storage_of

LOCK = ".samerun.lock"
LEASES = ".samerun.leases"
CONFIG = "config.yaml"
LAUNCH = "launch.json"
BRANCH_POINT = ".branch-point"
"""Has the checkpoint that was computed for `resume.step`, until the branch has one of its own."""
MEETINGS = ".rescue-"
"""With a launch's id: where its ranks meet after a failure. The next launch removes it."""
CHECKPOINTS = "checkpoints"
MANIFEST = "manifest.json"
SHARED = "frozen"
"""The folder, beside the checkpoints, of the files that they share."""


def folder_of(run_dir: Path, step: int) -> Path:
    return run_dir / CHECKPOINTS / f"step-{step:08}"


def step_of(name: str) -> int | None:
    """The step whose checkpoint has this name, if any."""
    return int(match[1]) if (match := re.fullmatch(r"step-(\d{8}|[1-9]\d{8,})", name)) else None


def marker_of(path: Path) -> Path:
    """The file or folder that stands beside a checkpoint while that is being written or deleted."""
    return path.parent / f".partial-{path.name.removeprefix('step-')}"


def has_lock_file(run_dir: Path) -> bool:
    """Whether samerun has ever locked this folder."""
    return not {LOCK, LEASES}.isdisjoint(storage_of(run_dir).names(run_dir))


def has_checkpoint(run_dir: Path) -> bool:
    storage, folder = storage_of(run_dir), run_dir / CHECKPOINTS
    return any(step_of(name) is not None and storage.exists(folder / name / MANIFEST) for name in storage.names(folder))


def checkpoint_around(path: Path) -> Path | None:
    """The folder of a checkpoint, present or future, that is or holds `path`. Its run may delete all that is in it."""
    for start in (path.absolute(), path.resolve()):
        for folder in (start, *start.parents):
            name, run_dir = folder.name, folder.parent.parent
            if name.startswith(("step-", ".partial-")) and storage_of(folder).exists(folder / MANIFEST):
                return folder
            is_reserved = folder.parent.name == CHECKPOINTS and re.fullmatch(rf"(step|\.partial)-\d+|{SHARED}", name)
            if is_reserved and (has_lock_file(run_dir) or has_checkpoint(run_dir)):
                return folder
    return None
