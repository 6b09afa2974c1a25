"""From a run to a served model: `trainer.export` and `samerun generate`. Transformers and peft are the oracles."""

import json
import shutil

import peft
import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close
from transformers import AutoTokenizer

from samerun import InputError
from samerun.cli.export import export
from samerun.cli.generate import generate
from samerun.cli.train import train
from samerun.hf.chats import Template
from samerun.tasks.language_model import GPT, make_task
from tests.commands import Command
from tests.runs import assert_weights, make_trainer, on_layout
from tests.tasks import own_models
from tests.tasks.test_hugging_face import load, save_model, save_tokenizer, sentences, write_records
from tests.tasks.test_own_export import assert_classifies_as

RUN = {"duration": "3 steps", "batch": {"size": 4}, "optimizer": {"lr": 0.03}, "precision": "fp32"}
LENGTHY = [pytest.mark.slow, pytest.mark.lengthy]
TOKENS = torch.tensor([[0, 40, 70, 90, 41]])
PROMPT = "the cat"


def chat(answer):
    return [{"role": "user", "content": PROMPT}, {"role": "assistant", "content": answer}]


@pytest.mark.parametrize("has_lora", [False, True])
def test_pipeline_serves_the_export_of_a_task_without_a_run_folder(has_lora, tmp_path):
    def build():
        model = own_models.distilbert()
        lora = peft.LoraConfig(task_type="SEQ_CLS", target_modules=["q_lin"])
        return peft.get_peft_model(model, lora) if has_lora else model

    task = own_models.task_of("classes", model=build, processor=own_models.tokenizer())
    (trainer := make_trainer(task, **own_models.RUN)).fit()
    trainer.export(tmp_path / "out")
    with trainer.inference() as model:
        assert_classifies_as(model, tmp_path / "out")


@pytest.mark.parametrize(
    ("layout", "kind", "precision"),
    [
        ("single", "llama", "fp32"),
        pytest.param("fsdp=2", "llama", "bf16", marks=pytest.mark.slow),
        *(pytest.param(layout, "llama", "fp32", marks=LENGTHY) for layout in ("tp=2", "cp=2", "pp=2", "deepspeed=2")),
        pytest.param("ddp=2,ep=2", "qwen3_moe", "fp32", marks=LENGTHY),
    ],
)
def test_built_in_task_made_in_python_exports_its_lora_merged_or_as_an_adapter(layout, kind, precision, tmp_path):
    base = save_model(tmp_path / "base", kind)
    data = write_records(tmp_path / "data.jsonl", [{"text": text} for text in sentences(24)])

    def run():
        task = make_task(model=base, data=data, val_share=0, context=16, lora={"rank": 2})
        trainer = make_trainer(task, layout=layout, run_dir=tmp_path / "run", **RUN | {"precision": precision})
        trainer.fit()
        trainer.export(tmp_path / "merged")
        trainer.export(tmp_path / "saved", step=3)
        trainer.export(tmp_path / "adapter", adapter=True)
        assert (tmp_path / "adapter/adapter_model.safetensors").exists()

    on_layout(layout, run)
    export(tmp_path / "run", tmp_path / "command")
    for other in "saved", "command":
        assert_weights(*(load_file(tmp_path / name / "model.safetensors") for name in ("merged", other)))
    merged, before = (load(folder)[0](TOKENS).logits for folder in (tmp_path / "merged", base))
    assert_close(merged, peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")(TOKENS).logits)
    assert not torch.allclose(merged, before, atol=1e-3)


def test_moe_in_fp64_can_be_called_in_inference(tmp_path):
    base = save_model(tmp_path / "base", "qwen3_moe")
    data = write_records(tmp_path / "data.jsonl", [{"text": text} for text in sentences(24)])
    trainer = make_trainer(make_task(model=base, data=data, val_share=0, context=16), **RUN | {"precision": "fp64"})
    with trainer.inference() as model:
        expected = load(base, dtype=torch.float64, experts_implementation="eager")[0](TOKENS).logits
        assert_close(model(TOKENS).logits, expected)


def trained(folder, records, task_args, **settings):
    """A run whose data is gone."""
    data = write_records(folder / "data.jsonl", records)
    settings = RUN | {"task": "language-model", "run_dir": "run"} | settings
    settings["task_args"] = {"data": "data.jsonl", "val_share": 0, "context": 48} | task_args
    (folder / "train.json").write_text(json.dumps(settings))
    train(folder / "train.json")
    data.unlink()
    return folder / "run"


def printed(capsys, *arguments, **options):
    capsys.readouterr()
    generate(*arguments, **options)
    return capsys.readouterr().out.removesuffix("\n")


def transformers_answer(folder, prompt, most, system=None):
    model, tokenizer = load(folder)
    message = [{"role": "system", "content": system}] * bool(system) + [{"role": "user", "content": prompt}]
    if tokenizer.chat_template:
        inputs = tokenizer.apply_chat_template(message, add_generation_prompt=True, return_tensors="pt")
    else:
        inputs = tokenizer(prompt, return_tensors="pt")
    output = model.generate(**inputs, do_sample=False, max_new_tokens=most)
    return tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)


