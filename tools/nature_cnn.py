"""The Atari agents of Stable-Baselines3 and CleanRL: the Nature CNN, made of torch's own layers."""

import io
import json
import re
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import envs
from envs import Refusal
from envs.files import MAX_BYTES, portable
from stitch_eval import Controller, Encoder, Player

from .networks import FROM_PYTHON, check_actions, make_player

ACTIVATIONS = ("ReLU", "Tanh", "ELU", "LeakyReLU", "GELU", "SiLU")

Weights = dict[str, Tensor]


@dataclass
class Layout:
    """Where a library keeps each layer in its state dict. An actor and a critic may have hidden layers of their own."""

    convolutions: list[str]
    hidden: str
    actor: list[str]
    critic: list[str]  # empty for DQN
    activation: str = "ReLU"
    size: int = 84


def load_weights(source: Path | io.BytesIO, name: str) -> Weights:
    try:
        weights = torch.load(source, map_location="cpu", weights_only=True)
    except Exception:
        cause = "is damaged, is no torch file, or holds pickled code, which is never run"
        raise Refusal(f"{name} {cause}: save the network's state_dict() with torch.save") from None
    if isinstance(weights, dict) and "format_version" in weights:
        raise Refusal(f"{name} is one of this project's own files, so it needs no import")
    if not isinstance(weights, dict) or not all(isinstance(value, Tensor) for value in weights.values()):
        raise Refusal(f"{name} holds more than weights: save the network's state_dict() alone with torch.save")
    # torch.compile and DistributedDataParallel each put a word before every name.
    return {re.sub(r"^(_orig_mod\.|module\.)+", "", str(key)): value.float() for key, value in weights.items()}


def numbered(weights: Weights, prefix: str) -> list[str]:
    """The layers of a Sequential that have weights, in order."""
    return [key.removesuffix(".weight") for key in weights if re.fullmatch(rf"{prefix}\.\d+\.weight", key)]


def cleanrl_layout(weights: Weights, name: str) -> Layout:
    parts = list(dict.fromkeys(key.partition(".")[0] for key in weights))
    layers = numbered(weights, "network")
    nature = ["network.0", "network.2", "network.4", "network.7"]
    if sorted(parts) == ["actor", "critic", "network"] and layers == nature:
        return Layout(nature[:3], nature[3], actor=["actor"], critic=["critic"])
    if parts == ["network"] and layers == [*nature, "network.9"]:
        return Layout(nature[:3], nature[3], actor=["network.9"], critic=[])
    found = ", ".join(layers if parts == ["network"] else parts[:12]) or "nothing"
    raise Refusal(f"{name} holds {found}, unlike CleanRL's PPO or DQN for Atari: {FROM_PYTHON}")


def class_name(text: str) -> str:
    """The last word of <class 'torch.nn.modules.activation.Tanh'>."""
    return text.rstrip("'>").rpartition(".")[2]


def sb3_layout(weights: Weights, data: dict[str, Any], name: str) -> Layout:
    """Beside each pickle, `data` has the object's fields as text. Only the text is read."""
    options = data["policy_kwargs"]
    module = data["policy_class"]["__module__"]
    if module not in ("stable_baselines3.common.policies", "stable_baselines3.dqn.policies"):
        raise Refusal(f"{name} has a policy from {module}, where PPO's, A2C's or DQN's is needed: {FROM_PYTHON}")
    if "features_extractor_class" in options and not options["features_extractor_class"].endswith("layers.NatureCNN'>"):
        extractor = class_name(options["features_extractor_class"])
        raise Refusal(f"{name} has the features extractor {extractor}, where NatureCNN is needed: {FROM_PYTHON}")
    shape = data["observation_space"].get("_shape") or data["observation_space"].get("shape")
    if not shape or len(shape) != 3 or not any("features_extractor.cnn." in key for key in weights):
        policy = "MlpPolicy" if shape else "MultiInputPolicy"
        raise Refusal(f"{name} has an {policy}, where a CnnPolicy is needed: {FROM_PYTHON}")
    if shape[1] != shape[2] or shape[0] == 3:
        raise Refusal(f"{name} takes pictures of shape {tuple(shape)}, not a stack of square grey ones: {FROM_PYTHON}")
    if "Discrete" not in data["action_space"][":type:"]:
        actions = class_name(data["action_space"][":type:"])
        raise Refusal(f"{name} has {actions} actions, where Discrete ones are needed: {FROM_PYTHON}")
    for option in ("normalize_images", "share_features_extractor"):
        if not options.get(option, True):
            raise Refusal(f"{name} was trained with {option}=False, which cannot be read: {FROM_PYTHON}")

    if module.endswith("dqn.policies"):
        extractor = "q_net.features_extractor"
        actor = numbered(weights, "q_net.q_net")
        critic = []
    else:
        extractor = "features_extractor"
        actor = [*numbered(weights, "mlp_extractor.policy_net"), "action_net"]
        critic = [*numbered(weights, "mlp_extractor.value_net"), "value_net"]
    activation = options.get("activation_fn", "torch.nn.Tanh" if critic else "torch.nn.ReLU")
    if "torch.nn." not in activation or class_name(activation) not in ACTIVATIONS:
        raise Refusal(f"{name} has the activation {class_name(activation)}, which cannot be read: {FROM_PYTHON}")
    convolutions = numbered(weights, f"{extractor}.cnn")
    return Layout(convolutions, f"{extractor}.linear.0", actor, critic, class_name(activation), size=shape[1])


