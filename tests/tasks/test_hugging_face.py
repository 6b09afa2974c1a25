"""Hugging Face models in `language-model`, on tiny ones that are built here. transformers itself is the oracle."""

import json
import random
import sys

import pytest
import torch
from safetensors.torch import load_file
from torch.overrides import TorchFunctionMode
from torch.utils.data import DataLoader

from samerun import InputError
from samerun.tasks.language_model import export_folder, make_task
from samerun.text import opening
from tests.commands import verified
from tests.ranks import on_ranks
from tests.runs import assert_weights, make_trainer

WORDS = ["red", "green", "blue", "cat", "dog", "runs", "sleeps", "the", "é"]
TURNS = "{% for m in messages %}<|{{ m.role }}|>\n{{ m.content }}<|end|>\n{% endfor %}"
TEMPLATE = TURNS + "{% if add_generation_prompt %}<|assistant|>\n{% endif %}"
CHAT = [
    {"role": role, "content": content}
    for role, content in [("user", "the cat"), ("assistant", "runs"), ("user", "the dog"), ("assistant", "sleeps é")]
]
SHAPE = {
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 4,
    "max_position_embeddings": 64,
    "vocab_size": 300,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": None,
    "initializer_range": 0.2,
}
WINDOWS = {"sliding_window": 3, "use_sliding_window": True, "max_window_layers": 1}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
PECULIAR = {
    "mistral": {"sliding_window": 3},
    "qwen2": WINDOWS,
    "qwen3": WINDOWS,
    "gemma2": {"sliding_window": 3, "final_logit_softcapping": 2.0},
    "gemma3_text": {"sliding_window": 3},
    "granite": {"logits_scaling": 2.0, "embedding_multiplier": 1.5},
    "phi": {"embd_pdrop": 0.1},
    "mixtral": {"num_local_experts": 4, "sliding_window": 3},
    "qwen2_moe": EXPERTS | WINDOWS | {"shared_expert_intermediate_size": 8},
    "qwen3_moe": EXPERTS | {"sliding_window": 3, "use_sliding_window": True},
    "olmoe": {"num_experts": 4, "num_experts_per_tok": 2},
}
KNOWN = [*PECULIAR, "llama", "gpt2", "gpt_neox", "phi3"]
RUN = {"duration": "3 steps", "batch": {"size": 4, "micro": 2}}


def sentences(count, seed=0):
    generator = random.Random(seed)
    return [" ".join(generator.choices(WORDS, k=generator.randint(1, 9))) for _ in range(count)]


def write_records(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def save_tokenizer(folder, template=TEMPLATE, words=WORDS):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
    from transformers import PreTrainedTokenizerFast

    special = ["<s>", "</s>", "<|user|>", "<|assistant|>", "<|end|>"]
    bpe = Tokenizer(models.BPE())
    bpe.pre_tokenizer, bpe.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=298, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    bpe.train_from_iterator([" " + " ".join(words)], trainer)
    bpe.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    marks = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<s>", "pad_token": "</s>"}
    PreTrainedTokenizerFast(tokenizer_object=bpe, chat_template=template, **marks).save_pretrained(folder)


def save_model(folder, kind="llama", dtype=torch.float32, **changes):
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(1)
    config = AutoConfig.for_model(kind, **SHAPE | PECULIAR.get(kind, {}) | changes)
    AutoModelForCausalLM.from_config(config).to(dtype).save_pretrained(folder)
    save_tokenizer(folder)
    return folder


def load(folder, **keywords):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    return AutoModelForCausalLM.from_pretrained(folder, use_kernels=False, **keywords), AutoTokenizer.from_pretrained(
        folder
    )


def own_loss(model, tokenizer, texts):
    """The mean over all tokens, from the model's own forward on one whole document at a time."""
    total, count = 0, 0
    for text in texts:
        tokens = torch.tensor([*tokenizer(text)["input_ids"], tokenizer.eos_token_id])
        logits = model(input_ids=tokens[None, :-1], use_cache=False).logits[0]
        total += torch.nn.functional.cross_entropy(logits, tokens[1:], reduction="sum")
        count += len(tokens) - 1
    return total / count


def task_loss(task, model):
    losses = [task.loss(model, batch) for batch in DataLoader(task.train_data, 3, collate_fn=task.collate)]
    return sum(loss.total for loss in losses) / sum(loss.count for loss in losses)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("llama"), tie_word_embeddings=True)


