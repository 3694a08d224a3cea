import shutil
import socket
from dataclasses import replace

import av
import numpy as np
import pytest
from conftest import EXAMPLES, as_hdr, assert_whole, cli, manifest
from films import CODECS, film
from PIL import Image

from ccfftool import Frontalizer, Result, Settings, write_run
from ccfftool.media import hdr
from ccfftool.media.frames import unrolled
from ccfftool.media.inputs import Item
from ccfftool.runs import folder as runfolder
from ccfftool.stages.track import Tracker, glimpse_of


@pytest.fixture(scope="module")
def scene(astronaut, hopper):
    """No one; Eileen walks in; Grace joins her; no one for two seconds; Eileen again."""
    frames = [Image.new("RGB", (480, 240), "gray") for _ in range(44)]
    for n in (*range(2, 20), *range(40, 44)):
        frames[n].paste(astronaut.resize((240, 210)), (2 * (n % 40), 10))
    for n in range(10, 20):
        frames[n].paste(hopper.resize((180, 210)), (290, 10))
    return frames


TRACKS = {0: list(range(2, 20)), 1: list(range(10, 20)), 2: list(range(40, 44))}


def tracks_of(rows):
    return {track: sorted(own.frame) for track, own in rows.groupby("track")}


@pytest.mark.parametrize("kind", [*CODECS, "gif"])
def test_each_format_gives_tracks_and_times(kind, scene, frontalizer, tmp_path):
    path = tmp_path / f"a.{kind}"
    if kind == "gif":  # Pillow merges frames that are the same
        marked = [
            Image.eval(frame, lambda value, n=n: value + n % 2) for n, frame in enumerate(scene)
        ]
        marked[0].save(path, save_all=True, append_images=marked[1:], duration=100)
    else:
        film(path, scene)
    summary = write_run(frontalizer, path, tmp_path / "out")
    rows = assert_whole(tmp_path / "out")
    assert tracks_of(rows) == TRACKS and (summary.frames, summary.ok, summary.faces) == (44, 1, 32)
    np.testing.assert_allclose(rows.time - rows.time[0], (rows.frame - 2) / 10, atol=1e-3)
    assert rows.time[0] == pytest.approx(0.2) or kind in ("mts", "m2ts", "ts", "mpg", "flv")
    assert f"faces/a.{kind}/000010_1.jpg" in set(rows.output)


