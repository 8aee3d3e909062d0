"""Scores that form a grid of encoders and controllers, as heat maps."""

import re
from typing import NamedTuple

from .arms import Arm, Settings, name_rivals, shorten_paths
from .plots import Cells, HeatMap
from .score_arms import Pair, score_arms, stem
from .summaries import grouped
from .tables import number_style

Half = tuple[tuple[str, str], ...]  # the settings of an encoder or of a controller
Scores = dict[tuple[Half, Half], float]

OF_THE_JOIN = {"method", "cut", "version", "versions"}


class Grid(NamedTuple):
    arm: Arm  # what its cells share
    stitched: Scores
    own: Scores


def half(arm: Arm, side: str) -> Half:
    return tuple(sorted((stem(key), value) for key, value in arm.settings.items() if key.startswith(f"{side}_")))


def shared(settings: Settings) -> Settings:
    return {key: value for key, value in settings.items() if stem(key) == key}


def scores_of(arms: list[Arm]) -> Scores:
    """A cell that two arms claim, as two versions of a whole agent do, stays empty."""
    cells = grouped(arms, lambda arm: (half(arm, "encoder"), half(arm, "controller")))
    alone = [arm for arm, *others in cells if not others]
    return {(half(arm, "encoder"), half(arm, "controller")): arm.summary.mean for arm in alone if arm.summary}


def played_alike(whole: Arm, settings: Settings) -> bool:
    keys = {"play_visual", *shared(whole.settings)} - OF_THE_JOIN
    return all(whole.settings.get(key) == settings.get(key) for key in keys)


def sides(scores: Scores) -> tuple[set[Half], set[Half]]:
    return {encoder for encoder, _ in scores}, {controller for _, controller in scores}


def make_grid(arms: list[Arm], wholes: list[Arm]) -> Grid:
    settings = shared(arms[0].settings)
    stitched = scores_of(arms)
    encoders, controllers = sides(stitched)
    own = scores_of([arm for arm in wholes if played_alike(arm, settings)])
    own = {cell: score for cell, score in own.items() if cell[0] in encoders and cell[1] in controllers}
    return Grid(Arm(settings, "", None), stitched, own)


def is_crossed(grid: Grid) -> bool:
    """Whether any half meets two others. Couples that share nothing are a list, and no grid."""
    scores = grid.own | grid.stitched
    return len(scores) > min(map(len, sides(scores)))


def labels(halves: list[Half]) -> list[str]:
    arms = [Arm({"visual": visual(one)} | dict(one), "", None) for one in halves]
    name_rivals(arms)
    return [re.sub(r"(^|, )(?:visual|task|name|variation)=", r"\1", arm.name) for arm in arms]


def visual(one: Half) -> str:
    return dict(one).get("visual", "")


def in_order(halves: set[Half], diagonal: list[Half]) -> list[Half]:
    """Those of the diagonal come first. Others with its visuals follow in its order, as untrained encoders do."""
    visuals = set(map(visual, diagonal))
    first = [one for one in diagonal if one in halves]
    rest = sorted(halves, key=lambda one: (visual(one) not in visuals, visual(one), one))
    return list(dict.fromkeys(first + rest))


def heat_map(grid: Grid, game: list[Grid], title: str) -> HeatMap:
    diagonal = [cell for one in (grid, *game) for cell in sorted(one.own, key=lambda cell: (visual(cell[0]), cell))]
    encoders, controllers = sides(grid.stitched)
    rows = in_order(encoders, [encoder for encoder, _ in diagonal])
    columns = in_order(controllers, [controller for _, controller in diagonal])
    style = number_style([score for one in game for score in (one.own | one.stitched).values()], 0)

    def placed(scores: Scores) -> Cells:
        return {(rows.index(row), columns.index(column)): score for (row, column), score in scores.items()}

    return HeatMap(title, labels(rows), labels(columns), placed(grid.stitched), style, placed(grid.own), grid.arm.game)


def find_grids(pairs: list[Pair]) -> list[HeatMap]:
    """A map for each method, and for any other setting that belongs to neither half."""
    arms = score_arms(pairs, shared)
    shorten_paths(arms)
    wholes = [arm for arm in arms if arm.is_whole]
    stitched = [arm for arm in arms if not arm.is_whole]
    grids = [make_grid(alike, wholes) for alike in grouped(stitched, lambda arm: sorted(shared(arm.settings).items()))]
    grids = [grid for grid in grids if min(map(len, sides(grid.stitched))) > 1]
    games = [game for game in grouped(grids, lambda grid: grid.arm.game) if any(map(is_crossed, game))]
    maps = []
    for game in games:
        name_rivals([grid.arm for grid in game])
        for grid in game:
            title = f"{grid.arm.game}, {grid.arm.name}" if len(games) > 1 else grid.arm.name
            maps.append(heat_map(grid, game, title))
    return maps


def margins(maps: list[HeatMap]) -> tuple[float, float]:
    """The width and the height, in inches, that the longest labels take."""
    row = max(len(label) for one in maps for label in one.rows)
    column = max(len(label) for one in maps for label in one.columns)
    title = max(one.title.count(", ") + 1 for one in maps)
    return 0.7 + 0.08 * max(row, column - 5), 0.6 + 0.04 * column + 0.17 * title
