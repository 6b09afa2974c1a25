"""Buffers that a forward updates, makes or resizes."""

import pytest
import torch
from timm.models.resnet import BasicBlock, ResNet
from torch import nn
from torch.ao.quantization import FakeQuantize, MovingAveragePerChannelMinMaxObserver

import samerun
from tests import toys
from tests.runs import assert_same_run, assert_weights, train

SGD = {"optimizer": {"name": "momentum", "lr": 0.05}, "duration": "4 steps", "data": {"shuffle": False}}
SGD |= {"batch": {"size": 12, "micro": 4}}
SLOW = [pytest.param(layout, marks=pytest.mark.slow) for layout in ("ddp=3", "zero=2", "ddp=2,pp=2")]


def plain(task, averaged=False):
    model = toys.seeded(task.model)
    optimizer = torch.optim.SGD(model.parameters(), 0.05, 0.9)
    for inputs, targets in toys.whole_batches(task.train_data, 12, 4):
        start, left = {name: tensor.clone() for name, tensor in model.named_buffers()}, []
        for micro in zip(inputs.split(4), targets.split(4), strict=True):
            if averaged:
                model.load_state_dict(start, strict=False)
            (task.criterion(model(micro[0]), micro[1]) / 3).backward()
            left.append({name: tensor.clone() for name, tensor in model.named_buffers()})
        for name, tensor in model.named_buffers() if averaged else ():
            tensor.copy_(sum(own[name] for own in left) / 3 if tensor.is_floating_point() else left[0][name])
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()


@pytest.mark.parametrize("momentum", [0.1, None])
@pytest.mark.parametrize("layout", ["single", "ddp=2", "fsdp=2", *SLOW])
def test_batchnorm_statistics_are_those_of_one_process(layout, momentum):
    """Of three micro-batches, rank 0 runs two. Under fsdp, rank 1 also runs padding."""

    def build():
        model = toys.batchnorm_model()
        model[1][1].momentum = momentum
        return model

    task = toys.batchnorm_task(model=build)
    run = train(task, layout, parallel={"pipeline_schedule": "gpipe"}, **SGD)
    assert_weights(run.weights, plain(task), 1e-12)


def resnet_task():
    images = torch.randn(40, 3, 33, 33, generator=torch.Generator().manual_seed(0))
    samples = list(zip(images, images.mean((2, 3)).argmax(1), strict=True))

    def criterion(output, target):
        return {
            "loss": nn.functional.cross_entropy(output, target),
            "top1": (output.argmax(1) == target).double().mean(),
        }

    return samerun.Task(
        model=lambda: ResNet(BasicBlock, [2, 1, 1, 1], 3, channels=(8, 8, 16, 16)),
        train_data=samples[:24],
        val_data=samples[24:],
        criterion=criterion,
    )


@pytest.mark.slow
def test_resnet_has_the_same_scores_on_any_layout_and_the_same_bits_under_exact():
    settings = SGD | {"duration": "3 steps", "optimizer": {"name": "sgd", "lr": 0.001}, "ema": {"decay": 0.5}}
    single = train(resnet_task(), **settings)
    assert {"val/top1", "val_ema/top1"} < single.lines[-1].keys()
    for layout in ("ddp=2", "fsdp=2"):
        assert_same_run(train(resnet_task(), layout, **settings), single, 1e-12)
    settings |= {"exact": True, "precision": "fp32"}
    assert_same_run(train(resnet_task(), "ddp=2", **settings), train(resnet_task(), **settings))


