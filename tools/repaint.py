"""Adapting with no pairs: the agent behind a map from a new look's colours to the old one's."""

import math
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

import envs
from envs import Refusal
from stitch_eval import Player

from .adapting.colours import ColourMap, Imitation, fit_colours, thinned
from .adapting.fronts import checked_copy, frames_at_once, input_stage, repeatable, with_front
from .adapting.trials import Judge, Trial, rule, seeing
from .adapting.watching import random_frames, recorded_frames, skilled_frames

MAX_MISMATCH = 0.15
DISTIL = "have the env draw that look, and name it with --visual and --method distil in place of --frames"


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


def mismatch(colour_map: ColourMap, recorded: np.ndarray, imitated: np.ndarray) -> float:
    """How far a recording is from its imitation, both repainted, in each pixel's mean and deviation.

    Counts of colours would not do, since another camera shows the same ones.
    """

    def gap(ours: np.ndarray, theirs: np.ndarray) -> float:
        squares = np.square(ours.mean(0) - theirs.mean(0)) + np.square(ours.std(0) - theirs.std(0))
        return float(squares.sum() / (theirs.var(0).sum() + 1e-12))

    ours = colour_map.paint(recorded).astype(np.float32)
    theirs = colour_map.paint(imitated).astype(np.float32)
    return gap(ours, theirs) - gap(*np.array_split(theirs, 2))  # two samples of one look differ too


def write_sheet(path: Path, new: np.ndarray, colour_map: ColourMap, old: np.ndarray) -> Path:
    """A row each of new frames, of those repainted, and of old frames, which show other moments."""
    new, old = (frames[np.linspace(len(frames) // 50, len(frames) - 10, 6, dtype=int)] for frames in (new, old))
    return envs.write_sheet(path, {"new": new, "repainted": colour_map.paint(new), "old": old})


def implied_anchors(agent: Player, colour_map: ColourMap, old: envs.Setup, seed: int) -> envs.Anchors:
    """The adapted agent's own play, paired with its repainting."""
    count = agent.setup.suite.num_anchors
    recording = envs.record([agent.driver()], count, seed=seed)
    frames = recording.frames(agent.setup)
    views = [(agent.setup, frames), (old, colour_map.paint(frames))]
    return envs.Anchors.from_frames(views, recording.episode, estimated=True)


class Fit(NamedTuple):
    colour_map: ColourMap
    old: np.ndarray  # the frames that it was fitted to
    agent: Player
    mismatch: float
    judge: Judge
    trial: Trial | None  # None where there is nothing to play under

    @property
    def shortfall(self) -> float:
        return self.trial.shortfall if self.trial else math.inf


def old_frames(agent: Player, is_recorded: bool, seed: int) -> Iterator[np.ndarray]:
    yield random_frames(agent.setup, 2 * seed + 1)
    if is_recorded:  # whoever made the recording may have played well
        yield skilled_frames(agent.driver(), seed)


def best_fit(agent: Player, setup: envs.Setup, new: np.ndarray, frames: str | Path | None, seed: int) -> Fit:
    """Each is played under the new look, or where no env draws it, under an imitation that matches the recording."""
    is_imitated = bool(frames) and setup.view == agent.setup.view
    judge = Judge(agent, [lambda one: one.under(setup.visual)], setup.label)
    fits = []
    for old in old_frames(agent, bool(frames), seed):
        colour_map = fit_colours(new, old)
        adapted = with_colour_map(agent, colour_map, setup)
        unlikeness = 0.0
        if is_imitated:
            imitation = Imitation(colour_map, new, old)
            judge = Judge(agent, [partial(seeing, change=imitation)], str(frames), is_imitated=True)
            unlikeness = mismatch(colour_map, thinned(new), imitation(thinned(old)))
        trial = judge.trial(adapted) if unlikeness <= MAX_MISMATCH else None
        fits.append(Fit(colour_map, old, adapted, unlikeness, judge, trial))
        if trial and trial.is_whole:
            break
    return min(fits, key=lambda fit: (fit.shortfall, fit.mismatch))


def fault(fit: Fit, frames: str | Path | None) -> str | None:
    if fit.trial is None:
        cause = f"no map of colours makes {frames} look like the agent's own game (a mismatch of {fit.mismatch:.2f})"
        return f"{cause}: if only colours have changed, record more play, whole and lossless. Or else {DISTIL}"
    if fit.judge.is_imitated:
        return fit.judge.fault(fit.trial, f"record lossless pictures if these are not, or else {DISTIL}")
    if frames:
        return fit.judge.fault(fit.trial, "leave out --frames, so that the map is fitted to the env's own")
    return fit.judge.fault(fit.trial, "try --method distil, which can learn more than colours")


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
    original = checked_copy(agent)
    setup = original.setup.under(visual)
    if visual is None and frames is None:
        raise Refusal("name the new look with --visual, or a recording of it with --frames")
    if save_anchors and setup.view == original.setup.view:
        raise Refusal("anchors need play under two looks: name a --visual that is not the agent's own")

    with repeatable(seed):
        new = recorded_frames(frames, setup) if frames else random_frames(setup, 2 * seed)
        fit = best_fit(original, setup, new, frames, seed)
        if sheet:
            print("wrote", write_sheet(Path(sheet).expanduser(), new, fit.colour_map, fit.old))
        if fit.trial:
            fit.judge.report(fit.trial)
        rule(fault(fit, frames), keep)
        if save_anchors:
            implied_anchors(fit.agent, fit.colour_map, original.setup, seed).write(save_anchors)
    fit.agent.network.to(agent.network.device)
    return fit.agent
