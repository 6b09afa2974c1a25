"""`compile` on deep models: how many graphs it takes, and that a resume picks those of the unbroken run."""

import sys

import pytest
import torch
from torch import nn

import samerun
from samerun.device import compiling
from samerun.hf import attention as hugging_face_attention
from samerun.tasks.language_model import make_task
from samerun.text import attention
from tests import toys
from tests.gpu import ON_GPU
from tests.ranks import on_kept_ranks, on_ranks
from tests.runs import assert_same_run, compiling_with, counting_graphs, make_trainer, train
from tests.tasks.test_hugging_face import save_model, sentences, write_records

RUN = {
    "compile": True,
    "deterministic": True,
    "precision": "bf16",
    "duration": "4 steps",
    "batch": {"size": 4, "micro": 2},
}
SHAPE = {"hidden_size": 32, "head_dim": 16, "initializer_range": 0.05}


def task_of(folder, kind, layers, job="full", **changes):
    model = save_model(folder / f"{kind}-{layers}", kind, num_hidden_layers=layers, **SHAPE | changes)
    texts = sentences(120)
    records = [{"text": text} for text in texts]
    if job == "dpo":
        records = [
            {"prompt": a, "chosen": f" {b}", "rejected": f" {c}"} for a, b, c in zip(*[iter(texts)] * 3, strict=True)
        ]
    options = {"full": {}, "lora": {"lora": {"rank": 2}}, "dpo": {"lora": {"rank": 2}, "dpo": {}}}[job]
    data = write_records(folder / f"{job}.jsonl", records)
    return make_task(model=model, data=data, context=32, val_share=0.125, **options)


def graphs_of(task, **settings):
    with counting_graphs() as graphs:
        train(task, **RUN | settings)
    return graphs


def case(*values, is_slow=True):
    return pytest.param(*values, marks=[pytest.mark.slow] * is_slow)


@pytest.mark.parametrize(
    ("kind", "job", "changes"),
    [
        case("qwen3", "full", {}, is_slow=False),
        case("gemma3_text", "full", {}, is_slow=False),  # of 2 layers, none has global attention
        case("qwen2", "lora", {}),
        case("gemma2", "lora", {}),
        case("smollm3", "full", {"no_rope_layer_interval": 2}),
        case("qwen3_moe", "full", {}),
        case("llama", "dpo", {}),
    ],
)
@pytest.mark.lengthy
def test_twelve_layers_compile_as_many_graphs_as_two(kind, job, changes, tmp_path):
    shallow, deep = (
        graphs_of(task_of(tmp_path, kind, layers, job, **changes), eval={"every": "2 steps"}) for layers in (2, 12)
    )
    assert len(deep) == len(shallow) > 0
    assert any(deep) == (job == "dpo"), "only rows that are not packed need dynamic shapes"


@pytest.mark.h100
@pytest.mark.slow
@pytest.mark.parametrize(("kind", "job"), [("qwen3", "lora"), ("gemma3_text", "full"), ("gemma2", "full")])
@pytest.mark.lengthy
def test_blocks_with_flex_attention_are_lowered_for_an_h100_once_for_all_layers_and_steps(kind, job, tmp_path):
    def lower():
        from tests.gpu import h100

        hugging_face_attention.document_mask = lambda starts, *_: attention.block_mask(starts)
        with h100.lowering() as sources:
            train(task, **RUN | {"eval": {"micro": 64}})
        return sources

    task = task_of(tmp_path, kind, 12, job)
    blocks = [source for source in on_ranks(1, lower)[0] if "triton_heuristics.template" in source]
    # Evaluation, and training's two passes. Under LoRA the first block's input needs no gradient.
    graphs = 1 + 2 * (2 if job == "lora" else 1)
    # Where the package `kernels` is installed, its first trace leaves a global changed, and is made once more.
    assert len(blocks) in (graphs, graphs + 1)


@pytest.mark.lengthy
def test_twelve_layers_resume_to_the_unbroken_runs_bits_in_a_new_process(tmp_path):
    def launch(**settings):
        settings = RUN | {"eval": {"every": "2 steps", "micro": 64}} | settings
        return on_ranks(1, lambda: train(task, **settings))[0]

    task = task_of(tmp_path, "qwen3", 12)  # it has layers with and without a window
    launch(run_dir=tmp_path / "run", stop_after="1 step")
    assert_same_run(launch(run_dir=tmp_path / "run"), launch())


