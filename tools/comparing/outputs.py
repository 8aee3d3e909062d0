"""Tables and figures are written only over those that this project wrote."""

from pathlib import Path

from envs import Refusal, files

from .tables import COLUMNS

MARK = "Written by zero-shot-stitching"  # in each output, so that no other file is ever replaced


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
