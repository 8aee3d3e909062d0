"""Train one CarRacing agent from pixels with PPO.

    python ppo_carracing.py --visual red --task slow --seed 2 --run-dir runs/red_slow
    python ppo_carracing.py --head relative --anchors anchors/carracing.npz
    python ppo_carracing.py --init-from runs/red --freeze encoder --task slow
    python ppo_carracing.py --preset paper --compile --track

To resume a run, give the same command again, or --resume with its folder.
"""

import contextlib
import copy
import hashlib
import inspect
import io
import json
import math
import os
import re
import signal
import sys
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass, fields
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args, get_origin, get_type_hints

os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # or torch's idle threads spin, and stall any run beside this

import gymnasium as gym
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
    preset: Literal["fast", "paper"] = "fast"
    """a named set of defaults (those shown are `fast`); any flag overrides it"""
    seed: int = 1
    """seeds the weights, the actions and the training episodes"""

    # The environment
    visual: str = "green"
    """green, red, blue, yellow, far, multicolor, six hex digits or COLOUR-far; +inverted and the like may follow"""
    task: str = "standard"
    """standard, slow, scrambled or no_idle"""
    renderer: Literal["opencv", "gymnasium"] = "opencv"
    """`gymnasium` is the stock simulator and drawing, which is far slower"""
    size: int = 48
    """the side of a frame, in pixels"""
    frame_skip: int = 4
    """game frames for each action"""
    frame_stack: int = 1
    """frames in an observation; one is enough, since the dashboard shows the motion"""
    patience: int = 100
    """frames with no new tile before a training episode is cut; 0 trains on the episodes as they are"""
    off_road_cost: float = 20.0
    """taken from the reward for learning, before scaling, each time that the last wheel leaves the road"""
    reward_scale: float = 0.05
    """multiplies rewards for learning; scores stay raw"""
    reward_floor: float = -1.0
    """the lowest reward for learning, after scaling"""
    reward_ceiling: float = 0.2
    """the highest; a discount overvalues speed, so a second tile in one step earns little and the car keeps the road"""

    # The agent
    network: Literal["small", "nature"] = "small"
    """`small` sees the frames together; `nature` is the paper's, and sees each apart"""
    head: Literal["absolute", "relative"] = "absolute"
    """give the controller the latent itself, or its cosine similarity to each anchor's latent"""
    anchors: str | None = None
    """a file from collect_anchors.py, for a relative head"""
    num_anchors: int = 288
    """a relative head takes this many from the start of the file"""
    decorrelate: bool = False
    """a relative head discounts anchors that resemble each other; the paper's does not"""
    anchor_update: Literal["gradient", "rollout", "average"] = "gradient"
    """learn through the anchors in each minibatch, only encode them for each rollout, or keep the paper's average"""
    anchor_momentum: float = 0.999
    """the share of that average that each minibatch keeps"""
    init_from: str | None = None
    """start from this agent, by default under its visual. It has this architecture, or is stitched or adapted"""
    freeze: Literal["encoder", "controller"] | None = None
    """leave that half as it starts"""

    # PPO
    total_timesteps: int = 131_072
    """agent decisions to train for, rounded down to whole rollouts"""
    optimizer: Literal["muon", "adam"] = "muon"
    """`muon` orthogonalises the steps of the hidden layers, and needs fewer samples"""
    learning_rate: float = 1.5e-3
    """the optimiser's step size"""
    anneal_lr: bool = True
    """lower the learning rate linearly to zero"""
    num_envs: int = 32
    """environments played at once"""
    num_steps: int = 32
    """steps in each environment between updates"""
    num_minibatches: int = 4
    """gradient steps in an epoch"""
    update_epochs: int = 2
    """passes over each rollout"""
    gamma: float = 0.98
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
    """longer gradients are shortened to this; 0 leaves them as they are"""

    # Where and how to run. These may change when a run is resumed.
    run_dir: str | None = None
    """where the files go; by default a folder in runs/ named after the settings and the code"""
    resume: str | None = None
    """finish the run in this folder, with the settings that it began with"""
    carry_on: bool = False
    """resume a run although the code has changed since it began"""
    device: str = "auto"
    """cpu, cuda, cuda:N, or auto for a CUDA GPU if there is one"""
    compile: bool = False
    """use torch.compile, which needs a C++ compiler, with CUDA graphs on a GPU"""
    num_workers: int | None = None
    """processes that step the environments, this one included; by default one for each core"""
    torch_threads: int | None = None
    """CPU threads for the update, which change its rounding; by default as many as the workers, up to 8"""
    eval_every: int = 32_768
    """steps between evaluations; 0 evaluates only at the end"""
    eval_episodes: int = 8
    """whole validation episodes in an evaluation"""
    capture_video: bool = False
    """film one episode of each evaluation, into videos/ in the run directory"""
    track: bool = False
    """log to Weights & Biases; always on under a sweep"""
    wandb_project_name: str | None = None
    """the W&B project; by default WANDB_PROJECT, or else zero-shot-stitching"""
    wandb_entity: str | None = None
    """the W&B team or user"""


PAPER: dict[str, Any] = dict(
    size=84, frame_skip=1, frame_stack=4,
    patience=0, off_road_cost=0.0, reward_scale=1.0, reward_floor=-100.0, reward_ceiling=100.0,
    network="nature", num_anchors=3136, anchor_update="average",
    total_timesteps=5_000_000, optimizer="adam", learning_rate=2.5e-4, num_envs=16, num_steps=128, update_epochs=4,
    gamma=0.99, gae_lambda=0.95, clip_coef=0.1, clip_vloss=True,
    eval_every=1_000_000,
)  # fmt: skip


def preset_defaults(args: Args) -> dict[str, Any]:
    return PAPER if args.preset == "paper" else {}


# ---- The environment ----


def make_setup(args: Args) -> envs.Setup:
    return envs.Setup(
        "CarRacing-v3",
        visual=args.visual,
        task=args.task,
        size=args.size,
        frame_skip=args.frame_skip,
        frame_stack=args.frame_stack,
        renderer=args.renderer,
    )


