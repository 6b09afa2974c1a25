"""Writes scikit-learn's 1,797 handwritten digits to images/<digit>/, beside this file. Needs scikit-learn."""

from pathlib import Path

from PIL import Image
from sklearn.datasets import load_digits

folder = Path(__file__).parent / "images"
digits = load_digits()
for number, (pixels, digit) in enumerate(zip(digits.images, digits.target, strict=True)):
    (folder / str(digit)).mkdir(parents=True, exist_ok=True)
    Image.fromarray((pixels * 255 / 16).round().astype("uint8")).save(folder / str(digit) / f"{number:04}.png")
print(f"Wrote {len(digits.images)} images to {folder}")
