"""Join encoders to controllers with no further RL, play the results, and write their scores.

    python stitch_eval.py --encoders runs/red --controllers runs/green --baselines --video stitched.mp4
    python stitch_eval.py --encoders runs/green runs/red --controllers runs/green runs/red \\
        --anchors anchors/a.npz --methods naive svd kernel --episodes 10 --out scores.csv
    python stitch_eval.py --encoders runs/red --controllers runs/green --pairs red.png green.png --cut 1
    python stitch_eval.py --controllers runs/green

Run the same command again to continue it. From Python, import `load_agent` and `stitch`.
"""

import contextlib
import copy
import hashlib
import importlib
import inspect
import io
import itertools
import json
import math
import operator
import os
import re
import shlex
import sys
import textwrap
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any, ClassVar, Literal, NamedTuple, get_args, get_origin, get_type_hints

import numpy as np
import torch
import tyro
from torch import Tensor, nn
from torch.nn import functional as F
from torch.optim import Optimizer
from tqdm import tqdm

import envs
from envs import Refusal, files


@dataclass
class Args:
    # What to join, and how
    encoders: list[str] = field(default_factory=list)
    """run directories or agent files, or untrained:VISUAL for a freshly initialised encoder"""
    controllers: list[str] = field(default_factory=list)
    """run directories or agent files; each meets every encoder, or plays alone if there is none"""
    anchors: str | None = None
    """a file from collect_anchors.py; without one, each controller drives the anchors that its maps need"""
    pairs: list[str] = field(default_factory=list)
    """in place of anchors: two pictures, folders or videos of the same moments, the encoder's look first"""
    methods: list[str] = field(default_factory=lambda: ["default"])
    """naive, relative, svd, ridge, kernel, tuned, local, unpaired, or default: relative for such heads, else a map"""
    baselines: bool = False
    """add the controller's own score, naive, and an untrained encoder"""
    num_anchors: list[int] = field(default_factory=list)
    """how many anchors a map may use, from the start of the file; by default all"""

    # The maps' settings. One that you add gets a column in the scores, and is a keyword of `stitch`.
    svd_scaling: Literal["none", "center", "standard"] = "none"
    """what svd does to the latents first; the paper does nothing"""
    kernel_features: int = 2048
    """random features that kernel adds to the latent"""
    cut: int | None = None
    """local joins after this convolution, and borrows the controller's later ones; by default after the last"""
    local_steps: int = 2000
    """gradient steps that local takes"""
    seed: int = 0
    """seeds those features and steps, untrained encoders, and whatever is recorded here"""

    # How to score
    episodes: int = 10
    """episodes for each stitched agent; 0 only reports action agreement and CKA"""
    first_episode_seed: int = 1
    """episodes take consecutive seeds; report those below 100,000 and tune on those above"""
    actions: Literal["greedy", "sampled"] | None = None
    """by default sampled for Atari, and greedy for the rest"""
    play_visuals: list[str] = field(default_factory=list)
    """visuals to play under; by default the encoder's own"""
    renderer: Literal["opencv", "gymnasium"] | None = None
    """CarRacing: `gymnasium` is the stock simulator and drawing, which is far slower; by default the encoder's"""
    sticky_actions: float | None = None
    """Atari: by default as the controller was trained"""
    background: str | None = None
    """Atari: the colour that a visual replaces, in six hex digits; by default as the agents were trained"""
    max_steps: int | None = None
    """cut episodes after this many actions, and mark them as capped"""

    # What to write, and where to run
    out: str = "scores.csv"
    """gains a row for each episode; episodes that it already has are not played again"""
    video: str | None = None
    """a .gif, .mp4 or .webm of the first episode, with a row for each pair and a column for each method"""
    save_agent: str | None = None
    """a directory or .pt file for the stitched agent, when there is just one"""
    script: list[str] = field(default_factory=list)
    """files or modules to run first: a copied trainer with layers of its own, or one that registers an env"""
    device: str = "auto"
    """cpu, cuda, cuda:N, or auto for a CUDA GPU if there is one"""
    num_workers: int | None = None
    """the most processes that may play at once; by default one for each core"""
    torch_threads: int = 1
    """torch's CPU threads; more change the rounding"""
    track: bool = False
    """log to Weights & Biases; always on under a sweep"""
    wandb_project_name: str | None = None
    """the W&B project; by default WANDB_PROJECT, or else zero-shot-stitching"""
    wandb_entity: str | None = None
    """the W&B team or user"""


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


# ---- An agent to use ----

STAND_IN_STATES = 1000


@dataclass
class Joint:
    """How a stitched agent was joined. The measures are on held-out anchors, and None without paired ones."""

    encoder: str
    encoder_visual: str
    controller: str
    method: str
    is_default: bool = False
    parameters: int = 0  # of its map
    num_anchors: int | None = None
    anchors_id: str | None = None
    pairs: str | None = None  # that its map was fitted to: exact, or estimated
    agreement: float | None = None
    chance: float | None = None  # the agreement of the best single action
    cka: float | None = None
    chance_cka: float | None = None  # with the pairs shuffled
    settings: dict[str, Any] = field(default_factory=dict)  # of its map


@dataclass(eq=False)
class Player:
    """An agent with its environment, as `load_agent` and `stitch` give it."""

    name: str
    setup: envs.Setup
    network: Agent = field(repr=False)
    origin: dict[str, Any] = field(repr=False)  # what trained each half, and a relative head's anchor set
    continuous: bool = False
    joint: Joint | None = field(default=None, init=False)
    file_hash: str = field(default="", init=False, repr=False)
    rng: np.random.Generator = field(default_factory=lambda: np.random.default_rng(0), init=False, repr=False)

    @property
    def is_relative(self) -> bool:
        return self.origin["anchors"] is not None

    @property
    def is_greedy(self) -> bool:
        """Whether its outputs are values, which must not be sampled as if they were logits."""
        return self.origin["controller"].get("greedy", False)

    @property
    def sampled(self) -> bool:
        """Whether it is scored with sampled actions by default."""
        self.check_whole()
        return self.setup.suite.sampled and not self.is_greedy

    @property
    def cut(self) -> int | None:
        """The convolution after which its encoder is another agent's, however long ago the two were joined."""
        earlier = self.origin["encoder"]["settings"].get("stitched", {})
        return (self.joint and self.joint.settings.get("cut")) or earlier.get("cut")

    @property
    def weights_hash(self) -> str:
        return hash_tensors(self.network.state_dict().values())

    def check_whole(self) -> None:
        if self.origin["controller"] is None:
            raise Refusal(f"{self.name} is only an encoder: stitch it to a controller")

    def samples(self, asked: bool | None) -> bool:
        self.check_whole()
        if asked and self.is_greedy:
            raise Refusal(f"{self.name} gives Q-values, which are no chances to sample from: play it greedily")
        return self.sampled if asked is None else asked

    def driver(self) -> envs.Driver:
        self.check_whole()
        return envs.Driver(self.setup, self.network.policy, sampled=not self.is_greedy)

    def under(self, visual: str | None = None, **settings: Any) -> "Player":
        """The same network under another visual, or with other settings such as `sticky_actions`."""
        moved = replace(self, setup=self.setup.under(visual, **settings))
        if self.origin["controller"] and not envs.same_actions(moved.setup, self.setup):
            cause = f"the task {moved.setup.task} has other actions than {self.setup.task}, which {self.name} learned"
            raise Refusal(f"{cause}: stitch its encoder to a controller of that task")
        moved.joint = self.joint
        if self.joint and moved.setup.view != self.setup.view:
            moved.joint = replace(self.joint, agreement=None, chance=None, cka=None, chance_cka=None)
        return moved

    def make_env(self) -> envs.Env:
        return self.setup.make()

    def act(self, observation: Any, sampled: bool | None = None) -> Any:
        """The action for one observation."""
        self.check_whole()
        [outputs] = self.network.policy(*(one[None] for one in self.inputs(observation, "observation", batched=False)))
        if self.samples(sampled):
            return envs.choose(outputs, self.continuous, self.rng)
        return envs.choose(outputs, self.continuous)

    def encode(self, observations: Any) -> np.ndarray:
        """The latents that the head receives, with a row for each observation."""
        [frames] = replace(self, setup=self.setup.stateless).inputs(observations, "observations")
        return self.latents(frames).flatten(1).cpu().numpy()

    @torch.no_grad()
    def latents(self, frames: np.ndarray) -> Tensor:
        """(observations, frames or 1, width)"""
        chunks = torch.from_numpy(frames).split(128 if self.setup.size <= 128 else 16)
        return torch.cat([self.network.encode(chunk.to(self.network.device)) for chunk in chunks])

    @property
    def latent_shape(self) -> torch.Size:
        return self.latents(np.zeros((1, *self.setup.shape), np.uint8)).shape[1:]

    def checked(self, pixels: Any, argument: str, batched: bool = True) -> np.ndarray:
        array = np.require(pixels, requirements=["C", "W"])
        shape = array.shape[1:] if batched else array.shape
        if array.dtype != np.uint8 or shape != self.setup.shape or not len(array):
            wanted = f"a batch of arrays of shape {self.setup.shape}" if batched else f"of shape {self.setup.shape}"
            found = f"{array.dtype} of shape {array.shape}"
            fix = "take them from make_env(), or stack frames from setup.as_frame"
            raise Refusal(f"{argument} must be uint8 and {wanted}, and not {found}: {fix}")
        return array

    def inputs(self, observations: Any, argument: str, batched: bool = True) -> list[np.ndarray]:
        """Their frames, and then their state if they have one and the agent takes it."""
        if np.iterable(observations) and isinstance(first := next(iter(observations), None), dict):
            observations = {key: [one[key] for one in observations] for key in first}
        if not isinstance(observations, dict):
            return [self.checked(observations, argument, batched)]
        if observations.keys() != {"frames", "state"}:
            raise Refusal(f"{argument} has the keys {list(observations)}: give frames and state, as make_env() does")
        frames = self.checked(observations["frames"], argument, batched)
        state = np.array(observations["state"], np.float32)
        shape = (*frames.shape[:-4], self.setup.state_size)
        if self.setup.state and state.shape != shape:
            raise Refusal(f"the state of {argument} must have the shape {shape}, as from make_env(), not {state.shape}")
        return [frames, state] if self.setup.state else [frames]

    def states_for(self, anchors: envs.Anchors, seed: int = 0, num_workers: int | None = None) -> np.ndarray:
        """The state at each anchor, (anchors, numbers). Where nothing tells it, others from its own play stand in."""
        try:
            return anchors.states(self.setup, num_workers)
        except Refusal as refusal:
            tqdm.write(f"{self.name} takes a state. States from its own play stand in for the true ones: {refusal}.")
        recording = envs.record([self.driver()], STAND_IN_STATES, STAND_IN_STATES, seed=seed, num_workers=num_workers)
        return np.resize(recording.states(self.setup), (anchors.count, self.setup.state_size))

    def play(
        self, seeds: Iterable[int], sampled: bool | None, max_steps: int | None, num_workers: int | None = None
    ) -> Iterator[envs.Episode]:
        return envs.play(self.setup, self.network.policy, seeds, self.samples(sampled), max_steps, num_workers)

    def evaluate(
        self, episodes: int = 10, first_seed: int = 1, sampled: bool | None = None, max_steps: int | None = None
    ) -> list[float]:
        """Each episode's raw score, in the order of their seeds."""
        if episodes < 1 or not 0 <= first_seed <= envs.ANCHOR_SEEDS.start - episodes:
            raise Refusal("use 1 or more episodes, and a first_seed that keeps their seeds from 0 to 199,999")
        if max_steps is not None and max_steps < 1:
            raise Refusal(f"max_steps is {max_steps}: use 1 or more, or None")
        if self.setup.suite.lives_apart:
            envs.look(self.setup)  # a few short episodes could end before their blank frames are noticed
        with torch_threads(1):
            played = list(self.play(range(first_seed, first_seed + episodes), sampled, max_steps))
        return [rounded(episode.score) for episode in sorted(played, key=lambda episode: episode.seed)]

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write an ordinary agent to a folder or a .pt file, unless another is there."""
        return save_agent(self, Path(path).expanduser())


# ---- The methods: each makes the layers that take an encoder's latent `x` to the controller's `y` ----

PENALTIES = (1e-4, 1e-3, 1e-2, 1e-1, 1.0, 10.0)


@dataclass
class Pairs:
    """Both agents' latents for the same moments, (anchors, width). The held-out ones come from other episodes."""

    x: Tensor
    y: Tensor
    held_x: Tensor
    held_y: Tensor
    logits: Callable[..., Tensor] = torch.clone  # what the controller makes of a y, and of its state if there is one
    continuous: bool = False  # if so, those are an action's means and then its log deviations
    states: np.ndarray | None = None  # a row for each y

    def outputs(self, y: Tensor, rows: Any) -> Tensor:
        """The logits for latents that stand in these rows of `y`."""
        return self.logits(y) if self.states is None else self.logits(y, self.states[rows])


