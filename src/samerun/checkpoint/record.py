"""What a run is made from, beside its settings. Each checkpoint holds this record, and each reader compares it."""

import hashlib
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from samerun.config.changes import flatten
from samerun.data.fingerprints import Sums, are_alike
from samerun.errors import listing
from samerun.hf.describing import public_settings

# These keys of a Transformers config do not change what the model computes. A forward sets problem_type.
_NOT_OF_THE_FUNCTION = "architectures", "dtype", "transformers_version", "use_cache", "problem_type"


@dataclass(frozen=True)
class Data:
    """None means unknown, and matches anything."""

    length: int | None = None
    fingerprint: str | None = None
    sums: Sums = field(default_factory=dict)
    sources: list[list[Any]] | None = None
    """Of a mixture: each one's name, weight, length and fingerprint."""

    def difference(self, now: "Data") -> str | None:
        if self.length != now.length:
            return f"{self.length} samples -> {now.length}"
        if self.fingerprint and now.fingerprint and self.fingerprint != now.fingerprint:
            return f"{self.fingerprint} -> {now.fingerprint}"
        return None if are_alike(self.sums, now.sums) else "as many samples, but other ones, or in another order"


@dataclass(frozen=True)
class Record:
    """An entry that a checkpoint lacks counts as unchanged."""

    run_id: str = ""
    """Random. A resume keeps it, and a branch gets a new one."""
    train_data: Data | None = None
    val_data: dict[str, Data] | None = None
    classes: list[str] | None = None
    modules: dict[str, str] | None = None
    """By name, each one's class and options."""
    adapter_scales: list[float] | None = None
    transformers: dict[str, Any] | None = None
    """The model's class, config and generation settings, and peft's config."""
    builder: dict[str, Any] | None = None
    """For a Hugging Face model of the task `language-model`, the arguments that it was built from."""
    commit: str | None = None
    """Of a model from the hub."""
    model_files: dict[str, str] | None = None
    """The checksums of the model's config and tokenizer files, of which the run folder keeps a copy."""
    has_marked_blocks: bool = False
    """Whether the layers that Transformers marks are blocks. Blocks seed dropout, so a stored run keeps its own."""
    task: dict[str, Any] = field(default_factory=dict)
    """What else the task decides, by its name in a message."""
    versions: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, manifest: Mapping[str, Any]) -> "Record":
        if "record" not in manifest:
            return _from_facts(manifest)
        saved = manifest["record"]
        val_data = {name: Data(**data) for name, data in saved["val_data"].items()}
        return cls(**saved | {"train_data": Data(**saved["train_data"]), "val_data": val_data})

    def saved(self) -> dict[str, Any]:
        assert self.train_data is not None and self.val_data is not None
        data = {"train_data": vars(self.train_data), "val_data": {n: vars(one) for n, one in self.val_data.items()}}
        return vars(self) | data

    def differences(self, now: "Record") -> dict[str, str]:
        """A line for each difference, by the key that `resume.accept_changes` takes. `val_data` needs no accepting."""
        found = {
            "train_data": self.train_data and now.train_data and self.train_data.difference(now.train_data),
            "val_data": self._of_validation(now),
            "classes": self._of_classes(now),
            "model": listing([*self._of_modules(now), *self._of_config(now)], 4),
        }
        found |= {
            name: f"{self.task[name]} -> {value}"
            for name, value in now.task.items()
            if self.task.get(name, value) != value
        }
        return {name.split()[-1]: f"{name}: {text}" for name, text in found.items() if text}

    def without_options(self, attributes: Iterable[str]) -> "Record":
        """Blanks the modules' options that are state of the run, such as `model.dropout.p` if a hook sets it."""
        modules = dict(self.modules or {})
        for attribute in attributes:
            module, _, option = attribute.removeprefix("model.").rpartition(".")
            if attribute.startswith("model.") and module in modules:
                modules[module] = re.sub(rf"\b{re.escape(option)}=[^,)]*", f"{option}=...", modules[module])
        return replace(self, modules=modules)

    def renumbered_classes(self, now: "Record") -> list[str]:
        """The classes that both have, but under different numbers."""
        numbers = {name: number for number, name in enumerate(self.classes or ())}
        return [name for number, name in enumerate(now.classes or ()) if numbers.get(name, number) != number]

    def _of_validation(self, now: "Record") -> str | None:
        if self.val_data is None or now.val_data is None:
            return None
        if self.val_data.keys() != now.val_data.keys():
            return "other sets"
        return next(filter(None, (data.difference(now.val_data[name]) for name, data in self.val_data.items())), None)

    def _of_classes(self, now: "Record") -> str | None:
        if self.classes is None or now.classes is None or self.classes == now.classes:
            return None
        pairs = enumerate(zip([*self.classes, "absent"], [*now.classes, "absent"], strict=False))
        return next(f"number {number} was {old} and is {new}" for number, (old, new) in pairs if old != new)

    def _of_modules(self, now: "Record") -> Iterator[str]:
        # The next release of a library that has modules may rename a class or print it differently.
        libraries = (self.versions.keys() & now.versions.keys()) - {"samerun", "PIL"}
        if self.modules and now.modules and all(self.versions[name] == now.versions[name] for name in libraries):
            for name in self.modules | now.modules:
                if (old := self.modules.get(name, "absent")) != (new := now.modules.get(name, "absent")):
                    yield f"{name or 'the root'} ({old} -> {new})"
        if self.adapter_scales and now.adapter_scales and self.adapter_scales != now.adapter_scales:
            old, new = (listing(map(str, scales)) for scales in (self.adapter_scales, now.adapter_scales))
            yield f"LoRA's alpha / rank ({old} -> {new})"

    def _of_config(self, now: "Record") -> Iterator[str]:
        if self.transformers and now.transformers:
            old, new = (
                dict(flatten(public_settings(json.loads(r["config"])))) for r in (self.transformers, now.transformers)
            )
            for key in old:
                if key.rpartition(".")[2] not in _NOT_OF_THE_FUNCTION and new.get(key, old[key]) != old[key]:
                    yield f"its config's {key} ({old[key]} -> {new[key]})"


def _from_facts(manifest: Mapping[str, Any]) -> Record:
    """From a manifest of format 1 or 2."""
    facts, settings = dict(manifest["facts"]), manifest["settings"]
    length, fingerprint = facts.pop("length of train_data"), facts.pop("content of train_data", None)
    sources = None
    if fingerprint and fingerprint.startswith("mixture of "):
        parts = (part.split(" x ", 1) for part in re.split(r", (?=\d+ x )", fingerprint.removeprefix("mixture of ")))
        sources = [[None, int(weight), None, content] for weight, content in parts]
    task_args = settings.get("task_args", {}) if settings.get("task") == "language-model" else {}
    lora = task_args.get("lora")
    return Record(
        run_id=hashlib.sha256(settings["run_dir"].encode()).hexdigest()[:16],
        train_data=Data(length, fingerprint, sources=sources),
        adapter_scales=lora and [lora.get("alpha", lora["rank"]) / lora["rank"]],
        transformers=manifest.get("transformers"),
        builder=task_args | {"has_old_defaults": True} if task_args.get("model") else None,
        task=facts,
    )
