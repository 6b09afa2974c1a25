"""Phases, whole-batch losses and teachers give their plain loops' runs, on every layout."""

import pytest
import torch
from torch.distributed.tensor.parallel import ColwiseParallel

import samerun
from tests.methods.subjects import METHODS, SIZE, TRAIN, VAL, Clip, Gan
from tests.runs import assert_same_run, assert_weights, logged, tensor_scalars, train

pytestmark = pytest.mark.filterwarnings("ignore:.*fsdp keeps")
each_method = pytest.mark.parametrize("method", METHODS.values(), ids=METHODS)
IN_FP32 = {"train_data": TRAIN.float(), "val_data": VAL.float()}


def assert_is_plain(weights, lines, method):
    model, losses, score = method.plain()
    assert_weights(weights, model.state_dict(), 1e-12)
    assert [line["loss"] for line in lines if "loss" in line] == pytest.approx(losses, abs=1e-12, rel=0)
    assert lines[-1]["val/loss"] == pytest.approx(score, abs=1e-12, rel=0)


@each_method
@pytest.mark.parametrize("layout", ["single", "ddp=2", "zero=2", "fsdp=2", "ddp=3", "fsdp=3"])
def test_method_is_its_plain_loop(method, layout):
    run = train(method.task(), layout, **method.settings)
    assert_is_plain(run.weights, run.lines, method)


@each_method
@pytest.mark.parametrize("layout", ["tp=2", "ddp=2,fsdp=2", pytest.param("fsdp=2,tp=2", marks=pytest.mark.lengthy)])
@pytest.mark.slow
def test_method_is_its_plain_loop_on_a_mesh(method, layout):
    from torch.distributed.tensor import Replicate

    def plan(model):
        names = [name for name, _ in model.named_children() if name != "critic"]
        return {f"{name}.1.0": ColwiseParallel(output_layouts=Replicate()) for name in names}

    run = train(method.task(tensor_plan=plan), layout, **method.settings | {"batch": {"size": SIZE, "micro": 2}})
    assert_is_plain(run.weights, run.lines, method)


def test_tp_refuses_a_gradient_penalty_through_a_layer_that_it_splits():
    from torch.distributed.tensor import Replicate

    task = Gan.task(tensor_plan=lambda _: {"critic.1.0": ColwiseParallel(output_layouts=Replicate())})
    with pytest.raises(samerun.InputError, match=r"create_graph=True through critic\.1\.0"):
        train(task, "tp=2", **Gan.settings)


@each_method
@pytest.mark.slow
def test_method_resumes_from_layout_to_layout(method, tmp_path):
    for step, layout in [(1, "single"), (2, "zero=2"), (4, "fsdp=2"), (5, "ddp=2"), (6, "single")]:
        run = train(method.task(), layout, run_dir=tmp_path, stop_after=f"{step} steps", **method.settings)
    assert_is_plain(run.weights, logged(tmp_path), method)


@each_method
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.lengthy
def test_with_dropout_in_mixed_precision_fsdp_is_near_single_and_resumes_bit_for_bit(method, precision, tmp_path):
    task = method.task(dropout=0.2, **IN_FP32)
    settings = method.settings | {
        "precision": precision,
        "optimizer": {"name": "sgd", "lr": 0.02},
        "ema": {"decay": 0.5},
    }
    settings |= {"parallel": {"activation_checkpointing": True}}
    start, single = (train(task, **settings, stop_after=f"{n} steps") for n in (1, 6))
    sharded = train(task, "fsdp=2", **settings)
    for name, weights in single.weights.items():
        assert (sharded.weights[name] - weights).norm() <= 0.03 * (weights - start.weights[name]).norm() + 1e-7, name
    train(task, "fsdp=2", run_dir=tmp_path, stop_after="3 steps", **settings)
    assert_same_run(train(task, "fsdp=2", run_dir=tmp_path, **settings), sharded)


@each_method
def test_fp16_scales_the_loss_without_changing_the_update(method):
    settings = method.settings | {"optimizer": {"name": "sgd", "lr": 0.02}, "duration": "24 steps"}
    if "teachers" not in settings:
        settings["stop_after"] = "8 steps"
    with tensor_scalars():
        half = train(method.task(**IN_FP32), precision="fp16", **settings)
    lines = [line for line in half.lines if "loss" in line]
    assert not lines[-1]["skipped"]
    # Skipped steps leave the weights alone, so the first that is not has the gradient of the initial weights.
    first = next(line for line in lines if not line["skipped"])
    name = next(name for name in first if name.endswith("grad_norm"))
    data = TRAIN.float().roll(-SIZE * (first["step"] - 1), 0)
    full = train(method.task(train_data=data, val_data=None), precision="fp32", **settings)
    assert first[name] == pytest.approx(full.lines[0][name], rel=0.1)


@each_method
@pytest.mark.parametrize("layout", ["ddp=2", "zero=2"])
def test_exact_gives_the_same_bits(method, layout):
    task, settings = method.task(dropout=0.2, **IN_FP32), method.settings | {"exact": True, "precision": "fp32"}
    assert_same_run(train(task, layout, **settings), train(task, **settings))


@each_method
def test_method_is_refused_under_pp_with_the_reason(method):
    with pytest.raises(samerun.InputError, match=r"pp.*(Task.phases|Task.batch_loss|Task.layers)"):
        train(method.task(), "pp=2", **method.settings)


@pytest.mark.parametrize(("layout", "micro"), [*(("single", n) for n in (1, 2, 3, 6, 12)), ("ddp=2", 6), ("fsdp=2", 6)])
def test_whole_batch_loss_is_the_same_for_any_micro_batch(layout, micro):
    run = train(Clip.task(), layout, **Clip.settings | {"batch": {"size": SIZE, "micro": micro}})
    assert_is_plain(run.weights, run.lines, Clip)


def test_a_replay_has_the_dropout_masks_of_the_first_pass_and_one_micro_batch_needs_none():
    seen = []

    def embed(model, batch):
        seen.append(Clip.embed(model, batch)["image"].detach())
        return Clip.embed(model, batch)

    task = Clip.task(dropout=0.5, embed=embed, val_data=None)
    train(task, **Clip.settings | {"duration": "1 step"})
    assert len(seen) == 6
    assert torch.equal(torch.cat(seen[:3]), torch.cat(seen[3:]))
    train(task, **Clip.settings | {"duration": "1 step", "batch": {"size": SIZE}})
    assert len(seen) == 7
