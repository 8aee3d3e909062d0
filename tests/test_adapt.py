"""Adapting to a new look, judged on true pairs that neither method was shown."""

import os
import re
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
import torch
from conftest import PRETRAINED, TINY, call, edited, finish, refusal, rows, start
from torch import nn

import collect_anchors
import envs
import stitch_eval
from envs import Refusal
from envs.anchors import driving
from stitch_eval import Agent, Controller, Encoder, load_agent, stitch
from tools import adapt, distil, repaint
from tools.adapting import colours, keys, new_looks, trials, watching

PONG = PRETRAINED / "pong_plain"
CAR = PRETRAINED / "carracing_green"
PLAY = stitch_eval.Player.play


@pytest.fixture(autouse=True)
def less_play(monkeypatch):
    monkeypatch.setattr(watching, "RANDOM_FRAMES", 600)
    monkeypatch.setattr(colours, "MAX_COLOURS", 300)
    monkeypatch.setattr(colours, "STEPS", 600)
    monkeypatch.setattr(distil, "PAIRS", 300)
    monkeypatch.setattr(driving, "default_steps", lambda num_anchors, setup: 2 * num_anchors)
    monkeypatch.setattr(trials, "ROUNDS", (3,))
    cut_episodes(monkeypatch, 10)


def cut_episodes(monkeypatch, steps):
    def play(agent, seeds, sampled, max_steps, *more, **options):
        return PLAY(agent, seeds, sampled, max_steps or steps, *more, **options)

    monkeypatch.setattr(stitch_eval.Player, "play", play)


def printed_scores(capsys):
    """The original's, the unadapted agent's and the adapted one's, and all that was printed."""
    out = capsys.readouterr().out
    return *map(float, re.findall(r"(\S+) \+- [\d.]+", out)), out


def load(path):
    return load_agent(path, device="cpu")


def unseen(agent):
    return envs.record([agent.driver()], 200, steps=400, seed=99)


def agreement(adapted, agent):
    """The agent's commonest action counts for half, or a car that only presses gas would agree nine times in ten."""
    recording = unseen(agent)
    ours, theirs = (one.network.policy(recording.frames(one.setup)).argmax(1) for one in (adapted, agent))
    is_commonest = theirs == np.bincount(theirs).argmax()
    agrees = ours == theirs
    return (agrees[is_commonest].mean() + agrees[~is_commonest].mean()) / 2


def save_pictures(pictures, suffix="png"):
    Path("shots").mkdir()
    for index, picture in enumerate(pictures):
        cv2.imwrite(f"shots/{index:04}.{suffix}", picture[..., ::-1])


def same_weights(ours, theirs):
    return all(map(torch.equal, ours.state_dict().values(), theirs.state_dict().values()))


def catcher(per_frame, grey=False):
    """An untrained agent with continuous actions, in an env of the user's own."""
    torch.manual_seed(0)
    envs.import_named("examples.catch:CatchContinuous-v0")
    setup = envs.Setup("examples.catch:CatchContinuous-v0", "plain", size=16, frame_stack=2, grey=grey)
    channels = setup.shape[-1]
    layers = nn.Sequential(nn.Conv2d(channels if per_frame else 2 * channels, 4, 4, 4), nn.Flatten())
    encoder = Encoder(layers, per_frame, [10.0, 90.0, 200.0][:channels], 100.0, motion=3)
    width = 128 if per_frame else 64
    controller = Controller(nn.Sequential(), nn.Linear(width, 2), nn.Linear(width, 1))
    network = Agent(encoder, nn.Sequential(), nn.Identity(), controller)
    return replace(load(CAR), setup=setup, network=network, continuous=True)


# ---- Repainting ----


@pytest.mark.slow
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


@pytest.mark.slow
def test_the_map_is_fitted_to_frames_alone_and_repeats(monkeypatch):
    monkeypatch.setattr(colours, "STEPS", 20)
    monkeypatch.setattr(watching, "RANDOM_FRAMES", 200)
    agent = load(PONG)
    honest = repaint.repaint(agent, "3050a0", keep=True)
    seeds = {"plain": set(), "red": set()}

    def sealed(setup, seed):
        """Has no emulator and no rewards to reach, and draws another colour than its name says."""
        env = (setup.under("3050a0") if setup.visual == "red" else setup).make()

        def reset(seed=None):
            seeds[setup.visual].add(seed)
            env.reset(seed=seed)

        def step(action):
            observation, _, terminated, truncated, _ = env.step(action)
            return observation, None, terminated, truncated, None

        game = SimpleNamespace(reset=reset, step=step, action_space=env.action_space)
        return watching.watch(watching.RANDOM_FRAMES, seed, game)

    for module in (repaint, new_looks):
        monkeypatch.setattr(module, "random_frames", sealed)
    assert repaint.repaint(agent, "red", keep=True).weights_hash == honest.weights_hash
    assert seeds["plain"] & seeds["red"] == {None}


