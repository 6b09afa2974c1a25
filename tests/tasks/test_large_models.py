"""Loading in slices, exports, adapters, 4 bits and mixtures of experts. Transformers and peft are the oracles."""

import json
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close
from torch.utils.data import DataLoader

import samerun
from samerun import InputError
from samerun.cli.export import export
from samerun.cli.train import train
from samerun.hf import pretrained
from samerun.tasks.language_model import export_folder, make_task
from tests.commands import output_of, verified
from tests.runs import assert_weights, logged, make_trainer, on_layout
from tests.tasks.test_hugging_face import KNOWN, RUN, data, load, own_loss, save_model, sentences  # noqa: F401

# ruff: noqa: F811  (the fixture)

WIDE = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 16, "initializer_range": 0.05}


def in_shards(folder, kind="llama", **changes):
    model = load(save_model(folder, kind, **changes))[0]
    (folder / "model.safetensors").unlink()
    model.save_pretrained(folder, max_shard_size="8KB")
    return folder


def write_config(folder, task_args, **settings):
    text = json.dumps(
        {"task": "language-model", "task_args": task_args, "run_dir": "run"} | RUN | settings, default=str
    )
    (folder / "train.json").write_text(text)
    return folder / "train.json"


@pytest.mark.parametrize("kind", [*KNOWN, "bloom"])
@pytest.mark.slow
def test_a_run_starts_from_the_very_model_that_from_pretrained_and_peft_give(tmp_path, data, kind):
    folder = in_shards(tmp_path / kind, kind, dtype=torch.bfloat16)
    task = make_task(model=folder, data=data, context=16, packing=False, lora={"rank": 2})
    lazy, eager = (make_trainer(t, precision="bf16", **RUN) for t in (task, replace(task, model=lambda: task.model())))
    assert_weights(lazy.weights(), eager.weights())
    assert lazy.evaluate() == eager.evaluate()


@pytest.mark.parametrize(("kind", "layout"), [("llama", "fsdp=2"), ("mixtral", "tp=2"), ("gpt_neox", "pp=2")])
def test_ranks_load_their_slices_from_the_task_or_from_init(tmp_path, data, kind, layout):
    folder = in_shards(tmp_path / kind, kind, tie_word_embeddings=kind == "llama")

    def weights(pretrained, **settings):
        task = make_task(model=folder, data=data, context=16, pretrained=pretrained)
        return make_trainer(task, layout=layout, precision="fp32", **RUN, **settings).weights()

    paths = folder, folder / "model.safetensors.index.json"
    loaded, _ = on_layout(layout, lambda: [weights(True), *(weights(False, init={"path": p}) for p in paths)])
    for each in loaded:
        assert_weights(each, load(folder)[0].state_dict())


def test_bad_files_are_named_and_a_resume_needs_none(tmp_path, data):
    folder = in_shards(tmp_path / "model")

    def start(**more):
        return make_trainer(make_task(model=folder, data=data, context=16, **more), run_dir=tmp_path / "run", **RUN)

    with pytest.raises(InputError, match=r"no weights of the right shape for model\.layers\.0\.mlp"):
        start(model_config={"intermediate_size": 8})
    shard = sorted(folder.glob("model-*"))[1]
    content = shard.read_bytes()
    for damage, message in (lambda: shard.write_bytes(content[:-1]), "is not a valid"), (shard.unlink, "is missing"):
        damage()
        with pytest.raises(InputError, match=f"{shard.name} {message}"):
            start()
    shard.write_bytes(content)
    start().fit()
    for path in folder.glob("model*"):
        path.unlink()
    assert start().step == 3


