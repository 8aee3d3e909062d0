"""The numbers beside a picture, and pads of buttons: from an env to a trained, stitched and exported agent."""

import itertools
import json
import shutil
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch
from conftest import BRIEF, TINY, call, edited, refusal, rows, weights
from gymnasium import spaces
from PIL import Image
from signal_game import PICTURE, Signal

import collect_anchors
import envs
import ppo_gym
import stitch_eval
from envs import Refusal
from envs.gym_state import choose_parts
from stitch_eval import load_agent, stitch
from tools import export_agent

SIGNAL = ("--env-id", "Signal-v0", *TINY, "--frame-skip", 1, "--size", 32, "--frame-stack", 1)
BRIEFLY = {"kernel_features": 64, "local_steps": 200}


@pytest.fixture(scope="module", autouse=True)
def registered():
    gym.register("Signal-v0", Signal)
    yield
    del gym.registry["Signal-v0"]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """`day` has learned the game. `night` has barely begun, sees the rear camera, and takes no state."""
    folder = tmp_path_factory.mktemp("signal")
    longer = ("--num-envs", 4, "--num-steps", 32, "--total-timesteps", 2560)
    call(ppo_gym, *SIGNAL, *longer, "--run-dir", folder / "day")
    call(ppo_gym, *SIGNAL, "--visual", "sky=200", "--observe", "rear", "--seed", 2, "--run-dir", folder / "night")
    return folder


class Shows(gym.Env):
    def __init__(self, space, shown, actions, renders):
        self.observation_space, self.shown, self.action_space = space, shown, actions
        self.render_mode = "rgb_array" if renders else None
        self.taken = []

    def reset(self, *, seed=None, options=None):
        return self.shown, {}

    def step(self, action):
        self.taken.append(action)
        return self.shown, 0, False, False, {}

    def render(self):
        return np.full((32, 32, 3), 9, np.uint8)


@pytest.fixture
def shows(monkeypatch):
    """An env in this process that always shows the same, as an agent that observes these words has it."""

    def make(space, shown=None, words=None, actions=None, renders=False):
        shown = space.sample() if shown is None else shown
        actions = actions or spaces.Discrete(2)
        spec = gym.envs.registration.EnvSpec("Shows-v0", lambda: Shows(space, shown, actions, renders))
        monkeypatch.setitem(gym.registry, "Shows-v0", spec)
        setup = envs.Setup("Shows-v0", "plain", size=32, frame_stack=1)
        return setup.under(**choose_parts(words, setup.make()).settings).make()

    return make


RICH = spaces.Dict(
    arm=spaces.Dict(joints=spaces.Box(-1, 1, (2, 2)), grip=spaces.MultiBinary(2)),
    depth=spaces.Box(0, np.inf, (16, 16)),
    gear=spaces.Discrete(3, start=-1),
    image=PICTURE,
    keys=spaces.MultiDiscrete([2, 3], start=[1, 0]),
    sound=spaces.Box(-1, 1, (5000,)),
    words=spaces.Text(9),
)


def test_by_default_the_state_is_every_number_beside_the_picture_and_the_rest_is_named(shows):
    shown = RICH.sample()
    env = shows(RICH, shown)
    observation, _ = env.reset()
    numbers = spaces.Dict([(key, RICH[key]) for key in ("arm", "gear", "keys")])
    assert observation["state"] == pytest.approx(spaces.flatten(numbers, shown))
    assert np.array_equal(observation["frames"][0], shown["image"])
    assert env.observation_space.contains(observation)
    line = env.reader.description(env.counts)
    assert line.endswith("its state, and nothing of observation['depth'], observation['sound'], observation['words']")


def test_a_tuple_gives_its_numbers_too(shows):
    space = spaces.Tuple([spaces.Discrete(3), PICTURE, spaces.Box(0, 1, ())])
    assert shows(space, (2, PICTURE.sample(), 7.5)).reset()[0]["state"].tolist() == [0, 0, 1, 7.5]


@pytest.mark.parametrize(
    "words",
    [
        ["image", "arm.grip", "gear"],
        ["Gear", "ARM.grip"],
        ["gear,", "arm.grip,image"],
        ["['image', 'gear', 'arm.grip']"],
        ["observation['gear'],", "observation[arm][grip]"],
    ],
)
def test_keys_are_read_as_people_and_sweeps_write_them(shows, words):
    assert list(shows(RICH, words=words).counts.items()) == [("arm.grip", 2), ("gear", 3)]


def test_the_flag_may_be_repeated_and_a_sweep_may_leave_it_unset():
    assert ppo_gym.parse_flags(["--observe", "a", "--seed", "2", "--observe=b"], {}).observe == ["a", "b"]
    assert ppo_gym.parse_flags(["--observe=None"], {}).observe is None


