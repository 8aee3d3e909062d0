"""Contact sheets: rows of frames, to check by eye."""

from itertools import count
from pathlib import Path

import cv2
import numpy as np
from PIL import Image, PngImagePlugin

from envs.files import replacing

MARK = ("Software", "zero-shot-stitching contact sheet")
SIDE = 120


def strip(frames: np.ndarray, label: str) -> np.ndarray:
    frames = np.broadcast_to(frames, (*frames.shape[:-1], 3))  # grey ones too
    row = np.hstack([cv2.resize(frame, (SIDE, SIDE), interpolation=cv2.INTER_NEAREST_EXACT) for frame in frames])
    row[:, SIDE - 1 :: SIDE] = 0  # or frames on a flat background would run together
    row = np.pad(row, ((22, 0), (0, 0), (0, 0)))
    return cv2.putText(row, ascii(label)[1:-1], (4, 16), cv2.FONT_HERSHEY_SIMPLEX, 0.5, (255, 255, 255))


def is_ours(path: Path) -> bool:
    with path.open("rb") as file:
        return "\0".join(MARK).encode() in file.read(200)


def write_sheet(beside: Path, rows: dict[str, np.ndarray]) -> Path:
    """Write NAME.png, or NAME.2.png and so on where that is someone else's picture. Returns its path.

    Each row has a label, and as many frames as the others: (count, height, width, 1 or 3).
    """
    strips = [strip(frames, label) for label, frames in rows.items()]
    paths = (beside.with_suffix(f".{number}.png" if number > 1 else ".png") for number in count(1))
    path = next(path for path in paths if not path.exists() or is_ours(path))
    notes = PngImagePlugin.PngInfo()
    notes.add_text(*MARK)
    with replacing(path) as partial:
        Image.fromarray(np.vstack(strips)).save(partial, pnginfo=notes)
    return path
