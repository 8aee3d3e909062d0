"""A study's TOML file, read and checked. docs/study.md describes the keys."""

import shlex
import tomllib
from collections.abc import Iterable
from dataclasses import MISSING, dataclass, field, fields
from pathlib import Path
from typing import Any, get_args, get_origin

import envs
from envs import Refusal

HEADS = ("absolute", "relative")
METHODS = ("naive", "relative", "svd", "ridge", "kernel", "tuned", "untrained")
ALL = -1


@dataclass
class Variation:
    name: str
    visual: str
    task: str = "standard"
    env_id: str = "CarRacing-v3"
    roles: list[str] = field(default_factory=lambda: ["encoder", "controller"])
    heads: list[str] = field(default_factory=list)  # by default the study's, and so are the seeds
    seeds: list[int] = field(default_factory=lambda: [ALL])
    play_visuals: list[str] = field(default_factory=list)  # for its end-to-end score

    @property
    def game_title(self) -> str:
        return self.env_id.partition("-")[0].removesuffix("NoFrameskip").removeprefix("ALE/")

    @property
    def game(self) -> str:
        return self.game_title.lower()


@dataclass
class Study:
    suite: str
    variations: list[Variation]
    name: str = ""  # by default the file's
    preset: str = "fast"
    heads: list[str] = field(default_factory=lambda: list(HEADS))
    seeds: list[int] = field(default_factory=lambda: [1])
    methods: list[str] = field(default_factory=lambda: list(METHODS))
    actions: list[str] = field(default_factory=lambda: ["greedy"])
    episodes: int = 10
    num_anchors: int = 3136
    own_anchors: int = 8000
    train_flags: str = ""
    anchor_flags: str = ""
    stitch_flags: str = ""


def from_table(kind: Any, table: dict[str, Any], prefix: str = "") -> Any:
    """A dataclass from a TOML table whose keys and types must be its own."""
    known = {one.name: one for one in fields(kind)}
    values = {key.replace("-", "_"): value for key, value in table.items()}
    for key, one in known.items():
        if key not in values and one.default is one.default_factory is MISSING:
            raise Refusal(f"`{prefix}{key}` is missing: add it")
    for key, value in values.items():
        if key not in known:
            raise Refusal(f"`{prefix}{key}` is not a key: use {', '.join(known)}")
        is_list = get_origin(known[key].type) is list
        wanted: Any = get_args(known[key].type)[0] if is_list else known[key].type
        items = value if is_list and isinstance(value, list) else [value]
        items = [int(item) if isinstance(item, float) and item.is_integer() else item for item in items]
        if wanted is Variation and all(isinstance(item, dict) for item in items):
            items = [from_table(Variation, item, f"{key}[{index}].") for index, item in enumerate(items)]
        if not all(type(item) is wanted for item in items):
            noun = {int: "whole numbers", str: "quoted text", Variation: "tables"}[wanted]
            raise Refusal(f"`{prefix}{key}` is {value!r}: use {'a list of ' * is_list}{noun}")
        values[key] = items if is_list else items[0]
    return kind(**values)


def choose(key: str, values: Iterable[str], allowed: tuple[str, ...]) -> list[str]:
    chosen = list(dict.fromkeys(value.strip().lower() for value in values))
    if unknown := [value for value in chosen if value not in allowed]:
        raise Refusal(f"`{key}` has {unknown[0]!r}: use {', '.join(allowed)}")
    return chosen


def check_name(key: str, name: str) -> None:
    if not name.replace("_", "").replace("-", "").isalnum() or name.startswith("-"):
        raise Refusal(f"`{key}` is {name!r}, which names files: use letters, digits, _ and -")


def check_variation(study: Study, index: int, one: Variation) -> None:
    key = f"variations[{index}]"
    check_name(f"{key}.name", one.name)
    if one.name in [other.name for other in study.variations[:index]]:
        raise Refusal(f"`{key}.name` repeats {one.name!r}: give each variation its own")
    name = "env_id"
    try:
        if envs.Setup(one.env_id, "green").is_atari != (study.suite == "atari"):
            raise Refusal(f"{one.env_id} is not in the {study.suite} suite: name a game that is")
        name = "task"
        envs.Setup(one.env_id, "green", one.task)
        name = "play_visuals"
        one.play_visuals = [envs.Setup(one.env_id, visual).visual for visual in one.play_visuals]
        name = "visual"
        setup = envs.Setup(one.env_id, one.visual, one.task)
    except Refusal as error:
        raise Refusal(f"`{key}.{name}`: {error}") from None
    one.env_id, one.visual, one.task = setup.env_id, setup.visual, setup.task
    one.roles = choose(f"{key}.roles", one.roles, ("encoder", "controller"))
    one.heads = choose(f"{key}.heads", one.heads, HEADS) or study.heads
    one.seeds = study.seeds if one.seeds == [ALL] else list(dict.fromkeys(one.seeds))
    if set(one.seeds) - set(study.seeds):
        raise Refusal(f"`{key}.seeds` must be among the study's `seeds`: add them there")
    is_first = one.game not in [other.game for other in study.variations[:index]]
    if is_first and (one.task != "standard" or not one.seeds):
        raise Refusal(f"`{key}` drives its game's anchors, so it needs the standard task and a seed: put another first")


def check(study: Study) -> None:
    check_name("name", study.name)
    [study.suite] = choose("suite", [study.suite], ("carracing", "atari"))
    [study.preset] = choose("preset", [study.preset], ("fast", "paper"))
    study.heads, study.methods = choose("heads", study.heads, HEADS), choose("methods", study.methods, METHODS)
    study.actions = choose("actions", study.actions, ("greedy", "sampled"))
    study.seeds = list(dict.fromkeys(study.seeds))
    for key in ("variations", "heads", "seeds", "actions"):
        if not 0 < len(getattr(study, key)) <= 100:  # a training seed is 100 x replicate + the variation's index
            raise Refusal(f"`{key}` has {len(getattr(study, key))} entries: use 1 to 100")
    for key, number, low in (("seeds", min(study.seeds), 0), ("episodes", study.episodes, 1),
                             ("num_anchors", study.num_anchors, 2), ("own_anchors", study.own_anchors, 0)):  # fmt: skip
        if number < low:
            raise Refusal(f"`{key}` has {number}: use {low} or more")
    for key in ("train_flags", "anchor_flags", "stitch_flags"):
        try:
            shlex.split(getattr(study, key))
        except ValueError as error:
            raise Refusal(f"`{key}`: {error}: write the flags as in a shell") from None
    for index, variation in enumerate(study.variations):
        check_variation(study, index, variation)


def read_study(path: Path) -> Study:
    try:
        study = from_table(Study, {"name": path.stem} | tomllib.loads(path.read_text(encoding="utf-8-sig")))
        check(study)
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise Refusal(f"{path} is not TOML in UTF-8 ({error}): mend it") from None
    except Refusal as error:
        raise Refusal(f"{path}: {error}") from None
    return study
