"""Draws runs with Matplotlib, as SVG inside one HTML page."""

import html
import io
import json
import math
from collections.abc import Collection, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from samerun.tools.report.curves import Curve, Run

_MOST_POINTS = 2000
_TITLES = {
    "loss": "Loss",
    "lr": "Learning rate",
    "weight_decay": "Weight decay",
    "grad_norm": "Gradient norm",
    "update_norm": "Norm of the update",
    "loss_scale": "Loss scale",
    "speed/samples_per_second": "Samples a second",
    "speed/tokens_per_second": "Tokens a second",
    "speed/flops": "FLOP/s of a rank",
    "speed/mfu": "Model FLOPs utilisation (MFU)",
    "speed/peak_memory": "Peak memory of a rank, in bytes",
    "speed/expert_imbalance": "Tokens of the busiest expert, over the mean",
    "speed/expert_rank_imbalance": "Tokens of the busiest rank's experts, over the mean",
}
_NOT_DRAWN = "samples", "skipped", "lr_min", "weight_decay_min", "beta2"
_COLOURS = "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555", "#8c510a"
_STYLE: Any = {"svg.fonttype": "none", "svg.hashsalt": "samerun", "font.size": 9, "text.parse_math": False}

_PAGE = """<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>samerun report</title><style>
body {{ font: 15px system-ui, sans-serif; color: #222; background: #fff; max-width: 90rem; margin: 1.5rem auto;
        padding: 0 1rem }}
table {{ border-collapse: collapse; margin-bottom: 1rem }} #settings td, #spikes td {{ overflow-wrap: anywhere }}
th, td {{ padding: .25rem 1rem .25rem 0; text-align: right }}
th:first-child, td:first-child {{ text-align: left; overflow-wrap: anywhere }}
thead {{ border-bottom: 1px solid #bbb }} p {{ color: #555 }}
main {{ display: grid; grid-template-columns: repeat(auto-fill, minmax(min(24rem, 100%), 1fr)); gap: 1rem }}
figure {{ margin: 0 }} figcaption {{ font-weight: 600; overflow-wrap: anywhere }} svg {{ width: 100%; height: auto }}
</style></head><body><h1>samerun report</h1>
{tables}
<p>A cross on the axis marks a skipped step, a triangle a spike, and a dotted line a resume.</p>
<main>{figures}</main>{spikes}</body></html>
"""


def render(runs: Sequence[Run]) -> str:
    logged = dict.fromkeys(name for run in runs for name in run.curves)
    phases = [name.rpartition("/")[0] for name in logged if name.endswith("/skipped") and not _is_evaluated(name)]
    titles = {f"{phase}/{name}": f"{title} of {phase}" for name, title in _TITLES.items() for phase in phases} | _TITLES
    hidden = {*_NOT_DRAWN, *(f"{phase}/{name}" for phase in phases for name in _NOT_DRAWN)}
    if all(any(f"{phase}/loss" in run.curves for phase in phases) for run in runs):
        hidden |= {name for name in logged if _is_last_phases(name, logged, phases)}
    drawn = [name for name in logged if name not in hidden]
    own = [name for name in drawn if name not in titles and not name.startswith("speed/")]
    losses = [name for name in drawn if name.rpartition("/")[2] == "loss" and not name.startswith("val_ema/")]
    first = [*(name for name in losses if name in titles), *filter(_is_evaluated, own)]
    with matplotlib.rc_context(_STYLE):
        figures = [
            f"<figure><figcaption>{html.escape(titles.get(name, name))}</figcaption>{_draw(name, runs)}</figure>"
            for name in dict.fromkeys([*first, *own, *titles])
            if name in drawn
        ]
    header = ["Run", "Steps", *(f"Last {name}" for name in losses), "Skipped", "Resumes"]
    rows = [[_label(run, number), *map(html.escape, _summary(run, losses))] for number, run in enumerate(runs)]
    summary = _table("runs", [*map(html.escape, header)], rows)
    return _PAGE.format(tables=summary + _differences(runs), figures="\n".join(figures), spikes=_spikes(runs))


def _spikes(runs: Sequence[Run]) -> str:
    rows = [
        [
            _label(run, number),
            str(step),
            html.escape(f"{spike.name} is {f'{spike.value:.3g}' if math.isfinite(spike.value) else 'not finite'}"),
            f"<code>{html.escape(spike.command)}</code>",
        ]
        for number, run in enumerate(runs)
        for step, spike in run.spikes.items()
    ]
    return _table("spikes", ["Run", "Spike at step", "Value", "To explain it"], rows) if rows else ""


def _is_evaluated(name: str) -> bool:
    return name.startswith(("val/", "val_ema/"))


def _is_last_phases(name: str, logged: Collection[str], phases: Sequence[str]) -> bool:
    """A plain `loss` repeats that of whichever phase ran last."""
    start, end = name.removesuffix("loss"), name.rpartition("/")[2]
    return end == "loss" and any(f"{start}{phase}/loss" in logged for phase in phases)


