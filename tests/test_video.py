"""Videos of episodes, read back by OpenCV, which does not write them."""

import os
import resource
from pathlib import Path
from types import SimpleNamespace

import av
import cv2
import gymnasium as gym
import numpy as np
import pytest
from PIL import Image, ImageSequence

import envs
from envs.playing.captions import caption, caption_lines
from envs.suites import CARRACING


class Lamp(gym.Env):
    """Its brightness is the last action."""

    closed = False

    def __init__(self, shape, fps):
        self.shape, self.metadata = shape, {"render_fps": fps}

    def reset(self, *, seed=None, options=None):
        self.level = 0
        return None, {}

    def step(self, action):
        self.level = round(255 * action[0])
        return None, 1.0, False, False, {}

    def render(self):
        return np.full((*self.shape, 3), self.level, np.uint8)

    def close(self):
        self.closed = True


def panel(levels, shape=(33, 47), fps=10, label="lamp"):
    lamp = Lamp(shape, fps)
    setup = SimpleNamespace(make=lambda: lamp, suite=CARRACING)
    return label, setup, envs.Episode(1, [np.float32([level / 255]) for level in levels])


def watch(path):
    video, frames = cv2.VideoCapture(os.path.abspath(path)), []
    while (frame := video.read()[1]) is not None:
        frames.append(frame[..., ::-1])
    return frames


@pytest.mark.parametrize("name", ["race.gif", "race.MP4", "2026-03-04T10:20:30.webm"])
def test_a_video_shows_each_panel_in_its_own_colours_and_prints_nothing(name, capfd):
    green, red = (envs.Setup("CarRacing-v3", visual, size=24, frame_skip=8) for visual in ("green", "red"))
    long, short = envs.Episode(1, actions=[3] * 9), envs.Episode(1, actions=[3] * 7)
    envs.write_video(Path(name), [[("green", green, long), ("red", red, short)]])
    assert capfd.readouterr() == ("", "")
    frames = watch(name)
    assert len(frames) == 9
    grounds = [np.median(half, axis=(0, 1)) for half in np.hsplit(frames[-1], 2)]
    assert np.allclose(grounds, [(102, 204, 102), (204, 102, 102)], atol=6)
    assert os.listdir() == [name]


def test_an_mp4_is_what_browsers_play_and_fills_a_slide():
    envs.write_video(Path("a.mp4"), [[panel([0, 255], shape=(9, 9))] * 3])
    with av.open("a.mp4") as container:
        codec = container.streams.video[0].codec_context
        assert (codec.name, codec.pix_fmt) == ("h264", "yuv420p")
        assert codec.width > 1200 and codec.height > 420


@pytest.mark.parametrize("fps", [4, 12.5, 15, 50, 60])
def test_two_seconds_of_a_game_take_two_seconds(fps):
    for name in ("a.gif", "a.mp4"):
        envs.write_video(Path(name), [[panel(range(int(2 * fps)), shape=(8, 1), fps=fps)]])
    with Image.open("a.gif") as gif:
        assert sum(frame.info["duration"] for frame in ImageSequence.Iterator(gif)) == pytest.approx(2000, abs=20)
        assert gif.info["loop"] == 0
    with av.open("a.mp4") as container:
        assert container.duration == pytest.approx(2e6, abs=1e3)


def test_games_of_any_size_speed_and_length_share_a_grid_and_are_closed():
    rows = [[panel([60, 120, 180, 240], (500, 500), fps=10), panel([100, 200], (7, 7), fps=5)], [panel([], (90, 11))]]
    envs.write_video(Path("a.gif"), rows)
    levels = [frame[150, [100, 320], 0].tolist() for frame in watch("a.gif")]
    assert np.allclose(levels, [[60, 0], [120, 100], [180, 100], [240, 200]], atol=3)
    assert all(setup.make().closed for row in rows for _, setup, _ in row)


@pytest.mark.parametrize("label", ["two\nlines", "runs/a_long_name/seed_1 on runs/another_name/seed_2", "W" * 40])
def test_a_caption_keeps_every_letter_inside_its_panel(label):
    assert "".join(caption_lines(label, 160, 13)).replace(" ", "") == "".join(label.split())
    strip = caption(label, 160, 13)
    assert len(strip) > len(caption("one", 160, 13))
    assert strip.any() and not strip[:, -3:].any()


def test_an_endless_label_keeps_its_ends_and_a_stray_byte_is_harmless():
    lines = caption_lines("first caf\udce9 " + "x" * 100_000 + " last", 160, 13)
    assert len(lines) == 5
    assert lines[0].startswith("first caf") and lines[-1].endswith("last")


@pytest.mark.parametrize("name", ["a.gif", "a.mp4", "a.webm"])
def test_a_full_disk_is_reported_and_spares_the_old_video(name):
    Path(name).write_bytes(b"the old video")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        with pytest.raises(envs.Refusal, match=f"cannot write {name}"):
            envs.write_video(Path(name), [[panel([0, 255])]])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert Path(name).read_bytes() == b"the old video"
    assert os.listdir() == [name]


def test_another_format_is_refused():
    with pytest.raises(envs.Refusal, match=r"\.gif, \.mp4, \.webm"):
        envs.write_video(Path("a.avi"), [[panel([0])]])
