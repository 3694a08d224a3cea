import copy
import gzip
import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from conftest import DRAFT, EXAMPLES, cli

torch = pytest.importorskip("torch", reason="needs the train extra")

from safetensors.torch import load_file, save_file
from tiny_runs import SET, settings_for

from ccfftool import CcffError, Frontalizer, Settings
from ccfftool.backends.cpu import CpuBackend
from ccfftool.face3d import render
from ccfftool.face3d.head import pose_of, rotation
from ccfftool.models.cards import BUILTIN
from ccfftool.ops import geometry, kernels
from ccfftool.ops.detections import Detections
from ccfftool.training.data import batches, turned
from ccfftool.training.data.dataset import TrainingSet
from ccfftool.training.data.scene_samples import encode
from ccfftool.training.engine import checkpoint, optimizer, trainer
from ccfftool.training.export.model_folder import load_weights
from ccfftool.training.networks import generator
from ccfftool.training.networks.canvas import CANVAS
from ccfftool.training.networks.detector import Detector
from ccfftool.training.networks.flow import Warp
from ccfftool.training.recipes import RECIPES, detector
from ccfftool.training.recognisers import embedder_of
from ccfftool.training.yunet import YuNet


@pytest.fixture(scope="module")
def subject():
    data = TrainingSet.load(SET)
    return render.Subject.of(data.head, data.photos[0].pixels, data.photos[0].mesh, False)


def to_batch(images):
    return batches.pictures(torch.from_numpy(np.stack(images)))


def failing_at(bad_step, kind):
    class Failing(kind):
        def updates(self, batch, step):
            for name, losses in super().updates(batch, step):
                yield name, losses | ({"bad": torch.tensor(np.nan)} if step == bad_step else {})

    return Failing


@pytest.mark.parametrize("method", RECIPES)
def test_a_nan_stops_training_and_resuming_is_exact(method, tmp_path, monkeypatch):
    monkeypatch.setattr(trainer, "finish", lambda *_: None)
    kind, settings = RECIPES[method], settings_for(method, tmp_path)
    trainer.train(kind, settings, tmp_path / "whole")
    with pytest.raises(CcffError, match="not finite at step 3"):
        trainer.train(failing_at(3, kind), settings, tmp_path / "parts")
    halfway = {k: v.clone() for k, v in load_file(tmp_path / "parts" / checkpoint.FILE).items()}
    with pytest.raises(CcffError, match="begun with seed 0"):
        trainer.train(kind, replace(settings, seed=1), tmp_path / "parts")
    trainer.train(kind, settings, tmp_path / "parts")
    whole, parts = (load_file(tmp_path / run / checkpoint.FILE) for run in ("whole", "parts"))
    assert [key for key in whole if not torch.equal(whole[key], parts[key])] == []
    assert any(
        not torch.equal(whole[k], halfway[k]) for k in whole if k.startswith("state/network")
    )


def test_worker_processes_make_the_same_samples(tmp_path):
    job = ["train", "ccff-gan", "--data", SET, "--width", 4, "--paired-only", "--steps", 2]
    for workers in ("0", "2"):
        assert cli(*job, "--workers", workers, "--out", tmp_path / workers).returncode == 0
    alone, helped = (load_file(tmp_path / run / checkpoint.FILE) for run in "02")
    assert all(alone[key].equal(helped[key]) for key in alone)


def test_a_finished_run_is_a_model_folder(tmp_path):
    settings = replace(settings_for("generator", tmp_path), init=DRAFT)
    trainer.train(RECIPES["generator"], settings, tmp_path / "run")
    assert json.loads((tmp_path / "run/log.jsonl").read_text().splitlines()[-1])["step"] == 4
    turned = EXAMPLES / "astronaut_turned.jpg"  # a frontal face would skip what was trained
    (face,), (before,) = (
        Frontalizer(Settings(generator=each)).faces(turned) for each in (tmp_path / "run", DRAFT)
    )
    assert 0 < abs(face.view.astype(int) - before.view).mean() < 8


@pytest.mark.parametrize(
    ("method", "loss"),
    [("detector", "score"), ("embedder", "distance"), ("flow", "flow"), ("ccff-gan", "pair_F")],
)
def test_a_recipe_learns(method, loss, tmp_path, monkeypatch):
    monkeypatch.setattr(trainer, "finish", lambda *_: None)
    settings = replace(settings_for(method, tmp_path), steps=48, save_every=16)
    if method == "ccff-gan":
        settings = replace(settings, options={"width": 4, "rate": 3e-3, "paired_only": True})
    trainer.train(RECIPES[method], settings, tmp_path / "run")
    first, _, last = map(json.loads, (tmp_path / "run/log.jsonl").read_text().splitlines())
    assert last[loss] < 0.85 * first[loss]


