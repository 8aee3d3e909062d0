"""Adapting with no pairs: the agent behind a map from a new look's colours to the old one's."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

import envs
from envs import Refusal
from stitch_eval import Player

from .adapting.colours import ColourMap, fit_colours
from .adapting.fronts import frames_at_once, input_stage, with_front
from .adapting.new_looks import Fit, NewLook
from .adapting.watching import random_frames


def pointwise(weight: Tensor, bias: Tensor, frames: int = 1) -> nn.Conv2d:
    """A linear layer, applied to every pixel of every frame."""
    layer = nn.Conv2d(frames * weight.shape[1], frames * weight.shape[0], 1, groups=frames)
    layer.load_state_dict({"weight": weight.repeat(frames, 1)[..., None, None], "bias": bias.repeat(frames)})
    return layer


@torch.no_grad()
def with_colour_map(agent: Player, colour_map: ColourMap, setup: envs.Setup) -> Player:
    """The agent with the colour map in front, as torch's own layers."""
    frames = frames_at_once(agent)
    channels = setup.shape[-1]
    affine, first, second, last = colour_map.affine, colour_map.first, colour_map.second, colour_map.last
    same = torch.eye(channels)

    def gate() -> nn.PReLU:  # a ReLU, but for the colour's own channels, which pass
        layer = nn.PReLU(frames * (channels + first.out_features), init=0.0)
        layer.weight.view(frames, -1)[:, :channels] = 1
        return layer

    # The old input stage is affine, so black and each channel at full strength give its matrix.
    probes = F.pad(255 * torch.eye(frames * channels, dtype=torch.uint8), (0, 0, 1, 0))
    outputs = input_stage(agent)(probes.view(-1, frames, 1, 1, channels)).flatten(1)
    matrix = (outputs[1:] - outputs[0]).T / 4

    front = nn.Sequential(
        pointwise(affine.weight, affine.bias, frames),
        pointwise(torch.cat([same, first.weight]), F.pad(first.bias, (channels, 0)), frames),
        gate(),
        pointwise(torch.block_diag(same, second.weight), F.pad(second.bias, (channels, 0)), frames),
        gate(),
        pointwise(torch.cat([same, last.weight], dim=1), last.bias, frames),
        pointwise(matrix, outputs[0] + 2 * matrix.sum(1)),
    )
    return with_front(agent, front, setup, "repaint")


def implied_anchors(agent: Player, colour_map: ColourMap, old: envs.Setup, seed: int) -> envs.Anchors:
    """The adapted agent's own play, paired with its repainting."""
    count = agent.setup.suite.num_anchors
    recording = envs.record([agent.driver()], count, seed=seed)
    frames = recording.frames(agent.setup)
    views = [(agent.setup, frames), (old, colour_map.paint(frames))]
    anchors = envs.Anchors.from_frames(views, recording.episode, estimated=True)
    if agent.setup.state:
        anchors.keep_states(agent.setup, recording.states(agent.setup))
    return anchors


def repainted(look: NewLook) -> tuple[Fit, ColourMap]:
    new = look.frames(look.setup)
    old = random_frames(look.agent.setup, 2 * look.seed + 1)
    colour_map = fit_colours(new, old)
    new, old = (frames[np.linspace(len(frames) // 50, len(frames) - 10, 6, dtype=int)] for frames in (new, old))
    sheet = {"new": new, "repainted": colour_map.paint(new), "old": old}
    step = "try --method imitate, which can undo more than colours"
    return Fit(with_colour_map(look.agent, colour_map, look.setup), sheet, step), colour_map


def repaint(
    agent: Player,
    visual: str | None = None,
    frames: str | Path | None = None,
    seed: int = 0,
    sheet: str | Path | None = None,
    save_anchors: str | Path | None = None,
    keep: bool = False,
) -> Player:
    """The agent behind a map from a new look's colours to its own. The look is a visual, recorded `frames`, or both.

    It prints how the result plays, and refuses one that wins back too little, unless told to `keep` it.
    """
    look = NewLook(agent, visual, frames, seed)
    if save_anchors and look.setup.view == agent.setup.view:
        raise Refusal("anchors need play under two looks: name a --visual that is not the agent's own")
    with look.opened(sheet, keep):
        fit, colour_map = repainted(look)
        adapted = look.deliver(fit, sheet, keep)
        if save_anchors:
            implied_anchors(adapted, colour_map, agent.setup, seed).write(save_anchors)
    return adapted
