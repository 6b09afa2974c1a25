"""The command line, as a user meets it."""

import json
import subprocess
import sys

import pytest

from tests.commands import Command
from tests.runs import logged

TASK = """
from pathlib import Path

import samerun
from tests import toys

def make(size: int = 20, notes: Path | None = None, other=None):
    for path in filter(None, (notes, other)):
        assert Path(path).read_text() == "beside the config"
    return toys.tied_task(size=size)

def per_sample():
    return toys.tied_task(criterion=lambda output, target: output.sum((1, 2)))

def broken():
    return toys.tied_task(criterion=lambda output, target: 1 / 0)

def own_optimizer():
    import torch
    return toys.tied_task(optimizer=lambda groups: torch.optim.Adafactor([p for g in groups for p in g["params"]], 0.1))

def nothing():
    pass
"""
CONFIG = "task: task.py:make\nduration: 3 steps\nbatch:\n  size: 4\n  micro: 2\n"


@pytest.fixture
def config(tmp_path):
    (tmp_path / "task.py").write_text(TASK)
    (tmp_path / "train.yaml").write_text(CONFIG)
    return tmp_path / "train.yaml"


def run(*arguments):
    with Command(*arguments) as command:
        return command.finish(), command.stdout, command.stderr


def test_train_eval_and_export_from_another_folder(config):
    (config.parent / "notes.txt").write_text("beside the config")
    config.write_text(CONFIG + "task_args: {notes: notes.txt, other: notes.txt}\n")
    run_dir = config.parent / "runs" / "train"
    assert run("train", config)[::2] == (0, "")
    code, out, _ = run("eval", run_dir, "--layout", "fsdp=2")
    assert (code, json.loads(out)) == (0, pytest.approx(logged(run_dir)[-1]))
    assert run("export", run_dir, config.parent / "out.safetensors")[0] == 0
    assert "already finished" in run("train", config)[1]


def test_tasks_own_optimizer_hinders_neither_eval_nor_training_from_the_resolved_config(config):
    config.write_text(CONFIG.replace(":make", ":own_optimizer"))
    run_dir = config.parent / "runs" / "train"
    assert run("train", config, "stop_after=2 steps")[0] == 0
    assert run("train", run_dir / "config.yaml", "stop_after=null")[::2] == (0, "")
    assert [line["lr"] for line in logged(run_dir) if "lr" in line] == [0.1] * 3
    assert run("eval", run_dir, "--layout", "fsdp=2")[::2] == (0, "")


@pytest.mark.parametrize(
    ("change", "arguments", "message"),
    [
        (("micro: 2", "mikro: 2"), [], "train.yaml:5: batch.mikro is not a setting. Did you mean batch.micro?"),
        (("micro: 2", "micro: 2\nexact: true"), ["--layout", "tp=2"], "train.yaml:6: exact is true, but tp=2 sums"),
        (("", ""), ["duration=3"], "duration is 3, which has no unit"),
        (("", ""), ["duration"], "duration is no override"),
        (("task.py", "tasks.py"), ["--layout", "ddp=2"], "train.yaml:1: task names the file"),
        (("task.py:make", "langauge-model"), [], "Did you mean language-model?"),
        (("task.py:make", "no.such:make"), [], "names the module no.such"),
        ((":make", ":maek"), [], "Did you mean make?"),
        ((":make", ":nothing"), [], "gave a NoneType, not a samerun.Task"),
        (("", ""), ["task_args.sise=3"], "task_args.sise is no argument"),
        (("", ""), ["task_args.size=big"], "task_args.size is 'big', but must be a whole number"),
        (("", ""), ["task_args.size=0", "--layout", "ddp=2"], "Task.train_data is empty"),
        ((":make", ":per_sample"), [], "The loss has the shape (2,), but must be a scalar"),
        (("", ""), ["optimizer.freeze=[haed.*]"], "matches no parameter"),
    ],
)
def test_bad_input_exits_2_with_one_message(change, arguments, message, config):
    config.write_text(CONFIG.replace(*change))
    code, _, errors = run("train", config, *arguments)
    assert (code, errors.count(message), "Traceback" in errors) == (2, 1, False)
    assert errors.count("\n") <= 2


@pytest.mark.parametrize(
    "arguments", [["train", "absent.yaml"], ["eval", "absent"], ["export", "absent", "a.safetensors"]]
)
def test_missing_file_exits_2(arguments):
    code, _, errors = run(*arguments)
    assert (code, errors.count("\n")) == (2, 1)
    assert "absent" in errors


def test_error_in_the_users_code_keeps_its_traceback(config):
    code, _, errors = run("train", config, f"task={config.parent}/task.py:broken")
    assert code == 1
    assert 'task.py", line' in errors and "ZeroDivisionError" in errors


@pytest.mark.parametrize(
    "arguments", [["--help"], ["--version"], ["train", "train.yaml", "seed=x", "--layout", "ddp=2"]]
)
def test_help_and_settings_errors_do_not_wait_for_pytorch(arguments, config):
    command = [sys.executable, "-X", "importtime", "-m", "samerun", *arguments]
    result = subprocess.run(command, cwd=config.parent, capture_output=True, text=True)
    assert result.returncode == (2 if "train" in arguments else 0)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "samerun.cli" in imported and "torch" not in imported


@pytest.mark.slow
def test_demo_learns_shows_a_sample_and_says_how_to_go_on(tmp_path):
    small = "task_args={context: 32, width: 16, depth: 1, heads: 2, val_share: 0.0005}"
    code, out, _ = run("demo", small, "duration=30 steps", f"run_dir={tmp_path}")
    lines = logged(tmp_path)
    assert code == 0
    assert lines[-1]["val/loss"] < lines[0]["loss"] - 0.5
    assert "A sample of what it has learnt:\n\ndef " in out and "To go on:" in out


NESTED = """
from dataclasses import dataclass

@dataclass
class Box:
    width: int

def make(pair: tuple[int, int] = (1, 1), sizes: list[int] | None = None, box: Box | None = None): ...
"""


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("pair=[1]", "task_args.pair has too few items."),
        ("sizes=3", "task_args.sizes is 3, but must be a list."),
        ("sizes=[1, a]", "task_args.sizes[1] is 'a', but must be a whole number."),
        ("box={}", "task_args.box lacks width."),
        ("box.widht=1", "task_args.box has the unknown key widht."),
    ],
)
def test_mistake_inside_an_argument_is_named(override, message, tmp_path):
    (tmp_path / "nested.py").write_text(NESTED)
    (tmp_path / "a.yaml").write_text("task: nested.py:make\nduration: 1 step\nbatch: {size: 1}")
    code, _, errors = run("train", tmp_path / "a.yaml", f"task_args.{override}")
    assert code == 2
    assert message in errors
