"""Joins what each micro-batch of an evaluation has given to a metric's function, as Transformers' Trainer does."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from samerun.data.batches import IGNORED_LABEL
from samerun.errors import InputError, listing


def joined(name: str, parts: Sequence[Any], sizes: Sequence[int]) -> Any:
    """One input of the metric `name`, from micro-batches of these sizes. A dict or a tuple of arrays keeps its form."""
    if len(forms := {_form(part) for part in parts}) > 1:
        raise InputError(f"An input of the metric {name} differs between micro-batches: {listing(sorted(forms))}.")
    first = parts[0]
    if first is None:
        return None
    if isinstance(first, Mapping):
        return {key: joined(name, [part[key] for part in parts], sizes) for key in first}
    if _is_tuple_of_arrays(first):
        return tuple(joined(name, column, sizes) for column in zip(*parts, strict=True))
    if isinstance(first, list | tuple):
        return [item for part in parts for item in part]
    # `squeeze()` leaves no dimension where a micro-batch has one sample.
    if not all(_is_array(part) and (part.ndim or size == 1) for part, size in zip(parts, sizes, strict=True)):
        kind = "number" if _is_array(first) else type(first).__name__
        raise InputError(
            f"An input of the metric {name} is one {kind} for a whole micro-batch, but must be a tensor, an array or a "
            "list of its samples' values.\nBind a constant with functools.partial."
        )
    arrays = [part if part.ndim else part[None] for part in parts]
    if len({array.ndim for array in arrays}) > 1:
        shapes = listing(sorted({str(tuple(array.shape)) for array in arrays}), 4)
        raise InputError(f"An input of the metric {name} has the shapes {shapes}, which cannot be joined.")
    if len({array.shape[1:] for array in arrays}) > 1:
        padded = _padded([torch.as_tensor(array) for array in arrays])
        return padded if isinstance(first, Tensor) else padded.numpy()
    return torch.cat(arrays) if isinstance(first, Tensor) else np.concatenate(arrays)


def _padded(tensors: Sequence[Tensor]) -> Tensor:
    """With -100, but a mask with False."""
    dtype = tensors[0].dtype
    fill, dtype = (False, dtype) if dtype == torch.bool else (IGNORED_LABEL, dtype if dtype.is_signed else torch.int64)
    widest = [max(sizes) for sizes in zip(*(tensor.shape[1:] for tensor in tensors), strict=True)]
    whole = torch.full([sum(map(len, tensors)), *widest], fill, dtype=dtype, device="cpu")
    for rows, tensor in zip(whole.split([len(tensor) for tensor in tensors]), tensors, strict=True):
        rows[tuple(map(slice, tensor.shape))] = tensor
    return whole


def _form(part: Any) -> str:
    if isinstance(part, Mapping):
        return f"a dict of {sorted(map(str, part))}"
    if _is_tuple_of_arrays(part):
        return f"a tuple of {len(part)} tensors"
    if isinstance(part, np.ndarray | np.generic):
        return "an array"
    return "a list" if isinstance(part, list | tuple) else type(part).__name__


def _is_array(part: Any) -> bool:
    return isinstance(part, Tensor | np.ndarray | np.generic)


def _is_tuple_of_arrays(part: Any) -> bool:
    """PyTorch's default collate gives a column of strings as a tuple too."""
    return isinstance(part, tuple) and bool(part) and all(isinstance(item, Tensor | np.ndarray) for item in part)
