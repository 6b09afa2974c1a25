"""Tiny language models, and a plain PyTorch loop that runs them on one document at a time."""

from contextlib import nullcontext

import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM

from samerun.tasks.language_model import make_task
from tests.runs import assert_same_run, assert_weights, make_trainer, on_layout, train
from tests.tasks.test_every_model import TEXTS
from tests.tasks.test_hugging_face import IN_FLOAT64, OnlyFloat64, write_records
from tests.tasks.tiny_models import save_tiny
from tests.toys import seeded

LR, STEPS = 0.05, 2
SGD = {"name": "sgd", "lr": LR, "weight_decay": 0.0, "momentum": 0.0}
TWO_LAYERS = {"num_hidden_layers": 2}
MIXTURE = TWO_LAYERS | {"num_local_experts": 4, "num_experts_per_tok": 2, "output_router_logits": True}


def arguments_of(folder, kind=None, changes=None, copies=1, **arguments):
    """Without `kind`, for the built-in GPT. No number of ranks divides the context."""
    data = write_records(folder / "data.jsonl", [{"text": text} for text in TEXTS * copies])
    model = {"model": save_tiny(folder / kind, kind, **changes or {})} if kind else {"width": 24, "depth": 2}
    return model | {"data": data, "val_share": 0, "context": 53 if kind else 131} | arguments


def settings_for(task, **settings):
    """Each step has all rows, so their order does not matter."""
    batch = {"size": len(task.train_data), "micro": 1}
    return {"duration": f"{STEPS} steps", "batch": batch, "optimizer": SGD, "schedule": {"name": "constant"}} | settings


def documents_in(row):
    bounds = (row["positions"] == 0).nonzero()[1:, 0].tolist()
    pairs = zip(row["tokens"].tensor_split(bounds), row["targets"].tensor_split(bounds), strict=True)
    return [(tokens[targets >= 0], targets[targets >= 0]) for tokens, targets in pairs if (targets >= 0).any()]


def plain_weights(arguments):
    """Transformers' own model, attention and router loss, in float64 throughout."""
    task, folder = make_task(**arguments), arguments.get("model")
    model = (
        AutoModelForCausalLM.from_pretrained(folder, use_kernels=False, **IN_FLOAT64) if folder else seeded(task.model)
    )
    optimizer = torch.optim.SGD(model.double().parameters(), LR)
    rows = [documents_in(row) for row in task.train_data]
    for _ in range(STEPS):
        with OnlyFloat64():
            total = sum(_total(model, documents) for documents in rows)
        optimizer.zero_grad()
        (total / sum(len(targets) for documents in rows for _, targets in documents)).backward()
        optimizer.step()
    return model.state_dict()


def _total(model, documents):
    if not hasattr(model, "config"):
        return sum(F.cross_entropy(model(tokens[None])[0], targets, reduction="sum") for tokens, targets in documents)
    tokens, targets = (
        pad_sequence(part, True, fill) for part, fill in zip(zip(*documents, strict=True), (0, -100), strict=True)
    )
    output = model(input_ids=tokens, attention_mask=(targets >= 0).long(), use_cache=False)
    total = F.cross_entropy(output.logits.transpose(1, 2), targets, reduction="sum")
    if getattr(output, "aux_loss", None) is None:
        return total
    return total + model.config.router_aux_loss_coef * output.aux_loss * (targets >= 0).sum()


def assert_plain_loops_weights(arguments, layout):
    def run():
        task = make_task(**arguments)
        trainer = make_trainer(task, **settings_for(task, layout=layout))
        with OnlyFloat64() if "model" in arguments else nullcontext():
            trainer.fit()
        return trainer.weights()

    expected = plain_weights(arguments)
    for weights in on_layout(layout, run):
        assert_weights(weights, expected, 1e-10)


def assert_one_processes_run(arguments, layout, tolerance=1e-6, **settings):
    """The default tolerance is for Transformers' models, which compute their norms in float32."""
    task = make_task(**arguments)
    settings = settings_for(task) | settings
    assert_same_run(train(task, layout, **settings), train(task, **settings), tolerance)
