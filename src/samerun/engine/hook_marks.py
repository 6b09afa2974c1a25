"""Notes what a failure could leave half done in the hooks that follow a step or an evaluation.

A call is made again if it was waiting for a rank that failed, or if rank 0 was lost before its own call had ended. So a
hook's state is marked, to be put back. An edit of the weights cannot be undone, and is only noticed.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from samerun.checkpoint import trees
from samerun.engine.pending import Pending, Stage
from samerun.engine.run import Run
from samerun.errors import listing
from samerun.hooks.dispatch import Hooks
from samerun.model import values

_MOST_TENSOR_BYTES, _MOST_TEXT = 2**20, 2**14
"""To copy a larger state for each step would slow the run down. The text is that of about 1,000 numbers."""

Encoded = tuple[Any, dict[str, Tensor]]


class HookMarks:
    def __init__(self, run: Run, hooks: Hooks, pending: Pending) -> None:
        self._pending = pending
        self.is_torn = False
        """Whether a call was cut short by another rank's failure, and could not be undone."""
        self._hooks, self._is_needed = hooks, bool(run.config.run_dir) and run.runtime.world.size > 1
        self._counters, self._first_step = run.counters, run.counters.step
        self._shards = run.placed.layout.ownership.parameters
        self._norms: list[Tensor] = []
        self._large: set[str] = set()
        self._point: str | None = None
        """Whose calls rank 0 may not have finished."""
        self._undos: dict[str, Callable[[], None] | None] = {}

    def read(self, name: str, even_if_large: bool = False) -> Encoded | None:
        """A hook's state as a checkpoint would have it, unless it is large. The tensors are the hook's own."""
        may_have_shrunk = (self._counters.step - self._first_step).bit_count() == 1  # after steps 1, 2, 4, 8 and so on
        if name in self._large and not (even_if_large or may_have_shrunk):
            return None
        tensors: dict[str, Tensor] = {}
        try:
            state = trees.encode(self._hooks.state_of(name), f"hooks/{name}", tensors.__setitem__), tensors
        except Exception:  # a hook may have no state at all on other ranks than 0. There, a save reports the error
            return None
        (self._large.add if is_large(state) else self._large.discard)(name)
        return state if even_if_large or name not in self._large else None

    def begin(self, point: str, names: Iterable[str]) -> None:
        """Before these hooks are called. It needs no GPU sync."""
        if self._is_needed:
            self.is_torn, self._point = False, point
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
        self._pending.lines.repeat()
        if self._is_needed:
            self.is_torn = not (undo := self._undos[name]) or self.have_edited_weights()
            if undo:
                undo()

    def why_not_repeatable(self) -> str:
        """The calls that a lost rank 0 may not have finished. Empty if there are none, or they can be made again."""
        if self._point and (large := [name for name, undo in self._undos.items() if not undo]):
            return f"the state of {named(large)} is too large to copy"
        return "a hook has edited the weights" if self._point and self.have_edited_weights() else ""

    def repeat(self) -> None:
        """Have the next start make those calls."""
        if self._point and self._undos and not self.why_not_repeatable():
            for undo in filter(None, self._undos.values()):
                undo()
            self._pending.stage, self._pending.waiting = Stage[self._point.upper()], [*self._undos]
            self._pending.lines.repeat()

    def _mark(self, name: str) -> Callable[[], None] | None:
        if not (state := self.read(name)):
            return None
        data, tensors = state
        copies = {key: tensor.detach().clone() for key, tensor in tensors.items()}
        hooks = self._hooks  # `self` would make a cycle, which keeps a dropped trainer's weights
        return lambda: hooks.load_state_dict({name: trees.decode(data, copies.__getitem__)} if data else {})

    @torch.no_grad()
    def _measure(self) -> list[Tensor]:
        tensors = [shard.local for shard in self._shards.values() if shard.local.is_floating_point()]
        return list(torch._foreach_norm(tensors)) if tensors else []


def is_large(state: Encoded) -> bool:
    return len(str(state[0])) > _MOST_TEXT or sum(tensor.nbytes for tensor in state[1].values()) > _MOST_TENSOR_BYTES


def named(hooks: Sequence[str]) -> str:
    return f"the hook{'s' * (len(hooks) > 1)} {listing(name.rpartition('.')[0] for name in hooks)}"
