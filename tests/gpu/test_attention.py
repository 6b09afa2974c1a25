"""Attention on packed rows: its values, its kernels for an H100, and the ways around flex attention."""

import logging
import math
import random

import pytest
import torch
from torch.nn.attention.flex_attention import BlockMask, create_block_mask
from torch.testing import assert_close

from samerun.device import compiling
from samerun.device.compiling import Compiler, always_compiled
from samerun.internals.core import without_donated_buffers
from samerun.text import attention
from tests.gpu import DEVICE
from tests.parallel import pipeline_toys
from tests.ranks import on_ranks
from tests.runs import make_trainer, train

SHAPES = {
    # heads, key heads, head width, lengths, type, cap
    "Llama 3 8B": (32, 8, 128, [32, 64, 127, 4096], torch.bfloat16, None),
    "Qwen2.5 0.5B": (14, 2, 64, [100, 1], torch.bfloat16, None),
    "Qwen3 0.6B": (16, 8, 128, [127, 129], torch.float16, None),
    "SmolLM2 135M": (9, 3, 64, [512, 48], torch.float32, None),
    "Gemma 2 2B": (8, 4, 256, [96, 1000], torch.bfloat16, 50.0),
    "Gemma 3 1B": (4, 1, 256, [64], torch.float32, None),
    "Phi-3": (32, 32, 96, [200, 77], torch.bfloat16, None),
    "StableLM 2 12B": (32, 8, 160, [256], torch.float32, None),
    "the built-in GPT": (4, 4, 32, [64], torch.float32, None),
}


def packed_positions(seed, rows, length):
    generator, positions = random.Random(seed), []
    for _ in range(rows):
        row = []
        while len(row) < length:
            row += range(generator.choice([1, 7, 128, 300, 700]))
        positions.append(row[:length])
    return torch.tensor(positions, device=DEVICE)


def written_out_attention(query, key, value, positions, window, cap, sinks=None):
    key, value = (part.repeat_interleave(query.shape[1] // key.shape[1], 1) for part in (key, value))
    scores = query.shape[-1] ** -0.5 * query @ key.mT
    scores = cap * (scores / cap).tanh() if cap else scores
    index = torch.arange(positions.shape[1], device=DEVICE)
    distance = index[:, None] - index
    sees = (distance >= 0) & (distance <= positions[:, None, :, None]) & (distance < (window or math.inf))
    scores = scores.masked_fill(~sees, -math.inf)
    if sinks is None:
        return scores.softmax(-1) @ value
    return torch.cat([scores, sinks[:, None, None].expand(*scores.shape[:3], 1)], -1).softmax(-1)[..., :-1] @ value


def heads_of(counts, length, width, dtype, device=DEVICE):
    """As a model has them, with each token's heads together."""
    return [torch.randn(2, length, count, width, device=device).to(dtype).transpose(1, 2) for count in counts]


def assert_is_attention(heads, key_heads, width, length, dtype, window, cap, tolerance):
    torch.manual_seed(0)
    positions = packed_positions(3, 2, length)
    *inputs, weights = heads_of((heads, key_heads, key_heads, heads), length, width, dtype)
    exact = [part.double().requires_grad_() for part in inputs]
    inputs = [part.requires_grad_() for part in inputs]
    mask = attention.document_mask(attention.first_keys(positions, window), width, dtype)
    results = []
    for parts, output in (
        (inputs, attention.attend(*inputs, mask, width**-0.5, cap)),
        (exact, written_out_attention(*exact, positions, window, cap)),
    ):
        results.append([output, *torch.autograd.grad((output * weights).sum(), parts)])
    for actual, expected in zip(*results, strict=True):
        assert (actual - expected).norm() <= tolerance * expected.norm()
    return mask


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-13), (torch.bfloat16, 2e-2)])
@pytest.mark.parametrize(("key_heads", "window", "cap"), [(4, None, None), (2, 200, None), (1, None, 2.0)])
def test_attention_stays_inside_documents(dtype, tolerance, key_heads, window, cap):
    assert_is_attention(4, key_heads, 16, 1100, dtype, window, cap, tolerance)


