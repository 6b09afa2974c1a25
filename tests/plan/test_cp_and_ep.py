"""Plans for cp and ep: against real ranks for tiny models, and against arithmetic for a large one."""

import json

import pytest

from samerun.tasks.language_model import make_task
from tests.commands import output_of
from tests.parallel.language_models import MIXTURE
from tests.plan.test_plan import SETTINGS, assert_state_is_planned, planned
from tests.runs import allocated_peak, make_trainer, on_layout
from tests.tasks.tiny_models import save_tiny

lengthy = pytest.mark.lengthy

QWEN3_30B = {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "hidden_size": 2048,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "intermediate_size": 6144,
    "vocab_size": 151936,
    "tie_word_embeddings": False,
    "dtype": "bfloat16",
    "norm_topk_prob": True,
    "max_position_embeddings": 40960,
}


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text("the same run on any layout. " * 200)
    return tmp_path / "text.txt"


@pytest.fixture
def moe(tmp_path, text):
    """Most of its weights are the experts'. Each token takes all of them, so that the load is even."""
    shape = {"num_experts_per_tok": 4, "moe_intermediate_size": 128}
    return make_task(
        model=save_tiny(tmp_path / "moe", "qwen3_moe", **MIXTURE | shape), data=text, context=64, val_share=0
    )


@pytest.mark.parametrize(
    "layout",
    [
        "ddp=2,ep=2",
        *(pytest.param(layout, marks=lengthy) for layout in ("cp=2", "zero=2,cp=2", "zero=2,ep=2", "zero=4,ep=2")),
        *(pytest.param(layout, marks=lengthy) for layout in ("fsdp=2,ep=2", "fsdp=4,ep=2", "fsdp=2,cp=2,ep=2")),
        *(pytest.param(layout, marks=lengthy) for layout in ("ddp=2,cp=2,ep=2", "fsdp=2,tp=2,ep=2")),
    ],
)
@pytest.mark.slow
def test_state_is_what_real_ranks_hold(layout, moe):
    assert_state_is_planned(moe, layout)


@pytest.mark.parametrize(
    ("layout", "settings"),
    [
        ("fsdp=2,ep=2", {}),
        pytest.param("cp=2", {}, marks=lengthy),
        pytest.param("ddp=2,ep=2", {}, marks=lengthy),
        pytest.param("cp=2", {"precision": "bf16"}, marks=lengthy),
        pytest.param("fsdp=2,ep=2", {"precision": "bf16"}, marks=lengthy),
        pytest.param("fsdp=2,cp=2,ep=2", {"precision": "bf16"}, marks=lengthy),
        pytest.param("fsdp=2,cp=2,ep=2", {"parallel": {"activation_checkpointing": True}}, marks=lengthy),
        pytest.param("fsdp=2,cp=2,ep=2", {"parallel": {"param_dtype": "bf16"}}, marks=lengthy),
    ],
)
@pytest.mark.slow
def test_peak_of_a_step_is_what_the_allocator_sees(layout, settings, moe):
    def measure():
        steps = make_trainer(moe, layout=layout, **SETTINGS | settings | {"duration": "3 steps"}).steps()
        next(steps)
        return allocated_peak(lambda: next(steps))

    (memory,) = planned(moe, layout=layout, **settings)
    # Of the exchange, DDP's buckets are older than the step, and fsdp's peak need not meet that of the activations.
    least = memory.activations + memory.gradients
    assert 0.95 * least < on_layout(layout, measure)[0] < 1.05 * (least + memory.exchange)


@pytest.mark.parametrize("has_router_loss", [False, True])
@pytest.mark.parametrize("recomputes", [False, True])
@lengthy
def test_command_plans_qwen3_30b_at_131072_tokens_from_its_config_alone(recomputes, has_router_loss, tmp_path, text):
    (tmp_path / "qwen").mkdir()
    (tmp_path / "qwen/config.json").write_text(json.dumps(QWEN3_30B))
    changes = {"max_position_embeddings": 131072, "output_router_logits": has_router_loss}
    arguments = {"model": tmp_path / "qwen", "model_config": changes, "data": text, "context": 131072, "val_share": 0}
    config = {"task": "language-model", "task_args": arguments, "duration": "100 steps", "precision": "bf16"}
    config |= {"batch": {"size": 8, "micro": 1}, "parallel": {"activation_checkpointing": recomputes}}
    (tmp_path / "run.json").write_text(json.dumps(config, default=str))
    plan = output_of("plan", tmp_path / "run.json", "--layout", "fsdp=8,cp=8,ep=8")

    attention, norms = 2 * 2048 * (32 + 4) * 128, 2 * 2048 + 2 * 128
    router, experts = 128 * 2048, 128 * 3 * 2048 * 768
    parameters = 48 * (attention + norms + router + experts) + 2 * 151936 * 2048 + 2048
    share = 4 * parameters / 64 / 1e9  # in fp32, and no two ranks hold the same weight
    cells = next(line for line in plan.splitlines() if line.lstrip().startswith("all ")).split()[1:]
    assert f"{parameters:,} parameters" in plan and "processes: 64" in plan
    assert cells[:6] == f"{share:.1f} GB {share:.1f} GB {2 * share:.1f} GB".split()
    assert "evenly loaded experts" in plan and "unknown" not in plan

    # Each block keeps its input in fp32. Each token's 8 copies have an input, an output and 4 inner vectors in bf16.
    tokens = 131072 // 8
    of_input, of_experts = tokens * 2048 * 4, tokens * 8 * (2 * 2048 + 4 * 768) * 2
    least = (48 * of_input + of_experts * (1 if recomputes else 48)) / 1e9
    assert cells[9] == "GB" and least < float(cells[8]) < 3 * least
