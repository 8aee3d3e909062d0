"""A short play that finds out what an env really shows, and what it really depends on."""

import glob
import hashlib
import os
import re
import sys
from collections.abc import Container, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from envs.files.fingerprints import bytes_hash, file_hash, fingerprint, source_hash
from envs.files.usage import USES, inputs, is_users, loaded_modules, loaded_sources
from envs.gym_ids import defining_modules
from envs.gym_pictures import MAX_BLANK_STEPS, is_blank
from envs.gym_state import Observation, Observed, choose_parts, frames_and_state
from envs.names import Refusal
from envs.playing.actions import random_action
from envs.playing.episodes import VALIDATION_SEEDS
from envs.playing.homes import visit
from envs.setups import Setup
from envs.suites import Env

STEPS = 32


class Sight(NamedTuple):
    actions: Any  # the space of them
    source: str  # where the picture and the state come from, in words
    own_stack: int  # the frames that the env itself gives at each step
    observations: np.ndarray  # a few, from random play

    @property
    def usual_colour(self) -> list[float]:
        """The median pixel, which on a flat background is that background."""
        return np.median(self.observations, axis=(0, 1, 2, 3)).tolist()

    @property
    def rows(self) -> dict[str, np.ndarray]:
        """For a contact sheet: a row for each frame of the stack."""
        count = self.observations.shape[1]
        return {f"frame {index + 1} of {count}": self.observations[:, index] for index in range(count)}


def random_play(env: Env) -> Iterator[tuple[Observation, Any, bool]]:
    """Each step's observation and reward, and whether it ended an episode."""
    rng = np.random.default_rng(0)
    for seed in VALIDATION_SEEDS:
        env.reset(seed=seed)
        is_over = False
        while not is_over:
            observation, reward, terminated, truncated, _ = env.step(random_action(env.action_space, rng))
            is_over = terminated or truncated
            yield observation, reward, is_over


def watch(state: Container[str], env: Env) -> Sight:
    """It plays on past any blank start, until there is a picture or the env's own guard gives up."""
    seen = []
    for observation, _, _ in islice(random_play(env), STEPS + MAX_BLANK_STEPS):
        seen.append(frames_and_state(observation)[0])
        if len(seen) >= STEPS and not is_blank(seen[-1][-1], seen[-2][-1]):
            break
    samples = np.array(seen[-STEPS:][3::4])
    if not env.has_wrapper_attr("reader"):
        return Sight(env.action_space, "the game's screen", 1, samples)
    reader = env.get_wrapper_attr("reader")
    return Sight(env.action_space, reader.description(state), len(reader.frames), samples)


def look(setup: Setup) -> Sight:
    """What an agent sees. An env that cannot be made, drawn or seen is refused."""
    return visit(setup, partial(watch, setup.state))


def usual_colour(setup: Setup) -> list[float]:
    return look(setup).usual_colour


def same_actions(one: Setup, other: Setup) -> bool:
    """Whether a controller of one can play the other. A task of keywords may change the env's action space."""
    if not one.has_actions_of(other):
        return False
    if one.task == other.task:
        return True
    ours, theirs = look(one).actions, look(other).actions
    return bool(ours == theirs) and getattr(ours, "sizes", None) == getattr(theirs, "sizes", None)


def observing(setup: Setup, words: Sequence[str] | None) -> Observed:
    """The picture and the state that words name among the parts of an observation. None is the env's usual ones."""
    if "camera" not in setup.suite.settings:
        if words:
            raise Refusal(f"{setup.env_id} gives its screen and nothing else: leave out what to observe")
        return Observed([], {})
    return visit(replace(setup, camera="", state={}), partial(choose_parts, words))


def own_stack(setup: Setup) -> dict[str, Any]:
    """The settings under which an agent sees every frame of an env that stacks its own."""
    count = look(setup).own_stack if "pixels" in setup.suite.settings else 1
    return {"frame_stack": count} if count > 1 else {}


def play_hash(env: Env) -> str:
    played = hashlib.sha256()
    for observation, reward, is_over in islice(random_play(env), STEPS):
        frames, state = frames_and_state(observation)
        played.update(frames.tobytes() + state.tobytes() + f"{reward:.6g} {is_over}".encode())
    return played.hexdigest()


def files_like(path: Path) -> list[Path]:
    """A file that is read in play may be one level of many, of which a short play meets only a few.

    The others are those of its type in its folder. In the current folder, which holds much else, they must also
    differ from it only in their numbers. So must folders that are numbered.
    """
    folder, name = (re.sub(r"\d+", "[0-9]*", glob.escape(part)) for part in (path.parent.name, path.name))
    if path.parent == Path.cwd():
        return [file for file in path.parent.glob(name) if file.is_file()]
    return [file for file in path.parent.parent.glob(f"{folder or '.'}/*{glob.escape(path.suffix)}") if file.is_file()]


def survey(env_id: str, env: Env) -> list[Any]:
    """All that an env has shown itself to depend on, in a process where nothing else has run."""
    num_before_play = len(USES)
    plays = {play_hash(env) for _ in range(2)}
    levels = {
        file for path in inputs(list(USES)[num_before_play:]) if path.suffix != ".py" for file in files_like(path)
    }
    sources = loaded_sources().values()
    code = [source_hash(source.text) for source in sources]
    data = [file_hash(path) for path in (inputs(list(USES)) | levels) - {Path(source.path) for source in sources}]

    packages = sorted({name.partition(".")[0] for name in defining_modules(env_id)})
    versions = [getattr(sys.modules.get(package), "__version__", None) for package in packages]
    theirs = [path for name, _, path in loaded_modules() if name.partition(".")[0] in packages]
    installed = [bytes_hash(Path(path)) for path in theirs if not is_users(path) and os.path.isfile(path)]
    return [sorted(code + data + installed), versions, plays.pop() if len(plays) == 1 else "does not repeat"]


def env_code(setup: Setup) -> str:
    """A hash of what decides an env's play. For a user's, that takes in what a short play loads, opens and shows."""
    if not setup.suite.lives_apart:
        return setup.code
    plain = Setup(setup.env_id, setup.look, setup.task, size=48, frame_stack=1)
    plain = plain.under(pixels=setup.pixels, camera=setup.camera, state=setup.state)
    return fingerprint(setup.code, visit(plain, partial(survey, setup.env_id)))
