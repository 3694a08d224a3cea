"""The built-in models' set: who is kept out of it, and how its faces are labelled."""

import shutil

import numpy as np
import pytest

pytest.importorskip("torch", reason="needs the train extra")

from conftest import EXAMPLES

from ccfftool.face3d.head import PIVOT, Mesh, landmarks_on, rotation
from ccfftool.face3d.morphable import Morphable
from ccfftool.training import label
from ccfftool.training.data import corpus, meshes
from ccfftool.training.data.dataset import TrainingSet

HEAD = Morphable.load().head


@pytest.fixture
def photos(tmp_path):
    """Every set's layout. Grace is a validation person of LFW, and Eileen is everyone else."""
    cfp = "cfp/cfp-dataset"
    names = [f"Person {chr(97 + n % 26) * (1 + n // 26)}" for n in range(500)]
    names[1], names[300], names[400] = "Grace Hopper", "Cfp Validation", "Cfp Reserved"
    pairs = ["Lfw_Training\t1\t1\nLfw_Training\t1\tLfw_Training\t1"] * 6
    pairs += ["Grace_Hopper\t1\t1\nGrace_Hopper\t1\tGrace_Hopper\t1"] * 4
    texts = {
        f"{cfp}/Data/list_name.txt": "\n".join(names),
        f"{cfp}/Data/Fiducials/001/frontal/01.txt": "200,100\n" * 30,
        f"{cfp}/Protocol/Pair_list_F.txt": "1 ../Data/Images/301/frontal/01.jpg",
        f"{cfp}/Protocol/Pair_list_P.txt": "1 ../Data/Images/301/frontal/01.jpg",
        **{
            f"{cfp}/Protocol/Split/FP/0{n}/{k}.txt": "1,1" for n in (7, 8) for k in ("same", "diff")
        },
        "lfw/pairs.txt": "\n".join(["10\t1", *pairs]),
    }
    kept = [
        f"{cfp}/Data/Images/001/frontal/01.jpg",
        "lfw/lfw/Lfw_Training/Lfw_Training_0001.jpg",
        "london/neutral_front/001_03.jpg",
        "pointing/person12146+0+0.jpg",
        "celeba256/00001.jpg",
        "fairface/fair_face/train/1.jpg",
        "webfaces/pic00001.jpg",
        "flickr8k/1.jpg",
        "celeba-people/celeb_1/1.jpg",
        "generated/images/female/white/1.jpg",
        *(f"{name}/1.jpg" for name in ("celeba", "aflw", "street", "bsds", "imagenet", "tpdne")),
    ]
    held_out = [
        *(f"{cfp}/Data/Images/{number}/frontal/01.jpg" for number in ("002", "301", "401")),
        *(f"lfw/lfw/{n}/{n}_0001.jpg" for n in ("Grace_Hopper", "Cfp_Validation", "Cfp_Reserved")),
        "london/neutral_front/004_03.jpg",
        "pointing/person13146+0+0.jpg",
        "celeba256/00010.jpg",
        "fairface/fair_face/val/1.jpg",
    ]
    for name in (*texts, *kept, *held_out):
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        if name in texts:
            path.write_text(texts[name])
        else:
            shutil.copy(EXAMPLES / ("astronaut.jpg" if name in kept else "hopper.jpg"), path)
    return tmp_path, kept


def test_held_out_people_stay_out(photos):
    root, kept = photos
    assert {entry.path for entry in corpus.training_photos(root)} == {root / name for name in kept}


def test_labelling_drops_an_unnamed_photo_of_a_validation_person(
    photos, shared, monkeypatch, clean
):
    def dense(image, face):
        """The mean face over the detector's landmarks, in place of MediaPipe's network."""
        scale = np.ptp(face.landmarks[:, 1]) / 36
        return (HEAD.mean - PIVOT) * scale + [*face.landmarks[:2].mean(0), 0]

    monkeypatch.setattr(meshes, "DenseLandmarks", lambda *_: dense)
    root, kept = photos
    shutil.copy(EXAMPLES / "hopper.jpg", root / "celeba/2.jpg")
    label.label(root, shared / "models", root / "set", workers=1)
    made = TrainingSet.load(root / "set").photos
    (photo,) = (photo for photo in made if photo.collection == "celeba")
    assert len(made) == len(kept) and abs(photo.mesh.pose).max() < 1
    assert abs(photo.faces.landmarks[0] - clean.landmarks - (80, 0)).max() < 8


@pytest.mark.parametrize("pose", [(0, 0, 0), (35, -12, 8), (-48, 20, -30)])
def test_unturning_recovers_a_pose_and_a_shape(pose):
    mesh = meshes.unturn(HEAD, (HEAD.mean - PIVOT) @ rotation(pose).T * 2.5 + [300, 200, 0])
    np.testing.assert_allclose(mesh.pose, pose, atol=0.1)
    assert abs(mesh.shape - HEAD.mean).max() < 0.3


def test_what_varies_with_pose_is_taken_out_of_shapes():
    poses = np.random.default_rng(0).uniform(-45, 45, (30, 3))
    biased = [Mesh(HEAD.mean + abs(pose[0]) / 10, pose, HEAD.mean[:, :2]) for pose in poses]
    meshes.remove_pose_bias(biased)
    assert max(abs(mesh.shape - HEAD.mean).max() for mesh in biased) < 1e-3


@pytest.mark.parametrize("side", [1, -1])
def test_a_profile_is_fitted_from_thirty_points(side):
    near = np.flatnonzero(HEAD.mean[:, 0] <= PIVOT[0] + 0.5)
    vertices = np.random.default_rng(0).choice(near, 30, replace=False)
    vertices[[0, 21]] = HEAD.mean[:, 0].argmin(), 1  # the ear, and the tip of the nose
    seen = ((HEAD.mean - PIVOT) @ rotation([88, 0, 0]).T)[:, :2] * [2 * side, 2] + 200
    mesh = meshes.fit_profile(HEAD, HEAD.mean, vertices, seen[vertices])
    np.testing.assert_allclose(mesh.pose, [88 * side, 0, 0], atol=5)  # its prior is 80
    wanted = seen if side > 0 else seen[HEAD.twin]
    shown = [0, 2, 3] if side > 0 else [1, 2, 4]
    assert abs(landmarks_on(mesh.points) - landmarks_on(wanted))[shown].max() < 0.2
