"""A shard of a pretrained MoE reads only its own experts. What `from_pretrained` loads is the oracle."""

import re
from itertools import product
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers
from torch.overrides import TorchFunctionMode
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.models.auto.configuration_auto import model_type_to_module_name

from samerun.hf.pretrained import _traced
from samerun.hf.quantized import unpacked
from samerun.hf.source import ModelSource
from samerun.storage import storage_of
from samerun.storage.local import File
from samerun.tasks.language_model import make_task
from samerun.tensors import lazy
from samerun.tensors.lazy import LazyTensor, open_safetensors
from samerun.tensors.shards import Shard, region
from tests.runs import make_trainer, on_layout, train
from tests.tasks.test_pretrained_weights import (
    RUN,
    arguments,
    assert_same,
    kinds,
    rewrite,
    save_multimodal,
    save_quantized,
    tensors_in,
    to_fp8,
)
from tests.tasks.tiny_models import KINDS, can_be_tiny, save_tiny


def has_experts(kind):
    """By its source, as importing every model would slow down the collection of tests."""
    folder = Path(transformers.__file__).parent / "models" / model_type_to_module_name(kind)
    sources = "".join(file.read_text() for file in folder.glob("modeling_*.py"))
    if not sources:  # it uses another type's classes
        return "expert" in str(transformers.AutoConfig.for_model(kind))
    return bool(re.search(r"class \w+Experts\(", sources))


READ_BYTES = 4096
QUICK = ["mixtral", "gpt_oss"]
# In Transformers 5.17, DBRX's config refuses its own settings, so no tiny one can be built.
BUILT = [
    kind
    for kind in KINDS
    if can_be_tiny(kind) and not (kind == "dbrx" and transformers.__version__.startswith("5.17."))
]
MOES = kinds(QUICK, [kind for kind in BUILT if kind not in QUICK and has_experts(kind)])
GEMMA = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 16}
WITH_EXPERTS = {
    "gemma4": GEMMA,
    "gemma4_text": GEMMA,
    "hunyuan_v1_moe": {"num_experts": 4},
}


@pytest.fixture(autouse=True)
def small_reads(monkeypatch):
    """Beside these the tiny models' experts are large, as real ones are."""
    monkeypatch.setattr(lazy, "_MOST_BYTES_A_READ", READ_BYTES)


class Cost(TorchFunctionMode):
    """Of filling a shard: the bytes that come from files, and the most values in any other tensor that is made."""

    def __init__(self, tensor, shard):
        super().__init__()
        self.bytes_read, self.most_values, self._own = 0, 0, shard.local.untyped_storage().data_ptr()
        read_into = File.read_into

        def counted(file, buffer, start):
            self.bytes_read += buffer.nbytes
            read_into(file, buffer, start)

        with pytest.MonkeyPatch.context() as patch, self:
            patch.setattr(File, "read_into", counted)
            tensor.read_into(shard)

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        is_tensor = isinstance(result, torch.Tensor)
        if is_tensor and result.dtype != torch.uint8 and result.untyped_storage().data_ptr() != self._own:
            self.most_values = max(self.most_values, result.numel())
        return result


