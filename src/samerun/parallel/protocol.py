"""What the engine and a layout know of each other.

A layout places a model and schedules its passes. It leaves summed gradients on plain local tensors, under the model's
own names, so the update, the EMA and checkpoints are each written once.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from samerun.config.layout import ParallelDims
from samerun.config.parallel import Parallel
from samerun.data.batches import MicroBatch
from samerun.device.caveats import Caveat
from samerun.device.precision import Precision
from samerun.distributed.world import World
from samerun.model.build import Model, Placement
from samerun.model.weights import Ownership
from samerun.optim.trainable import Trainable

Work = Callable[[], Tensor]
"""A forward and its loss, which may call any part of the model. It gives a scalar to start the backward pass from."""
Roots = Sequence[tuple[Tensor, Tensor | None]]
"""Further tensors for a backward pass to start from, each with its gradient."""


@dataclass(frozen=True)
class Context:
    """All that a layout is told, beside the model."""

    world: World
    dims: ParallelDims
    parallel: Parallel
    precision: Precision
    micro_batches: int
    """In a step, over all ranks. It holds unless `redoes_passes`."""
    compile: bool
    exact: bool
    redoes_passes: bool = False
    """Whether passes that run out of memory are to be redone on smaller micro-batches, if a layout can."""


class Pass:
    """How one micro-batch's forward and backward are run. This is plain autograd, which DDP and FSDP add to."""

    def forward(self, work: Work) -> Tensor:
        return work()

    def backward(self, total: Tensor | None, roots: Roots = ()) -> None:
        """A micro-batch with nothing to count has no `total`, or one without a graph."""
        if total is not None and total.requires_grad:
            roots = [(total, None), *roots]
        if roots:
            backward_from(roots)


PLAIN = Pass()


def backward_from(roots: Roots) -> None:
    gradients: Any = [gradient for _, gradient in roots]
    torch.autograd.backward([tensor for tensor, _ in roots], gradients)


class PassesCutShort(Exception):
    """All ranks raise it together, if one could not finish a step's passes. They will succeed when run again."""


class Passes(Protocol):
    """The engine's side: what a micro-batch computes. A layout decides only when, and through which `Pass`."""

    @property
    def kind(self) -> str:
        """The same for all passes that run the same code."""

    @property
    def is_dry_run(self) -> bool:
        """Whether they only show if the micro-batches fit in memory, so that their gradients need no sum."""

    @property
    def may_be_redone(self) -> bool:
        """Whether they are part of a training step, which is rolled back and run again after `PassesCutShort`."""

    def forward(self, micro: MicroBatch, through: Pass) -> object: ...

    def forward_and_backward(self, micro: MicroBatch, through: Pass) -> None: ...

    def by_stage(self, stages: Any, micro: MicroBatch) -> Any:
        """The same for a pipeline: from its `Stages`, to the `StagePasses` of pipeline/schedule.py."""


class Layout(Protocol):
    """A model that has been placed."""

    @property
    def ownership(self) -> Ownership: ...

    @property
    def trainable(self) -> Trainable: ...

    @property
    def caveats(self) -> list[Caveat]: ...

    @property
    def counts_losses(self) -> bool:
        """Of the ranks that run the same micro-batches, just one does."""

    @property
    def loss_share(self) -> float:
        """The fraction of a micro-batch's loss from which this rank starts its backward pass."""

    def train(self, passes: Passes, micro_batches: Sequence[MicroBatch]) -> None:
        """Leave the gradients of these passes alone, summed over all ranks, on the trainable shards.

        It gets all micro-batches at once, as a pipeline interleaves them. It may raise `PassesCutShort`.
        """

    def evaluate(self, passes: Passes, micro_batches: Iterable[MicroBatch]) -> None: ...

    def catch_up(self) -> None:
        """Call it in a forward before waiting for the other ranks, which may still need this one's shards."""

    def recover(self) -> bool:
        """Forget a dry run that has failed on all ranks. Tells whether that could be done."""

    def end_step(self) -> None:
        """An update has been applied to the shards, or skipped."""

    def measure_load(self) -> dict[str, float]:
        """For the log: how evenly the work has been spread since the last call. All ranks call it."""

    def gathered(self) -> AbstractContextManager[object]:
        """With all weights whole, so that each rank can call any part of the model without the others."""

    def editing(self) -> AbstractContextManager[object]:
        """While the user's hooks run between steps. What they do to a parameter reaches its shards, or is refused."""


class Strategy(Placement, Protocol):
    def start(self, model: Model) -> Layout:
        """Called once all ranks have built their parts."""
