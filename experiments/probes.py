"""Steps a second of one simulator or trainer, for benchmark.py: `python probes.py NAME SECONDS [GAME]`.

The peers' venv runs this file too, so each probe imports what it needs. Actions are random and resets are included.
"""

import itertools
import sys
import time
from collections.abc import Callable
from typing import Any

import ale_py
import cv2
import gymnasium as gym
import numpy as np

Step = Callable[[int], object]


def rate(step: Step, actions: int, seconds: float) -> float:
    choices = itertools.cycle(np.random.default_rng(0).integers(actions, size=10_007).tolist())
    count, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < seconds:
        step(next(choices))
        count += 1
    return count / elapsed


def env_rate(env: Any, seconds: float) -> float:
    env.reset(seed=0)
    return rate(lambda action: any(env.step(action)[2:4]) and env.reset(), env.action_space.n, seconds)


def ours(seconds: float, game: str) -> float:
    import envs

    return env_rate(envs.make_atari(game, "green") if game else envs.make_carracing(), seconds)


def ours_fast(seconds: float, game: str) -> float:
    import envs

    return env_rate(envs.make_atari(game, "green", size=40, frame_stack=2, crop=True), seconds)


def box2d(seconds: float, game: str) -> float:
    """Only the time inside Box2D's own step counts."""
    import Box2D

    times, solve = [], Box2D.b2World.Step

    def timed(*arguments: Any) -> None:
        start = time.perf_counter()
        solve(*arguments)
        times.append(time.perf_counter() - start)

    Box2D.b2World.Step = timed
    ours(seconds, game)
    return len(times) / sum(times)


def emulator(seconds: float, game: str) -> float:
    ale = gym.make(game).unwrapped.ale  # type: ignore[attr-defined]
    buttons = ale.getMinimalActionSet()

    def step(action: int) -> None:
        for _ in range(4):
            ale.act(buttons[action])
        if ale.game_over():
            ale.reset_game()

    return rate(step, len(buttons), seconds)


def stock_atari(game: str, size: int, stack: int) -> Any:
    env = gym.wrappers.AtariPreprocessing(gym.make(game), screen_size=size, grayscale_obs=False)
    return gym.wrappers.FrameStackObservation(env, stack)


def gymnasium(seconds: float, game: str) -> float:
    return env_rate(stock_atari(game, 84, 4) if game else gym.make("CarRacing-v3", continuous=False), seconds)


def ale_vector(seconds: float, game: str) -> float:
    env = ale_py.AtariVectorEnv(game.removesuffix("NoFrameskip-v4").lower(), 16, num_threads=1, grayscale=False)
    env.reset(seed=0)
    return 16 * rate(lambda action: env.step(np.full(16, action)), env.single_action_space.n, seconds)  # type: ignore[attr-defined]


def envpool(seconds: float, game: str) -> float:
    import envpool

    env = envpool.make_gymnasium("CarRacing-v3", num_envs=1, num_threads=1)
    env.reset()
    controls = np.array([[0, 0, 0], [-0.6, 0, 0], [0.6, 0, 0], [0, 0.2, 0], [0, 0, 0.8]], np.float32)[:, None]
    return rate(lambda action: env.step(controls[action]), 5, seconds)


def reinfors(seconds: float, game: str) -> float:
    import reinfors

    env = reinfors.Env(reinfors.games.CarRacing(), seed=0)
    env.reset()

    def step(action: int) -> None:
        env.step({0: action})
        env.observe(0)
        if env.done() or env.ticks >= 1000:
            env.reset()

    return rate(step, 5, seconds)


def sb3(seconds: float, game: str) -> float:
    """Stable-Baselines3 on stock Gymnasium, with the `fast` preset's network and PPO settings, and Adam."""
    import torch
    from stable_baselines3 import PPO
    from stable_baselines3.common.atari_wrappers import MaxAndSkipEnv
    from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
    from stable_baselines3.common.vec_env import DummyVecEnv
    from torch import nn

    channels, size, (first, last, kernel), width = (6, 40, (32, 64, 2), 576) if game else (3, 48, (16, 32, 3), 288)

    def make_env() -> Any:
        if game:
            env = stock_atari(game, size, 2)
        else:
            env = MaxAndSkipEnv(gym.make("CarRacing-v3", continuous=False))
            env = gym.wrappers.FrameStackObservation(gym.wrappers.ResizeObservation(env, (size, size)), 1)
        space = gym.spaces.Box(0, 255, (channels, size, size), np.uint8)
        return gym.wrappers.TransformObservation(env, lambda x: np.concatenate(x.transpose(0, 3, 1, 2)), space)

    class Network(BaseFeaturesExtractor):
        def __init__(self, space: Any) -> None:
            super().__init__(space, 256)
            self.layers = nn.Sequential(
                nn.Conv2d(channels, first, 4, stride=4), nn.ReLU(), nn.Conv2d(first, 32, 4, stride=2), nn.ReLU(),
                nn.Conv2d(32, last, kernel), nn.Flatten(), nn.LayerNorm(width), nn.ReLU(), nn.Linear(width, 256),
                nn.ReLU(),
            )  # fmt: skip

        def forward(self, observations: Any) -> Any:
            return self.layers(observations)

    torch.set_num_threads(1)
    policy = {"features_extractor_class": Network, "net_arch": []}
    games = DummyVecEnv([make_env] * 16)
    model = PPO("CnnPolicy", games, 1e-3, n_steps=64, batch_size=256, n_epochs=3, policy_kwargs=policy, device="cpu")
    model.learn(0)  # resets the environments
    return 1024 * rate(lambda _: model.learn(1024, reset_num_timesteps=False), 1, seconds)


if __name__ == "__main__":
    cv2.setNumThreads(1)
    name, seconds, game = [*sys.argv[1:], ""][:3]
    print(globals()[name](float(seconds), game))
