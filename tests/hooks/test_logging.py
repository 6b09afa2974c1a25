"""`event.log`."""

import math

import numpy as np
import pytest
import torch

import samerun
from samerun.checkpoint.store import Store
from tests import toys
from tests.runs import assert_same_run, logged, make_trainer, on_layout, tensor_scalars, train

SCORES = {2: 0.3, 4: 0.9, 6: 0.5, 8: 0.6, 10: 0.95, 12: 0.1, 14: 0.2, 16: 0.3}


class Calling(samerun.Hook):
    def __init__(self, after_step=None, after_eval=None):
        self.calls = {"step": after_step, "eval": after_eval}

    def after_step(self, event):
        return self.calls["step"] and self.calls["step"](event)

    def after_eval(self, event):
        return self.calls["eval"] and self.calls["eval"](event)


def scoring(name):
    return Calling(after_eval=lambda event: event.trainer.rank == 0 and event.log(name, SCORES[event.step]))


@pytest.mark.parametrize(("layout", "name"), [("single", "bleu"), ("ddp=2", "val/bleu")])
def test_a_score_picks_the_best_checkpoint_and_drives_plateau_across_a_resume(layout, name, tmp_path):
    settings = {
        "duration": "16 steps",
        "eval": {"every": "2 steps"},
        "schedule": {"plateau": {"metric": name, "mode": "max", "patience": 1, "factor": 0.5}},
        "checkpoint": {"keep": 1, "best": {"metric": name, "mode": "max", "keep": 2}},
    }

    def launch(stop_after):
        hooks = [scoring(name)]
        make_trainer(toys.tied_task(), hooks, layout=layout, run_dir=tmp_path, stop_after=stop_after, **settings).fit()

    for stop_after in ("7 steps", None):
        on_layout(layout, lambda stop_after=stop_after: launch(stop_after))

    optimizer, lrs = torch.optim.SGD([torch.zeros(())], 0.01), []
    rule = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max", 0.5, 1)
    for score in SCORES.values():
        lrs += [optimizer.param_groups[0]["lr"]] * 2
        rule.step(score)
    lines = logged(tmp_path)
    assert [line["lr"] for line in lines if "lr" in line] == lrs and len(set(lrs)) == 3
    assert {line["step"]: line[name] for line in lines if "val/loss" in line} == SCORES
    assert sorted(Store(tmp_path).steps()) == [4, 10, 16]


def doubling(event):
    event.log("twice", 2 * event.metrics["loss"])
    event.log("odd", np.float32("nan") if event.step % 2 else False)


@pytest.mark.parametrize("as_on_a_gpu", [False, True])
def test_values_join_their_own_line_whether_or_not_it_is_written_yet(as_on_a_gpu, tmp_path):
    def each_metric(event):
        for name, value in event.metrics.items():
            event.log(f"{name}_exp", math.exp(value))

    settings = {"duration": "5 steps", "log": {"every": "3 steps"}, "run_dir": tmp_path}
    with tensor_scalars() if as_on_a_gpu else torch.enable_grad():
        run = train(toys.tied_task(), hooks=[Calling(doubling, each_metric)], **settings)
    *steps, last = logged(tmp_path)
    assert [(line["twice"], line["odd"]) for line in steps] == [
        (2 * line["loss"], None if step % 2 else 0) for step, line in enumerate(steps, 1)
    ]
    assert last == {"step": 5, "val/loss": last["val/loss"], "val/loss_exp": math.exp(last["val/loss"])}
    assert run.lines == [*steps, last]


@pytest.mark.parametrize(("point", "step"), [("step", 3), ("step", 4), ("eval", 4)])
def test_a_hook_that_fails_adds_its_value_at_the_resume(point, step, tmp_path):
    def run(folder, fails):
        def call(event):
            event.log("early", event.step)
            if fails and event.step == step:
                raise KeyError("mine")
            event.log("late", -event.step)

        settings = {"duration": "6 steps", "eval": {"every": "2 steps"}, "run_dir": tmp_path / folder}
        return train(toys.tied_task(), hooks=[Calling(**{f"after_{point}": call})], **settings)

    with pytest.raises(KeyError):
        run("broken", fails=True)
    assert_same_run(run("broken", fails=False), run("whole", fails=False))
    assert logged(tmp_path / "broken") == logged(tmp_path / "whole")


