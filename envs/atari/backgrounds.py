"""NaturalEnv for Atari: a game's background replaced by a colour, noise, images or video."""

import glob
import mmap
import os
from collections import Counter
from functools import cache
from itertools import accumulate, islice
from pathlib import Path
from typing import Any, BinaryIO

import ale_py
import cv2
import gymnasium as gym
import numpy as np

from envs.atari.pictures import count_frames, digest, picture_files, read_frames
from envs.files import shared_file
from envs.files.fingerprints import fingerprint
from envs.names import Colour, Refusal, hex_colour, plain_name

HEIGHT, WIDTH = 210, 160
COLOURS: dict[str, Colour] = {"green": (0, 255, 0), "red": (255, 0, 0), "blue": (0, 0, 255)}
# A game's own background, then any colour that stands in for it in the first frames after a reset.
OWN_BACKGROUNDS: dict[str, list[Colour]] = {
    "pong": [(144, 72, 17), (109, 118, 43)],
    "boxing": [(110, 156, 66)],
    "breakout": [(0, 0, 0)],
}
MAX_FRAMES = 20_000  # 2 GB, which a run and its workers share


class Decoded:
    """A background's frames at the screen's size, in a file that other processes can map. Clips stop at `ends`."""

    def __init__(self, file: BinaryIO, ends: list[int]) -> None:
        self.file = file
        self.ends = ends
        frames = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)
        self.clips = np.split(frames.reshape(-1, HEIGHT, WIDTH, 3), ends[:-1])

    def __reduce__(self) -> tuple[Any, ...]:
        return Decoded, (self.file, self.ends)


DECODED: dict[str, Decoded] = {}  # the two backgrounds that were used last, by `picture_id`


def is_name(visual: str) -> bool:
    """A name wins over a file that is called the same, which `./` reaches."""
    return plain_name(visual) in ("plain", "noise", *COLOURS) or hex_colour(plain_name(visual)) is not None


def visual_name(visual: str) -> str:
    """The one spelling of a visual: a lower-case name, or an absolute path."""
    if is_name(visual):
        return plain_name(visual)
    path = os.path.expanduser(visual)
    if visual.strip() and os.path.exists(path):
        return os.path.realpath(path)
    folder = os.path.dirname(visual) or "."
    if next(glob.iglob(path), None):
        raise Refusal(f"the visual {visual!r} is a pattern: name its folder, {folder}, to use every picture in it")
    known = ", ".join(["plain", *COLOURS, "noise"])
    raise Refusal(f"unknown Atari visual {visual!r}, and no such file: use {known}, six hex digits or a path")


def check_room(path: str, frames: int) -> None:
    if frames > MAX_FRAMES:
        raise Refusal(
            f"{path} holds over {MAX_FRAMES:,} frames, the limit for a background: use fewer or shorter files"
        )


def background_files(path: str) -> list[Path]:
    """A background's files. One that is too long is refused before any of it is decoded."""
    files = list(islice(picture_files(path), MAX_FRAMES + 1))
    check_room(path, len(files))
    for frames in accumulate(map(count_frames, files)):
        check_room(path, frames)
    return files


def picture_id(path: str) -> str:
    """A hash of what an image, a video or a folder of them holds, whatever it is called and wherever it lies."""
    return fingerprint([digest(file) for file in background_files(path)])


def decode(path: str) -> Decoded:
    ends: list[int] = []
    count = 0
    with shared_file() as frames:
        for file in background_files(path):
            for frame in read_frames(file):
                count += 1
                check_room(path, count)  # not every video states its length
                frames.write(cv2.resize(frame, (WIDTH, HEIGHT), interpolation=cv2.INTER_AREA).data)
            ends.append(count)
        frames.flush()
        return Decoded(os.fdopen(os.dup(frames.fileno()), "rb"), ends)


def load_clips(visual: str) -> list[np.ndarray]:
    """Everything that a visual can show. A colour or an image is a clip of one frame."""
    if colour := COLOURS.get(visual) or hex_colour(visual):
        return [np.full((1, HEIGHT, WIDTH, 3), colour, np.uint8)]
    key = picture_id(visual)
    DECODED[key] = DECODED.pop(key) if key in DECODED else decode(visual)
    for oldest in list(DECODED)[:-2]:
        DECODED.pop(oldest).file.close()
    return DECODED[key].clips


@cache
def colours_shown(game: str) -> list[str]:
    """The colours of a game's first thousand frames of random play, in hex, commonest first and without specks."""
    ale = ale_py.ALEInterface()
    ale.setInt("random_seed", 0)
    ale.setFloat("repeat_action_probability", 0.0)
    ale.loadROM(str(ale_py.roms.get_rom_path(game)))
    buttons = ale.getMinimalActionSet()
    rng = np.random.default_rng(0)
    counts = Counter[str]()
    for _ in range(20):
        for action in rng.integers(len(buttons), size=50):
            ale.act(buttons[action])
        colours, areas = np.unique(ale.getScreenRGB() @ [1 << 16, 1 << 8, 1], return_counts=True)
        counts.update({f"{colour:06x}": area for colour, area in zip(colours, areas, strict=True)})
    return [colour for colour, area in counts.most_common() if area > counts.total() / 1000]


