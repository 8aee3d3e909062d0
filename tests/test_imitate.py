"""Imitating a new look, which these tests draw with OpenCV, and choosing between the methods."""

import re
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from conftest import TINY, call, edited, refusal
from test_adapt import BLOCK, CAR, agent, agreement, catcher, less_play, load, same_weights, save_pictures  # noqa: F401
from test_export import assert_same_outputs, exported

import envs
import ppo_carracing
import stitch_eval
from envs import Refusal, lenses
from stitch_eval import load_agent
from tools import adapt, imitate
from tools.adapting import cameras, imitations, new_looks, painters, trials, watching
from tools.adapting.cameras import Camera
from tools.adapting.looks import Flaws
from tools.adapting.warps import unwarped

UPRIGHT = Camera(torch.zeros(4), 1, 1)
KNOCKED = Camera(torch.tensor([np.log(0.8), np.radians(10), 0.1, -0.06], dtype=torch.float32), -1, 1)


@pytest.fixture(autouse=True)
def less_fitting(monkeypatch):
    monkeypatch.setattr(watching, "RANDOM_FRAMES", 300)
    monkeypatch.setattr(cameras, "STAGES", ((12, 40, 3), (24, 40, 1), (48, 30, 1)))
    monkeypatch.setattr(imitations, "EXAMPLES", 60)
    monkeypatch.setattr(imitations, "PACES", (0.5,))
    monkeypatch.setattr(painters, "STEPS", 40)
    monkeypatch.setattr(imitate, "PAIRS", 300)


def knocked(picture):
    """As KNOCKED has it."""
    side = len(picture)
    matrix = cv2.getRotationMatrix2D(((side - 1) / 2, (side - 1) / 2), -10, 0.8)
    matrix[:, 2] += 0.05 * side, -0.03 * side
    return cv2.warpAffine(cv2.flip(picture, 1), matrix, (side, side))


def blobs(side):
    coarse = np.random.default_rng(0).integers(256, size=(6, 6, 3), dtype=np.uint8)
    return cv2.resize(coarse, (side, side), interpolation=cv2.INTER_CUBIC)


def known(camera, is_symmetric=False):
    """An imitation that needs no fit: a camera, and no other change."""
    painter = painters.Painter(torch.eye(3), camera, has_backdrop=False)
    examples = {"new": blobs(painters.SIDE)[None], "imitated": blobs(painters.SIDE)[None]}
    return imitations.Imitation(painter.look(), camera, is_symmetric, [], [], 0.0, examples)


@pytest.fixture
def finds(monkeypatch):
    monkeypatch.setattr(watching, "RANDOM_FRAMES", 12)
    monkeypatch.setattr(imitate, "PAIRS", 40)
    return lambda imitation: monkeypatch.setattr(new_looks, "fit_imitation", lambda *_: imitation)


# ---- The camera ----


def test_a_camera_says_what_it_does():
    words = ["mirrored", "tilted by 10 degrees clockwise", "zoomed to 80%", "shifted right by 5%", "shifted up by 3%"]
    assert KNOCKED.words == words
    assert UPRIGHT.words == []


def test_a_look_draws_what_opencv_does():
    drawn = known(KNOCKED).look.draw(blobs(192), Flaws(), np.random.default_rng(0))
    assert np.abs(drawn.astype(int) - knocked(blobs(192))).mean() < 2


def test_the_stored_layers_undo_what_opencv_does():
    own = load(CAR).setup
    view = own.under(size=96)
    undone = unwarped(view.as_frame(knocked(blobs(192)))[None], KNOCKED.to_new, view, own)
    assert np.abs(undone[0].astype(int) - own.as_frame(blobs(192))).mean() < 4


# ---- The fit ----


@pytest.mark.parametrize("has_badge", [False, True])
def test_one_small_mark_tells_a_game_from_its_mirror_image(has_badge):
    frames = np.zeros((400, 96, 96, 3), np.uint8)
    for frame, left in zip(frames, 4 * np.random.default_rng(0).integers(23, size=400), strict=True):
        frame[40:48, left : left + 8] = 255
    frames[:, :4, :4] = 255 * has_badge
    assert imitations.is_own_mirror_image(frames) != has_badge


@pytest.mark.slow
def test_jpegs_of_a_knocked_camera_in_uneven_light_give_an_agent_and_an_estimate(monkeypatch, capsys):
    monkeypatch.setattr(watching, "RANDOM_FRAMES", 900)
    monkeypatch.setattr(painters, "STEPS", 120)

    def filmed(picture):
        light = np.linspace(0.5, 0.9, len(picture))[:, None]
        return (light * knocked(picture)).astype(np.uint8)

    original = load(CAR)
    save_pictures(map(filmed, watching.random_frames(new_looks.whole_view(original.setup), 7)), "jpg")
    call(adapt, CAR, "--frames", "shots", "--steps", 150, "--out", "new")
    out = capsys.readouterr().out
    [found] = re.findall("The new look: (.*)", out)
    assert all(words in found for words in ("mirrored", "degrees clockwise", "darker", "uneven light"))
    assert [float(number) for number in re.findall(r"\d+", found)[:2]] == pytest.approx([10, 80], abs=2)
    assert out.count("(an estimate)") == 2
    assert Path("new/imitated.png").exists()
    assert "--play-visuals" in refusal(stitch_eval, "--controllers", "new")
    call(stitch_eval, "--controllers", "new", "--play-visuals", "mirrored+tilted", "--episodes", 1, "--max-steps", 2)

    monkeypatch.setitem(lenses.LENSES, "filmed", lenses.Lens(lambda _, rng: filmed))
    adapted = load("new").under("green+filmed")
    assert agreement(adapted, original) > 0.75 > agreement(original.under("green+filmed"), original) + 0.2
    assert same_weights(adapted.network.controller, original.network.controller)


