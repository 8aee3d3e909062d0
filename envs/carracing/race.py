"""Two simulators of one race: Gymnasium's own, and a faster one that gives the same numbers to the last bit."""

import math
from typing import Any

import Box2D
import numpy as np
from gymnasium.envs.box2d import car_dynamics, car_racing

from envs.carracing.track import survey

DT = 1.0 / car_racing.FPS
# What Gymnasium's actions (idle, right, left, gas, brake) ask for: steering angle, throttle, and whether to brake.
CONTROLS = ((0.0, 0.0, False), (-0.6, 0.0, False), (0.6, 0.0, False), (0.0, 0.2, False), (0.0, 0.0, True))

# Floating-point products depend on their order, so these and `Race.roll` keep Gymnasium's.
ENGINE = DT * car_dynamics.ENGINE_POWER
INERTIA = car_dynamics.WHEEL_MOMENT_OF_INERTIA
RADIUS = car_dynamics.WHEEL_R * car_dynamics.SIZE
STIFFNESS = 205000 * car_dynamics.SIZE * car_dynamics.SIZE
ROAD_GRIP = car_dynamics.FRICTION_LIMIT
GRASS_GRIP = ROAD_GRIP * 0.6
BRAKING = 15 * 0.8  # radians a second that a wheel loses in one frame
WHEEL_CATEGORY = 0x0020


class Tiles(Box2D.b2ContactListener):
    """Counts the tiles under each wheel, and pays for each tile the first time that a wheel touches it."""

    def __init__(self, count: int) -> None:
        super().__init__()
        self.unvisited = set(range(count))
        self.under_wheel = [0, 0, 0, 0]
        self.prize = 1000.0 / count
        self.reward = 0.0

    def BeginContact(self, contact: Any) -> None:
        tile, wheel = contact.fixtureA.userData, contact.fixtureB.userData  # Box2D puts the older fixture first
        self.under_wheel[wheel] += 1
        if tile in self.unvisited:
            self.unvisited.remove(tile)
            self.reward += self.prize

    def EndContact(self, contact: Any) -> None:
        self.under_wheel[contact.fixtureB.userData] -= 1


class Race:
    """One episode on Gymnasium's track, car and Box2D solver, without its drawing and skid marks."""

    def __init__(self, rng: np.random.Generator) -> None:
        self.track, tiles, self.polygons = survey(rng)
        self.tiles = Tiles(len(tiles))
        self.world = Box2D.b2World((0, 0), contactListener=self.tiles)
        self.world.continuousPhysics = False  # nothing here collides

        # One body carries every tile, since each Box2D step visits every body. Only wheels touch the tiles.
        road = self.world.CreateStaticBody()
        shape = Box2D.b2PolygonShape()
        sensor = Box2D.b2FixtureDef(shape=shape, isSensor=True, maskBits=WHEEL_CATEGORY)
        for index, corners in enumerate(tiles.tolist()):
            shape.vertices = corners
            road.CreateFixture(sensor).userData = index

        car = car_dynamics.Car(self.world, *self.track[0][1:4])
        for index, wheel in enumerate(car.wheels):
            wheel.ClearUserData()  # a wheel that refers to itself through Box2D is never freed
            wheel.fixtures[0].userData = index
        self.hull = car.hull
        # These are views of Box2D's own memory, so they stay current. Asking for them at each frame is slow.
        self.position = car.hull.position
        self.velocity = car.hull.linearVelocity
        self.wheels = [(wheel, wheel.joint, wheel.transform.q, wheel.linearVelocity) for wheel in car.wheels]
        self.spins = [0.0, 0.0, 0.0, 0.0]
        self.throttle = self.time = self.paid = 0.0
        self.roll(*CONTROLS[0])

    @property
    def score(self) -> float:
        return self.tiles.reward

    @property
    def tiles_left(self) -> int:
        return len(self.tiles.unvisited)

    @property
    def touches_road(self) -> bool:
        return any(self.tiles.under_wheel)

    def advance(self, action: int) -> tuple[float, bool]:
        """Play one frame. Returns its reward, and whether the car has left the playfield."""
        self.roll(*CONTROLS[action])
        self.tiles.reward -= 0.1
        reward = self.tiles.reward - self.paid
        self.paid = self.tiles.reward
        if abs(self.position.x) > car_racing.PLAYFIELD or abs(self.position.y) > car_racing.PLAYFIELD:
            return -100.0, True
        return reward, False

    def roll(self, steering: float, throttle: float, braking: bool) -> None:
        """Turn the controls into a force on each tyre, and let Box2D move the car."""
        rise = throttle - self.throttle
        self.throttle += 0.1 if rise > 0.1 else rise
        spins, on_road = self.spins, self.tiles.under_wheel
        for index, (wheel, joint, axle, velocity) in enumerate(self.wheels):
            spin = spins[index]
            if index < 2:  # the front wheels steer and the rear wheels drive
                turn = 50.0 * (steering - joint.angle)
            else:
                turn = 50.0 * -joint.angle
                spin += ENGINE * self.throttle / INERTIA / (abs(spin) + 5.0)
            joint.motorSpeed = 3.0 if turn > 3.0 else -3.0 if turn < -3.0 else turn
            if braking:
                spin -= math.copysign(min(BRAKING, abs(spin)), spin)

            # A tyre pushes against its slip, along and across itself, as hard as its grip allows.
            cos, sin = axle.c, axle.s
            vx, vy = velocity.x, velocity.y
            along = (spin * RADIUS - (cos * vy - sin * vx)) * STIFFNESS
            across = -(cos * vx + sin * vy) * STIFFNESS
            force = math.sqrt(along * along + across * across)
            grip = ROAD_GRIP if on_road[index] else GRASS_GRIP
            if force > grip:
                along, across = along / force * grip, across / force * grip
            spins[index] = spin - DT * along * RADIUS / INERTIA
            wheel.ApplyForceToCenter((across * cos - along * sin, across * sin + along * cos), True)
        self.world.Step(DT, 180, 60)
        self.time += DT


class StockRace(car_racing.CarRacing):
    """The same episode on Gymnasium's unchanged simulator, which draws only when asked."""

    reward: float

    def __init__(self, rng: np.random.Generator) -> None:
        super().__init__(continuous=False)
        self.np_random = rng
        self.reset()

    @property
    def hull(self) -> Any:
        assert self.car is not None
        return self.car.hull

    @property
    def tiles_left(self) -> int:
        return len(self.track) - self.tile_visited_count

    @property
    def touches_road(self) -> bool:
        assert self.car is not None
        return any(wheel.tiles for wheel in self.car.wheels)

    def advance(self, action: int) -> tuple[float, bool]:
        _, reward, _, _, info = self.step(action)
        return reward, info.get("lap_finished") is False

    def _render(self, mode: str) -> Any:
        """`step` calls this for every frame; `draw` does the work instead."""
        self.shown_reward = self.reward  # the dashboard is drawn before the frame's cost is charged

    def draw(self, size: int, background: Any, grass: Any, zoom: float) -> np.ndarray:
        self.bg_color, self.grass_color = background, grass
        stock_zoom, car_racing.ZOOM = car_racing.ZOOM, zoom  # Gymnasium keeps the zoom in a global
        reward, self.reward = self.reward, self.shown_reward
        try:
            frame = super()._render("state_pixels")
        finally:
            car_racing.ZOOM, self.reward = stock_zoom, reward
        return frame if len(frame) == size else self._create_image_array(self.surf, (size, size))

    def __del__(self) -> None:
        self._destroy()
