"""What only a GPU does: it runs behind the host, has a backward thread, and holds tensors apart from the host's.

On a CPU, each test has a stand-in for that.
"""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import pytest
import timm.optim
import torch
from torch import nn
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import PrepareModuleOutput, SequenceParallel

import samerun
from samerun.checkpoint import optimizer_state, trees
from samerun.data.batches import MicroBatch, Position, StepBatch
from samerun.device import scalars
from samerun.distributed.world import World
from samerun.tensors.shards import Shard as Part
from tests import toys
from tests.gpu import DEVICE
from tests.parallel import pipeline_toys
from tests.ranks import Job, on_ranks
from tests.runs import assert_same_run, make_trainer, train


class LateDevice:
    """It takes work at once, and the host waits for it on a read. Waiting moves the clock on, and takes no time."""

    def __init__(self, patch):
        self.waited, self.done_at, clock, read = 0.0, 0.0, time.perf_counter, scalars.read
        patch.setattr(time, "perf_counter", lambda: clock() + self.waited)
        patch.setattr(scalars, "read", lambda values: (self.wait(), read(values))[1])

    def work(self, seconds):
        self.done_at = max(self.done_at, time.perf_counter()) + seconds

    def wait(self):
        self.waited += max(0.0, self.done_at - time.perf_counter())


@pytest.mark.parametrize("reader", ["nobody", "a hook", "the caller"])
def test_logged_step_time_is_wall_time_whoever_waits_for_the_device(reader, monkeypatch):
    device, lines = LateDevice(monkeypatch), []

    class Watching(samerun.Hook):
        def after_step(self, event):
            lines.extend(line for line in event.lines if "loss" in line)
            if reader == "a hook":
                device.wait()

    def loss(model, batch):
        device.work(1000 if model.training else 50_000)
        if not model.training:
            device.wait()
        return model(batch[0]).square().mean()

    settings = {"duration": "8 steps", "batch": {"size": 4}, "log": {"every": "4 steps"}, "eval": {"every": "4 steps"}}
    for _ in make_trainer(toys.batchnorm_task(loss=loss), [Watching()], **settings).steps():
        if reader == "the caller":
            device.wait()
    assert [line["speed/step_seconds"] for line in lines] == pytest.approx([1000] * 8, rel=0.02)


def run_backward_passes_on_a_thread():
    """As autograd does for a GPU, unless it is told not to."""
    thread, run = ThreadPoolExecutor(1), torch.autograd._engine_run_backward

    def run_backward(*args, **kwargs):
        if not torch._C._is_multithreading_enabled():
            return run(*args, **kwargs)
        return thread.submit(run, *args, **kwargs).result()

    torch.autograd._engine_run_backward = run_backward


@pytest.mark.slow
@pytest.mark.oldest
def test_a_gradient_penalty_resumes_to_the_same_bits_under_deterministic(tmp_path):
    def loss(model, batch):
        inputs = batch[0].clone().requires_grad_()
        before = model(2 * inputs).square().mean()
        (slope,) = torch.autograd.grad(model(inputs).sum(), inputs, create_graph=True)
        return slope.square().mean() + before + model(3 * inputs).square().mean()

    def launch(**settings):
        def run():
            if DEVICE == "cpu":
                run_backward_passes_on_a_thread()
            return train(task, deterministic=True, precision="fp32", duration="8 steps", **settings)

        return on_ranks(1, run)[0]

    def model():
        return nn.Sequential(nn.Linear(5, 7), *(layer for _ in range(6) for layer in (nn.Tanh(), nn.Linear(7, 7))))

    task = toys.batchnorm_task(model=model, loss=loss, val_data=None)
    launch(run_dir=tmp_path, stop_after="5 steps")
    assert_same_run(launch(run_dir=tmp_path), launch())
    assert torch._C._is_multithreading_enabled()


def joined_with(local_ranks, hosts, gpus):
    """Each rank's GPU and local rank, on stand-ins for the GPUs that it sees."""

    def join():
        rank = int(os.environ["RANK"])
        os.environ.pop("NCCL_HOSTID", None)
        os.environ.pop("LOCAL_RANK")
        os.environ.update({"LOCAL_RANK": str(local_ranks[rank])} if local_ranks else {})
        cuda = {
            "is_available": lambda: True,
            "device_count": lambda: len(gpus[rank]),
            "get_device_properties": lambda index: SimpleNamespace(uuid=gpus[rank][index]),
            "set_device": mock.Mock(),
            "init": mock.Mock(),
        }
        start, group = torch.distributed.init_process_group, torch.distributed.new_group
        over_gloo = {
            "init_process_group": lambda _backend, **options: start("gloo", **options),
            "new_group": lambda backend, timeout: group(backend="gloo", timeout=timeout),
        }
        with (
            mock.patch.multiple(torch.cuda, **cuda),
            mock.patch.multiple(torch.distributed, **over_gloo),
            mock.patch("socket.gethostname", lambda: hosts[rank]),
            mock.patch("samerun.distributed.world._gpu_watch"),
        ):
            world = World.join(60)
        cuda["set_device"].assert_called_once_with(world.device.index)
        return world.device.index, world.local_rank

    return Job(len(hosts), join).outcomes()


