"""Turns a photo file into upright sRGB pixels. Its content, not its name, decides how."""

import functools
import io
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from PIL import ExifTags, Image, ImageCms, UnidentifiedImageError

from ..errors import PhotoError
from ..ops.kernels import Size
from ..ops.streams import Array
from . import hdr
from .archives import Member

MAX_PIXELS = 150_000_000
FORMATS: tuple[str, ...] = ("JPEG", "PNG", "BMP", "GIF", "WEBP", "AVIF", "TIFF", "PPM", "JPEG2000")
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


def from_image(image: Image.Image) -> np.ndarray:
    """The pixels of a picture that Pillow holds, as its file would give them."""
    with _explained():
        _check_size(image)
        image.load()
        return np.asarray(_to_srgb(_upright(image)))


def decode(path: str | Path | Member, may_shrink: Callable[[Size], float] = lambda _: 1) -> Picture:
    """A JPEG decodes faster at 1/2, 1/4 or 1/8 scale: `may_shrink` gives the most allowed."""
    with _explained(), _opened(path) as file:
        if not file.read(1):
            raise PhotoError("the file is empty")
        image: Image.Image = Image.open(file, formats=FORMATS)
        _check_size(image)
        long_side = max(image.size)
        if (factor := may_shrink(image.size)) >= 2:
            image.draft(
                None, (max(1, int(image.width / factor)), max(1, int(image.height / factor)))
            )
        deep_colour = _has_deep_colour(image)
        image.load()
        # Pillow keeps only the high byte of each colour, in which 12 bits leave 16 at the most.
        if deep_colour and np.asarray(image)[..., :3].max() <= 16:
            image = _from_low_bits(image, file)
        if image.format == "AVIF" and "HEIF" in FORMATS:  # Pillow does not say if it is HDR
            image.info["nclx_profile"] = pillow_heif.open_heif(file).info.get("nclx_profile")
        return Picture(np.asarray(_to_srgb(_upright(image))), long_side / max(image.size))


def _check_size(image: Image.Image) -> None:
    if image.width * image.height > MAX_PIXELS:
        raise PhotoError(f"{_TOO_LARGE}: it is {image.width} x {image.height}")


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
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
    return io.BytesIO(path.read()) if isinstance(path, Member) else open(path, "rb")


def _has_deep_colour(image: Any) -> bool:
    """Whether a file that is not yet loaded may have 16 bits for each of several channels."""
    if image.format not in ("PNG", "TIFF", "PPM", "JPEG2000") or image.mode not in ("RGB", "RGBA"):
        return False
    layout = str(image.tile[0].args)
    return ";16" in layout or "65535" in layout or image.format == "JPEG2000"


def _from_low_bits(image: Image.Image, file: BinaryIO) -> Image.Image:
    import cv2  # it is slow to import

    file.seek(0)
    flags = cv2.IMREAD_COLOR_BGR | cv2.IMREAD_ANYDEPTH
    if image.format != "TIFF":  # Pillow has turned a TIFF upright, and no other
        flags |= cv2.IMREAD_IGNORE_ORIENTATION
    values = cv2.imdecode(np.frombuffer(file.read(), np.uint8), flags)
    assert values is not None, "OpenCV cannot read its 16-bit pixels"
    reduced = Image.fromarray(_eight_bits(values[..., ::-1]))
    reduced.info = image.info
    return reduced


def _eight_bits(values: np.ndarray) -> np.ndarray:
    """Cameras put 8, 10 or 12 bits in the low end of 16, and files seldom say so."""
    top = values.max()
    bits = next(bits for bits in (8, 10, 12, 16) if int(top) < 1 << bits)
    return (values >> (bits - 8)).astype(np.uint8)


def _upright(image: Image.Image) -> Image.Image:
    # Not ImageOps.exif_transpose: it rewrites every tag, and fails on the odd ones that apps leave.
    turn = None
    with suppress(SyntaxError, struct.error):  # unreadable EXIF does not spoil the pixels
        turn = _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    return image if turn is None else image.transpose(turn)


def _to_srgb(image: Image.Image) -> Image.Image:
    profile = image.info.get("icc_profile")
    colours = image.info.get("nclx_profile") or {}
    if image.mode in ("I", "F") and (image.mode, image.format) != ("I", "PPM"):  # a PGM's is 16-bit
        raise PhotoError("signed, 32-bit and floating-point pixels have no fixed range")
    if image.mode.startswith("I"):  # convert() would clip these to 255
        image = Image.fromarray(_eight_bits(np.asarray(image)))
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")
    if (transfer := colours.get("transfer_characteristics")) in (hdr.PQ, hdr.HLG):
        values = np.asarray(image.convert("RGB")) * np.uint16(257)
        return Image.fromarray(hdr.tone_mapped(values, transfer, colours["color_primaries"], False))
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
