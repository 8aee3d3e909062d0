"""The GPU path: what the CPU can check of it, and with a GPU the rest, by TEST_GPU=1 pytest tests/test_gpu.py"""

import copy
import os
from functools import partial

import pytest
import torch
from conftest import PRETRAINED, TINY, call, finish, refusal, rows, start

import collect_anchors
import ppo_atari
import ppo_carracing as ppo
import ppo_gym
import stitch_eval
from tools import export_agent

needs_gpu = pytest.mark.skipif(not os.environ.get("TEST_GPU"), reason="set TEST_GPU=1")


def minibatch(agent, device, count=8):
    obs = torch.randint(256, (count, 2, 48, 48, 3), dtype=torch.uint8, device=device)
    with torch.no_grad():
        actions, logits, values, _ = ppo.act(agent, obs, None)
    logprobs, _ = ppo.logprobs_and_entropy(logits, actions)
    advantages = torch.randn(count, device=device)
    return ppo.Batch(obs, actions, logprobs, values, advantages, values + advantages)


RELATIVE = ppo.Args(
    network="nature", frame_stack=2, head="relative", num_anchors=8, anchor_update="average", update_epochs=1
)


def test_the_update_stays_on_the_device_and_never_reads_from_it():
    """Meta tensors hold no data, so a host sync fails, and so does a tensor left on the CPU."""
    agent = ppo.make_agent(RELATIVE, 5).to("meta")
    batch = minibatch(agent, "meta")
    optimizers = [ppo.Muon([agent.controller.layers[2].weight], {"lr": 0.1})]
    assert ppo.update(agent, optimizers, RELATIVE, batch, batch.obs[:, -1:])["entropy"].is_meta


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
def test_the_compiled_path_learns_what_the_eager_one_does_and_draws_fresh_actions(device):
    # On the CPU, tracing without code generation needs no C++ compiler.
    options = {"mode": "reduce-overhead"} if device == "cuda" else {"backend": "aot_eager"}
    compiled = partial(torch.compile, fullgraph=True, dynamic=False, **options)
    torch.manual_seed(0)
    eager = ppo.make_agent(RELATIVE, 5).to(device)
    anchors = minibatch(eager, device).obs[:, -1:]
    ppo.refresh_anchors(eager, anchors)
    batch, agent, losses = minibatch(eager, device, 64), copy.deepcopy(eager), []
    for one, loss in ((eager, ppo.ppo_loss), (agent, compiled(ppo.ppo_loss))):
        torch.manual_seed(1)
        optimizers = [torch.optim.SGD(one.parameters(), 0.05)]
        updates = [ppo.update(one, optimizers, RELATIVE, batch, anchors, loss) for _ in range(3)]
        losses.append(torch.tensor([list(figures.values()) for figures in updates]))
    assert torch.allclose(losses[0][:, :4], losses[1][:, :4], atol=5e-3, rtol=0.02)
    assert not torch.allclose(losses[0][0], losses[0][2], atol=5e-3, rtol=0.02), "the updates did something"

    act = compiled(ppo.act)
    with torch.no_grad():
        draws = {tuple(act(agent, batch[0], agent.encoder(batch[0]))[0].tolist()) for _ in range(5)}
    assert len(draws) == 5


@pytest.mark.slow
def test_every_script_keeps_its_tensors_in_place_on_a_pretend_gpu():
    out = finish(start("tests/pretend_gpu.py"))
    assert out.count("Training") == out.count("on gpu:0.\nThe agent sees") >= 5
    assert "collected on gpu:0" in out
    assert "Playing on gpu:0" in out


def test_a_gpu_that_cannot_work_is_an_error_if_it_is_named_and_else_passed_over(monkeypatch, capsys):
    def too_old(*_, device):
        raise RuntimeError("CUDA error: no kernel image is available\nFor debugging, consider more")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch, "ones", too_old)
    assert "no kernel image is available): install" in refusal(ppo, *TINY, "--device", "cuda")
    assert ppo.pick_device("auto").type == "cpu"
    assert "no kernel image" in capsys.readouterr().err


def test_a_gpu_that_is_full_is_not_a_damaged_agent(monkeypatch):
    def full(*_):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 MiB")

    monkeypatch.setattr(stitch_eval.Agent, "to", full)
    assert "out of memory" in refusal(stitch_eval, "--controllers", PRETRAINED / "carracing_green")


@needs_gpu
@pytest.mark.parametrize("flags", [(), ("--decorrelate",), ("--decorrelate", "--compile")])
def test_an_agent_trained_on_the_gpu_plays_on_the_cpu(tiny, flags):
    relative = ("--head", "relative", "--anchors", tiny / "anchors.npz", "--num-anchors", 16, *flags)
    call(ppo, *TINY, *relative, "--device", "cuda", "--run-dir", "run")
    call(stitch_eval, "--encoders", "run", "--controllers", "run", "--episodes", 1, "--device", "cpu")
    assert rows("scores.csv")[0]["method"] == "end_to_end"


@needs_gpu
@pytest.mark.parametrize(
    ("script", "env_id"), [(ppo_atari, "Breakout"), (ppo_gym, "examples.catch:CatchContinuous-v0")]
)
def test_the_other_trainers_compile_on_the_gpu(script, env_id):
    call(script, *TINY, "--env-id", env_id, "--device", "cuda", "--compile", "--run-dir", "run")
    call(stitch_eval, "--controllers", "run", "--episodes", 1, "--max-steps", 20, "--device", "cpu")
    assert rows("scores.csv")[0]["method"] == "end_to_end"


@needs_gpu
def test_an_agent_on_the_gpu_is_exported_and_takes_an_encoder_from_the_cpu():
    controller = stitch_eval.load_agent(PRETRAINED / "breakout_plain", device="cuda")
    assert export_agent.export(controller, "agent.onnx") < 1e-4
    encoder = stitch_eval.load_agent(PRETRAINED / "breakout_green", device="cpu")
    call(collect_anchors, "--env-id", "Breakout", "--visuals", "plain", "green", "--num-anchors", 100, "--steps", 200)
    joined = stitch_eval.stitch(encoder, controller, "anchors/anchors.npz", "ridge")
    assert joined.network.device.type == "cuda"


@needs_gpu
def test_an_agent_has_one_hash_on_either_device():
    for device in ("cpu", "cuda"):
        agents = sorted(PRETRAINED.iterdir())
        call(stitch_eval, "--controllers", *agents, "--episodes", 0, "--device", device, "--out", f"{device}.csv")
    assert [row["agent_hash"] for row in rows("cpu.csv")] == [row["agent_hash"] for row in rows("cuda.csv")]


@needs_gpu
def test_maps_fitted_on_the_gpu_agree_with_the_cpus():
    green, red = PRETRAINED / "carracing_green", PRETRAINED / "carracing_red"
    call(collect_anchors, "--drivers", green, "--visuals", "green", "red", "--num-anchors", 1000, "--device", "cuda")
    for device in ("cpu", "cuda"):
        flags = ("--anchors", "anchors/anchors.npz", "--methods", *stitch_eval.MAPS, "--num-anchors", 1000)
        where = ("--episodes", 0, "--device", device, "--out", f"{device}.csv")
        call(stitch_eval, "--encoders", red, "--controllers", green, *flags, *where)
    on_cpu, on_gpu = ([float(row["action_agreement"]) for row in rows(f"{device}.csv")] for device in ("cpu", "cuda"))
    assert on_gpu == pytest.approx(on_cpu, abs=0.05)
