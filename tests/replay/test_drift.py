"""The rule that tells a cause from rounding, on made-up logs and on pairs of plain PyTorch loops."""

import math
import random

import pytest
import torch
from torch import nn
from torch.nn import functional

from samerun.log.drift import EPSILONS, Drift, Gap


def line(step, **values):
    return {"step": step, "samples": 8 * step, "loss": 2.0, "lr": 0.1, "grad_norm": 0.5, "skipped": False} | values


def follow(first, second, dtype="float32", reactive=()):
    drift = Drift(dtype)
    drift.reactive = reactive
    for pair in zip(first, second, strict=True):
        drift.add(*pair)
    return drift


def plain_log(seed, micro_batches, steps, lr, dtype=torch.float32, after_step=lambda step, model: None):
    """Two numbers of micro-batches sum in two orders, as two layouts do."""
    torch.manual_seed(seed)
    inputs = torch.randn(512, 8, dtype=dtype)
    targets = (inputs[:, :4] * inputs[:, 4:] + 0.3 * torch.randn(512, 4, dtype=dtype)).argmax(1)
    model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 4)).to(dtype)
    optimizer, lines = torch.optim.SGD(model.parameters(), lr, momentum=0.9), []
    for step in range(1, steps + 1):
        optimizer.zero_grad()
        loss = 0.0
        for rows in torch.randint(512, (24,)).chunk(micro_batches):
            part = functional.cross_entropy(model(inputs[rows]), targets[rows]) / micro_batches
            part.backward()
            loss += part.item()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 5.0).item()
        optimizer.step()
        lines.append(line(step, loss=loss, grad_norm=norm))
        with torch.no_grad():
            after_step(step, model)
    return lines


@pytest.mark.parametrize("seed", [0, pytest.param(1, marks=pytest.mark.lengthy)])
def test_rounding_that_grows_until_the_curves_part_is_no_difference(seed):
    first, second = (plain_log(seed, micro_batches, 700, lr=0.15) for micro_batches in (1, 2))
    assert max(abs(a["loss"] / b["loss"] - 1) for a, b in zip(first, second, strict=True)) > 0.2
    drift = follow(first, second)
    assert drift.first_beyond is None
    assert drift.first_unequal.step < 10 < 100 < drift.blind_from


@pytest.mark.parametrize(("dtype", "by"), [("float32", 1e-2), ("float64", 1e-4)])
@pytest.mark.parametrize("seed", range(3))
def test_one_changed_weight_shows_in_the_next_step(seed, dtype, by):
    def change(step, model):
        model[4].bias[0] += by * (step == 12)

    first = plain_log(seed, 1, 20, 0.1, getattr(torch, dtype))
    drift = follow(first, plain_log(seed, 3, 20, 0.1, getattr(torch, dtype), change), dtype)
    assert (drift.first_beyond.step, drift.first_beyond.value) == (13, first[12]["loss"])


@pytest.mark.parametrize("dtype", EPSILONS)
def test_gradual_growth_passes_and_a_jump_is_found_in_either_order(dtype):
    rng = random.Random(0)
    for _ in range(50):
        rate, at = rng.uniform(1.01, 2), rng.randint(1, 6)
        widths = [min(EPSILONS[dtype] / 10 * rate**step, 1.0) * rng.uniform(0.3, 1) for step in range(200)]
        first = [line(step) for step in range(1, 201)]
        second = [line(s, loss=2 * math.exp(w), grad_norm=0.5 * math.exp(-w)) for s, w in enumerate(widths, 1)]
        assert follow(first, second, dtype).first_beyond is follow(second, first, dtype).first_beyond is None
        second[at - 1]["loss"] = 3.0
        assert follow(first, second, dtype).first_beyond == Gap(at, "loss", 2.0, 3.0)
        assert follow(second, first, dtype).first_beyond == Gap(at, "loss", 3.0, 2.0)


@pytest.mark.parametrize(
    "values",
    [{"lr": 0.101}, {"samples": 9}, {"skipped": True}, {"loss": None}, {"grad_norm": None}, {"grad_norm": 1.0}],
    ids=str,
)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_what_rounding_cannot_do(values, dtype):
    ((name, value),) = values.items()
    assert follow([line(1)], [line(1, **values)], dtype).first_beyond == Gap(1, name, line(1)[name], value)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"top1": 0.25}, {"top1": 0.375}),
        ({"update_norm": 0.01}, {"update_norm": 0.02}),
        ({"lr": 0.1}, {"lr": math.nextafter(0.1, 1)}),
        ({"loss": 3e-9}, {"loss": -2e-8}),
        ({"grad_norm": 0.5}, {"grad_norm": 0.502}),
    ],
    ids=str,
)
def test_what_rounding_can_do(first, second):
    drift = follow([line(1, **first)], [line(1, **second)])
    assert drift.first_unequal.name in first
    assert drift.first_beyond is drift.blind_from is None


def test_timing_and_values_that_one_line_lacks_do_not_count():
    first, second = line(1, own=1.0, loss=None), line(1, loss=None)
    assert follow([first | {"speed/flops": 1.0}], [second | {"speed/flops": 2.0}]).first_unequal is None


def test_a_blind_comparison_passes_a_spike_but_not_a_schedule():
    first = [line(step) for step in range(1, 41)]
    second = [line(step, loss=2 + min(1e-7 * 2**step, 1)) for step in range(1, 41)]
    second[34]["loss"], second[35]["loss"], second[38]["lr"] = 500.0, None, 0.2
    drift = follow(first, second)
    assert drift.blind_from < 30
    assert drift.first_beyond == Gap(39, "lr", 0.1, 0.2)


def test_an_overflow_that_lowers_one_loss_scale_ends_the_comparison():
    first = [line(step, loss_scale=1024.0) for step in (1, 2)]
    second = [line(1, grad_norm=None, skipped=True, loss_scale=1024.0), line(2, loss=2.5, loss_scale=512.0)]
    drift = follow(first, second, "float16")
    assert (drift.first_beyond, drift.blind_from) == (None, 2)


def test_a_choice_that_follows_the_results_may_be_tipped():
    drift = follow([line(1), line(2)], [line(1, lr=0.01), line(2, lr=0.01, loss=3.0)], reactive=["lr"])
    assert (drift.first_beyond, drift.blind_from) == (None, 2)


def test_a_later_phase_follows_the_flips_of_an_earlier_one():
    def phases(norm, loss):
        return {"step": 1, "loss": loss, "a/loss": 1.0, "a/grad_norm": norm, "b/loss": loss, "b/grad_norm": 1.0}

    assert follow([phases(1.0, 1.0)], [phases(1.005, 1.001)]).first_beyond is None
    assert follow([phases(1.0, 1.0)], [phases(1.0, 1.001)]).first_beyond.name == "b/loss"


def test_an_evaluation_counts_only_if_it_is_far_off():
    assert follow([{"step": 5, "val/loss": 1.0}], [{"step": 5, "val/loss": 1.02}]).first_beyond is None
    assert follow([{"step": 5, "val/loss": 1.0}], [{"step": 5, "val/loss": 1.5}]).first_beyond.step == 5


def test_a_gap_prints_the_digits_that_differ():
    assert str(Gap(3, "loss", 1.00000012, 1.00000024)) == "loss is 1.0000001 against 1.0000002 at step 3"
    assert str(Gap(3, "loss", 2.123456789, None)) == "loss is 2.1235 against not finite at step 3"
    assert str(Gap(3, "skipped", False, True)) == "skipped is false against true at step 3"
