"""Outside models, and fetching them."""

import hashlib
import shutil
import threading
from dataclasses import replace
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import onnx
import pytest
from conftest import EXAMPLES, POOL, write_card, write_graph
from PIL import Image

from ccfftool import CcffError, Frontalizer, Settings
from ccfftool.backends import cpu
from ccfftool.models import hub
from ccfftool.models.cards import BUILTIN
from ccfftool.ops import kernels
from ccfftool.ops.geometry import ARCFACE, VIEW
from ccfftool.stages.faces import FaceBatch


def pooled(image, face, mean):
    crop = kernels.align([image], ARCFACE.affines(face.landmarks)[None], (112, 112), kernels.RAW)
    vector = (crop - mean).reshape(3, 4, 28, 4, 28).mean((2, 4)).ravel()
    return vector / np.linalg.norm(vector)


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """Serves files from loopback, in place of Hugging Face."""
    root = tmp_path / "hub"
    server = HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=root))
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))

    def publish(name, file):
        remote = replace(hub.REMOTES[name], sha256=hashlib.sha256(file.read_bytes()).hexdigest())
        monkeypatch.setitem(hub.REMOTES, name, remote)
        (folder := root / remote.repository / "resolve/main").mkdir(parents=True)
        return shutil.copyfile(file, folder / remote.file)

    yield publish
    server.shutdown()
    server.server_close()


@pytest.mark.parametrize(
    "names", [("_minusscalar0", "_mulscalar0"), ("Sub_0", "Mul_1"), ("a", "b")]
)
def test_an_onnx_embedder_that_normalises_its_own_input(names, shared, tmp_path):
    """The judge takes 0 to 255. By InsightFace's rule, only the nodes' names can say so."""
    model = onnx.load(shared / "models/edgeface-xs.onnx")
    model.graph.input[0].name = "given"
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.array(value, "f"), name)
        for name, value in (("zero", 0), ("one", 1))
    )
    model.graph.node.insert(0, onnx.helper.make_node("Sub", ["given", "zero"], ["less"], names[0]))
    model.graph.node.insert(1, onnx.helper.make_node("Mul", ["less", "one"], ["rgb"], names[1]))
    for node in model.graph.node[2:]:
        node.name = ""
    onnx.save(model, tmp_path / "m.onnx")
    settings = Settings(embedder=tmp_path / "m.onnx")
    if names == ("a", "b"):
        with pytest.raises(CcffError, match="cannot tell the bundled portraits apart"):
            Frontalizer(settings)
    else:
        first, again, stranger = (face.embedding for face in Frontalizer(settings).faces(EXAMPLES))
        assert first @ again > 0.6 and first @ stranger < 0.25


def test_an_embedder_that_tells_no_one_apart_is_refused(tmp_path):
    graph = write_graph(
        tmp_path / "m.onnx",
        POOL.replace("y = Flatten(cells)", "flat = Flatten(cells)\ny = Sigmoid(flat)"),
    )
    with pytest.raises(CcffError, match=r"two people score (0\.9|1\.0)"):
        Frontalizer(Settings(embedder=graph))


def test_an_onnx_embedder_gets_insightfaces_convention(tmp_path, astronaut, clean, unchecked):
    image = np.asarray(astronaut)
    (face,) = Frontalizer(Settings(embedder=write_graph(tmp_path / "m.onnx", POOL))).faces(image)
    np.testing.assert_allclose(face.embedding, pooled(image, face, 127.5), atol=5e-3)
    assert face.quality == pytest.approx(clean.quality, abs=0.01)


def test_sface_is_fetched_once_and_gets_raw_rgb(publish, tmp_path, astronaut, unchecked):
    served, image = publish("sface", write_graph(tmp_path / "m.onnx", POOL)), np.asarray(astronaut)
    hub.fetch("sface")
    served.unlink()
    (face,) = Frontalizer(Settings(embedder="sface")).faces(image)
    np.testing.assert_allclose(face.embedding, pooled(image, face, 0), atol=5e-3)


@pytest.mark.parametrize("fault", ["404", "another SHA-256"])
def test_a_failed_download_says_what_to_do(fault, publish, tmp_path):
    served = publish("sface", graph := write_graph(tmp_path / "m.onnx", POOL))
    served.unlink() if fault == "404" else served.write_text("a login page")
    with pytest.raises(CcffError, match=fault) as caught:
        hub.fetch("sface")
    place = hub.cache_path("sface")
    assert f"resolve/main/{place.name}" in str(caught.value) and str(place) in str(caught.value)
    assert not list(place.parent.iterdir())
    shutil.copy(graph, place)
    assert hub.fetch("sface") == place


