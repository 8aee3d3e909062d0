"""Measure repaint and distil on the agents in pretrained/, and print the tables of docs/adapting.md.

    python experiments/adapting.py --parts colours multicolour changes sources distil any pictures
    python experiments/adapting.py

A part replaces its own file in results/. `distil` and `any` need scikit-image, for its sample photographs.
"""

import csv
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from fractions import Fraction
from functools import cache, partial
from itertools import groupby
from pathlib import Path
from statistics import mean
from typing import Any, Literal

import cv2
import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import envs
import ppo_carracing
import stitch_eval
from envs import Refusal, files
from envs.changes import CHANGES
from envs.playing import video
from stitch_eval import Player
from tools.distil import distil
from tools.imitate import imitate
from tools.repaint import repaint

ROOT = Path(__file__).resolve().parent.parent
COLOURS = ("d6421b", "4c69d0", "731755", "99d0ba", "fe30e1")  # drawn at random; nothing was tuned on them
PHOTOGRAPHS = ("stereo_motorcycle", "retina", "camera", "brick", "coins", "gravel")  # likewise unused
KNOCKED = "green+mirrored+tilted+dimmed"
CAR = "carracing_green"
AGENTS = (CAR, "pong_plain", "boxing_plain", "breakout_plain")
EPISODES = {"carracing": 6, "pong": 2, "boxing": 2, "breakout": 3}  # under each colour or change
COLUMNS = ("agent", "look", "method", "cpu_seconds", "episode_seed", "score")

Row = dict[str, Any]
Make = Callable[[], Player]
Part = Literal["colours", "multicolour", "changes", "sources", "distil", "any", "pictures"]


@dataclass
class Args:
    parts: list[Part] = field(default_factory=list)
    """what to measure or draw again; with none, only the tables are printed"""
    results: Path = Path("results")
    """the folder of adapting_PART.csv"""
    images: Path = Path("docs/img")
    """the folder of the pictures"""


@cache
def load(name: str) -> Player:
    return stitch_eval.load_agent(ROOT / "pretrained" / name, device="cpu")


@cache
def own_score(name: str, seed: int) -> float:
    return load(name).evaluate(1, seed)[0]


def measure(name: str, look: str, seeds: range, methods: dict[str, Make]) -> Iterator[Row]:
    """The agent's own score, and each method's on the same seeds. A method that refuses has no score."""
    cell = {"agent": name, "look": look}
    for seed in seeds:
        yield cell | {"method": "own", "episode_seed": seed, "score": own_score(name, seed)}
    for method, make in methods.items():
        start = time.process_time()
        try:
            agent = make()
        except Refusal as refusal:
            print(name, look, method, refusal, flush=True)
            yield cell | {"method": method}
            continue
        seconds = round(time.process_time() - start, 1)
        scores = agent.evaluate(len(seeds), seeds.start)
        print(name, look, method, f"{seconds} s", scores, flush=True)
        for seed, score in zip(seeds, scores, strict=True):
            yield cell | {"method": method, "cpu_seconds": seconds, "episode_seed": seed, "score": score}


def seeds_of(name: str, place: int) -> range:
    """Each look has episodes of its own, so that a mean over looks is also one over many tracks or games."""
    count = EPISODES[name.partition("_")[0]]
    return range(1 + place * count, 1 + (place + 1) * count)


def repainted(name: str, look: str, visual: str, place: int) -> Iterator[Row]:
    methods: dict[str, Make] = {
        "unadapted": partial(load(name).under, visual),
        "repaint": partial(repaint, load(name), visual),
    }
    return measure(name, look, seeds_of(name, place), methods)


def colours(folder: Path) -> Iterator[Row]:
    for name in AGENTS:
        for place, colour in enumerate(COLOURS):
            yield from repainted(name, colour, colour, place)


def multicolour(folder: Path) -> Iterator[Row]:
    """The baseline that prepares for new colours in training. Its first fit's time is that of training a car again."""

    def trained(colour: str) -> Player:
        ppo_carracing.main(
            ["--visual", "multicolor", "--run-dir", str(folder), "--num-workers", "1", "--device", "cpu"]
        )
        return stitch_eval.load_agent(folder, device="cpu").under(colour)

    for place, colour in enumerate(COLOURS):
        yield from measure(CAR, colour, seeds_of(CAR, place), {"multicolour": partial(trained, colour)})


def changes(folder: Path) -> Iterator[Row]:
    for name in AGENTS:
        for place, change in enumerate(CHANGES):
            yield from repainted(name, change, f"{load(name).setup.visual}+{change}", place)


def on_implied_anchors(encoder: Player, controller: Player, path: Path) -> Player:
    repaint(controller, encoder.setup.visual, save_anchors=path)
    return stitch_eval.stitch(encoder, controller, path)


def sources(folder: Path) -> Iterator[Row]:
    """Implied pairs in place of true ones."""
    for seen, name in (("pong_green", "pong_plain"), ("pong_plain", "pong_green")):
        pair = load(seen), load(name)
        methods: dict[str, Make] = {
            "unpaired": partial(stitch_eval.stitch, *pair, method="unpaired"),
            "implied anchors": partial(on_implied_anchors, *pair, folder / f"{name}.npz"),
        }
        yield from measure(name, f"encoder of {seen}", range(1, 7), methods)


