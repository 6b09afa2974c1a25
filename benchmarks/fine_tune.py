"""A full and a LoRA fine-tune of a chat model, beside TRL's SFTTrainer: `python -m benchmarks.fine_tune`.

Speeds count real tokens only, and no padding. It downloads the model.
"""

import argparse
import os
import tempfile
from dataclasses import dataclass, replace
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import samerun
from benchmarks import loops
from benchmarks.chats import write_chats
from benchmarks.race import Contender, Pacer, print_table, race
from benchmarks.speed import matrix_multiply_peak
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


def contenders_for(job: Job) -> list[dict[str, Contender]]:
    """In pairs, as all would not fit in memory together."""
    targets = sum(int((row["targets"] != samerun.Packer.IGNORED).sum()) for row in job.task().train_data)
    tuned = {"packing": True, "activation_checkpointing": False}

    def ours(compiles: bool) -> Contender:
        return Contender(partial(with_samerun, job, compiles), is_profiled=True)

    def trl(settings: dict[str, Any]) -> Contender:
        return Contender(partial(with_trl, job, settings, targets))

    return [
        {"samerun": ours(False), "TRL, defaults": trl({})},
        {"samerun": ours(False), "TRL, tuned": trl(tuned)},
        {"samerun, compiled": ours(True), "TRL, tuned and compiled": trl(tuned | {"torch_compile": True})},
    ]


def measure(job: Job, rounds: int) -> None:
    rows, profiles = [], dict[str, str]()
    for heat in contenders_for(job):
        (our_name, ours), (their_name, theirs) = race(heat, rounds, 1).items()
        speeds, peaks = (f"{1 / r.median_seconds:,.0f}" for r in (ours, theirs)), (ours.peak_bytes, theirs.peak_bytes)
        memory = f"{peaks[0] / peaks[1]:.2f} ({peaks[0] / 1e9:.1f} / {peaks[1] / 1e9:.1f} GB)"
        rows.append([our_name, their_name, ours.speed_over(theirs), " / ".join(speeds), memory])
        profiles[our_name] = ours.profile
    kind = f"LoRA of rank {_LORA_RANK}" if job.has_lora else "A full fine-tune"
    print(f"{kind} in {job.precision}, {job.rows} rows of {job.context} a step.\n")
    print_table(["Loop", "Beside", "Speed", "Real tokens a second", "Peak memory"], rows)
    for name, profile in profiles.items():
        print(f"{name}:\n\n{profile}", flush=True)


def has_bf16_instructions() -> bool:
    if torch.cuda.is_available():
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return any(has for name, has in torch.cpu.get_capabilities().items() if "bf16" in name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", help="full or lora; both by default")
    parser.add_argument("--model", default=MODEL, help="a hub name or a folder, with a chat template")
    parser.add_argument("--context", type=int, default=512)
    parser.add_argument("--rows", type=int, default=4, help="in a step; 4 by default")
    parser.add_argument("--rounds", type=int, default=8, help="of one step each; at least 2, and 8 by default")
    parser.add_argument("--precision", choices=["fp32", "bf16"], help="by default fp32, and bf16 too where it is fast")
    arguments = parser.parse_args()
    if unknown := [job for job in arguments.jobs if job not in ("full", "lora")]:
        parser.error(f"there is no job {unknown[0]}, only full and lora")
    if arguments.rounds < 2:
        parser.error("--rounds must be at least 2, to give a spread")
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]  # for TRL
    from transformers import AutoTokenizer

    model = str(Path(arguments.model).absolute()) if Path(arguments.model).exists() else arguments.model
    precisions = [arguments.precision] if arguments.precision else ["fp32", *["bf16"] * has_bf16_instructions()]
    with tempfile.TemporaryDirectory() as folder:
        os.environ["SAMERUN_CACHE"] = folder
        data = write_chats(Path(folder, "chats.jsonl"), AutoTokenizer.from_pretrained(model), arguments.context, _CHATS)
        job = Job(model, data, arguments.context, arguments.rows)
        targets = torch.stack([row["targets"] for row in job.task().train_data])
        chats, tokens = len(data.read_text().splitlines()), real_tokens(targets)
        print(
            f"{model}, with torch {torch.__version__} and trl {version('trl')} on {loops.device()}, whose fp32 "
            f"products peak at {matrix_multiply_peak() / 1e9:,.0f} GFLOP/s.\n"
            f"{chats:,} chats of {tokens / chats:.0f} tokens on average, "
            f"of which {(targets != samerun.Packer.IGNORED).sum() / tokens:.0%} are learned.\n",
            flush=True,
        )
        for precision in precisions:
            for name in arguments.jobs or ("full", "lora"):
                measure(replace(job, has_lora=name == "lora", precision=precision), arguments.rounds)


if __name__ == "__main__":
    main()