class Centred(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.utils.parametrizations.spectral_norm(nn.Linear(5, 5))
        self.register_buffer("centre", torch.zeros(5))
        self.register_buffer("positives", torch.tensor(0))

    def forward(self, x):
        if self.training:
            self.centre = 0.5 * self.centre + 0.5 * x.detach().mean(0)
            self.positives += (x > 0).sum()
        return torch.tanh(self.linear(x - self.centre))


def centred_task():
    return toys.batchnorm_task(model=lambda: nn.Sequential(Centred(), Centred()))


@pytest.mark.parametrize("recomputes", [False, True])
@pytest.mark.parametrize("layout", ["single", "ddp=2", "fsdp=2", "pp=2", *SLOW])
def test_averaged_buffers_end_on_the_mean_of_what_the_micro_batches_leave(layout, recomputes):
    parallel = {"pipeline_schedule": "gpipe", "activation_checkpointing": recomputes}
    run = train(centred_task(), layout, buffers="averaged", parallel=parallel, **SGD)
    assert_weights(run.weights, plain(centred_task(), averaged=True), 1e-12)


def test_sequential_buffers_are_a_plain_loops_on_one_process():
    assert_weights(train(centred_task(), **SGD).weights, plain(centred_task()), 1e-12)


@pytest.mark.parametrize("layout", ["ddp=2", "fsdp=2"])
def test_a_published_quantiser_is_the_same_run_with_averaged_buffers(layout):
    from vector_quantize_pytorch import VectorQuantize

    def model():
        return nn.ModuleList([toys.batchnorm_model(), VectorQuantize(3, 4, sync_codebook=False)])

    def loss(model, batch):
        codes, _, commitment = model[1](model[0](batch[0])[None])
        return nn.functional.cross_entropy(codes[0], batch[1]) + commitment.sum()

    task, settings = toys.batchnorm_task(model=model, loss=loss), SGD | {"buffers": "averaged", "precision": "fp32"}
    assert_same_run(train(task, layout, **settings), train(task, **settings), 1e-5)


class Late(nn.Module):
    """One buffer is None until the first forward, and the observer resizes its own."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(5, 5)
        self.quantise = FakeQuantize(MovingAveragePerChannelMinMaxObserver, 0, 255, qscheme=torch.per_channel_affine)
        self.register_buffer("shift", None)

    def forward(self, x):
        if self.shift is None and self.training:
            self.shift = x.detach().mean(0)
        shifted = x if self.shift is None else x - self.shift
        return nn.functional.linear(shifted, self.quantise(self.linear.weight), self.linear.bias)


@pytest.mark.parametrize("layout", ["single", "ddp=2", "fsdp=2"])
def test_buffers_that_are_made_or_resized_are_saved_and_resumed(layout, tmp_path):
    task = toys.batchnorm_task(model=lambda: nn.Sequential(Late(), Late()))
    settings = SGD | {"precision": "fp32", "ema": {"decay": 0.5}, "buffers": "first-rank"}
    first = train(task, layout, run_dir=tmp_path, stop_after="1 step", **settings)
    resumed = train(task, layout, run_dir=tmp_path, **settings)
    assert_same_run(resumed, train(task, layout, **settings))
    assert torch.equal(resumed.weights["1.shift"], first.weights["1.shift"])
    assert resumed.ema["0.quantise.scale"].shape == (5,)


def test_buffer_that_each_rank_makes_from_its_own_samples_is_refused_and_a_table_that_grows_is_not():
    class Growing(nn.Linear):
        def __init__(self):
            super().__init__(5, 5)
            self.register_buffer("table", torch.zeros(0))

        def forward(self, x):
            if (length := 5 + int(9 * x[0, 0].abs())) > len(self.table):
                self.table = torch.arange(length).to(x).cos()
            return super().forward(x + self.table[length - 5 : length])

    with pytest.raises(samerun.InputError, match=r"updates shift on each data rank"):
        train(toys.batchnorm_task(model=Late), "ddp=2", **SGD | {"precision": "fp32"})
    task = toys.batchnorm_task(model=Growing)
    assert_weights(train(task, "ddp=2", **SGD).weights, plain(task), 1e-12)


def test_pp_names_a_buffer_that_changes_its_shape():
    with pytest.raises(samerun.InputError, match=r"buffer.*1\.shift.*pp cannot"):
        train(toys.batchnorm_task(model=lambda: nn.Sequential(Late(), Late())), "pp=2", **SGD | {"precision": "fp32"})


class Drifting(nn.Module):
    """As lightly's DINOLoss, it moves its centre in eval mode too."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(5, 5)
        self.register_buffer("centre", torch.zeros(5))
        self.register_buffer("cache", torch.zeros(0), persistent=False)

    def forward(self, points):
        out = self.linear(points)
        error = (out - self.centre).square().mean()
        self.centre.data = 0.5 * self.centre + 0.5 * out.detach().mean(0)
        self.cache = torch.ones(len(self.cache) + 1)
        return error


def drifting_task(loss=lambda model, batch: model(batch)):
    points = torch.randn(34, 5, generator=torch.Generator().manual_seed(0)).double() + 3
    return samerun.Task(model=Drifting, train_data=points[:24], val_data=points[24:], loss=loss)


@pytest.mark.parametrize("layout", ["single", "ddp=2", "fsdp=2"])
def test_each_micro_batch_of_an_evaluation_starts_from_the_steps_buffers(layout):
    run = train(task := drifting_task(), layout, duration="2 steps", buffers="averaged")
    weight, bias, centre = (run.weights[name] for name in ("linear.weight", "linear.bias", "centre"))
    expected = (task.val_data @ weight.T + bias - centre).square().mean()
    assert run.lines[-1]["val/loss"] == pytest.approx(expected.item(), abs=1e-12)


def test_loss_that_calls_a_collective_is_evaluated_on_an_odd_number_of_micro_batches():
    def loss(model, batch):
        if not model.training:
            torch.distributed.all_reduce(torch.ones(1))
        return model(batch)

    settings = {"duration": "1 step", "buffers": "averaged", "parallel": {"timeout": "20 seconds"}}
    settings["defaults"] = "v0.1"  # a new run refuses the collective
    assert train(drifting_task(loss=loss), "ddp=2", **settings).lines[-1]["val/loss"] > 0
