"""Adapt agents to looks that are drawn at random, from a recording alone, and score them under the true look.

    python experiments/imitating.py --games cars pong

Run it again to continue it. Several processes may share the table, each with its own games. `catch` and `cartpole` take
the agents that gym_envs.sh trains, and `pong` needs scikit-image, for a photograph.
"""

import contextlib
import csv
import io
import re
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from fractions import Fraction
from functools import partial
from pathlib import Path
from statistics import mean
from typing import Literal, NamedTuple, get_args

import cv2
import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import envs
import stitch_eval
from envs import files
from envs.anchors.recordings import Take
from envs.changes import CHANGES
from envs.playing import video
from experiments.adapting import photograph
from stitch_eval import Player
from tools import adapt

Name = Literal["cars", "pong", "boxing", "breakout", "catch", "cartpole"]
COLUMNS = ("game", "kind", "agent", "look", "recording", "found", "verdict", "seconds", "own", "unadapted", "adapted")
SEED = 1  # of the looks. After a change to the method that they have prompted, draw others
STEPS = 1500  # of a recording, which as screenshots has every third

# Each change's range of strengths, in the order in which a camera would apply them.
STRENGTHS: dict[str, tuple[float, float] | None] = {
    "overlaid": (0.3, 0.7),
    "mirrored": None,
    "zoomed": (0.7, 1.1),
    "tilted": (-12, 12),
    "shifted": (-0.08, 0.08),
    "blurred": (1, 2),
    "noisy": (10, 25),
    "compressed": (20, 50),
}


class Game(NamedTuple):
    agent: str
    episodes: int
    has_each_alone: bool
    triples: int
    script: tuple[str, ...] = ()
    is_symmetric: bool = False  # so that its user must say when it is mirrored


GAMES: dict[str, Game] = {
    "cars": Game("pretrained/carracing_green", 6, True, 2),
    "pong": Game("pretrained/pong_sticky_plain", 3, True, 3),
    "boxing": Game("pretrained/boxing_plain", 3, True, 0),
    "breakout": Game("pretrained/breakout_plain", 6, True, 0),
    "catch": Game("runs/gym/catch_1", 100, False, 3, ("examples.catch",), is_symmetric=True),
    "cartpole": Game("runs/gym/cartpole_1", 10, False, 2, ("examples.control_suite",), is_symmetric=True),
}


@dataclass
class Args:
    games: list[Name] = field(default_factory=list)
    """the games to measure; with none, only the table is printed"""
    table: Path = Path("results/imitating.csv")
    """a row for each look, with its episodes' scores"""


class Case(NamedTuple):
    game: str
    kind: str
    agent: str
    look: str
    recording: str


def with_strength(name: str, rng: np.random.Generator) -> str:
    limits = STRENGTHS.get(name)
    return f"{name}:{rng.uniform(*limits):.2g}" if limits else name


def cases(name: str) -> Iterator[Case]:
    game = GAMES[name]
    rng = np.random.default_rng([SEED, get_args(Name).index(name)])
    looks = [("alone", with_strength(change, rng)) for change in STRENGTHS if game.has_each_alone]
    pool = [rng.choice(list(CHANGES)), *STRENGTHS]
    for _ in range(game.triples):
        chosen = sorted(rng.choice(len(pool), 3, replace=False))
        looks.append(("three", "+".join(with_strength(pool[index], rng) for index in chosen)))
    if name == "pong":
        looks.append(("photograph", "immunohistochemistry"))
    for kind, look in looks:
        recording = f"{rng.choice(['skilled', 'random'])} {rng.choice(['jpg', 'mp4'])}"
        yield Case(name, kind, game.agent, look, recording)


def screens(takes: list[Take], env: envs.Env) -> list[np.ndarray]:
    pictures = []
    for take in takes:
        env.reset(seed=take.seed)
        for action in take.actions:
            env.step(action)
            pictures.append(np.array(env.render()))
    return pictures


