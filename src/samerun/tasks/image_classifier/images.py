"""Reads an image file so that its content shows: upright, opaque and with 8 bits a channel."""

import errno
import re
import sys
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from samerun import InputError

FULL_RANGE = 65535
# Pillow knows more, but some of those are no pictures (HDF5, MPEG) or start another program (EPS).
_FORMATS = "JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF", "JPEG2000"
_ADVICE = (
    "Replace or remove it, or set data.on_error=skip. "
    "To resume with other training images, set resume.accept_changes=[train_data]."
)
_DEEP_COLOUR = re.compile(r"RGB[AX]?;16[BLN]")
_OTHER_BYTE_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}
_BACKGROUNDS = 255, 0, 128
"""The grey levels that a transparent image may be laid on, the preferred one first."""
_VISIBLE_CONTRAST = 24
"""In grey levels."""


@dataclass(frozen=True)
class Decoder:
    mode: str
    """RGB or L."""
    white_level: int = FULL_RANGE
    """The value that is white in a 16-bit image."""
    has_old_defaults: bool = False

    def read(self, path: str, setting: str | None = None, content: bytes | None = None) -> Image.Image:
        """With `content`, the path only names it."""
        try:
            # Given a path, as in v0.1, Pillow garbles an uncompressed grey TIFF that is to be turned sideways.
            source = content if content is not None else path if self.has_old_defaults else Path(path).read_bytes()
            with _open(source) as stored:
                image = self._in_eight_bits(stored, source)
            if image.has_transparency_data:
                # Dropping the alpha channel would show whatever colours lie under the clear pixels.
                image = image.convert("RGBA")
                grey = 255 if self.has_old_defaults else _background_for(image)
                image = Image.alpha_composite(Image.new("RGBA", image.size, (grey, grey, grey)), image)
            return image.convert(self.mode)
        except Exception as error:  # decoders meet bad bytes with errors of every kind
            if is_system_error(error):
                raise unreadable(path, error) from None
            cause = "it is in no known image format" if isinstance(error, UnidentifiedImageError) else str(error)
            advice = _ADVICE if content is None else "Write the shard again without it."
            raise InputError(f"{path} cannot be read: {cause.rstrip('.')}.\n{advice}", setting) from None

    def _in_eight_bits(self, image: Image.Image, source: str | bytes) -> Image.Image:
        """Pillow's own conversion clips grey at 255, and keeps only the high byte of each colour."""
        if image.mode.startswith(("I", "F")):
            values = np.asarray(_upright(image), np.float64)
            limit, white = (1, 1) if image.mode == "F" else (FULL_RANGE, self.white_level)
            if not (values.min() >= 0 and values.max() <= limit):
                raise ValueError(
                    f"its values go from {values.min():g} to {values.max():g}, but must lie from 0 to {limit}"
                )
            return _scaled(values, white)
        # Of these, Pillow decodes only the compressed ones, and only their high bytes.
        is_beyond_pillow = self.white_level < FULL_RANGE or image.info.get("compression") == "raw"
        if is_beyond_pillow and _has_deep_planes(image) and not self.has_old_defaults:
            raise ValueError("its 16-bit colours lie in separate planes, and must be saved interleaved")
        if self.white_level == FULL_RANGE or not _is_deep_colour(image):
            return _upright(image)
        colours = _scaled(_deep_colours(source), self.white_level)
        if image.mode == "RGBA":
            colours.putalpha(_upright(image).getchannel("A"))
        return colours


def has_image_extension(name: str) -> bool:
    return f".{name.rpartition('.')[2].lower()}" in _extensions()


def is_image(path: str) -> bool:
    """Going by the header alone."""
    try:
        with _open(path):
            return True
    except Exception as error:
        if is_system_error(error):
            raise unreadable(path, error) from None
        return False


def peak_of(content: bytes) -> int:
    """The highest value of a 16-bit image. It is 0 for any other, and for one that `Decoder.read` will refuse."""
    with suppress(Exception), _open(content) as image:
        if image.mode.startswith("I") or _is_deep_colour(image):
            peak = int((np.asarray(image) if image.mode.startswith("I") else _deep_colours(content)).max())
            return peak if 0 <= peak <= FULL_RANGE else 0
    return 0


def is_system_error(error: Exception) -> bool:
    """Whether the fault is not in the file's bytes. A bad offset in those makes a seek fail with EINVAL."""
    return isinstance(error, OSError) and error.errno not in (None, errno.EINVAL)


def unreadable(path: str | Path, error: Exception) -> InputError:
    """For a system error."""
    return InputError(f"The system cannot read {path}: {getattr(error, 'strerror', error)}.")


def _open(source: str | bytes) -> Any:
    return Image.open(BytesIO(source) if isinstance(source, bytes) else source, formats=_known_formats())


def _upright(image: Image.Image) -> Image.Image:
    image.load()
    # Pillow turns the pixels and then writes the EXIF block anew, which one odd field makes fail. We need no block.
    with suppress(Exception):
        ImageOps.exif_transpose(image, in_place=True)
    return image


def _background_for(image: Image.Image) -> int:
    """The first that hides under a quarter of the drawing, or else the one that hides least."""
    counts = np.array(image.convert("L").histogram(mask=image.getchannel("A")))
    hidden = {level: counts[abs(np.arange(256) - level) < _VISIBLE_CONTRAST].sum() for level in _BACKGROUNDS}
    return min(hidden, key=lambda level: max(hidden[level], counts.sum() // 4))


def _scaled(values: NDArray[Any], white: int) -> Image.Image:
    return Image.fromarray((values * 255.0 / white).round().clip(max=255).astype(np.uint8))


def _is_deep_colour(image: Any) -> bool:
    """Whether an image that is not yet loaded has 16 bits for each colour."""
    return image.format in ("PNG", "TIFF") and bool(_DEEP_COLOUR.fullmatch(_raw_mode(image.tile[0])))


def _has_deep_planes(image: Any) -> bool:
    tags = getattr(image, "tag_v2", {})
    return tags.get(ExifTags.Base.PlanarConfiguration) == 2 and 16 in tags.get(ExifTags.Base.BitsPerSample, ())


def _raw_mode(tile: Any) -> str:
    return str(tile.args if isinstance(tile.args, str) else tile.args[0])


def _deep_colours(source: str | bytes) -> NDArray[np.uint16]:
    """Pillow decodes each value's high byte. Told that the bytes are in the other order, it decodes the low one."""
    high, low = _open(source), _open(source)
    for number, tile in enumerate(low.tile):
        swapped = _raw_mode(tile)[:-1] + _OTHER_BYTE_ORDER[_raw_mode(tile)[-1]]
        low.tile[number] = tile._replace(args=swapped if isinstance(tile.args, str) else (swapped, *tile.args[1:]))
    return (np.asarray(_upright(high), np.uint16) << 8 | np.asarray(_upright(low)))[..., :3]


@cache
def _extensions() -> dict[str, str]:
    return {extension: name for extension, name in Image.registered_extensions().items() if name in _FORMATS}


@cache
def _known_formats() -> list[str]:
    return sorted(set(_extensions().values()))
