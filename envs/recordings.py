"""Episodes kept as seeds and actions, so that the same moments can be seen again under any view."""

import math
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import NamedTuple, Self

import cv2
import numpy as np
from tqdm import tqdm

from envs.actions import Action, choose, is_continuous, random_action
from envs.changes import CHANGES
from envs.episodes import ANCHOR_SEEDS, Policy
from envs.files import MAX_BYTES
from envs.names import Refusal
from envs.setups import Setup
from envs.suites import Env

MIN_EPISODES = 5  # so that whole episodes can be held out


class Driver(NamedTuple):
    """Who plays, and under which view and task."""

    setup: Setup
    policy: Policy | str  # or "scripted", or "random"
    sampled: bool = True


@dataclass
class Take:
    """A recorded episode. A fresh one still has the frames that it was driven by, and their view."""

    seed: int
    task: str
    actions: np.ndarray
    rewards: np.ndarray
    view: Setup | None = None
    frames: np.ndarray | None = None


def check_room(count: int, setup: Setup) -> None:
    if count * math.prod(setup.shape) > MAX_BYTES:
        raise Refusal(f"{count:,} observations would take over {MAX_BYTES >> 30} GiB, the limit: ask for fewer")


def drawable(setup: Setup) -> Setup:
    """The view to draw, so that `finish` can make the setup's own from it. A grey view has no colours to change."""
    return setup if setup.grey else setup.unchanged


def finish(frames: np.ndarray, setup: Setup) -> np.ndarray:
    return CHANGES[setup.change](frames) if setup.change and not setup.grey else frames


def drive(driver: Driver, steps: int, random_actions: float, rng: np.random.Generator) -> Iterator[Take]:
    """Yield a driver's episodes until they add up to `steps`."""
    setup = driver.setup
    view = drawable(setup)
    longest = math.ceil(steps / MIN_EPISODES)

    def act(env: Env, observation: np.ndarray, speed: float) -> Action:
        if driver.policy == "random" or rng.random() < random_actions:
            return random_action(env.action_space, rng)
        if isinstance(driver.policy, str):
            assert setup.suite.scripted_driver
            return setup.suite.scripted_driver(env, speed)
        [outputs] = driver.policy(finish(observation, setup)[None])
        return choose(outputs, is_continuous(env.action_space), rng if driver.sampled else None)

    with view.make() as env:
        while steps:
            seed = int(rng.integers(ANCHOR_SEEDS.start, ANCHOR_SEEDS.stop))
            speed = rng.uniform(50, 120)  # of the scripted driver
            observation, _ = env.reset(seed=seed)
            actions, rewards, frames = [], [], []
            for _ in range(min(steps, longest)):
                actions.append(act(env, observation, speed))
                observation, reward, terminated, truncated, _ = env.step(actions[-1])
                rewards.append(float(reward))
                frames.append(observation)
                if terminated or truncated:
                    break
            steps -= len(actions)
            yield Take(seed, setup.task, np.array(actions), np.array(rewards), view, np.array(frames))


def replay(take: Take, env: Env) -> np.ndarray | None:
    """The observation after each action, or None if the episode goes otherwise than it did."""
    env.reset(seed=take.seed)
    frames = []
    is_over = False
    for action, expected in zip(take.actions, take.rewards, strict=True):
        if is_over:
            return None
        observation, reward, terminated, truncated, _ = env.step(action)
        if abs(float(reward) - expected) > 1e-6:
            return None
        frames.append(observation)
        is_over = terminated or truncated
    return np.array(frames)


def checked_replay(take: Take, env: Env, setup: Setup) -> np.ndarray:
    frames = replay(take, env)
    cause = f"the replay of seed {take.seed} under {setup.label} diverged, so its frames would not be pairs"
    if setup.suite.known_to_repeat:
        if frames is None:
            raise Refusal(f"{cause}: collect a new set with all visuals")
        return frames
    again = replay(take, env)  # rewards can be too rare to tell two episodes apart
    if frames is None or again is None or not np.array_equal(frames, again):
        raise Refusal(
            f"{cause}: {setup.env_id} does not repeat under a seed, or its visual changes the play. Draw its "
            "randomness from self.np_random, or use what needs no replay: a change of picture such as `inverted`, "
            "the method `unpaired`, or tools/adapt.py"
        )
    return frames


