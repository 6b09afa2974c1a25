"""Saves under kills, full disks and training that goes on."""

import ctypes
import itertools
import os
import resource
import shutil
import signal
import threading

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import samerun
from tests import toys
from tests.checkpoint.cases import checkpoint, contents, entries, fit, saved_bits, steps_in, trainer_in
from tests.ranks import Job, on_ranks
from tests.runs import assert_weights, logged, make_trainer, on_layout

WRITES = {"mkdir", "serialize_file", "chmod", "write", "fsync", "rename", "unlink", "rmdir"}
KEEP_ONE = {"checkpoint": {"every": "2 steps", "keep": 1}}


def before_each_write(action):
    """Have each thread that starts from now on, as a save's does, call `action` before it changes the disk."""

    def watch(_frame, event, function):
        if event == "c_call" and function.__name__ in WRITES:
            action(function.__name__)

    threading.setprofile(watch)


@pytest.mark.parametrize(("ranks", "victim"), [(1, 0), pytest.param(2, 1, marks=pytest.mark.lengthy)])
@pytest.mark.slow
def test_kill_at_each_write_of_a_save_loses_nothing_that_was_saved(ranks, victim, tmp_path):
    def in_each(*run_dirs, **settings):
        return on_ranks(ranks, lambda: [fit(run_dir, **KEEP_ONE, **settings) for run_dir in run_dirs])[0]

    def die_at_write(run_dir, fatal):
        writes = itertools.count()
        if int(os.environ["RANK"]) == victim:
            before_each_write(lambda _: next(writes) == fatal and os.kill(os.getpid(), signal.SIGKILL))
        fit(run_dir, **KEEP_ONE)

    in_each(tmp_path / "unbroken")
    in_each(tmp_path / "half", stop_after="2 steps")
    killed = []
    for fatal in itertools.count():
        job = Job(ranks, die_at_write, run_dir := shutil.copytree(tmp_path / "half", tmp_path / str(fatal)), fatal)
        job.outcomes()
        if job.processes[victim].exitcode != -signal.SIGKILL:
            break
        killed.append(run_dir)

    starts = in_each(*killed)

    assert len(killed) >= 10
    assert starts == sorted(starts)
    # The last step is saved before its evaluation, and again after it. A second rank saves it in any case.
    assert set(starts) == ({2, 4} if ranks == 1 else {4})
    for run_dir in killed:
        assert saved_bits(run_dir) == saved_bits(tmp_path / "unbroken")
        assert logged(run_dir) == logged(tmp_path / "unbroken")
        assert not any(name.startswith("damaged") for name in entries(run_dir))


def test_everything_is_flushed_before_the_rename_and_deleted_only_after_it(tmp_path):
    fit(tmp_path, stop_after="2 steps", **KEEP_ONE)
    calls = []
    before_each_write(calls.append)
    try:
        fit(tmp_path, **KEEP_ONE)
    finally:
        threading.setprofile(None)
    commit = calls.index("rename")
    # Each file of the checkpoint, its folder and metrics.jsonl.
    assert calls[:commit].count("fsync") == len(contents(checkpoint(tmp_path, 4))) + 2
    assert calls[commit + 1] == "fsync"
    assert "unlink" not in calls[: commit + 2]
    assert steps_in(tmp_path) == [4]


def test_background_save_holds_exactly_one_steps_state(tmp_path):
    settings = {"duration": "6 steps", "checkpoint": {"every": "3 steps"}}
    stopped = trainer_in(tmp_path / "stopped", stop_after="3 steps", **settings)
    stopped.fit()

    has_moved_on = threading.Event()
    before_each_write(lambda _: has_moved_on.wait(60))
    try:
        for step in trainer_in(tmp_path / "run", **settings).steps():
            if step.number == 5:
                assert not checkpoint(tmp_path / "run", 3).exists()
                has_moved_on.set()
    finally:
        threading.setprofile(None)

    assert saved_bits(tmp_path / "run", 3) == saved_bits(tmp_path / "stopped", 3)
    saved = load_file(checkpoint(tmp_path / "run", 3) / "weights-00000.safetensors")
    assert_weights({name.removeprefix("weights/"): tensor for name, tensor in saved.items()}, stopped.weights())


def wide_task():
    return toys.batchnorm_task(model=lambda: nn.Sequential(nn.Linear(5, 9000), nn.Tanh(), nn.Linear(9000, 3)))


def limit_file_size(size):
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.getrlimit(resource.RLIMIT_FSIZE)[1]))