def _summary(run: Run, names: Sequence[str]) -> list[str]:
    values = [run.curves[name].values[-1] if name in run.curves else math.nan for name in names]
    last = ["" if math.isnan(value) else f"{value:.5g}" for value in values]
    return [f"{run.last_step:,}", *last, str(len(run.skipped)), str(len(run.resumes))]


def _differences(runs: Sequence[Run]) -> str:
    tables, are_compared = _differing_settings(runs) + _differing_records(runs), sum(bool(r.settings) for r in runs) > 1
    return tables or "<p>The runs have the same settings.</p>" * are_compared


def _differing_settings(runs: Sequence[Run]) -> str:
    known = {number: run for number, run in enumerate(runs) if run.settings}
    keys = dict.fromkeys(key for run in known.values() for key in run.settings if key != "run_dir")
    cells = {key: [_shown(run.settings.get(key)) for run in known.values()] for key in keys}
    rows = [[*map(html.escape, [key, *shown])] for key, shown in cells.items() if len(set(shown)) > 1]
    if not rows:
        return ""
    return _table("settings", ["Settings that differ", *(_label(run, number) for number, run in known.items())], rows)


def _differing_records(runs: Sequence[Run]) -> str:
    """Settings name the data and the code, and do not show what those hold."""
    known = [(number, run, run.record) for number, run in enumerate(runs) if run.record]
    rows, table = [], ""
    for number, run, record in known[1:]:
        first = known[0][2]
        old, new = ({"commit": one.commit} | one.versions for one in (first, record))
        lines = [f"{key}: {old[key]} -> {new[key]}" for key in old if old[key] and new.get(key) not in (None, old[key])]
        rows += [[_label(run, number), html.escape(line)] for line in (*first.differences(record).values(), *lines)]
    if rows:
        table = _table("records", ["Made from something else", f"than {html.escape(known[0][1].name)}"], rows)
    unknown = [html.escape(run.name) for run in runs if not run.record and len(runs) > 1]
    return table + f"<p>Without a checkpoint, so their data is not compared: {', '.join(unknown)}.</p>" * bool(unknown)


def _shown(value: object) -> str:
    return "" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _label(run: Run, number: int) -> str:
    return f'<span style="color: {_COLOURS[number % len(_COLOURS)]}">&#9632;</span> {html.escape(run.name)}'


def _table(name: str, header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """The cells are HTML."""
    body = "".join("<tr>" + "".join(f"<td>{cell}" for cell in row) for row in rows)
    return f'<table id="{name}"><thead><tr>{"".join(f"<th>{c}" for c in header)}</thead><tbody>{body}</tbody></table>'


def _draw(name: str, runs: Sequence[Run]) -> str:
    figure = Figure(figsize=(5, 2.9), layout="constrained")
    axes = figure.subplots()
    for number, run in enumerate(runs):
        if name not in run.curves:
            continue
        colour, (steps, values) = _COLOURS[number % len(_COLOURS)], thinned(run.curves[name])
        # Later runs are drawn thinner, so that equal curves still show each other.
        width = 1.0 + 1.4 * (len(runs) - 1 - number) / len(runs)
        axes.plot(steps, values, color=colour, linewidth=width, marker="o" if len(steps) <= 30 else "", markersize=3)
        skipped = run.skipped[:: max(1, len(run.skipped) // _MOST_POINTS)]
        bottom = axes.get_xaxis_transform()
        axes.plot(skipped, [0] * len(skipped), "x", color=colour, transform=bottom, clip_on=False, gid="skipped")
        if run.spikes:
            spikes = [*run.spikes][:: max(1, len(run.spikes) // _MOST_POINTS)]
            axes.plot(spikes, [1] * len(spikes), "v", color=colour, transform=bottom, clip_on=False, gid="spike-marks")
        axes.vlines(run.resumes, 0, 1, colour, ":", linewidth=1, transform=bottom, gid="resumes")
    low, high = axes.get_ylim()
    if (room := 0.01 * max(abs(low), abs(high)) - (high - low)) > 0:  # or rounding would look like a wide gap
        axes.set_ylim(low - room / 2, high + room / 2)
    axes.set_xlim(0, 1.03 * max(1, *(run.last_step for run in runs)))
    axes.set_xlabel("step")
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    if name in ("speed/flops", "speed/peak_memory"):
        axes.yaxis.set_major_formatter(EngFormatter())
    axes.grid(color="#eee")
    axes.spines[["top", "right"]].set_visible(False)
    text = io.StringIO()
    figure.savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return text.getvalue()[text.getvalue().index("<svg") :]


def thinned(curve: Curve) -> tuple[np.ndarray, np.ndarray]:
    """A long curve as the lowest and highest point of each stretch, so that no spike is lost."""
    steps, values = np.asarray(curve.steps), np.asarray(curve.values)
    if len(steps) <= _MOST_POINTS:
        return steps, values
    kept = {0, len(steps) - 1}
    for stretch in np.array_split(np.arange(len(steps)), _MOST_POINTS // 2):
        if (finite := stretch[~np.isnan(values[stretch])]).size:
            kept |= {finite[values[finite].argmin()], finite[values[finite].argmax()]}
    return steps[sorted(kept)], values[sorted(kept)]
