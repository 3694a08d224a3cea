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
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from PIL import Image

from ..files import atomic
from ..layout import MANIFEST, REPORT, REPORT_FRAMES
from ..ops.geometry import VIEW
from ..results import Face
from . import html, page, sources
from .manifest import Manifest
from .stores import view_reader

BANDS, PER_BAND, LOWEST, NAMED = (0, 15, 30, 45, 60, 75), 4, 12, 100
_COLUMNS = (*sources.COLUMNS, "time", "face", "yaw", "identity", "quality", "output")
Row = dict[str, Any]
log = logging.getLogger("ccfftool")


def key_of(source: str, frame: int | None, face: int) -> int:
    """Stands for a face, and puts faces in an order that looks random but is the same each time."""
    return zlib.crc32(f"{face} {frame} {source}".encode())


def _band(yaw: Any) -> Any:
    return np.digitize(abs(yaw), BANDS) - 1


@dataclass
class Choice:
    """The faces to show: some at each yaw, then the lowest by `identity` and by `quality`."""

    groups: list[list[tuple[tuple[float, int], Any]]] = field(
        default_factory=lambda: [[] for _ in range(len(BANDS) + 2)]
    )

    def offer(
        self, key: int, yaw: float, identity: float, quality: float | None, value: Any
    ) -> None:
        places = [(_band(yaw), (0.0, key), PER_BAND), (-2, (identity, key), LOWEST)]
        if quality is not None:
            places.append((-1, (quality, key), LOWEST))
        for group, rank, most in places:
            kept = self.groups[group]
            if len(kept) < most or rank < kept[-1][0]:
                kept[:] = sorted([*kept, (rank, value)], key=lambda pair: pair[0])[:most]

    def offer_frame(self, face: Face) -> None:
        """A frame is costly to decode again, so its picture is kept as it goes by."""
        key = key_of(face.source, face.frame, face.face)
        stored = np.array([face.yaw, face.identity, face.quality or 0], np.float32)
        yaw, identity, quality = stored.tolist()
        self.offer(key, yaw, identity, quality, face.thumbnail)


def write(
    folder: Path,
    roots: dict[str, Path],
    seconds: dict[str, float],
    frames: Choice,
    passed_over: Counter[str],
    turned: bool,
) -> None:
    if os.path.lexists(path := folder / REPORT) and not html.is_ours(path):
        log.warning("%s is not ccfftool's, so there is no report", path)
        return
    counts, yaws, errors, choice = Counter[str](), np.zeros(12, int), list[Row](), Choice()
    no_face: list[str] = []
    for table in Manifest(folder / MANIFEST).tables("status", "error", *_COLUMNS):
        counts.update(table["status"].to_pylist())
        errors += table.select(["source", "error"]).drop_null()[: NAMED - len(errors)].to_pylist()
        empty = table["source"].filter(pc.equal(table["status"], "no_face"))
        no_face += empty[: NAMED - len(no_face)].to_pylist()
        faces = table.filter(table["output"].is_valid())
        yaws += np.histogram(faces["yaw"].to_numpy().clip(-90, 90), 12, (-90, 90))[0]
        _offer(choice, faces)

    rows = {rank[1]: row for group in choice.groups for rank, row in group}
    before = _kept_frames(folder)
    before |= {rank[1]: _uri(picture) for group in frames.groups for rank, picture in group}
    _keep_frames(folder, {key: uri for key, uri in before.items() if key in rows})
    photos = [key for key, row in rows.items() if row["frame"] is None]
    crops = sources.crops_of([rows[key] for key in photos], roots)
    before |= {photos[number]: _uri(crop) for number, crop in crops.items()}
    read = view_reader(folder)
    for key, row in sorted(rows.items(), key=lambda item: item[1]["output"]):
        row |= {"before": before.get(key), "after": None}
        with suppress(OSError):
            row["after"] = _uri(read(row["output"]))
    *bands, least_alike, poorest = ([rows[rank[1]] for rank, _ in group] for group in choice.groups)
    shown = page.Report(
        counts=counts,
        yaws=yaws.tolist(),
        seconds=seconds,
        bands=dict(zip(BANDS, bands, strict=True)),
        least_alike=least_alike,
        poorest=poorest,
        no_face=no_face,
        errors=errors,
        passed_over=passed_over,
        turned=turned,
    )
    text = page.render(shown)
    with atomic(path, sync=False) as draft:
        draft.write_text(text, "utf-8")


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
    if html.is_ours(path := folder / REPORT):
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
    likely.update(np.lexsort([keys, faces["quality"].fill_null(1).to_numpy()])[:LOWEST])
    likely.update(*(order[bands[order] == band][:PER_BAND] for band in range(len(BANDS))))
    numbers = np.array(sorted(likely), int)
    for key, row in zip(
        keys[numbers].tolist(), faces.select(_COLUMNS).take(numbers).to_pylist(), strict=True
    ):
        choice.offer(key, row["yaw"], row["identity"], row["quality"], row)


def _uri(pixels: np.ndarray) -> str:
    image = Image.fromarray(pixels)
    image.thumbnail(VIEW.size)
    image.save(file := io.BytesIO(), "JPEG", quality=85)
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
