"""Fits a look to frames that are not pairs. It is given pictures, and nothing else.

Each tile of a new frame is paired with the most similar tile in the same place of any imitated old frame. A painter
learns from those pairs, which improves the next pairing.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from envs.anchors.driving import farthest_points
from envs.gym_envs import shrink

from .cameras import Camera, as_images, find_cameras, summary
from .looks import Flaws, Look
from .painters import SIDE, Painter, broad_part, find_ground, learn, palette_of, start

TILES = 8  # each way
EXAMPLES = 300  # new frames that are paired
PACES = (0.7, 0.3)  # of the rounds that follow the first
MAX_MISMATCH = 0.25
CLEARLY = 0.8  # a camera that is mirrored must leave less than this share of another's error


def thumbnails(frames: np.ndarray, side: int = SIDE // 4) -> np.ndarray:
    return np.array([shrink(frame, side).ravel() for frame in frames], np.float32)


def varied(frames: np.ndarray) -> np.ndarray:
    """A scene that lasted long, as when a car stood still, must not pass for an overlay."""
    return frames[farthest_points(thumbnails(frames, 12), min(EXAMPLES, len(frames) // 2), np.random.default_rng(0))]


def has_still_ground(frames: np.ndarray, palette: Tensor) -> bool:
    """Whether much of the picture nearly always shows one colour, in whose place a background could stand."""
    is_ground = (as_images(frames[::8]) - palette[0, :, None, None]).abs().amax(1) < 0.02
    return bool((is_ground.float().mean(0) > 0.9).float().mean() > 0.2)


def as_tiles(frames: np.ndarray, count: int, side: int) -> Tensor:
    """(tiles, frames, values): each frame is shrunk to a side, and cut into that many tiles each way."""
    images = torch.from_numpy(thumbnails(frames, side)).view(-1, count, side // count, count, side // count, 3)
    return images.permute(1, 3, 0, 2, 4, 5).flatten(3).flatten(0, 1)


def nearest_tiles(new: np.ndarray, imitated: np.ndarray, count: int, side: int) -> tuple[Tensor, Tensor]:
    """Both (new frames, tiles): the mean squared gap to the most similar tile in that place, and whose tile that is."""
    ours, theirs = as_tiles(new, count, side), as_tiles(imitated, count, side)
    middle = ours.mean(1, keepdim=True)
    nearest = [torch.cdist(*tile).min(1) for tile in zip(ours - middle, theirs - middle, strict=True)]
    gaps, partners = (torch.stack(column, dim=1) for column in zip(*nearest, strict=True))
    return gaps.square() / ours.shape[2], partners


def is_own_mirror_image(frames: np.ndarray) -> bool:
    """Whether some of the frames, when flipped, are in their worst tile about as like the others as before."""
    some, others = np.array_split(frames, 2)
    as_they_are, _ = nearest_tiles(some[::5], others, TILES, SIDE // 2)
    flipped, _ = nearest_tiles(some[::5, :, ::-1].copy(), others, TILES, SIDE // 2)
    return bool(flipped.mean(0).max() < 4 * (as_they_are.mean(0).max() + 4))


def mosaics(frames: np.ndarray, partners: np.ndarray) -> np.ndarray:
    tiles = frames.reshape(len(frames), TILES, SIDE // TILES, TILES, -1, 3)
    rows, columns = np.indices((TILES, TILES))
    return tiles[partners, rows, :, columns].swapaxes(2, 3).reshape(-1, SIDE, SIDE, 3)


def drawn(look: Look, pictures: np.ndarray) -> np.ndarray:
    """With no noise and no compression."""
    rng = np.random.default_rng(0)
    return np.array([shrink(look.draw(picture, Flaws(look.flaws.blur), rng), SIDE) for picture in pictures])


class Attempt:
    """One account of the new frames, with the pairs that it implies."""

    def __init__(self, painter: Painter, new: np.ndarray, old: np.ndarray) -> None:
        self.painter = painter
        self.new = new
        self.old = old
        self.moved = np.concatenate([painter.through_camera(part) for part in np.array_split(old, len(old) // 64 + 1)])
        start(painter, new, self.moved)
        self.pair()
        self.improve(pace=1)

    def pair(self) -> None:
        self.imitated = drawn(self.painter.look(), self.old)
        _, partners = nearest_tiles(self.new, self.imitated, TILES, SIDE // 2)
        self.partners = partners.unflatten(1, (TILES, TILES)).numpy()
        errors = self.new - mosaics(self.imitated, self.partners).astype(np.float32)
        self.errors = errors - np.median(errors[::5], axis=0)  # what never changes is easily mended, and tells nothing
        self.variances = thumbnails(self.errors).var(0)

    def improve(self, pace: float) -> None:
        learn(self.painter, self.new, mosaics(self.moved, self.partners), pace)
        self.pair()


def steady_error(imitated: np.ndarray, new: np.ndarray, noise: float) -> np.ndarray:
    """What the imitated frames lack, in the places where neither they nor the new ones change."""
    ours, theirs = (np.percentile(frames, (15, 50, 85), axis=0) for frames in (imitated, new))
    errors = theirs[1] - ours[1]
    is_steady = np.maximum(ours[2] - ours[0], theirs[2] - theirs[0] - 3 * noise) < 8
    return (errors * is_steady.all(axis=2, keepdims=True)).astype(np.float32)


def flaws_of(attempt: Attempt, pixels: int) -> Flaws:
    """Of a recording whose screens have that many pixels. Compression shows as hues that are blurrier than edges."""
    blur, hue_blur = attempt.painter.blurs.tolist()
    noise = 1.48 * float(np.median(np.abs(thumbnails(attempt.errors)))) * pixels**0.5 / (SIDE // 4)
    return Flaws(blur / SIDE, noise, quality=50 if hue_blur**2 > blur**2 + 0.05 else None)


def mismatch_of(attempt: Attempt, noise: float) -> float:
    """The share of a usual tile's difference from its mean that no imitated frame explains.

    Tiles are ninths of the picture: smaller ones would match any viewpoint, and whole frames no wall of bricks. The
    median passes over a corner that shows a score which the agent's own play never reached.
    """
    new = attempt.new - steady_error(attempt.imitated[::20], attempt.new, noise)
    gaps, _ = nearest_tiles(new, attempt.imitated, 3, SIDE // 4)
    spreads = as_tiles(attempt.new, 3, SIDE // 4).var(1).mean(1)
    return float((gaps.mean(0) / (spreads + 4)).median())  # two levels are nothing, even if little ever moves


def examples_of(attempt: Attempt, look: Look) -> dict[str, np.ndarray]:
    """A few new frames, and the imitated ones that are most like them."""
    new = attempt.new[:: len(attempt.new) // 6][:6]
    _, partners = nearest_tiles(new, attempt.imitated, 1, SIDE // 4)
    return {"new": new, "imitated": drawn(look, attempt.old[partners[:, 0]])}


class Imitation(NamedTuple):
    look: Look
    camera: Camera
    is_symmetric: bool  # whether the opposite mirroring would explain the frames as well
    colours: list[str]  # what it found, in words
    others: list[str]
    mismatch: float
    examples: dict[str, np.ndarray]
    has_picture: bool = False  # behind the game

    @property
    def words(self) -> str:
        return ", ".join([*self.camera.words, *self.colours, *self.others]) or "no change that it knows"

    @property
    def matches(self) -> bool:
        return self.mismatch <= MAX_MISMATCH

    @property
    def is_of_colours(self) -> bool:
        return not self.camera.words and not self.others

    def mirrored(self) -> "Imitation":
        """The same, but for the old picture's being mirrored first."""
        camera = self.camera._replace(width=-self.camera.width)
        return self._replace(look=replace(self.look, to_new=camera.to_new.numpy()), camera=camera)


