"""Records a few steps with PyTorch's profiler."""

from pathlib import Path

from torch import profiler

from samerun.errors import InputError
from samerun.hooks.base import Event, Hook


class Profiler(Hook):
    """Writes `rank-<n>.json` to `folder`: a trace, for Perfetto, of `steps` steps that follow `skip` others.

    Steps are counted from where the run starts or resumes, since the first ones are slow with set-up. A resumed
    run that has too few left records its last ones.
    """

    def __init__(self, folder: str | Path, *, skip: int = 5, steps: int = 3) -> None:
        if skip < 0 or steps < 1:
            raise InputError(f"Profiler needs skip from 0 and steps from 1, but has {skip} and {steps}.")
        self._folder, self._skip, self._steps = Path(folder), skip, steps
        self._first_step = self._last_step = 0
        self._profile: profiler.profile | None = None

    def on_start(self, event: Event) -> None:
        last = event._last_step or event.trainer.total_steps
        self._first_step = event.step + self._skip
        if event.step < last <= self._first_step:
            if event.step == 0:
                raise InputError(
                    f"Profiler would record nothing: it skips {self._skip} steps, and the run stops after {last}. "
                    "Lower skip.",
                    "hooks",
                )
            self._first_step = max(event.step, last - self._steps)
        self._last_step = last
        self.after_step(event)

    def after_step(self, event: Event) -> None:
        if event.step == self._first_step < self._last_step:
            self._profile = profiler.profile(record_shapes=True)
            self._profile.start()
        elif event.step == self._first_step + self._steps:
            self.on_end(event)

    def on_end(self, event: Event) -> None:
        if profile := self._profile:
            self._release()
            self._folder.mkdir(parents=True, exist_ok=True)
            profile.export_chrome_trace(str(self._folder / f"rank-{event.trainer.rank}.json"))

    def _release(self) -> None:
        if self._profile:
            self._profile.stop()
            self._profile = None
