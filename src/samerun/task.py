"""What the user brings: a model, data and a loss."""

import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from samerun.errors import InputError

_NO_FUNCTIONS = "train_data", "val_data", "phases", "processor", "tokens_per_sample"


@dataclass(frozen=True)
class Mean:
    """A mean that is not divided yet: `total / count`.

    Totals and counts are summed over all micro-batches and ranks, and divided once. So a loss that is
    the mean over n tokens is `Mean(loss * n, n)`. The count carries no gradient and may be zero.
    """

    total: Tensor | float
    count: Tensor | float


Loss = Tensor | Mean | Mapping[str, Tensor | Mean | float | tuple[Any, ...]]
"""A scalar is the mean over the micro-batch's samples. In a dict, `loss` is the one to minimise, and a
tuple is a torchmetrics metric, or a function of all predictions, with its inputs."""


@dataclass(frozen=True)
class Phase:
    """One of the updates that a step makes in turn, such as a GAN's critic's."""

    loss: Callable[[Any, Any], Loss]
    trains: Sequence[str]
    """Patterns of the parameters that it updates."""

    def __post_init__(self) -> None:
        if not callable(self.loss):
            raise InputError(f"Phase.loss must be a function, but is a {type(self.loss).__name__}.")
        given: object = self.trains
        patterns = tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)
        if not (patterns and all(isinstance(pattern, str) for pattern in patterns)):
            raise InputError('Phase.trains must be patterns of parameter names, such as ["critic.*"].')
        object.__setattr__(self, "trains", patterns)


@dataclass(frozen=True, kw_only=True, eq=False)
class Task:
    """A model, its data and its loss. docs/reference/python.md describes each field."""

    model: nn.Module | Callable[[], nn.Module]
    train_data: Any
    val_data: Any = None
    criterion: Callable[[Any, Any], Loss] | None = None
    loss: Callable[[Any, Any], Loss] | None = None
    phases: Mapping[str, Phase] | None = None
    embed: Callable[[Any, Any], Any] | None = None
    batch_loss: Callable[[Any, Any], Loss] | None = None
    initialize: Callable[[Any], object] | None = None
    collate: Callable[[list[Any]], Any] | None = None
    processor: Any = None
    optimizer: Callable[[list[dict[str, Any]]], Optimizer] | None = None
    scheduler: Callable[[Optimizer], LRScheduler] | None = None
    clip: Callable[[list[nn.Parameter]], object] | None = None
    blocks: Callable[[Any], Iterable[nn.Module]] | None = None
    layers: Callable[[Any], Sequence[nn.Module]] | None = None
    tensor_plan: Callable[[Any], Mapping[str, Any]] | None = None
    tokens_per_sample: float | None = None

    def __post_init__(self) -> None:
        self._check_method()
        if not callable(self.model):
            raise InputError(
                f"Task.model is a {type(self.model).__name__}. Give an nn.Module, or a function that builds one."
            )
        if self.train_data is None:
            raise InputError("Task.train_data is None. Give a dataset or a DataLoader.")
        check_named_sets(self.val_data)
        for name in Task.__dataclass_fields__:
            value = getattr(self, name)
            if not (name in _NO_FUNCTIONS or value is None or callable(value)):
                raise InputError(f"Task.{name} must be a function, but is a {type(value).__name__}.")
        if isinstance(self.loss, nn.Module) and type(self.loss).__module__.startswith("torch."):
            raise InputError(
                f"Task.loss is called as loss(model, batch), but is a {type(self.loss).__name__}. Give it as criterion."
            )
        if isinstance(self.criterion, type):
            name = self.criterion.__name__
            raise InputError(f"Task.criterion is the class {name}. Give an instance: {name}().")
        if not (self.processor is None or hasattr(self.processor, "save_pretrained")):
            raise InputError(
                f"Task.processor is a {type(self.processor).__name__}, which has no save_pretrained. Give a tokenizer "
                "or processor, as from AutoProcessor.from_pretrained."
            )
        tokens = self.tokens_per_sample
        if tokens is not None and (type(tokens) not in (int, float) or not 1 <= tokens < math.inf):
            raise InputError(f"Task.tokens_per_sample must be a number from 1, but is {tokens!r}.")

    @property
    def uses_model_loss(self) -> bool:
        """Whether the loss is `model(**batch).loss`."""
        return all(method is None for method in (self.criterion, self.loss, self.phases, self.embed))

    def _check_method(self) -> None:
        if (self.embed is None) != (self.batch_loss is None):
            raise InputError("Task.embed(model, batch) and Task.batch_loss(model, embeddings) go together. Give both.")
        given = [name for name in ("criterion", "loss", "phases", "embed") if getattr(self, name) is not None]
        if len(given) > 1:
            raise InputError(
                "A Task takes either criterion(output, target) or loss(model, batch), or else phases, or embed with "
                f"batch_loss. It has both {' and '.join(given)}."
            )
        if self.phases is None:
            return
        if not (isinstance(self.phases, Mapping) and self.phases):
            raise InputError("Task.phases must be a dict of one or more names, each with a samerun.Phase.")
        for name, phase in self.phases.items():
            if not (isinstance(name, str) and re.fullmatch(r"[\w-]+", name)) or name in ("val", "val_ema", "speed"):
                raise InputError(
                    f"Task.phases has the name {name!r}, which cannot stand before a value in the log. "
                    "Use letters, digits, _ and -, and none of val, val_ema and speed."
                )
            if not isinstance(phase, Phase):
                raise InputError(f"Task.phases[{name!r}] is a {type(phase).__name__}, but must be a samerun.Phase.")


def check_named_sets(val_data: object) -> None:
    if not isinstance(val_data, Mapping):
        return
    if not val_data:
        raise InputError("Task.val_data is an empty dict. Give it a named set, or leave it out.")
    for name, data in val_data.items():
        if not (isinstance(name, str) and re.fullmatch(r"[\w.-]+", name)):
            raise InputError(
                f"val_data has the name {name!r}, which cannot stand before a value in the log. "
                "Use letters, digits, _, . and -."
            )
        if isinstance(data, Tensor):
            raise InputError("Task.val_data is a dict of tensors. Wrap them in torch.utils.data.StackDataset.")
