"""The contenders: each trains a workload with AdamW and clipping, and is otherwise left at its defaults."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.data import DataLoader

import samerun
from benchmarks.race import Pacer
from benchmarks.workload import LR, MAX_NORM, Work, Workload
from samerun.device.memory import keep_freed_memory
from samerun.distributed.launch import STORE_VARIABLE

_MANY_STEPS = 1_000_000


def device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


def endless(loader: Any) -> Iterator[dict[str, Tensor]]:
    while True:
        for batch in loader:
            yield {name: tensor.to(device(), non_blocking=True) for name, tensor in batch.items()}


def loader(work: Work) -> DataLoader:
    return DataLoader(work.data(), work.batch, num_workers=work.workers, pin_memory=device().type == "cuda")


def autocast(work: Work) -> AbstractContextManager[Any]:
    return torch.autocast(device().type, torch.bfloat16) if work.in_bf16 else nullcontext()


def trainable(model: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def with_samerun(workload: Workload, settings: dict[str, Any], tick: Pacer) -> None:
    task = samerun.Task(model=workload.model, train_data=workload.data(), loss=lambda model, batch: model(**batch))
    run_samerun(task, {"batch": {"size": workload.batch, "micro": workload.micro}} | settings, tick)


def without_onednn(workload: Workload, tick: Pacer) -> None:
    os.environ["SAMERUN_ONEDNN"] = "0"
    with_samerun(workload, {}, tick)


def run_samerun(task: samerun.Task, settings: dict[str, Any], tick: Pacer) -> None:
    recipe = {"optimizer": {"lr": LR}, "clip": {"value": MAX_NORM}, "data": {"shuffle": False}}
    config = samerun.Config(duration=f"{_MANY_STEPS} steps", run_dir="run", **recipe | settings)
    for step in samerun.Trainer(task, config).steps():
        tick(step.metrics["loss"])


def plain(workload: Work, tick: Pacer) -> None:
    model = workload.model().to(device())
    parameters = trainable(model)
    optimizer = torch.optim.AdamW(parameters, LR, weight_decay=0.0)
    for batch in endless(loader(workload)):
        with autocast(workload):
            loss = model(**batch)["loss"]
        loss.backward()
        nn.utils.clip_grad_norm_(parameters, MAX_NORM)
        optimizer.step()
        optimizer.zero_grad()
        tick(loss)


def hand_tuned(workload: Work, compiled: bool, tick: Pacer) -> None:
    """Fused AdamW that also does the clipping's scaling, samerun's allocator setting, and no guard."""
    keep_freed_memory()
    torch.backends.cudnn.benchmark = True
    model = workload.model().to(device())
    if compiled:
        workload.tune(model)
    parameters = trainable(model)
    optimizer: Any = torch.optim.AdamW(parameters, LR, weight_decay=0.0, fused=True)
    for batch in endless(loader(workload)):
        with autocast(workload):
            loss = model(**batch)["loss"]
        loss.backward()
        norm = torch.stack(torch._foreach_norm([parameter.grad for parameter in parameters])).norm()
        optimizer.grad_scale = ((norm + 1e-6) / MAX_NORM).clamp(min=1.0)
        optimizer.step()
        optimizer.zero_grad()
        tick(loss)


def plain_parallel(workload: Workload, kind: str, tick: Pacer) -> None:
    """PyTorch's DDP or fully_shard with accumulation, as their documentation shows it."""
    from torch.distributed.fsdp import fully_shard

    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    backend = "nccl" if device().type == "cuda" else "gloo"
    dist.init_process_group(backend, store=dist.FileStore(os.environ[STORE_VARIABLE], size), rank=rank, world_size=size)
    model: Any = workload.model().to(device())
    if kind == "ddp":
        model = nn.parallel.DistributedDataParallel(model)
    else:
        for module in (*model.blocks, model):
            fully_shard(module)
    optimizer = torch.optim.AdamW(model.parameters(), LR, weight_decay=0.0)
    data, passes = workload.data(), workload.batch // (workload.micro or 1) // size
    batches = endless(DataLoader(data, workload.micro, sampler=range(rank, len(data), size)))
    while True:
        mean = torch.zeros((), device=device())
        for number in range(1, passes + 1):
            with model.no_sync() if kind == "ddp" and number < passes else nullcontext():
                loss = model(**next(batches))["loss"] / passes
                loss.backward()
            mean += loss.detach() / size
        nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM)
        optimizer.step()
        optimizer.zero_grad()
        dist.all_reduce(mean)
        tick(mean)


def with_accelerate(workload: Workload, tick: Pacer) -> None:
    from accelerate import Accelerator

    tick.start_measuring()
    accelerator, model = Accelerator(), workload.model()
    optimizer = torch.optim.AdamW(model.parameters(), LR, weight_decay=0.0)
    model, optimizer, loader = accelerator.prepare(model, optimizer, DataLoader(workload.data(), workload.batch))
    for batch in endless(loader):
        loss = model(**batch)["loss"]
        accelerator.backward(loss)
        accelerator.clip_grad_norm_(model.parameters(), MAX_NORM)
        optimizer.step()
        optimizer.zero_grad()
        tick(loss)


def with_lightning(workload: Work, tick: Pacer) -> None:
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = workload.model()

        def training_step(self, batch: dict[str, Tensor]) -> Tensor:
            return self.model(**batch)["loss"]

        def on_train_batch_end(self, outputs: Any, *_: Any) -> None:
            tick(outputs["loss"])

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.AdamW(trainable(self), LR, weight_decay=0.0)

    tick.start_measuring()
    trainer = lightning.Trainer(
        max_steps=_MANY_STEPS,
        gradient_clip_val=MAX_NORM,
        devices=1,
        enable_checkpointing=False,
        precision="bf16-mixed" if workload.in_bf16 else None,
    )
    trainer.fit(Module(), loader(workload))


def with_transformers(workload: Work, tick: Pacer) -> None:
    from transformers import Trainer, TrainerCallback, TrainingArguments

    losses = []

    class Ticking(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            tick(losses.pop())

    tick.start_measuring()
    model = workload.model()
    model.register_forward_hook(lambda _model, _inputs, output: losses.append(output["loss"].detach()))
    arguments = TrainingArguments(
        "trainer",
        max_steps=_MANY_STEPS,
        per_device_train_batch_size=workload.batch,
        learning_rate=LR,
        lr_scheduler_type="constant",
        max_grad_norm=MAX_NORM,
        train_sampling_strategy="sequential",
        save_strategy="no",
        report_to=[],
        bf16=workload.in_bf16,
        use_cpu=device().type == "cpu",
        dataloader_num_workers=workload.workers,
    )
    Trainer(model, arguments, train_dataset=workload.data(), callbacks=[Ticking()]).train()