def test_the_picture_alone_is_a_plain_array(shows):
    assert shows(RICH, words=["image"]).reset()[0].shape == (1, 32, 32, 3)


def test_what_is_rendered_gets_no_state_unless_it_is_named(shows):
    speed = spaces.Box(-9, 9, (2,))
    assert shows(speed, renders=True).reset()[0].shape == (1, 32, 32, 3)
    assert shows(spaces.Dict(speed=speed), renders=True).reset()[0].shape == (1, 32, 32, 3)
    assert shows(speed, [3, 4], ["observation"], renders=True).reset()[0]["state"].tolist() == [3, 4]
    observation, _ = shows(RICH, words=["render", "arm"], renders=True).reset()
    assert (observation["frames"] == 9).all() and len(observation["state"]) == 6


@pytest.mark.parametrize(
    ("words", "changed", "cause"),
    [
        (["gaer"], {}, "no 'gaer' to observe: choose among arm.joints, arm.grip, depth, gear"),
        (["words"], {}, "neither a picture"),
        (["sound"], {}, "nor 1 to 2,048 numbers"),
        (["image", "render"], {}, "sees one picture"),
        (["gear"], {"gear": -2}, "gave -2 as observation.'gear'., whose space is Discrete"),
        (["keys"], {"keys": [1]}, "gave .1. as"),
        (["arm"], {"arm": {"grip": [0, 1], "joints": [0, 0, 0, np.nan]}}, "nan.* give finite numbers"),
        (["arm"], {"arm": {"grip": [0, 1]}}, "gave None as observation.'arm'..'joints'."),
    ],
)
def test_what_cannot_be_state_is_refused(shows, words, changed, cause):
    with pytest.raises(envs.Refusal, match=cause):
        shows(RICH, RICH.sample() | changed, words).reset()


def test_an_env_that_has_lost_a_part_is_refused():
    with pytest.raises(envs.Refusal, match="takes 3 numbers as goal, and Signal-v0 has 2"):
        envs.Setup("Signal-v0", "plain", state={"goal": 3}).make()
    with pytest.raises(envs.Refusal, match="no picture 'side'"):
        envs.Setup("Signal-v0", "plain", camera="side").make()


@pytest.mark.parametrize(
    ("space", "positions"),
    [
        (spaces.MultiBinary(12), [range(2)] * 12),
        (spaces.MultiBinary([2, 2]), [range(2)] * 4),
        (spaces.MultiDiscrete([3, 2], np.int32, start=[-1, 4]), [range(-1, 2), range(4, 6)]),
    ],
)
def test_a_pad_offers_each_combination_once_in_the_envs_own_type(shows, space, positions):
    env = shows(PICTURE, actions=space)
    env.reset()
    for action in range(env.action_space.n):
        env.unwrapped.step(env.env.action(action))
    taken = env.unwrapped.taken
    assert [tuple(action.ravel()) for action in taken] == list(itertools.product(*positions))
    assert space.contains(taken[-1]) and taken[-1].dtype == space.dtype
    with pytest.raises(Refusal, match="a combination's number"):
        env.step(taken[-1])


def test_a_pads_policy_is_a_choice_for_each_button():
    actor = ppo_gym.make_actor(ppo_gym.Args(pad=[2, 3]), hidden=4, num_outputs=6)
    hidden = 100 * torch.randn(4)
    first, second = (logits.softmax(0) for logits in actor[0](hidden).split([2, 3]))
    torch.testing.assert_close(actor(hidden).softmax(0), torch.outer(first, second).flatten())


def test_the_scaler_has_the_mean_and_variance_of_all_that_it_has_met():
    rng = np.random.default_rng(0)
    batches = [rng.normal([shift, 1000, 7], [1, 0.1, 0], (count, 3)) for shift, count in ((0, 50), (9, 3), (-4, 200))]
    scaler = ppo_gym.Scaler(3)
    for batch in batches:
        scaler.meet(torch.tensor(batch, dtype=torch.float32))
    every = np.concatenate(batches)
    assert scaler.mean.numpy() == pytest.approx(every.mean(0), rel=1e-5)
    assert scaler.variance.numpy() == pytest.approx(every.var(0), rel=1e-3)
    assert scaler(torch.tensor([[-1e9, 1000.2, 7]]))[0].tolist() == pytest.approx([-5, 2, 0], abs=0.2)


