"""The real command meets a closed terminal, a closed pipe, a full disk for its output and a lack of memory."""

import os
import signal
import sys

import pytest

from tests.commands import Command
from tests.engine.staged import STEP, Stage, unbroken


def into_closed_pipe():
    reading, writing = os.pipe()
    os.close(reading)
    for descriptor in 1, 2:
        os.dup2(writing, descriptor)


def into_full_disk():
    os.dup2(os.open("/dev/full", os.O_WRONLY), 1)


def in_ascii():
    sys.stdout.reconfigure(encoding="ascii", errors="strict")


@pytest.mark.parametrize("layout", ["single", pytest.param("ddp=2", marks=pytest.mark.slow)])
@pytest.mark.parametrize("number", [signal.SIGHUP, signal.SIGINT])
def test_signal_to_a_job_whose_output_is_gone_saves_the_step(layout, number, tmp_path):
    stage = Stage(tmp_path)
    with stage.train(layout, "data.workers=1", mishap="0 awaits_signal", prepare=into_closed_pipe) as command:
        stage.wait_for_mishap(command)
        os.killpg(command.pid, number)
        assert command.finish() == 128 + number
    assert stage.newest_step() == STEP


def test_run_under_nohup_outlives_its_terminal(tmp_path):
    stage = Stage(tmp_path)
    with stage.train("ddp=2", mishap="0 awaits_signal", prepare=ignore_hangups) as command:
        stage.wait_for_mishap(command)
        os.killpg(command.pid, signal.SIGHUP)
        os.kill(command.pid, signal.SIGTERM)
        assert command.finish() == 128 + signal.SIGTERM


def ignore_hangups():
    signal.signal(signal.SIGHUP, signal.SIG_IGN)


@pytest.mark.parametrize("prepare", [into_closed_pipe, into_full_disk, in_ascii])
def test_printing_never_costs_a_run(prepare, tmp_path):
    (folder := tmp_path / "é lr:100:wd:x:1").mkdir()
    with (stage := Stage(folder)).train("single", prepare=prepare) as command:
        assert command.finish() == 0
        assert prepare is not in_ascii or "\\xe9 lr:100:wd:x:1" in command.stdout
    stage.assert_same_as(unbroken("single"))


@pytest.mark.parametrize(
    ("overrides", "code", "message"),
    [
        (["task_args.width=1048576"], 2, "do not fit this host's"),
        (["task_args.context=1000000000"], 2, "from 1 to 16,777,216"),
        (["batch.size=1000", "layout=ddp=1000"], 2, "at most 256 on one host"),
        ([f"task={__name__}:greedy_task", "task_args={}"], 1, "lower batch.micro"),
        ([f"task={__name__}:greedy_task", "task_args={}", "layout=ddp=2"], 1, "lower batch.micro"),
    ],
)
def test_what_cannot_fit_gets_a_message(overrides, code, message, tmp_path):
    (tmp_path / "text.txt").write_text("some text " * 100)
    (config := tmp_path / "train.yaml").write_text(
        "task: language-model\ntask_args: {data: text.txt, context: 8}\nduration: 1 step\nbatch: {size: 2, micro: 1}"
    )
    with Command("train", config, *overrides) as command:
        assert command.finish() == code
        assert message in command.stderr
        assert "Traceback" not in command.stderr


def greedy_task():
    import torch

    from tests.toys import tied_task

    return tied_task(criterion=lambda *_: torch.empty(2**55).sum())
