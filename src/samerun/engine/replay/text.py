"""The account of a replayed step, for a person."""

import json
import shlex
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from statistics import median
from typing import Any

from samerun.engine.replay.account import Account, nested
from samerun.engine.replay.measuring import Measure
from samerun.engine.replay.suspects import NAMES, largest_first
from samerun.log.spikes import spikes_in

_SHOWN = 3
_RECENT_STEPS = 32
_STEPS_IN_MEDIAN = 5
_RAISED_LR = 1.5


def text_of(account: Account) -> str:
    parts = _reproduction, _causes, _samples, _parameters, _way_on
    return "\n\n".join(filter(None, ("\n".join(part(account)) for part in parts)))


def _reproduction(account: Account) -> Iterator[str]:
    verdict, findings = account.verdict, account.findings
    start = f"the checkpoint of step {account.start}" if account.start else "the start"
    what = f"Step {account.step}, computed again from {start},"
    if account.reproduced:
        yield f"{what} is reproduced {'to the bit' if verdict.has_same_bits else 'up to rounding'}."
    elif not (gap := verdict.gap):
        yield f"{what} cannot be compared with the log: by step {verdict.blind_from}, rounding has grown too large."
        yield "Replay it on the run's own layout and kind of machine."
    else:
        yield f"{what} is NOT reproduced."
        yield f"The first to differ is step {gap.step}: {gap.name} is {gap.value} here, and {gap.other} in the log."
        if verdict.exceptions:
            yield f"That can be so, as {', and '.join(verdict.exceptions)}."
        elif account.moved:
            yield f"Check that {', '.join(account.moved)} only moved, and did not change."
        elif not findings.is_repeatable:
            yield "Computed twice here, the step gave two losses, so the code is not deterministic. Run samerun verify."
        else:
            weights = " or the initial weights" * (gap.step == 1)
            yield f"If the code{weights} did not change, it is not deterministic, or the run's hardware failed there."
    phase = f"In the phase {findings.phase}: " if findings.phase else ""
    yield f"{phase}{_values(findings.step)}"
    if all(findings.earlier.values()):
        medians = Measure(*(median(findings.earlier[name][-_STEPS_IN_MEDIAN:]) for name in NAMES))
        yield f"The steps before had about {_values(medians)}"


def _causes(account: Account) -> Iterator[str]:
    findings = account.findings
    if findings.is_rescaled:
        where = f", first in {findings.non_finite.module}" if findings.non_finite else ""
        yield f"The gradients overflowed at fp16's loss scale{where}, so the run skipped the update and lowered it."
        yield "That does no harm. The norms here are from a lower scale."
    elif found := findings.non_finite:
        what, given = ("gradient", "gradient that it got") if found.is_gradient else ("output", "input")
        yield f"The first {what} that is not finite is that of {found.module}."
        if found.was_given:
            source = "the loss" if found.is_gradient else "the data"
            yield f"The {given} was not finite either, so look at {source}, or at the code between modules."
    elif not findings.step.is_finite:
        yield "No module's output or gradient is the first that is not finite, so look at the loss."
    if suspects := findings.suspects:
        blame = "These samples account for it:" if suspects[1:] else "This sample accounts for it:"
        yield blame if findings.high else "That is no clear spike, but a sample stands out:"
        yield from (f"  {sample}" for sample in suspects)
        if without := findings.without_suspects:
            yield f"With ordinary samples in {'their' if suspects[1:] else 'its'} place: {_values(without)}"
    elif not findings.high:
        yield "That is no spike, so no sample is to blame."
    else:
        yield "No single sample is to blame."
        if rise := _lr_rise(account):
            yield "The lr rose from {:.3g} to {:.3g} at step {}.".format(*rise)
        if earlier := [step for step in _recent_spikes(account) if step < account.step]:
            yield f"The weights may still show the spike of step {earlier[-1]}. Replay that one."
        for stretch in account.history.stretches:
            if stretch.changes and 0 < account.step - stretch.after <= _RECENT_STEPS:
                yield f"A resume after step {stretch.after} changed {'; '.join(stretch.changes)}."


