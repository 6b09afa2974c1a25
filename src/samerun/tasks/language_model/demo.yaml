task: language-model
task_args: {context: 64, width: 128, depth: 4, heads: 4}
duration: 800 steps
batch: {size: 16}
optimizer: {lr: 3.0e-3, betas: [0.9, 0.95], weight_decay: 0.1}
schedule: {name: cosine, warmup: 5%, end: 0.05}
clip: {value: 1.0}
eval: {every: 10%}
