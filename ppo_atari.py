"""Train one Atari agent from pixels with PPO.

    python ppo_atari.py --env-id PongNoFrameskip-v4 --visual green --run-dir runs/pong_green
    python ppo_atari.py --head relative --anchors anchors/pong.npz
    python ppo_atari.py --preset paper --compile --track

Run the same command again to resume it.
"""

import contextlib
import copy
import csv
import fcntl
import hashlib
import inspect
import io
import json
import math
import os
import re
import shlex
import signal
import sys
import time
import uuid
import zipfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass, fields, make_dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal, Self

import gymnasium as gym
import numpy as np
import torch
import tyro
from torch import Tensor, nn
from torch.nn import functional as F
from torch.optim import Optimizer
from tqdm import tqdm

import envs
from envs import Refusal

FORMAT_VERSION = 1
MAX_BYTES = 16 * 2**30  # for any one file or buffer
CHECKPOINT_SECONDS = 15


@dataclass
class Experiment:
    """What to train."""

    preset: Literal["fast", "paper"] = "fast"
    """a named set of defaults (those shown are `fast`, but Boxing and Breakout change a few); any flag overrides it"""
    seed: int = 1
    """seeds the weights, the actions and the training episodes"""
    env_id: str = "PongNoFrameskip-v4"
    """any ALE game"""
    visual: str = "plain"
    """plain, green, red, blue, six hex digits, noise, or the path of images or video"""
    background: str | None = None
    """the colour that --visual replaces, in six hex digits; known already for Pong, Boxing and Breakout"""
    sticky_actions: float = 0.0
    """the chance, in each frame, that the last action is repeated instead"""
    noop_max: int = 30
    """a game starts with up to this many idle frames"""
    size: int = 40
    """the side of a frame, in pixels"""
    frame_skip: int = 4
    """game frames for each action"""
    frame_stack: int = 2
    """frames in an observation"""
    crop: bool = True
    """show only the playfield of Pong, Boxing and Breakout"""
    max_pool: bool = False
    """take the brighter of an action's last two frames, for games that flicker"""


@dataclass
class Network:
    """The agent."""

    network: Literal["small", "pooled", "nature"] = "small"
    """`small` stacks the frames; `pooled` also forgets where things are; `nature`, the paper's, sees each apart"""
    motion: int = 1
    """`small` and `pooled` magnify the change between frames this much, so that a faint ball stands out"""
    head: Literal["absolute", "relative"] = "absolute"
    """give the controller the latent itself, or its cosine similarity to each anchor's latent"""
    anchors: str | None = None
    """a file from collect_anchors.py, for a relative head"""
    num_anchors: int = 288
    """a relative head takes this many from the start of the file"""
    decorrelate: bool = True
    """a relative head discounts anchors that resemble each other; the paper's does not"""
    anchor_update: Literal["gradient", "average"] = "gradient"
    """encode the anchors with each minibatch and learn through them, or keep the paper's moving average"""
    anchor_momentum: float = 0.999
    """the share of that average that each minibatch keeps"""


@dataclass
class PPO:
    """The algorithm."""

    total_timesteps: int = 614_400
    """agent decisions to train for, rounded down to whole rollouts"""
    optimizer: Literal["muon", "adam"] = "muon"
    """`muon` orthogonalises the steps of the hidden layers, and needs fewer samples"""
    learning_rate: float = 1e-3
    """the optimiser's step size"""
    anneal_lr: bool = True
    """lower the learning rate linearly to zero"""
    num_envs: int = 16
    """environments played at once"""
    num_steps: int = 64
    """steps in each environment between updates"""
    num_minibatches: int = 4
    """gradient steps in an epoch"""
    update_epochs: int = 3
    """passes over each rollout"""
    gamma: float = 0.99
    """the discount for each step"""
    gae_lambda: float = 0.9
    """how far advantages look ahead before they trust the critic"""
    clip_coef: float = 0.2
    """how far an action's probability ratio may move from 1 and still be rewarded"""
    clip_vloss: bool = False
    """limit the critic's moves in the same way"""
    norm_adv: bool = True
    """standardise the advantages in each minibatch"""
    ent_coef: float = 0.01
    """the weight of the entropy bonus"""
    vf_coef: float = 0.5
    """the weight of the critic's loss"""
    max_grad_norm: float = 0.5
    """longer gradients are shortened to this"""


