"""`deepspeed=N` on the real engine. Importing it is slow, so one job on each number of ranks runs all cases."""

import gc
import os
import sys
import weakref
from functools import cache
from itertools import product

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import samerun
from samerun.errors import InputError, TrainingError
from tests import toys
from tests.ranks import on_ranks
from tests.runs import Recorder, Result, assert_same_run, assert_weights, make_trainer

pytestmark = pytest.mark.filterwarnings("ignore:The loss is a scalar", "ignore:None of the inputs have requires_grad")

STAGES = [1, 2, 3]
SGD = {"name": "momentum", "lr": 0.01, "weight_decay": 0.1}
# Five micro-batches leave a rank short, of two ranks and of three.
SHORT = {"precision": "fp32", "duration": "2 steps", "batch": {"size": 10, "micro": 2}, "optimizer": SGD}
RECIPE = {
    "duration": "6 steps",
    "optimizer": {"lr": 0.01, "weight_decay": 0.1},
    "schedule": {"name": "cosine", "warmup": "2 steps"},
    "clip": {"value": 2.0},
    "ema": {"decay": 0.8},
    "eval": {"every": "4 steps"},
}


class Odd(toys.TiedModel):
    """Has a scalar, weights that are never used, and branches that only some micro-batches take."""

    def __init__(self):
        super().__init__(depth=2)
        self.scale = nn.Parameter(torch.tensor(0.5))
        self.never = nn.Linear(3, 3)
        self.rare = nn.ModuleList(nn.Linear(toys.WIDTH, toys.WIDTH) for _ in range(2))
        self.blocks[0].never = nn.Parameter(torch.ones(5))
        self.blocks[1].norm.weight = self.blocks[0].norm.weight

    def forward(self, tokens):
        hidden = self.embedding(tokens)
        for block in self.blocks:
            hidden = block(hidden) * self.scale
        return self.head(self.norm(self.rare[tokens[0, 0] % 2](hidden))).transpose(1, 2)


def loss_that_may_be_empty(model, batch):
    loss = functional.cross_entropy(model(batch[0]), batch[1])
    return samerun.Mean(torch.zeros(()), 0) if batch[0][0, 1] % 3 == 0 else samerun.Mean(loss, 1)


def loss_of_parts(model, batch):
    tokens, targets = batch
    twice = functional.cross_entropy(model(tokens) + model(tokens.flip(1)), targets)
    part = model.blocks[0].up(model.embedding(tokens)).square().mean()
    return twice + part + sum(weight.square().sum() for weight in model.blocks[1].parameters())


def loss_with_own_recomputation(model, batch):
    hidden = model.embedding(batch[0])
    for block, is_reentrant in zip(model.blocks, [False, True, False], strict=True):
        hidden = checkpoint(block, hidden, use_reentrant=is_reentrant)
    return functional.cross_entropy(model.head(hidden).transpose(1, 2), batch[1])


def with_frozen_bf16():
    model = toys.TiedModel()
    model.blocks[1].up.requires_grad_(False).bfloat16()
    return model


def with_a_nan():
    data = toys.points(50)
    data.tensors[0][17, 0] = torch.nan
    return toys.batchnorm_task(train_data=data, val_data=None)


def tiny_task():
    return toys.batchnorm_task(model=lambda: nn.Sequential(nn.AdaptiveAvgPool1d(3), nn.PReLU()))


def random_task(**fields):
    return toys.tied_task(randomness=True, **fields)


