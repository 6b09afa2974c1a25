"""A loss is a total and a count."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import samerun
from tests import toys
from tests.runs import assert_same_run, assert_weights, make_trainer, on_layout, train

ONE_STEP = {"duration": "1 step", "optimizer": {"name": "momentum", "lr": 1.0}, "data": {"shuffle": False}}


def linear():
    return nn.Sequential(nn.Linear(5, 3), nn.LogSoftmax(1))


def check_against_whole_batch(criterion, data, micro, layout="single", given=None):
    model, (inputs, targets) = toys.seeded(linear), data.tensors
    whole = criterion(model(inputs.double()), targets)
    whole.backward()
    task = samerun.Task(model=linear, train_data=data, val_data=data, criterion=given or criterion)
    run = train(task, layout, batch={"size": len(data), "micro": micro}, **ONE_STEP)
    assert_weights(run.weights, {name: (p - p.grad).detach() for name, p in model.named_parameters()}, 1e-14)
    assert run.lines[0]["loss"] == pytest.approx(whole.item(), abs=1e-14)


WEIGHTS = torch.tensor([0.2, 1.0, 3.0], dtype=torch.float64)
CLASSES = torch.tensor([0, 2, 1, 1, -100, -100, 2, -100])
PROBABILITIES = torch.rand(8, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(0)).softmax(1)


@pytest.mark.parametrize("micro", [1, 2, 8])
@pytest.mark.parametrize(
    ("criterion", "targets"),
    [
        (nn.CrossEntropyLoss(), CLASSES),
        (nn.CrossEntropyLoss(WEIGHTS, label_smoothing=0.1), CLASSES),
        (nn.CrossEntropyLoss(ignore_index=1), CLASSES.clamp(min=0)),
        (nn.NLLLoss(WEIGHTS), CLASSES),
        (nn.CrossEntropyLoss(WEIGHTS), PROBABILITIES),
        (nn.MSELoss(), PROBABILITIES),
    ],
)
def test_criterion_is_counted_as_it_counts_itself(criterion, targets, micro):
    check_against_whole_batch(criterion, torch.utils.data.TensorDataset(toys.points(8).tensors[0], targets), micro)


@pytest.mark.parametrize("layout", ["single", "ddp=2"])
@pytest.mark.parametrize("if_empty", [None, samerun.Mean(0.0, 0)], ids=["NaN times zero", "constant"])
def test_micro_batch_with_nothing_to_count_adds_nothing(layout, if_empty):
    def criterion(output, target):
        count = (target >= 0).sum()
        return if_empty if if_empty and not count else samerun.Mean(functional.nll_loss(output, target) * count, count)

    data = torch.utils.data.TensorDataset(toys.points(8).tensors[0], CLASSES)
    check_against_whole_batch(nn.NLLLoss(), data, 1, layout, given=criterion)


def test_loss_that_is_meant_for_each_micro_batch_is_the_same_on_every_layout():
    def contrastive(model, batch):
        features = model(batch[0])
        total = functional.cross_entropy(features @ features.T, torch.arange(len(features)), reduction="sum")
        return samerun.Mean(total, len(features))

    task = samerun.Task(model=linear, train_data=toys.points(30), loss=contrastive)
    settings = {"batch": {"size": 12, "micro": 4}, "duration": "3 steps"}
    assert_same_run(train(task, "ddp=3", **settings), train(task, **settings), 1e-12)


def test_dict_batch_gives_keywords_and_labels():
    class Model(nn.Linear):
        def forward(self, *, features):
            return super().forward(features)

    samples = [{"features": x, "labels": y} for x, y in toys.points(12)]
    by_keyword = samerun.Task(model=lambda: Model(5, 3), train_data=samples, criterion=nn.CrossEntropyLoss())
    by_place = samerun.Task(model=lambda: nn.Linear(5, 3), train_data=toys.points(12), criterion=nn.CrossEntropyLoss())
    assert_same_run(train(by_keyword, **ONE_STEP), train(by_place, **ONE_STEP))


@pytest.mark.parametrize(
    ("criterion", "message"),
    [
        (lambda output, target: output.sum(1), r"shape \(2,\), but must be a scalar"),
        (lambda output, target: output.sum().item(), "The loss is a float"),
        (lambda output, target: None, "The loss is a NoneType"),
        (lambda output, target: {"error": output.sum()}, "Name the one to minimise"),
        (lambda output, target: {"loss": output.sum(), "lr": 1.0}, "named 'lr'"),
        (lambda output, target: {"loss": output.sum(), "each": output}, "The metric each has the shape"),
        (lambda output, target: output.mean().detach(), "no trainable parameter a gradient"),
        (nn.CrossEntropyLoss(reduction="sum"), "reduction='sum'"),
        (nn.Bilinear(3, 3, 1), "has parameters"),
    ],
)
def test_loss_that_cannot_be_used_is_refused(criterion, message):
    with pytest.raises(samerun.InputError, match=message):
        train(samerun.Task(model=linear, train_data=toys.points(12), criterion=criterion), **ONE_STEP)


@pytest.mark.parametrize("layout", ["single", "fsdp=3"])
@pytest.mark.slow
def test_metrics_that_are_no_means_are_exact(layout):
    from scipy.stats import pearsonr
    from sklearn.metrics import f1_score, roc_auc_score

    data = toys.points(41, seed=3)

    def run():
        import torchmetrics

        f1 = torchmetrics.F1Score("multiclass", num_classes=3, average="macro")
        auroc, pearson = torchmetrics.AUROC("multiclass", num_classes=3), torchmetrics.PearsonCorrCoef()

        def criterion(output, target):
            measures = {"f1": (f1, output, target), "auroc": (auroc, output.exp(), target)}
            return {"loss": functional.nll_loss(output, target), "r": (pearson, output[:, 0], output[:, 1])} | measures

        task = samerun.Task(model=linear, train_data=data, val_data=data, criterion=criterion)
        trainer = make_trainer(task, layout=layout, duration="1 step", optimizer={"lr": 0.0})
        assert "f1" not in next(trainer.steps()).metrics
        return trainer.evaluate()

    inputs, targets = data.tensors
    output = toys.seeded(linear)(inputs.double()).detach()
    expected = {
        "val/loss": functional.nll_loss(output, targets).item(),
        "val/f1": f1_score(targets, output.argmax(1), average="macro"),
        "val/auroc": roc_auc_score(targets, output.exp(), multi_class="ovr"),
        "val/r": pearsonr(output[:, 0], output[:, 1]).statistic,
    }
    for scores in on_layout(layout, run):
        assert scores == pytest.approx(expected, abs=1e-6)  # torchmetrics computes in float32
