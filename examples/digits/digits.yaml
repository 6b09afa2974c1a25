# Fine-tunes an ImageNet ResNet-18 on handwritten digits. The first start downloads its weights.
#   python examples/digits/write_images.py
#   samerun train examples/digits/digits.yaml
task: image-classifier
task_args:
  data: images
  val_share: 0.2
  model: timm/resnet18.a1_in1k
  image_size: 32
  transform: {hflip: 0, scale: [0.8, 1.0], color_jitter: null, crop_pct: 1.0}  # a mirrored digit is no digit
  label_smoothing: 0.1
duration: 8 epochs
batch: {size: 64, micro: 32}
optimizer: {lr: 4.0e-3, weight_decay: 0.05, layer_decay: 0.9}
schedule: {name: cosine, warmup: 10%}
ema: {decay: 0.9}
