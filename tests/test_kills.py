"""A hundred kills at random moments lose and repeat nothing. It takes minutes: KILLS=100 pytest tests/test_kills.py"""

import multiprocessing
import os
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import TINY, call, pair, rows

import collect_anchors
import envs
import ppo_carracing
import stitch_eval

KILLS = int(os.environ.get("KILLS", 0))
pytestmark = pytest.mark.skipif(not KILLS, reason="set KILLS=100")


def survive(script, flags_for, check, longest):
    """Run numbered commands, each until it finishes, and check after each of a third of the kills."""
    rng, kills, number = random.Random(0), 0, 0
    while kills < -(-KILLS // 3):
        # A forked process has torch already, so the kill falls in the work and not in the imports.
        process = multiprocessing.get_context("fork").Process(target=call, args=(script, *flags_for(number)))
        process.start()
        process.join(rng.uniform(0, longest))
        process.kill()
        process.join()
        assert process.exitcode in (0, -9)
        check(number)
        kills += process.exitcode == -9
        number += process.exitcode == 0
    call(script, *flags_for(number))
    check(number)
    return number + 1


def test_training(monkeypatch):
    monkeypatch.setattr(ppo_carracing, "CHECKPOINT_SECONDS", 0)  # so that many kills fall in a write
    safe = {}

    def check(number):
        run, before = Path(f"run{number}"), safe.get(number, [])
        if (run / "agent.pt").exists():
            safe[number] = [float(row["seconds"]) for row in rows(run / "metrics.csv")]
        elif (run / "checkpoint.pt").exists():
            safe[number] = [row["seconds"] for row in torch.load(run / "checkpoint.pt")["rows"]]
        assert safe.get(number, [])[: len(before)] == before

    flags = (*TINY, "--total-timesteps", 640, "--eval-every", 160)
    for number in range(survive(ppo_carracing, lambda number: (*flags, "--run-dir", f"run{number}"), check, 3)):
        assert [int(row["global_step"]) for row in rows(f"run{number}/metrics.csv")] == list(range(16, 641, 16))
        assert stitch_eval.load_agent(f"run{number}")
        assert not list(Path(f"run{number}").glob("*.partial*"))


def test_collecting():
    call(collect_anchors, "--num-anchors", 300, "--steps", 300, "--out", "a.npz")
    safe = dict(np.load("a.npz"))

    def check(number):
        now = dict(np.load("a.npz"))
        assert all(np.array_equal(now[name], safe[name]) for name in safe if name != "meta")
        safe.update(now)

    def colour(number):
        return f"2040{number:02x}"

    added = survive(collect_anchors, lambda n: ("--add", "--visuals", colour(n), "--out", "a.npz"), check, 2)
    anchors = envs.Anchors.read("a.npz")
    assert [view.setup.visual for view in anchors.views] == ["green", *map(colour, range(added))]
    for view in anchors.views:
        assert np.array_equal(anchors.frames(view.setup), anchors.replayable().frames(view.setup))
    assert not list(Path().glob("*.partial.npz"))


def test_scoring(tiny):
    safe = []

    def check(number):
        now = rows("scores.csv") if Path("scores.csv").exists() else []
        assert now[: len(safe)] == safe
        safe[:] = now

    def flags_for(number):
        return *pair(tiny), "--methods", "naive", "ridge", "--episodes", 30 * (number + 1)

    rounds = survive(stitch_eval, flags_for, check, 2.5)
    call(stitch_eval, *flags_for(rounds - 1), "--out", "unbroken.csv")
    assert sorted(map(str, safe)) == sorted(map(str, rows("unbroken.csv")))
