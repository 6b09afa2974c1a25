"""Saving: each rank copies its part of the state to a `Snapshot`, which is written while training goes on."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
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
from samerun.errors import CheckpointError
from samerun.storage import disk, storage_of
from samerun.tensors.shards import Shard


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
        self.rank, self._staging = rank, Staging()
        self._files: dict[str, dict[str, Tensor]] = defaultdict(dict)

    def add_shards(self, prefix: str, shards: Mapping[str, Shard], unchanging: Collection[str] = ()) -> None:
        for name, shard in shards.items():
            if shard.is_primary_for(name):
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

    def add_value(self, name: str, value: Any) -> None:
        """Add state that is not sharded. No other rank may add the same name."""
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
                name = names[kind] = f"{kind}-{self.rank:05}{tag}.safetensors"
                self.index.files[name] = storage.write_tensors(folder / name, tensors)
            del tensors
        for entry in self.index.tensors.values():
            for chunk in entry["chunks"]:
                chunk["file"] = names[chunk["file"]]


def save(
    folder: RunFolder,
    snapshot: Snapshot,
    header: Mapping[str, Any],
    obsolete: Sequence[int],
    tagged: bool,
    frozen_files: frozen.Files,
) -> frozen.Files:
    """Write and commit a checkpoint, then delete those of the `obsolete` steps. All ranks call it, in the background.

    It reuses the `frozen_files` of the last checkpoint, and returns those of this one.
    """
    store, ranks = folder.store, folder.world.background
    path = store.path(header["step"])

    def begin() -> tuple[Path, str]:
        with _shared_failure(path):
            folder.require_locked()
            return store.begin(header["step"], tagged)

    def write() -> None:
        with _shared_failure(f"{path} on rank {ranks.rank}" if ranks.size > 1 else path):
            snapshot.write(target, tag, frozen_files)

    def commit() -> None:
        with _shared_failure(path):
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
    return frozen.files_of(Checkpoint(path, vars(snapshot.index)))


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
