"""The metrics against scikit-learn, and each protocol on a made-up tree of the examples."""

import json
import shutil
from importlib.util import find_spec

import numpy as np
import pytest
from conftest import EXAMPLES, cli
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from sklearn import metrics as sk
from typer.testing import CliRunner

from ccfftool.cli import app
from ccfftool.evaluation import metrics
from ccfftool.evaluation.observation import skin_shift
from ccfftool.face3d import morphable
from ccfftool.face3d.head import Mesh
from ccfftool.face3d.render import Subject
from ccfftool.ops.geometry import VIEW

FRONT, TURNED, OTHER = (
    EXAMPLES / f"{name}.jpg" for name in ("astronaut", "astronaut_turned", "hopper")
)
seeds = st.integers(0, 999)


def pairs(seed, count=200):
    same = np.arange(count) % 2 == 0
    return np.random.default_rng(seed).normal(same, 0.7).round(1), same  # with ties


@given(seeds)
def test_roc_auc_and_tar(seed):
    scores, same = pairs(seed)
    far, tar, _ = sk.roc_curve(same, scores, drop_intermediate=False)
    np.testing.assert_allclose(metrics.roc(scores, same), (far, tar))
    assert metrics.auc(scores, same) == pytest.approx(sk.roc_auc_score(same, scores))
    assert metrics.tar_at(scores, same, 0.05) == tar[far <= 0.05][-1]


@given(seeds)
def test_each_fold_takes_its_threshold_from_the_others(seed):
    (a, same), (b, _) = pairs(seed, 60), pairs(seed + 1, 60)
    cuts = [metrics.best_threshold(scores, same) for scores in (a, b)]
    assert sk.accuracy_score(same, a > cuts[0]) == max(
        sk.accuracy_score(same, a > cut) for cut in [-9, *np.unique(a)]
    )
    wanted = (sk.accuracy_score(same, a > cuts[1]) + sk.accuracy_score(same, b > cuts[0])) / 2
    assert metrics.accuracy([a, b], [same, same]) == pytest.approx(wanted)


@given(seeds, st.integers(1, 5))
def test_rank(seed, rank):
    rng = np.random.default_rng(seed)
    scores, image_index = rng.normal(size=(40, 9)), rng.integers(9, size=40)
    assert metrics.within_rank(scores, image_index, rank).mean() == sk.top_k_accuracy_score(
        image_index, scores, k=rank, labels=range(9)
    )


@given(seeds)
def test_kid(seed):
    a, b = np.split(np.random.default_rng(seed).normal(size=(25, 6)), [10])
    aa, bb, ab = (sk.pairwise.polynomial_kernel(x, y) for x, y in ((a, a), (b, b), (a, b)))
    assert metrics.kid(a, b) == pytest.approx(
        (aa.sum() - aa.trace()) / 90 + (bb.sum() - bb.trace()) / 210 - 2 * ab.mean()
    )


def test_a_missed_face_is_wrong_either_way():
    scores, same = np.array([0.9, np.nan, 0.1, np.nan]), np.array([True, True, False, False])
    assert metrics.accuracy([scores], [same]) == 0.5 and metrics.auc(scores, same) == 0.25
    assert metrics.tar_at(scores, same, 0.01) == 0
    assert metrics.within_rank(
        np.array([[np.nan, np.nan], [1, np.nan]]), np.array([0, 0]), 5
    ).tolist() == [False, True]


def test_skin_shift_is_delta_e():
    grey, white = (
        np.full((128, 128, 3), 119, "B"),
        np.full((128, 128, 3), 255, "B"),
    )  # L* 50 and 100
    assert skin_shift(grey, white, -70) == pytest.approx(50, abs=0.2)


def lay(root, files):
    for name, content in files.items():
        (path := root / name).parent.mkdir(parents=True, exist_ok=True)
        if content is None:
            Image.new("RGB", (99, 99)).save(path)
        elif isinstance(content, str):
            path.write_bytes(content.replace("\n", "\r\n").encode("utf-8-sig"))
        else:
            shutil.copy(content, path)
    return root


