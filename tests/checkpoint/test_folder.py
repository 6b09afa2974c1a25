import errno
import fcntl
import os
import shutil
import signal
import threading
import time

import pytest

import samerun
from samerun.cli.train import train
from samerun.storage import lock
from tests.checkpoint.cases import (
    SETTINGS,
    assert_same_folder,
    checkpoint,
    contents,
    fit,
    steps_in,
    trainer_in,
    wait_for_shared_folder,
)
from tests.ranks import Job, on_ranks
from tests.runs import logged, on_layout
from tests.toys import batchnorm_task


@pytest.mark.parametrize("ranks", [0, 1, 2], ids=["this process", "one other", "two others"])
def test_second_launch_on_a_live_folder_is_refused(ranks, tmp_path):
    for step in trainer_in(run_dir := tmp_path / "run").steps():
        if step.number == 1:
            shutil.copytree(run_dir, tmp_path / "backup")  # closing a handle of the lock file must not unlock it
            before = contents(run_dir)
            with pytest.raises(samerun.InputError, match="another run is using right now"):
                on_ranks(ranks, fit, run_dir) if ranks else fit(run_dir)
            assert contents(run_dir) == before
    assert fit(run_dir) == 4


def test_lock_of_a_dead_process_never_blocks_though_its_child_lives(tmp_path):
    def die():
        for step in trainer_in(tmp_path / "run").steps():
            if step.number == 1:
                ready, tell = os.pipe()
                if not (child := os.fork()):
                    os.write(tell, b"!")
                    time.sleep(120)
                    os._exit(0)
                os.read(ready, 1)
                (tmp_path / "child").write_text(str(child))
                os.kill(os.getpid(), signal.SIGKILL)

    assert Job(1, die).outcomes() == [None]
    try:
        fit(tmp_path / "run")
    finally:
        os.kill(int((tmp_path / "child").read_text()), signal.SIGKILL)
    assert steps_in(tmp_path / "run") == [2, 4]


@pytest.mark.parametrize("name", ["config.yaml", "metrics.jsonl", "notes.txt", "checkpoints/step-00000002/model.pt"])
def test_folder_that_holds_something_else_is_left_alone(name, tmp_path):
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).write_text("mine")
    for _ in range(2):
        with pytest.raises(samerun.InputError, match="no samerun run"):
            fit(tmp_path)
    with pytest.raises(samerun.InputError, match="is a file"):
        fit(tmp_path / name)
    assert contents(tmp_path) == {name: b"mine"}


USERS_CONFIG = """\
# My notes on this run.
task: tests.toys:batchnorm_task
duration: 4 steps
batch: {size: 6, micro: 2}
optimizer: {lr: 0.01}
checkpoint: {every: 2 steps}
run_dir: .
"""


@pytest.fixture
def stopped_run(tmp_path):
    (tmp_path / "train.yaml").write_text(USERS_CONFIG)
    train(tmp_path / "train.yaml", [f"run_dir={tmp_path / 'run'}", "stop_after=2 steps"])
    return tmp_path / "run"


@pytest.mark.parametrize(("name", "has_lock"), [("config.yaml", False), ("config.yaml", True), ("train.yaml", False)])
def test_project_with_copied_checkpoints_is_no_run_folder_and_can_resume_them(name, has_lock, stopped_run, tmp_path):
    shutil.copytree(stopped_run / "checkpoints", (project := tmp_path / "project") / "checkpoints")
    if has_lock:
        shutil.copy(stopped_run / ".samerun.lock", project)
    (project / name).write_text(USERS_CONFIG)
    before = contents(project)
    with pytest.raises(samerun.InputError, match=f"(?s)no samerun run.*also set resume.path={project}"):
        train(project / name)
    assert contents(project) == before

    train(project / name, [f"run_dir={project / 'new'}", f"resume.path={project}"])
    assert steps_in(project / "new")[-1] == 4
    assert [line["step"] for line in logged(project / "new") if "loss" in line] == [3, 4]
    assert (project / name).read_text() == USERS_CONFIG


def test_run_resumes_from_its_own_config_without_its_dot_files(stopped_run):
    (stopped_run / ".samerun.lock").unlink()
    (stopped_run / "notes.txt").write_text("mine")
    train(stopped_run / "config.yaml", ["stop_after=null"])
    assert steps_in(stopped_run) == [2, 4]


def test_checkpoints_alone_make_a_run_folder(tmp_path):
    fit(tmp_path / "run", stop_after="2 steps")
    shutil.copytree(tmp_path / "run/checkpoints", tmp_path / "copy/checkpoints")
    assert fit(tmp_path / "copy") == 2


