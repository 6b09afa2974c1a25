"""Expert parallelism gives the run of one process, while a rank holds only its own experts."""

import itertools
import math
import re
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, AutoTokenizer

import samerun
from benchmarks.race import forget_peak, peak_bytes
from samerun import InputError
from samerun.config.layout import ParallelDims
from samerun.distributed.mesh import sizes_of, twins_of
from samerun.tasks.language_model import export_folder, make_task
from tests import toys
from tests.checkpoint.cases import steps_in
from tests.engine.faults import Fault, die, on_new_ranks
from tests.parallel.language_models import (
    MIXTURE,
    SGD,
    TWO_LAYERS,
    arguments_of,
    assert_one_processes_run,
    assert_plain_loops_weights,
    settings_for,
)
from tests.ranks import on_ranks
from tests.runs import allocated_peak, assert_same_run, assert_weights, counting_graphs, make_trainer, on_layout, train
from tests.tasks.tiny_models import KINDS, can_be_tiny, tiny_model

pytestmark = pytest.mark.slow

RECOMPUTING = {"parallel": {"activation_checkpointing": 0.5}}
ON_TWO = "ddp=2,ep=2", "zero=2,ep=2", "fsdp=2,ep=2"
ON_FOUR = "ddp=4,ep=2", "zero=4,ep=2", "fsdp=4,ep=2", "fsdp=4,ep=4", "ddp=2,fsdp=2,ep=2", "ddp=2,fsdp=2,ep=4"
WITH_OTHERS = [f"{data}=2,{other}=2,ep=2" for data in ("ddp", "zero", "fsdp") for other in ("cp", "tp", "pp")]
LENGTHY = (
    "ddp=4,ep=4",
    "zero=4,ep=4",
    "ddp=2,zero=2,ep=2",
    "ddp=2,zero=2,ep=4",
    "zero=2,fsdp=2,ep=2",
    "zero=2,fsdp=2,ep=4",
)


def mixture(folder, changes=None, **arguments):
    return arguments_of(folder, "qwen3_moe", MIXTURE | (changes or {}), **arguments)


@pytest.mark.parametrize(
    "layout",
    [
        "ep=1",
        *ON_TWO,
        *ON_FOUR,
        *(pytest.param(layout, marks=pytest.mark.lengthy if "zero" in layout else ()) for layout in WITH_OTHERS),
        *(pytest.param(layout, marks=pytest.mark.lengthy) for layout in LENGTHY),
    ],
)
def test_a_mixture_gets_a_plain_loops_weights(tmp_path, layout):
    """With its router loss. Its three rows leave some data ranks short, and others idle."""
    assert_plain_loops_weights(mixture(tmp_path), layout)


@pytest.mark.oldest
@pytest.mark.parametrize(
    ("kind", "changes", "layout"),
    [
        pytest.param("deepseek_v3", {"first_k_dense_replace": 1}, "fsdp=2,ep=2", id="shared experts"),
        pytest.param("gpt_oss", {"output_router_logits": True}, "ddp=2,ep=2", id="biases"),
        pytest.param("qwen3_moe", MIXTURE | {"num_local_experts": 6}, "fsdp=4,ep=2", id="three experts on two ranks"),
        pytest.param("qwen3_moe", MIXTURE | {"num_local_experts": 2}, "fsdp=2,cp=2,ep=2", id="one expert on two ranks"),
    ],
)
def test_other_mixtures_get_a_plain_loops_weights(tmp_path, kind, changes, layout):
    assert_plain_loops_weights(arguments_of(tmp_path, kind, changes), layout)


@pytest.mark.parametrize("layout", ["zero=2,ep=2", "ddp=4,ep=2", "fsdp=2,cp=2,ep=2", "fsdp=2,pp=2,ep=2"])
def test_recomputation_evaluation_clipping_and_the_ema_are_one_processes(tmp_path, layout):
    arguments = mixture(tmp_path, {"attention_dropout": 0.1}, val_share=0.3)
    assert_one_processes_run(arguments, layout, ema={"decay": 0.5}, clip={"value": 0.1}, **RECOMPUTING)


@pytest.mark.parametrize("layout", ["ddp=2,ep=2", "fsdp=4,ep=2"])
def test_adapters_on_experts_are_one_processes(tmp_path, layout):
    assert_one_processes_run(mixture(tmp_path, lora={"rank": 2, "dropout": 0.1}), layout)


