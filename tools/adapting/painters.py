"""What a new look does to colours and places, once its camera is known: a `Look` that can learn from pairs."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .cameras import Camera, as_images, resampled, smoothed
from .looks import CELLS, Flaws, Look, cells_of

SIDE = 96  # of the frames that it is fitted to
PALETTE = 12
STEPS = 120
RATES = {"affine": 0.002, "repaints": 0.004, "blurs": 0.03, "opacity": 0.03}


def palette_of(screens: np.ndarray) -> Tensor:
    """The commonest colour, which is the ground, and then those that are common and unlike any before them."""
    codes, counts = np.unique(screens.reshape(-1, 3) @ [1 << 16, 1 << 8, 1], return_counts=True)
    colours = np.stack(np.unravel_index(codes, (256,) * 3), axis=1)
    chosen = [counts.argmax()]
    while len(chosen) < PALETTE:
        gaps = np.linalg.norm(colours[:, None] - colours[chosen], axis=2).min(1)
        if gaps.max() < 8:
            break
        chosen.append((gaps * counts**0.3).argmax())
    return torch.tensor(colours[chosen] / 255, dtype=torch.float32)


def mixed(images: Tensor, weights: Tensor) -> Tensor:
    """One linear map of every pixel's channels."""
    return (weights.T.expand(len(images), -1, -1) @ images.flatten(2)).unflatten(2, images.shape[2:])


def broad_part(picture: Tensor) -> Tensor:
    """Where a picture is far from zero, from 0 to 1. Specks and thin lines are mostly the fit's own errors."""
    is_far = (picture.abs().amax(0, keepdim=True) / 0.06 - 1).clamp(0, 1)
    cores = -F.max_pool2d(-is_far, 3, stride=1, padding=1)
    return F.max_pool2d(cores, 3, stride=1, padding=1)[0]


def log_light(lamps: Tensor) -> Tensor:
    return F.interpolate(lamps - lamps.mean((2, 3), keepdim=True), SIDE, mode="bicubic", align_corners=True)


