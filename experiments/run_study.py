"""Run a study: train its agents, collect anchors, stitch, and keep the raw scores and curves.

    python experiments/run_study.py experiments/studies/carracing.toml --seeds 1
    python experiments/run_study.py experiments/studies/carracing_paper.toml --slurm --slurm-gpus 1

Run the same command again to continue it.
"""

import signal
import subprocess
import sys
import time
from collections.abc import Collection
from contextlib import ExitStack
from dataclasses import dataclass, field
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import tyro
from tqdm import tqdm

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import stitch_eval
from envs import Refusal, files
from envs.playing.machine import usable_cores
from experiments.checks import Watch, check_jobs, current_code, script_path
from experiments.jobs import Job, Plan, Scoring, with_needs
from experiments.launchers import Local, Slurm, visible_gpus
from experiments.ledger import Ledger
from experiments.study import Study, options, read_study
from experiments.workspace import Workspace


@dataclass
class Args:
    study: tyro.conf.Positional[Path]
    """a TOML file, such as those in experiments/studies"""
    seeds: list[int] = field(default_factory=list)
    """run only these replicates"""
    only: list[str] = field(default_factory=list)
    """run only the jobs whose names match, such as '*pong*', and those that they need"""
    dry_run: bool = False
    """check the flags of the jobs that are left, and print their commands"""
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
    slurm_account: str | None = None
    """the account to charge"""
    slurm_qos: str | None = None
    """the quality of service"""
    slurm_cpus: int = 1
    """cores for each job"""
    slurm_gpus: int = 0
    """GPUs for each job"""
    slurm_memory: str | None = None
    """memory for each job, such as 8G"""
    slurm_minutes: int = 240
    """a job that reaches this limit is requeued, and resumes"""


