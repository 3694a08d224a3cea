import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from ccfftool.ops import geometry
from ccfftool.ops.geometry import ARCFACE, MIRRORED, VIEW, VIEW_LANDMARKS

PROFILE = np.array([[64.0, 54], [64, 54], [80, 72], [64, 90], [64, 90]])
placements = st.builds(
    lambda scale, angle, x, y: geometry.from_turn(scale * np.exp(1j * angle), np.array(x + 1j * y)),
    st.floats(0.1, 30),
    st.floats(-3, 3),
    st.floats(-500, 5000),
    st.floats(-500, 5000),
)


@given(placements)
def test_alignment_recovers_the_placement(placement):
    for template, points in (
        (VIEW, VIEW_LANDMARKS),
        (VIEW, PROFILE),
        (ARCFACE, np.array(ARCFACE.points)),
    ):
        np.testing.assert_allclose(
            template.affines(geometry.apply(placement, points)), placement, atol=1e-6
        )


@given(placements)
def test_mirroring_turns_a_face_that_looks_left_to_the_right(placement):
    turned = VIEW_LANDMARKS.copy()
    turned[2, 0] -= 12
    landmarks = geometry.apply(placement, turned)
    assert geometry.looks_left(landmarks)
    for template in (VIEW, ARCFACE):
        in_crop = geometry.apply(geometry.invert(template.affines(landmarks, True)), landmarks)[
            MIRRORED
        ]
        assert not geometry.looks_left(in_crop)
        assert abs(geometry.tilt(in_crop)) < 0.1


def test_tilt_is_clockwise():
    quarter_turn = geometry.from_turn(np.array(1j), np.array(0j))  # right goes to down
    assert np.isclose(geometry.tilt(geometry.apply(quarter_turn, VIEW_LANDMARKS)), np.pi / 2)
