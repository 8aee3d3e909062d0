"""Adapting with no pairs to a moved camera, a still picture or a poor recording: imitate it, and distil on that."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

import envs
from stitch_eval import Player

from .adapting.fronts import frames_at_once, with_front
from .adapting.imitations import Imitation
from .adapting.looks import Varying, as_lens
from .adapting.new_looks import Fit, NewLook
from .adapting.painters import SIDE
from .adapting.students import Lesson, check_steps, distilled, undone
from .adapting.warps import unwarp, unwarped

PAIRS = 8000
STEPS = 1500
STEPS_ON_PICTURE = 4500  # a small ball is slow to find on a busy background


def imitated_play(agent: Player, view: envs.Setup, imitation: Imitation, seed: int) -> Lesson:
    """The agent's own play, drawn also under the imitation, with blur, noise and compression at random."""
    with as_lens("varying", partial(Varying, imitation.look)):
        imitated = view.under(f"{view.visual}+varying")
        recording = envs.record([agent.driver()], PAIRS, PAIRS, seed=seed, views=[agent.setup, imitated])
        return Lesson(recording.frames(imitated), recording.frames(agent.setup), recording.states(agent.setup))


def taught(look: NewLook, imitation: Imitation, steps: int | None) -> Fit:
    """The agent behind layers that undo any move of the camera, and others that have learned to undo the rest."""
    agent = look.agent
    own = agent.setup
    has_moved = bool(imitation.camera.words)
    view = own.under(size=max(own.size, SIDE), crop=False) if has_moved else own  # finer, and of the whole screen
    lesson = imitated_play(agent, view, imitation, look.seed)
    examples = np.array([view.as_frame(picture) for picture in imitation.examples["new"]])
    if has_moved:
        lesson = lesson._replace(new=unwarped(lesson.new, imitation.camera.to_new, view, own))
        examples = unwarped(examples, imitation.camera.to_new, view, own)
    steps = steps or (STEPS_ON_PICTURE if imitation.has_picture else STEPS)
    student = distilled(agent, look.setup, lesson, steps, "imitate")
    sheet = imitation.examples | {"undone": undone(student, examples, agent)}
    if has_moved:
        front = unwarp(imitation.camera.to_new, view, own, frames_at_once(agent) * own.shape[-1])
        setup = look.setup.under(size=view.size, crop=False)
        student = replace(with_front(student, front, setup, "imitate"), name=student.name)
    return Fit(student, sheet, look.step)


def imitated(look: NewLook, steps: int | None) -> Fit:
    """Frames cannot tell whether a game that looks the same both ways is mirrored, but play in an env can."""
    fit = taught(look, look.imitation, steps)
    if not look.imitation.is_symmetric or not look.is_drawn or look.judge.trial(fit.agent).passes:
        return fit
    print("That plays badly, and this game looks the same in a mirror: trying it mirrored.")
    return look.best([fit, taught(look, look.imitation.mirrored(), steps)])


def imitate(
    agent: Player,
    visual: str | None = None,
    frames: str | Path | None = None,
    seed: int = 0,
    sheet: str | Path | None = None,
    steps: int | None = None,
    keep: bool = False,
    mirrored: bool = False,
) -> Player:
    """The agent with an encoder for a new look, which is a visual, recorded `frames`, or both. It needs no pairs.

    It prints what it found and how the result plays, and refuses one that plays badly, unless told to `keep` it.
    """
    check_steps(steps)
    look = NewLook(agent, visual, frames, seed, mirrored)
    with look.opened(sheet, keep):
        return look.deliver(imitated(look, steps), sheet, keep)
