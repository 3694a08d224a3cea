"""The built-in models, through the API."""

import io
import itertools

import numpy as np
import pytest
from conftest import EXAMPLES
from PIL import Image, ImageFilter, ImageOps

from ccfftool import Frontalizer, PhotoError, Settings
from ccfftool.ops.detections import Detections
from ccfftool.ops.kernels import ImageBatch
from ccfftool.stages.faces import FaceBatch

SAME = 0.7  # a cosine that only the same face reaches


def scaled(image, factor):
    return image.resize((round(image.width * factor), round(image.height * factor)))


def height_of(face):
    return face.box[3] - face.box[1]


def test_a_face_is_described_in_full(clean):
    assert clean.view.shape == (128, 128, 3) and clean.view.dtype == np.uint8
    assert clean.embedding.dtype == np.float32
    assert np.linalg.norm(clean.embedding) == pytest.approx(1, abs=1e-5)
    assert abs(clean.landmarks[:2] - [[124, 101], [167, 104]]).max() < 5
    assert (clean.box[:2] < clean.landmarks).all() and (clean.landmarks < clean.box[2:]).all()
    assert abs(clean.yaw) < 12 and clean.identity > 0.8


def test_a_turned_face_comes_out_frontal_either_way(frontalizer, clean):
    image = Image.open(EXAMPLES / "astronaut_turned.jpg")
    right, left = frontalizer.faces([np.asarray(image), np.asarray(ImageOps.mirror(image))])
    assert right.yaw > 25 and left.yaw < -25
    assert abs(right.view.astype(int) - left.view[:, ::-1]).mean() < 8
    (again,) = frontalizer.faces(right.view)
    assert abs(again.yaw) < 10
    assert again.embedding @ clean.embedding > 0.6


@pytest.mark.parametrize("angle", [-135, -90, -45, -20, 30, 60, 180])
def test_a_tilted_head(angle, frontalizer, astronaut, clean):
    (face,) = frontalizer.faces(np.asarray(astronaut.rotate(-angle, Image.BICUBIC, expand=True)))
    assert (face.roll - clean.roll - angle + 180) % 360 == pytest.approx(180, abs=5)
    assert face.embedding @ clean.embedding > SAME


def test_a_thumbnail(frontalizer, clean):
    (face,) = frontalizer.faces(
        np.asarray(Image.open(EXAMPLES / "astronaut.jpg").resize((200, 200)))
    )
    assert face.embedding @ clean.embedding > SAME


@pytest.mark.parametrize("factor", [0.5, 1, 1.7, 3, 5, 9, 20])
def test_a_face_that_fills_the_frame(factor, frontalizer, astronaut, clean):
    (face,) = frontalizer.faces(np.asarray(scaled(astronaut.crop(clean.box.tolist()), factor)))
    assert face.embedding @ clean.embedding > SAME


@pytest.mark.parametrize("height", [160, 2000])
def test_a_48_megapixel_photo(height, tmp_path, frontalizer, astronaut, clean):
    factor = height / height_of(clean)
    photo = Image.new("RGB", (8000, 6000), "tan")
    exif = Image.Exif()
    photo.paste(scaled(astronaut, factor), (3000, 1000))
    exif[274] = 6
    photo.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "a.jpg", quality=92, exif=exif)
    (face,) = frontalizer.faces(tmp_path)
    assert abs((face.landmarks - (3000, 1000)) / factor - clean.landmarks).mean() < 2
    assert face.embedding @ clean.embedding > 0.9


@pytest.fixture(scope="module")
def group(astronaut, clean):
    """Twelve faces of 32 px, around a central one of 50 px, and one of 90 px in a corner."""
    photo = Image.new("RGB", (1200, 700), "slategray")
    places = [(32, (40 + 97 * n, 30 + 3 * n)) for n in range(12)] + [
        (50, (540, 290)),
        (90, (20, 440)),
    ]
    for height, corner in places:
        photo.paste(scaled(astronaut, height / height_of(clean)), corner)
    return np.asarray(photo)


def test_a_group_is_numbered_from_the_left(frontalizer, group):
    faces = list(frontalizer.faces(group))
    assert [face.face for face in faces] == list(range(14))
    centres = [face.box[0] + face.box[2] for face in faces]
    assert centres == sorted(centres)


@pytest.mark.parametrize(
    ("settings", "heights"),
    [(Settings("largest"), [90]), (Settings("central"), [50]), (Settings(min_face=85), [90])],
)
def test_choosing_faces(settings, heights, group):
    assert [height_of(f) for f in Frontalizer(settings).faces(group)] == pytest.approx(
        heights, rel=0.15
    )


def test_min_face_reaches_smaller_faces(frontalizer, astronaut, clean):
    photo = Image.new("RGB", (4000, 2600), "slategray")
    for left in range(0, 3900, 105):  # some fall across the seams between tiles
        photo.paste(scaled(astronaut, 36 / height_of(clean)), (left, 100))
    assert not list(frontalizer.faces(np.asarray(photo)))
    assert len(list(Frontalizer(Settings(min_face=32)).faces(np.asarray(photo)))) == 38


def test_a_panoramas_faces_are_found(frontalizer, astronaut, clean):
    photo = Image.new("RGB", (14_000, 3800), "slategray")
    for left in (500, 7000, 13_000):
        photo.paste(scaled(astronaut, 190 / height_of(clean)), (left, 1500))
    assert len(list(frontalizer.faces(photo))) == 3


def test_a_pil_image_gives_what_its_file_does(frontalizer, astronaut, clean, tmp_path):
    exif = Image.Exif()
    exif[274] = 6
    astronaut.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "a.png", exif=exif)
    (alone,) = frontalizer.faces(Image.open(tmp_path / "a.png"))
    for face in (alone, *frontalizer.faces([astronaut, astronaut.convert("RGBA")])):
        np.testing.assert_allclose(face.landmarks, clean.landmarks, atol=0.01)


