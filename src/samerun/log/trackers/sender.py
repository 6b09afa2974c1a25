"""Follows the file that hooks/tracker.py writes: a `Job`, lines of the log, and at last how the run has ended."""

import json
import os
import re
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, TextIO
from urllib.parse import quote, unquote

from filelock import FileLock

from samerun.log.trackers.clients import Job, Line, Mlflow, Wandb
from samerun.paths.secrets import secrets_in

_POLL_SECONDS = 0.5
_SECONDS_WITHOUT_PROGRESS = 30.0
"""How long it keeps trying once the run has ended."""
_MOST_SECONDS_BETWEEN_TRIES = 60.0
_BYTES_AT_ONCE = 2**18


class Sender:
    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        head = os.pread(descriptor, 2**24, 0).partition(b"\n")[0]
        self._job, self._place = Job(**json.loads(head)), len(head) + 1
        self._progressed_at, self._last_error = time.monotonic(), ""
        environ = {key: value for key, value in os.environ.items() if key.startswith(self._job.kind.upper())}
        self._secrets = _pattern_of(secrets_in([self._job.options, environ]))

    def run(self) -> None:
        # Clients quote their URI in errors, and log those too. Their loggers keep the streams that they find at import.
        sys.stdout, sys.stderr = _MaskedStream(sys.stdout, self._mask), _MaskedStream(sys.stderr, self._mask)
        threading.Thread(target=self._exit_when_stuck, daemon=True).start()
        # The sender of a killed launch may still be at work.
        with FileLock(Path(tempfile.gettempdir(), f"samerun-{self._job.id}.lock")):
            pause = 1.0
            while True:
                try:
                    return self._send_all()
                except Exception as error:
                    if (text := f"{type(error).__name__}: {error}".partition("\n")[0]) != self._last_error:
                        self._last_error = text
                        self._warn(f"cannot send for now. Training goes on, and no line is lost. {text}")
                has_ended, until = self._ending(), time.monotonic() + pause
                while time.monotonic() < until and not self._ending():
                    time.sleep(_POLL_SECONDS)
                if has_ended:
                    return self._warn_unsent()
                pause = min(2 * pause, _MOST_SECONDS_BETWEEN_TRIES)

    def _send_all(self) -> None:
        client = Wandb(self._job) if self._job.kind == "wandb" else Mlflow(self._job)
        while True:
            self._progressed_at, status = time.monotonic(), self._ending()
            lines, size = self._next_lines()
            if size:
                client.send(lines)
                self._place += size
            elif status:
                return client.close(status)
            else:
                time.sleep(_POLL_SECONDS)

    def _next_lines(self) -> tuple[list[Line], int]:
        content = os.pread(self._descriptor, _BYTES_AT_ONCE, self._place)
        while content and b"\n" not in content and (more := os.pread(self._descriptor, 2**24, self._place)) != content:
            content = more
        whole = content[: content.rfind(b"\n") + 1]
        return [line for line in map(_parse, whole.splitlines()) if "step" in line], len(whole)

    def _ending(self) -> str | None:
        is_orphan = os.getppid() != self._job.parent
        tail = os.pread(self._descriptor, 64, max(0, os.fstat(self._descriptor).st_size - 64))
        last = _parse(tail.splitlines()[-1])
        return last["end"] if last.keys() == {"end"} else "failed" if is_orphan else None

    def _exit_when_stuck(self) -> None:
        """Clients wait and retry for many minutes."""
        while not self._ending():
            time.sleep(_POLL_SECONDS)
        ended_at = time.monotonic()
        while time.monotonic() - max(ended_at, self._progressed_at) < _SECONDS_WITHOUT_PROGRESS:
            time.sleep(_POLL_SECONDS)
        self._warn_unsent()
        os._exit(1)

    def _warn_unsent(self) -> None:
        self._warn("has not sent the whole log. Once the cause is gone, the same command sends the rest from run_dir.")

    def _warn(self, text: str) -> None:
        with suppress(OSError):  # masked here too, as Weights & Biases stores what is printed
            print(self._mask(f"log.{self._job.kind} {text}"), file=sys.stderr, flush=True)

    def _mask(self, text: str) -> str:
        return self._secrets.sub("***", text) if self._secrets else text


def _pattern_of(secrets: Iterable[str]) -> re.Pattern[str] | None:
    """It matches only whole words, since a short password is part of many."""
    forms = {form for secret in secrets for form in (secret, unquote(secret), quote(secret)) if form}
    alternatives = "|".join(map(re.escape, sorted(forms, key=len, reverse=True)))
    return re.compile(rf"(?<![^\W_])(?:{alternatives})(?![^\W_])") if forms else None


class _MaskedStream:
    def __init__(self, stream: TextIO, mask: Callable[[str], str]) -> None:
        self._stream, self._mask = stream, mask

    def write(self, text: str) -> int:
        self._stream.write(self._mask(text))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def _parse(text: bytes) -> dict[str, Any]:
    try:
        return line if isinstance(line := json.loads(text), dict) else {}
    except ValueError:
        return {}


if __name__ == "__main__":
    Sender(int(sys.argv[1])).run()
