"""Other programs' models, checked against those programs."""

import base64
import io
import json
import os
import pickle
import shutil
import sys
import zipfile
from pathlib import Path

import gymnasium as gym
import huggingface_hub
import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
import transformers
from conftest import PRETRAINED, call, finish, refusal, rows, start
from gymnasium import spaces
from stable_baselines3.common.env_util import make_atari_env
from stable_baselines3.common.torch_layers import NatureCNN
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack
from torch import nn
from torch.nn import functional as F

import collect_anchors
import envs
import stitch_eval
from experiments.imports import import_a3c
from stitch_eval import load_agent, stitch
from tools import import_agent
from tools.import_agent import import_network
from tools.importing import vision_models

PONG = PRETRAINED / "pong_plain"
NOISE = np.random.default_rng(0).integers(256, size=(5, 4, 84, 84), dtype=np.uint8)


def their_pong():
    return VecFrameStack(make_atari_env("PongNoFrameskip-v4", seed=1), 4)


class Screens(gym.Env):
    def __init__(self, action_space, shape=(36, 36, 4)):
        self.action_space = action_space
        self.observation_space = spaces.Box(0, 255, shape, np.uint8)


def sb3_model(algorithm, env=None, policy="CnnPolicy", **options):
    memory = {"buffer_size": 1} if algorithm == "DQN" else {"n_steps": 64}
    return getattr(sb3, algorithm)(policy, env or their_pong(), policy_kwargs=options, seed=0, device="cpu", **memory)


def imported(model, *flags, env_id="Pong"):
    shutil.rmtree("imported", ignore_errors=True)
    call(import_agent, model, "--env-id", env_id, *flags, "--out", "imported")
    return load_agent("imported", device="cpu")


def refused(model, *flags, env_id="Pong"):
    message = refusal(import_agent, model, "--env-id", env_id, *flags, "--out", "refused")
    assert not Path("refused").exists()
    return message


def outputs(agent, stacks):
    with torch.no_grad():
        return agent.network(torch.from_numpy(stacks[..., None]))


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("sprung"),)


# ---- Stable-Baselines3 ----


@pytest.mark.parametrize(
    ("algorithm", "options"),
    [
        ("PPO", {}),
        ("A2C", {"net_arch": {"pi": [16, 8], "vf": [12]}}),
        ("PPO", {"net_arch": [16], "activation_fn": nn.ELU, "features_extractor_kwargs": {"features_dim": 32}}),
        ("DQN", {}),
        ("DQN", {"net_arch": [16]}),
    ],
)
@pytest.mark.slow
def test_an_archive_gives_the_logits_and_values_that_stable_baselines3_gives(algorithm, options):
    model = sb3_model(algorithm, **options)
    for name, parameter in model.policy.named_parameters():
        if "bias" in name and "target" not in name:  # they start at zero, and the target as a copy
            nn.init.normal_(parameter, std=0.1)
    model.save("model")
    agent = imported("model")
    logits, values = outputs(agent, NOISE)

    stacks = torch.from_numpy(NOISE)
    if algorithm == "DQN":
        expected = model.q_net(stacks)
        torch.testing.assert_close(logits, expected)
        torch.testing.assert_close(values, expected.amax(1))
        assert {agent.act(NOISE[0, ..., None]) for _ in range(20)} == {int(expected[0].argmax())}
    else:
        torch.testing.assert_close(logits.log_softmax(1), model.policy.get_distribution(stacks).distribution.logits)
        torch.testing.assert_close(values, model.policy.predict_values(stacks)[:, 0])
        assert len({agent.act(NOISE[0, ..., None]) for _ in range(20)}) > 1


