"""A sample of a built-in task names the file and the line that have its text. The files themselves are the oracle."""

import csv
import gzip
import io
import json
import pickle
import random
import re

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, Subset

from samerun import Mixture
from samerun.data.origins import Origin, origins_of
from samerun.tasks.language_model import make_task
from samerun.text import opening, tokenizer
from tests.tasks.servers import serving
from tests.tasks.test_text_files import npy, parquet, write

WORDS = ["red", "green", "é", "日本語", "🙂", "{", '"', ",", "\n", "\n\n", "\u2028"]


def texts(count=30, most=8):
    """Each starts with a name that no other has."""
    generator = random.Random(0)
    return [f"no{n}x " + " ".join(generator.choices(WORDS, k=generator.randint(1, most))) for n in range(count)]


def origins(data, context=96, **arguments):
    rows = make_task(data=data, context=context, **{"val_share": 0} | arguments).train_data
    return [origin for index in range(len(rows)) for origin in origins_of(rows, index)]


def line_of(word, content):
    return content[: content.index(word)].count("\n") + 1


def lines_of_json(records):
    return "".join("\n" * (n % 3) + json.dumps(one, ensure_ascii=False) + "\n" for n, one in enumerate(records))


def table(records, delimiter=","):
    file = io.StringIO()
    rows = csv.writer(file, delimiter=delimiter, lineterminator="\n")
    rows.writerows([["A title"], [], ["id", "text"], *(one.values() for one in records)])
    return file.getvalue()


def indented(value):
    """With each record's first key on the line of its brace."""
    return re.sub(r'\{\s+"id"', '{"id"', json.dumps(value, indent=1))


RECORDS = [{"id": f"id{number}x", "text": text} for number, text in enumerate(texts())]
NESTED = [one | {"meta": {"a": [{"b": 1}]}} for one in RECORDS]
CONTENTS = {
    "a.jsonl": lines_of_json(RECORDS),
    "lines.json": lines_of_json(RECORDS),
    "array.json": indented(NESTED),
    "wrapped.json": indented({"info": {"a": 1}, "data": NESTED}),
    "joined.json": "\n".join(map(indented, NESTED)),
    "two-a-line.json": "[" + ",\n".join(json.dumps(RECORDS[n : n + 2])[1:-1] for n in range(0, 30, 2)) + "]",
    "a.csv": table(RECORDS),
    "a.tsv": table(RECORDS, "\t"),
}
SAVED = {
    "plain": str.encode,
    "windows": lambda content: content.replace("\n", "\r\n").encode("utf-8-sig"),
    "compressed": lambda content: gzip.compress(content.encode("utf-16")),
}


@pytest.fixture(autouse=True)
def small_parts(monkeypatch, tmp_path):
    monkeypatch.setenv("SAMERUN_CACHE", str(tmp_path / ".cache"))
    monkeypatch.setattr(opening, "_PART_CHARACTERS", 211)
    monkeypatch.setattr(tokenizer, "_PASSAGE_CHARACTERS", 50)


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize("name", CONTENTS)
def test_a_record_has_the_line_on_which_it_starts(tmp_path, name, saved):
    file = write(tmp_path / name, SAVED[saved](CONTENTS[name]))
    expected = {Origin(str(file), line_of(one["id"], CONTENTS[name]), one["text"]) for one in RECORDS}
    assert set(origins(file)) == set(origins(file, packing=False)) == expected


def test_files_without_lines_give_rows(tmp_path):
    for file in (
        write(tmp_path / "a.parquet", parquet(text=texts())),
        write(tmp_path / "a.json", json.dumps(RECORDS) + "\n"),
    ):
        assert set(origins(file)) == {Origin(str(file), n, text, is_row=True) for n, text in enumerate(texts(), 1)}
    rows, flat = write(tmp_path / "a.npy", npy([[*b"one"], [*b"two"]])), write(tmp_path / "b.npy", npy([*b"three"]))
    found = list(map(str, origins([rows, flat], packing=False)))
    assert found == [f'{rows}, row 1  "one"', f'{rows}, row 2  "two"', f'{flat}  "three"']


