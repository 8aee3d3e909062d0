"""Adapt a trained agent to a new look, with no rewards and no second agent. Its controller never changes.

    python tools/adapt.py pretrained/carracing_green --visual 4b0082 --out runs/indigo
    python tools/adapt.py pretrained/carracing_green --frames knocked.mp4 --out runs/knocked
    python tools/adapt.py pretrained/carracing_green --visual far --method distil --out runs/far
    python tools/adapt.py pretrained/pong_sticky_plain --visual any --out runs/pong_any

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
from envs.setups import flag
from stitch_eval import Player

from .adapting.new_looks import NewLook
from .adapting.students import check_steps
from .distil import distil, is_any
from .imitate import imitate, imitated
from .repaint import repaint, repainted

# The flags that only some methods take.
FLAGS = {
    "repaint": ("frames", "save_anchors"),
    "imitate": ("frames", "steps", "mirrored"),
    "distil": ("pairs", "steps"),
}


@dataclass
class Args:
    agent: tyro.conf.PositionalMetavarFromFieldName[tyro.conf.Positional[str]]
    """a run directory or an agent file"""
    out: str
    """a directory or .pt file for the adapted agent"""
    visual: str | None = None
    """the new look, or `any` for one encoder that serves backgrounds it has never seen"""
    method: Literal["auto", "repaint", "imitate", "distil", "distill"] = "auto"
    """`repaint` undoes colours, `imitate` also a moved camera, a still picture or compression, and `distil` any look,
    from pairs. `auto` repaints where that is enough, and else imitates"""
    frames: str | None = None
    """a video or a folder of pictures of the new look, of any moments; with no --visual, its score is estimated"""
    mirrored: bool = False
    """imitate: the new look is a mirror image, in a game that looks the same both ways"""
    pairs: list[str] = field(default_factory=list)
    """distil: two pictures, folders or videos of the same moments, the new look first"""
    save_anchors: str | None = None
    """repaint: an .npz file for the pairs that the map implies, with which two trained agents can be stitched"""
    steps: int | None = None
    """gradient steps; by default 1,500 for imitate, or 4,500 on a still background; 3,000 for distil, or 30,000 for an
    `any` that has no key"""
    keep: bool = False
    """write the agent even if it plays too badly"""
    background: str | None = None
    """Atari: the colour that a visual replaces, in six hex digits, for a game that has no known one"""
    seed: int = 0
    """seeds the play and the fit"""
    script: list[str] = field(default_factory=list)
    """files or modules that the agent needs; their code is run"""


def method_of(args: Args) -> str:
    """`auto` stays so unless a flag calls for one method."""
    given = {name for names in FLAGS.values() for name in names if getattr(args, name) != getattr(Args("", ""), name)}
    able = [method for method, names in FLAGS.items() if given <= set(names)]
    if is_any(args.visual):
        able = [method for method in able if method == "distil"]
    method = args.method.replace("distill", "distil")
    if method in able or (method == "auto" and len(able) > 1):
        return method
    if method == "auto" and able:
        return able[0]
    flags = " and ".join(["--visual any"] * is_any(args.visual) + [flag(name) for name in sorted(given)])
    if not able:
        raise Refusal(f"no method takes {flags} together: leave one out")
    fixes = [f"--method {one}" for one in able]
    if method == "distil" and "frames" in given:
        fixes.append("--pairs NEW OLD in place of --frames")
    raise Refusal(f"{method} does not take {flags}: use {' or '.join(fixes)}")


def auto(agent: Player, args: Args, sheets: dict[str, Path]) -> Player:
    """A recording is repainted only if nothing but its colours is new, since the least flaw garbles the map."""
    check_steps(args.steps)
    look = NewLook(agent, args.visual, args.frames, args.seed)
    fits = {}
    with look.opened(sheets["imitate"], args.keep):
        if not args.frames or look.imitation.is_of_colours:
            fits["repaint"], _ = repainted(look)
        if not fits or not look.judge.trial(fits["repaint"].agent).is_whole:
            fits["imitate"] = imitated(look, args.steps)
        best = look.best(list(fits.values()))
        [method] = [method for method, fit in fits.items() if fit is best]
        print(f"Using {method}.")
        return look.deliver(best._replace(step=look.step), sheets[method], args.keep)


def adapt(args: Args) -> None:
    method = method_of(args)
    out = Path(args.out).expanduser()
    out = out if out.suffix == ".pt" else out / "agent.pt"
    prefix = "" if out.name == "agent.pt" else f"{out.stem}."
    sheets = {"repaint": out.with_name(f"{prefix}repainted.png"), "imitate": out.with_name(f"{prefix}imitated.png")}
    written = [out, Path(args.save_anchors).expanduser()] if args.save_anchors else [out]
    for path in [*written, out.with_name("checkpoint.pt")]:
        if path.exists():
            raise Refusal(f"{path} is in the way: delete it, or choose another path")
    if args.frames and Path(args.frames).expanduser().resolve() == out.parent.resolve():
        raise Refusal(f"a sheet written in {out.parent} would pass for one of its frames: choose another --out")

    envs.keep_freed_memory()
    agent = stitch_eval.load_agent(args.agent, args.script, device="cpu").under(background=args.background)
    for path in written:
        with files.lock(path):  # a folder that cannot be written in is refused before the work
            pass
    if method == "distil":
        adapted = distil(agent, args.visual, args.steps, args.seed, args.keep, args.pairs)
    elif method == "repaint":
        adapted = repaint(agent, args.visual, args.frames, args.seed, sheets[method], args.save_anchors, args.keep)
    elif method == "imitate":
        sheet = sheets[method]
        adapted = imitate(agent, args.visual, args.frames, args.seed, sheet, args.steps, args.keep, args.mirrored)
    else:
        adapted = auto(agent, args, sheets)
    adapted.save(out)
    print("wrote", ", ".join(map(str, written)))


def main(argv: list[str] | None = None) -> None:
    words = sys.argv[1:] if argv is None else argv
    stitch_eval.run_command(lambda: adapt(stitch_eval.parse_flags(Args, words, __doc__)))


if __name__ == "__main__":
    main()
