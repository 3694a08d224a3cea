"""Turns a photo file into upright sRGB pixels. Its content, not its name, decides how."""

import functools
import io
import struct
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import ExifTags, Image, ImageCms, UnidentifiedImageError

from .errors import PhotoError
from .inputs import Member
from .lanes import Array

MAX_PIXELS, MAX_MEMBER_BYTES = 150_000_000, 512 << 20
FORMATS: tuple[str, ...] = ("JPEG", "PNG", "BMP", "GIF", "WEBP", "AVIF", "TIFF")
_TOO_LARGE = f"the image is over the limit of {MAX_PIXELS // 10**6} megapixels"
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

if find_spec("pillow_heif"):  # the GPU checks run where it is not installed
    import pillow_heif

    pillow_heif.register_heif_opener()
    FORMATS += ("HEIF",)


@dataclass(slots=True)
class Picture:
    pixels: Array  # uint8 (H, W, 3) RGB
    scale: float = 1.0  # source pixels for each of these


def from_array(array: Array) -> Picture:
    if array.dtype != np.uint8 or array.shape[2:] != (3,) or 0 in array.shape:
        raise PhotoError(f"an array must be uint8 (H, W, 3) RGB, not {array.dtype} {array.shape}")
    if not isinstance(array, np.ndarray) and array.strides and array.strides[1:] != (3, 1):
        raise PhotoError("an array on a GPU must have contiguous rows")
    if array.shape[0] * array.shape[1] > MAX_PIXELS:
        raise PhotoError(_TOO_LARGE)
    return Picture(array)


def decode(
    path: str | Path | Member, may_shrink: Callable[[int], float] = lambda long_side: 1
) -> Picture:
    """A JPEG decodes faster at 1/2, 1/4 or 1/8 scale: `may_shrink` gives the most allowed."""
    try:
        with _opened(path) as file:
            if not file.read(1):
                raise PhotoError("the file is empty")
            image = Image.open(file, formats=FORMATS)
            if image.width * image.height > MAX_PIXELS:
                raise PhotoError(f"{_TOO_LARGE}: it is {image.width} x {image.height}")
            long_side = max(image.size)
            if (factor := may_shrink(long_side)) >= 2:
                image.draft(
                    None, (max(1, int(image.width / factor)), max(1, int(image.height / factor)))
                )
            image.load()
            return Picture(np.asarray(_to_srgb(_upright(image))), long_side / max(image.size))
    except (PhotoError, MemoryError):
        raise
    except Image.DecompressionBombError as error:
        raise PhotoError(_TOO_LARGE) from error
    except UnidentifiedImageError as error:
        raise PhotoError("the file is damaged, or is not in a supported image format") from error
    except Exception as error:  # on a damaged file, each codec raises its own kinds
        if isinstance(error, OSError) and error.strerror:
            raise PhotoError(f"cannot read the file: {error.strerror}") from error
        raise PhotoError(f"the file is truncated or damaged: {str(error).strip()}") from error


def _opened(path: str | Path | Member) -> BinaryIO:
    if not isinstance(path, Member):
        return open(path, "rb")
    if path.size > MAX_MEMBER_BYTES:
        raise PhotoError(
            f"it is over the limit of {MAX_MEMBER_BYTES >> 20} MB for a photo in a tar file"
        )
    with open(path.path, "rb") as shard:
        shard.seek(path.offset)
        return io.BytesIO(shard.read(path.size))


def _upright(image: Image.Image) -> Image.Image:
    # Not ImageOps.exif_transpose: it rewrites every tag, and fails on the odd ones that apps leave.
    turn = None
    with suppress(SyntaxError, struct.error):  # unreadable EXIF does not spoil the pixels
        turn = _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    return image if turn is None else image.transpose(turn)


def _to_srgb(image: Image.Image) -> Image.Image:
    profile = image.info.get("icc_profile")
    if image.mode in ("I", "F"):
        raise PhotoError("signed, 32-bit and floating-point pixels have no fixed range")
    if image.mode.startswith("I;16"):  # convert() would clip these to 255
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")
    if profile and (transform := _transform(profile, image.mode)):
        return transform.apply(image)
    return image if image.mode == "RGB" else image.convert("RGB")


@functools.lru_cache(16)
def _transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None where the profile is sRGB, or is one that viewers would ignore too."""
    try:
        source = ImageCms.getOpenProfile(io.BytesIO(profile))
        if "sRGB" in ImageCms.getProfileDescription(source):
            return None
        # Without its one-pixel cache, a transform can be shared between threads.
        srgb, flags = ImageCms.createProfile("sRGB"), ImageCms.Flags.NOCACHE
        return ImageCms.buildTransform(source, srgb, mode, "RGB", flags=flags)
    except ImageCms.PyCMSError:
        return None
