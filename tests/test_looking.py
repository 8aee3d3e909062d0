"""What an agent really sees of a user's env: the right picture, every frame of it, and never nothing."""

from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from conftest import BRIEF, TINY, call, refusal, write_game
from gymnasium import spaces
from PIL import Image

import collect_anchors
import envs
import ppo_gym
import stitch_eval
from envs.gym_envs import make_gym

pytestmark = pytest.mark.usefixtures("game")

CATCH = ("--env-id", "my_game:Catch-v0", *TINY, "--frame-skip", 1)
COLOURS = np.random.default_rng(0).integers(250, size=(4, 32, 32, 3), dtype=np.uint8)
GREYS = COLOURS[..., 0]


class Slides(gym.Env):
    """Shows what a function makes of the steps so far, and of the steps in this episode."""

    action_space = spaces.Discrete(2)

    def __init__(self, space, slide, length):
        self.observation_space, self.slide, self.length = space, slide, length
        self.total = 0

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return self.slide(self.total, 0), {}

    def step(self, action):
        self.total += 1
        self.steps += 1
        return self.slide(self.total, self.steps), 0, self.steps == self.length, False, {}


def box_for(shown):
    if isinstance(shown, dict):
        return spaces.Dict({key: box_for(part) for key, part in shown.items()})
    return spaces.Box(0, 255, shown.shape, np.uint8)


def slides(slide, space=None, length=None, frame_stack=1, pixels="auto"):
    gym.registry.pop("Dial-v0", None)
    gym.register("Dial-v0", lambda: Slides(space or box_for(slide(0, 0)), slide, length))
    return make_gym("Dial-v0", size=32, frame_stack=frame_stack, pixels=pixels)


def play(env, steps):
    env.reset()
    for _ in range(steps):
        if env.step(0)[2]:
            env.reset()


def as_colour(greys):
    return np.stack([greys] * 3, axis=-1)


OPAQUE = np.dstack([COLOURS[0], np.full((32, 32), 255, np.uint8)])
LAYOUTS = {
    "grey stack, last": (GREYS.transpose(1, 2, 0), "auto", as_colour(GREYS)),
    "grey stack, first": (GREYS, "auto", as_colour(GREYS)),
    "two greys": (GREYS[:2], "auto", as_colour(GREYS[:2])),
    "colour stack as channels": (COLOURS[:3].transpose(0, 3, 1, 2).reshape(9, 32, 32), "auto", COLOURS[:3]),
    "colour stack": (COLOURS, "auto", COLOURS),
    "colour stack, channels first": (COLOURS.transpose(0, 3, 1, 2), "auto", COLOURS),
    "opaque": (OPAQUE, "auto", COLOURS[:1]),
    "opaque, as frames": (OPAQUE, "frames", as_colour(OPAQUE.transpose(2, 0, 1))),
    "transparent, as RGBA": (np.dstack([COLOURS[0], GREYS[1]]), "rgba", COLOURS[:1]),
    "beside a depth map": ({"depth": np.ones((48, 48), np.uint8), "view": COLOURS[0]}, "auto", COLOURS[:1]),
    "beside a map": ({"automap": COLOURS[1], "screen": COLOURS[0]}, "auto", COLOURS[:1]),
}


@pytest.mark.parametrize(("shown", "pixels", "expected"), LAYOUTS.values(), ids=LAYOUTS)
def test_the_agent_sees_every_frame_of_the_right_picture(shown, pixels, expected):
    env = slides(lambda *_: shown, frame_stack=len(expected), pixels=pixels)
    assert np.array_equal(env.reset()[0], expected)
    assert np.array_equal(env.step(0)[0], expected)


@pytest.mark.parametrize(
    ("high", "top", "words"),
    [
        (255, 1, "from 0 to 1, where 0 is black and 255 white: give its Box the true bounds"),
        (1, 255, "outside its bounds, since observation runs from 0 to 255"),
        (np.finfo("f4").max, 255, "from 0 to 255, where 0 is black and 3.403e.38 white: give its Box"),
        (1, np.nan, "from nan to nan"),
    ],
)
def test_false_bounds_are_refused_with_the_range_that_was_seen(high, top, words):
    env = slides(lambda *_: np.eye(32) * top, spaces.Box(0, high, (32, 32)), length=20)
    with pytest.raises(envs.Refusal, match=words):
        play(env, 100)


