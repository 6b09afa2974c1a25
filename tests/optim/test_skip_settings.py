"""`skip.steps` and `skip.spikes`."""

import math
import random
import statistics
from contextlib import nullcontext

import pytest
import torch

import samerun
from samerun.config.skip import Skip, first_difference
from samerun.optim.norm_window import NormWindow
from tests import toys
from tests.checkpoint.cases import steps_in
from tests.methods.subjects import Gan
from tests.optim.probes import logged_values, net_task, tiny_task
from tests.optim.test_skipping import IN_ORDER, ONE_BY_ONE, poisoned_task, state_of
from tests.parallel.test_operations import reads_in_each_step
from tests.runs import assert_same_run, assert_weights, logged, make_trainer, tensor_scalars, train


def skipped_in(lines, name="skipped"):
    return [line["step"] for line in lines if line.get(name)]


def spoilt_points(factors, steps=24):
    """The inputs of each step in `factors` are multiplied by its own."""
    data = toys.points(8 * steps)
    for step, factor in factors.items():
        data.tensors[0][8 * step - 8 : 8 * step] *= factor
    return data


def mlp():
    blocks = [torch.nn.Sequential(torch.nn.Linear(6, 4), torch.nn.GELU(), torch.nn.Linear(4, 6)) for _ in "ab"]
    return torch.nn.Sequential(torch.nn.Linear(5, 6), *blocks, torch.nn.Linear(6, 3))


def spoilt_task():
    """It runs on every layout. Step 3 is not finite, and step 20 is a spike."""
    plan = toys.splittable_task().tensor_plan
    return net_task(model=mlp, train_data=spoilt_points({3: math.nan, 20: 300}), tensor_plan=plan)


BOTH = IN_ORDER | {"duration": "24 steps", "skip": {"steps": [3, "5-6"], "spikes": 6}, "max_skipped": 1}


@pytest.mark.parametrize("as_on_a_gpu", [False, True])
@pytest.mark.parametrize(
    ("name", "build"),
    [("adamw", lambda p: torch.optim.AdamW(p, 0.01, weight_decay=0)), ("radamw", lambda p: torch.optim.RAdam(p, 0.01))],
)
def test_run_is_the_plain_loop_without_the_skipped_batches(name, build, as_on_a_gpu):
    task, model = spoilt_task(), toys.seeded(mlp)
    batches = dict(enumerate(toys.whole_batches(task.train_data, 8, 24), 1))
    optimizer, losses = build(model.parameters()), {}
    for step, batch in batches.items():
        losses[step] = toys.functional.cross_entropy(model(batch[0]), batch[1]).item()
        toys.plain_loop(model, [batch] * (step not in (3, 5, 6, 20)), optimizer)

    with tensor_scalars() if as_on_a_gpu else nullcontext():
        run = train(task, optimizer={"name": name, "lr": 0.01}, **BOTH)

    assert skipped_in(run.lines) == [3, 5, 6, 20]
    assert_weights(run.weights, model.state_dict(), 1e-12)
    for line in run.lines[4], run.lines[19]:
        assert line["loss"] == pytest.approx(losses[line["step"]]) and line["grad_norm"] > 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "settings", "tolerance"),
    [
        ("fsdp=2", {"exact": True, "precision": "fp32"}, 0),
        *(
            pytest.param(*case, marks=pytest.mark.lengthy)
            for case in [
                *((layout, {}, 1e-11) for layout in ("ddp=2", "zero=2", "fsdp=2", "tp=2", "pp=2", "fsdp=2,tp=2")),
                *((layout, {"exact": True, "precision": "fp32"}, 0) for layout in ("ddp=2", "zero=2", "pp=2")),
                *(("deepspeed=2", {"precision": "fp32", "parallel": {"deepspeed_stage": s}}, 1e-3) for s in (1, 3)),
                ("fsdp=2", {"precision": "bf16"}, 0.05),
                ("fsdp=2", {"optimizer": {"name": "lamb"}}, 1e-11),
                ("zero=2", {"optimizer": {"name": "muon"}}, 1e-6),
            ]
        ),
    ],
)
def test_layout_skips_the_same_steps_and_logs_the_same_update_norms(layout, settings, tolerance):
    settings = BOTH | settings | {"log": {"every": "3 steps"}}
    single = train(spoilt_task(), **{key: value for key, value in settings.items() if key != "parallel"})
    assert skipped_in(single.lines) == [3, 5, 6, 20] and single.lines[8]["update_norm"] > 0
    assert_same_run(train(spoilt_task(), layout, **settings), single, tolerance)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_skipped_step_leaves_all_state_even_if_it_overflows(precision):
    def loss(model, batch):
        factor = {18: 1e6, 19: math.nan, 22: 20}.get(samerun.current().step, 1)
        return toys.functional.cross_entropy(model(batch[0]), batch[1]) * factor / 100

    task = toys.batchnorm_task(loss=loss, val_data=None)
    skip = {"steps": ["17-19"], "spikes": 6}
    trainer = make_trainer(
        task, precision=precision, duration="23 steps", batch={"size": 12}, ema={}, skip=skip, max_skipped=1
    )
    before, skipped, scales = state_of(trainer), [], set()
    for step in trainer.steps():
        after = state_of(trainer)
        if step.metrics["skipped"]:
            skipped.append(step.number)
            assert_weights(after, before)
        before = after
        scales.add(float(step.metrics.get("loss_scale", 0)))
    assert skipped == [17, 18, 19, 22] and len(scales) == 1


