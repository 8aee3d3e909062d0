"""Changes of the whole picture, which suit any environment that is played from pixels. They chain with `+`."""

import math
import re
from collections.abc import Callable
from difflib import get_close_matches
from typing import Any

import cv2
import gymnasium as gym
import numpy as np

from envs.lenses import LENSES, Filter
from envs.names import Refusal, plain_name

LEVELS = np.arange(256)
DIMMED = np.rint(0.6 * LEVELS).astype(np.uint8)
TINTED = np.rint(0.7 * LEVELS[:, None, None] + 0.3 * np.array([255, 128, 0])).astype(np.uint8)


def dimmed(picture: np.ndarray) -> np.ndarray:
    """At 60% of its brightness."""
    return cv2.LUT(picture.reshape(1, -1, 3), DIMMED).reshape(picture.shape)


def tinted(picture: np.ndarray) -> np.ndarray:
    """Blended with 30% of orange."""
    return cv2.LUT(picture.reshape(1, -1, 3), TINTED).reshape(picture.shape)


def inverted(picture: np.ndarray) -> np.ndarray:
    return 255 - picture


def swapped(picture: np.ndarray) -> np.ndarray:
    """Red turns green, green turns blue, and blue turns red."""
    return np.roll(picture, 1, axis=-1)


# Each takes uint8 RGB of any shape (..., 3), and returns a new array.
CHANGES: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "dimmed": dimmed,
    "tinted": tinted,
    "inverted": inverted,
    "swapped": swapped,
}


def change_name(word: str) -> str | None:
    """The one spelling of a change: `Tilted: 8.0` is `tilted`, whose default is 8. None for any other word."""
    name, colon, text = (part.strip() for part in word.partition(":"))
    name = plain_name(name)
    if name not in CHANGES and name not in LENSES:
        return None
    if not colon:
        return name
    if name in CHANGES or not LENSES[name].unit:
        raise Refusal(f"{name} takes no strength: leave out :{text}")
    lens = LENSES[name]
    strength = float(text) if re.fullmatch(r"-?(\d+\.?\d*|\.\d+)(e-?\d+)?", text) else math.nan
    if not lens.lowest <= strength <= lens.highest:
        fix = f"use {lens.lowest:g} to {lens.highest:g} {lens.unit}, as in {name}:{lens.default:g}"
        raise Refusal(f"{name} cannot have the strength {text!r}: {fix}")
    return name if strength == lens.default else f"{name}:{strength:g}"


def split_visual(visual: str) -> tuple[str, str]:
    """A visual's look and its changes, either of which may be empty: `red+dimmed` is `red` and `dimmed`."""
    words = visual.split("+")
    changes: list[str] = []
    while words and (change := change_name(words[-1])):
        changes.insert(0, change)
        words.pop()
    return "+".join(words), "+".join(changes)


def hint(look: str) -> str:
    """For a look that was refused, if a change seems to be misspelled or misplaced in it."""
    names = [*CHANGES, *LENSES]
    for word in re.findall(r"[a-z]+", look.lower()):
        if nearest := get_close_matches(word, names, cutoff=0.7):
            name = nearest[0]
            return f". If {word!r} is the change {name}, spell and place it as in LOOK+{name}, or LOOK+tilted:5+dimmed"
    return ""


def needs_screen(change: str) -> bool:
    return any(word.partition(":")[0] in LENSES for word in change.split("+"))


def recoloured(frames: np.ndarray, change: str) -> np.ndarray:
    """Changes of colours alone, which can wait until a frame has been shrunk."""
    for name in change.split("+"):
        frames = CHANGES[name](frames)
    return frames


class Changed(gym.ObservationWrapper[np.ndarray, Any, np.ndarray], gym.utils.RecordConstructorArgs):
    """Applies `CHANGES` to what the agent sees and to what is filmed."""

    def __init__(self, env: gym.Env[np.ndarray, Any], name: str) -> None:
        gym.utils.RecordConstructorArgs.__init__(self, name=name)
        super().__init__(env)
        look, self.change = split_visual(name)
        if look or not self.change or needs_screen(self.change):
            raise Refusal(f"{name!r} is no change of colours: use {', '.join(CHANGES)}, or name it in a Setup's visual")

    def observation(self, observation: np.ndarray) -> np.ndarray:
        return recoloured(observation, self.change)

    def render(self) -> Any:
        return recoloured(np.asarray(self.env.render()), self.change)


class Viewer:
    """Follows an env's `screens()`, the whole pictures behind its newest frames, through any changes."""

    def __init__(self, change: str, as_frame: Filter, frame_stack: int) -> None:
        self.change = change
        self.as_frame = as_frame
        self.frame_stack = frame_stack
        self.rng = np.random.default_rng()  # apart from the game's, so that a visual never changes the play

    def filter(self, word: str) -> Filter:
        name, _, strength = word.partition(":")
        if name in CHANGES:
            return CHANGES[name]
        return LENSES[name].make(float(strength or LENSES[name].default), self.rng)

    def start(self, env: gym.Env[np.ndarray, Any], seed: int | None) -> None:
        if seed is not None:
            self.rng = np.random.default_rng([seed, 2])
        self.filters = [self.filter(word) for word in self.change.split("+")]
        self.stack: list[np.ndarray] = []
        self.follow(env)
        self.stack = self.stack[:1] * (self.frame_stack - len(self.stack)) + self.stack

    def follow(self, env: gym.Env[np.ndarray, Any]) -> None:
        for picture in env.get_wrapper_attr("screens")():
            for apply in self.filters:
                picture = apply(picture)
            self.stack = [*self.stack, self.as_frame(picture)][-self.frame_stack :]
        self.picture = picture

    @property
    def observation(self) -> np.ndarray:
        return np.array(self.stack)


class Viewed(gym.Wrapper[np.ndarray, Any, np.ndarray, Any]):
    """Shows the agent, and films, what a viewer sees."""

    def __init__(self, env: gym.Env[np.ndarray, Any], viewer: Viewer) -> None:
        super().__init__(env)
        self.viewer = viewer

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        _, info = self.env.reset(seed=seed, options=options)
        self.viewer.start(self.env, seed)
        return self.viewer.observation, info

    def step(self, action: Any) -> tuple[np.ndarray, Any, bool, bool, dict[str, Any]]:
        _, reward, terminated, truncated, info = self.env.step(action)
        self.viewer.follow(self.env)
        return self.viewer.observation, reward, terminated, truncated, info

    def render(self) -> Any:
        return self.viewer.picture


class Greyed(gym.ObservationWrapper[np.ndarray, Any, np.ndarray], gym.utils.RecordConstructorArgs):
    """Turns observations of (..., 3) into (..., 1). What is filmed keeps its colours."""

    def __init__(self, env: gym.Env[np.ndarray, Any]) -> None:
        gym.utils.RecordConstructorArgs.__init__(self)
        super().__init__(env)
        assert env.observation_space.shape is not None
        self.shape = (*env.observation_space.shape[:-1], 1)
        self.observation_space = gym.spaces.Box(0, 255, self.shape, np.uint8)

    def observation(self, observation: np.ndarray) -> np.ndarray:
        return cv2.cvtColor(observation.reshape(1, -1, 3), cv2.COLOR_RGB2GRAY).reshape(self.shape)
