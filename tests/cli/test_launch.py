"""`samerun train` with real processes and real signals."""

import os
import re
import signal
from signal import SIGINT, SIGTERM, SIGUSR1

import psutil
import pytest

from tests.commands import ROOT, TORCHRUN, Command, wait_until
from tests.engine import staged
from tests.engine.staged import STEP, Stage, unbroken

WORKERS = "data.workers=1"


def goes_on(stage):
    return f"A rank is lost, but no step. The run goes on from {stage.run_dir}/checkpoints/step-{STEP - 1:08}.\n"


@pytest.fixture
def stage(tmp_path):
    return Stage(tmp_path)


@pytest.mark.parametrize(
    ("layout", "target", "number"),
    [
        *(("ddp=2", "launcher", number) for number in (SIGTERM, SIGINT, SIGUSR1)),
        *(("ddp=2", "group", number) for number in (SIGTERM, SIGINT, SIGUSR1)),
        ("ddp=3", "rank", SIGUSR1),
        ("single", "group", SIGTERM),
    ],
)
@pytest.mark.slow
def test_a_signal_saves_the_step_and_the_run_goes_on_to_the_same_bits(stage, layout, target, number):
    rank = 0 if layout == "single" else 1
    with stage.train(layout, WORKERS, mishap=f"{rank} awaits_signal") as command:
        pid = stage.wait_for_mishap(command)
        os.kill({"launcher": command.pid, "rank": pid, "group": -command.pid}[target], number)
        assert command.finish() == 128 + number
        assert f"Stopped at step {STEP} " in command.stdout
        assert "Traceback" not in command.stderr
        assert not list(command.folder.glob("samerun-*"))
    assert stage.newest_step() == STEP
    with stage.train(layout) as command:
        assert command.finish() == 0
    stage.assert_same_as(unbroken(layout))


@pytest.mark.parametrize("layout", ["single", "ddp=2"])
def test_a_second_ctrl_c_leaves_at_once(stage, layout):
    with stage.train(layout, WORKERS, mishap="0 hangs") as command:
        stage.wait_for_mishap(command)
        os.killpg(command.pid, SIGINT)
        command.wait_until(lambda: "Ctrl-C again" in command.stderr)
        os.killpg(command.pid, SIGINT)
        assert command.finish() == 130
        assert command.stderr.count("Ctrl-C again") == 1
        assert "Traceback" not in command.stderr
    assert stage.newest_step() == STEP - 1


def test_a_signal_before_training_ends_all_ranks_quietly(stage):
    task = stage.folder / "slow.py"
    task.write_text("import pathlib, time\ndef task():\n    pathlib.Path('loading').touch()\n    time.sleep(600)\n")
    with stage.train("ddp=2", f"task={task}:task") as command:
        command.wait_until((command.folder / "loading").exists)
        os.kill(command.pid, SIGTERM)
        assert (command.finish(), command.stderr) == (143, "")


def test_a_rank_that_the_launcher_ends_is_not_taken_for_the_cause(stage):
    task = stage.folder / "cut.py"
    task.write_text(
        "import os, time, torch.distributed\ndef task():\n"
        "    if os.environ['RANK'] == '0':\n        raise torch.distributed.DistError('the link is down')\n"
        "    time.sleep(600)\n"
    )
    with stage.train("ddp=2", f"task={task}:task") as command:
        assert command.finish() == 1
        assert "the link is down" in command.stderr


@pytest.mark.parametrize("what", ["raises", "raises_and_cannot_exit"])
@pytest.mark.slow
def test_the_traceback_of_the_rank_that_raised_is_the_only_one(stage, what):
    with stage.train("ddp=3", WORKERS, mishap=f"1 {what}") as command:
        assert command.finish() == 1
        assert command.stderr.startswith("Rank 1 failed:\nTraceback")
        assert command.stderr.count("Traceback") == 1
        assert command.stderr.endswith("RuntimeError: Connection reset while fetching a sample\n")


