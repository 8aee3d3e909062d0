"""Environments stepped together, in real worker processes."""

import contextlib
import os
import resource
import signal
import sys
import types
from pathlib import Path

import gymnasium as gym
import numpy as np
import psutil
import pytest
from PIL import Image

import envs
from envs import carracing
from envs.playing import machine

SETUP = envs.Setup("CarRacing-v3", "green", size=24, frame_skip=8, frame_stack=2)


def echo():
    """A class that is made on the spot, so that it reaches a worker by value."""

    class Echo(gym.Env):
        name = None

        def reset(self, *, seed=None, options=None):
            self.name = f"closed_{seed}"
            if seed == 13:
                raise envs.Refusal("an unlucky seed: choose another")
            return np.zeros(1), {}

        def step(self, action):
            if np.any(action == 99):
                raise ConnectionError("the game is broken")
            return np.zeros(1), float(np.dot(action, (1, 10)) if np.ndim(action) else action), False, False, {}

        def close(self):
            if self.name:
                Path(self.name).touch()

    return Echo


def have_ended(pids):
    return not psutil.wait_procs([psutil.Process(pid) for pid in pids if psutil.pid_exists(pid)], timeout=10)[1]


@pytest.mark.parametrize(("workers", "apart", "processes"), [(1, False, 0), (3, False, 2), (1, True, 4), (3, True, 4)])
def test_the_vector_env_matches_gymnasiums_in_same_step_mode(workers, apart, processes):
    setup = SETUP

    def make_env():
        return gym.wrappers.RecordEpisodeStatistics(gym.wrappers.TimeLimit(setup.make(), 4))

    theirs = gym.vector.SyncVectorEnv([make_env] * 4, autoreset_mode=gym.vector.AutoresetMode.SAME_STEP)
    with envs.VectorEnv(make_env, [7, 8, 9, 10], SETUP.shape, workers, apart=apart) as ours:
        assert np.array_equal(ours.observations, theirs.reset(seed=7)[0])
        for step, actions in enumerate(np.random.default_rng(0).integers(5, size=(9, 4)), 1):
            outcomes, (observations, rewards, _, truncated, info) = ours.step(actions), theirs.step(actions)
            assert np.array_equal(ours.observations, observations)
            assert np.allclose(outcomes["reward"], rewards)
            assert outcomes["truncated"].tolist() == truncated.tolist() == [step % 4 == 0] * 4
            assert outcomes["length"].tolist() == (4 * truncated).tolist()
            if truncated.all():
                assert np.array_equal(ours.last_observations, np.stack(info["final_obs"]))
                assert np.allclose(outcomes["score"], info["final_info"]["episode"]["r"])
    assert len(ours.workers.pids) == processes
    assert have_ended(ours.workers.pids.values())


def test_a_dead_worker_is_reported():
    with envs.VectorEnv(SETUP.make, [1, 2], SETUP.shape, workers=2) as games:
        os.kill(games.workers.pids[1], signal.SIGKILL)
        with pytest.raises(envs.Refusal, match="process died"):
            games.step(np.zeros(2))


def test_rows_of_floats_reach_their_envs_which_outlive_signals_and_are_closed():
    with envs.VectorEnv(echo(), [1, 2, 3], (1,), 2, gym.spaces.Box(-1, 1, (2,))) as games:
        for number in (signal.SIGUSR1, signal.SIGUSR2, signal.SIGTERM):
            os.kill(games.workers.pids[1], number)
        assert games.step(np.array([[0.5, 0], [0.25, -1], [0, 0.125]]))["reward"].tolist() == [0.5, -9.75, 1.25]
        assert os.listdir() == []
    assert sorted(os.listdir()) == ["closed_1", "closed_2", "closed_3"]


def test_an_error_in_a_worker_comes_with_its_own_traceback():
    with envs.VectorEnv(echo(), [1, 2], (1,), 2) as games, pytest.raises(RuntimeError) as failure:
        games.step(np.array([0, 99]))
    assert 'in step\n    raise ConnectionError("the game is broken")' in str(failure.value)


def test_a_worker_that_hangs_is_killed(monkeypatch):
    monkeypatch.setattr("envs.playing.workers.CLOSING_SECONDS", 0.1)
    with envs.VectorEnv(echo(), [1, 2], (1,), 2) as games:
        os.kill(games.workers.pids[1], signal.SIGSTOP)
    assert have_ended(games.workers.pids.values())


