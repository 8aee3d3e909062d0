"""Results from earlier releases.

0.1 knew a job by its command, paths and all, and its scores did not name their job. Up to 0.2, each curve had a file.
"""

import contextlib
import hashlib
import math
import os
import re
import shlex
from collections import defaultdict
from pathlib import Path

from envs import Refusal
from experiments.jobs import OWN_SCORES, SCORES, Job, Plan, Scoring
from experiments.study import Study, options, read_study
from tools.comparing.curves import Row, read_rows

TIMES = "times.csv"
CURVES = "curves.csv"
OLD_FINGERPRINT_LENGTH = 13
LARGE_MAPS = {"carracing": ["kernel"], "atari": ["kernel", "tuned"]}  # the candidates in the suites of 0.1
CURVE_FILE = re.compile(r"(?P<agent>.+_(absolute|relative)_\d+)(_(?P<fingerprint>h[0-9a-f]{16}))?\.csv")


def is_old(tables: dict[str, list[Row]]) -> bool:
    return any(len(row["fingerprint"]) == OLD_FINGERPRINT_LENGTH for row in tables[TIMES])


def old_fingerprint(job: Job, results: Path) -> str:
    flags = job.flags
    if isinstance(job, Scoring):
        flags = [str(results / job.table) if flag == str(job.output) else flag for flag in flags]
    command = shlex.join(["python", job.script, *flags])
    return "h" + hashlib.sha256(command.encode()).hexdigest()[:12]


def finished_jobs(study: Study, tables: dict[str, list[Row]], folder: Path, runs: Path) -> list[Job]:
    """The jobs that ran as the folder's copy of the study says, and whose needs did too."""
    scores = tables[SCORES] + tables[OWN_SCORES]
    pictures = {Path(row["play_visual"]).name: row["play_visual"] for row in scores if "/" in row["play_visual"]}
    for one in study.variations:  # a picture stood in a command with its whole path
        one.visual, *one.play_visuals = (
            pictures.get(Path(name).name, name) for name in (one.visual, *one.play_visuals)
        )
    recorded = {row["job"]: row["fingerprint"] for row in tables[TIMES]}
    spellings = {folder, folder.resolve(), Path(os.path.relpath(folder)), Path("results", folder.name)}
    plans = [Plan(study, place).jobs() for place in {runs} | {Path(row["controller"]).parent for row in scores}]
    same = {
        job.name
        for jobs in plans
        for job in jobs
        if any(recorded.get(job.name) == old_fingerprint(job, results) for results in spellings)
    }
    scoring = {job.name for job in plans[0] if isinstance(job, Scoring)}
    if not same & scoring:  # the folder has moved, and nothing tells from where
        same |= scoring & recorded.keys()
    finished: list[Job] = []
    for job in plans[0]:
        if job.name in same and all(need in finished for need in job.needs):
            finished.append(job)
    return finished


def choose_default(rows: list[Row], suite: str) -> None:
    """One pair's rows. The default was the best-agreeing map, and is now the smallest within the noise of that."""
    agreement = {row["method"]: float(row["action_agreement"]) for row in rows}
    small = ["svd", "ridge"]
    large = LARGE_MAPS[suite]
    chosen = None
    if set(small + large) <= agreement.keys():
        best = max(agreement[method] for method in small + large)
        noise = math.sqrt(best * (1 - best) / (float(rows[0]["num_anchors"]) / 5))
        close = [method for method in small if agreement[method] >= best - noise]
        chosen = max(close or large, key=lambda method: agreement[method])
    for row in rows:
        if chosen is None:
            row.setdefault("best_agreeing", row["default"])
        row["default"] = str(int(row["method"] == chosen))


def claim(job: Scoring, rows: list[Row], suite: str) -> None:
    """Give the job its rows. If an episode has two scores, nothing tells which is the job's, so it gets none."""
    asked = options(job.flags)
    rows = [row for row in rows if Path(row["encoder"]).name in asked["encoders"] and row["actions"] == job.actions]
    scores = defaultdict(set)
    maps = defaultdict(list)
    for row in rows:
        encoder = Path(row["encoder"]).name
        scores[encoder, row["play_visual"], row["method"], row["num_anchors"], row["episode_seed"]].add(row["score"])
        if row["method"] in ("svd", "ridge", "kernel", "tuned"):
            maps[encoder, row["num_anchors"]].append(row)
    if any(len(found) > 1 for found in scores.values()):
        return
    for row in rows:
        row["fingerprint"] = job.settings
    for pair in maps.values():
        choose_default(pair, suite)


def upgrade(tables: dict[str, list[Row]], folder: Path, runs: Path) -> None:
    """Give each row the settings of its job. No score changes, and no row goes."""
    study = read_study(folder / "study.toml", to_run=False)
    jobs = finished_jobs(study, tables, folder, runs)
    by_controller = defaultdict(list)
    for name in (SCORES, OWN_SCORES):
        for row in tables[name]:
            by_controller[name, Path(row["controller"]).name].append(row)
    for job in jobs:
        if not isinstance(job, Scoring):
            continue
        try:
            claim(job, by_controller[job.table, job.controller.agent], study.suite)
        except ValueError as error:
            raise Refusal(
                f"{folder / job.table} lacks a number for {job.controller.agent} ({error}): mend it"
            ) from None
    settings = {job.name: job.settings for job in jobs}
    for row in tables[TIMES]:
        row["fingerprint"] = settings.get(row["job"], "earlier")


def curve_files(folder: Path) -> dict[Path, re.Match[str]]:
    names = {path: CURVE_FILE.fullmatch(path.name) for path in sorted(folder.glob("curves/*.csv"))}
    return {path: name for path, name in names.items() if name}


def gather_curves(tables: dict[str, list[Row]], folder: Path) -> None:
    """Add the rows of each file in curves/, cell for cell. A name with no fingerprint is of its job's earliest run."""
    found = curve_files(folder)
    named = {name["fingerprint"] for name in found.values()}
    gathered = {(row["job"], row["fingerprint"]) for row in tables[CURVES]}
    for path, name in found.items():
        job = f"train_{name['agent']}"
        timed = (row["fingerprint"] for row in tables[TIMES] if row["job"] == job and row["fingerprint"] not in named)
        fingerprint = name["fingerprint"] or next(timed, "earlier")
        if (job, fingerprint) not in gathered:
            tables[CURVES] += [{"job": job, "fingerprint": fingerprint} | row for row in read_rows(path, "global_step")]


def remove_curve_files(folder: Path) -> None:
    """Once curves.csv holds them. Anything else in curves/ is the user's, and stays."""
    for path in curve_files(folder):
        path.unlink()
    with contextlib.suppress(OSError):
        (folder / "curves").rmdir()
