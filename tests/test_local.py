"""The method `local`, a user's own pairs, and training on from what they give."""

from pathlib import Path

import av
import numpy as np
import onnxruntime
import pytest
import torch
from conftest import BRIEF, PRETRAINED, TINY, call, edited, pair, refusal, rows, weights
from PIL import Image

import envs
import ppo_atari
import ppo_carracing
import ppo_gym
import stitch_eval
from stitch_eval import load_agent, stitch
from tools import adapt, export_agent
from tools.adapting.students import magnifier
from tools.distil import distil

CARS = ("--encoders", PRETRAINED / "carracing_red", "--controllers", PRETRAINED / "carracing_green")


def screenshots(visual, count, seed=200_000):
    """Moments of one lap, as the game draws them for a video."""
    env = envs.make_carracing(visual, frame_skip=4)
    env.reset(seed=seed)
    pictures = []
    for step in range(30 + 10 * count):
        env.step(envs.carracing.follow_track(env, 60))
        if step >= 30 and step % 10 == 0:
            pictures.append(env.render())
    return pictures


def save_folder(name, pictures, pattern="shot{}.png"):
    Path(name).mkdir()
    for index, picture in enumerate(pictures):
        Image.fromarray(picture).save(Path(name, pattern.format(index)))


def save_video(name, pictures):
    with av.open(name, "w") as container:
        stream = container.add_stream("libx264", 10, width=192, height=192, options={"crf": "15"})
        for picture in [*pictures, None]:
            container.mux(stream.encode(None if picture is None else av.VideoFrame.from_ndarray(picture)))


def shared(first, second):
    """The indices of the first network's convolutions whose weights the second has too."""
    convolutions = [layer for layer in first.encoder.modules() if isinstance(layer, torch.nn.Conv2d)]
    theirs = list(second.encoder.parameters())
    return [index for index, layer in enumerate(convolutions) if any(torch.equal(layer.weight, one) for one in theirs)]


@pytest.mark.slow
def test_four_screenshots_of_another_size_drive_the_car():
    for visual in ("red", "green"):
        save_folder(visual, screenshots(visual, 4))
    flags = ("--cut", 1, "--local-steps", 600, "--episodes", 3, "--max-steps", 100, "--baselines")
    call(stitch_eval, *CARS, "--pairs", "red/", "green/", *flags)
    own, naive, stitched, _ = np.reshape([float(row["score"]) for row in rows("scores.csv")], (4, 3)).mean(1)
    assert naive < 0.3 * own < 0.8 * own < stitched
    described = [(row["method"], row["cut"], row["num_anchors"], row["action_agreement"]) for row in rows("scores.csv")]
    assert described[6:] == [("local", "1", "4", "")] * 6


@pytest.mark.parametrize(("cut", "ours", "theirs"), [(None, [0, 1, 2], []), (3, [0, 1, 2], []), (1, [0], [1, 2])])
def test_it_takes_the_encoder_up_to_the_cut_and_the_controllers_from_there_and_changes_neither(tiny, cut, ours, theirs):
    encoder, controller = load_agent(tiny / "green"), load_agent(tiny / "red")
    joined = stitch(encoder, controller, tiny / "anchors.npz", "local", cut=cut, local_steps=3)
    assert (shared(encoder.network, joined.network), shared(controller.network, joined.network)) == (ours, theirs)
    assert joined.joint.settings["cut"] == (cut if theirs else None)
    for agent in (encoder, controller):
        torch.testing.assert_close(dict(agent.network.state_dict()), weights(agent.name), rtol=0, atol=0)
        assert all(weight.grad is None for weight in agent.network.parameters())


@pytest.mark.slow
def test_between_sizes_it_is_saved_exported_and_stitched_again(tiny):
    call(ppo_carracing, *TINY, "--size", 64, "--frame-stack", 2, "--run-dir", "large")
    flags = ("--controllers", tiny / "red_relative", "--num-anchors", 30, "--cut", 2, *BRIEF, "--actions", "sampled")
    call(stitch_eval, "--encoders", "large", *flags, "--save-agent", "joined")
    call(stitch_eval, "--controllers", "joined", *BRIEF, "--actions", "sampled", "--out", "again.csv")
    assert [row["ending"] for row in rows("again.csv")] == [row["ending"] for row in rows("scores.csv")]
    assert rows("again.csv")[0]["cut"] == "2"

    call(export_agent, "joined", "--out", "a.onnx")
    observations = envs.look(load_agent("joined").setup).observations
    [logits] = onnxruntime.InferenceSession("a.onnx").run(["logits"], {"observations": observations})
    assert logits == pytest.approx(load_agent("joined").network.policy(observations), abs=1e-4)
    call(stitch_eval, "--encoders", "joined", *flags, "--cut", 3, "--save-agent", "twice")
    assert load_agent("twice").setup.size == 64


def test_the_default_tries_it_on_large_maps_and_with_few_pairs():
    sources = stitch_eval.Sources(None, stitch_eval.Args())

    def rivals(name, count):
        agent = load_agent(PRETRAINED / name)
        return stitch_eval.candidates("default", agent, agent, sources, count)

    assert rivals("breakout_plain", None) == ["svd", "ridge", "kernel", "tuned", "local"]
    assert rivals("carracing_green", 10) == ["svd", "ridge", "kernel"]
    assert rivals("carracing_green", 9) == ["local"]
    sources.given = envs.Anchors.from_frames([(TestPairs.setup, np.zeros(49))], np.arange(49))
    assert rivals("carracing_green", None) == ["local"]


