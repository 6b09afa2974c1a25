"""samerun as users get it: installed outside the checkout."""

import os
import shutil
import subprocess
import sys

import pytest
from PIL import Image

from tests.commands import ROOT
from tests.runs import logged

PIP = sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check", "--no-cache-dir"
ALONE = "--no-deps", "--no-build-isolation", "--no-index"
SHORT = {
    "custom": [],
    "image-classifier": ["task_args.image_size=16"],
    "language-model": ["task_args.data=text.txt", "task_args.depth=1", "task_args.val_share=0.1"],
}


def from_wheel(project):
    subprocess.run([*PIP, "wheel", *ALONE, "--wheel-dir", project / "dist", project], check=True)
    return next((project / "dist").glob("*.whl"))


def from_git(project):
    git = "git", "-C", project, "-c", "user.name=Test", "-c", "user.email=test@example.com"
    for arguments in (["init", "-q"], ["add", "."], ["commit", "-qm", "All"]):
        subprocess.run([*git, *arguments], check=True)
    return f"git+{project.as_uri()}"


def copy_of_project(folder):
    shutil.copytree(ROOT / "src", (project := folder / "project") / "src")
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, project)
    return project


def installed(source, folder):
    """With the dependencies of this environment."""
    project = copy_of_project(folder)
    subprocess.run([*PIP, "install", *ALONE, "--target", site := folder / "site", source(project)], check=True)
    shutil.rmtree(project)
    return site


@pytest.mark.slow
def test_git_installs_the_wheels_files_and_each_built_in_task_starts_from_init(tmp_path):
    site, other = installed(from_wheel, tmp_path / "wheel"), installed(from_git, tmp_path / "git")
    for pattern in "bin/*", "samerun/**/*":
        ours, theirs = ({path.relative_to(root) for path in root.glob(pattern)} for root in (site, other))
        assert ours == theirs

    (home := tmp_path / "home").mkdir()
    (home / "text.txt").write_text("to be or not to be " * 99)
    for number in range(20):
        (folder := home / "images" / str(number % 2)).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (9, 9), (200 * (number % 2), number, 0)).save(folder / f"{number}.png")

    def run(*command):
        return subprocess.check_output(command, cwd=home, env=os.environ | {"PYTHONPATH": str(site)}, text=True)

    assert run(sys.executable, "-c", "import samerun; print(samerun.__file__)").startswith(str(site))
    for task, overrides in SHORT.items():
        run(site / "bin/samerun", "init", task, "-o", f"{task}.yaml")
        run(site / "bin/samerun", "train", f"{task}.yaml", "duration=2 steps", *overrides)
        assert logged(home / "runs" / task)[-1]["val/loss"] > 0


@pytest.mark.install
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("source", [from_wheel, from_git])
def test_a_new_environment_trains_the_demo(source, tmp_path):
    project, environment = copy_of_project(tmp_path), tmp_path / "venv"
    subprocess.run([sys.executable, "-m", "venv", environment], check=True)
    subprocess.run([environment / "bin/pip", "install", "--quiet", source(project)], check=True)
    shutil.rmtree(project)
    environ = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    subprocess.run([environment / "bin/samerun", "demo"], cwd=tmp_path, env=environ, check=True)
    shutil.rmtree(environment)  # it takes gigabytes
    first, *_, last = logged(tmp_path / "runs/demo")
    assert last["step"] == 800 and last["val/loss"] < first["loss"] / 2
