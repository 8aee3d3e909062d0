"""How many pairs `local` needs to keep 90% of the controller's score, from a trained encoder and from an untrained one.

    python experiments/pairs_needed.py --games carracing pong

Run it again to continue it. Several processes may share the table, each with its own games or draws.
"""

import csv
import itertools
import math
import sys
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from statistics import mean, median_high
from typing import Any, Literal, NamedTuple, get_args

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import envs
import stitch_eval
from envs import Refusal, files
from stitch_eval import Player, load_agent, stitch, untrained
from tools.comparing import plots
from tools.comparing.outputs import write_outputs

Name = Literal["carracing", "pong", "boxing", "breakout"]
BUDGETS = (1, 4, 16, 64, 256, 1024, 4096)
SHARE = 0.9
KINDS = ("trained", "untrained")
COLUMNS = ("game", "cut", "encoder", "draw", "pairs", "scores")


class Game(NamedTuple):
    title: str
    encoder: str
    controller: str
    cuts: int
    episodes: int


GAMES: dict[str, Game] = {
    "carracing": Game("CarRacing", "carracing_red", "carracing_green", cuts=3, episodes=10),
    "pong": Game("sticky Pong", "pong_sticky_green", "pong_sticky_plain", cuts=1, episodes=6),
    "boxing": Game("Boxing", "boxing_green", "boxing_plain", cuts=3, episodes=6),
    "breakout": Game("Breakout", "breakout_green", "breakout_plain", cuts=1, episodes=16),
}


@dataclass
class Args:
    games: list[Name] = field(default_factory=lambda: list(get_args(Name)))
    """the games to measure; the figure shows all that the table holds"""
    draws: list[int] = field(default_factory=lambda: [0, 1, 2])
    """each seeds the choice of pairs, the map and the untrained encoder"""
    local_steps: int = stitch_eval.Args.local_steps
    """as for stitch_eval.py"""
    table: Path = Path("results/pairs_needed.csv")
    """each budget that was tried, with its episodes' scores"""
    figure: Path = Path("docs/img/pairs_needed.png")
    """the picture"""
    plot_only: bool = False
    """draw the table as it stands"""


class Trial(NamedTuple):
    game: str
    cut: int
    encoder: str  # one of KINDS, or "own" for the controller's whole agent
    draw: int
    pairs: int


def own_trial(game: str) -> Trial:
    return Trial(game, 0, "own", 0, 0)


def read_table(path: Path) -> dict[Trial, float]:
    """Each trial's mean score."""
    means = {}
    for row in csv.DictReader(path.read_text(encoding="utf-8-sig").splitlines() if path.exists() else []):
        trial = Trial(row["game"], int(row["cut"]), row["encoder"], int(row["draw"]), int(row["pairs"]))
        means[trial] = mean(map(float, row["scores"].split()))
    return means


def next_budget(search: Trial, means: dict[Trial, float]) -> tuple[float, bool]:
    """Bisect the budgets. Gives the least that keeps the share, and True, or else the one to try next, and False."""
    goal = SHARE * means[own_trial(search.game)]
    low, high = 0, len(BUDGETS)
    while low < high:
        middle = (low + high) // 2
        score = means.get(search._replace(pairs=BUDGETS[middle]))
        if score is None:
            return BUDGETS[middle], False
        if score >= goal:
            high = middle
        else:
            low = middle + 1
    return (*BUDGETS, math.inf)[low], True


@cache
def agents_and_pairs(game: Game) -> tuple[Player, Player, list[np.ndarray]]:
    encoder = load_agent(f"pretrained/{game.encoder}", device="cpu")
    controller = load_agent(f"pretrained/{game.controller}", device="cpu")
    views = [encoder.setup, controller.setup]
    with stitch_eval.torch_threads(1):
        recording = envs.record([controller.driver()], 8000, views=views)
    return encoder, controller, [recording.frames(view, num_workers=1) for view in views]


