"""experiments/: planning a study, running it, and changing it."""

import os
import re
import shlex
import shutil
import signal
import subprocess
import time
from pathlib import Path
from statistics import mean

import pytest
import torch
from conftest import PRETRAINED, ROOT, call, refusal, rows, start
from PIL import Image

import ppo_carracing
from envs import Refusal
from experiments import checks, launchers, report, run_study
from experiments.jobs import Plan, Scoring
from experiments.ledger import Ledger, write_table
from experiments.results import read_games
from experiments.study import options, read_study
from stitch_eval import INCIDENTAL
from tools import compare
from tools.comparing.summaries import grouped

STUDIES = ROOT / "experiments/studies"
TINY = (STUDIES / "tiny.toml").read_text()
SMALL = """
suite = "carracing"
heads = ["absolute"]
methods = ["ridge"]
episodes = 2
num_anchors = 30
own_anchors = 0
train_flags = "--num-envs 2 --num-steps 8 --total-timesteps 16 --eval-episodes 1 --frame-skip 8 --num-workers 1"
anchor_flags = "--steps 50"
stitch_flags = "--max-steps 5"
variations = [
    { name = "green", visual = "green", roles = ["controller"] },
    { name = "red", visual = "red", roles = ["encoder"] },
]
"""
SCORING = ["score_green_absolute_1_greedy", "stitch_green_absolute_1_greedy", "score_red_absolute_1_greedy"]


class InThisProcess:
    """In place of a job's own process, which takes seconds to import torch."""

    def __init__(self, job, *_):
        self.job = job

    def done(self):
        return True

    def result(self):
        try:
            checks.script_of(self.job).main(self.job.flags)
        except SystemExit as stop:
            raise subprocess.SubprocessError(stop.code) from None
        return 1.0


@pytest.fixture
def run(monkeypatch):
    """Run a study's text, and give the names of the jobs that were started."""

    def run(text, *flags):
        started = []
        monkeypatch.setattr(run_study, "start", lambda job, *_: started.append(job.name) or InThisProcess(job))
        Path("study.toml").write_text(text)
        call(run_study, "study.toml", "--jobs", 1, *flags)
        return started

    return run


@pytest.fixture
def left(capsys):
    def left(text, *flags):
        Path("study.toml").write_text(text)
        capsys.readouterr()
        call(run_study, "study.toml", "--dry-run", *flags)
        printed = capsys.readouterr()
        names = [shlex.split(line)[-1] for line in printed.out.splitlines()]
        assert f"Jobs left: {len(names)}." in printed.err
        return names

    return left


@pytest.fixture(scope="module")
def small_study(tmp_path_factory):
    return tmp_path_factory.mktemp("small")


@pytest.fixture
def finished(small_study, run):
    """SMALL's runs and results, moved here from wherever they were made."""
    if not (small_study / "results").exists():
        run(SMALL, "--runs-dir", small_study / "runs", "--results-dir", small_study / "results")
    shutil.copytree(small_study, ".", dirs_exist_ok=True)


def reported(title="ridge", key=("red", "green")):
    [game] = read_games(Path("results/study"))
    return next(grid for grid in game.grids("greedy") if grid.title == title).cell(key).mean


def flag(job, name):
    return job.flags[job.flags.index(name) + 1]


# ---- Planning ----


@pytest.mark.parametrize("path", sorted(STUDIES.glob("*.toml")), ids=lambda path: path.stem)
def test_a_shipped_study_is_in_order_and_never_joins_equal_seeds(path):
    study = read_study(path)
    jobs = Plan(study, Path("runs")).jobs()
    assert len({job.name for job in jobs}) == len({job.fingerprint for job in jobs}) == len(jobs)
    for index, job in enumerate(jobs):
        assert set(job.needs) <= set(jobs[:index])
        if isinstance(job, Scoring) and job.kind != "score":
            *encoders, controller = [flag(need, "--seed") for need in job.needs if need.kind == "train"]
            assert controller not in encoders
    checks.check_jobs(list({job.kind: job for job in jobs}.values()), study)


