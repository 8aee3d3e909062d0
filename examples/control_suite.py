"""A task of DeepMind's Control Suite as a Gymnasium env.

python ppo_gym.py --env-id examples.control_suite:Control-v0 --task "domain=cartpole, goal=balance" --frame-skip 8
python ppo_gym.py --env-id examples.control_suite:Control-v0 --task "domain=reacher, goal=easy, hide=target" \\
    --observe target --visual "colours=warm, shift=0.05" --frame-skip 4

`domain` and `goal` name the task. `hide` leaves one of its shapes undrawn, and adds its place to the task's numbers.
The looks are `colours`, `camera`, and that camera's `shift` to its right, in metres. The agent sees render(), and gets
only the numbers that --observe names.
"""

from typing import Any

import gymnasium as gym
import numpy as np
from dm_control import mujoco, suite

HEIGHT, WIDTH = 96, 128  # shrinking this smooths its edges, so that a slight move shows
PLAIN = {"shadow": False, "reflection": False}  # with no graphics card, these take most of a frame's time
COLOURS = {"plain": [0, 1, 2], "warm": [2, 1, 0], "green": [1, 2, 0]}  # where red, green and blue are taken from


class Control(gym.Env[dict[str, Any], np.ndarray]):
    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012

    def __init__(
        self,
        domain: str = "cartpole",
        goal: str = "swingup",
        hide: str | None = None,
        colours: str = "plain",
        camera: int = 0,
        shift: float = 0.0,
        render_mode: str | None = None,
    ) -> None:
        self.env = suite.load(domain, goal)
        self.hidden = [hide] if hide else []
        self.render_mode = render_mode
        self.metadata = self.metadata | {"render_fps": 1 / self.env.control_timestep()}

        model = self.env.physics.model
        model.vis.quality.offsamples = 0
        model.vis.quality.shadowsize = 0
        for paint in (model.mat_rgba[:, :3], model.geom_rgba[:, :3], model.tex_data.reshape(-1, 3)):
            paint[:] = paint[:, COLOURS[colours]]
        for name in self.hidden:
            self.env.physics.named.model.geom_group[name] = 5  # a group that no camera draws
        if shift:
            right = self.env.physics.data.cam_xmat[camera][::3]
            model.cam_pos[camera] += shift * right
            model.cam_pos0[camera] += shift * right  # for a camera that follows a body
            model.cam_poscom0[camera] += shift * right
        self.camera = mujoco.Camera(self.env.physics, HEIGHT, WIDTH, camera)

        actions = self.env.action_spec()
        self.action_space = gym.spaces.Box(actions.minimum, actions.maximum, actions.shape, np.float64)
        parts = self.numbers(self.env.reset()).items()
        boxes = [(name, gym.spaces.Box(-np.inf, np.inf, part.shape, np.float64)) for name, part in parts]
        self.observation_space = gym.spaces.Dict(boxes)

    def numbers(self, step: Any) -> dict[str, Any]:
        places = {name: self.env.physics.named.data.geom_xpos[name] for name in self.hidden}
        return {name: np.array(part) for name, part in (step.observation | places).items()}

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[dict[str, Any], dict[str, Any]]:
        super().reset(seed=seed)
        self.env.task.random.seed(self.np_random.integers(2**32))
        return self.numbers(self.env.reset()), {}

    def step(self, action: np.ndarray) -> tuple[dict[str, Any], float, bool, bool, dict[str, Any]]:
        step = self.env.step(action)
        terminated = step.last() and step.discount == 0
        return self.numbers(step), step.reward, terminated, step.last() and not terminated, {}

    def render(self) -> Any:
        return self.camera.render(render_flag_overrides=PLAIN).copy()

    def close(self) -> None:
        self.env.close()


gym.register("Control-v0", Control)  # type: ignore[arg-type]
