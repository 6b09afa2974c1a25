"""Notices a run that diverges, so that its last good checkpoint is kept.

Keeping a checkpoint is cheap, so any lasting rise above the best loss counts for that. The user is only told of a
sudden and lasting jump, since many losses rise by design, as a GAN's do.
"""

import logging
import math
from dataclasses import asdict, dataclass, field
from typing import Any

from samerun.log.spikes import noise_of, quantile

logger = logging.getLogger("samerun")

_WINDOW = 32
"""The loss is smoothed by its median over this many steps, which a few outliers do not move."""
_FEWEST_FOR_A_BEST = 4
_STEPS_BEFORE_WARNING = 8


@dataclass
class _Curve:
    """One phase's loss. A step that is not finite has the loss infinity."""

    near_best_step: int
    """The last step at which the loss was near its best."""
    steady_step: int
    """The last step at which it was finite, and had not jumped."""
    has_left_best: bool = False
    has_jumped: bool = False
    high_steps: int = 0
    """The finite steps since the jump."""
    best: float = math.inf
    """The best smoothed loss."""
    margin: float = 0.0
    """How far above the best still counts as near."""
    steady: float = 0.0
    """The smoothed loss at `steady_step`."""
    scale: float = math.inf
    """What a jump from there is measured in."""
    recent: list[float] = field(default_factory=list)

    def add(self, step: int, loss: float) -> None:
        if loss == math.inf:
            self.has_left_best = self.has_jumped = True
            return
        recent = self.recent = [*self.recent[1 - _WINDOW :], loss]
        smoothed, noise = quantile(recent, 0.5), noise_of(recent)
        widening = _WINDOW / len(recent)  # as a few steps tell little

        margin = (abs(smoothed) / 10 + noise) * widening
        if len(recent) >= _FEWEST_FOR_A_BEST and smoothed + margin < self.best + self.margin:
            self.best, self.margin = smoothed, margin
        if max(smoothed, loss) <= self.best + self.margin:
            self.near_best_step, self.has_left_best = step, False
        elif smoothed > self.best + self.margin or loss > self.best + 3 * self.margin:
            self.has_left_best = True

        self.has_jumped = loss > self.steady + (2 if self.has_jumped else 10) * self.scale
        self.high_steps = self.high_steps + 1 if self.has_jumped else 0
        if not self.has_jumped:
            self.steady_step, self.steady, self.scale = step, smoothed, max(abs(smoothed), noise, 1.0) * widening


class BlowUp:
    def __init__(self, warns: bool) -> None:
        self._warns = warns
        self._curves: dict[str, _Curve] = {}
        self._warned: set[str] = set()

    @property
    def healthy_steps(self) -> set[int]:
        """Empty while the run is healthy. Else the last step near the best loss, and the last before a jump.

        They differ where the loss has risen by design long before it diverged.
        """
        curves = self._curves.values()
        near_best = min((curve.near_best_step for curve in curves if curve.has_left_best), default=0)
        return {near_best, *(curve.steady_step for curve in curves if curve.has_jumped)} - {0}

    @property
    def healthy_step(self) -> int | None:
        """The last step at which the run was healthy, or None while it is."""
        return min(self.healthy_steps, default=None)

    def observe(self, phase: str, step: int, loss: float | None, has_diverged: bool) -> None:
        """A step whose count is zero has no loss, though it has not diverged."""
        if loss is None and not has_diverged:
            return
        curve = self._curves.get(phase) or self._curves.setdefault(phase, _Curve(step - 1, step - 1))
        curve.add(step, math.inf if loss is None or has_diverged else loss)
        if not curve.has_jumped:
            self._warned.discard(phase)
        elif curve.high_steps >= _STEPS_BEFORE_WARNING and self._warns and phase not in self._warned:
            self._warned.add(phase)
            logger.warning(
                "The loss has blown up: it was about %.3g up to step %d, and is %.3g at step %d. Until it is back near "
                "its best, the last checkpoint from before is kept, if there is one. To see why, replay step %d. To go "
                "back, set resume.path to this run and resume.step=%d, with a new run_dir, and with a lower lr, "
                "clipping or skip.steps.",
                *(curve.steady, curve.steady_step, curve.recent[-1], step, curve.steady_step + 1),
                max(0, curve.steady_step - 1),  # a step's loss shows the weights from before its update
            )

    def state_dict(self) -> dict[str, Any]:
        return {phase: asdict(curve) for phase, curve in self._curves.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._curves = {
            phase: _from_first_loss(own) if "first" in own else _Curve(**own) for phase, own in state.items()
        }


def _from_first_loss(state: dict[str, Any]) -> _Curve:
    """Earlier releases stored the first loss, and the last step at which the loss was not ten times that."""
    step, first = state["calm_step"], state["first"]
    return _Curve(step, step, has_left_best=state["is_high"], best=first, margin=max(abs(first), 1.0))
