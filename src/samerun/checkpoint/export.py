"""Plain weights out of a run folder, tensor by tensor, with neither the task's code nor other processes."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch

from samerun.checkpoint import model_copy
from samerun.checkpoint.choice import average_of
from samerun.checkpoint.format import Checkpoint
from samerun.checkpoint.record import Record
from samerun.errors import InputError
from samerun.hf.building import Builder
from samerun.hf.export import write_folder
from samerun.hf.model_files import ModelFiles, replace_model
from samerun.hf.own_export import write_described
from samerun.storage.outputs import RUN_KEY, Output
from samerun.tensors.lazy import LazyTensor, as_dtype, write_safetensors

logger = logging.getLogger("samerun")

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


@dataclass(frozen=True)
class Contents:
    """What is exported."""

    header: Mapping[str, Any]
    """As a checkpoint's."""
    steps: Sequence[int]
    tensors: Mapping[str, LazyTensor]
    """A tied tensor is there under each of its names, so that a file of them loads strictly."""
    extra: Mapping[str, Any]
    """The modules' extra state."""
    read_files: Callable[[], ModelFiles]

    @classmethod
    def of(cls, checkpoints: Sequence[Checkpoint], ema: bool) -> "Contents":
        """Their average."""
        first, steps = checkpoints[0], [checkpoint.step for checkpoint in checkpoints]
        names = [name for name in first.manifest["state"] if name.startswith("extra/")]
        extra = {name.removeprefix("extra/"): first.value(name) for name in names}
        read_files = partial(model_copy.read, Record.of(first.manifest), first.run_dir)
        return cls(first.manifest, steps, average_of(checkpoints, ema), extra, read_files)

    @cached_property
    def builder(self) -> Builder | None:
        """From the run's copy of the model's files. None unless one has made the model."""
        if not (saved := Record.of(self.header).builder):
            return None
        with self.read_files().in_use():
            return Builder.restored(saved)

    def all_tensors(self) -> dict[str, LazyTensor]:
        tensors = dict(self.tensors)
        for name, value in self.extra.items():
            if isinstance(value, torch.Tensor):
                tensors[name] = LazyTensor.of(value)
            else:
                logger.warning("%s is no tensor, so it is left out. Load with strict=False.", name)
        return tensors


@dataclass(frozen=True, kw_only=True)
class Export:
    """Where and how: to a .safetensors file or a folder."""

    out: Path
    ema: bool = False
    dtype: torch.dtype | None = None
    adapter: bool = False
    overwrite: bool = False

    def __post_init__(self) -> None:
        out = self.out
        if out.suffix.lower() in (".pt", ".pth", ".bin", ".ckpt", ".onnx", ".gguf"):
            raise InputError(
                f"The output is {out}, but must end in .safetensors, or be a folder for a Transformers model."
            )
        if self.adapter and self._is_file:
            raise InputError(f"--adapter writes a folder, but {out} is the name of a file. Leave out its extension.")

    @property
    def _is_file(self) -> bool:
        return self.out.suffix.lower() == ".safetensors"

    def write(self, contents: Contents) -> None:
        record, settings = Record.of(contents.header), contents.header["settings"]
        tensors, described, dtype = contents.all_tensors(), contents.header.get("transformers"), self.dtype
        output = Output(self.out, record.run_id, self.overwrite)
        has_adapter = (record.builder or {}).get("lora") or "peft" in (described or ())
        if self.adapter and not has_adapter:
            raise InputError(
                "--adapter writes a folder, from a run of a Transformers model with task_args.lora or peft."
            )
        if self._is_file:
            metadata = {"format": "pt", "samerun_steps": ",".join(map(str, contents.steps))}
            metadata |= {"samerun_ema": str(self.ema).lower(), RUN_KEY: record.run_id}
            with output.file() as file:
                write_safetensors(file, {name: as_dtype(tensor, dtype) for name, tensor in tensors.items()}, metadata)
            if has_adapter:
                logger.warning("The adapters are not merged in a file. Name a folder for a plain model.")
        elif contents.builder:
            check, has_init = partial(model_copy.require_unchanged, record), bool(settings["init"]["path"])
            write_folder(contents.builder, tensors, output, dtype, self.adapter, check, has_init)
        elif described:  # built by the user's own code
            files = contents.read_files() if record.model_files else None
            with output.folder(replace_model) as folder:
                write_described(described, tensors, files, dtype, self.adapter, folder)
        else:
            raise InputError(
                f"The output is {self.out}, but must be a file that ends in .safetensors. "
                "Only a Transformers model is exported to a folder."
            )