@pytest.fixture
def data(tmp_path):
    return write_records(tmp_path / "data.jsonl", [{"text": text} for text in sentences(12)])


IN_FLOAT64 = {"dtype": torch.float64, "attn_implementation": "eager", "experts_implementation": "eager"}


def in_float64(model):
    model.set_experts_implementation("eager")
    return model.double().eval()


class OnlyFloat64(TorchFunctionMode):
    """Most models take norms and softmaxes in float32 whatever their dtype, whose rounding could hide a small leak."""

    def __enter__(self):
        torch.set_default_dtype(torch.float64)
        return super().__enter__()

    def __exit__(self, *error):
        super().__exit__(*error)
        torch.set_default_dtype(torch.float32)

    def __torch_function__(self, function, types, args=(), kwargs=None):
        def wide(value):
            return torch.float64 if value is torch.float32 else value

        function = torch.Tensor.double if function is torch.Tensor.float else function
        return function(*map(wide, args), **{name: wide(value) for name, value in (kwargs or {}).items()})


@pytest.mark.lengthy
def test_every_family_and_lora_give_the_single_process_weights_on_other_layouts(tmp_path, data):
    folders = {kind: save_model(tmp_path / kind, kind, vocab_size=2100) for kind in KNOWN}
    lora = {"rank": 2, "alpha": 8}
    cases = [(kind, None, "tp=2") for kind in KNOWN if kind != "gpt2"] + [("qwen3", lora, "pp=2")]
    cases += [(kind, lora, "tp=2") for kind in ("qwen3", "phi3")]
    cases += [(kind, None, "pp=2") for kind in ("gemma3_text", "gpt_neox", "granite", "phi", "mixtral")]
    cases += [("gpt2", adapters, layout) for layout in ("ddp=2", "zero=2", "fsdp=2") for adapters in (None, lora)]

    folders["bf16"] = save_model(tmp_path / "bf16", dtype=torch.bfloat16, vocab_size=2100)
    cases += [("bf16", lora, "fsdp=2")]

    def run(kind, lora, layout):
        task = make_task(model=folders[kind], data=data, context=16, lora=lora)
        parallel = {"activation_checkpointing": layout != "single"}
        recipe = {"optimizer": {"name": "sgd", "lr": 0.1}, "precision": "bf16" if kind == "bf16" else "fp64"}
        trainer = make_trainer(task, layout=layout, parallel=parallel, **recipe, **RUN)
        trainer.fit()
        return trainer.weights()

    def run_all():
        task = make_task(model=folders["llama"], data=data, context=16, pretrained=False, model_config=odd_heads)
        with pytest.raises(InputError, match="does not divide the 3 heads"):
            make_trainer(task, layout="tp=2", **RUN)
        return [run(*case) for case in cases]

    odd_heads = {"hidden_size": 24, "num_attention_heads": 6, "num_key_value_heads": 3}
    for (kind, adapters, _), weights in zip(cases, on_ranks(2, run_all)[0], strict=True):
        # All but GPT-2 compute their norms in float32.
        assert_weights(weights, run(kind, adapters, "single"), 1e-12 if kind == "gpt2" else 1e-6)


@pytest.mark.parametrize(
    ("lora", "layouts"), [(None, ["fsdp=2", "tp=2", "pp=2"]), ({"rank": 2, "dropout": 0.1}, ["fsdp=2"])]
)
@pytest.mark.lengthy
def test_a_tiny_llama_passes_verify(tmp_path, llama, data, lora, layouts):
    (tmp_path / "tiny").symlink_to(llama)
    task_args = {"model": "./tiny", "data": data.name, "context": 16, "lora": lora}
    (tmp_path / "run.json").write_text(json.dumps({"task": "language-model", "task_args": task_args, **RUN}))
    options = [f"--layout={layout}" for layout in layouts]
    verified(tmp_path / "run.json", "--steps=3", *options)


