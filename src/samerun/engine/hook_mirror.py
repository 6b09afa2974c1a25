"""Keeps on rank 0's twins what its hooks keep and log, as a checkpoint and the log have rank 0's.

The ranks compare that wherever it may have changed, and rank 0 sends its own if it differs. What would slow the run
down is neither compared nor sent, and is then *unknown*: no twin saves in rank 0's place.
"""

from collections.abc import Collection, Mapping

from samerun.checkpoint import trees
from samerun.distributed.gpu_watch import SECONDS_OF_A_LONG_STEP
from samerun.engine.hook_marks import Encoded, HookMarks, is_large, named
from samerun.engine.run import Run
from samerun.hooks.dispatch import Hooks
from samerun.model import values

Firsts = dict[str, Encoded | None]
"""Rank 0's state, of the hooks in which it is not this rank's. None if it is unknown."""

_ADDED = "event.log"
"""Stands among the hooks' names for what they have added to a step's line."""


class HookMirror:
    def __init__(self, run: Run, hooks: Hooks, marks: HookMarks) -> None:
        self._hooks, self._marks, self._world, self._log = hooks, marks, run.runtime.world, run.log
        self._has_twins, self._is_twin = run.has_twins, 0 in run.checkpointer.team.twins
        points = "on_start", "after_step", "after_eval", "after_save"
        self._names = {point: hooks.changing_by(point) if run.has_twins else [] for point in points}
        self._changing_in_passes = [*filter(hooks.changes_in_passes, self._names["after_step"])]
        self._firsts: Firsts = {}
        self._after_passes: Firsts = {}
        self._lacks_added = False

    def follow_passes(self) -> None:
        """All ranks call it before an update, as none may wait for rank 0 from there to the end of the step."""
        if names := self._changing_in_passes:
            self._after_passes = self._exchange(self._read(names, may_sync=self._is_step_long))

    def end_step(self) -> None:
        """Its passes can no longer be rolled back."""
        if self._changing_in_passes:
            self._firsts = self._after_passes

    def follow_step(self) -> None:
        """All ranks call it after `after_step`."""
        names, may_have_added = self._names["after_step"], self._has_twins and self._hooks.has_user_hook("after_step")
        if not (names or may_have_added):
            return
        added = self._log.waiting_additions
        may_sync = added is None or self._is_step_long  # a step that logs has just had a GPU sync
        states = self._read(names, may_sync)
        if added is not None:
            is_readable = may_sync or not values.is_on_device(added)
            states[_ADDED] = ({name: float(value) for name, value in added.items()}, {}) if is_readable else None
        self._firsts = self._exchange(states)
        if added is None:  # rank 0 has sent all its lines
            self._lacks_added = False
        elif _ADDED in self._firsts:
            if first := self._firsts.pop(_ADDED):
                added.clear()
                added |= first[0]
            self._lacks_added |= first is None
        self._marks.confirm()

    def follow(self, point: str) -> None:
        """All ranks call it after the hooks of a point that is rare enough to compare a large state too."""
        if names := self._names[point]:
            self._firsts = self._exchange({name: self._marks.read(name, even_if_large=True) for name in names})
        self._marks.confirm()

    def lacking(self) -> str:
        """Why this rank cannot save in rank 0's place. Empty if it can."""
        if unknown := [name for name, state in self._firsts.items() if state is None]:
            return f"the state of {named(unknown)} is too large, or on a GPU, so no other rank had a copy of rank 0's"
        if self._lacks_added:
            return "a hook has logged tensors on a GPU, which rank 0 had not read yet"
        why = self._marks.why_not_repeatable()
        return why and f"rank 0 had not finished the step's hooks, which cannot be called again, as {why}"

    def stand_in(self) -> None:
        """Have this rank save rank 0's state."""
        for name, state in self._firsts.items():
            assert state is not None
            self._hooks.saved_instead[name] = trees.decode(state[0], state[1].__getitem__)

    @property
    def _is_step_long(self) -> bool:
        return self._world.error_sync.step_seconds > SECONDS_OF_A_LONG_STEP

    def _read(self, names: Collection[str], may_sync: bool) -> dict[str, Encoded | None]:
        states = {name: self._marks.read(name) for name in names}
        return {name: state if may_sync or not values.is_on_device(state) else None for name, state in states.items()}

    def _exchange(self, states: Mapping[str, Encoded | None]) -> Firsts:
        """It takes one error sync if the twins agree."""
        mine = firsts = {name: state and values.digest(state) for name, state in states.items() if self._is_twin}
        sent: dict[str, Encoded] = {}
        code = int(values.digest(mine)[:15], 16)
        most, negative_least = self._world.error_sync.check(*((code, -code) if self._is_twin else (0, -(2**62))))
        if most != -negative_least:
            firsts, sent = self._world.cpu_group.on_first(lambda: (mine, _small_on_host(states)))
        others = {name: state for name, state in self._firsts.items() if name not in states}
        return others | {name: sent.get(name) for name, first in firsts.items() if not first or first != mine.get(name)}


def _small_on_host(states: Mapping[str, Encoded | None]) -> dict[str, Encoded]:
    return {
        name: (state[0], {key: tensor.detach().to("cpu", copy=True) for key, tensor in state[1].items()})
        for name, state in states.items()
        if state and not is_large(state)
    }
