"""Every release opens, exports and resumes the run folders that earlier ones wrote."""

import json
import pkgutil
import re
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from ruamel.yaml import YAML
from safetensors.torch import load_file

import samerun
from samerun import tasks
from samerun.checkpoint.format import write_manifest
from samerun.cli.evaluate import evaluate
from samerun.cli.export import export
from samerun.cli.plan import plan
from samerun.cli.train import train
from tests.checkpoint.cases import checkpoint, contents, entries, manifest, state_of
from tests.runs import assert_lines, logged, on_layout

STORED = Path(__file__).parents[1] / "fixtures/run-v1"
EXPECTED = json.loads((STORED / "expected.json").read_text())


@pytest.fixture
def project(tmp_path):
    return shutil.copytree(STORED, tmp_path / "project")


def assert_exports(run, expected, tolerance, but=()):
    for kind, values in expected.items():
        export(run, out := run.parent / "out.safetensors", ema=kind == "ema")
        tensors = load_file(out)
        assert tensors.keys() == values.keys()
        for name in values.keys() - set(but):
            wanted = torch.tensor(values[name], dtype=torch.float64)
            torch.testing.assert_close(tensors[name].double(), wanted, atol=tolerance, rtol=0)


def test_it_names_no_folder_of_a_real_machine():
    text = b"".join(contents(STORED / "run").values())
    assert set(re.findall(rb'[" ](/[\w-]+)/', text)) == {b"/samerun-fixture"}


def test_it_exports(project):
    (project / "task.py").unlink()
    assert_exports(project / "run", EXPECTED["stored"], 0)


def test_it_evaluates(project, capsys):
    for line in [line for line in EXPECTED["lines"] if "val/loss" in line][:2]:
        evaluate(project / "run", step=line["step"])
        assert json.loads(capsys.readouterr().out) == pytest.approx(line, abs=1e-12, rel=0)


@pytest.mark.parametrize("layout", ["zero=2", "single"])
def test_it_resumes(project, layout, tmp_path):
    other = shutil.copytree(project, tmp_path / "other")
    on_layout(layout, lambda: train(project / "train.yaml", layout=layout))
    train(other / "train.yaml", layout="single")
    assert_lines(logged(project / "run"), logged(other / "run"), 1e-12)

    # That release's running statistics were the first rank's, so the evaluations are held to one process's instead.
    statistics = [f"norm.{name}" for name in ("running_mean", "running_var", "num_batches_tracked")]
    assert_exports(project / "run", EXPECTED["finished"], 1e-12, but=statistics)
    for line, expected in zip(logged(project / "run"), EXPECTED["lines"], strict=True):
        if "loss" in line:
            assert {name: line[name] for name in expected} == pytest.approx(expected, abs=1e-12, rel=0)
    state = load_file(checkpoint(project / "run", 8) / "state-00000.safetensors")
    losses = sum(line.get("loss", 0) for line in EXPECTED["lines"])
    assert state["hooks/LossSum.0/total"].item() == pytest.approx(losses, abs=1e-11, rel=0)


@pytest.mark.parametrize("layout", ["zero=2", "single"])
@pytest.mark.parametrize("version", [2, 3])
def test_later_version_exports_does_what_it_owes_and_resumes(version, layout, tmp_path, monkeypatch, capsys):
    project = shutil.copytree(STORED.with_name(f"run-v{version}"), tmp_path / "project")
    run, expected = project / "run", json.loads((project / "expected.json").read_text())
    assert manifest(run, 4)["format_version"] == version
    assert set(re.findall(rb'[" ](/[\w-]+)/', b"".join(contents(run).values()))) == {b"/samerun-fixture"}
    assert_exports(run, expected["stored"], 0)

    monkeypatch.chdir(project)
    capsys.readouterr()
    evaluate(run, step=2)
    assert json.loads(capsys.readouterr().out) == pytest.approx(expected["lines"][2], abs=1e-12, rel=0)

    monkeypatch.chdir(tmp_path)
    on_layout(layout, lambda: train(project / "train.yaml", layout=layout))

    assert_exports(run, expected["finished"], 1e-12)
    for line, wanted in zip(logged(run), expected["lines"], strict=True):
        assert {name: line[name] for name in wanted} == pytest.approx(wanted, abs=1e-12, rel=0)
    losses = sum(line.get("loss", 0) for line in expected["lines"])
    assert state_of(run)["hooks/LossSum.0/total"].item() == pytest.approx(losses, abs=1e-11, rel=0)


