"""Writes the lines of metrics.jsonl for TensorBoard too."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

from samerun.errors import missing_extra
from samerun.hooks.base import Event, Hook


class TensorBoard(Hook):
    """`log.tensorboard: true` adds one that writes to `tensorboard/` in the run folder."""

    def __init__(self, folder: str | Path) -> None:
        if find_spec("tensorboard") is None:
            raise missing_extra("tensorboard", "log.tensorboard", "log.tensorboard")
        self._folder = Path(folder)
        self._writer: Any = None

    def after_step(self, event: Event) -> None:
        for line in event.lines if event.trainer.rank == 0 else ():
            if self._writer is None:
                from torch.utils.tensorboard import SummaryWriter

                # The purge hides what a killed run logged past the checkpoint that this one resumes from.
                self._writer = SummaryWriter(str(self._folder), purge_step=line["step"])
            for name, value in line.items():
                if name != "step" and value is not None:
                    self._writer.add_scalar(name, float(value), line["step"])
        if event.lines and self._writer:
            self._writer.flush()

    after_eval = on_end = after_step

    def _release(self) -> None:
        if self._writer:
            self._writer.close()
            self._writer = None
