"""CarRacing. Its visuals and tasks are rows of data on one environment."""

import math
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.box2d.car_racing import FPS

from envs.carracing.race import Race, StockRace
from envs.carracing.renderer import Renderer
from envs.names import Colour, Refusal, hex_colour, plain_name

ENV_ID = "CarRacing-v3"
NEAR_ZOOM, FAR_ZOOM = 2.7, 1.0
SCREEN_SIZE = 192
PRACTICE_SPEED = 0.8  # of a task's limit

# name: (background, grass patches)
COLOURS: dict[str, tuple[Colour, Colour]] = {
    "green": ((102, 204, 102), (102, 230, 102)),
    "red": ((204, 102, 102), (230, 102, 102)),
    "blue": ((102, 102, 204), (102, 102, 230)),
    "yellow": ((230, 230, 102), (255, 255, 102)),
}
MULTICOLOR = ("green", "red", "blue")


@dataclass(frozen=True)
class Task:
    actions: tuple[int, ...] = (0, 1, 2, 3, 4)  # as Gymnasium numbers them: idle, right, left, gas, brake
    frames: int = 1000
    frame_cost: float = 0.1
    speed_limit: float = math.inf  # going faster costs 100 and ends the episode


TASKS = {
    "standard": Task(),
    "slow": Task(frames=3000, frame_cost=0.0, speed_limit=35.0),
    "scrambled": Task(actions=(1, 2, 3, 4, 0)),
    "no_idle": Task(actions=(1, 2, 3, 4)),
}


def visual_name(visual: str) -> str:
    """The one spelling of a visual: `Red_Far` is `red-far`, and `green-far` is `far`."""
    name = plain_name(visual).replace("multicolour", "multicolor")
    if name in ("far", "green_far"):
        return "far"
    colour = name.removesuffix("_far")
    if colour not in COLOURS and colour != "multicolor" and not hex_colour(colour):
        known = ", ".join(COLOURS)
        raise Refusal(
            f"unknown CarRacing visual {visual!r}: use {known}, far, multicolor, six hex digits or COLOUR-far"
        )
    return colour if colour == name else f"{colour}-far"


def task_name(task: str) -> str:
    if plain_name(task) not in TASKS:
        raise Refusal(f"unknown CarRacing task {task!r}: use {', '.join(TASKS)}")
    return plain_name(task)


def look(visual: str, episode: int = 0) -> tuple[Colour, Colour, float]:
    """A visual's background, grass and zoom. Only `multicolor` depends on the episode."""
    name = "green-far" if visual == "far" else visual
    zoom = FAR_ZOOM if name.endswith("-far") else NEAR_ZOOM
    colour = name.removesuffix("-far")
    if colour == "multicolor":
        colour = MULTICOLOR[episode % len(MULTICOLOR)]
    if background := hex_colour(colour):
        # As in the named colours, the patches differ by 26 in the strongest channel.
        top = max(background)
        patch = top + 26 if top < 230 else top - 26
        red, green, blue = (patch if level == top else level for level in background)
        return background, (red, green, blue), zoom
    return *COLOURS[colour], zoom


def recolour(frames: np.ndarray, source: str, target: str) -> np.ndarray:
    """Repaint the ground of frames in pixel space, blending where a pixel is partly road."""
    old_background, old_grass, old_zoom = look(source)
    background, grass, zoom = look(target)
    road = np.float32(104)
    old = np.array([old_background, old_grass], np.float32) - road
    if old_zoom != zoom or "multicolor" in source + target or np.ptp(old_background) < 32:
        raise Refusal(f"{source} cannot be recoloured as {target}, which needs one camera and a ground of one "
                      "clear colour: use --pairing replay")  # fmt: skip

    # A pixel is ground as far as its tint is the ground's, and grass as far as it is brighter than that explains.
    pixels = frames.astype(np.float32) - road
    tint = old[0] - old[0].mean()
    amount = (pixels @ tint / (old[0] @ tint)).clip(0)[..., None]
    step = old[1] - old[0]
    grassy = ((amount - 1) * (old[0] @ tint) / (step @ tint)).clip(0, 1)
    share = amount.clip(0, 1)
    # The car and the kerbs have tints too, but are far from any blend of road and ground.
    is_ground = np.abs(pixels - share * old[0] - grassy * step).max(axis=-1, keepdims=True) < 48
    is_ground[..., math.ceil(frames.shape[-2] * 7 / 8) :, :, :] = False  # the dashboard
    change = share * np.subtract(background, old_background) + grassy * (np.subtract(grass, background) - step)
    return np.rint(frames + is_ground * change).clip(0, 255).astype(np.uint8)


