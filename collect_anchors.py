"""Record the same moments of a game under several visuals.

    python collect_anchors.py --drivers runs/red_slow --visuals green red --num-anchors 8000 --out anchors/a.npz
    python collect_anchors.py --drivers scripted --visuals green red --num-anchors 288 --out anchors/carracing.npz
    python collect_anchors.py --drivers runs/green runs/red --pairing none --out anchors/unpaired.npz
    python collect_anchors.py --add --visuals blue far --out anchors/a.npz

A contact sheet is written beside the file, to check the pairs by eye.
"""

import contextlib
import hashlib
import importlib.util
import io
import itertools
import json
import math
import os
import re
import shlex
import sys
import zipfile
from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field, fields, make_dataclass, replace
from pathlib import Path
from types import ModuleType
from typing import Any, Literal

import cv2
import numpy as np
import torch
import tyro
from torch import Tensor, nn
from torch.nn import functional as F
from tqdm import tqdm

import envs
from envs import Refusal

FORMAT_VERSION = 1
MAX_BYTES = 16 * 2**30  # for any one file or buffer
MIN_EPISODES = 5  # so that whole episodes can be held out


@dataclass
class Recording:
    """Which moments to record."""

    drivers: list[str] = field(default_factory=list)
    """any mix of trained agents, scripted (CarRacing only) and random; by default scripted, or random for Atari"""
    random_actions: float = 0.1
    """the share of a driver's actions that are random"""
    num_anchors: int = 8000
    """moments to keep; with --pairing none, steps for each agent"""
    steps: int | None = None
    """moments to choose from, shared equally by the drivers; by default twice as many, and at least 2,000"""
    selection: Literal["random", "farthest"] = "random"
    """farthest-point selection spreads the anchors over what the frames show"""
    pairing: Literal["replay", "recolour", "none"] = "replay"
    """play the actions again under each visual, repaint the first visual's pixels, or let each agent play alone"""
    seed: int = 0
    """seeds the episodes, the actions and the selection"""


@dataclass
class Game:
    """The game. What is not given comes from the trained drivers, or else from the preset."""

    preset: Literal["fast", "paper"] | None = None
    """the trainers' preset whose preprocessing to use; fast by default"""
    env_id: str | None = None
    """CarRacing-v3 (the default) or an Atari game"""
    task: str | None = None
    """what the scripted and random drivers play; a trained driver plays its own"""
    size: int | None = None
    """the side of a frame, in pixels"""
    frame_skip: int | None = None
    """game frames for each action"""
    frame_stack: int | None = None
    """frames in an observation"""
    renderer: Literal["opencv", "gymnasium"] | None = None
    """CarRacing: `gymnasium` is the stock simulator and drawing, which is far slower"""
    crop: bool | None = None
    """Atari: show only the playfield"""
    max_pool: bool | None = None
    """Atari: take the brighter of an action's last two frames"""
    sticky_actions: float | None = None
    """Atari: the chance, in each frame, that the last action is repeated instead"""
    background: str | None = None
    """Atari: the colour that a visual replaces, in six hex digits"""


@dataclass
class Running:
    """What to write, and where to run."""

    visuals: list[str] = field(default_factory=list)
    """the looks to record under; by default the drivers' own"""
    out: str = "anchors/anchors.npz"
    """the anchor file"""
    add: bool = False
    """add the visuals to the set that is already at --out, from its own recording"""
    script: list[str] = field(default_factory=list)
    """copied trainers whose agents have layers of their own; their code is run"""
    device: str = "auto"
    """cpu, cuda, cuda:N, or auto for the GPU if there is one"""
    track: bool = False
    """log to Weights & Biases; always on under a sweep"""
    wandb_project_name: str = "zero-shot-stitching"
    """the W&B project"""
    wandb_entity: str | None = None
    """the W&B team or user"""


@dataclass
class Args(Running, Game, Recording):
    """Every flag. Add a new one to one of the groups above."""


# (is Atari, preset): the trainers' preprocessing
PRESETS: dict[tuple[bool, str], dict[str, Any]] = {
    (False, "fast"): dict(size=48, frame_skip=4, frame_stack=1),
    (False, "paper"): dict(size=84, frame_skip=1, frame_stack=4),
    (True, "fast"): dict(size=40, frame_skip=4, frame_stack=2, crop=True),
    (True, "paper"): dict(size=84, frame_skip=4, frame_stack=4, crop=False),
}

RANGES: dict[str, tuple[float, float]] = {
    "random_actions": (0, 1), "num_anchors": (2, 1_000_000), "steps": (MIN_EPISODES, 2_000_000), "seed": (0, 2**32),
}  # fmt: skip


