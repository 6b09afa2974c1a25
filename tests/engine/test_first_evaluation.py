"""`eval.at_start`."""

import os
import signal

import pytest
import torch
from torch.nn import functional

import samerun
from samerun.checkpoint.store import Store
from samerun.tools.diff.account import Account
from samerun.tools.report.curves import Run
from samerun.tools.report.page import render
from tests import toys
from tests.ranks import Job
from tests.runs import DEFAULTS, assert_weights, logged, make_trainer, train

AT_START = {"duration": "4 steps", "eval": {"at_start": True}}


def evaluated_steps(run_dir):
    return [line["step"] for line in logged(run_dir) if "val/loss" in line]


class Counting(samerun.Hook):
    def __init__(self):
        self.steps = []

    def after_eval(self, event):
        self.steps.append(event.step)
        event.log("val/calls", len(self.steps))

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]


def test_it_scores_the_initial_weights_and_shows_them_as_step_0(tmp_path, capsys):
    task, model = toys.tied_task(), toys.seeded(toys.TiedModel, seed=5)
    torch.save(model.state_dict(), tmp_path / "weights.pt")
    settings = DEFAULTS | AT_START | {"run_dir": tmp_path / "run", "init": {"path": tmp_path / "weights.pt"}}
    samerun.Trainer(task, samerun.Config(**settings), [Counting()]).fit()
    loss = functional.cross_entropy(model(task.val_data.tokens), task.val_data.targets).item()
    assert logged(tmp_path / "run")[0] == {"step": 0, "val/loss": pytest.approx(loss, abs=1e-12), "val/calls": 1}
    assert f"step 0/4  val/loss {loss:.4f}" in capsys.readouterr().out
    assert Store(tmp_path / "run").steps() == [4]


@pytest.mark.parametrize(
    ("layout", "settings"),
    [
        ("single", {"ema": {}}),
        pytest.param("fsdp=2", {"precision": "bf16", "ema": {}}, marks=pytest.mark.slow),
        *(
            pytest.param(layout, {"precision": "fp32"}, marks=[pytest.mark.slow, pytest.mark.lengthy])
            for layout in ("ddp=2", "zero=2", "tp=2", "pp=2", "deepspeed=2")
        ),
    ],
)
def test_it_changes_no_bit_of_the_run(layout, settings):
    task = toys.batchnorm_task(dropout=0.2) if layout == "pp=2" else toys.tied_task(randomness=True)
    plain, evaluated = train(task, layout, duration="4 steps", **settings), train(task, layout, **AT_START, **settings)
    assert evaluated.lines[0]["step"] == 0
    assert evaluated.lines[1:] == plain.lines
    assert_weights(evaluated.weights, plain.weights)
    assert_weights(evaluated.ema or {}, plain.ema or {})


def test_it_changes_no_bit_under_a_schedule_free_optimizer():
    from schedulefree import AdamWScheduleFree

    task = toys.tied_task(optimizer=lambda groups: AdamWScheduleFree(groups, lr=0.02))
    assert_weights(train(task, **AT_START).weights, train(task, duration="4 steps").weights)


def test_step_0_is_not_the_best_and_moves_neither_a_plateau_nor_early_stopping(tmp_path):
    def run(at_start):
        """The loss is to rise here, so no step is as good as step 0."""
        return train(
            toys.tied_task(val_data=toys.Sequences(50)),
            hooks=[samerun.EarlyStopping(mode="max", patience=3)],
            run_dir=tmp_path / str(at_start),
            eval={"every": "2 steps", "at_start": at_start},
            schedule={"plateau": {"mode": "max", "patience": 0, "factor": 0.5}},
            checkpoint={"keep": 1, "best": {"mode": "max"}},
        )

    plain, evaluated = run(False), run(True)
    assert evaluated.lines[0]["val/loss"] == max(line.get("val/loss", 0) for line in evaluated.lines)
    assert evaluated.lines[1:] == plain.lines
    assert Store(tmp_path / "True").steps() == [2, 8] == Store(tmp_path / "True").retention().ranked()


