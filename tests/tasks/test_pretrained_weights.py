"""Checkpoints as their publishers store them: with towers, quantized, or with tensors to spare.

What `from_pretrained` makes of them is the oracle.
"""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from samerun import InputError
from samerun.hf.source import ModelSource
from samerun.tasks.language_model import export_folder, make_task
from tests.runs import train
from tests.tasks.test_hugging_face import own_loss, save_model, save_tokenizer, sentences, write_records
from tests.tasks.tiny_models import save_tiny, tiny_config

lengthy = pytest.mark.lengthy
RUN = {"duration": "2 steps", "batch": {"size": 4, "micro": 2}, "precision": "fp32"}
TEXTS = sentences(4)


def kinds(quick, others):
    return [*quick, *(pytest.param(kind, marks=lengthy) for kind in others)]


def arguments(folder, **more):
    data = write_records(folder.parent / "data.jsonl", [{"text": text} for text in TEXTS])
    return {"model": str(folder), "data": data, "context": 32, "val_share": 0, "packing": False} | more


def save_multimodal(folder, kind, dtype=torch.float32):
    torch.manual_seed(1)
    config = tiny_config(kind)
    if kind == "gemma4":  # whose default config has no towers
        small = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
        config.vision_config = transformers.Gemma4VisionConfig(**small, num_key_value_heads=2, intermediate_size=8)
        config.audio_config = transformers.Gemma4AudioConfig(**small)
    AutoModelForImageTextToText.from_config(config, dtype=dtype).save_pretrained(folder)
    save_tokenizer(folder)
    return folder


def sliced(folder, **changes):
    """The weights as a run loads them."""
    source = ModelSource(folder, changes)
    weights = source.weights()
    return {name: weights[name].read(tensor.dtype) for name, tensor in source.unloaded().state_dict().items()}


def assert_same(actual, expected):
    assert_close(dict(actual), dict(expected), atol=0, rtol=0)


def tensors_in(folder):
    return load_file(folder / "model.safetensors")


def rewrite(folder, tensors=None, **settings):
    if tensors is not None:
        tensors = {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()}
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))


FAMILIES = [
    *("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next", "gemma4_text", "gpt_oss", "deepseek_v3", "deepseek_v4"),
    *("olmo3", "llama4_text", "nemotron_h", "granitemoehybrid", "falcon_h1", "jamba", "lfm2", "mamba2"),
]


@pytest.mark.parametrize("kind", kinds(["glm4_moe"], FAMILIES))
def test_a_bf16_export_is_what_transformers_loads_in_bf16(kind, tmp_path):
    """That keeps some tensors in fp32, such as the bias with which GLM's router picks its experts."""
    base = save_tiny(tmp_path / "base", kind)
    rewrite(
        base,
        {
            name: tensor + 1e-3 * torch.randn_like(tensor) if tensor.is_floating_point() else tensor
            for name, tensor in tensors_in(base).items()
        },
    )
    expected = AutoModelForCausalLM.from_pretrained(base, dtype=torch.bfloat16).state_dict()
    assert_same(sliced(base, dtype="bfloat16"), expected)
    export_folder({"model": base}, sliced(base), tmp_path / "out", dtype=torch.bfloat16)
    assert_same(AutoModelForCausalLM.from_pretrained(tmp_path / "out").state_dict(), expected)
    assert tensors_in(tmp_path / "out").keys() == tensors_in(base).keys()


TOWERS = kinds(["mistral3"], ["qwen3_vl", "qwen3_5", "qwen3_5_moe", "llama4", "gemma3", "gemma4"])


