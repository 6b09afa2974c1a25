"""LoRA's targets, experts, DoRA and starts from peft's adapters. peft and a plain loop are the oracles."""

import json
import math
import shutil
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from samerun import InputError
from samerun.cli.export import export
from samerun.cli.train import train
from samerun.hf.lora import Lora
from samerun.tasks.language_model import export_folder, make_task
from tests import runs
from tests.commands import output_of
from tests.runs import allocated_peak, assert_same_run, assert_weights, logged, make_trainer
from tests.tasks.test_hugging_face import RUN, load, own_loss, save_model, sentences, write_records
from tests.tasks.test_large_models import WIDE, write_config
from tests.tasks.test_preferences import PAIRS
from tests.tasks.tiny_models import save_tiny, tiny_config, tiny_model

TEXTS = sentences(4)
TOKENS = torch.arange(40, 52)[None]
EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]
SGD = {"optimizer": {"name": "momentum", "momentum": 0.0, "lr": 0.1}, "duration": "2 steps", "batch": RUN["batch"]}


@pytest.fixture
def arguments(tmp_path):
    data = write_records(tmp_path / "data.jsonl", [{"text": text} for text in TEXTS])
    return {"model": tmp_path / "base", "data": data, "context": 48, "packing": False, "val_share": 0}


def logits_of(model):
    return model.eval()(input_ids=TOKENS, use_cache=False).logits.detach()


def logits_now(trainer):
    with trainer.inference() as model:
        return logits_of(model)


def adapted(weights):
    """The last part of each adapted module's name."""
    return {name.replace(".base_layer", "").split(".")[-4] for name in weights if ".lora_B." in name}


def assert_exports_give(expected, arguments, weights, folder):
    from peft import PeftModel

    export_folder(arguments, weights, folder / "merged")
    export_folder(arguments, weights, folder / "adapter", adapter=True)
    for model in load(folder / "merged")[0], PeftModel.from_pretrained(load(arguments["model"])[0], folder / "adapter"):
        assert_close(logits_of(model), expected.float(), atol=1e-4, rtol=0)


def save_adapter(folder, base, **settings):
    """One that peft has written, with tensors that all matter."""
    from peft import LoraConfig, get_peft_model

    model = get_peft_model(load(base)[0], LoraConfig(task_type="CAUSAL_LM", **{"r": 2, "lora_alpha": 3} | settings))
    for tensor in model.parameters():
        if tensor.requires_grad:
            tensor.data += 0.1 * torch.randn_like(tensor)
    model.save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("kind", "some", "never"),
    [
        ("mamba", {"in_proj"}, {"x_proj", "dt_proj", "out_proj"}),
        ("llama4_text", {"q_proj", "experts"}, {"router"}),
        ("gpt_oss", {"q_proj", "experts"}, {"router"}),
        *[
            pytest.param(*case, marks=pytest.mark.lengthy)
            for case in [
                ("granitemoehybrid", {"in_proj", "q_proj", "experts"}, {"out_proj"}),
                ("falcon_h1", {"in_proj", "q_proj"}, {"out_proj"}),
                ("falcon_mamba", {"in_proj"}, {"out_proj"}),  # which only peft refuses
                ("laguna", {"up_proj", "experts"}, set()),  # peft renames its shared experts as it loads them
                ("gemma3n_text", {"q_proj"}, {"correction_coefs"}),  # only training reads that weight itself
                ("phimoe", {"experts"}, {"router"}),
                ("falcon", {"query_key_value", "dense"}, set()),  # its layers are a subclass of nn.Linear
                ("qwen3_5_moe_text", {"in_proj_qkv", "out_proj", "experts"}, set()),
                ("glm_moe_dsa", {"kv_b_proj", "experts"}, {"wk", "wq_b"}),  # no gradient reaches its indexer
            ]
        ],
    ],
)
def test_each_default_adapter_trains_and_both_exports_give_the_trained_logits(tmp_path, arguments, kind, some, never):
    save_tiny(arguments["model"], kind)
    arguments["lora"] = {"rank": 2, "alpha": 4}
    trainer = make_trainer(make_task(**arguments), precision="fp32", **SGD)
    trainer.fit()
    weights = trainer.weights()
    assert some <= adapted(weights)
    assert never.isdisjoint(adapted(weights))
    assert [name for name in weights if ".lora_B." in name and not weights[name].any()] == []
    assert_exports_give(logits_now(trainer), arguments, weights, tmp_path)


