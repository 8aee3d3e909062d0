"""A study's folder of results. Each row carries the fingerprint of its job, so no edit to the study loses any."""

import csv
import io
import json
from collections import defaultdict
from pathlib import Path
from statistics import mean

from tqdm import tqdm

from envs import Refusal, files
from envs.files.fingerprints import fingerprint
from experiments.jobs import OWN_SCORES, SCORES, Job, Scoring, Training
from experiments.study import short_name
from experiments.upgrade import CURVES, TIMES, curve_files, gather_curves, is_old, remove_curve_files, upgrade
from tools.comparing.curves import Curve, Row, curves_of, number, read_curves, read_rows, smoothed
from tools.comparing.score_rows import SIDES, VISUALS, score_rows


def read_table(path: Path) -> list[Row]:
    if not path.exists():
        return []
    if path.name == TIMES:
        return read_rows(path, "job", "seconds", "fingerprint")
    if path.name == CURVES:
        return read_rows(path, "job", "fingerprint", "global_step")
    return score_rows(path)


def write_table(path: Path, rows: list[Row]) -> None:
    text = io.StringIO()
    writer = csv.DictWriter(text, dict.fromkeys(name for row in rows for name in row), lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    files.write_file(path, text.getvalue().encode(errors="backslashreplace"))


def thinned(metrics: Path) -> list[Row]:
    """A run's curves, with few enough points to commit."""
    curves = read_curves(metrics)
    returns = curves["charts/episodic_return"]
    curves["charts/episodic_return"] = smoothed(returns, max(returns, default=1))
    rows = []
    for step in sorted({step for curve in curves.values() for step in curve}):
        values = {name: f"{curve[step]:.5g}" if step in curve else "" for name, curve in curves.items()}
        rows.append({"global_step": f"{step:.0f}"} | values)
    return rows


def to_commit(row: Row, source: Path, folder: Path) -> Row:
    """A job's row as the results keep it. The study's file has the training flags, so a hash of them will do."""
    row = row | {name: files.to_hint(files.from_hint(row[name], source), folder) for name in VISUALS}
    for side in SIDES:
        variation = "untrained" if row[side].startswith("untrained:") else Path(row[side]).name.rsplit("_", 2)[0]
        training = {"variation": variation, "code": fingerprint(row[f"{side}_training"])}
        row[f"{side}_training"] = json.dumps(training, separators=(",", ":"))
    return row


class Ledger:
    def __init__(self, folder: Path, runs: Path) -> None:
        self.folder = folder
        self.tables = {name: read_table(folder / name) for name in (SCORES, OWN_SCORES, CURVES, TIMES)}
        self.is_old = is_old(self.tables)
        if self.is_old:
            upgrade(self.tables, folder, runs)
        gather_curves(self.tables, folder)
        self.index()

    def index(self) -> None:
        self.by_job: dict[tuple[str, str], list[Row]] = defaultdict(list)
        for name, rows in self.tables.items():
            for row in rows:
                self.by_job[name, row.get("fingerprint", "")].append(row)

    def rows(self, job: Job, table: str) -> list[Row]:
        """A job that was stored with no hash of its code is matched on its settings."""
        return self.by_job[table, job.fingerprint] or self.by_job[table, job.settings]

    def played(self, job: Scoring, episodes: int) -> list[list[Row]]:
        """The first so many episodes of each agent that the job played. None at all if any is missing."""
        cells: dict[tuple[str, ...], dict[float, Row]] = defaultdict(dict)
        for row in self.rows(job, job.table):
            cell = short_name(row["encoder"]), row["play_visual"], row["method"], row["num_anchors"]
            if row["episode_seed"]:
                cells[cell][float(row["episode_seed"])] = row
        whole = [[rows[seed] for seed in sorted(rows)[:episodes]] for rows in cells.values() if len(rows) >= episodes]
        return whole if len(whole) >= job.cells else []

    def seconds(self, job: Job) -> float | None:
        rows = self.rows(job, TIMES)
        return number(rows[0]["seconds"], f"the time of {job.name} in {self.folder / TIMES}") if rows else None

    def curves(self, job: Training) -> dict[str, Curve]:
        return curves_of(self.rows(job, CURVES), self.folder / CURVES)

    def begin(self, study: bytes, code: dict[str, str]) -> None:
        """Keep what the report needs to tell which rows are the study's."""
        if curve_files(self.folder):
            write_table(self.folder / CURVES, self.tables[CURVES])
            remove_curve_files(self.folder)
        if self.is_old:
            for name in (SCORES, OWN_SCORES, TIMES):  # the times come last, since they tell that the folder is old
                if self.tables[name]:
                    write_table(self.folder / name, self.tables[name])
        files.write_file(self.folder / "code.json", json.dumps(code, indent=2).encode() + b"\n")
        files.write_file(self.folder / "study.toml", study)

    def put(self, job: Job, table: str, rows: list[Row]) -> None:
        path = self.folder / table
        with files.lock(path):  # stitch_eval.py may be adding to it by hand
            others = [row for row in read_table(path) if row.get("fingerprint") != job.fingerprint]
            self.tables[table] = others + [row | {"fingerprint": job.fingerprint} for row in rows]
            write_table(path, self.tables[table])
        self.index()

    def add(self, job: Job, seconds: float) -> None:
        if isinstance(job, Scoring):
            self.put(job, job.table, [to_commit(row, job.output.parent, self.folder) for row in read_table(job.output)])
        if isinstance(job, Training):
            metrics = job.output.with_name("metrics.csv")
            if not metrics.exists():  # an agent that was copied in, whose curve and time are unknown
                return
            labels = {"job": job.name, "fingerprint": job.fingerprint}
            self.put(job, CURVES, [labels | row for row in thinned(metrics)])
            seconds = number(read_rows(metrics, "seconds")[-1]["seconds"], f"the last time in {metrics}")
        if not self.by_job[TIMES, job.fingerprint]:  # a second run only finds its work done
            self.put(job, TIMES, [{"job": job.name, "seconds": f"{seconds:.1f}"}])

    def expected_seconds(self, name: str) -> float:
        """The mean time of the finished jobs most like it: those whose names start with the most of its words."""
        words = name.split("_")
        for count in range(len(words), 0, -1):
            alike = [row for row in self.tables[TIMES] if row["job"].split("_")[:count] == words[:count]]
            if alike:
                return mean(number(row["seconds"], f"a time in {self.folder / TIMES}") for row in alike)
        return 30

    def time_left(self, names: list[str], width: int) -> str:
        if not names or not any(row["job"].startswith("train_") for row in self.tables[TIMES]):
            return ""
        seconds = sum(map(self.expected_seconds, names)) / min(width, len(names))
        return f"about {tqdm.format_interval(seconds)} left"


def read_code(folder: Path) -> dict[str, str]:
    path = folder / "code.json"
    try:
        return dict(json.loads(path.read_bytes())) if path.exists() else {}
    except (ValueError, TypeError):
        raise Refusal(f"{path} is damaged: run the study again, which writes it") from None
