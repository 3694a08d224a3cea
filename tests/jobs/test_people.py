"""Grouping by person, portraits and search."""

import re
import shutil

import numpy as np
import pandas as pd
import pytest
from conftest import EXAMPLES, cli
from films import film
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from ccfftool import CcffError, group_people, search, write_run
from ccfftool.runs import people_page
from ccfftool.stages import group


def crowd(counts, seed=0):
    """Unit vectors whose cosine is about 0.65 within a person."""
    rng, truth = np.random.default_rng(seed), np.repeat(np.arange(len(counts)), counts)
    vectors = rng.normal(size=(len(counts), 256))[truth] + rng.normal(0, 0.73, (len(truth), 256))
    return (vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).astype("f"), truth


def assert_same_groups(numbers, truth):
    assert len({*zip(numbers, truth, strict=True)}) == len(set(numbers)) == len(set(truth))


@given(st.lists(st.integers(1, 40), min_size=1, max_size=12), st.integers(0, 99))
def test_clear_people_are_found_exactly(counts, seed):
    vectors, truth = crowd(counts, seed)
    assert_same_groups(group.grouped(vectors, 0 * truth).numbers, truth)


@pytest.mark.parametrize("exact_up_to", [10**6, 100])
def test_one_person_may_fill_most_of_a_collection(exact_up_to, monkeypatch):
    monkeypatch.setattr(group, "EXACT_UP_TO", exact_up_to)
    vectors, truth = crowd([5000, *[1] * 1000, *[20] * 50])
    assert_same_groups(group.grouped(vectors, 0 * truth).numbers, truth)


def test_a_face_between_two_people_does_not_join_them():
    vectors, _ = crowd([10, 10])
    between = vectors.sum(0) / np.linalg.norm(vectors.sum(0))
    numbers = group.grouped(np.vstack([vectors, between]), np.zeros(21)).numbers
    assert_same_groups(numbers[:20], np.repeat([0, 1], 10))


@pytest.mark.parametrize(("yaws", "groups"), [((0, 5), 2), ((80, -80), 2), ((0, -80), 1)])
def test_a_profile_needs_less_likeness_to_join_a_frontal_face(yaws, groups, monkeypatch):
    monkeypatch.setattr(group, "HUB_WEIGHT", 0)
    angle = np.arccos(group.LAST_LEVEL - group.ACROSS_POSES / 2)
    vectors = np.float32([[1, 0], [np.cos(angle), np.sin(angle)]])
    assert len(set(group.grouped(vectors, np.array(yaws)).numbers)) == groups


@pytest.fixture
def run(gallery, astronaut, frontalizer):
    """Eileen in three photos and a video, and Grace in two photos. It lies among them."""
    shutil.copy(EXAMPLES / "astronaut_turned.jpg", gallery / "<b>turned.jpg")
    ImageOps.mirror(astronaut).reduce(2).save(gallery / "small.jpg")
    film(gallery / "talk.mp4", [astronaut.reduce(2)] * 5)
    write_run(frontalizer, gallery, gallery / "run")
    return gallery / "run"


def test_people_get_real_portraits_and_a_page(run, frontalizer, clean):
    assert "2 people in 6 faces" in cli("people", run).stderr
    rows = pd.read_parquet(run / "people/faces.parquet")
    assert rows.columns.tolist() == ["source", "frame", "face", "person"] and len(rows) == 10
    assert set(rows.source[rows.person == 1]) == {"a.png", "trip/b.jpg"}
    portrait = Image.open(run / "people/portraits/0.jpg")
    (face,) = frontalizer.faces(portrait)
    assert face.embedding @ clean.embedding > 0.85 and face.box[1] > 0.2 * portrait.height
    assert b"Algorithmic" not in portrait.info["xmp"]
    page = (run / "people/index.html").read_text()
    pictures = re.findall(r'src="([^"]*)"', page)
    assert len(pictures) == 8 and all((run / "people" / name).is_file() for name in pictures)
    assert "&lt;b&gt;turned.jpg" in page and "talk.mp4</bdi>, frame" in page
    assert write_run(frontalizer, run.parent, run).total == 0  # its pictures are not inputs


def test_a_portrait_comes_from_a_photo_with_the_whole_head(astronaut, frontalizer, tmp_path):
    astronaut.crop((150, 70, 300, 200)).resize((225, 195)).save(tmp_path / "close.png")
    astronaut.save(tmp_path / "whole.png")
    write_run(frontalizer, tmp_path, tmp_path / "run")
    page = group_people(tmp_path / "run").page.read_text()
    assert page.index("whole.png") < page.index("close.png")


def test_a_portrait_is_turned_only_if_it_must_be(frontalizer, tmp_path, monkeypatch):
    monkeypatch.setattr("ccfftool.runs.portraits.MOST_YAW", 15)
    write_run(frontalizer, EXAMPLES / "astronaut_turned.jpg", tmp_path)
    assert "Synthetic" in group_people(tmp_path).page.read_text()
    (face,) = frontalizer.faces(portrait := Image.open(tmp_path / "people/portraits/0.jpg"))
    assert abs(face.yaw) < 12 and b"Algorithmic" in portrait.info["xmp"]


def test_grouping_again_keeps_the_users_files_and_needs_no_photos(run, tmp_path, monkeypatch):
    monkeypatch.setattr(people_page, "PER_PAGE", 1)
    assert 'href="page-2.html"' in group_people(run).page.read_text()
    (run / "people/portraits/1.jpg").rename(run / "people/portraits/Grace.jpg")
    run = run.rename(tmp_path / "moved")
    shutil.rmtree(tmp_path / "gallery")
    monkeypatch.undo()
    page = group_people(run).page.read_text()
    assert page.count("The stored view") == 2 and page.count("<i>not at hand") == 6
    kept = {path.name for path in (run / "people").rglob("*.*")}
    assert kept == {
        ".ccfftool.people",
        "index.html",
        "faces.parquet",
        "0.jpg",
        "1.jpg",
        "Grace.jpg",
    }


def test_a_run_with_no_faces_and_a_folder_in_the_way(gallery, frontalizer, tmp_path):
    write_run(frontalizer, gallery / "sky.jpg", run := tmp_path / "run")
    (run / "people").mkdir()
    (mine := run / "people/index.html").write_text("mine")
    with pytest.raises(CcffError, match="did not write it"):
        group_people(run)
    mine.unlink()
    assert group_people(run).people == 0 and pd.read_parquet(run / "people/faces.parquet").empty
    assert search(run, gallery / "a.jpg") == []


def test_search_takes_several_photos_and_shows_source_faces(run, tmp_path):
    photos = [run.parent / "a.jpg", run.parent / "<b>turned.jpg"]
    matches = search(run, photos, min_score=0.45, sheet=tmp_path / "sheet.png")
    assert len(matches) == 8 and not {"a.png", "trip/b.jpg"} & {m.source for m in matches}
    assert matches[0].cosine == pytest.approx(matches[1].cosine, abs=1e-3)
    assert (
        len(cli("search", run, *photos, "--min-score", 0.45, "--top", 3).stdout.splitlines()) == 3
    )
    sheet = np.asarray(Image.open(tmp_path / "sheet.png"), int)
    place = 2 + [match.source for match in matches].index("<b>turned.jpg")
    assert abs(sheet[:128, 128:256] - sheet[:128, 128 * place :][:, :128]).mean() < 2
