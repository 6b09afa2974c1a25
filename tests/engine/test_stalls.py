"""A stop signal saves the last whole step and ends the run, though the data loader hangs."""

import ctypes
import os
import signal
import threading
import time
from pathlib import Path

import psutil
import pytest
from torch.utils.data import Dataset, IterableDataset

import samerun
from samerun.data import watchdog
from tests import toys
from tests.checkpoint.cases import assert_same_folder, fit, steps_in, trainer_in
from tests.commands import Command, wait_until
from tests.engine.test_stopping import alone, held
from tests.ranks import Job

HANGS = {
    "sleep": lambda: time.sleep(1000),
    "lock": lambda: threading.Event().wait(),
    # A worker sends its earlier results from a thread, which needs the GIL for that.
    "holding the GIL": lambda: time.sleep(0.5) or ctypes.PyDLL(None).sleep(1000),
    "briefly": lambda: time.sleep(0.3),
}


class Hanging(Dataset):
    """While the folder has the file `armed`, it hangs at one sample and leaves the file `hung`."""

    def __init__(self, folder, index, how="sleep"):
        self._points, self._folder, self._index, self._how = toys.points(48), folder, index, how

    def __len__(self):
        return len(self._points)

    def __getitem__(self, index):
        if index == self._index and (self._folder / "armed").exists():
            (self._folder / "hung").touch()
            HANGS[self._how]()
        return self._points[index]


class HangingStream(IterableDataset):
    def __init__(self, *arguments):
        self._dataset = Hanging(*arguments)

    def __iter__(self):
        return map(self._dataset.__getitem__, range(len(self._dataset)))


class Marking(samerun.Hook):
    def __init__(self, folder):
        self._folder = folder

    def after_step(self, event):
        (self._folder / f"step-{event.step}-{event.trainer.rank}").touch()


def stop_while_hung(folder, ranks, step, datasets, **settings):
    """SIGTERM to each rank once `step` is done. The run must then end as if it had been neither hung nor stopped."""
    settings = {"checkpoint": {}, "precision": "fp64"} | settings

    def task():
        return toys.batchnorm_task(**datasets())

    def run():
        watchdog._SECONDS_OF_PATIENCE = 0.3
        trainer = trainer_in(folder / "run", task(), [Marking(folder)], **settings)
        (folder / "armed").touch()
        with pytest.raises(samerun.Stopped) as stop:
            trainer.fit()
        return stop.value.code, trainer.step, [*map(str, psutil.Process().children())]

    job = Job(ranks, run)
    wait_until(lambda: (folder / "hung").exists() and len(list(folder.glob(f"step-{step}-*"))) == ranks, 60)
    time.sleep(0.6)
    for process in job.processes:
        os.kill(process.pid, signal.SIGTERM)
    assert job.outcomes(60) == [(143, step, [])] * ranks
    assert steps_in(folder / "run") == [step]

    (folder / "armed").unlink()
    settings["data"] = settings.get("data", {}) | {"workers": 0}
    for name in "run", "unbroken":
        fit(folder / name, task(), [Marking(folder)], **settings)
    assert_same_folder(folder / "run", folder / "unbroken", 1e-12)


@pytest.mark.parametrize(("ranks", "workers", "how"), [(1, 0, "lock"), (1, 2, "holding the GIL"), (2, 1, "sleep")])
@pytest.mark.slow
def test_signal_saves_and_stops_while_a_sample_hangs(ranks, workers, how, tmp_path):
    data = {"shuffle": False, "workers": workers, "on_error": "skip"}
    stop_while_hung(tmp_path, ranks, 2, lambda: {"train_data": Hanging(tmp_path, 17, how)}, data=data)


def test_signal_saves_and_stops_while_a_streams_reader_hangs(tmp_path):
    stop_while_hung(tmp_path, 1, 2, lambda: {"train_data": HangingStream(tmp_path, 24)}, data={"workers": 2})


@pytest.mark.parametrize(("ranks", "workers"), [(1, 1), (2, 0)])
@pytest.mark.slow
def test_evaluation_that_hangs_is_made_at_the_next_start(ranks, workers, tmp_path):
    settings = {"eval": {"every": "2 steps"}, "data": {"workers": workers}}
    stop_while_hung(tmp_path, ranks, 2, lambda: {"val_data": Hanging(tmp_path, 47)}, **settings)


def test_slow_evaluation_in_the_callers_loop_is_not_cut_short(tmp_path):
    def run():
        watchdog._SECONDS_OF_PATIENCE = 0.0
        (tmp_path / "armed").touch()
        before, trainer = held(), trainer_in(tmp_path / "run")
        with pytest.raises(samerun.Stopped):
            for _ in trainer.steps():
                signal.raise_signal(signal.SIGTERM)
                assert trainer.evaluate(Hanging(tmp_path, 0, "briefly"))
        assert held() == before
        assert signal.getsignal(signal.SIGURG) == signal.SIG_DFL

    alone(run)
    assert steps_in(tmp_path / "run") == [1]


def hanging_task():
    return toys.batchnorm_task(train_data=Hanging(Path(os.environ["FOLDER"]), 17, "holding the GIL"))


def marking():
    return Marking(Path(os.environ["FOLDER"]))


@pytest.mark.slow
def test_command_saves_and_exits_while_a_worker_hangs(tmp_path):
    (tmp_path / "armed").symlink_to("run/config.yaml")  # which is written after the samples for the fingerprint load
    (config := tmp_path / "train.yaml").write_text(
        f"task: {__name__}:hanging_task\nduration: 8 steps\nbatch: {{size: 6, micro: 3}}\noptimizer: {{lr: 0.01}}\n"
        "data: {shuffle: false, workers: 2}\nlayout: fsdp=2\nprecision: bf16\nrun_dir: run\n"
        f"hooks: ['{__name__}:marking']\n"
    )
    with Command("train", config, environ={"FOLDER": str(tmp_path)}) as command:
        command.wait_until(lambda: (tmp_path / "hung").exists() and len(list(tmp_path.glob("step-2-*"))) == 2)
        time.sleep(1)
        os.kill(command.pid, signal.SIGTERM)
        assert (command.finish(), command.stderr) == (143, "")
    assert steps_in(tmp_path / "run") == [2]
