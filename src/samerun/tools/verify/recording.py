"""Runs a trial on one rank, with the real trainer, and takes its readings."""

import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from samerun.checkpoint.checkpointer import Origin
from samerun.config import FileConfig
from samerun.config.schema import Eval
from samerun.data.batches import MicroBatch, map_tensors
from samerun.data.sources import has_batch_sampler
from samerun.device.kernels import uses_tf32
from samerun.device.randomness import Generators
from samerun.engine.phases import StepPhase
from samerun.engine.placing import source_of
from samerun.engine.run import Run, build_run, for_batch_sampler
from samerun.engine.runtime import Runtime
from samerun.engine.trainer import trainer_for
from samerun.hooks import Event, Hook, Progress
from samerun.hooks.dispatch import Hooks
from samerun.task import Task
from samerun.tools.verify.trace import Key, Kind, Reading, Trace, Trial
from samerun.tools.verify.validation import with_micro_size, with_short_validation

Load = Callable[[FileConfig], tuple[Task, FileConfig, list[Hook]]]

_SCHEDULED = "lr", "lr_min", "weight_decay", "weight_decay_min", "beta2", "skipped", "loss_scale"


def record(trial: Trial, load: Load, spare_run_dir: Path) -> Trace | None:
    """The trace, on rank 0."""
    runtime = Runtime.join(trial.config)
    task, config, hooks = load(trial.config)
    if trial.only_loads:
        return Trace(has_batch_sampler=has_batch_sampler(task.train_data))
    config, trace = config.updated(run_dir=config.run_dir or spare_run_dir), Trace()
    task = with_micro_size(task, config.batch.micro_size) if trial.has_other_micro else task
    if task.val_data is not None:
        if has_batch_sampler(task.train_data):
            config = for_batch_sampler(config, source_of("train_data", task.train_data, task, config), task.val_data)
        task, trace.evaluated_on = with_short_validation(task, config)
        config = config.updated(eval=Eval(every=f"{trial.steps} steps", micro=config.eval.micro))
    run = build_run(task, config, runtime)
    recorder = _Recorder(run, trial, trace, hooks)
    # No hook point sees a step's micro-batches together, or its gradients before they are clipped.
    run.instruments.append(recorder.watching)
    trainer = trainer_for(run, Hooks([*hooks, recorder, Progress(quiet=True)], config.log, config.run_dir))
    for step in trainer.steps():
        if step.number == trial.steps:
            break  # unlike stop_after, this saves nothing
    return trace if trainer.rank == 0 else None


