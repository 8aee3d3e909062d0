"""Record the same moments of a game under several views.

    python collect_anchors.py --drivers runs/green --encoders runs/red --out anchors/pair.npz
    python collect_anchors.py --drivers scripted --visuals green red --num-anchors 288 --out anchors/carracing.npz
    python collect_anchors.py --drivers runs/green runs/red --pairing none --out anchors/unpaired.npz
    python collect_anchors.py --add --visuals blue far --out anchors/pair.npz

A contact sheet is written beside the file, to check the pairs by eye.
"""

import contextlib
import hashlib
import importlib
import itertools
import json
import operator
import os
import re
import shlex
import sys
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from types import ModuleType
from typing import Any, ClassVar, Literal, NamedTuple, get_args, get_origin, get_type_hints

import numpy as np
import torch
import tyro
from torch import Tensor, nn
from torch.nn import functional as F

import envs
from envs import Refusal, files


@dataclass
class Args:
    # Which moments to record
    drivers: list[str] = field(default_factory=list)
    """any mix of trained agents, scripted (CarRacing only) and random; by default scripted where there is one"""
    random_actions: float | None = None
    """the share of a driver's actions that are random; by default from none in some episodes to 0.4 in others"""
    num_anchors: int = 8000
    """moments to keep; with --pairing none, steps for each agent"""
    steps: int | None = None
    """moments to choose from, shared equally by the drivers; by default twice as many, or eight episodes if more"""
    selection: Literal["random", "farthest"] = "random"
    """random moments, with no repeats if there are enough; or farthest points, spread over what the frames show"""
    pairing: Literal["replay", "recolour", "none"] = "replay"
    """play the actions again under each visual, repaint the first visual's pixels, or let each agent play alone"""
    seed: int = 0
    """seeds the episodes, the actions and the selection"""

    # The game. What is not given comes from the first agent, or else from the preset.
    preset: Literal["fast", "paper"] | None = None
    """the trainers' preset whose preprocessing to use; fast by default"""
    env_id: str | None = None
    """CarRacing-v3 (the default), an Atari game, or any Gymnasium env as Id or module:Id"""
    task: str | None = None
    """what the scripted and random drivers play; a trained driver plays its own"""
    frame_skip: int | None = None
    """game frames for each action"""
    renderer: Literal["opencv", "gymnasium"] | None = None
    """CarRacing: `gymnasium` is the stock simulator and drawing, which is far slower"""
    sticky_actions: float | None = None
    """Atari: the chance, in each frame, that the last action is repeated instead"""

    # The views
    encoders: list[str] = field(default_factory=list)
    """agents whose own views to record, beside those of the drivers"""
    visuals: list[str] = field(default_factory=list)
    """the looks to record under; by default the drivers' own"""
    size: int | None = None
    """the side of a frame, in pixels"""
    frame_stack: int | None = None
    """frames in an observation"""
    pixels: Literal["auto", "rgba", "frames", "render"] | None = None
    """Gymnasium envs: how to read the picture, as for ppo_gym.py"""
    observe: list[str] = field(default_factory=list)
    """Gymnasium envs: the keys of the picture and of the state, as for ppo_gym.py"""
    crop: bool | None = None
    """Atari: show only the playfield"""
    max_pool: bool | None = None
    """Atari: take the brighter of an action's last two frames"""
    background: str | None = None
    """Atari: the colour that a visual replaces, in six hex digits"""

    # What to write, and where to run
    out: str = "anchors/anchors.npz"
    """the anchor file"""
    add: bool = False
    """add the views to the set that is already at --out, from its own recording"""
    script: list[str] = field(default_factory=list)
    """files or modules to run first: a copied trainer with layers of its own, or one that registers an env"""
    device: str = "auto"
    """cpu, cuda, cuda:N, or auto for a CUDA GPU if there is one"""
    num_workers: int | None = None
    """the most processes that may play at once; by default one for each core"""
    track: bool = False
    """log to Weights & Biases; always on under a sweep"""
    wandb_project_name: str | None = None
    """the W&B project; by default WANDB_PROJECT, or else zero-shot-stitching"""
    wandb_entity: str | None = None
    """the W&B team or user"""


RECORDING_FLAGS = ("drivers", "random_actions", "num_anchors", "steps", "selection", "pairing", "seed")
GAME_FLAGS = ("task", "frame_skip", "renderer", "sticky_actions")
VIEW_FLAGS = ("size", "frame_stack", "pixels", "crop", "max_pool", "background")


def values_of(args: Args, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: getattr(args, name) for name in names}


# ---- The network ----


