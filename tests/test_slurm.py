"""The study under a real Slurm. Opt in with TEST_SLURM=1, as root, with Debian's slurm-wlm and munge installed.

The cluster is one node on loopback, and lives in the test's own folder.
"""

import os
import socket
import subprocess
import time
from pathlib import Path

import pytest
from conftest import ROOT, finish, rows, start

pytestmark = pytest.mark.skipif(not os.environ.get("TEST_SLURM"), reason="set TEST_SLURM=1")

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
