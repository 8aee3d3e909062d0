"""An anchor set and its file: one recording's frames under several views, or several agents' separate play."""

import json
import shlex
import zipfile
import zlib
from collections import ChainMap
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from envs.anchors.recordings import MAX_WAVERING, Recording, Solo, differing_pixels, drawable, finish, replay_twice
from envs.files import MAX_FILE_BYTES, format_needed, reading, replacing
from envs.files.fingerprints import fingerprint
from envs.names import Refusal, command
from envs.playing.homes import visit
from envs.playing.looking import env_code
from envs.setups import Setup

FORMAT_VERSION = 2
RECORDING = ("seeds", "tasks", "lengths", "actions", "rewards", "episode", "step")


class View(NamedTuple):
    setup: Setup
    paint: str  # what the visual's name stood for when the frames were drawn
    code: str = ""  # and the env's code then, if that is known

    def shows(self, setup: Setup) -> bool:
        return self.setup.view == setup.view and self.paint == setup.paint


def held_out(episodes: np.ndarray) -> np.ndarray:
    """Every fifth episode, counted from the second to appear, so that even a short prefix has both kinds."""
    in_order = list(dict.fromkeys(episodes.tolist()))
    return np.isin(episodes, in_order[1::5])


def stand_in_episodes(count: int) -> np.ndarray:
    """For moments of unknown episodes: five runs of neighbours, or one if they are too few to spare any."""
    return np.arange(count) * 5 // count if count >= 5 else np.zeros(count, int)


def upgrade(meta: dict[str, Any], folder: Path) -> dict[str, Any]:
    """A header with no `views` has one preprocessing, and is trusted to show what its visuals name today."""
    if "views" not in meta:
        setups = [Setup.from_stored(meta["setup"] | {"visual": visual}, folder) for visual in meta["visuals"]]
        meta["views"] = [{"setup": setup.stored(folder), "paint": setup.paint} for setup in setups]
    return meta


