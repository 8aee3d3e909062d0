"""What 0.1.0 stored. stored/0.1.0/make.sh made the samples."""

import shutil

import numpy as np
import pytest
import torch
from conftest import ROOT, TINY, call, check_resuming, refusal, rows, weights

import collect_anchors
import envs
import ppo_atari
import ppo_carracing
import stitch_eval

CAR = (*TINY, "--size", 32, "--off-road-cost", 0, "--learning-rate", 1e-3, "--update-epochs", 3)
PLAY = ("--episodes", 2, "--max-steps", 40, "--actions", "sampled", "--device", "cpu")
RESULT = ("encoder", "controller", "method", "episode_seed", "score", "length", "ending")


@pytest.fixture(autouse=True)
def samples(in_an_empty_folder):
    shutil.copytree(ROOT / "tests/stored/0.1.0", ".", dirs_exist_ok=True)


def results(some_rows):
    return sorted(tuple(row[name] for name in RESULT) for row in some_rows)


@pytest.mark.parametrize("name", ["absolute", "relative", "stitched"])
def test_an_agent_opens_whole(name):
    loaded = stitch_eval.load_agent(name).network.state_dict()
    torch.testing.assert_close(dict(loaded), weights(name), rtol=0, atol=0)


@pytest.mark.slow
def test_agents_and_anchors_score_as_they_did_and_the_scores_file_keeps_every_cell():
    stored = rows("scores.csv")
    agents = ("absolute", "relative")
    maps = ("--anchors", "paired.npz", "--methods", "naive", "ridge")
    call(stitch_eval, "--encoders", *agents, "--controllers", *agents, *maps, *PLAY)
    pair = ("--encoders", "relative", "--controllers", "absolute", *PLAY)
    call(stitch_eval, *pair, "--anchors", "paired.npz", "--methods", "kernel", "--kernel-features", 16)
    call(stitch_eval, *pair, "--anchors", "unpaired.npz")

    kept, played = rows("scores.csv")[: len(stored)], rows("scores.csv")[len(stored) :]
    assert [{name: row[name] for name in stored[0]} for row in kept] == stored
    assert results(played) == results(stored)
    by_kernel = sorted((int(row["episode_seed"]), float(row["score"])) for row in stored if row["method"] == "kernel")
    assert stitch_eval.load_agent("stitched").evaluate(2, sampled=True, max_steps=40) == [x for _, x in by_kernel]


@pytest.mark.slow
def test_a_finished_run_is_known_by_its_settings(capsys):
    relative = ("--visual", "red", "--seed", 2, "--head", "relative", "--anchors", "paired.npz", "--num-anchors", 16)
    call(ppo_carracing, *CAR, "--run-dir", "absolute")
    call(ppo_carracing, *CAR, *relative, "--run-dir", "relative")
    call(ppo_carracing, "--resume", "relative")
    assert capsys.readouterr().out.count("already finished") == 3
    assert "differs in decorrelate" in refusal(ppo_carracing, *CAR, *relative, "--decorrelate", "--run-dir", "relative")
    assert "differs in off_road_cost" in refusal(ppo_carracing, *CAR, "--off-road-cost", 5, "--run-dir", "absolute")
    assert "differs in freeze" in refusal(ppo_carracing, *CAR, "--freeze", "encoder", "--run-dir", "absolute")


@pytest.mark.slow
@pytest.mark.parametrize(("script", "run"), [(ppo_carracing, "unfinished_carracing"), (ppo_atari, "unfinished_atari")])
def test_a_checkpoint_resumes_with_its_weights_optimisers_and_curve(script, run, monkeypatch):
    check_resuming(script, run, monkeypatch)


def test_an_anchor_set_takes_another_view_and_keeps_all_that_it_had():
    stored = dict(np.load("paired.npz"))
    set_id = envs.Anchors.read("paired.npz").id
    call(collect_anchors, "--add", "--visuals", "blue", "--out", "paired.npz")
    now = np.load("paired.npz")
    assert all(np.array_equal(now[name], stored[name]) for name in stored if name != "meta")
    assert envs.Anchors.read("paired.npz").id == set_id

    env = envs.make_carracing("blue", size=32, frame_skip=8)
    env.reset(seed=int(stored["seeds"][0]))
    replayed = np.array([env.step(action)[0] for action in stored["actions"][: stored["lengths"][0]]])
    of_first_episode = stored["episode"] == 0
    assert of_first_episode.any()
    assert np.array_equal(now["frames_2"][of_first_episode], replayed[stored["step"][of_first_episode]])
