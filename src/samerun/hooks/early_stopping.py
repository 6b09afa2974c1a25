"""Stops a run whose evaluations no longer improve."""

import logging
import math
from typing import Any, Literal

from samerun.errors import InputError, listing
from samerun.hooks.base import Event, Hook

logger = logging.getLogger("samerun")


class EarlyStopping(Hook):
    """Stop after `patience` evaluations in a row that do not beat the best by more than `min_delta`.

    A run that it has stopped stays stopped when it is started again, unless `patience` is raised.
    """

    def __init__(
        self,
        metric: str = "val/loss",
        *,
        mode: Literal["min", "max"] = "min",
        patience: int = 3,
        min_delta: float = 0.0,
    ) -> None:
        if mode not in ("min", "max") or patience < 1 or min_delta < 0:
            raise InputError(
                "EarlyStopping needs mode 'min' or 'max', patience from 1 and min_delta from 0, "
                f"but has {mode!r}, {patience} and {min_delta}."
            )
        self._metric, self._patience, self._min_delta = metric, patience, min_delta
        self._sign = 1 if mode == "min" else -1
        self.forget_scores()

    def on_start(self, event: Event) -> None:
        if event.trainer.config.eval.every is None:
            raise InputError("EarlyStopping needs evaluations during the run. Set eval.every.", "eval.every")
        if event.step == 0:
            self.forget_scores()
        self._stop_if_due(event)

    def after_eval(self, event: Event) -> None:
        if event.trainer.rank != 0:  # whose values count, whose state is saved, and whose stop reaches the others
            return
        if self._metric not in event.metrics:
            raise InputError(f"EarlyStopping watches {self._metric}, but evaluation gives {listing(event.metrics)}.")
        value = event.metrics[self._metric]
        if self._sign * (self._best - value) > self._min_delta:
            self._best, self._misses = value, 0
        else:
            self._misses += 1
        self._stop_if_due(event)

    def forget_scores(self) -> None:
        self._best, self._misses = self._sign * math.inf, 0

    def state_dict(self) -> dict[str, Any]:
        return {"watched": [self._metric, self._sign], "best": self._best, "misses": self._misses}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["watched"] == [self._metric, self._sign]:  # another metric's best says nothing about this one
            self._best, self._misses = state["best"], state["misses"]

    def _stop_if_due(self, event: Event) -> None:
        if self._misses < self._patience or event.step >= event.trainer.total_steps:
            return
        event.trainer.stop()
        if event.trainer.rank == 0:
            logger.warning(
                "Stopping early: %s has not improved on %.6g in %d evaluations. Raise patience to go on.",
                self._metric,
                self._best,
                self._misses,
            )