def test_workers_step_in_a_process_that_has_over_a_thousand_files_open():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(limits[0], 2048), limits[1]))
    with contextlib.ExitStack() as files:
        for _ in range(1100):
            files.enter_context(open(os.devnull))
        with envs.VectorEnv(echo(), [1, 2], (1,), 2) as games:
            assert games.step(np.array([3, 4]))["reward"].tolist() == [3, 4]


def test_a_module_that_a_worker_cannot_import_is_named(monkeypatch):
    module = types.ModuleType("only_here")
    module.Echo = echo()
    monkeypatch.setitem(sys.modules, "only_here", module)
    with pytest.raises(RuntimeError, match="No module named 'only_here'"):
        envs.VectorEnv(lambda: module.Echo(), [1, 2], (1,), 2)


def test_a_refusal_in_a_worker_stays_one_line_and_leaves_nothing_running():
    with pytest.raises(envs.Refusal, match=r"^an unlucky seed: choose another$"):
        envs.VectorEnv(echo(), [1, 13], (1,), 2)
    assert have_ended(worker.pid for child in psutil.Process().children() for worker in child.children())
    assert sorted(os.listdir()) == ["closed_1", "closed_13"]


def test_a_scripts_edits_of_tasks_and_colours_reach_the_workers(monkeypatch):
    monkeypatch.setitem(carracing.TASKS, "standard", carracing.Task(frame_cost=1.0))
    monkeypatch.setitem(carracing.COLOURS, "pink", ((255, 0, 255), (255, 26, 255)))
    with envs.VectorEnv(lambda: envs.make_carracing("pink", size=16), [1, 1], (1, 16, 16, 3), 2) as games:
        rewards = [games.step(np.zeros(2))["reward"] for _ in range(3)]
        assert np.allclose(rewards[-1], -1)
        assert np.array_equal(*games.observations)


@pytest.mark.skipif(not hasattr(os, "memfd_create"), reason="finds the shared files by name")
def test_workers_map_one_copy_of_a_background_and_nothing_in_dev_shm():
    Image.new("RGB", (8, 8), (1, 2, 250)).save("sky.png")
    with envs.VectorEnv(lambda: envs.make_atari("Pong", "sky.png", 16), [1, 2], (4, 16, 16, 3), 2) as games:
        assert games.observations[:, 0, 8, 8].tolist() == [[1, 2, 250]] * 2
        ours, theirs = (Path(f"/proc/{pid}/maps").read_text() for pid in (os.getpid(), games.workers.pids[1]))
    inodes = [{line.split()[4] for line in maps.splitlines() if "memfd:envs" in line} for maps in (ours, theirs)]
    assert len(inodes[1]) >= 2, "the table and the background"
    assert inodes[1] <= inodes[0]
    assert "/dev/shm" not in theirs


@pytest.mark.parametrize(
    ("membership", "files", "quotas"),
    [
        ("0::/", {"cpu.max": "200000 100000"}, [2]),
        ("0::/", {"cpu.max": "max 100000"}, []),
        ("0::/job/step", {"job/cpu.max": "150000 100000", "job/step/cpu.max": "max 100000"}, [1.5]),
        ("4:cpu,cpuacct:/docker/1", {"cpu,cpuacct/cpu.cfs_quota_us": 300, "cpu,cpuacct/cpu.cfs_period_us": 100}, [3]),
        ("4:cpu:/", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100}, []),
    ],
)
def test_cpu_quotas_are_read_from_either_kind_of_cgroup(tmp_path, membership, files, quotas):
    contents = {f"sys/fs/cgroup/{name}": text for name, text in files.items()} | {"proc/self/cgroup": membership}
    for name, text in contents.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(f"{text}\n")
    assert list(machine.cpu_quotas(tmp_path)) == quotas


def test_the_usable_memory_is_the_machines_or_its_cgroups(tmp_path):
    Path("proc/self").mkdir(parents=True)
    Path("sys/fs/cgroup/job").mkdir(parents=True)
    Path("proc/self/cgroup").write_text("0::/job\n")
    for limit, expected in {"max": psutil.virtual_memory().total, "4096": 4096}.items():
        Path("sys/fs/cgroup/job/memory.max").write_text(f"{limit}\n")
        assert machine.usable_memory(tmp_path) == expected


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has cgroups")
@pytest.mark.parametrize(("quotas", "cores"), [([], 64), ([8, 1.5], 2), ([0.2], 1), ([100], 64)])
def test_a_quota_limits_the_usable_cores(monkeypatch, quotas, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64))
    monkeypatch.setattr(machine, "cpu_quotas", lambda: quotas)
    assert machine.usable_cores() == cores
