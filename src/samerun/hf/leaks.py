"""Finds the layers through which the documents of a packed row would see each other, in a model's miniature.

Each layer's output on packed rows is compared with its output on each document alone. It is then replaced by that, so
that one layer's leak or rounding does not reach the next.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from samerun.hf.abilities import Abilities, Packing, blocks_of
from samerun.hf.documents import Documents, running_on
from samerun.hf.loss import inputs_of
from samerun.hf.miniature import PLAIN_TOKENS

_LENGTHS = 19, 23, 1
"""The first two cross the miniature's windows. The sum is a prime, and so the size of no other dimension."""
_ROWS = (0, 1, 2), (1, 2, 0)
DOCUMENTS = torch.tensor(
    [PLAIN_TOKENS[31 * place % len(PLAIN_TOKENS)] for place in range(sum(_LENGTHS))], device="cpu"
).split(_LENGTHS)


def packed_batch() -> dict[str, Tensor]:
    tokens = _packed([document[None] for document in DOCUMENTS])
    return {
        "tokens": tokens,
        "targets": tokens.flip(1),
        "positions": _packed([torch.arange(n)[None] for n in _LENGTHS]),
    }


def _packed(values: list[Tensor]) -> Tensor:
    return torch.cat([torch.cat([values[number] for number in row], 1) for row in _ROWS])


def is_close(value: Tensor, expected: Tensor, tolerance: float = 1e-4) -> bool:
    """Relative to the largest value. Rounding gives about 1e-6, and a leak over 1e-2."""
    return value.shape == expected.shape and bool((value - expected).abs().max() <= tolerance * expected.abs().max())


class Reference:
    """What the model's own forward gives on each document alone, laid out as the packed rows are."""

    def __init__(self, model: Any) -> None:
        self._model, self._names = model, _layers_of(model)
        self._alone = [self._outputs_on(document) for document in DOCUMENTS]
        self.logits = _packed([outputs[""][0] for outputs in self._alone])
        if not self.logits.isfinite().all():
            raise RuntimeError("its logits are not finite")

    def _outputs_on(self, document: Tensor) -> dict[str, list[Any]]:
        outputs: dict[str, list[Any]] = defaultdict(list)

        def keep(name: str, output: Any) -> None:
            first = _first(output)
            is_by_token = (
                isinstance(first, Tensor) and first.is_floating_point() and first.shape[:2] == (1, len(document))
            )
            outputs[name].append(first.clone() if is_by_token else None)

        with _watching(self._model, self._names, keep):
            keep("", self._model(input_ids=document[None], use_cache=False).logits)
        return outputs

    def wide_blocks(self) -> tuple[str, ...]:
        outputs = self._alone[0]
        return tuple(name for name in blocks_of(self._model) if any(getattr(x, "ndim", 0) > 3 for x in outputs[name]))

    def looks_ahead(self) -> bool:
        changed = torch.cat([DOCUMENTS[0][:10], DOCUMENTS[1][: _LENGTHS[0] - 10]])
        return not is_close(self._outputs_on(changed)[""][0][:, :10], self._alone[0][""][0][:, :10], 1e-3)

    def find_packing(self, found: Abilities, build: Callable[[], Any], may_attend: bool) -> tuple[Abilities, Any]:
        """The fastest way that is right, and a miniature that has it installed."""
        ways = [Packing(True), Packing(False), Packing(True, (), False), Packing(False, (), False)]
        cause = ""
        for packing in ways:
            if packing.has_our_attention and not may_attend:
                continue
            try:
                while True:
                    (abilities := replace(found, packing=packing)).install(model := build())
                    if not (leaks := self._leaks(model)):
                        self._require_unchanged(model)
                        return abilities, model
                    packing = replace(packing, restarts=self._widened(packing.restarts, leaks))
            except Exception as error:  # the model's code, on arguments that it was not made for
                cause = str(error) if isinstance(error, _Leak) else cause
        return replace(found, cause=cause or "its layers cannot be run on parts of a row"), None

    def _leaks(self, model: Any) -> list[str]:
        """In the order of their calls. The model itself is named ""."""
        leaks: list[str] = []
        calls = {name: zip(*(outputs[name] for outputs in self._alone), strict=True) for name in (*self._names, "")}

        def compare(name: str, output: Any) -> Any:
            first, alone = _first(output), next(calls[name])
            if indexing.has_seen and name:
                leaks.append(name)
            indexing.has_seen = False
            if any(value is None for value in alone) or not isinstance(first, Tensor):
                return None
            expected = _packed(list(alone))
            if first.shape != expected.shape and first.shape[1:] != expected.shape[1:]:
                return None
            if not is_close(first.expand_as(expected), expected):
                leaks.append(name)
            return _with_first(output, expected)

        batch, abilities = packed_batch(), model.samerun_abilities
        indexing, documents = _RowIndexing(model), Documents(batch["tokens"], batch["positions"])
        with (
            running_on(documents),
            _watching(model, self._names, compare),
            indexing,
        ):
            outputs = model(**inputs_of(abilities, batch, documents))
        compare("", outputs.logits)
        if abilities.router_loss_factor is not None and not leaks:
            self._require_router_loss(outputs.aux_loss)
        return leaks

    def _require_unchanged(self, model: Any) -> None:
        """Outside the loss too. A model may go by the name of its attention."""
        with _watching(model, self._names, partial(self._forced, defaultdict(int), differing := list[str]())):
            logits = model(input_ids=DOCUMENTS[0][None], use_cache=False).logits
        if differing or not is_close(logits, self._alone[0][""][0]):
            raise _Leak("it computes something else under another attention")

    def _forced(self, calls: dict[str, int], differing: list[str], name: str, output: Any) -> Any:
        expected, calls[name] = self._alone[0][name][calls[name]], calls[name] + 1
        if expected is not None and not is_close(_first(output), expected):
            differing.append(name)
        return None if expected is None else _with_first(output, expected.clone())

    def _require_router_loss(self, value: Tensor) -> None:
        padded = partial(nn.utils.rnn.pad_sequence, batch_first=True)
        tokens, mask = padded(list(DOCUMENTS)), padded([torch.ones_like(document) for document in DOCUMENTS])
        own = self._model(input_ids=tokens, attention_mask=mask, use_cache=False, output_router_logits=True)
        if not is_close(value, own.aux_loss, 1e-2):  # rounding may send a token to another expert
            raise _Leak("its router loss differs on packed rows")

    def _widened(self, restarts: tuple[str, ...], leaks: list[str]) -> tuple[str, ...]:
        """With the layers that leak, and all of their class, or else the block of one that still does."""
        kinds = {name: type(self._model.get_submodule(name)) for name in self._names}
        blocks, first = blocks_of(self._model), leaks[0]
        outer = next((block for block in blocks if first.startswith(f"{block}.")), None)
        if not first or (first in restarts and not outer):
            raise _Leak(f"packed documents would differ in {kinds[first].__name__ if first else 'its logits'}")
        first = outer if outer and first in restarts else first
        role = first.rpartition(".")[2]
        is_shared_class = kinds[first].__module__.startswith("torch.")
        added = [n for n, k in kinds.items() if k is kinds[first] and (not is_shared_class or n.endswith(f".{role}"))]
        names = {*restarts, *added, first}
        return tuple(name for name in self._names if name in names and not any(name.startswith(f"{n}.") for n in names))


