import gc
import os

import pytest

# Tests state their results for the CPU. Those marked `gpu` run with SAMERUN_TEST_GPU=1.
ON_GPU = os.environ.get("SAMERUN_TEST_GPU") == "1"
if not ON_GPU:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
os.environ["OMP_NUM_THREADS"] = "1"


@pytest.fixture(autouse=True, scope="session")
def token_cache(tmp_path_factory):
    os.environ["SAMERUN_CACHE"] = str(tmp_path_factory.mktemp("cache"))


def pytest_collection_modifyitems(config, items):
    """Run either the tests that need a GPU or the others."""
    other = [item for item in items if bool(item.get_closest_marker("gpu")) != ON_GPU]
    config.hook.pytest_deselected(items=other)
    items[:] = [item for item in items if item not in other]
    gc.freeze()  # all is imported by now, and the collector need not look through it again
