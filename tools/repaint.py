"""Adapting with no pairs: a map from a new look's colours to the old one's. Levels are scaled to -2..2."""

from collections.abc import Callable
from itertools import cycle, islice
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from tqdm import tqdm, trange

import envs
from envs import Refusal
from envs.atari.pictures import read_frames
from envs.files import write_file
from envs.gym_envs import shrink
from stitch_eval import Player

from .fronts import checked_copy, frames_at_once, input_stage, repeatable, with_front

RANDOM_FRAMES = 3000  # of each look
MIN_RECORDED = 100
MAX_RECORDED = 20_000
MAX_COLOURS = 1000
BANDS = 16
STEPS = 1200
MAX_MISFIT = 0.09


def random_frames(setup: envs.Setup, seed: int) -> np.ndarray:
    """Frames (count, size, size, channels) from short episodes of random play."""
    rng = np.random.default_rng(seed)
    frames = []
    with setup.make() as env:
        env.reset(seed=envs.ANCHOR_SEEDS[seed % len(envs.ANCHOR_SEEDS)])
        for step in trange(RANDOM_FRAMES, desc=f"watching {setup.label}", unit="frame", delay=1):
            hold = 3 if step // 100 % 2 else 12  # or the player would only jitter on the spot, and never gain speed
            if step % hold == 0:
                action = envs.random_action(env.action_space, rng)
            observation, _, terminated, truncated, _ = env.step(action)
            frames.append(observation[-1])
            if terminated or truncated or step % 100 == 99:
                env.reset()
    return np.array(frames)


def recorded_frames(path: str | Path, setup: envs.Setup) -> np.ndarray:
    """A video's or a folder's pictures, cropped and shrunk as the agent's frames are."""
    frames = []
    with setup.make() as env:
        for picture in tqdm(islice(read_frames(path), MAX_RECORDED), desc="reading", unit="frame", delay=1):
            if setup.is_atari and picture.shape[:2] != (setup.size, setup.size):
                shrinker = env.get_wrapper_attr("cameras")[0].shrinker
                height, width = shrinker.env.ale.getScreenDims()
                picture = cv2.resize(picture, (width, height), interpolation=cv2.INTER_AREA)[shrinker.rows]
            frame = shrink(picture, setup.size)
            frames.append(cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY)[..., None] if setup.grey else frame)
    if len(frames) < MIN_RECORDED:
        raise Refusal(f"{path} holds {len(frames)} frames, too few to count colours in: record {MIN_RECORDED} or more")
    return np.array(frames)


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


def misfit(agent: Player, colour_map: ColourMap, new: np.ndarray, old: np.ndarray) -> float:
    """How far the latents of repainted frames are from those of old ones, as a share of the latter's variance.

    Colours alone would not do, since another camera shows the same ones.
    """

    def latents(frames: np.ndarray) -> np.ndarray:
        return agent.encode(frames[:, None].repeat(agent.setup.frame_stack, axis=1))

    def gap(ours: np.ndarray, theirs: np.ndarray) -> float:
        squares = np.square(ours.mean(0) - theirs.mean(0)) + np.square(ours.std(0) - theirs.std(0))
        return float(squares.sum() / (theirs.var(0).sum() + 1e-12))

    ours = latents(colour_map.paint(new[:: len(new) // 1000 + 1]))
    theirs = latents(old[:: len(old) // 1000 + 1])
    return gap(ours, theirs) - gap(*np.array_split(theirs, 2))  # two samples of one look differ too


def write_sheet(path: Path, new: np.ndarray, colour_map: ColourMap, old: np.ndarray) -> None:
    """A row each of new frames, of those repainted, and of old frames, which show other moments."""
    new, old = (frames[np.linspace(len(frames) // 50, len(frames) - 10, 6, dtype=int)] for frames in (new, old))
    rows = []
    for label, frames in {"new": new, "repainted": colour_map.paint(new), "old": old}.items():
        tiles = [cv2.resize(frame, (144, 144), interpolation=cv2.INTER_NEAREST_EXACT) for frame in frames]
        row = np.hstack([cv2.copyMakeBorder(tile, 24, 2, 2, 2, cv2.BORDER_CONSTANT) for tile in tiles])
        rows.append(cv2.putText(row, label, (4, 17), cv2.FONT_HERSHEY_SIMPLEX, 0.5, (255, 255, 255), 1, cv2.LINE_AA))
    sheet = np.atleast_3d(np.vstack(rows))
    write_file(path, cv2.imencode(".png", sheet[..., ::-1])[1].tobytes())


def implied_anchors(agent: Player, colour_map: ColourMap, old: envs.Setup, seed: int) -> envs.Anchors:
    """The adapted agent's own play, paired with its repainting."""
    count = agent.setup.suite.num_anchors
    recording = envs.record([agent.driver()], count, seed=seed)
    frames = recording.frames(agent.setup)
    views = [(agent.setup, frames), (old, colour_map.paint(frames))]
    return envs.Anchors.from_frames(views, recording.episode, estimated=True)


def repaint(
    agent: Player,
    visual: str | None = None,
    frames: str | Path | None = None,
    seed: int = 0,
    sheet: str | Path | None = None,
    save_anchors: str | Path | None = None,
) -> Player:
    """The agent behind a map from a new look's colours to its own. The look is a visual, recorded `frames`, or both."""
    agent = checked_copy(agent)
    setup = agent.setup.under(visual)
    if visual is None and frames is None:
        raise Refusal("name the new look with --visual, or a recording of it with --frames")
    if save_anchors and setup.view == agent.setup.view:
        raise Refusal("anchors need play under two looks: name a --visual that is not the agent's own")

    with repeatable(seed):
        new = recorded_frames(frames, setup) if frames else random_frames(setup, 2 * seed)
        old = random_frames(agent.setup, 2 * seed + 1)
        colour_map = fit_colours(new, old)
        error = misfit(agent, colour_map, new, old)
        if frames and error > MAX_MISFIT:  # whoever made the recording may have played well
            skilled = envs.record([agent.driver()], RANDOM_FRAMES, steps=RANDOM_FRAMES, seed=seed)
            old = skilled.frames(agent.setup)[np.lexsort((skilled.step, skilled.episode)), -1]
            colour_map = fit_colours(new, old)
            error = misfit(agent, colour_map, new, old)
        if sheet:
            write_sheet(Path(sheet).expanduser(), new, colour_map, old)
        if error > MAX_MISFIT:
            cause = f"no map of colours turns {frames or setup.label} into {agent.setup.label}"
            best = f"the best, in {sheet}," if sheet else "the best"
            raise Refusal(f"{cause} ({best} has a misfit of {error:.2f}, over {MAX_MISFIT}): use --method distil")
        adapted = with_colour_map(agent, colour_map, setup)
        if save_anchors:
            implied_anchors(adapted, colour_map, agent.setup, seed).write(save_anchors)
    return adapted