# ---- The network ----


class Encoder(nn.Module):
    """Observations (batch, frames, size, size, 3) to latents (batch, frames if per_frame else 1, width)."""

    centre: Tensor

    def __init__(
        self, layers: nn.Sequential, per_frame: bool, centre: list[float], scale: float, motion: int = 1
    ) -> None:
        super().__init__()
        self.layers, self.per_frame, self.scale, self.motion = layers, per_frame, scale, motion
        self.register_buffer("centre", torch.tensor(centre))

    def forward(self, observations: Tensor) -> Tensor:
        if self.per_frame or observations.shape[1] == 1:
            pixels = observations.flatten(0, 1)
        else:  # frames become channels; plane by plane is three times as fast as `cat`
            frames = observations.unbind(1)
            if self.motion != 1:
                *older, newest = observations.short().unbind(1)
                frames = (*(newest.add(frame - newest, alpha=self.motion) for frame in older), newest)
            pixels = torch.stack([plane for frame in frames for plane in frame.unbind(-1)], dim=-1)
        rows = pixels.flatten(2).float()
        rows = rows.sub_(self.centre.repeat(rows.shape[2] // 3)).div_(self.scale)
        latents = self.layers(rows.view(pixels.shape).permute(0, 3, 1, 2))  # channels-last, which convolutions prefer
        return latents.unflatten(0, (len(observations), -1))


class RelativeHead(nn.Module):
    """A latent's cosine similarity to each anchor's, after both are standardised by the anchors."""

    anchors: Tensor

    def __init__(self, num_anchors: int, width: int, decorrelate: bool = False) -> None:
        super().__init__()
        self.decorrelate = decorrelate
        self.register_buffer("anchors", torch.zeros(num_anchors, width))

    def forward(self, latents: Tensor, anchors: Tensor | None = None) -> Tensor:
        anchors = self.anchors if anchors is None else anchors
        mean = anchors.mean(0)
        variance = (anchors - mean).square().mean(0)
        scale = (variance + 1e-6 * variance.mean() + 1e-12).rsqrt()  # a dead unit must not swamp the rest
        latents, anchors = F.normalize((latents - mean) * scale, dim=-1), F.normalize((anchors - mean) * scale, dim=-1)
        similarities = latents @ anchors.T
        if not self.decorrelate:
            return similarities
        # Anchors that look alike share one vote, so that what many have in common does not drown a small ball.
        overlap = anchors @ anchors.T + torch.eye(len(anchors), device=anchors.device)
        return torch.linalg.solve_ex(overlap, similarities.flatten(0, -2), left=False)[0].view_as(similarities)


class Controller(nn.Module):
    """What the head gives, to action logits and a value."""

    def __init__(self, layers: nn.Sequential, actor: nn.Module, critic: nn.Module) -> None:
        super().__init__()
        self.layers, self.actor, self.critic = layers, actor, critic

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        hidden = self.layers(features.flatten(1))
        return self.actor(hidden), self.critic(hidden).squeeze(-1)


class Agent(nn.Module):
    """The bridge is empty, except in a stitched agent."""

    def __init__(self, encoder: Encoder, bridge: nn.Sequential, head: nn.Module, controller: Controller) -> None:
        super().__init__()
        self.encoder, self.bridge, self.head, self.controller = encoder, bridge, head, controller

    def encode(self, observations: Tensor) -> Tensor:
        latents = self.encoder(observations)
        return self.bridge(latents.flatten(0, 1)).unflatten(0, latents.shape[:2])

    def decide(self, latents: Tensor) -> tuple[Tensor, Tensor]:
        return self.controller(self.head(latents))

    def forward(self, observations: Tensor) -> tuple[Tensor, Tensor]:
        return self.decide(self.encode(observations))

    @torch.no_grad()
    def policy(self, observations: np.ndarray) -> np.ndarray:
        return self(torch.as_tensor(observations, device=self.encoder.centre.device))[0].cpu().numpy()


@dataclass(eq=False)
class Trained:
    """An agent, with the file that it came from."""

    name: str
    digest: str
    setup: envs.Setup
    agent: Agent
    file: dict[str, Any]


# ---- Recording and replaying ----

# A recording is a dict of arrays. For each episode: `seeds`, `tasks` and `lengths`. For each step, episode after
# episode: `actions` and `rewards`. For each anchor: its `episode`, and the `step` in it whose result it shows.
Arrays = dict[str, np.ndarray]
RECORDING = ("seeds", "tasks", "lengths", "actions", "rewards", "episode", "step")


def drive(driver: Trained | str, setup: envs.Setup, steps: int, args: Args, rng: np.random.Generator) -> Iterator[Any]:
    """Yield a driver's episodes, each with its task, until they add up to `steps`."""
    if isinstance(driver, Trained):
        setup = replace(setup, visual=driver.setup.visual, task=driver.setup.task)
    env: Any = setup.make()
    longest = math.ceil(steps / MIN_EPISODES)
    while steps:
        episode = envs.Episode(int(rng.integers(envs.ANCHOR_SEEDS.start, envs.ANCHOR_SEEDS.stop)))
        observation, speed, done = env.reset(seed=episode.seed)[0], rng.uniform(50, 120), False
        while not done and len(episode.actions) < min(steps, longest):
            if driver == "random" or rng.random() < args.random_actions:
                action = int(rng.integers(env.action_space.n))
            elif isinstance(driver, Trained):
                action = int(np.argmax(driver.agent.policy(observation[None])[0] + rng.gumbel(size=env.action_space.n)))
            else:
                action = envs.follow_track(env, speed)
            observation, reward, terminated, truncated, _ = env.step(action)
            episode.actions.append(action)
            episode.rewards.append(reward)
            done = terminated or truncated
        steps -= len(episode.actions)
        yield setup.task, episode


def record(drivers: list[Trained | str], setup: envs.Setup, steps: int, args: Args) -> Arrays:
    rng, tasks, episodes = np.random.default_rng(args.seed), [], []
    with tqdm(desc="driving", total=steps, unit="step", delay=1) as bar:
        for index, driver in enumerate(drivers):
            for task, episode in drive(driver, setup, len(range(index, steps, len(drivers))), args, rng):
                tasks.append(task)
                episodes.append(episode)
                bar.update(len(episode.actions))
    lengths = [len(episode.actions) for episode in episodes]
    recording = {
        "seeds": np.array([episode.seed for episode in episodes]),
        "tasks": np.array(tasks),
        "lengths": np.array(lengths),
        "actions": np.concatenate([episode.actions for episode in episodes]).astype(np.uint8),
        "rewards": np.concatenate([episode.rewards for episode in episodes]),
    }
    if args.selection == "farthest":
        small = [
            cv2.resize(seen[-1], (12, 12), interpolation=cv2.INTER_AREA) for _, _, seen in replay(recording, setup)
        ]
        candidates = farthest_points(np.reshape(small, (steps, -1)), args.num_anchors, rng)
    else:
        candidates = np.arange(steps)
    chosen = rng.permutation(candidates)[: args.num_anchors]  # shuffled, so that any prefix is a fair sample
    return recording | {
        "episode": np.repeat(np.arange(len(lengths)), lengths)[chosen],
        "step": np.concatenate([np.arange(length) for length in lengths])[chosen],
    }


def farthest_points(points: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Indices of points, each as far as can be from those before it, measured along the 32 main axes."""
    centred = torch.from_numpy((points - points.mean(0)).astype(np.float32))
    projected = centred @ torch.linalg.eigh(centred.T @ centred)[1][:, -32:]
    squares, gaps = projected.square().sum(1), torch.full([len(points)], math.inf)
    chosen = [int(rng.integers(len(points)))]
    while len(chosen) < count:
        gaps = gaps.minimum(squares + squares[chosen[-1]] - 2 * projected.mv(projected[chosen[-1]]))
        gaps[chosen[-1]] = -math.inf
        chosen.append(int(gaps.argmax()))
    return np.array(chosen)


def replay(recording: Arrays, setup: envs.Setup) -> Iterator[tuple[int, int, np.ndarray]]:
    """Play the recorded actions under the setup's visual. Yields each episode, step and resulting observation."""
    games = {task: replace(setup, task=task).make() for task in set(recording["tasks"].tolist())}
    steps = zip(recording["actions"].tolist(), recording["rewards"].tolist(), strict=True)
    with tqdm(desc=Path(setup.visual).name, total=len(recording["actions"]), unit="step", delay=1) as bar:
        for episode, (seed, task, length) in enumerate(
            zip(*(recording[name].tolist() for name in RECORDING[:3]), strict=True)
        ):
            games[task].reset(seed=seed)
            for step, (action, expected) in enumerate(itertools.islice(steps, length)):
                observation, reward, terminated, truncated, _ = games[task].step(action)
                if abs(float(reward) - expected) > 1e-6 or ((terminated or truncated) and step < length - 1):
                    raise Refusal(f"the replay under {setup.visual} diverged at step {step} of seed {seed}, so its "
                                  "frames would not be pairs: collect a new set with all visuals")  # fmt: skip
                yield episode, step, observation
            bar.update(length)


def replayed_frames(recording: Arrays, setup: envs.Setup) -> np.ndarray:
    places = zip(recording["episode"].tolist(), recording["step"].tolist(), strict=True)
    anchor_at = {place: index for index, place in enumerate(places)}
    frames = np.empty((len(anchor_at), *setup.shape), np.uint8)
    for episode, step, observation in replay(recording, setup):
        if (episode, step) in anchor_at:
            frames[anchor_at[episode, step]] = observation
    return frames


def play_alone(trained: Trained, seeds: range, steps: int, random_actions: float, seed: int) -> dict[str, np.ndarray]:
    """An agent's play in its own environment: each step's button, and the reward and frames that followed."""
    env: Any = trained.setup.make()
    rng, frames = np.random.default_rng([seed, seeds.start]), np.empty((steps, *trained.setup.shape), np.uint8)
    actions, rewards, episodes, started, left = [], [], [], [], 0
    for step in tqdm(range(steps), desc=Path(trained.name).name, unit="step", delay=1):
        if not left:
            started.append(seeds[rng.integers(len(seeds))])
            observation, left = (
                env.reset(seed=started[-1])[0],
                min(math.ceil(steps / 5), 1600 // trained.setup.frame_skip),
            )
        logits = trained.agent.policy(observation[None])[0] * (rng.random() >= random_actions)
        actions.append(int(np.argmax(logits + rng.gumbel(size=len(logits)))))
        observation, reward, terminated, truncated, _ = env.step(actions[-1])
        frames[step], left = observation, 0 if terminated or truncated else left - 1
        rewards.append(reward)
        episodes.append(len(started) - 1)
    columns = {"buttons": trained.setup.buttons(actions), "rewards": rewards, "episode": episodes, "seeds": started}
    return {"frames": frames} | {name: np.array(column) for name, column in columns.items()}


def strip(frames: np.ndarray, visual: str) -> np.ndarray:
    """A row of the contact sheet."""
    row = np.hstack([cv2.resize(frame, (120, 120), interpolation=cv2.INTER_NEAREST_EXACT) for frame in frames[:10, -1]])
    row = np.pad(row, ((22, 0), (0, 0), (0, 0)))
    return cv2.putText(row, Path(visual).name, (4, 16), cv2.FONT_HERSHEY_SIMPLEX, 0.5, (255, 255, 255))


@contextlib.contextmanager
def writing(path: Path, meta: dict[str, Any]) -> Iterator[Callable[[str, np.ndarray], None]]:
    """Gives a function that adds an array to the file, so that only one need be in memory uncompressed."""
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:

        def put(name: str, array: np.ndarray) -> None:
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)

        yield put
        put("meta", np.array(json.dumps(meta)))
    write_atomically(path, buffer.getbuffer())


def write_alone(path: Path, meta: dict[str, Any], agents: list[Any], args: Args) -> np.ndarray:
    """Write each agent's own play, on seeds that no other meets. Returns a contact sheet."""
    strips = []
    with writing(path, meta) as put:
        for index, agent in enumerate(agents):
            seeds = envs.ANCHOR_SEEDS[index :: len(agents)]
            recording = play_alone(agent, seeds, args.num_anchors, args.random_actions, args.seed)
            for name, array in recording.items():
                put(f"{name}_{index}", array)
            strips.append(strip(recording["frames"][:: max(args.num_anchors // 10, 1)], agent.setup.visual))
    return np.vstack(strips)


def write_set(path: Path, meta: dict[str, Any], recording: Arrays, stored: list[str]) -> np.ndarray:
    """Write the file one visual at a time, copying those in `stored` from the old file. Returns a contact sheet."""
    setup, first, strips = envs.Setup(**meta["setup"]), np.empty(0), []

    def frames_under(visual: str) -> np.ndarray:
        if visual in stored:
            return read_anchors(path, replace(setup, visual=visual))[1]
        if len(first):
            return np.concatenate(
                [envs.recolour(chunk, setup.visual, visual) for chunk in np.array_split(first, len(first) // 64 + 1)]
            )
        return replayed_frames(recording, replace(setup, visual=visual))

    with writing(path, meta) as put:
        for name, array in recording.items():
            put(name, array)
        for index, visual in enumerate(meta["visuals"]):
            put(f"frames_{index}", frames := frames_under(visual))
            if index == 0 and is_recoloured(meta):
                first = frames
            strips.append(strip(frames, visual))
    return np.vstack(strips)


def is_recoloured(meta: dict[str, Any]) -> bool:
    """An Atari visual is already a recolouring of the emulator's pixels, so there the two pairings are one."""
    return meta["request"]["pairing"] == "recolour" and not envs.Setup(**meta["setup"]).is_atari


# ---- Files ----


def write_atomically(path: Path, content: bytes | memoryview) -> None:
    """Whatever happens, the path holds either its old content or all of the new."""
    partial_path = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial_path.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial_path.replace(path)
    except OSError as error:
        raise Refusal(f"cannot write {path} ({error.strerror}): free some space or choose another path") from None
    finally:
        with contextlib.suppress(OSError):
            partial_path.unlink()


@contextlib.contextmanager
def reading(path: Path, kind: str) -> Iterator[None]:
    """Check an archive's size before it is opened, and turn any failure to read it into one line."""
    if not path.is_file():
        raise Refusal(f"there is no {kind} file at {path}: check the path, or finish the command that writes it")
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_BYTES:
                raise Refusal(f"{path} unpacks to over {MAX_BYTES >> 30} GiB, the limit: use a smaller {kind} file")
            names = {Path(name).name for name in archive.namelist()}
            found = "anchor" if "meta.npy" in names else "agent" if "data.pkl" in names else kind
            if found != kind != "checkpoint":
                raise Refusal(f"{path} looks like an {found} file, where an {kind} file belongs: check the flags")
        yield
    except Refusal:
        raise
    except Exception as error:
        cause = "damaged, from another program, or holds pickled code, which is never run"
        raise Refusal(f"{path} is not a readable {kind} file (it is {cause}): make it again") from error


def check_format(path: Path, kind: str, header: dict[str, Any]) -> None:
    if header["kind"] != kind:
        raise Refusal(f"{path} is of kind {header['kind']!r}, not {kind!r}: name the {kind} file instead")
    if header["format_version"] > FORMAT_VERSION:
        raise Refusal(f"{path} has format {header['format_version']}, newer than this release reads: upgrade")


def load_torch(path: Path, kind: str) -> dict[str, Any]:
    with reading(path, kind):
        content = torch.load(path, map_location="cpu", weights_only=True)
        check_format(path, kind, content)
        return content


def anchor_header(path: Path) -> dict[str, Any]:
    with reading(path, "anchor"), np.load(path, allow_pickle=False) as file:
        meta = json.loads(file["meta"].item())
        check_format(path, "anchor", meta)
        return meta | {"setup": asdict(envs.Setup(**meta["setup"])), "visuals": list(meta["visuals"])}


def check_anchors(path: Path, meta: dict[str, Any], setup: envs.Setup, visuals: list[str], driver: str = "") -> None:
    theirs, collect = envs.Setup(**meta["setup"]), "Run: python collect_anchors.py"
    game = f"--drivers {shlex.quote(driver)}" if driver else f"--env-id {setup.env_id} {setup.flags}"
    fix = f"{collect} {game} --visuals {shlex.join(visuals)} --out anchors/new.npz"
    if "alone" in meta:
        raise Refusal(f"{path} holds no pairs, so it serves only --methods unpaired. {fix}")
    if (theirs.env_id, theirs.preprocessing) != (setup.env_id, setup.preprocessing):
        raise Refusal(f"{path} holds {theirs.env_id} with {theirs.flags}, which does not fit. {fix}")
    if missing := sorted(set(visuals) - set(meta["visuals"])):
        raise Refusal(f"{path} has no {' or '.join(missing)} frames. "
                      f"{collect} --add --visuals {shlex.join([*missing, '--out', str(path)])}")  # fmt: skip


def read_anchors(path: Path, setup: envs.Setup) -> tuple[dict[str, Any], np.ndarray]:
    """An anchor file's header, and its frames under the setup's visual."""
    check_anchors(path, meta := anchor_header(path), setup, [setup.visual])
    with reading(path, "anchor"), np.load(path, allow_pickle=False) as file:
        frames = file[f"frames_{meta['visuals'].index(setup.visual)}"]
        if frames.dtype != np.uint8 or frames.shape != (meta["count"], *setup.shape):
            raise ValueError("the frames do not match the header")
    return meta, frames


def digest_of(*values: Any) -> str:
    """A short hash, which starts with a letter so that no spreadsheet takes it for a number."""
    return "h" + hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:16]


def build(layer: dict[str, Any]) -> Any:
    """The layer that `describe` described. Only torch's own layers can be named."""
    if layer["type"] == "Sequential":
        return nn.Sequential(OrderedDict((name, build(part)) for name, part in layer["layers"].items()))
    kind = getattr(nn, layer["type"])
    if (
        not (kind.__module__.startswith("torch.nn.modules.") and issubclass(kind, nn.Module))
        or "device" in layer["options"]
    ):
        raise TypeError(f"{layer['type']} is not a layer")
    return kind(**layer["options"])


def rebuild(file: dict[str, Any], encoder_script: ModuleType | None, controller_script: ModuleType | None) -> Agent:
    """An agent from its file's description, or with either half made by a script."""

    def scripted(script: ModuleType, part: str) -> Any:
        settings = {name: value for name, value in file[part]["settings"].items() if hasattr(script.Args, name)}
        with torch.device("cpu"):
            return script.make_agent(script.Args(**settings), file["probe"]["logits"].shape[1])

    with torch.device("meta"):  # nothing is allocated: the file's own tensors become the weights
        if encoder_script:
            encoder = scripted(encoder_script, "encoder").encoder
        else:
            inputs = {name: file["encoder"][name] for name in ("per_frame", "scale", "motion")}
            encoder = Encoder(build(file["encoder"]["layers"]), centre=[0.0] * 3, **inputs)
        if controller_script:
            whole = scripted(controller_script, "controller")
            head, controller = whole.head, whole.controller
        else:
            head = RelativeHead(1, 1) if file["anchors"] else nn.Identity()
            controller = Controller(*(build(file["controller"][name]) for name in ("layers", "actor", "critic")))
        if file["anchors"]:
            head.decorrelate = file["anchors"].get("decorrelate", False)
            head.anchors = file["weights"]["head.anchors"]  # after `relative`, these are as wide as another encoder
        agent = Agent(encoder, build(file["bridge"]), head, controller)
    agent.load_state_dict(file["weights"], assign=True)
    return agent.eval()


def load_agent(name: str, scripts: list[ModuleType], device: torch.device) -> Trained:
    path = Path(name).expanduser()
    path = path / "agent.pt" if path.is_dir() else path
    file = load_torch(path, "agent")
    with reading(path, "agent"), path.open("rb") as stream:
        setup, digest = envs.Setup(**file["setup"]), hashlib.file_digest(stream, "sha256").hexdigest()
        probe, expected = file["probe"]["observations"], file["probe"]["logits"]
        origins = sorted({f"{file[part]['script']}.py" for part in ("encoder", "controller")})
        if sum(tensor.nbytes for tensor in (probe, *file["weights"].values())) > MAX_BYTES:
            raise Refusal(f"{path} holds over {MAX_BYTES >> 30} GiB of tensors, the limit: use a smaller agent")
    name = str(path.parent if path.name == "agent.pt" else path)
    for halves in itertools.product([None, *scripts], repeat=2):
        with contextlib.suppress(Exception):  # the wrong way to rebuild it can fail in any manner
            agent = rebuild(file, *halves)
            if (agent(probe)[0] - expected).abs().max() <= 1e-3 * expected.abs().max():
                # A name such as =run stays text in a spreadsheet, and is still the path.
                return Trained(f"./{name}" if name[0] in "=+-@\t\r" else name, digest, setup, agent.to(device), file)
    raise Refusal(f"{path} does not act as it did when saved: it has layers of its own, or is damaged. "
                  f"Name the script that trained it, as in --script {' '.join(origins)}")  # fmt: skip


def load_script(name: str) -> ModuleType:
    path = Path(name).expanduser()
    spec = importlib.util.spec_from_file_location(f"script_{digest_of(name)}", path)
    if not (path.is_file() and spec and spec.loader):
        raise Refusal(f"--script {name} is not a Python file: name the copied trainer")
    script = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(script)
    except Exception as error:
        raise Refusal(f"--script {name} does not import ({error!r}): mend it") from None
    return script


@contextlib.contextmanager
def tracking(args: Args, name: str, run_id: str | None = None) -> Iterator[Any]:
    """A W&B run. Under a sweep, the sweep's agent has chosen its id."""
    import wandb

    where: dict[str, Any] = {"project": args.wandb_project_name, "entity": args.wandb_entity, "id": run_id}
    where = {} if os.environ.get("WANDB_SWEEP_ID") else where | {"resume": "allow" if run_id else None}
    try:
        run = wandb.init(name=name, config=asdict(args), **where)
    except wandb.Error as error:
        raise Refusal(f"W&B did not start ({error}): run `wandb login`, or set WANDB_MODE=offline") from None
    try:
        yield run
    finally:
        run.finish(exit_code=int(sys.exception() is not None))


# ---- The command line ----


def tidy(argv: list[str]) -> list[str]:
    """Respell for tyro what people type and `wandb agent` sends: --flag=False, 1e6 for a count, Paper, [a, b]."""
    kinds = {one.name: str(one.type) for one in fields(Args)}
    words: list[str] = []
    kind = ""
    for word in argv:
        if word.startswith("--"):
            flag, equals, word = word.partition("=")
            words.append(flag.replace("_", "-"))
            kind = kinds.get(flag[2:].replace("-", "_"), "")
            if not equals:
                continue
        if "bool" in kind and word.lower() in ("true", "false") and words[-1].startswith("--"):
            if "None" in kind:
                words.append(word.title())
            elif word.lower() == "false":
                words[-1] = f"--no-{words[-1][2:]}"
            continue
        is_list = "list" in kind and not os.path.exists(word)
        for item in [part.strip(" '\"") for part in word.strip("[]").split(",")] if is_list else [word]:
            with contextlib.suppress(ValueError):
                if "int" in kind and (number := float(item.replace(",", "_"))).is_integer():
                    item = str(int(number))
            if item or not is_list:
                words.append(item.lower() if "Literal" in kind and (item != "None" or "'none'" in kind) else item)
    return words


def parse_flags(argv: list[str], defaults: dict[str, Any]) -> Args:
    """Parse with a section of --help for each group of Args, and a mistake on one line."""
    groups = {group.__name__.lower(): group for group in reversed(Args.__bases__)}
    layout, base = make_dataclass("Flags", groups.items()), asdict(Args(**defaults))
    default = layout(*(group(**{one.name: base[one.name] for one in fields(group)}) for group in groups.values()))
    try:
        with contextlib.redirect_stderr(io.StringIO()) as complaint:
            parsed = tyro.cli(
                layout, args=tidy(argv), default=default, description=__doc__, config=(tyro.conf.OmitArgPrefixes,)
            )
    except SystemExit as exit:
        if not exit.code:
            raise
        text = re.sub(r"\x1b\[[0-9;]*m|[\u2500-\u257f]", " ", complaint.getvalue()).split("For full helptext")[0]
        text = re.sub(r"^(.+?) \1\b", r"\1", " ".join(text.split()))  # a heading may repeat the message's first words
        raise Refusal(f"{text} (see --help)") from None
    args = Args(**{name: value for group in asdict(parsed).values() for name, value in group.items()})
    for name, (low, high) in RANGES.items():
        if (value := getattr(args, name)) is not None and not low <= value <= high:
            raise Refusal(f"--{name.replace('_', '-')} is {value:,}: use {low:,} to {high:,}")
    return args


def pick_device(name: str) -> torch.device:
    name = name.lower() if name.lower() != "auto" else "cuda" if torch.cuda.is_available() else "cpu"
    if name != "cpu" and name not in [f"cuda{n}" for i in range(torch.cuda.device_count()) for n in ("", f":{i}")]:
        raise Refusal(f"there is no device {name!r} here ({torch.cuda.device_count()} GPUs): use --device cpu or auto")
    return torch.device(name)


def load_drivers(args: Args) -> tuple[list[Trained | str], envs.Setup]:
    """The drivers, and the game that they all play, under the first visual."""
    scripts, device = [load_script(name) for name in args.script], pick_device(args.device)
    drivers = [
        name.lower() if name.lower() in ("scripted", "random") else load_agent(name, scripts, device)
        for name in args.drivers
    ]
    trained = [driver for driver in drivers if isinstance(driver, Trained)]
    given = {name: value for name, value in asdict(args).items() if hasattr(Game, name) and value is not None}
    preset = given.pop("preset", None)
    if trained:
        setup = trained[0].setup
    else:
        setup = envs.Setup(args.env_id or "CarRacing-v3", "green")
        setup = replace(setup, visual="plain" if setup.is_atari else "green")
    if preset or not trained:
        given = PRESETS[setup.is_atari, preset or "fast"] | given
    setup = replace(setup, **given)
    for driver in trained:
        if (driver.setup.env_id, driver.setup.preprocessing) != (setup.env_id, setup.preprocessing):
            raise Refusal(f"{driver.name} plays {driver.setup.env_id} with {driver.setup.flags}, not {setup.env_id} "
                          f"with {setup.flags}: drop that driver, or the flags that differ")  # fmt: skip
    if setup.is_atari and "scripted" in drivers:
        raise Refusal("the scripted driver plays only CarRacing: use random or a trained agent")
    args.visuals = args.visuals or [driver.setup.visual for driver in trained] or [setup.visual]
    return drivers or ["random" if setup.is_atari else "scripted"], replace(setup, visual=args.visuals[0])


def check_alone(drivers: list[Trained | str], args: Args) -> None:
    agents = [driver for driver in drivers if isinstance(driver, Trained)]
    if len(agents) < len(drivers):
        raise Refusal("with --pairing none each agent plays alone: name trained agents, and no others, as --drivers")
    if {replace(agents[0].setup, visual=one).visual for one in args.visuals} - {one.setup.visual for one in agents}:
        raise Refusal("with --pairing none each agent sees only its own visual: leave out --visuals")
    if args.selection != "random" or args.steps not in (None, args.num_anchors):
        raise Refusal("--pairing none keeps every step: use --num-anchors, and leave out --steps and --selection")


def plan(args: Args, path: Path) -> tuple[dict[str, Any], list[Trained | str]]:
    """The header of the set as it stands: the one in the file, or a new one with no visuals yet."""
    if args.add:
        for name, default in asdict(Args()).items():
            if name not in vars(Running()) and getattr(args, name) != default:
                raise Refusal(f"--add replays the set's own recording: leave out --{name.replace('_', '-')}")
        if "alone" in (old := anchor_header(path)):
            raise Refusal(f"{path} holds no pairs, so no visual can be added: collect a new set with all the drivers")
        return old, []
    drivers, setup = load_drivers(args)
    steps = args.steps or max(2 * args.num_anchors, 2000)
    if steps < args.num_anchors:
        raise Refusal(f"{args.num_anchors:,} anchors cannot be chosen from {steps:,} steps: raise --steps")
    request = {one.name: getattr(args, one.name) for one in fields(Recording)}
    request |= {"drivers": [getattr(driver, "digest", driver) for driver in drivers], "steps": steps}
    meta = {"kind": "anchor", "format_version": FORMAT_VERSION, "setup": asdict(setup), "request": request}
    names = [getattr(driver, "name", driver) for driver in drivers]
    meta |= {"drivers": names, "count": args.num_anchors, "visuals": []}
    if args.pairing == "none":
        check_alone(drivers, args)
        meta |= {"alone": request["drivers"], "id": digest_of(request)}
    if not path.exists():
        return meta, drivers
    old = anchor_header(path)
    if (old["request"], old["setup"] | {"visual": setup.visual}) != (request, meta["setup"]):
        raise Refusal(f"{path} holds another set, which agents may rely on: choose another --out, or use --add")
    return old, drivers


@torch.no_grad()
def experiment(argv: list[str]) -> None:
    args = parse_flags([re.sub(r"(?i)^(--pairing=)?recolor$", r"\1recolour", word) for word in argv], {})
    torch.set_num_threads(1)
    path = Path(args.out).expanduser()
    if path.suffix.lower() != ".npz":
        raise Refusal(f"--out {args.out} must name a file that ends in .npz")
    path.parent.mkdir(parents=True, exist_ok=True)
    meta, drivers = plan(args, path)
    setup, stored = envs.Setup(**meta["setup"]), meta["visuals"]
    meta["visuals"] = list(dict.fromkeys(stored + [replace(setup, visual=visual).visual for visual in args.visuals]))
    if len(meta.get("alone", meta["visuals"])) * meta["count"] * math.prod(setup.shape) > 0.99 * MAX_BYTES:
        raise Refusal(f"the frames would take over {MAX_BYTES >> 30} GiB, the limit: use fewer anchors or visuals")
    for visual in meta["visuals"][len(stored) :]:  # whatever cannot be drawn is refused before any driving
        replace(setup, visual=visual).make()
        if is_recoloured(meta):
            envs.recolour(np.zeros(setup.shape, np.uint8), setup.visual, visual)

    track = args.track or os.environ.get("WANDB_SWEEP_ID")
    with tracking(args, path.stem) if track else contextlib.nullcontext() as run:
        if "alone" in meta:
            sheet = write_alone(path, meta, drivers, args)
        elif stored:
            with reading(path, "anchor"), np.load(path, allow_pickle=False) as file:
                recording = {name: file[name] for name in RECORDING}
            sheet = write_set(path, meta, recording, stored)
        else:
            recording = record(drivers, setup, meta["request"]["steps"], args)
            played = [recording[name].tolist() for name in RECORDING if name != "rewards"]
            meta["id"] = digest_of(setup.env_id, setup.preprocessing, setup.sticky_actions, played)
            sheet = write_set(path, meta, recording, stored)
        write_atomically(path.with_suffix(".png"), cv2.imencode(".png", sheet[..., ::-1])[1].tobytes())
        if run:
            run.log({"num_anchors": meta["count"]})
            run.log_artifact(str(path), name=f"anchors-{meta['id']}", type="dataset")
    what = "steps of each agent's own play" if "alone" in meta else f"anchors under {', '.join(meta['visuals'])}"
    print(f"{path} holds {meta['count']:,} {what}. See {path.with_suffix('.png')}.")


def main(argv: list[str] | None = None) -> None:
    try:
        experiment(sys.argv[1:] if argv is None else argv)
    except (Refusal, OSError) as error:
        sys.exit(f"error: {' '.join(str(error).split())}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
