"""Videos of episodes, alone or side by side."""

import contextlib
import io
import math
from collections.abc import Iterable, Iterator
from fractions import Fraction
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from envs.files import write_file
from envs.names import Refusal
from envs.playing.captions import caption
from envs.playing.episodes import Episode
from envs.playing.homes import move_in, open_homes
from envs.setups import Setup

# suffix: (codec, pixel format, the codec's options)
CODECS = {
    ".gif": ("gif", "pal8", {}),
    ".mp4": ("libx264", "yuv420p", {"crf": "20", "preset": "veryfast"}),
    ".webm": ("libvpx-vp9", "yuv420p", {"crf": "30", "b": "0", "deadline": "realtime", "cpu-used": "8"}),
}
VIDEO_SUFFIXES = tuple(CODECS)
MAX_FPS = 30
MAX_SECONDS = Fraction(60)
MAX_GIF_PIXELS = 2**28  # a GIF is held whole while its colours are chosen, so a large grid's ends early
GIF_COLOURS = 64
PANEL_HEIGHT = 210  # Atari's. Except in a GIF, it is doubled or trebled while the grid fits on a slide
SLIDE_WIDTH, SLIDE_HEIGHT = 1440, 900
MAX_DRAWN_SIZE = 420  # CarRacing paints its whole map at a frame's density, which takes 100 MB here
MARGIN = 2
BT601, LIMITED_RANGE = 6, 1  # FFmpeg's numbers for how it turns RGB into YUV, which a player would otherwise guess


