"""A plan, in words and tables."""

import math
from dataclasses import astuple

from samerun.config import Config
from samerun.config.parallel import most_passes
from samerun.data.mixture import MixtureIndex
from samerun.engine.phases import StepPhase
from samerun.engine.summary import describe_run, group_table, padding_notes
from samerun.log.printing import table
from samerun.task import Task
from samerun.tools.plan.activations import trace
from samerun.tools.plan.dry_run import DryRun, start_dry_run
from samerun.tools.plan.memory import Memory, estimate

_COLUMNS = "weights", "gradients", "optimizer", "EMA", "activations", "exchange", "total", "host copy"
_SHOWN_SAMPLES, _SHOWN_LINES, _SHOWN_CHARACTERS = 2, 3, 1200


def describe_plan(task: Task, config: Config) -> str:
    with start_dry_run(task, config) as dry_run:
        dims, activations = dry_run.run.runtime.dims, trace(dry_run)
        passes = most_passes(dry_run.run.config.batch.micro_batches, config.parallel.pipeline_schedule, dims)
        rows = describe_run(dry_run.run)
        rows["layout"] = f"{dims}, {config.precision}; processes: {dims.processes}; micro-batches a data rank: {passes}"
        notes = [*padding_notes(dry_run.run)]
        if config.layout != "auto" and dims.is_elastic(config.layout):
            notes.append("A factor that is auto counts as 1 here. Give its size in --layout to plan for more.")
        sections = [
            [f"{label:7}{text}" for label, text in rows.items()] + [f"note   {note}" for note in notes],
            *([["First samples, with what the loss counts in « »", *shown]] if (shown := _samples(dry_run)) else []),
            ["Groups", *group_table(dry_run.run)],
            *([f"Schedule{f' of {p.name}' * bool(task.phases)}", *_schedule(p)] for p in dry_run.run.phases),
            *([["Stages", *_stages(dry_run)]] if dims.pp else []),
            ["Memory of a rank", *_memory(ranks := estimate(dry_run, activations), bool(dims.pp))],
        ]
        host = ["Memory of a host", *_host(dry_run, ranks)]
    sections[-1].append("Exchange is for gathering and summing. The host copy is what a save writes from.")
    if config.parallel.cpu_offload and (dims.fsdp or dims.deepspeed):
        sections[-1].append("With parallel.cpu_offload, the shards in the first four columns are on the host.")
    if dims.ep:
        sections[-1].append(
            "Activations assume evenly loaded experts. A rank whose experts get more tokens needs more."
        )
    if config.batch.is_auto:
        sections[-1].append(f"Activations are those of batch.micro {config.batch.micro_size}. auto fills what is left.")
    if task.embed:
        sections[-1].append("Activations are those of Task.embed. Each rank also runs batch_loss on a whole batch.")
    if activations is None:
        sections[-1].append("Activations are unknown and left out: the model or loss needs the values of tensors.")
    return "\n\n".join("\n".join(section) for section in [*sections, host])


def _samples(dry_run: DryRun) -> list[str]:
    """Of a dataset that can show them, as those of `language-model` can."""
    source, lines = dry_run.run.loader.source, []
    order = () if source.is_stream else source.order(0)
    for place in range(min(_SHOWN_SAMPLES, len(order))):
        dataset, index = source.dataset, order[place]
        if isinstance(index, MixtureIndex):
            dataset, index = dataset.datasets[index.source], index.sample
        for number, line in enumerate(
            dataset.samerun_show(index).split("\n") if hasattr(dataset, "samerun_show") else ()
        ):
            half = _SHOWN_CHARACTERS // 2
            cut = f"{line[:half]} [...] {line[-half:]}" if len(line) > _SHOWN_CHARACTERS else line
            lines += [f"{'' if number else place + 1:<3}{cut}"] * (number < _SHOWN_LINES)
    return lines


def _schedule(phase: StepPhase) -> list[str]:
    total, rows = phase.total_steps, [("step", "lr", "decay")]
    shown = [math.ceil(total * share) for share in (0, 0.01, 0.05, 0.1, 0.25, 0.5, 0.75, 1)]
    cooldown = phase.updater.schedule.cooldown
    for step in sorted({max(1, step) for step in (*shown, cooldown.after, cooldown.after + cooldown.steps // 2)}):
        with phase.updater.schedule.at(step) as values:
            rows.append((f"{step:,}", f"{values['lr']:.3g}", f"{values['weight_decay']:.3g}"))
    return table([9, 11, 11], rows)


def _stages(dry_run: DryRun) -> list[str]:
    rows = [("stage", "on", "layers", "parameters")]
    for number, (place, first, end) in enumerate(dry_run.strategy.stages):
        names = set().union(*dry_run.strategy.names_in_layers[first:end])
        count = sum(math.prod(dry_run.run.placed.model.catalog.entries[name].shape) for name in names)
        rows.append((str(number), f"pp {place}", f" {first} to {end - 1}", f" {count:,}"))
    return table([9, 7, 11, 16], rows)


def _memory(ranks: list[Memory], is_pipeline: bool) -> list[str]:
    rows: list[tuple[str, ...]] = [("ranks", *_COLUMNS)]
    for place, memory in enumerate(ranks):
        sizes = *astuple(memory)[:-1], memory.on_device, memory.snapshot
        rows.append((f"pp {place}" if is_pipeline else "all", *map(_size, sizes)))
    return table([9, *[12] * len(_COLUMNS)], rows)


def _host(dry_run: DryRun, ranks: list[Memory]) -> list[str]:
    run, dims = dry_run.run, dry_run.run.runtime.dims
    largest = max(math.prod(entry.shape) * entry.dtype.itemsize for entry in run.placed.model.catalog.entries.values())
    if not (dims.has_dtensors or dims.pp):
        start = f"{_size(run.model_bytes)} for each of its ranks"
    elif dry_run.strategy.starts_on_meta:
        start = f"up to {_size(largest)} for each of its ranks, as the weights are filled in once they are sharded"
    else:
        start = f"{_size(run.model_bytes)} once, as its ranks take turns to build the model"
    saving = _size(max(memory.snapshot for memory in ranks))
    return [f"At the start: {start}.", f"While saving: {saving} for each of its ranks."]


def _size(size: int) -> str:
    unit, scale = next(((u, s) for u, s in (("GB", 1e9), ("MB", 1e6)) if size >= s), ("kB", 1e3))
    return f"{size / scale:.1f} {unit}"