def learned(folder, data, context=64, **arguments):
    """For each row, the text that the model sees and the text that it learns."""
    from transformers import AutoTokenizer

    decode = AutoTokenizer.from_pretrained(folder).decode
    task = make_task(model=folder, data=data, context=context, val_share=0, packing=False, **arguments)
    return [(decode(row["tokens"]), decode(row["targets"][row["targets"] != -100])) for row in task.train_data]


def test_only_completions_and_answers_are_learned(tmp_path, llama):
    records = [
        {"text": "red"},
        {"prompt": "the cat", "completion": " runs"},
        {"prompt": "the cat ", "completion": "runs"},
        {"messages": CHAT},
        {"prompt": CHAT[:3], "completion": CHAT[3:]},
        {"text": "blue"},
    ]
    chat = (
        "<|user|>\nthe cat<|end|>\n<|assistant|>\nruns<|end|>\n<|user|>\nthe dog<|end|>\n<|assistant|>\nsleeps é<|end|>"
    )
    assert learned(llama, write_records(tmp_path / "a.jsonl", records)) == [
        ("<s>red", "red</s>"),
        ("<s>the cat runs", " runs</s>"),
        ("<s>the cat runs", " runs</s>"),
        (chat, "runs<|end|>\nsleeps é<|end|>\n"),
        (chat, "sleeps é<|end|>\n"),
        ("<s>blue", "blue</s>"),
    ]


def test_a_template_may_close_the_chat_but_not_rewrite_it(tmp_path):
    folder, data = save_model(tmp_path / "model"), write_records(tmp_path / "a.jsonl", [{"messages": CHAT}])
    save_tokenizer(folder, TURNS + "{% if add_generation_prompt %}<|assistant|>\n{% else %}</s>{% endif %}")
    assert learned(folder, data)[0][1] == "runs<|end|>\nsleeps é<|end|>\n</s>"
    for template, message in [
        ("{% set messages = messages[::-1] %}" + TEMPLATE, "rewrites the chat"),
        ("{{ raise_exception('Roles must alternate') }}", "refuses the record: Roles must alternate"),
        ("", "has no chat template"),
    ]:
        (folder / "chat_template.jinja").write_text(template)
        with pytest.raises(InputError, match=rf"a\.jsonl:1: .*{message}"):
            learned(folder, data)


def test_the_cache_goes_by_the_tokenizer(tmp_path, data):
    folder = save_model(tmp_path / "model")
    for words in WORDS, ["other", "words"]:
        save_tokenizer(folder, words=words)
        assert [text for _, text in learned(folder, data)] == [f"{text}</s>" for text in sentences(12)]


def test_a_file_that_is_read_in_parts_gets_the_tokens_of_the_whole(tmp_path, llama, monkeypatch):
    monkeypatch.setattr(opening, "_PART_CHARACTERS", 23)
    text = "  \n".join(sentences(30))
    (tmp_path / "book.txt").write_text(text)
    rows = make_task(model=llama, data=tmp_path / "book.txt", context=64, val_share=0, packing=False).train_data
    assert [token for row in rows for token in row["tokens"].tolist()] == load(llama)[1](text)["input_ids"]


def test_from_a_config_the_weights_are_new_and_follow_the_seed(tmp_path, data):
    folder = save_model(tmp_path / "model", dtype=torch.bfloat16)
    (folder / "model.safetensors").unlink()
    arguments = {"model": folder, "data": data, "context": 16, "model_config": {"num_hidden_layers": 3}}
    task = make_task(pretrained=False, **arguments)
    first, again, other = (make_trainer(task, seed=seed, **RUN).weights() for seed in (0, 0, 1))
    assert_weights(first, again)
    name = "model.layers.2.mlp.up_proj.weight"
    assert not torch.equal(first[name], other[name])
    with pytest.raises(InputError, match=r"weights of .* cannot be loaded"):
        make_task(**arguments).model()