CASES = {
    "recipe": (random_task, RECIPE),
    "sgd": (random_task, {}),
    "offload": (random_task, {"parallel": {"cpu_offload": True}, "ema": {"decay": 0.8}}),
    "lamb": (random_task, {"optimizer": {"name": "lamb", "lr": 0.001, "eps": 1e-3, "weight_decay": 0.1}}),
    "clip by value": (random_task, {"clip": {"mode": "value", "value": 0.01}}),
    "agc": (random_task, {"clip": {"mode": "agc", "value": 0.01}}),
    "recomputed": (random_task, {"parallel": {"activation_checkpointing": True}}),
    "own recomputation": (lambda: random_task(loss=loss_with_own_recomputation), {}),
    "frozen": (random_task, {"optimizer": SGD | {"freeze": ["blocks.0.*", "blocks.1.up.*"]}, "ema": {"decay": 0.8}}),
    "branches": (lambda: toys.tied_task(model=Odd, loss=loss_that_may_be_empty), {}),
    "parts": (lambda: random_task(loss=loss_of_parts), {}),
    "one weight": (tiny_task, {"ema": {"decay": 0.8}}),
    "1 to evaluate": (lambda: toys.tied_task(val_data=toys.Sequences(1)), {"duration": "1 step"}),
    "5 to evaluate": (lambda: toys.tied_task(val_data=toys.Sequences(5)), {"duration": "1 step"}),
    "bf16": (lambda: toys.tied_task(model=with_frozen_bf16), {"precision": "bf16", "duration": "1 step"}),
    "fp16": (random_task, {"precision": "fp16", "duration": "3 steps"}),  # the first two overflow
    "compiled": (lambda: toys.tied_task(depth=2, val_data=None), {"compile": True}),
}
RUNS = [
    *product([2], [case for case in CASES if case != "compiled"], STAGES),
    *product([3], ["recipe", "branches"], STAGES),
    *product([1], ["sgd"], STAGES),
    (2, "compiled", 3),
]
AT_EVERY_STAGE = "recipe", "sgd", "offload", "branches"
"""CI has the other cases only at stage 3, which splits the most."""


def trainer_on(stage, task, hooks=(), **settings):
    """On all launched ranks, or without a stage on `single`."""
    settings = SHORT | settings
    if stage:
        parallel = settings.get("parallel", {}) | {"deepspeed_stage": stage}
        settings |= {"layout": f"deepspeed={os.environ['WORLD_SIZE']}", "parallel": parallel}
    return make_trainer(task, hooks, **settings)


def run(stage, task, hooks=(), **settings):
    recorder = Recorder()
    trainer = trainer_on(stage, task, [*hooks, recorder], **settings)
    trainer.fit()
    ema = trainer.weights(ema=True) if trainer.config.ema else None
    return Result(trainer.step, trainer.weights(), ema, recorder.lines)


def run_case(case, stage):
    task, settings = CASES[case]
    return run(stage, task(), **settings)


@cache
def single_run(case):
    task, settings = CASES[case]
    return run(None, task(), **settings | {"compile": False})


def resumed(stage, folder):
    run(stage, random_task(), run_dir=folder / f"own-{stage}", stop_after="3 steps", **RECIPE)
    return run(stage, random_task(), run_dir=folder / f"own-{stage}", **RECIPE)


def hop(stage, folder, step):
    return run(stage, random_task(), run_dir=folder / "hops", stop_after=f"{step} steps", **RECIPE).step


def skipping(stage, offload):
    recorder = Recorder()
    settings = {"data": {"shuffle": False}, "ema": {"decay": 0.8}, "parallel": {"cpu_offload": offload}}
    trainer = trainer_on(stage, with_a_nan(), [recorder], duration="3 steps", **settings)
    return [(trainer.weights(), trainer.weights(ema=True)) for _ in trainer.steps()], recorder.lines


def hooked(stage):
    class Watch(samerun.Hook):
        def before_forward(self, event):
            seen.append(("forward", event.micro_batch))

        def after_backward(self, event):
            seen.append(("backward", event.micro_batch))

    seen = []
    run(stage, random_task(), [Watch()], duration="1 step")
    return seen


def sampled(stage):
    trainer, tokens = trainer_on(stage, random_task(), **RECIPE), toys.Sequences(2).tokens
    for step in trainer.steps():
        if step.number == 2:
            with trainer.inference(ema=True) as model:
                logits = [model(tokens) for _ in range(1 + trainer.rank)][-1]
            expected = torch.func.functional_call(toys.TiedModel(), trainer.weights(ema=True), tokens)
    return logits, expected, trainer.weights()


