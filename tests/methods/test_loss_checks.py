"""What a loss keeps from a loop of its own."""

import pandas
import pytest
import torch
import torch.distributed as dist
from scipy.stats import spearmanr
from sklearn.metrics import accuracy_score, f1_score
from torch.nn import functional
from torch.utils.data import DataLoader, default_collate
from torchmetrics import F1Score, MeanMetric, MeanSquaredError
from torchmetrics.functional import mean_squared_error
from torchmetrics.functional.classification import multiclass_recall

import samerun
from samerun.errors import AnotherRankFailed
from tests import toys
from tests.ranks import on_kept_ranks, on_ranks
from tests.runs import assert_same_run, assert_weights, make_trainer, on_layout, train


def task_that(act):
    def loss(model, batch):
        value = functional.cross_entropy(model(batch[0]), batch[1])
        if model.training:
            act(model, value)
        return value

    return toys.tied_task(loss=loss)


LEFTOVERS = {
    "zero_grad": lambda model, _: model.zero_grad(),
    "zero_grad in place": lambda model, _: model.zero_grad(set_to_none=False),
    "backward": lambda _, loss: loss.backward(retain_graph=True),
}


@pytest.mark.parametrize("layout", ["single", "ddp=2", "fsdp=2"])
def test_a_loss_that_changes_gradients_is_refused_or_does_no_harm(layout):
    def run():
        clean = make_trainer(
            task_that(lambda *_: None), layout=layout, duration="1 step", optimizer={"name": "sgd", "lr": 0.1}
        )
        clean.fit()
        refused = []
        for name, act in LEFTOVERS.items():
            trainer = make_trainer(
                task_that(act), layout=layout, duration="1 step", optimizer={"name": "sgd", "lr": 0.1}
            )
            try:
                trainer.fit()
            except samerun.InputError as error:
                assert "Leave out zero_grad and backward" in str(error)
                refused.append(name)
            else:
                assert_weights(trainer.weights(), clean.weights(), 1e-12)
        return refused

    assert "backward" in on_layout(layout, run)[0]


def test_a_gradient_that_is_not_accumulated_is_allowed():
    asking = task_that(lambda model, loss: torch.autograd.grad(loss, [*model.parameters()], retain_graph=True))
    assert_same_run(train(asking, duration="2 steps"), train(task_that(lambda *_: None), duration="2 steps"))


@pytest.mark.parametrize("in_training", [True, False])
def test_a_metric_that_the_loss_calls_is_refused_before_any_update(in_training):
    metric = F1Score("multiclass", num_classes=toys.VOCABULARY, average="macro", ignore_index=-100)

    def criterion(output, target):
        values = {"f1": metric(output, target)} if torch.is_grad_enabled() == in_training else {}
        return {"loss": functional.cross_entropy(output, target), **values}

    trainer = make_trainer(toys.tied_task(criterion=criterion), duration="1 step")
    with pytest.raises(samerun.InputError, match=r"(?s)calls or updates MulticlassF1Score.*\(metric, output, target\)"):
        trainer.fit()
    assert trainer.step == 0


def test_ways_on_from_a_metric_that_the_loss_calls():
    metric = F1Score("multiclass", num_classes=toys.VOCABULARY, average="macro", ignore_index=-100)

    def criterion(output, target):
        penalty = mean_squared_error(output.flatten(), torch.zeros_like(output).flatten())
        return {"loss": functional.cross_entropy(output, target) + penalty, "f1": (metric, output, target)}

    run = train(task := toys.tied_task(criterion=criterion), duration="1 step")
    (model := toys.seeded(task.model)).load_state_dict(run.weights)
    tokens, targets = default_collate([*task.val_data])
    assert run.lines[-1]["val/f1"] == pytest.approx(metric.clone()(model.eval()(tokens), targets).item())


SCORES = {
    "f1_score": lambda output, target: 100 * f1_score(target, output.argmax(-1), average="macro"),
    "spearmanr": lambda output, target: spearmanr(output[:, 0], target).statistic,
    "multiclass_recall": lambda output, target: multiclass_recall(output, target, 3),
}


def scoring_task(score):
    def criterion(output, target):
        logged = {} if torch.is_grad_enabled() else {"score": score(output, target)}
        return {"loss": functional.cross_entropy(output, target), **logged}

    return toys.batchnorm_task(criterion=criterion)


