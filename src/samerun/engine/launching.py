"""`samerun.launch`: runs a function on local ranks, for a script or a notebook.

The caller may have used threads, autograd or CUDA, which no fork survives. So it starts a new interpreter, the
launcher, which forks the ranks as `samerun train` does. None of them imports the caller's script. The function arrives
pickled on the launcher's standard input, and what came of it goes back through files in a temporary folder.
"""

import codecs
import inspect
import json
import linecache
import locale
import os
import selectors
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import IO, Any, TypeVar

import torch

from samerun.device.randomness import RngState
from samerun.distributed.launch import Launch
from samerun.distributed.processes import STOP_SIGNALS, holding_stop_signals
from samerun.distributed.world import World
from samerun.engine import pickling
from samerun.engine.local_ranks import MOST_LOCAL_RANKS, Failure, passing_on_signals, run_local_ranks
from samerun.errors import InputError, SamerunError, Stopped, TrainingError
from samerun.log.printing import forgiving

T = TypeVar("T")

_POLL_SECONDS = 0.1
_SECONDS_FOR_RANK_0 = 24 * 3600
"""It may have much left to do, such as an export, when the other ranks have returned."""
_FORCING_COLOUR = "FORCE_COLOR", "CLICOLOR_FORCE"
_LAUNCHER = """
import json, sys
sys.path[:], sys.argv[:], caller, *arguments = json.loads(sys.argv[1])
from samerun.distributed.processes import die_with_parent, end_on_stop_signals
die_with_parent(caller)
end_on_stop_signals()
from samerun.engine.launching import run_launcher
run_launcher(*arguments)
"""
"""It is tied to the caller before the imports that take seconds."""


def launch(function: Callable[[], T], processes: int) -> T:
    """Call `function()` on that many new local ranks, and return rank 0's result.

    Each rank has its own copy of all that the function uses. Under torchrun or srun, their ranks call it instead,
    however many they are, and each gets rank 0's result.
    """
    _check(function, processes)
    if Launch.find().size > 1:
        return _on_these_ranks(function)
    with tempfile.TemporaryDirectory(prefix="samerun-") as name, tempfile.TemporaryFile() as job:
        folder = Path(name)
        try:
            definitions = pickling.dump_function(partial(_call, function, _ProcessState()), job)
        except Exception as error:
            variable = pickling.unpicklable_variable(function)
            raise InputError(
                f"launch sends the function to new processes, but {f'`{variable}`' if variable else 'something'} that "
                f"it uses cannot be pickled: {error}\nMake that inside the function."
            ) from error
        job.seek(0)
        _require_success(_run_launcher_process(processes, folder, job), folder, definitions)
        result, generators = pickling.loads((folder / "result").read_bytes(), definitions)
    generators.restore()  # as after a plain call. Else each launch would repeat the same random numbers
    return result


def _check(function: Callable[[], object], processes: int) -> None:
    if not callable(function):
        raise InputError(
            f"launch takes a function, but got a {type(function).__name__}. Give it uncalled, as in launch(train, 2)."
        )
    try:
        with suppress(ValueError):  # some built-in functions have no signature
            inspect.signature(function).bind()
    except TypeError as error:
        raise InputError(
            f"launch calls the function without arguments, but it is {error}.\n"
            "Give them in a lambda, as in launch(lambda: train(fold), 2)."
        ) from None
    if type(processes) is not int or not 1 <= processes <= MOST_LOCAL_RANKS:
        raise InputError(f"launch takes from 1 to {MOST_LOCAL_RANKS} processes, but got {processes!r}.")


def _on_these_ranks(function: Callable[[], T]) -> T:
    """All get the result, so that the script goes on alike on each."""
    world = World.join(_SECONDS_FOR_RANK_0)
    result, definitions = function(), pickling.definitions_of_main()
    with world.naming_lost_ranks():
        data = world.cpu_group.on_first(partial(_pickled_result, result, definitions))
    return pickling.loads(data, definitions) if world.rank else result


def _run_launcher_process(processes: int, folder: Path, job: IO[bytes]) -> int:
    """Returns its exit code. It writes to a terminal directly, but through this process to a notebook's cell."""
    pipes: dict[str, Any] = {}
    for name in "stdout", "stderr":
        if (stream := getattr(sys, name)) is not getattr(sys, f"__{name}__"):
            pipes[name] = subprocess.PIPE
        if stream:
            forgiving(stream).flush()
    arguments = json.dumps([sys.path, sys.argv, os.getpid(), processes, folder], default=str)
    # Jupyter sets these, which would make a pipe pass for a terminal. A cell cannot redraw the progress bar.
    environ = {name: value for name, value in os.environ.items() if not (pipes and name in _FORCING_COLOUR)}
    with ExitStack() as stack:
        with holding_stop_signals():
            # With -P, no file in the working folder can stand in for the first imports.
            command = [sys.executable, "-P", "-c", _LAUNCHER, arguments]
            launcher = subprocess.Popen(command, stdin=job, env=environ, **pipes)
            stack.enter_context(launcher)
            stack.callback(launcher.kill)  # the ranks die with it
            stack.enter_context(passing_on_signals(launcher.send_signal))
        _relay(launcher, list(pipes))
        return launcher.wait()


