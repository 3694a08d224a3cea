"""Turns a video file into frames: upright, with square pixels, and with the stream's own times."""

import os
import threading
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from ..errors import PhotoError, cause_of
from ..ops.detections import Detections
from . import hdr
from .decoding import FORMATS, MAX_PIXELS
from .inputs import PHOTOS, VIDEOS, Item

# A playlist or script that poses as a video must not open other files, or the network.
_OPTIONS = {
    "format_whitelist": "mov,matroska,avi,gif,mpegts,mpeg,flv,asf,ogg",
    "protocol_whitelist": "none",
}
MISSING_SECONDS = 1.5  # a file that ends this long before its header says is cut short
_local = threading.local()


class Scan(NamedTuple):
    """What the detector made of a frame."""

    pixels: np.ndarray | None  # kept only if it has faces
    glimpse: np.ndarray | None
    faces: Detections
    error: str | None
    steady: np.ndarray | None = None  # (N, 5, 2): the landmarks to align them by


class Frame(NamedTuple):
    decoded: Any  # until it is scanned
    number: int
    time: float | None
    aspect: float  # a pixel's width over its height
    lead_in: bool = False  # it was done before, and only helps to steady those that follow
    scan: Scan | None = None

    @property
    def bytes(self) -> int:
        if self.scan is None:
            return 3 * self.decoded.width * self.decoded.height
        return 0 if self.scan.pixels is None else self.scan.pixels.nbytes

    def pixels(self) -> np.ndarray:
        import av

        frame = self.decoded
        is_hdr = frame.color_trc in (hdr.PQ, hdr.HLG)
        scaling = f"{max(1, round(frame.width * self.aspect))}:{frame.height}"
        layout = "rgb48le" if is_hdr else "rgb24"
        wanted = _described(frame), scaling, layout
        try:
            if getattr(_local, "made_for", None) != wanted:
                # A graph reuses its frames. `reformat`'s fragment glibc's heap, by 1 GB at 1080p.
                _local.graph = _graph(wanted[0], ("scale", scaling), ("format", layout))
            _local.made_for = None  # a graph that has failed is not used again
            _local.graph.push(frame)
            pixels, _local.made_for = _local.graph.pull().to_ndarray(), wanted
        except MemoryError:
            raise
        except av.FFmpegError as error:
            raise PhotoError("FFmpeg cannot convert the video's colour space to RGB") from error
        if is_hdr:
            colours = int(frame.color_trc), int(frame.color_primaries)
            pixels = hdr.tone_mapped(pixels, *colours, video=True)
        if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
            return pixels
        a, b, _, c, d = np.frombuffer(matrix, np.int32)[:5].tolist()  # x' = ax + cy, y' = bx + dy
        if abs(b) > abs(a):
            pixels, a, d = pixels.transpose(1, 0, 2), c, b
        return np.ascontiguousarray(pixels[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1])


def _described(frame: Any) -> str:
    return (
        f"video_size={frame.width}x{frame.height}:pix_fmt={frame.format.name}:time_base=1"
        f":colorspace={int(frame.colorspace)}:range={int(frame.color_range)}"
    )


def _graph(source: str, *filters: tuple[str, str]) -> Any:
    return filter_graph(("buffer", source), *filters, ("buffersink", None))


def filter_graph(*steps: tuple[str, str | None]) -> Any:
    """A chain of FFmpeg's filters, each a name and its options."""
    from av.filter import Graph

    graph = Graph()
    graph.threads = 1
    graph.link_nodes(*(graph.add(name, options) for name, options in steps)).configure()
    return graph


class _Deinterlacer:
    """The filter looks at the next frame, so an interlaced frame comes out one frame late."""

    def __init__(self) -> None:
        self._waiting: deque[Frame] = deque()
        self._source = ""
        self._graph: Any = None

    def push(self, frame: Frame) -> Iterator[Frame]:
        source = _described(frame.decoded) if frame.decoded.interlaced_frame else ""
        if source != self._source:
            yield from self.flush()
            self._source = source
            self._graph = source and _graph(source, ("bwdif", "mode=send_frame"))
        if not source:
            yield frame
            return
        self._graph.push(frame.decoded)
        self._waiting.append(frame)
        if len(self._waiting) > 1:
            yield self._waiting.popleft()._replace(decoded=self._graph.pull())

    def flush(self) -> Iterator[Frame]:
        if self._waiting:
            self._graph.push(None)
            yield self._waiting.popleft()._replace(decoded=self._graph.pull())


