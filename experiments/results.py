"""A study's raw scores, as tables of cells with their statistics."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.stats import trim_mean

from envs import Refusal
from experiments.study import Study, Variation, read_study

PAPER = Path(__file__).resolve().parent.parent / "results/paper_scores.csv"
PAIR = ["encoder", "controller", "play_visual", "head", "method", "actions"]
OVER_EPISODES = {"default": "last", "num_anchors": "last", "score": "mean"}


def read_scores(path: Path, episodes: int = 1) -> pd.DataFrame:
    """A row for each stitched or whole agent, with the mean of its episodes. Agents are named VARIATION_HEAD_SEED."""
    if not path.exists():
        return pd.DataFrame(columns=[*PAIR, *OVER_EPISODES, "row", "column", "replicate", "untrained"])
    rows = pd.read_csv(path, encoding="utf-8-sig", dtype={"play_visual": str}).dropna(subset="score")
    rows = rows.drop_duplicates([*PAIR, "episode_seed"], keep="last")  # an agent that was lost, and trained again
    rows = rows[rows.groupby(PAIR)["score"].transform("size") >= episodes]  # a stopped job leaves a pair half played
    pairs = rows.groupby(PAIR, as_index=False).agg(OVER_EPISODES)
    parts = {side: [Path(name).name.rsplit("_", 2) for name in pairs[side]] for side in ("encoder", "controller")}
    return pairs.assign(
        row=[names[0] for names in parts["encoder"]],
        column=[names[0] for names in parts["controller"]],
        replicate=[int(names[-1]) for names in parts["controller"]],
        untrained=[name.startswith("untrained:") for name in pairs["encoder"]],
    )


def interquartile_mean(pairs: pd.DataFrame) -> tuple[float, tuple[float, float] | None]:
    """Over all pairs, with a 95% bootstrap interval that resamples the replicates, if there are several."""
    groups = [group.to_numpy() for _, group in pairs.groupby("replicate")["score"]]
    draws = np.random.default_rng(0).integers(len(groups), size=(2000 * (len(groups) > 1), len(groups)))
    means = [trim_mean(np.concatenate([groups[index] for index in draw]), 0.25) for draw in draws]
    return trim_mean(pairs["score"], 0.25), tuple(np.percentile(means, [2.5, 97.5])) if means else None


@dataclass(eq=False)
class Grid:
    """The pairs in each cell of a table, and the paper's mean and deviation where it has the cell."""

    title: str
    rows: list[str]
    columns: list[str]
    cells: dict[tuple[str, str], pd.DataFrame]
    paper: dict[tuple[str, str], tuple[float, float]]

    def means(self) -> np.ndarray:
        return np.array([[self.cells[row, name]["score"].mean() for name in self.columns] for row in self.rows], float)


class Game:
    """One game's share of a study's results."""

    def __init__(self, folder: Path, study: Study, variations: list[Variation]) -> None:
        self.folder, self.study, self.variations = folder, study, variations
        self.name = variations[0].game_title
        names = [one.name for one in variations]
        both = (read_scores(folder / name, study.episodes) for name in ("scores.csv", "scores_own_anchors.csv"))
        self.scores, self.own = (pairs[pairs["column"].isin(names)] for pairs in both)
        self.paper = pd.read_csv(PAPER).query("env == @self.name").set_index(["method", "encoder", "controller"])

    def papers(self, method: str, encoder: Variation, controller: Variation) -> tuple[float, float] | None:
        """The paper names a controller by its task if that is not the standard one, and trains those on green."""
        if controller.task != "standard" and controller.visual != "green":
            return None
        key = method, encoder.visual, controller.visual if controller.task == "standard" else controller.task
        return tuple(self.paper.loc[key, ["mean", "sd"]]) if key in self.paper.index else None

    def end_to_end(self, head: str, actions: str) -> Grid:
        pairs = self.scores.query("method == 'end_to_end' and head == @head and actions == @actions")
        chosen = [one for one in self.variations if not one.play_visuals and head in one.heads]
        cells = {(head, one.name): pairs[pairs["column"] == one.name] for one in chosen}
        paper = {(head, one.name): x for one in chosen if (x := self.papers(f"end_to_end_{head}", one, one))}
        return Grid(f"end to end, {head}", [head], [one.name for one in chosen], cells, paper)

    def elsewhere(self, one: Variation, actions: str) -> Grid:
        """A whole agent under several visuals, as the multicolour baseline is."""
        pairs = self.scores.query("method == 'end_to_end' and column == @one.name and actions == @actions")
        cells = {(one.name, visual): pairs[pairs["play_visual"] == visual] for visual in one.play_visuals}
        return Grid(one.name, [one.name], one.play_visuals, cells, {})

    def stitched(self, method: str, actions: str) -> Grid:
        """Besides the methods themselves: `default`, `untrained`, and `own anchors`."""
        pairs = (self.own if method == "own anchors" else self.scores).query("actions == @actions")
        pairs = pairs[(pairs["untrained"] == (method == "untrained")) & (pairs["method"] != "end_to_end")]
        if method in ("default", "untrained", "own anchors"):
            pairs = pairs.query("default == 1 and head == 'absolute'")
        else:
            pairs = pairs.query("method == @method")
        encoders, controllers = ([x for x in self.variations if role in x.roles] for role in ("encoder", "controller"))
        cells, paper = {}, {}
        for encoder in encoders:
            ours = pairs["play_visual"] == encoder.visual if method == "untrained" else pairs["row"] == encoder.name
            for controller in controllers:
                cells[encoder.name, controller.name] = pairs[ours & (pairs["column"] == controller.name)]
                if figures := self.papers(method, encoder, controller):
                    paper[encoder.name, controller.name] = figures
        return Grid(method, [one.name for one in encoders], [one.name for one in controllers], cells, paper)

    def curves(self, one: Variation, head: str) -> list[pd.DataFrame]:
        paths = [self.folder / "curves" / f"{one.name}_{head}_{seed}.csv" for seed in one.seeds]
        return [pd.read_csv(path, encoding="utf-8-sig") for path in paths if path.exists()]


def read_games(folder: Path) -> list[Game]:
    if not (folder / "study.toml").exists():
        raise Refusal(f"{folder} has no study.toml: name a folder that experiments/run_study.py has written")
    study = read_study(folder / "study.toml")
    games = dict.fromkeys(one.game for one in study.variations)
    return [Game(folder, study, [one for one in study.variations if one.game == game]) for game in games]
