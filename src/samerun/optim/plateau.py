"""`schedule.plateau`: a factor on the lr that falls when a metric stalls."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch.optim.lr_scheduler import ReduceLROnPlateau

from samerun.config import recipe
from samerun.errors import InputError, listing


class Plateau:
    """PyTorch's own scheduler, on an optimizer whose lr of 1 stands for the factor."""

    def __init__(self, settings: recipe.Plateau) -> None:
        assert settings.mode is not None
        self._watched: list[str] = [settings.metric, settings.mode]
        self._holder = torch.optim.SGD([torch.zeros(())], lr=1.0)
        self._rule = ReduceLROnPlateau(self._holder, settings.mode, settings.factor, settings.patience)

    @property
    def factor(self) -> float:
        return self._holder.param_groups[0]["lr"]

    def observe(self, scores: Mapping[str, float | None]) -> None:
        if (metric := self._watched[0]) not in scores:
            raise InputError(
                f"schedule.plateau.metric is {metric}, but the run logs {listing(scores, 30)}.",
                "schedule.plateau.metric",
            )
        self._rule.step(math.nan if (value := scores[metric]) is None else value)

    def forget_scores(self) -> None:
        """For when later scores cannot be compared with the earlier ones. The factor stays."""
        self._rule.best, self._rule.num_bad_epochs = self._rule.mode_worse, 0

    def state_dict(self) -> dict[str, Any]:
        rule = self._rule
        return {"factor": self.factor, "watched": self._watched, "best": rule.best, "misses": rule.num_bad_epochs}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._holder.param_groups[0]["lr"] = state["factor"]
        if state["watched"] == self._watched:  # another metric's best says nothing about this one
            self._rule.best, self._rule.num_bad_epochs = state["best"], state["misses"]
