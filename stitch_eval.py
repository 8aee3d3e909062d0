"""Join encoders to controllers with no further RL, play the results, and write their scores.

    python stitch_eval.py --encoders runs/green runs/red --controllers runs/green runs/red --anchors anchors/a.npz
    python stitch_eval.py --encoders runs/green --controllers runs/red_slow --anchors anchors/a.npz \\
        --methods naive svd kernel --episodes 10 --out scores.csv --video methods.gif

Run the same command again to continue it.
"""

import contextlib
import copy
import csv
import fcntl
import hashlib
import importlib.util
import inspect
import io
import itertools
import json
import math
import os
import re
import shlex
import sys
import zipfile
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass, field, fields, make_dataclass, replace
from pathlib import Path
from types import ModuleType
from typing import Any, Literal

import numpy as np
import torch
import tyro
from torch import Tensor, nn
from torch.nn import functional as F
from tqdm import tqdm

import envs
from envs import Refusal

FORMAT_VERSION = 1
MAX_BYTES = 16 * 2**30  # for any one file or buffer
MAX_PANELS = 24
PENALTIES = (1e-4, 1e-3, 1e-2, 1e-1, 1.0, 10.0)
UNPAIRED_STEPS, MAX_UNPAIRED_STEPS = 8000, 100_000


@dataclass
class Stitching:
    """What to join, and how."""

    encoders: list[str] = field(default_factory=list)
    """run directories or agent files, or untrained:VISUAL for a freshly initialised encoder"""
    controllers: list[str] = field(default_factory=list)
    """run directories or agent files; each meets every encoder"""
    anchors: str | None = None
    """a file from collect_anchors.py that holds both agents' visuals, or both agents' unpaired play"""
    methods: list[str] = field(default_factory=lambda: ["default"])
    """naive, relative, svd, ridge, kernel, tuned, unpaired, or default: relative for such heads, else the best map"""
    num_anchors: list[int] = field(default_factory=list)
    """how many anchors a map may use, from the start of the file; by default all"""
    svd_scaling: Literal["none", "center", "standard"] = "none"
    """what svd does to the latents first; the paper does nothing"""
    kernel_features: int = 2048
    """random features that kernel adds to the latent"""
    seed: int = 0
    """seeds those features, untrained encoders, and the play that unpaired records for itself"""
    script: list[str] = field(default_factory=list)
    """copied trainers whose agents have layers of their own; their code is run"""


@dataclass
class Playing:
    """How to score the stitched agents."""

    episodes: int = 10
    """episodes for each stitched agent; 0 only reports action agreement and CKA"""
    first_episode_seed: int = 1
    """episodes take consecutive seeds; report those below 100,000 and tune on those above"""
    actions: Literal["greedy", "sampled"] | None = None
    """by default greedy for CarRacing and sampled for Atari"""
    play_visuals: list[str] = field(default_factory=list)
    """visuals to play under; by default the encoder's own"""
    renderer: Literal["opencv", "gymnasium"] = "opencv"
    """CarRacing: `gymnasium` is the stock simulator and drawing, which is far slower"""
    sticky_actions: float | None = None
    """Atari: by default as the controller was trained"""
    max_steps: int | None = None
    """cut episodes after this many actions, and mark them as capped"""
    background: str | None = field(default=None, kw_only=True)
    """Atari: the colour that a visual replaces, in six hex digits; by default as the agents were trained"""


@dataclass
class Running:
    """Where to run, and what to write."""

    out: str = "scores.csv"
    """gains a row for each episode; rows that it already has are not played again"""
    video: str | None = None
    """a .gif or .webm of the first episode, with a row for each pair and a column for each method"""
    save_agent: str | None = None
    """a directory or .pt file for the stitched agent, when there is just one"""
    device: str = "auto"
    """cpu, cuda, cuda:N, or auto for the GPU if there is one"""
    torch_threads: int = 1
    """torch's CPU threads"""
    track: bool = False
    """log to Weights & Biases; always on under a sweep"""
    wandb_project_name: str = "zero-shot-stitching"
    """the W&B project"""
    wandb_entity: str | None = None
    """the W&B team or user"""


@dataclass
class Args(Running, Playing, Stitching):
    """Every flag. Add a new one to one of the groups above."""


RANGES: dict[str, tuple[float, float]] = {
    "kernel_features": (1, 16_384), "seed": (0, 2**32), "episodes": (0, 100_000), "first_episode_seed": (0, 199_999),
    "max_steps": (1, 10**9), "torch_threads": (1, 1024),
}  # fmt: skip


# ---- The network ----