@pytest.mark.slow
def test_it_reads_the_frames_and_not_the_visuals_name(monkeypatch, capsys):
    monkeypatch.setattr(watching, "RANDOM_FRAMES", 120)
    monkeypatch.setattr(painters, "STEPS", 2)
    monkeypatch.setattr(imitate, "PAIRS", 20)
    honest = imitate.imitate(load(CAR), "green+tilted", steps=2, keep=True)
    monkeypatch.setitem(lenses.LENSES, "zoomed", lenses.LENSES["tilted"])
    assert imitate.imitate(load(CAR), "green+zoomed", steps=2, keep=True).weights_hash == honest.weights_hash
    assert capsys.readouterr().out.count("degrees clockwise") == 2


@pytest.mark.slow
def test_a_recording_from_another_viewpoint_is_refused_with_no_score(capsys):
    save_pictures(watching.random_frames(new_looks.whole_view(load(CAR).setup.under("far")), 7))
    assert "--pairs NEW OLD" in refusal(adapt, CAR, "--frames", "shots", "--out", "new")
    assert "+-" not in capsys.readouterr().out
    assert [path.name for path in Path("new").glob("[!.]*")] == ["imitated.png"]


@pytest.mark.slow
def test_a_mirror_is_the_users_to_name_only_where_frames_cannot_tell(finds, capsys):
    save_pictures(np.zeros((100, 16, 16, 3), np.uint8))
    finds(known(UPRIGHT))
    with pytest.raises(Refusal, match="leave out --mirrored"):
        imitate.imitate(catcher(per_frame=False), frames="shots", mirrored=True)
    finds(known(UPRIGHT, is_symmetric=True))
    imitate.imitate(catcher(per_frame=False), frames="shots", steps=1, keep=True)
    assert "add --mirrored" in capsys.readouterr().out
    imitate.imitate(catcher(per_frame=False), frames="shots", steps=1, keep=True, mirrored=True)
    assert "The new look: mirrored." in capsys.readouterr().out


# ---- The agent ----


@pytest.mark.slow
def test_any_agent_learns_to_see_through_a_mirror(agent, finds):  # noqa: F811
    finds(known(UPRIGHT._replace(width=-1)))
    imitate.imitate(agent, f"{agent.setup.visual}+mirrored", steps=60, keep=True).save("new")
    adapted = load("new")
    recording = envs.record([agent.driver()], 40, steps=60, seed=99)
    wanted = agent.encode(recording.frames(agent.setup))
    unadapted = agent.under(adapted.setup.visual)
    ours, theirs = (one.encode(recording.frames(one.setup)) - wanted for one in (adapted, unadapted))
    assert np.square(ours).mean() < 0.7 * np.square(theirs).mean()


@pytest.mark.slow
def test_the_result_exports_and_trains_on(finds):
    finds(known(KNOCKED))
    call(adapt, CAR, "--visual", "green+tilted", "--method", "imitate", "--steps", 2, "--keep", "--out", "new")
    assert_same_outputs(exported("new"), load("new"))
    call(ppo_carracing, *TINY, "--frame-skip", 4, "--init-from", "new", "--freeze", "encoder", "--run-dir", "on")
    frames = blobs(96)[None, None].repeat(load("new").setup.frame_stack, axis=1)
    np.testing.assert_allclose(load("on").encode(frames), load("new").encode(frames), atol=1e-4)


@pytest.mark.slow
def test_an_encoder_with_layers_of_its_own_opens_with_its_script(finds):
    finds(known(KNOCKED))
    call(edited("ppo_carracing.py", BLOCK), *TINY, "--run-dir", "mine")
    flags = ("--visual", "green+tilted", "--method", "imitate", "--steps", 2, "--keep")
    call(adapt, "mine", *flags, "--script", "mine.py", "--out", "new")
    assert load_agent("new", "mine.py").origin["encoder"]["settings"]["adapted"] == "imitate"


# ---- auto ----


@pytest.mark.parametrize(
    ("scores", "tried", "used"),
    [
        ({"repaint": 900, "imitate": 950}, ["repaint"], "repaint"),
        ({"repaint": 500, "imitate": 880}, ["repaint", "imitate"], "imitate"),
        ({"repaint": 850, "imitate": 820}, ["repaint", "imitate"], "repaint"),
    ],
)
def test_auto_imitates_only_if_repainting_loses_and_keeps_the_better(scores, tried, used, monkeypatch, capsys):
    fitted = []

    def fit(look, method):
        fitted.append(method)
        return new_looks.Fit(replace(look.agent, name=method), {"new": blobs(8)[None]}, "")

    def trial(judge, fit):
        return trials.Trial(np.full(6, 900), np.zeros(6), np.full(6, scores[fit.name]), blind=0)

    monkeypatch.setattr(adapt, "repainted", lambda look: (fit(look, "repaint"), None))
    monkeypatch.setattr(adapt, "imitated", lambda look, steps: fit(look, "imitate"))
    monkeypatch.setattr(trials.Judge, "trial", trial)
    call(adapt, CAR, "--visual", "red", "--out", "new")
    assert fitted == tried
    assert f"Using {used}." in capsys.readouterr().out
