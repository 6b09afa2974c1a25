"""The task: its arguments are turned into the data of text/, and a GPT or a model of hf/."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import torch

from samerun import InputError, Task
from samerun.config.arguments import bad_argument, check_fractions, given, refuse
from samerun.device.precision import declare_linear_layers_cast_only
from samerun.hf.building import Builder
from samerun.hf.export import write_folder
from samerun.internals.releases import naming_missing_names
from samerun.storage.outputs import Output
from samerun.tasks.language_model.model import GPT, check_shape, layers, next_token_loss, tensor_plan
from samerun.tensors.lazy import LazyTensor
from samerun.text.documents import PAIR
from samerun.text.files import choose_files
from samerun.text.holding_out import Overlap
from samerun.text.opening import Format
from samerun.text.overlong import Overlong
from samerun.text.records import EmptyAnswers, Reading, TokenDtype, as_fields
from samerun.text.rows import TextData
from samerun.text.tokenizer import ByteTokenizer

_VAL_SHARE = 0.01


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
    token_dtype: TokenDtype | None = None,
    overlong: Overlong = "refuse",
    context: int,
    packing: bool | None = None,
    width: int | None = None,
    depth: int | None = None,
    heads: int | None = None,
    dropout: float | None = None,
    # Not `Path`, or a config's hub name would be taken for a path beside the file.
    model: str | os.PathLike[str] | None = None,
    revision: str | None = None,
    chat_template: str | os.PathLike[str] | None = None,
    pretrained: bool | None = None,
    model_config: dict[str, Any] | None = None,
    lora: dict[str, Any] | None = None,
    dpo: dict[str, Any] | None = None,
    defaults: Literal["v0.1", "v0.2"] = "v0.2",
) -> Task:
    """A model that learns to predict the next token: a small GPT on bytes, or a Hugging Face model.

    Args:
        data: Files, folders or globs, on a disk or at a URL, or a mixture of them with their weights. A folder may
            be one that `save_to_disk` wrote. Default: the source of Python's standard library.
        val_data: Files to evaluate on, or named sets of them. Default: the validation files in `data`, or else a
            fraction of it, which is not trained on.
        val_share: That fraction. Default: 0.01. With 0, there is no evaluation.
        val_overlap: What becomes of validation records that are also in the training data.
        text_field: The key or column that holds a record's text, or those of a prompt and then its completion's.
            Default: `text`, `messages`, `prompt` and `completion`, or the keys of ShareGPT or Alpaca.
        ignore_fields: Keys or columns that do not matter, though their names suggest it, such as `context`.
        empty_answers: What becomes of a record whose answer is empty.
        format: What the files hold, in place of what their extensions say.
        encoding: For text that is not Unicode, such as cp1252.
        token_dtype: The type of the tokens in .bin files.
        overlong: What becomes of a prompt with its completion, a chat or a pair that is longer than `context`.
        context: Tokens in a row. Longer texts are cut into chunks of this length.
        packing: Whether short chunks share a row. Otherwise each has its own, padded. Default: true.
        width: The size of a token's hidden state in the small GPT. Default: 128.
        depth: Its number of blocks. Default: 4.
        heads: Attention heads in each of them. Default: 4.
        dropout: The fraction of each attention's and MLP's output that is dropped in training. Default: 0.
        model: A Hugging Face model's hub name or folder, in place of the small GPT.
        revision: A hub model's branch, tag or commit. Default: main.
        chat_template: A file with a chat template, or another model to take the template from.
        pretrained: Whether to start from its weights. Default: true.
        model_config: Changes to its config.json.
        lora: Train only adapters: their `rank`, or the `path` of a peft adapter. The manual has the rest.
        dpo: Train on records with `prompt`, `chosen` and `rejected`, by DPO with this `beta`.
        defaults: The run's setting of that name, which the command line passes on.
    """
    shape = given(width=width, depth=depth, heads=heads, dropout=dropout)
    options = given(pretrained=pretrained, model_config=model_config, lora=lora, dpo=dpo)
    options |= given(revision=revision, chat_template=chat_template)
    if model is None:
        refuse(options, "applies only to a Hugging Face model. Remove it, or set task_args.model.")
    elif not isinstance(model, str | os.PathLike):
        raise bad_argument("model", f"is a {type(model).__name__}. Give a hub name, or a folder from save_pretrained.")
    else:
        refuse(shape, f"applies only to the built-in GPT. Remove it, and change {model} through model_config.")
    if dpo is not None:
        refuse(given(text_field=text_field, packing=packing or None), "does not apply to dpo's pairs. Remove it.")
    if val_share is not None and val_data is not None:
        raise bad_argument("val_share", f"is {val_share}, but with val_data nothing is held out. Remove one of them.")
    check_fractions(**given(val_share=val_share))

    fields, packing = (as_fields(text_field), packing is not False) if dpo is None else (PAIR, False)
    ignored = (ignore_fields,) if isinstance(ignore_fields, str) else tuple(ignore_fields or ())
    reading = Reading(fields, format, encoding, token_dtype, ignored, empty_answers, is_old := defaults == "v0.1")
    held_out = float(val_share) if val_share is not None else _VAL_SHARE if val_data is None else 0.0
    text = TextData(reading, context, packing, overlong, held_out, val_overlap)
    files = choose_files(data, val_data, reading, has_val_share=val_share is not None)
    if model is None:
        task = Task(**gpt_fields(**shape), **text.task_fields(files, ByteTokenizer()))
    else:
        builder = Builder.of({"model": model, **options}, is_old)
        task = Task(**builder.task_fields(context, packing), **text.task_fields(files, builder.tokenizer()))
    task.train_data.samerun_defaults = defaults  # for a run to compare with its own
    return task


@naming_missing_names()
def export_folder(
    task_args: Mapping[str, Any],
    tensors: Mapping[str, torch.Tensor | LazyTensor],
    folder: Path,
    *,
    dtype: torch.dtype | None = None,
    adapter: bool = False,
) -> None:
    """Write the model with its tokenizer, and any LoRA merged in, or else the `adapter`. `folder` must be new or empty.

    `task_args` are the run's saved ones, and `tensors` its whole weights by name, tied names included.
    The config and the tokenizer are read again from `task_args["model"]`; its weights are not.
    """
    if task_args.get("model") is None:
        raise InputError(
            f"The output is the folder {folder}, but only a run with task_args.model can be exported as one. "
            "Give a file that ends in .safetensors."
        )
    write_folder(Builder.of(task_args), tensors, Output(Path(folder)), dtype, adapter)


def gpt_fields(*, width: int = 128, depth: int = 4, heads: int = 4, dropout: float = 0.0) -> dict[str, Any]:
    check_shape(width=width, depth=depth, heads=heads, dropout=dropout)

    def build() -> GPT:
        model = GPT(vocabulary=ByteTokenizer.vocabulary, width=width, depth=depth, heads=heads, dropout=dropout)
        declare_linear_layers_cast_only(model)
        return model

    return {
        "model": build,
        "loss": next_token_loss,
        "blocks": lambda model: model.blocks,
        "layers": layers,
        "tensor_plan": tensor_plan,
    }