def _relay(launcher: "subprocess.Popen[bytes]", streams: list[str]) -> None:
    """Until the launcher ends. The pipes may stay open for longer, in a process that the function has started."""
    new_decoder = codecs.getincrementaldecoder(locale.getpreferredencoding())
    with selectors.DefaultSelector() as selector:
        for name in streams:
            selector.register(getattr(launcher, name), selectors.EVENT_READ, (name, new_decoder("replace")))
        has_ended = False
        while selector.get_map() and not has_ended:
            has_ended = launcher.poll() is not None
            for key, _ in selector.select(0 if has_ended else _POLL_SECONDS):
                name, decoder = key.data
                if not (data := os.read(key.fd, 2**20)):  # all that a pipe can hold
                    selector.unregister(key.fileobj)
                elif stream := forgiving(getattr(sys, name)):
                    stream.write(decoder.decode(data))
                    stream.flush()


def _require_success(exit_code: int, folder: Path, definitions: pickling.Definitions) -> None:
    if (folder / "failure").exists():
        raise _error_of(Failure(*json.loads((folder / "failure").read_text())), folder, definitions)
    if -exit_code in STOP_SIGNALS:
        raise Stopped(-exit_code)
    if exit_code:
        raise TrainingError(f"The process that starts the ranks ended with the exit code {exit_code}.")
    if not (folder / "result").exists():
        raise TrainingError("Rank 0 exited before the function returned.")


def _error_of(failure: Failure, folder: Path, definitions: pickling.Definitions) -> BaseException:
    if failure.exit_code - 128 in STOP_SIGNALS:
        return Stopped(failure.exit_code - 128)
    path, message = folder / f"error-{failure.rank}", failure.message.rstrip()
    if not path.exists():
        return TrainingError(message)
    try:
        error: Exception = pickling.loads(path.read_bytes(), definitions)
    except Exception:  # not every exception can be pickled and rebuilt
        return RuntimeError(message)
    if not isinstance(error, SamerunError):
        error.add_note(message)
    return error


def run_launcher(processes: int, folder_name: str) -> None:
    folder, job = Path(folder_name), sys.stdin.buffer.read()
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    # Ctrl-C comes from the terminal and again from the caller, which does the counting.
    if failure := run_local_ranks(processes, partial(_run_job, job, folder), folder, counts_interrupts=False):
        (folder / "failure").write_text(json.dumps(failure))
    os._exit(0)  # to unload PyTorch would take a second


def _run_job(job: bytes, folder: Path) -> None:
    rank = Launch.find().rank
    definitions: pickling.Definitions = {}
    try:
        if torch.cuda.is_available():  # so that what the function puts on "cuda" is on this rank's GPU
            torch.cuda.set_device(rank % torch.cuda.device_count())
        call, definitions = pickling.load_function(job)
        outcome = call()
        if rank == 0:
            (folder / "result").write_bytes(_pickled_result(outcome, definitions))
    except Exception as error:
        with (folder / f"error-{rank}").open("wb") as file, suppress(Exception):
            file.write(pickling.dumps(error, definitions))
        raise


def _call(function: Callable[[], T], state: "_ProcessState") -> tuple[T, RngState]:
    state.apply()
    return function(), RngState.now()


def _pickled_result(result: object, definitions: pickling.Definitions) -> bytes:
    try:
        return pickling.dumps(result, definitions)
    except Exception as error:
        raise InputError(
            f"The launched function has ended, but its result cannot be pickled: {error}\n"
            "Return plain values and tensors, such as trainer.evaluate() or trainer.weights(), and no Trainer."
        ) from error


class _ProcessState:
    """What a rank takes over from the caller, besides the environment, the working folder and `sys.path`."""

    def __init__(self) -> None:
        self._generators, self._dtype = RngState.now(), torch.get_default_dtype()
        # A notebook's cells are in no file, so a traceback finds their lines only here.
        self._cells = {name: entry for name, entry in [*linecache.cache.items()] if entry[1:2] == (None,)}

    def apply(self) -> None:
        self._generators.restore()
        torch.set_default_dtype(self._dtype)
        linecache.cache.update(self._cells)
