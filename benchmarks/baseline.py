"""The loop that people write today: YuNet, then SFace, one process per core. No frontalization."""

import sys
from collections.abc import Iterator
from multiprocessing import get_context
from pathlib import Path

import cv2
import numpy as np

LONGEST_SIDE = 1280  # larger photos are shrunk to this for detection


def pictures(given: str, worker: int, workers: int) -> Iterator[np.ndarray | None]:
    """This worker's share of a folder's photos, or its stretch of a video."""
    if Path(given).is_dir():
        yield from map(cv2.imread, sorted(map(str, Path(given).rglob("*.jpg")))[worker::workers])
        return
    video = cv2.VideoCapture(given)
    start, end = (
        int(video.get(cv2.CAP_PROP_FRAME_COUNT)) * n // workers for n in (worker, worker + 1)
    )
    video.set(cv2.CAP_PROP_POS_FRAMES, start)
    yield from (video.read()[1] for _ in range(start, end))


def loop(given: str, worker: int, workers: int, yunet: str, sface: str) -> int:
    cv2.setNumThreads(1)
    detector = cv2.FaceDetectorYN.create(yunet, "", (320, 320), 0.7)
    recogniser = cv2.FaceRecognizerSF.create(sface, "")
    embeddings = []
    for image in pictures(given, worker, workers):
        assert image is not None
        small = image
        if (scale := min(1, LONGEST_SIDE / max(image.shape))) < 1:
            small = cv2.resize(image, None, fx=scale, fy=scale)
        detector.setInputSize(small.shape[1::-1])
        faces = detector.detect(small)[1]
        for face in [] if faces is None else faces:
            embeddings.append(recogniser.feature(recogniser.alignCrop(image, face / scale)))
    return len(embeddings)


if __name__ == "__main__":
    folder, yunet, sface, workers = *sys.argv[1:4], int(sys.argv[4])
    with get_context("fork").Pool(workers) as pool:
        print(sum(pool.starmap(loop, [(folder, n, workers, yunet, sface) for n in range(workers)])))
