"""Adapting to a new look, judged on true pairs that neither method was shown."""

import contextlib
import os
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
import torch
from conftest import PRETRAINED, call, finish, refusal, rows, start
from torch import nn

import envs
import stitch_eval
from envs import Refusal
from stitch_eval import Agent, Controller, Encoder, load_agent, stitch
from tools import adapt, distil, repaint

PONG = PRETRAINED / "pong_plain"
CAR = PRETRAINED / "carracing_green"


@pytest.fixture(autouse=True)
def less_play(monkeypatch):
    monkeypatch.setattr(repaint, "RANDOM_FRAMES", 600)
    monkeypatch.setattr(repaint, "MAX_COLOURS", 300)
    monkeypatch.setattr(repaint, "STEPS", 600)
    monkeypatch.setattr(distil, "PAIRS", 300)


def load(path):
    return load_agent(path, device="cpu")


def unseen(agent):
    return envs.record([agent.driver()], 200, steps=400, seed=99)


def agreement(adapted, agent):
    recording = unseen(agent)
    ours, theirs = (one.network.policy(recording.frames(one.setup)) for one in (adapted, agent))
    return envs.agreement(ours, theirs, agent.continuous)


def same_weights(ours, theirs):
    return all(map(torch.equal, ours.state_dict().values(), theirs.state_dict().values()))


def catcher(per_frame, grey=False):
    """An untrained agent with continuous actions, in an env of the user's own."""
    torch.manual_seed(0)
    envs.import_named("examples.catch:CatchContinuous-v0")
    setup = envs.Setup("examples.catch:CatchContinuous-v0", "plain", size=16, frame_stack=2, grey=grey)
    colours = setup.shape[-1]
    layers = nn.Sequential(nn.Conv2d(colours if per_frame else 2 * colours, 4, 4, 4), nn.Flatten())
    encoder = Encoder(layers, per_frame, [10.0, 90.0, 200.0][:colours], 100.0, motion=3)
    width = 128 if per_frame else 64
    controller = Controller(nn.Sequential(), nn.Linear(width, 2), nn.Linear(width, 1))
    network = Agent(encoder, nn.Sequential(), nn.Identity(), controller)
    return replace(load(CAR), setup=setup, network=network, continuous=True)


# ---- Repainting ----


def test_a_repainted_agent_acts_as_before_and_its_pairs_stitch_two_agents(monkeypatch):
    record = envs.record
    with monkeypatch.context() as patch:
        patch.setattr(envs, "record", lambda drivers, count, seed: record(drivers, 300, 300, seed=seed))
        call(adapt, PONG, "--visual", "Green", "--out", "new/", "--save-anchors", "pairs.npz")
    agent, adapted = load(PONG), load("new")
    assert adapted.setup.visual == "green"
    assert agreement(agent.under("green"), agent) < 0.5
    assert agreement(adapted, agent) > 0.9
    assert same_weights(adapted.network.controller, agent.network.controller)

    new, repainted, old = (np.median(row, axis=(0, 1))[::-1] for row in np.split(cv2.imread("new/repainted.png"), 3))
    assert new.tolist() == [0, 255, 0]
    assert repainted.tolist() == old.tolist() == [144, 72, 17]

    anchors = envs.Anchors.read("pairs.npz")
    assert anchors.notes["estimated"]
    truth = record([adapted.driver()], 300, 300).frames(agent.setup)
    assert np.abs(anchors.frames(agent.setup).astype(int) - truth).mean() < 0.1
    flags = ("--anchors", "pairs.npz", "--methods", "ridge", "--episodes", 1, "--max-steps", 5)
    call(stitch_eval, "--encoders", PRETRAINED / "pong_green", "new", "--controllers", PONG, *flags)
    marks = [(row["encoder_script"], row["pairs"]) for row in rows("scores.csv")]
    assert marks == [("ppo_atari", "estimated"), ("ppo_atari+repaint", "estimated")]


