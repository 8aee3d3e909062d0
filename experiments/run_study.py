"""Run a study: train its agents, collect anchors, stitch, and keep the raw scores and curves.

    python experiments/run_study.py experiments/studies/carracing.toml --seeds 1
    python experiments/run_study.py experiments/studies/carracing_paper.toml --slurm --slurm-gpus 1

Run the same command again to continue it.
"""

import csv
import fcntl
import hashlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from fnmatch import fnmatch
from pathlib import Path
from statistics import mean
from typing import Any

import tyro
from tqdm import tqdm

sys.path.insert(0, str(ROOT := Path(__file__).resolve().parent.parent))

from envs import Refusal
from envs.vector import usable_cores
from experiments.jobs import Job, Plan, with_needs
from experiments.launchers import Local, Slurm
from experiments.study import read_study

CURVE = ("global_step", "frames", "seconds", "charts/episodic_return", "eval/score")
CURVE_POINTS = 50


@dataclass
class Args:
    study: tyro.conf.Positional[Path]
    """a TOML file, such as those in experiments/studies"""
    seeds: list[int] = field(default_factory=list)
    """run only these replicates"""
    only: list[str] = field(default_factory=list)
    """run only the jobs whose names match, such as '*pong*', and those that they need"""
    dry_run: bool = False
    """print the commands that are left to run"""
    jobs: int | None = None
    """jobs at once; by default one for each core, or all that are ready under Slurm"""
    runs_dir: Path = Path("runs")
    """agents, anchors and logs go in a folder here that is named after the study"""
    results_dir: Path = Path("results")
    """and so do scores, curves and times"""
    slurm: bool = False
    """submit the jobs through submitit"""
    slurm_partition: str | None = None
    """by default the cluster's own"""
    slurm_cpus: int = 1
    """cores for each job"""
    slurm_gpus: int = 0
    """GPUs for each job"""
    slurm_minutes: int = 240
    """a job that reaches this limit is requeued, and resumes"""


def fingerprint(job: Job) -> str:
    return "h" + hashlib.sha256(job.command.encode()).hexdigest()[:12]


def read_rows(path: Path, *columns: str) -> list[dict[str, str]]:
    with path.open(newline="", encoding="utf-8-sig") as file:
        reader = csv.DictReader(file)
        if not set(columns) <= set(reader.fieldnames or columns):
            raise Refusal(f"{path} lacks the columns {', '.join(columns)} between commas: restore or remove it")
        return list(reader)