def _recent_spikes(account: Account) -> list[int]:
    return [step for step in spikes_in(account.lines) if account.step - step <= _RECENT_STEPS]


def _lr_rise(account: Account) -> tuple[float, float, int] | None:
    """The last sudden one among the recent steps: from what, to what, and at which step."""
    key = f"{account.findings.phase}/lr" if account.findings.phase else "lr"
    lines = [line for line in account.lines[-_RECENT_STEPS - 1 :] if line.get(key)]
    rises = [(old[key], new[key], new["step"]) for old, new in pairwise(lines)]
    # The first steps of a warm-up multiply the lr too.
    return next((rise for rise in reversed(rises) if rise[1] > _RAISED_LR * rise[0] and rise[2] > 3), None)


def _samples(account: Account) -> Iterator[str]:
    samples = account.findings.samples
    yield f"{'grad_norm':>10}  {'loss':>10}  Samples with the largest gradients"
    rows = [(own, str(sample)) for sample, own in samples[:_SHOWN]]
    rows += [(samples[len(samples) // 2][1], f"the median of {len(samples)}")] * (len(samples) > _SHOWN)
    for own, name in rows:
        yield f"{own.grad_norm:10.4g}  {own.loss:10.4g}  {name}"


def _parameters(account: Account) -> Iterator[str]:
    norms, before = account.norms, account.norms_before
    yield f"{'grad_norm':>10}  {'update':>10}  Parameters whose gradients " + ("grew most" if before else "are largest")
    names = [*norms]
    # A norm times its growth, so that neither the largest tensors nor the idle ones always lead.
    now, then = ([own.get(name, (1.0,))[0] for name in names] for own in (norms, before))
    scores = [new * new / (old + new / 1000 or 1.0) for new, old in zip(now, then, strict=True)]
    for place in largest_first(scores)[:_SHOWN]:
        name = names[place]
        earlier = "  (the step before: {:.4g}, {:.4g})".format(*before[name]) if name in before else ""
        yield f"{norms[name][0]:10.4g}  {norms[name][1]:10.4g}  {name}{earlier}"


def _way_on(account: Account) -> Iterator[str]:
    findings, gap, settings = account.findings, account.verdict.gap, account.branch
    if gap and not account.reproduced:
        yield f"To go on from before step {gap.step}, as it is computed here:"
        settings = {key: value for key, value in replace(account, step=gap.step).branch.items() if key != "skip.steps"}
    elif findings.is_rescaled or not (findings.suspects or findings.high):
        return
    elif account.lines[-1].get("skipped") and findings.step.is_finite:
        yield "The run skipped this step's update."
        return
    elif findings.suspects:
        yield "To go on without this step:"
    elif account.lines[_RECENT_STEPS:] and not _recent_spikes(account):
        yield "The rise is too small for the run to mark it as a spike."
        return
    else:
        yield "If the run recovered, do nothing. Else lower the lr or clip the gradients, from an earlier resume.step."
        yield "To go on without this step alone:"
    if later := replace(account, step=settings["resume.step"] + 1).later_changes:
        yield f"(That has the run's newest settings from there on: {'; '.join(later)}.)"
    parent = settings["resume.path"]
    settings = {"run_dir": f"{parent}-{settings['resume.step']}"} | settings
    if "task" in account.history.stretches[-1].settings:
        words = [f"{key}={_as_override(value)}" for key, value in settings.items()]
        yield f"  {shlex.join(['samerun', 'train', f'{parent}/config.yaml', *words])}"
        return
    yield f"  samerun.Config(..., {', '.join(f'{key}={value!r}' for key, value in nested(settings).items())})"


def _as_override(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))


def _values(measure: Measure) -> str:
    return f"loss {measure.loss:.4g}, grad_norm {measure.grad_norm:.4g}."
