"""Atari games with the usual preprocessing, in colour unless asked otherwise."""

import re
from difflib import get_close_matches
from functools import cache, partial
from typing import Any

import ale_py
import gymnasium as gym
import numpy as np

from envs.atari.backgrounds import NaturalBackground
from envs.atari.shrinker import Grey, Shrinker
from envs.names import Refusal

ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)

MAX_FRAMES = 108_000  # half an hour of play
# The screen's rows between the scoreboard and the bottom edge. Other games are not cropped.
PLAYFIELDS = dict.fromkeys(("pong", "boxing", "breakout"), np.s_[34:194])
STEADY_GAMES = ("pong", "boxing", "breakout")  # known not to flicker, nor to draw on the emulator's generator


def short_name(env_id: str) -> str:
    return re.sub(r"^ale/|(noframeskip|deterministic)?-v[045]$|[_ ]", "", env_id.strip().lower())


@cache
def known_games() -> dict[str, str]:
    return {
        short_name(known): known
        for ending in ("-v5", "NoFrameskip-v4")  # some games have only the first
        for known, spec in gym.registry.items()
        if known.endswith(ending) and "ale_py" in str(spec.entry_point)
    }


def is_game(env_id: str) -> bool:
    """Whether an id names an Atari game. A user's own env may be called `Adventure-v0` too."""
    if env_id in gym.registry and "ale_py" not in str(gym.registry[env_id].entry_point):
        return False
    return short_name(env_id) in known_games()


def game_id(env_id: str) -> str:
    """The one spelling of a game: `pong` and `ALE/Pong-v5` are `PongNoFrameskip-v4`, so nothing skips twice."""
    games = known_games()
    name = short_name(env_id)
    if name not in games:
        nearest = get_close_matches(name, games) or [known for known in games if known in name] or ["pong"]
        raise Refusal(f"unknown game {env_id!r}: use an Atari id such as {games[nearest[0]]}")
    return games[name]


def own_sticky_actions(env_id: str) -> float:
    """How often the game repeats an action when Gymnasium makes it under this very id."""
    return 0.25 if re.search(r"-v[05]$", env_id.strip().lower()) else 0.0


def skips_at_random(env_id: str) -> bool:
    """Whether Gymnasium, under this very id, holds each action for 2 to 4 frames."""
    return bool(re.search(r"(?<!noframeskip)(?<!deterministic)-v[04]$", env_id.strip().lower()))


def needs_max_pool(env_id: str) -> bool:
    """Many games draw their sprites on alternate frames, so that one frame shows only some of them."""
    return short_name(env_id) not in STEADY_GAMES


class Camera:
    """One view of a game: its screen over a background, pooled, cropped, shrunk and stacked."""

    def __init__(
        self, screen: NaturalBackground, size: int, frame_stack: int, crop: bool, max_pool: bool, grey: Grey
    ) -> None:
        game: Any = screen.unwrapped
        rows = PLAYFIELDS[game._game] if crop and game._game in PLAYFIELDS else slice(None)
        self.screen = screen
        self.shrinker = Shrinker(screen, rows, size, grey)
        self.frame_stack = frame_stack
        self.max_pool = max_pool

    @property
    def observation(self) -> np.ndarray:
        return np.array(self.stack)

    @property
    def recipe(self) -> dict[str, Any]:
        """How a frame is made, for those who would make it themselves."""
        rows = self.shrinker.rows
        shrinking = {False: "resize", True: "grey, resize", "last": "resize, grey"}[self.shrinker.grey]
        return {
            "rows": "all" if rows == slice(None) else [rows.start, rows.stop],
            "order": f"max_pool over an action's last two screens, crop to rows, {shrinking}",
        }

    def picture(self) -> np.ndarray:
        """The screen that the newest frame was made from. To draw it again would draw other noise."""
        last = self.screen.render() if self.shrinker.in_bands else self.screen.shown
        return last if self.before is None else np.maximum(self.before, last)

    def start(self) -> None:
        self.before: np.ndarray | None = None
        self.stack = [self.shrinker.look()] * self.frame_stack

    def before_last_frame(self) -> None:
        if self.max_pool:
            self.before = self.screen.render()

    def after_last_frame(self) -> None:
        if self.before is not None:
            frame = self.shrinker.shrink(np.maximum(self.before, self.screen.render()))
        else:
            frame = self.shrinker.look()
        self.stack = [*self.stack[1:], frame]


