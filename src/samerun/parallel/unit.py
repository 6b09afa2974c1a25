"""What `gathering` needs of a library that shards weights: to gather, free and reduce one block's parameters."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from samerun.model.writes import Place

Hook = Callable[[Tensor], None]


class Unit(ABC):
    """Parameters that are gathered together. The model's modules show one of three tensors for each."""

    def __init__(self, name: str, module: torch.nn.Module, places: list[Place]) -> None:
        self.name, self.module, self.places = name, module, places
        self.sharded: list[Tensor] = [slots[key] for _, slots, key in places]
        """Between passes."""
        self.whole = self.sharded
        """While it is gathered."""
        self.proxies: Sequence[Tensor] = self.sharded
        """In a forward, while it is not."""
        self.is_autocast = True
        """Whether all its calls so far have run under the run's autocast."""
        self.on_skip: Callable[[], None] = lambda: None
        """Is called in place of the block, where this rank only takes part in the collectives of a call."""

    def show(self, tensors: Sequence[Tensor]) -> None:
        """A tensor that the user has put in a parameter's place, as `functional_call` does, stays there."""
        for (_, slots, key), tensor, *ours in zip(
            self.places, tensors, self.sharded, self.whole, self.proxies, strict=True
        ):
            if (shown := slots[key]) is ours[0] or shown is ours[1] or shown is ours[2]:
                slots[key] = tensor

    def keep_flags(self) -> None:
        """The loss may have frozen or unfrozen the whole parameters, which the next gather would undo."""
        for sharded, whole in zip(self.sharded, self.whole, strict=True):
            if sharded.requires_grad != whole.requires_grad:
                sharded.requires_grad_(whole.requires_grad)

    @abstractmethod
    def gather(self) -> None: ...

    @abstractmethod
    def free(self) -> None: ...

    @abstractmethod
    def open(self, token: Tensor) -> Tensor:
        """Gather. The backward pass reduces and frees the unit right after the node of the token that this gives."""

    @abstractmethod
    def close(self, token: Tensor, on_backward: Hook) -> Tensor:
        """Free. The backward pass gathers the unit at the node of the token that this gives, after `on_backward`."""

    @abstractmethod
    def hold(self) -> None:
        """Gather, and neither free nor reduce before the micro-batch ends."""

    @abstractmethod
    def enter_backward(self, following: "Unit | None") -> None:
        """`following` is the next unit that the backward pass will need."""

    @abstractmethod
    def leave_backward(self, reduces: bool, is_last: bool) -> None:
        """`reduces` says that the micro-batch's gradients are complete. It is not called for a unit that is held."""
