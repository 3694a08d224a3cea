"""A generator that knows where its photo ends, and paints a canvas around its view."""

import numpy as np
import pytest
from conftest import DRAFT, EXAMPLES
from PIL import Image, ImageOps

from ccfftool import Frontalizer, Settings


def drafted(photo, **settings):
    (face,) = Frontalizer(Settings(generator=DRAFT, masks=True, **settings)).faces(
        np.asarray(photo)
    )
    return face


def test_a_tight_photos_edge_is_not_smeared_and_counts_as_invented(astronaut):
    tight = np.array(astronaut.crop((95, 70, 195, 185)))
    tight[:2] = (0, 255, 0)
    face = drafted(tight)
    red, green, _ = face.view[:12].reshape(-1, 3).mean(0)
    assert green < red + 10
    assert face.mask[:12].min() > 200 and face.mask[50:90, 45:83].mean() < 30


def test_a_whole_frontal_photo_is_not_painted(hopper):
    face = drafted(hopper)
    assert face.invented < 0.02 and face.mask.mean() < 3


@pytest.mark.parametrize("mirrored", [False, True])
def test_the_head_template_keeps_the_near_side_and_paints_the_far_one(mirrored):
    photo = Image.open(EXAMPLES / "astronaut_turned.jpg")
    face = drafted(ImageOps.mirror(photo) if mirrored else photo, template="head", size=128)
    mask = face.mask[:, ::-1] if mirrored else face.mask
    assert mask[62:78, 48:58].mean() < 80 and mask[:, 100:].mean() > 240
    (again,) = Frontalizer().faces(face.view)
    assert abs(again.yaw) < 12 and again.embedding @ face.embedding > 0.5
