"""A Transformers model under `cp`: its random numbers, and the check that its rows can be cut.

attention.py and restarts.py join a row's parts where a layer needs them.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from samerun.hf import restarts
from samerun.hf.abilities import blocks_of
from samerun.hf.documents import Documents, current, running_on
from samerun.hf.loss import inputs_of
from samerun.model.forwards import Forward, Forwards
from samerun.text.row_parts import WHOLE, RowPart, Rows

_FILLS = {Tensor.uniform_, Tensor.normal_, Tensor.exponential_}
_RATE = re.compile(r"drop|jitter|noise")


def draw_for_whole_rows(model: nn.Module, forwards: Forwards) -> None:
    """A module with a rate of dropout or noise draws its random numbers for whole rows. It is not compiled."""
    drawing = [module for module in model.modules() if _has_rate(module)]
    restarts.install([], [block for block in blocks_of(model).values() if not set(drawing).isdisjoint(block.modules())])
    for module in drawing:
        forwards.wrap(module, _drawing_for_whole_rows)


def attention_dropout_setting(model: Any) -> str | None:
    """The name of the one in its config that is above 0, if the model trains with it."""
    settings = model.config.get_text_config(decoder=True).to_dict() if model.training else {}
    return next((key for key in settings if re.match(r"att(n|ention)_.*drop", key) and settings[key]), None)


def _has_rate(module: nn.Module) -> bool:
    return any(
        isinstance(value, float) and value > 0 and _RATE.search(key if key != "p" else type(module).__name__.lower())
        for key, value in vars(module).items()
    )


def _drawing_for_whole_rows(forward: Forward) -> Forward:
    def drawing_forward(*args: Any, **kwargs: Any) -> Any:
        with WholeRowNoise():
            return forward(*args, **kwargs)

    return cast(Forward, torch.compiler.disable(drawing_forward))


class WholeRowNoise(TorchFunctionMode):
    """Dropout and noise on a part of the rows get the random numbers that one process has for those tokens."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_dropout = func is F.dropout and kwargs["training"] and kwargs["p"]
        part = documents.part if (is_dropout or func in _FILLS) and (documents := current.get()) else None
        if not (isinstance(part, RowPart) and _is_by_token(own := args[0], part)):
            return func(*args, **kwargs)
        with running_on(None):  # for a mode of this kind further out
            if is_dropout:
                result = part.dropout(own, kwargs["p"])
                return own.copy_(result) if kwargs["inplace"] else result
            return own.copy_(part.drawn(lambda whole: func(whole, *args[1:], **kwargs), own))


def _is_by_token(tensor: Tensor, part: RowPart) -> bool:
    return tensor.ndim > 1 and (
        tensor.shape[:2] == (part.rows_held, part.size) or len(tensor) == part.rows_held * part.size
    )


@dataclass(frozen=True)
class AllParts(RowPart):
    """One process plays all ranks, with each part as a row of its own."""

    @property
    def rows_held(self) -> int:
        return self.rows * self.count

    def cut(self, whole: Tensor, fill: int = 0) -> Tensor:
        parts = (RowPart(self.rows, self.length, index, self.count) for index in range(self.count))
        return torch.cat([part.cut(whole, fill) for part in parts])

    def join(self, own: Tensor) -> Tensor:
        return torch.cat(own.chunk(self.count), 1)[:, : self.length]

    def to_heads(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return self.join_heads(query), self.join_heads(key), self.join_heads(value)

    def own_heads(self, values: Tensor) -> Tensor:
        return values

    def to_tokens(self, output: Tensor, heads: int) -> Tensor:
        return self.cut(output.transpose(1, 2)).transpose(1, 2)


def obstacle_to_cutting(model: Any, batch: dict[str, Tensor]) -> str:
    """What keeps a miniature from giving the same logits on parts of its rows, if anything. It changes the model."""
    tokens, forwards = batch["tokens"], Forwards()
    part = AllParts(len(tokens), tokens.shape[1], 0, 2)

    def logits(rows: Rows) -> Tensor:
        torch.default_generator.manual_seed(0)
        with running_on(documents := Documents(tokens, batch["positions"], rows)), forwards.installed():
            return model(**inputs_of(model.samerun_abilities, batch, documents)).logits

    def differs() -> bool:
        return not torch.allclose(part.join(logits(part)), logits(WHOLE), rtol=1e-4, atol=1e-4)

    draw_for_whole_rows(model, forwards)
    model.double()  # in float32, rounding may send a token to another expert
    try:
        if differs():
            return "its tokens see each other in a way that samerun cannot follow. Use fsdp or tp"
        if any(map(_has_rate, model.train().modules())) and differs():
            return "its dropout or noise would differ from one process's. Set that to 0 in model_config, or use fsdp"
    except Exception:  # the model's code, on arguments that it was not made for
        return "its layers cannot be run on parts of a row. Use fsdp or tp"
    return ""
