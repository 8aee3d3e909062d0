"""Many environments stepped together, in this process or spread over several, with the same results either way."""

import contextlib
import mmap
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Self

import gymnasium as gym
import numpy as np

from envs.files import shared_file
from envs.playing.machine import usable_cores
from envs.playing.workers import Workers

MakeEnv = Callable[[], gym.Env[np.ndarray, Any]]


class Share:
    """The environments that one process steps. They read and write their rows of a table that all processes map."""

    def __init__(self, file: int, layout: np.dtype) -> None:
        table = np.frombuffer(mmap.mmap(file, 0), layout)
        self.observations = table["observations"][0]
        self.last_observations = table["last_observations"][0]
        self.actions = table["actions"][0]
        self.outcomes = table["outcomes"][0]
        self.envs: dict[int, gym.Env[np.ndarray, Any]] = {}

    def add(self, make_env: MakeEnv, seeds: Sequence[int], rows: range) -> None:
        for row in rows:
            self.envs[row] = make_env()
            self.observations[row] = self.envs[row].reset(seed=seeds[row])[0]

    def step(self) -> None:
        actions = self.actions.tolist() if self.actions.ndim == 1 else self.actions.copy()
        for row, env in self.envs.items():
            observation, reward, terminated, truncated, info = env.step(actions[row])
            episode = info.get("episode", {"r": 0, "l": 0})
            self.outcomes[row] = reward, terminated, truncated, episode["r"], episode["l"]
            if terminated or truncated:
                self.last_observations[row] = observation
                observation = env.reset()[0]
            self.observations[row] = observation

    def close(self) -> None:
        while self.envs:
            self.envs.popitem()[1].close()


def table_layout(count: int, shape: tuple[int, ...], action_space: gym.Space[Any] | None) -> np.dtype:
    outcome = [("reward", "f4"), ("terminated", "?"), ("truncated", "?"), ("score", "f8"), ("length", "i8")]
    if isinstance(action_space, gym.spaces.Box):
        actions = ("actions", "f4", (count, *action_space.shape))
    else:
        actions = ("actions", "i8", (count,))
    frames = [(name, "u1", (count, *shape)) for name in ("observations", "last_observations")]
    return np.dtype([*frames, actions, ("outcomes", outcome, count)], align=True)


class VectorEnv:
    """One environment for each seed. An episode that ends is reset in the same step.

    `observations` always holds what each environment shows now, and `last_observations` the final observation of an
    episode that has just ended. Both are overwritten in place. `workers` counts this process, which takes a share.
    An action is a whole number, or a row of floats if `action_space` is a Box.
    """

    def __init__(
        self,
        make_env: MakeEnv,
        seeds: Sequence[int],
        shape: tuple[int, ...],
        workers: int | None = None,
        action_space: gym.Space[Any] | None = None,
    ) -> None:
        seeds = [int(seed) for seed in seeds]
        self.count = min(workers or usable_cores(), len(seeds))
        own_rows, *their_rows = (range(first, len(seeds), self.count) for first in range(self.count))
        layout = table_layout(len(seeds), shape, action_space)

        with shared_file() as file, contextlib.ExitStack() as on_failure:
            file.truncate(layout.itemsize)
            self.workers = Workers(partial(Share, file.fileno(), layout), self.count, [file.fileno()])
            on_failure.callback(self.close)
            self.share: Share = self.workers.share
            self.share.add(make_env, seeds, own_rows[:1])  # first, so that a background is decoded once for all
            self.workers.call("add", [(make_env, seeds, rows) for rows in (own_rows[1:], *their_rows)])
            on_failure.pop_all()
        self.observations = self.share.observations
        self.last_observations = self.share.last_observations

    def step(self, actions: np.ndarray) -> np.ndarray:
        """Returns a record for each environment: reward, terminated, truncated, score and length.

        The last two come from `RecordEpisodeStatistics`. The length is 0 unless that has just seen an episode end.
        """
        self.share.actions[:] = actions
        self.workers.call("step", [()] * self.count)
        return self.share.outcomes.copy()

    def close(self) -> None:
        self.workers.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
