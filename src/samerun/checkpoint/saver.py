"""Saving: each rank copies its part of the state to a `Snapshot`, which is written while training goes on."""

import logging
import threading
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from samerun.checkpoint import frozen, trees
from samerun.checkpoint.folder import RunFolder
from samerun.checkpoint.format import Checkpoint
from samerun.device.memory import Staging
from samerun.distributed.world import World
from samerun.errors import CheckpointError
from samerun.storage import disk, storage_of
from samerun.tensors.shards import Shard

logger = logging.getLogger("samerun")

_SECONDS_BEFORE_NOTICE = 15.0


@dataclass
class Index:
    """The parts of a manifest to which every rank adds."""

    state: dict[str, Any] = field(default_factory=dict)
    files: dict[str, dict[str, Any]] = field(default_factory=dict)
    tensors: dict[str, dict[str, Any]] = field(default_factory=dict)

    def merge(self, other: "Index") -> None:
        self.state |= other.state
        self.files |= other.files
        for name, entry in other.tensors.items():
            self.tensors.setdefault(name, entry | {"chunks": []})["chunks"] += entry["chunks"]


class Snapshot:
    def __init__(self, rank: int) -> None:
        self.index = Index()
        self._rank, self._staging = rank, Staging()
        self._files: dict[str, dict[str, Tensor]] = defaultdict(dict)

    def add_shards(self, prefix: str, shards: Mapping[str, Shard], unchanging: Collection[str] = ()) -> None:
        for name, shard in shards.items():
            if shard.speaks_for(name):
                self.add_shard(prefix + name, shard, name in unchanging)

    def add_shard(self, name: str, shard: Shard, is_frozen: bool = False) -> None:
        kind = name.partition("/")[0]
        file = frozen.KIND if is_frozen else kind if kind in ("weights", "optimizer", "ema") else "state"
        chunks = []
        for offset, values in shard.boxes():
            key = name if shard.is_whole else f"{name}@{','.join(map(str, offset))}"
            copy = values.clone(memory_format=torch.contiguous_format) if values.is_cpu else self._staging.copy(values)
            # safetensors has no complex128.
            self._files[file][key] = torch.view_as_real(copy) if copy.is_complex() else copy
            chunks.append({"file": file, "key": key, "offset": offset, "shape": tuple(values.shape)})
        dtype = str(shard.local.dtype).removeprefix("torch.")
        self.index.tensors[name] = {"dtype": dtype, "shape": shard.shape, "chunks": chunks}

    def add_values(self, values: Iterable[tuple[str, Any]]) -> None:
        """Add small state by name, on rank 0. The other ranks do not even iterate over `values`."""
        for name, value in values if self._rank == 0 else ():
            self.add_value(name, value)

    def add_value(self, name: str, value: Any) -> None:
        """Add small state on this rank. No other rank may add the same name."""
        self.index.state[name] = trees.encode(value, name, lambda key, t: self.add_shard(key, Shard.whole(t)))

    def complete(self) -> None:
        """Wait for the last copies from the device. Call it before training goes on."""
        self._staging.finish()

    def write(self, folder: Path, tag: str = "", frozen_files: frozen.Files | None = None) -> None:
        """`tag` keeps the files' names apart from those of any other save of this step."""
        storage, names = storage_of(folder), {}
        storage.make_folder(folder)
        while self._files:
            kind, tensors = self._files.popitem()
            if kind == frozen.KIND:
                name = names[kind] = frozen.name_of(tensors)
                self.index.files[name] = frozen.store(folder, name, tensors, frozen_files or {})
            else:
                name = names[kind] = f"{kind}-{self._rank:05}{tag}.safetensors"
                self.index.files[name] = storage.write_tensors(folder / name, tensors)
            del tensors
        for entry in self.index.tensors.values():
            for chunk in entry["chunks"]:
                chunk["file"] = names[chunk["file"]]


class Saver:
    """Writes snapshots in a background thread, one at a time, and commits each once all ranks have written."""

    def __init__(self, world: World) -> None:
        self.frozen_files: frozen.Files = {}
        """Those of the last checkpoint, which the next one reuses."""
        self._world, self._run_dir = world, Path()
        self._thread: threading.Thread | None = None
        self._error: BaseException | None = None

    @property
    def has_failed(self) -> bool:
        return self._error is not None

    def start(
        self, folder: RunFolder, snapshot: Snapshot, header: Mapping[str, Any], obsolete: Sequence[int], tagged: bool
    ) -> None:
        """The checkpoints of the `obsolete` steps are deleted once this one is committed."""

        def save() -> None:
            try:
                self._save(folder, snapshot, header, obsolete, tagged)
            except BaseException as error:
                self._error = error

        # A daemon, so that a rank that fails is never kept alive by a save that waits for other ranks.
        self._thread = threading.Thread(target=save, name="samerun-save", daemon=True)
        self._run_dir = folder.path
        self._thread.start()

    def wait(self) -> None:
        """Wait for the save in progress, and raise its error."""
        if self._thread:
            self._thread.join(_SECONDS_BEFORE_NOTICE)
            if self._thread.is_alive() and self._world.rank == 0:
                logger.warning("Waiting for a save to %s.", self._run_dir)
            self._thread.join()
        error, self._error = self._error, None
        if error:
            raise error

    def _save(
        self, folder: RunFolder, snapshot: Snapshot, header: Mapping[str, Any], obsolete: Sequence[int], tagged: bool
    ) -> None:
        step, store, ranks = header["step"], folder.store, self._world.background
        what = store.path(step)

        def begin() -> tuple[Path, str]:
            folder.require_locked()
            with _shared_failure(what):
                return store.begin(step, tagged)

        def write() -> None:
            with _shared_failure(f"{what} on rank {self._world.rank}" if self._world.size > 1 else what):
                snapshot.write(target, tag, self.frozen_files)

        def commit() -> None:
            with _shared_failure(what):
                merged = Index()
                for index in indexes:
                    merged.merge(index)
                folder.require_locked()
                folder.log.flush()  # a checkpoint's lines must be there before it is
                store.commit(target, {**header, **vars(merged)})
                folder.require_locked()
                store.delete(obsolete)
                store.sweep_shared(merged.files)

        def sweep() -> None:
            folder.require_locked()  # a folder that was taken away is the true cause of any failure
            store.sweep()  # gives a full disk its space back

        target, tag = ranks.on_first(begin)
        try:
            ranks.on_each(write)
            indexes = ranks.gather_to_first(snapshot.index)
            ranks.on_first(commit)
        except CheckpointError:
            ranks.on_first(sweep)
            raise
        self.frozen_files = frozen.files_of(Checkpoint(what, vars(snapshot.index)))


@contextmanager
def _shared_failure(what: str | Path) -> Iterator[None]:
    """Only samerun's own errors reach the other ranks. After any other error, they would wait for this rank."""
    try:
        with disk.writing(what):
            yield
    except CheckpointError:
        raise
    except Exception as error:
        raise CheckpointError(f"Could not write {what}: {error!r}.\nEarlier checkpoints are intact.") from error