@pytest.mark.slow
def test_it_is_logged_once_however_the_run_is_killed(tmp_path):
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

    settings = AT_START | {"run_dir": tmp_path, "checkpoint": {"every": "2 steps"}}
    settings["log"] = {"every": "1 step", "tensorboard": True}

    class Killing(samerun.Hook):
        def __init__(self, step):
            self.step = step

        def after_step(self, event):
            if event.step == self.step:
                os.kill(os.getpid(), signal.SIGKILL)

        after_eval = after_step

        def after_save(self, event):
            pass

    def launch(step):
        make_trainer(toys.tied_task(), [Counting(), Killing(step)], **settings).fit()

    for step in 0, 2, 3:
        assert Job(1, launch, step).outcomes() == [None]
        assert evaluated_steps(tmp_path) == [0]
    launch(None)
    assert [(line["step"], line["val/calls"]) for line in logged(tmp_path) if "val/loss" in line] == [(0, 1), (4, 2)]
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [event.step for event in events.Tensors("val/loss")] == [0, 4]


def test_a_run_that_stops_after_it_saves_nothing_and_logs_it_once(tmp_path):
    class Stopping(samerun.Hook):
        def after_eval(self, event):
            event.trainer.stop()

    for _ in range(2):
        trainer = make_trainer(toys.tied_task(), [Stopping()], run_dir=tmp_path, **AT_START)
        trainer.fit()
        assert (Store(tmp_path).steps(), evaluated_steps(tmp_path)) == ([], [0])
    assert "val/loss" in render([Run.read(tmp_path, "run")])
    trainer.fit()
    assert evaluated_steps(tmp_path) == [0, 4]


def test_a_new_start_without_it_drops_the_line_and_a_resume_adds_none(tmp_path):
    for _ in make_trainer(toys.tied_task(), run_dir=tmp_path, **AT_START).steps():
        break
    train(toys.tied_task(), run_dir=tmp_path, duration="4 steps", stop_after="2 steps", seed=1)
    train(toys.tied_task(), run_dir=tmp_path, seed=1, **AT_START)
    assert evaluated_steps(tmp_path) == [4]


@pytest.mark.parametrize("step", [0, 2])
def test_a_branch_has_its_parents_log(tmp_path, step):
    task, parent, branch = toys.tied_task(), tmp_path / "parent", tmp_path / "branch"
    train(task, hooks=[Counting()], run_dir=parent, **AT_START)
    settings = AT_START | {"run_dir": branch, "resume": {"path": parent, "step": step}, "checkpoint": {"best": {}}}
    for _ in make_trainer(task, [Counting()], **settings).steps():
        break
    train(task, hooks=[Counting()], **settings)
    assert logged(branch) == logged(parent)
    assert Store(branch).retention().ranked() == [4]


def test_report_diff_and_replay_read_the_line(tmp_path):
    for name, settings in ("a", AT_START), ("other", AT_START | {"seed": 1}), ("plain", {"duration": "4 steps"}):
        train(toys.tied_task(), run_dir=tmp_path / name, **settings)
    assert [*Run.read(tmp_path / "a", "a").curves["val/loss"].steps] == [0, 4]
    assert "same bits in the 4 steps" in str(Account.of(tmp_path / "a", tmp_path / "plain"))
    text = str(Account.of(tmp_path / "a", tmp_path / "other"))
    assert "first differ at step 0: val/loss" in text and "replay" not in text.replace(str(tmp_path), "")
    assert make_trainer(toys.tied_task(), run_dir=tmp_path / "a", **AT_START).replay(1)["same_bits"]


def test_it_is_refused_without_validation_data():
    with pytest.raises(samerun.InputError, match=r"eval\.at_start is set, but the task has no val_data"):
        make_trainer(toys.tied_task(val_data=None), **AT_START)
