"""`samerun demo`."""

import os
import pkgutil
import shlex
import shutil
import sys
from typing import TYPE_CHECKING, Any

from samerun import tasks
from samerun.cli import options
from samerun.cli.train import train_from
from samerun.config.files import ConfigSource

if TYPE_CHECKING:
    from samerun.engine.trainer import Trainer


def demo(overrides: options.Overrides = None) -> None:
    """Train a small GPT on the Python standard library's source. It downloads nothing."""
    train_from(ConfigSource(tasks.DEMO_CONFIG, ["run_dir=runs/demo", *(overrides or [])]), _show)


def _show(trainer: "Trainer") -> None:
    import torch

    config: Any = trainer.config
    with trainer.inference() as model:
        sample = pkgutil.resolve_name(tasks.DEMO_SAMPLE)(model, config.task_args)
    if trainer.rank != 0:
        return
    run = shlex.quote(os.path.relpath(config.run_dir))
    command = "samerun" if shutil.which("samerun") else f"{shlex.quote(os.path.relpath(sys.executable))} -m samerun"
    on_cpu = 'CUDA_VISIBLE_DEVICES="" ' * (torch.cuda.device_count() == 1)  # each process needs a GPU of its own
    print(
        f"\nA sample of what it has learnt:\n\n{sample}\n\nTo go on:\n"
        f"  {command} eval {run}\n"
        f"  {command} export {run} demo.safetensors\n"
        f"  {on_cpu}{command} train {run}/config.yaml run_dir=runs/two --layout ddp=2   # two processes\n"
        f"  {command} train {run}/config.yaml run_dir=runs/mine task_args.data=my_text/      # your own text\n"
        "For a model of your own, see docs/start.md in samerun's repository."
    )
