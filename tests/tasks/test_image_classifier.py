import json
import shutil
import zlib

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import save_file
from torch.nn import functional
from torchvision.datasets import ImageFolder

from samerun import InputError
from samerun.cli.train import train_from
from samerun.config.files import ConfigSource
from samerun.tasks.image_classifier import folders, make_task
from tests import toys
from tests.runs import assert_same_run, assert_weights, logged, make_trainer, train

VIT = {"patch_size": 4, "embed_dim": 8, "depth": 2, "num_heads": 2}
PLAIN = {"no_aug": True, "crop_pct": 1.0, "mean": [0, 0, 0], "std": [1, 1, 1]}


def write(folder, **counts):
    generator = np.random.default_rng(zlib.crc32(folder.name.encode()))
    for name, count in counts.items():
        (folder / name).mkdir(parents=True)
        for number in range(count):
            Image.fromarray(generator.integers(256, size=(8, 8, 3), dtype=np.uint8)).save(
                folder / name / f"{number}.png"
            )
    return folder


def task_on(data, **arguments):
    return make_task(data=data, **{"model": "vit_tiny_patch16_224", "model_args": VIT, "image_size": 8} | arguments)


def names(dataset):
    return {"/".join(path.split("/")[-2:]) for path, _ in dataset.samples}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("images")
    write(root / "train", **dict.fromkeys("abcdefg", 3))
    write(root / "val", **dict.fromkeys("abcdefg", 2))
    return root


def test_training_and_scores_are_those_of_a_plain_loop(data):
    task = task_on(data, transform=PLAIN, label_smoothing=0.1)
    optimizer = {"name": "momentum", "lr": 0.1, "momentum": 0.9}
    result = train(task, duration="3 steps", data={"shuffle": False}, optimizer=optimizer)

    def tensor(image):
        return torch.tensor(np.array(image)).permute(2, 0, 1) / 255

    model = toys.seeded(lambda: timm.create_model("vit_tiny_patch16_224", num_classes=7, img_size=8, **VIT))
    sgd = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for images, labels in toys.whole_batches(ImageFolder(data / "train", tensor), 12, 3):
        sgd.zero_grad()
        functional.cross_entropy(model(images), labels, label_smoothing=0.1).backward()
        sgd.step()
    assert_weights(result.weights, model.state_dict(), 1e-12)

    ((images, labels),) = toys.whole_batches(ImageFolder(data / "val", tensor), 14, 1)
    logits = model.eval()(images).detach()
    top1, top5 = (percent.item() / 100 for percent in timm.utils.accuracy(logits, labels, (1, 5)))
    assert 0 < top1 < top5 < 1
    assert result.lines[-1]["val/loss"] == pytest.approx(functional.cross_entropy(logits, labels).item(), abs=1e-12)
    assert (result.lines[-1]["val/top1"], result.lines[-1]["val/top5"]) == pytest.approx((top1, top5))


@pytest.mark.parametrize("layout", ["ddp=2", "pp=2"])
@pytest.mark.slow
def test_augmented_training_is_the_same_on_two_ranks_and_with_workers(data, layout):
    transform = {"auto_augment": "rand-m9", "re_prob": 0.5}
    task = task_on(data, transform=transform, model_args=VIT | {"drop_path_rate": 0.3, "in_chans": 1})
    settings = {"duration": "3 steps", "optimizer": {"name": "sgd", "lr": 0.1, "layer_decay": 0.5}}
    assert_same_run(train(task, layout, **settings), train(task, data={"workers": 1}, **settings), 1e-12)


