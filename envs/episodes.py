"""Which seeds serve which purpose, and whole episodes played on fixed seeds."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import gymnasium as gym
import numpy as np

from envs.setups import Setup

REPORTED_SEEDS = range(100_000)
VALIDATION_SEEDS = range(100_000, 200_000)
ANCHOR_SEEDS = range(200_000, 1_000_000)
TRAINING_SEEDS = range(1_000_000, 2**31)

Policy = Callable[[np.ndarray], np.ndarray]  # a batch of observations to a batch of logits


def training_seeds(seed: int, iteration: int, count: int) -> list[int]:
    """A first seed for each training env. A resumed run gets new ones, and so does not meet its first tracks again."""
    rng = np.random.default_rng([seed, iteration])
    return rng.integers(TRAINING_SEEDS.start, TRAINING_SEEDS.stop, count).tolist()


@dataclass
class Episode:
    seed: int
    actions: list[int] = field(default_factory=list)
    rewards: list[float] = field(default_factory=list)
    capped: bool = False  # ended by a time limit

    @property
    def score(self) -> float:
        return sum(self.rewards)


def play(
    setup: Setup,
    policy: Policy,
    seeds: Iterable[int],
    sampled: bool = False,
    max_steps: int | None = None,
    batch: int = 16,
) -> Iterator[Episode]:
    """Play one episode for each seed, `batch` at a time, and yield each as it ends.

    An episode samples its actions from a generator of its own, so it does not depend on those beside it.
    """
    waiting = iter(seeds)
    idle: list[gym.Env[np.ndarray, Any]] = []
    live: dict[gym.Env[np.ndarray, Any], tuple[Episode, np.random.Generator, np.ndarray]] = {}
    while True:
        for seed in islice(waiting, batch - len(live)):
            env = idle.pop() if idle else setup.make()
            live[env] = Episode(seed), np.random.default_rng([seed, 1]), env.reset(seed=seed)[0]
        if not live:
            return
        all_logits = policy(np.array([observation for _, _, observation in live.values()]))
        for (env, (episode, rng, _)), logits in zip(list(live.items()), all_logits, strict=True):
            action = int(np.argmax(logits + rng.gumbel(size=len(logits)) if sampled else logits))
            observation, reward, terminated, truncated, _ = env.step(action)
            episode.actions.append(action)
            episode.rewards.append(float(reward))
            episode.capped = not terminated and (truncated or len(episode.actions) == max_steps)
            live[env] = episode, rng, observation
            if terminated or episode.capped:
                del live[env]
                idle.append(env)
                yield episode
