"""After an error on any rank the last whole step is saved, and the run goes on to the unbroken one's bits."""

import os
import signal
from dataclasses import replace

import pytest
import torch

import samerun
from samerun.checkpoint.store import Store
from tests import toys
from tests.checkpoint.cases import LossSum, assert_same_folder, steps_in
from tests.parallel import pipeline_toys
from tests.ranks import Job, on_kept_ranks
from tests.runs import Recorder, logged, make_trainer, on_layout

SETTINGS = {
    "duration": "6 steps",
    "ema": {"decay": 0.8},
    "batch": {"size": 12, "micro": 3},
    "eval": {"every": "2 steps", "micro": 6},
    "log": {"every": "4 steps"},
    "schedule": {"plateau": {"mode": "max", "patience": 0, "factor": 0.5}},
    "checkpoint": {"every": "2 steps", "keep": 1},
}
# Where it happens, in which step, and the step that is then saved.
FAULTS = [
    ("loader", 4, 3),
    ("loss", 4, 3),
    ("before_forward", 4, 3),
    ("after_backward", 4, 3),
    ("clip", 4, 3),
    ("after_step", 3, 3),
    ("after_step", 4, 4),
    ("val_data", 4, 4),
    ("val loss", 4, 4),
    ("after_eval", 4, 4),
    ("val_data", 6, 6),
]
# Step 4 is then evaluated, but saved only for an error.
SELDOM = {"every": "6 steps", "keep": 1}


class Fault(samerun.Hook):
    """Happens once, on one rank. Its state counts the calls that went through."""

    def __init__(self, place=None, step=None, rank=0):
        self._due, self._rank, self._done = (place, step), rank, 0
        self.calls = torch.zeros(3)

    def meet(self, place, step):
        if (place, step) == self._due and int(os.environ.get("RANK", 0)) == self._rank:
            self._due = None
            raise ZeroDivisionError(place)

    def task(self):
        task, fault = pipeline_toys.tied_task(depth=2, val_data=toys.Sequences(70)), self

        class Data(torch.utils.data.Dataset):
            def __init__(self, data, place, ahead):
                self.data, self.place, self.ahead = data, place, ahead

            def __len__(self):
                return len(self.data)

            def __getitem__(self, index):
                if self.ahead or index > 40:
                    fault.meet(self.place, fault._done + self.ahead)
                return self.data[index]

        def criterion(output, target):
            self.meet("loss" if torch.is_grad_enabled() else "val loss", samerun.current().step)
            return task.criterion(output, target)

        def clip(parameters):
            self.meet("clip", samerun.current().step)

        data = {"train_data": Data(task.train_data, "loader", 1), "val_data": Data(task.val_data, "val_data", 0)}
        return replace(task, criterion=criterion, clip=clip, **data)

    def before_forward(self, event):
        self.calls[0] += 1
        self.meet("before_forward", event.step)

    def after_backward(self, event):
        self.meet("after_backward", event.step)

    def after_step(self, event):
        self._done = event.step
        self.meet("after_step", event.step)
        self.calls[1] += 1

    def after_eval(self, event):
        self.meet("after_eval", event.step)
        self.calls[2] += 1

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]


def start(run_dir, layout, fault, *hooks, **more):
    return make_trainer(fault.task(), [fault, LossSum(), *hooks], layout=layout, run_dir=run_dir, **SETTINGS | more)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folders = {}

    def on(layout):
        if layout not in folders:
            folder = folders[layout] = tmp_path_factory.mktemp("unbroken")
            on_layout(layout, lambda: start(folder, layout, Fault()).fit())
        return folders[layout]

    return on


def cases():
    slow = [("ddp=2", 0), ("fsdp=2", 1), ("zero=2", 1), ("fsdp=2", 0), ("pp=2", 1), ("tp=2", 1)]
    for layout, rank in ("single", 0), ("ddp=2", 1), *slow:
        for place, step, saved in FAULTS:
            is_in_sharded_pass = place.endswith("loss") and layout[:2] in ("fs", "pp", "tp")
            is_called = place != "clip" or rank == 0 or layout not in ("pp=2", "tp=2")  # where rank 0 clips for all
            if is_called and not is_in_sharded_pass:
                marks = [pytest.mark.slow if (layout, rank) in slow[:2] else pytest.mark.lengthy] * (
                    (layout, rank) in slow
                )
                yield pytest.param(layout, rank, place, step, saved, marks=marks)
    yield from (pytest.param("pp=2", 0, *fault, marks=pytest.mark.slow) for fault in FAULTS if fault[0] == "clip")


