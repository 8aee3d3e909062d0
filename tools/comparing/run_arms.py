"""Run folders, read and grouped into arms."""

import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from envs import Refusal, files
from envs.files.fingerprints import fingerprint
from stitch_eval import INCIDENTAL, RELATIVE_FLAGS

from .arms import Arm, Settings
from .curves import Curve, read_curves
from .summaries import grouped, summarise


class Run(NamedTuple):
    settings: Settings
    seed: int
    finished: bool
    curves: dict[str, Curve]


def read_run(folder: Path) -> Run:
    try:
        config = json.loads((folder / "config.json").read_text(encoding="utf-8-sig"))
        seed = int(config.pop("seed"))
        steps = config["total_timesteps"]
    except (ValueError, KeyError, TypeError, AttributeError):
        raise Refusal(f"{folder / 'config.json'} is not a trainer's: name only run folders and scores files") from None
    metrics = folder / "metrics.csv"
    agent = folder / "agent.pt"
    curves = read_curves(metrics)
    if "script" not in config or not metrics.exists():  # then only the saved weights' file can tell
        for path in filter(Path.exists, [folder / "checkpoint.pt", agent]):
            with files.reading(path, path.stem):
                saved = torch.load(path, map_location="cpu", weights_only=True)
                config.setdefault("script", saved["identity"]["script"])
                config.setdefault("code", fingerprint(saved["identity"].get("layers")))
                if path == agent and not curves["eval/score"]:
                    curves["eval/score"] = {steps: saved["score"]}
    config = {"script": "unknown", "env_id": "CarRacing-v3"} | config
    if "visual" in config:
        config["visual"] = files.from_hint(str(config["visual"]), folder)
    unused = RELATIVE_FLAGS if config.get("head") == "absolute" else ()
    settings = {key: str(value) for key, value in config.items() if key not in (*INCIDENTAL, *unused)}
    return Run(settings, seed, agent.exists(), curves)


def run_arm(runs: list[Run]) -> Arm:
    """The score is that of the finished runs. With none, it is from the last evaluation that all have reached."""
    curves = [run.curves for run in runs]
    evaluated = [run for run in runs if run.curves["eval/score"]]
    if not evaluated:
        return Arm(runs[0].settings, "unfinished, and not yet evaluated", None, curves)
    finished = [run for run in evaluated if run.finished]
    scores = [run.curves["eval/score"] for run in finished or evaluated]
    step = min(max(curve) for curve in scores)
    values = [float(np.interp(step, list(curve), list(curve.values()))) for curve in scores]
    measured_on = f"validation at step {step:,.0f}"
    if not finished:
        measured_on += ", unfinished"
    elif len(finished) < len(runs):
        measured_on += f", without {len(runs) - len(finished)} unfinished"
    return Arm(runs[0].settings, measured_on, summarise(values), curves)


def furthest(copies: list[Run]) -> Run:
    return max(copies, key=lambda run: (run.finished, len(run.curves["eval/score"])))


def without(run: Run, ignore: set[str]) -> Run:
    return run._replace(settings={key: value for key, value in run.settings.items() if key not in ignore})


def run_arms(runs: list[Run], ignore: set[str]) -> list[Arm]:
    """Copies of a run count once. Runs that differ only in an ignored setting are no copies, whatever their seeds."""
    copies = grouped(runs, lambda run: (sorted(run.settings.items()), run.seed))
    runs = [without(furthest(same), ignore) for same in copies]
    return [run_arm(alike) for alike in grouped(runs, lambda run: sorted(run.settings.items()))]
