"""How often `replay` names a planted bad sample, and how often it blames a sample for a raised lr.

python -m benchmarks.suspects [--trials 20]
"""

import argparse
import json
import logging
import os
import random
import sysconfig
import tempfile
from collections.abc import Callable
from itertools import count, product
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
from PIL import Image, ImageDraw

import samerun
from samerun.data.batches import Position
from samerun.data.lookup import samples_of
from samerun.engine.placing import source_of
from samerun.tasks import image_classifier, language_model

BATCH, EARLIEST = 16, 50


class Subject(NamedTuple):
    task: samerun.Task
    planted: tuple[str, int | None] | None
    """Its file and line."""


def sentences(folder: Path, rng: random.Random, plants: bool) -> Subject:
    """Text that the GPT learns within the trial, so that a bad document is a spike, as it is late in a real run."""
    words = ["The cat", "A dog", "My friend"], ["sees", "likes", "finds"], ["the ball.", "a tree.", "our house."]
    documents = [" ".join(rng.choice(part) for _ in range(6) for part in words) for _ in range(1000)]
    return _text(documents, folder, rng, plants)


def source_code(folder: Path, rng: random.Random, plants: bool) -> Subject:
    """Paragraphs of Python's standard library, whose batches differ about as much as a bad document makes them."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    paragraphs = [part for file in rng.sample(files, 60) for part in file.read_text("utf-8").split("\n\n")]
    documents = rng.sample([part for part in paragraphs if 40 < len(part) < 400 and part.isascii()], 1000)
    return _text(documents, folder, rng, plants)


def _text(documents: list[str], folder: Path, rng: random.Random, plants: bool) -> Subject:
    """The bad document is a run of one character, or text that was decoded wrongly."""
    line = rng.randrange(len(documents))
    if plants:
        garbled = "".join(chr(rng.randrange(0x430, 0x450)) for _ in range(40)).encode().decode("latin-1")
        documents[line] = rng.choice([rng.choice("~^$Q") * 160, garbled])
    (path := folder / "data.jsonl").write_text("".join(json.dumps({"text": one}) + "\n" for one in documents))
    task = language_model.make_task(data=path, val_share=0, context=64, width=48, depth=2, heads=2)
    return Subject(task, (str(path), line + 1) if plants else None)


def images(folder: Path, rng: random.Random, plants: bool) -> Subject:
    """Noisy shapes in four classes. The bad one is in the wrong class's folder."""
    noise, bad, planted = np.random.default_rng(rng.randrange(2**32)), rng.randrange(1120), None
    for number in range(1120):
        kind, image = number % 4, Image.fromarray(noise.integers(0, 96, (16, 16, 3), dtype=np.uint8))
        left, top, draw = rng.randrange(6), rng.randrange(6), ImageDraw.Draw(image)
        width, height = (10, 3) if kind % 2 else (3, 10)
        draw.rectangle((left, top, left + width, top + height), fill="orange" if kind < 2 else "cyan")
        path = folder / f"images/{3 - kind if plants and number == bad else kind}/{number}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        image.save(path)
        planted = (str(path), None) if plants and number == bad else planted
    transform = {"scale": [0.8, 1.0], "ratio": [0.9, 1.1], "color_jitter": 0.0}
    options = {"model": "test_resnet", "image_size": 32, "val_share": 0, "transform": transform}
    return Subject(image_classifier.make_task(data=folder / "images", **options), planted)


def _trainer(subject: Subject, run_dir: Path, seed: int, lr_factor: float = 1, **settings: Any) -> samerun.Trainer:
    config = samerun.Config(
        run_dir=run_dir,
        seed=seed,
        duration="1000 steps",
        batch={"size": BATCH},
        optimizer={"lr": 3e-3 * lr_factor},
        resume={"accept_changes": ["optimizer.lr"]},
        **settings,
    )
    return samerun.Trainer(subject.task, config, [samerun.Progress(quiet=True)])


def _first_step_with_planted(subject: Subject, seed: int) -> int:
    config = samerun.Config(seed=seed, duration="1 steps", batch={"size": BATCH})
    source = source_of("train_data", subject.task.train_data, subject.task, config)
    for step in count(1):
        mains = [sample.origins[0] for sample in samples_of(source, BATCH, step, Position((step - 1) * BATCH))]
        if any((main.file, main.line) == subject.planted for main in mains):
            return step
    raise AssertionError


def names_planted(make: Callable[..., Subject], seed: int, folder: Path) -> bool:
    """The step that first meets it is replayed. The seed is one under which that is not early."""
    subject, step = make(folder, rng := random.Random(seed), plants=True), 0
    while step < EARLIEST:
        step = _first_step_with_planted(subject, seed := rng.randrange(2**31))
    (trainer := _trainer(subject, folder / "run", seed, stop_after=f"{step} steps")).fit()
    account = trainer.replay(step)
    first = [one for one in account["samples"] if [one["index"]] == account["suspects"][:1]]
    return account["reproduced"] and [(one["file"], one["line"]) for one in first[:1]] == [subject.planted]


def blames_none_for_lr(make: Callable[..., Subject], seed: int, folder: Path) -> bool:
    """The lr is raised 20 to 100 times. Of the next five steps, that with the highest loss is replayed."""
    rng = random.Random(seed)
    subject, last = make(folder, rng, plants=False), EARLIEST + rng.randrange(20)
    _trainer(subject, folder / "run", seed, stop_after=f"{last} steps").fit()
    trainer = _trainer(subject, folder / "run", seed, rng.uniform(20, 100), stop_after=f"{last + 6} steps")
    losses = {step.number: float(step.metrics["loss"]) for step in trainer.steps() if step.number > last + 1}
    account = trainer.replay(max(losses, key=losses.__getitem__))
    return account["reproduced"] and not account["suspects"]


def blames_none_when_healthy(make: Callable[..., Subject], seed: int, folder: Path) -> bool:
    rng = random.Random(seed)
    subject, step = make(folder, rng, plants=False), EARLIEST + rng.randrange(20)
    (trainer := _trainer(subject, folder / "run", seed, stop_after=f"{step} steps")).fit()
    account = trainer.replay(step)
    return account["reproduced"] and not account["suspects"]


SUBJECTS = sentences, images, source_code
TRIALS = names_planted, blames_none_for_lr, blames_none_when_healthy


def missed(trial: Callable[..., bool], make: Callable[..., Subject], seeds: range) -> list[int]:
    found = []
    for seed in seeds:
        with tempfile.TemporaryDirectory() as name, mock.patch.dict(os.environ, SAMERUN_CACHE=f"{name}/cache"):
            found += [] if trial(make, seed, Path(name).resolve()) else [seed]
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=20)
    trials = parser.parse_args().trials
    logging.getLogger("samerun").setLevel(logging.ERROR)
    for make, trial in product(SUBJECTS, TRIALS):
        seeds = missed(trial, make, range(trials))
        print(
            f"{make.__name__}, {trial.__name__}: {trials - len(seeds)} of {trials}. Missed seeds: {seeds}", flush=True
        )


if __name__ == "__main__":
    main()
