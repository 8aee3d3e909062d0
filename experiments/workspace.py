"""A study's folder of agents and anchors. One that was made with other settings or code is set aside, not lost."""

import json
from pathlib import Path
from typing import Any

from envs import Refusal, files
from experiments.jobs import Collecting, Job, Training
from experiments.ledger import Ledger
from experiments.upgrade import TIMES


class Workspace:
    """jobs.json says which job last worked under each name. Files that it does not list are left to the scripts."""

    def __init__(self, folder: Path, ledger: Ledger) -> None:
        self.folder = folder
        self.ledger = ledger
        self.path = folder / "jobs.json"
        try:
            self.holders: dict[str, Any] = dict(json.loads(self.path.read_bytes())) if self.path.exists() else {}
        except (ValueError, TypeError):
            raise Refusal(f"{self.path} is damaged: delete it, and each job will check its own files") from None

    def holder(self, job: Job) -> dict[str, Any]:
        if job.name in self.holders:
            return self.holders[job.name]
        earlier = [row["fingerprint"] for row in self.ledger.tables[TIMES] if row["job"] == job.name]
        is_another = earlier and not self.ledger.rows(job, TIMES)
        return {"fingerprint": earlier[-1] if is_another else job.fingerprint, "views": {}, "finished": False}

    def is_stale(self, job: Job) -> bool:
        holder = self.holder(job)
        views = views_of(job)
        has_other_frames = any(views.get(name, code) != code for name, code in holder["views"].items())
        return holder["fingerprint"] != job.fingerprint or has_other_frames

    def is_finished(self, job: Job) -> bool:
        holder = self.holder(job)
        has_views = views_of(job).keys() <= holder["views"].keys()
        return holder["finished"] and has_views and not self.is_stale(job) and job.output.exists()

    def record(self, job: Job, finished: bool) -> None:
        views = {} if self.is_stale(job) else self.holder(job)["views"]
        self.holders[job.name] = {"fingerprint": job.fingerprint, "views": views | views_of(job), "finished": finished}
        files.write_file(self.path, json.dumps(self.holders, indent=2).encode() + b"\n")

    def make_room(self, job: Job) -> None:
        path = job.output.parent if isinstance(job, Training) else job.output
        aside = self.folder / "replaced"
        if self.is_stale(job) and path.exists():
            aside.mkdir(exist_ok=True)
            path.replace(aside / f"{self.holder(job)['fingerprint']}_{path.name}")
        self.record(job, finished=False)
        if isinstance(job, Training):  # an edit that is undone brings its agent back
            for earlier in (aside / f"{name}_{path.name}" for name in (job.fingerprint, job.settings)):
                if earlier.exists() and not path.exists():
                    earlier.replace(path)


def views_of(job: Job) -> dict[str, str]:
    return job.views if isinstance(job, Collecting) else {}
