"""Where the person is in a portrait, by MediaPipe's selfie segmentation."""

import mmap
from functools import cached_property
from pathlib import Path

import cv2
import numpy as np

from ccfftool.errors import CcffError

from .dataset import Photo

TEACHER_SIZE, KEPT_SIDE = (256, 256), 96


class Mattes:
    """Each photo is labelled when it is first asked for, once among all forked processes.

    With no teacher, all of a photo counts as the person.
    """

    def __init__(self, teacher: Path | None, photos: list[Photo]) -> None:
        if teacher and not teacher.is_file():
            raise CcffError(f"there is no matte teacher at {teacher}")
        self._teacher, self._numbers = teacher, {id(p): n for n, p in enumerate(photos)}
        self._made = _shared(len(photos))
        self._mattes = _shared(len(photos) * KEPT_SIDE**2).reshape(-1, KEPT_SIDE, KEPT_SIDE)

    @cached_property
    def _network(self) -> cv2.dnn.Net:
        return cv2.dnn.readNetFromTFLite(str(self._teacher))

    def __call__(self, photo: Photo, pixels: np.ndarray) -> np.ndarray | None:
        """uint8, of the photo's size. It is None where the teacher missed the face itself."""
        if not self._teacher:
            return np.full(pixels.shape[:2], 255, np.uint8)
        if not self._made[number := self._numbers[id(photo)]]:
            self._network.setInput(cv2.dnn.blobFromImage(pixels, 1 / 255, TEACHER_SIZE))
            matte = self._network.forward().reshape(TEACHER_SIZE) * 255
            self._mattes[number] = cv2.resize(matte, (KEPT_SIDE,) * 2, interpolation=cv2.INTER_AREA)
            self._made[number] = 1
        matte = cv2.resize(self._mattes[number], pixels.shape[1::-1])
        x, y = photo.faces[0].landmarks.astype(int).clip(0, np.array(matte.shape[::-1]) - 1).T
        return matte if np.median(matte[y, x]) > 230 else None


def _shared(count: int) -> np.ndarray:
    return np.frombuffer(mmap.mmap(-1, count), np.uint8)
