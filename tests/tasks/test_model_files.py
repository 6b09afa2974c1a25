"""A run keeps its own copy of a Hugging Face model's config and tokenizer, and remembers its adapter's scale."""

import json
import logging
import shutil

import pytest
import torch
from torch.testing import assert_close

import samerun
from samerun.cli.evaluate import evaluate
from samerun.cli.export import export
from samerun.cli.train import train
from tests.checkpoint.cases import assert_same_folder, contents, fit
from tests.runs import logged
from tests.tasks.test_hugging_face import SHAPE, load, save_model, save_tokenizer, sentences, write_records

COMMITS = "a" * 40, "b" * 40


@pytest.fixture
def launch(tmp_path):
    save_model(tmp_path / "base")
    write_records(tmp_path / "data.jsonl", [{"text": text} for text in sentences(12)])
    write_records(tmp_path / "val.jsonl", [{"text": f"{text}!"} for text in sentences(4, seed=1)])
    task_args = {"model": "./base", "data": "data.jsonl", "val_data": "val.jsonl", "context": 16}
    settings = {"task": "language-model", "task_args": task_args, "duration": "2 steps", "batch": {"size": 4}}
    (tmp_path / "train.json").write_text(json.dumps(settings | {"optimizer": {"lr": 0.03}, "precision": "fp32"}))

    def launch(name, *overrides):
        train(tmp_path / "train.json", [f"run_dir={tmp_path / name}", *overrides])
        return tmp_path / name

    return launch


def become_another_model(folder):
    save_model(folder, hidden_act="relu")
    save_tokenizer(folder, words=["other", "words"])


def scores(capsys, *arguments):
    capsys.readouterr()
    evaluate(*arguments)
    return json.loads(capsys.readouterr().out)


def warnings_in(caplog):
    return [record.message for record in caplog.records if record.levelno >= logging.WARNING]


@pytest.mark.parametrize("change", [become_another_model, shutil.rmtree])
@pytest.mark.slow
def test_resume_eval_and_export_do_not_read_the_base_folder_again(launch, change, tmp_path, capsys, caplog):
    unbroken = launch("unbroken")
    export(unbroken, tmp_path / "expected")
    launch("run", "stop_after=1 step")
    change(tmp_path / "base")
    assert_same_folder(run := launch("run"), unbroken)
    assert scores(capsys, run)["val/loss"] == logged(unbroken)[-1]["val/loss"]
    export(run, tmp_path / "out")
    assert contents(tmp_path / "out", "[!.]*") == contents(tmp_path / "expected", "[!.]*")
    assert warnings_in(caplog) == []


