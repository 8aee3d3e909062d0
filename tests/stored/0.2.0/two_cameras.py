import gymnasium as gym
import numpy as np

from examples.catch import Catch


def two_cameras():
    env = Catch(continuous=True)
    space = gym.spaces.Dict({"depth": gym.spaces.Box(0, 255, (48, 48), np.uint8), "rgb": env.observation_space})
    return gym.wrappers.TransformObservation(env, lambda rgb: {"rgb": rgb, "depth": rgb[::-1, :, 2]}, space)


gym.register("TwoCameras-v0", two_cameras)
