"""examples/tuning/, from data to a folder that Transformers loads: on tiny models, and on the published ones."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers as hf
from scipy.io import wavfile
from tokenizers.pre_tokenizers import ByteLevel
from torch import nn

from samerun.cli.export import export
from tests.commands import ROOT
from tests.runs import logged
from tests.tasks import own_models

TEXTS = ["a good film", "the plot is very bad", "good", "a very very bad film is bad", "the film is good", "bad plot"]
TEXTS += ["very good plot", "bad"]
SIZES = ["tiny", pytest.param("published", marks=[pytest.mark.pretrained, pytest.mark.lengthy])]


@pytest.fixture(autouse=True)
def in_own_folder_without_dropout(tmp_path, monkeypatch):
    """A plain loop would draw other masks."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    train = nn.Module.train
    monkeypatch.setattr(nn.Module, "train", lambda module, mode=True: train(module, False))


def tuned(example, file, rows, tiny, changes=()):
    """Runs it on one batch of rows, and exports it. `tiny` is a model and a processor to take in its name's place."""
    Path(file).write_text("".join(json.dumps(row) + "\n" for row in rows))
    code = (ROOT / "examples/tuning" / example).read_text()
    for part in tiny or ():
        part.save_pretrained("tiny")
    for old, new in [*changes, *[("\nname = ", '\nname = "tiny"  # ')] * bool(tiny)]:
        assert old in code
        code = code.replace(old, new)
    exec(code, names := {})
    export(Path("run"), Path("tuned"))
    return names


def assert_plain_loop(model, batch, lr, export):
    """Each step's loss, and that of the export."""
    optimizer = torch.optim.AdamW(model.parameters(), lr, weight_decay=0.0)
    lines = logged("run")
    assert len(lines) > 1
    for line in lines:
        (loss := model(**batch).loss).backward()
        assert line["loss"] == pytest.approx(loss.item(), rel=1e-4)
        assert line["grad_norm"] == pytest.approx(nn.utils.clip_grad_norm_(model.parameters(), 1e9).item(), rel=1e-3)
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        assert export(**batch).loss.item() == pytest.approx(model(**batch).loss.item(), rel=1e-4)


@pytest.mark.parametrize("size", ["tiny", pytest.param("published", marks=pytest.mark.pretrained)])
def test_distilbert_classifies(size):
    rows = [{"text": text, "label": "negative" if "bad" in text else "positive"} for text in TEXTS]
    tiny = size == "tiny" and (own_models.distilbert(hf.DistilBertModel), own_models.tokenizer())
    name = tuned("classify.py", "reviews.jsonl", rows, tiny)["name"]
    classify = hf.pipeline("text-classification", "tuned")
    batch = hf.AutoTokenizer.from_pretrained(name)(TEXTS, padding=True, return_tensors="pt")
    batch["labels"] = torch.tensor(["bad" not in text for text in TEXTS]).long()
    torch.manual_seed(0)
    model = hf.AutoModelForSequenceClassification.from_pretrained(name, num_labels=2)
    assert_plain_loop(model, batch, 5e-5, classify.model)
    scores, classes = model(**batch).logits.softmax(-1).max(-1)
    assert [one["label"] for one in classify(TEXTS)] == [["negative", "positive"][n] for n in classes]
    assert [one["score"] for one in classify(TEXTS)] == pytest.approx(scores.tolist(), abs=1e-4)


@pytest.mark.parametrize("size", SIZES)
def test_t5_summarizes(size):
    """Transformers 5 has no pipeline from text to text."""
    rows = [{"text": text, "summary": text.partition(" ")[2] or text} for text in TEXTS]
    pieces = ["<pad>", "</s>", "<unk>", *(f"▁{word}" for word in own_models.WORDS[3:])]
    tiny = size == "tiny" and (own_models.t5(), hf.T5Tokenizer([(piece, 0.0) for piece in pieces], extra_ids=0))
    name = tuned("summarize.py", "articles.jsonl", rows, tiny)["name"]
    tokenizer, model = hf.AutoTokenizer.from_pretrained("tuned"), hf.AutoModelForSeq2SeqLM.from_pretrained("tuned")
    inputs = tokenizer([f"summarize: {text}" for text in TEXTS], padding=True, return_tensors="pt")
    labels = tokenizer([row["summary"] for row in rows], padding=True, return_tensors="pt").input_ids
    plain = hf.AutoModelForSeq2SeqLM.from_pretrained(name)
    assert_plain_loop(plain, {**inputs, "labels": labels.masked_fill(labels == 0, -100)}, 3e-4, model)
    assert torch.equal(*(one.generate(**inputs, max_new_tokens=4) for one in (model, plain)))


def tiny_whisper():
    special = ["endoftext", "startoftranscript", "en", "translate", "transcribe", "notimestamps"]
    special = [f"<|{name}|>" for name in special]
    vocabulary = {token: number for number, token in enumerate([*sorted(ByteLevel.alphabet()), *special])}
    tokenizer = hf.WhisperTokenizer(vocabulary, [], additional_special_tokens=special[1:], pad_token=special[0])
    tokens = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 256) | {"decoder_start_token_id": 257}
    model = own_models.whisper(
        vocab_size=len(vocabulary), max_source_positions=50, begin_suppress_tokens=None, **tokens
    )
    return model, hf.WhisperProcessor(hf.WhisperFeatureExtractor(feature_size=8, chunk_length=1), tokenizer)


@pytest.mark.parametrize("size", SIZES)
def test_whisper_transcribes(size):
    # The published model pads each sound to 30 seconds, and so takes seconds for one.
    texts = TEXTS if size == "tiny" else TEXTS[1:3]
    smaller = [('"size": 8, "micro": 2', '"size": 2, "micro": 1'), ("3 epochs", "2 epochs")] * (size != "tiny")
    sounds = [(8000 * np.sin(np.arange(8000) * (1 + n) / 20)).astype(np.int16) for n in range(len(texts))]
    for number, sound in enumerate(sounds):
        wavfile.write(f"{number}.wav", 16000, sound)
    rows = [{"audio": f"{number}.wav", "text": text} for number, text in enumerate(texts)]
    names = tuned("transcribe.py", "speech.jsonl", rows, size == "tiny" and tiny_whisper(), smaller)
    transcribe = hf.pipeline("automatic-speech-recognition", "tuned")
    plain, batch = hf.AutoModelForSpeechSeq2Seq.from_pretrained(names["name"]), names["collate"](rows)
    settings = [one.generation_config.to_diff_dict() for one in (plain, type(plain).from_pretrained("tuned"))]
    assert settings[0] == settings[1]
    assert_plain_loop(plain, batch, 1e-5, transcribe.model)
    options = {"max_new_tokens": 4, "num_beams": 1}
    tokens = plain.generate(batch["input_features"][:1], **options)[0]
    text = transcribe((sounds[0] / 2**15).astype(np.float32), generate_kwargs=options)["text"]
    assert text == names["processor"].decode(tokens, skip_special_tokens=True)
