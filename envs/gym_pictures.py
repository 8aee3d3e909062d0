"""Where a Gymnasium env's picture is, how it is laid out, and whether there is anything in it."""

import os
import sys
from collections.abc import Container, Iterator
from functools import reduce
from operator import getitem
from typing import Any, NamedTuple

import cv2
import gymnasium as gym
import numpy as np
from gymnasium import spaces

from envs.names import Refusal

MIN_SIDE = 16  # a smaller array, such as MiniGrid's 7 x 7 "image", is more likely a table of symbols than a picture
MAX_STACK = 16
USUAL_KEYS = ("camera", "image", "pixels", "rgb", "screen")
OVERSHOOT = 0.25  # of the bounds' span. Noise may go this far beyond them, and is clipped
MAX_BLANK_STEPS = 1000  # any fewer may be a pause or a fade
MAX_BLANK_EPISODE_STEPS = 64  # unless they hold a whole episode

Keys = tuple[Any, ...]  # the way to a part of a nested observation


def as_frames(array: np.ndarray, pixels: str) -> np.ndarray | None:
    """(frames, height, width, 1 or 3), or None for an array that no pictures are shaped like."""
    if array.ndim == 2:
        return array[None, :, :, None]
    if array.ndim == 4 and len(array) <= MAX_STACK:
        parts: list[Any] = [as_frames(part, "rgba") for part in array]
        return np.concatenate(parts) if parts[0] is not None and len(parts[0]) == 1 else None
    if array.ndim != 3:
        return None
    if array.shape[2] not in (1, 3) and array.shape[0] < array.shape[2]:
        array = array.transpose(1, 2, 0)
    height, width, channels = array.shape
    if channels == 4 and pixels == "rgba":
        return array[None, :, :, :3]
    colours = 3 if channels % 3 == 0 and pixels != "frames" else 1
    if channels > colours * MAX_STACK:
        return None
    return array.reshape(height, width, -1, colours).transpose(2, 0, 1, 3)


class Picture(NamedTuple):
    """A part of an observation that is shaped like one or more pictures. Its bounds are black and white."""

    keys: Keys
    space: spaces.Box
    shape: tuple[int, ...]  # as `as_frames` gives it

    @property
    def side(self) -> int:
        return min(self.shape[1:3])

    @property
    def is_single(self) -> bool:
        """Whether it is one grey or RGB picture, or RGBA with its channels last."""
        shape = self.space.shape
        return len(shape) == 2 or (len(shape) == 3 and (shape[2] in (1, 3, 4) or shape[0] in (1, 3)))


def parts_of(space: Any, keys: Keys = ()) -> Iterator[tuple[Keys, Any]]:
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        yield keys, space
        return
    for key in space.keys() if isinstance(space, spaces.Dict) else range(len(space)):
        yield from parts_of(space[key], (*keys, key))  # type: ignore[index]


def pictures_in(observations: gym.Space[Any]) -> Iterator[Picture]:
    for keys, space in parts_of(observations):
        if isinstance(space, spaces.Box) and space.is_bounded():
            frames = as_frames(space.low, "rgba")
            if frames is not None:
                yield Picture(keys, space, frames.shape)


def choose_picture(observations: gym.Space[Any], pixels: str) -> Picture | None:
    """The largest in colour, unless a grey one is over twice as large: beside a camera, grey is mostly depth."""
    pictures = list(pictures_in(observations))
    if pixels == "largest":  # as the files of release 0.2.0 mean it
        return max((one for one in pictures if one.is_single), key=lambda one: one.side, default=None)

    def merit(picture: Picture) -> tuple[bool, int, bool, bool]:
        is_colour = picture.shape[3] == 3
        is_usual = any(key in str(picture.keys).lower() for key in USUAL_KEYS)
        return picture.side >= MIN_SIDE, picture.side * (2 if is_colour else 1), is_colour, is_usual

    return max(pictures, key=merit, default=None)


def name_of(keys: Keys) -> str:
    """A part as flags and files name it: `goal`, `arm.joints`, or `1` in a Tuple."""
    return ".".join(map(str, keys)) or "observation"


def spelled(keys: Keys) -> str:
    return "observation" + "".join(f"[{key!r}]" for key in keys)


def is_blank(frame: np.ndarray, before: np.ndarray) -> bool:
    """Whether it is all one colour, to within a level, and the same as before. A colour that changes is a signal."""
    row = np.tile(before[0, 0], (len(frame[0]), 1))
    return cv2.norm(frame, np.tile(row, (len(frame), 1, 1)), cv2.NORM_INF) <= 1


