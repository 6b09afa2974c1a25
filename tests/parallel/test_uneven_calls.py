"""Under fsdp, ranks may call different blocks, and the user's model shows no sign of being sharded."""

from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

import samerun
from samerun.parallel.call_order import merged
from tests import toys
from tests.parallel import test_activation_checkpointing as tiny
from tests.runs import assert_same_run, assert_weights, make_trainer, on_layout, train

SETTINGS = {
    "duration": "5 steps",
    "batch": {"size": 12, "micro": 2},
    "optimizer": {"name": "momentum", "lr": 0.05, "weight_decay": 0.1},
    "data": {"shuffle": False},
}


class Routed(nn.Module):
    """The first sample of a micro-batch says which blocks it goes through."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(5, 5), nn.Tanh()) for _ in range(4))
        self.head, self.calls = nn.Linear(5, 3), 0


def routed_loss(call, model, batch):
    hidden, targets, routes = batch
    blocks = [model.blocks[number] for number in routes[0].tolist() if number >= 0]
    scores = model.head(call(blocks, hidden.clone().requires_grad_()))
    return samerun.Mean(nn.functional.cross_entropy(scores, targets, reduction="sum"), len(targets))


def in_turn(blocks, hidden, call=lambda block, hidden: block(hidden)):
    for block in blocks:
        hidden = call(block, hidden)
    return hidden


CALLS = {
    "plain": in_turn,
    "checkpoints": partial(in_turn, call=partial(checkpoint, use_reentrant=False)),
    "reentrant checkpoints": partial(in_turn, call=partial(checkpoint, use_reentrant=True)),
    "one checkpoint": partial(checkpoint, in_turn, use_reentrant=False),
    "one reentrant checkpoint": partial(checkpoint, in_turn, use_reentrant=True),
}


def routed_data(calm_steps):
    """After `calm_steps` the routes are random: any order, with repeats, and some empty."""
    routes = torch.randint(-2, 4, (60, 3), generator=torch.Generator().manual_seed(1))
    routes[: 12 * calm_steps] = torch.tensor([0, 1, -1])
    return torch.utils.data.TensorDataset(*toys.points(60).tensors, routes)


def plain_weights(task):
    model = toys.seeded(task.model)
    optimizer = torch.optim.SGD(toys.decay_groups(model, 0.1), lr=0.05, momentum=0.9)
    for index, (inputs, *others) in enumerate(torch.utils.data.DataLoader(task.train_data, batch_size=2)):
        (task.loss(model, (inputs.double(), *others)).total / 12).backward()
        if index % 6 == 5:
            optimizer.step()
            optimizer.zero_grad()
    return model.state_dict()


def routed_task(call="plain", calm_steps=0):
    data = routed_data(calm_steps)
    return samerun.Task(model=Routed, train_data=data, val_data=data, loss=partial(routed_loss, CALLS[call]))


@pytest.mark.parametrize("calm_steps", [0, 3])
@pytest.mark.parametrize(("layout", "call"), [*(("fsdp=2", call) for call in CALLS), ("ddp=2,fsdp=2", "plain")])
def test_ranks_that_call_different_blocks_give_the_weights_of_a_plain_loop(layout, call, calm_steps):
    task = routed_task(call, calm_steps)
    assert_weights(train(task, layout, **SETTINGS).weights, plain_weights(task), 1e-12)


@pytest.mark.parametrize(
    ("layout", "changes"),
    [
        ("fsdp=2", {"parallel": {"activation_checkpointing": True}}),
        ("fsdp=2", {"parallel": {"reshard_after_forward": False}}),
        ("deepspeed=2", {"parallel": {"deepspeed_stage": 3}, "precision": "fp32"}),
    ],
)
def test_so_they_do_with_other_settings(layout, changes):
    task, tolerance = routed_task(calm_steps=2), 1e-6 if "precision" in changes else 1e-12
    assert_same_run(train(task, layout, **SETTINGS | changes), train(task, **SETTINGS | changes), tolerance)


@pytest.mark.parametrize("layout", ["fsdp=2", "fsdp=3"])
def test_under_exact_in_bf16_they_give_identical_bits_also_after_a_resume(layout, tmp_path):
    task, exact = routed_task(calm_steps=2), SETTINGS | {"exact": True, "precision": "bf16"}
    train(task, layout, run_dir=tmp_path, stop_after="3 steps", **exact)
    assert_same_run(train(task, layout, run_dir=tmp_path, **exact), train(task, **exact))


def test_a_resume_gives_the_bits_of_the_unbroken_run(tmp_path):
    task, rounded = routed_task(), SETTINGS | {"precision": "bf16"}
    train(task, "fsdp=2", run_dir=tmp_path, stop_after="3 steps", **rounded)
    assert_same_run(train(task, "fsdp=2", run_dir=tmp_path, **rounded), train(task, "fsdp=2", **rounded))


def test_with_param_dtype_a_parameter_may_lack_a_gradient():
    def build():
        model = Routed()
        model.unused, model.blocks[0].unused = nn.Parameter(torch.ones(4)), nn.Parameter(torch.ones(4))
        return model

    task, settings = replace(routed_task(), model=build), SETTINGS | {"precision": "fp32"}
    run = train(task, "fsdp=2", parallel={"param_dtype": "bf16"}, **settings)
    assert_weights(run.weights, train(task, **settings).weights, 5e-3)
    assert run.weights["unused"].tolist() == run.weights["blocks.0.unused"].tolist() == [1] * 4


def test_passes_that_are_run_again_leave_no_trace():
    def counting_loss(model, batch):
        model.calls += 1
        return routed_loss(CALLS["plain"], model, batch)

    def calls():
        task = samerun.Task(model=Routed, train_data=routed_data(calm_steps=2), loss=counting_loss)
        (trainer := make_trainer(task, layout="fsdp=2", **SETTINGS)).fit()
        with trainer.inference() as model:
            return model.calls

    assert on_layout("fsdp=2", calls) == [5 * 3] * 2


def test_a_whole_batch_loss_may_call_different_blocks():
    def embed(model, batch):
        hidden = batch[0]
        for number in batch[2][0].tolist():
            hidden = hidden if number < 0 else model.blocks[number](hidden)
        return model.head(hidden)

    task = samerun.Task(
        model=Routed, train_data=routed_data(2), embed=embed, batch_loss=lambda _, z: (z @ z.T).logsumexp(1).mean()
    )
    for micro in (2, 6):
        batch = {"batch": {"size": 12, "micro": micro}}
        assert_same_run(train(task, "fsdp=2", **SETTINGS | batch), train(task, **SETTINGS | batch), 1e-12)


def speech_model(kind):
    import transformers as t

    if kind == "whisper":
        config = tiny.build("whisper").config
        config.update({"encoder_layerdrop": 0.5, "decoder_layerdrop": 0.4, "use_cache": False})
        return t.WhisperForConditionalGeneration(config)
    convolutions = {"conv_dim": [8], "conv_stride": [2], "conv_kernel": [3], "num_conv_pos_embeddings": 4}
    return t.Wav2Vec2ForSequenceClassification(
        t.Wav2Vec2Config(
            layerdrop=0.5, mask_time_prob=0, num_conv_pos_embedding_groups=2, **convolutions, **tiny.LAYERS
        )
    )


@pytest.mark.parametrize("kind", ["wav2vec2", "whisper"])
def test_layerdrop_gives_the_run_of_single(kind):
    def loss(model, batch):
        return samerun.Mean(model(**batch).loss, 1)

    sounds = [{"input_values": sound, "labels": int(sound[0] > 0)} for sound in toys.points(40).tensors[0].view(10, 20)]
    data = list(tiny.samples(kind)) if kind == "whisper" else sounds
    task = samerun.Task(model=partial(speech_model, kind), train_data=data, loss=loss)
    assert_same_run(train(task, "fsdp=2", **SETTINGS), train(task, **SETTINGS), 1e-10)


def test_llava_with_rows_that_lack_an_image_trains_as_in_a_plain_loop():
    def loss(model, batch):
        has_image = (batch["input_ids"] == tiny.IMAGE_TOKEN).any(1)
        images = batch["pixel_values"][has_image] if has_image.any() else None
        return samerun.Mean(model(**batch | {"pixel_values": images}).loss, 1)

    data = list(tiny.samples("llava"))
    for number in (0, 1, 2, 6, 7):
        data[number]["input_ids"][1] = 3
    task = samerun.Task(model=partial(tiny.build, "llava"), train_data=data, loss=loss)
    expected = tiny.plain_weights(toys.seeded(task.model), data, loss)
    assert_weights(train(task, "fsdp=2", **tiny.SETTINGS | {"parallel": {}}).weights, expected, 1e-12)


def test_a_model_generates_on_one_rank_or_an_odd_count_and_saves_itself(tmp_path):
    import transformers

    data = list(tiny.samples("llama"))
    prompts = [sample["input_ids"] for sample in data[:5]]

    def generate(model, tokens):
        return model.generate(tokens, max_new_tokens=3, min_new_tokens=3, do_sample=False)

    def run():
        task = samerun.Task(model=partial(tiny.build, "llama"), train_data=data, loss=tiny.transformers_loss)
        (trainer := make_trainer(task, layout="fsdp=2", **tiny.SETTINGS)).fit()
        predicted, alone = trainer.predict(prompts, generate), None
        with trainer.inference() as model:
            if dist.get_rank() == 0:
                alone = generate(model, torch.stack(prompts))
                model.save_pretrained(tmp_path)
        return predicted, alone, trainer.weights()

    predicted, alone, weights = on_layout("fsdp=2", run)[0]
    saved = transformers.LlamaForCausalLM.from_pretrained(tmp_path, dtype=torch.float64)
    assert_weights(saved.state_dict(), weights)
    assert torch.equal(alone, expected := generate(saved, torch.stack(prompts)))
    assert torch.equal(torch.cat(list(predicted)), expected)


def test_the_model_has_no_mark_or_hook_of_fully_shard():
    def marks(model):
        return [(type(m), vars(m).keys() - {"forward"}, len(m._forward_pre_hooks)) for m in model.modules()]

    def run():
        seen = []

        def loss(model, batch):
            seen.append(marks(model))
            return routed_loss(CALLS["plain"], model, batch)

        task = samerun.Task(model=Routed, train_data=routed_data(5), loss=loss)
        make_trainer(task, layout="fsdp=2", **SETTINGS).fit()
        return seen[-1] == marks(Routed())

    assert all(on_layout("fsdp=2", run))


@settings(derandomize=True, deadline=None)
@given(*[st.lists(st.integers(0, 5), max_size=12)] * 2)
def test_a_merged_schedule_has_the_calls_of_both_in_their_order(one, other):
    both = merged(one, other)
    for calls in (one, other):
        remaining = iter(both)
        assert all(call in remaining for call in calls)
    assert len(both) <= len(one) + len(other)
    assert merged(both, one) == merged(both, other) == both
