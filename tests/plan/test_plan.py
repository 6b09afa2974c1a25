"""A plan's figures, against those of real ranks and real tensors."""

from dataclasses import replace

import pytest
import torch
from torch import nn

import samerun
from samerun.tasks.language_model import make_task
from samerun.tools.plan.activations import trace
from samerun.tools.plan.dry_run import start_dry_run
from samerun.tools.plan.memory import estimate
from samerun.tools.plan.text import describe_plan
from tests import toys
from tests.commands import Command
from tests.parallel import pipeline_toys
from tests.runs import DEFAULTS, allocated_peak, make_trainer, on_layout
from tests.tasks.test_hugging_face import SHAPE, save_model, save_tokenizer

SETTINGS = {"duration": "2 steps", "batch": {"size": 16, "micro": 4}, "ema": {}, "precision": "fp32"}


@pytest.fixture
def gpt(tmp_path):
    (tmp_path / "text.txt").write_text("the same run on any layout. " * 200)
    return make_task(data=tmp_path / "text.txt", context=64, width=64, depth=4, val_share=0)


def planned(task, **settings):
    with start_dry_run(task, samerun.Config(**DEFAULTS | SETTINGS | settings)) as dry_run:
        return estimate(dry_run, trace(dry_run))


def assert_state_is_planned(task, layout):
    def measure():
        trainer = make_trainer(task, layout=layout, **SETTINGS)
        trainer.fit()
        state, updater = trainer._placed, trainer._run.phases[0].updater
        kinds = (
            [shard.local for shard in state.weights.shards().values()],
            updater.trainable.gradients().values(),
            [tensor for entry in updater.optimizer.state.values() for tensor in entry.values()],
            [shard.local for shard in state.ema.shards.values()],
        )
        return [sum(tensor.nbytes for tensor in kind) for kind in kinds]

    measured, plans = on_layout(layout, measure), planned(task, layout=layout)
    for rank, memory in enumerate(plans):
        expected = pytest.approx(measured[rank], rel=0.05)  # rows and whole tensors do not divide evenly
        assert [memory.weights, memory.gradients, memory.optimizer, memory.ema] == expected


@pytest.mark.parametrize("layout", ["single", "zero=2", "fsdp=2,tp=2", "pp=2"])
@pytest.mark.slow
def test_state_is_what_real_ranks_hold(layout, gpt):
    assert_state_is_planned(gpt, layout)


@pytest.mark.parametrize("settings", [{}, {"parallel": {"activation_checkpointing": True}}, {"precision": "bf16"}])
@pytest.mark.slow
def test_peak_of_a_step_is_what_the_allocator_sees(settings, gpt):
    steps = make_trainer(gpt, **SETTINGS | settings | {"duration": "3 steps"}).steps()
    next(steps)
    peak = allocated_peak(lambda: next(steps))
    # The profiler does not see the last step's gradients go, as it did not see them come.
    (memory,) = planned(gpt, **settings)
    assert memory.activations + memory.gradients == pytest.approx(peak, rel=0.2)


@pytest.mark.parametrize(
    ("lora", "settings"),
    [
        pytest.param({"rank": 4}, {"precision": "bf16"}, marks=pytest.mark.lengthy),
        ({"rank": 4}, {"precision": "bf16", "layout": "fsdp=2"}),
        (None, {"layout": "fsdp=2", "parallel": {"param_dtype": "bf16"}}),
        (None, {"layout": "fsdp=2,tp=2", "parallel": {"param_dtype": "bf16"}, "precision": "bf16"}),
    ],
)
@pytest.mark.slow
def test_llama_with_lora_or_param_dtype_is_planned_as_it_is_measured(lora, settings, tmp_path):
    (tmp_path / "text.txt").write_text("the same run on any layout. " * 200)
    shape = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 16, "num_hidden_layers": 4}
    folder = save_model(tmp_path / "llama", dtype=torch.bfloat16, **shape)
    task = make_task(model=folder, data=tmp_path / "text.txt", context=64, val_share=0, lora=lora)

    def measure():
        steps = make_trainer(task, **SETTINGS | settings | {"duration": "3 steps"}).steps()
        next(steps)
        return allocated_peak(lambda: next(steps))

    (memory,) = planned(task, **settings)
    expected = memory.activations + memory.gradients + memory.exchange
    assert on_layout(settings.get("layout", "single"), measure)[0] == pytest.approx(expected, rel=0.15)


