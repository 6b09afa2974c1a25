"""Dynamic loss scaling for fp16, with GradScaler's rule and defaults, and no read of the device."""

import torch
from torch import Tensor

_FIRST_SCALE = 2.0**16
_GROWTH_STEPS = 2000
_LOWEST_SCALE = 2.0**-14
_HIGHEST_SCALE = 2.0**64


class LossScale:
    def __init__(self, nominal_count: int, device: torch.device) -> None:
        # The true count is known only after the backward pass, and a rank's own would depend on the layout.
        self._nominal_count = nominal_count
        self.scale = torch.full((), _FIRST_SCALE, dtype=torch.float64, device=device)
        self._good_steps = torch.zeros((), dtype=torch.int64, device=device)

    @property
    def factor(self) -> Tensor:
        """What each total is multiplied by before its backward pass."""
        return self.scale / self._nominal_count

    def update(self, overflowed: Tensor, skipped: Tensor) -> Tensor:
        """Halve on an overflow, and double after enough updates in a row. Returns whether it was lowered."""
        lowered = overflowed & (self.scale > _LOWEST_SCALE)
        good_steps = torch.where(overflowed, 0, self._good_steps + ~skipped)
        grown = good_steps >= _GROWTH_STEPS
        scale = torch.where(grown, (self.scale * 2).clamp(max=_HIGHEST_SCALE), self.scale)
        self.scale = torch.where(lowered, self.scale / 2, scale)
        self._good_steps = torch.where(grown, 0, good_steps)
        return lowered

    def state_dict(self) -> dict[str, float]:
        return {"scale": float(self.scale), "good_steps": int(self._good_steps)}

    def load_state_dict(self, state: dict[str, float]) -> None:
        self.scale = torch.full_like(self.scale, state["scale"])
        self._good_steps = torch.full_like(self._good_steps, state["good_steps"])