def test_the_carracing_study_covers_the_papers_table_2():
    jobs = Plan(read_study(STUDIES / "carracing.toml"), Path("runs")).jobs()
    assert sum(job.kind == "train" for job in jobs) == 4 * (7 * 2 + 1)
    stitches = [job for job in jobs if job.kind.startswith("stitch")]
    assert sum(len(job.needs) - 2 for job in stitches) == 4 * 2 * 24
    assert len({flag(job, "--anchors") for job in stitches}) == 1


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('suite = "carracing"', "", "`suite` is missing"),
        ("episodes", "episods", "`episods` is not a key"),
        ("seeds = [1]", 'seeds = ["one"]', "`seeds`"),
        ('"ridge"', '"magic"', "`methods` has 'magic'"),
        ('visual = "red"', 'visual = "purple"', "`variations[1].visual`"),
        ('name = "red"', 'name = "../red"', "`variations[1].name`"),
        ('name = "red"', 'name = "red", script = "absent.py"', "`variations[1].script`"),
        ('name = "red"', 'name = "red", flags = "--seed=4"', "--seed, which the study sets"),
        ('visual = "green"', 'visual = "green", task = "slow"', "`variations[0]`"),
        ("episodes = 2", "episodes = ", "line 6"),
    ],
)
def test_a_mistake_is_reported_with_its_key(old, new, message):
    Path("study.toml").write_text(TINY.replace(old, new, 1))
    with pytest.raises(Refusal) as refused:
        read_study(Path("study.toml"))
    assert message in str(refused.value)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("old", "new", "job"),
    [
        ("own_anchors = 80", "own_anchors = 1", "anchors_own_green_1"),
        ("episodes = 2", "episodes = 200000", "score_green_absolute_1_greedy"),
        ("--max-steps", "--max-stepz", "score_green_absolute_1_greedy"),
        ("--num-anchors 16", "--num-anchors 61", "train_green_relative_1"),
        ('name = "red"', 'name = "red", flags = "--gamma 2"', "train_red_absolute_1"),
    ],
)
def test_flags_that_cannot_work_are_refused_before_any_training(old, new, job):
    Path("study.toml").write_text(TINY.replace(old, new, 1))
    assert job in refusal(run_study, "study.toml", "--dry-run")
    assert os.listdir() == ["study.toml"]


def test_a_study_as_people_save_it():
    typed = TINY.replace('"carracing"', '"CarRacing"').replace("seeds = [1]", "Seeds = 1").replace("= 60", "= 6e1")
    Path("tiny.toml").write_text(typed.replace('visual = "red"', 'visual = "Red"'), "utf-8-sig", newline="\r\n")
    assert read_study(Path("tiny.toml")) == read_study(STUDIES / "tiny.toml")


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ('visual = "plain"', "`variations[1].env_id`: it is missing"),
        ('env_id = "b:Catch-v0", visual = "plain"', "would be stitched with a:Catch-v0"),
        ('env_id = "a:Catch-v0", visual = "night"', "`variations[1].visual`: 'night' is not KEY=VALUE"),
    ],
)
def test_a_mistake_in_a_study_of_a_users_env(second, message):
    first = 'name = "one", env_id = "a.py:Catch-v0", visual = "plain"'
    Path("study.toml").write_text(f'suite = "gym"\nvariations = [{{ {first} }}, {{ name = "two", {second} }}]')
    assert message in refusal(run_study, "study.toml", "--dry-run")


def test_keywords_are_not_cut_down_as_paths_are():
    assert options(["--task", "map=easy/1", "--anchors", "runs/a.npz"]) == {
        "task": ["map=easy/1"],
        "anchors": ["a.npz"],
    }


def test_a_study_takes_the_same_flags_to_be_incidental_as_a_trainer():
    assert set(ppo_carracing.FREE_FLAGS) == set(INCIDENTAL)


def test_the_time_left_comes_from_the_most_alike_jobs():
    Path("times.csv").write_text("job,seconds,fingerprint\ntrain_pong_absolute_1,600,a\ntrain_boxing_absolute_1,3000,b")
    ledger = Ledger(Path(), Path())
    jobs = ["train_boxing_relative_1", "train_breakout_1", "anchors_pong"]
    assert ledger.time_left(jobs[:1], width=2) == "about 50:00 left"
    assert ledger.time_left(jobs, width=2) == "about 40:15 left"  # (3000 + 1800 + 30) / 2


