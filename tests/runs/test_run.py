"""The run folder: what it holds, how it resumes, and what it refuses."""

import errno
import json
import os
import shutil

import numpy as np
import pytest
from conftest import assert_whole, manifest
from PIL import Image

from ccfftool import CcffError, Frontalizer, Settings, write_run
from ccfftool.runs import folder as runfolder


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def test_the_manifest_and_views(frontalizer, gallery, out):
    summary = write_run(frontalizer, gallery, out)
    rows = assert_whole(out)
    assert (summary.ok, summary.no_face, summary.errors, summary.faces) == (3, 1, 0, 3)
    assert rows.source.tolist() == ["a.jpg", "a.png", "sky.jpg", "trip/b.jpg"]
    assert rows.status.tolist() == ["ok", "ok", "no_face", "ok"]
    assert rows.output[3] == "faces/trip/b.jpg_0.jpg"
    (face,) = frontalizer.faces(gallery / "a.jpg")
    assert rows.embedding[0].dtype == np.float32 and rows.embedding[0] @ face.embedding > 0.999
    np.testing.assert_allclose(np.stack(rows.landmarks[0]), face.landmarks, atol=0.3)
    assert abs(face.view.astype(int) - Image.open(out / rows.output[0])).mean() < 3


@pytest.mark.parametrize("format", ["jpg", "png"])
def test_views_are_tagged_and_carry_no_exif(format, frontalizer, astronaut, tmp_path, out):
    exif = Image.Exif()
    exif[315] = "secret artist"
    astronaut.save(tmp_path / "a.jpg", exif=exif, comment="secret note")
    write_run(frontalizer, tmp_path / "a.jpg", out, format=format)
    path = out / f"faces/a.jpg_0.{format}"
    assert b"secret" not in path.read_bytes() and not Image.open(path).getexif()
    assert b"TrainedAlgorithmicMedia" in Image.open(path).info["xmp"]


def test_odd_names(frontalizer, gallery, out):
    for name in ("é" * 125 + ".jpg", os.fsdecode(b"caf\xe9.jpg"), "李 =a\nb.JPG"):
        shutil.copy(gallery / "a.jpg", gallery / name)
    assert write_run(frontalizer, gallery, out).ok == 6
    assert {"caf\\xe9.jpg", "李 =a\nb.JPG"} < set(assert_whole(out).source)
    assert write_run(frontalizer, gallery, out).total == 0


def test_several_inputs_are_led_by_their_names(frontalizer, gallery, tmp_path, out):
    other = shutil.copytree(gallery / "trip", tmp_path / "other/trip")
    write_run(frontalizer, [gallery / "a.jpg", other, other / "b.jpg"], out)
    assert manifest(out).source.tolist() == ["a.jpg", "trip/b.jpg"]
    assert write_run(frontalizer, [gallery / "a.jpg", gallery / "a.png", other], out).total == 1
    write_run(frontalizer, [gallery / "trip", other], tmp_path / "twins")
    assert manifest(tmp_path / "twins").source.tolist() == [
        "gallery/trip/b.jpg",
        "other/trip/b.jpg",
    ]
    with pytest.raises(CcffError, match="holds a run made with the input"):
        write_run(frontalizer, [gallery / "a.jpg", gallery / "trip"], out)


def test_resuming_takes_new_changed_and_failed_inputs_only(frontalizer, gallery, out, hopper):
    (gallery / "empty.jpg").touch()
    (gallery / "text.jpg").write_text("hello")
    (gallery / "link.jpg").symlink_to("nowhere")
    assert write_run(frontalizer, gallery, out).errors == 3
    causes = manifest(out).set_index("source").error
    assert "empty" in causes["empty.jpg"] and "No such file" in causes["link.jpg"]

    (gallery / "link.jpg").unlink()
    (gallery / "trip/b.jpg").unlink()
    hopper.save(gallery / "empty.jpg")
    hopper.save(gallery / "new.jpg")
    shutil.copy(gallery / "sky.jpg", gallery / "a.jpg")
    seen = []
    write_run(frontalizer, gallery, out, progress=lambda _, result: seen.append(result.source))
    assert seen == ["a.jpg", "empty.jpg", "new.jpg", "text.jpg"]
    assert dict(assert_whole(out)[["source", "status"]].values) == {
        "a.jpg": "no_face",
        "a.png": "ok",
        "empty.jpg": "ok",
        "new.jpg": "ok",
        "sky.jpg": "no_face",
        "text.jpg": "error",
        "trip/b.jpg": "ok",
    }


def test_an_input_out_of_reach_keeps_its_faces(frontalizer, gallery, out):
    write_run(frontalizer, gallery, out)
    (gallery / "a.jpg").unlink()
    (gallery / "a.jpg").symlink_to("unmounted")
    write_run(frontalizer, gallery, out)
    assert assert_whole(out).status[0] == "ok"


def test_a_lost_view_is_made_again(frontalizer, gallery, out):
    write_run(frontalizer, gallery, out)
    shutil.rmtree(out / "faces/trip")
    assert write_run(frontalizer, gallery, out).total == 1
    assert len(assert_whole(out)) == 4


def test_a_lost_manifest_is_made_again(frontalizer, gallery, out):
    write_run(frontalizer, gallery, out)
    shutil.rmtree(out / "manifest")
    assert write_run(frontalizer, gallery, out).ok == 3
    assert len(assert_whole(out)) == 4