def affine(weight: Tensor, bias: Tensor) -> nn.Linear:
    """The layer that computes x @ weight + bias."""
    layer = nn.Linear(weight.shape[0], weight.shape[1], device="meta")
    layer.load_state_dict({"weight": weight.T.float().contiguous(), "bias": bias.float()}, assign=True)
    return layer


def weight_and_bias(layer: nn.Module) -> tuple[Tensor, Tensor]:
    return layer.get_parameter("weight").T, layer.get_parameter("bias")


def spread(latents: Tensor) -> Tensor:
    deviation = (latents - latents.mean(0)).square_().mean(0).sqrt()  # twice as fast as `std` down a column
    return deviation.clamp(min=1e-3 * deviation.mean() + 1e-12)  # a dead unit must not swamp the rest


def svd(pairs: Pairs, args: Args) -> list[nn.Module]:
    """The paper's map: the rotation that takes x closest to y. Unequal widths act as if padded with zeros."""

    def scaled(latents: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        latents = latents.double()
        mean = torch.zeros_like(latents[0]) if args.svd_scaling == "none" else latents.mean(0)
        scale = spread(latents) if args.svd_scaling == "standard" else torch.ones_like(mean)
        return (latents - mean) / scale, mean, scale

    x, x_mean, x_scale = scaled(pairs.x)
    y, y_mean, y_scale = scaled(pairs.y)
    x_axes, x_small = torch.linalg.qr(x.T)  # with few anchors, this leaves a small matrix to decompose
    y_axes, y_small = torch.linalg.qr(y.T)
    u, strengths, vh = torch.linalg.svd(x_small @ y_small.T, full_matrices=False)
    is_fixed = strengths > 1e-13 * strengths[0]  # in any other direction, every rotation would fit as well
    rotation = (x_axes @ u * is_fixed) @ (vh @ y_axes.T)
    weight = rotation * y_scale / x_scale[:, None]
    return [affine(weight, y_mean - x_mean @ weight)]


def lower_gram(x: Tensor) -> Tensor:
    """The lower triangle of x.T @ x, which is half the work and all that Cholesky reads."""
    gram = x.new_zeros(x.shape[1], x.shape[1])
    for start in range(0, len(gram), 512):
        gram[start:, start : start + 512] = x[:, start:].T @ x[:, start : start + 512]
    return gram


def ridge(pairs: Pairs, args: Args) -> list[nn.Module]:
    """An affine map by least squares, with the L2 penalty that does best on the held-out pairs."""
    mean, scale = pairs.x.mean(0), spread(pairs.x)
    x = (pairs.x - mean).div_(scale)
    held_x = (pairs.held_x - mean).div_(scale)
    y_mean = pairs.y.mean(0)
    y = pairs.y - y_mean

    dual = len(x) < x.shape[1]  # solve whichever of the two equivalent systems is smaller
    gram = lower_gram(x.T if dual else x)
    target = y if dual else x.T @ y
    diagonal = gram.diagonal().clone()

    def solve(penalty: float) -> Tensor:
        gram.diagonal().copy_(diagonal + penalty * len(x))
        factor, _ = torch.linalg.cholesky_ex(gram)
        solution = torch.cholesky_solve(target, factor)
        return x.T @ solution if dual else solution

    def error(weight: Tensor) -> float:
        return float(F.mse_loss(held_x @ weight + y_mean, pairs.held_y).nan_to_num(math.inf))

    weight = min(map(solve, PENALTIES), key=error) / scale[:, None]
    return [affine(weight, y_mean - mean @ weight)]


def kernel(pairs: Pairs, args: Args) -> list[nn.Module]:
    """Ridge on the latent and on random ReLU features of it."""
    width, device = pairs.x.shape[1], pairs.x.device
    generator = torch.Generator().manual_seed(args.seed)
    noise = torch.randn(width + 1, args.kernel_features, generator=generator).to(device)
    directions = noise[:-1] / (spread(pairs.x)[:, None] * math.sqrt(width))
    offsets = 0.5 * noise[-1] - pairs.x.mean(0) @ directions

    # The latent itself comes first, and passes unchanged: through an identity, and then a ReLU of slope 1.
    project = affine(torch.cat([torch.eye(width, device=device), directions], dim=1), F.pad(offsets, (width, 0)))
    rectify = nn.PReLU(width + args.kernel_features, init=0.0, device=device)
    rectify.weight.data[:width] = 1
    features = nn.Sequential(project, rectify)
    return [*features, *ridge(replace(pairs, x=features(pairs.x), held_x=features(pairs.held_x)), args)]


def cross_entropy(outputs: Tensor, wanted: Tensor, continuous: bool) -> Tensor:
    """Between the action distributions that two batches of a controller's outputs stand for, up to a constant."""
    if not continuous:
        return F.cross_entropy(outputs, wanted.softmax(1))
    mean, log_deviation = outputs.chunk(2, dim=1)
    wanted_mean, wanted_log_deviation = wanted.chunk(2, dim=1)
    squared_error = (mean - wanted_mean).square() + (2 * wanted_log_deviation).exp()
    return (log_deviation + squared_error / (2 * (2 * log_deviation).exp())).sum(1).mean()


def tuned(pairs: Pairs, args: Args) -> list[nn.Module]:
    """Kernel, with its last layer nudged towards giving the controller the action probabilities that y gives it."""
    *features, last = kernel(pairs, args)
    wanted = pairs.outputs(pairs.y, slice(None))
    x = nn.Sequential(*features)(pairs.x)
    start = last(x)
    mean, scale = x.mean(0), spread(x)
    x = (x - mean).div_(scale)

    nudge = x.new_zeros(x.shape[1], start.shape[1]).requires_grad_()
    optimizer = torch.optim.Adam([nudge], fused=True)
    generator = torch.Generator().manual_seed(args.seed)
    batches = [batch for _ in range(8) for batch in torch.randperm(len(x), generator=generator).split(256)]
    for step, batch in enumerate(batches):
        optimizer.param_groups[0]["lr"] = 3e-5 * (1 - step / len(batches))  # any faster, and it overfits
        with torch.enable_grad():
            outputs = pairs.outputs(start[batch] + x[batch] @ nudge, batch.numpy())
            [nudge.grad] = torch.autograd.grad(cross_entropy(outputs, wanted[batch], pairs.continuous), nudge)
        optimizer.step()

    weight, bias = weight_and_bias(last)
    change = nudge.detach() / scale[:, None]
    return [*features, affine(weight + change, bias - mean @ change)]


def unpaired(pairs: Pairs, args: Args) -> list[nn.Module]:
    """Ridge on guessed pairs. Wrong guesses shrink it towards the mean, so its spread is restored."""
    [layer] = ridge(pairs, args)
    mean = pairs.y.mean(0)
    gain = (pairs.y - mean).norm() / ((layer(pairs.x) - mean).norm() + 1e-12)
    weight, bias = weight_and_bias(layer)
    return [affine(weight * gain, (bias - mean) * gain + mean)]


MAPS: dict[str, Callable[[Pairs, Args], list[nn.Module]]] = {
    "svd": svd,
    "ridge": ridge,
    "kernel": kernel,
    "tuned": tuned,
    "unpaired": unpaired,
}


def cka(x: Tensor, y: Tensor) -> float:
    """Linear centred kernel alignment: 1 if y is x rotated, scaled and shifted, and near 0 if they are unrelated."""
    x = x - x.mean(0)
    y = y - y.mean(0)
    return float((x.T @ y).square().sum() / ((x.T @ x).norm() * (y.T @ y).norm() + 1e-12))


# ---- The method `local`: one small network, which every position of the feature maps shares ----

LOCAL_WIDTH = 96
FEW_PAIRS = 16  # up to this many, most are jostled
SOME_PAIRS = 256  # and up to this many, half are played backwards


class Muon(Optimizer):
    """Momentum, with each matrix's step pushed towards the nearest orthogonal matrix (Jordan et al., 2024).

    torch's own takes no convolutions and works in bfloat16, which most CPUs emulate slowly.
    """

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        [group] = self.param_groups
        for weight in group["params"]:
            if weight.grad is None:
                continue
            average = self.state[weight].setdefault("average", torch.zeros_like(weight))
            average.lerp_(weight.grad, 0.1)
            step = weight.grad.lerp(average, 0.9).flatten(1)
            step = step / (step.norm() + 1e-9)
            for _ in range(4):  # Newton-Schulz: each round draws the singular values towards 1
                gram = step @ step.T
                polynomial = gram.addmm(gram, gram, beta=-4.775, alpha=2.0315)
                step = step.addmm(polynomial, step, beta=3.4445)
            weight.sub_(step.view(weight.shape), alpha=0.4 * group["lr"] * max(step.shape) ** 0.5)


def descend(rates: dict[nn.Module, float], loss_at: Callable[[float], Tensor], steps: int, label: str) -> None:
    """Train these layers, each at its rate, and no others. The loss is told what share of the steps has passed."""
    weights = [weight for layers in rates for weight in layers.parameters()]
    optimizers: list[Optimizer] = [torch.optim.Adam([weight for weight in weights if weight.ndim == 1], 0.003)]
    for layers, rate in rates.items():
        optimizers.append(Muon([{"params": [one for one in layers.parameters() if one.ndim > 1]}], {"lr": rate}))

    def pace(step: int) -> float:  # a short warm-up, and a fall to zero over the second half
        return min((step + 1) / 30, 1, 2 * (1 - step / steps))

    schedulers = [torch.optim.lr_scheduler.LambdaLR(optimizer, pace) for optimizer in optimizers]
    for step in tqdm(range(steps), label, leave=False, unit="step", delay=1):
        with torch.enable_grad():
            loss_at(step / steps).backward(inputs=weights)
        for optimizer, scheduler in zip(optimizers, schedulers, strict=True):
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()


class Halves(NamedTuple):
    """An encoder, cut after a convolution and whatever then keeps its maps' size."""

    before: Encoder
    after: nn.Sequential
    convolution: nn.Conv2d

    def maps(self, observations: np.ndarray) -> Tensor:
        """(observations x frames or 1, channels, height, width)"""
        return self.before(torch.as_tensor(observations, device=self.before.centre.device)).flatten(0, 1)


def in_order(layers: nn.Sequential) -> list[nn.Module]:
    """An adapted encoder's layers are its front, in one piece, and then those that it had."""
    is_adapted = len(layers) == 2 and all(isinstance(part, nn.Sequential) for part in layers)
    return [layers[0], *in_order(layers[1])] if is_adapted else list(layers)  # type: ignore[arg-type]


def with_layers(encoder: Encoder, layers: Iterable[nn.Module]) -> Encoder:
    other = Encoder(nn.Sequential(*layers), encoder.per_frame, encoder.centre.tolist(), encoder.scale, encoder.motion)
    return other.to(encoder.centre.device).eval()


def count_cuts(player: Player) -> int:
    """Its encoder's convolutions, or 0 if it has code of its own, whose pieces no file could describe."""
    encoder = player.network.encoder
    if type(encoder) is not Encoder or '"script.' in json.dumps(describe(encoder.layers)):
        return 0
    return sum(isinstance(layer, nn.Conv2d) for layer in in_order(encoder.layers))


@torch.no_grad()
def halves(player: Player, cut: int | None) -> Halves:
    encoder = player.network.encoder
    layers = in_order(encoder.layers)
    convolutions = {place: layer for place, layer in enumerate(layers) if isinstance(layer, nn.Conv2d)}
    place = list(convolutions)[cut - 1 if cut else -1]
    blank = np.zeros((1, *player.setup.shape), np.uint8)

    def cut_at(end: int) -> Halves:
        return Halves(with_layers(encoder, layers[:end]), nn.Sequential(*layers[end:]), convolutions[place])

    end = place + 1
    size = cut_at(end).maps(blank).shape[2:]
    while end < len(layers) and end not in convolutions and cut_at(end + 1).maps(blank).shape[2:] == size:
        end += 1
    return cut_at(end)


def rescaling(scale: Tensor, shift: Tensor) -> nn.Conv2d:
    """The layer that multiplies each channel by its scale, and adds its shift."""
    layer = nn.Conv2d(len(shift), len(shift), 1, groups=len(shift), device="meta")
    layer.load_state_dict({"weight": scale.expand_as(shift).reshape(-1, 1, 1, 1).clone(), "bias": shift}, assign=True)
    return layer


def background_and_spread(maps: Tensor) -> tuple[Tensor, Tensor]:
    """Each channel's median, and how far all the values lie from those."""
    background = maps.transpose(0, 1).flatten(1).cpu().median(1).values.to(maps.device)
    return background, (maps - background[:, None, None]).square().mean().sqrt() + 1e-6


def jostled(pair: list[np.ndarray], axis: int, rng: np.random.Generator) -> list[np.ndarray]:
    """Both sides shifted alike by a pixel or two, and with the same few rows, or columns, doubled or left out."""
    size = pair[1].shape[axis]
    slips = rng.choice([-1, 0, 1], size, p=[0.1, 0.8, 0.1]).cumsum()
    sources = (np.arange(size) + slips - slips[rng.integers(size)] + rng.integers(-2, 3)).clip(0, size - 1)
    moved = []
    for side in pair:
        whole, part = np.divmod((np.arange(side.shape[axis]) + 0.5) * size / side.shape[axis], 1)
        places = (sources[whole.astype(int)] + part) * side.shape[axis] / size
        moved.append(side.take(places.astype(int), axis))
    return moved


def draw_pairs(ours: np.ndarray, theirs: np.ndarray, states: np.ndarray, rng: np.random.Generator) -> list[np.ndarray]:
    """A batch of each. Two observations that are distorted alike, or both played backwards, are still a pair."""
    quarters = []
    for rows in rng.integers(len(ours), size=(4, 4)):
        pair = [ours[rows], theirs[rows]]
        if rng.random() < 0.75 * min(FEW_PAIRS / len(ours), 1) ** 4:
            pair = jostled(jostled(pair, 2, rng), 3, rng)
        if len(ours) <= SOME_PAIRS and ours.shape[1] == theirs.shape[1] and rng.random() < 0.5:
            pair = [side[:, ::-1] for side in pair]
        quarters.append([*pair, states[rows]])
    return [np.concatenate(side) for side in zip(*quarters, strict=True)]


def local(
    encoder: Player, controller: Player, frames: list[np.ndarray], states: np.ndarray, args: Args
) -> tuple[Encoder, nn.Module]:
    """The encoder up to the cut, a map, and the controller's encoder from there on. Returns that, and the map."""
    ours = halves(encoder, args.cut)
    theirs = halves(controller, args.cut)
    rng = np.random.default_rng(args.seed)

    def draw_maps() -> tuple[Tensor, Tensor, Tensor]:
        our_frames, their_frames, their_states = draw_pairs(frames[0], frames[1], states, rng)
        with torch.no_grad():
            return ours.maps(our_frames), theirs.maps(their_frames), torch.from_numpy(their_states)

    def outputs(maps: Tensor, told: Tensor) -> Tensor:
        latents = theirs.after(maps).unflatten(0, (-1, controller_frames))
        return controller.network.decide(across(controller.network.bridge, latents), told)[0]

    x, y, _ = map(torch.cat, zip(*(draw_maps() for _ in range(8)), strict=True))
    x_background, x_spread = background_and_spread(x)
    y_background, y_spread = background_and_spread(y)
    controller_frames = controller.setup.frame_stack if theirs.before.per_frame else 1
    # Where windows overlap, a position's neighbours hold what its own channels have lost.
    tiles = ours.convolution.kernel_size == ours.convolution.stride and x.shape[2:] == y.shape[2:]
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(args.seed)
        network = nn.Sequential(
            nn.Conv2d(x.shape[1], LOCAL_WIDTH, 1 if tiles else 3, padding=0 if tiles else 1), nn.ReLU(),
            nn.Conv2d(LOCAL_WIDTH, LOCAL_WIDTH, 1), nn.ReLU(),
            nn.Conv2d(LOCAL_WIDTH, y.shape[1], 1),
        )  # fmt: skip
    for weight in network[-1].parameters():
        nn.init.zeros_(weight)
    resizing = [] if x.shape[2:] == y.shape[2:] else [nn.Upsample(tuple(y.shape[2:]), mode="bilinear")]
    standardising = rescaling(1 / x_spread, -x_background / x_spread)
    mapping = nn.Sequential(standardising, *resizing, *network, rescaling(y_spread, y_background))
    mapping.to(x.device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def loss_at(progress: float) -> Tensor:
        given, wanted, told = draw_maps()
        guess = mapping(given)
        error = F.mse_loss(guess, wanted) / y_spread**2
        return 30 * error + cross_entropy(outputs(guess, told), outputs(wanted, told), controller.continuous)

    descend({network: 0.004}, loss_at, args.local_steps, "local")
    return with_layers(ours.before, [*ours.before.layers, mapping, *theirs.after]), mapping


# ---- Pairs: from the same moments, or guessed from two agents' separate play ----

UNPAIRED_STEPS = 8000


class Moments(NamedTuple):
    """Both agents' latents for the same moments, each (anchors, frames or 1, width)."""

    x: Tensor
    y: Tensor
    states: np.ndarray  # the controller's, (anchors, numbers)
    anchors: envs.Anchors

    @property
    def episode(self) -> np.ndarray:
        return self.anchors.array("episode")

    @property
    def held(self) -> np.ndarray:
        """Those to judge by."""
        return envs.held_out(self.episode)


def as_rows(latents: Tensor, other: Tensor) -> Tensor:
    """What a map sees: one frame's latent if both agents have as many for an observation, and else all of them."""
    return latents[:, -1] if latents.shape[1] == other.shape[1] else latents.flatten(1)


def split(x: Tensor, y: Tensor, episode: np.ndarray) -> Pairs:
    held = torch.from_numpy(envs.held_out(episode))
    if not held.any():
        raise Refusal(f"of {len(x):,} anchors none can be held out, as this map needs: use more, or the method local")
    return Pairs(x[~held], y[~held], x[held], y[held])


def true_pairs(moments: Moments, controller: Player, count: int) -> Pairs:
    def logits(rows: Tensor, states: np.ndarray) -> Tensor:
        latents = rows.unflatten(1, (-1, moments.y.shape[2]))
        stack = latents.expand(-1, moments.y.shape[1], -1)  # if it takes a latent for each frame, repeat this one
        return controller.network.decide(stack, states)[0]

    x = as_rows(moments.x, moments.y)[:count]
    y = as_rows(moments.y, moments.x)[:count]
    episode = moments.episode[:count]
    states = moments.states[:count][~envs.held_out(episode)]
    return replace(split(x, y, episode), logits=logits, continuous=controller.continuous, states=states)


@dataclass
class Diary:
    """All that `unpaired` knows of an agent: a row for each step, in order."""

    latents: Tensor
    buttons: np.ndarray  # one-hot, or continuous
    rewards: np.ndarray
    episode: np.ndarray

    def within_episode(self, offset: int, last: int = 0) -> np.ndarray:
        """Each step's index plus the offset, kept between its episode's first step and `last` past its final one."""
        first = np.searchsorted(self.episode, self.episode, "left")
        final = np.searchsorted(self.episode, self.episode, "right") - 1
        return np.clip(np.arange(len(first)) + offset, first, final + last)

    def surroundings(self, pace: int) -> Tensor:
        """The mean buttons and rewards over the 1, 2, 4, 8 and 16 paces before each step's frame, and after it."""
        events = np.c_[self.buttons, self.rewards.clip(-20, 20)]
        totals = np.pad(events.cumsum(0), ((1, 0), (0, 0)))
        spans = [sign * pace * 2**power for sign in (-1, 1) for power in range(5)]
        means = [(totals[self.within_episode(1 + span, last=1)] - totals[1:]) / span for span in spans]
        return torch.tensor(np.stack(means, axis=1), dtype=torch.float32, device=self.latents.device)


def guess_pairs(ours: Diary, theirs: Diary, pace: int) -> Pairs:
    """Pair each of the controller's moments with the encoder's moment that foretells the same actions and rewards."""
    our_events = ours.surroundings(pace)  # (steps, spans, buttons and reward)
    their_events = theirs.surroundings(pace)
    scale = torch.cat([our_events, their_events]).std(0) + 1e-3
    scale[:, -1] /= 2  # rewards tell the speed, and count double

    def foretold(diary: Diary, events: Tensor) -> Tensor:
        x = (diary.latents - diary.latents.mean(0)) / spread(diary.latents)
        y = (events / scale).flatten(1)
        system = x.T @ x + 0.01 * len(x) * torch.eye(x.shape[1], device=x.device)
        guess = x @ torch.linalg.solve(system, x.T @ y) + y.mean(0)
        return torch.cat([guess[diary.within_episode(offset * pace)] for offset in (-4, 0, 4)], dim=1)

    keys = foretold(ours, our_events)
    queries = foretold(theirs, their_events)
    nearest = torch.cat([torch.cdist(chunk, keys).argmin(1) for chunk in queries.split(256)])
    return split(ours.latents[nearest], theirs.latents, theirs.episode)


class Sources:
    """What maps are fitted to and judged on: the anchors that were given, or else play that is recorded here.

    Each part is recorded and encoded once, when it is first needed.
    """

    def __init__(self, given: envs.Anchors | None, args: Args) -> None:
        self.given = given
        self.args = args
        self.recorded: dict[Player, envs.Anchors] = {}  # by their driver
        self.encoded: dict[tuple[Player, str], Tensor] = {}
        self.states: dict[tuple[Player, str], np.ndarray] = {}
        self.solos: dict[tuple[Player, int], tuple[Tensor, envs.Solo]] = {}

    @property
    def has_pairs(self) -> bool:
        return self.given is not None and self.given.is_paired

    @property
    def has_solos(self) -> bool:
        return self.given is not None and not self.given.is_paired

    def anchors(self, encoder: Player, controller: Player) -> envs.Anchors:
        """A paired set with both agents' views."""
        anchors = self.given if self.given and self.has_pairs else self.record(encoder, controller)
        for player in (encoder, controller):
            if anchors.find(player.setup) is None:
                anchors.draw(player.setup, self.args.num_workers)
        return anchors

    def record(self, encoder: Player, controller: Player) -> envs.Anchors:
        if controller not in self.recorded:
            count = max(self.args.num_anchors, default=controller.setup.suite.num_anchors)
            tqdm.write(f"Recording {count:,} anchors, driven by {controller.name}.")
            views = [controller.setup, encoder.setup]
            recording = envs.record(
                [controller.driver()], count, seed=self.args.seed, views=views, num_workers=self.args.num_workers
            )
            self.recorded.clear()  # the last controller's anchors and latents are of no more use
            self.encoded.clear()
            self.recorded[controller] = envs.Anchors.from_recording(recording, controller.setup)
        return self.recorded[controller]

    def moments(self, encoder: Player, controller: Player) -> Moments:
        anchors = self.anchors(encoder, controller)
        for player in (encoder, controller):
            if (player, anchors.id) not in self.encoded:
                self.encoded[player, anchors.id] = player.latents(anchors.frames(player.setup))
        x = self.encoded[encoder, anchors.id]
        y = self.encoded[controller, anchors.id]
        if (controller, anchors.id) not in self.states:
            self.states[controller, anchors.id] = controller.states_for(anchors, self.args.seed, self.args.num_workers)
        return Moments(x, y, self.states[controller, anchors.id], anchors)

    def solo(self, player: Player, side: int) -> tuple[Tensor, envs.Solo]:
        """An agent's own play, and its latents. Encoders (side 0) play the even seeds, and controllers the odd."""
        if (player, side) not in self.solos:
            if self.given and self.has_solos:
                solo = self.given.solo(player.file_hash)
            else:
                steps = max(self.args.num_anchors, default=UNPAIRED_STEPS)
                solo = envs.play_alone(player.driver(), envs.ANCHOR_SEEDS[side::2], steps, seed=self.args.seed)
            self.solos[player, side] = player.latents(solo.frames), solo._replace(frames=np.empty(0))
        return self.solos[player, side]

    def guessed_pairs(self, encoder: Player, controller: Player, count: int | None) -> Pairs:
        x, ours = self.solo(encoder, 0)
        y, theirs = self.solo(controller, 1)

        def diary(rows: Tensor, solo: envs.Solo) -> Diary:
            buttons = solo.buttons[:count]
            if buttons.ndim == 1:  # a pad's, like continuous ones, are rows already
                buttons = np.eye(1 + max(ours.buttons[:count].max(), theirs.buttons[:count].max()))[buttons]
            return Diary(rows[:count], buttons, solo.rewards[:count], solo.episode[:count])

        pace = max(4 // encoder.setup.frame_skip, 1)
        return guess_pairs(diary(as_rows(x, y), ours), diary(as_rows(y, x), theirs), pace)


# ---- Stitching ----

MIN_HELD_OUT = 10  # anchors, for an agreement to be reported
MANY_POSITIONS = 100  # in a feature map. With fewer, sharing one map between them gains too little to earn its time


def needs_pairs(method: str) -> bool:
    return method in (*MAPS, "local") and method != "unpaired"


def is_itself(encoder: Player, controller: Player) -> bool:
    return encoder.setup.view == controller.setup.view and encoder.weights_hash == controller.weights_hash


def misalignment(encoder: Player, controller: Player) -> str:
    """Why `local` cannot join two agents, if it cannot."""
    for player in (encoder, controller):
        if not count_cuts(player):
            return f"{player.name} has an encoder with code of its own, or with no convolution among its layers"
    if encoder.network.encoder.per_frame != controller.network.encoder.per_frame:
        return f"only one of {encoder.name} and {controller.name} sees each frame apart"
    if encoder.network.encoder.per_frame and encoder.setup.frame_stack != controller.setup.frame_stack:
        return f"{encoder.name} and {controller.name} see different numbers of frames apart"
    if encoder.setup.crop != controller.setup.crop:
        return f"only one of {encoder.name} and {controller.name} sees a cropped screen"
    return ""


def candidates(method: str, encoder: Player, controller: Player, sources: Sources, count: int | None) -> list[str]:
    """The methods to fit when one is asked for."""
    if method != "default":
        return [method]
    if sources.args.cut:
        return ["local"]
    if encoder.is_relative and controller.is_relative:
        return ["relative"]
    if sources.has_solos and encoder.origin["controller"]:
        return ["unpaired"]
    maps = list(filter(needs_pairs, MAPS))
    if not controller.setup.suite.unforgiving:
        maps.remove("tuned")  # it doubles the time, and a car can mend a wrong action
    if misalignment(encoder, controller):
        return maps
    given = sources.given
    fewest = 5 * MIN_HELD_OUT if given and not given.is_replayable else MIN_HELD_OUT  # a user's own are more alike
    if (count or (given.count if given else fewest)) < fewest:  # too few to tell one map from another
        return ["local"]
    blank = np.zeros((1, *controller.setup.shape), np.uint8)
    positions = halves(controller, None).maps(blank)[0, 0].numel()
    return [*maps, "local"] if positions >= MANY_POSITIONS else maps


def pick_default(joints: list[Joint], num_anchors: int) -> Joint:
    """The smallest map whose agreement is within a standard error of the best. A fifth of the anchors judge it."""
    best = max(joint.agreement or 0 for joint in joints)
    noise = math.sqrt(best * (1 - best) / (num_anchors / 5))
    as_good = [joint for joint in joints if (joint.agreement or 0) >= best - noise]
    return min(as_good, key=lambda joint: (joint.parameters, -(joint.agreement or 0)))


def map_widths(ours: torch.Size, theirs: torch.Size) -> tuple[int, int]:
    """How many values a map takes and gives, between latents of two shapes (frames or 1, width)."""
    if ours[0] == theirs[0]:
        return ours[1], theirs[1]
    return ours.numel(), theirs.numel()


def regrouped(layers: list[nn.Module], ours: torch.Size, theirs: torch.Size) -> list[nn.Module]:
    """Between agents with different numbers of latents for an observation, the layers take all of them at once."""
    if ours[0] == theirs[0]:
        return layers
    return [nn.Unflatten(0, (-1, ours[0])), nn.Flatten(), *layers, nn.Unflatten(1, tuple(theirs)), nn.Flatten(0, 1)]


def fit_bridge(
    joint: Joint, encoder: Player, controller: Player, moments: Moments | None, sources: Sources, count: int | None
) -> tuple[Agent, Tensor | None]:
    """Join the two whole encoders' latents. Returns the agent, and its latents for the held-out moments."""
    ours, theirs = encoder.latent_shape, controller.latent_shape
    head = controller.network.head
    layers: list[nn.Module] = []
    if joint.method in MAPS:
        if moments and needs_pairs(joint.method):
            pairs = true_pairs(moments, controller, count or len(moments.x))
        else:
            pairs = sources.guessed_pairs(encoder, controller, count)
            joint.anchors_id = sources.given.id if sources.given else None
        layers = regrouped(MAPS[joint.method](pairs, sources.args), ours, theirs)
        joint.num_anchors = len(pairs.x) + len(pairs.held_x)
        joint.settings = {name: getattr(sources.args, name) for name in MAP_SETTINGS if name not in LOCAL_SETTINGS}
    elif joint.method == "relative":
        head = copy.deepcopy(head)
        head.anchors = encoder.network.head.anchors
        head.load_state_dict(head.state_dict())  # upon which any trainer's head works out its basis again
        joint.num_anchors = encoder.origin["anchors"]["count"]
    elif ours != theirs:  # naive: pad or cut the latent to fit
        given, needed = map_widths(ours, theirs)
        layers = regrouped([nn.ZeroPad1d((0, needed - given))], ours, theirs)

    added = nn.Sequential(*layers).to(controller.network.device)
    joint.parameters = sum(weight.numel() for weight in added.parameters())
    bridge = nn.Sequential(*encoder.network.bridge, *added)
    network = Agent(encoder.network.encoder, bridge, head, controller.network.controller).eval()
    return network, across(added, moments.x[moments.held]) if moments and moments.held.any() else None


def fit_local(
    joint: Joint, encoder: Player, controller: Player, moments: Moments, args: Args, count: int | None
) -> tuple[Agent, Tensor | None]:
    """As `fit_bridge`, at the cut. It needs no held-out pairs of its own, so it takes all that do not judge it."""
    ours = moments.anchors.frames(encoder.setup)
    theirs = moments.anchors.frames(controller.setup)
    is_judged = moments.held.sum() >= MIN_HELD_OUT
    rows = np.flatnonzero(~(moments.held & is_judged))[:count]
    joined, mapping = local(encoder, controller, [ours[rows], theirs[rows]], moments.states[rows], args)
    joint.num_anchors = count or len(ours)
    joint.parameters = sum(weight.numel() for weight in mapping.parameters())
    joint.settings = {name: getattr(args, name) for name in MAP_SETTINGS}
    if args.cut == count_cuts(encoder) == count_cuts(controller):
        joint.settings["cut"] = None
    network = Agent(joined, controller.network.bridge, controller.network.head, controller.network.controller).eval()
    return network, replace(encoder, network=network).latents(ours[moments.held]) if is_judged else None


def fit(
    method: str, encoder: Player, controller: Player, moments: Moments | None, sources: Sources, count: int | None
) -> tuple[Agent, Joint]:
    """Join two agents by one method, and judge the result on the moments that it has not met."""
    joint = Joint(encoder.name, encoder.setup.visual, controller.name, method)
    if moments and method == "local":
        network, latents = fit_local(joint, encoder, controller, moments, sources.args, count)
    else:
        network, latents = fit_bridge(joint, encoder, controller, moments, sources, count)
    if not moments:
        return network, joint
    joint.anchors_id = joint.anchors_id or moments.anchors.id
    if needs_pairs(method):
        joint.pairs = "estimated" if moments.anchors.notes.get("estimated") else "exact"
    if latents is not None:
        x, y = moments.x[moments.held], moments.y[moments.held]
        states = moments.states[moments.held]
        outputs = network.decide(latents, states)[0].cpu().numpy()
        wanted = controller.network.decide(y, states)[0].cpu().numpy()
        joint.agreement = envs.agreement(outputs, wanted, controller.continuous)
        joint.chance = envs.chance_agreement(wanted, controller.continuous)
        joint.cka = cka(x[:, -1], y[:, -1])
        joint.chance_cka = cka(x[:, -1], y[np.random.default_rng(0).permutation(len(y)), -1])
    return network, joint


def as_player(network: Agent, joint: Joint, encoder: Player, controller: Player) -> Player:
    setup = replace(controller.setup.seen_as(encoder.setup), renderer=encoder.setup.renderer)
    origin = controller.origin | {"encoder": encoder.origin["encoder"]}
    name = controller.name if joint.method == "end_to_end" else f"{encoder.name} on {controller.name}"
    player = Player(name, setup, network, origin, controller.continuous)
    player.joint = joint
    return player


def left_whole(encoder: Player, controller: Player) -> Player:
    """An agent that meets itself."""
    joint = Joint(encoder.name, encoder.setup.visual, controller.name, "end_to_end", is_default=True)
    return as_player(controller.network, joint, encoder, controller)


@torch.no_grad()
def join(encoder: Player, controller: Player, methods: list[str], sources: Sources, count: int | None) -> list[Player]:
    """An agent for each method. Each is fitted once, and the default is marked if all its rivals are among them."""
    rivals = candidates("default", encoder, controller, sources, count)
    names = dict.fromkeys(name for method in methods for name in (rivals if method == "default" else [method]))
    is_judged = sources.has_pairs or sources.args.baselines or any(map(needs_pairs, names))
    moments = sources.moments(encoder, controller) if is_judged else None
    fits = {name: fit(name, encoder, controller, moments, sources, count) for name in names}

    if set(rivals) <= fits.keys():
        joints = [fits[name][1] for name in rivals]
        default = pick_default(joints, len(moments.x)) if moments else joints[0]
        default.is_default = True
        fits["default"] = fits[default.method]
    if moments and moments.held.sum() < MIN_HELD_OUT:
        for _, joint in fits.values():
            joint.agreement = joint.chance = joint.cka = joint.chance_cka = None
    return [as_player(*fits[method], encoder, controller) for method in methods]


def stitch(
    encoder: Player,
    controller: Player,
    anchors: Any = None,
    method: str = "default",
    num_anchors: int | None = None,
    **settings: Any,
) -> Player:
    """The encoder of one agent joined to the controller of another. It plays the latter's task in the former's view.

    `anchors` is an anchor file, or the same moments under both looks: two batches of observations, or two pictures,
    folders or videos. With None, the controller drives some. `settings` are the maps' own, such as `cut`.
    """
    if not (isinstance(encoder, Player) and isinstance(controller, Player)):
        raise Refusal("the encoder and the controller must be agents: open each with load_agent")
    method = method_name(method)
    args = api_args(method, num_anchors, settings)
    sources = Sources(as_anchors(anchors, encoder, controller), args)
    check_pair(encoder, controller, method, num_anchors, sources)
    if is_itself(encoder, controller):
        return left_whole(encoder, controller)
    if encoder.network.device != controller.network.device:
        encoder = copy.copy(encoder)
        encoder.network = copy.deepcopy(encoder.network).to(controller.network.device)
    with torch_threads(args.torch_threads):
        [stitched] = join(encoder, controller, [method], sources, num_anchors)
    return stitched


def is_moments(weight: Tensor) -> bool:
    """Whether it is the trainers' `moments` layer, which is never learned: by x, by y, and a plain sum."""
    return weight.ndim == 2 and len(weight) == 3 and len(weight[2].unique()) == 1


@torch.no_grad()
def untrained(controller: Player, visual: str, seed: int = 0, background: str | None = None) -> Player:
    """The controller's encoder architecture with fresh weights: the control for every claim about stitching."""
    setup = controller.setup.under(visual, background=background).stateless
    encoder = copy.deepcopy(controller.network.encoder).cpu()
    if any(isinstance(layer, Graph) for layer in encoder.modules()):
        raise Refusal(f"{controller.name} has an imported encoder, which cannot start afresh: name the trained agent")
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        for layer in encoder.modules():
            if hasattr(layer, "reset_parameters") and not isinstance(layer, nn.Conv2d | nn.Linear):
                layer.reset_parameters()  # type: ignore[operator]
        for name, weight in encoder.named_parameters():
            if weight.ndim > 1 and not is_moments(weight):
                weight.copy_(nn.init.orthogonal_(torch.empty(weight.shape), math.sqrt(2)))
            elif name.endswith("bias"):
                weight.zero_()
    if setup.suite.is_centred and not encoder.per_frame:
        encoder.centre.copy_(torch.tensor(envs.usual_colour(setup)))

    network = Agent(encoder, nn.Sequential(), nn.Identity(), controller.network.controller)
    origin = {"encoder": controller.origin["encoder"] | {"seed": seed}, "controller": None, "anchors": None}
    return Player(f"untrained:{setup.label}", setup, network.to(controller.network.device), origin)


# ---- The experiment ----


class Entry(NamedTuple):
    """A line of the table."""

    method: str  # as it was asked for, or the baseline's name
    agent: Player
    is_baseline: bool = False


def lineup(encoder: Player, controller: Player, sources: Sources, count: int | None) -> list[Entry]:
    """One pair, joined by each method that was asked for. With baselines, the controller's own agent comes first."""
    args = sources.args
    if is_itself(encoder, controller):
        return [Entry("own", left_whole(encoder, controller))]
    methods = ["naive", *args.methods] if args.baselines and "naive" not in args.methods else args.methods
    agents = join(encoder, controller, methods, sources, count)
    entries = [Entry(name, agent, name not in args.methods) for name, agent in zip(methods, agents, strict=True)]
    if args.baselines:
        entries.insert(0, Entry("own", left_whole(controller, controller), is_baseline=True))
    if args.baselines and not encoder.name.startswith("untrained:"):
        same_picture = controller.under(pixels=encoder.setup.pixels, camera=encoder.setup.camera)
        control = untrained(same_picture, encoder.setup.visual, args.seed, encoder.setup.background)
        method = "local" if args.methods == ["local"] else "default"
        check_sizes(control, controller, candidates(method, control, controller, sources, count), count, sources)
        [stitched] = join(control, controller, [method], sources, count)
        entries.append(Entry("untrained", stitched, is_baseline=True))
    return entries


def staged(entry: Entry, visual: str | None, args: Args) -> Entry:
    """The agent in the env that the flags ask for. As a baseline, the controller's own agent keeps its own look."""
    agent = entry.agent.under(renderer=args.renderer, sticky_actions=args.sticky_actions)
    if not (entry.is_baseline and entry.method == "own"):
        agent = agent.under(visual, background=args.background)
    return entry._replace(agent=agent)


def result_of(episode: envs.Episode) -> dict[str, Any]:
    last_actions = np.array(episode.actions[-300:]).tolist()  # no-ops shift only a game's start
    return {
        "episode_seed": episode.seed,
        "score": rounded(episode.score),
        "length": len(episode.actions),
        "capped": int(episode.capped),
        "ending": envs.fingerprint(last_actions, episode.rewards[-300:])[:9],
    }


class Scorer:
    """Plays agents into a scores file. It reuses what the very same agent has played there, in the very same env."""

    def __init__(self, args: Args) -> None:
        self.args = args
        self.scores = envs.Scores(Path(args.out).expanduser(), COLUMNS)
        self.seeds = range(args.first_episode_seed, args.first_episode_seed + args.episodes)
        self.env_codes: dict[str, str] = {}
        self.met: set[tuple[str, str]] = set()  # each agent and env that this command has scored
        self.num_played = 0
        self.num_reused = 0

    def play(self, agent: Player, seeds: Sequence[int]) -> Iterator[envs.Episode]:
        return agent.play(seeds, asked_sampling(self.args), self.args.max_steps, self.args.num_workers)

    def still_holds(self, agent: Player, stored: dict[str, Any]) -> bool:
        """Hashes can miss a change, so one stored episode is played again before any is reused."""
        [again] = map(result_of, self.play(agent, [stored["episode_seed"]]))
        return again["length"] == stored["length"] and math.isclose(again["score"], stored["score"], rel_tol=1e-4)

    def rows(self, agent: Player) -> list[dict[str, Any]]:
        """A row for each episode."""
        if repr(agent.setup) not in self.env_codes:
            self.env_codes[repr(agent.setup)] = envs.env_code(agent.setup)
        labels = describe_score(agent, self.env_codes[repr(agent.setup)], self.args, self.scores.path.parent)
        if not self.seeds:
            return [self.scores.add(labels)]
        stored = self.scores.find(labels, self.seeds)
        if (labels["agent_hash"], labels["env_hash"]) not in self.met:
            self.met.add((labels["agent_hash"], labels["env_hash"]))
            if stored and not self.still_holds(agent, stored[0]):
                stored = []
            self.num_reused += len(stored)
        rows = [self.scores.add(labels | result) for result in stored]
        missing = sorted(set(self.seeds) - {result["episode_seed"] for result in stored})
        for episode in tqdm(self.play(agent, missing), agent.name, len(missing), leave=False, unit="episode", delay=1):
            rows.append(self.scores.add(labels | result_of(episode)))
        self.num_played += len(missing)
        return rows


def experiment(args: Args) -> None:
    envs.keep_freed_memory()
    torch.set_num_threads(args.torch_threads)
    torch.backends.cudnn.allow_tf32 = False  # so that an agent acts on a GPU as it does on the CPU
    matchups = load_matchups(args)
    sources = Sources(as_anchors(args.pairs or args.anchors, *matchups[0]), args)
    check_plan(matchups, sources)
    scorer = Scorer(args)
    print(f"Playing on {matchups[0][1].network.device}.", flush=True)

    table, asked_rows, film = [], [], []
    with start_wandb(args, "stitch") if args.track else contextlib.nullcontext() as run:
        for (encoder, controller), count in itertools.product(matchups, or_default(args.num_anchors)):
            entries = lineup(encoder, controller, sources, count)
            if args.save_agent:
                [asked] = [entry for entry in entries if not entry.is_baseline]
                staged(asked, None, args).agent.save(args.save_agent)
            for visual in or_default(args.play_visuals):
                group = [staged(entry, visual, args) for entry in entries]
                results = [scorer.rows(entry.agent) for entry in group]
                for entry, rows in zip(group, results, strict=True):
                    table.append(table_line(entry, rows, results[0], args))
                    asked_rows += [] if entry.is_baseline else rows
                if args.video:
                    film.append([panel(entry.agent, args) for entry in group if entry.method != "untrained"])
        print_table(table, matchups, args)
        if scorer.num_reused:
            counts = f"Reused {scorer.num_reused:,} episodes from {args.out}, and played {scorer.num_played:,} new ones"
            print(f"{counts}. One of each agent's stored episodes was replayed, and came out the same.")
        if args.video:
            envs.write_video(Path(args.video).expanduser(), film)
        if run:
            report(run, asked_rows, args)
    print("\nWrote", ", ".join(filter(None, [args.out, args.video, args.save_agent])))


# ==== Plumbing: checks, tables, files and the command line. ====

FORMAT_VERSION = 2
MAX_PANELS = 24
MAX_MAP_BYTES = 2**30  # for one matrix of a map
MAX_FEATURE_BYTES = 4 * 2**30  # for all the anchors' latents and random features

COMMAND_FLAGS = (
    *("encoders", "controllers", "anchors", "pairs", "methods", "baselines", "num_anchors", "episodes"),
    *("first_episode_seed", "actions", "play_visuals", "renderer", "sticky_actions", "background", "max_steps"),
    *("out", "video", "save_agent", "script", "device", "num_workers", "torch_threads"),
    *("track", "wandb_project_name", "wandb_entity"),
)
MAP_SETTINGS = [one.name for one in fields(Args) if one.name not in COMMAND_FLAGS]
LOCAL_SETTINGS = ("cut", "local_steps")


@contextlib.contextmanager
def torch_threads(count: int) -> Iterator[None]:
    """Rounding depends on the number of threads, and a score on the rounding."""
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def method_name(method: str) -> str:
    known = ["naive", "relative", *MAPS, "local", "default"]
    for name in known:
        if name.lower() == str(method).lower():
            return name
    raise Refusal(f"unknown method {method!r}: use {', '.join(known)}")


def api_args(method: str, num_anchors: int | None, settings: dict[str, Any]) -> Args:
    hints = get_type_hints(Args)
    for name, value in settings.items():
        if name not in MAP_SETTINGS:
            raise Refusal(f"stitch() has no setting {name!r}: use {', '.join(MAP_SETTINGS)}")
        if get_origin(hints[name]) is Literal and value not in get_args(hints[name]):
            raise Refusal(f"{name} is {value!r}: use one of {get_args(hints[name])}")
        if name in RANGES and value is not None and not RANGES[name][0] <= value <= RANGES[name][1]:
            raise Refusal(f"{name} is {value:,}: use {RANGES[name][0]:,} to {RANGES[name][1]:,}")
    args = Args(methods=[method], num_anchors=[] if num_anchors is None else [num_anchors], **settings)
    check_cut(args)
    return args


def check_cut(args: Args) -> None:
    if args.cut and not {"local", "default"} & set(args.methods):
        raise Refusal(f"only the method local has a cut, and {args.methods[0]} has none: use local, or leave it out")


def as_anchors(anchors: Any, encoder: Player, controller: Player) -> envs.Anchors | None:
    """Of arrays, a third may number each moment's episode. Pictures serve the untrained control too."""
    if anchors is None or isinstance(anchors, envs.Anchors):
        return anchors
    if isinstance(anchors, str | os.PathLike):
        return envs.Anchors.read(Path(anchors))
    if not isinstance(anchors, tuple | list):
        raise Refusal("anchors must be None, an anchor file, or a pair of arrays, pictures, folders or videos")
    if len(anchors) == 2 and all(isinstance(side, str | os.PathLike) for side in anchors):
        control = controller.setup.under(encoder.setup.visual, background=encoder.setup.background)
        control = control.under(pixels=encoder.setup.pixels, camera=encoder.setup.camera)
        views = [encoder.setup] if control.view == encoder.setup.view else [encoder.setup, control]
        pairs = envs.read_pairs(anchors[0], anchors[1], views, controller.setup)
        envs.check_sides(pairs, encoder.setup, controller.setup)
        return pairs
    uneven = Refusal("anchors must be the encoder's observations and the controller's, with a row for each moment")
    if len(anchors) not in (2, 3):
        raise uneven
    ours, *_ = encoder.inputs(anchors[0], "anchors[0]")
    theirs, *states = controller.inputs(anchors[1], "anchors[1]")
    episode = np.asarray(anchors[2]) if len(anchors) == 3 else envs.stand_in_episodes(len(ours))
    if not len(ours) == len(theirs) == len(episode):
        raise uneven
    pairs = envs.Anchors.from_frames([(encoder.setup, ours), (controller.setup, theirs)], episode)
    if states:
        pairs.keep_states(controller.setup, states[0])
    return pairs


def check_pair(encoder: Player, controller: Player, method: str, count: int | None, sources: Sources) -> None:
    """Refuse a pair that cannot work, with the command that would mend it."""
    controller.check_whole()
    pair = f"{encoder.name} and {controller.name}"
    ours, theirs = encoder.setup, controller.setup
    if ours.env_id != theirs.env_id:
        fix = f"Name agents of one game. Train an encoder, if you have none: {train_command(controller, theirs.visual)}"
        raise Refusal(f"{pair} play different games, {ours.env_id} and {theirs.env_id}. {fix}")
    retrain = train_command(controller, ours.visual)
    if ours.frame_skip != theirs.frame_skip:
        raise Refusal(f"{pair} skip {ours.frame_skip} and {theirs.frame_skip} frames. Train an encoder: {retrain}")
    if is_itself(encoder, controller):
        return

    methods = candidates(method, encoder, controller, sources, count)
    if methods == ["relative"]:
        check_heads(encoder, controller, retrain)
    if methods == ["unpaired"]:
        check_solos(encoder, controller, sources)
    if methods == ["local"]:
        check_maps(encoder, controller, sources.args.cut)
    if sources.given and (sources.has_pairs or needs_pairs(method)):
        sources.given.check(theirs, controller.name)
        sources.given.check(ours, encoder.name if encoder.file_hash else "")
    if set(methods) & {*MAPS, "local"}:
        check_sizes(encoder, controller, methods, count, sources)


def train_command(controller: Player, visual: str) -> str:
    setup = controller.setup
    words = ["--visual", visual]
    for name in ("env_id", "network"):
        value = controller.origin["encoder"]["settings"].get(name)
        if value:
            words += [f"--{name.replace('_', '-')}", value]
    return f"{envs.command(setup.suite.trainer)} {shlex.join(words)} {setup.flags}"


def check_heads(encoder: Player, controller: Player, retrain: str) -> None:
    if not controller.is_relative:
        raise Refusal(f"{controller.name} has an absolute head, so `relative` cannot drive it: use the method kernel")
    ours, theirs = encoder.origin["anchors"] or {}, controller.origin["anchors"]
    same_set = all(ours.get(key) == theirs[key] for key in ("id", "count"))
    if not same_set or encoder.latent_shape[0] != controller.latent_shape[0]:
        path = shlex.quote(controller.origin["controller"]["settings"]["anchors"])
        retrain += f" --head relative --anchors {path} --num-anchors {theirs['count']}"
        cause = f"{encoder.name} and {controller.name} are not relative heads on one anchor set"
        raise Refusal(f"{cause}. Use the method kernel, or train an encoder: {retrain}")


def check_maps(encoder: Player, controller: Player, cut: int | None) -> None:
    if cause := misalignment(encoder, controller):
        raise Refusal(f"the feature maps do not line up, since {cause}: use a map on the latent, with no cut")
    shallower = min(encoder, controller, key=count_cuts)
    if cut and cut > count_cuts(shallower):
        raise Refusal(f"{shallower.name} has no convolution {cut}: use a cut from 1 to {count_cuts(shallower)}")


def check_solos(encoder: Player, controller: Player, sources: Sources) -> None:
    if encoder.origin["controller"] is None:
        raise Refusal(f"{encoder.name} has no agent to play alone, as `unpaired` needs: use the method kernel")
    given = sources.given
    if given and sources.has_solos and not {encoder.file_hash, controller.file_hash} <= set(given.notes["alone"]):
        names = shlex.join([encoder.name, controller.name])
        command = f"{envs.command('collect_anchors.py')} --drivers {names} --pairing none --out anchors/unpaired.npz"
        raise Refusal(f"{given} lacks the play of {encoder.name} and {controller.name}. Run: {command}")


def check_sizes(encoder: Player, controller: Player, methods: list[str], count: int | None, sources: Sources) -> None:
    serves = sources.has_solos if methods == ["unpaired"] else sources.has_pairs
    available = sources.given.count if sources.given and serves else None
    limit = available or 100_000
    if count is not None and not 1 <= count <= limit:
        raise Refusal(f"cannot take {count:,} anchors: take 1 to {limit:,}, or collect more")
    if methods == ["local"]:
        return

    ours, theirs = encoder.latent_shape, controller.latent_shape
    inputs, outputs = map_widths(ours, theirs)
    features = inputs + sources.args.kernel_features if {"kernel", "tuned"} & set(methods) else inputs
    if 4 * features * max(inputs, outputs) > MAX_MAP_BYTES:
        sizes = f"{inputs:,} values to {outputs:,} would take over {MAX_MAP_BYTES >> 30} GiB a layer"
        raise Refusal(f"a map from {sizes}, the limit: train with smaller frames, or an encoder that pools")
    most = MAX_FEATURE_BYTES // (4 * (features + ours.numel() + theirs.numel()))
    if (available or count or 0) > most:
        raise Refusal(f"with these agents and methods, {most:,} anchors fill the memory that a map may take: use fewer")


def check_plan(matchups: list[tuple[Player, Player]], sources: Sources) -> None:
    """Whatever cannot be joined or drawn is refused before anything is played."""
    args = sources.args
    setups = {}
    for encoder, controller in matchups:
        controller.samples(asked_sampling(args))
        for method, count in itertools.product(args.methods, or_default(args.num_anchors)):
            check_pair(encoder, controller, method, count, sources)
        for visual in or_default(args.play_visuals):
            rules = {name: getattr(args, name) for name in ("renderer", "sticky_actions", "background")}
            setup = controller.setup.seen_as(encoder.setup).under(visual, **rules)
            setups[repr(setup)] = setup
    for setup in setups.values():
        envs.look(setup)


def asked_sampling(args: Args) -> bool | None:
    return None if args.actions is None else args.actions == "sampled"


def rounded(score: float) -> float:
    """To three decimals, unless those would leave too few digits."""
    return round(score, 3) if abs(score) >= 0.1 else round(float(f"{score:.4g}"), 12)


def or_default(values: list[Any]) -> list[Any]:
    return values or [None]


def table_line(entry: Entry, rows: list[Any], own_rows: list[Any], args: Args) -> dict[str, str]:
    agent = entry.agent
    joint = agent.joint
    assert joint
    line = dict.fromkeys(("encoder", "controller", "under", "method", "cut", "anchors", "score", "kept"), "")
    line |= {"encoder": joint.encoder, "controller": joint.controller, "method": entry.method}
    if entry.method in ("default", "untrained"):
        line["method"] += f" ({joint.method})"
    if joint.pairs == "estimated":
        line["method"] += ", on estimated pairs"
    line["cut"] = str(agent.cut or "")
    if args.play_visuals:
        line["under"] = agent.setup.label
    if len(args.num_anchors) > 1 and joint.num_anchors:
        line["anchors"] = f"{joint.num_anchors:,}"
    line["agreement"] = "" if joint.agreement is None else f"{joint.agreement:.0%} (chance {joint.chance:.0%})"
    line["map size"] = f"{joint.parameters:,}" if joint.parameters else ""
    if not args.episodes:
        return line | {"CKA": "" if joint.cka is None else f"{joint.cka:.2f} (shuffled {joint.chance_cka:.2f})"}

    values = [row["score"] for row in rows]
    largest = max(map(abs, values)) or 1
    digits = max(2 - math.floor(math.log10(largest)), 1)
    line["score"] = f"{np.mean(values):.{digits}f}"
    if len(values) > 1:
        line["score"] += f" +- {np.std(values):.{digits}f}"
    own = np.mean([row["score"] for row in own_rows])
    if args.baselines and own > 0:
        line["kept"] = f"{np.mean(values) / own:.0%}" if np.mean(values) > 0 else "none"

    notes = []
    cut = [row for row in rows if row["capped"] and (agent.setup.suite.endless or row["length"] == args.max_steps)]
    if cut:
        notes.append(f"{len(cut)} of {len(rows)} episodes cut short")
    distinct = len({row["ending"] for row in rows})
    if agent.setup.suite.has_one_start and distinct < len(rows):
        notes.append(f"only {distinct} of {len(rows)} episodes differ")
    return line | {"note": ", ".join(notes)}


def print_table(table: list[dict[str, str]], matchups: list[tuple[Player, Player]], args: Args) -> None:
    columns = [name for name in table[0] if any(line[name] for line in table)]
    lines = [columns, *dict.fromkeys(tuple(line[name] for name in columns) for line in table)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    print()
    for line in lines:
        print("   ".join(map(str.ljust, line, widths)).rstrip())
    print()
    if args.episodes == 1:
        print("A score is that of one episode.")
    elif args.episodes:
        print(f"A score is the mean +- the deviation over {args.episodes} episodes.")
    if "cut" in columns:
        print("A cut is the convolution after which the agents are joined. Any later ones are the controller's own.")
    if "kept" in columns:
        print("Kept is its share of the controller's own score.")
    if "agreement" in columns:
        print("Agreement is with the controller's own actions, on held-out anchors. Chance is that of its commonest.")
    elif not args.episodes:
        print(f"There is no agreement to report, since that takes {MIN_HELD_OUT} paired anchors that are held out.")
    if "map size" in columns:
        sizes = sorted({sum(weight.numel() for weight in one.network.parameters()) for _, one in matchups})
        print(f"Sizes are in parameters. A controller's whole agent has {' or '.join(f'{n:,}' for n in sizes)}.")


def panel(agent: Player, args: Args) -> tuple[str, envs.Setup, envs.Episode]:
    joint = agent.joint
    assert joint
    [episode] = agent.play([args.first_episode_seed], asked_sampling(args), args.max_steps)
    encoder, controller = (Path(name).name for name in (joint.encoder, joint.controller))
    if joint.method == "end_to_end":
        caption = f"own encoder\n{controller}"
    else:
        how = "naive join" if joint.method == "naive" else f"stitched by {joint.method}"
        how += f" at cut {agent.cut}" if agent.cut else ""
        anchors = f", {joint.num_anchors:,} anchors" if len(args.num_anchors) > 1 and joint.num_anchors else ""
        caption = f"{how}{anchors}\n{encoder} to {controller}"
    if args.play_visuals:
        caption += f", under {agent.setup.label}"
    return caption, agent.setup, episode


def report(run: Any, rows: list[dict[str, Any]], args: Args) -> None:
    """Send W&B the table of scores, and their mean for a sweep to maximise."""
    import wandb

    rows = list({row["key"]: row for row in rows}.values())
    data: list[Any] = [[row.get(name) for name in COLUMNS] for row in rows]
    log: dict[str, Any] = {"scores": wandb.Table(columns=list(COLUMNS), data=data, allow_mixed_types=True)}
    for name in ("score", "action_agreement"):
        values = [row[name] for row in rows if row.get(name) is not None]
        if values:
            log[f"eval/{name}"] = np.mean(values)
    if args.video:
        path = Path(args.video).expanduser()
        log["video"] = wandb.Video(str(path), format=path.suffix[1:].lower())  # type: ignore[arg-type]
    run.log(log)
    if args.save_agent:
        run.log_artifact(str(files.agent_path(args.save_agent)), name=f"agent-{run.id}", type="model")


COLUMNS = (
    *envs.SCORE_COLUMNS,
    *("encoder_script", "controller_script", "background", "max_steps", "anchors_id", "pairs", *MAP_SETTINGS),
    *("chance_agreement", "chance_cka", "map_parameters", "agent_hash", "env_hash", "env_code"),
    *("encoder_training", "controller_training"),
)
# Flags of the trainers that say where and how a run was made, and change nothing that it learns.
INCIDENTAL = (
    *("run_dir", "resume", "carry_on", "device", "compile", "num_workers", "torch_threads"),
    *("eval_every", "eval_episodes", "capture_video", "track", "wandb_project_name", "wandb_entity"),
)
RELATIVE_FLAGS = ("anchors", "num_anchors", "decorrelate", "anchor_update", "anchor_momentum")


@cache
def class_code(kind: type) -> str:
    if kind.__module__.startswith("torch."):
        return kind.__name__
    return envs.fingerprint(envs.syntax(textwrap.dedent(inspect.getsource(kind))))


def identify_score(agent: Player, env_code: str, sampled: bool, max_steps: int | None) -> dict[str, str]:
    """All that makes a score what it is, besides the episode's seed. A stored one is reused only if it is the same."""
    described = describe_agent(copy.deepcopy(agent.network).cpu(), agent.setup)
    who = {
        "weights": agent.weights_hash,
        "layers": [described[part] for part in ("encoder", "bridge", "controller")],
        "head": agent.origin["anchors"],
        "code": sorted({class_code(type(layer)) for layer in agent.network.modules()}),  # type: ignore[arg-type]
        "behaviour": (100 * described["probe"]["logits"]).round().long().tolist(),  # for what that code calls
    }
    where = agent.setup.identity | {"code": env_code, "sampled": sampled, "max_steps": max_steps}
    return {"agent_hash": envs.fingerprint(who), "env_hash": envs.fingerprint(where), "env_code": env_code}


def describe_training(half: dict[str, Any]) -> str:
    """What made one half of an agent, as JSON. Its seed and its visual have columns of their own."""
    settings = half["settings"] | {"script": half["script"]}
    unused = RELATIVE_FLAGS if settings.get("head") == "absolute" else ()
    kept = {name: value for name, value in settings.items() if name not in ("seed", "visual", *INCIDENTAL, *unused)}
    return json.dumps(kept, separators=(",", ":"), sort_keys=True)


def describe_score(agent: Player, env_code: str, args: Args, folder: Path) -> dict[str, Any]:
    """The columns that an agent's episodes share."""
    setup, joint = agent.setup, agent.joint
    assert joint
    sampled = agent.samples(asked_sampling(args))
    encoder, controller = agent.origin["encoder"], agent.origin["controller"]
    labels = {
        "env_id": setup.env_id,
        "encoder": files.portable(joint.encoder),
        "controller": files.portable(joint.controller),
        "encoder_visual": files.to_hint(joint.encoder_visual, folder),
        "controller_visual": files.to_hint(controller["settings"]["visual"], folder),
        "play_visual": files.to_hint(setup.visual, folder),
        "controller_task": setup.task,
        "encoder_seed": encoder["seed"],
        "controller_seed": controller["seed"],
        "encoder_script": encoder["script"],
        "controller_script": controller["script"],
        "encoder_training": describe_training(encoder),
        "controller_training": describe_training(controller),
        "head": "relative" if agent.is_relative else "absolute",
        "method": joint.method,
        "default": int(joint.is_default),
        "num_anchors": joint.num_anchors,
        "anchors_id": joint.anchors_id,
        "pairs": joint.pairs,
        "map_parameters": joint.parameters,
        "actions": "sampled" if sampled else "greedy",
        "max_steps": args.max_steps,
    }
    if "adapted" in encoder["settings"]:
        labels["encoder_script"] += f"+{encoder['settings']['adapted']}"
    for name in ("renderer", "sticky_actions", "background"):
        labels[name] = getattr(setup, name) if name in setup.suite.settings else None
    for name in MAP_SETTINGS:
        labels[name] = files.portable(joint.settings.get(name))
    labels["cut"] = agent.cut
    for name, value in {
        "action_agreement": joint.agreement,
        "chance_agreement": joint.chance,
        "cka": joint.cka,
        "chance_cka": joint.chance_cka,
    }.items():
        labels[name] = None if value is None else round(value, 4)
    for name in ("encoder", "controller", "encoder_script", "controller_script"):
        if labels[name][0] in "=+-@\t\r":  # =run stays text in a spreadsheet, and is still the path
            labels[name] = f"./{labels[name]}"
    return labels | identify_score(agent, env_code, sampled, args.max_steps)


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


def write_agent_file(path: Path, content: dict[str, Any]) -> None:
    buffer = io.BytesIO()
    torch.save({**content, "kind": "agent", "format_version": files.format_needed(content["setup"])}, buffer)
    files.write_file(path, buffer.getbuffer())


def constructor_arguments(layer: Any) -> dict[str, Any]:
    """Torch's layers keep their arguments under the same names, except for its transformers."""
    names = inspect.signature(type(layer)).parameters
    arguments = {name: getattr(layer, name) for name in names if hasattr(layer, name)}
    if isinstance(layer, nn.TransformerEncoder):
        arguments["encoder_layer"] = layer.layers[0]
    if isinstance(layer, nn.TransformerEncoderLayer):
        arguments.update(
            d_model=layer.self_attn.embed_dim,
            nhead=layer.self_attn.num_heads,
            batch_first=layer.self_attn.batch_first,
            dim_feedforward=layer.linear1.out_features,
            bias=layer.linear1.bias,
            dropout=layer.dropout.p,
            layer_norm_eps=layer.norm1.eps,
            activation=getattr(layer.activation, "__name__", layer.activation),
        )
    if "bias" in arguments:
        arguments["bias"] = arguments["bias"] is not None
    return arguments


def describe(layer: nn.Module) -> dict[str, Any]:
    """A layer as plain data: its class and, if any script can make it, the arguments that make it again."""
    kind = type(layer)
    if kind is nn.Sequential:
        parts = {name: describe(part) for name, part in layer._modules.items() if part is not None}
        return {"type": "Sequential", "layers": parts}
    is_ours = kind.__name__ in ("Graph", "Profiles", "Scaler")  # stitch_eval.py defines these
    if not is_ours and kind is not getattr(nn, kind.__name__, None):
        return {"type": f"script.{kind.__name__}"}

    def plain(value: Any) -> Any:
        if isinstance(value, nn.Module):
            return describe(value)
        return value.item() if isinstance(value, np.generic) else None

    return {"type": kind.__name__, "options": json.loads(json.dumps(constructor_arguments(layer), default=plain))}


def describe_agent(agent: Agent, setup: envs.Setup) -> dict[str, Any]:
    """All that another script needs to rebuild an agent, and to check that it has."""
    inputs = {name: getattr(agent.encoder, name) for name in ("per_frame", "scale", "motion")}
    probe = setup.probe()
    logits = agent.policy(*probe.values())
    return {
        "encoder": inputs | {"layers": describe(agent.encoder.layers)},
        "bridge": describe(agent.bridge),
        "controller": {name: describe(part) for name, part in agent.controller.named_children()},
        "weights": dict(agent.state_dict()),
        "probe": {name: torch.from_numpy(array) for name, array in (probe | {"logits": logits}).items()},
    }


def hash_tensors(tensors: Iterable[Tensor]) -> str:
    content = hashlib.sha256()
    for tensor in tensors:
        content.update(tensor.cpu().contiguous().numpy().data)
    return envs.fingerprint(content.hexdigest())


def save_agent(agent: Player, path: Path) -> Path:
    path = path if path.suffix == ".pt" else path / "agent.pt"
    network = copy.deepcopy(agent.network).cpu()
    if agent.origin["controller"] is None:
        network.controller = Controller(nn.Sequential(), nn.Identity(), nn.Identity())
    content = describe_agent(network, agent.setup)
    if '"script.' in json.dumps(content["bridge"]):
        raise Refusal(f"{agent.name} has a map with layers of its own, which no script could open: use torch's own")
    for half in ("encoder", "controller"):
        origin = agent.origin[half]
        if origin:
            visual = files.to_hint(origin["settings"].get("visual", agent.setup.visual), path.parent)
            content[half] |= origin | {"settings": origin["settings"] | {"visual": visual}}
    content["setup"] = agent.setup.stored(path.parent)
    content["settings"] = content["controller"].get("settings", {}) | {"visual": content["setup"]["visual"]}
    content["anchors"] = agent.origin["anchors"]
    content["continuous"] = agent.continuous
    if agent.joint and agent.joint.method != "end_to_end":
        how = {name: getattr(agent.joint, name) for name in ("method", "num_anchors")} | agent.joint.settings
        how.pop("seed", None)
        how["cut"] = agent.cut
        content["encoder"]["settings"]["stitched"] = {name: files.portable(value) for name, value in how.items()}
        content["stitched"] = {name: files.portable(getattr(agent.joint, name)) for name in ("encoder", "controller")}

    with files.lock(path):
        if path.with_name("checkpoint.pt").exists():
            raise Refusal(f"saving would write over the training run in {path.parent}: choose another path")
        if not path.exists():
            write_agent_file(path, content)
            return path
        there = read_agent_file(path)
    same_weights = hash_tensors(there["weights"].values()) == hash_tensors(content["weights"].values())
    if not same_weights or envs.Setup.from_stored(there["setup"], path.parent) != agent.setup:
        raise Refusal(f"saving would write over another agent at {path}: delete it, or choose another path")
    return path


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
    """Fill in what earlier releases did not store, or stored elsewhere."""
    if "method" in content.get("stitched", ()):
        content["encoder"]["settings"]["stitched"] = {"method": content["stitched"]["method"]}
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


def load_agent(path: str | os.PathLike[str], script: Any = (), device: str = "auto") -> Player:
    """The agent in a run directory or a file. `script` names one or more files or modules to run first."""
    scripts = [script] if isinstance(script, str | os.PathLike | ModuleType) else script
    modules = [one if isinstance(one, ModuleType) else load_script(one) for one in scripts]
    network, setup, file = open_agent(files.agent_path(path), modules)
    origin: dict[str, Any] = {"anchors": file["anchors"]}
    for half in ("encoder", "controller"):
        kept = {name: file[half][name] for name in ("script", "seed", "settings", "greedy") if name in file[half]}
        origin[half] = kept or None
    path = Path(path).expanduser()
    name = str(path.parent if path.name == "agent.pt" else path)
    agent = Player(name, setup, network.to(pick_device(str(device))), origin, file["continuous"])
    agent.file_hash = file["hash"]
    return agent


def load_matchups(args: Args) -> list[tuple[Player, Player]]:
    """Each controller with each encoder. Agents that are named on one side only meet themselves."""
    scripts = [load_script(name) for name in args.script]

    @cache
    def load(name: str) -> Player:
        agent = load_agent(name, scripts, args.device)
        if "undrawn" in agent.origin["encoder"]["settings"] and args.episodes and not args.play_visuals:
            cause = f"{name} was adapted to pictures, and its env still draws {agent.setup.label}"
            raise Refusal(f"{cause}: name a look with --play-visuals, or give it your own frames from Python")
        return agent

    if not (args.encoders and args.controllers):
        return [(load(name), load(name)) for name in args.encoders or args.controllers]
    matchups = []
    for controller in map(load, args.controllers):
        for name in args.encoders:
            prefix, colon, visual = name.partition(":")
            if colon and prefix.lower() == "untrained":
                matchups.append((untrained(controller, visual, args.seed, args.background), controller))
            else:
                matchups.append((load(name), controller))
    return matchups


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
    "kernel_features": (1, 16_384),
    "cut": (1, 1000),
    "local_steps": (1, 10**6),
    "seed": (0, 2**32),
    "episodes": (0, 100_000),
    "first_episode_seed": (0, 199_999),
    "max_steps": (1, 10**9),
    "num_workers": (1, 1024),
    "torch_threads": (1, 1024),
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
    args = parse_flags(Args, argv, __doc__)
    check_ranges(args)
    args.methods = [method_name(method) for method in args.methods] or ["default"]
    for name in ("encoders", "controllers", "methods", "num_anchors", "play_visuals"):
        setattr(args, name, list(dict.fromkeys(getattr(args, name))))
    args.track = args.track or bool(os.environ.get("WANDB_SWEEP_ID"))

    if not (args.encoders or args.controllers):
        raise Refusal("name agents after --encoders and --controllers, or after just one of them to play each alone")
    if min(args.num_anchors, default=1) < 1:
        raise Refusal(f"--num-anchors is {min(args.num_anchors)}: use 1 or more")
    if args.pairs and (len(args.pairs) != 2 or args.anchors or not len(args.encoders) == len(args.controllers) == 1):
        raise Refusal("--pairs takes two paths, for one encoder and one controller, and in place of --anchors")
    check_cut(args)
    if args.first_episode_seed + args.episodes > envs.ANCHOR_SEEDS.start:
        cause = f"seeds from {envs.ANCHOR_SEEDS.start:,} are for anchors and training"
        raise Refusal(f"{cause}: lower --first-episode-seed or --episodes")
    if args.out.endswith(os.sep):
        raise Refusal(f"--out {args.out} is a folder: name a file, such as {args.out}scores.csv")
    if args.video and Path(args.video).suffix.lower() not in envs.VIDEO_SUFFIXES:
        raise Refusal(f"--video {args.video} must end in {' or '.join(envs.VIDEO_SUFFIXES)}")

    lineups = math.prod(len(names) or 1 for names in (args.encoders, args.controllers, args.num_anchors))
    columns = len(args.methods) + (2 if args.baselines else 0)
    if args.video and lineups * (len(args.play_visuals) or 1) * columns > MAX_PANELS:
        raise Refusal(f"a video holds at most {MAX_PANELS} agents: name fewer, or leave out --video")
    if args.save_agent and lineups * len(args.methods) > 1:
        raise Refusal("--save-agent saves one agent, and these flags make several: name one pair and one method")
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
