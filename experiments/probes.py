"""One simulator or trainer, for benchmark.py: `python probes.py NAME [GAME]`.

For each line of input it steps for that many seconds, then prints its steps and their time.
The peers' venv runs this file too, so each probe imports what it needs. Actions are random and resets are included.
"""

import contextlib
import itertools
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import ale_py
import cv2
import gymnasium as gym
import numpy as np


@dataclass
class Probe:
    step: Callable[[int], object]
    actions: int
    batch: int = 1  # the steps in one call
    clock: Callable[[], float] = time.perf_counter

    def serve(self) -> None:
        choices = itertools.cycle(np.random.default_rng(0).integers(self.actions, size=10_007).tolist())
        for line in sys.stdin:
            count, start, end = 0, self.clock(), time.perf_counter() + float(line)
            while time.perf_counter() < end:
                self.step(next(choices))
                count += self.batch
            print(count, self.clock() - start, flush=True)


def env_probe(env: Any) -> Probe:
    env.reset(seed=0)
    return Probe(lambda action: any(env.step(action)[2:4]) and env.reset(), env.action_space.n)


def ours(game: str) -> Probe:
    import envs

    return env_probe(envs.make_atari(game, "green") if game else envs.make_carracing())


def ours_fast(game: str) -> Probe:
    import envs

    return env_probe(envs.make_atari(game, "green", size=40, frame_stack=2, crop=True))


def box2d(game: str) -> Probe:
    """Only the time inside Box2D's own step counts."""
    import Box2D

    inside, solve = [0.0], Box2D.b2World.Step

    def timed(*arguments: Any) -> None:
        start = time.perf_counter()
        solve(*arguments)
        inside[0] += time.perf_counter() - start

    Box2D.b2World.Step = timed
    return replace(ours(game), clock=lambda: inside[0])


def emulator(game: str) -> Probe:
    ale = gym.make(game).unwrapped.ale  # type: ignore[attr-defined]
    buttons = ale.getMinimalActionSet()

    def step(action: int) -> None:
        for _ in range(4):
            ale.act(buttons[action])
        if ale.game_over():
            ale.reset_game()

    return Probe(step, len(buttons))


def stock_atari(game: str, size: int, stack: int) -> Any:
    env = gym.wrappers.AtariPreprocessing(gym.make(game), screen_size=size, grayscale_obs=False)
    return gym.wrappers.FrameStackObservation(env, stack)


def gymnasium(game: str) -> Probe:
    return env_probe(stock_atari(game, 84, 4) if game else gym.make("CarRacing-v3", continuous=False))


def ale_vector(game: str) -> Probe:
    env = ale_py.AtariVectorEnv(game.removesuffix("NoFrameskip-v4").lower(), 16, num_threads=1, grayscale=False)
    env.reset(seed=0)
    return Probe(lambda action: env.step(np.full(16, action)), env.single_action_space.n, 16)  # type: ignore[attr-defined]


def envpool(game: str) -> Probe:
    import envpool

    env = envpool.make_gymnasium("CarRacing-v3", num_envs=1, num_threads=1)
    env.reset()
    controls = np.array([[0, 0, 0], [-0.6, 0, 0], [0.6, 0, 0], [0, 0.2, 0], [0, 0, 0.8]], np.float32)[:, None]
    return Probe(lambda action: env.step(controls[action]), 5)


def reinfors(game: str) -> Probe:
    import reinfors

    env = reinfors.Env(reinfors.games.CarRacing(), seed=0)
    env.reset()

    def step(action: int) -> None:
        env.step({0: action})
        env.observe(0)
        if env.done() or env.ticks >= 1000:
            env.reset()

    return Probe(step, 5)


def sb3(game: str) -> Probe:
    """Stable-Baselines3 on stock Gymnasium, with the `small` network, the `fast` preset's PPO settings, and Adam."""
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
    games = DummyVecEnv([make_env] * (16 if game else 32))
    steps = 1024 // games.num_envs
    model = PPO("CnnPolicy", games, 1e-3, n_steps=steps, batch_size=256, n_epochs=2, policy_kwargs=policy, device="cpu")
    model.learn(0)  # resets the environments
    return Probe(lambda _: model.learn(1024, reset_num_timesteps=False), 1, 1024)


if __name__ == "__main__":
    cv2.setNumThreads(1)
    name, game = [*sys.argv[1:], ""][:2]
    with contextlib.redirect_stdout(sys.stderr):  # some peers print a banner
        probe = globals()[name](game)
    probe.serve()
