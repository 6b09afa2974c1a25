"""What images hold decides their side of the split, their scale and their set's fingerprint."""

import io
import logging
import os
import resource
import shutil
import struct
import tarfile
import zlib
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, TiffImagePlugin

from samerun import InputError
from samerun.tasks.image_classifier import contents, tars
from samerun.tasks.image_classifier.images import Decoder
from tests.runs import make_trainer, train
from tests.tasks.test_image_classifier import PLAIN, VIT, names, task_on, write

RAMP = np.arange(64).reshape(8, 8) / 63


@pytest.fixture(autouse=True)
def no_warning(caplog):
    yield
    assert not [record.message for record in caplog.get_records("call") if record.levelno >= logging.WARNING]


def pack(shard, files):
    """A shard of images in the class folders a and b."""
    shard.parent.mkdir(exist_ok=True)
    with tarfile.open(shard, "w:gz" if shard.suffix == ".tgz" else "w") as archive:
        for number, file in enumerate(files):
            for ending, content in ("png", file.read_bytes()), ("cls", b"%d" % "ab".index(file.parent.name)):
                member = tarfile.TarInfo(f"{number}.{ending}")
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))


def files_in(folder):
    return sorted(folder.glob("*/*.png"))


def on_shards(data, **arguments):
    return task_on(data, model_args=VIT | {"num_classes": 2}, **arguments)


@pytest.fixture(params=["folders", "shards"])
def task_of(request, tmp_path):
    """Makes a task of class folders: as they are, or packed in a shard each."""

    def packed(folder):
        pack(shard := tmp_path / "shards" / f"{folder.name}.tar", files_in(folder))
        return shard

    def make(data, val_data=None, **arguments):
        if request.param == "folders":
            return task_on(data, val_data=val_data, **arguments)
        return on_shards(packed(data), val_data=val_data and packed(val_data), **arguments)

    return make


def bytes_in(dataset):
    if hasattr(dataset, "samples"):
        return [Path(path).read_bytes() for path, _ in dataset.samples]
    return [sample.content for sample in dataset]


def levels(task, dataset):
    """Each image as the model gets it, from 0 to 255."""
    samples = [dataset[index] for index in range(len(dataset))] if hasattr(dataset, "samples") else list(dataset)
    return ((task.collate or torch.utils.data.default_collate)(samples)[0] * 255).round().numpy()


def test_copies_fall_on_one_side_and_removing_files_moves_no_other(tmp_path, task_of):
    files = files_in(write(tmp_path / "data", a=30, b=30))
    for number, file in enumerate(files):  # some under the other label
        shutil.copy(file, tmp_path / "data" / "ab"[number % 2] / f"copy {number}.png")
    task = task_of(tmp_path / "data", val_share=0.25)
    trained, held = bytes_in(task.train_data), bytes_in(task.val_data)
    assert len(trained + held) == 120 and 16 <= len(held) <= 44
    assert not set(trained) & set(held)

    for file in files_in(tmp_path / "data")[::2]:
        file.unlink()
    for file in files_in(tmp_path / "data"):
        file.rename(file.with_stem(f"renamed {file.stem}"))
    task = task_of(tmp_path / "data", val_share=0.25)
    assert set(bytes_in(task.train_data)) < set(trained) and set(bytes_in(task.val_data)) <= set(held)


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 40), st.integers(0, 3)), min_size=1), st.floats(0.01, 0.99))
def test_each_class_keeps_an_image_to_train_on_and_one_image_is_held_out(images, share):
    rows = np.array([(contents.content_hash(bytes(n)), label, 0) for n, label in images], contents._ROW)
    try:
        is_held = np.isin(rows["hash"], contents.held_out(rows, share))
    except InputError:
        assert len(set(rows["hash"])) <= len(set(rows["label"]))
    else:
        assert is_held.any() and set(rows["label"][~is_held]) == set(rows["label"])


def test_the_split_is_the_same_wherever_the_folder_lies(tmp_path, monkeypatch):
    task = task_on(write(tmp_path / "here", rare=2, single=1, train=20), val_share=0.2)
    assert task.train_data.classes == task.val_data.classes == ["rare", "single", "train"]
    monkeypatch.chdir(shutil.copytree(tmp_path / "here", tmp_path / "there/train"))
    for path in (".", "..", tmp_path / "there"):
        val_data = task_on(path, val_share=0.2).val_data
        assert names(val_data) == names(task.val_data)
        assert val_data.samerun_fingerprint == task.val_data.samerun_fingerprint


