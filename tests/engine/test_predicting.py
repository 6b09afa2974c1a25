"""`evaluate(data)`, `predict` and `eval.micro`."""

import pytest
import torch
from torch.nn import functional
from torch.utils.data import DataLoader, IterableDataset

import samerun
from tests import toys
from tests.methods.subjects import Clip, Gan
from tests.parallel import pipeline_toys
from tests.runs import assert_same_run, make_trainer, on_layout, train

TEST_SET = toys.Sequences(23, seed=5)
SETTINGS = {"duration": "2 steps", "ema": {"decay": 0.5}}


class Stream(IterableDataset):
    def __iter__(self):
        return (TEST_SET[index] for index in range(len(TEST_SET)))


def plain_logits(weights):
    model = toys.TiedModel(depth=4).double().eval()
    model.load_state_dict(weights)
    return model(TEST_SET.tokens).detach()


def task():
    return toys.tied_task(randomness=True, depth=4, layers=pipeline_toys.tied_layers)


@pytest.mark.parametrize("layout", ["single", "ddp=3", "fsdp=2", "tp=2", "pp=2"])
def test_each_sample_is_scored_and_predicted_once_and_in_order(layout):
    def forward(model, batch):
        for _ in range(int(batch[0][0, 0]) % 3):  # as generating does, more often on one rank than on another
            model(batch[0])
        return {"logits": model(batch[0]), "size": len(batch[0])}

    def run():
        trainer = make_trainer(task(), layout=layout, eval={"micro": 5}, **SETTINGS)
        trainer.fit()
        logits = {ema: plain_logits(trainer.weights(ema)) for ema in (False, True)}
        losses = [functional.cross_entropy(logits[ema], TEST_SET.targets).item() for ema in (False, True)]
        for data, ema in (TEST_SET, False), (Stream(), True), (DataLoader(TEST_SET, 5, shuffle=True), False):
            scores = trainer.evaluate(data)
            assert [scores["val/loss"], scores["val_ema/loss"]] == pytest.approx(losses, abs=1e-12)
            if layout == "pp=2":
                with pytest.raises(samerun.InputError, match=r"predict\(\) need the whole model, but under pp=2"):
                    trainer.predict(data, forward)
                continue
            parts = trainer.predict(data, forward, ema)
            assert [part["size"] for part in parts] == [5, 5, 5, 5, 3] * (trainer.rank == 0)
            if parts:
                torch.testing.assert_close(torch.cat([p["logits"] for p in parts]), logits[ema], atol=1e-12, rtol=0)

    on_layout(layout, run)


@pytest.mark.parametrize("layout", ["fsdp=2", pytest.param("deepspeed=2", marks=pytest.mark.slow)])
def test_predictions_in_bf16_are_those_of_a_plain_model_under_autocast(layout):
    def run():
        parallel = {"deepspeed_stage": 3}
        trainer = make_trainer(task(), layout=layout, precision="bf16", parallel=parallel, **SETTINGS)
        trainer.fit()
        (model := toys.TiedModel(depth=4).eval()).load_state_dict(trainer.weights())
        with torch.autocast("cpu"):
            expected = torch.cat([model(tokens) for tokens in TEST_SET.tokens.split(2)])
        if parts := trainer.predict(TEST_SET, lambda model, batch: model(batch[0])):
            torch.testing.assert_close(torch.cat(parts), expected)
        return len(parts)

    assert on_layout(layout, run) == [12, 0]


def test_what_is_sampled_is_the_same_on_any_layout_and_by_sample_for_any_size():
    def sampled(layout, micro, randomness):
        def run():
            trainer = make_trainer(task(), layout=layout, eval={"micro": micro}, randomness=randomness)
            return trainer.predict(TEST_SET, lambda _, batch: torch.rand(len(batch[0]), 7))

        return torch.cat(on_layout(layout, run)[0])

    assert torch.equal(sampled("ddp=2", 3, "micro-batch"), drawn := sampled("single", 3, "micro-batch"))
    assert drawn.unique().numel() == drawn.numel()
    assert torch.equal(sampled("single", 3, "sample"), sampled("single", 10, "sample"))


def test_neither_changes_the_run():
    class Asking(samerun.Hook):
        def after_step(self, event):
            event.trainer.predict(TEST_SET, lambda model, batch: model(batch[0]) * torch.rand(()), ema=True)
            assert list(event.trainer.evaluate({"test": TEST_SET})) == ["val/test/loss", "val_ema/test/loss"]

    assert_same_run(train(task(), "fsdp=2", [Asking()], **SETTINGS), train(task(), "fsdp=2", **SETTINGS))


@pytest.mark.parametrize("layout", ["single", "ddp=2"])
def test_a_whole_batch_loss_scores_the_same_batches_at_any_eval_micro(layout):
    own, other = (train(Clip.task(), layout, duration="1 step", eval={"micro": micro}) for micro in (None, 5))
    assert_same_run(other, own, 1e-12)


def test_evaluation_needs_no_loss_but_training_does():
    def loss(model, batch):
        logits = model(batch[0])
        return {"loss": logits.square().mean()} if model.training else {"top": logits.amax((1, 2)).mean()}

    assert list(train(toys.tied_task(loss=loss), "fsdp=2", duration="1 step").lines[-1]) == ["step", "val/top"]
    with pytest.raises(samerun.InputError, match="Name the one to minimise"):
        train(toys.tied_task(loss=lambda model, batch: {"top": model(batch[0]).max()}))

    def critic(model, batch):
        return Gan.critic_loss(model, batch) if model.training else {"real": model.critic(batch[:, 0]).mean()}

    phases = dict(Gan.task().phases) | {"critic": samerun.Phase(critic, ["critic.*"])}
    scores = train(Gan.task(phases=phases), duration="1 step").lines[-1]
    assert scores.keys() == {"step", "val/loss", "val/critic/real", "val/generator/loss"}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda trainer: trainer.evaluate([]), r"^data is empty. Give it at least one sample\.$"),
        (lambda trainer: trainer.evaluate("test.jsonl"), "^data is a str"),
        (lambda trainer: trainer.evaluate({"a b": TEST_SET}), "has the name 'a b'"),
        (lambda trainer: trainer.evaluate(DataLoader(TEST_SET, 7)), "or set eval.micro to 7"),
        (lambda trainer: trainer.predict(print, TEST_SET), r"a dataset and a function\(model, batch\)"),
        (lambda trainer: trainer.predict(TEST_SET, print, ema=True), "the run keeps none"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(samerun.InputError, match=message):
        call(make_trainer(task()))


def test_an_error_on_raw_records_says_what_the_samples_must_be():
    trainer, records = make_trainer(toys.tied_task(loss=lambda model, batch: model(batch[0]).mean())), [{"text": "a"}]
    with pytest.raises(KeyError, match=r"like those of Task\.val_data"):
        trainer.evaluate(records)
    with pytest.raises(KeyError, match="give collate=function"):
        trainer.predict(records, lambda model, batch: model(batch[0]))


def test_an_error_in_one_ranks_function_reaches_all():
    def run():
        trainer = make_trainer(task(), layout="fsdp=2")
        with pytest.raises((ZeroDivisionError, samerun.TrainingError), match="division by zero"):
            trainer.predict(TEST_SET, lambda *_: 1 / (1 - trainer.rank))
        return len(trainer.predict(TEST_SET, lambda *_: None))

    assert on_layout("fsdp=2", run) == [12, 0]
