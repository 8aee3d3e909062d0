"""Time this project and its peers in turn, and print the ratios with the hardware. Use an idle Linux machine.

The default parts take about half an hour on a slow machine, and each prints as it ends.
"""

import contextlib
import csv
import itertools
import os
import re
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path
from statistics import mean
from subprocess import PIPE
from typing import Any, Literal, NamedTuple, get_args

import psutil
import tyro

ROOT = Path(__file__).resolve().parent.parent
GAMES = [f"{game}NoFrameskip-v4" for game in ("Pong", "Boxing", "Breakout")]
GREEN, RED = (ROOT / "pretrained" / f"carracing_{visual}" for visual in ("green", "red"))
LANDER = ("--env-id", "LunarLander-v3", "--frame-skip", 4)  # a slow simulator, since pygame draws each frame
Part = Literal[
    "carracing", "atari", "training", "scaling", "playing", "learning", "stitching", "release", "memory", "gpu"
]
USUAL_PARTS: list[Part] = [part for part in get_args(Part) if part not in ("memory", "gpu")]


@dataclass
class Args:
    parts: list[Part] = field(default_factory=USUAL_PARTS.copy)
    """what to measure; `memory` takes over an hour, and `gpu` needs a GPU"""
    seconds: float = 3.0
    """in `carracing`, `atari` and `training`, each peer is timed for five times this long"""
    peers: Path = ROOT / ".venv-peers"
    """a venv for the peers, which is made if it is missing"""


@dataclass
class Usage:
    output: str
    seconds: float
    gigabytes: list[float]  # of all its processes, five times a second


class Phases(NamedTuple):
    """The seconds of one iteration."""

    envs: float
    policy: float
    update: float

    def __str__(self) -> str:
        return ", ".join(f"{name} {1000 * seconds:.0f} ms" for name, seconds in self._asdict().items())


def memory_of(process: psutil.Process) -> float:
    """Resident gigabytes. Pages that the workers share are counted for each."""
    try:
        return sum(one.memory_info().rss for one in (process, *process.children(recursive=True))) / 1e9
    except psutil.NoSuchProcess:
        return 0.0


def start(command: list[Any], cores: int | None, **streams: Any) -> psutil.Popen:
    """Start a command on that many cores, or on all. It imports `envs` from this checkout."""
    search_path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    env = os.environ | {"PYTHONPATH": search_path, "TQDM_DISABLE": "1"}
    process = psutil.Popen(list(map(str, command)), env=env, **streams)
    process.cpu_affinity(sorted(os.sched_getaffinity(0))[:cores])
    return process


def run(*command: Any, cores: int | None = 1, python: Any = sys.executable) -> Usage:
    with tempfile.TemporaryFile("w+") as output:
        gigabytes = []
        began = time.monotonic()
        process = start([python, *command], cores, stdout=output, stderr=output)
        while process.poll() is None:
            gigabytes.append(memory_of(process))
            time.sleep(0.2)
        output.seek(0)
        usage = Usage(output.read().strip(), time.monotonic() - began, gigabytes)
    if process.returncode:
        sys.exit(f"{usage.output}\nerror: {' '.join(map(str, command))} failed, as shown above")
    return usage


def peers_python(args: Args) -> Path:
    python = args.peers / "bin/python"
    pins = ROOT / "experiments/peers.txt"
    stamp = args.peers / "installed.txt"
    if not stamp.exists() or stamp.read_text() != pins.read_text():
        print(f"Installing the peers in {args.peers}.", flush=True)
        run("-m", "venv", args.peers)
        run("-m", "pip", "install", "-r", pins, python=python, cores=None)
        stamp.write_text(pins.read_text())
    return python