class Encoder(nn.Module):
    """Observations (batch, frames, size, size, colours) to latents (batch, frames if per_frame else 1, width)."""

    centre: Tensor

    def __init__(
        self, layers: nn.Sequential, per_frame: bool, centre: list[float], scale: float, motion: int = 1
    ) -> None:
        super().__init__()
        self.layers = layers
        self.per_frame = per_frame
        self.scale = scale
        self.motion = motion
        self.register_buffer("centre", torch.tensor(centre))  # a value for each colour

    def forward(self, observations: Tensor) -> Tensor:
        latents_each = observations.shape[1] if self.per_frame else 1
        pixels = observations.flatten(0, 1) if self.per_frame else self.as_channels(observations)
        rows = pixels.flatten(2).float()  # subtracting along whole rows is quicker than along a few channels
        rows.sub_(self.centre.repeat(rows.shape[2] // len(self.centre))).div_(self.scale)
        images = rows.view(pixels.shape).permute(0, 3, 1, 2)  # channels-last in memory, which convolutions prefer
        return self.layers(images).unflatten(0, (-1, latents_each))

    def as_channels(self, observations: Tensor) -> Tensor:
        """(batch, size, size, frames x colours), with the change between frames magnified by `motion`."""
        if observations.shape[1] == 1:
            return observations[:, 0]
        frames = observations.unbind(1)
        if self.motion != 1:
            *older, newest = observations.short().unbind(1)
            frames = (*(newest.add(frame - newest, alpha=self.motion) for frame in older), newest)
        planes = [plane for frame in frames for plane in frame.unbind(-1)]
        return torch.stack(planes, dim=-1)  # three times as fast as `cat` on the frames


class Profiles(nn.Module):
    """Each feature map's sums along its rows and along its columns: what is at each height, and at each width."""

    def forward(self, maps: Tensor) -> Tensor:
        channels, _, width = maps.shape[1:]
        lines = maps.permute(0, 2, 3, 1).flatten(2)  # (batch, height, width x channels), as they lie in memory
        rows = lines @ torch.eye(channels, device=maps.device).repeat(width, 1)  # a quicker gradient than `sum` has
        columns = lines.sum(1).unflatten(1, (width, channels))
        return torch.cat([rows, columns], dim=1).mT


class RelativeHead(nn.Module):
    """A latent's cosine similarity to each anchor's, after both are standardised by the anchors."""

    anchors: Tensor  # their latents, (anchors, width); after changing them, call `refresh`

    def __init__(self, num_anchors: int, width: int, decorrelate: bool = False) -> None:
        super().__init__()
        self.decorrelate = decorrelate
        self.register_buffer("anchors", torch.zeros(num_anchors, width))
        self.mean = nn.Buffer(torch.empty(0), persistent=False)
        self.scale = nn.Buffer(torch.empty(0), persistent=False)
        self.directions = nn.Buffer(torch.empty(0), persistent=False)
        self.refresh()
        self.register_load_state_dict_post_hook(RelativeHead.refresh)  # loaded anchors need a new basis

    def forward(self, latents: Tensor, anchors: Tensor | None = None) -> Tensor:
        mean, scale, directions = self.kept_basis if anchors is None else self.basis_of(anchors)
        return F.normalize((latents - mean) * scale, dim=-1) @ directions.T

    def basis_of(self, anchors: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """All that depends on the anchors alone: each unit's mean and scale, and a direction for each anchor."""
        mean = anchors.mean(0)
        variance = (anchors - mean).square().mean(0)
        scale = (variance + 1e-6 * variance.mean() + 1e-12).rsqrt()  # a dead unit must not swamp the rest
        directions = F.normalize((anchors - mean) * scale, dim=-1)
        if not self.decorrelate:
            return mean, scale, directions
        # Anchors that look alike share one vote, so that what many have in common does not drown a small ball.
        from_left = len(anchors) <= anchors.shape[1]  # (AA' + I)^-1 A is A (A'A + I)^-1: solve the smaller
        overlap = directions @ directions.T if from_left else directions.T @ directions
        overlap = overlap + torch.eye(len(overlap), device=anchors.device)
        votes, _ = torch.linalg.solve_ex(overlap, directions, left=from_left)
        return mean, scale, votes

    @property
    def kept_basis(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.mean, self.scale, self.directions

    @torch.no_grad()
    def refresh(self, *_: object) -> None:
        """Work out the basis once for all the steps to come, and in place, as a CUDA graph needs."""
        for kept, value in zip(self.kept_basis, self.basis_of(self.anchors), strict=True):
            kept.resize_as_(value).copy_(value)


class Scaler(nn.Module):
    """Standardises each number of the state, by the mean and variance of all that training has met."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size
        self.count = nn.Buffer(torch.tensor(0))
        self.mean = nn.Buffer(torch.zeros(size))
        self.variance = nn.Buffer(torch.ones(size))

    def forward(self, states: Tensor) -> Tensor:
        return ((states - self.mean) / (self.variance + 1e-12).sqrt()).clamp(-5, 5)


class Controller(nn.Module):
    """What the head gives, and any state, to action logits (batch, actions) and values (batch,)."""

    def __init__(
        self,
        layers: nn.Sequential,
        actor: nn.Module,
        critic: nn.Module,
        state_layers: nn.Sequential | None = None,
        mixer: nn.Sequential | None = None,
    ) -> None:
        super().__init__()
        self.layers = layers
        self.actor = actor
        self.critic = critic
        self.state_layers = state_layers
        self.mixer = mixer

    def forward(self, features: Tensor, states: Tensor | None = None) -> tuple[Tensor, Tensor]:
        hidden = self.layers(features.flatten(1))
        if self.state_layers and self.mixer:
            hidden = self.mixer(torch.cat([hidden, self.state_layers(states)], dim=1))
        return self.actor(hidden), self.critic(hidden).squeeze(-1)


class Agent(nn.Module):
    """Encoder, bridge, head and controller, in that order. The bridge is empty, except in a stitched agent."""

    def __init__(self, encoder: Encoder, bridge: nn.Sequential, head: nn.Module, controller: Controller) -> None:
        super().__init__()
        self.encoder = encoder
        self.bridge = bridge
        self.head = head
        self.controller = controller

    @property
    def device(self) -> torch.device:
        return self.encoder.centre.device

    def encode(self, observations: Tensor) -> Tensor:
        latents = self.encoder(observations)
        return across(self.bridge, latents[:, None] if latents.ndim == 2 else latents)  # as ppo_gym.py's gives them

    def decide(self, latents: Tensor, states: Tensor | np.ndarray | None = None) -> tuple[Tensor, Tensor]:
        """`states` is (batch, numbers). A controller that takes none may be given rows of no numbers."""
        if states is not None and states.shape[1]:
            return self.controller(self.head(latents), torch.as_tensor(states, device=latents.device))
        if getattr(self.controller, "state_layers", None):
            raise Refusal("this agent takes a state beside its frames: give both, as its env does")
        return self.controller(self.head(latents))

    def forward(self, observations: Tensor, states: Tensor | np.ndarray | None = None) -> tuple[Tensor, Tensor]:
        return self.decide(self.encode(observations), states)

    @torch.no_grad()
    def policy(self, observations: np.ndarray, states: np.ndarray | None = None) -> np.ndarray:
        logits, _ = self(torch.as_tensor(observations, device=self.device), states)
        return logits.cpu().numpy()


def across(bridge: nn.Sequential, latents: Tensor) -> Tensor:
    """A bridge takes each frame's latent as a row of its own."""
    return bridge(latents.flatten(0, 1)).unflatten(0, (latents.shape[0], -1))


class Trained(NamedTuple):
    name: str
    network: Agent
    setup: envs.Setup
    file: dict[str, Any]


# ---- The game, its views and its drivers ----


def choose_game(args: Args, agents: list[Trained]) -> envs.Setup:
    """The first agent's game or else the preset's, as the flags change it."""
    named = envs.Setup.from_preset(args.env_id or "CarRacing-v3")
    game = agents[0].setup if agents else named
    if args.env_id and named.env_id != game.env_id:
        raise Refusal(f"{agents[0].name} plays {game.env_id}, not {args.env_id}: leave out --env-id")
    if args.preset:
        game = game.under(**envs.Setup.from_preset(game.env_id, args.preset).preprocessing)
    given = values_of(args, GAME_FLAGS + VIEW_FLAGS)
    if args.observe or not agents:
        given |= observed(args, game.under(**given))
    if not agents:
        game = game.under(**envs.own_stack(game.under(*args.visuals[:1], **given)))
    return game.under(**given)


def observed(args: Args, game: envs.Setup) -> dict[str, Any]:
    return envs.observing(game.under(*args.visuals[:1]), args.observe or None).settings


def check_agent(agent: Trained, game: envs.Setup) -> None:
    if (agent.setup.env_id, agent.setup.frame_skip) != (game.env_id, game.frame_skip):
        theirs = f"{agent.setup.env_id} with --frame-skip {agent.setup.frame_skip}"
        ours = f"{game.env_id} with --frame-skip {game.frame_skip}"
        raise Refusal(f"{agent.name} plays {theirs}, not {ours}: drop that agent, or the flags that differ")


def choose_views(args: Args, game: envs.Setup, drivers: list[Trained], encoders: list[Trained]) -> list[envs.Setup]:
    views = [game.under(visual) for visual in args.visuals]
    if encoders:
        views += [game.seen_as(agent.setup) for agent in drivers + encoders]
    elif not views:
        changes = game.preprocessing if args.preset else values_of(args, VIEW_FLAGS)
        if args.observe:
            changes |= {"pixels": game.pixels, "camera": game.camera}
        views = [game.seen_as(agent.setup).under(**changes) for agent in drivers] or [game]
    for view in views:
        envs.look(view)  # whatever cannot be drawn or seen is refused before any driving
    return list({str(view.view): view for view in views}.values())


def as_driver(driver: Trained | str, game: envs.Setup) -> envs.Driver:
    if isinstance(driver, str):
        if driver == "scripted" and not game.suite.scripted_driver:
            raise Refusal("the scripted driver plays only CarRacing: use random or a trained agent")
        return envs.Driver(game, driver)
    if "script" not in driver.file["controller"]:
        raise Refusal(f"{driver.name} is only an encoder: name it after --encoders")
    setup = game.seen_as(driver.setup).under(task=driver.setup.task, state=driver.setup.state)
    return envs.Driver(setup, driver.network.policy, sampled=not driver.file["controller"].get("greedy"))


# ---- Collecting ----


def collect_pairs(
    args: Args, drivers: list[envs.Driver], game: envs.Setup, views: list[envs.Setup], notes: dict[str, Any]
) -> envs.Anchors:
    recording = envs.record(
        drivers,
        args.num_anchors,
        args.steps,
        args.random_actions,
        args.seed,
        spread_over=game if args.selection == "farthest" else None,
        views=views,
        num_workers=args.num_workers,
    )
    return envs.Anchors.from_recording(recording, game, **notes)


def collect_solos(args: Args, drivers: list[envs.Driver], notes: dict[str, Any]) -> envs.Anchors:
    """Each agent's own play, on seeds that no other meets."""
    solos = []
    for index, driver in enumerate(drivers):
        seeds = envs.ANCHOR_SEEDS[index :: len(drivers)]
        solos.append(envs.play_alone(driver, seeds, args.num_anchors, args.random_actions, args.seed))
    setups = [driver.setup for driver in drivers]
    return envs.Anchors.from_solos(solos, setups, alone=notes["request"]["drivers"], **notes)


def new_set(args: Args, path: Path, named: list[Trained | str], encoders: list[Trained]) -> envs.Anchors:
    """Record afresh. A set that is already at the path keeps its other views, if it is the very same recording."""
    trained = [driver for driver in named if isinstance(driver, Trained)]
    game = choose_game(args, trained + encoders)
    for agent in trained + encoders:
        check_agent(agent, game)
    views = choose_views(args, game, trained, encoders)
    game = game.seen_as(views[0])
    named = named or ["scripted" if game.suite.scripted_driver else "random"]
    drivers = [as_driver(driver, game) for driver in named]
    check_collection(args, drivers, views)

    hashes = [driver if isinstance(driver, str) else driver.file["hash"] for driver in named]
    steps = args.steps or envs.default_steps(args.num_anchors, game)
    request = values_of(args, RECORDING_FLAGS) | {"drivers": hashes, "steps": steps}
    notes = {"request": request, "drivers": files.portable(args.drivers) or named}
    another_set = Refusal(f"{path} holds another set, which agents may rely on: choose another --out, or use --add")
    with files.lock(path):
        files.remove_partials(path)
        stored = envs.Anchors.read(path) if path.exists() else None
        if stored and (stored.notes.get("request") != request or stored.setup.seen_as(game) != game.stateless):
            raise another_set
        if args.pairing == "none":
            anchors = collect_solos(args, drivers, notes)
        else:
            anchors = collect_pairs(args, drivers, game, views, notes)
            if stored and stored.id != anchors.id:
                raise another_set
            if stored:
                stored.recording = anchors.recording
                anchors = stored
            for view in views:
                anchors.draw(view, args.num_workers)
            if game.state:
                with contextlib.suppress(Refusal):  # another driver's task may lack it, and a stitch then says so
                    anchors.keep_states(game, anchors.replayable().states(game, args.num_workers))
        anchors.write(path)
    return anchors


def add_views(args: Args, path: Path, encoders: list[Trained]) -> envs.Anchors:
    envs.Anchors.read(path).replayable()  # what is no anchor set is refused before it is locked
    with files.lock(path):
        files.remove_partials(path)
        anchors = envs.Anchors.read(path)
        game = anchors.setup.under(**values_of(args, VIEW_FLAGS))
        if args.observe:
            game = game.under(**observed(args, game))
        for agent in encoders:
            check_agent(agent, game)
        views = choose_views(args, game, [], encoders)
        envs.check_total([(anchors.count, view) for view in views])
        for view in views:
            anchors.draw(view, args.num_workers)
        anchors.write(path)
    return anchors


def experiment(args: Args) -> None:
    envs.keep_freed_memory()
    torch.set_num_threads(1)
    torch.backends.cudnn.allow_tf32 = False  # so that an agent acts on a GPU as it does on the CPU
    device = pick_device(args.device)
    scripts = [load_script(name) for name in args.script]
    envs.import_named(args.env_id or "")
    encoders = [load_trained(name, scripts, device) for name in args.encoders]
    drivers = [name if name in BUILT_IN else load_trained(name, scripts, device) for name in args.drivers]
    path = Path(args.out).expanduser()

    with start_wandb(args, path.stem) if args.track else contextlib.nullcontext() as run:
        anchors = add_views(args, path, encoders) if args.add else new_set(args, path, drivers, encoders)
        sheet = envs.write_sheet(path, anchors.samples())
        if run:
            run.log({"num_anchors": anchors.count})
            run.log_artifact(str(path), name=f"anchors-{anchors.id}", type="dataset")
    looks = ", ".join(view.setup.label for view in anchors.views)
    what = f"anchors under {looks}" if anchors.is_paired else "steps of each agent's own play"
    print(f"{path} holds {anchors.count:,} {what}, collected on {device}. See {sheet}.")


# ==== Plumbing: files and the command line. ====

FORMAT_VERSION = 2
BUILT_IN = ("scripted", "random")


class Graph(nn.Module):
    """A frozen network of any class as plain data: a list of steps, as tools/import_agent.py traces it.

    A step names an operator, its arguments, and the slot for its result. The argument {"slot": name} reads a slot.
    """

    # A file may come from a stranger, so it can name only what computes a new value from its arguments.
    OPERATORS: ClassVar[list[str]] = """
        _to_copy abs adaptive_avg_pool2d adaptive_max_pool2d add addmm amax amin any arange avg_pool2d bitwise_and
        bitwise_not bmm cat clamp constant_pad_nd conv2d convolution cos cumsum div elu eq erf exp expand expm1 flip
        floor full full_like gather ge gelu group_norm gt hardtanh index index_select layer_norm le leaky_relu linear
        log log1p log_softmax logical_not lt max max_pool2d maximum mean min minimum mm mul ne neg permute pow
        reciprocal relu repeat reshape round rsqrt scaled_dot_product_attention select sigmoid sin slice softmax
        split_with_sizes sqrt squeeze sub sum sym_size tanh unsqueeze upsample_bicubic2d upsample_bilinear2d
        upsample_nearest2d var where
    """.split()  # noqa: SIM905
    ON_SIZES = ("add", "floordiv", "getitem", "mul", "sub")  # Python's own, for the batch size and for tuples
    DTYPES = ("bool", "uint8", "int32", "int64", "float32", "float64")

    def __init__(self, steps: list[dict[str, Any]], shapes: dict[str, list[int]]) -> None:
        super().__init__()
        self.steps = steps
        self.shapes = shapes
        for step in steps:
            self.function(step["operator"])  # a file that names anything else is refused before any step runs
        for name, shape in shapes.items():
            self.register_buffer(name, torch.zeros(shape))

    @classmethod
    def function(cls, name: str) -> Any:
        """One of ON_SIZES, or an ATen operator with its overload, such as add.Tensor."""
        if name in cls.ON_SIZES:
            return getattr(operator, name)
        family, _, overload = name.partition(".")
        if family in cls.OPERATORS and overload in getattr(torch.ops.aten, family).overloads():
            function = getattr(getattr(torch.ops.aten, family), overload)
            if not function._schema.is_mutable:
                return function
        raise TypeError(f"{name} is not among the operators that an agent file may hold")

    def forward(self, pixels: Tensor) -> Tensor:
        slots: dict[str, Any] = {name: getattr(torch, name) for name in self.DTYPES}
        slots.update(self._buffers, input=pixels, device=pixels.device)

        def read(argument: Any) -> Any:
            if isinstance(argument, list):
                return [read(part) for part in argument]
            return slots[argument["slot"]] if isinstance(argument, dict) else argument

        for step in self.steps:
            keywords = {name: read(argument) for name, argument in step["keywords"].items()}
            slots[step["result"]] = self.function(step["operator"])(*read(step["arguments"]), **keywords)
        return slots["output"]


def read_agent_file(path: Path) -> dict[str, Any]:
    with files.reading(path, "agent"):
        content = torch.load(path, map_location="cpu", weights_only=True)
        if "kind" not in content:
            raise files.foreign_model(path)
        if content["kind"] != "agent":
            raise Refusal(f"{path} is of kind {content['kind']!r}, not 'agent': name the agent file instead")
        if content["format_version"] > FORMAT_VERSION:
            raise Refusal(f"{path} has format {content['format_version']}, newer than this release reads: upgrade")
        return upgrade(content)


def upgrade(content: dict[str, Any]) -> dict[str, Any]:
    """Fill in what release 0.1.0 did not store."""
    if content["anchors"]:
        content["anchors"].setdefault("decorrelate", False)
    content.setdefault("continuous", False)
    return content


def load_script(name: str | os.PathLike[str]) -> ModuleType:
    """Run a file or a module that the user has named."""
    path = Path(name).expanduser()
    try:
        if path.suffix != ".py":
            sys.path.append(os.getcwd())
            return importlib.import_module(str(name))
        sys.path.append(str(path.resolve().parent))  # for the modules beside it
        module_name = f"{path.stem}_{len(sys.modules)}" if path.stem in sys.modules else path.stem
        script = sys.modules[module_name] = ModuleType(module_name)
        script.__file__ = str(path.resolve())
        exec(compile(path.read_bytes(), script.__file__, "exec"), vars(script))
        return script
    except Exception as error:
        raise Refusal(f"the script {name} does not import ({error!r}): name a Python file or module") from error


def build(layer: dict[str, Any]) -> Any:
    """The layer that a file describes. Besides Graph, Profiles and Scaler, it can name only torch's own."""
    name = layer["type"]
    if name == "Sequential":
        return nn.Sequential(OrderedDict((key, build(part)) for key, part in layer["layers"].items()))
    if name == "Graph":
        return Graph(**layer["options"])
    if name == "Profiles":
        return Profiles()
    if name == "Scaler":
        return Scaler(**layer["options"])
    kind: Any = getattr(nn, name, None)
    is_torchs = isinstance(kind, type) and issubclass(kind, nn.Module) and "nn.modules." in kind.__module__
    if not is_torchs or "device" in layer["options"]:
        raise TypeError(f"{name.removeprefix('script.')} is not one of torch's own layers")
    options = {key: build(value) if isinstance(value, dict) else value for key, value in layer["options"].items()}
    return kind(**options)


def made_by(script: ModuleType, settings: dict[str, Any], num_outputs: int) -> Any:
    """A fresh agent from a trainer's `make_agent`."""
    flags = {one.name: settings[one.name] for one in fields(script.Args) if one.name in settings}
    flags = {name: os.path.expanduser(value) if isinstance(value, str) else value for name, value in flags.items()}
    if os.path.isabs(flags.get("visual", "")):  # an agent outlives its pictures
        del flags["visual"]
    with torch.random.fork_rng(devices=[]):
        return script.make_agent(script.Args(**flags), num_outputs)


def behind_fronts(described: dict[str, Any], trained: nn.Sequential) -> nn.Sequential:
    """A trainer's layers, behind those that each adapting has put in front of them."""
    parts = described.get("layers", {})
    if list(parts) != ["front", "behind"]:
        return trained
    return nn.Sequential(OrderedDict(front=build(parts["front"]), behind=behind_fronts(parts["behind"], trained)))


def rebuild(file: dict[str, Any], encoder_script: ModuleType | None, controller_script: ModuleType | None) -> Agent:
    """An agent from its file's description, or with either half made by a script. Raises why it cannot be done."""
    expected = file["probe"]["logits"]
    inputs = {name: file["encoder"][name] for name in ("per_frame", "scale", "motion")}
    centre = file["weights"]["encoder.centre"].tolist()
    if encoder_script:
        encoder = made_by(encoder_script, file["encoder"]["settings"], expected.shape[1]).encoder
        vars(encoder).update(inputs)  # a trainer has only those that it uses
        encoder.layers = behind_fronts(file["encoder"]["layers"], encoder.layers)
    else:
        with torch.device("meta"):  # nothing is allocated: the file's own tensors become the weights
            encoder = Encoder(build(file["encoder"]["layers"]), centre=centre, **inputs)
    if controller_script:
        whole = made_by(controller_script, file["controller"]["settings"], expected.shape[1])
        head, controller = whole.head, whole.controller
    else:
        head = RelativeHead(1, 1) if file["anchors"] else nn.Identity()
        names = [name for name in ("layers", "actor", "critic", "state_layers", "mixer") if name in file["controller"]]
        with torch.device("meta"):
            controller = Controller(**{name: build(file["controller"][name]) for name in names})
    if file["anchors"]:
        head.decorrelate = file["anchors"]["decorrelate"]
        head.anchors = file["weights"]["head.anchors"]  # after `relative`, these are as wide as another encoder
    with torch.device("meta"):
        agent = Agent(encoder, build(file["bridge"]), head, controller)

    parts = tuple(f"{name}." for name, _ in agent.named_children())  # an auxiliary head plays no part
    agent.load_state_dict({name: one for name, one in file["weights"].items() if name.startswith(parts)}, assign=True)
    with torch.no_grad():
        logits, _ = agent.eval()(file["probe"]["observations"], file["probe"].get("state"))
    if not (logits - expected).abs().max() <= 1e-3 * expected.abs().max():
        raise ValueError("it does not act as it did when it was saved")
    return agent


def open_agent(path: Path, scripts: list[ModuleType]) -> tuple[Agent, envs.Setup, dict[str, Any]]:
    """An agent file's network, setup and content."""
    file = read_agent_file(path)
    with files.reading(path, "agent"), path.open("rb") as stream:
        setup = envs.Setup.from_stored(file["setup"], path.parent)
        file["hash"] = hashlib.file_digest(stream, "sha256").hexdigest()
        halves = [file[half] for half in ("encoder", "controller") if "script" in file[half]]
        for half in halves:
            visual = files.from_hint(half["settings"].get("visual", setup.visual), path.parent)
            half["settings"] = half["settings"] | {"visual": visual}
        size = sum(one.nbytes for one in (file["probe"]["observations"], *file["weights"].values()))
        if size > files.MAX_FILE_BYTES:
            raise Refusal(f"{path} holds over {files.MAX_FILE_BYTES >> 30} GiB, the limit: use a smaller agent")

    trainers = [script for script in scripts if hasattr(script, "make_agent")]
    failures = []
    for makers in itertools.product([None, *trainers], repeat=2):
        try:
            return rebuild(file, *makers), setup, file
        except Exception as error:  # the wrong way to rebuild it can fail in any manner
            failures.append(error)
    reasons = "; ".join(dict.fromkeys(" ".join(str(error).split()) for error in reversed(failures)))
    names = sorted({f"{half['script']}.py" for half in halves})
    fix = f"Name the script that trained it: --script {shlex.join(names)}, or script={names} in Python"
    for kept in sorted(path.parent.glob("script_*.py")):
        fix += f". {kept} is a copy of it as it was"
    raise Refusal(f"{path} cannot be rebuilt ({reasons}). {fix}") from failures[-1]


def load_trained(name: str, scripts: list[ModuleType], device: torch.device) -> Trained:
    network, setup, file = open_agent(files.agent_path(name), scripts)
    return Trained(name, network.to(device), setup, file)


def check_collection(args: Args, drivers: list[envs.Driver], views: list[envs.Setup]) -> None:
    if args.pairing == "none":
        if any(view.view not in [driver.setup.view for driver in drivers] for view in views):
            raise Refusal("with --pairing none each agent sees only its own visual: leave out the flags for views")
        envs.check_total([(args.num_anchors, driver.setup) for driver in drivers])
        return
    first = views[0]
    steps = args.steps or envs.default_steps(args.num_anchors, first)
    anchors = [(args.num_anchors, view) for view in views]
    drawn_on_the_way = [(envs.num_candidates(args.num_anchors, steps), view) for view in views]
    if args.selection == "farthest":
        drawn_on_the_way = [(steps, first)] * 2
    envs.check_total(drawn_on_the_way + anchors)
    if args.pairing == "recolour" and first.suite.recolour:
        for view in views[1:]:  # a look that is more than another ground is refused before any driving
            first.suite.recolour(np.zeros(first.shape, np.uint8), first.look, view.look)


def recorded_flags(args: Args) -> dict[str, Any]:
    """The flags as plain data, with no home directory in their paths."""
    flags = json.loads(json.dumps(asdict(args), default=str))
    return {name: files.portable(value) for name, value in flags.items()}


def start_wandb(args: Args, name: str, run_id: str | None = None) -> Any:
    """W&B's own variables, which a sweep's agent sets too, win over our defaults."""
    import wandb

    try:
        return wandb.init(
            project=args.wandb_project_name or os.environ.get("WANDB_PROJECT", "zero-shot-stitching"),
            entity=args.wandb_entity,
            name=os.environ.get("WANDB_NAME", name),
            id=os.environ.get("WANDB_RUN_ID", run_id),
            resume=None if os.environ.get("WANDB_SWEEP_ID") else "allow",
            config=recorded_flags(args),
        )
    except wandb.Error as error:
        if run_id:  # W&B never takes back the id of a run that was deleted there
            return start_wandb(args, name)
        raise Refusal(f"W&B did not start ({error}): run `wandb login`, or set WANDB_MODE=offline") from None


RANGES: dict[str, tuple[float, float]] = {
    "random_actions": (0, 1),
    "num_anchors": (2, 1_000_000),
    "steps": (5, 2_000_000),
    "seed": (0, 2**32),
    "num_workers": (1, 1024),
}


def whole_number(flag: str, word: str) -> str:
    """1e6, 1000000.0 and 1,000,000 as tyro takes them. It reports any other word itself."""
    if re.fullmatch(r"\d{1,3}(,\d{3})+", word):
        return word.replace(",", "")
    if re.fullmatch(r"\d+(,\d+)+", word):
        raise Refusal(f"{flag} takes one number, and {word} looks like several: run the command once for each")
    with contextlib.suppress(ValueError):
        if not word.isdigit() and float(word).is_integer():
            return str(int(float(word)))
    return word


def list_items(flag: str, word: str, of_numbers: bool) -> list[str]:
    """`wandb agent` sends a list as the one word ['a', 'b'], and people type a,b."""
    if os.path.exists(word) or ("=" in word and not word.startswith("[")):
        return [word]
    if of_numbers and re.fullmatch(r"\d{1,3}(,\d{3})+", word):
        raise Refusal(f"{flag} {word} could be one number or several: leave out the commas, or use spaces")
    items = [item.strip(" '\"") for item in word.strip("[]").split(",")]
    return [item for item in items if item]


def respell(flag: str, words: list[str], hint: Any) -> list[str]:
    """A flag and its words, from what people type and `wandb agent` sends to what tyro takes."""
    types = [hint, *get_args(hint)]
    choices = [choice for one in types if get_origin(one) is Literal for choice in get_args(one)]
    if bool in types:
        choices += [True, False]
    spellings = {str(choice).lower(): str(choice) for choice in choices}
    if get_origin(hint) is list:
        words = [item for word in words for item in list_items(flag, word, of_numbers=int in types)]
    if int in types:
        words = [whole_number(flag, word) for word in words]
    words = [word if word in choices else spellings.get(word.lower(), word) for word in words]
    if hint is bool and words == ["True"]:
        return [flag]
    if hint is bool and words == ["False"]:
        return [flag.replace("--", "--no-", 1)]
    return [flag, *words]


def parse_flags(kind: Any, argv: list[str], description: str | None) -> Any:
    """A dataclass of flags. A list that is given twice has the items of both."""
    hints = {f"--{name.replace('_', '-')}": hint for name, hint in get_type_hints(kind).items()}
    positional: list[str] = []
    given: dict[str, list[str]] = {}
    words = positional
    for word in argv:
        if not word.startswith("--"):
            words.append(word)
            continue
        flag, equals, value = word.partition("=")
        flag = flag.replace("_", "-")
        earlier = given.pop(flag, [])
        words = given[flag] = earlier if get_origin(hints.get(flag)) is list else []
        if equals:
            words.append(value)
    respelled = [word for flag, words in given.items() for word in respell(flag, words, hints.get(flag))]
    return tyro.cli(kind, args=positional + respelled, description=description)


def check_ranges(args: Args) -> None:
    for name, (low, high) in RANGES.items():
        value = getattr(args, name)
        if value is not None and not low <= value <= high:
            raise Refusal(f"--{name.replace('_', '-')} is {value:,}: use {low:,} to {high:,}")


def parse_args(argv: list[str]) -> Args:
    args = parse_flags(Args, [re.sub(r"(?i)^(--pairing=)?recolor$", r"\1recolour", word) for word in argv], __doc__)
    check_ranges(args)
    args.drivers = [name.lower() if name.lower() in BUILT_IN else name for name in args.drivers]
    args.track = args.track or bool(os.environ.get("WANDB_SWEEP_ID"))
    all_trained = bool(args.drivers) and not set(args.drivers) & set(BUILT_IN)
    if not args.out.lower().endswith(".npz"):
        raise Refusal(f"--out {args.out} must name a file that ends in .npz")
    if args.add:
        for name in (*RECORDING_FLAGS, *GAME_FLAGS, "preset", "env_id"):
            if getattr(args, name) != getattr(Args(), name):
                raise Refusal(f"--add replays the set's own recording: leave out --{name.replace('_', '-')}")
        if not (args.visuals or args.encoders):
            raise Refusal("--add needs a view to add: name --visuals or --encoders")
    if args.steps and args.steps < args.num_anchors:
        raise Refusal(f"{args.num_anchors:,} anchors cannot be chosen from {args.steps:,} steps: raise --steps")
    if args.task and all_trained:
        raise Refusal("a trained driver plays its own task: leave out --task, or add scripted or random to --drivers")
    if args.pairing == "none" and not all_trained:
        raise Refusal("with --pairing none each agent plays alone: name trained agents, and no others, as --drivers")
    if args.pairing == "none" and (args.selection != "random" or args.steps not in (None, args.num_anchors)):
        raise Refusal("--pairing none keeps every step: use --num-anchors, and leave out --steps and --selection")
    return args


def pick_device(name: str) -> torch.device:
    name = name.lower()
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", name):
        raise Refusal(f"unknown device {name!r}: use cpu, cuda, cuda:N or auto")
    device = torch.device(name.replace("auto", "cuda" if torch.cuda.is_available() else "cpu"))
    try:
        torch.ones(1, device=device).sum().item()  # an old driver or an old card fails only once it has work to do
    except (RuntimeError, AssertionError) as error:
        cause = f"the device {device} cannot be used ({str(error).splitlines()[0]})"
        if name != "auto":
            raise Refusal(f"{cause}: install a torch that is built for it, or choose cpu") from None
        print(f"Using the CPU, since {cause}.", file=sys.stderr)
        return torch.device("cpu")
    return device


def run_command(command: Callable[[], object]) -> None:
    """End with one line for what the user can mend, and with a traceback for anything else."""
    try:
        command()
        sys.stdout.flush()
    except BrokenPipeError:  # as after `| head`
        os._exit(141)
    except (Refusal, PermissionError) as error:
        sys.exit(f"error: {' '.join(str(error).splitlines())}")
    except (torch.OutOfMemoryError, MemoryError) as error:
        sys.exit(f"error: out of memory ({str(error).partition('. ')[0]}): free some, or choose another --device")
    except KeyboardInterrupt:
        sys.exit(130)


def main(argv: list[str] | None = None) -> None:
    run_command(lambda: experiment(parse_args(sys.argv[1:] if argv is None else argv)))


if __name__ == "__main__":
    main()
