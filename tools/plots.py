"""Learning curves and bars, with their spread over seeds."""

import io
import textwrap
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from .arms import Arm
from .curves import METRICS, Curve, smoothed
from .outputs import MARK
from .summaries import Summary, grouped, summarise


def new_figure(width: float, height: float) -> Any:
    import matplotlib
    from matplotlib.figure import Figure

    # A name with dollar signs stays text, and publishers refuse the default fonts of type 3.
    matplotlib.rcParams.update({"text.parse_math": False, "pdf.fonttype": 42})
    matplotlib.rcParams.update({"axes.spines.top": False, "axes.spines.right": False})
    return Figure(figsize=(width, height), layout="constrained")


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
    panels = grouped(scored, lambda index: (arms[index].game, arms[index].curves is None))
    labels = {index: textwrap.fill(arms[index].name, 48) for index in scored}
    for index in scored:
        if arms[index].measured_on.endswith(", unfinished"):
            labels[index] += "\n(unfinished)"
    row_height = 0.2 + 0.17 * max(len(label.splitlines()) for label in labels.values())
    figure = new_figure(9, row_height * len(scored) + 0.9 * len(panels) + 0.3)
    axes = figure.subplots(len(panels), squeeze=False, height_ratios=[len(panel) for panel in panels])
    for ax, panel in zip(axes.flat, panels, strict=True):
        first = arms[panel[0]]
        colours = [arm_style(index)["color"] for index in panel]
        draw_bars(ax, range(len(panel)), [scored[index] for index in panel], color=colours, height=0.7)
        ax.set_yticks(range(len(panel)), [labels[index] for index in panel])
        ax.set(title=first.game, xlabel="score" if first.curves is None else "validation score")
        ax.invert_yaxis()
    figure.supxlabel(f"Whiskers: {caption(scored.values())}", fontsize="medium")
    return figure


def picture(figure: Any, kind: str = "png", dpi: int = 150) -> bytes:
    buffer = io.BytesIO()
    metadata = {"Software": MARK} if kind == "png" else {"Creator": MARK, "CreationDate": None}
    figure.savefig(buffer, format=kind, dpi=dpi, metadata=metadata)
    return buffer.getvalue()
