"""The manual's commands, as they are written there."""

import json
import shutil

import pytest
from ruamel.yaml import YAML
from safetensors.torch import load_file

from benchmarks import s3
from samerun.cli.init import init
from tests.commands import ROOT
from tests.docs.blocks import follow, runs
from tests.runs import logged

pytestmark = pytest.mark.slow

TINY = """
task: language-model
task_args: {data: text.txt, context: 8, width: 8, depth: 2, heads: 1, val_share: 0.1}
duration: 2 steps
batch: {size: 512, micro: 1}
"""


@pytest.fixture
def clone(tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples", ignore=shutil.ignore_patterns("runs", "images"))
    return tmp_path


@runs("docs/start.md", task="def make_task", config="task: quadrants", commands="samerun verify")
def test_a_first_config_is_trained_on_two_layouts_and_verified(task, config, commands, tmp_path):
    (tmp_path / "quadrants.py").write_text(task)
    (tmp_path / "quadrants.yaml").write_text(config)
    assert json.loads(follow(commands, tmp_path))["val/loss"] < 0.3


@runs("examples/README.md", commands="timm.yaml")
def test_an_image_example(commands, clone):
    follow(commands, clone)
    assert logged(clone / "examples/recipes/runs/timm")[-1]["step"] == 60


@runs("docs/reference/image-classifier.md", commands="digits.yaml")
@pytest.mark.pretrained
def test_a_pretrained_resnet_reads_98_percent_of_the_digits(commands, clone):
    follow(commands, clone)
    scores = logged(clone / "examples/digits/runs/digits")[-1]
    assert min(scores["val/top1"], scores["val_ema/top1"]) >= 0.98


@runs("docs/reference/commands.md", commands="optimizer.freeze")
def test_overrides(commands, tmp_path):
    (tmp_path / "text.txt").write_text("to be or not to be " * 4)
    (tmp_path / "run.yaml").write_text(TINY.replace("size: 512", "size: 3"))
    follow(commands, tmp_path)
    first, *_, last = logged(tmp_path / "runs/run")
    assert first["lr"] == 3e-4 and last["step"] > 2


@runs("docs/guides/performance.md", plan="samerun plan")
@runs("docs/guides/layouts.md", train="samerun train")
def test_a_plan_for_512_ranks_and_a_run_on_8(plan, train, tmp_path):
    (tmp_path / "text.txt").write_text("to be or not to be " * 400)
    (tmp_path / "run.yaml").write_text(TINY)
    assert "512" in follow(plan, tmp_path)
    (tmp_path / "run.yaml").write_text(TINY.replace("size: 512", "size: 8"))
    follow(train, tmp_path)
    assert logged(tmp_path / "runs/run")[-1]["step"] == 2


@runs("docs/guides/checkpoints.md", config="keep_every", commands="--average")
def test_the_best_ema_is_exported_and_an_average_is_scored(config, commands, tmp_path):
    init("custom", tmp_path / "train.yaml")
    settings = YAML().load(tmp_path / "train.yaml") | YAML().load(config) | {"ema": {}, "eval": {"every": "25%"}}
    YAML().dump(settings, tmp_path / "train.yaml")
    follow("samerun train train.yaml checkpoint.best.keep=2", tmp_path)
    assert json.loads(follow(commands, tmp_path))["val/accuracy"] > 0.95
    assert load_file(tmp_path / "model.safetensors")


@runs("docs/guides/checkpoints.md", commands="s3://bucket")
def test_a_run_on_s3(commands, tmp_path):
    init("custom", tmp_path / "train.yaml")
    train, evaluate, export = commands.splitlines()
    with s3.server():
        follow(train, tmp_path)
        assert json.loads(follow(evaluate, tmp_path))["val/accuracy"] > 0.95
        follow(export, tmp_path)
    assert load_file(tmp_path / "model.safetensors")


@runs("docs/guides/replay.md", train="make_data.py", replay="--step 184", repair="samerun diff")
def test_from_a_spike_to_the_repaired_run(train, replay, repair, clone):
    assert replay.strip().replace("runs/", f"{clone}/runs/") in follow(train, clone)
    account = follow(replay, clone)
    assert "reproduced to the bit" in account and repair.splitlines()[0] in account
    assert f"accounts for it:\n  index 1341  {clone}/examples/spike/stories.jsonl:618" in account
    assert "first differ at step 184" in follow(repair, clone)
    spiked, repaired = (logged(clone / "runs" / name) for name in ("spike", "spike-183"))
    assert repaired[:183] == spiked[:183] and repaired[183]["skipped"]
    assert sum(line["loss"] for line in repaired[184:]) < sum(line["loss"] for line in spiked[184:])