def test_a_share_of_shards_trains_and_scores_as_that_of_their_folders(tmp_path):
    pack(tmp_path / "tars/all.tgz", files_in(write(tmp_path / "data", a=10, b=10)))
    tasks = on_shards(tmp_path / "tars", val_share=0.3), task_on(tmp_path / "data", val_share=0.3)
    assert make_trainer(tasks[0]).evaluate() == make_trainer(tasks[1]).evaluate()
    assert "val/top1" in train(tasks[0], duration="1 step").lines[-1]
    assert on_shards(tmp_path / "tars").val_data is None


def test_repeats_of_training_images_are_counted_and_each_way_on_works(tmp_path, task_of):
    data, val = write(tmp_path / "data", a=3, b=3), write(tmp_path / "other", a=2, b=1)
    own = bytes_in(task_of(data, val).val_data)
    for name in "0.png", "1.png":
        shutil.copy(data / "a" / name, val / "b" / f"copy-{name}")
    with pytest.raises(InputError, match=r"2 of the 5 validation images are copies.* See \S*other"):
        task_of(data, val)
    assert bytes_in(task_of(data, val, val_overlap="drop").val_data) == own
    for arguments in {"val_overlap": "keep"}, {"defaults": "v0.1"}:
        assert len(bytes_in(task_of(data, val, **arguments).val_data)) == 5
    with pytest.raises(InputError, match=r"6 of the 6 (.|\n)*Give other images, or set task_args.val_overlap to keep"):
        task_of(data, data, val_overlap="drop")
    assert len(bytes_in(task_of(data, data, val_overlap="keep").val_data)) == 6


@pytest.mark.parametrize("pattern", ["{}", "set-{}-00.tar", "{}/00.tar"])
def test_train_validation_and_test_are_used_as_named(tmp_path, pattern):
    images = {name: files_in(write(tmp_path / "images" / name, a=2, b=2)) for name in ("train", "validation", "test")}
    if pattern == "{}":
        task = task_on(tmp_path / "images")
    else:
        (tmp_path / "tars").mkdir()
        for name, files in images.items():
            pack(tmp_path / "tars" / pattern.format(name), files)
        task = on_shards(tmp_path / ("tars/*/*.tar" if "/" in pattern else "tars"))
    assert bytes_in(task.train_data) == [file.read_bytes() for file in images["train"]]
    assert bytes_in(task.val_data) == [file.read_bytes() for file in images["validation"]]


def test_splits_that_are_unclear_are_refused_until_they_are_named(tmp_path):
    for name in "part", "test":
        pack(tmp_path / f"tars/{name}-0.tar", files_in(write(tmp_path / name, a=1, b=1)))
    with pytest.raises(InputError, match=r"different splits, such as \S*part-0.tar, \S*test-0.tar"):
        on_shards(tmp_path / "tars")
    assert len(on_shards(tmp_path / "tars", defaults="v0.1").train_data.shards) == 2
    assert len(on_shards(tmp_path / "tars/part-*", val_data=tmp_path / "tars/test-*").train_data.shards) == 1

    folders = [write(tmp_path / "set" / name, a=1, b=1) for name in ("Training", "Testing")]
    with pytest.raises(InputError, match="look like splits"):
        task_on(tmp_path / "set")
    assert task_on(folders[0], val_data=folders[1]).train_data.classes == ["a", "b"]


def test_classes_may_have_the_word_of_a_split_in_their_names(tmp_path):
    write(tmp_path, **{"bullet train/images": 2, "test tube/images": 2, "cat/images": 2})
    assert task_on(tmp_path).train_data.classes == ["bullet train", "cat", "test tube"]


