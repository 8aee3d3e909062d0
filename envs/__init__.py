"""Suites, looks, recordings, vectorisation, seeds and video: all that the scripts share."""

import os
import sys
import warnings

os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
if sys.platform == "linux" and not {"DISPLAY", "WAYLAND_DISPLAY"} & os.environ.keys():
    os.environ.setdefault("SDL_VIDEODRIVER", "dummy")  # or each pygame env prints an error as it looks for a screen
warnings.filterwarnings("ignore", "builtin type .* has no __module__")  # Box2D's bindings, on import

from envs.anchors import Anchors, check_total, held_out
from envs.anchors.driving import Driver, default_steps, num_candidates, play_alone, record
from envs.anchors.recordings import Recording, Solo
from envs.anchors.sheets import write_sheet
from envs.atari import EpisodicLife, game_id, make_atari, needs_max_pool
from envs.atari.backgrounds import NaturalBackground
from envs.carracing import OffRoadCost, PracticeLaps, follow_track, make_carracing, recolour
from envs.files.fingerprints import fingerprint, script_code, syntax
from envs.files.scores import SCORE_COLUMNS, Scores, read_scores
from envs.gym_envs import make_gym
from envs.gym_ids import import_named
from envs.names import Refusal, command
from envs.playing.actions import agreement, chance_agreement, choose, is_continuous, random_action
from envs.playing.allocator import keep_freed_memory
from envs.playing.episodes import (
    ANCHOR_SEEDS,
    REPORTED_SEEDS,
    TRAINING_SEEDS,
    VALIDATION_SEEDS,
    Episode,
    play,
    training_seeds,
    usual_colour,
)
from envs.playing.vector import VectorEnv
from envs.playing.video import VIDEO_SUFFIXES, write_video
from envs.setups import Setup
from envs.suites import Env

__all__ = [
    "ANCHOR_SEEDS",
    "REPORTED_SEEDS",
    "SCORE_COLUMNS",
    "TRAINING_SEEDS",
    "VALIDATION_SEEDS",
    "VIDEO_SUFFIXES",
    "Anchors",
    "Driver",
    "Env",
    "Episode",
    "EpisodicLife",
    "NaturalBackground",
    "OffRoadCost",
    "PracticeLaps",
    "Recording",
    "Refusal",
    "Scores",
    "Setup",
    "Solo",
    "VectorEnv",
    "agreement",
    "chance_agreement",
    "check_total",
    "choose",
    "command",
    "default_steps",
    "fingerprint",
    "follow_track",
    "game_id",
    "held_out",
    "import_named",
    "is_continuous",
    "keep_freed_memory",
    "make_atari",
    "make_carracing",
    "make_gym",
    "needs_max_pool",
    "num_candidates",
    "play",
    "play_alone",
    "random_action",
    "read_scores",
    "recolour",
    "record",
    "script_code",
    "syntax",
    "training_seeds",
    "usual_colour",
    "write_sheet",
    "write_video",
]
