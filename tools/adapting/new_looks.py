"""The look that an agent is adapted to: how it is seen, and how a fit to it is judged."""

import contextlib
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

import envs
from envs import Refusal
from stitch_eval import Player

from .fronts import checked_copy, mark_undrawn, repeatable
from .imitations import Imitation, fit_imitation
from .looks import as_lens
from .painters import SIDE
from .trials import Judge, rule
from .watching import random_frames, recorded_frames, recorded_screen, screens, skilled_frames


class Fit(NamedTuple):
    agent: Player
    sheet: dict[str, np.ndarray]  # rows of frames
    step: str  # to take if it fails


def whole_view(setup: envs.Setup) -> envs.Setup:
    """All of the screen, in colour. Any lens, even this idle one, lets a recording draw it with no replay."""
    return setup.stateless.under(f"{setup.visual}+blurred:0", size=SIDE, crop=False, grey=False)


class NewLook:
    """A visual that an env draws, a recording, or both. With both, a fit sees the recording and plays in the env."""

    def __init__(
        self, agent: Player, visual: str | None, frames: str | Path | None, seed: int, mirrored: bool = False
    ) -> None:
        if visual is None and frames is None:
            raise Refusal("name the new look with --visual, or a recording of it with --frames")
        self.agent = checked_copy(agent)
        self.device = agent.network.device
        self.setup = self.agent.setup.under(visual)
        self.recording = frames
        self.seed = seed
        self.is_mirrored = mirrored  # as the user knows
        self.is_drawn = not frames or self.setup.view != agent.setup.view

    @contextlib.contextmanager
    def opened(self, sheet: str | Path | None, keep: bool) -> Iterator[None]:
        """Where no env draws the look, its imitation is played instead, and so must first match the recording."""
        with repeatable(self.seed):
            if self.is_drawn:
                self.judge = Judge(self.agent, [self.setup.visual], self.setup.label)
                yield
                return
            if not self.imitation.matches:
                show(self.imitation.examples, sheet)
                cause = f"no camera, colours or still picture make the agent's own game look like {self.recording}"
                rule(f"{cause}, as with another viewpoint or a moving background: {self.step}", keep)
            self.judge = Judge(self.agent, [f"{self.setup.visual}+imitated"], str(self.recording), is_imitated=True)
            with as_lens("imitated", self.imitation.look.as_recorded):
                yield

    @property
    def step(self) -> str:
        """What is left to try, if no fit to frames alone will do."""
        if not self.is_drawn:
            return "record the same moments under both looks, and give --pairs NEW OLD in place of --frames"
        return "use --method distil, which learns from pairs" + (", and leave out --frames" if self.recording else "")

    def frames(self, view: envs.Setup) -> np.ndarray:
        if self.recording:
            return recorded_frames(self.recording, view)
        return random_frames(view, 2 * self.seed)

    @cached_property
    def imitation(self) -> Imitation:
        new = self.frames(whole_view(self.setup))
        screen = recorded_screen(self.recording) if self.recording else envs.visit(whole_view(self.setup), screens)[0]
        old = whole_view(self.agent.setup)
        random = random_frames(old, 2 * self.seed + 1)
        skilled = skilled_frames(self.agent.driver(), old, self.seed)
        imitation = fit_imitation(new, random, skilled, envs.visit(old, screens), screen.shape[1] / screen.shape[0])
        if self.is_mirrored and not imitation.camera.is_mirrored:
            if not imitation.is_symmetric:
                raise Refusal("the frames show that the new look is no mirror image: leave out --mirrored")
            imitation = imitation.mirrored()
        print(f"The new look: {imitation.words}.")
        if imitation.is_symmetric and not self.is_drawn and not self.is_mirrored:
            print("This game looks the same in a mirror, so no frame can tell whether it is. If so, add --mirrored.")
        return imitation

    def best(self, fits: list[Fit]) -> Fit:
        return min(fits, key=lambda fit: self.judge.trial(fit.agent).shortfall)

    def deliver(self, fit: Fit, sheet: str | Path | None, keep: bool) -> Player:
        """Show a fit, and refuse it if it plays too badly."""
        show(fit.sheet, sheet)
        trial = self.judge.trial(fit.agent)
        self.judge.report(trial)
        rule(self.judge.fault(trial, fit.step), keep)
        if not self.is_drawn:
            mark_undrawn(fit.agent)
        fit.agent.network.to(self.device)
        return fit.agent


def show(rows: dict[str, np.ndarray], sheet: str | Path | None) -> None:
    if sheet:
        print("wrote", envs.write_sheet(Path(sheet).expanduser(), rows))
