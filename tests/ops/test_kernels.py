import threading

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ccfftool import _kernels
from ccfftool.ops import kernels
from ccfftool.ops.kernels import RAW, ImageBatch, Normalization

SIZES = [(1, 1), (1, 9), (7, 2), (37, 53), (200, 120)]
MAPS = {
    "identity": [[1, 0, 0], [0, 1, 0]],
    "shift": [[1, 0, -3.25], [0, 1, 4.5]],
    "enlarge": [[0.3, 0, 1], [0, 0.3, -1]],
    "rotate": [[0.8, -0.6, 9], [0.6, 0.8, -7]],
    "mirror": [[-1.1, 0.1, 30], [0.1, 1.1, 0]],
    "shrink": [[2.3, -0.9, 4], [0.9, 2.3, -20]],
    "shrink far": [[7, 0, -30], [0, 7, -30]],
    "outside": [[3, 0, 5000], [0, 3, -5000]],
}
QUARTER = np.array([[4.0, 0, 0], [0, 4, 0]])
IMAGENET_BGR = Normalization((104.0, 116.0, 124.0), (57.0, 57.5, 58.0), bgr=True)


def noise(height, width):
    return np.random.default_rng(height * 1000 + width).integers(0, 256, (height, width, 3), "B")


def resize(images, steps, size, norm=None, fill=128):
    windows = [[0, 0, *image.shape[1::-1]] for image in images]
    return ImageBatch(images).resize(np.arange(len(images)), windows, steps, size, norm, fill)


def reference_align(image, matrix, size, fill):
    matrix = np.array(matrix, float)
    scale = np.linalg.norm(matrix[:, :2], axis=0).max()
    reach = (1 - 1 / scale) / 2
    offsets = [0] if scale <= 1.3 else np.linspace(-reach, reach, int(np.ceil(scale / 1.3)))
    border = {"mode": "edge"} if fill is None else {"constant_values": fill}
    padded = np.pad(image.astype(float), ((1, 2), (1, 2), (0, 0)), **border)
    y, x = np.mgrid[: size[1], : size[0]] + 0.5
    samples = []
    for dy in offsets:
        for dx in offsets:
            u, v = np.tensordot(matrix, [x + dx, y + dy, np.ones_like(x)], 1) + 0.5
            (i, a) = np.divmod(u.clip(0, image.shape[1] + 1), 1)
            (j, b) = np.divmod(v.clip(0, len(image) + 1), 1)
            i, j, a, b = i.astype(int), j.astype(int), a[..., None], b[..., None]
            top = padded[j, i] * (1 - a) + padded[j, i + 1] * a
            bottom = padded[j + 1, i] * (1 - a) + padded[j + 1, i + 1] * a
            samples.append(top * (1 - b) + bottom * b)
    return np.mean(samples, 0)


@pytest.mark.parametrize("fill", [None, 0, 128])
@pytest.mark.parametrize("name", MAPS)
def test_align_matches_numpy_on_a_mixed_batch(name, fill):
    images, affines = [noise(*size) for size in SIZES], [MAPS[name]] * len(SIZES)
    expected = np.array([reference_align(image, MAPS[name], (33, 24), fill) for image in images])
    assert abs(kernels.align(images, affines, (33, 24), fill=fill) - expected).max() <= 0.51
    normalised = (expected[..., ::-1] - IMAGENET_BGR.mean) / IMAGENET_BGR.std
    got = kernels.align(images, affines, (33, 24), IMAGENET_BGR, fill)
    np.testing.assert_allclose(got, normalised.transpose(0, 3, 1, 2), atol=1e-4)


@given(
    st.floats(0.2, 1.24), st.floats(-4, 4), st.floats(-40, 80), st.floats(-40, 80), st.booleans()
)
def test_align_matches_opencv_when_not_shrinking(scale, angle, x, y, replicate):
    image = cv2.GaussianBlur(noise(60, 50), (0, 0), 1)
    linear = scale * np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    # OpenCV puts pixel centres on whole numbers.
    theirs = np.column_stack([linear, linear @ [0.5, 0.5] + [x - 0.5, y - 0.5]])
    border = cv2.BORDER_REPLICATE if replicate else cv2.BORDER_CONSTANT
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    expected = cv2.warpAffine(image, theirs, (40, 30), None, flags, border, (128, 128, 128))
    ours = np.column_stack([linear, [x, y]])
    got = kernels.align([image], [ours], (40, 30), fill=None if replicate else 128)[0]
    assert abs(got.astype(int) - expected).max() <= 2


