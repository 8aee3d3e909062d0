"""The verdict on an adapted agent: it plays validation episodes beside the original and the unadapted one."""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

import numpy as np
import torch
from tqdm import tqdm

import envs
from envs import Refusal
from stitch_eval import Player

ROUNDS = (3, 6, 12, 24, 48)  # how many episodes each agent has played, at each chance to stop
BLIND_EPISODES = 6
MIN_STEPS = 1000  # of the original's: short episodes are cheap, and say little
MAX_STEPS = 15_000
OF_COST = 0.2  # the share of what the look cost that may stay lost
OF_SKILL = 0.1  # for a look that cost little: the share of the original's lead over a blind agent that may be lost


def blindfolded(agent: Player) -> Player:
    network = copy.deepcopy(agent.network)
    network.encoder.register_forward_pre_hook(lambda _, inputs: torch.zeros_like(inputs[0]))
    return replace(agent, network=network)


@dataclass
class Trial:
    """Each agent's scores on the same seeds."""

    own: np.ndarray
    unadapted: np.ndarray
    adapted: np.ndarray
    blind: float

    def figure(self, score: float) -> str:
        """With as many decimals as give the largest score three digits."""
        largest = np.abs([self.own, self.unadapted, self.adapted]).max() or 1
        return f"{score:,.{max(2 - math.floor(math.log10(largest)), 0)}f}"

    @property
    def shortfall(self) -> float:
        return float(np.mean(self.own - self.adapted))

    @property
    def noise(self) -> float:
        """The shortfall's standard error."""
        return float(np.std(self.own - self.adapted, ddof=1) / np.sqrt(len(self.own)))

    @property
    def negligible(self) -> float:
        """A shortfall that never matters. Like the rest it is a difference, so scores may have any sign or offset."""
        return OF_SKILL * max(float(self.own.mean()) - self.blind, 0)

    @property
    def allowed(self) -> float:
        return max(OF_COST * float(np.mean(self.own - self.unadapted)), self.negligible)

    @property
    def is_clear(self) -> bool:
        return abs(self.shortfall - self.allowed) > 3 * self.noise

    @property
    def needed(self) -> float:
        """The least mean score that passes. A shortfall that chance explains is no fault of the fit."""
        return float(self.own.mean()) - max(self.allowed, 2 * self.noise)

    @property
    def passes(self) -> bool:
        return bool(self.adapted.mean() >= self.needed)

    @property
    def is_whole(self) -> bool:
        """Whether so little is lost that another fit is not worth its time."""
        return self.shortfall <= max(self.negligible / 2, self.noise)


class Judge:
    """Tries fits of one agent. Several visuals share the episodes, and imitated ones give only estimates."""

    def __init__(self, agent: Player, visuals: Sequence[str], label: str, is_imitated: bool = False) -> None:
        self.agent = agent
        self.visuals = visuals
        self.label = label
        self.is_imitated = is_imitated
        self.played: dict[tuple[Player, range, str | None], list[envs.Episode]] = {}

    def play(self, agent: Player, seeds: range, visual: str | None = None) -> list[envs.Episode]:
        if (agent, seeds, visual) not in self.played:
            playing = agent.under(visual).play(seeds, None, None)
            episodes = tqdm(playing, "playing", len(seeds), leave=False, unit="episode", delay=1)
            self.played[agent, seeds, visual] = sorted(episodes, key=lambda episode: episode.seed)
        return self.played[agent, seeds, visual]

    def under_looks(self, agent: Player, seeds: range) -> list[envs.Episode]:
        count = len(self.visuals)
        shares = [self.play(agent, seeds[index::count], visual) for index, visual in enumerate(self.visuals)]
        return sorted((episode for share in shares for episode in share), key=lambda episode: episode.seed)

    @cached_property
    def blind(self) -> float:
        episodes = self.play(blindfolded(self.agent), envs.VALIDATION_SEEDS[:BLIND_EPISODES])
        return float(scores(episodes).mean())

    def trial(self, fit: Player) -> Trial:
        """Play more episodes until the verdict is clear, or the play has grown long."""
        own, unadapted, adapted = [], [], []
        for start, stop in pairwise((0, *ROUNDS)):
            seeds = envs.VALIDATION_SEEDS[start:stop]
            own += self.play(self.agent, seeds)
            unadapted += self.under_looks(self.agent, seeds)
            adapted += self.under_looks(fit, seeds)
            trial = Trial(scores(own), scores(unadapted), scores(adapted), self.blind)
            steps = sum(len(episode.actions) for episode in own)
            if steps >= MAX_STEPS or (steps >= MIN_STEPS and trial.is_clear):
                break
        return trial

    def report(self, trial: Trial) -> None:
        look = f"an imitation of {self.label} (an estimate)" if self.is_imitated else self.label
        lines = {
            f"original, under {self.agent.setup.label}": trial.own,
            f"unadapted, under {look}": trial.unadapted,
            f"adapted, under {look}": trial.adapted,
        }
        width = max(map(len, lines))
        print(f"The mean +- the deviation over {len(trial.own)} episodes, from seed {envs.VALIDATION_SEEDS.start:,}:")
        for name, values in lines.items():
            print(f"  {name:{width}}   {trial.figure(values.mean())} +- {trial.figure(values.std())}")
        doubt = "" if trial.is_clear else " These episodes vary too much to be sure of the verdict."
        print(f"The adapted agent needs {trial.figure(trial.needed)}.{doubt}")
        if self.is_imitated:
            print("Whatever the imitation lacks is not in the estimates.")

    def fault(self, trial: Trial, step: str) -> str | None:
        """Why a fit fails, with the step that may mend it."""
        if trial.passes:
            return None
        if trial.unadapted.mean() >= trial.needed:
            step = "use the original, which plays well enough under this look"
        scored = "is estimated to score" if self.is_imitated else "scores"
        score = trial.figure(trial.adapted.mean())
        return f"the adapted agent {scored} {score}, and needs {trial.figure(trial.needed)}: {step}"


def scores(episodes: list[envs.Episode]) -> np.ndarray:
    return np.array([episode.score for episode in episodes])


def rule(fault: str | None, keep: bool) -> None:
    """Refuse a fit that has a fault, unless the user wants it all the same."""
    if fault and not keep:
        raise Refusal(f"{fault}. To have it all the same, add --keep, or keep=True in Python")
    if fault:
        print(f"Kept as asked, though {fault}.")