@pytest.mark.slow
def test_a_change_of_the_whole_picture_is_undone(monkeypatch):
    monkeypatch.setattr(watching, "RANDOM_FRAMES", 1500)
    agent = load(CAR)
    assert agreement(repaint.repaint(agent, "inverted"), agent) > 0.9


@pytest.mark.slow
def test_two_colours_can_swap_places(monkeypatch):
    """The grass is darker than this ground, and lighter than the green one."""
    monkeypatch.setattr(watching, "RANDOM_FRAMES", 1500)
    green = load(CAR).setup
    colour_map = colours.fit_colours(watching.random_frames(green.under("60ff90"), 0), watching.random_frames(green, 1))
    ground, grass = colour_map.paint(np.array([[96, 255, 144], [96, 229, 144]], np.uint8)).tolist()
    assert ground == pytest.approx([102, 204, 102], abs=4)
    assert grass == pytest.approx([102, 230, 102], abs=4)


@pytest.mark.slow
def test_screenshots_in_any_order_and_of_any_size_are_repainted(monkeypatch):
    monkeypatch.setattr(colours, "STEPS", 300)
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
    call(adapt, PONG, "--frames", "shots", "--visual", "803080", "--method", "repaint", "--out", "new.pt")
    assert Path("new.repainted.png").exists()
    assert agreement(load("new.pt"), agent) > 0.85


def test_a_long_recording_is_thinned_from_end_to_end(monkeypatch):
    monkeypatch.setattr(watching, "MAX_RECORDED", 120)
    save_pictures([np.full((4, 4, 3), level, np.uint8) for level in range(230)])
    assert watching.recorded_frames("shots", load(CAR).setup)[:, 0, 0, 0].tolist() == list(range(0, 230, 2))


@pytest.fixture(params=["motion", "per_frame", "grey", "stitched", "relative"])
def agent(request):
    if request.param in ("stitched", "relative"):
        tiny = request.getfixturevalue("tiny")
        if request.param == "relative":
            return load(tiny / "green_relative")
        return stitch(load(tiny / "red"), load(tiny / "green"), tiny / "anchors.npz", "ridge")
    return catcher(per_frame=request.param == "per_frame", grey=request.param == "grey")


@pytest.mark.slow
def test_the_stored_layers_do_what_the_colour_map_does(agent):
    channels = agent.setup.shape[-1]
    colour_map = colours.ColourMap(colours.linear(-0.5 * torch.eye(channels).roll(1, 0), torch.full((channels,), 0.2)))
    nn.init.normal_(colour_map.last.weight, std=0.3)
    repaint.with_colour_map(agent, colour_map, agent.setup).save("new")
    frames = np.random.default_rng(0).integers(256, size=(8, *agent.setup.shape), dtype=np.uint8)
    expected = agent.encode(colour_map.paint(frames))  # which is rounded to whole levels
    assert np.abs(load("new").encode(frames) - expected).mean() < 0.03 * np.abs(expected).mean()


# ---- Distilling ----


@pytest.mark.slow
def test_distilling_brings_the_latents_closer_and_changes_only_the_encoder(agent):
    before = agent.weights_hash
    visual = "far" if agent.setup.suite.name == "carracing" else "inverted"
    distil.distil(agent, visual, steps=80, keep=True).save("new")
    adapted = load("new")
    recording = unseen(agent)
    wanted = agent.encode(recording.frames(agent.setup))
    ours, unadapted = (one.encode(recording.frames(adapted.setup)) - wanted for one in (adapted, agent))
    assert np.square(ours).mean() < 0.5 * np.square(unadapted).mean()
    assert agent.weights_hash == before
    for part in ("bridge", "head", "controller"):
        assert same_weights(getattr(adapted.network, part), getattr(agent.network, part))


@pytest.mark.slow
def test_distilling_repeats_with_one_seed():
    agent = catcher(per_frame=False)
    first, again, other = (distil.distil(agent, "inverted", 5, seed, keep=True).weights_hash for seed in (1, 1, 2))
    assert first == again != other


@pytest.mark.slow
def test_a_made_up_background_lies_where_the_game_would_draw_it(monkeypatch):
    monkeypatch.setattr(distil, "make_background", lambda rng, side: np.full((side, side, 3), 0x90, np.uint8))
    agent = load(PONG)
    recording = envs.record([agent.driver()], 50, steps=100)
    made_up = distil.AnyBackground(recording, agent.setup, 0)[np.arange(50)]
    assert np.abs(made_up.astype(int) - recording.frames(agent.setup.under("909090"))).max() <= 2