class Panel:
    """An episode replayed under its label and its running score. Once it has ended, its last frame stays."""

    def __init__(self, label: str, setup: Setup, episode: Episode, zoom: int) -> None:
        self.actions = episode.actions
        self.played = 0
        self.score = 0.0
        self.height = PANEL_HEIGHT * zoom
        self.env = move_in(setup.make, 0, setup.suite.lives_apart)
        self.env.set_wrapper_attr("video_size", min(self.height, MAX_DRAWN_SIZE), force=False)
        self.env.reset(seed=episode.seed)
        self.rate = Fraction(self.env.metadata.get("render_fps") or MAX_FPS).limit_denominator(1000)  # steps a second

        rows, columns = np.shape(self.env.render())[:2]  # type: ignore[arg-type]
        self.picture_width = max(round(self.height * columns / rows), 1)
        self.width = max(self.picture_width, self.height // 2)  # a narrow game leaves room for its caption
        self.text_size = 6 + 7 * zoom
        self.label = caption(label, self.width, self.text_size)
        self.frame = self.draw()

    def draw(self) -> np.ndarray:
        size = (self.picture_width, self.height)
        picture = cv2.resize(np.asarray(self.env.render()), size, interpolation=cv2.INTER_AREA)
        score = f"{round(self.score, 2):zg}" if abs(self.score) < 10 else f"{self.score:.0f}"
        return stack([self.label, caption(f"score {score}", self.width, self.text_size), picture])

    def timing(self) -> tuple[Fraction, Fraction]:
        """Its steps a second, and its length in seconds."""
        return self.rate, len(self.actions) / self.rate

    def at(self, seconds: Fraction) -> np.ndarray:
        actions = self.actions[self.played : math.floor(seconds * self.rate)]
        for action in actions:
            self.score += float(self.env.step(action)[1])
        if len(actions):
            self.played += len(actions)
            self.frame = self.draw()
        return self.frame

    def close(self) -> None:
        self.env.close()


def pad(image: np.ndarray, top: int = 0, bottom: int = 0, left: int = 0, right: int = 0) -> np.ndarray:
    return cv2.copyMakeBorder(image, top, bottom, left, right, cv2.BORDER_CONSTANT)


def stack(images: list[np.ndarray]) -> np.ndarray:
    width = max(image.shape[1] for image in images)
    return np.vstack([pad(image, right=width - image.shape[1]) for image in images if len(image)])


def grid(rows: list[list[np.ndarray]]) -> np.ndarray:
    strips = []
    for row in rows:
        height = max(len(frame) for frame in row) + MARGIN
        strips.append(np.hstack([pad(frame, height - len(frame), MARGIN, MARGIN, MARGIN) for frame in row]))
    whole = stack(strips)
    return pad(whole, bottom=whole.shape[0] % 2, right=whole.shape[1] % 2)  # yuv420p takes only even sides


def with_one_palette(frames: Iterable[Any], width: int, height: int, fps: Fraction) -> Iterator[Any]:
    """Undithered, so that flat colours stay flat and compress well."""
    import av

    graph = av.filter.Graph()
    graph.threads = 1
    source = graph.add_buffer(width=width, height=height, format="rgb24", time_base=1 / fps)
    split = graph.add("split")
    choose = graph.add("palettegen", f"max_colors={GIF_COLOURS}")
    paint = graph.add("paletteuse", "dither=none")
    source.link_to(split)
    split.link_to(choose, 0)
    split.link_to(paint, 1, 0)
    choose.link_to(paint, 0, 1)
    paint.link_to(graph.add("buffersink"))
    graph.configure()
    for frame in chain(frames, [None]):
        graph.vpush(frame)
    with contextlib.suppress(EOFError):
        while True:
            yield graph.vpull()


def encode(pictures: Iterable[np.ndarray], shape: tuple[int, ...], fps: Fraction, suffix: str) -> memoryview:
    import av  # here, since it takes a tenth of a second and most commands need no video

    def numbered() -> Iterator[Any]:
        for number, picture in enumerate(pictures):
            frame = av.VideoFrame.from_numpy_buffer(picture, "rgb24")
            frame.pts = number
            yield frame

    codec, pixel_format, options = CODECS[suffix]
    height, width = shape[:2]
    file = io.BytesIO()
    with av.open(file, "w", format=suffix[1:]) as container:
        stream: Any = container.add_stream(codec, fps, options, width=width, height=height, pix_fmt=pixel_format)
        frames = numbered()
        if suffix == ".gif":
            frames = with_one_palette(frames, width, height, fps)
        else:
            stream.codec_context.colorspace = BT601
            stream.codec_context.color_range = LIMITED_RANGE
        for frame in chain(frames, [None]):
            container.mux(stream.encode(frame))
    return file.getbuffer()


def write_video(path: Path, rows: list[list[tuple[str, Setup, Episode]]]) -> None:
    """Write a grid of captioned episodes at the game's speed, up to their first minute, as the path's suffix says."""
    suffix = path.suffix.lower()
    if suffix not in CODECS:
        raise Refusal(f"cannot tell the video format of {path}: end its name in {', '.join(CODECS)}")
    fitting = min(SLIDE_WIDTH // max(map(len, rows)), SLIDE_HEIGHT // len(rows)) // PANEL_HEIGHT
    zoom = 1 if suffix == ".gif" else min(max(fitting, 1), 3)

    makers = [partial(Panel, *one, zoom) for row in rows for one in row]
    apart = any(setup.suite.lives_apart for row in rows for _, setup, _ in row)
    with open_homes(makers, kept_here=0 if apart else len(makers)) as panels:

        def picture(seconds: Fraction) -> np.ndarray:
            frames = iter(panels.call("at", [(seconds,)] * len(makers)))
            return grid([list(islice(frames, len(row))) for row in rows])

        rates, lengths = zip(*panels.call("timing", [()] * len(makers)), strict=True)
        fps = max(rates) / math.ceil(max(rates) / MAX_FPS)
        count = math.ceil(min(max(lengths), MAX_SECONDS) * fps)
        shape = picture(Fraction(0)).shape
        if suffix == ".gif":
            count = min(count, MAX_GIF_PIXELS // (shape[0] * shape[1]))
        times = (number / fps for number in range(1, max(count, 1) + 1))
        write_file(path, encode(map(picture, times), shape, fps, suffix))
