"""Keyed randomness: the global generators are seeded from where the run is, never carried along.

No rank enters a key, so a draw is the same on every layout, and there is no generator state to save.
"""

import ctypes
import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

Key = tuple[int | str, ...]

_TWISTER_WORDS = 624
_NUMPY: Any = np.random  # whose types do not export the functions on its bit generator


def digest(*key: int | str) -> int:
    """128 well-mixed bits that depend on the key alone, on any machine and in any release."""
    text = "/".join(map(str, key))
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=16).digest(), "little")


def torch_generators(device: torch.device | None) -> list[torch.Generator]:
    is_gpu = device is not None and device.type == "cuda"
    return [torch.default_generator, *([torch.cuda.default_generators[device.index]] if device and is_gpu else [])]


class Generators:
    """The global generators of PyTorch, NumPy and `random`, and that of one device."""

    def __init__(self, seed: int, device: torch.device | None = None) -> None:
        self._seed = seed
        self._torch = torch_generators(device)

    def seed(self, *key: int | str) -> None:
        # All three are Mersenne Twisters: equal seeds would give them equal streams.
        bits = digest(self._seed, *key)
        self._set(bits & 0xFFFF_FFFF_FFFF_FFFF, (bits >> 64) & 0xFFFF_FFFF, bits >> 96)

    def seed_plainly(self) -> None:
        """Use the run's seed as it is, so that a model starts as after `torch.manual_seed(seed)`."""
        self._set(self._seed % 2**64, self._seed % 2**32, self._seed)
        torch.cuda.manual_seed(self._seed % 2**64)  # of the current GPU, if there is one

    @contextmanager
    def borrowed(self) -> Iterator[None]:
        """Leave the generators as the caller had them. Seed them before drawing."""
        torch_states = [generator.get_state() for generator in self._torch]
        (numpy_bits, numpy_state), python_state = _take_from_numpy(), random.getstate()
        try:
            yield
        finally:
            for generator, state in zip(self._torch, torch_states, strict=True):
                generator.set_state(state)
            _NUMPY.set_bit_generator(numpy_bits)
            np.random.set_state(numpy_state)
            random.setstate(python_state)

    def _set(self, torch_seed: int, numpy_seed: int, python_seed: int) -> None:
        # A generator's own manual_seed costs 1 µs, where torch.manual_seed costs 165 µs.
        for generator in self._torch:
            generator.manual_seed(torch_seed)
        np.random.seed(numpy_seed)
        random.seed(python_seed)


def _take_from_numpy() -> tuple[Any, dict[str, Any]]:
    """NumPy's bit generator and state. It leaves a twister in place, as another kind would draw other numbers."""
    bits = _NUMPY.get_bit_generator()
    if type(bits) is np.random.MT19937:
        return bits, _twisters_state(bits)
    state = np.random.get_state(legacy=False)
    _NUMPY.set_bit_generator(np.random.MT19937(0))
    return bits, state


def _twisters_state(bits: np.random.MT19937) -> dict[str, Any]:
    """What `np.random.get_state` gives, which costs as much as all the seeding of a step. It draws a number."""
    address, size = bits.ctypes.state_address, 4 * (_TWISTER_WORDS + 1)
    before = ctypes.string_at(address, size)
    # Normal numbers are made in pairs. If one is left over, this takes it and leaves the twister as it is.
    normal = np.random.standard_normal()
    was_left_over = ctypes.string_at(address, size) == before
    *key, position = memoryview(before).cast("I").tolist()
    return {
        "bit_generator": "MT19937",
        "state": {"key": key, "pos": position},
        "has_gauss": int(was_left_over),
        "gauss": normal if was_left_over else 0.0,
    }
