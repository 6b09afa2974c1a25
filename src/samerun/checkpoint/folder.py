"""A run folder as a launch uses it: it is samerun's, no other launch is using it, and all ranks see the same one."""

import json
import logging
import os
import re
import secrets
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from samerun.checkpoint import model_copy
from samerun.checkpoint.log_file import METRICS, LogFile
from samerun.checkpoint.store import Store
from samerun.distributed.world import World
from samerun.errors import CheckpointError, InputError, listing
from samerun.storage import disk, storage_of
from samerun.storage.lock import Locked, lease_of, locked, release
from samerun.storage.run_folder import (
    CHECKPOINTS,
    CONFIG,
    LAUNCH,
    MEETINGS,
    checkpoint_around,
    has_checkpoint,
    has_lock_file,
)

logger = logging.getLogger("samerun")

_KEYS_OF_A_RUNS_CONFIG = {b"run_dir", b"interval", b"stop_after", b"max_skipped", b"exact", b"resume", b"init"}
"""Every release spells out all settings in a run's config.yaml. Nobody types all of these."""
_SECONDS_OF_CACHED_ABSENCE = 65
"""By default an NFS client caches for up to 60 seconds that a file does not exist."""
_MICRO = "micro.json"


class RunFolder:
    def __init__(self, path: Path, world: World) -> None:
        self.path, self.storage, self.world = path, storage_of(path), world
        self.store, self.log = Store(path), LogFile(path, self.require_locked)
        self._is_locked: Callable[[], bool] = path.exists
        self.committing = threading.Lock()
        """Held while a save adds or deletes a checkpoint."""
        self._launch_id = ""
        self._lease: str | None = None

    @contextmanager
    def locked(self) -> Iterator[None]:
        """All ranks enter it, and rank 0 takes the lock."""
        with ExitStack() as stack:
            self.world.cpu_group.on_first(lambda: self._lock(stack))
            if self.world.size > 1:
                _require_shared(self.path, self.world)
            yield

    def require_locked(self) -> None:
        """Rank 0 calls this before each write."""
        with disk.writing(self.path):
            if self._is_locked():
                return
            what = "was taken over by another launch" if self.storage.exists(self.path) else "was deleted or moved"
        raise CheckpointError(f"This run stops and writes nothing more, as its folder {self.path} {what}.")

    def start_launch(self, prepare: Callable[[], Mapping[str, Any]]) -> None:
        """All ranks call it. Rank 0 prepares the folder, which gives what launch.json is to have."""

        def start() -> tuple[str, str | None]:
            launch = {**prepare(), "id": secrets.token_hex(8)}
            with disk.writing(self.path / LAUNCH):
                self.storage.replace(self.path / LAUNCH, json.dumps(launch).encode())
                for name in self.storage.names(self.path):
                    if name.startswith(MEETINGS):
                        self.storage.remove(self.path / name)
                if self.world.size > 1:
                    self.log.flush()  # another rank can only complete the log that is stored
                return launch["id"], lease_of(self.path)

        self._launch_id, self._lease = self.world.cpu_group.on_first(start)
        if self.world.size > 1 and self.storage.is_file_system:
            self.log.is_handed_over = self.meeting_place(0).exists

    def meeting_place(self, number: int) -> Path:
        return self.path / f"{MEETINGS}{self._launch_id}-{number}"

    def is_of_this_launch(self) -> bool:
        with suppress(FileNotFoundError, ValueError):
            return json.loads(self.storage.read(self.path / LAUNCH)).get("id") == self._launch_id
        return False

    @contextmanager
    def handed_over(self, releases_lock: bool) -> Iterator[None]:
        """For a rank that may lack the lock. It can write for as long as no later launch has started."""
        self._is_locked = self.is_of_this_launch
        try:
            yield
        finally:
            if releases_lock and self.is_of_this_launch():
                release(self.path, self._lease)

    def _lock(self, stack: ExitStack) -> None:
        run_dir, storage = self.path, self.storage
        for path in (run_dir, self.store.folder) if storage.is_file_system else ():
            if os.path.islink(path) and not os.path.exists(path):  # noqa: PTH110, PTH114  (these never raise)
                raise InputError(
                    f"{path} is a link to {path.readlink()}, which does not exist.\n"
                    "Mount or restore that, or remove the link to start anew.",
                    "run_dir",
                )
        with disk.writing(run_dir):
            if checkpoint := checkpoint_around(run_dir):
                raise _refusal(
                    run_dir,
                    f"but {checkpoint} is a checkpoint's folder, which its run may delete.\n"
                    "Choose a run_dir outside it. To go on from a checkpoint there, name it in resume.path.",
                )
            _require_ours(run_dir)
            try:
                storage.make_folder(run_dir)
            except FileExistsError:
                raise _refusal(run_dir, "which is a file. Choose a new or empty folder.") from None
            try:
                self._is_locked = stack.enter_context(locked(run_dir))
            except Locked:
                problem = "which another run is using right now.\nStop that one, or choose another run_dir."
                raise _refusal(run_dir, problem) from None
            except FileNotFoundError:
                if storage.is_file_system:
                    raise
                raise _refusal(run_dir, "but there is no such bucket. Make it first.") from None