def evaluate(protocol, root, *flags):
    flags = flags if "--kid" in flags else (*flags, "--no-kid")
    done = CliRunner().invoke(
        app,
        ["evaluate", protocol, str(root), "--out", str(root / "out"), *map(str, flags)],
        catch_exceptions=False,
    )
    assert done.exit_code == 0 and "frontalized" in done.stdout
    assert Image.open(root / f"out/{protocol}.png").width == 1280
    rows = json.loads((root / f"out/{protocol}.json").read_text())["rows"]
    return {row["name"]: (row["count"], row["without"], row["frontalized"]) for row in rows}


def test_lfw(tmp_path):
    files = {
        "lfw/A/A_0001.jpg": FRONT,
        "lfw/A/A_0002.jpg": TURNED,
        "lfw/B/B_0001.jpg": OTHER,
        "lfw/B/B_0002.jpg": None,
    }
    text = "3\t1\n" + "A\t1\t2\nA\t2\tB\t1\n" * 2 + "B\t1\t2\nA\t1\tB\t1\n"
    lay(tmp_path, files | {"pairs.txt": text})
    rows = evaluate("lfw", tmp_path, "--folds", "1,2")
    assert rows["LFW accuracy"] == rows["LFW AUC"] == (4, 1, 1)
    assert rows["LFW accuracy, fused"] == (4, None, 1)
    assert rows["within 10 degrees of frontal"] == (3, pytest.approx(2 / 3), 1)
    rows = evaluate("lfw", tmp_path, "--folds", "1,2,3")
    assert rows["LFW accuracy"][2] == pytest.approx(5 / 6) and rows["faces found"] == (
        4,
        0.75,
        0.75,
    )
    done = cli("evaluate", "lfw", tmp_path)
    assert done.returncode == 1 and "has 3 folds" in done.stderr


def test_cfp(tmp_path):
    photos = {
        "001/frontal/01.jpg": FRONT,
        "001/frontal/02.jpg": FRONT,
        "002/frontal/01.jpg": OTHER,
        "001/profile/01.jpg": TURNED,
    }
    listed = [f"../Data/Images/{name}" for name in photos]
    files = {f"Data/Images/{name}": source for name, source in photos.items()}
    files["Protocol/Pair_list_F.txt"] = "".join(
        f"{n} {name}\n" for n, name in enumerate(listed[:3], 1)
    )
    files["Protocol/Pair_list_P.txt"] = f"1 {listed[3]}\n"
    lists = {"FF/07/same": "1,2", "FF/07/diff": "1,3", "FP/07/same": "2,1", "FP/07/diff": "3,1"}
    rows = evaluate(
        "cfp",
        lay(tmp_path, files | {f"Protocol/Split/{k}.txt": v for k, v in lists.items()}),
        "--folds",
        7,
    )
    assert rows["frontal-frontal accuracy"] == rows["frontal-profile accuracy"] == (2, 1, 1)
    assert rows["within 10 degrees of frontal"] == (1, 0, 1)


def test_ijb_a_takes_the_face_in_the_box(tmp_path):
    both = Image.new("RGB", (1024, 600))
    both.paste(Image.open(FRONT))
    both.paste(Image.open(OTHER), (512, 0))
    (tmp_path / "img").mkdir()
    both.save(tmp_path / "img/1.JPG")
    head = "TEMPLATE_ID,SUBJECT_ID,FILE,MEDIA_ID,SIGHTING_ID,FRAME,"
    head += "FACE_X,FACE_Y,FACE_WIDTH,FACE_HEIGHT\n"
    gallery = "1,10,img/1.jpg,1,1,,170,60,110,125\n2,20,img/1.jpg,1,2,,680,110,190,220\n"
    probes = "3,10,frame/2.png,2,3,5,100,70,110,125\n3,10,frame/3.png,2,3,6,0,0,50,50\n"
    probes += "4,30,frame/3.png,3,4,6,0,0,50,50\n"
    files = {
        "frame/2.png": TURNED,
        "frame/3.png": None,
        "IJB-A_11_sets/split1/verify_metadata_1.csv": head + gallery + probes,
        "IJB-A_11_sets/split1/verify_comparisons_1.csv": "1,3\n2,3\n1,2\n",
        "IJB-A_1N_sets/split1/search_gallery_1.csv": head + gallery,
        "IJB-A_1N_sets/split1/search_probe_1.csv": head + probes,
    }
    rows = evaluate("ijba", lay(tmp_path, files), "--folds", 1)
    assert rows["TAR at FAR 0.001"] == (3, 1, 1) and rows["rank 1"][1:] == (1, 1)
    assert rows["faces found"][:2] == (4, 0.75)


