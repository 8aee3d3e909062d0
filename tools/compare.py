"""Compare runs and scores over their seeds: a table, learning curves, bars and heat maps.

    python tools/compare.py runs/baseline_* runs/idea_* --out figures/idea
    python tools/compare.py scores.csv --out figures/stitching
    python tools/compare.py scores.csv --x num_anchors --out figures/anchors

Each arm is named by what sets it apart from the others.
"""

import importlib.util
import sys
from dataclasses import dataclass, field
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import tyro

if __name__ == "__main__":  # a checkout needs no install
    sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
    __package__ = "tools"

import stitch_eval
from envs import Refusal
from stitch_eval import INCIDENTAL, RELATIVE_FLAGS

from .comparing import grids, lines, plots, tables
from .comparing.arms import Arm, Settings, name_arms
from .comparing.outputs import MARK, is_ours, write_outputs
from .comparing.run_arms import read_run, run_arms
from .comparing.score_arms import Pair, read_pairs, score_arms, simplify, spellings
from .comparing.score_rows import OPTIONAL_SETTINGS

MAX_ARMS = 100
FIGURES = ("curves", "bars", "lines", "heatmap")
KINDS = ("png", "pdf")
# Ignoring one of these is no mistake, though the inputs may lack it.
MAY_BE_ABSENT = {"seed", "init_from", *INCIDENTAL, *RELATIVE_FLAGS, *OPTIONAL_SETTINGS}


@dataclass
class Args:
    paths: tyro.conf.Positional[list[str]]
    """run folders, scores files, or folders that hold either"""
    out: str = "comparison"
    """the folder for the table and the figures"""
    ignore: list[str] = field(default_factory=list)
    """settings that do not tell arms apart, such as an init_from that differs with each seed"""
    x: str | None = None
    """also draw the score against this numeric setting, such as num_anchors, cut or learning_rate"""


def find_inputs(names: list[str]) -> tuple[list[Path], list[Path]]:
    """The run folders and the scores files."""
    folders, scored = [], []
    for path in (Path(name).expanduser() for name in names):
        if path.is_dir():
            inside = sorted(config.parent for config in path.rglob("config.json") if any(config.parent.glob("*.pt")))
            inside = [path] if (path / "config.json").exists() else inside
            scores = sorted(path.rglob("scores*.csv"))
            if not inside and not scores:
                raise Refusal(f"{path} holds no run and no scores*.csv: name run folders or scores files")
            folders += inside
            scored += scores
        elif not path.exists():
            raise Refusal(f"there is nothing at {path}: name run folders or scores files")
        elif path.name in ("agent.pt", "checkpoint.pt", "metrics.csv", "config.json"):
            folders.append(path.parent)
        else:
            scored.append(path)
    return folders, scored


def check_ignored(ignore: set[str], inputs: list[Settings]) -> None:
    known = {name for settings in inputs for key in settings for name in spellings(key)}
    for name in sorted(ignore - known - MAY_BE_ABSENT):
        nearest = ", ".join(get_close_matches(name, known, cutoff=0))
        raise Refusal(f"--ignore has {name!r}, which is no setting of these runs or scores: the nearest are {nearest}")


def setting_name(typed: str) -> str:
    return typed.strip().lstrip("-").replace("-", "_").replace(" ", "_")


def read_inputs(args: Args) -> tuple[list[Arm], list[Pair]]:
    """The runs as arms, and the scores as pairs, which each figure groups in its own way."""
    ignore = set(map(setting_name, args.ignore))
    if args.x and spellings(setting_name(args.x)) & ignore:
        raise Refusal(f"--ignore pools the values of {args.x}, which --x would draw apart: leave it out of one")
    folders, scored = find_inputs(args.paths)
    runs = [read_run(folder) for folder in folders]
    pairs = [pair for path in scored for pair in read_pairs(path)]
    if not runs and not pairs:
        raise Refusal("these paths hold no runs and no played episodes: name run folders or scores files")
    check_ignored(ignore, [run.settings for run in runs] + [pair.settings for pair in pairs])
    simplify(pairs, ignore)
    return run_arms(runs, ignore), pairs


def draw(arms: list[Arm], pairs: list[Pair], x: str | None) -> dict[str, Any]:
    trained = [arm for arm in arms if arm.curves]
    figures = {}
    if x is not None:
        figures["lines"] = plots.lines_figure(lines.lines_along(x, trained, pairs), x)
    if any(any(run.values()) for arm in trained for run in arm.curves or ()):
        figures["curves"] = plots.curves_figure(trained)
    if any(arm.summary for arm in arms):
        figures["bars"] = plots.bars_figure(arms)
    maps = grids.find_grids(pairs)
    if maps:
        figures["heatmap"] = plots.heat_maps(maps, grids.margins(maps))
    return figures


def write_comparison(arms: list[Arm], figures: dict[str, Any], out: Path) -> list[Path]:
    rows = tables.table_rows(arms)
    texts = {
        "table.md": f"{tables.markdown_table(rows)}\n<!-- {MARK} -->\n",
        "table.tex": f"% {MARK}\n{tables.latex_table(rows)}",
        "table.csv": tables.csv_table(arms),
    }
    outputs = {out / name: text.encode(errors="replace") for name, text in texts.items()}
    for name, figure in figures.items():
        outputs |= {out / f"{name}.{kind}": plots.picture(figure, kind) for kind in KINDS}
    write_outputs(outputs)
    for path in [out / f"{name}.{kind}" for name in FIGURES for kind in KINDS]:
        if path not in outputs and path.exists() and is_ours(path):  # it would be taken for this comparison's
            path.unlink()
    return list(outputs)


def experiment(args: Args) -> None:
    if not all(importlib.util.find_spec(name) for name in ("matplotlib", "scipy")):
        raise Refusal('comparing needs matplotlib and scipy: pip install ".[experiments]"')
    trained, pairs = read_inputs(args)
    arms = trained + score_arms(pairs)
    if len(arms) > MAX_ARMS:
        fix = "name fewer, or pool some with --ignore"
        raise Refusal(f"these make {len(arms)} arms, and {MAX_ARMS} is the limit: {fix}")
    name_arms(arms)
    figures = draw(arms, pairs, None if args.x is None else setting_name(args.x))
    out = Path(args.out).expanduser()
    written = write_comparison(arms, figures, out)
    print(tables.plain_table(tables.table_rows(arms)))
    if any(arm.other_settings for arm in arms):
        print("The arms differ in more than their names say: table.csv has the rest.")
    print(f"\nWrote {', '.join(path.name for path in written)} in {out}")


def main(argv: list[str] | None = None) -> None:
    words = sys.argv[1:] if argv is None else argv
    stitch_eval.run_command(lambda: experiment(stitch_eval.parse_flags(Args, words, __doc__)))


if __name__ == "__main__":
    main()
