"""The loop that people write today: YuNet, then SFace, one process per core. No frontalization."""

import sys
from multiprocessing import get_context
from pathlib import Path

import cv2
import numpy as np
import onnxruntime

LONGEST_SIDE = 1280  # larger photos are shrunk to this for detection
TEMPLATE = np.array(
    [[38.29, 51.70], [73.53, 51.50], [56.03, 71.74], [41.55, 92.37], [70.73, 92.20]], np.float32
)


def loop(paths: list[str], yunet: str, sface: str) -> int:
    cv2.setNumThreads(1)
    detector = cv2.FaceDetectorYN.create(yunet, "", (320, 320), 0.7)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    embedder = onnxruntime.InferenceSession(sface, options, ["CPUExecutionProvider"])
    name, embeddings = embedder.get_inputs()[0].name, []
    for path in paths:
        small = image = cv2.imread(path)
        assert image is not None and small is not None
        if (scale := min(1, LONGEST_SIDE / max(image.shape))) < 1:
            small = cv2.resize(image, None, fx=scale, fy=scale)
        detector.setInputSize(small.shape[1::-1])
        faces = detector.detect(small)[1]
        for face in [] if faces is None else faces:
            points = face[4:14].reshape(5, 2) / scale
            matrix = cv2.estimateAffinePartial2D(points, TEMPLATE, method=cv2.LMEDS)[0]
            blob = cv2.dnn.blobFromImage(cv2.warpAffine(image, matrix, (112, 112)), swapRB=True)
            embeddings.append(embedder.run(None, {name: blob})[0])
    return len(embeddings)


if __name__ == "__main__":
    folder, yunet, sface, workers = *sys.argv[1:4], int(sys.argv[4])
    photos = sorted(map(str, Path(folder).rglob("*.jpg")))
    with get_context("fork").Pool(workers) as pool:
        print(sum(pool.starmap(loop, [(photos[n::workers], yunet, sface) for n in range(workers)])))
