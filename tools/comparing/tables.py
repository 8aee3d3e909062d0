"""Arms as a table: in plain text, Markdown, LaTeX and CSV."""

import re
from collections.abc import Iterable

from envs import files

from .arms import Arm

COLUMNS = ["arm", "env_id", "measured_on", "seeds", "mean", "low", "high", "spread", "other_settings"]
TINY = 0.1


def number_style(scores: Iterable[float], decimals: int) -> str:
    """One format for a game's scores: so many decimals, two more under 10, and significant figures if tiny."""
    largest = max(map(abs, scores))
    if largest >= 10:
        return f"z.{decimals}f"
    return f"z.{decimals + 2}f" if largest >= TINY else f"z.{decimals + 2}g"


def table_rows(arms: list[Arm]) -> list[list[str]]:
    rows = [["arm", "measured on", "seeds", "mean", "spread over seeds"]]
    for arm in arms:
        one = arm.summary
        if not one:
            rows.append([arm.name, arm.measured_on, "0", "-", "-"])
            continue
        rivals = [other.summary.mean for other in arms if other.summary and other.game == arm.game]
        is_tiny = 0 < max(abs(one.low), abs(one.high)) < TINY
        style = number_style([one.mean] if is_tiny else rivals, 1)
        spread = f"{one.spread} {one.low:{style}} to {one.high:{style}}" if one.seeds > 1 else one.spread
        rows.append([arm.name, arm.measured_on, str(one.seeds), f"{one.mean:{style}}", spread])
    return rows


def plain_table(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("   ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def markdown_text(text: str) -> str:
    """An underscore inside a word is plain text already."""
    return re.sub(r"([\\|`*<>\[\]$&~]|(?<![^\W_])_|_(?![^\W_]))", r"\\\1", " ".join(text.split()))


def markdown_table(rows: list[list[str]]) -> str:
    header, *body = ([markdown_text(cell) for cell in row] for row in rows)
    return "".join(f"| {' | '.join(row)} |\n" for row in [header, ["---"] * len(header), *body])


def latex_table(rows: list[list[str]]) -> str:
    words = {"\\": "backslash", "~": "asciitilde", "^": "asciicircum", "|": "bar", "<": "less", ">": "greater"}
    escapes = {sign: rf"\text{word}{{}}" for sign, word in words.items()}
    escapes |= {sign: "\\" + sign for sign in "&%$#_{}"}
    escapes |= {"[": "{[}", "*": "{*}", "\n": " "}  # at the start of a row, the \\ before would take the first two
    header, *body = (" & ".join(cell.translate(str.maketrans(escapes)) for cell in row) + r" \\" for row in rows)
    lines = [r"\begin{tabular}{llrrl}", r"\hline", header, r"\hline", *body, r"\hline", r"\end{tabular}"]
    return "\n".join(lines) + "\n"


def no_formula(text: str) -> str:
    return f"'{text}" if text.startswith(tuple("=+-@\t\r")) else text


def csv_table(arms: list[Arm]) -> str:
    rows = [COLUMNS]
    for arm in arms:
        one = arm.summary
        figures = ["0", "", "", "", ""]
        if one:
            figures = [str(one.seeds), f"{one.mean:.6g}", f"{one.low:.6g}", f"{one.high:.6g}", one.spread]
        labels = [no_formula(arm.name), no_formula(arm.game), arm.measured_on]
        rows.append([*labels, *figures, no_formula(arm.other_settings)])
    return "".join(map(files.csv_line, rows))
