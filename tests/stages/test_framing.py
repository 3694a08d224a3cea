"""Templates, sizes, and crops that are not turned."""

import cv2
import numpy as np
import pytest
from conftest import EXAMPLES, cli, manifest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from ccfftool import Frontalizer, Settings
from ccfftool.ops import geometry
from ccfftool.ops.framings import FRAMINGS

SIDES = {"view": 128, "head": 256, "arcface": 112, "ffhq": 1024, "mouth": 96}
INSIGHTFACE = np.reshape(
    [38.2946, 51.6963, 73.5318, 51.5014, 56.0252, 71.7366, 41.5493, 92.3655, 70.7299, 92.2041],
    (5, 2),
)
landmarks = st.builds(
    lambda seed, angle, scale: geometry.apply(
        geometry.from_turn(np.array(scale * np.exp(1j * angle)), np.array(300 + 200j)),
        geometry.VIEW_LANDMARKS + np.random.default_rng(seed).normal(0, 3, (5, 2)),
    ),
    st.integers(0, 999),
    st.floats(-3, 3),
    st.floats(0.3, 5),
)


def face_of(photo, **settings):
    (face,) = Frontalizer(Settings(**settings)).faces(np.asarray(photo))
    return face


@given(landmarks)
def test_arcface_is_the_least_squares_fit_in_the_crop(points):
    x, y = (points - 0.5).T
    one, zero = np.ones(5), np.zeros(5)
    system = np.vstack([np.c_[x, -y, one, zero], np.c_[y, x, zero, one]])
    theirs = system @ np.linalg.lstsq(system, INSIGHTFACE.T.ravel())[0]
    ours = geometry.apply(geometry.invert(FRAMINGS["arcface"].affines(points, 112)), points)
    np.testing.assert_allclose(ours - 0.5, theirs.reshape(2, 5).T, atol=1e-3)


@given(landmarks)
def test_ffhq_is_the_papers_square(points):
    eyes, across = points[:2].mean(0), points[1] - points[0]
    up = eyes - points[3:].mean(0)
    side = max(4 * np.linalg.norm(across), 3.6 * np.linalg.norm(up))
    direction = across + np.array([-up[1], up[0]])
    middle, right = geometry.apply(
        FRAMINGS["ffhq"].affines(points, 64), np.array([[32, 32], [64, 32]])
    )
    np.testing.assert_allclose(middle, eyes - 0.1 * up, atol=1e-6)
    np.testing.assert_allclose(
        right - middle, direction / np.linalg.norm(direction) * side / 2, atol=1e-6
    )


@pytest.mark.parametrize("template", SIDES)
def test_a_frontal_face_is_framed_alike_with_and_without_a_generator(template, hopper):
    plain, turned = (face_of(hopper, template=template, generator=g) for g in ("none", "builtin"))
    assert max(abs(turned.yaw), abs(turned.pitch)) < 5  # or it would rightly be turned
    assert plain.view.shape == turned.view.shape == (SIDES[template], SIDES[template], 3)
    small = [
        cv2.resize(f.view[..., 1], (112, 112), interpolation=cv2.INTER_AREA)
        for f in (plain, turned)
    ]
    shift, _ = cv2.phaseCorrelate(
        *np.float32(small), cv2.createHanningWindow((112, 112), cv2.CV_32F)
    )
    assert np.hypot(*shift) < 2 and np.corrcoef(small[0].ravel(), small[1].ravel())[0, 1] > 0.9
    assert plain.identity == pytest.approx(1) and plain.yaw == turned.yaw


def test_a_crop_is_the_photos_own_pixels(astronaut):
    face = face_of(astronaut, template="arcface", generator="none", size=224, masks=True)
    matrix = cv2.estimateAffinePartial2D(
        face.landmarks - 0.5, 2 * INSIGHTFACE + 0.5, ransacReprojThreshold=99
    )[0]
    wanted = cv2.warpAffine(np.asarray(astronaut), matrix, (224, 224))
    assert abs(face.view.astype(int) - wanted).mean() < 1.5 and not face.mask.any()


@pytest.mark.parametrize("generator", ["none", "builtin"])
def test_the_mask_counts_what_lies_past_the_photo(generator, astronaut):
    face = face_of(
        astronaut.crop((0, 40, 320, 280)), template="head", generator=generator, masks=True
    )
    assert face.mask[:20].min() == 255 and face.mask[120:170, 110:146].mean() < 30


def test_a_cut_forehead_is_not_drawn_out_past_the_photo(astronaut):
    face = face_of(astronaut.crop((150, 75, 300, 200)), template="head", generator="none")
    assert np.ptp(face.view[:16], (0, 1)).max() <= 2


@pytest.mark.parametrize("size", [32, 75, 130, 700])
def test_any_size_shows_the_same_view(size):
    photo = Image.open(EXAMPLES / "astronaut_turned.jpg")
    views = [face_of(photo, size=side, masks=True) for side in (size, 128)]
    assert views[0].view.shape == (size, size, 3) and views[0].mask.shape == (size, size)
    a, b = (cv2.resize(face.view, (16, 16), interpolation=cv2.INTER_AREA) for face in views)
    assert abs(a.astype(int) - b).mean() < 2


def test_crops_are_not_marked_as_synthetic_and_have_their_own_run(gallery, tmp_path):
    job = ["frontalize", gallery, "--out", out := tmp_path / "out", "--template", "mouth"]
    assert cli(*job, "--generator", "none").returncode == 0
    view = Image.open(out / manifest(out).output.dropna().iloc[0])
    assert view.size == (96, 96) and b"Algorithmic" not in view.info["xmp"]
    assert "synthetic" not in (out / "report.html").read_text()
    assert "made with no generator" in cli(*job).stderr
    assert cli(*job, "--size", 31).returncode == 2
