"""Ordinary files give the same face as a clean one, and bad ones say what is wrong."""

import io
import os
import struct
import zlib

import cv2
import numpy as np
import pytest
from conftest import as_hdr
from PIL import Image, ImageCms

from ccfftool import PhotoError
from ccfftool.media import hdr
from ccfftool.media.decoding import decode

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


def low_bits(bits, grey=False):
    def save(image, path):
        values = np.asarray(image.convert("L")) if grey else np.asarray(image)[..., ::-1]
        cv2.imwrite(str(path), values.astype(np.uint16) << bits - 8)

    return save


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
    **{f"{n}-bit.{kind}": low_bits(n) for n in (8, 10, 12) for kind in ("png", "tif", "ppm")},
    **{f"grey-{n}-bit.{kind}": low_bits(n, True) for n in (10, 12, 16) for kind in ("png", "pgm")},
    "a.mpo": lambda image, path: image.save(
        path, save_all=True, append_images=[image.rotate(90)], quality=92
    ),
    "a.ppm": saved("PPM"),
    "grey.pgm": saved("PPM", "L"),
    "a.jp2": saved("JPEG2000"),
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


@pytest.mark.parametrize("kind", ["png", "tif"])
def test_a_twelve_bit_photo_is_turned_once(kind, tmp_path, astronaut):
    stored = np.asarray(astronaut.transpose(TURNS[6]))[..., ::-1].astype(np.uint16) << 4
    (exif := Image.Exif())[274] = 6
    if kind == "png":
        metadata = [np.frombuffer(exif.tobytes()[6:], "B")]
        content = cv2.imencodeWithMetadata(".png", stored, [cv2.IMAGE_METADATA_EXIF], metadata)[
            1
        ].tobytes()
    else:  # OpenCV writes no orientation, so the tag for a pixel's layout makes room for it
        content = cv2.imencode(".tif", stored)[1].tobytes()
        content = content.replace(
            struct.pack("<HHIH", 284, 3, 1, 1), struct.pack("<HHIH", 274, 3, 1, 6)
        )
    (tmp_path / "a").write_bytes(content)
    np.testing.assert_array_equal(decode(tmp_path / "a").pixels, astronaut)


@pytest.mark.parametrize("format", ["HEIF", "AVIF"])
@pytest.mark.parametrize("transfer", [hdr.PQ, hdr.HLG])
def test_an_hdr_photo_looks_like_an_ordinary_one(transfer, format, tmp_path, astronaut):
    options = {"quality": 95, "color_primaries": 9, "transfer_characteristics": transfer}
    Image.fromarray(as_hdr(np.asarray(astronaut), transfer)).save(
        path := tmp_path / "a", format, **options
    )
    if format == "AVIF":  # Pillow has no option for these
        tagged = b"nclx" + struct.pack(">HH", 9, transfer)
        path.write_bytes(path.read_bytes().replace(b"nclx\0\x01\0\x0d", tagged))
    # Averaged, because PQ at 8 bits is noisy.
    shown = Image.fromarray(decode(path).pixels).reduce(4)
    assert abs(np.array(shown, int) - astronaut.reduce(4)).mean() < 3


def test_highlights_are_compressed_and_not_clipped():
    ramp = np.arange(256, dtype=np.uint16)[None, :, None].repeat(3, 2) * 257
    shown = hdr.tone_mapped(ramp, hdr.HLG, 9, video=False)[0, :, 1].astype(int)
    # BT.2408: reference white is at 75% of the signal, and an 18% grey card at 38%.
    assert (
        245 < shown[191] < shown[205] and abs(shown[97] - 101) < 3 and (np.diff(shown) >= 0).all()
    )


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


def test_only_photos_are_selected(tmp_path, frontalizer, astronaut):
    (tmp_path / ".cache").mkdir()
    (tmp_path / "folder.jpg").mkdir()
    for folder in ("@eaDir", "#recycle", "$RECYCLE.BIN", "__MACOSX", "@Recycle"):
        (tmp_path / folder).mkdir()
        astronaut.save(tmp_path / folder / "thumbnail.jpg")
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
