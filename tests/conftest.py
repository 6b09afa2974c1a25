import gc
import math
import multiprocessing
import os
import re
import sys
from pathlib import Path

import pytest

# Tests state their results for the CPU. Those in tests/gpu run there too, and on CUDA with SAMERUN_TEST_GPU=1.
ON_GPU = os.environ.get("SAMERUN_TEST_GPU") == "1"
if not ON_GPU:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
# For the processes that tests start, so that a checkout needs no install.
ROOT = Path(__file__).parent.parent
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), str(ROOT / "src"), os.environ.get("PYTHONPATH")]))
os.environ["OMP_NUM_THREADS"] = "1"
if hasattr(os, "SCHED_BATCH"):
    # With more ranks than cores, gloo's polling thread preempts the thread that holds its lock, and then spins on
    # that lock. Under this policy, which children inherit, a thread that wakes up preempts no other.
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


@pytest.fixture(autouse=True, scope="session")
def token_cache(tmp_path_factory):
    os.environ["SAMERUN_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True, scope="module")
def frozen_heap():
    """What earlier tests have imported would slow down every full collection."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True, scope="module")
def own_ranks():
    """Which file a worker takes next is chance, so no file may inherit another's ranks."""
    yield
    if ranks := sys.modules.get("tests.ranks"):
        ranks.end_kept_ranks()


def pytest_configure(config):
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    if not config.option.markexpr.startswith("pretrained"):
        os.environ["HF_HUB_OFFLINE"] = "1"  # importing peft imports bitsandbytes, which asks the hub for a kernel


def pytest_collection():
    """Not in `pytest_configure`, which xdist's controller runs too."""
    gc.disable()  # imports make no garbage, and looking for it takes a fifth of their time
    import torch._dynamo

    torch._dynamo.config.fail_on_recompile_limit_hit = True  # as tests/preloaded.py does for ranks


def is_costly(layout):
    return "deepspeed" in layout or math.prod(map(int, re.findall(r"=(\d+)", layout))) > 2


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(config, items):
    for item in items:
        layout = item.callspec.params.get("layout") if hasattr(item, "callspec") else None
        if item.get_closest_marker("lengthy") or (isinstance(layout, str) and is_costly(layout)):
            item.add_marker(pytest.mark.slow)
    if ON_GPU and any(item.path.parent.name != "gpu" for item in items):
        raise pytest.UsageError("SAMERUN_TEST_GPU=1 is for tests/gpu alone.")
    # A process has one fork server, and a test module that imports a benchmark has set the benchmark's list.
    multiprocessing.set_forkserver_preload(["tests.preloaded"])
    gc.freeze()  # all is imported by now, and the collector need not look through it again
    gc.enable()
