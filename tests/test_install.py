"""The console commands, installed in a new venv and run in an empty folder.

The venv borrows this one's dependencies, to stay quick and offline. With FULL_INSTALL=1 it downloads its own.
"""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from conftest import ROOT, TINY, rows


def run(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_every_command_works_outside_the_checkout(source, tmp_path, monkeypatch):
    for package in ("envs", "tools", "pretrained"):
        shutil.copytree(ROOT / package, f"project/{package}", ignore=shutil.ignore_patterns("__pycache__"))
    for path in [*ROOT.glob("*.py"), *(ROOT / name for name in ("pyproject.toml", "README.md", "LICENSE"))]:
        shutil.copy(path, "project")
    if source == "wheel":
        run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-build-isolation", "./project")
        [target] = tmp_path.glob("*.whl")
    else:
        for command in ("init", "add .", "-c user.name=test -c user.email=test@example.com commit -m test"):
            run("git", "-C", "project", *command.split())
        target = f"git+{(tmp_path / 'project').as_uri()}"

    run(sys.executable, "-m", "venv", "--without-pip", "venv")
    install = (sys.executable, "-m", "pip", "--python", "venv/bin/python", "install", target)
    if os.environ.get("FULL_INSTALL"):
        run(*install, "torch==2.13.0")
    else:
        (next(Path("venv/lib").glob("*/site-packages")) / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
        run(*install, "--no-index", "--no-build-isolation")

    (tmp_path / "empty").mkdir()
    monkeypatch.chdir("empty")
    commands = tmp_path / "venv/bin"
    run(commands / "ppo-carracing", *TINY, "--num-workers", 2, "--run-dir", "car")
    if source == "git" and not os.environ.get("FULL_INSTALL"):
        return  # pip builds the same wheel from a git URL, and each command takes seconds to start
    run(commands / "ppo-atari", *TINY, "--env-id", "Breakout", "--run-dir", "breakout")
    sizes = ("--num-anchors", 20, "--steps", 20)
    run(commands / "collect-anchors", "--drivers", "breakout", "--visuals", "plain", "red", *sizes)
    agents = ("--encoders", "untrained:red", "--controllers", "breakout", "--anchors", "anchors/anchors.npz")
    run(commands / "stitch-eval", *agents, "--episodes", 1, "--local-steps", 2)
    assert [(row["env_id"], row["play_visual"]) for row in rows("scores.csv")] == [("BreakoutNoFrameskip-v4", "red")]

    cars = ("--encoders", "pretrained/carracing_red", "--controllers", "pretrained/carracing_green/")
    run(commands / "stitch-eval", *cars, "--methods", "naive", "--episodes", 1, "--max-steps", 5, "--out", "cars.csv")
    assert rows("cars.csv")[0]["encoder"] == "pretrained/carracing_red"
    hint = subprocess.run(
        [commands / "stitch-eval", *map(str, agents), "--encoders", "untrained:blue"], stderr=subprocess.PIPE
    )
    assert b"Run: collect-anchors --add" in hint.stderr

    shutil.copy(ROOT / "examples/catch.py", "my_game.py")
    run(commands / "ppo-gym", *TINY, "--env-id", "my_game:Catch-v0", "--num-workers", 2, "--run-dir", "catch")
    run(commands / "stitch-compare", "catch", "--out", "figures")
    assert Path("figures/table.csv").exists()
    run(commands / "stitch-export", "car", "--out", "car.onnx")
    assert Path("car.onnx").exists()
    for tool in ("stitch-adapt", "stitch-import"):
        run(commands / tool, "--help")
