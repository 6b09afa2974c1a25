"""What a trainer hands out of its run: the log, an export, and the best checkpoint's weights. All ranks take part."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import lru_cache, partial

from torch import Tensor

from samerun.checkpoint.borrowing import Borrowed
from samerun.checkpoint.choice import Choice
from samerun.checkpoint.export import Contents, Export
from samerun.checkpoint.format import Checkpoint
from samerun.checkpoint.log_file import TemporaryLog
from samerun.checkpoint.record import Record
from samerun.checkpoint.store import checkpoint_at
from samerun.distributed.connections import connections
from samerun.engine.recording import files_of, files_of_task
from samerun.engine.run import Run
from samerun.errors import AnotherRankFailed, InputError, SamerunError
from samerun.hf.describing import describe
from samerun.hf.model_files import ModelFiles
from samerun.log.lines import Line
from samerun.model import step_context
from samerun.model.catalog import modules_with_extra_state
from samerun.tensors.lazy import LazyTensor
from samerun.tensors.shards import Shard

_TENSORS_KEPT = 4
"""An export may read a few tensors in turn, some rows at a time."""


class Results:
    def __init__(self, run: Run) -> None:
        self._run, self._world = run, run.runtime.world
        self._run_dir = run.config.run_dir and run.config.run_dir.absolute()

    def keep_log_without_folder(self) -> None:
        """Call it once the run is restored."""
        run, path = self._run, self._run.config.resume.path
        if not self._run_dir and self._world.rank == 0:
            parent = checkpoint_at(path) if path and run.counters.step else None
            run.checkpointer.log_file = TemporaryLog(parent.run_dir if parent else None, run.counters.step)

    def lines(self) -> list[Line]:
        run, step = self._run, self._run.counters.step

        def read() -> list[Line]:
            # A launch that was killed has logged past its last save, which is dropped only as training starts.
            file = run.checkpointer.log_file if step or run.log.file else None
            return [line for line in (file.lines() if file else ()) if line["step"] <= step] + run.log.waiting_lines()

        self._world.error_sync.check()
        return self._world.cpu_group.on_first(read)

    @contextmanager
    def best_weights(self) -> Iterator[None]:
        """The model and its EMA are meanwhile as `samerun eval --best` loads them."""
        placed, checkpoint, read = self._run.placed, self._checkpoint(best=True, step=None), []
        self._world.background.on_each(
            lambda: read.append(Borrowed.read(checkpoint, placed.weights, placed.ema, placed.attributes))
        )
        checkpoint.release()
        with (
            read[0].in_place_of(placed.weights, placed.ema),
            step_context.at(checkpoint.step, self._run.cadences.total_steps),
        ):
            yield

    def export_saved(self, export: Export, best: bool, step: int | None) -> None:
        checkpoint = self._checkpoint(best, step)
        self._write(export, lambda: Contents.of([checkpoint], export.ema), {})

    def export_live(self, export: Export, replacements: Mapping[str, Shard]) -> None:
        """`replacements`, such as an EMA, take precedence over the weights."""
        run, weights = self._run, self._run.placed.weights
        shards, catalog = weights.shards() | dict(replacements), weights.catalog
        extra = {name: module.get_extra_state() for name, module in modules_with_extra_state(weights.module)}

        @lru_cache(_TENSORS_KEPT)
        def gather(name: str) -> Tensor:
            return weights.gather(self._world.background.on_first(lambda: name), shards.get(name))

        def contents() -> Contents:
            header = run.checkpointer.launch() | {"transformers": describe(weights.module)}
            record = Record.of(header)
            files = files_of(run.placed.model) or files_of_task(run.task, record) or ModelFiles({}, None)
            header["record"] = replace(record, model_files=files.checksums()).saved()
            tensors = {n: LazyTensor.made_by(partial(gather, n), e.shape, e.dtype) for n, e in catalog.entries.items()}
            tensors |= {alias: tensors[name] for alias, name in catalog.aliases.items()}
            return Contents(header, [run.counters.step], tensors, extra, lambda: files)

        self._wait_for_save()
        self._write(export, contents, shards)

    def _write(self, export: Export, contents: Callable[[], Contents], shards: Mapping[str, Shard]) -> None:
        """Rank 0 writes, and names each weight as it needs it, so that no host has to hold the whole model.

        The others help to gather those, until it sends None or its error. Their group's timeout allows for slow disks.
        """
        ranks = self._world.background
        if ranks.rank:
            while (name := ranks.on_first(lambda: None)) is not None:
                self._run.placed.weights.gather(name, shards.get(name))
            return
        try:
            export.write(contents())
        except Exception as error:
            sent = error if isinstance(error, SamerunError) else AnotherRankFailed(connections.quote(error))
            if not connections.explain(error):
                with suppress(SamerunError):
                    ranks.on_first(lambda: sent)
            raise
        ranks.on_first(lambda: None)

    def _checkpoint(self, best: bool, step: int | None) -> Checkpoint:
        asked, settings = "best=True" if best else f"step={step}", self._run.config.checkpoint
        if not self._run_dir:
            raise InputError(f"{asked} needs checkpoints. Set run_dir{' and checkpoint.best' * best}.")
        if best and not settings.best:
            raise InputError(f"{asked} needs checkpoint.best, which this run does not set.")
        self._wait_for_save()
        return Choice(self._run_dir, best, step, settings=settings).checkpoints(self._world.background)[0]

    def _wait_for_save(self) -> None:
        """Which also frees the group of the thread that saves."""
        self._world.error_sync.check()
        self._run.wait_for_save()


@contextmanager
def flags_as_arguments() -> Iterator[None]:
    """An export's messages name the command's flags."""
    try:
        yield
    except InputError as error:
        raise InputError(re.sub(r"(?<!\S)--(adapter|overwrite)\b", r"\1=True", str(error)), error.setting) from None
