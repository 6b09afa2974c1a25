"""What the update is given of the model, in the same form on every layout."""

from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, Literal, Protocol

import torch
from torch import Tensor, nn

from samerun.tensors.shards import Shard

Needs = Literal["shards", "tensors", "model"]
"""The least that one rank must hold to update it: any shard, a whole tensor, or all trainable tensors."""


class Owners(Protocol):
    """The ranks that update each parameter. All ranks enter its contexts, and afterwards all copies are up to date."""

    @property
    def stepped(self) -> dict[str, Shard]:
        """What this rank's optimizer steps. Their copies count the ranks that step the same."""

    def updating(self, frees_gradients: bool = False) -> AbstractContextManager[object]:
        """With the weights and the summed gradients on `stepped`. It may free gradients that it has sent away."""

    def editing(self) -> AbstractContextManager[object]:
        """For a write to `stepped` outside a step."""


@dataclass(frozen=True)
class EveryCopy:
    """Each rank updates all that it holds."""

    stepped: dict[str, Shard]
    on_change: Callable[[], None] = lambda: None

    def updating(self, frees_gradients: bool = False) -> AbstractContextManager[object]:
        return nullcontext()

    @contextmanager
    def editing(self) -> Iterator[None]:
        yield
        self.on_change()


@dataclass(frozen=True)
class Trainable:
    shapes: dict[str, tuple[int, ...]]
    """Every trainable parameter of the whole model, in the model's order."""
    held: dict[str, Shard]
    """The shards whose summed gradients this rank has after a step, in `local.grad`. None means unused."""
    split: Literal["nothing", "tensors", "elements"]
    """The finest thing that is split between the ranks' optimizers."""
    sum_over_ranks: Callable[[Tensor], Tensor] | None
    """Sums a tensor over all ranks. None where every rank holds every gradient whole."""
    parameters: dict[str, nn.Parameter] | None
    """The parameters as `Task.clip` needs them, where the layout can give them."""
    device: torch.device
    """Where the held shards are."""
    layout: str
    owners: Callable[["Trainable", Needs], Owners] = lambda trainable, _needs: EveryCopy(trainable.held)
    """Chooses them, given what the update needs."""
    is_exact: bool = False
    """Whether the update must give the same bits however the tensors are dealt or split."""

    def only(self, names: Collection[str]) -> "Trainable":
        def part(whole: dict[str, Any]) -> dict[str, Any]:
            return {name: value for name, value in whole.items() if name in names}

        parameters = self.parameters and part(self.parameters)
        return replace(self, shapes=part(self.shapes), held=part(self.held), parameters=parameters)

    def gradients(self) -> dict[str, Tensor]:
        return {name: gradient for name, shard in self.held.items() if (gradient := shard.local.grad) is not None}

    def counts(self, name: str) -> bool:
        """Whether this rank's shard enters a sum over the model, which must have each value once."""
        return self.sum_over_ranks is None or self.held[name].copy == 0

    def total(self, partial: Tensor) -> Tensor:
        return self.sum_over_ranks(partial) if self.sum_over_ranks else partial
