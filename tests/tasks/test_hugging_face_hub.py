"""Models from the hub: the whole journey from a config to `from_pretrained`, and Transformers' own Trainer."""

import argparse
import json
import logging
import shutil

import pytest
import torch

from benchmarks import fine_tune
from benchmarks.chats import write_chats
from samerun.tasks.language_model import make_task
from tests.commands import Command
from tests.runs import logged, train
from tests.tasks.test_hugging_face import load, own_loss, sentences, write_records

pytestmark = pytest.mark.pretrained

MODEL = "distilbert/distilgpt2"
CONFIG = f"""\
task: language-model
task_args: {{model: {MODEL}, data: train.jsonl, val_data: val.jsonl, context: 16}}
run_dir: run
duration: 4 steps
batch: {{size: 2, micro: 1}}
optimizer: {{lr: 1.0e-4}}
log: {{every: 1 step}}
checkpoint: {{every: 2 steps, keep: 1}}
"""
BF16 = f"""\
task: language-model
task_args: {{model: {MODEL}, data: train.jsonl, val_share: 0, context: 32}}
duration: 3 steps
batch: {{size: 2, micro: 1}}
optimizer: {{lr: 1.0e-4}}
precision: bf16
"""
CHAT = f"""\
task: language-model
task_args: {{model: {fine_tune.MODEL}, data: chats.jsonl, val_data: val.jsonl, context: 128}}
run_dir: run
duration: 4 steps
batch: {{size: 2, micro: 1}}
optimizer: {{lr: 5.0e-5}}
clip: {{value: 1.0}}
compile: true
checkpoint: {{every: 2 steps, keep: 1}}
"""


@pytest.mark.lengthy
def test_fine_tuned_on_fsdp_killed_resumed_on_single_and_exported(tmp_path):
    texts, run = sentences(3, seed=1), tmp_path / "run"
    write_records(tmp_path / "train.jsonl", [{"text": text} for text in sentences(20)])
    write_records(tmp_path / "val.jsonl", [{"text": text} for text in texts])
    (tmp_path / "run.yaml").write_text(CONFIG)
    with Command("train", tmp_path / "run.yaml", "--layout=fsdp=2") as command:
        command.wait_until((run / "checkpoints" / "step-00000002").exists)
        command.kill()
    assert not (run / "checkpoints" / "step-00000004").exists()
    before = logged(run)[:2]
    with Command("train", tmp_path / "run.yaml", "--layout=single") as command:
        assert command.finish() == 0
        assert "step-00000002" in command.stdout + command.stderr
    with Command("export", run, tmp_path / "out") as command:
        assert command.finish() == 0

    lines = logged(run)
    assert (lines[:2], [line["step"] for line in lines]) == (before, [1, 2, 3, 4, 4])
    with torch.no_grad():
        original, exported = (own_loss(*load(model), texts).item() for model in (MODEL, tmp_path / "out"))
    print("original, exported, logged:", original, exported, lines[-1]["val/loss"])
    assert exported == pytest.approx(lines[-1]["val/loss"], abs=1e-5)
    assert exported < original - 0.1
    shutil.rmtree(tmp_path)  # over a gigabyte, which pytest would keep


def test_twenty_steps_match_the_trainer_of_transformers(tmp_path):
    from transformers import DataCollatorForSeq2Seq, Trainer, TrainingArguments

    no_dropout = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
    records = [{"prompt": "Words:", "completion": " " + " ".join(text.split()[:4])} for text in sentences(40)]
    data = write_records(tmp_path / "train.jsonl", records)
    task = make_task(model=MODEL, model_config=no_dropout, data=data, val_share=0, context=16, packing=False)
    ours = train(
        task,
        precision="fp32",
        batch={"size": 2},
        data={"shuffle": False},
        optimizer={"lr": 5e-5, "weight_decay": 0.01},
        clip={"value": 1.0},
    )

    model, tokenizer = load(MODEL, **no_dropout)
    tokenizer.pad_token = tokenizer.eos_token
    samples = []
    for record in records:
        prompt = tokenizer(record["prompt"])["input_ids"]
        completion = [*tokenizer(record["completion"])["input_ids"], tokenizer.eos_token_id]
        samples.append({"input_ids": prompt + completion, "labels": [-100] * len(prompt) + completion})
    arguments = TrainingArguments(
        tmp_path / "trainer",
        max_steps=20,
        per_device_train_batch_size=2,
        train_sampling_strategy="sequential",
        learning_rate=5e-5,
        weight_decay=0.01,
        lr_scheduler_type="constant",
        max_grad_norm=1.0,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        use_cpu=True,
    )
    trainer = Trainer(model, arguments, DataCollatorForSeq2Seq(tokenizer), samples)
    trainer.train()
    expected = [line["loss"] for line in trainer.state.log_history if "loss" in line]
    losses = [line["loss"] for line in ours.lines]
    print("largest gap:", max(abs(a - b) for a, b in zip(losses, expected, strict=True)))
    assert len(losses) == 20
    assert losses == pytest.approx(expected, abs=1e-4)


