"""What a run reports: a line on stderr, log.jsonl, samples.png and TensorBoard's files."""

import json
import sys
import time
from collections import defaultdict
from pathlib import Path

import cv2
import numpy as np
from torch.utils.tensorboard import SummaryWriter


class Logger:
    def __init__(self, run: Path, first: int) -> None:
        self._run, self._since = run, time.monotonic()
        self._losses: dict[str, list[float]] = defaultdict(list)
        self._board = SummaryWriter(str(run / "tensorboard"), purge_step=first + 1)

    def note(self, names: list[str], values: list[float]) -> None:
        for name, value in zip(names, values, strict=True):
            self._losses[name].append(value)

    def report(self, step: int, sheet: np.ndarray) -> None:
        """The mean of each loss since the last report."""
        means = {name: round(float(np.mean(values)), 4) for name, values in self._losses.items()}
        entry = {"step": step, "seconds": round(time.monotonic() - self._since, 1)} | means
        print(*(f"{key} {value}" for key, value in entry.items()), sep="  ", file=sys.stderr)
        with (self._run / "log.jsonl").open("a") as log:
            print(json.dumps(entry), file=log)
        cv2.imencode(".png", sheet[..., ::-1])[1].tofile(self._run / "samples.png")
        for name, value in means.items():
            self._board.add_scalar(f"loss/{name}", value, step)
        self._board.add_image("samples", sheet[:512], step, dataformats="HWC")
        self._board.flush()
        self._losses.clear()
        self._since = time.monotonic()

    def close(self) -> None:
        self._board.close()
