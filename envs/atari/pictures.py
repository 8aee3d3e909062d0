"""A user's images and videos: found in a folder, known by their content, and read as a viewer would show them."""

import contextlib
import hashlib
import io
import mimetypes
import os
import time
from collections.abc import Callable, Iterator
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import numpy as np
from PIL import Image, ImageOps, ImageSequence

from envs.names import Refusal

NOT_ANIMATIONS = ("MPO", "PSD", "TIFF")  # their further frames are previews, layers and pages
SETTLED_SECONDS = 2  # the coarsest clock that a file system keeps
MATROSKA_SEGMENT = 0x8538067  # the element that holds all of a video
Fact = TypeVar("Fact")


@cache
def still_formats() -> list[str]:
    """What Pillow reads as an image. That leaves out PostScript, which it would run."""
    Image.init()
    return [name for name in Image.ID if Image.MIME.get(name, "").startswith("image/")]


@cache
def is_still(suffix: str) -> bool:
    """Python knows some images that Pillow cannot read, such as HEIC. Those are refused, not passed over."""
    pillows = Image.MIME.get(Image.registered_extensions().get(suffix.lower(), ""), "")
    pythons = mimetypes.guess_type(f"file{suffix}")[0] or ""
    return pillows.startswith("image/") or pythons.startswith("image/")


@cache
def is_video(suffix: str) -> bool:
    """Whether FFmpeg would put video in a file of such a name."""
    import av

    file = io.BytesIO()
    file.name = f"file{suffix}"
    try:
        with av.open(file, "w") as container:
            return container.default_video_codec != "none"
    except ValueError:
        return False


