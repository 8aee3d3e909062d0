"""stitch_eval.py, from agents to scores."""

import json
import re
import shlex
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from conftest import BRIEF, PRETRAINED, TINY, call, pair, refusal, rows

import collect_anchors
import envs
import ppo_atari
import ppo_carracing
import stitch_eval as stitch


def means(path="scores.csv"):
    scores = {}
    for row in rows(path):
        scores.setdefault((row["encoder_visual"], row["method"]), []).append(float(row["score"]))
    return {cell: np.mean(values) for cell, values in scores.items()}


@pytest.mark.slow
def test_pretrained_cars_fail_when_joined_naively_and_drive_when_stitched():
    green, red, far = (PRETRAINED / f"carracing_{name}" for name in ("green", "red", "far"))
    call(
        collect_anchors, "--drivers", green, "--visuals", "green", "red", "far", "--num-anchors", 2500, "--steps", 3000
    )
    flags = ("--anchors", "anchors/anchors.npz", "--methods", "naive", "kernel", "--episodes", 4)
    call(stitch, "--encoders", green, red, far, "--controllers", green, *flags)
    scores = means()
    assert scores["green", "end_to_end"] > 800
    assert max(scores["red", "naive"], scores["far", "naive"]) < 200
    assert min(scores["red", "kernel"], scores["far", "kernel"]) > 650


@pytest.mark.slow
def test_pretrained_pong_loses_when_joined_naively_and_wins_when_stitched():
    plain, green = PRETRAINED / "pong_plain", PRETRAINED / "pong_green"
    call(collect_anchors, "--drivers", green, "--visuals", "plain", "green", "--num-anchors", 6000, "--steps", 8000)
    flags = ("--anchors", "anchors/anchors.npz", "--methods", "naive", "tuned", "--episodes", 2, "--max-steps", 800)
    call(stitch, "--encoders", plain, "--controllers", green, *flags)
    assert means()["plain", "naive"] < -8
    assert means()["plain", "tuned"] > 2


@pytest.mark.slow
def test_a_score_is_what_the_agent_earns_in_a_plain_loop():
    run = PRETRAINED / "carracing_blue_slow"
    call(stitch, "--encoders", run, "--controllers", run / "agent.pt", "--episodes", 1, "--first-episode-seed", 7)
    agent = ppo_carracing.make_agent(ppo_carracing.Args(), 5)
    agent.load_state_dict(torch.load(run / "agent.pt", weights_only=True)["weights"])
    env = envs.make_carracing("blue", "slow", size=48, frame_skip=4)
    observation, total, done = env.reset(seed=7)[0], 0, False
    while not done:
        observation, reward, terminated, truncated, _ = env.step(agent.policy(observation[None]).argmax())
        total, done = total + reward, terminated or truncated
    [row] = rows("scores.csv")
    assert (row["method"], row["default"], row["action_agreement"]) == ("end_to_end", "1", "")
    assert float(row["score"]) == pytest.approx(total, abs=1e-3)
    assert total > 800


@pytest.mark.slow
def test_each_pair_gets_one_default_and_the_table_has_every_cell(tiny, capsys):
    agents = [tiny / name for name in ("green", "red")]
    grid = ("--encoders", *agents, "--controllers", *agents, "--anchors", tiny / "anchors.npz", *BRIEF)
    call(stitch, *grid)
    assert len(re.findall(r"\d \+- \d", capsys.readouterr().out)) == 4
    chosen = {(row["encoder"], row["controller"]): row["method"] for row in rows("scores.csv")}
    assert len(rows("scores.csv")) == 8
    assert [method == "end_to_end" for method in chosen.values()] == [True, False, False, True]

    call(stitch, *grid, "--methods", "naive", "SVD", "ridge", "kernel", "--out", "all.csv")
    assert len(rows("all.csv")) == 2 * (2 + 2 * 4)
    for row in rows("all.csv"):
        cell = row["encoder"], row["controller"]
        assert row["default"] == str(int(row["method"] == chosen[cell]))
        maps = [one for one in rows("all.csv") if (one["encoder"], one["controller"]) == cell and one["num_anchors"]]
        if row["default"] == "1" and maps:
            as_small = [one for one in maps if int(one["map_parameters"]) <= int(row["map_parameters"])]
            assert all(float(row["action_agreement"]) >= float(one["action_agreement"]) for one in as_small)


