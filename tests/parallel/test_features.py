"""Each feature gives the single-process result on each layout, as the table in docs/guides/layouts.md says."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from timm.optim import create_optimizer_v2
from timm.utils import dispatch_clip_grad
from torch import nn
from torch.nn import functional
from torch.utils.data import default_collate
from transformers import AutoModelForCausalLM

import samerun
from samerun.config.layout import ParallelDims
from samerun.tasks.language_model import make_task
from tests import toys
from tests.docs.test_pages import CELLS, OPTIMIZERS, REFUSALS, Normalised, recipes, similarity, table_of_features
from tests.parallel.language_models import MIXTURE, arguments_of
from tests.runs import Recorder, Result, assert_same_run, assert_weights, make_trainer, on_layout, train
from tests.tasks.test_hugging_face import IN_FLOAT64, OnlyFloat64, sentences, write_records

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


def in_float64(forward, *args, **kwargs):
    with OnlyFloat64():
        return forward(*args, **kwargs)


class Cell:
    """A cell of the table for cp or ep, which need a language model: the built-in GPT, or an MoE.

    Each row is one document, so the plain loop needs only the model's own forward.
    """

    ROWS, STEPS = 4, 2

    def __init__(self, arguments, feature, precision, kind):
        self.arguments, self.feature, self.precision, self.kind = arguments, feature, precision, kind
        self.folder, self.changes = arguments.get("model"), {}
        if self.folder and precision != "fp64":  # with all experts chosen, rounding cannot choose others
            self.changes = {"num_experts_per_tok": MIXTURE["num_local_experts"]}
            self.arguments = arguments | {"model_config": self.changes}
        blocks = "model.layers" if self.folder else "blocks"
        self.first, self.second = f"{blocks}.0.", f"{blocks}.1."
        self.has_dropout, self.has_batchnorm = "randomness" in feature, "batchnorm" in feature or "buffers" in feature

    def extended(self, model):
        for module in [*model.model.layers, model.model.norm] if self.folder and self.precision == "fp64" else ():
            module.forward = partial(in_float64, module.forward)
        if self.has_batchnorm:
            model.side = nn.BatchNorm1d(1)
        return model

    def side_total(self, model, tokens):
        return model.side(tokens[:, None].to(model.side.weight)).sin().sum() if self.has_batchnorm else 0

    def task(self):
        task = make_task(**self.arguments | ({"dropout": 0.2} if self.has_dropout and not self.folder else {}))

        def build():
            model = self.extended(task.model())
            if self.has_dropout and self.folder:
                model.dropout = nn.Dropout(0.2)
                model.model.norm.register_forward_hook(lambda _, __, output: model.dropout(output))
            return model

        def loss(model, batch):
            own = task.loss(model, batch)
            return samerun.Mean(own.total + self.side_total(model, batch["tokens"]), own.count)

        phases = {"first": samerun.Phase(loss, [f"{self.first}*"]), "second": samerun.Phase(loss, ["*"])}
        fields = {
            "Optimizers that look at all tensors": {"optimizer": Normalised},
            "`Task.clip`": {"clip": lambda parameters: nn.utils.clip_grad_norm_(parameters, 0.1)},
            "`Task.phases`": {"loss": None, "phases": phases},
            "`Task.batch_loss`": {
                "loss": None,
                "embed": lambda model, batch: loss(model, batch).total.view(1, 1) / 100,
                "batch_loss": similarity,
            },
        }
        own = {"model": build, "loss": loss, "train_data": self.padded(task.train_data), "collate": None}
        return replace(task, **own | fields.get(self.feature, {}))

    def padded(self, rows):
        """To one length, on which dropout's masks and BatchNorm's statistics depend."""
        fills, length = {"tokens": 0, "targets": -100}, self.arguments["context"]
        return [
            {key: functional.pad(row[key], (0, length - len(row[key])), value=fill) for key, fill in fills.items()}
            for row in rows
        ]

    def settings(self, layout):
        own = dict(CELLS[self.feature])
        optimizer = {"lr": 0.1} if self.feature.startswith("Optimizers") else OPTIMIZERS[self.kind]
        if "ema" in own:
            groups = [{"match": f"{self.second}*", "lr_scale": 0.5}]
            optimizer = optimizer | {"freeze": [f"{self.first}mlp.*"], "groups": groups}
        if "whole tensor" in self.feature:
            optimizer = optimizer | {"name": "novograd"}
        if "teachers" in own:
            own["teachers"] = [{"student": self.first[:-1], "teacher": self.second[:-1], "decay": 0.5}]
        ranks = ParallelDims.parse(layout).data_ranks
        micro = "auto" if self.has_dropout else self.ROWS // ranks if "batchnorm" in self.feature else 1
        own |= {"batch": {"size": self.ROWS, "micro": micro}, "optimizer": optimizer, "precision": self.precision}
        return own | {"layout": layout, "duration": f"{self.STEPS} steps", "data": {"shuffle": False}}

    def outcome(self, layout):
        """The weights and the logits of `inference()`, or the message with which the run is refused."""
        try:
            trainer = make_trainer(task := self.task(), **self.settings(layout))
            trainer.fit()
        except samerun.InputError as error:
            return str(error)
        weights = trainer.weights(ema=bool(trainer.config.ema))
        if self.feature != "`inference()`":
            return weights, None
        with trainer.inference() as model:
            if self.folder:
                model.set_experts_implementation("eager")  # Transformers' own choice refuses float64
            # One rank calls it, and must need no other.
            return weights, None if trainer.rank else self.logits(model, task.train_data[0]["tokens"][None])

    def logits(self, model, tokens):
        return model(tokens, use_cache=False).logits if self.folder else model(tokens)

    def dropout_masks(self):
        """The one thing that the plain loop takes from samerun: what one process drops, in the order of the calls."""
        task, masks = self.task(), []

        def build():
            for module in (model := task.model()).modules():
                if isinstance(module, nn.Dropout):
                    module.register_forward_hook(lambda _, __, output: masks.append(output != 0))
            return model

        settings = self.settings("single") | {"batch": {"size": self.ROWS}, "randomness": "sample"}
        make_trainer(replace(task, model=build), **settings).fit()
        assert masks and not any(mask.all() for mask in masks)
        return iter(masks)

    def plain_model(self):
        if self.folder:
            model = AutoModelForCausalLM.from_pretrained(self.folder, use_kernels=False, **IN_FLOAT64 | self.changes)
        else:
            model = toys.seeded(make_task(**self.arguments).model)
        if self.has_dropout:
            masks = self.dropout_masks()
            for module in [model.model.norm] if self.folder else [block.dropout for block in model.blocks]:
                module.register_forward_hook(lambda _, __, output: output * next(masks) / 0.8)
        return self.extended(model).to(torch.float64 if self.precision == "fp64" else torch.float32).train()

    def plain_optimizer(self, parameters):
        if "all tensors" in self.feature:
            return Normalised(parameters.values())
        if "whole tensor" in self.feature:
            return create_optimizer_v2(list(parameters.values()), "novograd", 0.1)
        halved = self.second if "ema" in CELLS[self.feature] else ()
        groups = [{"params": [p], "lr": 0.05 if name.startswith(halved) else 0.1} for name, p in parameters.items()]
        return torch.optim.SGD(groups) if self.kind == "sgd" else torch.optim.AdamW(groups, eps=1e-2, weight_decay=0)

    def plain_loss(self, model, batch):
        micro, totals = self.ROWS if self.has_dropout or "batchnorm" in self.feature else 1, []
        for tokens, targets in zip(batch["tokens"].split(micro), batch["targets"].split(micro), strict=True):
            total = functional.cross_entropy(self.logits(model, tokens).mT, targets, reduction="sum")
            totals.append(total + self.side_total(model, tokens))
        if "batch_loss" in self.feature:
            return similarity(model, torch.stack(totals)[:, None] / 100)
        return sum(totals) / (batch["targets"] >= 0).sum()

    def plain_loop(self):
        """What the feature means, in PyTorch, Transformers and timm alone. Gives the model, its start and its end."""
        model, rows, settings = self.plain_model(), self.task().train_data, CELLS[self.feature]
        parameters = dict(model.named_parameters())
        teachers = {n: n.replace(self.second, self.first) for n in parameters if n.startswith(self.second)}
        for teacher, student in teachers.items() if "teachers" in settings else ():
            parameters[teacher].data.copy_(parameters[student].data)
        average = start = {name: parameter.detach().clone() for name, parameter in parameters.items()}
        frozen = f"{self.first}mlp." if "ema" in settings else self.second if "teachers" in settings else ()
        phases = [self.first, ""] if "phases" in self.feature else [""]
        optimizers = [
            self.plain_optimizer(
                {n: p for n, p in parameters.items() if n.startswith(own) and not n.startswith(frozen)}
            )
            for own in phases
        ]
        half = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(self.precision)
        scale = 2**10 if self.precision == "fp16" else 1
        for step in range(self.STEPS):
            batch = default_collate([rows[step * self.ROWS + place] for place in range(self.ROWS)])
            for optimizer in optimizers:
                model.zero_grad()
                with torch.autocast("cpu", half, enabled=bool(half), cache_enabled=False):
                    loss = self.plain_loss(model, batch)
                (loss * scale).backward()
                for parameter in parameters.values():
                    parameter.grad /= scale
                if "clip" in self.feature:
                    mode = settings.get("clip", {}).get("mode", "norm")
                    dispatch_clip_grad([*parameters.values()][: -1 if mode == "agc" else None], 0.1, mode)
                optimizer.step()
                for group in optimizer.param_groups if "schedule" in settings else ():
                    group["lr"] *= 0.2
            for teacher, student in teachers.items() if "teachers" in settings else ():
                parameters[teacher].data.lerp_(parameters[student].data, 0.5)
            average = {name: (average[name] + parameter.detach()) / 2 for name, parameter in parameters.items()}
        return model, start, average if "ema" in settings else {name: p.detach() for name, p in parameters.items()}


@pytest.fixture(scope="module")
def language_models(tmp_path_factory):
    """By factor, the arguments of the task. Rows end in either of cp's parts."""
    folder = tmp_path_factory.mktemp("models")
    data = write_records(folder / "sentences.jsonl", [{"text": text} for text in sentences(20)])
    rows = {"data": data, "packing": False, "context": 15}
    mixture = MIXTURE | {"output_router_logits": False}
    return {"cp": arguments_of(folder, **rows), "ep": arguments_of(folder, "qwen3_moe", mixture, **rows)}


