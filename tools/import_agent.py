"""Turn another program's model into an ordinary agent.

    python tools/import_agent.py model.zip --env-id Pong --out runs/sb3
    python tools/import_agent.py dqn_atari.cleanrl_model --env-id Breakout --out runs/cleanrl
    python tools/import_agent.py microsoft/resnet-18 --env-id CarRacing --visual red --out runs/resnet

The first two play, and serve as encoder, controller or driver. A vision model is only an encoder.
"""

import copy
import inspect
import io
import json
import math
import re
import sys
import warnings
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import tyro
from torch import Tensor, fx, nn
from torch.nn import functional as F

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))  # a checkout needs no install

import envs
from envs import Refusal
from envs.files import MAX_BYTES, portable
from stitch_eval import Agent, Controller, Encoder, Graph, Player, parse_flags, run_command

POOLED_WIDTH = 4096  # of a vision model's latent, over all frames: a map grows with its square
MAX_WIDTH = 16_384
ACTIVATIONS = ("ReLU", "Tanh", "ELU", "LeakyReLU", "GELU", "SiLU")
FROM_PYTHON = "build the network in Python, and pass it to import_network"

Weights = dict[str, Tensor]


@dataclass
class Args:
    model: tyro.conf.PositionalMetavarFromFieldName[tyro.conf.Positional[str]]
    """a Stable-Baselines3 .zip, a CleanRL state dict, or a Hugging Face vision model's name or folder"""
    env_id: str
    """the game that it plays, or is to see"""
    out: str
    """a folder for the agent"""
    visual: str | None = None
    """the look that it was trained under, or is to see; by default the game's own"""
    frame_skip: int | None = None
    """frames for each action, which both halves of a stitch must share; by default as the game's trainer has it"""
    stage: int | None = None
    """a vision model is cut after this many of its stages or blocks; by default 1"""
    size: int | None = None
    """a vision model's frames are this many pixels wide; by default 84"""
    frame_stack: int | None = None
    """how many frames a vision model sees, each apart; by default as the game's trainer has it"""


def action_space(setup: envs.Setup) -> Any:
    with setup.make() as env:
        return env.action_space


def make_player(name: str, setup: envs.Setup, encoder: Encoder, controller: Controller | None, **marks: Any) -> Player:
    origin = {"script": "import_agent", "seed": None, "settings": {"model": name}}
    halves = {"encoder": origin, "controller": origin | marks if controller else None, "anchors": None}
    if controller is None:  # the latents stand in for logits, so that loading the agent still checks its weights
        controller = Controller(nn.Sequential(), nn.Identity(), nn.Identity())
    network = Agent(encoder, nn.Sequential(), nn.Identity(), controller)
    return Player(name, setup, network.eval(), halves, envs.is_continuous(action_space(setup)))


def check_actions(name: str, count: int, setup: envs.Setup) -> None:
    space = action_space(setup)
    wanted = 2 * space.shape[0] if envs.is_continuous(space) else space.n
    if count != wanted:
        raise Refusal(f"{name} has {count} outputs, and {setup.env_id} takes {wanted}: name the game that it plays")


# ---- Stable-Baselines3 and CleanRL: the Nature CNN, made of torch's own layers ----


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


# ---- Any network: traced to a Graph, which opens without the code that defined it ----


def batch_norm(x: Tensor, weight: Any, bias: Any, mean: Tensor, variance: Tensor, momentum: float, eps: float) -> Any:
    """torch's own operator trusts its arguments' sizes, so an agent file may not name it."""
    gain = (variance + eps).rsqrt()
    if weight is not None:
        gain = gain * weight
    shift = -mean * gain
    if bias is not None:
        shift = shift + bias
    shape = [-1] + [1] * (x.ndim - 2)
    return x * gain.view(shape) + shift.view(shape), x.new_zeros(0), x.new_zeros(0)


