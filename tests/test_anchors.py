"""collect_anchors.py."""

import json
import shutil

import cv2
import numpy as np
import pytest
from conftest import call, refusal

import collect_anchors as collect
import envs
import ppo_atari
import ppo_carracing
from envs.anchors.driving import farthest_points

SMALL = ("--num-anchors", 30, "--steps", 60)


def load(path):
    with np.load(path, allow_pickle=False) as file:
        return {name: file[name] for name in file} | {"meta": json.loads(file["meta"].item())}


def test_each_frame_is_what_its_visual_shows_after_the_recorded_actions(tiny):
    anchors = load(tiny / "anchors.npz")
    actions = np.split(anchors["actions"], np.cumsum(anchors["lengths"]))
    for index, visual in enumerate(("green", "red")):
        env = envs.make_carracing(visual, size=48, frame_skip=8)
        for anchor in (0, 57, 119):
            episode, step = anchors["episode"][anchor], anchors["step"][anchor]
            env.reset(seed=int(anchors["seeds"][episode]))
            seen = [env.step(action)[0] for action in actions[episode][: step + 1]][-1]
            assert np.array_equal(anchors[f"frames_{index}"][anchor], seen)
    assert all(200_000 <= seed < 1_000_000 for seed in anchors["seeds"])
    assert len(set(anchors["episode"][:20])) >= 4, "a prefix is a fair sample"
    assert anchors["rewards"].sum() > 500, "the scripted driver follows the track"
    assert cv2.imread(str(tiny / "anchors.png")).shape[:2] == (2 * 142, 1200)


def test_drivers_mix_and_an_agent_brings_its_preprocessing(tiny):
    call(collect, "--drivers", f"{tiny}/red/", "Scripted", "random", "--task", "slow", *SMALL, "--out", "a.npz")
    anchors = load("a.npz")
    assert (anchors["meta"]["visuals"], anchors["meta"]["setup"]["frame_skip"]) == (["red"], 8)
    assert anchors["lengths"][anchors["tasks"] == "standard"].sum() == 20
    assert anchors["lengths"][anchors["tasks"] == "slow"].sum() == 40
    assert "--frame-skip 8" in refusal(collect, "--drivers", tiny / "red", "--frame-skip", 4, "--out", "b.npz")
    assert "its own task" in refusal(collect, "--drivers", tiny / "red", "--task", "slow", "--out", "b.npz")


@pytest.mark.slow
def test_adding_a_visual_keeps_the_set_and_equals_collecting_both_at_once():
    call(collect, "--visuals", "green", "far", *SMALL, "--out", "both.npz")
    for name, adding in (("added.npz", ["--add"]), ("again.npz", SMALL)):
        call(collect, "--visuals", "green", *SMALL, "--out", name)
        call(collect, *adding, "--visuals", "Green-Far", "--out", name)
        np.testing.assert_equal(load(name), load("both.npz"))


def test_another_set_never_replaces_one(tiny, tmp_path):
    shutil.copy(tiny / "anchors.npz", "a.npz")
    assert "another set" in refusal(collect, *SMALL, "--out", "a.npz")
    assert "--num-anchors" in refusal(collect, "--add", "--visuals", "blue", *SMALL, "--out", "a.npz")
    assert (tmp_path / "a.npz").read_bytes() == (tiny / "anchors.npz").read_bytes()


def test_a_replay_that_diverges_is_refused(tiny):
    anchors = load(tiny / "anchors.npz")
    anchors["actions"][:10] = 4  # the car brakes instead, and so misses its rewards
    np.savez("a.npz", **anchors | {"meta": json.dumps(anchors["meta"])})
    assert "diverged" in refusal(collect, "--add", "--visuals", "blue", "--out", "a.npz")
    assert load("a.npz")["meta"]["visuals"] == ["green", "red"]


def test_recolouring_pairs_nearly_as_replaying_does():
    for pairing in ("replay", "recolor"):
        call(collect, "--visuals", "green", "blue", "--pairing", pairing, *SMALL, "--out", f"{pairing}.npz")
    error = np.abs(load("replay.npz")["frames_1"].astype(int) - load("recolor.npz")["frames_1"]).mean()
    assert 0 < error < 3
    assert "--pairing replay" in refusal(collect, "--add", "--visuals", "far", "--out", "recolor.npz")


def test_farthest_points_reach_every_cluster_before_any_twice():
    rng = np.random.default_rng(0)
    clusters = np.repeat(np.arange(4), [200, 3, 3, 1])
    points = 50 * np.eye(40)[clusters] + rng.normal(size=(len(clusters), 40))
    assert sorted(clusters[farthest_points(points, 4, rng)]) == [0, 1, 2, 3]
    assert sorted(farthest_points(np.zeros((5, 40)), 5, rng)) == [0, 1, 2, 3, 4]


@pytest.mark.slow
def test_farthest_selection_spreads_the_frames():
    def closest_pair(selection):
        call(collect, "--selection", selection, "--num-anchors", 20, "--steps", 200, "--out", f"{selection}.npz")
        frames = load(f"{selection}.npz")["frames_0"].reshape(20, -1).astype(float)
        return np.linalg.norm(frames[:, None] - frames, axis=2)[np.triu_indices(20, 1)].min()

    assert closest_pair("farthest") > 1.3 * closest_pair("random")


@pytest.mark.slow
def test_atari_pairs_differ_only_in_their_background():
    call(collect, "--env-id", "pong", "--visuals", "plain", "green", "--sticky-actions", 0.25, *SMALL, "--out", "a.npz")
    plain, green = (load("a.npz")[f"frames_{index}"] for index in (0, 1))
    assert np.array_equal((plain == (144, 72, 17)).all(-1), (green == (0, 255, 0)).all(-1))
    assert 0.9 < (green == (0, 255, 0)).all(-1).mean() < 1


@pytest.mark.parametrize("preset", ["fast", "paper"])
@pytest.mark.parametrize(
    ("trainer", "game"), [(ppo_carracing, []), (ppo_atari, []), (ppo_atari, ["--env-id", "Asteroids"])]
)
def test_presets_preprocess_as_the_trainers_do(trainer, game, preset):
    setup = trainer.make_setup(trainer.parse_args(["--preset", preset, *game]))
    assert setup.max_pool == bool(game)
    assert collect.choose_game(collect.Args(preset=preset, env_id=setup.env_id), []) == setup
