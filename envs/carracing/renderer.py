"""Draws a race with OpenCV, straight at the observation's size.

The track is painted once, into a map. A frame is one affine cut from that map, with the car and the dashboard laid
over it. Those repeat, so they are cached. Positions are in Gymnasium's window of 1000 x 800 pixels.
"""

import math
from functools import lru_cache
from typing import Any

import cv2
import numpy as np
import pygame
from gymnasium.envs.box2d import car_dynamics
from gymnasium.envs.box2d.car_racing import GRASS_DIM, PLAYFIELD, SCALE, WINDOW_H, WINDOW_W

from envs.carracing.race import Race
from envs.names import Colour

cv2.setNumThreads(1)  # frames are too small to share out, and runs side by side would fight over the threads

CAR_X, CAR_Y = WINDOW_W / 2, WINDOW_H * 3 / 4
DASHBOARD_Y = WINDOW_H * 7 // 8
WHITE, BLUE, VIOLET, GREEN, RED = (255, 255, 255), (0, 0, 255), (51, 0, 255), (0, 255, 0), (255, 0, 0)
WHEEL_GAUGES = ((175, BLUE), (200, BLUE), (225, VIOLET), (250, VIOLET))
FINE = 4  # polygons are filled this many times too large and averaged down, which smooths their edges
PRODUCTS = np.rint(np.outer(range(256), range(256)) / 255).astype(np.uint8)  # of two levels, as a level
SHIFT = 4  # fractional bits in the coordinates that OpenCV's fills take


def coverage(start: float, stop: float, pixels: int) -> np.ndarray:
    """How much of each pixel in a line lies between two positions."""
    edges = np.arange(pixels)
    return np.clip(np.minimum(stop, edges + 1) - np.maximum(start, edges), 0, 1)


def fixed_point(points: np.ndarray) -> np.ndarray:
    return np.rint((points - 0.5) * 2**SHIFT).astype(np.int32)


def halve(image: np.ndarray) -> np.ndarray:
    return cv2.resize(image, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)


@lru_cache(maxsize=8)
def lawn(side: int, background: Colour, grass: Colour) -> np.ndarray:
    """The whole playfield without a track. Maps have a fourth, unused channel, with which OpenCV is faster."""
    patch = GRASS_DIM * side / (2 * PLAYFIELD)
    stripes = np.sum([coverage(i * patch, (i + 1) * patch, side) for i in range(0, 40, 2)], axis=0, dtype=np.float32)
    shades = np.rint(np.linspace((*background, 0), (*grass, 0), 256)).astype(np.uint8)
    kinds, kind_of_row = np.unique(stripes, return_inverse=True)  # most rows are alike
    return shades[np.rint(255 * np.outer(kinds, stripes)).astype(np.uint8)][kind_of_row]


def paint_map(polygons: list[tuple[np.ndarray, Colour]], side: int, background: Colour, grass: Colour) -> np.ndarray:
    """The playfield with the road and the kerbs on it, `side` pixels square."""
    corners = (np.array([corners for corners, _ in polygons]) + PLAYFIELD) * (side / (2 * PLAYFIELD))
    low = np.floor(corners.min(axis=(0, 1))).astype(int).clip(0)
    high = np.ceil(corners.max(axis=(0, 1))).astype(int)
    field = lawn(side, background, grass).copy()
    circuit = field[low[1] : high[1], low[0] : high[0]]
    large = cv2.resize(circuit, None, fx=2, fy=2, interpolation=cv2.INTER_NEAREST)
    for quad, (_, colour) in zip(fixed_point((corners - low) * 2), polygons, strict=True):
        cv2.fillConvexPoly(large, quad, colour, cv2.LINE_8, SHIFT)
    circuit[:] = halve(large)
    return field


@lru_cache(maxsize=512)
def car_sprite(size: int, zoom: float) -> tuple[tuple[slice, slice], np.ndarray, np.ndarray]:
    """Where the car sits in a frame, the rows of `PRODUCTS` that dim the ground under it, and its own colours."""
    parts: list[tuple[Any, Colour]] = []
    outline = np.array([(-1, 1), (1, 1), (1, -1), (-1, -1)]) * (car_dynamics.WHEEL_W, car_dynamics.WHEEL_R)
    parts += [(outline + centre, (10, 10, 10)) for centre in car_dynamics.WHEELPOS]  # black, with a grey tread
    parts += [(getattr(car_dynamics, f"HULL_POLY{i}"), (204, 0, 0)) for i in (1, 2, 3, 4)]

    fine = FINE * math.ceil(192 / size)
    scale = np.array([size / WINDOW_W, size / WINDOW_H])
    shapes = [(np.multiply(part, (1, -1)) * car_dynamics.SIZE * zoom + (CAR_X, CAR_Y)) * scale for part, _ in parts]
    low = np.floor(np.concatenate(shapes).min(axis=0)).astype(int)
    width, height = np.ceil(np.concatenate(shapes).max(axis=0)).astype(int) - low
    large = np.zeros((height * fine, width * fine, 4), np.uint8)
    for shape, (_, colour) in zip(shapes, parts, strict=True):
        cv2.fillPoly(large, [fixed_point((shape - low) * fine)], (*colour, 255), shift=SHIFT)
    sprite = cv2.resize(large, (width, height), interpolation=cv2.INTER_AREA)
    place = np.s_[low[1] : low[1] + height, low[0] : low[0] + width]
    return place, 256 * (255 - sprite[..., [3, 3, 3]].astype(np.intp, order="C")), sprite[..., :3].copy()


