"""Mixup, against timm's own, and shards that the webdataset library wrote."""

import io

import numpy as np
import pytest
import timm.data
import timm.loss
import torch
import webdataset

from samerun import InputError
from tests.runs import assert_same_run, make_trainer, train
from tests.tasks.test_image_classifier import PLAIN, VIT, task_on, write

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")

MIXUP = {"mixup_alpha": 0.8, "cutmix_alpha": 1.0}
RUN = {"duration": "3 steps", "batch": {"size": 8, "micro": 2}}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("images")
    for split, count in ("train", 4), ("val", 3):
        files = sorted(write(root / split, a=count, b=count, c=count).glob("*/*.png"))
        (root / "tars").mkdir(exist_ok=True)
        with webdataset.ShardWriter(f"{root}/tars/{split}-%02d.tar", maxcount=3, verbose=0) as shards:
            for file in files:
                name, label = file.parent.name, "abc".index(file.parent.name)
                shards.write({"__key__": f"v1.0/{name}{file.stem}", "png": file.read_bytes(), "cls": label, "json": {}})
    return root


def on_shards(data, classes=3, **arguments):
    arguments = {"val_data": data / "tars/val-*.tar", "model_args": VIT | {"num_classes": classes}} | arguments
    return task_on(data / "tars/train-*.tar", **arguments)


@pytest.mark.parametrize("mode", ["batch", "pair", "elem"])
def test_mixup_and_its_loss_are_timms(data, mode):
    task = task_on(data, transform=PLAIN, mixup=MIXUP | {"mode": mode}, label_smoothing=0.1)
    samples = [task.train_data[index] for index in (0, 1, 5, 9)]
    theirs = timm.data.Mixup(**MIXUP, mode=mode, label_smoothing=0.1, num_classes=3)
    np.random.seed(1)
    expected = theirs(*torch.utils.data.default_collate(samples))
    np.random.seed(1)
    torch.testing.assert_close(batch := task.collate(samples), list(expected), rtol=0, atol=0)
    loss = task.criterion(logits := torch.randn(4, 3), batch[1])["loss"]
    torch.testing.assert_close(loss.total / loss.count, timm.loss.SoftTargetCrossEntropy()(logits, expected[1]))
    assert make_trainer(task, **RUN).evaluate() == make_trainer(task_on(data, transform=PLAIN), **RUN).evaluate()


@pytest.mark.parametrize(
    ("mixup", "message"),
    [
        ({"mixup_alfa": 1}, "Did you mean mixup_alpha"),
        ({"label_smoothing": 0.1}, "is task_args.label_smoothing"),
        ({"mode": "each"}, "batch, pair or elem"),
        ({"mixup_alpha": 0}, "must be above 0"),
        ({"prob": "half"}, "cannot use"),
        ({}, "one has 3. Set batch.micro to an even number"),
    ],
)
def test_bad_mixup_is_refused(data, mixup, message):
    with pytest.raises(InputError, match=message):
        train(task_on(data, mixup=mixup), duration="1 step", batch={"size": 3, "micro": 3})


def test_shards_score_as_their_folders_do(data):
    assert make_trainer(on_shards(data), **RUN).evaluate() == make_trainer(task_on(data), **RUN).evaluate()


@pytest.mark.parametrize("layout", ["fsdp=2", "pp=2"])
@pytest.mark.slow
def test_augmented_and_mixed_shards_are_the_same_run_on_two_ranks_with_workers(data, layout):
    result = train(on_shards(data, mixup=MIXUP), layout, data={"workers": 2}, **RUN)
    assert_same_run(result, train(on_shards(data, mixup=MIXUP), **RUN), 1e-12)


def test_bad_shards_are_named(data, tmp_path):
    with pytest.raises(InputError, match=r"Set task_args\.model_args\.num_classes"):
        on_shards(data, model_args=VIT)
    with pytest.raises(InputError, match="Both data and val_data take in"):
        on_shards(data, val_data=data / "tars")
    with pytest.raises(InputError, match=r"train-\d+\.tar: v1\.0/c\d\.cls has '2', which is no class from 0 to 1"):
        list(on_shards(data, classes=2).train_data)
    whole = (data / "tars/train-00.tar").read_bytes()
    with webdataset.TarWriter(unlabelled := io.BytesIO()) as shard:
        shard.write({"__key__": "a", "png": b""})
    cut_in_a_header = whole[: whole.index(b"v1.0/a1.") + 20]
    for content, message in (cut_in_a_header, "not a whole tar file"), (unlabelled.getvalue(), "a has .png, but"):
        (tmp_path / "a.tar").write_bytes(content)
        with pytest.raises(InputError, match=message):
            list(task_on(tmp_path, model_args=VIT | {"num_classes": 3}).train_data)


def test_images_are_read_and_not_the_archive_that_they_came_in(tmp_path):
    write(tmp_path / "train", a=2, b=2)
    (tmp_path / "train.tar").touch()
    assert len(task_on(tmp_path, val_share=0).train_data) == 4


def test_a_readme_in_a_class_is_passed_over_with_a_note(tmp_path, caplog):
    (write(tmp_path, a=2, b=2) / "a/README.md").write_text("Cats")
    assert len(task_on(tmp_path, val_share=0).train_data) == 4
    assert "no images: " in caplog.text and "a/README.md" in caplog.text
