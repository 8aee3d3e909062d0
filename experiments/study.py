"""A study's TOML file, read and checked. docs/study.md describes the keys."""

import re
import shlex
import tomllib
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import MISSING, dataclass, field, fields
from pathlib import Path
from typing import Any, get_args, get_origin

import envs
from envs import Refusal
from envs.gym_ids import split_id

HEADS = ("absolute", "relative")
METHODS = ("naive", "relative", "svd", "ridge", "kernel", "tuned", "untrained")
ALL = -1
MAX_STUDY_BYTES = 2**20

# A study sets these itself, and labels its results by them.
OWN_TRAIN_FLAGS = ("env_id", "visual", "task", "seed", "head", "anchors", "run_dir")
OWN_ANCHOR_FLAGS = ("visuals", "num_anchors", "out", "add")
OWN_STITCH_FLAGS = (
    *("encoders", "controllers", "anchors", "pairs", "methods", "cut", "baselines"),
    *("play_visuals", "actions", "episodes", "out"),
)


@dataclass
class Variation:
    name: str
    visual: str
    task: str = "standard"
    env_id: str = "CarRacing-v3"
    roles: list[str] = field(default_factory=lambda: ["encoder", "controller"])
    heads: list[str] = field(default_factory=list)  # by default the study's, and so are the seeds
    seeds: list[int] = field(default_factory=lambda: [ALL])
    play_visuals: list[str] = field(default_factory=list)  # for its end-to-end score
    script: str = ""  # by default the suite's trainer
    flags: str = ""

    @property
    def is_custom(self) -> bool:
        return bool(self.script or self.flags)

    @property
    def game_title(self) -> str:
        if self.env_id == "CarRacing-v3":
            return "CarRacing"
        return self.env_id.rpartition(":")[2].removesuffix("NoFrameskip-v4")

    @property
    def game(self) -> str:
        """As it stands in the names of files."""
        return re.sub(r"\W", "_", self.game_title.lower())


@dataclass
class Study:
    suite: str
    variations: list[Variation]
    name: str = ""  # by default the file's
    preset: str = "fast"
    heads: list[str] = field(default_factory=lambda: list(HEADS))
    seeds: list[int] = field(default_factory=lambda: [1])
    methods: list[str] = field(default_factory=lambda: list(METHODS))
    actions: list[str] = field(default_factory=lambda: ["greedy"])
    episodes: int = 10
    num_anchors: int = 3136
    own_anchors: int = 8000
    train_flags: str = ""
    anchor_flags: str = ""
    stitch_flags: str = ""

    @property
    def has_presets(self) -> bool:
        return self.suite != "gym"


def short_name(word: str) -> str:
    """A path is cut down to its name. Keywords, such as `map=levels/a`, are no path."""
    return word if re.match(r"(untrained:)?\w+=", word) else Path(word).name


def options(words: Iterable[str]) -> dict[str, list[str]]:
    """Each flag with its values, however they were spelled and ordered."""
    found: dict[str, list[str]] = {}
    name = ""
    for word in words:
        if word.startswith("--"):
            flag, _, word = word.partition("=")
            name = flag.removeprefix("--").replace("-", "_")
            found.setdefault(name, [])
        if word:
            found.setdefault(name, []).append(short_name(word))
    return found


@contextmanager
def blaming(key: str) -> Iterator[None]:
    try:
        yield
    except Refusal as error:
        raise Refusal(f"`{key}`: {error}") from None


def typed(kind: Any, value: Any, key: str) -> Any:
    if get_origin(kind) is list:
        items = value if isinstance(value, list) else [value]
        [kind] = get_args(kind)
        if kind is Variation:
            return [typed(kind, item, f"{key}[{index}]") for index, item in enumerate(items)]
        return [typed(kind, item, key) for item in items]
    if kind is Variation and isinstance(value, dict):
        return from_table(Variation, value, f"{key}.")
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if type(value) is not kind:
        noun = {int: "a whole number", str: "quoted text", Variation: "a table"}[kind]
        raise Refusal(f"`{key}` has {value!r}: use {noun}")
    return value


