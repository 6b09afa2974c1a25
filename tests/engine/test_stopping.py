"""Stopping from Python: the ranks agree, and a loop leaves nothing behind however it ends."""

import multiprocessing
import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from datetime import timedelta
from functools import partial
from itertools import islice
from types import SimpleNamespace

import psutil
import pytest
from torch.distributed import HashStore

import samerun
from samerun.checkpoint.saver import Snapshot
from samerun.distributed import rendezvous
from samerun.distributed.launch import STORE_VARIABLE, Launch
from samerun.distributed.processes import STOP_SIGNALS
from samerun.engine import cadences
from tests.commands import Command, wait_until
from tests.ranks import Job, on_ranks
from tests.runs import assert_weights, logged, make_trainer, train
from tests.toys import tied_task

SETTINGS = {"duration": "6 steps"}


def task():
    return tied_task(randomness=True, depth=1)


def trainer_in(run_dir, hooks=(), **settings):
    return make_trainer(task(), hooks, **SETTINGS | settings, run_dir=run_dir)


def saved_steps(run_dir):
    return sorted(int(path.name.removeprefix("step-")) for path in run_dir.glob("checkpoints/step-*"))


def alone(function):
    """Call it in a process of its own, as a notebook's kernel would: signals and leaks then reach no other test."""

    def run():
        del os.environ[STORE_VARIABLE]
        multiprocessing.set_start_method("fork", force=True)
        return function()

    return on_ranks(1, run)[0]


def held():
    handlers = [signal.getsignal(number) for number in STOP_SIGNALS]
    locks = [file.path for file in psutil.Process().open_files() if file.path.endswith(".lock")]
    return handlers, locks, threading.enumerate(), psutil.Process().children()


class At(samerun.Hook):
    """Calls `action(trainer)` once, in the middle of a step."""

    def __init__(self, step, action, rank=0):
        self._due, self._action = (step, rank), action

    def after_forward(self, event):
        if (event.step, event.trainer.rank) == self._due:
            self._due = None
            self._action(event.trainer)


def hand_clock():
    """Replaces the cadences' clock, in this process, by one that moves only when `now` is set."""
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    cadences.time = clock
    return clock


def press_ctrl_c_twice(_trainer=None):
    signal.raise_signal(signal.SIGINT)
    signal.raise_signal(signal.SIGINT)


def fail(_trainer=None):
    raise ZeroDivisionError


def test_stop_on_one_rank_stops_all_and_fit_goes_on(tmp_path):
    def run():
        trainer = trainer_in(tmp_path, [At(2, samerun.Trainer.stop, rank=2)])
        trainer.fit()
        stopped = trainer.step, saved_steps(tmp_path)
        trainer.fit()
        return stopped, trainer.weights()

    expected = train(task(), "ddp=3", **SETTINGS).weights
    for stopped, weights in on_ranks(3, run):
        assert stopped == (2, [2])
        assert_weights(weights, expected)


def test_ranks_act_together_when_only_one_clock_says_so(tmp_path):
    def run():
        clock = hand_clock()
        hooks = [At(step, lambda _, now=now: setattr(clock, "now", now), rank=1) for step, now in [(1, 70), (4, 101)]]
        trainer = trainer_in(tmp_path, hooks, checkpoint={"every": "1 minute"}, stop_after="100 seconds")
        trainer.fit()
        return trainer.step, saved_steps(tmp_path)

    assert on_ranks(2, run) == [(4, [2, 4])] * 2


def test_the_clocks_run_on_over_short_loops_and_start_anew_after_a_stop(tmp_path):
    def run():
        clock = hand_clock()
        trainer = trainer_in(tmp_path, checkpoint={"every": "1 minute"}, stop_after="150 seconds")
        while list(islice(trainer.steps(), 1)):
            clock.now += 40
        assert (trainer.step, saved_steps(tmp_path)) == (4, [3, 4])
        trainer.fit()
        assert trainer.step == 6

    alone(run)


def leave_by_break(trainer):
    for step in trainer.steps():
        if step.number == 3:
            break


def leave_by(action):
    def leave(trainer):
        for step in trainer.steps():
            if step.number == 3:
                action()

    return leave


@pytest.mark.parametrize("is_trainer_kept", [True, False], ids=["same trainer", "new trainer"])
@pytest.mark.parametrize(
    ("leave", "in_step", "error"),
    [
        (leave_by_break, None, None),
        (leave_by(fail), None, ZeroDivisionError),
        (leave_by(press_ctrl_c_twice), None, KeyboardInterrupt),
        (samerun.Trainer.fit, fail, ZeroDivisionError),
        (samerun.Trainer.fit, press_ctrl_c_twice, KeyboardInterrupt),
        (samerun.Trainer.fit, lambda _: signal.raise_signal(signal.SIGINT), samerun.Stopped),
    ],
    ids=["break", "error in body", "interrupt in body", "error in step", "interrupt in step", "one ctrl-c"],
)
@pytest.mark.slow
def test_a_loop_that_ends_early_leaves_nothing_and_can_go_on(tmp_path, leave, in_step, error, is_trainer_kept):
    def run():
        settings = {"data": {"workers": 1}, "checkpoint": {"every": "1 step"}}
        before = held()  # not later: a new trainer has read a batch, and that loader's thread may still be ending
        trainer = trainer_in(tmp_path / "broken", [At(3, in_step)] if in_step else [], **settings)
        with pytest.raises(error) if error else nullcontext() as _kept:  # a notebook keeps the traceback too
            leave(trainer)
        wait_until(lambda: held() == before, seconds=60)
        trainer = trainer if is_trainer_kept else trainer_in(tmp_path / "broken", **settings)
        trainer.fit()
        unbroken = trainer_in(tmp_path / "unbroken")
        unbroken.fit()
        assert_weights(trainer.weights(), unbroken.weights())
        assert logged(tmp_path / "broken") == logged(tmp_path / "unbroken")

    alone(run)


