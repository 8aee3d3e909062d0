"""Frames of a look, each (count, size, size, channels): from random play, or from a user's recording."""

from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
from tqdm import tqdm, trange

import envs
from envs import Refusal
from envs.atari.pictures import read_frames
from envs.playing.looking import random_play

RANDOM_FRAMES = 3000  # of each look
MIN_RECORDED = 100
MAX_RECORDED = 6000


def watch(count: int, seed: int, env: envs.Env) -> np.ndarray:
    rng = np.random.default_rng(seed)
    frames = []
    env.reset(seed=envs.ANCHOR_SEEDS[seed % len(envs.ANCHOR_SEEDS)])
    for step in trange(count, desc="watching", unit="frame", delay=1):
        hold = 3 if step // 100 % 2 else 12  # or the player would only jitter on the spot, and never gain speed
        if step % hold == 0:
            action = envs.random_action(env.action_space, rng)
        observation, _, terminated, truncated, _ = env.step(action)
        frames.append(observation[-1])
        if terminated or truncated or step % 100 == 99:
            env.reset()
    return np.array(frames)


def random_frames(setup: envs.Setup, seed: int) -> np.ndarray:
    """Short episodes of random play."""
    return envs.visit(setup.stateless, partial(watch, RANDOM_FRAMES, seed))


def skilled_frames(driver: envs.Driver, view: envs.Setup, seed: int) -> np.ndarray:
    """From the driver's own play, good and clumsy."""
    recording = envs.record([driver], RANDOM_FRAMES // 3, steps=2 * RANDOM_FRAMES, seed=seed, views=[view])
    return recording.frames(view)[:, -1]


def screens(env: envs.Env) -> np.ndarray:
    """A few whole pictures, in their own shape and colours."""
    return np.array([np.array(env.render()) for _ in islice(random_play(env), 0, 200, 10)])


def recorded_screen(path: str | Path) -> np.ndarray:
    return next(read_frames(path))


def recorded_frames(path: str | Path, setup: envs.Setup) -> np.ndarray:
    """A video's or a folder's pictures. A long recording is thinned evenly, so that its end counts too."""
    frames = []
    every = 1
    for index, picture in enumerate(tqdm(read_frames(path), desc="reading", unit="frame", delay=1)):
        if index % every == 0:
            frames.append(setup.as_frame(picture))
        if len(frames) > MAX_RECORDED:
            frames = frames[::2]
            every *= 2
    if len(frames) < MIN_RECORDED:
        raise Refusal(f"{path} holds {len(frames)} frames, too few to tell a look by: record {MIN_RECORDED} or more")
    return np.array(frames)
