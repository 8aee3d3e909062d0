"""Exported agents, played by ONNX Runtime."""

import json
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from conftest import PRETRAINED, ROOT, TINY, call, refusal
from torch import nn

import envs
import ppo_atari
from stitch_eval import Agent, Controller, RelativeHead, load_agent, stitch
from tools import export_agent
from tools.import_agent import import_network


def exported(agent):
    call(export_agent, agent, "--out", "agent.onnx")
    return onnxruntime.InferenceSession("agent.onnx")


def assert_same_outputs(session, agent):
    for batch in (1, 3):
        frames = np.random.default_rng(batch).integers(256, size=(batch, *agent.setup.shape), dtype=np.uint8)
        expected = agent.network.policy(frames)
        [found] = session.run(None, {"observations": frames})
        np.testing.assert_allclose(found, expected, atol=1e-3 * np.abs(expected).max())


@pytest.mark.parametrize("name", ["boxing_green", "breakout_plain"])
def test_a_pretrained_agent_keeps_its_outputs_at_any_batch_size(name):
    session = exported(PRETRAINED / name)
    agent = load_agent(PRETRAINED / name)
    assert_same_outputs(session, agent)
    metadata = session.get_modelmeta().custom_metadata_map
    preprocessing = json.loads(metadata["preprocessing"])
    assert session.get_inputs()[0].shape == ["batch", preprocessing["frame_stack"], *[preprocessing["size"]] * 2, 3]
    assert preprocessing["rows"] == [34, 194]
    assert metadata["actions"] == "sampled"
    assert str(ROOT).encode() not in Path("agent.onnx").read_bytes()
    assert b"site-packages" not in Path("agent.onnx").read_bytes()


def test_an_encoder_of_profiles_keeps_its_outputs():
    call(ppo_atari, *TINY, "--network", "profiles", "--run-dir", "pong")
    assert_same_outputs(exported("pong"), load_agent("pong"))


def test_the_docs_lines_play_a_stitched_agent_with_no_torch():
    red, green = (load_agent(PRETRAINED / f"carracing_{visual}") for visual in ("red", "green"))
    stitch(red, green, method="kernel", num_anchors=500).save("joined")
    exported("joined")
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/other_agents.md").read_text(), re.DOTALL)
    [lines] = [block for block in blocks if "onnxruntime" in block]
    no_torch = f"import sys; sys.modules['torch'] = None; sys.path.append({str(ROOT)!r})\n"
    printed = subprocess.run([sys.executable, "-c", no_torch + lines], stdout=subprocess.PIPE, check=True).stdout
    [expected] = load_agent("joined").evaluate(episodes=1)
    assert expected > 300
    assert float(printed) == pytest.approx(expected, abs=1)


def test_a_decorrelated_relative_head_is_solved_ahead():
    agent = load_agent(PRETRAINED / "carracing_green")
    head = RelativeHead(20, 288, decorrelate=True)
    head.anchors = torch.randn(20, 288) + torch.randn(20, 1)
    controller = Controller(nn.Sequential(), nn.Linear(20, 5), nn.Linear(20, 1))
    agent = replace(agent, network=Agent(agent.network.encoder, nn.Sequential(), head, controller))
    export_agent.export(agent, "agent.onnx")
    assert head.decorrelate, "the caller's agent is left as it was"
    assert_same_outputs(onnxruntime.InferenceSession("agent.onnx"), agent)


def test_an_imported_encoder_gives_its_latents():
    setup = envs.Setup("Pong", "plain", size=20, frame_stack=3, grey=True)
    agent = import_network(nn.Sequential(nn.Conv2d(1, 2, 4, 4), nn.BatchNorm2d(2), nn.ELU()), setup)
    agent.save("encoder")
    session = exported("encoder")
    assert [(output.name, output.shape) for output in session.get_outputs()] == [("latents", ["batch", 150])]
    assert_same_outputs(session, agent)


class Drifts(nn.Module):
    """Tracing sees only one of its calls."""

    calls = 0

    def forward(self, latents):
        Drifts.calls += 1
        return latents * Drifts.calls


def test_a_file_that_acts_otherwise_is_not_written():
    agent = load_agent(PRETRAINED / "carracing_green")
    agent.network.bridge.append(Drifts())
    agent.network.controller.layers[0] = nn.Identity()  # its LayerNorm would hide the drift
    with pytest.raises(envs.Refusal, match="nothing was written"):
        export_agent.export(agent, "agent.onnx")
    assert not list(Path().iterdir())


def test_bad_input_gets_one_line_and_loses_nothing(monkeypatch):
    green = PRETRAINED / "carracing_green"
    Path("theirs.onnx").write_text("someone's model")
    assert "not an exported agent" in refusal(export_agent, green, "--out", "theirs.onnx")
    assert Path("theirs.onnx").read_text() == "someone's model"
    assert ".onnx" in refusal(export_agent, green, "--out", "agent.pt")
    assert "no agent" in refusal(export_agent, "absent", "--out", "agent.onnx")
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert 'pip install ".[export]"' in refusal(export_agent, green, "--out", "agent.onnx")