def test_listed_step_neither_diverges_nor_ends_a_streak(tmp_path):
    def loss(model, _):
        return (model.weight.sum() * 0 + 1) * (math.nan if samerun.current().step > 4 else 1)

    saving = {"run_dir": tmp_path, "checkpoint": {"every": "1 step", "keep": 1}}
    train(tiny_task(loss=loss), skip={"steps": ["5-10"]}, max_skipped=1, **saving, **ONE_BY_ONE)
    assert steps_in(tmp_path) == [10]  # a run that has blown up keeps an earlier one too
    with pytest.raises(samerun.TrainingError, match="2 steps in a row, up to step 5"):
        train(poisoned_task({2, 3, 4}), skip={"steps": [4]}, max_skipped=2, **ONE_BY_ONE)


def test_listed_step_skips_all_phases_and_a_spike_only_its_own():
    def loss(model, batch):
        return Gan.generator_loss(model, batch) * (100 if samerun.current().step == 19 else 1)

    task = Gan.task(phases=Gan.task().phases | {"generator": samerun.Phase(loss, ["generator.*"])})
    run = train(task, **Gan.settings | {"duration": "20 steps", "skip": {"steps": 2, "spikes": 10}})
    assert skipped_in(run.lines, "critic/skipped") == [2]
    assert skipped_in(run.lines, "generator/skipped") == [2, 19]


def steps_skipped_at(norms, **skip):
    task = tiny_task(loss=lambda model, _: model.weight.sum() * norms[samerun.current().step - 1])
    flags = logged_values(task, duration=f"{len(norms)} steps", skip={"spikes": 6} | skip)["skipped"]
    return [step for step, flag in enumerate(flags, 1) if flag]


def noisy(count, level=1.0, seed=0):
    draw = random.Random(seed)
    return [draw.gauss(level, level / 10) for _ in range(count)]


def test_neither_a_huge_norm_nor_one_that_is_not_finite_hides_the_next_spike():
    assert steps_skipped_at([*noisy(20), 1e30, math.nan, math.inf, 1.0, 3.0, 1.0]) == [21, 22, 23, 25]
    assert steps_skipped_at([*noisy(20), *[50.0] * 30, 1.0, 3.0], steps=["21-50"]) == [*range(21, 51), 52]


def test_lasting_shift_is_skipped_only_at_first():
    assert steps_skipped_at([*noisy(130), *noisy(60, level=10)]) == [*range(131, 144)]


def test_too_few_steps_and_equal_norms_skip_nothing():
    assert steps_skipped_at([*noisy(15), 1e6]) == []
    assert steps_skipped_at([*noisy(16), 1e6]) == [17]
    assert steps_skipped_at([*[1.0] * 30, 1.0 + 1e-9]) == []


