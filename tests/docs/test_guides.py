"""The guides that are a whole job, block by block, with the real command or in a real notebook."""

import gzip
import json

import pytest
import transformers as hf
from safetensors.torch import load_file

from tests.docs.blocks import executed, follow, runs
from tests.notebooks import run_cells
from tests.runs import assert_weights, logged
from tests.tasks import own_models
from tests.tasks.test_hugging_face import save_model, write_records

CHAT_MODEL = "docs/guides/chat-model.md"
pytestmark = pytest.mark.slow


@runs(
    CHAT_MODEL, config="SmolLM2", train="samerun plan", compare="metrics.jsonl", cool="resume.step", ask="generate runs"
)
@runs(CHAT_MODEL, serve="pipeline(")
def test_a_chat_model_is_tuned_compared_cooled_and_asked(
    config, train, compare, cool, ask, serve, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    save_model(tmp_path / "tiny")
    answer = {"role": "assistant", "content": "the cat"}
    chats = [{"messages": [{"role": "user", "content": f"Hello {n}"}, answer]} for n in range(200)]
    write_records(tmp_path / "chats.jsonl", chats)
    config = config.replace("HuggingFaceTB/SmolLM2-135M-Instruct", "./tiny")
    (tmp_path / "chat.yaml").write_text(config.replace("context: 512", "context: 64"))
    follow(train, tmp_path)
    scores = executed(compare)["scores"]
    assert list(scores) == [0, 20, 40, 60] and scores[60] < scores[0]

    follow(cool, tmp_path)
    rates = [line["lr"] for line in logged(tmp_path / "runs/cooled") if "lr" in line]
    assert rates[39:] == pytest.approx([5e-4 * (1 - n / 10) for n in range(11)])

    generate, export = ask.splitlines()
    printed = follow(f"{generate} --max-new-tokens 40", tmp_path)
    follow(export, tmp_path)
    assert printed.strip() == executed(serve)["answer"].strip() != ""


@runs("docs/guides/classifier.md", data="load_dataset(", tune="def tune", folds="KFold(3")
def test_a_classifier_is_tuned_by_k_fold_in_a_notebook_and_served(data, tune, folds, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    for part in own_models.distilbert(hf.DistilBertModel), own_models.tokenizer():
        part.save_pretrained(tmp_path / "tiny")
    texts = [f"{start} {'very ' * count}" for start in ("the film is", "the plot is", "a") for count in range(4)]
    verdicts = {"good": "positive", "bad": "negative"}
    rows = [{"text": text + word, "label": label} for text in texts for word, label in verdicts.items()]
    write_records(tmp_path / "reviews.jsonl", rows * 10)
    cells = data.replace("distilbert/distilbert-base-uncased", "tiny"), tune.replace("5e-5", "3e-3"), folds
    check = 'print(json.dumps([scores, classify(["the film is good", "the plot is bad"])]))'
    scores, answers = json.loads(run_cells([*cells, "import json", check], tmp_path)[-1])

    for fold, score in enumerate(scores):
        assert score == max(line.get("val/f1", 0) for line in logged(tmp_path / f"runs/fold-{fold}"))
        assert json.loads((tmp_path / f"runs/fold-{fold}/launch.json").read_text())["machine"]["layout"] == "ddp=2"
    assert len(scores) == 3 and [answer["label"] for answer in answers] == ["positive", "negative"]


@runs("docs/guides/methods.md", code="class Gan", config="gan.py")
def test_the_gan_moves_towards_its_data(code, config, tmp_path):
    (tmp_path / "gan.py").write_text(code)
    (tmp_path / "gan.yaml").write_text(config)
    follow("samerun train gan.yaml", tmp_path)
    first, *_, last = logged(tmp_path / "runs/gan")
    assert first["generator/spread"] < 0.5 and 2 < last["val/generator/spread"] < 4.5


@runs(CHAT_MODEL, config="corpus/", commands="pretrain.yaml")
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
