"""Packed language models in bf16 on the tuned path, against Transformers' own forward and against one process."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import default_collate

from samerun.config.layout import ParallelDims
from samerun.tasks.language_model import make_task
from tests.gpu import DEVICE
from tests.ranks import on_ranks
from tests.runs import make_trainer
from tests.tasks.test_hugging_face import load, own_loss, save_model, sentences, write_records

WIDE = {"hidden_size": 64, "head_dim": 16, "max_position_embeddings": 2048, "vocab_size": 2100}
SGD = {"duration": "2 steps", "batch": {"size": 4, "micro": 1}, "optimizer": {"name": "momentum", "lr": 0.05}}


@pytest.fixture
def data(tmp_path):
    return write_records(tmp_path / "data.jsonl", [{"text": text} for text in sentences(300)])


def changes(task, layout="single", **settings):
    def run():
        trainer = make_trainer(task, layout=layout, **SGD | {"precision": "bf16"} | settings)
        start = trainer.weights()
        trainer.fit()
        return {name: weight - start[name] for name, weight in trainer.weights().items()}

    return on_ranks(ParallelDims.parse(layout).processes, run)[0]


def assert_near(actual, expected):
    assert not [name for name, change in expected.items() if not (actual[name] - change).norm() <= change.norm() / 16]


@pytest.mark.parametrize(
    ("layout", "settings"),
    [
        ("pp=2", {"parallel": {"pipeline_schedule": "zero-bubble", "pipeline_chunks": 1}}),
        ("fsdp=2", {"parallel": {"param_dtype": "bf16", "activation_checkpointing": True}}),
        ("tp=2", {}),
        ("cp=2", {}),
        pytest.param("fsdp=2,cp=2", {"parallel": {"activation_checkpointing": True}}, marks=pytest.mark.lengthy),
        pytest.param("cp=2,pp=2", {}, marks=pytest.mark.lengthy),
        pytest.param("cp=2", {"compile": True}, marks=pytest.mark.lengthy),
    ],
)
@pytest.mark.slow
def test_packed_gpt_changes_as_in_one_process(layout, settings, data):
    task = make_task(data=data, context=256, width=64, depth=2, val_share=0.1)
    assert_near(changes(task, layout, **settings), changes(task, precision="fp64"))


@pytest.mark.lengthy
def test_compiled_llama_with_lora_on_fsdp_changes_as_in_one_process(tmp_path, data):
    folder = save_model(tmp_path / "llama", dtype=torch.bfloat16, **WIDE | {"initializer_range": 0.05})
    task = make_task(model=folder, data=data, context=256, val_share=0, lora={"rank": 4})
    assert_near(changes(task, "fsdp=2", compile=True), changes(task))


class Operations(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self):
        super().__init__()
        self.shapes, self.reads, self.grouped = set(), 0, set()

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        self.reads += torch.Tag.data_dependent_output in getattr(func, "tags", ())
        if isinstance(result, torch.Tensor):
            self.shapes.add(result.shape[-2:])
            self.grouped |= {result.dtype} if "grouped_mm" in func.__name__ else set()
        return result


@pytest.mark.parametrize("kind", ["llama", "mistral", "gemma2"])
def test_packed_row_has_the_models_own_loss_without_a_square_mask_or_a_read(kind, tmp_path):
    folder, texts = save_model(tmp_path / kind, kind, **WIDE | {"initializer_range": 0.1}), sentences(40)
    data = write_records(tmp_path / "data.jsonl", [{"text": text} for text in texts])
    task = make_task(model=folder, data=data, context=1024, val_share=0)
    model, batch = task.model().to(DEVICE), {k: v.to(DEVICE) for k, v in default_collate(list(task.train_data)).items()}
    with torch.autocast(DEVICE, torch.bfloat16):
        task.loss(model, batch)
        with Operations() as seen:
            loss = task.loss(model, batch)
    oracle, tokenizer = load(folder, attn_implementation="eager")
    expected = own_loss(oracle, tokenizer, texts)
    for value in loss.total / loss.count, expected:
        value.backward()
    assert (loss.total / loss.count).item() == pytest.approx(expected.item(), rel=2e-3)
    assert_near(*({name: p.grad.cpu() for name, p in side.named_parameters()} for side in (model, oracle)))
    assert (1024, 1024) not in seen.shapes and not seen.reads


@pytest.mark.parametrize("layout", ["single", "fsdp=2", "ddp=2,ep=2", "fsdp=2,ep=2", "fsdp=2,cp=2,ep=2"])
@pytest.mark.lengthy
def test_experts_run_in_bf16(layout, tmp_path, data):
    """With all experts chosen, so that rounding cannot choose others."""
    shape = WIDE | {"num_local_experts": 2, "num_experts_per_tok": 2, "initializer_range": 0.05}
    task = make_task(model=save_model(tmp_path / "moe", "mixtral", **shape), data=data, context=32, packing=False)

    def run():
        with Operations() as seen:
            make_trainer(task, layout=layout, precision="bf16", **SGD).fit()
        return seen.grouped

    assert on_ranks(ParallelDims.parse(layout).processes, run)[0] == {torch.bfloat16}
    assert_near(changes(task, layout), changes(task, precision="fp32"))
