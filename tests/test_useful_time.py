"""The calculation in benchmarks/useful_time.py."""

import random

import pytest

from benchmarks import useful_time as model


@pytest.mark.parametrize("rescued_share", [0, model.RESCUED_SHARE])
def test_no_interval_is_better_than_the_best(rescued_share):
    best = model.useful_share(16_000, 600, None, rescued_share)
    assert max(model.useful_share(16_000, 600, every, rescued_share) for every in range(10, 4000, 10)) < best + 1e-4


@pytest.mark.parametrize("rescued_share", [0, model.RESCUED_SHARE])
def test_the_formula_agrees_with_a_simulated_run(rescued_share):
    chance, elapsed, kept, interval = random.Random(0), 0.0, 0.0, 600
    training_share = 1 - model.BLOCKED_SHARE_OF_A_WRITE * model.WRITE / interval
    for _ in range(20_000):
        # The published rate is by the clock, so it counts the time between two launches too.
        period = chance.uniform(0.5, 1.5) * model.GPU_SECONDS_A_FAILURE / 16_000
        trained = period - model.RESTART - 600 * (chance.random() < model.SILENT_SHARE)
        trained -= model.RESCUE_BEYOND_A_WRITE * bool(rescued_share)
        unit = model.STEP if chance.random() < rescued_share else interval
        elapsed, kept = elapsed + period, kept + (trained - model.WRITE) // unit * unit * training_share
    assert kept / elapsed == pytest.approx(model.useful_share(16_000, 600, interval, rescued_share), abs=5e-4)
