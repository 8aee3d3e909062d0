"""The paper's Figures 1 and 2, from the pretrained green and red agents.

python experiments/figures.py
"""

import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import tyro
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from torch.nn.functional import normalize

sys.path.insert(0, str(ROOT := Path(__file__).resolve().parent.parent))

from envs.carracing import look
from stitch_eval import Anchors, RelativeHead, Trained, encode, load_agent


@dataclass
class Args:
    track: int = 1
    """the seed of the track"""
    out: Path = Path("docs/img")
    """the folder for paths.png and similarities.png"""


def lap(trained: Trained, seed: int, actions: list[int] | None = None) -> dict[str, Any]:
    """Drive, or replay the actions."""
    env: Any = trained.setup.make()
    observation, done, steps = env.reset(seed=seed)[0], False, list[Any]()
    while not done:
        action = actions[len(steps)] if actions else int(trained.agent.policy(observation[None]).argmax())
        observation, reward, terminated, truncated, _ = env.step(action)
        steps.append((action, reward, tuple(env.race.hull.position), observation, env.render()))
        done = terminated or truncated
    names = ("actions", "rewards", "path", "observations", "pictures")
    return dict(zip(names, map(list, zip(*steps, strict=True)), strict=True)) | {"road": env.race.polygons}


def paths(agents: dict[str, Trained], seed: int) -> Figure:
    figure = Figure(figsize=(9, 4.6), layout="constrained")
    for ax, (title, trained) in zip(figure.subplots(1, 2), agents.items(), strict=True):
        driven = lap(trained, seed)
        ax.add_collection(PolyCollection([corners for corners, _ in driven["road"]], color="0.4"))
        ax.plot(*np.transpose(driven["path"]), color="white", linewidth=1.2)
        ax.set(title=f"{title}: {sum(driven['rewards']):.0f}", xticks=[], yticks=[], aspect="equal")
        ax.set_facecolor(np.divide(look(trained.setup.visual)[0], 255))
    return figure


def similarities(green: Trained, red: Trained, anchors: Anchors, seed: int) -> Figure:
    laps = [first := lap(green, seed), lap(red, seed, first["actions"])]
    absolute, relative = [], []
    for trained, driven in zip((green, red), laps, strict=True):
        absolute.append(encode(trained, np.array(driven["observations"]))[:, -1])
        relative.append(RelativeHead(1, 1)(absolute[-1], anchors.latents(trained)[0]))
    figure = Figure(figsize=(10, 6.6), layout="constrained")
    top, bottom = map(figure.add_subfigure, figure.add_gridspec(2, height_ratios=(2.6, 1)))  # type: ignore[call-overload]
    for ax, title, (x, y) in zip(top.subplots(1, 2), ("absolute", "relative"), (absolute, relative), strict=True):
        matrix = (normalize(x) @ normalize(y).T).numpy()
        image = ax.imshow(matrix, vmin=-1, vmax=1, cmap="RdBu_r")
        ax.set(title=title, ylabel="step, green encoder", xlabel="step, red encoder")
    top.colorbar(image, ax=top.axes, label="cosine similarity")

    apart = np.triu(matrix, 20)
    apart[:15] = 0  # the opening zoom
    for below in bottom.subplots(1, 3):
        row, column = map(int, np.unravel_index(apart.argmax(), apart.shape))
        apart[max(row - 25, 0) : row + 25] = 0
        ax.plot(column, row, "ko", fillstyle="none", markersize=10)
        below.imshow(np.hstack([laps[0]["pictures"][row], laps[1]["pictures"][column]]))
        below.set(title=f"steps {row} and {column}: {matrix[row, column]:.2f}", xticks=[], yticks=[])
    return figure


@torch.no_grad()
def main() -> None:
    args = tyro.cli(Args, description=__doc__)
    green, red = (ROOT / "pretrained" / f"carracing_{visual}" for visual in ("green", "red"))
    args.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        collect = ("--drivers", green, "--visuals", "green", "red", "--num-anchors", "3136", "--out", "anchors.npz")
        stitch = ("--encoders", red, "--controllers", green, "--anchors", "anchors.npz", "--episodes", "0")
        subprocess.run([sys.executable, ROOT / "collect_anchors.py", *collect], cwd=folder, check=True)
        subprocess.run([sys.executable, ROOT / "stitch_eval.py", *stitch, "--save-agent", "."], cwd=folder, check=True)
        whole, other, stitched = (load_agent(str(path), [], torch.device("cpu")) for path in (green, red, folder))
        agents = {"green controller, its own encoder": whole, "the same controller, the red encoder": stitched}
        paths(agents, args.track).savefig(args.out / "paths.png", dpi=80, bbox_inches="tight")
        figure = similarities(whole, other, Anchors(Path(folder, "anchors.npz")), args.track)
        figure.savefig(args.out / "similarities.png", dpi=80)


if __name__ == "__main__":
    main()
