"""When a rank dies or hangs, the others save the last whole step, and the run goes on to the unbroken one's bits."""

import json
import logging
import os
import signal
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.nn.utils.parametrizations import spectral_norm
from torch.optim.optimizer import register_optimizer_step_post_hook

import samerun
from benchmarks import s3
from samerun.checkpoint.format import Checkpoint
from samerun.checkpoint.meeting import Meeting
from samerun.checkpoint.saver import Snapshot
from samerun.checkpoint.store import Store
from samerun.engine import hook_mirror
from samerun.model import values
from samerun.paths import as_path
from tests import toys
from tests.checkpoint.cases import assert_same_folder, steps_in
from tests.commands import wait_until
from tests.engine.faults import Fault, die, on_new_ranks, start, unbroken
from tests.ranks import Job
from tests.runs import logged, make_trainer, on_layout

HSDP = "ddp=2,fsdp=2"
# Where the rank dies, in which step, and the step that is then saved.
PLACES = [
    ("loader", 4, 3),
    ("loss", 4, 3),
    ("backward", 4, 3),
    ("clip", 4, 3),
    ("after_step", 3, 3),
    ("after_step", 4, 4),
    ("val loss", 4, 4),
    ("after_eval", 4, 4),
]


def rank():
    return int(os.environ["RANK"])


def with_warnings(function):
    """For a rank: its error, and what it has logged."""

    def run():
        said = []
        logging.getLogger("samerun").addFilter(lambda record: said.append(record.getMessage()))
        with pytest.raises(samerun.TrainingError) as error:
            function()
        return str(error.value), "\n".join(said)

    return run


def assert_goes_on(layout, make, broken, whole):
    for folder in broken, whole:
        on_layout(layout, lambda folder=folder: make(folder).fit())
    assert_same_folder(broken, whole)


def cases():
    in_ci = {("ddp=3", 0, "loss"), ("ddp=3", 1, "val loss"), (HSDP, 0, "backward"), (HSDP, 3, "after_eval")}
    for layout, lost in ("ddp=3", 0), ("ddp=3", 1), (HSDP, 0), (HSDP, 3):
        for place in PLACES:
            marks = pytest.mark.slow if (layout, lost, place[0]) in in_ci else pytest.mark.lengthy
            yield pytest.param(layout, lost, *place, marks=marks)
    for layout in "ddp=2,tp=2", "ddp=2,pp=2", "ddp=2,zero=2":
        yield pytest.param(layout, 0, "before_forward", 4, 3, marks=pytest.mark.lengthy)


@pytest.mark.parametrize(("layout", "lost", "place", "step", "saved"), list(cases()))
def test_death_of_one_rank_costs_no_step(layout, lost, place, step, saved, tmp_path):
    outcomes = on_new_ranks(layout, with_warnings(lambda: start(tmp_path, layout, Fault(place, step, lost, die)).fit()))
    errors, said = zip(*outcomes[:lost], *outcomes[lost + 1 :], strict=True)
    assert set(errors) == {f"Rank {lost} failed, died or stopped answering."}
    assert "".join(said) == f"A rank is lost. Step {saved} is saved in {Store(tmp_path).path(saved)}, to go on from."
    assert max(line["step"] for line in logged(tmp_path)) == saved
    on_layout(layout, lambda: start(tmp_path, layout, Fault()).fit())
    assert_same_folder(tmp_path, unbroken(layout))
    assert not list(tmp_path.glob(".rescue*"))


def plain(run_dir, layout, hooks=(), **more):
    """With BatchNorm, dropout and frozen weights, and no `Task.clip`."""

    def model():
        return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 8), nn.Linear(8, 2))

    points = torch.randn(40, 4, generator=torch.Generator().manual_seed(0))
    data = [(point, point[:2].argmax()) for point in points]
    task = samerun.Task(model=model, train_data=data, val_data=data, criterion=nn.CrossEntropyLoss())
    settings = {"duration": "6 steps", "batch": {"size": 12, "micro": 3}, "ema": {"decay": 0.8}, "precision": "fp32"}
    settings |= {"log": {"every": "1 step"}, "checkpoint": {"every": "2 steps"}, "optimizer": {"freeze": ["0.weight"]}}
    return make_trainer(task, hooks, layout=layout, run_dir=run_dir, **settings | more)