@pytest.mark.filterwarnings("ignore:An input array is constant")
@pytest.mark.parametrize(("name", "layout"), [*((name, "single") for name in SCORES), ("f1_score", "pp=2")])
def test_a_score_function_that_the_loss_calls_is_refused_before_any_update(name, layout):
    def run():
        trainer = make_trainer(scoring_task(SCORES[name]), layout=layout, duration="1 step")
        with pytest.raises((samerun.InputError, AnotherRankFailed)) as refusal:
            trainer.fit()
        return trainer.step, str(refusal.value)

    step, message = on_layout(layout, run, on_ranks)[-1]
    assert step == 0 and f"The loss calls {name} itself" in message


def test_a_score_function_that_is_a_mean_may_be_called_and_any_other_may_be_returned():
    def f1(target, prediction):
        return f1_score(target, prediction, average="macro")

    def criterion(output, target):
        guess = output.argmax(-1)
        scores = {"accuracy": accuracy_score(target, guess), "f1": (f1, target, guess)}
        return {"loss": functional.cross_entropy(output, target), **scores}

    run = train(task := toys.batchnorm_task(criterion=criterion), duration="1 step")
    (model := toys.seeded(task.model)).load_state_dict(run.weights)
    inputs, targets = default_collate([*task.val_data])
    guesses = model.eval()(inputs.double()).argmax(-1)
    expected = {"val/accuracy": accuracy_score(targets, guesses), "val/f1": f1(targets, guesses)}
    assert {name: run.lines[-1][name] for name in expected} == pytest.approx(expected)


def test_a_differentiable_metric_may_be_the_loss():
    def task(error):
        return toys.tied_task(criterion=lambda output, _: error(output.flatten(), output.new_ones(output.numel())))

    assert_same_run(*(train(task(e), duration="2 steps") for e in (MeanSquaredError(), functional.mse_loss)), 1e-6)


@pytest.mark.parametrize("in_training", [True, False])
def test_a_collective_in_the_loss_is_refused_before_any_update(in_training):
    def criterion(output, target):
        count = (target >= 0).sum()
        if torch.is_grad_enabled() == in_training:
            dist.all_reduce(count)
        return functional.cross_entropy(output, target, reduction="sum") / count

    def run():
        trainer = make_trainer(toys.tied_task(criterion=criterion), layout="ddp=2", duration="1 step")
        with pytest.raises(samerun.InputError, match=r"(?s)calls a collective.*samerun.Mean.*batch_loss.*averaged"):
            trainer.fit()
        return trainer.step

    assert on_kept_ranks(2, run) == [0, 0]


def test_a_hook_may_call_a_collective():
    class Reducing(samerun.Hook):
        def after_loss(self, event):
            dist.all_reduce(torch.ones(()))

        after_backward = after_loss

    task = toys.tied_task()
    assert_same_run(train(task, "ddp=2", [Reducing()], duration="2 steps"), train(task, duration="2 steps"), 1e-12)


def test_a_parameter_that_each_forward_changes_is_refused_and_a_hook_can_change_it():
    def shrink(model):
        with torch.no_grad():
            next(model.parameters()).mul_(0.9)

    def loss(model, batch):
        shrink(model)
        return functional.cross_entropy(model(batch[0]), batch[1])

    class Shrinking(samerun.Hook):
        def after_step(self, event):
            shrink(event.model)

    task, settings = toys.tied_task(loss=loss, val_data=None), {"duration": "2 steps"}
    with pytest.raises(samerun.InputError, match=r"(?s)forward changes the parameter.*after_step"):
        train(task, "ddp=2", **settings)
    assert train(task, "ddp=2", defaults="v0.1", **settings).step == 2
    assert_same_run(*(train(toys.tied_task(), on, [Shrinking()], **settings) for on in ("ddp=2", "single")), 1e-12)


def test_a_forward_may_clamp_a_parameter():
    def loss(model, batch):
        next(model.parameters()).data.clamp_(max=0.1)
        return functional.cross_entropy(model(batch[0]), batch[1])

    task = toys.tied_task(loss=loss, val_data=None)
    assert_same_run(*(train(task, layout, duration="3 steps") for layout in ("ddp=2", "single")), 1e-12)


def test_lightnings_forms_are_pointed_to_ours():
    with pytest.raises(samerun.InputError, match=r"as in \(metric, output, target\)"):
        train(toys.tied_task(criterion=lambda output, _: {"loss": output.mean(), "mean": MeanMetric()}))
    with pytest.raises(samerun.InputError, match=r"list of DataLoaders, not of samples\. Give a dict of named sets"):
        make_trainer(toys.tied_task(val_data=[DataLoader(toys.Sequences(4), 2)]))


def test_a_data_frame_is_refused_as_its_index_gives_columns():
    with pytest.raises(samerun.InputError, match=r"train_data is a DataFrame\. Give its rows"):
        make_trainer(toys.tied_task(train_data=pandas.DataFrame(torch.eye(4).numpy())))
