"""A DataLoader's batch_sampler, against a plain loop that runs each step's batches as one."""

import itertools
import json
import math
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils import data

import samerun
from samerun.checkpoint.history import History
from samerun.tools.samples import StoredData
from tests.commands import output_of, verified
from tests.runs import assert_same_run, assert_weights, make_trainer, on_layout, train

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")

LENGTHS = [random.Random(number).randint(1, 9) for number in range(23)]
SETTINGS = {"duration": "9 steps", "batch": {"size": 3}, "optimizer": {"lr": 0.01, "weight_decay": 0.0}}
SETTINGS |= {"schedule": {"name": "constant", "warmup": "0 steps"}, "clip": {"value": None}}


class Rows:
    def __init__(self, broken=(), is_random=False):
        self.broken, self.is_random = broken, is_random

    def __len__(self):
        return len(LENGTHS)

    def __getitem__(self, index):
        if index in self.broken:
            raise OSError("broken")
        shift = random.randrange(7) if self.is_random else 0
        return index, (torch.arange(LENGTHS[index]) * (index + 1) + shift) % 7


def padded(samples):
    indices, rows = zip(*samples, strict=True)
    return {"index": torch.tensor(indices), "labels": pad_sequence(list(rows), True, -100)}


class Budget:
    """It has no length, and a generator of its own that goes on from epoch to epoch."""

    def __init__(self, tokens=18, seed=0):
        self.tokens, self.rng = tokens, random.Random(seed)

    def order(self):
        return self.rng.sample(range(len(LENGTHS)), len(LENGTHS))

    def __iter__(self):
        batch = []
        for index in self.order():
            if max(LENGTHS[one] for one in [*batch, index]) * (len(batch) + 1) > self.tokens:
                yield batch
                batch = []
            batch.append(index)
        yield batch


class GlobalBudget(Budget):
    def order(self):
        return torch.randperm(len(LENGTHS)).tolist()


class Net(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.embedding, self.head = nn.Embedding(7, 6), nn.Linear(6, 7)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(6, 6), nn.Tanh(), nn.Dropout(dropout)) for _ in range(2))

    def forward(self, labels):
        hidden = self.embedding((labels + 1) % 7)
        for block in self.blocks:
            hidden = block(hidden)
        return self.head(hidden)


def by_tokens(model, batch):
    return F.cross_entropy(model(batch["labels"]).flatten(0, 1), batch["labels"].flatten())


def by_samples(model, batch):
    return (model(batch["labels"])[:, 0, 0] - batch["index"] / 10).square().mean()


def by_both(model, batch):
    return by_tokens(model, batch) + by_samples(model, batch)


def squares(model, batch):
    return model(batch["labels"])[batch["labels"] >= 0][:, 0].square()


def with_mean(model, batch):
    return samerun.Mean((values := squares(model, batch)).sum(), len(values))


def embed(model, batch):
    return model(batch["labels"])[:, 0], batch["index"]


def coupled(_model, embedded):
    rows, indices = embedded
    return (rows @ rows.T - (indices[:, None] - indices).abs() / 9).square().mean()


def loader(sampler=None, rows=None, **options):
    return data.DataLoader(rows or Rows(), batch_sampler=sampler or Budget(), collate_fn=padded, **options)


def task(loss=by_tokens, train_data=None, dropout=0.0, **others):
    losses = {"embed": embed, "batch_loss": coupled} if loss is coupled else {"loss": loss}
    train_data = loader() if train_data is None else train_data
    return samerun.Task(model=lambda: Net(dropout), train_data=train_data, **losses, **others)


def commands_task():
    return task(val_data=loader(Budget(12)))


def epochs(count):
    sampler = Budget()
    return [list(sampler) for _ in range(count)]


def flat(lists):
    return [*itertools.chain(*lists)]


def steps_of(batches, size):
    return [flat(batches[first : first + size]) for first in range(0, len(batches), size)]


def plain_loss(loss, model, indices):
    batch = padded([Rows()[index] for index in indices])
    if loss is coupled:
        return coupled(model, embed(model, batch))
    return squares(model, batch).mean() if loss is with_mean else loss(model, batch)


def plain_loop(loss, steps):
    torch.manual_seed(0)
    model, losses = Net().double(), []
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, weight_decay=0.0)
    norms = []
    for indices in steps:
        optimizer.zero_grad()
        (value := plain_loss(loss, model, indices)).backward()
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), math.inf).item())
        optimizer.step()
        losses.append(value.item())
    return model, losses, norms


