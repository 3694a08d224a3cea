"""Turns a video file into frames: upright, with square pixels, and with the stream's own times."""

import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from ..decoding import FORMATS, MAX_PIXELS
from ..errors import PhotoError
from ..inputs import PHOTOS, Item

# A playlist or script that poses as a video must not open other files, or the network.
_OPTIONS = {
    "format_whitelist": "mov,matroska,avi,gif,mpegts,mpeg,flv,asf,ogg",
    "protocol_whitelist": "none",
}
MISSING_SECONDS = 1.5  # a file that ends this long before its header says is cut short
_local = threading.local()


class Frame(NamedTuple):
    decoded: Any
    number: int
    time: float | None
    aspect: float  # a pixel's width over its height

    def pixels(self) -> np.ndarray:
        frame = self.decoded
        source = (
            f"video_size={frame.width}x{frame.height}:pix_fmt={frame.format.name}:time_base=1"
            f":colorspace={int(frame.colorspace)}:range={int(frame.color_range)}"
        )
        wanted = source, f"{max(1, round(frame.width * self.aspect))}:{frame.height}"
        if getattr(_local, "made_for", None) != wanted:
            _local.graph, _local.made_for = _to_rgb(*wanted), wanted
        _local.graph.push(frame)
        pixels = _local.graph.pull().to_ndarray()
        if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
            return pixels
        a, b, _, c, d = np.frombuffer(matrix, np.int32)[:5].tolist()  # x' = ax + cy, y' = bx + dy
        if abs(b) > abs(a):
            pixels, a, d = pixels.transpose(1, 0, 2), c, b
        return np.ascontiguousarray(pixels[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1])


def _to_rgb(source: str, size: str) -> Any:
    """A filter graph reuses its frames. `reformat`'s fragment glibc's heap, by 1 GB at 1080p."""
    from av.filter import Graph

    graph = Graph()
    graph.threads = 1
    steps = ("buffer", source), ("scale", size), ("format", "rgb24"), ("buffersink", None)
    graph.link_nodes(*(graph.add(name, options) for name, options in steps)).configure()
    return graph


class End(NamedTuple):
    """Follows a video's last frame."""

    error: str | None


def unrolled(items: Iterable[Item], every: int, starts: Mapping[str, int]) -> Iterator[Item]:
    """The items, with each video replaced by its frames from `starts` on, and its End."""
    for item in items:
        if not _is_video(item.content):
            yield item
            continue
        try:
            for frame in _frames(item.content):
                if frame.number % every == 0 and frame.number >= starts.get(item.source, 0):
                    yield item._replace(content=frame)
            yield item._replace(content=End(None))
        except PhotoError as error:
            yield item._replace(content=End(str(error)))


def _is_video(content: object) -> bool:
    if not isinstance(content, str) or content.lower().endswith(PHOTOS):
        return False
    with suppress(Exception), Image.open(content, formats=FORMATS) as image:  # see decoding.decode
        return image.format == "GIF" and getattr(image, "is_animated", False)
    return True


def _check_colours(frame: Frame) -> None:
    """Here a failure costs only this video. In a worker it would stop the job."""
    import av

    try:
        frame.pixels()
    except av.FFmpegError as error:
        raise PhotoError("FFmpeg cannot convert the video's colour space to RGB") from error


def _frames(path: str) -> Iterator[Frame]:
    import av

    number, fault, reached, colours = 0, None, 0.0, None
    try:
        with (
            open(path, "rb") as file,
            av.open(file, "r", container_options=_OPTIONS) as container,
        ):
            if (stream := container.streams.best("video")) is None or not isinstance(
                stream, av.VideoStream
            ):
                raise PhotoError("the file holds no video")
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
                    shown = Frame(frame, number, frame.time, aspect)
                    if frame.colorspace != colours:
                        _check_colours(shown)
                        colours = frame.colorspace
                    yield shown
                    number += 1
            promised = (container.duration or 0) / av.time_base
            if (
                container.format.name == "avi" and stream.time_base
            ):  # its duration is only what is left
                promised = float(stream.frames * stream.time_base)
            if reached < promised - MISSING_SECONDS:
                fault = f"it ends at {reached:.1f} s of {promised:.1f} s"
    except av.FFmpegError as error:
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
