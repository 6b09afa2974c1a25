"""One stretch of training: what it holds, how the ranks agree to save or stop, and each way it can end."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from signal import SIGTERM
from typing import Protocol

from samerun.checkpoint.checkpointer import Checkpointer
from samerun.data.watchdog import is_stall
from samerun.distributed.background import BackgroundCall
from samerun.distributed.world import World
from samerun.engine.cadences import Cadences
from samerun.engine.stopping import StopRequests
from samerun.errors import Stopped
from samerun.log.lines import Log

_SECONDS_FOR_SAVE_AFTER_ERROR = 3.0
_SECONDS_FOR_SAVE_AFTER_INTERRUPT = 0.5
_SECONDS_BETWEEN_HEARTBEATS = 0.25


class Owed(Protocol):
    """What is left to do for the last step."""

    @property
    def is_owed(self) -> bool: ...

    @property
    def owes_evaluation(self) -> bool: ...


@dataclass(frozen=True)
class Agreement:
    signal: int
    is_stopping: bool
    is_time_to_save: bool
    has_skipped: bool


@dataclass(frozen=True)
class Session:
    world: World
    checkpointer: Checkpointer
    cadences: Cadences
    log: Log
    stop: StopRequests

    @contextmanager
    def running(
        self,
        step: int,
        owed: Owed,
        in_control: Callable[[], AbstractContextManager[None]],
        on_end: Callable[[], None],
        rescue: Callable[[BaseException], bool],
    ) -> Iterator[None]:
        """Hold the signals and the run folder, to train on from `step`, for which it may still owe work."""
        with self.stop.listening(), ExitStack() as folder:
            with in_control():
                self._begin(step, owed, folder)
            try:
                yield
                with in_control():
                    self.wait_for_save()
                    on_end()
                    signal = self.agree().signal
            except GeneratorExit:  # perhaps on this rank alone, so nothing here may need the others
                if self.stop.is_urgent:
                    self._abandon(folder, _SECONDS_FOR_SAVE_AFTER_INTERRUPT)
                else:
                    with in_control():
                        self.log.flush()
                        self.checkpointer.wait()
                        on_end()
                raise
            except KeyboardInterrupt:
                self._abandon(folder, _SECONDS_FOR_SAVE_AFTER_INTERRUPT)
                raise
            except BaseException as error:
                try:
                    is_saved = rescue(error)
                except KeyboardInterrupt:
                    self._abandon(folder, _SECONDS_FOR_SAVE_AFTER_INTERRUPT)
                    raise
                # With several ranks, both may wait on one that is lost. The first error is the one to show.
                seconds = _SECONDS_FOR_SAVE_AFTER_ERROR if self.world.size > 1 else None
                BackgroundCall(self.log.flush).is_done_within(seconds)
                self._abandon(folder, seconds)
                if not (is_saved and is_stall(error)):
                    raise
                # A signal has cut an evaluation short, perhaps on another rank. The next start makes it.
                signal = self.stop.signal or SIGTERM
            self.cadences.note_stop()
            if signal:
                raise Stopped(signal)

    def agree(self, has_skipped: bool = False) -> Agreement:
        """Whether any rank has cause to stop or to save, or has skipped a sample."""
        signal, is_stopping, is_time_to_save, save_failed, any_has_skipped = self.world.error_sync.check(
            self.stop.signal,
            self.stop.is_asked or self.cadences.is_time_to_stop(),
            self.cadences.is_time_to_save(),
            self.checkpointer.has_failed,
            has_skipped,
        )
        if save_failed:
            self.wait_for_save()
        return Agreement(signal, bool(signal or is_stopping), bool(is_time_to_save), bool(any_has_skipped))

    def wait_for_save(self) -> None:
        """A save may take far longer than parallel.timeout. So that a rank which hangs meanwhile is still
        noticed, the ranks keep hearing from each other."""
        if self.world.size == 1:
            self.checkpointer.wait()
            return
        waiting = BackgroundCall(self.checkpointer.wait)
        while self.world.cpu_group.largest([not waiting.is_done_within(_SECONDS_BETWEEN_HEARTBEATS)])[0]:
            pass
        if waiting.error:
            raise waiting.error

    def _begin(self, step: int, owed: Owed, folder: ExitStack) -> None:
        has_work = owed.is_owed or step < self.cadences.last_step
        folder.enter_context(self.checkpointer.training(step, has_work, owed.owes_evaluation))
        if has_work and self.world.rank == 0:
            self.log.file = self.checkpointer.log_file
        self.cadences.note_start()

    def _abandon(self, folder: ExitStack, seconds: float | None) -> None:
        """Wait only so long for a save in progress. The folder stays claimed until that ends, or the next
        Trainer in this process would sweep its files from under it."""
        claim = folder.pop_all()

        def release() -> None:
            with claim:
                self.checkpointer.wait()

        BackgroundCall(release).is_done_within(seconds)
