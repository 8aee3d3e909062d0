"""Recordings: who drives how, and the views that are drawn on the way."""

import cv2
import numpy as np
import pytest

import envs
from envs.anchors.driving import CLUMSINESS

PONG = envs.Setup("Pong", "plain", size=40, frame_skip=4, frame_stack=2, crop=True, sticky_actions=0.25)


def idle(observations):
    return np.tile([1.0, 0, 0, 0, 0, 0], (len(observations), 1))


@pytest.mark.slow
def test_one_emulator_draws_every_view_as_an_env_of_its_own_would(monkeypatch):
    cv2.imwrite("picture.png", np.random.default_rng(0).integers(256, size=(21, 16, 3), dtype=np.uint8))
    views = [
        PONG.under("green"),
        PONG.under("noise"),
        PONG.under("picture.png"),
        PONG.under("red+inverted", size=32, frame_stack=3),
        PONG.under(size=84, crop=False, max_pool=True, grey=True),
    ]
    monkeypatch.setattr("envs.anchors.driving.CLUMSINESS", (0.0, 0.0))
    recording = envs.record([envs.Driver(PONG, "random")], 60, steps=60, views=views)
    monkeypatch.setattr("envs.anchors.recordings.replay", None)  # so that nothing is played twice
    for view in views:
        frames = recording.frames(view)
        take = recording.takes[1]
        with view.make() as env:
            env.reset(seed=take.seed)
            seen = np.array([env.step(action)[0] for action in take.actions])
        assert np.array_equal(frames[recording.episode == 1], seen[recording.step[recording.episode == 1]])


@pytest.mark.slow
def test_a_recording_does_not_depend_on_the_number_of_workers(monkeypatch):
    monkeypatch.setattr("envs.playing.homes.FRAMES_FOR_A_WORKER", 1)
    monkeypatch.setattr("envs.anchors.recordings.replay", None)  # a worker draws every view too
    green = PONG.under("green")
    driver = envs.Driver(PONG, idle)
    alone, shared = (envs.record([driver], 40, steps=80, views=[green], num_workers=count) for count in (1, 2))
    np.testing.assert_equal(alone.arrays(), shared.arrays())
    assert np.array_equal(alone.frames(green), shared.frames(green))


@pytest.mark.slow
def test_each_lane_has_its_own_share_of_random_actions_unless_one_is_given():
    driver = envs.Driver(PONG, idle, sampled=False)

    def shares(**options):
        recording = envs.record([driver], 10, steps=400 * len(CLUMSINESS), **options)
        lanes = recording.arrays()["actions"].reshape(len(CLUMSINESS), -1)
        return (lanes != 0).mean(1) * 6 / 5  # a sixth of the random actions are idle too

    assert shares() == pytest.approx(CLUMSINESS, abs=0.06)
    assert shares(random_actions=0.5) == pytest.approx(0.5, abs=0.1)


@pytest.mark.slow
def test_a_moment_that_repeats_is_an_anchor_only_when_the_others_have_run_out():
    driver = envs.Driver(PONG.under(sticky_actions=0.0), idle, sampled=False)
    recording = envs.record([driver], 1200, steps=1200, random_actions=0)
    frames = [frame.tobytes() for frame in recording.frames(driver.setup)]
    distinct = len(set(frames))
    assert distinct < 600  # an idle player loses each point in the same way
    assert len(set(frames[:distinct])) == distinct

    fewer = envs.record([driver], 30, steps=1200, random_actions=0).frames(driver.setup)
    assert len({frame.tobytes() for frame in fewer}) == 30
