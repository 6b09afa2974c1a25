"""Importing samerun, or ending a run, leaves the process as it was."""

import os
import signal
import subprocess
import sys
import warnings

import pytest

from tests import toys
from tests.ranks import on_ranks
from tests.runs import make_trainer, on_layout

IMPORT_ALL = """
import importlib, os, pkgutil, sys, warnings

def note(owner, name):
    original = getattr(owner, name)

    def noting(*args, **kwargs):
        if (caller := sys._getframe(1).f_globals["__name__"]).startswith("samerun"):
            print(caller, "calls", name)
        return original(*args, **kwargs)

    setattr(owner, name, noting)

for owner, name in (os, "register_at_fork"), (warnings, "filterwarnings"), (warnings, "simplefilter"):
    note(owner, name)
import torch._dynamo, torch.distributed.fsdp, torch.distributed.pipelining
before = dict(os.environ)
import samerun
for module in pkgutil.walk_packages(samerun.__path__, "samerun."):
    if not module.name.endswith("__main__"):
        importlib.import_module(module.name)
print(dict(os.environ.items() ^ before.items()), "samerun.parallel.pipeline.schedule" in sys.modules)
"""


@pytest.mark.slow
def test_import_adds_no_fork_hook_warning_filter_or_variable():
    done = subprocess.run([sys.executable, "-c", IMPORT_ALL], capture_output=True, text=True, check=False)
    assert done.stdout == "{} True\n", done.stderr


@pytest.mark.parametrize("layout", ["single", "zero=2", "fsdp=2", "tp=2", "pp=2", "deepspeed=2"])
@pytest.mark.slow
def test_run_puts_back_variables_warning_filters_and_signal_handlers(layout, tmp_path):
    def state():
        handlers = {number: signal.getsignal(number) for number in signal.valid_signals()}
        return {*os.environ.items(), *warnings.filters, *handlers.items()}

    def run():
        if layout.startswith("deepspeed"):
            import deepspeed  # noqa: F401 (what its own import does is not samerun's to undo)
        before = state()
        settings = {"duration": "2 steps", "precision": "fp32", "deterministic": True}
        make_trainer(toys.splittable_task(), layout=layout, run_dir=tmp_path, **settings).fit()
        return {str(change) for change in state() ^ before}

    assert set().union(*on_layout(layout, run, on_ranks)) == set()
