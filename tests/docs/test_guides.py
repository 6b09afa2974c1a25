"""docs/guides.md, block by block, with the real command."""

import gzip
import json

import pytest
from safetensors.torch import load_file

from tests.docs.blocks import executed, follow, runs
from tests.runs import assert_weights, logged
from tests.tasks.test_hugging_face import save_model, write_records

PAGE = "docs/guides.md"
pytestmark = pytest.mark.slow


@runs(PAGE, config="SmolLM2", commands="chat.yaml", code="pipeline")
def test_a_chat_model_is_tuned_and_answers(config, commands, code, tmp_path, monkeypatch):
    save_model(tmp_path / "tiny")
    answer = {"role": "assistant", "content": "the cat"}
    chats = [{"messages": [{"role": "user", "content": f"Hello {n}"}, answer]} for n in range(200)]
    write_records(tmp_path / "chats.jsonl", chats)
    config = config.replace("HuggingFaceTB/SmolLM2-135M-Instruct", "./tiny")
    (tmp_path / "chat.yaml").write_text(config.replace("context: 512", "context: 32"))
    follow(commands, tmp_path)
    scores = [line["val/loss"] for line in logged(tmp_path / "runs/chat") if "val/loss" in line]
    assert scores[-1] < scores[0]
    monkeypatch.chdir(tmp_path)
    assert isinstance(executed(code)["answer"], str)


@runs(PAGE, code="class Gan", config="gan.py", commands="gan.yaml")
@pytest.mark.lengthy
def test_the_gan_moves_towards_its_data(code, config, commands, tmp_path):
    (tmp_path / "gan.py").write_text(code)
    (tmp_path / "gan.yaml").write_text(config)
    follow(commands, tmp_path)
    first, *_, last = logged(tmp_path / "runs/gan")
    assert first["generator/spread"] < 0.5 and 2 < last["val/generator/spread"] < 4.5
    assert "Loss of critic" in (tmp_path / "gan.html").read_text()


@runs(PAGE, config="corpus/", commands="pretrain.yaml")
def test_pretraining_hops_to_the_bits_of_one_launch(config, commands, tmp_path):
    (tmp_path / "corpus").mkdir()
    for part in range(3):
        lines = (json.dumps({"text": f"{part} and {number} make {part + number}"}) + "\n" for number in range(400))
        (tmp_path / f"corpus/part-{part}.jsonl.gz").write_bytes(gzip.compress("".join(lines).encode()))
    config = config.replace("1M tokens", "40k tokens").replace("width: 128", "width: 16")
    (tmp_path / "pretrain.yaml").write_text(config)
    follow(commands, tmp_path)
    follow("samerun train pretrain.yaml run_dir=runs/whole", tmp_path)
    follow("\n".join(f"samerun export runs/{run} {run}.safetensors" for run in ("pretrain", "whole")), tmp_path)
    assert_weights(load_file(tmp_path / "pretrain.safetensors"), load_file(tmp_path / "whole.safetensors"))
