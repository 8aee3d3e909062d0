"""A run's learning curves, from a metrics.csv as the trainer wrote it or as a spreadsheet saved it."""

import csv
import math
from pathlib import Path

import numpy as np

from envs import Refusal
from envs.files.scores import column_names, csv_lines

from .summaries import grouped

Row = dict[str, str]
Curve = dict[float, float]  # a step's value

METRICS = {"eval/score": "validation score", "charts/episodic_return": "training return"}
STRETCHES = 50


def number(text: str | None, where: str) -> float:
    try:
        value = float(text or "")
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise Refusal(f"{where} is {text or ''!r}, where a number belongs: mend or delete that row")
    return value


def read_rows(path: Path, *columns: str) -> list[Row]:
    """A table's whole lines: a trainer may still be writing the last."""
    if not path.read_bytes().strip():
        return []
    try:
        _, lines = csv_lines(path)
        header, *body = lines
    except (UnicodeError, csv.Error):
        raise Refusal(f"{path} is not a table in UTF-8 with a header: save it as CSV UTF-8") from None
    names = column_names(header)
    for name in columns:
        if name not in names:
            raise Refusal(f"the first line of {path} lacks the column {name!r}: restore its header")
    whole = [cells for cells in body if len(cells) >= len(names) and any(cells)]
    return [{name: cell.strip() for name, cell in zip(names, cells, strict=False) if name} for cells in whole]


def curves_of(rows: list[Row], path: Path) -> dict[str, Curve]:
    curves: dict[str, Curve] = {name: {} for name in METRICS}
    for row in rows:
        for name in METRICS:
            if row.get(name):
                step = number(row["global_step"], f"a global_step in {path}")
                curves[name][step] = number(row[name], f"{name} at step {step:.0f} in {path}")
    return curves


def read_curves(path: Path) -> dict[str, Curve]:
    return curves_of(read_rows(path, "global_step") if path.exists() else [], path)


def smoothed(curve: Curve, last_step: float) -> Curve:
    """The mean over each equal stretch of the steps up to the last, placed at its end."""
    stretches = grouped(curve, lambda step: math.ceil(step * STRETCHES / last_step))
    return {steps[-1]: float(np.mean([curve[step] for step in steps])) for steps in stretches}
