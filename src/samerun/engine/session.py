"""One stretch of training: what it holds, how the ranks agree to save or stop, and each way it can end."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from signal import SIGTERM
from typing import NamedTuple

from samerun.checkpoint.log_file import LogCopy
from samerun.distributed.background import BackgroundCall
from samerun.distributed.connections import connections
from samerun.engine.hook_calls import HookCalls
from samerun.engine.pending import Pending
from samerun.engine.rescue import Rescue
from samerun.engine.run import Run
from samerun.engine.stand_ins import Cause
from samerun.engine.stopping import StopRequests
from samerun.errors import Stopped

_SECONDS_FOR_SAVE_AFTER_ERROR = 3.0
_SECONDS_FOR_SAVE_AFTER_INTERRUPT = 0.5


class Agreement(NamedTuple):
    signal: int
    is_stopping: bool
    is_time_to_save: bool
    of_batch: Sequence[int]


class Session:
    def __init__(self, run: Run, stop: StopRequests, calls: HookCalls, pending: Pending, rescue: Rescue) -> None:
        self._run, self.stop, self._calls, self._pending, self._rescue = run, stop, calls, pending, rescue
        self.world, self.checkpointer, self.cadences = run.runtime.world, run.checkpointer, run.cadences

    @property
    def is_over(self) -> bool:
        """As far as this rank knows."""
        return bool(self.stop.signal) or self.stop.is_asked or self._run.counters.step >= self.cadences.last_step

    @contextmanager
    def running(self) -> Iterator[None]:
        """Hold the signals and the run folder."""
        in_control, log, step = self._run.runtime.in_control, self._run.log, self._run.counters.step
        has_work = self._pending.has_any or step < self.cadences.last_step
        with self.stop.listening(), ExitStack() as folder:
            with in_control():
                folder.enter_context(self.checkpointer.training(step, has_work, self._pending.has_evaluation))
            if has_work and self.world.rank == 0:
                log.file = self.checkpointer.log_file
            log.copy = LogCopy() if self._run.config.run_dir and self.world.size > 1 else None
            self.cadences.note_start()
            try:
                yield
                with in_control():
                    self._run.wait_for_save()
                    self._calls.call("on_end")
                    signal = self.agree().signal
            except GeneratorExit as error:  # perhaps on this rank alone, so nothing here may need the others
                if self.stop.is_urgent:
                    self._abandon(folder, _SECONDS_FOR_SAVE_AFTER_INTERRUPT)
                elif connections.is_cut:  # the caller has met the failure, as in `trainer.evaluate()`
                    self._end_after(connections.own_error or error, folder)
                else:
                    with in_control():
                        log.flush()
                        self.checkpointer.wait()
                        self._calls.call("on_end")
                raise
            except KeyboardInterrupt:
                self._abandon(folder, _SECONDS_FOR_SAVE_AFTER_INTERRUPT)
                raise
            except BaseException as error:
                if self._end_after(error, folder) != Cause.STALL:
                    raise
                # A signal has cut an evaluation short, perhaps on another rank. The next start makes it.
                signal = self.stop.signal or SIGTERM
            self.cadences.note_stop()
            if signal:
                raise Stopped(signal)

    def agree(self, of_batch: Sequence[int] = ()) -> Agreement:
        """The error sync before a step: whether any rank has cause to stop or to save. It carries `of_batch` too."""
        signal, is_stopping, is_time_to_save, save_failed, *largest = self.world.error_sync.check(
            self.stop.signal,
            self.stop.is_asked or self.cadences.is_time_to_stop(),
            self.cadences.is_time_to_save(),
            self.checkpointer.has_failed,
            *of_batch,
        )
        self._calls.marks.confirm()
        if save_failed:
            self._run.wait_for_save()
        return Agreement(signal, bool(signal or is_stopping), bool(is_time_to_save), largest)

    def _end_after(self, error: BaseException, folder: ExitStack) -> Cause | None:
        try:
            cause = self._rescue.after(error)
        except KeyboardInterrupt:
            self._abandon(folder, _SECONDS_FOR_SAVE_AFTER_INTERRUPT)
            raise
        self._abandon(folder, _SECONDS_FOR_SAVE_AFTER_ERROR if self.world.size > 1 else None)
        return cause

    def _abandon(self, folder: ExitStack, seconds: float | None) -> None:
        """Wait only so long for a save in progress. The folder stays claimed until that ends, or the next
        Trainer in this process would delete its files."""
        claim = folder.pop_all()

        def release() -> None:
            with claim:
                self.checkpointer.wait()

        BackgroundCall(release).is_done_within(seconds)