class _Recorder(Hook):
    def __init__(self, run: Run, trial: Trial, trace: Trace, hooks: list[Hook]) -> None:
        self._run, self._trial, self._trace, self._hooks = run, trial, trace, hooks
        self._probe = _Probe(run.runtime.precision.dtype, run.runtime.generators)
        self._micro_losses: dict[int, float] = {}
        self._loss_scales = [phase.updater.loss_scale for phase in run.phases if phase.updater.loss_scale]
        self._signs = torch.Generator().manual_seed(trial.perturbation_seed)

    def on_start(self, event: Event) -> None:
        trace = self._trace
        trace.first_step = trace.last_step = event.step
        trace.total_steps, trace.caveats = event.trainer.total_steps, self._run.caveats(Origin())
        trace.statistics = set(_running_statistics(event.model))
        entries = self._run.placed.model.catalog.entries.items()
        trace.stored_epsilons = {name: torch.finfo(e.dtype).eps for name, e in entries if _is_inexact(e.dtype)}
        self._read_state(event)
        for loss_scale in self._loss_scales if self._trial.loss_scale and not event.step else ():
            loss_scale.load_state_dict({"scale": self._trial.loss_scale or 0.0, "good_steps": 0})

    def after_loss(self, event: Event) -> None:
        self._micro_losses[event.micro_batch or 0] = torch.as_tensor(event.terms["loss"].total).item()

    def after_step(self, event: Event) -> None:
        kinds = dict.fromkeys(_SCHEDULED, Kind.SCHEDULE) | {"loss": Kind.LOSS, "grad_norm": Kind.GRADIENT_NORM}
        prefixes = tuple(f"{name}/" for name in self._run.task.phases or ())
        for name, value in event.metrics.items():
            bare = name.partition("/")[2] if name.startswith(prefixes) else name
            self._add(event.step, kinds.get(bare, Kind.METRIC), name, float(value))
        self._trace.last_step = event.step
        if event.metrics["skipped"]:
            self._trace.skipped_steps.add(event.step)
        used = [float(value) for name, value in event.metrics.items() if name.rpartition("/")[2] == "loss_scale"]
        if event.step == 1:
            self._trace.first_loss_scale = min(used, default=0.0)
        self._trace.narrowest_dtype = self._probe.narrowest_name
        self._trace.uses_random_numbers = self._probe.has_seen_random_numbers
        if used and (lowest := min(float(scale.scale) for scale in self._loss_scales)) < self._trace.first_loss_scale:
            self._trace.lowered_loss_scale = lowest
        self._read_state(event)

    def after_eval(self, event: Event) -> None:
        for name, value in event.metrics.items():
            self._add(event.step, Kind.EVALUATION, name, value)

    @contextmanager
    def watching(self, phase: StepPhase, micro_batches: Sequence[MicroBatch]) -> Iterator[Sequence[MicroBatch]]:
        samples = {micro.index: _checksum(micro.data) for micro in micro_batches if not micro.is_padding}
        self._micro_losses = {}
        trial, weights, updater = self._trial, self._run.placed.weights, phase.updater
        with ExitStack() as stack:
            if trial.perturbation:
                stack.enter_context(_perturbed(weights.module, trial.perturbation, self._signs))
            if trial.is_probe:
                self._run.runtime.generators.seed("probe")  # loading the data may have used them
                stack.enter_context(self._probe)
            yield micro_batches[::-1] if trial.is_reversed else micro_batches
        world, trainable, factor = self._run.runtime.world, updater.trainable, updater.loss_factor
        suffix = f" in the phase {phase.name}" * bool(phase.objective.phase)
        self._read_ranks(world.cpu_group.gather((samples, self._micro_losses)), suffix)
        gradients = {name: trainable.held[name].like(gradient) for name, gradient in trainable.gradients().items()}
        for name in trainable.shapes:
            whole = weights.gather(name, gradients.get(name))
            if world.rank == 0:
                unscaled = whole if factor is None else whole / float(factor)
                self._add(self._run.counters.step + 1, Kind.GRADIENT, name + suffix, _as_array(unscaled))

    def _read_ranks(self, everyone: list[tuple[dict[int, int], dict[int, float]]], suffix: str) -> None:
        step = self._run.counters.step + 1
        for index in range(self._trial.config.batch.micro_batches):
            name = f"micro-batch {index}{suffix}"
            read = {rank: samples[index] for rank, (samples, _) in enumerate(everyone) if index in samples}
            self._trace.ranks[name] = min(read, default=0)
            # Ranks that share a micro-batch add just one checksum, unless they have read different samples.
            self._add(step, Kind.SAMPLES, name, float(sum(set(read.values()))))
            for loss in [losses[index] for _, losses in everyone if index in losses][:1]:
                self._add(step, Kind.MICRO_LOSS, name, loss)

    def _read_state(self, event: Event) -> None:
        entries = self._run.placed.model.catalog.entries
        for is_ema in (False, True) if self._run.placed.ema else (False,):
            for name, tensor in event.trainer.weights(ema=is_ema).items():
                if event.trainer.rank == 0 and name in entries:
                    kind = Kind.EMA if is_ema else Kind.WEIGHT if entries[name].is_parameter else Kind.BUFFER
                    self._add(event.step, kind, name, _as_array(tensor))
        self._trace.attributes[event.step] = dict(_attributes(event.model, self._hooks))

    def _add(self, step: int, kind: Kind, name: str, values: NDArray[Any] | float) -> None:
        self._trace.readings[Key(step, kind, name)] = Reading.of(values)


