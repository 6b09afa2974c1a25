"""The few lines that say what will run."""

import math
from collections.abc import Iterable, Iterator

from samerun.checkpoint.checkpointer import Origin
from samerun.config.parallel import fills, micro_sizes
from samerun.data.sources import DataSource
from samerun.engine.phases import StepPhase
from samerun.engine.run import Run
from samerun.errors import listing
from samerun.hf.describing import has_router_loss
from samerun.log.printing import table
from samerun.optim.optimizers import describe, innermost
from samerun.optim.updater import Updater
from samerun.paths import without_secrets
from samerun.task import Task


def summarise(run: Run, origin: Origin) -> str:
    config, world = run.config, run.runtime.world
    held = sum(shard.local.numel() for shard in run.placed.layout.ownership.parameters.values())
    stepped = {name: shard for phase in run.phases for name, shard in phase.updater.stepped.items()}
    updated = sum(shard.local.numel() for shard in stepped.values())
    counts = world.cpu_group.gather((held, updated))
    folder = without_secrets(str(config.run_dir or "not saved, as there is no run_dir"))
    rows = {
        "run": f"{folder}; {without_secrets(origin.text)}",
        "layout": f"{run.runtime.dims} on {world.device.type}, {config.precision}"
        + ", compiled" * config.compile
        + ", exact" * config.exact
        + f"; a rank holds {_span(s[0] for s in counts)} parameters and updates {_span(s[1] for s in counts)}",
    } | describe_run(run)
    lines = [f"{label:7}{text}" for label, text in rows.items()]
    notes = [caveat.text for caveat in run.caveats(origin)]
    notes += [*padding_notes(run), *_lr_jumps(run, origin)]
    lines += [" " * 7 + row for row in group_table(run)]
    return "\n".join(lines + [f"note   {note}" for note in notes])


