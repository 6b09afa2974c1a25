"""Files as people have them give the same tokens as clean ones, or an error that names the place."""

import csv
import gzip
import io
import json
import sys

import pyarrow
import pyarrow.parquet
import pytest

from samerun import InputError
from samerun.tasks.language_model import make_task

TEXTS = ["plain", 'a "quote", a comma; a\ttab', "two\n\nparagraphs\n", "", " naïve 日本語 🙂\u2028 ", "NaN"]


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SAMERUN_CACHE", str(tmp_path / ".cache"))


def documents(data, **arguments):
    """The texts that a run would be trained to write."""
    rows = make_task(data=data, context=1 << 20, packing=False, val_share=0, **arguments).train_data
    found, text = [], bytearray()
    for row in rows:
        *start, last = row["targets"].tolist()
        text += bytes(start if last == 256 else [*start, last])
        if last == 256:
            found.append(text.decode())
            text.clear()
    return found


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def jsonl(gap=""):
    records = ({"id": number, "text": text} for number, text in enumerate(TEXTS))
    return gap + "".join(json.dumps(record, ensure_ascii=False) + "\n" + gap for record in records)


def table(gap="", delimiter=",", columns=slice(None)):
    file = io.StringIO()
    writer = csv.writer(file, delimiter=delimiter, lineterminator="\n")
    for row in [("id", "text"), *enumerate(TEXTS)]:
        file.write(gap)
        writer.writerow(row[columns])
    return file.getvalue() + gap


def parquet(**columns):
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table(columns), file, row_group_size=2)
    return file.getvalue()


SAVED = {
    "clean": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "utf-16-le": lambda text: ("\ufeff" + text.replace("\n", "\r\n")).encode("utf-16-le"),
    "utf-16-be": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "gzip": lambda text: gzip.compress(text.encode("utf-16")),
}


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [("a.txt", "\n".join(TEXTS), ["\n".join(TEXTS)]), ("a.jsonl", jsonl(), TEXTS), ("a.csv", table(), TEXTS)],
    ids=["txt", "jsonl", "csv"],
)
def test_encodings_and_line_ends(tmp_path, saved, name, content, expected):
    assert documents(write(tmp_path / name, SAVED[saved](content))) == expected