def test_generate_answers_through_the_template_that_trained_and_stops_at_the_end_of_the_turn(tmp_path, capsys):
    save_model(tmp_path / "base")
    turns = "{% for m in messages %}<|{{ m.role }}|>red {{ m.content }}<|end|>{% endfor %}"
    (tmp_path / "own.jinja").write_text(turns + "{% if add_generation_prompt %}<|assistant|>red {% endif %}")
    task_args = {"model": "./base", "chat_template": "own.jinja"}
    run = trained(tmp_path, [{"messages": chat("é dog")}] * 8, task_args | {"packing": False}, duration="30 steps")
    shutil.rmtree(tmp_path / "base")
    (tmp_path / "own.jinja").unlink()
    export(run, tmp_path / "out")
    expected = transformers_answer(tmp_path / "out", PROMPT, 20)
    assert expected.endswith(" dog")
    with Command("generate", run, PROMPT) as command:
        assert (command.finish(), command.stdout, command.stderr) == (0, expected + "\n", "")
    with pytest.raises(InputError, match="the model has 64 positions"):
        generate(run, "x" * 64)


@pytest.mark.parametrize(
    "task_args",
    [
        {"lora": {"rank": 2}},
        pytest.param({"lora": {"rank": 2, "quantize": "nf4"}}, marks=LENGTHY),
        pytest.param({"dpo": {"beta": 0.1}}, marks=LENGTHY),
        pytest.param({"dpo": {"beta": 0.1}, "lora": {"rank": 2}}, marks=LENGTHY),
    ],
    ids=str,
)
def test_generate_gives_what_transformers_gives_on_the_export(task_args, tmp_path, capsys):
    save_tokenizer(save_model(tmp_path / "base", hidden_size=64, head_dim=16, intermediate_size=64), template=None)
    (tmp_path / "base/chat_template.jinja").unlink(missing_ok=True)
    pairs = [{"prompt": text, "chosen": " runs", "rejected": " sleeps"} for text in sentences(24)]
    records = pairs if "dpo" in task_args else [{"text": text} for text in sentences(80)]
    settings = {"ema": {"decay": 0.9}, "checkpoint": {"every": "1 step", "keep": 3}}
    run, answers = trained(tmp_path, records, {"model": "./base"} | task_args, **settings), set()
    for options in {}, {"step": 1, "ema": True}:
        export(run, tmp_path / "out", **options)
        answers.add(answer := printed(capsys, run, PROMPT, max_new_tokens=12, **options))
        assert answer == transformers_answer(tmp_path / "out", PROMPT, 12)
    assert len(answers) == 2
    with pytest.raises(InputError, match="needs a chat template"):
        generate(run, PROMPT, system="Be brief.")


def test_generate_continues_a_text_with_the_small_gpt(tmp_path, capsys):
    shape = {"width": 16, "depth": 1, "heads": 2}
    run = trained(tmp_path, [{"text": "the cat runs"}] * 40, shape, duration="40 steps")
    export(run, tmp_path / "out.safetensors")
    GPT(vocabulary=257, **shape).load_state_dict(load_file(tmp_path / "out.safetensors"))
    assert printed(capsys, run, PROMPT) == " runs"
    assert printed(capsys, run, PROMPT, max_new_tokens=2) == " r"
    for prompt, message in (" ", "is empty"), ("x" * 48, "sees 47"), ("\udcff", "UTF-8"):
        with pytest.raises(InputError, match=message):
            generate(run, prompt)
    with pytest.raises(InputError, match="needs a chat template"):
        generate(run, PROMPT, system="Be brief.")


