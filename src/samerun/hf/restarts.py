"""Runs a layer on one document at a time, so that what it carries along a row starts anew with each.

That is for state-space layers, linear attention, convolutions, and attention that does not use Transformers' interface.
Their scans keep many times their input for the backward pass, so each call is recomputed there.
Under `cp` every rank joins the parts of the rows for such a layer, and keeps its own part of the result.
"""

import operator
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from samerun.hf.attention import DocumentMask
from samerun.hf.documents import Documents, current, running_on
from samerun.internals.core import function_modes, saved_tensor_hook, tree_map_only
from samerun.model.casts import without_cached_casts
from samerun.model.random.operators import one_row, row_seed
from samerun.text.row_parts import WHOLE, RowPart

_KEYWORD = "samerun_documents"


@dataclass(frozen=True)
class _Pieces:
    """A result for each document, such as the keys that sparse attention has chosen, which a later layer is given."""

    results: Sequence[Tensor]


def install(layers: Iterable[nn.Module], blocks: Iterable[nn.Module]) -> None:
    """`blocks` are those that hold one of the `layers`, or are one."""
    layers, blocks = list(layers), list(blocks)
    inside = {module for block in blocks for module in block.modules()}
    for layer in layers:
        layer.forward = partial(_by_document, layer.forward, layer in inside)
    # Activation checkpointing calls a block again when the loss has returned. So the documents are an argument.
    for block in (block for block in blocks if not hasattr(block, _KEYWORD)):
        setattr(block, _KEYWORD, True)
        block.register_forward_pre_hook(_add_documents, with_kwargs=True)
        block.forward = partial(_with_documents, block.forward)


def recompute(blocks: Iterable[nn.Module]) -> None:
    """Call it after `install`."""
    for block in blocks:
        block.forward = partial(_recomputed_once, block.forward)


@torch.compiler.disable(recursive=False)  # type: ignore[untyped-decorator]
def _recomputed_once(forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Activation checkpointing may be doing that already."""
    is_needed = torch.is_grad_enabled() and not saved_tensor_hook()
    return _recomputed(without_cached_casts(forward), *args, **kwargs) if is_needed else forward(*args, **kwargs)


def _add_documents(_block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return args, kwargs | {_KEYWORD: current.get()}


@torch.compiler.disable(recursive=False)  # type: ignore[untyped-decorator]
def _with_documents(forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    token = current.set(kwargs.pop(_KEYWORD, None))
    try:
        return forward(*args, **kwargs)
    finally:
        current.reset(token)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _by_document(forward: Any, is_in_block: bool, /, *args: Any, **kwargs: Any) -> Any:
    if (documents := current.get()) is None:
        return forward(*args, **kwargs)
    if not isinstance(part := documents.part, RowPart):
        return _on_whole_rows(forward, is_in_block, documents, args, kwargs)
    whole = tree_map_only((Tensor, DocumentMask), partial(_whole, part), (args, kwargs))
    return tree_map_only(Tensor, partial(_own, part), _on_whole_rows(forward, is_in_block, documents, *whole))


def _whole(part: RowPart, value: Tensor | DocumentMask) -> Tensor | DocumentMask:
    if isinstance(value, DocumentMask):
        return replace(value, part=WHOLE)
    if value.shape == (part.rows_held, part.size + 1):  # the count that `_split` knows too
        return torch.arange(part.length + 1, device=value.device).expand(part.rows, -1)
    return part.join(value) if value.shape[:2] in ((part.rows_held, part.size), (1, part.size)) else value


def _own(part: RowPart, value: Tensor) -> Tensor:
    return part.cut(value) if value.shape[:2] == (part.rows, part.length) else value


def _on_whole_rows(forward: Any, is_in_block: bool, documents: Documents, args: Any, kwargs: dict[str, Any]) -> Any:
    if not is_in_block and "position_ids" in kwargs:
        kwargs["position_ids"] = None  # an embedding then counts them from its own first position
    run = _recomputed if is_in_block and torch.is_grad_enabled() else operator.call
    with running_on(None):
        if not documents.is_packed:
            return run(forward, *args, **kwargs)
        seed, results = row_seed(), []
        for (row, span), own_args, own_kwargs in zip(
            documents.places, _split(args, documents), _split(kwargs, documents), strict=True
        ):
            results.append(run(partial(_seeded, forward, seed, row, span.start), *own_args, **own_kwargs))
    return _joined(results, documents)


def _seeded(forward: Any, seed: int | None, row: int, start: int, /, *args: Any, **kwargs: Any) -> Any:
    """With autocast's cache, the documents' gradients for a weight would be summed in 16 bits."""
    with one_row(seed, row, start):
        return without_cached_casts(forward)(*args, **kwargs)


def _recomputed(forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Under the torch function modes of the first pass, such as the one that gives `tp` its dropout masks."""
    keys, count, modes = list(kwargs), len(args), function_modes()

    def run(*values: Any) -> Any:
        with ExitStack() as entered:
            for mode in [mode for mode in modes if mode not in function_modes()]:
                entered.enter_context(mode)
            return forward(*values[:count], **dict(zip(keys, values[count:], strict=True)))

    return checkpoint(run, *args, *kwargs.values(), use_reentrant=False)


def _split(value: Any, documents: Documents) -> Sequence[Any]:
    """What each document gets of an argument. The probe has shown that this suits the layer."""
    places = documents.places
    if isinstance(value, _Pieces):
        return value.results
    if isinstance(value, DocumentMask):
        return [value.of_document(*place) for place in places]
    if type(value) is dict and value:
        return [dict(zip(value, own, strict=True)) for own in _split(tuple(value.values()), documents)]
    if type(value) in (tuple, list) and value:
        return [type(value)(own) for own in zip(*(_split(item, documents) for item in value), strict=True)]
    if not isinstance(value, Tensor) or value.ndim < 2 or len(value) not in (1, documents.rows):
        return [value] * len(places)
    by_row = value.expand(documents.rows, *value.shape[1:])
    if value.shape[2:] == (documents.length, documents.length) and not value.requires_grad:  # a mask
        return [by_row[row : row + 1, :, span, span] for row, span in places]
    if value.shape[1] == documents.length:
        # The gradient of one split is one tensor, where each slice would have one of the whole size.
        return by_row.flatten(0, 1)[None].split(_lengths(documents), 1)
    if value.shape[1:] == (documents.length + 1,):  # a count of the tokens before each, as sparse attention takes
        return [torch.arange(length + 1, device=value.device)[None] for length in _lengths(documents)]
    return [value] * len(places)


def _joined(results: Sequence[Any], documents: Documents) -> Any:
    """Activations are joined if they have values for each token. Others, such as attention weights, become None."""
    if isinstance(first := results[0], tuple | list):
        return type(first)(_joined(items, documents) for items in zip(*results, strict=True))
    if not isinstance(first, Tensor):
        return None
    if not first.is_floating_point():
        return _Pieces(results)
    if [result.shape for result in results] != [(1, length, *first.shape[2:]) for length in _lengths(documents)]:
        return None
    return torch.cat(list(results), 1).view(documents.rows, documents.length, *first.shape[2:])


def _lengths(documents: Documents) -> list[int]:
    return [span.stop - span.start for _, span in documents.places]
