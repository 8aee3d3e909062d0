"""A map from one look's colours to another's, fitted to frames that are not pairs. Levels are scaled to -2..2."""

from collections.abc import Callable
from itertools import cycle, islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from tqdm import tqdm

MAX_COLOURS = 1000
BANDS = 16
STEPS = 1200


def scaled(levels: np.ndarray) -> Tensor:
    return torch.tensor(levels, dtype=torch.float32) / 63.75 - 2


class Census(NamedTuple):
    colours: Tensor  # (colours, channels), the commonest first
    weights: Tensor  # (colours, regions): within each band of rows and of columns, these sum to 1


def group_shades(colours: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Leaders, and each colour's. The first colour still free leads those near it; what is left over gets -1."""
    radius = 0 if len(colours) <= MAX_COLOURS else 7
    leaders: list[int] = []
    groups = np.full(len(colours), -1)
    free = np.arange(len(colours))
    while len(free) and len(leaders) < MAX_COLOURS:
        near = np.square(colours[free] - colours[free[0]]).sum(1) <= radius**2
        groups[free[near]] = len(leaders)
        leaders.append(free[0])
        free = free[~near]
    return colours[leaders], groups


def take_census(frames: np.ndarray) -> Census:
    _, size, _, channels = frames.shape
    codes = np.ravel_multi_index(tuple(np.moveaxis(frames, -1, 0)), (256,) * channels)
    totals = np.bincount(codes.ravel())
    seen = np.flatnonzero(totals)
    seen = seen[np.argsort(-totals[seen], kind="stable")]
    colours, groups = group_shades(np.stack(np.unravel_index(seen, (256,) * channels), axis=1))
    rows = np.zeros(len(totals), np.int32)  # of the counts, whose first is for the colours left over
    rows[seen] = groups + 1

    cells = rows[codes] * BANDS
    bands = np.arange(size) * BANDS // size
    length = (len(colours) + 1) * BANDS
    by_row = np.bincount((cells + bands[:, None]).ravel(), minlength=length).reshape(-1, BANDS)[1:]
    by_column = np.bincount((cells + bands).ravel(), minlength=length).reshape(-1, BANDS)[1:]
    # A common colour weighs as the root of its area. By its area, a ball would be nothing beside the court.
    discounts = np.sqrt(1 + by_row.sum(1, keepdims=True) / (3e-4 * codes.size))
    weights = torch.tensor(np.hstack([by_row, by_column]) / discounts, dtype=torch.float32)
    return Census(scaled(colours), F.normalize(weights, p=1, dim=0))


def distance(ours: Census, theirs: Census, axes: Tensor | None = None, power: float = 0.5) -> Tensor:
    """The area between cumulative weights along random directions: with a power of 1, the Wasserstein distance.

    A lower power makes a small mismatch count for more.
    """
    if axes is None:
        axes = torch.randn(4, ours.colours.shape[1])
    places, order = (F.normalize(axes, dim=1) @ torch.cat([ours.colours, theirs.colours]).T).sort(dim=1)
    surplus = torch.cat([ours.weights, -theirs.weights])[order[:, :-1]].cumsum(1)  # (directions, colours, regions)
    heights = surplus.abs_().add_(1e-4).pow_(power).mean(2) - 1e-4**power
    return (heights * places.diff(dim=1)).sum(1).mean()


def minimise(loss: Callable[[float], Tensor], module: nn.Module, steps: int, learning_rate: float) -> None:
    """The loss is told what share of the steps has passed."""
    optimizer = torch.optim.Adam(module.parameters(), learning_rate, fused=True)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, steps)
    for step in range(steps):
        optimizer.zero_grad()
        loss(step / steps).backward()
        optimizer.step()
        scheduler.step()


class ColourMap(nn.Module):
    """An affine change of every colour, and then a small network's correction of it."""

    def __init__(self, affine: nn.Linear, width: int = 48) -> None:
        super().__init__()
        self.affine = affine
        self.first = nn.Linear(affine.in_features, width)
        self.second = nn.Linear(width, width)
        self.last = nn.Linear(width, affine.in_features)
        nn.init.zeros_(self.last.weight)
        nn.init.zeros_(self.last.bias)

    def forward(self, colours: Tensor) -> Tensor:
        colours = self.affine(colours)
        return colours + self.last(self.second(self.first(colours).relu()).relu())

    @torch.no_grad()
    def paint(self, frames: np.ndarray) -> np.ndarray:
        painted = np.empty_like(frames)
        for index, frame in enumerate(frames):
            painted[index] = self(scaled(frame)).add(2).mul(63.75).round().clamp(0, 255)
        return painted


