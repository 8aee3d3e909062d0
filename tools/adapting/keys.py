"""A colour key. Where a game's sprites have a few exact colours, it lifts them off any background, still or moving."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

import envs
from stitch_eval import Player

from .fronts import frames_at_once, input_stage, with_front

SIDE = 160  # of an Atari playfield, at which no pixel is a blend
MOMENTS = 200
MAX_SPRITES = 8
MAX_ERROR = 1e-3  # of the variance of what the agent's first layer is given


def sprite_colours(frames: np.ndarray, ground: tuple[int, ...]) -> np.ndarray:
    """Those that a tenth of the frames show, but for the ground."""
    shown = [np.unique(frame.reshape(-1, 3) @ [1 << 16, 1 << 8, 1]) for frame in frames]
    codes, counts = np.unique(np.concatenate(shown), return_counts=True)
    colours = np.stack(np.unravel_index(codes[counts > len(frames) / 10], (256,) * 3), axis=1)
    return colours[(colours != ground).any(1)]


def convolution(weight: Tensor, bias: Tensor, groups: int = 1) -> nn.Conv2d:
    layer = nn.Conv2d(weight.shape[1] * groups, len(weight), weight.shape[-1], groups=groups)
    layer.load_state_dict({"weight": weight, "bias": bias})
    return layer


def masks(colours: np.ndarray, frames: int, size: int) -> nn.Sequential:
    """From images of levels to each colour's share of each pixel of a smaller frame."""
    count = frames * len(colours)
    either_way = torch.cat([torch.eye(3), -torch.eye(3)])
    gaps = torch.kron(torch.eye(frames), either_way.repeat(len(colours), 1))
    offsets = (torch.tensor(127.5 - colours, dtype=torch.float32) @ either_way.T).flatten().repeat(frames)
    sums = torch.kron(torch.eye(count), torch.ones(1, 6))
    return nn.Sequential(
        convolution(63.75 * gaps[..., None, None], offsets),  # how many levels above and below each colour
        nn.ReLU(inplace=True),
        convolution(-2 * sums[..., None, None], torch.full((count,), 2.0)),
        nn.Hardtanh(0, 1),
        convolution(torch.ones(count, 1, 2, 2), torch.full((count,), -3.0), count),  # a stray pixel is no sprite
        nn.ReLU(),
        nn.MaxPool2d(2, stride=1, padding=1),
        nn.AdaptiveAvgPool2d(size),
    )


@torch.no_grad()
def keyed(agent: Player, flat: envs.Setup, seed: int) -> Player | None:
    """The agent behind a key, if the sprites alone give back what it saw. `flat` is its game on a plain colour."""
    fine = flat.under(size=SIDE)
    recording = envs.record([agent.driver()], MOMENTS, 10 * MOMENTS, seed=seed, views=[agent.setup, fine])
    new = recording.frames(fine)
    colours = sprite_colours(new[:, -1], tuple(np.median(new[:8], axis=(0, 1, 2, 3))))
    if len(colours) > MAX_SPRITES:
        return None
    front = masks(colours, frames_at_once(agent), agent.setup.size)
    student = with_front(agent, front, agent.setup.under(size=SIDE, grey=False), "distil")
    stage = input_stage(student)
    shares = torch.cat([front(stage(chunk).flatten(0, 1)) for chunk in torch.from_numpy(new).split(16)])
    wanted = input_stage(agent)(torch.from_numpy(recording.frames(agent.setup))).flatten(0, 1)

    x, y = (images.movedim(1, -1).flatten(0, 2).double() for images in (shares, wanted))
    x = F.pad(x, (0, 1), value=1.0)
    paints = torch.linalg.lstsq(x, y, driver="gelsd").solution  # still walls make some columns equal
    if (x @ paints - y).square().mean() > MAX_ERROR * y.var(0).mean():
        return None
    front.append(convolution(paints[:-1].T[..., None, None], paints[-1]))
    return student
