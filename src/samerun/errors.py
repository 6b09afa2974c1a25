"""What samerun raises. An error in the user's own code is never wrapped in one of these."""

import difflib
import math
from collections.abc import Iterable
from signal import Signals

MEMORY_ADVICE = (
    "For activations, lower batch.micro (auto goes as low as it must), lower the size of a sample, such as "
    "task_args.context, or set parallel.activation_checkpointing. For weights, use a smaller model, or fsdp over more "
    "devices."
)


class SamerunError(Exception):
    """An error whose message is complete: the command line shows it without a traceback."""

    exit_code = 1


class InputError(SamerunError, ValueError):
    """Bad settings or input.

    `setting` is the dotted key at fault, if there is one, so that the file and line can be named.
    """

    exit_code = 2

    def __init__(self, message: str, setting: str | None = None) -> None:
        super().__init__(message)
        self.setting = setting


class CheckpointError(SamerunError):
    """A checkpoint could not be written, or none can be read."""


class TrainingError(SamerunError):
    """The run cannot go on: it has diverged, or another rank is gone."""


class AnotherRankFailed(TrainingError):
    """That rank raises the error itself."""


class Stopped(SystemExit):
    """The run saved and stopped on a signal. Left uncaught, it exits with 128 + the signal."""

    def __init__(self, signal: int) -> None:
        super().__init__(128 + signal)
        self.signal = Signals(signal)


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest choice, with a leading space, or "" if none is near."""
    nearest = difflib.get_close_matches(word, list(choices), n=1)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def listing(names: Iterable[str], most: int = 8) -> str:
    """Names joined by commas, and a count in place of those past the first `most`."""
    names = list(names)
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def missing_extra(extra: str, needed_by: str, setting: str | None = None) -> InputError:
    return InputError(
        f"{needed_by} needs the {extra} extra, which is not installed.\n"
        f'Run `pip install ".[{extra}]"` in your clone of samerun.',
        setting,
    )


def is_out_of_memory(error: BaseException) -> bool:
    is_pytorchs = type(error).__name__ == "OutOfMemoryError" or "DefaultCPUAllocator" in str(error)
    return isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and is_pytorchs)


def out_of_memory(error: BaseException) -> str | None:
    """The message for an allocator's error, or None for any other error."""
    if not is_out_of_memory(error):
        return None
    cause = str(error).rpartition("DefaultCPUAllocator: ")[2].partition("\n")[0]
    return f"The memory ran out{f': {cause}' if cause else '.'}\n{MEMORY_ADVICE}"


def common_divisors(sizes: Iterable[int]) -> str:
    """For a message: the numbers of ranks that could share each of these sizes evenly."""
    common = math.gcd(*sizes)
    return ", ".join(str(n) for n in range(1, common + 1) if common % n == 0)
