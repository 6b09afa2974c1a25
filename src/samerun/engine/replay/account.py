"""Replays a step, and gives an account of it."""

import math
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

from samerun.checkpoint.history import History
from samerun.config.spelling import section_for
from samerun.engine.inspecting import Inspector
from samerun.engine.replay.following import Verdict
from samerun.engine.replay.inspection import Findings, Inspection, Norms, ParameterNorms
from samerun.engine.replay.rerun import Rerun
from samerun.engine.run import Run
from samerun.errors import InputError
from samerun.hooks.dispatch import Hooks
from samerun.log.spikes import WINDOW
from samerun.paths import without_secrets

_MOST_STEPS_FOR_THE_ONE_BEFORE = 100


@dataclass(frozen=True)
class Account:
    history: History
    step: int
    start: int
    """The checkpoint that the replay went on from, or 0."""
    verdict: Verdict
    findings: Findings
    """Of the phase that stands out most."""
    norms: Norms
    norms_before: Norms
    lines: list[dict[str, Any]]
    """The log's, up to and with this step."""
    moved: Mapping[str, Any] = field(default_factory=dict)
    """The settings that name code or data which is no longer where the run has recorded it."""

    @property
    def reproduced(self) -> bool | None:
        """None if rounding has grown too large to tell."""
        verdict = self.verdict
        if verdict.has_same_bits or verdict.gap:
            return verdict.has_same_bits
        return None if verdict.blind_from and verdict.blind_from <= self.step else True

    @property
    def branch(self) -> dict[str, Any]:
        """The settings, beside the run's newest and another `run_dir`, that go on from before the step without it."""
        history, newest = self.history, self.history.stretches[-1].settings
        settings = {"resume.path": without_secrets(str(history.run_dir)), "resume.step": self.step - 1}
        settings |= {} if newest["resume"]["optimizer"] else {"resume.optimizer": True}
        settings |= {"stop_after": None} if newest["stop_after"] else {}
        settings["skip.steps"] = [*(one for one in newest["skip"]["steps"] if one != self.step), self.step]
        keys = {change.partition(":")[0].split()[-1] for change in self.later_changes} - {"val_data"}
        keys |= self.moved.keys()
        return {**settings, **self.moved} | ({"resume.accept_changes": sorted(keys)} if keys else {})

    @property
    def later_changes(self) -> list[str]:
        """Those of the resumes since the step before, which a branch would have from its start."""
        return [change for one in self.history.stretches if one.after >= self.step - 1 for change in one.changes]

    def as_json(self) -> dict[str, Any]:
        findings, gap, nothing = self.findings, self.verdict.gap, (None, None)
        samples = [
            sample.as_json() | {"loss": _finite(own.loss), "grad_norm": _finite(own.grad_norm)}
            for sample, own in findings.samples
        ]
        keys = "grad_norm", "update_norm", "previous_grad_norm", "previous_update_norm"
        parameters = [
            {"name": name} | dict(zip(keys, map(_finite, own + self.norms_before.get(name, nothing)), strict=True))
            for name, own in self.norms.items()
        ]
        return {
            "step": self.step,
            "phase": findings.phase,
            "from_step": self.start,
            "reproduced": self.reproduced,
            "same_bits": self.verdict.has_same_bits,
            "first_mismatch": gap and gap.step,
            "loss": _finite(findings.step.loss),
            "grad_norm": None if findings.is_rescaled else _finite(findings.step.grad_norm),
            "suspects": [sample.index for sample in findings.suspects],
            "first_non_finite": findings.non_finite and findings.non_finite.module,
            "branch": nested(self.branch),
            "samples": samples,
            "parameters": parameters,
        }


def replay(rerun: Rerun, step: int) -> Account:
    """All ranks call it, and get the same."""
    history = rerun.history
    lines = rerun.world.cpu_group.on_first(lambda: _lines_up_to(history, step))
    history.at(step)
    start, inspection, before = rerun.start_for(step - 1), Inspection(lines[:-1], rerun.is_quiet), ParameterNorms()

    def inspect(run: Run, hooks: Hooks) -> dict[int, Inspector]:
        inspection.attach(run, hooks)
        return {step - 1: before, step: inspection}

    verdict = rerun.train(start, step, inspect)
    # The step before is then only in a checkpoint, which has neither its gradients nor its update.
    if 0 < start == step - 1 and start - (earlier := rerun.start_for(start - 1)) <= _MOST_STEPS_FOR_THE_ONE_BEFORE:
        with suppress(InputError):
            rerun.train(earlier, start, lambda _run, _hooks: {start: before})
    findings = max(inspection.findings, key=lambda one: (not one.step.is_finite, bool(one.suspects), len(one.high)))
    norms = inspection.by_phase[findings.phase], before.by_phase.get(findings.phase, {})
    return Account(history, step, start, verdict, findings, *norms, lines)


def _lines_up_to(history: History, step: int) -> list[dict[str, Any]]:
    of_steps = (line for line in history.lines() if "samples" in line)
    lines = deque(takewhile(lambda line: line["step"] <= step, of_steps), maxlen=WINDOW + 1)
    if not lines or lines[-1]["step"] != step:
        has = f"Its log goes from step 1 to {last}." if (last := history.last_step()) else "It has logged none yet."
        raise InputError(f"{history.run_dir} has no step {step} to replay. {has}")
    return [*lines]


def nested(settings: Mapping[str, Any]) -> dict[str, Any]:
    """From dotted keys, as `Config` takes them."""
    sections: dict[str, Any] = {}
    for key, value in settings.items():
        section, name = section_for(sections, key)
        section[name] = value
    return sections


def _finite(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None
