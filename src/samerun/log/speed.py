"""The `speed/` values of the log."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch

from samerun.data.batches import BatchSizes, MicroBatch
from samerun.device import flops, memory
from samerun.distributed.world import World


class Speed:
    def __init__(
        self,
        world: World,
        tp: int,
        batch_sizes: BatchSizes,
        tokens_per_sample: float | None,
        measure_load: Callable[[], dict[str, float]],
    ) -> None:
        self.flops_per_sample: dict[str, float] = {}
        """Counted once for each phase and then saved, as PyTorch picks a few other kernels under the counter."""
        self._world, self._tp, self._sizes, self._tokens_per_sample = world, tp, batch_sizes, tokens_per_sample
        is_gpu = world.device.type == "cuda"
        self._peak_flops = flops.peak_flops(torch.cuda.get_device_name(world.device)) if is_gpu else None
        self._peak_bytes, self._measure_load = 0, measure_load
        self._load: dict[str, float] = {}

    @contextmanager
    def counting_flops(self, phase: str, micro_batches: Sequence[MicroBatch]) -> Iterator[Sequence[MicroBatch]]:
        """Around the passes of a phase's first step."""
        with flops.FlopCounter() as counter:
            yield micro_batches
        real_fraction = sum(not micro.is_padding for micro in micro_batches) / len(micro_batches)
        mine = (counter.unsplit / self._tp + counter.local) * real_fraction
        self.flops_per_sample[phase] = sum(self._world.cpu_group.gather(mine)) / self._sizes.samples

    @property
    def step_samples(self) -> int:
        """Of the current step. Under a batch sampler, steps differ in it."""
        return self._sizes.samples

    def sync(self) -> None:
        """All ranks call it. The log has the last values that were synced, so that it is the same on every rank."""
        if self._world.size > 1:
            (self._peak_bytes,) = self._world.error_sync.check(memory.peak_bytes(self._world.device))
        self._load = self._measure_load() or self._load

    def of(
        self, steps: int, samples: int, phases: Sequence[str], seconds: float, waited_seconds: float
    ) -> dict[str, float]:
        """Means over several steps: the host runs ahead of the device, so one step's time says little."""
        samples_per_second = samples / seconds
        speed = {"speed/step_seconds": seconds / steps, "speed/samples_per_second": samples_per_second}
        if self._tokens_per_sample:
            speed["speed/tokens_per_second"] = samples_per_second * self._tokens_per_sample
        speed["speed/data_wait_share"] = waited_seconds / seconds
        flops_per_sample = sum(self.flops_per_sample.get(phase, 0.0) for phase in phases) / steps
        speed["speed/flops"] = flops_per_sample * samples_per_second / self._world.size
        if self._peak_flops:
            speed["speed/mfu"] = speed["speed/flops"] / self._peak_flops
        return speed | self._load | {"speed/peak_memory": self._peak_bytes or memory.peak_bytes(self._world.device)}