@pytest.mark.parametrize(
    ("kind", "lora"),
    [("llama", None), ("llama", {"rank": 2, "alpha": 6}), ("gpt2", {"rank": 2, "targets": ["c_attn"]})],
)
def test_the_exported_folder_gives_the_runs_validation_loss(tmp_path, data, kind, lora):
    folder, out = save_model(tmp_path / "model", kind, tie_word_embeddings=True), tmp_path / "new" / "out"
    (folder / "generation_config.json").write_text('{"eos_token_id": [1, 4]}')
    task_args = {"model": str(folder), "data": data, "val_data": data, "context": 48, "lora": lora}
    trainer = make_trainer(make_task(**task_args), precision="fp32", **RUN)
    trainer.fit()
    weights, before = trainer.weights(), own_loss(*load(folder), sentences(12)).item()
    (folder / "model.safetensors").unlink()
    export_folder(task_args, weights, out)

    model, tokenizer = load(out)
    loss = own_loss(model, tokenizer, sentences(12)).item()
    assert loss == pytest.approx(trainer.evaluate()["val/loss"], abs=1e-5)
    assert loss < before - 0.01
    assert model.get_output_embeddings().weight is model.get_input_embeddings().weight
    assert (model.generation_config.eos_token_id, tokenizer.chat_template) == ([1, 4], TEMPLATE)
    assert not any("lora" in name for name in load_file(out / "model.safetensors"))
    assert_weights(weights, trainer.weights())
    assert list(out.parent.iterdir()) == [out]


@pytest.mark.parametrize("kind", ["gpt_neox", "gemma2", "mixtral"])
def test_an_export_keeps_weights_that_are_stored_under_other_names_or_tied(tmp_path, data, kind):
    task_args = {"model": save_model(tmp_path / kind, kind), "data": data, "context": 16, "packing": False}
    trainer = make_trainer(make_task(**task_args), precision="fp32", **RUN)
    trainer.fit()
    export_folder(task_args, trainer.weights(), tmp_path / "out")
    assert_weights(load(tmp_path / "out")[0].state_dict(), trainer.weights())