def test_what_has_no_such_cut_is_refused(tiny):
    assert "from 1 to 3" in refusal(stitch_eval, *pair(tiny), "--cut", 4)
    assert "only the method local" in refusal(stitch_eval, *pair(tiny), "--cut", 1, "--methods", "ridge")
    own_code = {"return self.layers(images)": "return self.layers(images.tanh())"}
    call(edited("ppo_carracing.py", own_code), *TINY, "--run-dir", "mine")
    flags = ("--encoders", "mine", "--script", "mine.py", "--methods", "local")
    assert "code of its own" in refusal(stitch_eval, *pair(tiny), *flags)


def test_cka_falls_when_the_pairs_are_shuffled(tiny):
    joint = stitch(load_agent(tiny / "green"), load_agent(tiny / "red"), tiny / "anchors.npz", "naive").joint
    assert 0 < joint.chance_cka < joint.cka / 2


class TestPairs:
    setup = envs.Setup("CarRacing", "green", size=16, frame_stack=2)

    def flat(self, count):
        return [np.full((192, 192, 3), 10 * index, np.uint8) for index in range(count)]

    def test_folders_pair_in_natural_order_with_videos_and_frames_stack_on_those_before(self):
        save_folder("a", self.flat(12))
        save_folder("b", self.flat(12), "Frame {:03}.JPG")
        save_video("c.mp4", self.flat(12))
        expected = [[10 * max(index - 1, 0), 10 * index] for index in range(12)]
        for other in ("b", "c.mp4"):
            pairs = envs.read_pairs("a", other, [self.setup], self.setup)
            for name in ("frames_0", "frames_1"):
                assert np.abs(pairs.array(name).mean(axis=(2, 3, 4)) - expected).max() < 3

    def test_counts_and_names_that_differ_are_refused(self):
        save_folder("a", self.flat(3))
        save_folder("b", self.flat(2))
        save_video("c.mp4", self.flat(5))
        assert "only one of them has shot2" in refusal(stitch_eval, *CARS, "--pairs", "a", "b")
        assert "a has 3 frames and c.mp4 5" in refusal(stitch_eval, *CARS, "--pairs", "c.mp4", "a")
        assert "both sides" in refusal(stitch_eval, *CARS, "--pairs", "a", "a/")
        assert "two paths" in refusal(stitch_eval, *CARS, "--pairs", "a")

    @pytest.mark.slow
    def test_one_pair_serves_both_tools_unless_it_is_swapped(self, capsys):
        for visual in ("red", "green"):
            Image.fromarray(screenshots(visual, 1)[0]).save(f"{visual}.png")
        distilling = (PRETRAINED / "carracing_green", "--method", "distil", "--steps", 2, "--out", "new")
        assert "look swapped" in refusal(stitch_eval, *CARS, "--pairs", "green.png", "red.png")
        assert "look swapped" in refusal(adapt, *distilling, "--pairs", "green.png", "red.png")
        assert "the method local" in refusal(stitch_eval, *CARS, "--pairs", "red.png", "green.png", "--methods", "svd")
        call(stitch_eval, *CARS, "--pairs", "red.png", "green.png", *BRIEF)
        call(adapt, *distilling, "--pairs", "red.png", "green.png")
        assert all(weight.isfinite().all() for weight in weights("new").values())
        out = capsys.readouterr().out
        assert "default (local)" in out
        assert "was not played" in out
        assert "agree" not in out


def test_the_magnifier_does_what_the_atari_encoder_does():
    observations = torch.randint(256, (2, 3, 4, 4, 3), dtype=torch.uint8)
    theirs = ppo_atari.Encoder(torch.nn.Sequential(), False, [127.5] * 3, 63.75, motion=4)
    ours = ppo_atari.Encoder(torch.nn.Sequential(magnifier(3, 3, 4)), False, [127.5] * 3, 63.75)
    assert torch.allclose(ours(observations), theirs(observations), atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "game_flags", "ways"),
    [
        (ppo_carracing, ("--task", "no_idle"), ("kernel", "local")),
        (ppo_atari, ("--env-id", "Breakout"), ("local",)),
        (ppo_gym, ("--env-id", "my_game:CatchContinuous-v0"), ("ridge", "distil")),
    ],
)
def test_every_trainer_starts_from_a_joined_agent_and_may_freeze_its_controller(script, game_flags, ways, game):
    call(script, *TINY, *game_flags, "--run-dir", "first")
    first = load_agent("first")
    observations = envs.look(first.setup.under("inverted")).observations
    arrays = observations, 255 - observations
    for visual, frames in zip(("new", "old"), arrays, strict=True):
        save_folder(visual, frames[:, -1])
    for way in ways:
        if way == "distil":
            joined = distil(first, steps=2, pairs=("new", "old"))
        else:
            control = stitch_eval.untrained(first, "inverted")
            joined = stitch(control, first, arrays, way, kernel_features=8, local_steps=2)
        joined.save(way)
        flags = (*TINY, *(() if script is ppo_carracing else game_flags), "--init-from", way)
        call(script, *flags, "--learning-rate", 0, "--run-dir", f"{way}_still")
        still = load_agent(f"{way}_still")
        assert still.setup == joined.setup
        assert still.network.policy(observations) == pytest.approx(joined.network.policy(observations), abs=1e-4)

        call(script, *flags, "--init-from", f"{way}_still", "--freeze", "controller", "--run-dir", f"{way}_tuned")
        before, after = weights(f"{way}_still"), weights(f"{way}_tuned")
        changed = {name for name in before if not torch.equal(before[name], after[name])}
        assert changed >= {name for name in before if name.startswith("encoder.layers") and name.endswith("bias")}
        assert not any(name.startswith("controller") for name in changed)