def test_repaint_sees_frames_alone_and_repeats(monkeypatch):
    agent = load(PONG)
    honest = repaint.repaint(agent, "3050a0")
    make = envs.Setup.make
    seeds = {"plain": set(), "red": set()}

    @contextlib.contextmanager
    def sealed(setup):
        """Has no emulator and no rewards to reach, and draws another colour than its name says."""
        env = make(setup.under("3050a0") if setup.visual == "red" else setup)

        def reset(seed=None):
            seeds[setup.visual].add(seed)
            env.reset(seed=seed)

        def step(action):
            observation, _, terminated, truncated, _ = env.step(action)
            return observation, None, terminated, truncated, None

        yield SimpleNamespace(reset=reset, step=step, action_space=env.action_space)

    monkeypatch.setattr(envs.Setup, "make", sealed)
    assert repaint.repaint(agent, "red").weights_hash == honest.weights_hash
    assert seeds["plain"] & seeds["red"] == {None}


def test_a_change_of_the_whole_picture_is_undone(monkeypatch):
    monkeypatch.setattr(repaint, "RANDOM_FRAMES", 3000)  # tracks differ, so a few would pass for another look
    agent = load(CAR)
    assert agreement(repaint.repaint(agent, "inverted"), agent) > 0.9


def test_two_colours_can_swap_places(monkeypatch):
    """The grass is darker than this ground, and lighter than the green one."""
    monkeypatch.setattr(repaint, "RANDOM_FRAMES", 1500)
    green = load(CAR).setup
    colour_map = repaint.fit_colours(repaint.random_frames(green.under("60ff90"), 0), repaint.random_frames(green, 1))
    ground, grass = colour_map.paint(np.array([[96, 255, 144], [96, 229, 144]], np.uint8)).tolist()
    assert ground == pytest.approx([102, 204, 102], abs=4)
    assert grass == pytest.approx([102, 230, 102], abs=4)


def test_screenshots_in_any_order_serve_in_place_of_a_simulator():
    agent = load(PONG)
    rng = np.random.default_rng(0)
    env = agent.under("803080").make_env()
    env.reset(seed=0)
    Path("shots").mkdir()
    for step, name in enumerate(rng.permutation(600)):
        if step % 100 == 0:
            env.reset()
        env.step(rng.integers(6))
        doubled = env.render().repeat(2, axis=0).repeat(2, axis=1)
        cv2.imwrite(f"shots/{name}.png", doubled[..., ::-1])
    call(adapt, PONG, "--frames", "shots", "--out", "new.pt")
    assert Path("new.repainted.png").exists()
    assert agreement(load("new.pt").under("803080"), agent) > 0.85


@pytest.mark.parametrize("look", ["camera", "picture"])
def test_a_look_that_is_more_than_colours_is_found_out(look, monkeypatch):
    if look == "camera":
        monkeypatch.setattr(repaint, "RANDOM_FRAMES", 3000)
    cv2.imwrite("picture.png", np.random.default_rng(0).integers(256, size=(21, 16, 3), dtype=np.uint8))
    agent, visual = (CAR, "far") if look == "camera" else (PONG, "picture.png")
    assert "--method distil" in refusal(adapt, agent, "--visual", visual, "--out", "new", "--save-anchors", "new/a.npz")
    assert [path.name for path in Path("new").glob("[!.]*")] == ["repainted.png"]


@pytest.fixture(params=["motion", "per_frame", "grey", "stitched", "relative"])
def agent(request):
    if request.param in ("stitched", "relative"):
        tiny = request.getfixturevalue("tiny")
        if request.param == "relative":
            return load(tiny / "green_relative")
        return stitch(load(tiny / "red"), load(tiny / "green"), tiny / "anchors.npz", "ridge")
    return catcher(per_frame=request.param == "per_frame", grey=request.param == "grey")


