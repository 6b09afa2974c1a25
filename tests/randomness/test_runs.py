"""With `randomness: sample`, published models give one run for any micro-batch size, on any layout."""

import random
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import PrepareModuleOutput, SequenceParallel
from torch.nn import functional

import samerun
from examples import diffusion
from tests import toys
from tests.methods.subjects import Clip, Gan
from tests.parallel import pipeline_toys
from tests.runs import assert_same_run, make_trainer, train

SETTINGS = {"randomness": "sample", "duration": "4 steps", "optimizer": {"name": "sgd", "lr": 0.05}}


def vit():
    from timm.models.vision_transformer import VisionTransformer

    from samerun.tasks.image_classifier.model import layers

    def criterion(logits, labels):
        return functional.cross_entropy(logits, labels)

    rates = dict.fromkeys(["drop_rate", "pos_drop_rate", "proj_drop_rate", "attn_drop_rate", "drop_path_rate"], 0.2)
    images = torch.randn(21, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    data = torch.utils.data.TensorDataset(images, torch.arange(21) % 3)
    return samerun.Task(
        model=lambda: VisionTransformer(8, 4, num_classes=3, embed_dim=8, depth=3, num_heads=2, **rates),
        train_data=data,
        criterion=criterion,
        layers=lambda model: layers(model, criterion),
    )


def gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    def loss(model, batch):  # Transformers' own is in float32
        return pipeline_toys.token_loss(model(batch[0]).logits.mT, batch[1])

    def embed(self, _, batch):
        return self.drop(self.wte(batch[0]) + self.wpe.weight[: toys.LENGTH])

    def score(self, hidden, batch):
        return pipeline_toys.token_loss(self.head(self.norm(hidden)).mT, batch[1])

    def layers(model):
        body, layer = model.transformer, pipeline_toys.Layer
        return [
            layer(embed, wte=body.wte, wpe=body.wpe, drop=body.drop),
            *(layer(lambda self, hidden, _: self.block(hidden), block=block) for block in body.h),
            layer(score, norm=body.ln_f, head=model.lm_head),
        ]

    sizes = {"vocab_size": toys.VOCABULARY, "n_positions": 16, "n_embd": 8, "n_layer": 2, "n_head": 2}
    config = GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, use_cache=False)
    assert min(config.attn_pdrop, config.resid_pdrop, config.embd_pdrop) > 0
    return samerun.Task(model=lambda: GPT2LMHeadModel(config), train_data=toys.Sequences(21), loss=loss, layers=layers)


def denoiser():
    torch.manual_seed(0)
    return replace(diffusion.make_task(8), val_data=diffusion.ring(21))


@cache
def reference(make):
    return run(make(), 16)


def run(task, micro, layout="single", **settings):
    return train(task, layout, **SETTINGS | {"batch": {"size": 16, "micro": micro}} | settings)


CASES = [(make, layout) for make in (vit, gpt2, denoiser) for layout in ("single", "ddp=2", "fsdp=2", "pp=2")][:-1]


@pytest.mark.parametrize(
    ("make", "layout"), [pytest.param(*case, marks=[pytest.mark.slow] * (case != (vit, "single"))) for case in CASES]
)
def test_one_run_for_any_size_and_across_a_resume_that_changes_both(make, layout, tmp_path):
    for micro in (1, 2, 8) if layout == "single" else (2,):
        assert_same_run(run(make(), micro, layout), reference(make), 1e-12)
    run(make(), 1, run_dir=tmp_path, stop_after="2 steps")
    assert_same_run(run(make(), 8, layout, run_dir=tmp_path), reference(make), 1e-12)


@pytest.mark.parametrize("make", [vit, gpt2, denoiser])
def test_without_it_the_size_changes_the_run(make):
    with pytest.raises(AssertionError):
        assert_same_run(*(run(make(), micro, randomness="micro-batch") for micro in (8, 16)), 1e-4)


def toy():
    return toys.tied_task(randomness=True, depth=4, layers=pipeline_toys.tied_layers)


@pytest.mark.parametrize(
    ("layout", "changes"),
    [
        ("single", {"parallel": {"activation_checkpointing": True}}),
        ("pp=2", {"parallel": {"activation_checkpointing": True, "pipeline_schedule": "interleaved"}}),
        ("pp=2", {"parallel": {"pipeline_schedule": "zero-bubble"}}),
        ("tp=2", {}),
        ("fsdp=2", {"parallel": {"activation_checkpointing": True}, "compile": True}),
    ],
)
@pytest.mark.slow
def test_recomputing_compiling_and_splitting_keep_the_run(layout, changes):
    assert_same_run(run(toy(), 2, layout, **changes), reference(toy), 1e-12)


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["fsdp=2", "deepspeed=2"])
def test_in_bf16_sizes_differ_by_rounding_alone(layout):
    start = make_trainer(toy(), precision="bf16").weights()
    one, other = run(toy(), 8, precision="bf16"), run(toy(), 2, layout, precision="bf16")
    for name, weight in one.weights.items():
        assert (other.weights[name] - weight).norm() < 2**-5 * (weight - start[name]).norm()


