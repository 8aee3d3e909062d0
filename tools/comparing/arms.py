"""An arm is the seeds of one setting, and is named by what sets it apart from the others."""

import os
from dataclasses import dataclass

from .curves import Curve
from .summaries import Summary, grouped

Settings = dict[str, str]

# Settings are known here by how their names end.
LEADING = ("script", "encoder", "method", "cut", "visual", "task", "head", "pairs", "env_code")  # named if they differ
LAST_RESORTS = ("name", "code", "hash", "version", "versions")  # in a name only if nothing else tells two apart


@dataclass
class Arm:
    """The seeds of one setting."""

    settings: Settings
    measured_on: str
    summary: Summary | None  # None until a run has been evaluated
    curves: list[dict[str, Curve]] | None = None  # each run's; None for scores
    name: str = ""
    other_settings: str = ""  # those that differ too, and that its name had no room for

    @property
    def game(self) -> str:
        return self.settings.get("env_id", "")

    @property
    def measure(self) -> str:
        return "score" if self.curves is None else "validation score"

    @property
    def contest(self) -> tuple[str, str]:
        """Arms that share this can share an axis."""
        return self.game, self.measure

    @property
    def is_whole(self) -> bool:
        return self.settings.get("method") == "end_to_end"

    @property
    def is_unfinished(self) -> bool:
        return self.measured_on.endswith(", unfinished")


def shorten_paths(arms: list[Arm]) -> None:
    """Name each picture from the folder that holds them all, which is the same wherever the command runs."""
    visuals = [(arm.settings, key) for arm in arms for key in arm.settings if key.endswith("visual")]
    pictures = [(settings, key) for settings, key in visuals if os.path.isabs(settings[key])]
    if not pictures:
        return
    folder = os.path.commonpath([os.path.dirname(settings[key]) for settings, key in pictures])
    for settings, key in pictures:
        settings[key] = f"./{os.path.relpath(settings[key], folder)}"


def name_rivals(arms: list[Arm]) -> None:
    """Of many differences, a name holds those that tell its arm apart."""
    keys = list(dict.fromkeys(key for arm in arms for key in arm.settings))
    keys.sort(key=lambda key: (not key.endswith("script"), not key.endswith(LEADING), key == "cut"))
    last_resorts = [key for ending in LAST_RESORTS for key in keys if key.endswith(ending) and key not in LEADING]
    ordinary = [key for key in keys if key not in last_resorts]
    differing = [key for key in ordinary if len({arm.settings[key] for arm in arms if key in arm.settings}) > 1]

    def count(names: list[str]) -> int:
        return len({tuple(arm.settings.get(key) for key in names) for arm in arms})

    def spell(arm: Arm, names: list[str]) -> str:
        words = [f"{key}={arm.settings[key] or 'none'}" for key in names if key in arm.settings]
        words = ["no cut" if word == "cut=none" else word for word in words]
        return ", ".join(word for word in words if word not in ("encoder=trained", "pairs=exact"))

    chosen = [key for key in differing if len(differing) <= 3 or key.endswith(LEADING)]
    for key in differing + last_resorts + ordinary:
        if count([*chosen, key]) > count(chosen):
            chosen.append(key)
    for arm in arms:
        arm.name = spell(arm, chosen) or arm.settings.get("method") or arm.settings.get("script", "all")
        arm.other_settings = spell(arm, [key for key in differing if key not in chosen])


def name_arms(arms: list[Arm]) -> None:
    shorten_paths(arms)
    for rivals in grouped(arms, lambda arm: arm.contest):
        name_rivals(rivals)
    if len({arm.game for arm in arms}) > 1:
        for arm in arms:
            arm.name = f"{arm.game}: {arm.name}"
