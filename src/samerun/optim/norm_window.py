"""`skip.spikes`: the recent gradient norms, and whether a new one is far above them.

Every finite norm enters the window, that of a spike too. So after a lasting shift, the new level soon is the usual
one. The few that lie far out are left out of the mean and the standard deviation, or they would hide the next spike.
"""

import math
from collections import deque
from collections.abc import Iterable

import torch
from torch import Tensor

from samerun.device import scalars
from samerun.device.scalars import Scalar

_SIZE, _FEWEST = 128, 16


class NormWindow:
    def __init__(self, norms: Iterable[float] = ()) -> None:
        self.norms = deque(norms, _SIZE)
        """The log adds to these as it is flushed, with or without the setting, so that any checkpoint has them."""
        self._on_device: Tensor | None = None
        """The same, but up to date at each step, and padded with NaN."""

    def judge(self, deviations: float, device: torch.device, norm: Scalar, enters: Scalar) -> Scalar:
        """Whether the norm is that far above the window, which it then `enters` or not. It needs no GPU sync."""
        if self._on_device is None:
            padded = [math.nan] * (_SIZE - len(self.norms)) + [*self.norms]
            self._on_device = torch.tensor(padded, dtype=torch.float64, device=device)
        window, norm = self._on_device, scalars.to_tensor(norm, torch.float64)
        moved_on = torch.cat([window[1:], norm[None]])
        self._on_device = torch.where(scalars.to_tensor(enters, torch.bool), moved_on, window)

        ordered, count = window.sort().values, window.isfinite().sum()  # NaN sorts last
        median, upper = ordered.gather(0, torch.stack([count // 2, count * 9 // 10]))
        usual = torch.where(window <= upper + 5 * (upper - median), window, math.nan)
        mean = usual.nanmean()
        # Without a floor, rounding would pass for a spike among norms that are all the same.
        deviation = (usual - mean).square().nanmean().sqrt().maximum(mean / 100)
        is_spike = (count >= _FEWEST) & (norm > mean + deviations * deviation)
        return bool(is_spike) if scalars.are_plain(device) else is_spike