@pytest.mark.slow
def test_it_acts_as_stable_baselines3_does_through_a_game_under_that_library_s_wrappers():
    theirs = their_pong()
    model = sb3_model("PPO", theirs)
    theirs.reset()
    stacks = np.concatenate([theirs.step([step % 6])[0] for step in range(100)])
    with torch.no_grad():  # a fresh policy has one favourite action, which any picture would reproduce
        features = model.policy.extract_features(model.policy.obs_to_tensor(stacks[20:])[0])
        model.policy.action_net.bias -= model.policy.action_net(features).mean(0)
    model.save("model.zip")
    agent = imported("model.zip")

    ours = agent.make_env()
    ours.reset(seed=1)
    theirs = their_pong()
    theirs.reset()
    ours.unwrapped.ale.restoreState(theirs.envs[0].unwrapped.ale.cloneState())
    action = 0
    pairs = []
    while True:
        stack, _, [done], _ = theirs.step([action])
        observation, _, terminated, _, _ = ours.step(action)
        assert terminated == done
        if done:
            break
        action = int(model.predict(stack, deterministic=True)[0][0])
        pairs.append((action, agent.act(observation, sampled=False)))
    expected, found = np.array(pairs).T
    assert np.bincount(expected).max() < 0.7 * len(expected)
    assert np.mean(expected == found) >= 0.95
    assert (expected == found)[3:].all(), "only the first stacks differ, which that library pads with black"


def with_weights(weights):
    """model.zip, with other weights."""
    buffer = io.BytesIO()
    torch.save(weights, buffer)
    with zipfile.ZipFile("model.zip") as old, zipfile.ZipFile("edited.zip", "w") as new:
        new.writestr("data", old.read("data"))
        new.writestr("policy.pth", buffer.getvalue())
    return "edited.zip"


def test_the_shared_layers_of_an_old_archive_are_used():
    model = sb3_model("PPO", Screens(spaces.Discrete(6)), net_arch=[512])
    branches = model.policy.mlp_extractor
    branches.value_net.load_state_dict(branches.policy_net.state_dict())  # which makes them one layer, as 1.6 had it
    model.save("model.zip")
    weights = {
        key.replace("policy_net", "shared_net"): value
        for key, value in model.policy.state_dict().items()
        if not key.startswith(("pi_", "vf_", "mlp_extractor.value_net"))
    }
    stacks = NOISE[..., :36, :36].copy()
    logits, values = outputs(imported(with_weights(weights)), stacks)
    expected = model.policy.get_distribution(torch.from_numpy(stacks)).distribution.logits
    torch.testing.assert_close(logits.log_softmax(1), expected)
    torch.testing.assert_close(values, model.policy.predict_values(torch.from_numpy(stacks))[:, 0])


@pytest.mark.parametrize("key", ["mlp_extractor.gate", "action_net.scale", "pi_features_extractor.cnn.0.bias"])
def test_a_weight_with_no_place_is_named(key):
    model = sb3_model("A2C", Screens(spaces.Discrete(6)))
    model.save("model.zip")
    assert key in refused(with_weights(model.policy.state_dict() | {key: torch.ones(32)}))


@pytest.mark.parametrize("frames", [1, 4])
@pytest.mark.slow
def test_channels_that_may_be_colours_are_asked_about(frames, capsys):
    game = envs.make_atari("Pong", size=36, frame_stack=1)
    space = spaces.Box(0, 255, (36, 36, 3), np.uint8)
    theirs = VecFrameStack(DummyVecEnv([lambda: gym.wrappers.TransformObservation(game, np.squeeze, space)]), frames)
    model = sb3_model("DQN", theirs)
    model.save("model.zip")
    assert f"--frame-stack {frames} for colour frames, or --frame-stack {3 * frames} for grey" in refused("model.zip")
    assert "for colour frames" in refused("model.zip", "--frame-stack", 2)
    assert imported("model.zip", "--frame-stack", 3 * frames).setup.shape == (3 * frames, 36, 36, 1)

    agent = imported("model.zip", "--frame-stack", frames)
    assert "of 36 px in colour" in capsys.readouterr().out
    theirs.reset()
    seen = []
    for _ in range(30):
        stack, *_ = theirs.step([2])
        seen.append(game.cameras[0].observation[0])
    expected = model.q_net(model.policy.obs_to_tensor(stack)[0]).detach()
    np.testing.assert_allclose(agent.network.policy(np.array([seen[-frames:]])), expected, atol=1e-6)


@pytest.mark.slow
def test_the_pickles_in_an_archive_are_never_opened():
    sb3_model("PPO").save("model.zip")
    trap = pickle.dumps(Trap())
    with zipfile.ZipFile("model.zip") as honest, zipfile.ZipFile("trapped.zip", "w") as trapped:
        data = json.loads(honest.read("data"))
        for entry in data.values():
            if isinstance(entry, dict) and ":serialized:" in entry:
                entry[":serialized:"] = base64.b64encode(trap).decode()
        trapped.writestr("data", json.dumps(data))
        trapped.writestr("policy.pth", honest.read("policy.pth"))
        trapped.writestr("policy.optimizer.pth", trap)
    imported("trapped.zip")
    torch.save({"network.0.weight": Trap()}, "trapped.pt")
    assert "pickled code" in refused("trapped.pt")
    assert not Path("sprung").exists()


