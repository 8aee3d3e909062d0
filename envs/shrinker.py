"""An Atari screen, cropped and shrunk to an observation's frame."""

import math

import cv2
import numpy as np

from envs.backgrounds import NaturalBackground


class Shrinker:
    """Few rows change in a step. So on a background of one colour, only the bands that hold them are shrunk again."""

    def __init__(self, env: NaturalBackground, rows: slice, size: int) -> None:
        self.env, self.rows, self.size = env, rows, size
        self.height, self.width = env.ale.getScreen()[rows].shape
        self.in_bands = env.is_one_colour and size <= min(self.height, self.width)  # enlarging blends across bands
        self.num_bands = math.gcd(self.height, size)  # each is whole rows, both of the screen and of the frame
        self.palette = np.zeros(256, np.uint32)  # RGBA for each of the emulator's indices; 0 until it has been seen
        self.reset()

    def reset(self) -> None:
        self.bands = np.full((self.num_bands, 1), -1)
        self.frame = np.zeros((self.size, self.size, 3), np.uint8)

    def shrink(self, screen: np.ndarray) -> np.ndarray:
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
        bands = screen[self.rows].reshape(self.num_bands, -1)
        changed = (bands != self.bands).any(1).nonzero()[0]
        if len(changed):
            if not (colours := self.palette.take(bands[changed])).all():
                self.palette[screen] = cv2.cvtColor(self.env.render(), cv2.COLOR_RGB2RGBA).view(np.uint32)[..., 0]
                colours = self.palette.take(bands[changed])
            rows = cv2.cvtColor(self.shrink_rows(colours.view(np.uint8).reshape(-1, self.width, 4)), cv2.COLOR_RGBA2RGB)
            self.bands, self.frame = bands, self.frame.copy()
            self.frame.reshape(self.num_bands, -1)[changed] = rows.reshape(len(changed), -1)
        return self.frame
