"""`init`: starting weights from a run, safetensors files or a PyTorch file."""

import argparse
import math
import pickle
import re
import zipfile
from collections.abc import Collection, Mapping
from contextlib import ExitStack
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from samerun.checkpoint.format import Checkpoint
from samerun.checkpoint.record import Record
from samerun.checkpoint.store import Store, find_checkpoint
from samerun.config import schema
from samerun.distributed.cpu_group import CpuGroup
from samerun.errors import InputError, listing
from samerun.hf.describing import class_of
from samerun.hf.pretrained import to_model_format
from samerun.model.meta import MetaParameters
from samerun.model.weights import Weights
from samerun.storage import disk, storage_of
from samerun.storage.run_folder import MANIFEST
from samerun.tensors.lazy import INDEX, WEIGHTS, LazyTensor, is_same, open_safetensors, open_shards

_INNER_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
_OUTER_WRAPPERS = [outer + inner for outer in ("", "module.", "model.") for inner in ("", "module.", "model.")]
"""From DDP and Lightning. A model may use these names itself, so they are stripped only if more names match."""
_EXTENSIONS = ".safetensors", ".index.json", ".pt", ".pth", ".bin", ".ckpt"
_WEIGHT_KEYS = "state_dict", "model_state_dict", "model", "module", "net"
_EMA_KEYS = "state_dict_ema", "model_ema", "ema_state_dict", "ema"


def start_weights(
    config: schema.Config, weights: Weights, meta_parameters: MetaParameters, ranks: CpuGroup
) -> frozenset[str]:
    """Give the model its weights of step 0. Returns the names of those that came from `init.path`."""
    prefixes = tuple(f"{entry.teacher}." for entry in config.teachers)
    optional = {name for name in weights.catalog.entries if name.startswith(prefixes)} | meta_parameters.copies.keys()
    loaded = set[str]()
    if config.init.path:
        with ExitStack() as stack:
            stored = _open(config.init.path, config.init.ema, weights, ranks, stack)
            loaded = _load(stored, config.init, weights, optional, meta_parameters.not_from_init)
    meta_parameters.fill(weights, loaded, ranks)
    return frozenset(loaded)


@torch.no_grad()
def _load(
    stored: dict[str, LazyTensor],
    settings: schema.Init,
    weights: Weights,
    optional: Collection[str],
    not_from_init: Collection[str],
) -> set[str]:
    """Returns the names of the tensors that it has filled. The source may lack those that are `optional`."""
    catalog, path = weights.catalog, settings.path
    first_names = {name: name for name in catalog.entries} | catalog.aliases
    stored = _adapt_names(stored, settings.rename, first_names)
    for name in (*catalog.empty_buffers, *catalog.buffers):
        # A buffer that is None or a single value may be waiting for a forward to give it its size.
        shape = catalog.entries[name].shape if name in catalog.entries else None
        if name in stored and stored[name].shape != shape and math.prod(shape or ()) <= 1:
            weights.reshape(name, stored[name].read())
            first_names[name] = name

    excluded = {name for pattern in not_from_init for name in (*first_names, *stored) if fnmatchcase(name, pattern)}
    for pattern in settings.exclude:
        if not (matched := {name for name in (*first_names, *stored) if fnmatchcase(name, pattern)}):
            raise InputError(
                f"init.exclude has the pattern {pattern!r}, which matches no tensor of the model or of {path}.",
                "init.exclude",
            )
        excluded |= {first_names.get(name, name) for name in matched}
    stored = {name: tensor for name, tensor in stored.items() if first_names.get(name, name) not in excluded}
    if excluded >= catalog.entries.keys():
        raise InputError(
            "init.exclude leaves out every tensor of the model, so nothing would be loaded. Narrow it.", "init.exclude"
        )
    sources = {first_names[name]: name for name in reversed(stored) if name in first_names}

    faults = {
        "Missing": [name for name in catalog.entries if not (name in sources or name in excluded or name in optional)],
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
            and not is_same(stored[name], stored[other])
        ],
    }
    if lines := [f"{fault}: {listing(names, 30)}." for fault, names in faults.items() if names]:
        raise InputError(
            "\n".join([f"init.path is {path}, which does not fit the model.", *lines])
            + "\nLeave tensors out with init.exclude, or map prefixes with init.rename."
            + "\nTo add or drop LoRA, remove init.path, and name the source's export to a folder in task_args.model."
            * any(".base_layer." in name for name in (*faults["Missing"], *faults["Not in the model"])),
            "init.path",
        )
    for name, shard in weights.shards().items():
        if name in sources:
            stored[sources[name]].read_into(shard)
    weights.changed()
    return set(sources)


