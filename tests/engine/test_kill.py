import pytest

from benchmarks import kill, s3
from tests.ranks import CONTEXT


@pytest.mark.lengthy
def test_runs_that_are_broken_at_random_lose_no_step_and_end_like_the_unbroken_ones(tmp_path):
    with s3.server():
        counts = kill.measure(CONTEXT, tmp_path, faults=10, seed=0, most_a_run=2)
    assert counts["runs"] >= len(kill.PLACES)
    assert [counts[name] for name in ("faults", "runs that differ", "steps lost", "processes left")] == [10, 0, 0, 0]
