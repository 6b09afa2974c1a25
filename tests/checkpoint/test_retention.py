import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import samerun
from samerun.checkpoint.retention import Retention
from samerun.config import schema
from tests import toys
from tests.checkpoint.cases import fit, steps_in
from tests.runs import logged


def top(values, mode, count):
    """The oracle: take the best that is left, and of equals the first."""
    left = {step: value for step, value in values.items() if value is not None}
    taken = []
    while left and len(taken) < count:
        taken.append({"min": min, "max": max}[mode](left, key=left.get))
        del left[taken[-1]]
    return taken


@settings(deadline=None, derandomize=True)
@given(
    steps=st.lists(st.tuples(st.none() | st.integers(-2, 2), st.booleans(), st.booleans()), max_size=25),
    keep=st.integers(1, 3),
    best=st.integers(1, 3),
    mode=st.sampled_from(["min", "max"]),
)
def test_the_newest_and_the_true_best_are_kept_whenever_the_run_restarts(steps, keep, best, mode):
    config = schema.Checkpoint(keep=keep, best={"metric": "score", "mode": mode, "keep": best})
    retention, on_disk, values, saved = Retention(config, {}), {}, {}, []
    for step, (value, is_due, restarts) in enumerate(steps, 1):
        values[step] = value
        if restarts:
            retention = Retention(config, on_disk)
        enters = retention.enters_best(step, {"score": value})
        assert enters == (step in top(values, mode, best))
        if enters or is_due:
            saved.append(step)
            on_disk[step] = {"score": value}
            for dropped in retention.add(step, {"score": value}):
                del on_disk[dropped]
        assert on_disk.keys() == {*saved[-keep:], *top(values, mode, best)}


class Scripted(samerun.Hook):
    """Makes a task whose `score` is scores[k - 1] in step k and in its evaluation."""

    def __init__(self, scores):
        self.scores, self.step = scores, 0

    def before_forward(self, event):
        self.step = event.step

    def loss(self, model, batch):
        return {"loss": model(batch[0]).square().mean(), "score": torch.tensor(float(self.scores[self.step - 1]))}


def run_scripted(run_dir, scores, best, keep=1, stops=(), **settings):
    for stop in *stops, len(scores):
        hook = Scripted(scores)
        checkpoint = {"every": "1 step", "keep": keep, "best": best}
        all_settings = {"duration": f"{len(scores)} steps", "eval": {"every": "1 step"}, "checkpoint": checkpoint}
        task = toys.batchnorm_task(loss=hook.loss, val_data=toys.points(2))
        fit(run_dir, task, [hook], stop_after=f"{stop} steps", **all_settings | settings)
    return steps_in(run_dir)


def test_keep_1_with_the_best_at_9_leaves_9_and_11(tmp_path):
    assert run_scripted(tmp_path, [5] * 8 + [1, 2, 3], {"metric": "val/score", "mode": "min"}) == [9, 11]


@pytest.mark.parametrize("metric", ["score", "val/score", "val_ema/score"])
@pytest.mark.parametrize(("mode", "expected"), [("min", [2, 5, 8]), ("max", [1, 4, 8])])
def test_best_two_with_ties_and_nan_across_resumes(metric, mode, expected, tmp_path):
    scores, best = [3, 1, math.nan, 4, 1, 1, 3, 2], {"metric": metric, "mode": mode, "keep": 2}
    checkpoint = {"every": None, "keep": 1, "best": best}
    assert run_scripted(tmp_path, scores, best, stops=[3, 5], checkpoint=checkpoint) == expected


def test_best_by_the_emas_loss_is_the_top_of_the_log(tmp_path):
    checkpoint = {"every": None, "keep": 1, "best": {"metric": "val_ema/loss", "mode": "max", "keep": 3}}
    fit(tmp_path, duration="9 steps", eval={"every": "1 step"}, checkpoint=checkpoint)
    values = {line["step"]: line["val_ema/loss"] for line in logged(tmp_path) if "val_ema/loss" in line}
    assert set(steps_in(tmp_path)) == {*top(values, "max", 3), 9}


def test_keep_is_the_newest_across_a_resume(tmp_path):
    assert run_scripted(tmp_path, [0] * 7, None, keep=3, stops=[2, 5]) == [5, 6, 7]


def test_unknown_metric_is_refused_and_costs_no_step(tmp_path):
    with pytest.raises(samerun.InputError, match=r"val/scor, but the run logs .*val/score"):
        run_scripted(tmp_path, [1, 2], {"metric": "val/scor", "mode": "min"})
    assert not [*tmp_path.glob("checkpoints/*")]


def test_a_misspelt_metric_is_refused_beside_a_hook_that_could_log_it(tmp_path):
    class Logs(samerun.Hook):
        def after_eval(self, event):
            event.log("val/bleu", 1.0)

    checkpoint = {"best": {"metric": "val/lose", "mode": "min"}}
    with pytest.raises(samerun.InputError, match=r"val/lose, but the run logs .*val/bleu"):
        fit(tmp_path, hooks=[Logs()], eval={"every": "1 step"}, checkpoint=checkpoint)
    assert steps_in(tmp_path) == [1]


@pytest.mark.parametrize(("name", "best_step"), [("top1", 2), ("accuracy", 2), ("aux_loss", 3)])
def test_the_name_tells_which_way_is_best(tmp_path, name, best_step):
    hook = Scripted([0.5, 0.9, 0.24, 0.3])

    def loss(model, batch):
        terms = hook.loss(model, batch)
        return {"loss": terms["loss"], name: terms["score"]}

    checkpoint = {"every": None, "keep": 1, "best": {"metric": f"val/{name}"}}
    fit(tmp_path, toys.batchnorm_task(loss=loss), [hook], eval={"every": "1 step"}, checkpoint=checkpoint)
    assert steps_in(tmp_path) == [best_step, 4]


def test_any_other_name_needs_a_mode(tmp_path):
    with pytest.raises(samerun.InputError, match=r"does not tell which way .* Set checkpoint.best.mode to max or min"):
        run_scripted(tmp_path, [1, 3, 2], {"metric": "val/score"})
    assert run_scripted(tmp_path, [1, 3, 2], {"metric": "val/score", "mode": "max"}) == [2, 3]


def test_a_resume_that_omits_keep_or_best_deletes_nothing_that_they_kept(tmp_path):
    scores, every = [5, 1, 5, 5, 5, 5, 5], {"every": "1 step"}
    best = {"metric": "val/score", "mode": "min"}
    assert run_scripted(tmp_path / "a", scores[:5], None, keep=100, duration="7 steps") == [1, 2, 3, 4, 5]
    assert run_scripted(tmp_path / "a", scores, None, checkpoint=every) == [1, 2, 3, 4, 5, 6, 7]
    assert run_scripted(tmp_path / "b", scores[:5], best, duration="7 steps") == [2, 5]
    assert run_scripted(tmp_path / "b", scores, None, checkpoint=every) == [2, 7]


def test_the_best_stays_when_a_resume_changes_what_best_means(tmp_path):
    scores, best = [5, 1, 5, 5, 9, 5], {"metric": "val/score", "mode": "min"}
    assert run_scripted(tmp_path, scores[:4], best, duration="6 steps") == [2, 4]
    assert run_scripted(tmp_path, scores, best | {"mode": "max"}) == [2, 5, 6]