@pytest.mark.parametrize("kind", TOWERS)
def test_a_model_with_a_tower_trains_as_in_a_plain_loop_and_keeps_the_tower(kind, tmp_path):
    base = save_multimodal(tmp_path / "base", kind)
    (base / "preprocessor_config.json").write_text('{"image_processor_type": "CLIPImageProcessor", "size": 7}')
    args = arguments(base)
    sgd = {"name": "sgd", "lr": 0.1, "momentum": 0.0, "weight_decay": 0.0}
    run = train(make_task(**args), **RUN | {"duration": "1 step", "optimizer": sgd})
    export_folder(args, run.weights, tmp_path / "out")

    model, tokenizer = (
        AutoModelForImageTextToText.from_pretrained(base),
        transformers.AutoTokenizer.from_pretrained(base),
    )
    own_loss(model, tokenizer, TEXTS).backward()
    unreached = {name for name, parameter in model.named_parameters() if parameter.grad is None}
    ours = ModelSource(base, {}).pretrained()
    assert {name for name, parameter in ours.named_parameters() if not parameter.requires_grad} == unreached != set()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    exported, report = type(model).from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(report.values())
    assert_close(exported.state_dict(), model.state_dict())
    assert_same(*({name: one.get_parameter(name) for name in unreached} for one in (exported, model)))
    assert tensors_in(tmp_path / "out").keys() == tensors_in(base).keys()
    assert exported.config.architectures == [type(model).__name__]
    assert (tmp_path / "out/preprocessor_config.json").read_text() == (base / "preprocessor_config.json").read_text()


@pytest.mark.parametrize("kind", ["qwen3_vl", "qwen3_5", "llama4", "gemma4"])
@lengthy
def test_an_adapter_from_fsdp_in_bf16_fits_the_checkpoints_own_class(kind, tmp_path):
    from peft import PeftModel

    base = save_multimodal(tmp_path / "base", kind, torch.bfloat16)
    args = arguments(base, lora={"rank": 2, "targets": ["q_proj", "v_proj"]})
    run = train(make_task(**args), "fsdp=2", **RUN | {"precision": "bf16"})
    export_folder(args, run.weights, tmp_path / "adapter", adapter=True)
    export_folder(args, run.weights, tmp_path / "merged")
    original, plain, merged = (
        AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
        for folder in (base, base, tmp_path / "merged")
    )
    adapted, tokens = PeftModel.from_pretrained(plain, tmp_path / "adapter"), torch.arange(5, 15)[None]
    assert_close(adapted(input_ids=tokens).logits, merged(input_ids=tokens).logits)
    changed = [name for name, p in merged.named_parameters() if not torch.equal(p, original.get_parameter(name))]
    assert changed
    assert all("language_model" in name for name in changed)


def test_a_checkpoint_whose_tower_was_taken_out_is_tuned_as_its_text_class(tmp_path):
    base = save_multimodal(tmp_path / "base", "qwen3_5")
    rewrite(base, {name: tensor for name, tensor in tensors_in(base).items() if "visual" not in name})
    with pytest.raises(InputError, match=r"no weights for its tower, .* load it with AutoModelForCausalLM"):
        sliced(base)
    (model := AutoModelForCausalLM.from_pretrained(base)).save_pretrained(tmp_path / "text")
    assert_same(sliced(tmp_path / "text"), model.state_dict())
    rewrite(base, architectures=[type(model).__name__])
    assert_same(sliced(base), model.state_dict())


@pytest.mark.parametrize("layout", ["ddp=2", "fsdp=2", "tp=2", "pp=2"])
@lengthy
def test_a_tower_gets_no_weight_decay_on_any_layout(layout, tmp_path):
    base = save_multimodal(tmp_path / "base", "mistral3")
    task, settings = (
        make_task(**arguments(base, packing=True)),
        RUN | {"optimizer": {"name": "sgd", "lr": 0.1, "weight_decay": 0.1}},
    )
    run = train(task, layout, **settings)
    assert_close(run.weights, train(task, **settings).weights)
    tower = {name: tensor for name, tensor in sliced(base).items() if "vision_tower" in name}
    assert_same({name: run.weights[name] for name in tower}, tower)


