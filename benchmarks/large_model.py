"""What it takes of a host to start and to export a large model: `python -m benchmarks.large_model [--layers 22]`.

A Llama of 1.1B in a sharded bf16 folder is tuned with LoRA on fsdp=4, saved, resumed and exported. Memory is a
process's private part, above what it had with all imported, sampled every 2 ms. Loading is timed from the call of
`Trainer` to its return, beside one `from_pretrained` that then reads every tensor. The files are in the page cache.
"""

import argparse
import json
import multiprocessing
import os
import re
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

import samerun
from samerun.cli.code import load_task
from samerun.cli.export import export
from samerun.config.files import ConfigSource
from samerun.distributed.launch import STORE_VARIABLE
from samerun.engine.runtime import Runtime

RANKS = 4
SHAPE = {"hidden_size": 2048, "intermediate_size": 5632, "num_attention_heads": 32, "num_key_value_heads": 4}
SETTINGS = {
    "task": "language-model",
    "task_args": {"model": "./model", "data": "text.txt", "context": 16, "val_share": 0, "lora": {"rank": 8}},
    "run_dir": "run",
    "duration": "2 steps",
    "batch": {"size": RANKS, "micro": 1},
    "precision": "bf16",
    "layout": f"fsdp={RANKS}",
}


def private_bytes() -> int:
    return int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def measured(work: Callable[[], object]) -> tuple[object, int, float]:
    """Its result, the most private memory that it added, and its seconds."""
    before, readings, is_done = private_bytes(), [], threading.Event()

    def watch() -> None:
        while not is_done.wait(0.002):
            readings.append(private_bytes())

    threading.Thread(target=watch).start()
    started = time.perf_counter()
    try:
        return work(), max(*readings, private_bytes()) - before, time.perf_counter() - started
    finally:
        is_done.set()


def write_project(folder: Path, layers: int) -> int:
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(LlamaConfig(num_hidden_layers=layers, **SHAPE), dtype=torch.bfloat16)
    values = 0.02 * torch.randn(max(tensor.numel() for tensor in model.parameters()), dtype=torch.bfloat16)
    state = {name: values[: tensor.numel()].view(tensor.shape).clone() for name, tensor in model.state_dict().items()}
    model.load_state_dict(state, assign=True)
    model.save_pretrained(folder / "model", max_shard_size="500MB")
    words = Tokenizer(models.WordLevel({word: number for number, word in enumerate(["end", "one", "two"])}, "end"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="end").save_pretrained(folder / "model")
    (folder / "text.txt").write_text("one two " * 200)
    (folder / "train.json").write_text(json.dumps(SETTINGS))
    return sum(tensor.nbytes for tensor in model.parameters())


def load_plainly(folder: Path) -> float:
    def load() -> None:
        for tensor in AutoModelForCausalLM.from_pretrained(folder / "model", use_kernels=False).parameters():
            tensor.detach().clone()

    return measured(load)[2]


def train_as_rank(folder: Path, rank: int, last_step: int) -> tuple[int, float]:
    os.environ |= {"RANK": str(rank), "WORLD_SIZE": str(RANKS), STORE_VARIABLE: str(folder / f"store-{last_step}")}
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    source = ConfigSource(folder / "train.json", [f"stop_after={last_step} steps"])
    task, config = load_task(source.load(), source)
    Runtime.join(config).world.error_sync.check()
    trainer, memory, seconds = measured(lambda: samerun.Trainer(task, config, [samerun.Progress(quiet=True)]))
    assert trainer.step == last_step - 1
    trainer.fit()
    return memory, seconds


def export_run(folder: Path) -> tuple[int, float]:
    return measured(lambda: export(folder / "run", folder / "out", dtype="bf16"))[1:]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layers", type=int, default=22)
    layers = parser.parse_args().layers
    os.environ |= {"CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    context = multiprocessing.get_context("forkserver")
    ours = [
        "torch.distributed.tensor",
        "samerun.engine.trainer",
        "samerun.parallel.fsdp",
        "samerun.tasks.language_model",
    ]
    context.set_forkserver_preload(["__main__", "transformers.models.llama.modeling_llama", "peft", *ours])

    def in_new_processes(work: Callable[..., object], *calls: tuple[object, ...]) -> list:
        with ProcessPoolExecutor(len(calls), context) as pool:
            return [result.result() for result in [pool.submit(work, *call) for call in calls]]

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (size,) = in_new_processes(write_project, (folder, layers))
        (plain,) = in_new_processes(load_plainly, (folder,))
        rows = {
            label: map(
                max, zip(*in_new_processes(train_as_rank, *((folder, r, step) for r in range(RANKS))), strict=True)
            )
            for label, step in {"Start, the fullest rank": 1, "Resume, the fullest rank": 2}.items()
        }
        (rows["Export to bf16"],) = in_new_processes(export_run, (folder,))
    print(f"The weights take {size / 1e9:.2f} GB, and from_pretrained {plain:.1f} s.\n")
    print("| | Memory over the weights | Seconds | Over from_pretrained |\n|---|---|---|---|")
    for label, (memory, seconds) in rows.items():
        print(f"| {label} | {memory / size:.2f} | {seconds:.1f} | {seconds / plain:.1f} |")


if __name__ == "__main__":
    main()