class Dies(samerun.Hook):
    def __init__(self, lost, step=4, action=die):
        self._due, self._action = (lost, step), action

    def before_forward(self, event):
        if (event.trainer.rank, event.step) == self._due:
            wait_until(lambda: event.step < 4 or Store(event.trainer.config.run_dir).steps())
            self._action()


@pytest.mark.parametrize(
    ("layout", "more"),
    [
        pytest.param("ddp=2", {}, marks=pytest.mark.lengthy),
        pytest.param(HSDP, {"precision": "bf16"}, marks=pytest.mark.slow),
        pytest.param(HSDP, {"exact": True}, marks=pytest.mark.lengthy),
        pytest.param(HSDP, {"optimizer": {"name": "muon"}}, marks=pytest.mark.lengthy),
        pytest.param("ddp=2,zero=2", {}, marks=pytest.mark.lengthy),
        pytest.param("ddp=2,fsdp=3", {"clip": {"value": 0.1}}, marks=pytest.mark.lengthy),
    ],
)
def test_death_in_the_update_leaves_the_other_replica_a_whole_step(layout, more, tmp_path):
    def run():
        trainer = plain(tmp_path / "broken", layout, **more)
        register_optimizer_step_post_hook(lambda *_: (rank(), trainer.step) == (0, 2) and die())
        trainer.fit()

    on_new_ranks(layout, run)
    assert steps_in(tmp_path / "broken")[-1] == 3
    assert_goes_on(layout, lambda folder: plain(folder, layout, **more), tmp_path / "broken", tmp_path / "whole")


@pytest.mark.slow
def test_death_in_a_save_costs_no_step_and_writes_no_frozen_weight_again(tmp_path):
    def run():
        write = Snapshot.write
        Snapshot.write = lambda it, to, *more: die() if rank() == 1 and to.name.endswith("4") else write(it, to, *more)
        plain(tmp_path / "broken", "ddp=3", duration="20 steps").fit()

    on_new_ranks("ddp=3", run)
    first, saved = steps_in(tmp_path / "broken")
    assert first == 2 and saved >= 4
    frozen = [{path.stat().st_ino for path in Store(tmp_path / "broken").path(s).glob("frozen-*")} for s in (2, saved)]
    assert frozen[0] == frozen[1] != set()
    assert_goes_on("ddp=3", lambda at: plain(at, "ddp=3", duration="20 steps"), tmp_path / "broken", tmp_path / "whole")


@pytest.mark.lengthy
@pytest.mark.parametrize(("layout", "lost"), [("ddp=2", 0), (HSDP, 0), (HSDP, 3), ("ddp=2,zero=2", 1)])
def test_death_before_or_after_any_collective_of_a_step_leaves_a_whole_step(layout, lost, tmp_path):
    """Those that Python starts: the sums of gradients, totals and norms, and the error syncs."""

    def run(folder, calls):
        def dying(collective):
            def call(*arguments, **options):
                for is_before in True, False:
                    counts[0] += counts[1]
                    if counts[0] == calls and rank() == lost:
                        die()
                    result = collective(*arguments, **options) if is_before else result  # noqa: F821
                return result

            return call

        class Counts(samerun.Hook):
            def after_step(self, event):
                counts[1] = event.step == 2
                (folder.parent / f"{folder.name}-{event.step}-{rank()}").touch()

        counts = [0, 0]
        dist.all_reduce, dist.broadcast = dying(dist.all_reduce), dying(dist.broadcast)
        plain(folder, layout, [Counts()], checkpoint={"every": "6 steps"}).fit()
        return True

    on_layout(layout, lambda: plain(tmp_path / "whole", layout, checkpoint={"every": "6 steps"}).fit())
    for calls in range(1, 100):
        folder = tmp_path / str(calls)
        outcomes = on_new_ranks(layout, lambda folder=folder, calls=calls: run(folder, calls))
        if all(outcome is True for outcome in outcomes):
            break
        assert steps_in(folder) in ([2], [3])
        assert steps_in(folder) == [3] or len(list(tmp_path.glob(f"{calls}-3-*"))) < len(outcomes) - 1
        on_layout(layout, lambda folder=folder: plain(folder, layout, checkpoint={"every": "6 steps"}).fit())
        assert_same_folder(folder, tmp_path / "whole")
    assert 8 < calls < 99


