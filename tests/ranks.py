"""Runs a plain function on real ranks over gloo. They come from a fork server, so a job starts in a blink."""

import gc
import importlib
import multiprocessing
import multiprocessing.connection
import multiprocessing.forkserver
import multiprocessing.util
import os
import signal
import sys
import tempfile
import time
import traceback
from pathlib import Path

import cloudpickle
import psutil

from samerun.distributed.connections import connections
from samerun.distributed.launch import STORE_VARIABLE
from samerun.distributed.processes import die_with_parent, exit_with_parent
from samerun.errors import AnotherRankFailed, InputError

CONTEXT = multiprocessing.get_context("forkserver")
_POOLS = {}
_MOST_THREADS = 150
"""Each new mesh makes process groups, whose threads and sockets add up."""
_SECONDS_FOR_THE_OTHERS = 1
"""After a rank has raised, the others may be about to do the same, or may be waiting for it."""
_OF_THE_RANK = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "GLOO_", "NCCL_", STORE_VARIABLE)


class Job:
    """`function(*args)`, which may be a closure, running on `size` ranks. With `pipes`, each also gets its own."""

    def __init__(self, size, function, *args, pipes=()):
        self._folder = tempfile.TemporaryDirectory()
        self.folder = Path(self._folder.name)
        work = cloudpickle.dumps((function, args))
        shared = size, self.folder, work, dict(os.environ), Path.cwd()
        self.processes = [
            CONTEXT.Process(target=_run, args=(rank, *shared, *pipes[rank : rank + 1])) for rank in range(size)
        ]
        for process in self.processes:
            process.start()

    def outcomes(self, seconds=540):
        """For each rank its result, the exception that it raised, or None if it was killed."""
        deadline = time.monotonic() + seconds
        try:
            for process in self.processes:
                process.join(max(0, deadline - time.monotonic()))
            hung = [rank for rank, process in enumerate(self.processes) if process.is_alive()]
        finally:
            self.kill()
        paths = [self.folder / f"outcome-{rank}" for rank in range(len(self.processes))]
        outcomes = [cloudpickle.loads(path.read_bytes()) if path.exists() else None for path in paths]
        assert not hung, f"ranks {hung} hang; the others gave {outcomes}"
        return outcomes

    def kill(self):
        for process in self.processes:
            process.kill()
            process.join()


def on_ranks(size, function, *args):
    """Each rank's result, from new processes. If any raises, the first error is raised here."""
    job = Job(size, function, *args)
    outcomes = job.outcomes()
    _raise_first_error(outcomes)
    assert [process.exitcode for process in job.processes] == [0] * size
    return outcomes


def on_kept_ranks(size, function):
    """As `on_ranks`, for a function that leaves its process as it was. The ranks go on to the next one."""
    for other in [other for other in _POOLS if size != other > 4 or (size > 2 and size != other > 2)]:
        _POOLS.pop(other).job.kill()  # each rank holds about half a gigabyte
    if any(pool.environ != _environ() for pool in _POOLS.values()):
        end_kept_ranks()  # libraries keep what they have read there, such as the address of a server
    pool = _POOLS.pop(size, None) or _Pool(size)
    try:
        outcomes = pool.run(function)
    except BaseException:
        pool.job.kill()
        raise
    is_usable = _are_in_step(outcomes) and not pool.is_cut
    if is_usable and psutil.Process(pool.job.processes[0].pid).num_threads() < _MOST_THREADS:
        _POOLS[size] = pool
    else:
        pool.job.kill()
    _raise_first_error(outcomes)
    return outcomes


def end_kept_ranks():
    while _POOLS:
        _POOLS.popitem()[1].job.kill()


def _environ():
    return {name: value for name, value in os.environ.items() if name != "PYTEST_CURRENT_TEST"}


def _are_in_step(outcomes):
    """Whether no rank has raised, or all have made the same refusal. Else one may have left a collective undone."""
    if all(isinstance(outcome, InputError) for outcome in outcomes):
        return len(set(map(str, outcomes))) == 1
    return not any(isinstance(outcome, BaseException) for outcome in outcomes)


