task: language-model
task_args: {data: stories.jsonl, val_share: 0, context: 64, width: 48, depth: 2, heads: 2}
duration: 200 steps
batch: {size: 8, micro: 2}
optimizer: {lr: 3.0e-3}
checkpoint: {every: 50 steps}
