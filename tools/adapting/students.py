"""A student: a copy of an agent, behind new layers, that learns from pairs to see a new look as it saw the old."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

import envs
import stitch_eval
from envs import Refusal
from stitch_eval import Player

from .fronts import frames_at_once, input_stage, with_front

MOTION = 4


class Lesson(NamedTuple):
    """Each has a row for each moment."""

    new: Any  # observations, or whatever gives them for an array of rows
    old: np.ndarray
    states: np.ndarray


def check_steps(steps: int | None) -> None:
    if steps is not None and not 1 <= steps <= 10**7:
        raise Refusal(f"--steps is {steps:,}: use 1 to 10,000,000")


def variance_of(rows: Tensor) -> Tensor:
    """Each value's, over the rows. One pair has none, so that of all its values stands in."""
    return rows.var(0) if len(rows) > 1 else rows.var().expand_as(rows[0])


def train_encoder(student: Player, teacher: Player, lesson: Lesson, steps: int) -> None:
    """Teach the student to make of `new[row]` what the teacher makes of `old[row]`."""
    new, old, states = lesson
    network: Any = student.network
    front, rest = network.encoder.requires_grad_(True).layers
    old_stage = input_stage(teacher)
    with torch.no_grad():
        latents = teacher.latents(old)
        outputs, _ = teacher.network.decide(latents, states)
        latent_variance = variance_of(latents).mean() + 1e-12
        # Each pixel counts against how much it varies, so a ball in the open court counts as much as a paddle.
        variances = variance_of(old_stage(torch.from_numpy(old[:1000]))).mean((0, 1))
        variances = variances + 0.2 * variances.mean() + 1e-12

    drawn: list[Tensor] = []  # by the front

    def loss_at(progress: float) -> Tensor:
        batch = torch.randint(len(old), (16,)).numpy()
        guess = network.encode(torch.from_numpy(new[batch]))
        pixels = drawn.pop()
        loss = 3 * F.mse_loss(guess, latents[batch]) / latent_variance
        logits, _ = network.decide(guess, states[batch])
        loss = loss + stitch_eval.cross_entropy(logits, outputs[batch], teacher.continuous)
        if progress < 0.5:  # the old pixels are a quick guide at first, but only the latent matters in the end
            errors = pixels - old_stage(torch.from_numpy(old[batch])).flatten(0, 1)
            loss = loss + 1.5 * (1 - 2 * progress) * (errors.square() / variances).mean()
        return loss

    with front.register_forward_hook(lambda layer, inputs, output: drawn.append(output)):
        stitch_eval.descend({front[1:]: 0.01, rest: 0.002}, loss_at, steps, "distilling")


def magnifier(frames: int, colours: int, motion: float) -> nn.Conv2d:
    """The layer that moves each older frame this many times as far from the newest as it is."""
    mixing = motion * torch.eye(frames)
    mixing[:, -1] += 1 - motion
    layer = nn.Conv2d(frames * colours, frames * colours, 1, bias=False)
    layer.load_state_dict({"weight": torch.kron(mixing, torch.eye(colours))[..., None, None]})
    return layer


def distilled(
    agent: Player, setup: envs.Setup, lesson: Lesson, steps: int, method: str, motion: int = MOTION
) -> Player:
    channels = frames_at_once(agent) * setup.shape[-1]
    waist = max(8, channels)  # narrow and with no ReLU, it learns as much in half the time
    front = nn.Sequential(
        magnifier(frames_at_once(agent), setup.shape[-1], motion),
        nn.Conv2d(channels, 24, 3, padding=1), nn.ReLU(),
        nn.Conv2d(24, waist, 1),
        nn.Conv2d(waist, 24, 3, padding=1), nn.ReLU(),
        nn.Conv2d(24, channels, 1),
    )  # fmt: skip
    student = with_front(agent, front, setup, method)
    train_encoder(student, agent, lesson, steps)
    return student


@torch.no_grad()
def undone(student: Player, frames: np.ndarray, teacher: Player) -> np.ndarray:
    """What a student's new layers make of still frames, in the teacher's levels."""
    encoder: Any = student.network.encoder
    stills = torch.from_numpy(frames)[:, None].repeat(1, frames_at_once(student), 1, 1, 1)
    images = encoder.layers.front(input_stage(student)(stills).flatten(0, 1))
    newest = images[:, -frames.shape[-1] :].permute(0, 2, 3, 1)
    levels = newest * teacher.network.encoder.scale + teacher.network.encoder.centre
    return levels.round().clamp(0, 255).byte().numpy()
