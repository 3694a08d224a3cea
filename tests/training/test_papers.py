"""The papers' recipes: which weights move when, and that a run is a working generator."""

import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from conftest import EXAMPLES, assert_whole, cli
from PIL import Image

torch = pytest.importorskip("torch", reason="needs the train extra")

from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from ccfftool import CcffError, Frontalizer, Settings
from ccfftool.stages import embed
from ccfftool.training.data.dataset import TrainingSet
from ccfftool.training.engine import checkpoint, recipe, trainer
from ccfftool.training.engine.distributed import ProcessGroup
from ccfftool.training.engine.loader import load_batches
from ccfftool.training.engine.train_step import TrainStep
from ccfftool.training.prepare import prepare
from ccfftool.training.recipes import RECIPES


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("papers")
    rows = [f"{path},{path.name[0]},one" for path in sorted(EXAMPLES.iterdir())]
    (folder / "list.csv").write_text("\n".join(["path,person,sitting", *rows]))
    prepare([folder / "list.csv"], folder / "set", "plain", None, 10, print)
    return folder / "set"


def make(method, data, init=None, steps=None, **options):
    settings = recipe.TrainSettings(
        method, data, steps, 4, init=init, options={"width": 4} | options
    )
    torch.manual_seed(0)
    return RECIPES[method](TrainingSet.load(data), settings)


def trace(made, step=0):
    """For each update of a step: its losses, and the submodules whose weights then changed."""
    group, seen, updates = ProcessGroup(torch.device("cpu")), [], made.updates

    def watched(batch, step):
        for moved, losses in updates(batch, step):
            before = {name: weight.clone() for name, weight in made.named_parameters()}
            yield moved, losses
            changed = [
                name for name, weight in made.named_parameters() if not weight.equal(before[name])
            ]
            parts = {
                next((part for part in made.rates if name.startswith(part)), name)
                for name in changed
            }
            seen.append((set(losses), parts))

    made.updates = watched
    optimizers = {name: made.optimizer(made.get_submodule(name)) for name in made.rates}
    TrainStep(made, optimizers, group)(next(load_batches(made, group, 0, 0, 0)), step)
    made.updates = updates
    return seen


def test_algorithm_1(data):
    assert trace(make("ccff-gan", data)) == [
        ({"dis_F"}, {"discriminator"}),
        ({"pair_F", "cc_N", "adv_F", "ip_F"}, {"network"}),
        ({"dis_N"}, {"discriminator"}),
        ({"pair_N", "cc_F", "adv_N", "ip_N"}, {"to_pose"}),
    ]


def test_the_ablations_and_the_baseline(data):
    assert trace(make("ccff-gan", data, without=["adv", "pair", "ip"])) == [
        ({"cc_N"}, {"network"}),
        ({"cc_F"}, {"to_pose"}),
    ]
    assert trace(make("ccff-gan", data, paired_only=True)) == [
        ({"dis_F"}, {"discriminator"}),
        ({"pair_F", "adv_F", "ip_F"}, {"network"}),
    ]
    for cause, options in {
        "takes some of pair": {"without": ["rec"]},
        "no --stages": {"stages": [1]},
    }.items():
        with pytest.raises(CcffError, match=cause):
            make("ccff-gan", data, **options)


def test_the_defaults_are_the_papers():
    ccff, ff = RECIPES["ccff-gan"], RECIPES["ff-gan"]
    assert (ccff.steps, ccff.batch, ccff.defaults["rate"], ccff.defaults["width"]) == (
        40_000,
        4,
        1e-4,
        64,
    )
    assert (ff.batch, ff.defaults["rate"], ff.defaults["width"]) == (128, 2e-4, 64)


def test_ff_gans_three_stages(data):
    made, rest = make("ff-gan", data), {"p", "gan", "tv", "sym", "id"}
    epoch, both = made.epoch, {"network.regressor", "network.generator"}
    judge = ({"dis"}, {"discriminator"})
    assert made.steps == 50 * epoch
    assert trace(made, 20 * epoch - 1) == [judge, (rest, both)]
    assert trace(made, 20 * epoch) == [judge, (rest | {"rec"}, both)]
    assert trace(made, 40 * epoch) == [
        judge,
        (rest | {"rec"}, both),
        ({"c"}, {"recogniser", "classifier"}),
    ]
    assert [made.rate("network.generator", n * epoch) for n in (0, 20, 40)] == pytest.approx(
        [2e-4, 2e-5, 1e-6]
    )
    assert made.stage(0).weights == {"rec": 0, "id": 0.01, "tv": 1, "sym": 1, "gan": 1}
    assert made.stage(20 * epoch).weights == {"rec": 1, "id": 1, "tv": 0.5, "sym": 0.8, "gan": 1}