class CarRacing(gym.Env[np.ndarray, Any], gym.utils.EzPickle):
    """Gymnasium's discrete CarRacing under any visual and task. Observations are (frame_stack, size, size, 3)."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": FPS}  # noqa: RUF012
    race: Race | StockRace
    video_size = SCREEN_SIZE  # of `render()`

    def __init__(
        self,
        visual: str = "green",
        task: str = "standard",
        size: int = 96,
        frame_skip: int = 1,
        frame_stack: int = 1,
        renderer: str = "opencv",
        render_mode: str | None = "rgb_array",
    ) -> None:
        gym.utils.EzPickle.__init__(self, visual, task, size, frame_skip, frame_stack, renderer, render_mode)
        if renderer not in ("opencv", "gymnasium"):
            raise Refusal(f"unknown renderer {renderer!r}: use opencv or gymnasium")
        self.visual = visual_name(visual)
        self.task = TASKS[task_name(task)]
        self.size = size
        self.frame_skip = frame_skip
        self.frame_stack = frame_stack
        self.renderer = renderer
        self.render_mode = render_mode
        self.metadata = {**self.metadata, "render_fps": FPS / frame_skip}
        self.observation_space = gym.spaces.Box(0, 255, (frame_stack, size, size, 3), np.uint8)
        self.action_space = gym.spaces.Discrete(len(self.task.actions))
        self.episode = -1

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.episode = self.episode + 1 if seed is None else seed
        self.race = Race(self.np_random) if self.renderer == "opencv" else StockRace(self.np_random)
        self.renderers: dict[int, Renderer] = {}
        self.frame = 0
        self.stack = [self.draw(self.size)] * self.frame_stack
        return np.array(self.stack), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        race, task = self.race, self.task
        if not 0 <= action < len(task.actions):
            raise gym.error.InvalidAction(f"action {action} is not in {self.action_space}")
        total = 0.0
        info = {}
        for _ in range(self.frame_skip):
            reward, failed = race.advance(task.actions[action])
            if task.speed_limit < math.inf and race.hull.linearVelocity.length > task.speed_limit:
                reward, failed = -100.0, True
            total += reward if failed else reward + (0.1 - task.frame_cost)  # the race has charged 0.1
            self.frame += 1
            terminated = failed or not race.tiles_left
            truncated = self.frame >= task.frames
            if terminated:
                info["lap_finished"] = not failed
            if terminated or truncated:
                break
        self.stack = [*self.stack[1:], self.draw(self.size)]
        return np.array(self.stack), total, terminated, truncated, info

    def render(self) -> Any:
        return self.draw(self.video_size)

    def screens(self) -> list[np.ndarray]:
        return [self.draw(max(SCREEN_SIZE, self.size))]

    def draw(self, size: int) -> np.ndarray:
        if isinstance(self.race, StockRace):
            return self.race.draw(size, *look(self.visual, self.episode))
        if size not in self.renderers:
            self.renderers[size] = Renderer(self.race, size, *look(self.visual, self.episode))
        return self.renderers[size].draw()


def make_carracing(
    visual: str = "green",
    task: str = "standard",
    size: int = 96,
    frame_skip: int = 1,
    frame_stack: int = 1,
    renderer: str = "opencv",
) -> CarRacing:
    """A CarRacing variation. `renderer="gymnasium"` is the reference: Gymnasium's own simulator and pygame drawing."""
    settings = dict(visual=visual, task=task, size=size, frame_skip=frame_skip, frame_stack=frame_stack)
    env = CarRacing(**settings, renderer=renderer)  # type: ignore[arg-type]
    env.spec = gym.envs.registration.EnvSpec(ENV_ID, f"{__name__}:CarRacing", kwargs=settings | {"renderer": renderer})
    return env


