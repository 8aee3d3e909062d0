"""Write the results page and its figures from the raw scores and curves that run_study.py kept.

python experiments/report.py
python experiments/report.py --results results/atari --out runs/atari/report.md
"""

import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import tyro
from matplotlib.figure import Figure

sys.path.insert(0, str(ROOT := Path(__file__).resolve().parent.parent))

from envs import Refusal
from experiments.results import Game, Grid, interquartile_mean, read_games

INTRODUCTION = """# Results

`python experiments/report.py` writes this page from the raw files in `results/`; [study.md](study.md) tells how to
make those. Figures in parentheses are from Ricciardi et al. (2024). A cell is the mean ± the deviation over agents, or
over pairs of agents, and has no deviation if there is just one. Stitched agents never share a training seed.
IQM is the interquartile mean over all agents or pairs, with a 95% bootstrap interval over replicates.
"""
EXPLANATIONS = {
    "default": "The map with the best held-out action agreement.",
    "untrained": "The control: a freshly initialised encoder, joined by the default method.",
    "own anchors": "Not the paper's terms. The default method, on {own_anchors:,} anchors that each controller's own "
    "agent drove, so they show the very pair that is tested.",
}


@dataclass
class Args:
    results: list[Path] = field(default_factory=list)
    """folders that run_study.py wrote; by default all of those in results/"""
    out: Path = Path("docs/results.md")
    """the page; its pictures go in img/ beside it"""


def table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows]) + "\n"


def cell(grid: Grid, key: tuple[str, str]) -> str:
    scores = grid.cells[key]["score"]
    ours = f"{scores.mean():z.0f}" + f" ± {scores.std():z.0f}" * (len(scores) > 1) if len(scores) else "not run"
    return ours + (" ({:z.0f} ± {:z.0f})".format(*grid.paper[key]) if key in grid.paper else "")


def grid_table(grid: Grid, corner: str = "") -> str:
    return table([corner, *grid.columns], [[row, *(cell(grid, (row, x)) for x in grid.columns)] for row in grid.rows])


def summary(grid: Grid) -> list[str]:
    """The paper's figures here cover the same cells as ours."""
    done = {key: pairs for key, pairs in grid.cells.items() if len(pairs)}
    means = [pairs["score"].mean() for pairs in done.values()]
    theirs = [grid.paper[key][0] for key in done if key in grid.paper]
    mean, worst = (f"{pick(means):z.0f}" + (f" ({pick(theirs):z.0f})" if theirs else "") for pick in (np.mean, np.min))
    iqm, interval = interquartile_mean(pd.concat(done.values()))
    spread = " [{:z.0f}, {:z.0f}]".format(*interval) if interval else ""
    return [grid.title, f"{len(done)} of {len(grid.cells)}", mean, worst, f"{iqm:z.0f}{spread}"]


def picture(figure: Figure, name: str, out: Path) -> str:
    (out.parent / "img").mkdir(parents=True, exist_ok=True)
    figure.savefig(out.parent / "img" / f"{name}.png", dpi=80)
    return f"![{name.replace('_', ' ')}](img/{name}.png)\n"


