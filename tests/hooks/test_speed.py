"""`speed/flops` against counts from the formulas and from PyTorch, and `speed/peak_memory` against the system's."""

import subprocess
import sys
from pathlib import Path

import pytest
import timm
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.flop_counter import FlopCounterMode

import samerun
from samerun.config.layout import ParallelDims
from samerun.device.flops import peak_flops
from samerun.device.memory import peak_bytes
from samerun.tasks.language_model import make_task
from tests import toys
from tests.ranks import on_ranks
from tests.runs import compiling_with, make_trainer, on_layout

WIDTH, DEPTH, CONTEXT = 32, 2, 64


def last_line(task, layout="single", **settings):
    class Lines(samerun.Hook):
        def after_step(self, event):
            lines.extend(event.lines)

    def run():
        with compiling_with("aot_eager"):
            make_trainer(task, [Lines()], layout=layout, **settings).fit()
        return lines[-1]

    lines, settings = [], {"duration": "2 steps", "precision": "fp32"} | settings
    return on_layout(layout, run)[0]


def flops_of_a_sample(task, layout="single", **settings):
    line = last_line(task, layout, **settings)
    return line["speed/flops"] * ParallelDims.parse(layout).processes / line["speed/samples_per_second"]


@pytest.mark.parametrize(
    ("layout", "packing", "settings"),
    [
        ("single", False, {}),
        ("single", True, {}),
        ("single", False, {"parallel": {"activation_checkpointing": True}}),
        ("single", True, {"compile": True, "parallel": {"activation_checkpointing": True}}),
        ("fsdp=2", True, {"precision": "bf16"}),
        ("tp=2", False, {}),
        ("tp=2", True, {}),
        ("pp=2", True, {}),
    ],
)
@pytest.mark.slow
def test_gpts_flops_are_those_of_the_palm_paper_on_any_layout(layout, packing, settings, tmp_path):
    (tmp_path / "text.jsonl").write_text(f'{{"text": "{"a" * (CONTEXT - 1)}"}}\n' * 9)
    arguments = {"context": CONTEXT, "width": WIDTH, "depth": DEPTH, "packing": packing, "val_share": 0}
    task = make_task(data=tmp_path / "text.jsonl", **arguments)
    weights = 12 * DEPTH * WIDTH**2 + 257 * WIDTH
    expected = CONTEXT * (6 * weights + 12 * DEPTH * WIDTH * CONTEXT)
    assert flops_of_a_sample(task, layout, batch={"size": 6, "micro": 2}, **settings) == pytest.approx(expected)


def test_resnets_flops_are_those_that_pytorch_counts_and_survive_a_resume(tmp_path):
    def build():
        return timm.create_model("resnet10t", num_classes=3)

    with FlopCounterMode(display=False) as counter:
        build()(torch.zeros(2, 3, 32, 32)).sum().backward()
    task = toys.batchnorm_task(model=build, train_data=[(torch.randn(3, 32, 32), 1)] * 4, val_data=None)
    for stop in "1 step", "2 steps":
        counted = flops_of_a_sample(task, batch={"size": 2}, run_dir=tmp_path, stop_after=stop, log={"every": "1 step"})
        assert counted == pytest.approx(counter.get_total_flops() / 2)


def test_peak_memory_is_that_of_the_fullest_rank():
    class Greedy(samerun.Hook):
        def on_start(self, event):
            if event.trainer.rank == 1:
                torch.ones(2**26)

        def after_step(self, event):
            self.logged = event.lines[-1]["speed/peak_memory"]

    def run():
        make_trainer(toys.tied_task(val_data=None), [hook := Greedy()], layout="ddp=2", duration="1 step").fit()
        return hook.logged, int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024

    (logged, first), (_, second) = on_ranks(2, run)
    assert first + 2**27 < logged == pytest.approx(second, rel=0.02)


def test_peak_memory_is_the_same_on_all_ranks_and_has_the_first_update():
    class Peaks(samerun.Hook):
        def on_start(self, event):
            self.peaks, self.is_greedy = [], event.trainer.rank == 1
            self.before = peak_bytes(torch.device("cpu"))
            register_optimizer_step_post_hook(self.allocate)

        def allocate(self, *_):
            torch.ones(2**26 * (len(self.peaks) + 1) * self.is_greedy)

        def after_step(self, event):
            self.peaks.append(event.lines[-1]["speed/peak_memory"])

    def run():
        settings = {"layout": "ddp=2", "duration": "3 steps", "log": {"every": "1 step"}}
        make_trainer(toys.tied_task(val_data=None), [hook := Peaks()], **settings).fit()
        return hook.before, hook.peaks

    (_, first), (before, second) = on_ranks(2, run)
    assert first == second
    assert before + 2**27 < first[0] < first[2] - 2**27


@pytest.mark.parametrize(
    ("name", "teraflops"),
    [
        ("NVIDIA H100 80GB HBM3", 989),
        ("NVIDIA H100 PCIe", 756),
        ("NVIDIA A100-SXM4-80GB", 312),
        ("NVIDIA L40", None),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", None),
    ],
)
def test_peak_is_known_by_the_gpus_name_alone(name, teraflops):
    assert peak_flops(name) == (teraflops and teraflops * 1e12)


@pytest.mark.slow
def test_peak_memory_is_not_that_of_the_launching_process():
    child = "import torch; from samerun.device.memory import peak_bytes; print(peak_bytes(torch.device('cpu')))"
    parent = f"import subprocess, sys; held = b'1' * 2**31; subprocess.run([sys.executable, '-c', {child!r}])"
    assert 2**26 < int(subprocess.check_output([sys.executable, "-c", parent])) < 2**31
