"""A metric may be a function of all predictions, and a mistake in any metric shows before training."""

import warnings
from functools import partial

import numpy as np
import pytest
import torch
import torchmetrics
from sklearn import metrics
from torch import nn
from torch.nn import functional

import samerun
from samerun.engine.step.joining import joined
from tests import toys
from tests.runs import assert_weights, make_trainer, on_layout, train

SHORT = {"duration": "2 steps", "batch": {"size": 12, "micro": 3}}
VAL = toys.points(23, seed=1)
LAYOUTS = ["single", "ddp=2", "pp=2", "tp=2"]
LAYOUTS += [
    pytest.param(one, marks=[pytest.mark.slow, pytest.mark.lengthy]) for one in ("zero=2", "fsdp=2", "ddp=2,pp=2")
]


def task_with(of, make=toys.batchnorm_task, **fields):
    """`of(output, target)` gives the metrics."""

    def criterion(output, target):
        return {"loss": functional.cross_entropy(output, target), **of(output, target)}

    return make(**{"criterion": criterion, "val_data": VAL} | fields)


def by_place(values):
    """It changes if any two values swap places, or if one is repeated or left out."""
    return float(np.asarray(values, dtype=float) @ np.sqrt(np.arange(len(values)) + 1))


def of_scikit_learn(output, target):
    return {
        "f1": (partial(metrics.f1_score, average="macro", zero_division=0), target, output.argmax(-1)),
        "accuracy": (metrics.accuracy_score, target, output.argmax(-1)),
        "auc": (lambda *pair: metrics.roc_auc_score(*pair, multi_class="ovr"), target, output.double().softmax(-1)),
        "error": (metrics.mean_squared_error, target, output[:, 0]),
        "order": (
            lambda rows, words: {"rows": by_place(rows[:, 1]), "words": by_place([*map(len, words)])},
            output,
            ["x" * label for label in target.tolist()],
        ),
    }


def plain_scores(model, weights, data, prefix):
    model.load_state_dict(weights)
    inputs, targets = data.tensors
    with torch.no_grad():
        given = of_scikit_learn(model.eval()(inputs.double()), targets)
    scores = {name: function(*inputs) for name, (function, *inputs) in given.items()}
    scores |= {f"order/{name}": value for name, value in scores.pop("order").items()}
    return {f"{prefix}/{name}": value for name, value in scores.items()}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_function_gets_each_sample_once_and_in_order(layout):
    sets = {"a": VAL, "b": toys.points(13, seed=2)}
    task = task_with(of_scikit_learn, toys.splittable_task, val_data=sets)
    run, model = train(task, layout, **SHORT, ema={"decay": 0.5}), task.model().double()
    for name, data in sets.items():
        expected = plain_scores(model, run.weights, data, f"val/{name}")
        expected |= plain_scores(model, run.ema, data, f"val_ema/{name}")
        assert {key: run.lines[-1][key] for key in expected} == pytest.approx(expected, rel=1e-10)


@pytest.mark.parametrize("layout", ["fsdp=2", "deepspeed=2"])
def test_scikit_learn_takes_bf16_outputs(layout):
    def run():
        trainer = make_trainer(task_with(of_scikit_learn), **SHORT, layout=layout, precision="bf16")
        trainer.fit()
        return trainer.evaluate(), trainer.predict(VAL, lambda model, batch: model(batch[0]))

    (scores, outputs), (other_scores, _) = on_layout(layout, run)
    assert outputs[0].dtype == torch.bfloat16
    assert scores["val/error"] == metrics.mean_squared_error(VAL.tensors[1], torch.cat(outputs)[:, 0].float())
    assert scores == other_scores


def test_the_best_checkpoint_follows_a_function(tmp_path):
    best = {"best": {"metric": "val/error", "mode": "max"}}
    settings = SHORT | {"duration": "4 steps", "eval": {"every": "1 step"}, "checkpoint": best}
    lines = train(task_with(of_scikit_learn), run_dir=tmp_path, **settings).lines
    step = max((line for line in lines if "val/error" in line), key=lambda line: line["val/error"])["step"]
    assert step in [int(path.name.removeprefix("step-")) for path in tmp_path.glob("checkpoints/step-*")]


def test_a_function_that_samples_gives_the_same_on_any_layout():
    task = task_with(lambda _, target: {"drawn": (lambda _: np.random.rand() + torch.rand(()), target)})
    assert len({train(task, layout, **SHORT).lines[-1]["val/drawn"] for layout in ("single", "ddp=2")}) == 1


