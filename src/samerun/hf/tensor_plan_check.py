"""Tries Transformers' plan for `tp` on a miniature, by playing each of two ranks in turn.

A rank computes with its half of each split weight. Where the ranks would sum their parts, it goes on with the whole
model's value, and the two parts must add up to that.
"""

from collections import defaultdict
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from samerun.hf.leaks import DOCUMENTS, is_close
from samerun.hf.loss import computing
from samerun.hf.tensor_plan import HANDS_ON_A_PART, TAKES_A_PART, styles_of
from samerun.internals.core import version_of


def unsplittable(model: Any) -> tuple[str, ...]:
    """The modules whose layers must stay whole, as they would compute something else or fail."""
    whole: set[str] = set()
    while styles := styles_of(model, whole):
        if not (failing := _Trial(model, styles).failing_layers()):
            break
        whole |= {name.rpartition(".")[0] for name in failing}
    return tuple(sorted(whole))


class _Trial:
    def __init__(self, model: Any, styles: dict[str, str]) -> None:
        self._model = model
        self._styles = {
            name: style for name, style in styles.items() if isinstance(model.get_submodule(name), nn.Linear)
        }
        self._outputs: dict[tuple[int | None, str], list[Tensor]] = defaultdict(list)
        """By rank and layer, for each call. The rank None is the whole model."""
        self._handed_on: list[tuple[str, Tensor, int]] = []
        self._latest = ""

    def failing_layers(self) -> list[str]:
        expected = self._logits(None)
        # Autograd forbids a change in place to what a split layer has returned.
        if changed := [name for name, output, version in self._handed_on if version_of(output) != version]:
            return changed
        try:
            logits = [self._logits(rank) for rank in (0, 1)]
        except Exception:  # the model's code, on half of its heads
            return [name for name in self._styles if _role(name) == _role(self._latest)]
        summed = [name for name, style in self._styles.items() if style in TAKES_A_PART]
        differing = [name for name in summed if not self._parts_add_up(name)]
        return differing or ([] if all(is_close(own, expected) for own in logits) else list(self._styles))

    def _parts_add_up(self, name: str) -> bool:
        calls = zip(*(self._outputs[rank, name] for rank in (None, 0, 1)), strict=True)
        return all(is_close(first + second, whole) for whole, first, second in calls)

    def _logits(self, rank: int | None) -> Tensor:
        with ExitStack() as replaced:
            for name in self._styles:
                layer = self._model.get_submodule(name)
                replaced.enter_context(computing(layer, partial(self._product, rank, name, layer)))
            return self._model(input_ids=DOCUMENTS[0][None], use_cache=False).logits

    def _product(self, rank: int | None, name: str, layer: Any, inputs: Tensor) -> Tensor:
        self._latest, style, outputs = name, self._styles[name], self._outputs[rank, name]
        if rank is not None and style in TAKES_A_PART:
            outputs.append(F.linear(inputs, layer.weight.chunk(2, 1)[rank], None if rank else layer.bias))
            return self._outputs[None, name][len(outputs) - 1].clone()
        outputs.append(whole := F.linear(inputs, layer.weight, layer.bias))
        output = (whole.chunk(2, -1)[rank] if rank is not None and style in HANDS_ON_A_PART else whole).clone()
        self._handed_on.append((name, output, version_of(output)))
        return output


def _role(name: str) -> list[str]:
    """What a layer's name has in common with those of the same layer in other blocks."""
    return [part for part in name.split(".") if not part.isdigit()]
