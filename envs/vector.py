"""Many environments stepped together, in this process or spread over several, with the same results either way."""

import contextlib
import io
import marshal
import mmap
import os
import select
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection, Pipe
from multiprocessing.reduction import recv_handle, send_handle
from types import CodeType
from typing import Any, Self

import cloudpickle
import gymnasium as gym
import numpy as np

from envs import atari, backgrounds, carracing, changes
from envs.machine import shared_file, usable_cores
from envs.names import Refusal

MakeEnv = Callable[[], gym.Env[np.ndarray, Any]]
SPIN_SECONDS = 0.002
CLOSING_SECONDS = 5
GO, STOP = b".", b"!"
# A scheduler signals every process, and the parent decides what follows. The imports take a while, so they come second.
WORKER = """
import signal, sys
for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
    signal.signal(number, signal.SIG_IGN)
import envs.vector
envs.vector.serve(int(sys.argv[1]))
"""


def tables() -> list[dict[str, Any]]:
    """What a script may edit as it runs. Another process must be given these, or it would play by other rules."""
    atari_tables: list[dict[str, Any]] = [atari.PLAYFIELDS, backgrounds.COLOURS, backgrounds.OWN_BACKGROUNDS]
    return [carracing.TASKS, carracing.COLOURS, changes.CHANGES, *atari_tables]


def adopt(theirs: list[dict[str, Any]]) -> None:
    """Take on another process's `tables()`."""
    for table, rows in zip(tables(), theirs, strict=True):
        table.clear()
        table.update(rows)


class Pickler(cloudpickle.Pickler):
    """cloudpickle drops the file names of a script's own functions, and a traceback needs them."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


def hear(pipe: Connection) -> bytes:
    """Wait for a byte. Waking a sleeping core takes longer than a step does, so stay awake for a moment first."""
    deadline = time.monotonic() + SPIN_SECONDS
    while not select.select([pipe.fileno()], [], [], 0)[0] and time.monotonic() < deadline:
        os.sched_yield()  # to any other run on this core
    return os.read(pipe.fileno(), 1)


def say(pipe: Connection, byte: bytes) -> None:
    with contextlib.suppress(ConnectionError):  # the next `hear` finds that the other side has gone
        os.write(pipe.fileno(), byte)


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


def serve(pipe: int) -> None:
    """A worker's life: one step for each message, until the parent says stop or dies."""
    parent = Connection(pipe)
    try:
        job = parent.recv()
        adopt(job["tables"])
        for key, ends in job["clips"].items():
            file = os.fdopen(recv_handle(parent), "rb")
            backgrounds.DECODED[key] = backgrounds.Decoded(file, ends)
        with contextlib.closing(Share(recv_handle(parent), job["layout"])) as share:
            share.add(job["make_env"], job["seeds"], job["rows"])
            say(parent, GO)
            while hear(parent) == GO:
                share.step()
                say(parent, GO)
    except Exception as error:
        if not isinstance(error, Refusal):  # a traceback cannot be pickled, so it goes as text
            error = RuntimeError(f"an environment failed in a worker\n\n{traceback.format_exc()}")
        say(parent, STOP)
        with contextlib.suppress(ConnectionError):
            parent.send(error)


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
        workers = min(workers or usable_cores(), len(seeds))
        own_rows, *their_rows = (range(first, len(seeds), workers) for first in range(workers))
        layout = table_layout(len(seeds), shape, action_space)

        self.pipes: list[Connection] = []
        self.processes: list[subprocess.Popen[bytes]] = []
        with shared_file() as file, contextlib.ExitStack() as on_failure:
            file.truncate(layout.itemsize)
            self.share = Share(file.fileno(), layout)
            on_failure.callback(self.close)
            for _ in their_rows:
                self.start_worker()
            self.share.add(make_env, seeds, own_rows[:1])  # first, so that a background is decoded once for all
            for worker, rows in enumerate(their_rows):
                self.brief(worker, file.fileno(), make_env=make_env, seeds=seeds, rows=rows, layout=layout)
            self.share.add(make_env, seeds, own_rows[1:])
            self.wait()
            on_failure.pop_all()
        self.observations = self.share.observations
        self.last_observations = self.share.last_observations

    def start_worker(self) -> None:
        """A fresh interpreter, which loads no torch, inherits no lock, and is out of reach of the terminal's Ctrl-C."""
        ours, theirs = Pipe()
        search_path = os.pathsep.join(map(os.path.abspath, sys.path))
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-P", "-c", WORKER, str(theirs.fileno())],
                env=os.environ | {"PYTHONPATH": search_path, "OMP_NUM_THREADS": "1"},
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self.processes.append(process)
        self.pipes.append(ours)

    def brief(self, worker: int, table: int, **job: Any) -> None:
        """Send a worker its job, then the files that it shares with this process."""
        job["tables"] = tables()
        job["clips"] = {key: decoded.ends for key, decoded in backgrounds.DECODED.items()}
        message = io.BytesIO()
        Pickler(message).dump(job)
        files = [decoded.file.fileno() for decoded in backgrounds.DECODED.values()]
        with contextlib.suppress(ConnectionError):  # `wait` reports a dead worker
            self.pipes[worker].send_bytes(message.getvalue())
            for file in (*files, table):
                send_handle(self.pipes[worker], file, self.processes[worker].pid)

    def step(self, actions: np.ndarray) -> np.ndarray:
        """Returns a record for each environment: reward, terminated, truncated, score and length.

        The last two come from `RecordEpisodeStatistics`. The length is 0 unless that has just seen an episode end.
        """
        self.share.actions[:] = actions
        for pipe in self.pipes:
            say(pipe, GO)
        self.share.step()
        self.wait()
        return self.share.outcomes.copy()

    def wait(self) -> None:
        for pipe in self.pipes:
            try:
                answer = hear(pipe)
            except ConnectionError:
                answer = b""
            if answer == STOP:
                raise pipe.recv()
            if answer != GO:
                raise Refusal("an environment's worker died: run the command again, with --num-workers 1 to see why")

    def close(self) -> None:
        while self.pipes:
            with self.pipes.pop() as pipe:
                say(pipe, STOP)
        deadline = time.monotonic() + CLOSING_SECONDS
        for process in self.processes:
            try:
                process.wait(max(deadline - time.monotonic(), 0))
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()
        self.share.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
