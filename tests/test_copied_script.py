"""A researcher copies a trainer elsewhere and changes it."""

import json
from pathlib import Path

import pytest
import torch
from conftest import PRETRAINED, TINY, call, edited, finish, refusal, rows, start, weights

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
LAST = "orthogonal(nn.Conv2d(32, 32, 3))"
WITH_RESIDUAL = {"\ndef make_encoder(": RESIDUAL, LAST: f"Residual(32), {LAST}"}
TANH = {"self.layers(features.flatten(1))": "self.layers(features.flatten(1).tanh())"}  # invisible in the layers
ATTENTION = "nn.TransformerEncoderLayer(9, 3, 16, batch_first=True, activation={})"
BRIEF = ("--episodes", 1, "--max-steps", 5, "--kernel-features", 32)


def train_a_copy(edits, *flags):
    call(edited("ppo_carracing.py", edits), *TINY, *flags, "--run-dir", "mine")


def stitch_both_ways(tiny, *flags):
    agents = ("mine", tiny / "red")
    flags = ("--anchors", tiny / "anchors.npz", "--baselines", *BRIEF, *flags)
    call(stitch_eval, "--encoders", *agents, "--controllers", *agents, *flags)
    assert len(rows("scores.csv")) == 2 + 2 * 3


@pytest.mark.slow
def test_other_depth_width_and_activation_need_no_script(tiny):
    deeper = "nn.Conv2d(32, 20, 3, bias=False), nn.GroupNorm(2, 20), nn.LeakyReLU(0.3), nn.MaxPool2d(2)"
    edited("ppo_carracing.py", {LAST: deeper, "nn.ReLU()": "nn.GELU()", "else 256": "else 100"})
    finish(start(Path("mine.py").resolve(), *TINY, "--num-workers", 2, "--run-dir", "mine"))
    Path("mine.py").unlink()
    call(collect_anchors, "--drivers", "mine", "--num-anchors", 30, "--steps", 40)
    stitch_both_ways(tiny)


@pytest.mark.slow
@pytest.mark.parametrize(
    "layers", [ATTENTION.format("'gelu'"), f"nn.TransformerEncoder({ATTENTION.format('nn.SiLU()')}, 2, None, False)"]
)
def test_torchs_transformers_need_no_script(tiny, layers):
    train_a_copy({LAST: f"{LAST}, nn.Flatten(2), {layers}"})
    stitch_both_ways(tiny)


@pytest.mark.slow
def test_an_auxiliary_head_learns_and_is_left_out_of_a_stitch(tiny):
    edits = {
        "    return agent.eval()": "    agent.projector = orthogonal(nn.Linear(width, 4))\n    return agent.eval()",
        "    figures = {\n": "    loss = loss + agent.projector(agent.encoder(mb.obs)).mean()\n    figures = {\n",
    }
    train_a_copy(edits)
    assert weights("mine")["projector.bias"].any()
    stitch_both_ways(tiny)


@pytest.mark.slow
@pytest.mark.parametrize("layer", ["nn.Dropout(0.5)", "nn.BatchNorm2d(32)"])
def test_dropout_and_batch_norm_act_in_learning_but_give_ppo_nothing_to_clip(tiny, layer, monkeypatch):
    # A decisive actor, or no noise could move a ratio that far.
    script = edited("ppo_carracing.py", {LAST: f"{LAST}, {layer}", "gain=0.01": "gain=3.0"})
    call(script, *TINY, "--learning-rate", 0, "--run-dir", "still")
    assert [float(row["losses/clipfrac"]) for row in rows("still/metrics.csv")] == [0, 0]

    with monkeypatch.context() as patch:  # compiled code draws other masks than eager code does
        patch.setattr(torch, "compile", lambda function, **_: function if function is script.act else None)
        call(script, *TINY, "--learning-rate", 0, "--compile", "--run-dir", "compiled")
    assert [float(row["losses/clipfrac"]) for row in rows("compiled/metrics.csv")] == [0, 0]

    call(script, *TINY, "--run-dir", "mine")
    never_on = edited(Path("mine.py").resolve(), {"agent.train()": "agent.eval()"}, "off.py")
    call(never_on, *TINY, "--run-dir", "off")
    assert not torch.equal(*(weights(run)["encoder.layers.0.weight"] for run in ("mine", "off")))
    stitch_both_ways(tiny)


@pytest.mark.slow
@pytest.mark.parametrize("norm", ["spectral_norm", "weight_norm", "parametrizations.spectral_norm"])
@pytest.mark.filterwarnings("ignore:.*weight_norm.* is deprecated")
def test_normalised_weights_train_evaluate_and_stitch(tiny, norm):
    train_a_copy({LAST: f"nn.utils.{norm}({LAST}), nn.Dropout(0.1)"}, "--eval-every", 16)
    stitch_both_ways(tiny, "--script", "mine.py")


