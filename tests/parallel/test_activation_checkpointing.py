"""A recomputed block sees its arguments as its first pass did, and leaves them as they are."""

import gc
import signal
import weakref
from collections import UserDict, deque
from dataclasses import dataclass, field
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import samerun
from samerun.errors import InputError
from tests import toys
from tests.runs import assert_weights, make_trainer, train

STEPS, SIZE, LR = 2, 4, 0.5
SETTINGS = {
    "duration": f"{STEPS} steps",
    "batch": {"size": SIZE, "micro": 2},
    "optimizer": {"name": "momentum", "lr": LR},
    "data": {"shuffle": False},
    "parallel": {"activation_checkpointing": True},
}
LAYERS = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
IMAGE_TOKEN = 19


def build(kind):
    import transformers as t

    text = t.LlamaConfig(vocab_size=20, **LAYERS)
    if kind == "llama":
        return t.LlamaForCausalLM(text)
    if kind == "llava":
        vision = t.CLIPVisionConfig(image_size=8, patch_size=8, **LAYERS)
        return t.LlavaForConditionalGeneration(
            t.LlavaConfig(vision_config=vision, text_config=text, image_token_index=IMAGE_TOKEN)
        )
    ids = {"vocab_size": 20, "d_model": 16, "pad_token_id": 0, "eos_token_id": 1, "decoder_start_token_id": 2}
    if kind == "t5":
        return t.T5ForConditionalGeneration(
            t.T5Config(d_kv=8, d_ff=24, num_layers=2, num_heads=2, dropout_rate=0.0, **ids)
        )
    sizes = {"layers": 2, "attention_heads": 2, "ffn_dim": 24}
    sizes = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()}
    return t.WhisperForConditionalGeneration(
        t.WhisperConfig(num_mel_bins=4, max_source_positions=5, bos_token_id=1, **ids, **sizes)
    )


def samples(kind):
    generator = torch.Generator().manual_seed(0)
    for number in range(STEPS * SIZE):
        tokens, labels = torch.randint(3, IMAGE_TOKEN, (2, 6), generator=generator)
        sample = {"input_ids": tokens, "attention_mask": (torch.arange(6) < 6 - number % 3).long(), "labels": labels}
        if kind == "llava":
            tokens[1] = IMAGE_TOKEN
            sample["pixel_values"] = torch.randn(3, 8, 8, generator=generator)
        if kind == "whisper":
            sample = {"input_features": torch.randn(4, 10, generator=generator), "labels": labels}
        yield sample


def transformers_loss(model, batch):
    output = model(**batch)
    assert output.past_key_values.get_seq_length() == 6
    return samerun.Mean(output.loss, 1)


def plain_weights(model, data, loss, autocast=False):
    optimizer, dtype = torch.optim.SGD(model.parameters(), lr=LR, momentum=0.9), next(model.parameters()).dtype
    for index, batch in enumerate(torch.utils.data.DataLoader(data, batch_size=2)):
        batch = {name: value.to(dtype) if value.is_floating_point() else value for name, value in batch.items()}
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            value = loss(model, batch).total
        (value / 2).backward()
        if index % 2:
            optimizer.step()
            optimizer.zero_grad()
    return model.state_dict()


@pytest.mark.parametrize("layout", ["single", "fsdp=2"])
@pytest.mark.parametrize("kind", ["llama", "llava", "t5", "whisper"])
def test_a_model_that_fills_a_kv_cache_trains_as_in_a_plain_loop(kind, layout):
    data = list(samples(kind))
    task = samerun.Task(model=lambda: build(kind), train_data=data, loss=transformers_loss)
    expected = plain_weights(toys.seeded(lambda: build(kind)), data, transformers_loss)
    assert_weights(train(task, layout, **SETTINGS).weights, expected, 1e-12)


def test_a_kv_cache_in_bf16_trains_as_in_a_plain_loop():
    data = list(samples("t5"))
    task = samerun.Task(model=lambda: build("t5"), train_data=data, loss=transformers_loss)
    expected = plain_weights(toys.seeded(lambda: build("t5")).float(), data, transformers_loss, autocast=True)
    assert_weights(train(task, precision="bf16", **SETTINGS).weights, expected, 1e-6)


