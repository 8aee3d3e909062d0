"""Changes of the whole picture, and grey observations."""

import cv2
import gymnasium as gym
import numpy as np
import pytest

import envs
from envs.changes import CHANGES, Changed, Greyed

EXPECTED = {"dimmed": [120, 60, 6], "tinted": [216, 108, 7], "inverted": [55, 155, 245], "swapped": [10, 200, 100]}


@pytest.mark.parametrize("name", CHANGES)
@pytest.mark.parametrize("shape", [(), (5,), (2, 4, 6, 6)])
def test_a_change_gives_the_colour_worked_out_by_hand(name, shape):
    picture = np.full((*shape, 3), (200, 100, 10), np.uint8)
    changed = CHANGES[name](picture)
    assert changed.dtype == np.uint8
    assert np.array_equal(changed, np.full(picture.shape, EXPECTED[name]))
    assert (picture == (200, 100, 10)).all()


def test_a_change_reaches_observations_and_video_and_survives_the_spec():
    plain = envs.make_carracing(size=32, frame_skip=4)
    changed = gym.make(Changed(envs.make_carracing(size=32, frame_skip=4), "Inverted").spec)
    assert np.array_equal(changed.reset(seed=1)[0], 255 - plain.reset(seed=1)[0])
    assert np.array_equal(changed.step(3)[0], 255 - plain.step(3)[0])
    assert np.array_equal(changed.render(), 255 - plain.render())
    assert changed.metadata["render_fps"] == 12.5
    with pytest.raises(envs.Refusal, match="use dimmed"):
        Changed(plain, "blurred")


def test_grey_is_the_luma_of_each_frame():
    colour = envs.make_carracing(size=32, frame_stack=2)
    grey = Greyed(envs.make_carracing(size=32, frame_stack=2))
    observation = grey.reset(seed=1)[0]
    assert observation.shape == grey.observation_space.shape == (2, 32, 32, 1)
    assert np.abs(observation[..., 0] - colour.reset(seed=1)[0] @ [0.299, 0.587, 0.114]).max() < 0.6


def test_grey_atari_is_pooled_then_greyed_then_shrunk():
    ours = envs.make_atari("Pong", max_pool=True, noop_max=0, grey=True)
    theirs = gym.make("PongNoFrameskip-v4")
    assert ours.reset(seed=0)[0].shape == ours.observation_space.shape == (4, 84, 84, 1)
    theirs.reset(seed=0)
    for action in [0] * 4 + [1] * 4:  # the serve
        theirs.step(action)
    for action in np.random.default_rng(0).integers(6, size=40):
        screens = [theirs.step(action)[0] for _ in range(4)]
        levels = cv2.cvtColor(np.maximum(*screens[2:]), cv2.COLOR_RGB2GRAY)
        expected = cv2.resize(levels, (84, 84), interpolation=cv2.INTER_AREA)
        assert np.array_equal(ours.step(action)[0][-1, ..., 0], expected)