@pytest.mark.parametrize("model", SHAPES)
def test_attention_is_right_in_the_shapes_of_published_models(model):
    heads, key_heads, width, (length, *_), dtype, cap = SHAPES[model]
    with Compiler(is_on=False).running():
        assert_is_attention(heads, key_heads, width, length, dtype, None, cap, 1e-5 if dtype.itemsize > 2 else 2e-2)


def code_for_an_h100(model, builds):
    from tests.gpu import h100

    heads, key_heads, width, lengths, dtype, cap = SHAPES[model]
    with h100.lowering() as sources, Compiler(is_on=False).running():
        for length in lengths:  # the second gives a graph for any length
            inputs = heads_of((heads, key_heads, key_heads), length, width, dtype, "cpu")
            mask = attention.block_mask(attention.first_keys(torch.arange(length).repeat(2, 1)))
            output = attention.attend(*(part.requires_grad_() for part in inputs), mask, 0.1, cap)
            assert output.grad_fn._forward_cls.metadata.bw_donated_idxs == []  # so zero-bubble can split it
            output.sum().backward()
    assert not builds or max(need for source in sources for need in h100.shared_bytes(source)) <= h100.SHARED_BYTES
    return sources


@pytest.mark.h100
@pytest.mark.slow
@pytest.mark.oldest
def test_flex_attention_is_lowered_for_an_h100_in_those_shapes():
    (lowered,) = on_ranks(1, lambda: {model: code_for_an_h100(model, builds=False) for model in SHAPES})
    for model, sources in lowered.items():
        assert len(sources) >= 2 * min(2, len(SHAPES[model][3])), model
        assert all("triton_heuristics.template" in source and "SPLIT_KV" not in source for source in sources), model


@pytest.mark.h100
@pytest.mark.slow
@pytest.mark.parametrize("model", ["Llama 3 8B", "Gemma 2 2B", "StableLM 2 12B"])
@pytest.mark.lengthy
def test_flex_attentions_kernels_build_and_fit_an_h100s_shared_memory(model):
    assert on_ranks(1, code_for_an_h100, model, True)[0]


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_heads_that_are_padded_for_flex_attention_give_the_same_values():
    positions, inputs = packed_positions(0, 2, 150), heads_of((4, 2, 2), 150, 24, torch.float64)
    with torch.compiler.set_stance("force_eager"):
        output = attention.attend(*inputs, attention.block_mask(attention.first_keys(positions)), 24**-0.5)
    assert_close(output, written_out_attention(*inputs, positions, None, None), atol=1e-13, rtol=0)


def with_sinks_and_narrow_values(dtype, device=DEVICE):
    """gpt-oss has the first, and latent attention the second."""
    torch.manual_seed(0)
    parts = *heads_of((4, 2), 150, 24, dtype, device), *heads_of((2,), 150, 16, dtype, device)
    return [part.requires_grad_() for part in (*parts, torch.randn(4, device=device).to(dtype))]


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-13), (torch.bfloat16, 2e-2)])
def test_a_sink_takes_its_share_of_the_softmax(dtype, tolerance):
    positions, inputs = packed_positions(0, 2, 150), with_sinks_and_narrow_values(dtype)
    exact, starts = [part.detach().double().requires_grad_() for part in inputs], attention.first_keys(positions)
    expected = written_out_attention(*exact[:3], positions, None, None, exact[3])
    output = attention.attend(*inputs[:3], attention.document_mask(starts, 24, dtype), 24**-0.5, None, inputs[3])
    results = ([y, *torch.autograd.grad(y.square().sum(), x)] for y, x in [(output, inputs), (expected, exact)])
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        detached = [part.detach() for part in exact]
        flex = attention.attend(*detached[:3], attention.block_mask(starts), 24**-0.5, None, detached[3])
    assert_close(flex, expected, atol=1e-13, rtol=0)
    for actual, wanted in zip(*results, strict=True):
        assert (actual - wanted).norm() <= tolerance * wanted.norm()