# ---- Running ----


@pytest.mark.slow
def test_the_tiny_study_survives_a_stop_and_a_failed_job(run, left, capsys):
    everything = left(TINY)
    process = start("experiments/run_study.py", "study.toml", "--jobs", 1)
    while not Path("results/study/times.csv").exists():
        assert process.poll() is None, process.communicate()
        time.sleep(0.1)
    assert "another process" in refusal(run_study, "study.toml")
    process.send_signal(signal.SIGTERM)
    process.communicate()
    assert process.returncode == 143
    assert 0 < len(left(TINY)) < len(everything)

    in_the_way = Path("runs/study/red_relative_1")
    in_the_way.touch()
    with pytest.raises(SystemExit, match="3 of"):
        run(TINY)
    assert "since it needs train_red_relative_1" in capsys.readouterr().err
    in_the_way.unlink()
    assert run(TINY) == ["train_red_relative_1", "stitch_green_relative_1_greedy", "score_red_relative_1_greedy"]
    shutil.rmtree("runs")
    assert not left(TINY), "lost weights are not trained again for scores that are already kept"
    titles = [grid.title for grid in read_games(Path("results/study"))[0].grids("greedy")]
    assert titles[2:] == ["naive", "relative", "ridge", "untrained encoder, default map", "own anchors, default map"]


@pytest.mark.slow
def test_where_a_study_is_stored_and_how_it_is_run_change_nothing(finished, left):
    assert not left(SMALL, "--runs-dir", "elsewhere", "--results-dir", Path("results").resolve())
    assert not left(SMALL.replace("--num-envs 2 --num-steps 8", "--num_steps=8 --num-envs 2 --device cpu --track"))


@pytest.mark.parametrize(
    ("old", "new", "trained", "scored"),
    [
        ("episodes = 2", 'episodes = 2\npreset = "paper"', 2, 3),
        ("--total-timesteps 16", "--total-timesteps 32", 2, 3),
        ('name = "red"', 'name = "red", flags = "--gamma 0.9"', 1, 2),
        ("num_anchors = 30", "num_anchors = 40", 0, 1),
        ("--steps 50", "--steps 60", 0, 1),
        ("episodes = 2", "episodes = 3", 0, 3),
        ("episodes = 2", "episodes = 1", 0, 0),
    ],
)
@pytest.mark.slow
def test_a_change_runs_again_just_what_it_touches(finished, left, old, new, trained, scored):
    names = left(SMALL.replace(old, new))
    assert sum(name.startswith("train") for name in names) == trained
    assert sum(name in SCORING for name in names) == scored


@pytest.mark.slow
def test_the_report_follows_a_change_and_its_undoing(finished, run):
    short = [float(row["score"]) for row in rows("results/study/scores.csv") if row["method"] == "ridge"]
    assert run(SMALL.replace("--max-steps 5", "--max-steps 40")) == SCORING
    longer = [float(row["score"]) for row in rows("results/study/scores.csv") if row["method"] == "ridge"][2:]
    assert reported() == mean(longer) != mean(short)
    assert not run(SMALL)
    assert reported() == mean(short)
    assert not run(SMALL.replace("episodes = 2", "episodes = 1"))
    first = next(
        row for row in rows("results/study/scores.csv") if (row["method"], row["episode_seed"]) == ("ridge", "1")
    )
    assert reported() == float(first["score"]) != mean(short)


@pytest.mark.slow
def test_other_anchors_are_collected_and_used(finished, run):
    assert run(SMALL.replace("num_anchors = 30", "num_anchors = 40")) == ["anchors_carracing", SCORING[1]]
    assert {pair.num_anchors for pair in read_games(Path("results/study"))[0].of_kind("stitch", "greedy")} == {40}


