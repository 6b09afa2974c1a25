# InternLM's recipe (InternLM/InternEvo, configs/7B_sft.py). It runs on zero=N: add --layout zero=2.
# Theirs: Adam's betas, eps and weight decay, a cosine down to a tenth after a warm-up of 1%, clipping, bf16, packed
#   rows in 4 micro-batches of 2, and evaluating and saving every 50 steps.
# Scaled down: the built-in GPT on Python source for a 7B model, the context (2048) and 50,000 steps. So short a run
#   needs a higher lr than their 1e-4. Their beta2 schedule is off in that file; here it is on, with c = 0.8.
task: language-model
task_args: {context: 64, width: 32, depth: 2, heads: 2, packing: true, val_share: 0.0005}
duration: 100 steps
batch: {size: 8, micro: 2}
optimizer: {name: adamw, lr: 6.0e-3, betas: [0.9, 0.95], eps: 1.0e-8, weight_decay: 0.01}
schedule: {name: cosine, warmup: 1%, end: 0.1, beta2_power: 0.8}
clip: {value: 1.0}
precision: bf16
eval: {every: 50 steps}
checkpoint: {every: 50 steps}
