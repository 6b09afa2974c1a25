"""What a layout is. It places a model, and then runs it.

It leaves summed gradients on plain local tensors, under the model's own names, so the update, the EMA and checkpoints
are each written once.
"""

from dataclasses import dataclass
from typing import Protocol

from samerun.config.layout import ParallelDims
from samerun.config.parallel import Parallel
from samerun.device.caveats import Caveat
from samerun.device.precision import Precision
from samerun.distributed.world import World
from samerun.engine.step.runner import Executor
from samerun.model.build import Model, Placement
from samerun.model.weights import Ownership
from samerun.optim.trainable import Trainable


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


class Layout(Executor, Protocol):
    """A model that has been placed."""

    @property
    def ownership(self) -> Ownership: ...

    @property
    def trainable(self) -> Trainable: ...

    @property
    def caveats(self) -> list[Caveat]: ...


class Strategy(Placement, Protocol):
    def start(self, model: Model) -> Layout:
        """Called once all ranks have built their parts."""