@pytest.mark.parametrize("white", [1.0, 255.0])
def test_rendered_floats_are_read_on_either_scale(white, monkeypatch):
    monkeypatch.setattr(Slides, "metadata", {"render_modes": ["rgb_array"]})
    monkeypatch.setattr(Slides, "render", lambda self: COLOURS[1] * (white / 255))
    assert np.array_equal(slides(lambda *_: COLOURS[0], pixels="render").reset()[0], COLOURS[1:2])


def test_noise_may_go_a_little_beyond_the_bounds():
    env = slides(lambda *_: 1.2 * np.eye(32) - 0.1, spaces.Box(0, 1, (32, 32)))
    assert np.array_equal(env.reset()[0][0], as_colour(255 * np.eye(32)))


@pytest.mark.parametrize(("length", "by_step"), [(8, 380), (200, 600), (None, 1300)])
def test_frames_that_go_blank_for_good_are_refused_whenever_that_begins(length, by_step):
    env = slides(lambda total, _: COLOURS[0] * (total < 300), length=length)
    with pytest.raises(envs.Refusal, match="nothing but one colour"):
        play(env, by_step)


@pytest.mark.parametrize(
    "slide",
    [
        lambda total, _: COLOURS[0],
        lambda _, steps: COLOURS[0] * (steps > 500),
        lambda _, steps: COLOURS[0] * (steps < 100),
        lambda total, _: np.full((32, 32), total % 2 * 200, np.uint8),
    ],
    ids=["paused", "fades in", "fades out", "a lamp"],
)
def test_a_game_that_only_pauses_or_fades_plays_on(slide):
    env = slides(slide, length=600)
    play(env, 1300)
    assert env.unwrapped.total == 1300


@pytest.mark.slow
def test_a_blind_env_is_refused_by_every_script_before_anything_is_written():
    call(ppo_gym, *CATCH, "--run-dir", "sighted")
    write_game("return picture", "return 0 * picture")
    assert "nothing but one colour" in refusal(ppo_gym, *CATCH, "--run-dir", "blind")
    assert "nothing but one colour" in refusal(collect_anchors, "--drivers", "sighted")
    assert "nothing but one colour" in refusal(stitch_eval, "--controllers", "sighted", *BRIEF)
    with pytest.raises(envs.Refusal, match="nothing but one colour"):
        stitch_eval.load_agent("sighted").evaluate(1)
    assert sorted(path.name for path in Path().iterdir()) == ["my_game.py", "sighted"]


def test_a_reward_that_is_no_number_is_blamed_on_the_env():
    write_game("self.draw(), 0.0,", "self.draw(), np.nan,")
    assert "gave a reward of nan" in refusal(ppo_gym, *CATCH)


@pytest.mark.slow
def test_a_run_says_what_it_sees_keeps_a_sheet_and_takes_an_envs_own_stack(capsys):
    stacked = """
def stacked():
    env = gym.wrappers.FrameStackObservation(gym.wrappers.GrayscaleObservation(Catch()), 4)
    space = gym.spaces.Dict(eye=env.observation_space, goal=gym.spaces.Discrete(2))
    return gym.wrappers.TransformObservation(env, lambda frames: {"eye": frames, "goal": 0}, space)

gym.register("Catch-v0", stacked)
"""
    write_game('gym.register("Catch-v0", Catch)  # type: ignore[arg-type]', stacked)
    call(collect_anchors, "--env-id", "my_game:Catch-v0", "--num-anchors", 8, "--steps", 16, "--out", "a.npz")
    call(ppo_gym, *CATCH, "--head", "relative", "--anchors", "a.npz", "--num-anchors", 8, "--run-dir", "run")
    [line] = [line for line in capsys.readouterr().out.splitlines() if "sees" in line]
    assert "observation['eye'], 4 frames of 48 x 48 in grey (for RGBA, add --pixels rgba)" in line
    assert "with observation['goal'] as its state" in line
    assert stitch_eval.load_agent("run").setup.frame_stack == 4

    rows = np.split(np.asarray(Image.open("run/seen.png")), 4)
    blocks = [np.flatnonzero((row[22:-12, :119, 0] < 150).any(1))[0] for row in rows]
    assert np.diff(blocks).tolist() == [5, 5, 5], "the block falls by two of 48 pixels from each frame to the next"
