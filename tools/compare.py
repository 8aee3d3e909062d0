"""Compare runs and scores over their seeds: a table, learning curves and a bar chart.

    python tools/compare.py runs/baseline_* runs/idea_* --out figures/idea
    python tools/compare.py scores.csv --out figures/stitching

Each arm is named by what sets it apart from the others.
"""

import csv
import importlib.util
import io
import json
import math
import re
import sys
import textwrap
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
import tyro

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))  # a checkout needs no install

import stitch_eval
from envs import VALIDATION_SEEDS, Refusal, files, read_scores
from envs.files.fingerprints import fingerprint

Item = TypeVar("Item")
Settings = dict[str, str]
Curve = dict[float, float]  # a step's value

MARK = "Written by zero-shot-stitching"  # in each output, so that no other file is ever replaced
COLUMNS = ["arm", "env_id", "measured_on", "seeds", "mean", "low", "high", "spread", "other_settings"]
METRICS = {"eval/score": "validation score", "charts/episodic_return": "training return"}
STRETCHES = 50
MAX_ARMS = 100

# These say where and how a run was made, and change nothing that it learns.
INCIDENTAL = {
    "run_dir", "carry_on", "device", "compile", "num_workers", "torch_threads", "eval_every", "eval_episodes",
    "capture_video", "track", "wandb_project_name", "wandb_entity",
}  # fmt: skip
VISUALS = ("encoder_visual", "controller_visual", "play_visual")
WHOLE_NUMBERS = (
    *("encoder_seed", "controller_seed", "episode_seed", "default"),
    *("best_agreeing", "num_anchors", "kernel_features", "max_steps"),
)
SIDES = ("encoder", "controller")
SCORE_SETTINGS = (
    "env_id", "encoder_visual", "controller_visual", "controller_task",
    "play_visual", "head", "actions", "renderer", "sticky_actions", "background", "max_steps",
)  # fmt: skip
LEADING = ("script", "encoder", "method", "visual", "task", "head", "pairs")  # always in a name, if they differ
# Where one of these is blank, it does not apply or was not recorded.
OPTIONAL_SETTINGS = (
    *("encoder_script", "controller_script", "method"),
    *("pairs", "num_anchors", "svd_scaling", "kernel_features"),
)


@dataclass
class Args:
    paths: tyro.conf.Positional[list[str]]
    """run folders, scores files, or folders that hold either"""
    out: str = "comparison"
    """the folder for the table and the figures"""
    ignore: list[str] = field(default_factory=list)
    """settings that do not tell arms apart, such as an init_from that differs with each seed"""


# ---- Statistics ----


class Summary(NamedTuple):
    mean: float
    low: float
    high: float
    seeds: int

    @property
    def spread(self) -> str:
        if self.seeds == 1:
            return "one seed"
        return "range" if self.seeds < 4 else "95% interval"


def summarise(values: Sequence[float]) -> Summary:
    """One value for each seed. Four or more give Student's interval for their mean, and fewer give their range."""
    from scipy import stats

    mean = float(np.mean(values))
    if len(values) < 4:
        return Summary(mean, min(values), max(values), len(values))
    margin = stats.t.ppf(0.975, len(values) - 1) * stats.sem(values)
    return Summary(mean, mean - margin, mean + margin, len(values))


