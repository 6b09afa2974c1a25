"""`data.on_error: skip`."""

import pytest
import torch
from torch.utils.data import DataLoader, Dataset, SubsetRandomSampler

import samerun
from tests import toys
from tests.data.test_batches import Indexed, sample, task_of
from tests.parallel import pipeline_toys
from tests.runs import assert_same_run, assert_weights, logged, make_trainer, train

SKIP = {"duration": "6 steps", "data": {"on_error": "skip"}}


class Broken(Dataset):
    def __init__(self, data, bad):
        self.data, self.bad = data, bad

    def __len__(self):
        return len(self.data)

    def __getitem__(self, index):
        if index in self.bad:
            torch.rand(3)
            raise OSError(f"image {index} is cut short")
        return self.data[index]


def task():
    broken = {"train_data": Broken(toys.Sequences(24), {3, 4, 17}), "val_data": Broken(toys.Sequences(9), {8})}
    return pipeline_toys.tied_task(depth=2, **broken)


@pytest.mark.parametrize(("layout", "workers"), [("single", 2), ("ddp=3", 0), ("fsdp=2", 0), ("pp=2", 0)])
def test_it_is_the_same_run_on_any_layout_and_across_a_resume(layout, workers, tmp_path):
    expected = train(task(), **SKIP)
    train(task(), stop_after="3 steps", run_dir=tmp_path, **SKIP)
    run = train(task(), layout, run_dir=tmp_path, **SKIP | {"data": {"on_error": "skip", "workers": workers}})
    assert_same_run(run, expected, 1e-12)
    assert sum(line.get("skipped_samples", 0) for line in logged(tmp_path)) == 9
    assert run.lines[-1]["val/skipped_samples"] == 1


def test_only_the_bad_samples_are_replaced_and_each_is_named_once(caplog):
    def batches(bad):
        seen = []

        def loss(model, batch):
            seen.extend(batch.flatten().tolist())
            return model(batch).mean()

        data = Broken(torch.arange(40.0)[:, None], bad)
        loader = DataLoader(data, batch_size=2, sampler=SubsetRandomSampler(range(0, 40, 2)))
        train(samerun.Task(model=lambda: torch.nn.Linear(1, 1), train_data=loader, loss=loss), **SKIP)
        return seen

    for sound, kept in zip(batches(set()), batches({4, 6}), strict=True):
        assert kept == sound if sound not in (4, 6) else kept in set(range(0, 40, 2)) - {4, 6}
    assert sorted(caplog.messages) == [
        f"Sample {index} of train_data is skipped. OSError: image {index} is cut short" for index in (4, 6)
    ]


@pytest.mark.parametrize(("defaults", "scored"), [({}, 4), ({"defaults": "v0.1"}, 7)])
def test_evaluation_scores_each_good_sample_once_and_a_stored_run_its_replacements(defaults, scored):
    task = task_of(Indexed(), Broken([sample(index) for index in range(7)], {1, 2, 3}))
    scores = make_trainer(task, batch={"size": 6, "micro": 2}, **SKIP | defaults).evaluate()
    times = f"{round(scores['val/digits'] * scored):07}"[::-1]
    assert (times[1:4], sum(map(int, times)), scores["val/skipped_samples"]) == ("000", scored, 3)
    assert "0" not in times[0] + times[4:]


def test_run_that_a_sample_has_stopped_goes_on_with_skip(tmp_path):
    data = {"train_data": Broken(toys.Sequences(72), {40})}
    with pytest.raises(OSError, match="image 40"):
        train(toys.tied_task(**data), run_dir=tmp_path, duration="6 steps", data={"shuffle": False})
    settings = SKIP | {"data": {"on_error": "skip", "shuffle": False}}
    assert make_trainer(toys.tied_task(**data), run_dir=tmp_path, **settings).step == 3
    resumed = train(toys.tied_task(**data), run_dir=tmp_path, **settings)
    assert_weights(resumed.weights, train(toys.tied_task(**data), **settings).weights)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (Broken(toys.Sequences(24), range(8)), r"10\d of \d+ samples of train_data failed.*up to 100, or 5%"),
        (Broken(toys.Sequences(24), range(24)), "so did 16 replacements"),
        (iter, "is a stream"),
    ],
)
def test_it_has_limits(data, message):
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(toys.Sequences(24))

    with pytest.raises(samerun.InputError, match=message):
        train(toys.tied_task(train_data=Stream() if data is iter else data, depth=1), **SKIP | {"duration": "40 steps"})