def test_ff_gans_multipie_schedule(data):
    with pytest.raises(CcffError, match="needs --init"):
        make("ff-gan", data, schedule="multipie")
    made = make("ff-gan", data, init=Path("a run"), schedule="multipie")
    late = 10 * made.epoch
    assert [made.rate("network.generator", step) for step in (0, late)] == pytest.approx(
        [1e-4, 5e-5]
    )
    assert set(made.stage(0).weights.values()) == {1}
    assert [len(trace(made, step)) for step in (0, late)] == [2, 3]
    # The profiled faces reach R's loss, and no other.
    batch = next(load_batches(made, ProcessGroup(torch.device("cpu")), 0, 0, 0))
    a, b = (
        list(made.updates(each, 0))[1][1] for each in (batch, (*batch[:6], batch[6] // 2, batch[7]))
    )
    assert [name for name in a if a[name] != b[name]] == ["p"]


def test_coefficient_counts(data, tmp_path):
    assert len(make("ff-gan", data, coefficients=(5, 3, 2)).importance) == 8 + 5 + 3 + 2
    with pytest.raises(CcffError, match="fewer than"):
        make("ff-gan", data, coefficients=(199, 29, 40))
    whole, rng = TrainingSet.load(data), np.random.default_rng(0)
    replace(
        whole, photos=[replace(p, coefficients=rng.normal(0, 1e4, 268)) for p in whole.photos]
    ).save(tmp_path)
    made = make("ff-gan", tmp_path)
    p = made.samples(rng, 4)[4]
    assert p.shape == (4, 8 + 199 + 29 + 40) and abs(p).max() < 10 and len(trace(made)) == 2


@pytest.mark.parametrize("method", ["ccff-gan", "ff-gan"])
def test_a_run_is_a_generator(method, data, tmp_path, frontalizer):
    run = tmp_path / "run"
    done = cli(
        "train", method, "--data", data, "--out", run, "--steps", 3, "--batch", 4, "--width", 4
    )
    assert done.returncode == 0, done.stderr
    assert (
        cli("frontalize", EXAMPLES, "--out", tmp_path / "out", "--generator", run).returncode == 0
    )
    rows, builtin = assert_whole(tmp_path / "out"), list(frontalizer.faces(EXAMPLES))
    assert rows.yaw.tolist() == pytest.approx([face.yaw for face in builtin], abs=1)
    assert rows.invented.tolist() == pytest.approx([face.invented for face in builtin], abs=0.02)
    events = EventAccumulator(str(run / "tensorboard")).Reload().Tags()
    assert events["images"] == ["samples"] and len(events["scalars"]) > 5
    done = cli(
        "rotate",
        EXAMPLES / "hopper.jpg",
        "--out",
        tmp_path / "turned",
        "--generator",
        run,
        "--yaw",
        "-45,45",
    )
    if method == "ff-gan":
        assert done.returncode == 1 and "no frontal-to-turned generator" in done.stderr
    else:
        left, right = (
            np.asarray(Image.open(path)) for path in sorted((tmp_path / "turned").glob("*.jpg"))
        )
        assert left.shape == (128, 128, 3) and (left != right).any()
    settings = recipe.TrainSettings(method, data, 1, 4, init=run, options={"width": 8})
    with pytest.raises(CcffError, match="other networks than these settings make"):
        trainer.train(RECIPES[method], settings, tmp_path / "wider")


@pytest.mark.parametrize("network", ["resnet50", "lightcnn", "casia"])
def test_a_trained_recogniser_serves_in_the_losses_and_as_the_embedder(
    network, data, tmp_path, astronaut, monkeypatch
):
    options = {"network": network, "width": 16}
    trainer.train(
        RECIPES["recogniser"],
        recipe.TrainSettings("recogniser", data, 2, 4, options=options),
        tmp_path,
    )
    assert len(trace(make("ccff-gan", data, recogniser=tmp_path))) == 4
    with pytest.raises(CcffError, match="cannot tell the bundled portraits apart"):
        Frontalizer(Settings(embedder=tmp_path))  # two steps teach it nothing
    monkeypatch.setattr(embed, "LEAST_MARGIN", -2)
    (face,) = Frontalizer(Settings(embedder=tmp_path)).faces(np.asarray(astronaut))
    assert np.linalg.norm(face.embedding) == pytest.approx(1)


def test_two_processes_under_torchrun_share_gradients_and_resume_exactly(data, tmp_path):
    def run(name, steps, processes):
        launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", str(processes)]
        launch += [
            "--rdzv-backend",
            "c10d",
            "--rdzv-endpoint",
            "127.0.0.1:0",
            "--local-addr",
            "127.0.0.1",
        ]
        job = ["-m", "ccfftool", "train", "ccff-gan", "--data", data, "--out", tmp_path / name]
        job += ["--width", "4", "--paired-only", "--device", "cpu", "--steps", str(steps)]
        done = subprocess.run([*launch, *job], capture_output=True, text=True, timeout=300)
        assert done.returncode == 0, done.stderr
        return load_file(tmp_path / name / checkpoint.FILE)

    whole = run("whole", 2, 2)
    _ = run("parts", 1, 2)
    parts = run("parts", 2, 2)
    alone = run("alone", 2, 1)
    assert all(whole[key].equal(parts[key]) for key in whole)
    assert not whole[key := "state/network.generator.last.0.weight"].equal(alone[key])
    assert [
        json.loads(line)["step"] for line in (tmp_path / "whole/log.jsonl").read_text().splitlines()
    ] == [2]


@pytest.mark.parametrize("method", ["ccff-gan", "ff-gan"])
def test_london_with_no_other_flags(method, shared, tmp_path):
    """At the paper's width. FF-GAN's batch of 128 would take minutes on two cores."""
    london, small = shared / "data/london", ["--batch", 4] * (method == "ff-gan")
    for command in (
        ["prepare", london, "--out", tmp_path / "set"],
        [
            "train",
            method,
            "--data",
            tmp_path / "set",
            "--out",
            tmp_path / "run",
            "--steps",
            2,
            *small,
        ],
        ["frontalize", london / "004", "--out", tmp_path / "out", "--generator", tmp_path / "run"],
    ):
        assert (done := cli(*command)).returncode == 0, done.stderr
    assert len(assert_whole(tmp_path / "out")) == 10
