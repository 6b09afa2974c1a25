"""The tokenizer or processor of a user's own task: its files for the run and its exports, and its padding."""

import json
import tempfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from samerun.errors import InputError
from samerun.hf.model_files import PATTERNS, ModelFiles


def saved_files(processor: Any) -> ModelFiles:
    with tempfile.TemporaryDirectory(prefix="samerun-processor-") as name:
        try:
            processor.save_pretrained(name)
        except (TypeError, ValueError, NotImplementedError) as error:
            raise InputError(f"Task.processor, a {type(processor).__name__}, cannot be saved: {error}") from None
        paths = sorted(filter(Path.is_file, Path(name).rglob("*")))
        return ModelFiles({path.relative_to(name).as_posix(): path.read_bytes() for path in paths}, None)


def files_of_origin(described: Mapping[str, Any], may_download: bool = False) -> ModelFiles | None:
    """The tokenizer or processor of the folder or hub model that the described model was loaded from."""
    config = json.loads(described["config"])
    if not (folder := _folder_of(config.get("_name_or_path"), may_download)):
        return None
    files = ModelFiles.read(folder, None)
    # With another vocabulary, the model was trained with another tokenizer.
    if _vocabulary_of(json.loads(files.contents.get("config.json", "{}"))) not in (None, _vocabulary_of(config)):
        return None
    return own if (own := files.of_processor()).contents else None


def _vocabulary_of(config: Mapping[str, Any]) -> int | None:
    size: int | None = (config.get("text_config") or config).get("vocab_size")
    return size


def _folder_of(name: str | None, may_download: bool) -> Path | None:
    from huggingface_hub import snapshot_download, try_to_load_from_cache

    if not name or Path(name).is_dir():
        return Path(name) if name else None
    with suppress(ValueError, OSError):  # it is a folder that has moved, or the hub cannot be reached
        if isinstance(config := try_to_load_from_cache(name, "config.json"), str):
            cached = Path(config).parent  # which is named by its commit
            if may_download:
                snapshot_download(name, revision=cached.name, allow_patterns=[*PATTERNS])
            return cached
    return None


def forbid_made_up_tokenizer(model: Any, folder: Path) -> bool:
    """Whether the folder lacks a tokenizer that the model needs. Loading one from there is then made to fail.

    From the config alone, Transformers would make up a tokenizer that reads every word as unknown.
    """
    has_text = model.main_input_name == "input_ids" or model.can_generate() or type(model).__name__.endswith("ForCTC")
    if not has_text or any(path for pattern in ("tokenizer*", "vocab.*", "*.model") for path in folder.glob(pattern)):
        return False
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"}) + "\n")
    return True


def padding_collator(processor: Any) -> Callable[[list[Any]], Any] | None:
    """For a tokenizer, the collator that Transformers' Trainer has by default."""
    if not hasattr(processor, "pad_token_id"):
        return None
    from transformers import DataCollatorWithPadding

    return partial(_without_text, DataCollatorWithPadding(processor))


def _without_text(collate: Callable[[list[Any]], Any], samples: list[Any]) -> Any:
    """A dataset keeps the text that it has tokenised, which no tensor can hold."""
    if not (isinstance(samples[0], Mapping) and "input_ids" in samples[0]):
        raise InputError("Task.processor pads samples with input_ids. Tokenise them, or give Task.collate.")
    try:
        return collate([{key: value for key, value in one.items() if not isinstance(value, str)} for one in samples])
    except ValueError as error:
        raise InputError(
            f"Task.processor cannot pad these samples: {error}\nFor labels of several lengths, give Task.collate, such "
            "as DataCollatorForTokenClassification or DataCollatorForSeq2Seq, and remove the columns of text."
        ) from None
