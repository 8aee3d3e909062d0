"""Making recordings: drivers that play whole games, well and badly, and agents that play alone."""

import itertools
import math
import zlib
from collections.abc import Container, Sequence
from functools import partial
from typing import NamedTuple

import cv2
import numpy as np
from tqdm import tqdm

from envs.anchors.recordings import Recording, Solo, Take, check_room, drawable, finish, pack
from envs.gym_actions import Pad
from envs.gym_state import Observation, frames_and_state
from envs.playing.actions import Action, choose, is_continuous, random_action
from envs.playing.episodes import ANCHOR_SEEDS
from envs.playing.homes import workers_for
from envs.playing.lanes import Policy, Turns, side_by_side
from envs.setups import Setup
from envs.suites import Env

# A driver plays in eight lanes, each with its own share of random actions. Clean play reaches the end of a game, and
# clumsy play shows the states that a stitched agent meets after a mistake.
CLUMSINESS = (0.0, 0.0, 0.0, 0.02, 0.05, 0.1, 0.2, 0.4)
SOLO_CLUMSINESS = 0.1
SOLO_EPISODES = 5  # at least, so that whole episodes can be held out


class Driver(NamedTuple):
    """Who plays, and under which view and task."""

    setup: Setup
    policy: Policy | str  # or "scripted", or "random"
    sampled: bool = True


class Stint(NamedTuple):
    """One lane's part of a recording."""

    steps: range  # as the whole recording numbers them
    seed: tuple[int, ...]
    random_actions: float
    kept: Container[int]  # the steps whose frames are wanted
    views: list[Setup]  # and under which views


def drive_lane(setup: Setup, style: str, stint: Stint, env: Env) -> Turns[tuple[int, list[Take]]]:
    """Play episodes until the stint's steps are used. The style is sampled, greedy, scripted or random."""
    rng = np.random.default_rng(stint.seed)
    wanted = {view.view_key: view for view in stint.views}
    own_key = drawable(setup).view_key
    others = {key: view for key, view in wanted.items() if key != own_key}
    cameras = {key: camera for key, view in others.items() if (camera := view.add_camera_to(env))}
    viewers = {key: view.viewer() for key, view in others.items() if view.can_follow(setup)}

    def shown(observation: Observation) -> Observation:
        if setup.state:
            return observation | {"frames": finish(observation["frames"], setup)}
        return finish(observation, setup)

    def act(outputs: np.ndarray, speed: float) -> Action:
        if style == "random" or rng.random() < stint.random_actions:
            return random_action(env.action_space, rng)
        if style == "scripted":
            assert setup.suite.scripted_driver
            return setup.suite.scripted_driver(env, speed)
        return choose(outputs, is_continuous(env.action_space), rng if style == "sampled" else None)

    takes: list[Take] = []
    is_over = True
    for step in stint.steps:
        if is_over:
            take = Take(int(rng.integers(ANCHOR_SEEDS.start, ANCHOR_SEEDS.stop)), setup.task, [], [])
            takes.append(take)
            speed = rng.uniform(50, 120)  # of the scripted driver
            observation, _ = env.reset(seed=take.seed)
            for viewer in viewers.values():
                viewer.start(env, take.seed)
        outputs = yield shown(observation)
        action = act(outputs, speed)
        observation, reward, terminated, truncated, _ = env.step(action)
        frames, state = frames_and_state(observation)
        is_over = terminated or truncated
        for viewer in viewers.values():
            viewer.follow(env)
        if step in stint.kept:
            seen = {key: camera.observation for key, camera in (cameras | viewers).items()}
            if own_key in wanted:
                seen[own_key] = frames
            take.drawn[len(take.actions)] = {key: pack(one, wanted[key]) for key, one in seen.items()}
            if setup.state:
                take.drawn[len(take.actions)][setup.state_key] = state.tobytes()
        take.sights.append(zlib.crc32(frames.tobytes()))
        take.actions.append(action)
        take.rewards.append(float(reward))
    return stint.steps.start, takes


def counted(driver: Driver, bar: tqdm) -> Policy:
    def policy(frames: np.ndarray, *states: np.ndarray) -> np.ndarray:
        bar.update(len(frames))
        return driver.policy(frames, *states) if callable(driver.policy) else np.zeros((len(frames), 0))

    return policy


def drive(driver: Driver, stints: list[Stint], num_workers: int | None, bar: tqdm) -> list[Take]:
    style = "sampled" if driver.sampled else "greedy"
    if isinstance(driver.policy, str):
        style = driver.policy
    jobs = [partial(drive_lane, driver.setup, style, stint) for stint in stints]
    num_workers = workers_for(driver.setup, sum(len(stint.steps) for stint in stints), num_workers)
    by_start = dict(side_by_side(drawable(driver.setup), counted(driver, bar), jobs, num_workers))
    return [take for start in sorted(by_start) for take in by_start[start]]


