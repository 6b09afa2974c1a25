"""What a causal language model allows, as `probing` has found it, and the changes to the model that follow from it.

The defaults are the slow way, which is right for any model: its own forward, on one document at a time.
"""

import math
import re
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from samerun.device.precision import declare_cast_only
from samerun.errors import listing
from samerun.hf import attention, restarts
from samerun.hf.router_loss import Routers
from samerun.model.layers import is_experts
from samerun.text.loss import soft_capped


@dataclass(frozen=True)
class Head:
    """The logits are cap * tanh(scale * z / cap), of the output z of the model's head."""

    scale: float = 1.0
    cap: float | None = None

    def logits(self, outputs: Tensor) -> Tensor:
        return soft_capped(outputs * self.scale, self.cap)

    def scaled(self, features: Tensor) -> Tensor:
        """A head with a scale has no bias, so the scale can go before it."""
        return features if self.scale == 1 else features * self.scale


@dataclass(frozen=True)
class Packing:
    """How one forward keeps the documents of a row apart."""

    has_our_attention: bool
    restarts: tuple[str, ...] = ()
    """The layers that are run on one document at a time."""
    takes_positions: bool = True

    @property
    def restarted_kinds(self) -> list[str]:
        return [*dict.fromkeys(re.sub(r"\.\d+", "", name).rpartition(".")[2] for name in self.restarts)]


@dataclass(frozen=True)
class Chain:
    """How the model falls into stages for pp."""

    blocks: str
    """The name of their list in the decoder."""
    outputs: tuple[tuple[bool, ...] | None, ...]
    """For each block that returns a tuple, which of its values are tensors."""
    after: tuple[str, ...]
    """The decoder's modules that follow the blocks, in order."""


@dataclass(frozen=True)
class Abilities:
    packing: Packing | None = None
    head: Head | None = None
    """None if only the model's own forward can make its logits, so that all are held."""
    router_loss_factor: float | None = None
    routers: Routers | None = None
    """None if only the model can compute its router loss, from all routers and whole rows."""
    chain: Chain | None = None
    unsplittable: tuple[str, ...] | None = None
    """The modules for which Transformers' plan for tp is wrong. None if it could not be checked."""
    wide_blocks: tuple[str, ...] = ()
    """Those that carry several residual streams. They would keep many copies of each, so they are recomputed."""
    cast_only: tuple[str, ...] = ()
    """The linear layers whose weight is read only by their own product, under autocast."""
    longest_shared_row: float = math.inf
    """In a longer row, the longest document would change the rotary frequencies of the others."""
    keeps_heads: bool = False
    """Whether its miniature needs heads of their full width."""
    cause: str = ""
    """Why it has no `packing`."""

    def install(self, model: Any) -> None:
        """Call it before any adapters are added."""
        if packing := self.packing:
            blocks, layers = blocks_of(model).values(), [model.get_submodule(name) for name in packing.restarts]
            if packing.has_our_attention:
                attention.install(model, blocks)
            needing = {*layers, *map(model.get_submodule, self.wide_blocks)}
            restarts.install(layers, [block for block in blocks if not needing.isdisjoint(block.modules())])
        restarts.recompute(map(model.get_submodule, self.wide_blocks))
        for name in self.cast_only:
            declare_cast_only(model.get_submodule(name), ["weight"])
        model.samerun_abilities = self

    def takes_whole_rows(self, length: int, is_packed: bool) -> bool:
        return (self.packing is not None or not is_packed) and length <= self.longest_shared_row

    def obstacles(self, model: nn.Module, context: int, is_packed: bool) -> dict[str, str]:
        """By factor of the layout: what keeps it from running this model, and what to do."""
        found = {}
        if self.router_loss_factor is not None and not self.routers:
            found["cp"] = "this model's router loss needs whole rows. Set model_config.output_router_logits to false"
        restarted = map(model.get_submodule, self.packing.restarts if self.packing and is_packed else ())
        if any(is_experts(module) for layer in restarted for module in layer.modules()):
            found["ep"] = "this model's experts are run for each document. Set task_args.packing to false, or use fsdp"
        if not self.takes_whole_rows(context, is_packed):
            found["ep"] = f"this model runs {self._one_by_one(context)}. Use fsdp without ep"
        if not self.takes_whole_rows(context, is_packed=True):
            found["cp"] = f"this model runs {self._one_by_one(context)}. Use fsdp or tp"
        return found

    def _one_by_one(self, context: int) -> str:
        cause = "the rotary frequencies depend on its length" if context > self.longest_shared_row else self.cause
        return f"one document at a time, as {cause}"

    def summary(self, context: int, is_packed: bool) -> str:
        if not self.takes_whole_rows(context, is_packed):
            rows = self._one_by_one(context)
        elif self.packing is None:
            rows = "the model's own forward"
        else:
            rows = "packed" if is_packed else "padded"
            rows += ", with the model's own attention" * (not self.packing.has_our_attention)
            if names := self.packing.restarted_kinds:
                rows += f"; {listing(names)} {'run for each document' if is_packed else 'recomputed'}"
        rows += "; blocks recomputed" * bool(self.wide_blocks)
        return f"{rows}; {'chunked loss' if self.head else 'all logits held, as only the model can make them'}"


def blocks_of(module: nn.Module, prefix: str = "") -> dict[str, nn.Module]:
    """The modules of the outermost lists, by name."""
    found: dict[str, nn.Module] = {}
    for name, child in module.named_children():
        is_block = isinstance(module, nn.ModuleList) and not isinstance(child, nn.ModuleList)
        found |= {prefix + name: child} if is_block else blocks_of(child, f"{prefix}{name}.")
    return found


def decoder_of(model: Any) -> Any:
    """The text model without its head, which Transformers' plans name their modules from."""
    decoder, head = model.get_decoder(), model.get_output_embeddings()
    return getattr(decoder, "model", decoder.base_model) if head in decoder.modules() else decoder
