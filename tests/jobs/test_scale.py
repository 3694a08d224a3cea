"""Tar shards, lists, job arrays and Ray."""

import gzip
import io
import json
import os
import subprocess
import sys
import tarfile
import zipfile
from importlib.util import find_spec
from unittest.mock import Mock

import numpy as np
import pytest
from conftest import COMMAND, assert_whole, cli, manifest
from films import film
from PIL import Image

from ccfftool import CcffError, Frontalizer, Settings, scheduling, write_run
from ccfftool.media import decoding
from ccfftool.runs import folder as runfolder


def archive(path, members):
    with tarfile.open(path, "w") as shard:
        for name, content in members:
            about = tarfile.TarInfo(name)
            about.size = len(content)
            shard.addfile(about, io.BytesIO(content))
    return path


def test_a_tar_members_name_stays_inside_the_run(frontalizer, gallery, tmp_path):
    photo, out = (gallery / "a.jpg").read_bytes(), tmp_path / "deep/out"
    names = [
        "./0.jpg",
        "0.json",
        "._0.jpg",
        "../../../up.jpg",
        f"{tmp_path}/abs.jpg",
        "x/1.JPG",
        "x/1.JPG",
    ]
    write_run(frontalizer, archive(tmp_path / "s.tar", [(name, photo) for name in names]), out)
    wanted = [
        "%2E%2E/%2E%2E/%2E%2E/up.jpg",
        "0.jpg",
        f"{str(tmp_path)[1:]}/abs.jpg",
        "x/1.JPG",
        "x/1.JPG~2",
    ]
    assert set(assert_whole(out).source) == {f"s.tar/{name}" for name in wanted}
    assert all(path.is_relative_to(out / "faces") for path in tmp_path.rglob("*_0.jpg"))
    assert write_run(frontalizer, tmp_path / "s.tar", out).total == 0


@pytest.mark.parametrize("into_the_second", [100, 2000])
def test_a_truncated_shard_keeps_what_came_before(into_the_second, frontalizer, gallery, tmp_path):
    path = archive(
        gallery / "trip/s.tar", [(f"{n}.jpg", (gallery / "a.jpg").read_bytes()) for n in range(2)]
    )
    with tarfile.open(path) as shard:
        os.truncate(path, shard.getmembers()[1].offset + into_the_second)
    statuses = {
        result.source.split("trip/")[1]: result.status
        for result in frontalizer.results(gallery / "trip")
    }
    assert statuses["s.tar/0.jpg"] == statuses["b.jpg"] == "ok" and statuses["s.tar"] == "error"


@pytest.mark.parametrize("kind", ["zip", "tar.gz", "tgz"])
def test_a_compressed_archive(kind, frontalizer, gallery, tmp_path):
    photo, path = (gallery / "a.jpg").read_bytes(), tmp_path / f"s.{kind}"
    names = ["x/0.jpg", "x/0.json", "__MACOSX/x/0.jpg", "../up.jpg", "talk.mp4"]
    if kind == "zip":
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as packed:
            for name in names:
                packed.writestr(name.replace("x/", "x\\"), photo)
    else:
        path.write_bytes(gzip.compress(archive(path, [(n, photo) for n in names]).read_bytes()))
    summary = write_run(frontalizer, path, tmp_path / "out")
    assert summary.ok == 2 and summary.passed_over == {".json": 1, ".mp4": 1}
    rows = assert_whole(tmp_path / "out")
    assert rows.source.tolist() == [f"s.{kind}/%2E%2E/up.jpg", f"s.{kind}/x/0.jpg"]
    assert "not at hand" not in (tmp_path / "out/report.html").read_text()
    assert write_run(frontalizer, path, tmp_path / "out").total == 0


