"""Adapting with pairs: an encoder trained to make of a new look what the agent's own makes of the old one."""

from collections.abc import Sequence

import cv2
import numpy as np
from tqdm import trange

import envs
import stitch_eval
from envs import Refusal
from envs.gym_envs import shrink
from stitch_eval import Player

from .adapting.fronts import checked_copy, mark_undrawn, repeatable
from .adapting.keys import keyed
from .adapting.students import Lesson, check_steps, distilled
from .adapting.trials import Judge, rule

PAIRS = 8000
STEPS = 3000
ANY_STEPS = 30_000
ANY_MOTION = 12  # what moves stands out, and nothing else does on an unknown background
ANY_COLOURS = ("803080", "3050a0", "b0a040")  # that `any` is judged on


def make_background(rng: np.random.Generator, side: int) -> np.ndarray:
    """A flat colour, or shaded and overlapping shapes of every size, whose edges are like a photograph's."""
    if rng.random() < 0.1:
        return np.full((side, side, 3), rng.uniform(0, 255, 3), np.uint8)
    palette = rng.uniform(0, 255, (rng.integers(1, 5), 3))
    greys = rng.uniform(0, 255, (len(palette), 1))
    palette += rng.random((len(palette), 1)) * (greys - palette)  # photographs are seldom vivid
    picture = np.full((side, side, 3), palette[0], np.uint8)
    contrast = rng.uniform(10, 80)
    radii = side * np.minimum(0.018 / rng.random(int(np.exp(rng.uniform(3.5, 6.2)))), 0.45)
    for radius in np.sort(radii)[::-1]:
        colour = rng.choice(palette) + contrast * (rng.normal() + 0.2 * rng.normal(size=3))
        axes = (int(2 * radius), int(radius * rng.random()) + 1)
        cv2.ellipse(
            picture, rng.integers(side, size=2).tolist(), axes, rng.uniform(0, 180), 0, 360, colour.tolist(), -1
        )
    shade = cv2.resize(rng.normal(0, contrast / 4, (6, 6, 3)), (side, side), interpolation=cv2.INTER_CUBIC)
    return cv2.GaussianBlur((picture + shade).clip(0, 255).astype(np.uint8), (0, 0), rng.uniform(0.3, 2))


def on_colour(setup: envs.Setup, colour: str) -> envs.Setup:
    """The game from the same camera, on a flat background."""
    camera = "-far" if setup.picture is None and setup.look.endswith("far") else ""
    try:
        return setup.under(f"{colour}{camera}")
    except Refusal:
        cause = f"{setup.env_id} has no background that `any` could replace"
        raise Refusal(f"{cause}: name one look with --visual") from None


def flat_looks(setup: envs.Setup) -> list[envs.Setup]:
    """The game on black and on blue, which between them tell how much of each pixel is background."""
    return [on_colour(setup, colour).under(grey=False) for colour in ("000000", "0000c8")]


class AnyBackground:
    """A recording's moments, over a made-up background that is new at every look, and may be panning."""

    def __init__(self, recording: envs.Recording, setup: envs.Setup, seed: int) -> None:
        self.on_black, self.on_blue = map(recording.frames, flat_looks(setup))
        self.setup = setup
        self.rng = np.random.default_rng(seed)
        self.backgrounds = [make_background(self.rng, 224) for _ in trange(1000, desc="painting", delay=1)]

    def pan(self) -> list[np.ndarray]:
        background = self.backgrounds[self.rng.integers(len(self.backgrounds))]
        start = self.rng.integers(16, 48, size=2)
        speed = self.rng.normal(size=2) * self.rng.choice([0, 0, 0.5, 1, 1.5])
        corners = [np.rint(start + age * speed).clip(0, 64).astype(int) for age in range(self.setup.frame_stack)]
        return [shrink(background[y : y + 160, x : x + 160], self.setup.size) for y, x in corners]

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        on_black = self.on_black[rows].astype(np.float32)
        on_blue = self.on_blue[rows]
        share = (on_blue[..., 2:] - on_black[..., 2:]) / 200
        pattern = on_black[..., :1] - on_blue[..., :1]  # CarRacing's grass, which is lighter or darker than its ground
        tints = self.rng.uniform(-2, 0, (len(rows), 1, 1, 1, 3)).astype(np.float32)
        backgrounds = np.array([self.pan() for _ in rows])[..., self.rng.permutation(3)]
        frames = on_black + share * backgrounds + pattern * tints
        if self.setup.grey:
            frames = frames @ np.array([[0.299], [0.587], [0.114]], np.float32)
        return frames.round().clip(0, 255).astype(np.uint8)


