"""Two ways to run a command in the background. `result` gives its seconds, or raises SubprocessError."""

import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from envs import Refusal

MAX_REQUEUES = 100  # after time limits; pre-emptions are not counted


class Local:
    def __init__(self, command: list[str], log: Path) -> None:
        self.log, self.started = log, time.monotonic()
        with log.open("a") as file:
            self.process = subprocess.Popen(command, stdout=file, stderr=file, env=os.environ | {"TQDM_DISABLE": "1"})

    def done(self) -> bool:
        return self.process.poll() is not None

    def result(self) -> float:
        if status := self.process.wait():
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


class Slurm:
    def __init__(self, command: list[str], log: Path, **resources: Any) -> None:
        if not shutil.which("sbatch"):
            raise Refusal("--slurm needs sbatch, which is not on the PATH: use a login node, or leave it out")
        import submitit

        executor = submitit.SlurmExecutor(log.parent / "slurm", max_num_timeout=MAX_REQUEUES)
        root = Path(__file__).resolve().parent.parent
        given = {name: value for name, value in resources.items() if value is not None}
        executor.update_parameters(job_name=log.stem, **given)
        try:
            with submitit.core.utils.environment_variables(PYTHONPATH=root):
                self.job = executor.submit(OnNode(), command, log)
        except submitit.core.utils.FailedJobError as error:
            raise Refusal(f"Slurm refused {log.stem} ({' '.join(str(error).split())}): check the flags") from None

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
