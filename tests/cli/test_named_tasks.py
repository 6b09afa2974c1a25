"""The commands know tasks only through the table in samerun.tasks."""

import re
import subprocess
import sys

import pytest

from samerun import InputError, tasks
from samerun.cli.init import init
from samerun.cli.train import train_from
from samerun.config.files import ConfigSource
from tests.commands import ROOT
from tests.runs import logged

SOURCE = ROOT / "src/samerun"
ZOO = """
from pathlib import Path
from samerun.tasks import TaskInfo

INFO = TaskInfo(
    template=Path(__file__).with_name("zoo.yaml"), before_training="Feed the animals.", takes_defaults=True
)

def make_task(defaults: str = "v0.2"):
    from tests import toys
    assert defaults == "v0.1"
    return toys.tied_task()
"""


@pytest.mark.parametrize("layer", ["cli", "hf", "text"])
def test_no_file_of_a_layer_imports_or_names_a_task(layer):
    folders = [path.parent.name for path in SOURCE.glob("tasks/*/__init__.py")]
    assert len(folders) == len(tasks.BUILT_IN) > 0
    names = re.compile("|".join([*folders, *tasks.BUILT_IN]))
    files = [path for path in (SOURCE / layer).rglob("*") if path.suffix in (".py", ".yaml", ".txt")]
    assert files and not [path.name for path in files if names.search(path.read_text())]


def test_the_table_needs_neither_pytorch_nor_entry_points():
    code = (
        "import importlib.metadata, sys; importlib.metadata.entry_points = lambda **_: (); from samerun import tasks; "
        "print(all(tasks.info_of(name).template.is_file() for name in tasks.functions()), len(tasks.functions()), "
        "'torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], cwd=SOURCE.parent, text=True) == "True 2 False\n"


def test_an_installed_package_offers_the_commands_what_a_built_in_task_does(tmp_path, monkeypatch, capsys):
    (package := tmp_path / "site/zoo-1.0.dist-info").mkdir(parents=True)
    (package / "METADATA").write_text("Metadata-Version: 2.1\nName: zoo\nVersion: 1.0\n")
    (package / "entry_points.txt").write_text(
        "[samerun.tasks]\nzoo = zoo_info:make_task\n"
        "[samerun.task_info]\nzoo = zoo_info:INFO\nodd = zoo_info:make_task\n"
    )
    (package.parent / "zoo_info.py").write_text(ZOO)
    (package.parent / "zoo.yaml").write_text("task: zoo\nduration: 2 steps\nbatch: {size: 4}\ndefaults: v0.1\n")
    monkeypatch.syspath_prepend(package.parent)

    init("zoo", config := tmp_path / "mine.yaml")
    assert "Feed the animals. Then run" in capsys.readouterr().out
    train_from(ConfigSource(config))
    assert logged(tmp_path / "runs/mine")[-1]["step"] == 2
    with pytest.raises(InputError, match=r"only .*zoo.*Did you mean zoo\?"):
        init("zooo")
    with pytest.raises(InputError, match="which is no TaskInfo"):
        init("odd")