@pytest.mark.slow
def test_a_hub_model_stays_at_its_commit_when_main_moves(launch, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    (cached := tmp_path / "hub/models--some--model/refs").mkdir(parents=True)
    save_model(cached.parent / "snapshots" / COMMITS[0])
    become_another_model(cached.parent / "snapshots" / COMMITS[1])
    (cached / "main").write_text(COMMITS[0])
    settings = "task_args.model=some/model", "task_args.lora={rank: 2}"
    unbroken = launch("unbroken", *settings)
    launch("run", *settings, "stop_after=1 step")
    (cached / "main").write_text(COMMITS[1])
    assert_same_folder(run := launch("run", *settings), unbroken)
    export(run, tmp_path / "adapter", adapter=True)
    assert json.loads((tmp_path / "adapter/adapter_config.json").read_text())["revision"] == COMMITS[0]
    with pytest.raises(samerun.InputError, match="which is an adapter for peft"):
        launch("next", *settings, f"init.path={tmp_path}/adapter")
    shutil.rmtree(run / "model")
    export(run, tmp_path / "out")
    assert load(tmp_path / "out")[0].config.hidden_act == "silu"


def test_an_adapter_is_not_rescaled_by_init_path(launch):
    source = launch("source", "task_args.lora={rank: 2, alpha: 2}")
    start = f"init.path={source}", "optimizer.lr=0"
    with pytest.raises(samerun.InputError, match=r"alpha / rank = 1.0, but this model has 8.0"):
        launch("next", *start, "task_args.lora={rank: 2, alpha: 16}")
    same = launch("same", *start, "task_args.lora={rank: 2, alpha: 2}")
    anew = launch("anew", *start, "task_args.lora={rank: 2, alpha: 16}", 'init.exclude=["*.lora_*"]')
    assert logged(same)[-1]["val/loss"] == logged(source)[-1]["val/loss"]
    assert logged(anew)[-1]["val/loss"] == pytest.approx(logged(launch("base_", "optimizer.lr=0"))[-1]["val/loss"])


def test_eval_refuses_overrides_that_it_would_not_score(launch, tmp_path, capsys):
    run, test_set = launch("run"), write_records(tmp_path / "test.jsonl", [{"text": "the cat runs"}])
    with pytest.raises(samerun.InputError, match=r"To score other files, give task_args.val_data"):
        evaluate(run, [f"task_args.data={test_set}"])
    assert scores(capsys, run, [f"task_args.val_data={test_set}"]) != scores(capsys, run)
    with pytest.raises(samerun.InputError, match=r"task_args.model has no effect"):
        evaluate(run, [f"task_args.model={save_model(tmp_path / 'other')}"])


def test_an_export_to_a_folder_replaces_only_its_own_unless_it_is_told_to(launch, tmp_path):
    run, base = launch("run"), tmp_path / "base"
    (base / "README.md").write_text("mine")
    before = contents(base)
    with pytest.raises(samerun.InputError, match="give --overwrite"):
        export(run, base)
    assert contents(base) == before
    for out, overwrite in [(tmp_path / "out", False), (tmp_path / "out", False), (base, True)]:
        export(run, out, overwrite=overwrite)
    assert_close(load(base)[0].state_dict(), load(tmp_path / "out")[0].state_dict(), atol=0, rtol=0)
    assert (base / "README.md").read_text() == "mine"


def test_a_config_that_transformers_itself_edits_is_no_change(launch, tmp_path, caplog):
    from transformers import AutoConfig, AutoModelForSequenceClassification

    def model():
        return AutoModelForSequenceClassification.from_config(
            AutoConfig.for_model("llama", **SHAPE | {"pad_token_id": 0})
        )

    data = [{"input_ids": torch.arange(1, 5) + index, "labels": index % 2} for index in range(6)]
    task = samerun.Task(model=model, train_data=data, loss=lambda model, batch: model(**batch).loss)
    assert [fit(tmp_path / "classifier", task, stop_after=f"{stop} steps") for stop in (1, 2)] == [0, 1]

    save_model(tmp_path / "gemma", "gemma3_text")
    export(launch("run", f"task_args.model={tmp_path}/gemma"), tmp_path / "out")
    assert warnings_in(caplog) == []


def test_an_adapter_is_not_exported_for_a_base_that_it_was_not_trained_on(launch, tmp_path):
    lora = "task_args.lora={rank: 2}"
    first, other = launch("first", lora), save_model(tmp_path / "other", initializer_range=0.1)
    second = launch("second", lora, f"init.path={first}", f"task_args.model={other}")
    export(first, tmp_path / "adapter", adapter=True)
    shutil.copy(other / "model.safetensors", tmp_path / "base")
    for run in first, second:
        with pytest.raises(samerun.InputError, match=r"trained on other weights .*\nExport without --adapter"):
            export(run, tmp_path / "refused", adapter=True)
        export(run, tmp_path / "whole", overwrite=True)
    assert not (tmp_path / "refused").exists()


def test_lora_is_dropped_by_way_of_an_export(launch, tmp_path):
    first = launch("first", "task_args.lora={rank: 2}")
    with pytest.raises(samerun.InputError, match=r"remove init.path, and name the source's export"):
        launch("second", f"init.path={first}")
    with pytest.raises(samerun.InputError, match=r"must end in .safetensors, or be a folder"):
        export(first, tmp_path / "out.pt")
    export(first, tmp_path / "out")
    second = launch("second", f"task_args.model={tmp_path}/out", "optimizer.lr=0")
    assert logged(second)[-1]["val/loss"] == pytest.approx(logged(first)[-1]["val/loss"], abs=1e-5)
