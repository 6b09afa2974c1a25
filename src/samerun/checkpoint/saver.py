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
from samerun.checkpoint.team import Team
from samerun.device.memory import Staging
from samerun.distributed.connections import connections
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
    def __init__(self, team: Team) -> None:
        self.index = Index()
        self.team, self._staging = team, Staging()
        self._files: dict[str, dict[str, Tensor]] = defaultdict(dict)

    def add_shards(self, prefix: str, shards: Mapping[str, Shard], unchanging: Collection[str] = ()) -> None:
        for name, shard in shards.items():
            if (share := self.team.share_of(name, shard)) is not None:
                # Each share of the frozen tensors keeps its own file, which the run has already, whoever saves it.
                self.add_shard(prefix + name, shard, f"{frozen.KIND}/{share}" if name in unchanging else None)

    def add_shard(self, name: str, shard: Shard, file: str | None = None) -> None:
        kind = name.partition("/")[0]
        file = file or (kind if kind in ("weights", "optimizer", "ema") else "state")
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
            if kind.startswith(frozen.KIND):
                name = names[kind] = frozen.name_of(tensors)
                self.index.files[name] = frozen.store(folder, name, tensors, frozen_files or {})
            else:
                name = names[kind] = f"{kind}-{self.team.rank:05}{tag}.safetensors"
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
    store, ranks, is_after_cut = folder.store, snapshot.team.writers, connections.is_cut
    path = store.path(header["step"])

    @contextmanager
    def changing_folder() -> Iterator[None]:
        with folder.committing, _shared_failure(path):
            if connections.is_cut and not is_after_cut:
                raise CheckpointError(f"{path} was given up, as a rank has failed.")
            folder.require_locked()  # a folder that was taken away is the true cause of any failure
            yield

    def begin() -> tuple[str, str]:
        with changing_folder():
            target, tag = store.begin(header["step"], tagged)
        return target.name, tag

    def write() -> None:
        with _shared_failure(f"{path} on rank {snapshot.team.rank}" if ranks.size > 1 else path):
            snapshot.write(target, tag, frozen_files)

    def commit() -> dict[str, Any]:
        with changing_folder():
            merged = Index()
            for index in indexes:
                merged.merge(Index(**index))
            folder.log.flush()  # a checkpoint's lines must be there before it is
            store.commit(target, {**header, **vars(merged)})
            folder.require_locked()
            store.delete(obsolete)
            store.sweep_shared(merged.files)
        return {name: entry for name, entry in merged.files.items() if name.startswith(frozen.KIND)}

    def sweep() -> None:
        with changing_folder():
            store.sweep()  # gives a full disk its space back

    name, tag = ranks.on_first(begin)
    target = path.with_name(name)
    try:
        ranks.on_each(write)
        indexes = ranks.gather_to_first(vars(snapshot.index))
        files = ranks.on_first(commit)
    except CheckpointError:
        if not is_after_cut:
            ranks.on_first(sweep)
        raise
    return frozen.files_of(Checkpoint(path, {"files": files}))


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