def panels(count: int, width: float, height: float, **options: Any) -> tuple[Figure, list[Any]]:
    columns, rows = min(count, 4), -(-count // 4)
    figure = Figure(figsize=(width * columns, height * rows), layout="constrained")
    axes = list(figure.subplots(rows, columns, squeeze=False, **options).flat)
    for unused in axes[count:]:
        unused.remove()
    return figure, axes[:count]


def heat_maps(grids: list[Grid]) -> Figure:
    figure, axes = panels(len(grids), 1.2 + 0.5 * len(grids[0].columns), 1.4 + 0.4 * len(grids[0].rows))
    everything = np.concatenate([grid.means() for grid in grids])
    for ax, grid in zip(axes, grids, strict=True):
        image = ax.imshow(means := grid.means(), vmin=np.nanmin(everything), vmax=np.nanmax(everything), aspect="auto")
        for (row, column), mean in np.ndenumerate(means):
            text, colour = "-" if np.isnan(mean) else f"{mean:z.0f}", "white" if image.norm(mean) < 0.6 else "black"
            ax.text(column, row, text, ha="center", va="center", color=colour)
        ax.set_xticks(range(len(grid.columns)), grid.columns, rotation=30, ha="right")
        ax.set(title=grid.title, yticks=range(len(grid.rows)), yticklabels=grid.rows)
    figure.supxlabel("controller")
    figure.supylabel("encoder")
    return figure


def training_curves(game: Game) -> Figure:
    trained = [one for one in game.variations if any(game.curves(one, head) for head in one.heads)]
    figure, axes = panels(len(trained), 3.4, 2.8, sharey=True)
    for ax, one in zip(axes, trained, strict=True):
        for head, colour in (("absolute", "C0"), ("relative", "C1")):
            if runs := game.curves(one, head):
                scores = pd.concat(runs).groupby("global_step")["eval/score"].agg(["mean", "min", "max"]).dropna()
                ax.plot(scores.index / 1000, scores["mean"], "o-", color=colour, label=head)
                ax.fill_between(scores.index / 1000, scores["min"], scores["max"], color=colour, alpha=0.2)
                returns = pd.concat(runs).groupby("global_step")["charts/episodic_return"].mean().dropna()
                ax.plot(returns.index / 1000, returns, color=colour, linewidth=0.6, alpha=0.6)
        ax.set(title=one.name, xlabel="thousand steps")
    axes[0].set_ylabel("score")
    axes[0].legend(loc="best")
    return figure


def time_saved(game: Game) -> Iterator[str]:
    times = pd.read_csv(game.folder / "times.csv", encoding="utf-8-sig").set_index("job")["seconds"] / 60
    agents = [one for one in game.variations if one.roles]

    def minutes(kind: str, chosen: list[Any]) -> float:
        return sum(times.filter(regex=rf"^{kind}_{one.name}_absolute_\d").mean() for one in chosen)

    visuals, tasks = {one.visual for one in agents}, {one.task: one for one in reversed(agents)}
    training, anchors = minutes("train", agents), times.get(f"anchors_{agents[0].game}", np.nan)
    fitting = minutes("stitch", [one for one in agents if "controller" in one.roles])
    every = len(visuals) * minutes("train", list(tasks.values()))
    if len(tasks) > 1 and np.isfinite(total := training + anchors + fitting):
        yield "### Time saved\n"
        yield "Minutes of one job at a time, for one replicate of absolute heads (the paper's Table 3).\n"
        yield table(["", "minutes", "the paper"], [
            [f"train all {len(visuals) * len(tasks)} combinations, from each task's time", f"{every:.1f}", "52 h"],
            [f"train {len(agents)} agents", f"{training:.1f}", "13 h"],
            ["collect the anchors", f"{anchors:.1f}", ""],
            ["fit every map, and score it too", f"{fitting:.1f}", ""],
            ["saved", f"{every - total:.1f}", "39 h"],
        ])  # fmt: skip


def terms(game: Game, actions: str) -> str:
    study, first = game.study, game.variations[0]
    replicates = ", ".join(map(str, sorted(set(game.scores["replicate"]))))
    unlike = ", which is not the paper's network" + " or frame skip" * (study.suite == "carracing")
    counts = game.scores.query("method == 'relative'")["num_anchors"]
    relative = f"; a relative head takes {counts.max():,.0f} of them" if len(counts) else ""
    return (f"*Preset `{study.preset}`{unlike * (study.preset == 'fast')}. Replicates: {replicates}. "
            f"{study.episodes} episodes, {actions} actions. {study.num_anchors:,} anchors, driven by the first "
            f"`{first.name}` agent{relative}.*\n")  # fmt: skip


def section(game: Game, out: Path) -> Iterator[str]:
    study, stem = game.study, "_".join(dict.fromkeys([game.folder.name, game.name.lower()]))
    yield f"## {game.name}, `{study.preset}`\n"
    if game.scores.empty:
        yield "Not run.\n"
        return
    if (study.suite, study.preset) == ("atari", "fast"):
        motion = ", and magnifies motion" * (game.name == "Breakout")
        yield f"The encoder subtracts one fixed colour, its background's{motion}.\n"
        if (game.scores["head"] == "relative").any():
            yield "This preset's relative heads discount anchors that look alike, which the paper's do not.\n"
    if game.name == "Pong" and "greedy" in study.actions:
        yield "Greedy play repeats one rally, so most games end near 21 or -21, and few of them differ.\n"
    for actions in study.actions:
        whole = [game.end_to_end(head, actions) for head in ("absolute", "relative")]
        methods = ["default", *study.methods, *["own anchors"] * bool(study.own_anchors)]
        grids = [game.stitched(method, actions) for method in methods]
        done = [grid for grid in grids if np.isfinite(grid.means()).any()]
        lines = [summary(grid) for grid in whole + done if np.isfinite(grid.means()).any()]
        yield from (f"### Summary, {actions}\n", terms(game, actions))
        yield table(["", "cells run", "mean", "worst cell", "IQM"], lines)
        if done:
            yield picture(heat_maps(done), f"{stem}_{actions}", out)
        yield from (f"### End to end, {actions}\n", terms(game, actions))
        yield from (grid_table(grid) for grid in whole if grid.columns)
        for one in game.variations:
            if one.play_visuals:
                yield grid_table(game.elsewhere(one, actions), "played under")
                if one.visual == "multicolor":
                    yield "The paper's multicolour agent scores 840 to 867 on its own colours, and -57 on yellow.\n"
        yield from (f"### Stitched, {actions}\n", terms(game, actions))
        for grid in done:
            yield f"**{grid.title}**. {EXPLANATIONS.get(grid.title, '').format(**vars(study))}".rstrip(". ") + ".\n"
            yield grid_table(grid, "encoder / controller")
        if missing := [grid.title for grid in grids if grid not in done]:
            yield f"Not run: {', '.join(missing)}.\n"
    yield from time_saved(game)
    yield "### Training\n"
    yield "Dots are validation scores, and bands span the replicates. Thin lines are training returns.\n"
    yield picture(training_curves(game), f"{stem}_training", out)


def main() -> None:
    args = tyro.cli(Args, description=__doc__)
    try:
        folders = args.results or sorted((path.parent for path in Path("results").glob("*/study.toml")), reverse=True)
        if not folders:
            raise Refusal("there is no study in results/: run experiments/run_study.py first, or give --results")
        parts = [text for folder in folders for game in read_games(folder) for text in section(game, args.out)]
        figures = os.path.relpath(ROOT / "docs/methods.md", args.out.parent)
        closing = f"The paper's Figures 1 and 2 are drawn again in [the methods]({figures}).\n"
        args.out.parent.mkdir(parents=True, exist_ok=True)
        args.out.write_text("\n".join([INTRODUCTION, closing, *parts]), encoding="utf-8")
    except (Refusal, OSError) as error:
        sys.exit(f"error: {error}")
    print(f"Wrote {args.out}")


if __name__ == "__main__":
    main()
