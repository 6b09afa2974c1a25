"""The benchmarks' own tools work. What they measure is not tested."""

import subprocess
import sys
import zipfile

import pytest

from benchmarks import wheels
from tests.commands import ROOT
from tests.tasks.test_hugging_face import save_model


def write_wheel(folder, name, version, *requirements):
    info = f"{name}-{version}.dist-info"
    with zipfile.ZipFile(folder / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        lines = [f"Name: {name}", f"Version: {version}", *(f"Requires-Dist: {each}" for each in requirements)]
        wheel.writestr(f"{info}/METADATA", "\n".join(["Metadata-Version: 2.1", *lines, ""]))
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")


@pytest.mark.slow
def test_wheels_are_those_that_the_other_machine_lacks(tmp_path, monkeypatch):
    (index := tmp_path / "index").mkdir()
    needs = "old>=2", "there", "for_its_python; python_version >= '3.13'", "optional; extra == 'more'"
    write_wheel(index, "wanted", "1", *needs)
    for name in "old", "there", "for_its_python", "optional":
        write_wheel(index, name, "2")
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(index))
    found = wheels.gather(["wanted", "usual>=9"], {"old": "1", "there": "1", "usual": ""}, "3.13", "x86_64", tmp_path)
    assert [wheel.name.partition("-")[0] for wheel in found] == ["for_its_python", "old", "wanted"]


@pytest.mark.lengthy
def test_fine_tune_runs_beside_trl_on_the_same_tokens(tmp_path):
    model = save_model(tmp_path / "llama", max_position_embeddings=256)
    options = "--model", model, "--context=256", "--rows=2", "--rounds=2", "--precision=bf16"
    done = subprocess.run(
        [sys.executable, "-m", "benchmarks.fine_tune", "lora", *options], cwd=ROOT, capture_output=True, text=True
    )
    assert "| samerun, compiled | TRL, tuned and compiled |" in done.stdout, done.stderr
    assert "| Compiled kernels |" in done.stdout
