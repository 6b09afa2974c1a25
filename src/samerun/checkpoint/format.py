"""One checkpoint on disk: its manifest, and reading its tensors into any split."""

import hashlib
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from samerun.checkpoint import trees
from samerun.errors import CheckpointError, InputError
from samerun.model.spectral import SpectralNorm
from samerun.storage import disk, storage_of
from samerun.storage.local import File
from samerun.storage.run_folder import CHECKPOINTS, MANIFEST, SHARED, marker_of
from samerun.tensors.lazy import LazyTensor, overlap, read_header, read_part
from samerun.tensors.shards import Shard

VERSION = 3
SPECTRAL_NORMS = "spectral_norms"

_CHECKSUM_LINE = re.compile(rb'\{"checksum": "([0-9a-f]{64})",')
"""The manifest's first line, which holds the checksum of all bytes after it."""
_MOST_OPEN_FILES = 64


class Damaged(CheckpointError):
    """A checkpoint's files are not those that were written."""

    def __init__(self, message: str, file: str = MANIFEST) -> None:
        super().__init__(message)
        self.file = file


class Vanished(CheckpointError):
    """A run that is still training has deleted or replaced the checkpoint while it was being read."""


def write_manifest(folder: Path, content: Mapping[str, Any]) -> None:
    # A line for each top-level key keeps the step and settings readable above thousands of tensors.
    lines = [f"{json.dumps(key)}: {json.dumps(value, allow_nan=False)}" for key, value in content.items()]
    body = ("\n" + ",\n".join([f'"format_version": {VERSION}', *lines]) + "\n}\n").encode()
    storage_of(folder).replace(folder / MANIFEST, b'{"checksum": "%s",%s' % (_digest(body), body))


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    manifest: dict[str, Any]
    _open_files: dict[str, File] = field(default_factory=dict)
    _starts: dict[str, dict[str, int]] = field(default_factory=dict)
    """By file and key: the byte at which a chunk starts."""

    @classmethod
    def open(cls, path: Path) -> "Checkpoint":
        """Read and check the manifest. The other files are checked by `verify`."""
        storage = storage_of(path)
        with disk.reading(path / MANIFEST):
            try:
                raw = storage.read(path / MANIFEST)
            except (FileNotFoundError, IsADirectoryError):
                # In this order, as the marker outlasts the folder.
                is_marked = marker_of(path).is_file() if storage.is_file_system else storage.exists(marker_of(path))
                if is_marked or not storage.exists(path) or (path / MANIFEST).is_file():
                    raise Vanished(f"{path} was deleted while it was being read.") from None
                raise Damaged(f"{path} is damaged: {MANIFEST} is missing.") from None
        try:
            manifest = json.loads(raw)
        except ValueError:
            raise Damaged(f"{path} is damaged: {MANIFEST} is no valid JSON.") from None
        version = manifest.get("format_version") if isinstance(manifest, dict) else None
        if isinstance(version, int) and version > VERSION and not _has_flipped_version(raw):
            raise CheckpointError(
                f"{path} has format version {version}, but this samerun reads up to version {VERSION}. Upgrade samerun."
            )
        if not _matches_checksum(raw) or any(Path(name).name != name for name in manifest["files"]):
            raise Damaged(f"{path} is damaged: {MANIFEST} does not match its checksum.")
        return cls(path, manifest)

    @property
    def step(self) -> int:
        return self.manifest["step"]

    @property
    def header(self) -> dict[str, Any]:
        """The manifest without its large parts. Of the state, only the position in the data is left."""
        header = {key: value for key, value in self.manifest.items() if key not in ("tensors", "files")}
        return header | {"state": {"position": self.manifest["state"]["position"]}}

    @property
    def run_dir(self) -> Path | None:
        """The run folder that it lies in now, if any."""
        for path in (self.path.absolute(), self.path.resolve()):
            if path.parent.name == CHECKPOINTS:
                return path.parent.parent.resolve()
        return None

    @property
    def files(self) -> list[str]:
        return list(self.manifest["files"])

    def place_of(self, file: str) -> Path:
        return self.path.parent / SHARED / file if self.manifest["files"][file].get("shared") else self.path / file

    def hold(self) -> None:
        """Open its files now, so that they can still be read if a run that is training deletes them."""
        for name in self.files[:_MOST_OPEN_FILES] if storage_of(self.path).is_file_system else ():
            with suppress(Damaged), self._file(name):
                pass

    def release(self) -> None:
        self._open_files.clear()
        self._starts.clear()

    def verify(self, files: Iterable[str]) -> None:
        for name in files:
            expected = self.manifest["files"][name]
            with self._file(name) as file:
                if file.size != expected["bytes"]:
                    raise self._damaged(name, f"has {file.size} bytes, not {expected['bytes']}")
                if file.checksum() != expected["sha256"]:
                    raise self._damaged(name, "does not match its checksum")

    def shapes(self, prefix: str) -> dict[str, tuple[int, ...]]:
        """The whole shapes of the tensors under `prefix`, such as "weights/", by the rest of their names."""
        tensors = self.manifest["tensors"].items()
        return {name.removeprefix(prefix): tuple(t["shape"]) for name, t in tensors if name.startswith(prefix)}

    def dtype(self, name: str) -> torch.dtype:
        return getattr(torch, self.manifest["tensors"][name]["dtype"])

    def value(self, name: str) -> Any:
        """The small state of this name, or None."""
        return trees.decode(self.manifest["state"].get(name), self.read)

    def read(self, name: str) -> Tensor:
        return self.lazy(name).read()

    def lazy(self, name: str) -> LazyTensor:
        return LazyTensor(
            tuple(self.manifest["tensors"][name]["shape"]), self.dtype(name), partial(self.read_into, name)
        )

    def weights(self, ema: bool) -> dict[str, LazyTensor]:
        """Under the model's own names, tied ones included."""
        tensors = {name: self.lazy(f"weights/{name}") for name in self.shapes("weights/")}
        if ema:
            if not self.shapes("ema/"):
                raise InputError(f"{self.path} has no EMA, as its run did not set ema.")
            tensors |= {name: self.lazy(f"ema/{name}") for name in self.shapes("ema/")}  # frozen weights have none
            for norm in (SpectralNorm(**names) for names in self.value(SPECTRAL_NORMS) or ()):
                tensors |= norm.lazy_vectors(tensors, self.lazy(f"weights/{norm.left}"))
        return tensors | {alias: tensors[name] for alias, name in self.manifest["aliases"].items()}

    def read_into(self, name: str, shard: Shard) -> None:
        """Fill a shard from the saved chunks that overlap it, however the tensor was split then."""
        chunks, dtype = self.manifest["tensors"][name]["chunks"], self.dtype(name)
        filled = sum(self._copy(chunk, dtype, offset, box) for offset, box in shard.boxes() for chunk in chunks)
        if filled != shard.local.numel():
            raise CheckpointError(f"{self.path} holds {filled} values for a part of {name} with {shard.local.numel()}.")

    def _copy(self, chunk: Mapping[str, Any], dtype: torch.dtype, offset: Sequence[int], box: Tensor) -> int:
        """Copy the part of the box that lies in the chunk. Returns the number of values."""
        if not (found := overlap(chunk["offset"], chunk["shape"], offset, box)):
            return 0
        with self._file(name := chunk["file"]) as file:
            if name not in self._starts:
                self._starts[name] = {key: entry["start"] for key, entry in read_header(file).items()}
            read_part(file, self._starts[name][chunk["key"]], chunk["shape"], dtype, *found)
        return found[1].numel()

    @contextmanager
    def _file(self, name: str) -> Iterator[File]:
        try:
            if name not in self._open_files:
                if len(self._open_files) >= _MOST_OPEN_FILES:
                    self._open_files.popitem()
                self._open_files[name] = storage_of(self.path).open(self.place_of(name))
            yield self._open_files[name]
        except (FileNotFoundError, IsADirectoryError):
            if Checkpoint.open(self.path).manifest["checksum"] != self.manifest["checksum"]:
                raise Vanished(f"{self.path} was replaced while it was being read.") from None
            raise self._damaged(name, "is missing") from None
        except OSError:  # not damage: falling back on an earlier checkpoint would lose steps for nothing
            with disk.reading(self.place_of(name)):
                raise

    def _damaged(self, name: str, how: str) -> Damaged:
        shown = f"../{SHARED}/{name}" if self.manifest["files"][name].get("shared") else name
        return Damaged(f"{self.path} is damaged: {shown} {how}.", name)


def _has_flipped_version(raw: bytes) -> bool:
    """A flipped bit can raise the version too. The checksum then fits the version that was written."""
    return any(
        _matches_checksum(re.sub(rb'"format_version": \d+', b'"format_version": %d' % version, raw, count=1))
        for version in range(1, VERSION + 1)
    )


def _digest(body: bytes) -> bytes:
    return hashlib.sha256(body).hexdigest().encode()


def _matches_checksum(raw: bytes) -> bool:
    line = _CHECKSUM_LINE.match(raw)
    return line is not None and line[1] == _digest(raw[line.end() :])
