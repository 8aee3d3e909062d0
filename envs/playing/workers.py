"""Processes that each hold some environments, and work on them at the same time."""

import contextlib
import io
import marshal
import os
import select
import subprocess
import sys
import time
import traceback
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from multiprocessing.connection import Connection, Pipe
from multiprocessing.reduction import recv_handle, send_handle
from types import CodeType
from typing import Any

import cloudpickle

from envs import atari, carracing, changes
from envs.atari import backgrounds
from envs.names import Refusal

SPIN_SECONDS = 0.01  # longer than a policy takes
CLOSING_SECONDS = 5
# A scheduler signals every process, and the parent decides what follows. The imports take a while, so they come second.
WORKER = """
import signal, sys
for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
    signal.signal(number, signal.SIG_IGN)
import envs.playing.workers
envs.playing.workers.serve(int(sys.argv[1]))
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


def say(pipe: Connection, message: Any) -> None:
    content = io.BytesIO()
    Pickler(content).dump(message)
    with contextlib.suppress(ConnectionError):  # the next `hear` finds that the other side has gone
        pipe.send_bytes(content.getbuffer())


def hear(pipe: Connection) -> Any:
    """Wait for a message. Waking a sleeping core takes longer than a step does, so stay awake for a moment first."""
    deadline = time.monotonic() + SPIN_SECONDS
    while not select.select([pipe.fileno()], [], [], 0)[0] and time.monotonic() < deadline:
        os.sched_yield()  # to any other run on this core
    return pipe.recv()


def serve(pipe: int) -> None:
    """A worker's life: one answer to each call, until the parent hangs up or dies."""
    parent = Connection(pipe)
    try:
        their_tables, clips = hear(parent)
        adopt(their_tables)
        for key, ends in clips.items():
            file = os.fdopen(recv_handle(parent), "rb")
            backgrounds.DECODED[key] = backgrounds.Decoded(file, ends)
        make_share = hear(parent)
        with contextlib.closing(make_share()) as share:
            while call := next_call(parent):
                method, arguments = call
                say(parent, getattr(share, method)(*arguments))
    except Refusal as refusal:
        say(parent, refusal)
    except Exception:  # a traceback cannot be pickled, so it goes as text
        say(parent, RuntimeError(f"an environment failed in a worker\n\n{traceback.format_exc()}"))


def next_call(parent: Connection) -> tuple[str, tuple[Any, ...]] | None:
    with contextlib.suppress(EOFError, ConnectionError):
        return hear(parent)
    return None


class Workers:
    """`count` processes, of which this one is the first. Each holds a share of the work: any object with a `close`."""

    def __init__(self, make_share: Callable[[], Any], count: int, open_files: Sequence[int] = ()) -> None:
        self.make_share = make_share
        self.share = make_share()
        self.pipes: list[Connection] = []
        self.processes: list[subprocess.Popen[bytes]] = []
        self.are_briefed = False
        self.begun: deque[Callable[[], Any]] = deque()  # this process's part of each call that is under way
        for _ in range(count - 1):
            self.start(open_files)

    def start(self, open_files: Sequence[int]) -> None:
        """A fresh interpreter, which loads no torch, inherits no lock, and is out of reach of the terminal's Ctrl-C."""
        ours, theirs = Pipe()
        search_path = os.pathsep.join(map(os.path.abspath, sys.path))
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-P", "-c", WORKER, str(theirs.fileno())],
                env=os.environ | {"PYTHONPATH": search_path, "OMP_NUM_THREADS": "1"},
                pass_fds=[theirs.fileno(), *open_files],
                start_new_session=True,
            )
        self.processes.append(process)
        self.pipes.append(ours)

    def brief(self) -> None:
        """Give each worker this process's tables, and the backgrounds that it has decoded so far."""
        for pipe, process in zip(self.pipes, self.processes, strict=True):
            say(pipe, (tables(), {key: decoded.ends for key, decoded in backgrounds.DECODED.items()}))
            with contextlib.suppress(ConnectionError):  # `answer` reports a dead worker
                for decoded in backgrounds.DECODED.values():
                    send_handle(pipe, decoded.file.fileno(), process.pid)
            say(pipe, self.make_share)
        self.are_briefed = True

    def call(self, method: str, arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        """Call a method of every share at once, each with its own arguments."""
        self.begin(method, arguments)
        return self.finish()

    def begin(self, method: str, arguments: Sequence[tuple[Any, ...]]) -> None:
        """Set the other processes to work. While another call is under way, the arguments must fit a pipe's buffer."""
        if not self.are_briefed:
            self.brief()
        ours, *theirs = arguments
        for pipe, their_arguments in zip(self.pipes, theirs, strict=True):
            say(pipe, (method, their_arguments))
        self.begun.append(partial(getattr(self.share, method), *ours))

    def finish(self) -> list[Any]:
        """Do this process's part of the oldest call, and gather every share's result."""
        result = self.begun.popleft()()
        return [result, *map(answer, self.pipes)]

    def close(self) -> None:
        while self.pipes:
            self.pipes.pop().close()
        deadline = time.monotonic() + CLOSING_SECONDS
        for process in self.processes:
            try:
                process.wait(max(deadline - time.monotonic(), 0))
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()
        self.share.close()


def answer(pipe: Connection) -> Any:
    try:
        message = hear(pipe)
    except (EOFError, OSError):
        raise Refusal("an environment's worker died: run the command again, with --num-workers 1 to see why") from None
    if isinstance(message, Exception):
        raise message
    return message
