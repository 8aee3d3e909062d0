"""We replace only what we wrote, two writers lose nothing, and a project can move."""

import csv
import errno
import fcntl
import shutil
import sys
import zipfile
from pathlib import Path

import cv2
import numpy as np
import pytest
from conftest import BRIEF, PRETRAINED, TINY, call, finish, pair, refusal, rows, start

import collect_anchors
import envs
import ppo_atari
import ppo_carracing
import stitch_eval

FEW = ("--num-anchors", 30, "--steps", 40)


@pytest.mark.slow
def test_a_contact_sheet_replaces_only_a_contact_sheet():
    cv2.imwrite("forest.png", np.full((8, 8, 3), 90, np.uint8))
    before = Path("forest.png").read_bytes()
    for _ in range(2):
        call(collect_anchors, "--env-id", "Pong", "--visuals", "plain", "forest.png", *FEW, "--out", "forest.npz")
    assert Path("forest.png").read_bytes() == before
    assert sorted(path.name for path in Path().glob("*.png")) == ["forest.2.png", "forest.png"]


def test_a_run_clears_away_only_its_own_leftovers():
    theirs = [Path("run/sub/.thesis.partial.tex"), Path("run/.notes.partial")]
    ours = Path("run", f".{envs.fingerprint('agent.pt')}.123.partial.pt")
    for path in (*theirs, ours):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    call(ppo_carracing, *TINY, "--run-dir", "run")
    assert [path.exists() for path in (*theirs, ours)] == [True, True, False]


@pytest.mark.slow
def test_two_collections_at_once_both_add_or_one_is_refused():
    call(collect_anchors, "--num-anchors", 300, "--steps", 1000, "--out", "a.npz")
    for process in [
        start("collect_anchors.py", "--add", "--visuals", look, "--out", "a.npz") for look in ("red", "far")
    ]:
        finish(process)
    assert {view.setup.visual for view in envs.Anchors.read("a.npz").views} == {"green", "red", "far"}

    sizes = ("--num-anchors", 300, "--steps", 1000)
    rivals = [start("collect_anchors.py", *sizes, "--seed", seed, "--out", "b.npz") for seed in (0, 1)]
    errors = [process.communicate()[1] for process in rivals]
    winner = envs.Anchors.read("b.npz").notes["request"]["seed"]
    assert rivals[winner].returncode == 0
    assert "another set" in errors[1 - winner]


@pytest.mark.slow
def test_a_saved_agent_is_never_replaced_by_another(tiny):
    for _ in range(2):
        call(stitch_eval, *pair(tiny), "--save-agent", "joined")
    before = Path("joined/agent.pt").read_bytes()
    assert "another agent" in refusal(stitch_eval, *pair(tiny, "red", "green"), "--save-agent", "joined")
    assert "no trainer made" in refusal(ppo_carracing, *TINY, "--run-dir", "joined")
    assert Path("joined/agent.pt").read_bytes() == before