class AtariGame(gym.Wrapper[np.ndarray, Any, np.ndarray, Any], gym.utils.RecordConstructorArgs):
    """Whole games with raw rewards: random no-ops, a serve for each life, frame skip, shrinking and stacking."""

    def __init__(
        self,
        env: NaturalBackground,
        size: int,
        frame_skip: int,
        frame_stack: int,
        crop: bool,
        max_pool: bool,
        noop_max: int,
        grey: Grey = False,
    ) -> None:
        gym.utils.RecordConstructorArgs.__init__(
            self,
            size=size,
            frame_skip=frame_skip,
            frame_stack=frame_stack,
            crop=crop,
            max_pool=max_pool,
            noop_max=noop_max,
            grey=grey,
        )
        super().__init__(env)
        game: Any = env.unwrapped
        self.ale = env.ale
        self.buttons = game.ale.getMinimalActionSet()
        self.cameras = [Camera(env, size, frame_stack, crop, max_pool, grey)]  # the first gives the observations
        self.frame_skip = frame_skip
        self.noop_max = noop_max
        self.observation_space = gym.spaces.Box(0, 255, (frame_stack, size, size, 1 if grey else 3), np.uint8)
        self.metadata = {**env.metadata, "render_modes": ["rgb_array"], "render_fps": 60 / frame_skip}
        self.metadata["preprocessing"] = self.cameras[0].recipe

    def __reduce__(self) -> tuple[Any, ...]:
        """As with Gymnasium's own games, a copy has the same settings and needs a reset."""
        return partial(type(self), **self._saved_kwargs), (self.env,)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        self.env.reset(seed=seed, options=options)
        for camera in self.cameras[1:]:
            camera.screen.begin(seed)
        self.hold(ale_py.Action.NOOP, self.np_random.integers(self.noop_max + 1))
        self.unpaid = self.serve()  # a reset has no reward, so the first step pays it
        self.lives = self.ale.lives()
        self.before_serve: list[np.ndarray] = []
        for camera in self.cameras:
            camera.start()
        return self.cameras[0].observation, {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        button = self.buttons[action]
        reward = self.unpaid + self.hold(button, self.frame_skip - 1)
        self.unpaid = 0.0
        for camera in self.cameras:
            camera.before_last_frame()
        reward += self.hold(button, 1)
        for camera in self.cameras:
            camera.after_last_frame()

        terminated = self.ale.game_over(with_truncation=False)
        truncated = self.ale.game_truncated()
        life_lost = self.ale.lives() < self.lives and not terminated
        self.lives = self.ale.lives()
        self.before_serve = []
        if life_lost:
            self.before_serve = self.screens()
            reward += self.serve()
        return self.cameras[0].observation, reward, terminated, truncated, {"life_lost": life_lost}

    def screens(self) -> list[np.ndarray]:
        return self.before_serve or [self.cameras[0].picture()]

    def hold(self, button: ale_py.Action, frames: Any) -> float:
        return float(sum([self.ale.act(button) for _ in range(frames)]))

    def serve(self) -> float:
        """Press fire, without which games such as Breakout wait for ever."""
        if ale_py.Action.FIRE not in self.buttons:
            return 0.0
        return self.hold(ale_py.Action.NOOP, 4) + self.hold(ale_py.Action.FIRE, 4)


def add_camera(env: gym.Env[np.ndarray, Any], visual: str, background: str | None, **preprocessing: Any) -> Camera:
    """From the next reset, the game also shows itself as an env with these settings would, with no second emulator."""
    camera = Camera(NaturalBackground(env.unwrapped, visual, background), **preprocessing)
    env.get_wrapper_attr("cameras").append(camera)
    return camera


class EpisodicLife(gym.Wrapper[np.ndarray, Any, np.ndarray, Any], gym.utils.RecordConstructorArgs):
    """For training: a lost life ends the episode, and the next one carries on with the same game."""

    def __init__(self, env: gym.Env[np.ndarray, Any]) -> None:
        gym.utils.RecordConstructorArgs.__init__(self)
        super().__init__(env)
        self.carry_on: np.ndarray | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.env,)  # a copy has no game to carry on with

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        observation = self.carry_on
        self.carry_on = None
        if observation is None or seed is not None:
            return self.env.reset(seed=seed, options=options)
        return observation, {}

    def step(self, action: Any) -> tuple[np.ndarray, Any, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        self.carry_on = observation if info["life_lost"] and not truncated else None
        return observation, reward, terminated or info["life_lost"], truncated, info


def make_atari(
    env_id: str,
    visual: str = "plain",
    size: int = 84,
    frame_skip: int = 4,
    frame_stack: int = 4,
    sticky_actions: float = 0.0,
    crop: bool = False,
    max_pool: bool | None = None,
    noop_max: int = 30,
    background: str | None = None,
    max_frames: int = MAX_FRAMES,
    grey: Grey = False,
) -> gym.Env[np.ndarray, Any]:
    """An Atari game under a visual. An episode is a whole game with raw rewards, truncated at `max_frames`.

    By default the last two frames of a step are max-pooled, except in the games that are known not to flicker.
    """
    if max_pool is None:
        max_pool = needs_max_pool(env_id)
    game: Any = gym.make(
        game_id(env_id),
        frameskip=1,
        repeat_action_probability=sticky_actions,
        max_num_frames_per_episode=max_frames,
        render_mode="rgb_array",
    ).unwrapped
    if not sticky_actions and short_name(env_id) in STEADY_GAMES:
        # A seeded reset loads the cartridge again, which takes as long as 300 steps, to seed what these never use.
        game.load_game = partial(game.ale.restoreState, game.ale.cloneState(include_rng=True))
    return AtariGame(
        NaturalBackground(game, visual, background), size, frame_skip, frame_stack, crop, max_pool, noop_max, grey
    )
