"""Whole runs on the device: against a plain loop, across layouts, and across a resume."""

import json
import resource

import psutil
import pytest
import torch
from torch import nn

import samerun
from samerun.config.layout import ParallelDims
from tests import toys
from tests.gpu import DEVICE
from tests.methods.subjects import METHODS
from tests.ranks import Job
from tests.replay import subjects
from tests.runs import Recorder, assert_same_run, assert_weights, logged, make_trainer, on_layout, train

RECIPE = {"clip": {"value": 1.0}, "ema": {"decay": 0.9}, "duration": "6 steps"}


def squared_error(output, target):
    """NLLLoss has no deterministic kernel."""
    return (output.float() - torch.eye(3, device=output.device)[target]).square().mean()


@pytest.mark.parametrize(("name", "kind"), [("adamw", torch.optim.AdamW), ("adagrad", torch.optim.Adagrad)])
def test_run_is_the_plain_loop_on_the_cpu(name, kind):
    task, model = toys.tied_task(), toys.seeded(toys.TiedModel)
    optimizer = kind(toys.decay_groups(model, 0.1), 0.01, eps=1e-8)
    toys.plain_loop(model, toys.whole_batches(task.train_data, 12, 20), optimizer)
    run = train(task, data={"shuffle": False, "workers": 1}, optimizer={"name": name, "lr": 0.01, "weight_decay": 0.1})
    assert_weights(run.weights, model.state_dict(), 1e-11)


@pytest.mark.parametrize("layout", ["ddp=2", "zero=2", "fsdp=2", "tp=2"])
@pytest.mark.slow
def test_layout_gives_the_single_process_run_with_dropout_clipping_and_ema(layout):
    task = toys.tied_task(randomness=True)
    assert_same_run(train(task, layout, **RECIPE), train(task, **RECIPE), 1e-11)


@pytest.mark.parametrize(("layout", "precision"), [("single", "fp32"), ("single", "fp16"), ("fsdp=2", "bf16")])
def test_resumed_run_is_the_unbroken_one_bit_for_bit(layout, precision, tmp_path):
    task = toys.batchnorm_task(0.2, criterion=squared_error)
    settings = RECIPE | {"precision": precision, "deterministic": True}
    train(task, layout, run_dir=tmp_path, stop_after="3 steps", **settings)
    assert_same_run(train(task, layout, run_dir=tmp_path, **settings), train(task, layout, **settings))
    assert [line["step"] for line in logged(tmp_path)] == [1, 2, 3, 4, 5, 6, 6]


def test_draws_by_sample_give_one_run_for_any_size_with_attention_dropout():
    def model():
        layers = (nn.TransformerEncoderLayer(16, 2, 16, 0.2, "gelu", batch_first=True) for _ in range(2))
        return nn.Sequential(nn.Embedding(toys.VOCABULARY, 16), *layers)

    def loss(model, batch):
        output = model(batch[0])
        return (output - torch.randn_like(output)).square().mean()

    # In fp32, for which a GPU has a fused kernel.
    settings = {"randomness": "sample", "precision": "fp32", "duration": "3 steps", "optimizer": {"name": "sgd"}}
    task = toys.tied_task(model=model, loss=loss)
    assert_same_run(*(train(task, batch={"size": 12, "micro": micro}, **settings) for micro in (1, "auto")), 1e-5)


@pytest.mark.parametrize("layout", ["fsdp=2", "pp=2"])
def test_exact_gives_the_bits_of_one_process(layout):
    task, settings = toys.batchnorm_task(0.2, criterion=squared_error), RECIPE | {"exact": True, "precision": "bf16"}
    assert_same_run(train(task, layout, **settings), train(task, **settings))


def test_auto_stays_within_the_devices_real_memory(tmp_path, monkeypatch):
    """Each sample takes a fifth of the limit, which the allocator itself enforces."""
    limit = 2**32
    monkeypatch.setenv("SAMERUN_KEEP_MEMORY", "0")

    def loss(model, batch):
        ballast = torch.empty(len(batch[0]), limit // 5, dtype=torch.uint8, device=DEVICE)
        return model(batch[0]).square().mean() + 0 * len(ballast)

    def run():
        if DEVICE == "cuda":
            torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.get_device_properties(0).total_memory)
        else:
            taken = psutil.Process().memory_info().data
            resource.setrlimit(resource.RLIMIT_DATA, (taken + limit, resource.RLIM_INFINITY))
        task, batch = toys.tied_task(loss=loss), {"size": 12, "micro": "auto"}
        make_trainer(task, duration="2 steps", batch=batch, run_dir=tmp_path).fit()
        return json.loads((tmp_path / "micro.json").read_text())["micro"]

    assert Job(1, run).outcomes() == [4]


