"""The Atari agents of Stable-Baselines3 and CleanRL: the Nature CNN, made of torch's own layers."""

import io
import json
import re
import zipfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import envs
from envs import Refusal, atari, files
from envs.atari.shrinker import Grey
from stitch_eval import Controller, Encoder, Player

from .networks import FROM_PYTHON, action_space, check_actions, make_player

ACTIVATIONS = ("ReLU", "Tanh", "ELU", "LeakyReLU", "GELU", "SiLU")
JOYSTICK_ACTIONS = 18

Weights = dict[str, Tensor]


@dataclass
class Layout:
    """Where a library keeps each layer in its state dict. An actor and a critic may have hidden layers of their own."""

    convolutions: list[str]
    hidden: str
    actor: list[str]
    critic: list[str]  # empty for DQN
    grey: Grey  # when the library's wrappers drop a frame's colours
    activation: str = "ReLU"
    size: int = 84
    shared: list[str] = field(default_factory=list)  # more hidden layers, before the actor and the critic part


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
    if not all(value.isfinite().all() for value in weights.values()):
        raise Refusal(f"{name} has weights that are not finite, so its training diverged: import an earlier save")
    # torch.compile and DistributedDataParallel each put a word before every name.
    while {str(key).partition(".")[0] for key in weights} in ({"_orig_mod"}, {"module"}):
        weights = {key.partition(".")[2]: value for key, value in weights.items()}
    return {str(key): value.float() for key, value in weights.items()}


def numbered(weights: Weights, prefix: str) -> list[str]:
    """The layers of a Sequential that have weights, in order."""
    places = [int(found[1]) for key in weights if (found := re.fullmatch(rf"{prefix}\.(\d+)\.weight", key))]
    return [f"{prefix}.{place}" for place in sorted(places)]


def cleanrl_layout(weights: Weights, name: str) -> Layout:
    parts = list(dict.fromkeys(key.partition(".")[0] for key in weights))
    layers = numbered(weights, "network")
    nature = ["network.0", "network.2", "network.4", "network.7"]
    if sorted(parts) == ["actor", "critic", "network"] and layers == nature:
        return Layout(nature[:3], nature[3], actor=["actor"], critic=["critic"], grey="last")
    if parts == ["network"] and layers == [*nature, "network.9"]:
        return Layout(nature[:3], nature[3], actor=["network.9"], critic=[], grey="last")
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
    if shape[1] != shape[2]:
        raise Refusal(f"{name} takes pictures of shape {tuple(shape)}, which are not square: {FROM_PYTHON}")
    actions = class_name(data["action_space"][":type:"])
    if actions != "Discrete":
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
    return Layout(
        convolutions,
        f"{extractor}.linear.0",
        actor,
        critic,
        grey=True,
        activation=class_name(activation),
        size=shape[1],
        shared=numbered(weights, "mlp_extractor.shared_net"),  # before its release 1.8
    )


def without_copies(weights: Weights) -> Weights:
    """Stable-Baselines3 saves one features extractor under three names, and a DQN's target, which never acts."""

    def is_copy(key: str) -> bool:
        if key.startswith(("pi_features_extractor.", "vf_features_extractor.")):
            original = key.partition("_")[2]
            return original in weights and torch.equal(weights[key], weights[original])
        return key.startswith("q_net_target.") and key.replace("_target", "", 1) in weights

    return {key: value for key, value in weights.items() if not is_copy(key)}


def read_model(path: Path, name: str) -> tuple[Weights, Layout]:
    members = {}
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            members = {member.filename: member.file_size for member in archive.infolist()}
    if max(path.stat().st_size, sum(members.values())) > files.MAX_FILE_BYTES:
        raise Refusal(f"{name} unpacks to over {files.MAX_FILE_BYTES >> 30} GiB, the limit: use a smaller model")
    if "policy.pth" not in members:
        weights = load_weights(path, name)
        return weights, cleanrl_layout(weights, name)
    with zipfile.ZipFile(path) as archive:
        weights = load_weights(io.BytesIO(archive.read("policy.pth")), name)
        return without_copies(weights), sb3_layout(weights, json.loads(archive.read("data")), name)


