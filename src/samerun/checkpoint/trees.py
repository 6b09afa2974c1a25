"""Nested state as JSON and named tensors, so that loading it never unpickles."""

import base64
import math
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from samerun.errors import InputError


def encode(value: Any, name: str, keep: Callable[[str, Tensor], None]) -> Any:
    """`value` as strict JSON. Each tensor goes to `keep` under `name` and its path, and leaves a reference."""
    match value:
        case np.integer() | np.floating():  # a float32 that came back as a float would round its sums differently
            number = int(value) if isinstance(value, np.integer) else float(value)
            return {"$number": [value.dtype.name, encode(number, name, keep)]}
        case np.bool_():
            return bool(value)
        case None | bool() | int() | str():
            return value
        case float():
            return value if math.isfinite(value) else {"$float": repr(value)}
        case bytes():
            return {"$bytes": base64.b64encode(value).decode()}
        case Tensor():
            keep(name, value)
            return {"$tensor": name}
        case np.ndarray() if value.dtype.kind in "biufc":
            keep(name, torch.from_numpy(value.copy()))
            return {"$array": name}
        case list() | tuple() | set():
            items = [encode(item, f"{name}/{index}", keep) for index, item in enumerate(value)]
            return items if isinstance(value, list) else {"$tuple" if isinstance(value, tuple) else "$set": items}
        case deque():
            return {"$deque": encode([list(value), value.maxlen], name, keep)}
        case Mapping() if all(isinstance(key, str) and not {"$", "/"} & set(key) for key in value):
            return {key: encode(item, f"{name}/{key}", keep) for key, item in value.items()}
        case Mapping():
            return {"$dict": encode([list(pair) for pair in value.items()], name, keep)}
    raise InputError(
        f"The state {name} is a {type(value).__name__}, which a checkpoint cannot hold without pickling.\n"
        "Use tensors, arrays, numbers, strings, bytes, and lists, tuples, sets and dicts of these."
    )


def decode(data: Any, read: Callable[[str], Tensor]) -> Any:
    match data:
        case list():
            return [decode(item, read) for item in data]
        case {"$float": text}:
            return float(text)
        case {"$number": [dtype, number]}:
            return np.dtype(dtype).type(decode(number, read))
        case {"$bytes": text}:
            return base64.b64decode(text)
        case {"$tensor": name}:
            return read(name)
        case {"$array": name}:
            return read(name).numpy()
        case {"$tuple": items}:
            return tuple(decode(items, read))
        case {"$set": items}:
            return set(decode(items, read))
        case {"$deque": arguments}:
            return deque(*decode(arguments, read))
        case {"$dict": pairs}:
            return dict(decode(pairs, read))
        case dict():
            return {key: decode(item, read) for key, item in data.items()}
    return data
