"""Several games played side by side, so that one call of a policy serves them all, on any number of cores."""

from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing
from functools import partial
from itertools import islice
from typing import Any, NamedTuple, TypeVar

import numpy as np

from envs.playing.machine import usable_cores
from envs.playing.workers import Workers
from envs.setups import Setup
from envs.suites import Env

Result = TypeVar("Result")
Policy = Callable[[np.ndarray], np.ndarray]  # a batch of observations to the controller's outputs for each
Turns = Generator[np.ndarray, np.ndarray, Result]  # it yields an observation, and is sent the policy's outputs for it

LANES = 16  # in a team
POLICY_IN_LANES = 4  # a small policy takes as long over a batch as this many lanes take over a step
FRAMES_FOR_A_WORKER = 20_000  # any fewer take less time to play than a worker takes to start


class Finished(NamedTuple):
    result: Any


class Share:
    """The lanes that one process plays. A lane keeps its environment from one job to the next."""

    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self.opened = ExitStack()
        self.envs: dict[int, Env] = {}
        self.turns: dict[int, Turns[Any]] = {}

    def advance(self, orders: dict[int, Any]) -> dict[int, np.ndarray | Finished]:
        """Each lane's order is a new job, or the outputs for its last observation."""
        return {lane: self.advance_lane(lane, order) for lane, order in orders.items()}

    def advance_lane(self, lane: int, order: Any) -> np.ndarray | Finished:
        if lane not in self.envs:
            self.envs[lane] = self.opened.enter_context(self.setup.make())
        if callable(order):
            self.turns[lane] = order(self.envs[lane])
            return next(self.turns[lane])
        try:
            return self.turns[lane].send(order)
        except StopIteration as end:
            return Finished(end.value)

    def close(self) -> None:
        self.opened.close()


def workers_for(setup: Setup, steps: int, asked: int | None) -> int:
    """How many processes should share that many steps."""
    if not setup.suite.is_built_in:
        return 1
    worthwhile = max(steps * setup.frame_skip // FRAMES_FOR_A_WORKER, 1)
    return min(asked or usable_cores(), worthwhile, LANES)


def deal(num_workers: int, num_teams: int) -> list[int]:
    """The process that plays each place in a team. Where teams take turns, the first is also busy with the policy."""
    loads = [0] * num_workers
    if num_teams > 1:
        loads[0] = POLICY_IN_LANES
    owners = []
    for _ in range(LANES):
        owners.append(loads.index(min(loads)))
        loads[owners[-1]] += 1
    return owners


def side_by_side(
    setup: Setup, policy: Policy, jobs: Sequence[Callable[[Env], Turns[Result]]], num_workers: int = 1
) -> Iterator[Result]:
    """Yield each job's result as it ends. The policy meets the same batches whatever the number of workers.

    A batch comes from one team of lanes. If there are jobs for a second, it plays while the first awaits the policy.
    """
    num_teams = 2 if len(jobs) > LANES and setup.suite.is_built_in else 1
    owners = deal(num_workers, num_teams)
    waiting = iter(jobs)
    playing: deque[tuple[range, list[int]]] = deque()  # a team, and those of its lanes that have orders

    def send_out(team: range, orders: dict[int, Any]) -> None:
        free = [lane for lane in team if lane not in orders]
        orders.update(zip(free, islice(waiting, len(free)), strict=False))
        shares: list[dict[int, Any]] = [{} for _ in range(num_workers)]
        for lane, order in orders.items():
            shares[owners[lane % LANES]][lane] = order
        if orders:
            workers.begin("advance", [(share,) for share in shares])
            playing.append((team, list(orders)))

    with closing(Workers(partial(Share, setup), num_workers)) as workers:
        if num_workers > 1:
            setup.make().close()  # so that a background is decoded once for all
        for first in range(0, num_teams * LANES, LANES):
            send_out(range(first, first + LANES), {})
        while playing:
            team, lanes = playing.popleft()
            replies = workers.finish()
            observations = {}
            for lane in lanes:
                reply = replies[owners[lane % LANES]][lane]
                if isinstance(reply, Finished):
                    yield reply.result
                else:
                    observations[lane] = reply
            orders: dict[int, Any] = {}
            if observations:
                outputs = policy(np.array(list(observations.values())))
                orders.update(zip(observations, outputs, strict=True))
            send_out(team, orders)