def test_weights_in_pytorchs_own_format_still_load(tmp_path, data):
    state = load(folder := save_model(tmp_path / "model"))[0].state_dict()
    torch.save(state, folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    assert_weights(make_trainer(make_task(model=folder, data=data, context=16), precision="fp32").weights(), state)


@pytest.mark.parametrize(("tied", "saved"), [(True, []), (True, ["embed_tokens"]), (False, ["lm_head", "norm"])])
def test_peft_loads_the_adapter_and_both_exports_give_the_logged_loss(tmp_path, data, tied, saved):
    from peft import PeftModel

    folder = save_model(tmp_path / "model", tie_word_embeddings=tied)
    lora = {"rank": 2, "alpha": 6, "modules_to_save": saved}
    task_args = {"model": folder, "data": data, "val_data": data, "context": 48, "lora": lora}
    train(write_config(tmp_path, task_args, optimizer={"lr": 0.01}))
    export(tmp_path / "run", tmp_path / "adapter", adapter=True)
    export(tmp_path / "run", tmp_path / "merged")
    base, tokenizer = load(folder)
    head, merged = base.lm_head.weight.clone(), load(tmp_path / "merged")[0]
    for model in PeftModel.from_pretrained(base, tmp_path / "adapter"), merged:
        loss = own_loss(model, tokenizer, sentences(12)).item()
        assert loss == pytest.approx(logged(tmp_path / "run")[-1]["val/loss"], abs=1e-5)
    assert torch.equal(merged.lm_head.weight, head) == (not saved)


@pytest.mark.parametrize("kind", ["llama", "mixtral"])
def test_export_is_in_shards_in_the_dtype_asked_for_and_under_the_files_own_names(tmp_path, data, kind, monkeypatch):
    monkeypatch.setattr(pretrained, "_SHARD_BYTES", 8000)
    folder = in_shards(tmp_path / "model", kind)
    train(write_config(tmp_path, {"model": folder, "data": data, "context": 16}))
    export(tmp_path / "run", tmp_path / "out", dtype="bf16")
    export(tmp_path / "run", tmp_path / "out.safetensors")
    indexes = [json.loads((path / "model.safetensors.index.json").read_text()) for path in (folder, tmp_path / "out")]
    assert indexes[0]["weight_map"].keys() == indexes[1]["weight_map"].keys()
    expected = {name: tensor.bfloat16() for name, tensor in load_file(tmp_path / "out.safetensors").items()}
    assert_weights(load(tmp_path / "out")[0].state_dict(), expected)
    with pytest.raises(InputError, match="--adapter writes a folder"):
        export(tmp_path / "run", tmp_path / "adapter", adapter=True)


def test_a_task_of_ones_own_exports_its_transformers_model_to_a_folder(tmp_path):
    from transformers import AutoModelForSequenceClassification, BertConfig, BertForSequenceClassification

    config = BertConfig(hidden_size=8, num_hidden_layers=2, num_attention_heads=2, intermediate_size=8, num_labels=3)
    task = samerun.Task(
        model=lambda: BertForSequenceClassification(config),
        train_data=torch.arange(40).view(8, 5),
        loss=lambda model, tokens: model(tokens, labels=tokens[:, 0] % 3).loss,
    )

    def run():
        trainer = make_trainer(task, layout="fsdp=2", run_dir=tmp_path / "run", precision="fp32", **RUN)
        trainer.fit()
        return trainer.weights()

    weights, _ = on_layout("fsdp=2", run)
    export(tmp_path / "run", tmp_path / "out")
    assert_weights(AutoModelForSequenceClassification.from_pretrained(tmp_path / "out").state_dict(), weights)


@pytest.mark.parametrize(("layout", "precision"), [("ddp=2", "fp32"), ("fsdp=2", "fp32"), ("fsdp=2", "bf16")])
@pytest.mark.slow
def test_lora_on_4_bits_is_lora_on_the_base_that_bitsandbytes_unpacks(tmp_path, data, layout, precision):
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    folder = save_model(tmp_path / "model", **WIDE)
    model, tokenizer = load(folder)
    for name, weight in model.named_parameters():
        if name.endswith("proj.weight"):
            weight.data = dequantize_4bit(*quantize_4bit(weight.data, blocksize=64, quant_type="nf4"))
    model.save_pretrained(tmp_path / "unpacked")
    tokenizer.save_pretrained(tmp_path / "unpacked")

    def run(base, layout, **lora):
        task_args = {"model": base, "data": data, "val_data": data, "context": 48, "lora": {"rank": 2, **lora}}
        recipe = {
            "optimizer": {"name": "sgd", "lr": 0.1},
            "precision": precision,
            "run_dir": tmp_path / f"{base.name}-run",
        }
        make_trainer(make_task(**task_args), layout=layout, stop_after="1 step", **recipe, **RUN).fit()
        trainer = make_trainer(make_task(**task_args), layout=layout, **recipe, **RUN)
        trainer.fit()
        return task_args, trainer.weights(), trainer.evaluate()["val/loss"]

    task_args, weights, loss = on_layout(layout, lambda: run(folder, layout, quantize="nf4"))[0]
    _, expected, _ = run(tmp_path / "unpacked", "single")
    assert weights["model.layers.0.mlp.up_proj.base_layer.weight_codes"].nbytes == 64 * 128 // 2
    for name in [name for name in expected if "lora_B" in name]:
        assert (weights[name] - expected[name]).norm() < {"fp32": 1e-4, "bf16": 0.03}[precision] * expected[name].norm()
    export_folder(task_args, weights, tmp_path / "out")
    merged = own_loss(*load(tmp_path / "out"), sentences(12)).item()
    assert merged == pytest.approx(loss, abs={"fp32": 1e-5, "bf16": 0.01}[precision])


@pytest.mark.parametrize("kind", ["mixtral", "qwen3_moe"])
@pytest.mark.parametrize("packing", [True, False])
def test_mixture_of_experts_has_transformers_own_loss_and_gradients(tmp_path, data, kind, packing):
    folder = save_model(tmp_path / kind, kind, output_router_logits=True, router_aux_loss_coef=0.5)
    oracle, tokenizer = load(folder)
    rows = [torch.tensor([*tokenizer(text)["input_ids"], tokenizer.eos_token_id]) for text in sentences(12)]
    tokens, targets = (
        torch.nn.utils.rnn.pad_sequence([row[part] for row in rows], True, padding)
        for part, padding in [(slice(-1), 0), (slice(1, None), -100)]
    )
    expected = oracle(tokens, attention_mask=(targets != -100).long(), labels=targets, shift_labels=targets)
    expected.loss.backward()

    task = make_task(model=folder, data=data, context=48, val_share=0, packing=packing)
    model = task.model()
    terms = task.loss(model, next(iter(DataLoader(task.train_data, 12, collate_fn=task.collate))))
    means = {name: term.total / term.count for name, term in terms.items()}
    means["loss"].backward()
    assert_close(means, {"loss": expected.loss, "router_loss": expected.aux_loss})
    assert_close(*({n: p.grad for n, p in m.named_parameters()} for m in (model, oracle)))


@pytest.mark.lengthy
def test_mixture_of_experts_passes_verify_in_bf16(tmp_path, data):
    folder = save_model(tmp_path / "model", "mixtral", output_router_logits=True)
    config = write_config(tmp_path, {"model": folder, "data": data, "context": 16}, precision="bf16")
    verified(config, "--layout=fsdp=2", "--steps=2", "parallel.activation_checkpointing=true")


@pytest.mark.slow
@pytest.mark.lengthy
def test_plan_needs_only_the_config_of_a_70b_model(tmp_path, data):
    from transformers import LlamaConfig

    heads = {"num_attention_heads": 64, "num_key_value_heads": 8, "dtype": "bfloat16", "vocab_size": 128256}
    LlamaConfig(hidden_size=8192, intermediate_size=28672, num_hidden_layers=80, **heads).save_pretrained(
        tmp_path / "m"
    )
    task_args = {"model": tmp_path / "m", "data": data, "context": 16, "lora": {"rank": 8, "targets": ["q_proj"]}}
    config = write_config(tmp_path, task_args, precision="bf16", batch={"size": 8, "micro": 1})
    # In a process that has trained, the heap would keep this model's address space, and then be too large to fork.
    text = output_of("plan", config, "--layout", "fsdp=8")
    assert f"{70_553_706_496 + 80 * 8 * 2 * 8192:,} parameters" in text
    assert "At the start: up to 2.1 GB for each of its ranks" in text
    assert "While saving: 17.7 GB for each" in text


def test_adapter_whose_base_is_not_the_folders_says_so(tmp_path, data, caplog):
    task_args = {"model": save_model(tmp_path / "model"), "data": data, "context": 16, "lora": {"rank": 2}}
    task_args["model_config"] = {"rms_norm_eps": 0.1}
    weights = make_trainer(make_task(**task_args)).weights()
    export_folder(task_args, weights, tmp_path / "out", adapter=True)
    assert "Load it with them: {'rms_norm_eps': 0.1}" in caplog.text
    with pytest.raises(InputError, match="not pretrained"):
        export_folder(task_args | {"pretrained": False}, weights, tmp_path / "other", adapter=True)
