"""Run folders that 0.2.0 wrote, of two photos, a video, a blank photo and an empty file."""

import json
import shutil
import tarfile

import numpy as np
import pytest
from conftest import ROOT, cli, manifest

from ccfftool import CcffError, Frontalizer, search, write_run
from ccfftool.jobs.export import export
from ccfftool.jobs.upgrade import settings_for, upgrade
from ccfftool.runs.stores import view_reader

STORED = ROOT / "tests/data/runs-0.2.0"


@pytest.fixture(params=["loose", "tar"])
def run(request, tmp_path):
    shutil.copytree(STORED / "photos", tmp_path / "photos")
    return shutil.copytree(STORED / request.param, tmp_path / request.param)


def upgraded(run, progress=lambda *_: None):
    return upgrade(Frontalizer(settings_for(run, {})), run, progress)


def resumed(run, out=None):
    frontalizer = Frontalizer(settings_for(run, {}))
    options = {"tar": run.name == "tar", "video_out": True}
    return write_run(frontalizer, run.parent / "photos", out or run, **options)


def views(run):
    return [view_reader(run)(output).tobytes() for output in manifest(run).output.dropna()]


def test_an_old_run_exports_and_is_told_to_upgrade(run):
    before = {path: path.read_bytes() for path in run.rglob("*.*") if path.is_file()}
    assert export(run, run.parent / "export", "csv") == 5
    stored = np.stack(manifest(run).embedding.dropna())
    np.testing.assert_array_equal(np.load(run.parent / "export/embeddings.npy"), stored)
    for job in (resumed, lambda run: search(run, STORED / "photos/grace.jpg")):
        with pytest.raises(CcffError, match=f"ccfftool upgrade {run}"):
            job(run)
    assert all(path.read_bytes() == content for path, content in before.items())


def test_an_upgraded_run_is_as_a_new_one(run):
    done = cli("upgrade", run)
    assert "5 faces from 4 photos and 3 frames of 1 video" in done.stderr
    resumed(run, new := run.with_name("new"))
    ours, theirs = manifest(run), manifest(new)
    same = ["source", "status", "frame", "track", "yaw", "quality"]
    assert (
        ours[same].equals(theirs[same]) and ours.quality.count() == 5 and views(run) == views(new)
    )
    np.testing.assert_array_equal(*(np.stack(t.embedding.dropna()) for t in (ours, theirs)))
    assert len(list(run.rglob("*"))) == len(list(new.rglob("*")))
    assert json.loads((run / "run.json").read_text())["format"] == 2
    assert resumed(run).skipped == 4 and "up to date" in cli("upgrade", run).stderr


@pytest.mark.parametrize("fate", ["gone", "damaged", "another file", "all gone"])
def test_a_face_with_no_source_keeps_its_row_and_view(run, fate):
    before, pictures = manifest(run).dropna(subset="output"), views(run)
    clip = (run / "clips/talk.mp4_track0.mp4").read_bytes()
    for path in (run.parent / "photos" / name for name in ("grace.jpg", "talk.mp4")):
        if fate == "damaged":
            path.write_bytes(bytes(path.stat().st_size))
        elif fate == "another file":
            shutil.copy(STORED / "photos/sky.jpg", path)
        else:
            path.unlink()
    if fate == "all gone":
        shutil.rmtree(run.parent / "photos")
    assert upgraded(run).from_views == (5 if fate == "all gone" else 4)
    after, kept = (
        manifest(run).dropna(subset="output"),
        ["source", "frame", "track", "yaw", "output"],
    )
    assert after[kept][1:].to_json(orient="values") == before[kept][1:].to_json(orient="values")
    assert views(run)[1:] == pictures[1:] and after.quality[1:].isna().all()
    assert (run / "clips/talk.mp4_track0.mp4").read_bytes() == clip
    assert run.name == "tar" or len(list(run.glob("masks/**/*.png"))) == 5
    first, second = search(run, STORED / "photos/grace.jpg", top=2)
    assert first.source == "grace.jpg" and first.cosine > 0.7 > 0.3 > second.cosine
    for row in after.itertuples() if run.name == "tar" else ():
        with tarfile.open((run / row.output).parent) as shard:
            note = json.load(shard.extractfile(f"{(run / row.output).stem}.json"))
        np.testing.assert_allclose(note["embedding"], row.embedding, atol=1e-6)


def test_a_face_with_neither_source_nor_view_keeps_its_row(run):
    shutil.rmtree(run.parent / "photos")
    shutil.rmtree(run / "faces")
    upgraded(run)
    rows = manifest(run).dropna(subset="face")
    assert len(rows) == 5 and rows.error.str.contains("view is lost").all()
    assert export(run, run / "export", "csv") == 0


def test_a_stopped_upgrade_leaves_the_run_as_it_was_and_resumes(run):
    def interrupt(*_):
        raise KeyboardInterrupt

    before, pictures = np.stack(manifest(run).embedding.dropna()), views(run)
    with pytest.raises(KeyboardInterrupt):
        upgraded(run, interrupt)
    assert export(run, run / "export", "csv") == 5 and views(run) == pictures
    np.testing.assert_array_equal(np.load(run / "export/embeddings.npy"), before)
    assert upgraded(run).summary.skipped == 3
    assert manifest(run).quality.count() == 5 and len(manifest(run)) == 7


def test_a_model_of_the_users_own_is_not_replaced_unasked(run):
    record = json.loads((run / "run.json").read_text())
    record["models"]["embedder"] = "their own"
    (run / "run.json").write_text(json.dumps(record))
    with pytest.raises(CcffError, match="Give its own as --embedder"):
        settings_for(run, {})
    assert settings_for(run, {"embedder": "builtin"}).embedder == "builtin"
