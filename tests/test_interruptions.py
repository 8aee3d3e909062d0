"""Real processes on a machine that can be taken away."""

import json
import os
import resource
import shutil
import signal
import time
from pathlib import Path

import psutil
import pytest
import torch
from conftest import ROOT, TINY, call, edited, finish, refusal, rows, start, weights

import ppo_atari
import ppo_carracing

LONG = (*TINY, "--total-timesteps", 16 * 60, "--update-epochs", 1, "--eval-every", 0, "--run-dir", "run")


def wait_for(condition, process=None):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        assert not process or process.poll() is None, process.communicate()
        time.sleep(0.02)


def lines(path):
    return Path(path).read_text().count("\n") if Path(path).exists() else 0


def gone(processes):
    try:
        return not any(one.is_running() and one.status() != psutil.STATUS_ZOMBIE for one in processes)
    except psutil.NoSuchProcess:
        return False


def saved_steps():
    return [row["global_step"] for row in torch.load("run/checkpoint.pt", weights_only=True)["rows"]]


def assert_finished_without_gaps():
    assert [int(row["global_step"]) for row in rows("run/metrics.csv")] == list(range(16, 961, 16))
    assert [name for name in sorted(os.listdir("run")) if not name.endswith((".py", ".lock"))] == [
        *("agent.pt", "config.json", "metrics.csv", "seen.png")
    ]


@pytest.mark.slow
def test_kill_9_loses_only_what_came_after_the_last_checkpoint(tmp_path):
    source = (ROOT / "ppo_carracing.py").read_text()
    assert ppo_carracing.CHECKPOINT_SECONDS <= 30
    script = tmp_path / "ppo_carracing.py"
    script.write_text(source.replace("\nCHECKPOINT_SECONDS = ", "\nCHECKPOINT_SECONDS = 0.2  # "))
    process = start(script, *LONG, "--num-workers", 2)
    wait_for(lambda: lines("run/metrics.csv") > 1 and 0 < len(saved_steps()) < lines("run/metrics.csv") - 1, process)
    process.send_signal(signal.SIGSTOP)  # or it might finish during the next lines
    workers = psutil.Process(process.pid).children(recursive=True)
    assert "another process" in refusal(ppo_carracing, *LONG)
    process.kill()
    process.communicate()
    assert len(workers) == 2, "a worker, and the process that forked it"
    wait_for(lambda: gone(workers))

    kept = rows("run/metrics.csv")[: len(saved_steps())]
    call(ppo_carracing, *LONG)
    assert rows("run/metrics.csv")[: len(kept)] == kept
    assert_finished_without_gaps()


@pytest.mark.slow
def test_each_signal_saves_first_and_leaves_no_worker():
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
        goal = lines("run/metrics.csv") + 5
        process = start("ppo_carracing.py", *LONG, "--num-workers", 2)
        wait_for(lambda: lines("run/metrics.csv") > goal, process)  # noqa: B023
        workers = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(number)
        _, err = process.communicate(timeout=25)
        assert process.returncode == 128 + number
        assert "Traceback" not in err
        assert len(saved_steps()) >= max(goal, lines("run/metrics.csv") - 1)
        assert gone(workers)
    call(ppo_carracing, *LONG)
    assert_finished_without_gaps()


def interrupted(monkeypatch, after, damage=None, flags=()):
    """Train with `damage` done to the agent, or else a stop, in one iteration."""
    update, count = ppo_carracing.update, iter(range(1000))

    def failing_update(agent, *rest):
        if next(count) == after:
            (damage or (lambda _: signal.raise_signal(signal.SIGTERM)))(agent)
        return update(agent, *rest)

    with monkeypatch.context() as patch, pytest.raises(SystemExit) as stop:
        patch.setattr(ppo_carracing, "update", failing_update)
        call(ppo_carracing, *LONG, *flags)
    return stop.value.code


def test_resuming_restores_the_weights_and_the_optimisers(monkeypatch):
    interrupted(monkeypatch, after=2)
    first = torch.load("run/checkpoint.pt")
    interrupted(monkeypatch, 0, lambda _: [signal.raise_signal(signal.SIGTERM) for _ in range(2)])
    again = torch.load("run/checkpoint.pt")  # as it was saved on being restored, for a second signal does not wait
    assert len(again["rows"]) == 3
    torch.testing.assert_close(again["weights"], first["weights"], rtol=0, atol=0)
    for ours, theirs in zip(again["optimizers"], first["optimizers"], strict=True):
        assert ours["state"]
        torch.testing.assert_close(ours["state"], theirs["state"], rtol=0, atol=0)