def record(agent: Player, visual: str, kind: str, folder: Path) -> Path:
    """Play under a new look, in episodes that the tool never meets. A skilled player is shown the old one."""
    player, suffix = kind.split()
    played = envs.record([agent.driver()], 1, STEPS, random_actions=0.05 if player == "skilled" else 1, seed=2**31)
    pictures = envs.visit(agent.setup.under(visual), partial(screens, played.takes))
    if suffix == "mp4":
        path = folder / "play.mp4"
        files.write_file(path, video.encode(pictures, pictures[0].shape, Fraction(15), ".mp4"))
        return path
    (folder / "shots").mkdir()
    for index, picture in enumerate(pictures[::3]):
        cv2.imwrite(f"{folder}/shots/{index}.jpg", picture[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, 75])
    return folder / "shots"


def measure(case: Case, folder: Path) -> list[object]:
    """The agent is kept whatever the verdict, so that a wrong refusal shows."""
    game = GAMES[case.game]
    agent = stitch_eval.load_agent(case.agent, game.script, device="cpu")
    visual = photograph(case.look, folder) if case.kind == "photograph" else f"{agent.setup.visual}+{case.look}"
    recording = record(agent, visual, case.recording, folder)
    args = adapt.Args(case.agent, str(folder), frames=str(recording), keep=True, script=list(game.script))
    args.mirrored = game.is_symmetric and "mirrored" in case.look
    start = time.monotonic()
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        adapt.adapt(args)
    seconds = round(time.monotonic() - start)
    [found] = re.findall(r"The new look: (.*)\.", printed.getvalue())
    verdict = "refused" if "Kept as asked" in printed.getvalue() else "written"

    adapted = stitch_eval.load_agent(folder, game.script, device="cpu")
    first_seed = 1 + list(cases(case.game)).index(case) * game.episodes  # each look has episodes of its own
    players = (agent, agent.under(visual), adapted.under(visual))
    scores = [" ".join(map(str, player.evaluate(game.episodes, first_seed))) for player in players]
    return [*case, found, verdict, seconds, *scores]


def read_table(path: Path) -> list[dict[str, str]]:
    return list(csv.DictReader(path.read_text(encoding="utf-8-sig").splitlines())) if path.exists() else []


def means(row: dict[str, str]) -> list[float]:
    return [mean(map(float, row[name].split())) for name in ("own", "unadapted", "adapted")]


def is_good(row: dict[str, str]) -> bool:
    """Whether it won back four fifths of what the look cost, or lost under a tenth of its score."""
    own, unadapted, adapted = means(row)
    return own - adapted <= max(0.2 * (own - unadapted), 0.1 * abs(own))


def print_table(rows: list[dict[str, str]]) -> None:
    groups = defaultdict(list)
    for row in rows:
        groups[row["agent"], row["kind"]].append(row)
    print("| agent | changes | looks | own | unadapted | adapted | the worst | longest time |")
    print("|---" * 8 + "|")
    for (agent, kind), group in sorted(groups.items()):
        scores = " | ".join(f"{score:,.4g}" for score in np.mean([means(row) for row in group], axis=0))
        worst = min(group, key=lambda row: means(row)[2])
        seconds = max(int(row["seconds"]) for row in group)
        print(f"| {agent} | {kind} | {len(group)} | {scores} | {means(worst)[2]:.3g}, {worst['look']} | {seconds} s |")
    for verdict in ("written", "refused"):
        given = [row for row in rows if row["verdict"] == verdict]
        wrong = [row["look"] for row in given if is_good(row) != (verdict == "written")]
        print(f"{len(given)} were {verdict}, and {len(wrong)} of them wrongly: {', '.join(wrong)}")


def experiment(args: Args) -> None:
    for name in args.games:
        done = {Case(*(row[column] for column in Case._fields)) for row in read_table(args.table)}
        for case in (case for case in cases(name) if case not in done):
            with tempfile.TemporaryDirectory() as folder, stitch_eval.torch_threads(1):
                line = files.csv_line(measure(case, Path(folder)))
            print(line, end="", flush=True)
            with files.lock(args.table):
                if not args.table.exists():
                    files.write_file(args.table, files.csv_line(COLUMNS).encode())
                files.append_line(args.table, line)
    print_table(read_table(args.table))


def main(argv: list[str] | None = None) -> None:
    words = sys.argv[1:] if argv is None else argv
    stitch_eval.run_command(lambda: experiment(stitch_eval.parse_flags(Args, words, __doc__)))


if __name__ == "__main__":
    main()