def background_keys(game: str, visual: str, background: str | None) -> list[Colour]:
    """The colours that a visual replaces: the background, then any that stands in for it just after a reset."""
    keys = OWN_BACKGROUNDS.get(game, [])
    if background is not None:
        key = hex_colour(plain_name(background))
        if key is None:
            raise Refusal(f"background {background!r} is not a colour: give six hex digits, such as 000000")
        keys = [key, *keys[1:]]
    if visual == "plain":
        return []
    if not keys:
        cause = "has no known background colour"
    elif background and plain_name(background) not in colours_shown(game):
        cause = f"shows no {background} to replace"
    else:
        return keys
    raise Refusal(f"{game} {cause}: its commonest is --background {colours_shown(game)[0]}")


class PaintedEmulator:
    """Stands in for a game's emulator, since `AtariPreprocessing` has that fill its buffers, past every wrapper.

    The game itself asks for its screen with no buffer, and still gets it plain.
    """

    def __init__(self, wrapper: "NaturalBackground") -> None:
        self.wrapper = wrapper

    def __getattr__(self, name: str) -> Any:
        return getattr(self.wrapper.ale, name)

    def getScreenRGB(self, buffer: np.ndarray | None = None) -> np.ndarray:
        if buffer is None:
            return self.wrapper.ale.getScreenRGB()
        buffer[:] = self.wrapper.render()
        return buffer

    def getScreenGrayscale(self, buffer: np.ndarray | None = None) -> np.ndarray:
        if buffer is None:
            return self.wrapper.ale.getScreenGrayscale()
        return cv2.cvtColor(self.wrapper.render(), cv2.COLOR_RGB2GRAY, buffer)


class NaturalBackground(gym.ObservationWrapper[np.ndarray, Any, np.ndarray], gym.utils.RecordConstructorArgs):
    """Replaces the background of a raw ALE env. `background` is the game's own colour, for games not listed here."""

    def __init__(self, env: gym.Env[np.ndarray, Any], visual: str, background: str | None = None) -> None:
        self.visual = visual_name(str(visual))
        self.background = background
        gym.utils.RecordConstructorArgs.__init__(self, visual=self.visual, background=background)
        super().__init__(env)
        game: Any = env.unwrapped
        self.ale: Any = game.ale.wrapper.ale if isinstance(game.ale, PaintedEmulator) else game.ale
        if env.observation_space.shape != (*self.ale.getScreenDims(), 3):
            raise Refusal("NaturalBackground needs the game's whole RGB screen: put it under the other wrappers")
        self.keys = background_keys(game._game, self.visual, background)
        self.indices: dict[Colour, int] = {}
        self.clips = [] if self.visual in ("plain", "noise") else load_clips(self.visual)
        self.is_one_colour = is_name(self.visual) and self.visual != "noise"
        self.rng = np.random.default_rng()  # apart from the game's, so that a visual never changes the play
        if self.keys:
            game.ale = PaintedEmulator(self)

    def __reduce__(self) -> tuple[Any, ...]:
        """As with Gymnasium's own games, a copy has the same settings and needs a reset."""
        return type(self), (self.env, self.visual, self.background)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        _, info = self.env.reset(seed=seed, options=options)
        return self.begin(seed), info

    def begin(self, seed: int | None) -> np.ndarray:
        """Choose what a game that has just been reset is to show, and return its first screen."""
        if seed is not None:
            self.rng = np.random.default_rng(seed)
        if self.clips:
            self.clip = self.clips[self.rng.integers(len(self.clips))]
            self.start = self.rng.integers(len(self.clip))
        return self.render()

    def observation(self, observation: np.ndarray) -> np.ndarray:
        self.shown = observation
        if not self.keys:
            return observation
        frame = self.ale.getEpisodeFrameNumber()
        if self.clips:
            picture = self.clip[(self.start + frame) % len(self.clip)]
        else:
            picture = np.frombuffer(self.rng.bytes(observation.size), np.uint8).reshape(observation.shape)
        if picture.shape != observation.shape:  # a few games have taller screens
            picture = cv2.resize(picture, observation.shape[1::-1])
        for key in self.keys if frame < 4 else self.keys[:1]:
            screen = self.ale.getScreen()  # palette indices, which are far quicker to compare than colours
            if key not in self.indices:
                found = screen[(observation == key).all(axis=-1)]
                if not len(found):
                    continue
                self.indices[key] = found[0]
            cv2.copyTo(picture, (screen == self.indices[key]).view(np.uint8), observation)
        return observation

    def render(self) -> Any:
        return self.observation(self.ale.getScreenRGB())
