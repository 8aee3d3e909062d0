"""Frames of a look, each (count, size, size, channels): from random play, or from a user's recording."""

from functools import partial
from pathlib import Path

import numpy as np
from tqdm import tqdm, trange

import envs
from envs import Refusal
from envs.atari.pictures import read_frames

RANDOM_FRAMES = 3000  # of each look
MIN_RECORDED = 100
MAX_RECORDED = 20_000


def watch(label: str, count: int, seed: int, env: envs.Env) -> np.ndarray:
    rng = np.random.default_rng(seed)
    frames = []
    env.reset(seed=envs.ANCHOR_SEEDS[seed % len(envs.ANCHOR_SEEDS)])
    for step in trange(count, desc=f"watching {label}", unit="frame", delay=1):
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
    return envs.visit(setup, partial(watch, setup.label, RANDOM_FRAMES, seed))


def skilled_frames(driver: envs.Driver, seed: int) -> np.ndarray:
    recording = envs.record([driver], RANDOM_FRAMES, steps=RANDOM_FRAMES, seed=seed)
    return recording.frames(driver.setup)[np.lexsort((recording.step, recording.episode)), -1]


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
        raise Refusal(f"{path} holds {len(frames)} frames, too few to count colours in: record {MIN_RECORDED} or more")
    if every > 1:
        print(f"{path} holds {index + 1:,} frames: using one in {every}, from its start to its end.")
    return np.array(frames)