@dataclass
class Running:
    """Where and how to run. These may change when a run is resumed."""

    run_dir: str | None = None
    """where the files go; by default a folder in runs/ named after the settings"""
    device: str = "auto"
    """cpu, cuda, cuda:N, or auto for the GPU if there is one"""
    compile: bool = False
    """use torch.compile, which needs a C++ compiler, with CUDA graphs on a GPU"""
    num_workers: int | None = None
    """processes that step the environments, this one included; by default one for each core"""
    torch_threads: int = 1
    """torch's CPU threads; more speed up `nature`, and change the rounding"""
    eval_every: int = 204_800
    """steps between evaluations; 0 evaluates only at the end"""
    eval_episodes: int = 4
    """whole validation episodes in an evaluation"""
    capture_video: bool = False
    """film one episode of each evaluation, into videos/ in the run directory"""
    track: bool = False
    """log to Weights & Biases; always on under a sweep"""
    wandb_project_name: str = "zero-shot-stitching"
    """the W&B project"""
    wandb_entity: str | None = None
    """the W&B team or user"""


@dataclass
class Args(Running, PPO, Network, Experiment):
    """Every flag. Add a new one to one of the groups above."""


PRESETS: dict[str, dict[str, Any]] = {
    "fast": {},
    "paper": dict(
        size=84, frame_skip=4, frame_stack=4, crop=False,
        network="nature", num_anchors=3136, anchor_update="average", decorrelate=False,
        total_timesteps=10_000_000, optimizer="adam", learning_rate=2.5e-4, num_steps=128, num_minibatches=4,
        update_epochs=4, gamma=0.99, gae_lambda=0.95, clip_coef=0.1, clip_vloss=True, ent_coef=0.01,
        eval_every=1_000_000,
    ),
}  # fmt: skip

RANGES: dict[str, tuple[float, float]] = {
    "seed": (0, 2**32), "total_timesteps": (1, 10**11), "num_envs": (1, 1024), "num_steps": (1, 65_536),
    "num_minibatches": (1, 65_536), "update_epochs": (1, 1000), "num_anchors": (2, 100_000),
    "num_workers": (1, 1024), "torch_threads": (1, 1024), "eval_every": (0, 10**11), "eval_episodes": (1, 10_000),
    **dict.fromkeys(("gamma", "gae_lambda", "clip_coef", "anchor_momentum"), (0, 1)),
    **dict.fromkeys(("learning_rate", "ent_coef", "vf_coef", "max_grad_norm"), (0, math.inf)),
    "motion": (1, 64),
}  # fmt: skip


FAST_BY_GAME: dict[str, dict[str, Any]] = {
    # A punch lands in the same way all over the ring, and is rewarded at once.
    "BoxingNoFrameskip-v4": dict(total_timesteps=1_843_200, network="pooled", gamma=0.9, gae_lambda=0.8, vf_coef=2.0),
    # The ball is faint and its rewards come late. These settings make Pong stall.
    "BreakoutNoFrameskip-v4": dict(total_timesteps=3_891_200, motion=8, gae_lambda=0.8, vf_coef=6.0, ent_coef=0.02),
}


def preset_defaults(args: Args) -> dict[str, Any]:
    if args.preset != "fast":
        return PRESETS[args.preset]
    defaults = FAST_BY_GAME.get(make_setup(args).env_id, {})
    if args.head == "absolute":  # it uses neither, but stored runs are known by these values
        return defaults | dict(num_anchors=576, decorrelate=False)
    with contextlib.suppress(OSError, ValueError, KeyError):  # a run that began with the paper's head keeps it
        began = json.loads(Path(args.run_dir, "config.json").expanduser().read_bytes()) if args.run_dir else {}
        if began and not began.get("decorrelate"):
            return defaults | dict(num_anchors=began["num_anchors"], decorrelate=False)
    return defaults


# ---- The environment ----


def make_setup(args: Args) -> envs.Setup:
    settings = {field.name: getattr(args, field.name) for field in fields(envs.Setup) if hasattr(args, field.name)}
    if not (setup := envs.Setup(**settings)).is_atari:
        raise Refusal("CarRacing is not an Atari game: use ppo_carracing.py")
    return setup


