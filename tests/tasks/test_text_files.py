"""Files as people have them give the same tokens as clean ones, or an error that names the place."""

import bz2
import csv
import gzip
import io
import json
import lzma
import sys
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from samerun import InputError
from samerun.tasks.language_model import make_task
from samerun.text import opening
from tests.commands import output_of

TEXTS = ["plain", 'a "quote", a comma; a\ttab', "two\n\nparagraphs\n", " naïve 日本語 🙂\u2028 ", "NaN"]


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


def array(indent=None):
    return json.dumps([{"id": [True, -1.5e3], "text": text} for text in TEXTS], indent=indent, ensure_ascii=not indent)


def npy(values):
    np.save(file := io.BytesIO(), values)
    return file.getvalue()


SAVED = {
    "clean": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "utf-16-le": lambda text: ("\ufeff" + text.replace("\n", "\r\n")).encode("utf-16-le"),
    "utf-16-be": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "utf-16 without a mark": lambda text: text.encode("utf-16-le"),
    "gzip": lambda text: gzip.compress(text.encode("utf-16")),
    "bzip2": lambda text: bz2.compress(text.encode()),
    "xz": lambda text: lzma.compress(text.encode()),
    "zstd": lambda text: pyarrow.compress(text.encode(), "zstd", asbytes=True),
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
    "unpacked-by-a-browser.jsonl.gz": jsonl(),
    "a.jsonl.xz": lzma.compress(jsonl().encode()),
    "a.jl": jsonl(),
    "a.jsonl.txt": jsonl(),
    "a.jsonl-00000-of-00002": jsonl(),
    "array.json": array(),
    "wrapped.json": f'{{"version": 1, "data": {array()}, "columns": ["id", "text"]}}',
    "wrapped-and-indented.json": f'{{\n"Data": {array(2)}}}',
    "missing-values.json": array().replace("true", "NaN"),
    "indented-objects.json": "\n".join(json.dumps({"text": text}, indent=1) for text in TEXTS),
    "capitals.jsonl": jsonl().replace('"text"', '"Text"'),
    "capitals.parquet": parquet(TEXT=TEXTS),
    "indented.json": f"\n{array(2)}\n",
    "title.csv": "Texts of May\n\n" + table(),
    "title.tsv": "Texts\t\n" + table(delimiter="\t"),
    "comma-in-a-name.csv": table(delimiter=";").replace("id;text", "price, net;text"),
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


def test_an_empty_text_is_a_document_but_a_row_of_totals_is_none(tmp_path):
    assert documents(write(tmp_path / "a.jsonl", '{"text": "a"}\n{"text": ""}')) == ["a", ""]
    assert documents(write(tmp_path / "a.csv", 'text\na\n""')) == ["a", ""]
    assert documents(path := write(tmp_path / "b.csv", "id,text,size\n,,kB\n1,a,2\nTotal,,2")) == ["a"]
    assert documents(path, defaults="v0.1") == ["", "a", ""]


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
    for name in "b.txt", "a/z.md", "a.txt", "a/y.txt", ".DS_Store", ".git/x.txt", "a/__pycache__/z.pyc":
        write(root / name, name)
    for name in "desktop.ini", "Thumbs.db", "a.jsonl~", "b.txt.bak", "a.txt:Zone.Identifier":
        write(root / name, name)
    (root / "a/up").symlink_to(root)
    assert documents(root) == ["a/y.txt", "a/z.md", "a.txt", "b.txt"]
    assert documents(root / "**/*.txt") == ["a/y.txt", "a.txt", "b.txt"]
    assert documents([root / "b.txt", root / "?.txt"]) == ["b.txt", "a.txt"]


@pytest.mark.parametrize("size", [1, 7, 50])
def test_an_array_is_read_in_parts(tmp_path, monkeypatch, size):
    monkeypatch.setattr(opening, "_PART_CHARACTERS", size)
    assert documents([write(tmp_path / "a.json", array()), write(tmp_path / "b.json", array(2))]) == TEXTS * 2


def test_quotes_in_a_tsv_file_are_text_unless_a_spreadsheet_wrote_them(tmp_path, caplog):
    typed = ['"Hello', "plain row", 'she cut 5"', '"Wait," he said.', "one, two"]
    assert documents(Path(__file__).parent / "samples/quotes.tsv") == typed
    assert documents(write(tmp_path / "a.tsv", 'id\ttext\n1\t"Yes"\n2\tsay "no"')) == ['"Yes"', 'say "no"']
    assert documents(write(tmp_path / "b.tsv", 'id\ttext\n1\t"a, b"\n2\t"say ""no"""')) == ["a, b", 'say "no"']
    assert documents(write(tmp_path / "c.tsv", "text\na, b")) == ["a, b"]
    assert not caplog.text
    with pytest.raises(InputError, match=r"d\.tsv:2: .*could be records of their own.*format to csv"):
        documents(doubtful := write(tmp_path / "d.tsv", 'id\ttext\n1\t"if a:\n\tb"'))
    assert documents(doubtful, format="csv") == documents(doubtful, defaults="v0.1") == ["if a:\n\tb"]


def test_format_and_encoding_say_what_a_name_cannot(tmp_path):
    path = write(tmp_path / "a.dat", '{"text": "café"}'.encode("cp1252"))
    assert documents(path, format="jsonl", encoding="cp1252") == ["café"]
    assert documents(path, format="text", encoding="cp1252") == ['{"text": "café"}']
    assert documents(write(tmp_path / "code.jl", "f(x) = x")) == ["f(x) = x"]
    for name, value in ("format", "xml"), ("encoding", "ansi-ish"), ("overlong", "pad"), ("token_dtype", "uint16"):
        with pytest.raises(InputError) as caught:
            documents(path, **{name: value})
        assert caught.value.setting == f"task_args.{name}"


def test_text_field_is_not_ignored(tmp_path):
    readme = write(tmp_path / "data/README.md", "About")
    with pytest.raises(InputError, match="text_field is set, but there are no records"):
        documents(readme, text_field="body")


SIDE_FILES = "README.md", "LICENSE", "get.py", "logs/run.log", "requirements.txt"
PAGE = "A page of the corpus, which is longer than any script."


@pytest.mark.parametrize("name", ["a.txt", "a.md", "a", "a.jsonl", "a.csv.gz"])
def test_a_readme_a_script_and_a_log_are_left_out(tmp_path, caplog, name):
    content = {"a.jsonl": json.dumps({"text": PAGE}), "a.csv.gz": gzip.compress(f'text\n"{PAGE}"'.encode())}
    data = write(tmp_path / "data" / name, content.get(name, PAGE))
    for side in SIDE_FILES:
        write(data.parent / side, "TOKEN=secret")
    assert documents(data.parent) == documents(data.parent / "*") == [PAGE]
    assert documents([data, data.parent / "get.py"]) == [PAGE, "TOKEN=secret"]
    assert not [record for record in caplog.records if record.levelname == "WARNING"]
    assert documents(data.parent, defaults="v0.1").count("TOKEN=secret") == len(SIDE_FILES)
    write(data.parent / "dataset_info.json", '{"description": "What datasets writes beside the data"}')
    assert documents(data.parent) == [PAGE]


@pytest.mark.parametrize(
    ("names", "left_out"),
    [
        (["a.py", "b.sh", "docs/c.md", "docs/README.md"], ["README.md", "build.log"]),
        (["a.md", "b/README.md"], ["README.md", "c.py"]),
        (["a.log", "b.log"], []),
        (["a/README.md", "b/README.md"], []),
    ],
)
def test_a_corpus_may_be_code_markdown_or_logs(tmp_path, names, left_out):
    for name in names + left_out:
        write(tmp_path / "data" / name, "x" * (9 if name.endswith(".sh") else 1) + name)
    assert {text.lstrip("x") for text in documents(tmp_path / "data")} == set(names)


@pytest.mark.parametrize(
    ("data", "others"), [("a.jsonl", ["notes.txt"]), ("a.txt", ["b.py", "c.py"]), ("a.jsonl", ["b.py", "c.py"])]
)
def test_files_that_may_or_may_not_be_data_are_refused_until_named(tmp_path, data, others):
    write(tmp_path / "data" / data, json.dumps({"text": PAGE}) if data == "a.jsonl" else PAGE)
    for name in others:
        write(tmp_path / "data" / name, "other")
    with pytest.raises(InputError, match=f"unclear whether to learn it: .*{others[0]}") as caught:
        documents(tmp_path / "data")
    globs = str(caught.value).rpartition("[")[2].removesuffix("].").split(", ")
    assert documents(globs[0]) == [PAGE]
    assert documents(globs) == [PAGE, *["other"] * len(others)]


@pytest.mark.parametrize(
    "content",
    [
        "id,text\n1,a\nid,text\n2,text",
        "id,text\n1,a\n\ufeffID,Text\n2,text",
        "id,text,\n1,a\n2,text",
        "id,text\n1,a,\n2,text,",
        "id,text,\n1,a,\n2,text,",
        "Title,,\n,text,\n1,a,x\n2,text,y",
    ],
)
def test_repeated_headers_and_trailing_delimiters_are_layout(tmp_path, caplog, content):
    assert documents(write(tmp_path / "a.csv", content)) == ["a", "text"]
    assert not caplog.text


@pytest.mark.parametrize(
    "content", ["body,kind\na,text\nb,code", "kind,body\n\ntext,a\n\ncode,b", ",body,kind\n0,a,text\n1,b,x"]
)
def test_a_cell_that_says_text_is_not_the_header(tmp_path, content):
    with pytest.raises(InputError, match=r"a\.csv:1: the header has no column 'text'"):
        documents(path := write(tmp_path / "a.csv", content))
    assert documents(path, text_field="body") == ["a", "b"]


def test_a_title_of_several_cells_is_passed_over_only_for_a_stored_run(tmp_path):
    with pytest.raises(InputError, match="delete what lies above the header"):
        documents(path := write(tmp_path / "a.csv", "Texts, as of May\n\n" + table()))
    assert documents(path, defaults="v0.1") == TEXTS


def test_files_of_tokens_are_taken_as_they_are(tmp_path):
    def targets(name, content, **arguments):
        task = make_task(data=write(tmp_path / name, content), context=4, packing=False, val_share=0, **arguments)
        return [row["targets"].tolist() for row in task.train_data]

    tokens, expected = np.arange(8), [[1, 2, 3, 4], [5, 6, 7]]
    assert targets("a.npy", npy(tokens)) == expected
    assert targets("a.bin", tokens.astype("<u2").tobytes(), token_dtype="uint16") == expected
    assert targets("a", tokens.astype("<u4").tobytes(), token_dtype="uint32", format="tokens") == expected
    assert targets("rows.npy", npy(tokens.reshape(2, 4))) == [[1, 2, 3], [5, 6, 7]]
    with pytest.raises(InputError, match="Set token_dtype to uint32"):
        targets("wide.bin", np.arange(99, dtype="<u4").tobytes(), token_dtype="uint16")


def test_overlong_records_are_dropped_and_counted_but_no_plain_file(tmp_path, caplog):
    files = [write(tmp_path / "a.csv", "text\nabc\nabcd\nabcde"), write(tmp_path / "b.txt", "vwxyz")]
    rows = make_task(data=files, context=4, packing=False, val_share=0, overlong="drop").train_data
    assert [row["targets"].tolist() for row in rows] == [[*b"abc", 256], [*b"vwxy"], [*b"z", 256]]
    assert f"2 record(s) are longer than context, 4 tokens, and are dropped. The first: {files[0]}:3." in caplog.text


def test_a_mixture_gives_rows_in_its_shares(tmp_path):
    data = {write(tmp_path / "a.txt", "a" * 400): 3, str(write(tmp_path / "b.txt", "b" * 400)): 1}
    task = make_task(data=data, context=8)
    assert [chr(task.train_data[place]["targets"][0]) for place in range(40)].count("b") == 10
    assert [chr(row["targets"][0]) for row in task.val_data] == ["a", "b"]


@pytest.mark.slow
def test_a_configs_mixture_and_named_sets_lie_beside_it_and_move_with_it(tmp_path):
    for name in "web/a.txt", "code.txt", "val/w.txt", "val/c.txt":
        write(tmp_path / "old" / name, name * 20)
    config = """
        task: language-model
        task_args: {data: {web/: 3, code.txt: 1}, val_data: {web: val/w.txt, code: [val/c.txt]}, context: 8, depth: 1}
        duration: 2 steps
        batch: {size: 4}
        checkpoint: {best: {metric: val/web/loss}}
    """
    output_of("train", write(tmp_path / "old/c.yaml", config), f"run_dir={tmp_path}/old/run", "stop_after=1 step")
    (tmp_path / "old").rename(tmp_path / "new")
    assert '"val/code/loss"' in output_of("eval", tmp_path / "new/run")
    assert "val/web/loss" in output_of("train", tmp_path / "new/c.yaml", f"run_dir={tmp_path}/new/run")


GOOD = '{"text": "a"}\n\n'
BROKEN = {
    "cut.jsonl": (
        GOOD + '{"text": "b',
        ":3: the line is not JSON (Unterminated string starting at column 10)",
    ),
    "two.jsonl": (GOOD + '{"text": "b"}{"text": "c"}', ":3: the line is not JSON (Extra data"),
    "twice.jsonl": (GOOD + '{"text": "b", "text": "c"}', ":3: the key 'text' appears more than once"),
    "missing.jsonl": (GOOD + '{"txt": "b"}', ":3: the record has no key 'text', only 'txt'. Did you mean"),
    "cases.jsonl": (GOOD + '{"Text": "b", "TEXT": "c"}', ":3: the record has 2 keys named 'text'"),
    "null.jsonl": (GOOD + '{"text": null}', ":3: 'text' is null, not text"),
    "surrogate.jsonl": (GOOD + r'{"text": "\ud83d"}', r":3: 'text' has '\ud83d', which is half"),
    "deep.jsonl": (GOOD + "[" * 100_000, ":3: "),
    "array.jsonl": ('[{"text": "a"}]', ":1: the record is a list"),
    "cut.json": ('[{"text": "a"},\n\n{"text":\n"b', ", record 2: the file is not JSON (Unterminated string"),
    "open.json": ('[{"text": "a"}', ", record 2: the file is not JSON"),
    "twice.json": ('[{"text": "a", "text": "b"}]', ", record 1: the file is not JSON (the key 'text' appears"),
    "surrogate.json": (r'[{"text": "\ud83d x"}]', ", record 1: the file is not JSON (Unpaired"),
    "latin.json": (b"[" + b'{"text": "a"},\n' * 9 + b" " * 2**20 + b'"\xe9"]', ":10: the line has bytes that"),
    "missing.json": ('[{"text": "a"},\n {"body": "b"}]', ", record 2: the record has no key 'text'"),
    "beside.json": ('{"data": [{"text": "a"}], "test": [{"text": "b"}]}', ": 'test' lies beside the records"),
    "records.dat": ('{"body": "a"}\n{"body": "b"}', ":1: the file holds JSON Lines, but its name does not say so"),
    "excel.txt": ("Prompt\tCompletion\r\na\tb\r\n".encode("utf-16"), ":1: the file holds a table, but its name does"),
    "pandas.txt": (',"text",Source file\n0,"a\nb",c\n', ":1: the file holds a table"),
    "questions.dat": ("question;answer\na;b\nc;d", ":1: the file holds a table"),
    "titled.txt": ("Our answers\t\n\t\nprompt\tcompletion\na\tb", ":1: the file holds a table"),
    "book.xlsx": (b"PK\x03\x04\x14\x00\x00\x00", " is a spreadsheet. Save it as CSV"),
    "pointer.parquet": ("version https://git-lfs.github.com/spec/v1\noid sha256:0", " is a Git LFS pointer"),
    "a.bin": (bytes(8), " does not say how wide its tokens are"),
    "large.npy": (npy([1, 2, 257]), ": token 2 is 257, but the model has 257"),
    "floats.npy": (npy([1.0, 2.0]), " holds float64"),
    "cut.npy": (npy([1, 2, 3])[:-3], " is not an intact, uncompressed file of tokens"),
    "latin.jsonl": (GOOD.encode() + b'{"text": "\xe9"}', ":3: the line has bytes that are not UTF-8"),
    "latin.txt": (b"line\r\n" * 300_000 + b"caf\xe9", ":300001: the line has bytes that are not UTF-8"),
    "cut-utf-16.txt": ("a\nb".encode("utf-16")[:-1], " cannot be read: it is damaged or cut short"),
    "binary.txt": (b"\x89PNG\r\n\x1a\n"[1:] + bytes(9), ":3: the line has a NUL byte"),
    "cut.txt.gz": (gzip.compress(b"text" * 99)[:-9], " cannot be read: it is damaged or cut short"),
    "a.jsonl.zst": (b"\x28\xb5\x2f\xfd....", " cannot be read: it is damaged or cut short"),
    "missing.csv": (
        "\nid;body\n1;a",
        ":2: the header has no column 'text', only 'id', 'body'",
    ),
    "twice.csv": (
        "text,text\na,b",
        ":1: the header has 2 columns named 'text'",
    ),
    "long.csv": ('\ntext\n"a\nb"\nc, d', ":5: the record has 2 field(s), but the header has 1"),
    "uneven.csv": ("text,id\na, b,\nc,1", ":3: the record has 2 field(s), but the first one has 3"),
    "reordered.csv": ("id,text\n1,a\ntext,id\nb,2", ":3: a second header has the columns in another order"),
    "one-column.csv": ("text\na\ntext\nb", ":3: the line may be a second header or a text"),
    "short.csv": ("text,id\na", ":2: the record has 1 field(s)"),
    "open-quote.csv": ('text\na\n"b\nc\nd', ":3: the record is not CSV"),
    "null.parquet": (parquet(text=["a", "b", None]), ", row 3: 'text' is null"),
    "number.parquet": (parquet(text=[1]), ", row 1: 'text' is of type int"),
    "missing.parquet": (parquet(body=["a"]), ": the table has no column 'text', only 'body'"),
    "cut.parquet": (parquet(text=["a"])[:-9], " is not an intact Parquet file"),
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


@pytest.mark.parametrize("delimiter", "\t,;")
def test_a_table_in_a_txt_file_is_read_as_its_message_says(tmp_path, delimiter):
    path = write(tmp_path / "a.txt", (content := table(delimiter=delimiter)).encode("utf-16"))
    kind = "tsv" if delimiter == "\t" else "csv"
    with pytest.raises(InputError, match=f"format to {kind} to"):
        documents(path)
    assert documents(path, format=kind) == TEXTS
    assert documents(path, format="text") == documents(path, defaults="v0.1") == [content]


@pytest.mark.parametrize(
    "text",
    [
        "Text, images and sound\n\nThey all need room.\n",
        "prompt, answer = input().split()\nprint(prompt, answer)\n",
        "Dear Ann, hello\nYours, Bob\n",
        "question\tanswer\n",
        "text\nand more of it\n",
    ],
)
def test_text_that_only_looks_a_little_like_a_table_stays_text(tmp_path, text):
    assert documents(write(tmp_path / "a.txt", text)) == [text]


def test_parquet_without_pyarrow_says_what_to_install(tmp_path, monkeypatch):
    path = write(tmp_path / "a.parquet", parquet(text=["a"]))
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(InputError, match="needs the parquet extra"):
        documents(path)