@pytest.mark.slow
def test_nan_stops_the_run_and_keeps_the_last_good_checkpoint(monkeypatch):
    monkeypatch.setattr(ppo_carracing, "CHECKPOINT_SECONDS", 0)
    assert "NaN" in interrupted(monkeypatch, 2, lambda agent: agent.controller.critic.bias.data.fill_(torch.nan))
    assert saved_steps() == [16, 32]
    assert all(tensor.isfinite().all() for tensor in torch.load("run/checkpoint.pt")["weights"].values())


@pytest.mark.slow
def test_a_full_disk_is_one_line_and_leaves_the_last_good_file(monkeypatch):
    interrupted(monkeypatch, after=2)
    before = {path: path.read_bytes() for path in Path("run").iterdir()}
    process = start(
        "ppo_carracing.py", *LONG, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (10**5,) * 2)
    )
    _, err = process.communicate()
    assert (process.returncode, err.count("\n")) == (1, 1)
    assert "cannot write run/checkpoint.pt" in err
    assert {path: path.read_bytes() for path in Path("run").iterdir()} == before


def test_a_finished_run_says_so_and_other_settings_are_refused(capsys):
    call(ppo_carracing, *TINY, "--run-dir", "run")
    before = {path: path.read_bytes() for path in Path("run").iterdir()}
    call(ppo_carracing, *TINY, "--run-dir", "run/", "--num-workers", 2, "--visual", "Green")
    assert "already finished" in capsys.readouterr().out
    assert "differs in seed, gamma" in refusal(ppo_carracing, *TINY, "--run-dir", "run", "--gamma", 0.5, "--seed", 9)
    assert {path: path.read_bytes() for path in Path("run").iterdir()} == before


@pytest.mark.slow
def test_resume_takes_the_settings_that_a_run_began_with_and_refuses_others(monkeypatch, tiny):
    shutil.copytree(tiny / "red", "start")
    begun = ("--gamma", 0.5, "--no-anneal-lr", "--init-from", "start", "--total-timesteps", 64)
    interrupted(monkeypatch, after=1, flags=begun)
    shutil.rmtree("start")
    Path("run").rename("moved")
    assert "differs in gamma" in refusal(ppo_carracing, "--resume", "moved", "--gamma", 0.9)
    assert "differs in preset" in refusal(ppo_carracing, "--resume", "moved", "--preset", "paper")
    assert "another folder" in refusal(ppo_carracing, "--resume", "moved", "--run-dir", "other")
    assert "ppo_carracing.py" in refusal(ppo_atari, "--resume", "moved")

    later = edited("ppo_carracing.py", {"vf_coef: float = 0.5": "vf_coef: float = 2.0"}, "ppo_carracing.py")
    assert "--carry-on" in refusal(later, "--resume", "moved/")
    call(later, "--resume", "moved/", "--carry-on", "--gamma", 0.5, "--eval-episodes", 2)
    config = json.loads(Path("moved/config.json").read_text())
    names = ("visual", "gamma", "vf_coef", "eval_episodes")
    assert [config[name] for name in names] == ["red", 0.5, 0.5, 2]
    assert [row["charts/learning_rate"] for row in rows("moved/metrics.csv")] == ["0.0015"] * 4


@pytest.mark.slow
def test_default_directories_differ_when_the_settings_do():
    for flags in ([], ["--torch-threads", 1, "--eval-every", 16], ["--ent-coef", 0.02]):
        call(ppo_carracing, *TINY, *flags)
    first, second = (weights(run)["controller.actor.weight"] for run in Path("runs").iterdir())
    assert not torch.equal(first, second)


@pytest.mark.slow
def test_a_killed_evaluation_continues_and_two_at_once_share_the_file(tiny):
    flags = (
        "--encoders",
        tiny / "green",
        "--controllers",
        tiny / "red",
        *("--methods", "naive", "--episodes", 80, "--max-steps", 10),
    )
    process = start("stitch_eval.py", *flags)
    wait_for(lambda: lines("scores.csv") > 1, process)
    process.kill()
    process.communicate()
    kept = rows("scores.csv")
    assert 0 < len(kept) < 80
    for process in [start("stitch_eval.py", *flags) for _ in range(2)]:
        finish(process)
    assert rows("scores.csv")[: len(kept)] == kept
    assert sorted(int(row["episode_seed"]) for row in rows("scores.csv")) == list(range(1, 81))