@pytest.mark.parametrize(
    "layout", [pytest.param("fsdp=2", marks=pytest.mark.slow), pytest.param("zero=2", marks=pytest.mark.lengthy)]
)
def test_nothing_is_saved_of_a_state_that_is_not_whole(layout, tmp_path):
    (_, said), _ = on_new_ranks(layout, with_warnings(lambda: plain(tmp_path, layout, [Dies(1)]).fit()))
    assert said == (
        f"A rank is lost, and step 3 cannot be saved: under {layout} no other rank holds the state of rank 1. "
        f"The run goes on from {Store(tmp_path).path(2)}."
    )
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["step-00000002"]


@pytest.mark.slow
def test_rank_0_that_hangs_is_replaced_and_does_no_harm_when_it_wakes(tmp_path):
    class Freezes(samerun.Hook):
        def after_step(self, event):
            if (rank(), event.step) == (0, 3):
                wait_until(Store(tmp_path / "broken").steps)
                os.kill(os.getpid(), signal.SIGSTOP)
            event.log("twice", 2 * event.step)

    def make(folder, *hooks):
        return plain(folder, "ddp=2", hooks, parallel={"timeout": "4 seconds"})

    class Logs(samerun.Hook):
        def after_step(self, event):
            event.log("twice", 2 * event.step)

    job = Job(2, lambda: make(tmp_path / "broken", Freezes()).fit())
    job.processes[1].join(120)
    before = logged(tmp_path / "broken")
    assert plain(tmp_path / "broken", "single", resume={"accept_changes": True}).step == 3  # its lock is no obstacle
    os.kill(job.processes[0].pid, signal.SIGCONT)
    assert str(job.outcomes()[1]) == "Rank 0 did not answer within parallel.timeout (4 seconds)."
    assert (steps_in(tmp_path / "broken"), logged(tmp_path / "broken")) == ([2, 3], before)
    assert_goes_on("ddp=2", lambda folder: plain(folder, "ddp=2", [Logs()]), tmp_path / "broken", tmp_path / "whole")


class CountsThenSums(samerun.Hook):
    def __init__(self):
        self.count = 0

    def after_step(self, event):
        self.count += 1
        dist.all_reduce(torch.zeros(1))
        event.log("count", self.count)

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


@pytest.mark.slow
def test_hook_that_was_waiting_for_the_lost_rank_counts_its_step_once(tmp_path):
    on_new_ranks("ddp=2", lambda: plain(tmp_path, "ddp=2", [Fault("after_step", 3, 1, die), CountsThenSums()]).fit())
    assert steps_in(tmp_path) == [2, 3]
    on_layout("ddp=2", lambda: plain(tmp_path, "ddp=2", [CountsThenSums()]).fit())
    assert [line["count"] for line in logged(tmp_path) if "count" in line] == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize(
    ("layout", "saved"),
    [pytest.param("fsdp=2", [2], marks=pytest.mark.slow), pytest.param("ddp=2", [2, 3], marks=pytest.mark.lengthy)],
)
def test_edit_that_a_hook_has_made_on_only_some_shards_is_never_saved(layout, saved, tmp_path):
    class Shrinks(Fault):
        def after_step(self, event):
            super().after_step(event)
            event.model[3].weight.data.mul_(0.999)

    on_new_ranks(layout, lambda: plain(tmp_path / "broken", layout, [Shrinks("after_step", 3, 1)]).fit())
    assert steps_in(tmp_path / "broken") == saved
    assert_goes_on(layout, lambda at: plain(at, layout, [Shrinks()]), tmp_path / "broken", tmp_path / "whole")


