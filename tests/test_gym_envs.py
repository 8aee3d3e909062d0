"""Any Gymnasium env as stacked frames: where its pixels come from, its actions, its keywords and its id."""

import sys
from pathlib import Path

import cv2
import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

from envs import Refusal, Setup, import_named
from envs.gym_envs import MAX_STEPS, make_gym
from envs.gym_ids import env_name
from envs.keywords import keywords_name, read_keywords

COLOUR = np.random.default_rng(0).integers(256, size=(32, 64, 3), dtype=np.uint8)
GREY = COLOUR[:, :, 0]
PICTURE = spaces.Box(0, 255, COLOUR.shape, np.uint8)
VECTOR = spaces.Box(-1, 1, (4,))


class Still(gym.Env):
    """Always shows the same, pays 1 for each step, and keeps the actions that it is given."""

    closed = 0

    def __init__(self, space=PICTURE, shown=COLOUR, actions=None, length=None):
        self.observation_space = space
        self.action_space = spaces.Discrete(2) if actions is None else actions
        self.shown = shown
        self.length = length
        self.taken = []

    def reset(self, *, seed=None, options=None):
        return self.shown, {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.taken.append(action)
        return self.shown, 1, len(self.taken) == self.length, False, {}

    def close(self):
        Still.closed += 1


@pytest.fixture(autouse=True)
def own_registry():
    before = dict(gym.registry)
    yield
    for name in [name for name in gym.registry if name not in before and "MiniGrid" not in name]:
        del gym.registry[name]
    for name in ("a_game", "a_palette"):
        sys.modules.pop(name, None)


def still(task="standard", frame_skip=1, **options):
    gym.register("Still-v0", lambda: Still(**options))
    return make_gym("Still-v0", task=task, size=32, frame_skip=frame_skip, frame_stack=2)


LAYOUTS = {
    "channels last": (PICTURE, COLOUR, COLOUR),
    "channels first": (spaces.Box(0, 255, (3, 32, 64), np.uint8), COLOUR.transpose(2, 0, 1), COLOUR),
    "with alpha": (spaces.Box(0, 255, (32, 64, 4), np.uint8), np.dstack([COLOUR, GREY | 255]), COLOUR),
    "grey": (spaces.Box(0, 255, (32, 64), np.uint8), GREY, np.dstack([GREY] * 3)),
    "grey floats first": (spaces.Box(0, 1, (1, 32, 64)), GREY[None] / 255, np.dstack([GREY] * 3)),
    "floats around 0": (spaces.Box(-1, 1, COLOUR.shape), COLOUR / 127.5 - 1, COLOUR),
    "bits": (spaces.Box(0, 1, (32, 64), np.uint8), GREY // 128, np.dstack([GREY // 128 * 255] * 3)),
    "in a dict": (
        spaces.Dict(map=spaces.Box(0, 1, (20, 20)), speed=VECTOR, eyes=spaces.Dict(left=PICTURE)),
        {"map": np.zeros((20, 20)), "speed": np.zeros(4), "eyes": {"left": COLOUR}},
        COLOUR,
    ),
}


@pytest.mark.parametrize(("space", "shown", "expected"), LAYOUTS.values(), ids=LAYOUTS)
def test_every_layout_of_a_picture_gives_the_same_frames(space, shown, expected):
    env = still(space=space, shown=shown)
    observation, _ = env.reset(seed=0)
    halved = expected.reshape(32, 32, 2, 3).mean(2)
    assert env.observation_space.contains(observation)
    assert np.abs(observation - halved).max() <= 0.5
    assert env.render().shape == (240, 480, 3)


def test_a_tiny_picture_is_enlarged_if_the_env_renders_nothing_better():
    observation, _ = still(space=spaces.Box(0, 1, (8, 8)), shown=np.eye(8)).reset()
    assert np.array_equal(observation[-1, :, :, 0], np.kron(np.eye(8), np.full((4, 4), 255)))


@pytest.mark.parametrize(("env_id", "action"), [("minigrid:MiniGrid-LavaGapS7-v0", 1), ("Pendulum-v1", [0.5])])
def test_an_env_that_observes_symbols_or_numbers_is_seen_as_it_renders(env_id, action):
    with gym.make(env_id, render_mode="rgb_array") as theirs, make_gym(env_id, frame_skip=2) as ours:
        theirs.reset(seed=3)
        first = ours.reset(seed=3)[0][-1]
        their_action = action if action == 1 else np.float32([1.0])  # Pendulum's torque spans -2..2
        rewards = [theirs.step(their_action)[1] for _ in range(2)]
        (older, newest), reward, *_ = ours.step(action)
        expected = cv2.resize(theirs.render(), (48, 48), interpolation=cv2.INTER_AREA)
        assert np.abs(newest.astype(int) - expected).mean() < 1
        assert np.array_equal(older, first) and not np.array_equal(older, newest)
        assert reward == pytest.approx(sum(rewards))
        assert ours.metadata["render_fps"] == theirs.metadata["render_fps"] / 2


def test_discrete_actions_start_at_0():
    env = still(actions=spaces.Discrete(3, start=-1))
    env.reset()
    for action in range(env.action_space.n):
        env.step(action)
    assert env.unwrapped.taken == [-1, 0, 1]


def test_continuous_actions_are_flat_scaled_where_bounded_and_clipped():
    low, high = np.array([[0, -np.inf], [2, -4]]), np.array([[10, np.inf], [np.inf, 4]])
    env = still(actions=spaces.Box(low, high, dtype=np.float64))
    env.reset()
    env.step(np.float32([0.5, -70, 1, 3]))
    assert env.unwrapped.taken[0].tolist() == [[7.5, -70], [2, 4]]
    assert env.action_space == spaces.Box(np.float32([-1, -np.inf, 2, -1]), np.float32([1, np.inf, np.inf, 1]))


def test_a_huge_bound_stands_for_none():
    env = still(actions=spaces.Box(-1e10, 1e10, (1,)))
    env.reset()
    env.step(np.float32([0.125]))
    assert env.unwrapped.taken[0].tolist() == [0.125]


def test_a_skip_stops_at_the_end_of_an_episode():
    env = still(length=5, frame_skip=3)
    env.reset()
    assert [env.step(0)[1:4] for _ in range(2)] == [(3, False, False), (2, True, False)]


@pytest.mark.parametrize(("task", "limit"), [("standard", MAX_STEPS), ("max_episode_steps=1e2", 100)])
def test_an_endless_env_is_cut(task, limit):
    env = still(task, frame_skip=50)
    env.reset()
    cuts = [env.step(0)[3] for _ in range(limit // 50)]
    assert cuts.index(True) == len(cuts) - 1


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"space": VECTOR}, "has no pixels"),
        ({"space": spaces.Box(-np.inf, np.inf, (32, 32, 3))}, "finite bounds"),
        ({"actions": spaces.Dict(turn=spaces.Discrete(3))}, "takes Dict actions"),
        ({"actions": spaces.MultiBinary(13)}, "the 13 buttons .* a pad of 12"),
        ({"actions": spaces.MultiDiscrete([17] * 3)}, "over 4,096 combinations"),
        ({"actions": spaces.MultiBinary(100)}, "over 4,096 combinations"),
        ({"actions": spaces.Box(0, 5, (2,), np.int64)}, "a Box of floats"),
    ],
)
def test_an_env_that_cannot_be_played_is_refused_and_closed(options, cause):
    before = Still.closed
    with pytest.raises(Refusal, match=cause):
        still(**options)
    assert Still.closed == before + 1