@lengthy
def test_the_export_of_a_model_with_a_tower_answers_about_an_image(tmp_path):
    from PIL import Image

    tokenizer = transformers.AutoTokenizer.from_pretrained(base := save_multimodal(tmp_path / "base", "llava"))
    vision = (config := transformers.AutoConfig.from_pretrained(base)).vision_config
    images = transformers.CLIPImageProcessor(size={"shortest_edge": vision.image_size}, crop_size=vision.image_size)
    template = "{% for part in messages[0].content %}{{ part.text or '<|user|>' }}{% endfor %}<|end|>"
    options = {
        "vision_feature_select_strategy": config.vision_feature_select_strategy,
        "num_additional_image_tokens": 1,
    }
    transformers.LlavaProcessor(
        images, tokenizer, vision.patch_size, image_token="<|user|>", chat_template=template, **options
    ).save_pretrained(base)
    rewrite(base, image_token_index=tokenizer.convert_tokens_to_ids("<|user|>"))
    export_folder({"model": base}, sliced(base), tmp_path / "out")
    parts = [{"type": "image", "image": Image.new("RGB", (9, 9), "red")}, {"type": "text", "text": "the cat"}]
    original, exported = (
        transformers.pipeline("image-text-to-text", folder)(
            [{"role": "user", "content": parts}], max_new_tokens=4, return_full_text=False
        )
        for folder in (base, tmp_path / "out")
    )
    assert exported[0]["generated_text"] == original[0]["generated_text"] != ""


def test_model_config_is_merged_at_any_depth(tmp_path):
    (config := tiny_config("qwen3_5")).text_config.rope_parameters["rope_theta"] = 1e7
    config.save_pretrained(tmp_path)
    yarn = {"rope_type": "yarn", "factor": 2.0}
    text = ModelSource(
        tmp_path, {"text_config": {"attention_dropout": 0.5, "rope_parameters": yarn}}
    ).config.text_config
    assert (text.attention_dropout, text.hidden_size) == (0.5, config.text_config.hidden_size)
    assert text.rope_parameters.items() >= {**config.text_config.rope_parameters, **yarn}.items()
    for changes, message in [
        ({"text_config": {"atention_dropout": 0}}, r"model_config.text_config.atention_dropout .* attention_dropout"),
        ({"text_config": {"rope_parameters": {"rope_teta": 1}}}, r"text_config.rope_parameters.rope_teta .*rope_theta"),
        ({"attention_dropout": 0.1}, "Did you mean text_config.attention_dropout"),
        ({"text_config": {"dtype": "float32"}}, "as model_config.dtype"),
        ({"text_config": {"_attn_implementation": "some/kernel"}}, "_attn_implementation is no setting"),
        ({"text_config": 3}, "text_config is 3, but is a section"),
    ]:
        with pytest.raises(InputError, match=message):
            ModelSource(tmp_path, changes)


@pytest.mark.parametrize("load", [ModelSource.weights, ModelSource.pretrained])
def test_unused_tensors_are_refused_and_both_ways_on_work(load, tmp_path):
    base = save_model(tmp_path / "base", attention_bias=True)
    load(ModelSource(base, {"attention_bias": False}))
    load(ModelSource(base, {"num_hidden_layers": 1}))
    rewrite(base, attention_bias=False)
    for changes in {}, {"num_hidden_layers": 1}:
        with pytest.raises(InputError, match=r"LlamaForCausalLM does not use: model.layers.0.self_attn.k_proj.bias"):
            load(ModelSource(base, changes))
    load(ModelSource(base, {"attention_bias": True}))
    AutoModelForCausalLM.from_pretrained(base).save_pretrained(tmp_path / "new")
    load(ModelSource(tmp_path / "new", {}))


