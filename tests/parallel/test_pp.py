"""A pipeline gives the single-process run. Starting ranks is the cost, so one job makes several runs."""

import json
import random
from collections import Counter
from functools import cache

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel

import samerun
from samerun.tasks import image_classifier, language_model
from tests import toys
from tests.parallel import pipeline_toys
from tests.parallel.pipeline_toys import Layer, awkward_task, tied_task
from tests.runs import Recorder, Result, assert_same_run, assert_weights, make_trainer, on_layout, train

SCHEDULES = "1f1b", "gpipe", "interleaved", "zero-bubble"
RECIPE = {
    "duration": "3 steps",
    "schedule": {"name": "cosine", "warmup": "1 step"},
    "clip": {"value": 2.0},
    "ema": {"decay": 0.8},
}
# Adam and clipping both hide a gradient that is off by a constant factor; plain SGD does not.
SGD = {"duration": "2 steps", "optimizer": {"name": "momentum", "lr": 0.01, "weight_decay": 0.1}}


def on(schedule, **parallel):
    return {"parallel": {"pipeline_schedule": schedule, **parallel}}


def train_each(layout, *runs):
    """The results of (task, settings) pairs, on which all ranks must agree."""

    def run(task, settings):
        recorder = Recorder()
        trainer = make_trainer(task, [recorder], layout=layout, **settings)
        trainer.fit()
        ema = trainer.weights(ema=True) if trainer.config.ema else None
        return Result(trainer.step, trainer.weights(), ema, recorder.lines)

    first, *others = on_layout(layout, lambda: [run(*each) for each in runs])
    for other in others:
        for theirs, ours in zip(other, first, strict=True):
            assert_same_run(theirs, ours)
    return first


def assert_each_is_the_single_run(layout, *runs):
    for result, (task, settings) in zip(train_each(layout, *runs), runs, strict=True):
        assert_same_run(result, train(task, **settings), 1e-12)


@cache
def single_run():
    return train(tied_task(), **RECIPE)


@pytest.mark.parametrize(
    ("layout", "schedule"),
    [
        *(("pp=2", schedule) for schedule in SCHEDULES),
        *((layout, "1f1b") for layout in ("pp=3", "ddp=2,pp=2", "fsdp=2,pp=2", "fsdp=2,tp=2,pp=2")),
    ],
)
@pytest.mark.slow
def test_pipeline_gives_the_single_process_run_and_trades_checkpoints_with_it(layout, schedule, tmp_path):
    task, settings = tied_task(), RECIPE | on(schedule)
    train(task, run_dir=tmp_path, stop_after="1 step", **RECIPE)
    whole, _ = train_each(layout, (task, settings), (task, settings | {"run_dir": tmp_path, "stop_after": "2 steps"}))
    assert_same_run(whole, single_run(), 1e-12)
    assert_same_run(train(task, run_dir=tmp_path, **RECIPE), single_run(), 1e-12)


@pytest.mark.parametrize(
    ("layout", "schedules"),
    [("pp=1", ["zero-bubble"]), ("pp=2", SCHEDULES), ("pp=3", ["1f1b"]), ("fsdp=2,pp=2", ["zero-bubble"])],
)
@pytest.mark.slow
def test_changing_shapes_nested_states_and_draws_between_blocks(layout, schedules):
    assert_each_is_the_single_run(layout, *((awkward_task(), SGD | on(schedule)) for schedule in schedules))


@pytest.mark.parametrize("layout", ["ddp=2,pp=2", "fsdp=2,pp=2", "ddp=2,fsdp=2,pp=1"])
@pytest.mark.slow
def test_data_ranks_may_have_unequal_shares(layout):
    settings = SGD | {"batch": {"size": 10, "micro": 2}}
    assert_each_is_the_single_run(layout, (tied_task(), settings), (tied_task(), settings | on("interleaved")))


