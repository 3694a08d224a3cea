"""No one input stops a job, and none is left out without a word."""

import gzip
import os
import shutil
import tarfile
import zipfile

import av
import numpy as np
import pytest
from conftest import assert_whole, cli, manifest
from films import CODECS, film
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from ccfftool import CcffError, Frontalizer, Settings, write_run
from ccfftool.media import decoding
from ccfftool.media.frames import Frame

PHOTOS = ("jpg", "mpo", "png", "webp", "avif", "heic", "tif", "bmp", "ppm", "jp2")


@pytest.fixture(scope="module")
def samples(tmp_path_factory, astronaut):
    folder, small = tmp_path_factory.mktemp("samples"), astronaut.resize((64, 48))
    frames = [small.rotate(5 * n) for n in range(7)]
    for kind in PHOTOS:
        small.save(folder / f"a.{kind}")
    for kind in CODECS:
        film(folder / f"a.{kind}", frames)
    small.save(folder / "a.gif", save_all=True, append_images=frames[1:])
    with (
        tarfile.open(folder / "a.tar", "w") as tar,
        zipfile.ZipFile(folder / "a.zip", "w") as zipped,
    ):
        for name in ("a.jpg", "a.png"):
            tar.add(folder / name, name)
            zipped.write(folder / name, name, zipfile.ZIP_DEFLATED)
    (folder / "a.tgz").write_bytes(gzip.compress((folder / "a.tar").read_bytes()))
    return folder


@pytest.mark.parametrize("kind", [*PHOTOS, *CODECS, "gif", "tar", "tgz", "zip"])
@pytest.mark.filterwarnings("ignore:::PIL")
@settings(max_examples=10)
@given(seed=st.integers(0, 2**32))
def test_a_cut_or_corrupt_file_gives_results_and_the_job_goes_on(samples, frontalizer, kind, seed):
    rng, content = np.random.default_rng(seed), np.fromfile(samples / f"a.{kind}", "B")
    places = (len(content) ** rng.random(rng.integers(1, 8))).astype(int) - 1  # mostly in headers
    if rng.random() < 0.4:
        content = content[: places[0]]
    else:
        content[places] = rng.integers(256, size=len(places))
    content.tofile(path := samples / f"damaged.{kind}")
    *own, last = frontalizer.results([path, samples / "a.png"])
    assert last.status == "no_face" and all(result.source.startswith(str(path)) for result in own)
    assert own or kind in ("tar", "zip")  # a member's name may no longer be a photo's
    assert not any("could not be processed" in (result.error or "") for result in own)


def test_a_video_with_no_decoder(frontalizer, gallery, astronaut, tmp_path):
    path = film(gallery / "drm.mp4", [astronaut])
    path.write_bytes(path.read_bytes().replace(b"avc1", b"zzzz").replace(b"avcC", b"zzzz"))
    summary = write_run(frontalizer, gallery, tmp_path / "out")
    assert (summary.ok, summary.errors) == (3, 1)
    assert "no decoder" in assert_whole(tmp_path / "out").error.dropna().item()


@pytest.mark.parametrize(
    ("fault", "cause"),
    [(MemoryError(), "not enough memory"), (IndexError("odd"), "IndexError: odd")],
)
@pytest.mark.parametrize("place", ["photo", "frame", "container"])
def test_any_failure_in_reading_is_that_inputs_error(
    place, fault, cause, frontalizer, gallery, astronaut, tmp_path, monkeypatch
):
    film(gallery / "b.mp4", [astronaut] * 3)
    owner, name, fails, source, faces = {
        "photo": (decoding, "decode", lambda path: path.endswith("a.jpg"), "a.jpg", 5),
        "frame": (Frame, "pixels", lambda frame: frame.number == 1, "b.mp4", 5),
        "container": (av, "open", lambda _: True, "b.mp4", 3),
    }[place]
    real = getattr(owner, name)

    def failing(first, *rest, **options):
        if fails(first):
            raise fault
        return real(first, *rest, **options)

    monkeypatch.setattr(owner, name, failing)
    assert write_run(frontalizer, gallery, tmp_path / "out").faces == faces
    (row,) = assert_whole(tmp_path / "out").query("status == 'error'").itertuples()
    assert row.source == source and cause in row.error


