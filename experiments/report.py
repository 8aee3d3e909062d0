"""Write tables and figures from the raw scores and curves that run_study.py kept.

python experiments/report.py
python experiments/report.py --results results/atari --out runs/atari/report.md
"""

import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from statistics import mean
from typing import Any
from urllib.parse import quote

from matplotlib.patches import Patch
from matplotlib.ticker import EngFormatter

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import stitch_eval
from envs import Refusal, files
from envs.names import plain_name
from experiments.results import Game, Grid, Key, read_games
from experiments.study import HEADS
from tools.comparing import plots
from tools.comparing.outputs import write_outputs
from tools.comparing.summaries import Summary, grouped
from tools.comparing.tables import markdown_table, markdown_text, number_style

BEGIN = "<!-- experiments/report.py writes from here -->"
END = "<!-- to here -->"
OLD_BEGINNING = "# Results\n\n`python experiments/report.py` writes this page"
CANDIDATES = ("ridge", "kernel", "tuned", "local")

LEGEND = "A figure is a mean over replicates. Two or three give their range, and four or more ± a 95% interval.\n"
PAPER_LEGEND = "Parentheses hold the mean in Ricciardi et al. (2024), whose play is greedy.\n"


@dataclass
class Args:
    results: list[Path] = field(default_factory=list)
    """folders that run_study.py wrote; by default all in results/, for docs/results.md and results/appendix.md"""
    out: Path | None = None
    """one page for the folders instead, with its pictures in img/ beside it; by default report.md in each"""


class Page:
    """Only the part between two marks is ours to replace."""

    def __init__(self, path: Path, title: str) -> None:
        self.path = path
        self.pictures: dict[Path, bytes] = {}
        self.parts: list[str] = []
        text = path.read_text(encoding="utf-8-sig", errors="surrogateescape") if path.exists() else ""
        if not text or text.startswith(OLD_BEGINNING):
            text = f"# {title}\n\n{BEGIN}{END}\n"
        self.before, _, rest = text.partition(BEGIN)
        _, end, self.after = rest.partition(END)
        if not end:
            raise Refusal(f"{path} was written by something else: move it, or choose another --out")

    def picture(self, figure: Any, name: str, description: str) -> str:
        stem = plain_name("".join(letter if letter.isalnum() else " " for letter in name))
        path = self.path.parent / "img" / f"{self.path.stem}_{stem}.png"
        self.pictures[path] = plots.picture(figure, dpi=90)
        return f"![{markdown_text(description)}](img/{quote(path.name)})\n"

    def write(self) -> None:
        text = "\n".join([f"{self.before}{BEGIN}\n", *self.parts, f"{END}{self.after}"])
        files.write_file(self.path, text.encode(errors="surrogateescape"))
        print(f"Wrote {self.path}")


# ---- Tables ----


def figure_style(grids: list[Grid]) -> str:
    return number_style([score for grid in grids for cell in grid.cells.values() for score in cell.values()], 0)


def with_spread(one: Summary, style: str) -> str:
    if one.seeds == 1:
        return f"{one.mean:{style}}"
    if one.spread == "range":
        return f"{one.mean:{style}}, range {one.low:{style}} to {one.high:{style}}"
    return f"{one.mean:{style}} ± {one.high - one.mean:{style}}"


def beside_paper(ours: str, theirs: list[float]) -> str:
    return f"{ours} ({mean(theirs):z.0f})" if theirs else ours


def cell_text(grid: Grid, key: Key, style: str) -> str:
    return beside_paper(with_spread(grid.cell(key), style), [grid.paper[key]] if key in grid.paper else [])


def grid_tables(grids: list[Grid], sides: Key, order: list[str], style: str) -> Iterator[str]:
    """A table for each full grid, and one list for the cells of the rest, so that none is empty."""
    listed = []
    for grid in grids:
        if len(grid.cells) < len(grid.rows) * len(grid.columns):
            listed += [[grid.title, *key, cell_text(grid, key, style)] for key in grid.cells]
            continue
        columns = sorted(grid.columns, key=order.index)
        rows = [[row, *(cell_text(grid, (row, column), style) for column in columns)] for row in grid.rows]
        yield markdown_table([[f"{grid.title}: {' / '.join(sides)}", *columns], *rows])
    if listed:
        yield markdown_table([["method", *sides, "score"], *listed])