class Anchors:
    """`setup` is the game that was recorded. `notes` says how, and is stored as it is."""

    def __init__(self, setup: Setup, notes: dict[str, Any], arrays: Any) -> None:
        self.setup = setup.stateless  # agents that take any state, or none, may share its frames
        self.notes = notes
        self.arrays: ChainMap[str, np.ndarray] = ChainMap({}, arrays)  # a file's are read when they are used
        self.views: list[View] = []
        self.trusted: list[Setup] = []  # whose frames this process has drawn, or checked
        self.path: Path | None = None
        self.recording: Recording | None = None

    @classmethod
    def from_recording(cls, recording: Recording, setup: Setup, **notes: Any) -> Self:
        """A set with no views yet. The recording is its identity, so that a view can be added later."""
        arrays = recording.arrays()
        played = [arrays[name].tolist() for name in RECORDING if name != "rewards"]
        preprocessing = {name: value for name, value in setup.preprocessing.items() if name != "grey"}
        notes["id"] = fingerprint(setup.env_id, preprocessing, setup.sticky_actions, played)
        anchors = cls(setup, notes | {"count": len(recording.episode)}, arrays)
        anchors.recording = recording
        return anchors

    @classmethod
    def from_frames(cls, views: list[tuple[Setup, np.ndarray]], episode: np.ndarray, **notes: Any) -> Self:
        """Pairs that no replay made, such as `estimated=True` ones. `episode` numbers each anchor's episode."""
        notes["id"] = fingerprint([zlib.crc32(frames.tobytes()) for _, frames in views], episode.tolist())
        anchors = cls(views[0][0], notes | {"count": len(episode)}, {"episode": episode})
        for index, (setup, frames) in enumerate(views):  # two of them may go by one name
            anchors.views.append(View(setup, setup.paint))
            anchors.arrays[f"frames_{index}"] = frames
            anchors.trusted.append(anchors.setup.seen_as(setup))
        return anchors

    @classmethod
    def from_solos(cls, solos: list[Solo], setups: list[Setup], alone: list[str], **notes: Any) -> Self:
        """No pairs, but each agent's own play. `alone` has the hash of each agent's file."""
        notes["id"] = fingerprint(alone, [[solo.seeds.tolist(), solo.buttons.tolist()] for solo in solos])
        arrays = {f"{name}_{index}": array for index, one in enumerate(solos) for name, array in one._asdict().items()}
        anchors = cls(setups[0], notes | {"alone": alone, "count": len(solos[0].frames)}, arrays)
        anchors.views = [View(setup, setup.paint) for setup in setups]
        anchors.trusted = [anchors.setup.seen_as(setup) for setup in setups]
        return anchors

    @classmethod
    def read(cls, path: str | Path) -> Self:
        path = Path(path).expanduser()
        with reading(path, "anchor"):
            file = np.load(path, allow_pickle=False)
            meta = json.loads(file["meta"].item())
            if meta["format_version"] > FORMAT_VERSION:
                raise Refusal(f"{path} has format {meta['format_version']}, newer than this release reads: upgrade")
            meta = upgrade(meta, path.parent)
            anchors = cls(Setup.from_stored(meta["setup"], path.parent), meta, file)
            for one in meta["views"]:
                setup = Setup.from_stored(one["setup"], path.parent)
                anchors.views.append(View(setup, one["paint"], one.get("code", "")))
        anchors.path = path
        return anchors

    def write(self, path: str | Path) -> None:
        path = Path(path).expanduser()
        setups = [self.setup, *(view.setup.stateless for view in self.views)]
        meta = self.notes | {
            "kind": "anchor",
            "format_version": max(format_needed(setup.stored(path.parent)) for setup in setups),
            "setup": self.setup.stored(path.parent),
            "visuals": [self.name_of(view.setup, path.parent) for view in self.views],
            "views": [self.stored_view(view, path.parent) for view in self.views],
        }
        self.arrays["meta"] = np.array(json.dumps(meta))
        with replacing(path) as draft, zipfile.ZipFile(draft, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as file:
            for name in self.arrays:
                array = self.array(name)
                with file.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array, allow_pickle=False)

    def stored_view(self, view: View, folder: Path) -> dict[str, Any]:
        recorded = self.setup.seen_as(view.setup)
        code = env_code(recorded) if recorded in self.trusted else view.code
        return {"setup": view.setup.stateless.stored(folder), "paint": view.paint, "code": code}

    def __str__(self) -> str:
        return str(self.path or "the anchor set")

    @property
    def id(self) -> str:
        return self.notes["id"]

    @property
    def count(self) -> int:
        return self.notes["count"]

    @property
    def is_paired(self) -> bool:
        return "alone" not in self.notes

    @property
    def is_replayable(self) -> bool:
        return "actions" in self.arrays

    @property
    def is_recoloured(self) -> bool:
        return self.notes.get("request", {}).get("pairing") == "recolour"

    def name_of(self, view: Setup, folder: Path) -> str:
        """A view's visual, followed by its preprocessing if that is not the recording's."""
        visual = view.stored(folder)["visual"]
        if view.preprocessing == self.setup.preprocessing and view.camera == self.setup.camera:
            return visual
        return f"{visual} ({'grey, ' if view.grey else ''}{view.flags})"

    def array(self, name: str) -> np.ndarray:
        if not self.path:
            return self.arrays[name]
        with reading(self.path, "anchor"):
            return self.arrays[name]

    def find(self, setup: Setup) -> int | None:
        """The place of the view that an agent with this setup sees."""
        places = [index for index, view in enumerate(self.views) if view.shows(setup)]
        return max(places, key=lambda place: self.views[place].setup is setup, default=None)

    def check(self, setup: Setup, agent: str = "") -> None:
        """Refuse a view that the set lacks, or that the env no longer shows, with the command that would draw it."""
        if agent:
            wanted = f"--encoders {shlex.quote(agent)}"
            drivers = f"--drivers {shlex.quote(agent)}"
        else:
            wanted = f"--visuals {shlex.quote(setup.visual)}"
            if setup.background:
                wanted += f" --background {setup.background}"
            if setup.flags != self.setup.flags:
                wanted += f" {setup.flags}"
            drivers = f"--env-id {shlex.quote(setup.env_id)} {setup.flags} --visuals {shlex.quote(setup.visual)}"
        module = setup.env_id.rpartition(":")[0]
        collect = command("collect_anchors.py") + (f" --script {module}" if module else "")

        start_again = f"Run: {collect} {drivers} --out anchors/new.npz"
        if not self.is_paired:
            raise Refusal(f"{self} holds no pairs, so it serves only the method `unpaired`. {start_again}")
        if (self.setup.env_id, self.setup.frame_skip) != (setup.env_id, setup.frame_skip):
            holds = f"{self.setup.env_id} with a frame skip of {self.setup.frame_skip}"
            raise Refusal(f"{self} holds {holds}, which does not fit. {start_again}")
        if self.find(setup) is not None:
            if self.is_current(self.setup.seen_as(setup)):
                return
            cause = f"{setup.env_id} no longer shows the {setup.label} frames that {self} holds"
        elif setup.label in [view.setup.label for view in self.views]:
            cause = f"the {setup.label} frames of {self} have another picture, colour, background or preprocessing"
        else:
            cause = f"{self} has no {setup.label} frames"
        if not self.is_replayable:
            raise Refusal(f"{cause}. {start_again}")
        raise Refusal(f"{cause}. Run: {collect} --add {wanted} --out {shlex.quote(str(self))}")

    def is_current(self, view: Setup) -> bool:
        if view not in self.trusted and self.still_shows(view):
            self.trusted.append(view)
        return view in self.trusted

    def still_shows(self, view: Setup) -> bool:
        """Replay a few of a view's anchors, and compare. Where no replay can tell, the env's code does."""
        stored = next((one for one in self.views if one.shows(view)), None)
        if not stored:
            return False
        has_its_code = stored.code == env_code(view)
        if has_its_code and not view.suite.lives_apart:  # all that our own games depend on is in their code
            return True
        if not self.is_replayable or self.is_recoloured:
            return has_its_code or not (stored.code and view.suite.lives_apart)
        take, rows = self.replayable().sample()
        first, second = visit(view.under(task=take.task), partial(replay_twice, take))
        if not np.array_equal(first, second):
            return has_its_code or not stored.code
        if len(first) < len(take.actions):
            return False
        differing = differing_pixels(first[self.array("step")[rows]], self.stored_frames(view)[rows])
        return differing.mean() <= (MAX_WAVERING if has_its_code else 0)

    def frames(self, setup: Setup) -> np.ndarray:
        """The anchors as an agent with this setup sees them: (anchors, frames, size, size, channels)."""
        self.check(setup)
        return self.stored_frames(setup)

    def stored_frames(self, setup: Setup) -> np.ndarray:
        frames = self.array(f"frames_{self.find(setup)}")
        if frames.dtype != np.uint8 or frames.shape != (self.count, *setup.shape):
            raise Refusal(f"{self} is damaged, since its frames do not match its header: make it again")
        return frames

    def states(self, setup: Setup, num_workers: int | None = None) -> np.ndarray:
        """The state that an agent with this setup takes at each anchor: (anchors, numbers), of which there may be 0."""
        if not setup.state:
            return np.empty((self.count, 0), np.float32)
        if "state" in self.notes and self.notes["state"] == self.state_note(setup):
            return self.array("state")
        if not self.is_replayable:
            raise Refusal("these pairs are pictures alone")
        return self.replayable().states(self.setup.under(state=setup.state), num_workers)

    def state_note(self, setup: Setup) -> dict[str, Any]:
        """Stored states stand while the env's code, and the states of a short play, are the same."""
        parts = [list(part) for part in setup.state.items()]
        return {"parts": parts, "code": env_code(self.setup.under(state=setup.state))}

    def keep_states(self, setup: Setup, states: np.ndarray) -> None:
        self.notes["state"] = self.state_note(setup)
        self.arrays["state"] = states

    def samples(self, count: int = 10) -> dict[str, np.ndarray]:
        """For a contact sheet: the newest frame of a few anchors, under each view."""
        every = 1 if self.is_paired else max(self.count // count, 1)  # only pairs are shuffled
        rows = {}
        for index, view in enumerate(self.views):
            label = view.setup.label if view.setup.label not in rows else f"{view.setup.label} ({index})"
            rows[label] = self.array(f"frames_{index}")[::every][:count, -1].copy()
        return rows

    def solo(self, file_hash: str) -> Solo:
        index = self.notes["alone"].index(file_hash)
        if not self.is_current(self.setup.seen_as(self.views[index].setup)):
            raise Refusal(f"{self.setup.env_id} has changed since {self} was recorded: delete it, and collect it again")
        return Solo(*(self.array(f"{name}_{index}") for name in Solo._fields))

    def keep(self, setup: Setup, frames: np.ndarray) -> None:
        """Store a view's frames, in place of any that the set has for it."""
        place = self.find(setup)
        if place is None:
            place = len(self.views)
        self.views[place : place + 1] = [View(setup, setup.paint)]
        self.arrays[f"frames_{place}"] = frames
        self.trusted = [view for view in self.trusted if view.view != setup.view] + [setup]

    def draw(self, setup: Setup, num_workers: int | None = None) -> None:
        """Add the frames that an agent with this setup would have seen."""
        view = self.setup.seen_as(setup)
        repaint = self.setup.suite.recolour if self.is_recoloured else None
        if view.view != drawable(view).view and self.find(drawable(view)) is not None:
            frames = finish(self.frames(drawable(view)), view)
        elif repaint and view.look != self.setup.look:
            frames = self.repainted(view, repaint)
        else:
            frames = self.replayable().frames(view, num_workers)
        self.keep(view, frames)

    def repainted(self, view: Setup, repaint: Any) -> np.ndarray:
        if view.preprocessing != self.setup.preprocessing or self.setup.change or view.needs_screen:
            raise Refusal(f"{view.label} is more than another ground for {self.setup.label}: use --pairing replay")
        frames = self.frames(self.setup).copy()
        for chunk in np.array_split(frames, len(frames) // 64 + 1):
            chunk[:] = finish(repaint(chunk, self.setup.look, view.look), view)
        return frames

    def replayable(self) -> Recording:
        if not self.is_replayable:
            raise Refusal(f"{self} holds no pairs from a replay, so no view can be added: collect a new set")
        if not self.recording:
            self.recording = Recording.from_arrays({name: self.array(name) for name in RECORDING})
        return self.recording


def check_total(counts_and_views: list[tuple[int, Setup]]) -> None:
    """All that a collection drives and draws is in memory at once."""
    sizes = [count * int(np.prod(view.shape)) for count, view in counts_and_views]
    if max(sizes, default=0) > MAX_FILE_BYTES or sum(sizes) > 2 * MAX_FILE_BYTES:
        limits = f"{MAX_FILE_BYTES >> 30} GiB for one view, or {MAX_FILE_BYTES >> 29} GiB in all"
        raise Refusal(f"the frames would take over the limit of {limits}: use fewer anchors, steps or visuals")
