"""Episodes kept as seeds and actions, so that the same moments can be seen again under any view."""

import math
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, Self

import numpy as np
from tqdm import tqdm

from envs.changes import recoloured
from envs.files import MAX_FILE_BYTES
from envs.gym_state import frames_and_state
from envs.names import Refusal, command
from envs.playing.actions import Action
from envs.playing.homes import visit_all, workers_for
from envs.setups import Setup
from envs.suites import Env

ROUNDING_LEVELS = 4
CHECKED_TAKES = 16
MAX_WAVERING = 0.08  # of a picture's pixels
SAMPLE_STEPS = 100


@dataclass
class Take:
    """A recorded episode. A fresh one has the frames and states that it met as it was driven, by step and by key."""

    seed: int
    task: str
    actions: list[Action]
    rewards: list[float]
    drawn: dict[int, dict[str, bytes]] = field(default_factory=dict)
    sights: list[int] = field(default_factory=list)  # and a checksum of what the driver saw after each step

    def bare(self, steps: int | None = None) -> "Take":
        """All that a replay of its first steps needs."""
        return Take(self.seed, self.task, self.actions[:steps], self.rewards[:steps])


def pack(frames: np.ndarray, view: Setup) -> bytes:
    """Frames are mostly flat, unless seen through a lens, so it is quicker to compress them than to send them whole."""
    return zlib.compress(frames.tobytes(), level=0 if view.needs_screen else 1)


def unpack(packed: bytes, shape: tuple[int, ...]) -> np.ndarray:
    return np.ndarray(shape, np.uint8, zlib.decompress(packed))


def check_room(count: int, setup: Setup) -> None:
    if count * math.prod(setup.shape) > MAX_FILE_BYTES:
        raise Refusal(f"{count:,} observations would take over {MAX_FILE_BYTES >> 30} GiB, the limit: ask for fewer")


def drawable(setup: Setup) -> Setup:
    """The view to draw, so that `finish` can make the setup's own from it. Only colours can be changed afterwards."""
    return setup if setup.grey or setup.needs_screen else setup.unchanged


def finish(frames: np.ndarray, setup: Setup) -> np.ndarray:
    return recoloured(frames, setup.change) if setup.change and drawable(setup) is not setup else frames


class Replay(NamedTuple):
    frames: np.ndarray  # after each action
    states: np.ndarray
    divergence: str  # how the play first went otherwise than it did, if at all


def replay(take: Take, env: Env) -> Replay:
    env.reset(seed=take.seed)
    seen = []
    divergence = ""
    for step, (action, expected) in enumerate(zip(take.actions, take.rewards, strict=True), 1):
        observation, reward, terminated, truncated, _ = env.step(action)
        seen.append(frames_and_state(observation))
        if not divergence and not math.isclose(float(reward), expected, rel_tol=1e-6, abs_tol=1e-6):
            divergence = f"step {step:,} paid {reward:.6g} in place of {expected:.6g}"
        if (terminated or truncated) and step < len(take.actions):
            divergence = divergence or f"it ended after {step:,} steps, and had lasted {len(take.actions):,}"
            break
    frames, states = map(np.array, zip(*seen, strict=True))
    return Replay(frames, states, divergence)


def replay_twice(take: Take, env: Env) -> list[np.ndarray]:
    return [replay(take, env).frames for _ in range(2)]


