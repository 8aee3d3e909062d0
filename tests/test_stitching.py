"""stitch_eval.py, from agents to scores."""

import csv
import re
import shlex
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from conftest import PRETRAINED, TINY, call, refusal, rows

import collect_anchors
import envs
import ppo_atari
import ppo_carracing
import stitch_eval as stitch

BRIEF = ("--episodes", 2, "--max-steps", 12, "--kernel-features", 64, "--device", "cpu")


def pair(tiny, encoder="green", controller="red"):
    return "--encoders", tiny / encoder, "--controllers", tiny / controller, "--anchors", tiny / "anchors.npz", *BRIEF


def means(path="scores.csv"):
    scores = {}
    for row in rows(path):
        scores.setdefault((row["encoder_visual"], row["method"]), []).append(float(row["score"]))
    return {cell: np.mean(values) for cell, values in scores.items()}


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


def test_pretrained_pong_loses_when_joined_naively_and_wins_when_stitched():
    plain, green = PRETRAINED / "pong_plain", PRETRAINED / "pong_green"
    call(collect_anchors, "--drivers", green, "--visuals", "plain", "green", "--num-anchors", 6000, "--steps", 6000)
    flags = ("--anchors", "anchors/anchors.npz", "--methods", "naive", "kernel", "--episodes", 2, "--max-steps", 800)
    call(stitch, "--encoders", plain, "--controllers", green, *flags)
    assert means()["plain", "naive"] < -8
    assert means()["plain", "kernel"] > 2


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
        assert row["default"] == "0" or all(
            float(row["action_agreement"]) >= float(one["action_agreement"]) for one in maps
        )


def test_anchors_are_held_out_by_whole_episodes(tiny):
    held_out, episodes = stitch.Anchors(tiny / "anchors.npz").held_out.numpy(), np.load(tiny / "anchors.npz")["episode"]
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
    joined = stitch.load_agent("joined", [], torch.device("cpu"))  # which also checks the logits that were saved
    assert joined.agent.head.decorrelate == (controller == "discounting")


@pytest.mark.parametrize("method", ["naive", "svd", "tuned"])
def test_a_saved_stitched_agent_is_an_ordinary_agent(tiny, method):
    call(stitch, *pair(tiny), "--methods", method, "--actions", "sampled", "--save-agent", "joined")
    call(
        stitch, "--encoders", "joined", "--controllers", "joined", *BRIEF, "--actions", "sampled", "--out", "again.csv"
    )
    same = ("encoder_visual", "encoder_seed", "controller_seed", "score", "ending")
    assert [[row[name] for name in same] for row in rows("again.csv")] == [
        [row[name] for name in same] for row in rows("scores.csv")
    ]
    call(stitch, *pair(tiny), "--encoders", "joined", "--methods", "ridge", "--out", "twice.csv")
    assert len(rows("twice.csv")) == 2
    assert "write over" in refusal(stitch, *pair(tiny), "--save-agent", tiny / "red")


def test_the_controllers_task_is_played_under_the_visuals_asked_for(tiny):
    call(ppo_carracing, *TINY, "--visual", "red", "--task", "no_idle", "--run-dir", "no_idle")
    flags = ("--controllers", "no_idle", "--play-visuals", "Yellow", "far", "--renderer", "gymnasium", "--episodes", 1)
    call(stitch, *pair(tiny), *flags, "--video", "both.gif")
    played = [
        (row["play_visual"], row["controller_task"], row["renderer"], row["capped"]) for row in rows("scores.csv")
    ]
    assert played == [(visual, "no_idle", "gymnasium", "1") for visual in ("yellow", "far")]
    assert Path("both.gif").read_bytes().startswith(b"GIF")


def test_the_papers_network_trains_and_stitches_frame_by_frame(tiny):
    paper = ("--preset", "paper", "--size", 44, "--frame-skip", 8)
    call(collect_anchors, *paper, "--visuals", "green", "red", "--num-anchors", 40, "--steps", 50, "--out", "a.npz")
    call(ppo_carracing, *TINY, *paper, "--run-dir", "green")
    call(
        ppo_carracing,
        *TINY,
        *paper,
        "--visual",
        "red",
        "--head",
        "relative",
        "--anchors",
        "a.npz",
        "--num-anchors",
        9,
        "--run-dir",
        "red",
    )
    call(
        stitch,
        "--encoders",
        "green",
        "--controllers",
        "red",
        "--anchors",
        "a.npz",
        *BRIEF,
        "--methods",
        "svd",
        "--save-agent",
        "a.pt",
    )
    assert torch.load("a.pt")["weights"]["bridge.0.weight"].shape == (256, 256), "one frame's latent, not four"


def test_a_pooled_boxer_is_saved_whole_and_stitches():
    call(ppo_atari, *TINY, "--env-id", "Boxing", "--frame-skip", 32, "--run-dir", "boxer")
    call(collect_anchors, "--drivers", "boxer", "--visuals", "plain", "red", "--num-anchors", 30, "--steps", 40)
    flags = ("--anchors", "anchors/anchors.npz", "--methods", "svd", "--save-agent", "a.pt", *BRIEF)
    call(stitch, "--encoders", "untrained:red", "--controllers", "boxer", *flags)
    assert torch.load("a.pt")["weights"]["bridge.0.weight"].shape == (96, 96)


