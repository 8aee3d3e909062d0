"""The mean and the spread of a figure over seeds."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

Item = TypeVar("Item")


class Summary(NamedTuple):
    mean: float
    low: float
    high: float
    seeds: int

    @property
    def spread(self) -> str:
        if self.seeds == 1:
            return "one seed"
        return "range" if self.seeds < 4 else "95% interval"


def summarise(values: Sequence[float]) -> Summary:
    """One value for each seed. Four or more give Student's interval for their mean, and fewer give their range."""
    from scipy import stats

    mean = float(np.mean(values))
    if len(values) < 4:
        return Summary(mean, min(values), max(values), len(values))
    margin = stats.t.ppf(0.975, len(values) - 1) * stats.sem(values)
    return Summary(mean, mean - margin, mean + margin, len(values))


def grouped(items: Iterable[Item], key: Callable[[Item], Any]) -> list[list[Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[repr(key(item))].append(item)
    return list(groups.values())
