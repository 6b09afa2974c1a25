"""Plain weights out of a run folder, with neither the task's code nor other processes."""

from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from samerun.checkpoint import disk
from samerun.checkpoint.format import MANIFEST, Checkpoint
from samerun.checkpoint.retention import ranked
from samerun.checkpoint.state import RunState
from samerun.checkpoint.store import Store, find_checkpoint, verified
from samerun.config.schema import Best
from samerun.errors import InputError, listing
from samerun.layouts.world import Channel


def choose(run_dir: Path, best: bool = False, step: int | None = None, average: int | None = None) -> list[Path]:
    """The checkpoints that `--best`, `--step` or `--average` mean; with none of them, the newest sound one."""
    if best + (step is not None) + (average is not None) > 1:
        raise InputError("Give only one of --best, --step and --average.")
    if not best and step is None and average is None:
        return [find_checkpoint(run_dir, "The run", Channel()).path]
    store = Store(run_dir)
    steps, scores = store.steps(), store.scores()
    if not steps:
        raise InputError(f"{run_dir} is no run folder, or has no checkpoint yet.")
    if step is not None:
        if step not in steps:
            raise InputError(f"{run_dir} has no checkpoint of step {step}. It has {listing(map(str, steps), 20)}.")
        return [store.path(step)]
    settings = Checkpoint.open(store.path(max(scores or steps))).manifest["settings"]["checkpoint"]["best"]
    if best and not settings:
        raise InputError(f"--best needs checkpoint.best, which the run in {run_dir} did not set. Use --step.")
    order = ranked(scores, Best(**settings)) if settings else steps[::-1]
    if len(order) < (average or 1):
        which = f" with a value of {settings['metric']}" if settings else ""
        raise InputError(f"{run_dir} has {len(order)} checkpoints{which}, but {average or 1} are needed.")
    return [store.path(step) for step in order[: average or 1]]


def names_of_weights(checkpoint: Checkpoint, ema: bool) -> dict[str, str]:
    """For each of the model's own names, tied ones included, the tensor of the checkpoint that it stands for."""
    names = {name: f"weights/{name}" for name in checkpoint.shapes("weights/")}
    if ema:
        if not checkpoint.shapes("ema/"):
            raise InputError(f"{checkpoint.path} has no EMA, as its run did not set ema.")
        names |= {name: f"ema/{name}" for name in checkpoint.shapes("ema/")}  # frozen weights have none
    return names | {alias: names[name] for alias, name in checkpoint.manifest["aliases"].items()}


def averaged(checkpoints: Sequence[Checkpoint], name: str) -> Tensor:
    """The mean of a tensor over checkpoints. Integers, such as counters, come from the first."""
    first = checkpoints[0].read(name)
    if len(checkpoints) == 1 or not first.is_floating_point():
        return first
    total = sum((checkpoint.read(name) for checkpoint in checkpoints[1:]), first.to(torch.float64))
    return (total / len(checkpoints)).to(first.dtype)


@torch.no_grad()
def load_average(paths: Sequence[Path], state: RunState) -> list[int]:
    """Give a run the weights and EMA that `export` would write. Returns the checkpoints' steps."""
    checkpoints = [verified(path, state.layout.world.hosts) for path in paths]
    for checkpoint in checkpoints:
        state.require_same_model(checkpoint)
    state.load(checkpoints[0], with_optimizer=False)
    if len(checkpoints) > 1:
        for name, shard in state.layout.weights().items():
            shard.fill_from(averaged(checkpoints, f"weights/{name}"))
        state.layout.weights_changed()
        for name, shard in state.ema.shards.items() if state.ema else ():
            shard.fill_from(averaged(checkpoints, names_of_weights(checkpoints[0], ema=True)[name]))
    return [checkpoint.step for checkpoint in checkpoints]


def export(paths: Sequence[Path], out: Path, ema: bool) -> None:
    if out.suffix.lower() != ".safetensors":
        raise InputError(f"The output is {out}, but must be a file that ends in .safetensors.")
    if (out.resolve().parent / MANIFEST).exists() and out.resolve().parent.name.startswith("step-"):
        raise InputError(f"The output is {out}, which lies inside a checkpoint. Choose another folder.")
    checkpoints = [verified(path, Channel()) for path in paths]
    for checkpoint in checkpoints:
        names = names_of_weights(checkpoint, ema)
    # A tied tensor is written under each of its names, so that the file loads strictly.
    tensors = {name: averaged(checkpoints, saved_name) for name, saved_name in names.items()}
    for name, value in checkpoints[0].manifest["state"].items():
        if name.startswith("extra/") and isinstance(value, dict) and "$tensor" in value:
            tensors[name.removeprefix("extra/")] = checkpoints[0].read(name)
    steps = ",".join(str(checkpoint.step) for checkpoint in checkpoints)
    with disk.writing(out):
        out.parent.mkdir(parents=True, exist_ok=True)
        with disk.replacing(out) as partial:
            save_file(tensors, partial, {"format": "pt", "samerun_steps": steps, "samerun_ema": str(ema).lower()})
            partial.chmod((checkpoints[0].path / MANIFEST).stat().st_mode & 0o666 | 0o600)
