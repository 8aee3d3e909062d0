"""CarRacing's track for a random generator: the one that Gymnasium lays, to the last bit, but quicker.

A surveyor walks round the origin, steering for one waypoint after another. A late lap, by when its path has settled,
is the centre line. Floating-point sums and products depend on their order, so the order here is not free.
"""

import math
from typing import NamedTuple

import numpy as np
from gymnasium.envs.box2d.car_racing import BORDER, SCALE, TRACK_DETAIL_STEP, TRACK_RAD, TRACK_TURN_RATE, TRACK_WIDTH

from envs.names import Colour

WAYPOINTS = 12
LAPS = 5
MAX_STRIDES = 2500
START_LINE = math.tau * -0.5 / WAYPOINTS  # its bearing from the origin
BEND_TILES = 4  # so many sharp turns to one side get a kerb
ROAD_SHADES = ((102, 102, 102), (104, 104, 104), (107, 107, 107))
KERB_SHADES = ((255, 255, 255), (255, 0, 0))

Point = tuple[float, float, float, float]  # bearing from the origin, heading, x, y


class Track(NamedTuple):
    centre: list[Point]
    tiles: np.ndarray  # (tiles, 4 corners, 2)
    polygons: list[tuple[np.ndarray, Colour]]  # tiles and kerbs, in the order that they are painted


def waypoints(rng: np.random.Generator) -> list[tuple[float, float, float]]:
    """A bearing, x and y in each sector of the circle. The two beside the start line are always the same."""
    draws = rng.uniform((0, TRACK_RAD / 3), (math.tau / WAYPOINTS, TRACK_RAD), (WAYPOINTS, 2))
    draws[[0, -1]] = 0, 1.5 * TRACK_RAD
    offsets, radii = draws.T.tolist()
    bearings = [math.tau * sector / WAYPOINTS + offset for sector, offset in enumerate(offsets)]
    return [(b, r * math.cos(b), r * math.sin(b)) for b, r in zip(bearings, radii, strict=True)]


def walk(goals: list[tuple[float, float, float]]) -> list[Point]:
    """The surveyor's strides."""
    x, y = 1.5 * TRACK_RAD, 0.0
    heading = 0.0
    goal = laps = 0
    goal_bearing, goal_x, goal_y = goals[goal]
    was_south = False
    path: list[Point] = []
    for _ in range(MAX_STRIDES):
        bearing = math.atan2(y, x)
        if bearing < 0:
            was_south = True
            bearing += math.tau
        elif was_south and bearing > 0:
            was_south = False
            laps += 1
        while bearing > goal_bearing:
            goal = (goal + 1) % WAYPOINTS
            goal_bearing, goal_x, goal_y = goals[goal]
            if goal == 0:
                bearing -= math.tau

        cos, sin = math.cos(heading), math.sin(heading)  # these point to the surveyor's right
        while abs(heading - bearing) > 1.5 * math.pi:
            heading -= math.copysign(math.tau, heading - bearing)
        before = heading
        to_the_right = (cos * (goal_x - x) + sin * (goal_y - y)) * SCALE
        if abs(to_the_right) > 0.3:
            turn = 0.001 * to_the_right
            heading -= turn if abs(turn) < TRACK_TURN_RATE else math.copysign(TRACK_TURN_RATE, turn)
        x -= sin * TRACK_DETAIL_STEP
        y += cos * TRACK_DETAIL_STEP
        path.append((bearing, (before + heading) / 2, x, y))
        if laps == LAPS:
            break
    return path


def last_lap(path: list[Point]) -> list[Point] | None:
    """None if there is no whole lap, or if its ends do not meet."""
    past_the_line = np.array([point[0] for point in path]) > START_LINE
    crossings = 1 + np.flatnonzero(past_the_line[1:] & ~past_the_line[:-1])
    if len(crossings) < 2:
        return None
    lap = path[crossings[-2] : crossings[-1] - 1]
    _, heading, first_x, first_y = lap[0]
    _, _, last_x, last_y = lap[-1]
    gap_x = math.cos(heading) * (first_x - last_x)
    gap_y = math.sin(heading) * (first_y - last_y)
    return lap if math.sqrt(gap_x * gap_x + gap_y * gap_y) <= TRACK_DETAIL_STEP else None


def has_kerb(turns: np.ndarray) -> np.ndarray:
    """Which tiles lie in a bend, given how far the road turns on each."""
    sharp = np.sign(turns) * (np.abs(turns) > TRACK_TURN_RATE * 0.2)
    ends_a_bend = np.abs(sum(np.roll(sharp, back) for back in range(BEND_TILES))) == BEND_TILES
    for tile in range(BEND_TILES - 1):  # a bend across the start line gets a longer kerb
        ends_a_bend[tile - BEND_TILES + 1 :] |= ends_a_bend[tile]
    return np.any([np.roll(ends_a_bend, -ahead) for ahead in range(BEND_TILES)], axis=0)


def survey(rng: np.random.Generator) -> Track:
    centre = None
    while centre is None:
        centre = last_lap(walk(waypoints(rng)))
    points = np.array(centre)
    headings, places = points[:, 1], points[:, 2:]
    rights = np.array([(math.cos(heading), math.sin(heading)) for heading in headings.tolist()])  # numpy's may differ
    previous = np.arange(len(centre)) - 1

    def strip(near: np.ndarray, far: np.ndarray) -> np.ndarray:
        """A quadrilateral back from each point, between two distances to the right of the centre line."""
        front = [places + distance * rights for distance in (near, far)]
        back = [places[previous] + distance * rights[previous] for distance in (far, near)]
        return np.stack(front + back, axis=1)

    turns = headings - headings[previous]
    side = -np.sign(turns)[:, None]
    tiles = strip(np.array(-TRACK_WIDTH), np.array(TRACK_WIDTH))
    kerbs = strip(side * TRACK_WIDTH, side * (TRACK_WIDTH + BORDER))
    polygons: list[tuple[np.ndarray, Colour]] = []
    for tile, kerbed in enumerate(has_kerb(turns)):
        polygons.append((tiles[tile], ROAD_SHADES[tile % 3]))
        if kerbed:
            polygons.append((kerbs[tile], KERB_SHADES[tile % 2]))
    return Track(centre, tiles, polygons)
