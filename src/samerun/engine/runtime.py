"""What a run works out once, at start-up, about the processes and the device that it has."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass

from samerun.config import Config
from samerun.config.duration import Duration
from samerun.config.layout import ParallelDims
from samerun.device.kernels import KernelFlags
from samerun.device.precision import Precision
from samerun.device.randomness import Generators
from samerun.distributed.world import World
from samerun.errors import MEMORY_ADVICE, InputError, is_out_of_memory
from samerun.internals.releases import naming_missing_names
from samerun.model.random.dtensors import whole_dtensor_rng


@dataclass(frozen=True)
class Runtime:
    world: World
    dims: ParallelDims
    precision: Precision
    generators: Generators
    kernels: KernelFlags

    @classmethod
    def join(cls, config: Config) -> "Runtime":
        """Join the launched processes, and check that they are those the layout needs."""
        asked = ParallelDims.parse(config.layout)
        timeout = Duration.parse(config.parallel.timeout).seconds or 0
        world = World.join(timeout, needs_group=asked != ParallelDims() and asked.processes == 1)
        dims = ParallelDims.parse(config.layout, world.size)
        if dims.processes == world.size:
            return cls.of(config, world, dims)
        needs = f"{asked.processes} process{'es' * (asked.processes > 1)}"
        remedy = f"Launch with `torchrun --nproc-per-node {dims.processes}`, `samerun train` or `samerun.launch`"
        if ParallelDims.is_elastic(config.layout):
            needs, remedy = f"{config.layout}, which needs a multiple of {needs}", f"{remedy}, or change a factor"
        else:
            needs, remedy = f"{dims}, which needs {needs}", f"{remedy}, or set layout to auto"
        launched = f"{world.size} {'were' if world.size > 1 else 'was'} launched"
        raise InputError(f"layout is {needs}, but {launched}.\n{remedy}.", "layout")

    @classmethod
    def of(cls, config: Config, world: World, dims: ParallelDims) -> "Runtime":
        precision = Precision.of(config.precision, config.parallel, dims, config.exact)
        generators = Generators(config.seed, world.device)
        kernels = KernelFlags(config.deterministic, config.exact, config.tf32, autotunes=world.device.type == "cuda")
        return cls(world, dims, precision, generators, kernels)

    @contextmanager
    def in_control(self) -> Iterator[None]:
        """While samerun, not the caller, has the thread."""
        with self.explaining_errors(), self.process_state():
            yield

    def process_state(self) -> AbstractContextManager[None]:
        """Sets the global generators and kernel flags for the run, and then gives the caller's back."""
        is_plain = not (self.dims.has_dtensors or self.kernels.sets_any)
        return self.generators.forked() if is_plain else self._all_process_state()

    @contextmanager
    def _all_process_state(self) -> Iterator[None]:
        with (
            self.generators.forked(),
            self.kernels.applied(),
            whole_dtensor_rng() if self.dims.has_dtensors else nullcontext(),
        ):
            yield

    @contextmanager
    def explaining_errors(self) -> Iterator[None]:
        """Adds the cause or the remedy to a missing private name, a lost rank and a lack of memory."""
        with naming_missing_names(), self.world.naming_lost_ranks():
            try:
                yield
            except (MemoryError, RuntimeError) as error:
                if is_out_of_memory(error) and MEMORY_ADVICE not in getattr(error, "__notes__", ()):
                    error.add_note(MEMORY_ADVICE)
                raise
