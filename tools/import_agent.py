"""Turn another program's model into an ordinary agent.

    python tools/import_agent.py model.zip --env-id Pong --out runs/sb3
    python tools/import_agent.py dqn_atari.cleanrl_model --env-id Breakout --out runs/cleanrl
    python tools/import_agent.py microsoft/resnet-18 --env-id CarRacing --visual red --out runs/resnet

The first two play, and serve as encoder, controller or driver. A vision model is only an encoder.
"""

import re
import sys
from dataclasses import dataclass
from pathlib import Path

import tyro

if __name__ == "__main__":  # a checkout needs no install
    sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
    __package__ = "tools"

import envs
from envs import Refusal
from stitch_eval import Player, parse_flags, run_command

from .importing.nature_cnn import import_atari
from .importing.networks import import_network
from .importing.vision_models import import_vision_model

__all__ = ["import_network", "main"]


@dataclass
class Args:
    model: tyro.conf.PositionalMetavarFromFieldName[tyro.conf.Positional[str]]
    """a Stable-Baselines3 .zip, a CleanRL state dict, or a Hugging Face vision model's name or folder"""
    env_id: str
    """the game that it plays, under the id that it was trained on, or that it is to see"""
    out: str
    """a folder for the agent"""
    visual: str | None = None
    """the look that it was trained under, or is to see; by default the game's own"""
    frame_skip: int | None = None
    """frames for each action, which both halves of a stitch must share; by default as the game's trainer has it"""
    stage: int | None = None
    """a vision model is cut after this many of its stages or blocks; by default 1"""
    size: int | None = None
    """a vision model's frames are this many pixels wide; by default 84, or the next size that its patches divide"""
    frame_stack: int | None = None
    """how many frames it sees; by default as an agent's file has it, or for a vision model the game's trainer"""


def import_model(args: Args) -> Player:
    envs.import_named(args.env_id)
    game = envs.Setup.from_preset(args.env_id).under(args.visual, frame_skip=args.frame_skip)
    path = Path(args.model).expanduser()
    if not path.exists() and Path(f"{path}.zip").is_file():  # Stable-Baselines3 adds the ending itself
        path = Path(f"{path}.zip")
    if path.is_file():
        if (args.stage, args.size) != (None, None):
            raise Refusal(f"--stage and --size are for vision models, and {path} sets its own: drop them")
        return import_atari(path, game, args.env_id, args.frame_stack)
    if (path / "agent.pt").exists():
        raise Refusal(f"{path} is one of this project's own agents, so it needs no import")
    if path.is_dir() and not (path / "config.json").exists():
        raise Refusal(f"{path} is a folder with no vision model's config.json: name the model's file")
    is_hub_name = re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?/?", args.model)
    if not path.is_dir() and (not is_hub_name or path.suffix in (".zip", ".pt", ".pth", ".tar", ".cleanrl_model")):
        raise Refusal(f"there is no model at {path}: check the path")
    setup = game.under(size=args.size, frame_stack=args.frame_stack)
    setup.make().close()  # a visual that cannot be drawn is refused before a download
    return import_vision_model(str(path), setup, 1 if args.stage is None else args.stage, args.size)


def describe_view(setup: envs.Setup) -> str:
    """No model's file states all of this, so the user is shown what was assumed."""
    colours = {False: "in colour", True: "in grey", "last": "turned grey after shrinking"}[setup.grey]
    frames = "1 frame" if setup.frame_stack == 1 else f"{setup.frame_stack} frames"
    rules = [name for name in ("frame_skip", "crop", "max_pool", "sticky_actions") if name in setup.suite.settings]
    settings = ", ".join(f"{name.replace('_', ' ')} {getattr(setup, name)}" for name in rules)
    return f"It sees {setup.env_id} ({setup.label}) as {frames} of {setup.size} px {colours}, with {settings}."


def experiment(args: Args) -> None:
    agent = import_model(args)
    print("Wrote", agent.save(args.out))
    print(describe_view(agent.setup))


def main(argv: list[str] | None = None) -> None:
    run_command(lambda: experiment(parse_flags(Args, sys.argv[1:] if argv is None else argv, __doc__)))


if __name__ == "__main__":
    main()
