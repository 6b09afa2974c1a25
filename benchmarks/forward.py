"""What a forward holds under fsdp, and what packing costs a long row: `python -m benchmarks.forward`."""

from functools import partial

import torch
from torch import Tensor, nn
from torch.profiler import ProfilerActivity, profile

import samerun
from benchmarks import loops
from benchmarks.race import Contender, Pacer, print_table, race
from benchmarks.workload import Workload
from samerun.tasks.language_model import GPT, next_token_loss

_LARGE = Workload(width=768, depth=14, vocabulary=2048, batch=2, length=16)
_LENGTH = 16_384


def _left_by_forward(precision: str, tick: Pacer) -> None:
    """It reports the bytes of the tensors that are new and alive as the loss returns, in place of a loss."""
    left = []

    def loss(model: nn.Module, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
            result = model(**batch)
        left.append(sum(e.nbytes() for e in trace.profiler.kineto_results.events() if e.name() == "[memory]"))
        return result

    task = samerun.Task(model=_LARGE.model, train_data=_LARGE.data(), loss=loss)
    settings = {"layout": "fsdp=2", "batch": {"size": 2, "micro": 1}, "parallel": {"activation_checkpointing": True}}
    loops.run_samerun(task, settings | {"precision": precision}, lambda _: tick(torch.tensor(left[-1] / 2**20)))


def sharded() -> None:
    records = race({name: Contender(partial(_left_by_forward, name), 2) for name in ("fp32", "bf16")}, 1, 1)
    print(f"GPT {_LARGE}, under fsdp=2 with activation checkpointing.\n")
    print_table(["Precision", "MiB that a forward leaves"], [[name, f"{r.loss:.1f}"] for name, r in records.items()])


def _long_row(document: int | None, tick: Pacer) -> None:
    tokens = torch.randint(256, (_LENGTH,), generator=torch.Generator().manual_seed(0))
    row = {"tokens": tokens, "targets": tokens} | ({"positions": torch.arange(_LENGTH) % document} if document else {})
    model = partial(GPT, vocabulary=256, width=128, depth=1, heads=4)
    loops.run_samerun(samerun.Task(model=model, train_data=[row], loss=next_token_loss), {"batch": {"size": 1}}, tick)


def packed() -> None:
    rows = {"not packed": None, "one document": _LENGTH, "documents of 1,000": 1000, "documents of 20": 20}
    records = race({name: Contender(partial(_long_row, document)) for name, document in rows.items()}, 5, 1)
    plain = records["not packed"]
    print(f"One layer of the built-in GPT, on a row of {_LENGTH:,} tokens.\n")
    print_table(
        ["Row", "Peak MB", "Memory over not packed", "Time over not packed"],
        [
            [name, round(r.peak_bytes / 1e6), f"{r.peak_bytes / plain.peak_bytes:.2f}", plain.speed_over(r)]
            for name, r in records.items()
        ],
    )


if __name__ == "__main__":
    sharded()
    packed()