@pytest.mark.parametrize(("ranks", "duration"), [(1, 4), (2, 4), (2, 400)])
def test_full_disk_on_one_rank_keeps_the_last_good_checkpoint(ranks, duration, tmp_path):
    settings = KEEP_ONE | {"duration": f"{duration} steps"}

    def run():
        fit(tmp_path, wide_task(), stop_after="2 steps", **settings)
        before = contents(checkpoint(tmp_path, 2))
        trainer = trainer_in(tmp_path, wide_task(), **settings)
        if trainer.rank == ranks - 1:
            limit_file_size(30_000)
        with pytest.raises(samerun.CheckpointError) as error:
            trainer.fit()
        limit_file_size(10**9)
        return str(error.value), trainer.step, before

    for message, step, before in on_ranks(ranks, run):
        assert f"Could not write {checkpoint(tmp_path, 4)}" + " on rank 1" * (ranks > 1) in message
        assert "File too large" in message
        assert step <= 6
        assert contents(checkpoint(tmp_path, 2)) == before
    assert entries(tmp_path) == ["step-00000002"]


def test_trainer_whose_last_save_failed_saves_once_there_is_room(tmp_path):
    def run():
        fit(tmp_path / "unbroken", wide_task(), **KEEP_ONE)
        fit(tmp_path / "run", wide_task(), stop_after="2 steps", **KEEP_ONE)
        trainer = trainer_in(tmp_path / "run", wide_task(), **KEEP_ONE)
        limit_file_size(30_000)
        with pytest.raises(samerun.CheckpointError):
            trainer.fit()
        limit_file_size(10**9)
        trainer.fit()

    on_ranks(1, run)
    assert steps_in(tmp_path / "run") == [4]
    assert saved_bits(tmp_path / "run") == saved_bits(tmp_path / "unbroken")


def obey_permissions():
    """Root ignores them, unless it gives up its capabilities."""
    if os.geteuid() == 0:
        version_3_of_this_process = (ctypes.c_uint32 * 2)(0x20080522, 0)
        assert ctypes.CDLL(None).capset(version_3_of_this_process, (ctypes.c_uint32 * 6)()) == 0


@pytest.mark.parametrize(
    ("path", "mode", "verb"),
    [
        (".", 0o555, "write"),
        ("checkpoints", 0o555, "write"),
        ("metrics.jsonl", 0o444, "write"),
        ("checkpoints", 0o333, "read"),
        ("checkpoints/step-00000002/manifest.json", 0o200, "read"),
    ],
)
def test_missing_permission_is_a_clear_error_and_no_reason_to_start_anew(path, mode, verb, tmp_path):
    fit(tmp_path, stop_after="2 steps")
    before, lines = contents(tmp_path / "checkpoints"), logged(tmp_path)
    (tmp_path / path).chmod(mode)
    try:
        with pytest.raises(samerun.CheckpointError, match=f"Could not {verb} .*Permission denied"):
            on_ranks(1, lambda: (obey_permissions(), fit(tmp_path)))
    finally:
        (tmp_path / path).chmod(0o700)
    assert contents(tmp_path / "checkpoints") == before
    assert logged(tmp_path)[:2] == lines


def test_two_hosts_that_each_have_a_local_rank_0_commit_once(tmp_path):
    def run():
        os.environ |= {"LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"}
        calls = []
        before_each_write(calls.append)
        fit(tmp_path)
        return calls.count("rename")

    assert on_ranks(2, run) == [2, 0]
    assert steps_in(tmp_path) == [2, 4]
    assert [line["step"] for line in logged(tmp_path)] == [1, 2, 3, 4, 4]


@pytest.mark.parametrize("layout", ["single", "ddp=2"])
def test_buffers_of_every_kind_come_back(layout, tmp_path):
    def buffers():
        kinds = torch.complex128, torch.complex64, torch.bfloat16, torch.bool, torch.uint8, torch.int64
        return [(torch.rand(2, 3) * 2).floor().to(kind).t() for kind in kinds] + [torch.rand(()), torch.rand(0, 3)]

    def model():
        module = toys.batchnorm_model()
        for number, tensor in enumerate(buffers()):
            module.register_buffer(f"buffer_{number}", tensor)
        return module

    def run():
        trainer = trainer_in(tmp_path, toys.batchnorm_task(model=model), ema=None)
        trainer.fit()
        settings = {"seed": 1, "resume": {"accept_changes": True}, "ema": None}
        return trainer_in(tmp_path, toys.batchnorm_task(model=model), **settings).weights(), trainer.weights()

    for loaded, saved in on_layout(layout, run):
        assert_weights(loaded, saved)


def test_any_error_in_one_ranks_save_reaches_all_ranks(tmp_path):
    def run():
        trainer = make_trainer(toys.tied_task(), layout="ddp=2", run_dir=tmp_path, duration="1 step")
        with pytest.MonkeyPatch.context() as patch, pytest.raises(samerun.CheckpointError) as error:
            if trainer.rank == 1:
                patch.setattr("samerun.storage.local.save_file", lambda *_: bytearray(2**60))
            trainer.fit()
        return str(error.value)

    assert all("on rank 1: MemoryError" in message for message in on_layout("ddp=2", run))
