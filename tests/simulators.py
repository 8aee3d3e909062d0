"""Simulators that others wrote, from training to an export. `make test-simulators` installs them and runs this."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from conftest import ROOT, call, finish, rows, start, weights
from PIL import Image

import collect_anchors
import ppo_gym
import stitch_eval
from tools import export_agent

BRIEFLY = ("--num-envs", 2, "--num-steps", 16, "--total-timesteps", 128, "--eval-episodes", 2, "--device", "cpu")
# The id, the task, a second look, the frame skip, and the simulator's own picture of `observation`.
SIMULATORS = {
    "mujoco": ("InvertedPendulum-v5", "width=64, height=64", "camera_id=-1", 1, "env.render()"),
    "dm_control": (
        "examples.control_suite:Control-v0",
        "max_episode_steps=80",
        "colours=warm, shift=0.5",
        4,
        "env.render()",
    ),
    "highway": ("highway_env:highway-fast-v0", "max_episode_steps=8", "inverted", 1, "env.render()"),
    "vizdoom": (
        "vizdoom.gymnasium_wrapper:VizdoomBasic-v1",
        "frame_skip=4, depth_buffer_enabled=True, max_episode_steps=20",
        "render_hud=True",
        1,
        "observation['screen']",
    ),
}

# The first episode of an anchor set, played by Gymnasium alone.
REFERENCE = """
import cv2, gymnasium as gym, numpy as np
recorded = np.load("anchors.npz")
env = gym.make({env_id!r}, render_mode="rgb_array", {task})
env.reset(seed=int(recorded["seeds"][0]))
pictures = []
for action in recorded["actions"][: recorded["lengths"][0]]:
    if isinstance(env.action_space, gym.spaces.Box):
        action = action.clip(-1, 1) * env.action_space.high
    for _ in range({skip}):
        observation, *_ = env.step(action)
    pictures.append(cv2.resize({picture}, (48, 48), interpolation=cv2.INTER_AREA))
env.close()
np.save("reference.npy", pictures)
"""


def assert_not_blank(pictures):
    """All but a few, since ViZDoom ends an episode on black."""
    assert np.mean(np.ptp(np.asarray(pictures), axis=(-3, -2)).max(-1) > 40) > 0.8


@pytest.mark.parametrize(("env_id", "task", "look", "skip", "picture"), SIMULATORS.values(), ids=SIMULATORS)
def test_from_training_to_an_export(env_id, task, look, skip, picture):
    training = ("--env-id", env_id, "--task", task, "--frame-skip", skip, *BRIEFLY)
    call(ppo_gym, *training, "--eval-every", 32, "--capture-video", "--run-dir", "watched")
    call(ppo_gym, *training, "--eval-every", 0, "--run-dir", "quiet")
    call(ppo_gym, *training, "--visual", look, "--run-dir", "other")
    torch.testing.assert_close(weights("watched"), weights("quiet"), rtol=0, atol=0)
    assert_not_blank(np.split(np.asarray(Image.open("watched/seen.png"))[-120:], 8, axis=1))
    assert_not_blank(np.asarray(Image.open("watched/videos/128.gif").convert("RGB"))[-150:-10, 10:-10])

    sizes = ("--num-anchors", 100, "--steps", 120)
    call(collect_anchors, "--drivers", "watched", "--encoders", "other", *sizes, "--out", "anchors.npz")
    reference = REFERENCE.format(env_id=env_id, task=task, skip=skip, picture=picture)
    subprocess.run([sys.executable, "-c", reference], env=os.environ | {"PYTHONPATH": str(ROOT)}, check=True)
    anchors = np.load("anchors.npz")
    first = anchors["episode"] == 0
    expected = np.load("reference.npy")[anchors["step"][first]]
    assert np.abs(anchors["frames_0"][first, -1].astype(int) - expected).mean() < 2
    assert_not_blank(anchors["frames_1"])
    assert not np.array_equal(anchors["frames_0"], anchors["frames_1"])

    pair = ("--encoders", "other", "--controllers", "watched", "--anchors", "anchors.npz", "--methods", "ridge")
    call(stitch_eval, *pair, "--episodes", 2, "--baselines", "--video", "stitched.gif", "--save-agent", "stitched")
    assert len(rows("scores.csv")) == 4 * 2
    for panel in np.array_split(np.asarray(Image.open("stitched.gif").convert("RGB"))[-150:-10], 3, axis=1):
        assert_not_blank(panel[:, 10:-10])

    call(export_agent, "stitched", "--out", "stitched.onnx")
    inputs = {"observations": anchors["frames_1"]}
    if "vizdoom" in env_id:  # its game variables
        inputs["state"] = anchors["state"]
    [found] = onnxruntime.InferenceSession("stitched.onnx").run(["logits"], inputs)
    assert found == pytest.approx(stitch_eval.load_agent("stitched").network.policy(*inputs.values()), abs=1e-3)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux runs with no display")
def test_mujoco_with_no_display_runs_or_says_what_to_set():
    flags = ("--env-id", "InvertedPendulum-v5", "--task", "width=64, height=64", *BRIEFLY)
    bare = {name: value for name, value in os.environ.items() if name not in ("DISPLAY", "MUJOCO_GL")}
    finish(start("ppo_gym.py", *flags, env=bare))
    _, err = start("ppo_gym.py", *flags, "--run-dir", "never", env=bare | {"MUJOCO_GL": "glfw"}).communicate()
    assert "Traceback" not in err
    assert "MUJOCO_GL=egl" in err.splitlines()[-1]
    assert not Path("never").exists()
