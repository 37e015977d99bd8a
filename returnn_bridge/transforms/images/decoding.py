"""From an image file's bytes to upright pixels."""

from __future__ import annotations

import io
import struct
from collections.abc import Callable
from typing import Any

import numpy as np

from returnn_bridge.core.errors import DataError
from returnn_bridge.core.types import Array
from returnn_bridge.transforms.images.pixels import (
    full_scale,
    opencv,
    pillow,
    pillow_pixels,
    rescaled,
    split_alpha,
    to_grey,
)

MODES = ("RGB", "RGBA", "L")
#: Where Pillow begins to suspect a decompression bomb.
MAX_PIXELS = 89_478_485

# Pillow knows more, among them PostScript, which it hands to another program.
_FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "TIFF", "GIF", "PPM")
_DAMAGE = (OSError, ValueError, SyntaxError, EOFError, TypeError, IndexError, struct.error)
_ORIENTATION = 0x0112
_UPRIGHT: dict[int, Callable[[Array], Array]] = {
    2: np.fliplr,
    3: lambda pixels: np.rot90(pixels, 2),
    4: np.flipud,
    5: lambda pixels: pixels.swapaxes(0, 1),
    6: lambda pixels: np.rot90(pixels, -1),
    7: lambda pixels: np.rot90(pixels, 2).swapaxes(0, 1),
    8: np.rot90,
}


def decode_image(
    content: bytes, mode: str = "RGB", dtype: str = "uint8", max_pixels: int = MAX_PIXELS
) -> Array:
    """``[height, width, channels]``, or ``[height, width]`` in mode ``"L"``."""
    images = pillow()
    try:
        with images.open(io.BytesIO(content), formats=_FORMATS) as image:
            if image.width * image.height > max_pixels:
                raise DataError(
                    f"the image has {image.width} x {image.height} pixels, "
                    f"more than max_pixels={max_pixels}"
                )
            pixels = np.atleast_3d(_stored_pixels(image, content))
            # Both libraries turn a TIFF as they decode it.
            turn = None if image.format == "TIFF" else image.getexif().get(_ORIENTATION)
    except images.UnidentifiedImageError as error:
        cause = f"is no image in a known format ({', '.join(_FORMATS)}), or its header is damaged"
        raise DataError(cause if content else "the file is empty") from error
    except images.DecompressionBombError as error:
        raise DataError(f"the image is too large to decode: {error}") from error
    except (*_DAMAGE, opencv().error) as error:
        raise DataError(f"the image is damaged: {error}") from error
    if turn in _UPRIGHT:
        pixels = _UPRIGHT[turn](pixels)
    return np.ascontiguousarray(_in_dtype(_in_mode(pixels, mode), dtype))


def _stored_pixels(image: Any, content: bytes) -> Array:
    cv2 = opencv()
    if image.format == "PNG":  # decoding alone skips the checksums of the pixels
        pillow().open(io.BytesIO(content), formats=["PNG"]).verify()
    # Some versions of OpenCV fill a JPEG that is cut short with grey, so it gets only whole ones.
    if image.format == "JPEG" and image.mode == "RGB" and content.endswith(b"\xff\xd9"):
        flags = cv2.IMREAD_COLOR | cv2.IMREAD_IGNORE_ORIENTATION
    elif image.mode in ("RGB", "RGBA") and any(";16" in str(tile[3]) for tile in image.tile):
        flags = cv2.IMREAD_UNCHANGED  # Pillow would keep only the upper 8 of the 16 bits
    else:
        pixels = pillow_pixels(image)
        # Pillow opens a 16-bit PGM as 32-bit integers.
        fits = pixels.dtype == np.int32 and image.format in ("PPM", "PNG")
        return pixels.astype(np.uint16) if fits else pixels
    decoded = cv2.imdecode(np.frombuffer(content, np.uint8), flags)
    if decoded is None:
        raise ValueError("its pixels cannot be decoded")
    order = cv2.COLOR_BGR2RGB if decoded.shape[2] == 3 else cv2.COLOR_BGRA2RGBA
    result: Array = cv2.cvtColor(decoded, order, dst=decoded)
    return result


def _in_mode(pixels: Array, mode: str) -> Array:
    if pixels.dtype.kind == "i":
        raise DataError(f"the image holds {pixels.dtype} values, which have no value of white")
    colours, alpha = split_alpha(pixels)
    if mode == "L":
        return to_grey(colours)[..., 0]
    if colours.shape[2] == 1:
        colours = colours.repeat(3, axis=2)
    if mode == "RGB":
        return colours
    if not alpha.size:
        alpha = np.full_like(colours[..., :1], full_scale(pixels.dtype))
    return np.concatenate([colours, alpha], axis=2)


def _in_dtype(pixels: Array, dtype: str) -> Array:
    if (
        pixels.dtype.kind == "f"
        and dtype != "float32"
        and not np.all((pixels >= 0) & (pixels <= 1))
    ):
        raise DataError(f"the image holds floats outside 0 to 1, which {dtype} cannot; use float32")
    return rescaled(pixels, dtype)
