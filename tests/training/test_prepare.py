"""`prepare`, and the 3D face model. Multi-PIE and 300W-LP are made-up trees of the examples."""

import shutil

import numpy as np
import pytest
from conftest import EXAMPLES, cli
from PIL import Image, ImageOps

savemat = pytest.importorskip("scipy.io", reason="needs the train extra").savemat

from ccfftool import CcffError
from ccfftool.face3d import morphable
from ccfftool.face3d.head import Mesh, landmarks_on
from ccfftool.face3d.morphable import Morphable
from ccfftool.ops import geometry, kernels
from ccfftool.ops.detections import Detections
from ccfftool.training import face_model, pack
from ccfftool.training.data import pairs
from ccfftool.training.data.dataset import Photo, TrainingSet, jpeg_of
from ccfftool.training.prepare import prepare

FRONT, TURNED, OTHER = (
    EXAMPLES / f"{name}.jpg" for name in ("astronaut", "astronaut_turned", "hopper")
)


def tree(root, files):
    for name, source in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source, root / name)
    return root


def prepared(tmp_path, given, layout="plain", cap=100):
    failures = {}
    made = prepare([given], tmp_path / "set", layout, None, cap, failures.__setitem__)
    return made, TrainingSet.load(tmp_path / "set"), failures


def test_a_plain_folder_is_binned_capped_and_aligned_as_inference_aligns(tmp_path, frontalizer):
    photos = tree(tmp_path / "in", {f"{n}.jpg": FRONT for n in range(4)} | {"turned.jpg": TURNED})
    ImageOps.mirror(Image.open(TURNED)).save(photos / "left.png")
    made, data, _ = prepared(tmp_path, photos, cap=3)
    assert made.bins[0] == 3 == made.frontals and made.real_pairs == made.people == 0
    left, *_, right = data.photos
    assert left.mesh.pose[0] < -25 < 25 < right.mesh.pose[0]
    for photo in data.photos:
        assert abs(landmarks_on(photo.mesh.points) - photo.faces[0].landmarks).mean() < 3.5
    (face,) = frontalizer.faces(TURNED)
    crop = kernels.align(
        [np.asarray(Image.open(TURNED))], geometry.VIEW.affines(face.landmarks)[None], (128, 128)
    )
    assert (
        abs(pairs.FacePairs(data, geometry.VIEW).shot(right, False).crop - crop.astype(int)).mean()
        < 3
    )


@pytest.mark.parametrize("seed", range(4))
def test_a_profiled_pair_has_the_yaw_that_it_is_labelled_with(seed, tmp_path, frontalizer):
    faces = pairs.FacePairs(prepared(tmp_path, FRONT)[1], geometry.VIEW)
    yaw = (-1) ** seed * 45
    shot = faces.profiled(faces.frontals[0], seed > 1, np.array([yaw, 0, 0]))
    (face,) = frontalizer.faces(np.ascontiguousarray(shot.crop))
    assert shot.mesh.pose[0] == yaw == pytest.approx(face.yaw, abs=12)
    assert abs(landmarks_on(shot.mesh.points) - face.landmarks).mean() < 4


def test_a_folder_for_each_person(tmp_path):
    files = {
        "eileen/a.jpg": FRONT,
        "eileen/b.jpg": TURNED,
        "grace/a.jpg": OTHER,
        "loose.jpg": OTHER,
    }
    made, data, failures = prepared(tmp_path, tree(tmp_path / "in", files), "people")
    ((turned, front),) = pairs.real_pairs(data.photos)
    assert (turned.person, front.person, made.people) == ("eileen", "eileen", 2)
    assert failures == {"loose.jpg": "it is not in a person's folder"}


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_a_csv_file(encoding, newline, tmp_path):
    tree(tmp_path, {"é/a, b.jpg": FRONT, "t.jpg": TURNED})
    rows = [
        "Path, Person,sitting,yaw,note",
        '"é/a, b.jpg",007,1,,x',
        "t.jpg, 007 ,1,-60",
        "gone.jpg,,,",
        ",,,",
        "",
    ]
    (tmp_path / "list.csv").write_bytes(newline.join(rows).encode(encoding))
    made, data, failures = prepared(tmp_path, tmp_path / "list.csv")
    assert (made.real_pairs, made.bins[60], list(failures)) == (1, 1, ["gone.jpg"])
    assert {photo.person for photo in data.photos} == {"007"}


@pytest.mark.parametrize(
    "text",
    [
        "path;person;yaw\nx/f.jpg;Doe, J;0\nx/t.jpg;Doe, J;-59,5",
        'Photos of 2026, by person\n\npath,person,yaw\nx\\f.jpg,"Doe, J",0\nx\\t.jpg,"Doe, J",60',
        'sep=;\n"path";"person";"yaw"\n"""x\\f.jpg""";Doe, J;0\nx/t.jpg;Doe, J;60',
        "path\tperson\tyaw\nx/f.jpg\tDoe, J\t0\nx/t.jpg\tDoe, J\t60",
    ],
)
def test_a_csv_file_as_spreadsheets_save_it(text, tmp_path):
    tree(tmp_path, {"x/f.jpg": FRONT, "x/t.jpg": TURNED})
    (tmp_path / "list.csv").write_text(text)
    made, data, failures = prepared(tmp_path, tmp_path / "list.csv")
    assert (made.bins[0], made.bins[60], failures) == (1, 1, {})
    assert {photo.person for photo in data.photos} == {"Doe, J"}