def test_a_second_ctrl_c_does_not_wait_for_a_save_but_the_folder_does(tmp_path):
    def run():
        disk_is_back, write = threading.Event(), Snapshot.write
        Snapshot.write = lambda *arguments: disk_is_back.wait() and write(*arguments)
        before = held()
        with pytest.raises(KeyboardInterrupt):
            trainer_in(tmp_path, [At(3, press_ctrl_c_twice)], checkpoint={"every": "2 steps"}).fit()
        with pytest.raises(samerun.InputError, match="using right now"):
            trainer_in(tmp_path)
        disk_is_back.set()
        wait_until(lambda: held() == before)
        assert trainer_in(tmp_path).step == 2

    alone(run)


def test_a_signal_just_before_a_break_stops_the_next_loop(tmp_path):
    def run():
        trainer = trainer_in(tmp_path)
        for _ in trainer.steps():
            signal.raise_signal(signal.SIGTERM)
            break
        with pytest.raises(samerun.Stopped):
            trainer.fit()
        assert saved_steps(tmp_path) == [1]

    alone(run)


def test_two_loops_side_by_side_both_hear_a_signal_and_may_end_in_either_order(tmp_path):
    def run():
        before = held()
        loops = [trainer_in(tmp_path / name).steps() for name in "ab"]
        for loop in loops:
            next(loop)
        signal.raise_signal(signal.SIGTERM)
        for loop in loops:
            with pytest.raises(samerun.Stopped):
                next(loop)
        assert held() == before

    alone(run)


def test_a_process_that_a_hook_forks_can_be_terminated(tmp_path):
    def fork_and_terminate(_trainer):
        started = multiprocessing.Event()
        child = multiprocessing.Process(target=lambda: (started.set(), time.sleep(30)))
        child.start()
        started.wait()
        child.terminate()
        child.join()
        assert child.exitcode == -signal.SIGTERM

    alone(lambda: trainer_in(tmp_path, [At(1, fork_and_terminate)]).fit())


@pytest.mark.slow
def test_a_script_that_ends_with_its_loop_open_finishes_its_save(tmp_path):
    script = (
        "from tests.runs import make_trainer; from tests.toys import tied_task\n"
        f"loop = make_trainer(tied_task(), run_dir={str(tmp_path)!r}, checkpoint={{'every': '1 step'}}).steps()\n"
        "next(loop)"
    )
    with Command(prepare=partial(os.execv, sys.executable, [sys.executable, "-c", script])) as command:
        assert (command.finish(), command.stderr) == (0, "")
    assert saved_steps(tmp_path) == [1]


@pytest.mark.slow
def test_a_rank_that_freezes_while_it_saves_is_named_after_the_timeout(tmp_path):
    def run():
        if Launch.find().rank == 1:
            Snapshot.write = lambda *_: os.kill(os.getpid(), signal.SIGSTOP)
        trainer_in(tmp_path, duration="1 step", parallel={"timeout": "6 seconds"}).fit()

    job = Job(2, run)
    job.processes[0].join(200)
    job.kill()
    assert str(job.outcomes()[0]) == "Rank 1 did not answer within parallel.timeout (6 seconds)."


def test_an_error_that_only_sounds_like_a_lost_rank_is_kept():
    def reset(_trainer):
        raise RuntimeError("Connection reset by peer")

    lost, own = Job(2, lambda: trainer_in(None, [At(2, reset, rank=1)]).fit()).outcomes()
    assert (type(own), str(own)) == (RuntimeError, "Connection reset by peer")
    assert isinstance(lost, samerun.TrainingError)
    assert str(lost) == "Rank 1 failed with RuntimeError: Connection reset by peer"


def test_ranks_of_a_new_attempt_see_nothing_of_the_last():
    store, timeout = HashStore(), timedelta(minutes=3)
    attempts = []
    for size in (3, 2, 3):
        with ThreadPoolExecutor() as pool:
            answers = [pool.submit(rendezvous._receive_attempt, store, rank) for rank in range(1, size)]
            attempts.append(rendezvous._publish_attempt(store, size, timeout))
            assert {answer.result() for answer in answers} == {attempts[-1]}
    assert len(set(attempts)) == 3
