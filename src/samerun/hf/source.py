"""A model on the hub or in a folder: its config, tokenizer and weights. None of its own code is ever run."""

import copy
import json
import logging
import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from samerun.config.arguments import bad_argument
from samerun.errors import InputError, listing, missing_extra
from samerun.hf import architecture, hub, model_files, quantized, unused
from samerun.hf.model_config import changed_settings
from samerun.hf.model_files import ModelFiles
from samerun.hf.pretrained import apply_dtype_plan, to_model_format, without_place
from samerun.internals import compat
from samerun.internals.releases import ReleaseError, naming_missing_names
from samerun.tensors.lazy import LazyTensor, is_same
from samerun.tensors.meta import is_planning, parameters_on_meta, replace_meta_parameters

logger = logging.getLogger("samerun")


class ModelSource:
    def __init__(
        self,
        model: str | os.PathLike[str],
        changes: Mapping[str, Any],
        revision: str | None = None,
        chat_template: str | os.PathLike[str] | None = None,
        has_old_defaults: bool = False,
    ) -> None:
        """`changes` are to its config. Under the old defaults, they replace whole sections, and no tower is frozen."""
        try:
            import transformers
        except ImportError:
            raise missing_extra("transformers", "A Hugging Face model", "task_args.model") from None

        self.changes, self._freezes_towers = changes, not has_old_defaults
        kept = model_files.stored_with_run.get() or ModelFiles({}, None)
        self.name = str(model) if kept.contents else hub.locate(model)
        self.files = kept if kept.contents else self._read_files(kept.commit or revision, chat_template)
        with self._loading("config"), self.files.as_folder() as folder:
            self._stored_config = stored = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        settings = changed_settings(stored, changes, merges_sections=not has_old_defaults)
        self._quantization = quantized.take_quantization(settings, self.name)
        try:
            self.config: Any = type(stored).from_dict(settings)
        except Exception as error:  # the validators' errors share no narrower class
            raise bad_argument("model_config", f"does not suit {self.name}: {_cause(error)}") from None
        architecture.check_causal(self.config, self.name)
        self._auto_class = architecture.auto_class(self.config, kept.model_class)
        self._dtype = changes.get("dtype")
        self._attention = "eager" if compat.needs_eager_attention(self.config) else changes.get("attn_implementation")

    @classmethod
    def of(cls, arguments: Mapping[str, Any], has_old_defaults: bool = False) -> "ModelSource":
        """From the task's arguments."""
        changes, revision, template = map(arguments.get, ("model_config", "revision", "chat_template"))
        return cls(arguments["model"], changes or {}, revision, template, has_old_defaults)

    def tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        with self._loading("tokenizer"), self.files.as_folder() as folder:
            tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            # A multimodal model may have its template only among its processor's files.
            tokenizer.chat_template = tokenizer.chat_template or self.files.templates().get("default")
        tokenizer.name_or_path = self.name
        # Without its files, transformers makes up a tokenizer that knows only the special tokens.
        if len(tokenizer) <= len(tokenizer.added_tokens_decoder):
            raise self._error("has no tokenizer. Save one there with tokenizer.save_pretrained.")
        return tokenizer

    def fresh(self, dtype: torch.dtype | None = None) -> Any:
        return self._built(self.config, dtype or getattr(torch, self._dtype or "float32"))

    def pretrained(self) -> Any:
        """In the dtype that it is stored in. The run then widens what it trains."""
        if self._quantization:
            replace_meta_parameters(model := self.unloaded())
            state = model.state_dict()
            for name, weight in self.weights().items():
                state[name].copy_(weight.read())
            return model.eval()
        with self._loading("weights"):
            model, report = self._auto_class.from_pretrained(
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
        self._require_all({*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}, model)
        self._require_used(report["unexpected_keys"], model)
        return self._prepared(model)

    def unloaded(self) -> Any:
        """As `pretrained` gives it, with its parameters on the meta device."""
        from transformers import GenerationConfig

        dtype = self._loaded_dtype()
        with torch.random.fork_rng([]), parameters_on_meta():
            model = self.fresh(dtype)
        apply_dtype_plan(model, dtype)
        if generation := self.files.contents.get("generation_config.json"):
            with self._loading("generation settings"):
                model.generation_config = GenerationConfig.from_dict(json.loads(generation))
        model.name_or_path = model.config.name_or_path = self.name
        return model

    def weights(self) -> dict[str, LazyTensor]:
        """Under the model's own names, tied ones included. Nothing is read yet."""
        model = self._skeleton(self.config)
        state, by_tensor = model.state_dict(keep_vars=True), dict[Tensor, LazyTensor]()
        stored = self._stored()
        with self._loading("weights"):
            stored = to_model_format(self._unpacked(stored), model, state)
        for name, tensor in state.items():
            if name in stored and stored[name].shape == tensor.shape:
                first = by_tensor.setdefault(tensor, stored[name])
                if first is not stored[name] and not is_same(first, stored[name]):
                    raise InputError(
                        f"The config of {self.name} ties {name} to another weight, but its files have two that differ. "
                        "Set model_config.tie_word_embeddings to false.",
                        "task_args.model",
                    )
        self._require_all([name for name, tensor in state.items() if tensor not in by_tensor], model)
        self._require_used(stored.keys() - state.keys(), model)
        return {name: by_tensor[tensor] for name, tensor in state.items()}

    def optional_tensors(self, model: Any) -> dict[str, LazyTensor]:
        """Those of the checkpoint that only other programs use, for an export of `model`. No run holds them."""
        is_text_part = type(model.config) is not type(self.config)  # whose class declares the towers as optional
        if is_text_part or not unused.may_have_optional(model):
            return {}
        if (stored := self._still_stored()) is None:
            problem = "its safetensors files are not on this machine as the run read them"
        elif not (names := unused.optional(without_place(stored, model), model)):
            return {}
        elif _shapes(model) != _shapes(self._skeleton(self._stored_config)):
            problem = "model_config has changed the model's shape"
        else:
            return {name: stored[name] for name in sorted(names)}
        logger.warning(
            "The export has none of the tensors of %s that Transformers does not load, such as a head for multi-token "
            "prediction, as %s.",
            self.name,
            problem,
        )
        return {}

    def _read_files(self, revision: str | None, chat_template: str | os.PathLike[str] | None) -> ModelFiles:
        if revision is not None and Path(self.name).is_dir():
            raise bad_argument(
                "revision", f"applies only to a model on the hub, but {self.name} is a folder. Remove it."
            )
        with self._loading("config"):
            files = hub.read_files(self.name, revision)
        return files if chat_template is None else files.with_templates(_read_templates(chat_template))

    def _built(self, config: Any, dtype: torch.dtype) -> Any:
        with self._loading("architecture"):
            model = self._auto_class.from_config(
                copy.deepcopy(config), dtype=dtype, attn_implementation=self._attention, trust_remote_code=False
            )
        return self._prepared(model)

    def _prepared(self, model: Any) -> Any:
        if self._freezes_towers:
            with self._loading("architecture"):
                architecture.freeze_towers(model)
        model.samerun_files = self.files  # for the run folder to keep
        return model

    def _skeleton(self, config: Any) -> Any:
        with torch.device("meta"):
            return self._built(config, torch.float32)

    def _loaded_dtype(self) -> torch.dtype:
        if dtype := getattr(torch, self._dtype) if self._dtype else self.config.dtype:
            return dtype
        stored = {} if is_planning.get() else self._stored()
        dtypes = (tensor.dtype for name, tensor in stored.items() if "scale" not in name)
        return next((dtype for dtype in dtypes if dtype.is_floating_point and dtype.itemsize > 1), torch.float32)

    def _stored(self) -> dict[str, LazyTensor]:
        with self._loading("weights"):
            has_own_file = getattr(self.config, "transformers_weights", None)
            stored = None if has_own_file else hub.open_weights(self.name, self.files.commit)
        if stored is None and self._quantization:
            raise self._error("is quantized, but has no model.safetensors, nor an index of such files.")
        # Any other format, such as a .bin file, has to be loaded whole.
        return stored or {name: LazyTensor.of(tensor) for name, tensor in self.pretrained().state_dict().items()}

    def _still_stored(self) -> dict[str, LazyTensor] | None:
        """The checkpoint's tensors, if they need no download and its folder has not become another model's."""
        try:
            if self.files.commit or Path(self.name, "config.json").read_bytes() == self.files.contents["config.json"]:
                stored = hub.open_weights(self.name, self.files.commit, may_download=False)
                return stored and self._unpacked(stored)
        except (InputError, OSError):
            pass
        return None

    def _unpacked(self, stored: dict[str, LazyTensor]) -> dict[str, LazyTensor]:
        return quantized.unpacked(stored, self._quantization, self._loaded_dtype()) if self._quantization else stored

    def _require_all(self, lacking: Iterable[str], model: Any) -> None:
        names = sorted(lacking)
        if names and not self.changes and architecture.has_text_class(model, without=names):
            raise self._error(
                f"has no weights for its tower, such as {names[0]}. To tune its text model alone, load it with "
                "AutoModelForCausalLM.from_pretrained, and save it with its tokenizer to a new folder."
            )
        if names:
            raise self._error(
                f"has no weights of the right shape for {listing(names, 3)}. "
                "Undo model_config's changes to the shape, or set task_args.pretrained to false."
            )

    def _require_used(self, leftover: Collection[str], model: Any) -> None:
        """What `model_config` has left without a place, such as later layers, is dropped as the user has asked."""
        if (names := unused.unexplained(leftover, model)) and self.changes:
            original = self._skeleton(self._stored_config)
            names = unused.unexplained(without_place(names, original), original)
        if any(name.endswith("_scale_inv") for name in names):  # to drop those would be no way on
            raise self._error("is stored in FP8, but its config has no quantization_config. Restore that.")
        if names:
            raise self._error(
                f"has tensors that {type(model).__name__} does not use: {listing(sorted(names), 3)}. Without them it "
                "may compute something else.\nIf its config.json leaves out a part of the model, set that in "
                "task_args.model_config. To drop them, load the model with from_pretrained, and save it with its "
                "tokenizer to a new folder."
            )

    def _error(self, problem: str) -> InputError:
        return InputError(f"{self.name} {problem}", "task_args.model")

    @contextmanager
    def _loading(self, part: str) -> Iterator[None]:
        try:
            with naming_missing_names(), without_progress_bars():
                yield
        except (MemoryError, ReleaseError):
            raise
        except Exception as error:  # bad files raise anything, down to the tokenizers library's bare Exception
            if "trust_remote_code" in str(error):
                message = f"{self.name} needs code of its own, which samerun never runs. Write a task that loads it."
            elif part == "config" and not Path(self.name).is_dir() and isinstance(error, OSError):
                message = (
                    f"model is {self.name!r}, which is no folder, and the Hugging Face hub did not give it: "
                    f"{_cause(error)}\nCheck the name, any revision, the network and your login. "
                    "Write a folder as ./name."
                )
            else:
                message = f"The {part} of {self.name} cannot be loaded: {_cause(error)}"
            raise InputError(message, "task_args.model") from None


@contextmanager
def without_progress_bars() -> Iterator[None]:
    """Each rank would draw its own over the run's progress. The hub's bars for downloads stay."""
    from transformers.utils.logging import set_tqdm_hook

    previous = set_tqdm_hook(lambda bar, args, keywords: bar(*args, **keywords | {"disable": True}))
    try:
        yield
    finally:
        set_tqdm_hook(previous)


def _read_templates(source: str | os.PathLike[str]) -> dict[str, str]:
    """From a template's file, or from a model's folder or hub name."""
    from jinja2 import TemplateError
    from transformers.utils.chat_template_utils import _compile_jinja_template

    name, path = os.fspath(source), Path(source).expanduser()
    try:
        if path.is_dir() or (hub.is_hub_name(source) and path.suffix not in (".jinja", ".j2", ".json")):
            templates = hub.read_files(str(path) if path.is_dir() else name, None).templates()
        else:
            file = "chat_template.json" if path.suffix == ".json" else "chat_template.jinja"
            templates = ModelFiles({file: path.read_bytes()}, None).templates()
        for template in templates.values():
            _compile_jinja_template(template)
    except (OSError, ValueError, LookupError, TypeError, AttributeError, TemplateError) as error:
        raise bad_argument("chat_template", f"is {name!r}, which cannot be read: {_cause(error)}") from None
    if "{" not in templates.get("default", ""):
        raise bad_argument("chat_template", f"is {name!r}, which has no template. Give a Jinja file, or a chat model.")
    return templates


def _shapes(model: Any) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in model.state_dict().items()}


def _cause(error: Exception) -> str:
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    return " ".join(lines[:2])[:400] or type(error).__name__
