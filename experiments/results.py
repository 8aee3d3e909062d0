"""The scores that a study asks for, as tables of cells with the paper's beside them."""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from statistics import mean
from typing import NamedTuple

from envs import Refusal
from envs.names import plain_name
from experiments.jobs import Job, Plan, Scoring, Training
from experiments.launchers import ROOT
from experiments.ledger import Ledger, read_code
from experiments.study import HEADS, Study, Variation, read_study, short_name
from tools.comparing.curves import read_rows
from tools.comparing.summaries import Summary, summarise

Key = tuple[str, str]  # a row and a column


class Pair(NamedTuple):
    """A stitched or whole agent, with the mean of its episodes."""

    job: Scoring
    encoder: str  # a variation's name, or the visual of an untrained encoder
    play_visual: str
    method: str
    chosen_as: str  # "default", "best-agreeing" in rows that were played before that was the rule, or ""
    num_anchors: int
    score: float


@dataclass
class Grid:
    """Each cell's score in each replicate, and the paper's mean where it has the cell."""

    title: str
    cells: dict[Key, dict[int, float]] = field(default_factory=lambda: defaultdict(dict))
    paper: dict[Key, float] = field(default_factory=dict)

    @property
    def rows(self) -> list[str]:
        return list(dict.fromkeys(row for row, _ in self.cells))

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(column for _, column in self.cells))

    def cell(self, key: Key) -> Summary:
        return summarise(list(self.cells[key].values()))

    def summary(self) -> Summary:
        """The mean of the cells. It has a spread only if every cell has the same replicates."""
        replicates = {frozenset(cell) for cell in self.cells.values()}
        if len(replicates) > 1:
            return summarise([mean(self.cell(key).mean for key in self.cells)])
        return summarise([mean(cell[replicate] for cell in self.cells.values()) for replicate in replicates.pop()])

    def papers_means(self) -> list[float]:
        """For the same cells as ours, or none."""
        return list(self.paper.values()) if len(self.paper) == len(self.cells) else []


def same_visual(ours: str, stored: str) -> bool:
    """A spreadsheet takes a colour such as 123e45 for a number, and writes it back in its own way."""
    if plain_name(short_name(ours)) == plain_name(short_name(stored)):
        return True
    try:
        return float(ours) == float(stored) < math.inf
    except ValueError:
        return False


def read_pairs(job: Scoring, ledger: Ledger, episodes: int) -> list[Pair]:
    pairs = []
    for rows in ledger.played(job, episodes):
        first = rows[0]
        if job.kind == "untrained":
            encoder = first["encoder"].removeprefix("untrained:")
        else:
            encoder = Path(first["encoder"]).name.rsplit("_", 2)[0]
        chosen_as = "default" if first["default"] == "1" else ""
        if not chosen_as and first.get("best_agreeing") == "1":
            chosen_as = "best-agreeing"
        count = int(float(first["num_anchors"] or 0))
        score = mean(float(row["score"]) for row in rows)
        pairs.append(Pair(job, encoder, first["play_visual"], first["method"], chosen_as, count, score))
    return sorted(pairs, key=lambda pair: pair.num_anchors)  # of several numbers of anchors, a cell keeps the largest


class Game:
    """One game's share of a study's results."""

    def __init__(self, study: Study, variations: list[Variation], jobs: list[Job], ledger: Ledger) -> None:
        self.study = study
        self.variations = variations
        self.ledger = ledger
        self.name = self.title = variations[0].game_title
        self.trainings = [job for job in jobs if isinstance(job, Training) and job.variation in variations]
        scorings = [job for job in jobs if isinstance(job, Scoring) and job.controller.variation in variations]
        played = {job: read_pairs(job, ledger, study.episodes) for job in scorings}
        self.pairs = [pair for pairs in played.values() for pair in pairs]
        self.unfinished = [job for job in scorings if not played[job]]
        self.paper = {
            (row["method"], row["encoder"], row["controller"]): float(row["mean"])
            for row in read_rows(ROOT / "results/paper_scores.csv")
            if row["env"] == self.name
        }

    def add(self, grid: Grid, key: Key, pair: Pair, method: str, encoder: Variation) -> None:
        grid.cells[key][pair.job.controller.seed] = pair.score
        controller = pair.job.controller.variation
        # The paper plays greedily. It names a controller of another task by that task, and trains it on green.
        if pair.job.actions != "greedy" or (controller.task != "standard" and controller.visual != "green"):
            return
        name = controller.visual if controller.task == "standard" else controller.task
        if (method, encoder.visual, name) in self.paper:
            grid.paper[key] = self.paper[method, encoder.visual, name]

    def of_kind(self, kind: str, actions: str) -> list[Pair]:
        return [pair for pair in self.pairs if pair.job.kind.startswith(kind) and pair.job.actions == actions]

    def end_to_end(self, head: str, actions: str) -> Grid:
        grid = Grid(f"one agent, {head} head")
        for pair in self.of_kind("score", actions):
            one = pair.job.controller.variation
            if pair.job.controller.head == head and not one.play_visuals:
                self.add(grid, (head, one.name), pair, f"end_to_end_{head}", one)
        return grid

    def elsewhere(self, one: Variation, actions: str) -> Grid:
        """A whole agent under several visuals, as the multicolour baseline is."""
        grid = Grid(one.name)
        for visual in one.play_visuals:
            for pair in self.of_kind("score", actions):
                agent = pair.job.controller
                if agent.variation == one and same_visual(visual, pair.play_visual):
                    grid.cells[agent.head, visual][agent.seed] = pair.score
        return grid

    def stitched(self, title: str, pairs: list[Pair]) -> Grid:
        grid = Grid(title)
        for one in self.variations:
            for pair in pairs if "encoder" in one.roles else ():
                if pair.job.kind == "untrained":
                    is_its = same_visual(one.visual, pair.encoder) and pair.job.controller.seed in one.seeds
                else:
                    is_its = one.name == pair.encoder
                if is_its:
                    self.add(grid, (one.name, pair.job.controller.variation.name), pair, title, one)
        return grid

    def grids(self, actions: str) -> list[Grid]:
        """Every table that has a score, but for those of `elsewhere`."""
        grids = [self.end_to_end(head, actions) for head in HEADS]
        stitched = self.of_kind("stitch", actions)
        for method in self.study.methods:
            if method != "default":
                grids.append(self.stitched(method, [pair for pair in stitched if pair.method == method]))

        absolute = [pair for pair in stitched if pair.job.controller.head == "absolute"]
        chosen = [pair for pair in absolute if pair.chosen_as == "default"]
        if {(pair.job, pair.encoder) for pair in chosen} == {(pair.job, pair.encoder) for pair in absolute}:
            grids.append(self.stitched("default", chosen))
        for kind, title in {"untrained": "untrained encoder", "own": "own anchors"}.items():
            pairs = self.of_kind(kind, actions)
            for rule in ("default", "best-agreeing"):
                grids.append(self.stitched(f"{title}, {rule} map", [pair for pair in pairs if pair.chosen_as == rule]))
        return [grid for grid in grids if grid.cells]


def read_games(folder: Path) -> list[Game]:
    if not (folder / "study.toml").exists():
        raise Refusal(f"{folder} has no study.toml: name a folder that experiments/run_study.py has written")
    study = read_study(folder / "study.toml", to_run=False)
    runs = Path("runs", folder.resolve().name)
    plan = Plan(study, runs, read_code(folder))
    jobs = plan.jobs()
    ledger = Ledger(folder, runs)
    firsts = {one.game: one for one in study.variations}.values()
    return [Game(study, plan.same_game(one), jobs, ledger) for one in firsts]