def from_instance(stage):
    torch.manual_seed(int(os.environ["RANK"]))
    model = toys.batchnorm_model()
    model[1][1].running_mean.normal_()
    first, second = (trainer_on(stage, toys.batchnorm_task(model=model)) for _ in range(2))
    start = first.weights()
    for _ in zip(first.steps(), second.steps(), strict=True):
        pass
    return model.state_dict(), start, first.weights(), second.weights()


def live_blocks():
    """How many blocks' gathered weights, and how many blocks' whole gradients, are alive at once."""
    storages, weights, gradients = [], [], []

    def note(module, inputs, output):
        storages.append(weakref.ref(module.weight.untyped_storage()))
        weights.append(sum(storage() is not None for storage in storages))
        output.register_hook(lambda _: gradients.append(sum(up.weight.grad is not None for up in ups)))

    def build():
        model = toys.TiedModel(depth=12)
        ups.extend(block.up for block in model.blocks)
        for up in ups:
            up.register_forward_hook(note)
        return model

    ups = []
    run(3, toys.tied_task(model=build, val_data=None), duration="2 steps", batch={"size": 4, "micro": 2})
    return max(weights), max(gradients)


def refusal(task, **settings):
    with pytest.raises(InputError) as caught:
        trainer_on(2, task, **settings)
    return str(caught.value)


def after_an_error():
    class Fail(samerun.Hook):
        def after_backward(self, event):
            raise KeyError

    trainer = trainer_on(2, random_task(), [Fail()])
    with pytest.raises(KeyError):
        trainer.fit()
    with pytest.raises(TrainingError) as caught:
        trainer.fit()
    return str(caught.value)


def traces():
    trainer = trainer_on(3, random_task())
    trainer.fit()
    engine = weakref.ref(trainer._placed.layout._engine)
    del trainer
    for _ in range(2):  # the first closes the engine, which frees it for the second
        gc.collect()
    return {
        "engine is alive": engine() is not None,
        "linear is patched": functional.linear is not torch._C._nn.linear,
        "extension is built": sys.modules["deepspeed"].comm.comm.cdb.shm_comm_op is not None,
        "variables are left": bool({"LOCAL_SIZE", "DS_ACCELERATOR"} & os.environ.keys()),
        "has its own group": torch.distributed.get_pg_count() != 4,  # the default one, and three of the World
    }


def job(size, folder, runs):
    results = {}
    with (folder / f"stdout-{size}").open("a") as stdout:
        os.dup2(stdout.fileno(), 1)
    if size == 1:
        with pytest.MonkeyPatch.context() as patch:
            patch.setitem(sys.modules, "deepspeed", None)
            results["no extra"] = refusal(random_task())
        results["fp64"] = refusal(random_task(), precision="fp64")
        results["error"] = after_an_error()
    if size == 2:
        results["hops"] = [hop(1, folder, 2), hop(3, folder, 3)]
        results["live blocks"], results["traces"] = live_blocks(), traces()
        for stage in STAGES:
            results |= {(check.__name__, stage): check(stage) for check in (hooked, sampled, from_instance)}
            results |= {("skipping", stage, offload): skipping(stage, offload) for offload in (False, True)}
    if size == 3:
        results["hops"] = [hop(2, folder, 4), hop(3, folder, 5)]
        results |= {("resumed", stage): resumed(stage, folder) for stage in STAGES}
    results |= {(case, stage): run_case(case, stage) for ranks, case, stage in runs if ranks == size}
    sys.stdout.flush()
    return results


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("deepspeed")