def assert_plain(result, loss, steps, tolerance=1e-9):
    model, losses, norms = plain_loop(loss, steps)
    lines = [line for line in result.lines if "samples" in line]
    assert [line["samples"] for line in lines] == [*itertools.accumulate(map(len, steps))]
    assert [line["loss"] for line in lines] == pytest.approx(losses, abs=tolerance)
    assert [line["grad_norm"] for line in lines] == pytest.approx(norms, abs=tolerance)
    assert_weights(result.weights, model.state_dict(), tolerance)
    return model


@pytest.mark.parametrize(("layout", "size"), [("single", 1), ("single", 3), ("fsdp=2", 3)])
@pytest.mark.parametrize("loss", [by_tokens, by_samples, by_both, with_mean, coupled])
def test_run_and_scores_are_those_of_a_plain_loop(loss, layout, size):
    assert len({len(epoch) for epoch in epochs(3)}) > 1
    result = train(task(loss, val_data=loader(Budget(12))), layout, **SETTINGS | {"batch": {"size": size}})
    model = assert_plain(result, loss, steps_of(flat(epochs(4)), size)[:9])
    groups = steps_of(list(Budget(12)), size) if loss is coupled else [range(len(LENGTHS))]
    expected = sum(plain_loss(loss, model, group).item() * len(group) for group in groups) / len(LENGTHS)
    assert result.lines[-1]["val/loss"] == pytest.approx(expected, abs=1e-9)


def test_equal_counts_in_batches_of_unequal_size():
    def two_heads(model, batch):
        logits = model(batch["labels"]).flatten(0, 1)
        return F.cross_entropy(logits, labels := batch["labels"].flatten()) + F.cross_entropy(logits * 2, labels)

    one, other, both = next(
        trio for trio in itertools.permutations(range(23), 3) if LENGTHS[trio[0]] + LENGTHS[trio[1]] == LENGTHS[trio[2]]
    )
    result = train(task(two_heads, loader([[one, other], [both]])), **SETTINGS | {"batch": {"size": 2}})
    assert_plain(result, two_heads, [[one, other, both]] * 9)


def test_loop_over_samples_after_a_batch_of_one():
    def looping(model, batch):
        pairs = zip(model(batch["labels"]), batch["labels"], strict=True)
        return sum(F.cross_entropy(*pair) for pair in pairs) / len(batch["labels"])

    result = train(task(looping, loader([[0], [1, 2, 3]])), **SETTINGS | {"batch": {"size": 2}})
    assert_plain(result, looping, [[0, 1, 2, 3]] * 9)


class Layer(nn.Module):
    def __init__(self, module, is_first=False):
        super().__init__()
        self.module, self.is_first = module, is_first

    def forward(self, hidden):
        return self.module((hidden + 1) % 7 if self.is_first else hidden)


def test_pipeline_takes_batches_of_any_shape():
    def model():
        net = Net()
        return nn.Sequential(Layer(net.embedding, True), *net.blocks, net.head)

    def collate(samples):
        return (labels := padded(samples)["labels"]), labels.clone()

    def criterion(output, target):
        return F.cross_entropy(output.flatten(0, 1), target.flatten())

    train_data = data.DataLoader(Rows(), batch_sampler=Budget(), collate_fn=collate)
    result = train(samerun.Task(model=model, train_data=train_data, criterion=criterion), "pp=2", **SETTINGS)
    _, losses, _ = plain_loop(by_tokens, steps_of(flat(epochs(4)), 3)[:9])
    assert [line["loss"] for line in result.lines] == pytest.approx(losses, abs=1e-9)


def length_grouped():
    from transformers.trainer_pt_utils import LengthGroupedSampler

    return data.BatchSampler(LengthGroupedSampler(2, lengths=LENGTHS), 4, False)


def with_epochs():
    return data.BatchSampler(data.DistributedSampler(Rows(), 1, 0), 4, False)


@pytest.mark.parametrize(
    ("sampler", "randomness"),
    [(Budget, "sample"), (GlobalBudget, "micro-batch"), (length_grouped, "sample"), (with_epochs, "micro-batch")],
)
def test_layout_workers_and_a_resume_change_nothing(tmp_path, sampler, randomness):
    sampler = sampler()
    made = task(train_data=loader(sampler, Rows(is_random=True)), dropout=0.3)
    settings = SETTINGS | {"randomness": randomness}
    whole = train(made, **settings)
    train(made, **settings, run_dir=tmp_path, stop_after="5 steps", data={"workers": 2})
    assert_same_run(train(made, "ddp=2", **settings, run_dir=tmp_path), whole, 1e-12)


