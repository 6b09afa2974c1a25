"""`event.log`: the numbers that hooks add to a line."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from samerun.device import scalars
from samerun.distributed.world import World
from samerun.errors import InputError, listing
from samerun.log.lines import Log
from samerun.tensors.shards import whole_of


@contextmanager
def accepting(log: Log, point: str, device: torch.device) -> Iterator[Callable[[str, Any], None]]:
    """Yields the function that `event.log` calls while the hooks of this point run."""
    is_open = True

    def add(name: object, value: Any) -> None:
        if not is_open:
            raise InputError(f"event.log was called after {point} had ended, and so had its line of the log.")
        if not (isinstance(name, str) and name):
            raise InputError(f"event.log takes a name and a number, but the name is {name!r}.")
        if point == "after_step" and name.startswith(("val/", "val_ema/")):
            raise InputError(f"{name} is a name for an evaluation's line. Log it in after_eval, or rename it.")
        log.add_value(name, _as_scalar(name, value, device))

    try:
        yield add
    finally:
        is_open = False


def broadcast(log: Log, world: World) -> None:
    """Give every rank the first one's values, by which all must choose the same checkpoint and lr."""
    extended = log.take_extended()
    if world.size == 1 or not world.error_sync.check(bool(log.added or extended))[0]:
        return
    mine = {name: log.scores[name] for name in log.added}, extended * (world.rank == 0)
    (first, *others), texts = zip(*world.cpu_group.gather(mine), strict=True)
    if log.copy:
        log.copy.append(texts[0])
    if lost := sorted({name for other in others for name in other} - first.keys()):
        raise InputError(f"event.log was given {listing(lost)} only on other ranks than 0, whose values are the log's.")
    log.scores |= first


def _as_scalar(name: str, value: Any, device: torch.device) -> scalars.Scalar:
    if isinstance(value, Tensor) and value.numel() == 1:
        whole = whole_of(value.detach())  # a sum over a split weight is only a rank's part
        return scalars.on(device, whole.reshape(()).to(torch.float64, copy=True))
    if isinstance(value, Real | np.bool_) or (isinstance(value, np.ndarray) and value.size == 1):
        return float(np.asarray(value).item())
    kind = f"has the shape {tuple(value.shape)}" if hasattr(value, "shape") else f"is a {type(value).__name__}"
    raise InputError(f"event.log takes one number, but {name} {kind}.")
