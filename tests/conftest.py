"""Small runs and anchor sets that several test files share."""

import csv
import importlib
import os
import subprocess
import sys
from pathlib import Path

os.environ["OMP_WAIT_POLICY"] = "PASSIVE"  # as the trainers do, but these tests load torch before them
if not os.environ.get("TEST_GPU"):  # some tests compare to the last bit, which a GPU does not repeat
    os.environ["CUDA_VISIBLE_DEVICES"] = ""

import gymnasium as gym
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
BRIEF = ("--episodes", 2, "--max-steps", 12, "--kernel-features", 64, "--local-steps", 3, "--device", "cpu")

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


def check_resuming(script, run, monkeypatch, *flags):
    """Finish a stored run of 1,600 steps, from the very state that it was left in."""
    stored, curve, train = torch.load(f"{run}/checkpoint.pt"), rows(f"{run}/metrics.csv"), script.train

    def checked_train(args, run, agent, optimizers, anchors):
        torch.testing.assert_close(dict(agent.state_dict()), stored["weights"], rtol=0, atol=0)
        for optimizer, state in zip(optimizers, stored["optimizers"], strict=True):
            torch.testing.assert_close(optimizer.state_dict()["state"], state["state"], rtol=0, atol=0)
        train(args, run, agent, optimizers, anchors)

    monkeypatch.setattr(script, "train", checked_train)
    call(script, "--resume", run, *flags)
    assert rows(f"{run}/metrics.csv")[: len(curve)] == curve
    assert [int(row["global_step"]) for row in rows(f"{run}/metrics.csv")] == list(range(16, 1601, 16))


def write_game(*edits):
    """The example as my_game.py, with each old piece of text replaced by the new one that follows it."""
    source = (ROOT / "examples/catch.py").read_text()
    for old, new in zip(edits[::2], edits[1::2], strict=True):
        assert old in source, old
        source = source.replace(old, new)
    Path("my_game.py").write_text(source)
    forget_game()


def forget_game():
    """As in a new process, nothing of the current folder has been imported, and no test's env is registered."""
    for name, module in list(sys.modules.items()):
        if str(getattr(module, "__dict__", {}).get("__file__")).startswith(f"{Path.cwd()}/"):
            del sys.modules[name]
    for name in ("Catch-v0", "CatchContinuous-v0", "Dial-v0"):
        gym.registry.pop(name, None)
    sys.modules.pop("examples.catch", None)
    importlib.invalidate_caches()


@pytest.fixture
def game(in_an_empty_folder, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)  # which would outlive an edit within the same second
    write_game()
    yield
    forget_game()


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