def test_a_list_as_windows_copies_it(frontalizer, gallery):
    os.link(gallery / "a.jpg", gallery / "odd\\name.jpg")
    (gallery / "list.txt").write_text('"trip\\b.jpg"\r\n.\\a.jpg\r\n"a.png"\r\nodd\\name.jpg')
    write_run(frontalizer, gallery / "list.txt", gallery / "out")
    found = dict(manifest(gallery / "out")[["source", "status"]].values)
    assert found == dict.fromkeys(["a.jpg", "a.png", "odd\\name.jpg", "trip/b.jpg"], "ok")


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        ("0::/", {"cpu.max": "150000 100000"}, 2),
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/pod/job", {"pod/cpu.max": "400000 100000", "pod/job/cpu.max": "max 100000"}, 4),
        (
            "4:cpu,cpuacct:/docker/1",
            {"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"},
            1,
        ),
        ("4:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
    ],
)
def test_workers_follow_a_containers_quota(groups, files, cores, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert scheduling.cores(tmp_path) == cores


def test_views_in_tar_shards(gallery, tmp_path, monkeypatch):
    frontalizer, out = Frontalizer(Settings(masks=True)), tmp_path / "out"

    def check(faces):
        held = {}
        for path in (out / "faces").iterdir():
            with tarfile.open(path) as shard:
                held |= {
                    f"faces/{path.name}/{m.name}": Image.open(shard.extractfile(m)).size
                    for m in shard
                    if not m.name.endswith(".json")
                }
        outputs = set(manifest(out).output.dropna())
        assert held == dict.fromkeys(
            [*outputs, *(name[:-3] + "mask.png" for name in outputs)], (128, 128)
        )
        assert len(outputs) == faces and all(
            name.rpartition("/")[2].count(".") == 1 for name in outputs
        )

    with monkeypatch.context() as patch, pytest.raises(CcffError, match="No space"):
        patch.setattr(runfolder.Manifest, "append", Mock(side_effect=OSError("No space")))
        write_run(frontalizer, gallery, out, tar=True)
    write_run(frontalizer, gallery, out, tar=True)
    check(3)
    (gallery / "a.jpg").write_bytes((gallery / "sky.jpg").read_bytes())
    assert write_run(frontalizer, gallery, out, tar=True).total == 1
    check(2)
    next((out / "faces").iterdir()).unlink()
    assert write_run(frontalizer, gallery, out, tar=True).total == 2
    check(2)
    assert (out / "report.html").read_text().count('alt="view"') == 6


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_a_list_of_paths(encoding, newline, frontalizer, gallery, tmp_path):
    os.link(gallery / "a.jpg", tmp_path / "é b.jpg")
    lines = ["a.jpg", "", "./a.jpg", "trip", str(gallery / "a.png"), "../é b.jpg ", "gone.jpg"]
    (gallery / "list.txt").write_bytes(newline.join(lines).encode(encoding))
    write_run(frontalizer, gallery / "list.txt", tmp_path / "out")
    found = dict(assert_whole(tmp_path / "out")[["source", "status"]].values)
    assert found == dict.fromkeys(
        ["a.jpg", "a.png", "trip/b.jpg", f"{str(tmp_path)[1:]}/é b.jpg"], "ok"
    ) | {"gone.jpg": "error"}


def test_resuming_a_finished_run_decodes_nothing(frontalizer, gallery, tmp_path, monkeypatch):
    write_run(frontalizer, gallery, tmp_path / "out")
    monkeypatch.setattr(decoding, "decode", None)
    assert write_run(frontalizer, gallery, tmp_path / "out").skipped == 4


@pytest.fixture
def many(gallery):
    for number in range(96):
        os.link(gallery / ("a.jpg", "a.png", "sky.jpg")[number % 3], gallery / f"{number}.jpg")
    return gallery


def assert_equal_to_one_process(out, photos, frontalizer):
    write_run(frontalizer, photos, alone := out.with_name("alone"))
    got, wanted = assert_whole(out), assert_whole(alone)
    assert got.drop(columns=["box", "landmarks", "embedding"]).equals(
        wanted.drop(columns=["box", "landmarks", "embedding"])
    )
    assert all(
        (out / name).read_bytes() == (alone / name).read_bytes() for name in got.output.dropna()
    )
    np.testing.assert_array_equal(
        np.stack(got.embedding.dropna()), np.stack(wanted.embedding.dropna())
    )


def test_shards_at_once_write_one_run(many, tmp_path, frontalizer):
    job = [
        *COMMAND,
        "frontalize",
        many,
        "--out",
        out := tmp_path / "out",
        "--backend",
        "cpu",
        "--shard",
    ]
    assert [p.wait() for p in [subprocess.Popen([*job, f"{n}/3"]) for n in (1, 2, 3)]] == [0] * 3
    assert_equal_to_one_process(out, many, frontalizer)
    assert "Faces: <b>67</b>" in (out / "report.html").read_text()
    (many / "a.png").touch()  # and so its 32 links
    assert sum(write_run(frontalizer, many, out, shard=(n, 2)).total for n in range(2)) == 33
    assert write_run(frontalizer, many, out).total == 0 and len(assert_whole(out)) == 100


def test_writers_that_would_overlap_are_refused(gallery, tmp_path, frontalizer):
    refused = []

    def others(*_):
        for shard in [(0, 2), (0, 1), (1, 3), (1, 2)] * (not refused):
            try:
                write_run(frontalizer, gallery, tmp_path, shard=shard)
            except CcffError:
                refused.append(shard)

    write_run(frontalizer, gallery, tmp_path, shard=(0, 2), progress=others)
    assert refused == [(0, 2), (0, 1), (1, 3)] and len(assert_whole(tmp_path)) == 4
    assert cli("frontalize", gallery, "--out", tmp_path, "--shard", "3/2").returncode == 2


ON_RAY = """
import json, os, signal, sys, ray, ray._private.state
from ccfftool import Frontalizer, write_run

ray.init(num_cpus=2, include_dashboard=False, _node_ip_address="127.0.0.1",
         object_store_memory=10**8)
frontalizer = Frontalizer(backend="cpu", ray=True)
frontalizer.pipeline.backend.limits = frontalizer.pipeline.backend.limits.scaled(1 / 8)
frontalizer.pipeline.detect = None

def workers():
    return [actor["Pid"] for actor in ray._private.state.actors().values()]

def progress(summary, _):
    if summary.done == 20:
        seen.append(workers())
        os.kill(seen[0][0], signal.SIGKILL)

seen = []
write_run(frontalizer, *sys.argv[1:], progress=progress)
print(json.dumps([seen[0], workers()]))
"""


ON_A_BUSY_RAY = """
import sys, ray
from ccfftool import cli, cluster

ray.init(num_cpus=2, include_dashboard=False, _node_ip_address="127.0.0.1",
         object_store_memory=10**8)

@ray.remote(num_cpus=1)
class OtherJob:
    def started(self): pass

ray.get((other := OtherJob.remote()).started.remote())
cluster.REST_SECONDS = 1
sys.argv[1:] = ["frontalize", sys.argv[1], "--out", sys.argv[2], "--ray", "--backend", "cpu"]
cli.main()
"""


VIDEOS_ON_RAY = """
import os, signal, sys, ray, ray._private.state
from ccfftool import Frontalizer, write_run

ray.init(num_cpus=2, include_dashboard=False, _node_ip_address="127.0.0.1",
         object_store_memory=10**8)
frontalizer = Frontalizer(backend="cpu", ray=True)
frontalizer.pipeline.detect = None

def progress(summary, _):
    if summary.frames == 1:
        for actor in ray._private.state.actors().values():
            os.kill(actor["Pid"], signal.SIGKILL)

write_run(frontalizer, *sys.argv[1:], video_out=True, progress=progress)
"""


def on_ray(script, photos, tmp_path):
    if not find_spec("ray"):
        pytest.skip("needs the ray extra")
    # Without this file Ray probes cloud metadata addresses. The rest keeps it on loopback.
    (home := tmp_path / "home").mkdir()
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    quiet = {
        "HOME": str(home),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    }
    command = [sys.executable, "-c", script, photos, tmp_path / "out"]
    environment = {key: value for key, value in os.environ.items() if key != "RAY_ADDRESS"} | quiet
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done


def test_ray_uses_the_workers_that_start(many, tmp_path):
    assert "Ray workers: 1 of 2" in on_ray(ON_A_BUSY_RAY, many, tmp_path).stderr
    assert len(assert_whole(tmp_path / "out")) == 100


def test_ray_with_a_worker_killed_mid_run(many, tmp_path, frontalizer):
    done = on_ray(ON_RAY, many, tmp_path)
    before, after = json.loads(
        next(line for line in done.stdout.splitlines() if line.startswith("[["))
    )
    assert len(before) == 2 and before[0] not in after
    assert_equal_to_one_process(tmp_path / "out", many, frontalizer)


def test_videos_spread_over_ray_and_outlive_their_workers(astronaut, tmp_path, frontalizer):
    (videos := tmp_path / "videos").mkdir()
    for name, length in ("a", 110), ("b", 70), ("c", 3):
        film(videos / f"{name}.mp4", [astronaut.rotate(n % 7) for n in range(length)])
    astronaut.save(videos / "b.jpg")
    on_ray(VIDEOS_ON_RAY, videos, tmp_path)
    assert_equal_to_one_process(tmp_path / "out", videos, frontalizer)
    assert len(list((tmp_path / "out/clips").iterdir())) == 3
