"""Runs every example from a copy, so that nothing is written into examples/."""

import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from samerun.cli.train import train_from
from samerun.config.files import ConfigSource
from tests.ranks import on_ranks
from tests.runs import assert_lines, logged

EXAMPLES = Path(__file__).parent.parent / "examples"
OFFLINE = sorted(
    str(path.relative_to(EXAMPLES)) for path in (*EXAMPLES.glob("*.yaml"), *EXAMPLES.glob("recipes/*.yaml"))
)


@pytest.fixture(scope="module")
def examples(tmp_path_factory):
    copy = tmp_path_factory.mktemp("copy") / "examples"
    shutil.copytree(EXAMPLES, copy, ignore=shutil.ignore_patterns("runs", "images", "__pycache__"))
    runpy.run_path(str(copy / "digits/write_images.py"))
    return copy


def run(config, run_dir, *overrides):
    train_from(ConfigSource(config, [f"run_dir={run_dir}", *overrides]))
    return logged(run_dir)


@pytest.mark.parametrize("name", OFFLINE)
@pytest.mark.slow
def test_a_config_learns_and_has_work_for_four_ranks(examples, tmp_path, name):
    assert ConfigSource(examples / name).load().batch.micro_batches >= 4
    steps = [line for line in run(examples / name, tmp_path, "stop_after=15 steps") if "loss" in line]
    assert len(steps) == 15
    assert not any(line["skipped"] for line in steps)
    assert sum(line["loss"] for line in steps[-3:]) < sum(line["loss"] for line in steps[:3])


@pytest.mark.parametrize("name", ["diffusion.yaml", "recipes/pixparse.yaml"])
@pytest.mark.lengthy
def test_a_task_of_ones_own_gives_the_same_run_on_two_ranks(examples, tmp_path, name):
    short = "duration=4 steps", "schedule.warmup=1 step", "precision=fp64"
    on_ranks(2, train_from, ConfigSource(examples / name, [f"run_dir={tmp_path / 'two'}", "layout=ddp=2", *short]))
    assert_lines(logged(tmp_path / "two"), run(examples / name, tmp_path / "one", *short), 1e-12)


@pytest.mark.slow
def test_the_diffusion_models_samples_lie_on_the_ring(examples, tmp_path, capsys):
    run(examples / "diffusion.yaml", tmp_path, "batch.micro=256")
    # Pure noise lies 0.55 from it.
    assert float(re.search(r"lie (\S+) from the ring", capsys.readouterr().out)[1]) < 0.1


@pytest.mark.slow
def test_the_script_gives_the_same_loss_alone_and_under_torchrun(examples, capsys):
    runpy.run_path(str(examples / "own_model.py"))
    torchrun = "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"
    command = [sys.executable, "-m", *torchrun, "--local-addr=127.0.0.1", examples / "own_model.py"]
    job = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"})
    assert job.returncode == 0, job.stderr
    (alone,), (launched,) = (
        re.findall(r"Validation loss: (\S+)", out) for out in (capsys.readouterr().out, job.stdout)
    )
    assert float(alone) < 0.2
    assert float(launched) == pytest.approx(float(alone), abs=1e-5)
