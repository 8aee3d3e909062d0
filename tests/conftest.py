"""Small runs and anchor sets that several test files share."""

import csv
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import collect_anchors
import ppo_carracing
import stitch_eval

ROOT = Path(__file__).parent.parent
PRETRAINED = ROOT / "pretrained"
# Two iterations of a real run.
TINY = [
    *("--num-envs", "2", "--num-steps", "8", "--num-minibatches", "2", "--total-timesteps", "32"),
    *("--eval-episodes", "1", "--frame-skip", "8", "--num-workers", "1", "--device", "cpu"),
]
BRIEF = ("--episodes", 2, "--max-steps", 12, "--kernel-features", 64, "--device", "cpu")

os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", WANDB_SILENT="true")
torch.set_num_threads(1)


def call(script, *argv):
    """Run a script in this process, which spares the seconds that importing torch takes. A flag's last words count."""
    groups = {"": []}
    words = groups[""]
    for word in map(str, argv):
        if word.startswith("--"):
            words = groups[word] = []
        words.append(word)
    script.main([word for words in groups.values() for word in words])


def edited(script, edits, name="mine.py"):
    """A copy of a script in the current folder, with each piece of text replaced, as a module."""
    source = (ROOT / script).read_text()
    for old, new in edits.items():
        assert old in source, old
        source = source.replace(old, new)
    Path(name).write_text(source)
    return stitch_eval.load_script(name)


def refusal(script, *argv):
    """The one line with which a script refuses its arguments."""
    with pytest.raises(SystemExit) as stop:
        call(script, *argv)
    assert isinstance(stop.value.code, str), "a message, which Python prints to stderr with status 1"
    assert "\n" not in stop.value.code
    return stop.value.code


def start(script, *argv, **options):
    """Run a script as a real process, with the project importable as it is after an install."""
    options = {"env": os.environ | {"PYTHONPATH": str(ROOT)}, "text": True} | options
    command = [sys.executable, ROOT / script, *map(str, argv)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, **options)


def finish(process):
    out, err = process.communicate(timeout=300)
    assert process.returncode == 0, err
    return out


def pair(tiny, encoder="green", controller="red"):
    """The flags that stitch two of the `tiny` agents briefly."""
    return "--encoders", tiny / encoder, "--controllers", tiny / controller, "--anchors", tiny / "anchors.npz", *BRIEF


def rows(path):
    with open(path, newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def weights(run_dir):
    return torch.load(Path(run_dir) / "agent.pt", weights_only=True)["weights"]


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))  # --script adds to it
    for name in ("WANDB_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR", "WANDB_CONFIG_DIR"):
        monkeypatch.setenv(name, str(tmp_path))


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A folder with anchors.npz and four barely trained agents: green, red, green_relative and red_relative."""
    folder = tmp_path_factory.mktemp("tiny")
    anchors = folder / "anchors.npz"
    sizes = ("--frame-skip", 8, "--num-anchors", 120, "--steps", 150)
    call(collect_anchors, "--visuals", "green", "red", *sizes, "--out", anchors)
    for seed, visual in enumerate(("green", "red")):
        flags = (*TINY, "--visual", visual, "--seed", seed)
        call(ppo_carracing, *flags, "--run-dir", folder / visual)
        relative = ("--head", "relative", "--anchors", anchors, "--num-anchors", 16)
        call(ppo_carracing, *flags, *relative, "--run-dir", folder / f"{visual}_relative")
    return folder
