import os
import pty
import re
import resource
import signal
import subprocess
import sys
import time
from contextlib import contextmanager

import pytest
from conftest import COMMAND, assert_whole, cli


def test_piped_output_is_plain_and_on_stderr(gallery, tmp_path):
    done = cli("frontalize", gallery, "--out", tmp_path / "out")
    assert (done.returncode, done.stdout) == (0, "")
    assert done.stderr.startswith("Back end: cpu") and "3 faces from 4 photos" in done.stderr
    assert "\x1b" not in done.stderr


def test_help_groups_the_options_and_gives_an_example():
    shown = cli("frontalize", "--help", env=os.environ | {"COLUMNS": "120"}).stdout
    assert shown.index("─ Video ─") < shown.index("--every") < shown.index("─ Models ─")
    assert "ccfftool frontalize ./gallery --out ./frontal" in shown


def test_a_bad_file_is_named_as_text_and_the_rest_are_done(gallery, tmp_path):
    (gallery / "[bold]:x:\x1b[2J.jpg").touch()
    done = cli("frontalize", gallery, "--out", tmp_path / "out")
    assert done.returncode == 1
    assert "[bold]:x:\\x1b[2J.jpg: the file is empty" in done.stderr
    assert len(assert_whole(tmp_path / "out")) == 5


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        (["nowhere"], 1, "no such file or folder"),
        (["gallery", "--generator", "nowhere"], 1, "no generator at nowhere"),
        (["gallery", "--faces", "some"], 2, "some"),
        (["gallery", "--min-face", "0"], 2, "12"),
    ],
)
def test_errors_are_words(arguments, status, cause, gallery):
    done = cli("frontalize", *arguments, "--out", "out", cwd=gallery.parent)
    assert done.returncode == status and cause in done.stderr and "Traceback" not in done.stderr


@pytest.fixture
def job(gallery, tmp_path):
    for number in range(596):
        os.link(gallery / "a.jpg", gallery / f"{number}.jpg")
    return ["frontalize", str(gallery), "--out", str(tmp_path / "out")]


SAVING_OFTEN = """
from ccfftool import cli
from ccfftool.runs import folder

folder.PART_ROWS = 1
cli.main()
"""


@contextmanager
def under_way(job, out):
    with subprocess.Popen(
        [sys.executable, "-c", SAVING_OFTEN, *job, "--workers", "1"],
        stderr=subprocess.PIPE,
        # A shell's background job would pass on that it ignores Ctrl-C.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            while len(list(out.glob("faces/*.jpg"))) < 80:  # so that a whole batch is done
                assert process.poll() is None
                time.sleep(0.005)
            yield process
        finally:
            process.kill()


@pytest.mark.parametrize(("stop", "status"), [(signal.SIGKILL, -9), (signal.SIGINT, 130)])
def test_a_stopped_run_resumes(stop, status, job, tmp_path):
    with under_way(job, tmp_path / "out") as process:
        process.send_signal(stop)
        assert process.wait() == status and b"Traceback" not in process.stderr.read()
    done = cli(*job)
    assert done.returncode == 0
    assert 64 <= int(re.search(r"(\d+) inputs already done", done.stderr)[1]) < 600
    assert len(assert_whole(tmp_path / "out")) == 600


def test_a_second_process_is_refused(job, tmp_path):
    with under_way(job, tmp_path / "out") as process:
        process.send_signal(signal.SIGSTOP)
        done = cli(*job)
    assert done.returncode == 1 and "another process" in done.stderr


def test_a_write_that_stops_part_way_resumes(gallery, tmp_path):
    job = ["frontalize", gallery, "--out", tmp_path / "out"]
    done = cli(*job, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (3000, 3000)))
    assert done.returncode == 1 and "File too large" in done.stderr
    assert not list((tmp_path / "out/faces").rglob("*.*"))
    assert cli(*job).returncode == 0
    assert len(assert_whole(tmp_path / "out")) == 4


def test_a_terminal_shows_rate_and_time_left(job):
    ours, theirs = pty.openpty()
    shown = b""
    with subprocess.Popen([*COMMAND, *job], stderr=theirs, env=os.environ | {"TERM": "xterm"}):
        os.close(theirs)
        while b"faces from" not in shown:
            shown += os.read(ours, 4096)
    os.close(ours)
    bar = shown.split(b"faces from")[0]
    assert b"/600" in bar and b"images/s" in bar and b"left" in bar


def test_a_run_uses_no_network_and_no_torch_and_stores_only_compiled_models_at_home(
    gallery, tmp_path
):
    script = """
import os, sys
def refuse(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo", "urllib.Request", "os.fork"):
        os._exit(99)
sys.addaudithook(refuse)
sys.modules["torch"] = None
from ccfftool.cli import main
main()
"""
    (home := tmp_path / "home").mkdir()
    command = [sys.executable, "-c", script, "frontalize", gallery, "--out", tmp_path / "out"]
    assert subprocess.run(command, env={"HOME": str(home)}).returncode == 0
    stored = sorted(p.relative_to(home).as_posix() for p in home.rglob("*") if p.is_file())
    assert [name.rpartition("-")[0] for name in stored] == [
        f".cache/ccfftool/cpu/{role}" for role in ("detector", "embedder", "generator")
    ]
