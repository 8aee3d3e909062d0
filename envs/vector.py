"""Many environments stepped together, in this process or spread over several, with the same results either way."""

import contextlib
import mmap
import os
import select
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection, Pipe
from typing import Any, Self

import gymnasium as gym
import numpy as np

from envs.names import Refusal

MakeEnv = Callable[[], gym.Env[np.ndarray, Any]]
SPIN_SECONDS = 0.002


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def hear(pipe: Connection) -> None:
    """Wait for a byte. Waking a sleeping core takes longer than a step does, so stay awake for a moment first."""
    deadline, file = time.monotonic() + SPIN_SECONDS, pipe.fileno()
    while not select.select([file], [], [], 0)[0] and time.monotonic() < deadline:
        os.sched_yield()  # to any other run on this core
    if not os.read(file, 1):
        raise EOFError


class Share:
    """The environments that one process steps. They read and write their rows of a table that all processes map."""

    def __init__(self, make_env: MakeEnv, seeds: dict[int, int], file: int, layout: np.dtype) -> None:
        table = np.frombuffer(mmap.mmap(file, 0), layout)
        self.columns = [table[name][0] for name in layout.names or ()]
        self.envs = {row: make_env() for row in seeds}
        for row, env in self.envs.items():
            self.columns[0][row] = env.reset(seed=seeds[row])[0]

    def step(self) -> None:
        observations, last_observations, actions, outcomes = self.columns
        for row, env in self.envs.items():
            observation, reward, terminated, truncated, info = env.step(int(actions[row]))
            episode = info.get("episode", {"r": 0, "l": 0})
            outcomes[row] = reward, terminated, truncated, episode["r"], episode["l"]
            if terminated or truncated:
                last_observations[row], observation = observation, env.reset()[0]
            observations[row] = observation


def serve(file: int) -> None:
    """A worker's life: one step for each message, until the parent closes the pipe or dies."""
    for number in (signal.SIGTERM, signal.SIGUSR2):  # a scheduler signals every process; the parent decides
        signal.signal(number, signal.SIG_IGN)
    with contextlib.suppress(EOFError, ConnectionError), Connection(file) as parent:
        make_env, *rest = parent.recv()
        share = Share(make_env.fn, *rest)
        while True:
            os.write(file, b".")
            hear(parent)
            share.step()


class VectorEnv:
    """One environment for each seed. An episode that ends is reset in the same step.

    `observations` always holds what each environment shows now, and `last_observations` the final observation of an
    episode that has just ended. Both are overwritten in place. `workers` counts this process, which takes a share.
    """

    def __init__(
        self, make_env: MakeEnv, seeds: Sequence[int], shape: tuple[int, ...], workers: int | None = None
    ) -> None:
        count = len(seeds)
        workers = min(workers or usable_cores(), count)
        outcome = [("reward", "f4"), ("terminated", "?"), ("truncated", "?"), ("score", "f8"), ("length", "i8")]
        frames = ("u1", (count, *shape))
        columns = [("observations", *frames), ("last_observations", *frames), ("actions", "i8", count)]
        layout = np.dtype([*columns, ("outcomes", outcome, count)], align=True)
        shares = [{row: int(seeds[row]) for row in range(first, count, workers)} for first in range(workers)]

        self.pipes: list[Connection] = []
        self.processes: list[subprocess.Popen[bytes]] = []
        with tempfile.TemporaryFile(dir="/dev/shm" if sys.platform == "linux" else None) as file:
            file.write(bytes(layout.itemsize))
            file.flush()
            for share in shares[1:]:
                self.start_worker(
                    file.fileno(), (gym.vector.utils.CloudpickleWrapper(make_env), share, file.fileno(), layout)
                )
            self.share = Share(make_env, shares[0], file.fileno(), layout)
        self.observations, self.last_observations, self.actions, self.outcomes = self.share.columns
        self.wait()

    def start_worker(self, file: int, job: Any) -> None:
        """A fresh interpreter, which loads no torch, inherits no lock, and is out of reach of the terminal's Ctrl-C."""
        ours, theirs = Pipe()
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-P", "-c", f"import envs.vector; envs.vector.serve({theirs.fileno()})"],
                env={
                    **os.environ,
                    "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
                    "OMP_NUM_THREADS": "1",
                },
                pass_fds=(file, theirs.fileno()),
                start_new_session=True,
            )
        self.processes.append(process)
        self.pipes.append(ours)
        ours.send(job)

    def step(self, actions: np.ndarray) -> np.ndarray:
        """Returns a record for each environment: reward, terminated, truncated, score and length.

        The last two come from `RecordEpisodeStatistics`. The length is 0 unless that has just seen an episode end.
        """
        self.actions[:] = actions
        with contextlib.suppress(ConnectionError):  # `wait` reports a dead worker
            for pipe in self.pipes:
                os.write(pipe.fileno(), b".")
        self.share.step()
        self.wait()
        return self.outcomes.copy()

    def wait(self) -> None:
        try:
            for pipe in self.pipes:
                hear(pipe)
        except (EOFError, ConnectionError):
            raise Refusal(
                "an environment's worker died: run the command again, with --num-workers 1 to see why"
            ) from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for process in self.processes:
            process.kill()
            process.wait()
        for pipe in self.pipes:
            pipe.close()