@pytest.mark.parametrize("parallel", [{"reshard_after_forward": False}, {"cpu_offload": True}])
def test_fsdp_keeps_a_block_with_sharded_experts_whole_for_a_loss_that_reads_it(parallel):
    def loss(model, batch):
        total = model(**batch).loss + model.model.layers[1].self_attn.q_proj.weight.square().sum()
        return samerun.Mean(total, 1)

    task = replace(own_model(), loss=loss)
    settings = {"duration": "2 steps", "batch": {"size": 8, "micro": 1}, "optimizer": SGD, "parallel": parallel}
    assert_same_run(train(task, "fsdp=4,ep=2", **settings), train(task, **settings), 1e-6)


@pytest.mark.parametrize("layout", ["ddp=2,pp=2,ep=2"])
def test_a_split_backward_pass_is_one_processes(tmp_path, layout):
    settings = {"pipeline_schedule": "zero-bubble", "pipeline_chunks": 1}
    assert_one_processes_run(mixture(tmp_path), layout, parallel=settings)


@pytest.mark.oldest
@pytest.mark.parametrize(
    ("layout", "parallel"), [("fsdp=2,ep=2", {}), ("fsdp=2,ep=2", {"param_dtype": "bf16"}), ("fsdp=2,cp=2,ep=2", {})]
)
def test_bf16_rounds_as_under_fsdp(tmp_path, layout, parallel):
    """In one step, so that no token has yet been sent to another expert by rounding."""
    task = make_task(**mixture(tmp_path))
    settings = settings_for(task, precision="bf16", duration="1 steps", parallel=parallel)
    start, expected = task.model().state_dict(), train(task, "fsdp=2", **settings).weights
    for name, weight in train(task, layout, **settings).weights.items():
        assert (weight - expected[name]).norm() < (expected[name] - start[name]).norm() / 32, name


@pytest.mark.lengthy
def test_compiled_blocks_need_no_new_graph_for_another_load(tmp_path):
    task = make_task(**mixture(tmp_path, lora={"rank": 2}))
    settings = settings_for(task, precision="fp32", duration="4 steps", **RECOMPUTING)

    def compiled():
        with counting_graphs() as graphs:
            trainer = make_trainer(task, layout="fsdp=2,ep=2", compile=True, **settings)
            steps = trainer.steps()
            next(steps)
            first = len(graphs)
            assert len([*steps]) == 3
        return trainer.weights(), first, len(graphs)

    weights, first, last = on_ranks(2, compiled)[0]
    assert_weights(weights, train(task, **settings).weights, 1e-5)
    assert 0 < first == last


@pytest.mark.lengthy
@pytest.mark.parametrize("layout", ["fsdp=2,ep=2", "fsdp=2,cp=2,ep=2", "ddp=2,pp=2,ep=2"])
def test_inductor_gives_the_same_run(tmp_path, layout):
    task = make_task(**mixture(tmp_path))
    settings = settings_for(task, precision="fp32", **RECOMPUTING)
    assert_same_run(train(task, layout, compile=True, **settings), train(task, **settings), 1e-4)


def own_model(**changes):
    """A user's task, with Transformers' own loss."""
    tokens = torch.randint(20, 90, (8, 9), generator=torch.Generator().manual_seed(0))
    data = [{"input_ids": row, "labels": row} for row in tokens]
    return samerun.Task(model=lambda: tiny_model("qwen3_moe", **TWO_LAYERS | changes), train_data=data)


def favouring_the_first_experts():
    model = tiny_model("deepseek_v3", first_k_dense_replace=0, n_group=1, topk_group=1, num_experts_per_tok=2)
    for layer in model.model.layers:
        layer.mlp.gate.e_score_correction_bias[:2] = 10
    return model


@pytest.mark.oldest
@pytest.mark.parametrize("precision", ["fp32", "fp64"])
def test_experts_and_a_rank_without_tokens_are_harmless_and_the_log_shows_it(precision):
    task = replace(own_model(), model=favouring_the_first_experts)
    settings = {"duration": "2 steps", "batch": {"size": 4, "micro": 2}, "precision": precision, **RECOMPUTING}
    settings["optimizer"] = {"name": "sgd", "lr": 0.05, "weight_decay": 0.1}

    class Lines(samerun.Hook):
        def on_end(self, event):
            self.last = event.lines[-1] if event.lines else self.last

        after_step = on_end
        last = None

    def run():
        (trainer := make_trainer(task, [lines := Lines()], layout="fsdp=2,ep=2", **settings)).fit()
        return trainer.weights(), lines.last

    for weights, line in on_layout("fsdp=2,ep=2", run):
        assert_weights(weights, train(task, **settings).weights, 1e-5)
        assert (line["speed/expert_imbalance"], line["speed/expert_rank_imbalance"]) == (16 / 2, 2)


