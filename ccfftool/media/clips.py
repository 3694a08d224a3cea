"""A track's views as an MP4 clip, with its stretch of the source's sound."""

import heapq
from collections.abc import Iterable, Iterator
from contextlib import suppress
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import numpy as np

from .frames import filter_graph, opened
from .views import TAG

RATE, LAYOUT = 48_000, "stereo"
SEEK_SECONDS = 2  # before the stretch: some formats seek loosely, and codecs need a run-up


def write(
    path: Path, source: str, times: list[float], views: Iterable[np.ndarray], side: int
) -> None:
    """Each view is shown at its own time in the source, counted from the first."""
    gap = float(np.median(np.diff(times))) if len(times) > 1 else 0
    gap = gap if gap > 0 else 1 / 25
    with opened(source) as original, path.open("wb") as file, av.open(file, "w", "mp4") as clip:
        clip.metadata["comment"] = f"Synthetic or cropped views of a face. {TAG}"
        rate = Fraction(1 / gap).limit_denominator(1001)
        video = clip.add_stream("libx264", rate, {"crf": "18", "bf": "0"})
        codec = video.codec_context
        codec.width = codec.height = side + side % 2  # H.264 needs it even
        codec.pix_fmt = "yuv420p"
        video.time_base = codec.time_base = Fraction(1, 1000)
        streams: list[Iterator[tuple[Any, Any]]] = [((video, f) for f in _pictures(times, views))]
        encoders: list[Any] = [video]
        heard = original.streams.best("audio")
        if heard is not None and heard.codec_context is not None:
            audio = clip.add_stream("aac", RATE, layout=LAYOUT)
            encoders.append(audio)
            sound = _sound(original, heard, times[0], times[-1] + gap)
            streams.append((audio, frame) for frame in sound)
        for stream, frame in heapq.merge(*streams, key=lambda pair: pair[1].time):
            clip.mux(stream.encode(frame))
        for stream in encoders:
            clip.mux(stream.encode(None))


def _pictures(times: list[float], views: Iterable[np.ndarray]) -> Iterator[av.VideoFrame]:
    shown = -1
    for time, view in zip(times, views, strict=True):
        frame = av.VideoFrame.from_ndarray(view, "rgb24")
        frame.pts = shown = max(shown + 1, round((time - times[0]) * 1000))
        frame.time_base = Fraction(1, 1000)
        yield frame


def _sound(original: Any, stream: Any, start: float, end: float) -> Iterator[av.AudioFrame]:
    """From `start` to `end`, timed from 0. Gaps in it are filled with silence."""
    graph, made_for = None, None
    for frame in _decoded(original, stream, start, end):
        described = (
            f"sample_rate={frame.sample_rate}:sample_fmt={frame.format.name}"
            f":channel_layout={frame.layout.name}:time_base={frame.time_base}"
        )
        if described != made_for:  # a broadcast may change from stereo to surround
            yield from _drained(graph, ended=True)
            first = "" if graph else ":first_pts=0"
            made_for, graph = described, filter_graph(
                ("abuffer", described),
                ("atrim", f"start={start:.6f}:end={end:.6f}"),
                ("asetpts", f"PTS-({start:.6f})/TB"),
                ("aresample", f"{RATE}:async=1:min_hard_comp=0.02{first}"),
                ("aformat", f"sample_fmts=fltp:channel_layouts={LAYOUT}"),
                ("abuffersink", None),
            )  # fmt: skip
        assert graph
        with suppress(av.EOFError):  # it has all that it wants
            graph.push(frame)
        yield from _drained(graph)
    yield from _drained(graph, ended=True)


def _decoded(original: Any, stream: Any, start: float, end: float) -> Iterator[Any]:
    if start - SEEK_SECONDS > (original.start_time or 0) / av.time_base:
        original.seek(int((start - SEEK_SECONDS) * av.time_base))
    with suppress(av.InvalidDataError):  # the video's own row tells of a damaged file
        for packet in original.demux(stream):
            with suppress(av.InvalidDataError):
                for frame in packet.decode():
                    if frame.time is not None and frame.time >= end:
                        return
                    if frame.time is not None:
                        yield frame


def _drained(graph: Any, ended: bool = False) -> Iterator[av.AudioFrame]:
    if graph and ended:
        with suppress(av.EOFError):
            graph.push(None)
    with suppress(av.BlockingIOError, av.EOFError):
        while graph:
            yield graph.pull()