def test_buffers_that_earlier_releases_saved_are_dropped(tmp_path):
    base = save_model(tmp_path / "base", "gpt2")
    expected = sliced(base)
    old = ["attn.bias", "attn.masked_bias", "attn.rotary_emb.inv_freq"]
    rewrite(base, tensors_in(base) | {f"transformer.h.0.{name}": torch.ones(1) for name in old})
    assert_same(sliced(base), expected)
    assert_same(ModelSource(base, {}).pretrained().state_dict(), expected)
    export_folder({"model": base}, expected, tmp_path / "out")
    assert len(tensors_in(tmp_path / "out")) == len(tensors_in(base)) - len(old)


@pytest.mark.parametrize(
    ("kind", "name"), [("qwen3_next", "mtp.fc.weight"), ("glm4_moe", "model.layers.4.enorm.weight")]
)
def test_a_head_for_multi_token_prediction_goes_into_the_export(kind, name, tmp_path, caplog):
    base, head = save_tiny(tmp_path / "base", kind), torch.randn(3).bfloat16()
    rewrite(base, tensors_in(base) | {name: head}, num_nextn_predict_layers=1)
    export_folder({"model": base}, weights := sliced(base), tmp_path / "out")
    assert_same(tensors_in(tmp_path / "out"), tensors_in(base))
    assert "multi-token" not in caplog.text
    (base / "model.safetensors").unlink()
    export_folder({"model": base}, weights, tmp_path / "without")
    assert tensors_in(tmp_path / "without").keys() == tensors_in(tmp_path / "out").keys() - {name}
    assert "multi-token prediction, as its safetensors files are not on this machine" in caplog.text