def start(job: Job, args: Args, logs: Path, width: int, running: Collection[Any]) -> Local | Slurm:
    workers = args.slurm_cpus if args.slurm else max(usable_cores() // width, 1)
    command = [sys.executable, str(script_path(job)), "--num-workers", str(workers), *job.flags]
    log = logs / f"{job.name}.log"
    if args.slurm:
        return Slurm(
            command,
            log,
            name=f"{job.name}_{job.fingerprint}",
            partition=args.slurm_partition,
            account=args.slurm_account,
            qos=args.slurm_qos,
            cpus_per_task=args.slurm_cpus,
            gpus_per_node=args.slurm_gpus or None,
            mem=args.slurm_memory,
            time=args.slurm_minutes,
        )
    if any(device.lower() not in ("auto", "cuda") for device in options(job.flags).get("device", [])):
        return Local(command, log)
    busy = [process.gpu for process in running]
    return Local(command, log, gpu=min(visible_gpus(), key=busy.count, default=None))


def run(jobs: list[Job], args: Args, ledger: Ledger, workspace: Workspace) -> dict[Job, str]:
    """Run each job once those that it needs have succeeded. Returns the reasons for those that did not."""
    width = args.jobs or (len(jobs) if args.slurm else usable_cores())
    logs = workspace.folder / "logs"
    logs.mkdir(exist_ok=True)
    watch = Watch(jobs)
    waiting = list(jobs)
    running: dict[Job, Local | Slurm] = {}
    failed: dict[Job, str] = {}

    def begin(job: Job) -> None:
        waiting.remove(job)
        for need in job.needs:
            if need in failed:
                raise subprocess.SubprocessError(f"not run, since it needs {need.name}")
        watch.check_script(job)
        if not isinstance(job, Scoring):
            workspace.make_room(job)
        running[job] = start(job, args, logs, width, running.values())

    def end(job: Job) -> None:
        seconds = running.pop(job).result()
        watch.check_script(job)
        watch.check_env(job)
        ledger.add(job, seconds)
        if not isinstance(job, Scoring):
            workspace.record(job, finished=True)

    with tqdm(total=len(jobs), bar_format="{l_bar}{bar}| {n}/{total} jobs [{elapsed}{postfix}]") as bar:
        try:
            while waiting or running:
                unfinished = {*waiting, *running}
                ready = [job for job in waiting if unfinished.isdisjoint(job.needs)]
                steps = [(begin, job) for job in ready[: width - len(running)]]
                steps += [(end, job) for job, process in running.items() if process.done()]
                for step, job in steps:
                    try:
                        step(job)
                    except subprocess.SubprocessError as error:
                        failed[job] = str(error)
                if steps:
                    left = [job.name for job in (*waiting, *running)]
                    bar.set_postfix_str(ledger.time_left(left, width), refresh=False)
                    bar.update(len(jobs) - len(left) - bar.n)
                else:
                    time.sleep(0.2)
        finally:
            for process in running.values():
                process.stop()
    return failed


def jobs_left(args: Args, study: Study, code: dict[str, str], ledger: Ledger, workspace: Workspace) -> list[Job]:
    everything = Plan(study, workspace.folder, code).jobs()
    wanted = [job for job in everything if job.seed in (args.seeds or study.seeds)]
    if args.only:
        wanted = [job for job in wanted if any(fnmatch(job.name, pattern) for pattern in args.only)]
        if not wanted:
            raise Refusal(f"no job's name matches --only: they run from {everything[0].name} to {everything[-1].name}")
    else:  # agents and anchors are made, or made again, only for a score that needs them
        wanted = [job for job in wanted if isinstance(job, Scoring)]

    def is_finished(job: Job) -> bool:
        return bool(ledger.played(job, study.episodes)) if isinstance(job, Scoring) else workspace.is_finished(job)

    jobs = with_needs(wanted, skip=set(filter(is_finished, everything)))
    check_jobs(jobs, study)
    return jobs


def hold(locks: ExitStack, path: Path) -> None:
    busy = f"another process is running the study in {path.parent}: wait for it, or stop it"
    locks.enter_context(files.lock(path, busy))


def experiment(args: Args) -> None:
    study = read_study(args.study.expanduser())
    text = args.study.expanduser().read_bytes()
    if set(args.seeds) - set(study.seeds):
        raise Refusal(f"--seeds must be among the study's, {study.seeds}: add to `seeds` in {args.study}")
    if args.jobs is not None and args.jobs < 1:
        raise Refusal(f"--jobs is {args.jobs}: use 1 or more")
    code = current_code(study)
    runs = args.runs_dir.expanduser() / study.name
    results = args.results_dir.expanduser() / study.name

    with ExitStack() as locks:
        if not args.dry_run:
            hold(locks, results / "study.toml")
            hold(locks, runs / "jobs.json")
        ledger = Ledger(results, runs)
        workspace = Workspace(runs, ledger)
        jobs = jobs_left(args, study, code, ledger, workspace)
        if args.dry_run:
            for job in jobs:
                print(f"{job.command}  # {job.name}")
            print(f"Jobs left: {len(jobs)}. The results are in {results}.", file=sys.stderr)
            return
        is_unchanged = ledger.is_old and not jobs and text == (results / "study.toml").read_bytes()
        if not is_unchanged:  # an old folder is written anew only when there is something to add
            ledger.begin(text, code)
        failed = run(jobs, args, ledger, workspace) if jobs else {}

    for job, reason in failed.items():
        print(f"{job.name}: {reason}", file=sys.stderr)
    if failed:
        raise Refusal(f"{len(failed)} of {len(jobs)} jobs did not finish: mend the cause, and run this command again")
    print(f"Ran {len(jobs)} jobs. The results are in {results}; experiments/report.py makes the tables.")


def main(argv: list[str] | None = None) -> None:
    words = sys.argv[1:] if argv is None else argv
    stitch_eval.run_command(lambda: experiment(stitch_eval.parse_flags(Args, words, __doc__)))


if __name__ == "__main__":
    for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):  # an exit stops the jobs, which then save
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    main()