@pytest.mark.slow
def test_tp_and_fsdp_may_split_a_weight_that_two_stages_share():
    def plan(model):
        ends = {
            "embedding": ColwiseParallel(output_layouts=Replicate()),
            "head": RowwiseParallel(input_layouts=Replicate()),
        }
        return toys.tensor_plan(model) | ends

    settings = SGD | {"batch": {"size": 8, "micro": 2}}
    assert_each_is_the_single_run("fsdp=2,tp=2,pp=2", (tied_task(depth=2, tensor_plan=plan), settings))


@pytest.mark.slow
def test_fsdp_keeps_its_options_in_a_pipeline():
    task, settings = tied_task(), SGD | {"batch": {"size": 8, "micro": 2}}
    frozen = settings | {"optimizer": SGD["optimizer"] | {"train_only": ["blocks.3.*"]}}
    recomputed = settings | on("gpipe", activation_checkpointing=True, reshard_after_forward=False)
    assert_each_is_the_single_run("fsdp=2,pp=2", (task, frozen | on("interleaved")), (task, recomputed))
    halved = toys.batchnorm_task(0.2), settings | on("1f1b", param_dtype="bf16") | {"precision": "bf16"}
    assert_same_run(*train_each("fsdp=2,pp=2", halved), *train_each("fsdp=2", halved), 1e-12)


@pytest.mark.slow
def test_resumed_run_is_the_unbroken_one_bit_for_bit(tmp_path):
    task, settings = awkward_task(), RECIPE | on("zero-bubble") | {"precision": "fp32"}
    saved = settings | {"run_dir": tmp_path}
    unbroken, stopped, resumed = train_each(
        "pp=2", (task, settings), (task, saved | {"stop_after": "2 steps"}), (task, saved)
    )
    assert stopped.step == 2
    assert_same_run(resumed, unbroken)


def lopsided_model():
    """The first block's output is magnified, and its gradients with it."""
    blocks = [nn.Sequential(nn.Linear(5, 5, bias=False)) for _ in range(2)]
    with torch.no_grad():
        blocks[0][0].weight /= 15
        blocks[1][0].weight *= 15
    return nn.Sequential(*blocks)


def test_clipping_takes_one_norm_over_unequal_stages():
    task, model = toys.batchnorm_task(model=lopsided_model), toys.seeded(lopsided_model)
    inputs, targets = next(toys.whole_batches(task.train_data, 12, 1))
    nn.functional.cross_entropy(model(inputs), targets).backward()
    first, second = (block[0].weight.grad.norm().item() for block in model)
    assert first > 100 * second
    settings = SGD | {"clip": {"value": 0.1}, "data": {"shuffle": False}}
    (run,) = train_each("pp=2", (task, settings))
    assert run.lines[0]["grad_norm"] == pytest.approx((first**2 + second**2) ** 0.5, rel=1e-12)
    assert_same_run(run, train(task, **settings), 1e-12)


@pytest.mark.slow
def test_the_update_and_recomputation_work_as_everywhere():
    frozen = SGD | {"optimizer": SGD["optimizer"] | {"train_only": ["blocks.3.*", "norm.*"]}}
    poisoned = toys.points(24)
    poisoned.tensors[0][13] = torch.nan
    unshuffled = {"duration": "3 steps", "data": {"shuffle": False}, "ema": {"decay": 0.8}}
    assert_each_is_the_single_run(
        "pp=2",
        (tied_task(), SGD | {"clip": {"mode": "agc", "value": 0.01}}),
        (tied_task(), frozen),
        (tied_task(), frozen | on("zero-bubble") | {"optimizer": {"train_only": ["blocks.3.*"]}}),
        (tied_task(), SGD | on("1f1b", activation_checkpointing=True)),
        (tied_task(), SGD | on("zero-bubble", activation_checkpointing=0.5)),
        (toys.batchnorm_task(0.2, train_data=poisoned), SGD | unshuffled | {"batch": {"size": 12, "micro": 4}}),
    )


