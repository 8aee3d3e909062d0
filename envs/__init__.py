"""The environments, their vectorisation, seed ranges, video and the allocator: all that the four scripts share."""

import os
import warnings

os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
warnings.filterwarnings("ignore", "builtin type .* has no __module__")  # Box2D's bindings, on import

from envs.allocator import keep_freed_memory
from envs.atari import EpisodicLife, make_atari
from envs.backgrounds import NaturalBackground
from envs.carracing import PracticeLaps, follow_track, make_carracing, recolour
from envs.episodes import ANCHOR_SEEDS, REPORTED_SEEDS, TRAINING_SEEDS, VALIDATION_SEEDS, Episode, play, training_seeds
from envs.names import Refusal
from envs.setups import Setup
from envs.vector import VectorEnv
from envs.video import VIDEO_SUFFIXES, write_video

__all__ = [
    "ANCHOR_SEEDS",
    "REPORTED_SEEDS",
    "TRAINING_SEEDS",
    "VALIDATION_SEEDS",
    "VIDEO_SUFFIXES",
    "Episode",
    "EpisodicLife",
    "NaturalBackground",
    "PracticeLaps",
    "Refusal",
    "Setup",
    "VectorEnv",
    "follow_track",
    "keep_freed_memory",
    "make_atari",
    "make_carracing",
    "play",
    "recolour",
    "training_seeds",
    "write_video",
]
