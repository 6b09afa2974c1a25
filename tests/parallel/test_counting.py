"""A scalar loss gives what a plain loop gives on the whole batch, or is refused before the first update."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.functional import cross_entropy
from torch.utils.data import default_collate

import samerun
from tests import toys
from tests.runs import (
    assert_same_run,
    assert_weights,
    compiling_with,
    make_trainer,
    tensor_scalars,
    train,
)

pytestmark = pytest.mark.filterwarnings("error::UserWarning:samerun")

SIZE, STEPS = 8, 2
SETTINGS = {
    "duration": f"{STEPS} steps",
    "batch": {"size": SIZE, "micro": 2},
    "optimizer": {"name": "sgd", "lr": 0.1, "momentum": 0.0},
    "data": {"shuffle": False},
}
WEIGHTS = torch.linspace(0.0, 3.0, toys.VOCABULARY, dtype=torch.float64)


def sequences(size, seed=0):
    """The third and fourth have no counted token, and the fifth only some of weight zero."""
    data = toys.Sequences(size, seed)
    data.targets[2:4] = -100
    data.targets[4].clamp_(max=0)
    return data


def tied_task(**fields):
    return toys.tied_task(**{"depth": 2, "train_data": sequences(16), "val_data": sequences(11, 1)} | fields)


def as_dict(result):
    values = result if isinstance(result, dict) else {"loss": result}
    return {name: v.total / v.count if isinstance(v, samerun.Mean) else v for name, v in values.items()}


def assert_as_plain_loop(task, layout="single", plain=None, tolerance=1e-12, **settings):
    """The weights, the logged values and the evaluation."""
    plain = plain or task.loss or (lambda model, batch: task.criterion(model(batch[0]), batch[1]))
    model, collate, data, lines = toys.seeded(task.model), task.collate or default_collate, task.train_data, []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(STEPS):
        lines.append(as_dict(plain(model, collate([data[step * SIZE + place] for place in range(SIZE)]))))
        optimizer.zero_grad()
        lines[-1]["loss"].backward()
        optimizer.step()
    if task.val_data:
        scores = as_dict(plain(model.eval(), collate([task.val_data[i] for i in range(len(task.val_data))])))
        lines.append({f"val/{name}": value for name, value in scores.items()})
    run = train(task, layout, **SETTINGS | settings)
    assert_weights(run.weights, model.state_dict(), tolerance)
    for line, expected in zip(run.lines, lines, strict=True):
        numbers = {name: torch.as_tensor(value, dtype=torch.float64).item() for name, value in expected.items()}
        assert {name: line[name] for name in expected} == pytest.approx(numbers, abs=tolerance)


def in_place(output, target):
    loss = torch.zeros((), dtype=output.dtype)
    loss += cross_entropy(output, target)
    loss /= 2
    loss += 0.1 * output.square().mean()
    return loss


def with_values(output, target):
    tokens, penalty = cross_entropy(output, target), output.square().mean()
    values = {"tokens": tokens.detach(), "number": tokens.item(), "penalty": penalty, "bits": tokens / np.log(2).item()}
    return {"loss": tokens + 0.1 * penalty, **values}


def skipping_empty(output, target):
    return cross_entropy(output, target) if (target >= 0).any() else output.sum() * 0


def sample_by_sample(output, target):
    target = torch.cat([target[:, :1].clamp(min=0), target[:, 1:]], 1)
    return torch.stack([cross_entropy(scores.T, own) for scores, own in zip(output, target, strict=True)]).mean()


CRITERIA = {
    "tokens": cross_entropy,
    "weights": lambda output, target: cross_entropy(output, target, WEIGHTS),
    "smoothing": lambda output, target: cross_entropy(output, target, WEIGHTS + 1, label_smoothing=0.1),
    "nll": lambda output, target: functional.nll_loss(output.log_softmax(1), target.clamp(min=0), ignore_index=0),
    "scaled": lambda output, target: 1 - (-2 * nn.CrossEntropyLoss()(output, target)).float().double() / 3,
    "two heads": lambda output, target: (
        cross_entropy(output, target) + cross_entropy(output[..., 0], target[:, 0].clamp(min=0), WEIGHTS + 1)
    ),
    "heads in a loop": lambda output, target: sum(cross_entropy(output[..., n:], target[:, n:]) for n in (0, 2)),
    "only as a metric": lambda output, target: {"loss": output.square().mean(), "ce": cross_entropy(output, target)},
    "in place": in_place,
    "with values": with_values,
    "skipping empty": skipping_empty,
    "sample by sample": sample_by_sample,
}


@pytest.mark.parametrize("micro", [1, 2, SIZE])
@pytest.mark.parametrize("name", CRITERIA)
def test_scalar_gets_the_counts_of_its_cross_entropies(name, micro):
    settings = {"batch": {"size": SIZE, "micro": micro}, "eval": {"micro": 3}}
    assert_as_plain_loop(tied_task(criterion=CRITERIA[name]), tolerance=1e-6 if name == "scaled" else 1e-12, **settings)


def test_counts_are_right_as_tensors_too():
    with tensor_scalars():
        assert_as_plain_loop(tied_task(criterion=with_values))


@pytest.mark.parametrize(
    ("layout", "settings"),
    [
        ("ddp=2", {}),
        *(pytest.param(layout, {}, marks=pytest.mark.slow) for layout in ("ddp=3", "fsdp=2", "tp=2", "deepspeed=2")),
        pytest.param("ddp=2", {"exact": True}, marks=pytest.mark.slow),
    ],
)
def test_several_counts_on_each_layout(layout, settings):
    if layout.startswith("deepspeed"):
        task, settings = tied_task(criterion=with_values), SETTINGS | {"precision": "fp32"}
        assert_same_run(train(task, layout, **settings), train(task, **settings), 1e-5)
    else:
        assert_as_plain_loop(tied_task(criterion=with_values), layout, **settings)


@pytest.mark.slow
def test_several_counts_in_a_pipeline():
    assert_as_plain_loop(tied_task(criterion=with_values, model=chain), "pp=2")


class Transposed(nn.Linear):
    def forward(self, hidden):
        return super().forward(hidden).transpose(1, 2)


def chain():
    embedding = nn.Embedding(toys.VOCABULARY, toys.WIDTH)
    return nn.Sequential(embedding, toys.Block(0.0), toys.Block(0.0), Transposed(toys.WIDTH, toys.VOCABULARY))


@pytest.mark.slow
def test_several_counts_in_bf16_on_fsdp():
    task, settings = tied_task(criterion=with_values), SETTINGS | {"precision": "bf16"}
    whole = train(task, **settings | {"batch": {"size": SIZE, "micro": SIZE}})
    assert_weights(train(task, "fsdp=2", **settings).weights, whole.weights, 5e-3)


def test_counts_that_first_differ_in_a_later_step_and_after_a_resume(tmp_path):
    class Calls(samerun.Hook):
        count = 0

        def before_forward(self, event):
            self.count += 1

        def state_dict(self):
            return {"count": self.count}

        def load_state_dict(self, state):
            self.count = state["count"]

    data = sequences(16)
    data.targets[:SIZE] = 1
    task, calls = tied_task(criterion=with_values, train_data=data), Calls()
    assert_as_plain_loop(task)
    settings = SETTINGS | {"duration": "4 steps"}
    unbroken = train(task, hooks=[calls], **settings)
    assert calls.count == 4 * 4
    train(task, run_dir=tmp_path, stop_after="2 steps", **settings)
    assert_same_run(train(task, run_dir=tmp_path, **settings), unbroken)


@pytest.mark.parametrize("penalty", [0.0, 0.1])
def test_bits_stay_where_the_count_is_that_of_the_samples(penalty):
    def criterion(output, target):
        loss = cross_entropy(output, target)
        return loss + penalty * output.square().mean() if penalty else loss

    task, settings = toys.batchnorm_task(0.1, criterion=criterion), {"precision": "fp32", "duration": "3 steps"}
    assert_weights(train(task, **settings).weights, train(task, defaults="v0.1", **settings).weights)


def test_stored_run_of_the_old_defaults_counts_samples_and_refuses_nothing():
    def summed(output, target):
        return cross_entropy(output, target) + output.square().sum()

    def by_samples(output, target):
        return samerun.Mean(summed(output, target).double() * len(output), len(output))

    old = train(toys.tied_task(criterion=summed), defaults="v0.1", **SETTINGS)
    assert_same_run(old, train(toys.tied_task(criterion=by_samples), **SETTINGS))


def test_stored_run_whose_whole_batch_is_split_keeps_its_loss_and_its_scores():
    task, settings = tied_task(criterion=cross_entropy), SETTINGS | {"batch": {"size": SIZE}, "defaults": "v0.1"}
    assert_same_run(train(task, "ddp=2", **settings), train(task, **settings), 1e-12)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["Llama", "Mixtral"])
def test_a_transformers_models_own_loss(family):
    import transformers

    def model():
        sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_key_value_heads": 2}
        experts = {"output_router_logits": True, "router_aux_loss_coef": 0.02, "experts_implementation": "eager"}
        config = getattr(transformers, f"{family}Config")(
            vocab_size=toys.VOCABULARY, num_hidden_layers=2, **sizes, **experts if family == "Mixtral" else {}
        )
        return getattr(transformers, f"{family}ForCausalLM")(config)

    task = tied_task(model=model, loss=lambda model, batch: model(batch[0], labels=batch[1]).loss)
    # Transformers takes its loss in float32, and a router's balance is that of each micro-batch.
    assert_as_plain_loop(task, tolerance=1e-6 if family == "Llama" else 5e-3)


class OwnLoss(nn.Embedding):
    """It has no blocks, so `compile` takes all of it."""

    def __init__(self):
        super().__init__(toys.VOCABULARY, toys.VOCABULARY)

    def forward(self, tokens, targets):
        output = super().forward(tokens).transpose(1, 2)
        return 2 * cross_entropy(output, targets) + output.square().mean()


@pytest.mark.slow
@pytest.mark.parametrize("fields", [{"criterion": with_values}, {"model": OwnLoss, "loss": lambda m, b: m(*b)}])
def test_counts_with_compile(fields):
    with compiling_with("aot_eager"):
        assert_as_plain_loop(tied_task(**fields), compile=True)


@pytest.mark.slow
def test_cross_entropy_in_one_compiled_graph_is_not_seen_and_so_refused():
    criterion = torch.compile(lambda output, target: cross_entropy(output, target), fullgraph=True, backend="aot_eager")
    with pytest.raises(samerun.InputError, match="no mean over samples"):
        train(toys.tied_task(criterion=criterion), **SETTINGS)


# Scalars that are no means


def over_tokens(output, target):
    errors = output.square().mean(1) * (target >= 0)
    return errors.sum(), (target >= 0).sum()


def ctc(output, target, reduction):
    lengths = (target >= 0).sum(1).clamp(max=3)
    scores = output.permute(2, 0, 1).log_softmax(2)
    return functional.ctc_loss(
        scores, target.clamp(min=1), torch.full_like(lengths, toys.LENGTH), lengths, reduction=reduction
    )


def contrastive(features):
    features = functional.normalize(features)
    return cross_entropy(features @ features.T, torch.arange(len(features)))


NO_MEANS = {
    "divided by the boxes": lambda output, target: torch.div(*over_tokens(output, target)),
    "CTC's sum": lambda output, target: ctc(output, target, "sum"),
    "a small sum beside a mean": lambda output, target: cross_entropy(output, target) + 1e-4 * output.abs().sum(),
    "in-batch negatives": lambda output, target: contrastive(output.flatten(1)),
}


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("micro", [1, 4])
@pytest.mark.parametrize("name", NO_MEANS)
def test_scalar_that_is_no_mean_is_refused_before_any_update(name, micro, precision):
    task = toys.tied_task(randomness=True, criterion=NO_MEANS[name])
    trainer = make_trainer(task, **SETTINGS | {"batch": {"size": SIZE, "micro": micro}, "precision": precision})
    start = trainer.weights()
    with pytest.raises(samerun.InputError, match=r"(?s)no mean over samples.*samerun.Mean\(total.*batch_loss"):
        trainer.fit()
    assert_weights(trainer.weights(), start)


@pytest.mark.parametrize("layout", ["ddp=2", *(pytest.param(n, marks=pytest.mark.slow) for n in ("fsdp=2", "pp=2"))])
def test_several_data_ranks_or_stages_are_accumulation_too(layout):
    task = toys.tied_task(model=chain, criterion=NO_MEANS["CTC's sum"])
    with pytest.raises(samerun.InputError, match="no mean over samples"):
        train(task, layout, **SETTINGS | {"batch": {"size": SIZE, "micro": 4}})


def test_a_stream_is_checked_and_not_moved_on():
    class Stream(torch.utils.data.IterableDataset):
        starts = 0

        def __iter__(self):
            self.starts += 1
            return iter(toys.Sequences(50, seed=self.starts))

    with pytest.raises(samerun.InputError, match="no mean over samples"):
        train(toys.tied_task(train_data=(stream := Stream()), criterion=NO_MEANS["CTC's sum"]), **SETTINGS)
    assert stream.starts == 1


def test_ways_on_from_a_scalar_that_is_no_mean():
    whole = {"batch": {"size": SIZE, "micro": SIZE}}
    assert_as_plain_loop(toys.tied_task(criterion=NO_MEANS["divided by the boxes"], val_data=None), **whole)
    assert_as_plain_loop(tied_task(criterion=lambda output, target: samerun.Mean(*over_tokens(output, target))))
    task = samerun.Task(
        model=toys.TiedModel,
        train_data=toys.Sequences(16),
        embed=lambda model, batch: model(batch[0]).flatten(1),
        batch_loss=lambda model, features: contrastive(features),
    )
    assert_as_plain_loop(task, plain=lambda model, batch: contrastive(task.embed(model, batch)))

    def by_itself(output, target):
        return samerun.Mean(contrastive(output.flatten(1)) * len(output), len(output))

    def mean_of_pairs(model, batch):
        return torch.stack([contrastive(pair) for pair in model(batch[0]).flatten(1).split(2)]).mean()

    assert_as_plain_loop(toys.tied_task(criterion=by_itself, val_data=None), plain=mean_of_pairs)


def test_ctcs_mean_is_right():
    assert_as_plain_loop(toys.tied_task(criterion=lambda output, target: ctc(output, target, "mean")))


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.router, self.experts = nn.Linear(5, 4), nn.Linear(5, 4)

    def forward(self, inputs):
        gates = self.router(inputs).softmax(1)
        load = functional.one_hot(gates.argmax(1), 4).to(gates).mean(0)
        return (gates * self.experts(inputs)).sum(1), 4 * (load * gates.mean(0)).sum()


def balanced(model, batch):
    output, balance = model(batch[0])
    return functional.mse_loss(output, batch[1].to(output) + 1) + 0.02 * balance


def test_balance_of_experts_needs_a_micro_batch_size_that_all_layouts_keep():
    task, settings = toys.batchnorm_task(model=Experts, loss=balanced), SETTINGS | {"batch": {"size": SIZE}}
    with pytest.raises(samerun.InputError, match=r"balance loss does, set batch.micro=4"):
        train(task, "ddp=2", **settings)
    settings["batch"] = {"size": SIZE, "micro": 4}
    assert_same_run(train(task, "ddp=2", **settings), train(task, **settings), 1e-12)


def denoising(model, batch):
    noise, time = torch.randn_like(batch[0]), torch.randint(10, (len(batch[0]), 1)) / 10
    return functional.mse_loss(model(batch[0] + time * noise), noise[:, :3])


def with_numpy(model, batch):
    return model(batch[0] + torch.from_numpy(np.random.randn(*batch[0].shape)).to(batch[0])).square().mean()


def with_gradient_penalty(model, batch):
    inputs = batch[0].requires_grad_()
    (slope,) = torch.autograd.grad(model(inputs).sum(), inputs, create_graph=True)
    return slope.square().mean()


def padded(samples):
    return nn.utils.rnn.pad_sequence([tokens[: 1 + (targets >= 0).sum()] for tokens, targets in samples], True)


def mixed(samples):
    inputs, targets = default_collate(samples)
    return inputs.lerp(inputs.flip(0), torch.rand(())), targets


def without_running_statistics():
    return nn.Sequential(nn.Linear(5, 3), nn.BatchNorm1d(3, track_running_stats=False))


def squares(model, batch):
    return model(batch[0]).exp().mean()


MEANS = {
    "dropout and BatchNorm": toys.batchnorm_task(0.5, loss=squares),
    "BatchNorm without statistics": toys.batchnorm_task(model=without_running_statistics, loss=squares, val_data=None),
    "noise": toys.batchnorm_task(loss=denoising),
    "noise from NumPy": toys.batchnorm_task(loss=with_numpy),
    "gradient penalty": toys.batchnorm_task(loss=with_gradient_penalty, val_data=None),
    "balance of experts": toys.batchnorm_task(model=Experts, loss=balanced),
    "padding": toys.tied_task(collate=padded, loss=lambda model, batch: model(batch).square().mean()),
    "mixup in collate": toys.batchnorm_task(collate=mixed, loss=squares),
    "one size only": toys.batchnorm_task(loss=lambda m, b: m(b[0].view(4, 5)).square().mean(), val_data=None),
}


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("name", MEANS)
def test_mean_is_not_refused_and_the_check_leaves_no_trace(name, precision):
    settings = SETTINGS | {"batch": {"size": SIZE, "micro": 4}, "precision": precision}
    assert_same_run(train(MEANS[name], **settings), train(MEANS[name], defaults="v0.1", **settings))


class Changing(nn.Linear):
    def __init__(self):
        super().__init__(5, 3)
        self.calls, self.sizes, self.total = 0, [], torch.zeros(())
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, inputs):
        self.calls, _, _, _ = self.calls + 1, self.sizes.append(1), self.total.add_(1), self.seen.add_(1)
        self.bias.data.mul_(0.9)
        return super().forward(inputs) / (self.calls + len(self.sizes) + self.total + self.seen)


def test_check_leaves_no_trace_in_a_model_that_changes_itself():
    task = toys.batchnorm_task(model=Changing, loss=squares, val_data=None)
    assert_same_run(train(task, **SETTINGS), train(task, defaults="v0.1", **SETTINGS))


class OneSize(toys.Block):
    def forward(self, hidden):
        return super().forward(hidden.view(2, toys.LENGTH, toys.WIDTH))


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["fsdp=2", "pp=2", "deepspeed=2"])
def test_block_that_cannot_run_half_a_micro_batch_trains_all_the_same(layout):
    def model():
        embedding, *_, head = chain()
        return nn.Sequential(embedding, OneSize(0.0), OneSize(0.0), head)

    task = toys.tied_task(model=model, criterion=cross_entropy, val_data=None)
    settings = SETTINGS | {"precision": "fp32"}
    more = {"parallel": {"deepspeed_stage": 3}} if layout.startswith("deepspeed") else {}
    assert_same_run(train(task, layout, **settings | more), train(task, **settings), 1e-5)


@pytest.mark.parametrize("seed", range(3))
def test_a_count_of_something_rare_is_found(seed):
    def loss(model, batch):
        output, is_rare = model(batch[0]), batch[0][:, 4] > 1.5  # 7%
        return cross_entropy(output, batch[1]) + (output[:, 0].exp() * is_rare).sum() / is_rare.sum().clamp(min=1)

    task = toys.batchnorm_task(model=lambda: nn.Linear(5, 3), loss=loss, size=500)
    with pytest.raises(samerun.InputError, match="no mean over samples"):
        train(task, batch={"size": 32, "micro": 8}, seed=seed, duration="1 step")


def test_class_weights_from_the_batch_itself_are_found():
    def loss(model, batch):
        return cross_entropy(model(batch[0]), batch[1], weight=1 / (batch[1].bincount(minlength=3).double() + 1))

    with pytest.raises(samerun.InputError, match="no mean over samples"):
        train(toys.batchnorm_task(model=lambda: nn.Linear(5, 3), loss=loss), batch={"size": 32, "micro": 8})