@pytest.mark.slow
def test_a_new_variation_extends_the_anchors_and_trains_only_itself(finished, run):
    started = run(SMALL.removesuffix("]\n") + '{ name = "b", visual = "008000", roles = ["encoder"] }]')
    assert started == ["train_b_absolute_1", "anchors_carracing", SCORING[1], "score_b_absolute_1_greedy"]
    assert not Path("runs/study/replaced").exists()


@pytest.mark.slow
def test_an_edited_script_trains_again_and_loses_no_agent(finished, run, left):
    source = (ROOT / "ppo_carracing.py").read_text()
    Path("idea.py").write_text(source)
    study = SMALL.replace('name = "red"', 'name = "red", script = "idea.py", flags = "--size 40"')
    assert run(study) == ["train_red_absolute_1", "anchors_carracing", *SCORING[1:]]
    first = Path("runs/study/red_absolute_1/agent.pt").read_bytes()

    Path("idea.py").write_text(f"# A comment.\n{source}")
    assert not left(study)
    Path("idea.py").write_text(source.replace("nn.ReLU()", "nn.Tanh()"))
    assert run(study)[0] == "train_red_absolute_1"
    assert Path("runs/study/red_absolute_1/agent.pt").read_bytes() != first
    Path("idea.py").write_text(source)
    assert not run(study)
    run(study.replace("episodes = 2", "episodes = 3"))
    assert Path("runs/study/red_absolute_1/agent.pt").read_bytes() == first

    Path("idea.py").unlink()
    assert not read_games(Path("results/study"))[0].unfinished, "a report needs none of the study's code"


@pytest.mark.slow
def test_an_edit_during_a_study_is_not_stored_as_the_earlier_code(finished, left, monkeypatch, capsys):
    source = (ROOT / "ppo_carracing.py").read_text()
    Path("idea.py").write_text(source)
    study = SMALL.replace('name = "red"', 'name = "red", script = "idea.py"')
    before = left(study)

    def edit_then_start(job, *_):
        Path("idea.py").write_text(source.replace("nn.ReLU()", "nn.Tanh()"))
        return InThisProcess(job)

    monkeypatch.setattr(run_study, "start", edit_then_start)
    refusal(run_study, "study.toml")
    assert "idea.py has been edited" in capsys.readouterr().err
    Path("idea.py").write_text(source)
    assert left(study) == before


@pytest.mark.slow
def test_lost_scores_are_found_again(finished, run, left):
    path, before = Path("results/study/scores.csv"), reported()
    path.write_text("".join(path.read_text().splitlines(keepends=True)[:4]))  # ends halfway through the second job
    assert left(SMALL) == SCORING[1:]
    path.unlink()
    assert run(SMALL, "--only", SCORING[0]) == SCORING[:1]
    assert run(SMALL) == SCORING[1:]
    assert reported() == before


@pytest.mark.slow
def test_a_picture_is_known_by_its_content(run, left):
    study = """
    suite = "atari"
    heads = ["absolute"]
    methods = ["untrained"]
    episodes = 1
    num_anchors = 30
    own_anchors = 0
    train_flags = "--num-envs 1 --num-steps 8 --total-timesteps 8 --eval-episodes 1 --frame-skip 32 --num-workers 1"
    anchor_flags = "--steps 50"
    stitch_flags = "--max-steps 5 --kernel-features 8 --local-steps 2"
    variations = [{ name = "forest", env_id = "Pong", visual = "a/Forest.png", play_visuals = ["a/Forest.png"] }]
    """
    Path("a").mkdir()
    Image.new("RGB", (8, 8), "green").save("a/Forest.png")
    everything = run(study)
    assert rows("results/study/scores.csv")[0]["play_visual"] == "../../a/Forest.png"
    Path("a").rename("b")
    [game] = read_games(Path("results/study"))
    assert game.grids("greedy")[0].cells and game.elsewhere(game.variations[0], "greedy").cells
    assert not left(study.replace("a/", "b/"))
    Image.new("RGB", (8, 8), "blue").save("b/Forest.png")
    assert run(study.replace("a/", "b/")) == everything


