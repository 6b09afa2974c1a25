"""A plan, in words and tables."""

import math
from dataclasses import astuple

from samerun.config import Config
from samerun.loop.summary import describe_run, group_table
from samerun.plan.activations import trace
from samerun.plan.memory import estimate
from samerun.plan.rehearsal import Rehearsal, rehearse
from samerun.task import Task

_COLUMNS = "weights", "gradients", "optimizer", "EMA", "activations", "exchange", "total", "host copy"


def describe_plan(task: Task, config: Config) -> str:
    with rehearse(task, config) as rehearsal:
        factors, activations = rehearsal.planned, trace(rehearsal)
        passes = -(-config.batch.micro_batches // factors.data_ranks)
        rows = describe_run(config, rehearsal, rehearsal.updater, rehearsal.timetable, rehearsal.train, rehearsal.val)
        rows["layout"] = (
            f"{factors}, {config.precision}; processes: {factors.processes}; micro-batches a data rank: {passes}"
        )
        sections = [
            [f"{label:7}{text}" for label, text in rows.items()],
            ["Groups", *group_table(rehearsal.updater)],
            ["Schedule", *_schedule(rehearsal)],
            *([["Stages", *_stages(rehearsal)]] if factors.pp else []),
            ["Memory of a rank", f"{'ranks':>9}" + "".join(f"{column:>12}" for column in _COLUMNS)],
        ]
        for place, memory in enumerate(estimate(rehearsal, activations)):
            cells = *astuple(memory)[:-1], memory.on_device, memory.snapshot
            sections[-1].append(f"{f'pp {place}' if factors.pp else 'all':>9}" + "".join(map(_size, cells)))
    sections[-1].append("Exchange is for gathering and summing. The host copy is what a save writes from.")
    if config.parallel.cpu_offload and (factors.fsdp or factors.deepspeed):
        sections[-1].append("With parallel.cpu_offload, the shards in the first four columns are on the host.")
    if activations is None:
        sections[-1].append("Activations are unknown and left out: the model or loss needs the values of tensors.")
    return "\n\n".join("\n".join(section) for section in sections)


def _schedule(rehearsal: Rehearsal) -> list[str]:
    total, rows = rehearsal.timetable.total_steps, [f"{'step':>9} {'lr':>10} {'decay':>10}"]
    for step in sorted({max(1, math.ceil(total * share)) for share in (0, 0.01, 0.05, 0.1, 0.25, 0.5, 0.75, 1)}):
        with rehearsal.updater.schedule.at(step) as values:
            rows.append(f"{step:9,} {values['lr']:10.3g} {values['weight_decay']:10.3g}")
    return rows


def _stages(rehearsal: Rehearsal) -> list[str]:
    rows = [f"{'stage':>9} {'on':>6} {'layers':>10} {'parameters':>15}"]
    for number, (place, first, end) in enumerate(rehearsal.stages):
        names = set().union(*rehearsal.names_in_layers[first:end])
        count = sum(math.prod(rehearsal.catalog.entries[name].shape) for name in names)
        rows.append(f"{number:9} {f'pp {place}':>6} {f'{first} to {end - 1}':>10} {count:15,}")
    return rows


def _size(size: int) -> str:
    unit, scale = next(((u, s) for u, s in (("GB", 1e9), ("MB", 1e6)) if size >= s), ("kB", 1e3))
    return f"{size / scale:9.1f} {unit}"