def from_table(kind: Any, table: dict[str, Any], prefix: str = "") -> Any:
    """A dataclass from a TOML table whose keys and types must be its own."""
    known = {one.name: one for one in fields(kind)}
    values = {}
    for spelled, value in table.items():
        key = spelled.lower().replace("-", "_")
        if key not in known:
            raise Refusal(f"`{prefix}{spelled}` is not a key: use {', '.join(known)}")
        values[key] = typed(known[key].type, value, prefix + key)
    for key, one in known.items():
        if key not in values and one.default is MISSING and one.default_factory is MISSING:
            raise Refusal(f"`{prefix}{key}` is missing: add it")
    return kind(**values)


def choose(key: str, values: Iterable[str], allowed: tuple[str, ...]) -> list[str]:
    chosen = list(dict.fromkeys(value.strip().lower() for value in values))
    for value in chosen:
        if value not in allowed:
            raise Refusal(f"`{key}` has {value!r}: use {', '.join(allowed)}")
    return chosen


def check_name(key: str, name: str) -> None:
    if not re.fullmatch(r"\w[\w-]*", name):
        raise Refusal(f"`{key}` is {name!r}, which names files: use letters, digits, _ and -")


def check_flags(key: str, flags: str, reserved: tuple[str, ...]) -> None:
    try:
        names = options(shlex.split(flags))
    except ValueError as error:
        raise Refusal(f"`{key}`: {error}: write the flags as in a shell") from None
    for name in names:
        if not name:
            raise Refusal(f"`{key}` is {flags!r}: start it with a flag, as in --name value")
        if name in reserved:
            raise Refusal(f"`{key}` has --{name.replace('_', '-')}, which the study sets itself: use its keys")


def spelled_visual(setup: envs.Setup, visual: str, to_run: bool) -> str:
    """A picture keeps the path that was typed, and need be there only for running."""
    try:
        setup = setup.under(visual)
    except Refusal:
        if to_run:
            raise
        return visual
    return visual if Path(setup.look).is_absolute() else setup.visual


def default_setup(suite: str, one: Variation) -> envs.Setup:
    """The variation's env, whose id is spelled the standard way. None of the user's code runs."""
    if suite == "gym":
        if one.env_id == Variation.env_id:
            raise Refusal(f"it is missing, or is {one.env_id}: name an env of your own, as module:Id")
        module, name = split_id(one.env_id)
        one.env_id = f"{module}:{name}" if module else name
        return envs.Setup.from_preset(f"{module or 'gymnasium'}:{name}")  # a script may yet register a bare id
    if ":" in one.env_id or envs.Setup.from_preset(one.env_id).suite.name != suite:
        raise Refusal(f"{one.env_id} is not in the {suite} suite: name a game that is")
    setup = envs.Setup.from_preset(one.env_id)
    one.env_id = setup.env_id
    return setup


def check_environment(suite: str, key: str, one: Variation, to_run: bool) -> None:
    with blaming(f"{key}.env_id"):
        setup = default_setup(suite, one)
    with blaming(f"{key}.task"):
        setup = setup.under(task=one.task)
    one.task = setup.task
    with blaming(f"{key}.visual"):
        one.visual = spelled_visual(setup, one.visual, to_run)
    with blaming(f"{key}.play_visuals"):
        one.play_visuals = list(dict.fromkeys(spelled_visual(setup, visual, to_run) for visual in one.play_visuals))


