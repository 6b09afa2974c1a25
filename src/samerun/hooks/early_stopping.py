"""Stops a run whose evaluations no longer improve."""

import logging
import math
from typing import Any

from samerun.config.defaults import mode_of
from samerun.config.section import Mode
from samerun.errors import InputError, listing, suggest
from samerun.hooks.base import Event, Hook

logger = logging.getLogger("samerun")


class EarlyStopping(Hook):
    """Stop after `patience` evaluations in a row that do not beat the best by more than `min_delta`.

    `mode` says which way is better, and may be left out for a loss or a built-in task's accuracy.
    A run that it has stopped stays stopped when it is started again, unless `patience` is raised.
    """

    def __init__(
        self,
        metric: str = "val/loss",
        *,
        mode: Mode | None = None,
        patience: int = 3,
        min_delta: float = 0.0,
    ) -> None:
        if mode not in ("min", "max", None) or patience < 1 or min_delta < 0:
            raise InputError(
                "EarlyStopping needs mode 'min' or 'max', patience from 1 and min_delta from 0, "
                f"but has {mode!r}, {patience} and {min_delta}."
            )
        self._metric, self._mode, self._patience, self._min_delta = metric, mode, patience, min_delta
        self._scored_metric, self._sign = metric, 1
        """What the best value is of, and 1 if lower is better. A resume may watch another."""
        self._best, self._misses = math.inf, 0

    @property
    def metric(self) -> str:
        return self._metric

    @property
    def has_run_out(self) -> bool:
        """Whether the patience is used up. Only rank 0 knows."""
        return self._misses >= self._patience

    def require_evaluated_metric(self) -> None:
        """For a run in which no hook can add to an evaluation's line."""
        if not self._metric.startswith(("val/", "val_ema/")):
            raise InputError(
                f"EarlyStopping watches {self._metric}, but an evaluation's names start with val/, as in val/loss.",
                "hooks",
            )

    def on_start(self, event: Event) -> None:
        config = event.trainer.config
        if config.eval.every is None:
            raise InputError("EarlyStopping needs evaluations during the run. Set eval.every.", "eval.every")
        if self._metric.startswith("val_ema/") and not config.ema:
            raise InputError(f"EarlyStopping watches {self._metric}, but the run keeps no EMA. Set ema.", "hooks")
        mode = self._mode or mode_of(self._metric, config)
        if mode is None:
            raise InputError(
                f"EarlyStopping cannot tell from its name which way {self._metric} is better. "
                'Give mode="max" or mode="min".',
                "hooks",
            )
        watched = self._metric, 1 if mode == "min" else -1
        if event.step == 0 or watched != (self._scored_metric, self._sign):
            self._scored_metric, self._sign = watched
            self.forget_scores()
        self._stop_if_due(event)

    def after_eval(self, event: Event) -> None:
        if event.trainer.rank != 0:  # rank 0's values and state are those that count, and its stop reaches the others
            return
        if event.step == 0:  # or eval.at_start would change where the run stops
            return
        if self._metric not in event.metrics:
            names, hint = listing(event.metrics, 30), suggest(self._metric, event.metrics)
            raise InputError(f"EarlyStopping watches {self._metric}, but evaluation gives {names}.{hint}", "hooks")
        value = event.metrics[self._metric]
        if self._sign * (self._best - value) > self._min_delta:
            self._best, self._misses = value, 0
        else:
            self._misses += 1
        self._stop_if_due(event)

    def forget_scores(self) -> None:
        self._best, self._misses = self._sign * math.inf, 0

    def state_dict(self) -> dict[str, Any]:
        return {"watched": [self._scored_metric, self._sign], "best": self._best, "misses": self._misses}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        (self._scored_metric, self._sign), self._best, self._misses = state["watched"], state["best"], state["misses"]

    def _stop_if_due(self, event: Event) -> None:
        if not self.has_run_out or event.step >= event.trainer.total_steps:
            return
        event.trainer.stop()
        if event.trainer.rank == 0:
            logger.warning(
                "Stopping early: %s has not improved on %.6g in %d evaluations. Raise patience to go on.",
                self._metric,
                self._best,
                self._misses,
            )