def walk(folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """A folder's files in order of name, through links and past what is hidden."""
    if folder.resolve() in above:  # a link that leads back up
        return
    for path in sorted(folder.iterdir()):
        if path.name.startswith("."):
            continue
        if path.is_dir():
            yield from walk(path, above | {folder.resolve()})
        else:
            yield path


def picture_files(path: str | Path) -> Iterator[Path]:
    """The file itself, or a folder's images and videos."""
    path = Path(path).expanduser()
    if not path.exists():
        raise Refusal(f"there is no image, video or folder at {path}: check the path")
    if not path.is_dir():
        yield path
        return
    with blaming(path):
        files = (file for file in walk(path) if is_still(file.suffix) or is_video(file.suffix))
        first = next(files, None)
        if first is None:
            raise Refusal(f"{path} holds no images or videos: name a folder that does")
        yield first
        yield from files


@contextlib.contextmanager
def blaming(path: Path) -> Iterator[None]:
    """The decoders raise a dozen kinds of error for a bad file, and seldom name it."""
    try:
        yield
    except (Refusal, MemoryError):
        raise
    except Exception as error:
        cause = getattr(error, "strerror", None) or error
        if isinstance(error, Image.UnidentifiedImageError):
            cause = "its format is unknown"
        raise Refusal(f"{path} is not a readable image or video ({cause}): replace or remove it") from error


@contextlib.contextmanager
def open_video(path: Path) -> Iterator[tuple[Any, Any]]:
    import av  # here, since it takes a tenth of a second and most commands need no video

    # FFmpeg gets an open file and no protocols, so neither a name nor a playlist can send it anywhere else.
    with open(os.open(path, os.O_RDONLY), "rb") as file:
        container = av.open(file, container_options={"protocol_whitelist": "none"}, metadata_errors="ignore")
        with container:
            if not container.streams.video:
                raise ValueError("it holds no picture")
            yield container, container.streams.best("video")


def still_frames(path: Path) -> Iterator[np.ndarray]:
    with Image.open(path, formats=still_formats()) as image:
        for frame in [image] if image.format in NOT_ANIMATIONS else ImageSequence.Iterator(image):
            upright = ImageOps.exif_transpose(frame)
            if upright.mode.startswith("I"):  # 16-bit grey, which `convert` would clip
                upright = Image.fromarray((np.asarray(upright) >> 8).astype(np.uint8))
            if upright.has_transparency_data:
                upright = Image.alpha_composite(Image.new("RGBA", upright.size, "white"), upright.convert("RGBA"))
            yield np.array(upright.convert("RGB"))


def video_frames(path: Path) -> Iterator[np.ndarray]:
    with open_video(path) as (container, stream):
        seconds = 0.0
        shown = 0
        for packet in container.demux():
            if packet.is_corrupt:
                raise ValueError("it is damaged or cut short")
            if packet.dts is not None or packet.pts is not None:
                end = max(packet.dts or 0, packet.pts or 0) + (packet.duration or 0)
                seconds = max(seconds, end * packet.time_base)
            for frame in packet.decode() if packet.stream is stream else ():
                if frame.is_corrupt:
                    raise ValueError("it is damaged")
                shown += 1
                # Converted as OpenCV converts it, to the last bit.
                pixels = frame.to_ndarray(format="bgr24", interpolation="BICUBIC")[..., ::-1]
                yield np.ascontiguousarray(np.rot90(pixels, round(frame.rotation / 90)))
        # FFmpeg stops without an error where a half-copied file does.
        ends_early = seconds < stated_seconds(container, stream) - 2 / (stream.guessed_rate or 25)
        if ends_early and "matroska" in container.format.name:  # a browser does not say how long its last frame lasts
            ends_early = not is_whole_matroska(path)
        if ends_early or not shown:
            raise ValueError("it is cut short")


def matroska_number(file: BinaryIO) -> int | None:
    """The first bit that is set tells how many bytes it has. A size of all ones, which is None, was never filled in."""
    first = file.read(1)
    width = 9 - int.from_bytes(first).bit_length()
    content = first + file.read(width - 1)
    if width > 8 or len(content) < width:
        raise ValueError("it is damaged or cut short")
    ones = 2 ** (7 * width) - 1
    number = int.from_bytes(content) & ones
    return None if number == ones else number


def is_whole_matroska(path: Path) -> bool:
    """Whether the file's elements, each of which states its size, end where it does."""
    length = path.stat().st_size
    with path.open("rb") as file:
        while file.tell() < length:
            element = matroska_number(file)
            size = matroska_number(file)
            if size is None:  # its parts follow, with sizes of their own
                continue
            if file.tell() + size > length:
                return False
            if element != MATROSKA_SEGMENT:
                file.seek(size, os.SEEK_CUR)
    return True


def stated_seconds(container: Any, stream: Any) -> float:
    if container.format.name == "avi":  # FFmpeg scales an AVI's duration to what is left of the file
        return float(stream.frames * stream.time_base)
    return (container.duration or 0) / 1e6


def read_frames(path: str | Path) -> Iterator[np.ndarray]:
    """The frames of an image, a video or a folder of them, as uint8 (height, width, 3) in RGB and at full size."""
    for file in picture_files(path):
        with blaming(file):
            yield from still_frames(file) if is_still(file.suffix) else video_frames(file)


def remembered(fact: Callable[[Path], Fact]) -> Callable[[Path], Fact]:
    """Work out a fact about a file once, and again whenever the file may have changed."""
    recall = lru_cache(maxsize=100_000)(lambda path, *stamp: fact(path))

    def current(path: Path) -> Fact:
        with blaming(path):
            status = path.stat()
            if abs(time.time() - status.st_ctime) < SETTLED_SECONDS:  # a second write could get the same time
                return fact(path)
            return recall(path, status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)

    return current


@remembered
def count_frames(path: Path) -> int:
    """How many frames a file says that it holds, with none decoded."""
    if is_still(path.suffix):
        with Image.open(path, formats=still_formats()) as image:
            return 1 if image.format in NOT_ANIMATIONS else getattr(image, "n_frames", 1)
    with open_video(path) as (container, stream):
        return stream.frames or int(stated_seconds(container, stream) * (stream.average_rate or 0))


@remembered
def digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
