"""Each feature gives the single-process result on each layout, as the table in docs/layouts.md says."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import samerun
from tests import toys
from tests.runs import Recorder, Result, assert_same_run, assert_weights, make_trainer, on_layout, train

SHORT = {"duration": "4 steps", "batch": {"size": 6, "micro": 2}, "ema": {"decay": 0.5}}
SGD = {"name": "momentum", "lr": 0.05, "weight_decay": 0.1}


class Awkward(toys.TiedModel):
    """With a scalar parameter, one that is never used, and one that only some micro-batches use."""

    def __init__(self):
        super().__init__(dropout=0.2)
        self.temperature = nn.Parameter(torch.tensor(0.5))
        self.never = nn.Parameter(torch.ones(3, 2))
        self.sometimes = nn.Parameter(torch.linspace(0, 1, toys.VOCABULARY).view(-1, 1))
        self.single_row = nn.Parameter(torch.linspace(0, 1, toys.LENGTH).view(1, -1))

    def forward(self, tokens):
        logits = super().forward(tokens) * self.temperature * self.single_row
        return logits + self.sometimes if tokens[0, 4] < 3 else logits


def in_parts(model, batch):
    """Calls parts of the model directly, and each block twice."""
    tokens, targets = batch
    hidden = model.embedding(tokens)
    for block in [*model.blocks, *model.blocks]:
        hidden = block(hidden)
    total = functional.cross_entropy(model.head(hidden).transpose(1, 2), targets, reduction="sum")
    terms = {"loss": samerun.Mean(total, (targets >= 0).sum()), "size": hidden.square().mean()}
    return terms | ({"rare": hidden.max()} if tokens[0, 4] < 3 else {})


class Poisoned(toys.Sequences):
    """Sample 8, which one rank meets in step 2, makes the loss NaN."""

    def __getitem__(self, index):
        return *super().__getitem__(index), torch.tensor(torch.nan if index == 8 else 1.0)


def scaled_loss(model, batch):
    tokens, targets, scale = batch
    total = functional.cross_entropy(model(tokens) * scale.view(-1, 1, 1), targets, reduction="sum")
    return samerun.Mean(total, (targets >= 0).sum())


def random_task(**fields):
    return toys.tied_task(randomness=True, **fields)


FEATURES = {
    "groups": (
        random_task(),
        {
            "optimizer": SGD
            | {
                "layer_decay": 0.5,
                "freeze": ["blocks.1.*", "*.up.bias"],
                "groups": [{"match": "norm.*", "lr_scale": 3}],
            },
            "schedule": {"name": "lin", "warmup": "1 step", "weight_decay_end": 0.3},
        },
    ),
    "frozen front": (random_task(), {"optimizer": SGD | {"train_only": ["blocks.2.*"]}}),
    "clip by value": (random_task(), {"optimizer": SGD, "clip": {"mode": "value", "value": 0.02}}),
    "clip by agc": (random_task(model=Awkward), {"optimizer": SGD, "clip": {"mode": "agc", "value": 0.05}}),
    "awkward parameters": (random_task(model=Awkward), {"clip": {"value": 0.5}}),
    "loss calls parts": (random_task(loss=in_parts), {"optimizer": SGD}),
    "recomputation": (random_task(loss=in_parts), {"optimizer": SGD, "parallel": {"activation_checkpointing": True}}),
    "bad batch": (
        random_task(loss=scaled_loss, train_data=Poisoned(30), val_data=None),
        {"data": {"shuffle": False}},
    ),
    "one validation sample": (random_task(val_data=toys.Sequences(1)), {}),
    "lion": (random_task(), {"optimizer": {"name": "lion", "lr": 0.01}}),
    "keep gathered": (random_task(), {"parallel": {"reshard_after_forward": False}, "eval": {"every": "1 step"}}),
    "offload": (random_task(), {"parallel": {"cpu_offload": True}, "clip": {"value": 0.5}}),
}


def run_all(layout, features):
    """Several runs in one job, which spares starting the ranks for each."""

    def run(task, settings):
        recorder = Recorder()
        trainer = make_trainer(task, [recorder], layout=layout, **SHORT | settings)
        trainer.fit()
        return Result(trainer.step, trainer.weights(), trainer.weights(ema=True), recorder.lines)

    return on_layout(layout, lambda: {name: run(*feature) for name, feature in features.items()})[-1]


@pytest.fixture(scope="module")
def single():
    return run_all("single", FEATURES)


@pytest.fixture(scope="module", params=["ddp=2", "zero=2", "fsdp=2", "ddp=2,tp=2"])
def runs(request):
    return run_all(request.param, FEATURES)


@pytest.mark.parametrize("feature", FEATURES)
@pytest.mark.slow
def test_feature_gives_the_single_process_run(feature, runs, single):
    assert_same_run(runs[feature], single[feature], 1e-12)


def test_the_features_are_at_work(single):
    assert [line["skipped"] for line in single["bad batch"].lines] == [False, True, False, False]
    assert torch.equal(single["awkward parameters"].weights["never"], torch.ones(3, 2).double())
    assert_same_run(single["recomputation"], single["loss calls parts"], 1e-13)
    assert {"rare" in line for line in single["loss calls parts"].lines} == {True, False}


@pytest.mark.parametrize("layout", ["zero=2", "fsdp=2", "tp=2"])
@pytest.mark.slow
def test_mixed_precision_keeps_fp32_weights_that_move_as_on_one_process(layout):
    """Steps of 1e-6 on weights near 1 would be lost in 16 bits. fp16's first steps overflow and are skipped."""
    base = {"duration": "10 steps", "optimizer": {"lr": 1e-6}}
    features = {precision: (toys.tied_task(), base | {"precision": precision}) for precision in ("bf16", "fp16")}
    runs, single = run_all(layout, features), run_all("single", features)
    for precision, run in runs.items():
        assert {tensor.dtype for tensor in run.weights.values()} == {torch.float32}
        assert (run.weights["norm.weight"] - 1).abs().max() > 2e-6
        assert_weights({"": run.weights["norm.weight"]}, {"": single[precision].weights["norm.weight"]}, 5e-7)
        for name in ("skipped", "loss_scale"):
            assert [line.get(name) for line in run.lines] == [line.get(name) for line in single[precision].lines]