def test_the_stored_layers_do_what_the_colour_map_does(agent):
    channels = agent.setup.shape[-1]
    colour_map = repaint.ColourMap(repaint.linear(-0.5 * torch.eye(channels).roll(1, 0), torch.full((channels,), 0.2)))
    nn.init.normal_(colour_map.last.weight, std=0.3)
    repaint.with_colour_map(agent, colour_map, agent.setup).save("new")
    frames = np.random.default_rng(0).integers(256, size=(8, *agent.setup.shape), dtype=np.uint8)
    expected = agent.encode(colour_map.paint(frames))  # which is rounded to whole levels
    assert np.abs(load("new").encode(frames) - expected).mean() < 0.03 * np.abs(expected).mean()


# ---- Distilling ----


def test_distilling_brings_the_latents_closer_and_changes_only_the_encoder(agent):
    before = agent.weights_hash
    visual = "far" if agent.setup.suite.name == "carracing" else "inverted"
    distil.distil(agent, visual, steps=80).save("new")
    adapted = load("new")
    recording = unseen(agent)
    wanted = agent.encode(recording.frames(agent.setup))
    ours, unadapted = (one.encode(recording.frames(adapted.setup)) - wanted for one in (adapted, agent))
    assert np.square(ours).mean() < 0.5 * np.square(unadapted).mean()
    assert agent.weights_hash == before
    for part in ("bridge", "head", "controller"):
        assert same_weights(getattr(adapted.network, part), getattr(agent.network, part))


def test_distilling_repeats_with_one_seed():
    agent = catcher(per_frame=False)
    first, again, other = (distil.distil(agent, "inverted", 5, seed).weights_hash for seed in (1, 1, 2))
    assert first == again != other


def test_a_made_up_background_lies_where_the_game_would_draw_it(monkeypatch):
    monkeypatch.setattr(distil, "make_background", lambda rng, side: np.full((side, side, 3), 0x90, np.uint8))
    agent = load(PONG)
    recording = envs.record([agent.driver()], 50, steps=100)
    made_up = distil.AnyBackground(recording, agent.setup, 0)[np.arange(50)]
    assert np.abs(made_up.astype(int) - recording.frames(agent.setup.under("909090"))).max() <= 2


def test_any_needs_no_method():
    call(adapt, CAR, "--visual", "Any", "--steps", "2e0", "--out", "new")
    assert load("new").setup == load(CAR).setup


# ---- Bad input ----


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ((), "--visual"),
        (("--visual", "mauve"), "mauve"),
        (("--visual", "any", "--method", "repaint"), "--method distil"),
        (("--visual", "red", "--steps", 10), "--method distil"),
        (("--visual", "red", "--method", "Distill", "--steps", 0), "--steps"),
        (("--visual", "red", "--method", "distil", "--save-anchors", "a.npz"), "--save-anchors"),
        (("--visual", "green", "--save-anchors", "a.npz"), "two looks"),
        (("--visual", "red", "--seed", -1), "seed"),
        (("--frames", "nowhere"), "nowhere"),
        (("--frames", "mine.png"), "too few"),
        (("--visual", "red", "--save-anchors", "mine.png"), "in the way"),
        (("--visual", "red", "--out", CAR), "in the way"),
        (("--visual", "red", "--out", "mine.png"), "mine.png"),
    ],
)
def test_bad_input_is_refused_and_nothing_is_lost(flags, cause):
    cv2.imwrite("mine.png", np.zeros((8, 8, 3), np.uint8))
    assert cause in refusal(adapt, CAR, "--out", "new", *flags)
    assert not list(Path().rglob("*.pt"))
    assert cv2.imread("mine.png").shape == (8, 8, 3)


def test_what_cannot_be_adapted_is_refused():
    class Halved(nn.Module):
        def forward(self, latents):
            return latents / 2

    with pytest.raises(Refusal, match="load_agent"):
        repaint.repaint(str(CAR), "red")
    agent = catcher(per_frame=False)
    with pytest.raises(Refusal, match="no background"):
        distil.distil(agent, "any")
    agent.network.encoder.layers.append(Halved())
    with pytest.raises(Refusal, match="code of its own"):
        repaint.repaint(agent, "inverted")


def test_it_runs_as_a_file():
    assert "--save-anchors" in finish(start("tools/adapt.py", "--help", env=os.environ | {"PYTHONPATH": ""}))