@pytest.mark.parametrize(
    ("local_ranks", "hosts", "gpus", "expected"),
    [
        ([1, 0, 0, 1], "aabb", ["AB", "AB", "CD", "CD"], [(1, 1), (0, 0), (0, 0), (1, 1)]),
        (None, "aabb", ["AB", "AB", "CD", "CD"], [(0, 0), (1, 1), (0, 0), (1, 1)]),
        (None, "abab", ["AB", "CD", "AB", "CD"], [(0, 0), (0, 0), (1, 1), (1, 1)]),
        ([0, 1, 2, 3], "aaaa", "ABCD", [(0, 0), (0, 1), (0, 2), (0, 3)]),
        ([0, 1, 2, 3], "aaaa", ["AB", "AB", "CD", "CD"], [(0, 0), (1, 1), (0, 2), (1, 3)]),
        (None, "abcd", "ABCD", [(0, 0)] * 4),
    ],
    ids=["torchrun", "no LOCAL_RANK", "dealt in turn", "one visible GPU", "two visible GPUs", "a container each"],
)
@pytest.mark.lengthy
def test_each_rank_gets_a_gpu_of_its_own_from_any_launcher(local_ranks, hosts, gpus, expected):
    assert joined_with(local_ranks, hosts, gpus) == expected


def test_ranks_that_would_share_a_gpu_are_all_refused():
    errors = joined_with([0, 1, 0], "aab", "AAB")
    assert all(isinstance(e, samerun.InputError) and "2 processes on a see only 1" in str(e) for e in errors)


@pytest.mark.parametrize("name", ["novograd", "adamw", "adafactor", "lamb"])
def test_optimizer_state_comes_back_on_the_device_that_pytorch_loads_it_to(name):
    def build(device):
        weight = nn.Parameter(torch.ones(4, 4, device=device))
        return weight, timm.optim.create_optimizer_v2([weight], name, lr=0.1)

    (weight, optimizer), (far_weight, far_optimizer) = build("cpu"), build("meta")
    weight.grad, tensors = torch.ones(4, 4), {"weights/w": weight}
    optimizer.step()
    far_optimizer.load_state_dict(optimizer.state_dict())
    data = trees.encode(optimizer.state[weight], "optimizer/w", tensors.__setitem__)
    checkpoint = SimpleNamespace(
        manifest={"tensors": {key: {"shape": tensor.shape} for key, tensor in tensors.items()}},
        dtype=lambda key: tensors[key].dtype,
        read=tensors.get,
        read_into=lambda key, shard: None,
    )
    loaded = optimizer_state._load_parameter(checkpoint, "w", Part.whole(far_weight), {}, data)
    expected = {key: value.device for key, value in far_optimizer.state[far_weight].items() if torch.is_tensor(value)}
    assert {key: loaded[key].device for key in expected} == expected


class Counting(nn.Linear):
    def __init__(self):
        super().__init__(5, 3)
        self.register_buffer("seen", torch.zeros((), dtype=torch.int64))
        self.register_buffer("rows", torch.zeros((), dtype=torch.int64))

    def forward(self, inputs):
        self.seen = torch.tensor(samerun.current().step)
        self.rows += len(inputs)
        return super().forward(inputs) * (1 + self.seen / 10)


def test_novograd_and_a_buffer_that_is_given_host_tensors_resume_to_the_same_bits(tmp_path):
    task = toys.batchnorm_task(model=Counting, loss=lambda model, batch: model(batch[0]).square().mean())
    settings = {"duration": "4 steps", "optimizer": {"name": "novograd"}, "deterministic": True}
    train(task, run_dir=tmp_path, stop_after="2 steps", **settings)
    assert_same_run(run := train(task, run_dir=tmp_path, **settings), train(task, **settings))
    assert run.weights["seen"] == 4


def test_a_buffer_that_is_given_a_host_tensor_stays_on_its_device():
    placed = make_trainer(toys.batchnorm_task(model=Counting))._placed
    model, updates = placed.model.module, placed.buffers
    model.seen, model.rows = model.seen.to("meta"), model.rows.to("meta")
    updates.begin(is_thorough=False)
    model.seen = torch.tensor(3)
    updates.merge()
    updates.end(torch.tensor(False))
    assert model.seen.is_meta


