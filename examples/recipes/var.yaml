# VAR's recipe (FoundationVision/VAR, the defaults in utils/arg_util.py).
# Theirs: AdamW, an lr that is scaled from a batch of 256, the lin0 schedule with its start and end, a warm-up of a
#   fiftieth of the run, the weight decay, and clipping. VAR's twde is weight_decay_end, and defaults to no change.
# Scaled down: the built-in GPT on Python source for a transformer on image tokens, 250 epochs, and the batch (768).
#   So short a run needs a higher lr than their 1e-4.
task: language-model
task_args: {context: 32, width: 32, depth: 2, heads: 2, val_share: 0.0005}
duration: 100 steps
batch: {size: 16, micro: 4}
optimizer: {name: adamw, lr: 0.1, lr_batch: 256, weight_decay: 0.05}
schedule: {name: lin0, warmup: 2%, start: 0.005, end: 0.01, weight_decay_end: 0.05}
clip: {value: 2.0}
