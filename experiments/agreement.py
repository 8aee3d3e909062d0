"""How score and action agreement grow with the number of anchors, for trained and untrained encoders.

python experiments/agreement.py
"""

import sys
from dataclasses import dataclass
from pathlib import Path
from statistics import mean
from typing import Any, NamedTuple

from matplotlib.lines import Line2D
from scipy.stats import spearmanr

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import collect_anchors
import stitch_eval
from envs import Refusal, read_scores
from experiments.launchers import ROOT
from tools.comparing import plots
from tools.comparing.curves import Curve, number
from tools.comparing.outputs import write_outputs
from tools.comparing.summaries import grouped

COUNTS = (16, 64, 256, 1024, 3136, 8000)
METHODS = ("svd", "ridge", "kernel", "tuned")
# game: the encoder's visual, the controller's, and episodes
GAMES = {"carracing": ("red", "green", 10), "pong": ("plain", "green", 4)}


@dataclass
class Args:
    scores: Path = Path("results/agreement.csv")
    """the raw scores, of which the latest for each episode are drawn"""
    figure: Path = Path("docs/img/agreement.png")
    """the picture"""
    plot_only: bool = False
    """draw the scores as they stand"""


class Map(NamedTuple):
    env_id: str
    method: str
    is_trained: bool
    num_anchors: int
    agreement: float
    cka: float
    scores: list[float]


def measure(game: str, out: Path) -> None:
    seen, known, episodes = GAMES[game]
    encoder, controller = (str(ROOT / f"pretrained/{game}_{visual}") for visual in (seen, known))
    anchors = f"anchors/{game}_8000.npz"
    collect_anchors.main(["--drivers", controller, "--visuals", known, seen, "--out", anchors])
    flags = ["--encoders", encoder, f"untrained:{seen}", "--controllers", controller, "--anchors", anchors]
    flags += ["--methods", *METHODS, "--num-anchors", *map(str, COUNTS)]
    stitch_eval.main([*flags, "--episodes", str(episodes), "--out", str(out)])


def read_maps(path: Path) -> list[Map]:
    def cell(row: dict[str, str]) -> tuple[str, str, bool, int]:
        count = number(row["num_anchors"], f"a num_anchors in {path}")
        return row["env_id"], row["method"], not row["encoder"].startswith("untrained:"), int(count)

    maps = []
    played = [row for row in read_scores(path) if row["method"] in METHODS and row["episode_seed"]]
    for rows in grouped(played, cell):
        latest = {row["episode_seed"]: float(row["score"]) for row in rows}
        agreement, cka = (number(rows[-1][name], f"an {name} in {path}") for name in ("action_agreement", "cka"))
        maps.append(Map(*cell(rows[-1]), agreement, cka, list(latest.values())))
    return sorted(maps)


def draw(games: list[list[Map]]) -> Any:
    figure = plots.new_figure(11, 2.9 * len(games) + 0.7)
    grid = figure.subplots(len(games), len(METHODS), squeeze=False, sharex=True, sharey="row")
    for axes, maps in zip(grid, games, strict=True):
        for ax, method in zip(axes, METHODS, strict=True):
            for is_trained, colour in ((True, "C0"), (False, "C1")):
                line = [one for one in maps if (one.method, one.is_trained) == (method, is_trained)]
                episodes = zip(*(one.scores for one in line), strict=False)
                curves: list[Curve] = [
                    {one.num_anchors: score for one, score in zip(line, scores, strict=True)} for scores in episodes
                ]
                if curves:
                    plots.draw_curve(ax, curves, color=colour, marker="o", markersize=3)
            ax.set(title=method, xscale="log")
            ax.set_xticks(COUNTS, [f"{count:,}" for count in COUNTS], rotation=45)
            ax.minorticks_off()
        axes[0].set_ylabel(f"score on {maps[0].env_id.partition('-')[0].removesuffix('NoFrameskip')}")
    for ax in grid[-1]:
        ax.set_xlabel("anchors")
    lines = [Line2D([], [], color="C0", label="trained encoder"), Line2D([], [], color="C1", label="untrained encoder")]
    title = "Bands: a 95% interval over the episodes of one pair"
    figure.legend(handles=lines, loc="outside lower center", ncols=2, title=title, frameon=False)
    return figure


def experiment(args: Args) -> None:
    for game in () if args.plot_only else GAMES:
        measure(game, args.scores)
    maps = read_maps(args.scores) if args.scores.exists() else []
    if not maps:
        raise Refusal(f"there are no scores of maps at {args.scores}: leave out --plot-only")
    games = grouped(maps, lambda one: one.env_id)
    for maps in games:
        scores = [mean(one.scores) for one in maps]
        agreement = spearmanr(scores, [one.agreement for one in maps]).statistic
        cka = spearmanr(scores, [one.cka for one in maps]).statistic
        print(f"{maps[0].env_id}: rank correlation with the score: agreement {agreement:.2f}, CKA {cka:.2f}")
    write_outputs({args.figure: plots.picture(draw(games), dpi=90)})
    print(f"Wrote {args.figure}")


def main(argv: list[str] | None = None) -> None:
    words = sys.argv[1:] if argv is None else argv
    stitch_eval.run_command(lambda: experiment(stitch_eval.parse_flags(Args, words, __doc__)))


if __name__ == "__main__":
    main()
