"""What an export may replace: its own earlier export of the same run, and anything else only when it is told to."""

import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError, safe_open

from samerun.errors import InputError
from samerun.hf import model_files
from samerun.storage import disk

RUN_KEY = "samerun_run"
"""In the metadata of an exported file."""
_RUN_FILE = ".samerun-run"
_OF_A_MODEL = (
    *("model*.safetensors", "model.safetensors.index.json", "pytorch_model*.bin", "pytorch_model.bin.index.json"),
    *("adapter_model.*", "adapter_config.json", *model_files.PATTERNS),
)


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
    def folder(self) -> Iterator[Path]:
        """Gives a folder to write to. Of what the output had, only the files of a model go."""
        with disk.writing(self.path):
            self._require_replaceable()
            if self.path.is_file():
                raise InputError(f"The output is {self.path}, which is a file. Remove it, or choose another.")
            folder = self.path.resolve()
            partial = folder.with_name(f".{folder.name}.{uuid.uuid4().hex[:8]}.partial")
            partial.mkdir(parents=True)
            try:
                yield partial
                if self.run_id:
                    (partial / _RUN_FILE).write_text(self.run_id)
                for path in (*partial.rglob("*"), partial):
                    disk.flush(path)
                self._require_replaceable()  # again, as the writing may have taken minutes
                if self._is_free():
                    partial.rename(folder)
                else:
                    _replace_model(folder, partial)
            finally:
                shutil.rmtree(partial, ignore_errors=True)

    def _is_free(self) -> bool:
        return not (any(self.path.iterdir()) if self.path.is_dir() else self.path.exists())

    def _require_replaceable(self) -> None:
        for folder in (path := self.path.resolve(), *path.parents):
            if folder.name.startswith("step-") and (folder / "manifest.json").exists():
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


def _replace_model(folder: Path, new: Path) -> None:
    """A folder without its config does not load. So that goes first and comes last, and a kill leaves no mix of two."""
    old = {path for pattern in _OF_A_MODEL for path in folder.glob(pattern) if path.is_file()}
    for path in sorted(old, key=lambda path: not _is_config(path)):
        path.unlink()
    for path in sorted(filter(Path.is_file, new.rglob("*")), key=_is_config):
        (target := folder / path.relative_to(new)).parent.mkdir(exist_ok=True)
        path.replace(target)
    disk.flush(folder)


def _is_config(path: Path) -> bool:
    return path.name in ("config.json", "adapter_config.json")
