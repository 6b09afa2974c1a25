"""Writes that survive a kill or a power cut."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError

from samerun.errors import CheckpointError
from samerun.paths import is_url, without_secrets


def flush(path: Path) -> None:
    """Wait until a file's content, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a path to write to, which then takes the place of `path` by one rename."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        yield partial
        flush(partial)
        partial.replace(path)
    finally:
        if partial.exists():
            partial.unlink()


@contextmanager
def writing(what: str | Path) -> Iterator[None]:
    """Report a full or read-only disk as an error of ours."""
    try:
        yield
    except (OSError, SafetensorError) as error:
        advice = "Earlier checkpoints are intact. Free some space or fix the permissions"
        if is_url(what):
            advice = "Check the bucket's name, the address and the credentials"
        elif isinstance(error, FileNotFoundError | NotADirectoryError):
            advice = "A folder on that path is gone, or is a file. Put it back"
        raise CheckpointError(
            f"Could not write {what}: {_cause(error)}.\n{advice}, and run the same command again."
        ) from error


@contextmanager
def reading(what: str | Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CheckpointError(f"Could not read {what}: {_cause(error)}.") from error


def _cause(error: Exception) -> str:
    return without_secrets(str(getattr(error, "strerror", None) or error)).rstrip(".")
