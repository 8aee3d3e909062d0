"""Where envs live.

The built-in games can share a process. Any other env may rely on a process's state: a GL context, an emulator, a
library's globals, the global random generators. So each lives apart, in a process that has never held another.
"""

import random
import sys
from collections.abc import Callable, Generator, Sequence
from functools import partial
from typing import Any, TypeVar

import gymnasium as gym
import numpy as np

from envs.playing.machine import usable_cores
from envs.playing.workers import Workers
from envs.setups import Setup
from envs.suites import Env, tables

Result = TypeVar("Result")
FRAMES_FOR_A_WORKER = 20_000  # any fewer take less time to play than the first worker takes to start


def seed_globals(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    if "torch" in sys.modules:  # the env's own import
        sys.modules["torch"].manual_seed(seed)


class SeedsGlobals(gym.Wrapper[np.ndarray, Any, np.ndarray, Any]):
    """For an env that lives apart, so that the global random generators are its own."""

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        if seed is not None:
            seed_globals(seed)
        return self.env.reset(seed=seed, options=options)


def move_in(make_env: Callable[[], Env], seed: int, apart: bool) -> Env:
    """Make an env in the process where it is to live."""
    if not apart:
        return make_env()
    seed_globals(seed)
    return SeedsGlobals(make_env())


def prepare(their_tables: list[dict[str, Any]]) -> None:
    seed_globals(0)  # for what a module draws as it is imported
    for table, rows in zip(tables(), their_tables, strict=True):
        table.clear()
        table.update(rows)


def open_homes(makers: Sequence[Callable[[], Any]], kept_here: int, at_once: int | None = None) -> Workers:
    """Workers that play by this process's tables."""
    return Workers(makers, kept_here, partial(prepare, tables()), at_once)


def workers_for(setup: Setup, steps: int, asked: int | None) -> int:
    """How many processes should work at once on that many steps."""
    most = asked or usable_cores()
    if setup.suite.lives_apart:
        return most
    return min(most, max(steps * setup.frame_skip // FRAMES_FOR_A_WORKER, 1))


class Host:
    """Keeps one env for whoever visits."""

    def __init__(self, setup: Setup) -> None:
        self.env = move_in(setup.make, 0, setup.suite.lives_apart)

    def run(self, job: Callable[[Env], Result]) -> Result:
        return job(self.env)

    def close(self) -> None:
        self.env.close()


def visit_all(setup: Setup, jobs: Sequence[Callable[[Env], Result]], num_workers: int) -> Generator[Result, None, None]:
    """Each job's result, in order. A job is given an env, which it must reset."""
    count = min(num_workers, len(jobs))
    if not count:
        return
    with open_homes([partial(Host, setup)] * count, kept_here=0 if setup.suite.lives_apart else 1) as workers:
        for first in range(0, len(jobs), count):
            yield from workers.call("run", [(job,) for job in jobs[first : first + count]])


def visit(setup: Setup, job: Callable[[Env], Result]) -> Result:
    """What a job makes of a new env, wherever that lives."""
    [result] = visit_all(setup, [job], num_workers=1)
    return result