def nature_cnn(weights: Weights, layout: Layout, model: str) -> tuple[Encoder, Controller]:
    """Cut as this project's own networks are, before the last convolution's ReLU. Every weight must find its place."""
    unused = set(weights)

    def filled(layer: nn.Module, name: str) -> nn.Module:
        keys = {part: f"{name}.{part}" for part in ("weight", "bias")}
        layer.load_state_dict({part: weights[key] for part, key in keys.items()})
        unused.difference_update(keys.values())
        return layer

    def linear(name: str) -> nn.Module:
        outputs, inputs = weights[f"{name}.weight"].shape
        return filled(nn.Linear(inputs, outputs), name)

    def activated(names: list[str]) -> list[nn.Module]:
        return [layer for name in names for layer in (linear(name), getattr(nn, layout.activation)())]

    def perceptron(names: list[str]) -> nn.Sequential:
        return nn.Sequential(*activated(names[:-1]), linear(names[-1]))

    first, second, third = layout.convolutions
    channels = weights[f"{first}.weight"].shape[1]
    layers = nn.Sequential(
        filled(nn.Conv2d(channels, 32, 8, stride=4), first),
        nn.ReLU(),
        filled(nn.Conv2d(32, 64, 4, stride=2), second),
        nn.ReLU(),
        filled(nn.Conv2d(64, 64, 3), third),
        nn.Flatten(),
    )
    hidden = nn.Sequential(nn.ReLU(), linear(layout.hidden), nn.ReLU(), *activated(layout.shared))
    actor = perceptron(layout.actor)
    # A DQN has no critic, and a state is worth its best action.
    critic = perceptron(layout.critic) if layout.critic else perceptron(layout.actor).append(nn.AdaptiveMaxPool1d(1))
    if unused:
        raise Refusal(f"{model} has weights that the Nature CNN has no place for, such as {min(unused)}: {FROM_PYTHON}")
    return Encoder(layers, per_frame=False, centre=[0.0], scale=255.0), Controller(hidden, actor, critic)


def count_frames(name: str, channels: int, frame_stack: int | None) -> int:
    """No file says whether its channels are colours or grey frames, so where both would fit, the user must."""
    meanings = {channels: "grey"}
    if channels % 3 == 0:
        meanings = {channels // 3: "colour", channels: "grey"}
    if frame_stack is None and len(meanings) == 1:
        return channels
    if frame_stack is None or frame_stack not in meanings:
        choices = ", or ".join(f"--frame-stack {count} for {kind} frames" for count, kind in meanings.items())
        raise Refusal(f"{name} takes {channels} channels, and does not say what they hold: give {choices}")
    return frame_stack


@torch.no_grad()
def import_atari(path: Path, game: envs.Setup, env_id: str, frame_stack: int | None = None) -> Player:
    """`env_id` is the game as the user spelled it, which tells the rules that the model was trained under."""
    name = files.portable(str(path))
    try:
        weights, layout = read_model(path, name)
        encoder, controller = nature_cnn(weights, layout, name)
        channels = weights[f"{layout.convolutions[0]}.weight"].shape[1]
        logits, _ = controller(encoder(torch.zeros(1, channels, layout.size, layout.size, 1, dtype=torch.uint8)))
    except Refusal:
        raise
    except Exception as error:
        raise Refusal(f"{name} is damaged, or is not the Nature CNN ({error!r:.200}): {FROM_PYTHON}") from error
    if "max_pool" not in game.suite.settings:  # as both libraries' wrappers do
        raise Refusal(f"{name} can be read only as an Atari agent. For {game.env_id}, {FROM_PYTHON}")
    if atari.skips_at_random(env_id):
        fix = f"name {game.env_id} to play with a fixed skip"
        raise Refusal(f"{env_id} skips 2 to 4 frames at random, which no game here does: {fix}")

    frames = count_frames(name, channels, frame_stack)
    grey = layout.grey if frames == channels else False
    setup = game.under(size=layout.size, frame_stack=frames, crop=False, max_pool=True, grey=grey)
    setup = setup.under(sticky_actions=atari.own_sticky_actions(env_id))
    encoder.centre = torch.zeros(setup.shape[-1])
    if logits.shape[1] == JOYSTICK_ACTIONS != action_space(setup).n:
        cause = f"{name} has Atari's full action space, and {setup.env_id} is played here with its minimal one"
        raise Refusal(f"{cause}: name its game if that is another, or train it without full_action_space")
    check_actions(name, logits.shape[1], setup)
    # Q-values lie so close together that sampling them as logits would be random play.
    return make_player(name, setup, encoder, controller, greedy=not layout.critic)
