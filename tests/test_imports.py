"""Imports point one way, in the order that docs/architecture.md lists."""

import ast
import graphlib
import re

import samerun
from tests.commands import ROOT

SOURCE = ROOT / "src"
FILES = {
    ".".join(path.relative_to(SOURCE).with_suffix("").parts).removesuffix(".__init__"): ast.parse(path.read_text())
    for path in SOURCE.glob("samerun/**/*.py")
}
FOR_TASKS = {"hf", "text", "data", "device", "tensors", "storage", "config", "internals", "errors"}


def imports_of(module):
    """Each (module, name) of samerun's that it imports: inside functions too, and for type checking."""
    for node in ast.walk(FILES[module]):
        if isinstance(node, ast.Import):
            yield from ((alias.name, None) for alias in node.names if alias.name in FILES)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{module} has a relative import"
            for alias in node.names if node.module in FILES else ():
                submodule = f"{node.module}.{alias.name}"
                yield (submodule, None) if submodule in FILES else (node.module, alias.name)


def part_of(module):
    return [*module.split("."), "__init__"][1]


def graph(name_of):
    edges = {}
    for module in FILES:
        edges.setdefault(name_of(module), set()).update(name_of(imported) for imported, _ in imports_of(module))
    return edges


def test_no_modules_import_each_other():
    graphlib.TopologicalSorter(graph(str)).prepare()


def test_imports_point_down_the_manuals_list():
    table = (ROOT / "docs/architecture.md").read_text().partition("\n## ")[0]
    cells = re.findall(r"^\| (`.*?) \|", table, re.MULTILINE)
    order = [name for cell in cells for name in re.findall(r"`(\w+)(?:/|\.py)`", cell)]
    parts = graph(part_of)
    assert sorted(order) == sorted(parts)
    assert not [(part, other) for part in parts for other in parts[part] if order.index(other) < order.index(part)]


def test_tasks_need_only_public_names_and_helpers_that_know_no_run():
    for module in FILES:
        for imported, name in imports_of(module) if part_of(module) == "tasks" else ():
            is_public = imported == "samerun" and name in samerun.__all__
            is_allowed = is_public or imported == "samerun.model.pipeline_layers"
            assert is_allowed or part_of(imported) in {"tasks", *FOR_TASKS}, (module, imported, name)


def test_no_module_imports_anothers_private_name():
    names = [(module, name) for module in FILES for _, name in imports_of(module) if name]
    assert not [(module, name) for module, name in names if re.match("_[^_]", name)]


def test_tasks_tools_and_commands_use_no_private_name_of_the_trainer():
    def private_attributes(module):
        return [n for n in ast.walk(FILES[module]) if isinstance(n, ast.Attribute) and re.match("_[^_]", n.attr)]

    trainers = {node.attr for node in private_attributes("samerun.engine.trainer")}
    assert "_run" in trainers
    assert not [
        (module, ast.unparse(node))
        for module in FILES
        if part_of(module) in ("tasks", "tools", "cli")
        for node in private_attributes(module)
        if node.attr in trainers and ast.unparse(node.value) != "self"
    ]
