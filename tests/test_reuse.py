"""A stored run, score or anchor set is reused only if everything that made it is the same."""

import shutil
import sys
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest
from conftest import BRIEF, PRETRAINED, TINY, call, edited, forget_game, pair, refusal, rows

import collect_anchors
import envs
import ppo_atari
import ppo_carracing
import stitch_eval
from envs import carracing

FEW = ("--num-anchors", 30, "--steps", 40)
BREAKOUT = (*TINY, "--env-id", "Breakout")


def paint(path, level):
    cv2.imwrite(str(path), np.full((8, 8, 3), level, np.uint8))


def runs():
    return len(list(Path("runs").iterdir()))


class TestRuns:
    def train(self, edits, *flags):
        call(edited("ppo_carracing.py", edits), *TINY, *flags)

    @pytest.mark.slow
    def test_words_and_plumbing_start_no_new_run_and_a_formula_does(self):
        self.train({})
        self.train({"# ---- PPO ----": "# PPO\n\n\n", "the figures to log": "figures", "SECONDS = 15": "SECONDS = 9"})
        assert runs() == 1
        self.train({"policy_loss = -torch": "policy_loss = torch"})
        self.train({"return self.actor(hidden)": "return -self.actor(hidden)"})
        assert runs() == 3

    @pytest.mark.slow
    @pytest.mark.parametrize(
        ("line", "file"),
        [
            ("from mylib import losses", "mylib/losses.py"),
            ("import mylib.losses", "mylib/terms.py"),
            ("def later():\n    from mylib.losses import terms", "mylib/terms.py"),
            ("__import__('mylib.' + 'terms')", "mylib/terms.py"),
            ("Path('weights.txt').read_text()", "weights.txt"),
        ],
    )
    def test_each_file_of_the_users_that_the_script_uses_counts_and_no_other(self, line, file, game):
        Path("mylib").mkdir()
        Path("mylib/losses.py").write_text("from . import terms\n")
        for name in ("mylib/terms.py", "mylib/unused.py", "weights.txt"):
            Path(name).touch()
        for edit, count in ((None, 1), ("mylib/unused.py", 1), (file, 2)):
            if edit:
                Path(edit).write_text(Path(edit).read_text() + "BONUS = 2\n")
            forget_game()
            sys.modules.pop("mylib", None)
            self.train({"# ---- PPO ----": line})
            assert runs() == count

    @pytest.mark.slow
    def test_a_named_folder_refuses_other_code_until_told_to_carry_on(self, capsys):
        self.train({}, "--run-dir", "run")
        other = edited("ppo_carracing.py", {"errors.mean() / 2": "errors.mean()"})
        assert "--carry-on" in refusal(other, *TINY, "--run-dir", "run")
        assert "differs in seed" in refusal(other, *TINY, "--run-dir", "run", "--carry-on", "--seed", 2)
        call(other, *TINY, "--run-dir", "run", "--carry-on")
        assert "already finished" in capsys.readouterr().out

    @pytest.mark.slow
    def test_the_rows_of_envs_that_a_run_uses_count_and_others_do_not(self, monkeypatch):
        call(ppo_carracing, *TINY)
        monkeypatch.setitem(carracing.TASKS, "slow", carracing.Task(frames=5))
        call(ppo_carracing, *TINY)
        assert runs() == 1
        monkeypatch.setitem(carracing.TASKS, "standard", carracing.Task(frame_cost=1.0))
        call(ppo_carracing, *TINY)
        assert runs() == 2

    def test_the_code_of_envs_counts(self, monkeypatch):
        shutil.copytree(Path(envs.__file__).parent, "copy")
        monkeypatch.setattr(envs.setups, "__file__", str(Path("copy/setups.py").resolve()))
        car, pong = envs.Setup("CarRacing", "green"), envs.Setup("Pong", "plain")
        before = car.code, pong.code
        Path("copy/carracing/race.py").write_text(Path("copy/carracing/race.py").read_text().replace("-100.0", "-50.0"))
        assert car.code != before[0]
        assert pong.code == before[1]
        for name in ("lanes", "vector", "workers", "video"):  # these only schedule and film
            Path(f"copy/playing/{name}.py").write_text("EDITED = True")
        assert pong.code == before[1]

    @pytest.mark.slow
    def test_anchors_count_by_their_frames(self):
        for pairing in ("replay", "recolour"):
            Path("a.npz").unlink(missing_ok=True)
            looks = ("--visuals", "green", "blue", "--frame-skip", 8)
            call(collect_anchors, *looks, *FEW, "--pairing", pairing, "--out", "a.npz")
            call(
                ppo_carracing, *TINY, "--visual", "blue", "--head", "relative", "--anchors", "a.npz", "--num-anchors", 8
            )
        assert runs() == 2

    @pytest.mark.slow
    def test_dropping_a_relative_heads_flags_is_a_change(self):
        call(collect_anchors, "--env-id", "Breakout", "--frame-skip", 8, "--num-anchors", 576, "--steps", 600)
        flags = (*BREAKOUT, "--head", "relative", "--anchors", "anchors/anchors.npz", "--run-dir", "run")
        call(ppo_atari, *flags, "--no-decorrelate", "--num-anchors", 8)
        assert "differs in num_anchors, decorrelate" in refusal(ppo_atari, *flags)

    @pytest.mark.slow
    def test_a_picture_counts_by_its_content_and_not_its_place(self):
        for name, level, count in (("wall.png", 10, 1), ("copy/wall.png", 10, 1), ("wall.png", 200, 2)):
            Path(name).parent.mkdir(exist_ok=True)
            paint(name, level)
            call(ppo_atari, *BREAKOUT, "--visual", name)
            assert runs() == count


