"""Reading data: `python -m benchmarks.data [tokenise] [workers] [shards] [datasets]`.

tokenise  `make_task` on JSON Lines of the standard library's source, with an empty cache, beside `encode_batch` on
          the same texts, which are in memory already. Memory is the peak that a fresh process adds.
workers   Steps a second with 1 and 4 workers, where `collate` waits 20 ms for each micro-batch.
shards    The bytes that each of 4 ranks reads of 64 files, and the time to the first batch of a resume.
datasets  Loading batches of 32 from a shuffled `datasets` set in torch format, beside a `DataLoader`.
"""

import itertools
import json
import multiprocessing
import os
import resource
import statistics
import sys
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import datasets
import psutil
import torch
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from transformers import AutoTokenizer, LlamaConfig, PreTrainedTokenizerFast

import samerun
from samerun.data.batches import BatchSizes, Position
from samerun.data.loading import Loader
from samerun.data.order import DataRank
from samerun.data.sources import describe
from samerun.tasks.language_model import make_task
from samerun.text.files import standard_library

ROUNDS = 3
RECORD = 2000
"""Characters."""


def seconds(work) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def tokenise_once(folder: Path, name: str) -> tuple[float, int]:
    def make(data: str) -> None:
        with tempfile.TemporaryDirectory() as os.environ["SAMERUN_CACHE"]:
            make_task(model=folder, data=folder / data, context=1024)

    make("tiny.jsonl")  # for the imports
    before = psutil.Process().memory_info().rss
    return seconds(lambda: make(name)), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before


def encode_once(folder: Path, name: str) -> tuple[float, int]:
    backend = AutoTokenizer.from_pretrained(folder).backend_tokenizer
    texts = [json.loads(line)["text"] for line in (folder / name).read_text().splitlines()]
    return seconds(lambda: backend.encode_batch(texts)), 0


def in_fresh_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        return pool.submit(function, *arguments).result()


def tokenise(folder: Path) -> None:
    source = "".join(path.read_text(errors="replace") for path in standard_library())
    texts = [source[start : start + RECORD] for start in range(0, len(source), RECORD)]
    for name, size in ("tiny", 10**4), ("30", 30 * 10**6), ("120", 120 * 10**6):
        records = itertools.islice(itertools.cycle(texts), size // RECORD)
        (folder / f"{name}.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in records))
    bpe = Tokenizer(models.BPE())
    bpe.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    bpe.train_from_iterator(texts, trainers.BpeTrainer(vocab_size=32_000, special_tokens=["</s>"], show_progress=False))
    PreTrainedTokenizerFast(tokenizer_object=bpe, eos_token="</s>").save_pretrained(folder)
    LlamaConfig(vocab_size=32_000).save_pretrained(folder)

    rounds = [
        [in_fresh_process(run, folder, "30.jsonl") for run in (tokenise_once, encode_once)] for _ in range(ROUNDS)
    ]
    ours, theirs = (statistics.median(taken for taken, _ in results) for results in zip(*rounds, strict=True))
    print(f"Tokenising 30 MB: {ours:.1f} s; encode_batch: {theirs:.1f} s; speed against it: {theirs / ours:.2f}")
    small, large = rounds[0][0][1], in_fresh_process(tokenise_once, folder, "120.jsonl")[1]
    print(f"Memory for 30 MB: {small / 1e6:.0f} MB; for 120 MB: {large / 1e6:.0f} MB")


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return (torch.full((64,), float(number)) for number in range(10_000))


def slow_collate(samples):
    time.sleep(0.02)
    return torch.stack(samples)


def steps_a_second(data, workers: int) -> float:
    task = samerun.Task(
        model=lambda: torch.nn.Linear(64, 1), train_data=data, collate=slow_collate, loss=lambda m, b: m(b).mean()
    )
    config = samerun.Config(duration="50 steps", batch={"size": 32, "micro": 8}, data={"workers": workers})
    times = [time.perf_counter() for _ in samerun.Trainer(task, config, [samerun.Progress(quiet=True)]).steps()]
    return 40 / (times[-1] - times[-41])


def workers(_folder: Path) -> None:
    warnings.filterwarnings("ignore", "This DataLoader will create")
    shards = samerun.Shards(range(32), lambda _: Stream())
    for name, data in ("map-style", list(Stream())), ("stream", Stream()), ("Shards", shards):
        one, four = (statistics.median(steps_a_second(data, count) for _ in range(ROUNDS)) for count in (1, 4))
        print(f"{name}: {one:.1f} steps a second with 1 worker, {four:.1f} with 4; gain {four / one:.2f}")


def read_lines(path: Path):
    with path.open("rb") as file:
        yield from file


def shards(folder: Path) -> None:
    files = [folder / f"{number}.txt" for number in range(64)]
    for file in files:
        file.write_bytes((b"x" * 999 + b"\n") * 1000)
    config = samerun.Config(duration="1 step", batch={"size": 32, "micro": 8})
    source = describe("train_data", samerun.Shards(files, read_lines, 100), list, config)

    def run(rank: DataRank, steps: int, position: Position) -> tuple[Position, int]:
        before = psutil.Process().io_counters().read_chars
        [last] = itertools.islice(Loader(source, config.batch, rank, False).after(0, position), steps - 1, steps)
        return last.position, psutil.Process().io_counters().read_chars - before

    early, alone = run(DataRank(), 1550, Position())
    most = max(run(DataRank(rank, 4), 1550, Position())[1] for rank in range(4))
    print(f"The most that one of 4 ranks reads, of what one process reads: {most / alone:.2f}")
    late, _ = run(DataRank(), 20_000, early)
    first, second = (
        statistics.median(seconds(lambda at=at: run(DataRank(), 1, at)) for _ in range(ROUNDS)) for at in (early, late)
    )
    print(f"Resuming at step 1,550: {first:.2f} s; at step 21,550: {second:.2f} s; ratio {second / first:.2f}")


def table(_folder: Path) -> None:
    steps, size = 500, 32
    columns = {"input_ids": torch.randint(32_000, (steps * size, 128)).numpy(), "label": range(steps * size)}
    rows = datasets.Dataset.from_dict(columns).with_format("torch")
    source = describe("train_data", rows, None, samerun.Config(duration="1 step", batch={"size": size}))
    loader = Loader(source, BatchSizes(size, size), DataRank(), False)

    def load(batches) -> float:
        return seconds(lambda: sum(1 for _ in itertools.islice(batches, steps))) / steps * 1000

    plain = torch.utils.data.DataLoader(rows, size, shuffle=True)
    rounds = [(load(loader.after(0, Position())), load(plain)) for _ in range(ROUNDS)]
    ours, theirs = map(statistics.median, zip(*rounds, strict=True))
    print(f"A datasets set: {ours:.2f} ms a batch; DataLoader: {theirs:.2f} ms; speed against it: {theirs / ours:.2f}")


PARTS = {"tokenise": tokenise, "workers": workers, "shards": shards, "datasets": table}

if __name__ == "__main__":
    for chosen in sys.argv[1:] or PARTS:
        with tempfile.TemporaryDirectory() as scratch:
            PARTS[chosen](Path(scratch))