def bytes_of(module):
    return sum(weight.untyped_storage().nbytes() for weight in module.parameters())


@pytest.mark.lengthy
def test_a_rank_never_holds_more_than_its_own_experts(tmp_path):
    """Loading is measured in resident memory, as a constructor reserves all experts but never writes to them."""
    changes = {"num_hidden_layers": 1, "num_local_experts": 128, "moe_intermediate_size": 4096}
    task, layer_bytes = make_task(**mixture(tmp_path, changes, context=16)), 128 * 3 * 4096 * 64 * 4
    (tmp_path / "small").mkdir()
    small = make_task(**mixture(tmp_path / "small"))

    def run(layout):
        settings = settings_for(
            task, layout=layout, precision="fp32", batch={"size": 4, "micro": 1}, duration="1 steps"
        )
        held = []

        class Weighing(samerun.Hook):
            def on_start(self, event):
                experts = event.model.model.layers[0].mlp.experts
                experts.act_fn.register_forward_hook(lambda *_: held.append(bytes_of(experts)))

        make_trainer(small, **settings).fit()  # which loads all code
        before, trainer = forget_peak(), make_trainer(task, [Weighing()], **settings)
        return peak_bytes() - before, allocated_peak(trainer.fit), max(held)

    ((_, whole_step, _),) = on_ranks(1, lambda: run("single"))
    for loading, stepping, held in on_ranks(4, lambda: run("fsdp=4,ep=4")):
        assert held == layer_bytes / 4
        assert loading <= 0.3 * layer_bytes
        assert stepping <= 0.3 * whole_step


def test_a_run_hops_between_layouts_and_is_exported(tmp_path):
    arguments = mixture(tmp_path, {"attention_dropout": 0.1})
    task = make_task(**arguments)
    settings = settings_for(task, duration="8 steps", optimizer={"lr": 1e-3}, ema={"decay": 0.5}, clip={"value": 1.0})
    for stop, layout in enumerate(["single", "cp=2", "fsdp=2,ep=2", "cp=2"], 1):
        assert train(task, layout, run_dir=tmp_path / "run", stop_after=f"{stop} steps", **settings).step > stop - 1
    last = train(task, run_dir=tmp_path / "run", **settings)
    assert_same_run(last, train(task, **settings), 1e-6)
    export_folder(arguments, last.weights, tmp_path / "out", dtype=torch.float64)
    assert_weights(AutoModelForCausalLM.from_pretrained(tmp_path / "out").state_dict(), last.weights)


@pytest.mark.parametrize("layout", ["ddp=4,ep=2"])
def test_a_lost_rank_costs_no_step_where_another_has_its_experts(tmp_path, layout):
    settings = {"duration": "4 steps", "batch": {"size": 4, "micro": 1}, "run_dir": tmp_path}
    fault = Fault("before_forward", 3, rank=1, action=die)
    on_new_ranks(layout, lambda: make_trainer(own_model(), [fault], layout=layout, **settings).fit())
    assert steps_in(tmp_path) == [2]
    resumed = train(own_model(), layout, [Fault()], **settings)
    assert_same_run(resumed, train(own_model(), layout, **settings | {"run_dir": None}))


@pytest.mark.parametrize("layout", ["fsdp=2,cp=2,ep=2"])
def test_a_resumed_run_has_the_unbroken_ones_bits(tmp_path, layout):
    task = make_task(**mixture(tmp_path, {"attention_dropout": 0.1}))
    settings = settings_for(task, duration="3 steps", precision="bf16", optimizer={"lr": 1e-3})
    train(task, layout, run_dir=tmp_path / "run", stop_after="1 steps", **settings)
    assert_same_run(train(task, layout, run_dir=tmp_path / "run", **settings), train(task, layout, **settings))


@pytest.mark.parametrize("layout", ["ddp=2,ep=2", "fsdp=4,ep=2"])
def test_one_rank_generates_alone_in_inference(tmp_path, layout):
    arguments = mixture(tmp_path, lora={"rank": 2})
    task, prompt = make_task(**arguments), AutoTokenizer.from_pretrained(arguments["model"])("a", return_tensors="pt")

    def run(layout):
        (trainer := make_trainer(task, **settings_for(task, layout=layout, precision="fp32"))).fit()
        with trainer.inference() as model:
            if layout == "single" or dist.get_rank() == 0:
                return model.generate(**prompt, max_new_tokens=5, do_sample=False).tolist()
        return None

    assert on_layout(layout, lambda: run(layout))[0] == run("single")


