"""The chunked loss as an accelerator runs it: in aligned chunks of one size, fused by the compiler."""

import re
from unittest import mock

import pytest
import torch
from torch.profiler import ProfilerActivity, profile
from torch.utils.flop_counter import FlopCounterMode

from samerun.device.compiling import Compiler
from samerun.text import loss
from tests.gpu import DEVICE
from tests.ranks import on_ranks


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(loss, "_is_on_cpu", lambda features: False)
    monkeypatch.setattr(loss, "_ACCELERATOR_CHUNK_LOGITS", 3000 * 110)


def operands(tokens, bias=False):
    torch.manual_seed(0)
    targets = torch.randint(3000, (tokens,), device=DEVICE)
    targets[::7] = -100
    return torch.nn.Linear(16, 3000, bias, DEVICE), torch.randn(tokens, 16, device=DEVICE).requires_grad_(), targets


@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize(("bias", "cap", "dtype"), [(False, None, torch.bfloat16), (True, 1.5, None)])
@pytest.mark.slow
@pytest.mark.oldest
def test_chunks_give_the_plain_loss_and_gradients(bias, cap, dtype, compiles, as_on_a_gpu):
    head, features, targets = operands(301, bias)
    logits = head(features)
    plain = torch.nn.functional.cross_entropy(cap * (logits / cap).tanh() if cap else logits, targets, reduction="sum")
    with Compiler(compiles).running(), torch.autocast(DEVICE, dtype, enabled=bool(dtype)):
        loss.head_loss(head, features, targets, cap)
        with profile(activities=[ProfilerActivity.CPU]) as trace:
            total = loss.head_loss(head, features, targets, cap).total
    assert compiles != bool({"aten::exp_", "aten::exp", "aten::logsumexp"} & {event.name for event in trace.events()})
    leaves = features, *head.parameters()
    results = ([value, *torch.autograd.grad(value, leaves)] for value in (total, plain))
    for actual, expected in zip(*results, strict=True):
        assert (actual - expected).norm() <= (2e-2 if dtype else 1e-5) * expected.norm()


@pytest.mark.parametrize("tokens", [1, 7, 109, 111, 301, 1023])
def test_chunks_have_one_size_that_is_a_multiple_of_eight(tokens, as_on_a_gpu):
    with mock.patch.object(loss, "_add_chunk", wraps=loss._add_chunk) as add_chunk:
        loss.head_loss(*operands(tokens))
    (size,) = {len(call.args[0]) for call in add_chunk.mock_calls}
    assert size % 8 == 0 and size <= 112 and 0 <= size * add_chunk.call_count - tokens < 8 * add_chunk.call_count


@pytest.mark.parametrize("counted", [0, 40, 300])
def test_a_cpu_computes_no_logits_for_prompts_or_padding(counted):
    head, features, targets = (operand.cpu() for operand in operands(300))
    targets = targets.abs().index_fill(0, torch.randperm(300)[counted:], -100)
    with FlopCounterMode(display=False) as counter:
        total = loss.head_loss(head, features, targets).total
    plain = torch.nn.functional.cross_entropy(head(features), targets, reduction="sum")
    leaves = features, head.weight
    torch.testing.assert_close(*([value, *torch.autograd.grad(value, leaves)] for value in (total, plain)))
    assert counter.get_flop_counts().get("Global", {}).get(torch.ops.aten.mm, 0) == 2 * (2 * counted * 16 * 3000)


HEADS = {
    # width, vocabulary, tokens, type, cap, whether it trains
    "Llama 3 8B under LoRA": (4096, 128_256, 4095, torch.bfloat16, None, False),
    "Gemma 2 2B": (2304, 256_000, 3001, torch.bfloat16, 30.0, True),
    "Qwen3 0.6B": (1024, 151_936, 100, torch.float16, None, True),
    "GPT-2": (768, 50_257, 24 * 1024, torch.float32, None, True),
}


@pytest.mark.h100
@pytest.mark.lengthy
def test_fused_chunk_is_lowered_and_built_for_an_h100_with_the_heads_of_published_models():
    def build(width, vocabulary, tokens, dtype, cap, trains):
        from tests.gpu import h100

        size = loss._chunk_size(tokens, vocabulary, width, is_on_cpu=False)
        # The pages of an empty tensor cost nothing until they are touched, and the stand-in for the graph adds nothing.
        features, weight = torch.empty(size, width, dtype=dtype), torch.empty(vocabulary, width, dtype=dtype)
        weight_grad = torch.empty(vocabulary, width) if trains else None
        head = loss._Head(weight, None, cap, True, torch.zeros(()), weight_grad, None)
        with h100.lowering() as sources, Compiler(is_on=True).running():
            loss._add_fused_chunk(features, torch.zeros(size, dtype=torch.int64), head)
        (source,) = sources
        assert max(h100.shared_bytes(source)) <= h100.SHARED_BYTES
        return size, source

    for model, (size, source) in on_ranks(1, lambda: {name: build(*head) for name, head in HEADS.items()})[0].items():
        _, vocabulary, _, dtype, *_ = HEADS[model]
        held = re.findall(rf"empty_strided_cuda\(\({size}, {vocabulary}\), .*, (torch\.\w+)\)", source)
        assert 1 <= len(held) <= 2 and set(held) == {str(dtype)}, (model, held)