class Painter(nn.Module):
    """Old images, as the new camera sees them, to new ones. Colours run from 0 to 1."""

    def __init__(self, palette: Tensor, camera: Camera, has_backdrop: bool) -> None:
        super().__init__()
        self.palette = palette
        self.camera = camera
        self.has_backdrop = has_backdrop
        self.usual = torch.zeros(1, 4 + len(palette), SIDE, SIDE)  # the old frames' mean features
        self.inside = resampled(torch.ones(1, 1, SIDE, SIDE), camera.to_old)[0]
        self.affine = nn.Parameter(torch.zeros(4, 3))  # what is added to every colour
        self.repaints = nn.Parameter(torch.zeros(len(palette), 3))  # and to those near each of the palette's
        self.lamps = nn.Parameter(torch.zeros(1, 1, 4, 4))  # the light's logarithm
        self.backdrop = nn.Parameter(torch.zeros(3, SIDE, SIDE))  # what a background adds to the ground
        self.marks = nn.Parameter(torch.zeros(3, SIDE, SIDE))  # and what an overlay adds to the usual picture
        self.opacity = nn.Parameter(torch.tensor(0.3))  # how far that overlay hides what happens under it
        self.blurs = nn.Parameter(torch.tensor([0.5, 0.5]))  # of brightness and of hue, in pixels

    def features(self, images: Tensor) -> Tensor:
        """Each pixel's colour, a one, and its nearness to each colour of the palette, as channels."""
        squares = images.square().sum(1, keepdim=True) + self.palette.square().sum(1)[:, None, None]
        nearness = squares.sub_(mixed(images, 2 * self.palette.T)).clamp_(min=1e-6).reciprocal_()
        return torch.cat([images, torch.ones_like(images[:, :1]), nearness / nearness.sum(1, keepdim=True)], dim=1)

    @property
    def paints(self) -> Tensor:
        """(features, 3): the new colour that each adds."""
        return torch.cat([self.affine + torch.eye(4, 3), self.repaints])

    def repainted(self, colours: Tensor) -> Tensor:
        return mixed(self.features(colours[..., None, None]), self.paints).flatten(1)

    @property
    def ground(self) -> Tensor:
        return self.repainted(self.palette[:1]).view(3, 1, 1)

    @property
    def plain_backdrop(self) -> Tensor:
        return self.backdrop[:, self.inside[0] > 0.5].median(1).values.view(3, 1, 1)

    @property
    def scenery(self) -> Tensor:
        """What makes the backdrop more than a colour."""
        return (self.backdrop - self.plain_backdrop) * (self.inside * self.usual[0, 4] > 0.5)

    def entries(self, features: Tensor) -> Tensor:
        """As `Look.table` has them."""
        one, nearness_to_ground = torch.eye(features.shape[1])[3:5, :, None]
        differences = self.paints - one * self.ground.flatten()
        return mixed(features, torch.cat([differences, one - nearness_to_ground], dim=1))

    @property
    def light(self) -> Tensor:
        return log_light(self.lamps)[0].exp()

    def pictures(self) -> tuple[Tensor, Tensor, Tensor]:
        """`Look`'s still, gain and hidden."""
        light = self.light
        veil = self.opacity * broad_part(self.marks.detach())
        backdrop = self.has_backdrop * self.backdrop
        usual = self.entries(self.usual)[0] * self.inside
        still = self.ground * self.inside + backdrop + self.marks + veil * (usual[:3] - usual[3] * backdrop)
        gain = (light * (1 - veil)).expand(3, -1, -1)
        return light * still, gain, gain * backdrop

    def forward(self, features: Tensor) -> Tensor:
        seen = self.entries(features) * self.inside
        bright = seen[:, :3].mean(1, keepdim=True)
        sharp = smoothed(torch.cat([bright, seen[:, 3:]], dim=1), self.blurs[0])
        differences = sharp[:, :1] + smoothed(seen[:, :3] - bright, self.blurs[1])
        still, gain, hidden = self.pictures()
        return still + gain * differences - sharp[:, 1:] * hidden

    def penalty(self) -> Tensor:
        """For the simplest account of the frames."""
        pictures = 0.4 * self.marks.abs().mean() + 0.002 * self.scenery.abs().mean()
        return pictures + 0.02 * (self.lamps - self.lamps.mean()).abs().mean() + 1e-5 * self.repaints.abs().sum()

    @torch.no_grad()
    def keep_in_range(self) -> None:
        self.opacity.clamp_(0, 1)
        self.blurs.clamp_(0.2, 6)

    @torch.no_grad()
    def look(self) -> Look:
        levels = (torch.arange(CELLS) + 0.5) / CELLS
        colours = torch.cartesian_prod(levels, levels, levels)
        colours[cells_of(self.palette.mul(255).round().numpy())] = self.palette  # which are then drawn exactly
        table = self.entries(self.features(colours.T[None, :, :, None]))[0, :, :, 0].T * torch.tensor(
            [255, 255, 255, 1]
        )
        still, gain, hidden = (one.permute(1, 2, 0).contiguous().numpy() for one in self.pictures())
        flaws = Flaws(blur=float(self.blurs[0]) / SIDE)
        return Look(self.camera.to_new.numpy(), table.contiguous().numpy(), 255 * still, gain, 255 * hidden, flaws)

    def through_camera(self, frames: np.ndarray) -> np.ndarray:
        images = resampled(as_images(frames), self.camera.to_old) / self.inside.clamp(min=1e-3)
        return images.mul(255).round().byte().permute(0, 2, 3, 1).numpy()