@pytest.mark.slow
def test_a_pretrained_agent_from_other_code_stands_in_if_it_may_carry_on(run):
    folder = Path(shutil.copytree(PRETRAINED / "breakout_plain", "runs/study/breakout_plain_absolute_1"))
    saved = torch.load(folder / "agent.pt")
    saved["identity"]["code"] = "h" + 16 * "0"
    torch.save(saved, folder / "agent.pt")
    name = 'name = "breakout_plain"'
    study = (STUDIES / "atari.toml").read_text().replace(name, f'{name}, flags = "--carry-on"')
    run(study, "--only", "train_breakout_plain_absolute_1")
    assert not run(study, "--only", "train_breakout_plain_absolute_1")
    [training] = rows("results/study/times.csv")
    seconds = rows(PRETRAINED / "breakout_plain/metrics.csv")[-1]["seconds"]
    assert float(training["seconds"]) == pytest.approx(float(seconds), abs=0.1), "its own time, and nothing trained"


def test_a_bare_agent_from_the_first_release_stands_in_with_no_curve(run):
    stored = ROOT / "tests/stored/0.1.0/absolute/agent.pt"
    folder = Path("runs/study/green_absolute_0")
    folder.mkdir(parents=True)
    shutil.copy(stored, folder)
    flags = "--size 32 --num-minibatches 2 --update-epochs 3 --learning-rate 1e-3 --off-road-cost 0"
    study = SMALL.replace("--total-timesteps 16", f"--total-timesteps 32 {flags}")
    # The agent's seed is 1, which is that of the second variation in replicate 0.
    study = study.replace("variations = [", 'seeds = [0]\nvariations = [{ name = "blue", visual = "blue" },')
    assert run(study, "--only", "train_green_absolute_0")
    assert not run(study, "--only", "train_green_absolute_0")
    assert (folder / "agent.pt").read_bytes() == stored.read_bytes()
    assert not Path("results/study/curves.csv").exists()


@pytest.mark.slow
def test_the_docs_study_of_a_users_env_runs_to_its_report(run, left):
    game = (ROOT / "examples/catch.py").read_text().replace('"Catch', '"Falling')
    game = game.replace("1.0 if", "1e-4 if").replace("else -1.0", "else -1e-4")
    Path("falling.py").write_text(game)
    shutil.copy(ROOT / "ppo_gym.py", "idea.py")
    [study] = re.findall(r"```toml\n(.*?)```", (ROOT / "docs/study.md").read_text(), re.DOTALL)
    study = study.replace("my_game:Catch", "falling:Falling").replace("[1, 2, 3, 4]", "[1]")
    study = study.replace('"theme=night"', "\"theme = 'night'\"").replace('"plain"', '"Plain", task = "speed=2"')
    study += """
    episodes = 2
    num_anchors = 30
    own_anchors = 30
    train_flags = "--num-envs 2 --num-steps 8 --total-timesteps 16 --eval-episodes 1 --num-anchors 8 --num-workers 1"
    anchor_flags = "--steps 60 --num-workers 1"
    stitch_flags = "--kernel-features 8 --num-workers 1"
    """
    everything = run(study)
    assert not left(study)
    call(report, "--results", "results/study")
    page = Path("results/study/report.md").read_text()
    for head in ("absolute", "relative"):
        assert f"| one agent, {head} head | 3 |" in page
    for title in ("naive", "relative", "default", "untrained encoder, default map", "own anchors, default map"):
        assert f"| {title} | 2 |" in page
    assert Path("results/study/img/report_falling_v0_training.png").exists()
    assert "0.0001" in page
    call(compare, "results/study/scores.csv", "--out", "figures")
    assert any("encoder_script=idea" in row["arm"] for row in rows("figures/table.csv"))

    Path("falling.py").write_text(game.replace("1e-4", "2e-4"))
    assert left(study) == everything


@pytest.mark.slow
def test_an_env_that_is_edited_during_a_study_fails_its_job():
    game = (ROOT / "examples/catch.py").read_text().replace('"Catch', '"Edited')
    Path("edited_game.py").write_text(game)
    variation = '{ name = "day", env_id = "edited_game:Edited-v0", visual = "plain" }'
    Path("study.toml").write_text(f'suite = "gym"\nvariations = [{variation}]')
    job = Plan(read_study(Path("study.toml")), Path("runs")).jobs()[1]
    watch = checks.Watch([job])
    Path("edited_game.py").write_text(game.replace("<= 5", "<= 12"))
    with pytest.raises(subprocess.SubprocessError, match="Edited-v0 has been edited"):
        watch.check_env(job)