@pytest.mark.slow
def test_score_that_rank_0_died_in_is_made_at_the_next_start(tmp_path):
    class Scores(Fault):
        def after_eval(self, event):
            super().after_eval(event)
            if event.trainer.rank == 0:
                event.log("val/mine", abs(event.step - 4))

    def make(folder, *fault):
        hooks = [Scores(*fault), samerun.EarlyStopping("val/mine", mode="min")]
        watched = {"metric": "val/mine", "mode": "min"}
        more = {"checkpoint": {"every": "2 steps", "keep": 1, "best": watched}, "schedule": {"plateau": watched}}
        return plain(folder, "ddp=2", hooks, eval={"every": "2 steps"}, **more)

    on_new_ranks("ddp=2", lambda: make(tmp_path / "broken", "after_eval", 4, 0, die).fit())
    assert steps_in(tmp_path / "broken") == [2, 4]
    assert_goes_on("ddp=2", make, tmp_path / "broken", tmp_path / "whole")
    assert Store(tmp_path / "broken").retention().ranked() == [4, 6]


class OnRankZero(samerun.Hook):
    """Has state, and logs, on rank 0 alone."""

    def __init__(self, width=1):
        self.steps = torch.zeros(width)

    def after_step(self, event):
        if event.trainer.rank == 0:
            self.steps += 1
            event.log("counted", self.steps[0])

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]


@pytest.fixture(params=["disk", "s3"])
def root(request, tmp_path):
    with s3.server() if request.param == "s3" else nullcontext():
        yield as_path(s3.BUCKET) if request.param == "s3" else tmp_path


@pytest.mark.slow
def test_what_only_rank_0_has_logged_or_kept_in_hooks_outlives_it(root):

    def make(folder, *hooks):
        stopping = samerun.EarlyStopping(mode="max", patience=9)
        more = {"eval": {"every": "1 step"}, "checkpoint": {"every": "2 steps"}}
        return plain(folder, "ddp=2", [OnRankZero(), stopping, *hooks], **more)

    on_new_ranks("ddp=2", lambda: make(root / "broken", Dies(0)).fit())
    assert Store(root / "broken").steps() == [2, 3]
    assert_goes_on("ddp=2", make, root / "broken", root / "whole")
    broken, whole = (
        json.loads((Store(root / name).path(6) / "manifest.json").read_text()) for name in ("broken", "whole")
    )
    assert broken["state"]["hooks"] == whole["state"]["hooks"]


@pytest.mark.slow
def test_large_hook_state_of_rank_0_alone_is_not_made_up(tmp_path):
    _, (_, said) = on_new_ranks(
        "ddp=2", with_warnings(lambda: plain(tmp_path, "ddp=2", [OnRankZero(10**6), Dies(0)]).fit())
    )
    assert "step 3 cannot be saved: the state of the hook OnRankZero is too large" in said
    assert steps_in(tmp_path) == [2]


class FromStep5(samerun.Hook):
    """Alike on all ranks at first, and at each step that logs before rank 0 dies."""

    def __init__(self, width=1):
        self.seen = torch.zeros(width)

    def note(self, event):
        self.seen += 1 + (event.trainer.rank == 0 and event.step >= 5)

    def state_dict(self):
        return {"seen": self.seen}

    def load_state_dict(self, state):
        self.seen = state["seen"]


class AfterSteps(FromStep5):
    def after_step(self, event):
        self.note(event)
        if event.trainer.rank == 0 and event.step >= 5:
            event.log("mine", event.metrics["loss"] * 2)


