"""The code blocks of the manual, and which of them a test runs."""

import os
import re
import shlex
import subprocess
import sys
from functools import partial

import pytest

from tests.commands import ROOT, Command

PAGES = [
    ROOT / "README.md",
    ROOT / "CHANGELOG.md",
    ROOT / "examples" / "README.md",
    *sorted((ROOT / "docs").rglob("*.md")),
]
TAKEN = set()


def blocks(page, language):
    return re.findall(rf"^```(?:{language})\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)


def runs(page, **marks):
    """Gives a test, under each name, the one block of the page that holds that text."""
    found = []
    for mark in marks.values():
        (block,) = (block for block in blocks(page, "sh|python|yaml") if mark in block)
        TAKEN.add((ROOT / page, block))
        found.append(block)
    return pytest.mark.parametrize(tuple(marks), [found], ids=[page.rpartition("/")[2]])


def executed(*codes, **names):
    for code in codes:
        exec(code, names)
    return names


def follow(commands, folder):
    """Run each line in the folder. Gives what the last has printed."""
    for line in commands.splitlines():
        program, *arguments = shlex.split(line, comments=True)
        if program == "python":
            printed = subprocess.check_output([sys.executable, *arguments], cwd=folder, text=True)
            continue
        assert program == "samerun"
        with Command(*arguments, prepare=partial(os.chdir, folder)) as command:
            assert command.finish() == 0
            printed = command.stdout
    return printed
