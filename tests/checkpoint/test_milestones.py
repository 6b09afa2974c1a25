"""`checkpoint.keep_every`."""

import pytest

from tests.checkpoint.cases import fit, steps_in, trainer_in


@pytest.mark.parametrize("every", ["2 steps", "10 minutes", None])
def test_milestones_are_saved_and_kept_whatever_else_is(tmp_path, every):
    fit(tmp_path, duration="11 steps", checkpoint={"every": every, "keep": 1, "keep_every": "18 samples"})
    assert steps_in(tmp_path) == [3, 6, 9, 11]


@pytest.mark.parametrize(
    ("checkpoint", "size", "later"),
    [({}, 6, [9]), ({"keep_every": None}, 6, []), ({"keep_every": "5 steps"}, 6, [10]), ({}, 4, [10])],
)
def test_a_milestone_stays_one_whatever_a_resume_changes(tmp_path, checkpoint, size, later):
    first = {"every": "1 step", "keep": 1, "keep_every": "18 samples"}
    fit(tmp_path, duration="11 steps", stop_after="6 steps", checkpoint=first)
    changes = {"checkpoint": {"every": "1 step"} | checkpoint, "batch": {"size": size, "micro": 2}}
    for stop in "8 steps", None:
        fit(tmp_path, duration="11 steps", stop_after=stop, resume={"accept_changes": ["batch.size"]}, **changes)
    assert steps_in(tmp_path) == [3, 6, *later, 11]


def test_a_resume_that_sets_it_keeps_the_checkpoints_that_fall_on_it(tmp_path):
    fit(tmp_path, duration="9 steps", stop_after="6 steps")
    fit(tmp_path, duration="9 steps", checkpoint={"keep": 1, "keep_every": "4 steps"})
    assert steps_in(tmp_path) == [4, 8, 9]


def test_a_run_that_is_left_after_a_milestone_goes_on_from_it(tmp_path):
    settings = {"duration": "7 steps", "checkpoint": {"every": None, "keep": 1, "keep_every": "3 steps"}}
    for step in trainer_in(tmp_path, **settings).steps():
        if step.number == 4:
            break
    assert fit(tmp_path, **settings) == 3
    assert steps_in(tmp_path) == [3, 6, 7]
