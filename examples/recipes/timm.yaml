# The EfficientNet-B0 recipe from timm's documentation. First run: python examples/digits/write_images.py
# Theirs: RMSpropTF with its eps and weight decay, an lr of 0.048 for a batch of 768, a warm-up from 1e-6, the step
#   schedule's rate and period, EMA, both dropouts, RandAugment and random erasing.
# Scaled down: digits for ImageNet, a tiny EfficientNet, 450 epochs to 12 intervals of 5 steps, the batch, the EMA's
#   decay (0.9999), the crops, and fp32 for fp16. Flips are off, as these are digits.
task: image-classifier
task_args:
  data: ../digits/images
  model: test_efficientnet
  model_args: {drop_rate: 0.2, drop_path_rate: 0.2}
  image_size: 32
  transform: {auto_augment: rand-m9-mstd0.5, re_prob: 0.2, re_mode: pixel, scale: [0.8, 1.0], hflip: 0}
interval: 5 steps
duration: 12 intervals
batch: {size: 64, micro: 16}
optimizer: {name: rmsproptf, lr: 0.048, lr_batch: 768, eps: 0.001, weight_decay: 1.0e-5}
schedule: {name: timm/step, warmup: 1 interval, start: 2.5e-4, args: {decay_epochs: 2.4, decay_rate: 0.97}}
ema: {decay: 0.9}