@pytest.mark.parametrize(("large", "winner"), [(0.89, "ridge"), (0.905, "ridge"), (0.92, "kernel")])
def test_a_larger_map_is_the_default_only_if_it_agrees_better_by_more_than_the_noise(large, winner):
    maps = {"svd": (10, 0.889), "ridge": (10, 0.89), "kernel": (100, large)}  # on 200 anchors, the noise is 0.02
    joints = [stitch.Joint("", "", "", name, parameters=size, agreement=share) for name, (size, share) in maps.items()]
    assert stitch.pick_default(joints, 1000).method == winner


def test_only_the_methods_asked_for_are_fitted(tiny, monkeypatch):
    monkeypatch.setitem(stitch.MAPS, "kernel", None)
    call(stitch, *pair(tiny), "--methods", "ridge")
    assert {(row["method"], row["default"]) for row in rows("scores.csv")} == {("ridge", "0")}


@pytest.mark.slow
def test_one_command_records_its_anchors_and_prints_the_baselines(capsys):
    red, green = PRETRAINED / "carracing_red", PRETRAINED / "carracing_green"
    call(stitch, "--encoders", red, "--controllers", green, "--baselines", "--episodes", 2, "--max-steps", 100)
    out = capsys.readouterr().out
    own, naive, stitched, control = (line for line in out.splitlines() if "2 of 2 episodes cut short" in line)
    assert f"anchors, driven by {green}" in out
    scores = np.reshape([float(row["score"]) for row in rows("scores.csv")], (4, 2)).mean(1)
    assert scores[0] > 250
    assert scores[1] < 0.5 * scores[0] < scores[2]
    assert all(f" {name} " in line for name, line in {"own": own, "naive": naive, "untrained": control}.items())
    assert f" {scores[2] / scores[0]:.0%} " in stitched
    assert {row["map_parameters"] for row in rows("scores.csv")} <= {"0", str(288 * 289), str(2336 * 290 + 2337 * 288)}
    assert "whole agent has 94," in out
    assert rows("scores.csv")[-1]["encoder"] == "untrained:red"


@pytest.mark.slow
def test_agreement_and_its_chance_level_are_counted_on_the_held_out_anchors(tiny):
    red, green = (stitch.load_agent(PRETRAINED / f"carracing_{name}") for name in ("red", "green"))
    call(collect_anchors, "--drivers", green.name, "--encoders", red.name, "--num-anchors", 300, "--steps", 500)
    joined = stitch.stitch(red, green, "anchors/anchors.npz", "ridge")
    file = np.load("anchors/anchors.npz")
    held = np.isin(file["episode"], list(dict.fromkeys(file["episode"]))[1::5])  # every fifth, from the second
    wanted = [green.act(frames) for frames in file["frames_0"][held]]
    taken = [joined.act(frames) for frames in file["frames_1"][held]]
    assert joined.joint.agreement == pytest.approx(np.mean(np.equal(taken, wanted)))
    assert joined.joint.chance == pytest.approx(np.bincount(wanted).max() / len(wanted))
    assert 0.5 < joined.joint.agreement < 1


@pytest.mark.slow
def test_no_figure_is_given_that_so_few_rows_cannot_support(tiny, capsys):
    call(
        stitch, "--encoders", tiny / "green", "--controllers", tiny / "red", *BRIEF, "--num-anchors", 8, "--episodes", 1
    )
    assert not {"+-", "(chance"} & set(capsys.readouterr().out.split())
    assert rows("scores.csv")[0]["action_agreement"] == ""


def test_q_values_are_never_sampled(tiny):
    saved = torch.load(tiny / "red/agent.pt")
    saved["controller"]["greedy"] = True
    torch.save(saved, "dqn.pt")
    assert "greedily" in refusal(stitch, "--controllers", "dqn.pt", "--actions", "sampled")
    assert not Path("scores.csv").exists()


