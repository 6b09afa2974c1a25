"""Models that are built on the meta device."""

import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel

import samerun
from tests import toys
from tests.runs import assert_same_run, assert_weights, make_trainer, on_layout, train


class Waves(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("waves", torch.arange(6.0).cos() * torch.tensor([1, 2, 3, 4, 5, 6]), persistent=False)
        self.mask = torch.arange(6) > 0

    def forward(self, hidden):
        return hidden * self.waves * self.mask


class Gain(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.empty(6))

    def forward(self, hidden):
        return hidden * self.gain


def real_model(*more):
    blocks = [nn.Sequential(nn.Linear(6, 4), nn.Tanh(), nn.Linear(4, 6), nn.BatchNorm1d(6)) for _ in "ab"]
    model = nn.Sequential(nn.Linear(5, 6), *blocks, Waves(), *more, nn.Linear(6, 6), nn.Linear(6, 6), nn.Linear(6, 3))
    model[-2].weight = model[-3].weight
    return model


def meta_task(*more, **fields):
    def model():
        with torch.device("meta"):
            return real_model(*(kind() for kind in more))

    plan = {"[12].0": ColwiseParallel(), "[12].2": RowwiseParallel()}
    return toys.batchnorm_task(**{"model": model, "tensor_plan": lambda _: plan} | fields)


def initial_weights(task, layout="single", **settings):
    return on_layout(layout, lambda: make_trainer(task, layout=layout, **settings).weights())[0]


@pytest.mark.parametrize("layout", ["ddp=2", "fsdp=3", "tp=2", "pp=2"])
def test_it_has_the_same_bits_at_the_start_and_is_the_same_run_on_any_layout(layout):
    assert_weights(initial_weights(meta_task(), layout), initial_weights(meta_task()))
    settings = {"duration": "3 steps", "ema": {"decay": 0.8}, "optimizer": {"name": "sgd", "lr": 0.01}}
    assert_same_run(train(meta_task(), layout, **settings), train(meta_task(), **settings), 1e-12)


@pytest.mark.parametrize("how", ["device", "to"])
def test_it_trains_as_a_real_model_with_those_weights(how):
    def moved():
        model = real_model().to("meta")
        model[-2].weight = model[-3].weight  # which PyTorch has untied
        return model

    task = meta_task() if how == "device" else meta_task(model=moved)
    start, model = initial_weights(task), real_model().double()
    assert torch.equal(start["4.weight"], start["5.weight"])
    assert not torch.equal(start["1.0.weight"], start["2.0.weight"])
    assert not torch.equal(start["0.weight"], initial_weights(task, seed=1)["0.weight"])
    assert 0.3 < start["0.weight"].abs().max() <= 5**-0.5
    model.load_state_dict(start)
    toys.plain_loop(model, toys.whole_batches(task.train_data, 12, 3), torch.optim.SGD(model.parameters(), 0.1))
    recipe = {"optimizer": {"name": "momentum", "momentum": 0.0, "lr": 0.1}, "data": {"shuffle": False}}
    assert_weights(train(task, duration="3 steps", batch={"size": 12}, **recipe).weights, model.state_dict(), 1e-12)


def initialize(module):
    for tensor in module.parameters(recurse=False):
        nn.init.normal_(tensor, 5, 0.1)


@pytest.mark.parametrize("layout", ["single", "fsdp=2"])
def test_tensor_that_nothing_fills_is_named_and_initialize_or_init_fills_it(layout, tmp_path):
    with pytest.raises(samerun.InputError, match=r"Nothing fills 4\.gain, built on the meta device"):
        initial_weights(meta_task(Gain), layout)
    weights = initial_weights(meta_task(Gain, initialize=initialize), layout)
    assert all((weights[name] - 5).abs().max() < 1 for name in ("4.gain", "0.weight", "1.3.bias"))
    assert weights["1.3.running_var"].eq(1).all()

    save_file({name: tensor.clone() for name, tensor in weights.items()}, tmp_path / "start.safetensors")
    loaded = initial_weights(meta_task(Gain), layout, init={"path": tmp_path / "start.safetensors", "exclude": "0.*"})
    assert_weights(loaded, weights | {n: t for n, t in initial_weights(meta_task()).items() if n.startswith("0.")})


def test_resume_fills_nothing_and_a_teacher_starts_as_its_student(tmp_path):
    def never(module):
        assert not any(tensor.device.type == "cpu" for tensor in module.parameters())

    def model():
        with torch.device("meta"):
            return nn.ModuleDict({"student": real_model(), "teacher": real_model()})

    def loss(model, batch):
        return (model.student(batch[0]) - model.teacher(batch[0]) - 1).square().mean()

    settings = {"duration": "4 steps", "teachers": [{"student": "student", "teacher": "teacher", "decay": 0.5}]}
    settings["optimizer"] = {"name": "sgd", "lr": 0.01}
    task = toys.batchnorm_task(model=model, loss=loss)
    start = initial_weights(task, "fsdp=2", **settings)
    assert start["student.0.weight"].any() and torch.equal(start["teacher.0.weight"], start["student.0.weight"])
    train(task, "fsdp=2", run_dir=tmp_path, stop_after="2 steps", **settings)
    resumed = train(toys.batchnorm_task(model=model, loss=loss, initialize=never), run_dir=tmp_path, **settings)
    assert_same_run(resumed, train(task, **settings), 1e-12)


def test_settings_that_would_do_nothing_are_refused():
    with pytest.raises(samerun.InputError, match="initialize would never be called"):
        make_trainer(toys.batchnorm_task(initialize=initialize))
    make_trainer(toys.batchnorm_task(initialize=initialize), defaults="v0.1")
    model = toys.batchnorm_model()
    model[0].requires_grad_(False)
    with pytest.raises(samerun.InputError, match=r"train_only has '0\.\*', which names only what the task has frozen"):
        make_trainer(toys.batchnorm_task(model=model), optimizer={"train_only": ["0.*", "3.*"]})
    make_trainer(toys.batchnorm_task(model=model), optimizer={"train_only": ["3.*"]})


def on_meta(build, **fields):
    def model():
        with torch.device("meta"):
            return build()

    return meta_task(model=model, **fields)


class Tied(nn.Module):
    """As nanoGPT."""

    def __init__(self, scales_by_depth=False):
        super().__init__()
        self.embedding, self.head = nn.Embedding(90, 90), nn.Linear(90, 90)
        self.embedding.weight = self.head.weight
        self.apply(self._init_weights)
        if scales_by_depth:
            nn.init.normal_(self.head.weight, std=0.001)

    def _init_weights(self, module):
        if isinstance(module, nn.Linear | nn.Embedding):
            module.weight.data.normal_(std=0.02)


def transformers_model(kind, **sizes):
    from transformers import AutoConfig, AutoModel, AutoModelForMaskedLM

    return (AutoModelForMaskedLM if kind == "bert" else AutoModel).from_config(
        AutoConfig.for_model(kind, vocab_size=64, **sizes)
    )


@pytest.mark.filterwarnings("error::UserWarning:samerun")
@pytest.mark.parametrize(
    "build",
    [
        Tied,
        lambda: nn.Transformer(64, 2, 1, 1, 64, batch_first=True),
        lambda: transformers_model("gpt2", n_embd=64, n_layer=2, n_head=2, n_positions=64),
        lambda: transformers_model("t5", d_model=64, d_ff=32, d_kv=16, num_layers=1, num_heads=8),
        lambda: transformers_model("llama", hidden_size=64, intermediate_size=64, num_hidden_layers=1),
        lambda: transformers_model("bert", hidden_size=96, intermediate_size=64, num_hidden_layers=1),
    ],
    ids=["nanoGPT", "nn.Transformer", "GPT-2", "T5", "Llama", "BERT"],
)
def test_weights_have_the_distributions_that_the_constructor_gives_real_ones(build):
    weights = initial_weights(on_meta(build), precision="fp32")
    for name, real in toys.seeded(build).state_dict().items():
        size = real.square().mean().sqrt().item()
        assert weights[name].square().mean().sqrt().item() == pytest.approx(size, rel=0.2), name


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: nn.init.zeros_(layer.weight),
        lambda layer: nn.init.trunc_normal_(layer.weight, std=0.02),
        lambda layer: layer.weight.data[0].mul_(0.1),
        lambda layer: setattr(layer, "weight", nn.Parameter(torch.zeros(4, 6))),
    ],
    ids=["zeroed", "truncated", "through data", "replaced"],
)
def test_initialisation_that_the_meta_device_loses_needs_initialize(change):
    def changed():
        model = real_model()
        change(model[2][0])
        return model

    with pytest.raises(samerun.InputError, match=r"initialises 2\.0\.weight in a way of its own"):
        make_trainer(on_meta(changed))
    assert (initial_weights(on_meta(changed, initialize=initialize))["2.0.weight"] - 5).abs().max() < 1


def test_init_weights_does_not_stand_for_what_the_constructor_does_after_it():
    with pytest.raises(samerun.InputError, match=r"initialises embedding\.weight in a way of its own"):
        make_trainer(on_meta(lambda: Tied(scales_by_depth=True)))


def test_initialize_may_fill_a_child_from_its_parent():
    def from_parent(module):
        if isinstance(module, nn.MultiheadAttention):
            module.apply(initialize)

    weights = initial_weights(on_meta(lambda: nn.MultiheadAttention(4, 2), initialize=from_parent))
    assert all((tensor - 5).abs().max() < 1 for tensor in weights.values())
