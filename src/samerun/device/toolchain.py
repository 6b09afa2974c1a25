"""Whether this machine can build the kernels that `torch.compile` writes."""

import os
import shutil
import sys
import sysconfig
from functools import cache
from pathlib import Path

from samerun.errors import InputError
from samerun.internals.core import has_triton

_CPU_COMPILER = "clang++" if sys.platform == "darwin" else "g++"
"""Inductor looks for no other."""


def require_toolchain(device_type: str) -> None:
    if lack := missing_tool(device_type):
        raise InputError(f"compile needs {lack}.\nInstall that, or set compile to false.", "compile")


@cache
def missing_tool(device_type: str) -> str | None:
    """Inductor builds C++ for a CPU. For a GPU it writes Triton, which builds its launchers from C."""
    is_gpu = device_type == "cuda"
    language, variable, usual = ("C", "CC", ("gcc", "clang")) if is_gpu else ("C++", "CXX", (_CPU_COMPILER,))
    names = [os.environ[variable]] if variable in os.environ else usual
    if not any(map(shutil.which, names)):
        return f"a {language} compiler, but {' or '.join(names)} is not found (set {variable} to use another)"
    if not (is_gpu or shutil.which("openssl")):
        return "the program openssl, with which PyTorch hashes its C++ headers"
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return "Python's header files, as in the package python3-dev"
    if is_gpu and not has_triton():
        return "the package triton, and a GPU that it supports"
    return None
