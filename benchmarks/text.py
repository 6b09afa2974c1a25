"""The tables of `benchmarks.speed` that are about the built-in language model."""

import ast
import os
import tempfile
from functools import partial
from json import dumps
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader

import samerun
from benchmarks import loops
from benchmarks.race import Contender, Pacer, print_table, race
from benchmarks.workload import LR, MAX_NORM, Workload
from samerun.tasks.language_model import GPT, make_task, next_token_loss
from samerun.text.files import standard_library

_BATCH, _CONTEXT, _STEPS_A_ROUND = 8, 512, 2
_SHAPE = {"width": 256, "depth": 4, "heads": 4}


def packing(rounds: int) -> None:
    """Real documents of mixed length: the docstrings of the standard library's functions and classes."""
    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder) / "docstrings.jsonl"
        data.write_text("".join(dumps({"text": text}) + "\n" for text in _docstrings()))
        tasks = {packed: partial(_task, data, packed) for packed in (True, False)}
        trains = {
            "padded": partial(_padded_loop, tasks[False]),
            "packed": partial(_packed_run, tasks[True]),
        }
        records = race({name: Contender(train) for name, train in trains.items()}, rounds, _STEPS_A_ROUND)
        rows = {packed: task().train_data for packed, task in tasks.items()}
        real = {
            packed: sum(int((row["targets"] >= 0).sum()) for row in data) / len(data) for packed, data in rows.items()
        }
    print(f"{len(rows[False]):,} pieces of docstrings, {real[False]:.0f} bytes on average, in rows of {_CONTEXT}.\n")
    ratio = records["packed"].speed_over(records["padded"], real[True] / real[False])
    print_table(["Loop", "Real tokens a second, over a loop that pads each batch"], [["samerun, packed", ratio]])


def logits(rounds: int) -> None:
    """The built-in model and loss with a large vocabulary, beside the same model in a plain loop."""
    workload = Workload(256, 4, 32_000, 8, 128)
    trains = {"plain loop": partial(_wordy_loop, workload), "language-model": partial(_wordy_run, workload)}
    records = race({name: Contender(train) for name, train in trains.items()}, rounds, 1)
    plain = records["plain loop"]
    print(f"The built-in GPT, {workload}.\n")
    print_table(
        ["Loop", "Speed over plain", "Peak MB", "Share of plain", "Loss"],
        [
            [
                name,
                r.speed_over(plain),
                round(r.peak_bytes / 1e6),
                f"{r.peak_bytes / plain.peak_bytes:.2f}",
                f"{r.loss:.4f}",
            ]
            for name, r in records.items()
        ],
    )


def corpus(rounds: int) -> None:
    """Peak memory from reading the text to the last step, on the standard library's source and on ten copies."""
    source = "".join(dumps({"text": path.read_text(errors="replace")}) + "\n" for path in standard_library())
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder) / f"{copies}.jsonl" for copies in (1, 10)]
        for file in files:
            file.write_text(source * int(file.stem))
        sizes = {f"{file.stat().st_size / 1e6:.0f} MB": file for file in files}
        records = race({size: Contender(partial(_corpus_run, file)) for size, file in sizes.items()}, rounds, 10)
    print_table(["Corpus", "Peak MB"], [[size, round(record.peak_bytes / 1e6)] for size, record in records.items()])


def _corpus_run(data: Path, tick: Pacer) -> None:
    os.environ["SAMERUN_CACHE"] = str(data.with_suffix(".cache"))
    task = make_task(data=data, context=128, width=32, depth=1, heads=2, val_share=0)
    loops.run_samerun(task, {"batch": {"size": 32}, "data": {"shuffle": True}}, tick)


def _docstrings() -> list[str]:
    texts = []
    for path in standard_library()[::3]:
        nodes = ast.walk(ast.parse(path.read_bytes()))
        texts += [ast.get_docstring(node) for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)]
    return [text for text in texts if text and text.isascii()]


def _task(data: Path, packed: bool) -> samerun.Task:
    return make_task(data=data, context=_CONTEXT, packing=packed, val_share=0, **_SHAPE)


def _packed_run(task: partial[samerun.Task], tick: Pacer) -> None:
    loops.run_samerun(task(), {"batch": {"size": _BATCH}, "data": {"shuffle": True}}, tick)


def _padded_loop(make: partial[samerun.Task], tick: Pacer) -> None:
    task = make()
    torch.manual_seed(0)
    _plain_loop(task.model(), DataLoader(task.train_data, _BATCH, shuffle=True, collate_fn=task.collate), tick)


def _wordy_parts(workload: Workload) -> tuple[partial[GPT], list[dict[str, torch.Tensor]]]:
    data = workload.data()
    rows = [{"tokens": data[index]["tokens"], "targets": data[index]["labels"]} for index in range(512)]
    return partial(GPT, vocabulary=workload.vocabulary, **_SHAPE), rows


def _wordy_run(workload: Workload, tick: Pacer) -> None:
    model, rows = _wordy_parts(workload)
    task = samerun.Task(model=model, train_data=rows, loss=next_token_loss)
    loops.run_samerun(task, {"batch": {"size": workload.batch}}, tick)


def _wordy_loop(workload: Workload, tick: Pacer) -> None:
    model, rows = _wordy_parts(workload)
    torch.manual_seed(0)
    _plain_loop(model(), DataLoader(rows, workload.batch), tick)


def _plain_loop(model: nn.Module, loader: DataLoader, tick: Pacer) -> None:
    optimizer = torch.optim.AdamW(model.to(loops.device()).parameters(), LR, weight_decay=0.0)
    for batch in loops.endless(loader):
        loss = functional.cross_entropy(model(batch["tokens"]).flatten(0, 1), batch["targets"].flatten())
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM)
        optimizer.step()
        optimizer.zero_grad()
        tick(loss)
