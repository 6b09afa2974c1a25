"""What a hook is, and what it is told."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from types import MappingProxyType
from typing import Any, Protocol

from torch import Tensor, nn

from samerun.config import Config
from samerun.errors import InputError
from samerun.task import Mean


@dataclass(frozen=True)
class Step:
    """A finished step. Its metrics are a read-only mapping of tensors. Reading one is a GPU sync."""

    number: int
    metrics: Mapping[str, Tensor]


class RunningTrainer(Protocol):
    """What a hook may use of the `Trainer` that calls it."""

    @property
    def config(self) -> Config: ...

    @property
    def step(self) -> int: ...

    @property
    def total_steps(self) -> int: ...

    @property
    def rank(self) -> int: ...

    def stop(self) -> None: ...

    def history(self) -> list[dict[str, Any]]: ...

    def evaluate(self, data: Any = None, best: bool = False) -> dict[str, float]: ...

    def predict(
        self,
        data: Any,
        function: Callable[[Any, Any], Any],
        ema: bool = False,
        *,
        collate: Callable[[list[Any]], Any] | None = None,
        best: bool = False,
    ) -> list[Any]: ...

    def export(
        self,
        path: Any,
        best: bool = False,
        step: int | None = None,
        ema: bool = False,
        dtype: Any = None,
        adapter: bool = False,
        *,
        overwrite: bool = False,
    ) -> None: ...

    def weights(self, ema: bool = False) -> dict[str, Tensor]: ...

    def inference(self, ema: bool = False) -> AbstractContextManager[nn.Module]: ...


@dataclass(frozen=True, kw_only=True)
class Event:
    """What a hook is given. A field that does not apply at a point is None or empty."""

    trainer: RunningTrainer
    model: nn.Module
    """The user's own module, as far as this rank holds it."""
    step: int
    """The step in progress; in `on_start`, the last one that was done."""

    micro_batch: int | None = None
    """Its number within the step, from 0."""
    phase: str | None = None
    """With `Task.phases`: the one that is running the micro-batch."""
    batch: Any = None
    output: Any = None
    """With `Task.criterion`, from `after_forward` to `after_loss`."""
    target: Any = None
    """With `Task.criterion`, in `before_loss` and `after_loss`."""
    terms: Mapping[str, Mean] = field(default_factory=dict)
    """The micro-batch's `loss` and metrics, from `after_loss` on."""

    metrics: Mapping[str, Any] = field(default_factory=dict)
    """The step's as tensors in `after_step`, and the evaluation's as floats in `after_eval`."""
    lines: Sequence[Mapping[str, Any]] = ()
    """New lines of metrics.jsonl, on the host. Each comes once: in `after_step`, `after_eval` or `on_end`."""
    checkpoint: Path | None = None
    """In `after_save`: the folder, which is complete on disk."""
    summary: str = ""
    """In `on_start`: what will run."""
    _last_step: int | None = field(default=None, repr=False)
    """In `on_start`: where `duration` or `stop_after` will end this launch."""
    _add_to_line: Callable[[str, float | Tensor], None] | None = field(default=None, repr=False)

    def log(self, name: str, value: float | Tensor) -> None:
        """Add a number to the log: to the step's line in `after_step`, and to the evaluation's in `after_eval`."""
        if self._add_to_line is None:
            raise InputError("event.log works only in after_step and after_eval, which have a line of the log.")
        self._add_to_line(name, value)

    def __post_init__(self) -> None:
        object.__setattr__(self, "terms", MappingProxyType(self.terms))  # the backward pass reads the same dict


class Hook:
    """Override what you need. A hook runs on every rank that does the work in question."""

    # For each training micro-batch, in this order.

    def before_forward(self, event: Event) -> None: ...

    def after_forward(self, event: Event) -> None: ...

    def before_loss(self, event: Event) -> None: ...

    def after_loss(self, event: Event) -> None: ...

    def before_backward(self, event: Event) -> None: ...

    def after_backward(self, event: Event) -> None: ...

    # For the run. A step's order is update, after_step, evaluation, after_eval, save, after_save.

    def on_start(self, event: Event) -> None: ...

    def after_step(self, event: Event) -> None: ...

    def after_eval(self, event: Event) -> None: ...

    def after_save(self, event: Event) -> None:
        """Overriding this makes training wait for each save, so that the files are there."""

    def on_end(self, event: Event) -> None:
        """The run has finished or stopped. It is not called after an error."""

    def state_dict(self) -> dict[str, Any]:
        """Rank 0's is saved with the run: tensors, arrays and plain values, nested in any way."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Called on every rank when a run resumes, before `on_start`."""

    def _release(self) -> None:
        """Release the terminal or a file, however the run has ended."""
