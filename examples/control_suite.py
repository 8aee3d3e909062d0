"""A task of DeepMind's Control Suite as a Gymnasium env. `domain` and `goal` name the task, and `camera` is its look.

python ppo_gym.py --env-id examples.control_suite:Control-v0 --task "domain=cartpole, goal=balance" --frame-skip 8
"""

from typing import Any

import gymnasium as gym
import numpy as np
from dm_control import suite

SIDE = 48
PLAIN = {"shadow": False, "reflection": False}  # with no graphics card, these take most of a frame's time


class Control(gym.Env[np.ndarray, np.ndarray]):
    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012

    def __init__(
        self, domain: str = "cartpole", goal: str = "swingup", camera: int = 0, render_mode: str | None = None
    ) -> None:
        self.env = suite.load(domain, goal)
        self.env.physics.model.vis.quality.offsamples = 0
        self.camera = camera
        self.render_mode = render_mode
        self.metadata = self.metadata | {"render_fps": 1 / self.env.control_timestep()}
        actions = self.env.action_spec()
        self.action_space = gym.spaces.Box(actions.minimum, actions.maximum, actions.shape, np.float64)
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, self.env.physics.get_state().shape, np.float64)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.env.task.random.seed(self.np_random.integers(2**32))
        self.env.reset()
        return self.env.physics.get_state(), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        step = self.env.step(action)
        terminated = step.last() and step.discount == 0
        return self.env.physics.get_state(), step.reward, terminated, step.last() and not terminated, {}

    def render(self) -> Any:
        return self.env.physics.render(SIDE, SIDE, self.camera, render_flag_overrides=PLAIN)

    def close(self) -> None:
        self.env.close()


gym.register("Control-v0", Control)  # type: ignore[arg-type]