def env_maker(args: Args) -> Callable[[], gym.Env[np.ndarray, Any]]:
    """How a worker makes an environment to learn in. Evaluation plays the bare `setup.make()`."""
    setup = make_setup(args)

    def make_env() -> gym.Env[np.ndarray, Any]:
        env = gym.wrappers.RecordEpisodeStatistics(setup.make())  # innermost, so that it sees whole games
        return gym.wrappers.TransformReward(envs.EpisodicLife(env), lambda reward: np.sign(float(reward)))

    return make_env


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


def make_encoder(args: Args) -> Encoder:
    if args.network == "nature":
        layers = nn.Sequential(
            nn.Conv2d(3, 32, 8, stride=4), nn.ReLU(),
            nn.Conv2d(32, 64, 4, stride=2), nn.ReLU(),
            nn.Conv2d(64, 64, 3), nn.Flatten(),
        )  # fmt: skip
        return Encoder(layers, per_frame=True, centre=[0.0] * 3, scale=255.0)
    if args.network == "pooled":
        layers = nn.Sequential(
            nn.Conv2d(3 * args.frame_stack, 16, 4, stride=2), nn.ReLU(),
            nn.Conv2d(16, 32, 4, stride=2), nn.ReLU(),
            nn.Conv2d(32, 96, 3), nn.AdaptiveMaxPool2d(1), nn.Flatten(),
        )  # fmt: skip
    else:
        layers = nn.Sequential(
            nn.Conv2d(3 * args.frame_stack, 32, 4, stride=4), nn.ReLU(),
            nn.Conv2d(32, 32, 4, stride=2), nn.ReLU(),
            nn.Conv2d(32, 64, 2), nn.Flatten(),
        )  # fmt: skip
    # Subtracting one fixed colour, the median of a first frame, keeps a bright background from drowning the sprites.
    first_frame = make_setup(args).make().reset(seed=envs.TRAINING_SEEDS[0])[0]
    centre = np.median(first_frame, axis=(0, 1, 2)).tolist()
    return Encoder(layers, per_frame=False, centre=centre, scale=64.0 * args.motion ** (1 / 3), motion=args.motion)


def make_agent(args: Args, num_actions: int) -> Agent:
    encoder = make_encoder(args)
    try:
        _, frames, width = encoder(torch.zeros(1, args.frame_stack, args.size, args.size, 3, dtype=torch.uint8)).shape
    except RuntimeError as error:
        raise Refusal(f"the encoder fails on frames of {args.size} px ({error}): change --size or its layers") from None
    head = RelativeHead(args.num_anchors, width, args.decorrelate) if args.head == "relative" else nn.Identity()
    inputs = frames * (args.num_anchors if args.head == "relative" else width)
    hidden = 512 if args.network == "nature" else 256
    layers = nn.Sequential(nn.LayerNorm(inputs), nn.ReLU(), nn.Linear(inputs, hidden), nn.ReLU())
    controller = Controller(layers, actor=nn.Linear(hidden, num_actions), critic=nn.Linear(hidden, 1))
    agent = Agent(encoder, nn.Sequential(), head, controller)
    gains = {controller.actor: 0.01, controller.critic: 1.0}  # the first policy is almost uniform
    for layer in agent.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            nn.init.orthogonal_(layer.weight, gains.get(layer, math.sqrt(2)))
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)
    return agent.to(memory_format=torch.channels_last)  # type: ignore[call-overload]


@torch.no_grad()
def refresh_anchors(agent: Agent, anchors: Tensor | None, momentum: float = 0.0) -> None:
    """Move a relative head's anchor latents towards what the encoder makes of the anchors now."""
    if isinstance(agent.head, RelativeHead) and anchors is not None:
        chunks = anchors.split(4096 if anchors.is_cuda else 256)
        agent.head.anchors.lerp_(torch.cat([agent.encoder(chunk)[:, -1] for chunk in chunks]), 1 - momentum)


class Muon(Optimizer):
    """Momentum, with each matrix's step pushed towards the nearest orthogonal matrix (Jordan et al., 2024).

    torch's own takes no convolutions and works in bfloat16, which most CPUs emulate slowly.
    """

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for weight in self.param_groups[0]["params"]:
            if weight.grad is not None:
                average = self.state[weight].setdefault("average", torch.zeros_like(weight)).lerp_(weight.grad, 0.1)
                step = weight.grad.lerp(average, 0.9).flatten(1)
                step = step / (step.norm() + 1e-9)
                for _ in range(4):  # Newton-Schulz: each round draws the singular values towards 1
                    gram = step @ step.T
                    step = step.addmm(gram.addmm(gram, gram, beta=-4.775, alpha=2.0315), step, beta=3.4445)
                weight.sub_(step.view(weight.shape), alpha=0.4 * self.param_groups[0]["lr"] * max(step.shape) ** 0.5)


