"""The task's arguments, checked and turned into a `Task`."""

import codecs
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, get_args

from torch.utils.data import ConcatDataset

from samerun import InputError, Mixture, Task
from samerun.config.section import Defaults
from samerun.errors import listing
from samerun.releases import naming_missing_names
from samerun.tasks.language_model.architectures import built_in, from_hugging_face
from samerun.tasks.language_model.documents import PAIR, as_fields
from samerun.tasks.language_model.files import find_files, standard_library
from samerun.tasks.language_model.formats import Format
from samerun.tasks.language_model.pairs import collate_pairs, lay_out_pairs
from samerun.tasks.language_model.records import Reading
from samerun.tasks.language_model.rows import collate_padded, lay_out
from samerun.tasks.language_model.tokenising import tokenise

_VAL_SHARE = 0.01
_LONGEST_CONTEXT = 2**24


@naming_missing_names()
def make_task(
    *,
    data: Path | list[Path] | dict[Path, float] | None = None,
    val_data: Path | list[Path] | dict[str, Path | list[Path]] | None = None,
    val_share: float | None = None,
    text_field: str | list[str] | None = None,
    format: Format | None = None,
    encoding: str | None = None,
    token_dtype: Literal["uint16", "uint32"] | None = None,
    overlong: Literal["cut", "drop"] = "cut",
    context: int,
    packing: bool | None = None,
    width: int | None = None,
    depth: int | None = None,
    heads: int | None = None,
    dropout: float | None = None,
    # Not `Path`, or a config's hub name would be taken for a path beside the file.
    model: str | os.PathLike[str] | None = None,
    pretrained: bool | None = None,
    model_config: dict[str, Any] | None = None,
    lora: dict[str, Any] | None = None,
    dpo: dict[str, Any] | None = None,
    defaults: Defaults = "v0.2",
) -> Task:
    """A model that learns to predict the next token: a small GPT on bytes, or a Hugging Face model.

    Args:
        data: Files, folders or globs, or a mixture of them with their shares of the rows. Default: the source of
            Python's standard library.
        val_data: Files to evaluate on, or named sets of them. Default: a share of `data`, which is not trained on.
        val_share: That share. Default: 0.01. With 0, there is no evaluation.
        text_field: The key or column that holds a record's text, or the two that hold a prompt and its completion.
            Default: `text`, `messages`, `prompt` and `completion`, or the keys of ShareGPT or Alpaca.
        format: What the files hold, in place of what their endings say.
        encoding: For text that is not Unicode, such as cp1252.
        token_dtype: The type of the tokens in .bin files.
        overlong: What becomes of a record that is longer than `context`.
        context: Tokens in a row. Longer documents are cut into pieces of this length.
        packing: Whether short pieces share a row. Otherwise each has its own, padded. Default: true.
        width: The size of a token's hidden state in the small GPT. Default: 128.
        depth: Its number of blocks. Default: 4.
        heads: Attention heads in each of them. Default: 4.
        dropout: The share of each attention's and MLP's output that is dropped in training. Default: 0.
        model: A Hugging Face model's hub name or folder, in place of the small GPT.
        pretrained: Whether to start from its weights. Default: true.
        model_config: Changes to its config.json.
        lora: Train only adapters: `rank`, and optionally `alpha`, `dropout`, `targets`, `modules_to_save` and
            `quantize`.
        dpo: Train on records with `prompt`, `chosen` and `rejected`, by DPO with this `beta`.
        defaults: The run's setting of that name, which the command line passes on.
    """
    if type(context) is not int or not 1 <= context <= _LONGEST_CONTEXT:
        raise InputError(
            f"context is {context!r}. Set it to a whole number from 1 to {_LONGEST_CONTEXT:,}.", "task_args.context"
        )
    shape = _given(width=width, depth=depth, heads=heads, dropout=dropout)
    options = _given(pretrained=pretrained, model_config=model_config, lora=lora, dpo=dpo)
    if model is None:
        _refuse(options, "applies only to a Hugging Face model. Remove it, or set task_args.model.")
    else:
        _refuse(shape, f"applies only to the built-in GPT. Remove it, and change {model} through model_config.")
    if dpo is not None:
        _refuse(_given(text_field=text_field, packing=packing or None), "does not apply to dpo's pairs. Remove it.")
    fields, packing = (as_fields(text_field), packing is not False) if dpo is None else (PAIR, False)
    share = _held_out_share(val_share, val_data is not None)
    _check_reading(format, encoding, token_dtype, overlong)
    reading = Reading(fields, format, encoding, token_dtype, context if overlong == "drop" else None)
    val_sets = val_data if isinstance(val_data, Mapping) else {} if val_data is None else {"": val_data}
    val_files = {name: find_files(paths, "task_args.val_data") for name, paths in val_sets.items()}
    train_files = {"": standard_library()} if data is None else _sources(data)
    _check_apart(*([path for paths in found.values() for path in paths] for found in (train_files, val_files)))

    names = [path.name.lower() for found in (*train_files.values(), *val_files.values()) for path in found]
    if format != "tokens" and not any(name.endswith(".bin") for name in names):
        _refuse(_given(token_dtype=token_dtype), "applies only to .bin files. Remove it, or set format to tokens.")

    tokenizer, model_fields = (
        built_in(**shape)
        if model is None
        else from_hugging_face(model, context, packing, defaults == "v0.1", **options)
    )

    def samples(files: list[Path], setting: str, share: float) -> tuple[Any, Any]:
        corpus = tokenise(files, tokenizer, reading, setting)
        return lay_out(corpus, context, bool(packing), share) if dpo is None else lay_out_pairs(corpus, context, share)

    split = {name: samples(files, "task_args.data", share) for name, files in train_files.items()}
    if isinstance(data, Mapping):
        train_rows = Mixture({str(path): (split[str(path)][0], data[path]) for path in data})
        val_rows: Any = ConcatDataset([held_out for _, held_out in split.values()]) if share else None
    else:
        train_rows, val_rows = split[""]
    if val_data is not None:
        named = {name: samples(files, "task_args.val_data", 0.0)[0] for name, files in val_files.items()}
        val_rows = named if isinstance(val_data, Mapping) else named[""]

    return Task(
        train_data=train_rows,
        val_data=val_rows,
        collate=None if packing else collate_padded if dpo is None else collate_pairs,
        tokens_per_sample=context if dpo is None else 2 * context,
        **model_fields,
    )