class InPasses(FromStep5):
    def before_forward(self, event):
        self.note(event)


def seldom_logged(folder, *hooks):
    return plain(folder, "ddp=2", hooks, duration="9 steps", log={"every": "4 steps"}, checkpoint={"every": "4 steps"})


@pytest.mark.slow
@pytest.mark.parametrize(("place", "step", "saved"), [("before_forward", 7, 6), ("after_step", 5, 5)])
def test_what_rank_0_first_does_alone_between_two_logging_steps_outlives_it(place, step, saved, tmp_path):
    def make(folder, *fault):
        return seldom_logged(folder, InPasses(), AfterSteps(), Fault(*fault), samerun.TensorBoard(folder / "board"))

    def dying(_):
        wait_until(Store(tmp_path / "broken").steps)
        die()

    on_new_ranks("ddp=2", lambda: make(tmp_path / "broken", place, step, 0, dying).fit())
    assert steps_in(tmp_path / "broken") == [4, saved]
    assert_goes_on("ddp=2", make, tmp_path / "broken", tmp_path / "whole")
    assert [line["step"] for line in logged(tmp_path / "broken") if "mine" in line] == [5, 6, 7, 8, 9]
    assert [event.step for event in EventAccumulator(str(tmp_path / "broken/board")).Reload().Scalars("mine")] == [
        5,
        6,
        7,
        8,
        9,
    ]


@pytest.mark.slow
@pytest.mark.parametrize("why", ["large", "on a GPU"])
def test_what_costs_too_much_to_compare_is_not_taken_for_the_same(why, tmp_path):
    def run():
        if why == "on a GPU":
            values.is_on_device, hook_mirror.SECONDS_OF_A_LONG_STEP = lambda _: True, 1000
        seldom_logged(tmp_path, AfterSteps(10**6 if why == "large" else 1), Dies(0, 7)).fit()

    _, (_, said) = on_new_ranks("ddp=2", with_warnings(run))
    assert "step 6 cannot be saved: the state of the hook AfterSteps is too large, or on a GPU" in said
    assert steps_in(tmp_path) == [4]


class KeepsLines(samerun.Hook):
    def __init__(self):
        self.seen = []

    def after_step(self, event):
        dist.all_reduce(torch.zeros(1))
        self.seen += [(event.step, line["step"], "loss" in line) for line in event.lines]

    after_eval = after_step

    def state_dict(self):
        return {"seen": self.seen}

    def load_state_dict(self, state):
        self.seen = state["seen"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("place", "step", "lost"),
    [("before_forward", 4, 1), ("after_step", 4, 1), ("after_eval", 4, 0)],
    ids=["after a save between logging steps", "as a hook waits", "in rank 0's hooks"],
)
def test_hooks_and_tensorboard_get_the_lines_of_the_unbroken_run(place, step, lost, tmp_path):
    def dying(_):
        wait_until(Store(tmp_path / "broken").steps)
        die()

    def make(folder, *fault):
        more = {"log": {"every": "4 steps", "tensorboard": True}, "eval": {"every": "4 steps"}}
        return plain(folder, "ddp=2", [Fault(*fault), KeepsLines()], checkpoint={"every": "3 steps"}, **more)

    on_new_ranks("ddp=2", lambda: make(tmp_path / "broken", place, step, lost, dying).fit())
    assert_goes_on("ddp=2", make, tmp_path / "broken", tmp_path / "whole")
    broken, whole = (Checkpoint.open(Store(tmp_path / name).path(6)).value("hooks") for name in ("broken", "whole"))
    assert broken["KeepsLines.0"] == whole["KeepsLines.0"]
    board = EventAccumulator(str(tmp_path / "broken/tensorboard")).Reload()
    assert [[event.step for event in board.Scalars(tag)] for tag in ("loss", "val/loss")] == [[*range(1, 7)], [4, 6]]


