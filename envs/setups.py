"""One description of an environment from either suite, as agent and anchor files store it."""

import os
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np

from envs import atari, backgrounds, carracing
from envs.names import Refusal, plain_name

LIMITS = {
    "size": (16, 256),
    "frame_skip": (1, 64),
    "frame_stack": (1, 16),
    "sticky_actions": (0, 1),
    "noop_max": (0, 1000),
}


@dataclass
class Setup:
    """Making one checks it, and spells its names the standard way."""

    env_id: str
    visual: str
    task: str = "standard"
    size: int = 84
    frame_skip: int = 1
    frame_stack: int = 4
    renderer: str = "opencv"  # CarRacing only; the rest are Atari only
    crop: bool = False
    max_pool: bool = False
    sticky_actions: float = 0.0
    noop_max: int = 30
    background: str | None = None

    def __post_init__(self) -> None:
        if plain_name(self.env_id).replace("_", "").removesuffix("v3") == "carracing":
            self.env_id = carracing.ENV_ID
            self.visual, self.task = carracing.visual_name(self.visual), carracing.task_name(self.task)
        else:
            self.env_id, self.task = atari.game_id(self.env_id), plain_name(self.task)
            # A path is looked up only when the game is made, so that an agent outlives the files that it trained on.
            is_absolute = os.path.isabs(self.visual)
            self.visual = os.path.realpath(self.visual) if is_absolute else backgrounds.visual_name(self.visual)
            if self.task != "standard":
                raise Refusal(f"unknown Atari task {self.task!r}: use standard")
        for name, (low, high) in LIMITS.items():
            if not low <= getattr(self, name) <= high:
                raise Refusal(f"--{name.replace('_', '-')} is {getattr(self, name)}: use {low} to {high}")

    @property
    def is_atari(self) -> bool:
        return self.env_id != carracing.ENV_ID

    @property
    def shape(self) -> tuple[int, int, int, int]:
        return self.frame_stack, self.size, self.size, 3

    @property
    def preprocessing(self) -> dict[str, Any]:
        """What two agents, and their anchors, must have in common besides the game."""
        return {name: getattr(self, name) for name in ("size", "frame_skip", "frame_stack", "crop", "max_pool")}

    @property
    def flags(self) -> str:
        """The preprocessing as the scripts' flags."""
        settings = list(self.preprocessing.items())[: None if self.is_atari else 3]
        return " ".join(f"--{name.replace('_', '-')} {value}" for name, value in settings)

    @property
    def checksums(self) -> list[int]:
        """Of the images and videos that the visual names, if any."""
        return backgrounds.checksums(self.visual)

    def buttons(self, actions: list[int]) -> list[int]:
        """Actions as the game itself numbers them, whatever the task."""
        return actions if self.is_atari else [carracing.TASKS[self.task].actions[action] for action in actions]

    def make(self) -> gym.Env[np.ndarray, Any]:
        if not self.is_atari:
            return carracing.make_carracing(
                self.visual, self.task, self.size, self.frame_skip, self.frame_stack, self.renderer
            )
        rules: dict[str, Any] = {name: getattr(self, name) for name in ("sticky_actions", "noop_max", "background")}
        return atari.make_atari(self.env_id, self.visual, **self.preprocessing, **rules)