def _adapt_names(
    stored: dict[str, LazyTensor], rename: Mapping[str, str], wanted: Mapping[str, str]
) -> dict[str, LazyTensor]:
    # A module's extra state is no weight, and only some kinds of file hold it.
    keys = [key for key in stored if key.rpartition(".")[2] != "_extra_state"]
    prefixes = {old.removesuffix("*").rstrip("."): new.removesuffix("*").rstrip(".") for old, new in rename.items()}

    def prefix_of(name: str) -> str | None:
        fitting = (old for old in prefixes if not old or f"{name}.".startswith(f"{old}."))
        return max(fitting, key=len, default=None)

    def renamed(name: str) -> str:
        if (prefix := prefix_of(name)) is None:
            return name
        return ".".join(filter(None, [prefixes[prefix], name.removeprefix(prefix).lstrip(".")]))

    def fit(names: list[str]) -> tuple[int, ...]:
        return len(set(names)), len(set(map(prefix_of, names)) - {None}), sum(renamed(n) in wanted for n in names)

    bare = [key if key in wanted else _INNER_WRAPPERS.sub("", key) for key in keys]
    names = max(([name.removeprefix(outer) for name in bare] for outer in _OUTER_WRAPPERS), key=fit)
    for old in sorted(prefixes.keys() - set(map(prefix_of, names))):
        raise InputError(
            f"init.rename has the prefix {old!r}, with which no name starts. They are {listing(names)}.", "init.rename"
        )
    adapted: dict[str, str] = {}
    for key, name in zip(keys, map(renamed, names), strict=True):
        if adapted.setdefault(name, key) != key:
            raise InputError(
                f"{adapted[name]} and {key} would both be loaded as {name}. Tell them apart with init.rename.",
                "init.rename",
            )
    return {name: stored[key] for name, key in adapted.items()}


def _open(path: Path, ema: bool, weights: Weights, ranks: CpuGroup, stack: ExitStack) -> dict[str, LazyTensor]:
    storage = storage_of(path)
    with disk.reading(path):
        names = storage.names(path)
        is_file = not names and storage.exists(path) and not (storage.is_file_system and path.is_dir())
    if "adapter_config.json" in names and not {WEIGHTS, INDEX} & set(names):
        raise InputError(
            f"init.path is {path}, which is an adapter for peft. To go on training it in the language-model task, "
            "name it in task_args.lora.path. Otherwise name the run that made it, or merge it into its base with "
            "peft's merge_and_unload, and start from that model.",
            "init.path",
        )
    if names and MANIFEST not in names and not Store(path).steps() and not path.name.startswith("step-"):
        if found := [name for name in (WEIGHTS, INDEX) if name in names]:
            path, is_file = path / found[0], True
        elif files := sorted(name for name in names if name.lower().endswith(_EXTENSIONS)):
            raise InputError(
                f"init.path is {path}, which is no run folder. Name a file: {listing(files)}.", "init.path"
            )
    if not is_file:
        return find_checkpoint(path, "init.path", ranks).weights(ema)
    if not path.name.lower().endswith(_EXTENSIONS):
        raise InputError(
            f"init.path is {path}, but must be a run folder or end in {listing(_EXTENSIONS)}.", "init.path"
        )
    if not path.name.lower().endswith(_EXTENSIONS[:2]):
        with disk.reading(path):
            return _open_torch(stack.enter_context(storage.local_copy(path)), ema)
    try:
        stored = open_shards(path) if path.suffix.lower() == ".json" else open_safetensors(path)
    except InputError as error:
        raise InputError(f"init.path cannot be read. {error}", "init.path") from None
    if ema:
        raise InputError(f"init.ema is true, but {path} holds just one set of weights. Remove init.ema.", "init.ema")
    own = dict.fromkeys([*weights.catalog.entries, *weights.catalog.aliases], True)
    if class_of(weights.module) and storage.exists(path.with_name("config.json")):
        return to_model_format(stored, weights.module, own)
    return stored


def _open_torch(path: Path, ema: bool) -> dict[str, LazyTensor]:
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
    except Exception as error:  # the unpickler raises errors of every kind on bad bytes
        raise InputError(f"init.path is {path}, which PyTorch cannot read: {error!r}.", "init.path") from None
    content = content if isinstance(content, Mapping) else {}
    keys = _EMA_KEYS if ema else _WEIGHT_KEYS
    for part in [*map(content.get, keys), None if ema else content]:
        items = part.items() if isinstance(part, Mapping) else ()
        if tensors := {str(name): LazyTensor.of(t) for name, t in items if isinstance(t, Tensor)}:
            return tensors
    raise InputError(
        f"init.path is {path}, which holds no {'EMA' if ema else 'state dict, by itself or'} under {listing(keys)}. "
        f"Its keys are: {listing(map(str, content)) or 'none'}.\nSave the state dict that you want by itself.",
        "init.ema" if ema else "init.path",
    )


def require_same_meaning(
    source: Checkpoint, record: Record, loaded: Collection[str], final_layer: Collection[str]
) -> None:
    """Refuse `loaded` tensors that would mean something else here: rescaled adapters, or renumbered classes."""
    saved = Record.of(source.manifest)
    if any(".lora_" in name for name in loaded) and saved.adapter_scales not in (None, record.adapter_scales):
        old, new = (listing(map(str, one.adapter_scales or ())) for one in (saved, record))
        raise InputError(
            f"init.path is {source.path}, whose adapters were trained with alpha / rank = {old}, but this model has "
            f"{new}, which would rescale them.\n"
            'Give LoRA that alpha, or start new adapters with init.exclude: ["*.lora_*"].',
            "init.path",
        )
    head = sorted(name for name in final_layer if name in loaded)
    is_classifier = any(source.shapes("weights/").get(name, ())[:1] == (len(record.classes or ()),) for name in head)
    if is_classifier and (moved := saved.renumbered_classes(record)):
        raise InputError(
            f"init.path is {source.path}, whose last layer has other numbers for the classes {listing(moved, 4)}.\n"
            f"Start that layer anew with init.exclude=[{','.join(head)}].",
            "init.path",
        )
