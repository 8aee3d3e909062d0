"""Play the stitches that docs/other_agents.md reports, and add their scores to results/imports.csv.

    python experiments/imports.py --a3c model.40.tar

Run it again to continue it.
"""

import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

import envs
import ppo_atari
import ppo_carracing
import stitch_eval
from stitch_eval import Player, parse_flags, run_command
from tools import import_agent

Case = Literal["wide", "paper", "resnet", "dinov2", "a3c"]
VISION_MODELS = {"resnet": "microsoft/resnet-18", "dinov2": "facebook/dinov2-small"}


@dataclass
class Args:
    cases: list[Case] = field(default_factory=lambda: ["wide", "paper", "resnet", "dinov2", "a3c"])
    """which encoders to make and stitch"""
    a3c: str = "model.40.tar"
    """pong-v4/model.40.tar, from https://github.com/greydanus/baby-a3c"""
    first_episode_seed: int = 1
    """from 100,000 for tuning"""
    episodes: int = 10
    runs: str = "runs/imports"
    """a folder for the encoders"""
    out: str = "results/imports.csv"


class A3CEncoder(nn.Module):
    """The part of that agent before its recurrent layer. It sees the mean of a frame's three colours."""

    def __init__(self, weights: dict[str, Tensor]) -> None:
        super().__init__()
        self.convolutions = nn.ModuleList()
        for number, inputs in enumerate((1, 32, 32, 32), start=1):
            layer = nn.Conv2d(inputs, 32, 3, stride=2, padding=1)
            layer.load_state_dict({name: weights[f"conv{number}.{name}"] for name in ("weight", "bias")})
            self.convolutions.append(layer)

    def forward(self, pixels: Tensor) -> Tensor:
        features = pixels.mean(1, keepdim=True)
        for layer in self.convolutions:
            features = F.elu(layer(features))
        return features


def import_a3c(path: str) -> Player:
    encoder = A3CEncoder(torch.load(Path(path).expanduser(), weights_only=True))
    # It was trained on rows 35 to 195, and this crop starts one row higher.
    setup = envs.Setup("Pong", "plain", size=80, frame_skip=4, frame_stack=2, crop=True)
    return import_agent.import_network(encoder, setup)


def make_encoder(case: Case, folder: str, args: Args) -> None:
    training = ["--run-dir", folder, "--num-workers", "1", "--device", "cpu"]
    if case == "wide":
        ppo_carracing.main(["--visual", "red", "--size", "64", "--frame-stack", "2", *training])
    elif case == "paper":  # only its shape is on trial: learning to play would take it millions of steps
        briefly = ["--total-timesteps", "4096", "--eval-episodes", "1"]
        ppo_atari.main(["--preset", "paper", "--visual", "green", *briefly, *training])
    elif case == "a3c":
        import_a3c(args.a3c).save(folder)
    else:
        import_agent.main([VISION_MODELS[case], "--env-id", "CarRacing", "--visual", "red", "--out", folder])


def experiment(args: Args) -> None:
    if "a3c" in args.cases and not Path(args.a3c).expanduser().is_file():
        raise envs.Refusal(f"there is no file at {args.a3c}: see --help, or leave a3c out of --cases")
    for case in args.cases:
        folder = str(Path(args.runs, case))
        if not Path(folder, "agent.pt").exists():
            make_encoder(case, folder, args)
        controller = ROOT / "pretrained" / ("pong_plain" if case in ("paper", "a3c") else "carracing_green")
        flags = ["--encoders", folder, "--controllers", str(controller), "--baselines", "--out", args.out]
        flags += ["--episodes", str(args.episodes), "--first-episode-seed", str(args.first_episode_seed)]
        if case == "paper":  # from its 12,544 values, the random features of the other maps would take 700 MB
            flags += ["--methods", "ridge"]
        if case in VISION_MODELS:
            flags += ["--num-anchors", "1000", "4000"]
        stitch_eval.main([*flags, "--device", "cpu"])


def main(argv: list[str] | None = None) -> None:
    run_command(lambda: experiment(parse_flags(Args, sys.argv[1:] if argv is None else argv, __doc__)))


if __name__ == "__main__":
    main()
