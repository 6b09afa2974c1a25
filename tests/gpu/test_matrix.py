"""The promise in one table: on every layout and in every precision, each tensor changes as in a plain PyTorch loop.

It trains with SGD, as Adam and clipping hide a wrong gradient, and with a step's scalars in tensors, as on a GPU.
"""

import traceback
from functools import cache
from importlib.util import find_spec

import pytest
import torch
from torch import nn

from samerun.config.layout import ParallelDims
from tests import toys
from tests.gpu import DEVICE
from tests.parallel.pipeline_toys import Layer, chained, token_loss
from tests.ranks import on_kept_ranks, on_ranks
from tests.runs import make_trainer, tensor_scalars
from tests.verify.subjects import lose_last_gradients

LAYOUTS = {
    **{layout: (layout, {}) for layout in ("single", "ddp=2", "zero=2", "fsdp=2", "tp=2", "pp=2")},
    **{layout: (layout, {}) for layout in ("ddp=2,zero=2", "ddp=2,fsdp=2", "fsdp=2,tp=2", "fsdp=2,pp=2", "tp=2,pp=2")},
    **{layout: (layout, {}) for layout in ("zero=2,tp=2", "zero=2,pp=2")},
    "fsdp=2 recomputed": ("fsdp=2", {"activation_checkpointing": True}),
    "fsdp=2 kept whole": ("fsdp=2", {"reshard_after_forward": False}),
    "fsdp=2 offloaded": ("fsdp=2", {"cpu_offload": True}),
    "pp=2 zero-bubble": ("pp=2", {"pipeline_schedule": "zero-bubble"}),
    **{f"deepspeed=2 stage {stage}": ("deepspeed=2", {"deepspeed_stage": stage}) for stage in (1, 2, 3)},
}
DTYPES = {"fp64": None, "bf16": torch.bfloat16, "fp16": torch.float16, "own autocast": torch.bfloat16}
TOLERANCES = {"fp64": 1e-11, "bf16": 2**-5, "fp16": 2**-8, "own autocast": 2**-5}
"""As shares of a tensor's change: four times the precision of the 16-bit types."""
STEPS, BATCH, MICRO, LR = 3, 8, 2, 0.05
LOSS_FACTOR = 2**16 / (BATCH * toys.LENGTH)


def build():
    model = toys.TiedModel(depth=4)
    nn.init.normal_(model.embedding.weight, std=0.3)
    return model


def layers(model, own_autocast=False):
    """Each block runs without gradients first, as for a target or a sample."""

    def run(self, hidden, _):
        with torch.autocast(DEVICE, torch.bfloat16) if own_autocast else torch.enable_grad():
            with torch.no_grad():
                target = self.block(hidden)
            return self.block(hidden) + 0.1 * target

    def score(self, hidden, batch):
        return token_loss(0.3 * self.head(self.norm(hidden)).mT, batch[1])

    return [
        Layer(lambda self, _, batch: self.embedding(batch[0]), embedding=model.embedding),
        *(Layer(run, block=block) for block in model.blocks),
        Layer(score, norm=model.norm, head=model.head),
    ]


def chain(precision):
    return lambda model: layers(model, precision == "own autocast")


@cache
def plain_changes(precision):
    torch.manual_seed(0)
    model = build().to(DEVICE, torch.float64 if precision == "fp64" else torch.float32)
    start = {name: weight.detach().clone() for name, weight in model.named_parameters()}
    optimizer, factor = torch.optim.SGD(model.parameters(), LR), LOSS_FACTOR if precision == "fp16" else 1
    for tokens, targets in toys.whole_batches(toys.Sequences(50), BATCH, STEPS):
        optimizer.zero_grad()
        for micro in zip(tokens.to(DEVICE).split(MICRO), targets.to(DEVICE).split(MICRO), strict=True):
            with torch.autocast(DEVICE, DTYPES[precision], enabled=precision in ("bf16", "fp16"), cache_enabled=False):
                total = chained(chain(precision))(model, micro).total
            (total * factor).backward()
        for weight in model.parameters():
            weight.grad /= factor * int((targets >= 0).sum())
        optimizer.step()
    return {name: (weight.detach() - start[name]).cpu() for name, weight in model.named_parameters()}


def changes(case, precision):
    layout, parallel = LAYOUTS[case]
    task = toys.tied_task(
        model=build,
        loss=chained(chain(precision)),
        layers=chain(precision),
        val_data=None,
        tokens_per_sample=toys.LENGTH,
    )
    with tensor_scalars():
        trainer = make_trainer(
            task,
            layout=layout,
            parallel=parallel | {"timeout": "1 minute"},
            precision="fp32" if precision == "own autocast" else precision,
            duration=f"{STEPS} steps",
            batch={"size": BATCH, "micro": MICRO},
            optimizer={"name": "sgd", "lr": LR, "momentum": 0},
            data={"shuffle": False},
        )
        start = trainer.weights()
        trainer.fit()
        return {name: weight - start[name] for name, weight in trainer.weights().items()}


def attempt(case, precision):
    try:
        return changes(case, precision)
    except Exception:
        return traceback.format_exc()


def outcomes(case):
    """On a GPU each case has new ranks, so that one's failure cannot spoil the others."""
    start = on_ranks if DEVICE == "cuda" else on_kept_ranks
    ranks = ParallelDims.parse(LAYOUTS[case][0]).processes
    return start(ranks, lambda: {precision: attempt(case, precision) for precision in DTYPES})[-1]


def gaps(actual, precision):
    assert isinstance(actual, dict), actual
    return {
        name: float((actual[name] - change).norm() / change.norm()) for name, change in plain_changes(precision).items()
    }


@pytest.mark.oldest
@pytest.mark.parametrize("case", [pytest.param(c, marks=[pytest.mark.slow] * (" " in c or "," in c)) for c in LAYOUTS])
def test_each_tensor_changes_as_in_the_plain_loop(case):
    if "deepspeed" in case and DEVICE == "cuda" and not find_spec("deepspeed"):
        pytest.skip("this machine lacks the deepspeed extra")
    wrong, found = {}, outcomes(case)
    for precision, tolerance in TOLERANCES.items():
        outcome = found[precision]
        if "deepspeed" in case and precision == "fp64":
            assert "InputError: precision is fp64, but DeepSpeed" in outcome
        else:
            wrong |= {(precision, name): gap for name, gap in gaps(outcome, precision).items() if not gap <= tolerance}
    assert not wrong


def test_the_matrix_sees_in_bf16_that_one_micro_batchs_gradients_are_lost():
    def run():
        with lose_last_gradients():
            return changes("fsdp=2", "bf16")

    assert gaps(on_kept_ranks(2, run)[0], "bf16")["blocks.1.up.weight"] > 5 * TOLERANCES["bf16"]
