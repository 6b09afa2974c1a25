"""What an export may replace: its own earlier export of the same run, and anything else only when it is told to."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError, safe_open

from samerun.errors import InputError
from samerun.storage import disk
from samerun.storage.run_folder import checkpoint_around

RUN_KEY = "samerun_run"
"""In the metadata of an exported file."""
_RUN_FILE = ".samerun-run"


@dataclass(frozen=True)
class Output:
    path: Path
    run_id: str | None = None
    overwrites: bool = False

    @contextmanager
    def file(self) -> Iterator[Path]:
        """Gives a path to write to, which then takes the output's place by one rename."""
        with disk.writing(self.path):
            self._require_replaceable()
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with disk.replacing(self.path) as partial:
                yield partial

    @contextmanager
    def folder(self, merge: Callable[[Path, Path], None]) -> Iterator[Path]:
        """Gives a folder to write to. If the output has files already, `merge(new, output)` moves the new ones in."""

        def move(new: Path, folder: Path) -> None:
            self._require_replaceable()  # again, as the writing may have taken minutes
            if self._is_free():
                new.replace(folder)
            else:
                merge(new, folder)
                disk.flush(folder)

        with disk.writing(self.path):
            self._require_replaceable()
            if self.path.is_file():
                raise InputError(f"The output is {self.path}, which is a file. Remove it, or choose another.")
            with disk.replacing(self.path.resolve(), unique=True, move=move) as partial:
                partial.mkdir(parents=True)
                yield partial
                if self.run_id:
                    (partial / _RUN_FILE).write_text(self.run_id)

    def _is_free(self) -> bool:
        return not (any(self.path.iterdir()) if self.path.is_dir() else self.path.exists())

    def _require_replaceable(self) -> None:
        if checkpoint_around(self.path):
            raise InputError(f"The output is {self.path}, which lies inside a checkpoint. Choose another folder.")
        if not (self.overwrites or self._is_free() or (self.run_id and self._owner() == self.run_id)):
            remedy = "Choose another name, or give --overwrite" if self.run_id else "Remove it, or choose another"
            raise InputError(f"The output is {self.path}, which exists and is no earlier export of this run. {remedy}.")

    def _owner(self) -> str | None:
        with suppress(OSError, SafetensorError, ValueError):
            if self.path.is_dir():
                return (self.path / _RUN_FILE).read_text()
            with safe_open(self.path, "pt") as file:
                return (file.metadata() or {}).get(RUN_KEY)
        return None
