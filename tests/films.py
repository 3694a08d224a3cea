"""Makes small videos."""

from fractions import Fraction

import av

CODECS = {"mp4": "libx264", "mov": "libx264", "mkv": "libx264", "webm": "libvpx", "avi": "mpeg4"}
CODECS |= {"mts": "libx264", "m2ts": "libx264", "ts": "mpeg2video", "mpg": "mpeg2video"}
CODECS |= {"wmv": "wmv2", "3gp": "mpeg4", "flv": "flv"}


def film(path, frames, times=None, turn=0, aspect=1, options=None, coding=None, pixels="yuv420p"):
    """At 10 frames a second, unless `times` are given."""
    with av.open(path, "w", container_options=options or {}) as container:
        stream = container.add_stream(CODECS[path.suffix[1:]], 10, {"g": "5"} | (coding or {}))
        stream.codec_context.width, stream.codec_context.height = frames[0].size
        stream.codec_context.bit_rate, stream.codec_context.pix_fmt = 2_000_000, pixels
        stream.codec_context.sample_aspect_ratio = Fraction(aspect)
        if times:
            stream.time_base = stream.codec_context.time_base = Fraction(1, 1000)
        if turn:
            stream.set_display_rotation(turn)
        for n, image in enumerate(frames):
            frame = av.VideoFrame.from_image(image)
            frame.pts = round(times[n] * 1000) if times else n
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return path