def test_compute_metrics_gets_what_transformers_trainer_gives_it(tmp_path):
    import transformers

    def compute_metrics(eval_pred):
        logits, labels = eval_pred
        kept = labels != -100
        return {
            "accuracy": (np.argmax(logits, axis=-1)[kept] == labels[kept]).mean(),
            "logits": by_place(logits.ravel()),
            "labels": by_place(labels.ravel()),
        }

    def loss(model, batch):
        output = model(**batch)
        adapted = lambda *xs: compute_metrics(transformers.EvalPrediction(*map(np.asarray, xs)))  # noqa: E731
        return {"loss": output.loss, "tags": (adapted, output.logits, batch["labels"])}

    def collate(samples):
        pad = partial(nn.utils.rnn.pad_sequence, samples, batch_first=True)
        return {"input_ids": pad(), "attention_mask": pad() > 0, "labels": torch.where(pad() > 0, pad() % 2, -100)}

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "num_hidden_layers": 1}
    model = transformers.BertForTokenClassification(transformers.BertConfig(vocab_size=20, **sizes))
    data = [torch.arange(1, length + 1) for length in (3, 2, 5, 9, 1, 4, 2)]
    arguments = transformers.TrainingArguments(
        tmp_path, per_device_eval_batch_size=3, use_cpu=True, remove_unused_columns=False, report_to=[]
    )
    theirs = transformers.Trainer(model, arguments, collate, compute_metrics=compute_metrics).evaluate(data)
    task = samerun.Task(model=model, train_data=data, val_data=data, collate=collate, loss=loss)
    ours = make_trainer(task, **SHORT, precision="fp32").evaluate()
    for name in "accuracy", "logits", "labels":
        assert ours[f"val/tags/{name}"] == pytest.approx(theirs[f"eval_{name}"])


def test_inputs_keep_their_form_as_they_are_joined():
    def part(rows, width):
        ones = torch.ones(rows, width)
        return {
            "pair": (ones.bool(), ones.byte()),
            "array": ones.numpy(),
            "words": ("a",) * rows,
            "none": None,
            "squeezed": ones[:, 0].squeeze(),
        }

    whole = joined("m", [part(2, 1), part(1, 2)], [2, 1])
    assert whole["pair"][0].tolist() == [[True, False], [True, False], [True, True]]
    assert whole["pair"][1].tolist() == whole["array"].tolist() == [[1, -100], [1, -100], [1, 1]]
    assert isinstance(whole["array"], np.ndarray)
    assert (whole["words"], whole["none"], whole["squeezed"].shape) == (["a"] * 3, None, (3,))
    with pytest.raises(samerun.InputError, match=r"metric m has the shapes \(2, 3\), \(3,\)"):
        joined("m", [torch.ones(2, 3), torch.ones(3)], [2, 1])
    with pytest.raises(samerun.InputError, match="metric m differs between micro-batches"):
        joined("m", [torch.ones(2), [1.0]], [2, 1])


MISTAKES = {
    "classes": (lambda o, t: (torchmetrics.F1Score("multiclass", num_classes=5), o, t), "m failed with ValueError"),
    "shapes": (lambda o, t: (torchmetrics.MeanSquaredError(), o, t), "m failed with RuntimeError"),
    "no average": (
        lambda o, t: (torchmetrics.F1Score("multiclass", num_classes=3, average=None), o, t),
        "m must compute one",
    ),
    "raises": (lambda o, t: (metrics.accuracy_score, t, o), "m failed with ValueError"),
    "text": (lambda o, t: (metrics.classification_report, t, o.argmax(-1)), "m gave a str"),
    "nothing": (lambda o, t: (lambda _: {"part": None}, t), "m/part gave None"),
    "array": (lambda o, t: (metrics.confusion_matrix, t, t), "m gave 9 values"),
    "mean": (lambda o, t: (np.mean, o.mean()), "m is one number for a whole micro-batch"),
    "constant": (lambda o, t: (metrics.f1_score, t, t, "macro"), "m is one str.*\n.*functools.partial"),
    "no inputs": (lambda o, t: metrics.f1_score, "m is a function.*Give it with its inputs"),
}


def refusal(task, hooks=(), **settings):
    trainer = make_trainer(task, hooks, **SHORT | settings)
    with pytest.raises(samerun.InputError) as caught:
        trainer.fit()
    assert trainer.step == 0
    return caught


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_in_a_metric_shows_before_the_first_step(mistake):
    measure, message = MISTAKES[mistake]
    refusal(task_with(lambda *pair: {"m": measure(*pair)})).match(f"metric {message}")


