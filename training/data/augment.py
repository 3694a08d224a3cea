"""Random changes to training pictures, which are uint8 (H, W, 3) RGB."""

from collections.abc import Sequence

import cv2
import numpy as np

from ccfftool.ops import geometry, kernels

from .dataset import Photo

Rng = np.random.Generator


def pick[T](rng: Rng, items: Sequence[T]) -> T:
    return items[int(rng.integers(len(items)))]


def log_uniform(rng: Rng, low: float, high: float) -> float:
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def cut(
    image: np.ndarray, affine: np.ndarray, size: kernels.Size, fill: float | None = None
) -> np.ndarray:
    # Halving first is far quicker than the kernel's many taps, and as free of aliasing.
    while geometry.scale_of(affine) >= 2 and min(image.shape[:2]) > 8:
        image = cv2.resize(image, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
        affine = affine / 2
    return kernels.align([image], affine[None], size, fill=fill)[0]


def placed(
    point: np.ndarray, at: np.ndarray, scale: float, angle: float, mirror: bool
) -> np.ndarray:
    """The map that shows a photo's `point` at `at` in a crop."""
    cos, sin, sign = scale * np.cos(angle), scale * np.sin(angle), -1 if mirror else 1
    linear = np.array([[cos * sign, -sin], [sin * sign, cos]])
    return np.column_stack([linear, point - linear @ at])


def backdrop(rng: Rng, scenes: Sequence[Photo], size: kernels.Size) -> np.ndarray:
    """A random part of a scene with no face in it."""
    image = pick(rng, scenes).pixels
    point = rng.uniform(0.2, 0.8, 2) * image.shape[1::-1]
    scale = log_uniform(rng, 0.15, 1.2)
    return cut(image, placed(point, np.array(size) / 2, scale, 0, False), size)


def colours(rng: Rng, strength: float = 1) -> tuple[np.ndarray, np.ndarray]:
    """A change of saturation, white balance, exposure and gamma, for `recolour`."""
    saturation = 0 if rng.random() < 0.06 else np.exp(rng.normal(0, 0.2 * strength))
    matrix = saturation * np.eye(3) + (1 - saturation) * np.array([0.3, 0.59, 0.11])
    gain = np.exp(rng.normal(-0.06, 0.2) * strength + rng.normal(0, 0.05 * strength, 3))
    curve = np.linspace(0, 1, 256) ** np.exp(rng.normal(0.03, 0.2) * strength)
    haze = rng.uniform(0, 0.25 * strength) * (rng.random() < 0.2)
    return matrix * gain[:, None], ((haze + (1 - haze) * curve) * 255).round().astype(np.uint8)


def recolour(image: np.ndarray, change: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
    return cv2.LUT(cv2.transform(image, change[0]), change[1])


def degrade(rng: Rng, image: np.ndarray, most: float, least: float = 1) -> np.ndarray:
    """As if shot from `least` to `most` times smaller and saved as a JPEG."""
    scale = 1 / rng.uniform(least, most)
    small = cv2.resize(image, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
    jpeg = cv2.imencode(".jpg", small, [cv2.IMWRITE_JPEG_QUALITY, int(rng.integers(35, 96))])[1]
    decoded = cv2.imdecode(jpeg, cv2.IMREAD_COLOR)
    assert decoded is not None
    return cv2.resize(decoded, image.shape[1::-1])


def darken(rng: Rng, image: np.ndarray, least: float) -> np.ndarray:
    """Underexposed to as little as `least` of its brightness, with a sensor's noise."""
    noise = rng.standard_normal(image.shape, np.float32) * rng.uniform(0, 2)
    return (image * np.float32(log_uniform(rng, least, 0.4)) + noise).clip(0, 255).astype(np.uint8)


def blend(over: np.ndarray, under: np.ndarray, mask: np.ndarray) -> np.ndarray:
    mask = mask.astype(np.float32)
    return cv2.blendLinear(over, under, mask, 1 - mask)


def inside(photo: kernels.Size, affine: np.ndarray, size: kernels.Size) -> np.ndarray:
    """A mask of the part of a crop that a photo of this size covers."""
    corners = np.array([[0, 0], [1, 0], [1, 1], [0, 1]]) * photo
    outline = geometry.apply(geometry.invert(affine), corners) - 0.5
    mask = np.zeros(size[::-1], np.float32)
    return cv2.fillConvexPoly(mask, outline.round().astype(np.int32), (1.0,))


def occlude(
    rng: Rng,
    image: np.ndarray,
    at: np.ndarray,
    size: float,
    scenes: Sequence[Photo],
    most_stretch: float = 3,
) -> np.ndarray:
    """Put a blot or a bar of about `size` pixels over the point `at`."""
    mask, stretch = np.zeros(image.shape[:2], np.float32), log_uniform(rng, 1, most_stretch)
    angle = rng.normal(0, 12) if rng.random() < 0.5 else rng.uniform(0, 180)
    cv2.ellipse(mask, (at.tolist(), (size * stretch, size / stretch), angle), (1.0,), -1)
    if rng.random() < 0.5:
        thing = backdrop(rng, scenes, (image.shape[1], len(image)))
    else:
        thing = np.full_like(image, rng.random() ** 1.5 * rng.uniform(170, 255, 3))
    return blend(thing, image, cv2.blur(mask, (2, 2)))


def smear(rng: Rng, image: np.ndarray, most: int) -> np.ndarray:
    """Motion blur, over up to `most` pixels."""
    angle, reach = rng.uniform(0, np.pi), int(rng.integers(1, most // 2 + 1))
    x, y = round(reach * np.cos(angle)), round(reach * np.sin(angle))
    line = np.zeros((2 * reach + 1,) * 2, np.float32)
    cv2.line(line, (reach - x, reach - y), (reach + x, reach + y), (1.0,))
    return cv2.filter2D(image, -1, line / line.sum())
