"""How visuals, tasks and commands are spelled, and the error for input that cannot work."""

import re
import sys
from pathlib import Path

Colour = tuple[int, int, int]


class Refusal(ValueError):
    """Input that cannot work. The message is one line that names the cause and the fix."""


def plain_name(name: str) -> str:
    """The one spelling of a name: `No-Idle` is `no_idle`, and `#FF8800` is `ff8800`."""
    return re.sub(r"[-_ ]+", "_", name.strip().lower().removeprefix("#"))


def hex_colour(name: str) -> Colour | None:
    """The colour that six hex digits stand for, or None for any other name."""
    if not re.fullmatch(r"[0-9a-f]{6}", name):
        return None
    red, green, blue = bytes.fromhex(name)
    return red, green, blue


def command(script: str) -> str:
    """How a hint names one of the project's scripts: as the user can run it from the current folder."""
    name = Path(script).stem.replace("_", "-")
    if script.startswith("tools/"):
        name = f"stitch-{name.removesuffix('-agent')}"
    is_installed = Path(sys.executable).with_name(name).exists()
    return name if is_installed and not Path(script).exists() else f"python {script}"
