"""What the update is given of the model, in the same form on every layout."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor, nn

from samerun.distributed.world import World
from samerun.tensors.shards import Shard


@dataclass(frozen=True)
class Trainable:
    shapes: dict[str, tuple[int, ...]]
    """Every trainable parameter of the whole model, in the model's order."""
    held: dict[str, Shard]
    """The parts whose summed gradients this rank has after a step, in `local.grad`. None means unused."""
    updated: dict[str, Shard]
    """Those of `held` that this rank's optimizer steps. Their copies count the ranks that step the same."""
    split: Literal["nothing", "tensors", "elements"]
    """The finest thing that is split between the ranks' optimizers."""
    sum_over_ranks: Callable[[Tensor], Tensor] | None
    """Sums a tensor over all ranks. None where every rank holds every gradient whole."""
    parameters: dict[str, nn.Parameter] | None
    """The parameters as `Task.clip` needs them, where the layout can give them."""
    device: torch.device
    """Where the held parts are."""
    layout: str
    spread: Callable[[], None] = lambda: None
    """After a write to `updated` outside a step, brings the other copies up to date."""
    world: World | None = None
    """Where single tensors are split: the ranks among which they are."""
    is_exact: bool = False
    """Whether the update must give the same bits however the tensors are dealt or split."""

    def only(self, names: Collection[str]) -> "Trainable":
        def part(whole: dict[str, Any]) -> dict[str, Any]:
            return {name: value for name, value in whole.items() if name in names}

        parameters = self.parameters and part(self.parameters)
        return replace(
            self, shapes=part(self.shapes), held=part(self.held), updated=part(self.updated), parameters=parameters
        )

    def gradients(self) -> dict[str, Tensor]:
        return {name: grad for name, shard in self.held.items() if (grad := shard.local.grad) is not None}

    def counts(self, name: str) -> bool:
        """Whether this rank's part enters a sum over the model, which must have each value once."""
        return self.sum_over_ranks is None or self.held[name].copy == 0

    def total(self, partial: Tensor) -> Tensor:
        return self.sum_over_ranks(partial) if self.sum_over_ranks else partial
