"""Adapt a trained agent to a new look, with no rewards and no second agent. Its controller never changes.

    python tools/adapt.py pretrained/carracing_green --visual 4b0082 --out runs/indigo
    python tools/adapt.py pretrained/carracing_green --visual far --method distil --out runs/far
    python tools/adapt.py pretrained/pong_plain --visual any --out runs/pong_any

The result is an ordinary agent. It plays beside the original first, and is refused if it wins back too little.
"""

import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import tyro

if __name__ == "__main__":  # a checkout needs no install
    sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
    __package__ = "tools"

import envs
import stitch_eval
from envs import Refusal, files

from .distil import distil, is_any
from .repaint import repaint


@dataclass
class Args:
    agent: tyro.conf.PositionalMetavarFromFieldName[tyro.conf.Positional[str]]
    """a run directory or an agent file"""
    out: str
    """a directory or .pt file for the adapted agent"""
    visual: str | None = None
    """the new look, or `any` for one encoder that serves backgrounds it has never seen"""
    method: Literal["repaint", "distil", "distill"] | None = None
    """`repaint`, the default, maps colours and needs no pairs; `distil` trains an encoder on pairs, for any look"""
    frames: str | None = None
    """repaint: a video or a folder of pictures of the new look; with no --visual, its score is only estimated"""
    pairs: list[str] = field(default_factory=list)
    """distil: two pictures, folders or videos of the same moments, the new look first"""
    save_anchors: str | None = None
    """repaint: an .npz file for the pairs that the map implies, with which two trained agents can be stitched"""
    steps: int | None = None
    """distil: gradient steps; by default 3,000, or 30,000 for `any`"""
    keep: bool = False
    """write the agent even if it plays too badly"""
    background: str | None = None
    """Atari: the colour that a visual replaces, in six hex digits, for a game that has no known one"""
    seed: int = 0
    """seeds the play and the fit"""
    script: list[str] = field(default_factory=list)
    """files or modules that the agent needs; their code is run"""


def adapt(args: Args) -> None:
    default = "distil" if is_any(args.visual) or args.pairs else "repaint"
    distils = (args.method or default) in ("distil", "distill")
    if not distils and (is_any(args.visual) or args.pairs or args.steps is not None):
        raise Refusal("--visual any, --pairs and --steps are for training an encoder: use --method distil")
    if distils and (args.frames or args.save_anchors or not (args.visual or args.pairs)):
        raise Refusal("distil learns from pairs: name a --visual or --pairs, and leave out --frames and --save-anchors")
    out = Path(args.out).expanduser()
    out = out if out.suffix == ".pt" else out / "agent.pt"
    sheet = out.with_name("repainted.png" if out.name == "agent.pt" else f"{out.stem}.repainted.png")
    written = [out, Path(args.save_anchors).expanduser()] if args.save_anchors else [out]
    for path in [*written, out.with_name("checkpoint.pt")]:
        if path.exists():
            raise Refusal(f"{path} is in the way: delete it, or choose another path")

    envs.keep_freed_memory()
    agent = stitch_eval.load_agent(args.agent, args.script, device="cpu").under(background=args.background)
    for path in written:
        with files.lock(path):  # a folder that cannot be written in is refused before the work
            pass
    if distils:
        adapted = distil(agent, args.visual, args.steps, args.seed, args.keep, args.pairs)
    else:
        adapted = repaint(agent, args.visual, args.frames, args.seed, sheet, args.save_anchors, args.keep)
    adapted.save(out)
    print("wrote", ", ".join(map(str, written)))


def main(argv: list[str] | None = None) -> None:
    words = sys.argv[1:] if argv is None else argv
    stitch_eval.run_command(lambda: adapt(stitch_eval.parse_flags(Args, words, __doc__)))


if __name__ == "__main__":
    main()