def test_a_named_file_that_cannot_be_used_says_why(gallery, tmp_path, astronaut):
    os.mkfifo(gallery / "pipe.jpg")
    astronaut.save(gallery / "thumbnail.NEF", "TIFF")
    (gallery / "notes.pdf").write_text("%PDF-1.4")
    named = [gallery / name for name in ("pipe.jpg", "thumbnail.NEF", "notes.pdf", "a.jpg")]
    done = cli("frontalize", *named, "--out", tmp_path / "out", timeout=200)
    assert done.returncode == 1 and "1 face from" in done.stderr
    assert manifest(tmp_path / "out").error.dropna().tolist() == [
        ".pdf files are not supported",
        "it is a pipe or a device, not a file",
        "camera RAW is not supported: export it as JPEG or TIFF",
    ]


def test_what_is_passed_over_is_counted(frontalizer, gallery):
    for name in ("1.CR2", "trip/2.cr2", "a.xmp", "x.<b>", ".DS_Store"):
        (gallery / name).touch()
    done = cli("frontalize", gallery, "--out", out := gallery / "out")
    assert "4 files passed over, as not supported: 2 .cr2, 1 ." in done.stderr
    report = (out / "report.html").read_text()
    assert "2 .cr2" in report and "1 .&lt;b&gt;" in report
    assert write_run(frontalizer, gallery, out).passed_over == {".cr2": 2, ".xmp": 1, ".<b>": 1}
    (gallery / "trip/b.jpg").unlink()
    with pytest.raises(CcffError, match=r"no photos in .* passed over 1 \.cr2"):
        write_run(frontalizer, gallery / "trip", gallery / "other")


def test_a_zip_with_a_password(frontalizer, samples, tmp_path):
    content = bytearray((samples / "a.zip").read_bytes())
    content[content.index(b"PK\1\2") + 8] |= 1
    (tmp_path / "a.zip").write_bytes(content)
    assert [r.error for r in frontalizer.results(tmp_path)] == [
        "its archive needs a password",
        None,
    ]


def test_the_known_faults_in_one_folder(shared, tmp_path):
    cases, out = shutil.copytree(shared / "cases", tmp_path / "cases"), tmp_path / "out"
    for path in (shared / "data/london").glob("1[13][17]/neutral_front.jpg"):
        Image.open(path).convert("L").save(tmp_path / f"{path.parent.name}.png")
    frontalizer = Frontalizer(Settings(best_per_track=True))
    summary = write_run(frontalizer, [cases, *tmp_path.glob("*.png")], out)
    rows = assert_whole(out)
    assert summary.passed_over == {".md": 1}
    assert set(rows.query("status == 'error'").source) == {
        f"cases/{name}" for name in ("cut_in_header.mp4", "cut_short.mkv", "unknown_codec.mp4")
    }
    faces = rows.query("status == 'ok'").set_index("source")
    assert len(faces.loc["cases/fifteen_people.mp4"]) == 15

    def skin(source):
        return np.asarray(Image.open(out / faces.output[source]))[66:80, 44:84].mean((0, 1))

    for name in ("hlg.mov", "pq.mov", "interlaced.mp4", "camcorder.MTS", "dvd.mpg"):
        assert faces.embedding[f"cases/{name}"] @ faces.embedding["cases/sdr.mp4"] > 0.9, name
        assert abs(skin(f"cases/{name}") - skin("cases/sdr.mp4")).max() < 6, name
    first, second = (f"cases/twelve-bit/{name}.png" for name in (117, 131))
    assert faces.embedding[first] @ faces.embedding[second] < 0.4
    assert faces.embedding[first] @ faces.embedding["117.png"] > 0.85
    assert abs(skin(first) - skin("117.png")).max() < 6