@pytest.mark.lengthy
def test_hooks_that_have_edited_the_weights_are_not_called_again_for_a_lost_rank_0(tmp_path):
    class Shrinks(Fault):
        def after_step(self, event):
            event.model[3].weight.data.mul_(0.999)
            super().after_step(event)

    run = with_warnings(lambda: plain(tmp_path, "ddp=2", [Shrinks("after_step", 3, 0, die)]).fit())
    _, (_, said) = on_new_ranks("ddp=2", run)
    assert "which cannot be called again, as a hook has edited the weights." in said
    assert steps_in(tmp_path) == [2]


@pytest.mark.slow
def test_ema_of_a_spectral_norm_that_is_saved_without_connections_has_its_true_vectors(tmp_path):
    def model():
        return nn.Sequential(*(nn.Sequential(spectral_norm(nn.Linear(5, 5, bias=False))) for _ in "ab"))

    def run():
        settings = {"duration": "6 steps", "batch": {"size": 8, "micro": 2}, "optimizer": {"lr": 0.5}}
        settings |= {"ema": {"decay": 0.7}, "buffers": "averaged", "checkpoint": {"every": "2 steps"}}
        make_trainer(toys.batchnorm_task(model=model), [Dies(0)], layout=HSDP, run_dir=tmp_path, **settings).fit()

    on_new_ranks(HSDP, run)
    assert steps_in(tmp_path) == [2, 3]
    average = model().double().eval()
    saved = Checkpoint.open(Store(tmp_path).path(3)).weights(ema=True)
    average.load_state_dict({name: tensor.read() for name, tensor in saved.items()})
    for block in average:
        assert torch.linalg.matrix_norm(block(torch.eye(5).double()), 2).item() == pytest.approx(1, abs=1e-9)


@pytest.mark.slow
def test_every_rank_that_has_died_is_named(tmp_path):
    outcomes = on_new_ranks("ddp=3", lambda: plain(tmp_path, "ddp=3", [Dies(0), Dies(2)]).fit())
    assert str(outcomes[1]) == "Ranks 0, 2 failed, died or stopped answering."
    assert steps_in(tmp_path) == [2, 3]


@pytest.mark.lengthy
def test_rank_that_dies_once_it_has_answered_is_left_out_at_the_next_meeting(tmp_path):
    def run():
        if rank() == 1:
            Meeting.seat = lambda *_: die()
        plain(tmp_path / "broken", "ddp=3", [Dies(0)]).fit()

    on_new_ranks("ddp=3", run)
    assert steps_in(tmp_path / "broken") == [2, 3]
    assert_goes_on("ddp=3", lambda folder: plain(folder, "ddp=3"), tmp_path / "broken", tmp_path / "whole")


@pytest.mark.slow
def test_loss_that_the_caller_meets_between_steps_costs_no_step(tmp_path):
    def run():
        trainer = plain(tmp_path, "ddp=2")
        for step in trainer.steps():
            if (rank(), step.number) == (0, 3):
                die()
            trainer.evaluate()

    assert str(on_new_ranks("ddp=2", run)[1]) == "Rank 0 failed, died or stopped answering."
    assert steps_in(tmp_path)[-1] == 3


@pytest.mark.slow
def test_ranks_of_an_earlier_launch_write_nothing_once_a_new_one_has_started(tmp_path):
    class Waits(samerun.Hook):
        def before_forward(self, event):
            if (rank(), event.step) == (1, 4):
                wait_until((tmp_path / "go").exists)

    job = Job(2, lambda: plain(tmp_path / "run", "ddp=2", [Dies(0), Waits()]).fit())
    job.processes[0].join(120)
    plain(tmp_path / "run", "single").fit()
    before = sorted((tmp_path / "run").rglob("*")), logged(tmp_path / "run")
    (tmp_path / "go").touch()
    assert isinstance(job.outcomes()[1], samerun.TrainingError)
    assert (sorted((tmp_path / "run").rglob("*")), logged(tmp_path / "run")) == before
