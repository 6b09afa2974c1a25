"""Seeds the global generators from a key that names a position in the run, such as a step and a block.

No key contains a rank, so random numbers are the same on every layout, and there is no generator state to save.
"""

import ctypes
import hashlib
import random
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch

Key = tuple[int | str, ...]

_TWISTER_BLOCK = 624
_SEEDS = struct.Struct("<QII")
"""A digest as the seeds of PyTorch, NumPy and `random`. All three are Mersenne Twisters, so equal seeds would give
them equal streams."""
_spare_twisters: list[np.random.MT19937] = []
_NUMPY: Any = np.random  # whose types do not export the functions on its bit generator
_PYTHON: Any = random.seed.__self__  # type: ignore[attr-defined]
_PYTHON_TWISTER: Any = random.Random.__base__
_PYTHON_STATE = memoryview(
    (ctypes.c_char * (_PYTHON_TWISTER.__basicsize__ - object.__basicsize__)).from_address(
        id(_PYTHON) + object.__basicsize__
    )
).cast("B")
"""The C fields of `random`'s twister, which are plain numbers. `getstate` would make 625 objects of them each step."""


def digest(*key: int | str) -> int:
    """128 well-mixed bits that depend on the key alone, on any machine and in any release."""
    return int.from_bytes(digest_bytes(*key), "little")


def digest_bytes(*key: int | str) -> bytes:
    return hashlib.blake2b("/".join(map(str, key)).encode(), digest_size=16).digest()


def torch_generators(device: torch.device | None) -> list[torch.Generator]:
    is_gpu = device is not None and device.type == "cuda"
    return [torch.default_generator, *([torch.cuda.default_generators[device.index]] if device and is_gpu else [])]


def has_used_numpy_rng() -> bool:
    """Since it was seeded. Seeding leaves a Mersenne Twister's position at the end of its block."""
    twister = _NUMPY.get_bit_generator()
    return isinstance(twister, np.random.MT19937) and _state_of(twister)[_TWISTER_BLOCK] != _TWISTER_BLOCK


@lru_cache(maxsize=8)
def _state_of(twister: np.random.MT19937) -> memoryview:
    """A view of its C state: a block of numbers, then the position in it. `get_state` takes 40 µs."""
    words = (ctypes.c_uint32 * (_TWISTER_BLOCK + 1)).from_address(twister.ctypes.state_address)
    return memoryview(words).cast("B").cast("I")


def _numpy_state_if_a_normal_is_cached() -> dict[str, Any] | None:
    """NumPy makes normal numbers in pairs, and keeps the second outside its bit generator."""
    twister = _NUMPY.get_bit_generator()
    if type(twister) is not np.random.MT19937:
        return state if (state := _NUMPY.get_state(legacy=False))["has_gauss"] else None
    # Drawing one is far quicker than `get_state`, and moves the twister only if none was cached.
    words = _state_of(twister)
    before, position = words.tobytes(), words[_TWISTER_BLOCK]
    normal = np.random.standard_normal()
    if words[_TWISTER_BLOCK] == position:
        return {**_NUMPY.get_state(legacy=False), "has_gauss": 1, "gauss": normal}
    words.cast("B")[:] = before
    return None


def host_rng_state() -> object:
    """A value that changes whenever a freshly seeded global generator of the CPU is used."""
    return torch.default_generator.get_state().numpy().tobytes(), has_used_numpy_rng(), random.getstate()


class RngState(NamedTuple):
    """That of the global generators, in plain values that can travel to another process."""

    torch_states: list[bytes]
    numpy_state: Any
    python_state: Any

    @classmethod
    def now(cls, device: torch.device | None = None) -> "RngState":
        states = [generator.get_state().numpy().tobytes() for generator in torch_generators(device)]
        return cls(states, np.random.get_state(legacy=False), random.getstate())

    def restore(self, device: torch.device | None = None) -> None:
        for generator, state in zip(torch_generators(device), self.torch_states, strict=True):
            generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
        np.random.set_state(self.numpy_state)
        random.setstate(self.python_state)


class Generators:
    """The global generators of PyTorch, NumPy and `random`, and that of one device."""

    def __init__(self, seed: int, device: torch.device | None = None) -> None:
        self._seed = seed
        self._torch = torch_generators(device)

    def seed(self, *key: int | str, own: Key = ()) -> None:
        """`own` extends the key for NumPy's and a GPU's, whose arrays samerun cannot always make per-sample."""
        torch_seed, numpy_seed, python_seed = _SEEDS.unpack(digest_bytes(self._seed, *key))
        if own:
            device_seed, numpy_seed, _ = _SEEDS.unpack(digest_bytes(self._seed, *key, *own))
            self._set(device_seed, numpy_seed, python_seed)
            torch.default_generator.manual_seed(torch_seed)
        else:
            self._set(torch_seed, numpy_seed, python_seed)

    def seed_plainly(self) -> None:
        """Use the run's seed as it is, so that a model starts as after `torch.manual_seed(seed)`."""
        self._set(self._seed % 2**64, self._seed % 2**32, self._seed)
        torch.cuda.manual_seed(self._seed % 2**64)  # of the current GPU, if there is one

    def position(self) -> tuple[int, torch.Tensor]:
        """The seed and state of the generator that the device's dropout uses."""
        return self._torch[-1].initial_seed(), self._torch[-1].get_state()

    def have_been_used(self) -> bool:
        """Since they were seeded. Seeding leaves a Mersenne Twister's position at the end of its block."""
        for own in self._torch:
            fresh = torch.Generator(own.device).manual_seed(own.initial_seed())
            if not torch.equal(own.get_state(), fresh.get_state()):
                return True
        return has_used_numpy_rng() or random.getstate()[1][-1] != _TWISTER_BLOCK

    @contextmanager
    def forked(self) -> Iterator[None]:
        """Restore the generators on leaving, as `torch.random.fork_rng` does. Seed them before use."""
        torch_states = [generator.get_state() for generator in self._torch]
        numpy_bits, numpy_state = _NUMPY.get_bit_generator(), _numpy_state_if_a_normal_is_cached()
        python_state, python_normal = _PYTHON_STATE.tobytes(), _PYTHON.gauss_next
        # NumPy gets an MT19937 of ours meanwhile, since the caller's bit generator may be of another kind.
        twister = _spare_twisters.pop() if _spare_twisters else np.random.MT19937(0)
        _NUMPY.set_bit_generator(twister)
        try:
            yield
        finally:
            for generator, state in zip(self._torch, torch_states, strict=True):
                generator.set_state(state)
            _NUMPY.set_bit_generator(numpy_bits)
            if numpy_state:  # the swap has dropped the cached number
                np.random.set_state(numpy_state)
            _spare_twisters.append(twister)
            _PYTHON_STATE[:], _PYTHON.gauss_next = python_state, python_normal

    def _set(self, torch_seed: int, numpy_seed: int, python_seed: int) -> None:
        # A generator's own manual_seed costs 1 µs, where torch.manual_seed costs 165 µs.
        for generator in self._torch:
            generator.manual_seed(torch_seed)
        np.random.seed(numpy_seed)
        _PYTHON_TWISTER.seed(_PYTHON, python_seed)  # with the next line, all that `random.seed` does
        _PYTHON.gauss_next = None
