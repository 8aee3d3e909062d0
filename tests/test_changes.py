"""Changes of the whole picture, and grey observations."""

import io
from types import SimpleNamespace

import cv2
import gymnasium as gym
import numpy as np
import pytest
from PIL import Image

import envs
from envs.changes import CHANGES, Changed, Greyed, Viewer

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
        Changed(plain, "sepia")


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


# ---- Changes that come before the frame is shrunk ----


def through(visual, picture, seed=0):
    viewer = Viewer(envs.Setup("Pong", visual).change, lambda whole: whole, 1)
    viewer.start(SimpleNamespace(get_wrapper_attr=lambda name: lambda: [picture]), seed)
    return viewer.observation[0]


@pytest.mark.parametrize(
    ("visual", "place"),
    [
        ("zoomed:0.5", (50, 115)),
        ("shifted:0.1", (40, 110)),
        ("tilted:90", (80, 100)),  # clockwise
        ("mirrored", (50, 70)),
        ("mirrored+tilted:90", (20, 100)),
        ("tilted:90+mirrored", (80, 100)),
    ],
)
def test_a_camera_moves_a_dot_to_the_place_worked_out_by_hand(visual, place):
    picture = np.zeros((101, 201, 3), np.uint8)
    picture[49:52, 129:132] = 255
    weights = through(visual, picture)[..., 0]
    assert [np.average(axis, weights=weights) for axis in np.indices(weights.shape)] == pytest.approx(place, abs=0.2)


def test_strengths_mean_what_the_manual_says():
    grey = np.full((200, 200, 3), 100, np.uint8)
    assert through("noisy:12", grey).std() == pytest.approx(12, rel=0.02)
    assert np.unique(through("overlaid:0.2", grey)[50, :20], axis=0).tolist() == [[100] * 3, [131] * 3]
    line = np.zeros_like(grey)
    line[:, 100] = 255
    assert np.cov(range(200), aweights=through("blurred:3", line)[0, :, 0], ddof=0) == pytest.approx(9, rel=0.1)
    line[::3, :, 0] = 200
    file = io.BytesIO()
    Image.fromarray(line).save(file, "JPEG", quality=25)
    assert np.abs(through("compressed:25", line) - np.array(Image.open(file), int)).mean() < 0.5


@pytest.mark.parametrize(
    ("env_id", "look", "settings", "error"),
    [
        ("Breakout", "plain", dict(size=40, frame_skip=4, crop=True), 0),  # which loses lives
        ("Pong", "noise", dict(size=40, frame_skip=4, max_pool=True, crop=True), 0),
        ("CarRacing", "red", dict(size=48, frame_skip=4), 2),
        ("examples.catch:Catch-v0", "theme=night", dict(size=48), 0.2),
    ],
)
def test_a_camera_that_has_not_moved_shows_the_same_moments(env_id, look, settings, error):
    envs.import_named(env_id)
    plain, viewed = (envs.Setup(env_id, one, frame_stack=2, **settings).make() for one in (look, f"{look}+zoomed:1"))
    pairs = [(plain.reset(seed=3)[0], viewed.reset(seed=3)[0])]
    pairs += [(plain.step(2)[0], viewed.step(2)[0]) for _ in range(60)]
    ours, theirs = np.array(pairs, int).swapaxes(0, 1)
    assert np.abs(ours - theirs).mean() <= error


def test_noise_repeats_under_a_seed_and_a_recording_draws_what_a_replay_does():
    plain = envs.Setup("Pong", "noise", size=40, frame_skip=4, frame_stack=2, crop=True)
    view = plain.under("noise+tilted+noisy+dimmed", size=32)
    recording = envs.record([envs.Driver(plain, "random")], 20, steps=24, views=[plain, view])
    assert all(view.view_key in drawn for take in recording.takes for drawn in take.drawn.values())
    replayed = envs.Recording.from_arrays(recording.arrays())
    for one in (plain, view):
        assert np.array_equal(recording.frames(one), replayed.frames(one))
    grey = np.full((8, 8, 3), 100, np.uint8)
    assert not np.array_equal(through("noisy", grey, seed=1), through("noisy", grey, seed=2))


def test_a_chain_has_one_spelling():
    assert envs.Setup("CarRacing", "Green + Tilted: 8.0+NOISY:1e1+dimmed").visual == "tilted+noisy:10+dimmed"
    assert envs.Setup("Pendulum-v1", "g=5+tilted:-4").visual == "g=5+tilted:-4"


@pytest.mark.parametrize(
    ("visual", "cause"),
    [
        ("tilted:200", "-180 to 180 degrees"),
        ("zoomed:nan", "0.25 to 4"),
        ("shifted:5%", "as in shifted:0.06"),
        ("mirrored:2", "no strength"),
        ("dimmed:0.5", "no strength"),
        ("tilted+red", "place it as in LOOK.tilted"),
        ("red+blured", "blurred"),
        ("tilted=5", "tilted:5"),
    ],
)
def test_a_wrong_change_is_refused_with_the_fix(visual, cause):
    with pytest.raises(envs.Refusal, match=cause):
        envs.Setup("CarRacing", visual)
