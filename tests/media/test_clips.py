"""Steady alignment, short tracks, and clips with sound."""

from fractions import Fraction

import av
import numpy as np
import pytest
from conftest import assert_whole
from films import film
from PIL import Image

from ccfftool import Frontalizer, Settings, write_run
from ccfftool.media.frames import End, Frame, Scan
from ccfftool.media.inputs import Item
from ccfftool.ops import geometry
from ccfftool.ops.detections import Detections
from ccfftool.ops.geometry import VIEW, VIEW_LANDMARKS
from ccfftool.runs import folder as runfolder
from ccfftool.stages.steady import steadied


def steady_affines(landmarks):
    items = []
    for n, points in enumerate(landmarks):
        box = np.r_[points.min(0) - 20, points.max(0) + 20][None]
        scan = Scan(None, None, Detections.of(boxes=box, scores=1, landmarks=points), None)
        items.append(Item("a", Frame(None, n, n / 25, 1, scan=scan)))
    *frames, _ = steadied([*items, Item("a", End("a", None))])
    return VIEW.affines(np.array([item.content.scan.steady[0] for item in frames]))


def test_an_opening_mouth_and_jitter_do_not_move_the_alignment():
    landmarks = VIEW_LANDMARKS + np.random.default_rng(0).normal(0, 0.3, (100, 1, 2))
    landmarks[:, 3:, 1] += 2 * np.sin(np.arange(100) / 2)[:, None]
    raw, steady = VIEW.affines(landmarks), steady_affines(landmarks)
    assert np.ptp(geometry.scale_of(raw)) > 0.1 and np.ptp(geometry.scale_of(steady)) < 0.02
    shakes = [abs(np.diff(affines @ [64, 54, 1], axis=0)).mean() for affines in (raw, steady)]
    assert shakes[1] < shakes[0] / 3


def test_a_slow_change_of_expression_or_a_turn_is_not_a_zoom():
    ramp = np.linspace(0, 1, 75)[:, None]
    smiling, turning = np.tile(VIEW_LANDMARKS, (2, 75, 1, 1))
    smiling[:, 3:, 1] -= 2.2 * ramp
    turning[..., 0] *= 1 - 0.3 * ramp
    for landmarks in smiling, turning:
        assert np.ptp(geometry.scale_of(steady_affines(landmarks))) < 0.012


def test_real_movement_is_followed_without_delay():
    steps = np.arange(100)[:, None, None]
    landmarks = (VIEW_LANDMARKS - 64) * (1 + steps / 200) + steps * [3, 0]
    errors = (steady_affines(landmarks) - VIEW.affines(landmarks)) @ [64, 72, 1]
    assert abs(errors[30:70]).max() < 0.1 and abs(errors).max() < 3


@pytest.fixture
def visits(astronaut, hopper, tmp_path):
    """Eileen stays for twelve frames, and Grace for three."""
    frames = [Image.new("RGB", (480, 240), "gray") for _ in range(12)]
    for n, frame in enumerate(frames):
        frame.paste(astronaut.resize((240, 210)).rotate(n % 3), (n, 10))
        if 2 <= n < 5:
            frame.paste(hopper.resize((180, 210)), (290, 10))
    return film(tmp_path / "a.mp4", frames)


@pytest.mark.parametrize("best", [False, True])
def test_short_tracks_are_left_out_even_across_a_stop(best, visits, tmp_path, monkeypatch):
    frontalizer = Frontalizer(Settings(min_track=8, best_per_track=best))
    frontalizer.pipeline.backend.limits = frontalizer.pipeline.backend.limits.scaled(1 / 16)
    assert write_run(frontalizer, visits, tmp_path / "whole").left_out == 3
    assert len(list(frontalizer.faces(visits))) == (1 if best else 12)

    def interrupt(_, result):
        if result.frame == 3:
            raise KeyboardInterrupt

    monkeypatch.setattr(runfolder, "PART_SECONDS", 0)
    with pytest.raises(KeyboardInterrupt):
        write_run(frontalizer, visits, tmp_path / "parts", progress=interrupt)
    assert write_run(frontalizer, visits, tmp_path / "parts").frames == 8
    whole, parts = (assert_whole(tmp_path / run) for run in ("whole", "parts"))
    assert set(parts.track) == {0} and whole.output.equals(parts.output)
    for name in whole.output:
        assert (tmp_path / "whole" / name).read_bytes() == (tmp_path / "parts" / name).read_bytes()


def test_a_video_whose_faces_are_all_left_out_is_done(visits, tmp_path):
    frontalizer = Frontalizer(Settings(min_track=20))
    assert write_run(frontalizer, visits, tmp_path / "out").left_out == 15
    assert assert_whole(tmp_path / "out").status.tolist() == ["left_out"]
    assert write_run(frontalizer, visits, tmp_path / "out").total == 0


@pytest.mark.parametrize(
    ("name", "codecs", "rate", "layout"),
    [
        ("a.mp4", ("libx264", "aac"), 44_100, "stereo"),
        ("a.mkv", ("libx264", "pcm_s16le"), 16_000, "mono"),
        ("a.ts", ("mpeg2video", "ac3"), 48_000, "5.1"),
    ],
)
def test_a_clips_sound_is_in_step(name, codecs, rate, layout, astronaut, tmp_path):
    """She is there from 3 s to 4 s, and there is a beep at 1 s and at 3.5 s."""
    with av.open(tmp_path / name, "w") as file:
        video, audio = (
            file.add_stream(codecs[0], 10),
            file.add_stream(codecs[1], rate, layout=layout),
        )
        coder = video.codec_context
        coder.width, coder.height, coder.bit_rate = 160, 140, 10**6
        for n in range(50):
            picture = astronaut.reduce(2) if 30 <= n < 40 else Image.new("RGB", (160, 140))
            file.mux(video.encode(av.VideoFrame.from_image(picture)))
            wave = np.sin(np.arange(rate // 10, dtype="f") * 6000 / rate) * (n in (10, 35)) / 2
            frame = av.AudioFrame.from_ndarray(wave[None], "fltp", "mono")
            frame.sample_rate, frame.pts, frame.time_base = rate, n * rate // 10, Fraction(1, rate)
            file.mux(audio.encode(frame))
        file.mux(video.encode(None) + audio.encode(None))
    frontalizer = Frontalizer(Settings(template="mouth", size=45))
    assert not write_run(frontalizer, tmp_path / name, tmp_path / "out", video_out=True).errors
    with av.open(tmp_path / f"out/clips/{name}_track0.mp4") as clip:
        assert clip.streams.video[0].frames == 10
        frames = list(clip.decode(audio=0))
    loud = np.flatnonzero(abs(np.concatenate([f.to_ndarray()[0] for f in frames])) > 0.1)
    times = frames[0].time + loud[[0, -1]] / 48_000
    assert times == pytest.approx([0.5, 0.6], abs=0.015)
    assert frames[-1].time == pytest.approx(1, abs=0.04)
