"""The GPT and its loss, against a model that is written out from the formulas."""

import copy
import math
from fnmatch import fnmatch

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import default_collate

from samerun import InputError
from samerun.data.packing import Packer
from samerun.tasks.language_model import GPT, generate, next_token_loss
from samerun.tasks.language_model.model import BlockArguments, layers, tensor_plan
from samerun.text.attention import block_mask, first_keys
from samerun.text.loss import head_loss
from samerun.text.row_parts import WHOLE

EXACT = {"atol": 1e-12, "rtol": 0}
VOCABULARIES = [257, 3000]


def make_model(vocabulary=257, dropout=0.0, depth=2):
    torch.manual_seed(0)
    model = GPT(vocabulary=vocabulary, width=16, depth=depth, heads=2, dropout=dropout)
    # At its initial weights attention is almost uniform, and would hide a wrong position.
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.2 * torch.randn_like(weight)
    return model


def make_documents(vocabulary=257):
    generator = torch.Generator().manual_seed(1)
    return [torch.randint(vocabulary, (n,), generator=generator) for n in (49, 30, 12, 2, 41, 7, 25, 20, 33)]


def make_batch(vocabulary=257):
    return default_collate(list(Packer(48).pack(make_documents(vocabulary))))


def gradients(model, loss):
    names, weights = zip(*model.named_parameters(), strict=True)
    return dict(zip(names, torch.autograd.grad(loss, weights), strict=True))


def written_out_logits(model, tokens):
    weights = dict(model.named_parameters())

    def norm(x, name):
        return x / (x.square().mean(-1, keepdim=True) + 1e-5).sqrt() * weights[f"{name}.weight"]

    def turn(position):
        angles = [position * 10_000 ** (-2 * i / 8) for i in range(4)]
        turns = [[[math.cos(a), -math.sin(a)], [math.sin(a), math.cos(a)]] for a in angles]
        return torch.block_diag(*torch.tensor(turns, dtype=torch.float64))

    turns = torch.stack([turn(position) for position in range(len(tokens))])
    future = torch.ones(len(tokens), len(tokens)).triu(1).bool()
    x = weights["embedding.weight"][tokens]
    for block in "blocks.0", "blocks.1":
        normed, heads = norm(x, f"{block}.attention_norm"), []
        for head in weights[f"{block}.attention.qkv.weight"].chunk(2):
            q, k, v = (normed @ part.T for part in head.chunk(3))
            q, k = (torch.einsum("tij,tj->ti", turns, part) for part in (q, k))
            heads.append((q @ k.T / math.sqrt(8)).masked_fill(future, -math.inf).softmax(-1) @ v)
        x = x + torch.cat(heads, -1) @ weights[f"{block}.attention.out.weight"].T
        up = norm(x, f"{block}.mlp_norm") @ weights[f"{block}.mlp.up.weight"].T
        x = x + (up * (1 + (up / math.sqrt(2)).erf()) / 2) @ weights[f"{block}.mlp.down.weight"].T
    return norm(x, "norm") @ weights["embedding.weight"].T


@pytest.mark.parametrize("vocabulary", VOCABULARIES)
def test_a_packed_batch_gives_the_formulas_loss_and_gradients_in_float64(vocabulary):
    model, documents = make_model(vocabulary).double(), make_documents(vocabulary)
    count = sum(len(document) - 1 for document in documents)
    totals = [F.cross_entropy(written_out_logits(model, d[:-1]), d[1:], reduction="sum") for d in documents]
    loss = next_token_loss(model, make_batch(vocabulary))
    assert loss.count == count
    assert_close(loss.total / count, sum(totals) / count, **EXACT)
    assert_close(gradients(model, loss.total / count), gradients(model, sum(totals) / count), **EXACT)


def test_a_row_without_positions_is_one_document():
    model, tokens = make_model().double(), make_documents()[0]
    assert_close(model(tokens[None])[0], written_out_logits(model, tokens), **EXACT)


def test_the_head_is_the_embedding_and_there_are_no_biases_or_buffers():
    model = make_model().double()
    assert model.head.weight is model.embedding.weight
    assert sum(weight.numel() for weight in model.parameters()) == 257 * 16 + 2 * (12 * 16**2 + 2 * 16) + 16
    assert not list(model.buffers())