def summary_table(grids: list[Grid], style: str) -> str:
    rows = [["method", "cells", "mean", "worst cell"]]
    for grid in grids:
        theirs = grid.papers_means()
        overall = beside_paper(with_spread(grid.summary(), style), theirs)
        worst = min(grid.cell(key).mean for key in grid.cells)
        rows.append([grid.title, str(len(grid.cells)), overall, beside_paper(f"{worst:{style}}", sorted(theirs)[:1])])
    return markdown_table(rows)


def headline_tables(games: list[Game]) -> Iterator[str]:
    """No cell is empty: games with other methods get their own table, and a map that some lack is left out."""
    columns = {}
    for game in games:
        for actions in game.study.actions:
            grids = game.grids(actions)
            columns[f"{game.title}, {actions}"] = {
                grid.title: beside_paper(f"{grid.summary().mean:{figure_style(grids)}}", grid.papers_means())
                for grid in grids
            }
    corner = "mean score (the paper's)" if any(game.paper for game in games) else "mean score"
    names = [name for name in columns if columns[name]]
    for alike in grouped(names, lambda name: sorted(columns[name].keys() - set(CANDIDATES))):
        titles = [title for title in columns[alike[0]] if all(title in columns[name] for name in alike)]
        rows = [[title, *(columns[name][title] for name in alike)] for title in titles]
        yield markdown_table([[corner, *alike], *rows])


def time_saved(game: Game) -> Iterator[str]:
    """The paper's Table 3."""
    agents = [one for one in game.variations if one.roles]
    minutes = {}
    for one in agents:
        times = [game.ledger.seconds(job) for job in game.trainings if job.variation == one and job.head == "absolute"]
        known = [seconds / 60 for seconds in times if seconds is not None]
        if not known:
            return
        minutes[one.name] = mean(known)
    visuals = {one.visual for one in agents}
    tasks = {one.task: minutes[one.name] for one in reversed(agents)}
    jobs = {
        pair.job for pair in game.of_kind("stitch", game.study.actions[0]) if pair.job.controller.head == "absolute"
    }
    if len(tasks) < 2 or not jobs:
        return
    replicates = len({job.controller.seed for job in jobs})
    stitching = sum(game.ledger.seconds(job) or 0 for job in jobs) / replicates / 60
    anchors = (game.ledger.seconds(jobs.pop().needs[-1]) or 0) / 60
    every = len(visuals) * sum(tasks.values())
    training = sum(minutes.values())
    yield "### Time saved\n"
    yield (
        f"Training all {len(visuals) * len(tasks)} combinations of a visual and a task would take {every:.1f} minutes, "
        f"one job at a time. Training {len(agents)} agents takes {training:.1f}, their anchors {anchors:.1f}, "
        f"and fitting and scoring every map {stitching:.1f}.\n"
    )
    if game.name == "CarRacing":
        yield "The paper's Table 3 has 52 hours for its 16 combinations, and 13 for its agents.\n"


# ---- Figures ----


def headline_figure(games: list[Game]) -> Any:
    """Each game with the first way of taking actions that has scores."""
    figure, axes = plots.panels(len(games), 2, 5.6, 3.7)
    summaries = []
    for ax, game in zip(axes, games, strict=True):
        actions = next(actions for actions in game.study.actions if game.grids(actions))
        grids = game.grids(actions)
        for place, grid in enumerate(grids):
            theirs = grid.papers_means()
            summaries.append(grid.summary())
            if theirs:
                plots.draw_bars(ax, [place - 0.2], summaries[-1:], height=0.4, color="C0")
                ax.barh(place + 0.2, mean(theirs), height=0.4, color="C1")
            else:
                plots.draw_bars(ax, [place], summaries[-1:], height=0.4, color="C0")
        ax.set_yticks(range(len(grids)), [grid.title for grid in grids])
        ax.axvline(0, color="0.3", linewidth=0.6)
        ax.set(title=f"{game.title}, {actions}", xlabel="score")
        ax.invert_yaxis()
    handles = [Patch(color="C0", label="ours")]
    if any(game.paper for game in games):
        handles.append(Patch(color="C1", label="the paper"))
    title = f"Whiskers: {plots.caption(summaries)}"
    figure.legend(handles=handles, loc="outside lower center", ncols=2, title=title, frameon=False)
    return figure