@pytest.mark.parametrize(
    ("typed", "name", "keywords"),
    [
        (" Plain", "plain", {}),
        ("theme='night', speed = 2", "speed=2+theme=night", {"speed": 2, "theme": "night"}),
        ("sky=(0,0, 90) fog=false", "fog=False+sky=(0, 0, 90)", {"sky": (0, 0, 90), "fog": False}),
        ("g=1e+20+level='3'", "g=1e+20+level='3'", {"g": 1e20, "level": "3"}),
        ('title="a, b=c"', "title='a, b=c'", {"title": "a, b=c"}),
        ("sky=#00ff00,skin=art/a.png", "skin=art/a.png+sky=#00ff00", {"sky": "#00ff00", "skin": "art/a.png"}),
    ],
)
def test_keywords_have_one_spelling(typed, name, keywords):
    assert keywords_name(typed, "plain") == keywords_name(name, "plain") == name
    assert read_keywords(name, "plain") == keywords


@pytest.mark.parametrize(
    ("visual", "task", "cause"),
    [
        ("night", "standard", "not KEY=VALUE"),
        ("g=1 g=2", "standard", "gives g twice"),
        ("g=1", "g=2", "both the visual and the task"),
        ("g=night+invertd", "standard", "cannot read"),
        ("g=open('made','w')", "standard", "cannot read"),
        ("gravity=3", "standard", "takes no keyword 'gravity'"),
        ("render_mode=human", "standard", "cannot set render_mode"),
        ("plain", "max_episode_steps=0", "a number from 1"),
        ("g=" + "1" * 1000, "standard", "the limit"),
    ],
    ids=lambda text: text[:20],
)
def test_bad_keywords_are_refused(visual, task, cause):
    with pytest.raises(Refusal, match=cause):
        make_gym("Pendulum-v1", visual, task)
    assert not Path("made").exists()


def write_game():
    Path("a_palette.py").write_text("SKY = 1\n")
    Path("a_game.py").write_text(
        "import gymnasium as gym\nfrom a_palette import SKY\n"
        "gym.register('Mine-v2', 'gymnasium.envs.classic_control:PendulumEnv')\n"
    )


def test_ids_have_one_spelling_and_a_typo_gets_near_matches():
    assert env_name(" pendulum ") == "Pendulum-v1"
    assert env_name("./games/mine.py:Mine-v2") == "games.mine:Mine-v2"
    with pytest.raises(Refusal, match="nearest: Pendulum-v1"):
        env_name("Pendulm-v1")
    with pytest.raises(Refusal, match="no module 'a_game'"):
        import_named("a_game:Mine-v2")
    write_game()
    import_named("a_game:mine")
    assert env_name("a_game:mine") == "a_game:Mine-v2"
    with pytest.raises(Refusal, match="nearest: Mine-v2"):
        make_gym("a_game:Mien-v2")


def test_only_import_named_runs_a_module():
    write_game()
    sys.path.append(str(Path.cwd()))
    with pytest.raises(Refusal, match="add --script a_game"):
        Setup("a_game:Mine-v2", "plain").make()
    assert "a_game" not in sys.modules
