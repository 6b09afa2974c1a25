"""`samerun samples` gives the samples that a hook sees in training."""

import json
import random
import shutil
import tarfile
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, WeightedRandomSampler

import samerun
from samerun import InputError, Mixture, Shards
from samerun.checkpoint.history import History
from samerun.data.lookup import samples_of
from samerun.engine.run import time_run
from samerun.paths import as_path
from samerun.tools import samples as tool
from tests.commands import ROOT, Command, output_of
from tests.runs import make_trainer, on_layout

SETTINGS = {"duration": "9 steps", "batch": {"size": 4, "micro": 2}}


def sample(name, epoch, index):
    """It says what it is, and has an augmentation."""
    return torch.tensor([name, epoch, index, random.random() + torch.rand(()).item()], dtype=torch.float64)


class Numbers:
    def __init__(self, length, name=0, broken=()):
        self.length, self.name, self.broken, self.epoch = length, name, broken, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        if index in self.broken:
            raise OSError("broken")
        return sample(self.name, self.epoch, index)


class Stream(IterableDataset):
    def __init__(self, name=0):
        self.name, self.epoch, self.read = name, 0, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        for place in range(11):
            self.read += 1
            yield sample(self.name, self.epoch, place)


class StreamWithState(IterableDataset):
    """It counts on across epochs, so only its state tells where it is."""

    def __init__(self):
        self.count = 0

    def __iter__(self):
        while True:
            self.count += 1
            if self.count % 8 == 0:
                return
            yield sample(0, *divmod(self.count - 1, 8))

    def state_dict(self):
        return {"count": torch.tensor(self.count)}

    def load_state_dict(self, state):
        self.count = int(state["count"])


def shards(count=4, buffer=3):
    return Shards(range(count), lambda shard: (sample(shard, 0, n) for n in range(3 + shard)), buffer, lanes=2)


def mixture(**lengths):
    return Mixture({name: (Numbers(length, ord(name)), length % 3 + 1) for name, length in lengths.items()})


DATA = {
    "map": lambda: Numbers(11),
    "sampler": lambda: DataLoader(Numbers(11), 2, sampler=WeightedRandomSampler([1.0] * 11, 7)),
    "mixture": lambda: mixture(a=5, b=7),
    "stream": Stream,
    "stream with state": StreamWithState,
    "shards": shards,
}


def task_on(data):
    return samerun.Task(model=lambda: torch.nn.Linear(4, 1), train_data=data, loss=lambda model, x: model(x).mean())


class Seen(samerun.Hook):
    def __init__(self):
        self.batches = {}

    def before_forward(self, event):
        self.batches[event.step, event.micro_batch] = event.batch.tolist()


def trained(run, make_data, layout="single", **settings):
    """Each step's samples, from all ranks."""

    def fit():
        hook = Seen()
        make_trainer(task_on(make_data()), [hook], run_dir=run, layout=layout, **SETTINGS | settings).fit()
        return hook.batches

    steps = {}
    for (step, _), batch in sorted(item for batches in on_layout(layout, fit) for item in batches.items()):
        steps.setdefault(step, []).extend(batch)
    return steps


def stored(run, data_after):
    """`data_after` has a function for the data of each launch, by the step that it started after."""

    def load(stretch):
        make_data = data_after[max(step for step in data_after if step <= stretch.after)]
        return task_on(make_data()), samerun.Config(**stretch.settings)

    return tool.StoredData(History.of(run), load)


def assert_same(data, seen):
    assert seen
    for step, rows in seen.items():
        stretch = data.history.at(step)
        source, _ = time_run(*data.load(stretch))
        found = data.samples(step)
        if not source.is_stream:
            loaded = samples_of(source, len(rows), step, stretch.position_before(step))
            assert [one.as_json() for one in loaded] == [one.as_json() for one in found]
            found = loaded
        assert [one.value.tolist() for one in found] == rows, step
        for one, (name, epoch, index, _) in zip(found, rows, strict=True):
            if source.has_lanes:
                assert (one.origins[0].file, one.origins[0].line) == (f"shard {name:.0f}", index + 1)
            else:
                assert (one.index, one.epoch, one.origins) == (index, epoch, [])
                assert one.source == (chr(int(name)) if isinstance(source.dataset, Mixture) else None)


@pytest.mark.parametrize("layout", ["single", "ddp=2"])
@pytest.mark.parametrize("kind", DATA)
def test_samples_are_those_that_were_trained_on(tmp_path, kind, layout):
    seen = trained(tmp_path, DATA[kind], layout, checkpoint={"every": "4 steps", "keep": 3})
    random.seed(1)
    state = random.getstate()
    assert_same(stored(tmp_path, {0: DATA[kind]}), seen)
    assert random.getstate() == state