@pytest.mark.slow
def test_any_needs_no_method_and_is_judged_on_several_colours(monkeypatch, capsys):
    monkeypatch.setattr(distil, "make_background", lambda rng, side: np.zeros((side, side, 3), np.uint8))
    monkeypatch.setattr(distil, "PAIRS", 20)
    call(adapt, CAR, "--visual", "Any", "--steps", "2e0", "--keep", "--out", "new")
    assert load("new").setup == load(CAR).setup
    assert f"adapted, under {', '.join(distil.ANY_COLOURS)}" in capsys.readouterr().out


@pytest.mark.slow
def test_a_key_shows_the_agent_its_own_game_over_any_picture(monkeypatch):
    monkeypatch.setattr(keys, "MOMENTS", 40)
    agent = load(PRETRAINED / "pong_sticky_plain")
    call(adapt, PRETRAINED / "pong_sticky_plain", "--visual", "any", "--keep", "--out", "keyed")
    picture = np.random.default_rng(0).integers(256, size=(210, 160, 3), dtype=np.uint8)
    picture[::2, ::2] = 236  # specks of the ball's own colour
    cv2.imwrite("specks.png", picture)
    adapted = load("keyed").under("specks.png")
    recording = envs.record([agent.driver()], 40, steps=800, seed=99, views=[agent.setup, adapted.setup])
    ours, theirs = (one.network.policy(recording.frames(one.setup)) for one in (adapted, agent))
    assert np.median(np.abs(ours - theirs)) < 0.02 * theirs.std()


@pytest.mark.slow
def test_there_is_no_key_for_a_view_that_blends_its_sprites(monkeypatch):
    monkeypatch.setattr(keys, "MOMENTS", 24)
    monkeypatch.setattr(keys, "SIDE", 150)
    agent = load(PRETRAINED / "boxing_plain")
    assert keys.keyed(agent, agent.setup.under("0000c8"), 0) is None


# ---- The verdict ----

STEADY = np.array([-1.0, 1, 0, 0, 1, -1])


@pytest.mark.parametrize(
    ("own", "unadapted", "adapted", "blind", "passes"),
    [
        (996, 400, -62, 20, False),
        (18.3, -21, -0.5, -21, False),
        (900, 328, 349, -50, False),
        (901, 300, 870, -50, True),
        (-100, -500, -130, -500, True),
        (-100, -500, -300, -500, False),
        (1100, 1000, 1050, 1000, False),  # 95% of the score, and half of the skill
        (900, 905, 890, -50, True),  # the look cost nothing
        (900, 905, 700, -50, False),
        (0, 0, 0, 0, True),
    ],
)
def test_a_fit_must_win_back_most_of_what_the_look_cost(own, unadapted, adapted, blind, passes):
    assert trials.Trial(own + STEADY, unadapted + STEADY, adapted - STEADY, blind).passes == passes


def scripted(monkeypatch, score, length):
    """Episodes that score `score(agent, seed)`. Gives the agent, a judge, and the seeds that come to be played."""
    played = set()

    def play(agent, seeds, *_):
        played.update(seeds)
        return [envs.Episode(seed, [0] * length, [score(agent, seed)]) for seed in seeds]

    monkeypatch.setattr(stitch_eval.Player, "play", play)
    monkeypatch.setattr(trials, "ROUNDS", (6, 12, 24, 48))
    agent = load(CAR)
    return agent, trials.Judge(agent, ["red"], "red"), played


@pytest.mark.parametrize(("spread", "length", "episodes"), [(1, 250, 6), (1, 50, 24), (900, 250, 48), (900, 2000, 12)])
def test_play_goes_on_while_it_is_unclear_and_cheap(monkeypatch, spread, length, episodes):
    def score(agent, seed):
        is_lost = agent.setup.visual == "red" and agent.name != "fit"
        return (500 if is_lost else 900) + (spread if seed % 2 == (agent.name == "fit") else -spread)

    agent, judge, played = scripted(monkeypatch, score, length)
    assert judge.trial(replace(agent, name="fit")).passes
    assert sorted(played) == list(range(100_000, 100_000 + episodes))


def test_a_fit_that_spoils_a_harmless_look_points_back_to_the_original(monkeypatch):
    agent, judge, _ = scripted(monkeypatch, lambda agent, seed: 100 if agent.name == "fit" else 900, 250)
    assert "use the original" in judge.fault(judge.trial(replace(agent, name="fit")), "train for longer")


@pytest.mark.slow
def test_a_colour_that_hides_the_ball_is_refused_and_the_users_picture_stays(monkeypatch, capsys):
    monkeypatch.setattr(colours, "STEPS", 100)
    cut_episodes(monkeypatch, 400)
    Path("new").mkdir()
    Path("new/repainted.png").write_text("mine")
    message = refusal(
        adapt, PONG, "--visual", "ececec", "--method", "repaint", "--out", "new", "--save-anchors", "new/a.npz"
    )
    own, unadapted, adapted, out = printed_scores(capsys)
    assert own > max(unadapted, adapted)
    assert "--method imitate" in message
    assert "--keep" in message
    assert sorted(path.name for path in Path("new").glob("[!.]*")) == ["repainted.2.png", "repainted.png"]
    assert Path("new/repainted.png").read_text() == "mine"
    assert "repainted.2.png" in out