@pytest.mark.parametrize(
    ("kind", "lora", "message"),
    [
        ("mamba", {"targets": ["in_proj", "dt_proj"]}, "dt_proj cannot take an adapter: the model uses its weight"),
        ("llama4_text", {"targets": ["router"]}, "something other than a linear layer"),
        ("bart", {"targets": ["encoder_attn.q_proj"]}, "no gradient"),
        ("mixtral", {"target_parameters": ["q_proj.weight"]}, "are gate.weight, experts.gate_up_proj"),
        ("mixtral", {"target_parameters": EXPERTS, "use_dora": True}, "linear layers only"),
        ("mixtral", {"targets": []}, "remove it for all"),
    ],
)
def test_a_named_target_that_cannot_train_is_refused(kind, lora, message):
    with pytest.raises(InputError, match=message):
        Lora.parse({"rank": 2} | lora).add_to(tiny_model(kind), set())


def test_what_is_frozen_gets_no_default_adapter():
    model = tiny_model("mixtral")
    model.model.layers[0].requires_grad_(False)
    Lora.parse({"rank": 2}).add_to(model, set())
    assert {name.split(".")[2] for name, tensor in model.named_parameters() if tensor.requires_grad} == {"1", "2", "3"}


def test_a_run_of_the_first_release_keeps_its_targets_and_exports_them(tmp_path, arguments):
    save_model(arguments["model"], "mixtral")
    arguments["lora"] = {"rank": 2}
    trainer = make_trainer(make_task(**arguments, defaults="v0.1"), defaults="v0.1", precision="fp32", **SGD)
    trainer.fit()
    assert adapted(trainer.weights()) == {"q_proj", "k_proj", "v_proj", "o_proj"}
    assert_exports_give(logits_now(trainer), arguments, trainer.weights(), tmp_path)


FROM_PEFT = {
    "experts": ("qwen3_moe", {"target_modules": ["q_proj"], "target_parameters": [*EXPERTS, "gate.weight"]}),
    "dora": ("llama", {"target_modules": "all-linear", "use_dora": True, "use_rslora": True}),
    "gpt2's dora": ("gpt2", {"target_modules": ["c_attn"], "use_dora": True, "fan_in_fan_out": True}),
    "patterns and an untied head": (
        "gemma",
        {"target_modules": r".*\.(q|up)_proj", "rank_pattern": {"up_proj": 3}, "modules_to_save": ["lm_head"]}
        | {"alpha_pattern": {"1.self_attn.q_proj": 7}},
    ),
}


