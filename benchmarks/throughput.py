"""Times the command and the API beside the YuNet and SFace loop, each as a whole process."""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import typer

from ccfftool.models import hub
from ccfftool.scheduling import cores

from . import standin

API = "import sys, ccfftool; print(sum(1 for _ in ccfftool.Frontalizer().faces(sys.argv[1])))"


def timed(*arguments: object) -> tuple[float, float, str]:
    """Wall seconds, the largest process's peak megabytes, and the output."""
    started = time.perf_counter()
    with subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        text=True,
    ) as process:
        assert process.stdout
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"failed: {arguments}")
    return time.perf_counter() - started, usage.ru_maxrss / 1024, output.strip()


def main(photos: Path, yunet: Path | None = None, sface: Path | None = None, runs: int = 3) -> None:
    """PHOTOS is a folder of .jpg files, or an MP4. Without --sface, a stand-in is timed."""
    import av
    import pyarrow.parquet as pq

    count = len(list(photos.rglob("*.jpg"))) or av.open(photos).streams.video[0].frames
    with tempfile.TemporaryDirectory() as scratch:
        if sface is None:
            standin.write(sface := Path(scratch, "standin.onnx"))
            print("SFace: a stand-in of the same shape, with random weights")
        out, loop = Path(scratch, "out"), Path(__file__).with_name("baseline.py")
        commands = {
            "YuNet + SFace loop": (loop, photos, yunet or hub.fetch("yunet"), sface, cores()),
            "ccfftool frontalize": ("-m", "ccfftool", "frontalize", photos, "--out", out),
            "Python API": ("-c", API, photos),
        }
        results: dict[str, list[tuple[float, float, str]]] = {name: [] for name in commands}
        for _ in range(runs):  # in turn, so that the machine's drift falls on all alike
            shutil.rmtree(out, ignore_errors=True)
            for name, command in commands.items():
                results[name].append(timed(*command))
        written = pq.read_table(out / "manifest", columns=["output"]).drop_null().num_rows

    print(f"{count} images, {cores()} cores, median of {runs} runs")
    print(f"{'':22}{'faces':>8}{'seconds':>9}{'images/s':>10}{'speed-up':>10}{'peak MB':>9}")
    seconds = {name: statistics.median(row[0] for row in rows) for name, rows in results.items()}
    for name, rows in results.items():
        print(
            f"{name:22}{rows[0][2] or written:>8}{seconds[name]:9.2f}{count / seconds[name]:10.1f}"
            f"{seconds['YuNet + SFace loop'] / seconds[name]:9.2f}x{max(r[1] for r in rows):9.0f}"
        )


if __name__ == "__main__":
    typer.run(main)
