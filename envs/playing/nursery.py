"""A process that forks workers. It holds no lock and no simulator, so each starts clean in milliseconds.

It runs as a script, so that it can choose whether to import the project before it forks.
"""

import atexit
import contextlib
import importlib
import os
import signal
import subprocess
import sys
import tempfile
import threading
import warnings
from multiprocessing.connection import Connection, Pipe
from multiprocessing.reduction import recv_handle, send_handle
from typing import TextIO

# These are slow to import and safe to fork, so once a worker has needed one, the rest are born with it.
SHAREABLE = ("matplotlib", "pandas", "scipy", "torch")


class Nursery:
    """The parent's end of it."""

    def __init__(self) -> None:
        self.pipe, theirs = Pipe()
        search_path = os.pathsep.join(map(os.path.abspath, sys.path))
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", __file__, str(theirs.fileno())],
                env=os.environ | {"PYTHONPATH": search_path, "OMP_NUM_THREADS": "1"},
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # out of reach of the terminal's Ctrl-C
            )
        atexit.register(self.close)

    def close(self) -> None:
        self.pipe.close()
        self.process.kill()
        self.process.wait()


NURSERIES: dict[int, Nursery] = {}  # by their parent, since a fork of this process must start its own
TURN = threading.Lock()


def start_worker() -> tuple[Connection, int]:
    """A pipe to a new worker, and its process id."""
    with TURN:
        nursery = NURSERIES.get(os.getpid())
        if not nursery or nursery.process.poll() is not None:
            nursery = NURSERIES[os.getpid()] = Nursery()
        ours, theirs = Pipe()
        with theirs:
            send_handle(nursery.pipe, theirs.fileno(), nursery.process.pid)
    return ours, ours.recv()


def live_as_worker(pipe: int, wishes: TextIO) -> None:
    inherited = set(sys.modules)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.set_inheritable(pipe, False)  # or a simulator's own process would keep it open
    parent = Connection(pipe)
    parent.send(os.getpid())
    importlib.import_module("envs.playing.workers").serve(parent)
    needed = [name for name in list(sys.modules) if name.partition(".")[0] in SHAREABLE and name not in inherited]
    os.write(wishes.fileno(), " ".join([*needed, ""]).encode())
    atexit._run_exitfuncs()
    sys.stdout.flush()
    os._exit(0)  # taking the interpreter apart would cost more than the rest of a short life


def import_wishes(wishes: TextIO) -> None:
    importlib.import_module("envs.playing.workers")
    wishes.seek(0)
    for name in wishes.read().split():
        with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):  # the worker will try for itself
            importlib.import_module(name)
    wishes.truncate(0)


def fork_workers(parent: Connection) -> None:
    for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)  # a scheduler signals every process, and the parent decides what follows
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that no dead worker has to be waited for
    with contextlib.suppress(EOFError, ConnectionError), tempfile.TemporaryFile("a+") as wishes:
        while True:
            pipe = recv_handle(parent)
            if sys.platform == "linux":  # macOS's frameworks do not survive a fork, so there workers import their own
                import_wishes(wishes)
            if not os.fork():
                parent.close()
                live_as_worker(pipe, wishes)
            os.close(pipe)


if __name__ == "__main__":
    fork_workers(Connection(int(sys.argv[1])))
