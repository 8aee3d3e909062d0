"""Sweeps and tracking, through wandb's own code, offline."""

import json
import os
import struct
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import wandb
import yaml
from conftest import ROOT, TINY, call, finish, refusal, rows, start
from wandb.proto.wandb_internal_pb2 import Record
from wandb.sdk.launch.sweeps.utils import create_sweep_command_args
from wandb.wandb_agent import Agent

import collect_anchors
import ppo_carracing
import stitch_eval

SWEEPS = sorted((ROOT / "sweeps").glob("*.yaml"))


@pytest.fixture(autouse=True)
def fresh_wandb():
    """Otherwise wandb keeps writing to the folder of the first test that used it in this process."""
    yield
    wandb.teardown()


def choices(parameter):
    return parameter.get("values") or [parameter[name] for name in ("value", "min", "max") if name in parameter]


def sent(values):
    return {"args": {name: {"value": value} for name, value in values.items()}}


@pytest.mark.parametrize("path", SWEEPS, ids=lambda path: path.stem)
def test_every_value_of_a_shipped_sweep_reaches_its_script(path):
    sweep = yaml.safe_load(path.read_text())
    script = __import__(Path(sweep["program"]).stem)
    options = {name: choices(parameter) for name, parameter in sweep["parameters"].items()}
    for turn in range(max(map(len, options.values()))):
        values = {name: each[turn % len(each)] for name, each in options.items()}
        args = script.parse_args(create_sweep_command_args(sent(values))["args"])
        assert all(getattr(args, name) in (value, [value]) for name, value in values.items())
    assert sweep["metric"]["name"] == "eval/score"


def test_collect_anchors_takes_a_sweeps_arguments():
    values = {"visuals": ["green", "red"], "num_anchors": 8000.0, "crop": False, "add": False, "steps": None}
    args = collect_anchors.parse_args(create_sweep_command_args(sent(values))["args"])
    assert {name: getattr(args, name) for name in values} == values


def records(folder="."):
    """The newest offline run's log, a LevelDB journal: blocks of 32 KiB, each fragment under a 7-byte header."""
    data, at, message, found = (
        max(Path(folder).glob("wandb/offline-run-*/*.wandb"), key=os.path.getmtime).read_bytes(),
        7,
        b"",
        [],
    )
    while at + 7 <= len(data):
        _, length, kind = struct.unpack_from("<IHB", data, at)
        message, at = message + data[at + 7 : at + 7 + length], at + 7 + length
        if kind in (1, 4):  # a whole record, or its last fragment
            found.append(Record.FromString(message))
            message = b""
        at += -at % 32768 if -at % 32768 < 7 else 0
    return found


def history():
    steps = [record.history.item for record in records() if record.HasField("history")]
    return [{item.key or item.nested_key[0]: json.loads(item.value_json) for item in step} for step in steps]


@pytest.mark.slow
def test_wandbs_agent_runs_a_trial_and_a_finished_one_logs_its_stored_score(monkeypatch):
    Path(".venv").symlink_to(sys.prefix)
    monkeypatch.setenv("PATH", os.defpath)  # no environment is activated
    command = yaml.safe_load((ROOT / "sweeps/hyperparameters.yaml").read_text())["command"]
    monkeypatch.setattr(os, "environ", os.environ.copy() | {"WANDB_SWEEP_ID": "sweep1"})  # the agent writes to it
    values = dict(
        num_envs=2,
        num_steps=8,
        total_timesteps=32.0,
        anneal_lr=False,
        anchors=None,
        frame_skip=8,
        eval_episodes=1,
        num_workers=1,
    )

    def trial(run_id):
        agent = Agent(api=None, queue=None, sweep_id="sweep1")
        agent._sweep_command = command
        agent._command_run({"run_id": run_id, "program": str(ROOT / "ppo_carracing.py"), **sent(values)})
        assert agent._run_processes[run_id].wait() == 0

    trial("first")
    [run] = Path("runs").iterdir()
    score = float(rows(run / "metrics.csv")[-1]["eval/score"])
    assert [step["global_step"] for step in history()] == [16, 32]
    assert history()[-1]["eval/score"] == score
    assert "video" in history()[-1]
    assert [record.artifact.type for record in records() if record.HasField("artifact")] == ["model"]
    [started] = [record.run for record in records() if record.HasField("run")]
    assert started.run_id == "first"
    assert {item.key: item.value_json for item in started.config.update}["anneal_lr"] == "false"

    trial("second")
    assert [step["eval/score"] for step in history()] == [score]