def test_a_time_limit_is_followed_by_the_value_of_the_last_state():
    args = ppo_gym.Args("Signal-v0", task="length=9, max_episode_steps=2", state={"goal": 2, "gauge": 1})
    agent = ppo_gym.make_agent(args, 4)
    agent.controller.state_layers[0].meet(torch.tensor([[0, 1, 100], [1, 0, 100.02]]))
    torch.nn.init.normal_(agent.controller.critic.weight)
    setup = ppo_gym.make_setup(args)
    with envs.VectorEnv(setup.make, range(8), setup.shape, 1, state_size=3) as games, setup.make() as alone:
        played = ppo_gym.rollout(agent, games, torch.empty(3, 8, *setup.shape, dtype=torch.uint8), continuous=False)
        for seed in range(8):
            alone.reset(seed=seed)
            seen = envs.batched(alone.step(0)[0] for _ in range(2))
            _, expected = agent(*map(torch.from_numpy, seen))
            assert played.next_values[:2, seed].tolist() == pytest.approx(expected.tolist(), abs=1e-3)


def played(agent, count):
    env = agent.make_env()
    return [env.reset(seed=seed)[0] for seed in range(count)]


@pytest.mark.slow
def test_an_agent_learns_what_takes_both_its_picture_and_its_state(trained):
    day = load_agent(trained / "day")
    env = day.make_env()
    assert np.mean([env.step(day.act(env.reset(seed=seed)[0]))[1] for seed in range(60)]) > 0.95
    assert weights(trained / "day")["controller.state_layers.0.mean"].tolist() == pytest.approx(
        [0.5, 0.5, 100.01], abs=0.03
    )
    with pytest.raises(envs.Refusal, match="takes a state beside its frames"):
        day.act(env.reset()[0]["frames"])
    with pytest.raises(envs.Refusal, match="give frames and state"):
        day.act(Signal().reset()[0])


@pytest.mark.slow
@pytest.mark.parametrize("method", ["tuned", "local"])
def test_a_stitch_takes_the_encoders_camera_and_keeps_the_controllers_state(trained, method):
    day, night = load_agent(trained / "day"), load_agent(trained / "night")
    joined = stitch(night, day, (played(night, 100), played(day, 100)), method, **BRIEFLY)
    assert joined.joint.agreement > 0.9 > 0.5 > joined.joint.chance
    again = load_agent(joined.save("joined"))
    env = again.make_env()
    assert np.array_equal(env.reset(seed=3)[0]["frames"][0], Signal(sky=200).reset(seed=3)[0]["rear"])
    assert np.mean([env.step(again.act(env.reset(seed=seed)[0]))[1] for seed in range(100, 160)]) > 0.9


@pytest.mark.slow
def test_anchors_hold_the_state_of_their_moments_and_a_replay_gives_any_other(trained):
    sizes = ("--num-anchors", 60, "--steps", 64, "--num-workers", 1)
    call(collect_anchors, "--drivers", trained / "day", "--encoders", trained / "night", *sizes, "--out", "a.npz")
    file = np.load("a.npz")
    expected = []
    for seed in file["seeds"][file["episode"]].tolist():
        env = Signal()
        env.reset(seed=seed)
        seen = env.step(np.int8([0, 0]))[0]
        expected.append([seen["goal"] == 5, seen["goal"] == 6, *seen["gauge"]])
    assert np.array_equal(file["state"], expected)
    other = envs.Setup("Signal-v0", "plain", state={"gauge": 1})
    assert np.array_equal(envs.Anchors.read("a.npz").states(other, 1), np.array(expected)[:, 2:])

    pair = ("--encoders", trained / "night", "--controllers", trained / "day", "--anchors", "a.npz")
    call(stitch_eval, *pair, "--methods", "ridge", "unpaired", *BRIEF, "--num-anchors", 60, "--episodes", 0)
    assert {row["method"] for row in rows("scores.csv")} == {"ridge", "unpaired"}
    assert float(rows("scores.csv")[0]["action_agreement"]) > 0.9


@pytest.mark.slow
def test_pictures_have_no_state_so_others_stand_in_and_the_script_says_so(trained, capsys, monkeypatch):
    monkeypatch.setattr(stitch_eval, "STAND_IN_STATES", 16)
    for name, sky, key in (("night", 200, "rear"), ("day", 20, "camera")):
        Path(name).mkdir()
        for seed in range(50):
            Image.fromarray(Signal(sky).reset(seed=seed)[0][key]).save(f"{name}/{seed}.png")
    pair = ("--encoders", trained / "night", "--controllers", trained / "day", "--pairs", "night", "day")
    call(stitch_eval, *pair, "--methods", "tuned", *BRIEF, "--baselines")
    assert capsys.readouterr().out.count("stand in for the true ones") == 1
    scores = [row["score"] for row in rows("scores.csv") if row["method"] != "naive"]
    assert scores == ["1.0"] * 6, "the untrained control too, which must see the encoder's camera"