@pytest.mark.parametrize("feature", CELLS)
@pytest.mark.parametrize(
    ("factor", "layout"),
    [
        ("cp", "cp=2"),
        pytest.param("ep", "ddp=2,ep=2", marks=pytest.mark.lengthy),
        pytest.param("ep", "fsdp=2,ep=2", marks=pytest.mark.lengthy),
    ],
)
@pytest.mark.slow
def test_table_of_features_on_cp_and_ep(factor, layout, feature, language_models):
    for precision, kind in recipes(feature, factor):
        cell = Cell(language_models[factor], feature, precision, kind)
        outcome = on_layout(layout, partial(cell.outcome, layout))[0]
        assert ("no" if isinstance(outcome, str) else "yes") == table_of_features(factor)[feature], outcome
        if isinstance(outcome, str):
            assert REFUSALS[feature] in outcome and factor in outcome
            return
        (weights, logits), (model, start, end) = outcome, cell.plain_loop()
        actual, expected = (torch.cat([(own[n] - start[n]).flatten() for n in start]) for own in (weights, end))
        tolerance = {"fp64": 1e-11, "bf16": 0.03, "fp16": 0.004}[precision]
        assert (actual - expected).norm() < tolerance * expected.norm(), kind
        if feature == "`inference()`":
            plain = cell.logits(model, cell.task().train_data[0]["tokens"][None])
            torch.testing.assert_close(logits, plain, atol=1e-11, rtol=0)
