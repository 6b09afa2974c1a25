"""A Hugging Face model's config, tokenizer, chat template and processor, held in memory."""

import fnmatch
import hashlib
import json
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from pathlib import Path

NAMES = (
    *("config.json", "generation_config.json", "chat_template.jinja", "chat_template.json"),
    *("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "tekken.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "bpe.codes", "emoji.json", "tokenizer.model", "tiktoken.model"),
    *("spiece.model", "sentencepiece.model", "sentencepiece.bpe.model"),
)
"""The files that the hub is asked for."""
MORE_TEMPLATES = "additional_chat_templates"
PATTERNS = (
    *NAMES,
    *("*processor_config.json", "chat_template.*", f"{MORE_TEMPLATES}/*.jinja"),
    *("tokenizer.model*", "*piece*.model", "*.spm", "*.tiktoken"),
)
"""The files that are read from a folder."""

stored_with_run: ContextVar["ModelFiles | None"] = ContextVar("model_files", default=None)
"""What to read in place of the model's own files, while a stored run's task is made or its weights are exported."""


@dataclass(frozen=True)
class ModelFiles:
    contents: Mapping[str, bytes] = field(repr=False)
    """Empty for a checkpoint that was taken out of its run folder. The commit may still be known."""
    commit: str | None
    model_class: str | None = None
    """The name of the class that a stored run trained, which it goes on with."""

    @classmethod
    def read(cls, folder: Path, commit: str | None) -> "ModelFiles":
        paths = sorted({path for pattern in PATTERNS for path in folder.glob(pattern) if path.is_file()})
        return cls({path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}, commit)

    def checksums(self) -> dict[str, str]:
        return {name: hashlib.sha256(content).hexdigest() for name, content in self.contents.items()}

    def of_processor(self) -> "ModelFiles":
        """The files of the tokenizer, the chat templates and the processor."""
        names = {name for pattern in PATTERNS for name in fnmatch.filter(self.contents, pattern)}
        names -= {"config.json", "generation_config.json"}
        return replace(self, contents={name: self.contents[name] for name in sorted(names)})

    def templates(self) -> dict[str, str]:
        """The chat templates, by name. Files of their own come before the keys that earlier releases wrote."""
        more = [name for name in self.contents if name.startswith(f"{MORE_TEMPLATES}/")]
        files = {"default": "chat_template.jinja"} | {Path(name).stem: name for name in more}
        if own := {
            key: self.contents[file].decode("utf-8-sig") for key, file in files.items() if file in self.contents
        }:
            return own
        for file in "tokenizer_config.json", "chat_template.json", "processor_config.json":
            if found := json.loads(self.contents.get(file, b"{}")).get("chat_template"):
                return {"default": found} if isinstance(found, str) else {t["name"]: t["template"] for t in found}
        return {}

    def with_templates(self, templates: Mapping[str, str]) -> "ModelFiles":
        """With these chat templates in place of its own. They are named as a tokenizer names them."""
        contents = {name: data for name, data in self.contents.items() if "chat_template" not in name}
        for name, template in templates.items():
            file = "chat_template.jinja" if name == "default" else f"{MORE_TEMPLATES}/{Path(name).name}.jinja"
            contents[file] = template.encode()
        return replace(self, contents=contents)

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
        token = stored_with_run.set(self)
        try:
            yield
        finally:
            stored_with_run.reset(token)


def replace_model(new: Path, folder: Path) -> None:
    """Move the files of `new` into `folder`, in place of the model there. Its other files stay.

    A folder without its config does not load. So that goes first and comes last, and a kill leaves no mix of two.
    """

    def is_config(path: Path) -> bool:
        return path.name in ("config.json", "adapter_config.json")

    weights = "model*.safetensors", "model.safetensors.index.json", "pytorch_model*.bin", "pytorch_model.bin.index.json"
    patterns = *weights, "adapter_model.*", "adapter_config.json", *PATTERNS
    old = {path for pattern in patterns for path in folder.glob(pattern) if path.is_file()}
    for path in sorted(old, key=lambda path: not is_config(path)):
        path.unlink()
    for path in sorted(filter(Path.is_file, new.rglob("*")), key=is_config):
        (target := folder / path.relative_to(new)).parent.mkdir(exist_ok=True)
        path.replace(target)