class End(NamedTuple):
    """Follows a video's last frame."""

    path: str
    error: str | None


def unrolled(
    items: Iterable[Item], every: int, starts: Mapping[str, int], lead_in: int = 0
) -> Generator[Item, None, None]:
    """The items, with each video replaced by its frames from `starts` on, and its End.

    That many sampled frames come before each start, marked as its `lead_in`.
    """
    for item in items:
        if not is_video(item):
            yield item
            continue
        start = starts.get(item.source, 0)
        try:
            for frame in _progressive(_frames(item.content)):
                if frame.number % every == 0 and frame.number >= start - lead_in * every:
                    yield item._replace(content=frame._replace(lead_in=frame.number < start))
            yield item._replace(content=End(item.content, None))
        except Exception as error:
            yield item._replace(content=End(item.content, cause_of(error)))


def in_video(item: Item) -> bool:
    return isinstance(item.content, Frame | End)


def seconds_of(frame: int, time: float | None) -> float:
    """A stream with no times is taken to have 25 frames a second."""
    return frame / 25 if time is None else time


def is_video(item: Item) -> bool:
    content = item.content
    if not isinstance(content, str) or content.lower().endswith(PHOTOS) or item.boxes is not None:
        return False
    with suppress(Exception), Image.open(content, formats=FORMATS) as image:  # see decoding.decode
        return image.format == "GIF" and getattr(image, "is_animated", False)
    return True


def _progressive(frames: Iterable[Frame]) -> Iterator[Frame]:
    deinterlacer = _Deinterlacer()
    try:
        for frame in frames:
            yield from deinterlacer.push(frame)
    except PhotoError:
        yield from deinterlacer.flush()
        raise
    yield from deinterlacer.flush()


@contextmanager
def opened(path: str) -> Iterator[Any]:
    import av

    with open(path, "rb") as file, av.open(file, "r", container_options=_OPTIONS) as container:
        yield container


def _frames(path: str) -> Iterator[Frame]:
    import av

    number, fault, reached = 0, None, 0.0
    try:
        with opened(path) as container:
            stream = container.streams.best("video")
            if not isinstance(stream, av.VideoStream):
                raise PhotoError("the file holds no video")
            if stream.codec_context is None:
                raise PhotoError(
                    "its video has no decoder: it is copy-protected, in a camera's raw format, "
                    "or cut short in its header"
                )
            aspect = float(stream.sample_aspect_ratio or 1)
            if (codec := stream.codec_context).width * codec.height * max(1, aspect) > MAX_PIXELS:
                raise PhotoError(
                    f"its frames are over the limit of {MAX_PIXELS // 10**6} megapixels"
                )
            codec.thread_type = "AUTO"
            for packet in container.demux():
                if (
                    stamp := packet.dts if packet.pts is None else packet.pts
                ) is not None and packet.time_base:
                    reached = max(
                        reached, float((stamp + (packet.duration or 0)) * packet.time_base)
                    )
                if packet.stream is not stream:
                    continue
                fault = fault or ("a frame is incomplete" if packet.is_corrupt else None)
                try:
                    frames = stream.decode(packet)
                except av.InvalidDataError as error:  # later frames may still decode
                    fault, frames = fault or error.strerror, []
                for frame in frames:
                    yield Frame(frame, number, frame.time, aspect)
                    number += 1
            promised = (container.duration or 0) / av.time_base
            if (
                container.format.name == "avi" and stream.time_base
            ):  # its duration is only what is left
                promised = float(stream.frames * stream.time_base)
            if reached < promised - MISSING_SECONDS:
                fault = f"it ends at {reached:.1f} s of {promised:.1f} s"
    except MemoryError:
        raise
    except av.FFmpegError as error:
        if not number and (extension := os.path.splitext(path)[1].lower()) not in (*VIDEOS, ""):
            raise PhotoError(f"{extension} files are not supported") from error
        if not number:
            raise PhotoError(
                f"the file is damaged, or is not a supported video: {error.strerror}"
            ) from error
        fault = error.strerror
    except OSError as error:
        raise PhotoError(f"cannot read the file: {error.strerror}") from error
    if fault or not number:
        raise PhotoError(
            f"the video is truncated or damaged, and gave {number:,} frames: "
            + (fault or "it is empty")
        )