def make_optimizers(agent: Agent, args: Args) -> list[Optimizer]:
    hidden = [*agent.encoder.parameters(), *agent.controller.layers.parameters()] if args.optimizer == "muon" else []
    matrices = dict.fromkeys(weight for weight in hidden if weight.ndim > 1)
    adam = torch.optim.Adam([weight for weight in agent.parameters() if weight not in matrices], eps=1e-5, fused=True)
    return [adam, Muon(list(matrices), {"lr": args.learning_rate})] if matrices else [adam]


# ---- PPO ----


def act(agent: Agent, observations: Tensor, latents: Tensor | None) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Sample actions. Given the step before's latents, an encoder that sees frames apart encodes only the newest."""
    if latents is None or not agent.encoder.per_frame:
        latents = agent.encode(observations)
    else:
        newest = agent.encode(observations[:, -1:])
        was_reset = (observations == observations[:, -1:]).flatten(1).all(1)  # a reset fills the stack with one frame
        latents = torch.where(was_reset[:, None, None], newest, torch.cat([latents[:, 1:], newest], dim=1))
    logits, values = agent.decide(latents)
    logprobs = logits.log_softmax(-1)
    actions = (logprobs - (-torch.rand_like(logprobs).log()).log()).argmax(-1)  # Gumbel's trick needs no host sync
    return actions, logprobs.gather(1, actions[:, None])[:, 0], values, latents


@torch.no_grad()
def rollout(agent: Agent, games: envs.VectorEnv, obs: Tensor, fast_act: Callable[..., Any] = act) -> tuple[Any, ...]:
    """Fill `obs` (steps, envs, ...). Returns the actions, their log-probabilities, values, next values and outcomes."""
    decisions, outcomes, cut_short, latents = [], [], {}, None
    for step in range(len(obs)):
        obs[step].copy_(torch.from_numpy(games.observations))
        outputs = fast_act(agent, obs[step], latents) if step else act(agent, obs[step], None)
        *decision, latents = [output.clone() for output in outputs]  # a CUDA graph overwrites its outputs
        decisions.append(decision)
        outcomes.append(games.step(decision[0].cpu().numpy()))
        for env in np.flatnonzero(outcomes[-1]["truncated"]):
            cut_short[step, env] = games.last_observations[env].copy()

    # What follows a step is the next observation, or the last one of an episode that a time limit has cut short.
    actions, logprobs, values = (torch.stack(column) for column in zip(*decisions, strict=True))
    ends = torch.from_numpy(np.array([*games.observations, *cut_short.values()])).to(obs.device)
    end_values = agent(ends)[1].cpu().numpy()
    next_values = np.concatenate([values[1:].cpu().numpy(), end_values[None, : obs.shape[1]]])
    for place, value in zip(cut_short, end_values[obs.shape[1] :], strict=True):
        next_values[place] = value
    return actions, logprobs, values, next_values, np.stack(outcomes)


def gae(
    rewards: np.ndarray, values: np.ndarray, next_values: np.ndarray, terminated: np.ndarray, truncated: np.ndarray,
    gamma: float, gae_lambda: float,
) -> np.ndarray:  # fmt: skip
    """Generalised advantages, (steps, envs). A truncated episode keeps its next value; a terminated one has none."""
    advantages = rewards + gamma * next_values * ~terminated - values
    goes_on = ~(terminated | truncated)
    for step in reversed(range(len(rewards) - 1)):
        advantages[step] += gamma * gae_lambda * goes_on[step] * advantages[step + 1]
    return advantages


LOSSES = ("policy_loss", "value_loss", "entropy", "approx_kl", "clipfrac")


