"""How far a step's post-step actions have come. A checkpoint from before their end has it, for the next start."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from enum import IntEnum
from typing import Any

import torch
from torch import Tensor

from samerun.engine.line_feed import LineFeed
from samerun.hooks.dispatch import Hooks
from samerun.log.lines import Log


class Stage(IntEnum):
    AFTER_STEP = 0
    EVALUATION = 1
    AFTER_EVAL = 2
    DONE = 3


class Pending:
    def __init__(self, hooks: Hooks, log: Log, device: torch.device) -> None:
        self._hooks, self._log, self._device = hooks, log, device
        self.lines = LineFeed(hooks, log)
        self.stage = Stage.DONE
        self.waiting: list[str] = []
        """The hooks that have yet to be called at this stage."""
        self.metrics: Mapping[str, Tensor] = {}
        self.scores: dict[str, float] = {}
        self._is_saved = False

    @property
    def has_any(self) -> bool:
        return self.stage != Stage.DONE

    @property
    def has_evaluation(self) -> bool:
        return self.stage <= Stage.EVALUATION

    def begin(self, metrics: Mapping[str, Tensor]) -> None:
        self.stage, self.waiting, self.metrics = Stage.AFTER_STEP, [*self._hooks.listeners["after_step"]], metrics

    @contextmanager
    def saved(self) -> Iterator[None]:
        """For a save that may come before the actions are done. Other checkpoints hold no stage."""
        self._is_saved = True
        try:
            yield
        finally:
            self._is_saved = False

    def state_dict(self) -> dict[str, Any]:
        log, lines = self._log, self.lines.state_dict(self._is_saved)
        if not self._is_saved:
            return lines
        state = {"stage": self.stage.name.lower(), "hooks": self.waiting, **lines}
        of_log = {"scores": log.scores, "newest": [*log.newest.items()], "added": dict(log.added)}
        return state | {"metrics": dict(self.metrics), "evaluation": self.scores} | of_log

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.lines.load_state_dict(state)
        if "stage" in state:
            self.stage, self.waiting = Stage[state["stage"].upper()], state["hooks"]
            self.metrics = {name: value.to(self._device) for name, value in state["metrics"].items()}
            self.scores, self._log.scores = state["evaluation"], state["scores"]
            # If a held line is the newest, both must be one object, so that it gets what hooks add.
            self._log.newest = self.lines.own_copy_of(dict(state.get("newest", ())))
            self._log.added |= state.get("added", {})
