"""Start-up, memory and resuming on very many inputs. They are tiny and blank, so that it ends."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import typer
from PIL import Image

PER_FOLDER = 1000
SCRIPT = """
import resource, sys, ccfftool

def progress(summary, _):
    if summary.done % 1000 == 1:
        print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, flush=True)

ccfftool.write_run(ccfftool.Frontalizer(), *sys.argv[1:], progress=progress)
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
"""


def main(count: int = 1_000_000) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        photos = Path(scratch, "photos")
        for number in range(count):
            path = photos / f"{number // PER_FOLDER}/{number}.jpg"
            if number % PER_FOLDER:
                path.hardlink_to(path.with_stem(str(number - 1)))
            else:
                path.parent.mkdir(parents=True)
                Image.new("RGB", (16, 16)).save(path)
        for name in ("run", "resumed"):
            started, marks = time.perf_counter(), []
            command = [sys.executable, "-c", SCRIPT, str(photos), f"{scratch}/out"]
            with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
                for line in process.stdout or ():
                    marks.append((time.perf_counter() - started, int(line) >> 10))
            sizes = [marks[(len(marks) - 1) * tenth // 10][1] for tenth in (1, 5, 10)]
            print(f"{name}: first word after {marks[0][0]:.1f} s, last after {marks[-1][0]:.0f} s")
            print(f"peak MB at 10%, 50% and 100% of the way: {sizes}")


if __name__ == "__main__":
    typer.run(main)