@pytest.mark.h100
@pytest.mark.lengthy
def test_flex_attention_with_sinks_is_lowered_for_an_h100():
    def lower():
        from tests.gpu import h100

        *inputs, sinks = with_sinks_and_narrow_values(torch.bfloat16, "cpu")
        with h100.lowering() as sources, Compiler(is_on=False).running():
            mask = attention.block_mask(attention.first_keys(torch.arange(150).repeat(2, 1)))
            attention.attend(*inputs, mask, 0.1, None, sinks).sum().backward()
        return sources, sinks.grad is not None

    sources, has_gradient = on_ranks(1, lower)[0]
    assert has_gradient and sum("triton_heuristics.template" in source for source in sources) == 2


@pytest.mark.parametrize("seed", range(12))
def test_block_mask_is_the_one_that_pytorch_makes_from_every_pair(seed):
    length, window = [5, 128, 700, 1024][seed % 4], [None, 100, 400][seed % 3]
    ours = attention.block_mask(attention.first_keys(packed_positions(seed, 3, length), window))
    theirs = create_block_mask(ours.mask_mod, 3, None, length, length, device=DEVICE)
    for kind in "kv", "full_kv", "q", "full_q":
        for name in f"{kind}_num_blocks", f"{kind}_indices":
            assert_close(getattr(ours, name), getattr(theirs, name))


class OnAGpu(torch.Tensor):
    is_cuda = True


def test_without_a_c_compiler_a_gpu_attends_document_by_document(monkeypatch, caplog):
    def mask():
        for function in compiling.missing_tool, attention._can_build_flex_kernel:
            function.cache_clear()
        starts = attention.first_keys(packed_positions(0, 2, 64)).as_subclass(OnAGpu)
        return attention.document_mask(starts, 64, torch.bfloat16)

    with monkeypatch.context() as patch, caplog.at_level(logging.WARNING, "samerun"):
        patch.setattr(compiling, "has_triton", lambda: True)
        assert isinstance(mask(), BlockMask)
        patch.setenv("PATH", "")
        patch.delenv("CC", raising=False)
        assert isinstance(mask(), torch.Tensor)
        assert isinstance(assert_is_attention(4, 2, 64, 300, torch.bfloat16, None, None, 2e-2), torch.Tensor)
    assert "flex attention needs a C compiler" in caplog.text
    mask()  # leaves this machine's true answer in the caches


@pytest.mark.slow
def test_zero_bubble_splits_a_kernel_like_flex_attention_that_comes_from_the_compile_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))

    def plain(hidden):
        return (hidden @ hidden.mT).softmax(-1) @ hidden

    def task(squash):
        def layers(model):
            first, *rest = pipeline_toys.tied_layers(model)
            mixing = [pipeline_toys.Layer(lambda _self, hidden, _batch: squash(hidden)) for _ in rest]
            return [first, *(part for pair in zip(mixing, rest, strict=True) for part in pair)]

        return pipeline_toys.tied_task(layers=layers, loss=pipeline_toys.chained(layers), val_data=None)

    def run(layout):
        compiled = always_compiled(plain)
        trainer = make_trainer(task(lambda x: without_donated_buffers(compiled, x)), layout=layout, **settings)
        trainer.fit()
        return trainer.weights(), torch._dynamo.utils.counters["aot_autograd"]["autograd_cache_hit"]

    settings = {"duration": "2 steps", "deterministic": True, "parallel": {"pipeline_schedule": "zero-bubble"}}
    on_ranks(1, run, "single")  # which goes through each graph once, and leaves it in the cache
    warm, hits = on_ranks(2, run, "pp=2")[1]
    assert hits
    assert_close(warm, train(task(plain), **settings).weights, atol=1e-12, rtol=0)
