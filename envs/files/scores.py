"""A scores file: a row for each episode, shared by any number of writers and open to a spreadsheet."""

import csv
import itertools
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from envs.files import append_line, csv_line, lock, replacing, write_file
from envs.files.fingerprints import fingerprint
from envs.names import Refusal

MAX_SCORES_BYTES = 2**30
SCORE_COLUMNS = (
    *("env_id", "encoder", "controller", "encoder_visual", "encoder_seed", "controller_visual", "controller_task"),
    *("controller_seed", "play_visual", "head", "method", "default", "num_anchors", "actions", "renderer"),
    *("sticky_actions", "action_agreement", "cka", "episode_seed", "score", "length", "capped", "ending", "key"),
)  # which every scores file has


def csv_lines(path: Path) -> tuple[str, Iterator[list[str]]]:
    """A scores file's separator, and its lines as lists of cells."""

    def lines() -> Iterator[list[str]]:
        with path.open(newline="", encoding="utf-8-sig") as file:
            yield from csv.reader(file, delimiter=delimiter)

    with path.open(encoding="utf-8-sig") as file:
        delimiter = max(",;\t", key=file.readline(2**16).count)
    return delimiter, lines()


def column_names(header: list[str]) -> list[str]:
    return [name.strip().lower().replace(" ", "_") for name in header]


def read_scores(path: str | os.PathLike[str]) -> Iterator[dict[str, str]]:
    """A scores file's rows, as written or as a spreadsheet saved them."""
    path = Path(path).expanduser()
    if not path.is_file():
        raise Refusal(f"there is no scores file at {path}: check the path")
    if path.stat().st_size > MAX_SCORES_BYTES:
        raise Refusal(f"{path} is over {MAX_SCORES_BYTES >> 30} GiB, the limit for scores: use another file")
    try:
        _, lines = csv_lines(path)
        columns = column_names(next(lines, []))
        for name in SCORE_COLUMNS:
            if columns.count(name) != 1:
                fix = "delete any title above its header, or restore that header"
                raise Refusal(f"the first line of {path} must name the column {name!r} once: {fix}")
        for number, cells in enumerate(lines, 2):
            row = dict(itertools.zip_longest(columns, map(str.strip, cells[: len(columns)]), fillvalue=""))
            if row["env_id"]:
                yield checked_row(row, f"line {number} of {path}")
    except UnicodeError:
        raise Refusal(f"{path} is not in UTF-8: save it as CSV UTF-8, or use another file") from None
    except csv.Error as error:
        fix = "its first line must be the header, with commas, semicolons or tabs. Mend it, or use another file"
        raise Refusal(f"{path} is not a scores file ({error}): {fix}") from None


def checked_row(row: dict[str, str], place: str) -> dict[str, str]:
    if not row["key"]:
        raise Refusal(f"{place} has no key, so it is cut short or shifted: mend or delete it")
    for name in ("episode_seed", "score", "length", "capped") if row["episode_seed"] else ():
        if not re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", row[name]):
            fix = "write it with a decimal point and nothing between the thousands, or delete the line"
            raise Refusal(f"{place} has {row[name]!r} for its {name}: {fix}")
    for name in ("encoder_visual", "controller_visual", "play_visual", "background"):
        if row.get(name, "").isdigit():  # a spreadsheet takes the colour 008000 for the number 8000
            row[name] = row[name].zfill(6)
    return row


class Scores:
    """A file that gains rows. It is locked for each row, and read again if anything else has changed it."""

    def __init__(self, path: Path, columns: Sequence[str]) -> None:
        self.path = path
        self.wanted = columns
        self.keys: set[str] = set()
        self.results: dict[tuple[str, str], dict[int, tuple[float, int, int, str]]] = defaultdict(dict)
        self.state: Any = None
        if path.is_dir():
            raise Refusal(f"{path} is a folder: name a file for the scores, such as {path / 'scores.csv'}")
        with lock(path):
            self.catch_up()

    def current_state(self) -> Any:
        status = self.path.stat()
        return status.st_ino, status.st_size, status.st_mtime_ns

    def catch_up(self) -> None:
        if not self.path.exists() or not self.path.stat().st_size:
            write_file(self.path, csv_line(self.wanted).encode())
        if self.current_state() == self.state:
            return
        self.keys.clear()
        for row in read_scores(self.path):
            self.remember(row)
        self.delimiter, lines = csv_lines(self.path)
        header = next(lines)
        missing = [name for name in self.wanted if name.lower() not in column_names(header)]
        with self.path.open("rb") as file:
            file.seek(-1, os.SEEK_END)
            ends_in_a_line_break = file.read() == b"\n"
        if missing or not ends_in_a_line_break:
            self.rewrite(header, missing, lines)
        self.columns = column_names(header + missing)
        self.state = self.current_state()

    def rewrite(self, header: list[str], missing: list[str], lines: Iterator[list[str]]) -> None:
        """Add empty columns after the header's last. Every cell stays as it is."""
        with replacing(self.path) as partial, partial.open("w", newline="", encoding="utf-8") as file:
            writer = csv.writer(file, delimiter=self.delimiter, lineterminator="\n")
            writer.writerow(header + missing)
            for cells in lines:
                writer.writerow(cells[: len(header)] + [""] * len(missing) + cells[len(header) :])

    def remember(self, row: dict[str, Any]) -> None:
        self.keys.add(row["key"])
        if row.get("agent_hash") and row.get("episode_seed") not in (None, ""):
            seed, length, capped = (int(float(row[name])) for name in ("episode_seed", "length", "capped"))
            results = self.results[row["agent_hash"], row["env_hash"]]
            results.pop(seed, None)  # so that they stay in the order of their rows
            results[seed] = float(row["score"]), length, capped, row["ending"]

    def find(self, labels: dict[str, Any], seeds: range) -> list[dict[str, Any]]:
        """The results of those of these episodes that have been played, under whatever name. The oldest is first."""
        names = ("episode_seed", "score", "length", "capped", "ending")
        results = self.results[labels["agent_hash"], labels["env_hash"]].items()
        return [dict(zip(names, (seed, *result), strict=True)) for seed, result in results if seed in seeds]

    def add(self, row: dict[str, Any]) -> dict[str, Any]:
        """Write the row, unless the file has it."""
        row = row | {"key": fingerprint(row)}
        with lock(self.path):
            self.catch_up()
            if row["key"] not in self.keys:
                cells = {name.lower(): value for name, value in row.items()}
                append_line(self.path, csv_line(map(cells.get, self.columns), self.delimiter))
                self.state = self.current_state()
            self.remember(row)
        return row