class Doubled(NatureCNN):
    """It has the very weights of the class that can be imported."""

    def forward(self, observations):
        return 2 * super().forward(observations)


@pytest.mark.parametrize(
    ("make", "named"),
    [
        (lambda: sb3_model("PPO", gym.make("CartPole-v1"), "MlpPolicy"), "MlpPolicy"),
        (lambda: sb3_model("PPO", features_extractor_class=Doubled), "Doubled"),
        (lambda: sb3_model("A2C", share_features_extractor=False), "share_features_extractor"),
        (lambda: sb3_model("A2C", activation_fn=nn.Softplus, net_arch=[4]), "Softplus"),
        (lambda: sb3_model("A2C", gym.make("CarRacing-v3")), "Box actions"),
        (lambda: sb3_model("A2C", Screens(spaces.Discrete(6), (40, 36, 3))), "(3, 40, 36)"),
        (lambda: sb3_model("A2C", Screens(spaces.MultiDiscrete([3, 3]))), "MultiDiscrete"),
        (lambda: sb3_model("A2C", Screens(spaces.Discrete(18))), "full_action_space"),
    ],
)
def test_another_architecture_is_named(make, named):
    make().save("model.zip")
    assert named in refused("model.zip")


# ---- CleanRL ----


def nature(*last):
    layers = [nn.Conv2d(4, 32, 8, 4), nn.ReLU(), nn.Conv2d(32, 64, 4, 2), nn.ReLU(), nn.Conv2d(64, 64, 3), nn.ReLU()]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(3136, 512), nn.ReLU(), *last)


def cleanrl_ppo(**more):
    return nn.ModuleDict({"network": nature(), "actor": nn.Linear(512, 6), "critic": nn.Linear(512, 1), **more})


@pytest.mark.slow
def test_cleanrl_s_state_dicts_give_their_networks_outputs():
    pixels = torch.from_numpy(NOISE) / 255
    ppo = cleanrl_ppo()
    torch.save({f"_orig_mod.{name}": tensor for name, tensor in ppo.state_dict().items()}, "compiled.pt")
    logits, values = outputs(imported("compiled.pt"), NOISE)
    torch.testing.assert_close(logits, ppo.actor(ppo.network(pixels)))
    torch.testing.assert_close(values, ppo.critic(ppo.network(pixels))[:, 0])

    dqn = nn.ModuleDict({"network": nature(nn.Linear(512, 4))})
    torch.save(dqn.state_dict(), "dqn_atari.cleanrl_model")
    agent = imported("dqn_atari.cleanrl_model", "--visual", "Green", env_id="breakout")
    torch.testing.assert_close(outputs(agent, NOISE)[0], dqn.network(pixels))
    assert agent.setup.visual == "green"
    assert agent.setup.grey == "last"


@pytest.mark.parametrize("env_id", ["ALE/Pong-v5", "PongNoFrameskip-v0", "PongNoFrameskip-v4"])
@pytest.mark.slow
def test_actions_stick_as_they_do_under_the_id(env_id, capsys):
    torch.save(cleanrl_ppo().state_dict(), "ppo.pt")
    expected = gym.spec(env_id).kwargs["repeat_action_probability"]
    assert imported("ppo.pt", env_id=env_id).make_env().ale.getFloat("repeat_action_probability") == expected
    assert f"sticky actions {expected}" in capsys.readouterr().out


@pytest.mark.slow
def test_an_imported_agent_serves_as_driver_encoder_and_controller():
    torch.save(cleanrl_ppo().state_dict(), "ppo.pt")
    imported("ppo.pt")
    sizes = ("--num-anchors", 100, "--steps", 100)
    call(collect_anchors, "--drivers", "imported", "--encoders", PONG, *sizes, "--out", "pairs.npz")
    agents = ("--encoders", "imported", PONG, "--controllers", "imported", PONG)
    call(stitch_eval, *agents, "--anchors", "pairs.npz", "--methods", "ridge", "--episodes", 1, "--max-steps", 5)
    assert [row["method"] for row in rows("scores.csv")] == ["end_to_end", "ridge", "ridge", "end_to_end"]