def has_picture(painter: Painter) -> bool:
    return bool(broad_part(painter.scenery).mean() > 0.01)


@torch.no_grad()
def colour_words(painter: Painter) -> list[str]:
    is_common = painter.usual[0, 4:].mean((1, 2)) > 0.01
    old = painter.palette[is_common]
    new = painter.repainted(old)
    new[0] = old[0] if has_picture(painter) else new[0] + painter.plain_backdrop.flatten()
    gain = float((old * new).sum() / old.square().sum())
    if (new - gain * old).abs().max() > 0.15:
        return ["other colours"]
    return ["darker"] * (gain < 0.9) + ["brighter"] * (gain > 1.1)


@torch.no_grad()
def other_words(painter: Painter, flaws: Flaws) -> list[str]:
    is_marked = broad_part(painter.marks).mean() > 0.01
    findings = {
        "uneven light": painter.light.max() > 1.2 * painter.light.min(),
        "a still picture over or behind the game": is_marked or has_picture(painter),
        "blurred": flaws.blur > 0.6 / SIDE,
        "noisy": flaws.noise > 6,
        "compressed": flaws.quality,
    }
    return [words for words, is_found in findings.items() if is_found]


def fit_imitation(
    new: np.ndarray, random: np.ndarray, skilled: np.ndarray, screens: np.ndarray, new_width: float
) -> Imitation:
    """From frames of the new look, frames of two kinds of play under the old, and a few whole old screens."""
    height, width = screens.shape[1:3]
    cameras = find_cameras(summary(new), torch.cat([summary(random), summary(skilled)]), width / height, new_width)
    examples = varied(new)
    old = np.concatenate([random, skilled])
    palette = palette_of(screens)
    is_still = has_still_ground(random, palette)
    backdrops = (False, True) if is_still else (False,)
    painters = [Painter(palette, camera, has_backdrop) for camera in cameras for has_backdrop in backdrops]
    attempts = [Attempt(painter, examples, old) for painter in tqdm(painters, "imitating", delay=1)]
    noise = min(np.median(one.variances) for one in attempts)  # which no account explains
    errors = {one: float(one.variances.mean() - 0.9 * noise) for one in attempts}
    best = min(attempts, key=lambda one: errors[one] / (CLEARLY if one.painter.camera.is_mirrored else 1))
    camera = best.painter.camera
    rivals = [one for one in attempts if one.painter.camera.is_mirrored != camera.is_mirrored]
    is_symmetric = is_own_mirror_image(random) or any(CLEARLY * errors[one] <= errors[best] for one in rivals)
    if not is_still:
        find_ground(best.painter, examples, mosaics(best.moved, best.partners))
        best.pair()
    for pace in PACES:
        best.improve(pace)

    look = replace(best.painter.look(), flaws=flaws_of(best, height * width))
    # A screen's sharp edges fall otherwise than those of the small frames that were fitted.
    look = replace(look, still=look.still + steady_error(drawn(look, screens), examples, look.flaws.noise))
    words = colour_words(best.painter), other_words(best.painter, look.flaws)
    mismatch = mismatch_of(best, look.flaws.noise)
    found = Imitation(look, camera, is_symmetric, *words, mismatch, examples_of(best, look), has_picture(best.painter))
    return found.mirrored() if is_symmetric and camera.is_mirrored else found  # which won only by chance