@pytest.fixture(scope="module")
def ranks(folder, request):
    """For each number of processes, what each rank found. Of `RUNS`, it does those whose tests were selected."""
    tests = [item for item in request.session.items if item.function is test_stage_gives_the_single_process_run]
    runs = [tuple(test.callspec.params[key] for key in ("size", "case", "stage")) for test in tests]
    hop(None, folder, 1)
    return {size: on_ranks(size, job, size, folder, runs) for size in (1, 2, 3)}


@pytest.mark.parametrize(
    ("size", "case", "stage"),
    [pytest.param(*run, marks=[pytest.mark.lengthy] * (run[1] not in AT_EVERY_STAGE and run[2] < 3)) for run in RUNS],
)
@pytest.mark.slow
def test_stage_gives_the_single_process_run(ranks, size, case, stage):
    first, *others = (results[case, stage] for results in ranks[size])
    assert_same_run(first, single_run(case), 1e-5)
    assert not all(line["skipped"] for line in first.lines if "skipped" in line)
    for other in others:
        assert_same_run(other, first)


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.slow
def test_resumed_run_is_the_unbroken_one_bit_for_bit(ranks, stage):
    results = ranks[3][0]
    assert_same_run(results["resumed", stage], results["recipe", stage])


@pytest.mark.slow
def test_checkpoints_pass_between_single_stages_and_process_counts(ranks, folder):
    assert ranks[2][0]["hops"] + ranks[3][0]["hops"] == [2, 3, 4, 5]
    last = run(None, random_task(), run_dir=folder / "hops", **RECIPE)
    assert {line["step"] for line in last.lines} == {6}
    assert_same_run(last, single_run("recipe"), 1e-5)


@pytest.mark.parametrize("offload", [False, True])
@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.slow
def test_nan_on_one_rank_makes_all_skip_and_go_on(ranks, stage, offload):
    expected, _ = skipping(None, False)
    parameters = dict(toys.batchnorm_model().named_parameters())
    for results in ranks[2]:
        states, lines = results["skipping", stage, offload]
        assert [line["skipped"] for line in lines] == [False, True, False]
        torch.testing.assert_close(states[1], states[0], atol=0, rtol=0)
        for last, single in zip(states[2], expected[2], strict=True):
            assert all(tensor.isfinite().all() for tensor in last.values())
            assert_weights({name: last[name] for name in parameters}, {name: single[name] for name in parameters}, 1e-5)


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.slow
def test_hooks_see_each_micro_batch_once_and_no_filler(ranks, stage):
    assert [call for results in ranks[2] for call in results["hooked", stage]] == hooked(None)


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.slow
def test_ranks_may_sample_unequally_often_without_changing_the_run(ranks, stage):
    for results in ranks[2]:
        logits, expected, weights = results["sampled", stage]
        torch.testing.assert_close(logits, expected, atol=1e-5, rtol=0)
        assert_weights(weights, results["recipe", stage].weights)


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.slow
def test_two_trainers_start_from_the_first_ranks_instance_and_leave_it_alone(ranks, stage):
    instance = ranks[2][0]["from_instance", stage][0]
    for results in ranks[2]:
        _, start, first, second = results["from_instance", stage]
        assert_weights(start, instance)
        assert_weights(first, second)


@pytest.mark.slow
def test_stage_3_holds_few_of_12_blocks_at_once(ranks):
    weights, gradients = ranks[2][0]["live blocks"]
    assert weights <= 2
    assert gradients <= 3  # a bucket is a quarter of the model


@pytest.mark.slow
def test_deepspeed_leaves_the_process_as_it_was(ranks, folder):
    assert [name for name, is_so in ranks[2][0]["traces"].items() if is_so] == []
    assert [(folder / f"stdout-{size}").read_text() for size in ranks] == [""] * 3


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        ("no extra", "needs the deepspeed extra"),
        ("fp64", "precision is fp64, but DeepSpeed keeps weights and sums gradients in float32"),
        ("error", "Make a new Trainer"),
    ],
)
@pytest.mark.slow
def test_what_cannot_work_is_refused_with_the_reason(ranks, case, reason):
    assert reason in ranks[1][0][case]
