"""A view as a file: its name, its bytes, and the tag that marks it as ours."""

import hashlib
import io
from pathlib import Path
from typing import Literal

import numpy as np
from PIL import Image, PngImagePlugin

from ..layout import CLIPS, MASKS, VIEWS

Format = Literal["jpg", "png"]
TAG = 'xmp:CreatorTool="ccfftool"'
_SYNTHETIC = (
    " Iptc4xmpExt:DigitalSourceType="
    '"http://cv.iptc.org/newscodes/digitalsourcetype/compositeWithTrainedAlgorithmicMedia"'
)
_LONGEST_NAME = 240  # bytes; file systems allow 255


def view_path(source: str, face: int, format: Format) -> str:
    return f"{VIEWS}/{picture_path(source, str(face), format)}"


def picture_path(source: str, ending: str, format: str) -> str:
    """The source's whole name is kept, so that a.jpg and a.png never collide."""
    *folders, name = source.split("/")
    room = min(_LONGEST_NAME, 250 - len(ending))
    return "/".join(
        [*(_fitted(f, _LONGEST_NAME) for f in folders), f"{_fitted(name, room)}_{ending}.{format}"]
    )


def clip_path(source: str, track: int) -> str:
    return f"{CLIPS}/{picture_path(source, f'track{track}', 'mp4')}"


def mask_path(view: str) -> str:
    return f"{MASKS}{view[len(VIEWS) : -3]}png"


def _fitted(name: str, room: int) -> str:
    if len(raw := name.encode()) <= room:
        return name
    return f"{raw[:200].decode(errors='ignore')}~{hashlib.sha256(raw).hexdigest()[:16]}"


def encode(view: np.ndarray, format: Format, synthetic: bool = True) -> bytes:
    buffer, image, xmp = io.BytesIO(), Image.fromarray(view), _xmp(synthetic)
    if format == "jpg":
        image.save(buffer, "JPEG", quality=95, xmp=xmp.encode())
    else:
        (notes := PngImagePlugin.PngInfo()).add_itxt("XML:com.adobe.xmp", xmp)
        image.save(buffer, "PNG", compress_level=1, pnginfo=notes)
    return buffer.getvalue()


def _xmp(synthetic: bool) -> str:
    kind = _SYNTHETIC if synthetic else ""
    description = "A synthetic view of a face." if synthetic else "A face, cut from a photo."
    return (
        '<x:xmpmeta xmlns:x="adobe:ns:meta/">'
        '<rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#">'
        '<rdf:Description rdf:about="" xmlns:xmp="http://ns.adobe.com/xap/1.0/"'
        ' xmlns:Iptc4xmpExt="http://iptc.org/std/Iptc4xmpExt/2008-02-29/"'
        f' xmlns:dc="http://purl.org/dc/elements/1.1/" {TAG}{kind}>'
        f'<dc:description><rdf:Alt><rdf:li xml:lang="x-default">{description}</rdf:li>'
        "</rdf:Alt></dc:description></rdf:Description></rdf:RDF></x:xmpmeta>"
    )


def is_view(path: Path) -> bool:
    """Whether the file is there, and carries our tag."""
    if not path.is_file() or path.is_symlink():
        return False
    with path.open("rb") as file:
        if path.suffix == ".mp4":  # its tags come last
            file.seek(max(0, path.stat().st_size - 2048))
        return TAG.encode() in file.read(2048)