@pytest.mark.parametrize("kind", DATA)
def test_steps_to_come_are_foreseen_without_a_checkpoint(tmp_path, kind):
    trained(tmp_path / "early", DATA[kind], stop_after="1 step")
    shutil.rmtree(tmp_path / "early/checkpoints")
    assert_same(stored(tmp_path / "early", {0: DATA[kind]}), trained(tmp_path / "whole", DATA[kind]))


CHANGES = {
    "map": (DATA["map"], lambda: Numbers(13, 1)),
    "mixture": (DATA["mixture"], lambda: mixture(c=4, a=5)),
    "stream": (Stream, lambda: Stream(1)),
    "stream with state": (StreamWithState, StreamWithState),
    "other shards": (shards, lambda: shards(5)),
    "another buffer": (shards, lambda: shards(buffer=4)),
}


@pytest.mark.parametrize("keep", [1, 9])
@pytest.mark.parametrize("change", CHANGES)
def test_resumes_and_branches_that_change_the_batch_and_the_data(tmp_path, change, keep):
    (old, new), run = CHANGES[change], tmp_path / "run"
    settings = {"resume": {"accept_changes": True}, "checkpoint": {"keep": keep}}
    seen = trained(run, old, stop_after="2 steps", **settings)
    seen |= trained(run, old, stop_after="4 steps", batch={"size": 6, "micro": 2}, **settings)
    seen |= trained(run, new, stop_after="6 steps", **settings)
    seen |= trained(run, new, stop_after="7 steps", **settings)
    assert_same(stored(run, {0: old, 4: new}), seen)
    settings["resume"]["path"] = run
    seen |= trained(tmp_path / "branch", new, batch={"size": 2}, **settings)
    shutil.rmtree(run)
    assert len(seen) == 9
    assert_same(stored(tmp_path / "branch", {0: old, 4: new}), seen)


def test_a_replacement_is_given_as_the_sample(tmp_path):
    def broken():
        return Numbers(400, broken={3})

    seen = trained(tmp_path, broken, duration="2 steps", data={"on_error": "skip", "shuffle": False})
    assert_same(data := stored(tmp_path, {0: broken}), seen)
    assert [one.replaces for one in data.samples(1)] == [None, None, None, "3"]


def test_a_sample_that_stops_the_run_is_found(tmp_path):
    def broken():
        return Numbers(11, broken={5})

    with pytest.raises(OSError, match="broken"):
        trained(tmp_path, broken, data={"shuffle": False})
    assert [one.index for one in stored(tmp_path, {0: broken}).samples(2)] == [4, 5, 6, 7]


@pytest.mark.parametrize("change", ["map", "mixture", "stream", "other shards"])
@pytest.mark.parametrize("step", [1, 7])
def test_changed_data_is_refused(tmp_path, change, step):
    old, new = CHANGES[change]
    trained(tmp_path, old, stop_after="6 steps", resume={"accept_changes": True})
    with pytest.raises(InputError, match=f"The training data is not what step {step} of .* had"):
        stored(tmp_path, {0: new}).samples(step)


def test_a_stream_is_read_from_the_nearest_checkpoint_and_tells_its_progress(tmp_path, monkeypatch, caplog):
    trained(tmp_path, Stream, duration="60 steps", stop_after="50 steps")
    monkeypatch.setattr(tool, "_SECONDS_BETWEEN_NOTES", 0)
    caplog.set_level("INFO", "samerun")
    stream = Stream()
    assert [one.index for one in stored(tmp_path, {0: lambda: stream}).samples(53)] == [10, 0, 1, 2]
    assert stream.read < 20
    assert "from step 51 to 53: at 52" in caplog.text


def test_a_far_step_needs_neither_the_log_nor_earlier_steps(tmp_path):
    trained(tmp_path, DATA["map"], duration=f"{10**15} steps", stop_after="1 step", data={"shuffle": False})
    (tmp_path / "metrics.jsonl").unlink()
    first = 4 * (10**15 - 1)
    found = stored(tmp_path, {0: DATA["map"]}).samples(10**15)
    assert [(one.epoch, one.index) for one in found] == [divmod(first + n, 11) for n in range(4)]


HOOK = """
import json, pathlib, samerun
class Seen(samerun.Hook):
    def before_forward(self, event):
        batch = event.batch["tokens"] if isinstance(event.batch, dict) else event.batch[1]
        pathlib.Path(__file__).with_name(f"seen-{event.step}-{event.micro_batch}").write_text(json.dumps(batch.tolist()))
"""


def train_project(folder, *overrides, **settings):
    (folder / "seen.py").write_text(HOOK)
    settings = SETTINGS | {"run_dir": "run", "hooks": ["seen.py:Seen"], "duration": "3 steps"} | settings
    (folder / "train.json").write_text(json.dumps(settings))
    output_of("train", folder / "train.json", *overrides)
    return [row for file in sorted(folder.glob("seen-2-*")) for row in json.loads(file.read_text())]