def sample(name: str) -> np.ndarray:
    try:
        from skimage import data
    except ImportError:
        raise Refusal("the photographs come from scikit-image: run pip install scikit-image") from None
    picture = getattr(data, name)()
    if name.startswith("stereo"):
        picture = picture[0]
    if picture.ndim == 2:
        return cv2.cvtColor(picture, cv2.COLOR_GRAY2RGB)
    return picture[..., :3]


def photograph(name: str, folder: Path) -> str:
    path = folder / f"{name}.png"
    cv2.imwrite(str(path), sample(name)[..., ::-1])
    return str(path)


def pan(name: str, folder: Path) -> str:
    """A video that pans across a photograph and back, by a screen's width in seven seconds."""
    wide = cv2.resize(sample(name), (1280, 840), interpolation=cv2.INTER_CUBIC)
    lefts = np.linspace(0, 640, 7 * 60).astype(int)
    pictures = (
        cv2.resize(wide[:, x : x + 640], (160, 210), interpolation=cv2.INTER_AREA) for x in [*lefts, *lefts[::-1]]
    )
    path = folder / f"{name}.mp4"
    files.write_file(path, video.encode(pictures, (210, 160, 3), Fraction(60), path.suffix))
    return str(path)


def distilled(folder: Path) -> Iterator[Row]:
    cases = [
        (CAR, "far", "far", 15),
        ("pong_plain", "photograph", photograph("astronaut", folder), 6),
        ("pong_plain", "video", pan("coffee", folder), 6),
    ]
    for name, look, visual, episodes in cases:
        methods: dict[str, Make] = {
            "unadapted": partial(load(name).under, visual),
            "distil": partial(distil, load(name), visual),
        }
        yield from measure(name, look, range(1, 1 + episodes), methods)


def any_look(folder: Path) -> Iterator[Row]:
    """The stored agents, whose command.txt makes them."""
    for place, colour in enumerate(COLOURS):
        for name, stored in ((CAR, "carracing_any"), ("pong_sticky_plain", "pong_any")):
            yield from measure(name, colour, seeds_of(name, place), {stored: partial(load(stored).under, colour)})
    for place, picture in enumerate(PHOTOGRAPHS):
        for kind, make in (("photograph", photograph), ("video", pan)):
            methods: dict[str, Make] = {"pong_any": partial(load("pong_any").under, make(picture, folder))}
            yield from measure("pong_sticky_plain", f"{kind} of {picture}", seeds_of("pong", place), methods)


PARTS = {
    "colours": colours,
    "multicolour": multicolour,
    "changes": changes,
    "sources": sources,
    "distil": distilled,
    "any": any_look,
}


def film(path: Path, agent: Player, adapted: Player, label: str) -> None:
    panels = []
    for name, player in {"as trained": agent, "a new look": agent.under(adapted.setup.visual), label: adapted}.items():
        [episode] = player.play([1], sampled=None, max_steps=100)
        panels.append((name, player.setup, episode))
    envs.write_video(path, [panels])


def draw(images: Path) -> None:
    agent = load(CAR)
    for label, adapt, visual in (("repainted", repaint, "4b0082"), ("imitated", imitate, KNOCKED)):
        sheet = images / f"{label}.png"
        sheet.unlink(missing_ok=True)
        film(sheet.with_suffix(".gif"), agent, adapt(agent, visual, sheet=sheet), label)


def print_table(rows: list[Row], pooled: bool) -> None:
    """Mean scores, with a line for each agent and look, or pooled over its looks."""
    methods = list(dict.fromkeys(row["method"] for row in rows))
    print("| agent | look |", " | ".join(methods), "| longest time |")
    print("|---" * (len(methods) + 3) + "|")

    def line_of(row: Row) -> tuple[str, str]:
        return row["agent"], "five colours" if pooled and row["look"] in COLOURS else row["look"]

    for (agent, look), group in groupby(sorted(rows, key=line_of), key=line_of):
        line = list(group)
        scores = defaultdict(list)
        for row in line:
            scores[row["method"]].append(row["score"])
        cells = [summary(scores[method]) for method in methods]
        seconds = max(float(row["cpu_seconds"] or 0) for row in line)
        print(f"| `{agent}` | {look} |", " | ".join(cells), f"| {seconds:.0f} s |")


def summary(scores: list[str]) -> str:
    played = [float(score) for score in scores if score]
    if not played:
        return "refused" if scores else ""
    refusals = f" ({scores.count('')} refused)" if "" in scores else ""
    return f"{mean(played):.1f}{refusals}"


def experiment(args: Args) -> None:
    envs.keep_freed_memory()
    for part in args.parts:
        if part == "pictures":
            draw(args.images)
            continue
        with tempfile.TemporaryDirectory() as folder, stitch_eval.torch_threads(1):
            lines = [files.csv_line(row.get(name) for name in COLUMNS) for row in PARTS[part](Path(folder))]
        files.write_file(args.results / f"adapting_{part}.csv", "".join([files.csv_line(COLUMNS), *lines]).encode())
    for path in sorted(args.results.glob("adapting_*.csv")):
        print(f"\n{path}\n")
        with path.open(newline="", encoding="utf-8-sig") as file:
            print_table(list(csv.DictReader(file)), pooled=path.stem != "adapting_sources")


def main(argv: list[str] | None = None) -> None:
    words = sys.argv[1:] if argv is None else argv
    stitch_eval.run_command(lambda: experiment(stitch_eval.parse_flags(Args, words, __doc__)))


if __name__ == "__main__":
    main()
