"""A few of the seeded trials of benchmarks/suspects.py, on the built-in tasks."""

import pytest

from benchmarks import suspects


@pytest.mark.slow
@pytest.mark.parametrize("trial", [suspects.names_planted, suspects.blames_none_for_lr])
@pytest.mark.parametrize("make", [suspects.sentences, pytest.param(suspects.images, marks=pytest.mark.lengthy)])
def test_a_planted_sample_is_named_with_its_file_and_a_raised_lr_has_no_suspect(trial, make):
    assert suspects.missed(trial, make, range(1)) == []
