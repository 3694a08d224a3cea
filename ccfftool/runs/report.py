"""Gathers what report.html shows, in one pass over the manifest, in bounded memory."""

import base64
import io
import json
import logging
import os
import re
import zlib
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import pyarrow as pa
from PIL import Image

from ..errors import PhotoError
from ..files import atomic
from ..layout import MANIFEST, REPORT, REPORT_FRAMES
from ..media import decoding
from ..media.inputs import Walker
from ..ops import geometry, kernels
from ..ops.geometry import VIEW
from ..results import Face
from . import page
from .manifest import Manifest
from .stores import view_reader

BANDS, PER_BAND, LOWEST, ERRORS = (0, 15, 30, 45, 60, 75), 4, 12, 100
_COLUMNS = ("source", "frame", "time", "face", "yaw", "identity", "invented", "output", "landmarks")
Row = dict[str, Any]
log = logging.getLogger("ccfftool")


def key_of(source: str, frame: int | None, face: int) -> int:
    """Stands for a face, and puts faces in an order that looks random but is the same each time."""
    return zlib.crc32(f"{face} {frame} {source}".encode())


def _band(yaw: Any) -> Any:
    return np.digitize(abs(yaw), BANDS) - 1


@dataclass
class Choice:
    """The faces to show: some from each band of yaw, then those of lowest `identity`."""

    groups: list[list[tuple[tuple[float, int], Any]]] = field(
        default_factory=lambda: [[] for _ in range(len(BANDS) + 1)]
    )

    def offer(self, key: int, yaw: float, identity: float, value: Any) -> None:
        for group, rank, most in (_band(yaw), (0, key), PER_BAND), (-1, (identity, key), LOWEST):
            kept = self.groups[group]
            if len(kept) < most or rank < kept[-1][0]:
                kept[:] = sorted([*kept, (rank, value)], key=lambda pair: pair[0])[:most]

    def offer_frame(self, face: Face) -> None:
        """A frame is costly to decode again, so its picture is kept as it goes by."""
        key = key_of(face.source, face.frame, face.face)
        self.offer(
            key, np.float32(face.yaw).item(), np.float32(face.identity).item(), face.thumbnail
        )


def write(
    folder: Path,
    roots: dict[str, Path],
    seconds: dict[str, float],
    frames: Choice,
    passed_over: Counter[str],
) -> None:
    if os.path.lexists(path := folder / REPORT) and not _is_ours(path):
        log.warning("%s is not ccfftool's, so there is no report", path)
        return
    counts, yaws, errors, choice = Counter[str](), np.zeros(12, int), list[Row](), Choice()
    for table in Manifest(folder / MANIFEST).tables("status", "error", *_COLUMNS):
        counts.update(table["status"].to_pylist())
        if len(errors) < ERRORS:
            errors += (
                table.select(["source", "error"]).drop_null()[: ERRORS - len(errors)].to_pylist()
            )
        faces = table.filter(table["output"].is_valid())
        yaws += np.histogram(faces["yaw"].to_numpy().clip(-90, 90), 12, (-90, 90))[0]
        _offer(choice, faces)

    rows = {rank[1]: row for group in choice.groups for rank, row in group}
    before = _kept_frames(folder)
    before |= {rank[1]: _uri(picture) for group in frames.groups for rank, picture in group}
    _keep_frames(folder, {key: uri for key, uri in before.items() if key in rows})
    before |= _source_pictures({k: row for k, row in rows.items() if row["frame"] is None}, roots)
    read = view_reader(folder)
    for key, row in sorted(rows.items(), key=lambda item: item[1]["output"]):
        row |= {"before": before.get(key), "after": None}
        with suppress(OSError):
            row["after"] = _uri(read(row["output"]))
    *bands, lowest = ([rows[rank[1]] for rank, _ in group] for group in choice.groups)
    text = page.render(
        counts,
        yaws.tolist(),
        seconds,
        dict(zip(BANDS, bands, strict=True)),
        lowest,
        errors,
        passed_over,
    )
    with atomic(path, sync=False) as draft:
        draft.write_text(text, "utf-8")


def _is_ours(report: Path) -> bool:
    return report.is_file() and page.SIGNATURE in report.read_text("utf-8", "replace")


def _kept_frames(folder: Path) -> dict[int, str]:
    """The pictures of the frames that the last report showed."""
    if not (path := folder / REPORT_FRAMES).exists():
        return {}
    return {int(key): uri for key, uri in json.loads(path.read_bytes()).items()}


def _keep_frames(folder: Path, pictures: dict[int, str]) -> None:
    if pictures:
        with atomic(folder / REPORT_FRAMES) as draft:
            draft.write_text(json.dumps(pictures))
    else:
        (folder / REPORT_FRAMES).unlink(missing_ok=True)


def migrate_frames(folder: Path) -> None:
    """Format 1 kept those pictures only in the report itself."""
    if _is_ours(path := folder / REPORT):
        marked = re.findall(
            r'data-frame="(\d+)" src="([\w:/;,+=]+)"', path.read_text("utf-8", "replace")
        )
        _keep_frames(folder, {int(key): uri for key, uri in marked})


def _offer(choice: Choice, faces: pa.Table) -> None:
    keys = np.array(
        list(map(key_of, *(faces[name].to_pylist() for name in ("source", "frame", "face"))))
    )
    bands, identities = _band(faces["yaw"].to_numpy()), faces["identity"].to_numpy()
    order = keys.argsort()
    likely = {*np.lexsort([keys, identities])[:LOWEST]}
    likely.update(*(order[bands[order] == band][:PER_BAND] for band in range(len(BANDS))))
    numbers = np.array(sorted(likely), int)
    for key, row in zip(
        keys[numbers].tolist(), faces.select(_COLUMNS).take(numbers).to_pylist(), strict=True
    ):
        choice.offer(key, row["yaw"], row["identity"], row)


def _source_pictures(rows: dict[int, Row], roots: dict[str, Path]) -> dict[int, str]:
    sources = {row["source"] for row in rows.values()}
    on_the_way = sources | {str(up) for source in sources for up in PurePosixPath(source).parents}
    pictures: dict[int, str] = {}
    for item in Walker(enters=on_the_way.__contains__).all(roots) if rows else ():
        if item.source in sources and not isinstance(item.content, Exception):
            own = {
                key: np.array(row["landmarks"])
                for key, row in rows.items()
                if row["source"] == item.source
            }
            affines = VIEW.affines(np.array(list(own.values())))
            with suppress(PhotoError):
                picture = _decoded(item.content, 2 * geometry.scale_of(affines).min())
                crops = kernels.align(
                    [picture.pixels] * len(own), affines / picture.scale, VIEW.size
                )
                pictures |= dict(zip(own, map(_uri, crops), strict=True))
    return pictures


def _decoded(content: Any, shrink: float) -> decoding.Picture:
    return decoding.decode(content, lambda _: shrink)


def _uri(pixels: np.ndarray) -> str:
    image = Image.fromarray(pixels)
    image.thumbnail(VIEW.size)
    image.save(file := io.BytesIO(), "JPEG", quality=85)
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
