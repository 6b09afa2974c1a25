"""The task's arguments, checked and turned into a `Task`."""

from pathlib import Path

from samerun import InputError, Task
from samerun.errors import listing
from samerun.tasks.language_model.corpus import tokenise
from samerun.tasks.language_model.files import find_files, standard_library
from samerun.tasks.language_model.loss import next_token_loss
from samerun.tasks.language_model.model import GPT, check_shape
from samerun.tasks.language_model.parallel import layers, tensor_plan
from samerun.tasks.language_model.rows import collate_padded, lay_out
from samerun.tasks.language_model.tokenizer import ByteTokenizer

_VAL_SHARE = 0.01


def make_task(
    *,
    data: Path | list[Path] | None = None,
    val_data: Path | list[Path] | None = None,
    val_share: float | None = None,
    text_field: str = "text",
    context: int,
    packing: bool = True,
    width: int = 128,
    depth: int = 4,
    heads: int = 4,
    dropout: float = 0.0,
) -> Task:
    """A GPT that learns to predict the next byte of text.

    Args:
        data: Files, folders or globs. Default: the source of Python's standard library.
        val_data: Likewise, to evaluate on. Default: a share of `data`, which is then not trained on.
        val_share: That share. Default: 0.01. With 0, there is no evaluation.
        text_field: The key or column that holds a record's text in .jsonl, .csv and .parquet files.
        context: Tokens in a row. Longer documents are cut into pieces of this length.
        packing: Whether short pieces share a row. Otherwise each has its own, padded.
        width: The size of a token's hidden state.
        depth: The number of blocks.
        heads: Attention heads in a block.
        dropout: The share of each attention's and MLP's output that is dropped in training.
    """
    if type(context) is not int or context < 1:
        raise InputError(f"context is {context!r}. Set it to a whole number from 1.", "task_args.context")
    check_shape(width=width, depth=depth, heads=heads, dropout=dropout)
    share = _held_out_share(val_share, val_data is not None)
    train_files = standard_library() if data is None else find_files(data, "task_args.data")
    val_files = [] if val_data is None else find_files(val_data, "task_args.val_data")
    _check_apart(train_files, val_files)

    tokenizer = ByteTokenizer()
    corpus = tokenise(train_files, tokenizer, text_field, "task_args.data")
    train_rows, val_rows = lay_out(corpus, context, packing, share)
    if val_files:
        val_corpus = tokenise(val_files, tokenizer, text_field, "task_args.val_data")
        val_rows, _ = lay_out(val_corpus, context, packing, 0.0)

    return Task(
        model=lambda: GPT(vocabulary=tokenizer.vocabulary, width=width, depth=depth, heads=heads, dropout=dropout),
        train_data=train_rows,
        val_data=val_rows,
        loss=next_token_loss,
        collate=None if packing else collate_padded,
        blocks=lambda model: model.blocks,
        layers=layers,
        tensor_plan=tensor_plan,
        tokens_per_sample=context,
    )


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
