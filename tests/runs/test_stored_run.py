"""A run folder that 0.1.0 wrote, of two of the examples, a blank photo and a damaged one."""

import json
import os
import shutil

import numpy as np
import pytest
from conftest import EXAMPLES, ROOT, assert_whole, cli, manifest

from ccfftool import write_run


@pytest.fixture
def run(tmp_path):
    return shutil.copytree(ROOT / "tests/data/run-format-1", tmp_path / "run")


def test_it_is_exported(run):
    assert cli("export", run).returncode == 0
    stored = np.stack(manifest(run).embedding.dropna())
    assert stored.shape == (2, 256)
    np.testing.assert_array_equal(np.load(run / "export/embeddings.npy"), stored)


def test_it_resumes_with_its_own_models(run, frontalizer, tmp_path, monkeypatch):
    digests = json.loads((run / "run.json").read_bytes())["models"]
    monkeypatch.setattr(frontalizer, "digests", lambda: digests)
    (photos := tmp_path / "photos").mkdir()
    before = manifest(run).set_index("source")
    for name, row in before.iterrows():  # only the size and the time are compared
        (photos / name).write_bytes(bytes(row.source_bytes))
        os.utime(photos / name, ns=(row.source_mtime_ns,) * 2)
    shutil.copy(EXAMPLES / "astronaut.jpg", photos)

    summary = write_run(frontalizer, photos, run)
    assert (summary.skipped, summary.ok, summary.errors) == (3, 1, 1)
    after = assert_whole(run).set_index("source")
    assert after.status.drop("astronaut.jpg").to_dict() == before.status.to_dict()
    np.testing.assert_array_equal(after.embedding["hopper.jpg"], before.embedding["hopper.jpg"])
    assert (run / "report.html").read_text().count("data:image/") >= 3