def from_pairs(
    agent: Player, setup: envs.Setup, pairs: Sequence[str], steps: int, seed: int, is_played: bool
) -> Player:
    """Unless it will play, it is judged on the pairs that can be held out, if there are enough."""
    if len(pairs) != 2:
        raise Refusal("pairs are two pictures, folders or videos: name the new look's, and then the old one's")
    anchors = envs.read_pairs(pairs[0], pairs[1], [setup], agent.setup)
    envs.check_sides(anchors, setup if is_played else None, agent.setup)
    new, old = anchors.array("frames_0"), anchors.array("frames_1")
    states = agent.states_for(anchors, seed)
    held = envs.held_out(anchors.array("episode"))
    held &= held.sum() >= stitch_eval.MIN_HELD_OUT and not is_played
    student = distilled(agent, setup, Lesson(new[~held], old[~held], states[~held]), steps, "distil")
    if not is_played:
        mark_undrawn(student)
        print("It was not played. If an env can draw the look, name it with --visual to have it judged by play.")
    if held.any():
        wanted = agent.network.policy(old[held], states[held])
        agreement = envs.agreement(student.network.policy(new[held], states[held]), wanted, agent.continuous)
        chance = envs.chance_agreement(wanted, agent.continuous)
        print(f"It agrees with the original on {agreement:.0%} of {held.sum():,} held-out pairs (chance {chance:.0%}).")
    return student


def from_replays(agent: Player, visual: str, steps: int, seed: int) -> Player:
    setup = agent.setup if is_any(visual) else agent.setup.under(visual)
    looks = flat_looks(setup) if is_any(visual) else [setup]
    recording = envs.record([agent.driver()], PAIRS, seed=seed, views=[agent.setup, *looks])
    old, states = recording.frames(agent.setup), recording.states(agent.setup)
    if is_any(visual):
        lesson = Lesson(AnyBackground(recording, setup, seed), old, states)
        return distilled(agent, setup, lesson, steps, "distil", ANY_MOTION)
    return distilled(agent, setup, Lesson(recording.frames(setup), old, states), steps, "distil")


def is_any(visual: str | None) -> bool:
    return visual is not None and visual.strip().lower() == "any"


def judge_under(agent: Player, visual: str) -> Judge:
    if is_any(visual):
        envs.look(flat_looks(agent.setup)[0])  # a look that cannot be drawn is refused before the work
        tried = [on_colour(agent.setup, colour) for colour in ANY_COLOURS]
    else:
        tried = [agent.setup.under(visual)]
        envs.look(tried[0])
    label = ", ".join(look.label for look in tried)
    return Judge(agent, [look.visual for look in tried], label)


def distil(
    agent: Player,
    visual: str | None = None,
    steps: int | None = None,
    seed: int = 0,
    keep: bool = False,
    pairs: Sequence[str] = (),
) -> Player:
    """The agent with an encoder trained to make of a new look, or of `any` background, what its own made of the old.

    It learns from `pairs`, the new look's pictures and the old one's, or else from replays under the visual. With a
    visual it prints how the result plays, and refuses one that wins back too little, unless told to `keep` it.
    """
    given = agent
    agent = checked_copy(given)
    may_key = is_any(visual) and agent.setup.is_atari and steps is None
    if steps is None:
        steps = ANY_STEPS if is_any(visual) else STEPS
    check_steps(steps)
    if (visual is None and not pairs) or (pairs and is_any(visual)):
        raise Refusal("name one new look, with --visual, --pairs or both, or else --visual any alone")
    judge = None if visual is None else judge_under(agent, visual)

    with repeatable(seed):
        if pairs:
            student = from_pairs(agent, agent.setup.under(visual), pairs, steps, seed, is_played=judge is not None)
        else:
            key = keyed(agent, flat_looks(agent.setup)[1], seed) if may_key else None
            student = key or from_replays(agent, str(visual), steps, seed)
        if judge:
            trial = judge.trial(student)
            judge.report(trial)
            fix = "give more pairs" if pairs else f"train for longer, as with --steps {max(3 * steps, STEPS)}"
            rule(judge.fault(trial, fix), keep)
    student.network.to(given.network.device)
    return student
