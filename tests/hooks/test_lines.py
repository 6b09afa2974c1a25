"""`event.lines`, in a run that stops between two logging steps."""

import os
import signal
from contextlib import suppress

import pytest

import samerun
from samerun.errors import Stopped
from tests.checkpoint.cases import assert_same_folder, manifest, trainer_in
from tests.runs import logged, on_layout

SETTINGS = {"duration": "8 steps", "log": {"every": "4 steps"}, "checkpoint": {"every": "8 steps"}}


class Forward(samerun.Hook):
    def __init__(self):
        self.losses = []

    def after_step(self, event):
        self.losses += [[line["step"], line["loss"]] for line in event.lines if "loss" in line]

    after_eval = on_end = after_step


class History(Forward):
    def state_dict(self):
        return {"losses": self.losses}

    def load_state_dict(self, state):
        self.losses = state["losses"]


class Ends(samerun.Hook):
    def __init__(self, how, step):
        self.how, self.step = how, step

    def before_forward(self, event):
        if (self.how, self.step) == ("error in a pass", event.step):
            raise ZeroDivisionError

    def after_step(self, event):
        if self.step != event.step:
            return
        if self.how == "error in a hook":
            raise ZeroDivisionError
        if self.how == "signal":
            os.kill(os.getpid(), signal.SIGTERM)
        else:
            event.trainer.stop()


@pytest.mark.parametrize(
    ("layout", "precision", "ends"),
    [
        ("single", "fp32", [("signal", 2)]),
        ("single", "fp32", [("stop", 1), ("stop", 2), ("signal", 7)]),
        ("single", "fp32", [("stop", 2), ("error in a pass", 3)]),
        ("single", "fp32", [("stop", 2), ("error in a hook", 3)]),
        pytest.param("fsdp=2", "bf16", [("stop", 2), ("stop", 5)], marks=pytest.mark.slow),
    ],
)
def test_saved_history_and_what_is_sent_on_have_each_line_once(layout, precision, ends, tmp_path):
    def start(folder, end=("stop", None)):
        hooks = [Ends(*end), History(), Forward()]
        with suppress(Stopped, ZeroDivisionError):
            trainer_in(folder, hooks=hooks, layout=layout, precision=precision, **SETTINGS).fit()
        return hooks[1].losses, hooks[2].losses

    broken, whole, sent = tmp_path / "broken", tmp_path / "whole", []
    for end in *ends, ("stop", None):
        history, forwarded = on_layout(layout, lambda end=end: start(broken, end))[0]
        sent += forwarded
    on_layout(layout, lambda: start(whole))
    assert history == sent == [[line["step"], line["loss"]] for line in logged(whole) if "loss" in line]
    assert len(history) == 8
    assert_same_folder(broken, whole)
    assert all(manifest(broken, 8)["state"][key] == manifest(whole, 8)["state"][key] for key in ("hooks", "owed"))


def test_trainer_that_goes_on_after_its_stop_gives_no_line_again(tmp_path):
    trainer = trainer_in(tmp_path, hooks=[Ends("stop", 2), history := History()], **SETTINGS)
    trainer.fit()
    assert [step for step, _ in history.losses] == [1, 2]
    trainer.fit()
    assert [step for step, _ in history.losses] == [*range(1, 9)]
