"""`bench`: times each stage on one worker, then the whole job on all of them."""

import resource
import shutil
import sys
import tempfile
import time
from collections.abc import Sequence
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from ..backends.choice import BackendName
from ..backends.gpu import GpuBackend
from ..files import EXAMPLES
from ..frontalizer import Frontalizer
from ..media import decoding
from ..media.inputs import PHOTOS, Item, Walker, name_roots
from ..results import Settings
from ..runs import encoding
from ..runs.stores import FileStore
from ..workers import LocalPool
from .frontalize import write_run

STAGES = ("decode", "detect", "generate", "embed", "describe", "write")
WARM_BATCHES = 3
Row = dict[str, Any]


def example_photos(folder: Path) -> list[Path]:
    """250 px JPEGs of the bundled portraits, each with one face."""
    paths = [folder / example.name for example in sorted(EXAMPLES.iterdir())]
    for path in paths:
        image = Image.open(EXAMPLES / path.name)
        side = min(image.size)
        image.resize((250, 250), box=(0, 0, side, side)).save(path, quality=90)
    return paths


def measure(
    inputs: Sequence[Path],
    settings: Settings,
    name: BackendName,
    batch: int | None,
    workers: int | None,
    seconds: float,
) -> Row:
    """Each measurement takes about `seconds`. The photos are used over again, as needed."""
    started = time.perf_counter()
    frontalizer = Frontalizer(settings, backend=name, workers=workers)
    backend, start_up = frontalizer.pipeline.backend, time.perf_counter() - started
    if batch:
        backend.limits = backend.limits.scaled(min(1, batch / backend.limits.photos))
    row: Row = {
        "backend": frontalizer.backend,
        "batch": backend.limits.photos,
        "workers": frontalizer.workers,
    }
    with tempfile.TemporaryDirectory() as scratch:
        items = list(
            islice(Walker(PHOTOS).some(name_roots(inputs or example_photos(Path(scratch)))), 20_000)
        )
        row["stages"] = stages = _stages(frontalizer, items, scratch, seconds)
        row["bottleneck"] = min(STAGES, key=lambda stage: stages[stage]["images_per_s"])
        if isinstance(backend, GpuBackend) and isinstance(frontalizer.pool, LocalPool):
            row["from_device_memory"] = _from_device(frontalizer, backend, items, seconds)
            started = time.perf_counter()
            frontalizer.pool.start(wait=True)
            row["helpers"] = frontalizer.pool.ready
            row["helpers_start_up_s"] = time.perf_counter() - started
        rate = stages["all"]["images_per_s"] * frontalizer.workers
        _whole_job(
            frontalizer, items, Path(scratch), WARM_BATCHES * row["batch"] * frontalizer.workers
        )
        row["end_to_end"] = _whole_job(frontalizer, items, Path(scratch), int(rate * seconds) + 1)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )
    row |= {"start_up_s": start_up, "peak_mb": peak / 2**20}
    if isinstance(backend, GpuBackend):
        with backend.driver:
            free, total = backend.driver.memory()
        row["gpu_mb"] = (total - free) / 2**20
    return row


def _stages(
    frontalizer: Frontalizer, items: list[Item], scratch: str, seconds: float
) -> dict[str, Row]:
    pipeline, supply = frontalizer.pipeline, cycle(items)
    size, faces = pipeline.backend.limits.photos, []
    times: list[list[float]] = []
    (store := FileStore(Path(scratch), "", "jpg")).open()
    with pipeline.backend.undisturbed():
        while len(times) <= WARM_BATCHES or np.sum(times[WARM_BATCHES:]) < seconds:
            batch = encoding.work(pipeline, list(islice(supply, size)), store, False)
            times.append([batch.seconds.get(stage, 0) for stage in STAGES])
            faces.append(sum(len(entry.names) for entry in batch.photos.entries))
    store.close()
    spent = np.array(times[WARM_BATCHES:]).clip(1e-9)
    return {
        stage: _rates(size * len(column), sum(faces[WARM_BATCHES:]), column.sum())
        | {f"p{share}_ms": float(np.percentile(column, share)) * 1000 for share in (50, 90, 99)}
        for stage, column in zip((*STAGES, "all"), (*spent.T, spent.sum(1)), strict=True)
    }


