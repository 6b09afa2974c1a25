"""Which checkpoints to keep: the newest, and the best by a metric."""

from collections.abc import Mapping

from samerun.config import schema

Scores = Mapping[str, float | None]


class Retention:
    def __init__(self, settings: schema.Checkpoint, saved: Mapping[int, Scores]) -> None:
        self._settings, self._saved = settings, dict(saved)

    def enters_best(self, step: int, scores: Scores) -> bool:
        return step in self._best(self._saved | {step: scores})

    def add(self, step: int, scores: Scores) -> list[int]:
        """Note a new checkpoint, and give the steps that may be deleted once it is on disk."""
        self._saved[step] = scores
        kept = {*sorted(self._saved)[-self._settings.keep :], *self._best(self._saved)}
        dropped = sorted(self._saved.keys() - kept)
        self._saved = {step: self._saved[step] for step in kept}
        return dropped

    def _best(self, saved: Mapping[int, Scores]) -> list[int]:
        best = self._settings.best
        return ranked(saved, best)[: best.keep] if best else []


def ranked(saved: Mapping[int, Scores], best: schema.Best) -> list[int]:
    """The steps that have the metric, best first. A tie goes to the earlier one."""
    sign = 1 if best.mode == "min" else -1
    scored = [(sign * value, step) for step, scores in saved.items() if (value := scores.get(best.metric)) is not None]
    return [step for _, step in sorted(scored)]