def test_held_out_and_dropped_records_shift_no_line(tmp_path):
    records = [{"prompt": text, "completion": "" if n % 7 == 0 else " yes"} for n, text in enumerate(texts(60, 14))]
    contents = {str(tmp_path / f"{n}.jsonl"): lines_of_json(records[n::3]) for n in range(3)}
    files = [write(tmp_path / name, content) for name, content in contents.items()]
    found = origins(dict.fromkeys(files, 1.0), 40, overlong="drop", empty_answers="drop", val_share=0.2)
    assert 10 < len(set(found)) < 40
    for origin in found:
        record = json.loads(contents[origin.file].split("\n")[origin.line - 1])
        assert origin.text == record["prompt"] + record["completion"]


def test_each_chunk_of_a_long_record_has_the_records_line(tmp_path):
    file = write(tmp_path / "a.jsonl", lines_of_json({"text": text} for text in texts(most=40)))
    found = origins(file, 16)
    assert len(found) > 90
    assert all(one.text in json.loads(file.read_text().split("\n")[one.line - 1])["text"] for one in found)


def test_the_cache_serves_a_copy_under_the_copys_name(tmp_path):
    for name in "a.jsonl", "b.jsonl":
        file = write(tmp_path / name, CONTENTS["a.jsonl"])
        assert {origin.file for origin in origins(file)} == {str(file)}