@pytest.mark.slow
def test_too_short_a_distillation_is_refused_unless_it_is_kept(monkeypatch, capsys):
    cut_episodes(monkeypatch, 60)
    flags = (CAR, "--visual", "far", "--method", "distil", "--steps", 2, "--out", "new")
    assert "--steps 3000" in refusal(adapt, *flags)
    assert not Path("new/agent.pt").exists()
    call(adapt, *flags, "--keep")
    assert "Kept as asked" in capsys.readouterr().out
    assert load("new").setup.visual == "far"


# ---- Other encoders and devices ----

RESIDUAL = """
class Residual(nn.Conv2d):
    def forward(self, x):
        return x + super().forward(x).relu()


def make_encoder("""
BLOCK = {"\ndef make_encoder(": RESIDUAL, "nn.Flatten()": "Residual(32, 32, 1), nn.Flatten()"}
FORWARD = {"self.layers(images)": "self.layers(images).tanh()"}


@pytest.mark.parametrize(("trainer", "edits"), [("ppo_carracing.py", BLOCK), ("ppo_gym.py", FORWARD)])
@pytest.mark.slow
def test_an_encoder_with_code_of_its_own_is_adapted_twice_and_opens_with_its_script(trainer, edits, monkeypatch):
    monkeypatch.setattr(colours, "STEPS", 5)
    monkeypatch.setattr(watching, "RANDOM_FRAMES", 100)
    monkeypatch.setattr(distil, "PAIRS", 20)
    game = ("--env-id", "examples.catch:Catch-v0", "--frame-skip", 1) if trainer == "ppo_gym.py" else ()
    call(edited(trainer, edits), *TINY, *game, "--run-dir", "mine")
    flags = ("--script", "mine.py", "--keep")
    call(adapt, "mine", "--visual", "dimmed", "--method", "distil", "--steps", 3, *flags, "--out", "once")
    call(adapt, "once", "--visual", "inverted", "--method", "repaint", *flags, "--out", "twice")
    assert load_agent("twice", "mine.py").setup.visual == "inverted"
    with pytest.raises(Refusal, match=r"--script mine\.py"):
        load("twice")
    call(collect_anchors, "--drivers", "twice", "--script", "mine.py", "--num-anchors", 10, "--steps", 10)


@pytest.mark.slow
def test_the_result_is_on_the_device_of_the_agent_given(monkeypatch):
    monkeypatch.setattr(colours, "STEPS", 1)
    monkeypatch.setattr(watching, "RANDOM_FRAMES", 100)
    monkeypatch.setattr(distil, "PAIRS", 20)
    for module in (new_looks, distil):
        monkeypatch.setattr(module, "checked_copy", lambda agent: load(CAR))  # a meta tensor has nothing to copy
    agent = load(CAR)
    agent.network.to("meta")
    for adapted in (repaint.repaint(agent, "red", keep=True), distil.distil(agent, "red", 1, keep=True)):
        assert all(weight.is_meta for weight in adapted.network.state_dict().values())


# ---- Bad input ----


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ((), "--visual"),
        (("--visual", "mauve"), "mauve"),
        (("--visual", "any", "--method", "repaint"), "--method distil"),
        (("--visual", "red", "--method", "repaint", "--steps", 10), "--method imitate or --method distil"),
        (("--visual", "red", "--mirrored", "--save-anchors", "a.npz"), "leave one out"),
        (("--visual", "red", "--method", "Distill", "--steps", 0), "--steps"),
        (("--visual", "red", "--method", "distil", "--save-anchors", "a.npz"), "--save-anchors"),
        (("--visual", "green", "--save-anchors", "a.npz"), "two looks"),
        (("--visual", "red", "--seed", -1), "seed"),
        (("--frames", "nowhere"), "nowhere"),
        (("--frames", "mine.png"), "too few"),
        (("--frames", "new/"), "another --out"),
        (("--frames", "mine.png", "--method", "distil"), "--pairs NEW OLD"),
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
    with pytest.raises(Refusal, match="load_agent"):
        repaint.repaint(str(CAR), "red")
    agent = catcher(per_frame=False)
    with pytest.raises(Refusal, match="no background"):
        distil.distil(agent, "any")


@pytest.mark.slow
def test_it_runs_as_a_file():
    assert "--save-anchors" in finish(start("tools/adapt.py", "--help", env=os.environ | {"PYTHONPATH": ""}))
