# CoreNet's ViT recipe (apple/corenet, projects/vit/classification/vit_base_in1k.yaml).
# First run: python examples/digits/write_images.py
# Theirs: AdamW with its betas and weight decay, a cosine from 1e-6 up to 2e-3 and down to 2e-5, clipping, label
#   smoothing, EMA, activation checkpointing, and keeping the best top-1.
# Scaled down: digits for ImageNet, a tiny ViT, 300 epochs, the batch (2048), the warm-up (7500 steps), the EMA's
#   decay (0.9995), the crops, and fp32 for mixed precision.
# Left out: flips, AutoAugment, mixup, CutMix and the variable batch sampler.
task: image-classifier
task_args:
  data: ../digits/images
  model: vit_base_patch16_224
  model_args: {patch_size: 4, embed_dim: 48, depth: 2, num_heads: 4}
  image_size: 8
  transform: {scale: [0.9, 1.0], hflip: 0, color_jitter: null, interpolation: bilinear, crop_pct: 1.0}
  label_smoothing: 0.1
duration: 4 epochs
batch: {size: 64, micro: 16}
optimizer: {name: adamw, lr: 2.0e-3, betas: [0.9, 0.999], weight_decay: 0.2}
schedule: {name: cosine, warmup: 5 steps, start: 5.0e-4, end: 0.01}
clip: {value: 1.0}
ema: {decay: 0.9}
parallel: {activation_checkpointing: true}
eval: {every: 1 epoch}
checkpoint: {best: {metric: val/top1, mode: max}}
