# pixparse's pretraining recipe (huggingface/pixparse, the command in its README), on a task of one's own.
# Theirs: an image encoder with a text decoder, the betas, clipping, bf16, and 30 intervals of a number of samples,
#   3 of which warm up.
# Scaled down: drawn numbers for documents, a tiny model, and the interval (800,000 samples). So short a run needs a
#   higher lr than their 3e-4. The cosine and the layer decay are our choice.
task: ../image_to_text.py:make_task
interval: 160 samples
duration: 30 intervals
batch: {size: 32, micro: 8}
optimizer: {name: adamw, lr: 1.0e-2, betas: [0.9, 0.98], layer_decay: 0.9}
schedule: {name: timm/cosine, warmup: 3 intervals}
clip: {mode: norm, value: 1.0}
precision: bf16
eval: {every: 10 intervals}
checkpoint: {every: 10 intervals}