def read_model(path: Path, name: str) -> tuple[Weights, Layout]:
    members = {}
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            members = {member.filename: member.file_size for member in archive.infolist()}
    if max(path.stat().st_size, sum(members.values())) > MAX_BYTES:
        raise Refusal(f"{name} unpacks to over {MAX_BYTES >> 30} GiB, the limit: use a smaller model")
    if "policy.pth" not in members:
        weights = load_weights(path, name)
        return weights, cleanrl_layout(weights, name)
    with zipfile.ZipFile(path) as archive:
        weights = load_weights(io.BytesIO(archive.read("policy.pth")), name)
        return weights, sb3_layout(weights, json.loads(archive.read("data")), name)


def nature_cnn(weights: Weights, layout: Layout) -> tuple[Encoder, Controller]:
    """Cut as this project's own networks are, before the last convolution's ReLU."""

    def filled(layer: nn.Module, name: str) -> nn.Module:
        layer.load_state_dict({"weight": weights[f"{name}.weight"], "bias": weights[f"{name}.bias"]})
        return layer

    def linear(name: str) -> nn.Module:
        outputs, inputs = weights[f"{name}.weight"].shape
        return filled(nn.Linear(inputs, outputs), name)

    def perceptron(names: list[str]) -> nn.Sequential:
        layers = nn.Sequential()
        for name in names[:-1]:
            layers.append(linear(name))
            layers.append(getattr(nn, layout.activation)())
        return layers.append(linear(names[-1]))

    first, second, third = layout.convolutions
    frames = weights[f"{first}.weight"].shape[1]
    layers = nn.Sequential(
        filled(nn.Conv2d(frames, 32, 8, stride=4), first),
        nn.ReLU(),
        filled(nn.Conv2d(32, 64, 4, stride=2), second),
        nn.ReLU(),
        filled(nn.Conv2d(64, 64, 3), third),
        nn.Flatten(),
    )
    # A DQN has no critic, and a state is worth its best action.
    critic = perceptron(layout.critic) if layout.critic else perceptron(layout.actor).append(nn.AdaptiveMaxPool1d(1))
    hidden = nn.Sequential(nn.ReLU(), linear(layout.hidden), nn.ReLU())
    encoder = Encoder(layers, per_frame=False, centre=[0.0], scale=255.0)
    return encoder, Controller(hidden, perceptron(layout.actor), critic)


@torch.no_grad()
def import_atari(path: Path, game: envs.Setup) -> Player:
    name = portable(str(path))
    try:
        weights, layout = read_model(path, name)
        encoder, controller = nature_cnn(weights, layout)
        frames = weights[f"{layout.convolutions[0]}.weight"].shape[1]
        logits, _ = controller(encoder(torch.zeros(1, frames, layout.size, layout.size, 1, dtype=torch.uint8)))
    except Refusal:
        raise
    except Exception as error:
        raise Refusal(f"{name} is damaged, or is not the Nature CNN ({error!r:.200}): {FROM_PYTHON}") from error
    if not game.is_atari:
        raise Refusal(f"{name} can be read only as an Atari agent. For {game.env_id}, {FROM_PYTHON}")
    setup = game.under(size=layout.size, frame_stack=frames, crop=False, max_pool=True, grey=True)
    check_actions(name, logits.shape[1], setup)
    # Q-values lie so close together that sampling them as logits would be random play.
    return make_player(name, setup, encoder, controller, greedy=not layout.critic)
