"""What a run prints, on a terminal and off it."""

import os
import pty
import re
import sys
import threading
from contextlib import suppress
from types import SimpleNamespace

import pytest
import torch

import samerun
from tests import toys
from tests.optim.probes import net_task
from tests.runs import DEFAULTS, compiling_with, on_layout

HIDE_CURSOR, SHOW_CURSOR = "\x1b[?25l", "\x1b[?25h"


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch):
    for name in "FORCE_COLOR", "TTY_COMPATIBLE", "TTY_INTERACTIVE":
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "120")


def trainer_of(task=None, hooks=(), **settings):
    return samerun.Trainer(task or net_task(), samerun.Config(**DEFAULTS | {"batch": {"size": 8}} | settings), hooks)


def on_terminal(function):
    """What `function` writes to standard output when that is a pseudo-terminal."""
    screen, device = pty.openpty()
    chunks = []

    def read():
        with suppress(OSError):  # how Linux says that the other end is closed
            while chunk := os.read(screen, 4096):
                chunks.append(chunk)

    reader = threading.Thread(target=read)
    reader.start()
    with os.fdopen(device, "w", encoding="utf-8") as terminal, pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "stdout", terminal)
        function()
    reader.join()
    os.close(screen)
    return b"".join(chunks).decode()


def test_terminal_gets_a_bar_and_keeps_the_last_line():
    output = on_terminal(trainer_of().fit)
    assert "━" in output and "step 10/20" not in output
    assert re.search(r"step 20/20  loss \d\.\d{4}  lr 1\.00e-02", output)
    assert output.index(HIDE_CURSOR) < output.rindex(SHOW_CURSOR) < output.index("Finished in")


def test_terminal_gets_its_cursor_back_after_an_error():
    class Failing(samerun.Hook):
        def after_step(self, event):
            raise ZeroDivisionError

    def fail():
        with pytest.raises(ZeroDivisionError):
            trainer_of(hooks=[Failing()]).fit()

    output = on_terminal(fail)
    assert output.rindex(HIDE_CURSOR) < output.rindex(SHOW_CURSOR)


def test_dumb_terminal_gets_lines(monkeypatch):
    monkeypatch.setenv("TERM", "dumb")
    assert "step 10/20  loss" in on_terminal(trainer_of().fit)


def test_pipe_gets_plain_lines_from_the_first_rank_alone(tmp_path):
    def run():
        data = toys.points(160)
        data.tensors[0][20] = torch.nan
        settings = {"batch": {"size": 8, "micro": 4}, "data": {"shuffle": False}, "layout": "ddp=2"}
        trainer = trainer_of(net_task(train_data=data, val_data=toys.points(5)), **settings)
        with (path := tmp_path / str(trainer.rank)).open("w") as sys.stdout:
            trainer.fit()
        sys.stdout = sys.__stdout__
        return path.read_text()

    first, second = on_layout("ddp=2", run)
    assert second == "" and "\x1b" not in first
    for text in "Skipped the update of step 3.", "step 10/20  loss", "step 20/20  loss", "step 20/20  val/loss":
        assert first.count(text) == 1


def test_the_end_counts_the_steps_that_made_no_update(capsys):
    trainer_of(skip={"steps": [2, 3, 19]}).fit()
    assert "Of the last 20 steps, 3 made no update.\nFinished in" in capsys.readouterr().out


def test_last_line_says_what_is_saved(tmp_path, capsys):
    def last_line(leave_at=None, **settings):
        steps = trainer_of(run_dir=tmp_path, **settings).steps()
        next((step for step in steps if step.number == leave_at), None)
        steps.close()
        return capsys.readouterr().out.splitlines()[-1]

    assert last_line(leave_at=2) == "Stopped at step 2 of 20. Nothing is saved."
    assert last_line(stop_after="3 steps").startswith(f"Stopped at step 3 of 20. It is saved in {tmp_path}")
    assert last_line(leave_at=5).startswith("Stopped at step 5 of 20. It goes on from step 3")
    assert last_line().startswith("Finished in")
    assert last_line().startswith("This run is already finished")


@pytest.mark.parametrize("layout", ["single", "zero=2"])
def test_summary_has_a_table_of_groups(layout):
    class Reader(samerun.Hook):
        def on_start(self, event):
            self.summary = event.summary

    def summary():
        groups = [{"match": "head.weight", "lr_scale": 10, "weight_decay_scale": 0.5}]
        optimizer = {"lr": 0.01, "lr_batch": 4, "weight_decay": 0.1, "groups": groups, "freeze": ["blocks.*"]}
        hooks, batch = [Reader(), samerun.Progress(quiet=True)], {"size": 8, "micro": 4}
        trainer_of(hooks=hooks, optimizer=optimizer, layout=layout, batch=batch, duration="1 step").fit()
        return hooks[0].summary

    for text in on_layout(layout, summary):
        assert "843 parameters, 87 trainable" in text
        assert f"holds 843 parameters and updates {'87' if layout == 'single' else '33 to 54'}" in text
        assert [line.split(maxsplit=3) for line in text.partition("tensors\n")[2].splitlines()[:3]] == [
            ["0.02", "0", "10", "gain, stem.bias and 1 more"],
            ["0.02", "0.1", "23", "position, stem.weight"],
            ["0.2", "0.05", "54", "head.weight"],
        ]


def test_the_time_left_leaves_out_a_slow_first_step(monkeypatch, capsys):
    class Clock(samerun.Hook):
        now = 0

        def before_forward(self, event):
            self.now += 10 if self.now else 600

    clock = Clock()
    monkeypatch.setattr("samerun.hooks.progress.time", SimpleNamespace(monotonic=lambda: clock.now))
    with compiling_with(lambda graph, _inputs: graph):
        trainer_of(hooks=[clock], compile=True, duration="4 steps", log={"every": "1 step"}).fit()
    output = capsys.readouterr().out
    assert output.index("compile, which can take minutes") < output.index("step 1/4")
    assert re.findall(r"step (\d)/4 .* (\S+) left", output) == [("2", "0:00:20"), ("3", "0:00:10"), ("4", "0:00:00")]
