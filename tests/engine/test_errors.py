"""After an error on any rank the last whole step is saved, and the run goes on to the unbroken one's bits."""

import os
import signal

import pytest

import samerun
from samerun.checkpoint.store import Store
from tests.checkpoint.cases import assert_same_folder, steps_in
from tests.engine.faults import Fault, on_new_ranks, start, unbroken
from tests.ranks import Job, on_kept_ranks
from tests.runs import Recorder, logged, make_trainer, on_layout

# Where it happens, in which step, and the step that is then saved.
IN_PASSES = [("loss", 4, 3), ("before_forward", 4, 3), ("backward", 4, 3), ("after_backward", 4, 3), ("val loss", 4, 4)]
BETWEEN_PASSES = [
    ("loader", 4, 3),
    ("clip", 4, 3),
    ("after_step", 3, 3),
    ("after_step", 4, 4),
    ("val_data", 4, 4),
    ("after_eval", 4, 4),
    ("val_data", 6, 6),
]
# Step 4 is then evaluated, but saved only for an error.
SELDOM = {"every": "6 steps", "keep": 1}


def cases():
    slow = [("ddp=2", 0), ("fsdp=2", 1), ("zero=2", 1), ("fsdp=2", 0), ("pp=2", 1), ("tp=2", 1)]
    for layout, rank in ("single", 0), ("ddp=2", 1), *slow:
        for place, step, saved in BETWEEN_PASSES + IN_PASSES * (layout == "single"):
            if place != "clip" or rank == 0 or layout not in ("pp=2", "tp=2"):  # where rank 0 clips for all
                marks = [pytest.mark.slow if (layout, rank) in slow[:2] else pytest.mark.lengthy] * (
                    (layout, rank) in slow
                )
                yield pytest.param(layout, rank, place, step, saved, marks=marks)
    yield from (
        pytest.param("pp=2", 0, *fault, marks=pytest.mark.slow) for fault in BETWEEN_PASSES if fault[0] == "clip"
    )


@pytest.mark.parametrize(("layout", "rank", "place", "step", "saved"), list(cases()))
def test_error_on_one_rank_costs_no_step(layout, rank, place, step, saved, tmp_path):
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
def test_owed_work_that_two_starts_do_is_logged_once(layout, place, tmp_path):
    def run():
        for fault in Fault(place, 4), Fault("clip", 5):  # the second start has no new step to save
            with pytest.raises((ZeroDivisionError, samerun.TrainingError)):
                start(tmp_path, layout, fault, checkpoint=SELDOM).fit()
        start(tmp_path, layout, Fault()).fit()

    on_layout(layout, run)
    assert_same_folder(tmp_path, unbroken(layout))


@pytest.mark.parametrize("place", ["after_step", "val_data", "after_eval"])
def test_branch_from_a_checkpoint_that_owes_work_logs_it_once(place, tmp_path):
    trunk, branch = tmp_path / "trunk", tmp_path / "branch"
    with pytest.raises(ZeroDivisionError):
        start(trunk, "single", Fault(place, 4)).fit()
    start(trunk, "single", Fault(), checkpoint=SELDOM | {"keep": 2}).fit()
    start(branch, "single", Fault(), resume={"path": Store(trunk).path(4)}).fit()
    assert_same_folder(branch, unbroken("single"))


@pytest.mark.parametrize("place", ["loss", "val loss"])
@pytest.mark.slow
def test_error_that_all_ranks_meet_in_a_sharded_pass_costs_no_step(place, tmp_path):
    def run():
        with pytest.raises(ZeroDivisionError):
            start(tmp_path, "fsdp=2", Fault(place, 4, int(os.environ["RANK"]))).fit()
        resumed = start(tmp_path, "fsdp=2", Fault())
        step = resumed.step
        resumed.fit()
        return step

    assert on_kept_ranks(2, run) == [{"loss": 3, "val loss": 4}[place]] * 2
    assert_same_folder(tmp_path, unbroken("fsdp=2"))


def in_passes():
    in_ci = {
        ("ddp=2", "backward"),
        ("fsdp=2", "loss"),
        ("fsdp=2", "val loss"),
        ("pp=2", "after_backward"),
        ("tp=2", "backward"),
    }
    for layout in "ddp=2", "fsdp=2", "zero=2", "tp=2", "pp=2", "deepspeed=2":
        for place, step, saved in IN_PASSES:
            if layout == "pp=2" and "_" not in place:  # its last layer takes the criterion's place
                continue
            rank = int(place not in ("before_forward", "backward"))
            marks = pytest.mark.slow if (layout, place) in in_ci else pytest.mark.lengthy
            yield pytest.param(layout, rank, place, step, saved, marks=marks)


@pytest.mark.parametrize(("layout", "rank", "place", "step", "saved"), list(in_passes()))
def test_error_in_a_pass_that_the_other_ranks_wait_for_costs_no_step(layout, rank, place, step, saved, tmp_path):
    more = {"precision": "fp32"} if layout == "deepspeed=2" else {}
    errors = on_new_ranks(layout, lambda: start(tmp_path, layout, Fault(place, step, rank), **more).fit())
    assert type(errors[rank]) is ZeroDivisionError
    assert str(errors[1 - rank]) == f"Rank {rank} failed with ZeroDivisionError: {place}"
    assert steps_in(tmp_path) == [2, saved]
    on_layout(layout, lambda: start(tmp_path, layout, Fault(), **more).fit())
    assert_same_folder(tmp_path, unbroken(layout, **more))


@pytest.mark.slow
def test_ranks_that_have_left_each_other_refuse_to_go_on(tmp_path):
    def run():
        trainer = start(tmp_path, "fsdp=2", Fault("loss", 4, 1))
        with pytest.raises((ZeroDivisionError, samerun.TrainingError)):
            trainer.fit()
        for go_on in trainer.fit, lambda: start(tmp_path, "fsdp=2", Fault()):
            with pytest.raises(samerun.TrainingError, match="Start the job again"):
                go_on()
        return True

    assert on_new_ranks("fsdp=2", run) == [True, True]


def test_last_evaluation_that_kills_the_process_costs_no_step(tmp_path):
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