def test_a_row_says_how_its_agents_were_trained_and_joined(tiny):
    for count in (60, 120):
        call(stitch, *pair(tiny), "--methods", "ridge", "--num-anchors", count, "--save-agent", f"joined{count}")
    call(stitch, "--controllers", "joined60", "joined120", *BRIEF, "--episodes", 1, "--out", "saved.csv")
    first, second = (json.loads(row["encoder_training"]) for row in rows("saved.csv"))
    assert (first.pop("stitched")["num_anchors"], second.pop("stitched")["num_anchors"]) == (60, 120)
    assert first == second
    assert (first["script"], first["num_envs"]) == ("ppo_carracing", 2)
    assert not {"seed", "device", "num_anchors"} & first.keys()
    assert set(stitch.INCIDENTAL) == set(ppo_carracing.FREE_FLAGS)


def test_the_untrained_control_keeps_nothing_of_the_training():
    green = stitch.load_agent(PRETRAINED / "carracing_green")
    before = green.weights_hash
    first, second = (stitch.untrained(green, "red", seed).network.encoder for seed in (0, 1))
    for trained, fresh, other in zip(
        *(one.parameters() for one in (green.network.encoder, first, second)), strict=True
    ):
        if trained.ndim == 1:
            assert not fresh.any()
        else:
            assert abs(torch.cosine_similarity(trained.flatten(), fresh.flatten(), 0)) < 0.15
            assert not torch.equal(fresh, other)
    assert green.weights_hash == before

    on_black = stitch.load_agent(PRETRAINED / "breakout_plain")
    assert stitch.untrained(on_black, "red").network.encoder.centre.tolist() == [255, 0, 0]


@pytest.mark.slow
@pytest.mark.parametrize("game", ["boxing", "breakout"])
@pytest.mark.parametrize("visual", ["plain", "green", "red"])
def test_the_pretrained_boxing_and_breakout_agents_score_from_the_start(game, visual):
    call(stitch, "--controllers", PRETRAINED / f"{game}_{visual}", "--episodes", 1, "--max-steps", 500)
    assert float(rows("scores.csv")[0]["score"]) >= 8, "random play scores under 4"


@pytest.mark.slow
@pytest.mark.parametrize("visual", ["plain", "green"])
def test_the_pretrained_sticky_agents_win_with_sticky_actions(visual):
    call(stitch, "--controllers", PRETRAINED / f"pong_sticky_{visual}", "--episodes", 1)
    [row] = rows("scores.csv")
    assert float(row["sticky_actions"]) == 0.25
    assert float(row["score"]) > 0


def test_anchors_are_held_out_by_whole_episodes(tiny):
    episodes = np.load(tiny / "anchors.npz")["episode"]
    pairs = stitch.split(*[torch.arange(len(episodes))] * 2, episodes)
    held_out = np.isin(range(len(episodes)), pairs.held_x)
    assert pairs.x.tolist() == np.flatnonzero(~held_out).tolist()
    assert 0.1 < held_out.mean() < 0.4
    assert not set(episodes[held_out]) & set(episodes[~held_out])


def test_relative_heads_join_through_the_encoders_own_anchors(tiny):
    call(stitch, *pair(tiny, "green_relative", "red_relative"), "--save-agent", "joined")
    assert {(row["method"], row["head"], row["num_anchors"]) for row in rows("scores.csv")} == {
        ("relative", "relative", "16")
    }
    joined, green, red = (
        torch.load(Path(run) / "agent.pt")["weights"]
        for run in ("joined", tiny / "green_relative", tiny / "red_relative")
    )
    assert all(torch.equal(joined[name], (red if name.startswith("controller") else green)[name]) for name in joined)


