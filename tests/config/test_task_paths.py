"""Which of a task's arguments are paths beside the config file, and which stay as they were written."""

import json
from pathlib import Path

import pytest

from samerun.cli.code import bind_arguments
from samerun.config.files import ConfigSource
from samerun.tasks.language_model import make_task
from tests.commands import output_of
from tests.tasks.test_hugging_face import TEMPLATE, save_model, write_records


@pytest.fixture
def bound(tmp_path, monkeypatch):
    for folder in "project/adapter", "project/v1.0", "project/other/model", "here/adapter":
        (tmp_path / folder).mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "here")

    def bound(*overrides, **task_args):
        settings = {"task": "language-model", "task_args": {"context": 8} | task_args}
        (file := tmp_path / "project/a.json").write_text(json.dumps(settings | {"duration": "1 step", "batch.size": 1}))
        source = ConfigSource(file, overrides)
        return bind_arguments(make_task, source.load(), source)[0]

    return bound


@pytest.mark.parametrize("name", ["adapter", "./adapter", "other/model", "./missing", "missing.jinja"])
def test_a_template_or_an_adapter_lies_beside_the_config(tmp_path, bound, name):
    arguments, expected = bound(chat_template=name, lora={"path": name}), str(tmp_path / "project" / name)
    assert (arguments["chat_template"], arguments["lora"]) == (expected, {"path": expected})


@pytest.mark.parametrize("override", ["task_args.lora.path=adapter", "task_args.lora={path: adapter}"])
def test_an_override_is_relative_to_the_working_directory(tmp_path, bound, override):
    assert bound(override)["lora"] == {"path": str(tmp_path / "here/adapter")}


def test_hub_names_and_revisions_are_no_paths(bound):
    names = {"chat_template": "Qwen/Qwen2.5-0.5B", "lora": {"path": "ada/adapter"}, "revision": "v1.0"}
    assert bound(**names) == {"context": 8} | names


def test_urls_keep_their_slashes_and_secrets(tmp_path, bound):
    url, local = "https://ada:hunter2@host/a//b.jsonl?token=1", Path(tmp_path / "project/a.jsonl")
    arguments = bound(data={url: 3, "a.jsonl": 1}, val_data={"one": url, "two": ["a.jsonl", url]})
    assert (arguments["data"], arguments["val_data"]) == ({url: 3, local: 1}, {"one": url, "two": [local, url]})


@pytest.mark.lengthy
def test_a_resume_needs_no_template_file_and_reads_a_new_one(tmp_path):
    save_model(tmp_path / "tiny")
    chat = [{"role": "user", "content": "the cat"}, {"role": "assistant", "content": "sleeps"}]
    write_records(tmp_path / "chats.jsonl", [{"messages": chat}] * 8)
    for name, template in ("first", TEMPLATE), ("second", f"the dog {TEMPLATE}"):
        (tmp_path / name).write_text(template)
    task_args = {"model": "./tiny", "chat_template": "first", "data": "chats.jsonl", "context": 32, "val_share": 0}
    settings = {"task": "language-model", "task_args": task_args, "duration": "3 steps", "batch.size": 1}
    (config := tmp_path / "a.json").write_text(json.dumps(settings))

    def templates():
        return {path.read_text() for path in tmp_path.glob("runs/a/model/*/chat_template.jinja")}

    output_of("train", config, "stop_after=1 step")
    (tmp_path / "first").unlink()
    assert "resumed" in output_of("train", config, "stop_after=2 steps")
    assert templates() == {TEMPLATE}
    output_of("train", config, f"task_args.chat_template={tmp_path / 'second'}", "resume.accept_changes=true")
    assert templates() == {TEMPLATE, f"the dog {TEMPLATE}"}
