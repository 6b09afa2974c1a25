"""The hook points, hook state, early stopping and TensorBoard."""

import math
import socket
import time

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import samerun
from samerun.config import recipe
from samerun.config.schema import Log
from samerun.hooks.dispatch import Hooks
from samerun.optim.schedules import Plateau
from tests import toys
from tests.optim.probes import net_task, tiny_task
from tests.runs import assert_same_run, logged, make_trainer, on_layout, train

MICRO_POINTS = "before_forward", "after_forward", "before_loss", "after_loss", "before_backward", "after_backward"
RUN_POINTS = "on_start", "after_step", "after_eval", "after_save", "on_end"


def hook_at(points, listener):
    methods = {point: lambda self, event, point=point: listener(point, event) for point in points}
    return type("Listener", (samerun.Hook,), methods)()


@pytest.mark.parametrize("layout", ["single", "ddp=2"])
def test_points_come_in_order_on_the_ranks_that_do_the_work(layout, tmp_path):
    def run():
        calls = []

        def listen(point, event):
            calls.append((point, event.step, event.micro_batch))
            if point == "before_loss":
                assert (event.output.shape, event.target.shape) == ((2, 3), (2,))
            if point == "after_save":
                assert (event.checkpoint / "manifest.json").exists()

        task, hook = net_task(val_data=toys.points(5)), hook_at(MICRO_POINTS + RUN_POINTS, listen)
        settings = {"duration": "2 steps", "batch": {"size": 6, "micro": 2}, "run_dir": tmp_path}
        trainer = make_trainer(task, [hook], layout=layout, **settings)
        for step in trainer.steps():
            calls.append(("yield", step.number, None))
        return calls

    dealt = []
    for calls in on_layout(layout, run):
        micro_batches = [index for point, step, index in calls if (point, step) == ("before_forward", 1)]
        expected = [("on_start", 0, None)]
        for step, points in (1, ["after_step", "yield"]), (2, ["after_step", "after_eval", "after_save", "yield"]):
            expected += [(point, step, index) for index in micro_batches for point in MICRO_POINTS]
            expected += [(point, step, None) for point in points]
        assert calls == [*expected, ("on_end", 2, None)]
        dealt += micro_batches
    assert sorted(dealt) == [0, 1, 2]


def test_hook_that_draws_random_numbers_leaves_the_run_alone():
    task, hook = toys.tied_task(randomness=True), hook_at(MICRO_POINTS + RUN_POINTS, lambda *_: torch.rand(3))
    assert_same_run(train(task, hooks=[hook], duration="2 steps"), train(task, duration="2 steps"))


def test_event_is_read_only():
    hook = hook_at(["after_loss"], lambda _, event: event.terms.__setitem__("loss", None))
    with pytest.raises(AttributeError):
        train(tiny_task(), hooks=[hook])


def test_each_line_reaches_a_hook_once_though_another_listens_to_saves(tmp_path):
    hook = hook_at(["after_save"], lambda *_: None)
    run = train(tiny_task(), hooks=[hook], run_dir=tmp_path, checkpoint={"every": "3 steps"}, stop_after="7 steps")
    assert [line["step"] for line in run.lines] == [1, 2, 3, 4, 5, 6, 7]


class Summer(samerun.Hook):
    def __init__(self, name):
        self.name, self.total = name, torch.zeros((), dtype=torch.float64)

    def after_step(self, event):
        self.total += event.metrics[self.name]

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]


def test_state_of_each_hook_is_saved_and_reaches_every_rank(tmp_path):
    def resume():
        hooks = [Summer("loss"), Summer("lr")]
        make_trainer(tiny_task(), hooks, layout="ddp=2", run_dir=tmp_path).fit()
        return [hook.total.item() for hook in hooks]

    train(tiny_task(), hooks=[Summer("loss"), Summer("lr")], run_dir=tmp_path, stop_after="4 steps")
    totals = on_layout("ddp=2", resume)
    assert totals == [pytest.approx([sum(line[name] for line in logged(tmp_path)) for name in ("loss", "lr")])] * 2


@pytest.mark.parametrize("layout", ["single", "ddp=2"])
def test_state_that_no_save_could_hold_is_refused_after_the_first_step(layout, tmp_path):
    class Late(samerun.Hook):
        def after_step(self, event):
            self.state = {"file": tmp_path}

        def state_dict(self):
            return self.state

        def load_state_dict(self, state):
            self.state = state

    def run():
        trainer = make_trainer(net_task(), [Late()], layout=layout, run_dir=tmp_path)
        with pytest.raises(samerun.InputError, match=r"hooks/Late\.0/file is a PosixPath"):
            trainer.fit()
        return trainer.step

    assert set(on_layout(layout, run)) == {1}