@pytest.mark.parametrize("scale", [2, 3.3, 8, 21.7])
def test_shrinking_does_not_alias(scale):
    checks = np.indices((900, 900, 3))[:2].sum(0) % 2 * 255
    affine = [[scale * 0.98, -scale * 0.2, 200], [scale * 0.2, scale * 0.98, 20]]
    assert kernels.align([checks.astype("B")], [affine], (24, 24)).std() < 10
    assert resize([checks.astype("B")], [[scale, scale]], (24, 24)).std() < 10


@pytest.mark.parametrize("size", [(1, 1), (16, 16), (31, 20), (64, 48)])
def test_resize_matches_opencv_on_a_mixed_batch(size):
    images = [noise(48, 64), noise(96, 128), noise(333, 71), noise(600, 800), noise(7, 1)]
    steps = [(image.shape[1] / size[0], len(image) / size[1]) for image in images]
    for image, step, got in zip(images, steps, resize(images, steps, size, RAW), strict=True):
        methods = [cv2.INTER_AREA if s >= 1 else cv2.INTER_LINEAR for s in step]
        wide = cv2.resize(image.astype("f"), (size[0], len(image)), interpolation=methods[0])
        expected = cv2.resize(wide, size, interpolation=methods[1])
        np.testing.assert_allclose(got.transpose(1, 2, 0), expected, atol=0.05)


def test_resize_pads_past_the_image():
    canvas = resize([np.full((20, 40, 3), 9, "B")], [(2, 2)], (32, 32), fill=77)[0]
    expected = np.full((32, 32, 3), 77)
    expected[:10, :20] = 9
    np.testing.assert_array_equal(canvas, expected)


def test_rows_may_have_any_stride():
    image = noise(50, 60)[::-2, 5:40]
    np.testing.assert_array_equal(kernels.align([image], [MAPS["identity"]], (35, 25))[0], image)


@pytest.mark.parametrize("norm", [Normalization(), IMAGENET_BGR])
def test_pack_undoes_normalisation_and_mirrors(norm):
    image = noise(20, 30)
    batch = kernels.align([image] * 2, [MAPS["identity"]] * 2, (30, 20), norm)
    np.testing.assert_array_equal(kernels.pack(batch, [False, True], norm), [image, image[:, ::-1]])


def slid(image, mirror, weights=(0.6, 0.3), paint=10):
    """What a generator would give if it only cut the middle 128 px out of a 160 px crop."""
    crop = kernels.align([image], [QUARTER], (160, 128))[0, :, 16:144]
    view = weights[0] * crop + weights[1] * crop[:, ::-1] + paint
    cells = np.arange(2, 128, 4)
    source = np.float32([[*np.meshgrid(cells + 16, cells), np.ones((32, 32))]])
    blend = np.float32(weights).repeat(64 * 64).reshape(1, 2, 64, 64)
    views = np.ascontiguousarray(view[None, :, :: -1 if mirror else 1].round(), "B")
    return kernels.Warped(views, source, blend, [mirror])


@pytest.mark.parametrize("mirror", [False, True])
@pytest.mark.parametrize("side", [130, 301, 512])
def test_enlarge_blends_the_photos_own_pixels_and_keeps_the_paint(side, mirror):
    image = noise(512, 640)
    (got,) = ImageBatch([image]).enlarge([0], QUARTER[None], (160, 128), slid(image, mirror), side)
    (own,) = kernels.align([image], [[[512 / side, 0, 64], [0, 512 / side, 0]]], (side, side))
    wanted = 0.6 * own + 0.3 * own[:, ::-1] + 10
    np.testing.assert_allclose(got[:, ::-1] if mirror else got, wanted, atol=2.5)


def test_enlarge_reads_only_the_crop_whatever_the_flow():
    image = np.full((512, 640, 3), 100, "B")
    made = slid(image, False)
    made.source[0, :2, ::2], made.source[0, :2, 1::4] = 1e30, -1e30
    assert (ImageBatch([image]).enlarge([0], QUARTER[None], (160, 128), made, 200) == 100).all()


def test_pack_saturates():
    batch = np.array([-9, 9, np.nan], "f").repeat(9).reshape(1, 3, 1, 9)
    assert kernels.pack(batch, [False], Normalization()).ravel().tolist() == [0, 255, 0] * 9