def test_a_run_moves_with_its_photos(frontalizer, gallery, tmp_path):
    write_run(frontalizer, gallery, gallery / "out")
    moved = gallery.rename(tmp_path / "moved")
    assert write_run(frontalizer, moved, moved / "out").total == 0


@pytest.mark.parametrize("fails_at", range(1, 6))
def test_a_failure_at_any_rename_resumes(fails_at, frontalizer, gallery, out, monkeypatch):
    calls, replace = [], os.replace

    def full_disk(source, target):
        calls.append(target)
        if len(calls) >= fails_at:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return replace(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", full_disk)
        patch.setattr(runfolder, "PART_ROWS", 1)
        with pytest.raises(CcffError, match="No space left"):
            write_run(frontalizer, gallery, out)
    shutil.copy(gallery / "sky.jpg", gallery / "a.png")  # its view may already be written
    write_run(frontalizer, gallery, out)
    assert assert_whole(out).status.tolist() == ["ok", "no_face", "no_face", "ok"]


def test_changes_are_refused(frontalizer, gallery, tmp_path, out):
    write_run(frontalizer, gallery, out)
    before = {path: path.read_bytes() for path in out.rglob("*.*") if path.is_file()}
    other = shutil.copytree(frontalizer.models["embedder"].graph.parent, tmp_path / "embedder")
    assert write_run(Frontalizer(Settings(embedder=other)), gallery, out).total == 0
    (other / "card.json").write_text((other / "card.json").read_text().replace("127.5", "120"))
    for cause, job in {
        "faces = all": lambda: write_run(Frontalizer(Settings("largest")), gallery, out),
        "format = jpg": lambda: write_run(frontalizer, gallery, out, format="png"),
        "another embedder": lambda: write_run(Frontalizer(Settings(embedder=other)), gallery, out),
        "the input .*gallery": lambda: write_run(frontalizer, gallery / "trip", out),
    }.items():
        with pytest.raises(CcffError, match=cause):
            job()
    assert before == {path: path.read_bytes() for path in out.rglob("*.*") if path.is_file()}


@pytest.mark.parametrize("name", ["run.json", "faces/mine.jpg", "manifest/mine.parquet"])
def test_someone_elses_folder_is_refused(name, frontalizer, gallery, out):
    (out / name).parent.mkdir(parents=True)
    (out / name).write_text("{}")
    with pytest.raises(CcffError, match="not part of a ccfftool run"):
        write_run(frontalizer, gallery, out)
    assert (out / name).read_text() == "{}"


def test_a_users_file_is_never_replaced(frontalizer, gallery, out):
    write_run(frontalizer, gallery, out)
    mine = [out / "faces/a.jpg_0.jpg", out / "faces/new.jpg_0.jpg", out / "faces/more"]
    for path in mine:
        path.write_text("mine")
    shutil.copy(out / "faces/a.png_0.jpg", copy := out / "faces/my copy.jpg")
    shutil.copytree(gallery / "trip", gallery / "more")
    for name in ("a.jpg", "new.jpg"):
        shutil.copy(gallery / "a.png", gallery / name)
    for _ in range(2):
        assert write_run(frontalizer, gallery, out).errors == 3
        assert [path.read_text() for path in mine] == ["mine"] * 3 and copy.exists()


@pytest.mark.parametrize("inside", ["", "frontal"])
def test_output_is_never_input(inside, frontalizer, gallery):
    out = gallery / inside
    write_run(frontalizer, gallery, out)
    (gallery / "link.jpg").symlink_to(out / "faces/a.jpg_0.jpg")
    assert write_run(frontalizer, gallery, out).total == 0
    assert write_run(frontalizer, gallery, gallery / "second").total == 4
    with pytest.raises(CcffError, match="where this run puts its views"):
        write_run(frontalizer, out / "faces", out)


def test_a_missing_or_empty_input_leaves_nothing(frontalizer, tmp_path, out):
    for cause, path in (("no such file or folder", tmp_path / "none"), ("no photos in", tmp_path)):
        with pytest.raises(CcffError, match=cause):
            write_run(frontalizer, path, out)
    assert not out.exists()


def test_masks_follow_their_views(gallery):
    masked, out = Frontalizer(Settings(size=256, masks=True)), gallery / "out"
    write_run(masked, gallery, out)
    (out / "masks/trip/b.jpg_0.png").unlink()
    shutil.copy(gallery / "sky.jpg", gallery / "a.jpg")
    assert write_run(masked, gallery, out).total == 2
    assert sorted(path.name for path in out.glob("masks/**/*.png")) == [
        "a.png_0.png",
        "b.jpg_0.png",
    ]
    assert (
        Image.open(out / "masks/a.png_0.png").size
        == Image.open(out / "faces/a.png_0.jpg").size
        == (256, 256)
    )


def test_a_killed_run_whose_record_lacks_size_and_masks_resumes(frontalizer, gallery, out):
    write_run(frontalizer, gallery, out)
    record = json.loads((out / "run.json").read_text())
    record["settings"] = {"faces": "all", "min_face": None, "format": "jpg"}
    (out / "run.json").write_text(json.dumps(record))
    (out / "faces/.ccfftool.draft").write_text("half a view")
    assert write_run(frontalizer, gallery, out).total == 0
    assert len(assert_whole(out)) == 4