def test_local_jobs_share_out_the_gpus(monkeypatch):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
    monkeypatch.setenv("PYTHONPATH", "mine")
    Path("show.py").write_text("import os; print(os.environ['CUDA_VISIBLE_DEVICES'], os.environ['PYTHONPATH'])")
    monkeypatch.setattr(run_study, "script_path", lambda job: "show.py")
    jobs = Plan(read_study(STUDIES / "tiny.toml"), Path("runs")).jobs()[:4]
    jobs[-1].flags += ["--device", "cuda:1"]
    running = []
    for job in jobs:
        running.append(run_study.start(job, run_study.Args(Path()), Path(), 4, running))
    for process in running:
        process.result()
    gpus, paths = zip(*(process.log.read_text().split() for process in running), strict=True)
    assert gpus == ("3", "5", "3", "3,5")
    assert set(paths) == {f"{launchers.ROOT}:mine"}


@pytest.mark.parametrize("name", ["carracing", "atari"])
def test_the_committed_results_are_the_whole_of_their_study(name):
    folder = ROOT / "results" / name
    assert (folder / "study.toml").read_text() == (STUDIES / f"{name}.toml").read_text()
    games = read_games(folder)
    assert games
    assert not any(game.unfinished for game in games)


# ---- Results from earlier releases ----


@pytest.mark.slow
def test_curves_in_files_of_their_own_open_and_are_gathered(finished, run):
    def curves():
        [game] = read_games(Path("results/study"))
        return [game.ledger.curves(job) for job in game.trainings]

    before, table = curves(), rows("results/study/curves.csv")
    assert all(one["eval/score"] for one in before)
    earlier = table[-1] | {"fingerprint": "h" + 16 * "0", "eval/score": "7"}
    Path("results/study/curves.csv").unlink()
    for same in grouped([*table, earlier], lambda row: row["fingerprint"]):
        name = f"{same[0]['job'].removeprefix('train_')}_{same[0]['fingerprint']}.csv"
        write_table(Path("results/study/curves", name), [dict(list(row.items())[2:]) for row in same])
    Path("results/study/curves/notes.csv").write_text("mine")
    assert curves() == before

    assert not run(SMALL)
    assert curves() == before
    assert len(rows("results/study/curves.csv")) == len(table) + 1, "an earlier run's curve is kept too"
    assert os.listdir("results/study/curves") == ["notes.csv"]


@pytest.mark.slow
def test_an_old_folder_opens_whole_wherever_it_is(run, left):
    shutil.copytree(ROOT / "tests/old_study", "results/study")
    old = rows("results/study/scores.csv")
    ridge = mean(float(row["score"]) for row in old if row["method"] == "ridge")
    assert not left(TINY, "--runs-dir", "elsewhere")
    assert reported() == ridge
    assert len(left(TINY.replace("num_anchors = 60", "num_anchors = 70"))) > 4

    assert not run(f"{TINY}# An edit, so that the upgrade is saved.")
    new = rows("results/study/scores.csv")
    assert all(row["fingerprint"] for row in new)
    assert [(row["key"], row["score"]) for row in new] == [(row["key"], row["score"]) for row in old]
    assert not left(TINY)
    [game] = read_games(Path("results/study"))
    assert reported() == ridge and not game.unfinished
    assert all(game.ledger.curves(job)["eval/score"] for job in game.trainings)
    assert len(rows("results/study/curves.csv")) == 4 * 4
    assert not Path("results/study/curves").exists()


def test_old_scores_never_take_a_label_that_they_did_not_run_under():
    shutil.copytree(ROOT / "tests/old_study", "results/study")
    Path("results/study/study.toml").write_text(TINY.replace("episodes = 2", 'episodes = 2\npreset = "paper"'))
    assert not read_games(Path("results/study"))[0].pairs