def test_run_dir_inside_a_checkpoint_is_refused_and_can_branch_from_it(tmp_path):
    fit(run := tmp_path / "run", stop_after="2 steps")
    (tmp_path / "link").symlink_to(checkpoint(run, 2))
    before = sorted(run.rglob("*"))
    inside = "step-00000002", "step-00000002/a/b", "step-00000004/a", ".partial-00000004", "frozen/a"
    for run_dir in tmp_path / "link/a", *(run / "checkpoints" / name for name in inside):
        with pytest.raises(samerun.InputError, match="is a checkpoint's folder"):
            fit(run_dir)
    assert sorted(run.rglob("*")) == before
    assert fit(run / "branch", resume={"path": checkpoint(run, 2)}) == 2
    assert fit(tmp_path / "checkpoints/frozen") == 0  # which is in no run


def mount_as(mount, tmp_path, monkeypatch):
    device = tmp_path.stat().st_dev
    (mounts := tmp_path / "mountinfo").write_text(
        f"35 1 999:9 / /other rw - fuse.sshfs host: rw\n36 1 {os.major(device)}:{os.minor(device)} / / rw - {mount}\n"
    )
    monkeypatch.setattr(lock, "_MOUNTS", mounts)


@pytest.mark.parametrize("mount", ["nfs4 host:/runs rw,vers=4.2,local_lock=none", "fuse.fuse-overlayfs overlay rw"])
def test_locks_that_work_need_no_lease(mount, tmp_path, monkeypatch):
    mount_as(mount, tmp_path, monkeypatch)
    with lock.locked(tmp_path):
        assert not (tmp_path / ".samerun.leases").exists()


@pytest.fixture(params=[errno.ENOLCK, errno.ENOSYS, "nfs host:/runs rw,vers=3,nolock", "fuse.gcsfuse bucket rw"])
def without_locks(request, tmp_path, monkeypatch):
    """Every flock fails, or every one succeeds as if each launch had a host of its own."""

    def flock(*_):
        if isinstance(request.param, int):
            raise OSError(request.param, os.strerror(request.param))

    if isinstance(request.param, str):
        mount_as(request.param, tmp_path, monkeypatch)
    monkeypatch.setattr(fcntl, "flock", flock)
    monkeypatch.setattr(lock, "_SECONDS_BETWEEN_RENEWALS", 0.05)


@pytest.mark.usefixtures("without_locks")
def test_second_launch_is_refused_on_a_file_system_without_locks(tmp_path, caplog):
    fit(tmp_path / "unbroken")
    for step in trainer_in(tmp_path / "run", stop_after="2 steps").steps():
        if step.number == 1:
            assert not caplog.records
            with pytest.raises(samerun.InputError, match="another run is using right now"):
                fit(tmp_path / "run")
    assert fit(tmp_path / "run") == 2
    assert_same_folder(tmp_path / "run", tmp_path / "unbroken")


def test_killed_launch_blocks_no_other_on_a_file_system_without_locks(tmp_path):
    def run(dies):
        def flock(*_):
            raise OSError(errno.ENOLCK, "No locks available")

        fcntl.flock, lock._SECONDS_OF_SILENCE = flock, 1000
        for _ in trainer_in(tmp_path).steps():
            if dies:
                os.kill(os.getpid(), signal.SIGKILL)

    assert Job(1, run, True).outcomes() == [None]
    on_ranks(2, run, False)
    assert steps_in(tmp_path) == [2, 4]


def test_folder_that_one_rank_does_not_see_is_refused(tmp_path):
    with pytest.raises(samerun.InputError, match="rank 1 does not see"):
        on_ranks(2, lambda: wait_for_shared_folder(1) or fit(tmp_path / os.environ["RANK"]))


def test_folder_that_one_rank_sees_late_as_on_nfs_is_waited_for(tmp_path):
    def run():
        if os.environ["RANK"] == "1":
            threading.Timer(2.5, (tmp_path / "1").symlink_to, [tmp_path / "0"]).start()
        return fit(tmp_path / os.environ["RANK"])

    assert on_ranks(2, run) == [0, 0]
    assert steps_in(tmp_path / "0") == [2, 4]


def test_trainer_that_another_has_overtaken_is_refused(tmp_path):
    stale = trainer_in(tmp_path)
    fit(tmp_path)
    before = contents(tmp_path)
    with pytest.raises(samerun.InputError, match="Make a new Trainer"):
        stale.fit()
    assert contents(tmp_path) == before


@pytest.mark.parametrize("layout", ["single", "ddp=2"])
def test_finished_run_run_again_changes_no_byte(layout, tmp_path):
    fit(tmp_path)
    before = contents(tmp_path)
    assert set(on_layout(layout, lambda: fit(tmp_path, log={"every": "1 step"}))) == {4}
    assert contents(tmp_path) == before


def test_finished_run_says_so(tmp_path, capsys):
    for is_finished in False, True:
        samerun.Trainer(batchnorm_task(), samerun.Config(run_dir=tmp_path, **SETTINGS)).fit()
        assert ("already finished" in capsys.readouterr().out) == is_finished
