"""Videos of episodes, alone or side by side."""

import math
import os
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import cv2
import numpy as np

from envs.episodes import Episode
from envs.names import Refusal
from envs.setups import Setup

VIDEO_SUFFIXES = (".gif", ".webm")  # OpenCV's wheels cannot write H.264, and browsers do not play mp4v
MAX_FPS = 25
MAX_SECONDS = 60
MAX_BYTES = 2**29  # of raw frames; a large grid's video ends early
GIF_OPTIONS = (cv2.IMWRITE_GIF_QUALITY, 6, cv2.IMWRITE_GIF_DITHER, 3)  # 64 colours, undithered
CAPTION_HEIGHT = 36


def film(label: str, setup: Setup, episode: Episode, every: int) -> Iterator[np.ndarray]:
    """Replay an episode under a caption with its running score. The last frame repeats for ever."""
    env, score = setup.make(), 0.0
    env.reset(seed=episode.seed)
    for step, action in enumerate(episode.actions, 1):
        score += float(env.step(action)[1])
        if step % every == 0 or step == len(episode.actions):
            frame = cv2.copyMakeBorder(np.asarray(env.render()), CAPTION_HEIGHT, 0, 2, 2, cv2.BORDER_CONSTANT)
            for line, text in enumerate((label, f"score {score:.0f}")):
                cv2.putText(
                    frame, text, (6, 14 + 16 * line), cv2.FONT_HERSHEY_SIMPLEX, 0.42, (255, 255, 255), 1, cv2.LINE_AA
                )
            yield frame
    while True:
        yield frame


def write_video(path: Path, rows: list[list[tuple[str, Setup, Episode]]]) -> None:
    """Write a grid of captioned episodes in real time, up to their first minute, as GIF or VP9 by the path's suffix."""
    setup = rows[0][0][1]
    rate = (60 if setup.is_atari else 50) / setup.frame_skip
    every = math.ceil(rate / MAX_FPS)
    steps = min(max(len(episode.actions) for row in rows for _, _, episode in row), int(MAX_SECONDS * rate))
    films = [[film(*panel, every) for panel in row] for row in rows]

    def grid() -> np.ndarray:
        strips = [np.hstack([next(panel) for panel in row]) for row in films]
        width = max(strip.shape[1] for strip in strips)
        padded = [np.pad(strip, ((0, 0), (0, width - strip.shape[1]), (0, 0))) for strip in strips]
        return cv2.cvtColor(np.vstack(padded), cv2.COLOR_RGB2BGR)

    first = grid()
    frames = chain([first], (grid() for _ in range(1, min(math.ceil(steps / every), MAX_BYTES // first.nbytes))))
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.stem}.{os.getpid()}.partial{path.suffix.lower()}")
    try:
        if partial.suffix == ".gif":
            gif = cv2.Animation()
            gif.frames = list(frames)
            gif.durations = [round(1000 * every / rate)] * len(gif.frames)
            partial.write_bytes(cv2.imencodeanimation(".gif", gif, GIF_OPTIONS)[1].tobytes())
        else:
            writer = cv2.VideoWriter(str(partial), cv2.VideoWriter.fourcc(*"VP90"), rate / every, first.shape[1::-1])
            for frame in frames:
                writer.write(frame)
            writer.release()
        partial.replace(path)
    except OSError as error:
        raise Refusal(f"cannot write {path} ({error.strerror}): free some space or choose another path") from None
    finally:
        partial.unlink(missing_ok=True)