@pytest.mark.slow
def test_a_mount_without_locks_still_trains_and_scores(monkeypatch):
    def no_locks(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", no_locks)
    call(ppo_carracing, *TINY, "--run-dir", "run")
    call(stitch_eval, "--encoders", "run", *BRIEF)
    assert len(rows("scores.csv")) == 2


def contents(folder):
    for path in filter(Path.is_file, Path(folder).rglob("*")):
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                yield from (archive.read(name).replace(b"\0", b"") for name in archive.namelist())
        else:
            yield path.read_bytes()


@pytest.mark.slow
def test_a_project_moves_with_its_pictures_and_names_no_home(tmp_path, monkeypatch):
    project = tmp_path / "a_persons_home/project"
    project.mkdir(parents=True)
    monkeypatch.setenv("HOME", str(project.parent))
    monkeypatch.chdir(project)
    cv2.imwrite("forest.png", np.full((8, 8, 3), 90, np.uint8))
    train = (*TINY, "--env-id", "Breakout", "--visual", "forest.png")
    stitch = ("--encoders", "untrained:plain", "--controllers", "run", "--anchors", "a.npz", *BRIEF)

    call(ppo_atari, *train, "--run-dir", project / "run")
    call(collect_anchors, "--drivers", project / "run", "--visuals", "forest.png", "plain", *FEW, "--out", "a.npz")
    call(stitch_eval, *stitch, "--controllers", project / "run", "--save-agent", "~/elsewhere")
    call(stitch_eval, "--encoders", project / "run", *BRIEF)
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(ppo_atari, "evaluate", lambda *_: sys.exit(1))
        call(ppo_atari, *train, "--head", "relative", "--anchors", project / "a.npz", "--num-anchors", 8)
    assert not any(b"a_persons_home" in content for content in contents(project.parent))

    monkeypatch.chdir(project.rename(tmp_path / "moved"))
    before = rows("scores.csv")
    call(ppo_atari, *train, "--head", "relative", "--anchors", "a.npz", "--num-anchors", 8)
    assert len(list(Path("runs").iterdir())) == 1, "it resumed"
    call(collect_anchors, "--drivers", "run", *FEW, "--out", "b.npz")
    call(stitch_eval, *stitch)
    call(stitch_eval, "--encoders", "run", *BRIEF)
    assert rows("scores.csv") == before


def test_an_agent_whose_picture_is_changed_or_gone_says_so_and_plays_under_another():
    cv2.imwrite("wall.png", np.full((8, 8, 3), 90, np.uint8))
    stitch_eval.load_agent(PRETRAINED / "pong_plain").under("wall.png").save("walled")
    cv2.imwrite("wall.png", np.full((8, 8, 3), 200, np.uint8))
    assert "has changed" in refusal(stitch_eval, "--encoders", "walled", *BRIEF)
    Path("wall.png").unlink()
    assert "no picture at" in refusal(stitch_eval, "--encoders", "walled", *BRIEF)
    call(stitch_eval, "--encoders", "walled", "--play-visuals", "red", *BRIEF)


def save_as(table, header=str, before="", encoding="utf-8-sig", **dialect):
    with open("scores.csv", "w", newline="", encoding=encoding) as file:
        file.write(before)
        writer = csv.writer(file, **dialect)
        writer.writerows([map(header, table[0]), *(row.values() for row in table), [""] * len(table[0])])


class TestTheScoresFile:
    @pytest.mark.parametrize(
        "form", [{"quoting": csv.QUOTE_ALL}, {"delimiter": ";"}, {"delimiter": "\t"}, {"header": str.title}]
    )
    def test_a_spreadsheets_copy_continues_with_its_own_columns(self, tiny, form):
        call(stitch_eval, *pair(tiny))
        first = [{"note": "mine; café, too"} | row for row in rows("scores.csv")]
        save_as(first, **form)
        Path("scores.csv").write_bytes(Path("scores.csv").read_bytes()[:-2])  # no line end at the last row
        call(stitch_eval, *pair(tiny), "--episodes", 3)
        *kept, added = envs.read_scores("scores.csv")
        assert kept == first
        assert (added["note"], added["episode_seed"]) == ("", "3")

    @pytest.mark.parametrize(
        ("form", "cells", "words"),
        [
            ({"encoding": "cp1252"}, {"encoder": "café"}, "save it as CSV UTF-8"),
            ({"encoding": "utf-16"}, {}, "save it as CSV UTF-8"),
            ({"before": "My scores,,\n"}, {}, "delete any title above its header"),
            ({"delimiter": ";"}, {"score": "36,4"}, "line 2 of scores.csv has '36,4' for its score"),
            ({}, {"score": "NaN"}, "'NaN' for its score"),
            ({}, {"score": ""}, "'' for its score"),
        ],
    )
    def test_a_copy_that_cannot_be_read_is_left_alone_and_the_cause_is_named(self, tiny, form, cells, words):
        call(stitch_eval, "--encoders", tiny / "red", *BRIEF)
        save_as([row | cells for row in rows("scores.csv")], **form)
        before = Path("scores.csv").read_bytes()
        assert words in refusal(stitch_eval, *pair(tiny))
        assert Path("scores.csv").read_bytes() == before

    def test_a_colour_that_became_a_number_is_still_the_colour(self, tiny):
        call(stitch_eval, "--encoders", tiny / "red", "--play-visuals", "008000", *BRIEF)
        save_as([row | {"play_visual": 8000} for row in rows("scores.csv")])
        assert [row["play_visual"] for row in envs.read_scores("scores.csv")] == ["008000"] * 2

    def test_a_column_that_is_added_during_a_run_shifts_nothing(self):
        scores = envs.Scores(Path("scores.csv"), envs.SCORE_COLUMNS)
        result = {"env_id": "Pong", "score": 3.5, "length": 9, "capped": 0}
        scores.add(result | {"episode_seed": 1})
        save_as([{"note": "mine"} | row for row in rows("scores.csv")])
        scores.add(result | {"episode_seed": 2})
        assert [(row["note"], row["score"]) for row in envs.read_scores("scores.csv")] == [("mine", "3.5"), ("", "3.5")]

    def test_someone_elses_file_is_left_alone(self, tiny):
        Path("scores.csv").write_text("name;mark\nx;1")
        assert "scores.csv must name the column" in refusal(stitch_eval, *pair(tiny))
        assert Path("scores.csv").read_text() == "name;mark\nx;1"

    def test_a_name_never_becomes_a_formula(self, tiny):
        shutil.copytree(tiny / "green", '=SUM(1;"2")')
        call(stitch_eval, *pair(tiny), "--encoders", '=SUM(1;"2")')
        assert rows("scores.csv")[0]["encoder"] == './=SUM(1;"2")'


def test_a_suggested_command_keeps_every_character_of_a_name(tiny):
    name = "Screenshot 10.00\u202fAM.npz"
    shutil.copy(tiny / "anchors.npz", name)
    assert f"'{name}'" in refusal(stitch_eval, *pair(tiny), "--encoders", "untrained:blue", "--anchors", name)