def refusal(task, layout, **settings):
    def run():
        make_trainer(task, layout=layout, **{"batch": {"size": 2, "micro": 1}} | settings).fit()

    with pytest.raises(InputError) as caught:
        on_layout(layout, run, on_ranks)
    return str(caught.value)


@pytest.mark.parametrize(("layout", "micro"), [("fsdp=2,ep=2", None), ("ddp=2", None), ("single", "auto")])
def test_a_router_loss_needs_micro_batches_of_a_given_size(tmp_path, layout, micro):
    assert "router loss is taken over a micro-batch" in refusal(
        make_task(**mixture(tmp_path)), layout, batch={"size": 2, "micro": micro}
    )


def test_a_model_without_experts_is_refused():
    assert "has no experts" in refusal(toys.tied_task(), "ep=1")


def test_experts_that_do_not_divide_are_refused_with_the_sizes_that_would():
    assert "Set ep to one of 1, 3, 9." in refusal(own_model(num_local_experts=9), "ddp=2,ep=2")


def skipping(skips):
    def loss(model, batch):
        hidden = model.model.embed_tokens(batch["input_ids"])
        for number, layer in enumerate(model.model.layers):
            if not skips(number, samerun.current().step):
                hidden = layer(hidden, position_embeddings=model.model.rotary_emb(hidden, torch.arange(9)[None]))
        return samerun.Mean(hidden.sum(), 1)

    return replace(own_model(), loss=loss)


@pytest.mark.parametrize("layout", ["ddp=2,ep=2", "fsdp=2,ep=2"])
@pytest.mark.parametrize(
    "place", [*(pytest.param(p, marks=pytest.mark.lengthy) for p in [(0, 1), (0, 2), (1, 1)]), (1, 2)]
)
def test_ranks_that_call_different_layers_are_refused(layout, place):
    task = skipping(lambda layer, step: (layer, step) == place and dist.get_rank())
    assert "do not all call the same layers" in refusal(task, layout)


def test_all_ranks_may_skip_a_layer_together():
    task = skipping(lambda layer, step: layer == step % 3)
    settings = {"duration": "4 steps", "batch": {"size": 4, "micro": 1}, "optimizer": SGD | {"lr": 1e-4}}
    assert_same_run(train(task, "fsdp=2,ep=2", **settings), train(task, **settings), 1e-6)


@pytest.mark.parametrize(
    ("text", "processes", "expected"),
    [
        ("fsdp=auto,ep=4", 1, "fsdp=4,ep=4"),
        ("fsdp=auto,ep=4", 8, "fsdp=8,ep=4"),
        ("ddp=auto,fsdp=2,cp=2,ep=4", 24, "ddp=6,fsdp=2,cp=2,ep=4"),
        ("ddp=auto,fsdp=2,ep=2", 1, "fsdp=2,ep=2"),
        ("fsdp=2,ep=2,cp=auto", 6, "fsdp=2,cp=3,ep=2"),
        ("fsdp=4,cp=2,ep=auto", 8, "fsdp=4,cp=2,ep=4"),
    ],
)
def test_an_auto_factor_leaves_room_for_ep(text, processes, expected):
    assert str(ParallelDims.parse(text, processes)) == expected


def test_ep_takes_its_ranks_out_of_the_data_ranks_or_is_refused():
    for ddp, zero, fsdp, ep in itertools.product([1, 2, 3, 4, 6], repeat=4):
        text = f"{ddp=},{zero=},{fsdp=},cp=2,{ep=}"
        if ddp * zero * fsdp % ep:
            with pytest.raises(ValueError, match="must divide the number of data ranks"):
                ParallelDims.parse(text)
            continue
        sizes = sizes_of(dims := ParallelDims.parse(text))
        assert math.prod(sizes.values()) == dims.processes == 2 * ddp * zero * fsdp
        assert sizes["ddp_ep"] * sizes["zero_ep"] * sizes["fsdp_ep"] == ep
        assert len(twins_of(0, dims)) == ddp * math.gcd(ep, zero * fsdp) // ep


@pytest.mark.lengthy
@pytest.mark.parametrize("kind", [kind for kind in KINDS if can_be_tiny(kind)])
def test_any_model_gives_one_processes_run_or_is_refused(tmp_path, kind):
    arguments = arguments_of(tmp_path, kind)
    try:
        assert_one_processes_run(arguments, "fsdp=2,ep=2", 1e-5, duration="1 steps", precision="fp32", **RECOMPUTING)
    except InputError as error:
        assert re.search("has no experts|does not divide|one document at a time|is no causal|z-loss", str(error))