def rates_of(names: list[str], args: Args, game: str = "", turns: int = 50) -> dict[str, float]:
    """Steps a second. The probes take short turns on one core, so that a slow spell of the machine falls on all."""
    steps = dict.fromkeys(names, 0.0)
    seconds = dict.fromkeys(names, 0.0)
    with contextlib.ExitStack() as exits:
        probes = {}
        for name in names:
            python = sys.executable if name in ("ours", "ours_fast", "box2d", "emulator") else peers_python(args)
            errors = exits.enter_context(tempfile.TemporaryFile("w+"))
            process = start(
                [python, ROOT / "experiments/probes.py", name, game], 1, stdin=PIPE, stdout=PIPE, stderr=errors
            )
            probes[name] = exits.enter_context(process), errors
        for turn in range(turns + 1):
            for name, (process, errors) in probes.items():
                with contextlib.suppress(BrokenPipeError):
                    os.write(process.stdin.fileno(), f"{5 * args.seconds / turns if turn else 0}\n".encode())
                if not (answer := process.stdout.readline().split()):
                    errors.seek(0)
                    sys.exit(f"{errors.read()}\nerror: the probe {name} failed, as shown above")
                if turn:  # the first only waits for all to start
                    steps[name] += float(answer[0])
                    seconds[name] += float(answer[1])
    return {name: steps[name] / seconds[name] for name in names}


def train(suite: str, *flags: Any, cores: int | None = 1, device: str = "cpu") -> tuple[list[dict[str, str]], Usage]:
    with tempfile.TemporaryDirectory() as folder:
        usage = run(ROOT / f"ppo_{suite}.py", *flags, "--device", device, "--run-dir", folder, cores=cores)
        with open(f"{folder}/metrics.csv", newline="") as file:
            return list(csv.DictReader(file)), usage