LAYOUTS = {
    "multipie": (
        "201_01_01_051_07.png",
        "201_02_01_190_03.png",
        "202_01_01_051_07.png",
        "202_01_01_240_07.png",
    ),
    "pointing": (
        "P/person13146+0+0.jpg",
        "P/person13243+0-45.jpg",
        "P/person14146+0+0.jpg",
        "P/person14152+0+90.jpg",
    ),
    "london": (
        "neutral_front/004_03.jpg",
        "smiling_left_3quarter/004_07.jpg",
        "011/neutral_front.jpg",
        "011/neutral_left_profile.jpg",
    ),
}


@pytest.mark.parametrize("protocol", LAYOUTS)
def test_rank_1_by_angle(protocol, tmp_path):
    lay(tmp_path / "set", dict(zip(LAYOUTS[protocol], (FRONT, TURNED, OTHER, None), strict=True)))
    more = lay(tmp_path / "more", {"neutral_front/001_03.jpg": None})
    rows = evaluate(protocol, tmp_path / "set", "--distractors", more)
    assert rows["rank 1 of 3, at 45 degrees"] == (1, 1, 1) and rows[
        "rank 1 of 3, at 90 degrees"
    ] == (1, 0, 0)


def test_another_file_is_not_replaced_by_a_report(tmp_path):
    lay(
        tmp_path,
        dict(zip(LAYOUTS["london"], (FRONT, TURNED), strict=False)) | {"london.json": "{}"},
    )
    done = cli("evaluate", "london", tmp_path, "--out", tmp_path)
    assert done.returncode == 1 and "is not a report" in done.stderr


def test_london_comes_out_frontal_and_recognisable(shared, tmp_path):
    from benchmarks import judges

    judges.main(shared / "models", tmp_path)
    (tmp_path / "london").symlink_to(shared / "data/london")
    flags = ["--judge", tmp_path / "edgeface", "--judge-detector", tmp_path / "yunet"]
    flags += ["--pose-judge", shared / "models/head-pose-adas-0001.onnx"]
    flags += ["--kid"] * bool(find_spec("transformers"))
    rows = evaluate("london", tmp_path, *flags)
    assert rows["faces found"][1] == 1 and rows["within 10 degrees of frontal"][2] > 0.95
    assert (
        rows["rank 1 of 15, at 45 degrees"][2] > 0.95
        and rows["rank 1 of 15, at 90 degrees"][2] > 0.7
    )
    _, before, after = rows["KID of turned faces to frontal photos"]
    assert after < before if "--kid" in flags else after is None


@pytest.mark.parametrize("yaw", [-80, -45, 30, 60, 80])
def test_skin_shift_follows_the_cheek_as_the_head_turns(yaw):
    """Stripes on a profiled head: the same stripe must be read before and after."""
    head = morphable.Morphable.load().head
    view = np.repeat(np.tile(255 - 4 * abs(np.arange(128) - 63.5), (128, 1))[..., None], 3, 2)
    mesh = Mesh(head.mean, np.zeros(3), head.mean[:, :2])
    subject = Subject.of(head, view := view.astype("B"), mesh, False)
    turned = subject.render(subject.framed(np.array([abs(yaw), 0, 0]), VIEW), VIEW.size)[0]
    assert skin_shift(turned[:, :: np.sign(yaw)], view, yaw) < 5
