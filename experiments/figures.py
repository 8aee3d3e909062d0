"""The paper's Figures 1 and 2, from the pretrained green and red agents.

python experiments/figures.py
"""

import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.collections import PolyCollection

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import collect_anchors
import envs
import stitch_eval
from envs.carracing import look
from experiments.launchers import ROOT
from stitch_eval import Player, load_agent, stitch
from tools.comparing import plots
from tools.comparing.outputs import write_outputs


@dataclass
class Args:
    track: int = 1
    """the seed of the track"""
    out: Path = Path("docs/img")
    """the folder for paths.png and similarities.png"""


@dataclass
class Lap:
    road: list[Any]  # each tile's corners
    score: float = 0
    actions: list[int] = field(default_factory=list)
    path: list[tuple[float, float]] = field(default_factory=list)
    observations: list[np.ndarray] = field(default_factory=list)
    pictures: list[np.ndarray] = field(default_factory=list)


def drive(agent: Player, seed: int, replay: Lap | None = None) -> Lap:
    env: Any = agent.make_env()
    observation, _ = env.reset(seed=seed)
    lap = Lap(road=[corners for corners, _ in env.race.polygons])
    while True:
        action = replay.actions[len(lap.actions)] if replay else agent.act(observation)
        observation, reward, terminated, truncated, _ = env.step(action)
        lap.score += reward
        lap.actions.append(action)
        lap.path.append(tuple(env.race.hull.position))
        lap.observations.append(observation)
        lap.pictures.append(env.render())
        if terminated or truncated:
            return lap


def paths(agents: dict[str, Player], seed: int) -> Any:
    figure = plots.new_figure(9, 2.9)
    for ax, (title, agent) in zip(figure.subplots(1, 2), agents.items(), strict=True):
        lap = drive(agent, seed)
        ax.add_collection(PolyCollection(lap.road, color="0.4"))
        ax.plot(*np.transpose(lap.path), color="white", linewidth=1.2)
        ax.set(title=f"{title}: {lap.score:.0f}", xticks=[], yticks=[], aspect="equal")
        ax.set_facecolor(np.divide(look(agent.setup.visual)[0], 255))
        ax.spines[:].set_visible(False)
    return figure


def cosines(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return (x / np.linalg.norm(x, axis=1, keepdims=True)) @ (y / np.linalg.norm(y, axis=1, keepdims=True)).T


def relative(latents: np.ndarray, anchors: np.ndarray) -> np.ndarray:
    """What a relative head gives, as docs/methods.md defines it."""
    mean, variance = anchors.mean(0), anchors.var(0)
    deviation = np.sqrt(variance + 1e-6 * variance.mean())  # a dead unit must not swamp the rest
    return cosines((latents - mean) / deviation, (anchors - mean) / deviation)


def similarities(green: Player, red: Player, anchors: envs.Anchors, seed: int) -> Any:
    green_lap = drive(green, seed)
    red_lap = drive(red, seed, replay=green_lap)
    features: dict[str, list[np.ndarray]] = {"absolute": [], "relative": []}
    for agent, lap in ((green, green_lap), (red, red_lap)):
        latents = agent.encode(np.array(lap.observations))
        anchor_latents = agent.encode(anchors.frames(agent.setup))
        features["absolute"].append(latents)
        features["relative"].append(relative(latents, anchor_latents))

    figure = plots.new_figure(10, 6.6)
    top, bottom = figure.subfigures(2, height_ratios=(2.6, 1))
    for ax, title in zip(top.subplots(1, 2), features, strict=True):
        matrix = cosines(*features[title])
        image = ax.imshow(matrix, vmin=-1, vmax=1, cmap="RdBu_r")
        ax.set(title=title, ylabel="step, green encoder", xlabel="step, red encoder")
    top.colorbar(image, ax=top.axes, label="cosine similarity")

    apart = np.triu(matrix, 20)  # moments that are far apart on the track
    apart[:15] = 0  # the opening zoom
    for below in bottom.subplots(1, 3):
        row, column = map(int, np.unravel_index(apart.argmax(), apart.shape))
        apart[max(row - 25, 0) : row + 25] = 0
        ax.plot(column, row, "ko", fillstyle="none", markersize=10)
        below.imshow(np.hstack([green_lap.pictures[row], red_lap.pictures[column]]))
        below.set_title(f"steps {row} and {column}: {matrix[row, column]:.2f}")
        below.set_axis_off()
    return figure


def experiment(args: Args) -> None:
    green_folder, red_folder = ROOT / "pretrained/carracing_green", ROOT / "pretrained/carracing_red"
    green, red = load_agent(green_folder), load_agent(red_folder)
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/anchors.npz"
        collect_anchors.main(
            ["--drivers", str(green_folder), "--visuals", "green", "red", "--num-anchors", "3136", "--out", path]
        )
        anchors = envs.Anchors.read(path)
        stitched = stitch(red, green, anchors)
        agents = {"green controller, its own encoder": green, "the same controller, the red encoder": stitched}
        figures = {"paths": paths(agents, args.track), "similarities": similarities(green, red, anchors, args.track)}
    write_outputs({args.out / f"{name}.png": plots.picture(one, dpi=80) for name, one in figures.items()})
    print(f"Wrote paths.png and similarities.png in {args.out}")


def main(argv: list[str] | None = None) -> None:
    words = sys.argv[1:] if argv is None else argv
    stitch_eval.run_command(lambda: experiment(stitch_eval.parse_flags(Args, words, __doc__)))


if __name__ == "__main__":
    main()
