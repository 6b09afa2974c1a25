"""Speed, as counts of the operations that cost it."""

from collections import Counter

import pytest
import torch
from torch.distributed.tensor.parallel import ColwiseParallel
from torch.profiler import ProfilerActivity, profile
from torch.utils._python_dispatch import TorchDispatchMode

from tests import toys
from tests.parallel import pipeline_toys
from tests.runs import make_trainer, on_layout, tensor_scalars

GUARDED = {"clip": {"value": 1.0}, "ema": {"decay": 0.9}, "schedule": {"name": "cosine"}, "precision": "fp32"}


class Reads(TorchDispatchMode):
    """Counts what would make the host wait for a GPU: values read, and shapes that depend on values."""

    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(func.tags):
            # DDP keeps its int32 map of used parameters on the host. Only a 0 in it sends DDP to the device.
            self.count += not (args[0].dtype == torch.int32 and args[0].numel() == 1 and func(*args) == 1)
        return func(*args, **kwargs or {})


def past_the_checks(steps):
    """Steps 1, 2, 4, 8 and so on compare values, to find what a forward changes."""
    while next(steps).number < 9:
        pass


def reads_in_each_step(task, layout, **settings):
    def run():
        with tensor_scalars():
            return count()

    def count():
        reads, to_list, counts = Reads(), torch.Tensor.tolist, []

        def counted_to_list(tensor):  # which passes the dispatcher by on a CPU
            reads.count += 1
            return to_list(tensor)

        steps = make_trainer(task, layout=layout, log={"every": "4 steps"}, **GUARDED | settings).steps()
        past_the_checks(steps)
        with pytest.MonkeyPatch.context() as patch, reads:
            patch.setattr(torch.Tensor, "tolist", counted_to_list)
            for _ in range(5):
                reads.count = 0
                next(steps)
                counts.append(reads.count)
        return counts

    return on_layout(layout, run)[0]


@pytest.mark.parametrize(
    ("layout", "settings"),
    [
        ("single", {}),
        ("single", {"precision": "fp16"}),
        ("single", {"clip": {"mode": "agc", "value": 0.1}, "optimizer": {"name": "sgd"}}),
        ("ddp=2", {}),
        ("ddp=2", {"batch": {"size": 4, "micro": 2}}),
        ("zero=2", {"exact": True}),
        ("fsdp=2", {}),
    ],
)
def test_host_reads_the_device_only_when_it_flushes_the_log(layout, settings):
    assert reads_in_each_step(toys.batchnorm_task(0.1), layout, **settings) == [0, 0, 1, 0, 0]


def test_optimizer_without_a_fused_kernel_reads_one_flag_a_step():
    assert reads_in_each_step(toys.batchnorm_task(), "single", optimizer={"name": "lion"}) == [1, 1, 2, 1, 1]


@pytest.mark.parametrize("micro", [6, 1])
def test_ddp_has_the_same_few_collectives_however_many_micro_batches(micro):
    def run():
        steps = make_trainer(toys.tied_task(), layout="ddp=2", batch={"size": 12, "micro": micro}, **GUARDED).steps()
        past_the_checks(steps)
        next(steps)  # which flushes the log
        with profile(activities=[ProfilerActivity.CPU]) as trace:
            next(steps)
        return Counter(event.name for event in trace.events() if event.name.startswith("c10d::"))

    # Gradients, which of them were used, and totals. Between hosts: metric names, and whether to stop.
    assert on_layout("ddp=2", run)[0] == {"c10d::allreduce_": 5}


@pytest.mark.parametrize("layout", ["zero=2", "ddp=2,pp=1", "ddp=2,tp=1"])
@pytest.mark.slow
def test_collectives_do_not_grow_with_the_number_of_parameters(layout):
    def collectives(depth):
        task = pipeline_toys.tied_task(depth, tensor_plan=lambda model: {"blocks.0.up": ColwiseParallel()})
        steps = make_trainer(task, layout=layout, **GUARDED).steps()
        next(steps)
        with profile(activities=[ProfilerActivity.CPU]) as trace:
            next(steps)
        return Counter(event.name for event in trace.events() if event.name.startswith("c10d::"))

    few, many = on_layout(layout, lambda: (collectives(2), collectives(6)))[0]
    assert few == many != {}