@pytest.mark.parametrize(
    ("mishap", "exit_code", "message"),
    [
        ("0 dies", 1, "Rank 0 was killed by SIGKILL, so the other ranks were ended too."),
        ("2 dies", 1, "Rank 2 was killed by SIGKILL, so the other ranks were ended too."),
        ("1 exits", 1, "Rank 1 exited with 7, so the other ranks were ended too."),
        ("1 meets_bad_input", 2, "This sample is no good."),
    ],
)
@pytest.mark.slow
def test_a_rank_that_is_lost_ends_the_job_with_one_message(stage, mishap, exit_code, message):
    with stage.train("ddp=3", WORKERS, mishap=mishap) as command:
        assert (command.finish(), command.stderr) == (exit_code, goes_on(stage) * ("dies" in mishap) + message + "\n")


@pytest.mark.slow
def test_a_rank_that_hangs_is_named_after_the_timeout(stage):
    with stage.train("ddp=3", WORKERS, "parallel.timeout=8 seconds", mishap="1 freezes") as command:
        assert command.finish() == 1
        assert command.stderr == goes_on(stage) + "Rank 1 did not answer within parallel.timeout (8 seconds).\n"


def test_bad_input_on_every_rank_is_one_message(stage):
    with stage.train("ddp=3", "task_args.width=3") as command:
        assert command.finish() == 2
        assert command.stderr.startswith("task_args.width is no argument")
        assert command.stderr.count("\n") == 1


@pytest.mark.slow
def test_a_killed_launcher_leaves_no_process_and_no_lock(stage):
    with stage.train("ddp=2", WORKERS, mishap="1 freezes") as command:
        stage.wait_for_mishap(command)
        assert len(command.processes()) == 5
        os.kill(command.pid, signal.SIGKILL)
        command.finish()
    with stage.train("ddp=2") as command:
        assert command.finish() == 0
    stage.assert_same_as(unbroken("ddp=2"))


def test_ranks_listen_on_loopback_only_and_two_jobs_can_run_at_once(tmp_path_factory):
    stages = [Stage(tmp_path_factory.mktemp("stage")) for _ in range(2)]
    with stages[0].train("ddp=2", mishap="0 hangs") as first, stages[1].train("ddp=2", mishap="0 hangs") as second:
        for stage, command in zip(stages, (first, second), strict=True):
            stage.wait_for_mishap(command)
            sockets = [socket for process in command.processes() for socket in process.net_connections()]
            assert any(socket.status == psutil.CONN_LISTEN for socket in sockets)
            assert {socket.laddr.ip for socket in sockets} <= {"127.0.0.1", "::1"}


def torchrun(*arguments, mishap):
    options = "--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"
    return Command(*options, *arguments, module=TORCHRUN, environ={"MISHAP": mishap, "GLOO_SOCKET_IFNAME": "lo"})


@pytest.mark.lengthy
def test_a_script_under_torchrun_goes_on_by_itself_after_a_rank_dies(stage):
    with torchrun("--max-restarts=1", "-m", staged.__name__, stage.run_dir, mishap="1 dies") as command:
        assert command.finish() == 0
        assert "resumed from" in command.stdout
    stage.assert_same_as(unbroken("ddp=2"))


@pytest.mark.slow
def test_a_killed_torchrun_leaves_no_process(stage):
    with torchrun("-m", "samerun", "train", stage.config, WORKERS, mishap="1 hangs") as command:
        stage.wait_for_mishap(command)
        os.kill(command.pid, signal.SIGKILL)
        wait_until(lambda: not command.processes(), seconds=30)
    with stage.train("ddp=2") as command:
        assert command.finish() == 0
    stage.assert_same_as(unbroken("ddp=2"))


@pytest.mark.slow
def test_torchrun_passes_on_the_signals_that_the_docs_tell_it_to(stage):
    (option,) = set(re.findall(r"--signals-to-handle[ =](\S+)", (ROOT / "docs/guides/clusters.md").read_text()))
    assert option in (ROOT / "examples/slurm.sbatch").read_text()
    arguments = f"--signals-to-handle={option}", "-m", "samerun", "train", stage.config
    with torchrun(*arguments, mishap="1 awaits_signal") as command:
        stage.wait_for_mishap(command)
        os.kill(command.pid, signal.SIGUSR1)
        command.finish()
    assert stage.newest_step() == staged.STEP