@pytest.mark.parametrize(("layout", "rank", "place", "step", "saved"), list(cases()))
def test_error_on_one_rank_costs_no_step(layout, rank, place, step, saved, tmp_path, unbroken):
    def run():
        recorders = Recorder(), Recorder()
        trainer = start(tmp_path, layout, Fault(place, step, rank), recorders[0])
        with pytest.raises(ZeroDivisionError if trainer.rank == rank else samerun.TrainingError, match=place):
            trainer.fit()
        kept = Store(tmp_path).steps()
        if (len(place) + rank) % 2:  # else it goes on from memory
            trainer = start(tmp_path, layout, Fault(), recorders[1])
        trainer.fit()
        return kept, recorders[0].lines + recorders[1].lines

    (kept, lines), *_ = on_layout(layout, run)
    assert kept[-1] == saved
    assert len(kept) == 2 or place == "after_step"  # the one before it is not given up
    assert_same_folder(tmp_path, unbroken(layout))
    assert lines == logged(tmp_path)
    assert steps_in(tmp_path) == [6]


@pytest.mark.parametrize("layout", ["single", "ddp=2"])
@pytest.mark.parametrize("place", ["after_step", "val_data", "after_eval"])
def test_owed_work_that_two_starts_do_is_logged_once(layout, place, tmp_path, unbroken):
    def run():
        for fault in Fault(place, 4), Fault("loss", 5):  # the second start has no new step to save
            with pytest.raises((ZeroDivisionError, samerun.TrainingError)):
                start(tmp_path, layout, fault, checkpoint=SELDOM).fit()
        start(tmp_path, layout, Fault()).fit()

    on_layout(layout, run)
    assert_same_folder(tmp_path, unbroken(layout))


@pytest.mark.parametrize("place", ["after_step", "val_data", "after_eval"])
def test_branch_from_a_checkpoint_that_owes_work_logs_it_once(place, tmp_path, unbroken):
    trunk, branch = tmp_path / "trunk", tmp_path / "branch"
    with pytest.raises(ZeroDivisionError):
        start(trunk, "single", Fault(place, 4)).fit()
    start(trunk, "single", Fault(), checkpoint=SELDOM | {"keep": 2}).fit()
    start(branch, "single", Fault(), resume={"path": Store(trunk).path(4)}).fit()
    assert_same_folder(branch, unbroken("single"))


@pytest.mark.parametrize("place", ["loss", "val loss"])
@pytest.mark.slow
def test_error_that_all_ranks_meet_in_a_sharded_pass_costs_no_step(place, tmp_path, unbroken):
    def run():
        with pytest.raises(ZeroDivisionError):
            start(tmp_path, "fsdp=2", Fault(place, 4, int(os.environ["RANK"]))).fit()
        resumed = start(tmp_path, "fsdp=2", Fault())
        step = resumed.step
        resumed.fit()
        return step

    assert on_kept_ranks(2, run) == [{"loss": 3, "val loss": 4}[place]] * 2
    assert_same_folder(tmp_path, unbroken("fsdp=2"))


@pytest.mark.slow
@pytest.mark.parametrize("place", ["loss", "val loss"])
def test_error_of_one_rank_in_a_sharded_pass_ends_all_without_the_timeout(place, tmp_path):
    other, own = Job(2, lambda: start(tmp_path, "fsdp=2", Fault(place, 4, 1)).fit()).outcomes(seconds=60)
    assert (type(own), type(other)) == (ZeroDivisionError, samerun.TrainingError)
    assert steps_in(tmp_path) == [2]


def test_last_evaluation_that_kills_the_process_costs_no_step(tmp_path, unbroken):
    def run():
        def meet(place, step):
            if (place, step) == ("val loss", 6):
                os.kill(os.getpid(), signal.SIGKILL)

        fault = Fault()
        fault.meet = meet
        start(tmp_path, "single", fault).fit()

    assert Job(1, run).outcomes() == [None]
    assert steps_in(tmp_path) == [4, 6]
    start(tmp_path, "single", Fault()).fit()
    assert_same_folder(tmp_path, unbroken("single"))
    assert steps_in(tmp_path) == [6]
    assert [path.name for path in Store(tmp_path).path(6).glob("weights-*")] == ["weights-00000.safetensors"]


def test_error_between_two_phases_saves_no_half_step(tmp_path):
    from tests.methods.subjects import Gan

    def generator_loss(model, batch):
        return Gan.generator_loss(model, batch) * (1 / (samerun.current().step - 4))

    phases = Gan.task().phases | {"generator": samerun.Phase(generator_loss, "generator.*")}
    with pytest.raises(ZeroDivisionError):
        make_trainer(Gan.task(phases=phases), run_dir=tmp_path, checkpoint={"every": "2 steps"}, **Gan.settings).fit()
    assert steps_in(tmp_path) == [2]
