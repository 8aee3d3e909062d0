"""A user's own env, through ppo_gym.py and the other scripts."""

import re
import shlex
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from conftest import BRIEF, ROOT, TINY, call, edited, finish, forget_game, refusal, rows, start, weights, write_game
from scipy.stats import norm

import collect_anchors
import envs
import ppo_gym
import stitch_eval

QUICK = (*TINY, "--frame-skip", 1)
CATCH = ("--env-id", "my_game:Catch-v0", *QUICK)
CONTINUOUS = ("--env-id", "my_game:CatchContinuous-v0", *QUICK)
FEW = ("--num-anchors", 60, *BRIEF)


pytestmark = pytest.mark.usefixtures("game")


def mean_score(path="scores.csv", **where):
    chosen = [row for row in rows(path) if where.items() <= row.items()]
    assert chosen
    return np.mean([float(row["score"]) for row in chosen])


@pytest.mark.slow
def test_the_pages_commands_take_an_env_from_training_to_a_stitched_score():
    page = (ROOT / "docs/your_environment.md").read_text()
    copy, *commands = re.search(r"```sh\n(.*?)```", page, re.DOTALL)[1].replace("\\\n", "").splitlines()
    assert copy == "cp examples/catch.py my_game.py"
    for command in commands:
        _, script, *flags = shlex.split(command)
        finish(start(script, *flags, "--num-workers", 1))
    assert mean_score(method="end_to_end") >= 0.8
    assert mean_score(encoder="runs/night", default="1") >= 0.7
    assert mean_score(method="naive") < 0.5
    assert Path("stitched.gif").exists()