@pytest.mark.parametrize("frozen", [True, False])
def test_pretrained_layers_start_from_their_own_weights(frozen):
    loading = f"""
    saved = torch.load({str(PRETRAINED / "carracing_green/agent.pt")!r})["weights"]
    layers[0].load_state_dict({{name: saved["encoder.layers.0." + name] for name in ("weight", "bias")}})
    layers[:2].requires_grad_({not frozen})
    return Encoder(layers, per_frame=False"""
    edits = {"\n    return Encoder(layers, per_frame=False": loading}
    train_a_copy(edits, "--learning-rate", 1e-3 if frozen else 0)
    for name in ("encoder.layers.0.weight", "encoder.layers.0.bias"):
        assert torch.equal(weights("mine")[name], weights(PRETRAINED / "carracing_green")[name])
    if not frozen:
        fresh = weights("mine")["encoder.layers.2.weight"].flatten(1)
        assert torch.allclose(fresh @ fresh.T, 2 * torch.eye(32), atol=1e-4), "the rest start orthogonal"


@pytest.mark.slow
def test_a_copy_adds_flags_to_its_args():
    flags = '\n    activation: Literal["ReLU", "GELU"] = "ReLU"\n    widths: tuple[int, ...] = ()\n    # The agent\n'
    edits = {"\n    # The agent\n": flags, LAST: f"{LAST}, getattr(nn, args.activation)()"}
    train_a_copy(edits, "--activation", "GELU", "--widths", 1, 2)
    assert json.loads(Path("mine/config.json").read_text())["widths"] == [1, 2]
    assert isinstance(stitch_eval.load_agent("mine").network.encoder.layers[5], torch.nn.GELU)
    assert "differs in activation, widths" in refusal(stitch_eval.load_script("mine.py"), *TINY, "--run-dir", "mine")
    call(stitch_eval.load_script("mine.py"), "--resume", "mine")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("edits", "why"), [(WITH_RESIDUAL, "Residual is not one of"), (TANH, "does not act as it did")]
)
def test_layers_of_its_own_work_once_the_script_is_named(tiny, edits, why):
    train_a_copy(edits)
    anchors, script = ("--anchors", tiny / "anchors.npz", *BRIEF), ("--script", "mine.py")
    message = refusal(stitch_eval, "--encoders", "mine", "--controllers", tiny / "red", *anchors)
    assert why in message
    assert "--script mine.py" in message
    call(collect_anchors, "--drivers", "mine", *script, "--num-anchors", 10, "--steps", 10)
    for name, (encoder, controller) in {"a": ("mine", tiny / "red"), "b": (tiny / "red", "mine")}.items():
        call(stitch_eval, "--encoders", encoder, "--controllers", controller, *anchors, *script, "--save-agent", name)
    call(stitch_eval, "--encoders", "a", "--controllers", "b", *anchors, *script)
    assert len(rows("scores.csv")) == 3


def test_an_agent_outlives_an_edit_to_its_layers_through_the_copy_in_its_folder():
    train_a_copy(WITH_RESIDUAL)
    edited(Path("mine.py").resolve(), {"x + self.conv(x).relu()": "x + self.conv(x).missing()"})
    [kept] = Path("mine").glob("*.py")
    message = refusal(stitch_eval, "--encoders", "mine", "--script", "mine.py")
    assert "no attribute 'missing'" in message
    assert str(kept) in message
    call(stitch_eval, "--encoders", "mine", "--script", kept, *BRIEF)


@pytest.mark.slow
def test_a_copy_whose_head_cannot_decorrelate_still_drives_a_decorrelated_controller(tiny):
    relative = ("--head", "relative", "--anchors", tiny / "anchors.npz", "--num-anchors", 16)
    train_a_copy(TANH | {"if not self.decorrelate:": "if True:"}, *relative)
    call(ppo_carracing, *TINY, *relative, "--decorrelate", "--seed", 5, "--run-dir", "stock")
    pair = ("--encoders", "mine", "--controllers", "stock")
    call(stitch_eval, *pair, *BRIEF, "--script", "mine.py", "--save-agent", "joined")
    # Loading uses the stock head, and refuses an agent whose saved logits it does not reproduce.
    assert stitch_eval.load_agent("joined").network.head.decorrelate


@pytest.mark.slow
def test_a_copy_of_ppo_gym_with_layers_of_its_own_is_stitched_and_saved(game):
    script = edited("ppo_gym.py", WITH_RESIDUAL)
    call(script, *TINY, "--env-id", "my_game:Catch-v0", "--run-dir", "mine")
    flags = ("--controllers", "mine", "--script", "mine.py", *BRIEF)
    call(stitch_eval, *flags, "--encoders", "untrained:inverted", "--num-anchors", 40, "--save-agent", "joined")
    call(stitch_eval, *flags, "--controllers", "joined")
    first, second = rows("scores.csv")
    assert first["ending"] == second["ending"]