def _sources(data: Path | list[Path] | Mapping[Path, float]) -> dict[str, list[Path]]:
    if not isinstance(data, Mapping):
        return {"": find_files(data, "task_args.data")}
    Mixture({str(path): ([None], share) for path, share in data.items()})  # for its errors, before the long work
    return {str(path): find_files(path, "task_args.data") for path in data}


def _check_reading(format: str | None, encoding: str | None, token_dtype: str | None, overlong: str) -> None:
    for name, value, known in (
        ("format", format, get_args(Format)),
        ("token_dtype", token_dtype, ("uint16", "uint32")),
        ("overlong", overlong, ("cut", "drop")),
    ):
        if value is not None and value not in known:
            raise InputError(f"{name} is {value!r}. Set it to one of {listing(known)}.", f"task_args.{name}")
    try:
        codecs.lookup(encoding or "utf-8")
    except LookupError:
        raise InputError(
            f"encoding is {encoding!r}, which Python does not know. Give one such as cp1252.", "task_args.encoding"
        ) from None


def _given(**arguments: Any) -> dict[str, Any]:
    return {name: value for name, value in arguments.items() if value is not None}


def _refuse(arguments: dict[str, Any], reason: str) -> None:
    for name in arguments:
        raise InputError(f"{name} {reason}", f"task_args.{name}")


def _held_out_share(val_share: float | None, has_val_data: bool) -> float:
    if val_share is None:
        return 0.0 if has_val_data else _VAL_SHARE
    if has_val_data:
        raise InputError(
            f"val_share is {val_share}, but nothing is held out when there is val_data. Remove one of them.",
            "task_args.val_share",
        )
    if not 0 <= val_share < 1:
        raise InputError(
            f"val_share is {val_share}. Set it to a share from 0 to below 1, such as 0.05.",
            "task_args.val_share",
        )
    return float(val_share)


def _check_apart(train_files: list[Path], val_files: list[Path]) -> None:
    """Refuses a folder or glob that takes in the validation files. The very same files are no accident."""
    train, val = ({path.resolve() for path in files} for files in (train_files, val_files))
    if train != val and (both := train & val):
        raise InputError(
            f"Both data and val_data take in {listing(map(str, sorted(both)), 3)}, so validation would score "
            "text that was trained on. Move the validation files away, or narrow data with a glob.",
            "task_args.val_data",
        )
