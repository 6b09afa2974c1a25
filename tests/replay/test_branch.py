"""`resume.step`: a branch at a step without a checkpoint is the one from a checkpoint of that step."""

import json

import pytest
import torch
from safetensors.torch import load_file

import samerun
from tests import toys
from tests.replay import subjects
from tests.runs import assert_same_run, assert_weights, logged, make_trainer, train

slow, lengthy = pytest.mark.slow, pytest.mark.lengthy
CHANGED = {"optimizer": {"lr": 0.003}, "skip": {"steps": [9]}}


def branch(task, parent, run_dir, step, layout="single", hooks=(), **settings):
    resume = {"path": parent, "step": step, "accept_changes": ["optimizer"]} | settings.pop("resume", {})
    return train(task, layout, hooks, run_dir=run_dir, resume=resume, **settings)


def last_checkpoint(run_dir):
    folder = max((run_dir / "checkpoints").glob("step-*"))
    state = json.loads((folder / "manifest.json").read_text())["state"]
    return state, {(file.name, k): v for file in folder.glob("*.safetensors") for k, v in load_file(file).items()}


@pytest.mark.parametrize(
    ("layout", "settings"),
    [
        ("single", {"precision": "fp16"}),
        ("fsdp=2", {"precision": "bf16"}),
        pytest.param("ddp=2", {}, marks=lengthy),
        pytest.param("zero=2", {}, marks=lengthy),
        pytest.param("tp=2", {}, marks=lengthy),
        pytest.param("pp=2", {}, marks=lengthy),
        pytest.param("deepspeed=2", {}, marks=lengthy),
    ],
)
def test_it_has_the_bits_of_a_branch_from_a_checkpoint(layout, settings, tmp_path):
    task, hooks = toys.splittable_task(), lambda: [samerun.EarlyStopping(patience=50)]
    settings = {
        "duration": "12 steps",
        "precision": "fp32",
        "ema": {"decay": 0.9},
        "eval": {"every": "2 steps"},
    } | settings
    for name, every in ("with", "7 steps"), ("without", "5 steps"):
        train(task, layout, hooks(), run_dir=tmp_path / name, checkpoint={"every": every}, **settings)
    before = subjects.contents(tmp_path / "without")
    made = branch(task, tmp_path / "without", tmp_path / "made", 7, layout, hooks(), **settings | CHANGED)
    path = tmp_path / "with/checkpoints/step-00000007"
    found = branch(task, path, tmp_path / "found", None, layout, hooks(), **settings | CHANGED)
    assert_weights(made.weights, found.weights)
    assert logged(tmp_path / "made") == logged(tmp_path / "found")
    (state, tensors), (other_state, others) = map(last_checkpoint, (tmp_path / "made", tmp_path / "found"))
    assert state == other_state
    torch.testing.assert_close(tensors, others, atol=0, rtol=0)
    assert subjects.contents(tmp_path / "without") == before
    assert not (tmp_path / "made/.branch-point").exists()


@pytest.mark.parametrize("step", [0, 6, 20])
@pytest.mark.parametrize("has_folder", [True, False])
def test_without_changes_it_is_its_parent(step, has_folder, tmp_path):
    def task():
        return toys.tied_task(randomness=True, model=toys.seeded(lambda: toys.TiedModel(0.2)))

    parent = train(task(), run_dir=tmp_path / "parent", duration="21 steps")
    run_dir = tmp_path / "branch" if has_folder else None
    assert_same_run(branch(task(), tmp_path / "parent", run_dir, step, duration="21 steps"), parent)
    assert not [*tmp_path.glob("branch/metrics.old*")]


def test_a_branch_of_a_branch_goes_through_the_settings_of_both(tmp_path):
    task, kept = subjects.task(), {"checkpoint": {"keep": 1}}
    train(task, run_dir=tmp_path / "a", **kept)
    second = branch(task, tmp_path / "a", tmp_path / "b", 4, resume={"optimizer": False}, **CHANGED | kept)
    assert_weights(branch(task, tmp_path / "b", tmp_path / "c", 11, **CHANGED | kept).weights, second.weights)
    assert logged(tmp_path / "c") == logged(tmp_path / "b")
    trainer = make_trainer(task, run_dir=tmp_path / "c", **CHANGED)
    assert [trainer.replay(step)["same_bits"] for step in (3, 5, 12)] == [True] * 3


def test_the_same_settings_resume_the_branch(tmp_path):
    task = subjects.task()
    parent = train(task, run_dir=tmp_path / "parent")
    branch(task, tmp_path / "parent", tmp_path / "branch", 6, stop_after="9 steps")
    with pytest.raises(samerun.InputError, match=r"resume\.step is 5, but run_dir has a run already"):
        branch(task, tmp_path / "parent", tmp_path / "branch", 5)
    assert_same_run(branch(task, tmp_path / "parent", tmp_path / "branch", 6), parent)


def test_steps_that_do_not_come_out_as_the_parents_are_refused(tmp_path):
    task = subjects.task()
    train(task, hooks=[subjects.Flip(8, 0.1)], run_dir=tmp_path / "parent")
    with pytest.raises(samerun.InputError, match=r"do not come out as .* at step 9.*\n.* set resume.step=8\."):
        branch(task, tmp_path / "parent", tmp_path / "branch", 12)
    assert_same_run(branch(task, tmp_path / "parent", tmp_path / "branch", 8), train(task))


def test_mistakes_are_refused_before_any_step(tmp_path):
    class Never(samerun.Hook):
        def after_step(self, event):
            raise AssertionError

    train(subjects.task(), run_dir=(parent := tmp_path / "parent"), stop_after="10 steps")
    for path, run_dir, step, settings, message in [
        (parent, "branch", 11, {}, "has come only as far as step 10"),
        (parent, "parent", 5, {}, "choose a new run_dir"),
        (parent / "checkpoints/step-00000010", "branch", 5, {}, "is the checkpoint of step 10"),
        (tmp_path / "none", "branch", 5, {}, "does not exist"),
        (parent, "branch", 5, {"seed": 1}, "seed: 0 -> 1"),
        (parent, "branch", 5, {"skip": {"steps": [3]}}, "skip.steps"),
        (None, "branch", 5, {}, "has no effect without resume.path"),
    ]:
        with pytest.raises(samerun.InputError, match=message):
            branch(subjects.task(), path, tmp_path / run_dir, step, hooks=[Never()], **settings)