@pytest.mark.slow
def test_an_export_takes_the_state_and_gives_the_envs_own_buttons(trained):
    day = load_agent(trained / "day")
    export_agent.export(day, "day.onnx")
    frames, states = envs.batched(played(day, 20))
    session = onnxruntime.InferenceSession("day.onnx")
    [actions] = session.run(["action"], {"observations": frames, "state": states})
    env = Signal()
    for seed, action in enumerate(actions):
        env.reset(seed=seed)
        assert env.step(action)[1] == 1
    assert json.loads(session.get_modelmeta().custom_metadata_map["setup"])["state"] == {"goal": 2, "gauge": 1}


@pytest.mark.slow
def test_a_start_brings_what_it_observes_and_a_frozen_controller_keeps_its_scale(trained):
    start = (*SIGNAL, "--init-from", trained / "day", "--freeze", "controller")
    assert "takes another state" in refusal(ppo_gym, *start, "--observe", "goal")
    call(ppo_gym, *start, "--run-dir", "frozen")
    before, after = weights(trained / "day"), weights("frozen")
    assert all(torch.equal(before[name], after[name]) for name in before if name.startswith("controller."))
    args = ppo_gym.parse_args([*map(str, SIGNAL), "--init-from", str(trained / "night")])
    assert (args.camera, args.state) == ("rear", {})


@pytest.mark.slow
def test_a_start_gets_a_new_actor_for_other_actions_of_the_same_number(trained):
    call(ppo_gym, *SIGNAL, "--init-from", trained / "day", "--task", "dial=True", "--run-dir", "dial")
    assert weights("dial")["controller.actor.weight"].abs().max() < 0.1


@pytest.mark.slow
def test_a_copy_with_a_relative_head_and_code_of_its_own_resumes_and_opens(monkeypatch):
    views = ("--env-id", "Signal-v0", "--size", 32, "--frame-stack", 1, "--observe", "rear", "goal")
    call(collect_anchors, *views, "--num-anchors", 8, "--steps", 8, "--out", "a.npz")
    script = edited("ppo_gym.py", {"self.state_layers(states)": "self.state_layers(states).tanh()"})
    head = ("--head", "relative", "--anchors", "a.npz", "--num-anchors", 8)
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(script, "CHECKPOINT_SECONDS", 0)
        patch.setattr(script, "evaluate", lambda *_: sys.exit(1))
        call(script, *SIGNAL, *views, *head, "--run-dir", "run")
    call(script, "--resume", "run")
    assert weights("run")["controller.state_layers.0.count"] == 32
    assert load_agent("run", script).setup.state == {"goal": 2}


@pytest.mark.slow
def test_only_files_that_need_it_have_the_new_format_and_an_older_agent_takes_no_state(trained):
    assert torch.load(trained / "day/agent.pt")["format_version"] == 2
    shutil.copytree(trained / "night", "old")
    file = torch.load("old/agent.pt")
    del file["setup"]["camera"]  # which leaves it as earlier releases stored an agent of this env
    torch.save(file, "old/agent.pt")
    old = load_agent("old")
    assert old.make_env().reset(seed=0)[0].shape == (1, 32, 32, 3)
    saved = torch.load(old.save("again"))
    assert saved["format_version"] == 1
    assert not {"camera", "state"} & {*saved["setup"], *saved["probe"]}


@pytest.mark.slow
def test_an_agent_plays_another_task_only_if_it_has_the_same_actions(trained):
    day = load_agent(trained / "day")
    assert day.under(task="length=2").setup.task == "length=2"
    with pytest.raises(envs.Refusal, match="other actions"):
        day.under(task="dial=True")


@pytest.mark.slow
def test_encoding_passes_over_any_state(trained):
    day = load_agent(trained / "day")
    frames = day.setup.probe()["observations"]
    assert np.array_equal(day.encode({"frames": frames, "state": np.zeros((len(frames), 9))}), day.encode(frames))


@pytest.mark.slow
def test_the_untrained_control_starts_as_the_trainer_would_under_its_look(trained):
    control = stitch_eval.untrained(load_agent(trained / "day"), "sky=200").network.encoder
    day = load_agent(trained / "day").network.encoder
    assert (day.centre.tolist(), control.centre.tolist()) == ([20] * 3, [200] * 3)
    assert torch.equal(control.layers[-2].weight, ppo_gym.moments(25).weight)
    assert not torch.equal(control.layers[0].weight, day.layers[0].weight)
