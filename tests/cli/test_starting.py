"""`samerun init`, the words of other trainers, and `samerun eval` on other data."""

import json
import re

import pytest
from PIL import Image
from ruamel.yaml import YAML

import samerun
from samerun.cli.evaluate import evaluate
from samerun.cli.init import init
from samerun.cli.train import train_from
from samerun.config import FileConfig, words
from samerun.config.files import ConfigSource
from tests import toys
from tests.commands import Command, output_of
from tests.runs import logged, make_trainer

LEAST = {"task": "x", "duration": "1 step", "batch": {"size": 64, "micro": 8}}


def test_the_custom_task_learns_and_nothing_is_overwritten(tmp_path):
    init("custom", config := tmp_path / "new: folder" / "my run #1.yaml")
    train_from(ConfigSource(config))
    assert logged(config.parent / "runs" / config.stem)[-1]["val/accuracy"] > 0.95
    config.unlink()
    with pytest.raises(samerun.InputError, match=r"_task\.py exists, so nothing was written"):
        init("custom", config)
    assert not config.exists()
    with pytest.raises(samerun.InputError, match="task: language-model"):
        init("sft")


def test_the_image_classifier_trains(tmp_path):
    for number in range(20):
        (folder := tmp_path / "images" / str(number % 2)).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (9, 9), (200 * (number % 2), number, 0)).save(folder / f"{number}.png")
    init("image-classifier", config := tmp_path / "run.yaml")
    train_from(ConfigSource(config, ["duration=1 step", "task_args.image_size=16", "data.workers=0"]))
    assert "val/top1" in logged(tmp_path / "runs/run")[-1]


def test_the_language_model_trains_and_eval_takes_a_test_set(tmp_path, capsys):
    (tmp_path / "train.txt").write_text("to be or not to be " * 99)
    (tmp_path / "test.txt").write_text("that is the question " * 30)
    config = tmp_path / "run.yaml"
    assert "samerun train" in output_of("init", "language-model", "-o", config)
    given = [f"task_args.data={tmp_path}/train.txt", "duration=2 steps", "task_args.depth=1"]
    test_set = f"task_args.val_data={tmp_path}/test.txt"
    train_from(ConfigSource(config, [*given, "task_args.val_share=0.1"]))
    corpus = (tmp_path / "train.txt").rename(tmp_path / "elsewhere.txt")
    with Command("eval", run := tmp_path / "runs/run", test_set, "eval.micro=3") as command:
        assert command.finish() == 0
        scores = json.loads(command.stdout)
    evaluate(run, [f"task_args.val_data={{a: [{tmp_path}/test.txt], b: {corpus}}}"])
    assert json.loads(capsys.readouterr().out.splitlines()[-1])["val/a/loss"] == pytest.approx(scores["val/loss"])
    evaluate(run, [f"task_args.data={corpus}"])  # which says where the run's own has moved
    assert json.loads(capsys.readouterr().out)["val/loss"] == pytest.approx(logged(run)[-1]["val/loss"])
    corpus.rename(tmp_path / "train.txt")

    settings = [*given, test_set, f"init.path={run}", "optimizer.lr=0", f"run_dir={tmp_path}/frozen"]
    train_from(ConfigSource(config, settings))
    assert scores["val/loss"] == pytest.approx(logged(tmp_path / "frozen")[-1]["val/loss"], rel=1e-6)
    assert scores["val/loss"] != pytest.approx(logged(run)[-1]["val/loss"], rel=1e-2)
    with Command("eval", run, "optimizer.lr=1") as command:
        assert command.finish() == 2
        assert "optimizer.lr is no setting that this command can override" in command.stderr


@pytest.mark.parametrize(
    ("setting", "theirs", "ours"), [(key, *pair) for key, table in words._BY_SETTING.items() for pair in table.items()]
)
def test_another_trainers_word_is_refused_with_settings_that_work(setting, theirs, ours, tmp_path):
    config = FileConfig(**LEAST | YAML(typ="safe").load(ours))
    if setting == "schedule.name" and not config.schedule.plateau:
        make_trainer(toys.tied_task(), schedule=config.schedule)
    for word in theirs.split():
        (tmp_path / "run.json").write_text(json.dumps(LEAST))
        source = ConfigSource(tmp_path / "run.json", [f"{setting}={word}" if setting else f"{word}=1"])
        with pytest.raises(samerun.InputError, match=re.escape(f"`{ours}`")):
            if setting == "optimizer.name":
                make_trainer(toys.tied_task(), optimizer={"name": word})
            train_from(source)
