"""A mixture's balance loss (Fedus et al., 2021) from sums over tokens, which can be added up across `cp` and `pp`.

The model's own function needs the logits of all routers for all tokens at once. The probe has shown that it gives the
same value.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from samerun.internals.core import tree_leaves

_collected: list[list[Tensor]] = []


@dataclass(frozen=True)
class Routers:
    top_k: int
    outputs: tuple[tuple[str, int], ...]
    """Each router's name, and which of its outputs has the logits."""

    def sums(self, logits: Sequence[Tensor], is_counted: Tensor) -> Any:
        """Two rows: how often each expert is chosen, and the sum of its probabilities. 0 if there is no router."""
        weights, total = is_counted.flatten().float(), 0
        for own in logits:
            probabilities = own.flatten(0, -2).softmax(-1)
            chosen = probabilities.topk(self.top_k).indices.flatten()
            counts = weights.new_zeros(own.shape[-1]).scatter_add_(0, chosen, weights.repeat_interleave(self.top_k))
            total = total + torch.stack([counts, (probabilities.float() * weights[:, None]).sum(0)])  # type: ignore[assignment]
        return total

    def loss(self, sums: Tensor) -> Tensor:
        choices, probabilities = sums / (sums[0].detach().sum() / self.top_k)
        return (choices.detach() * probabilities).sum() * len(choices)

    def watch(self, model: nn.Module) -> None:
        """From now on, `collecting` gets their logits."""
        for name, place in self.outputs:
            model.get_submodule(name).register_forward_hook(partial(_collect, place))


@contextmanager
def collecting() -> Iterator[list[Tensor]]:
    _collected.append([])
    try:
        yield _collected[-1]
    finally:
        _collected.pop()


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _collect(place: int, _router: nn.Module, _inputs: object, output: object) -> None:
    if _collected:
        _collected[-1].append(tree_leaves(output)[place])


def find_routers(model: Any, tokens: Tensor) -> Routers | None:
    """In a miniature. None if its router loss is of another kind."""
    sources: dict[Tensor, tuple[str, int]] = {}

    def note(name: str, _module: nn.Module, _inputs: object, output: object) -> None:
        for place, value in enumerate(tree_leaves(output)):
            if isinstance(value, Tensor):
                sources.setdefault(value, (name, place))

    is_counted = torch.arange(tokens.shape[1]).expand_as(tokens) < tokens.shape[1] - 3
    with ExitStack() as hooks:
        for name, module in model.named_modules():
            hooks.enter_context(module.register_forward_hook(partial(note, name)))
        outputs = model(input_ids=tokens, attention_mask=is_counted.long(), use_cache=False, output_router_logits=True)
    logits = getattr(outputs, "router_logits", None) or ()
    if not logits or not all(isinstance(own, Tensor) and own in sources for own in logits):
        return None
    if any(own.shape[:-1].numel() != tokens.numel() or own.shape[-1] != logits[0].shape[-1] for own in logits):
        return None
    candidates = (Routers(k, tuple(sources[own] for own in logits)) for k in range(1, logits[0].shape[-1] + 1))
    return next((r for r in candidates if r.loss(r.sums(logits, is_counted)).allclose(outputs.aux_loss, 1e-5)), None)
