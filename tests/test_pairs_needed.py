"""The search for the fewest pairs that keep 90% of a score."""

import math
from pathlib import Path

import pytest
from conftest import call, rows

from experiments import pairs_needed


@pytest.mark.slow
def test_each_search_ends_at_the_least_budget_that_keeps_the_share_and_is_not_run_twice(monkeypatch, capsys):
    def play(trial, args):
        enough = {"own": 0, "trained": 4 ** (1 + trial.draw), "untrained": math.inf}[trial.encoder]
        return [100.0, 100.0] if trial.encoder == "own" else [90.0 if trial.pairs >= enough else 89.0] * 2

    monkeypatch.setattr(pairs_needed, "play", play)
    for _ in range(2):
        call(pairs_needed, "--games", "Pong", "--table", "table.csv", "--figure", "figure.png")
        assert len(rows("table.csv")) == 1 + 3 * 2 * 3
    out = capsys.readouterr().out
    assert "cut 1 of 1, trained: 16, of 4, 16, 64" in out
    assert "cut 1 of 1, untrained: inf" in out
    assert Path("figure.png").exists()
