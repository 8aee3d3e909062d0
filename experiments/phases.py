"""Where a trainer's time goes, for benchmark.py: `python phases.py ppo_carracing [its flags]`.

Its last line gives the seconds of an iteration in the envs, in the policy and in the update.
"""

import importlib
import sys
import time
from collections.abc import Callable
from statistics import mean
from typing import Any

import envs


def timed(function: Callable[..., Any], seconds: list[float]) -> Callable[..., Any]:
    def wrapper(*arguments: Any) -> Any:
        start = time.perf_counter()
        result = function(*arguments)
        seconds.append(time.perf_counter() - start)
        return result

    return wrapper


def main(script: str, *flags: str) -> None:
    trainer: Any = importlib.import_module(script)
    steps: list[float] = []
    rollouts: list[float] = []
    updates: list[float] = []
    envs.VectorEnv.step = timed(envs.VectorEnv.step, steps)  # type: ignore[method-assign]
    trainer.rollout = timed(trainer.rollout, rollouts)
    trainer.update = timed(trainer.update, updates)
    trainer.main(list(flags))
    in_envs = sum(steps) / len(rollouts)
    print(in_envs, mean(rollouts) - in_envs, mean(updates))


if __name__ == "__main__":
    main(*sys.argv[1:])