def test_early_stopping_and_tensorboard_see_it(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    hooks = [samerun.TensorBoard(tmp_path), scoring("bleu"), samerun.EarlyStopping("bleu", mode="max", patience=2)]
    assert train(toys.tied_task(), hooks=hooks, eval={"every": "2 steps"}).step == 8
    assert [event.step for event in EventAccumulator(str(tmp_path)).Reload().Scalars("bleu")] == [2, 4, 6, 8]


@pytest.mark.parametrize("every", ["1 step", "10 steps"])
@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("loss", 1, "which the log has already"),
        ("speed/mine", 1, "which the log has already"),
        ("val/mine", 1, "Log it in after_eval"),
        ("mine", "1", "mine is a str"),
        ("mine", torch.ones(2), r"mine has the shape \(2,\)"),
        (1, "mine", "the name is 1"),
    ],
)
def test_what_a_line_cannot_hold_is_refused(name, value, message, every):
    with pytest.raises(samerun.InputError, match=message):
        train(toys.tied_task(), hooks=[Calling(lambda event: event.log(name, value))], log={"every": every})


def test_a_value_that_would_be_lost_is_refused():
    class Early(samerun.Hook):
        def after_loss(self, event):
            event.log("mine", 1)

    with pytest.raises(samerun.InputError, match="only in after_step and after_eval"):
        train(toys.tied_task(), hooks=[Early()])
    hook = Calling(after_eval=lambda event: event.trainer.rank and event.log("mine", 1))
    with pytest.raises(samerun.InputError, match="mine only on other ranks than 0"):
        on_layout("ddp=2", lambda: make_trainer(toys.tied_task(), [hook], layout="ddp=2", duration="1 step").fit())


@pytest.mark.parametrize(("metric", "step"), [("val/blue", 2), ("val/rouge", 6)], ids=["misspelt", "could come late"])
def test_a_best_metric_that_no_hook_logs_is_an_error(metric, step, tmp_path):
    settings = {"eval": {"every": "2 steps"}, "checkpoint": {"best": {"metric": metric, "mode": "max"}}}
    trainer = make_trainer(toys.tied_task(), [scoring("val/bleu")], run_dir=tmp_path, duration="6 steps", **settings)
    with pytest.raises(samerun.InputError, match=f"{metric}, but the run logs.*val/bleu"):
        trainer.fit()
    assert trainer.step == step


def test_a_score_of_rank_0_stops_all_ranks_and_picks_the_best_beside_named_sets(tmp_path):
    task = toys.tied_task(val_data={"a": toys.Sequences(4), "b": toys.Sequences(3)})
    settings = {"eval": {"every": "2 steps"}, "checkpoint": {"keep": 1, "best": {"metric": "val/bleu", "mode": "max"}}}
    hooks = [samerun.EarlyStopping("val/bleu", mode="max", patience=2), scoring("val/bleu")]
    on_layout("ddp=2", lambda: make_trainer(task, hooks, layout="ddp=2", run_dir=tmp_path, **settings).fit())
    assert Store(tmp_path).steps() == [4, 8]
    with pytest.raises(samerun.InputError, match="has the named sets"):
        make_trainer(task, run_dir=tmp_path, **settings)


def test_the_best_checkpoint_is_named_at_the_end(tmp_path, capsys):
    settings = {"eval": {"every": "2 steps"}, "checkpoint": {"best": {"metric": "val/bleu", "mode": "max"}}}
    config = samerun.Config(duration="8 steps", batch={"size": 4}, run_dir=tmp_path, **settings)
    samerun.Trainer(toys.tied_task(), config, [scoring("val/bleu")]).fit()
    assert f"The best checkpoint by val/bleu is {Store(tmp_path).path(4)}." in capsys.readouterr().out