def ppo_loss(agent: Agent, args: Args, anchors: Tensor | None, *minibatch: Tensor) -> tuple[Tensor, Tensor]:
    """The loss on one minibatch, and the figures that LOSSES names."""
    mb_obs, mb_actions, mb_logprobs, mb_values, mb_advantages = minibatch
    if anchors is not None and args.anchor_update == "gradient":
        logits, values = agent.controller(agent.head(agent.encode(mb_obs), agent.encode(anchors)[:, -1]))
    else:
        logits, values = agent(mb_obs)
    logprobs = logits.log_softmax(-1)
    logratio = logprobs.gather(1, mb_actions[:, None])[:, 0] - mb_logprobs
    ratio, mb_returns = logratio.exp(), mb_values + mb_advantages

    if args.norm_adv:
        mb_advantages = (mb_advantages - mb_advantages.mean()) / (mb_advantages.std() + 1e-8)
    clipped_ratio = ratio.clamp(1 - args.clip_coef, 1 + args.clip_coef)
    policy_loss = -torch.minimum(ratio * mb_advantages, clipped_ratio * mb_advantages).mean()

    errors = (values - mb_returns).square()
    if args.clip_vloss:
        clipped_values = values.clamp(mb_values - args.clip_coef, mb_values + args.clip_coef)
        errors = torch.maximum(errors, (clipped_values - mb_returns).square())
    value_loss = errors.mean() / 2

    entropy = -(logprobs.exp() * logprobs).sum(-1).mean()
    approx_kl, clipfrac = (ratio - 1 - logratio).mean(), (ratio != clipped_ratio).float().mean()
    loss = policy_loss + args.vf_coef * value_loss - args.ent_coef * entropy
    return loss, torch.stack([policy_loss, value_loss, entropy, approx_kl, clipfrac]).detach()


def update(
    agent: Agent, optimizers: list[Optimizer], args: Args, batch: list[Tensor], anchors: Tensor | None,
    ppo_loss: Callable[..., Any] = ppo_loss,
) -> Tensor:  # fmt: skip
    """Learn from one rollout, without waiting for the device. Returns the means of LOSSES."""
    figures = []
    for _ in range(args.update_epochs):
        b_inds = torch.randperm(len(batch[0]), device=batch[0].device)
        for mb_inds in b_inds.chunk(args.num_minibatches):
            if args.anchor_update == "average":
                refresh_anchors(agent, anchors, args.anchor_momentum)
            loss, losses = ppo_loss(agent, args, anchors, *(column.index_select(0, mb_inds) for column in batch))
            figures.append(losses.clone())
            loss.backward()
            nn.utils.clip_grad_norm_(agent.parameters(), args.max_grad_norm)
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
    if args.anchor_update == "gradient":
        refresh_anchors(agent, anchors)  # for the next rollout
    return torch.stack(figures).mean(0)


def train(args: Args, run: "Run", agent: Agent, optimizers: list[Optimizer], anchors: Tensor | None) -> None:
    setup, device = make_setup(args), agent.encoder.centre.device
    batch_size = args.num_envs * args.num_steps
    num_iterations = args.total_timesteps // batch_size
    obs = torch.empty((args.num_steps, args.num_envs, *setup.shape), dtype=torch.uint8, device=device)
    prepare: Any = partial(torch.compile, mode="reduce-overhead", dynamic=False) if args.compile else lambda code: code
    fast_act, fast_loss = prepare(act), prepare(ppo_loss)

    seeds = envs.training_seeds(args.seed, len(run.rows), args.num_envs)
    with envs.VectorEnv(env_maker(args), seeds, setup.shape, args.num_workers) as games:
        for iteration in range(len(run.rows), num_iterations):
            learning_rate = args.learning_rate * (1 - iteration / num_iterations if args.anneal_lr else 1)
            for optimizer in optimizers:
                optimizer.param_groups[0]["lr"] = learning_rate

            actions, logprobs, values, next_values, outcomes = rollout(agent, games, obs, fast_act)
            predicted, ends = values.cpu().numpy(), (outcomes["terminated"], outcomes["truncated"])
            advantages = gae(outcomes["reward"], predicted, next_values, *ends, args.gamma, args.gae_lambda)
            columns = (obs, actions, logprobs, values, torch.from_numpy(advantages).to(device))
            losses = update(agent, optimizers, args, [column.flatten(0, 1) for column in columns], anchors, fast_loss)

            global_step = (iteration + 1) * batch_size
            if not all(tensor.isfinite().all() for tensor in (losses, *agent.parameters())):
                raise Refusal(f"the loss turned to NaN by step {global_step:,}; the last good checkpoint is kept. "
                              "Start a new run with a lower --learning-rate")  # fmt: skip
            episodes = outcomes[outcomes["length"] > 0]
            row = {
                "global_step": global_step,
                "frames": global_step * args.frame_skip,
                "charts/episodic_return": episodes["score"].mean() if len(episodes) else None,
                "charts/episodic_length": episodes["length"].mean() if len(episodes) else None,
                "charts/learning_rate": learning_rate,
                **{f"losses/{name}": value for name, value in zip(LOSSES, losses.tolist(), strict=True)},
                "losses/explained_variance": 1 - advantages.var() / ((advantages + predicted).var() + 1e-8),
                "eval/score": None,
            }
            is_last, video = iteration + 1 == num_iterations, None
            if is_last or (args.eval_every and global_step % args.eval_every < batch_size):
                if args.capture_video or (args.track and is_last):
                    video = run.path / "videos" / f"{global_step}.gif"
                row["eval/score"] = evaluate(settled(agent, anchors), setup, args.eval_episodes, video)
            run.log(row, video)


