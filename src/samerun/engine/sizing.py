"""`batch.micro: auto`: finds the largest micro-batch that fits, and lowers it if a step runs out of memory."""

import copy
import gc
import logging
import time
import traceback
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch

from samerun.checkpoint.folder import MicroFile
from samerun.config.files import as_data
from samerun.config.parallel import micro_sizes, most_passes
from samerun.data.batches import BatchSizes, MicroBatch
from samerun.device import memory
from samerun.distributed.connections import is_lost_connection
from samerun.engine.run import Run
from samerun.errors import AnotherRankFailed, TrainingError, is_out_of_memory
from samerun.model import step_context
from samerun.model.catalog import modules_with_extra_state

logger = logging.getLogger("samerun")

_SETUP = "precision", "compile", "channels_last", "parallel", "optimizer.name", "ema", "batch.size"
_STATE_PER_WEIGHT = 2
"""What an optimizer that has no state yet is taken to need, as Adam does."""


class Sizer:
    """All ranks call each method."""

    def __init__(self, run: Run) -> None:
        config, runtime = run.config, run.runtime
        self._run, self._world, self._batch_sizes = run, runtime.world, run.placed.batch_sizes
        self._sizes = micro_sizes(config.batch, config.parallel.pipeline_schedule, runtime.dims)
        self._is_whole, self._is_found = run.placed.layout.ownership.is_whole, False
        self._patience = runtime.world.timeout.total_seconds() / 2
        """For ranks that are not blocked. A retry needs them all, and their first pass may be compiling."""
        settings = as_data(config)
        setup = {key: _setting(settings, key) for key in _SETUP}
        setup |= {"layout": str(runtime.dims), "device": run.numerics.device}
        self._file = MicroFile(config.run_dir, setup)

    def find(self) -> None:
        """A launch that is like the last one takes its size, so that a resume gives the same bits."""
        if self._is_found:
            return
        known = self._world.cpu_group.on_first(self._file.read)
        size, reason = (known, "as in the last launch") if known and known in self._sizes else self._search()
        self._batch_sizes.micro_size, self._is_found = size, True
        memory.reset_peak(self._world.device)
        self._warn(f"batch.micro: auto takes {size}, {reason}.")

    def remember(self) -> None:
        """Call it while the run folder is held."""
        if self._world.rank == 0:
            self._file.write(self._batch_sizes.micro_size)

    def shrink_after(self, error: Exception) -> bool:
        """Whether the passes that raised this error are to be run again, on micro-batches that are now smaller."""
        run, size, smaller = self._run, self._batch_sizes.micro_size, self._smaller
        if smaller is None or is_lost_connection(error):
            return False
        # A forward may have changed extra state, which is not copied for each step.
        if not self._is_whole or any(modules_with_extra_state(run.placed.model.module)):
            if is_out_of_memory(error):
                where = "with a model that has extra state" if self._is_whole else f"under {run.runtime.dims}"
                raise self._ask_for_relaunch(size, smaller, f", and {where} a step cannot be redone") from error
            return False
        if not (self._world.error_sync.report(error, self._patience) and self._is_only_memory(error)):
            return False
        self._batch_sizes.micro_size = smaller
        self.remember()
        self._warn(f"Step {run.counters.step + 1} ran out of memory at batch.micro {size}. It is redone at {smaller}.")
        return True

    @contextmanager
    def explaining_evaluation_memory(self) -> Iterator[None]:
        """The search has not seen the validation data, whose rows may be longer."""
        try:
            yield
        except Exception as error:
            if is_out_of_memory(error) and not self._batch_sizes.eval_micro and (smaller := self._smaller):
                raise self._ask_for_relaunch(self._batch_sizes.micro_size, smaller, " in an evaluation") from error
            raise

    @property
    def _smaller(self) -> int | None:
        return max((size for size in self._sizes if size < self._batch_sizes.micro_size), default=None)

    def _search(self) -> tuple[int, str]:
        """From the smallest up, as a host that runs out of memory kills the process, and ranks may lose each other."""
        fitting, device = self._sizes[0], self._world.device
        if len(self._sizes) == 1:
            return fitting, "the only size that the layout allows"
        ranks_on_host = self._world.cpu_group.largest([self._world.local_rank])[0] + 1
        room = memory.usable_bytes(device, ranks_on_host) - self._coming_state_bytes()
        samples, peaks, seconds = self._samples(), list[tuple[int, int]](), 0.0
        for size in self._sizes:
            if len(peaks) > 1 and self._world.error_sync.check(_extrapolate(peaks, size) > room)[0]:
                return fitting, f"as {size} would not fit in memory"
            started = time.perf_counter()
            memory.reset_peak(device)
            try:
                self._dry_run(samples, size)
            except Exception as error:
                if not peaks or is_lost_connection(error):
                    raise
                self._recover(error, size, fitting, seconds)
                return fitting, f"as {size} ran out of memory"
            peaks.append((size, memory.peak_bytes(device)))
            if size > fitting and self._world.error_sync.check(peaks[-1][1] > room)[0]:
                return fitting, f"as {size} would leave too little memory"
            fitting, seconds = size, time.perf_counter() - started
        return fitting, "the largest size that the layout allows"

    def _samples(self) -> list[Any]:
        """This rank's of the next step, not yet collated."""
        run = self._run
        source, batch_sizes = replace(run.loader.source, workers=0, collate=list), BatchSizes(self._batch_sizes.size, 1)
        loader = replace(run.loader, source=source, batch=batch_sizes, pin_memory=False)
        with self._world.error_sync.reporting_errors(self._patience):
            with closing(loader.after(run.counters.step, run.counters.position)) as batches:
                samples = [sample for micro in next(batches).micro_batches for sample in micro.data]
            self._world.error_sync.check()
        return samples

    def _dry_run(self, samples: list[Any], size: int) -> None:
        """As many passes as it takes to reach a step's peak: the second holds the first's gradients."""
        run, dims, step = self._run, self._run.runtime.dims, self._run.counters.step + 1
        count = most_passes(self._batch_sizes.size // size, run.config.parallel.pipeline_schedule, dims)
        if not (dims.pp and run.config.parallel.pipeline_schedule == "gpipe"):
            count = min(count, 2 * (dims.pp or 1) * (run.config.parallel.stages_per_rank if dims.pp else 1))

        def micro_batch(index: int) -> MicroBatch:
            chosen = [samples[(index * size + place) % len(samples)] for place in range(size)]
            return run.loader.source.micro_batch(step, index, copy.deepcopy(chosen), is_padding=True)

        with step_context.at(step, run.cadences.total_steps):
            for phase in run.phases:
                run.placed.runner.dry_run(phase, [*map(micro_batch, range(count))])

    def _recover(self, error: Exception, size: int, fitting: int, seconds: float) -> None:
        """Ranks that run a pass together reach an error sync only if they all fail at the same place."""
        dims, world = self._run.runtime.dims, self._world
        is_reported = world.error_sync.report(error, 4 * seconds if dims.shares_passes else self._patience)
        if is_reported and not self._is_only_memory(error):
            raise error
        if not (is_reported and self._run.placed.layout.recover()):
            if is_out_of_memory(error):
                raise self._ask_for_relaunch(size, fitting, f", and under {dims} the search cannot go on") from error
            raise error

    def _is_only_memory(self, error: Exception) -> bool:
        """Whether no rank has another kind of error. If so, what the failed passes held is freed."""
        if self._world.cpu_group.largest([not (is_out_of_memory(error) or isinstance(error, AnotherRankFailed))])[0]:
            return False
        traceback.clear_frames(error.__traceback__)
        self._run.placed.layout.ownership.clear_gradients()
        gc.collect()
        torch.cuda.empty_cache()
        return True

    def _ask_for_relaunch(self, size: int, smaller: int, circumstance: str) -> TrainingError:
        self._file.write(smaller)
        remedy = f"Run the same command again, which then takes {smaller}."
        if self._file.read() != smaller:
            remedy = f"Set batch.micro={smaller} randomness=sample."
        return TrainingError(f"The memory ran out at batch.micro {size}{circumstance}.\n{remedy}")

    def _coming_state_bytes(self) -> int:
        updaters = [phase.updater for phase in self._run.phases if not phase.updater.optimizer.state]
        stepped = [shard.local for updater in updaters for shard in updater.stepped.values()]
        return _STATE_PER_WEIGHT * sum(tensor.nbytes for tensor in stepped if tensor.device == self._world.device)

    def _warn(self, text: str) -> None:
        if self._world.rank == 0:
            logger.warning("%s", text)


def explaining_evaluation_memory(sizer: Sizer | None) -> AbstractContextManager[None]:
    return sizer.explaining_evaluation_memory() if sizer else nullcontext()


def _extrapolate(peaks: list[tuple[int, int]], size: int) -> float:
    (before, lower), (last, peak) = peaks[-2:]
    return peak + max(0, peak - lower) * (size - last) / (last - before)


def _setting(settings: dict[str, Any], key: str) -> Any:
    section, _, name = key.rpartition(".")
    return (settings[section] if section else settings)[name]
