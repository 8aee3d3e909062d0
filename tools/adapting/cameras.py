"""Where a new look's camera stands, found from frames that are not pairs. A picture spans -1 to 1 each way."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

ZOOMS = (0.6, 0.85, 1.2)  # that a search starts from
DEGREES = (-16, 0, 16)
STAGES = ((12, 40, 6), (24, 60, 3), (48, 60, 1), (96, 40, 1))  # side, steps, and the cameras kept
CLOSE = 0.04  # two misfits, which are logarithms


class Camera(NamedTuple):
    """It mirrors the old picture or not, then zooms, turns and shifts it. Several may be stacked in one."""

    pose: Tensor  # (..., 4): the zoom's logarithm, radians clockwise, and the shift right and down
    width: float  # the old picture's, over its height; negative if it is mirrored
    new_width: float

    @property
    def to_new(self) -> Tensor:
        """(..., 2, 3)"""
        log_zoom, angle, right, down = self.pose.unbind(-1)
        cos, sin = log_zoom.exp() * angle.cos(), log_zoom.exp() * angle.sin()
        across = torch.stack([cos * self.width / self.new_width, -sin / self.new_width, right], -1)
        return torch.stack([across, torch.stack([sin * self.width, cos, down], -1)], -2)

    @property
    def to_old(self) -> Tensor:
        inverse = self.to_new[..., :2].inverse()
        return torch.cat([inverse, -inverse @ self.to_new[..., 2:]], -1)

    @property
    def is_mirrored(self) -> bool:
        return self.width < 0

    @property
    def words(self) -> list[str]:
        log_zoom, angle, right, down = self.pose.tolist()
        degrees = round(abs(math.degrees(angle)))
        findings = {
            "mirrored": self.is_mirrored,
            f"tilted by {degrees} degree{'s' * (degrees > 1)} {'anti' * (angle < 0)}clockwise": abs(angle) > 0.013,
            f"zoomed to {math.exp(log_zoom):.0%}": abs(log_zoom) > 0.015,
            f"shifted {'right' if right > 0 else 'left'} by {abs(right) / 2:.0%}": abs(right) > 0.015,
            f"shifted {'down' if down > 0 else 'up'} by {abs(down) / 2:.0%}": abs(down) > 0.015,
            "in a frame of another shape": abs(abs(self.width) / self.new_width - 1) > 0.01,
        }
        return [words for words, is_found in findings.items() if is_found]


def as_images(frames: np.ndarray) -> Tensor:
    return torch.from_numpy(frames).permute(0, 3, 1, 2).contiguous() / 255


def resampled(images: Tensor, sources: Tensor) -> Tensor:
    """Each pixel is read from where the matrix takes it, or is zero if that is outside."""
    grid = F.affine_grid(sources.reshape(-1, 2, 3), [sources.numel() // 6, *images.shape[1:]], align_corners=False)
    count = max(len(images), len(grid))
    return F.grid_sample(images.expand(count, -1, -1, -1), grid.expand(count, -1, -1, -1), align_corners=False)


def smoothed(images: Tensor, pixels: Tensor | float) -> Tensor:
    places = torch.arange(images.shape[-1])
    weights = (-0.5 * ((places[:, None] - places) / pixels).square()).clamp(min=-16).softmax(-1)
    return weights @ images @ weights.mT


def summary(frames: np.ndarray) -> Tensor:
    """(4, side, side): each pixel's mean colour, and the root of its deviation, by which a rare ball still shows."""
    images = as_images(frames[:: len(frames) // 1000 + 1])
    mean = images.mean(0)
    variance = images.sub_(mean).square_().mean((0, 1))
    floor = variance.quantile(0.1) * (variance.quantile(0.1) > variance.median() / 2)  # of noise, if most is still
    return torch.cat([mean, (variance - floor).clamp(min=0)[None] ** 0.25])


def details(maps: Tensor) -> Tensor:
    """Broad shapes depend on the light and on who played, and the finest on the noise."""
    return (smoothed(maps, 0.8) - smoothed(maps, 3.0)).flatten(-2)


def misfit(camera: Camera, new: Tensor, old: Tensor) -> Tensor:
    """What the best linear reading of the old maps leaves of the new ones, so that colours hardly matter."""
    inside = F.pad(old, (0, 0, 0, 0, 0, 1), value=1.0)
    x = details(resampled(inside[None], camera.to_old))
    y = details(new)
    weights = torch.ones(1)
    for _ in range(2):  # the second reading passes over what the first could not explain, such as an overlay
        with torch.no_grad():
            weighted = x * weights
            reading = torch.linalg.solve(weighted @ x.mT + 1e-6 * y.shape[1] * torch.eye(x.shape[1]), weighted @ y.T)
        errors = (y - reading.mT @ x).square()
        colours = (errors[:, :3].sum(1) + 1e-5).sqrt()
        weights = colours.mean(1, keepdim=True).div(colours + 0.01)[:, None]
    return colours.sqrt().mean(1).log() + (errors[:, 3] + 1e-5).pow(0.25).mean(1).log()


def refine(cameras: Camera, new: Tensor, old: Tensor, side: int, steps: int) -> Tensor:
    """Moves the cameras in place, and returns their misfits."""
    new, old = (F.adaptive_avg_pool2d(maps, side) for maps in (new, old))
    optimizer = torch.optim.Adam([cameras.pose.requires_grad_()], betas=(0.8, 0.99))
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = 0.6 / side * (1 - step / steps)
        optimizer.zero_grad()
        misfits = misfit(cameras, new, old)
        misfits.sum().backward()
        optimizer.step()
    cameras.pose.requires_grad_(False)
    return misfits.detach()


def search(new: Tensor, old: Tensor, start: Camera, stages: Sequence[tuple[int, int, int]]) -> tuple[float, Camera]:
    """From coarse maps to fine ones. Each stage also starts afresh from a camera that has not moved."""
    poses = start.pose
    for side, steps, kept in stages:
        cameras = start._replace(pose=F.pad(poses, (0, 0, 0, 1)))
        misfits, best = refine(cameras, new, old, side, steps).topk(kept, largest=False)
        poses = cameras.pose[best]
    return float(misfits[0]), start._replace(pose=poses[0])


def find_cameras(new: Tensor, old: Tensor, width: float, new_width: float) -> list[Camera]:
    """Those that explain the summaries about as well as any, the unmirrored first."""
    poses = torch.tensor([(math.log(zoom), math.radians(angle), 0, 0) for zoom in ZOOMS for angle in DEGREES])
    shapes = [width] if abs(new_width / width - 1) < 0.01 else [width, new_width]  # it may be framed, or stretched
    widths = [hand * shape for hand in (1, -1) for shape in shapes]
    found = [search(new, old, Camera(poses, one, new_width), STAGES[:-1])[1] for one in widths]
    # A symmetric game fits both ways in one pose, and must not seem mirrored because only that search found it.
    poses = torch.stack([camera.pose for camera in found])
    finals = [search(new, old, Camera(poses, one, new_width), STAGES[-1:]) for one in widths]
    least = min(loss for loss, _ in finals)
    return [camera for loss, camera in finals if loss < least + CLOSE]