@pytest.fixture
def played(monkeypatch):
    """The seeds of the episodes that are really played."""
    seeds, play = [], envs.play

    def spy(setup, policy, new, *rest, **options):
        seeds.extend(new)
        return play(setup, policy, new, *rest, **options)

    monkeypatch.setattr(envs, "play", spy)
    return seeds


def differing_columns():
    first, *_, last = rows("scores.csv")
    return {name for name in first if first[name] != last[name]}


class TestScores:
    def test_finished_rows_are_kept_and_not_played_again(self, tiny, played, capsys):
        call(stitch_eval, *pair(tiny))
        before = Path("scores.csv").read_text()
        call(stitch_eval, *pair(tiny), "--episodes", 3, "--encoders", f"{tiny}/green/agent.pt")
        assert played == [1, 2, 1, 3], "one stored episode is replayed as a check"
        assert "Reused 2 episodes from scores.csv, and played 1" in capsys.readouterr().out
        assert Path("scores.csv").read_text().startswith(before)
        assert len(rows("scores.csv")) == 3

    @pytest.mark.slow
    @pytest.mark.parametrize(
        "change",
        [
            *(("--actions", "sampled"), ("--num-anchors", 100), ("--max-steps", 5)),
            *(("--seed", 1), ("--kernel-features", 8), ("--renderer", "gymnasium")),
            ("--svd-scaling", "center", "--methods", "svd"),
        ],
    )
    def test_each_other_setting_is_played_again_and_has_a_column(self, tiny, played, change):
        call(stitch_eval, *pair(tiny), "--methods", "kernel", *change[2:])
        call(stitch_eval, *pair(tiny), "--methods", "kernel", *change)
        assert played == [1, 2, 1, 2]
        assert change[0][2:].replace("-", "_") in differing_columns()

    @pytest.mark.slow
    def test_other_weights_or_anchors_at_the_same_path_are_played_again(self, tiny, played):
        shutil.copytree(tiny, "copy")
        call(stitch_eval, *pair(Path("copy")))
        shutil.copy(tiny / "green_relative/agent.pt", "copy/green")
        call(stitch_eval, *pair(Path("copy")))
        Path("copy/anchors.npz").unlink()
        sizes = ("--frame-skip", 8, "--num-anchors", 120, "--steps", 121)
        call(collect_anchors, "--visuals", "green", "red", *sizes, "--out", "copy/anchors.npz")
        call(stitch_eval, *pair(Path("copy")))
        assert played == [1, 2] * 3
        assert {"anchors_id", "agent_hash"} <= differing_columns()

    @pytest.mark.slow
    def test_an_edited_map_is_played_again_and_a_new_comment_is_not(self, tiny, played):
        for edits in ({}, {"# ---- Stitching ----": "# Joining"}, {"weight = rotation *": "weight = -rotation *"}):
            call(edited("stitch_eval.py", edits), *pair(tiny), "--methods", "svd")
        assert played == [1, 2, 1, 1, 2]

    def test_a_setting_that_a_copy_adds_gets_a_column(self, tiny):
        edits = {"    # How to score\n": "    damping: float = 0.5\n"}
        call(stitch_eval, *pair(tiny))
        call(edited("stitch_eval.py", edits), *pair(tiny), "--damping", 0.25)
        assert [row["damping"] for row in rows("scores.csv")] == ["", "", "0.25", "0.25"]

    def test_an_edited_colour_or_task_is_played_again(self, tiny, played, monkeypatch):
        call(stitch_eval, "--encoders", tiny / "red", *BRIEF)
        monkeypatch.setitem(carracing.COLOURS, "red", carracing.COLOURS["blue"])
        call(stitch_eval, "--encoders", tiny / "red", *BRIEF)
        monkeypatch.setitem(carracing.TASKS, "standard", replace(carracing.TASKS["standard"], frame_cost=1.1))
        call(stitch_eval, "--encoders", tiny / "red", *BRIEF)
        assert played == [1, 2] * 3
        *_, before, _, after = (float(row["score"]) for row in rows("scores.csv"))
        assert after == pytest.approx(before - 12 * 8, abs=0.01)

    def test_a_copy_under_another_name_gets_its_rows_without_playing(self, tiny, played):
        shutil.copytree(tiny / "red", "twin")
        call(stitch_eval, "--encoders", tiny / "red", "twin", *BRIEF)
        assert played == [1, 2]
        assert [row["encoder"] for row in rows("scores.csv")[2:]] == ["twin", "twin"]
        assert len({row["score"] for row in rows("scores.csv")[::2]}) == 1

    @pytest.mark.slow
    def test_an_agent_plays_under_its_own_renderer(self):
        call(ppo_carracing, *TINY, "--renderer", "gymnasium", "--frame-skip", 64, "--run-dir", "stock")
        call(stitch_eval, "--encoders", "stock", *BRIEF, "--max-steps", 1)
        assert rows("scores.csv")[0]["renderer"] == "gymnasium"

    def test_another_visual_gets_no_agreement_from_the_encoders_own(self, tiny):
        call(stitch_eval, *pair(tiny), "--play-visuals", "green", "blue", "--episodes", 1)
        assert [bool(row["action_agreement"]) for row in rows("scores.csv")] == [True, False]


