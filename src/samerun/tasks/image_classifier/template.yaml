# Paths are relative to this file. `samerun plan` shows what will run, and `samerun schema` has every key.
task: image-classifier
task_args:
  data: images/             # a folder for each class, or train/ and val/ of that kind
  model: resnet18           # random weights; resnet18.a1_in1k downloads published ones
duration: 10 epochs         # or 1000 steps
batch:
  size: 64                  # images a step, over all processes
  micro: 32                 # images a forward pass
data: {workers: 2}          # loader processes for each rank
optimizer: {name: adamw, lr: 1.0e-3, weight_decay: 0.05}
schedule: {name: cosine, warmup: 10%}
precision: fp32             # bf16 on a GPU
layout: auto                # or ddp=2: it changes the speed, not the result
eval: {every: 1 epoch}
checkpoint:
  best: {metric: val/top1, mode: max}
