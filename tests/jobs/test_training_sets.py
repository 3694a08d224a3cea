"""Given boxes, ready crops, filters, and what a training set's shards and report hold."""

import shutil

import numpy as np
import pytest
import webdataset
from conftest import EXAMPLES, assert_whole, cli, manifest
from PIL import Image, ImageFilter

from ccfftool import CcffError, Frontalizer, Settings, write_run


@pytest.mark.parametrize("margin", [-0.05, 0.2, 0.6])
def test_a_crop_of_any_tightness_gives_its_face(margin, astronaut, clean):
    box = (clean.box + margin * np.ptp(clean.box[::2]) * np.array([-1, -1, 1, 1])).round()
    crop = astronaut.crop(box.tolist())
    face, blank = Frontalizer(Settings(detector="none")).faces([crop, Image.new("RGB", (9, 9))])
    assert face.box.tolist() == [0, 0, *crop.size] and face.embedding @ clean.embedding > 0.75
    assert abs(face.landmarks + box[:2] - clean.landmarks).max() < 6
    assert blank.score < 0.5 and blank.quality < 0.2 and np.isfinite(blank.embedding).all()


@pytest.mark.parametrize(("folder", "lead"), [("gallery", ""), (".", "gallery\\"), (".", "")])
def test_each_given_box_gets_a_row_and_nothing_else_does(folder, lead, gallery, clean, tmp_path):
    rows = [("a.jpg", 230.5, 20, 300, 90), ("a.jpg", *clean.box.round()), ("gone.jpg", 0, 0, 9, 9)]
    lines = [f"{lead}{name};" + ";".join(map(str, box)).replace(".", ",") for name, *box in rows]
    (table := tmp_path / folder / "boxes.csv").write_text(
        "\ufeffPath;x1;y1;x2;y2\r\n" + "\r\n".join(lines)
    )
    frontalizer, out = Frontalizer(Settings(boxes=table)), tmp_path / "out"
    assert sum(write_run(frontalizer, gallery, out, shard=(n, 2)).faces for n in (0, 1)) == 2
    found = assert_whole(out)
    faces = found[found.status == "ok"]
    np.testing.assert_array_equal(np.stack(faces.box), [row[1:] for row in rows[:2]])
    assert faces.embedding.iloc[1] @ clean.embedding > 0.95 and faces.score.iloc[0] < 0.5
    assert "not among the inputs" in found.error.dropna().item()
    assert (found.status == "no_face").sum() == 3
    assert write_run(frontalizer, gallery, out).total == 1 and len(assert_whole(out)) == 6
    table.write_text("path,x1,y1,x2,y2\na.jpg,1,1,50,50")
    with pytest.raises(CcffError, match="other boxes"):
        write_run(Frontalizer(Settings(boxes=table)), gallery, out)
    assert "same file as --boxes" in cli("upgrade", out).stderr


def test_a_photo_has_its_boxes_however_its_path_is_spelled(gallery, tmp_path, monkeypatch):
    (table := tmp_path / "boxes.csv").write_text(f"path,x1,y1,x2,y2\n{gallery}/a.jpg,1,1,50,50")
    monkeypatch.chdir(gallery)
    photos = ["a.jpg", "./a.jpg", f"../{gallery.name}/a.jpg"]
    assert [len(r.faces) for r in Frontalizer(Settings(boxes=table)).results(photos)] == [1] * 3


@pytest.mark.parametrize("row", ["a.jpg,5,5,3,9", "a.jpg,0,0,nan,9", "a.jpg,0,0,9", ",0,0,9,9"])
def test_a_bad_box_is_refused_by_its_row(row, tmp_path):
    (tmp_path / "boxes.csv").write_text(f"path,x1,y1,x2,y2\nb.jpg,0,0,9,9\n{row}")
    with pytest.raises(CcffError, match="row 3"):
        Frontalizer(Settings(boxes=tmp_path / "boxes.csv"))


def test_filters_leave_faces_out_and_count_them(gallery, astronaut, frontalizer, tmp_path):
    shutil.copy(EXAMPLES / "astronaut_turned.jpg", gallery / "turned.jpg")
    astronaut.filter(ImageFilter.GaussianBlur(4)).save(gallery / "blurred.jpg")
    write_run(frontalizer, gallery, tmp_path / "all")
    quality = manifest(tmp_path / "all").set_index("source").quality
    report = (tmp_path / "all/report.html").read_text()
    assert "sky.jpg" in report.partition("<h2>No face")[2]
    assert "blurred.jpg" in report.partition("Lowest quality")[2].partition("</figure>")[0]

    job = ["frontalize", gallery, "--out", out := tmp_path / "out", "--max-yaw", 20]
    job += ["--min-quality", quality["blurred.jpg"] + 0.01]
    assert "2 faces left out" in cli(*job).stderr
    status = assert_whole(out).set_index("source").status
    assert status[status == "left_out"].index.tolist() == ["blurred.jpg", "turned.jpg"]
    assert "6 inputs already done" in cli(*job).stderr


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_webdataset_reads_the_shards(gallery, tmp_path):
    write_run(Frontalizer(Settings(template="arcface", masks=True)), gallery, tmp_path, tar=True)
    shards = [str(path) for path in (tmp_path / "faces").glob("*.tar")]
    samples = list(webdataset.WebDataset(shards, shardshuffle=False).decode("pil"))
    rows = manifest(tmp_path).dropna(subset="output").set_index("source")
    assert len(samples) == len(rows) == 3
    for sample in samples:
        note, row = sample["json"], rows.loc[sample["json"]["source"]]
        assert row.output.endswith(f"/{sample['__key__']}.jpg") and note["yaw"] == row.yaw
        assert sample["jpg"].size == sample["mask.png"].size == (112, 112)
        assert note.keys() == {"source", *rows.columns} - {"output"}
        np.testing.assert_allclose(note["embedding"], row.embedding, atol=1e-6)