def settled(agent: Agent, anchors: Tensor | None) -> Agent:
    """A copy of the agent as it plays after training, with its anchors encoded by today's encoder."""
    agent = copy.deepcopy(agent).eval()
    refresh_anchors(agent, anchors)
    return agent


def evaluate(agent: Agent, setup: envs.Setup, count: int, video: Path | None) -> float:
    """The mean raw score of whole validation episodes: greedy for CarRacing, sampled for Atari."""
    played = envs.play(setup, agent.policy, envs.VALIDATION_SEEDS[:count], sampled=setup.is_atari)
    episodes = sorted(played, key=lambda episode: episode.seed)
    if video:
        envs.write_video(video, [[(f"step {video.stem}", setup, episodes[0])]])
    return float(np.mean([episode.score for episode in episodes]))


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


def agent_file(agent: Agent, args: Args, identity: dict[str, Any]) -> dict[str, Any]:
    """All that the other scripts need to rebuild an agent, and to check that they have."""
    setup, encoder, controller = make_setup(args), agent.encoder, agent.controller
    origin = {"script": identity["script"], "seed": args.seed, "settings": asdict(args)}
    inputs = {name: getattr(encoder, name) for name in ("per_frame", "scale", "motion")}
    probe = np.random.default_rng(0).integers(256, size=(2, *setup.shape), dtype=np.uint8)
    anchors = {"id": identity["anchors"], "count": args.num_anchors, "decorrelate": args.decorrelate}
    return {
        "settings": asdict(args),
        "setup": asdict(setup),
        "encoder": origin | inputs | {"layers": describe(encoder.layers)},
        "bridge": describe(agent.bridge),
        "anchors": anchors if args.head == "relative" else None,
        "controller": origin | {name: describe(part) for name, part in controller.named_children()},
        "weights": dict(agent.state_dict()),
        "probe": {"observations": torch.from_numpy(probe), "logits": torch.from_numpy(agent.policy(probe))},
    }


