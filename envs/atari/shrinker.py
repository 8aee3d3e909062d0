"""An Atari screen, cropped and shrunk to an observation's frame."""

import math
import struct
from typing import Literal

import cv2
import numpy as np

from envs.atari.backgrounds import NaturalBackground

MAX_BANDS = 2000  # about 3 MB for each environment
# A screen turns grey before it is shrunk, as in Stable-Baselines3, or "last", as in CleanRL. Their frames differ.
Grey = bool | Literal["last"]


class Shrinker:
    """Most rows of a screen have been seen before. So on a background of one colour, only new bands are shrunk."""

    def __init__(self, env: NaturalBackground, rows: slice, size: int, grey: Grey = False) -> None:
        self.env = env
        self.rows = rows
        self.size = size
        self.grey = grey
        self.height, self.width = env.ale.getScreen()[rows].shape
        enlarges = size > min(self.height, self.width)  # which blends across bands
        self.in_bands = env.is_one_colour and not enlarges and not grey
        count = math.gcd(self.height, size)  # each band is whole rows, both of the screen and of the frame
        self.layout = f"{self.height * self.width // count}s" * count
        self.shrunk: dict[bytes, bytes] = {}
        self.palette = np.zeros(256, np.int32)  # RGBA for each of the emulator's indices; 0 until it has been seen

    def shrink(self, screen: np.ndarray) -> np.ndarray:
        if self.grey == "last":
            return cv2.cvtColor(self.shrink_rows(screen[self.rows]), cv2.COLOR_RGB2GRAY)[..., None]
        if self.grey:
            levels = cv2.cvtColor(screen[self.rows], cv2.COLOR_RGB2GRAY)
            return cv2.resize(levels, (self.size, self.size), interpolation=cv2.INTER_AREA)[..., None]
        return self.shrink_rows(screen[self.rows])

    def shrink_rows(self, image: np.ndarray) -> np.ndarray:
        shape = (self.size, len(image) * self.size // self.height)
        while self.height == self.width and image.shape[1] % (2 * self.size) == 0:  # OpenCV halves very quickly
            image = cv2.resize(image, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
        return cv2.resize(image, shape, interpolation=cv2.INTER_AREA)

    def look(self) -> np.ndarray:
        """What `shrink` makes of the screen as it is now."""
        if not self.in_bands:
            return self.shrink(self.env.render())
        screen = self.env.ale.getScreen()
        bands = struct.unpack(self.layout, screen[self.rows])
        if len(self.shrunk) > MAX_BANDS:
            self.shrunk.clear()
        new = [band for band in bands if band not in self.shrunk]
        if new:
            self.shrink_bands(new, screen)
        return np.ndarray((self.size, self.size, 3), np.uint8, b"".join([self.shrunk[band] for band in bands]))

    def shrink_bands(self, bands: list[bytes], screen: np.ndarray) -> None:
        indices = np.frombuffer(b"".join(bands), np.uint8).reshape(-1, self.width)
        colours = cv2.LUT(indices, self.palette)
        if cv2.countNonZero(colours) < colours.size:  # an index that has not been seen before
            self.palette[screen] = cv2.cvtColor(self.env.render(), cv2.COLOR_RGB2RGBA).view(np.int32)[..., 0]
            colours = cv2.LUT(indices, self.palette)
        rgba = self.shrink_rows(colours.view(np.uint8).reshape(-1, self.width, 4))
        rgb = cv2.cvtColor(rgba, cv2.COLOR_RGBA2RGB).reshape(len(bands), -1)
        self.shrunk.update(zip(bands, map(bytes, rgb), strict=True))
