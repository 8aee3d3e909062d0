"""How score and action agreement grow with the number of anchors, for trained and untrained encoders.

python experiments/agreement.py
"""

import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
import tyro
from matplotlib.figure import Figure

ROOT = Path(__file__).resolve().parent.parent
COUNTS = (16, 64, 256, 1024, 3136, 8000)
METHODS = ("svd", "ridge", "kernel", "tuned")
MEASURES = ("score", "action_agreement", "cka")
# game: the encoder's visual, the controller's, and episodes
GAMES = {"carracing": ("red", "green", 10), "pong": ("plain", "green", 4)}


@dataclass
class Args:
    scores: Path = Path("results/agreement.csv")
    """the raw scores; rows that it already has are not played again"""
    figure: Path = Path("docs/img/agreement.png")
    """the picture"""
    plot_only: bool = False
    """draw the scores as they stand"""


def measure(game: str, out: Path) -> None:
    seen, known, episodes = GAMES[game]
    encoder, controller, anchors = f"pretrained/{game}_{seen}", f"pretrained/{game}_{known}", f"anchors/{game}_8000.npz"
    for command in (
        ["collect_anchors.py", "--drivers", controller, "--visuals", known, seen, "--out", anchors],
        [
            *("stitch_eval.py", "--encoders", encoder, f"untrained:{seen}", "--controllers", controller),
            *("--anchors", anchors, "--methods", *METHODS, "--num-anchors", *COUNTS),
            *("--episodes", episodes, "--out", out.resolve()),
        ],
    ):
        if status := subprocess.run([sys.executable, *map(str, command)], cwd=ROOT).returncode:
            sys.exit(status)


def draw(cells: pd.DataFrame) -> Figure:
    figure = Figure(figsize=(12, 6.5), layout="constrained")
    for axes, (env_id, game) in zip(figure.subplots(2, 3), cells.groupby("env_id"), strict=False):
        for (method, encoder), line in game.groupby(["method", "encoder"]):
            fresh = str(encoder).startswith("untrained:")
            style = dict(color=f"C{METHODS.index(str(method))}", marker="o", fillstyle="none" if fresh else "full")
            for ax, name in zip(axes, MEASURES[:2], strict=False):
                label = f"{method}, {'untrained' if fresh else 'trained'}"
                ax.semilogx(line["num_anchors"], line[name], ls="--" if fresh else "-", label=label, **style)
                ax.set(xlabel="anchors", ylabel=name.replace("_", " "), title=env_id)
            axes[2].plot(line["action_agreement"], line["score"], ls="", **style)
        rank, cka = game[list(MEASURES)].corr("spearman")["score"][["action_agreement", "cka"]]
        axes[2].set(xlabel="action agreement", ylabel="score", title=f"rank correlation {rank:.2f}")
        print(f"{env_id}, {len(game)} maps: rank correlation with the score: agreement {rank:.2f}, CKA {cka:.2f}")
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=len(METHODS))
    return figure


def main() -> None:
    args = tyro.cli(Args, description=__doc__)
    for game in () if args.plot_only else GAMES:
        measure(game, args.scores)
    if not args.scores.exists():
        sys.exit(f"error: there are no scores at {args.scores}: leave out --plot-only")
    cell = ["env_id", "encoder", "method", "num_anchors"]
    rows = pd.read_csv(args.scores).drop_duplicates([*cell, "episode_seed"], keep="last")
    args.figure.parent.mkdir(parents=True, exist_ok=True)
    draw(rows.groupby(cell, as_index=False)[list(MEASURES)].mean()).savefig(args.figure, dpi=80)
    print(f"Wrote {args.figure}")


if __name__ == "__main__":
    main()