def test_the_fingerprint_is_of_pixels_and_labels_also_through_the_cache(tmp_path, task_of, monkeypatch):
    monkeypatch.setattr("samerun.data.cache._SETTLED_NS", 0)
    data, val = write(tmp_path / "data", a=2, b=2), write(tmp_path / "other", a=2, b=2)

    def fingerprints():
        task = task_of(data, val)
        assert len(task.train_data.classes) == len(task.val_data.classes) == 2
        return task.train_data.samerun_fingerprint, task.val_data.samerun_fingerprint

    seen = [fingerprints(), fingerprints()]
    (data / "a/1.png").rename(data / "b/-1.png")  # the same order, with another label
    seen.append(fingerprints())
    before = (val / "a/0.png").stat()
    (val / "a/0.png").write_bytes((write(tmp_path / "new", a=1) / "a/0.png").read_bytes())
    os.utime(val / "a/0.png", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert (val / "a/0.png").stat().st_size == before.st_size
    seen.append(fingerprints())
    assert [[pair[side] == seen[0][side] for pair in seen] for side in (0, 1)] == [[1, 1, 0, 0], [1, 1, 1, 0]]


def test_a_second_start_hashes_no_image_and_needs_no_cache(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("samerun.data.cache._SETTLED_NS", 0)
    first = task_on(write(tmp_path / "data", a=5, b=5)).train_data.samerun_fingerprint
    with monkeypatch.context() as patched:
        patched.setattr(contents, "content_hash", None)
        assert task_on(tmp_path / "data").train_data.samerun_fingerprint == first
    monkeypatch.setenv("SAMERUN_CACHE", str(tmp_path / "data/a/0.png"))
    contents._warn_of_no_cache.cache_clear()
    assert task_on(tmp_path / "data").train_data.samerun_fingerprint == first
    assert "every start reads all images" in caplog.text
    caplog.clear()


def test_old_defaults_give_the_split_and_the_fingerprints_of_that_release(tmp_path):
    for name in "ab":
        (tmp_path / name).mkdir()
        for number in range(8):
            (tmp_path / name / f"{number}.pgm").write_bytes(b"P5 1 1 255 " + bytes([number]))
    task = task_on(tmp_path, val_share=0.25, defaults="v0.1")
    # These are what e37267a gave.
    assert names(task.val_data) == {"a/6.pgm", "a/1.pgm", "b/2.pgm", "b/3.pgm"}
    assert task.train_data.samerun_fingerprint == "images 40e93f38c709"
    pack(tmp_path / "one.tar", [])
    assert (
        on_shards(tmp_path / "one.tar", defaults="v0.1").train_data.samerun_fingerprint
        == "1 shards c667d80d1ead, buffer 128"
    )


def save_deep(path, values):
    """Pillow writes 16 bits only for grey, so colour is written by hand."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if values.ndim == 2:
        Image.fromarray(values.round().astype(np.uint16)).save(path)
        return
    rows = b"".join(b"\0" + row.round().astype(">u2").tobytes() for row in values)
    chunks = b"IHDR" + struct.pack(">2I5B", 8, 8, 16, 2, 0, 0, 0), b"IDAT" + zlib.compress(rows), b"IEND"
    framed = (struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks)
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(framed))


@pytest.mark.parametrize("picture", [RAMP, np.stack([RAMP, RAMP.T, 1 - RAMP], 2)], ids=["grey", "colour"])
@pytest.mark.parametrize("white", [255, 4095, 65535])
def test_sixteen_bit_images_share_the_scale_of_their_set(tmp_path, task_of, picture, white):
    brightness = {"data/a/0.png": 0.9, "data/b/0.png": 0.1, "other/a/0.png": 0.2}
    for name, share in brightness.items():
        save_deep(tmp_path / name, picture * share * white)
    task = task_of(tmp_path / "data", tmp_path / "other", transform=PLAIN)
    images = [*levels(task, task.train_data), *levels(task, task.val_data)]
    for image, share in zip(images, brightness.values(), strict=True):
        assert abs(image.transpose(1, 2, 0) - np.atleast_3d(picture) * share * 255).max() <= 1


@pytest.mark.parametrize(("bright", "message"), [("data/b/1.png", "Half of the"), ("other/a/1.png", "a validation")])
def test_images_on_different_scales_are_refused_until_white_is_named(tmp_path, bright, message):
    for number, name in enumerate(["data/a/0.png", "data/b/0.png", "other/a/0.png"]):
        save_deep(tmp_path / name, RAMP * (4095 - number))
    save_deep(tmp_path / bright, RAMP * 65535)
    arguments = {"data": tmp_path / "data", "val_data": tmp_path / "other", "transform": PLAIN}
    with pytest.raises(InputError, match=f"{message}.* 65,535(.|\n)*Set task_args.white_level"):
        task_on(**arguments)
    for more, top in ({"white_level": 4095}, 255), ({"defaults": "v0.1"}, 4095 / 257):
        task = task_on(**arguments, **more)
        assert abs(levels(task, task.train_data)[0] - RAMP * top).max() <= 0.51


@pytest.mark.parametrize(
    ("inks", "defaults", "background"),
    [((255, 255), "v0.2", 0), ((0, 0), "v0.2", 255), ((0, 255), "v0.2", 128), ((255, 255), "v0.1", 255)],
)
def test_a_drawing_is_laid_on_a_background_that_shows_it(tmp_path, inks, defaults, background):
    drawing, expected = np.full((8, 8, 4), (255, 255, 255, 0), np.uint8), np.full((8, 8), background)
    for row, ink in zip((2, 5), inks, strict=True):
        drawing[row], expected[row] = (ink, ink, ink, 255), ink
    Image.fromarray(drawing).save(write(tmp_path, a=0, b=1) / "a/0.png")
    task = task_on(tmp_path, val_share=0, transform=PLAIN, defaults=defaults)
    assert (levels(task, task.train_data)[0] == expected).all()


@pytest.mark.parametrize(
    "field", [(0x11A, 2, 3, b"72"), (0x11A, 5, 1, b"\x26"), (0x128, 7, 1, b"\2")], ids=["text", "0/0", "bytes"]
)
def test_a_photo_with_an_odd_exif_field_is_upright(tmp_path, field):
    entries = b"".join(struct.pack("<HHI4s", *entry) for entry in [(0x112, 3, 1, b"\6"), field])
    exif = b"Exif\0\0II*\0\x08\0\0\0\2\0" + entries + bytes(12)
    path = write(tmp_path, a=0, b=1) / "a/0.jpg"
    Image.fromarray((RAMP * 255).astype(np.uint8)).save(path, exif=exif)
    task = task_on(tmp_path, val_share=0, transform=PLAIN)
    with Image.open(path) as stored:
        assert (levels(task, task.train_data)[0] == np.rot90(np.asarray(stored), -1)).all()


def test_an_uncompressed_tiff_that_is_not_square_is_turned_whole(tmp_path):
    pixels, exif = np.arange(6, dtype=np.uint8).reshape(2, 3), Image.Exif()
    exif[0x112] = 6
    Image.fromarray(pixels).save(tmp_path / "a.tif", exif=exif)
    assert np.array_equal(Decoder("L").read(str(tmp_path / "a.tif")), np.rot90(pixels, -1))


def test_sixteen_bit_colours_in_separate_planes_are_refused():
    # One pixel: its size, bits, colour model, the planes' offsets, their count, sizes and arrangement.
    tags = {256: [1], 257: [1], 258: [16] * 3, 262: [2], 273: [0, 2, 4], 277: [3], 279: [2] * 3, 284: [2]}
    directory = TiffImagePlugin.ImageFileDirectory_v2()
    directory.update({tag: tuple(values) for tag, values in tags.items()})
    directory.save(file := io.BytesIO())
    with pytest.raises(InputError, match="separate planes"):
        Decoder("RGB").read("a.tif", content=file.getvalue() + bytes(6))


@contextmanager
def open_files_limited_to(count):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (count, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_more_lanes_than_files_may_be_open(tmp_path, monkeypatch):
    monkeypatch.setattr(tars, "_BUFFER", 1)
    limit = max(map(int, os.listdir("/dev/fd"))) + 32  # noqa: PTH208
    # More samples than a lane's buffer, so that each lane stops partway through its shard.
    pack(tmp_path / "tars/0.tar", files_in(write(tmp_path / "data", a=1, b=1)) * 3)
    for number in range(1, lanes := limit + 8):
        (tmp_path / f"tars/{number}.tar").symlink_to("0.tar")
    with open_files_limited_to(limit):
        result = train(on_shards(tmp_path / "tars"), duration="1 step", batch={"size": lanes, "micro": lanes})
    assert np.isfinite(result.lines[-1]["loss"])


def test_a_system_error_is_not_told_as_damage(tmp_path, task_of):
    task = task_of(write(tmp_path / "data", a=1, b=1), val_share=0)
    with pytest.raises(InputError, match=r"^The system cannot read \S+: Too many open files\.$"):  # noqa: SIM117
        with open_files_limited_to(0):
            next(iter(task.train_data))