@pytest.mark.parametrize(
    ("encoder", "controller"), [("green_relative", "discounting"), ("discounting", "red_relative")]
)
def test_a_relative_controller_keeps_its_kind_of_head_under_an_encoder_of_the_other_kind(tiny, encoder, controller):
    relative = ("--head", "relative", "--anchors", tiny / "anchors.npz", "--num-anchors", 16)
    call(ppo_carracing, *TINY, *relative, "--decorrelate", "--seed", 5, "--run-dir", "discounting")
    encoder, controller = (name if name == "discounting" else str(tiny / name) for name in (encoder, controller))
    call(stitch, "--encoders", encoder, "--controllers", controller, *BRIEF, "--save-agent", "joined")
    joined = stitch.load_agent("joined")  # which also checks the logits that were saved
    assert joined.network.head.decorrelate == (controller == "discounting")


@pytest.mark.slow
@pytest.mark.parametrize("method", ["naive", "svd", "tuned"])
def test_a_saved_stitched_agent_is_an_ordinary_agent(tiny, method):
    call(stitch, *pair(tiny), "--methods", method, "--actions", "sampled", "--save-agent", "joined")
    call(stitch, "--encoders", "joined", *BRIEF, "--actions", "sampled", "--out", "again.csv")
    same = ("encoder_visual", "controller_visual", "encoder_seed", "controller_seed", "score", "ending")
    assert [[row[name] for name in same] for row in rows("again.csv")] == [
        [row[name] for name in same] for row in rows("scores.csv")
    ]
    call(stitch, *pair(tiny), "--encoders", "joined", "--methods", "ridge", "--out", "twice.csv")
    assert len(rows("twice.csv")) == 2
    assert "write over" in refusal(stitch, *pair(tiny), "--save-agent", tiny / "red")


@pytest.mark.slow
def test_the_controllers_task_is_played_under_the_visuals_asked_for(tiny):
    call(ppo_carracing, *TINY, "--visual", "red", "--task", "no_idle", "--run-dir", "no_idle")
    flags = ("--controllers", "no_idle", "--play-visuals", "Yellow", "far", "--renderer", "gymnasium", "--episodes", 1)
    call(stitch, *pair(tiny), *flags, "--video", "both.gif")
    played = [
        (row["play_visual"], row["controller_task"], row["renderer"], row["capped"]) for row in rows("scores.csv")
    ]
    assert played == [(visual, "no_idle", "gymnasium", "1") for visual in ("yellow", "far")]
    assert Path("both.gif").read_bytes().startswith(b"GIF")


@pytest.mark.slow
def test_the_papers_network_trains_and_stitches_frame_by_frame(tiny):
    paper = ("--preset", "paper", "--size", 44, "--frame-skip", 8)
    call(collect_anchors, *paper, "--visuals", "green", "red", "--num-anchors", 40, "--steps", 50, "--out", "a.npz")
    call(ppo_carracing, *TINY, *paper, "--run-dir", "green")
    relative = ("--head", "relative", "--anchors", "a.npz", "--num-anchors", 9)
    call(ppo_carracing, *TINY, *paper, "--visual", "red", *relative, "--run-dir", "red")
    flags = ("--anchors", "a.npz", *BRIEF, "--methods", "svd", "--save-agent", "a.pt")
    call(stitch, "--encoders", "green", "--controllers", "red", *flags)
    assert torch.load("a.pt")["weights"]["bridge.0.weight"].shape == (256, 256), "one frame's latent, not four"


@pytest.mark.slow
def test_a_boxer_is_saved_whole_and_stitches():
    call(ppo_atari, *TINY, "--env-id", "Boxing", "--frame-skip", 32, "--run-dir", "boxer")
    call(collect_anchors, "--drivers", "boxer", "--visuals", "plain", "red", "--num-anchors", 30, "--steps", 40)
    flags = ("--anchors", "anchors/anchors.npz", "--methods", "svd", "--save-agent", "a.pt", *BRIEF)
    call(stitch, "--encoders", "untrained:red", "--controllers", "boxer", *flags)
    assert torch.load("a.pt")["weights"]["bridge.0.weight"].shape == (96, 96)


