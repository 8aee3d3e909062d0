"""Played episodes, grouped into pairs of an encoder and a controller, and those into arms."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from .arms import Arm, Settings
from .score_rows import SIDES, row_settings, score_rows
from .summaries import grouped, summarise

ENV_SETTINGS = ("env_id", "play_visual", "controller_task")


@dataclass
class Pair:
    """One stitched or whole agent."""

    settings: Settings
    halves: tuple[str, ...]  # the encoder and the controller, each by its seed and its training
    agent: str  # a hash of its weights and its env, if the file has one
    is_default: bool
    scores: dict[str, float]  # by episode
    ignored: Settings = field(default_factory=dict)


def half(side: str, seed: str, settings: Settings) -> str:
    return repr([seed, *sorted((key, value) for key, value in settings.items() if key.startswith(side))])


def read_pairs(path: Path) -> list[Pair]:
    episodes = [(row, row_settings(row, path)) for row in score_rows(path) if row["episode_seed"]]
    columns = (*SIDES, "encoder_seed", "controller_seed", "agent_hash", "env_hash")
    pairs = []
    for played in grouped(episodes, lambda one: ([one[0].get(name) for name in columns], one[1])):
        rows = [row for row, _ in played]
        first, settings = played[0]
        halves = tuple(half(side, first[f"{side}_seed"], settings) for side in SIDES)
        agent = first.get("agent_hash", "") + first.get("env_hash", "")
        is_default = any(row["default"] == "1" for row in rows)
        scores = [{row["episode_seed"]: float(row["score"])} for row in rows]
        pairs += versions([Pair(settings, halves, agent, is_default, score) for score in scores])
    return pairs


def versions(twins: list[Pair]) -> list[Pair]:
    """An episode that stands twice counts once. With another score it is another version's, such as an edited map's."""
    found: list[Pair] = []
    for pair in twins:
        for other in found:
            shared = pair.scores.keys() & other.scores.keys()
            if (shared or pair.agent == other.agent) and all(pair.scores[one] == other.scores[one] for one in shared):
                other.scores |= pair.scores
                break
        else:
            found.append(replace(pair, settings=dict(pair.settings), scores=dict(pair.scores)))
    return found


def numbered(pairs: list[Pair]) -> list[Pair]:
    """A seed that has fewer versions than another may be of any of them, so the count is a setting too."""
    found = []
    for twins in grouped(pairs, lambda pair: (sorted((pair.settings | pair.ignored).items()), pair.halves)):
        distinct = versions(twins)
        for index, pair in enumerate(distinct, 1):
            pair.settings |= {"version": str(index), "versions": str(len(distinct))}
        found += distinct
    return found


def drop_implied(pairs: list[Pair]) -> None:
    """An env's hash says nothing where its visual and task have only one, and nor does the encoder's own visual."""
    for alike in grouped(pairs, lambda pair: [pair.settings[key] for key in ENV_SETTINGS]):
        for key in ("env_code", "env_hash"):
            if len({pair.settings[key] for pair in alike if key in pair.settings}) == 1:
                for pair in alike:
                    pair.settings.pop(key, None)
    for pair in pairs:
        if pair.settings["play_visual"] == pair.settings["encoder_visual"]:
            del pair.settings["play_visual"]


def stem(key: str) -> str:
    return key.removeprefix("encoder_").removeprefix("controller_")


def spellings(key: str) -> set[str]:
    """The names by which a setting may be ignored: `encoder_size`, or `size` for both halves."""
    return {key, stem(key)}


def set_aside(pairs: list[Pair], ignore: set[str]) -> None:
    for pair in pairs:
        keys = [key for key in pair.settings if spellings(key) & ignore]
        pair.ignored = {key: pair.settings.pop(key) for key in keys}


def merge_sides(pairs: list[Pair]) -> None:
    """Where every encoder has its controller's setting, that needs saying once."""
    keys = dict.fromkeys(key for pair in pairs for key in pair.settings)
    for name in [key.removeprefix("encoder_") for key in keys if key.startswith("encoder_")]:
        ours, theirs = f"encoder_{name}", f"controller_{name}"
        if name not in keys and all(pair.settings.get(ours) == pair.settings.get(theirs) for pair in pairs):
            for settings in (pair.settings for pair in pairs if ours in pair.settings):
                settings[name] = settings.pop(ours)
                del settings[theirs]


def default_varies(pairs: list[Pair]) -> bool:
    return len({pair.settings.get("method") for pair in pairs if pair.is_default}) > 1


def with_defaults(pairs: list[Pair]) -> list[Pair]:
    """The default map as an arm of its own. A map that was played only where it won is then none."""
    chosen = [pair for pair in pairs if pair.is_default and "num_anchors" in pair.settings]
    if {pair.halves for pair in chosen} != {pair.halves for pair in pairs}:
        return pairs
    asked = {pair.settings.get("method") for pair in pairs if not pair.is_default}
    if asked and not default_varies(pairs) and len(grouped(chosen, lambda pair: pair.settings)) > 1:
        asked.add(chosen[0].settings.get("method"))  # it beat the others all along a line or a grid, so it is whole
    kept = [pair for pair in pairs if pair.settings.get("method") in asked]
    return kept + [replace(pair, settings=pair.settings | {"method": "default"}) for pair in chosen]


def score_arm(pairs: list[Pair]) -> Arm:
    """Pairs that share an agent are not independent, so a seed is a controller's, or an encoder's if those are more."""
    by_controller = grouped(pairs, lambda pair: pair.halves[1])
    by_encoder = grouped(pairs, lambda pair: pair.halves[0])
    seeds = max(by_controller, by_encoder, key=len)
    values = [float(np.mean([np.mean(list(pair.scores.values())) for pair in seed])) for seed in seeds]
    counts = sorted({len(pair.scores) for pair in pairs})
    episodes = f"{counts[0]} to {counts[-1]}" if len(counts) > 1 else str(counts[0])
    return Arm(pairs[0].settings, f"{episodes} episodes", summarise(values))


def simplify(pairs: list[Pair], ignore: set[str]) -> None:
    drop_implied(pairs)
    set_aside(pairs, ignore)
    merge_sides(pairs)


def score_arms(pairs: list[Pair], shared: Callable[[Settings], Settings] = dict) -> list[Arm]:
    """`shared` gives the settings that a figure's line or panel has throughout, so that its default map is one."""
    families = grouped(pairs, lambda pair: sorted((shared(pair.settings) | {"method": ""}).items()))
    if any(map(default_varies, families)):  # then in all, so that arms to be compared have one name for it
        pairs = [pair for family in families for pair in with_defaults(family)]
    arms = [score_arm(alike) for alike in grouped(numbered(pairs), lambda pair: sorted(pair.settings.items()))]
    rivals = grouped(arms, lambda arm: (arm.game, arm.settings.get("encoder"), arm.settings.get("method")))
    return [arm for neighbours in rivals for arm in neighbours]
