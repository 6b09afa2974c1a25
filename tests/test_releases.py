"""A release of PyTorch or Transformers that lacks a private name of ours is named, with the way on."""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
import torch

import samerun
from samerun.internals.releases import TESTED
from samerun.tasks.language_model import make_task
from tests import toys
from tests.commands import ROOT
from tests.ranks import on_ranks
from tests.runs import make_trainer, train
from tests.tasks.test_hugging_face import save_model, sentences, write_records


@pytest.mark.parametrize("entry", ["import samerun; samerun.Trainer", "import samerun.tasks.language_model"])
@pytest.mark.slow
def test_a_name_that_is_missing_at_import(entry):
    code = f"import torch.nn.utils.parametrizations as p; del p._SpectralNorm; {entry}"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    cause, remedy = done.stderr.splitlines()[-2:]
    assert f"a private name that torch {torch.__version__} lacks: cannot import name '_SpectralNorm'" in cause
    assert 'pip install "torch==2.14.*"' in remedy


def test_a_function_of_pytorchs_that_is_missing_in_a_step(monkeypatch):
    steps = make_trainer(toys.tied_task()).steps()
    next(steps)
    monkeypatch.delattr(torch, "_fused_adamw_")
    with pytest.raises(samerun.SamerunError, match=r"private name that torch .* lacks: .*_fused_adamw_"):
        next(steps)


def test_a_function_of_autograds_that_is_missing():
    def run():
        del torch._C._autograd._get_sequence_nr
        make_trainer(toys.tied_task(), layout="fsdp=2").fit()

    with pytest.raises(samerun.SamerunError, match=r"private name that torch .* lacks: .*_get_sequence_nr"):
        on_ranks(2, run)


@pytest.mark.parametrize("name", ["PreTrainedModel._get_dtype_plan", "core_model_loading.rename_source_key"])
def test_a_name_of_transformers_that_is_missing(name, tmp_path, monkeypatch):
    data = write_records(tmp_path / "data.jsonl", [{"text": text} for text in sentences(30)])
    task = make_task(model=save_model(tmp_path / "llama"), data=data, context=16)
    monkeypatch.delattr(f"transformers.{name}")
    with pytest.raises(samerun.SamerunError, match=rf"private name that transformers .* lacks: .*{name[-10:]}"):
        make_trainer(task)


def test_a_name_that_the_users_code_misses_keeps_its_error():
    with pytest.raises(AttributeError, match="_no_such_name"):
        train(toys.tied_task(loss=lambda model, batch: torch._no_such_name))


def test_the_range_in_the_message_is_the_one_that_is_required_and_tested():
    for library, (oldest, _) in TESTED.items():
        assert f'"{library}>={oldest}"' in (ROOT / "pyproject.toml").read_text()
        assert f"{library}=={oldest}." in (ROOT / "Makefile").read_text()
    assert f"torch=={TESTED['torch'][1]}." in (ROOT / "Makefile").read_text()


def test_the_changelog_begins_with_this_version():
    assert (ROOT / "CHANGELOG.md").read_text().partition("\n## ")[2].startswith(f"{samerun.__version__}\n")


TRAIN_A_STEP = """
from importlib.metadata import distributions
import samerun
from tests import toys
from tests.runs import make_trainer

assert not [*distributions(name="samerun")]
make_trainer(toys.splittable_task(), run_dir="run", duration="1 steps").fit()
print(samerun.__version__)
"""


@pytest.mark.slow
def test_a_checkout_trains_without_an_install_as_on_a_gpu_machine(tmp_path):
    (others := tmp_path / "site-packages").mkdir()
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if "samerun" not in entry.name:
            (others / entry.name).symlink_to(entry)
    env = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, [ROOT, ROOT / "src", others]))}
    command = sys.executable, "-S", "-c", TRAIN_A_STEP
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, check=False)
    assert done.stdout.endswith(f"{samerun.__version__}\n"), done.stderr