def test_bad_input_gets_one_line():
    torch.save(cleanrl_ppo().state_dict(), "ppo.pt")
    torch.save(cleanrl_ppo(lstm=nn.LSTM(512, 8)).state_dict(), "lstm.pt")
    torch.save({"model": cleanrl_ppo().state_dict(), "step": 3}, "nested.pt")
    Path("cut.zip").write_bytes(Path("ppo.pt").read_bytes()[:5000])
    torch.save(cleanrl_ppo().state_dict() | {"network.1.running_mean": torch.ones(32)}, "normed.pt")
    torch.save(cleanrl_ppo().state_dict() | {"actor.bias": torch.full([6], torch.nan)}, "diverged.pt")
    assert "lstm" in refused("lstm.pt")
    assert "network.1.running_mean" in refused("normed.pt")
    assert "not finite" in refused("diverged.pt")
    assert "at random" in refused("ppo.pt", env_id="Pong-v4")
    assert "state_dict() alone" in refused("nested.pt")
    assert "damaged" in refused("cut.zip")
    assert "6 outputs" in refused("ppo.pt", env_id="Breakout")
    assert "Atari" in refused("ppo.pt", env_id="CarRacing")
    assert "for vision models" in refused("ppo.pt", "--size", 64)
    assert "no model at" in refused("absent.zip")
    assert "needs no import" in refused(PONG)
    assert "needs no import" in refused(PONG / "agent.pt")


def test_a_trained_agent_is_not_written_over():
    torch.save(cleanrl_ppo().state_dict(), "ppo.pt")
    Path("run").mkdir()
    Path("run/agent.pt").write_bytes((PONG / "agent.pt").read_bytes())
    refusal(import_agent, "ppo.pt", "--env-id", "Pong", "--out", "run")
    assert Path("run/agent.pt").read_bytes() == (PONG / "agent.pt").read_bytes()


@pytest.mark.slow
def test_another_program_s_file_given_to_stitch_eval_gets_the_import_command():
    sb3_model("PPO").save("model.zip")
    torch.save(cleanrl_ppo().state_dict(), "ppo.pt")
    torch.save(cleanrl_ppo().state_dict(), "old.tar", _use_new_zipfile_serialization=False)
    vision_model("resnet")
    for name in ("model.zip", "ppo.pt", "old.tar", "resnet"):
        assert f"tools/import_agent.py {name}" in refusal(stitch_eval, "--encoders", name, "--controllers", PONG)


# ---- Vision models ----

MEAN, STD = [0.4, 0.5, 0.6], [0.2, 0.3, 0.4]


def vision_model(kind, **processor):
    torch.manual_seed(0)
    if kind == "resnet":
        config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[64, 16], depths=[1, 1], layer_type="basic")
    elif kind == "convnext":
        config = transformers.ConvNextConfig(num_stages=2, hidden_sizes=[4, 4], depths=[1, 1])
    else:
        family = transformers.ViTMAEConfig if kind == "mae" else transformers.ViTConfig
        config = family(hidden_size=8, num_hidden_layers=2, num_attention_heads=2, intermediate_size=8)
    model = transformers.AutoModel.from_config(config)
    model(torch.rand(2, 3, 224, 224))  # so that batch norm has statistics of its own
    model.save_pretrained(kind)
    Path(kind, "preprocessor_config.json").write_text(json.dumps({"image_mean": MEAN, "image_std": STD} | processor))
    return model.eval()


def frames_and_pixels(agent):
    frames = np.random.default_rng(0).integers(256, size=(4, *agent.setup.shape), dtype=np.uint8)
    pixels = (torch.from_numpy(frames).flatten(0, 1) / 255 - torch.tensor(MEAN)) / torch.tensor(STD)
    return frames, pixels.permute(0, 3, 1, 2)


