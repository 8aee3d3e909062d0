"""Envs that rely on their process's state, as real simulators do."""

from pathlib import Path

import pytest
import torch
from conftest import BRIEF, TINY, call, refusal, rows, weights, write_game

import envs
import ppo_gym
import stitch_eval

pytestmark = pytest.mark.usefixtures("game")

CATCH = ("--env-id", "my_game:Catch-v0", *TINY, "--frame-skip", 1)
PAIR = ("--encoders", "night", "--controllers", "day", "--num-anchors", 60, *BRIEF)
OPENING = "        self.speed = speed\n"
DRAW = "    def draw("


def train_both(*flags):
    call(ppo_gym, *CATCH, *flags, "--run-dir", "day")
    call(ppo_gym, *CATCH, "--visual", "theme=night", "--run-dir", "night")


def assert_same_run(first, second):
    torch.testing.assert_close(weights(first), weights(second), rtol=0, atol=0)
    assert rows(f"{first}/metrics.csv")[-1]["eval/score"] == rows(f"{second}/metrics.csv")[-1]["eval/score"]


@pytest.mark.slow
def test_evaluating_and_filming_never_darken_the_envs_that_are_learning():
    """Closing one of MuJoCo's envs frees the GL context of all."""
    closing = "    lit = 1\n\n    def close(self):\n        Catch.lit = 0\n\n"
    write_game(DRAW, closing + DRAW, "return picture", "return picture * Catch.lit")
    call(ppo_gym, *CATCH, "--total-timesteps", 64, "--eval-every", 0, "--run-dir", "quiet")
    call(ppo_gym, *CATCH, "--total-timesteps", 64, "--eval-every", 16, "--capture-video", "--run-dir", "watched")
    assert_same_run("quiet", "watched")


@pytest.mark.slow
def test_an_env_that_allows_one_copy_in_a_process_trains_with_16_and_is_stitched_and_filmed():
    write_game(OPENING, OPENING + "        assert THEMES.setdefault('owner', self) is self\n")
    train_both("--num-envs", 16, "--total-timesteps", 128, "--eval-episodes", 4)
    call(stitch_eval, *PAIR, "--methods", "ridge", "unpaired", "--baselines", "--video", "a.gif")
    assert len(rows("scores.csv")) == 5 * 2


@pytest.mark.slow
def test_an_env_that_draws_from_the_global_generators_repeats_and_pairs():
    drawn = "np.random.randint(4, 45), __import__('random').randint(4, 44)"
    write_game("self.np_random.integers(4, 45, size=2)", drawn)
    train_both("--total-timesteps", 96)
    flags = ("--num-workers", 2, "--torch-threads", 1, "--eval-every", 16)
    call(ppo_gym, *CATCH, "--total-timesteps", 96, *flags, "--run-dir", "again")
    assert_same_run("day", "again")
    call(stitch_eval, *PAIR, "--methods", "ridge", "--episodes", 6, "--actions", "sampled")
    assert rows("scores.csv")[0]["pairs"] == "exact"


@pytest.mark.slow
def test_a_hud_that_wavers_is_stitched_and_a_play_that_differs_is_named():
    write_game("return picture", "picture[:8, :8] = np.random.default_rng().integers(256)\n        return picture")
    train_both()
    call(stitch_eval, *PAIR, "--methods", "ridge")
    assert len(rows("scores.csv")) == 2

    write_game("self.draw(), 0.0,", "self.draw(), self.colours[0][0] / 1000,")
    assert "step 1 paid 0.01 in place of 0.2" in refusal(stitch_eval, *PAIR, "--script", "my_game")
    write_game("self.np_random.integers", "np.random.default_rng().integers", "1.0 if", "-1.0 if")
    assert "of the picture" in refusal(stitch_eval, *PAIR, "--script", "my_game")


def test_a_crash_in_a_simulator_is_one_line():
    write_game(OPENING, OPENING + "        __import__('os').kill(__import__('os').getpid(), 9)\n")
    assert "process died" in refusal(ppo_gym, *CATCH)


def test_an_edit_during_a_run_does_not_reach_its_later_workers():
    envs.import_named("my_game:Catch-v0")
    setup = envs.Setup("my_game:Catch-v0", "plain")
    before = envs.look(setup).observations
    Path("my_game.py").write_text("half an edit (")
    assert (envs.look(setup).observations == before).all()