@pytest.mark.slow
def test_a_resumed_run_continues_its_curve(monkeypatch):
    flags = (*TINY, "--total-timesteps", 64, "--track", "--run-dir", "run")
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(ppo_carracing, "CHECKPOINT_SECONDS", 0)
        patch.setattr(ppo_carracing, "evaluate", lambda *_: sys.exit(1))
        call(ppo_carracing, *flags)
    assert [step["global_step"] for step in history()] == [16, 32, 48]
    finish(start("ppo_carracing.py", *flags))
    assert [step["global_step"] for step in history()] == [16, 32, 48, 64]
    assert len({path.name for path in Path("wandb").glob("offline-run-*/*.wandb")}) == 1, "one run id"


@pytest.mark.slow
def test_wandbs_own_variables_are_obeyed_in_a_thread(monkeypatch):
    for name, value in {"PROJECT": "theirs", "NAME": "first_try", "RUN_ID": "abc123"}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    with ThreadPoolExecutor() as pool:  # as `wandb.agent(function=...)` runs it
        pool.submit(call, ppo_carracing, *TINY, "--track").result()
    [started] = [record.run for record in records() if record.HasField("run")]
    assert (started.project, started.display_name, started.run_id) == ("theirs", "first_try", "abc123")


@pytest.mark.slow
def test_a_run_that_was_deleted_in_wandb_resumes_under_a_new_id(monkeypatch):
    flags = (*TINY, "--track", "--run-dir", "run")
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(ppo_carracing, "CHECKPOINT_SECONDS", 0)
        patch.setattr(ppo_carracing, "evaluate", lambda *_: sys.exit(1))
        call(ppo_carracing, *flags)
    deleted, init = torch.load("run/checkpoint.pt")["run_id"], wandb.init

    def refusing_init(**options):
        if options["id"] == deleted:
            raise wandb.errors.CommError("timed out")
        return init(**options)

    monkeypatch.setattr(wandb, "init", refusing_init)
    call(ppo_carracing, *flags)
    assert torch.load("run/agent.pt")["run_id"] not in (deleted, None)
    assert [step["global_step"] for step in history()] == [16, 32]


def test_an_agent_that_wandb_cannot_stage_is_kept_and_is_sent_by_the_next_start(monkeypatch):
    flags = (*TINY, "--track", "--run-dir", "run")
    with monkeypatch.context() as patch:
        patch.setenv("WANDB_DATA_DIR", "/dev/null/data")
        assert "set WANDB_DATA_DIR" in refusal(ppo_carracing, *flags)
    wandb.teardown()
    call(ppo_carracing, *flags)
    assert [record.artifact.type for record in records() if record.HasField("artifact")] == ["model"]


def test_stitching_logs_a_table_and_the_sweeps_metric(tiny):
    pair = ("--encoders", tiny / "green", "--controllers", tiny / "red", "--methods", "naive", "--max-steps", 9)
    call(stitch_eval, *pair, "--episodes", 1)
    call(stitch_eval, *pair, "--episodes", 3, "--track", "--video", "a.gif")
    scores = [float(row["score"]) for row in rows("scores.csv")]
    assert history()[0]["eval/score"] == pytest.approx(sum(scores) / 3)
    table = json.loads(next(Path("wandb").rglob("scores*.table.json")).read_text())
    assert [row[table["columns"].index("score")] for row in table["data"]] == scores


@pytest.mark.slow
def test_without_track_wandb_is_never_imported(tmp_path):
    (tmp_path / "wandb.py").write_text("raise SystemExit('wandb was imported')")
    env = os.environ | {"PYTHONPATH": str(tmp_path)}
    finish(start("ppo_carracing.py", *TINY, "--run-dir", "run", env=env))
    finish(start("collect_anchors.py", "--drivers", "run", "--num-anchors", 9, "--steps", 9, env=env))
    finish(start("stitch_eval.py", "--encoders", "run", "--controllers", "run", "--episodes", 1, env=env))
    assert "wandb was imported" in start("ppo_carracing.py", *TINY, "--track", env=env).communicate()[1]
