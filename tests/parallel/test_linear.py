"""Large linear layers give PyTorch's own result, whichever kernel runs them."""

import pytest
import torch
from torch import nn
from torch.profiler import ProfilerActivity, profile

import samerun
from samerun.model import layers
from tests import toys
from tests.runs import DEFAULTS, assert_weights, make_trainer, on_layout

SETTINGS = {
    "duration": "2 steps",
    "batch": {"size": 600, "micro": 300},
    "optimizer": {"name": "momentum", "lr": 0.1},
    "data": {"shuffle": False},
    "precision": "fp32",
}


def model():
    blocks = [nn.Sequential(nn.Linear(128, 130), nn.ReLU(inplace=True), nn.Linear(130, 128, bias=False)) for _ in "ab"]
    return nn.Sequential(nn.Linear(5, 128), *blocks, nn.Linear(128, 3))


def run_with_convolutions(layout, **settings):
    """On any CPU, so that the tests do not depend on which one they run on."""

    def run():
        task = samerun.Task(model=model, train_data=toys.points(600), criterion=nn.CrossEntropyLoss())
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(layers, "prefers_onednn", lambda device: True)
            trainer = make_trainer(task, layout=layout, **SETTINGS | settings)
        with profile(activities=[ProfilerActivity.CPU]) as trace:
            trainer.fit()
        return trainer.weights(), any(event.name == "aten::convolution" for event in trace.events())

    return on_layout(layout, run)[0]


@pytest.mark.parametrize(
    ("layout", "parallel"),
    [
        ("single", {}),
        ("fsdp=2", {"activation_checkpointing": True}),
        ("pp=2", {"pipeline_schedule": "zero-bubble", "pipeline_chunks": 1}),
        ("deepspeed=2", {"deepspeed_stage": 3}),
    ],
)
@pytest.mark.slow
def test_convolution_gives_the_plain_loop(layout, parallel):
    plain = toys.seeded(model)
    toys.plain_loop(plain, toys.whole_batches(toys.points(600), 600, 2), torch.optim.SGD(plain.parameters(), 0.1, 0.9))
    weights, has_convolved = run_with_convolutions(layout, parallel=parallel)
    assert has_convolved
    assert_weights(weights, plain.float().state_dict(), 1e-6)


def test_exact_run_keeps_its_bits():
    assert_weights(run_with_convolutions("ddp=2", exact=True)[0], run_with_convolutions("single", exact=True)[0])


def test_other_precisions_and_the_switch_keep_pytorchs_kernel(monkeypatch):
    assert not run_with_convolutions("single", precision="bf16")[1]
    monkeypatch.delenv("SAMERUN_ONEDNN", raising=False)
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX512")
    for name, is_worthwhile in ("Intel Xeon", False), ("AMD EPYC", True):
        monkeypatch.setattr(torch.cpu, "get_capabilities", lambda name=name: {"cpu_name": name})
        assert layers.prefers_onednn(torch.device("cpu")) == is_worthwhile
    assert not layers.prefers_onednn(torch.device("cuda"))
    monkeypatch.setenv("SAMERUN_ONEDNN", "0")
    assert not layers.prefers_onednn(torch.device("cpu"))


def test_resume_on_which_the_convolutions_stop_applying_says_so(tmp_path, monkeypatch, capsys):
    run_with_convolutions("single", run_dir=tmp_path, stop_after="1 step")
    monkeypatch.setenv("SAMERUN_ONEDNN", "0")
    task = samerun.Task(model=model, train_data=toys.points(600), criterion=nn.CrossEntropyLoss())
    samerun.Trainer(task, samerun.Config(**DEFAULTS | SETTINGS, run_dir=tmp_path)).fit()
    assert "(SAMERUN_ONEDNN, on AMD CPUs) stops applying" in capsys.readouterr().out
