"""Settings as keywords: durations, layouts, and what is refused."""

import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import samerun
from samerun.config.duration import Clock
from samerun.config.layout import ParallelDims

BASE = {"duration": "10 steps", "batch": {"size": 64}}


@pytest.mark.parametrize(
    ("text", "steps"),
    [
        ("1000 steps", 1000),
        ("1 Step", 1),
        ("1_000steps", 1000),
        ("2.5 steps", 3),
        ("3 epochs", 47),
        ("0.1 EPOCH", 2),
        ("2M samples", 31_250),
        ("1e3 samples", 16),
        ("1B tokens", 1_562_500),
        ("20 intervals", 320),
        ("7%", 7),  # 0.07 * 100 is above 7 in floating point
        ("5 percent", 5),
    ],
)
def test_duration_is_rounded_up_to_whole_steps(text, steps):
    assert Clock("100 steps", "1 epoch", 64, 1000, 10).steps(text, "eval.every") == steps


@settings(derandomize=True)
@given(st.integers(1, 10**15), st.integers(1, 4096))
def test_steps_are_the_fewest_that_cover_the_samples(samples, batch):
    steps = Clock(f"{samples} samples", "1 epoch", batch, None, None).total_steps
    assert (steps - 1) * batch < samples <= steps * batch


@pytest.mark.parametrize(("text", "lack"), [("1 epoch", "unknown length"), ("1k tokens", "tokens_per_sample")])
def test_unit_that_the_task_cannot_convert_is_refused(text, lack):
    with pytest.raises(samerun.InputError, match=f"duration is {text}, but .*{lack}"):
        Clock(text, "1 epoch", 8, None, None).steps(text, "duration")


@settings(derandomize=True)
@given(st.dictionaries(st.sampled_from(["ddp", "fsdp", "tp", "pp"]), st.integers(1, 64), min_size=1), st.randoms())
def test_factors_come_in_any_order(sizes, random):
    parts = [f"{name} = {size}" for name, size in sizes.items()]
    random.shuffle(parts)
    factors = ParallelDims.parse(",".join(parts))
    assert factors == ParallelDims(**sizes) == ParallelDims.parse(str(factors))
    assert factors.processes == math.prod(sizes.values())
    assert factors.data_ranks == sizes.get("ddp", 1) * sizes.get("fsdp", 1)
    for name, size in sizes.items():
        text = ",".join(f"{other}={'auto' if other == name else sizes[other]}" for other in sizes)
        expected = sizes | {"ddp": 0} if (name, size) == ("ddp", 1) else sizes
        assert ParallelDims.parse(text, factors.processes) == ParallelDims(**expected)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"optimiser": {}}, "optimiser is not a setting. Did you mean optimizer?"),
        ({"optimizer": {"weight_decy": 1}}, "Did you mean optimizer.weight_decay?"),
        ({"lr": 0.1}, "Did you mean optimizer.lr?"),
        ({"batch_size": 8}, "Did you mean batch.size?"),
        ({"task": "language-model"}, "It belongs in config files"),
        ({"duration": 10}, 'duration is 10, which has no unit. Give one, as in "10 steps".'),
        ({"schedule": {"warmup": 0.1}}, 'Give one, as in "10%".'),
        ({"device": "cpu"}, "CUDA_VISIBLE_DEVICES"),
        ({"duration": "10 epocs"}, "Did you mean epochs?"),
        ({"duration": "2 hours"}, "its unit must be one of steps"),
        ({"duration": "0 steps"}, "must be longer than zero"),
        ({"duration": "-5 steps"}, "is no duration"),
        ({"batch": 64}, "batch is 64, but must be a group of settings. Its keys are size, micro."),
        ({"batch": {}}, "batch.size is required"),
        ({"batch": {"size": "64"}}, "batch.size is '64', but must be a number."),
        ({"batch": {"size": True}}, "batch.size is True, but must be a number."),
        ({"batch": {"size": 64, "micro": 24}}, "does not divide batch.size 64. Set it to 16."),
        ({"layout": "ddp=auto,fsdp=auto"}, "only one factor can be auto. Give ddp or fsdp a size."),
        ({"layout": "tp=auto", "exact": True}, "exact is true, but tp=1 sums in an order of its own"),
        ({"optimizer": {"lr": math.nan}}, "optimizer.lr is nan"),
        ({"precision": "bfloat16"}, "must be 'fp32', 'bf16', 'fp16' or 'fp64'"),
        ({"compile": "maybe"}, "compile is 'maybe', but must be a boolean."),
        ({"layout": "dpp=2"}, "dpp is no factor. The factors are ddp, zero, fsdp"),
        ({"layout": "ddp=0"}, "with a size from 1"),
        ({"layout": "ddp=2,ddp=2"}, "names ddp twice"),
        ({"layout": "deepspeed=2,tp=2"}, "combines with no other factor"),
        ({"schedule": {"hold": 0.1}}, "schedule.hold has no effect on the schedule constant"),
        ({"clip": {"mode": "agc"}}, "clip.mode has no effect without clip.value"),
        ({"resume": {"path": "s4://bucket/run"}}, "fsspec knows no s4://"),
        ({"resume": {"accept_changes": ["duraton"]}}, "Did you mean duration"),
        ({"resume": {"accept_changes": 1}}, "true, false or a list of keys"),
        ({"batch": {"size": 10**9, "micro": 1}}, "limit is 16,777,216"),
        ({"batch": {"size": 10**6, "micro": 1}}, "limit is 131,072"),
        ({"data": {"workers": 10**4}}, "limit is 1,024"),
        ({"parallel": {"activation_checkpointing": 2}}, "a fraction from 0 to 1"),
    ],
)
def test_bad_setting_is_named_with_its_remedy(changes, message):
    with pytest.raises(samerun.InputError) as error:
        samerun.Config(**BASE | changes)
    assert message in str(error.value)