@torch.no_grad()
@pytest.mark.slow
def test_a_convolutional_model_is_cut_pooled_and_opens_without_transformers(monkeypatch):
    model = vision_model("resnet")
    agent = imported("resnet/", "--visual", "red", env_id="CarRacing")
    frames, pixels = frames_and_pixels(agent)
    expected = F.adaptive_avg_pool2d(model(pixels, output_hidden_states=True).hidden_states[1], 8)
    np.testing.assert_allclose(agent.encode(frames).reshape(expected.shape), expected, atol=1e-4)

    monkeypatch.setitem(sys.modules, "transformers", None)
    assert 'pip install ".[import]"' in refused("resnet")
    green = PRETRAINED / "carracing_green"
    sizes = ("--num-anchors", 60, "--steps", 60)
    call(collect_anchors, "--drivers", green, "--encoders", "imported", *sizes, "--out", "pairs.npz")
    flags = ("--anchors", "pairs.npz", "--methods", "ridge", "--episodes", 1, "--max-steps", 5)
    call(stitch_eval, "--encoders", "imported", "--controllers", green, *flags, "--save-agent", "joined")
    assert [row["play_visual"] for row in rows("scores.csv")] == ["red"]
    assert len(load_agent("joined").evaluate(episodes=1, max_steps=5)) == 1

    assert "only an encoder" in refusal(stitch_eval, "--encoders", green, "--controllers", "imported")
    assert "only an encoder" in refusal(collect_anchors, "--drivers", "imported")
    assert "imported encoder" in refusal(stitch_eval, "--encoders", "untrained:red", "--controllers", "joined")


@torch.no_grad()
@pytest.mark.slow
def test_a_transformer_gives_its_patches_for_each_frame():
    model = vision_model("vit")
    config = Path("vit/config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"attn_implementation": "to_be_ignored"}))
    agent = imported("vit", "--stage", 2, "--size", 48)
    frames, pixels = frames_and_pixels(agent)
    tokens = model(pixels, output_hidden_states=True, interpolate_pos_encoding=True).hidden_states[2]
    np.testing.assert_allclose(agent.encode(frames).reshape(8, 8, 9), tokens[:, 1:].mT, atol=1e-4)
    assert "use 0 to 2" in refused("vit", "--stage", 3)


@pytest.mark.parametrize(("kind", "size"), [("vit", 96), ("convnext", 88)])  # patches of 16, and of 4 and then 2
@pytest.mark.slow
def test_a_size_at_which_pixels_would_go_unseen_is_refused(kind, size):
    vision_model(kind)
    assert f"last rows and columns at 84 px: use --size {size}" in refused(kind, "--stage", 2, "--size", 84)


@torch.no_grad()
@pytest.mark.slow
def test_a_masked_autoencoder_gives_every_patch_in_its_place():
    model = vision_model("mae")
    agent = imported("mae")
    assert agent.setup.size == 96
    frames, pixels = frames_and_pixels(agent)
    model.config.mask_ratio = 0.0
    in_order = torch.arange(36.0).expand(8, 36)
    tokens = model(pixels, noise=in_order, output_hidden_states=True, interpolate_pos_encoding=True).hidden_states[1]
    np.testing.assert_allclose(agent.encode(frames).reshape(8, 8, 36), tokens[:, 1:].mT, atol=1e-4)


@torch.no_grad()
@pytest.mark.parametrize(
    ("settings", "by_hand"),
    [
        ({"feature_extractor_type": "MobileViTFeatureExtractor"}, lambda pixels: pixels.flip(-1) / 255),
        (
            {"image_processor_type": "EfficientNetImageProcessor", "rescale_offset": True, "rescale_factor": 1 / 127.5},
            lambda pixels: (pixels / 127.5 - 1 - torch.tensor(MEAN)) / torch.tensor(STD) ** 2,
        ),
    ],
)
def test_pixels_are_prepared_as_the_model_s_own_processor_does_it(settings, by_hand):
    vision_model("resnet", **settings)
    _, processor = vision_models.load_model("resnet")
    pixels = torch.randint(256, (1, 5, 5, 3))
    found = vision_models.colour_map("resnet", processor)(pixels.permute(0, 3, 1, 2) / 255)
    np.testing.assert_allclose(found.permute(0, 2, 3, 1), by_hand(pixels), atol=1e-4)


def test_a_model_on_the_hub_is_refused_for_its_true_cause(monkeypatch):
    model = vision_model("resnet")
    Path("resnet/model.safetensors").unlink()
    torch.save(model.state_dict(), "resnet/pytorch_model.bin")
    Path("other").mkdir()
    Path("other/config.json").write_text(json.dumps({"architecture": "resnet18", "pretrained_cfg": {}}))
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda name, allow_patterns: name.partition("/")[2])
    monkeypatch.setattr(transformers.AutoModel, "from_pretrained", None)  # it would ask the Hub for a conversion
    assert "no safetensors weights" in refused("someone/resnet")
    assert "timm.create_model" in refused("timm/other")


