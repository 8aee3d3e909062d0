"""What a camera does to the whole screen. Unlike a change of colours, it must be done before the frame is shrunk."""

from collections.abc import Callable
from functools import cache, partial
from statistics import NormalDist
from typing import NamedTuple

import cv2
import numpy as np

Filter = Callable[[np.ndarray], np.ndarray]  # from one RGB picture to another of its size
NORMAL = np.array([NormalDist().inv_cdf((level + 0.5) / 256) for level in range(256)])


def moved(picture: np.ndarray, zoom: float = 1, degrees: float = 0, shift: float = 0) -> np.ndarray:
    """Beyond the screen there is black."""
    height, width = picture.shape[:2]
    matrix = cv2.getRotationMatrix2D(((width - 1) / 2, (height - 1) / 2), -degrees, zoom)
    matrix[:, 2] -= shift * width, shift * height
    return cv2.warpAffine(picture, matrix, (width, height))


def blurred(picture: np.ndarray, pixels: float) -> np.ndarray:
    return cv2.GaussianBlur(picture, (0, 0), pixels) if pixels else picture


def noisy(picture: np.ndarray, levels: float, rng: np.random.Generator) -> np.ndarray:
    draws = np.frombuffer(rng.bytes(picture.size), np.uint8).reshape(picture.shape)
    noise = cv2.LUT(draws, np.rint(levels * NORMAL).astype(np.int16))  # several times as fast as drawing normals
    return cv2.add(picture, noise, dtype=cv2.CV_8U)


def compressed(picture: np.ndarray, quality: float) -> np.ndarray:
    _, jpeg = cv2.imencode(".jpg", cv2.cvtColor(picture, cv2.COLOR_RGB2BGR), [cv2.IMWRITE_JPEG_QUALITY, round(quality)])
    return np.asarray(cv2.imdecode(jpeg, cv2.IMREAD_COLOR_RGB))


@cache
def stickers(height: int, width: int) -> tuple[np.ndarray, np.ndarray]:
    """A banner, a disc and a stripe, and where they are."""
    picture = np.zeros((100, 100, 3), np.uint8)
    cv2.rectangle(picture, (4, 20), (60, 32), (255, 255, 255), cv2.FILLED)
    cv2.circle(picture, (72, 62), 15, (255, 210, 0), cv2.FILLED)
    cv2.line(picture, (8, 84), (44, 44), (0, 120, 255), 6)
    picture = np.asarray(cv2.resize(picture, (width, height), interpolation=cv2.INTER_NEAREST))
    return picture, picture.max(axis=2)


def overlaid(picture: np.ndarray, opacity: float) -> np.ndarray:
    colours, where = stickers(*picture.shape[:2])
    return cv2.copyTo(cv2.addWeighted(picture, 1 - opacity, colours, opacity, 0), where, picture.copy())


class Lens(NamedTuple):
    make: Callable[[float, np.random.Generator], Filter]  # for one episode, from a strength
    default: float = 0
    lowest: float = 0
    highest: float = 0
    unit: str = ""  # of a strength, if it takes one


LENSES = {
    "zoomed": Lens(lambda zoom, rng: partial(moved, zoom=zoom), 0.8, 0.25, 4, "times the size"),
    "shifted": Lens(lambda share, rng: partial(moved, shift=share), 0.06, -0.5, 0.5, "of the picture"),
    "tilted": Lens(lambda degrees, rng: partial(moved, degrees=degrees), 8, -180, 180, "degrees"),
    "mirrored": Lens(lambda _, rng: partial(cv2.flip, flipCode=1)),
    "blurred": Lens(lambda pixels, rng: partial(blurred, pixels=pixels), 1.5, 0, 20, "pixels"),
    "noisy": Lens(lambda levels, rng: partial(noisy, levels=levels, rng=rng), 20, 0, 255, "levels"),
    "compressed": Lens(lambda quality, rng: partial(compressed, quality=quality), 30, 1, 100, "as JPEG's quality"),
    "overlaid": Lens(lambda opacity, rng: partial(overlaid, opacity=opacity), 0.5, 0, 1, "as an opacity"),
}
