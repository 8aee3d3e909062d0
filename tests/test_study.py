"""experiments/: planning a study, running it, and its report."""

import shlex
import shutil
import signal
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from conftest import ROOT, finish, rows, start

import collect_anchors
import ppo_atari
import ppo_carracing
import stitch_eval
from envs import Refusal
from experiments import report, run_study
from experiments.jobs import Plan
from experiments.results import interquartile_mean, read_scores
from experiments.study import read_study

STUDIES = ROOT / "experiments/studies"
TINY = (STUDIES / "tiny.toml").read_text()
PARSERS = {
    "ppo_carracing.py": ppo_carracing.parse_args,
    "ppo_atari.py": ppo_atari.parse_args,
    "collect_anchors.py": lambda flags: collect_anchors.parse_flags(flags, {}),
    "stitch_eval.py": stitch_eval.parse_args,
}


def flag(job, name):
    return job.flags[job.flags.index(name) + 1]


@pytest.mark.parametrize("path", sorted(STUDIES.glob("*.toml")), ids=lambda path: path.stem)
def test_a_shipped_study_is_in_order_and_never_joins_equal_seeds(path):
    jobs = Plan(read_study(path), Path("runs"), Path("results")).jobs()
    assert len({job.name for job in jobs}) == len(jobs)
    for index, job in enumerate(jobs):
        assert set(job.needs) <= set(jobs[:index])
        if job.script == "stitch_eval.py" and job.kind != "score":
            *encoders, controller = [flag(need, "--seed") for need in job.needs if need.kind == "train"]
            assert controller not in encoders
    for job in {job.kind: job for job in jobs}.values():
        PARSERS[job.script](list(job.flags))


def test_the_carracing_study_covers_the_papers_table_2():
    jobs = Plan(read_study(STUDIES / "carracing.toml"), Path("runs"), Path("results")).jobs()
    assert sum(job.kind == "train" for job in jobs) == 4 * (7 * 2 + 1)
    stitches = [job for job in jobs if job.kind.startswith("stitch")]
    assert sum(len(job.needs) - 2 for job in stitches) == 4 * 2 * 24
    assert len({flag(job, "--anchors") for job in stitches}) == 1


@pytest.mark.parametrize(
    ("old", "new", "key"),
    [
        ('suite = "carracing"', "", "`suite` is missing"),
        ("episodes", "episods", "`episods` is not a key"),
        ("seeds = [1]", 'seeds = ["one"]', "`seeds`"),
        ('"ridge"', '"magic"', "`methods` has 'magic'"),
        ('visual = "red"', 'visual = "purple"', "`variations[1].visual`"),
        ('name = "red"', 'name = "../red"', "`variations[1].name`"),
        ('visual = "green"', 'visual = "green", task = "slow"', "`variations[0]`"),
        ("episodes = 2", "episodes = ", "line 6"),
    ],
)
def test_a_mistake_is_reported_with_its_key(old, new, key):
    Path("study.toml").write_text(TINY.replace(old, new, 1))
    with pytest.raises(Refusal) as refused:
        read_study(Path("study.toml"))
    assert key in str(refused.value)


def test_a_study_as_people_save_it():
    typed = TINY.replace('"carracing"', '"CarRacing"').replace("seeds = [1]", "seeds = 1").replace("= 60", "= 6e1")
    Path("tiny.toml").write_text(typed.replace('visual = "red"', 'visual = "Red"'), "utf-8-sig", newline="\r\n")
    assert read_study(Path("tiny.toml")) == read_study(STUDIES / "tiny.toml")


def left_to_run(capsys, study):
    capsys.readouterr()
    run_study.experiment(run_study.Args(study, dry_run=True))
    return [shlex.split(line)[-1] for line in capsys.readouterr().out.splitlines() if line]


def test_the_tiny_study_survives_a_stop_and_a_failed_job_and_is_reported(capsys, monkeypatch):
    study = STUDIES / "tiny.toml"
    everything = left_to_run(capsys, study)
    process = start("experiments/run_study.py", study)
    while not Path("results/tiny/times.csv").exists():
        assert process.poll() is None, process.communicate()
        time.sleep(0.1)
    process.send_signal(signal.SIGTERM)
    process.communicate()
    assert process.returncode == 143
    assert 0 < len(left_to_run(capsys, study)) < len(everything)

    (in_the_way := Path("runs/tiny/red_relative_1")).touch()
    process = start("experiments/run_study.py", study)
    _, err = process.communicate()
    assert process.returncode == 1
    assert "train_red_relative_1: exit status 1" in err
    assert left_to_run(capsys, study) == [
        "train_red_relative_1",
        "stitch_green_relative_1_greedy",
        "score_red_relative_1_greedy",
    ]
    in_the_way.unlink()
    finish(start("experiments/run_study.py", study))
    shutil.rmtree("runs")
    assert not left_to_run(capsys, study), "lost weights are not trained again for scores that are already kept"

    monkeypatch.setattr("sys.argv", ["report.py"])
    report.main()
    page, scores = Path("docs/results.md").read_text(), rows("results/tiny/scores.csv")
    ridge = np.mean(
        [float(row["score"]) for row in scores if row["method"] == "ridge" and "untr" not in row["encoder"]]
    )
    assert f"**ridge**.\n\n| encoder / controller | green |\n| --- | --- |\n| red | {ridge:.0f} |" in page
    assert "(810 ± 52)" in page, "the paper's relative score from red to green"
    assert len(list(Path("docs/img").glob("*.png"))) == 2


def test_the_time_left_comes_from_the_most_alike_jobs():
    Path("times.csv").write_text("job,seconds,fingerprint\ntrain_pong_absolute_1,600,a\ntrain_boxing_absolute_1,3000,b")
    ledger = run_study.Ledger(Path("times.csv"))
    boxing, breakout, anchors = (
        run_study.Job(name, "", (), Path()) for name in ("train_boxing_relative_1", "train_breakout_1", "anchors_pong")
    )
    assert ledger.time_left([boxing], width=2) == "about 50:00 left"
    assert ledger.time_left([boxing, breakout, anchors], width=2) == "about 40:15 left"  # (3000 + 1800 + 30) / 2


def test_a_half_played_pair_is_left_out():
    header = "encoder,controller,play_visual,head,method,actions,default,num_anchors,episode_seed,score"
    played = [("svd", 1, 10), ("svd", 2, 30), ("ridge", 1, 99)]
    lines = [f"a_absolute_1,b_absolute_1,red,absolute,{name},greedy,0,8,{seed},{score}" for name, seed, score in played]
    Path("scores.csv").write_text("\n".join([header, *lines]))
    assert read_scores(Path("scores.csv"), episodes=2)[["method", "score"]].values.tolist() == [["svd", 20]]


def test_the_interquartile_mean_by_hand():
    pairs = pd.DataFrame({"replicate": [1] * 4 + [2] * 4, "score": [0, 2, 4, 100, 1, 5, 7, 9]})
    assert interquartile_mean(pairs) == (4.5, (3, 6))  # the ends are each replicate drawn twice
    assert interquartile_mean(pairs[:4]) == (3, None)
