"""Exported agents, played by ONNX Runtime."""

import json
import re
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch
from conftest import PRETRAINED, ROOT, TINY, call, refusal
from torch import nn

import envs
import ppo_atari
from stitch_eval import Agent, Controller, Encoder, RelativeHead, load_agent, stitch
from tools import export_agent
from tools.import_agent import import_network

pytestmark = pytest.mark.slow  # converting any agent takes seconds


def exported(agent):
    call(export_agent, agent, "--out", "agent.onnx")
    return onnxruntime.InferenceSession("agent.onnx")


def assert_same_outputs(session, agent):
    for batch in (1, 3):
        frames = np.random.default_rng(batch).integers(256, size=(batch, *agent.setup.shape), dtype=np.uint8)
        expected = agent.network.policy(frames)
        found = session.run(None, {"observations": frames})[0]
        np.testing.assert_allclose(found, expected, atol=1e-3 * np.abs(expected).max())


@pytest.mark.slow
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


@pytest.mark.slow
def test_an_encoder_of_profiles_keeps_its_outputs():
    call(ppo_atari, *TINY, "--network", "profiles", "--run-dir", "pong")
    assert_same_outputs(exported("pong"), load_agent("pong"))


@pytest.mark.slow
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


@pytest.mark.slow
def test_a_decorrelated_relative_head_is_solved_ahead():
    agent = load_agent(PRETRAINED / "carracing_green")
    head = RelativeHead(20, 288, decorrelate=True)
    head.anchors = torch.randn(20, 288) + torch.randn(20, 1)
    controller = Controller(nn.Sequential(), nn.Linear(20, 5), nn.Linear(20, 1))
    agent = replace(agent, network=Agent(agent.network.encoder, nn.Sequential(), head, controller))
    head.directions *= 1.01  # as TF32 may leave them
    export_agent.export(agent, "agent.onnx")
    assert head.decorrelate, "the caller's agent is left as it was"
    head.refresh()
    assert_same_outputs(onnxruntime.InferenceSession("agent.onnx"), agent)


@pytest.mark.slow
def test_an_imported_encoder_gives_its_latents():
    setup = envs.Setup("Pong", "plain", size=20, frame_stack=3, grey=True)
    agent = import_network(nn.Sequential(nn.Conv2d(1, 2, 4, 4), nn.BatchNorm2d(2), nn.ELU()), setup)
    agent.save("encoder")
    session = exported("encoder")
    assert [(output.name, output.shape) for output in session.get_outputs()] == [("latents", ["batch", 150])]
    assert_same_outputs(session, agent)


class Told(gym.Env):
    """Remembers the action that it was given."""

    observation_space = gym.spaces.Box(0, 255, (16, 16, 3), np.uint8)

    def __init__(self, action_space):
        self.action_space = action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.integers(256, size=(16, 16, 3), dtype=np.uint8), {}

    def step(self, action):
        Told.action = action
        return self.reset()[0], 0.0, False, False, {}


def wild_agent(setup, outputs, continuous):
    """Its outputs swing far from one frame to the next."""
    torch.manual_seed(0)
    encoder = Encoder(nn.Sequential(nn.Flatten()), per_frame=False, centre=[127.5] * 3, scale=40.0)
    width = np.prod(setup.shape)
    controller = Controller(nn.Sequential(), nn.Linear(width, outputs), nn.Linear(width, 1))
    network = Agent(encoder, nn.Sequential(), nn.Identity(), controller)
    return replace(load_agent(PRETRAINED / "carracing_green"), setup=setup, network=network, continuous=continuous)


LOW, HIGH = np.array([[37.5, -np.inf], [0, -1e10]]), np.array([[61.25, np.inf], [np.inf, 1e10]])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("space", "outputs"), [(gym.spaces.Discrete(3, start=-1), 3), (gym.spaces.Box(LOW, HIGH, dtype=np.float64), 8)]
)
def test_the_action_is_the_one_that_the_env_is_given(space, outputs, monkeypatch):
    monkeypatch.setitem(gym.registry, "Told-v0", gym.envs.registration.EnvSpec("Told-v0", lambda: Told(space)))
    agent = wild_agent(envs.Setup("Told-v0", "plain", size=16), outputs, envs.is_continuous(space))
    export_agent.export(agent, "agent.onnx")
    observations, given = [], []
    with agent.make_env() as env:
        observation, _ = env.reset(seed=0)
        for _ in range(30):
            observations.append(observation)
            observation, *_ = env.step(agent.act(observation))
            given.append(Told.action)
    session = onnxruntime.InferenceSession("agent.onnx")
    [actions] = session.run(["action"], {"observations": np.array(observations)})
    np.testing.assert_allclose(actions, given, rtol=1e-4, atol=1e-4, strict=True)
    assert all(map(space.contains, actions))
    about = json.loads(session.get_modelmeta().custom_metadata_map["action_space"])
    if agent.continuous:
        assert {37.5, 61.25} < set(actions[:, 0, 0])
        assert about["low"] == [37.5, None, 0, -1e10]
    else:
        assert sorted(set(actions)) == about["of_each_logit"] == [-1, 0, 1]


@pytest.mark.slow
def test_a_task_s_actions_are_numbered_as_gymnasium_s_and_a_change_of_picture_is_stated():
    agent = wild_agent(envs.Setup("CarRacing", "inverted", task="no_idle", size=16), 4, continuous=False)
    export_agent.export(agent, "agent.onnx")
    session = onnxruntime.InferenceSession("agent.onnx")
    frames = np.random.default_rng(0).integers(256, size=(9, *agent.setup.shape), dtype=np.uint8)
    logits, actions = session.run(None, {"observations": frames})
    assert np.array_equal(actions, logits.argmax(1) + 1), "Gymnasium's 0 is idle"
    assert json.loads(session.get_modelmeta().custom_metadata_map["preprocessing"])["order"] == "resize, inverted"


@pytest.mark.slow
def test_an_export_outlives_another_agent_s():
    exported(PRETRAINED / "carracing_green")
    first = Path("agent.onnx").read_bytes()
    assert "another export" in refusal(export_agent, PRETRAINED / "carracing_red", "--out", "agent.onnx")
    assert Path("agent.onnx").read_bytes() == first
    exported(PRETRAINED / "carracing_green")


class Rough(Agent):
    """Stands in for a GPU with TF32: it is a little off until it is moved to the CPU."""

    error = 1.01

    def cpu(self):
        self.error = 1
        return self

    def forward(self, *inputs):
        logits, values = super().forward(*inputs)
        return logits * self.error, values


@pytest.mark.slow
def test_neither_the_agent_s_device_nor_tf32_matters(request):
    convolutions = torch.backends.cudnn.conv
    request.addfinalizer(partial(setattr, convolutions, "fp32_precision", convolutions.fp32_precision))
    convolutions.fp32_precision = "ieee"  # which torch.export stumbles over
    agent = load_agent(PRETRAINED / "carracing_green")
    rough = replace(agent, network=Rough(*agent.network.children()))
    assert export_agent.export(rough, "agent.onnx") < 1e-5
    import_network(nn.AvgPool2d(8), agent.setup)
    assert rough.network.error == 1.01
    assert convolutions.fp32_precision == "ieee"


class Drifts(nn.Module):
    """Tracing sees only one of its calls."""

    calls = 0

    def forward(self, latents):
        Drifts.calls += 1
        return latents * Drifts.calls


@pytest.mark.slow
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
