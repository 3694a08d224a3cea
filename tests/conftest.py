import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pandas as pd
import pytest
from hypothesis import settings
from PIL import Image

import ccfftool
from ccfftool import Frontalizer
from ccfftool.stages import embed

settings.register_profile("quick", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("quick")

ROOT = Path(__file__).parents[1]
EXAMPLES = Path(ccfftool.__file__).parent / "examples"
DRAFT = ROOT / "training/draft-generator"
COMMAND = [sys.executable, "-m", "ccfftool"]
# Its embedding is its input, pooled. Like SFace, it is fixed at a batch of one.
POOL = """pool (float[1, 3, 112, 112] x) => (float[1, 48] y) {
    cells = AveragePool<kernel_shape=[28, 28], strides=[28, 28]>(x)
    y = Flatten(cells)
}"""


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def unchecked(monkeypatch):
    """POOL shows what an embedder is given, and tells no one apart."""
    monkeypatch.setattr(embed, "LEAST_MARGIN", -2)


@pytest.fixture(scope="session")
def shared():
    if not (folder := ROOT.parent / "shared").is_dir():
        pytest.skip("needs the reference data and models in ../shared")
    return folder


@pytest.fixture(scope="session")
def frontalizer():
    return Frontalizer(backend="cpu")


@pytest.fixture(scope="session")
def astronaut():
    """Her head and shoulders, in a frame that is not square."""
    return Image.open(EXAMPLES / "astronaut.jpg").crop((80, 0, 400, 280))


@pytest.fixture(scope="session")
def hopper():
    return Image.open(EXAMPLES / "hopper.jpg").reduce(2)


@pytest.fixture(scope="session")
def clean(frontalizer, astronaut):
    (face,) = frontalizer.faces(np.asarray(astronaut))
    return face


@pytest.fixture
def gallery(tmp_path, astronaut, hopper):
    folder = tmp_path / "gallery"
    (folder / "trip").mkdir(parents=True)
    astronaut.save(folder / "a.jpg")
    hopper.save(folder / "a.png")
    hopper.save(folder / "trip/b.jpg")
    Image.new("RGB", (200, 150), "skyblue").save(folder / "sky.jpg")
    return folder


def cli(*arguments, **options):
    return subprocess.run(
        [*COMMAND, *map(str, arguments)], capture_output=True, text=True, **options
    )


def manifest(out):
    return pd.read_parquet(out / "manifest").sort_values(
        ["source", "frame", "face"], ignore_index=True
    )


def assert_whole(out):
    """Each face is listed once, and the files under faces/ are exactly those listed."""
    rows = manifest(out)
    assert not rows.duplicated(["source", "frame", "face"]).any()
    files = {p.relative_to(out).as_posix() for p in (out / "faces").rglob("*") if p.is_file()}
    assert files == set(rows.output.dropna())
    for name in files:
        assert np.asarray(Image.open(out / name)).shape == (128, 128, 3)
    assert not list(out.rglob("*.draft"))
    return rows


def mixed_photos(folder):
    """Photos of many sizes: with no face, one or six, one that is decoded twice, and an error."""
    hopper, astronaut = (Image.open(EXAMPLES / name) for name in ("hopper.jpg", "astronaut.jpg"))
    group, large = Image.new("RGB", (1300, 256)), Image.new("RGB", (4000, 3000), "tan")
    for n in range(6):
        group.paste((astronaut if n % 2 else hopper).reduce(2), (215 * n, 0))
    large.paste(astronaut, (900, 700))
    large.save(folder / "large.jpg")
    arrays = [np.asarray(group), np.zeros((50, 70, 3), "B"), np.asarray(hopper.rotate(30))]
    return [*sorted(EXAMPLES.iterdir()), folder / "large.jpg", folder / "missing.jpg", *arrays]


def assert_alike(got, wanted):
    assert [(r.status, len(r.faces)) for r in got] == [(r.status, len(r.faces)) for r in wanted]
    assert any(result.faces for result in got)
    for ours, theirs in zip(got, wanted, strict=True):
        for a, b in zip(ours.faces, theirs.faces, strict=True):
            assert abs(a.landmarks - b.landmarks).max() < 1 and abs(a.yaw - b.yaw) < 1
            assert a.embedding @ b.embedding > 0.995 and abs(a.invented - b.invented) < 0.02
            assert abs(a.view.astype(int) - b.view).mean() < 2
            assert b.mask is None or abs(a.mask.astype(int) - b.mask).mean() < 3


def as_hdr(pixels, transfer, gamma=None):
    """sRGB bytes, or video's with that `gamma`, as PQ (16) or HLG (18) in BT.2020, by BT.2100."""
    coded = pixels / 255
    light = (
        coded**gamma
        if gamma
        else np.where(coded < 0.04045, coded / 12.92, ((coded + 0.055) / 1.055) ** 2.4)
    )
    wide = [[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.088, 0.8956]]
    nits = 203 * light @ np.transpose(wide) + 1e-9
    if transfer == 16:
        power = (nits / 10_000) ** 0.1593017578125
        signal = ((0.8359375 + 18.8515625 * power) / (1 + 18.6875 * power)) ** 78.84375
    else:
        scene = nits / 1000 * (nits / 1000 @ [0.2627, 0.678, 0.0593])[..., None] ** (-1 / 6)
        bright = 0.17883277 * np.log(np.maximum(12 * scene - 0.28466892, 1e-9)) + 0.55991073
        signal = np.where(scene <= 1 / 12, np.sqrt(3 * scene), bright)
    return (signal * 255).round().astype("B")


def write_graph(path, text):
    onnx.save(onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 13]> {text}'), path)
    return path


def write_card(
    folder,
    role,
    size=None,
    points=None,
):
    place = {"size": size, "points": points}
    given = {"channels": "rgb", "mean": [0] * 3, "std": [1] * 3} | place
    card = {"format": 1, "role": role, "input": given, "output": place}
    folder.mkdir(exist_ok=True)
    (folder / "card.json").write_text(json.dumps(card))
    return folder
