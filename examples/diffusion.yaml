task: diffusion.py:make_task
hooks: [diffusion.py:ShowSamples]
duration: 400 steps
batch: {size: 256, micro: 64}
optimizer: {lr: 1.0e-2}
schedule: {name: cosine, warmup: 5%}
clip: {value: 1.0}
ema: {decay: 0.98}
eval: {every: 100 steps}
