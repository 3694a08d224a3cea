"""What a run has stored stays until its replacement is written."""

import errno
import os
import shutil
import signal
import subprocess
import sys
from contextlib import suppress

import pytest
from conftest import assert_whole, manifest
from films import film

from ccfftool import CcffError, write_run
from ccfftool.jobs.export import export
from ccfftool.runs.stores import view_reader


def stored(out):
    """Each face, with its embedding and its view's pixels."""
    read, faces = view_reader(out), manifest(out).dropna(subset="output")
    return [(r.source, r.embedding.tobytes(), read(r.output).tobytes()) for r in faces.itertuples()]


@pytest.fixture
def damaged(gallery, astronaut):
    path = film(gallery / "cut.mkv", [astronaut.rotate(n) for n in range(40)])
    os.truncate(path, path.stat().st_size // 3)
    return path


@pytest.mark.parametrize("tar", [False, True])
@pytest.mark.parametrize("fate", ["gone", "emptied", "a broken link", "a pipe", "the same"])
def test_an_input_that_cannot_do_better_keeps_its_faces(fate, tar, damaged, frontalizer, gallery):
    out = gallery / "out"
    assert write_run(frontalizer, gallery, out, tar=tar, video_out=True).errors == 1
    before = stored(out)
    assert len(before) > 6
    for path in (damaged, gallery / "a.jpg") if fate != "the same" else ():
        path.unlink()
        if fate == "emptied":
            path.touch()
        elif fate == "a broken link":
            path.symlink_to("nowhere")
        elif fate == "a pipe":
            os.mkfifo(path)
    for _ in range(2):
        write_run(frontalizer, gallery, out, tar=tar, video_out=True)
        assert stored(out) == before and (out / "clips/cut.mkv_track0.mp4").is_file()
        failed = manifest(out).query("status == 'error'").source.tolist()
        assert failed == (["a.jpg", "cut.mkv"] if fate == "emptied" else ["cut.mkv"])


def test_a_video_that_lost_one_view_keeps_the_rest_until_it_is_done_again(
    frontalizer, gallery, astronaut
):
    path, out = film(gallery / "a.mp4", [astronaut] * 6), gallery / "out"
    write_run(frontalizer, gallery, out)
    before = stored(out)
    (out / "faces/a.mp4/000005_0.jpg").unlink()

    def interrupt(*_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write_run(frontalizer, gallery, out, progress=interrupt)
    assert len(manifest(out)) == 10 and len(list((out / "faces/a.mp4").iterdir())) == 5
    write_run(frontalizer, gallery, out)
    assert stored(out) == before and path.exists() and not list(out.glob(".*.staging"))


@pytest.mark.parametrize("tar", [False, True])
def test_a_failure_at_any_step_leaves_the_old_face_or_the_new(
    tar, frontalizer, gallery, tmp_path, monkeypatch
):
    write_run(frontalizer, gallery, first := tmp_path / "first", tar=tar)
    old = stored(first)
    shutil.copy(gallery / "a.png", gallery / "a.jpg")
    write_run(frontalizer, gallery, tmp_path / "second", tar=tar)
    new, outcomes, left = stored(tmp_path / "second"), [], [0]

    def counted(real):
        def call(*arguments, **options):
            left[0] -= 1
            if left[0] < 0:
                raise OSError(errno.EIO, "gone")
            return real(*arguments, **options)

        return call

    while left[0] <= 0:
        out, left[0] = shutil.copytree(first, tmp_path / f"out{len(outcomes)}"), len(outcomes)
        with monkeypatch.context() as patch, suppress(CcffError):
            for name in ("replace", "rename", "unlink"):
                patch.setattr(os, name, counted(getattr(os, name)))
            write_run(frontalizer, gallery, out, tar=tar)
        assert export(out, out / "export", "csv") == 3  # this needs no photos
        outcomes.append([old, new].index(stored(out)))
        write_run(frontalizer, gallery, out, tar=tar)
        assert stored(out) == new and len(manifest(out) if tar else assert_whole(out)) == 4
    assert outcomes == sorted(outcomes) and set(outcomes) == {0, 1}


KILLED = """
import os, signal, sys
from ccfftool import Frontalizer, write_run
from ccfftool.media import clips

clips._pictures = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
write_run(Frontalizer(), *sys.argv[1:], video_out=True)
"""


def test_a_kill_while_a_clip_is_written_leaves_no_draft(frontalizer, astronaut, tmp_path):
    path, out = film(tmp_path / "a.mp4", [astronaut] * 3), tmp_path / "out"
    assert subprocess.run([sys.executable, "-c", KILLED, path, out]).returncode == -signal.SIGKILL
    assert list(out.rglob("*.mp4*.draft"))
    summary = write_run(frontalizer, path, out, video_out=True)
    assert (summary.ok, summary.no_face, summary.frames) == (1, 0, 0)
    assert len(assert_whole(out)) == 3 and os.listdir(out / "clips") == ["a.mp4_track0.mp4"]
