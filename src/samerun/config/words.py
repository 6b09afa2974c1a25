"""Hints for the words that other trainers use. None is accepted as an alias, since their details differ."""

import re

_BY_SETTING = {
    "schedule.name": {
        "wsd warmup_stable_decay trapezoid trapezoidal": "schedule: {name: constant, warmup: 5%, cooldown: 20%}",
        "constant_with_warmup warmup none flat": "schedule: {name: constant, warmup: 5%}",
        "cosine_with_warmup warmup_cosine cosine_annealing cosine_with_min_lr one_cycle": (
            "schedule: {name: cosine, warmup: 5%, end: 0.1}"
        ),
        "linear_with_warmup warmup_linear linear_decay": "schedule: {name: linear, warmup: 5%, end: 0}",
        "cosine_with_restarts sgdr": "schedule: {name: timm/cosine, args: {cycle_limit: 3}}",
        "plateau reduce_on_plateau reduce_lr_on_plateau": "schedule: {plateau: {metric: val/loss}}",
        "step step_lr": "schedule: {name: timm/step}",
        "multistep multistep_lr": "schedule: {name: timm/multistep}",
        "poly polynomial": "schedule: {name: timm/poly}",
    },
    "optimizer.name": {"adamw_torch adamw_torch_fused adamw_hf fused_adamw adam_w": "optimizer: {name: adamw}"},
    "precision": {
        "bf16_mixed bfloat16 amp_bf16 amp mixed": "precision: bf16",
        "16 16_mixed float16 half amp_fp16": "precision: fp16",
        "32 32_true float32 full no": "precision: fp32",
        "64 64_true float64 double": "precision: fp64",
        "tf32": "tf32: true",
    },
    "layout": {
        "dp data_parallel": "layout: ddp=2",
        "zero1": "layout: zero=2",
        "fsdp2 zero3 full_shard dp_shard": "layout: fsdp=2",
        "hsdp hybrid_shard": 'layout: "ddp=2,fsdp=2"',
        "tensor tensor_parallel": "layout: tp=2",
        "context context_parallel ulysses": "layout: cp=2",
        "expert expert_parallel": 'layout: "fsdp=2,ep=2"',
        "pipe pipeline pipeline_parallel": "layout: pp=2",
        "zero2 deepspeed_stage_2": "layout: deepspeed=2",
    },
    "task": {
        "lm llm causal_lm sft chat lora dpo pretrain text_generation": "task: language-model",
        "image_classification classification vision timm": "task: image-classifier",
    },
    "": {
        "epochs max_epochs num_epochs num_train_epochs": "duration: 3 epochs",
        "steps max_steps num_steps total_steps": "duration: 1000 steps",
        "learning_rate": "optimizer: {lr: 1.0e-3}",
        "warmup_steps": "schedule: {warmup: 100 steps}",
        "decay decay_ratio decay_steps stable_ratio": "schedule: {cooldown: 20%}",
        "callbacks": "hooks: [my_hooks.py:make_hook]",
        "warmup_ratio": "schedule: {warmup: 5%}",
        "scheduler lr_scheduler lr_scheduler_type": "schedule: {name: cosine}",
        "gradient_accumulation_steps accumulate_grad_batches grad_accum per_device_train_batch_size": (
            "batch: {size: 64, micro: 8}"
        ),
        "per_device_eval_batch_size eval_batch_size": "eval: {micro: 32}",
        "max_grad_norm gradient_clip_val grad_clip clip_grad": "clip: {value: 1.0}",
        "gradient_checkpointing": "parallel: {activation_checkpointing: true}",
        "bf16 mixed_precision amp": "precision: bf16",
        "fp16": "precision: fp16",
        "output_dir default_root_dir": "run_dir: runs/a",
        "eval_steps val_check_interval": "eval: {every: 500 steps}",
        "eval_on_start": "eval: {at_start: true}",
        "keep_period": "checkpoint: {keep_every: 5000 steps}",
        "save_steps": "checkpoint: {every: 500 steps}",
        "logging_steps log_every_n_steps": "log: {every: 10 steps}",
        "num_workers dataloader_num_workers": "data: {workers: 4}",
        "strategy devices": "layout: ddp=2",
        "context_parallel_degree context_parallel_size": "layout: cp=2",
        "expert_parallel_degree expert_model_parallel_size": 'layout: "fsdp=2,ep=2"',
        "report_to logger": "log: {wandb: {project: mine}}",
    },
}
"""For the values of each setting, and under "" for keys."""


def translate(setting: str, word: object) -> str:
    """A sentence with a leading space, or "" for a word that is not known."""
    for words, ours in _BY_SETTING.get(setting, {}).items():
        if _plain(str(word)) in map(_plain, words.split()):
            return f" Here that is written as in `{ours}`."
    return ""


def _plain(word: str) -> str:
    return re.sub(r"[\s_-]", "", word.lower())