def linear(weight: Tensor, bias: Tensor) -> nn.Linear:
    layer = nn.Linear(weight.shape[1], weight.shape[0])
    layer.load_state_dict({"weight": weight, "bias": bias})
    return layer


def between_mean_frames(new_frames: np.ndarray, old_frames: np.ndarray) -> nn.Linear:
    """The least-squares affine map. No two frames show one moment, but two mean frames show the same scene."""
    x = F.pad(scaled(new_frames.mean(0)).flatten(0, 1), (0, 1), value=1.0)
    y = scaled(old_frames.mean(0)).flatten(0, 1)
    pull = 0.01 * torch.eye(x.shape[1])  # towards no change, where the frames say nothing
    solution = torch.linalg.solve(x.T @ x + pull, x.T @ y + pull[:, :-1])
    return linear(solution[:-1].T, solution[-1])


@torch.no_grad()
def explained(affine: nn.Linear, new: Census, old: Census) -> Tensor:
    """Which new colours the affine map takes to an old colour that is about as common, in the same places."""
    moved = affine(new.colours)
    ours = (torch.cdist(moved, moved) < 0.03).float() @ new.weights  # within two levels
    theirs = (torch.cdist(moved, old.colours) < 0.03).float() @ old.weights
    return torch.minimum(ours, theirs).sum(1) > 0.35 * torch.maximum(ours, theirs).sum(1)


def counterparts(new: Census, old: Census) -> tuple[Tensor, Tensor]:
    """For each new colour, the old one that is most nearly as common in every band, and how much that match counts."""
    totals = new.weights.sum(1, keepdim=True) + old.weights.sum(1)
    mismatch, nearest = (torch.cdist(new.weights, old.weights, p=1) / totals).min(1)
    trust = new.weights.sum(1) * (1 - 2 * mismatch).clamp(min=0)
    return old.colours[nearest], F.normalize(trust, p=1, dim=0)


def fit_correction(start: nn.Linear, new: Census, old: Census) -> ColourMap:
    colour_map = ColourMap(start)
    held = explained(start, new, old)
    places = start(new.colours[held])
    matches, trust = counterparts(new, old)

    def loss(progress: float) -> Tensor:
        moved = colour_map(new.colours)
        # A gauge of a few dim pixels hardly adds to the distance, so what is right already must be held in place.
        drift = (moved[held] - places).abs().sum() / (3 * held.sum() + 1)
        # So, loosely, must the colours that random play never shows.
        unseen = 4 * torch.rand(128, moved.shape[1]) - 2
        drift = drift + 0.05 * F.l1_loss(colour_map(unseen), start(unseen))
        # By the distance alone, two colours could never pass each other to swap places.
        guidance = max(1 - 2 * progress, 0) * trust @ (moved - matches).abs().mean(1)
        return distance(Census(moved, new.weights), old) + 2 * drift + 20 * guidance

    minimise(loss, colour_map, STEPS, 0.01)
    return colour_map


def fit_colours(new_frames: np.ndarray, old_frames: np.ndarray) -> ColourMap:
    """The map that makes the new frames' colours most like the old ones'. It sees nothing else."""
    new = take_census(new_frames)
    old = take_census(old_frames)
    channels = new_frames.shape[-1]
    unchanged = linear(torch.eye(channels), torch.zeros(channels))
    affine = between_mean_frames(new_frames, old_frames)
    minimise(lambda _: distance(Census(affine(new.colours), new.weights), old), affine, 300, 0.02)
    counts = {start.requires_grad_(False): int(explained(start, new, old).sum()) for start in (unchanged, affine)}
    # A start that holds far fewer colours in place is freer to come close, and would win with its gauges all wrong.
    most = max(counts.values())
    starts = [start for start, count in counts.items() if count >= most - 3 * most**0.5]

    maps = [fit_correction(start, new, old) for start in tqdm(islice(cycle(starts), 3), "fitting", 3, delay=1)]
    axes = torch.randn(128, channels)
    with torch.no_grad():
        return min(maps, key=lambda one: float(distance(Census(one(new.colours), new.weights), old, axes, power=1)))
