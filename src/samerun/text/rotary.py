"""Rotary positions: channels 2i and 2i + 1 of a head turn by position * 10000^(-2i / head_width)."""

import torch
from torch import Tensor

_BASE = 10_000.0


def rotation(positions: Tensor, head_width: int, dtype: torch.dtype) -> Tensor:
    """Cosines and sines, as (rows, length, 1, head_width / 2, 2).

    They are no buffer: one made in float32 would keep that rounding when the model is cast to float64.
    """
    dtype = torch.promote_types(dtype, torch.float32)
    pairs = head_width // 2
    frequencies = torch.logspace(0, 1 / pairs - 1, pairs, _BASE, dtype=dtype, device=positions.device)
    angles = positions[:, :, None, None] * frequencies
    return torch.stack((angles.cos(), angles.sin()), dim=-1)


def rotate(heads: Tensor, rotation: Tensor) -> Tensor:
    """Turns `heads`, which is (rows, length, heads, head_width)."""
    dtype = torch.promote_types(heads.dtype, torch.float32)
    pairs, rotation = heads.to(dtype).unflatten(-1, (-1, 2)), rotation.to(dtype)
    if torch.compiler.is_compiling():
        # The compiler fuses these, but has no complex numbers.
        (x, y), (cos, sin) = pairs.unbind(-1), rotation.unbind(-1)
        turned = torch.stack((x * cos - y * sin, x * sin + y * cos), dim=-1)
    else:
        turned = torch.view_as_real(torch.view_as_complex(pairs) * torch.view_as_complex(rotation))
    return turned.flatten(-2).to(heads.dtype)
