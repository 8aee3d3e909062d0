"""A contact sheet beside an anchor file, to check its pairs by eye."""

from itertools import count
from pathlib import Path

import cv2
import numpy as np
from PIL import Image, PngImagePlugin

from envs.anchors import Anchors
from envs.files import replacing

MARK = ("Software", "zero-shot-stitching contact sheet")
COLUMNS = 10
SIDE = 120


def strip(frames: np.ndarray, label: str) -> np.ndarray:
    newest = np.broadcast_to(frames[:, -1], (*frames[:, -1].shape[:-1], 3))  # a grey frame too
    row = np.hstack([cv2.resize(frame, (SIDE, SIDE), interpolation=cv2.INTER_NEAREST_EXACT) for frame in newest])
    row = np.pad(row, ((22, 0), (0, 0), (0, 0)))
    return cv2.putText(row, ascii(label)[1:-1], (4, 16), cv2.FONT_HERSHEY_SIMPLEX, 0.5, (255, 255, 255))


def is_ours(path: Path) -> bool:
    with path.open("rb") as file:
        return "\0".join(MARK).encode() in file.read(200)


def write_sheet(anchors: Anchors, beside: Path) -> Path:
    """Write NAME.png, or NAME.2.png and so on where that is someone else's picture. Returns its path."""
    every = 1 if anchors.is_paired else max(anchors.count // COLUMNS, 1)  # only pairs are shuffled
    strips = []
    for index, view in enumerate(anchors.views):
        frames = anchors.array(f"frames_{index}")[::every][:COLUMNS]
        strips.append(strip(frames, view.setup.label))

    paths = (beside.with_suffix(f".{number}.png" if number > 1 else ".png") for number in count(1))
    path = next(path for path in paths if not path.exists() or is_ours(path))
    notes = PngImagePlugin.PngInfo()
    notes.add_text(*MARK)
    with replacing(path) as partial:
        Image.fromarray(np.vstack(strips)).save(partial, pnginfo=notes)
    return path
