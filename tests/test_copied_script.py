"""A researcher copies a trainer elsewhere and changes its network."""

from pathlib import Path

import pytest
import torch
from conftest import ROOT, TINY, call, finish, refusal, rows, start

import collect_anchors
import ppo_carracing
import stitch_eval

RESIDUAL = """
class Residual(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.conv = nn.Conv2d(channels, channels, 3, padding=1)

    def forward(self, x):
        return x + self.conv(x).relu()


def make_encoder("""
TANH = {"self.layers(features.flatten(1))": "self.layers(features.flatten(1).tanh())"}  # invisible in the layers
BRIEF = ("--episodes", 1, "--max-steps", 5, "--kernel-features", 32)


def train_a_copy(edits, *flags):
    source = (ROOT / "ppo_carracing.py").read_text()
    for old, new in edits.items():
        assert old in source
        source = source.replace(old, new)
    Path("mine.py").write_text(source)
    finish(start(Path("mine.py").resolve(), *TINY, *flags, "--run-dir", "mine"))


def test_other_depth_width_and_activation_need_no_script(tiny):
    deeper = "nn.Conv2d(32, 20, 3, bias=False), nn.GroupNorm(2, 20), nn.LeakyReLU(0.3), nn.MaxPool2d(2)"
    train_a_copy({"nn.Conv2d(32, 32, 3)": deeper, "nn.ReLU()": "nn.GELU()", "else 256": "else 100"})
    Path("mine.py").unlink()
    call(collect_anchors, "--drivers", "mine", "--visuals", "green", "red", "--num-anchors", 30, "--steps", 40)
    agents = ("mine", tiny / "red")
    flags = ("--anchors", "anchors/anchors.npz", "--methods", "naive", "svd", "kernel", *BRIEF)
    call(stitch_eval, "--encoders", *agents, "--controllers", *agents, *flags)
    assert len(rows("scores.csv")) == 2 + 2 * 3


@pytest.mark.parametrize(
    "edits",
    [
        {"\ndef make_encoder(": RESIDUAL, "nn.Conv2d(32, 32, 3)": "Residual(32), nn.Conv2d(32, 32, 3)"},
        TANH,
    ],
)
def test_layers_of_its_own_work_once_the_script_is_named(tiny, edits):
    train_a_copy(edits)
    anchors, script = ("--anchors", tiny / "anchors.npz", *BRIEF), ("--script", "mine.py")
    assert "--script mine.py" in refusal(stitch_eval, "--encoders", "mine", "--controllers", tiny / "red", *anchors)
    call(collect_anchors, "--drivers", "mine", *script, "--num-anchors", 10, "--steps", 10)
    for name, (encoder, controller) in {"a": ("mine", tiny / "red"), "b": (tiny / "red", "mine")}.items():
        call(stitch_eval, "--encoders", encoder, "--controllers", controller, *anchors, *script, "--save-agent", name)
    call(stitch_eval, "--encoders", "a", "--controllers", "b", *anchors, *script)
    assert len(rows("scores.csv")) == 3


def test_a_copy_whose_head_cannot_decorrelate_still_drives_a_decorrelated_controller(tiny):
    relative = ("--head", "relative", "--anchors", tiny / "anchors.npz", "--num-anchors", 16)
    train_a_copy(TANH | {"if not self.decorrelate:": "if True:"}, *relative)
    call(ppo_carracing, *TINY, *relative, "--decorrelate", "--seed", 5, "--run-dir", "stock")
    pair = ("--encoders", "mine", "--controllers", "stock")
    call(stitch_eval, *pair, *BRIEF, "--script", "mine.py", "--save-agent", "joined")
    # Loading uses the stock head, and refuses an agent whose saved logits it does not reproduce.
    assert stitch_eval.load_agent("joined", [], torch.device("cpu")).agent.head.decorrelate
