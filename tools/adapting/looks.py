"""An imitation of a new look, which draws any old screen as that look would show it. Workers run it, without torch."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import cv2
import numpy as np

from envs import lenses

CELLS = 64  # of the table, along each channel
SPELL = 24  # frames for which one random draw holds


def cells_of(colours: np.ndarray) -> np.ndarray:
    red, green, blue = np.moveaxis(colours // (256 // CELLS), -1, 0).astype(np.int32, order="C")
    return (red * CELLS + green) * CELLS + blue


class Flaws(NamedTuple):
    """What is drawn at random, since it cannot be fitted well."""

    blur: float = 0.0  # as a share of the picture's height
    noise: float = 0.0  # in levels
    quality: float | None = None  # JPEG's
    shake: np.ndarray | float = 0.0  # added to the camera's matrix
    contrast: float = 1.0  # of all that is not ground
    smudges: np.ndarray | float = 0.0  # added to the still picture


@dataclass
class Look:
    """A new pixel is `still`, plus `gain` times its colour's difference from the ground, less what is `hidden`."""

    to_new: np.ndarray  # (2, 3), for pictures that span -1 to 1
    table: np.ndarray  # for each cell of old colours: that difference, and how much of the ground it covers
    still: np.ndarray  # these three are pictures
    gain: np.ndarray
    hidden: np.ndarray
    flaws: Flaws  # the recording's own, as nearly as they are known

    def __post_init__(self) -> None:
        self.sized: dict[tuple[int, int], list[np.ndarray]] = {}

    def draw(self, picture: np.ndarray, flaws: Flaws, rng: np.random.Generator) -> np.ndarray:
        size = picture.shape[1], picture.shape[0]
        if size not in self.sized:
            pictures = (self.still, self.gain, self.hidden)
            self.sized[size] = [cv2.resize(one, size, interpolation=cv2.INTER_CUBIC) for one in pictures]
        still, gain, hidden = self.sized[size]

        to_pixels = np.array([[size[0], 0, size[0] - 1], [0, size[1], size[1] - 1]]) / 2
        from_pixels = cv2.invertAffineTransform(to_pixels)
        matrix = to_pixels @ np.vstack([self.to_new + flaws.shake, (0, 0, 1)]) @ np.vstack([from_pixels, (0, 0, 1)])
        seen = cv2.warpAffine(self.table.take(cells_of(picture), axis=0), matrix, size)
        seen = lenses.blurred(seen, flaws.blur * size[1])
        differences = cv2.multiply(cv2.cvtColor(seen, cv2.COLOR_RGBA2RGB), gain, scale=flaws.contrast)
        cover = cv2.cvtColor(cv2.extractChannel(seen, 3), cv2.COLOR_GRAY2RGB)
        picture = cv2.add(still + flaws.smudges, differences - cover * hidden, dtype=cv2.CV_8U)
        if flaws.noise:
            picture = lenses.noisy(picture, flaws.noise, rng)
        return lenses.compressed(picture, flaws.quality) if flaws.quality else picture

    def as_recorded(self, rng: np.random.Generator) -> lenses.Filter:
        return partial(self.draw, flaws=self.flaws, rng=rng)

    def random_flaws(self, size: tuple[int, int], rng: np.random.Generator) -> Flaws:
        """Around the recording's. Any more would cost the sharp sight that a small ball needs."""
        detail = cv2.GaussianBlur(np.abs(self.still - cv2.GaussianBlur(self.still, (0, 0), 2)), (0, 0), 1)
        specks = cv2.resize(rng.normal(0, rng.uniform(0, 1.5), (48, 48, 3)).astype(np.float32), detail.shape[:2])
        chance, worst = (0.6, 15) if self.flaws.quality else (0.3, 40)
        return Flaws(
            blur=rng.uniform(0, 1.3 * self.flaws.blur + 0.002),
            noise=rng.uniform(0, 1.5 * self.flaws.noise + 3),
            quality=rng.uniform(worst, 95) if rng.random() < chance else None,
            shake=rng.normal(0, 0.001, (2, 3)),
            contrast=rng.uniform(0.9, 1.3),
            smudges=cv2.resize(specks * detail, size),  # where the still picture has detail, it is least sure
        )


class Varying:
    """Draws a look with other flaws every few frames."""

    def __init__(self, look: Look, rng: np.random.Generator) -> None:
        self.look = look
        self.rng = rng
        self.count = 0

    def __call__(self, picture: np.ndarray) -> np.ndarray:
        if self.count % SPELL == 0:
            self.flaws = self.look.random_flaws((picture.shape[1], picture.shape[0]), self.rng)
        self.count += 1
        return self.look.draw(picture, self.flaws, self.rng)


@contextlib.contextmanager
def as_lens(name: str, make: Callable[[np.random.Generator], lenses.Filter]) -> Iterator[None]:
    """For a while, a visual may end in +name."""
    lenses.LENSES[name] = lenses.Lens(lambda _, rng: make(rng))
    try:
        yield
    finally:
        del lenses.LENSES[name]
