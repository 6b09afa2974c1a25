"""Runs the real command, or torchrun, as a shell would: in a session of its own, to be signalled and watched.

Its `main` is called in a process from the fork server, which spares the seconds of a fresh interpreter.
"""

import importlib
import multiprocessing
import os
import signal
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from samerun.distributed.processes import die_with_parent
from tests.ranks import CONTEXT

ROOT = Path(__file__).parent.parent
TORCHRUN = "torch.distributed.run"


def wait_until(condition, seconds=500):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"{condition} did not come true"
        time.sleep(0.02)
    return result


class Command:
    """`samerun *arguments`, in a new folder. `prepare()` is called first in its process."""

    def __init__(self, *arguments, module="samerun.cli", environ=None, prepare=None):
        self._folder = tempfile.TemporaryDirectory()
        self.folder = Path(self._folder.name).resolve()
        environ = {**os.environ, "TMPDIR": str(self.folder), **(environ or {})}
        for name in ("stdout", "stderr"):
            (self.folder / name).touch()
        self._process = CONTEXT.Process(
            target=_run, args=(module, [*map(str, arguments)], environ, self.folder, prepare)
        )
        self._process.start()
        self.pid = self._process.pid

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        print(self.stdout, self.stderr, sep="\n")  # which pytest shows if the test fails
        self._folder.cleanup()

    @property
    def stdout(self):
        return (self.folder / "stdout").read_text()

    @property
    def stderr(self):
        return (self.folder / "stderr").read_text()

    def processes(self):
        """All that it started and that still live, orphans too: they are known by their folder."""
        return [process for process in psutil.process_iter(["cwd"]) if process.info["cwd"] == str(self.folder)]

    def wait_until(self, condition):
        wait_until(lambda: condition() or not self._process.is_alive())
        assert condition(), f"the command ended with {self._process.exitcode}"

    def finish(self, seconds=500):
        """The exit code, once every process is gone."""
        wait_until(lambda: not self._process.is_alive(), seconds)
        wait_until(lambda: not self.processes(), seconds=30)
        return self._process.exitcode

    def kill(self):
        self._process.kill()
        self._process.join()
        while processes := self.processes():
            for process in processes:
                with suppress(psutil.NoSuchProcess):
                    process.kill()


def _run(module, arguments, environ, folder, prepare):
    die_with_parent(os.getppid())
    os.setsid()
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environ)
    tempfile.tempdir = None
    for descriptor, name in ((1, "stdout"), (2, "stderr")):
        os.dup2(os.open(name, os.O_WRONLY | os.O_APPEND), descriptor)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # even if the tests run under nohup
    multiprocessing.set_start_method("fork", force=True)  # not the fork server that this process came from
    if prepare:
        prepare()
    sys.argv = [module, *arguments]
    importlib.import_module(module).main()


def output_of(*arguments):
    """What a command prints, which must succeed."""
    with Command(*arguments) as command:
        assert command.finish() == 0
        return command.stdout + command.stderr


def verified(*arguments):
    """What `samerun verify` prints, which must pass. With fixed hashes it needs no trial in a new interpreter."""
    with Command("verify", *arguments, environ={"PYTHONHASHSEED": "0"}) as command:
        assert command.finish() == 0
        return command.stdout
