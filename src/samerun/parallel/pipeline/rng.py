"""Hands a forward's random generators on to the next stage.

A block's own draws are keyed. Those between two blocks follow one another, and a cut may fall among them.
"""

import random
from typing import Any, NamedTuple

import numpy as np
import torch

from samerun.device.randomness import torch_generators


class RngState(NamedTuple):
    """As plain values, which travel between the hosts."""

    torch_states: list[bytes]
    numpy_state: Any
    python_state: Any

    @classmethod
    def now(cls, device: torch.device) -> "RngState":
        states = [generator.get_state().numpy().tobytes() for generator in torch_generators(device)]
        return cls(states, np.random.get_state(legacy=False), random.getstate())

    def restore(self, device: torch.device) -> None:
        for generator, state in zip(torch_generators(device), self.torch_states, strict=True):
            generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
        np.random.set_state(self.numpy_state)
        random.setstate(self.python_state)
