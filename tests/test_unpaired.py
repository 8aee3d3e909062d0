"""Stitching from two agents' separate play."""

import shlex
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import PRETRAINED, TINY, call, refusal, rows

import collect_anchors
import envs
import ppo_carracing
import stitch_eval as stitch

SCREEN = ("--episodes", 0, "--device", "cpu")


def record(*drivers, steps=100):
    call(collect_anchors, "--drivers", *drivers, "--pairing", "None", "--num-anchors", steps, "--out", "alone.npz")
    return np.load("alone.npz")


def bridge(path):
    return torch.load(path)["weights"]["bridge.0.weight"]


@pytest.mark.slow
def test_each_agent_plays_alone_under_its_own_look_on_seeds_of_its_own(tiny):
    call(ppo_carracing, *TINY, "--visual", "blue", "--task", "scrambled", "--run-dir", "scrambled")
    file = record(tiny / "green", "scrambled")
    assert not set(file["seeds_0"]) & set(file["seeds_1"])
    for index, visual in enumerate(("green", "blue")):
        env = envs.make_carracing(visual, size=48, frame_skip=8)  # buttons are the standard task's actions
        env.reset(seed=int(file[f"seeds_{index}"][0]))
        for step in np.flatnonzero(file[f"episode_{index}"] == 0):
            observation, reward, *_ = env.step(file[f"buttons_{index}"][step])
            assert np.array_equal(file[f"frames_{index}"][step], observation)
            assert file[f"rewards_{index}"][step] == reward


def test_the_map_comes_from_the_recordings_alone(tiny, monkeypatch):
    file, latents, seen = record(tiny / "green", tiny / "red"), stitch.Player.latents, {}

    def spy(player, frames):
        if len(frames) > 1:
            seen[player.setup.visual] = frames
        return latents(player, frames)

    monkeypatch.setattr(envs, "look", lambda setup: None)
    monkeypatch.setattr(envs.Setup, "make", None)  # no simulator
    monkeypatch.setattr(stitch.Player, "latents", spy)
    pair = ("--encoders", tiny / "green", "--controllers", tiny / "red")
    call(stitch, *pair, "--anchors", "alone.npz", *SCREEN)
    assert np.array_equal(seen["green"], file["frames_0"])
    assert np.array_equal(seen["red"], file["frames_1"])
    [row] = rows("scores.csv")
    assert (row["method"], row["default"], row["action_agreement"]) == ("unpaired", "1", "")


@pytest.mark.slow
def test_it_records_for_itself_and_paired_anchors_only_judge_it(tiny):
    record(tiny / "green", tiny / "red")
    flags = ("--encoders", tiny / "green", "--controllers", tiny / "red", "--methods", "unpaired", "--num-anchors", 100)
    for name, anchors in (("file", "alone.npz"), ("itself", None), ("paired", tiny / "anchors.npz")):
        call(stitch, *flags, *SCREEN, "--anchors", anchors, "--save-agent", f"{name}.pt")
        assert torch.equal(bridge(f"{name}.pt"), bridge("file.pt"))
    assert [bool(row["action_agreement"]) for row in rows("scores.csv")] == [False, False, True]


def test_surroundings_by_hand_stop_at_an_episodes_ends():
    play = stitch.Diary(torch.zeros(4, 1), np.eye(2)[[0, 1, 1, 0]], np.array([1.0, 2, -100, 8]), np.array([0, 0, 0, 1]))
    second = play.surroundings(pace=1)[1]
    assert second[[0, 1, 2]].tolist() == [[0, 1, 2], [0.5, 0.5, 1.5], [0.25, 0.25, 0.75]], "1, 2 and 4 steps back"
    assert second[[5, 6]].tolist() == [[0, 1, -20], [0, 0.5, -10]], "1 and 2 steps on"


@pytest.mark.slow
def test_pretrained_cars_drive_with_no_pairs():
    agents = ("--encoders", PRETRAINED / "carracing_red", "--controllers", PRETRAINED / "carracing_green")
    call(stitch, *agents, "--methods", "unpaired", "--num-anchors", 4000, "--episodes", 6)
    assert np.mean([float(row["score"]) for row in rows("scores.csv")]) > 650


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (("--methods", "ridge"), "holds no pairs"),
        (("--encoders", "untrained:red", "--methods", "unpaired"), "no agent to play alone"),
        (("--num-anchors", 101), "cannot take 101"),
    ],
)
def test_what_a_recording_cannot_serve_is_refused(tiny, flags, words):
    record(tiny / "green", tiny / "red")
    pair = ("--encoders", tiny / "green", "--controllers", tiny / "red", "--anchors", "alone.npz")
    assert words in refusal(stitch, *pair, *flags)


@pytest.mark.slow
def test_agents_that_play_alone_obey_the_games_flags():
    def buttons(*flags):
        Path("alone.npz").unlink(missing_ok=True)
        call(collect_anchors, *flags, "--drivers", PRETRAINED / "pong_plain", "--pairing", "none", *few)
        return np.load("alone.npz")["buttons_0"]

    few = ("--num-anchors", 300, "--out", "alone.npz")
    assert not np.array_equal(buttons(), buttons("--sticky-actions", 0.9))


@pytest.mark.slow
def test_a_recording_is_no_anchor_set(tiny):
    record(tiny / "green")
    assert "no pairs" in refusal(ppo_carracing, *TINY, "--head", "relative", "--anchors", "alone.npz")
    assert "no pairs" in refusal(collect_anchors, "--add", "--visuals", "red", "--out", "alone.npz")
    assert "trained agents" in refusal(collect_anchors, "--drivers", "scripted", "--pairing", "none")
    assert "own visual" in refusal(collect_anchors, "--drivers", tiny / "red", "--visuals", "far", "--pairing", "none")

    pair = ("--encoders", tiny / "green", "--controllers", tiny / "red", *SCREEN)
    fix = shlex.split(refusal(stitch, *pair, "--anchors", "alone.npz").rpartition("python ")[2])
    call(collect_anchors, *fix[1:], "--num-anchors", 50)
    call(stitch, *pair, "--anchors", fix[-1])
