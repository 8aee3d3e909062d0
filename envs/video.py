"""Videos of episodes, alone or side by side."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

import cv2
import numpy as np

from envs.episodes import Episode
from envs.names import Refusal
from envs.setups import Setup

VIDEO_SUFFIXES = (".gif", ".webm")  # OpenCV's wheels cannot write H.264, and browsers do not play mp4v
MAX_FPS = 25
MAX_SECONDS = 60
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

    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{os.getpid()}.{path.name}")
    count, first = math.ceil(steps / every), grid()
    try:
        writer = cv2.VideoWriter(
            str(partial),
            cv2.VideoWriter.fourcc(*("gif " if path.suffix.lower() == ".gif" else "VP90")),
            rate / every,
            first.shape[1::-1],
        )
        writer.write(first)
        for _ in range(count - 1):
            writer.write(grid())
        writer.release()
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)
