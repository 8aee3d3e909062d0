"""A scores file's rows, and what each says of the agent that played. Nothing but the row is consulted."""

import json
import os
import re
from pathlib import Path
from typing import Any

from envs import VALIDATION_SEEDS, Refusal, files, read_scores

from .arms import Settings
from .curves import Row

SIDES = ("encoder", "controller")
VISUALS = ("encoder_visual", "controller_visual", "play_visual")
WHOLE_NUMBERS = (
    *("encoder_seed", "controller_seed", "episode_seed", "default"),
    *("best_agreeing", "num_anchors", "kernel_features", "max_steps", "cut"),
)
SETTINGS = (
    *("env_id", "encoder_visual", "controller_visual", "controller_task", "play_visual"),
    *("head", "actions", "renderer", "sticky_actions", "background", "max_steps", "cut"),
)
# Where one of these is blank, it does not apply or was not recorded.
OPTIONAL_SETTINGS = (
    *("encoder_script", "controller_script", "method"),
    *("pairs", "num_anchors", "svd_scaling", "kernel_features", "local_steps", "env_code"),
)


def score_rows(path: Path) -> list[Row]:
    """pandas writes whole numbers back as 1.0."""
    rows = list(read_scores(path))
    for row in rows:
        row |= {name: row[name].removesuffix(".0") for name in WHOLE_NUMBERS if name in row}
    return rows


def without_seed(path: str, seed: str) -> str:
    """`runs/idea_2` of seed 2 is `runs/idea_*`. Any other number may be a setting, and stays."""
    if not seed.isdigit():
        return path
    in_a_study = re.fullmatch(rf"(.*_(?:absolute|relative)_){int(seed) // 100}", path)  # named by its replicate
    if in_a_study:
        return f"{in_a_study[1]}*"
    return re.sub(rf"^(.*(?:^|[-_/]|seed|[-_/]s))0*{seed}(?=$|[-_/]|\.pt$)", r"\1*", path)


def flattened(settings: dict[str, Any]) -> Settings:
    flat: Settings = {}
    for key, value in settings.items():
        if isinstance(value, dict):
            flat |= {f"{key}_{name}": part for name, part in flattened(value).items()}
        else:
            flat[key] = str(value)
    return flat


def training(row: Row, side: str, file: Path) -> Settings:
    """What trained one half. A row that does not say so is known by its agent's path."""
    text = row.get(f"{side}_training")
    if not text:
        return {"name": without_seed(os.path.normpath(row[side]), row[f"{side}_seed"])}
    try:
        return flattened(json.loads(text))
    except (ValueError, AttributeError):
        fix = "restore the cell, or delete the row"
        raise Refusal(f"{file} has {text[:30]!r} for {side}_training, which is no JSON object: {fix}") from None


def row_settings(row: Row, file: Path) -> Settings:
    """All that the row's agent and env are known by, but for their seeds."""
    settings = {"encoder": "untrained" if row["encoder"].startswith("untrained:") else "trained"}
    settings |= {key: row.get(key, "") for key in SETTINGS}
    settings |= {key: row[key] for key in OPTIONAL_SETTINGS if row.get(key)}
    settings |= {key: files.from_hint(row[key], file.parent) for key in VISUALS}
    if row.get("env_hash") and not row.get("env_code"):  # which tells envs apart too, and views with them
        settings["env_hash"] = row["env_hash"]
    settings["episodes"] = "validation" if float(row["episode_seed"]) >= VALIDATION_SEEDS.start else "reported"
    for side in SIDES:
        for key, value in training(row, side, file).items():
            is_as_played = key in SETTINGS and value == (settings[key] or "None")
            if not is_as_played:
                settings.setdefault(f"{side}_{key}", value)
    return settings
