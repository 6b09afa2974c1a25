"""What `language-model` scores, and that none of it is trained on."""

import logging
import random
import re

import numpy as np
import pytest

from samerun import InputError
from samerun.tasks.language_model import make_task
from tests.tasks.test_hugging_face import write_records


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def texts(count, seed=0, length=30):
    generator = random.Random(seed)
    return ["".join(generator.choices("abcdefghij", k=generator.randint(9, length))) for _ in range(count)]


def write(path, *contents):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".jsonl":
        return write_records(path, [{"text": text} for text in contents])
    path.write_text("".join(contents))
    return path


def targets(rows):
    return [target for row in rows for target in row["targets"].tolist()]


def documents(rows):
    """Of unpacked rows in their order. What follows the last end of a document is the start of one."""
    return "".join(map(chr, targets(rows))).removesuffix(chr(256)).split(chr(256))


def task_on(data, **arguments):
    return make_task(data=data, **{"context": 8, "packing": False} | arguments)


def sides(data, **arguments):
    task = task_on(data, **arguments)
    return documents(task.train_data), task.val_data and documents(task.val_data)


@pytest.mark.parametrize("kind", ["records", "files"])
def test_whole_documents_are_held_out_with_their_copies(tmp_path, kind):
    every = texts(200) + texts(100)
    for number, part in enumerate([every] if kind == "records" else [[text] for text in every]):
        write(tmp_path / "data" / f"{number}.{'jsonl' if kind == 'records' else 'txt'}", *part)
    train, val = sides(tmp_path / "data", val_share=0.2)
    assert sorted(train + val) == sorted(every)
    assert set(train).isdisjoint(val)
    assert 25 < len(set(val)) < 55


def test_the_split_follows_neither_the_order_nor_the_context_nor_a_deleted_line(tmp_path):
    every = texts(60)
    before = set(sides(write(tmp_path / "a.jsonl", *every), val_share=0.3)[1])
    for deleted in every[:6]:
        rest = [text for text in reversed(every) if text != deleted]
        assert set(sides(write(tmp_path / "a.jsonl", *rest), val_share=0.3, context=5)[1]) == before - {deleted}


@pytest.mark.parametrize("share", [None, 0.3, 0.999])
def test_each_source_of_a_mixture_is_on_both_sides_and_no_copy_is(tmp_path, share):
    sources = {"a.jsonl": texts(20), "b.jsonl": texts(10) + texts(5, seed=1), "c.jsonl": texts(3, seed=2)}
    task = task_on({write(tmp_path / name, *part): 1 for name, part in sources.items()}, val_share=share)
    train = {text for rows in task.train_data.datasets.values() for text in documents(rows)}
    val = set(documents(task.val_data))
    assert train.isdisjoint(val)
    assert train | val == {text for part in sources.values() for text in part}
    assert all(train.intersection(part) and val.intersection(part) for part in sources.values())


def test_20_records_give_one_at_the_default_share(tmp_path):
    train, val = sides(write(tmp_path / "a.jsonl", *texts(20)))
    assert (len(val), sorted(train + val)) == (1, sorted(texts(20)))


@pytest.mark.parametrize("name", ["book.txt", "book.jsonl", "book.bin"])
@pytest.mark.parametrize("context", [8, 50])
def test_a_single_document_gives_its_end(tmp_path, name, context):
    tokens = [*"".join(texts(99)).encode()[:999], 256]
    path, arguments = write(tmp_path / name, bytes(tokens[:-1]).decode()), {}
    if name.endswith(".bin"):
        path.write_bytes(np.array([256, *tokens], "<u2").tobytes())
        arguments = {"token_dtype": "uint16"}
    task = task_on(path, context=context, **arguments)
    assert (targets(task.train_data), targets(task.val_data)) == (tokens[:990], tokens[990:])


def test_a_few_large_files_each_give_their_end_and_so_does_a_copy_in_another_source(tmp_path):
    books = ["".join(texts(99, seed))[:499] for seed in range(3)]
    for number, book in enumerate(books):
        write(tmp_path / f"books/{number}.txt", book)
    assert sides(tmp_path / "books")[1] == [book[495:] for book in books]
    web = write(tmp_path / "web.jsonl", books[0], *texts(20, seed=9))
    task = task_on({tmp_path / "books": 1, web: 1})
    assert not any(books[0][490:] in "".join(documents(rows)) for rows in task.train_data.datasets.values())


def test_one_short_document_is_refused_with_ways_on(tmp_path):
    data = write(tmp_path / "a.jsonl", "same", "same")
    with pytest.raises(InputError, match="one short document, or copies of one"):
        task_on(data)
    assert sides(data, val_share=0) == (["same", "same"], None)
    assert sides(data, val_data=write(tmp_path / "b.txt", "other"))[1] == ["other"]


