"""Who saves for whom, against a search over the ranks' coordinates."""

from itertools import product

from hypothesis import given, settings
from hypothesis import strategies as st

from samerun.config.layout import ParallelDims
from samerun.engine.stand_ins import Cause, Standing, plan_for

STANDINGS = st.builds(
    Standing,
    step=st.sampled_from([4, 4, 5]),
    stage=st.sampled_from([0, 3]),
    waiting=st.just([]),
    has_edited=st.just(False),
    flaw=st.sampled_from(["", "", "", "was in the middle of an update"]),
    lacking=st.sampled_from(["", "", "the state of the hook Mine is too large"]),
    cause=st.just(Cause.OTHER_RANK),
)


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.integers(1, 2), st.integers(1, 4), st.integers(1, 2), st.data())
def test_the_newest_step_that_is_whole_is_saved_by_ranks_that_hold_it(pp, ddp, fsdp, data):
    places = [(stage, shard) for stage, _, shard in product(range(pp), range(ddp), range(fsdp))]
    drawn = data.draw(
        st.lists(st.none() | STANDINGS | STANDINGS, min_size=len(places), max_size=len(places)).filter(any)
    )
    standings = {rank: one for rank, one in enumerate(drawn) if one}

    def can_save(rank, share, step):
        one = standings[rank]
        knows_hooks = share != 0 or rank == 0 or not one.lacking
        return places[rank] == places[share] and one.step == step and not one.flaw and knows_hooks

    whole = [s for s in (4, 5) if all(any(can_save(r, share, s) for r in standings) for share in range(len(places)))]
    plan = plan_for(standings, ParallelDims(pp=pp, ddp=ddp, fsdp=fsdp))
    assert sorted(plan.members) == sorted(standings)
    assert bool(plan.stand_ins) == bool(whole) != bool(plan.obstacle)
    if whole:
        assert (plan.step, len(plan.stand_ins), plan.members[0]) == (max(whole), len(places), plan.stand_ins[0])
        assert all(can_save(rank, share, plan.step) for share, rank in enumerate(plan.stand_ins))


def test_weights_that_a_hook_has_edited_are_not_mixed_with_others():
    before, after = (Standing(4, stage, [], bool(stage), "", "", Cause.OTHER_RANK) for stage in (0, 3))
    assert plan_for({0: before, 1: after, 2: after, 3: after}, ParallelDims(ddp=2, fsdp=2)).stand_ins == [2, 1, 2, 3]
    assert plan_for({0: after, 1: before}, ParallelDims(fsdp=2)).obstacle.startswith("a hook has edited the weights")
