"""Layers that undo a camera. They are torch's own, so that any script can open, export or train on the result."""

import numpy as np
import torch
from torch import Tensor, nn

import envs


def along_rows(places: Tensor, reach: Tensor, length: int) -> list[nn.Module]:
    """(images, rows, length) to (images, columns, rows). Each value is its row's mean within reach of its place."""
    rows, columns = places.shape
    edges = torch.linspace(-1, 1, length + 1)
    shares = ((edges - places[..., None]) / (2 * reach.abs())).clamp(-0.5, 0.5).diff()
    layer = nn.Conv1d(rows, rows * columns, length, groups=rows, bias=False)
    layer.load_state_dict({"weight": shares.view(-1, 1, length)})
    transpose = [nn.ChannelShuffle(rows), nn.Flatten(), nn.Unflatten(1, (columns, rows))]
    return [layer, *transpose]


def unwarp(to_new: Tensor, view: envs.Setup, own: envs.Setup, channels: int) -> nn.Sequential:
    """From images of a view of the whole new screen to an agent's own, as its old camera would have framed them.

    An affine warp is one pass along the rows, and then one along the columns.
    """
    (a, b, right), (c, d, down) = to_new
    top, bottom = own.suite.playfield(own.env_id) if own.crop else (0, 1)
    old_x = 2 * centres(own.size) - 1
    old_y = 2 * (top + (bottom - top) * centres(own.size)) - 1
    new_y = 2 * centres(view.size)[:, None] - 1
    crossings = a * old_x + b * (new_y - c * old_x - down) / d + right  # of each old column, with each new row
    return nn.Sequential(
        nn.Flatten(0, 1),
        *along_rows(crossings, (a - b * c / d) / own.size, view.size),
        *along_rows(c * old_x[:, None] + d * old_y + down, d * (bottom - top) / own.size, view.size),
        nn.Unflatten(0, (-1, channels)),
    )


@torch.no_grad()
def unwarped(frames: np.ndarray, to_new: Tensor, view: envs.Setup, own: envs.Setup) -> np.ndarray:
    """What those layers make of frames, (..., size, size, channels). To an encoder, a zero is mid-grey."""
    layers = unwarp(to_new, view, own, frames.shape[-1])
    chunks = []
    for chunk in torch.from_numpy(frames).flatten(0, -4).split(128):
        images = layers(chunk.permute(0, 3, 1, 2) - 127.5) + 127.5
        chunks.append(images.round().byte().permute(0, 2, 3, 1))
    return torch.cat(chunks).unflatten(0, frames.shape[:-3]).contiguous().numpy()


def centres(count: int) -> Tensor:
    return (torch.arange(count) + 0.5) / count
