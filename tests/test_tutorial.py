"""The first section of docs/extending.md, as it is written, but with short runs."""

import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
from conftest import ROOT, TINY, call, rows

import stitch_eval
from tools import compare

SHORT = {
    "ppo_carracing.py": (*TINY, "--frame-skip", 4),
    "stitch_eval.py": ("--episodes", 1, "--max-steps", 5, "--num-anchors", 20),
}


def apply(diff, path):
    lines = diff.splitlines(keepends=True)
    old = "".join(line[1:] for line in lines if line[0] != "+")
    assert path.read_text().count(old) == 1
    path.write_text(path.read_text().replace(old, "".join(line[1:] for line in lines)))


def commands(block):
    """Run a block in a real shell, but only note what it asks of `python`."""
    shell = 'python() { printf "%q " "$@"; echo; }\n' + block
    asked = subprocess.run(["bash", "-ec", shell], capture_output=True, text=True, check=True).stdout
    return map(shlex.split, asked.splitlines())


@pytest.mark.slow
def test_an_idea_reaches_a_figure(monkeypatch):
    shutil.copy(ROOT / "ppo_carracing.py", ".")
    monkeypatch.setattr("envs.anchors.driving.default_steps", lambda count, setup: 2 * count)
    for kind, block in re.findall(r"```(sh|diff)\n(.*?)```", (ROOT / "docs/extending.md").read_text(), re.DOTALL):
        if kind == "diff":
            apply(block, Path("noisy.py"))
            continue
        for line in re.split(r"\n(?=python)", block):  # a pattern must see what the line before has made
            for name, *flags in commands(line):
                if name == "tools/compare.py":
                    call(compare, *flags)
                elif name == "stitch_eval.py":
                    call(stitch_eval, *flags, *SHORT[name])
                else:
                    call(stitch_eval.load_script(name), *flags, *SHORT["ppo_carracing.py"])

    baseline, idea = (
        " ".join(row.values())
        for row in sorted(rows("figures/learning/table.csv"), key=lambda row: "noisy" in str(row))
    )
    assert "ppo_carracing" in baseline
    assert "noisy" in idea
    names = [row["arm"] for row in rows("figures/stitching/table.csv")]
    assert len(names) >= 2 * 4
    assert names[:2] == [f"controller_script={script}, method=end_to_end" for script in ("ppo_carracing", "noisy")]
    for name in ("learning/curves.pdf", "stitching/bars.pdf"):
        assert Path("figures", name).read_bytes().startswith(b"%PDF")
    assert "noisy" in Path("figures/stitching/table.tex").read_text()
