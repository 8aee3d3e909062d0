"""A Gymnasium env's actions as a controller gives them: a number from 0, or a row of floats from -1 to 1."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from envs.names import Refusal

NO_BOUND = 1e6  # an action's bound of this size, such as dm_control's 1e10, stands for none
MAX_BUTTONS = 12


class Pad(spaces.Discrete):  # type: ignore[type-arg]
    """Every combination of some buttons, numbered as the digits of a counter. `sizes` has each button's positions."""

    def __init__(self, sizes: Sequence[int]) -> None:
        super().__init__(math.prod(sizes))
        self.sizes = list(sizes)
        self.positions = np.array(list(itertools.product(*map(range, sizes))))  # (combinations, buttons)

    @property
    def one_hots(self) -> np.ndarray:
        """(combinations, every button's positions), with a 1 for each button."""
        columns = zip(self.sizes, self.positions.T, strict=True)
        return np.hstack([np.arange(size) == column[:, None] for size, column in columns]).astype(np.float32)


def as_pad(space: spaces.MultiBinary | spaces.MultiDiscrete, name: str) -> Pad:
    sizes = np.broadcast_to(getattr(space, "nvec", 2), space.shape).ravel().tolist()
    if math.prod(sizes) > 2**MAX_BUTTONS:
        limit = f"over {2**MAX_BUTTONS:,} combinations, the limit, which is a pad of {MAX_BUTTONS}"
        raise Refusal(f"the {len(sizes)} buttons of {name} have {limit}: wrap it so that it offers only those it needs")
    return Pad(sizes)


class PlainActions(gym.ActionWrapper[Any, Any, Any]):
    """Discrete actions start at 0, and so do a pad's combinations.

    Continuous ones are flat and clipped, and span -1..1 where both ends are bounded.
    """

    def __init__(self, env: gym.Env[Any, Any], name: str) -> None:
        super().__init__(env)
        self.theirs: Any = env.action_space
        if isinstance(self.theirs, spaces.Discrete):
            self.action_space = spaces.Discrete(int(self.theirs.n))
            return
        if isinstance(self.theirs, spaces.MultiBinary | spaces.MultiDiscrete):
            self.action_space = pad = as_pad(self.theirs, name)
            combinations = pad.positions.reshape(-1, *self.theirs.shape) + getattr(self.theirs, "start", 0)
            self.combinations = combinations.astype(self.theirs.dtype)
            return
        if not isinstance(self.theirs, spaces.Box) or self.theirs.dtype not in (np.float16, np.float32, np.float64):
            fix = "wrap it so that they are Discrete, MultiDiscrete, MultiBinary, or a Box of floats"
            raise Refusal(f"{name} takes {type(self.theirs).__name__} actions: {fix}")
        low = self.theirs.low.astype(np.float64).ravel()
        high = self.theirs.high.astype(np.float64).ravel()
        bounded = (low > -NO_BOUND) & (high < NO_BOUND)
        self.action_space = spaces.Box(
            np.where(bounded, -1, low).astype(np.float32), np.where(bounded, 1, high).astype(np.float32)
        )
        self.radius = np.where(bounded, high, 1) / 2 - np.where(bounded, low, -1) / 2
        self.middle = np.where(bounded, high, 1) - self.radius

    def action(self, action: Any) -> Any:
        if isinstance(self.theirs, spaces.Discrete):
            return int(self.theirs.start) + int(action)
        if isinstance(self.action_space, Pad):
            if np.size(action) != 1:
                raise Refusal(f"a pad takes a combination's number, not {action}: see its action_space.positions")
            return self.combinations[int(action)].copy()
        scaled = (self.middle + self.radius * np.ravel(action)).reshape(self.theirs.shape)
        return np.clip(scaled, self.theirs.low, self.theirs.high).astype(self.theirs.dtype)