def _refusal(run_dir: Path, problem: str) -> InputError:
    return InputError(f"run_dir is {run_dir}, {problem}", "run_dir")


def _require_ours(run_dir: Path) -> None:
    """A run writes files of its own into its folder, and must replace none that the user has put there."""
    storage = storage_of(run_dir)
    names = [name for name in storage.names(run_dir) if not name.startswith((".", "lost+found"))]
    config = storage.read(run_dir / CONFIG) if CONFIG in names else b""
    if config and not set(re.findall(rb"^(\w+):", config, re.MULTILINE)) >= _KEYS_OF_A_RUNS_CONFIG:
        problem = f"holds a {CONFIG} that no samerun run wrote. A run would overwrite it"
    elif has_lock_file(run_dir) or not any(storage.is_file_system or storage.exists(run_dir / name) for name in names):
        return
    elif has_checkpoint(run_dir) and (config or set(names) <= {CHECKPOINTS, LAUNCH, METRICS, model_copy.FOLDER}):
        return  # a run that was copied without its dot files, or its checkpoints alone
    else:
        problem = f"is no samerun run but holds {listing(sorted(names), 4)}"
    advice = f" To go on from its checkpoints, also set resume.path={run_dir}." * has_checkpoint(run_dir)
    raise _refusal(run_dir, f"which {problem}.\nChoose a new or empty folder.{advice}")


def _require_shared(run_dir: Path, world: World) -> None:
    """Rank 0 writes a file with a random name, which all ranks must see."""
    storage = storage_of(run_dir)

    def write_marker() -> str:
        with disk.writing(run_dir):
            for stale in [name for name in storage.names(run_dir) if name.startswith(".shared-")]:
                storage.remove(run_dir / stale)
            storage.write(run_dir / (name := f".shared-{secrets.token_hex(8)}"), b"")
        return name

    def sees_marker() -> bool:
        with disk.reading(f"{run_dir} on rank {world.rank}"):
            return storage.exists(marker)

    marker = run_dir / world.cpu_group.on_first(write_marker)
    for second in range(_SECONDS_OF_CACHED_ABSENCE + 1):
        time.sleep(min(second, 1))
        missing = [str(rank) for rank, sees in enumerate(world.cpu_group.on_each(sees_marker)) if not sees]
        if not missing:
            break
        if second == 1 and world.rank == 0:
            logger.warning("Rank %s does not see %s yet. Waiting up to a minute for that.", listing(missing), run_dir)
    if world.rank == 0:
        storage.remove(marker)
    if missing:
        problem = f"but rank {listing(missing)} does not see what rank 0 writes there."
        raise _refusal(run_dir, f"{problem}\nChoose a folder that all hosts share.")


@dataclass(frozen=True)
class MicroFile:
    """Caches the size that `batch.micro: auto` has found. If it cannot be read or written, the search runs again."""

    run_dir: Path | None
    setup: Any
    """JSON values for all that the size depends on. With None, `read` accepts any stored size."""

    def read(self) -> int | None:
        with suppress(OSError, ValueError, LookupError, TypeError):
            if self.run_dir:
                saved = json.loads(storage_of(self.run_dir).read(self.run_dir / _MICRO))
                return int(saved["micro"]) if self.setup in (None, saved["setup"]) else None
        return None

    def write(self, micro: int) -> None:
        with suppress(OSError):
            if self.run_dir:
                text = json.dumps({"micro": micro, "setup": self.setup}, indent=1)
                storage_of(self.run_dir).replace(self.run_dir / _MICRO, text.encode())