class _Leak(Exception):
    pass


class _RowIndexing(TorchFunctionMode):
    """Notes when a layer of a block numbers the tokens of the whole row.

    It may treat those far along the row in another way, beyond what the miniature's short rows can show.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.has_seen, self._depth = False, 0
        for block in blocks_of(model).values():
            block.register_forward_pre_hook(partial(self._move, 1))
            block.register_forward_hook(partial(self._move, -1))

    def _move(self, step: int, *_: Any) -> None:
        self._depth += step

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        self.has_seen |= self._depth > 0 and func is torch.arange and len(result) == sum(_LENGTHS)
        return result


def _layers_of(model: nn.Module) -> list[str]:
    """The blocks, their children, and the modules beside them, such as embeddings."""

    def callable_children(module: nn.Module, prefix: str) -> Iterator[str]:
        for name, child in module.named_children():
            is_container = isinstance(child, nn.ModuleList | nn.ModuleDict)
            if is_container or any(block.startswith(f"{prefix}{name}.") for block in blocks):
                yield from callable_children(child, f"{prefix}{name}.")
            else:
                yield prefix + name
                yield from callable_children(child, f"{prefix}{name}.") if prefix + name in blocks else ()

    blocks = blocks_of(model)
    return list(callable_children(model, ""))


@contextmanager
def _watching(model: nn.Module, names: list[str], watch: Callable[[str, Any], Any]) -> Iterator[None]:
    """Not inside a layer that is restarted, where each call has one document."""
    restarts = getattr(getattr(getattr(model, "samerun_abilities", None), "packing", None), "restarts", ())
    with ExitStack() as hooks:
        for name in (name for name in names if not name.startswith(tuple(f"{outer}." for outer in restarts))):
            hook = partial(lambda name, _layer, _inputs, output: watch(name, output), name)
            hooks.enter_context(model.get_submodule(name).register_forward_hook(hook))
        yield


def _first(output: Any) -> Any:
    return output[0] if type(output) in (tuple, list) and output else output


def _with_first(output: Any, first: Tensor) -> Any:
    return type(output)([first, *output[1:]]) if type(output) in (tuple, list) else first