class Encoder(nn.Module):
    """Observations (batch, frames, size, size, 3) to latents (batch, frames if per_frame else 1, width)."""

    centre: Tensor

    def __init__(
        self, layers: nn.Sequential, per_frame: bool, centre: list[float], scale: float, motion: int = 1
    ) -> None:
        super().__init__()
        self.layers, self.per_frame, self.scale, self.motion = layers, per_frame, scale, motion
        self.register_buffer("centre", torch.tensor(centre))

    def forward(self, observations: Tensor) -> Tensor:
        if self.per_frame or observations.shape[1] == 1:
            pixels = observations.flatten(0, 1)
        else:  # frames become channels; plane by plane is three times as fast as `cat`
            frames = observations.unbind(1)
            if self.motion != 1:
                *older, newest = observations.short().unbind(1)
                frames = (*(newest.add(frame - newest, alpha=self.motion) for frame in older), newest)
            pixels = torch.stack([plane for frame in frames for plane in frame.unbind(-1)], dim=-1)
        rows = pixels.flatten(2).float()
        rows = rows.sub_(self.centre.repeat(rows.shape[2] // 3)).div_(self.scale)
        latents = self.layers(rows.view(pixels.shape).permute(0, 3, 1, 2))  # channels-last, which convolutions prefer
        return latents.unflatten(0, (len(observations), -1))


class RelativeHead(nn.Module):
    """A latent's cosine similarity to each anchor's, after both are standardised by the anchors."""

    anchors: Tensor

    def __init__(self, num_anchors: int, width: int, decorrelate: bool = False) -> None:
        super().__init__()
        self.decorrelate = decorrelate
        self.register_buffer("anchors", torch.zeros(num_anchors, width))

    def forward(self, latents: Tensor, anchors: Tensor | None = None) -> Tensor:
        anchors = self.anchors if anchors is None else anchors
        mean = anchors.mean(0)
        variance = (anchors - mean).square().mean(0)
        scale = (variance + 1e-6 * variance.mean() + 1e-12).rsqrt()  # a dead unit must not swamp the rest
        latents, anchors = F.normalize((latents - mean) * scale, dim=-1), F.normalize((anchors - mean) * scale, dim=-1)
        similarities = latents @ anchors.T
        if not self.decorrelate:
            return similarities
        # Anchors that look alike share one vote, so that what many have in common does not drown a small ball.
        overlap = anchors @ anchors.T + torch.eye(len(anchors), device=anchors.device)
        return torch.linalg.solve_ex(overlap, similarities.flatten(0, -2), left=False)[0].view_as(similarities)


class Controller(nn.Module):
    """What the head gives, to action logits and a value."""

    def __init__(self, layers: nn.Sequential, actor: nn.Module, critic: nn.Module) -> None:
        super().__init__()
        self.layers, self.actor, self.critic = layers, actor, critic

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        hidden = self.layers(features.flatten(1))
        return self.actor(hidden), self.critic(hidden).squeeze(-1)


class Agent(nn.Module):
    """The bridge is empty, except in a stitched agent."""

    def __init__(self, encoder: Encoder, bridge: nn.Sequential, head: nn.Module, controller: Controller) -> None:
        super().__init__()
        self.encoder, self.bridge, self.head, self.controller = encoder, bridge, head, controller

    def encode(self, observations: Tensor) -> Tensor:
        latents = self.encoder(observations)
        return self.bridge(latents.flatten(0, 1)).unflatten(0, latents.shape[:2])

    def decide(self, latents: Tensor) -> tuple[Tensor, Tensor]:
        return self.controller(self.head(latents))

    def forward(self, observations: Tensor) -> tuple[Tensor, Tensor]:
        return self.decide(self.encode(observations))

    @torch.no_grad()
    def policy(self, observations: np.ndarray) -> np.ndarray:
        return self(torch.as_tensor(observations, device=self.encoder.centre.device))[0].cpu().numpy()


@dataclass(eq=False)
class Trained:
    """An agent, with the file that it came from."""

    name: str
    digest: str
    setup: envs.Setup
    agent: Agent
    file: dict[str, Any]


# ---- The methods: each makes the layers that take an encoder's latent `x` to the controller's `y` ----


@dataclass
class Pairs:
    """Both agents' latents for the same moments, (anchors, width). The held-out ones come from other episodes."""

    x: Tensor
    y: Tensor
    held_x: Tensor
    held_y: Tensor
    logits: Callable[[Tensor], Tensor] = torch.clone  # what the controller makes of a y


def affine(weight: Tensor, bias: Tensor) -> nn.Linear:
    """The layer that computes x @ weight + bias."""
    layer = nn.Linear(weight.shape[0], weight.shape[1], device="meta")
    layer.load_state_dict({"weight": weight.T.float().contiguous(), "bias": bias.float()}, assign=True)
    return layer


def spread(latents: Tensor) -> Tensor:
    deviation = (latents - latents.mean(0)).square_().mean(0).sqrt()  # twice as fast as `std` down a column
    return deviation.clamp(min=1e-3 * deviation.mean() + 1e-12)  # a dead unit must not swamp the rest


def svd(pairs: Pairs, args: Args) -> list[nn.Module]:
    """The paper's map: the rotation that takes x closest to y. Unequal widths act as if padded with zeros."""
    x, y = pairs.x.double(), pairs.y.double()
    x_mean, y_mean = (z.mean(0) * (args.svd_scaling != "none") for z in (x, y))
    x_scale, y_scale = (spread(z) ** int(args.svd_scaling == "standard") for z in (x, y))
    u, _, vh = torch.linalg.svd(((x - x_mean) / x_scale).T @ ((y - y_mean) / y_scale), full_matrices=False)
    weight = u @ vh * y_scale / x_scale[:, None]
    return [affine(weight, y_mean - x_mean @ weight)]


def lower_gram(x: Tensor) -> Tensor:
    """The lower triangle of x.T @ x, which is half the work and all that Cholesky reads."""
    gram = x.new_zeros(x.shape[1], x.shape[1])
    for start in range(0, len(gram), 512):
        gram[start:, start : start + 512] = x[:, start:].T @ x[:, start : start + 512]
    return gram


def ridge(pairs: Pairs, args: Args) -> list[nn.Module]:
    """An affine map by least squares, with the L2 penalty that does best on the held-out pairs."""
    mean, scale, y_mean = pairs.x.mean(0), spread(pairs.x), pairs.y.mean(0)
    x, y, held_x = (pairs.x - mean).div_(scale), pairs.y - y_mean, (pairs.held_x - mean).div_(scale)
    dual = len(x) < x.shape[1]  # solve whichever of the two equivalent systems is smaller
    gram, target = (lower_gram(x.T), y) if dual else (lower_gram(x), x.T @ y)
    diagonal = gram.diagonal().clone()

    def solve(penalty: float) -> Tensor:
        gram.diagonal().copy_(diagonal + penalty * len(x))
        solution = torch.cholesky_solve(target, torch.linalg.cholesky_ex(gram)[0])
        return x.T @ solution if dual else solution

    def error(weight: Tensor) -> float:
        return float(F.mse_loss(held_x @ weight + y_mean, pairs.held_y).nan_to_num(math.inf))

    weight = min(map(solve, PENALTIES), key=error) / scale[:, None]
    return [affine(weight, y_mean - mean @ weight)]


def kernel(pairs: Pairs, args: Args) -> list[nn.Module]:
    """Ridge on the latent and on random ReLU features of it."""
    width, count = pairs.x.shape[1], args.kernel_features
    noise = torch.randn(width + 1, count, generator=torch.Generator().manual_seed(args.seed)).to(pairs.x.device)
    random = noise[:-1] / (spread(pairs.x)[:, None] * math.sqrt(width))
    weight = torch.cat([torch.eye(width, device=noise.device), random], dim=1)
    features = nn.Sequential(
        affine(weight, F.pad(0.5 * noise[-1] - pairs.x.mean(0) @ random, (width, 0))),
        nn.PReLU(width + count, init=0.0, device=noise.device),
    )
    features[1].get_parameter("weight").data[:width] = 1  # the latent itself passes unchanged
    return [*features, *ridge(replace(pairs, x=features(pairs.x), held_x=features(pairs.held_x)), args)]


def tuned(pairs: Pairs, args: Args) -> list[nn.Module]:
    """Kernel, with its last layer nudged towards giving the controller the action probabilities that y gives it."""
    *features, last = kernel(pairs, args)
    x, wanted = nn.Sequential(*features)(pairs.x), pairs.logits(pairs.y).softmax(1)
    start, mean, scale = last(x), x.mean(0), spread(x)
    x, nudge = (x - mean).div_(scale), x.new_zeros(x.shape[1], start.shape[1], requires_grad=True)
    optimizer, generator = torch.optim.Adam([nudge], fused=True), torch.Generator().manual_seed(args.seed)
    batches = [batch for _ in range(8) for batch in torch.randperm(len(x), generator=generator).split(256)]
    for step, batch in enumerate(batches):
        optimizer.param_groups[0]["lr"] = 3e-5 * (1 - step / len(batches))  # any faster, and it overfits
        with torch.enable_grad():
            loss = F.cross_entropy(pairs.logits(start[batch] + x[batch] @ nudge), wanted[batch])
            [nudge.grad] = torch.autograd.grad(loss, nudge)
        optimizer.step()
    change = nudge.detach() / scale[:, None]
    return [*features, affine(last.get_parameter("weight").T + change, last.get_parameter("bias") - mean @ change)]


def unpaired(pairs: Pairs, args: Args) -> list[nn.Module]:
    """Ridge on guessed pairs. Wrong guesses shrink it towards the mean, so its spread is restored."""
    [layer], mean = ridge(pairs, args), pairs.y.mean(0)
    gain = (pairs.y - mean).norm() / ((layer(pairs.x) - mean).norm() + 1e-12)
    return [affine(layer.get_parameter("weight").T * gain, (layer.get_parameter("bias") - mean) * gain + mean)]


MAPS: dict[str, Callable[[Pairs, Args], list[nn.Module]]] = {
    "svd": svd,
    "ridge": ridge,
    "kernel": kernel,
    "tuned": tuned,
    "unpaired": unpaired,
}


def cka(x: Tensor, y: Tensor) -> float:
    """Linear centred kernel alignment: 1 if y is x rotated, scaled and shifted, and near 0 if they are unrelated."""
    x, y = x - x.mean(0), y - y.mean(0)
    return float((x.T @ y).square().sum() / ((x.T @ x).norm() * (y.T @ y).norm() + 1e-12))


# ---- Pairs: from the same moments, or guessed from two agents' separate play ----


def encode(trained: Trained, frames: np.ndarray) -> Tensor:
    device = trained.agent.encoder.centre.device
    return torch.cat([trained.agent.encode(chunk.to(device)) for chunk in torch.from_numpy(frames).split(128)])


def held_out(episodes: np.ndarray) -> Tensor:
    """Every fifth episode, counted from the second to appear, so that even a short prefix has both kinds."""
    return torch.from_numpy(np.isin(episodes, list(dict.fromkeys(episodes.tolist()))[1::5]))


class Anchors:
    """An anchor file, encoded on demand."""

    def __init__(self, path: Path) -> None:
        self.path, self.meta = path, anchor_header(path)
        with reading(path, "anchor"), np.load(path, allow_pickle=False) as file:
            self.held_out = held_out(file["episode"])
            self.checksums = [file.zip.getinfo(f"frames_{i}.npy").CRC for i in range(len(self.meta["visuals"]))]
        self.count = len(self.held_out)
        self.encoded: dict[Trained, tuple[Tensor, Tensor]] = {}

    def digest(self, *agents: Trained) -> list[Any]:
        """Stays the same when another visual is added to the file."""
        return [self.meta["id"], *(self.checksums[self.meta["visuals"].index(one.setup.visual)] for one in agents)]

    def latents(self, trained: Trained) -> tuple[Tensor, Tensor]:
        """Every anchor's newest latent, and the held-out anchors' latents for their whole observation."""
        if trained not in self.encoded:
            latents = encode(trained, read_anchors(self.path, trained.setup)[1])
            self.encoded[trained] = latents[:, -1].clone(), latents[self.held_out]
        return self.encoded[trained]

    def pairs(self, encoder: Trained, controller: Trained, count: int) -> Pairs:
        x, y, held = self.latents(encoder)[0][:count], self.latents(controller)[0][:count], self.held_out[:count]
        frames = latent_shape(controller)[0]  # a controller that takes several latents is shown a still scene

        def logits(latents: Tensor) -> Tensor:
            return controller.agent.decide(latents[:, None].expand(-1, frames, -1))[0]

        return Pairs(x[~held], y[~held], x[held], y[held], logits)

    def agreement(self, encoder: Trained, controller: Trained, stitched: Agent) -> float:
        """The share of held-out anchors on which the stitched agent acts as the controller's own agent does."""
        x, y = self.latents(encoder)[1], self.latents(controller)[1]
        bridged = stitched.bridge[len(encoder.agent.bridge) :](x.flatten(0, 1)).unflatten(0, x.shape[:2])
        return float((stitched.decide(bridged)[0].argmax(1) == controller.agent.decide(y)[0].argmax(1)).float().mean())


def play_alone(trained: Trained, seeds: range, steps: int, random_actions: float, seed: int) -> dict[str, np.ndarray]:
    """An agent's play in its own environment: each step's button, and the reward and frames that followed."""
    env: Any = trained.setup.make()
    rng, frames = np.random.default_rng([seed, seeds.start]), np.empty((steps, *trained.setup.shape), np.uint8)
    actions, rewards, episodes, started, left = [], [], [], [], 0
    for step in tqdm(range(steps), desc=Path(trained.name).name, unit="step", delay=1):
        if not left:
            started.append(seeds[rng.integers(len(seeds))])
            observation, left = (
                env.reset(seed=started[-1])[0],
                min(math.ceil(steps / 5), 1600 // trained.setup.frame_skip),
            )
        logits = trained.agent.policy(observation[None])[0] * (rng.random() >= random_actions)
        actions.append(int(np.argmax(logits + rng.gumbel(size=len(logits)))))
        observation, reward, terminated, truncated, _ = env.step(actions[-1])
        frames[step], left = observation, 0 if terminated or truncated else left - 1
        rewards.append(reward)
        episodes.append(len(started) - 1)
    columns = {"buttons": trained.setup.buttons(actions), "rewards": rewards, "episode": episodes, "seeds": started}
    return {"frames": frames} | {name: np.array(column) for name, column in columns.items()}


@dataclass
class Play:
    """All that `unpaired` knows of an agent: a row for each step, in order."""

    latents: Tensor
    buttons: np.ndarray
    rewards: np.ndarray
    episode: np.ndarray

    def within_episode(self, offset: int, last: int = 0) -> np.ndarray:
        """Each step's index plus the offset, kept between its episode's first step and `last` past its final one."""
        first, stop = (np.searchsorted(self.episode, self.episode, side) for side in ("left", "right"))
        return np.clip(np.arange(len(first)) + offset, first, stop - 1 + last)

    def surroundings(self, buttons: int, pace: int) -> Tensor:
        """The mean buttons and rewards over the 1, 2, 4, 8 and 16 paces before each step's frame, and after it."""
        events = np.c_[np.eye(buttons)[self.buttons], self.rewards.clip(-20, 20)]
        totals = np.pad(events.cumsum(0), ((1, 0), (0, 0)))
        spans = [sign * pace * 2**power for sign in (-1, 1) for power in range(5)]
        means = [(totals[self.within_episode(1 + span, last=1)] - totals[1:]) / span for span in spans]
        return torch.tensor(np.stack(means, axis=1), dtype=torch.float32, device=self.latents.device)


def guess_pairs(ours: Play, theirs: Play, pace: int) -> Pairs:
    """Pair each of the controller's moments with the encoder's moment that foretells the same actions and rewards."""
    buttons = 1 + max(ours.buttons.max(), theirs.buttons.max())
    events = [play.surroundings(buttons, pace) for play in (ours, theirs)]
    scale = torch.cat(events).std(0) + 1e-3
    scale[:, -1] /= 2  # rewards tell the speed, and count double

    def foretold(play: Play, events: Tensor) -> Tensor:
        x, y = (play.latents - play.latents.mean(0)) / spread(play.latents), (events / scale).flatten(1)
        system = x.T @ x + 0.01 * len(x) * torch.eye(x.shape[1], device=x.device)
        guess = x @ torch.linalg.solve(system, x.T @ y) + y.mean(0)
        return torch.cat([guess[play.within_episode(offset * pace)] for offset in (-4, 0, 4)], dim=1)

    keys, queries = map(foretold, (ours, theirs), events)
    x = ours.latents[torch.cat([torch.cdist(chunk, keys).argmin(1) for chunk in queries.split(256)])]
    y, held = theirs.latents, held_out(theirs.episode)
    return Pairs(x[~held], y[~held], x[held], y[held])


class Recordings:
    """Each agent's separate play: from a file made with `--pairing none`, or else recorded on demand."""

    def __init__(self, path: Path | None, args: Args) -> None:
        self.path, self.meta, self.seed = path, anchor_header(path) if path else {}, args.seed
        self.count = self.meta.get("count", max(args.num_anchors, default=UNPAIRED_STEPS))
        self.plays: dict[tuple[Trained, int], list[Any]] = {}

    def play(self, trained: Trained, side: int, count: int) -> Play:
        if (trained, side) not in self.plays:
            names = ("frames", "buttons", "rewards", "episode")
            if self.path:
                with reading(self.path, "anchor"), np.load(self.path, allow_pickle=False) as file:
                    frames, *rest = (file[f"{name}_{self.meta['alone'].index(trained.digest)}"] for name in names)
            else:  # encoders play the even seeds, and controllers the odd ones
                recording = play_alone(trained, envs.ANCHOR_SEEDS[side::2], self.count, 0.1, self.seed)
                frames, *rest = (recording[name] for name in names)
            self.plays[trained, side] = [encode(trained, frames)[:, -1].clone(), *rest]
        return Play(*(column[:count] for column in self.plays[trained, side]))

    def pairs(self, encoder: Trained, controller: Trained, count: int) -> Pairs:
        ours, theirs = self.play(encoder, 0, count), self.play(controller, 1, count)
        if not theirs.episode.any():
            raise Refusal(f"{count:,} steps are one episode, so none can be held out: raise --num-anchors")
        return guess_pairs(ours, theirs, pace=max(4 // encoder.setup.frame_skip, 1))


@dataclass
class Sources:
    anchors: Anchors | None
    recordings: Recordings


def load_sources(args: Args) -> Sources:
    path = Path(args.anchors).expanduser() if args.anchors else None
    anchors = Anchors(path) if path and "alone" not in anchor_header(path) else None
    sources = Sources(anchors, Recordings(None if anchors else path, args))
    limit = (anchors or sources.recordings).count if path else MAX_UNPAIRED_STEPS
    for count in args.num_anchors or [limit]:
        if not 1 < count <= limit or (anchors and not anchors.held_out[:count].any()):
            raise Refusal(f"cannot take {count:,} of {limit:,} anchors and hold out an episode: "
                          "change --num-anchors, or collect more")  # fmt: skip
    return sources


# ---- Stitching ----


@dataclass
class Stitched:
    encoder: Trained
    controller: Trained
    method: str
    agent: Agent
    num_anchors: int | None
    agreement: float | None
    is_default: bool = False


def latent_shape(trained: Trained) -> torch.Size:
    return trained.agent.encode(trained.file["probe"]["observations"].to(trained.agent.encoder.centre.device)).shape[1:]


def default_methods(encoder: Trained, controller: Trained, sources: Sources) -> list[str]:
    """The methods from which a pair's default is chosen."""
    if encoder.digest == controller.digest:
        return ["end_to_end"]
    if encoder.file["anchors"] and controller.file["anchors"]:
        return ["relative"]
    if sources.recordings.path:
        return ["unpaired"]
    # `tuned` more than doubles the time of a fit, which a car that can mend a wrong action does not need.
    return [name for name in MAPS if name != "unpaired" and (name != "tuned" or controller.setup.is_atari)]


def join(encoder: Trained, controller: Trained, method: str, sources: Sources, count: int, args: Args) -> Stitched:
    layers: list[nn.Module] = []
    head, used, anchors = controller.agent.head, None, sources.anchors
    if method in MAPS:
        source = anchors if anchors and method != "unpaired" else sources.recordings
        used = count or source.count
        layers = MAPS[method](source.pairs(encoder, controller, used), args)
    elif method == "relative":
        same_kind = encoder.agent.head.decorrelate == head.decorrelate  # if not, the controller keeps its kind
        head, used = copy.deepcopy(encoder.agent.head if same_kind else head), encoder.file["anchors"]["count"]
        head.anchors = encoder.agent.head.anchors
    elif extra := latent_shape(controller)[1] - latent_shape(encoder)[1]:
        layers = [nn.ZeroPad1d((0, extra))]  # naive: pad or cut the latent to fit
    agent = Agent(
        encoder.agent.encoder, nn.Sequential(*encoder.agent.bridge, *layers), head, controller.agent.controller
    )
    paired = anchors and encoder.setup.visual in anchors.meta["visuals"]
    agreement = anchors.agreement(encoder, controller, agent) if anchors and paired else None
    return Stitched(encoder, controller, method, agent.eval(), used, agreement)


def stitch(encoder: Trained, controller: Trained, sources: Sources, count: int, args: Args) -> dict[str, Stitched]:
    """One pair joined by each method asked for. An agent that meets itself is left whole."""
    candidates = default_methods(encoder, controller, sources)
    asked = {method: "default" if candidates == ["end_to_end"] else method for method in args.methods}
    needed = set(asked.values())
    if needed & {"default", *candidates}:
        needed = needed - {"default"} | set(candidates)
    joined = {method: join(encoder, controller, method, sources, count, args) for method in sorted(needed)}
    if candidates[0] in joined:
        joined["default"] = max((joined[method] for method in candidates), key=lambda one: one.agreement or 0)
        joined["default"].is_default = True
    return {method: joined[source] for method, source in asked.items()}


def untrained(visual: str, controller: Trained, seed: int, background: str | None = None) -> Trained:
    """The controller's encoder architecture with fresh weights: the control for every claim about stitching."""
    setup = replace(controller.setup, visual=visual, background=background or controller.setup.background)
    encoder = copy.deepcopy(controller.agent.encoder).cpu()
    torch.manual_seed(seed)
    for layer in encoder.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            layer.weight.copy_(nn.init.orthogonal_(torch.empty(layer.weight.shape), math.sqrt(2)))
            if layer.bias is not None:
                layer.bias.zero_()
        else:
            getattr(layer, "reset_parameters", lambda: None)()
    if setup.is_atari and not encoder.per_frame:  # as ppo_atari.py does
        encoder.centre[:] = torch.tensor(np.median(setup.make().reset(seed=envs.TRAINING_SEEDS[0])[0], axis=(0, 1, 2)))
    agent = Agent(
        encoder.to(controller.agent.encoder.centre.device), nn.Sequential(), nn.Identity(), controller.agent.controller
    )
    file = controller.file | {"anchors": None, "encoder": controller.file["encoder"] | {"seed": seed}}
    return Trained(f"untrained:{setup.visual}", digest_of(controller.digest, setup.visual, seed), setup, agent, file)


def check_pair(encoder: Trained, controller: Trained, sources: Sources, args: Args) -> None:
    """Refuse a pair that cannot work, with the command that would mend it."""
    pair, ours, theirs = f"{encoder.name} and {controller.name}", encoder.setup, controller.setup
    trainer = f"ppo_atari.py --env-id {theirs.env_id}" if theirs.is_atari else "ppo_carracing.py"
    visual = ours.visual if ours.env_id == theirs.env_id else theirs.visual
    network = controller.file["encoder"]["settings"].get("network", "small")
    retrain = f"python {trainer} --visual {shlex.quote(visual)} --network {network} {theirs.flags}"
    if ours.env_id != theirs.env_id:
        raise Refusal(f"{pair} play different games, {ours.env_id} and {theirs.env_id}. "
                      f"Name agents of one game. Train an encoder, if you have none: {retrain}")  # fmt: skip
    if ours.preprocessing != theirs.preprocessing:
        raise Refusal(
            f"{pair} preprocess differently ({ours.flags} against {theirs.flags}). Train an encoder: {retrain}"
        )
    if latent_shape(encoder)[0] != latent_shape(controller)[0]:
        raise Refusal(f"of {pair}, one encodes frames apart and one together. Train an encoder: {retrain}")
    if (candidates := default_methods(encoder, controller, sources)) == ["end_to_end"]:
        return
    methods = {*args.methods, *(candidates if "default" in args.methods else ())}
    if "relative" in methods and not controller.file["anchors"]:
        raise Refusal(f"{controller.name} has an absolute head, so `relative` cannot drive it: use --methods kernel")
    sets = [[(one.file["anchors"] or {}).get(key) for key in ("id", "count")] for one in (encoder, controller)]
    if "relative" in methods and sets[0] != sets[1]:
        path, count = controller.file["controller"]["settings"]["anchors"], controller.file["anchors"]["count"]
        raise Refusal(f"{pair} are not relative heads on one anchor set. Use --methods kernel, or train an encoder: "
                      f"{retrain} --head relative --anchors {shlex.quote(path)} --num-anchors {count}")  # fmt: skip
    visuals = shlex.join(dict.fromkeys([ours.visual, theirs.visual]))
    recordings = sources.recordings
    if "unpaired" in methods and encoder.name.startswith("untrained:"):
        raise Refusal(f"{encoder.name} has no agent to play alone, as unpaired needs: use --methods kernel")
    if "unpaired" in methods and recordings.path and {encoder.digest, controller.digest} - {*recordings.meta["alone"]}:
        collect = f"collect_anchors.py --drivers {shlex.join([encoder.name, controller.name])} --pairing none"
        raise Refusal(f"{recordings.path} lacks the play of {pair}. Run: python {collect} --out anchors/unpaired.npz")
    if sources.anchors:
        check_anchors(sources.anchors.path, sources.anchors.meta, theirs, [ours.visual, theirs.visual], controller.name)
    elif methods & set(MAPS) - {"unpaired"}:
        collect = f"collect_anchors.py --drivers {shlex.quote(controller.name)} --visuals {visuals}"
        name = "_".join(Path(visual).stem for visual in (ours.visual, theirs.visual))
        out = shlex.quote(f"anchors/{name}_{controller.digest[:6]}.npz")
        raise Refusal(f"a map between {pair} needs paired --anchors. If you have none, make them. "
                      f"Run: python {collect} --out {out}")  # fmt: skip


def save_agent(path: Path, stitched: Stitched, setup: envs.Setup) -> None:
    agent, encoder, controller = copy.deepcopy(stitched.agent).cpu(), stitched.encoder, stitched.controller
    probe = encoder.file["probe"]["observations"]
    content = {
        "settings": controller.file["settings"] | {"visual": setup.visual},
        "setup": asdict(setup),
        "encoder": encoder.file["encoder"],
        "bridge": describe(agent.bridge),
        "anchors": controller.file["anchors"],
        "controller": controller.file["controller"],
        "weights": dict(agent.state_dict()),
        "probe": {"observations": probe, "logits": agent(probe)[0]},
        "stitched": {"encoder": encoder.name, "controller": controller.name, "method": stitched.method},
    }
    save_torch(path, "agent", content)


# ---- Scores ----

COLUMNS = (
    "env_id", "encoder", "controller", "encoder_visual", "encoder_seed", "controller_visual", "controller_task",
    "controller_seed", "play_visual", "head", "method", "default", "num_anchors", "actions", "renderer",
    "sticky_actions", "action_agreement", "cka", "episode_seed", "score", "length", "capped", "ending", "key",
)  # fmt: skip


class Scores:
    """The output file. It is locked for each row, so several processes can share it."""

    def __init__(self, path: Path) -> None:
        self.path, self.offset = path, 0
        self.columns: list[str] = []
        self.rows: dict[str, dict[str, Any]] = {}
        path.parent.mkdir(parents=True, exist_ok=True)
        self.add(None)

    def add(self, row: dict[str, Any] | None) -> None:
        """Read what has been written since the last call, then write the row unless it is among that."""
        with self.path.open("a+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            if not os.fstat(file.fileno()).st_size:
                append_row(self.path, COLUMNS)
            elif os.fstat(file.fileno()).st_size > MAX_BYTES >> 4:
                raise Refusal(f"{self.path} is over {MAX_BYTES >> 34} GiB, the limit: choose another --out")
            file.seek(self.offset)
            self.take(text := file.read().decode("utf-8-sig", errors="replace"))
            if text and not text.endswith("\n"):
                append_row(self.path, [])
            if row and row["key"] not in self.rows:
                append_row(self.path, [row.get(name) for name in self.columns])
                self.rows[row["key"]] = row
            self.offset = file.seek(0, os.SEEK_END)

    def take(self, text: str) -> None:
        try:
            reader = csv.DictReader(io.StringIO(text, newline=None), self.columns or None)
            self.columns = list(reader.fieldnames or ())
            if missing := [name for name in COLUMNS if name not in self.columns]:
                raise ValueError(f"its first line lacks a column {missing[0]!r} between commas")
            for row in reader:
                if row["key"]:
                    score = float(row["score"]) if row["episode_seed"] else None
                    self.rows[row["key"]] = row | {"score": score}
        except (ValueError, csv.Error) as error:
            fix = "save it with commas and its own header, or choose another --out"
            raise Refusal(f"{self.path} is not a scores file as written ({error}): {fix}") from None


def score(stitched: Stitched, setup: envs.Setup, sources: Sources, scores: Scores, args: Args, bar: Any) -> list[Any]:
    """A row for each episode: from the file if the very same weights and settings played it before."""
    encoder, controller, paired = stitched.encoder, stitched.controller, stitched.agreement is not None
    cell = {
        "env_id": setup.env_id,
        "encoder": encoder.name,
        "controller": controller.name,
        "encoder_visual": encoder.setup.visual,
        "encoder_seed": encoder.file["encoder"]["seed"],
        "controller_visual": controller.setup.visual,
        "controller_task": setup.task,
        "controller_seed": controller.file["controller"]["seed"],
        "play_visual": setup.visual,
        "head": "relative" if controller.file["anchors"] else "absolute",
        "method": stitched.method,
        "default": int(stitched.is_default),
        "num_anchors": stitched.num_anchors,
        "actions": "sampled" if is_sampled(setup, args) else "greedy",
        "renderer": None if setup.is_atari else setup.renderer,
        "sticky_actions": setup.sticky_actions if setup.is_atari else None,
        "action_agreement": None,
        "cka": None,
    }
    nameless = cell | {"encoder": encoder.digest, "controller": controller.digest}
    source: list[Any] = [nameless, asdict(setup), args.max_steps, *setup.checksums]
    if stitched.method in MAPS:
        source += [args.svd_scaling, args.kernel_features, args.seed]
    if stitched.method == "unpaired":
        source += [sources.recordings.meta.get("id"), sources.recordings.count]
    if paired and (anchors := sources.anchors):
        source += anchors.digest(encoder, controller)
        similarity = cka(anchors.latents(encoder)[1][:, -1], anchors.latents(controller)[1][:, -1])
        cell |= {"action_agreement": round(stitched.agreement or 0, 4), "cka": round(similarity, 4)}

    seeds = range(args.first_episode_seed, args.first_episode_seed + args.episodes)
    keys = {seed: digest_of(source, seed) for seed in seeds or [None]}
    if not seeds:
        scores.add(cell | {"score": None, "key": keys[None]})
    missing = [seed for seed in seeds if keys[seed] not in scores.rows]
    bar.update(len(seeds) - len(missing))
    for episode in envs.play(setup, stitched.agent.policy, missing, is_sampled(setup, args), args.max_steps):
        result = {"episode_seed": episode.seed, "score": round(episode.score, 3), "length": len(episode.actions)}
        ending = digest_of(episode.actions[-300:], episode.rewards[-300:])[:9]  # no-ops shift only a game's start
        scores.add(cell | result | {"capped": int(episode.capped), "ending": ending, "key": keys[episode.seed]})
        bar.update()
    return [scores.rows[key] | cell for key in keys.values()]


def is_sampled(setup: envs.Setup, args: Args) -> bool:
    return args.actions == "sampled" if args.actions else setup.is_atari


def print_table(title: str, cells: dict[tuple[str, str], list[Any]], method: str) -> None:
    def summary(rows: list[Any]) -> str:
        first, values = rows[0], [row["score"] for row in rows]
        notes = [first["method"]] * (first["method"] != method)
        if first["cka"] is not None and first["method"] != "end_to_end":
            notes += [f"{first['action_agreement']:.0%} agree"]
        if values[0] is None:
            return ", ".join(notes + ([f"CKA {first['cka']:.2f}"] if first["cka"] is not None else [])) or "-"
        if first["renderer"] is None:  # Atari. A race differs by its track, and its time limit is part of the task.
            if (distinct := len({row["ending"] for row in rows})) < len(rows):
                notes += [f"only {distinct} of {len(rows)} episodes differ"]
            if capped := sum(int(row["capped"]) for row in rows):
                notes += [f"{capped} capped"]
        return f"{np.mean(values):.1f} +- {np.std(values):.1f}" + f" ({', '.join(notes)})" * bool(notes)

    encoders, controllers = (list(dict.fromkeys(names)) for names in zip(*cells, strict=True))
    lines = [["encoder \\ controller", *controllers]]
    lines += [[encoder, *(summary(cells[encoder, controller]) for controller in controllers)] for encoder in encoders]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    print(f"\n{title}", *("   ".join(map(str.ljust, line, widths)).rstrip() for line in lines), sep="\n")


# ---- Files ----


def write_atomically(path: Path, content: bytes | memoryview) -> None:
    """Whatever happens, the path holds either its old content or all of the new."""
    partial_path = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial_path.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial_path.replace(path)
    except OSError as error:
        raise Refusal(f"cannot write {path} ({error.strerror}): free some space or choose another path") from None
    finally:
        with contextlib.suppress(OSError):
            partial_path.unlink()


def append_row(path: Path, values: Iterable[Any]) -> None:
    """Add a whole line to a CSV file, or nothing."""
    csv.writer(line := io.StringIO(), lineterminator="\n").writerow(values)
    with path.open("ab", buffering=0) as file:
        size, content, written = file.tell(), line.getvalue().encode(), 0
        with contextlib.suppress(OSError):
            written = file.write(content)
        if written < len(content):
            file.truncate(size)
            raise Refusal(f"cannot write {path} (the disk is full): free some space and run the command again")


def save_torch(path: Path, kind: str, content: dict[str, Any]) -> None:
    buffer = io.BytesIO()
    torch.save({**content, "kind": kind, "format_version": FORMAT_VERSION}, buffer)
    write_atomically(path, buffer.getbuffer())


@contextlib.contextmanager
def reading(path: Path, kind: str) -> Iterator[None]:
    """Check an archive's size before it is opened, and turn any failure to read it into one line."""
    if not path.is_file():
        raise Refusal(f"there is no {kind} file at {path}: check the path, or finish the command that writes it")
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_BYTES:
                raise Refusal(f"{path} unpacks to over {MAX_BYTES >> 30} GiB, the limit: use a smaller {kind} file")
            names = {Path(name).name for name in archive.namelist()}
            found = "anchor" if "meta.npy" in names else "agent" if "data.pkl" in names else kind
            if found != kind != "checkpoint":
                raise Refusal(f"{path} looks like an {found} file, where an {kind} file belongs: check the flags")
        yield
    except Refusal:
        raise
    except Exception as error:
        cause = "damaged, from another program, or holds pickled code, which is never run"
        raise Refusal(f"{path} is not a readable {kind} file (it is {cause}): make it again") from error


def check_format(path: Path, kind: str, header: dict[str, Any]) -> None:
    if header["kind"] != kind:
        raise Refusal(f"{path} is of kind {header['kind']!r}, not {kind!r}: name the {kind} file instead")
    if header["format_version"] > FORMAT_VERSION:
        raise Refusal(f"{path} has format {header['format_version']}, newer than this release reads: upgrade")


def load_torch(path: Path, kind: str) -> dict[str, Any]:
    with reading(path, kind):
        content = torch.load(path, map_location="cpu", weights_only=True)
        check_format(path, kind, content)
        return content


def anchor_header(path: Path) -> dict[str, Any]:
    with reading(path, "anchor"), np.load(path, allow_pickle=False) as file:
        meta = json.loads(file["meta"].item())
        check_format(path, "anchor", meta)
        return meta | {"setup": asdict(envs.Setup(**meta["setup"])), "visuals": list(meta["visuals"])}


def check_anchors(path: Path, meta: dict[str, Any], setup: envs.Setup, visuals: list[str], driver: str = "") -> None:
    theirs, collect = envs.Setup(**meta["setup"]), "Run: python collect_anchors.py"
    game = f"--drivers {shlex.quote(driver)}" if driver else f"--env-id {setup.env_id} {setup.flags}"
    fix = f"{collect} {game} --visuals {shlex.join(visuals)} --out anchors/new.npz"
    if "alone" in meta:
        raise Refusal(f"{path} holds no pairs, so it serves only --methods unpaired. {fix}")
    if (theirs.env_id, theirs.preprocessing) != (setup.env_id, setup.preprocessing):
        raise Refusal(f"{path} holds {theirs.env_id} with {theirs.flags}, which does not fit. {fix}")
    if missing := sorted(set(visuals) - set(meta["visuals"])):
        raise Refusal(f"{path} has no {' or '.join(missing)} frames. "
                      f"{collect} --add --visuals {shlex.join([*missing, '--out', str(path)])}")  # fmt: skip


def read_anchors(path: Path, setup: envs.Setup) -> tuple[dict[str, Any], np.ndarray]:
    """An anchor file's header, and its frames under the setup's visual."""
    check_anchors(path, meta := anchor_header(path), setup, [setup.visual])
    with reading(path, "anchor"), np.load(path, allow_pickle=False) as file:
        frames = file[f"frames_{meta['visuals'].index(setup.visual)}"]
        if frames.dtype != np.uint8 or frames.shape != (meta["count"], *setup.shape):
            raise ValueError("the frames do not match the header")
    return meta, frames


def describe(layer: nn.Module) -> dict[str, Any]:
    """A layer as plain data: its class and, for one of torch's own, the arguments that make it again."""
    kind = type(layer)
    if kind is nn.Sequential:
        return {"type": "Sequential", "layers": {name: describe(part) for name, part in layer._modules.items() if part}}
    if getattr(nn, kind.__name__, None) is not kind:
        return {"type": f"script.{kind.__name__}"}
    names = inspect.signature(kind).parameters
    options = {name: getattr(layer, name) for name in names if hasattr(layer, name)}
    if "bias" in options:
        options["bias"] = options["bias"] is not None
    plain = json.dumps(options, default=lambda value: value.item() if isinstance(value, np.generic) else None)
    return {"type": kind.__name__, "options": json.loads(plain)}


def digest_of(*values: Any) -> str:
    """A short hash, which starts with a letter so that no spreadsheet takes it for a number."""
    return "h" + hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:16]


def build(layer: dict[str, Any]) -> Any:
    """The layer that `describe` described. Only torch's own layers can be named."""
    if layer["type"] == "Sequential":
        return nn.Sequential(OrderedDict((name, build(part)) for name, part in layer["layers"].items()))
    kind = getattr(nn, layer["type"])
    if (
        not (kind.__module__.startswith("torch.nn.modules.") and issubclass(kind, nn.Module))
        or "device" in layer["options"]
    ):
        raise TypeError(f"{layer['type']} is not a layer")
    return kind(**layer["options"])


def rebuild(file: dict[str, Any], encoder_script: ModuleType | None, controller_script: ModuleType | None) -> Agent:
    """An agent from its file's description, or with either half made by a script."""

    def scripted(script: ModuleType, part: str) -> Any:
        settings = {name: value for name, value in file[part]["settings"].items() if hasattr(script.Args, name)}
        with torch.device("cpu"):
            return script.make_agent(script.Args(**settings), file["probe"]["logits"].shape[1])

    with torch.device("meta"):  # nothing is allocated: the file's own tensors become the weights
        if encoder_script:
            encoder = scripted(encoder_script, "encoder").encoder
        else:
            inputs = {name: file["encoder"][name] for name in ("per_frame", "scale", "motion")}
            encoder = Encoder(build(file["encoder"]["layers"]), centre=[0.0] * 3, **inputs)
        if controller_script:
            whole = scripted(controller_script, "controller")
            head, controller = whole.head, whole.controller
        else:
            head = RelativeHead(1, 1) if file["anchors"] else nn.Identity()
            controller = Controller(*(build(file["controller"][name]) for name in ("layers", "actor", "critic")))
        if file["anchors"]:
            head.decorrelate = file["anchors"].get("decorrelate", False)
            head.anchors = file["weights"]["head.anchors"]  # after `relative`, these are as wide as another encoder
        agent = Agent(encoder, build(file["bridge"]), head, controller)
    agent.load_state_dict(file["weights"], assign=True)
    return agent.eval()


def load_agent(name: str, scripts: list[ModuleType], device: torch.device) -> Trained:
    path = Path(name).expanduser()
    path = path / "agent.pt" if path.is_dir() else path
    file = load_torch(path, "agent")
    with reading(path, "agent"), path.open("rb") as stream:
        setup, digest = envs.Setup(**file["setup"]), hashlib.file_digest(stream, "sha256").hexdigest()
        probe, expected = file["probe"]["observations"], file["probe"]["logits"]
        origins = sorted({f"{file[part]['script']}.py" for part in ("encoder", "controller")})
        if sum(tensor.nbytes for tensor in (probe, *file["weights"].values())) > MAX_BYTES:
            raise Refusal(f"{path} holds over {MAX_BYTES >> 30} GiB of tensors, the limit: use a smaller agent")
    name = str(path.parent if path.name == "agent.pt" else path)
    for halves in itertools.product([None, *scripts], repeat=2):
        with contextlib.suppress(Exception):  # the wrong way to rebuild it can fail in any manner
            agent = rebuild(file, *halves)
            if (agent(probe)[0] - expected).abs().max() <= 1e-3 * expected.abs().max():
                # A name such as =run stays text in a spreadsheet, and is still the path.
                return Trained(f"./{name}" if name[0] in "=+-@\t\r" else name, digest, setup, agent.to(device), file)
    raise Refusal(f"{path} does not act as it did when saved: it has layers of its own, or is damaged. "
                  f"Name the script that trained it, as in --script {' '.join(origins)}")  # fmt: skip


def load_script(name: str) -> ModuleType:
    path = Path(name).expanduser()
    spec = importlib.util.spec_from_file_location(f"script_{digest_of(name)}", path)
    if not (path.is_file() and spec and spec.loader):
        raise Refusal(f"--script {name} is not a Python file: name the copied trainer")
    script = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(script)
    except Exception as error:
        raise Refusal(f"--script {name} does not import ({error!r}): mend it") from None
    return script


@contextlib.contextmanager
def tracking(args: Args, name: str, run_id: str | None = None) -> Iterator[Any]:
    """A W&B run. Under a sweep, the sweep's agent has chosen its id."""
    import wandb

    where: dict[str, Any] = {"project": args.wandb_project_name, "entity": args.wandb_entity, "id": run_id}
    where = {} if os.environ.get("WANDB_SWEEP_ID") else where | {"resume": "allow" if run_id else None}
    try:
        run = wandb.init(name=name, config=asdict(args), **where)
    except wandb.Error as error:
        raise Refusal(f"W&B did not start ({error}): run `wandb login`, or set WANDB_MODE=offline") from None
    try:
        yield run
    finally:
        run.finish(exit_code=int(sys.exception() is not None))


# ---- The command line ----


def tidy(argv: list[str]) -> list[str]:
    """Respell for tyro what people type and `wandb agent` sends: --flag=False, 1e6 for a count, Paper, [a, b]."""
    kinds = {one.name: str(one.type) for one in fields(Args)}
    words: list[str] = []
    kind = ""
    for word in argv:
        if word.startswith("--"):
            flag, equals, word = word.partition("=")
            words.append(flag.replace("_", "-"))
            kind = kinds.get(flag[2:].replace("-", "_"), "")
            if not equals:
                continue
        if "bool" in kind and word.lower() in ("true", "false") and words[-1].startswith("--"):
            if "None" in kind:
                words.append(word.title())
            elif word.lower() == "false":
                words[-1] = f"--no-{words[-1][2:]}"
            continue
        is_list = "list" in kind and not os.path.exists(word)
        for item in [part.strip(" '\"") for part in word.strip("[]").split(",")] if is_list else [word]:
            with contextlib.suppress(ValueError):
                if "int" in kind and (number := float(item.replace(",", "_"))).is_integer():
                    item = str(int(number))
            if item or not is_list:
                words.append(item.lower() if "Literal" in kind and (item != "None" or "'none'" in kind) else item)
    return words


def parse_flags(argv: list[str], defaults: dict[str, Any]) -> Args:
    """Parse with a section of --help for each group of Args, and a mistake on one line."""
    groups = {group.__name__.lower(): group for group in reversed(Args.__bases__)}
    layout, base = make_dataclass("Flags", groups.items()), asdict(Args(**defaults))
    default = layout(*(group(**{one.name: base[one.name] for one in fields(group)}) for group in groups.values()))
    try:
        with contextlib.redirect_stderr(io.StringIO()) as complaint:
            parsed = tyro.cli(
                layout, args=tidy(argv), default=default, description=__doc__, config=(tyro.conf.OmitArgPrefixes,)
            )
    except SystemExit as exit:
        if not exit.code:
            raise
        text = re.sub(r"\x1b\[[0-9;]*m|[\u2500-\u257f]", " ", complaint.getvalue()).split("For full helptext")[0]
        text = re.sub(r"^(.+?) \1\b", r"\1", " ".join(text.split()))  # a heading may repeat the message's first words
        raise Refusal(f"{text} (see --help)") from None
    args = Args(**{name: value for group in asdict(parsed).values() for name, value in group.items()})
    for name, (low, high) in RANGES.items():
        if (value := getattr(args, name)) is not None and not low <= value <= high:
            raise Refusal(f"--{name.replace('_', '-')} is {value:,}: use {low:,} to {high:,}")
    return args


def pick_device(name: str) -> torch.device:
    name = name.lower() if name.lower() != "auto" else "cuda" if torch.cuda.is_available() else "cpu"
    if name != "cpu" and name not in [f"cuda{n}" for i in range(torch.cuda.device_count()) for n in ("", f":{i}")]:
        raise Refusal(f"there is no device {name!r} here ({torch.cuda.device_count()} GPUs): use --device cpu or auto")
    return torch.device(name)


def parse_args(argv: list[str]) -> Args:
    args = parse_flags(argv, {})
    args.methods = list(dict.fromkeys(method.lower() for method in args.methods)) or ["default"]
    args.track = args.track or bool(os.environ.get("WANDB_SWEEP_ID"))
    if not (args.encoders and args.controllers):
        raise Refusal("name at least one agent after each of --encoders and --controllers")
    if unknown := set(args.methods) - set(known := ["naive", "relative", *MAPS, "default"]):
        raise Refusal(f"unknown method {min(unknown)!r}: use {', '.join(known)}")
    if args.first_episode_seed + args.episodes > envs.ANCHOR_SEEDS.start:
        raise Refusal(
            f"seeds from {envs.ANCHOR_SEEDS.start:,} are for anchors and training: lower --first-episode-seed"
        )
    if args.video and Path(args.video).suffix.lower() not in envs.VIDEO_SUFFIXES:
        raise Refusal(f"--video {args.video} must end in {' or '.join(envs.VIDEO_SUFFIXES)}")
    count = math.prod(len(names) or 1 for names in (args.encoders, args.controllers, args.methods, args.num_anchors))
    if args.video and count * (len(args.play_visuals) or 1) > MAX_PANELS:
        raise Refusal(f"a video holds at most {MAX_PANELS} agents: name fewer, or leave out --video")
    if args.save_agent:
        path = Path(args.save_agent).expanduser()
        args.save_agent = str(path := path if path.suffix == ".pt" else path / "agent.pt")
        if count > 1:
            raise Refusal(f"--save-agent saves one agent, and these flags make {count}: name one pair and one method")
        if path.with_name("checkpoint.pt").exists() or (path.exists() and "stitched" not in load_torch(path, "agent")):
            raise Refusal(f"--save-agent would write over the training run at {path}: choose another path")
    return args


def load_pairs(args: Args) -> list[tuple[Trained, Trained]]:
    scripts, device = [load_script(name) for name in args.script], pick_device(args.device)
    names = [name for name in args.encoders if not name.lower().startswith("untrained:")] + args.controllers
    agents = {name: load_agent(name, scripts, device) for name in dict.fromkeys(names)}
    pairs = [
        (
            agents.get(name) or untrained(name.partition(":")[2], agents[other], args.seed, args.background),
            agents[other],
        )
        for name, other in itertools.product(args.encoders, args.controllers)
    ]
    return list({(encoder.name, controller.name): (encoder, controller) for encoder, controller in pairs}.values())


def play_setup(encoder: Trained, controller: Trained, visual: str | None, args: Args) -> envs.Setup:
    """The controller's game and task, under the encoder's visual unless another is given."""
    setup, sticky = controller.setup, args.sticky_actions
    return replace(
        setup,
        visual=visual or encoder.setup.visual,
        renderer=args.renderer,
        sticky_actions=setup.sticky_actions if sticky is None else sticky,
        background=args.background or encoder.setup.background or setup.background,
    )


@torch.no_grad()
def experiment(argv: list[str]) -> None:
    args = parse_args(argv)
    envs.keep_freed_memory()
    torch.set_num_threads(args.torch_threads)
    pairs, visuals = load_pairs(args), list(dict.fromkeys(args.play_visuals)) or [""]
    sources, counts = load_sources(args), list(dict.fromkeys(args.num_anchors)) or [0]  # 0 takes them all
    for pair in pairs:
        check_pair(*pair, sources, args)
    for setup in {repr(one): one for pair in pairs for one in (play_setup(*pair, v, args) for v in visuals)}.values():
        setup.make()  # a background that cannot be read is refused now
    scores = Scores(Path(args.out).expanduser())

    tables: dict[tuple[str, int, str], dict[tuple[str, str], list[Any]]] = {}
    panels = []
    total = len(pairs) * len(counts) * len(visuals) * len(args.methods) * args.episodes
    with (
        tracking(args, "stitch") if args.track else contextlib.nullcontext() as run,
        tqdm(total=total, unit="episode", delay=1, disable=not total) as bar,
    ):
        for (encoder, controller), count in itertools.product(pairs, counts):
            joined = stitch(encoder, controller, sources, count, args)
            for visual in visuals:
                setup = play_setup(encoder, controller, visual, args)
                for method, stitched in joined.items():
                    rows = score(stitched, setup, sources, scores, args, bar)
                    tables.setdefault((method, count, visual), {})[encoder.name, controller.name] = rows
                if args.video:
                    panels.append(
                        [panel(one, setup, args) for one in {one.method: one for one in joined.values()}.values()]
                    )
            if args.save_agent:
                save_agent(Path(args.save_agent), joined[args.methods[0]], play_setup(encoder, controller, None, args))
        bar.close()
        for (method, count, visual), cells in tables.items():
            title = method + f", {count:,} anchors" * (len(counts) > 1) + f", under {visual}" * bool(visual)
            print_table(
                title + f": mean +- deviation over {args.episodes} episodes" * bool(args.episodes), cells, method
            )
        if args.video:
            envs.write_video(Path(args.video).expanduser(), panels)
        if run:
            report(run, [row for cells in tables.values() for rows in cells.values() for row in rows], args)
    print("\nWrote", ", ".join(filter(None, [args.out, args.video, args.save_agent])))


def panel(stitched: Stitched, setup: envs.Setup, args: Args) -> tuple[str, envs.Setup, envs.Episode]:
    [episode] = envs.play(
        setup, stitched.agent.policy, [args.first_episode_seed], is_sampled(setup, args), args.max_steps
    )
    route = f"{Path(stitched.encoder.setup.visual).stem} to {Path(stitched.controller.setup.visual).stem}"
    return f"{stitched.method}: {route}", setup, episode


def report(run: Any, rows: list[Any], args: Args) -> None:
    """Send W&B the table of scores, and their mean for a sweep to maximise."""
    import wandb

    rows = list({row["key"]: row for row in rows}.values())
    numbers = ("episode_seed", "length", "capped")  # text, in rows that were read from the file
    table: list[Any] = [
        [int(row[name]) if name in numbers and args.episodes else row.get(name) for name in COLUMNS] for row in rows
    ]
    log: dict[str, Any] = {"scores": wandb.Table(columns=list(COLUMNS), data=table, allow_mixed_types=True)}
    for metric, name in (("eval/score", "score"), ("eval/action_agreement", "action_agreement")):
        if values := [row[name] for row in rows if row.get(name) not in (None, "")]:
            log[metric] = np.mean(values)
    if args.video:
        log["video"] = wandb.Video(str(Path(args.video).expanduser()), format=Path(args.video).suffix[1:].lower())  # type: ignore[arg-type]
    run.log(log)
    if args.save_agent:
        run.log_artifact(args.save_agent, name=f"agent-{run.id}", type="model")


def main(argv: list[str] | None = None) -> None:
    try:
        experiment(sys.argv[1:] if argv is None else argv)
    except (Refusal, OSError) as error:
        sys.exit(f"error: {' '.join(str(error).split())}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
