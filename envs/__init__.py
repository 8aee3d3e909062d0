"""Suites, looks, recordings, vectorisation, seeds and video: all that the scripts share."""

import ctypes.util
import os
import sys
import warnings

os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
if sys.platform == "linux" and not {"DISPLAY", "WAYLAND_DISPLAY"} & os.environ.keys():  # simulators look for a screen
    os.environ.setdefault("SDL_VIDEODRIVER", "offscreen")  # under `dummy`, some draw nothing
    if ctypes.util.find_library("EGL"):
        os.environ.setdefault("MUJOCO_GL", "egl")
        os.environ.setdefault("PYGLET_HEADLESS", "1")
warnings.filterwarnings("ignore", "builtin type .* has no __module__")  # Box2D's bindings, on import

from envs.anchors import Anchors, check_total, held_out, stand_in_episodes
from envs.anchors.driving import Driver, default_steps, num_candidates, play_alone, record
from envs.anchors.pairs import check_sides, read_pairs
from envs.anchors.recordings import Recording, Solo
from envs.anchors.sheets import write_sheet
from envs.atari import EpisodicLife, game_id, make_atari, needs_max_pool
from envs.atari.backgrounds import NaturalBackground
from envs.carracing import OffRoadCost, PracticeLaps, make_carracing
from envs.files.fingerprints import fingerprint, script_code, syntax
from envs.files.scores import SCORE_COLUMNS, Scores, read_scores
from envs.gym_actions import Pad
from envs.gym_ids import import_named
from envs.gym_state import batched, frames_and_state
from envs.names import Refusal, command
from envs.playing.actions import agreement, chance_agreement, choose, is_continuous, random_action
from envs.playing.allocator import keep_freed_memory
from envs.playing.episodes import ANCHOR_SEEDS, VALIDATION_SEEDS, Episode, play, training_seeds
from envs.playing.homes import visit
from envs.playing.looking import Sight, env_code, look, observing, own_stack, same_actions, usual_colour
from envs.playing.machine import usable_cores, usable_memory
from envs.playing.vector import VectorEnv
from envs.playing.video import VIDEO_SUFFIXES, write_video
from envs.setups import Setup
from envs.suites import Env

__all__ = [
    "ANCHOR_SEEDS",
    "SCORE_COLUMNS",
    "VALIDATION_SEEDS",
    "VIDEO_SUFFIXES",
    "Anchors",
    "Driver",
    "Env",
    "Episode",
    "EpisodicLife",
    "NaturalBackground",
    "OffRoadCost",
    "Pad",
    "PracticeLaps",
    "Recording",
    "Refusal",
    "Scores",
    "Setup",
    "Sight",
    "Solo",
    "VectorEnv",
    "agreement",
    "batched",
    "chance_agreement",
    "check_sides",
    "check_total",
    "choose",
    "command",
    "default_steps",
    "env_code",
    "fingerprint",
    "frames_and_state",
    "game_id",
    "held_out",
    "import_named",
    "is_continuous",
    "keep_freed_memory",
    "look",
    "make_atari",
    "make_carracing",
    "needs_max_pool",
    "num_candidates",
    "observing",
    "own_stack",
    "play",
    "play_alone",
    "random_action",
    "read_pairs",
    "read_scores",
    "record",
    "same_actions",
    "script_code",
    "stand_in_episodes",
    "syntax",
    "training_seeds",
    "usable_cores",
    "usable_memory",
    "usual_colour",
    "visit",
    "write_sheet",
    "write_video",
]
