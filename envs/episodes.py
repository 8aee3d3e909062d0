"""Which seeds serve which purpose, and whole episodes played on fixed seeds."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import islice

import numpy as np

from envs.actions import Action, choose, is_continuous
from envs.setups import Setup
from envs.suites import Env

REPORTED_SEEDS = range(100_000)
VALIDATION_SEEDS = range(100_000, 200_000)
ANCHOR_SEEDS = range(200_000, 1_000_000)
TRAINING_SEEDS = range(1_000_000, 2**31)

Policy = Callable[[np.ndarray], np.ndarray]  # a batch of observations to the controller's outputs for each


def training_seeds(seed: int, iteration: int, count: int) -> list[int]:
    """A first seed for each training env. A resumed run gets new ones, and so does not meet its first tracks again."""
    rng = np.random.default_rng([seed, iteration])
    return rng.integers(TRAINING_SEEDS.start, TRAINING_SEEDS.stop, count).tolist()


def usual_colour(setup: Setup) -> list[float]:
    """The median of a first frame, which on a flat background is that background."""
    with setup.make() as env:
        observation, _ = env.reset(seed=TRAINING_SEEDS[0])
    return np.median(observation, axis=(0, 1, 2)).tolist()


@dataclass
class Episode:
    seed: int
    actions: list[Action] = field(default_factory=list)
    rewards: list[float] = field(default_factory=list)
    capped: bool = False  # ended by a time limit

    @property
    def score(self) -> float:
        return sum(self.rewards)


class Game:
    """An episode in play. It samples from a generator of its own, so it does not depend on those beside it."""

    def __init__(self, env: Env, seed: int, sampled: bool, max_steps: int | None) -> None:
        self.env = env
        self.max_steps = max_steps
        self.continuous = is_continuous(env.action_space)
        self.rng = np.random.default_rng([seed, 1]) if sampled else None
        self.episode = Episode(seed)
        self.observation, _ = env.reset(seed=seed)
        self.is_over = False

    def step(self, outputs: np.ndarray) -> None:
        episode = self.episode
        action = choose(outputs, self.continuous, self.rng)
        self.observation, reward, terminated, truncated, _ = self.env.step(action)
        episode.actions.append(action)
        episode.rewards.append(float(reward))
        episode.capped = not terminated and (truncated or len(episode.actions) == self.max_steps)
        self.is_over = terminated or episode.capped


def play(
    setup: Setup,
    policy: Policy,
    seeds: Iterable[int],
    sampled: bool = False,
    max_steps: int | None = None,
    batch: int = 16,
) -> Iterator[Episode]:
    """Play one episode for each seed, `batch` at a time, and yield each as it ends."""
    waiting = iter(seeds)
    idle: list[Env] = []
    games: list[Game] = []
    with ExitStack() as opened:
        while True:
            for seed in islice(waiting, batch - len(games)):
                env = idle.pop() if idle else opened.enter_context(setup.make())
                games.append(Game(env, seed, sampled, max_steps))
            if not games:
                return
            all_outputs = policy(np.array([game.observation for game in games]))
            for game, outputs in zip(games, all_outputs, strict=True):
                game.step(outputs)
                if game.is_over:
                    idle.append(game.env)
                    yield game.episode
            games = [game for game in games if not game.is_over]
