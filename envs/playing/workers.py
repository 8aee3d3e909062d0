"""Processes that each hold a share of some work, and do it at the same time."""

import contextlib
import io
import marshal
import os
import select
import signal
import sys
import time
import traceback
from collections import deque
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle, send_handle
from types import CodeType
from typing import Any, Self

import cloudpickle

from envs.files.usage import import_from, loaded_sources
from envs.names import Refusal
from envs.playing.machine import usable_cores
from envs.playing.nursery import start_worker

SPIN_SECONDS = 0.01  # longer than a policy takes
CLOSING_SECONDS = 5
DIED = "an environment's process died, from a crash in its simulator or for want of memory"

to_parent: Connection  # in a worker


class Pickler(cloudpickle.Pickler):
    """It sends an open file as itself, and keeps the file names of a script's own functions for their tracebacks."""

    def __init__(self, content: io.BytesIO) -> None:
        super().__init__(content)
        self.files: list[int] = []

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):
            return marshal.loads, (marshal.dumps(value),)
        if isinstance(value, io.BufferedReader | io.BufferedRandom):
            self.files.append(value.fileno())
            return receive_file, (value.mode,)
        return super().reducer_override(value)


def receive_file(mode: str) -> Any:
    return os.fdopen(recv_handle(to_parent), mode)


def say(pipe: Connection, message: Any) -> None:
    content = io.BytesIO()
    pickler = Pickler(content)
    pickler.dump(message)
    with contextlib.suppress(ConnectionError):  # the next `hear` finds that the other side has gone
        pipe.send_bytes(content.getbuffer())
        for file in pickler.files:
            send_handle(pipe, file, 0)


def hear(pipe: Connection, spins: bool) -> Any:
    """Wait for a message. Waking a sleeping core takes longer than a step does, so a process may stay awake first."""
    if spins:
        deadline = time.monotonic() + SPIN_SECONDS
        watch = select.poll()
        watch.register(pipe, select.POLLIN)
        while not watch.poll(0) and time.monotonic() < deadline:
            os.sched_yield()  # to any other run on this core
    return pipe.recv()


def serve(parent: Connection) -> None:
    """A worker's life: one answer to each call, until it is dismissed or the parent dies."""
    global to_parent
    to_parent = parent
    try:
        folder, variables, sys.path[:], sources, spins = parent.recv()
        os.chdir(folder)
        os.environ.clear()
        os.environ.update(variables, OMP_NUM_THREADS="1")
        import_from(sources)
        prepare = parent.recv()
        prepare()
        make_share = parent.recv()
        with contextlib.closing(make_share()) as share:
            while call := next_call(parent, spins):
                method, arguments = call
                say(parent, getattr(share, method)(*arguments))
    except Refusal as refusal:
        say(parent, refusal)
    except Exception:  # a traceback cannot be pickled, so it goes as text
        say(parent, RuntimeError(f"an environment failed in a worker\n\n{traceback.format_exc()}"))


def next_call(parent: Connection, spins: bool) -> tuple[str, tuple[Any, ...]] | None:
    with contextlib.suppress(EOFError, ConnectionError):
        return hear(parent, spins)
    return None


class Workers:
    """A share is any object with a `close`. The first `kept_here` stay in this process, and each other gets its own.

    A worker calls `prepare` before it makes its share. At most `at_once` workers are set to work at a time, unless that
    is a worker for every core: then all are, since the kernel hands a core on sooner than this process could.
    """

    def __init__(
        self,
        makers: Sequence[Callable[[], Any]],
        kept_here: int,
        prepare: Callable[[], None],
        at_once: int | None = None,
    ) -> None:
        self.at_once = len(makers)
        if at_once and at_once < usable_cores():
            self.at_once = at_once
        self.spins = kept_here > 0  # with a process for every env there are more of them than cores
        self.shares: list[Any] = []
        self.pipes: dict[int, Connection] = {}
        self.pids: dict[int, int] = {}
        self.begun: deque[tuple[str, dict[int, tuple[Any, ...]]]] = deque()
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self.close)
            if kept_here < len(makers):
                surroundings = os.getcwd(), dict(os.environ), sys.path, loaded_sources(), self.spins
                for index in range(kept_here, len(makers)):
                    self.start(index, surroundings, prepare, makers[index])
            for make_share in makers[:kept_here]:
                self.shares.append(make_share())
            on_failure.pop_all()

    def start(self, index: int, *messages: Any) -> None:
        try:
            self.pipes[index], self.pids[index] = start_worker()
        except (OSError, EOFError) as error:
            fix = "use fewer envs, or raise the limits on open files and processes with ulimit"
            raise Refusal(f"cannot start a process for an environment ({error!r}): {fix}") from None
        for message in messages:
            say(self.pipes[index], message)

    def call(self, method: str, arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        """Call a method of as many shares as there are arguments for."""
        self.begin(method, dict(enumerate(arguments)))
        return list(self.finish().values())

    def begin(self, method: str, arguments: dict[int, tuple[Any, ...]]) -> None:
        """Set the other processes to work. While another call is under way, the arguments must fit a pipe's buffer."""
        theirs = [index for index in arguments if index in self.pipes]
        for index in theirs[: self.at_once]:
            say(self.pipes[index], (method, arguments[index]))
        self.begun.append((method, arguments))

    def finish(self) -> dict[int, Any]:
        """Do this process's part of the oldest call, and gather every share's result."""
        method, arguments = self.begun.popleft()
        results = {}
        for index, share in enumerate(self.shares):
            if index in arguments:
                results[index] = getattr(share, method)(*arguments[index])
        theirs = [index for index in arguments if index in self.pipes]
        waiting = deque(theirs[self.at_once :])
        for index in theirs:
            results[index] = self.answer(index)
            if waiting:
                following = waiting.popleft()
                say(self.pipes[following], (method, arguments[following]))
        return results

    def answer(self, index: int) -> Any:
        try:
            message = hear(self.pipes[index], self.spins)
        except (EOFError, OSError):
            raise Refusal(f"{DIED}: see any lines above, and run the command again") from None
        if isinstance(message, Exception):
            raise message
        return message

    def close(self) -> None:
        """Dismiss every worker, and kill any that has not closed its share in time."""
        for pipe in self.pipes.values():
            say(pipe, None)
        deadline = time.monotonic() + CLOSING_SECONDS
        while self.pipes:
            index, pipe = self.pipes.popitem()
            if not has_ended(pipe, deadline):
                os.kill(self.pids[index], signal.SIGKILL)
        while self.shares:
            self.shares.pop().close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def has_ended(pipe: Connection, deadline: float) -> bool:
    """Read past whatever a worker still had to say, until its end of the pipe closes."""
    with pipe, contextlib.suppress(ConnectionError):
        while pipe.poll(max(deadline - time.monotonic(), 0)):
            if not os.read(pipe.fileno(), 2**16):
                return True
        return False
    return True
