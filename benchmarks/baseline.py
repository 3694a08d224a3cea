"""The loop that people write today: YuNet, then SFace, one process per core. No frontalization."""

import sys
from multiprocessing import get_context
from pathlib import Path

import cv2

LONGEST_SIDE = 1280  # larger photos are shrunk to this for detection


def loop(paths: list[str], yunet: str, sface: str) -> int:
    cv2.setNumThreads(1)
    detector = cv2.FaceDetectorYN.create(yunet, "", (320, 320), 0.7)
    recogniser = cv2.FaceRecognizerSF.create(sface, "")
    embeddings = []
    for path in paths:
        small = image = cv2.imread(path)
        assert image is not None and small is not None
        if (scale := min(1, LONGEST_SIDE / max(image.shape))) < 1:
            small = cv2.resize(image, None, fx=scale, fy=scale)
        detector.setInputSize(small.shape[1::-1])
        faces = detector.detect(small)[1]
        for face in [] if faces is None else faces:
            embeddings.append(recogniser.feature(recogniser.alignCrop(image, face / scale)))
    return len(embeddings)


if __name__ == "__main__":
    folder, yunet, sface, workers = *sys.argv[1:4], int(sys.argv[4])
    photos = sorted(map(str, Path(folder).rglob("*.jpg")))
    with get_context("fork").Pool(workers) as pool:
        print(sum(pool.starmap(loop, [(photos[n::workers], yunet, sface) for n in range(workers)])))
