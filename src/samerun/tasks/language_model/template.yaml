# Paths are relative to this file. `samerun plan` shows what will run, and `samerun schema` has every key.
task: language-model
task_args:
  # data: train.jsonl       # text, records or chats; without it, the source of Python's standard library
  context: 128              # tokens in a row
  # Without `model`, a small GPT is trained on bytes. To tune a published one, lower the lr to 2.0e-4, and set:
  # model: HuggingFaceTB/SmolLM2-135M-Instruct
  # lora: {rank: 16}
duration: 500 steps         # or 3 epochs, or 1B tokens
batch:
  size: 16                  # rows a step, over all processes
  micro: 8                  # rows a forward pass; auto takes the most that fit
optimizer: {name: adamw, lr: 3.0e-3, betas: [0.9, 0.95], weight_decay: 0.1}
schedule: {name: cosine, warmup: 5%, end: 0.1}
clip: {value: 1.0}
precision: fp32             # bf16 on a GPU
layout: auto                # or ddp=2, fsdp=8, ...: it changes the speed, not the result
eval: {every: 20%}
