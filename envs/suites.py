"""The three families of environments. All that differs between them, outside their trainers, is in these records."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np

from envs import atari, carracing, changes, gym_envs, gym_ids, lenses
from envs.atari import backgrounds
from envs.keywords import keywords_name
from envs.names import Refusal, plain_name

Env = gym.Env[np.ndarray, Any]


@dataclass(frozen=True)
class Suite:
    name: str
    trainer: str

    # Making an env
    make: Callable[..., Env]  # takes the id, and `settings` by name
    settings: tuple[str, ...]  # the fields of a Setup that it obeys
    presets: Callable[[str], dict[str, dict[str, Any]]]  # an id to its trainer's preprocessing, for each preset
    default_visual: str
    visual_name: Callable[[str], str]
    task_name: Callable[[str], str]

    # What a stored result depends on
    sources: tuple[str, ...]  # its code in this package, as patterns of file names
    declared_code: Callable[[str], Any] = lambda env_id: None  # and any outside it
    paint: Callable[[str], Any] = lambda visual: None  # the colours that a visual's name stands for now
    rules: Callable[[str], Any] = lambda task: None  # and what a task's name stands for

    # Playing
    episode_frames: int = 250  # about how long a well played episode is
    lives_apart: bool = False  # whether its envs are others' code, which may neither share a process nor repeat
    sampled: bool = False  # whether it is scored with sampled actions
    endless: bool = False  # whether its time limit only guards against a game that never ends
    has_one_start: bool = False  # whether different seeds can give the same episode
    buttons: Callable[[str], tuple[int, ...] | None] = lambda task: None  # if tasks renumber the game's actions

    # Recording and stitching
    scripted_driver: Callable[[Env, float], int] | None = None
    add_camera: Callable[..., atari.Camera] | None = None  # if one game can show several views at once
    recolour: Callable[[np.ndarray, str, str], np.ndarray] | None = None
    playfield: Callable[[str], tuple[float, float]] = lambda env_id: (0, 1)  # what `crop` keeps of a screen's height
    num_anchors: int = 8000  # how many a stitch records for itself
    is_centred: bool = False  # whether encoders that stack its frames subtract their visual's `usual_colour`
    unforgiving: bool = True  # whether one wrong action can lose an episode


def carracing_presets(env_id: str) -> dict[str, dict[str, Any]]:
    return {
        "fast": dict(size=48, frame_skip=4, frame_stack=1),
        "paper": dict(size=84, frame_skip=1, frame_stack=4),
    }


CARRACING = Suite(
    name="carracing",
    trainer="ppo_carracing.py",
    make=lambda env_id, **settings: carracing.make_carracing(**settings),
    settings=("visual", "task", "size", "frame_skip", "frame_stack", "renderer"),
    presets=carracing_presets,
    default_visual="green",
    visual_name=carracing.visual_name,
    task_name=carracing.task_name,
    sources=("carracing/*.py",),
    paint=lambda visual: [carracing.look(visual, episode) for episode in range(len(carracing.MULTICOLOR))],
    rules=lambda task: carracing.TASKS[task],
    episode_frames=1000,
    buttons=lambda task: carracing.TASKS[task].actions,
    scripted_driver=carracing.follow_track,
    recolour=carracing.recolour,
    num_anchors=1000,
    unforgiving=False,
)


def atari_presets(env_id: str) -> dict[str, dict[str, Any]]:
    max_pool = atari.needs_max_pool(env_id)
    return {
        "fast": dict(size=40, frame_skip=4, frame_stack=2, crop=True, max_pool=max_pool),
        "paper": dict(size=84, frame_skip=4, frame_stack=4, crop=False, max_pool=max_pool),
    }


def atari_task(task: str) -> str:
    if plain_name(task) != "standard":
        raise Refusal(f"unknown Atari task {task!r}: use standard")
    return "standard"


def atari_playfield(env_id: str) -> tuple[float, float]:
    rows = atari.PLAYFIELDS.get(atari.short_name(env_id))
    return (rows.start / 210, rows.stop / 210) if rows else (0, 1)


ATARI = Suite(
    name="atari",
    trainer="ppo_atari.py",
    make=atari.make_atari,
    settings=(
        *("visual", "size", "frame_skip", "frame_stack"),
        *("crop", "max_pool", "grey", "sticky_actions", "noop_max", "background"),
    ),
    presets=atari_presets,
    default_visual="plain",
    visual_name=backgrounds.visual_name,
    task_name=atari_task,
    sources=("atari/*.py",),
    paint=backgrounds.COLOURS.get,
    episode_frames=8000,
    sampled=True,
    endless=True,
    has_one_start=True,
    add_camera=atari.add_camera,
    playfield=atari_playfield,
    is_centred=True,
)

GYM = Suite(
    name="gym",
    trainer="ppo_gym.py",
    make=gym_envs.make_gym,
    settings=("visual", "task", "size", "frame_skip", "frame_stack", "pixels", "camera"),
    presets=lambda env_id: {"fast": dict(size=48, frame_skip=1, frame_stack=2)},
    default_visual="plain",
    visual_name=lambda visual: keywords_name(visual, "plain"),
    task_name=lambda task: keywords_name(task, "standard"),
    sources=("gym_*.py", "keywords.py"),
    declared_code=gym_ids.declared_code,
    lives_apart=True,
    num_anchors=4000,
    is_centred=True,
)


def tables() -> list[dict[str, Any]]:
    """What a script may edit or fill as it runs. Another process must be given these, or it would play otherwise."""
    for_atari: list[dict[str, Any]] = [backgrounds.COLOURS, backgrounds.OWN_BACKGROUNDS, backgrounds.DECODED]
    return [carracing.TASKS, carracing.COLOURS, changes.CHANGES, lenses.LENSES, atari.PLAYFIELDS, *for_atari]


def find_suite(env_id: str) -> tuple[Suite, str]:
    """An env's suite, and the one spelling of its id."""
    if plain_name(env_id).replace("_", "").removesuffix("v3") == "carracing":
        return CARRACING, carracing.ENV_ID
    if atari.is_game(env_id):
        return ATARI, atari.game_id(env_id)
    return GYM, gym_ids.env_name(env_id)
