"""`samerun eval`."""

import json
import math
import re
import sys
from contextlib import redirect_stdout
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from samerun import tasks
from samerun.cli import code, options, stored
from samerun.config import FileConfig
from samerun.config.changes import is_accepted
from samerun.config.files import ConfigSource
from samerun.config.parallel import Parallel
from samerun.engine.local_ranks import run_on_ranks
from samerun.errors import InputError
from samerun.paths import is_url, without_secrets

if TYPE_CHECKING:
    from samerun.checkpoint.choice import Choice
    from samerun.checkpoint.format import Checkpoint
    from samerun.checkpoint.record import Record

_OVERRIDABLE = (
    *("task", "task_args", "eval.micro", "data.workers", "data.on_error", "seed"),
    *("precision", "compile", "tf32", "deterministic", "parallel.param_dtype", "parallel.timeout"),
    "resume.accept_changes",
)


def evaluate(
    run: options.Run,
    overrides: Annotated[
        list[str] | None,
        typer.Argument(metavar="[KEY=VALUE]...", help="Settings to override, as in task_args.val_data=test.jsonl."),
    ] = None,
    best: options.Best = False,
    step: options.Step = None,
    average: options.Average = None,
    ema: Annotated[bool, typer.Option("--ema", help="Print only the EMA's metrics.")] = False,
    layout: options.Layout = None,
) -> None:
    """Evaluate a checkpoint, by default the newest, and print the metrics as JSON. It runs the task's code."""
    from samerun.checkpoint.choice import Choice
    from samerun.checkpoint.folder import MicroFile
    from samerun.checkpoint.store import retrying_if_vanished
    from samerun.distributed.cpu_group import CpuGroup

    choice = Choice(run, best, step, average)
    checkpoint = retrying_if_vanished(lambda: choice.checkpoints(CpuGroup()))[0]
    checkpoint.release()  # open files do not pickle
    checkpoint.weights(ema)  # refuses --ema for a run without one
    source = stored.source_of(run, overrides, _OVERRIDABLE)
    config_of = partial(_config, checkpoint.manifest, checkpoint.run_dir or run, stored.checked_layout(layout))
    info = tasks.info_of((config := config_of(source)).task)
    if info.has_standard_arguments:
        _refuse_mistakes(source, config, config_of(replace(source, overrides=())))
    if info.scores_without_training_data and (files := _in_place_of_training_data(config, source)):
        as_data = f"task_args.data={json.dumps(files, ensure_ascii=False)}"
        config = config_of(source := replace(source, overrides=[*source.overrides, as_data]))
    code.check_references(config, source)
    found = MicroFile(checkpoint.run_dir, None)
    micro = (config.batch.is_auto and found.read()) or config.batch.micro_size
    run_on_ranks(config.layout, partial(_evaluate, config, source, choice, checkpoint, micro, ema))


def _refuse_mistakes(source: ConfigSource, config: FileConfig, saved: FileConfig) -> None:
    """An override of `data` or `model` serves only to say where they have moved to, or to give a URL's secrets."""

    def is_in_place(name: str) -> bool:
        given, paths = (_as_list(one.task_args.get(name)) for one in (config, saved))
        if any(map(is_url, paths)) and [without_secrets(str(path)) for path in given] == paths:
            return False
        return all(not path.startswith("/") or stored.exists(path) for path in paths)

    if source.is_overridden("task_args.data") and not _gives_val_data(source) and is_in_place("data"):
        raise InputError(
            "task_args.data is what trains, and at most a held-out fraction of it is scored. To score other files, "
            "give task_args.val_data."
        )
    if source.is_overridden("task_args.model") and is_in_place("model"):
        raise InputError(
            "task_args.model has no effect, as eval scores the checkpoint's weights. To score that model, train it "
            "for one step with optimizer.lr=0 in another run_dir."
        )


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | dict) else [value] if value else []