@pytest.mark.parametrize("case", FROM_PEFT)
@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_a_peft_adapter_goes_on_training_as_in_a_plain_loop(tmp_path, arguments, case):
    from peft import PeftModel

    kind, settings = FROM_PEFT[case]
    no_dropout = dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"] * (kind == "gpt2"), 0.0)
    base, tokenizer = load(save_model(arguments["model"], kind, **no_dropout))
    arguments["lora"] = {"path": save_adapter(tmp_path / "start", arguments["model"], **settings)}
    theirs = PeftModel.from_pretrained(base, tmp_path / "start", is_trainable=True)
    task = make_task(**arguments)
    trainer = make_trainer(task, precision="fp32", **SGD)
    for logits in logits_now(trainer), logits_of(task.model()):
        assert_close(logits, logits_of(theirs), atol=1e-5, rtol=0)

    optimizer = torch.optim.SGD([tensor for tensor in theirs.parameters() if tensor.requires_grad], lr=0.1)
    for _ in trainer.steps():
        optimizer.zero_grad()
        own_loss(theirs, tokenizer, TEXTS).backward()
        optimizer.step()
    assert_close(logits_now(trainer), logits_of(theirs), atol=1e-4, rtol=0)
    assert_exports_give(logits_of(theirs), arguments, trainer.weights(), tmp_path)


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_an_adapter_with_a_layer_for_each_expert_starts_as_peft_loads_it(tmp_path, arguments):
    """Those were written before Transformers 5."""
    from peft import LoraConfig, PeftModel

    base = load(save_model(arguments["model"], "mixtral"))[0]
    LoraConfig(r=2, target_modules=["w1", "w2", "w3"]).save_pretrained(tmp_path / "start")
    prefix = "base_model.model.model.layers.{}.block_sparse_moe.experts.{}.{}.lora_{}.weight"
    shapes = {"w1": (16, 24), "w3": (16, 24), "w2": (24, 16)}
    tensors = {
        prefix.format(layer, expert, name, factor): torch.randn(shape) / 4
        for layer in range(2)
        for expert in range(4)
        for name, (inputs, outputs) in shapes.items()
        for factor, shape in (("A", (2, inputs)), ("B", (outputs, 2)))
    }
    save_file(tensors, tmp_path / "start/adapter_model.safetensors")
    trainer = make_trainer(make_task(**arguments, lora={"path": tmp_path / "start"}), precision="fp32", **SGD)
    assert not torch.allclose(logits_now(trainer), logits_of(base), atol=0.01)
    assert_close(logits_now(trainer), logits_of(PeftModel.from_pretrained(base, tmp_path / "start")), atol=1e-5, rtol=0)


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_an_adapter_that_does_not_suit_is_refused(tmp_path, arguments):
    save_model(arguments["model"])
    start = save_adapter(tmp_path / "start", arguments["model"], target_modules=["q_proj", "v_proj"])
    config = json.loads((start / "adapter_config.json").read_text())

    def starting(lora=(), changes=(), **others):
        (start / "adapter_config.json").write_text(json.dumps(config | dict(changes)))
        make_trainer(make_task(**arguments | others, lora={"path": start, **dict(lora)}), **SGD).weights()

    starting({"rank": 2, "targets": ["v_proj", "q_proj"], "dropout": 0.1, "use_dora": False})
    for message, case in {
        "lora.rank is 4, but the adapter in lora.path has 2": {"lora": {"rank": 4}},
        "lora.use_dora is True": {"lora": {"use_dora": True}},
        "no folder with an adapter_config.json": {"lora": {"path": arguments["model"]}},
        "method is IA3": {"changes": {"peft_type": "IA3"}},
        "init_lora_weights: pissa": {"changes": {"init_lora_weights": "pissa"}},
        "adapter on lm_head": {"changes": {"target_modules": ["lm_head"]}},
        "cannot be loaded: Target modules": {"changes": {"target_modules": ["c_attn"]}},
        "Missing: model.layers.0.self_attn.k_proj": {"changes": {"target_modules": ["q_proj", "k_proj", "v_proj"]}},
        "Of another shape": {"model": save_model(tmp_path / "wide", hidden_size=32)},
        "Not in the model": {"model": save_model(tmp_path / "short", num_hidden_layers=1)},
    }.items():
        with pytest.raises(InputError, match=message):
            starting(**case)
    (start / "adapter_model.safetensors").write_bytes(b"damaged")
    with pytest.raises(InputError, match="cannot be loaded"):
        starting()