def test_the_loss_reads_no_value(data):
    logits, labels = torch.empty(4, 3, device="meta"), torch.empty(4, dtype=torch.long, device="meta")
    terms = task_on(data).criterion(logits, labels)
    assert {name: (term.total.device.type, term.count) for name, term in terms.items()} == dict.fromkeys(
        ["loss", "top1", "top5"], ("meta", 4)
    )


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("vit_tiny_patch16_224", {"pos_drop_rate": 0.2, "drop_path_rate": 0.2, "drop_rate": 0.2}),
        ("vit_tiny_patch16_224", {"reg_tokens": 2, "no_embed_class": True, "global_pool": "avg", "pre_norm": True}),
        ("vit_tiny_patch16_224", {"class_token": False, "global_pool": "map", "dynamic_img_size": True}),
        ("deit_tiny_distilled_patch16_224", {}),
    ],
)
def test_a_transformers_layers_compute_its_loss_with_its_own_parameters(data, name, arguments):
    task = task_on(data, model=name, model_args=VIT | arguments, label_smoothing=0.1)
    model, (batch,) = toys.seeded(task.model), toys.whole_batches(task.train_data, 6, 1)
    layers, parameters, hidden = task.layers(model), list(model.parameters()), None
    assert len(layers) == len(model.blocks) + 2
    assert sorted(id(p) for layer in layers for p in layer.parameters()) == sorted(map(id, parameters))

    torch.manual_seed(1)
    for layer in layers:
        hidden = layer(hidden, batch)
    torch.manual_seed(1)
    expected = functional.cross_entropy(model(batch[0]), batch[1], label_smoothing=0.1, reduction="sum")
    assert list(hidden) == ["loss", "top1", "top5"]
    assert torch.equal(hidden["loss"].total, expected)
    gradients = (torch.autograd.grad(total, parameters) for total in (hidden["loss"].total, expected))
    torch.testing.assert_close(*gradients, atol=0, rtol=0)


def test_a_convolutional_model_gets_timms_own_evaluation_transform(data):
    before = torch.get_rng_state()
    task = make_task(data=data, model="timm/test_resnet.r160_in1k", pretrained=False)
    assert torch.equal(torch.get_rng_state(), before)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(task.model()))
    assert torch.equal(task.val_data[3][0], ImageFolder(data / "val", transform)[3][0])
    assert task.layers is None


def test_pretrained_weights_come_from_a_folder_with_a_new_head(data, tmp_path):
    source = timm.create_model("test_resnet")
    config = {"architecture": "test_resnet", "num_classes": 1000, "pretrained_cfg": source.pretrained_cfg}
    (tmp_path / "config.json").write_text(json.dumps(config))
    task = make_task(data=data, model=str(tmp_path))
    with pytest.raises(InputError, match=r"pretrained weights of .* cannot be loaded"):
        task.model()
    make_task(data=data, model=str(tmp_path), pretrained=False).model()
    save_file(source.state_dict(), tmp_path / "model.safetensors")
    model = task.model()
    assert torch.equal(model.layer1[0].conv1.weight, source.layer1[0].conv1.weight)
    assert model.fc.out_features == 7


@pytest.mark.parametrize(
    ("name", "arguments", "is_pretrained"),
    [
        ("test_resnet", {}, False),
        ("test_resnet", {"pretrained": True}, True),
        ("test_resnet.r160_in1k", {}, True),
        ("timm/test_resnet.r160_in1k", {}, True),
        ("timm/test_resnet.r160_in1k", {"defaults": "v0.1"}, False),
        ("test_resnet.r160_in1k", {"pretrained": False}, False),
        ("resnet200.untrained", {}, False),
    ],
)
def test_a_name_that_names_weights_starts_from_them(data, name, arguments, is_pretrained):
    assert make_task(data=data, model=name, **arguments).model.__self__.pretrained is is_pretrained


@pytest.mark.pretrained
@pytest.mark.parametrize("name", ["timm/resnet18.a1_in1k", "hf-hub:timm/resnet18.a1_in1k"])
def test_a_hub_name_alone_gives_the_published_weights(data, name):
    published = timm.create_model("resnet18.a1_in1k", pretrained=True)
    assert torch.equal(make_task(data=data, model=name).model().conv1.weight, published.conv1.weight)


@pytest.mark.parametrize(
    ("flips", "kinds"), [({"hflip": 0}, 1), ({"hflip": False}, 1), ({"hflip": "no"}, 1), ({"no_aug": "no"}, 2), ({}, 2)]
)
def test_flips_can_be_turned_off(data, flips, kinds):
    images = task_on(data, transform={"scale": [1, 1], "ratio": [1, 1], "color_jitter": None} | flips).train_data
    torch.manual_seed(0)
    assert len({images[0][0].numpy().tobytes() for _ in range(20)}) == kinds