def _require_same(record: "Record", config: FileConfig, source: ConfigSource, checkpoint: "Checkpoint") -> None:
    from samerun.checkpoint.record import Record

    found = Record.of(checkpoint.manifest).differences(record)
    if any(re.match(r"task(=|_args\.(?!(val_)?data|model=))", override) for override in source.overrides):
        found.pop("model", None)  # the overrides ask for another
    is_asked = source.is_overridden("resume.accept_changes")
    if refused := {
        key: line for key, line in found.items() if not (is_asked and is_accepted(key, config.resume.accept_changes))
    }:
        raise InputError(
            "\n  ".join([f"The task is not the one that {checkpoint.path} was trained with:", *refused.values()])
            + f"\nRestore it, or score the weights all the same with resume.accept_changes=[{','.join(refused)}]."
        )


def _gives_val_data(source: ConfigSource) -> bool:
    return any(re.match(r"task_args\.val_data(\.[^=]+)?=(?!null$)", override) for override in source.overrides)


def _in_place_of_training_data(config: FileConfig, source: ConfigSource) -> list[Any]:
    """A test set needs no corpus, which may be huge or on another machine. The task takes the same files for both."""
    if source.is_overridden("task_args.data") or not _gives_val_data(source):
        return []
    sets = val_data.values() if isinstance(val_data := config.task_args["val_data"], dict) else [val_data]
    return [path for paths in sets for path in (paths if isinstance(paths, list) else [paths])]


def _config(manifest: dict[str, Any], run_dir: Path, layout: str, source: ConfigSource) -> FileConfig:
    saved = stored.stored_settings(manifest, run_dir, "Make the same Trainer again, and call its evaluate().")
    if _gives_val_data(source) and tasks.info_of(saved["task"]).has_standard_arguments:
        saved["task_args"].pop("val_share", None)  # which such a task refuses beside val_data
    config = source.overriding(saved | {"hooks": []})
    # The rest of `parallel`, and `exact`, are for the layout that trained.
    parallel = Parallel(param_dtype=config.parallel.param_dtype, timeout=config.parallel.timeout)
    return config.updated(layout=layout, parallel=parallel, exact=False)


def _evaluate(
    config: FileConfig, source: ConfigSource, choice: "Choice", first: "Checkpoint", micro: int, only_ema: bool
) -> None:
    from samerun.checkpoint.choice import load_average
    from samerun.checkpoint.record import Record
    from samerun.device.threads import sharing_cores
    from samerun.engine.placing import PlacedModel
    from samerun.engine.recording import model_record
    from samerun.engine.run import time_run
    from samerun.engine.runtime import Runtime
    from samerun.model import step_context

    with redirect_stdout(sys.stderr):  # whatever the task prints must not spoil the JSON
        runtime = Runtime.join(config)
        task, config = code.load_stored_task(config, source, first.manifest, first.run_dir)
        batch_changes = first.manifest.get("batch_changes", ())
        with runtime.in_control(), sharing_cores(runtime.world.device):
            runtime.generators.seed("set-up")
            # For samerun.current(). Without the training data, the run's length is not known.
            has_data = not tasks.info_of(config.task).scores_without_training_data
            total_steps = has_data and time_run(task, config, batch_changes)[1].total_steps
            reads_marks = Record.of(first.manifest).has_marked_blocks
            placed = PlacedModel(task, config.on_layout(runtime.dims), runtime, reads_marks=reads_marks)
            placed.batch_sizes.micro_size = micro
            compare = partial(_require_same, model_record(placed.model, task.train_data), config, source)
            steps = load_average(choice, placed.state, placed.weights, placed.ema, runtime.world.cpu_group, compare)
            with step_context.at(max(steps), total_steps or max(steps)):
                scores = placed.evaluator_of(None).evaluate()
    if runtime.world.rank == 0:
        prefix = "val_ema/" if only_ema else ""
        shown = {name: v if math.isfinite(v) else None for name, v in scores.items() if name.startswith(prefix)}
        print(json.dumps({"step": steps[0] if len(steps) == 1 else steps, **shown}), flush=True)