def write_curve(run_dir: Path, path: Path) -> float:
    """Thin a run's metrics to a file small enough to commit. Returns its seconds of training."""
    rows = read_rows(run_dir / "metrics.csv")
    stride = -(-len(rows) // CURVE_POINTS)
    path.parent.mkdir(exist_ok=True)
    with path.open("w", newline="") as file:
        (writer := csv.writer(file, lineterminator="\n")).writerow(CURVE)
        for start in range(0, len(rows), stride):
            chunk = rows[start : start + stride]
            scores = [[float(row[name]) for row in chunk if row[name]] for name in CURVE[3:]]
            writer.writerow([chunk[-1][name] for name in CURVE[:3]] + [round(mean(x), 1) if x else "" for x in scores])
    return float(rows[-1]["seconds"])


class Ledger:
    """times.csv, which has a row for each finished job."""

    COLUMNS = ("job", "seconds", "fingerprint")

    def __init__(self, path: Path) -> None:
        self.path = path
        self.rows = read_rows(path, *self.COLUMNS) if path.exists() else []

    def finished(self, jobs: list[Job]) -> frozenset[Job]:
        """Those that ran with the same command, and whose output is still there."""
        known = {row["fingerprint"] for row in self.rows}
        return frozenset(job for job in jobs if fingerprint(job) in known and job.output.exists())

    def add(self, job: Job, seconds: float) -> None:
        if job.kind == "train":
            seconds = write_curve(job.output.parent, self.path.parent / "curves" / f"{job.output.parent.name}.csv")
        self.rows = [row for row in self.rows if row["job"] != job.name]
        self.rows.append({"job": job.name, "seconds": f"{seconds:.1f}", "fingerprint": fingerprint(job)})
        with (partial := self.path.with_suffix(".partial")).open("w", newline="") as file:
            writer = csv.DictWriter(file, self.rows[0], lineterminator="\n")
            writer.writeheader()
            writer.writerows(self.rows)
        partial.replace(self.path)

    def expected_seconds(self, job: Job) -> float:
        """The mean time of the finished jobs most like it: those whose names start with the most of its words."""
        words = job.name.split("_")
        for count in range(len(words), 0, -1):
            if times := [float(row["seconds"]) for row in self.rows if row["job"].split("_")[:count] == words[:count]]:
                return mean(times)
        return 30

    def time_left(self, jobs: list[Job], width: int) -> str:
        if not jobs or not any(row["job"].startswith("train_") for row in self.rows):
            return ""
        seconds = sum(map(self.expected_seconds, jobs)) / min(width, len(jobs))
        return f"about {tqdm.format_interval(seconds)} left"


def run(jobs: list[Job], start: Callable[[Job], Any], width: int, ledger: Ledger) -> dict[Job, str]:
    """Run each job once those that it needs have succeeded. Returns the reasons for those that did not."""
    waiting, running, failed = list(jobs), dict[Job, Any](), dict[Job, str]()
    with tqdm(total=len(jobs), bar_format="{l_bar}{bar}| {n}/{total} jobs [{elapsed}{postfix}]") as bar:
        try:
            while waiting or running:
                for job in list(waiting):
                    if broken := [need for need in job.needs if need in failed]:
                        failed[job] = f"not run, since it needs {broken[0].name}"
                        waiting.remove(job)
                        bar.update()
                    elif len(running) < width and not any(need in waiting or need in running for need in job.needs):
                        running[job] = start(job)
                        waiting.remove(job)
                time.sleep(0.2)
                for job in [job for job, process in running.items() if process.done()]:
                    try:
                        ledger.add(job, running.pop(job).result())
                    except subprocess.SubprocessError as error:
                        failed[job] = str(error)
                    bar.set_postfix_str(ledger.time_left([*waiting, *running], width), refresh=False)
                    bar.update()
        finally:
            for process in running.values():
                process.stop()
    return failed


def experiment(args: Args) -> None:
    study = read_study(args.study)
    if set(args.seeds) - set(study.seeds):
        raise Refusal(f"--seeds must be among the study's, {study.seeds}: add to `seeds` in {args.study}")
    if args.jobs is not None and args.jobs < 1:
        raise Refusal(f"--jobs is {args.jobs}: use 1 or more")
    plan = Plan(study, args.runs_dir / study.name, args.results_dir / study.name)
    everything, ledger = plan.jobs(), Ledger(plan.results / "times.csv")
    wanted = [job for job in everything if job.seed in (args.seeds or study.seeds)]
    if args.only:
        wanted = [job for job in wanted if any(fnmatch(job.name, pattern) for pattern in args.only)]
        if not wanted:
            raise Refusal(f"no job's name matches --only: they run from {everything[0].name} to {everything[-1].name}")
    else:  # agents and anchors are made, or made again, only for a score that needs them
        wanted = [job for job in wanted if job.script == "stitch_eval.py"]
    jobs = with_needs(wanted, skip=ledger.finished(everything))
    if args.dry_run:
        print(*(f"{job.command}  # {job.name}" for job in jobs), sep="\n")
        return

    for folder in (plan.results, logs := plan.runs / "logs"):
        folder.mkdir(parents=True, exist_ok=True)
    try:
        fcntl.flock(os.open(plan.results, os.O_RDONLY), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise Refusal(f"another process is running the study in {plan.results}: wait for it, or stop it") from None
    (plan.results / "study.toml").write_bytes(args.study.read_bytes())  # for the report
    width = args.jobs or (max(len(jobs), 1) if args.slurm else usable_cores())
    workers = args.slurm_cpus if args.slurm else max(usable_cores() // width, 1)

    def start(job: Job) -> Any:
        command = [sys.executable, str(ROOT / job.script), *["--num-workers", str(workers)] * (job.kind == "train")]
        command += job.flags
        if not args.slurm:
            return Local(command, logs / f"{job.name}.log")
        resources = dict(partition=args.slurm_partition, cpus_per_task=args.slurm_cpus, time=args.slurm_minutes)
        return Slurm(command, logs / f"{job.name}.log", gpus_per_node=args.slurm_gpus or None, **resources)

    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    if failed := run(jobs, start, width, ledger):
        print(*(f"{job.name}: {reason}" for job, reason in failed.items()), sep="\n", file=sys.stderr)
        raise Refusal(f"{len(failed)} of {len(jobs)} jobs did not finish: mend the cause, and run this command again")
    print(f"Ran {len(jobs)} jobs. The results are in {plan.results}; experiments/report.py makes the tables.")


def main() -> None:
    try:
        experiment(tyro.cli(Args, description=__doc__))
    except (Refusal, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