def check_variation(study: Study, index: int, to_run: bool) -> None:
    key = f"variations[{index}]"
    one = study.variations[index]
    earlier = study.variations[:index]
    check_name(f"{key}.name", one.name)
    if one.name.lower() in [other.name.lower() for other in earlier]:
        raise Refusal(f"`{key}.name` repeats {one.name!r}: give each variation its own")
    check_environment(study.suite, key, one, to_run)
    check_flags(f"{key}.flags", one.flags, OWN_TRAIN_FLAGS)
    one.roles = choose(f"{key}.roles", one.roles, ("encoder", "controller"))
    one.heads = choose(f"{key}.heads", one.heads, HEADS) or study.heads
    one.seeds = study.seeds if one.seeds == [ALL] else list(dict.fromkeys(one.seeds))
    if set(one.seeds) - set(study.seeds):
        raise Refusal(f"`{key}.seeds` must be among the study's `seeds`: add them there")
    same_game = [other for other in earlier if other.game == one.game]
    is_first = not same_game
    if same_game and same_game[0].env_id != one.env_id:
        fix = "spell them alike, or register them under two ids"
        raise Refusal(f"`{key}.env_id` is {one.env_id}, which would be stitched with {same_game[0].env_id}: {fix}")
    if is_first and not one.seeds:
        raise Refusal(f"`{key}` drives its game's anchors, so it needs a seed: put another first")
    if is_first and study.suite == "carracing" and one.task != "standard":
        raise Refusal(f"`{key}` drives its game's anchors, so it needs the standard task: put another first")


def check(study: Study, to_run: bool) -> None:
    check_name("name", study.name)
    [study.suite] = choose("suite", [study.suite], ("carracing", "atari", "gym"))
    [study.preset] = choose("preset", [study.preset], ("fast", "paper") if study.has_presets else ("fast",))
    study.heads = choose("heads", study.heads, HEADS)
    study.methods = choose("methods", study.methods, (*METHODS, "local", "default"))
    study.actions = choose("actions", study.actions, ("greedy", "sampled"))
    study.seeds = list(dict.fromkeys(study.seeds))
    for key in ("variations", "heads", "seeds", "actions"):
        if not 0 < len(getattr(study, key)) <= 100:  # a training seed is 100 x replicate + the variation's index
            raise Refusal(f"`{key}` has {len(getattr(study, key))} entries: use 1 to 100")
    if min(study.seeds) < 0:
        raise Refusal(f"`seeds` has {min(study.seeds)}: use 0 or more")
    for key, lowest in {"episodes": 1, "num_anchors": 2, "own_anchors": 0}.items():
        if getattr(study, key) < lowest:
            raise Refusal(f"`{key}` has {getattr(study, key)}: use {lowest} or more")
    check_flags("train_flags", study.train_flags, OWN_TRAIN_FLAGS)
    check_flags("anchor_flags", study.anchor_flags, OWN_ANCHOR_FLAGS)
    check_flags("stitch_flags", study.stitch_flags, OWN_STITCH_FLAGS)
    for index in range(len(study.variations)):
        check_variation(study, index, to_run)
    visuals = {visual for one in study.variations for visual in (one.visual, *one.play_visuals)}
    for name, count in Counter(map(short_name, visuals)).items():
        if count > 1:
            raise Refusal(f"two visuals are called {name}, and a study knows them by name: rename one")


def find_scripts(study: Study, folder: Path) -> None:
    for index, one in enumerate(study.variations):
        if not one.script:
            continue
        script = Path(one.script).expanduser()
        found = [path for path in (folder / script, script) if path.is_file()]
        if not found:
            raise Refusal(f"`variations[{index}].script`: there is no {script} beside the study or here: mend the path")
        one.script = str(found[0])


def read_study(path: Path, to_run: bool = True) -> Study:
    """A study that is only to be reported needs none of its scripts and pictures."""
    if not path.is_file() or path.stat().st_size > MAX_STUDY_BYTES:
        raise Refusal(f"{path} is not a file of under 1 MiB: name a study, such as experiments/studies/tiny.toml")
    try:
        study = from_table(Study, {"name": path.stem} | tomllib.loads(path.read_text(encoding="utf-8-sig")))
        check(study, to_run)
        if to_run:
            find_scripts(study, path.parent)
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise Refusal(f"{path} is not TOML in UTF-8 ({error}): mend it") from None
    except Refusal as error:
        raise Refusal(f"{path}: {error}") from None
    return study
