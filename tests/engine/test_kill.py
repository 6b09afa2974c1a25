import pytest

from benchmarks import kill
from tests.ranks import CONTEXT


@pytest.mark.lengthy
@pytest.mark.parametrize(
    ("kinds", "layouts", "stores"),
    [(kill.LOSSES, ["ddp=3", "ddp=2,fsdp=2"], ["disk"]), (kill.OTHERS, ["single", "fsdp=2"], ["moto"])],
    ids=["losses of one rank", "other faults"],
)
def test_runs_that_are_broken_at_random_lose_no_step_and_end_like_the_unbroken_ones(tmp_path, kinds, layouts, stores):
    counts = kill.measure(CONTEXT, tmp_path, kinds, layouts, stores, faults=6, seed=0).counts
    assert counts["faults"] == 6 and counts["runs"] >= 2
    assert not [name for name in kill.FAILURES if counts[name]]