def test_mixed_precision_gives_the_single_process_run():
    # With no weight on two stages, the sums have the single process's order, but for the norm's.
    settings = SGD | {"batch": {"size": 12, "micro": 4}}
    runs = [(toys.batchnorm_task(0.2), settings | {"precision": precision}) for precision in ("bf16", "fp16")]
    for result, (task, settings) in zip(train_each("pp=2", *runs), runs, strict=True):
        assert not result.lines[1]["skipped"]
        assert_same_run(result, train(task, **settings), 1e-12)


@pytest.mark.slow
@pytest.mark.oldest
@pytest.mark.lengthy
def test_compiled_run_is_the_same_run():
    (run,) = train_each("pp=2", (tied_task(), RECIPE | {"compile": True}))
    assert_same_run(run, single_run(), 1e-12)


@pytest.mark.parametrize("layout", ["pp=2", "tp=2,pp=2"])
@pytest.mark.slow
def test_built_in_gpt_packed_and_with_changing_shapes(layout, tmp_path):
    generator, path = random.Random(0), tmp_path / "data.jsonl"
    texts = ["".join(generator.choices("abcdefg ", k=generator.randrange(2, 15))) for _ in range(60)]
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    shape = {"context": 16, "width": 8, "depth": 2, "heads": 2, "dropout": 0.1, "val_share": 0.1}
    packed, padded = (language_model.make_task(data=path, packing=packing, **shape) for packing in (True, False))
    settings = SGD | {"batch": {"size": 6, "micro": 2}}
    assert_each_is_the_single_run(layout, (packed, settings), (padded, settings | on("zero-bubble", pipeline_chunks=1)))


@pytest.mark.parametrize("layout", ["pp=2", "fsdp=2,pp=2"])
@pytest.mark.slow
def test_timms_vision_transformer(layout, tmp_path):
    pixels = np.random.default_rng(0).integers(256, size=(15, 8, 8, 3), dtype=np.uint8)
    for number, image in enumerate(pixels):
        (folder := tmp_path / "abc"[number % 3]).mkdir(exist_ok=True)
        Image.fromarray(image).save(folder / f"{number}.png")
    shape = {"patch_size": 4, "embed_dim": 8, "depth": 2, "num_heads": 2, "drop_path_rate": 0.3, "drop_rate": 0.1}
    task = image_classifier.make_task(
        data=tmp_path, val_share=0.2, model="vit_tiny_patch16_224", model_args=shape, image_size=8
    )
    assert_each_is_the_single_run(layout, (task, SGD | {"batch": {"size": 8, "micro": 2}}))


class Watcher(samerun.Hook):
    def __init__(self):
        self.calls, self.totals = Counter(), {}

    def before_forward(self, event):
        self.calls["before_forward", event.micro_batch] += 1

    def after_loss(self, event):
        self.calls["after_loss", event.micro_batch] += event.output is not None

    def after_backward(self, event):
        self.calls["after_backward", event.micro_batch] += 1
        self.totals[event.micro_batch] = event.terms["loss"].total.item()


class Counting(nn.Identity):
    """Counts its training forwards in a buffer, and in extra state."""

    def __init__(self):
        super().__init__()
        self.register_buffer("seen", torch.zeros((), dtype=torch.int64))
        self.calls = 0

    def forward(self, hidden):
        self.seen += 1
        self.calls += self.training
        return hidden

    def get_extra_state(self):
        return torch.tensor(self.calls)

    def set_extra_state(self, state):
        self.calls = int(state)