def test_a_micro_batch_that_several_phases_use_stays_pinned(monkeypatch):
    if DEVICE == "cpu":
        pinned = set()
        monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: pinned.add(copy := tensor.clone()) or copy)
        monkeypatch.setattr(torch.Tensor, "is_pinned", lambda tensor: tensor in pinned)
    batch = StepBatch([MicroBatch(1, 0, 2, {"images": [torch.ones(2, 3)]})], Position())
    (micro,) = batch.pin_memory().micro_batches
    assert micro.copy().data["images"][0].is_pinned() and micro.as_padding().data["images"][0].is_pinned()
    assert batch.micro_batches[0].copy().data["images"][0] is not batch.micro_batches[0].data["images"][0]


def test_an_lstms_dropout_is_drawn_by_sample_and_not_by_cudnn():
    class Recurrent(nn.LSTM):
        def forward(self, inputs):
            uses_cudnn.add((self.training, torch.backends.cudnn.enabled))
            return super().forward(inputs)[0]

    uses_cudnn, rows = set(), list(torch.randn(12, 8, 4))
    task = samerun.Task(
        model=lambda: Recurrent(4, 4, 2, batch_first=True, dropout=0.2),
        train_data=rows,
        val_data=rows,
        loss=lambda model, batch: model(batch).sin().mean(),
    )
    settings = {"randomness": "sample", "duration": "2 steps"}
    assert_same_run(*(train(task, batch={"size": 12, "micro": micro}, **settings) for micro in (2, 6)), 1e-11)
    assert uses_cudnn == {(True, False), (False, True)}


class Noise(nn.Module):
    def forward(self, hidden):
        return hidden * torch.empty_like(hidden).uniform_() + torch.randn_like(hidden)


class NativeDropout(nn.Module):
    """What `nn.Dropout` calls on a GPU."""

    def forward(self, hidden):
        return torch.native_dropout(hidden, 0.3, self.training)[0]


@pytest.mark.parametrize(
    ("layout", "settings"),
    [
        ("tp=2", {}),
        pytest.param("ddp=2,tp=2", {}, marks=pytest.mark.slow),
        pytest.param("tp=2,pp=2", {}, marks=pytest.mark.slow),
        pytest.param("fsdp=2,tp=2", {"compile": True}, marks=pytest.mark.slow),
    ],
)
def test_draws_for_a_dtensor_are_those_of_one_process_and_need_no_broadcast(layout, settings):
    def model():
        def block():
            drawing = nn.Sequential(nn.Dropout(0.3), NativeDropout(), Noise())
            return nn.Sequential(nn.Linear(6, 6), drawing, nn.Identity())

        return nn.Sequential(nn.Embedding(toys.VOCABULARY, 6), block(), block(), nn.Linear(6, toys.VOCABULARY))

    def plan(_):
        split = PrepareModuleOutput(output_layouts=Replicate(), desired_output_layouts=Shard(1))
        joined = PrepareModuleOutput(output_layouts=Shard(1), desired_output_layouts=Replicate())
        return {"[12].0": split, "[12].1": SequenceParallel(use_local_output=True), "[12].2": joined}

    def run():
        # It would make its tracker, which broadcasts, only for a GPU.
        with mock.patch("torch.distributed.tensor._dispatch.is_rng_supported_mesh", side_effect=AssertionError):
            trainer = make_trainer(task, layout=layout, duration="2 steps", **settings)
            trainer.fit()
        return trainer.weights()

    rows = [(tokens[:8], targets[:8]) for tokens, targets in toys.Sequences(24)]
    task = toys.tied_task(
        model=model,
        train_data=rows,
        val_data=None,
        tensor_plan=plan,
        criterion=lambda logits, targets: pipeline_toys.token_loss(logits.mT, targets),
    )
    weights = on_ranks(2 * len(layout.split(",")), run)[0]
    torch.testing.assert_close(weights, train(task, duration="2 steps").weights, atol=1e-11, rtol=0)


@pytest.mark.parametrize("layout", ["fsdp=2", pytest.param("fsdp=2,tp=2", marks=pytest.mark.slow)])
def test_noise_that_a_hook_draws_for_sharded_weights_is_that_of_one_process(layout):
    class Noisy(samerun.Hook):
        @torch.no_grad()
        def after_step(self, event):
            for weight in event.model.parameters():
                weight.add_(torch.randn_like(weight), alpha=0.01)

    assert_same_run(
        *(train(toys.tied_task(), each, [Noisy()], duration="2 steps") for each in (layout, "single")), 1e-11
    )
