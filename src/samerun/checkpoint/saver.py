"""Writes snapshots in the background, one at a time, and commits each once all ranks have written."""

import logging
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from samerun.checkpoint import frozen
from samerun.checkpoint.format import Checkpoint
from samerun.checkpoint.log_file import LogFile
from samerun.checkpoint.snapshot import Index, Snapshot
from samerun.checkpoint.store import Store
from samerun.distributed.world import World
from samerun.errors import CheckpointError
from samerun.storage import disk

logger = logging.getLogger("samerun")

_SECONDS_BEFORE_NOTICE = 15.0


class Saver:
    def __init__(self, store: Store, world: World, log: LogFile, require_held: Callable[[], None]) -> None:
        self.known: frozen.Known = {}
        self._store, self._world, self._log, self._require_held = store, world, log, require_held
        self._thread: threading.Thread | None = None
        self._error: BaseException | None = None

    @property
    def has_failed(self) -> bool:
        return self._error is not None

    def start(
        self, snapshot: Snapshot, header: Mapping[str, Any], then_delete: Sequence[int], is_provisional: bool
    ) -> None:
        def save() -> None:
            try:
                self._save(snapshot, header, then_delete, is_provisional)
            except BaseException as error:
                self._error = error

        # A daemon, so that a rank that fails is never kept alive by a save that waits for other ranks.
        self._thread = threading.Thread(target=save, name="samerun-save", daemon=True)
        self._thread.start()

    def wait(self) -> None:
        """Wait for the save in progress, and raise its error."""
        if self._thread:
            self._thread.join(_SECONDS_BEFORE_NOTICE)
            if self._thread.is_alive() and self._world.rank == 0:
                logger.warning("Waiting for a save to %s.", self._store.run_dir)
            self._thread.join()
        error, self._error = self._error, None
        if error:
            raise error

    def _save(
        self, snapshot: Snapshot, header: Mapping[str, Any], then_delete: Sequence[int], is_provisional: bool
    ) -> None:
        step, store, ranks = header["step"], self._store, self._world.background
        what = store.path(step)

        def begin() -> tuple[Path, str]:
            self._require_held()
            with _shared_failure(what):
                return store.begin(step, is_provisional)

        def write() -> None:
            with _shared_failure(f"{what} on rank {self._world.rank}" if self._world.size > 1 else what):
                snapshot.write(folder, tag, self.known)

        def commit() -> None:
            with _shared_failure(what):
                merged = Index()
                for index in indexes:
                    merged.merge(index)
                self._require_held()
                self._log.flush()  # a checkpoint's lines must be there before it is
                store.commit(folder, {**header, **vars(merged)})
                self._require_held()
                store.delete(then_delete)
                store.sweep_shared(merged.files)

        def sweep() -> None:
            self._require_held()  # a folder that was taken away is the true cause of any failure
            store.sweep()  # gives a full disk its space back

        folder, tag = ranks.on_first(begin)
        try:
            ranks.on_each(write)
            indexes = ranks.gather_to_first(snapshot.index)
            ranks.on_first(commit)
        except CheckpointError:
            ranks.on_first(sweep)
            raise
        self.known = frozen.known_from(Checkpoint(what, vars(snapshot.index)))


@contextmanager
def _shared_failure(what: str | Path) -> Iterator[None]:
    """Ranks share only errors of ours. After any other, the rest would wait for this one."""
    try:
        with disk.writing(what):
            yield
    except CheckpointError:
        raise
    except Exception as error:
        raise CheckpointError(f"Could not write {what}: {error!r}.\nEarlier checkpoints are intact.") from error