@pytest.mark.parametrize("layout", ["zero=2", "fsdp=2", "tp=2"])
@pytest.mark.slow
def test_compiled_blocks_give_the_same_run(layout):
    task = random_task(depth=2, val_data=None)
    assert_same_run(train(task, layout, compile=True, **SHORT), train(task, **SHORT), 1e-12)


@pytest.mark.parametrize("layout", ["single", "zero=2", "fsdp=2", "fsdp=2,tp=2"])
@pytest.mark.slow
def test_inference_gives_the_model_or_its_average_and_leaves_the_run_alone(layout):
    task, tokens = random_task(), toys.Sequences(3).tokens

    def run():
        trainer, outputs = make_trainer(task, layout=layout, **SHORT), {}
        for step in trainer.steps():
            for ema in (True, False) * (step.number == 2):
                plain = toys.TiedModel().double().eval()
                plain.load_state_dict(trainer.weights(ema=ema))
                with trainer.inference(ema=ema) as model:
                    model.blocks[1](model.embedding(tokens))
                    outputs[ema] = model(tokens), plain(tokens).detach()
        return outputs, trainer.weights()

    outputs, weights = on_layout(layout, run)[-1]
    for actual, expected in outputs.values():
        torch.testing.assert_close(actual, expected, atol=1e-12, rtol=0)
    assert not torch.allclose(outputs[True][0], outputs[False][0])
    assert_weights(weights, train(task, **SHORT).weights, 1e-12)


@pytest.mark.parametrize("layout", ["ddp=2", "fsdp=2", "tp=2"])
def test_unseeded_instance_starts_from_rank_zero(layout):
    def run():
        torch.seed()
        model = toys.TiedModel()
        own = {name: tensor.double() for name, tensor in model.state_dict().items()}
        return own, make_trainer(toys.tied_task(model=model), layout=layout).weights()

    (first, _), (second, started) = on_layout(layout, run)
    assert not torch.equal(first["head.weight"], second["head.weight"])
    assert_weights(started, first)


@pytest.mark.parametrize("layout", ["zero=2", "fsdp=2", "ddp=2,pp=2"])
def test_channels_last_weights_give_the_plain_loop(layout):
    def model():
        convolutions = nn.Conv2d(1, 3, 3, padding=1), nn.Conv2d(3, 4, 3, padding=1)
        layers = nn.Unflatten(1, (1, 5, 1)), *convolutions, nn.Flatten(), nn.Linear(20, 3)
        return nn.Sequential(*layers).to(memory_format=torch.channels_last)

    task, plain = toys.batchnorm_task(model=model), toys.seeded(model)
    optimizer = torch.optim.SGD(toys.decay_groups(plain, 0.1), 0.05, 0.9)
    toys.plain_loop(plain, toys.whole_batches(task.train_data, 12, 3), optimizer)
    run = train(task, layout, duration="3 steps", optimizer=SGD, data={"shuffle": False})
    assert_weights(run.weights, plain.state_dict(), 1e-12)
