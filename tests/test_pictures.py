"""Images and videos as people have them, read as a viewer would show them or refused by name."""

import os
import shutil
import struct
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image

import envs
from envs.atari import backgrounds, pictures
from envs.atari.backgrounds import picture_id
from envs.atari.pictures import read_frames

RED, GREEN, BLUE = (255, 0, 0), (0, 255, 0), (0, 0, 255)
NOISE = np.random.default_rng(0).integers(256, size=(30, 48, 64, 3), dtype=np.uint8)


def still(name, colour=RED):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (16, 16), colour).save(name)


def clip(name, frames, codec="mpeg4", sound_seconds=0, rotation=0):
    with av.open(name, "w") as container:
        stream = container.add_stream(codec, 25, width=64, height=48)
        if rotation:
            stream.set_display_rotation(rotation)
        sound = container.add_stream("aac", 8000, layout="mono") if sound_seconds else None
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
        container.mux(stream.encode())
        if sound:
            silence = av.AudioFrame.from_ndarray(np.zeros((1, 8000 * sound_seconds), np.float32), "fltp", "mono")
            silence.sample_rate, silence.pts = 8000, 0
            container.mux([*sound.encode(silence), *sound.encode()])


def colours(path):
    """Each frame's colour, to the nearest corner of the colour cube."""
    return [tuple(255 * (frame.mean(axis=(0, 1)) > 127)) for frame in read_frames(path)]


def shown(visual):
    return tuple(envs.make_atari("Pong", visual, size=16, noop_max=0).reset(seed=0)[0][0, 8, 8])


def test_a_folder_is_read_as_a_file_browser_shows_it():
    still("elsewhere/photo.png", (255, 255, 0))
    still("folder/.ipynb_checkpoints/x.png", (0, 0, 0))
    still("folder/p.jfif", GREEN)
    still("folder/v.avif", BLUE)
    clip("folder/c.m4v", np.full((1, 48, 64, 3), RED, np.uint8))
    Path("folder/notes.txt").write_text("where these came from\n" * 100)
    Path("folder/._p.jfif").write_text("what macOS leaves on a memory stick")
    Path("folder/linked").symlink_to("../elsewhere")
    Path("elsewhere/back").symlink_to("../folder")
    assert colours("folder") == [RED, (255, 255, 0), GREEN, BLUE]


@pytest.mark.parametrize("name", [b"caf\xe9.png", b"caf\xe9.mp4", b"2026-03-04T10:20:30.mp4", b"100%d.mp4"])
def test_any_name_will_do(name):
    still("a.png")
    clip("a.mp4", np.full((1, 48, 64, 3), RED, np.uint8))
    os.rename(b"a" + name[-4:], name)
    assert colours(os.fsdecode(name)) == [RED]
    assert shown(os.fsdecode(name))[0] > 250


def test_transparency_shows_white():
    Image.fromarray(np.array([[(255, 0, 0, 0), (0, 0, 0, 128), (0, 0, 255, 255)]], np.uint8)).save("logo.png")
    assert next(read_frames("logo.png")).tolist() == [[[255, 255, 255], [127, 127, 127], [0, 0, 255]]]


def test_sixteen_bit_grey_is_scaled():
    Image.fromarray(np.full((1, 1), 0x8040, np.uint16)).save("scan.png")
    assert next(read_frames("scan.png")).tolist() == [[[128, 128, 128]]]


def test_a_phones_photo_and_video_stand_upright():
    sideways = np.zeros((48, 64, 3), np.uint8)
    sideways[:, :32] = 255  # the left half, which a quarter turn clockwise makes the top
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(sideways).save("photo.jpg", exif=exif)
    clip("video.mp4", [sideways], rotation=-90)
    for name in ("photo.jpg", "video.mp4"):
        [frame] = read_frames(name)
        assert frame.shape == (64, 48, 3)
        assert frame[:28].min() > 240 and frame[36:].max() < 15


@pytest.mark.parametrize(("name", "count"), [("a.gif", 3), ("a.png", 3), ("a.webp", 3), ("a.mpo", 1)])
def test_an_animation_plays_and_a_photos_previews_do_not(name, count):
    first, *others = (Image.new("RGB", (16, 16), colour) for colour in (RED, GREEN, BLUE))
    first.save(name, save_all=True, append_images=others, duration=100)
    assert colours(name) == [RED, GREEN, BLUE][:count]


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.gif", "a.webp", "a.avi", "a.mp4", "a.mkv", "a.webm"])
@pytest.mark.parametrize("part", [0, 0.5, 0.8])
def test_a_half_copied_file_is_refused_by_name(name, part, capfd):
    if name in ("a.jpg", "a.png", "a.gif", "a.webp"):
        Image.fromarray(NOISE[0]).save(name)
    else:
        clip(name, NOISE, "libvpx" if name == "a.webm" else "mpeg4")
    assert len(colours(".")) in (1, 30)
    os.truncate(name, int(part * os.path.getsize(name)))
    with pytest.raises(envs.Refusal, match=f"{name} is not a readable"):
        backgrounds.load_clips(".")
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.ts"])
def test_a_video_whose_sound_runs_on_is_whole(name):
    clip(name, NOISE, "libx264", sound_seconds=3)
    assert len(colours(name)) == 30


