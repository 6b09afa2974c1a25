"""Keeps rank 0's hook state on its twins, for hooks that change their state on rank 0 alone.

A checkpoint has rank 0's. Most hooks have the same on all ranks, so it is only compared, at the steps that log. Once it
differs, it is sent after each call. A large state is never sent, and only a launch's steps 1, 2, 4, 8 and so on
compare it.
"""

from collections.abc import Collection

from samerun.checkpoint import trees
from samerun.engine.hook_marks import Encoded, HookMarks, encoded, is_large
from samerun.engine.pending import Stage
from samerun.engine.run import Run
from samerun.hooks.dispatch import Hooks
from samerun.model import values

_POINTS = {Stage.AFTER_STEP: "after_step", Stage.AFTER_EVAL: "after_eval"}


class HookMirror:
    def __init__(self, run: Run, hooks: Hooks, marks: HookMarks) -> None:
        self._hooks, self._marks, self._world = hooks, marks, run.runtime.world
        self._is_twin = 0 in run.checkpointer.team.twins
        points = "on_start", *_POINTS.values(), "after_save"
        self._names = {point: hooks.changing_by(point) if run.has_twins else [] for point in points}
        self._large: set[str] = set()
        self._firsts: dict[str, Encoded | None] = {}
        """Rank 0's state, of the hooks in which it differs. None if it is too large."""

    def follow(self, point: str, logs: bool = True) -> None:
        """All ranks call it, after the hooks of this point."""
        if not (names := self._names[point]):
            return
        is_thorough = point != "after_step" or self._marks.is_thorough
        differing = [name for name in names if name in self._firsts]
        for name in sorted({*names} - {*differing}):
            if (is_thorough or (logs and name not in self._large)) and self._differs(name):
                differing.append(name)
        if differing:
            small = [name for name in differing if name not in self._large]
            self._world.error_sync.check()
            firsts = self._world.cpu_group.on_first(lambda: {name: self._on_host(name) for name in small})
            self._firsts |= dict.fromkeys(differing) | firsts
            self._marks.confirm()
            self._large |= {name for name, state in firsts.items() if is_large(state)}

    def lacking(self, stage: Stage, waiting: Collection[str]) -> list[str]:
        """The hooks whose state on rank 0 is unknown here: it is too large, or may have changed since it was sent."""
        waiting = self._marks.repeatable() or waiting
        calling = self._names.get(_POINTS.get(stage, ""), ())
        changed = {name for name in calling if name not in waiting or self._hooks.changes_in_passes(name)}
        unknown = [name for name, state in self._firsts.items() if state is None or name in changed]
        return unknown or self._marks.indispensable()

    def stand_in(self) -> None:
        """Have this rank save rank 0's state."""
        for name, state in self._firsts.items():
            assert state is not None
            self._hooks.saved_instead[name] = trees.decode(state[0], state[1].__getitem__)

    def _differs(self, name: str) -> bool:
        try:
            state = encoded(self._hooks, name) if self._is_twin else None
        except Exception:  # a hook may have no state at all on other ranks. On rank 0, a save reports the error
            state = None, {}
        code = int(values.digest(state)[:15], 16) if state else 0
        bounds = (code, -code) if state else (0, -(2**62))
        most, negative_least, is_any_large = self._world.error_sync.check(*bounds, bool(state and is_large(state)))
        if is_any_large:
            self._large.add(name)
        return most != -negative_least

    def _on_host(self, name: str) -> Encoded:
        data, tensors = encoded(self._hooks, name)
        return data, {key: tensor.detach().to("cpu", copy=True) for key, tensor in tensors.items()}