def dashboard_layer(size: int, left: int, top: int, shape: np.ndarray, colour: Colour) -> np.ndarray:
    """The frame's dashboard rows, black but for one shape, whose values are 0 to 1 for each pixel of the window."""
    height, width = shape.shape
    rows = shrinker(size, WINDOW_H)[size * 7 // 8 :, top : top + height]
    columns = shrinker(size, WINDOW_W)[:, left : left + width]
    return np.rint((rows @ shape @ columns.T)[..., None] * colour).astype(np.uint8)


@lru_cache(maxsize=16)
def shrinker(size: int, length: int) -> np.ndarray:
    """The matrix that averages a line of `length` pixels down to `size`."""
    step = length / size
    return np.array([coverage(i * step, (i + 1) * step, length) / step for i in range(size)], np.float32)


@lru_cache(maxsize=4096)
def gauge(size: int, x0: int, x1: int, y0: int, y1: int, colour: Colour) -> np.ndarray:
    left, right = np.clip(sorted((x0, x1)), 0, WINDOW_W - 1)
    top, bottom = np.clip(sorted((y0, y1)), DASHBOARD_Y, WINDOW_H - 1)
    return dashboard_layer(size, left, top, np.ones((bottom - top + 1, right - left + 1), np.float32), colour)


@lru_cache(maxsize=1024)
def wheel_gauges(size: int, *tops: int | None) -> np.ndarray:
    """The four together. Two that share a pixel may round to over 255 between them, so their sum saturates."""
    layer = np.zeros_like(score_digits(size, 0))
    for (left, colour), top in zip(WHEEL_GAUGES, tops, strict=True):
        if top is not None:
            cv2.add(layer, gauge(size, left, left + 24, top, 780, colour), layer)
    return layer


@lru_cache(maxsize=1)
def score_font() -> pygame.font.Font:
    pygame.font.init()
    pygame.register_quit(score_font.cache_clear)  # closing any of Gymnasium's envs quits pygame, and spoils its fonts
    return pygame.font.Font(pygame.font.get_default_font(), 42)


@lru_cache(maxsize=2048)
def score_digits(size: int, score: int) -> np.ndarray:
    text = score_font().render(f"{score:04d}", True, WHITE)
    place = text.get_rect(center=(60, 750))
    return dashboard_layer(size, place.left, place.top, pygame.surfarray.array_alpha(text).T / np.float32(255), WHITE)


class Renderer:
    """Draws one race, under one look, at one size."""

    def __init__(self, race: Race, size: int, background: Colour, grass: Colour, zoom: float) -> None:
        self.race = race
        self.size = size
        self.zoom = zoom
        # About one map pixel to a frame pixel, then halved again and again for the opening zoom.
        side = 32 * math.ceil(2 * PLAYFIELD * zoom * SCALE * size / WINDOW_H / 32)
        self.maps = [paint_map(race.polygons, side, background, grass)]
        while len(self.maps) < 5:
            self.maps.append(halve(self.maps[-1]))
        self.ground_rows = math.ceil(size * 7 / 8)
        self.camera = np.empty((2, 3))
        self.view = np.zeros((size, size, 4), np.uint8)  # the dashboard's rows stay black

    def draw(self) -> np.ndarray:
        race, size = self.race, self.size
        zoom = self.zoom * SCALE
        if race.time < 1:
            zoom = 0.1 * SCALE * (1 - race.time) + zoom * race.time
            ground = self.maps[min(max(round(math.log2(self.zoom * SCALE / zoom)), 0), len(self.maps) - 1)]
        else:
            ground = self.maps[0]
            del self.maps[1:]

        # The camera takes a frame pixel to a map pixel. It follows the car, which points up.
        position, angle = race.position, race.hull.angle
        density = len(ground) / (2 * PLAYFIELD)
        cos, sin = math.cos(angle) * density / zoom, math.sin(angle) * density / zoom
        wide, high = WINDOW_W / size, WINDOW_H / size
        right, down = wide / 2 - CAR_X - 0.5, high / 2 - CAR_Y - 0.5
        self.camera.flat = (  # type: ignore[misc, assignment]
            cos * wide, sin * high, cos * right + sin * down + (position.x + PLAYFIELD) * density - 0.5,
            sin * wide, -cos * high, sin * right - cos * down + (position.y + PLAYFIELD) * density - 0.5,
        )  # fmt: skip
        rows = self.ground_rows
        cv2.warpAffine(ground, self.camera, (size, rows), self.view[:rows], cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP)
        frame = cv2.cvtColor(self.view, cv2.COLOR_RGBA2RGB)
        if size % 8:  # the dashboard's edge falls inside a row
            frame[rows - 1] = frame[rows - 1] * (size * 7 / 8 % 1)

        place, through, car = car_sprite(size, zoom)
        frame[place] = PRODUCTS.take(through + frame[place]) + car
        self.draw_dashboard(frame[size * 7 // 8 :])
        return frame

    def draw_dashboard(self, dashboard: np.ndarray) -> None:
        race, size = self.race, self.size
        speed = race.velocity.length
        steering = race.wheels[0][1].angle
        yaw = race.hull.angularVelocity
        dashboard += score_digits(size, round(race.score))
        if speed > 1e-4:
            dashboard += gauge(size, 125, 150, int(780 - 0.4 * speed), 780, WHITE)
        tops = [int(780 - 0.2 * spin) if abs(spin) > 1e-4 else None for spin in race.spins]  # a still wheel has none
        dashboard += wheel_gauges(size, *tops)
        if abs(steering) > 1e-4:
            dashboard += gauge(size, 500, int(500 - 250 * steering), 720, 760, GREEN)
        if abs(yaw) > 1e-4:
            dashboard += gauge(size, 750, int(750 - 20 * yaw), 720, 760, RED)
