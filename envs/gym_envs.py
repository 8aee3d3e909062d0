"""Any Gymnasium env, as stacks of small colour frames."""

import inspect
import math
from collections.abc import Callable
from typing import Any

import cv2
import gymnasium as gym
import numpy as np
from gymnasium import spaces

from envs.gym_actions import PlainActions
from envs.gym_ids import find_creator, find_spec
from envs.gym_pictures import MAX_BLANK_EPISODE_STEPS, MAX_BLANK_STEPS, Reader, explain_missing_gl, is_blank
from envs.keywords import read_keywords
from envs.names import Refusal

MAX_STEPS = 10_000  # of an env that is registered with no time limit; the task `max_episode_steps=N` sets another
VIDEO_HEIGHT = 240


def shrink(picture: np.ndarray, size: int) -> np.ndarray:
    while min(picture.shape[:2]) >= 4 * size:  # OpenCV halves several times as fast as it shrinks by any other ratio
        picture = cv2.resize(picture, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
    return cv2.resize(picture, (size, size), interpolation=cv2.INTER_AREA)


class Pixels(gym.Wrapper[np.ndarray, Any, Any, Any]):
    """Frame skip, shrinking and stacking. Skipped frames are not drawn, and frames that stay blank are refused."""

    def __init__(self, env: gym.Env[Any, Any], reader: Reader, size: int, frame_skip: int, frame_stack: int) -> None:
        super().__init__(env)
        self.reader = reader
        self.blank_steps = 0  # in a row, whatever the resets between them
        self.last_stepped = np.zeros((size, size, 3), np.uint8)
        self.size, self.frame_skip, self.frame_stack = size, frame_skip, frame_stack
        self.observation_space = spaces.Box(0, 255, (frame_stack, size, size, 3), np.uint8)
        frames_a_second = env.metadata.get("render_fps") or 30
        self.metadata = {**env.metadata, "render_modes": ["rgb_array"], "render_fps": frames_a_second / frame_skip}

    @property
    def render_mode(self) -> str:  # type: ignore[override]
        return "rgb_array"

    def look(self, observation: Any) -> list[np.ndarray]:
        """The env's frames, of which there are several if it stacks its own."""
        self.pictures = self.reader.read(observation)[-self.frame_stack :]
        return [shrink(picture, self.size) for picture in self.pictures]

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        observation, _ = self.env.reset(seed=seed, options=options)
        frames = self.look(observation)
        self.stack = frames[:1] * (self.frame_stack - len(frames)) + frames
        self.steps = 0
        return np.array(self.stack), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        total = 0.0
        for _ in range(self.frame_skip):
            observation, reward, terminated, truncated, _info = self.env.step(action)
            total += np.asarray(reward).item()  # a continuous action often makes it an array of one
            if terminated or truncated:
                break
        if not math.isfinite(total):
            raise Refusal(f"{self.reader.name} gave a reward of {total}: mend its step, so that rewards are finite")
        self.stack = (self.stack + self.look(observation))[-self.frame_stack :]
        self.check_sight(terminated or truncated)
        return np.array(self.stack), total, bool(terminated), bool(truncated), {}  # `info` is not pixels

    def check_sight(self, is_over: bool) -> None:
        self.steps += 1
        self.blank_steps = self.blank_steps + 1 if is_blank(self.stack[-1], self.last_stepped) else 0
        self.last_stepped = self.stack[-1]
        was_all_blank = is_over and self.blank_steps >= self.steps - 1
        if self.blank_steps >= (MAX_BLANK_EPISODE_STEPS if was_all_blank else MAX_BLANK_STEPS):
            raise self.reader.blankness(self.blank_steps)

    def screens(self) -> list[np.ndarray]:
        """The pictures that the newest frames were made from, at one height for every look."""
        height, width = self.pictures.shape[1:3]
        shape = (max(1, width * VIDEO_HEIGHT // height), VIDEO_HEIGHT)
        return [cv2.resize(picture, shape, interpolation=cv2.INTER_AREA) for picture in self.pictures]

    def render(self) -> Any:
        return self.screens()[-1]


def takes_rgb_array(creator: Callable[..., Any]) -> bool:
    """Whether to ask for that render mode. A function has no metadata to say, so its parameters decide."""
    if inspect.isclass(creator) and "rgb_array" not in getattr(creator, "metadata", {}).get("render_modes", ()):
        return False
    parameters = inspect.signature(creator).parameters.values()
    return any(one.name == "render_mode" or one.kind is one.VAR_KEYWORD for one in parameters)


def make_bare(env_id: str, visual: str, task: str) -> gym.Env[Any, Any]:
    """The env as Gymnasium makes it, given the keywords and a time limit."""
    spec = find_spec(env_id)
    looks = read_keywords(visual, "plain")
    rules = read_keywords(task, "standard")
    if twice := sorted(looks.keys() & rules.keys()):
        raise Refusal(f"both the visual and the task set {twice[0]}: keep one")
    keywords = looks | rules
    if ours := sorted(keywords.keys() & {"id", "render_mode", "disable_env_checker"}):
        raise Refusal(f"a visual or a task cannot set {ours[0]}: leave it out")
    limit = keywords.pop("max_episode_steps", spec.max_episode_steps or MAX_STEPS)
    if not isinstance(limit, int | float) or limit < 1:
        raise Refusal(f"max_episode_steps is {limit!r}: use a number from 1")
    if takes_rgb_array(find_creator(spec)):
        keywords["render_mode"] = "rgb_array"
    try:
        return gym.make(spec.id, max_episode_steps=int(limit), disable_env_checker=True, **keywords)
    except gym.error.DependencyNotInstalled as error:
        raise Refusal(f"{spec.id} cannot run here: {error}") from None
    except TypeError as error:
        for key in looks | rules:
            if f"unexpected keyword argument {key!r}" in str(error):
                raise Refusal(f"{spec.id} takes no keyword {key!r}: check the visual and the task") from None
        raise
    except Exception as error:
        explain_missing_gl(spec.id, error)
        for key, value in (looks | rules).items():
            if isinstance(error, KeyError | ValueError) and isinstance(value, str) and repr(value) in str(error):
                raise Refusal(f"{spec.id} has no {key} {value!r} ({error!r}): check the visual and the task") from None
        raise


def make_gym(
    env_id: str,
    visual: str = "plain",
    task: str = "standard",
    size: int = 48,
    frame_skip: int = 1,
    frame_stack: int = 2,
    pixels: str = "auto",
    camera: str = "",
) -> gym.Env[np.ndarray, Any]:
    """A registered env, seen through its pixels. The visual and the task are its keyword arguments."""
    env = make_bare(env_id, visual, task)
    try:
        return Pixels(PlainActions(env, env_id), Reader(env, env_id, pixels, camera), size, frame_skip, frame_stack)
    except Refusal:
        env.close()
        raise
