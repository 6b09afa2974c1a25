"""Saving: each rank copies its part of the state to a `Snapshot`, which is written while training goes on."""

import logging
import threading
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from samerun.checkpoint import frozen, trees
from samerun.checkpoint.format import Checkpoint
from samerun.checkpoint.log_file import LogFile
from samerun.checkpoint.store import Store
from samerun.device.memory import Staging
from samerun.distributed.world import World
from samerun.errors import CheckpointError
from samerun.storage import disk, storage_of
from samerun.tensors.shards import Shard

logger = logging.getLogger("samerun")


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
            self._files[file][key] = (
                torch.view_as_real(copy) if copy.is_complex() else copy
            )  # safetensors lacks complex128
            chunks.append({"file": file, "key": key, "offset": offset, "shape": tuple(values.shape)})
        dtype = str(shard.local.dtype).removeprefix("torch.")
        self.index.tensors[name] = {"dtype": dtype, "shape": shard.shape, "chunks": chunks}

    def add_values(self, values: Iterable[tuple[str, Any]]) -> None:
        """Keep pieces of small state by name. Only rank 0 even looks at them."""
        for name, value in values if self._rank == 0 else ():
            self.add_value(name, value)

    def add_value(self, name: str, value: Any) -> None:
        """One that no other rank adds."""
        self.index.state[name] = trees.encode(value, name, lambda key, t: self.add_shard(key, Shard.whole(t)))

    def complete(self) -> None:
        """Wait for the last copies from the device. Call it before training goes on."""
        self._staging.finish()

    def write(self, folder: Path, tag: str = "", known: frozen.Known | None = None) -> None:
        """`tag` keeps the files' names apart from those of any other save of this step."""
        storage, names = storage_of(folder), {}
        storage.make_folder(folder)
        while self._files:
            kind, tensors = self._files.popitem()
            if kind == frozen.KIND:
                name = names[kind] = frozen.name_of(tensors)
                self.index.files[name] = frozen.store(folder, name, tensors, known or {})
            else:
                name = names[kind] = f"{kind}-{self._rank:05}{tag}.safetensors"
                self.index.files[name] = dict(storage.write_tensors(folder / name, tensors))
            del tensors
        for entry in self.index.tensors.values():
            for chunk in entry["chunks"]:
                chunk["file"] = names[chunk["file"]]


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
