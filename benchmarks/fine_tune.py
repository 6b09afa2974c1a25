"""A full and a LoRA fine-tune of a chat model, beside TRL's SFTTrainer: `python -m benchmarks.fine_tune`.

Speeds count real tokens only, and no padding. It downloads the model.
"""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import Tensor

import samerun
from benchmarks import loops
from benchmarks.race import Pacer
from samerun.tasks.language_model import make_task

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_CHATS, _LR, _LORA_RANK, _MANY_STEPS = 2000, 2e-5, 16, 1_000_000
_CHATS_A_ROW = 2.5
"""About as many fit a row of 512, so that a step has about as many tokens without packing."""


@dataclass(frozen=True)
class Job:
    model: str
    data: Path
    context: int
    rows: int
    """In a step, which is one micro-batch."""
    has_lora: bool = False
    precision: str = "fp32"

    def task(self) -> samerun.Task:
        lora = {"rank": _LORA_RANK} if self.has_lora else None
        return make_task(model=self.model, data=self.data, context=self.context, val_share=0, lora=lora)


def real_tokens(targets: Tensor) -> int:
    """Of packed rows. A chat ends with its answer, so all that follows a row's last target is padding."""
    return int(((targets != samerun.Packer.IGNORED).flip(-1).cumsum(-1) > 0).sum())


def with_samerun(job: Job, compiles: bool, tick: Pacer) -> None:
    import peft  # noqa: F401
    from transformers import LlamaForCausalLM  # noqa: F401

    tick.start_measuring()
    task, tokens = job.task(), []

    def counting_loss(model: Any, batch: dict[str, Tensor]) -> Any:
        tokens.append(real_tokens(batch["targets"]))
        return task.loss(model, batch)

    config = samerun.Config(
        duration=f"{_MANY_STEPS} steps",
        batch={"size": job.rows},
        optimizer={"lr": _LR},
        clip={"value": 1.0},
        precision=job.precision,
        compile=compiles,
    )
    for step in samerun.Trainer(replace(task, loss=counting_loss), config).steps():
        tick(step.metrics["loss"], tokens.pop())


def with_trl(job: Job, settings: dict[str, Any], targets: int, tick: Pacer) -> None:
    """`targets` is how many tokens of an epoch samerun learns, which TRL must match."""
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import LlamaForCausalLM, TrainerCallback  # noqa: F401
    from trl import SFTConfig, SFTTrainer

    steps = []

    class Counting(SFTTrainer):
        def training_step(self, model: Any, inputs: dict[str, Tensor], *args: Any) -> Tensor:
            tokens = real_tokens(inputs["labels"])
            steps.append((super().training_step(model, inputs, *args), tokens))
            return steps[-1][0]

    class Ticking(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            tick(*steps.pop())

    tick.start_measuring()
    batch = job.rows if settings.get("packing") else round(job.rows * job.context / 512 * _CHATS_A_ROW)
    arguments = SFTConfig(
        "trl",
        max_steps=_MANY_STEPS,
        max_length=job.context,
        per_device_train_batch_size=batch,
        learning_rate=_LR,
        lr_scheduler_type="constant",
        bf16=job.precision == "bf16",
        model_init_kwargs={"dtype": "auto" if job.has_lora and job.precision == "bf16" else "float32"},
        save_strategy="no",
        report_to=[],
        use_cpu=loops.device().type == "cpu",
        **settings,
    )
    lora = LoraConfig(r=_LORA_RANK, lora_alpha=_LORA_RANK, target_modules="all-linear") if job.has_lora else None
    data = Dataset.from_json(str(job.data), cache_dir="datasets")
    trainer = Counting(job.model, arguments, train_dataset=data, peft_config=lora, callbacks=[Ticking()])
    theirs = sum(int((trainer.data_collator([row])["labels"] >= 0).sum()) for row in trainer.train_dataset)
    if theirs != targets:
        raise RuntimeError(f"TRL learns {theirs} tokens an epoch, and samerun {targets}.")
    trainer.train()


_NO_CHECKPOINTING = {"activation_checkpointing": False}
TRL_SETTINGS = {
    "TRL, defaults": {},
    "TRL, packing": {"packing": True},
    "TRL, packing, no checkpointing": {"packing": True} | _NO_CHECKPOINTING,
    "TRL, packing, no checkpointing, compiled": {"packing": True, "torch_compile": True} | _NO_CHECKPOINTING,
    "TRL, grouped by length, no checkpointing": {"train_sampling_strategy": "group_by_length"} | _NO_CHECKPOINTING,
}
