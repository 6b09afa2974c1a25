"""The task's arguments, checked and turned into a `Task`."""

import codecs
import os
from collections.abc import Mapping, Sequence
from fractions import Fraction
from functools import partial
from pathlib import Path
from typing import Any, Literal, get_args

from samerun import InputError, Mixture, Task
from samerun.errors import listing
from samerun.internals.releases import naming_missing_names
from samerun.tasks.language_model.architectures import built_in, from_hugging_face
from samerun.text.corpus import Corpus
from samerun.text.data_files import choose_files
from samerun.text.documents import PAIR, as_fields
from samerun.text.files import find_files
from samerun.text.formats import Format
from samerun.text.holding_out import OldSplit, Overlap, Split, hold_out, without_repeats
from samerun.text.overlong import Fitting, Overlong, refuse_overlong
from samerun.text.records import EmptyAnswers, Reading
from samerun.text.rows import JoinedRows, Rows, collate_padded, collate_pairs, lay_out
from samerun.text.tokenising import tokenise

_VAL_SHARE = 0.01
_LONGEST_CONTEXT = 2**24


@naming_missing_names()
def make_task(
    *,
    data: Path | list[Path] | dict[Path, float] | None = None,
    val_data: Path | list[Path] | dict[str, Path | list[Path]] | None = None,
    val_share: float | None = None,
    val_overlap: Overlap = "refuse",
    text_field: str | list[str] | None = None,
    ignore_fields: str | list[str] | None = None,
    empty_answers: EmptyAnswers = "refuse",
    format: Format | None = None,
    encoding: str | None = None,
    token_dtype: Literal["uint16", "uint32"] | None = None,
    overlong: Overlong = "refuse",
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
    defaults: Literal["v0.1", "v0.2"] = "v0.2",
) -> Task:
    """A model that learns to predict the next token: a small GPT on bytes, or a Hugging Face model.

    Args:
        data: Files, folders or globs, or a mixture of them with their shares of the rows. Default: the source of
            Python's standard library.
        val_data: Files to evaluate on, or named sets of them. Default: the validation files in `data`, or else a
            share of it, which is not trained on.
        val_share: That share. Default: 0.01. With 0, there is no evaluation.
        val_overlap: What becomes of validation records that are also in the training data.
        text_field: The key or column that holds a record's text, or those of a prompt and then its completion's.
            Default: `text`, `messages`, `prompt` and `completion`, or the keys of ShareGPT or Alpaca.
        ignore_fields: Keys or columns that do not matter, though their names suggest it, such as `context`.
        empty_answers: What becomes of a record whose answer is empty.
        format: What the files hold, in place of what their endings say.
        encoding: For text that is not Unicode, such as cp1252.
        token_dtype: The type of the tokens in .bin files.
        overlong: What becomes of a prompt with its completion, a chat or a pair that is longer than `context`.
        context: Tokens in a row. Longer texts are cut into pieces of this length.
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
    share, is_old = _held_out_share(val_share, val_data is not None), defaults == "v0.1"
    _check_reading(format, encoding, token_dtype, overlong, val_overlap, empty_answers)
    ignored = (ignore_fields,) if isinstance(ignore_fields, str) else tuple(ignore_fields or ())
    reading = Reading(fields, format, encoding, token_dtype, ignored, empty_answers, is_old)
    find = partial(find_files, reading=reading)
    files = choose_files(data, val_data, find, reads_split_names=not is_old, has_val_share=val_share is not None)

    names = [path.name.lower() for found in (*files.train.values(), *files.val.values()) for path in found]
    if format != "tokens" and not any(name.endswith(".bin") for name in names):
        _refuse(_given(token_dtype=token_dtype), "applies only to .bin files. Remove it, or set format to tokens.")

    tokenizer, model_fields = (
        built_in(**shape) if model is None else from_hugging_face(model, context, packing, is_old, **options)
    )
    # Under the defaults of v0.1, a record that is not dropped is cut into pieces as plain text is.
    fitting = Fitting(overlong, context) if overlong == "drop" or (overlong == "cut" and not is_old) else None

    def read(paths: list[Path], setting: str) -> Corpus:
        corpus = tokenise(paths, tokenizer, reading, fitting, setting)
        if not is_old:
            refuse_overlong(corpus, context, setting)
        return corpus

    sources = [read(paths, "task_args.data") for paths in files.train.values()]
    is_shared = bool(share) and not files.val
    split = Split() if not is_shared else OldSplit(share) if is_old else hold_out(sources, share, context)
    trained, held_out = zip(*(lay_out(corpus, context, packing, split) for corpus in sources), strict=True)

    def scored(name: str) -> Rows:
        corpus = read(files.val[name], "task_args.val_data")
        if is_old or files.are_the_same or not (rest := without_repeats(corpus, sources, val_overlap, name)):
            return lay_out(corpus, context, packing, Split())[0]
        return lay_out(corpus, context, packing, rest)[1]

    train_rows, val_rows, weights = trained[0], held_out[0] if is_shared else None, [1.0]
    if isinstance(data, Mapping):
        weights = [float(weight) for weight in data.values()]
        train_rows = Mixture(dict(zip(files.train, zip(trained, weights, strict=True), strict=True)))
        val_rows = JoinedRows(held_out) if is_shared else None
    if files.val:
        val_rows = {name: scored(name) for name in files.val} if isinstance(val_data, Mapping) else scored("")

    return Task(
        train_data=train_rows,
        val_data=val_rows,
        collate=None if packing else collate_padded if dpo is None else collate_pairs,
        tokens_per_sample=context * (1 if dpo is None else 2) if is_old else _mean_tokens(trained, weights),
        **model_fields,
    )


def _mean_tokens(sources: Sequence[Rows], weights: Sequence[float]) -> float:
    """In a sample, without padding."""
    means = (Fraction(rows.tokens, len(rows)) * Fraction(weight) for rows, weight in zip(sources, weights, strict=True))
    return float(sum(means) / sum(map(Fraction, weights)))


def _check_reading(
    format: str | None,
    encoding: str | None,
    token_dtype: str | None,
    overlong: str,
    val_overlap: str,
    empty_answers: str,
) -> None:
    for name, value, known in (
        ("format", format, get_args(Format)),
        ("token_dtype", token_dtype, ("uint16", "uint32")),
        ("overlong", overlong, get_args(Overlong)),
        ("val_overlap", val_overlap, get_args(Overlap)),
        ("empty_answers", empty_answers, get_args(EmptyAnswers)),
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
