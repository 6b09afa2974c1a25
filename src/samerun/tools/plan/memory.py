"""A rank's memory on a layout, from the sizes of a dry run."""

import itertools
import math
from collections.abc import Collection, Sequence
from dataclasses import astuple, dataclass

import torch

from samerun.checkpoint import trees
from samerun.config.parallel import most_passes, obstacle_to_splitting
from samerun.distributed.mesh import SHARD_AXES, TOKEN_AXES, ZERO_AXES, for_experts, sizes_of
from samerun.optim.optimizers import innermost
from samerun.optim.updater import Updater
from samerun.parallel.pipeline.program import program
from samerun.tools.plan.activations import Activations
from samerun.tools.plan.dry_run import DryRun


@dataclass(frozen=True)
class Memory:
    """In bytes, for the ranks at one place of the pipeline, or for all ranks without one."""

    weights: int
    gradients: int
    optimizer: int
    ema: int
    activations: int
    exchange: int
    """DDP's buckets, or the gathered blocks and their whole gradients."""
    snapshot: int
    """On the host, while a checkpoint is written."""

    @property
    def on_device(self) -> int:
        return sum(astuple(self)) - self.snapshot


def estimate(dry_run: DryRun, activations: Activations | None) -> list[Memory]:
    dims, config, catalog = dry_run.run.runtime.dims, dry_run.run.config, dry_run.run.placed.model.catalog
    stage = config.parallel.deepspeed_stage if dims.deepspeed else 0
    axis_sizes, experts = sizes_of(dims), dry_run.strategy.expert_names
    sharding = SHARD_AXES if dims.fsdp else ()
    weight_axes = *sharding, *["deepspeed"] * (stage == 3)
    gradient_axes = *sharding, *["deepspeed"] * (stage >= 2)
    ema_axes = *sharding, "deepspeed"
    optimizer_axes = *ema_axes, *ZERO_AXES
    passes = most_passes(config.batch.micro_batches, config.parallel.pipeline_schedule, dims)
    tensors = dry_run.local_tensors()
    updaters = [(phase.updater, _state_per_weight(phase.updater)) for phase in dry_run.run.phases]
    shares = [(updater.trainable.shapes, share) for updater, share in updaters if updater.needs != "model"]
    on_rank_0 = sum(  # a copy of the weights, their gradients and their state
        (2 + share) * math.prod(shape) * catalog.entries[name].dtype.itemsize
        for updater, share in updaters
        if updater.needs == "model"
        for name, shape in updater.trainable.shapes.items()
    )
    sizes = {name: tensor.numel() * catalog.entries[name].dtype.itemsize for name, tensor in tensors.items()}
    reduced = dry_run.run.runtime.precision.reduce_dtype

    def ranks(name: str, axes: Sequence[str]) -> int:
        return math.prod(axis_sizes[axis] for axis in (for_experts(axes) if name in experts else axes))

    def total(names: Collection[str], axes: Sequence[str] = ()) -> int:
        """A rank's share, if they are sharded along `axes`. Experts are already divided."""
        return int(math.fsum(sizes[name] / ranks(name, axes) for name in names))

    def gathered(names: Collection[str]) -> int:
        return sum(tensors[name].numel() * tensors[name].element_size() for name in names)

    def in_transit(group: set[str]) -> int:
        """A gathered group's flat copy, its gradient, and the flat copy of that."""
        trained = group & catalog.trainable.keys()
        summed = sum(tensors[name].numel() * reduced.itemsize for name in trained) if reduced else total(trained)
        return gathered(group) + gathered(trained) + summed

    def memory(names: set[str], place: int) -> Memory:
        trainable, averaged = names & catalog.trainable.keys(), names - catalog.frozen if config.ema else ()

        def optimizer(axes: Sequence[str]) -> int:
            return round(sum(total(names & trained.keys(), axes) * share for trained, share in shares))

        exchange = 0
        if sharded := {name for name in names if ranks(name, weight_axes) > 1}:
            blocks = [block & sharded for block in dry_run.strategy.names_in_blocks if block <= names]
            outside, whole = sharded.difference(*blocks), [*map(gathered, blocks), 0]
            kept = 2 * max(whole) if config.parallel.reshard_after_forward else sum(whole)
            exchange = gathered(outside) + kept + max(map(in_transit, [outside, *blocks]))
        elif (
            (dims.ddp or dims.zero or dims.cp)
            and passes > 1
            and not (dims.has_dtensors or dims.pp or config.exact or config.batch.is_auto)
        ):
            exchange = total(trainable)  # with one pass, the gradients go straight into the buckets
        if config.exact:  # partial sums, and under fsdp the whole tensors that a rank updates
            exchange += total(trainable, gradient_axes) * ((passes - 1).bit_length() + bool(dims.fsdp))
        working = 0
        if activations and dims.pp:
            working = _in_flight(dry_run, activations, passes, place)
        elif activations:
            is_only_pass = passes == 1 and dims.processes == 1
            working = max(0, activations.peak_with_gradients - total(trainable)) if is_only_pass else activations.peak
        return Memory(
            total(names, weight_axes),
            total(trainable, gradient_axes),
            optimizer(optimizer_axes) + (0 if place else round(on_rank_0)),
            total(averaged, ema_axes),
            working,
            exchange,
            total(names, TOKEN_AXES) + optimizer(TOKEN_AXES) + total(averaged, TOKEN_AXES),
        )

    in_layers = set().union(*dry_run.strategy.names_in_layers)
    held = [set(sizes) - in_layers for _ in range(dims.pp or 1)]
    for place, first, end in dry_run.strategy.stages:
        held[place].update(*dry_run.strategy.names_in_layers[first:end])
    return [memory(names, place) for place, names in enumerate(held)]


def _state_per_weight(updater: Updater) -> float:
    """Bytes of optimizer state for each byte of weights, measured on one real matrix."""
    shapes = updater.trainable.shapes
    name = max(shapes, key=lambda name: len(shapes[name]) == 2)
    side = 32 if updater.needs == "model" else 256  # Kron, which is of that kind, takes gigabytes on a large one
    weights = torch.ones(side, side, requires_grad=True)
    weights.grad = torch.eye(side)
    optimizer = updater.builder.build({name: weights})
    optimizer.step()
    state: list[int] = []
    trees.encode(innermost(optimizer).state[weights], name, lambda _, t: state.append(t.nbytes if t.ndim else 0))
    return sum(state) / weights.nbytes


def _in_flight(dry_run: DryRun, activations: Activations, passes: int, place: int) -> int:
    """The most that a pipeline's rank keeps for micro-batches that have gone forward but not yet back."""
    starts = []
    for stage in dry_run.strategy.stages[1:]:
        modules = dry_run.strategy.layers[stage.first].modules()
        even_share = activations.kept * stage.first // len(dry_run.strategy.layers)
        starts.append(next((activations.kept_before[m] for m in modules if m in activations.kept_before), even_share))
    kept = [end - start for start, end in itertools.pairwise([0, *starts, activations.kept])]
    config, pp = dry_run.run.config, dry_run.run.runtime.dims.pp
    splits = not obstacle_to_splitting(config.parallel, dry_run.run.runtime.dims, config.compile, config.exact)
    actions = program(config.parallel.pipeline_schedule, pp, config.parallel.stages_per_rank, passes, splits)
    changes = [{"F": 1, "B": -1, "W": -1}.get(action.kind, 0) * kept[action.stage] for action in actions[place]]
    return max(itertools.accumulate(changes)) + activations.peak - activations.kept
