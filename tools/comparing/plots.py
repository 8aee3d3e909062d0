"""Learning curves, bars, lines and heat maps."""

import io
import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from .arms import Arm
from .curves import METRICS, Curve, smoothed
from .lines import Line
from .outputs import MARK
from .summaries import Summary, grouped, summarise

Cells = dict[tuple[int, int], float]  # a score, by its row and its column


@dataclass
class HeatMap:
    title: str
    rows: list[str]
    columns: list[str]
    cells: Cells
    style: str
    own: Cells = field(default_factory=dict)  # the scores of whole agents
    game: str = ""  # its maps share their colours


def new_figure(width: float, height: float) -> Any:
    import matplotlib
    from matplotlib.figure import Figure

    # A name with dollar signs stays text, and publishers refuse the default fonts of type 3.
    matplotlib.rcParams.update({"text.parse_math": False, "pdf.fonttype": 42})
    matplotlib.rcParams.update({"axes.spines.top": False, "axes.spines.right": False})
    return Figure(figsize=(width, height), layout="constrained")


def panels(count: int, columns: int, width: float, height: float, **options: Any) -> tuple[Any, list[Any]]:
    columns = min(count, columns)
    rows = -(-count // columns)
    figure = new_figure(max(width * columns, 7), height * rows + 0.5)
    axes = list(figure.subplots(rows, columns, squeeze=False, **options).flat)
    for unused in axes[count:]:
        unused.remove()
    return figure, axes[:count]


def draw_curve(ax: Any, curves: list[Curve], **style: Any) -> Any:
    """The seeds' mean, with their spread as a band. Past the shortest it is dotted, since fewer seeds are in it."""
    steps = np.unique([step for curve in curves for step in curve])
    shared = max(min(curve) for curve in curves) <= steps
    shared &= steps <= min(max(curve) for curve in curves)
    values = [np.interp(steps, list(curve), list(curve.values()), left=np.nan, right=np.nan) for curve in curves]
    ax.plot(steps, np.nanmean(values, axis=0), **style | {"linestyle": ":", "marker": ""})
    summaries = [summarise(column) for column in np.transpose(values)[shared]]
    lows, highs = [one.low for one in summaries], [one.high for one in summaries]
    ax.fill_between(steps[shared], lows, highs, color=style["color"], alpha=0.15, linewidth=0)
    return ax.plot(steps[shared], [one.mean for one in summaries], **style)[0]


def draw_bars(ax: Any, places: Sequence[float], summaries: Sequence[Summary], **style: Any) -> Any:
    """Bars along the x axis, with whiskers wherever there are several seeds."""
    for place, one in zip(places, summaries, strict=True):
        if one.seeds > 1:
            ax.plot([one.low, one.high], [place, place], color="black", linewidth=1, marker="|", markersize=4)
    return ax.barh(places, [one.mean for one in summaries], **style)


def caption(summaries: Iterable[Summary]) -> str:
    counts = {one.seeds for one in summaries} - {1}
    kinds = ["the range of two or three seeds"] if min(counts, default=4) < 4 else []
    if max(counts, default=0) >= 4:
        kinds.append("a 95% interval over four or more seeds")
    return ", or ".join(kinds) or "none, with one seed"


def curves_figure(arms: list[Arm]) -> Any:
    from matplotlib.ticker import EngFormatter

    games = grouped(arms, lambda arm: arm.game)
    figure = new_figure(10, 3.6 * len(games) + 0.25 * len(arms) + 0.3)
    lines = {}
    for axes, game in zip(figure.subplots(len(games), 2, squeeze=False), games, strict=True):
        for ax, (metric, title) in zip(axes, METRICS.items(), strict=True):
            for arm in game:
                curves = [run[metric] for run in arm.curves or () if run[metric]]
                if not curves:
                    continue
                style = arm_style(arms.index(arm))
                if metric == "eval/score":
                    style |= {"marker": "o", "markersize": 3}
                else:
                    last_step = max(max(curve) for curve in curves)
                    curves = [smoothed(curve, last_step) for curve in curves]
                lines[arm.name] = draw_curve(ax, curves, **style)
            ax.set(title=game[0].game, xlabel="steps", ylabel=title)
            ax.xaxis.set_major_formatter(EngFormatter(sep=""))
    bands = caption(Summary(0, 0, 0, len(arm.curves or ())) for arm in arms)
    figure.legend(lines.values(), lines.keys(), loc="outside lower center", title=f"Bands: {bands}", frameon=False)
    return figure


def arm_style(index: int) -> dict[str, Any]:
    return {"color": f"C{index % 10}", "linestyle": ("-", "--", "-.")[index // 10 % 3]}


def bars_figure(arms: list[Arm]) -> Any:
    scored = {index: arm.summary for index, arm in enumerate(arms) if arm.summary}
    contests = grouped(scored, lambda index: arms[index].contest)
    labels = {index: textwrap.fill(arms[index].name, 48) for index in scored}
    for index in scored:
        if arms[index].is_unfinished:
            labels[index] += "\n(unfinished)"
    row_height = 0.2 + 0.17 * max(len(label.splitlines()) for label in labels.values())
    figure = new_figure(9, row_height * len(scored) + 0.9 * len(contests) + 0.3)
    axes = figure.subplots(len(contests), squeeze=False, height_ratios=[len(panel) for panel in contests])
    for ax, panel in zip(axes.flat, contests, strict=True):
        first = arms[panel[0]]
        colours = [arm_style(index)["color"] for index in panel]
        draw_bars(ax, range(len(panel)), [scored[index] for index in panel], color=colours, height=0.7)
        ax.set_yticks(range(len(panel)), [labels[index] for index in panel])
        ax.set(title=first.game, xlabel=first.measure)
        ax.invert_yaxis()
    figure.supxlabel(f"Whiskers: {caption(scored.values())}", fontsize="medium")
    return figure


def scale_x(ax: Any, values: list[float]) -> None:
    """Logarithmic if the values span more than a decade, with a tick at each if there is room."""
    sizes = [abs(value) for value in values if value]
    if sizes and max(sizes) > 10 * min(sizes):
        if values[0] > 0:
            ax.set_xscale("log")
        else:
            ax.set_xscale("symlog", linthresh=min(sizes))
    places = ax.xaxis.get_transform().transform(np.array(values))
    if all(np.diff(places) > np.ptp(places) / 14):
        ax.set_xticks(values, [f"{value:,.10g}" for value in values])
        ax.minorticks_off()


def draw_line(ax: Any, line: Line, **style: Any) -> Any:
    """A hollow point is of unfinished runs."""
    places = [place for place, _ in line.points]
    summaries = [arm.summary for _, arm in line.points if arm.summary]
    lows = [one.low for one in summaries]
    highs = [one.high for one in summaries]
    ax.fill_between(places, lows, highs, color=style["color"], alpha=0.15, linewidth=0)
    if len(places) == 1:  # its band has no width
        ax.vlines(places, lows, highs, color=style["color"], alpha=0.3, linewidth=6)
    [drawn] = ax.plot(places, [one.mean for one in summaries], markersize=4, **style)
    for (place, arm), one in zip(line.points, summaries, strict=True):
        if arm.is_unfinished:
            ax.plot(place, one.mean, markerfacecolor="white", **style)
    return drawn


def draw_level(ax: Any, one: Summary, color: str) -> Any:
    ax.axhspan(one.low, one.high, color=color, alpha=0.1, linewidth=0)
    return ax.axhline(one.mean, color=color, linestyle=":")


def lines_figure(contests: list[list[Line]], x: str) -> Any:
    names = list(dict.fromkeys(line.arm.name for lines in contests for line in lines))
    labels = {name: textwrap.fill(name, 56) for name in names}
    legends = [sum(labels[line.arm.name].count("\n") + 1.5 for line in lines) for lines in contests]
    heights = [max(3.6, 0.15 * legend + 0.9) for legend in legends]
    figure = new_figure(6.5 + 0.07 * min(max(map(len, names)), 56), sum(heights) + 0.3)
    axes = figure.subplots(len(contests), squeeze=False, height_ratios=heights)
    arms = []
    for ax, lines in zip(axes.flat, contests, strict=True):
        scale_x(ax, sorted({place for line in lines for place, _ in line.points}))
        handles = []
        for line in lines:
            index = names.index(line.arm.name)
            style = arm_style(index) | {"marker": "os^"[index // 10 % 3]}
            if line.arm.summary:
                handles.append(draw_level(ax, line.arm.summary, style["color"]))
            else:
                handles.append(draw_line(ax, line, **style))
            arms += [line.arm, *(arm for _, arm in line.points)]
        texts = [labels[line.arm.name] + "\n(unfinished)" * line.arm.is_unfinished for line in lines]
        ax.legend(handles, texts, loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize="small")
        ax.set(title=lines[0].arm.game, xlabel=x, ylabel=lines[0].arm.measure)
    note = f"Bands: {caption(arm.summary for arm in arms if arm.summary)}"
    if any(arm.is_unfinished for arm in arms):
        note += ". Hollow points: unfinished"
    figure.supxlabel(note, fontsize="medium")
    return figure


def draw_heat_map(ax: Any, one: HeatMap, low: float, high: float) -> None:
    """A whole agent's score is in parentheses, and colours its cell if no stitch does."""
    shown = one.own | one.cells
    means = np.full((len(one.rows), len(one.columns)), np.nan)
    for cell, score in shown.items():
        means[cell] = score
    image = ax.imshow(means, vmin=low, vmax=high, aspect="auto")
    for cell, score in sorted(shown.items()):
        texts = [f"{score:{one.style}}"] if cell in one.cells else []
        if cell in one.own:
            texts.append(f"({one.own[cell]:{one.style}})")
        colour = "white" if image.norm(score) < 0.6 else "black"
        row, column = cell
        ax.text(column, row, "\n".join(texts), ha="center", va="center", color=colour)
    ax.set_xticks(range(len(one.columns)), one.columns, rotation=30, ha="right")
    ax.set_yticks(range(len(one.rows)), one.rows)
    ax.set_title(one.title.replace(", ", ",\n"), fontsize="medium")


def heat_maps(maps: list[HeatMap], margins: tuple[float, float] = (1.6, 1.3)) -> Any:
    """The margins are the width and the height, in inches, that each map's labels need."""
    has_own = any(one.own for one in maps)
    cell_width = 0.8 if any(one.style.endswith("g") for one in maps) else 0.5  # tiny scores take more digits
    cell_height = 0.35
    if has_own:
        cell_width += 0.1
        cell_height += 0.1
    width = margins[0] + cell_width * max(3, *(len(one.columns) for one in maps))
    height = margins[1] + cell_height * max(len(one.rows) for one in maps)
    figure, axes = panels(len(maps), 3, width, height)
    for ax, one in zip(axes, maps, strict=True):
        rivals = [other for other in maps if other.game == one.game]
        scores = [score for other in rivals for score in (other.own | other.cells).values()]
        draw_heat_map(ax, one, min(scores), max(scores))
    figure.supxlabel("controller (in parentheses, an agent's own score)" if has_own else "controller")
    figure.supylabel("encoder")
    return figure


def picture(figure: Any, kind: str = "png", dpi: int = 150) -> bytes:
    buffer = io.BytesIO()
    metadata = {"Software": MARK} if kind == "png" else {"Creator": MARK, "CreationDate": None}
    figure.savefig(buffer, format=kind, dpi=dpi, metadata=metadata)
    return buffer.getvalue()