class _Pool:
    def __init__(self, size):
        self.pipes, theirs = zip(*(CONTEXT.Pipe() for _ in range(size)), strict=True)
        self.job, self.is_cut, self.environ = Job(size, _serve, pipes=theirs), False, _environ()
        multiprocessing.util.Finalize(None, self.job.kill, exitpriority=1)  # before Python waits for its children

    def run(self, function, seconds=540):
        work = cloudpickle.dumps((cloudpickle.dumps(function), dict(os.environ), Path.cwd()))
        self._signal(signal.SIGCONT)
        for pipe in self.pipes:
            pipe.send_bytes(work)
        found, deadline = {}, time.monotonic() + seconds
        while waiting := [pipe for pipe in self.pipes if pipe not in found]:
            ready = multiprocessing.connection.wait(waiting, _SECONDS_FOR_THE_OTHERS)
            for pipe in ready:
                found[pipe], is_cut = cloudpickle.loads(pipe.recv_bytes())
                self.is_cut |= is_cut
            if not ready:
                for pipe, process in zip(self.pipes, self.job.processes, strict=True):
                    if isinstance(found.get(pipe), BaseException):
                        process.kill()  # which ends the wait of the other ranks
                if time.monotonic() > deadline:
                    _raise_first_error(found.values())
                    raise AssertionError(f"rank {self.pipes.index(waiting[0])} hangs")
        self._signal(signal.SIGSTOP)  # each of gloo's groups has a thread that polls, even when idle
        return [found[pipe] for pipe in self.pipes]

    def _signal(self, number):
        for process in self.job.processes:
            if process.is_alive():
                os.kill(process.pid, number)


def _serve(pipe):
    # A stopped rank cannot notice that pytest was killed. The fork server does, unless a rank holds its pipe open.
    os.close(multiprocessing.forkserver._forkserver._forkserver_alive_fd)
    die_with_parent(os.getppid())
    own = {name: value for name, value in os.environ.items() if name.startswith(_OF_THE_RANK)}
    while True:
        work, environ, cwd = cloudpickle.loads(pipe.recv_bytes())
        os.chdir(cwd)
        os.environ.clear()
        os.environ.update(environ | own)
        outcome = cloudpickle.dumps((_outcome_of(lambda work=work: cloudpickle.loads(work)()), connections.is_cut))
        sys.modules["torch._dynamo"].reset_code_caches()
        gc.collect()
        gc.freeze()  # what a test has imported would slow down every later collection
        pipe.send_bytes(outcome)


def _raise_first_error(outcomes):
    if errors := [outcome for outcome in outcomes if isinstance(outcome, BaseException)]:
        raise min(errors, key=lambda error: (isinstance(error, AnotherRankFailed), error.raised_at))


def _outcome_of(call):
    try:
        return call()
    except BaseException as error:
        error.raised_at = time.time()
        error.add_note(f"On rank {os.environ['RANK']}:\n{traceback.format_exc()}")
        return error


def sharing_gpus(rank, gpus):
    """NCCL refuses two ranks on one GPU unless it takes them for two hosts. They then talk over loopback."""
    hosts = {"NCCL_HOSTID": f"samerun-{rank}", "NCCL_SOCKET_IFNAME": "lo", "NCCL_NET": "Socket", "NCCL_IB_DISABLE": "1"}
    return hosts | {"LOCAL_RANK": str(rank % gpus)}


def _run(rank, size, folder, work, environ, cwd, *pipe):
    import torch

    exit_with_parent(os.getppid())
    os.chdir(cwd)
    multiprocessing.set_start_method("fork", force=True)  # not the fork server that this process came from
    os.environ.update(environ, RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size), GLOO_SOCKET_IFNAME="lo")
    os.environ[STORE_VARIABLE] = str(folder / "store")
    if 0 < torch.cuda.device_count() < size:
        os.environ.update(sharing_gpus(rank, torch.cuda.device_count()))
    torch.set_num_threads(1)

    def call():
        importlib.import_module("tests.preloaded")  # the fork server hides an ImportError
        function, args = cloudpickle.loads(work)
        return function(*args, *pipe)

    outcome = _outcome_of(call)
    partial = folder / f"partial-{rank}"
    partial.write_bytes(cloudpickle.dumps(outcome))
    partial.rename(folder / f"outcome-{rank}")
