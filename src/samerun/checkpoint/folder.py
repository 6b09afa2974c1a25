"""Claims a run folder: it is ours, no other launch is using it, and every rank sees the same one."""

import json
import logging
import os
import re
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from samerun.checkpoint import model_copy
from samerun.checkpoint.format import MANIFEST, SHARED
from samerun.checkpoint.log_file import METRICS
from samerun.checkpoint.store import Store
from samerun.distributed.world import World
from samerun.errors import CheckpointError, InputError, listing
from samerun.storage import disk, storage_of
from samerun.storage.protocol import LEASES, LOCK, Locked

logger = logging.getLogger("samerun")

CONFIG = "config.yaml"
_KEYS_OF_A_RUNS_CONFIG = {b"run_dir", b"interval", b"stop_after", b"max_skipped", b"exact", b"resume", b"init"}
"""Every release spells out all settings in a run's config.yaml. Nobody types all of these."""
_SECONDS_OF_CACHED_ABSENCE = 65
"""By default an NFS client may go on taking a name for absent for 60 seconds."""


class Claim:
    def __init__(self, run_dir: Path, world: World) -> None:
        self._run_dir, self._world, self._storage = run_dir, world, storage_of(run_dir)
        self._is_held: Callable[[], bool] = run_dir.exists

    @contextmanager
    def held(self) -> Iterator[None]:
        with ExitStack() as stack:
            self._world.cpu_group.on_first(lambda: self._lock(stack))
            if self._world.size > 1:
                _require_shared(self._run_dir, self._world)
            yield

    def require_held(self) -> None:
        """For rank 0, before it writes."""
        with disk.writing(self._run_dir):
            if self._is_held():
                return
            what = "was taken over by another launch" if self._storage.exists(self._run_dir) else "was deleted or moved"
        raise CheckpointError(f"This run stops and writes nothing more, as its folder {self._run_dir} {what}.")

    def _lock(self, stack: ExitStack) -> None:
        run_dir, storage = self._run_dir, self._storage
        for path in (run_dir, Store(run_dir).folder) if storage.is_file_system else ():
            if os.path.islink(path) and not os.path.exists(path):  # noqa: PTH110, PTH114  (these never raise)
                raise InputError(
                    f"{path} is a link to {path.readlink()}, which does not exist.\n"
                    "Mount or restore that, or remove the link to start anew.",
                    "run_dir",
                )
        with disk.writing(run_dir):
            _require_outside_checkpoints(run_dir)
            _require_ours(run_dir)
            try:
                storage.make_folder(run_dir)
            except FileExistsError:
                raise InputError(
                    f"run_dir is {run_dir}, which is a file. Choose a new or empty folder.", "run_dir"
                ) from None
            try:
                self._is_held = stack.enter_context(storage.locked(run_dir))
            except Locked:
                raise InputError(
                    f"run_dir is {run_dir}, which another run is using right now.\n"
                    "Stop that one, or choose another run_dir.",
                    "run_dir",
                ) from None
            except FileNotFoundError:
                if storage.is_file_system:
                    raise
                raise InputError(
                    f"run_dir is {run_dir}, but there is no such bucket. Make it first.", "run_dir"
                ) from None


def _require_outside_checkpoints(run_dir: Path) -> None:
    """The run that owns a checkpoint deletes its folder, with all that is in it."""
    for path in (run_dir.absolute(), run_dir.resolve()):
        for folder in (path, *path.parents):
            is_step = re.fullmatch(r"(step|\.partial)-\d{8,}", folder.name)
            if (is_step and storage_of(folder).exists(folder / MANIFEST)) or (
                (is_step or folder.name == SHARED)
                and folder.parent == (store := Store(folder.parent.parent)).folder
                and (_is_marked(store) or _has_checkpoint(store))
            ):
                raise InputError(
                    f"run_dir is {run_dir}, but {folder} is a checkpoint's folder, which its run may delete.\n"
                    "Choose a run_dir outside it. To go on from a checkpoint there, name it in resume.path.",
                    "run_dir",
                )


def _require_ours(run_dir: Path) -> None:
    """A run writes files of its own into its folder, and must replace none that the user has put there."""
    store = Store(run_dir)
    storage = store.storage
    names = [name for name in storage.names(run_dir) if not name.startswith((".", "lost+found"))]
    config = storage.read(run_dir / CONFIG) if CONFIG in names else b""
    if config and not set(re.findall(rb"^(\w+):", config, re.MULTILINE)) >= _KEYS_OF_A_RUNS_CONFIG:
        problem = f"holds a {CONFIG} that no samerun run wrote. A run would overwrite it"
    elif _is_marked(store) or not any(storage.is_file_system or storage.exists(run_dir / name) for name in names):
        return
    elif _has_checkpoint(store) and (config or set(names) <= {store.folder.name, METRICS, model_copy.FOLDER}):
        return  # a run that was copied without its dot files, or its checkpoints alone
    else:
        problem = f"is no samerun run but holds {listing(sorted(names), 4)}"
    advice = f" To go on from its checkpoints, also set resume.path={run_dir}." * _has_checkpoint(store)
    raise InputError(f"run_dir is {run_dir}, which {problem}.\nChoose a new or empty folder.{advice}", "run_dir")


def _is_marked(store: Store) -> bool:
    return not {LOCK, LEASES}.isdisjoint(store.storage.names(store.run_dir))


def _has_checkpoint(store: Store) -> bool:
    return any(store.storage.exists(store.path(step) / MANIFEST) for step in store.steps())


def _require_shared(run_dir: Path, world: World) -> None:
    storage = storage_of(run_dir)

    def leave_mark() -> str:
        with disk.writing(run_dir):
            for stale in [name for name in storage.names(run_dir) if name.startswith(".shared-")]:
                storage.remove(run_dir / stale)
            storage.write(run_dir / (name := f".shared-{secrets.token_hex(8)}"), b"")
        return name

    def sees_mark() -> bool:
        with disk.reading(f"{run_dir} on rank {world.rank}"):
            return storage.exists(mark)

    mark = run_dir / world.cpu_group.on_first(leave_mark)
    for second in range(_SECONDS_OF_CACHED_ABSENCE + 1):
        time.sleep(min(second, 1))
        blind = [str(rank) for rank, sees in enumerate(world.cpu_group.on_each(sees_mark)) if not sees]
        if not blind:
            break
        if second == 1 and world.rank == 0:
            logger.warning("Rank %s does not see %s yet. Waiting up to a minute for that.", listing(blind), run_dir)
    if world.rank == 0:
        storage.remove(mark)
    if blind:
        raise InputError(
            f"run_dir is {run_dir}, but rank {listing(blind)} does not see what rank 0 writes there.\n"
            "Choose a folder that all hosts share.",
            "run_dir",
        )


_NAME = "micro.json"


@dataclass(frozen=True)
class MicroFile:
    """It only spares a search, so a file that cannot be read or written is no error."""

    run_dir: Path | None
    setup: Any
    """JSON values for all that the size depends on. None takes a size that was found for any."""

    def read(self) -> int | None:
        with suppress(OSError, ValueError, LookupError, TypeError):
            if self.run_dir:
                saved = json.loads(storage_of(self.run_dir).read(self.run_dir / _NAME))
                return int(saved["micro"]) if self.setup in (None, saved["setup"]) else None
        return None

    def write(self, micro: int) -> None:
        with suppress(OSError):
            if self.run_dir:
                text = json.dumps({"micro": micro, "setup": self.setup}, indent=1)
                storage_of(self.run_dir).replace(self.run_dir / _NAME, text.encode())
