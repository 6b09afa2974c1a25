"""A run that diverges keeps its last good checkpoint, and a healthy one raises no alarm."""

import json
import math
import random

import pytest
import torch
from torch import nn

import samerun
from samerun.log.blow_up import BlowUp
from tests import toys
from tests.checkpoint.cases import checkpoint, steps_in
from tests.runs import logged, make_trainer, on_layout

HEALTHY = {
    "language model": lambda step, draw: 3 + 8 / (1 + step / 10) + draw.gauss(0, 0.1),
    "noisy": lambda step, draw: draw.gauss(1, 0.3),
    "tiny": lambda step, draw: 1e-9 * draw.gauss(1, 0.1),
    "zero": lambda step, draw: 0.0,
    "around zero": lambda step, draw: draw.gauss(0, 50),
    "negative": lambda step, draw: -math.sqrt(step) + draw.gauss(0, 0.5),
    "huge at first": lambda step, draw: 1e6 * 0.8**step + draw.gauss(1, 0.05),
}


def curve(kind, steps, seed=0):
    draw = random.Random(seed)
    return [HEALTHY[kind](step, draw) for step in range(1, steps + 1)]


def watch(losses, resumes_every=None, blow_up=None, start=1):
    """The calm steps after each loss."""
    blow_up, found = blow_up or BlowUp(warns=True), []
    for step, loss in enumerate(losses, start):
        blow_up.observe("main", step, loss if math.isfinite(loss) else None, not math.isfinite(loss))
        found.append(blow_up.healthy_steps)
        if resumes_every and step % resumes_every == 0:
            state, blow_up = json.dumps(blow_up.state_dict()), BlowUp(warns=True)
            blow_up.load_state_dict(json.loads(state))
    return found


@pytest.mark.parametrize("kind", HEALTHY)
def test_healthy_loss_holds_nothing_and_a_lasting_rise_holds_its_start(kind, caplog):
    for seed in range(3):
        losses = curve(kind, 400, seed)
        assert not any(watch(losses)) and not caplog.text
    high = 10 * max(map(abs, losses[-100:])) or 1e-3
    for bad in high, math.nan:
        found = watch(whole := [*losses[:300], *[bad] * 200, *losses[300:]])
        assert found[300:500] == [{300}] * 200 and not found[-1]
        assert watch(whole, resumes_every=7) == found


def test_loss_that_comes_down_but_not_to_its_best_is_named_once_and_held(caplog):
    found = watch([*curve("language model", 300), 134, *[18.6] * 100, *[7] * 100, *[3.3] * 50])
    assert found[300:501] == [{300}] * 201 and not found[-1]
    (record,) = caplog.records
    assert "it was about 3.2" in record.message and "up to step 300, and is 18.6" in record.message


def test_slow_divergence_is_held_from_near_its_start_and_a_later_one_too(caplog):
    rising = [loss * 1.002 ** max(0, step - 300) for step, loss in enumerate(curve("language model", 1500))]
    *found, last = watch([*rising, math.nan])
    (calm,) = found[-1]
    assert calm > 300 and rising[calm - 1] < 1.25 * rising[300]
    assert all(steps == {calm} for steps in found[calm + 16 :])
    assert last == {calm, 1500} and not caplog.text


def test_outliers_and_heavy_tails_raise_no_alarm(caplog):
    draw = random.Random(0)
    found = watch([1e6 if step % 50 == 49 else loss for step, loss in enumerate(curve("noisy", 500))])
    assert [step for step, steps in enumerate(found) if steps] == [*range(49, 500, 50)]
    watch([100 * draw.lognormvariate(0, 2) for _ in range(3000)])
    assert not caplog.text


def test_each_phase_has_its_own_best_and_a_step_without_a_count_tells_nothing():
    blow_up = BlowUp(warns=True)
    for step in range(1, 100):
        blow_up.observe("critic", step, 1000.0 if step < 90 else None, False)
        if step % 5 == 0:
            blow_up.observe("generator", step, 0.1 if step < 80 else 5.0, False)
        assert blow_up.healthy_step == (None if step < 80 else 75)