def padding_notes(run: Run) -> Iterator[str]:
    """Where the layout has room for more micro-batches than the batch gives it."""
    batch, schedule, dims = run.config.batch, run.config.parallel.pipeline_schedule, run.runtime.dims
    best = micro_sizes(batch, schedule, dims)[-1]
    if not fills(count := batch.size // best if batch.is_auto else batch.micro_batches, schedule, dims):
        remedy = f"batch.micro={best}" + ", with another router loss," * has_router_loss(run.placed.model.module)
        remedy = remedy if fills(batch.size // best, schedule, dims) else "A larger batch.size"
        yield (
            f"With {count:,} micro-batch{'es' * (count > 1)} a step, {dims} runs some passes as padding, which costs "
            f"time but changes no result. {remedy} would avoid that."
        )


def _lr_jumps(run: Run, origin: Origin) -> Iterator[str]:
    """Where accepted changes, such as a longer duration, move the schedule."""
    step, saved = run.counters.step, origin.manifest
    if not (saved and origin.has_changes and saved["step"] == step < run.cadences.total_steps):
        return
    for phase in run.phases:
        name = "/".join(filter(None, [phase.objective.phase, "lr"]))
        with phase.updater.schedule.at(step + 1) as values:
            before, after = saved["scores"].get(name), values["lr"]
        begins_cooldown = step == phase.updater.schedule.cooldown.after
        if before is not None and not begins_cooldown and not math.isclose(before, after, rel_tol=0.1):
            yield f"With these changes, {name} jumps from {before:.3g} at step {step:,} to {after:.3g} at the next."


def describe_run(run: Run) -> dict[str, str]:
    """The rows that are the same on every layout."""
    batch, total, model, train = run.config.batch, run.cadences.total_steps, run.placed.model, run.loader.source
    samples = run.counters.position.samples + (total - run.counters.step) * batch.size
    epochs = f" ({samples / train.length:.3g} epochs)" if train.length else ""
    cut = "micro-batches that fit in memory" if batch.is_auto else f"{batch.micro_batches} x {batch.micro_size}"
    each = f"{batch.size} samples in {cut}"
    if train.batches:
        epochs = f" (about {samples / len(train.batches.first):.3g} epochs)"
        each = f"{batch.size} of the sampler's batches, of about {train.batches.usual_size:,} samples"
    data = [_describe(train, "to train on")]
    for name, loader in run.placed.evaluator.loaders.items() if run.placed.evaluator else ():
        data.append(_describe(loader.source, f"to evaluate {name[:-1]} on" if name else "to evaluate on"))
    return {
        "model": f"{type(model.module).__name__}, {model.catalog.parameter_count:,} parameters, "
        f"{_count(model.catalog.trainable.values()):,} trainable, {len(model.blocks)} blocks",
        **({"rows": rows} if (rows := getattr(model.module, "samerun_summary", None)) else {}),
        "data": "; ".join(data),
        "steps": f"{total:,}{epochs}, each {each}",
        "update": f"\n{' ' * 7}".join(_describe_update(run)),
    }


def _describe(source: DataSource, purpose: str) -> str:
    if source.has_lanes:
        return f"{len(source.dataset.shards):,} shards {purpose}"
    size = "samples" if source.length is None else f"{source.length:,} samples"
    return f"{'a stream of ' * source.is_stream}{size} {purpose}"


def _describe_update(run: Run) -> list[str]:
    lines = [_describe_phase(phase, run.task) for phase in run.phases]
    shared = [f"EMA {run.config.ema.decay:g}"] if run.config.ema else []
    shared += [f"{entry.teacher} follows {entry.student}" for entry in run.config.teachers]
    return [", ".join(lines + shared)] if run.task.phases is None else lines + [", ".join(shared)] * bool(shared)


def _describe_phase(phase: StepPhase, task: Task) -> str:
    settings, parts = phase.updater.settings, [describe(phase.updater.optimizer)]
    if (options := innermost(phase.updater.optimizer).defaults).get("nesterov") and "momentum" in options:
        parts[0] += f" with Nesterov momentum {options['momentum']:g}"  # timm's default, and not PyTorch's
    parts.append("the task's scheduler" if task.scheduler else f"{settings.schedule.name} schedule")
    if plateau := settings.schedule.plateau:
        parts.append(f"lowered when {plateau.metric} stalls")
    if (cooldown := phase.updater.schedule.cooldown).steps:
        end = f"{cooldown.end:g} of the peak" if cooldown.end else "0"
        parts.append(f"cooldown to {end} after step {cooldown.after:,}")
    if task.clip:
        parts.append("clipped by the task")
    if settings.clip.value is not None:
        parts.append(f"clipped by {settings.clip.mode} at {settings.clip.value:g}")
    parts += [f"after step {phase.start:,}"] * bool(phase.start) + [f"every {phase.every:,} steps"] * (phase.every > 1)
    return f"{phase.name}: " * bool(task.phases) + ", ".join(parts)


def group_table(run: Run) -> list[str]:
    rows = [row for phase in run.phases for row in _group_rows(phase.updater)]
    return table([9, 8, 14, -1], [("peak lr", " decay", " parameters", "  tensors"), *rows])


def _group_rows(updater: Updater) -> Iterator[tuple[str, str, str, str]]:
    schedule, groups = updater.schedule, updater.optimizer.param_groups
    # A rank may update only some of a group, and a task's optimizer may have regrouped.
    is_ours = [(group.get("lr_scale"), group.get("weight_decay_scale")) for group in groups] == [
        (group.lr_scale, group.weight_decay_scale) for group in updater.groups
    ]
    for index, (group, lr, decay) in enumerate(zip(groups, schedule.peak_lrs, schedule.first_decays, strict=True)):
        lr, decay = lr * group.get("lr_scale", 1.0), decay * group.get("weight_decay_scale", 1.0)
        names = updater.groups[index].names if is_ours else group.get("param_names", ())
        size = _count(updater.trainable.shapes[name] for name in names) or _count(p.shape for p in group["params"])
        starts = "".join(f"; after {start}" for start in updater.groups[index].starts) if is_ours else ""
        kind = f"{algorithm}: " if is_ours and (algorithm := updater.groups[index].algorithm) else ""
        yield f"{lr:.3g}", f" {decay:.3g}", f" {size:,}", f"  {kind}{listing(names, 2)}{starts}"


def _count(shapes: Iterable[tuple[int, ...]]) -> int:
    return sum(map(math.prod, shapes))


def _span(counts: Iterable[int]) -> str:
    least, *_, most = sorted([*counts] * 2)
    return f"{least:,}" if least == most else f"{least:,} to {most:,}"
