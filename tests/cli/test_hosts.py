"""Slurm: its variables on loopback, and the example script. test_elastic.py has torchrun on several hosts."""

import os
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from functools import partial

import pytest

import samerun
from samerun.distributed.launch import Launch
from samerun.distributed.rendezvous import address
from tests.checkpoint.cases import wait_for_shared_folder
from tests.commands import ROOT
from tests.engine.staged import STEP, Stage, unbroken

BATCH_SCRIPT = {"SLURM_JOB_ID": "7", "SLURM_PROCID": "0", "SLURM_LOCALID": "0", "SLURM_NTASKS": "8"}
TASK = BATCH_SCRIPT | {"SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "8", "SLURM_PROCID": "5", "SLURM_LOCALID": "1"}


@pytest.fixture
def stage(tmp_path):
    return Stage(tmp_path)


@pytest.fixture
def environ(monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    return os.environ


@pytest.mark.parametrize(
    ("variables", "launch"),
    [
        (TASK, Launch(5, 8, 1, is_external=True, is_slurm=True)),
        (BATCH_SCRIPT, Launch()),
        (TASK | {"SLURM_STEP_NUM_TASKS": "1", "SLURM_PROCID": "0"}, Launch()),
        (TASK | {"SLURM_PTY_PORT": "4000"}, Launch(5, 8, 1, is_external=True, is_slurm=True)),
        (TASK | {"RANK": "3", "WORLD_SIZE": "4", "LOCAL_RANK": "0"}, Launch(3, 4, 0, is_external=True)),
    ],
    ids=["srun", "sbatch", "one task", "srun from a shell", "torchrun under srun"],
)
def test_only_a_task_of_srun_is_taken_for_a_rank(environ, variables, launch):
    environ.update(variables)
    assert Launch.find() == launch


@pytest.mark.parametrize(
    ("has_terminal", "line", "ranks"),
    [
        (True, "{find}; true", 1),
        (True, "setsid --wait {find}; true", 1),  # as Jupyter starts a kernel
        (True, "exec {find}", 8),  # `srun --pty samerun train`
        (False, "{find}; true", 8),
        (True, "SLURM_STEP_ID=1 setsid --wait {find}; true", 8),  # `srun` from that shell, whose variables it passes on
    ],
)
def test_only_what_an_interactive_shell_starts_itself_is_alone(has_terminal, line, ranks):
    find = f"{sys.executable} -c 'from samerun.distributed.launch import Launch; print(Launch.find().size)'"
    ours, terminal = os.openpty()
    shell = [*(["setsid", "--wait", "--ctty"] if has_terminal else []), "bash", "-c", line.format(find=find)]
    variables = os.environ | TASK | {"SLURM_PROCID": "0", "SLURM_PTY_PORT": "4000"}
    with os.fdopen(ours), os.fdopen(terminal):
        stdin = terminal if has_terminal else subprocess.DEVNULL
        output = subprocess.check_output(shell, env=variables, stdin=stdin, start_new_session=not has_terminal)
    assert int(output) == ranks


@pytest.mark.parametrize(
    ("nodes", "host"),
    [("a,b", "a"), ("gpu[03-05,09],cpu1", "gpu03"), ("n7,m[1-2]", "n7"), ("r[2,4]n[08-9].ib", "r2n08.ib")],
)
def test_ranks_meet_on_the_first_host_of_the_step(environ, nodes, host):
    environ.update(TASK, SLURM_STEP_NODELIST=nodes)
    assert address(Launch.find())[0] == host


def test_near_jobs_and_steps_get_other_ports_unless_one_is_given(environ):
    ports = set()
    for job in range(9_999_990, 10_000_010):
        for step in range(5):
            environ.update(TASK, SLURM_STEP_NODELIST="a", SLURM_JOB_ID=str(job), SLURM_STEP_ID=str(step))
            ports.add(address(Launch.find())[1])
    assert len(ports) == 100
    environ.update(MASTER_ADDR="b", MASTER_PORT="1234")
    assert address(Launch.find()) == ("b", 1234)


@pytest.mark.parametrize(("variables", "named"), [({}, "MASTER_ADDR"), ({"RANK": "first"}, "RANK")])
def test_a_broken_launch_names_the_variable(environ, variables, named):
    environ.update({"RANK": "0", "WORLD_SIZE": "2"} | variables)
    with pytest.raises(samerun.InputError, match=named):
        address(Launch.find())


@contextmanager
def srun(stage, size, *overrides, **options):
    variables = TASK | {"SLURM_STEP_NODELIST": "127.0.0.[1-2]", "SLURM_STEP_NUM_TASKS": str(size)}
    variables |= {"GLOO_SOCKET_IFNAME": "lo", "SLURM_JOB_ID": job_with_a_free_port(variables)}
    with ExitStack() as stack:
        environs = [variables | dict.fromkeys(("SLURM_PROCID", "SLURM_LOCALID"), str(rank)) for rank in range(size)]
        yield [stack.enter_context(stage.train("auto", *overrides, environ=e, **options)) for e in environs]


def job_with_a_free_port(variables):
    for job in map(str, range(os.getpid(), os.getpid() + 20)):
        with pytest.MonkeyPatch.context() as patch, socket.socket() as probe:
            patch.setattr(os, "environ", variables | {"SLURM_JOB_ID": job})
            try:
                probe.bind(address(Launch.find()))
            except OSError:
                continue
            return job
    raise AssertionError("no port is free")


def test_tasks_of_srun_stop_together_and_go_on(stage):
    with srun(stage, 2, mishap="1 awaits_signal") as tasks:
        os.kill(stage.wait_for_mishap(tasks[1]), signal.SIGUSR1)
        assert [task.finish() for task in tasks] == [138, 138]
    assert stage.newest_step() == STEP
    with srun(stage, 2) as tasks:
        assert [task.finish() for task in tasks] == [0, 0]
    stage.assert_same_as(unbroken("ddp=2"))


@pytest.mark.parametrize("rank", [0, 1])
def test_tasks_of_srun_name_the_one_that_died(stage, rank):
    with srun(stage, 3, mishap=f"{rank} dies") as tasks:
        for task in tasks[:rank] + tasks[rank + 1 :]:
            assert task.finish() == 1
            assert task.stderr.endswith(f"Rank {rank} failed, died or stopped answering.\n")


def test_a_run_folder_that_hosts_do_not_share_is_refused_at_start_up(stage):
    impatient = partial(wait_for_shared_folder, 1)
    with srun(stage, 2, "run_dir=local", prepare=impatient) as tasks:  # each task starts in a folder of its own
        assert [task.finish() for task in tasks] == [2, 2]
        assert any("rank 1 does not see what rank 0 writes" in task.stderr for task in tasks)


@pytest.mark.parametrize(
    ("task", "number", "exit_code", "launches"),
    [
        ("exit 1", 0, 1, 4),
        ("exit 2", 0, 2, 1),
        ('[ "$(wc -l < launches)" = 2 ] || exit 137', 0, 0, 2),
        ('trap "exit 1" USR1', signal.SIGTERM, 1, 1),
        ('trap "exit 138" USR1', signal.SIGUSR1, 138, 1),
    ],
    ids=["errors", "bad input", "a lost rank", "cancelled", "out of time"],
)
def test_the_sbatch_example_restarts_after_a_failure_and_requeues_when_time_runs_out(
    tmp_path, task, number, exit_code, launches
):
    """Slurm's two commands are stand-ins here, so this checks the script's own logic alone."""
    # The signal comes as early as it can, often before the script has gone on to its next line.
    waits = f"kill -{number:d} $PPID; while kill -0 $PPID; do sleep 0.02; done" if number else ""
    for name, text in [("scontrol", 'echo "$@" > requeued'), ("srun", f'echo "$@" >> launches\n{task}\n{waits}')]:
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / name).chmod(0o755)
    environ = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_ID": "7"}
    command = ["bash", ROOT / "examples/slurm.sbatch", "a.yaml", "seed=1"]
    assert subprocess.run(command, cwd=tmp_path, env=environ, timeout=60, check=False).returncode == exit_code
    assert (tmp_path / "launches").read_text().count("train a.yaml parallel.timeout=2 minutes seed=1\n") == launches
    requeues = [path.read_text() for path in tmp_path.glob("requeued")]
    assert requeues == ["requeue 7\n"] * (number == signal.SIGUSR1)