def test_generate_answers_by_the_system_prompt(tmp_path, capsys):
    save_model(tmp_path / "base")
    answers = {"red": "runs", "dog": "sleeps"}
    records = [{"system": system, "messages": chat(answer)} for system, answer in answers.items()] * 4
    run = trained(tmp_path, records, {"model": "./base", "packing": False}, duration="80 steps", optimizer={"lr": 0.01})
    export(run, tmp_path / "out")
    for system, answer in answers.items():
        expected = transformers_answer(tmp_path / "out", PROMPT, 20, system)
        assert printed(capsys, run, PROMPT, system=system) == expected == answer


def test_a_system_prompt_that_the_template_would_leave_out_is_refused(tmp_path):
    save_tokenizer(tmp_path, template="<|user|>{{ messages[-1].content }}<|assistant|>")
    with pytest.raises(InputError, match="leaves out a system prompt"):
        Template(AutoTokenizer.from_pretrained(tmp_path)).prompt(PROMPT, "Be brief.")


def test_prompt_goes_in_parts_to_a_template_that_leaves_out_plain_text(tmp_path):
    parts = "{% for m in messages %}<|user|>{% for part in m.content %}{{ part.text }}{% endfor %}{% endfor %}"
    save_tokenizer(tmp_path, template=parts + "<|assistant|>")
    assert Template(AutoTokenizer.from_pretrained(tmp_path)).prompt(PROMPT) == f"<|user|>{PROMPT}<|assistant|>"


def test_commands_serve_a_lora_run_that_was_started_from_python(tmp_path, capsys):
    data = write_records(tmp_path / "data.jsonl", [{"messages": chat("runs")}] * 8)
    task = make_task(model=save_model(tmp_path / "base"), data=data, val_share=0, context=48, lora={"rank": 2})
    make_trainer(task, run_dir=tmp_path / "run", **RUN).fit()
    export(tmp_path / "run", tmp_path / "adapter", adapter=True)
    merged = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter").merge_and_unload()
    shutil.rmtree(tmp_path / "base")
    export(tmp_path / "run", tmp_path / "out")
    assert_close(load(tmp_path / "out")[0](TOKENS).logits, merged(TOKENS).logits)
    assert printed(capsys, tmp_path / "run", PROMPT, max_new_tokens=5) == transformers_answer(
        tmp_path / "out", PROMPT, 5
    )


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ({"data": [{"text": "see http://a.example"}]}, "data takes paths, but was given a dict"),
        ({"model": torch.nn.Linear(1, 1)}, "model is a Linear. Give a hub name"),
        ({"lora": peft.LoraConfig()}, "lora is a LoraConfig. Give a dict, which takes rank"),
    ],
)
def test_objects_that_trl_takes_are_refused_by_name(argument, message, tmp_path):
    data = write_records(tmp_path / "data.jsonl", [{"text": text} for text in sentences(24)])
    with pytest.raises(InputError, match=message):
        make_task(**{"model": save_model(tmp_path / "base"), "data": data, "context": 16} | argument)


def test_generate_refuses_another_task(tmp_path):
    make_trainer(own_models.task_of("classes"), run_dir=tmp_path / "run", **own_models.RUN).fit()
    with pytest.raises(
        InputError, match="is for the built-in task of language models, but this run was started from Python"
    ):
        generate(tmp_path / "run", PROMPT)


@pytest.mark.pretrained
def test_generate_with_a_tuned_chat_model_from_the_hub(tmp_path, capsys):
    task_args = {"model": "HuggingFaceTB/SmolLM2-135M-Instruct", "lora": {"rank": 2}, "packing": False}
    settings = {"duration": "1 step", "batch": {"size": 1}, "optimizer": {"lr": 1e-4}}
    run = trained(tmp_path, [{"messages": chat("runs")}] * 2, task_args, **settings)
    export(run, tmp_path / "out")
    answer = printed(capsys, run, question := "What is the capital of France?")
    assert "Paris" in answer
    assert answer == transformers_answer(tmp_path / "out", question, 256)
