"""Lazy tensors, which are read on demand and one shard at a time. Reads and writes them as safetensors files."""

import json
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial, reduce
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from samerun.errors import InputError
from samerun.storage import disk, storage_of
from samerun.storage.local import File
from samerun.tensors.shards import Box, Shard, region

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"

_MOST_BYTES_A_READ = 2**24
_MOST_HEADER_BYTES = 10**8
_DTYPES = {
    **{"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16},
    **{"F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2, "F8_E8M0": torch.float8_e8m0fnu},
    **{"C64": torch.complex64, "BOOL": torch.bool},
    **{
        f"{kind[0].upper()}{bits}": getattr(torch, f"{kind}{bits}")
        for kind in ("int", "uint")
        for bits in (8, 16, 32, 64)
    },
}


@dataclass(frozen=True)
class LazyTensor:
    shape: tuple[int, ...]
    dtype: torch.dtype
    read_into: Callable[[Shard], None]

    @classmethod
    def of(cls, tensor: "Tensor | LazyTensor") -> "LazyTensor":
        return tensor if isinstance(tensor, LazyTensor) else cls.made_by(tensor.detach, tensor.shape, tensor.dtype)

    @classmethod
    def made_by(cls, make: Callable[[], Tensor], shape: Sequence[int], dtype: torch.dtype) -> "LazyTensor":
        """For a tensor that can only be made whole."""
        return cls(tuple(shape), dtype, lambda shard: shard.fill_from(make()))

    @classmethod
    def by_rows(cls, make: Callable[[int, int], Tensor], shape: Sequence[int], dtype: torch.dtype) -> "LazyTensor":
        """For a tensor whose slices along dimension 0 can be made alone, by `make(first, count)`, a few at a time."""
        step = max(1, _MOST_BYTES_A_READ // max(1, math.prod(shape[1:]) * dtype.itemsize))

        def read_into(shard: Shard) -> None:
            for (first, *within), box in shard.boxes():
                for number, rows in enumerate(box.split(step)):
                    rows.copy_(make(first + number * step, len(rows))[region((0, *within), rows.shape)])

        return cls(tuple(shape), dtype, read_into)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def read(self, dtype: torch.dtype | None = None) -> Tensor:
        whole = torch.empty(self.shape, dtype=dtype or self.dtype, device="cpu")
        self.read_into(Shard.whole(whole))
        return whole

    def read_rows(self, first: int, count: int) -> Tensor:
        rows = torch.empty(count, *self.shape[1:], dtype=self.dtype, device="cpu")
        self.read_into(Shard(rows, self.shape, (first, *[0] * (rows.ndim - 1))))
        return rows

    def narrow(self, dim: int, start: int, length: int) -> "LazyTensor":
        return self._view(
            _with(self.shape, dim, length), lambda offset, box: (_with(offset, dim, offset[dim] + start), box)
        )

    def transpose(self, dim0: int, dim1: int) -> "LazyTensor":
        def swapped(values: tuple[int, ...]) -> tuple[int, ...]:
            return _with(_with(values, dim0, values[dim1]), dim1, values[dim0])

        return self._view(swapped(self.shape), lambda offset, box: (swapped(offset), box.transpose(dim0, dim1)))

    def unsqueeze(self, dim: int) -> "LazyTensor":
        dim %= len(self.shape) + 1
        return self._view(
            (*self.shape[:dim], 1, *self.shape[dim:]),
            lambda offset, box: (offset[:dim] + offset[dim + 1 :], box.squeeze(dim)),
        )

    def _view(self, shape: tuple[int, ...], locate: Callable[[tuple[int, ...], Tensor], Box]) -> "LazyTensor":
        """`locate` turns a box of the view into a box of this tensor, over the same memory."""

        def read_into(shard: Shard) -> None:
            for box in shard.boxes():
                offset, values = locate(*box)
                self.read_into(Shard(values, self.shape, offset))

        return LazyTensor(shape, self.dtype, read_into)


def concatenated(parts: Sequence[LazyTensor], dim: int) -> LazyTensor:
    """As `torch.cat`. What a shard has of each part is read straight into it."""
    *starts, size = accumulate((part.shape[dim] for part in parts), initial=0)

    def read_into(shard: Shard) -> None:
        for offset, box in shard.boxes():
            for start, part in zip(starts, parts, strict=True):
                if found := overlap(_with([0] * box.ndim, dim, start), part.shape, offset, box):
                    within, values = found
                    part.read_into(Shard(values, part.shape, tuple(side.start for side in within)))

    dtype = reduce(torch.promote_types, {part.dtype for part in parts})
    return LazyTensor(_with(parts[0].shape, dim, size), dtype, read_into)


def _with(values: Sequence[int], index: int, value: int) -> tuple[int, ...]:
    changed = list(values)
    changed[index] = value
    return tuple(changed)


def read_header(file: File) -> dict[str, dict[str, Any]]:
    """Each entry gains its `start` in the file. safetensors' own reader needs a local file by name."""
    file.read_into(memoryview(length := bytearray(8)), 0)
    if (size := int.from_bytes(length, "little")) > min(file.size - 8, _MOST_HEADER_BYTES):
        raise ValueError("its header is too large")
    file.read_into(memoryview(header := bytearray(size)), 8)
    entries = json.loads(header).items()
    return {
        key: entry | {"start": 8 + size + entry["data_offsets"][0]} for key, entry in entries if key != "__metadata__"
    }


def overlap(
    offset: Sequence[int], shape: Sequence[int], at: Sequence[int], box: Tensor
) -> tuple[list[slice], Tensor] | None:
    """Which part of a chunk lies in a box, and that part of the box. Both have offsets in one whole tensor."""
    source, target = [], []
    for start, size, box_start, box_size in zip(offset, shape, at, box.shape, strict=True):
        first, end = max(start, box_start), min(start + size, box_start + box_size)
        if first >= end:
            return None
        source.append(slice(first - start, end - start))
        target.append(slice(first - box_start, end - box_start))
    return (source, box[tuple(target)]) if source else ([slice(0, 1)], box.unsqueeze(0))


def read_part(file: File, start: int, shape: Sequence[int], dtype: torch.dtype, part: list[slice], box: Tensor) -> None:
    """Copy a part of the tensor that starts at this byte. Only the rows that have some of it are read."""
    row_bytes = math.prod(shape[1:]) * dtype.itemsize
    rows_a_read, start = max(1, _MOST_BYTES_A_READ // row_bytes), start + part[0].start * row_bytes
    for rows in box.split(rows_a_read) if len(box) > rows_a_read else [box]:
        raw = np.empty(len(rows) * row_bytes, np.uint8)
        file.read_into(raw.data, start)
        rows.copy_(torch.from_numpy(raw).view(dtype).view(-1, *shape[1:])[:, *part[1:]])
        start += len(raw)


def open_safetensors(path: Path) -> dict[str, LazyTensor]:
    def read_into(entry: Mapping[str, Any], shard: Shard) -> None:
        shape = entry["shape"]
        for offset, box in shard.boxes():
            if found := overlap([0] * len(shape), shape, offset, box):
                with disk.reading(path):
                    read_part(file, entry["start"], shape, _DTYPES[entry["dtype"]], *found)

    try:
        file, tensors = storage_of(path).open(path), {}
        for name, entry in read_header(file).items():
            tensors[name] = LazyTensor(tuple(entry["shape"]), _DTYPES[entry["dtype"]], partial(read_into, entry))
            if entry["start"] + tensors[name].nbytes > file.size:
                raise ValueError(f"it ends before {name} does")
    except FileNotFoundError:
        raise InputError(f"{path} is missing.") from None
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise InputError(f"{path} is not a valid safetensors file: {getattr(error, 'strerror', error)}.") from None
    return tensors


def open_shards(index: Path) -> dict[str, LazyTensor]:
    """The tensors that an index names. Its files lie beside it."""
    try:
        with disk.reading(index):
            files = dict(json.loads(storage_of(index).read(index))["weight_map"])
        if strays := [file for file in files.values() if Path(file).name != file]:
            raise InputError(f"{index} names {strays[0]}, which does not lie beside it.")
    except InputError:
        raise
    except (ValueError, LookupError, TypeError):
        raise InputError(f"{index} is no JSON object with a weight_map.") from None
    opened = cache(lambda file: open_safetensors(index.parent / file))
    for name, file in files.items():
        if name not in opened(file):
            raise InputError(f"{index} says that {name} is in {file}, but it is not.")
    return {name: opened(file)[name] for name, file in files.items()}


def write_safetensors(path: Path, tensors: Mapping[str, LazyTensor], metadata: Mapping[str, str]) -> None:
    """One tensor is in memory at a time, where safetensors' own writer needs all."""
    names = sorted(tensors, key=lambda name: -tensors[name].dtype.itemsize)  # which keeps each aligned
    codes, header, end = {dtype: code for code, dtype in _DTYPES.items()}, dict[str, Any](__metadata__=metadata), 0
    for name in names:
        if (tensor := tensors[name]).dtype not in codes:
            raise InputError(f"{name} is of the type {tensor.dtype}, which safetensors cannot hold.")
        header[name] = {"dtype": codes[tensor.dtype], "shape": tensor.shape, "data_offsets": [end, end + tensor.nbytes]}
        end += tensor.nbytes
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name in names:
            file.write(tensors[name].read().view(-1).view(torch.uint8).numpy().data)


def write_shards(folder: Path, tensors: Mapping[str, LazyTensor], most_bytes: int) -> None:
    """As Transformers names them: one file, or several and an index."""
    shards: list[dict[str, LazyTensor]] = [{}]
    for name, tensor in tensors.items():
        if shards[-1] and _bytes_of(shards[-1].values()) + tensor.nbytes > most_bytes:
            shards.append({})
        shards[-1][name] = tensor
    count, files = len(shards), dict[str, str]()
    for number, shard in enumerate(shards, 1):
        file = f"model-{number:05}-of-{count:05}.safetensors" if count > 1 else WEIGHTS
        write_safetensors(folder / file, shard, {"format": "pt"})
        files |= dict.fromkeys(shard, file)
    if count > 1:
        index = {"metadata": {"total_size": _bytes_of(tensors.values())}, "weight_map": files}
        (folder / INDEX).write_text(json.dumps(index, indent=2) + "\n")


def is_same(one: LazyTensor, other: LazyTensor) -> bool:
    if one.shape != other.shape or not (one.shape and one.nbytes):
        return torch.equal(one.read(), other.read())
    rows = one.shape[0]
    step = max(1, _MOST_BYTES_A_READ * rows // one.nbytes)
    parts = ((first, min(step, rows - first)) for first in range(0, rows, step))
    return all(torch.equal(one.read_rows(*part), other.read_rows(*part)) for part in parts)


def starts_alike(one: LazyTensor, other: LazyTensor) -> bool:
    """Whether their first rows agree, to the rounding of the narrower type."""
    rounding = max(torch.finfo(tensor.dtype).eps for tensor in (one, other))
    row, other_row = (tensor.read_rows(0, 1).double() for tensor in (one, other))
    return torch.allclose(row, other_row, rtol=2 * rounding, atol=1e-7)


def as_dtype(tensor: LazyTensor, dtype: torch.dtype | None) -> LazyTensor:
    """Cast a floating-point tensor as it is read."""
    return LazyTensor(tensor.shape, dtype, tensor.read_into) if dtype and tensor.dtype.is_floating_point else tensor


def _bytes_of(tensors: Iterable[LazyTensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)