def test_dropout_of_a_dtensor_that_tp_splits_has_the_masks_of_one_process():
    def model():
        return nn.Sequential(
            nn.Embedding(toys.VOCABULARY, 6), nn.Dropout(0.3), nn.Identity(), nn.Linear(6, toys.VOCABULARY)
        )

    def plan(_):
        split = PrepareModuleOutput(output_layouts=Replicate(), desired_output_layouts=Shard(1))
        joined = PrepareModuleOutput(output_layouts=Shard(1), desired_output_layouts=Replicate())
        return {"0": split, "1": SequenceParallel(), "2": joined}

    def loss(model, batch):
        return pipeline_toys.token_loss(model(batch[0][:, :8]).mT, batch[1][:, :8])

    task = toys.tied_task(model=model, loss=loss, tensor_plan=plan)
    assert_same_run(run(task, 2, "tp=2"), run(task, 8), 1e-12)


@pytest.mark.parametrize("kind", ["transformer", "lstm"])
def test_pytorchs_modules_that_put_the_batch_second_keep_the_run(kind):
    def model():
        return nn.Transformer(4, 2, 1, 1, 8, 0.2) if kind == "transformer" else nn.LSTM(4, 4, 2, True, True, 0.2)

    def loss(model, batch):
        output = model(*[batch.transpose(0, 1)] * 2) if kind == "transformer" else model(batch)[0]
        return output.sin().mean()

    task = samerun.Task(model=model, train_data=list(torch.randn(21, 8, 4)), loss=loss)
    whole = run(task, 16)
    for micro in (1, 2, 8):
        assert_same_run(run(task, micro), whole, 1e-12)


@pytest.mark.parametrize("dropout", [0.0, 0.2])
def test_padding_to_the_longest_row_is_named_if_there_is_dropout(dropout, recwarn):
    task = samerun.Task(
        model=lambda: nn.Sequential(nn.Linear(3, 3), nn.Dropout(dropout)),
        train_data=[torch.ones(length, 3) for length in range(1, 22)],
        collate=lambda rows: nn.utils.rnn.pad_sequence(rows, batch_first=True),
        loss=lambda model, batch: model(batch).square().mean(),
    )
    run(task, 4)
    assert sum("padded to its longest row" in str(warning.message) for warning in recwarn) == bool(dropout)


@pytest.mark.parametrize("subject", [Gan, Clip])
def test_phases_and_whole_batch_losses_keep_the_run(subject):
    assert_same_run(run(subject.task(dropout=0.2), 2), run(subject.task(dropout=0.2), 8), 1e-12)


def test_scalars_from_torch_and_from_random_are_shared():
    def loss(model, batch):
        return model(batch[0]).square().mean() * (torch.rand(()) + random.random())

    task = toys.tied_task(loss=loss)
    assert_same_run(run(task, 1), run(task, 8), 1e-12)


def test_draws_that_cannot_be_made_by_sample_stay_independent_and_are_named():
    seen = []

    def loss(model, batch):
        seen.append(np.random.rand())
        return samerun.Mean(model(batch[0]).square().sum(), len(batch[0]))

    with pytest.warns(UserWarning, match="draws numbers from numpy.random"):
        run(toys.tied_task(loss=loss, val_data=None), 4)
    assert len(set(seen)) == len(seen) == 16

    def collate(samples):
        return torch.utils.data.default_collate(random.sample(samples, len(samples)))

    with pytest.warns(UserWarning, match="collate draws random numbers"):
        run(toys.tied_task(collate=collate), 4)


@pytest.mark.parametrize(
    ("task", "first", "changed"),
    [
        (toy(), {"randomness": "micro-batch"}, "randomness"),
        (toys.batchnorm_task(), {}, "BatchNorm's batch.micro: 2 -> 4"),
    ],
)
def test_a_resume_that_would_be_another_run_is_refused(task, first, changed, tmp_path):
    run(task, 2, run_dir=tmp_path, stop_after="1 step", **first)
    with pytest.raises(samerun.InputError, match=changed):
        run(task, 4, run_dir=tmp_path)
