"""The report, `export` and `search`."""

import csv
import json
import os
import re
import shutil
import subprocess

import numpy as np
import pytest
from conftest import EXAMPLES, cli, manifest
from films import film
from PIL import Image

from ccfftool import Frontalizer, Settings, write_run
from ccfftool.models.cards import BUILTIN
from ccfftool.runs import html

MARKUP, FORMULA = '<img src=x onerror="document.title=1">\x1b[2J.jpg', "=1+1,é.jpg"


@pytest.fixture
def run(frontalizer, gallery, tmp_path):
    for name in (MARKUP, FORMULA):
        shutil.copy(gallery / "a.jpg", gallery / name)
    (gallery / "<script>.jpg").touch()
    film(gallery / "v.mp4", [Image.open(EXAMPLES / "astronaut_turned.jpg")] * 2)
    write_run(frontalizer, gallery, tmp_path / "out")
    return tmp_path / "out"


def test_the_report_has_every_part_and_keeps_frames_across_runs(run, frontalizer, gallery):
    assert "<td>generate" in (run / "report.html").read_text()
    for _ in range(2):
        text = (run / "report.html").read_text()
        assert "Faces: <b>7</b>" in text and "the file is empty" in text
        assert (
            text.count('alt="photo"') == text.count('alt="view"') == text.count("<figure>") >= 7 + 6
        )
        assert "<script" not in text and "<img src=x" not in text and "\x1b" not in text
        write_run(frontalizer, gallery, run)


def test_a_format_1_report_keeps_its_frames(run, frontalizer, gallery):
    (kept := run / ".ccfftool.frames.json").rename(run / "aside")
    frames = json.loads((run / "aside").read_text())
    marked = "".join(
        f'<img alt="photo" data-frame="{key}" src="{uri}">' for key, uri in frames.items()
    )
    (run / "report.html").write_text(html.SIGNATURE + marked)
    (run / "run.json").write_text(
        (run / "run.json").read_text().replace('"format": 2', '"format": 1')
    )
    write_run(frontalizer, gallery, run)
    assert len(frames) == 2 and json.loads(kept.read_text()) == frames
    assert "not at hand" not in (run / "report.html").read_text()


def test_the_report_is_of_bounded_size(frontalizer, gallery, tmp_path):
    for number in range(150):
        (gallery / f"{number}.png").touch()
    for number in range(40):
        os.link(gallery / "a.jpg", gallery / f"{number}.jpg")
    write_run(frontalizer, gallery, tmp_path / "out")
    text = (tmp_path / "out/report.html").read_text()
    assert text.count("<figure>") == 4 + 12 + 12 and text.count("the file is empty") == 100


def test_someone_elses_report_is_left_alone(frontalizer, gallery):
    (gallery / "report.html").write_text("mine")
    assert (
        write_run(frontalizer, gallery, gallery).ok == 3
        and (gallery / "report.html").read_text() == "mine"
    )


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_the_report_in_a_browser(run, tmp_path):
    """The page allows no script, so one in a page around it reads what the browser made of it."""
    (tmp_path / "probe.html").write_text(
        """<iframe src="out/report.html" width=1000 onload="const d = contentDocument;
        document.body.textContent = JSON.stringify([d.title, [...d.images].map(i => i.naturalWidth),
        d.documentElement.scrollWidth, d.body.innerText.includes('<img src=x')])"></iframe>"""
    )
    flags = "--headless --no-sandbox --disable-gpu --disable-background-networking"
    flags += " --allow-file-access-from-files"
    command = [
        "chromium",
        *flags.split(),
        "--host-resolver-rules=MAP * ~NOTFOUND",
        f"--user-data-dir={tmp_path}/profile",
    ]
    done = subprocess.run(
        [*command, "--dump-dom", (tmp_path / "probe.html").as_uri()],
        capture_output=True,
        text=True,
        timeout=120,
    )
    title, widths, page_width, name_is_text = json.loads(
        re.search(r"<body>(.*?)\s*</body>", done.stdout, re.S)[1]
    )
    assert (title, set(widths), name_is_text) == (
        "ccfftool report",
        {128},
        True,
    ) and page_width <= 1000


@pytest.mark.parametrize("kind", ["csv", "jsonl"])
def test_export_is_row_aligned(kind, run):
    assert cli("export", run, "--format", kind).returncode == 0
    with (run / f"export/faces.{kind}").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file) if kind == "csv" else map(json.loads, file))
    wanted = manifest(run).set_index("output").embedding[[row["output"] for row in rows]]
    np.testing.assert_array_equal(np.load(run / "export/embeddings.npy"), np.stack(wanted))
    assert len(rows) == 7 and {"'" * (kind == "csv") + FORMULA, MARKUP} < {
        row["source"] for row in rows
    }


def test_export_with_no_faces_no_run_or_a_file_in_the_way(frontalizer, gallery, tmp_path):
    write_run(frontalizer, gallery / "sky.jpg", tmp_path / "out")
    assert cli("export", tmp_path / "out").returncode == 0
    assert np.load(tmp_path / "out/export/embeddings.npy").shape == (0, 0)
    assert "is not a run folder" in cli("export", gallery).stderr
    (gallery / "faces.csv").write_text("mine")
    assert cli("export", tmp_path / "out", "--out", gallery).returncode == 1


def test_search(run, tmp_path):
    done = cli(
        "search", run, EXAMPLES / "hopper.jpg", "--top", 7, "--sheet", tmp_path / "sheet.png"
    )
    lines = [line.split("\t") for line in done.stdout.splitlines()]
    assert {line[1] for line in lines[:2]} == {"a.png", "trip/b.jpg"} and "\x1b" not in done.stdout
    assert len(lines) == 7 and float(lines[1][0]) > 0.9 > 0.35 > float(lines[2][0])
    assert Image.open(tmp_path / "sheet.png").size == (1024, 146)
    done = cli("search", run, EXAMPLES / "hopper.jpg", "--sheet", tmp_path / "gallery/a.png")
    assert done.returncode == 1 and "is not a picture of" in done.stderr
    assert "no face" in cli("search", run, tmp_path / "gallery/sky.jpg").stderr


def test_search_refuses_another_models_embeddings(gallery, tmp_path):
    other = shutil.copytree(BUILTIN / "embedder", tmp_path / "other")
    (other / "card.json").write_text((other / "card.json").read_text().replace("127.5", "120"))
    write_run(Frontalizer(Settings(embedder=other)), gallery, tmp_path / "out")
    job = ["search", tmp_path / "out", gallery / "a.jpg"]
    assert "cannot be compared" in cli(*job).stderr
    assert cli(*job, "--embedder", other).stdout.startswith("1.000\ta.jpg")