@pytest.mark.parametrize("vocabulary", VOCABULARIES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_with_a_scaled_loss_is_off_by_rounding_alone(vocabulary, dtype):
    model, batch = make_model(vocabulary), make_batch(vocabulary)
    exact = copy.deepcopy(model).double()
    expected = next_token_loss(exact, batch).total
    with torch.autocast("cpu", dtype):
        total = next_token_loss(model, batch).total
    rounding = torch.finfo(dtype).eps
    assert total.dtype == torch.float32
    assert total.item() == pytest.approx(expected.item(), rel=rounding)
    actual = gradients(model, total * 16)
    for name, gradient in gradients(exact, expected * 16).items():
        assert (actual[name] - gradient).norm() < 4 * rounding * gradient.norm(), name


class LargestTensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor):
            self.size = max(self.size, result.numel())
        return result


def test_a_large_vocabulary_never_has_all_its_logits_made_or_kept():
    model, tokens = make_model(3000, depth=1), torch.randint(3000, (64, 16))
    kept = []
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.numel()) or x, lambda x: x)
    with LargestTensor() as largest, hooks:
        next_token_loss(model, {"tokens": tokens, "targets": tokens}).total.backward()
    assert largest.size == 128 * 3000
    assert sum(kept) < tokens.numel() * 3000 / 4


@pytest.mark.parametrize("vocabulary", VOCABULARIES)
@pytest.mark.parametrize("cap", [None, 1.5])
def test_a_head_with_a_bias_and_a_cap_gives_the_plain_loss_and_gradients(vocabulary, cap):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Linear(8, vocabulary)).double()
    inputs, targets = 3 * torch.randn(300, 4, dtype=torch.float64), torch.randint(vocabulary, (300,))
    targets[::7] = -100
    plain = F.cross_entropy(cap * (model(inputs) / cap).tanh() if cap else model(inputs), targets)
    loss = head_loss(model[1], model[0](inputs), targets, cap)
    assert_close(loss.total / loss.count, plain, **EXACT)
    assert_close(gradients(model, loss.total / loss.count), gradients(model, plain), **EXACT)


def test_the_chunked_loss_with_a_frozen_head_twice_backward_and_without_gradients():
    model, batch = make_model(3000).double(), make_batch(3000)
    logits = model(batch["tokens"], batch["positions"])
    plain = F.cross_entropy(logits.flatten(0, 1), batch["targets"].flatten(), reduction="sum")
    expected = gradients(model, plain / 100)["norm.weight"]
    model.head.requires_grad_(False)
    total = next_token_loss(model, batch).total / 100
    for retain in True, True, False:
        assert_close(torch.autograd.grad(total, model.norm.weight, retain_graph=retain)[0], expected, **EXACT)
    with torch.no_grad():
        assert_close(next_token_loss(model, batch).total / 100, plain / 100, **EXACT)


@pytest.mark.parametrize("vocabulary", VOCABULARIES)
def test_a_batch_without_targets_has_no_loss_count_or_gradient(vocabulary):
    model, batch = make_model(vocabulary), make_batch(vocabulary)
    loss = next_token_loss(model, batch | {"targets": torch.full_like(batch["targets"], -100)})
    assert (loss.total, loss.count) == (0, 0)
    assert not any(gradient.any() for gradient in gradients(model, loss.total).values())


@pytest.mark.parametrize("vocabulary", VOCABULARIES)
@pytest.mark.parametrize("no_values", [lambda: torch.device("meta"), FakeTensorMode], ids=["meta", "fake"])
def test_forward_and_backward_read_no_value(vocabulary, no_values):
    with no_values():
        model = GPT(vocabulary=vocabulary, width=16, depth=1, heads=2, dropout=0.1)
        batch = {name: torch.zeros(2, 8, dtype=torch.long) for name in ("tokens", "targets", "positions")}
        next_token_loss(model, batch).total.backward()
    assert all(weight.grad.shape == weight.shape for weight in model.parameters())