class Reader:
    """Turns an env's observation, or else what it renders, into RGB frames of bytes."""

    def __init__(self, env: gym.Env[Any, Any], name: str, pixels: str, camera: str) -> None:
        self.env = env
        self.name = name
        self.pixels = pixels
        self.picture = choose_picture(env.observation_space, pixels)
        renders = env.render_mode == "rgb_array" or "rgb_array" in env.metadata.get("render_modes", ())
        if pixels == "render" or (renders and self.picture and self.picture.side < MIN_SIDE):
            self.picture = None
        elif camera:
            self.picture = {name_of(one.keys): one for one in pictures_in(env.observation_space)}.get(camera)
            if not self.picture:
                raise Refusal(f"{name} has no picture {camera!r}: play the env, look and task that the agent learned")
        if not (self.picture or renders):
            fix = "give it an image observation (a Box with finite bounds), or the render mode rgb_array"
            raise Refusal(f"{name} has no pixels, and agents see nothing else: {fix}")
        self.source = spelled(self.picture.keys) if self.picture else "render()"
        self.low = float(self.picture.space.low.min()) if self.picture else 0.0
        self.high = float(self.picture.space.high.max()) if self.picture else 255.0

    def read(self, observation: Any) -> np.ndarray:
        """(frames, height, width, 3), oldest first."""
        self.observation = observation
        self.array = np.asarray(reduce(getitem, self.picture.keys, observation) if self.picture else self.render())
        if not self.picture:  # what is rendered has no bounds, and floats are mostly from 0 to 1
            self.high = 1.0 if self.array.dtype.kind == "f" and self.array.max() <= 1 else 255.0
        frames = as_frames(self.array, self.layout())
        if frames is None:
            shape = self.array.shape
            raise Refusal(f"{self.source} of {self.name} has the shape {shape}: give a picture, (height, width, 3)")
        if frames.dtype != np.uint8 or (self.low, self.high) != (0, 255):
            frames = self.as_bytes(frames)
        self.frames = frames
        return frames.repeat(3, axis=3) if frames.shape[3] == 1 else frames

    def render(self) -> Any:
        try:
            return self.env.render()
        except Exception as error:
            explain_missing_gl(self.name, error)
            raise

    def layout(self) -> str:
        """Four channels are RGBA if the last is opaque all over, and else four frames."""
        if not self.picture or self.pixels == "largest":
            return "rgba"
        if self.pixels != "auto" or not self.has_four_channels:
            return self.pixels
        last = as_frames(self.array, "frames")[-1]  # type: ignore[index]
        return "rgba" if last.min() >= self.high else "frames"

    @property
    def has_four_channels(self) -> bool:
        return self.array.ndim == 3 and min(self.array.shape[0], self.array.shape[2]) == 4

    def as_bytes(self, frames: np.ndarray) -> np.ndarray:
        span = self.high - self.low
        if not self.low - OVERSHOOT * span <= frames.min() <= frames.max() <= self.high + OVERSHOOT * span:
            raise Refusal(f"{self.name} goes outside its bounds, since {self.range_seen}: {self.fix_for_bounds}")
        levels = (frames.astype(np.float32) - self.low) * (255 / (span or 1))
        return levels.round().clip(0, 255).astype(np.uint8)

    @property
    def range_seen(self) -> str:
        seen = f"{self.source} runs from {self.array.min():.4g} to {self.array.max():.4g}"
        return f"{seen}, where {self.low:.4g} is black and {self.high:.4g} white"

    @property
    def fix_for_bounds(self) -> str:
        if not self.picture:
            return "render bytes from 0 to 255"
        return "give its Box the true bounds, or take what it renders with --pixels render"

    def blankness(self, steps: int) -> Refusal:
        """Why the last frame, and that many before it, showed nothing."""
        cause = f"{self.name} has shown nothing but one colour for {steps:,} steps, and {self.range_seen}"
        is_scaled_flat = self.array.min() < self.array.max() < self.low + (self.high - self.low) / 100
        if is_scaled_flat:
            return Refusal(f"{cause}: {self.fix_for_bounds}")
        if os.environ.get("SDL_VIDEODRIVER") == "dummy":
            return Refusal(f"{cause}: SDL_VIDEODRIVER=dummy stops some envs from drawing, so set it to offscreen")
        return Refusal(f"{cause}: mend its drawing, or raise --size if all that it shows is tiny")

    def description(self, state: Container[str]) -> str:
        """What becomes of each part of the observation, given the names of those that are state."""
        count, height, width, colours = self.frames.shape
        kind = "colour" if colours == 3 else "grey"
        words = f"{self.source}, {f'{count} frames of ' if count > 1 else ''}{width} x {height} in {kind}"
        if self.picture and self.has_four_channels:
            words += " (for RGBA, add --pixels rgba)" if count > 1 else " (as RGBA; for 4 frames, add --pixels frames)"
        used = self.picture.keys if self.picture else None
        others = [keys for keys, _ in parts_of(self.env.observation_space) if keys != used]
        if told := [spelled(keys) for keys in others if name_of(keys) in state]:
            words += f", with {', '.join(told)} as its state"
        if left_out := [spelled(keys) for keys in others if name_of(keys) not in state]:
            words += f", and nothing of {', '.join(left_out)}"
        return words


def explain_missing_gl(name: str, error: Exception) -> None:
    """MuJoCo's failures to find OpenGL are of many kinds, and none says what to do."""
    is_about_gl = any(word in repr(error) for word in ("GL", "gladLoad", "OSMesa", "DISPLAY", "egl"))
    if is_about_gl and any(module in sys.modules for module in ("glfw", "OpenGL")):
        fix = "with no display, install Mesa's EGL (Debian's libegl1 and libgl1-mesa-dri) and set MUJOCO_GL=egl"
        raise Refusal(f"{name} cannot draw ({str(error).strip()[:200]}): {fix}") from None