def heat_maps(grids: list[Grid], order: list[str], style: str) -> Any:
    rows = [name for name in order if any(name in grid.rows for grid in grids)]
    columns = [name for name in order if any(name in grid.columns for grid in grids)]
    maps = []
    for grid in grids:
        cells = {(rows.index(row), columns.index(column)): grid.cell((row, column)).mean for row, column in grid.cells}
        maps.append(plots.HeatMap(grid.title, rows, columns, cells, style))
    return plots.heat_maps(maps)


def training_curves(game: Game) -> Any:
    curves = {job: game.ledger.curves(job) for job in game.trainings}
    variations = grouped([job for job in curves if curves[job]["eval/score"]], lambda job: job.variation.name)
    if not variations:
        return None
    figure, axes = plots.panels(len(variations), 4, 3, 2.6, sharey=True)
    lines = {}
    summaries = []
    for ax, jobs in zip(axes, variations, strict=True):
        for index, head in enumerate(HEADS):
            runs = [curves[job] for job in jobs if job.head == head]
            for returns in (run["charts/episodic_return"] for run in runs):
                ax.plot(list(returns), list(returns.values()), color=f"C{index}", linewidth=0.5, alpha=0.4)
            if runs:
                scores = [run["eval/score"] for run in runs]
                lines[f"{head} head"] = plots.draw_curve(ax, scores, color=f"C{index}", marker="o", markersize=3)
                summaries.append(Summary(0, 0, 0, len(runs)))
        ax.set(title=jobs[0].variation.name, xlabel="steps")
        ax.xaxis.set_major_formatter(EngFormatter(sep=""))
    figure.supylabel("score")
    title = f"Dots: validation scores. Thin lines: training returns.\nBands: {plots.caption(summaries)}."
    figure.legend(lines.values(), lines.keys(), loc="outside lower center", ncols=2, title=title, frameon=False)
    return figure


# ---- Pages ----


def terms(game: Game) -> str:
    study = game.study
    replicates = ", ".join(map(str, sorted({pair.job.controller.seed for pair in game.pairs})))
    parts = [f"Preset `{study.preset}`."] if study.has_presets else []
    parts += [f"Replicates: {replicates}.", f"{study.episodes} episodes for each agent."]
    stitched = [pair for pair in game.pairs if pair.job.kind.startswith(("stitch", "untrained"))]
    for head, taker in {"absolute": "A map", "relative": "A relative head"}.items():
        count = max((pair.num_anchors for pair in stitched if pair.job.controller.head == head), default=0)
        if count:
            parts.append(f"{taker} takes {count:,} anchors.")
    if stitched:
        parts.append(f"The first `{game.variations[0].name}` agent drove them.")
    own = [pair.num_anchors for pair in game.pairs if pair.job.kind.startswith("own")]
    if own:
        parts.append(f"Own anchors are {max(own):,} that the controller's own agent drove.")
    for key in ("train_flags", "anchor_flags", "stitch_flags"):
        if getattr(study, key):
            parts.append(f"`{key}`: {markdown_text(getattr(study, key))}.")
    for one in game.variations:
        if one.is_custom:
            parts.append(f"`{one.name}` trains with {markdown_text(f'{Path(one.script).name} {one.flags}')}.")
    if game.unfinished:
        parts.append(f"**{len(game.unfinished)} of its scoring jobs have not finished, and are left out.**")
    return " ".join(parts) + "\n"