def test_every_kind_of_image_looks_as_in_a_viewer(tmp_path):
    grey = np.zeros((8, 8), np.uint8)
    grey[:4], grey[:, :2] = 255, 102
    picture, exif = Image.fromarray(grey), Image.Exif()
    exif[0x0112] = 6  # to be turned clockwise
    clear = np.stack([*[grey * (grey != 255)] * 3, (grey != 255) * np.uint8(255)], axis=2)
    palette = picture.convert("P")
    palette.putpalette([level % 255 for level in range(256) for _ in range(3)])
    files = {
        "grey.PNG": (picture, {}),
        "rgb.JPEG": (picture.convert("RGB"), {"quality": 100}),
        "cmyk.jpg": (picture.convert("CMYK"), {"quality": 100}),
        "turned.JPG": (picture.rotate(90), {"quality": 100, "exif": exif}),
        "turned.tiff": (picture.rotate(90), {"exif": exif}),
        "palette.gif": (picture.convert("P"), {}),
        "clear palette.png": (palette, {"transparency": 255}),
        "rgba.png": (Image.fromarray(clear), {}),
        "la.png": (Image.fromarray(clear[..., 2:]), {}),
        "deep.png": (Image.fromarray(grey * np.uint16(257)), {}),
        "deep.tif": (Image.fromarray((grey * np.uint16(257)).astype(">u2")), {}),
        "deep.pgm": (Image.fromarray(grey * np.int32(257)), {}),
        "float.tif": (Image.fromarray(grey / np.float32(255)), {}),
        "lossless.webp": (picture, {"lossless": True}),
        "no ending": (picture, {"format": "BMP"}),
    }
    write(tmp_path, a=0, b=1)
    for name, (image, options) in files.items():
        image.save(tmp_path / "a" / name, **options)
    images = task_on(tmp_path, val_share=0, transform=PLAIN).train_data
    assert len(images) == len(files) + 1
    for index, (path, _) in enumerate(images.samples[:-1]):
        tolerance = 2 if path.lower().endswith(("jpg", "jpeg")) else 0
        assert ((images[index][0] * 255).round() - torch.tensor(grey)).abs().max() <= tolerance, path


def test_litter_is_passed_over_and_nested_folders_and_links_are_read(tmp_path, caplog):
    write(tmp_path, a=2, b=1, __MACOSX=1, **{".cache": 1, "b/more": 1})
    for name in (".DS_Store", "a/Thumbs.db", "a/._0.png", "b/desktop.ini", "LICENSE"):
        (tmp_path / name).write_text("x")
    (tmp_path / "b/up").symlink_to(tmp_path)
    (tmp_path / "b/link.png").symlink_to(tmp_path / "a/0.png")
    task = task_on(tmp_path, val_share=0)
    assert names(task.train_data) == {"a/0.png", "a/1.png", "b/0.png", "b/link.png", "more/0.png"}
    assert (task.train_data.classes, task.val_data) == (["a", "b"], None)
    assert "LICENSE" in caplog.text


def test_files_that_are_no_images_are_named_before_training(tmp_path, monkeypatch):
    write(tmp_path, a=2, b=2)
    (tmp_path / "a/empty.jpg").touch()
    (tmp_path / "a/gone.png").symlink_to(tmp_path / "absent")
    (tmp_path / "b/movie.mp4").write_text("x")
    with pytest.raises(InputError, match=r"a/empty.jpg, .*a/gone.png, .*b/movie.mp4"):
        task_on(tmp_path)
    monkeypatch.setattr(folders, "_MOST_FILES_TO_OPEN", 3)
    with pytest.raises(InputError, match=r"read: \S*b/movie.mp4"):
        task_on(tmp_path)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_truncated_image_is_named_when_it_is_read(tmp_path, workers):
    path = write(tmp_path, a=2, b=2) / "b/1.png"
    path.write_bytes(path.read_bytes()[:100])
    trainer = make_trainer(task_on(tmp_path, val_share=0), data={"workers": workers})
    with pytest.raises(InputError, match=r"^\S*b/1.png cannot be read: image file is truncated"):
        trainer.fit()


