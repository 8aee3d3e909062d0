"""What 0.2.0 stored, and trainers copied from it. stored/0.2.0/make.sh made the samples."""

import shutil
import sys
import zipfile
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from conftest import ROOT, TINY, call, check_resuming, refusal, rows, weights

import collect_anchors
import envs
import ppo_gym
import stitch_eval

SCRIPTS = ("examples.catch", "two_cameras")
PLAY = ("--episodes", 3, "--max-steps", 40, "--actions", "sampled", "--device", "cpu", "--script", *SCRIPTS)
WHOLE = ("continuous", "repainted", "distilled", "imported", "depth")
RESULT = ("encoder", "controller", "method", "play_visual", "episode_seed", "score", "length")


@pytest.fixture(autouse=True)
def samples(in_an_empty_folder):
    shutil.copytree(ROOT / "tests/stored/0.2.0", ".", dirs_exist_ok=True)
    yield
    for name in SCRIPTS:
        sys.modules.pop(name, None)
    for name in ("Catch-v0", "CatchContinuous-v0", "TwoCameras-v0"):
        gym.registry.pop(name, None)


def results(some_rows):
    return sorted(tuple(row[name] for name in RESULT) for row in some_rows)


@pytest.mark.parametrize("name", [*WHOLE, "stitched"])
def test_an_agent_opens_whole(name):
    loaded = stitch_eval.load_agent(name).network.state_dict()
    torch.testing.assert_close(dict(loaded), weights(name), rtol=0, atol=0)


@pytest.mark.slow
def test_agents_and_anchors_score_as_they_did_and_the_scores_file_keeps_every_cell():
    stored = rows("scores.csv")
    pair = ("--encoders", "night", "--controllers", "continuous", "--anchors", "views.npz", "--methods", "ridge")
    call(stitch_eval, *pair, *PLAY, "--out", "new.csv")
    call(stitch_eval, "--controllers", *WHOLE, *PLAY, "--out", "new.csv")
    assert results(rows("new.csv")) == results(stored)
    assert rows("new.csv")[0]["action_agreement"] == stored[0]["action_agreement"]

    call(stitch_eval, "--controllers", "stitched", *PLAY)
    kept, played = rows("scores.csv")[: len(stored)], rows("scores.csv")[len(stored) :]
    assert [{name: row[name] for name in stored[0]} for row in kept] == stored
    by_ridge = [row for row in stored if row["method"] == "ridge"]
    assert sorted(row["score"] for row in played) == sorted(row["score"] for row in by_ridge)


def test_an_agent_still_sees_the_picture_that_it_was_trained_on():
    with stitch_eval.load_agent("depth", SCRIPTS).make_env() as env:
        observation, _ = env.reset(seed=1)
    assert np.array_equal(observation[..., 0], observation[..., 2]), "the depth map is grey, and the sky is not"


@pytest.mark.slow
def test_a_checkpoint_resumes_with_its_weights_optimisers_and_curve(monkeypatch):
    assert "--carry-on" in refusal(ppo_gym, "--resume", "unfinished_gym")
    check_resuming(ppo_gym, "unfinished_gym", monkeypatch, "--carry-on")


def test_an_anchor_set_takes_another_view_and_keeps_all_that_it_had():
    stored = dict(np.load("views.npz"))
    call(collect_anchors, "--add", "--visuals", "inverted", "--out", "views.npz", "--script", "examples.catch")
    now = np.load("views.npz")
    assert all(np.array_equal(now[name], stored[name]) for name in stored if name != "meta")
    assert np.array_equal(now["frames_2"], 255 - stored["frames_0"])
    assert [view.setup.frame_stack for view in envs.Anchors.read("views.npz").views] == [2, 1, 2]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "game"),
    [
        ("ppo_carracing", ("--visual", "red")),
        ("ppo_atari", ("--env-id", "Breakout")),
        ("ppo_gym", ("--env-id", "examples.catch:CatchContinuous-v0")),
    ],
)
def test_a_copied_trainer_still_trains_on_new_anchors_and_its_agent_stitches(script, game, capsys):
    path = Path(zipfile.ZipFile("trainers.zip").extract(f"{script}.py", "old")).rename("old/copy_of_it.py")
    copy = stitch_eval.load_script(path)
    views = [word.replace("--visual", "--visuals") for word in game]
    call(collect_anchors, *views, "--frame-skip", 8, "--num-anchors", 20, "--steps", 30, "--out", "new.npz")
    flags = (*TINY, *game, "--head", "relative", "--anchors", "new.npz", "--num-anchors", 16, "--capture-video")
    for _ in range(2):
        call(copy, *flags, "--num-workers", 2, "--run-dir", "then")
    assert capsys.readouterr().out.count("already finished") == 1
    call(copy, *flags, "--init-from", "then", "--run-dir", "next")
    call(stitch_eval, "--encoders", "then", "--controllers", "next", *PLAY, "--out", "then.csv")
    assert {row["method"] for row in rows("then.csv")} == {"relative"}
