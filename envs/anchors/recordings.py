"""Episodes kept as seeds and actions, so that the same moments can be seen again under any view."""

import math
import zlib
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np
from tqdm import tqdm

from envs.changes import CHANGES
from envs.files import MAX_BYTES
from envs.names import Refusal
from envs.playing.actions import Action
from envs.setups import Setup
from envs.suites import Env


@dataclass
class Take:
    """A recorded episode. A fresh one has the frames that were drawn as it was driven, by step and then by view."""

    seed: int
    task: str
    actions: list[Action]
    rewards: list[float]
    drawn: dict[int, dict[str, bytes]] = field(default_factory=dict)
    sights: list[int] = field(default_factory=list)  # and a checksum of what the driver saw after each step


def pack(frames: np.ndarray) -> bytes:
    """Most frames are mostly flat, so it is quicker to compress them than to hold them and send them whole."""
    return zlib.compress(frames.tobytes(), level=1)


def unpack(packed: bytes, shape: tuple[int, ...]) -> np.ndarray:
    return np.ndarray(shape, np.uint8, zlib.decompress(packed))


def check_room(count: int, setup: Setup) -> None:
    if count * math.prod(setup.shape) > MAX_BYTES:
        raise Refusal(f"{count:,} observations would take over {MAX_BYTES >> 30} GiB, the limit: ask for fewer")


def drawable(setup: Setup) -> Setup:
    """The view to draw, so that `finish` can make the setup's own from it. A grey view has no colours to change."""
    return setup if setup.grey else setup.unchanged


def finish(frames: np.ndarray, setup: Setup) -> np.ndarray:
    return CHANGES[setup.change](frames) if setup.change and not setup.grey else frames


def replay(take: Take, env: Env) -> np.ndarray | None:
    """The observation after each action, or None if the episode goes otherwise than it did."""
    env.reset(seed=take.seed)
    frames = []
    is_over = False
    for action, expected in zip(take.actions, take.rewards, strict=True):
        if is_over:
            return None
        observation, reward, terminated, truncated, _ = env.step(action)
        if abs(float(reward) - expected) > 1e-6:
            return None
        frames.append(observation)
        is_over = terminated or truncated
    return np.array(frames)


def checked_replay(take: Take, env: Env, setup: Setup) -> np.ndarray:
    frames = replay(take, env)
    cause = f"the replay of seed {take.seed} under {setup.label} diverged, so its frames would not be pairs"
    if setup.suite.known_to_repeat:
        if frames is None:
            raise Refusal(f"{cause}: collect a new set with all visuals")
        return frames
    again = replay(take, env)  # rewards can be too rare to tell two episodes apart
    if frames is None or again is None or not np.array_equal(frames, again):
        raise Refusal(
            f"{cause}: {setup.env_id} does not repeat under a seed, or its visual changes the play. Draw its "
            "randomness from self.np_random, or use what needs no replay: a change of picture such as `inverted`, "
            "the method `unpaired`, or tools/adapt.py"
        )
    return frames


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

    def frames(self, setup: Setup) -> np.ndarray:
        """The anchors under a view, (anchors, frames, size, size, channels). What was not drawn is replayed."""
        check_room(len(self.episode), setup)
        view = drawable(setup)
        key = view.view_key
        anchors = np.empty((len(self.episode), *setup.shape), np.uint8)
        by_episode = np.argsort(self.episode, kind="stable")
        starts = np.searchsorted(self.episode[by_episode], range(1, len(self.takes)))
        games: dict[str, Env] = {}
        with ExitStack() as opened:
            bar = tqdm(self.takes, setup.label, unit="episode", delay=1)
            for take, rows in zip(bar, np.split(by_episode, starts), strict=True):
                steps = self.step[rows].tolist()
                if not steps:
                    continue
                if key in take.drawn.get(steps[0], ()):
                    frames = np.array([unpack(take.drawn[step][key], view.shape) for step in steps])
                else:
                    if take.task not in games:
                        games[take.task] = opened.enter_context(view.under(task=take.task).make())
                    frames = checked_replay(take, games[take.task], setup)[steps]
                anchors[rows] = finish(frames, setup)
        return anchors


class Solo(NamedTuple):
    """An agent's play in its own environment. All but `seeds` have a row for each step, in order."""

    frames: np.ndarray  # that followed the step
    buttons: np.ndarray  # actions as the game numbers them, whatever the task
    rewards: np.ndarray
    episode: np.ndarray
    seeds: np.ndarray  # of the episodes