def test_a_url_is_named_without_its_secret_and_its_rows_pickle(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    write(tmp_path / "site/a.jsonl", CONTENTS["a.jsonl"])
    with serving(tmp_path / "site") as server:
        rows = make_task(data=f"{server.url}/a.jsonl?token=hunter2", context=96, packing=False, val_share=0).train_data
    [origin] = origins_of(pickle.loads(pickle.dumps(rows)), 2)
    assert origin.file.startswith(f"{server.url}/a.jsonl") and "hunter2" not in origin.file
    assert (origin.line, origin.text) == (line_of("id2x", CONTENTS["a.jsonl"]), RECORDS[2]["text"])


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """One whose tokenizer keeps every byte, and one whose tokenizer drops all white space."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    from tests.tasks.test_hugging_face import save_model

    folders = {name: save_model(tmp_path_factory.mktemp(name)) for name in ("bpe", "words")}
    words = ["<s>", "</s>", *WORDS, *(f"no{number}x" for number in range(200))]
    backend = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, "<s>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>").save_pretrained(folders["words"])
    return folders


@pytest.mark.parametrize(
    ("model", "saved"),
    [
        *((None, saved) for saved in SAVED),
        *(pytest.param(m, "windows", marks=pytest.mark.slow) for m in ("bpe", "words")),
    ],
)
def test_a_passage_of_plain_text_has_the_line_of_its_first_character(tmp_path, request, model, saved):
    contents = {str(tmp_path / f"{n}.txt"): " ".join(texts(200, 2)[n::2]) for n in range(2)}
    files = [write(tmp_path / name, SAVED[saved](content)) for name, content in contents.items()]
    folder = {"model": request.getfixturevalue("models")[model]} if model else {}
    found = origins(files, 40, val_share=0.1, **folder)
    assert len(found) > 8
    for origin in found:
        pattern = r"\s+".join(map(re.escape, origin.text.split())) if model == "words" else re.escape(origin.text)
        content = contents[origin.file]
        assert origin.line in [content.count("\n", 0, match.start()) + 1 for match in re.finditer(pattern, content)]


@pytest.mark.slow
def test_chats_and_pairs_have_their_lines(tmp_path, models):
    def chat(text):
        return [{"role": "user", "content": text}, {"role": "assistant", "content": "runs"}]

    names = [f"no{number}x" for number in range(6)]
    file = write(tmp_path / "chats.jsonl", content := lines_of_json({"messages": chat(name)} for name in names))
    rendered = "<|user|>\n{}<|end|>\n<|assistant|>\nruns<|end|>\n".format
    expected = {Origin(str(file), line_of(name, content), rendered(name)) for name in names}
    assert set(origins(file, 64, model=models["bpe"])) == expected

    pairs = ({"prompt": name, "chosen": " runs", "rejected": " sleeps"} for name in names)
    file = write(tmp_path / "pairs.jsonl", content := lines_of_json(pairs))
    expected = [Origin(str(file), line_of(n, content), n + answer) for n in names for answer in (" runs", " sleeps")]
    assert origins(file, 64, model=models["bpe"], dpo={}) == expected


def test_a_description_skips_a_prompt_that_all_records_share(tmp_path):
    prompt, answers = "Be brief. " * 7, ["é yes", "no"]
    records = [*({"prompt": prompt, "completion": answer} for answer in answers), {"text": "plain"}]
    found = sorted(origins(file := write(tmp_path / "a.jsonl", lines_of_json(records))), key=lambda one: one.line)
    assert [*map(str, found)] == [f'{file}:1  "...é yes"', f'{file}:3  "...no"', f'{file}:6  "plain"']
    assert [origin.as_json()["text"] for origin in found[:2]] == [prompt + answer for answer in answers]


def test_a_document_alone_keeps_the_row_and_only_its_own_targets(tmp_path):
    records = [{"prompt": f"no{number}x", "completion": " yes" * number} for number in range(1, 9)]
    rows = make_task(data=write(tmp_path / "a.jsonl", lines_of_json(records)), context=64, val_share=0).train_data
    assert len(rows) < len(records)
    for index, row in enumerate(rows):
        for origin in origins_of(rows, index):
            alone = origin.alone()
            assert all(torch.equal(alone[name], row[name]) for name in ("tokens", "positions"))
            counted = alone["targets"] != -100
            assert alone["targets"][counted].tolist() == [*origin.text[4:].encode(), 256]
            assert torch.equal(alone["targets"][counted], row["targets"][counted])


def test_images_are_followed_through_pytorchs_wrappers(tmp_path):
    from PIL import Image
    from torchvision.datasets import ImageFolder

    from tests.tasks import test_image_classifier as images

    folder = images.write(tmp_path / "images", cat=3, dog=4)
    ours = images.task_on(folder, val_share=0, transform=images.PLAIN).train_data
    theirs = ImageFolder(folder, lambda image: torch.tensor(np.asarray(image)).permute(2, 0, 1) / 255)
    joined = ConcatDataset([Subset(ours, [5, 0, -1]), Subset(theirs, torch.tensor([6, 1]))])
    mixed = Subset(Mixture({"a": (joined, 2), "b": (ours, 1)}), range(11, -1, -1))
    for index, (image, label) in enumerate(mixed):
        [origin] = origins_of(mixed, index)
        assert origin.text == ["cat", "dog"][label] and f"/{origin.text}/" in origin.file
        assert np.array_equal((image * 255).round().permute(1, 2, 0), np.asarray(Image.open(origin.file)))


def test_a_wrapper_that_may_reorder_gives_no_origin(tmp_path):
    rows = make_task(data=write(tmp_path / "a.jsonl", CONTENTS["a.jsonl"]), context=96).train_data

    class Reversed:
        def __getattr__(self, name):
            return getattr(rows, name)

        def __getitem__(self, index):
            return rows[-1 - index]

    assert origins_of(Reversed(), 0) == []


def test_a_description_is_one_harmless_line():
    origin = Origin("a\udcff\n.txt", 3, 'é "b"\x1b[2J\u202e\x85\n' + "c" * 99)
    assert str(origin) == r'a\udcff\n.txt:3  "é \"b\"\u001b[2J\u202e\x85\n' + "c" * 48 + '..."'
    assert origin.as_json() == {"file": origin.file, "line": 3, "text": origin.text}
