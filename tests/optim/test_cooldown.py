"""`schedule.cooldown`: its values, and cooling a run down by a resume or a branch."""

import pytest
import torch
from torch.optim.lr_scheduler import LambdaLR, StepLR

import samerun
from samerun.checkpoint.store import Store
from samerun.tools.plan.text import describe_plan
from tests import toys
from tests.optim.probes import logged_values, tiny_task
from tests.runs import DEFAULTS, assert_weights, logged, make_trainer, train

WARM = {"warmup": "2 steps"}
COOLED = {"duration": "12 steps", "schedule": WARM | {"cooldown": "4 steps"}}


def lrs(task=None, **schedule):
    return logged_values(task, duration="10 steps", optimizer={"lr": 2.0}, schedule=schedule)["lr"]


def steps_of(run_dir):
    """A run that is extended has also measured its update, and has evaluated, where it once ended."""
    return [line | {"update_norm": None} for line in logged(run_dir) if "loss" in line]


def test_it_gives_the_weights_of_a_plain_loop():
    task, model = toys.tied_task(), toys.seeded(toys.TiedModel)
    optimizer = torch.optim.AdamW(toys.decay_groups(model, 0.1), lr=0.01)
    scheduler = LambdaLR(optimizer, lambda t: min(1, (7 - t) / 4))
    toys.plain_loop(model, toys.whole_batches(task.train_data, 12, 8), optimizer, after_step=scheduler.step)
    result = train(task, duration="8 steps", schedule={"cooldown": "50%"}, data={"shuffle": False})
    assert_weights(result.weights, model.state_dict(), 1e-12)


@pytest.mark.parametrize(
    ("schedule", "scheduler"),
    [
        (WARM, None),
        ({"name": "cosine"}, None),
        ({"name": "exponential"}, None),
        ({"name": "timm/cosine"} | WARM, None),
        ({}, lambda optimizer: StepLR(optimizer, 2, 0.9)),
    ],
)
def test_it_falls_to_0_in_equal_steps_from_what_any_schedule_gave(schedule, scheduler):
    task = tiny_task(scheduler=scheduler)
    plain, cooled = lrs(task, **schedule), lrs(task, cooldown="4 steps", **schedule)
    assert cooled[:6] == plain[:6]
    assert cooled[6:] == pytest.approx([plain[5] * left / 4 for left in (3, 2, 1, 0)], abs=0)


def test_the_end_is_a_fraction_of_the_peak_and_never_raises_the_lr():
    assert lrs(cooldown="3 steps", end=0.25)[-4:] == pytest.approx([2, 1.5, 1, 0.5])
    assert lrs(cooldown="100%") == pytest.approx([left / 5 for left in reversed(range(10))])
    assert lrs(cooldown="0 steps", end=0.25) == [2] * 10
    low = tiny_task(scheduler=lambda optimizer: StepLR(optimizer, 5, 0.1))
    assert lrs(low, cooldown="3 steps", end=0.5)[-4:] == pytest.approx([0.2] * 4)


def test_a_plateau_lowers_the_lr_only_before_it():
    task = tiny_task(val_data=range(2), loss=lambda model, _: 0 * model.weight.sum())
    schedule = {"plateau": {"patience": 0, "factor": 0.5}, "cooldown": "4 steps"}
    values = logged_values(task, duration="9 steps", optimizer={"lr": 8}, schedule=schedule, eval={"every": "2 steps"})
    assert values["lr"] == [8, 8, 8, 8, 4, 3, 2, 1, 0]


@pytest.mark.parametrize(
    ("schedule", "message"),
    [
        ({"cooldown": "11 steps"}, "is 11 steps, but the whole run has 10.\nShorten it"),
        ({"cooldown": "90%"} | WARM, "is 9 steps, but the whole run has only 8 after its warm-up of 2"),
    ],
)
def test_one_that_does_not_fit_is_refused(schedule, message):
    with pytest.raises(samerun.InputError, match=message):
        lrs(**schedule)


def test_the_plan_shows_it():
    text = describe_plan(toys.tied_task(), samerun.Config(**DEFAULTS | {"schedule": {"cooldown": "4 steps"}}))
    assert "constant schedule, cooldown to 0 after step 16" in text
    rows = [line.split()[:2] for line in text.splitlines()]
    assert ["16", "0.01"] in rows and ["18", "0.005"] in rows and ["20", "0"] in rows


@pytest.mark.parametrize(
    "trunk",
    [
        {"duration": "8 steps", "schedule": WARM},
        {"duration": "8 steps", "schedule": WARM | {"end": 0.001}},  # as earlier releases have stored it
        {"duration": "20 steps", "stop_after": "5 steps", "schedule": {"warmup": "10%"}},
        {"duration": "20 steps", "stop_after": "8 steps", "schedule": WARM | {"cooldown": "10%", "end": 0.5}},
    ],
)
def test_a_resume_cools_a_run_down_as_if_it_had_been_planned(tmp_path, trunk):
    task = toys.tied_task(randomness=True)
    train(task, run_dir=tmp_path / "resumed", **trunk)
    train(task, run_dir=tmp_path / "resumed", stop_after="10 steps", **COOLED)
    resumed, planned = (train(task, run_dir=tmp_path / name, **COOLED) for name in ("resumed", "planned"))
    assert_weights(resumed.weights, planned.weights)
    assert steps_of(tmp_path / "resumed") == steps_of(tmp_path / "planned")