def test_an_export_overwrites_nothing_and_leaves_nothing_if_it_fails(tmp_path, llama, monkeypatch):
    model, tokenizer = load(llama)
    task_args, weights = {"model": str(llama)}, model.state_dict()
    (tmp_path / "mine.txt").write_text("mine")
    for arguments, message in [
        ((task_args, weights, tmp_path), "which exists"),
        ((task_args, weights, tmp_path / "mine.txt"), "which exists"),
        (({}, weights, tmp_path / "out"), "only a run with task_args.model"),
        ((task_args | {"lora": {"rank": 1}}, weights, tmp_path / "out"), "do not fit"),
    ]:
        with pytest.raises(InputError, match=message):
            export_folder(*arguments)
    monkeypatch.setattr(type(tokenizer), "save_pretrained", lambda *_: sys.exit())
    with pytest.raises(SystemExit):
        export_folder(task_args, weights, tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["mine.txt"]


@pytest.mark.parametrize("is_stored_so", [True, False])
def test_lora_trains_fp32_adapters_on_a_bf16_base(tmp_path, data, is_stored_so):
    folder = save_model(tmp_path / "model", dtype=torch.bfloat16 if is_stored_so else torch.float32, vocab_size=2100)
    task_args = {"model": str(folder), "data": data, "val_data": data, "context": 48, "lora": {"rank": 2}}
    task_args["model_config"] = None if is_stored_so else {"dtype": "bfloat16"}
    task = make_task(**task_args)
    assert all(module.training for module in task.model().modules())
    trainer = make_trainer(task, precision="bf16", **RUN)
    before = trainer.evaluate()["val/loss"]
    trainer.fit()
    weights = trainer.weights()
    adapters = {name: weights[name] for name in weights if "lora_" in name}
    assert len(adapters) == 2 * 7 * 2
    assert all(tensor.dtype == torch.float32 and tensor.any() for tensor in adapters.values())
    base = {name.replace(".base_layer", ""): weights[name] for name in weights.keys() - adapters}
    assert_weights(base, load(folder, dtype=torch.bfloat16)[0].state_dict())
    export_folder(task_args, weights, tmp_path / "out")
    model, tokenizer = load(tmp_path / "out")
    assert model.dtype == torch.float32
    after = trainer.evaluate()["val/loss"]
    assert own_loss(model, tokenizer, sentences(12)).item() == pytest.approx(after, abs=0.02)
    assert after < before - 0.1


@pytest.mark.parametrize(
    ("arguments", "setting", "message"),
    [
        ({"width": 128}, "width", "only to the built-in GPT"),
        ({"dropout": 0.0}, "dropout", "through model_config"),
        ({"model": None, "pretrained": True}, "pretrained", "only to a Hugging Face model"),
        ({"model": None, "lora": {"rank": 1}}, "lora", "only to a Hugging Face model"),
        ({"model": "./nowhere"}, "model", "does not exist"),
        ({"model": "."}, "model", "has no config.json"),
        ({"model": "nobody/nothing"}, "model", "the Hugging Face hub did not give it"),
        ({"context": 65}, "context", "has 64 positions"),
        ({"model_config": {"hiden_size": 8}}, "model_config.hiden_size", "Did you mean hidden_size?"),
        ({"model_config": {"hidden_size": "wide"}}, "model_config", "hidden_size"),
        ({"model_config": {"dtype": "int8"}}, "model_config.dtype", "bfloat16"),
        ({"model_config": {"num_hidden_layers": 3}}, "model", "no weights of the right shape for model.layers.2"),
        ({"model_config": {"intermediate_size": 8}}, "model", "no weights of the right shape"),
        ({"model_config": {"vocab_size": 200}}, "data", "vocab_size is 200"),
        ({"lora": {}}, "lora.rank", "not set"),
        ({"lora": {"r": 8}}, "lora.r", "Here that is lora.rank"),
        ({"lora": {"bias": "all"}}, "lora.bias", "rank, alpha, dropout, targets"),
        ({"lora": {"rank": 1, "alpha": 0}}, "lora.alpha", "above 0"),
        ({"lora": {"rank": 1, "targets": ["q_proj", "lm_head"]}}, "lora.targets", "has 'lm_head'"),
    ],
)
def test_a_bad_argument_is_named(tmp_path, llama, data, monkeypatch, arguments, setting, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(InputError) as caught:
        make_task(**{"model": llama, "data": data, "context": 16} | arguments).model()
    assert caught.value.setting == f"task_args.{setting}"
    assert message in str(caught.value)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "bert"}, "no causal language model"),
        ({"model_type": "t5"}, "no causal language model"),
        ({"model_type": "llama", "quantization_config": {"quant_method": "gptq", "bits": 4}}, "is quantized"),
        ({"model_type": "gpt2"}, "tokenizer"),
        ({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}, "code of its own"),
    ],
)
def test_a_model_that_cannot_be_trained_is_refused(tmp_path, data, config, message):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match=message):
        make_task(model=tmp_path, data=data, context=16, packing=False)


def test_code_that_a_known_architecture_names_is_not_run(tmp_path, data):
    folder = save_model(tmp_path / "model")
    (folder / "own.py").write_text("raise SystemExit('it ran')")
    code = {"auto_map": {"AutoModelForCausalLM": "own.Model"}, "_attn_implementation": "own"}
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | code))
    model = make_task(model=folder, data=data, context=16).model()
    assert (type(model).__name__, model.config._attn_implementation) == ("LlamaForCausalLM", "samerun_sdpa")
    assert not model.use_kernels


@pytest.mark.parametrize("package", ["transformers", "peft"])
def test_a_missing_extra_says_how_to_install_it(llama, data, monkeypatch, package):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(InputError, match=r"pip install .*\[transformers\]"):
        make_task(model=llama, data=data, context=16, lora={"rank": 1})