@pytest.mark.slow
def test_a_model_s_own_code_and_pickles_are_refused():
    model = vision_model("resnet")
    config = Path("resnet/config.json")
    honest = json.loads(config.read_text())
    Path("resnet/code.py").write_text("open('sprung', 'w')")
    names = {"AutoConfig": "code.Config", "AutoModel": "code.Model"}
    config.write_text(json.dumps(honest | {"model_type": "home_made", "auto_map": names}))
    assert "no code of its own" in refused("resnet")
    assert not Path("sprung").exists()

    config.write_text(json.dumps(honest | {"depths": [2, 1]}))
    assert "lacks weights" in refused("resnet")

    one_stage = {"depths": [1], "hidden_sizes": [64], "out_features": None, "out_indices": None}
    config.write_text(json.dumps(honest | one_stage))
    assert "no place for, such as encoder.stages.1" in refused("resnet")

    config.write_text(json.dumps(honest))
    Path("resnet/model.safetensors").unlink()
    torch.save(model.state_dict(), "resnet/pytorch_model.bin")
    assert "safetensors" in refused("resnet")


# ---- Any network ----


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Conv2d(6, 4, 5, stride=4)
        self.second = nn.Sequential(nn.Conv2d(4, 4, 3, padding=1), nn.GroupNorm(2, 4), nn.SiLU(), nn.Dropout())

    def forward(self, x):
        x = self.first(x)
        x += self.second(x)
        left, right = x.chunk(2, dim=1)
        return (left * right.sigmoid()).reshape(-1, 9).cumsum(1).view(x.size(0), -1)


@torch.no_grad()
@pytest.mark.slow
def test_a_network_of_any_class_opens_without_that_class():
    encoder, controller = Residual(), nn.Linear(162, 6)
    setup = load_agent(PONG).setup
    import_network(encoder, setup, mean=0.5, std=0.25, per_frame=False, controller=controller).save("mine")
    assert encoder.training, "the caller's network is left as it was"

    frames = np.random.default_rng(0).integers(256, size=(7, *setup.shape), dtype=np.uint8)
    pixels = torch.from_numpy(frames).permute(0, 1, 4, 2, 3).flatten(1, 2) / 255
    expected = controller(encoder.eval()((pixels - 0.5) / 0.25))
    np.testing.assert_allclose(load_agent("mine").network.policy(frames), expected, atol=1e-4)
    finish(start("stitch_eval.py", "--encoders", "mine", "--controllers", "mine", "--episodes", 1, "--max-steps", 5))


@pytest.mark.skipif("BABY_A3C" not in os.environ, reason="set BABY_A3C to baby-a3c's pong-v4/model.40.tar")
@pytest.mark.slow
def test_a_stranger_s_encoder_wins_points_for_our_controller():
    joined = stitch(import_a3c(os.environ["BABY_A3C"]), load_agent(PONG), method="tuned", num_anchors=4000)
    assert np.mean(joined.evaluate(episodes=2, max_steps=600)) > 0


class Applies(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.mark.parametrize(
    ("function", "named"),
    [
        (lambda x: torch.fft.rfft2(x).abs(), "fft"),
        (lambda x: x if x.sum() > 0 else -x, "data-dependent"),
        (lambda x: x.repeat(1, 2, 1, 1), "19,200 values"),
        (lambda x: x.mean(0, keepdim=True), "each of a batch"),
    ],
)
@pytest.mark.slow
def test_a_network_that_cannot_be_stored_is_named(function, named):
    with pytest.raises(envs.Refusal, match=named) as error:
        import_network(Applies(function), load_agent(PONG).setup)
    assert "\n" not in str(error.value)


@pytest.mark.parametrize("operator", ["from_file.default", "save.default", "add.out", "add.__class__", "attrgetter"])
def test_a_file_may_name_only_operators_that_compute(operator):
    step = {"operator": operator, "arguments": [], "keywords": {}, "result": "output"}
    with pytest.raises(TypeError, match="not among the operators"):
        stitch_eval.Graph([step], {})
