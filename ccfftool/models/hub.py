"""Fetches OpenCV's models from Hugging Face."""

import os
import shutil
from dataclasses import dataclass
from pathlib import Path

from ..errors import CcffError
from ..files import atomic, sha256
from . import cache


@dataclass(frozen=True)
class Remote:
    repository: str
    file: str
    sha256: str


REMOTES = {
    "yunet": Remote(
        "opencv/face_detection_yunet",
        "face_detection_yunet_2023mar.onnx",
        "8f2383e4dd3cfbb4553ea8718107fc0423210dc964f9f4280604804ed2552fa4",
    ),
    "sface": Remote(
        "opencv/face_recognition_sface",
        "face_recognition_sface_2021dec.onnx",
        "0ba9fbfa01b5270c96627c4ef784da859931e02f04419c829e83484087c34e79",
    ),
}


def cache_path(name: str) -> Path:
    return cache.folder() / REMOTES[name].file


def fetch(name: str) -> Path:
    """The model's file, downloaded unless the cache holds it, and checked by hash."""
    from http.client import HTTPException
    from urllib.request import urlopen

    remote, path = REMOTES[name], cache_path(name)
    if path.is_file() and sha256(path) == remote.sha256:
        return path
    endpoint = os.environ.get("HF_ENDPOINT", "https://huggingface.co").rstrip("/")
    url = f"{endpoint}/{remote.repository}/resolve/main/{remote.file}"
    try:
        if path.exists():
            raise ValueError("the file already in its place has another SHA-256")
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic(path) as draft:
            with urlopen(url, timeout=30) as response, draft.open("wb") as file:
                shutil.copyfileobj(response, file)
            if sha256(draft) != remote.sha256:
                raise ValueError("the download has another SHA-256")
    except (OSError, HTTPException, ValueError) as error:
        raise CcffError(
            f"cannot get {name}: {error}.\nFetch {url}\n(SHA-256 {remote.sha256})\n"
            f"and put it at {path}"
        ) from error
    return path