@pytest.mark.parametrize(
    ("given", "kind"),
    [
        (b"\xff\xd8", "bytes"),
        (None, "NoneType"),
        ([[1, 2]], "list"),
        (io.BytesIO(b"a\nb"), "BytesIO"),
    ],
)
def test_another_type_is_named(given, kind, frontalizer):
    (result,) = frontalizer.results(given)
    assert result.error.endswith(f"a PIL image, not {kind}")


@pytest.mark.parametrize("harm", ["blurred", "covered", "nearly black"])
def test_a_poor_face_has_a_lower_quality(harm, frontalizer, astronaut, clean):
    image = np.array(astronaut.filter(ImageFilter.GaussianBlur(4 if harm == "blurred" else 0)))
    if harm == "covered":
        image[85:135, 140:190] = 90
    elif harm == "nearly black":
        image //= 40
    faces = FaceBatch(ImageBatch([image]), np.zeros(1, int), clean.landmarks[None])
    assert 0 < frontalizer.pipeline.embed(faces).quality[0] < clean.quality - 0.05 < 1


def test_people_differ(frontalizer, hopper, clean):
    (other,) = frontalizer.faces(np.asarray(hopper))
    assert other.embedding @ clean.embedding < 0.35


@pytest.mark.parametrize("shape", [(1, 1), (1, 3000), (3000, 2), (300, 300)])
def test_no_face(shape, frontalizer):
    noise = np.random.default_rng(0).integers(0, 256, (*shape, 3), "B")
    assert [r.status for r in frontalizer.results([noise, noise * 0])] == ["no_face"] * 2


def test_results_are_lazy_and_ordered_and_survive_a_reused_buffer(frontalizer, astronaut):
    buffer = np.array(astronaut)

    def endless():
        for number in itertools.count():
            buffer[:] = 0 if number % 3 else astronaut
            yield buffer

    results = itertools.islice(frontalizer.results(endless()), 40)
    assert [(r.source, len(r.faces)) for r in results] == [(str(n), n % 3 == 0) for n in range(40)]


def test_bad_inputs_are_reported_or_raised(tmp_path, frontalizer):
    bad = [tmp_path / "missing.jpg", np.zeros((9, 9, 3))]
    missing, floats = frontalizer.results(bad)
    assert "No such file" in missing.error and "uint8" in floats.error
    with pytest.raises(PhotoError, match=r"missing\.jpg"):
        list(frontalizer.faces(bad))


def test_london_photos_have_one_face(shared, frontalizer):
    counts = np.array([len(r.faces) for r in frontalizer.results(shared / "data/london")])
    assert counts.all() and (counts == 1).mean() >= 0.98


def test_invented_grows_as_the_photo_shows_less(frontalizer, astronaut, clean):
    turned, cut = frontalizer.faces(
        [EXAMPLES / "astronaut_turned.jpg", np.asarray(astronaut)[:140]]
    )
    assert clean.invented < 0.06 < turned.invented < 0.5 and cut.invented > 0.15


def test_a_mask_marks_the_hidden_side():
    image = Image.open(EXAMPLES / "astronaut_turned.jpg")
    right, left = Frontalizer(Settings(masks=True)).faces(
        [np.asarray(image), np.asarray(ImageOps.mirror(image))]
    )
    for mask in (right.mask, left.mask[:, ::-1]):
        assert mask[60:90, 40:56].mean() < 80 and mask[60:90, 92:100].mean() > 230


@pytest.mark.parametrize("name", ["astronaut.jpg", "astronaut_turned.jpg"])
def test_a_large_view_keeps_detail_that_a_small_one_cannot_hold(name, frontalizer):
    image = np.array(scaled(Image.open(EXAMPLES / name), 4))
    lined = (
        image // np.array([2, 2, 1, 1], "B")[np.arange(len(image)) % 4, None, None] // 4
        + image // 4 * 3
    )
    (small,), (large,) = frontalizer.faces(lined), Frontalizer(Settings(size=512)).faces(lined)
    enlarged = np.asarray(Image.fromarray(small.view).resize((512, 512), Image.BICUBIC)).astype(int)
    assert (
        abs(np.asarray(Image.fromarray(large.view).reduce(4)) - small.view.astype(int)).mean() < 3
    )
    ours, plain = (
        abs(np.diff(view[280:330, 160:220], axis=0)).mean()
        for view in (large.view.astype(int), enlarged)
    )
    assert ours > 3 * plain


@pytest.mark.parametrize("around", [True, False])
def test_only_a_real_face_hides_the_proposals_within_it(around, astronaut, clean):
    detect, image = Frontalizer(backend="cpu").pipeline.detect, np.asarray(astronaut)
    if around:  # a proposal so large that the face is too small to be seen in its crop
        boxes = [clean.box + np.array([-900, -900, 900, 900]), clean.box]
    else:
        boxes = [np.concatenate([point - 12, point + 12]) for point in clean.landmarks[[0, 4]]]
        boxes.append(clean.box)
    proposals = Detections.of(boxes=np.array(boxes, float), scores=0.8, landmarks=clean.landmarks)
    looks, refine = [], detect._refine
    detect._propose = lambda *_: (np.zeros(len(boxes), int), proposals)
    detect._refine = lambda *given: (looks.append(len(given[2])), refine(*given))[1]
    _, (face,) = detect(ImageBatch([image]), np.array([20.0]))
    assert abs(face.landmarks - clean.landmarks).max() < 2 and sum(looks) == 1 + around