@pytest.mark.parametrize("is_on_hub", [False, True], ids=["folder", "hub"])
def test_resume_and_export_do_not_read_the_adapter_again(tmp_path, arguments, is_on_hub, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "start"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    (cached := tmp_path / "start/models--some--adapter/refs").mkdir(parents=True)
    (cached / "main").write_text("a" * 40)
    folder = cached.parent / "snapshots" / ("a" * 40)
    save_adapter(folder, save_model(arguments["model"]), target_modules=["q_proj"])
    path = "some/adapter" if is_on_hub else folder
    config = write_config(tmp_path, arguments | {"lora": {"path": path}}, precision="fp32")
    train(config, [f"run_dir={tmp_path / 'unbroken'}"])
    export(tmp_path / "unbroken", tmp_path / "expected")
    train(config, ["stop_after=1 step"])
    shutil.rmtree(tmp_path / "start")
    train(config)
    export(tmp_path / "run", tmp_path / "out")
    assert logged(tmp_path / "run") == logged(tmp_path / "unbroken")
    assert_weights(*(load_file(tmp_path / name / "model.safetensors") for name in ("out", "expected")))


@pytest.mark.parametrize(
    ("kind", "lora"),
    [("mixtral", {"dropout": 0.1}), ("llama", {"use_dora": True}), ("llama", {"use_dora": True, "quantize": "nf4"})],
    ids=["experts", "dora", "dora on nf4"],
)
@pytest.mark.lengthy
def test_fsdp_and_activation_checkpointing_give_the_single_run(tmp_path, arguments, kind, lora):
    save_model(arguments["model"], kind, **WIDE)
    task = make_task(**arguments, lora={"rank": 2} | lora)
    single, start = runs.train(task, **SGD), make_trainer(task, **SGD).weights()
    runs.train(task, "fsdp=2", run_dir=tmp_path / "run", stop_after="1 step", **SGD)
    assert_same_run(runs.train(task, "fsdp=2", run_dir=tmp_path / "run", **SGD), single, 1e-10)
    assert_same_run(runs.train(task, "fsdp=2", parallel={"activation_checkpointing": True}, **SGD), single, 1e-10)

    half, sharded = (runs.train(task, layout, precision="bf16", **SGD).weights for layout in ("single", "fsdp=2"))
    for name in [name for name in start if ".lora_B." in name or "magnitude" in name]:
        change = (single.weights[name] - start[name]).norm()
        assert (sharded[name] - half[name]).norm() < 0.01 * change
        assert (half[name] - single.weights[name]).norm() < 0.2 * change


@pytest.mark.parametrize(("kind", "quantize"), [("llama", None), ("gpt2", None), ("llama", "nf4")])
def test_dora_starts_as_the_base_does(arguments, kind, quantize):
    save_model(arguments["model"], kind, **WIDE)
    plain, dora = (
        make_task(**arguments, lora={"rank": 2, "quantize": quantize, "use_dora": on}) for on in (False, True)
    )
    expected = logits_of(plain.model())
    for logits in logits_now(make_trainer(dora, precision="fp32", **SGD)), logits_of(dora.model()):
        assert_close(logits, expected, atol=1e-5, rtol=0)


def test_nf4_on_a_hybrid_trains_and_exports_what_it_trained(tmp_path, arguments):
    save_tiny(arguments["model"], "jamba")
    arguments["lora"] = {"rank": 2, "quantize": "nf4"}
    trainer = make_trainer(make_task(**arguments), precision="fp32", **SGD)
    trainer.fit()
    weights = trainer.weights()
    assert weights["model.layers.0.mamba.in_proj.base_layer.weight_codes"].dtype == torch.uint8
    assert weights["model.layers.0.mamba.in_proj.lora_B.default.weight"].any()
    export_folder(arguments, weights, tmp_path / "out")
    assert_close(logits_of(load(tmp_path / "out")[0]), logits_now(trainer), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("kind", "lora"), [("mixtral", {"targets": [], "target_parameters": EXPERTS}), ("llama", {"use_dora": True})]
)
def test_dpos_reference_stays_the_base(tmp_path, arguments, kind, lora):
    from samerun.hf.preference import _reference_of

    base = load(save_model(arguments["model"], kind))[0]
    pairs = write_records(tmp_path / "pairs.jsonl", PAIRS[:4])
    task = make_task(**arguments | {"data": pairs, "context": 64}, dpo={}, lora={"rank": 2} | lora)
    trainer = make_trainer(task, precision="fp32", **RUN)
    first, _, last = (step.metrics["loss"].item() for step in trainer.steps())
    assert last < first - 0.005
    assert first == pytest.approx(math.log(2), abs=1e-6)
    with trainer.inference() as model, _reference_of(model) as reference:
        assert_close(logits_of(reference), logits_of(base), atol=1e-5, rtol=0)


def test_the_merged_experts_of_all_layers_are_never_held_at_once():
    model = tiny_model("mixtral", intermediate_size=256, num_hidden_layers=12)
    experts = sum(tensor.nbytes for name, tensor in model.named_parameters() if ".experts." in name)
    Lora.parse({"rank": 1}).add_to(model, set())
    forward = partial(model, TOKENS[:, :2], use_cache=False)
    assert allocated_peak(lambda: forward().logits.sum().backward()) < experts / 3


@pytest.mark.lengthy
def test_an_adapter_from_trls_trainer_starts_as_peft_loads_it_and_can_be_planned(tmp_path, arguments):
    from datasets import Dataset
    from peft import LoraConfig, PeftModel
    from trl import SFTConfig, SFTTrainer

    model, tokenizer = load(save_model(arguments["model"], "qwen3_moe"))
    settings = SFTConfig(
        tmp_path / "start", max_steps=2, learning_rate=0.02, use_cpu=True, bf16=False, report_to="none"
    )
    lora = LoraConfig(r=2, target_modules="all-linear", modules_to_save=["lm_head"], task_type="CAUSAL_LM")
    texts = Dataset.from_dict({"text": TEXTS})
    SFTTrainer(model, settings, train_dataset=texts, processing_class=tokenizer, peft_config=lora).train()
    arguments["lora"] = {"path": tmp_path / "start/checkpoint-2"}
    theirs = PeftModel.from_pretrained(load(arguments["model"])[0], arguments["lora"]["path"])
    trainer = make_trainer(make_task(**arguments), precision="fp32", **SGD)
    assert_close(logits_now(trainer), logits_of(theirs), atol=1e-5, rtol=0)
    trained = sum(tensor.numel() for name, tensor in theirs.named_parameters() if ".default." in name)
    assert f"{trained:,} trainable" in output_of("plan", write_config(tmp_path, arguments, layout="fsdp=2"))


@pytest.mark.parametrize("layout", ["tp=2", "pp=2", "zero=2"])
@pytest.mark.lengthy
def test_an_adapter_on_experts_and_routers_trains_alike_on_other_layouts(tmp_path, arguments, layout):
    kind, settings = FROM_PEFT["experts"]
    start = save_adapter(tmp_path / "start", save_model(arguments["model"], kind), **settings)
    task = make_task(**arguments | {"packing": True}, lora={"path": start})
    # The model computes its norms and its routing in fp32.
    assert_same_run(runs.train(task, layout, **SGD), runs.train(task, **SGD), 1e-6)


def test_an_adapter_is_refused_on_its_own_merged_export(tmp_path, arguments):
    arguments |= {"model": str(save_model(tmp_path / "base")), "lora": {"rank": 2}}
    (trainer := make_trainer(make_task(**arguments), **RUN)).fit()
    for name in "adapter", "merged":
        export_folder(arguments, trainer.weights(), tmp_path / name, adapter=name == "adapter")
    again = arguments | {"model": tmp_path / "merged", "lora": {"path": tmp_path / "adapter"}}
    with pytest.raises(InputError, match="whose weights are not those of"):
        make_trainer(make_task(**again), **RUN)
    config = tmp_path / "adapter" / "adapter_config.json"
    config.write_text(json.dumps({k: v for k, v in json.loads(config.read_text()).items() if "name_or_path" not in k}))
    assert adapted(make_trainer(make_task(**again), **RUN).weights())


@pytest.mark.slow
def test_an_adapter_of_the_class_without_a_tower_goes_on_and_its_export_names_the_full_class(tmp_path, arguments):
    from peft import AutoPeftModel, LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

    folder = save_tiny(tmp_path / "base", "qwen3_5")
    AutoModelForImageTextToText.from_config(tiny_config("qwen3_5")).save_pretrained(folder)
    config = LoraConfig(r=2, target_modules=["q_proj", "up_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
    (theirs := get_peft_model(AutoModelForCausalLM.from_pretrained(folder), config)).save_pretrained(tmp_path / "peft")
    arguments |= {"model": str(folder), "lora": {"path": tmp_path / "peft"}}
    trainer = make_trainer(make_task(**arguments), precision="fp32", **RUN)
    assert_close(logits_now(trainer), logits_of(theirs))
    export_folder(arguments, trainer.weights(), tmp_path / "ours", adapter=True)
    assert_close(logits_of(AutoPeftModel.from_pretrained(tmp_path / "ours")), logits_of(theirs))
