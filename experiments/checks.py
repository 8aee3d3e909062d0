"""What the scripts themselves say of a study before it runs: whether its flags can work, and which code it uses."""

import contextlib
import hashlib
import re
import shlex
import subprocess
from functools import cache
from pathlib import Path
from typing import Any

import envs
import stitch_eval
from envs import Refusal
from envs.files.fingerprints import fingerprint, script_code
from experiments.jobs import Collecting, Job, Plan, Scoring, Training, view_name
from experiments.launchers import ROOT
from experiments.study import Study, blaming


def script_path(job: Job) -> Path:
    is_users = isinstance(job, Training) and job.variation.script
    return Path(job.script) if is_users else ROOT / job.script


@cache
def load_script(path: Path, content: bytes) -> Any:
    return stitch_eval.load_script(str(path))


def script_of(job: Job) -> Any:
    path = script_path(job)
    script = load_script(path, path.read_bytes())
    if not hasattr(script, "parse_args"):
        raise Refusal(f"{path} has no parse_args: name a copy of a trainer")
    return script


def parse(job: Job) -> Any:
    try:
        return script_of(job).parse_args(job.flags)
    except Refusal as error:
        raise Refusal(f"{job.name} cannot run: {error}") from None
    except SystemExit:  # tyro has said why
        raise Refusal(f"{job.name} cannot run: mend the study's flags for {job.script}") from None


def check_jobs(jobs: list[Job], study: Study) -> None:
    """Jobs that differ only in their replicate have the same flags, so the last of them stands for all."""
    kinds = {re.sub(r"_\d+(_greedy|_sampled)?$", "", job.name): job for job in jobs}
    for job in kinds.values():
        args = parse(job)
        if isinstance(job, Collecting) or not any(isinstance(need, Collecting) for need in job.needs):
            continue
        key = "own_anchors" if job.kind.startswith("own") else "num_anchors"
        wanted = max(args.num_anchors, default=0) if isinstance(job, Scoring) else args.num_anchors
        if wanted > getattr(study, key):
            raise Refusal(f"{job.name} takes {wanted:,} anchors: raise `{key}`, or give it a lower --num-anchors")


def setup_of(job: Training) -> envs.Setup:
    return script_of(job).make_setup(parse(job))


def first_agent(job: Job) -> Training:
    return job if isinstance(job, Training) else first_agent(job.needs[0])


class Watch:
    """Work that edited code does would be stored under the hash of the code that the study began with."""

    def __init__(self, jobs: list[Job]) -> None:
        self.scripts = {path: script_code(path) for path in set(map(script_path, jobs))}
        agents = {agent.variation.name: agent for agent in map(first_agent, jobs)}
        self.setups = {name: setup_of(agent) for name, agent in agents.items()}
        self.env_codes = {name: envs.env_code(setup) for name, setup in self.setups.items()}

    def check_script(self, job: Job) -> None:
        path = script_path(job)
        with contextlib.suppress(SyntaxError, OSError):
            if script_code(path) == self.scripts[path]:
                return
        raise subprocess.SubprocessError(f"{path} has been edited since the study began")

    def check_env(self, job: Job) -> None:
        name = first_agent(job).variation.name
        with contextlib.suppress(Exception):  # half an edit can raise anything
            if envs.env_code(self.setups[name]) == self.env_codes[name]:
                return
        raise subprocess.SubprocessError(f"{self.setups[name].env_id} has been edited since the study began")


def named_files(flags: str) -> list[str]:
    """Hashes of the files and agents that flags name, such as that of --init-from."""
    hashes = []
    for word in shlex.split(flags):
        path = Path(word.partition("=")[2] if word.startswith("--") else word).expanduser()
        for file in filter(Path.is_file, [path, path / "agent.pt"]):
            with file.open("rb") as stream:
                hashes.append(hashlib.file_digest(stream, "sha256").hexdigest())
    return hashes


def current_code(study: Study) -> dict[str, str]:
    """A hash for each script, variation and view, of what the study's file names but does not hold."""
    code = {
        "collect_anchors.py": fingerprint(script_code(ROOT / "collect_anchors.py"), named_files(study.anchor_flags)),
        "stitch_eval.py": fingerprint(script_code(ROOT / "stitch_eval.py"), named_files(study.stitch_flags)),
    }
    plan = Plan(study, Path("runs"))
    for one in study.variations:
        job = plan.train(one, one.heads[0], study.seeds[0])
        setup = setup_of(job)
        files = named_files(f"{study.train_flags} {one.flags}")
        with blaming(one.name):
            code[one.name] = fingerprint(script_code(script_path(job)), envs.env_code(setup), setup.picture, files)
            for visual in (one.visual, *one.play_visuals):
                if view_name(one, visual) not in code:
                    view = setup.under(visual)
                    code[view_name(one, visual)] = fingerprint(envs.env_code(view), view.picture)
    return code