def blend_rounding_down(first, second, alpha):
    """`Image.blend`, which jitters colours, as it was for the stored runs. From Pillow 13.1 it rounds to nearest."""
    start, end = (np.asarray(image, np.float32) for image in (first, second))
    return Image.fromarray((start + np.float32(alpha) * (end - start)).clip(0, 255).astype(np.uint8))


@pytest.mark.parametrize("name", ["text", "prompts", "images", "own"])
@pytest.mark.parametrize("version", [1, 2])
def test_a_run_keeps_the_split_and_the_defaults_of_its_release(version, name, tmp_path, monkeypatch):
    monkeypatch.setattr(Image, "blend", blend_rounding_down)
    project = shutil.copytree(STORED.with_name("defaults-v0.1"), tmp_path / "project")
    expected = json.loads((project / f"expected-v{version}.json").read_text())[name]
    run = (project / f"runs-v{version}/{name}").resolve()
    for stop in "4 steps", "null":  # the second launch starts from today's format
        train(project / f"{name}.yaml", [f"run_dir={run}", f"stop_after={stop}"])

    # Images are decoded and scaled in float32.
    tolerance = 1e-6 if name == "images" else 1e-12
    for line, wanted in zip(logged(run), expected["lines"], strict=True):
        assert {key: line[key] for key in wanted} == pytest.approx(wanted, abs=tolerance, rel=0)
    assert set(entries(run)) - {"step-00000004"} == set(expected["checkpoints"]) - {"step-00000004"}


@pytest.mark.parametrize("name", ["text", "images"])
def test_a_built_in_task_from_python_must_have_the_defaults_of_its_run(name, tmp_path, monkeypatch):
    monkeypatch.setattr(Image, "blend", blend_rounding_down)
    monkeypatch.chdir(project := shutil.copytree(STORED.with_name("defaults-v0.1"), tmp_path / "project"))
    settings = YAML(typ="safe").load(project / f"{name}.yaml")
    make_task = partial(pkgutil.resolve_name(tasks.functions()[settings.pop("task")]), **settings.pop("task_args"))
    config = samerun.Config(run_dir=(run := project / f"runs-v2/{name}"), **settings)
    with pytest.raises(samerun.InputError, match=r'Give make_task defaults="v0\.1"'):
        samerun.Trainer(make_task(), config)
    samerun.Trainer(make_task(defaults="v0.1"), config).fit()
    expected = json.loads((project / "expected-v2.json").read_text())[name]["lines"]
    assert logged(run)[-1]["val/loss"] == pytest.approx(expected[-1]["val/loss"], abs=1e-6)
    with pytest.raises(samerun.InputError, match=r'Give make_task defaults="v0\.2"'):
        samerun.Trainer(make_task(defaults="v0.1"), config.updated(run_dir=tmp_path / "new"))


def test_plan_goes_by_the_defaults_of_the_run_that_it_would_resume(tmp_path, capsys):
    project = shutil.copytree(STORED.with_name("defaults-v0.1"), tmp_path / "project")
    plan(project / "prompts.yaml", [f"run_dir={project / 'runs-v2/prompts'}"])
    assert re.search(r"^steps +6\b", capsys.readouterr().out, re.MULTILINE)


def test_a_duration_that_would_now_be_refused_opens_as_its_release_read_it(project, capsys):
    for path in (project / "run/checkpoints").iterdir():
        saved = json.loads((path / "manifest.json").read_text())
        del saved["checksum"], saved["format_version"]
        saved["settings"]["duration"], saved["settings"]["checkpoint"]["every"] = "8.000 steps", "2.000 steps"
        write_manifest(path, saved)
    evaluate(project / "run", best=True)
    assert "val/loss" in json.loads(capsys.readouterr().out)
    train(project / "train.yaml", layout="single")
    assert logged(project / "run")[-1]["step"] == 8