def test_a_cooldown_in_data_begins_where_the_shorter_run_has_ended(tmp_path):
    """An epoch is 4 1/6 steps, so one takes 5, and two take 9."""
    train(toys.tied_task(), run_dir=tmp_path, duration="1 epoch")
    cooled = train(toys.tied_task(), run_dir=tmp_path, duration="2 epochs", schedule={"cooldown": "1 epoch"})
    assert [line["lr"] for line in cooled.lines if "lr" in line] == pytest.approx([0.0075, 0.005, 0.0025, 0])


@pytest.mark.parametrize("layout", ["single", pytest.param("fsdp=2", marks=pytest.mark.slow)])
def test_a_branch_from_a_milestone_is_the_run_that_had_the_cooldown(tmp_path, layout):
    task, trunk = toys.tied_task(randomness=True), tmp_path / "trunk"
    settings = {"layout": layout, "precision": "bf16", "eval": {"at_start": True}}
    train(task, run_dir=trunk, schedule=WARM, checkpoint={"keep": 1, "keep_every": "8 steps"}, **settings)
    branch = train(task, run_dir=tmp_path / "branch", resume={"path": Store(trunk).path(8)}, **COOLED, **settings)
    planned = train(task, run_dir=tmp_path / "planned", **COOLED, **settings)
    assert_weights(branch.weights, planned.weights)
    assert logged(tmp_path / "branch") == logged(tmp_path / "planned")


def test_steps_before_and_in_an_added_cooldown_are_replayed(tmp_path):
    train(toys.tied_task(), run_dir=tmp_path, duration="8 steps", schedule=WARM)
    trainer = make_trainer(toys.tied_task(), run_dir=tmp_path, checkpoint={"keep": 1}, **COOLED)
    trainer.fit()
    assert trainer.replay(10)["same_bits"]


def test_one_that_would_rewrite_the_past_is_refused_with_ways_that_work(tmp_path):
    task, trunk = toys.tied_task(), tmp_path / "trunk"
    train(task, run_dir=trunk, duration="10 steps", schedule=WARM)
    with pytest.raises(samerun.InputError, match=r"(?s)lr of step 9, which is done.*after step 10.*resume.step=8\."):
        train(task, run_dir=trunk, **COOLED)
    with pytest.raises(samerun.InputError, match="would end at step 9, but step 10 is done"):
        train(task, run_dir=trunk, **COOLED | {"duration": "9 steps"})
    branch = train(task, run_dir=tmp_path / "branch", resume={"path": trunk, "step": 8}, **COOLED)
    assert_weights(branch.weights, train(task, **COOLED).weights)

    assert train(task, run_dir=trunk, **COOLED | {"duration": "14 steps"}).step == 14
    with pytest.raises(samerun.InputError, match=r"lr of step 11, which is done.\nTo branch .*resume.step=10\."):
        train(task, run_dir=trunk, **COOLED | {"duration": "20 steps"})
    accepted = {"resume": {"accept_changes": ["duration"]}, "duration": "15 steps"}
    assert train(task, run_dir=trunk, **COOLED | accepted).step == 15


@pytest.mark.parametrize(
    ("schedule", "optimizer", "message"),
    [
        ({"warmup": "25%"}, {}, 'set schedule.warmup="2 steps"'),
        ({"name": "cosine"}, {}, "The schedule cosine follows duration"),
        ({"weight_decay_end": 0.5}, {}, "weight_decay_end is measured against the whole run"),
        ({}, {"groups": [{"match": "norm.*", "start": "25%"}]}, "optimizer.groups is measured against the whole run"),
    ],
)
def test_another_duration_is_refused_where_the_past_follows_it(tmp_path, schedule, optimizer, message):
    settings = {"run_dir": tmp_path, "optimizer": optimizer}
    train(toys.tied_task(), duration="8 steps", stop_after="4 steps", schedule=schedule, **settings)
    cooled = {"schedule": schedule | {"cooldown": "4 steps"}}
    with pytest.raises(samerun.InputError, match=message):
        train(toys.tied_task(), duration="12 steps", **cooled, **settings)
    assert train(toys.tied_task(), duration="8 steps", **cooled, **settings).step == 8


def test_a_cooldown_lets_no_other_change_through(tmp_path):
    train(toys.tied_task(), run_dir=tmp_path, duration="8 steps", schedule=WARM)
    with pytest.raises(samerun.InputError, match=r"or to \[seed\]"):
        train(toys.tied_task(), run_dir=tmp_path, seed=1, **COOLED)
    with pytest.raises(samerun.InputError, match=r"or to \[duration\]"):
        train(toys.tied_task(), run_dir=tmp_path, duration="12 steps", schedule=WARM)


def test_a_phase_may_have_a_cooldown_of_its_own(tmp_path):
    phases = {
        name: samerun.Phase(lambda model, _: model.weight.sum() + model.bias.sum(), name) for name in ("weight", "bias")
    }
    task = tiny_task(loss=None, phases=phases)
    logged_values(task, run_dir=tmp_path, duration="2 steps")
    cooled = {"bias": {"schedule": {"cooldown": "2 steps"}}}
    values = logged_values(task, run_dir=tmp_path, duration="4 steps", phases=cooled)
    assert (values["weight/lr"], values["bias/lr"]) == ([0.01, 0.01], [0.005, 0])