@dataclass
class Memory:
    outputs: list = field(default_factory=list)
    constants: tuple = (torch.float32, torch.strided, torch.device("cpu"), signal.SIGINT, print, nn.Linear)


@dataclass(slots=True)
class Slotted:
    outputs: list = field(default_factory=list)


class Mode:
    pass


DOUBLED = Mode()
HOLDERS = {
    "list": (list, lambda held: held),
    "deque in a tuple": (lambda: (deque(),), lambda held: held[0]),
    "dict": (dict, lambda held: held.setdefault("outputs", [])),
    "UserDict": (UserDict, lambda held: held.setdefault("outputs", [])),
    "namespace": (SimpleNamespace, lambda held: vars(held).setdefault("outputs", [])),
    "object": (Memory, lambda held: held.outputs),
    "slots": (Slotted, lambda held: held.outputs),
}


class DenseBlock(nn.Module):
    def __init__(self, outputs_of):
        super().__init__()
        self.linear, self.outputs_of = nn.Linear(5, 5), outputs_of

    def forward(self, held, *, hidden, calls, mode):
        outputs = self.outputs_of(held)
        calls += 1
        outputs.append(self.linear(hidden + sum(outputs)) * calls.flatten()[0].item() * (2 if mode is DOUBLED else 1))
        return outputs[-1].tanh()


class DenseModel(nn.Module):
    def __init__(self, holder, counters=1):
        super().__init__()
        self.holder, self.counters = holder, counters
        self.blocks = nn.ModuleList(DenseBlock(HOLDERS[holder][1]) for _ in range(3))

    def forward(self, hidden):
        held, calls = HOLDERS[self.holder][0](), torch.zeros(self.counters)
        for block in self.blocks:
            hidden = block(held, hidden=hidden, calls=calls, mode=DOUBLED)
        return hidden, held, calls


POINTS = [{"inputs": inputs} for inputs, _ in toys.points(STEPS * SIZE)]


def dense_loss(model, batch):
    return samerun.Mean(model(batch["inputs"])[0].square().mean(), 1)


@pytest.mark.parametrize("holder", HOLDERS)
def test_blocks_may_change_their_arguments(holder):
    passed = []

    def loss(model, batch):
        hidden, held, calls = model(batch["inputs"])
        passed.append((held, calls))
        return samerun.Mean(hidden.square().mean(), 1)

    task = samerun.Task(model=lambda: DenseModel(holder), train_data=POINTS, loss=loss)
    expected = plain_weights(toys.seeded(lambda: DenseModel(holder)), POINTS, dense_loss)
    assert_weights(train(task, **SETTINGS).weights, expected, 1e-12)
    assert {(len(HOLDERS[holder][1](held)), calls.item()) for held, calls in passed} == {(3, 3)}


def test_an_object_that_is_gone_by_the_backward_pass_is_made_again():
    task = samerun.Task(model=lambda: DenseModel("object"), train_data=POINTS, loss=dense_loss)
    expected = plain_weights(toys.seeded(lambda: DenseModel("object")), POINTS, dense_loss)
    assert_weights(train(task, **SETTINGS).weights, expected, 1e-12)


def test_a_forward_without_a_backward_pass_frees_its_cache():
    outputs = []

    def loss(model, batch):
        outputs.extend(map(weakref.ref, model(batch["inputs"])[1].outputs))
        return dense_loss(model, batch)

    train(samerun.Task(model=lambda: DenseModel("object"), train_data=POINTS, loss=loss), **SETTINGS)
    gc.collect()
    assert outputs
    assert not [output for output in outputs if output() is not None]


def test_a_large_argument_that_is_changed_in_place_is_refused():
    class Block(DenseBlock):
        def forward(self, held, *, hidden, calls, mode):
            return super().forward(held, hidden=hidden, calls=calls[0], mode=mode)

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks = nn.ModuleList(Block(lambda held: held) for _ in range(2))

        def forward(self, hidden):
            held, calls = [], [torch.zeros(2**15)]
            for block in self.blocks:
                hidden = block(held, hidden=hidden, calls=calls, mode=None)
            return (hidden,)

    with pytest.raises(InputError, match="changed in place"):
        make_trainer(samerun.Task(model=Model, train_data=POINTS, loss=dense_loss), **SETTINGS).fit()
