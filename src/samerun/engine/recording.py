"""Makes the record of a run from its task, its data and its model."""

import secrets
import sys
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from samerun.checkpoint.record import Data, Record
from samerun.data.fingerprints import sums_of
from samerun.data.mixture import Mixture
from samerun.data.sources import DataSource
from samerun.distributed.cpu_group import CpuGroup
from samerun.errors import InputError
from samerun.hf import processors
from samerun.hf.describing import describe
from samerun.hf.model_files import ModelFiles
from samerun.model.build import Model
from samerun.task import Task
from samerun.version import __version__

_LIBRARIES = "torch", "torchvision", "transformers", "timm", "peft", "PIL"


def files_of(model: Model) -> ModelFiles | None:
    return getattr(model.module, "samerun_files", None)


def files_of_task(task: Task, record: Record) -> ModelFiles | None:
    """For a model that the user's own code has built."""
    if task.processor is not None:
        return processors.saved_files(task.processor)
    return processors.files_of_origin(record.transformers) if record.transformers else None


def model_record(model: Model, dataset: Any) -> Record:
    """The part that `samerun eval` compares too."""
    versions = {
        name: str(sys.modules[name].__version__).partition("+")[0] for name in _LIBRARIES if name in sys.modules
    }
    record = Record(
        classes=_classes_of(dataset),
        versions={"samerun": __version__} | versions,
        transformers=describe(model.module),
        has_marked_blocks=model.has_marked_blocks,
        **model.structure,
    )
    return replace(record, commit=files.commit, model_files=files.checksums()) if (files := files_of(model)) else record


def run_record(
    model: Model, train: DataSource, val: Mapping[str, DataSource], task: dict[str, Any], reads_samples: bool
) -> Record:
    def data(source: DataSource) -> Data:
        sources = source.dataset.described if isinstance(source.dataset, Mixture) else None
        return Data(source.length, source.fingerprint, sums_of(source) if reads_samples else {}, sources)

    return replace(
        model_record(model, train.dataset),
        run_id=secrets.token_hex(8),
        train_data=data(train),
        val_data={name: data(source) for name, source in val.items()},
        task=task,
    )


def require_same_on_all(record: Record, ranks: CpuGroup) -> None:
    first = ranks.on_first(lambda: record)
    lines = [*first.differences(record).values()] + [
        f"{name}: {first.versions[name]} -> {record.versions[name]}"
        for name in ("samerun", "torch")
        if first.versions[name] != record.versions[name]
    ]
    for rank, differing in enumerate(ranks.gather(lines)):
        if differing:
            raise InputError(
                "\n  ".join([f"Rank {rank} has not built the run that rank 0 has:", *differing])
                + "\nGive every rank the same code and all of the data, and seed what splits or makes the data, "
                "as with torch.manual_seed(0)."
            )


def _classes_of(dataset: Any) -> list[str] | None:
    """Where torchvision's datasets have them, through any `Subset`."""
    while (classes := getattr(dataset, "classes", None)) is None and "dataset" in getattr(dataset, "__dict__", ()):
        dataset = dataset.dataset
    return [str(name) for name in classes] if isinstance(classes, list | tuple) else None
