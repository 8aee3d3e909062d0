"""Changes of the whole picture, which suit any environment that is played from pixels."""

from collections.abc import Callable
from typing import Any

import cv2
import gymnasium as gym
import numpy as np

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


class Changed(gym.ObservationWrapper[np.ndarray, Any, np.ndarray], gym.utils.RecordConstructorArgs):
    """Applies one of `CHANGES` to what the agent sees and to what is filmed."""

    def __init__(self, env: gym.Env[np.ndarray, Any], name: str) -> None:
        gym.utils.RecordConstructorArgs.__init__(self, name=name)
        super().__init__(env)
        if plain_name(name) not in CHANGES:
            raise Refusal(f"unknown change of picture {name!r}: use {', '.join(CHANGES)}")
        self.change = CHANGES[plain_name(name)]

    def observation(self, observation: np.ndarray) -> np.ndarray:
        return self.change(observation)

    def render(self) -> Any:
        return self.change(np.asarray(self.env.render()))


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