def test_blocks_compile_whole_and_give_the_same_gradients():
    model, batch = make_model().double(), make_batch()
    expected = gradients(model, next_token_loss(model, batch).total / 100)
    for block in model.blocks:
        block.compile(fullgraph=True, backend="aot_eager")
    assert_close(gradients(model, next_token_loss(model, batch).total / 100), expected, **EXACT)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@torch.compiler.set_stance("force_eager")
def test_flex_attention_sees_what_the_mask_sees():
    # On a CPU flex attention has no backward pass.
    block, positions = make_model().double().blocks[0], make_batch()["positions"]
    hidden = torch.randn(*positions.shape, 16, dtype=torch.float64)
    rotation, mask = BlockArguments(hidden, positions, positions, WHOLE, 8).for_call()
    with torch.no_grad():
        assert_close(block(hidden, rotation, block_mask(first_keys(positions))), block(hidden, rotation, mask), **EXACT)


@pytest.mark.parametrize("vocabulary", VOCABULARIES)
@pytest.mark.parametrize("packed", [True, False])
def test_the_chain_of_layers_is_the_loss_bit_for_bit_with_dropout(vocabulary, packed):
    model, batch = make_model(vocabulary, dropout=0.3).double(), make_batch(vocabulary)
    if not packed:
        del batch["positions"]
    torch.manual_seed(2)
    expected = next_token_loss(model, batch)
    assert next_token_loss(model, batch).total != expected.total
    chain, hidden = layers(model), None
    torch.manual_seed(2)
    for layer in chain:
        hidden = layer(hidden, batch)
    assert len(chain) == 4
    assert {weight for layer in chain for weight in layer.parameters()} == set(model.parameters())
    assert (hidden.total, hidden.count) == (expected.total, expected.count)
    assert_close(gradients(model, hidden.total), gradients(model, expected.total), atol=0, rtol=0)


def test_the_tensor_plan_splits_each_branch_into_parts_that_add_up():
    model, batch = make_model().double(), make_batch()
    parts = [copy.deepcopy(model), copy.deepcopy(model)]
    for pattern, style in tensor_plan(model).items():
        dimension = {"ColwiseParallel": 0, "RowwiseParallel": 1}[type(style).__name__]
        for rank, part in enumerate(parts):
            modules = [module for name, module in part.named_modules() if fnmatch(name, pattern)]
            assert len(modules) == 2
            for module in modules:
                module.weight.data = module.weight.chunk(2, dimension)[rank]
    hidden = model.embedding(batch["tokens"])
    arguments = BlockArguments(hidden, batch["tokens"], batch["positions"], WHOLE, 8).for_call()
    whole, halves = model.blocks[0], [part.blocks[0] for part in parts]
    assert whole.attention.num_heads == 2
    assert_close(sum(h.attention(hidden, *arguments) for h in halves), whole.attention(hidden, *arguments), **EXACT)
    assert_close(sum(half.mlp(hidden) for half in halves), whole.mlp(hidden), **EXACT)


class Reciter(torch.nn.Module):
    """Knows one document by heart, and notes the longest input that it was given."""

    def __init__(self, text):
        super().__init__()
        tokens = [256, *text.encode(), 256]
        self.table = torch.nn.Embedding.from_pretrained(torch.zeros(257, 257))
        self.table.weight[tokens[:-1], tokens[1:]] = 100
        self.longest = 0

    def forward(self, tokens):
        self.longest = max(self.longest, tokens.shape[1])
        return self.table(tokens)


@pytest.mark.parametrize("temperature", [0, 0.8])
def test_generate_continues_the_prompt_until_the_count_or_the_documents_end(temperature):
    model = Reciter("abcdé→z")
    assert generate(model, "ab", 2, context=3, temperature=temperature) == "cd"
    assert generate(model, "", 99, context=3, temperature=temperature) == "abcdé→z"
    assert model.longest == 3


def test_generate_repeats_itself_and_leaves_no_trace():
    model = make_model(dropout=0.5)
    state = torch.get_rng_state()
    assert generate(model, "def", 20) == generate(model, "def", 20) != generate(model, "def", 20, seed=1)
    assert model.blocks[0].dropout.training
    assert torch.equal(torch.get_rng_state(), state)
    with pytest.raises(InputError, match="temperature from 0"):
        generate(model, "def", 20, temperature=-1)