def section(game: Game, page: Page) -> Iterator[str]:
    yield f"## {markdown_text(game.title)}\n"
    yield terms(game)
    order = [one.name for one in game.variations]
    for actions in game.study.actions:
        grids = game.grids(actions)
        elsewhere = [(game.elsewhere(one, actions), one.play_visuals) for one in game.variations]
        elsewhere = [(grid, visuals) for grid, visuals in elsewhere if grid.cells]
        if not grids and not elsewhere:
            continue
        style = figure_style(grids + [grid for grid, _ in elsewhere])
        whole = [grid for grid in grids if grid.title.startswith("one agent")]
        stitched = grids[len(whole) :]
        yield f"### {markdown_text(game.title)}, {actions}\n"
        if grids:
            yield summary_table(grids, style)
        if stitched and game.study.actions[0] == actions:
            description = "Scores for each encoder, controller and method"
            yield page.picture(heat_maps(stitched, order, style), f"{game.title} {actions}", description)
        heads = Grid("one agent")
        for grid in whole:
            heads.cells |= grid.cells
            heads.paper |= grid.paper
        if whole:
            yield from grid_tables([heads], ("head", "variation"), order, style)
        for grid, visuals in elsewhere:
            yield from grid_tables([grid], ("head", "played under"), visuals, style)
        yield from grid_tables(stitched, ("encoder", "controller"), order, style)
    yield from time_saved(game)
    curves = training_curves(game)
    if curves:
        yield f"### {markdown_text(game.title)}, training\n"
        yield page.picture(curves, f"{game.title} training", "Scores during training")


def add_headline(page: Page, games: list[Game]) -> None:
    games = [game for game in games if any(map(game.grids, game.study.actions))]
    page.parts += headline_tables(games)
    if games:
        page.parts.append(page.picture(headline_figure(games), "headline", "The mean score of each method"))


def add_sections(page: Page, games: list[Game]) -> None:
    page.parts.append(LEGEND + PAPER_LEGEND if any(game.paper for game in games) else LEGEND)
    for game in games:
        page.parts += section(game, page)


def read_all(folders: list[Path]) -> list[Game]:
    """The games that have scores, each with a title of its own."""
    games = [game for folder in dict.fromkeys(map(Path.resolve, folders)) for game in read_games(folder)]
    for game in games:
        if game.unfinished:
            print(f"{game.ledger.folder.name}, {game.name}: {len(game.unfinished)} scoring jobs have not finished")
    games = [game for game in games if game.pairs]
    if not games:
        raise Refusal(f"no scoring job has finished in {folders[0]} as its study.toml asks: run the study")
    names = Counter(game.name for game in games)
    seen: Counter[str] = Counter()
    for game in games:
        if names[game.name] > 1:
            title = f"{game.name} in {game.ledger.folder.name}"
            seen[plain_name(title)] += 1
            game.title = title if seen[plain_name(title)] == 1 else f"{title} {seen[plain_name(title)]}"
    return games


def experiment(args: Args) -> None:
    folders = [folder.expanduser() for folder in args.results]
    folders = folders or sorted((path.parent for path in Path("results").glob("*/study.toml")), reverse=True)
    if not folders:
        raise Refusal("there is no study in results/: run experiments/run_study.py first, or give --results")
    if args.out and args.out.suffix.lower() != ".md":
        raise Refusal(f"--out is {args.out}: name a page that ends in .md")

    if args.out or args.results:
        targets = {args.out.expanduser(): folders} if args.out else {one / "report.md": [one] for one in folders}
        pages = []
        for path, its_folders in targets.items():
            games = read_all(its_folders)
            pages.append(Page(path, "Results"))
            add_headline(pages[-1], games)
            add_sections(pages[-1], games)
    else:
        games = read_all(folders)
        pages = [Page(Path("docs/results.md"), "Results"), Page(Path("results/appendix.md"), "Appendix: every table")]
        add_headline(pages[0], games)
        add_sections(pages[1], games)
    write_outputs({path: content for page in pages for path, content in page.pictures.items()})
    for page in pages:
        page.write()


def main(argv: list[str] | None = None) -> None:
    words = sys.argv[1:] if argv is None else argv
    stitch_eval.run_command(lambda: experiment(stitch_eval.parse_flags(Args, words, __doc__)))


if __name__ == "__main__":
    main()
