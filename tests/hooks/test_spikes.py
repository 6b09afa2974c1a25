"""Which steps are marked as spikes, and what the progress output and the errors say of them."""

import math
import random
import re

import pytest
import torch

import samerun
from samerun.config.schema import FileConfig
from samerun.log.spikes import rise, spikes_in
from tests.hooks.test_divergence import HEALTHY, curve
from tests.optim.probes import tiny_task
from tests.optim.test_skip_settings import noisy


def lines_of(losses, norms=None, prefix="", **others):
    values = zip(losses, norms or noisy(len(losses), seed=99), strict=True)
    return [
        {"step": step, f"{prefix}loss": loss, f"{prefix}grad_norm": norm, f"{prefix}skipped": False, **others}
        for step, (loss, norm) in enumerate(values, 1)
    ]


def changed(values, changes):
    return [changes.get(step, value) for step, value in enumerate(values, 1)]


def test_rise_is_in_standard_deviations_whatever_the_outliers_and_the_trend():
    assert rise(noisy(7), 100.0) is None and rise([math.nan] * 50, 1.0) is None
    for seed in range(20):
        values = noisy(200, seed=seed)
        assert 7 < rise(values, 2.0) < 13
        assert 6 < rise(changed(values, {150: 1e9, 160: math.nan, 198: 1e9}), 2.0) < 13
        assert 6 < rise([value + (200 - step) / 100 for step, value in enumerate(values)], 2.0) < 13
    assert rise([0.0] * 20, 0.0) == 0 and rise([1.0] * 20, math.nan) == math.inf


@pytest.mark.parametrize("kind", HEALTHY)
def test_healthy_curve_has_no_marks(kind):
    assert [spikes_in(lines_of(curve(kind, 500, seed))) for seed in range(5)] == [[]] * 5


def test_heavy_tails_and_a_warm_up_are_rarely_marked():
    draw = random.Random(0)
    assert len(spikes_in(lines_of([draw.expovariate(1) ** 2 for _ in range(5000)]))) <= 5
    assert spikes_in(lines_of(noisy(300), [step * norm for step, norm in enumerate(noisy(300, seed=1), 1)])) == []


@pytest.mark.parametrize("prefix", ["", "critic/"])
def test_spike_is_marked_once_where_it_begins_and_hides_no_later_one(prefix):
    losses = changed(curve("language model", 400), {12: 1e3, 100: 1e6, 101: 9.0, 103: 1e7, 120: 6.0})
    losses = changed(losses, dict.fromkeys(range(200, 240)) | dict.fromkeys(range(300, 401), 8.0))
    assert spikes_in(lines_of(losses, changed(noisy(400), {50: 5.0}), prefix)) == [12, 50, 100, 120, 200, 300]


def test_a_spike_that_comes_too_early_to_be_marked_hides_no_later_one():
    assert spikes_in(lines_of(changed(noisy(200), dict.fromkeys((2, 22, 48, 130), 400.0)))) == [22, 48, 130]


def test_overflows_of_fp16_listed_steps_and_evaluations_are_not_marked():
    losses, norms = changed(noisy(60), {40: None}), changed(noisy(60), {1: None, 2: None, 20: None, 40: None})
    assert spikes_in(lines_of(losses, norms)) == [1, 20, 40]
    assert spikes_in([*lines_of(losses, norms, loss_scale=2.0), {"step": 60, "val/loss": None}]) == [40]
    assert spikes_in(lines_of(losses, norms), is_listed=lambda step: step > 10) == [1]


def fit(factors, steps=40, kind=samerun.Config, **settings):
    def loss(model, _):
        return (model.weight - model.weight.detach() + 1 + torch.rand(()) / 10).sum() * factors(samerun.current().step)

    samerun.Trainer(tiny_task(loss=loss), kind(duration=f"{steps} steps", batch={"size": 1}, **settings)).fit()


def notes(capsys):
    return re.findall(r"Spike.*", capsys.readouterr().out)


def test_progress_names_the_command_that_explains_each_spike(capsys, tmp_path):
    def factors(step):
        return {15: math.nan, 26: math.nan, 37: 100}.get(step, 1)

    fit(factors, skip={"steps": [26]})
    first, second = notes(capsys)
    assert first == "Spike at step 15: loss is not finite." and re.fullmatch(r"Spike at step 37: loss is 1..\.", second)
    fit(factors, run_dir=tmp_path / "python")
    assert notes(capsys)[-1] == f"{second} To explain it: trainer.replay(37)"
    fit(factors, kind=FileConfig, task="some.py:task", run_dir=tmp_path / "a b")
    assert notes(capsys)[-1] == f"{second} To explain it: samerun replay '{tmp_path}/a b' --step 37"


def test_spike_right_after_a_resume_is_marked_and_an_earlier_one_is_not_again(capsys, tmp_path):
    for stop, spike in (30, 15), (40, 31):
        fit(lambda step: 100 if step in (15, 31) else 1, run_dir=tmp_path, stop_after=f"{stop} steps")
        (note,) = notes(capsys)
        assert note.startswith(f"Spike at step {spike}:")


def test_many_spikes_do_not_flood_the_output(capsys):
    fit(lambda step: math.nan if step % 10 == 0 else 1, steps=150)
    *printed, rest = notes(capsys)
    assert len(printed) == 10 and rest.startswith("Spikes that were not printed: 5.")


def test_way_back_from_max_skipped_works(tmp_path):
    def trainer(lr_at_7, **settings):
        def scheduler(optimizer):
            return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda done: lr_at_7 if done == 6 else 1)

        task = tiny_task(loss=lambda model, _: model.weight.square().sum(), scheduler=scheduler)
        return samerun.Trainer(task, samerun.Config(duration="20 steps", batch={"size": 1}, max_skipped=3, **settings))

    with pytest.raises(samerun.TrainingError, match=r"trainer.replay\(8\)") as caught:
        trainer(math.inf, run_dir=tmp_path / "run").fit()
    path, step = re.search(r"resume.path=(\S+) resume.step=(\d+)", str(caught.value)).groups()
    back = trainer(math.inf, run_dir=tmp_path / "back", resume={"path": path, "step": int(step)}, skip={"steps": [7]})
    back.fit()
    assert back.step == 20 and back.weights()["weight"].isfinite().all()