def farthest_points(points: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Indices of points, each as far as can be from those before it, measured along the 32 main axes."""
    centred = (points - points.mean(0)).astype(np.float32)
    _, axes = np.linalg.eigh(centred.T @ centred)
    projected = centred @ axes[:, -32:]
    squares = np.square(projected).sum(1)
    gaps = np.full(len(points), np.inf, np.float32)
    chosen = [int(rng.integers(len(points)))]
    while len(chosen) < count:
        last = chosen[-1]
        gaps = np.minimum(gaps, squares + squares[last] - 2 * (projected @ projected[last]))
        gaps[last] = -np.inf
        chosen.append(int(gaps.argmax()))
    return np.array(chosen)


def repeats_last(moments: np.ndarray, takes: list[Take]) -> np.ndarray:
    """The same moments, with any that looks like an earlier one moved to the end."""
    sights = np.concatenate([take.sights for take in takes])
    _, firsts = np.unique(sights[moments], return_index=True)
    return np.concatenate([moments[np.sort(firsts)], np.delete(moments, firsts)])


def default_steps(num_anchors: int, setup: Setup) -> int:
    """Twice the anchors, and enough for a whole episode in each lane."""
    return max(2 * num_anchors, len(CLUMSINESS) * setup.episode_length)


def num_candidates(num_anchors: int, steps: int) -> int:
    """Three moments are drawn for each anchor, since an agent that recites shows the same ones again and again."""
    return min(3 * num_anchors, steps)


def parts(steps: range, count: int) -> list[range]:
    """That many runs of about one length, less any that are empty."""
    edges = [len(steps) * index // count for index in range(count + 1)]
    return [steps[start:stop] for start, stop in itertools.pairwise(edges) if start < stop]


def record(
    drivers: list[Driver],
    num_anchors: int,
    steps: int | None = None,
    random_actions: float | None = None,
    seed: int = 0,
    spread_over: Setup | None = None,
    views: Sequence[Setup] = (),
    num_workers: int | None = 1,
) -> Recording:
    """Let the drivers share `steps` equally. Anchors are distinct random moments, or spread over one view's sights.

    Of `views`, by default the first driver's, those that need no replay are drawn on the way.
    """
    steps = steps or default_steps(num_anchors, drivers[0].setup)
    rng = np.random.default_rng(seed)
    chosen = rng.permutation(steps)  # shuffled, so that any prefix is a fair sample
    if spread_over:
        views = [spread_over]  # every step is a candidate
    else:
        chosen = chosen[: num_candidates(num_anchors, steps)]
    views = views or [drivers[0].setup]
    for view in views:
        check_room(len(chosen), view)

    kept = set(chosen.tolist())
    takes = []
    with tqdm(desc="driving", total=steps, unit="step", delay=1) as bar:
        for index, (driver, share) in enumerate(zip(drivers, parts(range(steps), len(drivers)), strict=False)):
            wanted = [drawable(driver.setup.seen_as(view)) for view in views]
            stints = []
            for lane, part in enumerate(parts(share, len(CLUMSINESS))):
                clumsiness = CLUMSINESS[lane] if random_actions is None else random_actions
                stints.append(Stint(part, (seed, index, lane), clumsiness, kept.intersection(part), wanted))
            takes += drive(driver, stints, num_workers, bar)

    lengths = [len(take.actions) for take in takes]
    episode = np.repeat(np.arange(len(takes)), lengths)
    step = np.concatenate([np.arange(length) for length in lengths])
    if spread_over:
        newest = Recording(takes, episode, step).frames(spread_over)[:, -1]
        thumbnails = [cv2.resize(frame, (12, 12), interpolation=cv2.INTER_AREA).ravel() for frame in newest]
        chosen = rng.permutation(farthest_points(np.array(thumbnails), num_anchors, rng))
    else:
        chosen = repeats_last(chosen, takes)[:num_anchors]
    return Recording(takes, episode[chosen], step[chosen])


def solo_lane(driver: Driver, seeds: range, steps: int, random_actions: float, seed: int, env: Env) -> Turns[Solo]:
    setup = driver.setup
    rng = np.random.default_rng([seed, seeds.start])
    longest = min(math.ceil(steps / SOLO_EPISODES), 1600 // setup.frame_skip)
    frames = np.empty((steps, *setup.shape), np.uint8)
    buttons, rewards, episodes, started = [], [], [], []
    numbering = env.action_space.one_hots if isinstance(env.action_space, Pad) else setup.suite.buttons(setup.task)
    continuous = is_continuous(env.action_space)
    steps_left = 0  # in this episode
    for step in range(steps):
        if not steps_left:
            started.append(seeds[rng.integers(len(seeds))])
            observation, _ = env.reset(seed=started[-1])
            steps_left = longest
        outputs = yield observation
        if rng.random() < random_actions:
            action = choose(np.zeros_like(outputs), continuous, rng)
        else:
            action = choose(outputs, continuous, rng if driver.sampled else None)
        observation, reward, terminated, truncated, _ = env.step(action)
        steps_left = 0 if terminated or truncated else steps_left - 1
        frames[step], _ = frames_and_state(observation)
        buttons.append(action if numbering is None else numbering[action])
        rewards.append(reward)
        episodes.append(len(started) - 1)
    return Solo(frames, np.array(buttons), np.array(rewards), np.array(episodes), np.array(started))


def play_alone(driver: Driver, seeds: range, steps: int, random_actions: float | None = None, seed: int = 0) -> Solo:
    if random_actions is None:
        random_actions = SOLO_CLUMSINESS
    check_room(steps, driver.setup)
    job = partial(solo_lane, driver._replace(policy=""), seeds, steps, random_actions, seed)  # the policy stays here
    with tqdm(desc=driver.setup.label, total=steps, unit="step", delay=1) as bar:
        [solo] = side_by_side(driver.setup, counted(driver, bar), [job])
    return solo
