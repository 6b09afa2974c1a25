"""`make_task`: its arguments, the held-out share, and packing on and off."""

import json
import random
import sysconfig
from collections import Counter
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close
from torch.utils.data import DataLoader

from samerun import InputError
from samerun.tasks.language_model import make_task
from samerun.text.files import standard_library
from tests.runs import make_trainer


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SAMERUN_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def texts():
    generator = random.Random(0)
    return ["".join(generator.choices("abcdefgé \n", k=generator.randrange(70))) for _ in range(40)]


@pytest.fixture
def data(tmp_path, texts):
    path = tmp_path / "data.jsonl"
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


def targets(rows):
    return [target for row in rows for target in row["targets"].tolist() if target != -100]


@pytest.mark.parametrize("split", ["train_data", "val_data"])
def test_packed_and_unpacked_give_the_same_loss_and_gradients(data, split):
    results, rows = [], []
    for packing in True, False:
        task = make_task(data=data, val_share=0.5, context=32, width=16, depth=2, heads=2, packing=packing)
        torch.manual_seed(0)
        model = task.model().double()
        loader = DataLoader(getattr(task, split), batch_size=16, collate_fn=task.collate)
        losses = [task.loss(model, batch) for batch in loader]
        count = sum(loss.count for loss in losses)
        mean = sum(loss.total for loss in losses) / count
        results.append((count, mean, torch.autograd.grad(mean, list(model.parameters()))))
        rows.append(len(loader.dataset))
    assert rows[0] < 0.8 * rows[1]
    assert_close(*results, atol=1e-12, rtol=0)


def test_an_unpacked_micro_batch_is_padded_to_its_longest_row(tmp_path):
    (tmp_path / "data.csv").write_text("text\nab\nc\n")
    task = make_task(data=tmp_path / "data.csv", val_share=0, context=32, packing=False)
    assert {name: rows.tolist() for name, rows in task.collate(list(task.train_data)).items()} == {
        "tokens": [[256, 97, 98], [256, 99, 0]],
        "targets": [[97, 98, 256], [99, 256, -100]],
    }
    assert task.val_data is None


@pytest.mark.parametrize("packing", [True, False])
def test_a_duration_in_tokens_counts_no_padding(data, texts, packing):
    tokens = sum(len(text.encode()) + 1 for text in texts)
    task = make_task(data=data, val_share=0, context=128, packing=packing, width=8, depth=1, heads=1)
    settings = {"duration": f"{tokens - 1} tokens", "batch": {"size": 1}}
    assert sum(1 for _ in make_trainer(task, **settings).steps()) == len(task.train_data)
    assert len(targets(task.train_data)) == tokens


def test_a_mixtures_tokens_count_by_its_shares(tmp_path):
    (tmp_path / "a.csv").write_text("text\na\nabc\n")
    (tmp_path / "b.csv").write_text("text\nabcdef\n")
    data = {tmp_path / "a.csv": 3, tmp_path / "b.csv": 1}
    assert make_task(data=data, val_share=0, context=32, packing=False).tokens_per_sample == (3 * 3 + 7) / 4


@pytest.mark.parametrize("share", [None, 0.25, 0.999])
def test_each_byte_is_trained_on_or_held_out(data, texts, share):
    task = make_task(data=data, val_share=share, context=16)
    train, val = targets(task.train_data), targets(task.val_data)
    assert train and val
    assert Counter(train + val) == Counter([*"".join(texts).encode(), *[256] * len(texts)])


def test_with_val_data_nothing_is_held_out(tmp_path):
    (tmp_path / "train.txt").write_text("train")
    (tmp_path / "val.txt").write_text("val")
    task = make_task(data=tmp_path / "train.txt", val_data=[tmp_path / "val.txt"], context=4)
    assert (targets(task.train_data), targets(task.val_data)) == ([*b"train", 256], [*b"val", 256])


def test_a_folder_that_takes_in_the_validation_file_is_refused(tmp_path, data):
    (tmp_path / "val.jsonl").write_text('{"text": "val"}')
    with pytest.raises(InputError, match=r"Both data and val_data take in .*val\.jsonl"):
        make_task(data=tmp_path, val_data=tmp_path / "val.jsonl", context=4)


def test_without_data_it_is_the_standard_library():
    root = Path(sysconfig.get_path("stdlib"))
    files = [path.relative_to(root) for path in standard_library()]
    assert files == sorted(files)
    assert {Path("argparse.py"), Path("json/decoder.py")} <= set(files)
    assert not {"site-packages", "test", "tests"} & {part for path in files for part in path.parts}
    task = make_task(context=256)
    assert 10_000 < len(targets(task.val_data)) < 500_000
    assert bytes(task.train_data[0]["targets"].tolist()) in (root / files[0]).read_bytes()


@pytest.mark.parametrize(
    ("arguments", "setting", "message"),
    [
        ({"context": 0}, "context", "context is 0"),
        ({"depth": 0}, "depth", "depth is 0"),
        ({"heads": -1}, "heads", "heads is -1"),
        ({"width": 100}, "width", "multiple of 8, such as 104"),
        ({"dropout": 1}, "dropout", "dropout is 1"),
        ({"dropout": float("nan")}, "dropout", "dropout is nan"),
        ({"val_share": 1}, "val_share", "val_share is 1"),
        ({"val_share": 0.1, "val_data": "short.txt"}, "val_share", "Remove one of them"),
        ({"data": []}, "data", "empty list"),
        ({"data": "shrot.txt"}, "data", "does not exist. Did you mean short.txt?"),
        ({"val_data": "*.csv"}, "val_data", "No files are found"),
        ({}, "data", "set val_share to 0"),
    ],
)
def test_a_bad_argument_is_named_with_its_remedy(tmp_path, monkeypatch, arguments, setting, message):
    monkeypatch.chdir(tmp_path)
    Path("short.txt").write_text("short")
    with pytest.raises(InputError) as caught:
        make_task(**{"data": "short.txt", "context": 8} | arguments)
    assert caught.value.setting == f"task_args.{setting}"
    assert message in str(caught.value)
