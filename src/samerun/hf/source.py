"""A model on the hub or in a folder: its config, tokenizer and weights. None of its own code is ever run."""

import copy
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from samerun.config.arguments import bad_argument, check_choice, check_keys
from samerun.errors import InputError, listing, missing_extra
from samerun.hf import model_files
from samerun.hf.describing import public_settings
from samerun.hf.model_files import ModelFiles
from samerun.hf.pretrained import to_model_format
from samerun.internals import compat
from samerun.internals.releases import ReleaseError, naming_missing_names
from samerun.tensors.lazy import INDEX, WEIGHTS, LazyTensor, is_same, open_safetensors, open_shards
from samerun.tensors.meta import is_planning, parameters_on_meta

# These say which code runs, and not what it computes.
_NO_SETTINGS = "architectures", "auto_map", "model_type", "transformers_version"


class ModelSource:
    def __init__(self, model: str | os.PathLike[str], changes: Mapping[str, Any]) -> None:
        """`changes` are to its config."""
        try:
            import transformers
        except ImportError:
            raise missing_extra("transformers", "A Hugging Face model", "task_args.model") from None

        self.changes = changes
        self._auto_class: Any = transformers.AutoModelForCausalLM
        kept = model_files.stored_with_run.get()
        self.name = str(model) if kept and kept.contents else _locate(model)
        with self._loading("config"):
            self.files = kept if kept and kept.contents else _read_files(self.name, kept.commit if kept else None)
            with self.files.as_folder() as folder:
                stored = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        settings = public_settings(stored.to_dict())
        _check_changes(changes, [key for key in settings if key not in _NO_SETTINGS], stored.attribute_map)
        changes = dict(changes)
        asked = changes.pop("attn_implementation", None)
        try:
            self.config: Any = type(stored).from_dict(settings | changes)
        except Exception as error:  # the validators' errors share no narrower class
            raise bad_argument("model_config", f"does not suit {self.name}: {_cause(error)}") from None
        self._dtype = changes.get("dtype")
        self._attention = "eager" if compat.needs_eager_attention(self.config) else asked
        if getattr(self.config, "quantization_config", None):
            raise self._error(
                "is quantized, and such weights cannot be sharded or saved. Choose its unquantized original."
            )

    @classmethod
    def of(cls, arguments: Mapping[str, Any]) -> "ModelSource":
        """From the task's arguments."""
        return cls(arguments["model"], arguments.get("model_config") or {})

    def tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        with self._loading("tokenizer"), self.files.as_folder() as folder:
            tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        tokenizer.name_or_path = self.name
        # Without its files, transformers makes up a tokenizer that knows only the special tokens.
        if len(tokenizer) <= len(tokenizer.added_tokens_decoder):
            raise self._error("has no tokenizer. Save one there with tokenizer.save_pretrained.")
        return tokenizer

    def pretrained(self) -> Any:
        """In the dtype that it is stored in. The run then widens what it trains."""
        with self._loading("weights"):
            loaded: Any = self._auto_class.from_pretrained(
                self.name,
                revision=self.files.commit or "main",
                config=copy.deepcopy(self.config),
                dtype=self._dtype or "auto",
                attn_implementation=self._attention,
                trust_remote_code=False,
                use_kernels=False,  # by default it fetches kernels from the hub, which are remote code too
                output_loading_info=True,
                ignore_mismatched_sizes=True,  # to name them below
            )
        model, report = loaded
        self._require_all({*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])})
        model.samerun_files = self.files
        return model

    def unloaded(self) -> Any:
        """As `pretrained` gives it, with its parameters on the meta device."""
        from transformers import GenerationConfig

        dtype = getattr(torch, self._dtype) if self._dtype else self.config.dtype
        if dtype is None:
            stored = () if is_planning.get() else self._stored().values()
            dtype = next((tensor.dtype for tensor in stored if tensor.dtype.is_floating_point), torch.float32)
        with torch.random.fork_rng([]), parameters_on_meta():
            model = self.fresh(dtype)
        for pattern, kept in model._get_dtype_plan(dtype).items():
            for name, tensor in model.state_dict(keep_vars=True).items():
                if re.search(pattern.replace("*", ".*"), name):
                    tensor.data = tensor.data.to(kept)
        if generation := self.files.contents.get("generation_config.json"):
            with self._loading("generation settings"):
                model.generation_config = GenerationConfig.from_dict(json.loads(generation))
        model.name_or_path = model.config.name_or_path = self.name
        return model

    def weights(self) -> dict[str, LazyTensor]:
        """Under the model's own names, tied ones included. Nothing is read yet."""
        with torch.device("meta"):
            state = (model := self.fresh()).state_dict(keep_vars=True)
        stored, by_tensor = self._stored(), dict[Tensor, LazyTensor]()
        with self._loading("weights"):
            stored = to_model_format(stored, model, state)
        for name, tensor in state.items():
            if name in stored and stored[name].shape == tensor.shape:
                first = by_tensor.setdefault(tensor, stored[name])
                if first is not stored[name] and not is_same(first, stored[name]):
                    raise InputError(
                        f"The config of {self.name} ties {name} to another weight, but its files have two that differ. "
                        "Set model_config.tie_word_embeddings to false.",
                        "task_args.model",
                    )
        self._require_all([name for name, tensor in state.items() if tensor not in by_tensor])
        return {name: by_tensor[tensor] for name, tensor in state.items()}

    def _stored(self) -> dict[str, LazyTensor]:
        from huggingface_hub import snapshot_download

        with self._loading("weights"):
            if not getattr(self.config, "transformers_weights", None):
                folder = Path(self.name)
                if commit := self.files.commit:
                    patterns = [WEIGHTS, INDEX, "model*-of-*.safetensors"]
                    folder = Path(snapshot_download(self.name, revision=commit, allow_patterns=patterns))
                if (folder / WEIGHTS).exists():
                    return open_safetensors(folder / WEIGHTS)
                if (folder / INDEX).exists():
                    return open_shards(folder / INDEX)
        # Any other format, such as a .bin file, has to be loaded whole.
        return {name: LazyTensor.of(tensor) for name, tensor in self.pretrained().state_dict().items()}

    def _require_all(self, lacking: Iterable[str]) -> None:
        if names := sorted(lacking):
            raise self._error(
                f"has no weights of the right shape for {listing(names, 3)}. "
                "Undo model_config's changes to the shape, or set task_args.pretrained to false."
            )

    def fresh(self, dtype: torch.dtype | None = None) -> Any:
        with self._loading("architecture"):
            model = self._auto_class.from_config(
                copy.deepcopy(self.config),
                dtype=dtype or getattr(torch, self._dtype or "float32"),
                attn_implementation=self._attention,
                trust_remote_code=False,
            )
        model.samerun_files = self.files  # for the run folder to keep
        return model

    def _error(self, problem: str) -> InputError:
        return InputError(f"{self.name} {problem}", "task_args.model")

    @contextmanager
    def _loading(self, part: str) -> Iterator[None]:
        try:
            with naming_missing_names(), _without_progress_bars():
                yield
        except (MemoryError, ReleaseError):
            raise
        except Exception as error:  # bad files raise anything, down to the tokenizers library's bare Exception
            if "trust_remote_code" in str(error):
                message = f"{self.name} needs code of its own, which samerun never runs. Write a task that loads it."
            elif part == "config" and not Path(self.name).is_dir() and isinstance(error, OSError):
                message = (
                    f"model is {self.name!r}, which is no folder, and the Hugging Face hub did not give it: "
                    f"{_cause(error)}\nCheck the name, the network and your login. Write a folder as ./name."
                )
            else:
                message = f"The {part} of {self.name} cannot be loaded: {_cause(error)}"
            raise InputError(message, "task_args.model") from None


