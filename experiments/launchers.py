"""Two ways to run a command in the background. `result` gives its seconds, or raises SubprocessError."""

import os
import shutil
import signal
import subprocess
import sys
import time
from functools import cache
from pathlib import Path
from typing import Any

from envs import Refusal

ROOT = Path(__file__).resolve().parent.parent
MAX_REQUEUES = 100  # after time limits; pre-emptions are not counted
ENDED = (
    "BOOT_FAIL",
    "CANCELLED",
    "COMPLETED",
    "DEADLINE",
    "FAILED",
    "NODE_FAIL",
    "OUT_OF_MEMORY",
    "REVOKED",
    "TIMEOUT",
)


def python_path() -> str:
    """A copied trainer imports `envs` from this checkout, and the rest from wherever its user said."""
    paths = [str(ROOT), *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    return os.pathsep.join(dict.fromkeys(filter(None, paths)))


def visible_gpus() -> list[str]:
    """As CUDA_VISIBLE_DEVICES names them."""
    import torch

    count = torch.cuda.device_count()
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    return [name.strip() for name in listed.split(",")][:count] if listed else [str(index) for index in range(count)]


class Local:
    def __init__(self, command: list[str], log: Path, gpu: str | None = None) -> None:
        self.log = log
        self.gpu = gpu
        self.started = time.monotonic()
        variables = os.environ | {"TQDM_DISABLE": "1", "PYTHONPATH": python_path()}
        if gpu is not None:
            variables["CUDA_VISIBLE_DEVICES"] = gpu
        with log.open("a") as file:
            self.process = subprocess.Popen(command, stdout=file, stderr=file, env=variables)

    def done(self) -> bool:
        return self.process.poll() is not None

    def result(self) -> float:
        status = self.process.wait()
        if status:
            last_line = self.log.read_text(errors="replace").strip().rpartition("\n")[2]
            raise subprocess.SubprocessError(f"exit status {status}, {last_line} (see {self.log})")
        return time.monotonic() - self.started

    def stop(self) -> None:
        self.process.terminate()  # a trainer saves first
        self.process.wait()


class OnNode:
    """What submitit runs. It calls `checkpoint` when Slurm warns of a pre-emption or the time limit."""

    running: Local | None = None

    def __call__(self, command: list[str], log: Path) -> float | str:
        # Clusters warn with this signal too, and submitit listens only for the other.
        signal.signal(signal.SIGUSR1, signal.getsignal(signal.SIGUSR2))
        OnNode.running = Local(command, log)
        try:
            if OnNode.running.process.wait() in (-signal.SIGTERM, 128 + signal.SIGTERM):
                time.sleep(600)  # Slurm is taking the node back: ending now would forgo the requeue
            return OnNode.running.result()
        except subprocess.CalledProcessError:  # submitit's requeue fails if Slurm has done it already
            sys.exit(1)
        except subprocess.SubprocessError as error:
            return str(error)

    def checkpoint(self, command: list[str], log: Path) -> Any:
        from submitit.helpers import DelayedSubmission

        if OnNode.running:
            OnNode.running.process.terminate()
            time.sleep(3)  # it saves, or else resumes from a checkpoint a few seconds older
        return DelayedSubmission(self, command, log)


@cache
def watcher() -> Any:
    """submitit's own takes any state that it does not know, such as SUSPENDED, for the end of the job."""
    from submitit.slurm.slurm import SlurmInfoWatcher

    class Watcher(SlurmInfoWatcher):
        def is_done(self, job_id: str, mode: str = "standard") -> bool:
            return self.get_state(job_id, mode).upper().startswith(ENDED)

    return Watcher()


class Slurm:
    def __init__(self, command: list[str], log: Path, name: str, **resources: Any) -> None:
        if not shutil.which("sbatch"):
            raise Refusal("--slurm needs sbatch, which is not on the PATH: use a login node, or leave it out")
        import submitit

        executor = submitit.SlurmExecutor(log.parent / "slurm", max_num_timeout=MAX_REQUEUES)
        given = {key: value for key, value in resources.items() if value is not None}
        # If a study that was killed left this job in the queue, the new one waits for it, and finds its work done.
        executor.update_parameters(job_name=name, dependency="singleton", **given)
        try:
            with submitit.core.utils.environment_variables(PYTHONPATH=python_path()):
                self.job = executor.submit(OnNode(), command, log)
        except submitit.core.utils.FailedJobError as error:
            raise Refusal(f"Slurm refused {log.stem} ({' '.join(str(error).split())}): check the flags") from None
        self.job.watcher = watcher()

    def done(self) -> bool:
        return self.job.done()

    def result(self) -> float:
        try:
            outcome = self.job.result()
        except RuntimeError:
            outcome = f"Slurm job {self.job.job_id} ended as {self.job.state} (see {self.job.paths.stderr})"
        if isinstance(outcome, str):
            raise subprocess.SubprocessError(outcome)
        return outcome

    def stop(self) -> None:
        self.job.cancel(check=False)