def assert_experts_are_read_alone(folder, model, is_quantized=False):
    """A range of experts costs exactly its fraction of the stored bytes, and is made one expert at a time."""
    expected, weights = model.state_dict(), ModelSource(folder, {}).weights()
    assert_same({name: weights[name].read(tensor.dtype) for name, tensor in expected.items()}, expected)
    stacks = {
        f"{prefix}.{name}": (stack.detach(), len(stack) if stack.ndim == 3 else module.num_experts)
        for prefix, module in model.named_modules()
        if type(module).__name__.endswith("Experts") and "shared" not in prefix
        for name, stack in module.named_parameters()
        if stack.ndim > 1
    }
    assert stacks
    all_bytes = 0
    for name, (stack, experts) in stacks.items():
        stored_bytes = weights[name].nbytes
        if is_quantized:
            all_bytes += (stored_bytes := Cost(weights[name], Shard.whole(torch.empty_like(stack))).bytes_read)
        rows = len(stack) // experts
        for first, end in (0, 1), (1, 3), (3, experts):
            own = stack[first * rows : end * rows]
            shard = Shard(torch.empty_like(own), tuple(stack.shape), (first * rows, *[0] * (stack.ndim - 1)))
            cost = Cost(weights[name], shard)
            assert torch.equal(shard.local, own), name
            assert cost.bytes_read * experts == stored_bytes * (end - first), name
            assert cost.most_values <= max(READ_BYTES // stack.itemsize, stack.numel() // experts), name
    if is_quantized:
        stored = open_safetensors(folder / "model.safetensors")
        assert all_bytes == sum(tensor.nbytes for name, tensor in stored.items() if ".experts." in name)


@pytest.mark.parametrize("kind", MOES)
def test_a_shard_reads_only_its_own_experts(kind, tmp_path):
    base = save_tiny(tmp_path / "base", kind, **WITH_EXPERTS.get(kind, {}))
    assert_experts_are_read_alone(base, type(ModelSource(base, {}).unloaded()).from_pretrained(base))


def test_experts_that_are_stored_transposed_are_read_alone(tmp_path):
    stored = tensors_in(base := save_multimodal(tmp_path / "base", "qwen3_vl_moe"))
    state = AutoModelForImageTextToText.from_pretrained(base).state_dict()
    transposed = {name: tensor.mT for name, tensor in state.items() if ".experts." in name}
    assert transposed.keys() <= stored.keys()
    rewrite(base, stored | transposed)
    assert_experts_are_read_alone(base, AutoModelForImageTextToText.from_pretrained(base))


@pytest.mark.parametrize("kind", kinds(["qwen3_moe", "gpt_oss"], ["deepseek_v3", "qwen3_next", "glm4_moe"]))
def test_quantized_experts_are_read_alone(kind, tmp_path):
    dequantize = save_quantized(base := tmp_path / "base", kind)
    model = AutoModelForCausalLM.from_pretrained(base, quantization_config=dequantize)
    assert_experts_are_read_alone(base, model, is_quantized=True)


@pytest.mark.parametrize("kind", kinds(["gpt_oss"], ["qwen3_moe"]))
def test_fp8_experts_with_a_smaller_last_block_are_read_alone(kind, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(base := save_tiny(tmp_path / "base", kind))
    meant = to_fp8(base, [5, 12], lambda name, _: ".experts." in name and not name.endswith("bias"))
    model.save_pretrained(plain := tmp_path / "plain")
    rewrite(plain, meant)
    assert_experts_are_read_alone(base, AutoModelForCausalLM.from_pretrained(plain), is_quantized=True)


@pytest.mark.lengthy
@pytest.mark.parametrize("lora", [None, {"rank": 2, "targets": ["q_proj"]}])
def test_on_fsdp_each_rank_reads_its_half_of_the_experts(lora, tmp_path):
    base = save_tiny(tmp_path / "base", "mixtral")
    header = lazy.read_header(storage_of(base).open(base / "model.safetensors"))
    experts = {entry["start"]: name for name, entry in header.items() if ".experts." in name}
    task = make_task(**arguments(base, lora=lora))
    settings = RUN | {"optimizer": {"name": "sgd", "lr": 0.1}}

    def run():
        with mock.patch.object(lazy, "read_part", wraps=lazy.read_part) as read_part:
            trainer = make_trainer(task, layout="fsdp=2", **settings)
            trainer.fit()
        starts = [call.args[1] for call in read_part.call_args_list]
        return sorted(experts[start] for start in starts if start in experts), trainer.weights()

    expected = train(task, **settings).weights
    for rank, (names, weights) in enumerate(on_layout("fsdp=2", run)):
        assert names == sorted(name for name in experts.values() if int(name.split(".")[-3]) // 4 == rank)
        torch.testing.assert_close(weights, expected)


def assert_any_shard_is_right(tensor, whole):
    assert (tensor.shape, tensor.dtype) == (whole.shape, whole.dtype)
    ranges = [[(0, size), (0, size // 2), (size // 2, size - size // 2), (1, size - 1)] for size in whole.shape]
    for sides in product(*ranges):
        offset, sizes = zip(*sides, strict=True)
        tensor.read_into(shard := Shard(torch.empty(sizes, dtype=whole.dtype), tensor.shape, offset))
        assert torch.equal(shard.local, whole[region(offset, sizes)])
    tensor.read_into(shard := Shard(torch.empty(whole.numel() - 3, dtype=whole.dtype), tensor.shape, 1))
    assert torch.equal(shard.local, whole.flatten()[1:-2])


def written_through_a_view(a, b):
    a.transpose(0, 1).mul_(2)
    return [a]


VIEWS = {
    "stacked": lambda a, b: [torch.stack([b, a]), torch.stack([a, b], dim=-1), torch.stack([a, b], 1)],
    "concatenated": lambda a, b: [torch.cat([b, a]), torch.cat([a, b, a], dim=-2)],
    "transposed": lambda a, b: [a.transpose(0, -1).contiguous(), torch.transpose(b, dim0=1, dim1=2)],
    "split": lambda a, b: [*a.chunk(2), *torch.chunk(a, 4, dim=1), *torch.split(b, [1, 3], -1)],
    "interleaved": lambda a, b: [a.reshape(len(a), 3, 2, a.size(2)).transpose(1, 2).reshape(a.shape)],
}
NO_VIEWS = {
    "mixed across rows": lambda a, b: [a.reshape(6, 5, 4)],
    "reversed": lambda a, b: [torch.cat([a.flip(0), b])],
    "summed": lambda a, b: [a + b],
    "rounded": lambda a, b: [a.bfloat16().float()],
    "reinterpreted": lambda a, b: [a.view(torch.int32)],
    "padded": lambda a, b: [torch.cat([a, torch.zeros(1, 6, 4, device="meta")])],
    "dependent on the device": lambda a, b: [a if a.is_meta else b],
    "written through a view": written_through_a_view,
}


@pytest.mark.parametrize("name", [*VIEWS, *NO_VIEWS])
def test_only_a_conversion_that_moves_values_is_read_in_parts(name):
    tensors = {"a": torch.randn(5, 6, 4), "b": torch.randn(5, 6, 4)}

    def convert(group):
        return dict(enumerate((VIEWS | NO_VIEWS)[name](**group)))

    results = _traced({key: LazyTensor.of(tensor) for key, tensor in tensors.items()}, convert)
    if name in NO_VIEWS:
        assert results is None
    else:
        for key, whole in convert(tensors).items():
            assert_any_shard_is_right(results[key], whole)


@pytest.mark.parametrize(
    ("shape", "grid", "block"),
    [
        *[((7, 10), (3, 3), (3, 4)), ((6, 8), (), None), ((6, 8), (6, 1), None), ((6, 8), (1, 2, 2), None)],
        *[((3, 7, 10), (3, 3, 3), (3, 4)), ((3, 6, 8), (3,), None), ((3, 6, 8), (), None), ((3, 6, 8), (3, 2), None)],
    ],
)
def test_any_shard_of_an_fp8_weight_gets_its_own_scales(shape, grid, block):
    weight, scales = torch.randn(shape).to(torch.float8_e4m3fn), torch.rand(grid) + 0.5
    spread = scales if scales.ndim > 1 else scales[..., None, None]
    for dim in -2, -1:
        side = block[dim] if block else shape[dim] // spread.shape[dim]
        spread = spread.index_select(dim, torch.arange(shape[dim]) // side)
    stored = {"weight": LazyTensor.of(weight), "weight_scale_inv": LazyTensor.of(scales)}
    tensor = unpacked(stored, {"weight_block_size": block}, torch.float32)["weight"]
    assert_any_shard_is_right(tensor, (weight.float() * spread).view(shape))