@dataclass
class Recording:
    """Episodes, and the moments in them that serve as anchors."""

    takes: list[Take]
    episode: np.ndarray  # for each anchor, the index of its take
    step: np.ndarray  # and the step in it whose result it shows

    @classmethod
    def from_arrays(cls, arrays: dict[str, np.ndarray]) -> Self:
        starts = np.cumsum(arrays["lengths"])[:-1]
        actions = np.split(arrays["actions"], starts)
        rewards = np.split(arrays["rewards"], starts)
        takes = list(map(Take, arrays["seeds"].tolist(), arrays["tasks"].tolist(), actions, rewards))
        return cls(takes, arrays["episode"], arrays["step"])

    def arrays(self) -> dict[str, np.ndarray]:
        return {
            "seeds": np.array([take.seed for take in self.takes]),
            "tasks": np.array([take.task for take in self.takes]),
            "lengths": np.array([len(take.actions) for take in self.takes]),
            "actions": np.concatenate([take.actions for take in self.takes]),
            "rewards": np.concatenate([take.rewards for take in self.takes]),
            "episode": self.episode,
            "step": self.step,
        }

    def frames(self, setup: Setup) -> np.ndarray:
        """The anchors under the setup's view: (anchors, frames, size, size, channels)."""
        check_room(len(self.episode), setup)
        anchors = np.empty((len(self.episode), *setup.shape), np.uint8)
        by_episode = np.argsort(self.episode, kind="stable")
        starts = np.searchsorted(self.episode[by_episode], range(1, len(self.takes)))
        for frames, rows in zip(watch(self.takes, setup), np.split(by_episode, starts), strict=True):
            anchors[rows] = frames[self.step[rows]]
        return anchors


def watch(takes: list[Take], setup: Setup) -> Iterator[np.ndarray]:
    """Each take's observations under the setup's view. Only those that were driven under another are played again."""
    view = drawable(setup)
    games: dict[str, Env] = {}
    total = sum(len(take.actions) for take in takes)
    with ExitStack() as opened, tqdm(desc=setup.label, total=total, unit="step", delay=1) as bar:
        for take in takes:
            frames = take.frames
            if frames is None or take.view is None or take.view.view != view.view:
                if take.task not in games:
                    games[take.task] = opened.enter_context(view.under(task=take.task).make())
                frames = checked_replay(take, games[take.task], setup)
            yield finish(frames, setup)
            bar.update(len(frames))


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


def default_steps(num_anchors: int) -> int:
    return max(2 * num_anchors, 2000)


def record(
    drivers: list[Driver],
    num_anchors: int,
    steps: int | None = None,
    random_actions: float = 0.1,
    seed: int = 0,
    spread_over: Setup | None = None,
) -> Recording:
    """Let the drivers share `steps` equally. Anchors are drawn at random, or spread over what one view shows."""
    steps = steps or default_steps(num_anchors)
    for driver in drivers:
        check_room(steps, driver.setup)
    rng = np.random.default_rng(seed)
    takes = []
    with tqdm(desc="driving", total=steps, unit="step", delay=1) as bar:
        for index, driver in enumerate(drivers):
            share = len(range(index, steps, len(drivers)))
            for take in drive(driver, share, random_actions, rng):
                takes.append(take)
                bar.update(len(take.actions))

    candidates = np.arange(steps)
    if spread_over:
        newest = (frame for frames in watch(takes, spread_over) for frame in frames[:, -1])
        thumbnails = [cv2.resize(frame, (12, 12), interpolation=cv2.INTER_AREA).ravel() for frame in newest]
        candidates = farthest_points(np.array(thumbnails), num_anchors, rng)
    chosen = rng.permutation(candidates)[:num_anchors]  # shuffled, so that any prefix is a fair sample

    lengths = [len(take.actions) for take in takes]
    episode = np.repeat(np.arange(len(takes)), lengths)
    step = np.concatenate([np.arange(length) for length in lengths])
    return Recording(takes, episode[chosen], step[chosen])


class Solo(NamedTuple):
    """An agent's play in its own environment. All but `seeds` have a row for each step, in order."""

    frames: np.ndarray  # that followed the step
    buttons: np.ndarray  # actions as the game numbers them, whatever the task
    rewards: np.ndarray
    episode: np.ndarray
    seeds: np.ndarray  # of the episodes


def play_alone(driver: Driver, seeds: range, steps: int, random_actions: float = 0.1, seed: int = 0) -> Solo:
    setup = driver.setup
    assert callable(driver.policy)
    check_room(steps, setup)
    rng = np.random.default_rng([seed, seeds.start])
    longest = min(math.ceil(steps / MIN_EPISODES), 1600 // setup.frame_skip)
    frames = np.empty((steps, *setup.shape), np.uint8)
    buttons, rewards, episodes, started = [], [], [], []
    numbering = setup.suite.buttons(setup.task)
    steps_left = 0  # in this episode
    with setup.make() as env:
        continuous = is_continuous(env.action_space)
        for step in tqdm(range(steps), desc=setup.label, unit="step", delay=1):
            if not steps_left:
                started.append(seeds[rng.integers(len(seeds))])
                observation, _ = env.reset(seed=started[-1])
                steps_left = longest
            [outputs] = driver.policy(observation[None])
            if rng.random() < random_actions:
                action = choose(np.zeros_like(outputs), continuous, rng)
            else:
                action = choose(outputs, continuous, rng if driver.sampled else None)
            observation, reward, terminated, truncated, _ = env.step(action)
            steps_left = 0 if terminated or truncated else steps_left - 1
            frames[step] = observation
            buttons.append(numbering[action] if numbering else action)
            rewards.append(reward)
            episodes.append(len(started) - 1)
    return Solo(frames, np.array(buttons), np.array(rewards), np.array(episodes), np.array(started))