def test_model_that_is_converted_as_it_is_built_is_planned():
    (memory,) = planned(toys.batchnorm_task(model=lambda: toys.batchnorm_model().double().to("cpu")), precision="fp64")
    assert memory.gradients == sum(p.nbytes for p in toys.batchnorm_model().double().parameters())


def test_schedule_decides_how_many_micro_batches_a_stage_keeps(gpt):
    batch = {"size": 32, "micro": 4}
    gpipe, alternating = (
        planned(gpt, layout="pp=2", batch=batch, parallel={"pipeline_schedule": name}) for name in ("gpipe", "1f1b")
    )
    assert 3 < gpipe[0].activations / alternating[0].activations <= 8 / 2


def test_model_that_needs_values_is_planned_without_activations():
    def loss(model, batch):
        return model(batch[0]).sum() * model(batch[0]).sum().item()

    assert "Activations are unknown" in describe_plan(toys.tied_task(loss=loss), samerun.Config(**DEFAULTS))


def test_what_training_would_refuse_is_refused(gpt):
    with pytest.raises(samerun.InputError, match="Set tp to one of 1, 2, 4"):
        planned(gpt, layout="tp=3")


def test_an_update_on_rank_0_counts_with_a_copy_of_all_weights_and_gradients():
    def optimizer_bytes(layout):
        task = toys.tied_task(layers=pipeline_toys.tied_layers, clip=print)
        with start_dry_run(task, samerun.Config(**DEFAULTS | {"layout": layout})) as dry_run:
            return [memory.optimizer for memory in estimate(dry_run, None)]

    weights = 8 * sum(parameter.numel() for parameter in toys.TiedModel().parameters())
    assert optimizer_bytes("single") == [2 * weights]
    assert optimizer_bytes("pp=2") == [4 * weights, 0]


def test_constructor_may_compute_with_tensors_that_are_no_parameters():
    def model():
        return toys.batchnorm_model(torch.linspace(0, 0.2, 3)[1].item()).append(nn.Linear(3, 3).requires_grad_(False))

    (memory,) = planned(replace(toys.batchnorm_task(), model=model))
    assert memory.gradients == sum(p.nbytes for p in model().parameters() if p.requires_grad)


def test_command_plans_seven_billion_parameters_on_512_ranks_and_writes_nothing(tmp_path):
    (tmp_path / "text.txt").write_text("the same run on any layout. " * 200)
    (tmp_path / "7b.yaml").write_text(
        "task: language-model\ntask_args: {data: text.txt, context: 2048, width: 12288, depth: 4, val_share: 0}\n"
        "duration: 1B tokens\nbatch: {size: 512, micro: 1}\nschedule: {name: cosine, warmup: 10%}\n"
    )
    with Command("plan", tmp_path / "7b.yaml", "--layout", "ddp=64,fsdp=8") as command:
        assert command.finish() == 0
        # 5,600 tokens fill 3 rows, and the padding of the last does not count: 1e9 / (512 * 5600 / 3) steps.
        assert "7,251,025,920 parameters" in command.stdout and "steps  1,047 " in command.stdout
        assert "all      3.6 GB      3.6 GB      7.3 GB" in command.stdout
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize("kind", ["qwen3_moe", "gemma3"])
@pytest.mark.slow
def test_moe_in_fp32_and_a_vision_tower_are_planned(kind, tmp_path):
    from transformers import AutoConfig

    if kind == "gemma3":
        vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
        AutoConfig.for_model(kind, text_config=SHAPE, vision_config=vision).save_pretrained(tmp_path / kind)
        save_tokenizer(tmp_path / kind)
    else:
        save_model(tmp_path / kind, kind)
    (tmp_path / "text.txt").write_text("the same run on any layout. " * 200)
    options = {"context": 64, "packing": False, "pretrained": False, "val_share": 0}
    task = make_task(model=tmp_path / kind, data=tmp_path / "text.txt", **options)
    (memory,) = planned(task)
    steps = make_trainer(task, **SETTINGS | {"duration": "3 steps"}).steps()
    next(steps)
    assert memory.gradients == sum(weight.nbytes for weight in task.model().parameters() if weight.requires_grad)
    assert memory.activations == pytest.approx(allocated_peak(lambda: next(steps)), rel=0.25)
