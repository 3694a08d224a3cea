"""The generator's canvas, its masks of trust, and the samples that it learns from."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

torch = pytest.importorskip("torch", reason="needs the train extra")

from tiny_runs import SET

from ccfftool import CcffError
from ccfftool.ops import kernels
from ccfftool.training.data import batches
from ccfftool.training.data.completion_samples import CompletionSamples
from ccfftool.training.data.dataset import TrainingSet
from ccfftool.training.data.hiding import Hiding
from ccfftool.training.networks import canvas
from ccfftool.training.networks.canvas import CANVAS, OUTSIDE, in_canvas, in_view
from ccfftool.training.networks.generator import Generator
from ccfftool.training.networks.trust import Trust

ALL = torch.ones(1, 1, 96, 96)


@pytest.fixture(scope="module")
def network():
    return Generator().eval()


def masks_at(yaw, inside=ALL, person=ALL):
    return Trust()(inside, person, ALL, torch.full((1, 1, 1, 1), float(yaw)))


@pytest.mark.parametrize("side", [16, 64, 128])
def test_a_view_lies_in_its_canvas_at_any_resolution(side):
    view = torch.rand(1, 2, side, side)
    whole = in_canvas(view)
    assert whole.shape[-2:] == (side * 3 // 2,) * 2 and in_view(whole).equal(view)
    assert whole.sum() == pytest.approx(view.sum())


@given(st.floats(0, 90))
def test_less_is_kept_as_the_head_turns_and_never_by_a_jump(yaw):
    before, after = (in_view(masks_at(angle).kept) for angle in (yaw, yaw + 0.5))
    assert (after <= before + 1e-6).all() and (before - after).mean() < 0.05
    assert before[0, 0, 36:42, 20:26].min() == 1  # the near cheek


def test_a_frontal_face_is_kept_whole_and_a_profile_only_on_its_near_side():
    assert masks_at(5, person=ALL * 0).kept.min() == 1
    assert all(mask[..., 49:].max() == 0 for mask in masks_at(80))
    assert all(mask.max() == 0 for mask in masks_at(5, inside=ALL * 0))


@given(st.integers(0, 999))
def test_a_crop_shows_where_its_photo_ends(network, seed):
    rng = np.random.default_rng(seed)
    photo = np.full((*rng.integers(60, 200, 2), 3), level := rng.integers(256), np.uint8)
    affine = np.array([[1, 0, -20], [0, 1, -10]]) + rng.normal(0, 1, (2, 3)) * [0.1, 0.1, 5]
    crop = kernels.align([photo], affine[None], CANVAS.size, kernels.Normalization(), OUTSIDE)
    small = network.small(torch.from_numpy(crop))
    black = kernels.align([photo * 0 + 255], affine[None], CANVAS.size, fill=0)[0, ::2, ::2, 0]
    inside = small.inside[0, 0].numpy() > 0
    assert black[inside].min() == 255 and inside.sum() > 0.7 * (black == 255).sum()
    assert small.picture[0, :, inside].numpy() == pytest.approx(level / 127.5 - 1, abs=1e-3)
    assert small.picture.abs().max() <= 1.001


def test_a_hidden_frontal_is_wanted_as_it_is_shown_on_its_near_side(network):
    torch.manual_seed(0)
    source = CompletionSamples(TrainingSet.load(SET), None)
    rows = batches.stacked(source.row(np.random.default_rng(n)) for n in range(16))
    *_, photos, masks = map(torch.from_numpy, rows)
    yaw = torch.full((16, 1, 1, 1), 33.0)
    lesson = Hiding()(
        network, batches.pictures(photos), masks.permute(0, 3, 1, 2) / 255, masks_at(33), yaw
    )
    kept = torch.nn.functional.interpolate(in_view(canvas.eroded(lesson.shown.kept)), size=128) == 1
    assert 0.2 < kept.float().mean() < 0.7
    change = ((lesson.view - lesson.shown.view) * kept).abs()
    assert change[..., :64].max() < 1e-5 and change[..., 64:].max() > 0.1  # the far rim is shaded
    assert ((lesson.view - lesson.shown.view) * ~kept).abs().mean() > 1e-3


def test_a_missing_matte_teacher_is_named(tmp_path):
    with pytest.raises(CcffError, match="no matte teacher"):
        CompletionSamples(TrainingSet.load(SET), tmp_path / "none.tflite")
