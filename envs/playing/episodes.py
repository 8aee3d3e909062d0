"""Which seeds serve which purpose, and whole episodes played on fixed seeds."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from envs.playing.actions import Action, choose, is_continuous
from envs.playing.homes import workers_for
from envs.playing.lanes import Policy, Turns, side_by_side
from envs.setups import Setup
from envs.suites import Env

VALIDATION_SEEDS = range(100_000, 200_000)  # reported episodes have the seeds below these
ANCHOR_SEEDS = range(200_000, 1_000_000)
TRAINING_SEEDS = range(1_000_000, 2**31)


def training_seeds(seed: int, iteration: int, count: int) -> list[int]:
    """A first seed for each training env. A resumed run gets new ones, and so does not meet its first tracks again."""
    rng = np.random.default_rng([seed, iteration])
    return rng.integers(TRAINING_SEEDS.start, TRAINING_SEEDS.stop, count).tolist()


@dataclass
class Episode:
    seed: int
    actions: list[Action] = field(default_factory=list)
    rewards: list[float] = field(default_factory=list)
    capped: bool = False  # ended by a time limit

    @property
    def score(self) -> float:
        return sum(self.rewards)


def play_episode(seed: int, sampled: bool, max_steps: int | None, env: Env) -> Turns[Episode]:
    """It samples from a generator of its own, so it does not depend on the episodes beside it."""
    rng = np.random.default_rng([seed, 1]) if sampled else None
    continuous = is_continuous(env.action_space)
    episode = Episode(seed)
    observation, _ = env.reset(seed=seed)
    terminated = False
    while not (terminated or episode.capped):
        outputs = yield observation
        action = choose(outputs, continuous, rng)
        observation, reward, terminated, truncated, _ = env.step(action)
        episode.actions.append(action)
        episode.rewards.append(float(reward))
        episode.capped = not terminated and (truncated or len(episode.actions) == max_steps)
    return episode


def play(
    setup: Setup,
    policy: Policy,
    seeds: Iterable[int],
    sampled: bool = False,
    max_steps: int | None = None,
    num_workers: int | None = 1,
) -> Iterator[Episode]:
    """Play one episode for each seed, and yield each as it ends. With None, workers may take every core."""
    jobs = [partial(play_episode, seed, sampled, max_steps) for seed in seeds]
    length = min(setup.episode_length, max_steps or setup.episode_length)
    return side_by_side(setup, policy, jobs, workers_for(setup, len(jobs) * length, num_workers))