def test_the_log_gives_the_shares_of_the_gradient(tmp_path, monkeypatch):
    class Tripled(RECIPES["flow"]):
        def updates(self, batch, step):
            for name, losses in super().updates(batch, step):
                yield name, {"once": losses["pose"], "thrice": 3 * losses["pose"]}

    monkeypatch.setattr(trainer, "finish", lambda *_: None)
    trainer.train(Tripled, settings_for("flow", tmp_path), tmp_path / "run")
    for entry in map(json.loads, (tmp_path / "run/log.jsonl").read_text().splitlines()):
        assert (entry["once_share"], entry["thrice_share"]) == pytest.approx((0.25, 0.75), abs=0.01)


def test_muon_steps_as_torchs_own_does():
    torch.manual_seed(0)
    ours = torch.nn.Linear(96, 32)
    theirs, start = copy.deepcopy(ours), ours.weight.detach().clone()
    muon = optimizer.Muon(ours)
    reference = torch.optim.Muon([theirs.weight], 0.01, 0.05, adjust_lr_fn="match_rms_adamw")
    for _ in range(3):
        ours.weight.grad = torch.randn(32, 96) * 0.01
        theirs.weight.grad = ours.weight.grad.clone()
        muon.step(0.01)
        reference.step()
    assert (ours.weight - theirs.weight).norm() < 0.03 * (theirs.weight - start).norm()


@pytest.mark.parametrize("method", ["detector", "embedder", "flow", "generator"])
def test_a_checkpoint_of_format_1_opens_and_nothing_of_it_is_lost(method, tmp_path, monkeypatch):
    """The fixture lists the tensors that such a checkpoint holds. Here each is filled at random."""
    monkeypatch.setattr(trainer, "finish", lambda *_: None)
    listed = json.loads(
        gzip.decompress((SET.parent / "checkpoints-format-1.json.gz").read_bytes())
    )[method]
    stored = {
        k: (torch.rand(shape) * 0.01 + 0.001).to(getattr(torch, kind))
        for k, (kind, shape) in listed.items()
    }
    (run := tmp_path / "run").mkdir()
    facts = {"format": 1, "method": method, "seed": 0, "batch": 4, "step": 3}
    save_file(stored, run / checkpoint.FILE, {"run": json.dumps(facts)})
    (run / "model.onnx").write_text("its graph")
    monkeypatch.setattr(trainer, "TrainStep", lambda *_: lambda *_, **__: ([], torch.zeros(0)))
    monkeypatch.setattr(RECIPES[method], "sheet", lambda _: np.zeros((8, 8, 3), "B"))
    trainer.train(RECIPES[method], settings_for(method, tmp_path), run)
    saved = load_file(run / checkpoint.FILE)
    carried = {"flow": ("state/network.flow", "network.flow/"), "generator": "state/network.flow"}
    going_on = [key for key in stored if key.startswith(carried.get(method, ""))]
    assert len(going_on) > 100 and all(saved[key].equal(stored[key]) for key in going_on)
    if method in carried:
        aside = load_file(run / "format-1" / checkpoint.FILE)
        assert all(aside[key].equal(value) for key, value in stored.items())
        assert (run / "format-1/model.onnx").read_text() == "its graph"


@pytest.mark.parametrize("method", ["ccff-gan", "ff-gan"])
def test_a_run_goes_on_with_the_small_embedder_that_it_began_with(method, tmp_path, monkeypatch):
    monkeypatch.setattr(trainer, "finish", lambda *_: None)
    settings, run = settings_for(method, tmp_path), tmp_path / "run"
    with monkeypatch.context() as patch:  # as in 0.2.0, whose built-in embedder it was
        patch.setattr(checkpoint, "holds_small_embedder", lambda _: True)
        trainer.train(RECIPES[method], replace(settings, steps=2), run)
    before = {key: value.clone() for key, value in load_file(run / checkpoint.FILE).items()}
    trainer.train(RECIPES[method], settings, run)
    after = load_file(run / checkpoint.FILE)
    assert checkpoint.read(run / checkpoint.FILE)[0]["step"] == 4
    assert before["state/recogniser.network.project.1.weight"].shape == (256, 3072)
    assert all(after[key].shape == value.shape for key, value in before.items())


def test_training_refuses_a_folder_of_other_files(tmp_path):
    shutil.copytree(BUILTIN / "detector", tmp_path / "model")
    with pytest.raises(CcffError, match="holds other files"):
        trainer.train(RECIPES["detector"], settings_for("detector", tmp_path), tmp_path / "model")


@pytest.mark.parametrize("role", ["detector", "embedder", "generator"])
def test_a_shipped_graph_is_its_torch_network(role, subject):
    kinds = {"detector": Detector, "generator": generator.Generator}
    network = kinds.get(role, lambda: embedder_of("builtin"))().eval()
    load_weights(network, folder := DRAFT if role == "generator" else BUILTIN / role)
    template = network.crop if role == "embedder" else CANVAS
    vertices = subject.turned(np.array([40, 0, 0]))
    vertices = render.into_crop(vertices, template.affines(render.landmarks(vertices)))
    batch = to_batch([subject.render(vertices, template.size)[0]] * 3).contiguous()
    with torch.no_grad():
        expected = network(batch)[0].numpy().reshape(-1, *network(batch)[0].shape[-1:])
    for exact, tolerance in ((True, 1e-3), (False, 3e-2)):
        outputs = CpuBackend(exact=exact).compile(folder / "model.onnx")(batch.numpy())
        got = next(iter(outputs.values())).reshape(-1, expected.shape[-1])[: len(expected)]
        assert np.linalg.norm(got - expected) < tolerance * np.linalg.norm(expected)


