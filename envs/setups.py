"""One description of an environment from any suite, as agent and anchor files store it."""

import os
import shlex
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import cv2
import numpy as np

from envs import changes
from envs.atari import Camera, short_name
from envs.atari.backgrounds import OWN_BACKGROUNDS, picture_id
from envs.atari.shrinker import Grey
from envs.files import from_hint, to_hint
from envs.files.fingerprints import fingerprint, source_hash
from envs.gym_envs import shrink
from envs.gym_ids import register, registration
from envs.gym_state import WithState
from envs.names import Refusal, hex_colour, plain_name
from envs.suites import ATARI, GYM, Env, Suite, find_suite

LIMITS = {
    "size": (16, 256),
    "frame_skip": (1, 64),
    "frame_stack": (1, 16),
    "sticky_actions": (0, 1),
    "noop_max": (0, 1000),
}
PREPROCESSING = ("size", "frame_skip", "frame_stack", "crop", "max_pool", "grey")
# What only schedules or films episodes is left out, since it changes no result.
COMMON_SOURCES = ("changes.py", "lenses.py", "setups.py", "playing/actions.py", "playing/episodes.py")


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


@dataclass
class Setup:
    """Making one checks it, and spells its names the standard way. Its suite says which fields apply."""

    env_id: str
    visual: str
    task: str = "standard"
    size: int = 84
    frame_skip: int = 1
    frame_stack: int = 4
    renderer: str = "opencv"
    crop: bool = False
    max_pool: bool = False
    sticky_actions: float = 0.0
    noop_max: int = 30
    background: str | None = None
    grey: Grey = False
    picture: str | None = None  # the hash of what a visual that is a path must hold
    pixels: str = "auto"  # how a Gymnasium env's picture is found and read
    camera: str = ""  # and its name among the parts of an observation, unless it is the usual one
    state: dict[str, int] = field(default_factory=dict)  # the parts that go to the controller, and their sizes

    def __post_init__(self) -> None:
        self.suite: Suite
        self.suite, self.env_id = find_suite(self.env_id)
        self.task = self.suite.task_name(self.task)
        self.spell_visual()
        if self.background is not None:
            self.background = plain_name(self.background)
        for name, (low, high) in LIMITS.items():
            if not low <= getattr(self, name) <= high:
                raise Refusal(f"{flag(name)} is {getattr(self, name)}: use {low} to {high}")

    def spell_visual(self) -> None:
        look, self.change = changes.split_visual(self.visual)
        if self.change and not look:
            look = self.suite.default_visual
        # A stored path may lead nowhere until the game is made, so that an agent outlives its pictures.
        is_stored_path = os.path.isabs(look) and self.is_atari
        try:
            self.look = os.path.realpath(look) if is_stored_path else self.suite.visual_name(look)
        except Refusal as refusal:
            raise Refusal(f"{refusal}{changes.hint(look)}") from None
        if not os.path.isabs(self.look):
            self.picture = None
        elif self.picture is None and os.path.exists(self.look):
            self.picture = picture_id(self.look)

        if not self.change:
            self.visual = self.look
        elif self.look == self.suite.default_visual:
            self.visual = self.change
        else:
            self.visual = f"{self.look}+{self.change}"

    @classmethod
    def from_preset(cls, env_id: str, preset: str = "fast") -> Self:
        """An env under its default visual, preprocessed as its trainer's preset does it."""
        suite, env_id = find_suite(env_id)
        if preset not in suite.presets(env_id):
            raise Refusal(f"{env_id} has no preset {preset!r}: leave it out")
        return cls(env_id, suite.default_visual, **suite.presets(env_id)[preset])

    @classmethod
    def from_stored(cls, stored: dict[str, Any], folder: Path) -> Self:
        settings: dict[str, Any] = stored | {"visual": from_hint(stored["visual"], folder)}
        setup = cls(**settings)
        if "pixels" in setup.suite.settings and "pixels" not in stored:  # from release 0.2.0
            setup.pixels = "largest"
        return setup

    def __reduce__(self) -> tuple[Any, ...]:
        """It takes its env's registration along, since a worker never runs the script that made it."""
        return arrive, (asdict(self), registration(self.env_id) if self.suite is GYM else None)

    def stored(self, folder: Path) -> dict[str, Any]:
        """As a file in that folder keeps it."""
        stored = asdict(self) | {"visual": to_hint(self.visual, folder)}
        if "pixels" not in self.suite.settings:
            del stored["pixels"]
        return {name: value for name, value in stored.items() if value or name not in ("camera", "state")}

    def under(self, visual: str | None = None, **settings: Any) -> Self:
        """The same env under another visual, or with other settings. None leaves a setting as it is."""
        given = {name: value for name, value in settings.items() if value is not None}
        for name, value in given.items():
            applies = name in self.suite.settings or name in ("task", "grey") or (name == "state" and self.suite is GYM)
            if not applies and value != getattr(self, name, None):
                raise Refusal(f"{self.env_id} has no setting {name.replace('_', '-')}: leave it out")
        if visual is not None:
            given |= {"visual": os.fspath(visual), "picture": None}
        return replace(self, **given)

    def seen_as(self, other: "Setup") -> Self:
        """This game, task and state, under the other's view."""
        view = {name: getattr(other, name) for name in ("visual", "picture", "pixels", "camera", *PREPROCESSING)}
        if other.background or other.replaced_colour:  # a view that paints over nothing leaves ours for later visuals
            view["background"] = other.background
        return replace(self, **view)

    @property
    def unchanged(self) -> Self:
        """Without its change of picture."""
        return replace(self, visual=self.look)

    @property
    def stateless(self) -> Self:
        """With observations that are frames alone."""
        return replace(self, state={})

    @property
    def state_size(self) -> int:
        return sum(self.state.values())

    @property
    def state_key(self) -> str:
        return fingerprint(list(self.state.items()))

    @property
    def needs_screen(self) -> bool:
        """Whether its changes of picture come before the frame is shrunk."""
        return changes.needs_screen(self.change)

    @property
    def is_atari(self) -> bool:
        return self.suite is ATARI

    @property
    def shape(self) -> tuple[int, int, int, int]:
        return self.frame_stack, self.size, self.size, 1 if self.grey else 3

    def probe(self) -> dict[str, np.ndarray]:
        """Two made-up inputs for an agent, which are the same at every call."""
        rng = np.random.default_rng(0)
        inputs: dict[str, np.ndarray] = {"observations": rng.integers(256, size=(2, *self.shape), dtype=np.uint8)}
        if self.state:
            inputs["state"] = rng.random((2, self.state_size), np.float32)
        return inputs

    @property
    def episode_length(self) -> int:
        """About how many actions a well played episode takes."""
        return self.suite.episode_frames // self.frame_skip

    @property
    def preprocessing(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in PREPROCESSING}

    @property
    def flags(self) -> str:
        """The preprocessing as the scripts' flags."""
        names = [name for name in PREPROCESSING if name in self.suite.settings and name != "grey"]
        if "pixels" in self.view:
            names.append("pixels")
        flags = " ".join(f"{flag(name)} {getattr(self, name)}" for name in names)
        return f"{flags} --observe {shlex.join([self.camera, *self.state])}" if self.camera else flags

    @property
    def label(self) -> str:
        """The visual in a word, for a caption or a folder's name."""
        return Path(self.visual).name if os.path.isabs(self.visual) else self.visual

    @property
    def content(self) -> str:
        """The visual, with a picture's hash in place of its path."""
        return self.visual.replace(self.look, self.picture) if self.picture else self.visual

    def has_actions_of(self, other: "Setup") -> bool:
        ours = (self.env_id, self.suite.buttons(self.task))
        return ours == (other.env_id, other.suite.buttons(other.task))

    @property
    def replaced_colour(self) -> Any:
        """The colour that an Atari visual paints over."""
        if not self.is_atari or self.look == "plain":
            return None
        if self.background:
            return hex_colour(self.background)
        return OWN_BACKGROUNDS.get(short_name(self.env_id), [None])[0]

    @property
    def view(self) -> dict[str, Any]:
        """All that decides which frames a recording gives. A picture counts by its content, wherever it lies."""
        look = {"env_id": self.env_id, "visual": self.content, "background": self.replaced_colour}
        if self.pixels not in ("auto", "largest"):  # these seldom differ, and a replay tells where they do
            look["pixels"] = self.pixels
        if self.camera:
            look["camera"] = self.camera
        return look | self.preprocessing

    @property
    def view_key(self) -> str:
        return fingerprint(self.view)

    @property
    def paint(self) -> str:
        """A hash of the colours that the visual's name stands for now."""
        return fingerprint(self.suite.paint(self.look))

    @property
    def code(self) -> str:
        """A hash of the code that makes and plays this env, with the rows of the tables that it reads."""
        folder = Path(__file__).parent
        ours = [path for pattern in (*COMMON_SOURCES, *self.suite.sources) for path in sorted(folder.glob(pattern))]
        modules = [source_hash(path.read_bytes(), tables=("COLOURS", "TASKS")) for path in ours]
        return fingerprint(modules, self.suite.declared_code(self.env_id), self.paint, self.suite.rules(self.task))

    @property
    def identity(self) -> dict[str, Any]:
        """All that decides what happens in an episode, besides its code, its seed and the actions."""
        settings = {name: getattr(self, name) for name in self.suite.settings}
        return settings | self.view | ({"state": self.state_key} if self.state else {})

    def check_picture(self) -> None:
        if not os.path.isabs(self.look):
            return
        if not os.path.exists(self.look):
            raise Refusal(f"there is no picture at {self.look}: put it there, or name another visual")
        if self.picture not in (None, picture_id(self.look)):
            raise Refusal(
                f"{self.look} has changed since this agent or anchor set was made: put the old picture back, "
                "or name the new one as the visual"
            )

    def make(self) -> Env:
        self.check_picture()
        settings = {name: getattr(self, name) for name in self.suite.settings} | {"visual": self.look}
        if self.change and "grey" in settings:
            settings["grey"] = False  # a change needs the colours
        env = self.suite.make(self.env_id, **settings)
        if self.needs_screen:
            env = changes.Viewed(env, replace(self, grey=False).viewer())
        elif self.change:
            env = changes.Changed(env, self.change)
        if self.grey and not settings.get("grey"):
            env = changes.Greyed(env)
        return WithState(env, self.state) if self.state else env

    def as_frame(self, picture: np.ndarray) -> np.ndarray:
        """A picture of the whole screen, cropped and shrunk as the agent's frames are."""
        picture = np.asarray(picture)
        if picture.dtype != np.uint8 or picture.shape[2:] != (3,):
            found = f"{picture.dtype} of shape {picture.shape}"
            raise Refusal(f"a picture must be uint8 RGB, not {found}: give Image.open(path).convert('RGB') or the like")
        if self.crop and picture.shape[:2] != (self.size, self.size):
            top, bottom = self.suite.playfield(self.env_id)
            picture = picture[round(top * len(picture)) : round(bottom * len(picture))]
        frame = shrink(picture, self.size)
        return cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY)[..., None] if self.grey else frame

    def viewer(self) -> changes.Viewer:
        return changes.Viewer(self.change, self.as_frame, self.frame_stack)

    def can_follow(self, other: "Setup") -> bool:
        """Whether its viewer can take this view from the other's env, with no replay."""
        shared = ("look", "background", "max_pool", "pixels", "camera", "frame_stack")
        return self.needs_screen and all(getattr(self, name) == getattr(other, name) for name in shared)

    def add_camera_to(self, env: Env) -> Camera | None:
        """Have an env of this game show this view beside its own, if it can. Only a replay gives the others."""
        if self.change or not self.suite.add_camera:
            return None
        self.check_picture()
        preprocessing = {name: value for name, value in self.preprocessing.items() if name != "frame_skip"}
        return self.suite.add_camera(env, self.look, self.background, **preprocessing)


def arrive(fields: dict[str, Any], known: Any) -> Setup:
    if known:
        register(*known)
    return Setup(**fields)
