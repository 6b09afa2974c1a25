"""Where a run is computed. `base` has the interface, and each factor has a file."""

from samerun.config import Config
from samerun.config.duration import Duration
from samerun.config.layout import Factors
from samerun.errors import InputError
from samerun.layouts.base import Layout, Setup
from samerun.layouts.world import World

__all__ = ["Layout", "Setup", "World", "create", "join"]


def join(config: Config) -> tuple[World, Factors]:
    """Join the launched processes, and check that they are those the layout needs."""
    asked = Factors.parse(config.layout)
    timeout = Duration.parse(config.parallel.timeout).seconds or 0
    world = World.join(timeout, needs_group=asked != Factors() and asked.processes == 1)
    factors = Factors.parse(config.layout, world.size)
    check_processes(factors, world.size)
    config.check_layout(factors)
    return world, factors


def check_processes(factors: Factors, launched: int) -> None:
    if factors.processes != launched:
        raise InputError(
            f"layout is {factors}, which needs {factors.processes} process{'es' * (factors.processes > 1)}, "
            f"but {launched} {'were' if launched > 1 else 'was'} launched.\n"
            f"Launch with `torchrun --nproc-per-node {factors.processes}` or `samerun train`, or set layout to auto.",
            "layout",
        )


def create(setup: Setup) -> Layout:
    # Each is imported only when it is used: some of PyTorch's parallel modules take seconds.
    factors = setup.factors
    if setup.config.exact:
        from samerun.layouts.exact import Exact, ExactZero

        return ExactZero(setup) if factors.zero else Exact(setup)
    if factors.deepspeed:
        from samerun.layouts.deepspeed import DeepSpeed

        return DeepSpeed(setup)
    if factors.pp:
        from samerun.layouts.pp import Pipeline

        return Pipeline(setup)
    if factors.fsdp or factors.tp:
        from samerun.layouts.split import Split

        return Split(setup)
    if factors.zero:
        from samerun.layouts.zero import Zero

        return Zero(setup)
    if factors.ddp:
        from samerun.layouts.ddp import DataParallel

        return DataParallel(setup)
    return Layout(setup)
