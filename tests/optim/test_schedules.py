"""What holds for every schedule, and durations in every unit."""

import inspect
import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from timm.scheduler import create_scheduler_v2

import samerun
from samerun.config import recipe
from samerun.config.duration import Clock
from samerun.optim.schedules import make_curve
from tests.optim.probes import logged_values, tiny_task

FALLING = ["cosine", "linear", "exponential", "cos", "lin", "lin0", "lin00", "lin0.3", "exp"]
TIMM = ["constant", "cosine", "tanh", "poly", "step", "multistep", "wsd", "rsqrt"]


def shares(steps, **schedule):
    curve = make_curve(recipe.Schedule(**schedule), Clock(f"{steps} steps", "4 steps", 1, None, None), 1.0)
    return [curve(t) for t in range(steps)]


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(st.sampled_from(FALLING), st.integers(1, 40), st.floats(0, 1), st.floats(1e-9, 1), st.data())
def test_lr_rises_from_start_to_the_peak_and_falls_to_end(name, steps, start, end, data):
    warmup = data.draw(st.integers(0, steps))
    hold = {"hold": data.draw(st.floats(0, 0.99))} if name in FALLING[:3] else {}
    values = shares(steps, name=name, warmup=f"{warmup} steps", start=start, end=end, **hold)

    assert all(0 <= value <= 1 + 1e-15 for value in values)
    assert values[0] == pytest.approx(start if warmup else 1)
    assert all(a <= b + 1e-15 for a, b in itertools.pairwise(values[: warmup + 1]))
    assert all(a >= b - 1e-15 for a, b in itertools.pairwise(values[warmup:]))
    assert warmup == steps or values[warmup] == pytest.approx(1)
    assert warmup >= steps - 1 or values[-1] == pytest.approx(end)


@pytest.mark.parametrize("name", TIMM)
def test_timm_schedule_on_the_shortest_runs_is_sound_or_refused(name):
    for steps, warmup in (1, 0), (1, 1), (2, 1), (5, 5):
        try:
            values = shares(steps, name=f"timm/{name}", warmup=f"{warmup} steps")
        except samerun.InputError as error:
            assert f"timm/{name}" in str(error)
        else:
            assert all(0 <= value <= 1 for value in values)


@pytest.mark.parametrize("name", TIMM)
def test_timm_argument_is_refused_exactly_where_timm_ignores_it(name):
    tried = {
        **{"decay_epochs": 3, "decay_milestones": [2], "decay_rate": 0.5, "decay_fn": "cosine", "k_decay": 2.0},
        **{"cooldown_epochs": 2, "patience_epochs": 1, "plateau_mode": "min", "stable_timescale": 2.0},
        **{"min_lr": 0.1, "cycle_limit": 3, "cycle_mul": 2.0, "cycle_decay": 0.5, "warmup_prefix": True},
        **{"noise": 0.5, "noise_pct": 0.1, "noise_std": 0.1, "noise_seed": 1},
    }
    ours = {"sched": name, "num_epochs": 10, "warmup_epochs": 1, "step_on_epochs": False, "updates_per_epoch": 4}
    assert {*tried, *ours, "optimizer", "warmup_lr"} == set(inspect.signature(create_scheduler_v2).parameters)

    def timms(**arguments):
        """Far past the end of the run, where cycles and the default milestones lie."""
        optimizer = torch.optim.SGD([torch.zeros(())], lr=1.0)
        scheduler, _ = create_scheduler_v2(optimizer, warmup_lr=0.005, **ours, **arguments)
        return [scheduler.step_update(t) or optimizer.param_groups[0]["lr"] for t in range(400)]

    plain = timms()
    for key, value in tried.items():
        schedule, expected = {"name": f"timm/{name}", "warmup": "1 interval"}, timms(**{key: value})
        if expected == plain and (name, key) != ("constant", "warmup_prefix"):
            with pytest.raises(samerun.InputError, match=f"schedule.args.{key} has no effect"):
                shares(40, args={key: value}, **schedule)
        else:
            assert shares(40, args={key: value}, **schedule) == pytest.approx(expected[:40], rel=1e-12)


@pytest.mark.parametrize(
    ("duration", "warmup"),
    [
        ("10 steps", "3 steps"),
        ("4 epochs", "1 epoch"),
        ("37 samples", "9 samples"),
        ("0.28k tokens", "84 tokens"),
        ("5 intervals", "1.5 intervals"),
        ("10 Steps", "21%"),
    ],
)
def test_durations_in_every_unit_round_up_to_whole_steps(duration, warmup):
    values = logged_values(
        tiny_task(tokens_per_sample=7),
        duration=duration,
        interval="8 samples",
        batch={"size": 4},
        optimizer={"lr": 3.0},
        schedule={"warmup": warmup, "start": 0},
    )
    assert values["lr"] == pytest.approx([0, 1, 2, *[3] * 7])


def test_run_of_one_step_is_at_the_peak():
    values = logged_values(duration="1 step", schedule={"name": "cosine", "weight_decay_end": 0, "beta2_power": 0.8})
    assert (values["lr"], values["weight_decay"], values["beta2"]) == ([0.01], [0.1], [0.999])
