"""The examples of training methods learn, and `verify` passes them."""

import shutil

import pytest

from tests.commands import ROOT, Command, verified
from tests.runs import logged
from tests.test_examples import run

LEARNED = {
    "gan": lambda scores: scores["val/generator/off_the_ring"] < 0.1,
    "clip": lambda scores: scores["val/top1"] > 0.95,
    "dino": lambda scores: scores["val/agreement"] > 0.9 and scores["val/loss"] < 1.5,
    "grpo": lambda scores: scores["val/reward"] > 0.9,
    "vq": lambda scores: scores["val/error"] < 0.01,
}
pytestmark = [pytest.mark.slow, pytest.mark.parametrize("name", LEARNED)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    ignore = shutil.ignore_patterns("runs", "__pycache__")
    return shutil.copytree(ROOT / "examples" / "methods", tmp_path_factory.mktemp("copy") / "methods", ignore=ignore)


@pytest.mark.lengthy
def test_example_is_short_and_learns(folder, tmp_path, name):
    assert len((folder / f"{name}.py").read_text().splitlines()) < 100
    scores = run(folder / f"{name}.yaml", tmp_path)[-1]
    assert LEARNED[name](scores), scores
    assert not any(line.get("skipped") for line in logged(tmp_path))


@pytest.mark.lengthy
def test_verify_passes_the_example(folder, name):
    assert "*" not in verified(folder / f"{name}.yaml", "--layout=ddp=2", "--layout=fsdp=2", "--steps=4")


def test_plan_takes_the_example(folder, name):
    with Command("plan", folder / f"{name}.yaml", "--layout=fsdp=2") as command:
        assert command.finish() == 0
        assert "parameters" in command.stdout