def test_screening_and_the_untrained_control_need_no_play(tiny, monkeypatch):
    monkeypatch.setattr(envs.Setup, "make", lambda self: None)
    call(
        stitch,
        *pair(tiny),
        "--encoders",
        "untrained:Green",
        "--episodes",
        0,
        "--methods",
        "ridge",
        "--num-anchors",
        40,
        120,
    )
    assert [(row["encoder"], row["num_anchors"], row["score"]) for row in rows("scores.csv")] == [
        ("untrained:green", count, "") for count in ("40", "120")
    ]
    assert all(0 < float(row["cka"]) < 1 for row in rows("scores.csv"))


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


def test_scores_under_a_picture_are_played_again_once_it_changes():
    run = PRETRAINED / "pong_plain"
    for level, total in ((10, 1), (10, 1), (200, 2)):
        cv2.imwrite("wall.png", np.full((8, 8, 3), level, np.uint8))
        envs.backgrounds.load_clips.cache_clear()  # as in a new process
        call(stitch, "--encoders", run, "--controllers", run, "--play-visuals", "wall.png", *BRIEF, "--episodes", 1)
        assert len(rows("scores.csv")) == total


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

    def test_no_anchors(self, tiny):
        flags = (*pair(tiny), "--anchors", "None")
        fix = suggested(refusal(stitch, *flags))
        call(collect_anchors, *fix, "--num-anchors", 30, "--steps", 40)
        call(stitch, *flags, "--anchors", fix[-1])

    def test_other_preprocessing(self, tiny):
        message = refusal(stitch, *pair(tiny, PRETRAINED / "carracing_green"))
        assert ppo_carracing.parse_args(suggested(message)).frame_skip == 8

    def test_another_game(self, tiny):
        message = refusal(stitch, *pair(tiny, "green", PRETRAINED / "pong_plain"))
        assert "different games" in message
        assert ppo_atari.parse_args(suggested(message)).env_id == "PongNoFrameskip-v4"

    def test_relative_heads_on_other_anchors(self, tiny):
        relative = ("--head", "relative", "--anchors", tiny / "anchors.npz", "--num-anchors", 17)
        call(ppo_carracing, *TINY, *relative, "--run-dir", "other")
        flags = (*pair(tiny, controller="red_relative"), "--encoders", "other")
        call(ppo_carracing, *TINY, *suggested(refusal(stitch, *flags)), "--run-dir", "mended")
        call(stitch, *flags, "--encoders", "mended")
        assert "absolute head" in refusal(stitch, *pair(tiny), "--methods", "relative")


class TestTheScoresFile:
    @pytest.fixture
    def played(self, monkeypatch):
        seeds, play = [], envs.play
        monkeypatch.setattr(
            envs, "play", lambda setup, policy, new, *rest: play(setup, policy, seeds.extend(new) or new, *rest)
        )
        return seeds

    def test_finished_rows_are_kept_and_not_played_again(self, tiny, played):
        call(stitch, *pair(tiny))
        before = Path("scores.csv").read_text()
        call(stitch, *pair(tiny), "--episodes", 3, "--encoders", f"{tiny}/green/agent.pt")
        assert played == [1, 2, 3]
        assert Path("scores.csv").read_text().startswith(before)

    @pytest.mark.parametrize(
        "change", [("--actions", "sampled"), ("--num-anchors", 100), ("--svd-scaling", "center"), ("--max-steps", 5)]
    )
    def test_other_settings_are_played_again(self, tiny, played, change):
        call(stitch, *pair(tiny), "--methods", "svd")
        call(stitch, *pair(tiny), "--methods", "svd", *change)
        assert played == [1, 2, 1, 2]

    def test_other_weights_or_anchors_at_the_same_path_are_played_again(self, tiny, played):
        shutil.copytree(tiny, "copy")
        call(stitch, *pair(Path("copy")))
        shutil.copy(tiny / "green_relative/agent.pt", "copy/green")
        call(stitch, *pair(Path("copy")))
        Path("copy/anchors.npz").unlink()
        sizes = ("--frame-skip", 8, "--num-anchors", 120, "--steps", 121)
        call(collect_anchors, "--visuals", "green", "red", *sizes, "--out", "copy/anchors.npz")
        call(stitch, *pair(Path("copy")))
        assert played == [1, 2] * 3

    def test_a_spreadsheets_copy_continues_with_its_own_columns(self, tiny, played):
        call(stitch, *pair(tiny))
        first = [{"note": "mine"} | row for row in rows("scores.csv")]
        with open("scores.csv", "w", newline="", encoding="utf-8-sig") as file:
            writer = csv.DictWriter(file, first[0], quoting=csv.QUOTE_ALL)
            writer.writeheader()
            writer.writerows(first)
            file.truncate(file.tell() - 2)  # no line end at the last row
        call(stitch, *pair(tiny), "--episodes", 3)
        assert played == [1, 2, 3]
        assert rows("scores.csv")[:2] == first
        assert rows("scores.csv")[2]["episode_seed"] == "3"

    def test_someone_elses_file_is_left_alone(self, tiny):
        Path("scores.csv").write_text("name;mark\nx;1")
        assert "--out" in refusal(stitch, *pair(tiny))
        assert Path("scores.csv").read_text() == "name;mark\nx;1"

    def test_a_name_never_becomes_a_formula(self, tiny):
        shutil.copytree(tiny / "green", '=SUM(1;"2")')
        call(stitch, *pair(tiny), "--encoders", '=SUM(1;"2")')
        assert rows("scores.csv")[0]["encoder"] == './=SUM(1;"2")'