def _from_device(
    frontalizer: Frontalizer, backend: GpuBackend, items: list[Item], seconds: float
) -> Row:
    """The API, given photos that are already decoded and on the GPU."""
    tried = frontalizer.pipeline(items := items[:256])
    readable = [
        str(item.content) for item, result in zip(items, tried, strict=True) if not result.error
    ]
    with backend.stream() as stream:
        arrays = stream.upload("bench", [decoding.decode(path).pixels for path in readable])
        stream.download()
    results = frontalizer.results(cycle(arrays))
    for _ in islice(results, 8 * WARM_BATCHES * backend.limits.photos):
        pass
    started, images, faces = time.perf_counter(), 0, 0
    while time.perf_counter() - started < seconds:
        counts = [len(result.faces) for result in islice(results, 8 * backend.limits.photos)]
        images, faces = images + len(counts), faces + sum(counts)
    return _rates(images, faces, time.perf_counter() - started)


def _whole_job(frontalizer: Frontalizer, items: list[Item], scratch: Path, count: int) -> Row:
    photos, out = scratch / "photos", scratch / "out"
    files = [item.content for item in items if isinstance(item.content, str)]
    for number, file in zip(range(count), cycle(files), strict=False):
        if number % 1000 == 0:
            (folder := photos / str(number)).mkdir(parents=True)
        shutil.copyfile(file, f"{folder}/{number}.jpg")
    summary = write_run(frontalizer, photos, out)
    for folder in (photos, out):
        shutil.rmtree(folder)
    return _rates(summary.done, summary.faces, summary.seconds)


def _rates(images: int, faces: int, seconds: float) -> Row:
    return {
        "images": images,
        "images_per_s": float(images / seconds),
        "faces_per_s": float(faces / seconds),
    }


def table(row: Row) -> str:
    lines = [f"{row['backend']}, batches of {row['batch']}, {row['workers']} workers"]
    lines.append(f"{'':24}{'images/s':>10}{'faces/s':>10}{'p50 ms':>9}{'p90 ms':>9}{'p99 ms':>9}")
    named = {f"{stage}, one worker": rates for stage, rates in row["stages"].items()}
    named |= {
        key.replace("_", " "): row[key]
        for key in ("from_device_memory", "end_to_end")
        if key in row
    }
    for name, rates in named.items():
        latencies = "".join(f"{value:9.1f}" for key, value in rates.items() if key.endswith("_ms"))
        lines.append(
            f"{name:24}{rates['images_per_s']:10,.0f}{rates['faces_per_s']:10,.0f}{latencies}"
        )
    facts = [
        f"Bottleneck: {row['bottleneck']}",
        f"Start-up: {row['start_up_s']:.1f} s",
        f"Peak memory: {row['peak_mb']:,.0f} MB",
    ]
    if "gpu_mb" in row:
        facts += [
            f"GPU memory: {row['gpu_mb']:,.0f} MB",
            f"{row['helpers']} helpers took {row['helpers_start_up_s']:.1f} s to start",
        ]
    return "\n".join([*lines, ". ".join(facts) + ".\n"])


def plot(rows: list[Row]) -> Image.Image:
    """A bar for each row: one worker's time for an image, by stage."""
    colours = ("#4477aa", "#66ccee", "#228833", "#ccbb44", "#ee6677", "#aa3377")
    picture = Image.new("RGB", (840, 60 + 64 * len(rows)), "white")
    pen = ImageDraw.Draw(picture)
    longest = max(1 / row["stages"]["all"]["images_per_s"] for row in rows)
    for n, (stage, colour) in enumerate(zip(STAGES, colours, strict=True)):
        pen.rectangle((20 + 120 * n, 18, 34 + 120 * n, 32), colour)
        pen.text((40 + 120 * n, 16), stage, "black", font_size=15)
    for n, row in enumerate(rows):
        x, y, each = 20.0, 52 + 64 * n, 1000 / row["stages"]["all"]["images_per_s"]
        title = f"{row['backend']}, batches of {row['batch']}: {each:.2f} ms an image on one worker"
        pen.text(
            (x, y),
            f"{title}, {row['end_to_end']['images_per_s']:,.0f} images/s on all",
            "black",
            font_size=14,
        )
        for stage, colour in zip(STAGES, colours, strict=True):
            width = 800 / row["stages"][stage]["images_per_s"] / longest
            pen.rectangle((x, y + 22, x + width, y + 48), colour)
            x += width
    return picture
