"""`init`: starting weights from a run, a safetensors file or a PyTorch file."""

import pickle
import re
import zipfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from samerun.checkpoint.export import names_of_weights
from samerun.checkpoint.store import find_checkpoint
from samerun.config import schema
from samerun.errors import InputError, listing
from samerun.layouts import Layout
from samerun.layouts.world import Channel

_INNER_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
_OUTER_WRAPPERS = "module.", "model."
"""DDP's and Lightning's. A model may use these names itself, so they go only if that makes names match."""
_WEIGHT_KEYS = "state_dict", "model_state_dict", "model", "module", "net"
_EMA_KEYS = "state_dict_ema", "model_ema", "ema_state_dict", "ema"


@dataclass(frozen=True)
class _Stored:
    shape: tuple[int, ...]
    read: Callable[[], Tensor]


@torch.no_grad()
def load_initial_weights(settings: schema.Init, layout: Layout) -> None:
    assert settings.path is not None
    catalog, path = layout.catalog, settings.path
    first_names = {name: name for name in catalog.entries} | catalog.aliases
    stored = _adapt_names(_open(path, settings.ema, layout.world.hosts), settings.rename, first_names)

    excluded = set()
    for pattern in settings.exclude:
        if not (matched := {name for name in (*first_names, *stored) if fnmatchcase(name, pattern)}):
            raise InputError(
                f"init.exclude has the pattern {pattern!r}, which matches no tensor of the model or of {path}.",
                "init.exclude",
            )
        excluded |= {first_names.get(name, name) for name in matched}
    stored = {name: tensor for name, tensor in stored.items() if first_names.get(name, name) not in excluded}
    sources = {first_names[name]: name for name in reversed(stored) if name in first_names}

    faults = {
        "Missing": [name for name in catalog.entries if name not in sources and name not in excluded],
        "Not in the model": [name for name in stored if name not in first_names],
        "Of another shape": [
            f"{name} ({tensor.shape}, but the model has {catalog.entries[first_names[name]].shape})"
            for name, tensor in stored.items()
            if name in first_names and tensor.shape != catalog.entries[first_names[name]].shape
        ],
        "Tied in the model, but different here": [
            f"{name} and {other}"
            for name in stored
            if (other := sources.get(first_names.get(name, ""), name)) != name
            and not torch.equal(stored[name].read(), stored[other].read())
        ],
    }
    if lines := [f"{fault}: {listing(names, 30)}." for fault, names in faults.items() if names]:
        raise InputError(
            "\n".join([f"init.path is {path}, which does not fit the model.", *lines])
            + "\nLeave tensors out with init.exclude, or map prefixes with init.rename.",
            "init.path",
        )
    for name, shard in layout.weights().items():
        if name in sources:
            shard.fill_from(stored[sources[name]].read())
    layout.weights_changed()


def _adapt_names(
    stored: dict[str, _Stored], rename: Mapping[str, str], wanted: Mapping[str, str]
) -> dict[str, _Stored]:
    names = {name: name if name in wanted else _INNER_WRAPPERS.sub("", name) for name in stored}
    prefixes = {old.removesuffix("*").rstrip("."): new.removesuffix("*").rstrip(".") for old, new in rename.items()}

    def prefix_of(name: str) -> str | None:
        fitting = (old for old in prefixes if not old or f"{name}.".startswith(f"{old}."))
        return max(fitting, key=len, default=None)

    while not any(name in wanted or prefix_of(name) for name in names.values()):
        outer = next((w for w in _OUTER_WRAPPERS if all(name.startswith(w) for name in names.values())), None)
        if outer is None or ("" in prefixes and outer != "module."):
            break
        names = {key: name.removeprefix(outer) for key, name in names.items()}
    for old in prefixes.keys() - set(map(prefix_of, names.values())):
        raise InputError(
            f"init.rename has the prefix {old!r}, with which no name starts. They are {listing(names.values())}.",
            "init.rename",
        )
    adapted = {}
    for key, name in names.items():
        if (prefix := prefix_of(name)) is not None:
            name = ".".join(filter(None, [prefixes[prefix], name.removeprefix(prefix).lstrip(".")]))
        if name in adapted:
            raise InputError(f"init.rename gives two tensors the name {name}.", "init.rename")
        adapted[name] = stored[key]
    return adapted


def _open(path: Path, ema: bool, ranks: Channel) -> dict[str, _Stored]:
    if not path.is_file():
        checkpoint = find_checkpoint(path, "init.path", ranks)
        shapes = checkpoint.shapes("")
        names = names_of_weights(checkpoint, ema).items()
        return {name: _Stored(shapes[saved], partial(checkpoint.read, saved)) for name, saved in names}
    openers = {".safetensors": _open_safetensors} | dict.fromkeys((".pt", ".pth", ".bin", ".ckpt"), _open_torch)
    if path.suffix.lower() not in openers:
        raise InputError(f"init.path is {path}, but must be a run folder or end in {listing(openers)}.", "init.path")
    if not (stored := openers[path.suffix.lower()](path, ema)):
        raise InputError(f"init.path is {path}, which holds no {'EMA' if ema else 'state dict'}.", "init.path")
    return stored


def _open_safetensors(path: Path, ema: bool) -> dict[str, _Stored]:
    def read(name: str) -> Tensor:
        with safe_open(path, "pt") as file:
            return file.get_tensor(name)

    try:
        with safe_open(path, "pt") as file:
            shapes = {name: tuple(file.get_slice(name).get_shape()) for name in file.offset_keys()}
    except (SafetensorError, OSError) as error:
        raise InputError(f"init.path is {path}, which is no sound safetensors file: {error}.", "init.path") from None
    return {} if ema else {name: _Stored(shape, partial(read, name)) for name, shape in shapes.items()}


def _open_torch(path: Path, ema: bool) -> dict[str, _Stored]:
    import argparse

    try:
        # timm's checkpoints hold their command line as a Namespace, which is plain data.
        with torch.serialization.safe_globals([argparse.Namespace]):
            content: Any = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError:
        raise InputError(
            f"init.path is {path}, which holds more than tensors and plain values, or is no PyTorch file. "
            "Unpickling it could run any code.\nIf you trust it, load it yourself and save its state_dict().",
            "init.path",
        ) from None
    except (RuntimeError, OSError, EOFError, KeyError, IndexError, ValueError) as error:
        raise InputError(f"init.path is {path}, which PyTorch cannot read: {error!r}.", "init.path") from None
    if not isinstance(content, Mapping):
        return {}
    inner = (content[key] for key in (_EMA_KEYS if ema else _WEIGHT_KEYS) if isinstance(content.get(key), Mapping))
    tensors = next(inner, {} if ema else content).items()
    return {str(name): _Stored(tuple(t.shape), t.detach) for name, t in tensors if isinstance(t, Tensor)}