@pytest.mark.parametrize("is_high", [False, True])
def test_state_of_earlier_releases_goes_on(is_high, caplog):
    blow_up, calm = BlowUp(warns=True), 40 if is_high else 50
    blow_up.load_state_dict({"main": {"first": 3.0, "is_said": False, "is_high": is_high, "calm_step": calm}})
    assert blow_up.healthy_step == (calm if is_high else None)
    found = watch([math.nan, *[18.6] * 50, *[2.9] * 50], blow_up=blow_up, start=51)
    assert found[:51] == [{calm}] * 51 and not found[-1] and not caplog.text


def test_run_stored_without_this_state_holds_the_step_that_it_resumed_from():
    assert watch([math.nan] * 3, start=51) == [{50}] * 3


@pytest.mark.parametrize(
    "settings",
    [{}, pytest.param({"layout": "fsdp=2", "precision": "bf16"}, marks=pytest.mark.slow)],
    ids=["single", "sharded"],
)
def test_weights_that_go_nan_for_good_leave_a_finite_checkpoint(settings, tmp_path):
    def scheduler(optimizer):
        return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda t: math.inf if t == 6 else 1)

    def run():
        task, saving = toys.tied_task(scheduler=scheduler, val_data=None), {"every": "2 steps", "keep": 2}
        for _ in range(2):  # as a job that is restarted
            trainer = make_trainer(task, run_dir=tmp_path, checkpoint=saving, max_skipped=10, **settings | every)
            with pytest.raises(samerun.TrainingError, match="not finite"):
                trainer.fit()
        return make_trainer(task, init={"path": checkpoint(tmp_path, 6)}, **settings).weights()

    every = {"log": {"every": "1 step"}}
    weights = on_layout(settings.get("layout", "single"), run)[0]
    assert steps_in(tmp_path)[:2] == [6, 14]
    assert weights and all(tensor.isfinite().all() for tensor in weights.values())


def classifier(**fields):
    inputs = torch.randn(240, 5, generator=torch.Generator().manual_seed(0))
    return samerun.Task(
        model=lambda: nn.Sequential(nn.Linear(5, 16), nn.ReLU(), nn.Linear(16, 5)),
        train_data=torch.utils.data.TensorDataset(inputs, inputs.argmax(1)),
        criterion=nn.CrossEntropyLoss(),
        **fields,
    )


def test_run_that_blows_up_keeps_a_good_checkpoint_to_go_back_to(tmp_path, caplog):
    def scheduler(optimizer):
        return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda t: 1 if t < 55 else 300 if t < 57 else 1e-3)

    settings = {"duration": "100 steps", "batch": {"size": 60}, "checkpoint": {"every": "10 steps", "keep": 1}}
    for last in 70, 100:
        make_trainer(classifier(scheduler=scheduler), run_dir=tmp_path, stop_after=f"{last} steps", **settings).fit()
    losses = [line["loss"] for line in logged(tmp_path)]
    assert losses[50] < 1 and min(losses[58:]) > 5
    assert "The loss has blown up" in caplog.text and steps_in(tmp_path) == [50, 100]

    caplog.clear()
    back = {"run_dir": tmp_path / "back", "resume": {"path": checkpoint(tmp_path, 50), "accept_changes": True}}
    make_trainer(classifier(scheduler=scheduler), clip={"value": 1}, optimizer={"lr": 1e-5}, **back, **settings).fit()
    assert logged(tmp_path / "back")[-1]["loss"] < 1 and "blown up" not in caplog.text


def test_steps_that_fp16_skips_for_its_scale_are_healthy(tmp_path, caplog):
    task = samerun.Task(
        model=lambda: nn.Linear(5, 3),
        train_data=toys.points(48),
        loss=lambda model, batch: 1000 * model(batch[0].float()).float().square().mean(),
    )
    saving = {"every": "2 steps", "keep": 1}
    make_trainer(task, precision="fp16", run_dir=tmp_path, checkpoint=saving, duration="12 steps").fit()
    assert [line["skipped"] for line in logged(tmp_path)][:3] == [True] * 3
    assert steps_in(tmp_path) == [12] and not caplog.text
