"""LoRA through peft. The adapters go into the model itself, so no wrapper changes its class or its names."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields
from importlib.util import find_spec
from typing import Any

from torch import nn

from samerun import InputError
from samerun.errors import listing, missing_extra, suggest


@dataclass(frozen=True)
class Lora:
    """Each target's weight W acts as W + alpha / rank * B A, and only A and B train."""

    rank: int
    alpha: float
    dropout: float
    targets: list[str] | None

    @classmethod
    def parse(cls, settings: Mapping[str, Any]) -> "Lora":
        known = [field.name for field in fields(cls)]
        for key in settings:
            if key not in known:
                hint = suggest(key, known) or f" It takes {listing(known)}."
                raise InputError(f"lora.{key} is no setting.{hint}", f"task_args.lora.{key}")
        rank, dropout, targets = settings.get("rank"), settings.get("dropout", 0.0), settings.get("targets")
        alpha = settings.get("alpha", rank)
        if type(rank) is not int or rank < 1:
            raise _bad("rank", rank, "a whole number from 1, such as 8")
        if not isinstance(alpha, int | float) or isinstance(alpha, bool) or not 0 < alpha < math.inf:
            raise _bad("alpha", alpha, "a number above 0")
        if type(dropout) not in (int, float) or not 0 <= dropout < 1:
            raise _bad("dropout", dropout, "a share from 0 to below 1")
        if targets is not None and not (targets and type(targets) is list and {*map(type, targets)} == {str}):
            raise _bad("targets", targets, "a list of layers' names, such as [q_proj, v_proj]")
        if find_spec("peft") is None:
            raise missing_extra("transformers", "LoRA", "task_args.lora")
        return cls(rank, alpha, dropout, targets)

    def add_to(self, model: Any) -> Any:
        """Changes the model in place. Gives peft's tuner, which can merge the adapters again."""
        from peft import LoraConfig, LoraModel

        targets = self._find_targets(model)
        config = LoraConfig(
            r=self.rank,
            lora_alpha=self.alpha,  # type: ignore[arg-type]
            lora_dropout=self.dropout,
            target_modules=list(targets),
            # GPT-2's layers keep their weights transposed.
            fan_in_fan_out=not any(isinstance(layer, nn.Linear) for layer in targets.values()),
        )
        return LoraModel(model, config, "default")

    def _find_targets(self, model: Any) -> dict[str, nn.Module]:
        from transformers.pytorch_utils import Conv1D

        # Never the head: merging into one that is tied would change the embedding as well.
        head = model.get_output_embeddings()
        layers = {n: m for n, m in model.named_modules() if isinstance(m, nn.Linear | Conv1D) and m is not head}
        if self.targets is None:
            return dict(layers)
        for target in self.targets:
            if not any(f".{name}".endswith(f".{target}") for name in layers):
                endings = dict.fromkeys(name.rpartition(".")[2] for name in layers)
                raise InputError(
                    f"lora.targets has {target!r}, but the layers that can take an adapter are {listing(endings, 20)}.",
                    "task_args.lora.targets",
                )
        wanted = tuple(f".{target}" for target in self.targets)
        return {name: layer for name, layer in layers.items() if f".{name}".endswith(wanted)}


def _bad(key: str, value: object, remedy: str) -> InputError:
    shown = "not set" if value is None else repr(value)
    return InputError(f"lora.{key} is {shown}. Set it to {remedy}.", f"task_args.lora.{key}")
