"""Finding out where the time goes."""

import json
import time

import psutil
import pytest

import samerun
from tests import toys
from tests.runs import DEFAULTS, train


def test_profiler_writes_each_ranks_trace_of_the_chosen_steps(tmp_path):
    train(toys.tied_task(), "ddp=2", [samerun.Profiler(tmp_path, skip=1, steps=2)], duration="5 steps")
    for rank in (0, 1):
        events = json.loads((tmp_path / f"rank-{rank}.json").read_text())["traceEvents"]
        assert sum(event.get("name") == "Optimizer.step#AdamW.step" for event in events) == 2


def test_profiler_refuses_too_short_a_run_but_records_the_end_of_a_resumed_one(tmp_path, caplog):
    task, hooks = toys.batchnorm_task(), [samerun.Profiler(tmp_path, skip=4, steps=2)]
    for settings in {"duration": "4 steps"}, {"stop_after": "4 steps"}:
        with pytest.raises(samerun.InputError, match=r"stops after 4. Lower skip"):
            train(task, hooks=hooks, **settings)
    train(task, duration="6 steps", stop_after="3 steps", run_dir=tmp_path / "run")
    for _ in "resumed", "finished":
        assert train(task, hooks=hooks, duration="6 steps", run_dir=tmp_path / "run").step == 6
        events = json.loads((tmp_path / "rank-0.json").read_text())["traceEvents"]
        assert sum(event.get("name") == "Optimizer.step#AdamW.step" for event in events) == 2
    assert not caplog.text


def test_slow_loader_is_blamed_once(capsys):
    class Slow(toys.Sequences):
        def __getitem__(self, index):
            time.sleep(0.05)
            return super().__getitem__(index)

    config = samerun.Config(**DEFAULTS | {"duration": "40 steps", "batch": {"size": 1}})
    samerun.Trainer(toys.tied_task(train_data=Slow(50), val_data=None, depth=1), config).fit()
    assert capsys.readouterr().out.count("waiting for data. Raise data.workers.") == 1


def test_workers_end_with_a_dataset_error_even_while_its_traceback_is_kept():
    class Broken(toys.Sequences):
        def __getitem__(self, index):
            raise KeyError("no such sample")

    before = set(psutil.Process().children())
    with pytest.raises(KeyError, match="no such sample") as error:
        train(toys.tied_task(train_data=Broken(50)), data={"workers": 2})
    assert error.tb and set(psutil.Process().children()) <= before
