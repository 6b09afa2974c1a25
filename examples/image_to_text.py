"""A task of one's own: an encoder-decoder that reads the number in a picture.

samerun train examples/recipes/pixparse.yaml
"""

import random

import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor, nn
from torch.nn import functional
from torchvision.transforms.functional import to_tensor

import samerun

MOST_DIGITS, HEIGHT, PATCH_WIDTH = 4, 12, 6
EDGE, IGNORED = 10, -100  # tokens 0 to 9 are the digits, and EDGE starts and ends a text


class Numbers(torch.utils.data.Dataset):
    def __init__(self, size: int) -> None:
        self.texts = ["".join(random.choices("0123456789", k=random.randint(1, MOST_DIGITS))) for _ in range(size)]
        font = ImageFont.load_default_imagefont()
        self.images = []
        for text in self.texts:
            image = Image.new("L", (MOST_DIGITS * PATCH_WIDTH, HEIGHT))
            ImageDraw.Draw(image).text((0, 0), text, fill=255, font=font)
            self.images.append(to_tensor(image))

    def __len__(self) -> int:
        return len(self.texts)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        digits = [int(digit) for digit in self.texts[index]]
        padding = MOST_DIGITS - len(digits)
        return {
            # A draw from a global generator is the same on any layout and with any number of workers.
            "image": self.images[index] + 0.1 * torch.randn_like(self.images[index]),
            "tokens": torch.tensor([EDGE, *digits, *[EDGE] * padding]),
            "labels": torch.tensor([*digits, EDGE, *[IGNORED] * padding]),
        }


class Reader(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        layer = {"nhead": 2, "dim_feedforward": 2 * width, "dropout": 0.0, "batch_first": True, "norm_first": True}
        self.patches = nn.Conv2d(1, width, (HEIGHT, PATCH_WIDTH), (HEIGHT, PATCH_WIDTH))
        self.embedding = nn.Embedding(EDGE + 1, width)
        self.positions = nn.Parameter(torch.randn(MOST_DIGITS + 1, width))
        self.encoder = nn.TransformerEncoderLayer(width, **layer)
        self.decoder = nn.TransformerDecoderLayer(width, **layer)
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, EDGE + 1))

    def encode(self, image: Tensor) -> Tensor:
        return self.encoder(self.patches(image).flatten(2).transpose(1, 2) + self.positions[:MOST_DIGITS])

    def decode(self, tokens: Tensor, memory: Tensor) -> Tensor:
        length = tokens.shape[1]
        future = torch.ones(length, length, dtype=torch.bool, device=tokens.device).triu(1)
        return self.head(self.decoder(self.embedding(tokens) + self.positions[:length], memory, future))


def loss(model: Reader, batch: dict[str, Tensor]) -> dict[str, samerun.Mean]:
    """Texts differ in length, so each value is a total and a count, and no split of the batch changes it."""
    logits, labels = model.decode(batch["tokens"], model.encode(batch["image"])), batch["labels"]
    total = functional.cross_entropy(logits.transpose(1, 2), labels, ignore_index=IGNORED, reduction="sum")
    is_right = (logits.argmax(2) == labels) | (labels == IGNORED)
    return {
        "loss": samerun.Mean(total, (labels != IGNORED).sum()),
        "exact_match": samerun.Mean(is_right.all(1).sum(), len(labels)),
    }


def make_task(width: int = 32) -> samerun.Task:
    return samerun.Task(
        model=lambda: Reader(width),
        train_data=Numbers(1000),
        val_data=Numbers(100),
        loss=loss,
        blocks=lambda model: [model.encoder, model.decoder],
    )