@pytest.mark.parametrize("layout", ["fsdp=2", "pp=2"])
@pytest.mark.parametrize("mistake", ["classes", "raises"])
def test_all_ranks_refuse_it_together(layout, mistake):
    measure, message = MISTAKES[mistake]
    task = task_with(lambda *pair: {"m": measure(*pair)}, toys.splittable_task)
    on_layout(layout, lambda: refusal(task, layout=layout).match(f"metric {message}"))


@pytest.mark.parametrize("layout", ["single", "ddp=2"])
def test_a_metric_that_needs_more_samples_passes_without_a_warning_or_a_trace(layout):
    class Counting:
        calls = 0

        def __call__(self, _):
            self.calls += 1
            return self.calls

    def of(output, target):
        report = partial(metrics.classification_report, target_names=[*"abc"], output_dict=True, zero_division=0)
        return {
            "auc": (metrics.roc_auc_score, target == 2, output[:, 2]),
            "report": (report, target, target),
            "four": (partial(metrics.precision_recall_fscore_support, average="macro"), target, target),
            "calls": (counting, target),
            "auroc": (auroc, output[:, 2].sigmoid(), target == 2),
        }

    def run():
        with warnings.catch_warnings(record=True, action="always") as caught:
            trainer = make_trainer(task_with(of, dropout=0.3, val_data=by_class), **SHORT, layout=layout)
            trainer.fit()
        assert not [str(warning.message) for warning in caught]
        assert (counting.calls, auroc.update_count) == (trainer.rank == 0, 0)
        return trainer.weights()

    counting, auroc = Counting(), torchmetrics.AUROC("binary")
    by_class = torch.utils.data.Subset(VAL, VAL.tensors[1].argsort().tolist())
    plain = toys.batchnorm_task(0.3, val_data=None, criterion=lambda *pair: functional.cross_entropy(*pair))
    assert_weights(on_layout(layout, run)[0], train(plain, layout, **SHORT).weights)


def test_a_metric_may_give_nan_until_the_model_is_trained():
    def once_trained(meanwhile):
        start = toys.seeded(toys.batchnorm_model).eval()(VAL.tensors[0].double())
        return task_with(lambda o, _: {"m": (lambda x: meanwhile if torch.allclose(x, start[: len(x)]) else 1, o)})

    refusal(once_trained(None)).match(r'before training, on all of val_data\..*give float\("nan"\)')
    assert train(once_trained(float("nan")), **SHORT).lines[-1]["val/m"] == 1


def watching(metric):
    """The hooks and the settings of each thing that watches one."""
    section, every = {"metric": metric, "mode": "max"}, {"eval": {"every": "2 steps"}}
    return {
        "checkpoint.best.metric": ([], every | {"checkpoint": {"best": section}}),
        "schedule.plateau.metric": ([], every | {"schedule": {"plateau": section}}),
        "EarlyStopping's metric": ([samerun.EarlyStopping(**section)], every),
    }


@pytest.mark.parametrize("watcher", watching("val/loss"))
def test_a_misspelt_metric_is_refused_before_the_first_step(watcher, tmp_path):
    hooks, settings = watching("val_ema/b/order/row")[watcher]
    task = task_with(of_scikit_learn, val_data={"a": VAL, "b": VAL})
    caught = refusal(task, hooks, **settings, ema={"decay": 0.5}, run_dir=tmp_path)
    caught.match(f"{watcher} is val_ema/b/order/row, .*Did you mean val_ema/b/order/rows")


@pytest.mark.parametrize("metric", ["val/rare", "val/late", "val/added"])
def test_a_metric_that_the_first_samples_lack_may_be_watched(metric):
    class Adding(samerun.Hook):
        def after_eval(self, event):
            event.log("val/added", 1.0)

    def of(_, target):
        return ({"rare": 1.0} if len(target) < 3 else {}) | ({"late": 1.0} if samerun.current().step > 1 else {})

    hooks, settings = watching(metric)["EarlyStopping's metric"]
    assert train(task_with(of), hooks=hooks + [Adding()] * (metric == "val/added"), **SHORT | settings).step == 2


def test_a_whole_batchs_loss_is_checked_on_a_whole_batch():
    def batch_loss(_model, rows):
        return {"loss": rows.topk(12, 0).values.mean(), "order": (by_place, rows[:, 0])}

    fields = {"embed": lambda model, batch: model(batch[0]), "batch_loss": batch_loss, "criterion": None}
    task = toys.batchnorm_task(model=lambda: nn.Linear(5, 2), val_data=toys.points(24), **fields)
    run = train(task, "ddp=2", **SHORT)
    rows = functional.linear(task.val_data.tensors[0].double(), **run.weights)
    assert run.lines[-1]["val/order"] == pytest.approx(by_place(rows[:, 0]))
