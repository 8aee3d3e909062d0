"""Many environments stepped together, in this process or spread over several, with the same results either way."""

import contextlib
import mmap
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, BinaryIO, Self

import gymnasium as gym
import numpy as np

from envs.files import shared_file
from envs.gym_state import frames_and_state
from envs.playing.homes import move_in, open_homes
from envs.playing.machine import usable_cores

MakeEnv = Callable[[], gym.Env[np.ndarray, Any]]


class Rows:
    """The environments that one process steps. They read and write their rows of a table that all processes map."""

    def __init__(self, file: BinaryIO, layout: np.dtype) -> None:
        table = np.frombuffer(mmap.mmap(file.fileno(), 0), layout)
        self.observations = table["observations"][0]
        self.last_observations = table["last_observations"][0]
        self.states = table["states"][0]
        self.last_states = table["last_states"][0]
        self.actions = table["actions"][0]
        self.outcomes = table["outcomes"][0]
        self.envs: dict[int, gym.Env[np.ndarray, Any]] = {}

    def add(self, make_env: MakeEnv, seeds: Sequence[int], rows: range, apart: bool) -> None:
        for row in rows:
            self.envs[row] = move_in(make_env, seeds[row], apart)
            observation, _ = self.envs[row].reset(seed=seeds[row])
            self.observations[row], self.states[row] = frames_and_state(observation)

    def step(self) -> None:
        actions = self.actions.tolist() if self.actions.ndim == 1 else self.actions.copy()
        for row, env in self.envs.items():
            observation, reward, terminated, truncated, info = env.step(actions[row])
            episode = info.get("episode", {"r": 0, "l": 0})
            self.outcomes[row] = reward, terminated, truncated, episode["r"], episode["l"]
            if terminated or truncated:
                self.last_observations[row], self.last_states[row] = frames_and_state(observation)
                observation = env.reset()[0]
            self.observations[row], self.states[row] = frames_and_state(observation)

    def close(self) -> None:
        while self.envs:
            self.envs.popitem()[1].close()


def table_layout(count: int, shape: tuple[int, ...], action_space: gym.Space[Any] | None, state_size: int) -> np.dtype:
    outcome = [("reward", "f4"), ("terminated", "?"), ("truncated", "?"), ("score", "f8"), ("length", "i8")]
    if isinstance(action_space, gym.spaces.Box):
        actions = ("actions", "f4", (count, *action_space.shape))
    else:
        actions = ("actions", "i8", (count,))
    frames = [(name, "u1", (count, *shape)) for name in ("observations", "last_observations")]
    states = [(name, "f4", (count, state_size)) for name in ("states", "last_states")]
    return np.dtype([*frames, *states, actions, ("outcomes", outcome, count)], align=True)


class VectorEnv:
    """One environment for each seed. An episode that ends is reset in the same step.

    `observations` always holds what each environment shows now, and `last_observations` the final observation of an
    episode that has just ended. `states` and `last_states` hold the `state_size` numbers beside those frames. All are
    overwritten in place. An action is a whole number, or a row of floats if `action_space` is a Box.

    The environments are shared among `workers` processes, this one included. With `apart`, each has a process of its
    own, and `workers` of them step at a time.
    """

    def __init__(
        self,
        make_env: MakeEnv,
        seeds: Sequence[int],
        shape: tuple[int, ...],
        workers: int | None = None,
        action_space: gym.Space[Any] | None = None,
        apart: bool = False,
        state_size: int = 0,
    ) -> None:
        seeds = [int(seed) for seed in seeds]
        self.count = len(seeds) if apart else min(workers or usable_cores(), len(seeds))
        layout = table_layout(len(seeds), shape, action_space, state_size)
        if self.count > 1 and not apart:
            make_env().close()  # so that a background is decoded once for all

        with shared_file() as file, contextlib.ExitStack() as on_failure:
            file.truncate(layout.itemsize)
            self.table = Rows(file, layout)  # it holds no environment, only this process's view of the table
            self.workers = open_homes([partial(Rows, file, layout)] * self.count, 0 if apart else 1, workers)
            on_failure.callback(self.close)
            rows = [range(first, len(seeds), self.count) for first in range(self.count)]
            self.workers.call("add", [(make_env, seeds, some, apart) for some in rows])
            on_failure.pop_all()
        self.observations = self.table.observations
        self.last_observations = self.table.last_observations
        self.states = self.table.states
        self.last_states = self.table.last_states

    def step(self, actions: np.ndarray) -> np.ndarray:
        """Returns a record for each environment: reward, terminated, truncated, score and length.

        The last two come from `RecordEpisodeStatistics`. The length is 0 unless that has just seen an episode end.
        """
        self.table.actions[:] = actions
        self.workers.call("step", [()] * self.count)
        return self.table.outcomes.copy()

    def close(self) -> None:
        self.workers.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