def grouped(items: Iterable[Item], key: Callable[[Item], Any]) -> list[list[Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[repr(key(item))].append(item)
    return list(groups.values())


def number(text: str | None, where: str) -> float:
    try:
        value = float(text or "")
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise Refusal(f"{where} is {text or ''!r}, where a number belongs: mend or delete that row")
    return value


@dataclass
class Arm:
    """The seeds of one setting."""

    settings: Settings
    measured_on: str
    summary: Summary | None  # None until a run has been evaluated
    curves: list[dict[str, Curve]] | None = None  # each run's; None for scores
    name: str = ""
    other_settings: str = ""  # those that differ too, and that its name had no room for

    @property
    def game(self) -> str:
        return self.settings.get("env_id", "")


def name_arms(arms: list[Arm]) -> None:
    """Name each arm by what differs between them. Of many differences, a name holds those that tell it apart."""
    keys = list(dict.fromkeys(key for arm in arms for key in arm.settings))
    keys.sort(key=lambda key: (not key.endswith("script"), not key.endswith(LEADING)))
    last_resorts = [key for key in keys if key.endswith(("code", "name", "version"))]
    differing = [key for key in keys if len({arm.settings[key] for arm in arms if key in arm.settings}) > 1]
    differing = [key for key in differing if key not in last_resorts]

    def count(names: list[str]) -> int:
        return len({tuple(arm.settings.get(key) for key in names) for arm in arms})

    def spell(arm: Arm, names: list[str]) -> str:
        words = [f"{key}={arm.settings[key] or 'none'}" for key in names if key in arm.settings]
        return ", ".join(word for word in words if word not in ("encoder=trained", "pairs=exact"))

    chosen = [key for key in differing if len(differing) <= 3 or key.endswith(LEADING)]
    for key in differing + last_resorts + keys:
        if count([*chosen, key]) > count(chosen):
            chosen.append(key)
    for arm in arms:
        arm.name = spell(arm, chosen) or arm.settings.get("method") or arm.settings.get("script", "all")
        arm.other_settings = spell(arm, [key for key in differing if key not in chosen])


# ---- Runs ----


class Run(NamedTuple):
    settings: Settings
    seed: int
    finished: bool
    curves: dict[str, Curve]


def read_curves(path: Path) -> dict[str, Curve]:
    lines = path.read_text(encoding="utf-8-sig", errors="replace").splitlines()
    reader = csv.DictReader(lines)
    if lines and "global_step" not in (reader.fieldnames or ()):
        raise Refusal(f"{path} lacks a column global_step between commas: save it as the trainer wrote it")
    curves: dict[str, Curve] = {name: {} for name in METRICS}
    for row in reader:
        if None in row.values():  # the trainer is still writing this line
            continue
        where = f"a value on line {reader.line_num} of {path}"
        for name in METRICS:
            if row.get(name):
                curves[name][number(row["global_step"], where)] = number(row[name], where)
    return curves


def read_run(folder: Path, ignore: set[str]) -> Run:
    try:
        config = json.loads((folder / "config.json").read_text(encoding="utf-8-sig"))
        seed = int(config.pop("seed"))
        steps = config["total_timesteps"]
    except (ValueError, KeyError, TypeError, AttributeError):
        raise Refusal(f"{folder / 'config.json'} is not a trainer's: name only run folders and scores files") from None
    metrics = folder / "metrics.csv"
    agent = folder / "agent.pt"
    curves = read_curves(metrics) if metrics.exists() else {name: {} for name in METRICS}
    if "script" not in config or not metrics.exists():  # then only the saved weights' file can tell
        for path in filter(Path.exists, [folder / "checkpoint.pt", agent]):
            with files.reading(path, path.stem):
                saved = torch.load(path, map_location="cpu", weights_only=True)
                config.setdefault("script", saved["identity"]["script"])
                config.setdefault("code", fingerprint(saved["identity"].get("layers")))
                if path == agent and not curves["eval/score"]:
                    curves["eval/score"] = {steps: saved["score"]}
    config = {"script": "unknown", "env_id": "CarRacing-v3"} | config
    if "visual" in config:
        config["visual"] = files.portable(files.from_hint(str(config["visual"]), folder))
    if config.get("head") == "absolute":  # which uses none of these
        ignore = ignore | {"anchors", "num_anchors", "decorrelate", "anchor_update", "anchor_momentum"}
    settings = {key: str(value) for key, value in config.items() if key not in INCIDENTAL | ignore}
    return Run(settings, seed, agent.exists(), curves)


def run_arm(runs: list[Run]) -> Arm:
    """The score is that of the finished runs. With none, it is from the last evaluation that all have reached."""
    runs = sorted(runs, key=lambda run: (run.finished, len(run.curves["eval/score"])))
    runs = list({run.seed: run for run in runs}.values())  # a seed counts once, by its furthest run
    curves = [run.curves for run in runs]
    evaluated = [run for run in runs if run.curves["eval/score"]]
    if not evaluated:
        return Arm(runs[0].settings, "unfinished, and not yet evaluated", None, curves)
    finished = [run for run in evaluated if run.finished]
    scores = [run.curves["eval/score"] for run in finished or evaluated]
    step = min(max(curve) for curve in scores)
    values = [float(np.interp(step, list(curve), list(curve.values()))) for curve in scores]
    measured_on = f"validation at step {step:,.0f}"
    if not finished:
        measured_on += ", unfinished"
    elif len(finished) < len(runs):
        measured_on += f", without {len(runs) - len(finished)} unfinished"
    return Arm(runs[0].settings, measured_on, summarise(values), curves)


# ---- Scores ----


@dataclass
class Pair:
    """One stitched or whole agent."""

    settings: Settings
    seeds: tuple[str, str]  # the encoder's and the controller's
    agent: str  # a hash of its weights and its env, if the file has one
    is_default: bool
    scores: dict[str, float]  # by episode


def score_rows(path: Path) -> list[Settings]:
    """pandas writes whole numbers back as 1.0."""
    rows = list(read_scores(path))
    for row in rows:
        row |= {name: row[name].removesuffix(".0") for name in WHOLE_NUMBERS if name in row}
    return rows


def training_settings(name: str, seed: str, file: Path, ignore: set[str]) -> Settings:
    """A row does not say how its agents were trained. Their run folders do, and failing those their names."""
    for folder in (Path(name).expanduser(), file.parent / name):
        if (folder / "config.json").is_file():
            run = read_run(folder, ignore | {"visual", "task", *SCORE_SETTINGS})
            if str(run.seed) == seed:
                return run.settings
    return {"name": re.sub(r"[-_]?(s|seed)?\d+(_h?[0-9a-f]{8,})?$", "", Path(name).name)}


def pair_settings(row: Settings, file: Path) -> Settings:
    settings = {"encoder": "untrained" if row["encoder"].startswith("untrained:") else "trained"}
    settings |= {key: row.get(key, "") for key in SCORE_SETTINGS}
    settings |= {key: row[key] for key in OPTIONAL_SETTINGS if row.get(key)}
    settings |= {key: files.portable(files.from_hint(row[key], file.parent)) for key in VISUALS}
    if row["play_visual"] == row["encoder_visual"]:
        del settings["play_visual"]
    return settings | {"episodes": row["episodes"]}


def read_pairs(path: Path, ignore: set[str]) -> list[Pair]:
    rows = [row for row in score_rows(path) if row["episode_seed"]]
    for row in rows:
        row["episodes"] = "validation" if float(row["episode_seed"]) >= VALIDATION_SEEDS.start else "reported"
    agents = {(row[side], row[f"{side}_seed"]) for row in rows for side in SIDES}
    trained = {agent: training_settings(*agent, path, ignore) for agent in agents}
    columns = [*SIDES, "encoder_seed", "controller_seed", "agent_hash", "env_hash", "episodes"]
    pairs = []
    for played in grouped(rows, lambda row: [row.get(key) for key in (*columns, *SCORE_SETTINGS, *OPTIONAL_SETTINGS)]):
        first = played[0]
        settings = pair_settings(first, path)
        for side in SIDES:
            for key, value in trained[first[side], first[f"{side}_seed"]].items():
                settings.setdefault(f"{side}_{key}", value)
        settings = {key: value for key, value in settings.items() if key not in ignore}
        seeds = first["encoder_seed"], first["controller_seed"]
        is_default = any(row["default"] == "1" for row in played)
        agent = first.get("agent_hash", "") + first.get("env_hash", "")
        episodes = [
            Pair(settings, seeds, agent, is_default, {row["episode_seed"]: float(row["score"])}) for row in played
        ]
        pairs += versions(episodes)
    return pairs


def merge_sides(pairs: list[Pair]) -> None:
    """Where every encoder has its controller's setting, that needs saying once."""
    for name in dict.fromkeys(key.removeprefix("encoder_") for pair in pairs for key in pair.settings):
        ours, theirs = f"encoder_{name}", f"controller_{name}"
        if all(pair.settings.get(ours) == pair.settings.get(theirs) for pair in pairs):
            for settings in (pair.settings for pair in pairs if ours in pair.settings):
                settings[name] = settings.pop(ours)
                del settings[theirs]


def versions(twins: list[Pair]) -> list[Pair]:
    """An episode that stands twice counts once. With another score it is another version's, such as an edited map's."""
    found: list[Pair] = []
    for pair in twins:
        for other in found:
            shared = pair.scores.keys() & other.scores.keys()
            if (shared or pair.agent == other.agent) and all(pair.scores[one] == other.scores[one] for one in shared):
                other.scores |= pair.scores
                break
        else:
            found.append(replace(pair, scores=dict(pair.scores)))
    return found


def default_varies(pairs: list[Pair]) -> bool:
    return len({pair.settings.get("method") for pair in pairs if pair.is_default}) > 1


def with_defaults(pairs: list[Pair]) -> list[Pair]:
    """The default map as an arm of its own. A map that was played only where it won is then none."""
    chosen = [pair for pair in pairs if pair.is_default and "num_anchors" in pair.settings]
    if {pair.seeds for pair in chosen} != {pair.seeds for pair in pairs}:
        return pairs
    asked = {pair.settings.get("method") for pair in pairs if not pair.is_default}
    kept = [pair for pair in pairs if pair.settings.get("method") in asked]
    return kept + [replace(pair, settings=pair.settings | {"method": "default"}) for pair in chosen]


def score_arms(pairs: list[Pair]) -> list[Arm]:
    merge_sides(pairs)
    families = grouped(pairs, lambda pair: sorted((pair.settings | {"method": ""}).items()))
    if any(map(default_varies, families)):  # then in all, so that arms to be compared have one name for it
        pairs = [pair for family in families for pair in with_defaults(family)]
    numbered = []
    for twins in grouped(pairs, lambda pair: (sorted(pair.settings.items()), pair.seeds)):
        for index, pair in enumerate(versions(twins), 1):
            numbered.append(replace(pair, settings=pair.settings | {"version": str(index)}))
    arms = [score_arm(alike) for alike in grouped(numbered, lambda pair: sorted(pair.settings.items()))]
    rivals = grouped(arms, lambda arm: (arm.game, arm.settings.get("encoder"), arm.settings.get("method")))
    return [arm for neighbours in rivals for arm in neighbours]


def score_arm(pairs: list[Pair]) -> Arm:
    """Pairs that share an agent are not independent, so a seed is a controller's, or an encoder's if those are more."""
    by_controller = grouped(pairs, lambda pair: pair.seeds[1])
    by_encoder = grouped(pairs, lambda pair: pair.seeds[0])
    seeds = max(by_controller, by_encoder, key=len)
    values = [float(np.mean([np.mean(list(pair.scores.values())) for pair in seed])) for seed in seeds]
    counts = sorted({len(pair.scores) for pair in pairs})
    episodes = f"{counts[0]} to {counts[-1]}" if len(counts) > 1 else str(counts[0])
    return Arm(pairs[0].settings, f"{episodes} episodes", summarise(values))


# ---- Figures ----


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


def smoothed(curve: Curve, last_step: float) -> Curve:
    """The mean over each equal stretch of the steps up to the last, placed at its end."""
    stretches = grouped(curve, lambda step: math.ceil(step * STRETCHES / last_step))
    return {steps[-1]: float(np.mean([curve[step] for step in steps])) for steps in stretches}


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


# ---- Tables ----


def table_rows(arms: list[Arm]) -> list[list[str]]:
    largest = max((abs(arm.summary.mean) for arm in arms if arm.summary), default=0)
    style = "z.1f" if largest >= 10 else "z.3f"
    rows = [["arm", "measured on", "seeds", "mean", "spread over seeds"]]
    for arm in arms:
        one = arm.summary
        if not one:
            rows.append([arm.name, arm.measured_on, "0", "-", "-"])
            continue
        spread = f"{one.spread} {one.low:{style}} to {one.high:{style}}" if one.seeds > 1 else one.spread
        rows.append([arm.name, arm.measured_on, str(one.seeds), f"{one.mean:{style}}", spread])
    return rows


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


def csv_table(arms: list[Arm]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(COLUMNS)
    for arm in arms:
        texts = [arm.name, arm.game, arm.other_settings]
        name, env_id, others = (
            f"'{text}" if text.startswith(tuple("=+-@\t\r")) else text for text in texts
        )  # no formula
        one = arm.summary
        figures = [one.seeds, *(f"{value:.6g}" for value in one[:3]), one.spread] if one else [0, "", "", "", ""]
        writer.writerow([name, env_id, arm.measured_on, *figures, others])
    return text.getvalue()


# ---- The command ----


def is_ours(path: Path) -> bool:
    content = path.read_bytes()
    return MARK.encode() in content or content.startswith(",".join(COLUMNS).encode())


def write_outputs(outputs: dict[Path, bytes]) -> None:
    """Write all of them, or none if one would replace somebody else's file."""
    for path in outputs:
        if path.exists() and not is_ours(path):
            raise Refusal(f"{path} was written by something else: move it, or choose another --out")
    for path, content in outputs.items():
        files.write_file(path, content)


def find_inputs(names: list[str]) -> tuple[list[Path], list[Path]]:
    """The run folders and the scores files."""
    folders, tables = [], []
    for path in (Path(name).expanduser() for name in names):
        if path.is_dir():
            inside = sorted(config.parent for config in path.rglob("config.json") if any(config.parent.glob("*.pt")))
            inside = [path] if (path / "config.json").exists() else inside
            scores = sorted(path.rglob("scores*.csv"))
            if not inside and not scores:
                raise Refusal(f"{path} holds no run and no scores*.csv: name run folders or scores files")
            folders += inside
            tables += scores
        elif not path.exists():
            raise Refusal(f"there is nothing at {path}: name run folders or scores files")
        elif path.name in ("agent.pt", "checkpoint.pt", "metrics.csv", "config.json"):
            folders.append(path.parent)
        else:
            tables.append(path)
    return folders, tables


def experiment(args: Args) -> None:
    if not all(importlib.util.find_spec(name) for name in ("matplotlib", "scipy")):
        raise Refusal('comparing needs matplotlib and scipy: pip install ".[experiments]"')
    ignore = {name.lstrip("-").replace("-", "_") for name in args.ignore}
    folders, tables = find_inputs(args.paths)
    runs = [read_run(folder, ignore) for folder in folders]
    trained = [run_arm(alike) for alike in grouped(runs, lambda run: sorted(run.settings.items()))]
    played = score_arms([pair for path in tables for pair in read_pairs(path, ignore)])
    arms = trained + played
    if not arms:
        raise Refusal("these paths hold no runs and no played episodes: name run folders or scores files")
    if len(arms) > MAX_ARMS:
        raise Refusal(
            f"these make {len(arms)} arms, and {MAX_ARMS} is the limit: name fewer, or pool some with --ignore"
        )
    for alike in grouped(arms, lambda arm: (arm.game, arm.curves is None)):
        name_arms(alike)
    if len({arm.game for arm in arms}) > 1:
        for arm in arms:
            arm.name = f"{arm.game}: {arm.name}"

    rows = table_rows(arms)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("   ".join(map(str.ljust, row, widths)).rstrip())
    if any(arm.other_settings for arm in arms):
        print("The arms differ in more than their names say: table.csv has the rest.")

    out = Path(args.out).expanduser()
    texts = {
        "table.md": f"{markdown_table(rows)}\n<!-- {MARK} -->\n",
        "table.tex": f"% {MARK}\n{latex_table(rows)}",
        "table.csv": csv_table(arms),
    }
    outputs = {out / name: text.encode(errors="replace") for name, text in texts.items()}
    figures = {}
    if any(curve for run in runs for curve in run.curves.values()):
        figures["curves"] = curves_figure(trained)
    if any(arm.summary for arm in arms):
        figures["bars"] = bars_figure(arms)
    for name, figure in figures.items():
        outputs |= {out / f"{name}.{kind}": picture(figure, kind) for kind in ("png", "pdf")}
    write_outputs(outputs)
    for path in [out / f"{name}.{kind}" for name in ("curves", "bars") for kind in ("png", "pdf")]:
        if path not in outputs and path.exists() and is_ours(path):  # it would be taken for this comparison's
            path.unlink()
    print(f"\nWrote {', '.join(path.name for path in outputs)} in {out}")


def main(argv: list[str] | None = None) -> None:
    words = sys.argv[1:] if argv is None else argv
    stitch_eval.run_command(lambda: experiment(stitch_eval.parse_flags(Args, words, __doc__)))


if __name__ == "__main__":
    main()