def test_hooks_that_cannot_work_are_named():
    class Forgetful(samerun.Hook):
        def state_dict(self):
            return {"calls": 1}

    with pytest.raises(samerun.InputError, match="no load_state_dict"):
        make_trainer(tiny_task(), [Forgetful()])
    with pytest.raises(samerun.InputError, match="must be an instance"):
        make_trainer(tiny_task(), [Summer])
    with pytest.raises(samerun.InputError, match=r"Listener has no effect.*The points are .* after_step,"):
        make_trainer(tiny_task(), [hook_at(["report"], print)])


@pytest.mark.parametrize(
    ("name", "hint"),
    [
        ("after_steps", "Did you mean after_step"),
        ("afterEval", "Did you mean after_eval"),
        ("statedict", "Did you mean state_dict"),
        ("before_step", "The points are"),
        ("after_evaluation", "The points are"),
        ("on_train_epoch_end", "The points are"),
    ],
)
def test_misspelt_hook_point_is_refused(name, hint):
    with pytest.raises(samerun.InputError, match=rf"(?s)Listener\.{name} is no hook point.*{hint}.*name it _{name}"):
        make_trainer(tiny_task(), [hook_at(["on_start", name], print)])
    make_trainer(tiny_task(), [hook_at(["on_start", f"_{name}"], print)])


@pytest.mark.filterwarnings("error")
def test_helper_methods_and_a_hook_that_only_has_state_are_let_through():
    class OtherTrainersCallback:
        def on_train_end(self, trainer): ...

    class Helped(samerun.Hook, OtherTrainersCallback):
        def after_step(self, event):
            self.steps = [self.after_warmup(event) for _ in range(1)]

        def after_warmup(self, event):
            return event.step

        def on_cpu(self): ...

        def report(self, event): ...

        def after_evals(self, event): ...

        after_eval = after_evals

    class OnlyState(samerun.Hook):
        def state_dict(self):
            return {"calls": 1}

        def load_state_dict(self, state): ...

    train(tiny_task(), hooks=[hook := Helped(), OnlyState()], duration="2 steps")
    assert hook.steps == [2]


def scripted_run(scores, hook, layout="single", **settings):
    """The weight counts the steps, and the evaluation after step k gives scores[k - 1]. Returns the last step."""

    def model():
        layer = torch.nn.Linear(1, 1)
        torch.nn.init.zeros_(layer.weight)
        return layer

    def loss(model, batch):
        score = torch.tensor(float(scores[round(model.weight.item()) - 1]))
        return {"loss": -model.weight.sum(), "score": score, "top1": score, "aux_loss": score}

    settings |= {"optimizer": {"name": "sgd", "momentum": 0, "lr": 1.0}, "eval": {"every": "1 step"}}
    task = tiny_task(model=model, loss=loss, val_data=range(2))
    return train(task, layout, [hook], duration=f"{len(scores)} steps", **settings).step


@pytest.mark.parametrize(
    ("scores", "arguments", "last_step"),
    [
        ([5, 4, 4, 3, 6, 3, 1, 1], {}, 6),
        ([1, 2, 3, 1, 1, 9, 9], {"mode": "max"}, 5),
        ([9, 8.5, 8.25, 1, 1], {"min_delta": 1}, 3),
        ([5, "nan", "nan", 1, 1], {}, 3),
    ],
)
def test_early_stopping_counts_evaluations_that_do_not_improve(scores, arguments, last_step):
    assert scripted_run(scores, samerun.EarlyStopping("val/aux_loss", patience=2, **arguments)) == last_step


RISING = [1, 2, 3, 4, 1, 1, 9]


def test_early_stopping_takes_its_mode_from_the_name_or_asks():
    assert scripted_run(RISING, samerun.EarlyStopping("val/top1", patience=2)) == 6
    with pytest.raises(samerun.InputError, match=r'which way val/score is better. Give mode="max" or mode="min"'):
        scripted_run(RISING, samerun.EarlyStopping("val/score", patience=2))
    assert scripted_run(RISING, samerun.EarlyStopping("val/score", mode="max", patience=2)) == 6
    assert scripted_run(RISING, samerun.EarlyStopping("val/score", mode="min", patience=2)) == 3


@pytest.mark.parametrize("metric", ["val/top1", "val/score"])
def test_early_stopping_of_a_stored_run_goes_on_with_min(metric, tmp_path):
    for stop_after, last_step in ("2 steps", 2), (None, 3):
        hook = samerun.EarlyStopping(metric, patience=2)
        assert scripted_run(RISING, hook, defaults="v0.1", run_dir=tmp_path, stop_after=stop_after) == last_step


