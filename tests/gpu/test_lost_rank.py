"""A rank is lost while the others wait for it on their devices. On a CPU, a stand-in for the device is what waits."""

import os
import threading
import time
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.distributed as dist

import samerun
from samerun.distributed.cpu_group import CpuGroup
from samerun.distributed.gpu_watch import GpuWatch, Queue
from samerun.distributed.world import World
from samerun.internals.core import abort_process_groups
from tests import toys
from tests.checkpoint.cases import assert_same_folder, steps_in
from tests.engine.faults import die
from tests.gpu import DEVICE
from tests.ranks import Job
from tests.runs import make_trainer, on_layout

pytestmark = pytest.mark.slow
TIMEOUT = 30 if DEVICE == "cuda" else 5


class Device:
    """A collective that the other rank never joins blocks all later work until NCCL is aborted."""

    def __init__(self):
        self._is_free = threading.Event()
        self._is_free.set()
        if DEVICE == "cpu":
            join = World.join
            World.join = lambda *arguments, **options: self._watched(join(*arguments, **options))

    def _watched(self, world):
        def abort():
            abort_process_groups()
            self._is_free.set()

        queue = Queue(self.wait, lambda: partial(bool, self._is_free.is_set()), abort)
        return replace(world, gpu_watch=GpuWatch(CpuGroup(dist.new_group(backend="gloo")), queue, TIMEOUT))

    def queue_collective(self, trainer):
        if DEVICE == "cuda":
            dist.all_reduce(torch.ones(1, device="cuda"), group=trainer._runtime.world.group)
        self._is_free.clear()

    def wait(self):
        return torch.cuda.synchronize() if DEVICE == "cuda" else self._is_free.wait()


def trainer_in(run_dir, layout="ddp=2", hooks=(), **more):
    settings = {"duration": "5 steps", "checkpoint": {"every": "2 steps"}, "deterministic": True, "ema": {"decay": 0.9}}
    settings |= {"parallel": {"timeout": f"{TIMEOUT} seconds"}}
    return make_trainer(toys.tied_task(), hooks, layout=layout, run_dir=run_dir, **settings | more)


@pytest.mark.parametrize(
    ("loss", "message"),
    [(die, "failed, died or stopped answering."), (lambda: time.sleep(600), "did not answer within parallel.timeout")],
    ids=["dies", "hangs"],
)
def test_host_that_is_blocked_on_its_device_is_freed_and_saves(loss, message, tmp_path):
    def run():
        device = Device()

        class Loses(samerun.Hook):
            def before_forward(self, event):
                if event.step == 4 and event.trainer.rank == 0:
                    time.sleep(0.5)
                    loss()
                elif event.step == 4 and event.micro_batch == 3:
                    device.queue_collective(event.trainer)
                    device.wait()

        trainer_in(tmp_path / "broken", hooks=[Loses()]).fit()

    job = Job(2, run)
    job.processes[1].join(120)
    job.kill()
    assert str(job.outcomes()[1]).startswith(f"Rank 0 {message}")
    assert steps_in(tmp_path / "broken") == [2, 3]
    for name in "broken", "whole":
        on_layout("ddp=2", lambda name=name: trainer_in(tmp_path / name, parallel={}).fit())
    assert_same_folder(tmp_path / "broken", tmp_path / "whole")


@pytest.mark.parametrize(("seconds", "saved"), [(0, [2]), (0.4, [2, 3])], ids=["short step", "long step"])
def test_update_is_never_saved_from_a_sum_that_was_aborted(seconds, saved, tmp_path):
    """The lost rank's host has passed the last error sync, but its device has not finished the step's sums."""

    def run():
        from samerun.optim.updater import Updater

        device, apply = Device(), Updater.apply

        def late_apply(updater, step, *others):
            time.sleep(seconds)
            if step == 4 and os.environ["RANK"] == "0":
                time.sleep(0.5)
                die()
            elif step == 4:
                device.queue_collective(trainer)
            return apply(updater, step, *others)

        Updater.apply = late_apply
        if not seconds:  # however slow this machine is
            samerun.distributed.gpu_watch.SECONDS_OF_A_LONG_STEP = 1000
        (trainer := trainer_in(tmp_path)).fit()

    assert isinstance(Job(2, run).outcomes(120)[1], samerun.TrainingError)
    assert steps_in(tmp_path) == saved


@pytest.mark.parametrize("lost", [0, pytest.param(3, marks=pytest.mark.lengthy)])
def test_death_in_a_sharded_backward_pass_costs_no_step(lost, tmp_path):
    layout, more = "ddp=2,fsdp=2", {"precision": "bf16", "log": {"every": "1 step"}, "parallel": {}}

    class Dies(samerun.Hook):
        def before_backward(self, event):
            if (event.step, event.trainer.rank) == (4, lost):
                die()

    def run():
        Device()
        trainer_in(tmp_path / "broken", layout, [Dies()], **more).fit()

    errors = Job(4, run).outcomes(200)
    assert sum(isinstance(error, samerun.TrainingError) for error in errors) == 3
    assert steps_in(tmp_path / "broken")[-1] == 3
    for name in "broken", "whole":
        on_layout(layout, lambda name=name: trainer_in(tmp_path / name, layout, **more).fit())
    assert_same_folder(tmp_path / "broken", tmp_path / "whole")
