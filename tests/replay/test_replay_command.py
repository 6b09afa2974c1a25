"""`samerun replay` and `resume.step` from the command line, on runs that were killed, moved or stored long ago."""

import json
import os
import shlex
import shutil
from functools import partial

import pytest

from benchmarks import s3
from samerun import InputError
from samerun.cli.replay import replay
from samerun.cli.train import train
from samerun.paths import as_path
from tests.commands import ROOT, Command
from tests.replay import subjects
from tests.replay.subjects import BAD, STEP
from tests.runs import logged

TASK = """
import os, signal, samerun
from tests.replay import subjects

def task(bad: float | None = 30.0):
    print("The task talks.")
    return subjects.task(bad_target=bad)

class Kill(samerun.Hook):
    def after_step(self, event):
        if event.step == int(os.environ.get("KILL_AT", 0)):
            os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.fixture
def config(tmp_path):
    (tmp_path / "project").mkdir()
    (tmp_path / "project/spiking.py").write_text(TASK)
    settings = subjects.SETTINGS | {"task": "spiking.py:task", "hooks": "spiking.py:Kill", "log": {"every": "1 step"}}
    (path := tmp_path / "project/run.json").write_text(json.dumps(settings))
    return path


def account_of(run, step, capsys, *overrides):
    capsys.readouterr()
    replay(run, step, [*overrides], as_json=True)
    return json.loads(capsys.readouterr().out)


@pytest.mark.slow
def test_a_run_that_was_killed_before_its_first_save_and_a_branch_that_is_killed_on_its_way(config, tmp_path):
    def status(*arguments, kill_at=0):
        prepare = partial(os.chdir, tmp_path)
        with Command(
            *arguments, environ={"KILL_AT": str(kill_at), "PYTHONPATH": str(ROOT)}, prepare=prepare
        ) as command:
            return command.finish(), command.stdout

    assert status("train", config, kill_at=15)[0] == -9
    run = config.parent.rename(tmp_path / "moved") / "runs/run"
    before = subjects.contents(run)
    code, printed = status("replay", run, "--step", STEP, "--layout", "fsdp=2")
    assert code == 0 and f"accounts for it:\n  index {BAD}\n" in printed
    branch = shlex.split(printed.splitlines()[-1])[1:]
    assert [status(*branch, kill_at=step)[0] for step in (5, 15, 0)] == [-9, -9, 0]
    assert status("train", tmp_path / "moved/run.json", "run_dir=whole", f"skip.steps=[{STEP}]")[0] == 0
    assert logged(run.with_name(f"run-{STEP - 1}")) == logged(tmp_path / "whole")
    assert subjects.contents(run) == before


def test_a_branch_with_other_data_has_its_parents_steps(config, tmp_path, capsys):
    train(config, ["checkpoint.keep=1"])
    parent, branch = config.parent / "runs/run", tmp_path / "branch"
    mended = ["task_args.bad=null", "resume.accept_changes=true", "checkpoint.keep=1"]
    train(config, [f"run_dir={branch}", f"resume.path={parent}", f"resume.step={STEP}", *mended])
    assert logged(branch)[:STEP] == logged(parent)[:STEP]
    shutil.rmtree(parent)
    assert account_of(branch, STEP, capsys)["suspects"] == [BAD]
    assert account_of(branch, STEP + 2, capsys)["same_bits"]


@pytest.mark.parametrize("data", ["a.txt", {"a.txt": 3, "b.txt": 1}], ids=str)
def test_a_config_with_relative_paths_branches_at_a_step_without_a_checkpoint(data, tmp_path):
    for name in "a", "b":
        (tmp_path / f"{name}.txt").write_text(f"{name} cat runs. " * 30)
    task_args = {"data": data, "val_share": 0, "context": 8, "width": 8, "depth": 1, "heads": 1}
    settings = {"task": "language-model", "task_args": task_args, "duration": "4 steps", "batch": {"size": 2}}
    (config := tmp_path / "run.json").write_text(json.dumps(settings))
    train(config)
    branch = [f"run_dir={tmp_path / 'branch'}", f"resume.path={tmp_path / 'runs/run'}", "resume.step=2"]
    with pytest.raises(InputError, match=r"task_args\.dropout: not set -> 0\.5"):
        train(config, [*branch, "task_args.dropout=0.5"])
    train(config, branch)
    assert logged(tmp_path / "branch") == logged(tmp_path / "runs/run")


@pytest.mark.parametrize("name", ["run-v1", "run-v2", "run-v3"])
def test_the_runs_of_earlier_formats_are_replayed_and_branched(name, tmp_path, capsys, monkeypatch):
    project = shutil.copytree(ROOT / "tests/fixtures" / name, tmp_path / "project")
    monkeypatch.chdir(project)  # one of them ran at a URL, from its project's folder
    last = max(line["step"] for line in logged(project / "run"))
    assert account_of(project / "run", last, capsys)["reproduced"]
    branch = [f"run_dir={tmp_path / 'branch'}", f"resume.path={project / 'run'}", f"resume.step={last - 1}"]
    train(project / "train.yaml", branch, layout="single")
    losses = [
        [one["loss"] for one in logged(run) if "loss" in one][:last] for run in (tmp_path / "branch", project / "run")
    ]
    assert losses[0] == pytest.approx(losses[1], rel=1e-9)


def test_the_lr_of_a_tasks_own_optimizer_is_kept(tmp_path, capsys):
    own = "import torch\nfrom tests.replay import subjects\n"
    own += "task = lambda: subjects.task(optimizer=lambda groups: torch.optim.SGD(groups, lr=0.05))"
    (tmp_path / "own_sgd.py").write_text(own)
    (tmp_path / "run.json").write_text(json.dumps(subjects.SETTINGS | {"task": "own_sgd.py:task"}))
    for stop in "8 steps", "null":
        train(tmp_path / "run.json", [f"stop_after={stop}", "checkpoint.keep=1"])
    assert account_of(tmp_path / "runs/run", 5, capsys)["same_bits"]


def test_mistakes_are_named(config, tmp_path):
    with pytest.raises(InputError, match="is no run folder"):
        replay(tmp_path, 1)
    train(config)
    with pytest.raises(InputError, match=r"optimizer\.lr is no setting that this command can override"):
        replay(config.parent / "runs/run", 1, ["optimizer.lr=1"])
    with pytest.raises(InputError, match="--layout"):
        replay(config.parent / "runs/run", 1, layout="dpp=2")


@pytest.mark.slow
def test_on_an_object_store(config, capsys):
    with s3.server():
        parent, branch = (as_path(f"{s3.BUCKET}/{name}") for name in ("parent", "branch"))
        train(config, [f"run_dir={parent}"])
        assert account_of(parent, STEP, capsys)["suspects"] == [BAD]
        train(config, [f"run_dir={branch}", f"resume.path={parent}", "resume.step=5"])
        assert logged(branch) == logged(parent)
        assert not [key for key in branch.fs.find(branch.path) if ".branch-point" in key]