@pytest.mark.parametrize("seed", range(10))
def test_limit_is_that_many_standard_deviations_above_the_mean_of_the_last_128(seed):
    norms, deviations = noisy(40 + 30 * seed, seed=seed), 1 + seed / 2
    limit = statistics.fmean(norms[-128:]) + deviations * statistics.pstdev(norms[-128:])
    for factor in 1 - 1e-9, 1 + 1e-9:
        assert NormWindow(norms).judge(deviations, torch.device("cpu"), limit * factor, True) == (factor > 1)


def test_host_reads_the_device_only_when_it_flushes_the_log():
    skip = {"steps": [11], "spikes": 6}
    assert reads_in_each_step(toys.batchnorm_task(0.1), "single", skip=skip) == [0, 0, 1, 0, 0]


@pytest.mark.parametrize("every", [1, 7, 100])
def test_resumed_run_is_the_unbroken_one(every, tmp_path):
    # So low a limit skips many steps, and which ones depends on every norm in the window.
    settings = BOTH | {"duration": "40 steps", "skip": {"steps": [3, "5-6"], "spikes": 0.5}}
    settings |= {"log": {"every": f"{every} steps"}}
    whole = train(net_task(train_data=spoilt_points({3: math.nan}, 40)), **settings)
    for stop in 5, 18, 29, 40:
        task = net_task(train_data=spoilt_points({3: math.nan}, 40))
        resumed = train(task, run_dir=tmp_path, stop_after=f"{stop} steps", **settings)
    assert_same_run(resumed, whole)
    assert logged(tmp_path) == whole.lines and 6 < len(skipped_in(whole.lines)) < 20


def test_branch_that_turns_spikes_on_skips_at_once(tmp_path):
    off = BOTH | {"skip": {"steps": [3, "5-6"]}}
    train(spoilt_task(), run_dir=tmp_path, stop_after="19 steps", **off)
    branch = train(spoilt_task(), resume={"path": tmp_path, "accept_changes": ["skip.spikes"]}, **BOTH)
    assert skipped_in(branch.lines) == [20]
    assert_same_run(branch, train(spoilt_task(), **BOTH))


def test_resume_may_change_the_steps_to_come_but_not_those_done(tmp_path):
    def run(steps, **settings):
        return train(net_task(), skip={"steps": steps}, **settings)

    run([2, "7-12", 15], run_dir=tmp_path, stop_after="8 steps")
    for steps, first in ([2, 5, "7-12"], 5), (["7-8"], 2), ([2, 7], 8):
        with pytest.raises(samerun.InputError, match=f"step {first} is done.* resume.path and resume.step={first - 1}"):
            run(steps, run_dir=tmp_path)
    assert_same_run(run([8, "2", "7-9"], run_dir=tmp_path), run([2, "7-9"]))


@pytest.mark.parametrize(
    ("skip", "text"),
    [
        ({"steps": ["9-7"]}, "skip.steps has '9-7', which ends before it starts. Write \"7-9\""),
        ({"steps": [0]}, "skip.steps has 0, but the first step is 1"),
        ({"steps": ["0-3"]}, "the first step is 1"),
        *(({"steps": [bad]}, "no step or range") for bad in (-3, 2.5, True, None, "3 steps", "3-", "1,2", [1, 2])),
        ({"steps": [21]}, "skip.steps has 21, but the whole run has 20 steps"),
        ({"steps": ["18-21"]}, "the whole run has 20 steps"),
        ({"spikes": 0}, "skip.spikes is 0, but must be greater than 0"),
        ({"spikes": True}, "skip.spikes is True, but must be a number"),
    ],
)
def test_bad_value_is_refused(skip, text):
    with pytest.raises(samerun.InputError, match=text) as caught:
        make_trainer(tiny_task(), skip=skip)
    assert caught.value.setting == f"skip.{next(iter(skip))}"


def test_lists_of_steps_act_as_the_sets_that_they_spell():
    draw = random.Random(0)

    def drawn():
        spans = [sorted(draw.choices(range(1, 12), k=2)) for _ in range(draw.randrange(4))]
        entries = [first if first == last else f"{first}-{last}" for first, last in spans]
        return entries, {step for first, last in spans for step in range(first, last + 1)}

    for _ in range(300):
        (one, its), (other, theirs) = drawn(), drawn()
        assert set(filter(Skip(steps=one).lists, range(20))) == its
        assert first_difference(one, other) == min(its ^ theirs, default=None)