def steady_rate(rows: list[dict[str, str]]) -> float:
    """Steps a second, leaving out the first iterations and the last, which evaluates."""
    first = rows[len(rows) // 4]
    last = rows[-2]
    return (int(last["global_step"]) - int(first["global_step"])) / (float(last["seconds"]) - float(first["seconds"]))


def compare(title: str, ours: float, others: dict[str, float]) -> None:
    print(f"{title}: {ours:,.0f} steps a second")
    for name, rate in others.items():
        print(f"    {ours / rate:6.2f} x {name} ({rate:,.0f}){', the limit' * (name in ('box2d', 'emulator'))}")


def carracing(args: Args) -> None:
    rates = rates_of(["ours", "gymnasium", "envpool", "reinfors", "box2d"], args)
    compare("CarRacing, 96 px, one core", rates.pop("ours"), rates)


def atari(args: Args) -> None:
    for game in GAMES:
        rates = rates_of(["ours", "ours_fast", "gymnasium", "ale_vector", "emulator"], args, game)
        compare(f"{game} on green, `fast`, one core", rates.pop("ours_fast"), {"emulator": rates["emulator"]})
        compare(f"{game} on green, 84 px, one core", rates.pop("ours"), rates)


def training(args: Args) -> None:
    for suite, game in (("carracing", ""), ("atari", GAMES[0])):
        like_theirs = ("--network", "small", "--optimizer", "adam")
        ours, theirs = [], []
        for _ in range(3 if game else 1):  # on CarRacing, one iteration of theirs takes minutes
            rows, _ = train(suite, *like_theirs, "--total-timesteps", 12_288, "--eval-episodes", 1)
            ours.append(steady_rate(rows))
            theirs.append(rates_of(["sb3"], args, game, turns=1)["sb3"])
        compare(f"Training on {suite}, one core", mean(ours), {"sb3": mean(theirs)})


def phases(script: str, *flags: Any, cores: int) -> Phases:
    with tempfile.TemporaryDirectory() as folder:
        flags = (*flags, "--eval-every", 0, "--eval-episodes", 1, "--device", "cpu", "--run-dir", folder)
        last_line = run(ROOT / "experiments/phases.py", script, *flags, cores=cores).output.splitlines()[-1]
    return Phases(*map(float, last_line.split()))


def estimate(one: Phases, two: Phases, cores: int) -> float:
    """The gain over one core, by Amdahl's law for each phase. The update takes no more than 8 threads."""
    in_envs = one.envs - 2 * (one.envs - two.envs) * (1 - 1 / cores)
    in_update = one.update - 2 * (one.update - two.update) * (1 - 1 / min(cores, 8))
    return sum(one) / (max(in_envs, one.envs / cores) + one.policy + in_update)


def scaling(args: Args) -> None:
    """Training on two cores against one."""
    trainings: dict[str, tuple[Any, ...]] = {
        "CarRacing": ("ppo_carracing", "--total-timesteps", 40_960),
        "Pong": ("ppo_atari", "--total-timesteps", 20_480),
        "LunarLander": ("ppo_gym", *LANDER, "--total-timesteps", 6144),
    }
    for name, command in trainings.items():
        one, two = (phases(*command, cores=count) for count in (1, 2))
        print(f"Training {name}: two cores are {sum(one) / sum(two):.2f} times as fast as one")
        print(f"    an iteration on one: {one}; on two: {two}")
        print(f"    estimated: {estimate(one, two, 8):.1f} times on 8, and {estimate(one, two, 16):.1f} on 16")


def playing(args: Args) -> None:
    """Scoring and recording on two cores against one, for about 10,000 steps each."""
    with tempfile.TemporaryDirectory() as folder:
        lander = Path(folder, "lander")
        run(ROOT / "ppo_gym.py", *LANDER, "--total-timesteps", 1024, "--device", "cpu", "--run-dir", lander)
        plays: dict[str, tuple[Any, ...]] = {
            "Scoring": ("stitch_eval.py", ".csv", "--controllers", lander, "--episodes", 480, "--max-steps", 100),
            "Recording": ("collect_anchors.py", ".npz", "--drivers", lander, "--num-anchors", 4000, "--steps", 10_000),
        }
        for name, (script, suffix, *flags) in plays.items():
            start_up = run(ROOT / script, "--help").seconds
            command = (ROOT / script, *flags, "--device", "cpu", "--out")
            one, two = (run(*command, f"{folder}/{count}{suffix}", cores=count).seconds for count in (1, 2))
            gain = (one - start_up) / (two - start_up)
            print(f"{name} LunarLander: {one:.1f} s on one core and {two:.1f} on two; {gain:.2f} times after imports")


def learning(args: Args) -> None:
    rows, usage = train("carracing", "--eval-every", 16_384, "--eval-episodes", 16, cores=2)
    start_up = usage.seconds - float(rows[-1]["seconds"])
    good = [row for row in rows if float(row["eval/score"] or 0) >= 850]
    when = f"after {start_up + float(good[0]['seconds']):.0f} s" if good else "never"
    end = f"{float(rows[-1]['eval/score']):.0f} after {usage.seconds:.0f} s, in {max(usage.gigabytes):.2f} GB"
    print(f"CarRacing on two cores: 850 on 16 validation tracks {when}; {end}")


def stitching(args: Args) -> None:
    def fit(anchors: Path, pairs: int) -> Usage:
        flags = ("--encoders", RED, "--controllers", *controllers[:pairs], "--anchors", anchors, "--episodes", 0)
        return run(ROOT / "stitch_eval.py", *flags, "--device", "cpu", "--out", f"{anchors}.{pairs}.csv")

    with tempfile.TemporaryDirectory() as folder:
        controllers = [Path(folder, f"{index}.pt") for index in range(10)]
        for path in controllers:
            path.write_bytes((GREEN / "agent.pt").read_bytes())
        start_up = min(run(ROOT / "stitch_eval.py", "--help").seconds for _ in range(3))
        print(f"Stitching on one core, after {start_up:.1f} s of imports")
        for count in (8000, 80_000):
            flags = ("--drivers", GREEN, "--visuals", "green", "red", "--num-anchors", count, "--device", "cpu")
            path = Path(folder, f"{count}.npz")
            usages = {"collect": run(ROOT / "collect_anchors.py", *flags, "--out", path)}
            usages["encode, and fit svd, ridge and kernel"] = fit(path, pairs=1)
            if count == 8000:
                usages["the same for ten pairs"] = fit(path, pairs=10)
            for name, usage in usages.items():
                print(f"    {count:,} anchors, {name}: {usage.seconds - start_up:.1f} s, {max(usage.gigabytes):.2f} GB")


def time_command(title: str, script: str, *flags: Any, cores: int) -> None:
    usage = run(ROOT / script, *flags, "--device", "cpu", cores=cores)
    print(f"{title}, {cores} core(s): {usage.seconds:.1f} s", flush=True)


def release(args: Args) -> None:
    """This release's whole commands, start-up included."""
    pong = ROOT / "pretrained/pong_plain"
    anchors = ["--drivers", pong, "--visuals", "plain", "green", "red", "--num-anchors", 8000, "--steps", 16_000]
    games = ["--encoders", pong, "--controllers", pong, "--episodes", 32]
    with tempfile.TemporaryDirectory() as folder:
        title = "8,000 Pong anchors under three visuals"
        time_command(title, "collect_anchors.py", *anchors, "--out", f"{folder}/set.npz", cores=2)
        time_command("32 Pong games", "stitch_eval.py", *games, "--out", f"{folder}/scores.csv", cores=2)
        title = "A whole CarRacing run"
        time_command(title, "ppo_carracing.py", "--num-workers", 1, "--run-dir", f"{folder}/run", cores=1)


def memory(args: Args) -> None:
    for name, suite, flags in (
        ("CarRacing `paper`, two iterations", "carracing", ("--preset", "paper", "--total-timesteps", 4096)),
        ("Pong `fast`, sixty iterations", "atari", ("--total-timesteps", 61_440)),
        ("CarRacing `fast`, ten times the usual length", "carracing", ("--total-timesteps", 1_310_720)),
    ):
        sizes = train(suite, *flags)[1].gigabytes
        first = max(sizes[: len(sizes) // 10])
        print(f"{name}: {first:.2f} GB in the first tenth, {max(sizes):.2f} GB at the peak", flush=True)


def gpu(args: Args) -> None:
    """The paper's first quarter of a million steps in each mode."""
    import torch

    if not torch.cuda.is_available():
        sys.exit(f"error: torch {torch.__version__} finds no GPU here: install a CUDA build, or pick other --parts")
    print(torch.cuda.get_device_name(), "torch", torch.__version__)
    with tempfile.TemporaryDirectory() as folder:
        anchors = f"{folder}/anchors.npz"
        run(ROOT / "collect_anchors.py", "--preset", "paper", "--num-anchors", 3136, "--steps", 4000, "--out", anchors)
        heads = {"absolute": (), "relative": ("--head", "relative", "--anchors", anchors)}
        for head, mode in itertools.product(heads, ("--no-compile", "--compile")):
            flags = ("--preset", "paper", *heads[head], "--total-timesteps", 250_000, mode)
            rows, usage = train("carracing", *flags, "--no-anneal-lr", cores=None, device="cuda")
            rate = steady_rate(rows)
            returns = [row["charts/episodic_return"] for row in rows[-16:]]
            late_return = mean(float(value) for value in returns if value)
            speed = f"{rate:,.0f} steps a second, so 5M in {5e6 / rate / 60:.1f} minutes"
            print(f"{head} {mode}: {speed}; a return of {late_return:.0f} after {usage.seconds:.0f} s")


def main() -> None:
    argv = [word.lower() if word.lower() in get_args(Part) else word for word in sys.argv[1:]]
    args = tyro.cli(Args, args=argv, description=__doc__)
    if not args.parts:
        sys.exit(f"error: --parts is empty: name any of {', '.join(get_args(Part))}")
    if not 0.01 <= args.seconds <= 3600:
        sys.exit(f"error: --seconds is {args.seconds:g}: use 0.01 to 3600")
    if sys.platform != "linux":
        sys.exit("error: the benchmark pins processes to cores, which needs Linux")
    names = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()) or [os.uname().machine]
    print(f"{names[0]}, {len(os.sched_getaffinity(0))} cores, load {os.getloadavg()[0]:.1f}")
    for part in args.parts:
        globals()[part](args)
        sys.stdout.flush()


if __name__ == "__main__":
    main()