class TestAnchors:
    @pytest.mark.slow
    def test_frames_of_a_picture_that_has_been_replaced_are_refused_until_drawn_again(self):
        plain = PRETRAINED / "pong_plain"
        collect = ("--drivers", plain, "--visuals", "plain", "wall.png", *FEW, "--out", "a.npz")
        stitch = ("--encoders", "untrained:wall.png", "--controllers", plain, "--anchors", "a.npz", "--episodes", 0)
        paint("wall.png", 10)
        call(collect_anchors, *collect)
        paint("wall.png", 200)
        assert "another picture" in refusal(stitch_eval, *stitch)
        call(collect_anchors, *collect)
        call(stitch_eval, *stitch)
        assert (
            np.median(envs.Anchors.read("a.npz").frames(stitch_eval.load_agent(plain).setup.under("wall.png"))) == 200
        )

    @pytest.mark.slow
    def test_frames_with_another_background_are_refused_with_the_command_that_mends_them(self):
        plain, green = PRETRAINED / "pong_plain", PRETRAINED / "pong_green"
        looks = ("--visuals", "plain", "green", "--background", "5cba5c")
        call(collect_anchors, "--drivers", plain, *looks, *FEW, "--out", "a.npz")
        stitch = ("--encoders", green, "--controllers", plain, "--anchors", "a.npz", "--episodes", 0)
        call(collect_anchors, *refusal(stitch_eval, *stitch).rpartition("collect_anchors.py")[2].split())
        call(stitch_eval, *stitch)

    def test_frames_in_a_colour_that_has_been_edited_are_refused(self, tiny, monkeypatch):
        monkeypatch.setitem(carracing.COLOURS, "red", carracing.COLOURS["blue"])
        assert "another picture, colour" in refusal(stitch_eval, *pair(tiny))

    @pytest.mark.slow
    def test_a_look_is_added_to_another_games_set_with_the_background_that_the_refusal_names(self):
        call(collect_anchors, "--env-id", "SpaceInvaders", *FEW)
        adding = ("--add", "--visuals", "red")
        call(collect_anchors, *adding, *refusal(collect_anchors, *adding).split()[-2:])
        assert np.median(np.load("anchors/anchors.npz")["frames_1"], axis=(0, 1, 2, 3)).tolist() == [255, 0, 0]