@pytest.mark.parametrize("file", ["yunet_n_dynamic.onnx", "yunet_n_320_320.onnx"])
def test_yunet(file, publish, shared, astronaut, clean, capfd):
    publish("yunet", shared / "models" / file)
    frontalizer = Frontalizer(Settings(detector="yunet"))
    face, large = frontalizer.faces(
        [np.asarray(astronaut), np.asarray(astronaut.resize((3200, 2800)))]
    )
    assert abs(face.landmarks - clean.landmarks).max() < 7
    # Her face at fixed landmarks, so that the built-in detector's own error does not count.
    landmarks = np.array([[[123.0, 103], [166, 106], [142, 129], [121, 143], [162, 147]]])
    placed = FaceBatch(kernels.ImageBatch([np.asarray(astronaut)]), np.zeros(1, int), landmarks)
    ((wanted,),) = frontalizer.pipeline.embed(placed).vectors
    assert min(face.embedding @ wanted, large.embedding @ wanted) > 0.85
    assert "WARN" not in capfd.readouterr().err


def test_an_embedder_folder_with_a_card(shared, tmp_path):
    folder = write_card(tmp_path / "edgeface", "embedder", ARCFACE.size, ARCFACE.points)
    shutil.copy(shared / "models/edgeface-xs.onnx", folder / "model.onnx")
    names = ["004/neutral_front.jpg", "004/smiling_left_3quarter.jpg", "019/neutral_front.jpg"]
    a, same, other = Frontalizer(Settings(embedder=folder)).faces(
        [shared / "data/london" / n for n in names]
    )
    assert a.embedding.shape == (512,)
    assert a.embedding @ same.embedding > 0.5 > a.embedding @ other.embedding


def test_another_generator_still_gives_a_view_and_a_pose(tmp_path, frontalizer):
    place = {"size": [96, 96], "points": [[48, 40.5], [48, 67.5]]}
    folder = write_card(tmp_path / "copy", "generator", **place)
    write_graph(
        folder / "model.onnx", "g (float[n,3,96,96] x) => (float[n,3,96,96] y) { y = Relu(x) }"
    )
    image = np.asarray(Image.open(EXAMPLES / "astronaut_turned.jpg"))
    (face,) = Frontalizer(Settings(generator=folder)).faces(image)
    (builtin,) = frontalizer.faces(image)
    crop = kernels.align([image], VIEW.affines(face.landmarks)[None], VIEW.size)[0]
    assert abs(face.view.astype(int) - crop).mean() < 4
    assert face.yaw == pytest.approx(builtin.yaw, abs=0.5)


def test_unusable_models_name_the_cause(tmp_path, astronaut):
    (tmp_path / "text.onnx").write_text("not a model")
    write_graph(tmp_path / "small.onnx", POOL.replace("112", "56").replace("48", "12"))
    (write_card(tmp_path / "bare", "embedder") / "card.json").write_text('{"format": 1}')
    for cause, model in {
        "cannot load the model": tmp_path / "text.onnx",
        "cannot run on an input of shape": tmp_path / "small.onnx",
        "lacks the entry 'role'": tmp_path / "bare",
        "its role is detector": BUILTIN / "detector",
    }.items():
        with pytest.raises(CcffError, match=cause):
            list(Frontalizer(Settings(embedder=model)).faces(np.asarray(astronaut)))


def test_reduced_precision_agrees_with_float32(frontalizer, monkeypatch):
    image = np.asarray(Image.open(EXAMPLES / "astronaut_turned.jpg"))
    (fast,) = frontalizer.faces(image)
    monkeypatch.setattr(cpu, "CpuBackend", partial(cpu.CpuBackend, exact=True))
    (exact,) = Frontalizer().faces(image)
    assert abs(fast.landmarks - exact.landmarks).max() < 1.5 and abs(fast.yaw - exact.yaw) < 3
    assert fast.embedding @ exact.embedding > 0.98
    assert abs(fast.view.astype(int) - exact.view).mean() < 4


def test_the_builtin_models_are_small_and_name_no_local_path():
    files = [path.read_bytes() for path in BUILTIN.glob("*/*")]
    assert len(files) == 11 and sum(map(len, files)) < 25e6
    assert not any(b"site-packages" in content for content in files)