def printed(*arguments, code=0):
    with Command("samples", *arguments) as command:
        assert command.finish() == code
        assert "Traceback" not in command.stderr
        return command.stderr if code else command.stdout


def files_of(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*")}


@pytest.mark.slow
def test_the_command_names_the_lines_that_a_sharded_run_trained_on(tmp_path):
    for name in "ab":
        records = (json.dumps({"text": f"{name}{number} \x1b é" + " word" * (number % 4)}) for number in range(40))
        (tmp_path / f"{name}.jsonl").write_text("\n\n".join(records))
    arguments = {"data": {"a.jsonl": 2, "b.jsonl": 1}, "context": 40, "width": 8, "depth": 1, "heads": 1}
    rows = train_project(tmp_path, "layout=fsdp=2", task="language-model", task_args=arguments, precision="bf16")
    before = files_of(run := tmp_path / "run")

    found = json.loads(printed(run, "--step=2", "--json"))
    assert found["step"] == 2
    for one, row in zip(found["samples"], rows, strict=True):
        texts = [origin["text"] for origin in one["origins"]]
        assert bytes(token % 256 for token in row).decode().strip("\0").split("\0") == texts
        assert one["source"] == one["file"] and one.items() >= one["origins"][0].items()
        for origin in one["origins"]:
            line = Path(origin["file"]).read_text().split("\n")[origin["line"] - 1]
            assert json.loads(line)["text"] == origin["text"]
    origins, lines = [origin for one in found["samples"] for origin in one["origins"]], printed(run, "--step=2")
    assert "\x1b" not in lines
    assert all(f"{one['file']}:{one['line']} " in line for one, line in zip(origins, lines.splitlines(), strict=True))

    assert "steps count from 1" in printed(run, "--step=0", code=2)
    assert "ends with step 3" in printed(run, "--step=4", code=2)
    assert "is no run folder" in printed(tmp_path, "--step=1", code=2)
    shutil.copy(tmp_path / "a.jsonl", copy := tmp_path / "copy.jsonl")
    (tmp_path / "a.jsonl").write_text(copy.read_text().replace("word", "ward"))
    assert "The training data is not what step 2" in printed(run, "--step=2", code=2)
    moved = f"task_args.data={json.dumps({str(copy): 2, str(tmp_path / 'b.jsonl'): 1})}"
    assert printed(run, "--step=2", moved).split() == lines.replace("a.jsonl", "copy.jsonl").split()
    assert files_of(run) == before


@pytest.mark.slow
def test_the_command_names_the_members_of_shards(tmp_path):
    from tests.tasks.test_image_classifier import VIT, write

    for file in write(tmp_path / "images", **{"0": 3, "1": 3, "2": 3}).glob("*/*.png"):
        file.with_suffix(".cls").write_text(file.parent.name)
    for number in range(2):
        with tarfile.open(tmp_path / f"{number}.tar", "w") as shard:
            for file in sorted(tmp_path.glob(f"images/*/{number}.*")):
                shard.add(file, file.relative_to(tmp_path))
    arguments = {"data": "*.tar", "model": "vit_tiny_patch16_224", "image_size": 8}
    labels = train_project(
        tmp_path, task="image-classifier", task_args=arguments | {"model_args": VIT | {"num_classes": 3}}
    )
    found = json.loads(printed(tmp_path / "run", "--step=2", "--json"))["samples"]
    assert [(one["index"], one["text"]) for one in found] == [(4 + n, str(label)) for n, label in enumerate(labels)]
    for one in found:
        shard, member = one["file"].split(": ")
        assert member == f"images/{one['text']}/{Path(shard).stem}.png"


def test_a_run_from_python_names_no_task(tmp_path):
    trained(tmp_path, DATA["map"], stop_after="1 step")
    assert "was started from Python" in printed(tmp_path, "--step=1", code=2)


@pytest.mark.slow
@pytest.mark.parametrize("version", [1, 3])
def test_runs_of_earlier_releases_give_the_samples_of_a_run_of_today(tmp_path, version):
    folder = shutil.copytree(ROOT / f"tests/fixtures/run-v{version}", tmp_path / "project")
    output_of("train", folder / "train.yaml", f"run_dir={folder / 'today'}", "layout=single", "stop_after=1 step")
    assert printed(folder / "run", "--step=7") == printed(folder / "today", "--step=7") != ""


def test_a_run_at_a_url_is_read(tmp_path):
    url = f"memory://{tmp_path.name}/run"
    seen = trained(url, shards, checkpoint={"every": "4 steps"})
    assert_same(stored(as_path(url), {0: shards}), seen)