@pytest.mark.parametrize(
    ("plateau", "defaults", "mode"),
    [
        ({"metric": "val/top1"}, "v0.2", "max"),
        ({"metric": "val/aux_loss"}, "v0.2", "min"),
        ({"metric": "val/score", "mode": "max"}, "v0.2", "max"),
        ({"metric": "val/score", "mode": "min"}, "v0.2", "min"),
        ({"metric": "val/top1"}, "v0.1", "min"),
    ],
)
def test_plateau_takes_its_mode_from_the_name(plateau, defaults, mode, tmp_path):
    schedule = {"plateau": plateau | {"patience": 0, "factor": 0.99}}
    scripted_run(RISING, samerun.Progress(quiet=True), schedule=schedule, defaults=defaults, run_dir=tmp_path)
    optimizer, rates = torch.optim.SGD([torch.zeros(())], lr=1.0), []
    rule = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, mode, factor=0.99, patience=0)
    for score in RISING:
        rates.append(optimizer.param_groups[0]["lr"])
        rule.step(score)
    assert [line["lr"] for line in logged(tmp_path) if "lr" in line] == rates


def test_plateau_asks_for_the_mode_of_another_name():
    with pytest.raises(samerun.InputError, match=r"Set schedule\.plateau\.mode to max or min"):
        scripted_run(RISING, samerun.Progress(quiet=True), schedule={"plateau": {"metric": "val/score"}})


def test_scores_that_are_forgotten_do_not_decide():
    hooks = Hooks([samerun.EarlyStopping("val/top1", patience=2)], Log(), None)
    hooks.load_state_dict({"EarlyStopping.0": {"watched": ["val/top1", -1], "best": 0.9, "misses": 1}})
    hooks.forget_scores()
    assert hooks.state_dict() == {"EarlyStopping.0": {"watched": ["val/top1", -1], "best": -math.inf, "misses": 0}}

    plateau = Plateau(recipe.Plateau(mode="min", factor=0.5, patience=1))
    for loss in 1, 2, 2, 2:
        plateau.observe({"val/loss": loss})
    plateau.forget_scores()
    for loss in 9, 8, 7, 7:
        plateau.observe({"val/loss": loss})
    assert plateau.factor == 0.5


def test_early_stopping_keeps_its_count_across_resumes(tmp_path, caplog):
    def run(layout="single", patience=3, metric="val/score", **settings):
        hook = samerun.EarlyStopping(metric, mode="min", patience=patience)
        return scripted_run([-50, *[2] * 8], hook, layout, run_dir=tmp_path, **settings)

    assert run(stop_after="3 steps") == 3
    assert run("ddp=2") == 4
    assert run() == 4
    assert "val/score has not improved on -50 in 3 evaluations" in caplog.text
    assert run(patience=5) == 6
    assert run(metric="val/loss") == 9


def test_early_stopping_refuses_what_it_cannot_watch():
    with pytest.raises(samerun.InputError, match=r"Set eval\.every"):
        train(tiny_task(), hooks=[samerun.EarlyStopping()])
    with pytest.raises(samerun.InputError, match=r"evaluation gives val/loss, .*Did you mean val/top1"):
        scripted_run([1, 2], samerun.EarlyStopping("val/top5"))
    with pytest.raises(samerun.InputError, match="watches val_loss, but an evaluation's names start with val/"):
        make_trainer(tiny_task(), [samerun.EarlyStopping("val_loss")])
    with pytest.raises(samerun.InputError, match=r"keeps no EMA. Set ema"):
        scripted_run([1, 2], samerun.EarlyStopping("val_ema/loss"))
    assert scripted_run([1, 2], samerun.EarlyStopping("val_ema/loss"), ema={"decay": 0.1}) == 2


def test_tensorboard_keeps_the_steps_of_launches_within_one_second(tmp_path, monkeypatch):
    time.sleep(1 - time.time() % 1)
    for stop, host in enumerate("cba", 1):  # an event file's name has the second, and then the host
        monkeypatch.setattr(socket, "gethostname", lambda host=host: host)
        train(net_task(), run_dir=tmp_path, duration="9 steps", stop_after=f"{stop} steps", log={"tensorboard": True})
    assert [event.step for event in EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("loss")] == [
        1,
        2,
        3,
    ]


def test_tensorboard_shows_the_metrics_file_after_a_crash_and_a_resume(tmp_path):
    def crash(point, event):
        if event.step == 7:
            raise ZeroDivisionError

    task = net_task(val_data=toys.points(5))
    settings = {"duration": "9 steps", "run_dir": tmp_path, "eval": {"every": "2 steps"}}
    settings |= {"log": {"every": "3 steps", "tensorboard": True}, "checkpoint": {"every": "4 steps"}}
    with pytest.raises(ZeroDivisionError):
        train(task, hooks=[hook_at(["after_step"], crash)], **settings)
    train(task, **settings)

    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    for name in "loss", "lr", "grad_norm", "val/loss":
        expected = [(line["step"], torch.tensor(line[name]).item()) for line in logged(tmp_path) if name in line]
        assert [(event.step, event.value) for event in events.Scalars(name)] == expected
