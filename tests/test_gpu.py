"""The CUDA path. `make test-gpu` runs these, on as many GPUs as each layout needs and the machine has."""

import pytest
import torch

from samerun.tasks.language_model import make_task
from tests import toys
from tests.runs import assert_same_run, assert_weights, make_trainer, on_layout, train

pytestmark = pytest.mark.gpu

LAYOUTS = ["ddp=1", "zero=1", "fsdp=1", "tp=1"]
if torch.cuda.device_count() > 1:
    LAYOUTS += ["ddp=2", "zero=2", "fsdp=2", "tp=2"]
RECIPE = {"clip": {"value": 1.0}, "ema": {"decay": 0.9}, "duration": "8 steps", "deterministic": True}


def test_run_is_the_plain_loop_on_the_cpu():
    task, model = toys.tied_task(), toys.seeded(toys.TiedModel)
    toys.plain_loop(
        model, toys.whole_batches(task.train_data, 12, 20), torch.optim.AdamW(toys.decay_groups(model, 0.1), 0.01)
    )
    assert_weights(train(task, data={"shuffle": False, "workers": 1}).weights, model.state_dict(), 1e-11)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layout_gives_the_single_process_run(layout):
    task, batch = toys.tied_task(randomness=True), {"size": 12, "micro": 2}
    settings = RECIPE | {"batch": batch, "deterministic": False}  # cumsum has no deterministic kernel
    assert_same_run(train(task, layout, **settings), train(task, **settings), 1e-11)


@pytest.mark.parametrize(
    "settings",
    [
        {"layout": "pp=2" if len(LAYOUTS) > 4 else "pp=1"},
        {"layout": "deepspeed=1", "parallel": {"deepspeed_stage": 3}},
        {"layout": "fsdp=1", "parallel": {"cpu_offload": True}},
        {"compile": True},
    ],
    ids=str,
)
def test_packed_gpt_gives_the_single_process_run(settings, tmp_path):
    (tmp_path / "text.jsonl").write_text("".join(f'{{"text": "{"word " * n}"}}\n' for n in range(1, 60)))
    task = make_task(data=tmp_path / "text.jsonl", context=128, width=64, depth=2, val_share=0.1)
    base = {"duration": "4 steps", "precision": "fp32", "optimizer": {"name": "momentum"}, "ema": {}}
    assert_same_run(train(task, **base | settings), train(task, **base), 1e-4)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_resumed_run_is_the_unbroken_one_bit_for_bit(precision, tmp_path):
    def criterion(output, target):  # NLLLoss has no deterministic kernel
        return (output.float() - torch.eye(3, device=output.device)[target]).square().mean()

    task, settings = toys.batchnorm_task(0.2, criterion=criterion), RECIPE | {"precision": precision}
    train(task, run_dir=tmp_path, stop_after="3 steps", **settings)
    assert_same_run(train(task, run_dir=tmp_path, **settings), train(task, **settings))


@pytest.mark.parametrize("layout", ["single", *(layout for layout in LAYOUTS if "tp" not in layout)])
def test_host_does_not_wait_for_the_device_between_flushes(layout):
    def run():
        steps = make_trainer(
            toys.batchnorm_task(0.2), layout=layout, precision="bf16", clip={"value": 1.0}, ema={}
        ).steps()
        next(steps)
        torch.cuda.set_sync_debug_mode("error")
        try:
            return [next(steps).metrics["loss"].is_cuda for _ in range(5)]
        finally:
            torch.cuda.set_sync_debug_mode("default")

    assert on_layout(layout, run)[0] == [True] * 5