@contextmanager
def _without_progress_bars() -> Iterator[None]:
    """Each rank would draw its own over the run's progress. The hub's bars for downloads stay."""
    from transformers.utils.logging import set_tqdm_hook

    previous = set_tqdm_hook(lambda bar, args, keywords: bar(*args, **keywords | {"disable": True}))
    try:
        yield
    finally:
        set_tqdm_hook(previous)


def _read_files(name: str, commit: str | None) -> ModelFiles:
    """A hub model is read at `commit`, by default its newest. Its weights are later taken from the same commit."""
    if Path(name).is_dir():
        return ModelFiles.read(Path(name), None)
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import disable_progress_bars

    with disable_progress_bars():
        folder = Path(snapshot_download(name, revision=commit, allow_patterns=[*model_files.PATTERNS]))
    return ModelFiles.read(folder, folder.name)


def _locate(model: str | os.PathLike[str]) -> str:
    name = os.fspath(model)
    path = Path(name).expanduser()
    is_hub_name = isinstance(model, str) and name[:1].isalnum() and name.count("/") < 2
    if is_hub_name and not path.exists():
        return name
    if not name or not (path / "config.json").is_file():
        problem = "has no config.json" if path.is_dir() else "is a file" if path.exists() else "does not exist"
        raise bad_argument(
            "model", f"is {name!r}, which {problem}. Give a hub name, or a folder that save_pretrained wrote."
        )
    return str(path.absolute())


def _check_changes(changes: Mapping[str, Any], known: list[str], aliases: Mapping[str, str]) -> None:
    hints = {alias: f"is no setting of this model. Did you mean {key}?" for alias, key in aliases.items()}
    check_keys("model_config", changes, sorted([*known, "attn_implementation"]), hints)
    check_choice("model_config.dtype", changes.get("dtype", "float32"), ("float32", "bfloat16", "float16"))
    if (attention := changes.get("attn_implementation")) not in (None, "sdpa", "eager"):
        raise bad_argument(
            "model_config.attn_implementation",
            f"is {attention!r}. Remove it to get a fused kernel, which keeps packed documents apart, or set it to sdpa "
            "or eager for Transformers' own.",
        )


def _cause(error: Exception) -> str:
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    return " ".join(lines[:2])[:400] or type(error).__name__
