"""Seeds each call of a block by its position in the run, so its random numbers are the same on every layout."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from samerun.device.randomness import Generators, Key, has_used_numpy_rng
from samerun.internals.core import is_backward
from samerun.model.forwards import Forward
from samerun.model.random.operators import PerSampleRng, unfused_attention_dropout
from samerun.model.random.streams import Samples


class BlockSeeder:
    """Seeds the generators on entering and leaving each call of a block."""

    def __init__(self, generators: Generators, rng: PerSampleRng | None = None) -> None:
        """With `rng`, all micro-batches of a step get the same seeds, and `rng` tells their samples apart."""
        self._generators, self._rng = generators, rng
        self.has_used_numpy = False
        """Whether a forward has used NumPy's generator, which `rng` cannot make per-sample."""
        self.checks_rng_use = self.has_used_rng = False
        """Whether to check for random numbers that depend on the micro-batch size, and whether any were found."""
        self._micro_batch: Key = ()
        self._calls: dict[int, int] = {}
        self._replays: dict[tuple[int, int], Key] = {}
        self._starts: dict[tuple[int, int], tuple[torch.Tensor, Key]] = {}

    def forget(self) -> None:
        self._replays.clear()

    @property
    def calls(self) -> dict[int, int]:
        """How often this forward has called each block."""
        return dict(self._calls)

    @property
    def is_per_sample(self) -> bool:
        return self._rng is not None

    @property
    def has_random_rows(self) -> bool:
        return self._rng is not None and self._rng.has_random_rows

    @property
    def has_uneven_calls(self) -> bool:
        return self._rng is not None and self._rng.has_uneven_calls

    def running(self, device: torch.device) -> AbstractContextManager[object]:
        """Enter it around all passes of a step or an evaluation."""
        has_fused_dropout = self._rng is not None and device.type != "cpu"
        return unfused_attention_dropout(device) if has_fused_dropout else nullcontext()

    def per_sample(self, samples: Samples) -> AbstractContextManager[object]:
        """Enter it around a forward or a backward pass of these samples, and before `begin`."""
        if self._rng is None:
            return nullcontext()
        return self._rng.of(samples)

    def begin(self, micro_batch: Key, is_whole_batch: bool = False) -> None:
        """Seed for the start of a forward."""
        self.resume(micro_batch, {})
        self._generators.seed(*micro_batch, "forward", own=() if is_whole_batch else self._own)
        if self._rng and is_whole_batch:
            self._rng.whole_batch_seed = torch.default_generator.initial_seed()

    def check_rng_use(self, of_hook: bool = False) -> None:
        """Call it before the generators are seeded again. A hook's random numbers are never per-sample."""
        if self._rng and not of_hook:
            self.has_used_numpy = self.has_used_numpy or has_used_numpy_rng()
        elif self.checks_rng_use:
            self.has_used_rng = self.has_used_rng or self._generators.have_been_used()

    def resume(self, micro_batch: Key, calls: dict[int, int]) -> None:
        """Go on with a forward that an earlier stage of a pipeline has begun."""
        self._micro_batch, self._calls, self._starts = micro_batch, dict(calls), {}

    def seeded(self, block: int, forward: Forward) -> Forward:
        def seeded_forward(*args: Any, **kwargs: Any) -> Any:
            key = self._key_of_call(block)
            seed = self._check_and_seed if self._rng or self.checks_rng_use else self._generators.seed
            seed(*key, "enter")
            output = forward(*args, **kwargs)
            seed(*key, "leave")
            return output

        return seeded_forward

    @property
    def _own(self) -> Key:
        return ("from", self._rng.samples.first) if self._rng else ()

    def _check_and_seed(self, *key: int | str) -> None:
        self.check_rng_use()
        self._generators.seed(*key, own=self._own)

    def _key_of_call(self, block: int) -> Key:
        # Any recomputation, ours or the model's own, first restores the CPU generator. Its seed then
        # tells which call is being repeated.
        mark = torch.default_generator.initial_seed(), block
        if mark in self._replays and is_backward():
            return self._replays[mark]
        # A loss that has restored the generator's state expects the same random numbers again.
        seed, state = self._generators.position()
        if (start := self._starts.get((seed, block))) and start[0].numpy().tobytes() == state.numpy().tobytes():
            self._replays[mark] = start[1]
            return start[1]
        call = self._calls.get(block, 0)
        key = self._replays[mark] = (*self._micro_batch, block, call)
        self._starts[seed, block], self._calls[block] = (state, key), call + 1
        return key