def differing_pixels(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    """(size, size): where any two observations in the same place of two batches differ by more than rounding."""
    if ours.shape != theirs.shape:
        return np.ones(ours.shape[2:4], bool)
    return (np.maximum(ours, theirs) - np.minimum(ours, theirs)).max(axis=(0, 1, 4)) > ROUNDING_LEVELS


def redraw(take: Take, steps: np.ndarray, twice: bool, env: Env) -> tuple[Replay, np.ndarray]:
    """A replay with only these steps, and where a second replay shows anything else."""
    first = replay(take, env)
    again = replay(take, env) if twice else first
    divergence = first.divergence or again.divergence
    kept = steps[:0] if divergence else steps
    return Replay(first.frames[kept], first.states[kept], divergence), differing_pixels(first.frames, again.frames)


def divergent(setup: Setup, how: str) -> Refusal:
    cause = f"the replay under {setup.label} diverged, so its frames would not be pairs: {how}"
    if not setup.suite.lives_apart:
        return Refusal(f"{cause}. Collect a new set with all visuals")
    return Refusal(
        f"{cause}. {setup.env_id} has changed, does not repeat under a seed, or has a visual that changes the play. "
        "Draw its randomness from self.np_random, or use what needs no replay: a change of picture such as "
        f"`inverted`, the method `unpaired`, or {command('tools/adapt.py')}"
    )


@dataclass
class Recording:
    """Episodes, and the moments in them that serve as anchors."""

    takes: list[Take]
    episode: np.ndarray  # for each anchor, the index of its take
    step: np.ndarray  # and the step in it whose result it shows

    @classmethod
    def from_arrays(cls, arrays: dict[str, np.ndarray]) -> Self:
        starts = np.cumsum(arrays["lengths"])[:-1]
        actions = map(list, np.split(arrays["actions"], starts))
        rewards = map(list, np.split(arrays["rewards"], starts))
        takes = list(map(Take, arrays["seeds"].tolist(), arrays["tasks"].tolist(), actions, rewards))
        return cls(takes, arrays["episode"], arrays["step"])

    def arrays(self) -> dict[str, np.ndarray]:
        return {
            "seeds": np.array([take.seed for take in self.takes]),
            "tasks": np.array([take.task for take in self.takes]),
            "lengths": np.array([len(take.actions) for take in self.takes]),
            "actions": np.concatenate([take.actions for take in self.takes]),
            "rewards": np.concatenate([take.rewards for take in self.takes]),
            "episode": self.episode,
            "step": self.step,
        }

    def frames(self, setup: Setup, num_workers: int | None = None) -> np.ndarray:
        """The anchors under a view, (anchors, frames, size, size, channels). What was not drawn is replayed."""
        check_room(len(self.episode), setup)
        view = drawable(setup).stateless
        anchors = np.empty((len(self.episode), *setup.shape), np.uint8)
        for rows, frames in self.gather(view, view.view_key, lambda packed: unpack(packed, view.shape), num_workers):
            anchors[rows] = finish(frames, setup)
        return anchors

    def states(self, setup: Setup, num_workers: int | None = None) -> np.ndarray:
        """The setup's state at each anchor, (anchors, numbers). Unless the driver took the same, it is replayed."""
        states = np.empty((len(self.episode), setup.state_size), np.float32)
        if setup.state:
            read = partial(np.frombuffer, dtype=np.float32)
            for rows, some in self.gather(drawable(setup), setup.state_key, read, num_workers):
                states[rows] = some
        return states

    def gather(
        self, view: Setup, key: str, read: Callable[[bytes], np.ndarray], num_workers: int | None
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Each take's rows of the anchors, and their states if the view has any, or else their frames."""
        by_episode = np.argsort(self.episode, kind="stable")
        starts = np.searchsorted(self.episode[by_episode], range(1, len(self.takes)))
        undrawn = defaultdict(list)
        for take, rows in zip(self.takes, np.split(by_episode, starts), strict=True):
            steps = self.step[rows].tolist()
            if steps and key in take.drawn.get(steps[0], ()):
                yield rows, np.array([read(take.drawn[step][key]) for step in steps])
            elif steps:
                undrawn[take.task].append((take.bare(), rows))
        for task, wanted in undrawn.items():
            for rows, replayed in self.replays(view.under(task=task), wanted, num_workers):
                yield rows, replayed.states if view.state else replayed.frames

    def replays(
        self, view: Setup, wanted: list[tuple[Take, np.ndarray]], num_workers: int | None
    ) -> Iterator[tuple[np.ndarray, Replay]]:
        """Each take's rows of the anchors, and its replay at those steps.

        Rewards can be too rare to tell two episodes apart, so the first few of a user's env are replayed twice. A
        clock or a HUD may then waver in its corner, but what takes part in the play wavers all over the picture.
        """
        twice = range(CHECKED_TAKES if view.suite.lives_apart else 0)
        jobs = [partial(redraw, take, self.step[rows], index in twice) for index, (take, rows) in enumerate(wanted)]
        num_workers = workers_for(view, sum(len(take.actions) for take, _ in wanted), num_workers)
        wavering = np.zeros((view.size, view.size), bool)
        with closing(visit_all(view, jobs, num_workers)) as results:
            bar = tqdm(wanted, view.label, unit="episode", delay=1)
            for (take, rows), (replayed, differing) in zip(bar, results, strict=True):
                wavering |= differing
                if replayed.divergence:
                    raise divergent(view, f"with seed {take.seed}, {replayed.divergence}")
                if wavering.mean() > MAX_WAVERING:
                    raise divergent(view, f"the same seeds and actions changed {wavering.mean():.0%} of the picture")
                yield rows, replayed

    def sample(self) -> tuple[Take, np.ndarray]:
        """A take that is quick to replay, and the rows of the anchors that it shows."""
        early = self.step <= max(self.step.min(), SAMPLE_STEPS)
        episode = np.bincount(self.episode[early]).argmax()
        rows = np.flatnonzero(early & (self.episode == episode))
        return self.takes[episode].bare(self.step[rows].max() + 1), rows


class Solo(NamedTuple):
    """An agent's play in its own environment. All but `seeds` have a row for each step, in order."""

    frames: np.ndarray  # that followed the step
    buttons: np.ndarray  # actions as the game numbers them, whatever the task; a pad's are one-hot for each button
    rewards: np.ndarray
    episode: np.ndarray
    seeds: np.ndarray  # of the episodes
