"""A game for test_state.py. It is apart, so that its processes need not import torch."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

PICTURE = spaces.Box(0, 255, (32, 32, 3), np.uint8)


class Signal(gym.Env):
    """A lamp is on the left or the right. The first button must say which, unless the goal turns that round.

    The second must say whether a gauge, which hardly moves, is high. Neither is in the picture.
    """

    observation_space = spaces.Dict(
        camera=PICTURE,
        rear=PICTURE,
        goal=spaces.Discrete(2, start=5),
        gauge=spaces.Box(-np.inf, np.inf, (1,)),
        words=spaces.Text(9),
    )
    action_space = spaces.MultiBinary(2)

    def __init__(self, sky=20, length=1, dial=False):
        self.sky, self.length = sky, length
        if dial:  # with as many positions as the buttons have combinations
            self.action_space = spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.draw(), {}

    def draw(self):
        side, goal, high = self.np_random.integers(2, size=3)
        self.wanted = [side ^ goal, high]
        camera = np.full((32, 32, 3), self.sky, np.uint8)
        top = self.np_random.integers(12)
        camera[top : top + 16, 16 * side : 16 * side + 12] = 255 - self.sky
        gauge = np.float32([100 + high / 50])
        return {"camera": camera, "rear": camera[:, ::-1], "goal": 5 + goal, "gauge": gauge, "words": "go"}

    def step(self, action):
        assert self.action_space.contains(action)
        self.steps += 1
        reward = np.mean(action == self.wanted)
        return self.draw(), reward, self.steps == self.length, False, {}
