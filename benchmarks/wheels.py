"""Gathers the wheels that a GPU machine without a network lacks for the tests and the benchmark.

Run it where pip has a network: `python -m benchmarks.wheels`.
"""

import argparse
import email
import shutil
import subprocess
import sys
import tempfile
import tomllib
import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parent.parent
_FOR_THE_COMMANDS = "cloudpickle", "lightning>=2.5", "psutil", "pytest", "pytest-timeout", "pytest-xdist"
_USUAL = "accelerate", "lightning", "numpy", "peft", "pillow", "timm", "torch", "torchvision", "transformers"
"""What an image for deep learning is taken to have, in releases that will do."""
_GLIBC_MINORS = range(17, 35)


def needed() -> list[str]:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    return [*project["dependencies"], *project["optional-dependencies"]["transformers"], *_FOR_THE_COMMANDS]


def gather(wanted: Iterable[str], installed: Mapping[str, str], python: str, cpu: str, folder: Path) -> list[Path]:
    """Download what `installed` does not satisfy, and what that needs in turn. An empty version satisfies all."""
    target = {"python_version": python, "python_full_version": f"{python}.0", "platform_machine": cpu, "extra": ""}
    target |= {"sys_platform": "linux", "platform_system": "Linux"}
    versions, waiting, wheels = dict(installed), [*map(Requirement, wanted)], {}
    for requirement in waiting:
        name = canonicalize_name(requirement.name)
        is_met = name in versions and (not versions[name] or requirement.specifier.contains(versions[name], True))
        if is_met or (requirement.marker and not requirement.marker.evaluate(target)):
            continue
        if name in wheels:  # two releases of one package would stop the install
            wheels[name].unlink()
        wheels[name] = _download(f"{name}{requirement.specifier}", python, cpu, folder)
        with zipfile.ZipFile(wheels[name]) as wheel:
            (path,) = (
                path for path in wheel.namelist() if path.endswith(".dist-info/METADATA") and path.count("/") == 1
            )
            metadata = email.message_from_bytes(wheel.read(path))
        versions[name] = metadata["Version"]
        waiting += map(Requirement, metadata.get_all("Requires-Dist", []))
    return sorted(wheels.values())


def _download(requirement: str, python: str, cpu: str, folder: Path) -> Path:
    platforms = [f"--platform=manylinux_2_{minor}_{cpu}" for minor in _GLIBC_MINORS] + [
        f"--platform=manylinux2014_{cpu}"
    ]
    options = "--quiet", "--no-deps", "--only-binary=:all:", f"--python-version={python}", *platforms
    with tempfile.TemporaryDirectory() as own:
        command = sys.executable, "-m", "pip", "download", *options, f"--dest={own}", requirement
        if (done := subprocess.run(command, capture_output=True, text=True)).returncode:
            sys.exit(f"pip could not download {requirement} for Python {python} on {cpu}:\n{done.stderr}")
        (wheel,) = Path(own).iterdir()
        return Path(shutil.move(wheel, folder / wheel.name))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--installed", type=Path, help="that machine's `pip list --format=freeze`")
    parser.add_argument("--python", default="3.12", help="its Python; 3.12 by default")
    parser.add_argument("--cpu", default="x86_64", help="its processor; x86_64 by default")
    arguments = parser.parse_args()
    lines = arguments.installed.read_text().split() if arguments.installed else _USUAL
    installed = {canonicalize_name(name): version for name, _, version in (line.partition("==") for line in lines)}
    (folder := ROOT / "wheels").mkdir(exist_ok=True)
    for old in folder.glob("*.whl"):
        old.unlink()
    wheels = gather(needed(), installed, arguments.python, arguments.cpu, folder)
    print(*(wheel.name for wheel in wheels), sep="\n")
    print(f"{len(wheels)} wheels, {sum(wheel.stat().st_size for wheel in wheels) / 1e6:.0f} MB, in {folder}.")


if __name__ == "__main__":
    main()