def test_rasterize_keeps_the_nearest_surface():
    vertices = [
        [0, 0, 1, 0],
        [8, 0, 1, 8],
        [0, 8, 1, 0],
        [0, 0, 2, 50],
        [3, 0, 2, 50],
        [0, 3, 2, 50],
    ]
    for order in ([[0, 1, 2], [3, 4, 5]], [[5, 4, 3], [0, 1, 2]]):
        values = _kernels.rasterize(vertices, order, 8, 8)[..., 3]
        assert (values[0, 0], values[0, 5]) == pytest.approx((50, 5.5))
        assert np.isnan(values[7, 7])


@pytest.mark.parametrize(
    ("image", "affines", "cause"),
    [
        (np.zeros((4, 4), "B"), [MAPS["identity"]], "an image must be"),
        (np.zeros((4, 4, 3), "f"), [MAPS["identity"]], "an image must be"),
        (noise(4, 4)[..., ::-1], [MAPS["identity"]], "contiguous rows"),
        (noise(4, 4)[:0], [MAPS["identity"]], "empty"),
        (noise(4, 4), [MAPS["identity"]] * 2, "affines must be"),
        (noise(4, 4), np.full((1, 2, 3), np.nan), "finite"),
    ],
)
def test_bad_arguments_are_refused(image, affines, cause):
    with pytest.raises(ValueError, match=cause):
        kernels.align([image], affines, (8, 8))


def test_the_gil_is_released():
    # Only with the GIL released can this thread see the output half written.
    image, out = np.full((2000, 2000, 3), 1, "B"), np.zeros((40, 100, 100, 3), "B")
    arguments = np.zeros(40), [[[20, 0, 0], [0, 20, 0]]] * 40, (100, 100), None, None, out
    worker = threading.Thread(target=ImageBatch([image]).align, args=arguments)
    worker.start()
    states = set()
    while worker.is_alive():
        states.add((out[0, 0, 0, 0], out[-1, -1, -1, -1]))
    assert (1, 0) in states


def test_a_window_is_that_part_of_the_image():
    image = noise(40, 50)
    got = ImageBatch([noise(3, 3), image]).resize(
        np.array([1]), [[7, 5, 39, 29]], [[2, 2]], (20, 20)
    )
    np.testing.assert_array_equal(got, resize([image[5:29, 7:39]], [[2, 2]], (20, 20)))
    for index, window, cause in ((2, [0, 0, 1, 1], "no image"), (0, [0, 0, 51, 1], "within")):
        with pytest.raises(ValueError, match=cause):
            ImageBatch([image]).resize(np.array([index]), [window], [[2, 2]], (20, 20))


def test_gather_decodes_the_cells_over_the_threshold():
    grid = np.zeros((2, 15, 3, 4), "f")
    grid[1, :7, 2, 1] = [np.log(3), 0.25, -0.5, 0, np.log(2), 1, 0.5]
    image_index, faces = kernels.decode_boxes(grid, 0.1)
    assert image_index.tolist() == [1]
    np.testing.assert_allclose(faces[0, :9], [12, -44, 44, 20, 0.75, 76, 52, 12, 20], atol=1e-4)


@given(st.integers(0, 999))
def test_suppress_and_vote_match_numpy(seed):
    rng, faces = np.random.default_rng(seed), np.zeros((30, 15))
    image_index, faces[:, :2] = np.sort(rng.integers(0, 3, 30)), rng.uniform(0, 40, (30, 2))
    faces[:, 2:4], faces[:, 4:] = faces[:, :2] + rng.uniform(9, 30, (30, 2)), rng.random((30, 11))
    a, b, areas = faces[:, None], faces, (faces[:, 2:4] - faces[:, :2]).prod(1)
    shared = (
        (np.minimum(a[..., 2:4], b[:, 2:4]) - np.maximum(a[..., :2], b[:, :2])).clip(0).prod(-1)
    )
    shared *= image_index[:, None] == image_index
    kept = []
    for n in np.lexsort([-faces[:, 4], image_index]):
        small, large = np.minimum(areas[n], areas[kept]), np.maximum(areas[n], areas[kept])
        if not any((shared[n, kept] >= 0.6 * small) & (large < 3 * small)):
            kept.append(n)
    assert _kernels.nms(image_index, faces, 0.6, 3).tolist() == kept
    members = (shared / (areas[:, None] + areas - shared) > 0.3)[kept]
    means, best = _kernels.vote(image_index[kept], faces[kept], image_index, faces, 0.3)
    weights = members * faces[:, 4] ** 4
    np.testing.assert_allclose(means, weights @ faces / weights.sum(1, keepdims=True))
    np.testing.assert_allclose(best, (members * faces[:, 4]).max(1))
