"""Agents that see the same game differently: their anchors, and the maps between them."""

from dataclasses import replace

import cv2
import numpy as np
import pytest
import torch
from conftest import PRETRAINED, TINY, call, refusal, rows
from torch import nn

import collect_anchors
import envs
import ppo_atari
import ppo_carracing
import stitch_eval
from stitch_eval import Agent, Controller, Encoder, load_agent, stitch

GREEN = PRETRAINED / "carracing_green"
PONG = PRETRAINED / "pong_plain"


def seeing(agent, layers=None, per_frame=False, **view):
    """An agent with random weights, under another view of the same game."""
    torch.manual_seed(0)
    setup = agent.setup.under(**view)
    frames, _, _, colours = setup.shape
    layers = layers or [nn.Conv2d(colours if per_frame else frames * colours, 2, 8, 8)]
    encoder = Encoder(nn.Sequential(*layers, nn.Flatten()), per_frame, [0.0] * colours, 255.0)
    width = encoder(torch.zeros(1, *setup.shape, dtype=torch.uint8)).numel()
    controller = Controller(nn.Sequential(), nn.Linear(width, agent.make_env().action_space.n), nn.Linear(width, 1))
    return replace(agent, setup=setup, network=Agent(encoder, nn.Sequential(), nn.Identity(), controller))


@pytest.mark.slow
def test_each_view_in_a_file_shows_the_same_moments():
    pong = load_agent(PONG)
    views = {
        "screen": dict(size=160, frame_stack=3),
        "grey": dict(size=160, frame_stack=1, grey=True),
        "whole": dict(size=210, frame_stack=1, crop=False),
        "pooled": dict(size=160, frame_stack=1, max_pool=True),
    }
    for name, view in views.items():
        seeing(pong, **view).save(name)
    call(
        collect_anchors, "--drivers", PONG, "--encoders", *views, "--num-anchors", 40, "--steps", 200, "--out", "a.npz"
    )
    anchors = envs.Anchors.read("a.npz")
    own = anchors.frames(pong.setup)
    screen, grey, whole, pooled = (anchors.frames(load_agent(name).setup) for name in views)
    newest = screen[:, -1]
    assert len(np.unique(newest, axis=0)) > 20

    block_means = screen[:, 1:].reshape(40, 2, 40, 4, 40, 4, 3).mean((3, 5))
    np.testing.assert_allclose(own, block_means, atol=1)
    np.testing.assert_allclose(grey[:, 0, :, :, 0], newest @ [0.299, 0.587, 0.114], atol=1)
    for ours, theirs in zip(whole[:, 0], newest, strict=True):
        np.testing.assert_array_equal(ours[34:194], cv2.resize(theirs, (210, 160), interpolation=cv2.INTER_AREA))
    assert (pooled[:, 0] >= newest).all()
    assert (pooled[:, 0] > newest).any()


@pytest.mark.parametrize("frames", [(3, 0), (0, 3), (3, 2), (2, 2)])
def test_a_map_joins_frames_that_are_encoded_apart_or_together(frames):
    """0 is two frames together. Each latent holds mean colours, so an exact map exists if the encoder sees enough."""
    green = load_agent(GREEN)
    encoder, controller = (
        seeing(green, [nn.AdaptiveAvgPool2d(1)], per_frame=count > 0, size=size, frame_stack=count or 3)
        for count, size in zip(frames, (32, 16), strict=True)
    )
    colours = np.random.default_rng(0).integers(256, size=(300, 3, 1, 1, 3), dtype=np.uint8)
    ours, theirs = (
        np.broadcast_to(colours[:, -agent.setup.frame_stack :], (300, *agent.setup.shape))
        for agent in (encoder, controller)
    )
    stitch(encoder, controller, (ours[:200], theirs[:200]), "ridge").save("joined")
    joined = load_agent("joined")
    assert joined.make_env().observation_space.shape == encoder.setup.shape
    np.testing.assert_allclose(
        joined.network.policy(ours[200:].copy()), controller.network.policy(theirs[200:].copy()), atol=1e-3
    )


@pytest.mark.slow
def test_an_encoder_with_another_size_stack_and_colour_drives_the_car():
    green = load_agent(GREEN)
    layers = [nn.Conv2d(2, 16, 8, 4), nn.ReLU(), nn.AvgPool2d(2)]
    encoder = seeing(green, layers, visual="yellow", size=64, frame_stack=2, grey=True)
    joined = stitch(encoder, green, method="ridge", num_anchors=3000)
    assert joined.setup.view == encoder.setup.view
    assert np.mean(joined.evaluate(episodes=3)) > 500


@pytest.mark.slow
def test_a_paper_network_and_a_fast_one_join_both_ways():
    call(ppo_atari, *TINY, "--preset", "paper", "--size", 44, "--frame-skip", 4, "--run-dir", "paper")
    sizes = ("--num-anchors", 100, "--steps", 100)
    call(collect_anchors, "--drivers", PONG, "--encoders", "paper", *sizes, "--out", "a.npz")
    methods = ["naive", "svd", "ridge", "kernel", "tuned"]
    flags = ("--anchors", "a.npz", "--methods", *methods, "--kernel-features", 8, "--episodes", 1, "--max-steps", 3)
    call(stitch_eval, "--encoders", "paper", "--controllers", PONG, *flags)
    call(stitch_eval, "--encoders", PONG, "--controllers", "paper", *flags)
    assert [(row["method"], row["length"]) for row in rows("scores.csv")] == [(name, "3") for name in methods] * 2


def test_a_missing_view_gets_the_command_that_adds_it():
    seeing(load_agent(GREEN), size=64).save("large")
    call(collect_anchors, "--drivers", GREEN, "--num-anchors", 60, "--steps", 60, "--out", "a.npz")
    flags = ("--encoders", "large", "--controllers", GREEN, "--anchors", "a.npz", "--methods", "ridge", "--episodes", 0)
    command = refusal(stitch_eval, *flags).partition("Run: python collect_anchors.py")[2]
    call(collect_anchors, *command.split())
    call(stitch_eval, *flags)
    assert [row["num_anchors"] for row in rows("scores.csv")] == ["60"]


def test_only_the_frame_skip_must_match():
    call(ppo_carracing, *TINY, "--run-dir", "skips_8")
    assert "skip 8 and 4 frames" in refusal(stitch_eval, "--encoders", "skips_8", "--controllers", GREEN)
    assert "skip" in refusal(collect_anchors, "--drivers", GREEN, "--encoders", "skips_8")