class Seen(samerun.Hook):
    def __init__(self):
        self.batches = []

    def before_forward(self, event):
        self.batches.append(event.batch["index"].tolist())


@pytest.mark.parametrize("sampler", [GlobalBudget, with_epochs])
def test_each_epoch_has_another_order(sampler):
    make_trainer(task(train_data=loader(sampler())), [seen := Seen()], **SETTINGS).fit()
    indices = flat(seen.batches)
    assert indices[:23] != indices[23:46]
    assert sorted(indices[:23]) == sorted(indices[23:46]) == [*range(23)]


@pytest.mark.filterwarnings("ignore:Even under randomness")
def test_batches_of_one_size_give_the_run_of_a_plain_loader():
    rows, settings = Rows(is_random=True), SETTINGS | {"randomness": "sample"}
    plain = data.DataLoader(rows, batch_size=2, sampler=range(22), collate_fn=padded)
    batched = loader(data.BatchSampler(range(22), 2, False), rows)
    expected = train(
        task(train_data=plain, dropout=0.3, val_data=plain), **settings | {"batch": {"size": 6, "micro": 2}}
    )
    assert_same_run(train(task(train_data=batched, dropout=0.3, val_data=batched), **settings), expected)


def test_durations_count_the_real_batches():
    drawn = epochs(6)
    reached = [*itertools.accumulate(map(len, flat(drawn)))]
    expected = {f"{count} epochs": sum(map(len, drawn[:count])) for count in range(1, 7)}
    expected["2.5 epochs"] = expected["2 epochs"] + math.ceil(len(drawn[2]) / 2)
    for samples in 1, 23, 24, 50, 101:
        expected[f"{samples} samples"] = expected[f"{samples * 5} tokens"] = 1 + sum(n < samples for n in reached)
    for duration, batches in expected.items():
        settings = SETTINGS | {"duration": duration, "batch": {"size": 1}}
        assert make_trainer(task(tokens_per_sample=5), **settings).total_steps == batches, duration


def test_cooldown_begins_where_the_shorter_run_ends():
    schedule = SETTINGS["schedule"] | {"cooldown": "1 epoch"}
    result = train(task(), **SETTINGS | {"duration": "4 epochs", "batch": {"size": 1}, "schedule": schedule})
    plain = train(task(), **SETTINGS | {"duration": "3 epochs", "batch": {"size": 1}})
    assert [line["lr"] for line in result.lines[: plain.step]] == [0.01] * plain.step
    assert result.lines[plain.step + 1]["lr"] < 0.01


def test_speed_counts_real_samples(tmp_path):
    make_trainer(task(), **SETTINGS, run_dir=tmp_path, log={"every": "9 steps"}).fit()
    line = json.loads((tmp_path / "metrics.jsonl").read_text().splitlines()[-1])
    assert line["speed/samples_per_second"] * line["speed/step_seconds"] * 9 == pytest.approx(line["samples"])


@pytest.mark.parametrize("layout", ["single", "ddp=2"])
def test_predictions_and_a_metrics_inputs_come_in_the_samplers_order(layout):
    def is_in_order(indices):
        return indices.tolist() == [*itertools.chain(*Budget())]

    def loss(model, batch):
        return {"loss": by_tokens(model, batch), "in_order": (is_in_order, batch["index"])}

    def run():
        trainer = make_trainer(task(train_data=Rows(), collate=padded, loss=loss), layout=layout)
        batches = trainer.predict(loader(), lambda _model, batch: batch["index"].tolist())
        return batches, trainer.evaluate(loader())["val/in_order"]

    assert on_layout(layout, run)[0] == (list(Budget()), 1)