def test_a_rank_holds_only_its_stage_and_fillers_reach_no_hook_or_buffer():
    def run(layout):
        watcher = Watcher()
        settings = {"duration": "1 step", "batch": {"size": 20, "micro": 4}, "buffers": "first-rank"}
        trainer = make_trainer(task, [watcher], layout=layout, **settings)
        trainer.fit()
        held = {
            name.split(".")[0] for name, tensor in trainer._placed.model.module.named_parameters() if not tensor.is_meta
        }
        return watcher, held, trainer.weights()

    task = toys.batchnorm_task(model=lambda: toys.batchnorm_model().append(Counting()))
    single, _, _ = run("single")
    for rank, (watcher, held, weights) in enumerate(on_layout("fsdp=2,pp=2", lambda: run("fsdp=2,pp=2"))):
        stage, data_rank = divmod(rank, 2)
        mine = [[0, 1, 2], [3, 4]][data_rank]
        points = ["before_forward", "after_backward", *["after_loss"] * stage]
        assert watcher.calls == {(point, index): 1 for point in points for index in mine}
        assert watcher.totals == pytest.approx({index: single.totals[index] for index in mine}, rel=1e-12)
        assert held == [{"0", "1"}, {"2", "3"}][stage]
        assert weights["1.1.num_batches_tracked"] == weights["4.seen"] == 3
        assert weights["4._extra_state"] == (len(mine) if stage else 3)  # the first stage is given data rank 0's


def test_evaluation_alone_needs_one_micro_batch_a_process():
    def run(layout):
        trainer = make_trainer(awkward_task(), layout=layout, batch={"size": 8, "micro": 4})
        return trainer.evaluate(), trainer.weights()

    scores, weights = run("single")
    for theirs, their_weights in on_layout("pp=2", lambda: run("pp=2")):
        assert theirs == pytest.approx(scores, rel=1e-13)
        assert_weights(their_weights, weights)


def test_what_cannot_run_is_refused_with_a_remedy():
    def borrowing_layers(model):
        def score(_, hidden, batch):
            return pipeline_toys.token_loss((hidden @ model.embedding.weight.T).transpose(1, 2), batch[1])

        return [*pipeline_toys.tied_layers(model)[:-1], Layer(score)]

    def counting_twice():
        counting, model = Counting(), toys.batchnorm_model()
        return nn.Sequential(counting, *model, counting, counting)

    def refused(message, task, call=lambda trainer: None, **settings):
        with pytest.raises(samerun.InputError, match=message):
            call(make_trainer(task, layout="pp=2", **settings))

    def run():
        refused("needs Task.layers.*TiedModel is no plain", toys.tied_task())
        refused("makes 2 stages.*has 1.\nSet pp to 1 or less", tied_task(blocks=lambda model: model.blocks[:1]))
        refused("Set pp to 1 or less or parallel.pipeline_chunks to 1", tied_task(depth=3), **on("interleaved"))
        refused("which is not the model's", tied_task(layers=lambda model: [nn.Linear(1, 1)]))
        refused("only its own stages", tied_task(), lambda trainer: trainer.inference().__enter__())
        refused("changes 0.seen", toys.batchnorm_task(model=counting_twice), samerun.Trainer.fit)

    on_layout("pp=2", run)
    with pytest.raises(samerun.InputError, match="only another stage's rank holds"):
        train(tied_task(layers=borrowing_layers), "pp=2")


@pytest.mark.slow
@pytest.mark.oldest
def test_zero_bubble_runs_with_a_part_that_the_model_compiles_itself():
    """As flex attention is. Compiled code may overwrite what it has saved, and so allow only one backward pass."""

    def task(squash):
        def layers(model):
            first, *rest = pipeline_toys.tied_layers(model)
            return [first, *(part for layer in rest for part in (pipeline_toys.Layer(squash), layer))]

        return pipeline_toys.tied_task(layers=layers, loss=pipeline_toys.chained(layers), val_data=None)

    def plain(_self, hidden, _batch):
        return (hidden @ hidden.mT).softmax(-1) @ hidden

    def compiled(_self, hidden, _batch):
        return torch.compile(plain, backend="aot_eager")(None, hidden, None)

    settings = {"duration": "2 steps", "parallel": {"pipeline_schedule": "zero-bubble"}}
    assert_same_run(train(task(compiled), "pp=2", **settings), train(task(plain), **settings), 1e-12)
