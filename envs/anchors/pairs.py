"""A user's own pairs: two pictures, folders or videos of the same moments, as an anchor set."""

import re
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from pathlib import Path

import numpy as np

from envs.anchors import Anchors, stand_in_episodes
from envs.anchors.recordings import check_room
from envs.atari.pictures import picture_files, read_frames
from envs.names import Refusal
from envs.playing.looking import look
from envs.setups import Setup

CLEAR_GAP = 10  # levels, between two mean colours


def natural_key(path: Path) -> list[tuple[str, int]]:
    """shot2 comes before shot10."""
    return [(text, int(digits or -1)) for text, digits in re.findall(r"(\D*)(\d*)", str(path.with_suffix("")).lower())]


def pictures_of(files: list[Path]) -> Iterator[np.ndarray]:
    for file in files:
        yield from read_frames(file)


def paired_pictures(first: str, second: str) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    ours, theirs = (sorted(picture_files(side), key=natural_key) for side in (first, second))
    if ours[0].samefile(theirs[0]):
        raise Refusal(f"both sides of the pairs are {first}: name one look's pictures, and then the other's")
    our_names, their_names = ({file.stem.lower() for file in files} for files in (ours, theirs))
    if our_names & their_names and our_names != their_names:
        lone = min(our_names ^ their_names)
        counts = f"{first} has {len(ours):,} files and {second} {len(theirs):,}"
        raise Refusal(f"{counts}, and only one of them has {lone}: give each picture a partner of its name")
    pairs = zip_longest(pictures_of(ours), pictures_of(theirs))
    for count, (one, other) in enumerate(pairs):
        if one is None or other is None:
            short, long = (first, second) if one is None else (second, first)
            counts = f"{short} has {count:,} frames and {long} {count + 1 + sum(1 for _ in pairs):,}"
            raise Refusal(f"{counts}: both must show the same moments, so trim the longer")
        yield one, other


def as_observations(frames: list[np.ndarray], setup: Setup) -> np.ndarray:
    """Each frame, stacked on those before it."""
    rows = np.arange(len(frames))[:, None] + np.arange(1 - setup.frame_stack, 1)
    return np.array(frames)[rows.clip(0)]


def read_pairs(first: str, second: str, first_views: Sequence[Setup], second_view: Setup) -> Anchors:
    """The first side under each of its views, and then the second."""
    views = [*first_views, second_view]
    frames: list[list[np.ndarray]] = [[] for _ in views]
    for one, other in paired_pictures(first, second):
        for view, picture, kept in zip(views, [*[one] * len(first_views), other], frames, strict=True):
            check_room(len(kept) + 1, view)
            kept.append(view.as_frame(picture))
    observations = [(view, as_observations(kept, view)) for view, kept in zip(views, frames, strict=True)]
    return Anchors.from_frames(observations, stand_in_episodes(len(frames[0])))


def check_sides(pairs: Anchors, first_look: Setup | None, second_look: Setup) -> None:
    """Refuse two sides that are each more like the look that the other should show. The first may be unknown."""
    sides = [mean_colour(pairs.array(f"frames_{index}")) for index in (0, len(pairs.views) - 1)]
    straight = crossed = 0.0
    for index, setup in enumerate((first_look, second_look)):
        if setup:
            expected = mean_colour(look(setup).observations)
            straight += np.abs(sides[index] - expected).max()
            crossed += np.abs(sides[1 - index] - expected).max()
    if straight > 2 * crossed + CLEAR_GAP:
        cause = f"the pairs look swapped, since the first side is more like {second_look.label} than the second is"
        raise Refusal(f"{cause}: name what the encoder is to see first, and what the controller knows second")


def mean_colour(observations: np.ndarray) -> np.ndarray:
    return observations[:: len(observations) // 100 + 1].mean(axis=(0, 1, 2, 3))
