"""After any failure, the ranks that are left save the newest step of which they hold all the state.

Each says how it stands, and `stand_ins.py` finds who writes for whom. They talk over their connections if all have come
to an error sync, and else through the run folder.
"""

import logging
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from samerun.checkpoint.meeting import Adjourned, Meeting
from samerun.checkpoint.team import Team
from samerun.data.watchdog import LoaderStalled
from samerun.distributed.connections import connections
from samerun.engine.hook_marks import HookMarks
from samerun.engine.hook_mirror import HookMirror
from samerun.engine.pending import Pending, Stage
from samerun.engine.rollback import Rollback
from samerun.engine.run import Run
from samerun.engine.stand_ins import Cause, Plan, Standing, are_in_step, plan_for
from samerun.errors import AnotherRankFailed, CheckpointError, SamerunError
from samerun.model.catalog import modules_with_extra_state

logger = logging.getLogger("samerun")

_MEETINGS = 3
_SECONDS_FOR_MORE_WRITERS = 0.5
_SECONDS_FOR_A_LATE_RANK, _SECONDS_FOR_A_LATE_TWIN = 5.0, 20.0
_HEADLINES = {
    Cause.OTHER_RANK: "A rank is lost",
    Cause.ERROR: "An error ends the run",
    Cause.STALL: "The data loader hangs",
}


class Rescue:
    def __init__(self, run: Run, rollback: Rollback, pending: Pending, marks: HookMarks, mirror: HookMirror) -> None:
        self._run, self._rollback, self._pending, self._marks, self._mirror = run, rollback, pending, marks, mirror
        self._world, self._checkpointer = run.runtime.world, run.checkpointer

    def after(self, error: BaseException) -> Cause | None:
        """Returns what has ended the run, if no step is lost."""
        error_sync, ranks = self._world.error_sync, self._world.cpu_group
        try:
            with self._run.runtime.process_state(), self._pending.saved():
                has_met, mine = error_sync.report(error), self._standing(error)
                if has_met:
                    with error_sync.reporting_errors():
                        standings = dict(enumerate(ranks.gather(mine)))
                        if are_in_step(standings.values()):
                            return self._together(standings)
                    connections.give_up(error, is_own=mine.cause != Cause.OTHER_RANK)
                return self._through_folder(mine)
        except Exception as second:
            is_news = not isinstance(error, CheckpointError) and str(second) != str(error)
            if is_news and (self._world.rank == 0 or connections.is_cut):
                logger.warning("Step %d could not be saved either. %s", self._run.counters.step, second)
            return None

    def _standing(self, error: BaseException) -> Standing:
        run, rollback, watch, flaw = self._run, self._rollback, self._world.gpu_watch, ""
        if (watch and not watch.has_intact_weights()) or rollback.has_partial_update:
            flaw = "was in the middle of an update"
        elif rollback.is_mid_step and any(modules_with_extra_state(run.placed.model.module)):
            flaw = "was in a pass, which may have changed the model's extra state"  # too costly to copy for each step
        elif self._marks.is_torn:
            flaw = "was in a hook that had edited the weights, or whose state is too large to copy"
        elif connections.is_cut and run.placed.buffers.have_diverged():
            flaw = "has buffers that differ from the other ranks'"
        with suppress(SamerunError):
            run.log.flush()
        is_heard = isinstance(error, AnotherRankFailed) or connections.explain(error)
        cause = Cause.OTHER_RANK if is_heard else Cause.STALL if isinstance(error, LoaderStalled) else Cause.ERROR
        stage, waiting = self._pending.stage, self._pending.waiting
        has_edited, lacking = self._marks.have_edited_weights(), self._mirror.lacking()
        return Standing(run.counters.step, stage, waiting, has_edited, flaw, lacking, cause)

    def _together(self, standings: Mapping[int, Standing]) -> Cause | None:
        """All ranks are at one step, so the caller may also go on from memory, with what rank 0 still has to do."""
        run, plan = self._run, plan_for(standings, self._run.runtime.dims)
        if plan.stand_ins:
            self._pending.stage, self._pending.waiting = Stage(standings[0].stage), standings[0].waiting
        with suppress(CheckpointError):
            run.wait_for_save()
        return self._save(plan, self._checkpointer.team)

    def _through_folder(self, mine: Standing) -> Cause | None:
        for meeting in self._checkpointer.meetings(_MEETINGS):
            try:
                with meeting.ending_on_errors():
                    plan = Plan(*meeting.convene(mine, self._decide))
                    meeting.seat(plan.members)
                    return self._in(meeting, plan)
            except Adjourned as adjourned:
                if not adjourned.meets_again:
                    break
        return None

    def _decide(self, answers: Mapping[int, Any], quiet_seconds: float) -> Plan | None:
        dims, missing = self._run.runtime.dims, self._world.size - len(answers)
        if missing and quiet_seconds < _SECONDS_FOR_MORE_WRITERS:
            return None
        plan = plan_for({rank: Standing(*answer) for rank, answer in answers.items()}, dims)
        if plan.stand_ins or not missing:
            return plan
        if plan.cause != Cause.OTHER_RANK:  # then no rank need be dead, and one may just be busy
            patience = self._world.timeout.total_seconds() / 2
        else:
            patience = _SECONDS_FOR_A_LATE_TWIN if self._run.has_twins and missing > 1 else _SECONDS_FOR_A_LATE_RANK
        return plan if quiet_seconds > patience else None

    def _in(self, meeting: Meeting, plan: Plan) -> Cause | None:
        run, is_first = self._run, meeting.rank == 0
        with self._checkpointer.handed_over(meeting, has_rank_0=0 in plan.members):
            if is_first and plan.stand_ins:
                if self._world.rank:
                    self._marks.repeat()
                    self._mirror.stand_in()
                self._checkpointer.complete_log(run.log.copy, plan.step, self._pending.has_evaluation)
            cause = self._save(plan, replace(self._checkpointer.team, ranks=meeting, writers=meeting))
        if is_first:
            meeting.end()
        return cause

    def _save(self, plan: Plan, team: Team) -> Cause | None:
        """It deletes no earlier checkpoint, as the step at which an error came may be the worse one."""
        run, checkpointer, headline = self._run, self._checkpointer, _HEADLINES[plan.cause]
        tell = logger.warning if team.ranks.rank == 0 and run.config.run_dir else logger.debug
        team = replace(team, stand_ins=plan.stand_ins)
        if plan.stand_ins and (checkpoint := checkpointer.save(plan.step, run.log.scores, (), True, team)):
            run.wait_for_save()
            tell("%s. Step %d is saved in %s, to go on from.", headline, plan.step, checkpoint)
        elif plan.obstacle and plan.step > checkpointer.newest_step:
            text = "%s, and step %d cannot be saved: %s. The run goes on from %s."
            tell(text, headline, plan.step, plan.obstacle, checkpointer.newest_path or "its start")
        elif plan.cause == Cause.OTHER_RANK:
            tell("%s, but no step. The run goes on from %s.", headline, checkpointer.newest_path or "its start")
        return plan.cause if plan.stand_ins else None
