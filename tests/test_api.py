"""Stitching from Python."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import PRETRAINED, ROOT, call, rows

import stitch_eval
from stitch_eval import load_agent, stitch


@pytest.fixture
def agents(tiny):
    return load_agent(tiny / "green"), load_agent(str(tiny / "red"))


@pytest.mark.slow
def test_the_pages_code_runs():
    names = {}
    for code in re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL):
        exec(code, names)
    assert np.mean(names["scores"]) > 700
    assert names["total"] == pytest.approx(names["scores"][0], abs=1e-3)
    assert names["own_pairs"].joint.agreement > names["own_pairs"].joint.chance
    assert Path("runs/joined/agent.pt").exists()


@pytest.mark.slow
@pytest.mark.parametrize("given", [True, False])
def test_it_gives_the_command_lines_scores_and_leaves_torch_as_it_was(tiny, agents, given):
    anchors = tiny / "anchors.npz" if given else None
    flags = ("--anchors", anchors, "--num-anchors", 100, "--actions", "sampled", "--episodes", 3, "--max-steps", 30)
    call(stitch_eval, "--encoders", tiny / "green", "--controllers", tiny / "red", *flags, "--seed", 4)
    torch.set_num_threads(2)
    state = torch.get_rng_state()
    agent = stitch(*agents, anchors, num_anchors=100, seed=4)
    stitch_eval.untrained(agent, "blue")
    scores = agent.evaluate(episodes=3, sampled=True, max_steps=30)
    assert torch.get_num_threads() == 2
    torch.set_num_threads(1)
    assert torch.equal(torch.get_rng_state(), state)
    assert scores == [float(row["score"]) for row in sorted(rows("scores.csv"), key=lambda row: row["episode_seed"])]
    assert type(agent) is type(agents[0])


def test_a_users_own_arrays_give_the_map_that_their_file_does(tiny, agents):
    file = np.load(tiny / "anchors.npz")
    from_arrays = stitch(*agents, (file["frames_0"], file["frames_1"], file["episode"]), "ridge")
    assert from_arrays.weights_hash == stitch(*agents, tiny / "anchors.npz", "Ridge").weights_hash


def test_arrays_are_told_apart_by_their_side_even_under_one_view(tiny, agents):
    green, red = agents
    file = np.load(tiny / "anchors.npz")
    arrays = file["frames_1"], file["frames_0"], file["episode"]
    expected = stitch(red, green, arrays, "ridge")
    assert stitch(red.under("green"), green, arrays, "ridge").weights_hash == expected.weights_hash


def test_act_samples_as_the_suite_is_scored(agents):
    for agent, sampled in ((agents[0], False), (load_agent(PRETRAINED / "pong_plain"), True)):
        agent.network.controller.actor.weight.data.zero_()
        observation, _ = agent.make_env().reset(seed=0)
        assert (len({agent.act(observation) for _ in range(30)}) > 1) == sampled
        assert (len({agent.act(observation, sampled=not sampled) for _ in range(30)}) > 1) != sampled


def test_mistakes_are_named_in_the_calls_own_terms(tiny, agents):
    green, red = agents
    frames = np.zeros((10, 1, 48, 48, 3), np.uint8)
    mistakes = {
        "unknown method 'magic': use naive": lambda: stitch(green, red, method="magic"),
        "has no setting 'sed'": lambda: stitch(green, red, sed=1),
        "svd_scaling is 'centre'": lambda: stitch(green, red, svd_scaling="centre"),
        "open each with load_agent": lambda: stitch("runs/a", red),
        "a row for each moment": lambda: stitch(green, red, (frames, frames[1:])),
        "anchors[1] must be uint8": lambda: stitch(green, red, (frames, frames / 255)),
        "cannot take 500 anchors": lambda: stitch(green, red, tiny / "anchors.npz", num_anchors=500),
        "must be uint8 RGB": lambda: green.setup.as_frame("shot.png"),
        "of shape (1, 48, 48, 3), and not uint8 of shape (48, 48, 3)": lambda: green.act(frames[0, 0]),
        "observations must be uint8 and a batch": lambda: green.encode(frames[0]),
        "no_idle has other actions": lambda: green.under(task="no_idle"),
        "1 or more episodes": lambda: green.evaluate(episodes=0),
        "no agent file at nowhere": lambda: load_agent("nowhere"),
    }
    for words, mistake in mistakes.items():
        with pytest.raises(ValueError, match=re.escape(words)) as raised:
            mistake()
        assert "--" not in str(raised.value)


def test_a_map_past_the_limit_is_refused_before_any_work(agents, monkeypatch):
    monkeypatch.setattr(stitch_eval.Sources, "record", None)
    wide = agents[0].under(size=256)
    with pytest.raises(ValueError, match="26,912 values to 288 would take over 1 GiB"):
        stitch(wide, agents[1], method="ridge")