def to_fp8(folder, block, is_packed=lambda name, tensor: "proj" in name and tensor.ndim > 1):
    """Quantizes as DeepSeek V3's report defines it, and returns the values that the files then stand for."""
    stored, meant = tensors_in(folder), tensors_in(folder)
    for name, tensor in list(stored.items()):
        if is_packed(name, tensor):
            rows, columns = (torch.arange(size) // side for size, side in zip(tensor.shape[-2:], block, strict=True))
            scales = (torch.rand(*tensor.shape[:-2], rows[-1] + 1, columns[-1] + 1) + 0.5) / 100
            spread = scales[..., rows, :][..., columns]
            stored[name], stored[f"{name}_scale_inv"] = (tensor / spread).to(torch.float8_e4m3fn), scales
            meant[name] = (stored[name].float() * spread).to(tensor.dtype)
    rewrite(folder, stored, quantization_config={"quant_method": "fp8", "weight_block_size": block})
    return meant


def to_mxfp4(folder):
    stored = tensors_in(folder)
    for name in [name for name in stored if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, inputs, outputs = stored.pop(name).shape
        stored[f"{name}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        stored[f"{name}_scales"] = torch.randint(118, 123, (experts, outputs, inputs // 32), dtype=torch.uint8)
    rewrite(folder, stored, quantization_config={"quant_method": "mxfp4"}, dtype=None)


def save_quantized(folder, kind):
    if kind == "gpt_oss":
        to_mxfp4(save_tiny(folder, kind, torch.bfloat16, hidden_size=64, intermediate_size=32))
        return transformers.Mxfp4Config(dequantize=True)
    to_fp8(save_tiny(folder, kind, torch.bfloat16), [2, 4])
    return transformers.FineGrainedFP8Config(dequantize=True)


@pytest.mark.parametrize("kind", kinds(["qwen3_moe", "gpt_oss"], ["llama", "deepseek_v3", "qwen3_next", "glm4_moe"]))
def test_quantized_weights_are_unpacked_as_transformers_does_it_and_exported_plain(kind, tmp_path):
    dequantize = save_quantized(base := tmp_path / "base", kind)
    expected = AutoModelForCausalLM.from_pretrained(base, quantization_config=dequantize).state_dict()
    assert_same(sliced(base), expected)
    assert_same(ModelSource(base, {}).pretrained().state_dict(), expected)
    export_folder({"model": base}, sliced(base), tmp_path / "out", dtype=torch.bfloat16)
    assert "quantization_config" not in (tmp_path / "out/config.json").read_text()
    assert_same(AutoModelForCausalLM.from_pretrained(tmp_path / "out").state_dict(), expected)


@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss"])
@lengthy
def test_a_quantized_checkpoint_trains_on_fsdp_as_its_unpacked_copy_does(kind, tmp_path):
    dequantize = save_quantized(base := tmp_path / "base", kind)
    export_folder({"model": base}, sliced(base), tmp_path / "plain", dtype=torch.bfloat16)
    assert_same(
        sliced(tmp_path / "plain"),
        AutoModelForCausalLM.from_pretrained(base, quantization_config=dequantize).state_dict(),
    )
    runs = [
        train(make_task(**arguments(f)), "fsdp=2", **RUN | {"precision": "bf16"}) for f in (base, tmp_path / "plain")
    ]
    assert_same(runs[0].weights, runs[1].weights)


@pytest.mark.parametrize(("kind", "block"), [("llama", [16, 12]), ("llama", [5, 16]), ("gpt_oss", [4, 4])])
def test_fp8_with_a_smaller_last_block_or_fused_experts_has_the_values_that_its_format_defines(kind, block, tmp_path):
    base = save_model(tmp_path / "base", kind, **{"num_local_experts": 4} if kind == "gpt_oss" else {})
    shutil.copytree(base, plain := tmp_path / "plain")
    rewrite(plain, to_fp8(base, block, lambda name, _: name.endswith(("_proj", "_proj.weight"))))
    assert_same(sliced(base), AutoModelForCausalLM.from_pretrained(plain).state_dict())


def test_fp8_as_mistral_and_deepseek_v4_store_it_is_unpacked_as_transformers_does_it(tmp_path):
    stored = tensors_in(base := save_model(tmp_path / "base", dtype=torch.bfloat16))
    gate, up, down = (f"model.layers.0.mlp.{name}_proj" for name in ("gate", "up", "down"))
    stored |= {f"{name}.weight": stored[f"{name}.weight"].to(torch.float8_e4m3fn) for name in (gate, up)}
    stored |= {f"{gate}.weight_scale_inv": torch.tensor(0.3), f"{gate}.activation_scale": torch.tensor(2.0)}
    stored[f"{up}.scale"] = (2.0 ** torch.randint(-3, 3, (3, 2))).to(torch.float8_e8m0fnu)
    stored[f"{down}.weight"] = torch.randint(-128, 128, (16, 12), dtype=torch.int8)  # two FP4 values in each
    stored[f"{down}.scale"] = (2.0 ** torch.randint(-3, 3, (16, 3))).to(torch.float8_e8m0fnu)
    rewrite(base, stored, quantization_config={"quant_method": "fp8", "weight_block_size": [8, 8]})
    dequantize = transformers.FineGrainedFP8Config(dequantize=True)
    assert_same(sliced(base), AutoModelForCausalLM.from_pretrained(base, quantization_config=dequantize).state_dict())


def test_quantized_weights_that_cannot_be_unpacked_are_refused(tmp_path):
    to_fp8(base := save_model(tmp_path / "base"), [4, 4])
    stored, scale = tensors_in(base), "model.layers.0.mlp.up_proj.weight_scale_inv"
    with pytest.raises(InputError, match=r"is stored in FP8, but its config has no quantization_config"):
        sliced(base, quantization_config=None)
    rewrite(base, stored | {scale: torch.ones(5, 5)})
    with pytest.raises(InputError, match=r"up_proj.weight has the shape \(24, 16\), which its \(5, 5\) scales do not"):
        sliced(base)
    rewrite(base, {name: tensor for name, tensor in stored.items() if name != scale})
    with pytest.raises(InputError, match=r"up_proj.weight is quantized, but has no scales"):
        sliced(base)
    rewrite(base, quantization_config={"quant_method": "gptq", "bits": 4})
    with pytest.raises(InputError, match=r"is quantized with gptq"):
        sliced(base)
