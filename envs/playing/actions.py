"""From a controller's outputs to an action.

For discrete actions the outputs are logits. For continuous ones they are the means, and then the log deviations.
"""

from typing import Any

import gymnasium as gym
import numpy as np

Action = Any  # an int, or a flat float32 array
TOLERANCE = 0.2  # continuous actions agree if they are this close in every dimension: a tenth of -1..1


def is_continuous(space: gym.Space[Any]) -> bool:
    return isinstance(space, gym.spaces.Box)


def choose(outputs: np.ndarray, continuous: bool, rng: np.random.Generator | None = None) -> Action:
    """A sampled action, or with no generator the likeliest one."""
    if continuous:
        mean, log_deviation = np.split(outputs, 2)
        if rng is None:
            return mean
        return (mean + np.exp(log_deviation) * rng.normal(size=len(mean))).astype(np.float32)
    if rng is None:
        return int(np.argmax(outputs))
    return int(np.argmax(outputs + rng.gumbel(size=len(outputs))))


def random_action(space: Any, rng: np.random.Generator) -> Action:
    if is_continuous(space):
        return rng.uniform(-1, 1, space.shape).astype(np.float32)
    return int(rng.integers(space.n))


def agreement(ours: np.ndarray, theirs: np.ndarray, continuous: bool) -> float:
    """The share of rows of outputs whose likeliest actions agree."""
    if not continuous:
        return float(np.mean(ours.argmax(1) == theirs.argmax(1)))
    gaps = np.abs(ours.clip(-1, 1) - theirs.clip(-1, 1))[:, : ours.shape[1] // 2]
    return float(np.mean(gaps.max(1) <= TOLERANCE))


def chance_agreement(theirs: np.ndarray, continuous: bool) -> float:
    """The agreement of a blind agent that always takes the same action, at its best."""
    some_rows = theirs[:: len(theirs) // 200 + 1]
    return max(agreement(np.broadcast_to(row, theirs.shape), theirs, continuous) for row in some_rows)