@pytest.mark.timeout(1200)
@pytest.mark.lengthy  # CI runs it on the oldest PyTorch
def test_run_in_bf16_compiled_on_fsdp_has_the_losses_of_one_process(tmp_path):
    """The main job, from a config alone, on the docstrings of two of Python's modules."""
    texts = [text for module in (argparse, logging) for value in vars(module).values() if (text := value.__doc__)]
    write_records(tmp_path / "train.jsonl", [{"text": text} for text in dict.fromkeys(texts)])
    (tmp_path / "run.yaml").write_text(BF16)
    losses = {}
    for layout, compiles in ("single", "false"), ("fsdp=2", "true"):
        run = tmp_path / compiles
        arguments = f"run_dir={run}", f"compile={compiles}", f"--layout={layout}"
        with Command("train", tmp_path / "run.yaml", *arguments) as command:
            assert command.finish(seconds=800) == 0
        losses[layout] = [line["loss"] for line in logged(run)]
        shutil.rmtree(run)
    print(losses)
    assert len(losses["single"]) == 3
    assert losses["fsdp=2"] == pytest.approx(losses["single"], rel=2**-7)


@pytest.mark.timeout(1200)
def test_chat_model_is_tuned_compiled_killed_resumed_on_fsdp_exported_and_answers(tmp_path):
    from transformers import AutoTokenizer, pipeline

    def loss_on(chats, folder):
        model, tokenizer = load(folder, dtype=torch.float32)
        total, count = 0, 0
        for chat in map(json.loads, chats):
            prompt = tokenizer.apply_chat_template(chat["prompt"], add_generation_prompt=True)["input_ids"]
            tokens = torch.tensor(tokenizer.apply_chat_template(chat["prompt"] + chat["completion"])["input_ids"])
            logits = model(tokens[None]).logits[0, len(prompt) - 1 : -1]
            total += torch.nn.functional.cross_entropy(logits, tokens[len(prompt) :], reduction="sum").item()
            count += len(logits)
        return total / count

    run, tokenizer = tmp_path / "run", AutoTokenizer.from_pretrained(fine_tune.MODEL)
    chats = write_chats(tmp_path / "chats.jsonl", tokenizer, 128, 24).read_text().splitlines(keepends=True)
    (tmp_path / "chats.jsonl").write_text("".join(chats[2:]))
    (tmp_path / "val.jsonl").write_text("".join(chats[:2]))
    (tmp_path / "run.yaml").write_text(CHAT)
    with Command("train", tmp_path / "run.yaml") as command:
        command.wait_until((run / "checkpoints" / "step-00000002").exists)
        command.kill()
    assert not (run / "checkpoints" / "step-00000004").exists()
    with Command("train", tmp_path / "run.yaml", "--layout=fsdp=2") as command:
        assert command.finish(seconds=600) == 0
        assert "step-00000002" in command.stdout + command.stderr
    with Command("export", run, tmp_path / "out") as command:
        assert command.finish() == 0

    assert [line["step"] for line in logged(run)] == [1, 2, 3, 4, 4]
    original, exported = (loss_on(chats[:2], model) for model in (fine_tune.MODEL, tmp_path / "out"))
    assert exported == pytest.approx(logged(run)[-1]["val/loss"], abs=1e-4)
    assert exported < original - 0.1
    question = [{"role": "user", "content": "What is the capital of France?"}]
    (reply,) = pipeline("text-generation", tmp_path / "out")(question, max_new_tokens=12, do_sample=False)
    assert "Paris" in reply["generated_text"][-1]["content"]
    shutil.rmtree(tmp_path)