@pytest.mark.parametrize(
    ("text", "cause"), [("file\na.jpg", "path column"), ("path,yaw\na.jpg,left", "row 2")]
)
def test_a_bad_csv_file(text, cause, tmp_path):
    (tmp_path / "list.csv").write_text(text)
    with pytest.raises(CcffError, match=cause):
        prepared(tmp_path, tmp_path / "list.csv")
    assert not (tmp_path / "set").exists()


def test_multi_pie(tmp_path):
    files = {
        "session01/multiview/001/01/05_1/001_01_01_051_07.png": FRONT,
        "session01/multiview/001/01/19_0/001_01_01_190_07.png": TURNED,
        "session01/multiview/001/01/19_0/001_01_01_190_08.png": TURNED,  # no frontal in this light
        "session01/multiview/001/01/08_1/001_01_01_081_07.png": TURNED,  # from above
        "session01/multiview/201/01/05_1/201_01_01_051_07.png": OTHER,  # kept for testing
    }
    made, _, failures = prepared(tmp_path, tree(tmp_path / "in", files), "multipie")
    assert (made.summary.faces, made.bins[45], made.real_pairs, made.people, failures) == (
        3,
        2,
        1,
        1,
        {},
    )


def test_300w_lp(tmp_path):
    names = {
        "AFW/AFW_1_1_0": FRONT,
        "AFW/AFW_1_1_5": TURNED,
        "AFW_Flip/AFW_1_1_5": TURNED,
        "AFW/AFW_2_1_0": OTHER,
    }
    photos = tree(tmp_path / "in", {f"{name}.jpg": source for name, source in names.items()})
    for name, yaw in zip(names, (0, -75, 75), strict=False):
        counts = {"Shape_Para": 199, "Exp_Para": 29, "Tex_Para": 199}
        values = {key: np.full((count, 1), n) for n, (key, count) in enumerate(counts.items())}
        savemat(
            photos / f"{name}.mat", values | {"Pose_Para": [[0, np.radians(yaw), 0, 0, 0, 0, 1]]}
        )
    made, data, failures = prepared(tmp_path, photos, "300wlp")
    assert (made.real_pairs, made.bins[75], list(failures)) == (1, 2, ["AFW/AFW_2_1_0.jpg"])
    assert data.photos[0].coefficients.tolist() == [0] * 199 + [1] * 29 + [2] * 40


def test_the_command(tmp_path, gallery):
    done = cli("prepare", gallery, "--out", tmp_path / "set")
    assert done.returncode == 0 and "3 faces from 4 photos" in done.stderr
    assert Image.open(tmp_path / "set/preview.png").size == (1024, 768)
    for arguments, cause in (
        ((gallery, tmp_path / "set"), "other files"),
        ((gallery / "sky.jpg", tmp_path / "new"), "no face"),
    ):
        done = cli("prepare", arguments[0], "--out", arguments[1])
        assert done.returncode == 1 and cause in done.stderr


def test_the_face_model_fits_projects_and_hides():
    model, rng = Morphable.load(), np.random.default_rng(0)
    shape = model.shape(rng.normal(size=sum(model.counts[:2])))
    assert abs(model.shape(model.fit_shape(shape)) - shape).mean() < 0.1
    texture = rng.normal(size=model.counts[2])
    np.testing.assert_allclose(model.fit_texture(model.texture(texture)), texture, atol=0.01)

    pose = np.array([60.0, 10, 20])
    points = model.head.posed(shape, pose)[:468, :2] * 3 + 7
    camera = morphable.camera(Mesh(shape, pose, points))
    np.testing.assert_allclose(morphable.project(shape, camera), points, atol=1e-6)
    turned, level = model.mask(shape, camera, 128), model.mask(shape, np.eye(2, 4), 128)
    near, far = np.s_[70:80, 38:48], np.s_[70:78, 90:94]
    assert (
        turned[near].min() > 0.9
        and turned[far].mean() < 0.2
        and level[far].min() > 0.9
        and not level[0].any()
    )


def test_a_learned_face_model_tells_shape_from_expression(tmp_path):
    head, rng = Morphable.load().head, np.random.default_rng(0)
    wider = (head.mean - head.mean.mean(0)) * [0.1, 0, 0]
    opened = (head.mean[:, 1:2] > 90) * [0, 1.0, 0]
    photos = [
        Photo(
            "",
            str(n),
            "",
            jpeg_of(np.full((128, 128, 3), 9 * n, "B")),
            Detections(np.zeros((1, 15))),
            Mesh(shape, np.zeros(3), shape[:, :2]),
        )
        for n, width in enumerate(rng.normal(size=20))
        for shape in (head.mean + width * wider + sign * opened for sign in (-1, 1))
    ]
    face_model.learn(TrainingSet(photos, head), 1, 1, 1).save(tmp_path)
    model = Morphable.load(tmp_path)
    np.testing.assert_allclose(abs(model.expression_basis[0]), opened, atol=0.01)
    assert abs(np.corrcoef(model.shape_basis.ravel(), wider.ravel())[0, 1]) > 0.999
    assert model.texture_basis.std() < 0.1 < abs(model.texture_basis.mean())


def test_a_packed_set_keeps_its_faces(tmp_path):
    _, data, _ = prepared(tmp_path, EXAMPLES)
    pack.pack(tmp_path / "set", tmp_path / "set.npz")
    pack.unpack(tmp_path / "set.npz", tmp_path / "again")
    before, after = (
        pairs.FacePairs(each, geometry.VIEW)
        for each in (data, TrainingSet.load(tmp_path / "again"))
    )
    for a, b in zip(before.photos, after.photos, strict=True):
        a, b = before.shot(a, False), after.shot(b, False)
        assert (
            abs(a.crop.astype(int) - b.crop).mean() < 5
            and abs(a.mesh.points - b.mesh.points).max() < 0.5
        )
