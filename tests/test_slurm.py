"""The study under Slurm: with stand-ins for its commands, and with a real one.

For that, opt in with TEST_SLURM=1, as root, with Debian's slurm-wlm and munge installed. The cluster is one node on
loopback, and lives in the test's own folder.
"""

import os
import socket
import subprocess
import time
from pathlib import Path

import pytest
from conftest import ROOT, finish, rows, start

from experiments import launchers, run_study
from experiments.jobs import Plan
from experiments.study import read_study

CONFIGURATION = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
SlurmctldParameters=preempt_send_user_signal
NodeName={host} NodeAddr=127.0.0.1 CPUs=1
PartitionName=low Nodes=ALL Default=YES PriorityTier=1
PartitionName=high Nodes=ALL PriorityTier=2 PreemptMode=OFF
"""
STUDY = """
suite = "carracing"
heads = ["absolute"]
episodes = 1
own_anchors = 0
train_flags = "--num-envs 2 --num-steps 8 --total-timesteps 2400 --eval-episodes 1"
variations = [{ name = "green", visual = "green", roles = [] }]
"""


def slurm(*command):
    return subprocess.run(command, capture_output=True, text=True).stdout.strip()


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.2)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    host, ports = socket.gethostname().partition(".")[0], (free_port(), free_port())
    Path("slurm.conf").write_text(CONFIGURATION.format(host=host, ports=ports, folder=tmp_path))
    Path("munge.key").write_bytes(os.urandom(64))
    monkeypatch.setenv("SLURM_CONF", str(tmp_path / "slurm.conf"))
    files = [
        f"--{name}={tmp_path}/munge.{name.removesuffix('-file')}"
        for name in ("socket", "key-file", "pid-file", "seed-file")
    ]
    daemons = [subprocess.Popen(["munged", "--foreground", "--force", *files])]
    try:
        wait_for(Path("munge.socket").exists)
        daemons += [subprocess.Popen([name, "-D"]) for name in ("slurmctld", "slurmd")]
        wait_for(lambda: "idle" in slurm("sinfo"))
        yield
    finally:
        slurm("scancel", "--me")
        for daemon in reversed(daemons):
            daemon.terminate()
            daemon.wait()


@pytest.fixture
def submitted(tmp_path, monkeypatch):
    """A job that a stand-in for sbatch took. The stand-in for sacct reports whatever is in `state`."""
    commands = {
        "sbatch": 'cp "$1" script; echo "$PYTHONPATH" > python_path; echo Submitted batch job 7',
        "sacct": 'echo "JobID|State|NodeList"; echo "7|$(cat state)|node"',
        "srun": "exit 1",
    }
    for name, body in commands.items():
        Path(name).write_text(f"#!/bin/sh\n{body}\n")
        Path(name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setenv("PYTHONPATH", "mine")
    launchers.watcher.cache_clear()
    job = Plan(read_study(ROOT / "experiments/studies/tiny.toml"), Path("runs")).jobs()[0]
    args = run_study.Args(Path(), slurm=True, slurm_memory="8G", slurm_account="lab", slurm_qos="long")
    return run_study.start(job, args, tmp_path, 1, [])


def test_a_job_asks_for_its_resources_and_keeps_the_users_path(submitted):
    lines = Path("script").read_text().splitlines()
    assert {"#SBATCH --mem=8G", "#SBATCH --account=lab", "#SBATCH --qos=long"} <= set(lines)
    assert Path("python_path").read_text() == f"{launchers.ROOT}:mine\n"


def test_a_job_is_waited_for_until_it_has_ended(submitted):
    for state in ("PENDING", "CONFIGURING", "SUSPENDED", "RUNNING", "REQUEUE_HOLD", "CANCELLED by 0"):
        Path("state").write_text(state)
        submitted.job.get_info(mode="force")
        time.sleep(0.002)  # submitit asks no more often
        assert submitted.job.state == state
        assert submitted.done() == state.startswith("CANCELLED")


@pytest.mark.skipif(not os.environ.get("TEST_SLURM"), reason="set TEST_SLURM=1")
def test_a_pre_empted_job_is_requeued_and_resumes(cluster):
    Path("study.toml").write_text(STUDY)
    process = start(ROOT / "experiments/run_study.py", "study.toml", "--slurm")
    metrics = Path("runs/study/green_absolute_1/metrics.csv")
    wait_for(lambda: process.poll() is not None or (metrics.exists() and len(rows(metrics)) > 20))
    slurm("sbatch", "--partition", "high", "--wait", "--wrap", "true")
    for job in slurm("squeue", "--noheader", "--format", "%i").split():  # Slurm holds a requeued job for two minutes
        slurm("scontrol", "update", f"JobId={job}", "StartTime=now")
    finish(process)
    assert "Resuming" in Path("runs/study/logs/train_green_absolute_1.log").read_text()
    assert [int(row["global_step"]) for row in rows(metrics)] == list(range(16, 2401, 16))
    assert len(rows("results/study/scores.csv")) == 1