def test_validation_labels_go_by_name(tmp_path):
    write(tmp_path / "Train", **{"ant": 1, "bee": 1, "caf\u00e9": 1})
    write(tmp_path / "validation", **{"cafe\u0301": 1})
    write(tmp_path / "test", bee=1)
    assert [label for _, label in task_on(tmp_path).val_data] == [2]
    assert [label for _, label in task_on(tmp_path, val_data=tmp_path / "test").val_data] == [1]


@pytest.mark.parametrize(
    ("counts", "message"),
    [
        ({"train/cat": 1, "train/dog": 1, "val/cats": 1}, r"lacks: cats. Did you mean cat\?"),
        ({"train/cat": 1, "train/dog": 1, "eval/cat": 1}, "unclear what to evaluate on"),
        ({"train/cat": 1, "train/dog": 1, "val": 1}, "in no class: 0.png"),
        ({"train/cat": 1, "train/dog": 1, "val": 0}, "val has no images"),
        ({"train": 2, "val": 2}, "only the folders train, val"),
        ({"Training/cat": 1, "Training/dog": 1, "Testing/cat": 1}, "Training, Testing, which look like splits"),
        ({"seg_train/cat": 1, "seg_train/dog": 1, "seg_test": 1, "seg_pred": 1}, "look like splits"),
        ({"cat": 2, "dog": 2, "test/cat": 1}, "test, which look like splits"),
        ({"cat/train": 2, "cat/test": 1, "dog/train": 2}, "cat has the folders test, train"),
        ({"cat": 2}, "only the folder cat"),
        ({"cat": 2, "dog": 0}, "without images: dog"),
        ({"cat": 1, "dog": 1}, "Set val_share to 0"),
        ({}, "No such file"),
    ],
)
def test_folders_that_make_no_sense_are_refused(tmp_path, counts, message):
    with pytest.raises(InputError, match=message):
        task_on(write(tmp_path / "data", **counts))


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("model", "resnet_18", "Did you mean resnet18"),
        ("model", "vit_tiny_patch16_224.nope", "Invalid pretrained tag"),
        ("model_args", {"dept": 2}, "dept"),
        ("model_args", {"num_classes": 2}, "follows from the folders"),
        ("model_args", {"in_chans": 4}, "1 for grey"),
        ("val_overlap", "ignore", "refuse, drop or keep"),
        ("white_level", 0, "from 1 to 65,535"),
        ("image_size", 0, "whole number"),
        ("label_smoothing", 1.0, "below 1"),
        ("val_share", 1.0, "below 1"),
        ("val_share", 0.2, "nothing is held out"),
        ("transform", {"flip": 0}, "Did you mean .flip"),
        ("transform", {"hflip": True}, "chance from 0 to 1"),
        ("transform", {"no_aug": True, "hflip": 0.5}, "no effect"),
        ("transform", {"auto_augment": "best"}, "timm says"),
        ("transform", {"mean": [0, 0]}, "timm says"),
    ],
)
def test_bad_arguments_are_refused_by_name(data, key, value, message):
    with pytest.raises(InputError, match=message) as caught:
        task_on(data, **{key: value})
    assert caught.value.setting.startswith(f"task_args.{key}")


def test_an_installed_package_registers_a_task_by_name(data, tmp_path, monkeypatch):
    info = tmp_path / "site/zoo-1.0.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: zoo\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[samerun.tasks]\nzoo-animals = zoo_tasks:animals\n")
    (info.parent / "zoo_tasks.py").write_text(
        "from pathlib import Path\nfrom tests.tasks.test_image_classifier import task_on\n"
        "def animals(photos: Path):\n    return task_on(photos)\n"
    )
    shutil.copytree(data, tmp_path / "photos")
    config = tmp_path / "zoo.yaml"
    config.write_text("task: zoo-animals\ntask_args: {photos: photos}\nduration: 1 step\nbatch: {size: 4}\n")
    with pytest.raises(InputError, match="no known task"):
        train_from(ConfigSource(config))
    monkeypatch.syspath_prepend(info.parent)
    train_from(ConfigSource(config))
    assert "val/top5" in logged(tmp_path / "runs/zoo")[-1]
