"""Notes what a failure could leave half done in the hooks that follow a step or an evaluation.

A call is made again if it was waiting for a rank that failed, or if rank 0 was lost before its own call had ended. So a
hook's state is marked, to be put back. An edit of the weights cannot be undone, and is only noticed.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from samerun.checkpoint import trees
from samerun.engine.pending import Pending, Stage
from samerun.engine.run import Run
from samerun.hooks.dispatch import Hooks
from samerun.log.lines import Line
from samerun.model import values

_MOST_TENSOR_BYTES, _MOST_TEXT = 2**20, 2**14
"""To copy a larger state for each step would slow the run down. The text is that of about 1,000 numbers."""

Encoded = tuple[Any, dict[str, Tensor]]


class HookMarks:
    def __init__(self, run: Run, hooks: Hooks) -> None:
        self.is_torn = False
        """Whether a call was cut short by another rank's failure, and could not be undone."""
        self._hooks, self._is_needed = hooks, bool(run.config.run_dir) and run.runtime.world.size > 1
        self._counters, self._first_step = run.counters, run.counters.step
        self._shards = run.placed.layout.ownership.parameters
        self._norms: list[Tensor] = []
        self._large: set[str] = set()
        self._point: str | None = None
        """Whose calls rank 0 may not have finished."""
        self._lines: list[Line] = []
        self._undos: dict[str, Callable[[], None] | None] = {}

    @property
    def is_thorough(self) -> bool:
        """After a launch's steps 1, 2, 4, 8 and so on."""
        return (self._counters.step - self._first_step).bit_count() == 1

    def begin(self, point: str, names: Iterable[str], lines: list[Line]) -> None:
        """Before these hooks are called. It needs no GPU sync."""
        if self._is_needed:
            self.is_torn, self._point, self._lines = False, point, lines
            self._undos = {name: self._mark(name) for name in names}
            self._norms = self._measure() if self._hooks.has_user_hook(point) else []

    def confirm(self) -> None:
        """Rank 0 has finished those calls, and this rank knows what came of them."""
        self._point = None

    def have_edited_weights(self) -> bool:
        """Since `begin`, as far as the norms show."""
        return bool(self._norms) and not values.equal(self._norms, self._measure())

    def cut_short(self, name: str) -> None:
        """For a call that another rank's failure has ended."""
        if self._is_needed:
            self.is_torn = not (undo := self._undos[name]) or self.have_edited_weights()
            if undo:
                undo()

    def repeatable(self) -> list[str]:
        """The hooks that would be called again in place of a lost rank 0."""
        return [*self._undos] if self._point and all(self._undos.values()) and not self.have_edited_weights() else []

    def indispensable(self) -> list[str]:
        """The hooks that cannot be, though the run may need what they log on rank 0, as for a plateau."""
        return [*self._undos] if self._point == "after_eval" and not self.repeatable() else []

    def repeat(self, pending: Pending) -> None:
        if self._point and (names := self.repeatable()):
            for undo in filter(None, self._undos.values()):
                undo()
            pending.stage, pending.waiting = Stage[self._point.upper()], names
            self._hooks.held_lines = self._lines + self._hooks.held_lines

    def _mark(self, name: str) -> Callable[[], None] | None:
        if name in self._large and not self.is_thorough:
            return None
        try:
            data, tensors = state = encoded(self._hooks, name)
        except Exception:  # a hook may have no state at all on other ranks than 0
            return None
        if is_large(state):
            self._large.add(name)
            return None
        self._large.discard(name)
        copies = {key: tensor.detach().clone() for key, tensor in tensors.items()}
        hooks = self._hooks  # `self` would make a cycle, which keeps a dropped trainer's weights
        return lambda: hooks.load_state_dict({name: trees.decode(data, copies.__getitem__)} if data else {})

    @torch.no_grad()
    def _measure(self) -> list[Tensor]:
        tensors = [shard.local for shard in self._shards.values() if shard.local.is_floating_point()]
        return list(torch._foreach_norm(tensors)) if tensors else []


def encoded(hooks: Hooks, name: str) -> Encoded:
    """A hook's state as a checkpoint would have it. The tensors are the hook's own."""
    tensors: dict[str, Tensor] = {}
    return trees.encode(hooks.state_of(name), f"hooks/{name}", tensors.__setitem__), tensors


def is_large(state: Encoded) -> bool:
    return len(str(state[0])) > _MOST_TEXT or sum(tensor.nbytes for tensor in state[1].values()) > _MOST_TENSOR_BYTES
