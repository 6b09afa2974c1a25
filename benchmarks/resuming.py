"""How a resume grows with the number of tensors and of ranks: `python -m benchmarks.resuming`.

The first table times saving and restoring a run's state, on models of small tensors with AdamW. The second figure is
the memory of one of 256 ranks that resumes Llama 3 8B under fsdp. Its checkpoint has the true manifest and headers, and
holes in place of the values, so it takes no room. The other ranks are PyTorch's fake ones.
"""

import json
import math
import multiprocessing
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median

import torch
import torch.distributed as dist
from torch import nn
from torch.testing._internal.distributed.fake_pg import FakeStore

import samerun
from samerun.checkpoint.format import write_manifest
from samerun.checkpoint.store import verified
from samerun.device.memory import peak_bytes
from samerun.distributed.cpu_group import CpuGroup
from samerun.engine.run import build_run
from samerun.engine.runtime import Runtime
from samerun.storage.local import LocalFile
from samerun.tensors.shards import Shard

ROUNDS, RANKS = 5, 256
KINDS = {"weights/{}": "weights", "optimizer/main/{}/exp_avg": "optimizer", "optimizer/main/{}/exp_avg_sq": "optimizer"}


def seconds_to_save_and_resume(tensors: int, folder: Path) -> tuple[float, float]:
    task = samerun.Task(
        model=lambda: nn.ParameterList(torch.randn(16, 16) for _ in range(tensors)),
        train_data=[0.0],
        loss=lambda model, _batch: torch.stack(list(model)).sum(),
    )
    config = samerun.Config(run_dir=folder, duration="1 step", batch={"size": 1})
    samerun.Trainer(task, config, [samerun.Progress(quiet=True)]).fit()
    run = build_run(task, config, Runtime.join(config))
    started = time.perf_counter()
    run.restore()
    resumed = time.perf_counter()
    with run.checkpointer.training(1, has_work=False):
        run.checkpointer.save(2, {}, ())
        run.checkpointer.wait()
    return time.perf_counter() - resumed, resumed - started


def llama_8b() -> Iterator[tuple[str, tuple[int, ...]]]:
    yield from {"embed_tokens": (128256, 4096), "norm": (4096,), "lm_head": (128256, 4096)}.items()
    attention = {"q": (4096, 4096), "k": (1024, 4096), "v": (1024, 4096), "o": (4096, 4096)}
    mlp = {"gate": (14336, 4096), "up": (14336, 4096), "down": (4096, 14336)}
    for layer in range(32):
        yield from ((f"model.layers.{layer}.self_attn.{name}_proj.weight", shape) for name, shape in attention.items())
        yield from ((f"model.layers.{layer}.mlp.{name}_proj.weight", shape) for name, shape in mlp.items())
        yield from ((f"model.layers.{layer}.{name}_layernorm.weight", (4096,)) for name in ("input", "post_attention"))


def write_hollow_checkpoint(folder: Path, rank_that_reads: int) -> None:
    headers: dict[str, dict[str, object]] = {}
    ends: dict[str, int] = {}
    tensors: dict[str, object] = {}
    for pattern, kind in KINDS.items():
        for name, shape in llama_8b():
            part, chunks = (shape[0] // RANKS, *shape[1:]), []
            for rank in range(RANKS):
                offset, file = [rank * part[0], *[0] * len(part[1:])], f"{kind}-{rank:05}.safetensors"
                key, start = f"{pattern.format(name)}@{','.join(map(str, offset))}", ends.get(file, 0)
                ends[file] = start + 4 * math.prod(part)
                headers.setdefault(file, {})[key] = {"dtype": "F32", "shape": part, "data_offsets": [start, ends[file]]}
                chunks.append({"file": file, "key": key, "offset": offset, "shape": part})
            tensors[pattern.format(name)] = {"dtype": "float32", "shape": shape, "chunks": chunks}
    files = {}
    for number, (name, header) in enumerate(headers.items()):
        text = json.dumps(header).encode()
        with (folder / name).open("wb") as file:
            file.write(len(text).to_bytes(8, "little") + text)
            file.truncate(size := 8 + len(text) + ends[name])
        checksum = LocalFile(folder / name).checksum() if number % RANKS == rank_that_reads else "0" * 64
        files[name] = {"bytes": size, "sha256": checksum}
    write_manifest(folder, {"step": 1, "state": {}, "files": files, "tensors": tensors})


class FakeRanks(CpuGroup):
    """PyTorch's fake collectives move no data, so each of the others says what this rank says."""

    def gather(self, value: object) -> list[object]:
        return [value] * self.size


def resume_as_one_rank(folder: Path, rank: int) -> tuple[int, int, float]:
    """The bytes of its tensors, the most that it held beside them, and the seconds."""
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=RANKS)
    shards = {}
    for pattern in KINDS:
        for name, shape in llama_8b():
            local = torch.ones(shape[0] // RANKS, *shape[1:])
            shards[pattern.format(name)] = Shard(local, shape, (rank * len(local), *[0] * len(shape[1:])))
    before, started = peak_bytes(torch.device("cpu")), time.perf_counter()
    checkpoint = verified(folder, FakeRanks(dist.group.WORLD))
    for name, shard in shards.items():
        checkpoint.read_into(name, shard)
    seconds, beside = time.perf_counter() - started, peak_bytes(torch.device("cpu")) - before
    assert not any(shard.local.any() for shard in shards.values())
    return sum(shard.local.nbytes for shard in shards.values()), beside, seconds


def main() -> None:
    times: dict[int, list[tuple[float, float]]] = {1000: [], 10_000: []}
    for _ in range(ROUNDS):
        for tensors, measured in times.items():
            with tempfile.TemporaryDirectory() as folder:
                measured.append(seconds_to_save_and_resume(tensors, Path(folder)))
    print("| Parameters | Save, s | Resume, s | Resume over save | Over the resume of 1,000 |\n|---|---|---|---|---|")
    for tensors, measured in times.items():
        save, resume = map(median, zip(*measured, strict=True))
        growth = resume / median(seconds for _, seconds in times[1000])
        print(f"| {tensors:,} | {save:.2f} | {resume:.2f} | {resume / save:.2f} | {growth:.1f} |")
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        write_hollow_checkpoint(Path(folder), rank := 100)
        own, beside, seconds = pool.submit(resume_as_one_rank, Path(folder), rank).result()
    print(f"\nOne of {RANKS} ranks holds {beside / 1e6:.0f} MB beside its {own / 1e6:.0f} MB, for {seconds:.1f} s.")


if __name__ == "__main__":
    main()
