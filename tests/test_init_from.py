"""Starting a run from another agent."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from conftest import PRETRAINED, TINY, call, refusal, weights

import ppo_atari
import ppo_carracing


def unchanged(start, run):
    """The layers whose weights are the same in both."""
    ours, theirs = weights(run), weights(start)
    return {
        name.rpartition(".")[0] for name in ours if name.endswith("weight") and torch.equal(ours[name], theirs[name])
    }


@pytest.mark.slow
def test_a_frozen_encoder_stays_while_the_rest_learns_under_its_visual(tiny):
    call(ppo_carracing, *TINY, "--init-from", tiny / "red", "--freeze", "encoder", "--task", "slow", "--run-dir", "run")
    assert unchanged(tiny / "red", "run") == {f"encoder.layers.{index}" for index in (0, 2, 4)}
    assert json.loads(Path("run/config.json").read_text())["visual"] == "red"


@pytest.mark.parametrize(("task", "keeps_actor"), [("slow", True), ("scrambled", False), ("no_idle", False)])
def test_only_a_task_with_other_actions_gets_a_new_actor(tiny, task, keeps_actor):
    flags = ("--task", task, "--visual", "blue", "--learning-rate", 0, "--run-dir", "run")
    call(ppo_carracing, *TINY, "--init-from", tiny / "red", *flags)
    new = unchanged("run", "run") - unchanged(tiny / "red", "run")
    assert new == (set() if keeps_actor else {"controller.actor"})
    assert json.loads(Path("run/config.json").read_text())["visual"] == "blue"


@pytest.mark.slow
def test_the_start_counts_by_its_weights(tiny):
    for source in ("red", "red", "green"):
        shutil.copytree(tiny / source, "start", dirs_exist_ok=True)
        call(ppo_carracing, *TINY, "--init-from", "start", "--visual", "red")
    assert len(list(Path("runs").iterdir())) == 2


def test_a_trailing_slash_is_no_other_start(tiny):
    shutil.copytree(tiny / "red", "start")
    call(ppo_carracing, *TINY, "--init-from", "start/", "--run-dir", "run")
    assert json.loads(Path("run/config.json").read_text())["init_from"] == "start"


def test_another_architecture_is_refused(tiny):
    assert "its size" in refusal(ppo_carracing, *TINY, "--init-from", tiny / "red", "--size", 64)
    assert "ppo_atari.py" in refusal(ppo_carracing, *TINY, "--init-from", PRETRAINED / "pong_plain")
    assert "head" in refusal(ppo_carracing, *TINY, "--init-from", tiny / "red_relative")
    assert "motion" in refusal(ppo_atari, *TINY, "--frame-skip", 4, "--init-from", PRETRAINED / "breakout_plain")
