"""A run's weights as a folder that `from_pretrained` loads."""

import json
import logging
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from samerun.errors import InputError
from samerun.hf import pretrained
from samerun.hf.architecture import is_causal_class
from samerun.hf.building import Builder
from samerun.hf.chats import NO_STOP, Template
from samerun.hf.describing import describe
from samerun.hf.model_files import ModelFiles, replace_model
from samerun.hf.preference import REFERENCE
from samerun.hf.source import ModelSource
from samerun.internals.releases import naming_missing_names
from samerun.storage.outputs import Output
from samerun.tensors.lazy import LazyTensor, starts_alike

logger = logging.getLogger("samerun")

_GENERATION = "generation_config.json"


@naming_missing_names()
def write_folder(
    builder: Builder,
    tensors: Mapping[str, Tensor | LazyTensor],
    output: Output,
    dtype: torch.dtype | None,
    adapter: bool,
    check: Callable[[str, ModelFiles, dict[str, Any] | None], None] | None = None,
    has_init_path: bool = False,
) -> None:
    """`check` gets the model's name, files and description before anything is kept."""
    source, lora = builder.source, builder.lora
    if adapter and not lora:
        raise InputError("There is no adapter to export, as the run has no task_args.lora.")
    if adapter and not builder.is_pretrained:
        raise InputError(
            "The run's base is not pretrained, so nothing could take its adapter. Export without --adapter."
        )
    stored = {name: LazyTensor.of(tensor) for name, tensor in tensors.items() if not name.startswith(f"{REFERENCE}.")}
    with output.folder(replace_model) as partial:
        # A processor's files, and those that other programs read a tokenizer from, stay as they are.
        source.files.of_processor().write(partial)
        (tokenizer := source.tokenizer()).save_pretrained(partial)
        with torch.device("meta"):
            model = source.fresh()
        if check:
            check(source.name, lora.kept_with(source.files) if lora else source.files, describe(model))
        if lora and adapter:
            if has_init_path or not source.files.commit:  # else the run's base is that commit's
                _require_own_base(source, stored)
            lora.write_adapter(model, stored, dtype, partial, source)
            if not is_causal_class(model):
                logger.warning("The adapter is for the whole %s. Load its base as that class.", type(model).__name__)
            if changes := source.changes:
                logger.warning("The adapter was trained on a base with these changes. Load it with them: %s", changes)
            if lora.quantize:
                logger.warning('The adapter was trained on a 4-bit base. Load that with bnb_4bit_quant_type="nf4".')
            return
        # Merged into a 16-bit base, much of a small update would be rounded away.
        dtype = dtype or pretrained.widest(stored)
        optional = source.optional_tensors(model) if builder.is_pretrained else {}
        merged = lora.merged(model, stored) if lora else stored
        pretrained.write_model(model, merged, dtype, partial, source.name, optional)
        if generation := source.files.contents.get(_GENERATION):  # a chat model's has the tokens that end a turn
            (partial / _GENERATION).write_bytes(generation)
        else:
            model.generation_config.save_pretrained(partial)
        _stop_at_end_of_turn(partial / _GENERATION, tokenizer)


def _require_own_base(source: ModelSource, stored: Mapping[str, LazyTensor]) -> None:
    """An adapter names its base, so that must have the weights that it was trained on. One row of each tells."""
    try:
        named = source.weights()
    except InputError:  # it has moved, and whoever loads the adapter has to say where to
        return
    for name, own in stored.items():
        other = named.get(name.replace(".base_layer.", "."))
        if name.endswith(".base_layer.weight") and other and other.shape == own.shape and not starts_alike(own, other):
            raise InputError(
                f"The adapter was trained on other weights than {source.name} has: that has changed, or init.path "
                "has replaced them.\nExport without --adapter, which gives the whole model."
            )


def _stop_at_end_of_turn(file: Path, tokenizer: Any) -> None:
    """Adds the template's stop tokens. A base model that is tuned on chats stops only at the end of a text."""
    settings = json.loads(file.read_bytes())
    given = settings.get("eos_token_id", tokenizer.eos_token_id)
    stops = given if isinstance(given, list) else [] if given is None else [given]
    if not tokenizer.chat_template:
        return
    if not (tokens := Template(tokenizer).stop_tokens()):
        logger.warning("The chat template ends an answer with no special token. %s.", NO_STOP)
    if more := [stop for stop in dict.fromkeys(tokenizer.convert_tokens_to_ids(tokens)) if stop not in stops]:
        # With this key, Transformers would make the settings anew from config.json.
        settings.pop("_from_model_config", None)
        file.write_text(json.dumps(settings | {"eos_token_id": stops + more}, indent=2) + "\n")
