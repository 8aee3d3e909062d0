"""Arms that differ only in one numeric setting, joined into lines."""

import math
from dataclasses import replace
from typing import NamedTuple

from envs import Refusal

from .arms import LAST_RESORTS, Arm, Settings, name_rivals, shorten_paths
from .score_arms import Pair, score_arms, stem
from .score_rows import SETTINGS, SIDES
from .summaries import grouped

LABELS = ("visual", "background", *LAST_RESORTS)  # no quantities, though a colour such as 008000 reads as one


class Line(NamedTuple):
    arm: Arm  # what its points share. A level line has no points, and its score is here
    points: list[tuple[float, Arm]]


def quantity(settings: Settings, key: str) -> float | None:
    try:
        value = float(settings.get(key, ""))
    except ValueError:
        return None
    return value if math.isfinite(value) and not key.endswith(LABELS) else None


def values(arms: list[Arm], key: str) -> set[float]:
    return {value for arm in arms if (value := quantity(arm.settings, key)) is not None}


def key_for(x: str, arms: list[Arm]) -> str | None:
    """The setting that x means: itself, the one that both halves share, or that of the half in which it varies."""
    for key in (x, stem(x)):
        if values(arms, key):
            return key
    halves = [key for key in (f"{side}_{x}" for side in reversed(SIDES)) if values(arms, key)]
    stitched = [arm for arm in arms if not arm.is_whole]
    varying = [key for key in halves if len(values(stitched, key)) > 1]
    pairs = [{arm.settings[key] for key in varying if key in arm.settings} for arm in stitched]
    if any(len(pair) > 1 for pair in pairs):
        raise Refusal(f"--x is {x!r}, which varies in both halves: name {' or '.join(varying)}")
    return next(iter(varying or halves), None)


def unusable(x: str, arms: list[Arm]) -> Refusal:
    keys = sorted({key for arm in arms for key in arm.settings})
    numeric = [key for key in keys if values(arms, key)]
    varying = [key for key in numeric if len({arm.settings[key] for arm in arms if key in arm.settings}) > 1]
    is_known = any(stem(key) == stem(x) for key in keys)
    cause = "has no numbers in" if is_known else "is no setting of"
    fix = f"choose from {', '.join(varying or numeric)}" if numeric else "leave it out, since none is numeric"
    return Refusal(f"--x is {x!r}, which {cause} these runs or scores: {fix}")


def fill_in_training(key: str, arms: list[Arm]) -> None:
    """A row names what a half trained with only where it played with something else. A line needs it throughout."""
    for twin in (f"{side}_{key}" for side in SIDES):
        if key in SETTINGS and any(twin in arm.settings for arm in arms):
            for arm in arms:
                arm.settings.setdefault(twin, arm.settings[key])


def followers(key: str, arms: list[Arm]) -> set[str]:
    """The setting, and those that only repeat it, as the other half's does in a whole agent."""
    twins = {stem(key), *(f"{side}_{stem(key)}" for side in SIDES)}
    return {twin for twin in twins if all(arm.settings.get(twin) == arm.settings[key] for arm in arms)}


def joined(key: str, arms: list[Arm]) -> list[Line]:
    points = [(place, arm) for arm in arms if (place := quantity(arm.settings, key)) is not None]
    fill_in_training(key, [arm for _, arm in points])
    lines: list[Line] = []
    for kind in grouped(points, lambda point: [point[1].settings.get(name) for name in ("encoder", "method")]):
        moving = followers(key, [arm for _, arm in kind])
        by_rest: dict[str, Line] = {}
        for place, arm in sorted(kind, key=lambda point: point[0]):
            rest = {name: value for name, value in arm.settings.items() if name not in moving}
            line = by_rest.setdefault(repr(sorted(rest.items())), Line(Arm(rest, "", None, arm.curves), []))
            line.points.append((place, arm))
        lines += by_rest.values()
    for arm in arms:
        if quantity(arm.settings, key) is None:
            lines.append(Line(replace(arm, settings=arm.settings | {key: arm.settings.get(key, "")}), []))
    name_rivals([line.arm for line in lines])
    return lines


def lines_along(x: str, trained: list[Arm], pairs: list[Pair]) -> list[list[Line]]:
    """The lines of each game that has the setting, with runs apart from scores."""

    def shared(settings: Settings) -> Settings:
        moving = [key for key in settings if stem(key) == stem(x) and quantity(settings, key) is not None]
        return settings | dict.fromkeys(moving, "any")

    arms = [arm for arm in trained + score_arms(pairs, shared) if arm.summary]
    if not arms:
        raise Refusal("--x needs scores, and none of these runs has been evaluated yet: wait, or leave it out")
    shorten_paths(arms)
    contests = [joined(key, rivals) for rivals in grouped(arms, lambda arm: arm.contest) if (key := key_for(x, rivals))]
    if not contests:
        raise unusable(x, arms)
    return contests