class PracticeLaps(gym.Wrapper[np.ndarray, Any, np.ndarray, Any], gym.utils.RecordConstructorArgs):
    """For training: gives up after `patience` frames with no new tile, and reports the finish as a truncation.

    Nothing in a frame shows that the lap is about to end, so the critic should value the finish like any other road.
    A speed limit is stricter here: a car that hugs it has no room for another encoder to misread the gauge.
    """

    def __init__(self, env: gym.Env[np.ndarray, Any], patience: int) -> None:
        gym.utils.RecordConstructorArgs.__init__(self, patience=patience)
        super().__init__(env)
        self.patience = patience
        self.last_tile = 0

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        self.last_tile = 0
        return self.env.reset(seed=seed, options=options)

    def step(self, action: Any) -> tuple[np.ndarray, Any, bool, bool, dict[str, Any]]:
        game: Any = self.unwrapped
        tiles_left = game.race.tiles_left
        observation, reward, terminated, truncated, info = self.env.step(action)
        if game.race.tiles_left < tiles_left:
            self.last_tile = game.frame
        if info.get("lap_finished"):
            terminated, truncated = False, True
        elif game.race.hull.linearVelocity.length > PRACTICE_SPEED * game.task.speed_limit:
            reward, terminated = -100.0, True
        return observation, reward, terminated, truncated or game.frame - self.last_tile >= self.patience, info


class OffRoadCost(gym.Wrapper[np.ndarray, Any, np.ndarray, Any], gym.utils.RecordConstructorArgs):
    """For training: charges `cost` each time that the last wheel leaves the road.

    A cut corner loses only a few tiles at the time, but the lap can then never be finished.
    """

    def __init__(self, env: gym.Env[np.ndarray, Any], cost: float) -> None:
        gym.utils.RecordConstructorArgs.__init__(self, cost=cost)
        super().__init__(env)
        self.cost = cost

    def step(self, action: Any) -> tuple[np.ndarray, Any, bool, bool, dict[str, Any]]:
        game: Any = self.unwrapped
        was_on_road = game.race.touches_road
        observation, reward, terminated, truncated, info = self.env.step(action)
        if was_on_road and not game.race.touches_road:
            reward = float(reward) - self.cost
        return observation, reward, terminated, truncated, info


def follow_track(env: gym.Env[np.ndarray, Any], speed: float) -> int:
    """A scripted driver for collecting anchors. Unlike an agent, it reads the simulator."""
    game: Any = env.unwrapped
    hull = game.race.hull
    centre = np.array(game.race.track)[:, 2:]
    nearest = int(np.argmin(((centre - tuple(hull.position)) ** 2).sum(axis=1)))
    now = hull.linearVelocity.length
    near, far = (hull.GetLocalPoint(tuple(centre[(nearest + ahead) % len(centre)])) for ahead in (4, 4 + int(now / 7)))
    bearing = math.atan2(near.x, near.y) + 0.12 * hull.angularVelocity
    wanted = min(speed / (1 + abs(math.atan2(far.x, far.y))), game.task.speed_limit - 5)
    if now > 1.25 * wanted:
        action = 4
    elif abs(bearing) > 0.12 and now > 5:
        action = 1 if bearing > 0 else 2
    else:
        action = 3 if now < wanted else 0
    return game.task.actions.index(action if action in game.task.actions else 3)
