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


def test_profiler_refuses_too_short_a_run_but_lets_a_resumed_one_finish(tmp_path, caplog):
    task, hooks = toys.batchnorm_task(), [samerun.Profiler(tmp_path / "traces", skip=4)]
    with pytest.raises(samerun.InputError, match="Lower skip"):
        train(task, hooks=hooks, duration="4 steps")
    train(task, duration="6 steps", stop_after="3 steps", run_dir=tmp_path / "run")
    assert train(task, hooks=hooks, duration="6 steps", run_dir=tmp_path / "run").step == 6
    assert "It records nothing" in caplog.text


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