def browser_recording(name, sized):
    """Frames at uneven times, with no frame rate. A recorder that streams cannot go back to fill in its sizes."""
    times = np.random.default_rng(0).integers(17, 70, len(NOISE)).cumsum()
    with av.open(name, "w") as container:
        stream = container.add_stream("libvpx", 1000, width=64, height=48)
        for pixels, time in zip(NOISE, times, strict=True):
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
            frame.pts = int(time)
            frame.time_base = Fraction(1, 1000)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    content = bytearray(Path(name).read_bytes())

    def overwrite(element, offset, new):
        start = content.index(bytes.fromhex(element)) + offset
        content[start : start + len(new)] = new

    overwrite("23e38383", 0, bytes.fromhex("ec850000000000"))  # padding in place of the frame rate
    overwrite("448988", 3, struct.pack(">d", times[-1] + 900))  # the duration: the last frame is held
    if not sized:
        overwrite("18538067", 4, bytes.fromhex("01ffffffffffffff"))
    Path(name).write_bytes(content)
    return content


@pytest.mark.parametrize("sized", [True, False])
def test_a_browser_s_recording_is_whole_until_it_is_cut(sized):
    content = browser_recording("a.webm", sized)
    assert [len(frames) for frames in backgrounds.load_clips("a.webm")] == [30]
    half = content[: len(content) // 2]
    for damaged in (half, half.ljust(len(content), b"\0")):  # a download may reserve its room first
        Path("a.webm").write_bytes(damaged)
        with pytest.raises(envs.Refusal, match=r"cut short|damaged"):
            colours("a.webm")


def test_a_playlist_does_not_reach_other_files():
    clip("private.mp4", NOISE)
    Path("list.mp4").write_text("ffconcat version 1.0\nfile private.mp4\n")
    with pytest.raises(envs.Refusal, match=r"list\.mp4"):
        colours("list.mp4")


def test_a_pattern_suggests_its_folder_and_an_empty_folder_says_so():
    still("clips/a.png")
    with pytest.raises(envs.Refusal, match="name its folder, clips,"):
        envs.make_atari("Pong", "clips/*.png")
    os.mkdir("empty")
    with pytest.raises(envs.Refusal, match="empty holds no images"):
        picture_id("empty")


def test_a_colour_wins_over_a_folder_of_its_name():
    still("240115/a.png", BLUE)
    assert shown("240115") == (36, 1, 21)
    assert shown("./240115") == BLUE


def test_the_id_follows_content_and_order_but_not_place():
    still("one/a.png", RED)
    still("one/b.png", BLUE)
    shutil.copytree("one", "moved/two")
    os.rename("moved/two/b.png", "moved/two/c.png")
    assert picture_id("one") == picture_id("moved/two/") != picture_id("one/a.png")
    os.rename("moved/two/a.png", "moved/two/d.png")
    assert picture_id("one") != picture_id("moved/two")


def test_a_picture_replaced_by_one_of_the_same_size_and_date_is_not_stale():
    still("bg.bmp", RED)
    before, status = picture_id("bg.bmp"), os.stat("bg.bmp")
    assert shown("bg.bmp") == RED
    still("bg.bmp", BLUE)
    os.utime("bg.bmp", ns=(status.st_atime_ns, status.st_mtime_ns))
    assert picture_id("bg.bmp") != before
    assert shown("bg.bmp") == BLUE


def test_a_settled_file_is_read_once_until_it_changes(monkeypatch):
    monkeypatch.setattr(pictures, "SETTLED_SECONDS", 0)
    reads = []
    text = pictures.remembered(lambda path: reads.append(path) or path.read_text())
    Path("file").write_text("one")
    assert [text(Path("file")), text(Path("file")), len(reads)] == ["one", "one", 1]
    Path("file").write_text("three")
    assert text(Path("file")) == "three"


def test_too_many_frames_are_refused_before_any_is_decoded(monkeypatch):
    clip("a.mp4", NOISE)
    clip("b.mkv", NOISE)
    monkeypatch.setattr(backgrounds, "MAX_FRAMES", 60)
    assert [len(frames) for frames in backgrounds.load_clips(".")] == [30, 30]
    still("c.png")
    monkeypatch.delattr(backgrounds, "read_frames")
    with pytest.raises(envs.Refusal, match="over 60 frames"):
        backgrounds.load_clips(".")


def test_a_video_that_states_no_length_is_held_to_the_limit_too(monkeypatch):
    clip("a.h264", NOISE, "libx264")
    monkeypatch.setattr(backgrounds, "MAX_FRAMES", 29)
    with pytest.raises(envs.Refusal, match="over 29 frames"):
        backgrounds.load_clips("a.h264")
