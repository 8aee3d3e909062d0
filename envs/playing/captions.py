"""White text on black, wrapped to a panel's width."""

from collections.abc import Iterator

import cv2
import numpy as np

FONT = cv2.FontFace("sans")
WEIGHT = 400
MAX_LINES = 5
MAX_LETTERS = 1000  # more than the lines can hold


def text_width(text: str, size: int) -> int:
    return int(cv2.getTextSize((0, 0), text, (0, size), FONT, size, WEIGHT)[2])


def wrap(text: str, width: int, size: int) -> Iterator[str]:
    """Break a line after a space or a slash, or else wherever it is full."""
    while text_width(text, size) > width:
        end = 1
        while text_width(text[: end + 1], size) <= width:
            end += 1
        end = max(text.rfind(" ", 0, end + 1), text.rfind("/", 0, end)) + 1 or end
        yield text[:end].rstrip()
        text = text[end:].lstrip()
    yield text


def caption_lines(label: str, width: int, size: int) -> list[str]:
    """A label's lines. One that is far too long loses its middle, since names differ most at their ends."""
    if len(label) > MAX_LETTERS:
        label = label[: MAX_LETTERS // 2] + label[-MAX_LETTERS // 2 :]
    lines: list[str] = []
    for line in label.splitlines():
        printable = "".join(letter if letter.isprintable() else " " for letter in line)  # a stray byte crashes OpenCV
        lines += wrap(printable.strip(), width - size, size)
    if len(lines) > MAX_LINES:
        return [*lines[:2], "...", *lines[-2:]]
    return lines


def caption(label: str, width: int, size: int) -> np.ndarray:
    """An RGB strip that is as tall as the label needs."""
    lines = caption_lines(label, width, size)
    pitch = round(1.35 * size)
    strip = np.zeros((pitch * len(lines), width, 3), np.uint8)
    for number, line in enumerate(lines):
        cv2.putText(strip, line, (size // 2, pitch * number + size), (255, 255, 255), FONT, size, WEIGHT)
    return strip
