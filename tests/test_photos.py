"""Ordinary files give the same face as a clean one, and bad ones say what is wrong."""

import io
import os
import struct
import zlib

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageCms

from ccfftool import PhotoError
from ccfftool.decoding import decode

TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_90,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_270,
}


def saved(format, mode="RGB", **options):
    return lambda image, path: image.convert(mode).save(path, format, **options)


def sixteen_bit(image, path):
    cv2.imwrite(str(path), np.asarray(image)[..., ::-1].astype(np.uint16) * 257)


def sixteen_bit_grey(image, path):
    Image.fromarray(np.asarray(image.convert("L")).astype(np.uint16) * 257).save(path)


def odd_exif(image, path):
    """Turned, and with an XResolution that is text where the standard has a fraction."""
    entries = struct.pack("<HHII", 274, 3, 1, 6) + struct.pack("<HHI4s", 282, 2, 4, b"abc\0")
    exif = b"Exif\0\0II*\0\x08\0\0\0\x02\0" + entries + bytes(4)
    image.transpose(TURNS[6]).save(path, quality=92, exif=exif)


FILES = {
    "progressive.jpg": saved("JPEG", progressive=True, quality=92),
    "cmyk.jpg": saved("JPEG", "CMYK", quality=92),
    "broken-profile.jpg": saved("JPEG", quality=92, icc_profile=b"not a profile"),
    "broken-exif.jpg": saved("JPEG", quality=92, exif=b"Exif\0\0not a directory", dpi=(72, 72)),
    "odd-exif.jpg": odd_exif,
    "UPPER.JPEG": saved("JPEG", quality=92),
    "alpha.png": saved("PNG", "RGBA"),
    "palette.png": lambda image, path: image.quantize(256).save(path),
    "deep.png": sixteen_bit,
    "deep.tif": sixteen_bit,
    "grey.png": saved("PNG", "L"),
    "grey-alpha.png": saved("PNG", "LA"),
    "grey-deep.png": sixteen_bit_grey,
    "grey-deep.tif": sixteen_bit_grey,
    "a.webp": saved("WEBP", quality=92),
    "a.avif": saved("AVIF", quality=92),
    "a.heic": saved("HEIF", quality=92),
    "a.tiff": saved("TIFF", compression="tiff_lzw"),
    "a.bmp": saved("BMP"),
    "png-inside.jpg": saved("PNG"),
    "heic-inside.jpg": saved("HEIF", quality=92),
    "Zoë 李 Ж_1 (2).png": saved("PNG"),
}


@pytest.mark.parametrize("name", FILES)
def test_an_ordinary_file_gives_the_same_face(name, tmp_path, frontalizer, astronaut):
    pixels = np.asarray(astronaut.convert("L" if "grey" in name else "RGB").convert("RGB"))
    FILES[name](astronaut, tmp_path / name)
    assert abs(decode(tmp_path / name).pixels.astype(int) - pixels).mean() < 3
    clean, face = frontalizer.faces([pixels, tmp_path])
    assert abs(face.landmarks - clean.landmarks).max() < 2
    assert face.embedding @ clean.embedding > 0.93


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "AVIF", "HEIF", "TIFF"])
@pytest.mark.parametrize("orientation", TURNS)
def test_orientation_is_applied_once(orientation, format, tmp_path, astronaut):
    small, exif = astronaut.reduce(4), Image.Exif()
    exif[274] = orientation
    options = {} if format == "TIFF" else {"quality": 95}
    small.transpose(TURNS[orientation]).save(tmp_path / "a", format, exif=exif.tobytes(), **options)
    assert abs(decode(tmp_path / "a").pixels.astype(int) - small).mean() < 5


def test_what_is_transparent_is_white(tmp_path):
    Image.new("RGBA", (4, 4), (200, 0, 0, 0)).save(tmp_path / "a.png")
    assert (decode(tmp_path / "a.png").pixels == 255).all()


def test_a_colour_profile_is_applied(tmp_path, astronaut):
    # sRGB's own profile under another name, with its red and green primaries swapped.
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    profile = profile.replace("sRGB".encode("utf-16-be"), "swap".encode("utf-16-be"))
    profile = profile.replace(b"rXYZ", b"....").replace(b"gXYZ", b"rXYZ").replace(b"....", b"gXYZ")
    Image.fromarray(np.asarray(astronaut)[..., [1, 0, 2]]).save(
        tmp_path / "a.png", icc_profile=profile
    )
    assert abs(decode(tmp_path / "a.png").pixels.astype(int) - astronaut).max() <= 2


def encoded(image, format):
    image.save(buffer := io.BytesIO(), format)
    return buffer.getvalue()


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "AVIF", "HEIF", "TIFF", "BMP"])
def test_a_truncated_file_is_an_error(format, tmp_path, astronaut):
    content = encoded(astronaut, format)
    (tmp_path / "a.jpg").write_bytes(content[: len(content) * 2 // 3])
    with pytest.raises(PhotoError, match="damaged"):
        decode(tmp_path / "a.jpg")


@pytest.mark.parametrize("side", [12_500, 60_000])
@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_a_huge_image_is_refused_from_its_header(side, tmp_path):
    content = bytearray(encoded(Image.new("L", (1, 1)), "PNG"))
    content[16:24] = struct.pack(">II", side, side)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    (tmp_path / "a.png").write_bytes(content)
    with pytest.raises(PhotoError, match="150 megapixels"):
        decode(tmp_path / "a.png")


@given(
    st.sampled_from(["JPEG", "PNG", "WEBP", "BMP"]),
    st.integers(0, 400),
    st.binary(min_size=1, max_size=4),
)
@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_a_damaged_file_gives_one_result(
    tmp_path_factory, frontalizer, astronaut, format, at, junk
):
    content = encoded(astronaut.reduce(8), format)
    path = tmp_path_factory.getbasetemp() / "damaged.jpg"
    path.write_bytes(content[:at] + junk + content[at + len(junk) :])
    assert [result.source for result in frontalizer.results(path)] == [str(path)]


def test_only_photos_are_selected(tmp_path, frontalizer, astronaut):
    (tmp_path / ".cache").mkdir()
    (tmp_path / "folder.jpg").mkdir()
    for name in (
        ".hidden.jpg",
        "._a.jpg",
        ".cache/b.jpg",
        "a.txt",
        "a.jpg.xmp",
        "folder.jpg/a.jpg",
    ):
        astronaut.save(tmp_path / name, "JPEG")
    os.mkfifo(tmp_path / "pipe.jpg")
    (tmp_path / "folder.jpg/loop").symlink_to(tmp_path)
    assert [r.source for r in frontalizer.results(tmp_path)] == [f"{tmp_path}/folder.jpg/a.jpg"]