def fit_colours(painter: Painter, features: Tensor, images: Tensor, counted: Tensor) -> None:
    """Least squares from old features to new images, reweighted to pass over odd pixels and to change few colours.

    The light is a slope and a vignette so far. It is fitted alongside, or it would pass for a change of whatever colour
    lies to one side.
    """
    inside = counted & (painter.inside > 0.99)
    down, across = torch.meshgrid(*[torch.linspace(-1, 1, 4)] * 2, indexing="ij")
    lamps = torch.stack([across, down, across.square() + down.square()])[:, None]
    if painter.has_backdrop:  # which stands in the ground's place, and tells nothing of the other colours or the light
        inside &= features[:, 4] < 0.1
        lamps *= 0
    lights = log_light(lamps).expand(-1, len(images), -1, -1)[:, inside]
    x = features.movedim(1, -1)[inside]
    weights = torch.ones(len(x), 1)
    sizes = torch.ones(x.shape[1])
    for _ in range(20):
        unlit = (images / painter.light).movedim(1, -1)[inside]
        y = unlit - x[:, :3]
        pull = torch.diag(0.05 / (sizes + 1e-3))
        solver = torch.linalg.solve(x.T @ (weights * x) + pull, (weights * x).T)
        solution = solver @ y
        errors = y - x @ solution

        effects = lights[..., None] * unlit  # of each lamp, less what the colours could do as well
        effects -= x @ (solver @ effects)
        weighted = (weights * effects).flatten(1)
        step = torch.linalg.solve(weighted @ effects.flatten(1).T + torch.eye(3), weighted @ errors.flatten())
        painter.lamps.add_(torch.tensordot(step, lamps, dims=1))
        weights = 0.02 / (0.02 + errors.norm(dim=1, keepdim=True))
        sizes = torch.cat([solution[:4].norm().expand(4), solution[4:].norm(dim=1)])
    painter.affine[:] = solution[:4]
    painter.repaints[:] = solution[4:]


@torch.no_grad()
def start(painter: Painter, new: np.ndarray, old: np.ndarray) -> None:
    """No two frames show one moment, but two mean frames show one scene. So do two medians, where little moves."""
    features = painter.features(as_images(old[:: len(old) // 150 + 1]))
    painter.usual = features.mean(0, keepdim=True)
    fit_colours(painter, painter.usual, as_images(new).mean(0, keepdim=True), torch.tensor(True))

    painted = mixed(features, painter.paints) * painter.inside
    usual = painted.median(0).values
    is_steady = ((painted - usual).abs().amax(1) < 0.03).float().mean(0) > 0.7
    surplus = is_steady * (as_images(new).median(0).values / painter.light - usual)
    if painter.has_backdrop:  # behind a paddle's usual place it is seldom seen, and starts as its surroundings are
        known = painter.inside * is_steady * (features[:, 4].median(0).values > 0.9)
        around = smoothed(known * surplus, 1) / smoothed(known, 1).clamp(min=1e-9)
        painter.backdrop[:] = painter.inside * around.lerp(surplus, known)
        surplus *= painter.inside * painter.usual[0, 4] < 0.1
    painter.marks[:] = surplus


@torch.no_grad()
def find_ground(painter: Painter, new: np.ndarray, paired: np.ndarray) -> None:
    """A mean frame blends the ground with whatever is strewn evenly over it, but a median shows the ground alone.

    The old frames must be paired already, or any difference in who played would pass for something strewn.
    """
    mean = painter.features(as_images(paired[::2])).mean(0, keepdim=True)
    ground = painter.features(painter.palette[:1, :, None, None]).expand_as(mean)
    images = as_images(new[::2])
    is_ground = painter.usual[0, 4] > 0.5
    counted = torch.stack([torch.ones_like(is_ground), is_ground])
    fit_colours(painter, torch.cat([mean, ground]), torch.stack([images.mean(0), images.median(0).values]), counted)


def learn(painter: Painter, new: np.ndarray, paired: np.ndarray, pace: float) -> None:
    targets = as_images(new)
    features = painter.features(as_images(paired))
    groups = [{"params": [one], "lr": pace * RATES.get(name, 0.01)} for name, one in painter.named_parameters()]
    optimizer = torch.optim.Adam(groups, eps=1e-12, fused=True)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, STEPS)
    for _ in range(STEPS):
        rows = torch.randint(len(new), (6,))
        optimizer.zero_grad()
        loss = F.smooth_l1_loss(painter(features[rows]), targets[rows], beta=0.02) + painter.penalty()
        loss.backward()
        optimizer.step()
        scheduler.step()
        painter.keep_in_range()
