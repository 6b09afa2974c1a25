"""What `cp` and `ep` gain in speed and memory: `python -m benchmarks.long_rows_and_experts`."""

import argparse
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig

import samerun
from benchmarks.loops import run_samerun
from benchmarks.race import Contender, Pacer, print_table, race
from samerun.config.layout import ParallelDims
from samerun.hf.building import Builder

_SHAPE = {"hidden_size": 256, "num_hidden_layers": 4, "vocab_size": 8192, "max_position_embeddings": 2**17}
_SHAPE |= {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 32, "intermediate_size": 768}
_EXPERTS = {"num_local_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": 256}


def task_of(folder: Path, context: int, document: int) -> samerun.Task:
    """A fresh Transformers model, on random tokens."""
    shape = 8 * context // document, document + 1
    documents = torch.randint(_SHAPE["vocab_size"], shape, generator=torch.Generator().manual_seed(0))
    fields = Builder.of({"model": folder, "pretrained": False}).task_fields(context, is_packed=True)
    return samerun.Task(**fields, train_data=samerun.Packer(context).pack(documents))


def train(make_task: Callable[[], samerun.Task], settings: dict[str, Any], tick: Pacer) -> None:
    torch.set_num_threads(1)
    task = make_task()
    tick.start_measuring()
    run_samerun(task, settings, tick)


def compare(title: str, make_task: Callable[[], samerun.Task], rows: int, layouts: list[str], rounds: int) -> list[Any]:
    """The second layout over the first."""
    settings = {"batch": {"size": rows, "micro": 1}}
    contenders = {
        layout: Contender(
            partial(train, make_task, settings | {"layout": layout}), ParallelDims.parse(layout).processes
        )
        for layout in layouts
    }
    base, other = race(contenders, rounds, steps_a_round=1).values()
    if abs(other.loss - base.loss) > 1e-3 * base.loss:
        raise RuntimeError(f"{title}: the losses are {base.loss} and {other.loss}.")
    names = f"`{layouts[1]}` over `{layouts[0]}`"
    return [title, names, other.speed_over(base), f"{other.peak_bytes / base.peak_bytes:.2f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=6)
    rounds, table = parser.parse_args().rounds, []
    with tempfile.TemporaryDirectory() as folder:
        dense, mixture = Path(folder, "dense"), Path(folder, "mixture")
        AutoConfig.for_model("qwen3", **_SHAPE).save_pretrained(dense)
        AutoConfig.for_model("qwen3_moe", **_SHAPE | _EXPERTS, output_router_logits=True).save_pretrained(mixture)
        for context, document in (8192, 8192), (8192, 1024):
            title = f"A row of {context:,} tokens, in documents of {document:,}"
            table.append(compare(title, partial(task_of, dense, context, document), 1, ["single", "cp=2"], rounds))
        for context in 512, 2048:
            title, make_task = f"32 experts, 4 rows of {context:,} tokens", partial(task_of, mixture, context, 256)
            table.append(compare(title, make_task, 4, ["fsdp=2", "fsdp=2,ep=2"], rounds))
    print_table(["Work", "Layouts", "Speed", "Memory of a rank"], table)


if __name__ == "__main__":
    main()
