"""Files that hold tokens already."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from samerun import InputError

_PART_TOKENS = 1 << 20


@dataclass(frozen=True)
class Tokens:
    """A document that needs no tokenizer."""

    values: np.ndarray
    place: str

    def parts(self, vocabulary: int) -> Iterator[np.ndarray]:
        for start in range(0, len(self.values), _PART_TOKENS):
            part = np.array(self.values[start : start + _PART_TOKENS])
            if len(bad := np.flatnonzero((part < 0) | (part >= vocabulary))):
                raise InputError(
                    f"{self.place}: token {start + bad[0]:,} is {part[bad[0]]}, but the model has {vocabulary:,}. "
                    "Check that the file is for this model, has no header, and is of task_args.token_dtype."
                )
            yield part


def read_tokens(path: Path, dtype: str | None) -> Iterator[Tokens]:
    """A flat array is one document, and a table has one in each row."""
    is_npy = ".npy" in map(str.lower, path.suffixes)
    if not (is_npy or dtype):
        raise InputError(f"{path} does not say how wide its tokens are. Set task_args.token_dtype to uint16 or uint32.")
    try:
        values = np.load(path, mmap_mode="r") if is_npy else np.memmap(path, np.dtype(dtype).newbyteorder("<"), "r")
    except (ValueError, OSError, EOFError) as error:
        raise InputError(f"{path} is not a whole, unpacked file of tokens ({str(error).split('.')[0]}).") from None
    if values.dtype.kind not in "iu" or values.ndim not in (1, 2) or values.shape[-1] < 2:
        raise InputError(f"{path} holds {values.dtype} of shape {values.shape}. Give whole numbers, flat or in rows.")
    if not is_npy and dtype == "uint16" and len(values) > 64 and values[1:4096:2].max() < 4 < values[:4096].max():
        raise InputError(f"{path}: every second token is all but 0, so they are wider. Set token_dtype to uint32.")
    if values.ndim == 1:
        yield Tokens(values, str(path))
    else:
        yield from (Tokens(row, f"{path}, row {number}") for number, row in enumerate(values, 1))
