"""Which checkpoints may be deleted: all but the newest, the best, the pinned, and the last from before a divergence."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from samerun.config import schema
from samerun.config.defaults import with_defaults

Scores = Mapping[str, float | None]


@dataclass
class Retention:
    settings: schema.Checkpoint
    scores: dict[int, Scores] = field(default_factory=dict)
    """Of the checkpoints on disk, by step."""
    pinned: list[int] = field(default_factory=list)
    """Those that are never deleted, whatever a resume changes: the steps of `checkpoint.keep_every`, and those that
    were the best when a resume changed what "best" means."""
    scored_after: int = -1
    """Up to this step, the metric was measured on other data."""

    @classmethod
    def of(cls, manifest: Mapping[str, Any], scores: Mapping[int, Scores]) -> "Retention":
        """As it was when this checkpoint was written."""
        settings = schema.Checkpoint(**with_defaults(manifest["settings"])["checkpoint"])
        return cls(settings, dict(scores), **manifest.get("retention", {}))

    def saved(self) -> dict[str, Any]:
        return {"pinned": self.pinned, "scored_after": self.scored_after}

    def pin(self, steps: Iterable[int]) -> None:
        self.pinned = sorted({*self.pinned, *steps})

    def resumed(self, settings: schema.Checkpoint, step: int, other_data: Collection[str]) -> "Retention":
        """After a resume at `step`, with these settings. `other_data` may hold "train_data" and "val_data"."""
        is_of_training = self.settings.best and not self.settings.best.metric.startswith(("val/", "val_ema/"))
        has_other_data = "val_data" in other_data or bool(is_of_training and other_data)
        old, new = ((best.metric, best.mode) if best else None for best in (self.settings.best, settings.best))
        pinned = sorted({*self.pinned, *(self._best(self.scores) if has_other_data or old != new else ())})
        return Retention(settings, self.scores, pinned, step if has_other_data else self.scored_after)

    def ranked(self, scores: Mapping[int, Scores] | None = None) -> list[int]:
        """The trained steps that have the metric, best first. A tie goes to the earlier one."""
        if not (best := self.settings.best):
            return []
        after = max(self.scored_after, 0)
        values = {step: one.get(best.metric) for step, one in (scores or self.scores).items() if step > after}
        sign = -1 if best.mode == "max" else 1
        return [step for _, step in sorted((sign * v, step) for step, v in values.items() if v is not None)]

    def enters_best(self, step: int, scores: Scores) -> bool:
        return step in self._best(self.scores | {step: scores})

    def add(self, step: int, scores: Scores, calm_steps: Collection[int] = (), keeps_all: bool = False) -> list[int]:
        """Note a new checkpoint, and give the steps that may be deleted once it is on disk.

        While the run has diverged, `calm_steps` are the last steps at which it had not.
        """
        self.scores[step] = scores
        if keeps_all:
            return []
        steps = sorted(self.scores)
        kept = {*steps[-self.settings.keep :], *self._best(self.scores), *self.pinned}
        for calm_step in calm_steps:
            # A step's loss is that of the weights before it.
            kept.update([saved for saved in steps if saved < calm_step][-1:] or [s for s in steps if s == calm_step])
        self.scores = {step: self.scores[step] for step in steps if step in kept}
        return [step for step in steps if step not in kept]

    def _best(self, scores: Mapping[int, Scores]) -> list[int]:
        return self.ranked(scores)[: self.settings.best.keep] if self.settings.best else []
