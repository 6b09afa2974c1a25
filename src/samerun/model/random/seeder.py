"""Keys the random draws of a forward by the block that makes them."""

from collections import Counter
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.utils.module_tracker import ModuleTracker

from samerun.device.randomness import Generators, Key, has_used_numpy_rng
from samerun.model.forwards import Forward
from samerun.model.random.operators import PerSampleRng, unfused_attention_dropout
from samerun.model.random.streams import Samples


class BlockSeeder:
    """Seeds the generators on entering and leaving each call of a block."""

    def __init__(self, generators: Generators, draws: PerSampleRng | None = None) -> None:
        """With `draws`, a forward's key is the same for all micro-batches of a step."""
        self._generators, self._draws = generators, draws
        self.has_used_numpy = False
        """Whether, with `draws`, a forward has drawn from NumPy."""
        self.checks_rng_use = self.has_used_rng = False
        """Whether to look for numbers that are drawn for a micro-batch as a whole, and whether there were any."""
        self._micro_batch: Key = ()
        self._calls: Counter[int] = Counter()
        self._replays: dict[tuple[int, int], Key] = {}
        self._starts: dict[tuple[int, int], tuple[torch.Tensor, Key]] = {}
        self._tracker = ModuleTracker()

    def forget(self) -> None:
        self._replays.clear()

    @property
    def calls(self) -> dict[int, int]:
        """How often this forward has called each block."""
        return dict(self._calls)

    @property
    def is_per_sample(self) -> bool:
        return self._draws is not None

    @property
    def has_random_rows(self) -> bool:
        return self._draws is not None and self._draws.has_random_rows

    def running(self, device: torch.device) -> AbstractContextManager[object]:
        """Is entered for all passes of a step or an evaluation."""
        has_fused_dropout = self._draws is not None and device.type != "cpu"
        return unfused_attention_dropout(device) if has_fused_dropout else nullcontext()

    def per_sample(self, samples: Samples) -> AbstractContextManager[object]:
        """Is entered for a forward or a backward pass of these samples, and before `begin`."""
        if self._draws is None:
            return nullcontext()
        return self._draws.of(samples)

    def begin(self, micro_batch: Key, is_whole_batch: bool = False) -> None:
        """Seed for the start of a forward."""
        self.resume(micro_batch, {})
        self._generators.seed(*micro_batch, "forward", own=() if is_whole_batch else self._own)
        if self._draws and is_whole_batch:
            self._draws.whole_batch_seed = torch.default_generator.initial_seed()

    def check_rng_use(self, of_hook: bool = False) -> None:
        """Is called before the generators are seeded again. A hook's draws are never made by sample."""
        if self._draws and not of_hook:
            self.has_used_numpy = self.has_used_numpy or has_used_numpy_rng()
        elif self.checks_rng_use:
            self.has_used_rng = self.has_used_rng or self._generators.have_been_used()

    def resume(self, micro_batch: Key, calls: dict[int, int]) -> None:
        """Go on with a forward that an earlier stage of a pipeline has begun."""
        self._micro_batch, self._calls, self._starts = micro_batch, Counter(calls), {}

    def seeded(self, block: int, forward: Forward) -> Forward:
        def seeded_forward(*args: Any, **kwargs: Any) -> Any:
            key = self._key_of_call(block)
            self._seed(*key, "enter")
            output = forward(*args, **kwargs)
            self._seed(*key, "leave")
            return output

        return seeded_forward

    @property
    def _own(self) -> Key:
        return ("from", self._draws.samples.first) if self._draws else ()

    def _seed(self, *key: int | str) -> None:
        if self._draws or self.checks_rng_use:
            self.check_rng_use()
        self._generators.seed(*key, own=self._own if self._draws else ())

    def _key_of_call(self, block: int) -> Key:
        # Any recomputation, ours or the model's own, first restores the CPU generator. Its seed then
        # tells which call is being repeated.
        mark = torch.default_generator.initial_seed(), block
        if self._tracker.is_bw and mark in self._replays:
            return self._replays[mark]
        # A loss that has put the generator back expects the same draws again.
        seed, state = self._generators.position()
        if (start := self._starts.get((seed, block))) and start[0].numpy().tobytes() == state.numpy().tobytes():
            self._replays[mark] = start[1]
            return start[1]
        key = self._replays[mark] = (*self._micro_batch, block, self._calls[block])
        self._starts[seed, block] = state, key
        self._calls[block] += 1
        return key
