"""Gives each sample its own stream of random numbers. A tensor's shape tells which dimension has the samples.

Stored runs depend on these numbers, so they must never change.
"""

import itertools
import math
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from samerun.device.randomness import Key, digest, digest_bytes, torch_generators

_VALUES_IN_A_CALL = {"cpu": 2**11, "cuda": 2**22}
"""Generating this many takes about as long as the call's overhead. Samples that need fewer are grouped."""
_MOST_IN_A_GROUP = 1024
_CPU = torch.device("cpu")


class Samples(NamedTuple):
    """The positions of a micro-batch's samples in the step's batch."""

    first: int
    size: int


class Streams(NamedTuple):
    """One call of a random operator. Along `dim`, each of `places` gets an equal chunk from its own stream."""

    key: Key
    shape: tuple[int, ...]
    dim: int
    places: range
    is_shared: bool = False

    @classmethod
    def of(cls, nonce: int, shape: Sequence[int], samples: Samples, prefers_second: bool) -> Self:
        """`nonce` identifies the step and the call's position in the forward."""
        shape, places = tuple(shape), range(samples.first, samples.first + samples.size)
        if prefers_second and len(shape) == 3 and shape[1] == samples.size:
            return cls((nonce, "sample"), shape, 1, places)
        if shape and shape[0] % samples.size == 0:
            return cls((nonce, "sample"), shape, 0, places)
        if samples.size in shape:
            return cls((nonce, "sample"), shape, shape.index(samples.size), places)
        return cls((nonce, "shared"), shape, 0, range(1), is_shared=True)

    def unshared(self, samples: Samples) -> Self:
        """The same call with a single stream that only this micro-batch has."""
        return self._replace(key=(self.key[0], "micro-batch", samples.first), dim=0, places=range(1), is_shared=False)

    def values(self, make: Callable[[int], Tensor], device: torch.device) -> Tensor:
        """`make(n)` generates n i.i.d. values from the device's global generator."""
        each = self._each
        group = max(1, min(_MOST_IN_A_GROUP, _VALUES_IN_A_CALL.get(device.type, 1) // each))
        numbers = range(self.places[0] // group, self.places[-1] // group + 1)
        with self._seeding(device) as seed:
            parts = [(seed(number), make(group * each))[1] for number in numbers]
        flat, start = torch.cat(parts) if len(parts) > 1 else parts[0], self.places[0] % group * each
        return self._shaped(flat[start : start + len(self.places) * each])

    def mask(self, probability: float, device: torch.device) -> Tensor:
        """Bytes, which are converted several times faster than booleans. Each is 1 with this probability."""
        if device != _CPU:
            return self.values(
                lambda size: torch.empty(size, dtype=torch.uint8, device=device).bernoulli_(probability), device
            )
        # One call serves all samples, as this generator can jump to any place. Each of its numbers has 64 bits.
        each, count = self._each, len(self.places)
        words, bits = -(-each // 2), seeded_generator(digest_bytes(*self.key, each))
        if self.places[0]:
            bits.advance(self.places[0] * words)
        halves = bits.random_raw((count, words)).view(np.uint32)
        mask = (halves[:, :each] < round(probability * 2**32)).view(np.uint8)
        return self._shaped(torch.from_numpy(mask)) if self.dim else torch.from_numpy(mask.reshape(self.shape))

    def one_by_one(self, make: Callable[[int], Tensor], device: torch.device) -> Tensor:
        """For a distribution that differs between samples. `make(i)` generates chunk i."""
        with self._seeding(device) as seed:
            parts = [(seed(place), make(part))[1] for part, place in enumerate(self.places)]
        return torch.cat(parts, self.dim) if len(parts) > 1 else parts[0]

    def part(self, tensor: Tensor, number: int) -> Tensor:
        return (tensor.chunk(len(self.places), self.dim)[number] if len(self.places) > 1 else tensor).contiguous()

    @property
    def _each(self) -> int:
        return math.prod(self.shape) // len(self.places)

    def _shaped(self, values: Tensor) -> Tensor:
        if not self.dim:
            return values.view(self.shape)
        return values.view(-1, *self.shape[: self.dim], *self.shape[self.dim + 1 :]).movedim(0, self.dim)

    @contextmanager
    def _seeding(self, device: torch.device) -> Iterator[Callable[[int], object]]:
        generator = torch_generators(device)[-1]
        state = generator.get_state()
        try:
            yield lambda number: generator.manual_seed(digest(*self.key, self._each, number) % 2**64)
        finally:
            generator.set_state(state)


_WORD, _STATE = 2**32 - 1, 2**128 - 1
_MULTIPLIER = 0x2360ED051FC65DA44385DF649FCCF645


def _constants(first: int, factor: int, count: int) -> list[tuple[int, int]]:
    """For each round of a hash: what it flips the bits with, and what it multiplies by."""
    return list(itertools.pairwise(first * factor**power & _WORD for power in range(count + 1)))


_INPUT, _OUTPUT = _constants(0x43B0D7E5, 0x931E8875, 16), _constants(0x8B51F9DD, 0x58F38DED, 8)
_MIXING = [(*pair, *constants) for pair, constants in zip(itertools.permutations(range(4), 2), _INPUT[4:], strict=True)]
_GENERATOR = np.random.PCG64DXSM(0)


def seeded_generator(seed: bytes) -> np.random.PCG64DXSM:
    """`PCG64DXSM(seed)` without its constructor, which would be a third of the cost of a small dropout mask.

    The steps and constants are those of NumPy's `SeedSequence` and of PCG's seeding, and a test holds the two equal.
    `seed` is 16 little-endian bytes. Every call returns the same object, so use it at once.
    """
    _GENERATOR.state = _first_state(seed)
    return _GENERATOR


@lru_cache(maxsize=4096)
def _first_state(seed: bytes) -> Any:
    """Cached, since all micro-batches of a step use the same seeds."""
    pool = _hashed(struct.unpack("<4I", seed), _INPUT)
    for source, target, flip, factor in _MIXING:
        word = (pool[source] ^ flip) * factor & _WORD
        word = (0xCA01F9DD * pool[target] - 0x4973F715 * (word ^ word >> 16)) & _WORD
        pool[target] = word ^ word >> 16
    halves = struct.unpack("<4Q", struct.pack("<8I", *_hashed((*pool, *pool), _OUTPUT)))
    increment = (halves[2] << 65 | halves[3] << 1 | 1) & _STATE
    state = {"state": ((halves[0] << 64 | halves[1]) + increment) * _MULTIPLIER + increment & _STATE, "inc": increment}
    return {"bit_generator": "PCG64DXSM", "state": state, "has_uint32": 0, "uinteger": 0}


def _hashed(words: tuple[int, ...], constants: list[tuple[int, int]]) -> list[int]:
    products = [(word ^ flip) * factor & _WORD for word, (flip, factor) in zip(words, constants, strict=False)]
    return [product ^ product >> 16 for product in products]