@contextmanager
def _perturbed(model: nn.Module, fraction: float, signs: torch.Generator) -> Iterator[None]:
    """Imitates rounding in the forward and backward passes. Afterwards the weights have their bits back."""
    originals = {p: p.detach().to("cpu", copy=True) for p in model.parameters() if p.is_floating_point()}

    def moved(original: Tensor, generator: torch.Generator) -> Tensor:
        directions = torch.randint(2, original.shape, generator=generator, dtype=torch.int8) * 2 - 1
        return original.add(original * directions, alpha=fraction)

    again = torch.Generator().set_state(signs.get_state())
    with torch.no_grad():
        for parameter, original in originals.items():
            parameter.copy_(moved(original, signs))
    yield
    with torch.no_grad():
        for parameter, original in originals.items():  # keeping what the forward itself has added
            parameter.copy_(original + (parameter.cpu() - moved(original, again)))


def _is_inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def _running_statistics(model: nn.Module) -> Iterator[str]:
    for prefix, module in model.named_modules():
        if module.training and getattr(module, "track_running_stats", False):
            yield from (name for name, _ in module.named_buffers(prefix, recurse=False))


def _attributes(model: nn.Module, hooks: list[Hook]) -> Iterator[tuple[str, int]]:
    owners: list[tuple[str, object]] = [*model.named_modules(prefix="model"), *((type(h).__name__, h) for h in hooks)]
    for prefix, owner in owners:
        buffers = dict(owner.named_buffers(recurse=False)) if isinstance(owner, nn.Module) else {}
        for name, value in (vars(owner) | buffers).items():
            if type(value) in (int, float):
                yield f"{prefix}.{name}", hash(value)
            elif type(value) is Tensor and value.layout == torch.strided and value.untyped_storage().nbytes():
                yield f"{prefix}.{name}", _checksum(value)


def _checksum(data: Any) -> int:
    checksum = 0

    def add(tensor: Tensor) -> Tensor:
        nonlocal checksum
        if tensor.layout == torch.strided and not tensor.is_meta:
            checksum = zlib.crc32(_as_array(tensor).tobytes(), checksum)
        return tensor

    map_tensors(add, data)
    return checksum


def _as_array(tensor: Tensor) -> NDArray[Any]:
    tensor = tensor.detach().cpu()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    is_narrow = tensor.is_floating_point() and tensor.element_size() < 4  # NumPy lacks most of these
    return (tensor.float() if is_narrow else tensor).numpy()


class _Probe(TorchFunctionMode):
    """Finds the narrowest type that the passes compute in, and whether they use random numbers.

    A result's type counts if it carries a gradient or was rounded from a wider type. So masks, position tables and
    counts do not: they have the same bits on every layout.
    """

    def __init__(self, dtype: torch.dtype, generators: Generators) -> None:
        super().__init__()
        self.narrowest, self._has_tf32 = dtype, False
        self._generators, self.has_seen_random_numbers = generators, False

    @property
    def narrowest_name(self) -> str:
        is_tf32 = self._has_tf32 and _epsilon(self.narrowest) <= _epsilon(torch.float32)
        return "tfloat32" if is_tf32 else str(self.narrowest).removeprefix("torch.")

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        # After each operator, as the generators are seeded again for each block.
        self.has_seen_random_numbers = self.has_seen_random_numbers or self._generators.have_been_used()
        for tensor in _floats(result):
            if tensor.is_cuda and tensor.dtype == torch.float32:
                name = getattr(func, "__name__", "")
                self._has_tf32 |= uses_tf32(convolution=name.startswith(("conv", "lstm", "gru", "rnn")))
            epsilon = _epsilon(tensor.dtype)
            if epsilon > _epsilon(self.narrowest) and (
                tensor.requires_grad or any(_epsilon(given.dtype) < epsilon for given in _floats(args))
            ):
                self.narrowest = tensor.dtype
        return result


def _epsilon(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).eps


def _floats(values: Any) -> Iterator[Tensor]:
    for value in values if isinstance(values, tuple | list) else [values]:
        if isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex()):
            yield value
