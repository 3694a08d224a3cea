"""What goes into a job, and what comes out."""

import math
import os
import time
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any, Literal, get_args

import numpy as np

from .files import PathLike
from .ops.framings import FRAMINGS

Selection = Literal["all", "largest", "central"]
TemplateName = Literal["view", "head", "arcface", "ffhq", "mouth"]
SMALLEST_FACE, SMALLEST_SIZE, LARGEST_SIZE = 12, 32, 1024
LONGEST_MIN_TRACK = 250  # a track's faces wait in memory until it is that long
NONE = "none"  # in place of a detector or a generator


@dataclass(frozen=True)
class Settings:
    """Everything that changes the results."""

    faces: Selection = "all"
    min_face: int | None = None  # in pixels; None follows the picture's size
    detector: PathLike = "builtin"
    generator: PathLike = "builtin"
    embedder: PathLike = "builtin"
    size: int = 0  # of a view; 0 becomes the template's usual one
    masks: bool = False
    every: int = 1  # video: one frame in this many is taken
    best_per_track: bool = False
    template: TemplateName = "view"
    boxes: PathLike | None = None  # a CSV file of the user's own faces
    min_quality: float = 0.0
    max_yaw: float = 180.0  # degrees, either way
    min_track: int = 1  # sampled frames

    def __post_init__(self) -> None:
        if self.faces not in get_args(Selection):
            raise ValueError(f"faces must be one of {get_args(Selection)}, not {self.faces!r}")
        if self.min_face is not None and self.min_face < SMALLEST_FACE:
            raise ValueError(f"min_face must be {SMALLEST_FACE} or more, not {self.min_face}")
        if self.template not in FRAMINGS:
            raise ValueError(f"template must be one of {(*FRAMINGS,)}, not {self.template!r}")
        object.__setattr__(self, "size", self.size or FRAMINGS[self.template].side)
        for name, (low, high) in {
            "size": (SMALLEST_SIZE, LARGEST_SIZE),
            "min_quality": (0, 1),
            "max_yaw": (0, 180),
            "min_track": (1, LONGEST_MIN_TRACK),
        }.items():
            if not low <= (value := getattr(self, name)) <= high:
                raise ValueError(f"{name} must be from {low} to {high}, not {value}")
        if self.boxes is not None and self.detector == NONE:
            raise ValueError("boxes cannot go with no detector, which takes each input for a face")
        if self.every < 1:
            raise ValueError(f"every must be 1 or more, not {self.every}")

    def anchored(self) -> "Settings":
        """With its paths made absolute, for a process in another folder."""
        names = {role: getattr(self, role) for role in ("detector", "generator", "embedder")}
        paths: dict[str, Any] = {
            r: os.path.abspath(n)
            for r, n in names.items()
            if n not in ("builtin", "yunet", "sface", NONE)
        }
        return replace(self, **paths)

    def keeps(self, face: "Face") -> bool:
        return abs(face.yaw) <= self.max_yaw and (face.quality or 0) >= self.min_quality

    def face_height(self, width: float, height: float) -> float:
        """The smallest face to look for in a picture. By area, so that a panorama's are found."""
        by_size = min(math.sqrt(width * height) / 40, max(width, height) / 50)
        return self.min_face or max(32, by_size)


@dataclass(frozen=True, eq=False, slots=True)
class Face:
    """One face. Positions are in pixels of the upright source, and angles in degrees."""

    source: str
    face: int  # its number in the picture: from 0, left to right
    score: float
    box: np.ndarray  # float32 [x1, y1, x2, y2]
    landmarks: np.ndarray  # float32 (5, 2): the eyes, the nose, the mouth corners
    yaw: float  # positive toward the picture's right
    pitch: float  # positive up
    roll: float  # positive clockwise
    view: np.ndarray  # uint8 (size, size, 3) RGB
    embedding: np.ndarray  # float32, unit length, of the source face
    identity: float  # the cosine between the source face and its view
    invented: float  # the share of the frontal face that the photo did not show
    mask: np.ndarray | None  # if asked for: uint8 (size, size), 255 where the view is invented
    frame: int | None = None  # this and the rest are for video only
    time: float | None = None
    thumbnail: np.ndarray | None = None  # the face as the frame shows it, framed as a 128 px view
    track: int | None = None
    # How far the source face can be relied on, from 0 to 1. A stored track's face may have none.
    quality: float | None = None


@dataclass(frozen=True, slots=True)
class Result:
    """What one photo, or one frame of a video, gave."""

    source: str
    faces: tuple[Face, ...] = ()
    error: str | None = None
    frame: int | None = None
    time: float | None = None
    # For the tracker: a frame at 16 x 16, in which a cut shows.
    glimpse: np.ndarray | None = field(default=None, repr=False, compare=False)
    left_out: int = 0  # faces that the settings did not keep

    @property
    def status(self) -> Literal["ok", "no_face", "left_out", "error"]:
        if self.error:
            return "error"
        return "ok" if self.faces else "left_out" if self.left_out else "no_face"


@dataclass
class Summary:
    """The counts of one job."""

    total: int  # inputs to process. In a large new run, it grows while they are counted
    skipped: int  # inputs that an earlier call finished
    ok: int = 0
    no_face: int = 0
    errors: int = 0
    faces: int = 0
    seconds: float = 0.0
    videos: int = 0  # how many of the inputs that are done
    frames: int = 0
    passed_over: Counter[str] = field(default_factory=Counter)  # other files, by extension
    left_out: int = 0  # faces that the settings did not keep
    _began: float = field(default_factory=time.monotonic, repr=False, compare=False)

    @property
    def done(self) -> int:
        return self.ok + self.no_face + self.errors

    def count(self, faces: int, error: str | None, had_faces: bool = False) -> None:
        """An input `had_faces` if any were left out, or an earlier job found any."""
        self.errors += bool(error)
        self.ok += bool((faces or had_faces) and not error)
        self.no_face += not (faces or had_faces or error)
        self.faces += faces
        self.tick()

    def tick(self) -> None:
        self.seconds = time.monotonic() - self._began