def operators_of(module: nn.Module, example: Tensor) -> fx.GraphModule:
    """The module's forward for any batch size, broken down until it meets operators that a Graph takes."""
    table: Any = torch.export.default_decompositions()
    for function in list(table):
        if function.overloadpacket.__name__ in Graph.OPERATORS:
            table.pop(function)
    table[torch.ops.aten._native_batch_norm_legit_no_training.default] = batch_norm
    with warnings.catch_warnings(action="ignore", category=FutureWarning):  # torch's, about its own insides
        program = torch.export.export(module, (example,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
        return program.run_decompositions(table).module(check_guards=False)


def as_graph(traced: fx.GraphModule, example: Tensor) -> Graph:
    """What does not depend on the input is computed now, and stored with the weights."""
    run = fx.Interpreter(traced, garbage_collect_values=False)
    run.run(example)
    first, *nodes = sorted(traced.graph.nodes, key=lambda node: node.op != "placeholder")
    [result] = nodes.pop().all_input_nodes
    nodes = [node for node in nodes if node.users]  # the rest only assert
    last_user = {source: node for node in nodes for source in node.all_input_nodes}
    slots = {first: "input"}
    free: list[str] = []  # a slot is used again, so that a pass holds only the values that it still needs
    tensors: Weights = {}

    def plain(argument: Any) -> Any:
        if isinstance(argument, list | tuple):
            return [plain(part) for part in argument]
        if isinstance(argument, torch.dtype):
            return {"slot": str(argument).removeprefix("torch.")}
        if isinstance(argument, torch.device):
            return {"slot": "device"}
        if not isinstance(argument, fx.Node):
            return argument
        if argument in slots:
            return {"slot": slots[argument]}
        if not isinstance(run.env[argument], Tensor):
            return run.env[argument]
        tensors[f"stored_{argument.name}"] = run.env[argument].clone(memory_format=torch.contiguous_format)
        return {"slot": f"stored_{argument.name}"}

    # How a tensor lies in memory differs between devices, so no step may rely on it.
    renamed = {
        "view.default": "reshape.default",
        "clone.default": "_to_copy.default",
        "alias.default": "_to_copy.default",
    }
    ignored = ("memory_format", "layout", "pin_memory")
    steps: list[dict[str, Any]] = []
    for node in nodes:
        sources = [source for source in node.all_input_nodes if source in slots]
        if not sources:
            continue
        step = {
            "operator": renamed.get(node.target.__name__, node.target.__name__),
            "arguments": plain(node.args),
            "keywords": {name: plain(value) for name, value in node.kwargs.items() if name not in ignored},
        }
        free += [slots[source] for source in sources if last_user[source] is node]
        if node is result:
            slots[node] = "output"
        else:
            slots[node] = free.pop() if free else f"value_{len(steps)}"
        steps.append(step | {"result": slots[node]})
    graph = Graph(steps, {name: list(tensor.shape) for name, tensor in tensors.items()})
    graph.load_state_dict(tensors, assign=True)
    return graph


def trace(layers: nn.Sequential, shape: Sequence[int], name: str) -> Graph:
    """A copy of the layers as a Graph, checked against them on batches of other sizes."""
    layers = copy.deepcopy(layers).cpu().float().eval()
    generator = torch.Generator().manual_seed(0)
    example, *others = (torch.rand(batch, *shape, generator=generator) for batch in (3, 1, 5))
    try:
        layers(example.clone())  # a wrong size then fails in one line, and not in the tracer's log
        graph = as_graph(operators_of(layers, example), example)
        for other in others:
            expected = layers(other.clone())
            if len(expected) != len(other):
                raise ValueError("it does not give one result for each of a batch")
            if not (graph(other) - expected).abs().max() <= 1e-3 * expected.abs().max():
                raise ValueError("it does not give the same finite result each time")
    except Exception as error:
        cause = str(error).strip().partition("\n")[0][:200]
        fix = "give it layers that take that shape, and a forward that does the same for every input"
        raise Refusal(f"{name} cannot be traced on inputs of shape {tuple(shape)} ({cause}): {fix}") from error
    return graph


class Normalised(nn.Module):
    def __init__(self, mean: float | Sequence[float], std: float | Sequence[float]) -> None:
        super().__init__()
        self.mean = nn.Buffer(torch.tensor(mean).view(-1, 1, 1))
        self.std = nn.Buffer(torch.tensor(std).view(-1, 1, 1))

    def forward(self, pixels: Tensor) -> Tensor:
        return (pixels - self.mean) / self.std


@torch.no_grad()
def import_network(
    encoder: nn.Module,
    setup: envs.Setup,
    *,
    mean: float | Sequence[float] = 0.0,
    std: float | Sequence[float] = 1.0,
    per_frame: bool = True,
    controller: nn.Module | None = None,
    name: str | None = None,
) -> Player:
    """A frozen copy of any network, as an agent that sees the setup's frames.

    The encoder is given (batch, channels, size, size): pixels from 0 to 1, less `mean`, over `std`. It gets each frame
    apart, or with `per_frame=False` the whole stack as channels, oldest first. A controller takes the flattened latents
    of the whole stack to logits. Without one, the agent is only an encoder.
    """
    if not isinstance(encoder, nn.Module) or not isinstance(controller, nn.Module | None):
        raise Refusal("the encoder and the controller must each be an nn.Module: build it, and load its state_dict")
    name = name or type(encoder).__name__
    frames, size, _, channels = setup.shape
    shape = (channels if per_frame else frames * channels, size, size)
    graph = trace(nn.Sequential(Normalised(mean, std), encoder, nn.Flatten()), shape, name)
    ours = Encoder(nn.Sequential(graph), per_frame, centre=[0.0] * channels, scale=255.0)
    latents = ours(torch.zeros(1, *setup.shape, dtype=torch.uint8)).flatten(1)
    width = latents.shape[1]
    if width > MAX_WIDTH:
        raise Refusal(f"{name} gives {width:,} values for an observation, over the limit of {MAX_WIDTH:,}: pool them")
    if controller is None:
        return make_player(name, setup, ours, None)

    actor = trace(nn.Sequential(controller), [width], type(controller).__name__)
    check_actions(type(controller).__name__, actor(latents).shape[1], setup)
    critic = nn.Linear(width, 1)  # playing and stitching never read it
    for parameter in critic.parameters():
        parameter.zero_()
    return make_player(name, setup, ours, Controller(nn.Sequential(), actor, critic))


# ---- Vision models ----


class Stage(nn.Module):
    """A vision model's features after one of its stages, averaged over the finest grid that fits in `width` values."""

    def __init__(self, model: nn.Module, stage: int, width: int) -> None:
        super().__init__()
        self.model = model
        self.stage = stage
        self.width = width

    def stages(self, pixels: Tensor) -> tuple[Tensor, ...]:
        options = {"output_hidden_states": True}
        if "interpolate_pos_encoding" in inspect.signature(self.model.forward).parameters:
            options["interpolate_pos_encoding"] = True  # frames are smaller than the pictures that it learned from
        return self.model(pixel_values=pixels, **options).hidden_states

    def forward(self, pixels: Tensor) -> Tensor:
        features = self.stages(pixels)[self.stage]
        if features.ndim == 3:  # (batch, tokens, channels), where any class tokens come before the square of patches
            side = math.isqrt(features.shape[1])
            features = features[:, -side * side :].mT.unflatten(2, (side, side))
        _, channels, side, _ = features.shape
        grid = min(max(math.isqrt(self.width // channels), 1), side)
        # Two products do what adaptive pooling does, and ONNX has them for every size.
        shares = F.adaptive_avg_pool1d(torch.eye(side), grid)
        return shares.T @ features @ shares


@torch.no_grad()
def import_vision_model(name: str, setup: envs.Setup, stage: int = 1) -> Player:
    try:
        import transformers
    except ImportError:
        raise Refusal(f'{name} is no file, and a vision model needs transformers: pip install ".[import]"') from None
    transformers.logging.set_verbosity_error()  # it would list a classifier's weights as unused
    transformers.logging.disable_progress_bar()
    try:
        processor = transformers.ImageProcessingMixin.get_image_processor_dict(name)[0]
        model, report = transformers.AutoModel.from_pretrained(
            name,
            trust_remote_code=False,
            attn_implementation="eager",  # a config may name code on the Hub here too
            use_safetensors=True,
            output_loading_info=True,
        )
    except Exception as error:
        cause = str(error).strip().partition("\n")[0][:200]
        needs = "a preprocessor_config.json, safetensors weights and no code of its own"
        raise Refusal(f"{name} is no file, nor a vision model with {needs} ({cause}): check the name") from error
    # transformers fills missing weights with random ones. A pooler comes after every stage.
    if missing := sorted(key for key in report["missing_keys"] if "pooler" not in key):
        raise Refusal(f"{name} lacks weights such as {missing[0]}: download or save it again")

    cut = Stage(getattr(model, "vision_model", model).float().eval(), stage, POOLED_WIDTH // setup.frame_stack)
    try:
        count = len(cut.stages(torch.zeros(1, 3, setup.size, setup.size))) - 1
    except Exception as error:
        cause = f"{name} is a {type(model).__name__}, whose stages cannot be read at {setup.size} px ({error!r:.200})"
        raise Refusal(f"{cause}: change --size, or {FROM_PYTHON}") from error
    if not 0 <= stage <= count:
        raise Refusal(f"--stage is {stage}, and {name} has {count} stages: use 0 to {count}")
    if not processor.get("do_normalize", True) or "image_mean" not in processor:
        return import_network(cut, setup, name=portable(name))
    return import_network(cut, setup, mean=processor["image_mean"], std=processor["image_std"], name=portable(name))


# ---- The command line ----


def import_model(args: Args) -> Player:
    envs.import_named(args.env_id)
    game = envs.Setup.from_preset(args.env_id).under(args.visual, frame_skip=args.frame_skip)
    path = Path(args.model).expanduser()
    if not path.exists() and Path(f"{path}.zip").is_file():  # Stable-Baselines3 adds the ending itself
        path = Path(f"{path}.zip")
    if path.is_file():
        if (args.stage, args.size, args.frame_stack) != (None, None, None):
            raise Refusal(
                f"--stage, --size and --frame-stack are for vision models, and {path} sets its own: drop them"
            )
        return import_atari(path, game)
    if (path / "agent.pt").exists():
        raise Refusal(f"{path} is one of this project's own agents, so it needs no import")
    if path.is_dir() and not (path / "config.json").exists():
        raise Refusal(f"{path} is a folder with no vision model's config.json: name the model's file")
    is_hub_name = re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?/?", args.model)
    if not path.is_dir() and (not is_hub_name or path.suffix in (".zip", ".pt", ".pth", ".tar", ".cleanrl_model")):
        raise Refusal(f"there is no model at {path}: check the path")
    setup = game.under(size=84 if args.size is None else args.size, frame_stack=args.frame_stack)
    setup.make().close()  # a visual that cannot be drawn is refused before a download
    return import_vision_model(str(path), setup, 1 if args.stage is None else args.stage)


def experiment(args: Args) -> None:
    print("Wrote", import_model(args).save(args.out))


def main(argv: list[str] | None = None) -> None:
    run_command(lambda: experiment(parse_flags(Args, sys.argv[1:] if argv is None else argv, __doc__)))


if __name__ == "__main__":
    main()