class Run:
    """A run directory, and the reports on a run. It is locked while open, and saved however it is left."""

    def __init__(self, args: Args, identity: dict[str, Any], agent: Agent, optimizers: list[Optimizer]) -> None:
        self.args, self.identity, self.agent, self.optimizers = args, identity, agent, optimizers
        self.path = Path(str(args.run_dir))
        self.rows: list[dict[str, Any]] = []
        self.id, self.wandb = uuid.uuid4().hex[:12], None
        self.score: float | None = None  # of a finished run
        self.stop_signal = 0

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as self.exits:
            self.path.mkdir(parents=True, exist_ok=True)
            self.exits.callback(os.close, lock := os.open(self.path, os.O_RDONLY))
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise Refusal(
                    f"another process is training in {self.path}: stop it, or use another --run-dir"
                ) from None
            self.resume()
            if self.args.track:
                self.wandb = self.exits.enter_context(tracking(self.args, self.path.name, self.id))
                self.wandb.define_metric("*", step_metric="global_step")
                for row in [] if self.wandb.resumed else self.rows:  # a new W&B run still gets the whole curve
                    self.wandb.log({name: value for name, value in row.items() if value is not None})
            if self.score is None:
                self.begin()
            self.exits = self.exits.pop_all()
        return self

    def __exit__(self, *error: Any) -> None:
        self.exits.__exit__(*error)

    def resume(self) -> None:
        kind = next((kind for kind in ("agent", "checkpoint") if (self.path / f"{kind}.pt").exists()), None)
        if kind is None:
            if (self.path / "metrics.csv").exists() or (self.path / "config.json").exists():
                raise Refusal(f"{self.path} holds a run's records but no checkpoint: use another --run-dir")
            return
        saved = load_torch(self.path / f"{kind}.pt", kind)
        theirs = saved.get("identity", {})
        if changed := [name for name in self.identity | theirs if theirs.get(name) != self.identity.get(name)]:
            fix = "give the settings in its config.json to resume it, or use another --run-dir"
            raise Refusal(f"{self.path} holds a run that differs in {', '.join(changed)}: {fix}")
        self.id = saved["run_id"]
        if kind == "agent":
            self.score = saved["score"]
            (self.path / "checkpoint.pt").unlink(missing_ok=True)
        else:
            self.rows = saved["rows"]
            self.agent.load_state_dict(saved["weights"])
            for optimizer, state in zip(self.optimizers, saved["optimizers"], strict=True):
                optimizer.load_state_dict(state)
            torch.manual_seed(envs.training_seeds(self.args.seed, len(self.rows), 1)[0])

    def begin(self) -> None:
        for leftover in self.path.rglob(".*.partial*"):
            leftover.unlink()
        last = self.rows[-1] if self.rows else {"global_step": 0, "seconds": 0.0}
        self.remember()
        self.save()
        write_atomically(self.path / "config.json", json.dumps(asdict(self.args), indent=2).encode() + b"\n")
        if self.rows:  # metrics.csv may have run ahead of the checkpoint
            print(f"Resuming {self.path} from step {last['global_step']:,}.", flush=True)
            csv.writer(text := io.StringIO(), lineterminator="\n").writerows(
                [last, *(row.values() for row in self.rows)]
            )
            write_atomically(self.path / "metrics.csv", text.getvalue().encode())
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR2):
            self.exits.callback(signal.signal, number, signal.signal(number, self.stop))
        self.exits.callback(lambda: self.save() if self.score is None else None)
        total = self.args.total_timesteps - self.args.total_timesteps % (self.args.num_envs * self.args.num_steps)
        where = f"on {self.agent.encoder.centre.device}"
        self.bar = self.exits.enter_context(tqdm(None, where, total, initial=last["global_step"], unit="step", delay=1))
        self.started = time.monotonic() - last["seconds"]

    def stop(self, number: int, _: object = None) -> None:
        """Leave at once. The last whole iteration is in memory, and is saved on the way out."""
        if not self.stop_signal:
            self.stop_signal = number
            os.write(2, f"\nStopping. Run the same command to resume {self.path}.\n".encode())
            sys.exit(128 + number)

    def remember(self) -> None:
        optimizers = [optimizer.state_dict() for optimizer in self.optimizers]
        state = copy.deepcopy({"weights": dict(self.agent.state_dict()), "optimizers": optimizers})
        self.checkpoint = state | {"identity": self.identity, "run_id": self.id, "rows": list(self.rows)}

    def save(self) -> None:
        save_torch(self.path / "checkpoint.pt", "checkpoint", self.checkpoint)
        self.saved_at = time.monotonic()

    def log(self, row: dict[str, Any], video: Path | None) -> None:
        """Record a finished iteration."""
        seconds = time.monotonic() - self.started
        row = row | {"charts/SPS": row["global_step"] / seconds, "seconds": seconds}
        row = {name: x if x is None or isinstance(x, int) else float(f"{x:.6g}") for name, x in row.items()}
        self.rows.append(row)
        self.remember()
        if self.stop_signal:  # Python drops an exit that is raised inside a finaliser
            sys.exit(128 + self.stop_signal)
        if time.monotonic() - self.saved_at > CHECKPOINT_SECONDS:
            self.save()
        if len(self.rows) == 1:
            write_atomically(self.path / "metrics.csv", f"{','.join(row)}\n".encode())
        append_row(self.path / "metrics.csv", row.values())

        known = {name: value for name, value in row.items() if value is not None}
        if self.wandb:
            self.wandb.log(known | ({"video": sys.modules["wandb"].Video(str(video), format="gif")} if video else {}))
        if "charts/episodic_return" in known:
            self.bar.set_postfix_str(f"return {known['charts/episodic_return']:.0f}", refresh=False)
        self.bar.update(row["global_step"] - self.bar.n)
        if "eval/score" in known:
            self.bar.write(f"step {row['global_step']:,}: validation score {known['eval/score']:.1f}")

    def finish(self, agent: Agent) -> None:
        score, path = self.rows[-1]["eval/score"], self.path / "agent.pt"
        content = agent_file(agent.cpu(), self.args, self.identity)
        save_torch(path, "agent", content | {"identity": self.identity, "run_id": self.id, "score": score})
        self.score = score
        (self.path / "checkpoint.pt").unlink()
        if self.wandb:
            self.wandb.log_artifact(str(path), name=f"agent-{self.id}", type="model")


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


