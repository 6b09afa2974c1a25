"""`numpy.random.PCG64DXSM(seed)` without the constructor, which would be a third of what a small dropout mask costs.

The steps and constants are those of NumPy's `SeedSequence` and of PCG's seeding. A test holds the two equal.
"""

import itertools
import struct
from functools import lru_cache
from typing import Any

import numpy as np

_WORD, _STATE = 2**32 - 1, 2**128 - 1
_MULTIPLIER = 0x2360ED051FC65DA44385DF649FCCF645


def _constants(first: int, factor: int, count: int) -> list[tuple[int, int]]:
    """For each round of a hash: what it flips the bits with, and what it multiplies by."""
    return list(itertools.pairwise(first * factor**power & _WORD for power in range(count + 1)))


_INPUT, _OUTPUT = _constants(0x43B0D7E5, 0x931E8875, 16), _constants(0x8B51F9DD, 0x58F38DED, 8)
_MIXING = [(*pair, *constants) for pair, constants in zip(itertools.permutations(range(4), 2), _INPUT[4:], strict=True)]
_GENERATOR = np.random.PCG64DXSM(0)


def seeded_generator(seed: bytes) -> np.random.PCG64DXSM:
    """From 16 bytes, the lowest first. It is the same object each time, so draw from it at once."""
    _GENERATOR.state = _first_state(seed)
    return _GENERATOR


@lru_cache(maxsize=4096)
def _first_state(seed: bytes) -> Any:
    """All micro-batches of a step ask for the same ones."""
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