@pytest.mark.parametrize(("turn", "aspect"), [(0, 1), (90, 1), (-90, 1), (180, 1), (0, 2), (90, 2)])
def test_frames_are_upright_with_square_pixels(
    turn, aspect, astronaut, clean, frontalizer, tmp_path
):
    stored = astronaut.rotate(-turn, expand=True)
    stored = stored.resize((stored.width // aspect, stored.height))
    (face,) = frontalizer.faces(film(tmp_path / "a.mp4", [stored], turn=turn, aspect=aspect))
    assert abs(face.landmarks - clean.landmarks).max() < 3
    assert abs(face.view.mean((0, 1)) - clean.view.mean((0, 1))).max() < 4


def test_times_are_the_streams_own(astronaut, tmp_path):
    times = [5, 5.04, 5.5, 5.54, 7]
    path = film(tmp_path / "a.mkv", [astronaut] * 5, times)
    results = list(Frontalizer(Settings(every=2)).results(path))
    assert [(r.frame, r.time, r.faces[0].track) for r in results] == [
        (0, 5, 0),
        (2, 5.5, 0),
        (4, 7, 0),
    ]


def test_a_cut_to_another_person_starts_a_track(astronaut, hopper, frontalizer, tmp_path):
    path = film(
        tmp_path / "a.mp4",
        [astronaut] * 2 + [hopper.resize((290, 280)).crop((0, 30, 320, 310))] * 2,
    )
    assert [face.track for face in frontalizer.faces([path, path])] == [0, 0, 1, 1] * 2


@pytest.mark.parametrize(("cut", "cosine", "tracks"), [(0, 0.4, 1), (1, 0.4, 2), (1, 0.8, 1)])
def test_a_cut_ends_a_track_unless_the_face_is_clearly_the_same(
    cut, cosine, tracks, clean, astronaut
):
    shots = [np.asarray(astronaut), np.asarray(astronaut.rotate(180 if cut else 1))]
    tracker = Tracker()
    for frame, vector in enumerate([[1, 0], [cosine, (1 - cosine**2) ** 0.5]]):
        face = replace(clean, embedding=np.array(vector, "f"))
        result = Result("a", (face,), frame=frame, glimpse=glimpse_of(shots[frame]))
        tracker = Tracker.restored(tracker.after(result, Settings())[0].stored())
    assert tracker.begun == tracks


def frames_of(path):
    *frames, end = (item.content for item in unrolled([Item("a", str(path))], 1, {}))
    assert end.error is None
    return frames


@pytest.mark.parametrize(("transfer", "name"), [(hdr.PQ, "smpte2084"), (hdr.HLG, "arib-std-b67")])
def test_hdr_video_looks_like_ordinary_video(transfer, name, astronaut, tmp_path):
    stored = Image.fromarray(as_hdr(np.asarray(astronaut), transfer, gamma=2.4))
    coding = {"x264-params": f"transfer={name}:colorprim=bt2020"}
    (frame,) = frames_of(film(tmp_path / "a.mov", [stored], coding=coding, pixels="yuv420p10le"))
    skin = np.s_[110:150, 115:175]
    error = frame.pixels()[skin].mean((0, 1)) - np.asarray(astronaut)[skin].mean((0, 1))
    assert abs(error).max() < 3


def test_interlaced_video_is_not_combed(astronaut, tmp_path):
    fields = [np.roll(astronaut, 6 * n, 1) for n in range(8)]
    odd = (np.arange(astronaut.height) % 2 == 1)[:, None, None]
    woven = [Image.fromarray(np.where(odd, fields[n + 1], fields[n])) for n in range(0, 8, 2)]
    frames = frames_of(film(tmp_path / "a.mts", woven, coding={"x264-params": "tff=1"}))
    np.testing.assert_allclose(np.diff([frame.time for frame in frames]), [0.1] * 3)
    for frame, combed in zip(frames, woven, strict=True):
        ours, plain = (
            abs(np.diff(np.array(x, int), axis=0)).mean() for x in (frame.pixels(), combed)
        )
        assert ours < 0.5 * plain


def test_the_best_of_a_track_is_its_frontal_view(frontalizer, tmp_path):
    turned = Image.open(EXAMPLES / "astronaut_turned.jpg")
    front = Image.open(EXAMPLES / "astronaut.jpg").crop((80, 0, 80 + turned.width, turned.height))
    path = film(tmp_path / "a.mp4", [turned, turned, front, turned])
    (best,) = Frontalizer(Settings(best_per_track=True)).faces(path)
    every = list(frontalizer.faces(path))
    assert best.frame == 2 and np.linalg.norm(best.embedding) == pytest.approx(1)
    assert best.embedding @ every[0].embedding > every[2].embedding @ every[0].embedding + 0.01


@pytest.mark.parametrize("kind", ["mp4", "mkv", "avi"])
def test_a_damaged_tail_keeps_what_came_before(kind, scene, frontalizer, tmp_path):
    path = film(
        tmp_path / f"a.{kind}",
        scene[2:20] * 3,
        options={"movflags": "faststart"} if kind == "mp4" else {},
    )
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    for _ in range(2):
        assert write_run(frontalizer, path, tmp_path / "out").errors == 1
        rows = assert_whole(tmp_path / "out")
        assert 10 < rows.frame.max() < 40 and "truncated or damaged" in rows.error.dropna().item()


def test_files_that_are_not_what_they_are_named(scene, gallery, frontalizer, tmp_path):
    film(gallery / "empty scene.mp4", scene[:2])
    shutil.copy(gallery / "a.jpg", gallery / "photo.gif")
    (gallery / "text.mov").write_text("hello")
    (gallery / "concat.avi").write_text("ffconcat version 1.0\nfile 'a.jpg'\n")
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"http://127.0.0.1:{server.getsockname()[1]}/a.ts"
        (gallery / "list.mp4").write_text(
            f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{address}\n#EXT-X-ENDLIST\n"
        )
        write_run(frontalizer, gallery, tmp_path / "out")
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
    rows = assert_whole(tmp_path / "out").set_index("source")
    assert rows.status["empty scene.mp4"] == "no_face" and rows.status["photo.gif"] == "ok"
    assert (
        set(rows.status[["text.mov", "concat.avi", "list.mp4"]]) == {"error"}
        and rows.frame.isna().all()
    )
    assert write_run(frontalizer, gallery, tmp_path / "out").total == 3


def test_an_unsupported_colour_space_costs_only_its_video(frontalizer, gallery, tmp_path):
    with av.open(gallery / "odd.mp4", "w") as file:
        stream = file.add_stream("libx264", 25, {"x264-params": "colormatrix=YCgCo"})
        file.mux(stream.encode(av.VideoFrame(640, 480, "yuv420p")) + stream.encode(None))
    summary = write_run(frontalizer, gallery, tmp_path / "out")
    assert (summary.faces, summary.errors) == (3, 1)
    assert "colour space" in assert_whole(tmp_path / "out").set_index("source").error["odd.mp4"]


@pytest.mark.parametrize("best", [False, True])
@pytest.mark.parametrize("stop", [1, 15, 30, 43])
def test_a_stopped_run_resumes_inside_a_video(stop, best, scene, tmp_path, monkeypatch):
    frontalizer, path = Frontalizer(Settings(best_per_track=best)), film(tmp_path / "a.mp4", scene)
    frontalizer.pipeline.backend.limits = frontalizer.pipeline.backend.limits.scaled(1 / 16)
    write_run(frontalizer, path, tmp_path / "whole", video_out=not best)

    def interrupt(_, result):
        if result.frame == stop:
            raise KeyboardInterrupt

    monkeypatch.setattr(runfolder, "PART_ROWS", 5)
    with pytest.raises(KeyboardInterrupt):
        write_run(frontalizer, path, tmp_path / "parts", video_out=not best, progress=interrupt)
    assert (
        40 - stop
        <= write_run(frontalizer, path, tmp_path / "parts", video_out=not best).frames
        < 44 - stop
    )
    whole, parts = (assert_whole(tmp_path / run) for run in ("whole", "parts"))
    assert whole[["output", "track"]].equals(parts[["output", "track"]]) and len(whole) == (
        3 if best else 32
    )
    np.testing.assert_allclose(np.stack(whole.embedding), np.stack(parts.embedding), atol=1e-5)
    for track, frames in TRACKS.items() if not best else ():
        with av.open(tmp_path / f"parts/clips/a.mp4_track{track}.mp4") as clip:
            assert [frame.time for frame in clip.decode()] == pytest.approx(
                np.arange(len(frames)) / 10
            )
    assert write_run(frontalizer, path, tmp_path / "parts", video_out=not best).total == 0


def test_a_changed_video_loses_its_old_views_and_clips(scene, tmp_path):
    job = ["frontalize", tmp_path, "--out", tmp_path / "out", "--video-out", "--every", "2"]
    for frames, tracks in (scene, 3), (scene[:8], 1):
        film(tmp_path / "a.mp4", frames)
        assert "of 1 video" in cli(*job).stderr
        assert (
            manifest(tmp_path / "out").track.nunique()
            == len(list((tmp_path / "out/clips").iterdir()))
            == tracks
        )
    assert assert_whole(tmp_path / "out").frame.tolist() == [2, 4, 6]
    assert cli(*job, "--best-per-track").returncode == 2


def test_tags_that_are_not_utf8_do_no_harm(scene, frontalizer, tmp_path):
    path = film(tmp_path / "a.avi", scene[2:6])
    path.write_bytes(path.read_bytes().replace(b"Lavf", b"Caf\xe9"))
    assert b"Caf\xe9" in path.read_bytes()
    assert [len(result.faces) for result in frontalizer.results(path)] == [1] * 4