def play(trial: Trial, args: Args) -> list[float]:
    game = GAMES[trial.game]
    encoder, agent, frames = agents_and_pairs(game)
    if trial.encoder == "untrained":
        encoder = untrained(agent, encoder.setup.visual, trial.draw)
    if trial.encoder != "own":
        rows = np.random.default_rng(trial.draw).permutation(len(frames[0]))[: trial.pairs]
        pairs = frames[0][rows], frames[1][rows], np.zeros(trial.pairs)  # as one episode, so none is held out
        agent = stitch(encoder, agent, pairs, "local", cut=trial.cut, seed=trial.draw, local_steps=args.local_steps)
    return agent.evaluate(game.episodes)


def run(trial: Trial, args: Args) -> None:
    scores = play(trial, args)
    print(*trial, f"scores {mean(scores):.1f}", flush=True)
    with files.lock(args.table):
        if not args.table.exists():
            files.write_file(args.table, files.csv_line(COLUMNS).encode())
        files.append_line(args.table, files.csv_line([*trial, " ".join(map(str, scores))]))


def measure(name: str, args: Args) -> None:
    if own_trial(name) not in read_table(args.table):
        run(own_trial(name), args)
    for draw, cut, kind in itertools.product(args.draws, range(1, GAMES[name].cuts + 1), KINDS):
        search = Trial(name, cut, kind, draw, 0)
        while True:
            budget, is_found = next_budget(search, read_table(args.table))
            if is_found:
                break
            run(search._replace(pairs=int(budget)), args)


def needs(means: dict[Trial, float]) -> dict[str, dict[str, list[float]]]:
    """For each game and cut, and each kind of encoder: the budget of each draw whose search has ended."""
    searches = {trial._replace(pairs=0) for trial in means if trial.encoder in KINDS}
    found: dict[str, dict[str, list[float]]] = {}
    for search in sorted(searches, key=lambda one: (list(GAMES).index(one.game), one)):
        game = GAMES[search.game]
        label = f"{game.title}, cut {search.cut} of {game.cuts}"
        budget, is_found = next_budget(search, means)
        if is_found:
            found.setdefault(label, {}).setdefault(search.encoder, []).append(budget)
    return found


def draw(found: dict[str, dict[str, list[float]]]) -> Any:
    beyond = 4 * BUDGETS[-1]
    figure = plots.new_figure(8, 1.3 + 0.42 * len(found))
    ax = figure.subplots()
    for row, by_kind in enumerate(found.values()):
        for kind, budgets in by_kind.items():
            places = np.minimum(budgets, beyond)
            height = row + (0.15 if kind == "untrained" else -0.15)
            colour = f"C{KINDS.index(kind)}"
            ax.plot([places.min(), places.max()], [height, height], color=colour, marker="|")
            ax.plot(median_high(places.tolist()), height, "o", color=colour, label=None if row else f"{kind} encoder")
    ax.set(xscale="log", xlabel="pairs needed to keep 90% of the score: the upper median and the range over draws")
    ax.set_xticks([*BUDGETS, beyond], [*(f"{budget:,}" for budget in BUDGETS), "more"])
    ax.set_yticks(range(len(found)), found)
    ax.minorticks_off()
    ax.invert_yaxis()
    ax.grid(axis="x", color="0.9")
    figure.legend(loc="outside upper right", ncols=2, frameon=False)
    return figure


def experiment(args: Args) -> None:
    envs.keep_freed_memory()
    for name in () if args.plot_only else args.games:
        measure(name, args)
    found = needs(read_table(args.table))
    if not found:
        raise Refusal(f"there is no finished search in {args.table}: leave out --plot-only")
    for label, by_kind in found.items():
        for kind, budgets in by_kind.items():
            print(f"{label}, {kind}: {median_high(budgets):,g}, of {', '.join(f'{one:,g}' for one in sorted(budgets))}")
    write_outputs({args.figure: plots.picture(draw(found), dpi=100)})
    print(f"Wrote {args.figure}")


def main(argv: list[str] | None = None) -> None:
    words = sys.argv[1:] if argv is None else argv
    stitch_eval.run_command(lambda: experiment(stitch_eval.parse_flags(Args, words, __doc__)))


if __name__ == "__main__":
    main()