class Scaled(nn.Module):
    """Each has a constant of its own, and a graph break."""

    def __init__(self, number):
        super().__init__()
        self.linear, self.number = nn.Linear(5, 5), number

    def forward(self, hidden):
        hidden = self.linear(hidden).tanh()
        if self.number % 3 == 1:
            torch._dynamo.graph_break()
            hidden = hidden.repeat(2, 1)  # the blocks that follow get another shape
        return hidden * (1 + 1 / (1 + self.number))


def marking(graph, inputs):
    """A dynamic graph gives other values than a static one, as real kernels may by rounding."""
    factor = 1 + 1e-6 * any(isinstance(value, torch.SymInt) for value in inputs)
    return lambda *inputs: [value * factor if torch.is_tensor(value) else value for value in graph(*inputs)]


@pytest.mark.slow
@pytest.mark.oldest
def test_with_batches_of_one_shape_no_graph_depends_on_what_ran_before(tmp_path):
    """Neither on an evaluation of another size, nor on the block before, nor on the compiler's limit of eight."""

    def launch(**settings):
        def run():
            with compiling_with(marking):
                return train(task, **{"duration": "3 steps", "eval": {"every": "1 step", "micro": 4}} | settings)

        return on_ranks(1, run)[0]

    task = toys.batchnorm_task(
        model=lambda: nn.Sequential(*map(Scaled, range(10))), loss=lambda model, batch: model(batch[0]).square().mean()
    )
    launch(compile=True, run_dir=tmp_path, stop_after="1 step")
    assert_same_run(launch(compile=True, run_dir=tmp_path), launch(), 1e-14)


def test_a_second_run_in_one_process_does_not_inherit_the_firsts_graphs():
    def loss(model, batch):
        return model(batch[0][:, : 3 + samerun.current().step]).square().mean()

    assert any(graphs_of(toys.tied_task(loss=loss, val_data=None)))
    assert graphs_of(toys.tied_task(val_data=None)) == [False]


def test_ddp_compiles_a_block_that_spans_several_buckets_as_one_graph():
    def model():
        blocks = (nn.Sequential(*(nn.Linear(1536, 1536) for _ in range(4))) for _ in range(2))
        return nn.Sequential(nn.Linear(5, 1536), *blocks, nn.Linear(1536, 3))

    task, settings = toys.batchnorm_task(model=model, val_data=None), {"duration": "1 step", "precision": "fp32"}

    def count():
        with counting_graphs() as graphs:
            make_trainer(task, layout="ddp=2", **RUN | settings).fit()
        return len(graphs)

    assert on_kept_ranks(2, count) == [1, 1]


def test_auto_measures_the_compiled_passes_and_trains_on_the_graph_of_its_size():
    """Uncompiled, flex attention would hold every score."""
    graphs = graphs_of(toys.tied_task(val_data=None), batch={"size": 4, "micro": "auto"})
    assert graphs == [False] * len([1, 2, 4])


def test_the_compile_cache_keeps_draws_by_sample_apart():
    def tags(randomness):
        def backend(graph, _inputs):
            found.add(torch.compiler.config.cache_key_tag)
            return graph

        found = set()
        with compiling_with(backend):
            train(toys.tied_task(val_data=None), **RUN | {"duration": "1 step", "randomness": randomness})
        return found

    assert len(tags("sample") ^ tags("micro-batch")) == 2
    assert torch.compiler.config.cache_key_tag == ""


@pytest.mark.parametrize("programs", [[], ["clang++", "openssl"], ["g++"]], ids=str)
def test_compile_without_its_tools_is_refused_before_training(programs, tmp_path, monkeypatch):
    for name in programs:
        (tmp_path / name).symlink_to(sys.executable)
    monkeypatch.setattr(compiling, "missing_tool", compiling.missing_tool.__wrapped__)
    monkeypatch.setenv("PATH", str(tmp_path))
    for variable in "CC", "CXX":
        monkeypatch.delenv(variable, raising=False)
    lack = "a C compiler" if ON_GPU else "the program openssl" if "g++" in programs else r"a C\+\+ compiler"
    with pytest.raises(samerun.InputError, match=rf"compile needs {lack}.*\n.*set compile to false"):
        make_trainer(toys.tied_task(), compile=True)
    assert train(toys.tied_task(), duration="1 step").step == 1
