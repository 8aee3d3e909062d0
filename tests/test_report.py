"""experiments/report.py, on the committed results and on a small stored study."""

import csv
import shutil
from collections import defaultdict
from pathlib import Path
from statistics import mean

import pytest
from conftest import ROOT, call, refusal, rows

from experiments import report
from experiments.results import read_games, same_visual
from experiments.upgrade import choose_default
from tools.comparing import plots
from tools.comparing.outputs import MARK
from tools.comparing.summaries import summarise


@pytest.fixture
def quickly(monkeypatch):
    """Rendering the figures is most of a report's time."""
    monkeypatch.setattr(plots, "picture", lambda *_, **__: MARK.encode())


@pytest.fixture
def study():
    return Path(shutil.copytree(ROOT / "tests/old_study", "results/tiny"))


def save(path, table, **options):
    with open(path, "w", newline="", encoding=options.pop("encoding", "utf-8")) as file:
        writer = csv.DictWriter(file, table[0], **options)
        writer.writeheader()
        writer.writerows(table)


@pytest.mark.slow
def test_the_committed_pages_are_what_the_committed_scores_give(quickly):
    shutil.copytree(ROOT / "results", "results", ignore=shutil.ignore_patterns("img"))
    Path("docs").mkdir()
    shutil.copy(ROOT / "docs/results.md", "docs")
    call(report)
    for page in ("docs/results.md", "results/appendix.md"):
        assert Path(page).read_text() == (ROOT / page).read_text()
        assert "|  |" not in Path(page).read_text()
    assert all((ROOT / picture).exists() for picture in Path().glob("*/img/*"))


def test_the_headline_against_the_raw_rows():
    scores = defaultdict(list)
    for row in rows(ROOT / "results/carracing/scores.csv"):
        if not row["encoder"].startswith("untrained:"):
            scores[row["method"]].append(float(row["score"]))
    [game] = read_games(ROOT / "results/carracing")
    grids = {grid.title: grid for grid in game.grids("greedy")}
    for method in ("naive", "relative", "svd", "ridge", "kernel"):
        assert grids[method].summary().mean == pytest.approx(mean(scores[method]))
    assert grids["relative"].paper["red", "green"] == 810
    assert len(grids["default"].cells) == 24 and grids["default"].summary().seeds == 4


@pytest.mark.parametrize(("kernel", "default"), [(0.90, "ridge"), (0.92, "ridge"), (0.94, "kernel")])
def test_old_rows_get_the_smallest_map_within_the_noise(kernel, default):
    agreements = {"svd": 0.8, "ridge": 0.9, "kernel": kernel}  # of 100 held-out anchors: the noise is 0.024 to 0.03
    pair = [{"method": name, "action_agreement": value, "num_anchors": "500"} for name, value in agreements.items()]
    choose_default(pair, "carracing")
    assert [row["method"] for row in pair if row["default"] == "1"] == [default]


def test_there_is_no_default_row_without_every_candidate(study):
    table = rows(study / "scores.csv")
    save(study / "scores.csv", [row | {"default": 1} if row["method"] == "ridge" else row for row in table])
    titles = [grid.title for grid in read_games(study)[0].grids("greedy")]
    assert "default" not in titles and "untrained encoder, best-agreeing map" in titles


def test_nothing_is_replaced_that_was_not_asked_for(study, quickly):
    call(report)
    page = Path("docs/results.md")
    page.write_text(f"Before.\n{page.read_text()}After.\n")
    written = {path: path.read_bytes() for path in Path("docs").rglob("*.*")}
    call(report, "--results", study)
    call(report)
    assert {path: path.read_bytes() for path in Path("docs").rglob("*.*")} == written
    assert "ridge" in (study / "report.md").read_text()

    Path("thesis.md").write_text("mine")
    assert "thesis.md" in refusal(report, "--out", "thesis.md")
    Path("docs/img/results_headline.png").write_text("mine")
    assert "results_headline.png" in refusal(report)
    assert Path("thesis.md").read_text() == Path("docs/img/results_headline.png").read_text() == "mine"


@pytest.mark.slow
def test_folders_of_one_name_keep_their_own_pictures_and_columns():
    folders = [shutil.copytree(ROOT / "tests/old_study", f"{parent}/a|b") for parent in ("one", "two")]
    call(report, "--results", *folders, "--out", "page.md")
    assert len(list(Path("img").glob("*.png"))) == 1 + 2 * 2
    assert r"| CarRacing in a\|b, greedy | CarRacing in a\|b 2, greedy |" in Path("page.md").read_text()


def test_tiny_scores_show(study, quickly):
    save(study / "scores.csv", [row | {"score": 1.2e-4} for row in rows(study / "scores.csv")])
    (study / "scores_own_anchors.csv").unlink()
    call(report, "--results", study)
    assert "| ridge | 1 | 0.00012 | 0.00012 |" in (study / "report.md").read_text()


def test_two_replicates_give_a_range_that_is_called_so():
    assert report.with_spread(summarise([-12, -10]), "z.0f") == "-11, range -12 to -10"


@pytest.mark.parametrize("options", [{"delimiter": ";"}, {"delimiter": "\t"}, {"encoding": "utf-8-sig"}])
def test_scores_that_a_spreadsheet_saved(study, options):
    before = [grid.cells for grid in read_games(study)[0].grids("greedy")]
    save(study / "scores.csv", rows(study / "scores.csv")[::-1], **options)
    assert [grid.cells for grid in read_games(study)[0].grids("greedy")] == before


def test_scores_that_pandas_saved(study):
    before = [grid.cells for grid in read_games(study)[0].grids("greedy")]
    save(study / "scores.csv", [row | {"default": float(row["default"])} for row in rows(study / "scores.csv")])
    assert [grid.cells for grid in read_games(study)[0].grids("greedy")] == before


def test_colours_that_a_spreadsheet_took_for_numbers():
    assert same_visual("008000", "8000") and same_visual("123e45", "1.23E+47")
    assert not same_visual("008000", "800000") and not same_visual("1e5000", "2e5000")


@pytest.mark.parametrize("score", ["", "NaN"])
def test_a_score_that_is_no_number_is_refused(study, score):
    first, *rest = rows(study / "scores.csv")
    save(study / "scores.csv", [first | {"score": score}, *rest])
    assert "scores.csv" in refusal(report)