def parse_args(argv: list[str]) -> Args:
    args = parse_flags(argv, preset_defaults(parse_flags(argv, {})))
    setup, batch_size = make_setup(args), args.num_envs * args.num_steps
    vars(args).update({name: value for name, value in asdict(setup).items() if hasattr(args, name)})
    args.track = args.track or bool(os.environ.get("WANDB_SWEEP_ID"))
    if batch_size % args.num_minibatches or batch_size < 2 * args.num_minibatches:
        raise Refusal(f"a batch of {batch_size} steps (--num-envs x --num-steps) does not divide into "
                      f"{args.num_minibatches} minibatches of 2 or more: change --num-minibatches")  # fmt: skip
    if args.total_timesteps < batch_size:
        raise Refusal(f"--total-timesteps is less than one batch: use at least {batch_size:,}")
    if batch_size * math.prod(setup.shape) > MAX_BYTES:
        raise Refusal(f"a rollout would take over {MAX_BYTES >> 30} GiB, the limit: lower --num-envs or --num-steps")
    if args.head == "relative" and not args.anchors:
        raise Refusal("a relative head needs --anchors: make them with collect_anchors.py")
    return args


def pick_device(name: str) -> torch.device:
    name = name.lower() if name.lower() != "auto" else "cuda" if torch.cuda.is_available() else "cpu"
    if name != "cpu" and name not in [f"cuda{n}" for i in range(torch.cuda.device_count()) for n in ("", f":{i}")]:
        raise Refusal(f"there is no device {name!r} here ({torch.cuda.device_count()} GPUs): use --device cpu or auto")
    return torch.device(name)


def experiment(argv: list[str]) -> None:
    args = parse_args(argv)
    setup, device = make_setup(args), pick_device(args.device)
    envs.keep_freed_memory()
    torch.set_num_threads(args.torch_threads)
    torch.manual_seed(args.seed)
    if device.type == "cuda":
        torch.backends.cudnn.benchmark = True
        torch.set_float32_matmul_precision("high")

    anchors, anchor_id = None, None
    if args.head == "relative":
        meta, frames = read_anchors(Path(str(args.anchors)).expanduser(), setup)
        if len(frames) < args.num_anchors:
            raise Refusal(f"{args.anchors} holds {len(frames):,} anchors: collect more, or lower --num-anchors")
        anchors, anchor_id = torch.tensor(frames[: args.num_anchors], device=device), meta["id"]
        del frames
    agent = make_agent(args, int(setup.make().action_space.n)).to(device)  # type: ignore[attr-defined]
    if anchors is not None and agent.encoder.per_frame:
        anchors = anchors[:, -1:].clone()
    refresh_anchors(agent, anchors)
    optimizers = make_optimizers(agent, args)

    identity = {name: value for name, value in asdict(args).items() if not hasattr(Running, name)}
    identity |= {"anchors": anchor_id, "script": Path(__file__).stem, "layers": repr(agent)}
    if not args.decorrelate:  # stored runs have this key only where it is on
        del identity["decorrelate"]
    digest = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:8]
    name = f"{identity['script']}_{Path(setup.visual).stem}_{args.head}_s{args.seed}_{digest}"
    args.run_dir = str(Path(args.run_dir or f"runs/{name}").expanduser())

    with Run(args, identity, agent, optimizers) as run:
        was_finished = run.score is not None
        if not was_finished:
            train(args, run, agent, optimizers, anchors)
            run.finish(settled(agent, anchors))
        elif run.wandb:
            run.wandb.log({"eval/score": run.score})
    state = "is already finished" if was_finished else "is finished"
    print(f"{run.path} {state}, with a validation score of {run.score:.1f}.")


def main(argv: list[str] | None = None) -> None:
    try:
        experiment(sys.argv[1:] if argv is None else argv)
    except (Refusal, OSError) as error:
        sys.exit(f"error: {' '.join(str(error).split())}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
