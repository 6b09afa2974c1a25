"""One rank's share of one step's state, copied to the host so that training can go on while it is written."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from samerun.checkpoint import frozen, trees
from samerun.device.memory import Staging
from samerun.storage import storage_of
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
