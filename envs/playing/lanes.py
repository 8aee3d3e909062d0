"""Several games played side by side, so that one call of a policy serves them all, on any number of cores."""

from collections import defaultdict, deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import islice
from typing import Any, NamedTuple, TypeVar

import numpy as np

from envs.gym_state import Observation, batched
from envs.playing.homes import move_in, open_homes
from envs.setups import Setup
from envs.suites import Env

Result = TypeVar("Result")
Policy = Callable[..., np.ndarray]  # a batch of frames, and of states if there are any, to the controller's outputs
Turns = Generator[Observation, np.ndarray, Result]  # it yields an observation, and is sent the outputs for it

LANES = 16  # in a team
POLICY_IN_LANES = 4  # a small policy takes as long over a batch as this many lanes take over a step


class Finished(NamedTuple):
    result: Any


class Lanes:
    """The lanes that one process plays. A lane keeps its environment from one job to the next."""

    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self.opened = ExitStack()
        self.envs: dict[int, Env] = {}
        self.turns: dict[int, Turns[Any]] = {}

    def advance(self, orders: dict[int, Any]) -> dict[int, Observation | Finished]:
        """Each lane's order is a new job, or the outputs for its last observation."""
        return {lane: self.advance_lane(lane, order) for lane, order in orders.items()}

    def advance_lane(self, lane: int, order: Any) -> Observation | Finished:
        if lane not in self.envs:
            env = move_in(self.setup.make, lane, self.setup.suite.lives_apart)
            self.envs[lane] = self.opened.enter_context(env)
        if callable(order):
            self.turns[lane] = order(self.envs[lane])
            return next(self.turns[lane])
        try:
            return self.turns[lane].send(order)
        except StopIteration as end:
            return Finished(end.value)

    def close(self) -> None:
        self.opened.close()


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
    if not jobs:
        return
    apart = setup.suite.lives_apart
    num_teams = 2 if len(jobs) > LANES and not apart else 1
    num_lanes = min(len(jobs), LANES)
    num_shares = num_lanes if apart else min(num_workers, num_lanes)
    owners = deal(num_shares, num_teams)
    waiting = iter(jobs)
    playing: deque[tuple[range, list[int]]] = deque()  # a team, and those of its lanes that have orders

    def send_out(team: range, orders: dict[int, Any]) -> None:
        free = [lane for lane in team if lane not in orders]
        orders.update(zip(free, islice(waiting, len(free)), strict=False))
        shares: dict[int, dict[int, Any]] = defaultdict(dict)
        for lane, order in orders.items():
            shares[owners[lane % LANES]][lane] = order
        if orders:
            workers.begin("advance", {owner: (share,) for owner, share in shares.items()})
            playing.append((team, list(orders)))

    if num_shares > 1 and not apart:
        setup.make().close()  # so that a background is decoded once for all
    with open_homes([partial(Lanes, setup)] * num_shares, 0 if apart else 1, num_workers) as workers:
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
                outputs = policy(*batched(observations.values()))
                orders.update(zip(observations, outputs, strict=True))
            send_out(team, orders)