def test_a_fingerprint_changes_with_its_own_sets_content(tmp_path):
    def fingerprints(every):
        data = write(tmp_path / "a.jsonl", *every)
        plain, mixed = task_on(data, val_share=0.3), task_on({data: 1}, val_share=0.3)
        named = task_on(write(tmp_path / "b.txt", "other"), val_data={"named": data}).val_data["named"]
        sets = plain.train_data, mixed.train_data, named, plain.val_data, mixed.val_data
        return [rows.samerun_fingerprint for rows in sets]

    every = texts(20)
    before = fingerprints(every)
    train, val = sides(tmp_path / "a.jsonl", val_share=0.3)
    for deleted, changes in (None, [False] * 5), (train[0], [True] * 3 + [False] * 2), (val[0], [True] * 5):
        after = fingerprints([text for text in every if text != deleted])
        assert [old != new for old, new in zip(before, after, strict=True)] == changes


@pytest.mark.parametrize(
    "names",
    [
        ("train.jsonl", "validation.jsonl", "test.jsonl"),
        ("data/train-00000-of-00002.jsonl", "data/valid-00000-of-00001.jsonl", "data/test-00000-of-00001.jsonl"),
        ("train/a.py", "val/test_b.py", "test/train.py"),
        ("wiki.train.raw", "wiki.valid.raw", "wiki.test.raw"),
        ("Train_sft.txt", "dev_sft.txt", "TEST_sft.txt"),
    ],
)
def test_a_folders_splits_are_used_as_named(tmp_path, caplog, names):
    files = [write(tmp_path / "set" / name, text) for name, text in zip(names, ("one", "two", "three"), strict=True)]
    for data in tmp_path / "set", tmp_path / "set/*":
        assert sides(data) == (["one"], ["two"])
    assert documents(task_on({tmp_path / "set": 1}).val_data) == ["two"]
    assert sides(tmp_path / "set", val_data=files[2]) == (["one"], ["three"])
    assert sides(tmp_path / "set", val_share=0) == (["one"], None)
    assert sides(files, val_share=0) == (["one", "two", "three"], None)
    assert sorted(sides(tmp_path / "set", val_share=0, defaults="v0.1")[0]) == ["one", "three", "two"]
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]
    with pytest.raises(InputError, match=re.escape(f"Name only what to score, such as {files[1]}")):
        task_on(tmp_path / "set", val_data=tmp_path / "set")


def test_without_validation_files_a_share_of_the_training_files_is_scored(tmp_path):
    write(tmp_path / "set/train.jsonl", *texts(20))
    write(tmp_path / "set/test.jsonl", "unseen")
    train, val = sides(tmp_path / "set")
    assert sorted(train + val) == sorted(texts(20))


@pytest.mark.parametrize(
    "names",
    [
        ("train.py", "test.py", "test_x.py", "eval.py"),
        ("a.py", "b.py", "c.py", "test/test_a.py", "train/run.py"),
        ("a.txt", "b.txt", "c.txt", "the-last-train.txt", "the-test-of-time.txt"),
        ("test-0.jsonl", "test-1.jsonl"),
    ],
)
def test_code_and_titles_are_no_splits(tmp_path, names):
    for name in names:
        write(tmp_path / "set" / name, name)
    assert sorted(sides(tmp_path / "set", val_share=0)[0]) == sorted(names)


@pytest.mark.parametrize("others", [["train.jsonl", "more.jsonl"], ["part-0.jsonl", "part-1.jsonl"]])
def test_a_test_file_among_files_of_no_split_is_refused(tmp_path, others):
    *files, test = [write(tmp_path / "set" / name, name) for name in [*others, "test.jsonl"]]
    with pytest.raises(InputError, match=r"test\.jsonl, which by name is for validation or testing"):
        task_on(tmp_path / "set")
    for data in files, [path.with_suffix(".*") for path in files]:
        assert sides(data, val_data=test) == (others, ["test.jsonl"])


def test_validation_records_that_are_trained_on_are_refused_or_dropped(tmp_path, caplog):
    data = write(tmp_path / "set/train.jsonl", "one", "two", "")
    val = write(tmp_path / "set/val.jsonl", "new", "two", "one", "two", "")
    for arguments in {"data": data, "val_data": val}, {"data": {data: 1}, "val_data": {"a": val}}, {"data": "set"}:
        with pytest.raises(InputError, match=r"3 record\(s\) of the validation .* starts with '<\|>two"):
            task_on(**arguments)
    assert not caplog.text
    assert sides(data, val_data=val, val_overlap="drop") == (["one", "two", ""], ["new", ""])
    assert "3 record(s)" in caplog.text
    assert len(sides(data, val_data=val, defaults="v0.1")[1]) == 5
    assert sides([val], val_data=val)[1] == ["new", "two", "one", "two", ""]  # as `samerun eval` gives them
    with pytest.raises(InputError, match="That is all of them"):
        task_on(data, val_data=write(tmp_path / "copy.jsonl", "two", "one"), val_overlap="drop")


def test_the_old_defaults_keep_the_split_and_the_fingerprint_of_v0_1(tmp_path):
    """The values are those that the release gives."""
    book = write(tmp_path / "book.txt", "".join(f"{number:03} " for number in range(100))[:-1])
    task = make_task(data=book, val_share=0.1, context=4, defaults="v0.1")
    assert [int(bytes(row["targets"][:3].tolist())) for row in task.val_data] == [8, 17, 24, 32, 45, 54, 67, 73, 84, 95]
    assert (len(task.train_data), task.tokens_per_sample) == (90, 4)
    assert task.train_data.samerun_fingerprint == "tokens 6abd7c1c342f"
