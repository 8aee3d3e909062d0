"""Whatever the user changes in their env, the next result is the new one."""

import importlib
import shlex
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest
from conftest import TINY, call, forget_game, refusal, rows, write_game

import collect_anchors
import envs
import ppo_gym
import stitch_eval

pytestmark = pytest.mark.usefixtures("game")

CATCH = ("--env-id", "my_game:Catch-v0", *TINY, "--frame-skip", 1)
SCORE = ("--controllers", "run", "--script", "my_game", "--episodes", 3)
LAST_REWARD = "1.0 if abs(self.block - self.paddle) <= 5 else -1.0"
IMPORTS = "import numpy as np\n"

# How the env comes by the reward for an episode, and how the user sets it.
WAYS = {
    "an import that may fail": (
        ("try:\n    import rules\nexcept ImportError:\n    pass\n", "rules.PRIZE"),
        lambda prize: Path("rules.py").write_text(f"PRIZE = {prize}"),
    ),
    "an import by name": (
        ("", "__import__('rules').PRIZE"),
        lambda prize: Path("rules.py").write_text(f"PRIZE = {prize}"),
    ),
    "a data file": (
        ("", "float(open('rules.json').read())"),
        lambda prize: Path("rules.json").write_text(str(prize)),
    ),
    "a file that a library reads": (
        ("import cv2\n", "int(cv2.imread('rules.png')[0, 0, 0])"),
        lambda prize: cv2.imwrite("rules.png", np.full((1, 1), prize, np.uint8)),
    ),
}


def scores():
    return [float(row["score"]) for row in rows("scores.csv")]


@pytest.mark.slow
@pytest.mark.parametrize(("code", "set_prize"), WAYS.values(), ids=WAYS)
def test_a_change_in_what_the_env_uses_is_a_new_run_and_a_new_score(code, set_prize, capsys):
    imports, prize = code
    set_prize(2)
    write_game(IMPORTS, IMPORTS + imports, LAST_REWARD, prize)
    for _ in range(2):
        call(ppo_gym, *CATCH, "--run-dir", "run")
        call(stitch_eval, *SCORE)
    out = capsys.readouterr().out
    assert (out.count("already finished"), out.count("Reused 3 episodes")) == (1, 1)

    set_prize(7)
    forget_game()
    assert "other code" in refusal(ppo_gym, *CATCH, "--run-dir", "run")
    call(stitch_eval, *SCORE)
    assert scores() == [2] * 3 + [7] * 3
    assert len({row["env_code"] for row in rows("scores.csv")}) == 2


def code_of(env_id="my_game:Catch-v0"):
    forget_game()
    envs.import_named(env_id)
    return envs.env_code(envs.Setup(env_id, "plain"))


def test_the_keywords_of_a_registration_count_and_comments_and_logs_do_not():
    logs = "        print(open('log', 'a+').read(), file=open('log', 'a'))\n        self.speed = speed"
    write_game("        self.speed = speed", logs)
    before = code_of()
    write_game("        self.speed = speed", logs + "  # in rows")
    assert code_of() == before

    Path("games").mkdir()
    Path("games/__init__.py").write_text("from games import register")
    codes = set()
    for limit in (500, 600):  # which no short play would meet
        registering = f"gymnasium.register('Dial-v0', 'my_game:Catch', max_episode_steps={limit})"
        Path("games/register.py").write_text(f"import gymnasium\n{registering}")
        codes.add(code_of("games:Dial-v0"))
    assert len(codes) == 2


@pytest.mark.parametrize("pattern", ["level_{}.txt", "levels/{}.txt", "levels/{}/map.txt"])
def test_a_level_that_no_short_play_meets_counts_and_a_file_that_is_no_level_does_not(pattern):
    write_game("self.height = 0", f"self.height = int(open({pattern!r}.format(int(seed == 7))).read())")
    levels = [Path(pattern.format(number)) for number in range(2)]
    for level in levels:
        level.parent.mkdir(parents=True, exist_ok=True)
        level.write_text("0")
    before = code_of()
    Path("notes.txt").write_text("try a lower gamma")
    assert code_of() == before
    levels[1].write_text("2")
    assert code_of() != before


def test_an_installed_envs_code_counts():
    package = Path("site-packages/theirs").resolve()
    package.mkdir(parents=True)
    Path("my_game.py").rename(package / "__init__.py")
    sys.path.append(str(package.parent))
    with (package / "__init__.py").open("a") as file:
        file.write("from theirs import later_levels\n")
    codes = set()
    for level in (1, 22):
        (package / "later_levels.py").write_text(f"LEVEL = {level}")
        importlib.invalidate_caches()
        codes.add(code_of("theirs:Catch-v0"))
    assert len(codes) == 2


@pytest.mark.slow
def test_a_change_that_no_hash_sees_is_found_by_replaying_a_stored_episode(monkeypatch):
    prize = "float(__import__('os').environ['PRIZE']) * 1e-5 if self.np_random_seed < 10 else 0"
    write_game(LAST_REWARD, prize)
    call(ppo_gym, *CATCH, "--run-dir", "run")
    for value in ("2", "7", "7"):
        monkeypatch.setenv("PRIZE", value)
        call(stitch_eval, *SCORE)
    assert scores() == [2e-5] * 3 + [7e-5] * 3


@pytest.mark.slow
@pytest.mark.parametrize("edit", [("(10, 10, 50)", "(10, 90, 50)"), ("(250, 220, 90)", "(250, 20, 90)")])
def test_anchors_that_the_env_no_longer_shows_are_refused_until_drawn_again(edit):
    call(ppo_gym, *CATCH, "--run-dir", "run")
    looks = ("--visuals", "plain", "theme=night")
    call(collect_anchors, "--drivers", "run", *looks, "--num-anchors", 60, "--steps", 90, "--out", "a.npz")
    stitching = (*SCORE, "--encoders", "untrained:theme=night", "--anchors", "a.npz", "--methods", "ridge")
    training = (*CATCH, "--visual", "theme=night", "--head", "relative", "--anchors", "a.npz", "--num-anchors", 8)

    write_game("<= 5", "<= 50")  # which changes no frame
    call(stitch_eval, *stitching)
    write_game(*edit)
    assert "no longer shows the theme=night frames" in refusal(ppo_gym, *training)
    call(collect_anchors, *shlex.split(refusal(stitch_eval, *stitching).rpartition("collect_anchors.py")[2]))
    call(stitch_eval, *stitching)
    call(ppo_gym, *training)


@pytest.mark.slow
def test_anchors_of_an_env_that_does_not_repeat_stand_until_its_code_changes():
    unseeded = ("self.np_random.integers", "np.random.default_rng().integers")
    write_game(*unseeded)
    call(ppo_gym, *CATCH, "--run-dir", "run")
    looks = ("--visuals", "plain", "inverted")
    call(collect_anchors, "--drivers", "run", *looks, "--num-anchors", 60, "--steps", 90, "--out", "a.npz")
    stitching = (*SCORE, "--encoders", "untrained:inverted", "--anchors", "a.npz", "--methods", "ridge")
    call(stitch_eval, *stitching)
    write_game(*unseeded, "(200, 225, 255)", "(0, 225, 255)")
    assert "no longer shows" in refusal(stitch_eval, *stitching)