SPELLINGS = {
    "blank-lines.jsonl": jsonl("\n \t\n"),
    "joined.jsonl": jsonl("\ufeff"),
    "no-last-newline.ndjson": jsonl().rstrip(),
    "données [1]/日本語.JSONL.GZ": gzip.compress(jsonl().encode()),
    "lines.json.gz": gzip.compress(jsonl().encode()),
    "blank-lines.CSV": table("\n,\n  \n"),
    "semicolons.csv": table(delimiter=";"),
    "excel.csv": "sep=;\n" + table(delimiter=";"),
    "capitals.csv": table(delimiter=";").replace("id;text", "ID;Text"),
    "tabs.tsv": table(delimiter="\t"),
    "one-column.csv": table("\n", columns=slice(1, 2)),
    "table.Parquet": parquet(id=range(len(TEXTS)), text=TEXTS),
    "table.parquet.gz": gzip.compress(parquet(text=pyarrow.array(TEXTS).dictionary_encode())),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_other_spellings_of_the_same_records(tmp_path, name):
    assert documents(write(tmp_path / name, SPELLINGS[name])) == TEXTS


def test_text_field_chooses_the_key_or_column(tmp_path):
    files = [
        write(tmp_path / "a.jsonl", '{"text": "no", "body": "a"}'),
        write(tmp_path / "b.csv", "text,body\nno,b"),
        write(tmp_path / "c.parquet", parquet(text=["no"], body=["c"])),
    ]
    assert documents(files) == ["no"] * 3
    assert documents(files, text_field="body") == ["a", "b", "c"]


def test_spaces_after_the_delimiter_are_layout_only_if_the_header_has_them(tmp_path):
    assert documents(write(tmp_path / "a.csv", 'id, text\n1, a\n2, " b, c"')) == ["a", " b, c"]
    assert documents(write(tmp_path / "b.csv", "id,text\n1, a")) == [" a"]


def test_texts_longer_than_any_buffer(tmp_path):
    limit, text = csv.field_size_limit(), "é\n" * 600_000
    assert documents(write(tmp_path / "a.txt", text.replace("\n", "\r\n"))) == [text]
    assert documents(write(tmp_path / "a.csv", f"text\n{'x' * (limit + 1)}")) == ["x" * (limit + 1)]
    assert csv.field_size_limit() == limit


def test_folders_and_globs_are_sorted_and_read_once_without_hidden_files(tmp_path):
    root = tmp_path / "books [en]"
    for name in "b.txt", "a/z.py", "a.txt", "a/y.txt", ".DS_Store", ".git/x.txt", "a/__pycache__/z.pyc":
        write(root / name, name)
    (root / "a/up").symlink_to(root)
    assert documents(root) == ["a/y.txt", "a/z.py", "a.txt", "b.txt"]
    assert documents(root / "**/*.txt") == ["a/y.txt", "a.txt", "b.txt"]
    assert documents([root / "b.txt", root / "?.txt"]) == ["b.txt", "a.txt"]


GOOD = '{"text": "a"}\n\n'
BROKEN = {
    "cut.jsonl": (
        GOOD + '{"text": "b',
        ":3: the line is not JSON (Unterminated string starting at column 10)",
    ),
    "two.jsonl": (GOOD + '{"text": "b"}{"text": "c"}', ":3: the line is not JSON (Extra data"),
    "twice.jsonl": (GOOD + '{"text": "b", "text": "c"}', ":3: the key 'text' appears more than once"),
    "missing.jsonl": (GOOD + '{"Text": "b"}', ":3: the record has no key 'text', only 'Text'. Did you mean"),
    "null.jsonl": (GOOD + '{"text": null}', ":3: 'text' is null, not text"),
    "surrogate.jsonl": (GOOD + r'{"text": "\ud83d"}', r":3: 'text' has '\ud83d', which is half"),
    "deep.jsonl": (GOOD + "[" * 100_000, ":3: "),
    "array.json": ('[{"text": "a"}]', ":1: the line is a list"),
    "latin.jsonl": (GOOD.encode() + b'{"text": "\xe9"}', ":3: the line has bytes that are not UTF-8"),
    "latin.txt": (b"line\r\n" * 300_000 + b"caf\xe9", ":300001: the line has bytes that are not UTF-8"),
    "cut-utf-16.txt": ("a\nb".encode("utf-16")[:-1], ":2: the line has bytes that are not"),
    "no-bom.txt": ("text".encode("utf-16-le"), ":1: the line has a NUL byte"),
    "cut.txt.gz": (gzip.compress(b"text" * 99)[:-9], ": the gzip file is damaged or cut short"),
    "a.jsonl.zst": (b"\x28\xb5\x2f\xfd....", " is a zstd file"),
    "missing.csv": (
        "\nid;body\n1;a",
        ":2: the header, which must be the first row, has no column 'text', only 'id', 'body'",
    ),
    "twice.csv": (
        "text,text\na,b",
        ":1: the header, which must be the first row, has 2 columns named 'text'",
    ),
    "long.csv": ('\ntext\n"a\nb"\nc, d', ":5: the record has 2 field(s), but the header has 1"),
    "short.csv": ("text,id\na", ":2: the record has 1 field(s)"),
    "open-quote.csv": ('text\na\n"b\nc\nd', ":3: the record is not CSV"),
    "null.parquet": (parquet(text=["a", "b", None]), ", row 3: 'text' is null"),
    "number.parquet": (parquet(text=[1]), ", row 1: 'text' is of type int"),
    "missing.parquet": (parquet(body=["a"]), ": the table has no column 'text', only 'body'"),
    "cut.parquet": (parquet(text=["a"])[:-9], " is not a sound Parquet file"),
    "empty.txt": ("", ". Give files that have some"),
    "header.csv": ("text\n", ". Give files that have some"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_file_is_named_with_its_line_and_the_cause(tmp_path, name):
    content, message = BROKEN[name]
    with pytest.raises(InputError) as caught:
        documents(write(tmp_path / name, content))
    assert f"{tmp_path / name}{message}" in str(caught.value)
    assert caught.value.setting == "task_args.data"


def test_parquet_without_pyarrow_says_what_to_install(tmp_path, monkeypatch):
    path = write(tmp_path / "a.parquet", parquet(text=["a"]))
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(InputError, match="needs the parquet extra"):
        documents(path)
