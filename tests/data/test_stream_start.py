"""A stream with a state is read from its start whenever the run needs its first samples again."""

from itertools import islice

import pytest
import torch
from torch.utils.data import DataLoader, default_collate

import samerun
from tests.data.test_batches import SETTINGS, STATEFUL, Seen, StateInDataset, Stream, indices, rows, task_of
from tests.data.test_streams import OF_DATASETS
from tests.runs import make_trainer


@pytest.mark.parametrize("kind", STATEFUL)
def test_the_search_for_a_micro_batch_size_takes_no_sample(kind):
    make_trainer(task_of(kind()), [seen := Seen()], **SETTINGS | {"batch": {"size": 6, "micro": "auto"}}).fit()
    assert indices(rows(seen.micro_batches)) == [*range(8)] * 3


@pytest.mark.parametrize("kind", STATEFUL)
@pytest.mark.parametrize("field", ["collate", "clip"])
def test_an_error_in_the_first_step_costs_no_sample(kind, field):
    """`clip` comes after the check of the loss, which reads a copy of this short stream to its end."""
    errors = [OSError("once")]

    def failing_once(items):
        if errors:
            raise errors.pop()
        return default_collate(items) if field == "collate" else None

    settings = SETTINGS | {"batch": {"size": 4, "micro": 2}}
    trainer = make_trainer(task_of(kind(3), **{field: failing_once}), [seen := Seen()], **settings)
    with pytest.raises(OSError, match="once"):
        trainer.fit()
    trainer.fit()
    assert indices(rows(seen.micro_batches)) == [*range(3)] * 5 + [0]


def test_an_evaluation_after_one_that_failed_scores_every_sample():
    task, errors = task_of(Stream(), StateInDataset()), [OSError("once")]

    def loss(model, batch):
        if errors:
            raise errors.pop()
        return task.loss(model, batch)

    trainer = make_trainer(samerun.Task(**vars(task) | {"loss": loss}), **SETTINGS)
    with pytest.raises(OSError, match="once"):
        trainer.evaluate()
    assert trainer.evaluate()["val/digits"] == pytest.approx(11_111_111 / 8)


def collate(samples):
    return torch.tensor([sample["row"] for sample in samples], dtype=torch.float64)


STREAMS = {kind.__name__: (kind, None) for kind in STATEFUL}
STREAMS |= {"loader": (lambda: DataLoader(StateInDataset(), 2), None), "datasets": (OF_DATASETS["stream"], collate)}


@pytest.mark.parametrize("name", STREAMS)
def test_replays_from_step_0_have_the_runs_samples_and_leave_its_place(name, tmp_path):
    make, collate = STREAMS[name]
    (whole := make_trainer(task_of(make(), make(), collate=collate), **SETTINGS)).fit()
    trainer = make_trainer(task_of(make(), make(), collate=collate), run_dir=tmp_path, **SETTINGS)
    for step in trainer.steps():
        if step.number == 3:
            accounts = [trainer.replay(number) for number in (1, 2, 1)]
    assert all(account["same_bits"] for account in accounts)
    losses = [sample["loss"] for sample in accounts[0]["samples"]]
    assert sum(losses) / len(losses) == pytest.approx(whole.history()[0]["loss"])
    assert trainer.evaluate() == whole.evaluate()


def test_a_stream_that_starts_anew_by_itself_loses_no_sample_that_the_user_has_looked_at(tmp_path):
    def trainer_of(looked_at, **settings):
        train, val = streams = [OF_DATASETS["stream"]() for _ in range(2)]
        for stream in streams:
            assert len([*islice(stream, looked_at)]) == looked_at
        settings |= SETTINGS | {"batch": {"size": 6, "micro": "auto"}, "eval": {"every": "1 step"}}
        trainer = make_trainer(task_of(train, val, collate=collate), [seen := Seen()], **settings)
        trainer.fit()
        assert indices(rows(seen.micro_batches)) == [*range(24)]
        return trainer

    trainer = trainer_of(7, run_dir=tmp_path)
    assert trainer.evaluate() == trainer_of(0).evaluate()
    assert trainer.replay(1)["same_bits"]