def env_maker(args: Args) -> Callable[[], gym.Env[np.ndarray, Any]]:
    """How a worker makes an environment to learn in. Evaluation plays the bare `setup.make()`."""
    setup = make_setup(args)
    patience = args.patience  # a worker that was sent `args` would have to import this script, and torch with it
    off_road_cost = args.off_road_cost
    scale, floor, ceiling = args.reward_scale, args.reward_floor, args.reward_ceiling

    def shape_reward(reward: Any) -> float:
        return min(max(float(reward) * scale, floor), ceiling)

    def make_env() -> gym.Env[np.ndarray, Any]:
        env = setup.make()
        if patience:
            env = envs.PracticeLaps(env, patience)
        env = gym.wrappers.RecordEpisodeStatistics(env)
        env = envs.OffRoadCost(env, off_road_cost)
        return gym.wrappers.TransformReward(env, shape_reward)

    return make_env


# ---- The network ----


class Encoder(nn.Module):
    """Observations (batch, frames, size, size, colours) to latents (batch, frames if per_frame else 1, width)."""

    centre: Tensor

    def __init__(self, layers: nn.Sequential, per_frame: bool, centre: list[float], scale: float) -> None:
        super().__init__()
        self.layers = layers
        self.per_frame = per_frame
        self.scale = scale
        self.register_buffer("centre", torch.tensor(centre))  # a value for each colour

    def forward(self, observations: Tensor) -> Tensor:
        latents_each = observations.shape[1] if self.per_frame else 1
        pixels = observations.flatten(0, 1) if self.per_frame else self.as_channels(observations)
        rows = pixels.flatten(2).float()  # subtracting along whole rows is quicker than along a few channels
        rows.sub_(self.centre.repeat(rows.shape[2] // len(self.centre))).div_(self.scale)
        images = rows.view(pixels.shape).permute(0, 3, 1, 2)  # channels-last in memory, which convolutions prefer
        return self.layers(images).unflatten(0, (-1, latents_each))

    def as_channels(self, observations: Tensor) -> Tensor:
        """(batch, size, size, frames x colours)"""
        if observations.shape[1] == 1:
            return observations[:, 0]
        planes = [plane for frame in observations.unbind(1) for plane in frame.unbind(-1)]
        return torch.stack(planes, dim=-1)  # three times as fast as `cat` on the frames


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


class Controller(nn.Module):
    """What the head gives, to action logits (batch, actions) and values (batch,)."""

    def __init__(self, layers: nn.Sequential, actor: nn.Module, critic: nn.Module) -> None:
        super().__init__()
        self.layers = layers
        self.actor = actor
        self.critic = critic

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        hidden = self.layers(features.flatten(1))
        return self.actor(hidden), self.critic(hidden).squeeze(-1)


class Agent(nn.Module):
    def __init__(self, encoder: Encoder, head: nn.Module, controller: Controller) -> None:
        super().__init__()
        self.encoder = encoder
        self.head = head
        self.controller = controller

    @property
    def device(self) -> torch.device:
        return self.encoder.centre.device

    def forward(self, observations: Tensor) -> tuple[Tensor, Tensor]:
        return self.controller(self.head(self.encoder(observations)))

    @torch.no_grad()
    def policy(self, observations: np.ndarray) -> np.ndarray:
        logits, _ = self(torch.as_tensor(observations, device=self.device))
        return logits.cpu().numpy()


def orthogonal(layer: Any, gain: float = 2**0.5) -> Any:
    nn.init.orthogonal_(layer.weight, gain)
    if layer.bias is not None:
        nn.init.zeros_(layer.bias)
    return layer


def make_encoder(args: Args) -> Encoder:
    if args.network == "nature":
        layers = nn.Sequential(
            orthogonal(nn.Conv2d(3, 32, 8, stride=4)), nn.ReLU(),
            orthogonal(nn.Conv2d(32, 64, 4, stride=2)), nn.ReLU(),
            orthogonal(nn.Conv2d(64, 64, 3)), nn.Flatten(),
        )  # fmt: skip
        return Encoder(layers, per_frame=True, centre=[0.0] * 3, scale=255.0)
    layers = nn.Sequential(
        orthogonal(nn.Conv2d(3 * args.frame_stack, 16, 4, stride=4)), nn.ReLU(),
        orthogonal(nn.Conv2d(16, 32, 4, stride=2)), nn.ReLU(),
        orthogonal(nn.Conv2d(32, 32, 3)), nn.Flatten(),
    )  # fmt: skip
    return Encoder(layers, per_frame=False, centre=[128.0] * 3, scale=64.0)


def make_agent(args: Args, num_actions: int) -> Agent:
    encoder = make_encoder(args).eval()
    frames, width = latent_shape(encoder, args)
    head: nn.Module = nn.Identity()
    if args.head == "relative":
        head = RelativeHead(args.num_anchors, width, args.decorrelate)
        width = args.num_anchors
    inputs = frames * width
    hidden = 512 if args.network == "nature" else 256
    layers = nn.Sequential(nn.LayerNorm(inputs), nn.ReLU(), orthogonal(nn.Linear(inputs, hidden)), nn.ReLU())
    actor = orthogonal(nn.Linear(hidden, num_actions), gain=0.01)  # so the first policy is almost uniform
    critic = orthogonal(nn.Linear(hidden, 1), gain=1.0)
    agent = Agent(encoder, head, Controller(layers, actor, critic))
    return agent.eval().to(memory_format=torch.channels_last)  # type: ignore[call-overload]


@torch.no_grad()
def latent_shape(encoder: Encoder, args: Args) -> torch.Size:
    observation = torch.zeros(1, args.frame_stack, args.size, args.size, 3, dtype=torch.uint8)
    try:
        return encoder(observation).shape[1:]
    except RuntimeError as error:
        raise Refusal(f"the encoder fails on frames of {args.size} px ({error}): change --size or its layers") from None


@torch.no_grad()
def refresh_anchors(agent: Agent, anchors: Tensor | None, momentum: float = 0.0) -> None:
    """Move a relative head's anchor latents towards what the encoder makes of the anchors now."""
    if isinstance(agent.head, RelativeHead) and anchors is not None:
        chunks = anchors.split(4096 if anchors.is_cuda else 256)
        latents = torch.cat([agent.encoder(chunk).flatten(1) for chunk in chunks])
        agent.head.anchors.lerp_(latents, 1 - momentum)
        agent.head.refresh()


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
            count = math.gcd(len(weight), len(weight) // 64 or 1)  # blocks of 64 rows are quicker than the whole
            step = weight.grad.lerp(average, 0.9).flatten(1).unflatten(0, (count, -1))
            step = step / (step.norm(dim=(1, 2), keepdim=True) + 1e-9)
            for _ in range(4):  # Newton-Schulz: each round draws the singular values towards 1
                gram = step @ step.mT
                polynomial = gram.baddbmm(gram, gram, beta=-4.775, alpha=2.0315)
                step = step.baddbmm(polynomial, step, beta=3.4445)
            longer_side = max(len(weight), step.shape[2])
            weight.sub_(step.view(weight.shape), alpha=0.4 * group["lr"] * longer_side**0.5)


def make_optimizers(agent: Agent, args: Args) -> list[Optimizer]:
    """Muon for the hidden layers' matrices, and Adam for every other weight."""
    if args.optimizer == "adam":
        return [torch.optim.Adam(agent.parameters(), eps=1e-5, fused=True)]
    hidden = [*agent.encoder.parameters(), *agent.controller.layers.parameters()]
    matrices = [weight for weight in hidden if weight.ndim > 1]
    others = [weight for weight in agent.parameters() if weight not in set(matrices)]
    return [torch.optim.Adam(others, eps=1e-5, fused=True), Muon(matrices, {"lr": args.learning_rate})]


# ---- PPO ----


class Rollout(NamedTuple):
    """Each field is (steps, envs, ...)."""

    obs: Tensor
    actions: Tensor
    logprobs: Tensor
    values: Tensor
    next_values: Tensor  # of the next observation, or of the last one where a time limit cut an episode short
    outcomes: np.ndarray  # records of reward, terminated, truncated, and a finished episode's score and length


class Batch(NamedTuple):
    """Each field has a row for each step of each env."""

    obs: Tensor
    actions: Tensor
    logprobs: Tensor
    values: Tensor
    advantages: Tensor
    returns: Tensor


def sample(logits: Tensor) -> Tensor:
    gumbel = -(-torch.rand_like(logits).log()).log()  # unlike `multinomial`, this never waits for the device
    return (logits.log_softmax(-1) + gumbel).argmax(-1)


def logprobs_and_entropy(logits: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
    all_logprobs = logits.log_softmax(-1)
    logprobs = all_logprobs.gather(1, actions[:, None])[:, 0]
    entropy = -(all_logprobs.exp() * all_logprobs).sum(-1).mean()
    return logprobs, entropy


def act(agent: Agent, obs: Tensor, latents: Tensor | None) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Actions, logits, values and latents. An encoder that sees frames apart reuses the last step's latents."""
    if latents is None or not agent.encoder.per_frame:
        latents = agent.encoder(obs)
    else:
        newest = agent.encoder(obs[:, -1:])
        shifted = torch.cat([latents[:, 1:], newest], dim=1)
        was_reset = (obs == obs[:, -1:]).flatten(1).all(1)  # a reset fills the stack with one frame
        latents = torch.where(was_reset[:, None, None], newest, shifted)
    logits, values = agent.controller(agent.head(latents))
    return sample(logits), logits, values, latents


@torch.no_grad()
def rollout(agent: Agent, games: envs.VectorEnv, obs: Tensor, fast_act: Callable[..., Any] = act) -> Rollout:
    """Play for as many steps as `obs` has room for."""
    num_steps, num_envs = obs.shape[:2]
    decisions, outcomes = [], []
    cut_short = {}  # (step, env): the episode's last observation
    latents = None
    for step in range(num_steps):
        obs[step].copy_(torch.from_numpy(games.observations))
        outputs = fast_act(agent, obs[step], latents) if step else act(agent, obs[step], None)
        action, logit, value, latents = (output.clone() for output in outputs)  # a CUDA graph overwrites its outputs
        decisions.append((action, logit, value))
        outcomes.append(games.step(action.cpu().numpy()))
        for env in np.flatnonzero(outcomes[-1]["truncated"]):
            cut_short[step, env] = games.last_observations[env].copy()
    actions, logits, values = (torch.stack(column) for column in zip(*decisions, strict=True))
    logprobs, _ = logprobs_and_entropy(logits.flatten(0, 1), actions.flatten(0, 1))

    last_observations = np.array([*games.observations, *cut_short.values()])
    _, last_values = agent(torch.from_numpy(last_observations).to(obs.device))
    next_values = torch.cat([values[1:], last_values[None, :num_envs]])
    for place, value in zip(cut_short, last_values[num_envs:], strict=True):
        next_values[place] = value
    return Rollout(obs, actions, logprobs.view_as(values), values, next_values, np.stack(outcomes))


def gae(played: Rollout, gamma: float, gae_lambda: float) -> Tensor:
    """Generalised advantages, (steps, envs). A truncated episode keeps its next value; a terminated one has none."""
    values = played.values.cpu().numpy()
    next_values = played.next_values.cpu().numpy()
    terminated = played.outcomes["terminated"]
    goes_on = ~(terminated | played.outcomes["truncated"])
    advantages = played.outcomes["reward"] + gamma * next_values * ~terminated - values
    for step in reversed(range(len(advantages) - 1)):
        advantages[step] += gamma * gae_lambda * goes_on[step] * advantages[step + 1]
    return torch.from_numpy(advantages).to(played.values.device)


def predict(agent: Agent, args: Args, obs: Tensor, anchors: Tensor | None) -> tuple[Tensor, Tensor]:
    """Logits and values to learn from. The gradient may also flow through a relative head's anchors."""
    if anchors is None or args.anchor_update != "gradient":
        return agent(obs)
    features = agent.head(agent.encoder(obs), agent.encoder(anchors).flatten(1))
    return agent.controller(features)


def ppo_loss(agent: Agent, args: Args, mb: Batch, anchors: Tensor | None) -> tuple[Tensor, dict[str, Tensor]]:
    """The loss on one minibatch, and the figures to log."""
    logits, values = predict(agent, args, mb.obs, anchors)
    logprobs, entropy = logprobs_and_entropy(logits, mb.actions)
    logratio = logprobs - mb.logprobs
    ratio = logratio.exp()

    advantages = mb.advantages
    if args.norm_adv:
        advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
    clipped_ratio = ratio.clamp(1 - args.clip_coef, 1 + args.clip_coef)
    policy_loss = -torch.minimum(ratio * advantages, clipped_ratio * advantages).mean()

    errors = (values - mb.returns).square()
    if args.clip_vloss:
        clipped_values = values.clamp(mb.values - args.clip_coef, mb.values + args.clip_coef)
        errors = torch.maximum(errors, (clipped_values - mb.returns).square())
    value_loss = errors.mean() / 2

    loss = policy_loss + args.vf_coef * value_loss - args.ent_coef * entropy
    figures = {
        "policy_loss": policy_loss,
        "value_loss": value_loss,
        "entropy": entropy,
        "approx_kl": (ratio - 1 - logratio).mean(),
        "clipfrac": (ratio != clipped_ratio).float().mean(),
    }
    return loss, {name: figure.detach() for name, figure in figures.items()}


def update(
    agent: Agent,
    optimizers: list[Optimizer],
    args: Args,
    batch: Batch,
    anchors: Tensor | None,
    fast_loss: Callable[..., Any] = ppo_loss,
) -> dict[str, Tensor]:
    """Learn from one rollout, without waiting for the device. Returns the mean of each figure."""
    figures = []
    with learning(agent, fast_loss) as loss_of:  # that very loss, unless a copy of this script adds dropout
        for _ in range(args.update_epochs):
            b_inds = torch.randperm(len(batch.obs), device=agent.device)
            for mb_inds in b_inds.chunk(args.num_minibatches):
                mb = Batch(*(column.index_select(0, mb_inds) for column in batch))
                if args.anchor_update == "average":
                    refresh_anchors(agent, anchors, args.anchor_momentum)

                loss, mb_figures = loss_of(agent, args, mb, anchors)
                figures.append(torch.stack(list(mb_figures.values())))
                loss.backward()
                if args.max_grad_norm:
                    nn.utils.clip_grad_norm_(agent.parameters(), args.max_grad_norm)
                for optimizer in optimizers:
                    optimizer.step()
                    optimizer.zero_grad()
    if args.anchor_update != "average":
        refresh_anchors(agent, anchors)  # for the next rollout
    return dict(zip(mb_figures, torch.stack(figures).mean(0), strict=True))


def train(args: Args, run: "Run", agent: Agent, optimizers: list[Optimizer], anchors: Tensor | None) -> None:
    setup = make_setup(args)
    batch_size = args.num_envs * args.num_steps
    num_iterations = args.total_timesteps // batch_size
    obs = torch.empty((args.num_steps, args.num_envs, *setup.shape), dtype=torch.uint8, device=agent.device)
    fast_act = torch.compile(act, mode="reduce-overhead", dynamic=False) if args.compile else act
    loss_mode = "default" if args.decorrelate else "reduce-overhead"  # a CUDA graph cannot hold a linear solve
    fast_loss = torch.compile(ppo_loss, mode=loss_mode, dynamic=False) if args.compile else ppo_loss

    seeds = envs.training_seeds(args.seed, run.iteration, args.num_envs)
    with envs.VectorEnv(env_maker(args), seeds, setup.shape, args.num_workers) as games:
        for iteration in range(run.iteration, num_iterations):
            learning_rate = args.learning_rate
            if args.anneal_lr:
                learning_rate *= 1 - iteration / num_iterations
            for optimizer in optimizers:
                optimizer.param_groups[0]["lr"] = learning_rate

            played = rollout(agent, games, obs, fast_act)
            advantages = gae(played, args.gamma, args.gae_lambda)
            returns = played.values + advantages
            columns = (played.obs, played.actions, played.logprobs, played.values, advantages, returns)
            batch = Batch(*(column.flatten(0, 1) for column in columns))
            torch.set_num_threads(update_threads(args))
            figures = update(agent, optimizers, args, batch, anchors, fast_loss)
            torch.set_num_threads(1)  # in play, the other cores are the workers'

            global_step = (iteration + 1) * batch_size
            episodes = played.outcomes[played.outcomes["length"] > 0]
            row = {
                "global_step": global_step,
                "frames": global_step * args.frame_skip,
                "charts/episodic_return": episodes["score"].mean() if len(episodes) else None,
                "charts/episodic_length": episodes["length"].mean() if len(episodes) else None,
                "charts/learning_rate": learning_rate,
                **{f"losses/{name}": figure for name, figure in figures.items()},
                "losses/explained_variance": 1 - advantages.var() / (returns.var() + 1e-8),
                "eval/score": None,
            }
            is_last = iteration + 1 == num_iterations
            is_due = args.eval_every and global_step % args.eval_every < batch_size
            video = None
            if is_last or is_due:
                if args.capture_video or (args.track and is_last):
                    video = run.path / "videos" / f"{global_step}.gif"
                row["eval/score"] = evaluate(agent, args, anchors, video)
            run.log(row, video)


def evaluate(agent: Agent, args: Args, anchors: Tensor | None, video: Path | None) -> float:
    """The mean raw score of whole validation episodes, as the agent would play them if it were saved now."""
    head_in_training = copy.deepcopy(agent.head.state_dict())
    refresh_anchors(agent, anchors)
    setup = make_setup(args)
    seeds = envs.VALIDATION_SEEDS[: args.eval_episodes]
    played = envs.play(setup, agent.policy, seeds, setup.suite.sampled, num_workers=args.num_workers)
    episodes = sorted(played, key=lambda episode: episode.seed)
    agent.head.load_state_dict(head_in_training)
    if video:
        envs.write_video(video, [[(f"step {video.stem}", setup, episodes[0])]])
    return float(np.mean([episode.score for episode in episodes]))


def experiment(args: Args) -> None:
    device = pick_device(args.device)
    envs.keep_freed_memory()
    torch.set_num_threads(1)
    torch.manual_seed(args.seed)
    if device.type == "cuda":
        torch.backends.cudnn.benchmark = True
        torch.set_float32_matmul_precision("high")

    setup = make_setup(args)
    sight = envs.look(setup)
    agent = make_agent(args, int(sight.actions.n))
    check_memory(args, setup, agent)
    start = load_start(agent, args, setup) if args.init_from else None
    if args.freeze:
        agent.get_submodule(args.freeze).requires_grad_(False)
    agent.to(device)
    anchors, anchor_set = load_anchors(agent, args, setup) if args.head == "relative" else (None, None)
    refresh_anchors(agent, anchors)
    optimizers = make_optimizers(agent, args)

    run = Run(args, identify(args, setup, start, anchors, anchor_set), sight, agent, optimizers)
    with run.opened():
        if not run.is_finished:
            train(args, run, agent, optimizers, anchors)
            run.finish(anchors)


# ==== Plumbing: files and the command line. An edit below this line starts no new run. ====

SCRIPT = Path(__file__)
SOURCE = SCRIPT.read_bytes()
FORMAT_VERSION = 1
CHECKPOINT_SECONDS = 15

FREE_FLAGS = (
    *("run_dir", "resume", "carry_on", "device", "compile", "num_workers", "torch_threads"),
    *("eval_every", "eval_episodes", "capture_video", "track", "wandb_project_name", "wandb_entity"),
)
RELATIVE_FLAGS = ("num_anchors", "decorrelate", "anchor_update", "anchor_momentum")


def update_threads(args: Args) -> int:
    return args.torch_threads or min(args.num_workers or 8, envs.usable_cores(), 8)


@contextlib.contextmanager
def learning(agent: Agent, fast_loss: Callable[..., Any]) -> Iterator[Callable[..., Any]]:
    """Turn on any dropout and batch norm, which are off in play and in frozen layers. Gives the loss to learn by."""
    agent.train()
    for layer in agent.modules():
        weights = list(layer.parameters())
        if weights and not any(weight.requires_grad for weight in weights):
            layer.eval()
    noisy = nn.modules.dropout._DropoutNd | nn.modules.batchnorm._BatchNorm
    has_noise = any(isinstance(layer, noisy) and layer.training for layer in agent.modules())
    yield partial(loss_under_the_same_noise, copy.deepcopy(agent)) if has_noise else fast_loss
    agent.eval()


def loss_under_the_same_noise(old_agent: Agent, agent: Agent, args: Args, mb: Batch, anchors: Tensor | None) -> Any:
    """Both policies meet the same masks, so that PPO clips only real change. Compiled code would draw its own."""
    with torch.no_grad(), torch.random.fork_rng(devices=[mb.obs.device] if mb.obs.is_cuda else []):
        logits, values = predict(old_agent, args, mb.obs, anchors)
    logprobs, _ = logprobs_and_entropy(logits, mb.actions)
    return ppo_loss(agent, args, mb._replace(logprobs=logprobs, values=values), anchors)


def identify(
    args: Args, setup: envs.Setup, start: str | None, anchors: Tensor | None, anchor_set: str | None
) -> dict[str, Any]:
    """All that makes a run what it is. A stored run is reused only if all of it is the same."""
    settings = {name: value for name, value in asdict(args).items() if name not in FREE_FLAGS}
    if args.head == "absolute":
        settings = {name: value for name, value in settings.items() if name not in RELATIVE_FLAGS}
    return json.loads(json.dumps(settings, default=str)) | {
        "visual": setup.content,
        "init_from": start,
        "anchors": anchor_set,
        "anchor_frames": None if anchors is None else hash_tensors([anchors]),
        "script": SCRIPT.stem,
        "code": envs.fingerprint(envs.script_code(SCRIPT, SOURCE), envs.env_code(setup)),
    }


class Run:
    """A run directory. It is locked while open, resumed if it can be, and saved between iterations."""

    def __init__(
        self, args: Args, identity: dict[str, Any], sight: envs.Sight, agent: Agent, optimizers: list[Optimizer]
    ) -> None:
        self.args = args
        self.identity = identity
        self.sight = sight
        self.agent = agent
        self.optimizers = optimizers
        self.setup = make_setup(args)
        visual = re.sub(r"[^\w=+-]+", "_", self.setup.label)[:40]
        name = f"{SCRIPT.stem}_{visual}_{args.head}_s{args.seed}_{envs.fingerprint(identity)[1:9]}"
        self.path = Path(args.run_dir or f"runs/{name}").expanduser()
        self.rows: list[dict[str, Any]] = []  # of metrics.csv
        self.score: float | None = None  # once it is finished
        self.wandb: Any = None
        self.wandb_id: str | None = None
        self.stop_signal = 0

    @property
    def iteration(self) -> int:
        return len(self.rows)

    @property
    def is_finished(self) -> bool:
        return self.score is not None

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        with contextlib.ExitStack() as exits:
            busy = f"another process is training in {self.path}: stop it, or use another --run-dir"
            exits.enter_context(files.lock(self.path / "run", busy))
            self.resume()
            state = "already finished" if self.is_finished else "finished"
            if self.args.track:
                self.wandb = exits.enter_context(start_wandb(self.args, self.path.name, self.wandb_id))
                self.catch_up_wandb()
            if not self.is_finished:
                self.begin(exits)
            yield
            if self.wandb:
                self.wandb.log_artifact(str(self.path / "agent.pt"), name=f"agent-{self.wandb_id}", type="model")
        print(f"{self.path} is {state}, with a validation score of {self.score:.4g}.")

    def resume(self) -> None:
        if (self.path / "agent.pt").exists():
            saved = load_torch(self.path / "agent.pt", "agent")
            self.check_identity(saved)
            self.score = saved["score"]
            (self.path / "checkpoint.pt").unlink(missing_ok=True)
        elif (self.path / "checkpoint.pt").exists():
            saved = load_torch(self.path / "checkpoint.pt", "checkpoint")
            self.check_identity(saved)
            self.restore(saved)
        elif (self.path / "metrics.csv").exists() or (self.path / "config.json").exists():
            raise Refusal(f"{self.path} holds a run's records but no checkpoint: use another --run-dir")
        else:
            return
        self.wandb_id = saved["run_id"]

    def check_identity(self, saved: dict[str, Any]) -> None:
        if "identity" not in saved:
            raise Refusal(f"{self.path} holds an agent that no trainer made: use another --run-dir")
        theirs = saved["identity"]
        changed = [name for name, value in self.identity.items() if theirs.get(name, value) != value]
        if changed == ["code"] and not self.args.carry_on:
            cause = f"{self.path} holds a run that other code made, in the script, the env or a file that they use"
            raise Refusal(f"{cause}: use another --run-dir for a new run, or add --carry-on to keep this one")
        if changed not in ([], ["code"]):
            fix = f"finish it with --resume {self.path} and no such flag, or use another --run-dir"
            raise Refusal(f"{self.path} holds a run that differs in {', '.join(changed)}: {fix}")

    def restore(self, saved: dict[str, Any]) -> None:
        try:
            self.agent.load_state_dict(saved["weights"])
            for optimizer, state in zip(self.optimizers, saved["optimizers"], strict=True):
                optimizer.load_state_dict(state)
        except (RuntimeError, ValueError) as error:
            raise Refusal(f"{self.path} holds a run with other layers ({error}): use another --run-dir") from None
        self.rows = saved["rows"]
        torch.manual_seed(envs.training_seeds(self.args.seed, self.iteration, 1)[0])

    def catch_up_wandb(self) -> None:
        self.wandb_id = self.wandb.id
        self.wandb.define_metric("*", step_metric="global_step")
        if self.is_finished:
            self.wandb.log({"eval/score": self.score})
        elif not self.wandb.resumed:  # a new W&B run still gets the whole curve
            for row in self.rows:
                self.wandb.log({name: value for name, value in row.items() if value is not None})

    def begin(self, exits: contextlib.ExitStack) -> None:
        last = self.rows[-1] if self.rows else {"global_step": 0, "seconds": 0.0}
        script = f"script_{self.identity['code'][1:9]}.py"
        for name in ("agent.pt", "checkpoint.pt", "config.json", "metrics.csv", "seen.png", script):
            files.remove_partials(self.path / name)
        self.save()
        files.write_file(self.path / script, SOURCE)
        files.write_file(self.path / "config.json", json.dumps(self.config(), indent=2).encode() + b"\n")
        if self.rows:
            self.write_metrics()  # which may have run ahead of the checkpoint
            print(f"Resuming {self.path} from step {last['global_step']:,} on {self.agent.device}.", flush=True)
        else:
            print(f"Training {self.path} on {self.agent.device}.", flush=True)
        sheet = envs.write_sheet(self.path / "seen.png", self.sight.rows)
        print(f"The agent sees {self.sight.source}. See {sheet}.", flush=True)

        if threading.current_thread() is threading.main_thread():  # no other may handle signals
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
                handler = signal.signal(number, self.stop)
                exits.callback(signal.signal, number, handler)
        batch_size = self.args.num_envs * self.args.num_steps
        total = self.args.total_timesteps // batch_size * batch_size
        self.bar = exits.enter_context(tqdm(total=total, initial=last["global_step"], unit="step", delay=1))
        self.started = time.monotonic() - last["seconds"]

    def config(self) -> dict[str, Any]:
        origin = {name: self.identity[name] for name in ("script", "code")}
        return recorded_flags(self.args) | {"visual": self.setup.stored(self.path)["visual"]} | origin

    def stop(self, number: int, _: object) -> None:
        """The first signal waits for the iteration's end, and a second does not."""
        if self.stop_signal:
            sys.exit(128 + number)
        self.stop_signal = number
        os.write(2, os.fsencode(f"\nStopping after this iteration. To go on, use --resume {self.path}\n"))

    def save(self) -> None:
        checkpoint = {
            "weights": dict(self.agent.state_dict()),
            "optimizers": [optimizer.state_dict() for optimizer in self.optimizers],
            "identity": self.identity,
            "run_id": self.wandb_id,
            "rows": self.rows,
        }
        save_torch(self.path / "checkpoint.pt", "checkpoint", checkpoint)
        self.saved_at = time.monotonic()

    def write_metrics(self) -> None:
        self.columns = list(dict.fromkeys(name for row in self.rows for name in row))
        lines = [files.csv_line(map(row.get, self.columns)) for row in self.rows]
        files.write_file(self.path / "metrics.csv", "".join([files.csv_line(self.columns), *lines]).encode())

    def log(self, row: dict[str, Any], video: Path | None) -> None:
        """Record a finished iteration."""
        if not all(weight.isfinite().all() for weight in self.agent.parameters()):
            kept = "the last good checkpoint is kept. Start a new run with a lower --learning-rate"
            raise Refusal(f"the loss turned to NaN by step {row['global_step']:,}; {kept}")
        seconds = time.monotonic() - self.started
        row = row | {"charts/SPS": row["global_step"] / seconds, "seconds": seconds}
        row = {name: rounded(value) for name, value in row.items()}
        self.rows.append(row)
        if self.iteration == 1 or row.keys() - self.columns:
            self.write_metrics()
        else:
            files.append_line(self.path / "metrics.csv", files.csv_line(map(row.get, self.columns)))
        self.show({name: value for name, value in row.items() if value is not None}, video)
        if self.stop_signal:
            self.save()
            sys.exit(128 + self.stop_signal)
        if time.monotonic() - self.saved_at > CHECKPOINT_SECONDS:
            self.save()

    def show(self, row: dict[str, Any], video: Path | None) -> None:
        if "charts/episodic_return" in row:
            self.bar.set_postfix_str(f"return {row['charts/episodic_return']:.4g}", refresh=False)
        self.bar.update(row["global_step"] - self.bar.n)
        if "eval/score" in row:
            self.bar.write(f"step {row['global_step']:,}: validation score {row['eval/score']:.4g}")
        if self.wandb and video:
            import wandb

            row["video"] = wandb.Video(str(video), format="gif")
        if self.wandb:
            self.wandb.log(row)

    def finish(self, anchors: Tensor | None) -> None:
        self.agent.cpu()  # where a reader checks the probe, which a GPU's coarser products would spoil
        refresh_anchors(self.agent, None if anchors is None else anchors.cpu())
        score = self.rows[-1]["eval/score"]
        content = agent_file(self.agent, self.args, self.config(), self.identity["anchors"])
        content["setup"] = self.setup.stored(self.path)
        content["continuous"] = envs.is_continuous(self.sight.actions)
        content |= {"identity": self.identity, "run_id": self.wandb_id, "score": score}
        save_torch(self.path / "agent.pt", "agent", content)
        self.score = score
        (self.path / "checkpoint.pt").unlink()


def rounded(value: Any) -> Any:
    return value if value is None or isinstance(value, int) else float(f"{float(value):.6g}")


def recorded_flags(args: Args) -> dict[str, Any]:
    """The flags as plain data, with no home directory in their paths."""
    flags = json.loads(json.dumps(asdict(args), default=str))
    return {name: files.portable(value) for name, value in flags.items()}


def agent_file(agent: Agent, args: Args, settings: dict[str, Any], anchor_set: str | None) -> dict[str, Any]:
    content = describe_agent(agent, make_setup(args))
    for half in ("encoder", "controller"):
        content[half] |= {"script": SCRIPT.stem, "seed": args.seed, "settings": settings}
    anchors = {"id": anchor_set, "count": args.num_anchors, "decorrelate": args.decorrelate}
    return content | {"settings": settings, "anchors": anchors if args.head == "relative" else None}


def save_torch(path: Path, kind: str, content: dict[str, Any]) -> None:
    buffer = io.BytesIO()
    torch.save({**content, "kind": kind, "format_version": FORMAT_VERSION}, buffer)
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
    if kind is not getattr(nn, kind.__name__, None):
        return {"type": f"script.{kind.__name__}"}

    def plain(value: Any) -> Any:
        if isinstance(value, nn.Module):
            return describe(value)
        return value.item() if isinstance(value, np.generic) else None

    return {"type": kind.__name__, "options": json.loads(json.dumps(constructor_arguments(layer), default=plain))}


def describe_agent(agent: Agent, setup: envs.Setup) -> dict[str, Any]:
    """All that another script needs to rebuild an agent, and to check that it has."""
    inputs = {"per_frame": agent.encoder.per_frame, "scale": agent.encoder.scale, "motion": 1}
    probe = np.random.default_rng(0).integers(256, size=(2, *setup.shape), dtype=np.uint8)
    return {
        "encoder": inputs | {"layers": describe(agent.encoder.layers)},
        "bridge": describe(nn.Sequential()),
        "controller": {name: describe(part) for name, part in agent.controller.named_children()},
        "weights": dict(agent.state_dict()),
        "probe": {"observations": torch.from_numpy(probe), "logits": torch.from_numpy(agent.policy(probe))},
    }


def hash_tensors(tensors: Iterable[Tensor]) -> str:
    content = hashlib.sha256()
    for tensor in tensors:
        content.update(tensor.cpu().contiguous().numpy().data)
    return envs.fingerprint(content.hexdigest())


def load_torch(path: Path, kind: str) -> dict[str, Any]:
    """An agent or a checkpoint."""
    with files.reading(path, kind):
        content = torch.load(path, map_location="cpu", weights_only=True)
        if "kind" not in content:
            raise files.foreign_model(path)
        if content["kind"] != kind:
            raise Refusal(f"{path} is of kind {content['kind']!r}, not {kind!r}: name the {kind} file instead")
        if content["format_version"] > FORMAT_VERSION:
            raise Refusal(f"{path} has format {content['format_version']}, newer than this release reads: upgrade")
        return upgrade(content)


def upgrade(content: dict[str, Any]) -> dict[str, Any]:
    """Fill in the settings that release 0.1.0 did not have, and drop the layers that it knew a run by."""
    identity = content.get("identity", {})
    if identity.pop("layers", None):
        identity.setdefault("decorrelate", False)
        identity.update(init_from=None, freeze=None, off_road_cost=0.0)
        identity["visual"] = envs.Setup(identity.get("env_id", "CarRacing"), identity["visual"]).content
    return content


def is_joined(file: dict[str, Any]) -> bool:
    """Whether it was stitched or adapted, or trained on from such an agent, whose map is then among its layers."""
    settings = file["encoder"]["settings"]
    has_map = any("layers" in part for part in file["encoder"]["layers"].get("layers", {}).values())
    is_marked = "stitched" in file or "stitched" in settings or "adapted" in settings
    return is_marked or bool(has_map and settings.get("init_from"))


def flags_of_start(args: Args) -> dict[str, Any]:
    """The visual of --init-from. No one trainer's flags made a joined agent, so it also brings its view and task."""
    path = files.agent_path(str(args.init_from))
    file = load_torch(path, "agent")
    theirs = envs.Setup.from_stored(file["setup"], path.parent)
    if theirs.suite is not make_setup(args).suite:
        raise Refusal(f"{args.init_from} plays {theirs.env_id}: start from it with {theirs.suite.trainer}")
    names = ["visual", "task", *theirs.preprocessing] if is_joined(file) else ["visual"]
    return {name: getattr(theirs, name) for name in names if hasattr(args, name)}


def build(layer: dict[str, Any]) -> Any:
    """The layer that a file describes, which it may take only from torch."""
    name = layer["type"]
    if name == "Sequential":
        return nn.Sequential(OrderedDict((key, build(part)) for key, part in layer["layers"].items()))
    kind: Any = getattr(nn, name, None)
    if not (isinstance(kind, type) and issubclass(kind, nn.Module) and "nn.modules." in kind.__module__):
        raise Refusal(f"a joined agent can be trained only if its layers are torch's own, and {name} is not")
    return kind(**{key: build(one) if isinstance(one, dict) else one for key, one in layer["options"].items()})


def take_layers(agent: Agent, file: dict[str, Any]) -> None:
    """Give the agent a stitched or adapted one's layers, with its map as the end of the encoder's."""
    layers = build(file["encoder"]["layers"])
    if file["bridge"]["layers"]:
        place = f"encoder.layers.{len(layers)}"
        file["weights"] = {re.sub(r"^bridge", place, name): one for name, one in file["weights"].items()}
        layers.append(build(file["bridge"]))
    agent.encoder.layers = layers
    agent.encoder.scale = file["encoder"]["scale"]
    agent.encoder.per_frame = file["encoder"]["per_frame"]
    agent.controller.layers = build(file["controller"]["layers"])
    agent.eval().to(memory_format=torch.channels_last)  # type: ignore[call-overload]


def load_start(agent: Agent, args: Args, setup: envs.Setup) -> str:
    """Take the weights of --init-from, and return their hash. For other actions, the agent keeps its new actor."""
    path = files.agent_path(str(args.init_from))
    if args.resume and not path.exists():  # the checkpoint has all that the run took from it
        return stored_identity(Path(str(args.run_dir)).expanduser())["init_from"]
    file = load_torch(path, "agent")
    theirs = envs.Setup.from_stored(file["setup"], path.parent)
    other = [name for name, value in setup.preprocessing.items() if theirs.preprocessing[name] != value]
    if bool(file["anchors"]) != (args.head == "relative"):
        other.append("head")
    if not is_joined(file):
        ours = describe_agent(agent, setup)
        other += [f"encoder's {name}" for name, value in ours["encoder"].items() if file["encoder"][name] != value]
        if file["controller"].get("layers") != ours["controller"]["layers"]:
            other.append("layers after the encoder")
    if other:
        fix = f"give its own flags, such as {theirs.flags}, to the script that trained it"
        raise Refusal(f"{args.init_from} differs in its {', '.join(other)}: {fix}")

    probe, expected = file["probe"]["observations"].numpy(), file["probe"]["logits"].numpy()
    keeps_actor = agent.policy(probe).shape == expected.shape and theirs.has_actions_of(setup)
    if is_joined(file):
        take_layers(agent, file)
    weights = {name: one for name, one in file["weights"].items() if keeps_actor or "controller.actor." not in name}
    try:
        agent.load_state_dict(agent.state_dict() | weights)
        if is_joined(file) and keeps_actor and abs(agent.policy(probe) - expected).max() > 1e-3 * abs(expected).max():
            raise RuntimeError("it does not act here as it did when it was saved")
    except RuntimeError as error:
        raise Refusal(f"{args.init_from} has other layers ({error}): start it with the script that made it") from None
    return hash_tensors(file["weights"].values())


def load_anchors(agent: Agent, args: Args, setup: envs.Setup) -> tuple[Tensor, str]:
    """A relative head's anchors, (anchors, frames, size, size, 3), and the id of their set."""
    anchor_set = envs.Anchors.read(str(args.anchors))
    frames = anchor_set.frames(setup)[: args.num_anchors]
    if len(frames) < args.num_anchors:
        raise Refusal(f"{args.anchors} holds {len(frames):,} anchors: collect more, or lower --num-anchors")
    if agent.encoder.per_frame:
        frames = frames[:, -1:]
    return torch.tensor(frames, device=agent.device), anchor_set.id


def check_memory(args: Args, setup: envs.Setup, agent: Agent) -> None:
    observation = math.prod(setup.shape)
    batch_size = args.num_envs * args.num_steps
    num_anchors = args.num_anchors if args.head == "relative" else 0
    needs = {
        "--num-steps": observation * batch_size,
        "--num-envs": args.num_envs * (20 * observation + 750 * args.size**2),  # CarRacing keeps a map of its track
        "the minibatch": 16 * observation * batch_size // args.num_minibatches,  # as floats, with its activations
        "--num-anchors": 16 * observation * num_anchors + 16 * args.decorrelate * num_anchors**2,
        "--size": 8 * sum(weight.nbytes for weight in agent.parameters()),  # with optimisers and a checkpoint
    }
    if sum(needs.values()) > envs.usable_memory():
        largest = max(needs, key=lambda name: needs[name])
        sizes = f"about {sum(needs.values()) / 2**30:,.0f} GiB of memory, and there are {envs.usable_memory() >> 30}"
        raise Refusal(f"this run would take {sizes}: lower {largest}")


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
    "seed": (0, 2**32),
    "patience": (0, 10**6),
    "off_road_cost": (0, 10**6),
    "reward_scale": (0, 10**6),
    "reward_floor": (-math.inf, 0),
    "reward_ceiling": (0, math.inf),
    "num_anchors": (2, 100_000),
    "total_timesteps": (1, 10**11),
    "eval_every": (0, 10**11),
    **dict.fromkeys(("num_envs", "num_workers", "torch_threads", "update_epochs"), (1, 1024)),
    **dict.fromkeys(("num_steps", "num_minibatches", "eval_episodes"), (1, 65_536)),
    **dict.fromkeys(("gamma", "gae_lambda", "clip_coef", "anchor_momentum"), (0, 1)),
    **dict.fromkeys(("learning_rate", "ent_coef", "vf_coef", "max_grad_norm"), (0, math.inf)),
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


def respelled(argv: list[str]) -> list[str]:
    """From what people type and `wandb agent` sends to what tyro takes."""
    hints = {f"--{name.replace('_', '-')}": hint for name, hint in get_type_hints(Args).items()}
    words: list[str] = []
    flag = ""
    for word in argv:
        if word.startswith("--"):
            flag, equals, word = word.partition("=")
            flag = flag.replace("_", "-")
            words.append(flag)
            if not equals:
                continue
        kinds = [hints.get(flag), *get_args(hints.get(flag))]
        if kinds == [bool] and word.lower() == "false":
            words[-1] = flag.replace("--", "--no-", 1)
        elif int in kinds:
            words.append(whole_number(flag, word))
        elif not (kinds == [bool] and word.lower() == "true"):
            choices = [str(choice) for kind in kinds if get_origin(kind) is Literal for choice in get_args(kind)]
            words.append(next((choice for choice in choices if choice.lower() == word.lower()), word))
    return words


def parse_flags(argv: list[str], defaults: dict[str, Any]) -> Args:
    return tyro.cli(Args, args=respelled(argv), default=Args(**defaults), description=__doc__)


def flags_of_run(typed: Args) -> dict[str, Any]:
    """The flags that the run in --resume began with."""
    folder = Path(str(typed.resume)).expanduser()
    folder = folder.parent if folder.is_file() else folder
    if typed.run_dir and Path(typed.run_dir).expanduser().resolve() != folder.resolve():
        raise Refusal(f"--resume names {folder}, and --run-dir another folder: leave out --run-dir")
    identity = stored_identity(folder)
    if identity["script"] != SCRIPT.stem:
        raise Refusal(f"{folder} holds a run of {identity['script']}.py: resume it with that script")
    try:
        flags = json.loads((folder / "config.json").read_bytes())
    except (OSError, ValueError):
        raise Refusal(f"{folder} has no readable config.json: give the run's own flags, with --run-dir") from None
    flags |= {name: value for name, value in identity.items() if name not in ("visual", "anchors", "init_from")}
    flags |= {"visual": files.from_hint(flags["visual"], folder), "run_dir": str(folder), "carry_on": False}
    return {one.name: flags[one.name] for one in fields(Args) if one.name in flags}


def stored_identity(folder: Path) -> dict[str, Any]:
    for kind in ("agent", "checkpoint"):
        path = folder / f"{kind}.pt"
        if path.exists() and (identity := load_torch(path, kind).get("identity")):
            return identity
    raise Refusal(f"there is no run to resume in {folder}: name a folder that a trainer has written")


def check_ranges(args: Args) -> None:
    for name, (low, high) in RANGES.items():
        value = getattr(args, name)
        if value is not None and not low <= value <= high:
            raise Refusal(f"--{name.replace('_', '-')} is {value:,}: use {low:,} to {high:,}")


def parse_args(argv: list[str]) -> Args:
    typed = parse_flags(argv, {})
    defaults = flags_of_run(typed) if typed.resume else preset_defaults(typed)
    if typed.init_from and not typed.resume:
        defaults = defaults | flags_of_start(typed)
    args = parse_flags(argv, defaults)
    check_ranges(args)
    for name, spelling in asdict(make_setup(args)).items():
        if hasattr(args, name):
            setattr(args, name, spelling)
    args.track = args.track or bool(os.environ.get("WANDB_SWEEP_ID"))

    batch_size = args.num_envs * args.num_steps
    if batch_size % args.num_minibatches or batch_size < 2 * args.num_minibatches:
        batch = f"a batch of {batch_size} steps (--num-envs x --num-steps)"
        raise Refusal(f"{batch} does not divide into minibatches of 2 or more: change --num-minibatches")
    if args.total_timesteps < batch_size:
        raise Refusal(f"--total-timesteps is less than one batch: use at least {batch_size:,}")
    if args.head == "relative" and not args.anchors:
        raise Refusal(f"a relative head needs --anchors: make them with {envs.command('collect_anchors.py')}")
    if args.head == "absolute" and args.anchors:
        raise Refusal("--anchors are for a relative head: add --head relative, or leave them out")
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
