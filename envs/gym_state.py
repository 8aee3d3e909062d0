"""State: the numbers beside a Gymnasium env's picture. Which parts of an observation they are, and how they travel.

With state, an observation is {"frames": ..., "state": ...}. Without, it is the frames alone.
"""

import re
from collections.abc import Iterable, Sequence
from functools import reduce
from operator import getitem
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from envs.gym_pictures import MIN_SIDE, Reader, name_of, parts_of, pictures_in, spelled
from envs.names import Refusal

MAX_NUMBERS = 2048  # in one part: room for a lidar's sweep, and not for a sound
NUMERIC = spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary
RENDER = "render"

Observation = Any


def frames_and_state(observation: Observation) -> tuple[np.ndarray, np.ndarray]:
    """Where there is no state, it is an array of no numbers."""
    if isinstance(observation, dict):
        return observation["frames"], observation["state"]
    return observation, np.empty(0, np.float32)


def batched(observations: Iterable[Observation]) -> list[np.ndarray]:
    """A policy's arguments: the frames, and then the states if there are any."""
    frames, states = map(np.array, zip(*map(frames_and_state, observations), strict=True))
    return [frames, states] if states.size else [frames]


def count_numbers(space: gym.Space[Any]) -> int:
    """A choice among n is n numbers, of which one is 1. Text and the like have none."""
    return int(spaces.flatdim(space)) if isinstance(space, NUMERIC) else 0


def as_numbers(value: Any, space: Any) -> np.ndarray:
    """Raises for a value that does not fit. A Box's bounds and type are often false, and nothing here needs them."""
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        choices = np.reshape(value, np.size(space.start)) - np.ravel(space.start)
        sizes = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec)
        value = np.concatenate([np.arange(size) == choice for size, choice in zip(sizes, choices, strict=True)])
        if value.sum() != len(sizes):
            raise ValueError("no such choice")
    return np.asarray_chkfinite(value, np.float32).reshape(count_numbers(space))


def is_plain_numbers(space: gym.Space[Any]) -> bool:
    long_sides = [side for side in space.shape or () if side >= MIN_SIDE]
    return 0 < count_numbers(space) <= MAX_NUMBERS and len(long_sides) < 2  # a depth map may have no bounds


def keys_in(word: str) -> list[str]:
    """`wandb agent` sends ['a', 'b'], people type a,b, and a run prints observation['arm']['joints'] for arm.joints."""
    dotted = re.sub(r"""observation\[|['"]""", "", word).replace("][", ".")
    return re.findall(r"[^\s,\[\]]+", dotted)


def typed_names(words: Sequence[str], known: list[str], env_name: str) -> list[str]:
    """The parts that words stand for, in any case. A group's name stands for all that it holds."""
    keys = [key for word in words for key in ([word] if word in known else keys_in(word))]
    names = []
    for key in keys:
        found = [name for name in known if f"{name}.".startswith(f"{key}.")]
        found = found or [name for name in known if f"{name}.".lower().startswith(f"{key}.".lower())]
        if not found:
            raise Refusal(f"{env_name} has no {key!r} to observe: choose among {', '.join(known)}")
        names += found
    return names


class Observed(NamedTuple):
    names: list[str]  # the picture's, and then the state's
    settings: dict[str, Any]  # of a Setup


def choose_parts(words: Sequence[str] | None, env: gym.Env[Any, Any]) -> Observed:
    """The parts that are named. With None, the usual picture and every number beside it."""
    reader: Reader = env.get_wrapper_attr("reader")
    whole = reader.env.observation_space
    parts = {name_of(keys): space for keys, space in parts_of(whole)}
    usual = name_of(reader.picture.keys) if reader.picture else RENDER
    pictures = {usual, *(name_of(one.keys) for one in pictures_in(whole) if one.side >= MIN_SIDE)}
    pictures |= {RENDER} - parts.keys()
    if words is not None:
        named = typed_names(words, list(dict.fromkeys([*parts, RENDER])), reader.name)
    elif reader.picture:
        named = [name for name, space in parts.items() if name not in pictures and is_plain_numbers(space)]
    else:
        named = []  # what is rendered shows those very numbers, so they would be the answer

    picture, *others = sorted(pictures.intersection(named)) or [usual]
    if others:
        raise Refusal(f"an agent sees one picture, and {picture} and {others[0]} are two: observe one of them")
    if reader.pixels == RENDER != picture:
        raise Refusal(f"an agent sees one picture, and both {picture} and render() are asked for: keep one")
    state = {name: count_numbers(space) for name, space in parts.items() if name in named and name != picture}
    for name, count in state.items():
        if not 0 < count <= MAX_NUMBERS:
            cause = f"{name} of {reader.name} is neither a picture with finite bounds, nor 1 to {MAX_NUMBERS:,} numbers"
            raise Refusal(f"{cause}: leave it out, or wrap the env so that it is")

    settings: dict[str, Any] = {"camera": "", "state": state}  # the usual picture has one spelling, named or not
    if picture != usual:
        settings |= {"camera": picture} if picture in parts else {"pixels": RENDER}
    return Observed([picture, *state], settings)


class WithState(gym.ObservationWrapper[Any, Any, np.ndarray]):
    """Puts the newest step's state beside the frames. `counts` has each part's name, and how many numbers it holds."""

    def __init__(self, env: gym.Env[np.ndarray, Any], counts: dict[str, int]) -> None:
        super().__init__(env)
        self.reader: Reader = env.get_wrapper_attr("reader")
        self.counts = counts
        self.parts = {name_of(keys): (keys, space) for keys, space in parts_of(self.reader.env.observation_space)}
        for name, count in counts.items():
            found = count_numbers(self.parts[name][1]) if name in self.parts else 0
            if found != count:
                env.close()
                cause = f"the agent takes {count:,} numbers as {name}, and {self.reader.name} has {found:,} there"
                raise Refusal(f"{cause}: play the env and the task that it learned, or train it again")
        state = spaces.Box(-np.inf, np.inf, (sum(counts.values()),), np.float32)
        self.observation_space = spaces.Dict(frames=env.observation_space, state=state)

    def observation(self, observation: np.ndarray) -> dict[str, np.ndarray]:
        return {"frames": observation, "state": np.concatenate([self.numbers(name) for name in self.counts])}

    def numbers(self, name: str) -> np.ndarray:
        keys, space = self.parts[name]
        value = None
        try:
            value = reduce(getitem, keys, self.reader.observation)
            return as_numbers(value, space)
        except (LookupError, TypeError, ValueError):
            cause = f"{self.reader.name} gave {str(value)[:100]} as {spelled(keys)}, whose space is {str(space)[:100]}"
            raise Refusal(f"{cause}: give finite numbers that fit it, or observe other parts") from None