class Dial(gym.Env):
    """One step: turn a dial from 10 to 20 as far as the picture is bright. A miss costs thousands."""

    observation_space = gym.spaces.Box(0, 1, (32, 32))
    action_space = gym.spaces.Box(10, 20, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.picture = np.full((32, 32), self.np_random.choice([0.2, 0.8]), np.float32)
        return self.picture, {}

    def step(self, action):
        return self.picture, -1000 * abs(action[0] - 10 - 10 * self.picture[0, 0]), True, False, {}


@pytest.mark.slow
def test_continuous_actions_are_learned_whatever_the_size_of_the_rewards():
    gym.register("Dial-v0", Dial)
    flags = ("--size", 32, "--frame-stack", 1, "--total-timesteps", 6144, "--num-steps", 8, "--num-workers", 1)
    call(ppo_gym, "--env-id", "dial", *flags, "--run-dir", "run")
    agent = stitch_eval.load_agent("run")
    assert np.mean(agent.evaluate(episodes=10)) > -1000  # an agent that does not look gets -3000 at best
    actor = weights("run")
    assert not actor["controller.actor.weight"][1].any()
    assert actor["controller.actor.bias"][1] < np.log(0.45)


def test_continuous_actions_are_gaussian():
    outputs = torch.tensor([[0.5, -1.0, np.log(2), np.log(0.1)]], dtype=torch.float32).repeat(4000, 1)
    torch.manual_seed(0)
    actions = ppo_gym.sample(outputs, continuous=True)
    logprobs, entropy = ppo_gym.logprobs_and_entropy(outputs, actions)
    expected = norm([0.5, -1.0], [2, 0.1])
    assert actions.mean(0).tolist() == pytest.approx(expected.mean(), abs=0.1)
    assert actions.std(0).tolist() == pytest.approx(expected.std(), rel=0.05)
    assert logprobs.numpy() == pytest.approx(expected.logpdf(actions).sum(1), abs=1e-4)
    assert entropy.item() == pytest.approx(expected.entropy().sum(), abs=1e-4)


def test_the_largest_return_stops_at_the_end_of_an_episode():
    outcomes = np.zeros((3, 1), [("reward", "f4"), ("terminated", "?"), ("truncated", "?")])
    outcomes[:, 0] = [(-4, False, False), (-2, True, False), (-3, False, False)]
    values = torch.ones(3, 1)
    assert ppo_gym.largest_return(ppo_gym.Rollout(None, None, None, None, values, values, outcomes), gamma=0.5) == 5


def test_a_time_limit_is_followed_by_the_value_of_the_episodes_last_observation():
    args = ppo_gym.parse_args(["--env-id", "my_game:Catch-v0", "--task", "max_episode_steps=2"])
    agent = ppo_gym.make_agent(args, 3)
    torch.nn.init.normal_(agent.controller.critic.weight)
    setup = ppo_gym.make_setup(args)
    with envs.VectorEnv(ppo_gym.env_maker(args), [7], setup.shape, 1) as games, setup.make() as alone:
        played = ppo_gym.rollout(agent, games, torch.empty(3, 1, *setup.shape, dtype=torch.uint8), continuous=False)
        alone.reset(seed=7)
        seen = [alone.step(action)[0] for action in played.actions[:2, 0].tolist()]
    _, expected = agent(torch.from_numpy(np.array(seen)))
    assert played.next_values[:2, 0].tolist() == pytest.approx(expected.tolist(), abs=1e-3)


@pytest.mark.slow
def test_a_copied_trainer_may_register_the_env_itself_and_workers_change_nothing():
    script = edited("ppo_gym.py", {"import envs\n": "import envs\nimport my_game\n"})
    for workers in (1, 2):
        flags = ("--num-workers", workers, "--torch-threads", 1, "--run-dir", workers)
        call(script, "--env-id", "CatchContinuous-v0", *QUICK, *flags)
    torch.testing.assert_close(weights("1"), weights("2"), rtol=0, atol=0)


@pytest.mark.slow
def test_a_resumed_run_keeps_its_unit_of_reward(monkeypatch):
    flags = (*CONTINUOUS, "--task", "speed=2", "--total-timesteps", 48, "--run-dir", "run")
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(ppo_gym, "CHECKPOINT_SECONDS", 0)
        patch.setattr(ppo_gym, "evaluate", lambda *_: sys.exit(1))
        call(ppo_gym, *flags)
    call(ppo_gym, *flags)  # its one rollout of 8 steps is too short to meet a reward
    assert [float(row["charts/reward_unit"]) for row in rows("run/metrics.csv")] == [0, 0.2, 0.2]
    assert not weights("run")["controller.actor.weight"][1].any()


@pytest.mark.slow
def test_continuous_agents_stitch_by_every_method_across_looks_and_tasks():
    call(ppo_gym, *CONTINUOUS, "--run-dir", "day", "--task", "speed=2")
    call(ppo_gym, *CONTINUOUS, "--run-dir", "night", "--visual", "theme=night+inverted", "--size", 40)
    call(
        collect_anchors, "--drivers", "day", "--encoders", "night", "--num-anchors", 60, "--steps", 90, "--out", "a.npz"
    )
    methods = ["naive", "svd", "ridge", "kernel", "tuned"]
    pair = ("--encoders", "night", "--controllers", "day")
    call(stitch_eval, *pair, "--anchors", "a.npz", "--methods", *methods, *BRIEF)
    assert {row["method"] for row in rows("scores.csv")} == set(methods)
    assert {(row["play_visual"], row["controller_task"]) for row in rows("scores.csv")} == {
        ("theme=night+inverted", "speed=2")
    }


@pytest.mark.slow
def test_relative_heads_stitch():
    looks = ("plain", "theme=night")
    source = ("--env-id", "my_game:Catch-v0", "--drivers", "random", "--num-anchors", 20, "--steps", 60)
    call(collect_anchors, *source, "--visuals", *looks, "--out", "a.npz")
    head = ("--head", "relative", "--anchors", "a.npz", "--num-anchors", 20)
    for name, look in zip("ab", looks, strict=True):
        call(ppo_gym, *CATCH, *head, "--visual", look, "--run-dir", name)
    call(stitch_eval, "--encoders", "a", "--controllers", "b", *BRIEF)
    assert {row["method"] for row in rows("scores.csv")} == {"relative"}


@pytest.mark.slow
def test_a_frozen_encoder_keeps_its_look_and_gets_an_actor_for_other_actions():
    call(ppo_gym, *CATCH, "--visual", "theme=night", "--task", "speed=4", "--run-dir", "first")
    call(
        ppo_gym, *CONTINUOUS, "--init-from", "first", "--freeze", "encoder", "--task", "speed=4", "--run-dir", "second"
    )
    first, second = weights("first"), weights("second")
    assert all(torch.equal(first[name], second[name]) for name in first if name.startswith("encoder."))
    assert not torch.equal(first["controller.layers.1.weight"], second["controller.layers.1.weight"])
    agent = stitch_eval.load_agent("second")
    assert (agent.setup.visual, agent.continuous) == ("theme=night", True)


@pytest.mark.slow
def test_an_agent_names_its_module_and_only_script_imports_it():
    call(ppo_gym, *CATCH, "--run-dir", "run")
    forget_game()
    assert "--script my_game" in refusal(stitch_eval, "--controllers", "run", *BRIEF)
    assert "my_game" not in sys.modules
    for script in ("my_game.py", "my_game"):
        forget_game()
        call(stitch_eval, "--controllers", "run", "--script", script, *BRIEF)
    assert len(rows("scores.csv")) == 2, "the second spelling finds the first one's episodes"


@pytest.mark.slow
def test_an_env_that_does_not_repeat_is_stitched_only_without_replays():
    write_game("self.np_random.integers", "np.random.default_rng().integers")
    for name, look in {"day": "plain", "night": "theme=night", "inverted": "inverted"}.items():
        call(ppo_gym, *CATCH, "--visual", look, "--run-dir", name)
    message = refusal(stitch_eval, "--encoders", "night", "--controllers", "day", *FEW)
    assert all(words in message for words in ("does not repeat", "inverted", "unpaired", "tools/adapt.py"))
    call(stitch_eval, "--encoders", "inverted", "--controllers", "day", "--methods", "ridge", *FEW)
    call(stitch_eval, "--encoders", "night", "--controllers", "day", "--methods", "unpaired", *FEW)
    assert {row["method"] for row in rows("scores.csv")} == {"ridge", "unpaired"}


def test_an_error_in_a_worker_shows_the_envs_own_traceback():
    fault = "self.height = self.no_such_thing"
    write_game("self.height = 0", fault)
    with pytest.raises(RuntimeError, match=r'(?s)my_game.py", line \d+, in reset.*no_such_thing'):
        call(ppo_gym, *CATCH, "--num-workers", 2)


@pytest.mark.slow
def test_every_env_is_closed():
    counted = """    def close(self):
        print("closed", file=open("log", "a"))

    def __new__(cls, **_):
        print("opened", file=open("log", "a"))
        return super().__new__(cls)

    def draw("""
    write_game("    def draw(", counted)
    call(ppo_gym, *CATCH, "--run-dir", "day", "--capture-video")
    call(ppo_gym, *CATCH, "--run-dir", "night", "--visual", "theme=night")
    pair = ("--encoders", "night", "--controllers", "day")
    call(stitch_eval, *pair, "--methods", "ridge", "unpaired", "--video", "a.gif", *FEW)
    log = Path("log").read_text()
    assert log.count("opened") == log.count("closed") > 0


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (("--env-id", "pong"), "use python ppo_atari.py"),
        (("--env-id", "CarRacing-v3"), "use python ppo_carracing.py"),
        (("--env-id", "Catch-v0"), "module:Id"),
        (("--env-id", "my_gmae:Catch-v0"), "no module 'my_gmae'"),
        ((*CATCH, "--visual", "them=night"), "takes no keyword 'them'"),
        ((*CATCH, "--visual", "theme=nihgt"), "has no theme 'nihgt'"),
        ((*CATCH, "--size", 12), "use 16 to"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(flags, cause):
    assert cause in refusal(ppo_gym, *flags)
    assert not Path("runs").exists()