@pytest.mark.parametrize("layout", ["single", "ddp=2", "zero=2", "fsdp=2"])
def test_host_does_not_wait_for_the_device_between_flushes(layout):
    """On a CPU, tests/parallel/test_operations.py counts the reads."""

    def run():
        settings = RECIPE | {"precision": "bf16", "duration": "20 steps"}
        steps = make_trainer(toys.batchnorm_task(0.2), layout=layout, **settings).steps()
        while next(steps).number < 10:  # past a flush, and the checks of steps 1, 2, 4 and 8
            pass
        if DEVICE == "cuda":
            torch.cuda.set_sync_debug_mode("error")
        return [next(steps).metrics["loss"].device.type for _ in range(4)]

    assert Job(ParallelDims.parse(layout).processes, run).outcomes()[0] == [DEVICE] * 4


@pytest.mark.parametrize("workers", [0, 1])
def test_batch_may_hold_an_expanded_tensor(workers):
    def collate(samples):
        inputs, targets = torch.utils.data.default_collate(samples)
        return inputs[:, :1].expand(-1, 5), targets

    def copying(samples):
        return [tensor.clone() for tensor in collate(samples)]

    runs = [train(toys.batchnorm_task(collate=f), data={"workers": workers}, **RECIPE) for f in (collate, copying)]
    assert_same_run(*runs, 1e-12)


def image_task():
    def model():
        def block():
            return nn.Sequential(nn.Conv2d(4, 4, 3, padding=1), nn.Tanh(), nn.Dropout(0.2))

        return nn.Sequential(nn.Conv2d(1, 4, 3), block(), block(), nn.Flatten(), nn.Linear(36, 3))

    images = torch.randn(24, 1, 5, 5, generator=torch.Generator().manual_seed(0))
    return toys.batchnorm_task(model=model, train_data=[(x, n % 3) for n, x in enumerate(images)], val_data=None)


@pytest.mark.parametrize("layout", ["zero=2", "fsdp=2", "pp=2"])
@pytest.mark.slow
def test_channels_last_is_the_same_run_on_each_layout_and_after_a_resume(layout, tmp_path):
    settings = RECIPE | {"channels_last": True}
    train(image_task(), run_dir=tmp_path, stop_after="2 steps", **settings)
    assert_same_run(train(image_task(), layout, run_dir=tmp_path, **settings), train(image_task(), **settings), 1e-11)


def test_channels_last_reaches_weights_and_activations_and_gives_the_plain_loop():
    task, formats = image_task(), []
    plain = toys.seeded(task.model).eval()
    toys.plain_loop(
        plain, toys.whole_batches(task.train_data, 12, 3), torch.optim.AdamW(plain.parameters(), 0.01, weight_decay=0)
    )

    class Watch(samerun.Hook):
        def on_start(self, event):
            event.model.eval()
            event.model[1][0].register_forward_hook(
                lambda layer, inputs, output: formats.extend(t.stride(1) for t in (layer.weight, *inputs, output))
            )

    settings = {"duration": "3 steps", "data": {"shuffle": False}, "optimizer": {"lr": 0.01}}
    assert_weights(train(task, hooks=[Watch()], channels_last=True, **settings).weights, plain.state_dict(), 1e-11)
    assert set(formats) == {1}
    with pytest.raises(samerun.InputError, match="the model has none"):
        train(toys.tied_task(), channels_last=True)


def test_log_has_the_speed_of_the_device():
    class Lines(Recorder):
        def after_step(self, event):
            self.lines += event.lines

    def run():
        make_trainer(toys.tied_task(val_data=None), [lines := Lines()], layout="ddp=2", duration="2 steps").fit()
        return lines.lines[-1], torch.cuda.get_device_name() if DEVICE == "cuda" else ""

    (line, name), (other, _) = on_layout("ddp=2", run)
    assert line["speed/flops"] > 0 and line["speed/peak_memory"] == other["speed/peak_memory"] > 0
    assert ("speed/mfu" in line) == bool(samerun.device.flops.peak_flops(name))


@pytest.mark.filterwarnings("ignore:.*fsdp keeps")
@pytest.mark.parametrize("method", METHODS.values(), ids=METHODS)
@pytest.mark.slow
def test_training_method_on_fsdp_is_the_plain_loop_on_the_cpu(method):
    assert_weights(train(method.task(), "fsdp=2", **method.settings).weights, method.plain()[0].state_dict(), 1e-11)


@pytest.mark.parametrize(("layout", "precision"), [("single", "fp16"), ("fsdp=2", "bf16")])
@pytest.mark.lengthy
def test_a_spike_is_replayed_to_the_bit_and_skipped_in_a_branch(layout, precision, tmp_path):
    task, settings = subjects.task(bad_target=30.0), subjects.SETTINGS | {"precision": precision, "deterministic": True}

    def replayed():
        (trainer := make_trainer(task, layout=layout, run_dir=tmp_path, **settings)).fit()
        return trainer.replay(subjects.STEP)

    account = on_layout(layout, replayed)[0]
    assert (account["same_bits"], account["suspects"]) == (True, [subjects.BAD])
    settings |= {"skip": {"steps": [subjects.STEP]}}
    branch = train(task, layout, resume={"path": tmp_path, "step": subjects.STEP - 1}, **settings)
    assert_weights(branch.weights, train(task, layout, **settings).weights)
