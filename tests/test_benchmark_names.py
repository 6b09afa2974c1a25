"""The benchmarks run rarely, and a fork server skips a missing module in silence. So their names are checked here."""

import ast
import pkgutil
import re

import pytest

from tests.commands import ROOT


@pytest.mark.parametrize("file", sorted(ROOT.glob("benchmarks/*.py")), ids=lambda file: file.stem)
def test_what_a_benchmark_imports_or_preloads_exists(file):
    names, missing = [], []
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.ImportFrom):
            names += [f"{node.module}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            names.append(node.value)
    for name in filter(re.compile(r"samerun(\.\w+)+").fullmatch, names):
        try:
            pkgutil.resolve_name(name)
        except (ImportError, AttributeError):
            missing.append(name)
    assert not missing
