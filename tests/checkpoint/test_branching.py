"""`resume.path` that names an earlier checkpoint, as for a cool-down."""

import shutil

import pytest

import samerun
from samerun.checkpoint.store import Store
from tests import toys
from tests.checkpoint.cases import steps_in
from tests.runs import assert_weights, logged, make_trainer, train


def test_a_cool_down_branches_off_and_never_changes_the_trunk(tmp_path):
    trunk, task = tmp_path / "trunk", toys.tied_task()
    settings = {"duration": "20 steps", "checkpoint": {"every": "5 steps"}, "schedule": {"warmup": "2 steps"}}
    train(task, run_dir=trunk, stop_after="7 steps", **settings)
    before, resume = logged(trunk), {"path": Store(trunk).path(5)}
    cooling = {"duration": "11 steps", "schedule": {"name": "linear", "warmup": "2 steps", "hold": 3 / 8, "end": 0}}
    with pytest.raises(samerun.InputError, match="To branch off or go back, choose a new run_dir"):
        train(task, run_dir=trunk, resume=resume | {"accept_changes": True}, **cooling)
    assert logged(trunk) == before

    branch = train(task, run_dir=tmp_path / "branch", resume=resume | {"accept_changes": True}, **cooling)
    assert_weights(branch.weights, train(task, **cooling).weights)
    assert [line["lr"] for line in branch.lines if "lr" in line] == pytest.approx([0.01, 0.008, 0.006, 0.004, 0.002, 0])
    with pytest.raises(samerun.InputError, match=r"at step 7.\n.*To go on with this run, remove resume.path"):
        train(task, run_dir=trunk, resume=resume, **settings)
    assert steps_in(trunk) == [5, 7]
    assert train(task, run_dir=trunk, stop_after="8 steps", **settings).lines[0]["step"] == 8


@pytest.mark.parametrize("fate", ["goes on", "is deleted"])
def test_a_branch_that_ends_before_its_first_save_starts_from_the_same_step_again(tmp_path, fate):
    trunk, task = tmp_path / "trunk", toys.tied_task()
    train(task, run_dir=trunk, stop_after="3 steps", checkpoint={"keep": 1})
    settings = {"run_dir": tmp_path / "branch", "resume": {"path": trunk}, "stop_after": "5 steps"}
    for _ in make_trainer(task, **settings).steps():
        break  # which saves nothing
    if fate == "goes on":
        train(task, run_dir=trunk, stop_after="9 steps")
    else:
        shutil.rmtree(trunk)
    branch = train(task, **settings)
    assert branch.lines[0]["step"] == 4
    assert_weights(branch.weights, train(task, stop_after="5 steps").weights)


def test_a_diverged_run_names_the_checkpoint_to_go_back_to_which_stays_the_branchs_best(tmp_path):
    class Ruin(samerun.Hook):
        def after_step(self, event):
            if event.step == 9:
                event.model.head.weight.data.fill_(float("nan"))

    checkpoint = {"every": "2 steps", "keep": 1, "best": {"metric": "val/loss"}}
    task, settings = toys.tied_task(), {"checkpoint": checkpoint, "eval": {"every": "2 steps"}, "max_skipped": 4}
    with pytest.raises(samerun.TrainingError, match=r"choose a new run_dir and set resume.path=.*00000008") as error:
        train(task, hooks=[Ruin()], run_dir=tmp_path / "run", **settings)
    resume = {"path": str(error.value).rpartition("=")[2], "accept_changes": True}
    train(task, run_dir=tmp_path / "branch", resume=resume, optimizer={"lr": 10.0}, stop_after="10 steps", **settings)
    assert steps_in(tmp_path / "branch") == [8, 10]