def test_plain_validation_data_is_batched_too():
    def sizes(val_data, **settings):
        trainer = make_trainer(task(val_data=val_data, collate=padded), **SETTINGS | settings)
        return trainer.predict(val_data, lambda _model, batch: len(batch["index"]))[0]

    assert sizes(Rows()) == sorted(map(len, Budget()))[(len(list(Budget())) - 1) // 2]
    assert sizes(data.DataLoader(Rows(), batch_size=7)) == 7
    assert sizes(Rows(), eval={"micro": 5}) == 5


def test_broken_sample_is_replaced_from_its_own_batch():
    made = task(train_data=loader([[0, 1, 2], [3], [4, 5]], Rows(broken=(1, 3))))
    result = train(made, hooks=[seen := Seen()], **SETTINGS | {"duration": "1 step"}, data={"on_error": "skip"})
    assert seen.batches[0] in ([0, 0, 2], [0, 2, 2])
    assert seen.batches[1][0] in (0, 2, 4, 5)
    assert (result.lines[0]["samples"], result.lines[0]["skipped_samples"]) == (6, 2)


@pytest.mark.parametrize(
    "loss", [lambda model, batch: squares(model, batch).sum(), lambda model, batch: squares(model, batch).mean()]
)
def test_loss_that_is_no_mean_of_samples_is_refused_though_batches_are_even(loss):
    buckets = [[index for index in range(23) if LENGTHS[index] == length] for length in range(1, 10)]
    with pytest.raises(samerun.InputError, match="no mean over samples"):
        train(task(loss, loader(buckets)), **SETTINGS)


def test_other_batches_need_accepting_and_the_count_goes_on(tmp_path):
    settings, plain = SETTINGS | {"run_dir": tmp_path, "randomness": "sample"}, task(train_data=Rows(), collate=padded)
    first = train(task(), **settings, stop_after="2 steps")
    for other in task(train_data=loader(Budget(30))), plain:
        with pytest.raises(samerun.InputError, match="train_data"):
            train(other, **settings)
    settings |= {"resume": {"accept_changes": True}, "batch": {"size": 4}}
    second = train(plain, **settings)
    assert second.lines[0]["samples"] == first.lines[-1]["samples"] + 4


class Unseeded(Budget):
    def order(self):
        return random.Random().sample(range(len(LENGTHS)), len(LENGTHS))


class Endless:
    def __iter__(self):
        return itertools.repeat([0] * 2**16)


@pytest.mark.parametrize(
    ("sampler", "micro", "message"),
    [
        (Budget(), 3, "Set batch.micro to 1"),
        (Budget(), "auto", "Set batch.micro to 1"),
        (data.BatchSampler(data.DistributedSampler(Rows(), 2, 0), 4, False), 1, "num_replicas=1"),
        (Unseeded(), 1, "Seed its generator"),
        (Endless(), 1, "no end"),
        ([[]], 1, "no sample in epoch 0"),
        ((batch for batch in Budget()), 1, "can be read only once"),
        ([0, 1], 1, "not a list of indices"),
    ],
)
def test_refusals(sampler, micro, message):
    with pytest.raises(samerun.InputError, match=message):
        make_trainer(task(train_data=loader(sampler)), **SETTINGS | {"batch": {"size": 3, "micro": micro}})


@pytest.mark.parametrize("loss", [by_samples, coupled])
def test_samples_and_replay_have_the_steps_real_samples(tmp_path, loss):
    settings = SETTINGS | {"run_dir": tmp_path, "randomness": "sample"}
    (trainer := make_trainer(made := task(loss, dropout=0.3 * (loss is coupled)), **settings)).fit()
    indices = steps_of(flat(epochs(4)), 3)[7]
    stored = StoredData(History.of(tmp_path), lambda _: (made, trainer.config))
    assert [sample.index for sample in stored.samples(8)] == indices
    found = trainer.replay(8)
    assert found["reproduced"]
    assert sorted(sample["index"] for sample in found["samples"]) == sorted(indices)
    if loss is by_samples:
        assert sum(sample["loss"] for sample in found["samples"]) / len(indices) == pytest.approx(found["loss"])


@pytest.mark.slow
@pytest.mark.lengthy
def test_commands(tmp_path):
    settings = SETTINGS | {"task": f"{__file__}:commands_task", "run_dir": str(tmp_path / "run")}
    (file := tmp_path / "run.yaml").write_text(json.dumps(settings))
    assert "each 3 of the sampler's batches" in output_of("plan", file, "--layout", "ddp=2")
    verified(file, "--layout", "ddp=2")
    output_of("train", file)
    last = json.loads((tmp_path / "run/metrics.jsonl").read_text().splitlines()[-1])
    assert f"{last['val/loss']:.3f}"[:-1] in output_of("eval", tmp_path / "run")
    assert "index" in output_of("samples", tmp_path / "run", "--step", "5")
    assert '"reproduced": true' in output_of("replay", tmp_path / "run", "--step", "5", "--layout", "fsdp=2", "--json")


@pytest.mark.slow
@pytest.mark.lengthy
@pytest.mark.parametrize(("layout", "precision"), [("fsdp=2", "bf16"), ("zero=2", "fp16"), ("deepspeed=2", "fp32")])
def test_other_layouts_and_precisions(layout, precision):
    settings = SETTINGS | {"precision": precision}
    assert_same_run(train(task(by_both), layout, **settings), train(task(by_both), **settings), 2e-2)