def test_a_training_set_saves_as_it_loads(tmp_path):
    TrainingSet.load(SET).save(tmp_path)
    for a, b in zip(TrainingSet.load(SET).photos, TrainingSet.load(tmp_path).photos, strict=True):
        assert (a.collection, a.person, a.sitting, a.jpeg) == (
            b.collection,
            b.person,
            b.sitting,
            b.jpeg,
        )
        np.testing.assert_equal([a.faces.table, a.mesh], [b.faces.table, b.mesh])


def test_the_detector_learns_from_yunet(shared, tmp_path, monkeypatch, astronaut, clean):
    teacher = shared / "models/yunet_n_dynamic.onnx"
    lesson = YuNet(teacher)(torch.tensor(np.array([astronaut.crop((0, 0, 256, 256)).reduce(2)])))
    assert abs(lesson.centres[0, 0].numpy() * 2 - clean.box.reshape(2, 2).mean(0)).max() < 8
    scores = detector._taught(torch.zeros(1, 16, 16), lesson)[0]
    column, row = (lesson.centres[0, 0] // 8).int()
    assert scores[row, column] > 0.8 and scores[0, 0] == 0 and (scores == -1).any()

    monkeypatch.setattr(trainer, "finish", lambda *_: None)
    settings = replace(settings_for("detector", tmp_path), teacher=teacher, steps=2)
    trainer.train(RECIPES["detector"], settings, tmp_path / "run")
    state = load_file(tmp_path / "run" / checkpoint.FILE)
    assert all(state[f"state/adapters.{n}.weight"].any() for n in range(4))


def test_detector_targets_decode_to_their_face():
    face = np.array([[20, 30, 50, 70, 1, 28, 44, 42, 45, 35, 52, 30, 60, 40, 61]], float)
    target = encode(Detections(face), 96)
    _, decoded = kernels.decode_boxes(
        np.ascontiguousarray(target.transpose(2, 0, 1)[None, :15]), 0.5
    )
    assert len(decoded) and target[..., 15].sum() == pytest.approx(1)
    assert abs(np.delete(decoded - face, 4, 1)).max() < 1e-4


def test_positive_angles_are_right_up_and_clockwise():
    nose, crown = np.array([0, 0, 1]), np.array([0, -1, 0])
    assert (rotation([30, 0, 0]) @ nose)[0] == pytest.approx(0.5)
    assert (rotation([0, 30, 0]) @ nose)[1] == pytest.approx(-0.5)
    assert (rotation([0, 0, 30]) @ crown)[0] == pytest.approx(0.5)
    np.testing.assert_allclose(pose_of(rotation([85, -20, 10])), [85, -20, 10])


@pytest.mark.parametrize("yaw", [0, 45, 70])
def test_the_true_flow_undoes_profiling(yaw, subject):
    vertices = subject.turned(np.array([yaw, 5, 0]))
    vertices = render.into_crop(vertices, CANVAS.affines(render.landmarks(vertices)))
    crop = to_batch([subject.render(vertices, CANVAS.size)[0]])
    truth = torch.from_numpy(
        turned.true_flow(turned.TurnedCrop(None, None, subject, vertices, [yaw]))
    )[None]
    error = (Warp(128)(crop, truth[:, :2]) - to_batch([subject.frontal()[0]])).abs()
    assert error[..., 40:105, 36:56].mean() < 0.04  # the near cheek and eye
    near, far = truth[0, 2, 16:22, 8:12].mean(), truth[0, 2, 16:22, 24:26].mean()
    assert near > 0.95 and (far > 0.9 if yaw == 0 else far < 0.1)


@pytest.mark.parametrize(("yaw", "wanted"), [(10, [57, 96.6]), (70, [54, 90])])
def test_the_true_view_keeps_its_crops_framing_unless_far_turned(yaw, wanted, subject):
    vertices = subject.framed(np.array([yaw, 0, 0]), CANVAS)
    lower_and_larger = (vertices - [96, 94, 0]) * 1.1 + [96, 97, 0]
    mesh = turned.frontal_mesh(turned.TurnedCrop(None, None, subject, lower_and_larger, [yaw]))
    assert geometry.midpoints(render.landmarks(mesh))[:, 1] == pytest.approx(wanted, abs=0.1)


def test_no_flow_is_a_view_of_the_crop(astronaut, clean):
    image, crop = np.asarray(astronaut), CANVAS
    batch = kernels.align([image], crop.affines(clean.landmarks)[None], crop.size, kernels.RAW)
    view = kernels.align(
        [image], geometry.VIEW.affines(clean.landmarks)[None], (128, 128), kernels.RAW
    )
    warped = Warp(128)(torch.from_numpy(batch), torch.zeros(1, 2, 32, 32))
    np.testing.assert_allclose(warped, view, atol=0.02)