def test_screening_and_the_untrained_control_need_no_play(tiny, monkeypatch):
    monkeypatch.setattr(envs, "look", lambda setup: None)
    monkeypatch.setattr(envs.Setup, "make", None)
    flags = ("--episodes", 0, "--methods", "ridge", "--num-anchors", 40, 120)
    call(stitch, *pair(tiny), "--encoders", "untrained:Green", *flags)
    assert [(row["encoder"], row["num_anchors"], row["score"]) for row in rows("scores.csv")] == [
        ("untrained:green", count, "") for count in ("40", "120")
    ]
    assert all(0 < float(row["cka"]) < 1 for row in rows("scores.csv"))


@pytest.mark.slow
def test_atari_episodes_that_are_all_one_are_reported(capsys):
    run = PRETRAINED / "pong_plain"
    saved = torch.load(run / "agent.pt")
    saved["setup"]["noop_max"] = 0
    torch.save(saved, "same_start.pt")
    flags = ("--encoders", "same_start.pt", "--controllers", "same_start.pt", "--episodes", 3, "--max-steps", 60)
    call(stitch, *flags, "--actions", "greedy")
    assert "only 1 of 3 episodes differ" in capsys.readouterr().out
    call(stitch, *flags)
    assert "differ" not in capsys.readouterr().out


@pytest.mark.slow
def test_scores_under_a_picture_are_played_again_once_it_changes():
    run = PRETRAINED / "pong_plain"
    for level, total in ((10, 1), (10, 1), (200, 2)):
        cv2.imwrite("wall.png", np.full((8, 8, 3), level, np.uint8))
        call(stitch, "--encoders", run, "--controllers", run, "--play-visuals", "wall.png", *BRIEF, "--episodes", 1)
        assert len(rows("scores.csv")) == total


@pytest.mark.slow
def test_another_games_plain_agent_takes_the_background_that_the_refusal_names():
    call(ppo_atari, *TINY, "--env-id", "SpaceInvaders", "--run-dir", "plain")
    flags = ("--encoders", "untrained:red", "--controllers", "plain", "--anchors", "a.npz", *BRIEF)
    background = refusal(stitch, *flags).split()[-2:]
    sizes = ("--num-anchors", 50, "--steps", 50)
    call(collect_anchors, "--drivers", "plain", "--visuals", "plain", "red", *sizes, *background, "--out", "a.npz")
    call(stitch, *flags, *background)
    assert [row["play_visual"] for row in rows("scores.csv")] == ["red", "red"]


def suggested(message):
    """The arguments of the command that a refusal ends with."""
    return shlex.split(message.rpartition("python ")[2])[1:]


class TestPairsThatCannotWork:
    def test_a_missing_visual(self, tiny):
        shutil.copy(tiny / "anchors.npz", "my anchors.npz")
        flags = (*pair(tiny), "--encoders", "untrained:blue", "--anchors", "my anchors.npz")
        message = refusal(stitch, *flags)
        assert not Path("scores.csv").exists()
        call(collect_anchors, *suggested(message))
        call(stitch, *flags)

    def test_another_frame_skip(self, tiny):
        message = refusal(stitch, *pair(tiny, PRETRAINED / "carracing_green"))
        assert ppo_carracing.parse_args(suggested(message)).frame_skip == 8

    def test_another_game(self, tiny):
        message = refusal(stitch, *pair(tiny, "green", PRETRAINED / "pong_plain"))
        assert "different games" in message
        assert ppo_atari.parse_args(suggested(message)).env_id == "PongNoFrameskip-v4"

    @pytest.mark.slow
    def test_relative_heads_on_other_anchors(self, tiny):
        relative = ("--head", "relative", "--anchors", tiny / "anchors.npz", "--num-anchors", 17)
        call(ppo_carracing, *TINY, *relative, "--run-dir", "other")
        flags = (*pair(tiny, controller="red_relative"), "--encoders", "other")
        call(ppo_carracing, *TINY, *suggested(refusal(stitch, *flags)), "--run-dir", "mended")
        call(stitch, *flags, "--encoders", "mended")
        assert "absolute head" in refusal(stitch, *pair(tiny), "--methods", "relative")
