"""Move the paddle under the falling block. An episode is one block, and scores 1 for a catch or -1 for a miss."""

from typing import Any

import gymnasium as gym
import numpy as np

THEMES = {  # the sky, the block and the paddle
    "day": [(200, 225, 255), (200, 40, 40), (40, 40, 40)],
    "night": [(10, 10, 50), (250, 220, 90), (90, 200, 250)],
}


class Catch(gym.Env[np.ndarray, Any]):
    def __init__(self, theme: str = "day", speed: int = 1, continuous: bool = False) -> None:
        self.colours = THEMES[theme]
        self.speed = speed
        self.observation_space = gym.spaces.Box(0, 255, (48, 48, 3), np.uint8)
        self.action_space = gym.spaces.Box(-1, 1, (1,)) if continuous else gym.spaces.Discrete(3, start=-1)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)  # every random choice comes from self.np_random, so a seed repeats an episode
        self.block, self.paddle = self.np_random.integers(4, 45, size=2)
        self.height = 0
        return self.draw(), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        self.paddle = np.clip(self.paddle + round(4 * np.asarray(action).item()), 4, 44)
        self.height = min(self.height + 2 * self.speed, 40)
        if self.height < 40:
            return self.draw(), 0.0, False, False, {}
        return self.draw(), 1.0 if abs(self.block - self.paddle) <= 5 else -1.0, True, False, {}

    def draw(self) -> np.ndarray:
        sky, block, paddle = self.colours
        picture = np.full((48, 48, 3), sky, np.uint8)
        picture[self.height : self.height + 4, self.block - 2 : self.block + 2] = block
        picture[44:, self.paddle - 4 : self.paddle + 4] = paddle
        return picture


gym.register("Catch-v0", Catch)  # type: ignore[arg-type]
gym.register("CatchContinuous-v0", Catch, kwargs={"continuous": True})  # type: ignore[arg-type]
