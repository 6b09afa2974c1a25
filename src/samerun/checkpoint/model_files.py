"""A Hugging Face model's config, tokenizer, chat template and processor, of which the run folder keeps a copy.

The model's own folder, or the hub's main branch, may change or vanish while a run lasts.
"""

import hashlib
import json
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path

from samerun import disk
from samerun.checkpoint.record import Record
from samerun.errors import CheckpointError
from samerun.storage import storage_of

FOLDER = "model"
PATTERNS = (
    *("config.json", "generation_config.json", "*processor_config.json", "chat_template.*"),
    *(
        "additional_chat_templates/*.jinja",
        "tokenizer.json",
        "tokenizer_config.json",
        "tokenizer.model*",
        "special_tokens_map.json",
        "added_tokens.json",
        "tekken.json",
    ),
    *("vocab.json", "vocab.txt", "merges.txt", "bpe.codes", "emoji.json", "*piece*.model", "*.spm", "*.tiktoken"),
)

of_the_run: ContextVar["ModelFiles | None"] = ContextVar("model_files", default=None)
"""What to read in place of the model's own files, while a stored run's task is made or its weights are exported."""


@dataclass(frozen=True)
class ModelFiles:
    contents: Mapping[str, bytes] = field(repr=False)
    """Empty for a checkpoint that was taken out of its run folder. The commit may still be known."""
    commit: str | None

    @classmethod
    def read(cls, folder: Path, commit: str | None) -> "ModelFiles":
        paths = sorted({path for pattern in PATTERNS for path in folder.glob(pattern) if path.is_file()})
        return cls({path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}, commit)

    @classmethod
    def kept(cls, record: Record, run_dir: Path | None) -> "ModelFiles":
        checksums = record.model_files or {}
        if not (checksums and run_dir and storage_of(run_dir).exists(folder := _place(run_dir, checksums))):
            return cls({}, record.commit)
        with disk.reading(folder):
            files = cls({name: storage_of(folder).read(folder / name) for name in checksums}, record.commit)
        if files.checksums() != checksums:
            raise CheckpointError(
                f"{folder} is not as the run wrote it. Restore it, or remove it to read the model's own files."
            )
        return files

    def checksums(self) -> dict[str, str]:
        return {name: hashlib.sha256(content).hexdigest() for name, content in self.contents.items()}

    def keep(self, run_dir: Path, checksums: Mapping[str, str]) -> None:
        storage, folder = storage_of(run_dir), _place(run_dir, checksums)
        with disk.writing(folder):
            for name, content in self.contents.items():
                # On a remote file system a kill can leave a part of one.
                if not storage.exists(folder / name) or storage.open(folder / name).size != len(content):
                    storage.make_folder((folder / name).parent)
                    storage.replace(folder / name, content)

    def write(self, folder: Path) -> None:
        for name, content in self.contents.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(content)

    @contextmanager
    def as_folder(self) -> Iterator[str]:
        """For Transformers, which reads only local files."""
        with tempfile.TemporaryDirectory(prefix="samerun-model-") as folder:
            self.write(Path(folder))
            yield folder

    @contextmanager
    def in_use(self) -> Iterator[None]:
        token = of_the_run.set(self)
        try:
            yield
        finally:
            of_the_run.reset(token)


def _place(run_dir: Path, checksums: Mapping[str, str]) -> Path:
    """Named by the content, so that earlier checkpoints keep their files when a resume changes the model."""
    if any(".." in name or name.startswith("/") for name in checksums):
        raise CheckpointError(f"A checkpoint in {run_dir} names a model's file outside the run folder.")
    return run_dir / FOLDER / hashlib.sha256(json.dumps(checksums, sort_keys=True).encode()).hexdigest()[:12]
